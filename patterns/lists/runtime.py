"""Functions that the readers of such lists get in the patched file. They may use nothing but torch."""

# mypy: ignore-errors
import torch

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


def _stacked(items):
    """`_joined` for a list that may be empty."""
    return _joined(items) if items else torch.zeros(0, dtype=torch.long)
