"""Makes a branch's body change nothing where its test is false, so that it can always run."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence

import torch

from autofix.analysis.effects import changed_by
from autofix.analysis.liveness import needed_by
from autofix.analysis.names import argument, bound, loads, own_nodes, read, same
from autofix.analysis.purity import first_effect, is_output, viewed
from autofix.patterns.branches.amounts import Amounts
from autofix.patterns.branches.padding_helper import pads_by_nothing
from autofix.patterns.branches.skipping import RESULT, Skipping, operand_code
from autofix.patterns.failures import has_unbacked_size, is_sized_by_data
from autofix.patterns.order import has_side_effect
from autofix.patterns.ragged.consumers import CATS
from autofix.rewrite.site import Site

_BY_INDEX = ("index_add", "index_copy", "index_fill", "index_add_", "index_copy_", "index_fill_")
_BY_MASK = ("masked_fill", "masked_scatter", "masked_fill_", "masked_scatter_")
_SHAPED = ("expand", "new_zeros", "new_ones", "new_full", "zeros", "ones", "full", "repeat")


class Neutral(Amounts):
    """Each method tells whether a piece of code is of a neutral form, and notes in `replace` what makes it so."""

    def __init__(self, site: Site, form: Skipping) -> None:
        super().__init__(site, form)
        self.selections: list[ast.expr] = []
        """The masks and indices that select nothing where the test is false."""
        self.empties_a_mask = False
        """Whether the patch clears a mask that selects something where the test is false."""
        self._cleared: list[ast.expr] = []
        """The reads of such a mask, which get a copy."""
        self._kept: list[ast.expr] = []
        """The reads whose value must come through the work as it is."""

    def first_change(self) -> ast.stmt | None:
        """Return the first statement that may change something where the test is false."""
        changing = next((each for each in self._form.work if not self._statement(each)), None)
        return changing or (self._form.branch if self._unassigned else None)

    def lost_mask(self) -> ast.expr | None:
        """Return a read of a cleared mask for which a copy will not do, since the work writes to it or hands it on."""
        nodes, cleared = list(own_nodes(self._form.work)), {viewed(each): each for each in self._cleared}
        aliases = (each.value for each in nodes if isinstance(each, ast.Assign) and viewed(each.value) in cleared)
        written = [each for node in nodes for each in changed_by(node, self._facts, set())]
        held = (*self._kept, *written, *filter(self._site.is_written_later, aliases))
        return next((cleared[root] for root in map(viewed, held) if root and root in cleared), None)

    def unselected_operand(self, any_dtype: bool = False) -> ast.expr | None:
        """Return a tensor that the work looks up with or hands to a call, and that holds values even so."""
        # A mask keeps its size, and so does what is computed from it, until it selects.
        masks = [each for each in self.selections if self._facts.dtype(each) == torch.bool]
        indices = [each for each in self.selections if each not in masks]
        through = {each.id for each in indices if isinstance(each, ast.Name)}

        def selects(node: ast.AST) -> bool:
            parts = getattr(node.slice, "elts", [node.slice]) if isinstance(node, ast.Subscript) else []
            call = self._site.operation(node, "where", "nonzero", "argwhere", "masked_select")
            parts = call.args if call and len(call.args) < 3 else parts
            is_index = getattr(node, "id", "") in through or any(same(node, each) for each in indices)
            return is_index or any(same(part, mask) for part in parts for mask in masks)

        def is_selected(code: ast.AST) -> bool:
            return any(selects(each) for each in ast.walk(code) if isinstance(each, ast.expr))

        nodes = list(own_nodes(self._form.work))
        through.update(bound(each for each in nodes if isinstance(each, ast.Assign) and is_selected(each.targets[0])))
        for node in nodes:
            if isinstance(node, ast.Assign) and is_selected(node.value):
                through.update(bound(node))
        operands = [each for node in self.untested() for each in _lookup_operands(self._site, node, any_dtype)]
        return next((each for each in operands if self._facts.is_tensor(each) and not is_selected(each)), None)

    def untested(self) -> list[ast.AST]:
        """Return the nodes of the work, less each division by what the test has divided by already."""
        nodes = list(own_nodes(self._form.work))
        match self._nonzero():
            case ast.BinOp(_, ast.Mod(), divisor):
                return [node for node in nodes if not same(getattr(node, "right", None), divisor)]
        return nodes

    def other_selection(self) -> ast.expr | None:
        """Return a tensor in the work whose size the data decides, other than through the test's own selection."""
        return next(self._other_selections(self._form.work), None)

    def foreign_rows(self) -> ast.expr | None:
        """Return such a tensor if the work stores rows, and it may have some although the selection is empty."""
        stores = (each for each in own_nodes(self._form.work) if isinstance(each, ast.Assign))
        if not any(isinstance(each.targets[0], ast.Subscript) and self._facts.rank(each.value) for each in stores):
            return None
        return next((each for each in self._other_selections(self._form.work) if not self._has_own_rows(each)), None)

    def _has_own_rows(self, tensor: ast.expr) -> bool:
        """Tell whether it is a variable from before the branch that the test's own selection has cut, and no other."""
        if not isinstance(tensor, ast.Name) or (value := self._defined(tensor)) is None:
            return False
        others = [*self._other_selections([value])]
        return bool(others or any(map(self._is_cut, ast.walk(value)))) and all(map(self._has_own_rows, others))

    def _is_cut(self, node: ast.AST) -> bool:
        match node:
            case ast.Subscript(ast.Name() | ast.Attribute(), index):
                return any(same(x, y) for x in getattr(index, "elts", [index]) for y in self.selections)
        return False

    def _other_selections(self, code: Sequence[ast.AST]) -> Iterator[ast.expr]:
        local = {*bound(self._form.work)} - needed_by(self._form.work, set())
        names = {each.id for each in self.selections if isinstance(each, ast.Name)}

        def is_own(node: ast.AST) -> bool:
            match node:
                case ast.Attribute(ast.Name(), name):
                    return name in (*_BY_INDEX, *_BY_MASK, "index_select", "dtype", "device")
                case ast.Assign():
                    return not names.isdisjoint(bound(node))
            return self._is_cut(node) or any(same(node, each) for each in self.selections)

        pending = [*code]
        for node in (each for each in pending if not is_own(each)):
            is_outer = isinstance(node, ast.Name) and node.id not in local
            is_unbacked = is_outer and self._facts.is_tensor(node) and has_unbacked_size(node, self._site)
            if is_unbacked or is_sized_by_data(node, self._facts):
                yield node  # type: ignore[misc]
            pending += ast.iter_child_nodes(node)

    def _statement(self, node: ast.stmt) -> bool:
        match node:
            case ast.Return(ast.expr() as value):
                return RESULT in self._unassigned and self._stands_for(value, RESULT)
            case ast.Assign([ast.Name(name)], value) if name in self._unassigned and node in self._form.work:
                is_neutral = self._is_unchanged(self._unassigned[name]) and self._stands_for(value, name)
            case ast.Assign([ast.Subscript(owner, index)], value) | ast.AugAssign(
                ast.Subscript(owner, index), _, value
            ):
                is_pure = self._is_pure(value) and not has_side_effect(self._site, owner, index)
                is_neutral = is_pure and any(map(self._selects_nothing, getattr(index, "elts", [index])))
            case ast.AugAssign(ast.Name(), ast.Add() | ast.Sub(), value):
                is_neutral = self._is_zero(value)
            case ast.Assign([target], value) if self._live.isdisjoint(bound(target)) and bound(target):
                is_neutral = self._is_pure([target, value])
                stale = (name for name, held in self._locals.items() if {*bound(target)} & {*read(held)})
                self._locals |= dict.fromkeys(stale, ast.Constant(None))
            case ast.Assign([ast.Name(name)], ast.Call() as value) if self._is_padding_helper(value, name):
                is_neutral = not self._is_copied_too_early(value, ast.Name(name))
            case ast.Assign([ast.Name(name) as target], value) if same(self._defined(target), ast.Constant(0)):
                is_neutral = self._is_pure(value) and self._is_zero(value)
                self._still_zero.add(name)
            case ast.Assign([ast.Name() as target], value):
                is_neutral = self._gives(value, ast.Name(target.id, ast.Load()))
            case ast.Expr(ast.Call() as call) if is_output(call, self._facts.resolve):
                return self._is_pure(call)
            case ast.Expr(ast.Call(ast.Attribute(ast.Name() as owner), operands) as call):
                is_neutral = self._keeps(call, owner) and self._is_pure(operands)
            case ast.If(test, body, []) if self._is_switched_off(node):
                self.replace[test] = f"{operand_code(self._site, test)} and {operand_code(self._site, self._test)}"
                self._locals |= dict.fromkeys(bound(body), ast.Constant(None))
                return True
            case ast.If(test, body, orelse):
                is_neutral = self._is_pure(test) and all(map(self._statement, body))
                self._locals |= dict.fromkeys(bound(body), ast.Constant(None))  # either branch may have bound them
                is_neutral = is_neutral and all(map(self._statement, orelse))
                self._locals |= dict.fromkeys(bound(node), ast.Constant(None))
                return is_neutral
            case _:
                return False
        self._locals |= dict.fromkeys(bound(node), node.value)
        return is_neutral

    def _is_switched_off(self, inner: ast.If) -> bool:
        """Tell whether a setting skips the inner branch, which can then keep the test, since export never asks it."""
        facts = self._facts
        is_skipped = facts.is_static(inner.test) and not any(map(facts.reached, inner.body))
        is_on_numbers = not any(facts.is_tensor(each) for each in loads(self._test))
        return is_skipped and is_on_numbers and self._is_unchanged(self._test) and self._is_pure(inner.test)

    def _is_padding_helper(self, call: ast.Call, name: str) -> bool:
        remainder, operands = self._defined(self._nonzero()), [*call.args, *(each.value for each in call.keywords)]
        is_known = remainder is not None and self._is_unchanged(remainder) and self._is_unchanged(call)
        return is_known and self._is_pure(operands) and pads_by_nothing(self._site, call, name, remainder)

    def _is_copied_too_early(self, value: ast.expr, base: ast.expr) -> bool:
        """Tell whether a later write to the value, or to the `base` that it now copies, would miss the other."""
        is_copy = not isinstance(value, ast.Subscript) and not self._facts.is_a(value, int)
        uses = (each for each in own_nodes(self._form.work) if isinstance(each, ast.expr) and same(each, base))
        sources = [each for each in uses if self._facts.is_tensor(each)][:1]
        is_in_place = any(changed_by(each, self._facts, set()) for each in ast.walk(value))
        return is_copy and any(map(self._site.is_written_later, [value, *([] if is_in_place else sources)]))

    def _is_pure(self, code: ast.expr | list[ast.expr]) -> bool:
        """What a submodule keeps from a call is found as state."""

        def is_layer(node: ast.AST) -> bool:
            return isinstance(node, ast.Call) and self._facts.is_a(node.func, torch.nn.Module)

        return first_effect(code, self._facts.resolve, is_layer) is None

    def _stands_for(self, value: ast.expr, name: str) -> bool:
        """Tell whether the value can take the place of what the other branch gives."""
        other = self._unassigned[name]
        is_neutral = self._gives(value, other) and not self._is_copied_too_early(other, other)
        del self._unassigned[name]
        return is_neutral

    def _gives(self, value: ast.expr, base: ast.expr) -> bool:
        return self._keeps(value, base) and self._is_pure(value) and not self._is_copied_too_early(value, base)

    def _keeps(self, value: ast.expr, base: ast.expr) -> bool:
        """Tell whether the expression equals `base` where the test is false."""
        site = self._site
        if same(value, base):
            self._kept.append(value)
            return True
        if isinstance(value, ast.Name):
            return (held := self._held(value)) is not None and self._keeps(held, base)
        if isinstance(value, ast.BinOp):
            return self._rounds_up(value, base)
        if isinstance(value, ast.Subscript) and self._facts.is_tensor(value.value):
            return self._keeps(value.value, base) and self._takes_all(value)
        if call := site.operation(value, "contiguous"):
            return self._keeps(call.args[0], base) and len(call.args) == 1 and not call.keywords
        if site.calls(value, torch.nn.functional.pad) and value.args:
            amounts = self._defined(argument(value, 1, "pad"))
            return self._keeps(value.args[0], base) and all(map(self._is_zero, getattr(amounts, "elts", [value])))
        if site.calls(value, *CATS) and (parts := getattr(argument(value, 0, "tensors"), "elts", [])):
            axis = self._facts.constant(argument(value, 1, "dim", "axis") or ast.Constant(0))
            fillers = [part for part in parts if not same(part, base)]
            # A filler without entries still promotes the result.
            kept = [self._facts.dtype(part) for part in parts if part not in fillers]
            return kept == [self._facts.dtype(value)] and all(self._has_no_entries(part, axis) for part in fillers)
        if call := site.operation(value, *_BY_INDEX, *_BY_MASK):
            place = 1 if ast.unparse(call.func) in _BY_MASK else 2
            selection = argument(call, place, "mask", "index")
            if [x.shape for x in self._facts.values(value)] != [x.shape for x in self._facts.values(call.args[0])]:
                return False  # even a mask that selects nothing broadcasts its tensor
            return self._keeps(call.args[0], base) and selection is not None and self._selects_nothing(selection)
        return False

    def _has_no_entries(self, filler: ast.expr, axis: int | None) -> bool:
        made = self._defined(filler) or filler
        moved = self._site.operation(made, "to", "type_as")
        call = self._site.operation(moved.args[0] if moved else made, *_SHAPED)
        if call is None or axis is None:
            return False
        sizes = call.args[self._facts.is_tensor(call.args[0]) :]
        sizes = getattr(sizes[0], "elts", sizes) if sizes else []
        return len(sizes) == self._facts.rank(filler) and self._is_zero(sizes[axis])

    def _takes_all(self, sliced: ast.Subscript) -> bool:
        parts = getattr(sliced.slice, "elts", [sliced.slice])
        ellipsis = next((place for place, part in enumerate(parts) if ast.unparse(part) == "..."), len(parts))
        for place, cut in enumerate(parts):
            if place == ellipsis or ast.unparse(cut) == ":":
                continue
            if not isinstance(cut, ast.Slice) or cut.step:
                return False
            axis = place if place < ellipsis else place - len(parts)
            size = f"{self._site.atom(sliced.value)}.shape[{axis}]"
            lower = cut.lower.operand if isinstance(cut.lower, ast.UnaryOp) else None
            if cut.lower and not self._is_at_least(lower, sliced.value, axis) and not self._is_zero(cut.lower):
                return False
            if cut.upper and not self._is_at_least(cut.upper, sliced.value, axis) and not self._or(cut.upper, size):
                return False
        return True

    def _is_at_least(self, limit: ast.expr | None, tensor: ast.expr, axis: int) -> bool:
        """Tell whether the test is `size > limit`, for the size of this axis."""
        owner, rank = ast.unparse(tensor), self._facts.rank(tensor) or 1
        sizes = {
            f"{owner}.{form.format(n)}" for form in ("shape[{}]", "size({})") for n in (axis % rank, axis % rank - rank)
        }
        larger, smaller = self._ordered()
        return same(smaller, limit) and larger is not None and ast.unparse(self._defined(larger) or larger) in sizes

    def _selects_nothing(self, selection: ast.expr) -> bool:
        if is_empty := self._is_empty(selection):
            self.selections.append(selection)
        return is_empty

    def _is_empty(self, selection: ast.expr) -> bool:
        site, test = self._site, self._test
        if self._facts.dtype(selection) == torch.bool:
            return self._is_all_false(selection)
        counted = self._nonzero()
        text = site.atom(selection)
        if counted and ast.unparse(counted) in (
            f"len({text})",
            f"{text}.numel()",
            f"{text}.shape[0]",
            f"{text}.size(0)",
        ):
            return self._is_unchanged(test)
        source = self._locals.get(selection.id) if isinstance(selection, ast.Name) else None
        source = source.value if isinstance(source, ast.Subscript) else source
        call = site.operation(source, "where", "nonzero") if source else None
        return call is not None and len(call.args) == 1 and self._is_all_false(call.args[0])

    def _is_all_false(self, mask: ast.expr) -> bool:
        tested = self._site.operation(self._nonzero() or self._test, "any", "sum", "count_nonzero")
        is_flags = self._facts.dtype(mask) == torch.bool
        if tested and len(tested.args) == 1 and is_flags and same(tested.args[0], mask) and self._is_unchanged(mask):
            return True
        self.empties_a_mask = True
        masked = f"{self._site.atom(mask)} {'&' if is_flags else '*'} {self._flag()}"
        for node in (each for each in own_nodes(self._form.work) if isinstance(each, ast.expr) and same(each, mask)):
            is_enclosed = not isinstance(
                self._site.parents[node], ast.Attribute | ast.BinOp | ast.UnaryOp | ast.Compare
            )
            is_owner = isinstance(parent := self._site.parents[node], ast.Subscript) and parent.value is node
            if isinstance(getattr(node, "ctx", ast.Load()), ast.Load):
                self.replace[node] = masked if is_enclosed and not is_owner else f"({masked})"
                self._cleared.append(node)
        return True


