"""The command line. torch is imported only once a command runs, so that `--help` is quick."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import click

from autofix import __version__
from autofix.cli.output import BAD_INPUT, NOT_PROVEN, show_json, show_text
from autofix.cli.supervisor import note_cut_short, supervise
from autofix.errors import RepairError, Unfinished, naming_shortages

_OWN_PROCESS = "the command has its process to itself"
_FORCE = click.option("--force", is_flag=True, help="Replace outputs that autofix did not write, or that were edited.")
_JOB_OPTIONS = [
    click.option("--target", help="The back end: export (default), onnx, tvm, aoti, executorch, compile or tensorrt."),
    click.option(
        "--sizes",
        help="exact (default). padded: no data-dependent size, and (outputs, shapes) returned. static: inputs too.",
    ),
    click.option("--buckets", metavar="[DIM=]N,N,...", help="With static sizes: one program for each of these maxima."),
    click.option("--state", help="inside (default), explicit: as inputs and outputs, or reset: a first call only."),
    click.option("--max-size", "max_sizes", multiple=True, metavar="NAME=N", help="A bound for a size, when padding."),
    click.option("--dynamic-shapes", type=click.Choice(["infer"]), help="Make dynamic every axis that can vary."),
    click.option("--strict/--no-strict", default=None, help="As torch.export.export's strict."),
    click.option("--inputs", metavar="FILE.py:NAME", help="More examples, a Hypothesis strategy, or draw(rng)."),
    click.option(
        "--outputs", multiple=True, metavar="KEY", help="Keep only this key, attribute or index of the result."
    ),
    click.option("--device", help="Also compare there; cuda compares in float32, float16 and bfloat16."),
    click.option("--rtol", type=float, help="Relative tolerance, instead of the derived one."),
    click.option("--atol", type=float, help="Absolute tolerance, instead of the derived one."),
    click.option("--examples", type=int, help="How many inputs to compare on (default: up to 200, by their cost)."),
    click.option("--seed", type=int, help="The seed for drawing inputs (default 0)."),
    click.option("--timeout", type=float, metavar="SECONDS", help="End the run after this long."),
    click.option("--select", multiple=True, metavar="PATTERN", help="Use only these patterns."),
    click.option("--ignore", multiple=True, metavar="PATTERN", help="Never use these patterns."),
    click.option("--allow-inconclusive", is_flag=True, default=None, help="Accept a result that was not fully tried."),
    click.option("--json", "as_json", is_flag=True, help="Print the report as JSON."),
    click.option("--html", type=click.Path(dir_okay=False, path_type=Path), help="Also write the report as one page."),
    _FORCE,
]


def _job_options(command: Callable[..., Any]) -> Callable[..., Any]:
    for option in reversed(_JOB_OPTIONS):
        command = option(command)
    return command


@contextlib.contextmanager
def _bad_input_exits(as_json: bool = False) -> Iterator[None]:
    try:
        with naming_shortages():
            yield
    except RepairError as error:
        is_unfinished = isinstance(error, Unfinished)
        note_cut_short()
        if as_json:
            report = error.report.to_dict()
            show_json(report if is_unfinished else {**report, "error": report["reason"]})
        if not (as_json and is_unfinished):
            show_text(error.report if is_unfinished else f"error: {error}", err=True)
        sys.exit(NOT_PROVEN if is_unfinished else BAD_INPUT)


@contextlib.contextmanager
def _requested(job: str, script_args: tuple[str, ...], options: dict[str, Any]) -> Iterator[tuple[Any, Any]]:
    """Yield the module with the commands, and the request for one."""
    common = {name: options.pop(name) for name in ("as_json", "html", "force")}
    with _bad_input_exits(common["as_json"]):
        if click.get_current_context().obj == _OWN_PROCESS:
            supervise(options["timeout"])
        from autofix.cli import commands

        yield commands, commands.Request(job, script_args, options, **common)


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="autofix")
def main() -> None:
    """Repair PyTorch models that torch.export rejects.

    A JOB is a script that exports or compiles a model, or FILE.py:FUNCTION or pkg.mod:FUNCTION,
    where the function returns the keyword arguments of torch.export.export. autofix runs that code.

    Exit status: 0 repaired or already fine, 1 refused or unproven, 2 bad usage or input.
    """


@main.command()
@click.argument("job")
@click.argument("script_args", nargs=-1, type=click.UNPROCESSED)
@click.option("-o", "--output", type=click.Path(path_type=Path), help="Write patched files here (default autofix-out).")
@click.option("--diff", is_flag=True, help="Print the diff and write nothing.")
@click.option("--in-place", is_flag=True, help="Patch your own files where they are.")
@click.option("--save", type=click.Path(dir_okay=False, path_type=Path), help="Write the verified artifact here.")
@_job_options
def fix(
    job: str,
    script_args: tuple[str, ...],
    output: Path | None,
    diff: bool,
    in_place: bool,
    save: Path | None,
    **options: Any,
) -> None:
    """Repair JOB's model and write the patched files. The script's own arguments go after `--`."""
    if (output is not None) + diff + in_place > 1:
        raise click.UsageError("give only one of -o, --diff and --in-place")
    with _requested(job, script_args, options) as (commands, request):
        sys.exit(commands.fix(request, None if diff or in_place else output or Path("autofix-out"), in_place, save))


@main.command()
@click.argument("job")
@click.argument("script_args", nargs=-1, type=click.UNPROCESSED)
@click.option("--format", "form", type=click.Choice(["text", "github", "sarif"]), default="text", help="Of the list.")
@_job_options
def check(job: str, script_args: tuple[str, ...], form: str, **options: Any) -> None:
    """List what blocks JOB's model, and patch nothing."""
    if options["as_json"] and form != "text":
        raise click.UsageError("give only one of --json and --format")
    with _requested(job, script_args, options) as (commands, request):
        sys.exit(commands.check(request, form))


