"""Work that a model skips unless it is needed, and branches on padded sizes."""

import pytest
import torch
from support import HEADER, exported, job_for, patterns_of, verified

import autofix

ROWS = "torch.randn(11, 4)", "({0: n},)"
PADDINGS = {
    "early return": """
        def forward(self, x):
            if x.shape[0] % 4 == 0:
                return x
            padded = F.pad(x, (0, 0, 0, 4 - x.shape[0] % 4))
            return padded
        """,
    "either of two amounts": """
        def forward(self, x):
            rows, columns = -x.shape[0] % 4, -x.shape[0] % 3
            if rows or columns > 0:
                return F.pad(x, (0, columns, 0, rows))
            return x
        """,
    "size set in both branches": """
        def forward(self, x):
            if x.shape[0] % 4 != 0:
                spare = 4 - x.shape[0] % 4
                size = x.shape[0] + spare
                x = F.pad(x, (0, 0, 0, spare))
            else:
                size = x.shape[0]
            return x + size
        """,
    "size rounded up": """
        def forward(self, x):
            if x.shape[0] % 4 != 0:
                size = (x.shape[0] // 4 + 1) * 4
                y = torch.cat([x, torch.zeros([size - x.shape[0], 4]).to(x.device)], dim=0)
            else:
                size = x.shape[0]
                y = x
            return y + size
        """,
    "too short to reflect": """
        def forward(self, x):
            extra = 0
            if x.shape[0] <= 6:
                extra = 6 - x.shape[0] + 1
                x = F.pad(x, (0, 0, 0, extra))
            return x + extra
        """,
    "padded in the else": """
        def forward(self, x):
            if x.shape[0] % 4 == 0:
                y = x
            else:
                y = F.pad(x, (0, 0, 0, 4 - x.shape[0] % 4))
            return y + 1
        """,
    "whole block where only the other test holds": """
        def forward(self, x):
            if x.shape[0] % 4 or x.shape[0] // 60:
                x = F.pad(x, (0, 0, 0, 4 - x.shape[0] % 4))
            return x + 1
        """,
    "logged, with an input that is left out": """
        def forward(self, x, places=None):
            spare = -x.shape[0] % 4
            if spare > 0:
                logging.getLogger(__name__).debug("padding")
                if places is not None:
                    places = torch.cat([places, places.max() + 1 + torch.arange(spare)])
                x = F.pad(x, (0, 0, 0, spare))
            return x if places is None else x + places[:, None]
        """,
}


def assert_same(job, fixed, *inputs):
    program = exported(fixed, job)
    for x in inputs:
        torch.testing.assert_close(program(x), job["mod"](x))
        torch.testing.assert_close(fixed(x), job["mod"](x))


@pytest.mark.parametrize("source", PADDINGS.values(), ids=PADDINGS)
def test_padding_by_zero_needs_no_branch(load, source):
    job = job_for(load, source, *ROWS)
    fixed = autofix.repair(**job, examples=12)
    assert patterns_of(autofix.report(fixed))[0] == "needless-branch"
    assert_same(job, fixed, torch.randn(12, 4), torch.randn(5, 4), torch.randn(60, 4))


def test_input_that_was_left_out_is_still_padded_only_if_needed(load):
    job = job_for(load, PADDINGS["logged, with an input that is left out"], *ROWS)
    fixed = autofix.repair(**job, examples=12)
    assert fixed(torch.zeros(3, 4), torch.arange(3))[:, 0].tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("other", ["x.shape[0] + 1", "4"])
def test_other_branch_that_gives_something_else_stays(load, other):
    job = job_for(load, PADDINGS["size set in both branches"].replace("= x.shape[0]\n", f"= {other}\n"), *ROWS)
    with pytest.raises(autofix.RepairError, match="may change something where the test is false"):
        autofix.repair(**job, examples=12, select=["needless-branch"])


def test_test_that_no_size_makes_false_is_verified(load):
    source = """
        def forward(self, x):
            rest = x.shape[0] % 4
            x = torch.cat([x.T, torch.zeros(4, rest)], 1).cumsum(1).T
            if rest < 4:
                x = F.pad(x, (0, 0, 0, 4 - rest))
            return x
        """
    job = job_for(load, source, *ROWS)
    fixed = autofix.repair(**job, examples=12)
    assert "needless-branch" in patterns_of(autofix.report(fixed))
    assert_same(job, fixed, torch.randn(12, 4), torch.randn(7, 4))


