"""What one call leaves behind for the next."""

import functools
import operator
import weakref

import pytest
import torch
from support import command, exported, job_for, model_source

import autofix
from autofix.patterns.state.runtime import _stateless
from autofix.rebuild.modules import copy_module

ROWS = "torch.randn(5, 4)", "({0: n},)"
STATEFUL = {
    "attribute that starts as None": ("x = x if self.kept is None else x + self.kept\n    self.kept = x[0]", "None"),
    "Python counter": ("self.kept += 1\n    x = x * self.kept", "0"),
    "counter that matters after many calls": ("self.kept += 1\n    x = -x if self.kept > 5000 else x", "0"),
    "deque": ("self.kept.append(x[0])\n    x = x + sum(self.kept)", "collections.deque(maxlen=3)"),
    "table that stays stretched": (
        "self.kept = torch.maximum(self.kept, torch.tensor(x.shape[0]))\n    x = x / self.kept",
        "torch.tensor(1)",
    ),
    "iterator": ("x = x * (next(self.kept) < 10**6)", "itertools.count()"),
    "state behind a weight of zero": ("x = x + 0 * self.kept\n    self.kept = x[0]", "torch.zeros(4)"),
    "tensor that every sample leaves as it is": (
        "x = x + self.kept\n    self.kept = (x.sum() == 7.7) * 1.0",
        "torch.zeros(())",
    ),
    "flag that every sample leaves as it is": ("x = x + self.kept\n    self.kept = (x.sum() == 7.7).item()", "False"),
    "read on a rare branch": (
        "if not x.any():\n        x = x + self.kept\n    self.kept = x[0]",
        "torch.zeros(4)",
    ),
    "read on a branch that no input takes": (
        "if x.sum().exp() == 7.7:\n        x = x + self.kept\n    self.kept = x[0]",
        "torch.zeros(4)",
    ),
    "written on a branch that no input takes": (
        "if x.sum().exp() == 7.7:\n        self.kept = self.kept / 2\n    x = x * self.kept",
        "nn.Buffer(torch.ones(()))",
    ),
}
STATELESS = {
    "statistic": ("self.kept = 0.9 * self.kept + 0.1 * x.mean()", "torch.zeros(())"),
    "written before it is read": ("self.kept = x.sum(0)\n    x = x + self.kept", "None"),
    "cleared before it is read": (
        "self.kept = torch.zeros_like(self.kept, device=self.kept.device) + x.sum(0)\n    x = x + self.kept",
        "torch.zeros(4)",
    ),
    "cache": ("self.kept = torch.arange(4) if self.kept is None else self.kept\n    x = x + self.kept", "None"),
}
BUFFER = "self.kept += 1\n    x = x * 10 if self.kept > 2 else x", "nn.Buffer(torch.zeros(()))"


def job_of(load, code, start):
    return job_for(load, f"def forward(self, x):\n    {code}\n    return x * 1", *ROWS, layers=f"kept={start}")


@pytest.mark.breadth
@pytest.mark.parametrize("case", STATEFUL.values(), ids=STATEFUL)
def test_state_that_the_target_would_lose_is_refused_by_name(load, case):
    with pytest.raises(autofix.RepairError, match="state between calls in .*`kept`") as refusal:
        autofix.repair(**job_of(load, *case), examples=12, target="onnx")
    assert "self.kept" in refusal.value.report.blockers[-1].source
    assert 'state="explicit"' in str(refusal.value) and 'state="reset"' in str(refusal.value)


@pytest.mark.parametrize("case", STATELESS.values(), ids=STATELESS)
def test_write_that_changes_no_later_result_is_no_state(load, case):
    report = autofix.report(autofix.repair(**job_of(load, *case), examples=12))
    assert report.verdict == "unchanged" and not report.assumptions


def test_reset_compares_first_calls_and_says_so(load):
    report = autofix.report(autofix.repair(**job_of(load, *STATEFUL["Python counter"]), examples=12, state="reset"))
    assert report.assumptions == ["each call is a fresh module's first; later calls would depend on `kept`"]


def test_buffer_is_kept_over_many_calls(load):
    job = job_of(load, *BUFFER)
    program = exported(autofix.repair(**job, examples=12), job)
    assert [program(torch.ones(1, 4))[0, 0].item() for _ in range(4)] == [1, 1, 10, 10]


