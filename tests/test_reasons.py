"""Rewrites that agree with the original on ordinary inputs, each checked on an input where Python's meaning shows."""

import copy

import pytest
import torch
from support import exported, job_for, patterns_of
from torch.nn.attention import SDPBackend, sdpa_kernel

import autofix
from autofix.patterns.backends.runtime_order import _cumprod
from autofix.patterns.libraries.runtime import _sparse_matrix, _sparse_method, _sparse_product
from autofix.patterns.sizes.runtime import _attention, _linspace
from autofix.running.emulation import as_if_exporting
from autofix.targets import onnx, onnx_differences

ROWS = "torch.randn(5, 4)", "({0: n},)"
IDS = "torch.tensor([17, 90, 4, 12, 3])", "({0: n},)"
NAN = torch.full((2, 4), torch.nan)
SPIKE = torch.tensor([[500.0, 0, 0, 0]])
CASES = {
    "branch that does more than skip": (
        "def forward(self, x):\n"
        "    dead = x[:, 0] > 1e9\n"
        "    if dead.any():\n"
        "        x = x.masked_fill(dead[:, None], 0).clamp(-400, 400)\n"
        "    return x",
        ROWS,
        SPIKE,
    ),
    "helper that logs and writes": (
        "def limit(self, z):\n"
        "    logging.warning('spike')\n"
        "    F.hardtanh(z, -400, 400, inplace=True)\n"
        "def forward(self, x):\n"
        "    z = x * 1\n"
        "    if z.abs().max() > 400:\n"
        "        self.limit(z)\n"
        "    return z",
        ROWS,
        SPIKE,
    ),
    "raise that the caller catches": (
        "def check(self, z):\n"
        "    if z.abs().max() > 400:\n"
        "        raise ValueError\n"
        "def forward(self, x):\n"
        "    try:\n"
        "        self.check(x)\n"
        "    except ValueError:\n"
        "        x = x.tanh()\n"
        "    return x",
        ROWS,
        SPIKE,
    ),
    "min with NaN": ("def forward(self, x):\n    return torch.ones(2) * min(4.0, x.norm())", ROWS, NAN),
    "max of numbers with NaN": (
        "def forward(self, x):\n    return torch.ones(2) * max(0.5, x.sum().item()) * len(x)",
        ROWS,
        NAN,
    ),
    "product past int64": (
        "def forward(self, ids):\n    return torch.tensor([(i * 2654435761 + 7) % 1009 for i in ids.tolist()])",
        IDS,
        torch.tensor([2**62, 10**12]),
    ),
    "write through a slice": (
        "def forward(self, ids):\n    y = ids * 2\n    tail = y[-3:]\n    tail *= ids[-3:] * 3 != 231\n    return y",
        IDS,
        torch.tensor([77, 1, 77, 2]),
    ),
    "test that torch decides without a guard": (
        "def forward(self, ids):\n    if ids.shape[0] > 1:\n"
        "        ids = ids * (ids * ids != 5929)\n    return ids + 1",
        IDS,
        torch.tensor([77]),
    ),
    "rows that interact only on rare ids": (
        "def forward(self, ids):\n    return torch.cat([(page * page == 5929).cumsum(0) for page in ids.split(2)])",
        IDS,
        torch.tensor([77, 1, 1, 1]),
    ),
    "integers that numpy compares with a float": (
        "def forward(self, ids):\n    times = ids.numpy() + 1700000000\n"
        "    return torch.from_numpy(times > 1700000076.5)",
        IDS,
        torch.tensor([76, 77]),
    ),
    "places from numpy's linspace": (
        "def forward(self, x):\n    return torch.from_numpy(np.linspace(0, 14 * x.shape[0], 25).astype(int))",
        ROWS,
        torch.ones(28, 4),
    ),
    "numpy's median of infinities": (
        "def forward(self, x):\n    return torch.from_numpy(np.median(x.numpy(), axis=0))",
        ROWS,
        torch.full((2, 4), torch.inf),
    ),
    "numpy's float32 scalars": (
        "def forward(self, x):\n    return torch.ones(2) * (x.numpy().max() * 100 >= 70)",
        ROWS,
        torch.full((2, 4), 0.7),
    ),
    "float32 array against numpy's float64": (
        "def forward(self, x):\n    return torch.from_numpy(x.numpy() >= np.float64(0.7))",
        ROWS,
        torch.full((2, 4), 0.7),
    ),
    "Python's sum of floats": (
        "def forward(self, x):\n    return torch.ones(2) * (sum(x[:, 0].tolist()) - 2**24)",
        ROWS,
        torch.tensor([[2.0**24] * 4, [1.0] * 4]),
    ),
    "key that a Counter lacks": (
        "def forward(self, ids):\n    return ids + collections.Counter({17: 2, 4: 1})[ids[0].item()]",
        IDS,
        torch.tensor([77, 1]),
    ),
    "range that stops short of the last batch": (
        "def forward(self, x):\n    return torch.cat([x[i : i + 4] * 2 for i in range(0, x.shape[0] // 2 + 1, 4)])",
        ROWS,
        torch.ones(9, 4),
    ),
    "equal, which does not broadcast": (
        "def forward(self, x):\n    return -x if torch.equal(x, torch.full((1, 4), 0.31)) else x * 2",
        ROWS,
        torch.full((3, 4), 0.31),
    ),
    "uint8 against a larger number": (
        "def forward(self, ids):\n    return ids * 0 if ids[0].item() == 999 else ids + 1",
        ("torch.tensor([7, 3], dtype=torch.uint8)",),
        torch.tensor([231, 3], dtype=torch.uint8),
    ),
    "numpy's copies": (
        "def forward(self, x):\n"
        "    cells, flat = x.numpy().astype(np.float32), x.numpy().flatten()\n"
        "    cells[cells == 0.62] = flat[flat == 0.62] = 0\n"
        "    return x + torch.from_numpy(cells)",
        ROWS,
        torch.full((2, 4), 0.62),
    ),
    "numpy's one NaN": ("def forward(self, x):\n    return torch.from_numpy(np.unique(x.numpy()))", ROWS, NAN),
    "integers against a float": (
        "def forward(self, ids):\n"
        "    cutoff = 0.55 * ids.max().item()\n"
        "    return torch.tensor([i for i in ids.tolist() if i >= cutoff])",
        IDS,
        torch.tensor([100, 55]),
    ),
    "floats that a test picks": (
        "def forward(self, ids):\n"
        "    return torch.tensor([int((0.7 if i > 9 else 0.35) * 20 + min(i, 0.1)) for i in ids.tolist()])",
        IDS,
        torch.tensor([100, 0]),
    ),
    "key that is no whole number": (
        "def forward(self, ids):\n    return ids + {77.5: 2, 4: 1}.get(ids[0].item(), 0)",
        IDS,
        torch.tensor([77, 1]),
    ),
    "lookup that a test skips": (
        "def forward(self, ids):\n    table = torch.arange(99.0)\n"
        "    return torch.tensor([table[i].item() if i >= 0 else 0.0 for i in ids.tolist()])",
        IDS,
        torch.tensor([-100, 7]),
    ),
    "lookup past the item at which `any` stops": (
        "def forward(self, ids):\n    is_stop = torch.arange(9999) == 7777\n"
        "    return torch.tensor(any(is_stop[i] for i in ids.tolist()))",
        IDS,
        torch.tensor([7777, -100000]),
    ),
    "type of a tensor's value": (
        "def forward(self, ids):\n    first = ids[0].item()\n"
        "    return ids * (first % 9973 * 31 % 9967 != 1879 if isinstance(first, int) else 1)",
        IDS,
        torch.tensor([7777, 1]),
    ),
    "sum of flags": (
        "def forward(self, ids):\n    return torch.tensor([(i % 50 == 27) + (i % 59 == 18) for i in ids.tolist()])",
        IDS,
        torch.tensor([77, 1]),
    ),
    "numpy's float64 for integers beside floats": (
        "def forward(self, ids):\n    times = np.where(ids.numpy() > 0, ids.numpy(), np.nan)\n"
        "    return torch.from_numpy(times - times[:1]).float()",
        IDS,
        torch.tensor([1700000001, 1700000077]),
    ),
    "branch for a size of 0": (
        "def forward(self, x):\n    return torch.ones(4) if x.shape[0] == 0 else x.mean(0)",
        (ROWS[0], "({0: torch.export.Dim('n', min=0, max=64)},)"),
        torch.zeros(0, 4),
    ),
}


