"""The back ends, for real."""

import contextlib
import shutil
import sys
import types
from collections import OrderedDict
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner
from support import corpus_case, job_for, patterns_of
from torch.fx.experimental.proxy_tensor import make_fx

import autofix
from autofix.cli.main import main
from autofix.patterns.ranks.runtime import _wide
from autofix.running.emulation import as_if_exporting
from autofix.scripts.calls import example_and_spec
from autofix.targets import TARGETS, tensorrt
from autofix.targets.base import Rejected

BRANCH = "def forward(self, x):\n    return self.linear(x) if x.sum().item() > 0 else -x"
LOOP = "def forward(self, x):\n    y = x[0]\n    for row in x:\n        y = self.linear(y + row)\n    return y"
ROWS = "torch.randn(3, 4)", "({0: n},)"


def run_onnx(path, x):
    import onnxruntime

    return onnxruntime.InferenceSession(path).run(None, {"x": x.numpy()})[0]


def run_tvm(path, x):
    import tvm

    machine = tvm.relax.VirtualMachine(tvm.runtime.load_module(path), tvm.cpu())
    return machine["main"](tvm.runtime.tensor(x.numpy()))[0].numpy()


def run_executorch(path, x):
    from executorch.runtime import Runtime

    program = Runtime.get().load_program(Path(path))
    return program.load_method("forward").execute([x])[0].clone()


RUNNERS = {
    "export": lambda path, x: torch.export.load(path).module()(x),
    "onnx": run_onnx,
    "tvm": run_tvm,
    "aoti": lambda path, x: torch._inductor.aoti_load_package(path)(x),
    "executorch": run_executorch,
}
FACTORY = """\
import torch


class Gate(torch.nn.Module):
    def forward(self, x):
        return x * 2 if x.sum().item() > 0 else -x


def build():
    return {"mod": Gate(), "args": (torch.ones(3),), "dynamic_shapes": ({0: torch.export.Dim("n", min=1, max=16)},)}
"""


@pytest.mark.breadth
@pytest.mark.parametrize("target", RUNNERS)
def test_saved_artifact_takes_both_sides_of_a_branch(target, tmp_path):
    for package in TARGETS[target].packages:
        pytest.importorskip(package)
    (tmp_path / "gate.py").write_text(FACTORY)
    path = str(tmp_path / f"gate{TARGETS[target].suffix}")
    arguments = ["fix", f"{tmp_path}/gate.py:build", "--diff", "--target", target, "--save", path, "--examples", "30"]
    result = CliRunner().invoke(main, arguments, catch_exceptions=False)
    assert result.exit_code == 0, result.stderr
    assert torch.as_tensor(RUNNERS[target](path, torch.ones(5))).tolist() == [2] * 5
    assert torch.as_tensor(RUNNERS[target](path, -torch.ones(2))).tolist() == [1] * 2


def test_compile_target_has_no_graph_break(load):
    job = job_for(load, BRANCH, *ROWS)
    fixed = autofix.repair(**job, target="compile", examples=20)
    compiled = torch.compile(fixed, fullgraph=True, backend="eager")
    with torch.no_grad():
        for x in (torch.ones(3, 4), -torch.ones(5, 4)):
            torch.testing.assert_close(compiled(x), job["mod"](x))


def test_padded_encoder_runs_in_tvm():
    pytest.importorskip("tvm")
    job = corpus_case("ones_mask").build()
    report = autofix.report(autofix.repair(**job, target="tvm", sizes="padded", examples=30))
    assert "built by TVM" in report.verified_on


@pytest.mark.parametrize("target", ["tvm", "tensorrt"])
def test_back_end_without_loops_gets_a_refusal_at_the_loop(load, target):
    with pytest.raises(autofix.RepairError, match="does not take a loop operator") as caught:
        autofix.repair(**job_for(load, LOOP, *ROWS), target=target, examples=20)
    assert caught.value.report.blockers[-1].source.strip() == "for row in x:"


def test_rejected_node_is_traced_to_its_line(load):
    job = job_for(load, "def forward(self, x):\n    y = x + 1\n    return y.amax(0)", *ROWS)
    with pytest.raises(autofix.RepairError, match="TVM rejects") as caught:
        autofix.repair(**job, target="tvm", examples=20, select=[])
    assert caught.value.report.blockers[-1].source.strip() == "return y.amax(0)"