def test_rewrite_that_differs_from_the_third_call_on_is_refused(load):
    code = "self.kept += 1\n    x = x * self.kept"
    job, other = job_of(load, code, BUFFER[1]), job_of(load, f"{code}.clamp(max=2)", BUFFER[1])["mod"]
    report = autofix.verify(job["mod"], other, job["args"], examples=12)
    assert report.verdict == "refused" and "in call 3 of a sequence" in report.blockers[0].message


OUTSIDE = {
    "number": ("kept = 0", "global kept; kept += 1; x = -x if kept > 10**6 else x"),
    "list": ("kept = []", "kept.append(1); x = -x if len(kept) > 10**6 else x"),
    "class attribute": ("Model.kept = 0", "type(self).kept += 1; x = -x if self.kept > 10**6 else x"),
    "default argument": ("def count(kept=[]):\n    kept.append(1)\n    return len(kept)", "x = x * (count() < 10**6)"),
    "closure": (
        "def make(kept=0):\n    def count():\n        nonlocal kept\n        kept += 1\n        return kept\n"
        "    return count\ncount = make()",
        "x = x * (count() < 10**6)",
    ),
}


def job_with_global(load, start, code):
    module = load(model_source(f"def forward(self, x):\n    {code}\n    return x * 1") + start)
    return {"mod": module.Model().eval(), "args": (torch.randn(5, 4),)}


@pytest.mark.parametrize("case", OUTSIDE.values(), ids=OUTSIDE)
def test_state_outside_the_module_is_refused_by_name(load, case):
    with pytest.raises(autofix.RepairError, match="`kept`, outside the module"):
        autofix.repair(**job_with_global(load, *case), examples=12)


@pytest.mark.parametrize(
    "code", ["self.own.append(1); x = -x if len(kept) > 10**6 else x", "kept[:] = [x]; x = x + self.own[0]"]
)
def test_list_that_a_global_holds_too_is_refused(load, code):
    module = load(model_source(f"def forward(self, x):\n    {code}\n    return x * 1", "own=kept") + "kept = [0]")
    with pytest.raises(autofix.RepairError, match="shares with the global `kept`"):
        autofix.repair(module.Model().eval(), (torch.randn(5, 4),), examples=12, state="reset")


HOOKED = """
def watch(self):
    def hook(layer, args, result):
        if result.sum() > 0:
            result = result * 2
        self.seen["linear"] = result

    self.seen = {}
    self.linear.register_forward_hook(hook)
    return self

def forward(self, x):
    return self.linear(x) + self.seen["linear"].mean(0)
"""


@pytest.mark.parametrize("has_run", [False, True])
def test_hook_that_closes_over_the_model_writes_to_the_repaired_one(load, has_run):
    job = job_for(load, HOOKED, "torch.randn(5, 4)", "({0: n},)")
    model, other = job["mod"].watch(), torch.randn(7, 4)
    if has_run:
        model(*job["args"])
    before = dict(model.seen)
    fixed = autofix.repair(**job, examples=12)
    results = [fixed(other), exported(fixed, job)(other)]
    assert model.seen.keys() == before.keys() and all(model.seen[key] is before[key] for key in before)
    torch.testing.assert_close(results, [model(other)] * 2)


TAP = """
class Tap:
    def __init__(self, layer):
        self.out = 0
        layer.register_forward_hook(self.hook)

    def hook(self, layer, args, result):
        self.out = {}
"""


@pytest.mark.parametrize(("stored", "is_state"), [("result[0]", False), ("result[0] + 1e-9 * self.out", True)])
def test_what_a_hook_stores_on_an_object_is_state_only_if_it_builds_on_the_last(load, stored, is_state):
    module = load(model_source("def forward(self, x):\n    return self.linear(x) + self.tap.out") + TAP.format(stored))
    model = module.Model().eval()
    model.tap = module.Tap(model.linear)
    fixed = autofix.repair(model, (torch.randn(5, 4),), examples=12, state="reset")
    assert ("depend on `tap`" in " ".join(autofix.report(fixed).assumptions)) == is_state


def test_layer_with_a_proxy_of_its_parent_reads_the_repaired_one(load):
    methods = "def forward(self, x):\n    self.level = x.mean(0)\n    return x + self.linear.parent.level"
    job, other = job_for(load, methods + " if x.sum() > 0 else x", "torch.randn(5, 4)"), torch.ones(5, 4)
    vars(job["mod"].linear)["parent"] = weakref.proxy(job["mod"])
    job["mod"](*job["args"])
    assert autofix.repair(**job, examples=12)(other).unique().tolist() == [2]