@pytest.mark.breadth
@pytest.mark.parametrize(("source", "example", "rare"), CASES.values(), ids=CASES)
def test_repair_is_right_where_few_inputs_go(load, source, example, rare):
    job = job_for(load, source, *example)
    program = exported(autofix.repair(**job, examples=12), job)
    torch.testing.assert_close(program(rare.clone()), job["mod"](rare.clone()), equal_nan=True)


def test_size_of_one_still_broadcasts(load):
    source = "def forward(self, x, shift):\n    return x + shift"
    job = job_for(load, source, "torch.randn(3, 4), torch.randn(3, 4)", "({0: n}, {0: m})")
    program = exported(autofix.repair(**job, examples=12), job)
    assert program(torch.zeros(2, 4), torch.ones(1, 4)).tolist() == [[1] * 4] * 2


@pytest.mark.breadth
def test_write_reaches_what_a_branch_handed_on(load):
    source = """
        def forward(self, ids):
            y = ids * 2
            if y.sum() % 4 == 0:
                z = y
            else:
                z = -y
            y[ids**2 % 99991 == 87165] = 0
            return z + y
    """
    job = job_for(load, source, *IDS)
    assert exported(autofix.repair(**job, examples=12), job)(torch.tensor([7777, 1])).tolist() == [0, 4]


