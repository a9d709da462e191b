"""The command line. torch is imported only once a command runs, so that `--help` is quick."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import click

from autofix import __version__
from autofix.cli.output import BAD_INPUT, show_json
from autofix.errors import InputError

_JOB_OPTIONS = [
    click.option("--target", help="The back end: export (default), onnx or tensorrt."),
    click.option(
        "--sizes", help="exact (default), or padded: no data-dependent sizes, and (outputs, shapes) returned."
    ),
    click.option("--max-size", "max_sizes", multiple=True, metavar="NAME=N", help="A bound for a size, when padding."),
    click.option("--dynamic-shapes", type=click.Choice(["infer"]), help="Make dynamic every axis that can vary."),
    click.option("--strict/--no-strict", default=None, help="As torch.export.export's strict."),
    click.option("--inputs", metavar="FILE.py:NAME", help="More examples, a Hypothesis strategy, or draw(rng)."),
    click.option("--device", help="Also compare there; cuda compares in float32, float16 and bfloat16."),
    click.option("--rtol", type=float, help="Relative tolerance, instead of the derived one."),
    click.option("--atol", type=float, help="Absolute tolerance, instead of the derived one."),
    click.option("--examples", type=int, help="How many inputs to compare on (default 200)."),
    click.option("--seed", type=int, help="The seed for drawing inputs (default 0)."),
    click.option("--timeout", type=float, metavar="SECONDS", help="Stop the search after this long."),
    click.option("--select", multiple=True, metavar="PATTERN", help="Use only these patterns."),
    click.option("--ignore", multiple=True, metavar="PATTERN", help="Never use these patterns."),
    click.option("--allow-inconclusive", is_flag=True, default=None, help="Accept a result with an unreached branch."),
    click.option("--json", "as_json", is_flag=True, help="Print the report as JSON."),
]


def _job_options(command: Callable[..., Any]) -> Callable[..., Any]:
    for option in reversed(_JOB_OPTIONS):
        command = option(command)
    return command


@contextlib.contextmanager
def _bad_input_exits(as_json: bool = False) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        if as_json:
            show_json({**error.report.to_dict(), "error": str(error)})
        click.echo(f"error: {error}", err=True)
        sys.exit(BAD_INPUT)


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="autofix")
def main() -> None:
    """Repair PyTorch models that torch.export rejects.

    A JOB is a script that calls torch.export.export or torch.onnx.export, or FILE.py:FUNCTION or pkg.mod:FUNCTION,
    where the function returns the keyword arguments of torch.export.export. autofix runs that code.

    Exit status: 0 repaired or already fine, 1 refused or unproven, 2 bad usage or input.
    """


@main.command()
@click.argument("job")
@click.argument("script_args", nargs=-1, type=click.UNPROCESSED)
@click.option("-o", "--output", type=click.Path(path_type=Path), help="Write patched files here (default autofix-out).")
@click.option("--diff", is_flag=True, help="Print the diff and write nothing.")
@click.option("--in-place", is_flag=True, help="Patch your own files where they are.")
@_job_options
def fix(
    job: str,
    script_args: tuple[str, ...],
    output: Path | None,
    diff: bool,
    in_place: bool,
    as_json: bool,
    **options: Any,
) -> None:
    """Repair JOB's model and write the patched files. The script's own arguments go after `--`."""
    if (output is not None) + diff + in_place > 1:
        raise click.UsageError("give only one of -o, --diff and --in-place")
    with _bad_input_exits(as_json):
        from autofix.cli import commands

        folder = None if diff or in_place else output or Path("autofix-out")
        sys.exit(commands.fix(job, script_args, folder, in_place, as_json, options))


@main.command()
@click.argument("job")
@click.argument("script_args", nargs=-1, type=click.UNPROCESSED)
@_job_options
def check(job: str, script_args: tuple[str, ...], as_json: bool, **options: Any) -> None:
    """List what blocks JOB's model, and write nothing."""
    with _bad_input_exits(as_json):
        from autofix.cli import commands

        sys.exit(commands.check(job, script_args, as_json, options))


@main.command()
@click.argument("original")
@click.argument("rewrite")
@click.argument("script_args", nargs=-1, type=click.UNPROCESSED)
@click.option("--copy-weights", is_flag=True, help="Load the original's state_dict into the rewrite first.")
@_job_options
def verify(
    original: str, rewrite: str, script_args: tuple[str, ...], copy_weights: bool, as_json: bool, **options: Any
) -> None:
    """Fuzz a model rewritten by hand against the ORIGINAL job. REWRITE's function may return just the module."""
    with _bad_input_exits(as_json):
        from autofix.cli import commands

        sys.exit(commands.verify(original, rewrite, script_args, copy_weights, as_json, options))


@main.command()
@click.option("--json", "as_json", is_flag=True, help="Print the list as JSON.")
def patterns(as_json: bool) -> None:
    """List the patterns, in the order in which they are tried."""
    from autofix.cli import commands

    commands.patterns(as_json)


@main.command()
@click.argument("name")
def explain(name: str) -> None:
    """Show what a pattern does, with an example before and after."""
    with _bad_input_exits():
        from autofix.cli import commands

        commands.explain(name)
