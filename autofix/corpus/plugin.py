"""A pytest plugin: `pytest --autofix-corpus DIR` collects each case as a test."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest

from autofix.corpus.baseline import FILE, compare, read_baseline
from autofix.corpus.cases import CaseFile, Settings, find_cases
from autofix.corpus.processes import run_isolated
from autofix.errors import InputError

_CASES = pytest.StashKey[dict[Path, CaseFile]]()


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("autofix")
    group.addoption("--autofix-corpus", action="append", default=[], metavar="DIR", help="collect the cases in DIR")
    group.addoption("--autofix-target", help="the back end, instead of each case's own")
    group.addoption(
        "--autofix-sizes", default="exact", choices=["exact", "padded", "static"], help="as autofix's --sizes"
    )
    group.addoption("--autofix-give-draw", action="store_true", help="pass each case's draw() as inputs=")
    group.addoption("--autofix-timeout", type=float, default=Settings.timeout, help="seconds for each case")


def pytest_configure(config: pytest.Config) -> None:
    roots = [config.invocation_params.dir / folder for folder in config.getoption("autofix_corpus")]
    try:
        config.stash[_CASES] = {case.path: case for root in roots for case in find_cases(root)}
    except InputError as error:
        raise pytest.UsageError(str(error)) from None
    if roots and config.args_source != config.ArgsSource.ARGS:
        config.args[:] = map(str, roots)


def pytest_collect_file(file_path: Path, parent: pytest.Collector) -> pytest.Collector | None:
    is_case = parent.config.stash[_CASES] and file_path.resolve() in parent.config.stash[_CASES]
    return _CaseModule.from_parent(parent, path=file_path) if is_case else None


class _CaseModule(pytest.File):
    def collect(self) -> Iterator[pytest.Item]:
        yield _CaseTest.from_parent(self, name="repair")


class _CaseTest(pytest.Item):
    def runtest(self) -> None:
        case, option = self.config.stash[_CASES][self.path.resolve()], self.config.option
        settings = Settings(
            option.autofix_target, option.autofix_sizes, option.autofix_give_draw, timeout=option.autofix_timeout
        )
        result = run_isolated(case, settings)
        compare(result, read_baseline(case.root / FILE).get(result.name), case.snapshot(settings))
        if result.failed:
            pytest.fail(f"{result.verdict} ({result.change})\n{result.detail}", pytrace=False)

    def reportinfo(self) -> tuple[Any, int, str]:
        return self.path, 0, f"repair of {self.path.stem}"
