"""What a back end accepts, and how a program is run on it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.export import ExportedProgram


class Rejected(Exception):
    def __init__(self, node: torch.fx.Node | None, reason: str) -> None:
        super().__init__(reason)
        self.node = node


class Target:
    """Plain `torch.export`: the decomposed program, run by torch."""

    name = "export"
    keeps_effects = True
    """Whether the loaded program writes to its inputs as the model does."""

    def require(self) -> None:
        """Raise InputError if the back end is not installed."""

    def load(self, exported: ExportedProgram, lowered: ExportedProgram) -> Callable[..., Any]:
        """The program as a function with the model's signature. Raises Rejected."""
        return lowered.module()

    def before_padding(self) -> Target:
        """What a program must satisfy when the padding pass is still to come."""
        return Target()

    def describe(self) -> str:
        return "the decomposed torch.export program"


def all_nodes(program: ExportedProgram) -> Iterator[torch.fx.Node]:
    for module in program.graph_module.modules():
        if isinstance(module, torch.fx.GraphModule):
            yield from module.graph.nodes