@pytest.mark.parametrize(
    "write", ["z[rare] = 0", pytest.param("if rare.any(): y.masked_fill_(rare, 0)", marks=pytest.mark.breadth)]
)
def test_write_that_misses_a_branchs_copy_is_inconclusive(load, write):
    source = f"""
        def forward(self, ids):
            y, rare = ids * 2, ids**2 % 99991 == 87165
            z = y if y.sum() % 4 == 0 else -y
            {write}
            return z + y
    """
    verdict, notes = verdict_of(job_for(load, source, *IDS), select=["branch-to-cond", "needless-branch"])
    assert verdict == "inconclusive" and "misses a later write" in notes


@pytest.mark.breadth
@pytest.mark.parametrize(
    "result",
    ["ids.log2().floor(), ids.log10().ceil()", "(ids.log() / math.log(2)).floor(), (ids * 0 + 0.1).cumsum(0).floor()"],
)
def test_onnx_cuts_to_the_same_integers(load, result):
    job = job_for(load, f"def forward(self, ids):\n    return {result}", *IDS)
    report = autofix.report(autofix.repair(**job, examples=12, target="onnx"))
    ids = torch.cat([2 ** torch.arange(31), 10 ** torch.arange(10)])
    torch.testing.assert_close(tuple(torch.onnx.export(report.exported_program, verbose=False)(ids)), job["mod"](ids))


@pytest.mark.parametrize(
    "lookup", ["self.gains.get(f'{x.shape[0]}x{x.shape[1]}', 1.0)", "getattr(self, 'gain_%sx%s' % (*x.shape,), 1.0)"]
)
def test_lookup_by_a_formatted_size_is_inconclusive(load, lookup):
    source = f"def forward(self, x):\n    return x * {lookup}"
    verdict, notes = verdict_of(job_for(load, source, ROWS[0], "({0: n, 1: m},)", "gains={'43x29': 2.0}"))
    assert verdict == "inconclusive" and "holds no number to look up" in notes


def test_list_is_not_read_from_a_tensor_that_a_view_has_changed(load):
    source = """
        def forward(self, ids):
            ids = ids.clone()
            listed = ids.tolist()
            rest = ids[1:]
            rest[rest**2 % 99991 == 87165] = 0
            return ids + sum(listed)
    """
    with pytest.raises(autofix.RepairError, match="a blocker remains"):
        autofix.repair(**job_for(load, source, *IDS), examples=12, select=["list-summary"])


