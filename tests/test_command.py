"""The command, in processes of its own where that matters."""

import hashlib
import io
import json
import os
import subprocess
import sys
import textwrap
import zipfile
from pathlib import Path

import pytest
from support import FACTORY, MODEL, ROOT, command

from autofix import progress
from autofix.cli.output import showing_progress
from autofix.errors import InputError
from autofix.files.writing import write_all
from autofix.rewrite.catalog import catalog

WITHOUT_AUTOFIX = """
import runpy, sys
sys.modules["autofix"] = None
sys.path.insert(0, "out")
runpy.run_path("out/{}", run_name="__main__")
"""


def python(*arguments, **environment):
    done = subprocess.run(
        [sys.executable, *arguments], capture_output=True, text=True, env={**os.environ, **environment}
    )
    assert done.returncode == 0, done.stderr[-2000:]
    return done.stdout


def test_script_is_repaired_and_runs_without_autofix(folder):
    model = (ROOT / "corpus/core/chunked_encoder.py").read_text().partition("def build")[0]
    (folder / "encoder.py").write_text(model)
    script = """\
        import argparse
        import torch
        from encoder import WindowedFrontEnd

        parser = argparse.ArgumentParser()
        parser.add_argument("--width", type=int, default=8)
        model = WindowedFrontEnd(parser.parse_args().width).eval()
        print("built")
        features, lengths = torch.randn(16, 430), torch.tensor([290, 140])
        program = torch.export.export(model, (features, lengths))
        print(program.module()(features, torch.tensor([30, 400]))[1].sum().item())
    """
    (folder / "script.py").write_text(textwrap.dedent(script))
    result = command("fix", "script.py", "-o", "out", "--json", "--", "--width", "3")
    report = json.loads(result.stdout)
    assert (result.exit_code, report["verdict"]) == (0, "verified")
    assert "as written" in report["verified_on"] and "fix 1:" in result.stderr
    assert (folder / "encoder.py").read_text() == model
    assert python("-c", WITHOUT_AUTOFIX.format("script.py")) == "built\n56\n"


def test_installed_package_is_patched_through_a_hook(folder, tmp_path, monkeypatch):
    (library := tmp_path / "site-packages" / "gates").mkdir(parents=True)
    (library / "__init__.py").write_text("from .gate import Gate\n")
    (library / "gate.py").write_text(MODEL)
    monkeypatch.syspath_prepend(library.parent)
    monkeypatch.setenv("PYTHONPATH", str(library.parent))
    (folder / "script.py").write_text(
        "import torch\nfrom gates import Gate\n"
        "print(torch.export.export(Gate(), (torch.ones(2),)).module()(-torch.ones(2)))\n"
    )
    refused = command("fix", "script.py", "--in-place")
    assert refused.exit_code == 2 and "installed file gates/gate.py" in refused.stderr
    assert command("fix", "script.py", "-o", "out").exit_code == 0
    assert (library / "gate.py").read_text() == MODEL
    assert "+++ b/gates/gate.py" in (folder / "out/changes.diff").read_text()
    assert python("-c", WITHOUT_AUTOFIX.format("script.py")) == "tensor([-1., -1.])\n"

    (library / "gate.py").write_text(MODEL + "# upgraded\n")
    with pytest.raises(AssertionError, match="not the version that was patched"):
        python("out/script.py")


@pytest.mark.breadth
def test_transformers_encoder_exports_from_the_written_files(folder):
    transformers = pytest.importorskip("transformers")
    installed = Path(transformers.__file__).parent / "models/videomae/modeling_videomae.py"
    digest = hashlib.sha256(installed.read_bytes()).digest()
    assert command("fix", f"{ROOT}/corpus/zoo/videomae_masked.py:build", "-o", "out").exit_code == 0
    check = """
        import random, sys, torch
        sys.modules["autofix"] = None
        from videomae_masked import build, draw
        job, inputs = build(), draw(random.Random(1))[1]
        program = torch.export.export(**job).module()
        torch.testing.assert_close(program(**inputs)[0], job["mod"](**inputs)[0])
        print("equal")
    """
    assert python("-c", textwrap.dedent(check), PYTHONPATH="out") == "equal\n"
    assert hashlib.sha256(installed.read_bytes()).digest() == digest