def test_command_exports_a_patched_hook_as_written(tmp_path):
    factory = "\n\ndef build():\n    return {'mod': Model().eval().watch(), 'args': (torch.ones(5, 4),)}\n"
    (path := tmp_path / "hooked.py").write_text(model_source(HOOKED) + factory)
    result = command("fix", f"{path}:build", "-o", tmp_path / "out")
    assert result.exit_code == 0 and "as written" in result.output, result.output


UNFAITHFUL = {
    "dropped": "def __getstate__(self):\n    return vars(self) | {'gains': {}}\n\ndef key(self):\n    return 0",
    "identity": "def key(self):\n    return id(self)",
}


@pytest.mark.parametrize("methods", UNFAITHFUL.values(), ids=UNFAITHFUL)
def test_model_whose_copy_differs_is_turned_down(load, methods):
    forward = "\n\ndef forward(self, x):\n    return x * self.gains.get(self.key(), 1)"
    job = job_for(load, methods + forward, "torch.ones(5, 4)", layers="gains={}")
    job["mod"].gains[job["mod"].key()] = 3
    with pytest.raises(autofix.InputError, match="a copy of the model gives another result"):
        autofix.repair(**job)


def test_what_refers_to_the_model_refers_to_the_copy():
    model, outside = torch.nn.Linear(1, 1), []
    model.log, bound = [], model.extra_repr

    def note(log=model.log, *, owner=model):
        return log, owner, bound.__self__, outside

    model.note = functools.partial(torch.no_grad()(note))
    model.parent, model.add = weakref.ref(model), model.log.append
    vars(model)["proxy"] = weakref.proxy(model)
    model.unset, model.view = object(), model.weight.data.t()
    twin = copy_module(model)
    assert twin.proxy.log is twin.log and twin.unset is model.unset
    assert twin.view.data_ptr() == model.weight.data_ptr()
    assert twin.parent() is twin and twin.add.__self__ is twin.log
    assert all(map(operator.is_, twin.note(), (twin.log, twin, twin, outside)))
    assert model.note()[1] is model is model.parent() and model.proxy.log is model.log


PEAKS = {
    "global": "top = torch.zeros(())\ndef note(x):\n    global top\n    top = top.maximum(x.max())\n    return top",
    "number": "top = 0.0\ndef note(x):\n    global top\n    top = max(top, x.max().item())\n    return top",
    "closure": "def make(seen):\n    def note(x):\n        seen[0] = seen[0].maximum(x.max())\n        return seen[0]\n"
    "    return note\nnote = make({0: torch.zeros(())})",
}


@pytest.mark.parametrize("start", PEAKS.values(), ids=PEAKS)
def test_maximum_outside_the_module_is_state_and_sees_only_the_example(load, start):
    job = job_with_global(load, start, "x = x * (note(x) > -1)")
    with pytest.raises(autofix.RepairError, match="outside the module"):
        autofix.repair(**job, examples=12)
    assert job["mod"].forward.__globals__["note"](torch.zeros(1)) == job["args"][0].max()


def test_global_that_only_later_calls_write_is_refused(load):
    code = "if hasattr(self, 'last'):\n        kept.append(1)\n"
    job = job_with_global(
        load, "kept = []", code + "    self.last = x = x * (len(kept) < 10**6) + getattr(self, 'last', 0)"
    )
    with pytest.raises(autofix.RepairError, match="`kept` holds more of it, outside the module"):
        autofix.repair(**job, examples=12, state="explicit")


def test_global_cache_and_log_are_no_state(load):
    job = job_with_global(load, "table, log = {}, []", "log.append(1); x = x + table.setdefault(4, torch.arange(4))")
    assert autofix.report(autofix.repair(**job, examples=12)).verdict == "unchanged"


def test_stateless_call_fails_export_if_it_changes_another_attribute():
    class Cell(torch.nn.Module):
        def step(self, x):
            self.level, self.seen = x, [*self.seen, 1]

        def forward(self, x):
            call, held = _stateless(self, "level")
            return call("step", held, x)[1]

    (cell := Cell()).seen = []
    with pytest.raises(AssertionError, match="step changes more than"):
        torch.export.export(cell, (torch.ones(2),))


