"""Finds the patterns."""

from __future__ import annotations

import difflib
import functools
import importlib
import pkgutil
from collections.abc import Collection
from importlib import metadata

from autofix.errors import InputError
from autofix.rewrite.pattern import Pattern

PACKAGE = "autofix.patterns"


@functools.cache
def catalog() -> dict[str, Pattern]:
    found = []
    for entry in pkgutil.walk_packages(importlib.import_module(PACKAGE).__path__, PACKAGE + "."):
        members = vars(importlib.import_module(entry.name)).values()
        classes = [each for each in members if isinstance(each, type) and each.__module__ == entry.name]
        found += [each() for each in classes if issubclass(each, Pattern) and hasattr(each, "name")]
    for entry_point in metadata.entry_points(group=PACKAGE):
        added = _from_entry_point(entry_point)
        if any(pattern.name == added.name for pattern in found):
            raise InputError(f"the entry point {entry_point.value} adds a second pattern named {added.name!r}")
        found.append(added)
    return {pattern.name: pattern for pattern in sorted(found, key=lambda pattern: (pattern.rank, pattern.name))}


def _from_entry_point(entry_point: metadata.EntryPoint) -> Pattern:
    try:
        added = entry_point.load()
    except Exception as error:
        raise InputError(f"the pattern {entry_point.value} cannot be loaded: {type(error).__name__}: {error}") from None
    if not (
        isinstance(added, type) and issubclass(added, Pattern) and hasattr(added, "name") and hasattr(added, "rank")
    ):
        raise InputError(f"the entry point {entry_point.value} must be a subclass of Pattern with a name and a rank")
    return added()


def find_pattern(name: str) -> Pattern:
    if name not in catalog():
        close = difflib.get_close_matches(name, catalog(), n=1)
        hint = f"did you mean {close[0]}?" if close else "`autofix patterns` lists them"
        raise InputError(f"there is no pattern named {name!r}; {hint}")
    return catalog()[name]


def chosen_patterns(select: Collection[str] | None, ignore: Collection[str] | None) -> list[Pattern]:
    def named(names: Collection[str]) -> list[Pattern]:
        return [find_pattern(name) for name in ([names] if isinstance(names, str) else names)]

    wanted, unwanted = catalog().values() if select is None else named(select), named(ignore or ())
    return [pattern for pattern in catalog().values() if pattern in wanted and pattern not in unwanted]
