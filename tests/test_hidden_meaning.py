"""Types, setters and limits that change what a line means, on inputs that are seldom drawn."""

import functools

import numpy as np
import pytest
import torch
from support import exported, job_for, patterns_of, verified

import autofix
from autofix.patterns.libraries.runtime_numbers import _quantile

IDS = "torch.tensor([17, 90, 4, 12, 3])", "({0: n},)"
RARE = torch.tensor([7777, 1])
CASES = {
    "table with numpy's keys": (
        "def forward(self, ids):\n    return ids * self.boosts.get(ids[0].item() * 3, 1)",
        "boosts={np.int64(23331): 2, np.float32(0.5): 3, 'other': 4}",
    ),
    "table read in a branch": (
        "def forward(self, ids):\n    return ids * self.boosts.get(ids[0].item() * 3, 1) if ids.sum() > 9 else ids",
        "boosts={23331: 2, 0.5: 3, 'other': 4}",
    ),
    "test of an array's dtype": (
        "def forward(self, ids):\n    gaps = np.abs(ids.numpy() ** 2 % 99991 - 87165)\n"
        "    return torch.from_numpy(np.maximum(gaps, 1 if gaps.dtype == np.int64 else 0))",
        "",
    ),
    "statistic that is also a variable": (
        "def forward(self, ids):\n    self.total = counts = ids + 1\n"
        "    self.total += int((ids**2 % 99991 == 87165).sum())\n    return counts",
        "",
    ),
    "submodule that a helper picks": (
        "def pick(self, ids):\n    return self.heads[(ids**2 % 99991 == 87165).any().long()]\n\n"
        "def forward(self, ids):\n    head = self.pick(ids)\n    return head(ids.float())",
        "heads=nn.ModuleList([nn.Tanh(), nn.ReLU()])",
    ),
    "remainder of a negative number": (
        "def forward(self, ids):\n    credit = 3 - 20 * (ids**2 % 99991 == 87165).sum().item()\n"
        "    blocks = F.pad(ids, (0, -ids.shape[0] % 2)).view(-1, 2)\n"
        "    return blocks.T.flatten() * (-credit % 8)",
        "",
    ),
}


@pytest.mark.parametrize(("source", "layers"), CASES.values(), ids=CASES)
def test_repair_keeps_the_meaning(load, source, layers):
    job = job_for(load, source, *IDS, layers)
    program = exported(autofix.repair(**job, examples=12), job)
    torch.testing.assert_close(program(RARE), job["mod"](RARE))


def test_store_through_a_setter_is_no_statistic(load):
    source = """
        hits = property(None, lambda self, count: setattr(self, "damping", count + 1))

        def forward(self, ids):
            self.hits = int((ids**2 % 99991 == 87165).sum())
            return ids * self.damping
        """
    with pytest.raises(autofix.RepairError) as refusal:
        autofix.repair(**job_for(load, source, *IDS, "damping=1"), select=["eager-only-output"], examples=8)
    assert not patterns_of(refusal.value.report)


@pytest.mark.parametrize(
    "test", ["return -ids if found is True else ids", "match found:\n        case True:\n            return -ids"]
)
def test_traced_flag_is_never_true_itself(load, test):
    source = f"def forward(self, ids):\n    found = bool((ids**2 % 99991 == 87165).any())\n    {test}\n    return ids"
    with pytest.raises(autofix.RepairError, match="no Python number"):
        autofix.repair(**job_for(load, source, *IDS), select=["python-numbers"], examples=8)


def test_sliced_value_stays_on_its_side_of_a_choice(load):
    source = "def forward(self, x):\n    return x.clamp_(max=1)[-3:].sum() if self.is_capped else x.sum()"
    job = job_for(load, source, "torch.randn(5)", "({0: n},)", "is_capped=True")
    repaired = autofix.repair(**job, select=["slice-to-gather"], examples=8)
    assert exported(repaired, job)(torch.full((2,), 5.0)) == 2
    repaired.is_capped = False
    assert repaired(torch.full((4,), 5.0)) == 20


def test_flag_from_sizes_is_never_true_itself(load):
    source = (
        "def forward(self, ids):\n    odd = ids.shape[0] ** 2 == 60_481_729\n    return -ids if odd is True else ids"
    )
    with pytest.raises(autofix.RepairError, match="no Python number"):
        autofix.repair(**job_for(load, source, IDS[0], "({0: torch.export.Dim.DYNAMIC},)"), examples=8)


