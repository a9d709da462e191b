"""The sizes at which a condition from export may turn."""

from __future__ import annotations

import sympy


def corners(condition: sympy.Basic, least: int) -> list[int]:
    """Return the sizes, from `least` on, that lie at or beside one of its constants."""
    sizes = {abs(int(each)) + step for each in condition.atoms(sympy.Integer) for step in (-1, 0, 1)}
    return sorted(size for size in sizes if size >= least)
