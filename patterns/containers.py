"""Tells whether a container's entries are all that a lookup in it can find."""

from __future__ import annotations

import ast

from autofix.rewrite.pattern import Decline
from autofix.rewrite.site import Site

_STOCK = ("builtins", "collections", "torch")
_LISTING = ("__iter__", "keys", "values", "items")


def require_plain_lookup(site: Site, table: ast.expr, *methods: str) -> None:
    """Decline if the container's class has its own form of these methods, or of those that list its entries."""
    for kind in dict.fromkeys(base for value in site.facts.values(table) for base in value.type.__mro__):
        is_stock = kind.__module__.partition(".")[0] in _STOCK
        for name in (each for each in (*methods, *_LISTING) if each in vars(kind)):
            if not is_stock or name == "__missing__":
                raise Decline(f"`{ast.unparse(table)}` has its own `{name}`, so its entries do not say what it finds")
