"""The exceptions that users see."""

from __future__ import annotations

import os

from autofix.reporting.model import Report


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