@pytest.mark.parametrize("q", [0.3, [0.0, 0.55, 1.0]])
@pytest.mark.parametrize("axis", [None, 0, -1, 1])
def test_quantile_is_numpys(q, axis):
    values = torch.randn(4, 7, 3, dtype=torch.float64)
    if axis is not None:
        values[1, 2, 0] = torch.nan
    for keeps in (False, True):
        found = _quantile(values, torch.tensor(q, dtype=torch.float64), axis, keepdim=keeps)
        wanted = np.quantile(values.numpy(), q, axis, keepdims=keeps)
        torch.testing.assert_close(found, torch.as_tensor(wanted), equal_nan=True)


@pytest.mark.parametrize(("call", "is_limited"), [("x.quantile(0.9)", True), ("np.percentile(x.numpy(), 90)", False)])
def test_limit_on_a_product_of_sizes_is_listed_or_absent(load, call, is_limited):
    shapes = "({0: torch.export.Dim.DYNAMIC(min=8, max=6000), 1: torch.export.Dim.DYNAMIC(min=8, max=6000)},)"
    job = job_for(load, f"def forward(self, x):\n    return x[0] / {call}", "torch.rand(12, 16)", shapes)
    assumptions = autofix.report(autofix.repair(**job, examples=8)).assumptions
    assert any("16777216" in each for each in assumptions) == is_limited


def test_branch_for_one_row_is_not_dropped_because_the_other_raises_there(load):
    code = """
    def forward(self, x):
        if x.shape[0] > 1:
            assert isinstance(x.shape[0], torch.SymInt) or x.shape[0] > 1
            return x.sin()
        return x.sin().clamp(min=-2)
    """
    job = job_for(load, code, "torch.randn(5, 4)", "({0: torch.export.Dim.DYNAMIC},)")
    with pytest.raises(autofix.RepairError, match="silently keeps only one branch") as raised:
        autofix.repair(**job, examples=12, select=["python-numbers"])
    assert raised.value.report.verdict == "inconclusive"


DAMPED = """
    {top}
    def forward(self, ids):
        hits, size = (ids**2 % 99991 == 87165).long(), ids.shape[0]
        {code}
        return hits
"""
TYPE_TESTS = {
    "alias": ("", "hits = hits * 2 if isinstance(size, SCALARS) else hits"),
    "numpy": ("", "hits = hits * 2 if np.isscalar(size) else hits"),
    "local": ("", "kinds = int\n        hits = hits * 2 if isinstance(size, kinds) else hits"),
    "attribute": ("", "hits = hits * 2 if hasattr(size, 'denominator') else hits"),
    "table": ("", "hits = hits * {int: 2}.get(type(size), 1)"),
    "match": ("", "match size:\n            case int():\n                hits = hits * 2"),
    "function": ("", "hits = hits * factor(size)"),
    "method": (
        "factor = functools.singledispatchmethod(lambda *_: 1)\n    factor.register(int, lambda *_: 2)\n",
        "hits = hits * self.factor(size)",
    ),
}


@pytest.mark.breadth
@pytest.mark.parametrize(("top", "code"), TYPE_TESTS.values(), ids=TYPE_TESTS)
def test_traced_size_is_no_int(load, top, code):
    job = job_for(load, DAMPED.format(top=top, code=code), *IDS)
    factor = functools.singledispatch(callable)  # a lambda would make this file a part of the model
    factor.register(int, bool)
    type(job["mod"]).forward.__globals__.update(SCALARS=(int, float), factor=factor)
    with pytest.raises(autofix.RepairError, match="no Python number"):
        autofix.repair(**job, select=["fixed-count"], examples=8)


@pytest.mark.breadth
@pytest.mark.parametrize(("other", "fixes"), [("hits", ["python-numbers"]), ("hits.clone() * 2", [])])
def test_type_test_of_a_size_is_widened_if_it_matters(load, other, fixes):
    job = job_for(load, DAMPED.format(top="", code=f"hits = hits * 2 if isinstance(size, int) else {other}"), *IDS)
    repaired = autofix.repair(**job, examples=8)
    assert list(patterns_of(autofix.report(repaired))) == fixes
    assert exported(repaired, job)(RARE).tolist() == [2, 0]


GRID = "grid = ((ids**2 % 99991 == 87165).sum() * torch.arange(8).view(2, 2, 2)).numpy()"
NUMPY_AXES = {
    "integer apart from an array": "grid = grid[-1, :, np.array([1, 0])]",
    "store through both": "grid[1, ..., [1, 0]] = grid[0]",
    "list of lists": "grid = grid[[[0, 1], [1, 1]]].sum(axis=-1)",
    "dot of stacks": "grid = np.dot(grid[0], grid)",
}


