"""AOTInductor: compiled into a package, which is loaded and run."""

from __future__ import annotations

import os
import shutil
import sys
from typing import Any

import torch
from torch.export import ExportedProgram

from autofix import scratch
from autofix.errors import InputError
from autofix.targets.base import Deployed, Target, anonymous, operator_of
from autofix.torch_private import compile_package, is_unbacked, load_package, symbolic, tree_map_only


class Aoti(Target):
    name = "aoti"
    title = "AOTInductor"
    keeps_effects = keeps_state = False

    def require(self) -> None:
        usual = {"darwin": "clang++", "win32": "cl"}.get(sys.platform, "g++")  # Inductor looks for no other
        if not shutil.which(os.environ.get("CXX", usual)):
            raise InputError(f"target aoti needs a C++ compiler: install {usual}, or name one in CXX")

    def objection(self, node: Any) -> str | None:
        predicate = symbolic(node.args[0].meta.get("val")) if operator_of(node) == "cond" else None
        reads_value = predicate is not None and any(map(is_unbacked, predicate.free_symbols))
        return "a predicate that is a number read from a tensor" if reads_value else None

    def load(self, exported: ExportedProgram, lowered: ExportedProgram) -> Deployed:
        self.screen(lowered)  # a failed build takes as long as a good one
        with scratch.folder() as folder:
            path = folder / "model.pt2"
            try:
                with anonymous(exported):
                    compile_package(exported, str(path))
                model, package = load_package(str(path)), path.read_bytes()
            except Exception as error:
                raise self.rejection(error, lowered) from None

        def run(*args: Any, **kwargs: Any) -> Any:
            # The compiled code takes its inputs' strides for granted.
            args, kwargs = tree_map_only(torch.Tensor, torch.Tensor.contiguous, (args, kwargs))
            return model(*args, **kwargs)

        return Deployed(run, lambda path: path.write_bytes(package))

    def describe(self) -> str:
        return "the AOTInductor package"