def test_in_place_keeps_the_style_and_a_second_run_changes_nothing(folder):
    source = "\ufeff" + FACTORY.replace("    ", "\t").replace("x", "ξ").replace("\n", "\r\n").rstrip()
    path = folder / "model.py"
    path.write_bytes(source.encode())
    path.chmod(0o750)
    assert command("fix", "model.py:build", "--in-place").exit_code == 0
    patched = path.read_bytes().decode()
    assert patched.startswith("\ufeffimport torch\r\n") and patched.endswith(source[source.index("\t\treturn ξ") :])
    assert "\n" not in patched.replace("\r\n", "") and "\n    " not in patched
    assert "# keep this comment" in patched and "ξ * 2  # and this one" in patched
    assert path.stat().st_mode & 0o777 == 0o750
    again = command("fix", "model.py:build", "--in-place")
    assert again.stdout.startswith("unchanged") and path.read_bytes().decode() == patched


def test_diff_applies_and_nothing_is_written(folder):
    (folder / "model.py").write_text(FACTORY)
    result = command("fix", "model.py:build", "--diff")
    assert [path.name for path in folder.iterdir()] == ["model.py"]
    assert "verified" in result.stderr
    subprocess.run(["git", "apply", "-"], input=result.stdout, text=True, check=True)
    assert command("check", "model.py:build").exit_code == 0


def test_refined_dimensions_go_into_the_script(folder):
    script = """\
        import torch

        class Pairs(torch.nn.Module):
            def forward(self, slow, fast):
                return slow + fast.view(slow.shape[0], 2).sum(1)

        a, b = torch.export.dims("a", "b", min=2, max=40)
        program = torch.export.export(Pairs(), (torch.ones(3), torch.ones(6)), dynamic_shapes=({0: a}, {0: b}))
        print(program.module()(torch.ones(2), torch.ones(4)))
    """
    (folder / "script.py").write_text(textwrap.dedent(script))
    assert command("fix", "script.py", "-o", "out").exit_code == 0
    assert python("out/script.py") == "tensor([3., 3.])\n"


def test_check_and_a_refusal_exit_with_1(folder):
    (folder / "model.py").write_text(FACTORY)
    result = command("check", "model.py:build")
    assert result.exit_code == 1 and result.stdout.startswith("model.py:8:12: ")
    result = command("fix", "model.py:build", "--select", "pad-segments")
    assert result.exit_code == 1 and not (folder / "autofix-out").exists()


@pytest.mark.parametrize(("test", "status"), [("x.sum() > 0", 0), ("x.sum() >= 0", 1)])
def test_verify_a_rewrite_made_by_hand(folder, test, status):
    (folder / "model.py").write_text(FACTORY.replace("x * 2", "x + 2"))
    (folder / "new").mkdir()
    rewrite = (
        f"import torch\nclass Gate(torch.nn.Module):\n def forward(self, x): return torch.where({test}, x + 2, x)\n"
    )
    (folder / "new/model.py").write_text(rewrite + "def build(): return Gate()\n")
    result = command("verify", "model.py:build", "new/model.py:build", "--examples", "200")
    assert result.exit_code == status
    assert result.stdout.startswith("refused" if status else "verified")


