"""Results go to stdout and progress to stderr."""

from __future__ import annotations

import contextlib
import json
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import click

OK, NOT_PROVEN, BAD_INPUT = 0, 1, 2
_COLOURS = {"+": "green", "-": "red", "@": "cyan"}


def show_json(data: Any) -> None:
    click.echo(json.dumps(data, indent=2))


def show_diff(diff: str) -> None:
    if not sys.stdout.isatty():
        click.echo(diff, nl=False, color=True)  # byte for byte, for `patch`
        return
    for line in diff.splitlines():
        click.secho(line, fg=_COLOURS.get(line[:1]))


@contextlib.contextmanager
def progress() -> Iterator[Callable[[str], None]]:
    """A spinner on a terminal, and plain lines elsewhere. The model's own prints go to stderr too."""
    stream, start = sys.stderr, time.monotonic()
    with contextlib.redirect_stdout(stream):
        if not stream.isatty():
            yield lambda message: print(f"[{time.monotonic() - start:5.1f}s] {message}", file=stream, flush=True)
            return
        from rich.console import Console
        from rich.text import Text

        console = Console(file=stream)
        with console.status("starting") as status:

            def show(message: str) -> None:
                if message.startswith("fix "):
                    console.print(Text(message, style="dim"))
                status.update(Text(message))

            yield show
