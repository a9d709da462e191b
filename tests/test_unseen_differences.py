"""Code that export or torch reads otherwise, where only frames near a stored template show the difference."""

import textwrap

import pytest
import torch
import torch.nn.functional as F
from support import HEADER, exported, job_for

import autofix

PREAMBLE = """\
x = F.normalize(x.nan_to_num(0.0, 0.0, 0.0), dim=1)
match = x @ self.template
excess = F.relu(match - 0.9)
"""
LAYERS = (
    "template=nn.Buffer(F.normalize(torch.arange(48.0).sin(), dim=0)), "
    "expert=nn.Sequential(nn.Identity(), nn.ReLU6(inplace=True), nn.Linear(48, 48))"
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


WORK = {
    "whole tensor": "y[loud] = self.expert(h)[loud]",
    "selection": "y[loud] = self.expert(h[loud])",
}


def gated(load, work, test):
    body = f"""
        h, y, loud = x.abs() + 100 * excess[:, None], x.clone(), {test}
        if loud.any():
            {work}
        return y + h
    """
    job = job_with(load, body)
    job["mod"].requires_grad_(False)
    return job


@pytest.mark.breadth
@pytest.mark.parametrize("test", ["x[:, 0] > 0.1", "x[:, 1] > 0.1"], ids=["skipped", "taken"])
@pytest.mark.parametrize("work", WORK.values(), ids=WORK)
def test_layer_writes_to_its_input_only_where_the_branch_is_taken(load, work, test):
    assert_exact(gated(load, work, test))


def test_write_through_an_idle_dropout_is_doubted(load):
    body = "h = x.abs() + 100 * excess[:, None]\nreturn F.relu6(F.dropout(h, training=False), inplace=True) + h"
    job = job_with(load, body)
    fixed = autofix.repair(**job, examples=12, allow_inconclusive=True)
    assert not torch.allclose(exported(fixed, job)(MATCHING), job["mod"](MATCHING))
    assert autofix.report(fixed).verdict == "inconclusive"
    assert "`dropout` returns its input" in str(autofix.report(fixed))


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


CLASSES = {
    "identity": "return x * (1 - excess[:, None]) if type(excess) is torch.Tensor else x",
    "lookup": pytest.param(
        "return x * (1 - excess[:, None]) ** {torch.Tensor: 1}.get(excess.__class__, 0)", marks=pytest.mark.breadth
    ),
    "parameter": pytest.param(
        "w = self.expert[2].bias\nreturn x + w * excess[:, None] if type(w) is nn.Parameter else x",
        marks=pytest.mark.breadth,
    ),
    "on every input": pytest.param("return x.exp() if type(x) == torch.Tensor else x", marks=pytest.mark.breadth),
}


@pytest.mark.parametrize("body", CLASSES.values(), ids=CLASSES)
def test_tensor_keeps_its_exact_class(load, body):
    assert_exact(job_with(load, body))


@pytest.mark.breadth
@pytest.mark.parametrize(
    "body",
    ["return x[0] if type(x) in (list, tuple) else x.exp()", "h = x.exp()\nh.data = h\nreturn h"],
    ids=["class that no tensor has", "data that stays"],
)
def test_harmless_spelling_is_left_alone(load, body):
    assert autofix.report(autofix.repair(**job_with(load, body), examples=12)).verdict == "unchanged"


@pytest.mark.parametrize("scale", [1, pytest.param(100, marks=pytest.mark.breadth)], ids=["seldom", "often"])
def test_assignment_to_data_is_named(load, scale):
    job = job_with(load, f"h = {scale} * x + 100 * excess[:, None]\nh.data = h.clamp(-2, 2)\nreturn h")
    with pytest.raises(autofix.RepairError, match="export drops an assignment to `.data`"):
        autofix.repair(**job, examples=12)


def test_selections_that_are_seldom_filled_broadcast(load):
    body = """
        hits = (100 * excess).clamp(max=1).long()
        return (x[hits.bool()] - 2 * x[(hits * (hits.cumsum(0) == 1)).bool()]).sum(0)
    """
    assert_exact(job_with(load, body))


@pytest.mark.breadth
def test_product_of_a_tensors_entries_stays_a_tensor(load):
    assert_exact(job_with(load, "return x / len(x) + float(math.prod(1 - excess[:3]))"))


SHRINK = """
class Shrink(nn.Softshrink):
    def forward(self, x):
        self.lambd = 0.5 + F.relu(F.normalize(x.nan_to_num(0.0, 0.0, 0.0)).sum(1) - 6.5).max().item()
        print(f"peak {x.max().item():.2f}")
        return super().forward(x)
"""


@pytest.mark.breadth
def test_setting_that_torchs_own_forward_reads_is_no_statistic(load):
    with pytest.raises(autofix.RepairError, match="a blocker remains") as refusal:
        autofix.repair(load(HEADER + SHRINK).Shrink().eval(), (ORDINARY,), examples=12)
    assert "\n-        print(" in refusal.value.report.diff
    assert "\n-        self.lambd" not in refusal.value.report.diff


FOUND = "found = excess.sum() > 0\n"
BYTES = "pixels, far = (x[:, 0].abs() * 200).byte().numpy(), 300 * int(found)\n"
SWEEP = """
    def sweep(first, step):
        level = x.new_zeros(48)
        for t in range(first, first + step * x.shape[0], step):
            level = (level / 2 + x[t]).tanh()
        return level

    back = int(found)
    return sweep(back * (x.shape[0] - 1), 1 - 2 * back)
"""
EXACT = {
    "bound outside the dtype": BYTES + "return torch.from_numpy(np.clip(pixels, 9 - far, 99))",
    "number outside the dtype": BYTES + "return x + int(np.searchsorted(np.sort(pixels), far))",
    "running product that underflows": """
        factors = (1e3 * excess * torch.arange(x.shape[0]).sub(2).clamp(-1, 0.8) - 20 * found).exp()
        return torch.from_numpy(np.cumprod(factors.numpy())).log()
    """,
    "direction from a caller": SWEEP,
    "NaN from a caller": """
        def scaled(share):
            return x * max(0.25, share)

        weight = (~found).float()
        return scaled((weight / weight).item())
    """,
    "entry that changes before the list is joined": """
        options = {"scale": x.new_ones(())}
        rows = [row.sum() / options["scale"] for row in x]
        options["scale"] = options["scale"] + found
        return torch.stack(rows)
    """,
    "list that is reversed for the next sweep": """
        rates, level = [x.new_full((), 0.5), 0.5 - found / 4], x.new_zeros(48)
        for _ in range(2):
            rate = rates[0]
            for row in x:
                level = level + rate * (row - level).tanh()
            rates.reverse()
        return level
    """,
}


@pytest.mark.breadth
@pytest.mark.parametrize("body", EXACT.values(), ids=EXACT)
def test_value_that_no_input_changes_is_not_relied_on(load, body):
    assert_exact(job_with(load, FOUND + textwrap.dedent(body).strip()))


REMEMBERED = "y = x + self.memory.mean(0)\nself.memory = {}\nreturn y"
REFUSED = {
    "source of a padded copy is written": (
        """
        blocks = x
        if x.shape[0] % 4:
            blocks = F.pad(blocks, (0, 0, 0, 4 - x.shape[0] % 4))
        x.masked_fill_(found, 0)
        return blocks.sum(0)
        """,
        "misses a later write",
    ),
    "local generator reads a rebound variable": (
        """
        def rows():
            for row in x:
                yield row * gain

        gain = x.new_ones(())
        items = rows()
        gain = gain + found
        return sum(items)
        """,
        "cannot be made ahead",
    ),
    "StopIteration ends a map": (
        """
        def admitted(value):
            if value > 0:
                raise StopIteration
            return value + 1

        for gain in map(admitted, excess[:2].unbind()):
            x = x * gain
        return x
        """,
        "the model goes on",
    ),
    "skipped operand raises into a handler": (
        """
        kept = x[(~found).expand(x.shape[0])]
        try:
            if kept.max() > 3 and self.training:
                x = x / 3
        except RuntimeError:
            x = x * 0
        return x
        """,
        "export drops this handler",
    ),
    "array is written": (
        "y = x + torch.from_numpy(self.hits * 2)\nself.hits[:] = found.numpy()\nreturn y",
        "numpy array",
    ),
    "mask sizes the state": (REMEMBERED.format("torch.cat([self.memory, x[excess > 0]])"), "tensor values decide"),
    "count sizes the state": (REMEMBERED.format("x[: 2 + int(found)].clone()"), "tensor values decide"),
}


def remembering(load, body):
    job = job_with(load, FOUND + textwrap.dedent(body).strip())
    job["mod"].memory, job["mod"].hits = torch.zeros(2, 48), torch.zeros(48).numpy()
    return job


@pytest.mark.breadth
@pytest.mark.parametrize(("body", "reason"), REFUSED.values(), ids=REFUSED)
def test_effect_that_no_input_shows_is_refused(load, body, reason):
    with pytest.raises(autofix.RepairError, match=reason):
        autofix.repair(**remembering(load, body), examples=12)


@pytest.mark.breadth
def test_state_that_keeps_its_size_may_take_a_selection(load):
    job = remembering(load, REMEMBERED.format("torch.cat([self.memory, x[excess > 0]])[-2:]"))
    program = exported(autofix.repair(**job, examples=12), job)
    for x in (MATCHING, ORDINARY):
        torch.testing.assert_close(program(x), job["mod"](x))
