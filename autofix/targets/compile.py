"""`torch.compile(fullgraph=True)`: the module itself must trace without a graph break."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from autofix.rebuild.state import Snapshot
from autofix.targets.base import Deployed, Exported, Target
from autofix.torch_private.contexts import many_recompiles

BACKEND = "aot_eager"


class Compile(Target):
    name = "compile"
    title = "torch.compile"
    suffix = None
    keeps_effects = keeps_state = False
    tracing_test = "torch.compiler.is_compiling()"

    def deploy(self, exported: Exported) -> Deployed:
        self.close()
        module = exported.build()
        compiled: Callable[..., Any] = torch.compile(module, fullgraph=True, backend=BACKEND)
        state = Snapshot(module)

        def run(*args: Any, **kwargs: Any) -> Any:
            state.restore()
            with many_recompiles(), torch.no_grad():
                return compiled(*args, **kwargs)

        run(*exported.example.args, **exported.example.kwargs)
        return Deployed(run, lambda path: None)

    def close(self) -> None:
        # The versions compiled for fuzzed sizes would count against the user's own limit of recompiles.
        torch.compiler.reset()

    def describe(self) -> str:
        return f"{super().describe()}; the module under torch.compile(fullgraph=True, backend={BACKEND!r})"
