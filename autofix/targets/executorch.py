"""ExecuTorch: lowered to its portable kernels, and run by its Python runtime."""

from __future__ import annotations

import copy
from collections.abc import Callable
from importlib import metadata
from typing import Any

import torch
from torch.export import ExportedProgram

from autofix.targets.base import LOOP, Deployed, Rejected, Target, operator_of, with_signature
from autofix.torch_private import is_unbacked


class ExecuTorch(Target):
    name = "executorch"
    title = "ExecuTorch"
    suffix = ".pte"
    packages = {"executorch": "executorch"}
    keeps_effects = keeps_checks = keeps_state = False
    runs_on_cpu = True
    lacks = (LOOP,)

    def objection(self, node: torch.fx.Node) -> str | None:
        name = operator_of(node)
        is_unknown = name in ("searchsorted", "bucketize", "repeat_interleave", "nonzero_static", "sort")
        return f"`{name}`" if is_unknown else LOOP if name == "while_loop" else None

    def load(self, exported: ExportedProgram, lowered: ExportedProgram) -> Deployed:
        from executorch.exir import to_edge

        if any(r.upper > 2**40 and not is_unbacked(size) for size, r in lowered.range_constraints.items()):
            raise Rejected(None, "ExecuTorch plans its memory ahead, so each dynamic dimension needs a max")
        try:
            model = to_edge(copy.deepcopy(exported)).to_executorch().buffer
            run = method_of(model)
        except Exception as error:
            raise self.rejection(error, lowered) from None
        return Deployed(with_signature(exported, run), lambda path: path.write_bytes(model))

    def describe(self) -> str:
        return f"the program in the runtime of ExecuTorch {metadata.version('executorch')}, with portable kernels"


def method_of(model: bytes) -> Callable[[list[Any]], list[Any]]:
    """Return `forward` of a .pte file, as a function of flat inputs."""
    from executorch.runtime import Runtime

    program = Runtime.get().load_program(model)
    method = program.load_method("forward")

    def run(leaves: list[Any], program: Any = program) -> list[Any]:  # the method does not keep its program alive
        results = method.execute([x.cpu().contiguous() if isinstance(x, torch.Tensor) else x for x in leaves])
        return [each.clone() if isinstance(each, torch.Tensor) else each for each in results]

    return run
