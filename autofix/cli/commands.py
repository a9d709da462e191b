"""What each command does. Each returns its exit status."""

from __future__ import annotations

import os
import textwrap
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from autofix.cli.loading import Loaded, loaded, named_object
from autofix.cli.output import NOT_PROVEN, OK, progress, show_diff, show_json
from autofix.errors import InputError
from autofix.files import recheck
from autofix.files.plan import Plan
from autofix.files.writing import write_all
from autofix.job import Job
from autofix.reporting import code_review
from autofix.reporting.html import page
from autofix.reporting.model import Report
from autofix.rewrite.catalog import catalog, find_pattern
from autofix.session import run_repair
from autofix.source.layout import clean
from autofix.targets import find_target
from autofix.verification.standalone import run_verify


def _job(source: Loaded, options: dict[str, Any]) -> Job:
    given = {key: value for key, value in options.items() if value not in (None, ())}
    for key in {"select", "ignore"} & given.keys():
        given[key] = [name for names in given[key] for name in names.split(",")]
    if "outputs" in given:
        keys = [int(key) if key.lstrip("-").isdigit() else key for each in given["outputs"] for key in each.split(",")]
        given["outputs"] = keys if len(keys) > 1 else keys[0]
    if "inputs" in given:
        given["inputs"] = named_object(given["inputs"])
    if "max_sizes" in given:
        pairs = [bound.partition("=") for bound in given["max_sizes"]]
        if not all(name and size.isdigit() for name, _, size in pairs):
            raise InputError("--max-size takes NAME=N, such as --max-size longest=512")
        given["max_sizes"] = {name: int(size) for name, _, size in pairs}
    arguments = {**source.arguments, **given}
    module, args, kwargs = arguments.pop("mod"), arguments.pop("args", ()), arguments.pop("kwargs", None)
    return Job(module, args, kwargs or {}, **arguments)


def fix(
    reference: str,
    script_args: Sequence[str],
    folder: Path | None,
    in_place: bool,
    as_json: bool,
    options: dict[str, Any],
    save: Path | None = None,
    html: Path | None = None,
) -> int:
    written: list[Path] = []
    with progress() as show:
        show(f"loading {reference}")
        with loaded(reference, script_args) as source:
            job = _job(source, options)
            if save and find_target(job.target).suffix is None:
                raise InputError(f"target {job.target} makes no file, so there is nothing for --save to write")
            result = run_repair(job, show, always_generates=folder is not None)
            report, accepted = result.report, result.module is not None
            plan = Plan(source, job, result)
            program = result.ending.finding.program
            files = {save: program.deployed.artifact()} if save and accepted and program else {}
            if accepted and plan.has_files:
                report.diff = plan.diff()
                files |= plan.in_place() if in_place else plan.in_folder(folder) if folder else {}
                show("checking the patched files in a fresh process")
                if problem := recheck.problem_with(plan, reference, script_args):
                    reason = f"the patched files fail in a fresh process: {problem}"
                    report, accepted = replace(report, verdict="refused", reason=reason, verified_on=""), False
                else:
                    report.verified_on += "; the patched files, in a fresh process"
                    report.notes += plan.notes(folder)
            files = (files if accepted else {}) | _page(html, report, reference)
            if sources := {path.resolve() for path in (save, html) if path} & {*source.user_files, source.entry}:
                raise InputError(f"{min(sources)} is a source file of the job, and will not be overwritten")
            written = write_all(files, plan.originals())
    if as_json:
        show_json({**report.to_dict(), "written": [str(path) for path in written]})
    else:
        only_diff = folder is None and not in_place
        show_diff(report.diff if accepted else "")
        click.echo("\n".join([str(report), *(f"wrote {os.path.relpath(path)}" for path in written)]), err=only_diff)
    return OK if accepted else NOT_PROVEN


def _page(path: Path | None, report: Report, title: str) -> dict[Path, bytes]:
    return {path: page(report, title).encode(errors="replace")} if path else {}


def check(
    reference: str,
    script_args: Sequence[str],
    as_json: bool,
    options: dict[str, Any],
    form: str = "text",
    html: Path | None = None,
) -> int:
    with progress() as show, loaded(reference, script_args) as source:
        report = run_repair(_job(source, options), show).report
    if as_json:
        show_json(report.to_dict())
    elif form == "sarif":
        show_json(code_review.sarif(report.blockers))
    elif form == "github":
        click.echo("".join(code_review.github(blocker) + "\n" for blocker in report.blockers), nl=False)
    else:
        for blocker in report.blockers:
            click.echo(
                f"{blocker}\n  {f'fixed by {blocker.pattern}' if blocker.pattern else 'no pattern fixes this'}\n"
            )
        count = len(report.blockers)
        click.echo(
            f"{count} blocker{'s' * (count > 1)}; `autofix fix` would end with: {report.verdict}" if count else report
        )
    write_all(_page(html, report, reference), {})
    return _status(report, options) if not report.blockers else NOT_PROVEN


def verify(
    original: str,
    rewrite: str,
    script_args: Sequence[str],
    copy_weights: bool,
    as_json: bool,
    options: dict[str, Any],
    html: Path | None = None,
) -> int:
    with progress() as show:
        with loaded(original, script_args) as source:
            job = _job(source, options)
        with loaded(rewrite, script_args, module_suffices=True) as second:
            other = second.arguments["mod"]
            if copy_weights:
                try:
                    other.load_state_dict(job.module.state_dict())
                except RuntimeError as error:
                    raise InputError(f"the original's weights do not fit the rewrite: {error}") from None
            report = run_verify(job, other, show)
    show_json(report.to_dict()) if as_json else click.echo(report)
    write_all(_page(html, report, rewrite), {})
    return _status(report, options)


def _status(report: Report, options: dict[str, Any]) -> int:
    return OK if report or (report.verdict == "inconclusive" and options["allow_inconclusive"]) else NOT_PROVEN


def patterns(as_json: bool) -> None:
    if as_json:
        show_json([{"name": name, "summary": pattern.summary} for name, pattern in catalog().items()])
        return
    width = max(map(len, catalog())) + 2
    for name, pattern in catalog().items():
        click.echo(textwrap.fill(pattern.summary, 110, initial_indent=name.ljust(width), subsequent_indent=" " * width))


def explain(name: str) -> None:
    pattern = find_pattern(name)
    if not getattr(pattern, "examples", ()) or not hasattr(pattern, "after"):
        return click.echo(f"{name}\n\n{pattern.explanation}")
    before, after = (textwrap.indent(clean(code), "    ") for code in (pattern.examples[0].forward, pattern.after))
    click.echo(f"{name}\n\n{pattern.explanation}\n\nBefore:\n\n{before}\n\nAfter:\n\n{after}")