def _lookup_operands(site: Site, node: ast.AST, any_dtype: bool) -> list[ast.expr]:
    """Return the operands whose values may make the operation raise."""
    match node:
        case ast.Subscript(_, index):
            operands = [each for each in getattr(index, "elts", [index]) if not _holds_a_counter(site, each)]
        case ast.BinOp(_, ast.FloorDiv() | ast.Mod(), divisor):
            operands = [divisor]
        case ast.Call() if site.operation(node, "where", "nonzero"):
            return []
        case ast.Call(function, arguments, keywords):
            operands = [*arguments, *(each.value for each in keywords)]
            if any_dtype or site.facts.is_a(function, torch.nn.Module):
                return [*operands, getattr(function, "value", function)]
        case _:
            return []
    return [each for each in operands if site.facts.is_integral(each) and site.facts.dtype(each) != torch.bool]


def _holds_a_counter(site: Site, node: ast.expr) -> bool:
    """Tell whether it is a tensor filled with the counter of a static loop. As an index, it raises by shapes alone."""
    fill = argument(call, 2, "fill_value") if (call := site.operation(node, "new_full")) else None
    return any(
        same(loop.target, fill)
        and site.facts.is_static(loop.iter)
        and {*bound(loop.target)}.isdisjoint(bound(loop.body))
        for loop in site.ancestors(node)
        if isinstance(loop, ast.For) and site.calls(loop.iter, range)
    )
