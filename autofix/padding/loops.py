"""Loops on padded values. A loop runs its most iterations, and those past its true end change nothing."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import sympy
import torch

from autofix.padding.graphs import CannotPad, Node, is_dynamic
from autofix.padding.sizes import Padded, Sizes
from autofix.torch_private import scan_operator, tree_leaves, tree_map_only, while_operator

USUALLY_UNROLLED, MOST_UNROLLED = 1_000, 12_000
"""In nodes of the exact program: for any target, and for one that has no loop operator."""
Step = Callable[[Sizes, list[torch.Tensor], list[torch.Tensor], Any], list[torch.Tensor]]
"""Takes the body's own sizes, the state, this iteration's rows and the fixed values. Returns the state, then rows."""


@dataclass
class Loops:
    """Chooses the form of each loop, and traces it."""

    has_operators: bool = True
    """Whether the target takes `scan` and `while_loop`."""
    unrolled: list[bool] = field(default_factory=list)
    """For each `scan` in the order of tracing, whether it is to be written as a Python loop."""
    unbounded: list[Node] = field(default_factory=list)
    """The loops that stay a `while_loop`."""

    def count(self, node: Node, sizes: Sizes, most: sympy.Expr) -> Any:
        """Return how many iterations to run, for a loop that has at most this many."""
        if isinstance(count := sizes.padded(most), int) or self.has_operators:
            return max(count, 1) if isinstance(count, int) else count
        if (count := sizes.declared_most(most)) is None:
            raise CannotPad(node, "this target takes no loop, and to unroll this one its dimension needs a max")
        return count

    def scan(
        self, node: Node, nodes: int, sizes: Sizes, step: Step, state: list[Any], rows: list[Any], fixed: Any
    ) -> list[torch.Tensor]:
        """Run a body of this many `nodes` once for each of the `rows`. Return the state, and then the stacked rows."""
        count = rows[0].shape[0]
        limit = USUALLY_UNROLLED if self.has_operators else MOST_UNROLLED
        self.unrolled.append(isinstance(count, int) and count * nodes <= limit)
        if not self.unrolled[-1] and not self.has_operators:
            raise CannotPad(
                node, f"this target takes no loop, and {count} iterations of this one are too many to unroll"
            )
        lifted, body = _lifted(sizes, step, len(state), len(rows), fixed)
        return list(scan_operator(body, _own(state), _own(rows), lifted))

    def while_true(self, node: Node, sizes: Sizes, step: Step, state: list[Any], fixed: Any) -> list[torch.Tensor]:
        """Run the body for as long as the first part of the state holds."""
        if not self.has_operators:
            raise CannotPad(node, ENDLESS)
        self.unbounded.append(node)
        lifted, body = _lifted(sizes, step, len(state), 0, fixed)
        return list(while_operator(lambda flag, *_: flag.clone(), body, tuple(_own(state)), lifted))


ENDLESS = "no maximum for this loop's iterations follows from its code or the input shapes"


def _own(values: Sequence[Any]) -> list[Any]:
    """Loop operators take no aliases, want the same strides in each iteration, and no gradients beside integers."""
    return tree_map_only(torch.Tensor, lambda x: x.detach().clone(memory_format=torch.contiguous_format), list(values))


def _lifted(sizes: Sizes, step: Step, carried: int, scanned: int, fixed: Any) -> tuple[tuple[Any, ...], Any]:
    """Return what the step needs from outside, and the step as a function of flat arguments that closes over none."""
    tensors = [each.data for each in tree_leaves(fixed) if isinstance(each, Padded)]
    known = sizes.known()

    def body(*values: Any) -> tuple[torch.Tensor, ...]:
        given = iter(values[carried + scanned :])
        inner = tree_map_only(Padded, lambda each: Padded(next(given), each.shape), fixed)
        own = sizes.inside_loop(dict(zip(known, given)))
        return tuple(_own(step(own, list(values[:carried]), list(values[carried : carried + scanned]), inner)))

    return tuple(_own([*tensors, *known.values()])), body


def positions(sizes: Sizes, count: Any, length: sympy.Expr) -> list[torch.Tensor]:
    """Return each iteration's number, and whether it is a true one unless all are."""
    places = torch.arange(count, device=sizes.device)
    is_exact = not is_dynamic(length) and (length == count if isinstance(count, int) else True)
    return [places] if is_exact else [places, places < sizes.true(length)]
