"""Rewrites what reads a list of numbers, once a 1-D tensor holds them."""

from __future__ import annotations

import ast
import functools

import torch
from torch.nn.utils.rnn import pad_sequence

from autofix.analysis.effects import list_growth
from autofix.analysis.names import argument, assigned_values
from autofix.analysis.purity import viewed
from autofix.patterns.forms import is_tested, shows_dtype
from autofix.patterns.integers.kinds import items_of, kinds_of
from autofix.patterns.integers.magnitudes import INT64_BITS, SIZE_BITS, bits, shows_wrapping
from autofix.patterns.ragged import runtime
from autofix.patterns.ragged.consumers import CATS
from autofix.patterns.ragged.list_changes import LIST_EDITS, is_edited_elsewhere
from autofix.rewrite.edit import Edit
from autofix.rewrite.pattern import Decline
from autofix.rewrite.site import Site, atom
from autofix.rewrite.toolkit import Value


def holds_numbers(site: Site, node: ast.AST) -> bool:
    values = site.facts.values(node)
    items = [item for value in values for item in value.items]
    is_list = bool(values) and all(value.type in (list, tuple) for value in values)
    return is_list and bool(items) and all(item.is_number or item.shape == () for item in items)


def rewrite_use(site: Site, edit: Edit, use: ast.expr, tensor: str, shared: bool) -> None:
    """Replace a list of numbers by a tensor of them. `shared` means that others hold the tensor too."""
    parent, facts, owner = site.parents[use], site.facts, atom(tensor)
    _require_unwritten(site, use)
    if isinstance(parent, ast.Subscript) and parent.value is use:
        if isinstance(parent.ctx, ast.Load):
            is_slice = isinstance(parent.slice, ast.Slice)
            indexed = f"{owner}[{site.code(parent.slice)}]"
            rewrite_use(site, edit, parent, indexed, True) if is_slice else edit.replace(parent, f"{indexed}.item()")
        elif not _keeps_kind(site, parent):
            raise Decline(f"`{ast.unparse(parent)}` may get a kind of number that a tensor of the others cannot hold")
        return
    indexed_by = site.parents[parent] if isinstance(parent, ast.Tuple) else parent
    if isinstance(indexed_by, ast.Subscript) and facts.is_tensor(indexed_by.value):
        is_mask = holds_numbers(site, use) and facts.always(use, _holds_flags)
        edit.replace(use, f"{owner}.{'bool' if is_mask else 'long'}()")
        return
    if isinstance(parent, ast.Call) and parent.args[:1] == [use]:
        if site.calls(parent, torch.tensor, torch.as_tensor, torch.LongTensor, torch.IntTensor):
            edit.doubts += _doubts_of_dtypes(site, parent)
            is_full = ast.unparse(getattr(ast.parse(owner, mode="eval").body, "func", use)) == "torch.full"
            if is_full and {each.arg for each in parent.keywords} == {"dtype", "device"}:
                options_code = ", ".join(f"{each.arg}={site.code(each.value)}" for each in parent.keywords)
                edit.replace(parent, f"{tensor.rpartition(', device=')[0]}, {options_code})")
                return
            options = {each.arg: site.code(each.value) for each in parent.keywords if each.arg in ("dtype", "device")}
            dtype = facts.dtype(parent) if "dtype" in options else _dtype_of_list(site, edit, parent)
            if "dtype" not in options and dtype != torch.long:
                options["dtype"] = "torch.get_default_dtype()" if dtype in (torch.float32, None) else str(dtype)
            elif "dtype" not in options and shared:
                options["dtype"] = "torch.long"
            # Dynamo cannot trace `torch.get_default_device()`.
            options = {"device": "torch.empty(0).device", **options, **({"copy": "True"} if shared else {})}
            owner += ".detach()" * (dtype != torch.long and not facts.always(use, holds_integers))
            edit.replace(parent, f"{owner}.to({', '.join(f'{key}={value}' for key, value in options.items())})")
            return
        if site.calls(parent, len, sum, max, min) and len(parent.args) == 1 and not parent.keywords:
            edit.replace(parent, _reduced(site, parent, tensor))
            return
        if site.calls(parent, any, all):
            edit.replace(parent, f"{owner}.bool().{site.resolve(parent.func).__name__}().item()")
            return
        if site.calls(parent, set) and site.calls(site.parents[parent], len) and facts.always(use, holds_integers):
            edit.replace(site.parents[parent], f"{owner}.unique().shape[0]")
            return
        if site.calls(parent, sorted) and {each.arg for each in parent.keywords} <= {"reverse"}:
            rewrite_use(site, edit, parent, _sorted(site, edit, parent, tensor), False)
            return
        if site.calls(parent, torch.stack):
            edit.replace(parent, f"{owner}.clone()" if shared else tensor)
            return
    edit.replace(use, f"({owner}.shape[0] > 0)" if is_tested(site, use) else _as_list(site, edit, use, owner))


def _require_unwritten(site: Site, use: ast.expr) -> None:
    entries = _entries(site, use) if isinstance(use, ast.Name) else []
    if view := next((x for x in entries if site.facts.is_tensor(x) and viewed(x) and site.is_written_later(x)), None):
        raise Decline(f"the list holds `{ast.unparse(view)}` itself and sees a later write to it, unlike a copy")


