"""Finds the dtype that `torch.tensor` gives a list, and the doubts where that depends on the data."""

from __future__ import annotations

import ast
import functools

import torch
from torch.nn.utils.rnn import pad_sequence

from autofix.analysis.effects import list_growth
from autofix.analysis.names import argument, bound
from autofix.patterns.failures import is_counted_by_data
from autofix.patterns.forms import shows_dtype
from autofix.patterns.integers.digits import needs_digits
from autofix.patterns.integers.kinds import items_of, kinds_of, options_of
from autofix.patterns.ragged.consumers import CATS
from autofix.rewrite.edit import Edit
from autofix.rewrite.site import Site

_GIVING_ENTRIES = (
    "sum", "nansum", "prod", "trace", "matmul", "mm", "mv", "bmm", "dot", "inner", "tensordot", "einsum", "type_as",
    "new_zeros", "new_ones", "new_full", "new_empty", "new_tensor",
)  # fmt: skip


def dtype_of_list(site: Site, edit: Edit, call: ast.Call) -> torch.dtype | None:
    """Return the dtype that torch gives the list. One float among integers makes it None, for torch's default."""
    seen = site.facts.dtype(call)
    edit.doubts += doubts_if_empty(site, call)
    if not site.calls(call, torch.tensor, torch.as_tensor) or not is_mixed(site, call.args[0]):
        return seen
    is_sure = seen == torch.float32 and has_a_float(site, call.args[0])
    if not is_sure and shows_dtype(site, call):
        edit.doubts.append(f"`{ast.unparse(call)}` holds integers unless an item is a float; give it a dtype")
    return None


def entries_of(site: Site, node: ast.expr) -> list[ast.expr]:
    """Return the code that gives a list its numbers, through its rows and both sides of each choice."""
    match node:
        case ast.IfExp(_, first, second):
            parts = [first, second]
        case ast.BoolOp(_, parts):
            pass
        case _:
            parts = [] if site.facts.is_number(node) or site.facts.is_tensor(node) else items_of(site, node)
    return [entry for each in parts for entry in entries_of(site, each)] or [node]


def _dtypes_of(site: Site, entry: ast.expr) -> set[torch.dtype]:
    """Return what `torch.tensor` takes the entry for, also if no input computed it."""
    dtypes = {bool: torch.bool, int: torch.long, float: torch.float32}
    if values := site.facts.values(entry):
        return {dtype for each in values if (dtype := each.dtype or dtypes.get(each.type))}
    kinds = {bool} if isinstance(entry, ast.Compare) else kinds_of(site, entry)
    return {dtypes[each] for each in kinds if each in dtypes}


def _may_be_absent(site: Site, entry: ast.expr, items: ast.expr) -> bool:
    is_chosen = isinstance(site.parents.get(entry), ast.IfExp | ast.BoolOp)
    return is_chosen or _is_repeated(site, entry) or _is_optional(site, entry, items)


def doubts_of_dtypes(site: Site, call: ast.Call) -> list[str]:
    """Return a doubt if the list's entries differ in dtype, and the program may hold one in too narrow a dtype."""
    entries, made = entries_of(site, call.args[0]), site.facts.dtype(call)
    dtypes = {dtype for each in entries for dtype in _dtypes_of(site, each)}
    if made is None or len(dtypes) < 2:
        return []
    widest, shown = functools.reduce(torch.promote_types, dtypes), f"`{ast.unparse(call)}`"
    if site.calls(call, torch.tensor, torch.as_tensor) and not argument(call, 1, "dtype"):
        is_followed = widest == torch.float32 and is_mixed(site, call.args[0])
        may_widen = torch.promote_types(made, widest) != made and not is_followed
        widest_ones = [each for each in entries if widest in _dtypes_of(site, each)]
        may_narrow = not is_followed and all(_may_be_absent(site, each, call.args[0]) for each in widest_ones)
        is_open = may_widen or (may_narrow and shows_dtype(site, call))
        return [f"{shown} has another dtype without its {widest} entries; give it a dtype"] * is_open
    # The entries are joined before the cast, and Python's floats in float64.
    has_double = any(site.facts.is_a(each, float) for each in entries)
    has_digits = any(torch.long in _dtypes_of(site, x) and not isinstance(x, ast.Constant) for x in entries)
    is_finer = not made.is_floating_point or made.itemsize > widest.itemsize
    rounds = widest.is_floating_point and widest != torch.float64 and has_digits and is_finer and not has_double
    if made == torch.long and (widest == torch.float64 or any(float in kinds_of(site, each) for each in entries)):
        wholes = (x for each in entries for x in options_of(site, each) if _dtypes_of(site, x) == {torch.long})
        if not rounds and any(needs_digits(site, each) for each in wholes):
            rounds, widest = True, torch.float64
    return [f"the integers of {shown} would be rounded to {widest}; cast its entries first"] * rounds


