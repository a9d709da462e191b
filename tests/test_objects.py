"""Objects in inputs and results."""

import pickle
import subprocess
import sys

import onnxruntime
import pytest
import torch
from support import command, patterns_of
from torch.export import Dim, ShapesCollection

import autofix

SOURCE = """\
import dataclasses
import types

import torch


class Layer:
    def __init__(self, keys, seen=0):
        self.keys, self.kind, self.seen = keys, torch.float32, seen


class Cache:
    def __init__(self, *layers):
        self.layers, self.updated = list(layers), {0: False}


@dataclasses.dataclass
class Scaled:
    x: torch.Tensor
    by: float = 2.0


@dataclasses.dataclass
class Doubling:
    x: torch.Tensor

    def __post_init__(self):
        self.x = self.x * 2


class Record(dict):
    def __init__(self, scale=1, **items):
        super().__init__(**items)
        self.scale = scale


class Model(torch.nn.Module):
    def forward(self, x, held):
{}
"""
STEP = """\
        layer = held.layers[0]
        layer.keys = torch.cat([layer.keys, x])
        layer.seen += {}
        return {{"mean": layer.keys.mean(0) + layer.seen, "cache": held}}"""


def step_job(load, counts=0, seen=0):
    module = load(SOURCE.replace("{}", STEP.format(counts)))
    cache, shapes = module.Cache(module.Layer(torch.randn(3, 4), seen)), ShapesCollection()
    shapes[cache.layers[0].keys] = {0: Dim("past", max=40)}
    return module, {"mod": module.Model(), "args": (torch.randn(1, 4), cache), "dynamic_shapes": shapes}


@pytest.mark.parametrize(
    "value, code, right",
    [
        ("Scaled(torch.ones(2))", "held.x * held.by", 2),
        ("Doubling(torch.ones(2))", "held.x", 2),
        ("Record(5, a=torch.ones(2), b=3)", "held['a'] * held['b'] * held.scale", 15),
        ("types.SimpleNamespace(x=torch.ones(2), flag=True)", "held.x * held.flag", 1),
    ],
)
def test_object_is_static_under_none_and_keeps_its_values(load, value, code, right):
    module = load(SOURCE.replace("{}", f"        return x.sum() + {code}"))
    held = eval(value, vars(module))
    fixed = autofix.repair(module.Model(), (torch.ones(3), held), dynamic_shapes=({0: Dim("n")}, None), examples=8)
    report = autofix.report(fixed)
    assert patterns_of(report) == ["register-object"] and type(held).__name__ in report.diff
    assert report.exported_program.module()(torch.zeros(5), held).tolist() == [right, right]


def test_cache_is_fed_back(load):
    module, job = step_job(load)
    report = autofix.report(autofix.repair(**job, examples=8))
    assert "the original changes its input Cache in place; the program only returns it" in report.notes
    assert "the returned Cache was fed back as the next input, over 6 steps" in report.notes
    assert job["args"][1].layers[0].keys.shape == (3, 4)


def test_counter_in_a_cache_is_an_input(load):
    module, job = step_job(load, counts=1, seen=3)
    program = autofix.report(autofix.repair(**job, examples=8)).exported_program.module()
    result = program(torch.zeros(1, 4), module.Cache(module.Layer(torch.zeros(5, 4), 7)))
    assert result["mean"].tolist() == [8] * 4 and result["cache"].layers[0].seen == 8


def test_counter_that_outgrows_its_window_is_tried(load):
    module, job = step_job(load, counts=1, seen=3)
    window = STEP.format(1).replace("x])", "x])[-40:]").replace("+ layer.seen", "+ min(layer.seen, {})")
    first, second = (load(SOURCE.replace("{}", window.replace("{}", most))).Model() for most in ("99", "42"))
    report = autofix.verify(first, second, job["args"], dynamic_shapes=job["dynamic_shapes"], examples=8)
    assert report.mismatch.inputs["held.layers[0].seen"] == "42"
    assert report.relations == ["held.layers[0].seen equals past, or is what the model's own calls have made it"]


def test_counter_that_export_would_freeze_is_refused(load):
    with pytest.raises(autofix.RepairError, match=r"`held.layers\[0\].seen` changes, but is a constant"):
        autofix.repair(**step_job(load, counts=1)[1], examples=8)


