"""Records guards, unbacked sizes and the stacks of nodes while torch exports."""

from __future__ import annotations

import contextlib
import enum
import sys
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import FrameType, SimpleNamespace
from typing import Any
from unittest import mock

import sympy
import torch
from torch._dynamo.variables import BuiltinVariable, SymNodeVariable, TensorVariable
from torch._export import non_strict_utils
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.fx.experimental import symbolic_shapes
from torch.utils._sympy.functions import Mod, PythonMod

from autofix.deadline import check_time
from autofix.frames import is_model_code
from autofix.torch_private import is_unbacked, symbolic
from autofix.torch_private.contexts import keeping_torch_function, leaving_vmap
from autofix.torch_private.stacks import RawFrame, live_stack, raw_frame, running_function

_TERMS_PER_NODE = 5
"""sympy takes as long over this many terms of a guard as export takes to trace a node."""
_COMPARISONS = ("__eq__", "__ne__", "__lt__", "__le__", "__gt__", "__ge__")
_CANCELLING = ("__add__", "__radd__", "__sub__", "__rsub__", "__mul__", "__rmul__")


@dataclass(frozen=True)
class Guard:
    """A condition on input sizes that export took for granted, and the stack at that moment."""

    expression: sympy.Basic
    stack: list[RawFrame]


class Departure(enum.Enum):
    """How a trace may differ from Python, and leave no sign of that in the program."""

    SETTLED = "export settles this by algebra, which does not hold for every float"
    SWAPPED = "export drops an assignment to `.data`; assign to the variable, or write in place with `copy_`"
    INVERTED = "inside a branch or loop operator, export computes `min` where the code says `max`"
    """Dynamo does not know the builtin once non-strict export has replaced it."""
    REDUCED = "export gives `min` and `max` of these items another meaning for NaN"
    TRANSLATED = "Dynamo translates numpy here, and not every function keeps its meaning"


def _is_in_a_body(frame: FrameType) -> bool:
    """Tell whether a branch or loop operator runs its graph on the program's own sizes.

    Dynamo traces that graph with other symbols of the same names, and `_merge_output` makes the sizes of the results.
    """
    codes = [each.f_code for each, _ in traceback.walk_stack(frame)]
    if any(code.co_name == "_merge_output" or code.co_filename.endswith("symbolic_convert.py") for code in codes):
        return False
    return any(code.co_filename.endswith(("cond.py", "while_loop.py")) for code in codes)


def _is_outermost(frame: FrameType) -> bool:
    return not any("higher_order_ops" in each.f_code.co_filename for each, _ in traceback.walk_stack(frame))


