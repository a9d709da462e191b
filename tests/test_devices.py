"""CUDA: for real where there is a GPU, and by its parts where there is none."""

import pytest
import torch
from support import corpus_case, job_for

import autofix
from autofix.errors import shortage
from autofix.inputs.sample import Sample
from autofix.running.placement import CPU, Placement
from autofix.running.reference import Reference
from autofix.running.runner import Runner
from autofix.targets import tensorrt
from autofix.verification import devices
from autofix.verification.verifier import _gradients


def repair(name, **options):
    case = corpus_case(name)
    job = case.build()
    return job, autofix.repair(**job, target=getattr(case, "TARGET", "export"), **options)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without CUDA")
def test_asking_for_missing_cuda_is_an_error():
    with pytest.raises(autofix.InputError, match="finds no CUDA device"):
        repair("ones_mask", device="cuda")


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["ones_mask", "value_branch"])
def test_on_cuda(name):
    job, fixed = repair(name, device="cuda", examples=20)
    compared = [where.split()[-1] for where in autofix.report(fixed).largest_errors if where.startswith("cuda")]
    assert compared == ["float32", "float16", "bfloat16"]
    assert all(parameter.device.type == "cpu" for parameter in job["mod"].parameters())


@pytest.mark.gpu
def test_model_on_cuda_keeps_its_weights_and_its_static_form_is_captured():
    job = corpus_case("chunked_encoder").build()
    model, args = job["mod"].cuda(), tuple(each.cuda() for each in job["args"])
    fixed = autofix.repair(model, args, dynamic_shapes=job["dynamic_shapes"], sizes="static", examples=10)
    assert fixed.first.weight is model.first.weight
    (given, shapes), graph = autofix.pad(fixed, args), torch.cuda.CUDAGraph()
    with torch.no_grad(), devices.without_tf32():
        fixed(*given, **shapes)
        with torch.cuda.graph(graph):
            result = fixed(*given, **shapes)
        graph.replay()
        torch.testing.assert_close(autofix.trim(*result), model(*args))


@pytest.fixture
def three_float_types(monkeypatch):
    """What device="cuda" does, on the CPU."""
    monkeypatch.setattr(
        devices, "placements", lambda job: [Placement(torch.device("cpu"), dtype) for dtype in devices.FLOAT_TYPES]
    )


def test_right_repair_holds_in_half_precision(three_float_types):
    job, fixed = repair("ones_mask", examples=60)
    assert list(autofix.report(fixed).largest_errors) == ["cpu float32", "cpu float16", "cpu bfloat16"]
    assert job["mod"].project.weight.dtype == fixed.project.weight.dtype == torch.float32


def test_tiny_sizes_stay_excused_in_each_float_type(load, three_float_types):
    source = "def forward(self, x):\n    return self.linear(x[::3]).T.contiguous()"
    job = job_for(load, source, "torch.randn(40, 4)", "({0: torch.export.Dim.DYNAMIC},)")
    report = autofix.report(autofix.repair(**job, examples=40))
    assert report.verdict == "unchanged" and "falls to 1" in report.assumptions[0]
    assert len(report.largest_errors) == 3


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


def test_targets_look_for_cuda_only_when_asked(monkeypatch):
    monkeypatch.setattr(tensorrt, "can_build_engine", lambda: pytest.fail("a forked worker could not use CUDA now"))
    assert tensorrt.TensorRT().before_padding().keeps_effects


def test_gradients_are_taken_without_cudnn(load):
    source = (
        "def forward(self, x):\n    seen.add((torch.is_grad_enabled(), torch.backends.cudnn.enabled))\n    return x"
    )
    job = job_for(load, source, "torch.randn(3)")
    seen = job["mod"].forward.__globals__["seen"] = set()
    assert "input x" in _gradients(Runner(job["mod"], CPU, None), Sample(job["args"], {}), ["x"])
    assert seen == {(True, False)} and torch.backends.cudnn.enabled


def test_gpu_out_of_memory_is_a_shortage_and_no_mismatch():
    assert shortage(torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB"))


def test_inputs_kept_on_the_cpu_stay_there():
    sample = Sample((torch.ones(2), torch.tensor([2])), {}, on_host=frozenset({1})).to(torch.device("meta"))
    assert [leaf.device.type for leaf in sample.leaves] == ["meta", "cpu"]


def test_atomic_sums_of_large_values_are_not_taken_for_randomness(load):
    job = job_for(load, "def forward(self, x): return x * 1e4 + 1e-2 * torch.rand(3)", "torch.ones(3)")
    reference = Reference(job["mod"], Sample(job["args"], {}), CPU)
    assert reference.is_random
    reference.device = torch.device("cpu", 0)  # any but the plain CPU
    assert not reference._is_random(reference.run(reference.example))
