"""Results go to stdout and progress to stderr."""

from __future__ import annotations

import contextlib
import json
import os
import sys
import time
from collections.abc import Iterator
from typing import Any, TextIO

import click

from autofix.progress import Listener, listening

OK, NOT_PROVEN, BAD_INPUT = 0, 1, 2
_COLOURS = {"+": "green", "-": "red", "@": "cyan"}


def show_json(data: Any) -> None:
    click.echo(json.dumps(data, indent=2))


def show_text(text: object, err: bool = False) -> None:
    """Print text that may hold anything, such as the lone surrogate in a model's own error."""
    click.echo(str(text).encode(errors="backslashreplace").decode(), err=err)


def show_diff(diff: str, data: bytes) -> None:
    if not sys.stdout.isatty():
        click.echo(data, nl=False)  # byte for byte, for `patch`
        return
    for line in diff.splitlines():
        click.secho(line, fg=_COLOURS.get(line[:1]))


class _Lines(Listener):
    def __init__(self, stream: TextIO) -> None:
        self._stream, self._start = stream, time.monotonic()

    def stage(self, text: str, inputs: int | None) -> None:
        self.say(f"{text}: {inputs} input{'s' * (inputs != 1)}" if inputs else text)

    def say(self, text: str) -> None:
        line = f"[{time.monotonic() - self._start:5.1f}s] {text}"
        print(line.encode(errors="backslashreplace").decode(), file=self._stream, flush=True)


class _Bar(Listener):
    def __init__(self, stream: TextIO) -> None:
        from rich.console import Console
        from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

        stage, left = TextColumn("{task.description}", markup=False), TextColumn("{task.fields[left]}")
        columns = SpinnerColumn(), stage, BarColumn(), left, TimeElapsedColumn()
        self.bar = Progress(*columns, console=Console(file=stream), transient=True)
        self._task, self._left = self.bar.add_task("starting", total=None, left=""), 0

    def stage(self, text: str, inputs: int | None) -> None:
        self.bar.remove_task(self._task)
        self._left = inputs or 0
        self._task = self.bar.add_task(text, total=inputs, left=f"{inputs} inputs left" if inputs else "")

    def advance(self) -> None:
        if self._left:
            self._left -= 1
            self.bar.update(self._task, advance=1, left=f"{self._left} inputs left")

    def say(self, text: str) -> None:
        self.bar.console.print(text, style="dim", markup=False, highlight=False)


@contextlib.contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """Redirect the descriptor too, which child processes and native code write to."""
    sys.stdout.flush()
    kept = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(kept, 1)
        os.close(kept)


@contextlib.contextmanager
def showing_progress() -> Iterator[None]:
    """Show a bar on a terminal, and plain lines elsewhere. Whatever the user's code prints goes to stderr too."""
    listener = _Bar(sys.stderr) if sys.stderr.isatty() else _Lines(sys.stderr)
    with _stdout_to_stderr(), listening(listener), getattr(listener, "bar", contextlib.nullcontext()):
        yield
