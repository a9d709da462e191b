"""Functions that the readers of such lists get in the patched file. They may use nothing but torch."""

# mypy: ignore-errors
import torch

from autofix.patterns.ragged.runtime import _nan_as_first
from autofix.patterns.regions.runtime import _fresh
from autofix.rewrite.toolkit import NEEDS


def _joined(items, dim=None):
    """Join the items of a list that may hold whole blocks of rows."""
    if not NEEDS.optional and not NEEDS.listed_numbers:
        if dim is None:
            return torch.cat([item["rows"] if isinstance(item, dict) else item[None] for item in items])
        return torch.cat(items, dim)
    parts = []
    for item in items:
        if isinstance(item, dict) and "rows" in item:
            parts.append(item["rows"])
        elif NEEDS.optional and isinstance(item, dict):
            rows = _joined(item["items"], dim)
            kept = (item["if"].long() * rows.shape[dim or 0]).item()
            torch._check(kept >= 0)
            parts.append(rows.index_select(dim or 0, torch.arange(kept, device=rows.device)))
        elif NEEDS.listed_numbers and not isinstance(item, torch.Tensor):
            parts.append((_joined(item) if isinstance(item, tuple) else _fresh(item)["<number>"])[None])
        else:
            parts.append(item[None] if dim is None else item)
    return torch.cat([part.to(parts[0].device) for part in parts] if NEEDS.listed_numbers else parts, dim or 0)


def _outlined(items, dim):
    """`_joined` for a trial, with no rows if a branch appends some. Export would keep the code that counts them."""
    for item in items:
        if isinstance(item, dict) and "if" in item:
            return _outlined(item["items"], dim).narrow(dim or 0, 0, 0)
    return _joined(items, dim)


def _stacked(items):
    """`_joined` for a list that may be empty."""
    return _joined(items) if items else torch.zeros(0, dtype=torch.long)


def _item_at(items, index):
    """`items[index]` for a list of tensors."""
    if not torch.compiler.is_exporting():
        return items[index]
    first, holds = items[0], torch.fx.experimental.symbolic_shapes.guard_or_false
    for item in items:
        is_alike = all([holds(a == b) for a, b in zip(item.shape, first.shape)]) and item.dtype == first.dtype
        assert is_alike, "the items may differ in shape or dtype"
    place = index if isinstance(index, torch.Tensor) else torch.scalar_tensor(index, dtype=torch.long)
    return torch.stack(list(items))[place.long().reshape(1).to(first.device)][0]


def _best_place(pick, keys):
    """Return the place of the key that `min` or `max` picks."""
    if not torch.compiler.is_exporting():
        return pick(range(len(keys)), key=keys.__getitem__)
    keys = [key.reshape(()) if isinstance(key, torch.Tensor) else _fresh(key)["<number>"] for key in keys]
    assert all([key.dtype == keys[0].dtype for key in keys]), "the keys differ in dtype"
    ordered = _nan_as_first(torch.stack(keys)) if keys[0].is_floating_point() else torch.stack(keys).long()
    return (ordered.argmin() if pick is min else ordered.argmax()).item()
