"""Reads and writes, for all iterations at once, the part of a tensor that each iteration picks."""

from __future__ import annotations

import ast
from dataclasses import dataclass
from typing import TYPE_CHECKING

import sympy
import torch

from autofix.analysis.names import argument, bound, read
from autofix.patterns.batched import runtime
from autofix.patterns.batched.program import Batched, Level, Segments, moved
from autofix.patterns.devices import may_be_on_host
from autofix.patterns.failures import has_unbacked_size
from autofix.patterns.regions.legal import indexed_axis
from autofix.rewrite.pattern import Decline
from autofix.rewrite.site import atom

if TYPE_CHECKING:
    from autofix.patterns.batched.evaluator import Evaluator


@dataclass(frozen=True)
class _Subscript:
    node: ast.Subscript
    parts: list[ast.expr]
    index: ast.expr | None
    """The part that is one number in each iteration."""
    cut: ast.Slice | None
    """The slice whose ends differ between iterations."""


class Cuts:
    def __init__(self, evaluator: Evaluator, takes_windows: bool) -> None:
        self._evaluator, self._program, self._takes_windows = evaluator, evaluator.program, takes_windows
        self._site, self._facts = evaluator.site, evaluator.facts
        self.sums: dict[str, sympy.Expr] = {}
        self._sizes: dict[object, str] = {}
        self._terms: dict[sympy.Expr, str] = {}
        self.windows: dict[ast.Subscript, str] = {}
        """Each slice that was taken to have its full width, with its places."""
        self.from_the_front: set[ast.Subscript] = set()
        """Those that cannot start at a negative place."""

    def note(self, target: ast.expr, value: ast.expr) -> None:
        """Remember what a variable holds. In `a, b = x, y`, `y` reads an `a` that is no longer known by that name."""
        targets = getattr(self._site.parents.get(target), "elts", [target])
        is_known = isinstance(target, ast.Name) and not {*bound(targets[: targets.index(target)])} & {*read(value)}
        self.sums |= {name: self._sum(value) if is_known else sympy.Dummy() for name in bound(target)}

    def forget(self, name: str) -> None:
        self.sums[name] = sympy.Dummy()

    def _sum(self, node: ast.expr) -> sympy.Expr:
        """Return the number as a polynomial, in which anything else is a symbol."""
        match node:
            case ast.Constant(int(number)):
                return sympy.Integer(number)
            case ast.Name(name) if name in self.sums:
                return self.sums[name]
            case ast.BinOp(left, ast.Add() | ast.Sub() | ast.Mult() as op, right):
                a, b = self._sum(left), self._sum(right)
                return a * b if isinstance(op, ast.Mult) else a + b if isinstance(op, ast.Add) else a - b
            case _ if self._evaluator.depends(node) and not isinstance(node, ast.Name):
                return sympy.Dummy()
        symbol = sympy.Symbol(self._term(node))
        if not self._evaluator.depends(node):
            self._terms[symbol] = symbol.name
        return symbol

    def _term(self, node: ast.expr) -> str:
        """Return the code on one line, with the value that each variable had where the loop stood."""
        code = self._site.code(node, self._evaluator.renamed)
        return atom(ast.unparse(ast.parse(f"({code})")))

    def _width(self, cut: ast.Slice) -> str | None:
        if not self._takes_windows or cut.lower is None or cut.upper is None:
            return None
        width = sympy.expand(self._sum(cut.upper) - self._sum(cut.lower))
        return str(width) if width.free_symbols <= self._terms.keys() else None

    def _parsed(self, node: ast.Subscript) -> _Subscript | None:
        parts = node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]
        moving = [part for part in parts if self._evaluator.depends(part)]
        cuts = [part for part in moving if isinstance(part, ast.Slice) and part.step is None]
        indices = [part for part in moving if self._facts.is_integral(part) and not self._facts.rank(part)]
        is_basic = all(not self._facts.rank(part) and not isinstance(part, ast.List) for part in parts)
        if len(cuts) > 1 or len(indices) > 1 or len(moving) != len(cuts + indices) or not is_basic:
            return None
        ends = [[part.lower, part.upper] if isinstance(part, ast.Slice) else [part] for part in moving]
        if not all(any(x and self._evaluator.value(x).level is Level.EACH for x in each) for each in ends):
            return None
        return _Subscript(node, parts, next(iter(indices), None), next(iter(cuts), None))

    def value(self, node: ast.expr) -> Batched | None:
        if isinstance(node, ast.Call):
            return self._repeated(node) or self._interleaved(node) if self._facts.is_tensor(node) else None
        if not isinstance(node, ast.Subscript) or not self._facts.is_tensor(node.value):
            return None
        if self._facts.dtype(node.slice) == torch.bool and self._facts.rank(node.slice) == 1:
            return self._masked(node)
        if (subscript := self._parsed(node)) is None:
            return None
        whole = self._evaluator.value(node.value)
        if whole.level is Level.PACKED or (whole.level is Level.EACH and subscript.index):
            return None
        rest = [part for part in subscript.parts if part is not subscript.index]
        if subscript.index:
            axis = indexed_axis(self._site, subscript.parts, subscript.index)
            move = f".to({self._program.device})" * may_be_on_host(self._site, node.value)
            rows = f"{atom(moved(whole.code, axis, 0))}{move}[{self._evaluator.number(subscript.index)}]"
            whole = Batched(rows, Level.EACH)
        others = [":" if part is subscript.cut else self._part(part) for part in rest]
        if any(each not in (":", "...") for each in others):
            others = [":", *others] if whole.level is Level.EACH else others
            whole = Batched(f"{atom(whole.code)}[{', '.join(others)}]", whole.level)
        return self._cut(subscript, whole) if subscript.cut else whole

    def _part(self, part: ast.expr) -> str:
        if not isinstance(part, ast.Slice):
            return self._evaluator.value(part).code
        ends = [part.lower, part.upper, *filter(None, [part.step])]
        return ":".join(self._evaluator.value(each).code if each else "" for each in ends)

    def _axis(self, subscript: _Subscript) -> int:
        """Return the axis of the cut in one iteration's result."""
        assert subscript.cut is not None
        place = subscript.parts.index(subscript.cut)
        kept = [isinstance(part, ast.Slice) or ast.unparse(part) == "None" for part in subscript.parts]
        if "..." in map(ast.unparse, subscript.parts[:place]):
            return (self._facts.rank(subscript.node) or self._facts.rank(subscript.node.value) or 0) - sum(kept[place:])
        return sum(kept[:place])

    def _cut(self, subscript: _Subscript, whole: Batched) -> Batched:
        program, axis, cut = self._program, self._axis(subscript), subscript.cut
        assert cut is not None
        if whole.level is Level.SAME and (places := self._window(subscript)):
            code = f"{atom(whole.code)}.index_select({axis}, {places}.flatten()).unflatten({axis}, {places}.shape)"
            return Batched(program.bind(moved(code, axis, 0), "windows"), Level.EACH, axis, window=subscript.node)
        front = int(whole.level is Level.EACH)
        tensor = program.bind(moved(whole.code, axis + front, front), "rows")
        segments, places = self.ragged(cut, self._shared_size(subscript, f"{tensor}.shape[{front}]"))
        return segments.holding(f"{tensor}[{segments.owners}, {places}]" if front else f"{tensor}[{places}]", axis)

    def _shared_size(self, subscript: _Subscript, size: str) -> str:
        """Return the size that an equal slice was cut from, if export can confirm that this one is the same."""
        assert subscript.cut is not None
        if has_unbacked_size(subscript.node.value, self._site):
            return size
        axis = indexed_axis(self._site, subscript.parts, subscript.cut)
        seen = tuple(frozenset(x.shape[axis] for x in run if x.shape) for run in self._facts.runs(subscript.node.value))
        if (first := self._sizes.setdefault((ast.unparse(subscript.cut), seen), size)) != size:
            self._program.add(f"torch._check({size} == {first})")
        return first

    def _window(self, subscript: _Subscript) -> str | None:
        """Return the places of a slice of fixed width, with a row for each iteration."""
        assert subscript.cut is not None
        if subscript.index or (width := self._width(subscript.cut)) is None or subscript.cut.lower is None:
            return None
        starts, device = atom(self._evaluator.number(subscript.cut.lower)), self._program.device
        places = self._program.bind(f"{starts}[:, None] + torch.arange({width}, device={device})", "places")
        self.windows[subscript.node] = places
        start = sympy.expand(self._sum(subscript.cut.lower))
        names = {str(each) for each in start.free_symbols} - self._evaluator.rising
        settings = (x for x in self._site.everywhere(ast.expr) if self._facts.is_static(x) and self._facts.is_a(x, int))
        positive = {atom(ast.unparse(x)) for x in settings if all(each.plain >= 0 for each in self._facts.values(x))}
        if names <= positive and all(each >= 0 for each in start.as_coefficients_dict().values()):
            self.from_the_front.add(subscript.node)
        return places

    def ragged(self, cut: ast.Slice, size: str) -> tuple[Segments, str]:
        """Return the lengths of these slices of an axis, and the place of each of their rows on it."""
        program, helper = self._program, self._site.helper(runtime._slice_end)

        def end(node: ast.expr | None, default: str) -> str:
            value = self._evaluator.value(node) if node else Batched(default, Level.SAME)
            if value.level is Level.SAME and node:
                return f"{helper}(torch.scalar_tensor({value.code}, dtype=torch.long), {size})"
            if value.level is Level.SAME or node is None:
                return value.code
            return f"{helper}({', '.join(filter(None, [value.code, size, self._evaluator.wide.estimate(node)]))})"

        if cut.lower is None:
            return (segments := program.pack(end(cut.upper, size))), segments.places
        starts = program.bind(end(cut.lower, "0"), "starts")
        segments = program.pack(f"({end(cut.upper, size)} - {starts}).clamp(min=0)")
        if program.rank(starts):
            starts = f"{starts}.to({program.device})[{segments.owners}]"
        return segments, f"{starts} + {segments.places}"

    def _masked(self, node: ast.Subscript) -> Batched | None:
        whole, mask = self._evaluator.value(node.value), self._evaluator.value(node.slice)
        if whole.level is not Level.EACH or mask.level is not Level.EACH:
            return None
        flags = self._program.bind(mask.code, "mask")
        rows = self._program.bind(f"{atom(whole.code)}[{flags}]", "rows")
        return self._program.pack(f"{flags}.sum(1)", rows).holding(rows)

    def _repeated(self, node: ast.Call) -> Batched | None:
        """Evaluate `expand` and `repeat` with a count of rows that differs between iterations."""
        if not (call := self._site.operation(node, "expand", "repeat")) or call.keywords or len(call.args) < 2:
            return None
        owner, counts = call.args[0], getattr(call.args[1], "elts", call.args[1:])
        moving = [count for count in counts if self._evaluator.value(count).level is not Level.SAME]
        if len(moving) != 1 or (whole := self._evaluator.value(owner)).level is not Level.EACH:
            return None
        axis, rank = counts.index(moving[0]), self._facts.rank(owner) or 0
        own = axis - (len(counts) - rank)
        if own > 0 or (own == 0 and not self._facts.always(owner, lambda value: value.shape and value.shape[0] == 1)):
            return None
        others, kept = [ast.unparse(each) for each in counts[1:]], "-1" if call.func.id == "expand" else "1"  # type: ignore[attr-defined]
        if axis or len(counts) > rank + 1 or any(each != kept for each in others):
            return None
        segments = self._program.pack(self._evaluator.number(moving[0]))
        return segments.holding(f"{atom(whole.code)}{'.squeeze(1)' * (own == 0)}.index_select(0, {segments.owners})")

    def _interleaved(self, node: ast.Call) -> Batched | None:
        """Evaluate `repeat_interleave` of an iteration's rows, with a count for each."""
        call = self._site.operation(node, "repeat_interleave")
        counts, dim = (argument(call, 1, "repeats"), argument(call, 2, "dim")) if call else (None, None)
        if not call or not counts or self._facts.rank(counts) != 1 or not dim or ast.unparse(dim) != "0":
            return None
        whole, repeats = self._evaluator.value(call.args[0]), self._evaluator.value(counts)
        if whole.level is not Level.EACH or repeats.level is not Level.EACH:
            return None
        code = f"{atom(whole.code)}.flatten(0, 1).repeat_interleave({atom(repeats.code)}.flatten(), dim=0)"
        rows = self._program.bind(code, "rows")
        return self._program.pack(f"{atom(repeats.code)}.sum(1)", rows).holding(rows)

    def store(self, target: ast.Subscript, value: Batched, given: ast.expr, adds: bool = False) -> str:
        """Return the statement that makes every iteration's `target = value`, or `target += value`."""
        subscript, code = self._parsed(target), None
        rest = [x for x in subscript.parts if x not in (subscript.index, subscript.cut)] if subscript else []
        if subscript and all(ast.unparse(part) in (":", "...") for part in rest):
            code = (self._add_windows if adds else self._store_rows)(subscript, value, given)
        if code is None:
            raise Decline(
                f"`{ast.unparse(target)}` is neither a row of the iteration's own nor a window that it adds to"
            )
        return code

    def _add_windows(self, subscript: _Subscript, value: Batched, given: ast.expr) -> str | None:
        buffer, code = ast.unparse(subscript.node.value), value.code
        is_full = value.level is Level.EACH and self._facts.rank(given) == self._facts.rank(subscript.node.value)
        if not subscript.cut or not (is_full or value.level is Level.SAME) or not (places := self._window(subscript)):
            return None
        if not is_full:
            code = f"torch.zeros_like({self._cut(subscript, Batched(buffer, Level.SAME)).code}) + {atom(code)}"
        axis = self._axis(subscript)
        rows = f"{atom(moved(self._program.bind(code, 'added'), 0, axis))}.flatten({axis}, {axis + 1})"
        return f"{buffer}.index_add_({axis}, {places}.flatten(), {rows}.to({buffer}.dtype))"

    def _store_rows(self, subscript: _Subscript, value: Batched, given: ast.expr) -> str | None:
        if subscript.index is None or not self._evaluator.is_distinct(subscript.index):
            return None
        program, buffer, cut = self._program, ast.unparse(subscript.node.value), subscript.cut
        rank, index = self._facts.rank(subscript.node.value) or 1, self._evaluator.number(subscript.index)
        is_full, rows = (self._facts.rank(given) or 0) == rank - 1, f"{atom(value.code)}.to({buffer})"
        if cut is None and value.level is Level.EACH and is_full:
            axis = indexed_axis(self._site, subscript.parts, subscript.index) % rank
            return f"{buffer}[{':, ' * axis}{index}] = {moved(rows, 0, axis)}"
        if cut is None or subscript.parts[0] is not subscript.index:
            return None
        place = indexed_axis(self._site, subscript.parts, cut) % rank
        rows, buffer = moved(rows, place - 1, 0), moved(buffer, place, 1)
        if value.level is Level.PACKED and is_full and value.axis == place - 1:
            segments = value.segments
            if not cut.lower and cut.upper and self._evaluator.number(cut.upper) == segments.lengths:
                places = segments.places
            else:
                own, places = self.ragged(cut, self._shared_size(subscript, f"{buffer}.shape[1]"))
                segments = program.common(subscript.node, [own, segments])
        elif value.level is Level.SAME and not self._facts.rank(given):
            (segments, places), rows = self.ragged(cut, f"{buffer}.shape[1]"), value.code
        else:
            return None
        is_plain = ast.unparse(subscript.index) == self._evaluator.index
        return f"{buffer}[{segments.owners if is_plain else f'{index}[{segments.owners}]'}, {places}] = {rows}"
