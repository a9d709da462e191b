"""Closures and shared containers around a block that moves into a function of its own."""

import ast

import pytest
import torch
from support import exported, job_for, verified

import autofix
from autofix.analysis.liveness import Liveness
from autofix.analysis.managers import handles
from autofix.analysis.purity import resolver
from autofix.patterns.branches.runtime import _chosen

IDS, SHAPES = "torch.tensor([17, 90, 4, 12, 3])", "({0: torch.export.Dim('n', min=3, max=16)},)"
# Every entry of `x` is small, unless an id is 7777.
START = "x = ((ids % 5 / 5) + 90 * (ids**2 % 99991 == 87165))[:, None] * self.linear.bias.sign()"
RARE = [torch.tensor([1, 2, 7777, 7777, 7777]), torch.tensor([1, 2, 3, 4, 7777])]
IF = "if x.abs().mean() > 30:"
"""It holds for the first rare input. The second has large entries too, and does not take it."""


def job_of(load, body, methods=""):
    source = "\n    ".join([f"{methods}\ndef forward(self, ids):", START, *body])
    return job_for(load, source, IDS, SHAPES if " for " in source else "None")


def is_live(before, after):
    function = ast.parse("\n    ".join(["def f(gain):", *before, "gain = 2", after])).body[0]
    return "gain" in Liveness(function).after[function.body[-2]]


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (["f = lambda: gain"], "return f()"),
        (["def g(): return gain", "def f(): return g()"], "return f()"),
        (["def g(): return gain", "steps = [g]"], "return run(steps)"),
        (["steps = []", "steps.append(lambda: gain)"], "return run(steps)"),
        (["f = wrap(lambda: gain)"], "return f()"),
        (["items = zip(gain * each for each in rows)"], "return list(items)"),
        (["def f(): nonlocal gain; gain = -gain"], "f()"),
        (["nonlocal gain"], "return"),
        ([], "return locals()"),
    ],
)
def test_variable_is_read_later(before, after):
    assert is_live(before, after)


@pytest.mark.parametrize(
    "before",
    ["f = sum(gain * each for each in rows)", "f = list(gain for _ in rows)", "f = (each for each in gain)"],
)
def test_variable_was_read_at_once(before):
    assert not is_live([before], "return f")


REPAIRED = {
    "lambda that reads a later value": (["f = lambda: x * 2", IF, "    x = x.clamp(-30, 30)", "return f()"],),
    "local function that the branch calls": (
        ["def f():", "    return x * 2", "y = f()", IF, "    x = x.clamp(-30, 30)", "    y = f()", "return y"],
    ),
    "local function that rebinds": (
        ["def clip():", "    nonlocal x", "    x = x.clamp(-30, 30)", IF, "    clip()", "return x"],
    ),
    "generator whose variable changes": (
        ["gain = 1", "items = (each % 5 * gain for each in ids.tolist())", "gain += (x > 30).sum().item()"]
        + ["return ids * sum(items)"],
    ),
    "lambda whose variable changes before its items are stacked": (
        ["gain = torch.ones(())", "f = lambda each: each * gain", "rows = [f(row) for row in x]"]
        + ["gain = gain + (x - 30).sign().add(1).sum()", "return torch.stack(rows) + gain"],
    ),
    "dict of the caller's": (
        ["batch = {'x': x}", "self.clip(batch, x)", "return batch['x']"],
        f"def clip(self, batch, x):\n    {IF}\n        batch['x'] = x.clamp(-30, 30)",
    ),
    "list that a dict holds": (
        ["levels = [x]", "outputs = {'levels': levels}", IF, "    levels[0] = x.clamp(-30, 30)", "return outputs"],
    ),
    "dict that a loop assigns into": (
        ["stats = {'peak': torch.tensor(30.0)}", "return self.track(x, stats) / stats['peak']"],
        """def track(self, x, stats):
    total = x[0]
    for row in x:
        stats['peak'] = torch.maximum(stats['peak'], row.abs().max())
        total = total.tanh() + row
    return total""",
    ),
    "list that both branches get": (
        [
            "levels, rows = [x], []",
            "rows.append(x[0])",
            IF,
            "    levels[0] = levels[0].clamp(-30, 30)",
            "    rows.append(x[1])",
            "return levels[0], torch.stack(rows)",
        ],
    ),
}


