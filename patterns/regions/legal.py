"""Respells what torch cannot trace inside `torch.cond`, `while_loop` and `scan`. Each spelling keeps its meaning."""

from __future__ import annotations

import ast
import functools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping

import numpy
import torch
from torch import nn

from autofix.analysis.names import parameters, read
from autofix.patterns.integers.signs import reachable_stop
from autofix.patterns.order import has_side_effect
from autofix.patterns.ragged.list_dtypes import doubts_if_empty
from autofix.patterns.regions.runtime import _linalg
from autofix.patterns.sizes import runtime
from autofix.rewrite.pattern import Cause
from autofix.rewrite.site import Site, atom

Replace = dict[ast.AST, str]
VIEW_METHODS = {"T": "t()", "mT": "transpose(-2, -1)", "data": "detach()"}
MAKERS = (torch.tensor, torch.as_tensor, torch.Tensor, torch.FloatTensor, torch.LongTensor, torch.IntTensor)
_MASKS = (torch.bool, torch.uint8)
CHECKED = ("inv", "solve", "cholesky")
_SIZED = {
    "view", "reshape", "expand", "repeat", "narrow", "arange", "zeros", "ones", "full", "empty", "new_zeros",
    "new_ones", "new_full", "new_empty", "topk", "pad", "roll", "select",
}  # fmt: skip
_INDEXED = (torch.Tensor, numpy.ndarray, list, tuple, range, str, nn.ModuleList, nn.ParameterList, nn.Sequential)


