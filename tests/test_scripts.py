"""Export scripts as users write them."""

import json
import os
import textwrap
from pathlib import Path

import onnx
import onnxruntime
import pytest
import torch
from support import command, program, run_script

from autofix.rebuild import written

MODELS = """\
import torch
from torch import nn
from torch.export import Dim


class Gate(nn.Module):
    def forward(self, x):
        if x.sum() > 0:
            x = x * 2
        return x


class Mean(nn.Module):
    def forward(self, x):
        return x.sum(0) / len(x)


class Shift(nn.Module):
    def forward(self, x, by=None):
        return x + 1 if by is None else x + by


"""
MINUS, PLUS = -torch.ones(4), torch.ones(4)


def write(folder, body):
    (folder / "script.py").write_text(MODELS + textwrap.dedent(body))


def fixed(folder, body, *options):
    """Repair the script, run what was written, and return the report."""
    write(folder, body)
    result = command("fix", "script.py", "-o", "out", "--json", *options)
    assert result.exit_code == 0, result.stdout + result.stderr
    report = json.loads(result.stdout)
    run_script("out/script.py" if report["diff"] else "script.py")
    return report


def from_pt2(name, *args):
    return torch.export.load(name).module()(*args).tolist()


def from_onnx(name, **inputs):
    return onnxruntime.InferenceSession(name).run(None, {k: v.numpy() for k, v in inputs.items()})[0].tolist()


def test_every_call_is_repaired_in_a_loop_and_a_helper(folder):
    body = """
        def save(model, name):
            program = torch.export.export(model, (torch.ones(3),), dynamic_shapes=({0: Dim("n", min=1, max=9)},))
            torch.export.save(program, name)

        for name, model in {"gate.pt2": Gate(), "mean.pt2": Mean()}.items():
            save(model, name)
    """
    report = fixed(folder, body)
    assert [each["verdict"] for each in report["exports"]] == ["verified", "verified"]
    assert from_pt2("gate.pt2", MINUS) == [-1] * 4 and from_pt2("mean.pt2", torch.arange(5.0)) == 2


def test_second_call_that_is_refused_fails_the_command(folder):
    body = """
        class Hashed(nn.Module):
            def forward(self, x):
                return x * len(str(x.tolist()))

        torch.export.export(Shift(), (torch.ones(3),))
        torch.export.export(Hashed(), (torch.ones(3),))
    """
    write(folder, body)
    result = command("fix", "script.py")
    assert result.exit_code == 1 and "2 exports; refused" in result.stdout
    assert not (folder / "autofix-out").exists()


def test_script_runs_once_and_not_past_its_last_export(folder):
    body = """
        import os, pathlib

        os.replace("new.ckpt", "old.ckpt")
        pathlib.Path("new.ckpt").write_text("third")

        def draw(rng):
            return (torch.randn(3),), {}

        for name in ("a.pt2", "b.pt2"):
            torch.export.save(torch.export.export(Gate(), (torch.ones(3),)), name)
        os.remove("old.ckpt")
    """
    write(folder, body)
    (folder / "new.ckpt").write_text("second")
    (folder / "a.pt2").write_text("last week's export")
    assert command("fix", "script.py", "-o", "out", "--inputs", "script.py:draw").exit_code == 0
    assert (folder / "old.ckpt").read_text() == "second"
    assert (folder / "a.pt2").read_text() == "last week's export"
    assert sorted(os.listdir()) == ["a.pt2", "new.ckpt", "old.ckpt", "out", "script.py"]


def test_files_are_checked_as_written(folder, monkeypatch):
    compiled = compile

    def damaged(source, *args, **kwargs):
        return compiled(source.replace(b"x * 2", b"x * 3") if isinstance(source, bytes) else source, *args, **kwargs)

    monkeypatch.setattr(written, "compile", damaged, raising=False)
    write(folder, "torch.export.export(Gate(), (torch.ones(3),))")
    assert command("fix", "script.py", "--diff").exit_code == 1


