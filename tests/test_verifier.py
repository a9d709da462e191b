"""The fuzzer against rewrites that are right on the example and on most inputs."""

import ast
import copy
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from hypothesis import strategies
from support import corpus_case, job_for
from torch.nn.utils.rnn import pad_sequence

import autofix
from autofix.job import Job
from autofix.patterns.branches import predicates
from autofix.running.compare import Comparison, no_noise
from autofix.running.reference import Reference

ROWS = "torch.randn(5, 4)", "({0: n},)"
PADDED = "torch.randn(3, 6, 4), torch.tensor([6, 6, 6])", "({0: n, 1: m}, {0: n})"


def verify(load, original, rewrite, example, shapes, **options):
    def method(body):
        names = "x, lengths" if "lengths" in original else "x"
        return f"def forward(self, {names}):\n    " + body.replace("\n", "\n    ")

    job, other = (job_for(load, method(body), example, shapes) for body in (original, rewrite))
    return autofix.verify(job["mod"], other["mod"], job["args"], dynamic_shapes=job["dynamic_shapes"], **options)


class FixedWindow(torch.nn.Module):
    """The chunked encoder padded to its window, with no masks between the convolutions."""

    def __init__(self, original):
        super().__init__()
        self.first, self.second, self.third = original.first, original.second, original.third

    def forward(self, mel, clip_frames):
        sizes = [size for n in clip_frames.tolist() for size in [100] * (n // 100) + [n % 100] * bool(n % 100)]
        batch = pad_sequence(mel.T.split(sizes), batch_first=True).transpose(1, 2)
        hidden = F.pad(batch, (0, 100 - batch.shape[-1])).unsqueeze(1)
        for conv in (self.first, self.second, self.third):
            hidden = F.gelu(conv(hidden))
        widths = (torch.tensor(sizes) + 7) // 8
        return hidden[..., : widths.max()], torch.arange(widths.max()) < widths[:, None]


@pytest.mark.breadth
@pytest.mark.parametrize("seed", range(20))
def test_fixed_max_padding_without_masks_shrinks_to_one_short_clip(seed):
    job = corpus_case("chunked_encoder").build()
    model = job.pop("mod")
    torch.testing.assert_close(FixedWindow(model)(*job["args"]), model(*job["args"]))
    mismatch = autofix.verify(model, FixedWindow(model), **job, seed=seed).mismatch
    assert mismatch.args[1].tolist() == [1]
    assert mismatch.inputs == {"mel": "shape (16, 1)", "clip_frames": "[1]"}
    assert mismatch.output == "output[0]" and mismatch.error > 100 * mismatch.tolerance


@pytest.mark.parametrize(
    ("original", "rewrite", "job", "problem"),
    [
        ("return x * (x > 0.6)", "return x * (x >= 0.6)", ROWS, "off by"),
        ("return x if len(x) != 37 else -x", "return x", ROWS, "off by"),
        ("return x if x.abs().max() < 500 else x / 2", "return x", ROWS, "off by"),
        ("return x - x.mean(0) if len(x) > 1 else x", "return x - x.mean(0)", ROWS, "off by"),
        ("return x.sum(0)", "return x.sum(0).double()", ROWS, "dtype"),
        ("return x, x", "return [x, x]", ROWS, "is a list"),
        ("return x * 2", "return x.mul_(2)", ROWS, "input x, after the call"),
        ("return self.linear(x)", "return self.linear(x.detach())", ROWS, "gradient"),
        ("assert x.max() < 50\nreturn x", "return x", ROWS, "the original raises AssertionError"),
        (
            "return torch.stack([row[:n].sum(0) for row, n in zip(x, lengths)])",
            "return (x * (torch.arange(x.shape[1]) < lengths[:, None])[..., None]).sum(1)",
            PADDED,
            "NaN or infinite",
        ),
    ],
    ids=["threshold", "one size", "scale", "size 1", "dtype", "structure", "mutation", "gradient", "check", "padding"],
)
def test_wrong_rewrite_is_caught(load, original, rewrite, job, problem):
    report = verify(load, original, rewrite, *job)
    assert report.verdict == "refused" and not report
    assert problem in str(report.mismatch)


def test_rewrite_that_is_wrong_only_once_exported(load):
    body = "return x if x.shape[0] == 1 else x - x.mean(0)"
    mismatch = verify(load, body, body, *ROWS).mismatch
    assert (mismatch.stage, mismatch.inputs) == ("exported program", {"x": "shape (1, 4)"})


def test_right_rewrite_with_other_rounding_passes(load):
    original = "return torch.stack([row[:n].sum(0) for row, n in zip(x, lengths)])"
    rewrite = "return torch.where((torch.arange(x.shape[1]) < lengths[:, None])[..., None], x, 0).flip(1).sum(1)"
    report = verify(load, original, rewrite, *PADDED)
    assert report.verdict == "verified", report
    assert 0 < report.largest_errors["cpu float32"] < 1e-5


@pytest.mark.parametrize(("shift", "holds"), [(0, True), (0.05, False)])
def test_rounding_error_is_measured_past_an_operator_without_float64(load, shift, holds):
    """Integer inputs cannot be moved by a rounding step, so only float64 shows what the cancellation costs."""
    rows = "y = F.grouped_mm(self.linear.weight[None], self.linear.weight[None])[0][x % 4]\n"
    original, rewrite = rows + "return (y + 4096) - 4096", rows + f"return y + {shift}"
    job = "torch.tensor([0, 3, 1])", "None"
    with torch.no_grad():
        report = verify(load, original, rewrite, *job, examples=20)
    assert (report.verdict == "verified") == holds, report


def test_fill_that_overflows_float32_is_not_taken_for_rounding_error(load):
    rows = (
        "w = self.linear.weight[None]\nfill = torch.full_like(w, torch.finfo(w.dtype).min)\n"
        "y = (w + F.grouped_mm(fill, torch.zeros_like(w)))[0][x % 4]\n"
    )
    report = verify(load, rows + "return y", rows + "return y + 1", "torch.tensor([0, 3, 1])", "None", examples=20)
    assert "off by 1" in str(report.mismatch)


def test_explicit_tolerance_replaces_the_derived_one(load):
    assert not verify(load, "return x.tanh()", "return x.tanh() + 1e-3", *ROWS, examples=20)
    assert verify(load, "return x.tanh()", "return x.tanh() + 1e-3", *ROWS, examples=20, atol=2e-3)


def test_same_seed_gives_the_same_result_and_leaves_no_files(load, tmp_path, monkeypatch):
    (folder := tmp_path / "cwd").mkdir()
    monkeypatch.chdir(folder)
    first, second = (
        verify(load, "return x.cumsum(0)", "return x.cumsum(0).clamp(max=40)", *ROWS, seed=3) for _ in "ab"
    )
    assert first.to_dict() == second.to_dict()
    assert torch.equal(first.mismatch.args[0], second.mismatch.args[0])
    assert not list(folder.iterdir())


def test_strategy_is_drawn_from_and_shrunk(load):
    rows = strategies.integers(1, 64).map(lambda size: ((torch.full((size, 4), 0.123),), {}))
    wrong = "return x + (x * 1000).round().eq(100 + 23).all() * (x.shape[0] // 20 > 0)"
    assert verify(load, "return x + 0", wrong, *ROWS, inputs=rows, examples=60).mismatch.inputs == {
        "x": "shape (20, 4)"
    }


def test_every_input_meets_fresh_state(load):
    source = "def forward(self, x):\n    self.calls.append(1)\n    return x * len(self.calls)"
    job = job_for(load, source, *ROWS, layers="calls=[]")
    assert autofix.verify(job["mod"], torch.nn.Identity(), job["args"], examples=20, state="reset")
    assert job["mod"].calls == []


def test_random_model_is_named(load):
    body = "return x + torch.randn_like(x)"
    assert "random in eval mode" in str(verify(load, body, body, *ROWS, examples=20))


def test_loop_that_never_repeats_is_inconclusive(load):
    source = "def forward(self, x):\n    while x.sum().cos() > 2:\n        x = x / 2\n    return x"
    with pytest.raises(autofix.RepairError, match="runs more than once"):
        autofix.repair(**job_for(load, source, *ROWS), examples=20)


def test_mismatch_names_the_fix_that_caused_it(load):
    # Under torch.cond the result is a copy, so the later write no longer reaches `x`.
    source = """
    def forward(self, x):
        x = x * len(x)
        view = x[:, :2] if x.sum() > 0 else x[:, 2:]
        view += 1
        return x
    """
    with pytest.raises(autofix.RepairError) as caught:
        autofix.repair(**job_for(load, source, *ROWS), examples=30, select=["python-numbers", "branch-to-cond"])
    mismatch = caught.value.report.mismatch
    assert (mismatch.fix.pattern, mismatch.inputs) == ("branch-to-cond", {"x": "shape (1, 4)"})
    assert mismatch.error == pytest.approx(1, abs=1e-3)


@pytest.mark.parametrize(
    ("got", "want", "differs"),
    [
        ([1.0, -1e9], [1.001, -1e9], True),
        ([1.0, 2.0], [1.0 + 1e-6, 2.0], False),
        ([float("nan"), 1.0], [float("nan"), 1.0], False),
        ([float("inf"), 1.0], [-float("inf"), 1.0], True),
        ([float("nan"), 1.0], [1.0, float("nan")], True),
        ([10**9], [10**9 + 1], True),
        ([1e-20], [2e-20], True),
    ],
)
def test_comparison(got, want, differs):
    found = Comparison().difference(torch.tensor(got), torch.tensor(want), no_noise)
    assert (found is not None) == differs
    assert Comparison().difference(torch.tensor(want), copy.deepcopy(torch.tensor(want)), no_noise) is None


def verified(load, original, rewrite, inputs="torch.randn(5, 4)", shapes="({0: n},)", layers="", **options):
    first, second = (
        job_for(load, f"def forward(self, x):\n    return {x}", inputs, shapes, layers) for x in (original, rewrite)
    )
    return autofix.verify(first["mod"], second["mod"], first["args"], dynamic_shapes=first["dynamic_shapes"], **options)


IDS = "torch.tensor([[3, 900, 12]])", "({1: n},)"


@pytest.mark.parametrize(
    ("original", "rewrite", "job"),
    [
        ("F.layer_norm(x, [64])", "F.layer_norm(x, [64]).clamp(-6.3, 6.3)", ("torch.randn(5, 64)",)),
        ("x * ~torch.isin(x, self.stops)", "x * 1", (*IDS, "stops=nn.Buffer(torch.tensor([32000, 32007]))")),
        ("x * (x != 4321)", "x * ((x != 4321) | (x.shape[1] == 1))", IDS),
        ("x * 4 % 7", "(x * 4).int().long() % 7", IDS),
        (
            "x[-self.config['most'] :] * 1",
            "x * 1",
            ("torch.ones(5)", "({0: torch.export.Dim('n')},)", "config={'most': 300}"),
        ),
        (
            "(self.table * x).real",
            "(self.table * x).real * 1.003",
            ("torch.randn(5, 4)", "None", "table=nn.Buffer(torch.randn(4, dtype=torch.cfloat))"),
        ),
    ],
    ids=[
        "outlier",
        "ids in a buffer",
        "edge of size and value",
        "large integers",
        "config",
        "complex",
    ],
)
def test_difference_on_rare_inputs_is_caught(load, original, rewrite, job):
    assert verified(load, original, rewrite, *job).verdict == "refused"


def test_original_that_is_too_noisy_to_judge_is_inconclusive(load):
    # Any rounding of this example hides the step, so the difference on it is within the original's noise.
    step, example = "x + ((x * 8192).frac() == 0) * (x * 64).frac().sign()", "torch.tensor([6055 / 8192])"
    report = verified(load, step, "x * 1", example, "None", examples=1)
    assert report.verdict == "inconclusive" and "too noisy to judge" in report.notes[0]


def test_computed_value_is_put_on_its_threshold(load, monkeypatch):
    job = job_for(
        load, "def forward(self, x):\n    return -x if self.linear(x).mean() + 3 > 3.2 else x", "torch.randn(5, 4)"
    )
    assert autofix.repair(**job, examples=20)
    monkeypatch.setitem(predicates._OPERATORS, ast.Gt, ">=")
    with pytest.raises(autofix.RepairError, match="would differ"):
        autofix.repair(**job, examples=20, select=["branch-to-cond"])


def test_repaired_module_can_be_verified(load):
    job = job_for(load, "def forward(self, x):\n    if x.sum() > 0:\n        x = -x\n    return x", "torch.randn(5, 4)")
    assert (
        autofix.verify(job["mod"], autofix.repair(**job, examples=12), job["args"], examples=12).verdict == "verified"
    )


def test_new_tf32_switch_is_taken_and_put_back():
    code = """if True:
        import torch, autofix
        torch.backends.fp32_precision = torch.backends.cuda.matmul.fp32_precision = "tf32"
        autofix.repair(torch.nn.Linear(2, 2).eval(), (torch.ones(1, 2),), examples=4)
        print(torch.backends.cuda.matmul.fp32_precision, torch.backends.cudnn.conv.fp32_precision)
    """
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "tf32 tf32\n"


def test_model_of_ids_gets_an_allowance_for_its_own_rounding(load):
    # The cast keeps the float64 run from showing any.
    source = "def forward(self, x):\n    return (self.table(x).float() * 300).sin()"
    job = job_for(load, source, "torch.arange(8)", layers="table=nn.Embedding(8, 4)")
    reference = Reference.of(Job(job["mod"], job["args"]))
    want = reference.run(reference.example).result
    noise = reference.noise(reference.example, lambda run, sample: run(sample).result, want, "output")
    assert 1e-6 < noise("output", 1) < 1e-3


def test_difference_where_two_inputs_share_a_row_is_found(load):
    code = "def forward(self, x, y):\n    return (x - y) + {} * ((x == y).all(1) & (x[:, 0] != x[:, 1]))[:, None]"
    job, other = (job_for(load, code.format(n), "torch.randn(5, 4), torch.randn(5, 4)") for n in (0, 1))
    assert autofix.verify(job["mod"], other["mod"], job["args"], examples=60).verdict == "refused"