def test_change_to_an_object_that_is_not_returned_is_refused(load):
    module = load(SOURCE.replace("{}", "        held.updated[0] = True\n        return x + held.layers[0].keys"))
    with pytest.raises(autofix.RepairError, match="after the call, the input objects"):
        autofix.repair(module.Model(), (torch.ones(2), module.Cache(module.Layer(torch.ones(2)))), examples=8)


def test_counter_that_no_sample_moves_is_refused(load):
    with pytest.raises(autofix.RepairError, match=r"`Layer.seen` may change, but is a constant"):
        autofix.repair(**step_job(load, counts="(x**2 % 99991 == 87165).sum().item()", seen=3)[1], examples=8)


@pytest.mark.parametrize("place, value", [("held.x", "Scaled(torch.ones(2))"), ("held['x']", "{'x': torch.ones(2)}")])
def test_input_that_is_replaced_by_an_equal_tensor_is_refused(load, place, value):
    def repair(new):
        module = load(SOURCE.replace("{}", f"        {place} = {place}.{new}\n        return x + {place}"))
        return autofix.repair(module.Model(), (torch.ones(2), eval(value, vars(module))), examples=8)

    assert autofix.report(repair("float().detach()"))
    with pytest.raises(autofix.RepairError, match="the original puts another tensor in its place"):
        repair(f"masked_fill({place}**2 % 99991 == 87165, 0)")


def test_object_that_is_no_tree_is_named(load):
    module, job = step_job(load)
    job["args"][1].layers[0].owner = job["args"][1]
    with pytest.raises(autofix.InputError, match=r"input 1.layers\[0\].owner refers back"):
        autofix.repair(**job)


EXPORTS = """\
import torch
from models import Cache, Layer, Model

args, shapes = (torch.ones(1, 4), Cache(Layer(torch.ones(3, 4)))), torch.export.ShapesCollection()
shapes[args[1].layers[0].keys] = {0: torch.export.Dim("past")}
torch.export.save(torch.export.export(Model(), args, dynamic_shapes=shapes), "step.pt2")
"""
LOADS = """\
import pickle, sys, torch, models, script
assert "autofix" not in sys.modules
result = torch.export.load("step.pt2").module()(torch.ones(1, 4), models.Cache(models.Layer(torch.zeros(1, 4))))
print(result["mean"].tolist(), result["cache"].layers[0].kind)
"""


def test_saved_program_loads_with_only_the_patched_files(folder):
    (folder / "models.py").write_text(SOURCE.replace("{}", STEP.format(0)))
    (folder / "script.py").write_text(EXPORTS)
    assert command("fix", "script.py", "-o", "out").exit_code == 0
    done = subprocess.run([sys.executable, "-c", LOADS], cwd="out", capture_output=True, text=True)
    assert done.stdout == "[0.5, 0.5, 0.5, 0.5] torch.float32\n", done.stderr


NAMES = """\
import torch
from models import Cache, Layer, Model

static = Layer(torch.ones(2)), Layer(torch.ones(2))
held = Cache(Layer(torch.ones(3, 4)))
held.other = Cache(*(Layer([each.keys, each.keys + 1]) for each in static))
shapes = {"held": {"layers": [{"keys": {0: "past"}}]}, "x": None}
torch.onnx.export(Model(), (), "step.onnx", kwargs={"x": torch.ones(1, 4), "held": held}, dynamic_shapes=shapes)
"""


def test_onnx_call_gets_a_spec_that_torch_takes_and_readable_names(folder):
    (folder / "models.py").write_text(SOURCE.replace("{}", STEP.format(0)))
    (folder / "script.py").write_text(NAMES)
    result = command("fix", "script.py", "--diff", "--save", "step.onnx")
    assert result.exit_code == 0 and '"next_held_layers_0_keys"' in result.stdout, result.output
    session = onnxruntime.InferenceSession("step.onnx")
    assert (session.get_inputs()[1].name, session.get_inputs()[1].shape) == ("held_layers_0_keys", ["past", 4])
    assert [f"next_{each.name}" for each in session.get_inputs()[1:]] == [x.name for x in session.get_outputs()[1:]]
    assert [each.name for each in session.get_outputs()][:2] == ["mean", "next_held_layers_0_keys"]


def test_pickle_registers_the_classes_again(load):
    module, job = step_job(load)
    stored = pickle.dumps(autofix.repair(**job, examples=8))
    module = load(SOURCE.replace("{}", STEP.format(0)), module.__name__)
    pickle.loads(stored)
    assert (
        len(torch.utils._pytree.tree_leaves(module.Cache(module.Layer(torch.ones(1)), module.Layer(torch.ones(1)))))
        == 2
    )
