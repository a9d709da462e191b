"""Lists that a loop or a branch appends to under export, and the rewriting of the code that reads them."""

from __future__ import annotations

import ast
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

from autofix.analysis.effects import effects_of, list_growth
from autofix.analysis.liveness import JUMPS, Liveness, jumps
from autofix.analysis.names import Code, bound, loads, own_nodes, paired, parameters, read
from autofix.analysis.purity import viewed
from autofix.patterns.forms import is_tested
from autofix.patterns.integers.magnitudes import sources
from autofix.patterns.lists import runtime
from autofix.patterns.ragged.consumers import CATS, axis_of, require_no_out, written_axis
from autofix.patterns.ragged.list_uses import rewrite_use
from autofix.rewrite.edit import Edit
from autofix.rewrite.pattern import EXPORTING, Decline
from autofix.rewrite.site import Site
from autofix.rewrite.toolkit import Value, extent

_NUMBERS = ("listed_numbers", "numbers", "tuples")


@dataclass
class Collected:
    name: str
    uses: Sequence[ast.expr]
    """The reads after the list is complete."""
    dim: int | None
    """The axis along which its items are joined; None if they are stacked."""
    lengths: str = ""
    """A second list, of the items' lengths, where a reader needs the items apart."""
    holds_numbers: bool = False


def growths_of(site: Site, name: str, code: Code) -> list[tuple[Any, ast.expr, bool]]:
    found = ((node, list_growth(node, site.facts)) for node in own_nodes(code))
    return [(node, growth[1], growth[2]) for node, growth in found if growth and growth[0].id == name]


def _items(site: Site, name: str) -> list[list[Value]]:
    """What was appended to the list, in each run."""
    runs: list[list[Value]] = [[] for _ in site.suite.observed]
    outer = site.source.functions[site.outer_key]
    functions = [node for node in ast.walk(outer) if isinstance(node, ast.FunctionDef)]
    for _, operand, is_single in (each for function in functions for each in growths_of(site, name, function.body)):
        for run, values in zip(runs, site.facts.runs(operand)):
            run += values if is_single else [item for value in values for item in value.items]
    return runs


def _uses_after(site: Site, name: str, statement: ast.stmt) -> list[ast.Name]:
    growing = {
        node for each, _, _ in growths_of(site, name, site.function.body) for node in loads(each) if node.id == name
    }
    later = [
        node
        for node in own_nodes(site.function.body)
        if isinstance(node, ast.stmt) and extent(node)[0] >= extent(statement)[1]
    ]
    path = list(site.ancestors(statement))
    sides = (node.orelse for inner, node in zip(path, path[1:]) if isinstance(node, ast.If) and inner in node.body)
    # Another branch may make a list of its own, and the readers below take either.
    other_lists = {node for side in sides for node in own_nodes(side) if _makes_a_list(node)}
    bindings = (node for node in later if isinstance(node, ast.Assign | ast.AnnAssign) and name in bound(node))
    rebinding = next((node for node in bindings if node not in other_lists), None)
    start, end = extent(statement)[1], extent(rebinding)[1] if rebinding else extent(site.function)[1]
    reads = [node for node in site.reads_of(name) if node not in growing]
    return [node for node in reads if start <= extent(node)[0] < end]


def _makes_a_list(node: ast.AST) -> bool:
    value = node.value if isinstance(node, ast.Assign) else None
    return isinstance(value.left if isinstance(value, ast.BinOp) else value, ast.List | ast.ListComp)


def _reversal(site: Site, use: ast.expr) -> ast.expr | None:
    parent = site.parents[use]
    is_reversed = site.calls(parent, reversed) or (
        isinstance(parent, ast.Subscript) and ast.unparse(parent.slice) == "::-1"
    )
    return parent if is_reversed else None


def _call_on(site: Site, use: ast.expr, *functions: object) -> ast.Call | None:
    parent = site.parents[use]
    parent = site.parents[parent] if isinstance(parent, ast.keyword) else parent
    if not isinstance(parent, ast.Call) or not site.calls(parent, *functions):
        return None
    require_no_out(parent)
    return parent


def cat_axis(site: Site, uses: Sequence[ast.expr]) -> int | None:
    """The axis, if each use is a `cat` along the same one."""
    dims = {axis_of(site, call) if (call := _call_on(site, use, *CATS)) else None for use in uses}
    return dims.pop() if len(dims) == 1 else None


def _stack_axis(site: Site, stack: ast.Call) -> int | None:
    """Counted as the source counts it, where one call stacks lists of several ranks."""
    axis = axis_of(site, stack)
    return written_axis(site, stack) if axis is None else axis


