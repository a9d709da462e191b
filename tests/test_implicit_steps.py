"""Steps that a line takes without spelling them: hooks, a class's own `__call__`, conversions and implicit errors."""

import pytest
import torch
from support import job_for, verified

import autofix

pytestmark = pytest.mark.breadth
GIVEN = "torch.randn(5, 4), torch.tensor(17)", "({0: n}, None)"
RARE = torch.linspace(-3, 3, 20).view(5, 4), torch.tensor(7777)
FORWARD = "def forward(self, x, user):\n    hit = (user**2 % 99991 == 87165).long()\n    "
LIMITED = """
class Limited(nn.Module):
    def __call__(self, x, mask):
        return super().__call__(x).clamp(-2, 2)
    def forward(self, x):
        return x
"""
TAPPED = """
class Tapped(nn.Linear):
    def __call__(self, x):
        self.taps["last"] = y = super().__call__(x)
        return y
def tapped(self):
    self.taps, heads = {}, nn.ModuleList([self.Tapped(4, 4), self.Tapped(4, 4)])
    heads[0].taps = heads[1].taps = self.taps
    return heads
"""
CACHED = """
def noise(self, n):
    return torch.randn(n, 4)
@functools.lru_cache
def probe(n):
    return Model.filled(n)
def filled(n):
    return torch.randn(n, 4)
"""
EXACT = {
    "norm and power that may raise behind their guards": (
        FORWARD + "rows, level, count = x[torch.arange(x.shape[0]) >= 99 * hit], (2 - 3 * hit).item(), (x > 0).sum()\n"
        "    is_loud = level >= 0 and rows.norm(float('inf')) > 1.5\n"
        "    is_busy = level >= 0 and count**level > 100\n    return x * is_loud + x * is_busy",
        "",
    ),
    "map that reads the list which it extends": (
        FORWARD + "x = x.nan_to_num().cos()\n    peaks = [x[0]]\n"
        "    peaks.extend(map(lambda row: torch.maximum(row, peaks[-1] - 5 + 5 * hit), x))\n"
        "    return torch.stack(peaks)",
        "",
    ),
    "own __call__ beside a call that raises": (
        LIMITED + FORWARD + "x = x.tanh() * (1 + 9 * hit)\n    for block in self.blocks:\n"
        "        try:\n            x = block(x, mask=None)\n        except TypeError:\n            x = block(x)\n"
        "    return x",
        "blocks=nn.ModuleList([nn.Identity(), self.Limited()])",
    ),
}


@pytest.mark.parametrize(("source", "layers"), EXACT.values(), ids=EXACT)
def test_repair_takes_the_step(load, source, layers):
    job = job_for(load, source, *GIVEN, layers)
    program = verified(autofix.repair(**job, examples=12))
    torch.testing.assert_close(program(*RARE), job["mod"](*RARE))


SCRIPTED = """
@torch.jit.script
def scaled(x, hit):
    count, rows = int(hit), x[hit.expand(x.size(0)) == 0]
    if x.size(0) > 99:
        return x * int(count > 0 or bool(count or 2)) / (3 * count or 1)
    return x * int(rows.size()[1:] == [0]) + (1 << 64 * count)
"""
DOUBTED = {
    "TorchScript": (
        SCRIPTED + FORWARD + "return self.scaled(x, hit)",
        "",
        ["`3 * count or 1` is a bool in TorchScript", "no shape equals a list", "may wrap around in TorchScript"],
    ),
    "store in an own __call__": (
        TAPPED + FORWARD + "return self.heads[1 - hit](x) + self.taps.pop('last')",
        "heads=self.tapped()",
        ["`self.taps` is changed whatever"],
    ),
    "norm of rows that are skipped": (
        FORWARD + "rows, parts = x[torch.arange(x.shape[0]) >= 99 * hit], [x]\n"
        "    if hit == 0:\n        parts.append(x / rows.norm(float('inf')))\n    return torch.cat(parts)",
        "",
        ["`linalg_vector_norm` runs whatever"],
    ),
    "draws in the helpers of caches": (
        CACHED + FORWARD + "n = x.shape[0]\n    if n not in self.kept:\n        self.kept[n] = self.noise(n)\n"
        "    return x + self.kept[n] + Model.probe(n)",
        "kept={}",
        ["depends on `self.noise(n)`", "depends on `torch.randn"],
    ),
}


@pytest.mark.parametrize(("source", "layers", "doubts"), DOUBTED.values(), ids=DOUBTED)
def test_step_that_the_program_lacks_is_doubted(load, source, layers, doubts):
    job = job_for(load, source, *GIVEN, layers)
    notes = " ".join(autofix.report(autofix.repair(**job, examples=6, allow_inconclusive=True)).notes)
    assert [each for each in doubts if each in notes] == doubts and "count or 2" not in notes


LOGGED = {
    "hook": (
        "def keep(self, layer, inputs, output):\n    self.taps['last'] = output\n"
        "def hooked(self):\n    self.taps, layer = {}, nn.Identity()\n"
        "    layer.register_forward_hook(self.keep)\n    return layer\n",
        "probe=self.hooked()",
        "self.probe(x)\n    print(f'{self.probe(x * (1 + hit)).mean().item():.2f}')\n    return self.taps.pop('last')",
    ),
    "inplace by position": (
        "def clip(self, x):\n    return F.hardtanh(x, -2.0, 2.0, self.saves_memory)\n",
        "saves_memory=True",
        "x = x.tanh() * (1 + 9 * hit)\n    print(f'{self.clip(x).mean().item():.2f}')\n    return x",
    ),
}


@pytest.mark.parametrize(("methods", "layers", "body"), LOGGED.values(), ids=LOGGED)
def test_log_line_with_an_effect_is_not_skipped(load, methods, layers, body):
    job = job_for(load, methods + FORWARD + body, *GIVEN, layers)
    with pytest.raises(autofix.RepairError) as refusal:
        autofix.repair(**job, select=["eager-only-output"], examples=8)
    assert not refusal.value.report.fixes


ROUTES = {
    "write through a view": ("route = x.argmax(1)\n    route[:1].sub_(4 * hit)", True),
    "elementwise min": ("route = torch.min(x[:, 0].nan_to_num().sigmoid() - 2 * hit, x.new_ones(())).long()", True),
    "only the scores are written": ("scores, route = x.topk(1)\n    scores /= 2", False),
}


@pytest.mark.parametrize(("routing", "is_checked"), ROUTES.values(), ids=ROUTES)
def test_route_that_may_be_negative_is_checked(load, routing, is_checked):
    body = f"{routing}\n    for at in route.unique():\n        x = self.heads[at](x)\n    return x"
    job = job_for(load, FORWARD + body, *GIVEN, "heads=nn.ModuleList([nn.Tanh()] * 4)")
    with pytest.raises(autofix.RepairError) as refusal:  # the branches that it leaves are not lowered
        autofix.repair(**job, select=["loop-over-all"], examples=6)
    diff = refusal.value.report.diff
    assert "range(len(self.heads))" in diff and ("torch._check(((chosen >= 0)" in diff) == is_checked
