"""Compares two results: structure, shapes, dtypes and values."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy
import torch

from autofix.objects.registry import is_object, is_registered
from autofix.torch_private import is_fake, keystr, tree_flatten_with_path

MASK_FILL = 1e4
"""Larger values are often fills, and must not widen the tolerance of the ordinary ones."""
NOISE_FACTOR = 8
NOISE_CAP = 1e-3
"""Of an output's size. A larger difference is never agreement, however noisy the original is."""
_RELATIVE = {torch.float64: 1e-10, torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}

Noise = Callable[[str, float], float]
"""The original's own rounding error in an output; infinite where rounding decides its shape or its integers.

Measuring it takes runs of the original, which stop once it has reached the second argument.
"""


def noise_cap(dtype: torch.dtype) -> float:
    return max(NOISE_CAP, 16 * torch.finfo(dtype).eps)


def no_noise(place: str, enough: float) -> float:
    return 0.0


@dataclass(frozen=True)
class Difference:
    output: str
    text: str
    error: float | None = None
    tolerance: float | None = None


def flatten(tree: Any, path: str = "output") -> dict[str, Any]:
    """Each tensor, number and None in a result, by its place."""
    if isinstance(tree, torch.Tensor | int | float | str | bytes | None | torch.dtype | torch.device | type):
        return {path: tree}
    if getattr(type(tree), "__iter__", True) is None:  # it refuses to be looked into
        return {path: type(tree).__name__}
    if isinstance(tree, numpy.ndarray | numpy.generic):
        return {path: torch.as_tensor(tree)}
    if isinstance(tree, Mapping):
        children = {f"[{key!r}]": child for key, child in tree.items()}
    elif isinstance(tree, list | tuple):
        children = {f"[{index}]": child for index, child in enumerate(tree)}
    elif dataclasses.is_dataclass(tree):
        children = {f".{field.name}": getattr(tree, field.name) for field in dataclasses.fields(tree)}
    else:
        # An object's constants count too, since the program has them as they were while it was traced.
        children = {keystr(keys): child for keys, child in tree_flatten_with_path(tree, is_object)[0] if keys}
        if not children and path.count(".") < 8:
            children = {f".{name}": child for name, child in getattr(tree, "__dict__", {}).items()}
    if is_registered(type(tree)):
        children |= {f".{name}": child for name, child in getattr(tree, "__dict__", {}).items()}
    return {place: leaf for step, child in children.items() for place, leaf in flatten(child, path + step).items()}


def as_tensor(value: Any) -> torch.Tensor | None:
    if isinstance(value, torch.Tensor):
        dense = value.detach() if value.layout == torch.strided else value.detach().to_dense()
        return torch.view_as_real(dense.resolve_conj()) if dense.is_complex() else dense
    if isinstance(value, int | float):
        return torch.tensor(value, dtype=torch.float64 if isinstance(value, float) else None)
    return None


def ordinary(values: torch.Tensor) -> torch.Tensor:
    """Where the values are finite and no fills."""
    small = values.abs() < MASK_FILL
    return small if small.any() else values.isfinite()


def largest(values: torch.Tensor) -> float:
    """Return the largest absolute value, or NaN if any value is."""
    return float(torch.stack(values.aminmax()).abs().max()) if values.numel() else 0.0


