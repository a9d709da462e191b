"""The report as text, laid out like a compiler's."""

from __future__ import annotations

import dataclasses
import itertools
import textwrap
from collections.abc import Iterable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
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
    callers = [*blocker.stack[:-4][:1], *blocker.stack[-4:-1]]  # the first is the user's own
    text += [f"  called from {frame}" for frame in reversed(callers)]
    return "\n".join(text)


def headline(report: Report) -> str:
    return f"{report.verdict}: {report.reason or _HEADLINES[report.verdict]}"


def _fix_texts(report: Report) -> Iterable[str]:
    """Each fix below the blocker that it removes."""
    removed = [blocker for blocker in report.blockers if blocker.pattern]
    for blocker, fix in itertools.zip_longest(removed, report.fixes):
        shown = dataclasses.replace(blocker, stack=()) if blocker and blocker.source else None
        yield "\n".join([*([str(shown)] if shown else []), f"{'  fix: ' * bool(shown)}{fix}"])


def _sizes_text(report: Report, name: str) -> str:
    (low, high), declared = report.size_ranges[name], report.declared_ranges.get(name)
    if declared is None:
        return f"{name} from {low} to {high}"
    limits = f"{declared[0]} or more" if declared[1] is None else f"{declared[0]} to {declared[1]}"
    return (
        f"{name} from {low} to {high} (declared: {limits}{'; the rest by the guards' if high != declared[1] else ''})"
    )


def sections(report: Report) -> dict[str, list[str]]:
    branches = [
        f"{branch.file}:{branch.line}: {branch.source}: " + ", ".join(f"{k} {n}" for k, n in branch.outcomes.items())
        for branch in report.branches
    ]
    found: dict[str, Iterable[object]] = {
        "Blocker": (blocker for blocker in report.blockers if blocker.pattern is None),
        "Mismatch": filter(None, [report.mismatch]),
        "Patterns that declined": (f"{name}: {why}" for name, why in report.declined.items()),
        "Fixes made up to there" if report.verdict == "refused" else "Fixes": _fix_texts(report),
        "Assumptions": report.assumptions,
        "Padded sizes": report.maxima,
        "Input relations": report.relations,
        "Sizes tried": (_sizes_text(report, name) for name in report.size_ranges),
        "Compared alone": (
            f"{name} on {count} inputs" if count else f"{name}: only within the whole model"
            for name, count in report.functions.items()
        ),
        "Inputs by branch": branches,
        "Largest error": (
            f"{where}: {error:.1e} of the output's size" for where, error in report.largest_errors.items()
        ),
        "What to try" if not report else "Notes": report.notes,
    }
    return {title: list(map(str, items)) for title, items in found.items()}


def report_text(report: Report) -> str:
    text = [headline(report)]
    for title, items in sections(report).items():
        text += [f"{title}:", *(textwrap.indent(item, "  ") for item in items)] if items else []
    if report.verified_on:
        text.append(f"Checked on {report.examples} inputs: {report.verified_on}")
    return "\n".join(text)
