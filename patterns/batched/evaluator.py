"""Evaluates a loop's expressions for all iterations at once."""

from __future__ import annotations

import ast
from collections.abc import Mapping
from dataclasses import replace

import torch

from autofix.analysis.names import COMPREHENSIONS, bound, loads, read
from autofix.patterns.batched.cuts import Cuts
from autofix.patterns.batched.lifting import Leaves, Lifter, level_of
from autofix.patterns.batched.program import Batched, Level, Program, moved
from autofix.patterns.batched.wide_sums import WideSums, as_floats
from autofix.patterns.batched.within import Within
from autofix.patterns.dropouts import has_dropout
from autofix.patterns.failures import may_be_empty
from autofix.patterns.order import has_side_effect
from autofix.patterns.ragged.consumers import CATS, axis_of
from autofix.patterns.ragged.exact_integers import ExactIntegers
from autofix.patterns.ragged.pieces import require_equal_lengths
from autofix.patterns.ragged.representation import (
    Chunks,
    Counting,
    Items,
    Mapped,
    Packed,
    Range,
    Reversed,
    Rows,
    bindings,
    is_plain_count,
    spelled_out,
)
from autofix.patterns.ragged.resolver import Resolver
from autofix.patterns.ragged.vectorise import Vectoriser
from autofix.rewrite.pattern import Decline
from autofix.rewrite.site import atom

_MAKERS = ("new_zeros", "new_ones", "new_full", "new_empty", "new_tensor")


class _Numbers(Vectoriser):
    def __init__(self, evaluator: Evaluator) -> None:
        super().__init__(evaluator.site, evaluator.renamed)
        self._evaluator = evaluator
        # `WideSums` keeps the ends of slices exact.
        self.integers = ExactIntegers(evaluator.site, self, checks_slices=False)

    def is_vector(self, node: ast.AST) -> bool:
        return self._evaluator.depends(node)

    def is_uniform(self, node: ast.expr) -> bool:
        return not self.is_vector(node) and super().is_uniform(node)

    def code(self, node: ast.expr) -> str:
        match node:
            case ast.BinOp(left, ast.Add(), right) if self._evaluator.offset_steps & {left, right}:
                return f"{atom(self.code(left))} + {atom(self.code(right))}"  # the next offset: see `advance`
        is_source = isinstance(node, ast.Name | ast.Subscript) or self._evaluator.size_asked(node)
        if not is_source or not self.is_vector(node):
            return super().code(node)
        found = self._evaluator.value(node)
        if found.level is Level.SAME or not self._facts.always(node, lambda value: value.is_number or not value.shape):
            raise Decline(f"`{ast.unparse(node)}` is not one number in each iteration")
        return found.code


