"""State as tensors: inside the program, or as inputs and outputs."""

import copy
import pickle

import numpy
import onnxruntime
import pytest
import torch
from support import command, job_for, run_script

import autofix

ROWS = "torch.randn(5, 4)", "({0: n},)"
KINDS = {
    "None until the first call, in a submodule": (
        "x = x if self.linear.kept is None else x + self.linear.kept\nself.linear.kept = x[0]",
        "linear=type('Layer', (nn.Module,), {'kept': None})()",
    ),
    "a float and a flag": (
        "x = x + self.level if self.started else -x\nself.level += x.shape[0] / 4\nself.started = True",
        "level=0.0, started=False",
    ),
    "a feature that is renewed every third call": (
        "if self.calls % 3 == 0:\n    self.kept = x.mean(0)\nself.calls += 1\nx = x + self.kept",
        "calls=0, kept=None",
    ),
    "the last two inputs": ("self.kept = [*self.kept, x][-2:]\nx = torch.cat(self.kept).mean(0)", "kept=[]"),
    "a long deque": (
        "self.kept.append(x[0])\nx = torch.stack(list(self.kept)).sum(0)",
        "kept=collections.deque(maxlen=4)",
    ),
    "a deque": ("self.kept.append(x[0])\nx = x + sum(self.kept)", "kept=collections.deque(maxlen=2)"),
    "a dict that two attributes share": (
        "x = x + self.first['sum']\nself.second['sum'] = x.sum(0) / 9",
        "first=(shared := {'sum': torch.ones(4)}), second=shared",
    ),
    "an empty tensor at first, and a constant": (
        "x = x + self.kept if self.kept.numel() else x * torch.tensor([1.0, 2, 3, 4])\nself.kept = x[:1]",
        "kept=torch.empty(0)",
    ),
    "a counter that indexes a list": (
        "self.kept[self.at] = x[0]\nself.at = (self.at + 1) % 2\nx = x + self.kept[self.at]",
        "kept=[torch.zeros(4), torch.ones(4)], at=0",
    ),
    "a restart when the batch changes": (
        "if self.kept is None or self.kept.shape != x.shape:\n    self.kept = x * 0\nx = self.kept = self.kept / 2 + x",
        "kept=None",
    ),
    "a list that grows without end": ("self.kept.append(x)\nx = torch.cat(self.kept).mean(0)", "kept=[]"),
}
GROWING = "self.kept = torch.cat([self.kept, x])\nx = self.kept.mean(0)", "kept=torch.zeros(0, 4)"


def job_of(load, code, layers, inputs=ROWS):
    body = code.replace("\n", "\n    ")
    return job_for(load, f"def forward(self, x):\n    {body}\n    return x * 1", *inputs, layers=layers)


def stream(sizes=(3, 1, 64, 2, 2, 7), shape=lambda size: (size, 4)):
    generator = torch.Generator().manual_seed(1)
    return [torch.randn(shape(size), generator=generator) for size in sizes]


def program_of(fixed):
    report = autofix.report(fixed)
    program = torch.export.export(fixed, report.args, report.kwargs, dynamic_shapes=report.dynamic_shapes)
    return program.run_decompositions().module()


def driven(function, state, calls):
    results = []
    for x in calls:
        result, state = function(x, state=state)
        results.append(result)
    return results


def wanted(job, calls):
    return list(map(copy.deepcopy(job["mod"]), calls))


@pytest.mark.breadth
@pytest.mark.parametrize("case", [*KINDS.values(), GROWING], ids=[*KINDS, "a tensor that grows"])
def test_explicit_state_equals_the_original_over_a_stream(load, case):
    job = job_of(load, *case)
    fixed = autofix.repair(**job, examples=12, state="explicit")
    report = autofix.report(fixed)
    got = driven(report.exported_program.module(), report.initial_state, stream())
    torch.testing.assert_close(got, wanted(job, stream()))