def test_lookup_beside_an_empty_selection_is_still_skipped(load):
    source = """
        def forward(self, x, slot):
            chosen, y = x[:, 0] > 0, x.clone()
            if chosen.any():
                y[chosen] = x[chosen] + self.table(slot)
            return y
        """
    job = job_for(load, source, "torch.randn(5, 4), torch.tensor([3])", "({0: n}, None)", "table=nn.Embedding(8, 4)")
    program = exported(autofix.repair(**job, examples=12), job)
    assert program(-torch.ones(2, 4), torch.tensor([-1])).tolist() == [[-1] * 4] * 2


def test_chained_comparison_stops_before_it_divides_by_zero(load):
    source = """
        def forward(self, x):
            period = (x[0, 0] != 7.25).long().item() * 3
            return x + 1 if 0 < period <= x.shape[0] // period else x
        """
    job = job_for(load, source, *ROWS)
    assert_same(job, autofix.repair(**job, examples=12), torch.full((9, 4), 7.25), torch.ones(9, 4))


def test_exponent_that_may_be_negative_is_a_listed_assumption(load):
    source = "def forward(self, x):\n    return x * 10 ** (2 - (x[0, 0] > 0).long().item())"
    report = autofix.report(autofix.repair(**job_for(load, source, *ROWS), examples=12))
    assert ["stays within int64 and has no negative exponent" in each for each in report.assumptions] == [True]


def test_branch_on_a_tensor_with_an_unbacked_inner_size(load):
    source = """
        def forward(self, x):
            x = x.T[:, x[:, 0] > 0]
            if x.sum() > 0:
                x = x * 2
            return x
        """
    job = job_for(load, source, *ROWS)
    fixed = autofix.repair(**job, examples=12, select=["branch-to-cond"])
    assert_same(job, fixed, torch.ones(3, 4), -torch.ones(3, 4))


def test_branch_reads_an_amount_that_an_earlier_fix_hid(load):
    source = """
        def forward(self, x):
            spare = -x.shape[0] % 4
            y = F.pad(x, (0, 0, 0, spare)).view(-1, 4, 4).transpose(0, 1).flatten(1).sum(1)
            if x.sum() > 0:
                y = y + spare
            return y
        """
    job = job_for(load, source, *ROWS)
    fixed = autofix.repair(**job, examples=12, select=["branch-to-cond", "whole-blocks"])
    assert_same(job, fixed, torch.ones(3, 4), -torch.ones(9, 4))


def test_function_that_is_named_to_fx_wrap_is_patched(load):
    module = load(f"""{HEADER}
def gated(x):
    return x * 2 if x.sum() > 0 else x

torch.fx.wrap("gated")

class Model(nn.Module):
    def forward(self, x):
        return gated(x)
""")
    job = {"mod": module.Model(), "args": (torch.ones(3),)}
    assert_same(job, autofix.repair(**job, examples=12), torch.ones(3), -torch.ones(3))


@pytest.mark.breadth
def test_flag_passed_to_a_layer_whose_checks_compare_with_a_tensor(load):
    source = """
        def attend(self, x, marked, has_marked):
            if has_marked:
                count = marked.long().sum()
                picked = x.new_zeros(count, 4) + x.mean(0)
                assert list(picked.size()) == [count, 4]
            x = self.linear(x)
            return (x + picked.sum(0) if has_marked else x).T

        def forward(self, x):
            marked = x[:, 0] > 1
            return self.attend(x, marked, marked.any().item())
        """
    job = job_for(load, source, *ROWS)
    assert_same(job, autofix.repair(**job, examples=12), torch.full((3, 4), 2.0), torch.ones(5, 4))


def test_truncated_quotient_of_an_unbacked_size(load):
    source = """
        def forward(self, x):
            kept = x[x[:, 0] > 0]
            return kept.new_ones((torch.div(kept.shape[0] * 4, 2, rounding_mode="trunc") + 1, 2)).unfold(1, 2, 2)
        """
    job = job_for(load, source, *ROWS)
    assert_same(job, autofix.repair(**job, examples=12), torch.ones(3, 4), -torch.ones(5, 4))


