"""The promises of `repair`, `report` and `check`."""

import copy
import gc
import json
import pickle
import random
import sys

import pytest
import torch
from support import HEADER, corpus_case, exported, job_for, patterns_of

import autofix
from autofix.reporting.model import Report
from autofix.search.session import OBJECTS_PER_COLLECTION

GATE = """
    def forward(self, x):
        if x.sum() > 0:
            return self.linear(x)
        return -x
"""
ROWS = "torch.randn(3, 4)", "({0: n},)"


def test_repair_is_a_drop_in_and_leaves_the_original_alone(load):
    job = job_for(load, GATE, *ROWS)
    model, forward = job["mod"], type(job["mod"]).forward
    state = torch.get_rng_state()
    fixed = autofix.repair(**job, examples=40)

    assert torch.equal(torch.get_rng_state(), state)
    assert isinstance(fixed, type(model)) and type(fixed).__qualname__ == "Model"
    assert fixed.linear.weight is model.linear.weight
    assert list(fixed.state_dict()) == list(model.state_dict())
    assert type(model).forward is forward and not hasattr(model, "_autofix_report")
    with pytest.raises(Exception, match="data-dependent"):
        torch.export.export(**job)
    for twin in (copy.deepcopy(fixed), pickle.loads(pickle.dumps(fixed))):
        assert patterns_of(autofix.report(twin)) == ["branch-to-cond"]
        program = torch.export.export(twin, job["args"], dynamic_shapes=job["dynamic_shapes"]).module()
        torch.testing.assert_close(program(-torch.ones(7, 4)), torch.ones(7, 4))
        torch.testing.assert_close(program(torch.ones(1, 4)), model.linear(torch.ones(1, 4)))


def test_pickle_refuses_a_source_that_has_changed(load, tmp_path):
    stored = pickle.dumps(autofix.repair(**job_for(load, GATE, *ROWS), examples=20))
    (path,) = tmp_path.glob("*.py")
    path.write_text(path.read_text() + "\nEXTRA = 1\n")
    with pytest.raises(ValueError, match="has changed or moved"):
        pickle.loads(stored)


def test_chunked_encoder_is_right_when_every_clip_is_short():
    case = corpus_case("chunked_encoder")
    job = case.build()
    fixed = autofix.repair(**job, examples=60)
    assert patterns_of(autofix.report(fixed)) == ["repeated-list", "pad-segments", "filled-mask", "micro-batches"]
    program = exported(fixed, job)
    for lengths in ([1], [37, 12], [100, 200, 101, 99, 500, 3]):
        inputs = torch.randn(16, sum(lengths)), torch.tensor(lengths)
        torch.testing.assert_close(program(*inputs), job["mod"](*inputs))


def test_code_behind_decorators_registries_super_and_other_files(load):
    load(
        """
        import functools

        def logged(function):
            @functools.wraps(function)
            def wrapper(*args, **kwargs):
                result = function(*args, **kwargs)
                return result if result.max() < 3 else result / 3
            return wrapper

        @logged
        def flip(x):
            return x if x.mean() > 0 else -x

        REGISTRY = {"flip": flip}
        """,
        "shared_steps",
    )
    module = load(
        HEADER
        + """
import shared_steps

class Base(nn.Module):
    __offset = 2

    @torch.no_grad()
    def forward(self, x):
        step = shared_steps.REGISTRY["flip"]
        return step(x) + self.__offset

class Child(Base):
    def forward(self, x):
        return super().forward(x) * 2

class Outer(nn.Module):
    def __init__(self):
        super().__init__()
        self.outside_the_tree = [Child()]

    def forward(self, x):
        return self.outside_the_tree[0](x)
"""
    )
    job = {"mod": module.Outer().eval(), "args": (torch.randn(3, 4),), "dynamic_shapes": ({0: module.n},)}
    flip = sys.modules["shared_steps"].flip
    program = exported(autofix.repair(**job, examples=60), job)
    assert program(torch.full((2, 4), -1.0)).unique().tolist() == [6.0]
    assert program(torch.full((5, 4), 9.0)).unique().tolist() == [10.0]
    assert sys.modules["shared_steps"].REGISTRY["flip"] is flip


