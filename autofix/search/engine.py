"""The search for a repair: diagnose, match, rewrite, rebuild, and go round until no blocker is left."""

from __future__ import annotations

import ast
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import libcst

from autofix import progress
from autofix.diagnose.obstacle import Kind, Obstacle
from autofix.errors import is_debugging, raise_shortage
from autofix.job import Job
from autofix.rewrite.catalog import chosen_patterns
from autofix.rewrite.pattern import LAST_RESORT, Decline, Pattern
from autofix.rewrite.site import Site
from autofix.running.suite import Suite
from autofix.search.attempt import Attempt, Examiner, Finding, Step
from autofix.source.files import FunctionId
from autofix.source.locate import frame_of
from autofix.targets.base import LOOP

MAX_ROUNDS = 80
MAX_DEAD_ENDS = 16
BACKTRACKING_WORK, BACKTRACKING_EXPORTS = 20_000, 15
"""Past a dead end, no round starts after that much of `Suite.search_work`, or that many first rounds if more."""
MAX_REPEATS = 2
"""How often one pattern may answer the very same blocker."""


class OutOfBudget(Exception):
    pass


@dataclass
class Ending:
    attempt: Attempt
    finding: Finding
    declined: dict[str, str] = field(default_factory=dict)


class Engine:
    def __init__(self, job: Job, suite: Suite, examiner: Examiner) -> None:
        self._suite, self._has_deadline, self.examiner = suite, job.timeout is not None, examiner
        self._patterns, target = chosen_patterns(job.select, job.ignore), suite.target
        # The padding pass unrolls a loop for a target that takes none, but any other form is cheaper.
        lacks, dislikes = (target.lacks, target.dislikes) if job.sizes == "exact" else ((), (LOOP, *target.dislikes))
        self._late = [each for each in self._patterns if each.rank >= LAST_RESORT or {*each.emits} & {*dislikes}]
        self._lacking = {each: f"{target.title} does not take {each}" for each in lacks}
        self._rounds, self._dead_ends, self._most_dead_ends = 0, 0, MAX_DEAD_ENDS
        self._start, self._patience = suite.search_work, math.inf
        self._seen: set[Any] = set()
        self._untried: dict[Step, Iterator[Attempt]] = {}
        """For each fix, the candidates that follow it for the same blocker."""
        self.furthest: Ending | None = None
        self._fallback: Ending | None = None
        self.stopped_by = ""

    def search(self, start: Attempt) -> Ending:
        """A repair if there is one; else one with an assumption or a doubt; else the attempt that got furthest."""
        found = None
        try:
            found = self._extend(start)[0]
        except OutOfBudget as stop:
            self.stopped_by = str(stop)
        return (
            found or self._fallback or self.furthest or Ending(start, Finding([Obstacle(Kind.TRACE, self.stopped_by)]))
        )

    def _extend(self, attempt: Attempt) -> tuple[Ending | None, Finding]:
        """Depth first. Also returns the dead end, so that callers can tell whether they had a part in it."""
        self._spend()
        if known := _still_blocked(attempt):
            found, dead_end = self._follow(Ending(attempt, Finding([known])))
            if dead_end:
                return found, dead_end
        finding = self.examiner.examine(attempt)
        if self._rounds == 1:
            self._patience = max(BACKTRACKING_WORK, BACKTRACKING_EXPORTS * self._work)
        ending = Ending(attempt, finding)
        if finding.holds:
            if not finding.obstacles and not finding.doubts:
                return ending, finding
            if self._fallback is None or len(finding.doubts) < len(self._fallback.finding.doubts):
                self._fallback = ending
                # However late it is found, the fixes of what it leaves open are tried up to the next dead end.
                self._most_dead_ends = max(MAX_DEAD_ENDS // 4, self._dead_ends)
        elif self._dead_ends == 0 or self.furthest is None:
            self.furthest = ending

        found, dead_end = self._follow(ending)
        if dead_end is None:
            # Meeting the same dead end again suggests that no earlier choice is to blame.
            place = tuple((each.message, each.frames[-1].function) for each in finding.obstacles if each.frames)
            self._dead_ends += 1 + 2 * (is_repeated := place in self._seen)
            self._seen.add(place)
            dead_end = replace(finding, last_step=attempt.steps[-1] if attempt.steps else None)
            if is_repeated and place and (other := self._other_fix(attempt, place[0][1])):
                found = self._extend(other)[0]
        return found, dead_end

    def _other_fix(self, attempt: Attempt, function: FunctionId) -> Attempt | None:
        """Return, ahead of its turn, the next candidate in place of the last fix of a function.

        Other choices since that fix have only led to the same dead end there.
        """
        step = next((each for each in attempt.steps[::-1] if each.function == function), None)
        return next(self._untried.pop(step, iter(())), None) if step and step is not attempt.steps[-1] else None

    def _follow(self, ending: Ending) -> tuple[Ending | None, Finding | None]:
        """Try the rewrites for a blocker in turn. The finding is None if there are none."""
        dead_end = None
        for candidate in (candidates := self._candidates(ending)):
            self._untried[candidate.steps[-1]] = candidates
            found, dead_end = self._extend(candidate)
            if found or not dead_end.may_stem_from(candidate.steps[-1]):
                return found, dead_end
        # Every rewrite failed, so the fix that led to this blocker is suspect too.
        return None, dead_end and replace(dead_end, obstacles=[*dead_end.obstacles, *ending.finding.obstacles])

    @property
    def _work(self) -> int:
        return self._suite.search_work - self._start

    def _spend(self) -> None:
        self._rounds += 1
        if self._rounds > MAX_ROUNDS:
            raise OutOfBudget(f"the search stopped at its limit of {MAX_ROUNDS} rounds")
        if self._dead_ends > self._most_dead_ends:
            raise OutOfBudget(f"the search stopped at its limit of {MAX_DEAD_ENDS} dead ends")
        if self._dead_ends and not self._has_deadline and self._work > self._patience:
            raise OutOfBudget(f"the search gave up after {self._rounds - 1} attempts; set timeout to let it go on")

    def _candidates(self, ending: Ending) -> Iterator[Attempt]:
        attempt = ending.attempt
        for obstacle in (each for each in ending.finding.obstacles if not _has_come_back(attempt, each)):
            sites = [
                Site(self._suite, attempt.patches, obstacle, frame, attempt.spec) for frame in obstacle.frames[::-1]
            ]
            patterns = [pattern for pattern in self._patterns if pattern.answers(obstacle)]
            for frame, pattern in itertools.product(obstacle.sources, patterns):
                if pattern.works_at_source:
                    site = Site(self._suite, attempt.patches, replace(obstacle, frames=(frame,)), frame, attempt.spec)
                    yield from self._rewrites(ending, pattern, site)
            for is_last_resort in (False, True):
                for site in sites:
                    for pattern in patterns:
                        if (pattern in self._late) == is_last_resort and pattern.works_on_stack:
                            yield from self._rewrites(ending, pattern, site)

    def _rewrites(self, ending: Ending, pattern: Pattern, site: Site) -> Iterator[Attempt]:
        signature = (pattern.name, site.frame.function, ast.dump(site.statement))
        if (
            sum(step.signature == signature and not step.edit.still_blocked for step in ending.attempt.steps)
            >= MAX_REPEATS
        ):
            return
        if _goes_nowhere(ending.attempt, pattern, site):
            return
        site.forget_names()
        site.in_eval_mode = ""
        try:
            for edit in pattern.rewrite(site):
                if reasons := [self._lacking[each] for each in pattern.emits if each in self._lacking]:
                    raise Decline(reasons[0])
                faster = (name for name in pattern.slower_than if name in ending.declined)
                edit.notes += [f"{name} would be faster here, but {ending.declined[name]}" for name in faster]
                candidate = ending.attempt.extended(pattern, site, edit, signature)
                site.forget_names()
                state = (
                    frozenset((path, f.patched.text) for path, f in candidate.patches.files.items()),
                    repr(edit.refinement),
                )
                if state in self._seen:
                    continue
                self._seen.add(state)
                if failure := self.examiner.quick_check(candidate):
                    found = failure.difference
                    ending.declined.setdefault(pattern.name, f"after its rewrite {found.output} {found.text}")
                    continue
                progress.say(f"fix {len(candidate.steps)}: {candidate.steps[-1].fix}")
                yield candidate
                ending.declined.setdefault(pattern.name, "its rewrite led to a blocker that no pattern removes")
        except Decline as reason:
            ending.declined.setdefault(pattern.name, str(reason))
        except (SyntaxError, libcst.ParserSyntaxError) as error:
            ending.declined.setdefault(pattern.name, f"its rewrite does not fit the layout of this code: {error}")
        except Exception as error:
            raise_shortage(error)
            if is_debugging():
                raise
            ending.declined.setdefault(pattern.name, "it does not handle this code; AUTOFIX_DEBUG=1 shows the fault")


def _still_blocked(attempt: Attempt) -> Obstacle | None:
    """Return the blocker that the last fix says it has left, at its place in the new code."""
    if not attempt.steps or not (step := attempt.steps[-1]).edit.still_blocked:
        return None
    wanted = ast.unparse(ast.parse(step.edit.still_blocked, mode="eval"))
    nodes = ast.walk(attempt.patches.function(step.function))
    found = [node for node in nodes if isinstance(node, ast.expr) and ast.unparse(node) == wanted]
    if len(found) != 1:
        return None
    frame = frame_of(step.function, found[0])
    inner = attempt.patches.source(step.function.path).function_at(frame.line) or step.function
    return Obstacle(Kind(step.blocker.kind), step.blocker.message, (replace(frame, function=inner),), cause=step.cause)


def _goes_nowhere(attempt: Attempt, pattern: Pattern, site: Site) -> bool:
    """Whether the pattern keeps being applied, and the same condition keeps coming back at one line."""
    recent = attempt.steps[-MAX_REPEATS - 1 :]
    if site.obstacle.condition is None or [step.fix.pattern for step in recent].count(pattern.name) <= MAX_REPEATS:
        return False
    blockers = [site.obstacle.public(attempt.patches), *(step.blocker for step in recent)]
    return len({(each.file, each.line, each.expression) for each in blockers}) == 1


def _has_come_back(attempt: Attempt, obstacle: Obstacle) -> bool:
    """Whether a fix removed this guard, and the fixes of what that left at the same call have restored it."""
    if obstacle.kind is not Kind.GUARD or obstacle.condition is None:
        return False
    now, blockers = obstacle.public(attempt.patches), (step.blocker for step in attempt.steps[::-1])
    here = [*itertools.takewhile(lambda each: (each.stack, each.column) == (now.stack, now.column), blockers)]
    return bool(here) and here[0].kind == Kind.DATA and any(each.expression == now.expression for each in here[1:])
