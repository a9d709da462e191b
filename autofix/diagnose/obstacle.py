"""A blocker as the engine and the patterns see it: with frames in the patched text, and a sympy condition."""

from __future__ import annotations

import enum
import re
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass, field

import sympy
import torch

from autofix.frames import is_model_code
from autofix.reporting.model import Blocker
from autofix.source.files import FunctionId
from autofix.source.locate import Frame, in_current_text, locate
from autofix.source.patchset import PatchSet
from autofix.source.render import display_path
from autofix.torch_private.causes import Cause
from autofix.torch_private.stacks import RawFrame, parse_stack


class Kind(enum.StrEnum):
    DATA = "data-dependent"
    """Python needs a value that only the tensors know."""
    GUARD = "guard"
    """Export narrowed a size."""
    TRACE = "export-error"
    MISMATCH = "mismatch"
    """The program exports, and then refuses or miscomputes a valid input."""
    TARGET = "target"
    PADDING = "padding"
    STATE = "state"
    """The program would be wrong from the second call on."""


_USUAL_CAUSES = {
    Kind.GUARD: Cause.SIZE_GUARD,
    Kind.MISMATCH: Cause.DIVERGES,
    Kind.TARGET: Cause.REJECTED,
    Kind.PADDING: Cause.REJECTED,
    Kind.STATE: Cause.EFFECT,
}


@dataclass(frozen=True)
class Obstacle:
    kind: Kind
    message: str
    frames: tuple[Frame, ...] = ()
    """The model's own frames, outermost first."""
    condition: sympy.Basic | None = None
    """For a guard, over the names of the dynamic dimensions."""
    sizes: Mapping[FunctionId, Mapping[str, sympy.Basic]] = field(default_factory=dict)
    """For each function on the stack, the traced value of its variables and their axes."""
    is_torchs_own: bool = False
    """True if an operator asked for the condition, and not a test in the model's code."""
    excludes_valid_input: bool = True
    """False for a guard that no fuzzed input violates."""
    is_restated: bool = False
    """True for a guard that decomposing added, by keeping one side of a `max` or `min` in an earlier guard."""
    is_from_cache: bool = False
    """True for a guard that Dynamo added, by comparing a call of a control-flow operator with an earlier one."""
    twins: frozenset[str] = frozenset()
    """The dimensions that the same operation also narrows, or that are in the condition which export cannot decide."""
    sources: tuple[Frame, ...] = ()
    """Where the model made what fails later: a remainder in the condition, or a tensor with other strides."""
    cause: Cause = Cause.UNKNOWN
    """If it is not given, the one that the kind implies."""
    operator: str = ""
    """The ATen operator that the target rejects, or the function of `nn.functional` that asks about the data."""

    def __post_init__(self) -> None:
        if self.cause is Cause.UNKNOWN:
            object.__setattr__(self, "cause", _USUAL_CAUSES.get(self.kind, Cause.UNKNOWN))

    @property
    def pins_a_size(self) -> bool:
        condition = self.condition
        if not isinstance(condition, sympy.Eq) or not condition.rhs.is_number:
            return False
        # A derived size of 0 or 1 is one of torch's special cases, not a pin.
        return bool(condition.lhs.is_Symbol or (condition.rhs > 1 and "Mod" not in str(condition.lhs)))

    def condition_text(self, variables: Container[str] | None = None) -> str | None:
        """Return the condition as code, with sizes named by the `variables` that hold them, or else by any."""
        if self.condition is None:
            return None
        names = self.sizes.get(self.frames[-1].function, {}) if self.frames else {}
        named = self.condition
        for name, value in sorted(names.items(), key=lambda item: (-sympy.count_ops(item[1]), len(item[0]))):
            if isinstance(value, sympy.Expr) and (variables is None or name.partition(".")[0] in variables):
                named = named.xreplace({value: sympy.Symbol(name)})
        if isinstance(named, sympy.Rel):
            return f"{named.lhs} {named.rel_op} {named.rhs}"
        return None if named == self.condition and named.is_Symbol else str(named)

    def public(self, patches: PatchSet, pattern: str | None = None) -> Blocker:
        """Return the blocker in terms of the user's own files, with nothing that a fix generated."""
        if not self.frames:
            return Blocker(self.kind.value, self.message, expression=self.condition_text(), pattern=pattern)
        frame = self.frames[-1]
        patch = patches.patch(frame.function.path)
        line = patch.original_line(frame.line)
        text = patch.original.lines[line - 1].rstrip()
        owner = patch.original.function_at(line)
        words = set(re.findall(r"\w+", patch.original.function_text(owner))) if owner else set()
        return Blocker(
            self.kind.value,
            self.message,
            display_path(frame.function.path),
            line,
            *_columns(frame, patch.patched.lines[frame.line - 1].rstrip(), text),
            text,
            self.condition_text(words),
            _stack(self.frames, patches),
            pattern,
        )


def _columns(frame: Frame, ran: str, own: str) -> tuple[int | None, int | None]:
    """Find the frame's span of the line that ran in the user's own line, counted from 1."""
    if frame.column is None or frame.end_column is None:
        return None, None
    end = frame.end_column if frame.end_line == frame.line else None
    marked = ran.encode()[frame.column : end].decode(errors="ignore")
    if ran.strip() == own.strip():
        start = len(ran.encode()[: frame.column].decode(errors="ignore")) + len(own) - len(ran)
    elif found := re.search(rf"(?<!\w){re.escape(marked)}(?!\w)", own):
        start = found.start()
    else:
        return None, None
    return start + 1, start + 1 + len(marked)


def _stack(frames: Iterable[Frame], patches: PatchSet) -> tuple[str, ...]:
    places: list[str] = []
    for frame in frames:
        patch = patches.patch(frame.function.path)
        line, function = patch.original_line(frame.line), frame.function
        if function not in patch.original.functions:
            # A generated function is part of the one that it stands in, and the call of it is not the user's.
            function = patch.original.function_at(line) or function
            del places[-1:]
        places.append(f"{display_path(function.path)}:{line} in {function.qualname.rpartition('.')[2]}")
    return tuple(places)


class StaleCode(Exception):
    """The patched model still ran the old version of an edited function."""


def model_frames(stack: Iterable[RawFrame], patches: PatchSet) -> tuple[Frame, ...]:
    frames = []
    for filename, line, end_line, column, end_column in stack:
        if is_model_code(filename) and (found := locate(filename, line, end_line, column, end_column)):
            current = in_current_text(found, filename, patches)
            if current is None:
                raise StaleCode(f"{found.function.qualname} is called in a way that a patch cannot redirect")
            frames.append(current)
    return tuple(dict.fromkeys(frames))


def node_frames(node: torch.fx.Node, patches: PatchSet) -> tuple[Frame, ...]:
    """Return the model's frames that led to an operator of a program."""
    return model_frames(parse_stack(node.meta.get("stack_trace") or ""), patches)
