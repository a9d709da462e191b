"""Tries every size of a cheap model's ranges, since arithmetic on a size may go wrong at just a few."""

from __future__ import annotations

import itertools
import random
from collections import Counter
from collections.abc import Iterator

from autofix import progress
from autofix.inputs import generate
from autofix.inputs.sample import Sample
from autofix.job import Job
from autofix.running.budget import MOST_INPUTS
from autofix.running.runner import Outcome
from autofix.running.suite import Suite

SIZES_PER_INPUT = 5
OPERATIONS = 20_000
"""For the whole sweep, beside the usual number of inputs. Of a small model only the metered runs count."""
DRAWN_PER_SECOND = 1e7
"""Nominal, in elements."""
MOST_MISSES = 24
"""After that many sizes in a row that give no valid input, an axis is left."""


def other_sizes(job: Job, suite: Suite) -> Iterator[tuple[Sample, Outcome]]:
    """Yield an input and the original's outcome at each size that no input has had, in random order."""
    reference, space, tried = suite.reference, suite.space, [suite.shapes.sizes_of(x.sample) for x in suite.cases]
    wanted = []
    for symbol in () if reference.budget.is_tight else space.free_symbols():
        had, step = {sizes[symbol.name] for sizes in tried}, space.steps.get(symbol.name, 1)
        every = itertools.islice(range(space.aligned(symbol, symbol.low), max(had), step), SIZES_PER_INPUT * len(tried))
        wanted += [(symbol.name, size) for size in every if size not in had]
    random.Random(f"sweep {job.seed}").shuffle(wanted)
    operations, seconds, most = 0.0, 0.0, OPERATIONS * suite.count / MOST_INPUTS
    misses: Counter[str] = Counter()
    limit = reference.budget.usual if reference.budget.is_small else reference.budget.cheap
    for name, size in progress.counted("comparing at the other sizes", wanted):
        sizes = space.following(suite.shapes.sizes_of(reference.example) | {name: size})
        if misses[name] >= MOST_MISSES or (estimate := suite.cost_at(sizes))._replace(operations=0).exceeds(limit):
            continue
        misses[name] += 1
        draws = itertools.islice(generate.samples_at(space, sizes, job.seed), 4)
        if sample := next((each for each in draws if each and not each.traits), None):
            outcome = suite.outcome(sample, reference.budget.usual)
            cost = outcome.cost if outcome.cost.operations else estimate
            operations += (outcome.cost if reference.budget.is_small else cost).operations
            seconds += cost.seconds + sample.elements() / DRAWN_PER_SECOND
            if operations > most or seconds > reference.budget.seconds / 2:
                return
            if outcome.error is None:
                misses[name] = 0
                yield sample, outcome