def test_onnx_call_keeps_its_opset_and_names(folder):
    body = """
        torch.onnx.export(
            Gate().eval(), (torch.ones(3),), "gate.onnx", input_names=["audio"], output_names=["level"],
            dynamic_shapes=({0: "samples"},), opset_version=19,
        )
    """
    fixed(folder, body, "--save", "saved.onnx")
    for name in ("gate.onnx", "saved.onnx"):
        model = onnx.load(name)
        assert [each.version for each in model.opset_import if not each.domain] == [19]
        assert model.graph.output[0].name == "level"
        assert model.graph.input[0].type.tensor_type.shape.dim[0].dim_param == "samples"
        assert (from_onnx(name, audio=MINUS), from_onnx(name, audio=PLUS)) == ([-1] * 4, [2] * 4)


def test_dynamic_axes_with_a_trailing_dict_and_a_batch_of_one(folder):
    body = """
        torch.onnx.export(
            Shift().eval(), (torch.ones(1, 2), {"by": torch.ones(1, 2)}), "shift.onnx", input_names=["x", "by"],
            dynamic_axes={"x": {0: "batch"}, "by": {0: "batch"}},
        )
    """
    report = fixed(folder, body)
    assert report["size_ranges"]["batch"][1] > 2
    assert from_onnx("shift.onnx", x=torch.ones(3, 2), by=torch.ones(3, 2)) == [[2, 2]] * 3


def test_example_of_size_one_is_grown_in_the_script(folder):
    body = """
        program = torch.export.export(Mean(), (torch.ones(1),), dynamic_shapes=({0: Dim("n", min=1, max=9)},))
        torch.export.save(program, "mean.pt2")
    """
    fixed(folder, body)
    assert (from_pt2("mean.pt2", torch.arange(5.0)), from_pt2("mean.pt2", torch.ones(1))) == (2, 1)


def test_mark_dynamic_counts_as_a_dynamic_axis(folder):
    body = """
        x = torch.ones(3)
        torch._dynamo.mark_dynamic(x, 0)
        torch.export.save(torch.export.export(Mean(), (x,)), "mean.pt2")
    """
    fixed(folder, body)
    assert from_pt2("mean.pt2", torch.arange(5.0)) == 2


def test_export_under_autocast(folder):
    body = """
        model = nn.Sequential(nn.Linear(4, 4), Gate()).eval()
        with torch.autocast("cpu", torch.bfloat16):
            torch.export.export(model, (torch.ones(2, 4, dtype=torch.bfloat16),))
    """
    assert fixed(folder, body)["verdict"] == "verified"


def test_program_passed_on_to_onnx_is_verified_there(folder):
    body = """
        class Rest(nn.Module):
            def forward(self, x):
                return x % x.shape[0]

        program = torch.export.export(Rest(), (torch.arange(3),), dynamic_shapes=({0: Dim("n", min=2, max=9)},))
        torch.onnx.export(program, f="rest.onnx", input_names=["x"])
    """
    assert "ONNX Runtime" in fixed(folder, body)["verified_on"]
    assert from_onnx("rest.onnx", x=torch.tensor([5, 6, 7, 8])) == [1, 2, 3, 0]


def test_legacy_exporter_is_replaced_where_it_freezes_a_line(folder):
    body = """
        torch.onnx.export(Gate(), torch.ones(3), "gate.onnx", input_names=["x"], dynamic_axes={"x": [0]}, dynamo=False)
    """
    first = fixed(folder, body)["blockers"][0]
    assert "freezes this line" in first["message"] and first["source"].strip() == "if x.sum() > 0:"
    assert (from_onnx("gate.onnx", x=MINUS), from_onnx("gate.onnx", x=PLUS)) == ([-1] * 4, [2] * 4)


def test_legacy_exporter_stays_where_it_freezes_nothing(folder):
    body = """
        torch.onnx.export(Shift(), torch.ones(3), "s.onnx", input_names=["x"], dynamic_axes={"x": [0]}, dynamo=False)
    """
    report = fixed(folder, body)
    assert (report["verdict"], report["diff"]) == ("unchanged", "") and "TorchScript" in report["verified_on"]


def test_trace_becomes_script_where_that_works(folder):
    report = fixed(folder, 'torch.jit.trace(Gate(), torch.ones(3)).save("gate.pt")\n')
    assert report["blockers"][0]["source"].strip() == "if x.sum() > 0:"
    assert torch.jit.load("gate.pt")(MINUS).tolist() == [-1] * 4


