"""Forms that must keep their meaning at values which no drawn input reaches."""

import pytest
import torch
from support import job_for, verified

import autofix
from autofix.analysis.formulas import Formulas

IDS = "torch.tensor([17, 90, 4, 12, 3])", "({0: n},)"
RARE = torch.tensor([7777, 1])
IS_USUAL = "(ids**2 % 99991 - 87165).abs().sign()[0]"
"""0 for `RARE`, and 1 for every input that is drawn."""


def repaired(load, *lines, **options):
    source = "\n    ".join(["def forward(self, ids):", f"usual = {IS_USUAL}", *lines])
    return autofix.repair(**job_for(load, source, *IDS), examples=8, **options)


@pytest.mark.breadth
def test_narrow_scalars_wrap_around(load):
    fixed = repaired(
        load,
        "pcm = (ids % 2 - 32769 * (1 - usual)).short().numpy()",
        "flags = (ids % 2 * (1 - usual)).byte().numpy()",
        "return torch.tensor([int(abs(pcm[0])), int(-pcm[0]), int(-flags[0]), int(~flags[0])])",
    )
    assert verified(fixed)(RARE).tolist() == [-32768, -32768, 255, 254]


@pytest.mark.parametrize(
    "lines", [["left = spent - 2 + 2 * usual.item()"], ["spent -= 2 - 2 * usual.item()", "left = spent"]]
)
def test_unsigned_sum_that_may_wrap_is_doubted(load, lines):
    start = "spent = np.cumsum((ids % 2 + 1 + usual).byte().numpy())"
    with pytest.raises(autofix.RepairError, match="may wrap around in uint64"):
        repaired(load, start, *lines, "return torch.from_numpy(left / 2)", select=["numpy-to-torch"])


@pytest.mark.breadth
def test_unsigned_sum_that_is_cast_back_is_repaired(load):
    places = "(np.cumsum((ids % 2 * usual).byte().numpy()) - 1).astype(np.int64)"
    assert verified(repaired(load, f"return torch.from_numpy({places})"))(RARE).tolist() == [-1, -1]


@pytest.mark.breadth
def test_number_that_is_seldom_a_float_survives_a_choice(load):
    lines = "gain = max(1, 1.3 - 0.8 * usual.item())", "if ids.shape[0] % 2:", "    gain = 2"
    fixed = repaired(load, *lines, "return ids.double() * gain")
    assert verified(fixed)(RARE).tolist() == [7777 * 1.3, 1.3]


@pytest.mark.breadth
def test_coalesced_entries_meet_an_infinite_row_as_one(load):
    fixed = repaired(
        load,
        "edges = torch.arange(ids.shape[0]).repeat(2, 2)",
        "weights = torch.cat([ids * 0 + 2.0, ids * 0 - 1.0])",
        "matrix = torch.sparse_coo_tensor(edges, weights, (ids.shape[0], ids.shape[0])).coalesce()",
        "return torch.sparse.mm(matrix, ((ids % 2 + 1) / usual)[:, None])",
    )
    assert verified(fixed)(RARE).tolist() == [[torch.inf], [torch.inf]]


@pytest.mark.breadth
def test_growing_tensor_keeps_its_last_row_if_nothing_is_added(load):
    fixed = repaired(
        load,
        "tokens, keep = ids[:1] % 5, usual.bool()[None]",
        "for each in ids:",
        "    tokens = torch.cat([tokens, ((tokens[-1] + each) % 5)[None][keep]])",
        "return tokens",
    )
    assert not autofix.report(fixed).assumptions
    assert verified(fixed)(RARE).tolist() == [2]


def test_write_to_the_operand_that_and_gives_is_doubted(load):
    lines = "first, second = ids[0] % 2 > 0, ids[-1] % 2 > 0", "both = first and second", "both &= usual.bool()"
    with pytest.raises(autofix.RepairError, match="itself, which is written in place"):
        repaired(load, *lines, "return both, second", select=["logic-to-operators"])


@pytest.mark.breadth
@pytest.mark.parametrize(
    ("scores", "count"),
    [("x[:, torch.arange(4) < 4 - usual]", 1), ("self.linear(x[ids % 2 > 0]).softmax(1)", 0)],
    ids=["selected columns", "selected rows"],
)
def test_places_along_a_selection_are_an_assumption(load, scores, count):
    fixed = repaired(
        load,
        "x = (ids[:, None] * torch.arange(4) % 7).float()",
        f"counts = torch.bincount({scores}.argmax(1), minlength={4 - count}).tolist()",
        "return ids * counts[0]",
        select=["fixed-count"],
    )
    assert len(autofix.report(fixed).assumptions) == count


@pytest.mark.parametrize(
    ("masked", "is_alike"),
    [
        (lambda x, mask: (x @ x.mT).add_(mask[..., :3].double()).softmax(-1), True),
        (lambda x, mask: torch.baddbmm(mask, x, x.mT).softmax(-1), True),
        (lambda x, mask: (x @ x.mT + mask).clamp(min=-1e9).softmax(-1), False),
        (lambda x, mask: (x @ x.mT + (mask + 1e-9)).softmax(-1), False),
    ],
    ids=["added in place", "added by the product", "clamped", "shifted"],
)
def test_formulas_differ_unless_the_mask_is_only_added(masked, is_alike):
    x, mask, formulas = torch.randn(2, 3, 4), torch.zeros(2, 1, 3), Formulas()
    formulas.mark_as_zero(mask)
    with formulas:
        first, second = masked(x, mask), (x @ x.mT).softmax(-1)
    assert (formulas.of(first) == formulas.of(second)) == is_alike
