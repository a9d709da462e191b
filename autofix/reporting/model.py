"""What a run found, as plain data."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass, field
from typing import Any, Literal

from autofix.reporting.sharing import shareable
from autofix.reporting.text import blocker_text, report_text

FORMAT_VERSION = 1
Verdict = Literal["unchanged", "verified", "inconclusive", "refused"]


@dataclass(frozen=True)
class Blocker:
    """Positions refer to the original file and count from 1."""

    kind: str
    message: str
    file: str | None = None
    line: int | None = None
    column: int | None = None
    end_column: int | None = None
    source: str = ""
    expression: str | None = None
    """The condition that export could not settle, in the model's own names."""
    stack: tuple[str, ...] = ()
    pattern: str | None = None
    """The pattern that removes it, if one does."""

    def __str__(self) -> str:
        return blocker_text(self)


@dataclass(frozen=True)
class Fix:
    pattern: str
    summary: str
    file: str | None = None
    line: int | None = None

    def __str__(self) -> str:
        return f"{f'{self.file}:{self.line}: ' if self.file else ''}{self.summary} [{self.pattern}]"


@dataclass(frozen=True)
class Mismatch:
    stage: str
    inputs: dict[str, str]
    """The smallest failing input found: shapes, and values where they are few."""
    output: str
    problem: str
    error: float | None = None
    tolerance: float | None = None
    fix: Fix | None = None
    args: tuple[Any, ...] = field(default=(), repr=False, compare=False)
    kwargs: dict[str, Any] = field(default_factory=dict, repr=False, compare=False)
    holds_example_data: bool = False
    """Whether it fails only with values from the user's examples. `inputs` then gives only their shapes."""
    submodule: str | None = None
    """For a rewrite in Python: the first submodule, of those that both models have, whose results differ."""

    def __str__(self) -> str:
        inputs = ", ".join(f"{name}: {value}" for name, value in self.inputs.items())
        cause = f"\n  caused by: {self.fix}" if self.fix else ""
        cause += f"\n  first differs in: {self.submodule}" if self.submodule else ""
        return f"{self.stage}: {self.output} {self.problem}\n  smallest input: {inputs}{cause}"


@dataclass(frozen=True)
class BranchCount:
    """On how many inputs a rewritten test came out each way, or a rewritten loop ran once and more than once."""

    file: str
    line: int
    source: str
    outcomes: dict[str, int]


@dataclass(frozen=True)
class InputResult:
    """How closely one input agreed, relative to the size of the output."""

    sizes: dict[str, int]
    error: float


@dataclass
class Report:
    verdict: Verdict
    reason: str = ""
    fixes: list[Fix] = field(default_factory=list)
    blockers: list[Blocker] = field(default_factory=list)
    """Every blocker met, in order. One without a `pattern` remains."""
    declined: dict[str, str] = field(default_factory=dict)
    mismatch: Mismatch | None = None
    assumptions: list[str] = field(default_factory=list)
    relations: list[str] = field(default_factory=list)
    maxima: list[str] = field(default_factory=list)
    """With padded sizes: the bound that each one is padded to."""
    notes: list[str] = field(default_factory=list)
    branches: list[BranchCount] = field(default_factory=list)
    examples: int = 0
    size_ranges: dict[str, tuple[int, int]] = field(default_factory=dict)
    largest_errors: dict[str, float] = field(default_factory=dict)
    """By device and dtype, relative to the size of the output."""
    verified_on: str = ""
    diff: str = ""
    dynamic_shapes_code: str = ""
    dynamic_shapes: Any = None
    exported_program: Any = field(default=None, repr=False)
    errors_by_size: tuple[InputResult, ...] = field(default=(), repr=False)
    declared_ranges: dict[str, tuple[int, int | None]] = field(default_factory=dict)
    functions: dict[str, int] = field(default_factory=dict)
    """On how many inputs each rewritten function was compared alone."""
    args: tuple[Any, ...] = field(default=(), repr=False, compare=False)
    """With `kwargs`, the example to export with: the caller's own, unless a size of 1 had to grow."""
    kwargs: dict[str, Any] = field(default_factory=dict, repr=False, compare=False)
    initial_state: dict[str, Any] | None = field(default=None, repr=False, compare=False)
    """With state="explicit": what to pass as `state` in a stream's first call."""

    def __bool__(self) -> bool:
        return self.verdict in ("unchanged", "verified")

    def __str__(self) -> str:
        return report_text(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> Report:
        return self

    def __getstate__(self) -> dict[str, Any]:
        # The first two do not pickle, and the example is the user's data. `dynamic_shapes_code` keeps the spec.
        return {**vars(self), "exported_program": None, "dynamic_shapes": None, "args": (), "kwargs": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(vars(Report("refused")), **state)  # fields added since it was stored get their defaults

    def to_dict(self) -> dict[str, Any]:
        """Return the JSON form, which holds no example data and no absolute path."""
        return {"version": FORMAT_VERSION, **_plain(shareable(self))}


def _plain(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        live = ("exported_program", "dynamic_shapes", "args", "kwargs", "initial_state")
        return {
            each.name: _plain(getattr(value, each.name)) for each in dataclasses.fields(value) if each.name not in live
        }
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    return [_plain(item) for item in value] if isinstance(value, list | tuple) else value