@pytest.mark.parametrize("copy", [lambda x: x.clone(), lambda x: x.transpose(0, 8).contiguous()])
def test_copy_of_a_wide_tensor_shares_no_memory(copy):
    x = torch.zeros(4)
    with as_if_exporting():
        copy(_wide(x).view(2, *[1] * 7, 2)).view(2, 2).add_(1)
    assert not x.any()


@pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU may build an engine")
def test_tensorrt_says_that_no_engine_was_built(load):
    report = autofix.report(autofix.repair(**job_for(load, BRANCH, *ROWS), target="tensorrt", examples=20))
    assert "no engine was built" in report.verified_on
    assert patterns_of(report) == ["branch-to-select"]


@pytest.mark.parametrize(
    ("code", "reason"),
    [
        ("x.sort(0)[0]", "`sort` on a dynamic size"),
        ("torch.fft.rfft(x).abs()", "`_fft_r2c`"),
        ("x.cummax(1)[0]", "`cummax`"),
        ("x.scatter_add(0, (x > 0).long(), x)", "`scatter_add` along a dynamic axis"),
        ("x.double()", "`_to_copy` to torch.float64"),
        ("x.sort(1)[0].index_put(((x[:, 0] > 0).long(),), x, accumulate=True) + self.linear.bias.cummax(0)[0]", None),
    ],
)
def test_tensorrt_takes_only_what_it_has_converters_for(load, code, reason):
    job = job_for(load, f"def forward(self, x): return {code}", "torch.randn(5, 4)", "({0: n},)")
    lowered = torch.export.export(**job).run_decompositions()
    with pytest.raises(Rejected, match=reason) if reason else contextlib.nullcontext():
        TARGETS["tensorrt"].screen(lowered)


@pytest.mark.parametrize("parts", [["_run_on_acc_0"], []])
def test_tensorrt_claims_an_engine_only_if_there_is_one(load, monkeypatch, parts):
    job = job_for(load, "def forward(self, x): return x.log1p() + 1", "torch.rand(5)", "({0: torch.export.Dim('n')},)")
    program, engine = torch.export.export(**job), torch.nn.Sequential(OrderedDict.fromkeys(parts, job["mod"]))
    library = types.SimpleNamespace(dynamo=types.SimpleNamespace(compile=lambda *args, **kwargs: engine))
    monkeypatch.setitem(sys.modules, "torch_tensorrt", library)
    monkeypatch.setattr(torch.Tensor, "cuda", lambda tensor: tensor)
    monkeypatch.setattr(tensorrt, "move_to_device_pass", lambda program, device: program)
    assert "4096 times" in TARGETS["tensorrt"].notes(program)[1] and "`log1p`" in TARGETS["tensorrt"].notes(program)[0]
    with contextlib.nullcontext() if parts else pytest.raises(Rejected, match="built no engine"):
        assert TARGETS["tensorrt"]._engine(program, program)(torch.zeros(2)).tolist() == [1, 1]


def test_onnx_weights_that_one_file_cannot_hold_go_in_a_second(load, monkeypatch, tmp_path):
    pytest.importorskip("onnxruntime")
    monkeypatch.setattr("torch.onnx._internal.exporter._onnx_program._LARGE_MODEL_THRESHOLD", 0)
    job = job_for(
        load, "def forward(self, x): return self.wide(x)", "torch.ones(1, 64)", layers="wide=nn.Linear(64, 64)"
    )
    program = torch.export.export(**job)
    deployed = TARGETS["onnx"].load(program, program)
    deployed.save(tmp_path / "model.onnx")
    torch.testing.assert_close(deployed(*job["args"]), job["mod"](*job["args"]))
    assert (tmp_path / "model.onnx.data").stat().st_size >= 64 * 64 * 4


def test_aoti_wants_the_compiler_that_inductor_looks_for(monkeypatch):
    monkeypatch.delenv("CXX", raising=False)
    monkeypatch.setattr(sys, "platform", "linux")
    monkeypatch.setattr(shutil, "which", lambda name: name == "clang++")
    with pytest.raises(autofix.InputError, match=r"install g\+\+"):
        TARGETS["aoti"].require()


