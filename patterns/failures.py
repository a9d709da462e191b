"""Finds Python code that may raise on a traced number or a tensor's value, also in the functions that it calls."""

from __future__ import annotations

import ast
import functools
import math
import re
from collections.abc import Callable, Iterable, Sequence

import torch

from autofix.analysis.names import assigned_values, loads, parameters, read, same
from autofix.analysis.purity import definition
from autofix.patterns.integers.magnitudes import sources
from autofix.rewrite.readers import Reach
from autofix.rewrite.site import Site
from autofix.rewrite.toolkit import NEED_ENTRIES, Facts, facts_of_each, is_unbacked, risk_of

_SIZES = ("size", "dim", "numel")
_REDUCTIONS = ("sum", "mean", "norm", *_SIZES)
_CHECKS = (torch._check, torch._check_value, torch._check_index, torch._assert)
_WIDE = (torch.float32, torch.float64, torch.int64, torch.bool)
_FILLS = ("masked_fill", "fill", "full_like", "where", "tensor", "as_tensor", "scalar_tensor", "new_tensor")
_CHECK_OF_VALUES = re.compile(r"torch\._check\(.*\.item\(\)")
Selected = Callable[[ast.expr], bool]


def skipped_failure(site: Site, code: Sequence[ast.AST]) -> str:
    """Return what may raise in code that runs although it is not taken, and that no operator's tensors show."""
    return python_failure(site, code, with_operators=True) or _lookup_by_value(site, code)


def python_failure(site: Site, code: Iterable[ast.AST], with_operators: bool = False) -> str:
    """Return the first piece that may raise, or nothing. The nodes are taken without their parts."""

    def may_raise(node: ast.AST, facts: Facts, function: ast.FunctionDef, is_selected: Selected) -> bool:
        is_given = with_operators and _may_reject_a_number(site, node, facts, function)
        return is_given or _may_raise(node, facts, function, is_selected)

    nodes = list(code)
    is_selected = functools.partial(has_unbacked_size, site=site)
    risks = (x for x in nodes if may_raise(x, site.facts, site.function, is_selected) or _checks_values(site, x))
    if found := next(risks, None):
        return _shown(found)
    keys = [each.key for each in Reach(site).of_nodes(nodes, site.globals)]
    for key, facts in facts_of_each(site.suite, site.patches, keys).items():
        function = site.patches.function(key)
        in_callee = functools.partial(_is_selected_in_callee, site, nodes, facts, function)
        if found := next((node for node in ast.walk(function) if may_raise(node, facts, function, in_callee)), None):
            return _shown(found)
    return ""


def _is_selected_in_callee(
    site: Site, code: list[ast.AST], facts: Facts, function: ast.FunctionDef, tensor: ast.expr
) -> bool:
    """Tell whether the function selects the tensor itself, or makes it of an argument while the code passes one."""
    origins = _origins(tensor, facts, [function])
    if facts.follows_data(tensor) or any(is_sized_by_data(each, facts) for each in origins):
        return True
    is_given = any(facts.is_tensor(x) and getattr(x, "id", "") in parameters(function) for x in origins)
    calls = (each for each in code if isinstance(each, ast.Call))
    passed = (each for call in calls for each in (*call.args, *(x.value for x in call.keywords)))
    return is_given and any(site.facts.is_tensor(each) and has_unbacked_size(each, site) for each in passed)


def _may_reject_a_number(site: Site, node: ast.AST, facts: Facts, function: ast.FunctionDef) -> bool:
    """Tell whether an operator takes a number from the data as a size or a count, or may have no room for it."""
    match node:
        case ast.Assign([ast.Subscript(owner)], number) if facts.is_tensor(owner) and facts.is_number(number):
            return facts.dtype(owner) not in _WIDE and facts.follows_data(number)
    if not isinstance(node, ast.Call) or ast.unparse(node.func) in site.patches.patch(site.source.path).helpers:
        return False
    if definition(facts.resolve(node.func)):
        return False  # its own calls are looked at
    dtypes = {each.dtype for value in facts.values(node) for each in (value, *value.items) if each.is_tensor}
    name = getattr(node.func, "attr", "").removesuffix("_")
    operator = getattr(torch.ops.aten, name, None)
    forms = (getattr(operator, each) for each in getattr(operator, "overloads", list)())
    is_pointwise = any(torch.Tag.pointwise in each.tags for each in forms)
    given = [*node.args, *(each.value for each in node.keywords)]
    numbers = [part for each in given for part in getattr(each, "elts", [each])] if dtypes else []
    if not dtypes <= {*_WIDE}:
        counts = [each for each in numbers if facts.is_number(each) or name in _FILLS or not is_pointwise]
    elif is_pointwise or name in _FILLS:
        return False
    else:
        sizes = getattr(given[0], "elts", given[:1]) if name in ("full", "new_full") else numbers
        counts = [each for each in sizes if facts.is_integral(each)]
    for count in counts:
        is_listed = name in ("stack", "cat") or facts.dtype(count) == torch.bool
        if facts.rank(count) == 0 and facts.is_integral(count) and not is_listed:
            return True
        # Any length of a tensor is a valid size.
        is_size = _size_read(count, facts, function)[0] and not name.startswith(NEED_ENTRIES)
        if facts.is_number(count) and not facts.is_a(count, bool) and facts.follows_data(count) and not is_size:
            return True
    return False