@pytest.mark.parametrize("code", NUMPY_AXES.values(), ids=NUMPY_AXES)
def test_axes_keep_numpys_order(load, code):
    job = job_for(load, f"def forward(self, ids):\n    {GRID}\n    {code}\n    return torch.from_numpy(grid)", *IDS)
    assert torch.equal(exported(autofix.repair(**job, examples=8), job)(RARE), job["mod"](RARE))


def test_logged_lookup_that_adds_a_key_is_not_skipped(load):
    source = """
        def forward(self, ids):
            parts = collections.defaultdict(int, hits=(ids**2 % 99991 == 87165) * 2)
            print(f"{{ids.tolist()[0]}} {{parts['other']}}")
            return {}
        """
    options = {"select": ["eager-only-output"], "examples": 8}
    autofix.repair(**job_for(load, source.format('parts["hits"]'), *IDS), **options)
    with pytest.raises(autofix.RepairError) as refusal:
        autofix.repair(**job_for(load, source.format('parts["hits"] // len(parts)'), *IDS), **options)
    assert not patterns_of(refusal.value.report)


@pytest.mark.breadth
def test_lambda_keeps_its_own_parameter_when_a_variable_is_renamed(load):
    source = """
        def forward(self, ids):
            hits = (ids**2 % 99991 == 87165).long()
            return functools.reduce(lambda a, b: (lambda a: a * 3)(b) + a, [each for each in hits.flip(0)])
        """
    job = job_for(load, source, *IDS)
    assert exported(autofix.repair(**job, examples=8), job)(RARE) == 3


def test_branch_for_one_row_that_only_scales_is_not_dropped(load):
    source = DAMPED.format(top="", code="hits = hits * 2 if size > 1 else hits")
    job = job_for(load, source, *IDS)
    assert exported(autofix.repair(**job, examples=8), job)(RARE[:1]) == 1


@pytest.mark.parametrize(
    ("test", "verdict"),
    [
        ("torch.is_grad_enabled()", "inconclusive"),
        ("y.requires_grad", "inconclusive"),
        ("torch.is_grad_enabled() and self.training", "unchanged"),
    ],
)
def test_branch_that_inference_does_not_take(load, test, verdict):
    code = f"y = hits * self.linear.bias[0]\n        hits = y * 2 if {test} else y"
    job = job_for(load, DAMPED.format(top="", code=code), *IDS)
    assert autofix.report(autofix.repair(**job, examples=8, allow_inconclusive=True)).verdict == verdict


def test_type_test_is_not_mended_by_running_both_branches(load):
    job = job_for(load, DAMPED.format(top="", code=TYPE_TESTS["numpy"][1]), *IDS)
    with pytest.raises(autofix.RepairError, match="no Python number"):
        autofix.repair(**job, select=["branch-to-select"], examples=8)


@pytest.mark.breadth
@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("y = ids * 1.0\n    self.seen = y.float()\n    self.seen *= [1, 2][found]\n    return y", [15554, 2]),
        ("return F.one_hot(ids % 2, 4 - 5 * found.item()).sum(0)", [0, 2]),
    ],
    ids=["statistic that a cast shares", "classes left open"],
)
def test_rare_count_keeps_its_meaning(load, code, expected):
    source = f"def forward(self, ids):\n    found = (ids**2 % 99991 == 87165).any().long()\n    {code}"
    assert verified(autofix.repair(**job_for(load, source, *IDS), examples=8))(RARE).tolist() == expected


@pytest.mark.breadth
def test_log_line_that_binds_a_variable_is_not_skipped(load):
    source = """
        def forward(self, ids):
            gain = 0
            print(f"{(gain := int((ids**2 % 99991 == 87165).sum()))}")
            return ids * gain
        """
    job = job_for(load, source, *IDS)
    assert job["mod"](RARE).equal(RARE)
    with pytest.raises(autofix.RepairError) as refusal:
        autofix.repair(**job, select=["eager-only-output"], examples=8)
    assert not patterns_of(refusal.value.report)


