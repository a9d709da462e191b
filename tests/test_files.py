"""Source as people save it, safe writes, bad input and limits."""

import linecache
import os
import signal
import subprocess
import sys
import textwrap

import pytest
import torch
from click.testing import CliRunner
from support import job_for

import autofix
from autofix import limits
from autofix.cli.main import main
from autofix.files.writing import write_all

SOURCE = """\
import torch


class Gate(torch.nn.Module):
    def forward(self, x):
        if x.sum() > 0:
            x = x * 2
        return x


def build():
    return {"mod": Gate(), "args": (torch.ones(3),)}
"""
STYLES = {
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "encoding line": lambda text: ("# coding: latin-1\n" + text.replace("Gate", "Tür")).encode("latin-1"),
    "tabs": lambda text: text.replace("    ", "\t").encode(),
    "two spaces": lambda text: text.replace("    ", "  ").encode(),
    "no final newline": lambda text: text.rstrip().encode(),
    "non-ascii names": lambda text: text.replace("Gate", "门").encode(),
    "future import": lambda text: ("from __future__ import annotations\n" + text).encode(),
}


def fix(*arguments):
    return CliRunner().invoke(main, ["fix", "--examples", "16", *map(str, arguments)], catch_exceptions=False)


@pytest.fixture
def patched(tmp_path):
    def patch(name, data):
        (path := tmp_path / f"{name}.py").write_bytes(data)
        assert fix(f"{path}:build", "--in-place").exit_code == 0
        return path.read_bytes()

    return patch


@pytest.mark.breadth
@pytest.mark.parametrize("style", STYLES.values(), ids=STYLES)
def test_repair_is_the_same_in_the_files_own_style(patched, style):
    plain = patched("plain", SOURCE.encode()).decode()
    assert "_cond(" in plain
    assert patched("styled", style(SOURCE)) == style(plain)


def test_package_with_relative_imports_in_a_path_with_spaces(tmp_path):
    (package := tmp_path / "my project" / "nets").mkdir(parents=True)
    (package / "__init__.py").touch()
    (package / "gate.py").write_text(SOURCE)
    (package / "job.py").write_text("from .gate import build\n")
    assert fix(f"{package}/job.py:build", "-o", tmp_path / "out dir").exit_code == 0
    assert "_cond(" in (tmp_path / "out dir/nets/gate.py").read_text()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_signal_during_a_write_leaves_every_file_whole(tmp_path, number):
    code = f"""
        import os, pathlib, signal
        from autofix.files.writing import write_all
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
        replace = os.replace
        os.replace = lambda *paths: (replace(*paths), os.kill(os.getpid(), {int(number)}))
        write_all({{pathlib.Path(name): b"new" for name in "ab"}}, {{}})
    """
    for name in "ab":
        (tmp_path / name).write_text("old")
    assert subprocess.run([sys.executable, "-c", textwrap.dedent(code)], cwd=tmp_path, capture_output=True).returncode
    expected = {signal.SIGINT: ["old", "old"], signal.SIGTERM: ["new", "new"], signal.SIGKILL: ["new", "old"]}
    assert [(tmp_path / name).read_text() for name in "ab"] == expected[number]


def test_write_keeps_permissions(tmp_path):
    (path := tmp_path / "a").touch(0o640)
    write_all({path: b"new"}, {})
    assert os.stat(path).st_mode & 0o777 == 0o640


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"args"', '"dynamic_shapes": {"y": None}, "args"', "dynamic_shapes"),
        ("Gate(),", "torch.jit.script(Gate()),", "TorchScript module has no Python source"),
        ("x * 2", "torch.nn.functional.dropout(x, 0.5, self.training)", "training mode"),
        ("x = x * 2", "while True: pass", "hangs in eager mode"),
        ("ones(3)", 'ones(3, device="meta")', "meta device"),
    ],
)
def test_bad_job_exits_with_2(tmp_path, old, new, message):
    source = SOURCE.replace(old, new)
    (tmp_path / "model.py").write_text(source)
    result = fix(f"{tmp_path}/model.py:build", "--diff", "--timeout", "2")
    assert result.exit_code == 2
    assert message in result.stderr and "Traceback" not in result.stderr


def built_by(filename):
    names = {"__name__": "__main__"}
    exec(compile(SOURCE, filename, "exec"), names)
    return names["build"]()


def test_code_without_source_is_named():
    with pytest.raises(autofix.InputError, match="Gate.forward blocks export, but it has no Python source"):
        autofix.repair(**built_by("<string>"), examples=16)


@pytest.mark.parametrize("cell", ["<ipython-input-3-9f2c>", "/nowhere/ipykernel_41/2718.py"])
def test_class_defined_in_a_notebook(cell, monkeypatch):
    # This is how IPython makes a cell's source known.
    monkeypatch.setitem(linecache.cache, cell, (len(SOURCE), None, SOURCE.splitlines(True), cell))
    program = autofix.report(autofix.repair(**built_by(cell), examples=16)).exported_program.module()
    assert program(torch.ones(3)).tolist() == [2] * 3 and program(-torch.ones(3)).tolist() == [-1] * 3


@pytest.mark.parametrize(
    ("limit", "message"),
    [("MAX_FILE_LINES", "lines, and the"), ("MAX_NESTING", "levels deep"), ("MAX_OPERATIONS", "operations, and the")],
)
def test_limit_is_refused_at_once(load, monkeypatch, limit, message):
    monkeypatch.setattr(limits, limit, 2)
    with pytest.raises(autofix.InputError, match=message):
        autofix.repair(**job_for(load, "def forward(self, x):\n    return x.sin().cos() + 1", "torch.ones(3)"))


def test_search_stops_at_its_limit_of_rounds(load, monkeypatch):
    monkeypatch.setattr("autofix.search.engine.MAX_ROUNDS", 1)
    with pytest.raises(autofix.RepairError, match="limit of 1 rounds"):
        autofix.repair(**load(SOURCE).build(), examples=16)