def test_input_that_holds_mask_fills_is_fuzzed(load):
    source = "def forward(self, x):\n    return x.softmax(1) if x[0, 0] > 0 else x.softmax(0)"
    job = job_for(load, source, "torch.randn(5, 4).index_fill(1, torch.tensor([3]), torch.finfo().min)", ROWS[1])
    assert_same(job, autofix.repair(**job, examples=60), torch.ones(3, 4), -torch.ones(3, 4))


def test_branch_calls_the_parent_of_a_recurrent_layer(load):
    module = load(f"""{HEADER}
class Plain(nn.GRU):
    pass

class Model(nn.LSTM):
    def __init__(self):
        super().__init__(4, 4)
        self.plain = Plain(4, 4)

    def forward(self, x):
        if x.sum() > 0:
            x = x * super().get_expected_hidden_size(x, None)[2]
        return self.plain(super().forward(x)[0])[0]
""")
    job = {"mod": module.Model().eval(), "args": (torch.ones(5, 2, 4),), "dynamic_shapes": ({0: module.n},)}
    assert_same(job, autofix.repair(**job, examples=12), torch.ones(3, 2, 4), -torch.ones(7, 2, 4))


def test_early_return_before_settings_that_have_no_else(load):
    source = """
        def forward(self, x):
            if x.sum() > 0:
                return x
            if self.training:
                y = x + 1
            elif not self.training:
                y = x * 2
            return y
        """
    job = job_for(load, source, *ROWS)
    assert_same(job, autofix.repair(**job, examples=12), torch.ones(3, 4), -torch.ones(7, 4))


def test_alias_from_the_other_branch_still_sees_a_later_write(load):
    source = """
        def forward(self, x):
            x = x + 1
            if x.shape[0] % 4:
                y = F.pad(x, (0, 0, 0, 4 - x.shape[0] % 4))
            else:
                y = x
            x.clamp_(max=1e30)
            return y
        """
    with pytest.raises(autofix.RepairError, match="may change something where the test is false"):
        autofix.repair(**job_for(load, source, *ROWS), examples=24, select=["needless-branch"])


@pytest.mark.breadth
def test_rows_selected_before_a_branch_are_not_stored_through_a_cleared_mask(load):
    code = """
    def forward(self, x):
        mask = (x.nan_to_num(0, 0, 0).clamp(-9, 9) * 1e4).long() * 7919 % 100003 != 7919
        chosen, y = x[mask], x.clone()
        if chosen.shape[0] * 7 % 23 != 14:
            y[mask] = chosen * 2
        return y
    """
    job = job_for(load, code, "torch.randn(5)")
    program = exported(autofix.repair(**job, examples=12, allow_inconclusive=True), job)
    x = torch.tensor([1.5e-4, 1.5e-4, 1.5e-4, 1, 2])
    assert torch.equal(program(x), x)


@pytest.mark.breadth
def test_method_that_only_fills_in_its_own_default_may_run_untaken(load):
    code = """
    def settle(self):
        self.gain = self.gain or 2

    def forward(self, x):
        if x.sum() > 0:
            self.settle()
            x = x * self.gain
        return x
    """
    job = job_for(load, code, "torch.ones(2)", layers="gain=2")
    program = exported(autofix.repair(**job, examples=12, select=["branch-to-select"]), job)
    assert [program(torch.full((2,), value))[0] for value in (3.0, -3.0)] == [6, -3]


def test_rows_found_by_an_integer_mask_need_no_branch(load):
    source = """
        def forward(self, x):
            y, hits = torch.zeros_like(x), (x[:, 0] > 0).long()
            if (x[:, 1] > 0).sum() > 0:
                (rows,) = torch.where(hits)
                y.index_add_(0, rows, self.linear(x[rows]))
            return y
        """
    job = job_for(load, source, *ROWS)
    fixed = autofix.repair(**job, examples=12)
    assert patterns_of(autofix.report(fixed)) == ["needless-branch"]
    assert_same(job, fixed, torch.ones(3, 4), torch.tensor([[1.0, -1, 0, 0]] * 3))


