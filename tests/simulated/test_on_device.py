"""Repairs on a simulated accelerator. The device cannot be unregistered, so `make simulated` runs these apart."""

import re

import pytest
import simdevice
import torch
from support import ROOT, corpus_case, job_for, patterns_of
from torch.utils._pytree import tree_leaves, tree_map_only

import autofix
from autofix.running.placement import IndexGuard, Placement

SIM = simdevice.DEVICE
TOKENS = "torch.tensor([3, 1, 4, 1, 5])", "({0: n},)", "table=nn.Embedding(6, 4)"
LOOKUP = """
    def forward(self, ids):
        x = self.table(ids{})
        return x * 2 if x.sum() > 0 else x
"""


@pytest.fixture(autouse=True)
def no_device_side_assert():
    simdevice.asserts.clear()
    yield
    assert not simdevice.asserts


def on_sim(tree):
    return tree_map_only(torch.Tensor, lambda x: x.to(SIM), tree)


def placed(job):
    return job | {"mod": job["mod"].to(SIM), "args": on_sim(job["args"]), "kwargs": on_sim(job.get("kwargs") or {})}


def assert_same(got, want):
    torch.testing.assert_close(*tree_map_only(torch.Tensor, torch.Tensor.cpu, (got, want)))


def test_model_on_the_device_is_searched_on_the_cpu_and_comes_back_with_its_own_weights(load):
    pytest.importorskip("onnxruntime")
    job = placed(job_for(load, LOOKUP.format(""), *TOKENS))
    fixed = autofix.repair(**job, target="onnx", examples=8)
    report = autofix.report(fixed)
    assert list(report.largest_errors) == ["cpu float32", "sim:0 float32"]
    assert fixed.table.weight is job["mod"].table.weight and report.args[0] is job["args"][0]
    assert_same(report.exported_program.module()(*job["args"]), job["mod"](*job["args"]))


def test_model_that_runs_only_on_the_device_meets_no_bad_index_there(load):
    job = placed(job_for(load, LOOKUP.format('.to("sim")'), *TOKENS))
    assert list(autofix.report(autofix.repair(**job, examples=8)).largest_errors) == ["sim:0 float32"]


@pytest.mark.parametrize(
    "body",
    [
        "if x.is_cpu:\n        return x\n    return torch.stack([row[row > 0].sum() for row in x])",
        "if x.is_cpu:\n        return torch.tensor(sorted(set(x.flatten().tolist())))\n    return x.flatten()",
        "return x if x.is_cpu else x * math.floor(x.sum())",
        "if len(x) > 5 and not x.is_cpu:\n        x = torch.stack([r[r > 0].sum() * r for r in x])\n    return x",
    ],
    ids=["blocker on the device", "blocker on the CPU", "one line", "not for the example"],
)
def test_model_that_runs_other_code_on_the_cpu_is_searched_on_its_device(load, body):
    job = placed(job_for(load, f"def forward(self, x):\n    {body}", "torch.randn(3, 4)", "({0: n},)"))
    program, x = autofix.report(autofix.repair(**job, examples=8)).exported_program, torch.randn(7, 4).to(SIM)
    assert_same(program.module()(x), job["mod"](x))


def test_state_that_only_the_device_keeps_is_found(load):
    source = "def forward(self, x):\n    self.last = x if x.is_cpu else x + self.last\n    return self.last"
    job = placed(job_for(load, source, "torch.randn(4)", "None", "last=torch.zeros(4).to('sim')"))
    with pytest.raises(autofix.RepairError, match="`last`"):
        autofix.repair(**job, target="onnx", examples=8)


def test_attribute_that_moves_to_the_device_in_the_first_call(load):
    source = """
    def forward(self, x):
        if self.table.device != x.device:
            self.table = self.table.to(x.device)
        return x + self.table
    """
    job = placed(job_for(load, source, "torch.randn(4)", "None", "table=torch.randn(4)"))
    program = autofix.report(autofix.repair(**job, examples=8)).exported_program
    assert_same(program.module()(*job["args"]), job["mod"](*job["args"]))


@pytest.mark.parametrize("lookup", ["x[i]", "x.gather(0, i)", "x.index_put((i,), x[:1])", "x.scatter(0, i, 1.0)"])
def test_bad_index_raises_on_the_host(lookup):
    with IndexGuard(), pytest.raises(IndexError, match="out of range for a size of 3"):
        eval(lookup, {"x": torch.ones(3, device=SIM), "i": torch.tensor([3], device=SIM)})


def test_lengths_and_plain_attributes_stay_on_the_host_in_three_float_types(load):
    pytest.importorskip("onnxruntime")
    source = """
    def forward(self, x, lengths):
        assert lengths.device.type == self.scale.device.type == "cpu"
        return self.linear(x).unfold(1, 3, 2)[:, 1:].sum(-1) * self.scale * lengths.to(x.device)[:, None, None]
    """
    shapes = "({1: torch.export.Dim.DYNAMIC}, None)"  # torch's own guards refuse the smallest lengths
    layers = "linear=nn.Linear(4, 4), scale=torch.tensor(2.0)"
    job = job_for(load, source, "torch.randn(2, 40, 4), torch.tensor([3, 2])", shapes, layers)
    report = autofix.report(autofix.repair(**job, device="sim", target="onnx", examples=8))
    assert report.verdict == "unchanged" and "no size is so small" in report.assumptions[0]
    assert [where.split()[1] for where in report.largest_errors][1:] == ["float32", "float16", "bfloat16"]


def test_copy_for_the_cpu_takes_no_memory_on_the_device(monkeypatch):
    model, made = torch.nn.Linear(4, 4).to(SIM), []
    monkeypatch.setattr(simdevice, "_storage", lambda host, real=simdevice._storage: made.append(host) or real(host))
    assert Placement(torch.device("cpu")).module(model).weight.device.type == "cpu" and not made