@pytest.mark.breadth
def test_squeeze_that_no_input_shows_is_inconclusive_with_padding(load):
    source = "def forward(self, ids):\n    return ids[(ids**2 % 99991 != 87165).nonzero().squeeze()][None]"
    job = job_for(load, source, IDS[0], "({0: torch.export.Dim('n', min=4, max=64)},)")
    verdict, notes = verdict_of(job, sizes="padded")
    assert verdict == "inconclusive" and "padding keeps it" in notes


def test_squeeze_that_no_input_shows_is_inconclusive_if_it_would_renumber_axes(load):
    kept = "ids[ids**2 % 99991 != 87165]"
    source = f"def forward(self, ids):\n    return ({kept}[:, None] * torch.ones(2)).squeeze().sum(0)"
    verdict, notes = verdict_of(job_for(load, source, IDS[0], "({0: torch.export.Dim('n', min=4, max=64)},)"))
    assert verdict == "inconclusive" and "the trace keeps it" in notes


def test_submodule_picked_by_a_formatted_index_is_verified(load):
    source = """
        def forward(self, x):
            y = torch.zeros_like(x)
            for name in (0, 1):
                rows = x[:, name] > 0
                if rows.any():
                    y[rows] = self.experts[f"expert_{name}"](x[rows])
            return y
    """
    layers = "experts=nn.ModuleDict({'expert_0': nn.Tanh(), 'expert_1': nn.Sigmoid()})"
    assert verdict_of(job_for(load, source, *ROWS, layers))[0] == "verified"


def test_patch_holds_for_other_weights_and_flags(load):
    source = """
        def forward(self, x):
            if x.shape[0] > 8:
                x = x + self.gate
                if self.flips:
                    x = -x
            return x
    """
    job = job_for(load, source, *ROWS, layers="gate=nn.Parameter(torch.zeros(4)), flips=False")
    fixed = copy.deepcopy(autofix.repair(**job, examples=12))
    fixed.flips, fixed.gate.data = True, torch.ones(4)
    program = exported(fixed, job)
    assert (program(torch.zeros(2, 4)).unique().item(), program(torch.zeros(9, 4)).unique().item()) == (0, -1)


def test_training_mode_keeps_the_segments_apart(load):
    source = "def forward(self, x, sizes):\n    return pad_sequence([self.norm(s) for s in x.split(sizes.tolist())])"
    job = job_for(
        load, source, "torch.randn(9, 4), torch.tensor([4, 2, 3])", "({0: n}, {0: m})", "norm=nn.BatchNorm1d(4)"
    )
    fixed = autofix.repair(**job, examples=12)
    assert patterns_of(autofix.report(fixed)) == ["pad-segments"]
    torch.testing.assert_close(fixed.train()(*job["args"]), job["mod"].train()(*job["args"]))


def verdict_of(job, **options):
    report = autofix.report(autofix.repair(**job, examples=12, allow_inconclusive=True, **options))
    return report.verdict, " ".join(report.notes)


def test_lookup_on_a_side_that_is_not_taken_is_inconclusive(load):
    source = "def forward(self, x):\n    return x[x.argmax(0)[:1] // 99] if x.sum() > 0 else x[:1]"
    verdict, notes = verdict_of(job_for(load, source, "torch.randn(3, 4)"), select=["branch-to-select"])
    assert verdict == "inconclusive" and "may raise where it was skipped" in notes


def test_assumption_is_inconclusive_where_the_target_drops_its_check(load):
    source = "def forward(self, x):\n    return x * sum(torch.bincount((x > 0).sum(1), minlength=5).tolist())"
    job = job_for(load, source, *ROWS)
    assert verdict_of(job, select=["fixed-count"])[0] == "verified"
    verdict, notes = verdict_of(job, select=["fixed-count"], target="onnx")
    assert verdict == "inconclusive" and "ONNX drops the check of an assumption" in notes


def test_handler_of_an_operators_error_is_inconclusive(load):
    source = """
        def forward(self, x):
            try:
                return torch.linalg.inv(x[:4].nan_to_num().tanh() / 9 + torch.eye(4))
            except RuntimeError:
                return torch.eye(4)
    """
    verdict, notes = verdict_of(job_for(load, source, "torch.randn(5, 4)"))
    assert verdict == "inconclusive" and "export drops this handler" in notes


