"""What each command does. Each returns its exit status."""

from __future__ import annotations

import contextlib
import functools
import shutil
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import click

from autofix import __version__, progress, scratch
from autofix.cli.output import NOT_PROVEN, OK, show_diff, show_json, show_text, showing_progress
from autofix.cli.supervisor import note_cut_short
from autofix.deadline import OutOfTime, time_limit
from autofix.errors import InputError, Unfinished
from autofix.files.ownership import Content, require_replaceable
from autofix.files.plan import Plan, relative
from autofix.files.writing import write_outputs
from autofix.job import Job
from autofix.loading import Loaded, loaded, named_object, split_reference
from autofix.reporting import code_review
from autofix.reporting.combine import Combined
from autofix.reporting.html import page
from autofix.reporting.model import Report
from autofix.reporting.sharing import shareable, without_paths
from autofix.rewrite.catalog import catalog, find_pattern
from autofix.scripts.calls import ExportCall
from autofix.scripts.repairs import Export, Repairs
from autofix.search.standalone import run_verify, run_verify_file
from autofix.search.verdict import late_report
from autofix.source.layout import clean
from autofix.source.render import display_path
from autofix.targets import find_target
from autofix.targets.artifacts import SUFFIXES
from autofix.targets.base import Deployed

SCRIPT_SECONDS = 1
"""Past the deadline, so that a repair that is under way gets to report how far it got."""


@dataclass(frozen=True)
class Request:
    """What `fix`, `check` and `verify` have in common."""

    reference: str
    script_args: Sequence[str]
    options: dict[str, Any]
    as_json: bool = False
    html: Path | None = None
    force: bool = False


def _job(options: dict[str, Any], folder: Path, arguments: dict[str, Any]) -> Job:
    given = {key: value for key, value in options.items() if value not in (None, ())}
    for key in {"select", "ignore"} & given.keys():
        given[key] = [name for names in given[key] for name in names.split(",")]
    if "outputs" in given:
        keys = [int(key) if key.lstrip("-").isdigit() else key for each in given["outputs"] for key in each.split(",")]
        given["outputs"] = keys if len(keys) > 1 else keys[0]
    if "inputs" in given:
        with contextlib.chdir(folder):  # the script may have left it
            given["inputs"] = named_object(given["inputs"])
    if "max_sizes" in given:
        pairs = [bound.partition("=") for bound in given["max_sizes"]]
        if not all(name and size.isdigit() for name, _, size in pairs):
            raise InputError("--max-size takes NAME=N, such as --max-size longest=512")
        given["max_sizes"] = {name: int(size) for name, _, size in pairs}
    if "buckets" in given:
        given["bucketed"], _, lengths = given["buckets"].rpartition("=")
        if not all(length.isdecimal() and int(length) for length in lengths.split(",")):
            raise InputError("--buckets takes lengths of at least 1, such as --buckets 64,256 or --buckets time=64,256")
        given["buckets"] = tuple(sorted(set(map(int, lengths.split(",")))))
        given.setdefault("sizes", "static")
    arguments = {**arguments, **given}
    module, args, kwargs = arguments.pop("mod"), arguments.pop("args", ()), arguments.pop("kwargs", None)
    return Job(module, args, kwargs or {}, **arguments)


@contextlib.contextmanager
def _within(timeout: float | None) -> Iterator[None]:
    """Show progress, and hold the user's own code to the deadline too."""
    try:
        with showing_progress(), time_limit(timeout + SCRIPT_SECONDS if timeout is not None and timeout >= 0 else None):
            yield
    except OutOfTime as late:
        report = late_report(late, None)
        raise Unfinished(str(report), report) from None


@contextlib.contextmanager
def _repaired(request: Request, **settings: Any) -> Iterator[tuple[Loaded, Repairs, Combined]]:
    timeout = request.options["timeout"]
    repairs = Repairs(functools.partial(_job, request.options, Path.cwd()), timeout, **settings)
    with contextlib.ExitStack() as stack:
        with _within(timeout):
            progress.stage(f"loading {request.reference}")
            source = stack.enter_context(loaded(request.reference, request.script_args, handler=repairs))
            repairs.finish()
        if not all(each.is_accepted for each in repairs.exports):
            note_cut_short()
        shown = [each for each in repairs.exports if not repairs.is_handed_on(each)]
        yield source, repairs, Combined([(str(each.call.place or request.reference), each.report) for each in shown])


def _check_outputs(request: Request, *others: Path | None) -> None:
    """Refuse at once what would be refused after the run."""
    paths = [path for path in (request.html, *others) if path]
    if len({path.resolve() for path in paths}) < len(paths):
        raise InputError(f"{paths[0]} is named for two outputs")
    require_replaceable(dict.fromkeys(paths), request.force, [Path(split_reference(request.reference)[0])])


