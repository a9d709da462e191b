"""The statements that compute all iterations of a loop at once, and the values that they give."""

from __future__ import annotations

import ast
import enum
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from autofix.analysis.names import bound, read
from autofix.patterns.batched import runtime
from autofix.rewrite.pattern import Decline
from autofix.rewrite.site import Scope, Site, atom
from autofix.rewrite.toolkit import REPEATS, lines, raise_shortage


class Level(enum.IntEnum):
    SAME = 0
    """One value for all iterations."""
    EACH = 1
    """A tensor with a new first axis for the iterations."""
    PACKED = 2
    """The iterations' tensors, concatenated along the axis in which they differ."""


@dataclass(frozen=True)
class Batched:
    code: str
    level: Level
    axis: int = 0
    """The axis that is packed; or the axis of a window, as one iteration counts it."""
    is_number: bool = False
    window: ast.Subscript | None = None
    """The slice that it is, if that was taken to have its full width."""
    cut: Segments | None = None
    """Which rows of a packed value are whose."""

    @property
    def segments(self) -> Segments:
        assert self.cut is not None
        return self.cut

    @property
    def rows(self) -> str:
        """Return the code of a packed value with its packed axis first."""
        return moved(self.code, self.axis, 0)


def _failure(cause: str) -> Decline:
    return Decline(f"the iterations cannot run at once ({cause})")


def moved(code: str, source: int, destination: int) -> str:
    return code if source == destination else f"{atom(code)}.movedim({source}, {destination})"


class Program:
    """Each statement runs on real values as it is added, so that later ones can be traced."""

    def __init__(self, site: Site, scopes: list[Scope], reserved: Collection[str], device: str) -> None:
        """`reserved` are the variables that must keep their values."""
        by_modules = {tuple(id(x) for x in scope.values() if hasattr(x, "forward")): scope for scope in scopes[::-1]}
        self.site, self.scopes, self.device = site, list(by_modules.values()), device
        if not scopes:
            raise _failure("no input reaches them")
        self._statements: list[str] = []
        self._taken, self._known = {*reserved}, dict[str, str]()
        self.assumptions: list[str] = []
        self.notes: list[str] = []
        self.checks: list[str] = []
        """Variables to compute even if nothing reads them, for the checks in their code."""
        self._segments: dict[str, Segments] = {}

    def add(self, statement: str) -> None:
        try:
            self.scopes = [self.site.run(statement, scope) for scope in self.scopes]
        except Exception as error:
            raise_shortage(error)
            raise _failure(type(error).__name__) from None
        self._statements.append(statement)

    def bind(self, code: str, hint: str, is_authors: bool = False) -> str:
        """Return a variable that holds the value. None is assigned twice."""
        if code.isidentifier():
            return code
        if code not in self._known:
            name = hint if is_authors and hint not in self._taken else self.site.fresh(hint)
            self._taken.add(name)
            self.add(f"{name} = {code}")
            self._known[code] = name
        return self._known[code]

    def rank(self, name: str) -> int:
        return int(self.scopes[0][name].dim())

    def has_made(self, name: str) -> bool:
        return name in self._known.values()

    def pack(self, lengths: str, rows: str = "") -> Segments:
        """Return the segments that have these lengths. `rows` are as many as all together, if they exist already."""
        lengths = self.bind(lengths, "lengths")
        return self._segments.setdefault(lengths, Segments(self, lengths, rows))

    def common(self, node: ast.expr, segments: Iterable[Segments]) -> Segments:
        """Return the segments of operands that the node pairs row by row."""
        first, *others = dict.fromkeys(segments)
        for other in others:
            self.add(f"torch._check(({first.lengths} == {other.lengths}).all().long().item() > 0)")
            self.assumptions.append(f"no length in `{ast.unparse(node)}` is broadcast; the program raises otherwise")
        return first

    def code(self, *ending: str) -> str:
        """Return the statements that the ending needs, and the ending."""
        needed, kept = {*read(ast.parse(lines(*ending))), *self.checks}, list(ending)
        for statement in reversed(self._statements):
            tree = ast.parse(statement)
            if needed & set(bound(tree) or read(tree)[1:]):
                needed |= set(read(tree))
                kept.insert(0, statement)
        return lines(*kept)


@dataclass(frozen=True)
class Segments:
    """The number of rows that each iteration has. Each property binds a variable."""

    program: Program
    lengths: str
    rows: str = ""

    @property
    def owners(self) -> str:
        """Return the number of each row's iteration."""
        program, site = self.program, self.program.site
        if self.rows:
            return program.bind(f"{site.helper(runtime._owners)}({self.lengths}, {self.rows})", "owners")
        is_slow = REPEATS in site.suite.target.dislikes
        repeat = site.helper(runtime._repeat_places) if is_slow else "torch.repeat_interleave"
        return program.bind(f"{repeat}({self.lengths}).to({program.device})", "owners")

    @property
    def starts(self) -> str:
        """Return the code of where each iteration's rows start."""
        return f"({self.lengths}.cumsum(0) - {self.lengths}).to({self.program.device})"

    @property
    def places(self) -> str:
        """Return each row's place within its iteration."""
        numbers = f"torch.arange({self.owners}.shape[0], device={self.program.device})"
        return self.program.bind(f"{numbers} - {self.starts}[{self.owners}]", "places")

    def holding(self, rows: str, axis: int = 0) -> Batched:
        """Return the value whose rows, which this code has on its first axis, lie along `axis`."""
        return Batched(moved(rows, 0, axis), Level.PACKED, axis, cut=self)
