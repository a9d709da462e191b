"""Selections that are empty or hold one row on no sample, and results whose shape or dtype then changes."""

import textwrap

import pytest
import torch
from support import exported, job_for, verified

import autofix

PREAMBLE = "falls = ~(x[1:] > x[:-1])\ndips = x[1:][falls]\n"
SHAPES = "({0: torch.export.Dim('t', min=48, max=64)},)"
LAYERS = (
    "embed=nn.Linear(1, 4), limit=nn.Parameter(torch.ones(1)), gains=[1, 0.8, 0.5], "
    "heads=nn.ModuleList([nn.Identity(), nn.Sigmoid()])"
)
RISING = torch.linspace(0.1, 2, 50)
ONE_DIP = RISING.index_fill(0, torch.tensor(9), 0)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.breadth)


def job_with(load, body):
    methods = "def forward(self, x):\n" + textwrap.indent(PREAMBLE + textwrap.dedent(body).strip(), "    ")
    return job_for(load, methods, "torch.randn(56, generator=torch.Generator().manual_seed(0))", SHAPES, LAYERS)


WEIGHTED = "return (self.embed(x[1:, None])[falls] * dips[:, None]).logsumexp(0)"
SKIPPED_PEAK = """
    energy = dips.logsumexp(0).exp()
    if not x[-1] - x[0] > 0.99 * x.diff().abs().sum():
        energy = energy - dips.max()
    return energy
"""
EXACT = {
    "logsumexp of nothing": WEIGHTED,
    "numpy's largest magnitude of nothing": "return x + float(np.linalg.norm(dips.numpy(), np.inf))",
    "numpy's window of a negative length": "return torch.from_numpy(np.hanning(dips.shape[0] - 2)).sum()",
    "choice that later arithmetic broadcasts": "return x * min(self.limit, falls.float().mean() * 50)",
    "sum that later arithmetic broadcasts": slow("return self.embed(x[:1]) + sum(self.embed(dips[:, None]).unbind())"),
    "what iterations share, without any": """
        out = torch.zeros_like(x)
        for i in range(dips.shape[0]):
            out[i] = dips[i] - dips.min()
        return out
    """,
}


@pytest.mark.parametrize("body", EXACT.values(), ids=EXACT)
def test_empty_selection_gives_the_originals_result(load, body):
    job = job_with(load, body)
    program = exported(autofix.repair(**job, examples=12), job)
    for x in (RISING, ONE_DIP):
        torch.testing.assert_close(program(x), job["mod"](x))


@pytest.mark.breadth
@pytest.mark.parametrize("body", [WEIGHTED, SKIPPED_PEAK], ids=["sizes that belong together", "failure in a branch"])
def test_check_that_the_original_does_not_enforce_is_an_assumption(load, body):
    fixed = autofix.repair(**job_with(load, body), examples=12, ignore=["pinning-operators"], allow_inconclusive=True)
    assert ">= 1" in " ".join(autofix.report(fixed).assumptions)


@pytest.mark.breadth
@pytest.mark.parametrize(
    "padded",
    ["F.pad(y, (0, 4 - spare), mode='replicate')", "torch.cat([y, y[:, -1].expand(1, 4 - spare)], 1)"],
    ids=["by the edge", "by the last entry"],
)
def test_empty_selection_is_not_padded(load, padded):
    job = job_with(load, f"y = dips[None]\nspare = y.shape[1] % 4\nif spare:\n    y = {padded}\nreturn y.sum(1)")
    program = verified(autofix.repair(**job, examples=8, select=["needless-branch", "branch-to-cond"]))
    for x in (RISING, ONE_DIP):
        torch.testing.assert_close(program(x), job["mod"](x))


@pytest.mark.breadth
def test_size_check_in_a_submodule_that_is_not_picked_is_a_doubt(load):
    job = job_with(load, "return self.heads[(x[0] < 0).long()](dips[None]).sum(1)")
    job["mod"].heads[1] = torch.nn.ReplicationPad1d(0)
    with pytest.raises(autofix.RepairError, match="even if this branch is not taken"):
        autofix.repair(**job, examples=8, select=["module-by-index"])


@pytest.mark.breadth
def test_size_check_on_an_untaken_branch_is_a_doubt(load):
    body = """
        y = dips[None]
        if x[0] < 0:
            y = F.pad(y, (1, -1), mode="replicate")
        return y.sum(1)
    """
    with pytest.raises(autofix.RepairError, match="even if this branch is not taken"):
        autofix.repair(**job_with(load, body), examples=8, select=["branch-to-select"])


@pytest.mark.parametrize(
    ("body", "target", "reason"),
    [
        ("return min(self.limit, falls.float().mean() * 50)", "export", "broadcasts and promotes"),
        ("return sum(self.embed(dips[:, None]).unbind())", "export", "a row of zeros"),
        ("return falls.cumsum(0) * self.gains[min(int(falls.sum()), 2)]", "export", "mixes kinds of numbers"),
        ("return self.heads[falls.any().long()](falls)", "export", "different dtypes"),
        slow("return torch.bincount((dips > 0).long(), dips, 2)", "onnx", "gives integers"),
    ],
)
def test_form_that_depends_on_values_is_refused(load, body, target, reason):
    if target == "onnx":
        pytest.importorskip("onnxruntime")
    with pytest.raises(autofix.RepairError, match=reason):
        autofix.repair(**job_with(load, body), examples=12, target=target)


@pytest.mark.parametrize("steps", ["", ".softmax(0)"], ids=["at once", "after a reduction"])
def test_squeezed_row_is_not_packed_with_others(load, steps):
    methods = f"""
        def forward(self, x):
            keep = ~(F.cosine_similarity(x, x[:, :1], dim=-1) < -0.9)
            clips = x[keep].split(keep.sum(1).tolist())
            return torch.stack(
                [((self.score(g).squeeze(){steps}[..., None] * self.gain).softmax(0) * g).sum(0) for g in clips]
            )
    """
    job = job_for(load, methods, "torch.randn(3, 12, 32)", "({0: n},)", "score=nn.Linear(32, 1), gain=torch.rand(32)")
    with pytest.raises(autofix.RepairError, match="drops the axis of a single row"):
        autofix.repair(**job, examples=12, select=["all-at-once"])