def test_fine_model_is_unchanged(load):
    report = autofix.report(autofix.repair(**job_for(load, "def forward(self, x): return self.linear(x)", *ROWS)))
    assert (report.verdict, report.fixes, report.diff) == ("unchanged", [], "")
    assert report.size_ranges == {"n": (1, 64)}
    assert "cpu float32" in report.verified_on and torch.__version__ in report.verified_on


def test_derived_dimension_stays_in_the_program():
    job = corpus_case("derived_dims").build()
    report = autofix.report(autofix.repair(**job, examples=40))
    assert report.dynamic_shapes_code.splitlines() == [
        'slow = torch.export.Dim("slow", min=2, max=32)',
        "dynamic_shapes = ({1: slow}, {1: 2 * slow})",
    ]
    slow, fast = (node.meta["val"].shape[1] for node in report.exported_program.graph.find_nodes(op="placeholder")[-2:])
    assert fast.node.expr == 2 * slow.node.expr


def test_limit_on_lengths_is_not_taken_for_a_relation_between_sizes():
    report = autofix.report(autofix.repair(**corpus_case("normed_segments").build(), examples=60))
    assert patterns_of(report) == ["raise-to-check", "pad-segments"]
    assert report.relations == ["sizes holds lengths that sum to frames.shape[0]"]


def test_check_lists_blockers_that_hide_each_other():
    blockers = autofix.check(**corpus_case("cropped_conv").build(), examples=40)
    assert [(b.source.strip().split()[0], b.pattern) for b in blockers] == [
        ("if", "raise-to-check"),
        ("assert", "raise-to-check"),
    ]
    second = blockers[1]
    assert second.expression == "longest >= 5"
    assert second.source[second.column - 1 : second.end_column - 1] == "longest >= 5"
    with open(second.file) as file:
        assert file.readlines()[second.line - 1].rstrip() == second.source


def test_checks_keep_rejecting():
    job = corpus_case("cropped_conv").build()
    fixed = autofix.repair(**job, examples=40)
    too_long = torch.randn(2, 4, 10), torch.tensor([11, 5])
    with pytest.raises(ValueError, match="a length exceeds the audio"):
        fixed(*too_long)
    with pytest.raises(RuntimeError):
        exported(fixed, job)(*too_long)


def test_refusal_names_the_place_the_fixes_so_far_and_who_declined(load):
    source = """
    def forward(self, x):
        x = x * len(x)
        if x.sum() > 0:
            self.last = x
        return x + self.last.sum()
    """
    job = job_for(load, source, *ROWS, layers="last=torch.ones(2)")
    with pytest.raises(autofix.RepairError) as caught:
        autofix.repair(**job, examples=40, select=["python-numbers", "branch-to-cond"], state="reset")
    report = caught.value.report
    assert (report.verdict, patterns_of(report)) == ("refused", ["python-numbers"])
    assert (report.blockers[-1].source.strip(), report.blockers[-1].column) == ("if x.sum() > 0:", 12)
    assert "self.last" in report.declined["branch-to-cond"]
    assert "What to try" in str(caught.value)
    assert json.loads(json.dumps(report.to_dict()))["version"] == 1


def test_loop_that_never_repeats_is_inconclusive_until_an_input_repeats_it(load):
    source = """
    def forward(self, x):
        while (x - self.secret).abs().max() < 1e-3:
            x = x + 6e-4
        return x
    """
    job = job_for(load, source, "torch.randn(4)", layers="secret=torch.randn(4)")
    with pytest.raises(autofix.RepairError, match="pass as inputs= an example for which") as caught:
        autofix.repair(**job, examples=30)
    assert caught.value.report.verdict == "inconclusive"
    assert autofix.report(autofix.repair(**job, examples=30, allow_inconclusive=True)).verdict == "inconclusive"
    report = autofix.report(autofix.repair(**job, examples=30, inputs=[(job["mod"].secret.clone(),)]))
    assert (report.verdict, report.branches[0].outcomes["repeated"]) == ("verified", 1)


def test_job_without_dynamic_shapes_says_so_and_infer_applies_the_suggestion(load):
    job = job_for(load, GATE, "torch.randn(1, 5, 4)")
    report = autofix.report(autofix.repair(**job, examples=30))
    assert "exactly the example's shapes" in report.assumptions[0]
    assert "{'x': {1: torch.export.Dim.DYNAMIC}}" in report.notes[-1]
    report = autofix.report(autofix.repair(**job | {"dynamic_shapes": "infer"}, examples=30))
    assert report.exported_program.module()(-torch.ones(3, 9, 4)).shape == (3, 9, 4)


