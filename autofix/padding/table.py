"""How each operation treats padding: what the padding must hold before it, and what moves.

A rule gets the call with its tensors as `Padded`, and its traced numbers as sympy expressions. It returns padded data.
An operation that meets a data-dependent size and has no rule here is declined by name.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch

from autofix.padding.graphs import CannotPad, Node, is_dynamic, operator_name
from autofix.padding.numbers import safe_divisor
from autofix.padding.sizes import Padded, Sizes
from autofix.torch_private import keyword_only, tree_leaves


@dataclass
class Call:
    node: Node
    sizes: Sizes
    arguments: dict[str, Any]
    """By the names of the operator's schema, defaults included."""

    def __getitem__(self, name: str) -> Any:
        return self.arguments[name]

    @property
    def first(self) -> Any:
        return next(iter(self.arguments.values()))

    @property
    def shape(self) -> list[Any]:
        """Of the result; of the first, if there are several."""
        value = self.node.meta["val"]
        return self.sizes.shape_of(value[0] if isinstance(value, tuple | list) else value)

    @property
    def dtype(self) -> torch.dtype:
        return self.node.meta["val"].dtype

    def plain(self, value: Any) -> Any:
        if isinstance(value, sympy.Basic):
            return self.sizes.true(value) if is_dynamic(value) else self.sizes.number(value)
        return (
            value.data
            if isinstance(value, Padded)
            else list(map(self.plain, value))
            if isinstance(value, list | tuple)
            else value
        )

    def run(self, /, **changed: Any) -> Any:
        """The operator itself, on the padded data."""
        values = {
            name: changed[name] if name in changed else self.plain(value) for name, value in self.arguments.items()
        }
        keywords = {name: values.pop(name) for name in sorted(keyword_only(self.node.target))}
        positional = values.values()
        takes_tensor = any(is_dynamic(value) for value in self.arguments.values() if isinstance(value, sympy.Basic))
        return (self.node.target.overloadpacket if takes_tensor else self.node.target)(*positional, **keywords)

    def aligned(self, value: Padded, shape: Sequence[Any], skip: int = 0) -> torch.Tensor:
        """Padded to broadcast against `shape`, but for the last `skip` axes of both."""
        own = list(value.shape)
        targets = list(shape)[len(shape) - len(own) :] if own else []
        fitted = [
            None if size == 1 or axis >= len(own) - skip else target
            for axis, (size, target) in enumerate(zip(own, targets))
        ]
        return self.sizes.fit(value.data, fitted)

    def refuse(self, why: str) -> CannotPad:
        return CannotPad(self.node, f"`{operator_name(self.node)}` has no padded form {why}")


Rule = Callable[[Call], Any]
RULES: dict[str, Rule] = {}


def rule(*names: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, function))
        return function

    return register


def rule_for(node: Node) -> Rule | None:
    return elementwise if torch.Tag.pointwise in node.target.tags else RULES.get(operator_name(node))


@rule("_to_copy", "clone", "alias", "detach", "floor_divide", "fill", "copy", "lift_fresh_copy")
def elementwise(call: Call) -> torch.Tensor:
    """Padding stays in the padding."""
    tensors = {
        name: call.aligned(value, call.shape) for name, value in call.arguments.items() if isinstance(value, Padded)
    }
    name = operator_name(call.node)
    if name in ("div", "floor_divide", "remainder", "fmod") and not call.dtype.is_floating_point:
        other = tensors.get("other", call.plain(call["other"]))
        tensors["other"] = safe_divisor(other) if isinstance(other, torch.Tensor) else other
    if name == "clamp" and any(isinstance(call.plain(call[end]), torch.Tensor) for end in ("min", "max")):
        ends = (end for end in ("min", "max") if call[end] is not None and end not in tensors)
        tensors |= {end: call.sizes.true(sympy.sympify(call[end])).to(call.dtype) for end in ends}
    return call.run(**tensors).to(call.dtype)


