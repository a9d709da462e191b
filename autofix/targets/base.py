"""What a back end accepts, and how a program is run on it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.export import ExportedProgram


class Target:
    """Plain `torch.export`: the decomposed program, run by torch."""

    name = "export"

    def require(self) -> None:
        """Raise InputError if the back end is not installed."""

    def rejected_node(self, lowered: ExportedProgram) -> tuple[torch.fx.Node, str] | None:
        return None

    def load(self, exported: ExportedProgram, lowered: ExportedProgram) -> Callable[..., Any]:
        return lowered.module()

    def describe(self) -> str:
        return "the decomposed torch.export program"


def all_nodes(program: ExportedProgram) -> Iterator[torch.fx.Node]:
    for module in program.graph_module.modules():
        if isinstance(module, torch.fx.GraphModule):
            yield from module.graph.nodes