def test_cache_whose_key_does_not_settle_its_entry_is_inconclusive(load):
    source = """
        def forward(self, x):
            rows, columns = x.shape
            if rows * 1000 + columns not in self.ramps:
                self.ramps[rows * 1000 + columns] = torch.arange(rows)[:, None]
            return x + self.ramps[rows * 1000 + columns]
    """
    verdict, notes = verdict_of(job_for(load, source, ROWS[0], "({0: n, 1: m},)", "ramps={}"))
    assert verdict == "inconclusive" and "which its key does not hold" in notes


def test_chunk_that_gives_too_few_chunks_at_one_size_is_refused(load):
    source = "def forward(self, x):\n    return torch.stack([part.mean(0) for part in x.chunk(10)]).sum(0)"
    job = job_for(load, source, "torch.randn(300, 4)", "({0: torch.export.Dim('n', min=75, max=3000)},)")
    with pytest.raises(autofix.RepairError, match="fewer chunks"):
        autofix.repair(**job, examples=12, select=["pinning-operators"])


def test_back_end_is_run_on_signs_that_the_example_lacks(load, monkeypatch):
    run = onnx.run_session
    monkeypatch.setattr(onnx, "run_session", lambda *args: [abs(each) for each in run(*args)])
    with pytest.raises(autofix.RepairError, match="onnx model"):
        autofix.repair(**job_for(load, "def forward(self, x):\n    return x * 2", "torch.rand(5, 4)"), target="onnx")


def test_operators_that_onnx_reads_otherwise_keep_torchs_meaning(load):
    source = "def forward(self, x):\n    angle = torch.atan2(x[:, 0], x[:, 1])\n    return angle, x[:, 2] // 0.1"
    job = job_for(load, source, "torch.rand(2, 4)")
    report = autofix.report(autofix.repair(**job, examples=40, target="onnx"))
    x = torch.tensor([[0.0, -1, 2, 0], [0, 0, -0.3, 0]])
    got = torch.onnx.export(report.exported_program, verbose=False)(x)
    torch.testing.assert_close(tuple(got), job["mod"](x))


def test_conversion_that_is_not_idle_fails_the_export(load):
    source = "def forward(self, x):\n    return self.linear.to(x.dtype)(x)"
    fixed = autofix.repair(**job_for(load, source, *ROWS), examples=12)
    with pytest.raises(AssertionError, match="convert the module before exporting it"):
        torch.export.export(fixed, (torch.ones(3, 4, dtype=torch.float64),))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.long])
def test_linspace_rounds_like_torchs_kernel(monkeypatch, dtype):
    monkeypatch.setattr(torch.compiler, "is_exporting", lambda: True)
    for steps in range(1, 60):
        for ends in ((0, 1), (-7, 31), (0.3, 77.7)):
            assert torch.equal(_linspace(*ends, steps, dtype), torch.linspace(*ends, steps, dtype=dtype))


def test_value_that_outlives_an_iteration_is_not_vectorised(load):
    source = """
        def forward(self, ids):
            kept = []
            last = 0
            for i in ids.tolist():
                if i != 777777:
                    last = i
                kept.append(last)
            return torch.tensor(kept)
    """
    with pytest.raises(autofix.RepairError) as refusal:
        autofix.repair(**job_for(load, source, *IDS), examples=12, select=["length-loop"])
    assert "is not arithmetic on one number" in refusal.value.report.declined["length-loop"]


def test_onnx_compares_and_floors_as_python_and_torch_do(load):
    source = """
        def forward(self, x):
            cells = torch.div(x, 0.16, rounding_mode="floor").long()
            return cells, x % 0.1, (x > 0).sum().double() >= 0.55 * x.shape[0]
    """
    job = job_for(load, source, "torch.randn(5)", "({0: torch.export.Dim('n', min=2, max=128)},)")
    report = autofix.report(autofix.repair(**job, examples=12, target="onnx"))
    x = torch.arange(-44, 56) * 0.16
    got = torch.onnx.export(report.exported_program, verbose=False)(x)
    torch.testing.assert_close(tuple(got), job["mod"](x))


