"""What a repair hands to the library call and to the command."""

from __future__ import annotations

from dataclasses import dataclass, field

from torch import nn

from autofix.reporting.model import Report
from autofix.running.suite import Suite
from autofix.search.engine import Ending
from autofix.streaming.code import StateCode
from autofix.targets.base import Deployed
from autofix.verification.state import State


@dataclass
class Result:
    report: Report
    module: nn.Module | None
    """None unless the report allows it to be handed out."""
    ending: Ending
    suite: Suite
    state: State = field(default_factory=State)
    padded_files: dict[str, str] = field(default_factory=dict)
    """The generated module by its file name; one for each bucket."""
    is_generated: bool = False
    """Whether that module is the result, in place of any patch."""
    buckets: dict[str, Deployed] = field(default_factory=dict)
    state_code: StateCode | None = None
    """Set if the module is a twin of the model, with its state as tensors."""