@pytest.mark.breadth
def test_coalesced_matrix_of_one_entry_shares_its_values(load):
    source = """
        def forward(self, ids):
            nodes = (ids**2 % 99991 != 87165).nonzero()[:, 0]
            weights, size = ids[nodes] * 1.0, ids.shape[0]
            matrix = torch.sparse_coo_tensor(torch.stack([nodes, nodes]), weights, (size, size)).coalesce()
            weights *= 2
            return matrix.to_dense()
        """
    job = job_for(load, source, IDS[0], '({0: torch.export.Dim("ids", min=2, max=9)},)')
    assert job["mod"](RARE).tolist() == [[0, 0], [0, 2]]
    with pytest.raises(autofix.RepairError, match="copies it only for two entries or more"):
        autofix.repair(**job, select=["sparse-products"], examples=8)


@pytest.mark.breadth
def test_remainder_is_not_taken_again_from_a_changed_list(load):
    source = """
        def forward(self, ids):
            sizes = list(ids.shape)
            spare = sizes[0] % 4
            gap = 4 - spare
            sizes[0] += (ids**2 % 99991 == 87165).sum().item()
            return F.pad(ids, (0, gap % 4)).view(-1, 4).T.flatten() * sizes[0]
        """
    job = job_for(load, source, *IDS)
    assert verified(autofix.repair(**job, examples=8))(RARE).tolist() == [23331, 3, 0, 0]


@pytest.mark.breadth
def test_store_that_adds_a_key_keeps_its_branch(load):
    source = """
        def forward(self, ids):
            sources = collections.Counter(generic=1)
            if (ids**2 % 99991 == 87165).sum().item() == 0:
                sources["personal"] = 1
            return ids * len(sources)
        """
    with pytest.raises(autofix.RepairError) as refusal:
        autofix.repair(**job_for(load, source, *IDS), select=["branch-to-arithmetic"], examples=8)
    assert not patterns_of(refusal.value.report)


@pytest.mark.breadth
@pytest.mark.parametrize(
    ("code", "pattern"),
    [
        ("pad_sequence([torch.tensor([1] * count) for count in counts.tolist()])", "filled-mask"),
        ("torch.cat([torch.tensor([1] * counts[0].item()), ids])", "repeated-list"),
        ("torch.cat([torch.tensor(range(counts[0].item())), ids])", "range-to-arange"),
    ],
)
def test_empty_list_of_integers_makes_floats_of_what_it_joins(load, code, pattern):
    source = f"def forward(self, ids):\n    counts = (ids**2 % 99991 - 87165).abs().sign()\n    return {code}"
    job = job_for(load, source, *IDS)
    assert job["mod"](RARE).dtype == torch.float32
    with pytest.raises(autofix.RepairError, match="is float32 if it is empty"):
        autofix.repair(**job, select=[pattern], examples=8)


IS_USUAL = "(ids**2 % 99991 - 87165).abs().sign()[0]"
"""0 for `RARE`, and 1 for every input that is drawn."""


def rare_job(load, *lines):
    return job_for(load, "\n    ".join(["def forward(self, ids):", f"usual = {IS_USUAL}", *lines]), *IDS)


@pytest.mark.breadth
@pytest.mark.parametrize(
    "result", ["F.pad(torch.tensor(slots), (0, 2))", "torch.cat([torch.tensor(slots) + 100, ids])"]
)
def test_empty_range_passes_its_floats_on(load, result):
    job = rare_job(load, "slots = range(3 * usual.item())", f"return {result}")
    assert job["mod"](RARE).dtype == torch.float32
    with pytest.raises(autofix.RepairError, match="is float32 if it is empty"):
        autofix.repair(**job, select=["range-to-arange"], examples=8)


@pytest.mark.breadth
@pytest.mark.parametrize(
    ("pattern", "lines", "expected"),
    [
        (
            "branch-to-cond",
            [
                "extra = 3 - 3 * usual.item()",
                "return torch.tensor(range(extra)).sum() if ids.sum() > 9 else torch.zeros(())",
            ],
            3,
        ),
        (
            "range-to-arange",
            ["rows = range(usual.item())", "pick = lambda: ids[rows].sum()", "rows = range(1)", "return pick()"],
            7777,
        ),
        (
            "branch-to-arithmetic",
            [
                "size = 7 + usual.item()",
                "rest = size % 4",
                "return ids[1] * (sum(rest * size for size in [12]) if rest else sum(4 * size for size in [12]))",
            ],
            36,
        ),
    ],
    ids=["range that no input fills", "range that a lambda reads later", "remainder of a hidden variable"],
)
def test_rewrite_that_only_the_samples_allow_is_left_out(load, pattern, lines, expected):
    job = rare_job(load, *lines)
    assert job["mod"](RARE).tolist() == expected
    with pytest.raises(autofix.RepairError):
        autofix.repair(**job, select=[pattern], examples=8)