def test_explicit_module_is_keyed_by_attribute_and_survives_pickle(load):
    job = job_of(
        load,
        "self.seen += x.shape[0]\nself.total += x.sum(0)\nx = self.linear(self.total) / self.seen",
        "linear=nn.Linear(4, 4), seen=0, total=nn.Buffer(torch.zeros(4))",
    )
    fixed = pickle.loads(pickle.dumps(autofix.repair(**job, examples=12, state="explicit", outputs=first_two)))
    state = autofix.report(fixed).initial_state
    assert sorted(state) == ["seen", "total"] and list(fixed.state_dict()) == list(job["mod"].state_dict())
    torch.testing.assert_close(driven(fixed, state, stream()), [y[:2] for y in wanted(job, stream())])
    assert "initial_state" not in autofix.report(fixed).to_dict() and not fixed.total.any()


def first_two(result):
    return result[:2]


def test_buffers_that_the_first_call_registers_stay_out_of_the_state_dict(load):
    code = "if not hasattr(self, 'total'):\n    self.register_buffer('total', torch.zeros(4))\n"
    code += "self.register_buffer('unread', torch.ones(1))\nx = self.total.add_(x[0])"
    job = job_of(load, code, "")
    fixed = autofix.repair(**job, examples=12, state="explicit")
    torch.testing.assert_close(
        driven(program_of(fixed), autofix.report(fixed).initial_state, stream()), wanted(job, stream())
    )
    assert not fixed.state_dict()


def test_sizes_that_part_only_late_in_a_stream_are_not_tied(load):
    code = "self.last = torch.cat([self.last, x])[-4096:]\nself.all = torch.cat([self.all, x])\n"
    code += "x = self.last[0] + self.all[0]"
    job = job_of(load, code, "last=torch.zeros(2, 4), all=torch.zeros(2, 4)")
    program = autofix.report(autofix.repair(**job, examples=12, state="explicit")).exported_program.module()
    result, state = program(torch.zeros(1, 4), state={"last": torch.ones(4096, 4), "all": torch.ones(5000, 4)})
    assert result.tolist() == [2] * 4 and [len(each) for each in state.values()] == [4096, 5001]


def test_first_state_serves_any_batch_and_a_changed_batch_raises(load):
    job = job_of(load, "x = self.kept = self.cell(x, self.kept)", "cell=nn.GRUCell(4, 4), kept=None")
    fixed = autofix.repair(**job, examples=12, state="explicit")
    report, calls = autofix.report(fixed), stream((3, 3, 3))
    torch.testing.assert_close(
        driven(report.exported_program.module(), report.initial_state, calls), wanted(job, calls)
    )
    assert report.assumptions == ["x.shape[0] stays the same within a stream; the program raises otherwise"]
    with pytest.raises((IndexError, RuntimeError), match="out of"):
        driven(report.exported_program.module(), report.initial_state, stream((3, 2)))


def test_state_inside_goes_on_from_where_the_module_is_at_export(load):
    job = job_of(
        load,
        "self.seen += 1\nx = x * self.seen if self.kept is None else x + self.kept * self.seen\nself.kept = x[0]",
        "seen=0, kept=None",
    )
    fixed, calls = autofix.repair(**job, examples=12), stream()
    assert isinstance(fixed, type(job["mod"])) and not fixed.state_dict()
    first = [fixed(x) for x in calls[:2]]
    assert fixed.seen == 2 and job["mod"].seen == 0
    torch.testing.assert_close([*first, *map(program_of(fixed), calls[2:])], wanted(job, calls))