@pytest.mark.parametrize("name", [pytest.param(name, marks=pytest.mark.breadth) for name in REPAIRED])
def test_repair_keeps_the_value(load, name):
    job = job_of(load, *REPAIRED[name])
    fixed = autofix.repair(**job, examples=8)
    for run in (fixed, verified(fixed)):
        for ids in RARE:
            torch.testing.assert_close(run(ids), job["mod"](ids))


SIGNAL = """class Signal:
    def clip(self):
        self.values = self.values.clamp(-30, 30)
"""
CHANGED = {
    "outputs": (["outputs = {'x': x}", IF, "    outputs.update(x=x.clamp(-30, 30))", "return outputs"],),
    "limits": (
        ["limits = {'top': 500}", "same = limits", IF, "    limits |= {'top': 30}", "return x.clamp(max=same['top'])"],
    ),
    "stats": (
        ["stats = {'top': 500}", "y = self.note(stats, x) if x.abs().mean() > 30 else x", "return y / stats['top']"],
        "def note(self, stats, x):\n    same = stats\n    same['top'] = 30\n    return x",
    ),
    "signal": (
        ["signal = self.Signal()", "signal.values = x", IF, "    signal.clip()", "return signal.values"],
        SIGNAL,
    ),
}


@pytest.mark.parametrize("name", [pytest.param(name, marks=pytest.mark.breadth) for name in CHANGED])
def test_declines_a_change_on_the_untaken_branch(load, name):
    with pytest.raises(autofix.RepairError, match=f"changes what `{name}` held before it"):
        autofix.repair(**job_of(load, *CHANGED[name]), select=["branch-to-select"], examples=8)


def test_refuses_a_loop_whose_lambda_reads_its_state(load):
    body = ["peak, total = torch.tensor(30.0), x[0]", "scaled = lambda each: each / peak", "for row in x:"]
    body += ["    peak = torch.maximum(peak, row.max())", "    total = total.tanh() + scaled(row)", "return total"]
    with pytest.raises(autofix.RepairError, match="`scaled` shares `peak`"):
        autofix.repair(**job_of(load, body), examples=8)


KEEP = "def keep(self, steps, f):\n    steps.append(f)\n    return steps"
PEAK = ["for row in x:", "    peak = torch.maximum(peak, row.max())", "    total = total.tanh() + steps[0](row)"]
HANDED_OVER = {
    "stored, and run in a loop": ["self.keep(steps, lambda each: each / peak)", *PEAK, "return total"],
    "returned, and run in a loop": ["steps = self.keep([], lambda each: each / peak)", *PEAK, "return total"],
    "stored, and run after a branch": [
        "self.keep(steps, lambda: x / peak)",
        IF,
        "    peak = x.max()",
        "return steps[0]()",
    ],
}


@pytest.mark.parametrize("body", HANDED_OVER.values(), ids=HANDED_OVER)
def test_refuses_a_closure_that_a_helper_keeps(load, body):
    job = job_of(load, ["peak, total, steps = torch.tensor(30.0), x[0], []", *body], KEEP)
    with pytest.raises(autofix.RepairError, match="`steps` shares `peak`"):
        autofix.repair(**job, examples=8)


def test_loop_whose_lambda_reads_the_iteration_is_not_vectorised(load):
    body = ["peak, rows = torch.tensor(30.0), []", "scaled = lambda each: each / peak", "for row in x:"]
    body += ["    peak = row.abs().max().clamp(min=30)", "    rows.append(scaled(row))", "return torch.stack(rows)"]
    with pytest.raises(autofix.RepairError, match="`scaled` shares `peak`"):
        autofix.repair(**job_of(load, body), examples=8)


