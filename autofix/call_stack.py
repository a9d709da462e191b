"""Keeps CPython from remapping its frame stack during a trace."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

Parameters = ParamSpec("Parameters")
Returned = TypeVar("Returned")
SLOTS = 2**17


def with_room(function: Callable[Parameters, Returned]) -> Callable[Parameters, Returned]:
    """CPython maps a block for each 16 kB of frames, and unmaps it on return, however often a deep call does both.

    For a frame of just over 1 MB it maps 2 MB, and the calls below that frame all fit in the rest.
    """

    def call(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Returned:
        return function(*args, **kwargs)

    call.__code__ = call.__code__.replace(co_stacksize=SLOTS)
    return functools.wraps(function)(call)
