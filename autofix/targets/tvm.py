"""TVM: imported into Relax, built with LLVM, and run by the Relax virtual machine."""

from __future__ import annotations

from typing import Any

import torch
from torch.export import ExportedProgram

from autofix.targets.base import LOOP, Deployed, Rejected, Target, all_nodes, operator_of, with_signature
from autofix.targets.tvm_forms import respelled
from autofix.torch_private import symbolic


class Tvm(Target):
    name = "tvm"
    title = "TVM"
    suffix = ".so"
    packages = {"tvm": "apache-tvm"}
    keeps_effects = keeps_checks = keeps_state = False
    runs_on_cpu = True
    lacks = (LOOP,)
    respells = True

    def objection(self, node: torch.fx.Node) -> str | None:
        name, value = operator_of(node), node.meta.get("val")
        is_whole = isinstance(value, torch.Tensor) and not value.is_floating_point()
        if name in ("div", "floor_divide", "remainder") and is_whole and isinstance(node.args[1], int):
            return "an integer tensor divided by a Python number"
        if name == "index_put" and any(getattr(_value(each), "dtype", None) == torch.bool for each in node.args[1]):  # type: ignore[union-attr]
            return "an assignment through a mask"
        is_unknown = name in ("nonzero", "searchsorted", "repeat_interleave", "scatter_add", "nonzero_static")
        return f"`{name}`" if is_unknown or node.kwargs.get("stable") else super().objection(node)

    def load(self, exported: ExportedProgram, lowered: ExportedProgram) -> Deployed:
        import tvm
        from tvm.relax.frontend.torch import from_exported_program

        # This builds, and then reads outside the tensor.
        if node := next(filter(_counts_from_a_dynamic_end, all_nodes(lowered)), None):
            raise Rejected(node, "TVM misreads a negative index on a dynamic axis")
        try:
            built = tvm.compile(from_exported_program(exported), target="llvm")
            machine = tvm.relax.VirtualMachine(built, tvm.cpu())
        except Exception as error:
            raise self.rejection(error, lowered) from None

        def run(leaves: list[Any]) -> list[Any]:
            tensors = [tvm.runtime.tensor(x.cpu().contiguous().numpy()) for x in leaves if isinstance(x, torch.Tensor)]
            return [each.numpy() if hasattr(each, "numpy") else each for each in machine["main"](*tensors)]

        return Deployed(with_signature(exported, run), lambda path: built.export_library(str(path)))

    def respell(self, node: torch.fx.Node, args: Any, kwargs: dict[str, Any]) -> Any:
        return respelled(node, args, kwargs)

    def describe(self) -> str:
        import tvm

        return f"the program built by TVM {tvm.__version__} with LLVM, on the CPU"


def _value(node: Any) -> Any:
    return getattr(node, "meta", {}).get("val")


def _counts_from_a_dynamic_end(node: Any) -> bool:
    if operator_of(node) != "select" or not isinstance(node.args[2], int) or node.args[2] >= 0:
        return False
    return bool(getattr(symbolic(_value(node.args[0]).shape[node.args[1]]), "free_symbols", None))