class Legal:
    """Holds one rule for each spelling. A rule returns new code for a node, or None."""

    def __init__(self, site: Site, traced: Collection[str] = (), replace: Mapping[ast.AST, str] | None = None) -> None:
        """`traced` are numbers that an operator will carry, even if every run gave them the same values."""
        self._site, self._facts, self._traced = site, site.facts, {*traced}
        self.replace: Replace = dict(replace or {})
        self.counts_from_the_front = False
        """Whether an index that is assigned through is first made positive."""

    def of(self, code: Iterable[ast.AST], *rules: Callable[[ast.AST], str | None]) -> Replace:
        """Apply these rules, or else those that a body always needs, from the inside out."""
        rules = rules or (self.parent, self.view, self.constant, self.select, self.item)
        for node in code:
            if node not in self.replace:
                self.of(ast.iter_child_nodes(node), *rules)
                for rule in rules:
                    if new := rule(node):
                        self.replace[node] = new
        return self.replace

    def _code(self, node: ast.expr) -> str:
        return self._site.code(node, self.replace)

    def parent(self, node: ast.AST) -> str | None:
        """In a nested function, a bare `super()` would take that function's first argument for the object."""
        is_bare = isinstance(node, ast.Call) and ast.unparse(node) == "super()"
        return f"super(__class__, {parameters(self._site.function)[0]})" if is_bare else None

    def view(self, node: ast.AST) -> str | None:
        if not is_view_attribute(node) or not (rank := self._facts.rank(node)) or not self._facts.is_tensor(node):
            return None
        assert isinstance(node, ast.Attribute)
        return None if node.attr == "T" and rank > 2 else f"{atom(self._code(node.value))}.{VIEW_METHODS[node.attr]}"

    def constant(self, node: ast.AST) -> str | None:
        site, facts = self._site, self._facts
        match site.parents.get(node):
            case ast.Assign([ast.Subscript(owner)], value) if value is node:
                if facts.is_tensor(owner) and facts.is_number(value) and not has_side_effect(site, owner):
                    return f"{atom(self._code(owner))}.new_full((), {self._code(value)})"
        match node:
            case ast.Call(_, [ast.Call(_, bounds) as data]) if site.calls(node, *MAKERS) and site.calls(data, range):
                return None if doubts_if_empty(site, node) else self._counted(node, bounds)
            case ast.Call(_, [data]) if site.calls(node, *MAKERS) or site.operation(node, "new_tensor"):
                is_size = facts.is_number(data) and site.calls(node, *MAKERS[2:])
                return None if facts.is_tensor(data) or is_size else self._made(node, data)
        return None

    def _counted(self, call: ast.Call, bounds: list[ast.expr]) -> str:
        codes = [*map(self._code, bounds)]
        options = {"dtype": str(self._facts.dtype(call))} | {each.arg: self._code(each.value) for each in call.keywords}
        codes[len(bounds) > 1] = reachable_stop(self._site, bounds, codes)
        # In floats, `arange` rounds its start before it adds the steps.
        cast = "" if options["dtype"] == "torch.int64" else f".to(dtype={options.pop('dtype')})"
        return f"torch.arange({', '.join([*codes, *(f'{key}={value}' for key, value in options.items())])}){cast}"

    def _made(self, call: ast.Call, item: ast.expr) -> str | None:
        site, facts = self._site, self._facts
        if isinstance(item, ast.List | ast.Tuple):
            parts = [self._made(call, each) for each in item.elts]
            return f"torch.stack([{', '.join(map(str, parts))}])" if parts and all(parts) else None
        if not facts.is_number(item) and facts.rank(item) != 0:
            return None
        options, method = (
            {each.arg: self._code(each.value) for each in call.keywords},
            site.operation(call, "new_tensor"),
        )
        if not method and "dtype" not in options and (dtype := facts.dtype(call)):
            options["dtype"] = "torch.get_default_dtype()" if dtype == torch.float32 else str(dtype)
        maker = f"{atom(self._code(method.args[0]))}.new_full" if method else "torch.full"
        number = self._code(item) if facts.is_number(item) else f"{atom(self._code(item))}.clone().item()"
        return f"{maker}({', '.join(['()', number, *(f'{key}={value}' for key, value in options.items())])})"

    def linalg(self, node: ast.AST) -> str | None:
        site, inverse = self._site, self._site.operation(node, "inverse")
        names = (name for name in CHECKED if site.calls(node, getattr(torch.linalg, name)))
        if not isinstance(node, ast.Call) or not (name := "inv" if inverse else next(names, "")):
            return None
        if any(each.arg in ("out", "input", None) for each in node.keywords):
            return None
        options = [f"{each.arg}={self._code(each.value)}" for each in node.keywords]
        return f'{site.helper(_linalg)}("{name}", {", ".join([*map(self._code, (inverse or node).args), *options])})'

    def select(self, node: ast.AST) -> str | None:
        if isinstance(node, ast.AugAssign) and self.replace.get(node.target, "").count(".select("):
            if has_side_effect(self._site, node.target):
                return None
            # Updating a view in place trips autograd's checks while the branch or loop is traced.
            target = self.replace[node.target]
            old, change = ast.Name(target.removesuffix("[...]")), ast.Name(atom(self._code(node.value)))
            return f"{target} = {ast.unparse(ast.BinOp(old, node.op, change))}"
        if not isinstance(node, ast.Subscript) or not self._facts.is_tensor(node.value):
            return None
        is_placed = self.counts_from_the_front and isinstance(node.ctx, ast.Store)
        return self._selected(node, is_placed) if is_placed or isinstance(node.slice, ast.Tuple) else None

    def _selected(self, node: ast.Subscript, is_placed: bool) -> str | None:
        facts, parts = self._facts, node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]
        code, rest = atom(self._code(node.value)), list(parts)
        for part in parts:
            is_scalar = facts.is_a(part, int) or (facts.rank(part) == 0 and facts.dtype(part) not in _MASKS)
            if is_scalar and (not facts.is_static(part) or self._traced & {*read(part)}):
                dim, index = indexed_axis(self._site, rest, part), self.item(part) or self._code(part)
                if is_placed:
                    index = f"{self._site.helper(runtime._place)}({index}, {code}.shape[{dim}])"
                code = f"{code}.select({dim}, {index})"
                rest.remove(part)
        if len(rest) == len(parts):
            return None
        if all(ast.unparse(part) in (":", "...") for part in rest):
            return code if isinstance(node.ctx, ast.Load) else f"{code}[...]"
        return f"{code}[{', '.join(map(self._index_code, rest))}]"

    def _index_code(self, part: ast.expr) -> str:
        if not isinstance(part, ast.Slice):
            return self._code(part)
        bounds = [self._code(each) if each else "" for each in (part.lower, part.upper)]
        return ":".join([*bounds, self._code(part.step)] if part.step else bounds)

    def item(self, node: ast.AST) -> str | None:
        site = self._site
        if not isinstance(node, ast.expr) or self.replace.get(node, "").endswith(".item()"):
            return None
        if self._is_used_as_number(node):
            if self._facts.is_tensor(node):
                return f"{atom(self._code(node))}{'.clone()' * self._is_view(node)}.item()"
            return None if node in self.replace else f"{site.helper(runtime._number)}({self._code(node)})"
        if (call := site.operation(node, "item")) and self._is_view(call.args[0]):
            return f"{atom(self._code(call.args[0]))}.clone().item()"
        if site.calls(node, int, float) and node.args and self._is_view(node.args[0]):
            return f"{site.code(node.func)}({atom(self._code(node.args[0]))}.clone())"
        return None

    def _is_view(self, node: ast.expr) -> bool:
        return any(value.is_view for value in self._facts.values(node))

    def _is_used_as_number(self, node: ast.expr) -> bool:
        facts, parent = self._facts, self._site.parents.get(node, node)
        # A loop's state may start as a number and go on as a tensor.
        is_scalar = facts.always(node, lambda v: v.type is int or (v.shape == () and v.dtype != torch.bool))
        if not is_scalar or not any(value.is_tensor for value in facts.values(node)) or not facts.is_integral(node):
            return False
        holder = self._site.parents[parent] if isinstance(parent, ast.Tuple | ast.List) else parent
        if isinstance(holder, ast.Subscript) and holder.slice in (node, parent):
            # Other owners, such as a dict, can tell a tensor from a number. To a tensor, a byte is a mask.
            is_mask = facts.is_tensor(holder.value) and facts.dtype(node) == torch.uint8
            return facts.is_a(holder.value, _INDEXED) and not is_mask
        is_sized = self._site.operation(holder, *_SIZED) or self._site.calls(holder, torch.nn.functional.pad)
        return isinstance(holder, ast.Slice) or bool(is_sized)