def _lookup_by_value(site: Site, code: Iterable[ast.AST]) -> str:
    """Return the first index into a tensor that is one value of another, or nothing. Its operator sees a plain int."""
    facts = site.facts
    for node in (each for each in code if isinstance(each, ast.Subscript | ast.Call)):
        if isinstance(node, ast.Subscript) and facts.is_tensor(node.value):
            places = getattr(node.slice, "elts", [node.slice])
            places = places[_is_in_range(site, places[0], node.value) :] if places else []
        else:
            places = call.args[2:] if (call := site.operation(node, "select", "narrow")) else []
        parts = [each for each in places if facts.is_a(each, int) or facts.rank(each) == 0]
        for part in parts:
            if facts.is_tensor(part):
                return _shown(node)
            # A loop's counter stays within its range, and the ends of a size's range are tried.
            if not site.calls(part, range, len) and getattr(part, "attr", "") not in ("shape", *_SIZES):
                given = sources(site, part.id) if isinstance(part, ast.Name) else ast.iter_child_nodes(part)
                parts += [each for each in given if each not in parts]
    return ""


def _is_in_range(site: Site, index: ast.expr, table: ast.expr) -> bool:
    """Tell whether it is a remainder or an `argmax` that stays below the table's length."""
    facts = site.facts
    match index:
        case ast.Name(name) if len(given := sources(site, name)) == 1 and not isinstance(given[0], ast.Name):
            return name not in read(given) and _is_in_range(site, given[0], table)
        case ast.Call(ast.Attribute(inner, "item"), []) | ast.Call(ast.Name("int"), [inner]):
            return _is_in_range(site, inner, table)
        case ast.BinOp(_, ast.Mod(), count) if facts.is_static(count):
            most = max((abs(each.plain) for each in facts.values(count)), default=math.inf)
        case _ if isinstance(index, ast.Call) and (call := site.operation(index, "argmax", "argmin")):
            if same(call.args[0], table) and facts.rank(table) == 1:
                return True
            most = max((math.prod(each.shape or ()) for each in facts.values(call.args[0])), default=math.inf)
            most = math.inf if facts.varies(call.args[0], lambda value: value.shape) else most
        case _:
            return False
    return not facts.length_varies(table) and facts.always(table, lambda x: x.shape and x.shape[0] >= most)


def _checks_values(site: Site, node: ast.AST) -> bool:
    """Tell whether it calls a fix's helper that may raise under export, where no run in eager mode shows that."""
    helpers = site.patches.patch(site.source.path).helpers
    reached = [ast.unparse(node.func)] if isinstance(node, ast.Call) else []
    for name in reached:
        reached += [each for each in helpers if f"{each}(" in helpers.get(name, "") and each not in reached]
    is_lookup = site.calls_helper(node, "_item_at", "_picked")  # their index fails in an operator
    return is_lookup or any(_CHECK_OF_VALUES.search(helpers.get(x, "")) for x in reached)


def _shown(node: ast.AST) -> str:
    return ast.unparse(node).splitlines()[0].removesuffix(":")


def _may_raise(node: ast.AST, facts: Facts, function: ast.FunctionDef, is_selected: Selected) -> bool:
    match node:
        case ast.Assert(test):
            return _reads_data(test, facts)
        case ast.If(test, body, orelse):
            return any(isinstance(each, ast.Raise) for each in (*body, *orelse)) and _reads_data(test, facts)
        case ast.Call(callee, [test, *_]) if any(facts.resolve(callee) is each for each in _CHECKS):
            return _reads_data(test, facts)
        case ast.Call(callee, operands) if any(facts.resolve(callee) is each for each in (int, math.ceil, math.floor)):
            # Only NaN and infinity fail, which sizes are not. A tensor is rounded by an operator.
            return any(facts.is_a(each, float) and facts.follows_data(each) for each in operands)
        case ast.Call(ast.Attribute(owner, name), operands) if name.startswith(NEED_ENTRIES):
            if any(_is_cut_by_data(each, facts, function) for each in (owner, *operands[:1])):
                return True
        case ast.Subscript(owner, ast.Constant(int()) | ast.UnaryOp(), ast.Load()) if facts.is_tensor(owner):
            return _is_cut_by_data(owner, facts, function)
        case ast.BinOp(_, ast.Pow(), ast.Constant(int(exponent))) if exponent <= 2:
            return False
    for operand in risk_of(node, facts, function)[1]:
        tensor, axis = _size_read(operand, facts, function)
        if facts.is_static(operand):
            # A rare selection has as many rows on every input. Its other sizes are mostly fixed.
            if tensor and axis in (0, -(facts.rank(tensor) or 0), None) and is_selected(tensor):
                return True
        # A size that the shapes settle fails only at 0, and the ends of each range are tried.
        elif isinstance(node, ast.Subscript) or not tensor or is_selected(tensor):
            return True
    return False


