"""Runs a command in a child process, so that something is left to report and tidy up if the system kills it."""

from __future__ import annotations

import contextlib
import ctypes
import os
import shutil
import signal
import sys
import tempfile
import threading
import time
from pathlib import Path
from types import FrameType

from autofix import scratch
from autofix.errors import OutOfResources, Unfinished
from autofix.lending import put_back

SPARE_SECONDS = 15
"""Past `--timeout`, for importing torch and for the child to end by itself."""
_CUT_SHORT = "cut short"
_PR_SET_CHILD_SUBREAPER = 36


def supervise(timeout: float | None) -> None:
    """Return in the child. The parent exits as the child does, or raises if it had no say in its end."""
    if not hasattr(os, "fork"):
        return
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)  # the script's orphans become this process's
    root = scratch.root = Path(tempfile.mkdtemp(prefix="autofix-"))
    lifeline, held = os.pipe()
    if not (child := os.fork()):
        os.close(held)
        threading.Thread(target=_end_with_parent, args=(lifeline, root), daemon=True).start()
        return
    status, is_late = _wait(child, timeout)
    if status < 0 or (root / _CUT_SHORT).exists():
        _end_orphans()
    _tidy(root)
    if is_late:
        raise Unfinished("the time limit ran out in code that cannot be interrupted")
    if status == -signal.SIGKILL:
        raise OutOfResources("the system killed the run, as it does when memory runs out; nothing was left behind")
    if status < 0 and -status not in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGPIPE):
        raise Unfinished(f"native code crashed with {signal.Signals(-status).name}")
    sys.exit(status if status >= 0 else 128 - status)


def note_cut_short() -> None:
    """Have the parent end the processes that the script started, which it had no chance to do."""
    if scratch.root:
        with contextlib.suppress(OSError):
            (scratch.root / _CUT_SHORT).touch()


def _wait(child: int, timeout: float | None) -> tuple[int, bool]:
    def forward(number: int, frame: FrameType | None) -> None:
        if number != signal.SIGINT or not os.isatty(2):  # a terminal sends Ctrl-C to both
            with contextlib.suppress(ProcessLookupError):
                os.kill(child, signal.SIGKILL if number == signal.SIGALRM else number)

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGALRM):
        signal.signal(number, forward)
    seconds = min(timeout + SPARE_SECONDS, 1e8) if timeout is not None and timeout >= 0 else None
    start = time.monotonic()
    signal.setitimer(signal.ITIMER_REAL, seconds or 0)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    signal.setitimer(signal.ITIMER_REAL, 0)
    return status, seconds is not None and status == -signal.SIGKILL and time.monotonic() - start >= seconds


def _end_orphans() -> None:
    listing = Path(f"/proc/self/task/{os.getpid()}/children")
    while listing.exists() and (orphans := listing.read_text().split()):
        for orphan in map(int, orphans):
            os.kill(orphan, signal.SIGKILL)
            os.waitpid(orphan, 0)


def _end_with_parent(lifeline: int, root: Path) -> None:
    os.read(lifeline, 1)
    _tidy(root)
    os._exit(1)


def _tidy(root: Path) -> None:
    put_back(root)
    shutil.rmtree(root, ignore_errors=True)
