"""Repairs PyTorch models that torch.export rejects, and fuzzes the result against the original."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from autofix.errors import InputError, RepairError
from autofix.reporting.model import Blocker, Fix, Mismatch, Report

if TYPE_CHECKING:
    from autofix.api import check, compile_backend, pad, repair, report, trim, verify

__version__ = "0.4.0"
__all__ = [
    "Blocker",
    "Fix",
    "InputError",
    "Mismatch",
    "RepairError",
    "Report",
    "check",
    "compile_backend",
    "pad",
    "repair",
    "report",
    "trim",
    "verify",
]


def __getattr__(name: str) -> Any:
    # Importing torch takes seconds, and `autofix --help` must not.
    if name in __all__:
        from autofix import api

        return getattr(api, name)
    raise AttributeError(f"module 'autofix' has no attribute {name!r}")
