"""Integer inputs that describe a packed axis: lengths that sum to it, offsets into it, grids that fill it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch

from autofix.inputs.choices import Choices
from autofix.inputs.sample import Trait
from autofix.inputs.shapes import Shapes

Kind = Literal["lengths", "offsets", "ends", "starts", "grid"]


@dataclass(frozen=True)
class Packing:
    leaf: int
    kind: Kind
    axis: tuple[int, int]

    def describe(self, shapes: Shapes) -> str:
        name, axis = shapes.names[self.leaf], shapes.axis_name(*self.axis)
        return {
            "lengths": f"{name} holds lengths that sum to {axis}",
            "offsets": f"{name} holds offsets that rise from 0 to {axis}",
            "ends": f"{name} holds offsets that rise to {axis}",
            "starts": f"{name} holds offsets that rise from 0 and stay below {axis}",
            "grid": f"the products of the rows of {name} sum to {axis}",
        }[self.kind]

    def count(self, shape: Sequence[int]) -> int:
        return shape[0] - (self.kind == "offsets")

    def example_lengths(self, shapes: Shapes) -> list[int]:
        values = shapes.example.leaves[self.leaf].tolist()
        if self.kind in ("lengths", "grid"):
            return values if self.kind == "lengths" else [math.prod(row) for row in values]
        edges = [0] * (self.kind == "ends") + values + [shapes.example.size(*self.axis)] * (self.kind == "starts")
        return [high - low for low, high in zip(edges, edges[1:])]

    def encode(self, lengths: list[int]) -> torch.Tensor:
        tensor = torch.tensor(lengths, dtype=torch.long)
        if self.kind == "lengths":
            return tensor
        edges = torch.cat([tensor.new_zeros(1), tensor.cumsum(0)])
        return {"offsets": edges, "ends": edges[1:], "starts": edges[:-1]}[self.kind]


def find_packing(shapes: Shapes, leaf: int) -> Packing | None:
    tensor = shapes.example.leaves[leaf]
    if tensor.dim() not in (1, 2) or not tensor.numel() or tensor.min() < 0:
        return None
    axes = [
        (index, axis)
        for index, other in enumerate(shapes.example.leaves)
        if index != leaf and isinstance(other, torch.Tensor)
        for axis in range(other.dim())
    ]
    axes.sort(key=lambda at: at not in shapes.axes)
    values = tensor.tolist()
    rising = tensor.dim() == 1 and len(values) > 1 and all(a < b for a, b in zip(values, values[1:]))
    claims: list[tuple[Kind, int]] = []
    if tensor.dim() == 2 and tensor.shape[1] <= 4 and tensor.min() > 0:
        claims.append(("grid", sum(math.prod(row) for row in values)))
    if tensor.dim() == 1:
        if values[0] == 0 and values == sorted(values) and len(values) > 1:
            claims.append(("offsets", values[-1]))
        claims.append(("lengths", sum(values)))
        if rising:
            claims.append(("ends", values[-1]))

    def is_per_row(at: tuple[int, int]) -> bool:
        """One value for each entry of an axis describes those entries, not how the axis is cut."""
        own = shapes.axes.get((leaf, 0))
        return own is not None and shapes.axes.get(at) == own

    for kind, total in claims:
        for at in axes:
            if shapes.example.size(*at) == total and not is_per_row(at):
                return Packing(leaf, kind, at)
    if rising and values[0] == 0 and values[-1] >= len(values):
        for at in axes:
            if at in shapes.axes and values[-1] < shapes.example.size(*at) and not is_per_row(at):
                return Packing(leaf, "starts", at)
    return None


def around(numbers: Sequence[int]) -> list[int]:
    """Each number with its neighbours, and its next two multiples with theirs."""
    return [n * multiple + step for n in numbers for multiple in (1, 1, 2, 3) for step in (-1, 0, 0, 1)]


def draw_lengths(
    choices: Choices, name: str, count: int, longest: int, usual: int, marks: Sequence[int], traits: set[Trait]
) -> list[int]:
    """Lengths up to `longest`. They share a cap, so all rows are often short together, or all equal."""
    favourites = [1, 2, *around(marks)]
    cap = choices.integer(f"{name} cap", 1, longest, [*favourites, *[usual] * (len(favourites) // 2)], usual)
    if choices.one_in(f"{name} equal", 6):
        return [cap] * count
    fitting = (*(n for n in favourites if n <= cap), cap)
    lengths = [choices.integer(f"{name}[{row}]", 1, cap, fitting) for row in range(count)]
    if count > 1 and choices.one_in(f"{name} empty", 8):
        lengths[choices.integer(f"{name} empty row", 0, count - 1)] = 0
        traits.add(Trait.EMPTY)
    return lengths


def fit_total(lengths: list[int], low: int, high: int | None, traits: set[Trait]) -> list[int]:
    """The lengths, changed as little as needed for their sum to lie in the range."""
    lengths = list(lengths)
    if not lengths:
        return lengths
    rows = [row for row, length in enumerate(lengths) if length] or [0]
    share, rest = divmod(max(low - sum(lengths), 0), len(rows))
    for place, row in enumerate(rows):
        lengths[row] += share + (place < rest)
    for floor in (1, 0):
        for row in reversed(range(len(lengths))):
            excess = 0 if high is None else max(sum(lengths) - high, 0)
            lengths[row] -= min(excess, max(lengths[row] - floor, 0))
    if 0 in lengths:
        traits.add(Trait.EMPTY)
    return lengths


def draw_grid(choices: Choices, name: str, count: int, example: torch.Tensor) -> torch.Tensor:
    """Rows like the example's. Columns mostly keep its common factor, as patch grids must."""
    columns = example.T.tolist()
    common = [math.gcd(*column) for column in columns]
    shared = math.gcd(*(factor for factor in common if factor > 1)) or 1
    units = choices.pick(f"{name} unit", [[min(factor, shared) for factor in common]] * 3 + [[1] * len(columns)])
    return torch.tensor([
        [
            unit * choices.integer(f"{name}[{row}, {index}]", 1, max(2 * max(column) // unit, 3))
            for index, (unit, column) in enumerate(zip(units, columns))
        ]
        for row in range(count)
    ])  # fmt: skip
