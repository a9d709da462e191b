"""Keeps apart the inputs for which an example holds one tensor, as `(x, x)` does.

Export knows a tensor by its identity. The program would silently read one of the inputs in place of the other.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from autofix.diagnose.obstacle import Kind
from autofix.inputs.sample import Sample
from autofix.inputs.shapes import leaf_names
from autofix.rebuild.state import reachable
from autofix.reporting.model import Blocker, Fix, Report
from autofix.search.verdict import decide
from autofix.torch_private import tree_leaves

FIX = "separate-inputs"


def repeats(leaves: list[Any], held: Iterable[Any]) -> list[int]:
    """Return the leaves that are the same tensor as an earlier one, or as one that the model holds."""
    known, found = [*held], []
    for index, leaf in enumerate(leaves):
        if isinstance(leaf, torch.Tensor):
            found += [index] if any(leaf is each for each in known) else []
            known.append(leaf)
    return found


def keep_apart(
    report: Report, model: nn.Module, given: Sample, file: str | None = None, line: int | None = None
) -> bool:
    """Give the report's example a tensor for each input, and list that as a fix. Tell whether it needed that."""
    held = reachable(model)
    if not (found := repeats(given.leaves, held)):
        return False
    example = Sample(report.args, report.kwargs)
    if repeats(example.leaves, held):
        example = example.fresh()
        report.args, report.kwargs = example.args, example.kwargs
    names = ", ".join(f"`{leaf_names(model, given)[index]}`" for index in found)
    message = f"the example gives {names} the tensor of another input or of the model, and export would read only one"
    remedy = "the example is cloned" if file else "export with a clone of each tensor, as `report.args` holds"
    report.blockers.insert(0, Blocker(Kind.MISMATCH.value, message, file, line, pattern=FIX))
    report.fixes.insert(0, Fix(FIX, remedy, file, line))
    if report.verdict == "unchanged":
        decide(report, True)
    return True


def refuse_repeats(module: nn.Module, args: Any, kwargs: Any) -> None:
    """Stop an export with such an example. This is a forward pre-hook, and pickles name it."""
    if not torch.compiler.is_exporting():
        return
    if repeats(tree_leaves((args, kwargs)), (*module.parameters(), *module.buffers())):
        raise ValueError("export would read one input in place of another; pass `report.args`, or clone each tensor")