def _save(folder: Path, path: Path, exports: list[ExportCall], export: Export, programs: dict[str, Deployed]) -> None:
    """Store the artifacts at once, since the script may go on to change the weights."""
    if (suffix := find_target(export.job.target).suffix) is None:
        raise InputError(f"target {export.job.target} makes no file, so there is nothing for --save to write")
    if (call := (export.origin or export).call) not in exports:
        exports.append(call)
    number = exports.index(call) + 1
    export.saved = folder / str(number)
    shutil.rmtree(export.saved, ignore_errors=True)
    export.saved.mkdir()
    for bucket, deployed in programs.items():
        parts = [path.stem, *[str(number)] * (number > 1), *filter(None, [bucket])]
        deployed.save(export.saved / ("-".join(parts) + (path.suffix if number == 1 else suffix)))


def fix(request: Request, folder: Path | None, in_place: bool, save: Path | None) -> int:
    _check_outputs(request, save)
    with scratch.folder() as saved:
        settings = {"save": functools.partial(_save, saved, save, [])} if save else {}
        with _repaired(request, always_generates=folder is not None, **settings) as (source, repairs, combined):
            report, is_accepted = combined.report, all(each.is_accepted for each in repairs.exports)
            plan = Plan(source, repairs)
            if is_accepted and plan.problem:
                report, is_accepted = combined.refuse(plan.problem), False
            files: dict[Path, Content] = {}
            edits: dict[Path, bytes] = {}
            if is_accepted and plan.has_files:
                report.diff = plan.diff()
                combined.note(plan.notes(folder))
                edits = plan.in_place() if in_place else {}
                files.update(plan.in_folder(folder) if folder else plan.beside() if in_place else {})
            elif folder and report.verdict == "refused" and report.diff:
                files[folder / "incomplete.diff"] = report.diff.encode(errors="surrogateescape")
            artifacts = (each for export in repairs.exports if export.saved for each in sorted(export.saved.iterdir()))
            named = {save.with_name(each.name): each for each in artifacts} if save and is_accepted else {}
            named |= _page(request, report)
            if clashes := {path.resolve() for path in named} & {path.resolve() for path in files}:
                raise InputError(f"{relative(min(clashes))} is named for two outputs")
            sources = [*source.sources, *plan.changes]
            written = write_outputs(files | named, request.force, sources, edits, plan.originals())
    if request.as_json:
        show_json({**combined.to_dict(), "written": [relative(path) for path in written]})
    else:
        if is_accepted and report.diff:
            show_diff(report.diff, plan.diff_file())
        lines = [str(combined), *(f"wrote {relative(path)}" for path in written)]
        show_text("\n".join(lines), err=folder is None and not in_place)
    return OK if is_accepted else NOT_PROVEN


def _page(request: Request, report: Report) -> dict[Path, Any]:
    title = without_paths(request.reference, [split_reference(request.reference)[0]])
    return {request.html: page(shareable(report), title).encode(errors="replace")} if request.html else {}


def check(request: Request, form: str = "text") -> int:
    _check_outputs(request)
    with _repaired(request) as (source, _, combined):
        report = combined.report
    write_outputs(_page(request, report), request.force, source.sources)
    if request.as_json:
        show_json(combined.to_dict())
    elif form == "sarif":
        entry = str(source.entry or split_reference(request.reference)[0])
        shown = without_paths(display_path(entry), [entry])
        show_json(code_review.sarif(shareable(report).blockers, shown, __version__))
    elif form == "github":
        for blocker in shareable(report).blockers:
            show_text(code_review.github(blocker))
    else:
        for blocker in report.blockers:
            show_text(f"{blocker}\n  {f'fixed by {blocker.pattern}' if blocker.pattern else 'no pattern fixes this'}\n")
        count = len(report.blockers)
        show_text(
            f"{count} blocker{'s' * (count > 1)}; `autofix fix` would end with: {report.verdict}" if count else combined
        )
    return _status(report, request.options) if not report.blockers else NOT_PROVEN


def verify(request: Request, rewrite: str, copy_weights: bool) -> int:
    _check_outputs(request)
    with _within(request.options["timeout"]):
        with loaded(request.reference, request.script_args) as source:
            job = _job(request.options, Path.cwd(), source.arguments)
        sources = source.sources
        if Path(rewrite).suffix in SUFFIXES:
            if copy_weights:
                raise InputError(f"--copy-weights applies to a rewrite in Python, and {rewrite} holds its own weights")
            report, sources = run_verify_file(job, Path(rewrite), source.input_names), [*sources, Path(rewrite)]
        else:
            with loaded(rewrite, request.script_args, module_suffices=True) as second:
                other, sources = second.arguments["mod"], [*sources, *second.sources]
                if copy_weights:
                    try:
                        other.load_state_dict(job.module.state_dict())
                    except RuntimeError as error:
                        raise InputError(f"the original's weights do not fit the rewrite: {error}") from None
                report = run_verify(job, other)
    write_outputs(_page(replace(request, reference=rewrite), report), request.force, sources)
    show_json(report.to_dict()) if request.as_json else show_text(report)
    return _status(report, request.options)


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