def test_back_ends_own_integers_are_no_noise(load, monkeypatch):
    monkeypatch.setattr(onnx_differences, "other_meaning", lambda node: None)
    job = job_for(load, "def forward(self, x):\n    return (x // 0.1).long(), x.tanh()", "torch.randn(50, 4)")
    with pytest.raises(autofix.RepairError, match=r"onnx model: output\[0\] differs"):
        autofix.repair(**job, examples=60, target="onnx")


def test_unreached_branch_is_forced_on_the_back_end(load, monkeypatch):
    monkeypatch.setattr(
        onnx_differences, "other_meaning", lambda node: None
    )  # as for a difference that nobody knows of yet
    source = """
        def forward(self, x):
            return F.avg_pool2d(x, 2, divisor_override=1) if (x.sum() - 33.3).abs() < 1e-9 else F.avg_pool2d(x, 2)
    """
    assert verdict_of(job_for(load, source, "torch.randn(2, 1, 4, 4)", ROWS[1]), target="onnx")[0] == "inconclusive"


def test_range_from_zero_is_quoted_as_declared(load):
    job = job_for(load, "def forward(self, x):\n    return x * 2", ROWS[0], "({0: torch.export.Dim('n', max=9)},)")
    assert "n from 1 to 9 (declared: 0 to 9)" in str(autofix.report(autofix.repair(**job, examples=12)))


@pytest.mark.parametrize(("most", "verdict"), [(64, "verified"), (3000, "inconclusive")])
def test_numpys_running_sum_is_inconclusive_over_a_long_axis(load, most, verdict):
    source = "def forward(self, x):\n    return torch.from_numpy(np.cumsum(x.numpy()))"
    job = job_for(load, source, "torch.rand(5)", f"({{0: torch.export.Dim('n', min=2, max={most})}},)")
    assert verdict_of(job, select=["numpy-to-torch"])[0] == verdict


def test_numpy_mean_down_a_long_column_is_inconclusive(load):
    source = "def forward(self, x):\n    return torch.from_numpy(x.numpy().mean(axis=0))"
    with pytest.raises(autofix.RepairError, match="drift apart"):
        autofix.repair(**job_for(load, source, ROWS[0], "({0: torch.export.Dim('rows')},)"), examples=12)


def test_float64_times_a_python_float_is_not_floored_on_onnx(load):
    job = job_for(load, "def forward(self, x):\n    return (x.clamp(0, 99).double() * 0.29).floor()", *IDS)
    with pytest.raises(autofix.RepairError, match="computes Python floats in float32"):
        autofix.repair(**job, examples=12, target="onnx")


def test_spelled_out_attention_spreads_nan_as_its_definition_does():
    query, key = torch.ones(1, 1, 2, 4), torch.tensor([[[[1.0] * 4, [torch.nan] * 4]]])
    with sdpa_kernel(SDPBackend.MATH):
        want = torch.nn.functional.scaled_dot_product_attention(query, key, query, is_causal=True)
    with as_if_exporting():
        torch.testing.assert_close(_attention(query, key, query, is_causal=True), want, equal_nan=True)


def test_handler_of_a_distributions_validation_is_inconclusive(load):
    source = """
        def forward(self, x):
            try:
                return torch.distributions.Normal(x, x.abs() + 1, validate_args=False).entropy()
            except ValueError:
                return x
        """
    found, notes = verdict_of(job_for(load, source, *ROWS))
    assert found == "inconclusive" and "export drops this handler" in notes


def test_running_product_stays_zero_where_the_later_entries_overflow():
    values = torch.tensor([2.0, 0] + [1e30] * 30)
    with as_if_exporting():
        assert _cumprod(values, 0).tolist() == [2] + [0] * 31


def test_coalesced_entries_are_a_copy():
    with as_if_exporting():
        matrix = _sparse_method(_sparse_matrix(torch.tensor([[0], [0]]), values := torch.ones(1), (1, 1)), "coalesce")
    values.zero_()
    assert _sparse_product(matrix, torch.ones(1, 1)).tolist() == [[1]]


@pytest.mark.parametrize(("result", "verdict"), [("a + top", "inconclusive"), ("top", "unchanged")])
def test_write_to_what_max_chose_is_inconclusive_if_the_operand_is_read(load, result, verdict):
    source = f"""
        def forward(self, ids):
            a = ids[0] * 2
            top = max(a, ids[1] * 2)
            top *= ids[2] ** 2 % 99991 != 87165
            return {result}
    """
    assert verdict_of(job_for(load, source, IDS[0]))[0] == verdict


