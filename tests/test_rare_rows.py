"""Models that differ only on one row of a large buffer. The patterns must be right without an input that reaches it."""

import contextlib
import math

import pytest
import torch
from support import exported, job_for, model_source, verified

import autofix
from autofix.inputs.rare_ids import unusual_rows
from autofix.running import suite

RARE = 91_337
INPUTS = "torch.randn(5, 4), torch.tensor([4211, 17])", "({0: n}, None)"


def table(usual, rare):
    return f"linear=nn.Linear(4, 4), table=nn.Buffer(({usual}).index_fill(0, torch.tensor({RARE}), {rare}))"


FLAGS = table("torch.zeros(100_000, dtype=torch.bool)", True)
COUNTS = table("1 + torch.arange(100_000) % 3", 0)
ROUTES = table("torch.arange(100_000) % 2", 2) + ", all=nn.ModuleList([nn.Tanh(), nn.ELU()])"
slow = pytest.mark.breadth


@pytest.fixture
def unaimed(monkeypatch):
    monkeypatch.setattr(suite, "rare_id_samples", lambda *_: ())


def repair(load, source, layers, **options):
    job = job_for(load, source, *INPUTS, layers)
    return job, autofix.repair(**job, examples=16, **options)


# fmt: off
EXACT = {
    "None after no iterations": pytest.param(COUNTS, """
        def forward(self, x, ids):
            summary = None
            for _ in range(self.table[ids[1]].item()):
                summary = x[0] if summary is None else self.linear(summary)
            return x[-1] * 2 if summary is None else summary
    """, marks=slow),
    "one row after no iterations": pytest.param(COUNTS, """
        def forward(self, x, ids):
            memory = x.new_ones(1, 4)
            for _ in range(self.table[ids[1]].item()):
                memory = self.linear(memory) + x
            return torch.cat([memory, x]).mean(0)
    """, marks=slow),
    "shifted lookup": pytest.param(ROUTES, """
        def forward(self, x, ids):
            for index in (self.table[ids][:, None] == torch.arange(3)).any(0).nonzero().flatten().tolist():
                if index == 0:
                    continue
                x = self.all[index - 1](x)
            return x
    """, marks=slow),
    "method that reads what the branch stored": (FLAGS, """
        def scaled(self, x):
            return x * self.gain
        def forward(self, x, ids):
            self.gain = x.new_ones(4)
            if self.table[ids].any():
                self.gain = x[0]
                x = self.scaled(x)
            return x
    """),
    "statistic that a rare method reads": pytest.param(FLAGS + ", peak=1.0", """
        def damped(self, x):
            return x / self.peak
        def forward(self, x, ids):
            self.peak = float(x.abs().max())
            is_loud = self.table[ids].any()
            return self.damped(x) if is_loud else x
    """, marks=slow),
    "pieces that are joined twice": (FLAGS, """
        def pieces(self, x):
            return {"rows": list(x * 2)}
        def forward(self, x, ids):
            pieces = self.pieces(x)
            clean, masked = torch.cat(pieces["rows"]), torch.cat(pieces["rows"])
            return clean, masked.masked_fill_(self.table[ids].any(), 0)
    """),
    "max past a NaN": (table("torch.rand(100_000)", "math.nan"), """
        def forward(self, x, ids):
            return x * max(self.table[ids].repeat(x.shape[0]).tolist())
    """),
    "capped power": (table("torch.arange(100_000) % 9", 70), """
        def forward(self, x, ids):
            return torch.tensor([min(2**count, 99) for count in self.table[ids].repeat(x.shape[0]).tolist()])
    """),
    "numpy's division by 0": (COUNTS, """
        def forward(self, x, ids):
            counts = self.table[ids].numpy()
            share = counts.sum()
            share /= counts.min()
            return x * float(counts.min() / counts[1]), x * float(share), torch.from_numpy(7 // counts + 7 % counts)
    """),
    "TorchScript's division by 0": (COUNTS, """
        @staticmethod
        @torch.jit.script
        def levelled(x, level):
            return x * (1.0 / float(level.item()))
        def forward(self, x, ids):
            return self.levelled(x, self.table[ids[1]])
    """),
    "rows of an empty selection are not reshaped": pytest.param(FLAGS, """
        def forward(self, x, ids):
            y, rows = x.clone(), (~self.table[ids[1]]).expand(x.shape[0]).nonzero()[:, 0]
            if rows.shape[0]:
                y[rows] = self.linear(x[rows].reshape(rows.shape[0], -1))
            return y
    """, marks=pytest.mark.breadth),
    "limit in one branch": pytest.param(FLAGS + ", positions=torch.randn(20, 4)", """
        def forward(self, x, ids):
            if not self.table[ids].any():
                x = x + self.positions[: x.shape[0]]
            return x
    """, marks=slow),
    "loop variable with the name of an earlier tensor": pytest.param(FLAGS, """
        def forward(self, x, ids):
            steps = 1 + torch.arange(x.shape[0]) % 5
            played = torch.where(self.table[ids[1:]], steps.flip(0), steps)
            frames = [self.linear(row.expand(steps, -1)) for row, steps in zip(x, played.tolist())]
            return torch.cat(frames), torch.stack([each.sum(0) for each in frames])
    """, marks=slow),
    "width that changes once the windows are cut": pytest.param(FLAGS, """
        def forward(self, x, ids):
            width, padded = 2, F.pad(x, (0, 0, 0, 4))
            windows = [padded[start : start + width] for start in range(x.shape[0])]
            width = 2 + self.table[ids].sum().item()
            return torch.stack(windows).sum(1) / width
    """, marks=slow),
    "ends that are assigned at once": pytest.param(FLAGS, """
        def forward(self, x, ids):
            skip, padded, out = self.table[ids].sum().item(), F.pad(x, (0, 0, 0, 5)), []
            for start in range(x.shape[0]):
                start, end = start + skip, start + 3
                out.append(padded[start:end])
            return torch.stack(out).sum(1)
    """, marks=slow),
    "step that holds a min": pytest.param(FLAGS, """
        def forward(self, x, ids):
            parts = [self.linear(x[i : i + min(4, 8)]) for i in range(0, x.shape[0] - 2, min(4, 8))]
            return torch.stack([x.sum(0), torch.cat(parts).sum(0)])[self.table[ids[1:]].long()]
    """, marks=slow),
    "order from a property that draws": pytest.param(FLAGS, """
        @property
        def shuffled(self):
            return torch.rand(4).argsort()
        def forward(self, x, ids):
            order = self.shuffled[: x.shape[0]].tolist()
            return x + (x[order] - x[order]).abs().sum() * self.table[ids].sum()
    """, marks=slow),
    "flags beside an iteration's integer": pytest.param(FLAGS, """
        def forward(self, x, ids):
            lengths, shares = 1 + x.argmax(1), []
            quorums = lengths % 2 + self.table[ids].sum()
            for row, length, quorum in zip(x, lengths.tolist(), quorums.tolist()):
                shares.append(((row[:length] > 0) >= quorum).float().mean(0))
            return torch.stack(shares)
    """, marks=slow),
    "numbers that change once the items are made": pytest.param(FLAGS, """
        def forward(self, x, ids):
            k, lengths = 1, 2 + x.argmax(1) % 3
            spreads = [row[:length].var(correction=k) for row, length in zip(x, lengths.tolist())]
            heads = [x[i, :k] for i in range(x.shape[0])]
            fills = [torch.tensor([k] * length, dtype=torch.long) for length in lengths.tolist()]
            k = 1 - self.table[ids].sum().item()
            return torch.stack(spreads) * k, torch.stack(spreads), torch.stack(heads), pad_sequence(fills)
    """, marks=slow),
    "noisy order that a loop reads again": pytest.param(FLAGS, """
        def forward(self, x, ids):
            order = F.dropout(x * self.table[ids[1:]])[:, 0].argsort().tolist()
            views = []
            for scale in (1, 2):
                views.append(x[order] * scale)
            return views[1] - 2 * views[0]
    """, marks=slow),
    "table of traced floats": pytest.param(COUNTS, """
        def forward(self, x, ids):
            base = (0.5 + 0.5 * self.table[ids[1]].clamp(max=1)).item()
            gains = [base, 3 * base, 5 * base, 7 * base]
            return x * gains[x[0].argmax().item()]
    """, marks=slow),
    "one row that take_along_dim broadcasts": pytest.param(FLAGS, """
        def forward(self, x, ids):
            kept = x[torch.arange(1 + (x.shape[0] - 1) * (~self.table[ids[1]]).long().item())]
            return torch.take_along_dim(kept, x.argsort(1), dim=1)
    """, marks=slow),
    "no rows for a branch that needs some": pytest.param(FLAGS, """
        def forward(self, x, ids):
            kept = x[(~self.table[ids[1]]).expand(x.shape[0])]
            if kept.shape[0] == 0:
                return x.new_zeros(4)
            return kept.reshape(kept.shape[0], -1).sum(0)
    """, marks=slow),
}
ASSUMED = {
    "runs at least once": (COUNTS, """
        def forward(self, x, ids):
            last = None
            for _ in range(self.table[ids[1]].item()):
                last = x = self.linear(x)
            return last
    """),
    "the loop that sets `state`": (COUNTS, """
        def forward(self, x, ids):
            first = self.linear(x)
            state = first
            for _ in range(0, self.table[ids[1]].item()):
                state = self.linear(state)
            state -= 1
            return state + first
    """),
    "within int64": (table("torch.arange(100_000) % 9", 70), """
        def forward(self, x, ids):
            return torch.tensor([3**count % 7 for count in self.table[ids].repeat(x.shape[0]).tolist()])
    """),
}
DOUBTED = {
    "in TorchScript": (COUNTS, """
        @staticmethod
        @torch.jit.script
        def levelled(x, level):
            return x * math.log(float(level.item()))
        def forward(self, x, ids):
            return self.levelled(x, self.table[ids[1]])
    """),
    "misses a later write": (COUNTS + ", all=nn.ModuleList([nn.Identity(), nn.SiLU(), nn.ELU(), nn.GELU()])", """
        def forward(self, x, ids):
            hidden = self.linear(x)
            adapted = self.all[self.table[ids[1]]](hidden)
            adapted *= 2
            return adapted + hidden
    """),
    "its key does not hold": ("ramps={}", """
        def forward(self, x, ids):
            return x + self.ramps.setdefault(x.shape[0] * 2, torch.arange(x.shape[0])[:, None])
    """),
    "for which `rows.shape[0]`": (FLAGS, """
        def forward(self, x, ids):
            y, rows = x.clone(), (~self.table[ids[1]]).expand(x.shape[0]).nonzero()[:, 0]
            if rows.shape[0]:
                y[rows] = self.linear(x[rows])
            return y
    """),
    "runs on after the loop is left": (FLAGS, """
        def stages(self, x, seen):
            for _ in range(2):
                x = self.linear(x)
                seen.append(x)
                yield x
        def forward(self, x, ids):
            seen = []
            for hidden in self.stages(x, seen):
                if self.table[ids].any():
                    break
            return hidden * len(seen)
    """),
    "may stop early": (COUNTS, """
        def entries(self, x, ids):
            for row in x:
                yield row * self.table[ids[:1]]
        def forward(self, x, ids):
            total = x.new_zeros(4)
            for entry in self.entries(x, ids):
                total = total + entry
                if total.sum() > 1:
                    break
            return total
    """),
}
# fmt: on


