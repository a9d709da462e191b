"""A Python sequence of dynamic length, described by the tensors that hold its items.

Every field is source code. Producers such as `split` and `tolist` resolve to one of these; consumers such as
`pad_sequence`, `cat` and `for` are rewritten from it.
"""

from __future__ import annotations

import ast
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from autofix.analysis.names import assigned_values
from autofix.patterns.ragged import runtime
from autofix.rewrite.pattern import Decline
from autofix.rewrite.site import Site, atom

Hoist = Callable[[str, str], str]
"""Binds code to a variable named after a hint, and returns the variable."""


class Hoisted:
    """Variables for the expressions that a rewrite uses more than once, so that each is computed once."""

    def __init__(self, site: Site, rebound: Collection[str] = ()) -> None:
        self._site, self._rebound = site, rebound
        self.names: dict[str, str] = {}
        self.numbers: set[str] = set()

    def bind(self, code: str, hint: str) -> str:
        if (code.isidentifier() and code not in self._rebound) or code.lstrip("-").isdigit():
            return code
        if code not in self.names:
            self.names[code] = self._site.fresh(hint)
            self.numbers |= {self.names[code]} if hint in ("start", "stride", "size") else set()
        return self.names[code]

    def statements(self) -> list[str]:
        return [f"{name} = {code}" for code, name in self.names.items()]


class Items:
    def count(self) -> str:
        raise Decline("the items are not of a kind that can be counted")

    def length(self) -> str:
        """Return Python's `len`. The count of a range that stops before its start is negative."""
        return f"torch.sym_max({self.count()}, 0)" if _may_run_backwards(self) else self.count()

    def item(self, site: Site, index: str) -> str:
        raise Decline("the items are not of a kind that can be indexed")

    def hoisted(self, hoist: Hoist) -> Items:
        """The same items, with everything that they are made of computed once."""
        return self

    def with_offsets(self, hoist: Hoist) -> Items:
        """Return the same items, with the place of each computed once."""
        return self

    def are_pieces(self) -> bool:
        """Whether each item is cut from a tensor, so that a first one must exist for export to trace it."""
        return isinstance(self, Rows | Packed | Chunks)


@dataclass(frozen=True)
class Rows(Items):
    """`tensor.unbind(dim)`, or `tensor.tolist()` if `as_numbers`."""

    tensor: str
    rank: int
    dim: int = 0
    as_numbers: bool = False

    def count(self) -> str:
        return f"{atom(self.tensor)}.shape[{self.dim}]"

    def item(self, site: Site, index: str) -> str:
        row = f"{atom(self.tensor)}.select({self.dim}, {index})" if self.dim else f"{atom(self.tensor)}[{index}]"
        # Inside a loop operator, torch cannot read a number from a view.
        return row if not self.as_numbers else f"{row}.clone().{'item' if self.rank == 1 else 'tolist'}()"

    def dtypes(self, site: Site) -> set[Any]:
        """Return the dtypes that the tensor's code was seen to have. There are none if a fix composed that code."""
        return {site.facts.dtype(x) for x in site.everywhere(ast.expr) if ast.unparse(x) == self.tensor} - {None}

    def entries(self, place: int) -> str:
        """Return that entry of each row of a matrix."""
        return f"{atom(self.tensor)}[{'' if self.dim else ':, '}{place}]"

    def hoisted(self, hoist: Hoist) -> Items:
        return replace(self, tensor=hoist(self.tensor, "rows"))


@dataclass(frozen=True)
class Packed(Items):
    """`values.split(lengths.tolist(), dim)`."""

    values: str
    lengths: str
    dim: int
    rank: int
    starts: str = ""

    def count(self) -> str:
        return f"{atom(self.lengths)}.shape[0]"

    def item(self, site: Site, index: str) -> str:
        start, size = (
            f"{atom(each)}[{index}].clone().item()" for each in (self.starts or self._starts(), self.lengths)
        )
        return f"{site.helper(runtime._piece)}({self.values}, {self.dim}, {start}, {size})"

    def _starts(self) -> str:
        return f"{atom(self.lengths)}.cumsum(0) - {atom(self.lengths)}"

    def with_offsets(self, hoist: Hoist) -> Packed:
        return replace(self, starts=hoist(self._starts(), "starts"))

    def hoisted(self, hoist: Hoist) -> Packed:
        return replace(self, values=hoist(self.values, "packed"), lengths=hoist(self.lengths, "lengths"))


