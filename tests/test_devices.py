"""CUDA: for real where there is a GPU, and by its parts where there is none."""

import pytest
import torch
from support import corpus_case, job_for
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._pytree import tree_leaves, tree_map_only

import autofix
from autofix.inputs.sample import Sample
from autofix.verification import devices

CORE = ["chunked_encoder", "chunks_python_loop", "ones_mask", "mask_inverted_padding", "cropped_conv", "repeat_tiling"]


def repair(name, **options):
    case = corpus_case(name)
    job = case.build()
    return job, autofix.repair(**job, target=getattr(case, "TARGET", "export"), **options)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without CUDA")
def test_asking_for_missing_cuda_is_an_error():
    with pytest.raises(autofix.InputError, match="finds no CUDA device"):
        repair("ones_mask", device="cuda")


@pytest.mark.gpu
@pytest.mark.parametrize("name", [*CORE, "value_branch"])
def test_on_cuda(name):
    job, fixed = repair(name, device="cuda", examples=60)
    compared = [where.split()[-1] for where in autofix.report(fixed).largest_errors if where.startswith("cuda")]
    assert compared == ["float32", "float16", "bfloat16"]
    assert all(parameter.device.type == "cpu" for parameter in job["mod"].parameters())


@pytest.fixture
def three_float_types(monkeypatch):
    """What device="cuda" does, on the CPU."""
    monkeypatch.setattr(
        devices, "placements", lambda job: [(torch.device("cpu"), dtype) for dtype in devices.FLOAT_TYPES]
    )


def test_right_repair_holds_in_half_precision(three_float_types):
    job, fixed = repair("ones_mask", examples=60)
    assert list(autofix.report(fixed).largest_errors) == ["cpu float32", "cpu float16", "cpu bfloat16"]
    assert job["mod"].project.weight.dtype == fixed.project.weight.dtype == torch.float32


def test_rewrite_that_breaks_only_in_half_precision_is_caught(load, three_float_types):
    bodies = ("x.masked_fill(x < 0, -1e4).exp()", "(x - (x < 0) * x.new_full((), 1e4).square() * 1).exp()")
    job, other = (job_for(load, f"def forward(self, x): return {body}", "torch.randn(3, 4)") for body in bodies)
    mismatch = autofix.verify(job["mod"], other["mod"], job["args"], examples=8).mismatch
    assert mismatch.stage == "eager on cpu float16"


def test_tf32_is_off_during_a_run_and_restored_after(load):
    source = """
    def forward(self, x):
        assert not torch.backends.cudnn.allow_tf32 and not torch.backends.cuda.matmul.allow_tf32
        return x
    """
    torch.set_float32_matmul_precision("high")
    try:
        assert autofix.check(**job_for(load, source, "torch.randn(3)"), examples=5) == []
        assert torch.backends.cudnn.allow_tf32 and torch.get_float32_matmul_precision() == "high"
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize("name", CORE)
def test_emitted_code_follows_its_inputs_to_another_device(name, monkeypatch):
    """Fake tensors refuse to mix devices as CUDA does, and need none of the hardware."""
    job, fixed = repair(name, examples=20)
    monkeypatch.setattr(torch.compiler, "is_exporting", lambda: True)
    weights = dict(fixed.state_dict())
    with FakeTensorMode(shape_env=ShapeEnv()), torch.no_grad():
        state, args = tree_map_only(
            torch.Tensor,
            lambda tensor: torch.empty(tensor.shape, dtype=tensor.dtype, device="meta"),
            (weights, job["args"]),
        )
        outputs = torch.func.functional_call(fixed, state, args)
        with pytest.raises(RuntimeError, match="(?i)device"):
            args[0] + torch.ones(args[0].shape)
    assert {output.device.type for output in tree_leaves(outputs)} == {"meta"}


def test_inputs_kept_on_the_cpu_stay_there():
    sample = Sample((torch.ones(2), torch.tensor([2])), {}, on_host=frozenset({1})).to(torch.device("meta"))
    assert [leaf.device.type for leaf in sample.leaves] == ["meta", "cpu"]