def _sorted(site: Site, edit: Edit, call: ast.Call, tensor: str) -> str:
    if holds_numbers(site, call) and site.facts.always(call, lambda value: all(map(_is_integral, value.items))):
        order = "".join(f"descending={site.code(each.value)}" for each in call.keywords)
        return f"{atom(tensor)}.sort({order}).values"
    return f"{atom(tensor)}[{sorted_places(site, edit, call, tensor, are_whole=False)}]"


def _as_list(site: Site, edit: Edit, use: ast.expr, tensor: str) -> str:
    is_edited = getattr(site.parents[use], "attr", "") in LIST_EDITS
    if isinstance(use, ast.Name) and (is_edited or is_edited_elsewhere(site, use, site.function.body)):
        raise Decline(f"an edit of `{use.id}` would reach only a copy of its tensor")
    if is_mixed(site, use) and not _has_a_float(site, use):
        edit.doubts.append(
            f"`{ast.unparse(use)}` holds integers beside floats, and the program makes all of them floats"
        )
    return f"{tensor}.tolist()"


def _dtype_of_list(site: Site, edit: Edit, call: ast.Call) -> torch.dtype | None:
    """Return the dtype that torch gives the list. One float among integers makes it None, for torch's default."""
    seen = site.facts.dtype(call)
    edit.doubts += doubts_if_empty(site, call)
    if not site.calls(call, torch.tensor, torch.as_tensor) or not is_mixed(site, call.args[0]):
        return seen
    is_sure = seen == torch.float32 and _has_a_float(site, call.args[0])
    if not is_sure and shows_dtype(site, call):
        edit.doubts.append(f"`{ast.unparse(call)}` holds integers unless an item is a float; give it a dtype")
    return None


def _entries(site: Site, node: ast.expr) -> list[ast.expr]:
    """Return the code that gives a list its numbers, through its rows and both sides of each choice."""
    match node:
        case ast.IfExp(_, first, second):
            parts = [first, second]
        case ast.BoolOp(_, parts):
            pass
        case _:
            parts = [] if site.facts.is_number(node) or site.facts.is_tensor(node) else items_of(site, node)
    return [entry for each in parts for entry in _entries(site, each)] or [node]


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


def _doubts_of_dtypes(site: Site, call: ast.Call) -> list[str]:
    """Return a doubt if the list's entries differ in dtype, and the program may hold one in too narrow a dtype."""
    entries, made = _entries(site, call.args[0]), site.facts.dtype(call)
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
    return [f"the integers of {shown} would be rounded to {widest}; cast its entries first"] * rounds


def doubts_if_empty(site: Site, call: ast.Call) -> list[str]:
    """Return a doubt if a list of integers may be empty, which makes its tensor float32, and a result could tell."""
    if not site.calls(call, torch.tensor, torch.as_tensor) or not call.args or argument(call, 1, "dtype"):
        return []
    facts, items = site.facts, items_of(site, call.args[0])
    may_lack_items = items and all(_is_optional(site, x, call.args[0]) or _is_repeated(site, x) for x in items)
    if not may_lack_items and not _is_counted_by_data(site, call.args[0]):
        return []
    if facts.always(call, lambda value: value.shape == (0,)):  # no input has shown the dtype of its items
        shows = {kind for each in items for kind in kinds_of(site, each)} != {float} and shows_dtype(site, call)
    else:
        shows = facts.dtype(call) != torch.float32 and _passes_dtype_on(site, call)
    return [f"`{ast.unparse(call)}` is float32 if it is empty, and so is what is made of it; give it a dtype"] * shows


def _is_counted_by_data(site: Site, items: ast.expr) -> bool:
    """Tell whether the list comes from a range with a bound that depends on data."""
    parts, facts = [*ast.walk(items)], site.facts
    for part in parts:
        if isinstance(part, ast.Name) and not facts.is_tensor(part) and not facts.is_number(part):
            values = assigned_values(site.function.body, part.id)
            parts += [each for value in values for each in ast.walk(value) if each not in parts]
    return any(
        facts.follows_data(x) or facts.is_tensor(x) for each in parts if site.calls(each, range) for x in each.args
    )


def _is_repeated(site: Site, item: ast.expr) -> bool:
    match site.parents.get(site.parents.get(item, item)):
        case ast.BinOp(left, ast.Mult(), right):
            return not isinstance(left, ast.Constant) and not isinstance(right, ast.Constant)
    return False


