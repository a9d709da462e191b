"""`sizes="padded"`."""

import pickle

import pytest
import torch
from click.testing import CliRunner
from support import ROOT, corpus_case, job_for
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

import autofix
from autofix.cli.main import main

REPEATS = """
    def forward(self, x, counts):
        total = counts.sum().item()
        return x[0] * torch.arange(total)[:, None]
"""
REPEATS_INPUTS = "torch.randn(2, 4), torch.tensor([30, 12])", "(None, {0: n})"


@pytest.mark.breadth
def test_chunked_encoder_gets_the_bound_from_its_inputs_and_masks():
    job = corpus_case("chunked_encoder").build()
    fixed = autofix.repair(**job, sizes="padded", target="tensorrt", examples=60)
    report = autofix.report(fixed)
    assert report.maxima[:2] == ["sizes: at most clips + frames // 100", "batch: at most 100"]
    values = [node.meta.get("val") for node in report.exported_program.graph.nodes]
    assert not any(free_unbacked_symbols(value) for value in values if isinstance(value, torch.Tensor | torch.SymInt))
    inputs = torch.randn(16, 49), torch.tensor([37, 12])
    for module in (fixed, pickle.loads(pickle.dumps(fixed)), report.exported_program.module()):
        outputs, shapes = module(*inputs)
        assert outputs[0].shape == (2, 8, 2, 13) and shapes[0].tolist() == [2, 8, 2, 5]
        torch.testing.assert_close(autofix.trim(outputs, shapes), job["mod"](*inputs))


def test_size_without_a_maximum_names_the_variable(load):
    with pytest.raises(autofix.RepairError, match="--max-size total=N"):
        autofix.repair(**job_for(load, REPEATS, *REPEATS_INPUTS), sizes="padded", examples=20)
    with pytest.raises(autofix.InputError, match="these do: total"):
        autofix.repair(**job_for(load, REPEATS, *REPEATS_INPUTS), sizes="padded", max_sizes={"sum": 9}, examples=20)


def test_maximum_is_for_the_variable_and_not_for_a_size_on_the_way_to_it(load):
    source = "def forward(self, ids):\n    classes = ids[ids > 0].unique()\n    return classes * 2"
    job = job_for(load, source, "torch.tensor([1, 0, 2, 2])", "({0: n},)")
    fixed = autofix.repair(**job, sizes="padded", max_sizes={"classes": 8}, examples=12)
    assert autofix.trim(*fixed(torch.arange(30) % 3)).tolist() == [2, 4]


def test_overflow_shows_in_shapes_where_checks_are_dropped(load):
    onnxruntime = pytest.importorskip("onnxruntime")
    job = job_for(load, REPEATS, *REPEATS_INPUTS)
    report = autofix.report(autofix.repair(**job, sizes="padded", max_sizes={"total": 50}, examples=40))
    assert report.assumptions[0].startswith("`total` is at most 50")
    model = torch.onnx.export(report.exported_program, verbose=False).model_proto.SerializeToString()

    def run(*counts):
        feed = {"x": job["args"][0].numpy(), "counts": torch.tensor(counts).numpy()}
        return [torch.as_tensor(each) for each in onnxruntime.InferenceSession(model).run(None, feed)]

    assert autofix.trim(*run(25, 25)).shape == (50, 4)
    assert run(25, 26)[1].tolist() == [-1, -1]
    with pytest.raises(OverflowError):
        autofix.trim(*run(25, 26))


def test_operation_outside_the_table_is_declined_by_name(load):
    job = job_for(load, "def forward(self, x): return x[x > 0].median()[None]", "torch.rand(5)", "({0: n},)")
    with pytest.raises(autofix.RepairError, match="`median` has no padded form along a padded axis"):
        autofix.repair(**job, sizes="padded", examples=6)


def test_trim_rebuilds_a_list_with_one_item_for_each_row():
    outputs = torch.ones(2), [{"boxes": torch.arange(12.0).view(3, 4), "mask": None}]
    shapes = torch.tensor([1]), [{"boxes": torch.tensor([[2, 1], [2, 0], [2, 9]]), "mask": None}]
    first, rows = autofix.trim(outputs, shapes)
    assert first.shape == (1,) and [(row["boxes"].tolist(), row["mask"]) for row in rows] == [([0], None), ([], None)]
    with pytest.raises(OverflowError):
        autofix.trim(outputs[1], [{"boxes": torch.full((3, 2), -1), "mask": None}])


def test_command_writes_a_module_that_needs_only_torch(tmp_path, load):
    arguments = [
        "fix",
        f"{ROOT}/corpus/core/ones_mask.py:build",
        "--sizes",
        "padded",
        "--examples",
        "20",
        "-o",
        tmp_path / "out",
    ]
    assert CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False).exit_code == 0
    code = (tmp_path / "out/padded_model.py").read_text()
    assert "autofix" not in code
    outputs, shapes = load(code).padded(corpus_case("ones_mask").build()["mod"])(
        torch.ones(2, 9, 6), torch.tensor([2, 4])
    )
    assert outputs[1].shape == (2, 9) and shapes[1].tolist() == [2, 4]
