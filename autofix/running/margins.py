"""Records by how much each test of floats, or of their `argmax`, holds, in a form that autograd can follow."""

from __future__ import annotations

import sys
from collections import defaultdict
from types import CodeType, FrameType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from autofix.frames import is_model_code
from autofix.torch_private import tree_leaves

Place = tuple[CodeType, int]
_SIGNS = {"gt": 1, "ge": 1, "greater": 1, "greater_equal": 1, "lt": -1, "le": -1, "less": -1, "less_equal": -1}
_JOINS = {
    **dict.fromkeys(("and", "logical_and", "bitwise_and"), torch.minimum),
    **dict.fromkeys(("or", "logical_or", "bitwise_or"), torch.maximum),
}
_NEGATIONS = ("invert", "logical_not", "bitwise_not")
_CHOICES = {"argmax": 1, "max": 1, "argmin": -1, "min": -1}
_EQUALITIES = {"eq": 1, "ne": -1}


class Margins(TorchFunctionMode):
    """A margin is positive where its test is true. Only what follows from the inputs is differentiated."""

    def __init__(self) -> None:
        super().__init__()
        self.by_place: dict[Place, list[torch.Tensor]] = defaultdict(list)
        self._of_mask: dict[torch.Tensor, torch.Tensor] = {}
        self._scores: dict[torch.Tensor, torch.Tensor] = {}
        """For the result of an `argmax`, what it chose among, along the last axis."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", "").strip("_"), kwargs or {}
        is_followed = any(map(_follows_inputs, tree_leaves((args, kwargs))))
        if is_followed and name in ("numpy", "array"):
            return func(args[0].detach(), *args[1:], **kwargs)
        with torch.set_grad_enabled(is_followed):
            result = args[0] if is_followed and name == "detach" else func(*args, **kwargs)
        with torch.enable_grad():
            self._follow(name, [*args, *kwargs.values()], result, is_followed)
        return result

    def _follow(self, name: str, operands: list[Any], result: Any, is_followed: bool) -> None:
        match operands:
            case [left, right] if name in _SIGNS and is_followed:
                self._record(result, _SIGNS[name] * (left - right))
            case [mask] if name in _NEGATIONS and mask in self._of_mask:
                self._of_mask[result] = -self._of_mask[mask]
            case [left, right] if name in _JOINS and left in self._of_mask and right in self._of_mask:
                self._record(result, _JOINS[name](self._of_mask[left], self._of_mask[right]))
            case [scores, int(axis)] if name in _CHOICES and is_followed and not isinstance(axis, bool):
                chosen = result[1] if isinstance(result, tuple) else result
                self._scores[chosen] = _CHOICES[name] * scores.movedim(axis, -1)
            case [chosen, int(label)] if name in _EQUALITIES and chosen in self._scores:
                scores = self._scores[chosen]
                is_label = torch.arange(scores.shape[-1], device=scores.device) == label
                own, best_other = (scores.masked_fill(each, -torch.inf).amax(-1) for each in (~is_label, is_label))
                self._record(result, _EQUALITIES[name] * (own - best_other))

    def _record(self, mask: torch.Tensor, margin: torch.Tensor) -> None:
        self._of_mask[mask] = margin
        frame: FrameType | None = sys._getframe()
        while frame and not is_model_code(frame.f_code.co_filename):
            frame = frame.f_back
        if frame and margin.numel():
            self.by_place[frame.f_code, frame.f_lasti].append(margin)


def _follows_inputs(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.grad_fn is not None