@dataclass(frozen=True)
class Chunks(Items):
    """`values.split(size, dim)`."""

    values: str
    size: str
    dim: int
    rank: int
    call: ast.expr | None = field(default=None, compare=False)

    def _total(self) -> str:
        return f"{atom(self.values)}.shape[{self.dim}]"

    def count(self) -> str:
        # Splitting an empty tensor gives one empty chunk.
        return f"torch.sym_max(({self._total()} + {atom(self.size)} - 1) // {atom(self.size)}, 1)"

    def item(self, site: Site, index: str) -> str:
        start = f"{index} * {atom(self.size)}"
        size = f"torch.scalar_tensor({self._total()} - {start}, dtype=torch.long).clamp(max={self.size}).item()"
        return f"{site.helper(runtime._piece)}({self.values}, {self.dim}, {start}, {size})"

    def hoisted(self, hoist: Hoist) -> Items:
        return replace(self, values=hoist(self.values, "whole"), size=hoist(self.size, "size"))

    def packed(self) -> Packed:
        stop = f"torch.sym_max({self._total()}, 1)"
        starts = f"torch.arange(0, {stop}, {self.size}, device={atom(self.values)}.device)"
        return Packed(self.values, f"({self._total()} - {starts}).clamp(max={self.size})", self.dim, self.rank)


@dataclass(frozen=True)
class Range(Items):
    start: str
    stop: str
    step: str
    descends: bool | None = False
    """None if the step's sign depends on the input."""
    reaches_start: bool = False
    """Whether it is known not to stop before its start."""

    def count(self) -> str:
        if self.descends is None:
            return f"-(({atom(self.start)} - {atom(self.stop)}) // {atom(self.step)})"
        low, high = (self.stop, self.start) if self.descends else (self.start, self.stop)
        span = high if low == "0" else f"{atom(high)} - {atom(low)}"
        stride = (
            self.step.removeprefix("-")
            if self.step.lstrip("-").isdigit()
            else f"abs({self.step})"
            if self.descends
            else self.step
        )
        return span if stride == "1" else f"({span} + {atom(stride)} - 1) // {atom(stride)}"

    def item(self, site: Site, index: str) -> str:
        scaled = index if self.step == "1" else f"{index} * {atom(self.step)}"
        return scaled if self.start == "0" else f"{atom(self.start)} + {scaled}"

    def hoisted(self, hoist: Hoist) -> Items:
        return replace(self, start=hoist(self.start, "start"), step=hoist(self.step, "stride"))


@dataclass(frozen=True)
class Zipped(Items):
    parts: tuple[Items, ...]

    def count(self) -> str:
        first, *others = dict.fromkeys(part.count() for part in self.parts if not isinstance(part, Counting))
        for other in others:
            first = f"torch.sym_min({first}, {other})"
        return first

    def item(self, site: Site, index: str) -> str:
        return f"({', '.join(part.item(site, index) for part in self.parts)},)"

    def hoisted(self, hoist: Hoist) -> Items:
        return Zipped(tuple(part.hoisted(hoist) for part in self.parts))

    def are_pieces(self) -> bool:
        return all(part.are_pieces() for part in self.parts if not isinstance(part, Counting))


@dataclass(frozen=True)
class Counting(Items):
    """The first half of `enumerate`."""

    start: str = "0"

    def item(self, site: Site, index: str) -> str:
        return index if self.start == "0" else f"{atom(self.start)} + {index}"


@dataclass(frozen=True)
class Reversed(Items):
    inner: Items

    def count(self) -> str:
        return self.inner.count()

    def item(self, site: Site, index: str) -> str:
        return self.inner.item(site, f"({atom(self.count())} - 1 - {index})")

    def hoisted(self, hoist: Hoist) -> Items:
        return Reversed(self.inner.hoisted(hoist))


@dataclass(frozen=True)
class Mapped(Items):
    """`[element for target in source]`, or a loop that runs `body` and appends `element`."""

    source: Items
    target: ast.expr
    body: tuple[Any, ...]
    """Plain assignments."""
    element: ast.expr
    renamed: Mapping[ast.AST, str]
    """Variables that were rebound after the list was built, with what now holds their old value."""

    def count(self) -> str:
        return self.source.count()


def _may_run_backwards(items: Items) -> bool:
    match items:
        case Zipped(parts):
            return any(map(_may_run_backwards, parts))
        case Mapped(inner) | Reversed(inner):
            return _may_run_backwards(inner)
    return isinstance(items, Range) and not items.reaches_start


def spelled_out(site: Site, code: str) -> str:
    """Return what a variable is assigned, if that happens once; else the code itself."""
    given = assigned_values(site.function.body, code)
    return ast.unparse(given[0]) if len(given) == 1 else code


def is_plain_count(site: Site, items: Items) -> bool:
    """Tell whether the number of items is the size of a tensor, and not computed from one."""
    match items:
        case Zipped(parts):
            return all(is_plain_count(site, part) for part in parts)
        case Mapped(inner) | Reversed(inner):
            return is_plain_count(site, inner)
        case Range():
            code = spelled_out(site, items.count())
            return bool(re.fullmatch(r"[\w.]+\.(shape(\[[-\d:]+\])?|size\([-\d]*\))|len\(\w+\)", code))
    return not isinstance(items, Chunks)


def bindings(target: ast.expr, items: Items) -> list[tuple[ast.expr, Items]]:
    """Each part of a loop's target with the items that it takes."""
    if isinstance(target, ast.Tuple | ast.List) and isinstance(items, Zipped) and len(target.elts) == len(items.parts):
        return [pair for part, source in zip(target.elts, items.parts) for pair in bindings(part, source)]
    return [(target, items)]