def test_model_that_writes_to_its_parameters_is_left_alone(load):
    source = """
    def forward(self, x):
        with torch.no_grad():
            self.linear.weight.mul_(2)
        return self.linear(x)
    """
    job = job_for(load, source, *ROWS)
    before = job["mod"].linear.weight.clone()
    autofix.check(**job, examples=20)
    assert torch.equal(job["mod"].linear.weight, before)


def test_strict_export(load):
    job = job_for(load, GATE, *ROWS)
    fixed = autofix.repair(**job, strict=True, examples=30)
    program = torch.export.export(fixed, job["args"], dynamic_shapes=job["dynamic_shapes"], strict=True)
    torch.testing.assert_close(program.module()(-torch.ones(2, 4)), torch.ones(2, 4))


def test_strict_export_of_a_loop_that_pins_a_size(load):
    job = job_for(load, "def forward(self, x): return torch.stack([row - row.max() for row in x])", *ROWS)
    fixed = autofix.repair(**job, strict=True, examples=8)
    program = torch.export.export(fixed, job["args"], dynamic_shapes=job["dynamic_shapes"], strict=True)
    assert program.module()(torch.arange(28.0).view(7, 4)).tolist() == [[-3, -2, -1, 0]] * 7


def test_strict_export_tells_an_operators_guard_from_a_test(load):
    job = job_for(load, "def forward(self, x): return x.view(-1, 4).sum(1)", "torch.randn(12)", "({0: n},)")
    program = autofix.report(autofix.repair(**job, strict=True, examples=8)).exported_program
    assert program.module()(torch.ones(20)).tolist() == [4] * 5


def test_onnx_target_runs_in_onnx_runtime():
    pytest.importorskip("onnxruntime")
    report = autofix.report(autofix.repair(**corpus_case("ones_mask").build(), target="onnx", examples=40))
    assert report.verdict == "verified" and "ONNX Runtime" in report.verified_on


def test_eager_failure_names_the_line_and_the_sizes(load):
    job = job_for(
        load, "def forward(self, x):\n    return self.conv(x)", "torch.randn(2, 5, 8)", layers="conv=nn.Conv1d(3, 4, 3)"
    )
    with pytest.raises(autofix.InputError, match=r"(?s)eager mode.*return self.conv\(x\).*have 3 channels, but got 5"):
        autofix.repair(**job)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"mod": len}, "must be a torch.nn.Module"),
        ({"args": torch.ones(3, 4)}, "must be a tuple"),
        ({"args": (torch.ones(99, 4),)}, "outside the range"),
        ({"args": (torch.ones(3, 4, device="meta"),)}, "meta device"),
        ({"dynamic_shapes": ({0: torch.export.Dim("a")}, None)}, "does not fit the inputs"),
        ({"dynamic_shapes": ({5: torch.export.Dim("a")},)}, "axis 5"),
        ({"dynamic_shapes": "auto"}, "infer"),
        ({"target": "tpu"}, "choose from"),
        ({"sizes": "huge"}, "sizes must be"),
        ({"examples": 0}, "at least 1"),
        ({"atol": float("nan")}, "finite"),
        ({"select": ["branch-to-cnd"]}, "did you mean branch-to-cond"),
        ({"inputs": 3}, "inputs must be"),
        ({"inputs": [(torch.ones(3, 5),)]}, "outside dynamic_shapes"),
        ({"inputs": lambda rng: 1 / 0}, "ZeroDivisionError"),
        ({"device": "abacus"}, "not a device"),
    ],
)
def test_bad_input_is_named(load, change, message):
    with pytest.raises(autofix.InputError, match=message):
        autofix.repair(**job_for(load, GATE, *ROWS) | change)


def test_training_mode_and_hanging_are_named(load):
    job = job_for(load, "def forward(self, x): return self.drop(x)", *ROWS, layers="drop=nn.Dropout()")
    with pytest.raises(autofix.InputError, match=r"call \.eval\(\)"):
        autofix.repair(**job | {"mod": job["mod"].train()})
    job = job_for(load, "def forward(self, x):\n    while True: pass", *ROWS)
    with pytest.raises(autofix.InputError, match="hangs"):
        autofix.repair(**job, timeout=0.3)