@rule("full", "full_like", "empty", "empty_strided", "empty_permuted", "scalar_tensor")
def constant(call: Call) -> torch.Tensor:
    fill, shape = (
        call.plain(call.arguments.get("fill_value", call.arguments.get("s", 0))),
        map(call.sizes.padded, call.shape),
    )
    if isinstance(fill, torch.Tensor):
        return fill.to(call.dtype).expand(list(shape))
    return torch.full(list(shape), fill, dtype=call.dtype, device=call.sizes.device)


@rule("arange")
def count(call: Call) -> torch.Tensor:
    start, step = (call.plain(call.arguments.get(name, default)) for name, default in (("start", 0), ("step", 1)))
    places = call.sizes.places(call.shape[0])
    is_plain = isinstance(start, int) and isinstance(step, int) and (start, step) == (0, 1)
    places = places.double() if call.dtype == torch.float64 else places  # times a float, integers give float32
    return (places if is_plain else start + step * places).to(call.dtype)


def extreme(dtype: torch.dtype, largest: bool) -> Any:
    if dtype == torch.bool or dtype.is_floating_point:
        return largest if dtype == torch.bool else math.inf if largest else -math.inf
    return torch.iinfo(dtype).max if largest else torch.iinfo(dtype).min


def reduced_axes(call: Call) -> list[int] | None:
    dim = call.arguments.get("dim")
    return [dim] if isinstance(dim, int) else dim or None


@rule("sum", "any", "prod", "amax", "max", "amin", "min", "_softmax", "_log_softmax")
def neutral(call: Call) -> Any:
    """The padding of the reduced axes must hold the value that changes nothing."""
    name, value = operator_name(call.node), call.first
    fill = int(name == "prod") if name in ("sum", "any", "prod") else extreme(value.data.dtype, name.endswith("min"))
    return call.run(self=call.sizes.filled(value, fill, reduced_axes(call)))


@rule(
    "permute", "unsqueeze", "diagonal", "view_as_real", "view_as_complex", "_conj", "cumsum", "cumprod", "cummax",
    "cummin", "logcumsumexp", "_native_batch_norm_legit_no_training",
)  # fmt: skip
def unaffected(call: Call) -> Any:
    """No valid value is computed from the padding."""
    return call.run()


@rule("unfold")
def windows(call: Call) -> torch.Tensor:
    """The valid windows come first."""
    if is_dynamic(sympy.sympify(call["size"])) or is_dynamic(sympy.sympify(call["step"])):
        raise call.refuse("with a window that is not fixed")
    return call.run()


def _only_static(mixed: Callable[[Call], Sequence[int]]) -> Rule:
    def apply(call: Call) -> Any:
        numbers = [each for each in tree_leaves(list(call.arguments.values())) if isinstance(each, sympy.Basic)]
        if call.first.dynamic_axes(mixed(call)) or any(map(is_dynamic, numbers)):
            raise call.refuse("along a padded axis")
        return call.run()

    return apply


RULES |= {
    **dict.fromkeys(("_fft_r2c", "_fft_c2r", "_fft_c2c"), _only_static(lambda call: call["dim"])),
    **dict.fromkeys(("kthvalue", "mode"), _only_static(lambda call: [call["dim"]])),
    "median": _only_static(lambda call: reduced_axes(call) or range(len(call.first.shape))),
    **dict.fromkeys(("_adaptive_avg_pool2d", "adaptive_max_pool2d", "col2im"), _only_static(lambda call: (-2, -1))),
    "_adaptive_avg_pool3d": _only_static(lambda call: (-3, -2, -1)),
}


@rule("_cdist_forward")
def distances(call: Call) -> torch.Tensor:
    if call.first.dynamic_axes([-1]):
        raise call.refuse("with a padded number of features")
    return call.run(**{name: call.aligned(call[name], call.shape, skip=2) for name in ("x1", "x2")})


@rule("convolution")
def convolution(call: Call) -> torch.Tensor:
    """Where the kernel hangs over the true edge it must meet zeros, as it did before."""
    value = call["input"]
    if call["weight"].dynamic_axes() or value.dynamic_axes([1]):
        raise call.refuse("with a data-dependent kernel or channel count")
    padding = call["padding"] * (len(value.shape) - 2 if len(call["padding"]) == 1 else 1)
    overhanging = [axis + 2 for axis, amount in enumerate(padding) if amount or call["transposed"]]
    return call.run(input=call.sizes.filled(value, 0, overhanging))


