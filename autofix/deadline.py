"""Time limits that also end code which hangs, blocks or swallows exceptions."""

from __future__ import annotations

import contextlib
import ctypes
import math
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from autofix.frames import is_model_code

GRACE_SECONDS = 0.3
"""For reaching `check_time`, since an exception at an arbitrary place can leave torch's own state half changed."""
REPEAT_SECONDS, POLL_SECONDS = 0.5, 0.05
PATIENCE = 6
"""How many interruptions a context manager may sit out."""


class OutOfTime(TimeoutError):
    """Raised where the limit was set. `frames` are the model's own at the moment that it ran out."""

    def __init__(self, seconds: float, frames: list[traceback.FrameSummary]) -> None:
        super().__init__(f"still running after {seconds:.3g} s")
        self.frames = frames


class _Expired(BaseException):
    """Unwinds the code under a limit. If a bare `except` swallows it, the model's next line raises it again."""

    def __del__(self) -> None:
        if _has_expired():
            _raise_at_next_line()


class _Watchdog(threading.Thread):
    """Interrupts the thread that made it, while one of `ends` has passed."""

    def __init__(self) -> None:
        super().__init__(name="autofix deadline", daemon=True)
        self.ends: list[float] = []
        self.cancels: list[Callable[[], None]] = []
        self.interruptions = 0
        self._watched, self._done = threading.get_ident(), threading.Event()
        # Only a signal ends a blocking call, and only the main thread gets one. Nothing else has a use for SIGURG.
        self._signals = hasattr(signal, "pthread_kill") and threading.current_thread() is threading.main_thread()

    def run(self) -> None:
        while not self._done.wait(POLL_SECONDS):
            if time.monotonic() > min(self.ends, default=math.inf) + GRACE_SECONDS:
                self.interruptions += 1
                for cancel in list(self.cancels):
                    cancel()
                if self._signals:
                    signal.pthread_kill(self._watched, signal.SIGURG)
                else:
                    ctypes.pythonapi.PyThreadState_SetAsyncExc(
                        ctypes.c_ulong(self._watched), ctypes.py_object(_Expired)
                    )
                self._done.wait(REPEAT_SECONDS)

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        if self.interruptions > 1 and _has_expired():
            _raise_at_next_line()  # the model may keep what it swallows
        if self.interruptions > PATIENCE or not _is_switching_context(frame):
            check_time()

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        previous = signal.signal(signal.SIGURG, self._on_signal) if self._signals else None
        _current.watchdog = self
        self.start()
        try:
            yield
        finally:
            _current.watchdog = None
            self._done.set()
            self.join()
            if previous is not None:
                signal.signal(signal.SIGURG, previous)


class _Current(threading.local):
    watchdog: _Watchdog | None = None


_current = _Current()


def _has_expired() -> bool:
    return _current.watchdog is not None and time.monotonic() > min(_current.watchdog.ends, default=math.inf)


def _is_switching_context(frame: FrameType | None) -> bool:
    """Tell whether an exception here would leave a context half entered, such as one of torch's dispatch modes."""
    while frame and not is_model_code(frame.f_code.co_filename):
        if frame.f_code.co_name in ("__enter__", "__exit__"):
            return True
        frame = frame.f_back
    return False


def check_time() -> None:
    """Unwind to the limit that has run out, if one has."""
    if _has_expired():
        raise _Expired


def _trace(frame: FrameType, event: str, argument: Any) -> Any:
    if event == "line":
        check_time()


def _raise_at_next_line() -> None:
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if is_model_code(frame.f_code.co_filename):
            frame.f_trace = _trace
    sys.settrace(_trace)


@contextlib.contextmanager
def time_limit(seconds: float | None) -> Iterator[None]:
    """Raise OutOfTime if the block takes longer. Limits nest, and the outermost that has run out wins."""
    with contextlib.nullcontext() if _current.watchdog else _Watchdog().running():
        watchdog, tracer = _current.watchdog, sys.gettrace()
        assert watchdog is not None
        depth = len(watchdog.ends)
        watchdog.ends.append(math.inf if seconds is None else time.monotonic() + seconds)
        try:
            yield
        except _Expired as expired:
            del watchdog.ends[depth:]
            if _has_expired() or seconds is None:
                raise
            frames = [each for each in traceback.extract_tb(expired.__traceback__) if is_model_code(each.filename)]
            watchdog.interruptions = 0
            raise OutOfTime(seconds, frames) from None
        finally:
            del watchdog.ends[depth:]
            if sys.gettrace() is not tracer:
                sys.settrace(tracer)


@contextlib.contextmanager
def cancelled_by(cancel: Callable[[], None]) -> Iterator[None]:
    """For native code that no signal ends: another thread calls `cancel` once a limit has run out."""
    cancels = _current.watchdog.cancels if _current.watchdog else []
    cancels.append(cancel)
    try:
        yield
    finally:
        cancels.remove(cancel)
