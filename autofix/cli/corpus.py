"""`autofix corpus`."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from pathlib import Path

import click

from autofix.cli.output import NOT_PROVEN, OK, show_json, show_text
from autofix.corpus import output
from autofix.corpus.baseline import FILE, VERDICTS, CaseResult, baseline_text, compare, read_baseline
from autofix.corpus.cases import CaseFile, Settings, find_cases, shard
from autofix.corpus.processes import run_isolated, stop_all
from autofix.files.ownership import require_replaceable
from autofix.files.writing import write_outputs


@dataclass(frozen=True)
class Options:
    jobs: int = 1
    shard: str = "1/1"
    baseline: Path | None = None
    update: bool = False
    snapshots: bool = False
    skip_refused: bool = False
    strict: bool = False
    junit: Path | None = None
    as_json: bool = False
    force: bool = False


def run_corpus(root: Path, names: Sequence[str], settings: Settings, options: Options) -> int:
    path = options.baseline or root / FILE
    cases, expected = find_cases(root, names), read_baseline(path)
    sources = [path, *root.rglob("*.py")]
    require_replaceable({options.junit: None} if options.junit else {}, options.force, sources)
    if options.skip_refused:
        refused = {name for name, entry in expected.items() if entry["verdict"] not in VERDICTS[:2]}
        cases = [case for case in cases if case.name + settings.label not in refused]
    cases = shard(cases, options.shard)
    results, files = _run_all(cases, settings, options.jobs), {}
    expected = read_baseline(path)  # another shard may have updated it meanwhile
    for case, result in zip(cases, results):
        snapshot = case.snapshot(settings)
        compare(result, expected.get(result.name), snapshot)
        result.failed |= options.strict and bool(result.change)
        if options.update and result.verdict in VERDICTS:
            expected[result.name], result.failed = result.entry(), False
            files[path] = baseline_text(expected).encode()
            if result.patch and (options.snapshots or snapshot.exists()):
                files[snapshot] = result.patch.encode()
            elif not result.patch:
                snapshot.unlink(missing_ok=True)
    show_json(output.as_json(results)) if options.as_json else show_text(output.table(results))
    write_outputs({options.junit: output.as_junit(results)} if options.junit else {}, options.force, sources, files)
    return NOT_PROVEN if any(result.failed for result in results) else OK


def _run_all(cases: Sequence[CaseFile], settings: Settings, jobs: int) -> list[CaseResult]:
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    bar = Progress(*columns, console=Console(stderr=True), disable=not sys.stderr.isatty(), transient=True)
    with bar, ThreadPoolExecutor(jobs) as pool:
        futures, task = [pool.submit(run_isolated, case, settings) for case in cases], bar.add_task("cases")
        bar.update(task, total=len(cases))
        try:
            for done, future in enumerate(as_completed(futures), 1):
                bar.update(task, completed=done)
                if bar.disable:
                    click.echo(f"[{done}/{len(cases)}] {future.result().name}: {future.result().verdict}", err=True)
        except BaseException:
            pool.shutdown(wait=False, cancel_futures=True)
            stop_all()
            raise
    return [future.result() for future in futures]
