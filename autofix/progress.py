"""Tells whoever listens how far a run has got."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from typing import TypeVar

Item = TypeVar("Item")


class Listener:
    def stage(self, text: str, inputs: int | None) -> None:
        """Note that a stage starts, and how many inputs it takes."""

    def advance(self) -> None:
        """Note that one input of the stage is done."""

    def say(self, text: str) -> None:
        """Show a finding, such as a blocker or a fix."""


_listener: ContextVar[Listener] = ContextVar("listener", default=Listener())  # noqa: B039  (it holds no state)


@contextlib.contextmanager
def listening(listener: Listener) -> Iterator[None]:
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


def stage(text: str, inputs: int | None = None) -> None:
    _listener.get().stage(text, inputs)


def advance() -> None:
    _listener.get().advance()


def say(text: str) -> None:
    _listener.get().say(text)


def counted(text: str, inputs: Sequence[Item]) -> Iterator[Item]:
    """Yield the inputs as a stage of their own."""
    if inputs:
        stage(text, len(inputs))
    for each in inputs:
        yield each
        advance()
