"""Makes live modules from a patch set."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from types import FunctionType

from torch import nn

from autofix.rebuild.calls import CallGraph
from autofix.rebuild.clones import Instrumentation
from autofix.rebuild.modules import install
from autofix.rebuild.stored import StorableClones
from autofix.source.files import FunctionId
from autofix.source.locate import function_of
from autofix.source.patchset import PatchSet


class Builder:
    """Modules from one builder share their clones."""

    def __init__(
        self,
        copy_original: Callable[[], nn.Module],
        calls: CallGraph,
        patches: PatchSet,
        instrumentation: Instrumentation | None = None,
    ) -> None:
        instrumentation = instrumentation or Instrumentation()
        changed = patches.edited_functions() | set(_with_relatives(instrumentation.functions, patches))
        self._copy_original = copy_original
        self.clones = StorableClones(patches, calls.routes_to(changed), instrumentation)

    def build(self, onto: nn.Module | None = None) -> nn.Module:
        module = self._copy_original() if onto is None else onto
        return install(module, self.clones) if self.clones.routes else module

    def edited(self) -> list[tuple[FunctionId, FunctionType]]:
        """Return the live functions that the patches change. A built module must have run, to find them all."""
        changed = self.clones.patches.edited_functions()
        found = ((function_of(function.__code__), function) for function in self.clones.originals())
        return [(key, function) for key, function in found if key is not None and key in changed]


def _with_relatives(functions: Iterable[FunctionId], patches: PatchSet) -> Iterable[FunctionId]:
    """With the functions around them and inside them: a decorator's wrapper outlives the call that made it."""
    for key in functions:
        for other in patches.source(key.path).functions:
            if (
                other == key
                or key.qualname.startswith(other.qualname + ".")
                or other.qualname.startswith(key.qualname + ".")
            ):
                yield other