def in_callees(
    site: Site, rule: Callable[[Legal, ast.AST], str | None], may_match: Callable[[ast.AST], bool]
) -> Iterator[Replace]:
    """For an error that names no line, apply a rule to the functions that this one calls, then to all that ran."""
    calls, functions, new = site.suite.calls, site.source.functions, Replace()
    ran = (key for key in calls.executed if key in functions and "<" not in key.qualname)
    keys = [key for key in ran if any(map(may_match, ast.walk(functions[key])))]
    called = [key for key in keys if site.outer_key in calls.routes_to({key})]
    for group in (called, [key for key in keys if key not in called]):
        known = len(new)
        for key in group:
            legal = Legal(site.beside(key))
            new |= legal.of(functions[key].body, functools.partial(rule, legal))
        if len(new) > known:
            yield dict(new)


def trips_on_scalar_index(site: Site, use: type[ast.expr_context]) -> bool:
    """Tell whether export stopped at such a use of a tensor, at an index that is a 0-d tensor."""
    match site.node:
        case ast.Subscript(owner, index, context) if site.obstacle.cause is Cause.NEEDS_NUMBER:
            return isinstance(context, use) and site.facts.is_tensor(owner) and site.facts.rank(index) == 0
    return False


def is_view_attribute(node: ast.AST) -> bool:
    return isinstance(node, ast.Attribute) and node.attr in VIEW_METHODS and isinstance(node.ctx, ast.Load)


def indexed_axis(site: Site, parts: list[ast.expr], part: ast.expr) -> int:
    """Return the axis that one part of a subscript indexes: from the end if it follows an ellipsis."""

    def axes(each: ast.expr) -> int:
        if ast.unparse(each) in ("None", "..."):
            return 0
        return site.facts.rank(each) or 0 if site.facts.dtype(each) == torch.bool else 1

    before, after = parts[: parts.index(part)], parts[parts.index(part) :]
    return -sum(map(axes, after)) if "..." in map(ast.unparse, before) else sum(map(axes, before))