class Evaluator:
    def __init__(self, program: Program, resolver: Resolver, takes_windows: bool = False) -> None:
        """With `takes_windows`, a slice whose ends are a fixed distance apart is taken to have that width."""
        self.program, self.site, self.facts, self._resolver = program, program.site, program.site.facts, resolver
        self.names: dict[str, Batched] = {}
        self.given: dict[ast.expr, Batched] = {}
        """Expressions that the caller has evaluated."""
        self.renamed: dict[ast.AST, str] = {}
        self.count = self.index = ""
        """The number of iterations, and the loop's variable that counts them from 0."""
        self._counters: set[str] = set()
        self.rising: set[str] = set()
        """The counters that are never negative."""
        self.offset_steps: set[ast.expr] = set()
        self.wide = WideSums(self)
        self._counted, self.cuts, self.lifter = "", Cuts(self, takes_windows), Lifter(self)

    # The loop

    def enter(self, target: ast.expr, items: Items, hides_count: bool = True) -> None:
        sources = [source for _, source in bindings(target, items)]
        require_equal_lengths(self.site, sources)
        zipped = getattr(self.site.parents.get(target), "iter", target)
        has_pieces = any(isinstance(each, Chunks | Packed) for each in sources)
        if has_pieces and "sym_min" in items.count() and may_be_empty(zipped, self.site):
            self.program.assumptions.append(
                f"`{ast.unparse(zipped)}` leaves out no piece that has rows; the program raises otherwise"
            )
        if not self.count:
            self._count(items, hides_count)
        values = [(part, source, self._item(source)) for part, source in bindings(target, items)]
        for part, source, value in values:
            if isinstance(getattr(source, "inner", source), Range | Counting):
                self._counters.add(ast.unparse(part))
                is_rising = isinstance(source, Counting) or (isinstance(source, Range) and source.descends is False)
                if is_rising and getattr(source, "start", "").isdigit():
                    self.rising.add(ast.unparse(part))
                self.index = ast.unparse(part) if source.item(self.site, "i") == "i" else self.index
            self._name(part, value, is_kept=value.is_number)

    def enter_with_spares(self, target: ast.expr, items: Items, rows: Mapping[ast.expr, tuple[str, int]]) -> str:
        """Enter a loop over a range, with two more iterations whose counter is 0. Return which ones are real.

        If there are `rows`, each of these variables is instead a tensor's row, so far past the counter.
        """
        self.count = self._counted = f"torch.sym_max({items.count()}, 0) + 2"
        steps = self.program.bind(f"torch.arange({self.count}, device={self.program.device})", "steps")
        real = self.program.bind(f"{steps} < {items.count()}", "is_real")
        for part, (tensor, skipped) in rows.items():
            padded = f"torch.cat([{tensor}, {tensor}.new_zeros(1, *{tensor}.shape[1:])])"  # there may be no row 0
            places = f"({steps} + {skipped})" if skipped else steps
            self._name(part, Batched(f"{padded}[{places} * {real}]", Level.EACH), is_kept=True)
        if not rows:
            self._counters.add(ast.unparse(target))
            counter = Batched(f"{atom(items.item(self.site, steps))} * {real}", Level.EACH, is_number=True)
            self._name(target, counter, is_kept=True)
        return real

    def _count(self, items: Items, hides_count: bool) -> None:
        self.count = self._counted = items.count()
        if not hides_count or is_plain_count(self.site, items):
            self.count = self.program.bind(self.count, "count") if "sym_min" in self.count else self.count
            return
        # torch would assume that a derived count is not 1.
        hidden = f"torch.scalar_tensor({self.count}, dtype=torch.long).clamp(min=0).item()"
        self.count = self.program.bind(hidden, "count")
        self.program.add(f"torch._check({self.count} >= 0)")

    def _item(self, source: Items) -> Batched:
        program, limit = self.program, f"[:{self.count}]" if "sym_min" in self._counted else ""
        numbers = f"torch.arange({self.count}, device={program.device})"
        match source:
            case Range() | Counting() | Reversed(Range()):
                return Batched(source.item(self.site, numbers), Level.EACH, is_number=True)
            case Rows(tensor, _, dim, as_numbers):
                code = atom(moved(tensor, dim, 0)) + limit
                kind = self.site.run(f"kind = {tensor}", program.scopes[0])["kind"].dtype if as_numbers else torch.long
                cast = "" if kind in (torch.long, torch.bool) else ".double()" if kind.is_floating_point else ".long()"
                return Batched(code + cast, Level.EACH, is_number=as_numbers)
            case Reversed(Rows() as rows) if not limit:
                return replace(item := self._item(rows), code=f"{item.code}.flip(0)")
            case Chunks(values, size, dim):
                lengths = f"({atom(values)}.shape[{dim}] - {numbers} * {atom(size)}).clamp(max={size})"
                return self._item(Packed(values, lengths, dim, source.rank))
            case Packed(values, lengths, dim):
                values = program.bind(values, "packed")
                segments = program.pack(atom(lengths) + limit, moved(values, dim, 0))
                program.checks += [segments.owners] if limit else []  # `zip` may stop before the last piece
                return Batched(values, Level.PACKED, dim, cut=segments)
            case Mapped():
                # The loop that made the list may use the same names for other values.
                outer = self.names, self.index, self._counters, self.rising, self.cuts.sums
                self.names, self.index, self._counters, self.rising, self.cuts.sums = {}, "", set(), set(), {}
                found = self.mapped(source)
                self.names, self.index, self._counters, self.rising, self.cuts.sums = outer
                return found
        raise Decline("the loop runs over items that are not in a tensor")

    def mapped(self, items: Mapped) -> Batched:
        self.renamed.update(items.renamed)
        self.enter(items.target, items.source)
        for statement in items.body:
            self.assign(statement)
        return self.value(items.element)

    def assign(self, statement: ast.stmt) -> None:
        match statement:
            case ast.Assign([ast.Tuple(parts)], ast.Call() as call) if (place := self._only_item(parts, call)) >= 0:
                self.lifter.items[item := self.facts.with_item(call, place)] = place
                self._name(parts[place], self.lifter.lifted(item, self.leaves(call)), is_kept=True)
            case ast.Assign([target], value) | ast.AnnAssign(target, _, ast.expr() as value) if bound(target):
                is_parallel = isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple)
                pairs = list(zip(target.elts, value.elts, strict=True)) if is_parallel else [(target, value)]  # type: ignore[attr-defined]
                values = [(self.value(given), self.wide.estimate(given)) for _, given in pairs]
                for (part, given), (found, estimate) in zip(pairs, values):
                    self.cuts.note(part, given)
                    self._counters.discard(ast.unparse(part))
                    self.rising.discard(ast.unparse(part))
                    self.index = "" if self.index in bound(part) else self.index
                    self._name(part, found, is_kept=True)
                    if estimate and isinstance(part, ast.Name):
                        self.wide.estimates[self.names[part.id].code] = estimate
            case _:
                raise Decline(f"`{ast.unparse(statement).splitlines()[0]}` does more than bind a variable")

    def _only_item(self, targets: list[ast.expr], call: ast.Call) -> int:
        """Return the place of the one result that is used, as in `attended, _ = attention(...)`; or else -1."""
        used = [at for at, each in enumerate(targets) if {*bound(each)} & {*read(self.site.function.body)}]
        is_tuple = self.facts.always(call, lambda x: issubclass(x.type, tuple) and len(x.items) == len(targets))
        is_new = len(used) == 1 and not {*bound(targets[used[0]])} & {self.index, *self._counters}
        return used[0] if is_tuple and is_new and not any(isinstance(x, ast.Starred) for x in targets) else -1

    def advance(self, name: str, step: ast.expr) -> Batched:
        """Give a variable that grows by `step` in each iteration its value at their starts. Return that at the ends."""
        steps, is_wide = self.value(step), self.wide.may_outgrow(name, step)
        self.offset_steps.add(step)
        if steps.level is Level.SAME:
            counts = f"torch.arange(1, {self.count} + 1, device={self.program.device})"
            sums, estimate = (f"{atom(steps.code)} * {counts}{cast}" for cast in ("", ".float()"))
        else:
            steps = replace(steps, code=self.program.bind(steps.code, "steps"))
            sums, estimate = f"{steps.code}.cumsum(0)", f"{as_floats(steps)}.cumsum(0)"
        ends = Batched(self.program.bind(f"{name} + {sums}", "ends"), Level.EACH, is_number=True)
        self._name(ast.Name(name), replace(ends, code=f"{ends.code} - {atom(steps.code)}"), is_kept=True)
        start = self.names[name].code
        if is_wide:
            self.wide.follow(name, start, steps.code, ends.code, self.program.bind(f"{name} + {estimate}", "reach"))
        else:
            self.wide.small |= {start, ends.code}
        return ends

    def rebind(self, name: str, value: Batched) -> None:
        self.cuts.forget(name)
        self.names[name] = value

    def _name(self, target: ast.expr, value: Batched, is_kept: bool) -> None:
        if isinstance(target, ast.Tuple | ast.List) and value.level is Level.EACH:
            whole = self.program.bind(value.code, "columns")
            for column, part in enumerate(target.elts):
                self._name(part, replace(value, code=f"{whole}[:, {column}]", window=None), is_kept)
        elif isinstance(target, ast.Name):
            code = self.program.bind(value.code, target.id, is_authors=True) if is_kept else value.code
            self.names[target.id] = replace(value, code=code)
        else:
            raise Decline(f"`{ast.unparse(target)}` is not a variable")

    # Its expressions

    def depends(self, node: ast.AST) -> bool:
        return any(name.id in self.names for name in loads(node))

    def is_distinct(self, node: ast.expr) -> bool:
        """Tell whether it is a counter of the loop, which no two iterations share."""
        return ast.unparse(node) in self._counters

    def shared_calls(self, node: ast.expr) -> list[ast.Call]:
        """Return the calls that read none of the loop's variables, and so would run once for all iterations."""
        return [each for each in ast.walk(node) if isinstance(each, ast.Call) and not self.depends(each)]

    def value(self, node: ast.expr) -> Batched:
        shared = self.shared_calls(node)
        if has_side_effect(self.site, *shared) or any(has_dropout(self.site, each) for each in shared):
            raise Decline(f"`{ast.unparse(node)}` draws or changes something anew in each iteration")
        return self.lifter.lifted(node, self.leaves(node))

    def number(self, node: ast.expr) -> str:
        return self.value(node).code

    def packed(self, node: ast.expr) -> Batched | None:
        """Return the value if it is packed. No other is evaluated further than its leaves."""
        leaves = self.leaves(node)
        return self.lifter.lifted(node, leaves) if level_of(leaves) is Level.PACKED else None

    def leaves(self, node: ast.AST) -> Leaves:
        if not self.depends(node):
            return {}
        if isinstance(node, (*COMPREHENSIONS, ast.Lambda, ast.NamedExpr)):
            raise Decline(f"`{ast.unparse(node)}` has variables of its own")
        rules = (
            self._variable,
            self._metadata,
            self._listed,
            self.cuts.value,
            self._number,
            self._with_number,
            Within(self).value,
            self._cat,
        )
        if isinstance(node, ast.expr) and (found := next(filter(None, (rule(node) for rule in rules)), None)):
            return {node: found}
        parts = {child: self.leaves(child) for child in ast.iter_child_nodes(node)}
        levels = {child: level_of(leaves) for child, leaves in parts.items()}
        if {Level.EACH, Level.PACKED} <= set(levels.values()):
            return self._broadcast(node, parts)
        return {leaf: value for leaves in parts.values() for leaf, value in leaves.items()}

    def _variable(self, node: ast.expr) -> Batched | None:
        return self.names[node.id] if isinstance(node, ast.Name) else self.given.get(node)

    def size_asked(self, node: ast.expr) -> tuple[ast.expr, ast.expr] | None:
        match node:
            case ast.Subscript(ast.Attribute(owner, "shape") | ast.Call(ast.Attribute(owner, "size"), []), axis):
                return owner, axis
            case ast.Call(ast.Attribute(owner, "size"), [axis]):
                return owner, axis
            case ast.Call(_, [owner]) if self.site.calls(node, len):
                return owner, ast.Constant(0)
        return None

    def _metadata(self, node: ast.expr) -> Batched | None:
        if isinstance(node, ast.Attribute) and node.attr in ("dtype", "device", *_MAKERS):
            return Batched(f"{atom(self.value(node.value).code)}.{node.attr}", Level.SAME)
        if not (asked := self.size_asked(node)):
            return None
        axis, rank, whole = self.facts.constant(asked[1]), self.facts.rank(asked[0]), self.value(asked[0])
        if not isinstance(axis, int) or not rank or whole.window:
            raise Decline(f"`{ast.unparse(node)}` may differ between iterations")
        if whole.level is Level.PACKED and axis % rank == whole.axis:
            return Batched(whole.segments.lengths, Level.EACH, is_number=True)
        return Batched(f"{atom(whole.code)}.shape[{axis % rank + (whole.level is Level.EACH)}]", Level.SAME)

    def _listed(self, node: ast.expr) -> Batched | None:
        """Evaluate `items[i]`, where `i` runs over all of that list."""
        if (
            isinstance(node, ast.Subscript)
            and self.facts.is_a(node.value, list | tuple)
            and not self.depends(node.value)
        ):
            items = self._resolver.resolve(node.value) if ast.unparse(node.slice) == self.index else None
            if items is None or spelled_out(self.site, self._counted) not in (items.count(), items.length()):
                raise Decline(f"`{ast.unparse(node)}` reads a list that the loop does not run over")
            return self._item(items)
        return None

    def _number(self, node: ast.expr) -> Batched | None:
        if not self.facts.is_number(node) or isinstance(node, ast.Subscript):
            return None
        leaves = [self.names[name.id] for name in loads(node) if name.id in self.names]
        if all(leaf.level is Level.SAME for leaf in leaves):
            return None
        return Batched(_Numbers(self).code(node), Level.EACH, is_number=True)

    def _is_scalar(self, node: ast.expr) -> bool:
        """Tell whether it is a Python number, or a 0-d integer tensor, which torch treats alike."""
        return self.facts.is_number(node) or (self.facts.rank(node) == 0 and self.facts.is_integral(node))

    def _with_number(self, node: ast.expr) -> Batched | None:
        """Evaluate arithmetic on a tensor and a Python number. torch does that in float32 at least."""
        if not isinstance(node, ast.BinOp) or self._is_scalar(node.left) == self._is_scalar(node.right):
            return None
        other, number = sorted((node.left, node.right), key=self._is_scalar)
        if not self.facts.is_tensor(other) or (numbers := self.value(number)).level is not Level.EACH:
            return None
        if self.facts.dtype(other) != self.facts.dtype(node):
            raise _mixed(node)
        whole = self.value(other)
        tensor, behind = self.program.bind(whole.code, "operand"), self.facts.rank(other) or 0
        wide = f"torch.promote_types({tensor}.dtype, torch.float32)"
        dtype = f"{tensor}.dtype" if self.facts.is_integral(other) else wide
        index, behind = (whole.segments.owners, behind - whole.axis - 1) if whole.cut else (":", behind)
        column = f"{atom(numbers.code)}.to({tensor}.device, {dtype})[{index}{', None' * behind}]".removesuffix("[:]")
        code = f"({self.lifter.code(node, {number: column, other: tensor})}).to({tensor}.dtype)"
        return replace(whole, code=code) if whole.cut else Batched(code, Level.EACH)

    def _cat(self, node: ast.expr) -> Batched | None:
        match node:
            case ast.Call(_, [ast.List(parts) | ast.Tuple(parts), *_]) if self.site.calls(node, *CATS):
                axis, values = axis_of(self.site, node), [self.value(part) for part in parts]
                if axis is not None and all(value.level is Level.EACH for value in values):
                    return Batched(f"torch.cat([{', '.join(x.code for x in values)}], {axis + 1})", Level.EACH)
        return None

    def _broadcast(self, node: ast.AST, parts: Mapping[ast.AST, Leaves]) -> Leaves:
        """Repeat one iteration's operand for each of its rows."""
        is_product = isinstance(node, ast.BinOp) and isinstance(node.op, ast.MatMult)
        if not isinstance(node, ast.BinOp | ast.Compare) or is_product:
            raise Decline(f"`{ast.unparse(node)}` mixes an iteration's rows with a value of its own")
        values = {child: self.lifter.lifted(child, leaves) for child, leaves in parts.items() if leaves}  # type: ignore[arg-type]
        (each, single), (other, packed) = sorted(values.items(), key=lambda item: item[1].level)
        rank = 0 if single.is_number else self.facts.rank(each) or 0
        axis = packed.axis + rank - (self.facts.rank(other) or 0)
        if axis >= 0 and not self.facts.always(each, lambda value: value.shape[axis] == 1):  # type: ignore[index]
            raise Decline(f"`{ast.unparse(each)}` has an entry for each row")
        code = single.code
        if not rank:  # torch computes with a number or a 0-d tensor in the other operand's dtype
            if self.facts.is_integral(other) and not self.facts.is_integral(each):
                raise _mixed(node)
            is_scaled = isinstance(getattr(node, "op", None), ast.Mult | ast.Div | ast.FloorDiv)
            if is_scaled and self.facts.dtype(other) == torch.float16 != self.facts.dtype(each):
                raise Decline(f"`{ast.unparse(each)}` may not fit in float16, and torch scales by it in float32")
            packed = replace(packed, code=self.program.bind(packed.code, "rows"))
            is_flags = self.facts.dtype(other) == torch.bool  # those take the number's dtype instead
            code = f"{atom(code)}.to({packed.code}{'.device' * is_flags})"
        code = f"{atom(code)}[{packed.segments.owners}{', None' * max(-axis - 1, 0)}]"
        code += ".squeeze(1)" if axis == 0 else f".transpose(0, {axis + 1}).squeeze(0)" if axis > 0 else ""
        return {other: packed, each: replace(packed, code=code, axis=max(axis, 0))}  # type: ignore[dict-item]


def _mixed(node: ast.AST) -> Decline:
    return Decline(f"`{ast.unparse(node)}` mixes integers with a float")