@rule("max_pool2d_with_indices", "max_pool3d_with_indices")
def max_pool(call: Call) -> Any:
    if any(user.args[1] == 1 and user.users for user in call.node.users):
        raise call.refuse("that returns indices")
    axes, lowest = range(-3 if "3d" in operator_name(call.node) else -2, 0), extreme(call.first.data.dtype, False)
    return call.run(self=call.sizes.filled(call.first, lowest, axes))


@rule("matmul", "mm", "bmm", "linear", "addmm")
def contraction(call: Call) -> torch.Tensor:
    """Zeros on both sides of the summed axis, since 0 times NaN is NaN."""
    name, sizes = operator_name(call.node), call.sizes
    names = [key for key, value in call.arguments.items() if isinstance(value, Padded)]
    left_name, right_name = names[1:3] if name == "addmm" else names[:2]
    left, right = call[left_name], call[right_name]
    summed = -1 if name == "linear" or len(right.shape) == 1 else -2
    inner = left.shape[-1]
    operands = []
    for value, axis in ((left, -1), (right, summed)):
        shape = list(value.shape)
        shape[axis] = inner
        data = sizes.filled(Padded(sizes.fit(value.data, shape), shape), 0, [axis])
        is_batched = min(len(left.shape), len(right.shape)) > 1 and len(shape) > 2
        operands.append(call.aligned(Padded(data, shape), call.shape, skip=2) if is_batched else data)
    return call.run(**dict(zip((left_name, right_name), operands)))


@rule("scaled_dot_product_attention")
def attention(call: Call) -> torch.Tensor:
    """Padded keys are masked out, and zeroed so that nothing in them reaches a score."""
    sizes, query, keys = call.sizes, call["query"], call["key"].shape[-2]
    batch = list(call.shape[:-2]) if not call["enable_gqa"] else [*call.shape[:-3], None]
    changed: dict[str, Any] = {"query": call.aligned(query, call.shape, skip=2)}
    for name in ("key", "value"):
        shape = [*call[name].shape[:-2], keys, call[name].shape[-1]]
        data = call.aligned(call[name], [*batch, keys, None])
        zeroed = (
            torch.where(sizes.is_valid([keys, sympy.Integer(1)], [0]), data, data.new_zeros(()))
            if is_dynamic(shape[-2])
            else data
        )
        changed[name] = zeroed
    if is_dynamic(features := query.shape[-1]):
        for name in ("query", "key"):
            data = sizes.fit(changed[name], [*[None] * (changed[name].dim() - 1), features])
            changed[name] = torch.where(sizes.is_valid([features], [0]), data, data.new_zeros(()))
        if call["scale"] is None:
            changed["query"], changed["scale"] = changed["query"] / sizes.true(features).sqrt(), 1.0
    mask = call["attn_mask"] and call.aligned(call["attn_mask"], [*call.shape[:-2], query.shape[-2], keys])
    if is_dynamic(keys):
        allowed = sizes.is_valid([sympy.Integer(1), keys], [1])
        if call["is_causal"]:
            allowed, changed["is_causal"] = (
                allowed & (sizes.places(keys, 1, 2) <= sizes.places(query.shape[-2], 0, 2)),
                False,
            )
        is_additive = mask is not None and mask.dtype != torch.bool
        mask = (
            torch.where(allowed, mask, mask.new_full((), -math.inf))
            if is_additive
            else allowed
            if mask is None
            else allowed & mask
        )
    return call.run(**changed, attn_mask=mask)


def product(sizes: Sequence[Any]) -> Any:
    return functools.reduce(lambda a, b: a * b, sizes, 1)


def chosen(flag: torch.Tensor, first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    """Return `where`, which ONNX Runtime does not have for flags."""
    return (flag & first) | (~flag & second) if first.dtype == torch.bool else torch.where(flag, first, second)


def all_of(flags: torch.Tensor) -> torch.Tensor:
    return (~flags).long().sum() == 0