def test_report_of_another_module_is_an_error():
    with pytest.raises(autofix.InputError, match="did not come from"):
        autofix.report(torch.nn.Identity())


def test_draw_function_is_used():
    case, calls = corpus_case("derived_dims"), []

    def draw(rng):
        calls.append(isinstance(rng, random.Random))
        return case.draw(rng)

    assert autofix.report(autofix.repair(**case.build(), inputs=draw, examples=20)).examples >= 40
    assert calls == [True] * 20


def test_callers_own_code_is_never_patched(load):
    job = job_for(load, "def forward(self, x):\n    return torch.kron(x, x)", "torch.randn(2, 2, 2, 2, 2)")
    unused = [[0] * len(job["args"]) for _ in job["args"]]  # noqa: F841  (bait for the list patterns)
    (blocker,) = autofix.check(**job, target="tensorrt", examples=10)
    assert [frame.rpartition(" in ")[2] for frame in blocker.stack] == ["forward"]


def test_earlier_export_of_a_loop_does_not_get_a_repair_refused(load):
    source = "def forward(self, x):\n    y = x[0]\n    for row in x:\n        y = y.sin() + row\n    return y"
    fixed_size = job_for(load, source.replace("in x:", "in x[x[:, 0] > 0]:"), "torch.randn(5, 4)")
    torch.export.export(autofix.repair(**fixed_size, examples=20), fixed_size["args"])
    job = job_for(load, source, *ROWS)
    program = exported(autofix.repair(**job, examples=20), job)
    torch.testing.assert_close(program(torch.ones(5, 4)), job["mod"](torch.ones(5, 4)))


def test_code_behind_a_global_module_is_patched_for_this_model_alone(load):
    source = """
        import torch


        class Scale(torch.nn.Module):
            def forward(self, x):
                return x * len(x)


        scale = Scale()


        class Model(torch.nn.Module):
            def forward(self, x):
                return scale(x)
    """
    module = load(source)
    job = {"mod": module.Model(), "args": (torch.ones(3),), "dynamic_shapes": ({0: torch.export.Dim("n")},)}
    assert exported(autofix.repair(**job, examples=20), job)(torch.ones(2)).tolist() == [2, 2]
    assert type(module.scale) is module.Scale


def test_outputs_keeps_a_part_of_the_result(load):
    job = job_for(load, "def forward(self, x):\n    return {'y': x * len(x), 'cache': object()}", *ROWS)
    fixed = autofix.repair(**job, outputs="y", examples=20)
    assert exported(fixed, job)(torch.ones(2, 4)).tolist() == [[2] * 4] * 2
    assert pickle.loads(pickle.dumps(fixed))(torch.ones(1, 4)).tolist() == [[1] * 4]
    assert set(job["mod"](torch.ones(2, 4))) == {"y", "cache"}
    with pytest.raises(autofix.InputError, match="it has 'y', 'cache'"):
        autofix.repair(**job, outputs="logits")


@pytest.mark.parametrize("hint", ["DYNAMIC", "AUTO"])
def test_guard_on_an_axis_without_a_range_is_a_blocker(load, hint):
    source = "def forward(self, x):\n    return x * 2 if x.shape[0] > 20 else x"
    job = job_for(load, source, "torch.randn(3, 4)", f"({{0: torch.export.Dim.{hint}}},)")
    program = exported(autofix.repair(**job, examples=40), job)
    assert [program(torch.ones(rows, 4)).max() for rows in (20, 21)] == [1, 2]


def test_collector_is_left_as_it_was(load):
    job, before = job_for(load, "def forward(self, x):\n    return x.sin()", *ROWS), gc.get_threshold()
    autofix.repair(**job, examples=5)
    assert gc.get_threshold() == before
    assert before[0] < OBJECTS_PER_COLLECTION


def test_report_pickled_by_release_0_3_gets_the_later_fields():
    report = Report.__new__(Report)
    report.__setstate__({"verdict": "verified", "size_ranges": {"n": (1, 9)}, "exported_program": None})
    assert "n from 1 to 9" in str(report) and report.to_dict()["functions"] == {}
