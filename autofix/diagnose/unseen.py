"""Lists where a program departs from its model although no input showed it."""

from __future__ import annotations

from collections.abc import Container, Iterator

from autofix.diagnose import divergence
from autofix.diagnose.arrays import written_arrays
from autofix.diagnose.broadcasts import untried_broadcasts
from autofix.diagnose.copies import writes_past_copies
from autofix.diagnose.departures import departures
from autofix.diagnose.export import Program
from autofix.diagnose.frozen import frozen_tests
from autofix.diagnose.handlers import dropped_handlers
from autofix.diagnose.hoisted import hoisted_checks
from autofix.diagnose.identities import compared_copies
from autofix.diagnose.obstacle import Obstacle
from autofix.diagnose.rare_values import rare_differences
from autofix.diagnose.strides import tests_of_strides, writes_after_other_strides, writes_by_strides
from autofix.diagnose.texts import formatted_sizes
from autofix.diagnose.type_tests import typed_tensors, typed_values
from autofix.inputs.sample import Sample
from autofix.running.suite import Suite
from autofix.source.patchset import PatchSet


def found_in_runs(
    suite: Suite, patches: PatchSet, refused: Container[Sample], is_random: bool, is_strict: bool
) -> Iterator[Obstacle]:
    """Yield what eager runs of the patched model show. They cover only the lines that run."""
    yield from frozen_tests(suite, patches, refused)
    yield from divergence.onnx_branches(suite, patches, (case.sample for case in suite.observed))
    yield from divergence.seedings(suite, patches, suite.reference.example) if is_random else ()
    yield from dropped_handlers(suite, patches)
    yield from formatted_sizes(suite, patches)
    yield from typed_values(suite, patches, is_strict)
    yield from () if is_strict else typed_tensors(suite, patches)
    yield from compared_copies(suite, patches)
    yield from written_arrays(suite, patches)
    yield from tests_of_strides(suite, patches)


def found_in_trace(suite: Suite, patches: PatchSet, program: Program) -> Iterator[Obstacle]:
    """Yield what the export of these patches has recorded."""
    yield from departures(program.guards.watch, patches)
    yield from untried_broadcasts(suite, patches, program)
    yield from hoisted_checks(program, patches)
    yield from rare_differences(program, patches)
    yield from writes_by_strides(suite, patches, program.exported)
    yield from writes_after_other_strides(suite, patches, program.exported)
    yield from writes_past_copies(suite, patches, program.exported)
