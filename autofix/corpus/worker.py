"""Repairs one case, and tests the repair apart from the fuzzer: by an export of its own, on the case's `draw`."""

from __future__ import annotations

import hashlib
import io
import random
import time
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import torch

from autofix.corpus.baseline import CaseResult
from autofix.corpus.cases import CaseFile, Settings
from autofix.errors import InputError, RepairError
from autofix.frames import is_installed
from autofix.inputs.generate import as_sample
from autofix.inputs.sample import Sample
from autofix.inputs.shapes import plain_spec, read_shapes
from autofix.job import Job
from autofix.loading import import_module, loaded
from autofix.running.suite import Case
from autofix.search.result import Result
from autofix.search.session import contained, run_repair
from autofix.source.render import render, unified_diff
from autofix.torch_private.causes import summary
from autofix.verification.sequences import first_difference, play
from autofix.verification.shrink import without_example_data
from autofix.verification.verifier import Verifier

DRAWS = 30
COUNTEREXAMPLE_VERSION = 1


def run_case(case: CaseFile, settings: Settings) -> CaseResult:
    torch.set_num_threads(1)
    try:
        with loaded(f"{case.path}:build") as source:
            return _repaired(case, settings, import_module(str(case.path))[0], dict(source.arguments))
    except RepairError as error:
        return CaseResult(case.name + settings.label, "error", detail=str(error))


def _repaired(case: CaseFile, settings: Settings, module: ModuleType, arguments: dict) -> CaseResult:
    model, example = arguments.pop("mod"), Sample(arguments.pop("args", ()), arguments.pop("kwargs", None) or {})
    saved, draw = list(_counterexamples(case, example)), getattr(module, "draw", None)
    if saved:
        shapes = read_shapes(
            model, example, plain_spec(model, example.args, example.kwargs, arguments.get("dynamic_shapes"))
        )
        saved = list(filter(shapes.admits, saved))
    replays = iter([(sample.args, sample.kwargs) for sample in saved])
    gives_draw = settings.give_draw and draw is not None
    inputs = (lambda rng: next(replays, None) or module.draw(rng)) if gives_draw else list(replays) or None
    options: dict[str, Any] = {"inputs": inputs, "examples": settings.examples, "seed": settings.seed}
    options |= {"target": settings.target or getattr(module, "TARGET", "export"), "sizes": settings.sizes}
    options |= getattr(module, "OPTIONS", {})
    job, start = Job(model, example.args, example.kwargs, **arguments, **options), time.perf_counter()
    repair = run_repair(job)
    report, seconds = repair.report, time.perf_counter() - start
    result = CaseResult(case.name + settings.label, report.verdict, sorted({fix.pattern for fix in report.fixes}))
    if repair.module is None:
        last = [blocker for blocker in report.blockers if blocker.pattern is None][-1:]
        result.patterns, result.detail = [], str(report)
        result.blocker = "".join(blocker.source.strip() or blocker.message for blocker in last)
        if report.mismatch and not report.mismatch.holds_example_data:
            _save(case, Sample(report.mismatch.args, report.mismatch.kwargs))
        return result
    patches = repair.ending.attempt.patches.files
    if not repair.is_generated and not any(map(is_installed, patches)):
        result.patch = unified_diff(((patch.original, render(patch)) for patch in patches.values()), case.root)
    torch.manual_seed(settings.seed)
    rng = random.Random(f"corpus {settings.seed}")
    drawn = [as_sample(draw(rng), example) for _ in range(DRAWS)] if draw else []
    stream = getattr(module, "stream", None)
    streams = [[as_sample(call, example) for call in stream(rng)] for _ in range(DRAWS)] if stream else []
    with contained():
        _test(case, job, repair, [*saved, example.all_borrowed(), *drawn], streams, result, seconds)
    return result


def _test(
    case: CaseFile,
    job: Job,
    repair: Result,
    samples: list[Sample],
    streams: list[list[Sample]],
    result: CaseResult,
    seconds: float,
) -> None:
    assert repair.module is not None
    suite, example, start = repair.suite, Sample(repair.report.args, repair.report.kwargs).fresh(), time.perf_counter()
    try:
        spec = repair.report.dynamic_shapes
        program = torch.export.export(
            repair.module, example.args, example.kwargs, dynamic_shapes=spec, strict=job.strict
        )
        lowered = program.run_decompositions()
    except Exception as error:
        result.verdict, result.detail = "wrong", f"the repaired module does not export: {summary(error)}"
        return
    result.cost = round(seconds / (time.perf_counter() - start), 1)
    assert repair.ending.finding.program is not None
    run = repair.ending.finding.program.adapt(lowered.module())
    verifier = Verifier(suite.reference, suite.shapes.names, None, None)
    if (state := repair.report.initial_state) is not None:
        samples, streams = [], [*([sample] for sample in samples), *streams]
    for calls in streams:
        got, want = play(suite.reference.runner(run), calls, state), play(suite.reference.run, calls)
        if found := first_difference(job, got, want):
            result.verdict, result.detail = "wrong", found[1]
    if failure := verifier.eager(run, [Case(sample, None) for sample in samples]):
        result.verdict, result.detail = "wrong", f"{failure.difference.output} {failure.difference.text}"
        if not (sample := without_example_data(failure, failure.retry).sample).borrowed:
            _save(case, sample)


def _counterexamples(case: CaseFile, example: Sample) -> Iterator[Sample]:
    for path in sorted(case.counterexamples.glob("*.pt")):
        try:
            stored = torch.load(path, weights_only=True)
            version, leaves = stored["version"], stored["inputs"]
        except Exception as error:
            raise InputError(f"{path} is not a counterexample of autofix: {summary(error)}") from None
        if version > COUNTEREXAMPLE_VERSION:
            raise InputError(f"{path} was written by a newer autofix")
        if len(leaves) == len(example.leaves):
            yield example.with_leaves(leaves)


def _save(case: CaseFile, sample: Sample) -> None:
    leaves = sample.to(torch.device("cpu")).fresh().leaves
    if all(isinstance(leaf, torch.Tensor | int | float | str | None) for leaf in leaves):
        torch.save({"version": COUNTEREXAMPLE_VERSION, "inputs": leaves}, buffer := io.BytesIO())
        case.counterexamples.mkdir(parents=True, exist_ok=True)
        text = repr([leaf.tolist() if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves])
        (case.counterexamples / f"{hashlib.sha256(text.encode()).hexdigest()[:12]}.pt").write_bytes(buffer.getvalue())