def test_expert_whose_index_stays_a_tensor_needs_no_branch(load):
    source = """
        def forward(self, x):
            y, masks = torch.zeros_like(x), F.one_hot(x[:, :2].argmax(1), 2).T
            for expert in masks.sum(1).nonzero():
                (rows,) = torch.where(masks[expert].squeeze(0))
                y.index_add_(0, rows, self.experts[expert[0]](x[rows]))
            return y
        """
    job = job_for(load, source, *ROWS, "experts=nn.ModuleList([nn.Linear(4, 4), nn.Linear(4, 4)])")
    fixed = autofix.repair(**job, examples=12)
    assert patterns_of(autofix.report(fixed)) == ["loop-over-all", "needless-branch"]
    assert_same(job, fixed, torch.randn(12, 4), torch.eye(4)[[1, 1, 1]])


@pytest.mark.breadth
@pytest.mark.parametrize(
    ("rows", "pattern"),
    [
        ("x.new_ones(count.item(), 4)", "branch-to-cond"),
        ("picked.sign()", "needless-branch"),
    ],
)
def test_rows_for_an_empty_mask_are_stored_only_if_it_selected_them(load, rows, pattern):
    source = f"""
        def forward(self, x):
            chosen, y = x[:, 0] > 1, x.clone()
            picked = x[chosen]
            count = chosen.sum() + 2 * (x[0, 1].exp().sin() == torch.tensor(-7.5).exp().sin())
            rows = {rows}
            if chosen.any():
                y[chosen] = rows
            return y
        """
    fixed = autofix.repair(**job_for(load, source, "torch.randn(3, 4) + 1"), examples=12)
    assert patterns_of(autofix.report(fixed)) == [pattern]
    rare = torch.full((3, 4), -7.5)
    assert verified(fixed)(rare).equal(rare)


@pytest.mark.breadth
def test_mask_that_the_branch_changes_is_not_cleared(load):
    source = """
        def forward(self, x):
            pending = x[:, 0] > 0
            if x.shape[0] % 3:
                pending[pending] = x[0, 1].exp().sin() != torch.tensor(-7.5).exp().sin()
            return pending
        """
    fixed = autofix.repair(**job_for(load, source, *ROWS), examples=8)
    assert verified(fixed)(torch.tensor([[1.0, -7.5, 0, 0]] * 2)).tolist() == [False, False]


@pytest.mark.breadth
@pytest.mark.parametrize("store", ["y[0, 0], picked = 1.0, x[rows]", "y[rows, next(columns)] = 1.0"])
def test_store_with_another_effect_keeps_its_branch(load, store):
    source = f"""
        def forward(self, x):
            y, columns, rows = x.clone(), iter(range(4)), (x[:, 0] > 0).nonzero()[:, 0]
            if rows.numel() > 0:
                {store}
            return y * next(columns)
        """
    with pytest.raises(autofix.RepairError, match="may change something where the test is false"):
        autofix.repair(**job_for(load, source, "torch.ones(3, 4)"), select=["needless-branch"], examples=8)


@pytest.mark.breadth
def test_index_past_the_table_that_returns_is_checked(load):
    source = """
        def forward(self, x):
            overflow = 4 * (x.exp().sin() == torch.tensor(-7.5).exp().sin()) - 2
            for expert in torch.stack([x.tanh(), -x.tanh(), overflow]).argmax(0).unique().tolist():
                if expert == 0:
                    continue
                elif expert >= len(self.experts):
                    return -x
                x = self.experts[expert](x)
            return x
        """
    job = job_for(load, source, "-torch.ones(3)", layers="experts=nn.ModuleList([nn.Tanh(), nn.ReLU()])")
    with pytest.raises(autofix.RepairError) as refusal:
        autofix.repair(**job, select=["loop-over-all"], examples=8)
    assert "(chosen < len(self.experts))" in refusal.value.report.diff


@pytest.mark.breadth
def test_division_is_skipped_where_the_caller_selects_no_items(load):
    source = """
        def scaled(self, lengths, count):
            return torch.tensor([n + 12 // (count - 1009) for n in lengths.tolist()], dtype=torch.long)

        def forward(self, lengths, count):
            return self.scaled(lengths[lengths > 0], count.item())
        """
    job = job_for(load, source, "torch.tensor([3, 1, 4, 2]), torch.tensor(2)", "({0: n}, None)")
    program = verified(autofix.repair(**job, examples=8))
    assert program(torch.tensor([0, 0]), torch.tensor(1009)).tolist() == []
    assert program(torch.tensor([5, 0]), torch.tensor(1012)).tolist() == [9]