@pytest.mark.parametrize(
    ("source", "arguments", "message"),
    [
        (FACTORY, ["nothing.py"], "there is no file nothing.py"),
        (FACTORY, ["model.py:make"], "model.py has no 'make'"),
        (FACTORY, ["model.py"], "without calling torch.export.export"),
        (FACTORY, ["model.py:Gate"], 'must return a dict with "mod"'),
        (FACTORY, ["model.py:build", "-o", "."], "would overwrite model.py"),
        (FACTORY, ["model.py:build", "--diff", "--in-place"], "only one of"),
        ("def build(:\n", ["model.py:build"], "model.py:1: syntax error"),
        ("import no_such_package\n", ["model.py"], "No module named 'no_such_package'"),
        ("raise SystemExit(3)\n", ["model.py"], "exited (status 3)"),
        (
            "import torch\nclass M(torch.nn.Conv1d):\n def forward(self, x):\n  return super().forward(x)\n"
            "torch.export.export(M(3, 4, 3), (torch.ones(2, 5, 8),))\n",
            ["model.py"],
            "model.py:4: in forward\n    return super().forward(x)\n  RuntimeError: Given groups=1",
        ),
    ],
)
def test_bad_input_exits_with_2_and_no_traceback(folder, source, arguments, message):
    (folder / "model.py").write_text(source)
    result = command("fix", *arguments)
    assert result.exit_code == 2
    assert message in result.stderr and "Traceback" not in result.stderr
    assert (folder / "model.py").read_text() == source


def test_terminal_gets_a_bar_with_the_inputs_left(monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    with showing_progress():
        progress.stage("comparing [x]", 7)
        progress.advance()
    assert "comparing [x]" in terminal.getvalue() and "6 inputs left" in terminal.getvalue()


def test_patterns_and_explain():
    assert [entry["name"] for entry in json.loads(command("patterns", "--json").stdout)] == list(catalog())
    explained = command("explain", "pad-segments").stdout
    assert explained.index("pad_sequence(clips") < explained.index("After:") < explained.index("_pad_segments(frames")
    assert command("explain", "pad").exit_code == 2


def test_help_does_not_import_torch():
    code = "import sys; from autofix.cli.main import main; main(['fix', '--help'], standalone_mode=False)"
    code += "; print('torch' in sys.modules)"
    assert python("-c", code).endswith("False\n")


def test_writes_are_all_or_nothing(tmp_path):
    first, second = tmp_path / "a.py", tmp_path / "b.py"
    first.write_text("old")
    with pytest.raises(InputError, match="changed while"):
        write_all({first: b"new"}, {first: b"older"})
    second.mkdir()
    with pytest.raises(InputError, match="cannot write"):
        write_all({first: b"new", second: b"new"}, {first: b"old"})
    assert first.read_text() == "old" and sorted(tmp_path.iterdir()) == [first, second]


def test_wheel_holds_the_engine_and_the_catalog_and_repairs(tmp_path, folder):
    source = tmp_path / "source"
    source.mkdir()
    subprocess.run(
        ["cp", "-a", *(ROOT / name for name in ("autofix", "patterns", "pyproject.toml", "README.md")), source],
        check=True,
    )
    python("-m", "build", "--wheel", "--no-isolation", "-o", tmp_path, source)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        packed = {name for name in wheel.namelist() if name.endswith(".py")}
    engine = {path.relative_to(ROOT).as_posix() for path in (ROOT / "autofix").rglob("*.py")}
    patterns = {f"autofix/{path.relative_to(ROOT).as_posix()}" for path in (ROOT / "patterns").rglob("*.py")}
    assert packed == engine | patterns

    python("-m", "pip", "install", "--no-deps", "--no-index", "--target", tmp_path / "site", *tmp_path.glob("*.whl"))
    (folder / "gate.py").write_text(FACTORY)
    installed = {"env": os.environ | {"PYTHONPATH": str(tmp_path / "site")}, "capture_output": True, "text": True}
    where = "import autofix.patterns.loops as loops; print(loops.__file__)"
    assert subprocess.run([sys.executable, "-c", where], **installed).stdout.startswith(str(tmp_path / "site"))
    done = subprocess.run([tmp_path / "site/bin/autofix", "fix", "gate.py:build", "--diff"], **installed)
    assert done.returncode == 0 and "+        x = _cond(x.sum() > 0, if_true, if_false)" in done.stdout