def may_be_empty(tensor: ast.AST, site: Site) -> bool:
    """Tell whether the code shows that values decide one of its sizes, through a mask or a slice."""
    return bool(selections_behind(tensor, site))


def is_counted_by_data(site: Site, items: ast.expr) -> bool:
    """Tell whether the list comes from a range with a bound that depends on data."""
    parts, facts = [*ast.walk(items)], site.facts
    for part in parts:
        if isinstance(part, ast.Name) and not facts.is_tensor(part) and not facts.is_number(part):
            values = assigned_values(site.function.body, part.id)
            parts += [each for value in values for each in ast.walk(value) if each not in parts]
    return any(
        facts.follows_data(x) or facts.is_tensor(x) for each in parts if site.calls(each, range) for x in each.args
    )


def has_unbacked_size(tensor: ast.AST, site: Site) -> bool:
    """Tell by the trace and the code too, since a rare selection has one size on every input."""
    names, traced = {use.id for use in loads(tensor)}, site.obstacle.sizes.get(site.frame.function, {})
    sizes = (size for name, size in traced.items() if ".shape[" in name and name.partition(".")[0] in names)
    is_traced = any(is_unbacked(x) for size in sizes for x in size.free_symbols)
    return is_traced or site.facts.follows_data(tensor) or may_be_empty(tensor, site)


def may_be_selected(tensor: ast.AST, site: Site) -> bool:
    """Tell whether values may decide its sizes, here or in any function that it comes from."""
    if has_unbacked_size(tensor, site):
        return True
    origins = _origins(tensor, site.facts, [site.function])
    keys = [each.key for each in Reach(site).of_nodes(origins, site.globals)]
    callees = facts_of_each(site.suite, site.patches, keys).items()
    inner = ((node, facts) for key, facts in callees for node in ast.walk(site.patches.function(key)))
    return any(_counts_by_data(*each) for each in (*((node, site.facts) for node in origins), *inner))


def may_have_any_length(tensor: ast.expr, site: Site) -> bool:
    """Tell whether it is made of a selection, or with a count from the data, here or where a callee returns it."""

    def is_sized(node: ast.AST, facts: Facts, function: ast.FunctionDef) -> bool:
        is_operator = isinstance(node, ast.Call) and hasattr(torch.ops.aten, getattr(node.func, "attr", "_"))
        return _counts_by_data(node, facts) or (is_operator and _may_reject_a_number(site, node, facts, function))

    origins = _origins(tensor, site.facts, [site.function])
    found = [(each, site.facts, site.function) for each in origins]
    keys = [each.key for each in Reach(site).of_nodes(origins, site.globals)]
    for key, facts in facts_of_each(site.suite, site.patches, keys).items():
        function = site.patches.function(key)
        results = (each for each in ast.walk(function) if isinstance(each, ast.Return))
        found += [(each, facts, function) for result in results for each in _origins(result, facts, [function])]
    return site.facts.follows_data(tensor) or any(is_sized(*each) for each in found)


def _counts_by_data(node: ast.AST, facts: Facts) -> bool:
    match node:
        case ast.Call(ast.Attribute(owner, "repeat_interleave"), operands, keywords):
            given = [owner, *operands, *(each.value for each in keywords)]
            return sum(map(facts.is_tensor, given)) > 1 or any(map(facts.follows_data, given))
    return is_sized_by_data(node, facts)


def needs_entries(site: Site, node: ast.AST) -> bool:
    """Tell whether this very node may raise because a selection, or a list of its values, is empty."""
    facts = site.facts
    match node:
        case ast.Call(function, operands, keywords):
            name, is_own = getattr(function, "attr", getattr(function, "id", "")), definition(facts.resolve(function))
            given = [getattr(function, "value", function), *operands, *(each.value for each in keywords)]
            parts = [x for x in given if facts.rank(x) or facts.is_a(x, list)]
            parts = parts if is_own or name.startswith((*NEED_ENTRIES, "quantile")) else []
        case ast.Subscript(owner, index) if any(facts.is_a(each, int) for each in getattr(index, "elts", [index])):
            parts = [owner] if facts.is_tensor(owner) or facts.is_a(owner, list) else []
        case ast.BinOp(_, ast.Div() | ast.FloorDiv() | ast.Mod(), divisor) if facts.is_number(node):
            parts = [each for each in ast.walk(divisor) if isinstance(each, ast.Name)]
            parts = [] if site.calls(divisor, max, torch.sym_max) else parts
        case _:
            parts = []
    return any((has_unbacked_size if facts.is_tensor(each) else may_be_empty)(each, site) for each in parts)