def _passes_dtype_on(site: Site, tensor: ast.expr) -> bool:
    """Tell whether an empty tensor gives its dtype to one with entries, by being joined, padded or summed."""
    match parent := site.parents[tensor]:
        case ast.Assign([ast.Name(name)]):
            return any(_passes_dtype_on(site, use) for use in site.reads_of(name) if use.lineno > parent.lineno)
        case ast.List() | ast.Tuple() | ast.ListComp() if site.calls(call := site.parents[parent], *CATS, pad_sequence):
            return site.facts.dtype(call) != torch.float32 and shows_dtype(site, call)
    use = site.parents[parent] if isinstance(parent, ast.Attribute) else parent
    if isinstance(use, ast.BinOp | ast.UnaryOp | ast.Call) and site.facts.dtype(use) == torch.long:
        has_entries = site.calls(use, torch.nn.functional.pad) or site.operation(use, "sum", "prod")
        return shows_dtype(site, use) if has_entries else _passes_dtype_on(site, use)
    return isinstance(parent, ast.List | ast.ListComp) or bool(list_growth(site.parents[parent], site.facts))


def is_mixed(site: Site, numbers: ast.expr) -> bool:
    return {kind for item in items_of(site, numbers) for kind in kinds_of(site, item)} == {int, float}


def _has_a_float(site: Site, numbers: ast.expr) -> bool:
    """Tell whether the code shows that some item is a float, whatever the inputs are."""
    return any(kinds_of(site, x) == {float} and not _is_optional(site, x, numbers) for x in items_of(site, numbers))


def _is_optional(site: Site, item: ast.expr, use: ast.expr) -> bool:
    around = {*site.ancestors(item)} - {*site.ancestors(use)}
    return any(isinstance(each, ast.If) or any(x.ifs for x in getattr(each, "generators", [])) for each in around)


def _keeps_kind(site: Site, item: ast.Subscript) -> bool:
    """Tell whether a store to one item of a list gives it a number of the kind that all of them have."""
    facts, store = site.facts, site.parents[item]
    if not isinstance(store, ast.Assign | ast.AugAssign) or isinstance(item.slice, ast.Slice):
        return False
    held = {each.dtype or each.type for value in facts.values(item.value) for each in value.items}
    given = {value.dtype or value.type for value in facts.values(store.value)}
    if held in ({float}, {torch.float32}, {torch.float64}):
        return bool(given) and given <= held | {int, bool}
    divides = isinstance(getattr(store, "op", None), ast.Div | ast.Pow)
    is_wide = held <= {int, torch.long} and given <= {int, bool, torch.long}
    is_alike = len(held) == 1 and given == held and isinstance(store, ast.Assign)
    return bool(given) and not divides and (is_wide or is_alike)


def _reduced(site: Site, call: ast.Call, tensor: str) -> str:
    """Return the code for `len`, `sum`, `max` or `min` of the tensor's numbers."""
    facts, name, owner = site.facts, site.resolve(call.func).__name__, atom(tensor)
    if name == "len":
        return f"{owner}.shape[0]"
    has_float = any(float in kinds_of(site, item) for item in items_of(site, call.args[0]))
    if name == "sum" and facts.is_tensor(call) and facts.is_integral(call) and facts.dtype(call) != torch.long:
        return f"{owner}.sum(dtype={facts.dtype(call)})"  # `Tensor.sum` would widen it, and not wrap around
    if name == "sum" and facts.is_a(call, int) and not has_float:
        if bits(site, call.args[0]) + SIZE_BITS > INT64_BITS and shows_wrapping(site, call):
            if not site.suite.is_padded:
                return f"{site.helper(runtime._whole_sum)}({tensor})"
            # A padded program computes Python's integers in int64 too.
            return f"{site.helper(runtime._int64_sum, assumes=f'`{ast.unparse(call)}` stays within int64')}({tensor})"
    elif name == "sum" and facts.is_a(call, int | float):
        return f"{site.helper(runtime._float_sum)}({tensor})"
    elif name != "sum" and (has_float or not facts.is_integral(call)):
        owner = f"{site.helper(runtime._nan_as_first)}({tensor})"
    return f"{owner}.{name}(){'' if facts.is_tensor(call) else '.item()'}"


def place_of_extreme(site: Site, call: ast.Call, keys: str, are_whole: bool) -> str:
    """Return the code for the place of what Python's `min` or `max` chooses. Like it, `argmax` takes the first."""
    ordered = f"{atom(keys)}.long()" if are_whole else f"{site.helper(runtime._nan_as_first)}({keys})"
    return f"{ordered}.arg{site.resolve(call.func).__name__}()"


def sorted_places(site: Site, edit: Edit, call: ast.Call, keys: str, are_whole: bool) -> str:
    """Return the code for the order in which the call of `sorted` puts items with these keys."""
    reverse = [site.code(each.value) for each in call.keywords if each.arg == "reverse"]
    if are_whole:
        return f"{atom(keys)}.argsort(stable=True{''.join(f', descending={each}' for each in reverse)})"
    edit.excludes_nan = True
    helper = site.helper(runtime._sorted_places, assumes=f"`{ast.unparse(call.args[0])}` is sorted without NaN")
    return f"{helper}({', '.join([keys, *reverse])})"


def _is_integral(value: Value) -> bool:
    return not value.dtype.is_floating_point if value.is_tensor else issubclass(value.type, int)


def holds_integers(value: Value) -> bool:
    """A set keeps tensors, and NaN, apart by identity."""
    return all(item.type is int for item in value.items)


def _holds_flags(value: Value) -> bool:
    return all(item.type is bool or item.dtype == torch.bool for item in value.items)
