"""TensorRT: a check of ranks and operators on the lowered graph, and a real engine where one can be built."""

from __future__ import annotations

import copy
import importlib.util
from dataclasses import replace
from importlib import metadata
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.passes import move_to_device_pass

from autofix.targets.base import COND, LOOP, Deployed, Rejected, Target, all_nodes, operator_of
from autofix.torch_private import tree_map_only

MAX_RANK = 8
_NO_CONVERTER = ("searchsorted", "bucketize", "repeat_interleave", "nonzero_static")


def lowered_rank(node: torch.fx.Node) -> int:
    value = node.meta.get("val")
    rank = value.dim() if isinstance(value, torch.Tensor) else 0
    # Torch-TensorRT up to 2.13 lowers `repeat` by putting a new axis before each old one.
    return 2 * rank if node.target is torch.ops.aten.repeat.default else rank


def can_build_engine() -> bool:
    return torch.cuda.is_available() and importlib.util.find_spec("torch_tensorrt") is not None


class TensorRT(Target):
    name = "tensorrt"
    title = "TensorRT"
    lacks = (LOOP,)
    dislikes = (COND,)
    keeps_state = False

    def __init__(self, ranks_only: bool = False) -> None:
        self._ranks_only = self.keeps_checks = ranks_only
        self.keeps_effects = ranks_only or not can_build_engine()

    def before_padding(self) -> Target:
        return TensorRT(ranks_only=True)

    def objection(self, node: torch.fx.Node) -> str | None:
        name = operator_of(node)
        if name == "_local_scalar_dense":
            return 'a number read from a tensor; try sizes="padded"'
        if name == "index_put" and node.args[3:] == (True,) or node.kwargs.get("stable"):
            return f"`{name}` with {'accumulate' if name == 'index_put' else 'stable'}=True"
        return f"`{name}`" if name in _NO_CONVERTER else super().objection(node)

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
        home = next((x.device for x in exported.state_dict.values()), torch.device("cpu"))

        def run(*args: Any, **kwargs: Any) -> Any:
            args, kwargs = tree_map_only(torch.Tensor, torch.Tensor.cuda, (args, kwargs))
            return tree_map_only(torch.Tensor, lambda x: x.to(home), engine(*args, **kwargs))

        return run

    def describe(self) -> str:
        if not self.keeps_effects:
            return f"an engine built by Torch-TensorRT {metadata.version('torch_tensorrt')}"
        return f"{super().describe()}, its ranks and operators checked for TensorRT (no engine was built)"

    def notes(self, lowered: ExportedProgram) -> list[str]:
        has_branch = any(operator_of(node) == "cond" for node in all_nodes(lowered))
        return ["the program holds torch.cond, which Torch-TensorRT converts only from 2.15 on"] * has_branch