def plan(site: Site, name: str, statement: ast.stmt) -> Collected:
    """How to hold the list, from what it is filled with and how it is read."""
    if name in parameters(site.function):
        return Collected(name, [], _outer_dim(site, name))
    uses, runs = _uses_after(site, name, statement), _items(site, name)
    items = [item for run in runs for item in run]
    _require_unchanged_items(site, name, statement, uses)
    if items and all(item.type is tuple and all(part.type is int for part in item.items) for item in items):
        return Collected(name, uses, None, holds_numbers=True)
    if not items or not all(item.is_tensor or item.is_number for item in items):
        raise Decline(f"`{name}` collects something other than tensors or numbers")
    if all(item.is_number or item.shape == () for item in items):
        return Collected(name, uses, None, holds_numbers=any(item.is_number for item in items))
    backwards = [use for use in uses if _reversal(site, use)]
    if (dim := cat_axis(site, uses)) is not None:
        return Collected(name, uses, dim)
    is_stacked = any(_call_on(site, _reversal(site, use) or use, torch.stack) for use in uses)
    uneven = {
        axis for run in runs for first, second in zip(run, run[1:]) if first.shape and second.shape
        for axis, (a, b) in enumerate(zip(first.shape, second.shape)) if a != b
    }  # fmt: skip
    uneven = {0} if any(_call_on(site, use, pad_sequence) for use in uses) else set() if is_stacked else uneven
    if uneven and backwards:
        raise Decline(f"`{name}` is read backwards, and its items differ in size")
    if len(uneven) > 1:
        raise Decline(f"the items of `{name}` differ in size along several axes")
    return Collected(name, uses, min(uneven), site.fresh(f"{name}_lengths")) if uneven else Collected(name, uses, None)


def _require_unchanged_items(site: Site, name: str, statement: ast.stmt, uses: list[ast.Name]) -> None:
    """Decline a later change to an item. Each reader gets a copy of its own, which would miss it."""
    appended = (viewed(operand) for _, operand, _ in growths_of(site, name, statement))
    holders = {each.id for each in appended if each} & Liveness(site.function).after[statement]
    later = [use for each in holders for use in site.reads_of(each) if extent(use)[0] >= extent(statement)[1]]
    is_stored = any(isinstance(getattr(site.parents[use], "ctx", None), ast.Store | ast.Del) for use in uses)
    borrowed = [item for _, item, _ in growths_of(site, name, statement) if _is_borrowed(site, item, statement)]
    if is_stored or any(map(site.is_written_later, borrowed + (uses + later) * (len(uses + later) > 1))):
        raise Decline(f"an item of `{name}` is replaced or written to once the list is complete")


def _is_borrowed(site: Site, item: ast.expr, statement: ast.stmt) -> bool:
    """Tell whether the item may be, or hold, the memory of a tensor that the statement neither makes nor writes to."""
    if not any(each.is_tensor for value in site.facts.values(item) for each in (value, *value.items)):
        return False
    own, found, roots = {*bound(statement)}, [item], set[str]()
    for node in found:
        parts = [node.body, node.orelse] if isinstance(node, ast.IfExp) else getattr(node, "elts", [])
        if root := viewed(node):
            roots.add(root.id)
            parts = sources(site, root.id) if root.id in own else []
        found += [each for each in parts if each not in found]
    return bool(roots - own - {*effects_of([statement], site.facts, roots).written})


def _outer_dim(site: Site, name: str) -> int | None:
    """A list that an enclosing loop has already taken over is joined as that loop says."""
    for node in site.parents:
        options = {each.arg: each.value for each in node.keywords} if isinstance(node, ast.Call) else {}
        lists, dims = (getattr(options.get(key), "elts", []) for key in ("lists", "dims"))
        for listed, dim in zip(lists, dims):
            if ast.unparse(listed) == name:
                return ast.literal_eval(dim)
    raise Decline(f"`{name}` belongs to the caller")


def first_items(site: Site, name: str, loop: ast.stmt) -> list[ast.expr] | None:
    """Return the list's items, if the loop's own block spells them out and leaves it alone until the loop."""
    siblings = site.siblings(loop)
    earlier = [each for each in siblings[: siblings.index(loop)] if name in [*bound(each), *read(each)]]
    match earlier[-1:]:
        case [ast.Assign([target], value) | ast.AnnAssign(target, _, ast.expr() as value)]:
            match [given for each, given in paired(target, value) if ast.unparse(each) == name]:
                case [ast.List(items)] if not any(isinstance(each, ast.Starred) for each in items):
                    return items
                case [ast.Call(_, [], []) as call] if site.calls(call, list):
                    return []
    return None


