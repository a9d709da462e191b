"""The reports of a script's export calls, as one."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, get_args

from autofix.reporting.model import Report, Verdict
from autofix.reporting.sharing import without_paths
from autofix.reporting.text import headline

_JOINED = ("fixes", "blockers", "assumptions", "notes", "branches")


class Combined:
    def __init__(self, parts: Sequence[tuple[str, Report]]) -> None:
        """`parts` are the place of each call, and its report."""
        self._parts, self._notes = parts, list[str]()
        reports = [report for _, report in parts]
        worst = max(reports, key=lambda report: get_args(Verdict).index(report.verdict))
        self.report = replace(worst)
        """The worst of them, with the findings of all."""
        for name in _JOINED if len(reports) > 1 else ():
            found: list[Any] = []
            for report in reports:  # a later model repeats the fixes that it inherits
                found += [each for each in getattr(report, name) if each not in found]
            setattr(self.report, name, found)

    def refuse(self, reason: str) -> Report:
        notes = [
            f"{place} needs:\n{each.dynamic_shapes_code}" for place, each in self._parts if each.dynamic_shapes_code
        ]
        self.report = replace(self.report, verdict="refused", reason=reason, verified_on="")
        self.note(notes)
        return self.report

    def note(self, notes: list[str]) -> None:
        self._notes += notes
        self.report.notes = [*self.report.notes, *notes]

    def __str__(self) -> str:
        if len(self._parts) == 1:
            return str(self.report)
        parts = (f"== {place} ==\n{report}\n" for place, report in self._parts)
        return "\n".join(itertools.chain(parts, self._notes, [f"{len(self._parts)} exports; {headline(self.report)}"]))

    def to_dict(self) -> dict[str, Any]:
        places = (without_paths(place, [place.rpartition(":")[0]]) for place, _ in self._parts)
        exports = [{"call": place, **report.to_dict()} for place, (_, report) in zip(places, self._parts)]
        return self.report.to_dict() | ({"exports": exports} if len(exports) > 1 else {})