def doubts_if_empty(site: Site, call: ast.Call) -> list[str]:
    """Return a doubt if a list of integers may be empty, which makes its tensor float32, and a result could tell."""
    if not site.calls(call, torch.tensor, torch.as_tensor) or not call.args or argument(call, 1, "dtype"):
        return []
    facts, items = site.facts, items_of(site, call.args[0])
    may_lack_items = items and all(_is_optional(site, x, call.args[0]) or _is_repeated(site, x) for x in items)
    if not may_lack_items and not is_counted_by_data(site, call.args[0]):
        return []
    if facts.always(call, lambda value: value.shape == (0,)):  # no input has shown the dtype of its items
        shows = {kind for each in items for kind in kinds_of(site, each)} != {float} and shows_dtype(site, call)
    else:
        shows = facts.dtype(call) != torch.float32 and _passes_dtype_on(site, call)
    return [f"`{ast.unparse(call)}` is float32 if it is empty, and so is what is made of it; give it a dtype"] * shows


def _is_repeated(site: Site, item: ast.expr) -> bool:
    match site.parents.get(site.parents.get(item, item)):
        case ast.BinOp(left, ast.Mult(), right):
            return not isinstance(left, ast.Constant) and not isinstance(right, ast.Constant)
    return False


def _passes_dtype_on(site: Site, tensor: ast.expr) -> bool:
    """Tell whether an empty tensor gives its dtype to one with entries, as by being joined, padded or summed."""
    match parent := site.parents[tensor]:
        case ast.Assign([ast.Name() | ast.Tuple()]):
            uses = (use for name in bound(parent) for use in site.reads_of(name) if use.lineno > parent.lineno)
            return any(_passes_dtype_on(site, use) for use in uses)
        case ast.Subscript(owner, _, ast.Load()) | ast.Attribute(owner, "T" | "mT") if owner is tensor:
            return _passes_dtype_on(site, parent)
        case ast.Attribute(_, "dtype"):
            return True
        case ast.List() | ast.Tuple() | ast.ListComp() if site.calls(call := site.parents[parent], *CATS, pad_sequence):
            return site.facts.dtype(call) != torch.float32 and shows_dtype(site, call)
    use = site.parents[parent] if isinstance(parent, ast.Attribute) else parent
    if isinstance(use, ast.BinOp | ast.UnaryOp | ast.Call) and site.facts.dtype(use) == torch.long:
        is_product = isinstance(getattr(use, "op", None), ast.MatMult)
        has_entries = is_product or site.calls(use, torch.nn.functional.pad) or site.operation(use, *_GIVING_ENTRIES)
        return shows_dtype(site, use) if has_entries else _passes_dtype_on(site, use)
    return isinstance(parent, ast.List | ast.ListComp) or bool(list_growth(site.parents[parent], site.facts))


def is_mixed(site: Site, numbers: ast.expr) -> bool:
    return {kind for item in items_of(site, numbers) for kind in kinds_of(site, item)} == {int, float}


def has_a_float(site: Site, numbers: ast.expr) -> bool:
    """Tell whether the code shows that some item is a float, whatever the inputs are."""
    return any(kinds_of(site, x) == {float} and not _is_optional(site, x, numbers) for x in items_of(site, numbers))


def _is_optional(site: Site, item: ast.expr, use: ast.expr) -> bool:
    around = {*site.ancestors(item)} - {*site.ancestors(use)}
    return any(isinstance(each, ast.If) or any(x.ifs for x in getattr(each, "generators", [])) for each in around)
