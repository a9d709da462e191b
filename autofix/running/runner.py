"""Runs a module on one input: from fresh state, with a fixed seed, and within limits."""

from __future__ import annotations

import contextlib
import dis
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from autofix.deadline import OutOfTime, check_time, time_limit
from autofix.errors import shortage
from autofix.frames import is_model_code
from autofix.inputs.sample import Sample
from autofix.objects.registry import is_object, outermost, paired
from autofix.rebuild.state import Snapshot, memory_of, reachable
from autofix.running.cost import Cost, TooCostly
from autofix.running.placement import on_device
from autofix.torch_private import (
    TorchDispatchMode,
    tensor_version,
    tree_leaves,
    tree_map,
    tree_map_only,
    written_arguments,
)
from autofix.torch_private.contexts import leaving_vmap

SEED = 0x5A1F_93C7
"""Unlike 0 or 42, no model sets this one itself. That would pass for a program that draws anew in each call."""


class ParameterGuard(TorchDispatchMode):
    """Undoes in-place writes to parameters, which copies of a module share with the original."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self._by_storage = {parameter.untyped_storage().data_ptr(): parameter for parameter in module.parameters()}
        self._saved: dict[torch.Tensor, torch.Tensor] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for tensor in written_arguments(func, args) if hasattr(func, "overloadpacket") else ():
            parameter = self._by_storage.get(tensor.untyped_storage().data_ptr())
            if parameter is not None and parameter not in self._saved:
                self._saved[parameter] = parameter.detach().clone()
        return func(*args, **(kwargs or {}))

    def undo(self) -> list[torch.Tensor]:
        for parameter, saved in self._saved.items():
            parameter.data.copy_(saved)
        return list(self._saved)


@dataclass
class Outcome:
    result: Any = None
    inputs: Sample | None = None
    """The inputs as the call left them."""
    error: BaseException | None = None
    cost: Cost = Cost()
    """If it was metered."""
    consumes: bool = False
    """Whether it changed an input object and returned it. `inputs` then has that object as it was given."""
    rebound: frozenset[int] = frozenset()
    """The leaves of the inputs whose place in an object or container it gave to another tensor."""
    written: frozenset[int] = frozenset()
    """The leaves of the inputs that it wrote to in place."""

    @property
    def is_unknown(self) -> bool:
        """Whether the call was given up, so that it says nothing about the input."""
        return isinstance(self.error, TooCostly | OutOfTime) or bool(self.error and shortage(self.error))

    def rejection(self) -> tuple[str, int] | None:
        """The file and line, if the model's own `raise`, `assert` or `torch._check` ended the call."""
        entry = self.error.__traceback__ if isinstance(self.error, Exception) else None
        place, deliberate = None, False
        while entry:
            code = entry.tb_frame.f_code
            if is_model_code(code.co_filename):
                place = code.co_filename, entry.tb_lineno
                raises = code.co_code[entry.tb_lasti] == dis.opmap["RAISE_VARARGS"] and entry.tb_next is None
                deliberate = raises or bool(
                    entry.tb_next and entry.tb_next.tb_frame.f_code.co_name.startswith("_check")
                )
            entry = entry.tb_next
        return place if deliberate else None


class Runner:
    def __init__(
        self,
        function: Callable[..., Any],
        device: torch.device,
        seconds: float | None,
        written_parameters: bool = False,
    ) -> None:
        self.function, self.device, self.seconds = function, device, seconds
        self._snapshot = Snapshot(function, written_parameters) if isinstance(function, nn.Module) else None
        self.changed: list[Any] = []
        """The state that the last call changed, before it was put back."""
        self.has_written = False
        """Whether any call has changed it."""

    @functools.cached_property
    def held(self) -> set[int]:
        """The ids of what the function holds."""
        return set(map(id, reachable(self.function)))

    def __call__(self, sample: Sample, around: contextlib.AbstractContextManager[Any] | None = None) -> Outcome:
        check_time()
        inputs = sample.to(self.device).fresh()
        leaves = inputs.leaves
        versions = {at: tensor_version(leaf) for at, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)}
        given = inputs.with_leaves(leaves) if outermost((inputs.args, inputs.kwargs)) else None
        try:
            # Unchecked, a sparse tensor with a drawn index that is out of range corrupts memory.
            with self.fresh_state(), torch.no_grad(), leaving_vmap(), torch.sparse.check_sparse_tensor_invariants():
                with time_limit(self.seconds), around or contextlib.nullcontext():
                    result = self.function(*inputs.args, **inputs.kwargs)
                restored = given and _with_returned_restored(inputs, given, result)
                after = restored or replace(inputs)
                rebound = frozenset(at for at, pair in enumerate(zip(leaves, after.leaves)) if _is_rebound(*pair))
                written = frozenset(at for at, version in versions.items() if tensor_version(leaves[at]) != version)
                # The result may be a buffer, which the next call would write to.
                return Outcome(self._detached(result), after, consumes=bool(restored), rebound=rebound, written=written)
        except (Exception, TooCostly) as error:
            return Outcome(error=error)

    def _detached(self, result: Any) -> Any:
        writes = self._snapshot is not None and self._snapshot.has_written_tensors()
        return tree_map_only(torch.Tensor, torch.clone, result) if writes else result

    @contextlib.contextmanager
    def fresh_state(self, seed: int = SEED) -> Iterator[None]:
        on_cuda = self.device.type == "cuda"
        with torch.random.fork_rng(devices=[self.device] if on_cuda else []):
            torch.default_generator.manual_seed(seed)
            if on_cuda:
                with torch.cuda.device(self.device):
                    torch.cuda.manual_seed(seed)
            try:
                with on_device(self.device):
                    yield
            finally:
                self.changed = self._snapshot.restore() if self._snapshot else []
                self.has_written |= bool(self.changed)


def _is_rebound(old: Any, new: Any) -> bool:
    is_other = old is not new and isinstance(old, torch.Tensor) and isinstance(new, torch.Tensor)
    return is_other and old.numel() > 0 and memory_of(old) != memory_of(new)


def _with_returned_restored(inputs: Sample, given: Sample, result: Any) -> Sample | None:
    """Return the inputs with each object as it was given, if the call changed it and all that is new came back."""
    after, before = ((each.args, each.kwargs) for each in (inputs, given))
    returned, earlier = {*map(id, tree_leaves(result))}, dict(zip(map(id, outermost(after)), outermost(before)))
    consumed = {}
    for changed, _ in paired(after, result):
        new = {*map(id, tree_leaves(changed))} - {*map(id, tree_leaves(earlier[id(changed)]))}
        if new and new <= returned:
            consumed[id(changed)] = earlier[id(changed)]
    args, kwargs = tree_map(lambda each: consumed.get(id(each), each), after, is_leaf=is_object)
    return replace(inputs, args=args, kwargs=kwargs) if consumed else None
