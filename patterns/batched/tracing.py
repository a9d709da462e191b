"""Asks a symbolic trace whether code takes any count of iterations, and whether it takes only one width."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import nn

from autofix.rewrite.site import Scope, Site
from autofix.rewrite.toolkit import (
    Comparisons,
    ExportWatch,
    is_python_test,
    raise_shortage,
    symbolic,
    with_symbolic_size,
)

TRACED_COUNT = 13
_ANY_RANK = (
    nn.Sequential, nn.Linear, nn.LayerNorm, nn.RMSNorm, nn.Embedding, nn.Identity, nn.Dropout, nn.ReLU, nn.GELU,
    nn.SiLU, nn.Tanh, nn.Sigmoid, nn.ELU, nn.LeakyReLU, nn.Softplus,
)  # fmt: skip


def takes_any_rank(layer: object) -> bool:
    """Tell whether torch defines the layer for any leading axes."""
    return isinstance(layer, nn.Module) and all(type(each) in _ANY_RANK for each in layer.modules())


def _resized(tensor: torch.Tensor, axis: int, size: int) -> torch.Tensor:
    shape = [*tensor.shape[:axis], size, *tensor.shape[axis + 1 :]]
    return torch.zeros(shape, dtype=tensor.dtype, device=tensor.device)


def _stays_symbolic(
    site: Site, scope: Scope, code: str, axes: Mapping[str, int], example: int
) -> tuple[bool | None, ExportWatch]:
    """Trace the code with a symbolic size on these axes. Return None in place of the answer if it raises."""
    watch = ExportWatch()
    try:
        with with_symbolic_size(example) as size, watch.watching():
            site.run(code, scope, {name: _resized(scope[name], axis, size) for name, axis in axes.items()})
            return bool(getattr(symbolic(size), "free_symbols", None)), watch
    except Exception as error:
        raise_shortage(error)
        return None, watch


def takes_any_count(site: Site, scope: Scope, code: str, names: list[str]) -> bool:
    return _stays_symbolic(site, scope, code, dict.fromkeys(names, 0), TRACED_COUNT)[0] is True


def promotes_alike(site: Site, scope: Scope, single: str, mapped: str, names: list[str]) -> bool:
    """Tell whether `vmap` compares and scales in one iteration's dtypes. To it, a 0-d tensor has an axis."""
    found = []
    for code, count in ((single, ()), (mapped, (2,))):
        given = {name: scope[name].new_ones((*count, *scope[name].shape[1:])) for name in names}
        try:
            with Comparisons() as comparisons:
                site.run(code, scope, given)
        except Exception as error:  # what came before it still counts
            raise_shortage(error)
        found.append(comparisons)
    return found[1].dtypes <= found[0].dtypes and found[1].wide_factors >= found[0].wide_factors


def needs_full_width(site: Site, scope: Scope, code: str, name: str, axis: int) -> bool:
    """Tell whether an operator in the code raises if that tensor is shorter along the axis."""
    width = scope[name].shape[axis]
    is_free, watch = _stays_symbolic(site, scope, code, {name: axis}, width) if width > 1 else (False, ExportWatch())
    if is_free is not False or any(is_python_test(guard.stack) for guard in watch.guards):
        return False
    for size in range(min(width, 2)):  # a trace takes it for granted that a size is neither of these
        try:
            site.run(code, scope, {name: _resized(scope[name], axis, size)})
        except (RuntimeError, IndexError, ValueError):
            continue
        return False
    return True
