"""The report as text, laid out like a compiler's."""

from __future__ import annotations

import textwrap
from collections.abc import Iterable

from autofix.reporting.model import Blocker, Report

_HEADLINES = {
    "unchanged": "the model needs no repair",
    "verified": "the result equals the original",
    "inconclusive": "no difference found, but not everything was exercised",
    "refused": "no equal model",
}


def blocker_text(blocker: Blocker) -> str:
    place = ":".join(str(part) for part in (blocker.file, blocker.line, blocker.column) if part)
    text = [f"{place}: {blocker.message}" if place else blocker.message]
    if source := blocker.source.strip():
        text.append(f"    {source}")
        if blocker.column and blocker.end_column:
            margin = len(blocker.source) - len(blocker.source.lstrip())
            text.append(
                "    " + " " * (blocker.column - 1 - margin) + "^" * max(blocker.end_column - blocker.column, 1)
            )
    if blocker.expression:
        text.append(f"  condition: {blocker.expression}")
    text += [f"  called from {frame}" for frame in reversed(blocker.stack[-4:-1])]
    return "\n".join(text)


def _section(title: str, items: Iterable[object]) -> list[str]:
    body = [textwrap.indent(str(item), "  ") for item in items]
    return [f"{title}:", *body] if body else []


def report_text(report: Report) -> str:
    remaining = [blocker for blocker in report.blockers if blocker.pattern is None]
    sizes = [f"{name} from {low} to {high}" for name, (low, high) in report.size_ranges.items()]
    branches = [
        f"{branch.file}:{branch.line}: {branch.source}: " + ", ".join(f"{k} {n}" for k, n in branch.outcomes.items())
        for branch in report.branches
    ]
    errors = [f"{where}: {error:.1e} of the output's size" for where, error in report.largest_errors.items()]
    text = [
        f"{report.verdict}: {report.reason or _HEADLINES[report.verdict]}",
        *_section("Blocker", remaining),
        *_section("Mismatch", filter(None, [report.mismatch])),
        *_section("Patterns that declined", (f"{name}: {why}" for name, why in report.declined.items())),
        *_section("Fixes made up to there" if report.verdict == "refused" else "Fixes", report.fixes),
        *_section("Assumptions", report.assumptions),
        *_section("Padded sizes", report.maxima),
        *_section("Input relations", report.relations),
        *_section("Sizes tried", sizes),
        *_section("Inputs by branch", branches),
        *_section("Largest error", errors),
        *_section("What to try" if not report else "Notes", report.notes),
    ]
    if report.verified_on:
        text.append(f"Checked on {report.examples} inputs: {report.verified_on}")
    return "\n".join(text)
