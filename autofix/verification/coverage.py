"""Counts how rewritten branches and loops ran, and looks for inputs that reach the rest."""

from __future__ import annotations

import ast
from collections import Counter
from collections.abc import Container, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from autofix.inputs.sample import Sample, Trait
from autofix.observe.probes import probed
from autofix.reporting.model import BranchCount
from autofix.source.files import FunctionId
from autofix.source.patchset import PatchSet
from autofix.source.render import display_path
from autofix.verification.cost import Meter
from autofix.verification.running import Runner
from autofix.verification.stand_ins import untouched
from autofix.verification.suite import OBSERVED, Case, Suite

ENOUGH = 6
"""Inputs wanted for each outcome."""
SEARCH_DRAWS = 1500
REPLAYED_DRAWS = 100
CHEAP_ELEMENTS = 2e6
COUNTED_OPERATIONS = 3e4
"""Past that much work, inputs are counted only while some outcome is rare."""


@dataclass(frozen=True, eq=False)
class Watched:
    """A test, or the first statement of a loop's body, in the code as it stood before its rewrite."""

    patches: PatchSet
    function: FunctionId
    node: ast.expr | ast.stmt
    shown: ast.expr | ast.stmt
    predicate: str = ""
    """The code that a branch operator now takes in place of the test."""
    side: str = ""
    """The name of the function that the operator takes next, unless that is a lambda."""
    is_inherited: bool = False
    """Whether it was rewritten for another model, so that this one need not reach it."""

    @property
    def needed(self) -> tuple[str, ...]:
        return ("true", "false") if isinstance(self.node, ast.expr) else ("repeated",)

    @property
    def question(self) -> tuple[FunctionId, str]:
        """Stays the same while fixes change the code around it."""
        return self.function, ast.dump(self.node)

    def count(self, outcomes: Counter[str]) -> BranchCount:
        patch = self.patches.patch(self.function.path)
        source = ast.unparse(self.shown).splitlines()[0].rstrip(":")
        counts = {**dict.fromkeys(self.needed, 0), **outcomes}
        return BranchCount(display_path(self.function.path), patch.original_line(self.shown.lineno), source, counts)


def truth(value: Any) -> bool | None:
    return None if isinstance(value, torch.Tensor) and value.numel() != 1 else bool(value)


def exercise(suite: Suite, watched: Sequence[Watched], search: bool = True) -> list[Counter[str]]:
    """How many inputs gave each outcome. Inputs found for rare outcomes join the suite."""
    counts: dict[Watched, Counter[str]] = {}
    for patches in dict.fromkeys(each.patches for each in watched):
        counts |= _exercise(suite, patches, [each for each in watched if each.patches is patches], search)
    return [counts[each] for each in watched]


def find_rare_outcomes(suite: Suite, watched: Sequence[Watched]) -> None:
    """Add inputs for them to the suite, unless that was tried before."""
    if not {each.question for each in watched} <= suite.searched:
        exercise(suite, watched)