@pytest.mark.parametrize(("layers", "source"), EXACT.values(), ids=EXACT)
def test_repair_is_right_on_the_rare_row(load, unaimed, layers, source):
    job, fixed = repair(load, source, layers)
    rare = torch.randn(25, 4), torch.tensor([5, RARE])
    for module in (fixed, verified(fixed)):
        torch.testing.assert_close(module(*rare), job["mod"](*rare), equal_nan=True)


@pytest.mark.breadth
@pytest.mark.parametrize("fact", ASSUMED)
def test_assumption_is_listed_and_checked(load, unaimed, fact):
    job, fixed = repair(load, *ASSUMED[fact][::-1])
    assert fact in " ".join(autofix.report(fixed).assumptions)
    with pytest.raises(RuntimeError, match="assertion failed"):
        exported(fixed, job)(torch.randn(3, 4), torch.tensor([5, RARE]))


@slow
@pytest.mark.parametrize("result", ["x + total / 2", "total.sum()"])
def test_loop_needs_no_iteration_if_later_code_broadcasts_or_raises(load, result):
    source = f"""
        def forward(self, x, ids):
            total = 0
            for _ in range(self.table[ids[1]].item()):
                total = (total + x).tanh()
            return {result}
    """
    report = autofix.report(repair(load, source, COUNTS)[1])
    assert len(report.fixes) == 1 and not report.assumptions


