"""Code that export or torch reads otherwise, where only frames near a stored template show the difference."""

import textwrap

import pytest
import torch
import torch.nn.functional as F
from support import exported, job_for

import autofix

PREAMBLE = """\
x = F.normalize(x.nan_to_num(0.0, 0.0, 0.0), dim=1)
match = x @ self.template
excess = F.relu(match - 0.9)
"""
LAYERS = (
    "template=nn.Buffer(F.normalize(torch.arange(48.0).sin(), dim=0)), "
    "expert=nn.Sequential(nn.ReLU6(inplace=True), nn.Linear(48, 48))"
)
ORDINARY = torch.randn(6, 48, generator=torch.Generator().manual_seed(0)).index_fill(1, torch.tensor(0), 0)
MATCHING = ORDINARY.index_copy(0, torch.tensor([0, 3]), F.normalize(torch.arange(48.0).sin(), dim=0).expand(2, 48))


def job_with(load, body):
    methods = "def forward(self, x):\n" + textwrap.indent(PREAMBLE + textwrap.dedent(body).strip(), "    ")
    inputs = "torch.randn(8, 48, generator=torch.Generator().manual_seed(1))"
    return job_for(load, methods, inputs, "({0: torch.export.Dim('t', min=3, max=16)},)", LAYERS)


def assert_exact(job):
    fixed = autofix.repair(**job, examples=12)
    for run in (fixed, exported(fixed, job)):
        for x in (ORDINARY, MATCHING):
            torch.testing.assert_close(run(x), job["mod"](x))


FLAGS = "flags = np.stack([match.numpy() > 0.9, match.numpy() > 0.95], axis=1)\n"
NUMPY = {
    "any of bytes": "return torch.from_numpy((~flags.astype(np.uint8).any(axis=1)).astype(np.float32) > 0)",
    "all of bytes": "return torch.from_numpy((~np.all(flags.astype(np.uint8), 1)).astype(np.float32) > 0)",
    "einsum of bytes": "return torch.from_numpy(np.einsum('ij->i', flags.astype(np.uint8) * 200).astype(np.float32))",
    "overlapping update": "a = flags.astype(np.float32)\na[1:, 0] += a[:-1, 0]\nreturn torch.from_numpy(a)",
    "overlapping store": "a = flags.astype(np.float32)\nb = a[:-1, 0]\na[1:, 0] = b\nreturn torch.from_numpy(a)",
}


@pytest.mark.breadth
@pytest.mark.parametrize("body", NUMPY.values(), ids=NUMPY)
def test_numpy_keeps_its_meaning(load, body):
    assert_exact(job_with(load, FLAGS + body))


@pytest.mark.breadth
@pytest.mark.parametrize("work", ["self.expert(h)[loud]", "self.expert(h[loud])"], ids=["whole", "selection"])
def test_skipped_layer_does_not_write_to_its_input(load, work):
    body = f"""
        h, y, loud = x.abs() + 100 * excess[:, None], x.clone(), x[:, 0] > 0.1
        if loud.any():
            y[loud] = {work}
        return y + h
    """
    job = job_with(load, body)
    job["mod"].requires_grad_(False)
    assert_exact(job)


MARGIN = "v = (0.9 - match).sqrt().mean().item()\n"
SETTLED = {
    "unequal to itself": "if v != v:\n    v = 1.0\nreturn x * v",
    "magnitude": pytest.param("return x if 0 <= abs(v) else -x", marks=pytest.mark.breadth),
    "below infinity": pytest.param("is_number = v <= math.inf\nreturn x * is_number", marks=pytest.mark.breadth),
    "within a branch": pytest.param(
        "if x.sum() < 9:\n    w = (0.9 - match).sqrt().sum().item()\n    x = x if w == w else -x\nreturn x",
        marks=pytest.mark.breadth,
    ),
}


@pytest.mark.parametrize("body", SETTLED.values(), ids=SETTLED)
def test_comparison_that_only_nan_fails_is_kept(load, body):
    assert_exact(job_with(load, MARGIN + body))