class Comparison:
    def __init__(self, rtol: float | None = None, atol: float | None = None, slack: float = 1) -> None:
        self._rtol, self._atol, self._slack = rtol, atol, slack
        self.compares_devices = True
        self.unjudged = 0
        """How many outputs differed by no more than the original's own noise, where that lies past the cap."""
        self.largest_error = 0.0
        """Among the results that passed, relative to the size of the output."""

    def difference(self, got: Any, want: Any, noise: Noise, root: str = "output") -> Difference | None:
        got_leaves, want_leaves = flatten(got, root), flatten(want, root)
        if got_leaves.keys() != want_leaves.keys():
            return Difference(root, f"has the parts {', '.join(got_leaves)}, expected {', '.join(want_leaves)}")
        if not _same_container(got, want):
            return Difference(root, f"is a {type(got).__name__}, expected a {type(want).__name__}")
        for place, expected in want_leaves.items():
            if found := self._leaf_difference(place, got_leaves[place], expected, noise):
                return found
        return None

    def _leaf_difference(self, place: str, got: Any, want: Any, noise: Noise) -> Difference | None:
        a, b = as_tensor(got), as_tensor(want)
        if a is None or b is None or isinstance(got, torch.Tensor) != isinstance(want, torch.Tensor):
            same = a is None and b is None and got == want
            return None if same else Difference(place, f"is {_brief(got)}, expected {_brief(want)}")
        if is_fake(a):
            return Difference(place, "is a tensor left over from tracing, with no values")
        if a.shape == b.shape == (0,) and b.dtype == torch.get_default_dtype():
            return None  # `torch.tensor([])` has this dtype whatever the list would have held, and a program has one
        if a.dtype != b.dtype:
            return Difference(place, f"has dtype {a.dtype}, expected {b.dtype}")
        if a.device != b.device and self.compares_devices:
            return Difference(place, f"is on {a.device}, expected {b.device}")
        if a.shape == b.shape and torch.equal(a.to(b.device), b):
            return None
        a, b = a.cpu(), b.cpu()  # MPS has no float64
        if a.shape != b.shape:
            found = Difference(place, f"has shape {tuple(a.shape)}, expected {tuple(b.shape)}")
        elif not b.is_floating_point():
            error = float((a.double() - b.double()).abs().max())
            found = Difference(place, f"differs in {int((a != b).sum())} of {b.numel()} values", error, 0.0)
        elif self._is_plainly_close(a, b):
            return None
        else:
            return self._float_difference(place, a.double(), b.double(), b.dtype, noise)
        return self._unless_noise_decides(found, noise)

    def _unless_noise_decides(self, found: Difference, noise: Noise) -> Difference | None:
        if noise(found.output, math.inf) < math.inf:
            return found
        self.unjudged += 1
        return None

    def _is_plainly_close(self, got: torch.Tensor, want: torch.Tensor) -> bool:
        """Settle the usual case without copies in float64, which for a large result would be the peak of memory."""
        scale = largest(want)
        if self._atol is not None or want.dtype != torch.float32 or not 0 < scale < MASK_FILL:
            return False
        error = largest(got - want) / scale
        if error <= _RELATIVE[want.dtype]:
            self.largest_error = max(self.largest_error, error)
        return error <= _RELATIVE[want.dtype]

    def _float_difference(
        self, place: str, got: torch.Tensor, want: torch.Tensor, dtype: torch.dtype, noise: Noise
    ) -> Difference | None:
        finite = want.isfinite()
        special = torch.where(finite, ~got.isfinite(), (got != want) & ~(got.isnan() & want.isnan()))
        if special.any():
            text = f"differs in where it is NaN or infinite, at {int(special.sum())} of {want.numel()} values"
            return self._unless_noise_decides(Difference(place, text), noise)
        if not finite.any():
            return None
        scale = float(want[ordinary(want)].abs().max())
        error, size = (got - want)[finite].abs(), want[finite].abs()
        relative = self._slack * _RELATIVE.get(dtype, 4 * torch.finfo(dtype).eps)
        rtol = relative if self._rtol is None else self._rtol
        allowed = rtol * size + (relative * scale + torch.finfo(dtype).tiny if self._atol is None else self._atol)
        if (error > allowed).any() and self._atol is None:
            excess = float((error - allowed).max())
            allowance = NOISE_FACTOR * noise(place, excess / NOISE_FACTOR)
            if noise_cap(dtype) * scale < excess <= allowance:
                self.unjudged += 1
                return None
            allowed = allowed + allowance
        if not (error > allowed).any():
            if scale:
                self.largest_error = max(self.largest_error, float((error / size.clamp(min=scale)).max()))
            return None
        worst = int((error - allowed).argmax())
        off, tolerance = float(error[worst]), float(allowed[worst])
        text = f"is off by {off:.2g} on values of size {scale:.2g} (tolerance {tolerance:.2g})"
        return Difference(place, text, off, tolerance)


def _same_container(got: Any, want: Any) -> bool:
    return not isinstance(want, list | tuple | Mapping) or type(got).__name__ == type(want).__name__


def _brief(value: Any) -> str:
    return f"a tensor of shape {tuple(value.shape)}" if isinstance(value, torch.Tensor) else repr(value)