@main.command()
@click.argument("original")
@click.argument("rewrite")
@click.argument("script_args", nargs=-1, type=click.UNPROCESSED)
@click.option("--copy-weights", is_flag=True, help="Load the original's state_dict into the rewrite first.")
@_job_options
def verify(original: str, rewrite: str, script_args: tuple[str, ...], copy_weights: bool, **options: Any) -> None:
    """Fuzz a model rewritten by hand, or a .onnx, .pt2 or .pte file, against the ORIGINAL job.

    REWRITE's function may return just the module.
    """
    with _requested(original, script_args, options) as (commands, request):
        sys.exit(commands.verify(request, rewrite, copy_weights))


@main.command()
@click.argument("folder", type=click.Path(path_type=Path))
@click.argument("names", nargs=-1)
@click.option("--jobs", "-j", type=click.IntRange(1), default=1, help="How many cases run at once.")
@click.option("--shard", default="1/1", metavar="I/N", help="Run every Nth case, from the Ith on.")
@click.option("--timeout", type=click.FloatRange(0, 1e6, min_open=True), default=400, help="Seconds for each case.")
@click.option("--baseline", type=click.Path(dir_okay=False, path_type=Path), help="Default: FOLDER/expected.json.")
@click.option("--update", is_flag=True, help="Accept the results as the baseline.")
@click.option("--snapshots", is_flag=True, help="With --update, start a snapshot of each patch that has none.")
@click.option("--skip-refused", is_flag=True, help="Leave out the cases that the baseline lists as not repaired.")
@click.option("--strict", is_flag=True, help="Fail on any change from the baseline, such as other patterns.")
@click.option("--target", help="The back end, instead of each case's own.")
@click.option("--sizes", type=click.Choice(["exact", "padded", "static"]), default="exact", help="As for fix.")
@click.option("--give-draw", is_flag=True, help="Pass each case's draw() as inputs=.")
@click.option("--examples", type=click.IntRange(1), help="As for fix.")
@click.option("--seed", type=int, default=0, help="The seed for drawing inputs.")
@click.option("--junit", type=click.Path(dir_okay=False, path_type=Path), help="Also write JUnit XML here.")
@click.option("--json", "as_json", is_flag=True, help="Print the results as JSON.")
@_FORCE
def corpus(folder: Path, names: tuple[str, ...], **options: Any) -> None:
    """Repair the cases in FOLDER, or the NAMES among them, and fail if one got worse than its baseline."""
    with _bad_input_exits(options["as_json"]):
        from autofix.cli.corpus import Options, run_corpus
        from autofix.corpus.cases import Settings

        settings = Settings(**{field.name: options.pop(field.name) for field in dataclasses.fields(Settings)})
        sys.exit(run_corpus(folder, names, settings, Options(**options)))


@main.command()
@click.option("--json", "as_json", is_flag=True, help="Print the list as JSON.")
def patterns(as_json: bool) -> None:
    """List the patterns, in the order in which they are tried."""
    with _bad_input_exits():
        from autofix.cli import commands

        commands.patterns(as_json)


@main.command()
@click.argument("name")
def explain(name: str) -> None:
    """Show what a pattern does, with an example before and after."""
    with _bad_input_exits():
        from autofix.cli import commands

        commands.explain(name)


def run() -> None:
    """Run the command as a program."""
    try:
        main(prog_name="autofix", obj=_OWN_PROCESS)
    finally:
        # What the script's exit handlers and native buffers still print is no part of the result.
        with contextlib.suppress(OSError):
            sys.stdout.flush()
        os.dup2(2, 1)