RARE_WRITES = {
    "number in a dict": (
        "self.kept['hits'] += int((x * 3 == 23331).sum())\n    x = x + self.kept['hits']",
        "{'hits': 0}",
    ),
    "tensor on a branch that the example skips": (
        "if x.shape[0] > 8:\n        self.kept = self.kept + (x * 3 == 23331).sum()\n    x = x + self.kept",
        "torch.zeros(())",
    ),
}


@pytest.mark.parametrize("case", RARE_WRITES.values(), ids=RARE_WRITES)
def test_state_that_no_sample_changes_is_kept(load, case):
    job = job_of(load, *case)
    program = exported(autofix.repair(**job, examples=8), job)
    program(torch.full((9, 4), 7777.0))
    assert program(torch.zeros(2, 4)).unique().tolist() == [36]


HOLDERS = """
import array, contextvars, dataclasses, os

@dataclasses.dataclass(slots=True)
class Slots:
    n: int = 0
    hits: int = 0

def helper(box):
    box[0] += 1
    return box[0]

@functools.lru_cache
def recent(key):
    return [0]

@functools.cache
def lasting(key):
    return Slots()

helper.n, TICKS, SHARED, CALLS = 0, itertools.count(), Slots(), contextvars.ContextVar("calls", default=0)
"""
OPAQUE = {
    "slots": ("Slots()", "self.kept.n += 1; n = self.kept.n", "kept"),
    "numpy": ("np.zeros(1)", "self.kept += 1; n = float(self.kept[0])", "kept"),
    "array": ("array.array('i', [0])", "n = helper(self.kept)", "kept"),
    "partial": ("functools.partial(helper, [0])", "n = self.kept()", "kept"),
    "iterator in a dict": ("{'a': itertools.cycle(range(10**5))}", "n = next(self.kept['a'])", "kept"),
    "attribute of a tensor": ("torch.ones(1)", "n = self.kept.n = getattr(self.kept, 'n', 0) + 1", "kept"),
    "attribute of a function": ("None", "helper.n += 1; n = helper.n", "helper"),
    "global iterator": ("None", "n = next(TICKS)", "TICKS"),
    "global slots": ("None", "SHARED.n += 1; n = SHARED.n", "SHARED"),
    "context variable": ("None", "CALLS.set(n := CALLS.get() + 1)", "CALLS"),
    "entry of a bounded cache": ("None", "n = helper(recent(3))", "recent"),
    "entry of a cache": ("None", "lasting(3).n += 1; n = lasting(3).n", "lasting"),
    "environment": ("None", "os.environ['N'] = str(n := int(os.getenv('N', 0)) + 1)", "os.environ"),
}


def opaque_model(load, kept, code):
    source = model_source(f"def forward(self, x):\n    {code}\n    return x * (n < 40_000)", f"kept={kept}")
    return load(source + HOLDERS).Model().eval()


@pytest.mark.parametrize(("kept", "code", "name"), OPAQUE.values(), ids=OPAQUE)
def test_late_effect_of_state_that_no_snapshot_sees_is_refused(load, monkeypatch, kept, code, name):
    monkeypatch.setenv("N", "0")
    with pytest.raises(autofix.RepairError, match=f"keeps state between calls in `{name}`"):
        autofix.repair(opaque_model(load, kept, code), (torch.ones(3),), examples=8)


@pytest.mark.parametrize(
    ("kept", "code"),
    [
        ("np.ones(1)", "n = float(self.kept[0])"),
        ("np.zeros(1)", "self.kept[0] += 1; n = 0"),
        ("Slots()", "self.kept.hits += 1; n = 0"),
        ("None", "n = recent(3)[0] + lasting(x).n + len(os.environ.get('N', ''))"),
    ],
)
def test_constant_or_unread_statistic_there_is_no_state(load, kept, code):
    repaired = autofix.repair(opaque_model(load, kept, code), (torch.ones(3),), examples=8)
    assert autofix.report(repaired).verdict == "unchanged"


def test_meta_tensor_in_a_global_is_no_state(load):
    job = job_for(load, "def forward(self, x):\n    return x.to(LIKE[0].dtype)", "torch.randn(5, 4)")
    type(job["mod"]).forward.__globals__["LIKE"] = [torch.ones(1, device="meta")]
    assert autofix.report(autofix.repair(**job, examples=12)).verdict == "unchanged"
