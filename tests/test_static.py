"""`sizes="static"`, `autofix.pad` and `--buckets`."""

import pickle

import pytest
import torch
from click.testing import CliRunner
from support import job_for
from torch.fx.experimental.symbolic_shapes import free_symbols

import autofix
from autofix.cli.main import main

POOLED = """
    def forward(self, x, scale=None):
        return (x.softmax(0) * scale).mean(0), x[1:].cumsum(0)
"""
SCRIPT = """
import torch


class Centred(torch.nn.Module):
    def forward(self, x):
        return x - x.mean(1, keepdim=True)


shapes = ({0: torch.export.Dim("batch", max=3), 1: torch.export.Dim("time", min=2)},)
torch.export.export(Centred(), (torch.randn(2, 20),), dynamic_shapes=shapes)
"""


def test_every_shape_is_a_constant_and_the_padding_may_hold_anything(load):
    job = job_for(load, POOLED, "torch.randn(6, 4), torch.rand(6, 1)", "({0: n}, {0: n})")
    fixed = autofix.repair(**job, sizes="static", max_sizes={"n": 9}, examples=8)
    report = autofix.report(fixed)
    program = torch.export.export(fixed, report.args, report.kwargs, dynamic_shapes=report.dynamic_shapes)
    assert not any(free_symbols(node.meta["val"]) for node in program.graph.nodes if node.op == "placeholder")
    assert report.maxima[0] == "n: at most 9"

    x, scale = torch.randn(4, 4), torch.rand(4, 1)
    args, kwargs = autofix.pad(pickle.loads(pickle.dumps(fixed)), (x, scale))
    assert args[0].shape == (9, 4) and kwargs["shapes"]["x"].tolist() == [4, 4]
    args[0][4:] = torch.nan
    torch.testing.assert_close(autofix.trim(*program.module()(*args, **kwargs)), job["mod"](x, scale))

    for shapes in ({"x": [4, 4], "scale": [5, 1]}, {"x": [10, 4], "scale": [10, 1]}):
        with pytest.raises(OverflowError):
            autofix.trim(*fixed(*args, shapes={name: torch.tensor(shape) for name, shape in shapes.items()}))
    with pytest.raises(ValueError, match=r"does not fit in \[9, 4\]"):
        autofix.pad(fixed, (torch.randn(10, 4), torch.rand(10, 1)))
    with pytest.raises(autofix.InputError, match='sizes="static"'):
        autofix.pad(job["mod"], (x, scale))


def test_buckets_write_one_file_for_each_length(tmp_path, load):
    (script := tmp_path / "centred.py").write_text(SCRIPT)

    def run(*options):
        arguments = ["fix", script, "--examples", "6", "-o", tmp_path / "out", *options]
        return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)

    assert "--max-size time=N" in run("--sizes", "static").output
    assert run("--buckets", "8,32", "--save", tmp_path / "model.pt2").exit_code == 0
    x = torch.randn(2, 7)
    for length in (8, 32):
        args, kwargs = load((tmp_path / f"out/padded_model_{length}.py").read_text()).pad((x,))
        assert args[0].shape == (3, length)
        result = torch.export.load(tmp_path / f"model-{length}.pt2").module()(*args, **kwargs)
        torch.testing.assert_close(autofix.trim(*result), x - x.mean(1, keepdim=True))
