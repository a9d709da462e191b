"""Runs each case in a process of its own, so that a crash or a hang costs one case."""

from __future__ import annotations

import multiprocessing
import os
import tempfile
import time
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from autofix.corpus.baseline import CaseResult
from autofix.corpus.cases import CaseFile, Settings
from autofix.reporting.sharing import without_paths

_CLEANUP_SECONDS = 5
_running: set[Any] = set()


def _context() -> Any:
    """Where it can, it forks from a server that has imported torch, which saves seconds for each case."""
    if "forkserver" not in multiprocessing.get_all_start_methods():
        return multiprocessing.get_context("spawn")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["autofix.corpus.worker"])
    return context


def run_isolated(case: CaseFile, settings: Settings) -> CaseResult:
    context, name, start = _context(), case.name + settings.label, time.monotonic()
    receiver, sender = context.Pipe(duplex=False)
    with tempfile.TemporaryDirectory(prefix="autofix-") as folder, receiver:
        log = Path(folder, "output.txt")
        log.touch()
        process = context.Process(target=_child, args=(case, settings, sender, log, os.getcwd()))
        process.start()
        _running.add(process)
        sender.close()
        try:
            result = CaseResult(name, "timeout", detail=f"still running after {settings.timeout:g} s")
            if receiver.poll(settings.timeout):
                result = receiver.recv()
                process.join(_CLEANUP_SECONDS)  # killed at once, it would leak its semaphores
        except EOFError:
            process.join()
            last = log.read_text(errors="replace").strip().splitlines()[-12:]
            result = CaseResult(name, "crashed", detail="\n".join([f"exit status {process.exitcode}", *last]))
        finally:
            process.kill()
            process.join()
            _running.discard(process)
    result.seconds = round(time.monotonic() - start, 1)
    result.detail, result.blocker = (_printable(text, case) for text in (result.detail, result.blocker))
    return result


def _printable(text: str, case: CaseFile) -> str:
    """A case's error may hold a lone surrogate, and results are passed on."""
    return without_paths(text.replace(f"{case.root}{os.sep}", "")).encode(errors="backslashreplace").decode()


def stop_all() -> None:
    for process in list(_running):
        process.kill()


def _child(case: CaseFile, settings: Settings, sender: Connection, log: Path, folder: str) -> None:
    os.chdir(folder)
    with log.open("ab") as file:
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)
    from autofix.corpus.worker import run_case

    sender.send(run_case(case, settings))