def selections_behind(tensor: ast.AST, site: Site) -> set[str]:
    """Return the code of each mask, slice or call through which values decide its sizes."""
    facts, outer = site.facts, ast.walk(site.patches.function(site.outer_key))
    functions = [each for each in outer if isinstance(each, ast.FunctionDef)]
    found = (each for each in _origins(tensor, facts, functions) if is_sized_by_data(each, facts))
    return {ast.unparse(getattr(each, "slice", each)) for each in found}


def is_sized_by_data(node: ast.AST, facts: Facts) -> bool:
    """Tell whether this very node selects by a mask, or slices at a tensor's value."""
    return _selects(node, facts) or _cuts(node, facts)


def _is_cut_by_data(tensor: ast.AST, facts: Facts, function: ast.FunctionDef) -> bool:
    """Tell whether it was sliced at a tensor's value. Selections are watched as the operators run."""
    return any(_cuts(each, facts) for each in _origins(tensor, facts, [function]))


def _origins(tensor: ast.AST, facts: Facts, functions: list[ast.FunctionDef]) -> list[ast.AST]:
    """Return the code that a tensor may have its sizes from."""
    found = [tensor]
    for node in found:
        parts: list[ast.AST] = [each for each in ast.iter_child_nodes(node) if facts.rank(each) != 0]
        if isinstance(node, ast.Name):
            parts = [value for each in functions for value in assigned_values(each.body, node.id)]
        if not (isinstance(node, ast.Call) and getattr(node.func, "attr", "") in _REDUCTIONS):
            found += [each for each in parts if each not in found]
    return found


def _cuts(node: ast.AST, facts: Facts) -> bool:
    match node:
        case ast.Slice(lower, upper):
            return any(facts.is_tensor(each) or facts.follows_data(each) for each in (lower, upper) if each)
        case ast.Call(ast.Attribute(_, "narrow"), [*_, length]):
            return facts.follows_data(length)
    return False


def _selects(node: ast.AST, facts: Facts) -> bool:
    match node:
        case ast.Subscript(_, index):
            return any(facts.dtype(each) == torch.bool for each in getattr(index, "elts", [index]))
        case ast.Call(ast.Attribute(_, name), operands):
            return name in ("nonzero", "argwhere", "masked_select") or (name == "where" and len(operands) == 1)
    return False


def _reads_data(test: ast.expr, facts: Facts) -> bool:
    """A test of sizes becomes a guard, which the fuzzer aims at."""
    if not facts.reached(test):
        return any(isinstance(x, ast.Call) and getattr(x.func, "attr", "size") not in _SIZES for x in ast.walk(test))
    parts = getattr(test, "values", [test.operand] if isinstance(test, ast.UnaryOp) else [])
    return facts.is_tensor(test) or facts.follows_data(test) or any(_reads_data(each, facts) for each in parts)


def _size_read(node: ast.expr, facts: Facts, function: ast.FunctionDef) -> tuple[ast.expr | None, int | None]:
    """Return the tensor of which it is a size, if any, and the axis, unless it stands for them all."""
    axis: ast.expr | None = None
    match node:
        case ast.Name(name) if name not in parameters(function):
            values = assigned_values(function.body, name)
            stores = [x for x in ast.walk(function) if isinstance(x, ast.Name) and isinstance(x.ctx, ast.Store)]
            is_only = len(values) == 1 == sum(each.id == name for each in stores)
            if not is_only or isinstance(values[0], ast.Name):
                return None, None
            tensor, place = _size_read(values[0], facts, function)
            # In `rows, width = x.shape`, the variable's place is the axis.
            unpacked = (each.elts for each in ast.walk(function) if isinstance(each, ast.Tuple))
            store = next(each for each in stores if each.id == name)
            return tensor, next((each.index(store) for each in unpacked if store in each and place is None), place)
        case ast.Subscript(ast.Attribute(owner, "shape"), axis) | ast.Call(ast.Attribute(owner, "size"), [axis]):
            pass
        case ast.Attribute(owner, "shape") | ast.Call(ast.Attribute(owner, "size" | "numel")):
            pass
        case ast.Call(ast.Name("len"), [owner]):
            pass
        case _:
            return None, None
    return owner if facts.is_tensor(owner) else None, None if axis is None else facts.constant(axis)