def _exercise(suite: Suite, patches: PatchSet, watched: list[Watched], search: bool) -> dict[Watched, Counter[str]]:
    visits: Counter[tuple[ast.AST, bool | None]] = Counter()
    nodes = {each.function: [other.node for other in watched if other.function == each.function] for each in watched}

    def see(node: ast.AST, value: Any) -> None:
        visits[node, truth(value) if isinstance(node, ast.expr) else None] += 1

    runner = probed(suite, patches, nodes, see)
    counts: dict[Watched, Counter[str]] = {each: Counter() for each in watched}

    def outcomes(sample: Sample, meter: Meter | None = None, runner: Runner = runner) -> list[tuple[Watched, str]]:
        visits.clear()
        if runner(sample, meter).error is not None:
            return []
        found = []
        for each in watched:
            if isinstance(each.node, ast.expr):
                found += [(each, str(value).lower()) for value in (True, False) if visits[each.node, value]]
            else:
                found.append((each, ("skipped", "once", "repeated")[min(visits[each.node, None], 2)]))
        return found

    def is_rare(found: list[tuple[Watched, str]], enough: int) -> bool:
        return any(outcome in each.needed and counts[each][outcome] < enough for each, outcome in found)

    def remembered(case: Case) -> list[tuple[Watched, str]]:
        keys = {each: (patches, each.node) for each in watched}
        if not all(key in case.took for key in keys.values()):
            found = outcomes(case.sample)
            case.took |= {key: [outcome for at, outcome in found if at is each] for each, key in keys.items()}
        return [(each, outcome) for each, key in keys.items() for outcome in case.took[key]]

    wanted = [(each, outcome) for each in watched for outcome in each.needed]
    cost, budget = suite.reference.cost, suite.reference.budget
    enough, observed = budget.scaled(ENOUGH, 1), budget.scaled(OBSERVED, 3)
    # Cheap ones first, since witnesses are run often.
    cases = sorted(suite.cases, key=lambda case: case.cost.elements > CHEAP_ELEMENTS)
    for done, case in enumerate(dict.fromkeys([*suite.observed, *suite.cheap]) if budget.is_tight else cases):
        is_costly = (
            budget.is_tight or done * cost.operations > COUNTED_OPERATIONS or case.cost.elements > CHEAP_ELEMENTS
        )
        if is_costly and done >= observed and not is_rare(wanted, enough):
            break
        found = remembered(case)
        if is_rare(found, budget.scaled(3, 1)) and case not in suite.observed:
            suite.witnesses.append(case)
        for each, outcome in found:
            counts[each][outcome] += 1

    draws = min(SEARCH_DRAWS, int(6e4 / max(cost.operations, 1)) + 60) if search else 0
    # The same draws would fail in the same way.
    searched = {each.question for each in watched}
    draws *= not searched <= suite.searched
    suite.searched |= searched
    samples, scout, end = suite.more_samples(draws), runner, suite.replay.seconds + budget.seconds
    if budget.is_tight and draws and is_rare(wanted, enough):
        hollow: Any = probed(suite, patches, nodes, see).function
        scout = suite.reference.runner(suite.replay.install(hollow, list(untouched(suite.reference.pristine, hollow))))
        samples = suite.cheap_samples(min(draws, REPLAYED_DRAWS), "search")
    for sample in samples:
        if not is_rare(wanted, enough) or (budget.is_tight and suite.replay.seconds > end):
            break
        if suite.reference.device.type != "cpu" and (
            Trait.STRAY in sample.traits or not suite.reference.accepts(sample)
        ):
            continue
        with suite.replay.metering(budget.usual._replace(operations=max(10 * cost.operations, 5000))) as meter:
            found = outcomes(sample, meter, scout)
        if scout is not runner and is_rare(found, enough):
            # Replayed results need not fit the input, so the real model has the last word.
            with suite.replay.metering(budget.usual) as meter:
                found = outcomes(sample, meter)
        if is_rare(found, enough) and (added := suite.add(sample)):
            suite.witnesses.append(added)
            suite.trace([sample])
            for each, outcome in found:
                counts[each][outcome] += 1
    return counts


def unproven(
    suite: Suite, watched: Sequence[Watched], counts: Sequence[Counter[str]], static: Container[str]
) -> list[str]:
    """What the inputs failed to exercise, each with what to pass as `inputs`. Export made the `static` sizes so."""
    gaps = []
    for each, outcomes in zip(watched, counts):
        if each.is_inherited and not outcomes.keys() - {"skipped"}:
            continue
        branch = each.count(outcomes)
        for outcome in each.needed:
            if not outcomes[outcome] and not outcomes[f"forced {outcome}"]:
                wanted = "runs more than once" if outcome == "repeated" else f"is {outcome}"
                gaps.append(
                    f"pass as inputs= an example for which `{branch.source}` ({branch.file}:{branch.line}) {wanted}"
                )
    for name, (low, high) in suite.ranges().items():
        symbol = suite.shapes.symbols[name]
        if low == high and symbol.low != symbol.high and not (symbol.may_be_static and name in static):
            gaps.append(f"pass as inputs= an example in which {name} is not {low}, or make it static")
    return gaps