def test_missing_back_end_gives_the_install_command(load, monkeypatch):
    monkeypatch.setattr(TARGETS["tvm"], "packages", {"no_such_module": "apache-tvm"})
    with pytest.raises(autofix.InputError, match="pip install apache-tvm"):
        autofix.repair(**job_for(load, BRANCH, *ROWS), target="tvm")


def test_first_call_of_a_compiled_model_is_the_job(tmp_path):
    script = FACTORY.partition("def build")[0] + "model = torch.compile(Gate())\nmodel(torch.ones(3))\n1 / 0\n"
    (tmp_path / "script.py").write_text(script)
    result = CliRunner().invoke(main, ["fix", f"{tmp_path}/script.py", "--diff", "--examples", "20"])
    assert result.exit_code == 0, result.stderr
    assert "torch.compile(fullgraph=True" in result.stderr and "is_compiling()" in result.stdout


def test_range_of_a_tensorrt_input_becomes_a_dynamic_dimension():
    shapes = {"min_shape": (1, 4), "opt_shape": (3, 4), "max_shape": (8, 4)}
    example, spec = example_and_spec(
        types.SimpleNamespace(shape=shapes, example_tensor=lambda at: torch.ones(shapes[at]))
    )
    assert example.shape == (3, 4) and list(spec) == [0] and (spec[0].min, spec[0].max) == (1, 8)


class ClassToken(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.token = torch.nn.Parameter(torch.randn(1, 1, 4))

    def forward(self, x):
        batch = x.shape[0]
        return torch.cat([self.token.expand(batch, -1, -1), x], 1).reshape(batch * 2, -1)


def recording_backend(seen):
    def inner(module, inputs):
        seen.append([type(node.meta["example_value"]) for node in module.graph.find_nodes(op="placeholder")])
        assert all(isinstance(each, torch.Tensor) for each in inputs)
        return module

    torch.compiler.reset()
    return autofix.compile_backend(inner)


def test_compile_backend_hands_on_tensors_only_and_does_not_recompile():
    seen, model = [], ClassToken()
    compiled = torch.compile(model, backend=recording_backend(seen), dynamic=True, fullgraph=True)
    for batch in (2, 3, 7, 16):
        x = torch.randn(batch, 5, 4)
        torch.testing.assert_close(compiled(x), model(x))
    assert len(seen) == 1 and torch.SymInt not in seen[0]


def test_compile_backend_solves_for_a_size_that_an_axis_is_a_multiple_of():
    module = make_fx(lambda rows, x: x.new_ones(rows.shape[0]), tracing_mode="symbolic")(torch.ones(3), torch.ones(6))
    first, second = module.graph.find_nodes(op="placeholder")
    size = first.meta["val"].shape[0]
    first.meta["val"], second.meta["val"] = size, second.meta["val"].new_empty(2 * size)
    (reader,) = first.users
    reader.replace_all_uses_with(first)
    module.graph.erase_node(reader)
    compiled = autofix.compile_backend(lambda module, inputs: module)(module, [3, torch.ones(6)])
    assert compiled(None, torch.ones(14)).shape == (7,)


def test_compile_backend_takes_a_name_and_explains_a_size_that_no_tensor_gives():
    torch.compiler.reset()
    backend = autofix.compile_backend("aot_eager")
    assert torch.compile(lambda x: x.new_ones(x.shape[0] * 2), backend=backend, dynamic=True)(torch.ones(3)).shape == (
        6,
    )
    with pytest.raises(Exception, match="which no tensor input's shape gives"):
        torch.compile(lambda x, count: x.repeat(count), backend=backend, dynamic=True)(torch.ones(3), 5)
    with pytest.raises(autofix.InputError, match="no torch.compile back end named 'fast'"):
        autofix.compile_backend("fast")


@pytest.mark.parametrize(("result", "patterns"), [("x.softmax(-1)", ["eager-branch"]), ("x + x", [])])
def test_module_itself_converts_to_what_was_verified(load, result, patterns):
    source = f"def forward(self, x):\n    return {result} if torch.onnx.is_in_onnx_export() else 2 * x"
    job = job_for(load, source, "torch.ones(3)")
    fixed = autofix.repair(**job, target="onnx", examples=8)
    assert [fix.pattern for fix in autofix.report(fixed).fixes] == patterns
    assert torch.onnx.export(fixed, job["args"], verbose=False)(torch.ones(3))[0].tolist() == [2, 2, 2]
