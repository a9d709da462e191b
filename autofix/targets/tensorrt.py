"""TensorRT: a check of ranks and operators on the lowered graph, and a real engine where one can be built."""

from __future__ import annotations

import copy
import functools
import importlib.util
from dataclasses import replace
from importlib import metadata
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.passes import move_to_device_pass

from autofix.targets.base import COND, LOOP, LOOP_OPERATORS, Deployed, Rejected, Target, all_nodes, operator_of
from autofix.targets.tensorrt_operators import is_for_static_shapes, unconverted
from autofix.torch_private import is_unbacked, tree_leaves, tree_map_only

MAX_RANK = 8


def lowered_rank(node: torch.fx.Node) -> int:
    value = node.meta.get("val")
    rank = value.dim() if isinstance(value, torch.Tensor) else 0
    # Torch-TensorRT up to 2.13 lowers `repeat` by putting a new axis before each old one.
    return 2 * rank if node.target is torch.ops.aten.repeat.default else rank


def can_build_engine() -> bool:
    return importlib.util.find_spec("torch_tensorrt") is not None and torch.cuda.is_available()


class TensorRT(Target):
    name = "tensorrt"
    title = "TensorRT"
    lacks = (LOOP,)
    dislikes = (COND,)
    keeps_state = False

    def __init__(self, ranks_only: bool = False) -> None:
        self._ranks_only = self.keeps_checks = ranks_only

    @functools.cached_property
    def keeps_effects(self) -> bool:  # type: ignore[override]
        """Not asked at import: once a process has looked for CUDA, those that it forks cannot use it."""
        return self._ranks_only or not can_build_engine()

    def before_padding(self) -> Target:
        return TensorRT(ranks_only=True)

    def objection(self, node: torch.fx.Node) -> str | None:
        name = operator_of(node)
        if name == "_local_scalar_dense":
            return 'a number read from a tensor; try sizes="padded"'
        return LOOP if name in LOOP_OPERATORS else unconverted(node)

    def screen(self, lowered: ExportedProgram) -> None:
        converted = _converted_nodes(lowered)
        for node in all_nodes(lowered):
            if (node in converted or operator_of(node) == "_local_scalar_dense") and (reason := self.objection(node)):
                raise Rejected(node, f"{self.title} does not take {reason}")

    def load(self, exported: ExportedProgram, lowered: ExportedProgram) -> Deployed:
        for node in all_nodes(lowered):
            if (rank := lowered_rank(node)) > MAX_RANK:
                name = operator_of(node) or node.name
                raise Rejected(node, f"{name} is lowered to {rank} dimensions; TensorRT takes {MAX_RANK}")
        if not self._ranks_only:
            self.screen(lowered)
        plain = super().load(exported, lowered)
        return plain if self.keeps_effects else replace(plain, run=self._engine(exported, lowered))

    def _engine(self, exported: ExportedProgram, lowered: ExportedProgram) -> Any:
        import torch_tensorrt

        example = tree_map_only(torch.Tensor, torch.Tensor.cuda, exported.example_inputs)
        try:
            engine = torch_tensorrt.dynamo.compile(
                move_to_device_pass(copy.deepcopy(exported), "cuda"),
                arg_inputs=example[0],
                kwarg_inputs=example[1],
                require_full_compilation=True,
                min_block_size=1,
                truncate_double=True,
                disable_tf32=True,
            )
        except Exception as error:
            raise self.rejection(error, lowered) from None
        if not any("_run_on_acc" in name for name, _ in engine.named_modules()):
            raise Rejected(None, "Torch-TensorRT left the whole program to PyTorch, and built no engine")
        given = tree_leaves((exported.state_dict, exported.example_inputs))
        home = next((x.device for x in given if isinstance(x, torch.Tensor) and x.is_cuda), torch.device("cpu"))

        def run(*args: Any, **kwargs: Any) -> Any:
            args, kwargs = tree_map_only(torch.Tensor, torch.Tensor.cuda, (args, kwargs))
            return tree_map_only(torch.Tensor, lambda x: x.to(home), engine(*args, **kwargs))

        return run

    def describe(self) -> str:
        if not self.keeps_effects:
            return f"an engine built by Torch-TensorRT {metadata.version('torch_tensorrt')}"
        return f"{super().describe()}, its ranks and operators screened for Torch-TensorRT 2.13 (no engine was built)"

    def notes(self, lowered: ExportedProgram) -> list[str]:
        has_branch = any(operator_of(node) == "cond" for node in all_nodes(lowered))
        ranges = lowered.range_constraints.items()
        is_open = any(each.upper > 2**40 and not is_unbacked(size) for size, each in ranges)
        static = ", ".join(
            sorted({f"`{operator_of(x)}`" for x in _converted_nodes(lowered) if is_for_static_shapes(x)})
        )
        return [
            *[f'Torch-TensorRT leaves {static} to PyTorch with dynamic shapes; sizes="static" avoids that']
            * bool(static),
            *["the program holds torch.cond, which Torch-TensorRT converts only from 2.15 on"] * has_branch,
            *["for a dimension without a max, Torch-TensorRT builds an engine up to 4096 times its min"] * is_open,
        ]


def _converted_nodes(lowered: ExportedProgram) -> set[torch.fx.Node]:
    """Return the operations that are left once checks are dropped and constants are folded."""
    inputs, nodes = lowered.graph_signature.user_inputs, list(all_nodes(lowered))
    varying, needed = set(), set()
    for node in nodes:
        is_input = node.op == "placeholder" and (node.name in inputs or node.graph is not lowered.graph)
        if is_input or any(each in varying for each in node.all_input_nodes):
            varying.add(node)
    for node in reversed(nodes):
        # The test of a branch is 2.15's concern.
        if node.op == "output" or any(user in needed and not _is_test_of(node, user) for user in node.users):
            needed.add(node)
    return {node for node in varying & needed if node.op == "call_function"}


def _is_test_of(node: torch.fx.Node, user: torch.fx.Node) -> bool:
    return operator_of(user) == "cond" and user.args[0] is node and not hasattr(node.target, "overloadpacket")
