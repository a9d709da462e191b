"""Rewrites what reads a list of numbers, once a 1-D tensor holds them."""

from __future__ import annotations

import ast

import torch

from autofix.analysis.purity import is_new_tensor
from autofix.patterns.forms import is_tested
from autofix.patterns.integers.kinds import items_of, kinds_of
from autofix.patterns.integers.magnitudes import INT64_BITS, SIZE_BITS, bits, shows_wrapping
from autofix.patterns.ragged import runtime
from autofix.patterns.ragged.list_changes import LIST_EDITS, is_edited_elsewhere
from autofix.patterns.ragged.list_dtypes import doubts_of_dtypes, dtype_of_list, entries_of, has_a_float, is_mixed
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
            edit.doubts += doubts_of_dtypes(site, parent)
            is_full = ast.unparse(getattr(ast.parse(owner, mode="eval").body, "func", use)) == "torch.full"
            if is_full and {each.arg for each in parent.keywords} == {"dtype", "device"}:
                options_code = ", ".join(f"{each.arg}={site.code(each.value)}" for each in parent.keywords)
                edit.replace(parent, f"{tensor.rpartition(', device=')[0]}, {options_code})")
                return
            options = {each.arg: site.code(each.value) for each in parent.keywords if each.arg in ("dtype", "device")}
            dtype = facts.dtype(parent) if "dtype" in options else dtype_of_list(site, edit, parent)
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
    entries = entries_of(site, use) if isinstance(use, ast.Name) else []
    held = (each for each in entries if site.facts.is_tensor(each) and not is_new_tensor(each, site.facts.resolve))
    if view := next(filter(site.is_written_later, held), None):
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
    if is_mixed(site, use) and not has_a_float(site, use):
        edit.doubts.append(
            f"`{ast.unparse(use)}` holds integers beside floats, and the program makes all of them floats"
        )
    return f"{tensor}.tolist()"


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
