"""The model's `forward` as export ran it: each expression with its symbolic size and the graph nodes that it made."""

from __future__ import annotations

import ast
import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from autofix.analysis.names import own_nodes
from autofix.observe.probes import observable, probed_module
from autofix.padding.generate import Generator, lowered_for_padding
from autofix.padding.graphs import Node, expression, shape_of
from autofix.rewrite.site import Site
from autofix.torch_private import tag_new_nodes, tag_of


@dataclass
class Evaluation:
    """Of an expression, or of what a statement does beyond its expressions."""

    node: Any
    value: Any = None
    operations: list[Node] = field(default_factory=list)

    @property
    def shape(self) -> list[Any]:
        return shape_of(self.value)

    @property
    def number(self) -> Any:
        return expression(self.value)


class PaddingSite(Site):
    """The model's `forward`, once the model exports with exact sizes."""

    given_maximum: Callable[[Node], int | None]

    @functools.cached_property
    def traced(self) -> tuple[list[Evaluation], Generator]:
        """The evaluations in order, and the bounds of the sizes in them."""
        evaluations: list[Evaluation] = []
        running = self.function

        def see(node: Any, value: Any) -> Any:
            nonlocal running
            is_statement = isinstance(node, ast.stmt)
            tag_new_nodes(len(evaluations))
            evaluations.append(Evaluation(running) if is_statement else Evaluation(node, value))
            running = node if is_statement else running
            return value

        statements = [node for node in own_nodes(self.function.body) if isinstance(node, ast.stmt)]
        nodes = {self.outer_key: [*statements, *observable(self.function)]}
        module, reference = probed_module(self.suite, self.patches, nodes, see), self.suite.reference
        example = reference.example.to(reference.device).fresh()
        lowered = lowered_for_padding(
            torch.export.export(module, example.args, example.kwargs, dynamic_shapes=self.spec)
        )
        for operation in lowered.graph.nodes:
            if operation.op == "call_function" and (tag := tag_of(operation)) is not None:
                evaluations[tag].operations.append(operation)
        return evaluations, Generator(lowered, self.suite.space, self.given_maximum)
