"""Counts how rewritten branches and loops ran, and looks for inputs that reach the rest."""

from __future__ import annotations

import ast
from collections import Counter
from collections.abc import Container, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from autofix.inputs.sample import Sample
from autofix.observe.probes import probed
from autofix.reporting.model import BranchCount
from autofix.running.cost import Meter
from autofix.running.runner import Runner
from autofix.running.stand_ins import untouched
from autofix.running.suite import OBSERVED, Case, Suite
from autofix.source.files import FunctionId
from autofix.source.patchset import PatchSet
from autofix.source.render import display_path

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
    may_be_one_sided: bool = False
    """Whether the rewrite holds as well if the test has one outcome for all sizes."""

    @property
    def needed(self) -> tuple[str, ...]:
        return ("true", "false") if isinstance(self.node, ast.expr) else ("repeated",)

    @property
    def question(self) -> tuple[FunctionId, str]:
        """Stays the same while fixes change the code around it."""
        return self.function, ast.dump(self.node)

    def count(self, outcomes: Counter[str]) -> BranchCount:
        patch = self.patches.patch(self.function.path)
        line = patch.original_line(self.shown.lineno)
        source, own = ast.unparse(self.shown).splitlines()[0].rstrip(":"), patch.original.lines[line - 1].strip()
        start, end = patch.patched.span(self.shown)
        if patch.patched.text[start:end].splitlines()[0] not in own:  # an earlier fix wrote it
            source = own.rstrip(":")
        counts = {**dict.fromkeys(self.needed, 0), **outcomes}
        return BranchCount(display_path(self.function.path), line, source, counts)


def truth(value: Any) -> bool | None:
    return None if isinstance(value, torch.Tensor) and value.numel() != 1 else bool(value)


def exercise(suite: Suite, watched: Sequence[Watched]) -> list[Counter[str]]:
    """How many inputs gave each outcome. Inputs found for rare outcomes join the suite."""
    counts: dict[Watched, Counter[str]] = {}
    for patches in dict.fromkeys(each.patches for each in watched):
        tally = _Tally(suite, patches, [each for each in watched if each.patches is patches])
        tally.count_cases()
        tally.search()
        counts |= tally.counts
    return [counts[each] for each in watched]


def find_rare_outcomes(suite: Suite, watched: Sequence[Watched]) -> None:
    """Add inputs for them to the suite, unless that was tried before."""
    if not {each.question for each in watched} <= suite.searched:
        exercise(suite, watched)


Outcomes = list[tuple[Watched, str]]


class _Tally:
    """Counts the outcomes of tests and loops that all stand in one version of the code."""

    def __init__(self, suite: Suite, patches: PatchSet, watched: list[Watched]) -> None:
        self._suite, self._patches, self._watched = suite, patches, watched
        self.counts: dict[Watched, Counter[str]] = {each: Counter() for each in watched}
        self._visits: Counter[tuple[ast.AST, bool | None]] = Counter()
        self._wanted = [(each, outcome) for each in watched for outcome in each.needed]
        self._enough = suite.reference.budget.scaled(ENOUGH, 1)
        self._runner = self._probed()

    def _probed(self) -> Runner:
        watched, visits = self._watched, self._visits
        nodes = {
            each.function: [other.node for other in watched if other.function == each.function] for each in watched
        }

        def see(node: ast.AST, value: Any) -> None:
            visits[node, truth(value) if isinstance(node, ast.expr) else None] += 1

        return probed(self._suite, self._patches, nodes, see)

    def _outcomes(self, runner: Runner, sample: Sample, meter: Meter | None = None) -> Outcomes:
        self._visits.clear()
        if runner(sample, meter).error is not None:
            return []
        found = []
        for each in self._watched:
            if isinstance(each.node, ast.expr):
                found += [(each, str(value).lower()) for value in (True, False) if self._visits[each.node, value]]
            else:
                found.append((each, ("skipped", "once", "repeated")[min(self._visits[each.node, None], 2)]))
        return found

    def _remembered(self, case: Case) -> Outcomes:
        keys = {each: (self._patches, each.node) for each in self._watched}
        if not all(key in case.took for key in keys.values()):
            found = self._outcomes(self._runner, case.sample)
            case.took |= {key: [outcome for at, outcome in found if at is each] for each, key in keys.items()}
        return [(each, outcome) for each, key in keys.items() for outcome in case.took[key]]

    def _is_rare(self, found: Outcomes, enough: int | None = None) -> bool:
        enough = self._enough if enough is None else enough
        return any(outcome in each.needed and self.counts[each][outcome] < enough for each, outcome in found)

    def _add(self, found: Outcomes) -> None:
        for each, outcome in found:
            self.counts[each][outcome] += 1

    def count_cases(self) -> None:
        suite, cost, budget = self._suite, self._suite.reference.cost, self._suite.reference.budget
        # Cheap ones first, since witnesses are run often.
        cases = sorted(suite.cases, key=lambda case: case.cost.elements > CHEAP_ELEMENTS)
        for done, case in enumerate(dict.fromkeys([*suite.observed, *suite.cheap]) if budget.is_tight else cases):
            is_costly = (
                budget.is_tight or done * cost.operations > COUNTED_OPERATIONS or case.cost.elements > CHEAP_ELEMENTS
            )
            if is_costly and done >= budget.scaled(OBSERVED, 3) and not self._is_rare(self._wanted):
                break
            found = self._remembered(case)
            if self._is_rare(found, budget.scaled(3, 1)) and case not in suite.observed:
                suite.witnesses.append(case)
            self._add(found)

    def search(self) -> None:
        """Draw further inputs, and add those with a rare outcome to the suite."""
        suite, reference, budget = self._suite, self._suite.reference, self._suite.reference.budget
        questions = {each.question for each in self._watched}
        is_new = not questions <= suite.searched  # else the same draws would fail in the same way
        suite.searched |= questions
        if not is_new or not self._is_rare(self._wanted):
            return
        draws = min(SEARCH_DRAWS, int(6e4 / max(reference.cost.operations, 1)) + 60)
        samples, scout, end = suite.more_samples(draws), self._runner, suite.replay.seconds + budget.seconds
        if budget.is_tight:
            hollow: Any = self._probed().function
            scout = reference.runner(suite.replay.install(hollow, list(untouched(reference.pristine, hollow))))
            samples = suite.cheap_samples(min(draws, REPLAYED_DRAWS), "search")
        limit = budget.usual._replace(operations=max(10 * reference.cost.operations, 5000))
        for sample in samples:
            if not self._is_rare(self._wanted) or (budget.is_tight and suite.replay.seconds > end):
                break
            with suite.replay.metering(limit) as meter:
                found = self._outcomes(scout, sample, meter)
            if scout is not self._runner and self._is_rare(found):
                # Replayed results need not fit the input, so the real model has the last word.
                with suite.replay.metering(budget.usual) as meter:
                    found = self._outcomes(self._runner, sample, meter)
            if self._is_rare(found) and (added := suite.add(sample)):
                suite.witnesses.append(added)
                suite.trace([sample])
                self._add(found)


def unproven(
    suite: Suite, watched: Sequence[Watched], counts: Sequence[Counter[str]], static: Container[str]
) -> list[str]:
    """What the inputs failed to exercise, each with what to pass as `inputs`. Export made the `static` sizes so."""
    gaps = []
    for each, outcomes in zip(watched, counts):
        if each.is_inherited and not outcomes.keys() - {"skipped"}:
            continue
        if each.may_be_one_sided and outcomes.keys() & each.needed:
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
