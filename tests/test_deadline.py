"""Runs that end early: at the deadline, or for lack of memory or disk space."""

import contextlib
import errno
import functools
import operator
import os
import textwrap
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from support import FACTORY, command, job_for, program

import autofix
from autofix.deadline import OutOfTime, check_time, time_limit

HANGS = {
    "on some sizes": "while x.shape[0] != 3: pass",
    "inside export": "while torch.compiler.is_exporting(): __import__('time').sleep(600)",
    "swallowing exceptions": (
        "while torch.compiler.is_exporting():\n        try:\n            x.shape[0] + 1\n        except: pass"
    ),
}


@pytest.mark.parametrize("code", HANGS.values(), ids=HANGS)
def test_timeout_ends_a_forward_that_hangs(load, code):
    job = job_for(load, f"def forward(self, x):\n    {code}\n    return x", "torch.ones(3)", "({0: n},)")
    with pytest.raises(autofix.RepairError, match="the time limit ran out"):
        autofix.repair(**job, timeout=1)
    assert not torch.compiler.is_exporting()
    assert torch.export.export(torch.nn.ReLU(), (torch.ones(1),)).module()(-torch.ones(1)) == 0


def test_limit_lets_a_context_manager_finish():
    # Were it cut short, the second step would not run; for one of torch's modes, that step leaves the mode.
    steps = map(operator.call, [functools.partial(time.sleep, 0.5), functools.partial((done := []).append, True)])
    with pytest.raises(OutOfTime), time_limit(0.01):
        with contextlib.closing(SimpleNamespace(close=functools.partial(list, steps))):
            pass
        check_time()
    assert done


def test_limit_holds_in_another_thread():
    def spin():
        with time_limit(0.01):
            while True:
                time.sleep(0.001)

    with ThreadPoolExecutor() as pool, pytest.raises(OutOfTime):
        pool.submit(spin).result()


@pytest.mark.parametrize(
    ("error", "message"),
    [(MemoryError(), "ran out of memory"), (OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)), "ran out of disk space")],
)
def test_shortage_is_one_line(folder, monkeypatch, error, message):
    def fail(*args, **kwargs):
        raise error

    monkeypatch.setattr(torch.export.ExportedProgram, "run_decompositions", fail)
    (folder / "model.py").write_text(FACTORY)
    result = command("fix", "model.py:build")
    assert result.exit_code == 2 and result.stderr.splitlines()[-1].startswith(f"error: {message}")
    assert os.listdir() == ["model.py"]


def test_killed_run_leaves_nothing_behind(folder, tmp_path):
    script = """
        import os, pathlib, subprocess, torch

        pathlib.Path("../child").write_text(str(subprocess.Popen(["sleep", "600"]).pid))
        torch.export.save(torch.export.export(torch.nn.ReLU(), (torch.ones(1),)), "model.pt2")
        os.kill(os.getpid(), 9)  # as the system does when memory runs out
        torch.export.export(torch.nn.Tanh(), (torch.ones(1),))
    """
    (folder / "script.py").write_text(textwrap.dedent(script))
    (folder / "model.pt2").write_text("earlier")
    (temporary := tmp_path / "temporary").mkdir()
    done = program("fix", "script.py", "--save", "saved.pt2", TMPDIR=str(temporary))
    assert done.returncode == 2 and done.stderr.splitlines()[-1].startswith("error: the system killed the run")
    assert sorted(os.listdir()) == ["model.pt2", "script.py"] and (folder / "model.pt2").read_text() == "earlier"
    assert not [path for path in temporary.rglob("*") if path.is_file()]
    assert not Path("/proc", (tmp_path / "child").read_text()).exists()
