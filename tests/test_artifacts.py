"""`verify` on files that autofix did not make."""

import pytest
import torch
from support import command, job_for, run_script

import autofix

FROZEN = "def forward(self, x, y):\n    return {'sum': self.linear(x) - y if x.shape[0] < 9 else x, 'none': None}"
RIGHT = FROZEN.replace(" if x.shape[0] < 9 else x", "")
INPUTS = "torch.randn(5, 4), torch.randn(5, 4)", "({0: n}, {0: n})"


def saved(job, path):
    program = torch.export.export(job["mod"], job["args"], dynamic_shapes=job["dynamic_shapes"])
    if path.suffix == ".pt2":
        torch.export.save(program, path)
    elif path.suffix == ".onnx":
        torch.onnx.export(program, f=path, input_names=["a", "b"], verbose=False)
    else:
        path.write_bytes(pytest.importorskip("executorch.exir").to_edge(program).to_executorch().buffer)
    return path


@pytest.mark.parametrize("suffix", [".pt2", ".onnx", ".pte"])
def test_file_is_verified_and_its_frozen_branch_is_found(load, tmp_path, suffix):
    job, other = job_for(load, RIGHT, *INPUTS), job_for(load, FROZEN, *INPUTS)
    path, options = saved(job, tmp_path / f"model{suffix}"), {"dynamic_shapes": job["dynamic_shapes"], "examples": 16}
    assert autofix.verify(job["mod"], path, job["args"], **options).verdict == "verified"
    report = autofix.verify(other["mod"], str(path), job["args"], **options)
    assert report.verdict == "refused" and report.mismatch.inputs["x"] == "shape (9, 4)"


SCRIPT = """\
import torch


class Model(torch.nn.Module):
    calls = 0

    def forward(self, unused, x):
        self.calls += 1
        return x + min(self.calls, 2)


torch.onnx.export(Model().eval(), (torch.ones(1), torch.ones(3)), "m.onnx", input_names=["u", "audio"], dynamo=False)
"""


def test_command_finds_inputs_by_name_and_state_that_the_file_froze(folder):
    (folder / "script.py").write_text(SCRIPT)
    run_script("script.py")
    result = command("verify", "script.py", "m.onnx")
    assert result.exit_code == 1 and "in call 2 of a sequence" in result.output, result.output
    assert command("verify", "script.py", "m.onnx", "--state", "reset").exit_code == 0


@pytest.mark.parametrize(
    "name, cause", [("gone.pt2", "there is no file"), ("bad.onnx", "cannot be loaded"), ("m.bin", "is no file that")]
)
def test_unusable_file_is_named(tmp_path, name, cause):
    (tmp_path / "bad.onnx").write_text("not a model")
    with pytest.raises(autofix.InputError, match=cause):
        autofix.verify(torch.nn.ReLU(), tmp_path / name, (torch.ones(2),), examples=2)


def test_mismatch_names_the_first_submodule_that_differs():
    first, last = torch.nn.Linear(4, 4), torch.nn.Linear(4, 4)
    models = (torch.nn.Sequential(first, torch.nn.Sequential(act), last) for act in (torch.nn.GELU(), torch.nn.SiLU()))
    report = autofix.verify(*models, (torch.randn(2, 4),), examples=4)
    assert report.mismatch.submodule == "1.0" and "first differs in: 1.0" in str(report)
