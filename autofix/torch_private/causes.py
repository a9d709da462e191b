"""The one classifier of torch's errors."""

from __future__ import annotations

import enum
import re
import traceback
from collections.abc import Iterable

import sympy
from torch.fx.experimental import symbolic_shapes

from autofix.errors import error_chain, first_sentences
from autofix.torch_private.stacks import below_model, error_stack


def undecided_condition(error: BaseException, symbols: Iterable[sympy.Basic] = ()) -> sympy.Basic | None:
    """What export could not decide because it depends on tensor values."""
    # Dynamo's check of its own guards leaves only the text.
    if found := re.search(
        r"Guard fail reason: .*? data-dependent expression ([\w\s+*<>=(),-]+?) \(unhinted", str(error)
    ):
        return sympy.sympify(found[1], locals={str(symbol): symbol for symbol in symbols})
    for link in error_chain(error):
        if isinstance(link, symbolic_shapes.GuardOnDataDependentSymNode):
            return link.cond
    return None


class Cause(enum.Enum):
    """Why the model is blocked, in more detail than the `Kind` that a report shows."""

    NEEDS_BOOL = enum.auto()
    """Python tests a condition that depends on tensor values."""
    NEEDS_LENGTH = enum.auto()
    """Python counts or iterates over a tensor whose size is unbacked."""
    NEEDS_NUMBER = enum.auto()
    """Python needs any other int or float that depends on tensor values."""
    OPERATOR_GUARD = enum.auto()
    """An operator asks a question about a size, backed or unbacked."""
    SIZE_GUARD = enum.auto()
    """The model's own code pins or tests a dynamic size."""
    EFFECT = enum.auto()
    """A branch or loop body writes to something outside itself, or a call leaves state that export drops."""
    ALIASING = enum.auto()
    """Two inputs or outputs of a branch or loop body share memory."""
    CARRIED_METADATA = enum.auto()
    """An iteration may change the shape, dtype or strides of a carried value."""
    UNLIKE_RESULTS = enum.auto()
    """One branch gives a tensor or a number where the other gives None, or another container."""
    UNBACKED_STRIDES = enum.auto()
    """A branch gives a tensor with an unbacked size in its strides, which `torch.cond` cannot merge."""
    STORED_CONSTANT = enum.auto()
    """The graph of a branch or loop body holds a constant tensor, which cannot be decomposed."""
    CHECK_INSIDE = enum.auto()
    """An operator in a branch or loop body checks its own result, as `linalg.inv` does, which cannot be decomposed."""
    MATH_INSIDE = enum.auto()
    """A branch or loop body applies `math.sin` or its kin to a traced number, which no program may hold."""
    FAKE_CALL = enum.auto()
    """An operator fails on Dynamo's fake tensors, as `.item()` of a view may in a loop body."""
    PENDING_UNBACKED = enum.auto()
    """An operator makes an unbacked size that none of its results has."""
    UNTRACED = enum.auto()
    """The model makes a tensor without an operator that export sees, as `.data` and autograd do."""
    STRIDES = enum.auto()
    """A view takes the strides of the example for granted."""
    CAUGHT_CALL = enum.auto()
    """The model catches an error that a submodule's call raised, and export loses track of which module runs."""
    REJECTED = enum.auto()
    """The target, or the padding pass, does not take an operator."""
    DIVERGES = enum.auto()
    """The program exports, and differs from the original on a valid input."""
    EXPORT_BRANCH = enum.auto()
    """It differs because the model asks whether it is being exported, and then computes something else."""
    UNKNOWN = enum.auto()

    @property
    def is_illegal_inside(self) -> bool:
        """Tell whether the same code would trace outside a branch or loop."""
        return self in (Cause.ALIASING, Cause.CARRIED_METADATA, Cause.STORED_CONSTANT, Cause.PENDING_UNBACKED)


_PHRASES = (
    ("same metadata", Cause.CARRIED_METADATA),
    ("same pytree structure", Cause.UNLIKE_RESULTS),
    ("Unmatched output spec", Cause.UNLIKE_RESULTS),
    ("Pending unbacked", Cause.PENDING_UNBACKED),
    ("FunctionalTensor", Cause.STORED_CONSTANT),
    ("is not in the constants dictionary", Cause.CHECK_INSIDE),
    ("Operator '<function _sym_", Cause.MATH_INSIDE),
    ("input mutation", Cause.EFFECT),
    ("side effect", Cause.EFFECT),
    ("aliasing", Cause.ALIASING),
    ("found a fake tensor in the exported program constant", Cause.UNTRACED),
    ("elem.device.type must be 'meta'", Cause.UNTRACED),
    ("Unexpected key _export_root", Cause.CAUGHT_CALL),
    ("fake tensor", Cause.FAKE_CALL),
)
"""torch raises these as the same few classes, so only the text tells them apart. The first match counts."""


def cause_of(error: BaseException) -> Cause:
    """Classify an error of `torch.export.export` or `run_decompositions`."""
    chain, stack = error_chain(error), error_stack(error)
    if any(isinstance(link, symbolic_shapes.ConstraintViolationError) for link in chain):
        return Cause.SIZE_GUARD
    if (condition := undecided_condition(error)) is not None:
        if any(frame.name == "__iter__" for frame in traceback.extract_tb(error.__traceback__)):
            return Cause.NEEDS_LENGTH
        # `bool(tensor)` and `int(tensor)` pass through export's modes too, but reach no operator.
        if any(frame[0].endswith(("_ops.py", "fake_tensor.py")) for frame in below_model(stack)):
            return Cause.OPERATOR_GUARD
        if isinstance(condition, sympy.Rel | sympy.logic.boolalg.BooleanFunction | sympy.logic.boolalg.BooleanAtom):
            return Cause.NEEDS_BOOL
        return Cause.NEEDS_LENGTH if re.search(r"Size-like symbols: u\d", str(error)) else Cause.NEEDS_NUMBER
    if any("data-dependent" in str(getattr(link, "gb_type", "")).lower() for link in chain):
        return Cause.NEEDS_BOOL
    if re.search(r"call_function cond\(.*: got KeyError\(|output stride is not a simple", str(error)):
        return Cause.UNBACKED_STRIDES
    text = ".".join(_key_lines(error))[:400]
    return next((cause for phrase, cause in _PHRASES if phrase in text), Cause.UNKNOWN)


def is_failed_check(error: BaseException) -> bool:
    """Tell whether a program stopped at a run-time check, and not in an operator or at a guard on its inputs."""
    return str(error).startswith("Runtime assertion failed")


def _key_lines(error: BaseException) -> list[str]:
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    if lines and lines[0].startswith("This higher order operator"):
        lines = lines[1:]
    explanation = [line.removeprefix("Explanation:") for line in lines if line.startswith("Explanation:")]
    return lines[:1] + explanation[:1]


def summary(error: BaseException) -> str:
    """Return the class of an error and the sentences of its text that say what happened."""
    text = ".".join(_key_lines(error))
    # Dynamo quotes the operator's own error.
    if inner := re.search(r"\): got \w+\(['\"](.*?)(\\n|['\"]\)$)", str(error), re.MULTILINE):
        text = inner[1]
    elif text.startswith("The following operation failed"):  # TorchScript puts it last
        text = str(error).strip().splitlines()[-1].partition("Error: ")[2] or text
    return f"{type(error).__name__}: {first_sentences(text)}"