def sure_joins(site: Site, name: str, loop: ast.stmt, *joins: object) -> list[ast.Call]:
    """Return the list's readers if only the loop fills it, each is one of `joins`, and the first is sure to run."""
    if any(extent(each)[0] >= extent(loop)[1] for each, _, _ in growths_of(site, name, site.function.body)):
        return []
    calls = [_call_on(site, use, *joins) for use in _uses_after(site, name, loop)]
    stacks = [call for call in calls if call and (len(joins) > 1 or _stack_axis(site, call) is not None)]
    if not stacks or stacks != calls or first_items(site, name, loop) != [] or not site.runs_once(stacks[0]):
        return []
    return stacks if is_sure_after(site, loop, stacks[0]) else []


def is_sure_after(site: Site, made: ast.stmt, join: ast.Call) -> bool:
    """Tell whether the join runs whenever the list has been made, and nothing catches what it raises."""
    siblings, statement = site.siblings(made), site.statement_of(join)
    if statement not in siblings or any(isinstance(x, ast.Try) and x.handlers for x in site.ancestors(made)):
        return False
    return not jumps(siblings[siblings.index(made) + 1 : siblings.index(statement)], *JUMPS)


def stacked_code(site: Site, stack: ast.Call, rows: str, is_shared: bool = False) -> str:
    """Return what the `stack` gives, from a tensor of its items."""
    if axis := _stack_axis(site, stack):
        return f"{rows}.movedim(0, {axis}).clone(memory_format=torch.contiguous_format)"
    return f"{rows}.clone()" if is_shared else rows


def _joiner(site: Site, collected: Collected) -> str:
    return site.helper(runtime._stacked, *_NUMBERS) if collected.holds_numbers else site.helper(runtime._joined)


def rewrite_readers(site: Site, edit: Edit, collected: Collected, joins_always: bool = False) -> None:
    """Each reader gets the list as one tensor, or as a `split` or `unbind` of one, which other patterns know."""
    dim = collected.dim
    helper = _joiner(site, collected)
    for given in collected.uses:
        name = site.code(given)
        forwards = f"{helper}({name}{'' if dim is None else f', {dim}'})"
        use = _reversal(site, given) or given
        joined = forwards if use is given else f"{forwards}.flip(0)"
        stack, cat = _call_on(site, use, torch.stack), _call_on(site, use, *CATS)
        parent = site.parents[use]
        if dim is None and (site.calls(parent, len) or is_tested(site, use)):
            # In eager mode the list may be empty, and then has nothing to join.
            count = f"({joined}.shape[0] if {EXPORTING} else len({name}))"
            edit.replace(parent, count) if site.calls(parent, len) else edit.replace(use, count)
        elif collected.holds_numbers or (dim is None and _call_on(site, use, torch.tensor, torch.as_tensor)):
            rewrite_use(site, edit, use, joined, shared=False)
        elif cat and dim is not None and axis_of(site, cat) == dim:
            if joins_always:
                edit.replace(cat, joined)
        elif stack and dim is None and (axis := _stack_axis(site, stack)) is not None:
            edit.replace(stack, f"{joined}.movedim(0, {axis}).contiguous()" if axis else joined)
        elif dim is None and isinstance(parent, ast.Subscript) and not isinstance(parent.slice, ast.Slice):
            edit.replace(use, joined)
        elif dim is None:
            edit.replace(use, f"{site.helper(runtime._stacked)}({name}){'.flip(0)' * (use is not given)}.unbind()")
        else:
            edit.replace(
                use,
                f"{joined}.split({site.helper(runtime._joined, *_NUMBERS)}({collected.lengths}).tolist(), dim={dim})",
            )


def accept_optional_items(site: Site, edit: Edit, name: str, branch: ast.stmt) -> None:
    """Let the readers of a list cope with items that only one side of a branch appends."""
    if name in parameters(site.function):
        return
    loops = [node for node in site.ancestors(branch) if isinstance(node, ast.For | ast.While)]
    collected = plan(site, name, loops[-1] if loops else branch)
    if collected.lengths:
        raise Decline(f"`{name}` is read item by item, and one branch appends to it")
    helper = _joiner(site, collected)
    already = [use for use in collected.uses if ast.unparse(site.parents[use]).startswith(helper)]
    already += [use for use in collected.uses if site.calls(site.parents[use], len) and _is_eager_count(site, use)]
    collected.uses = [use for use in collected.uses if use not in already]
    rewrite_readers(site, edit, collected, joins_always=True)


def _is_eager_count(site: Site, use: ast.expr) -> bool:
    """Tell whether this `len` is the one that `rewrite_readers` left for eager mode."""
    choice = site.parents[call := site.parents[use]]
    return site.tells_export_apart(choice) and getattr(choice, "orelse", None) is call