@pytest.mark.breadth
@pytest.mark.parametrize("doubt", DOUBTED)
def test_doubt_is_named(load, unaimed, doubt):
    report = autofix.report(repair(load, *DOUBTED[doubt][::-1], allow_inconclusive=True)[1])
    assert report.verdict == "inconclusive" and doubt in " ".join(report.notes)


@contextlib.contextmanager
def carrying_on():
    try:
        yield
    except ValueError as error:
        print(error)


@contextlib.contextmanager
def passing_on():
    with contextlib.suppress(KeyError):
        yield


class Quiet(contextlib.nullcontext):
    def __exit__(self, *error):
        return True


@pytest.mark.parametrize(
    ("manager", "catches"), [(carrying_on, True), (Quiet, True), (passing_on, False), (torch.no_grad, False)]
)
def test_raise_that_a_context_manager_catches_is_no_check(load, unaimed, manager, catches):
    source = """
        def forward(self, x, ids):
            with manager():
                if self.table[ids].any():
                    raise ValueError
                x = x + 1
            return x
    """
    module = load(model_source(source, FLAGS))
    module.manager = manager
    with pytest.raises(autofix.RepairError, match="a handler catches") if catches else contextlib.nullcontext():
        autofix.repair(module.Model(), (torch.ones(2), torch.tensor([4211])), examples=8)


def test_verifier_tries_the_rare_row(load):
    source = "def forward(self, x, ids):\n    return x * {}"
    job = job_for(load, source.format("self.table[ids].any()"), *INPUTS, FLAGS)
    other = job_for(load, source.format("0"), *INPUTS, FLAGS)["mod"]
    assert autofix.verify(job["mod"], other, job["args"], examples=8).verdict == "refused"


def test_unusual_rows_leave_out_what_random_ids_meet():
    column = (1 + torch.arange(1000.0) % 4)[:, None]
    assert unusual_rows(column) == unusual_rows(torch.randn(1000, 8)) == []
    column[[7, 70, 700], 0] = torch.tensor([math.nan, 0, 2.5])
    assert unusual_rows(column) == [7, 70, 700]
