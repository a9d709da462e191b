"""Forms that must keep their meaning at values which no drawn input reaches."""

import ast
from unittest import mock

import pytest
import torch
from support import job_for, verified

import autofix
from autofix.analysis.formulas import Formulas
from autofix.analysis.purity import is_new_tensor, resolver
from autofix.patterns.libraries.runtime import _sparse_matrix, _sparse_method, _sparse_product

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


@pytest.mark.parametrize(
    "code", ["np.cumprod(sizes)", "np.square(ends)", "np.where(sizes > 0, ends, -1)", "ends * ends"]
)
def test_unsigned_call_that_may_leave_int64_is_doubted(load, code):
    lines = "sizes = (ids % 2 + usual).byte().numpy()", "ends = np.cumsum(sizes)"
    with pytest.raises(autofix.RepairError, match="may wrap around in uint64"):
        repaired(load, *lines, f"return torch.from_numpy({code} / 2)", select=["numpy-to-torch"])


@pytest.mark.breadth
@pytest.mark.parametrize(
    ("dtype", "code", "is_doubted"),
    [
        ("int8", "max(levels[0], 100) * 2", True),
        ("int8", "max(levels[0], 5) * 2", True),
        ("float32", "max(levels[0], 0.7) * 10", True),
        ("int32", "max(levels[0], 100) + 1", False),
    ],
)
def test_arithmetic_after_a_choice_of_scalars(load, dtype, code, is_doubted):
    lines = f"levels = (ids % 2 + 120 - 110 * usual).to(torch.{dtype}).numpy()", f"return ids * 0 + int({code})"
    if is_doubted:
        with pytest.raises(autofix.RepairError, match="narrow numpy scalar or a wider number"):
            repaired(load, *lines, select=["numpy-to-torch", "python-numbers"])
    else:
        assert verified(repaired(load, *lines))(RARE).tolist() == [122, 122]


@pytest.mark.breadth
def test_abs_of_a_narrow_scalar_may_be_negative(load):
    lines = "shifts = (ids * 0 + 125 * usual - 128).char().numpy()", "ramp = np.arange(abs(shifts[0]), dtype=np.int64)"
    assert verified(repaired(load, *lines, "return torch.from_numpy(ramp)"))(RARE).tolist() == []


@pytest.mark.breadth
@pytest.mark.parametrize(
    "lines",
    [
        ["count = ids.shape[0]", "def discount():", "    nonlocal count", "    count -= 1 - usual.item()"],
        [
            "box = copy.copy(self.linear)",
            "box.count = ids.shape[0]",
            "def discount():",
            "    box.count -= 1 - usual.item()",
        ],
    ],
    ids=["variable", "field"],
)
def test_remainder_is_not_computed_again_after_a_closure_ran(load, lines):
    count = lines[-1].split()[0]
    fixed = repaired(load, *lines, f"rest = {count} % 4", "discount()", "return ids * 0 + (4 if rest == 0 else rest)")
    assert verified(fixed)(RARE).tolist() == [2, 2]


@pytest.mark.breadth
@pytest.mark.parametrize("shared", ["kept.min().item()", "min(values)", "12 // len(kept)"])
def test_shared_term_of_a_loop_is_not_computed_for_an_empty_selection(load, shared):
    lines = "kept = ids[usual.bool().expand_as(ids)] % 100", "values = kept.tolist()"
    result = f"return torch.tensor([each - {shared} for each in values], dtype=torch.long)"
    assert verified(repaired(load, *lines, result))(RARE).tolist() == []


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


def test_coalesced_total_is_not_rounded():
    with mock.patch("torch.compiler.is_exporting", return_value=True):
        matrix = _sparse_matrix(torch.zeros(2, 12, dtype=torch.long), torch.eye(12)[0], (1, 1))
    matrix = _sparse_method(_sparse_method(matrix, "coalesce"), "t")
    assert _sparse_method(matrix, "to_dense").item() == 1
    assert _sparse_product(matrix, torch.tensor([torch.inf])).item() == torch.inf


@pytest.mark.breadth
def test_rows_that_a_helper_selects_are_not_scanned(load):
    source = f"""
        def accepted(self, row, flag):
            return row[flag.bool()]

        def forward(self, ids):
            flags, path = {IS_USUAL.removesuffix("[0]")}, torch.ones(1, 2)
            for i in range(ids.shape[0]):
                path = torch.cat([path, self.accepted(path[-1:] / 2, flags[i][None])])
            return path
        """
    fixed = autofix.repair(**job_for(load, source, *IDS), examples=8)
    assert not autofix.report(fixed).assumptions
    assert verified(fixed)(RARE).tolist() == [[1, 1], [0.5, 0.5]]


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


@pytest.mark.parametrize(
    ("code", "is_new"),
    [
        ("x.sum().bool()", True),
        ("torch.max(x, 0).values[0]", True),
        ("linear(x)", True),
        ("doubled(x)", True),
        ("identity(x + 1)", True),
        ("identity(x)", False),
        ("passed(x)", False),
        ("x.bool()", False),
        ("x.add_(1)", False),
        ("torch.as_tensor(x)", False),
        ("+x", False),
        ("(x - 1)[0]", True),
        ("(older + recent)[0]", False),
        ("(older + recent).pop()", False),
        ("stats.get('floor')", False),
        ("torch.broadcast_tensors(x + 1, x)[1]", False),
    ],
)
def test_call_may_hand_back_its_operand(load, code, is_new):
    helpers = load("def doubled(x):\n    return 2 * x\n\n\ndef passed(x):\n    return x\n")
    names = {**vars(helpers), "torch": torch, "linear": torch.nn.Linear(2, 2), "identity": torch.nn.Identity()}
    assert is_new_tensor(ast.parse(code, mode="eval").body, resolver(names)) == is_new


def test_write_to_the_operand_that_a_call_hands_back_is_doubted(load):
    lines = "first = (1 - usual).bool()", "either = first.bool() or ids[-1] % 2 > 0", "either.zero_()"
    with pytest.raises(autofix.RepairError, match="itself, which is written in place"):
        repaired(load, *lines, "return first", select=["logic-to-operators"])


@pytest.mark.breadth
def test_write_that_other_strides_send_elsewhere_is_doubted(load):
    lines = "rows = torch.stack([ids, 2 * ids], 1)[ids % 2 > 0]", "steps = rows.T.diff()", "flat = steps.flatten()"
    with pytest.raises(autofix.RepairError, match="a fix gives this tensor other strides"):
        repaired(load, *lines, "flat += 1 - usual", "return steps")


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
        (lambda x, mask: (x @ x.mT + mask).mT.softmax(-1), False),
        (lambda x, mask: (x @ x[:1].mT + mask).softmax(-1), False),
    ],
    ids=["added in place", "added by the product", "clamped", "shifted", "transposed", "sliced"],
)
def test_formulas_differ_unless_the_mask_is_only_added(masked, is_alike):
    x, mask, formulas = torch.randn(2, 3, 4), torch.zeros(2, 1, 3), Formulas()
    formulas.mark_as_zero(mask)
    with formulas:
        first, second = masked(x, mask), (x @ x.mT).softmax(-1)
    assert (formulas.of(first) == formulas.of(second)) == is_alike


def test_formulas_tell_the_entries_of_one_parameter_apart():
    x, exponents, formulas = torch.ones(3), torch.tensor([1.0, 2.0]), Formulas()
    with formulas:
        first, again, second = (formulas.of(x ** exponents[at]) for at in (0, 0, 1))
    assert first == again != second