def test_trace_becomes_export_where_script_fails(folder):
    body = """
        class Loose(nn.Module):
            def forward(self, x, **options):
                return x * 2 if x.sum() > 0 else x

        traced = torch.jit.trace(Loose(), torch.ones(3))
        torch.jit.save(traced, "loose.pt2")
    """
    fixed(folder, body)
    assert (from_pt2("loose.pt2", MINUS), from_pt2("loose.pt2", PLUS)) == ([-1] * 4, [2] * 4)


def test_loop_is_exported_to_onnx(folder):
    body = """
        class Halve(nn.Module):
            def forward(self, x):
                while x.abs().sum() > 1 and x.isfinite().all():
                    x = x / 2
                return x

        torch.onnx.export(Halve().eval(), (torch.ones(3),), "halve.onnx", input_names=["x"])
    """
    fixed(folder, body)
    assert from_onnx("halve.onnx", x=torch.tensor([8.0, 0, 0])) == [1, 0, 0]


def test_weights_past_the_limit_of_one_file_go_beside_it(folder, monkeypatch):
    monkeypatch.setattr("torch.onnx._internal.exporter._onnx_program._LARGE_MODEL_THRESHOLD", 100)
    write(folder, "torch.onnx.export(nn.Linear(64, 64).eval(), (torch.ones(1, 64),), input_names=['x'])")
    assert command("fix", "script.py", "--save", "big.onnx").exit_code == 0
    assert Path("big.onnx.data").stat().st_size >= 64 * 64 * 4
    assert len(from_onnx("big.onnx", x=torch.ones(1, 64))[0]) == 64


def test_output_of_child_processes_and_exit_handlers_stays_out_of_the_json(folder):
    body = """
        import atexit, os

        os.system("echo noise")
        atexit.register(print, "bye")
        torch.export.export(Shift(), (torch.ones(3),))
    """
    write(folder, body)
    done = program("check", "script.py", "--json")
    assert json.loads(done.stdout)["verdict"] == "unchanged" and "noise" in done.stderr


PAIR = """
    class Pair(nn.Module):
        def __init__(self):
            super().__init__()
            self.start = nn.Buffer(torch.full((3,), 3.0))

        def forward(self, q, k):
            return q + 10 * k + 100 * self.start[0]

    model, x, n = Pair().eval(), torch.ones(3), Dim("n", max=9)
    shapes = torch.export.ShapesCollection()
    shapes[x] = {0: n}
    """
REPEATS = {
    "twice": "torch.export.export(model, (x, x), dynamic_shapes=({0: n}, {0: n}))",
    "as a keyword": "torch.export.export(model, (x,), {'k': x}, dynamic_shapes={'q': {0: n}, 'k': {0: n}})",
    "collection": "torch.export.export(model, (x, x), dynamic_shapes=shapes)",
}
REPEATS_IN_ONNX = {
    "twice": "(x, x), dynamic_shapes=({0: n}, {0: n})",
    "buffer in the tracer": "(x, model.start), dynamo=False, dynamic_axes={'q': {0: 'n'}, 'k': {0: 'n'}}",
}


@pytest.mark.parametrize("call", REPEATS.values(), ids=REPEATS)
def test_example_that_repeats_a_tensor_is_cloned(folder, call):
    assert fixed(folder, f"{PAIR}torch.export.save({call}, 'pair.pt2')")["verdict"] == "verified"
    program = torch.export.load("pair.pt2").module()
    assert (program(PLUS, k=MINUS).tolist() if "'k': x" in call else from_pt2("pair.pt2", PLUS, MINUS)) == [291] * 4


@pytest.mark.parametrize("arguments", REPEATS_IN_ONNX.values(), ids=REPEATS_IN_ONNX)
def test_example_that_repeats_a_tensor_is_cloned_for_onnx(folder, arguments):
    fixed(folder, f"{PAIR}torch.onnx.export(model, {arguments}, f='pair.onnx', input_names=['q', 'k'])")
    assert from_onnx("pair.onnx", q=PLUS, k=MINUS) == [291] * 4


def test_branch_for_the_onnx_exporter_gives_the_eager_result(folder):
    body = """
        class Head(nn.Module):
            def forward(self, x):
                is_converted = torch.onnx.is_in_onnx_export()
                return x.softmax(-1) if is_converted else 2 * x

        torch.onnx.export(Head().eval(), (torch.ones(4),), "head.onnx", input_names=["x"])
    """
    fixed(folder, body)
    assert from_onnx("head.onnx", x=PLUS) == [2] * 4