@pytest.mark.parametrize(
    "code, layers, reason",
    [
        (
            "self.calls += 1\nif self.calls == 5000:\n    self.kept = x[0]\nx = x if self.kept is None else -x",
            "calls=0, kept=None",
            "keeps state between calls in `calls`",
        ),
        ("self.kept = self.kept + 1\nx = x * torch.from_numpy(self.kept)", "kept=np.ones(4)", "`kept` holds a ndarray"),
        (
            "self.a.masked_fill_(x[0] == 77.7, 0)\nx = x + self.a + self.b\nself.a = self.b = x[0] * 1",
            "a=torch.ones(4), b=torch.ones(4)",
            "shares memory with",
        ),
        (
            "if not hasattr(self, 'cell'):\n    self.cell = nn.Identity()\n    self.cell.total = torch.zeros(4)\n"
            "x = self.cell.total = self.cell.total + x[0]",
            "",
            "`cell` is a submodule that a call makes",
        ),
    ],
)
def test_state_that_has_no_form_as_tensors_is_refused(load, code, layers, reason):
    with pytest.raises(autofix.RepairError, match=reason):
        autofix.repair(**job_of(load, code, layers), examples=12, state="explicit")


def test_state_inside_needs_a_fixed_shape(load):
    with pytest.raises(autofix.RepairError, match='(?s)`kept` changes its shape.*state="explicit"'):
        autofix.repair(**job_of(load, *GROWING), examples=12)


def test_padded_result_has_the_state_apart(load):
    job = job_of(load, "self.total = self.total + 1\nx = x[x[:, 0] > 0] * self.total", "total=torch.zeros(())")
    fixed = autofix.repair(**job, examples=12, state="explicit", sizes="padded")
    got = driven(fixed, autofix.report(fixed).initial_state, stream())
    torch.testing.assert_close([autofix.trim(*each) for each in got], wanted(job, stream()))


def test_sequence_passes_a_large_counter_and_shrinks(load):
    layers = "calls=nn.Buffer(torch.zeros(()))"
    job = job_of(load, "self.calls += 1\nx = x * (self.calls < 200)", layers)
    report = autofix.verify(job["mod"], job_of(load, "self.calls += 1", layers)["mod"], job["args"], examples=12)
    assert "in call 200 of a sequence" in report.blockers[0].message

    layers = "most=nn.Buffer(torch.zeros(()))"
    job = job_of(load, "x, _ = x + self.most, self.most.add_(x.shape[0] == 1)", layers)
    other = job_of(load, "x = x + self.most.add_(0)", layers)["mod"]
    report = autofix.verify(job["mod"], other, job["args"], dynamic_shapes=job["dynamic_shapes"], examples=24)
    assert "in call 2 of a sequence" in report.blockers[0].message and "(the calls have n = 1;" in str(report)


SCRIPT = """\
import torch


class Echo(torch.nn.Module):
    last = None

    def forward(self, x):
        self.last = x if self.last is None else x + self.last / 2
        return self.last


torch.onnx.export(Echo().eval(), torch.ones(2), "echo.onnx", input_names=["x"]{})
"""


def test_command_patches_the_call_and_prints_a_loop_that_runs(folder, monkeypatch):
    (folder / "script.py").write_text(SCRIPT.format(""))
    result = command("fix", "script.py", "--state", "explicit", "--in-place")
    assert result.exit_code == 0, result.output
    monkeypatch.syspath_prepend(folder)
    run_script("script.py")
    session = onnxruntime.InferenceSession("echo.onnx")
    assert [each.name for each in session.get_outputs()] == ["output_0", "next_state_last", "next_state_phase"]
    printed = result.stdout.partition("to run it over a stream:\n")[2].partition("\nChecked")[0]
    scope = {"numpy": numpy, "session": session, "stream": [{"x": numpy.ones(2, "float32")}] * 3}
    exec("if True:\n" + printed, scope)
    assert scope["outputs"][0].tolist() == [1.75, 1.75]


def test_torchscript_exporter_does_not_pass_a_model_with_state(folder):
    (folder / "script.py").write_text(SCRIPT.format(", dynamo=False"))
    result = command("fix", "script.py")
    assert result.exit_code == 1 and "`last`, and this target keeps none" in result.output