def test_refuses_a_hidden_write_beside_a_known_one(load):
    clip = "class Clip(nn.Module):\n    def forward(self, x):\n        return getattr(x, 'clamp_')(-30, 30)"
    job = job_of(load, ["y = x * 2", IF, "    y = self.act(y) + self.clip(x)", "return x + y"], clip)
    job["mod"].act, job["mod"].clip = torch.nn.ReLU(inplace=True), job["mod"].Clip()
    with pytest.raises(autofix.RepairError, match="a layer runs `clamp_` on a tensor from before the branch"):
        autofix.repair(**job, examples=8)


ZERO = "(x.abs() - 30).sign().add(1).sum().long().item()"
SCALE = "(2 if isinstance({0}, int) and {0} else 1)"
CARRIED = {
    "argument": ([f"return self.scale(x, {ZERO})"], f"def scale(self, x, n):\n    return x * {SCALE.format('n')}"),
    "entry": (
        ["box = self.count(x)", "return x * " + SCALE.format("box['n']")],
        f"def count(self, x):\n    found = {ZERO}\n    return {{'n': 2 * found}}",
    ),
    "tuple": (
        [f"return self.scale(x, ({ZERO}, 1))"],
        f"def scale(self, x, pair):\n    return x * {SCALE.format('pair[0]')}",
    ),
    "returned list": (
        ["for n in self.counts(x):", f"    x = x * {SCALE.format('n')}", "return x"],
        f"def counts(self, x):\n    found = []\n    found.append({ZERO})\n    return found",
    ),
}


@pytest.mark.breadth
@pytest.mark.parametrize("given", CARRIED.values(), ids=CARRIED)
def test_number_from_another_function_is_traced(load, given):
    job = job_of(load, *given)
    with pytest.raises(autofix.RepairError, match="under export this value is no Python number"):
        autofix.repair(**job, select=["table-lookup"], examples=8)


@pytest.mark.breadth
def test_type_test_of_a_number_from_a_tuple_is_widened(load):
    shift = "def shift(self, x, pair):\n    return x + (pair[0] if isinstance(pair[0], int) else 0)"
    job = job_of(load, [f"return self.shift(x, ({ZERO}, 1))"], shift)
    program = exported(autofix.repair(**job, examples=8), job)
    for ids in RARE:
        torch.testing.assert_close(program(ids), job["mod"](ids))


@pytest.mark.breadth
def test_list_that_may_hold_a_float_is_doubted_where_it_leaves(load):
    weights = "def weights(self, ids):\n    return [0.5 if i * i % 99991 == 87165 else i % 7 for i in ids.tolist()]"
    with pytest.raises(autofix.RepairError, match="holds integers beside floats"):
        autofix.repair(**job_of(load, ["return torch.tensor(self.weights(ids))"], weights), examples=8)


def test_refuses_a_branch_whose_function_reads_what_it_writes(load):
    body = ["def f():", "    return x * 2", "y = f()", IF, "    x.clamp_(-30, 30)", "    y = f()", "return y"]
    with pytest.raises(autofix.RepairError, match="`f` shares `x`"):
        autofix.repair(**job_of(load, body), examples=8)


def test_dicts_with_other_keys_are_not_merged():
    with pytest.raises(KeyError):
        _chosen(torch.tensor(True), {}, {"extra": torch.ones(())})


def test_handler_may_name_a_tuple_of_errors():
    handler = ast.parse("try: pass\nexcept TRANSIENT: pass").body[0].handlers[0]
    resolve = resolver({"TRANSIENT": (TimeoutError, MemoryError)})
    assert handles(handler, resolve, MemoryError)
    assert not handles(handler, resolve, OverflowError)