@pytest.mark.parametrize("given", ["x", "x.to('sim')"], ids=["searched on the CPU", "searched on the device"])
def test_default_device(load, given):
    source = f"def forward(self, x): return {given} + torch.arange(4)"
    job = placed(job_for(load, source, "torch.randn(3, 4)", "({0: n},)"))
    torch.set_default_device(SIM)
    try:
        assert "sim:0 float32" in autofix.report(autofix.repair(**job, examples=6)).largest_errors
        assert torch.get_default_device() == SIM
    finally:
        torch.set_default_device(None)


@pytest.mark.parametrize(
    "body",
    [
        "total = torch.tensor(0.0)\n    while total < 3:\n        total = total + x.abs().sum() + 1\n    return total",
        "if x.sum() > 0:\n        y = x.std()\n    else:\n        y = torch.tensor(0.0)\n    return x + y",
    ],
    ids=["loop", "branch"],
)
def test_scalar_tensor_of_the_host_may_be_carried(load, body):
    job = placed(job_for(load, f"def forward(self, x):\n    {body}", "torch.randn(3, 4)"))
    program = autofix.report(
        autofix.repair(**job, select=["loop-to-while", "branch-to-cond"], examples=8)
    ).exported_program
    assert_same(program.module()(*job["args"]), job["mod"](*job["args"]))


@pytest.mark.parametrize("sizes", ["padded", "static"])
def test_padded_program_makes_no_transfer_and_takes_lengths_from_the_host(load, sizes):
    source = """
    def forward(self, lengths, x):
        x = self.linear(x[:, : lengths.max().item()].flip(1)) * torch.tensor([1.0, 2, 3, 4], device=x.device)
        return x.mean(1), lengths.cpu() + 1
    """
    job = job_for(load, source, "torch.tensor([4, 2]), torch.randn(2, 6, 4)", "(None, {1: m})")
    fixed, (lengths, x) = autofix.repair(**job, sizes=sizes, examples=6), job["args"]
    want = job["mod"](lengths, x)
    args, kwargs = on_sim(autofix.pad(fixed, job["args"]) if sizes == "static" else (job["args"], {}))
    fixed.to(SIM)
    assert_same(autofix.trim(*fixed(lengths, args[1], **kwargs)), want)
    program = torch.export.export(fixed, args, kwargs, dynamic_shapes=autofix.report(fixed).dynamic_shapes).module()
    simdevice.transfers.clear()
    results = fixed(*args, **kwargs), program(*args, **kwargs)
    assert not simdevice.transfers and {each.device for each in tree_leaves(results)} == {SIM}


LOOPS = {
    "prefixes by index": "return torch.stack([self.linear(x[i, : lengths[i]]).sum(0) for i in range(x.shape[0])])",
    "lengths first": """out = torch.zeros_like(x)
    for i, n in enumerate(lengths):
        out[i, :n] = self.conv(x[i, :n].T).T
    return out""",
    "mask on the host": """mask = torch.zeros(x.shape[:2], dtype=torch.bool)
    for i, n in enumerate(lengths.tolist()):
        mask[i, :n] = True
    return x * mask.to(x.device)[..., None]""",
    "windows": """windows = []
    for row in range(x.shape[0]):
        length = int(lengths[row])
        for start in range(0, length, 4):
            windows.append(x[row, start : min(start + 4, length)])
    return pad_sequence(windows)""",
}


@pytest.mark.parametrize("body", LOOPS.values(), ids=LOOPS)
def test_loop_that_runs_at_once_takes_lengths_from_either_device(load, body):
    inputs, layers = (
        "torch.randn(3, 6, 4), torch.tensor([6, 2, 5])",
        "linear=nn.Linear(4, 4), conv=nn.Conv1d(4, 4, 3, padding=1)",
    )
    job = job_for(load, f"def forward(self, x, lengths):\n    {body}", inputs, "({0: n, 1: m}, {0: n})", layers)
    fixed, (x, lengths), want = autofix.repair(**job, examples=8), job["args"], job["mod"](*job["args"])
    assert "all-at-once" in patterns_of(autofix.report(fixed))
    for args in (on_sim(x), lengths), on_sim((x, lengths)):
        program = torch.export.export(fixed.to(SIM), args, dynamic_shapes=autofix.report(fixed).dynamic_shapes)
        assert_same(program.module()(*args), want)


def patched(text, diff):
    lines = text.splitlines(keepends=True)
    hunks = re.findall(r"^@@ -(\d+)(?:,(\d+))? .*\n((?:[ +-].*\n|\n)*)", diff, re.MULTILINE)
    for start, count, body in reversed(hunks):
        new = [line[1:] or "\n" for line in body.splitlines(keepends=True) if not line.startswith("-")]
        lines[int(start) - 1 : int(start) - 1 + int(count or 1)] = new
    return "".join(lines)


@pytest.mark.parametrize("snapshot", sorted(ROOT.glob("corpus/snapshots/*.diff")), ids=lambda path: path.stem)
def test_corpus_patch_exports_on_the_device(load, snapshot):
    case = corpus_case(snapshot.stem)
    original = placed(case.build())
    try:
        with torch.no_grad():
            want = original["mod"](*original["args"], **original["kwargs"])
    except (RuntimeError, TypeError):
        pytest.skip("the case itself mixes devices")
    with open(case.__file__) as file:
        job = placed(load(patched(file.read(), snapshot.read_text())).build())
    with torch.no_grad():
        assert_same(torch.export.export(**job).module()(*job["args"], **job["kwargs"]), want)