class ExportWatch:
    """Collects what export's own errors leave out: guards with their stacks, and the input behind each symbol."""

    def __init__(self) -> None:
        self.checkpoint: Callable[[], None] = lambda: None
        """Called after each guard and each traced operation. It may raise to end the export."""
        self.remainders: dict[RawFrame, set[sympy.Basic]] = defaultdict(set)
        """Where the model's code took `%` of a traced size, with that size's symbols."""
        self.guards: list[Guard] = []
        self.inner_guards: list[Guard] = []
        """Those on other symbols, such as the ones that a branch or loop body is traced with."""
        self.assertions: dict[sympy.Eq, list[RawFrame]] = {}
        """Where export left an equality of unbacked sizes for the program to check, by that equality."""
        self.branch_checks: dict[sympy.Basic, list[RawFrame]] = {}
        """The same for any condition in a branch or loop operator, by the condition."""
        self.outer_checks: dict[sympy.Basic, list[RawFrame]] = {}
        """The same for a condition on a single size, outside those operators."""
        self.unbacked: dict[str, list[RawFrame]] = {}
        """Where each unbacked size was made."""
        self.undecided: list[list[RawFrame]] = []
        """Where export could not decide a condition. If it went on, the model caught the error."""
        self.unhinted: dict[sympy.Basic | None, sympy.Basic] = {}
        """The last such condition, by the form in its error, which has the example's sizes filled in."""
        self.undecided_in = ""
        """The function of `torch.nn.functional` that asked for it, if any."""
        self.departures: list[tuple[Departure, list[RawFrame]]] = []
        self.axes: dict[sympy.Basic, tuple[int, int]] = {}
        """Symbol to input leaf and axis."""
        self.work = 0
        """How much has been traced: one for each node, and one for every few terms of a guard."""
        self._environment: Any = None

    def note_inputs(self, leaves: list[Any]) -> None:
        for index, leaf in enumerate(leaves):
            for axis, size in enumerate(leaf.shape if isinstance(leaf, torch.Tensor) else [leaf]):
                if isinstance(size, torch.SymInt) and isinstance(size.node._expr, sympy.Symbol):
                    self.axes.setdefault(size.node._expr, (index, axis))
                    self._environment = size.node.shape_env

    def noting_fakes_of(self, leaves: list[Any]) -> contextlib.AbstractContextManager[Any]:
        """Note these inputs as Dynamo makes them symbolic. It would trace a hook, and not run it."""
        convert = FakeTensorMode.from_tensor

        def from_tensor(mode: Any, tensor: torch.Tensor, **kwargs: Any) -> Any:
            fake = convert(mode, tensor, **kwargs)
            if self._environment in (None, mode.shape_env):
                self.note_inputs([fake if leaf is tensor else None for leaf in leaves])
            return fake

        return mock.patch.object(FakeTensorMode, "from_tensor", from_tensor)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        log_guard = symbolic_shapes.ShapeEnv._log_guard
        # The frames outside this block belong to whoever called autofix, and are never to be patched.
        depth = len(traceback.extract_stack()) - 2

        def record(environment: Any, prefix: str, guard: sympy.Basic, forcing_spec: bool) -> None:
            # In another environment the same names mean other sizes.
            is_own = self._environment in (None, environment)
            if "suppressed" not in prefix and not any(map(is_unbacked, guard.free_symbols)):
                (self.guards if is_own else self.inner_guards).append(
                    Guard(guard, live_stack(sys._getframe(1), depth, below_replayed=True))
                )
            elif "runtime_assert" in prefix:
                caller = sys._getframe(1)
                if isinstance(guard, sympy.Eq) and guard not in self.assertions:
                    self.assertions[guard] = live_stack(caller, depth)
                if guard not in self.branch_checks and _is_in_a_body(caller):
                    self.branch_checks[guard] = live_stack(caller, depth)
                elif len(guard.free_symbols) == 1 and guard not in self.outer_checks and _is_outermost(caller):
                    self.outer_checks[guard] = live_stack(caller, depth)
            self.work += 1 + sum(1 for _ in sympy.preorder_traversal(guard)) // _TERMS_PER_NODE
            log_guard(environment, prefix, guard, forcing_spec)
            self.checkpoint()

        modulo = torch.SymInt.__mod__

        def record_remainder(size: torch.SymInt, divisor: Any) -> torch.SymInt:
            if is_model_code((caller := sys._getframe(1)).f_code.co_filename):
                self.remainders[raw_frame(caller)] |= size.node.expr.free_symbols
            return modulo(size, divisor)

        make_error = symbolic_shapes.ShapeEnv._make_data_dependent_error

        def record_undecided(environment: Any, hinted: Any, condition: Any, **kwargs: Any) -> Any:
            self.undecided.append(live_stack(sys._getframe(1), depth))
            self.unhinted = {hinted: condition} if environment is self._environment else {}
            self.undecided_in = running_function(sys._getframe(1))
            return make_error(environment, hinted, condition, **kwargs)

        create = symbolic_shapes.ShapeEnv.create_unbacked_symint

        def record_unbacked(environment: Any, *args: Any, **kwargs: Any) -> Any:
            size = create(environment, *args, **kwargs)
            self.unbacked.setdefault(str(size), live_stack(sys._getframe(1), depth))
            return size

        def node_stack() -> traceback.StackSummary:
            """Export would read every frame, and keep only those named `forward`. A node may come from any function."""
            check_time()
            self.work += 1
            self.checkpoint()
            # With its own frame the list would be a cycle, and export goes wrong if traced values outlive their calls.
            frames = list(traceback.walk_stack(sys._getframe(1)))[::-1][depth:]
            own = [(frame.f_code, line) for frame, line in frames if is_model_code(frame.f_code.co_filename)]
            return traceback.StackSummary(traceback.FrameSummary(x.co_filename, line, x.co_name) for x, line in own)

        captured = SimpleNamespace(extract=lambda: SimpleNamespace(summary=node_stack))
        with (
            leaving_vmap(),
            keeping_torch_function(),
            self._noting_departures(depth),
            # Dynamo switches this off for the whole process, which would hide it from later exports.
            mock.patch.object(
                torch.distributions.Distribution, "_validate_args", torch.distributions.Distribution._validate_args
            ),
            mock.patch.object(symbolic_shapes.ShapeEnv, "_log_guard", record),
            mock.patch.object(symbolic_shapes.ShapeEnv, "_make_data_dependent_error", record_undecided),
            mock.patch.object(symbolic_shapes.ShapeEnv, "create_unbacked_symint", record_unbacked),
            mock.patch.object(torch.SymInt, "__mod__", record_remainder),
            mock.patch.object(torch.fx.proxy, "CapturedTraceback", captured),
            mock.patch.object(torch.fx.proxy.TracerBase, "_filter_traceback_frames", lambda _, x: x, create=True),
        ):
            yield

    @contextlib.contextmanager
    def _noting_departures(self, depth: int) -> Iterator[None]:
        def note(departure: Departure) -> None:
            self.departures.append((departure, live_stack(sys._getframe(2), depth)))

        def recording_settled(operator: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
            def call(left: Any, right: Any) -> Any:
                result = operator(left, right)
                if sys._getframe(1).f_code is SymNodeVariable.create.__code__:  # 2.11 compares a number with itself
                    return result
                is_removed = result is not NotImplemented and (_floats_in(left) | _floats_in(right)) - _floats_in(
                    result
                )
                if is_removed or _compares_remainder(result):
                    note(Departure.SETTLED)
                return result

            return call

        methods: dict[str, Any] = {x: recording_settled(getattr(torch.SymFloat, x)) for x in _COMPARISONS + _CANCELLING}

        data: Any = torch.Tensor.data

        def record_swap(tensor: torch.Tensor, value: torch.Tensor) -> None:
            if is_model_code(sys._getframe(1).f_code.co_filename) and _place_of(tensor) != _place_of(value):
                note(Departure.SWAPPED)
            data.__set__(tensor, value)

        choose = BuiltinVariable._call_min_max_binary

        def record_inverted(builtin: Any, tracer: Any, *operands: Any) -> Any:
            is_traced = not all(each is None or each.is_python_constant() for each in operands)
            if is_traced and builtin.fn.__name__ == "max" and builtin.fn is not max:
                note(Departure.INVERTED)
            return choose(builtin, tracer, *operands)

        extreme, extreme_in_dynamo = non_strict_utils._tensor_min_max, BuiltinVariable._call_min_max_seq

        def record_reduced(*args: Any, **kwargs: Any) -> Any:
            result = extreme(*args, **kwargs)
            if len(args) == 1 and "key" not in kwargs and _is_traced_float(result):
                note(Departure.REDUCED)
            return result

        def record_reduced_in_dynamo(*args: Any) -> Any:
            result = extreme_in_dynamo(*args)
            if hasattr(result, "proxy") and _is_traced_float(result.proxy.node.meta.get("example_value")):
                note(Departure.REDUCED)
            return result

        to_numpy = TensorVariable.method_numpy

        def record_translated(*args: Any, **kwargs: Any) -> Any:
            note(Departure.TRANSLATED)
            return to_numpy(*args, **kwargs)

        with (
            mock.patch.object(TensorVariable, "method_numpy", record_translated),
            mock.patch.multiple(torch.SymFloat, **methods),
            mock.patch.object(FakeTensor, "data", property(data.__get__, record_swap)),
            mock.patch.object(BuiltinVariable, "_call_min_max_binary", record_inverted),
            mock.patch.object(BuiltinVariable, "_call_min_max_seq", record_reduced_in_dynamo),
            mock.patch.object(non_strict_utils, "_tensor_min_max", record_reduced),
        ):
            yield


def _floats_in(value: Any) -> set[sympy.Basic]:
    """Return the floats from tensors that a traced number depends on."""
    return {x for x in getattr(symbolic(value), "free_symbols", ()) if is_unbacked(x) and not x.is_integer}


def _is_traced_float(value: Any) -> bool:
    return value.is_floating_point() if isinstance(value, torch.Tensor) else bool(_floats_in(value))


def _compares_remainder(value: Any) -> bool:
    """Export bounds `v % 1` as it would for integers, and so takes it for 0."""
    remainders = value.node.expr.atoms(PythonMod, Mod) if isinstance(value, torch.SymBool) else ()
    return any(each.free_symbols & _floats_in(value) for each in remainders)


def _place_of(tensor: torch.Tensor) -> tuple[int, str]:
    """Return the tensor's memory, and as text its place there. Comparing traced sizes would add guards."""
    with torch._C.DisableTorchFunction():
        return tensor.untyped_storage()._cdata, str((tensor.shape, tensor.stride(), tensor.storage_offset()))