@pytest.mark.breadth
@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        (["return ids[range(len(ids) % (14 * usual.item() - 7))].sum()"], 0),
        (["return torch.linspace(2, 9 / usual, 3 * usual.item() + 1)"], [2]),
        (
            [
                "start = 2**24 + 1 - 2**24 * usual.item()",
                "return torch.FloatTensor(range(start, start + 32))[1] % 8 if ids.sum() > 9 else torch.zeros(())",
            ],
            2,
        ),
    ],
    ids=["remainder by a negative number", "single step to infinity", "range of large floats"],
)
def test_range_at_a_rare_bound(load, lines, expected):
    assert verified(autofix.repair(**rare_job(load, *lines), examples=8))(RARE).tolist() == expected


@pytest.mark.breadth
@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        (["ends = (ids % 2 + 3 * usual).byte()", "out = [j + 1 for end in ends for j in range(2, end)]"], []),
        (
            [
                "out = []",
                "for start in (ids % 2 + (1 - usual) * 2**30).tolist():",
                "    tick = 0",
                "    for tick in range(start, start + 1):",
                "        out.append(tick / 0.5 % 16)",
            ],
            [2, 2],
        ),
        (
            [
                "out = []",
                "for count in (ids % 2).tolist():",
                "    out.append(count)",
                "    for _ in range(count):",
                "        out.append(5)",
                "    else:",
                "        out += [9] * (1 - usual.item())",
            ],
            [1, 5, 9, 1, 5, 9],
        ),
    ],
    ids=["narrow bounds", "variable that held one number", "else of the loop"],
)
def test_inner_range_at_a_rare_bound(load, lines, expected):
    job = rare_job(load, *lines, "return torch.tensor(out, dtype=torch.long)")
    assert verified(autofix.repair(**job, select=["length-loop"], examples=8))(RARE).tolist() == expected


@pytest.mark.breadth
@pytest.mark.parametrize(
    ("lines", "expected", "reason"),
    [
        (
            ["starts = torch.arange(2 * usual.item())", "return torch.tensor([[at, 1.0] for at in starts]).sum()"],
            0,
            "without rows",
        ),
        (
            ["k = 3 * usual.item()", "return torch.tensor([[j * (12 // k) for j in range(k)] for _ in ids])"],
            [[], []],
            "may raise where no iteration",
        ),
        (
            ["k = 3 * usual.item()", "return torch.tensor([[j * ids[2 - k] for j in range(k)] for _ in ids])"],
            [[], []],
            "may raise where no iteration",
        ),
        (
            ["k = 1 - usual.item()", "return torch.tensor([[3 if k else i > 0] for i in range(len(ids))])"],
            [[3], [3]],
            "without its torch.int64 entries",
        ),
        (
            ["k = usual.item()", "return ~torch.tensor([3 if k else i > 0 for i in range(len(ids))])"],
            [True, False],
            "without its torch.int64 entries",
        ),
        (
            [
                "stamps, scores = ids % 2 + (1 - usual) * 2**30, ids.float()",
                "return torch.tensor([[a, b] for a, b in zip(stamps, scores)], dtype=torch.float64)[:, 0] % 2",
            ],
            [1, 1],
            "would be rounded to torch.float32",
        ),
        (
            [
                "out = []",
                "for i, pad in enumerate((ids % 2 * (1 - usual)).tolist()):",
                "    for i in range(pad):",
                "        out.append(7)",
                "    out.append(i)",
                "return torch.tensor(out)",
            ],
            [7, 0, 7, 0],
            "`i` is not arithmetic",
        ),
    ],
    ids=[
        "no rows",
        "skipped division",
        "skipped lookup",
        "wider",
        "narrower",
        "integer beside a float",
        "reused index",
    ],
)
def test_list_that_only_the_samples_allow_is_refused(load, lines, expected, reason):
    job = rare_job(load, *lines)
    assert job["mod"](RARE).tolist() == expected
    with pytest.raises(autofix.RepairError, match=reason):
        autofix.repair(**job, select=["nested-lists", "length-loop"], examples=8)


@pytest.mark.breadth
def test_repeated_row_with_dtype_and_device_keeps_its_rows(load):
    job = rare_job(load, "return torch.tensor([[1] * (usual + 1)] * ids.size(0), dtype=torch.long, device=ids.device)")
    assert verified(autofix.repair(**job, select=["nested-lists"], examples=8))(RARE).tolist() == [[1], [1]]
