"""The exceptions that users see."""

from __future__ import annotations

import contextlib
import errno
import os
import re
import textwrap
from collections.abc import Iterator

from autofix.reporting.model import Report

_MOST_CHARACTERS = 300
_NO_MEMORY = re.compile(r"can't allocate memory|out of memory|bad_alloc|bad allocation|failed to allocate", re.I)
_NO_DISK = re.compile(r"no space left on device|disk quota exceeded|file too large|file write failed", re.I)


class RepairError(Exception):
    """No module could be shown to equal the original. `report` says how far the repair got."""

    def __init__(self, message: str, report: Report | None = None) -> None:
        super().__init__(message)
        self.report = report if report is not None else Report("refused", reason=message)


def is_debugging() -> bool:
    """Whether a fault of autofix's own is raised, rather than reported as a refusal."""
    return bool(os.environ.get("AUTOFIX_DEBUG"))


class InputError(RepairError, ValueError):
    """The job itself is at fault: a bad option, or a model that already fails in eager mode."""


class Unfinished(RepairError):
    """The run was cut short. The report holds what it had found."""


class OutOfResources(RepairError):
    """The machine ran out of memory or disk space, which says nothing about the model."""


def error_chain(error: BaseException) -> list[BaseException]:
    chain = [error]
    while (cause := chain[-1].__cause__ or chain[-1].__context__) and cause not in chain:
        chain.append(cause)
    return chain


def first_sentences(text: str) -> str:
    """Return the whole sentences that fit a report, without requests to file a bug."""
    first, *rest = re.split(r"(?<=[.!?])\s+(?=[A-Z])", text.strip())
    kept = textwrap.shorten(first, _MOST_CHARACTERS, placeholder=" ...")
    for sentence in rest:
        if len(kept) + len(sentence) > _MOST_CHARACTERS or sentence.startswith("Please"):
            break
        kept += f" {sentence}"
    return kept


def shortage(error: BaseException) -> OutOfResources | None:
    """Return the error to show if this one means that memory or disk space ran out. Native code gives only text."""
    for link in error_chain(error):
        if isinstance(link, OutOfResources):
            return link
        if isinstance(link, MemoryError) or getattr(link, "errno", 0) == errno.ENOMEM or _NO_MEMORY.search(str(link)):
            return OutOfResources("ran out of memory; free some, or give a smaller example")
        if _NO_DISK.search(str(link)):
            return OutOfResources("ran out of disk space; free some, or point TMPDIR at a disk that has more")
    return None


def raise_shortage(error: BaseException) -> None:
    if found := shortage(error):
        raise found from None


@contextlib.contextmanager
def naming_shortages() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise_shortage(error)
        raise
