"""The exceptions that users see."""

from __future__ import annotations

from autofix.reporting.model import Report


class RepairError(Exception):
    """No module could be shown to equal the original. `report` says how far the repair got."""

    def __init__(self, message: str, report: Report | None = None) -> None:
        super().__init__(message)
        self.report = report if report is not None else Report("refused", reason=message)


class InputError(RepairError, ValueError):
    """The job itself is at fault: a bad option, or a model that already fails in eager mode."""