@pytest.mark.parametrize("test", ["count * 7 == 70_007 * 11", "count**2 % 99991 == 87165"])
def test_rare_number_is_not_assumed_away_as_if_it_were_an_empty_segment(load, test):
    source = f"""
        def scale(self, count):
            return 3 if {test} else 2

        def forward(self, ids):
            count = (ids[0] * ids[1] % 1_000_003).item()
            return ids * self.scale(count)
    """
    with pytest.raises(autofix.RepairError):
        autofix.repair(**job_for(load, source, *IDS), select=["size-check"], examples=12)


def test_check_is_not_enforced_by_a_failure_at_0_alone(load):
    source = """
        def scale(self, count):
            return (3 if count % 1013 == 0 else 2) * (1000 // count)

        def forward(self, ids):
            count = (ids[0] * ids[1] % 1_000_003).item()
            return ids * self.scale(count)
    """
    with pytest.raises(autofix.RepairError):
        autofix.repair(**job_for(load, source, *IDS), select=["size-check"], examples=12)


def test_library_that_tests_for_one_count_of_rows_does_not_run_on_the_whole(load, monkeypatch):
    monkeypatch.setattr("autofix.patterns.ragged.pieces.is_installed", lambda path: True)
    source = """
        def work(self, rows):
            return rows + 1 if rows.shape[0] == 100_003 else rows * 2

        def forward(self, x):
            return torch.cat([self.work(part) for part in x.split(4)])
    """
    job = job_for(load, source, "torch.randn(9, 4)", "({0: n},)")
    with pytest.raises(autofix.RepairError, match="tests the count of rows"):
        autofix.repair(**job, select=["micro-batches"], examples=12)


CHANGES = {
    "list": ("[3]", "items.insert(0, 1)"),
    "set": ("set()", "items.add(len(items))"),
    "deque": ("collections.deque(range(100))", "items.popleft()"),
    "heap": ("[3]", "heapq.heappush(items, 1)"),
}
USES = {
    "numbers": "torch.tensor([n + self.count(items) for n in x.argmax(1).tolist()])",
    "rows": "torch.cat([part * self.count(items) for part in x.split(2)])",
}


@pytest.mark.parametrize(
    ("change", "use"),
    [("set", "numbers"), ("list", "rows")]
    + [pytest.param(each, "numbers", marks=pytest.mark.breadth) for each in ("deque", "heap")],
)
def test_loop_stays_a_loop_if_another_flag_would_change_a_container(load, change, use):
    items, edit = CHANGES[change]
    source = f"""
        def count(self, items):
            import heapq
            if self.drains:
                {edit}
            return len(items)

        def forward(self, x):
            items = {items}
            return {USES[use]}
    """
    job = job_for(load, source, "torch.randn(5, 4)", "({0: n},)", "drains=False")
    fixed = autofix.repair(**job, examples=8)
    fixed.drains = job["mod"].drains = True
    torch.testing.assert_close(fixed(*job["args"]), job["mod"](*job["args"]))


def test_options_that_a_helper_pops_from_its_own_dict_keep_no_loop(load):
    source = """
        def gain(self, options):
            return options.pop("gain")

        def scaled(self, rows, **options):
            return rows * self.gain(options)

        def forward(self, x):
            options = {"gain": 2}
            return torch.stack([self.scaled(row, **options) for row in x])
    """
    fixed = autofix.repair(**job_for(load, source, "torch.randn(5, 4)", "({0: n},)"), examples=8)
    assert [fix.pattern for fix in autofix.report(fixed).fixes] == ["all-at-once"]


def test_own_function_named_like_a_helper_is_not_taken_for_it(load):
    source = """
        def forward(self, x):
            def _padding_to(size, rows):
                return rows.shape[0] - size

            return torch.tensor([2 * i for i in range(_padding_to(61, x))] + [1])
    """
    job = job_for(load, source, "torch.randn(63, 4)", "({0: n},)")
    assert exported(autofix.repair(**job, examples=8), job)(torch.randn(3, 4)).tolist() == [1]
