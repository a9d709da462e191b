from __future__ import annotations

import ast
import logging
import warnings
from collections.abc import Iterator

from autofix.analysis.liveness import Liveness
from autofix.analysis.names import bound, loads, own_nodes
from autofix.rewrite.edit import Edit
from autofix.rewrite.pattern import Example, Pattern
from autofix.rewrite.site import Site
from autofix.source.files import is_model_code
from autofix.source.layout import block
from autofix.source.locate import function_of


class EagerOnlyOutput(Pattern):
    """`print`, logging, warnings and statistics that read tensor values are skipped under export.

    The tests, loops and variables that serve only them are skipped too. A statistic is an attribute that the model
    counts up or appends to and never otherwise reads. Eager mode keeps all of it.
    """

    name = "eager-only-output"
    rank = 90
    examples = (
        Example(
            """
            def forward(self, x):
                peak = float(x.abs().max())
                if peak > 3:
                    logging.getLogger(__name__).debug(f"large input: {peak:.1f}")
                return self.linear(x)
            """,
            "torch.randn(5, 4)",
            "({0: n},)",
        ),
        Example(
            """
            def forward(self, x):
                if x.abs().max() > 3:
                    print("large input")
                    x = x / 3
                return x
            """,
            "torch.randn(5, 4)",
            matches=False,
        ),
    )
    after = """
        def forward(self, x):
            if not torch.compiler.is_exporting():
                peak = float(x.abs().max())
                if peak > 3:
                    logging.getLogger(__name__).debug(f"large input: {peak:.1f}")
            return self.linear(x)
        """

    def rewrite(self, site: Site) -> Iterator[Edit]:
        statements = [node for node in own_nodes(site.function.body) if isinstance(node, ast.stmt)]
        skipped = {statement for statement in statements if _is_output(site, statement)}
        while skipped:
            liveness = Liveness(site.function, set(loads(skipped)))
            more = {each for each in statements if each not in skipped and _serves_only(site, each, skipped, liveness)}
            if not more:
                break
            skipped |= more
        if site.statement not in skipped:
            return
        edit = site.edit("output that needs tensor values is skipped under export")
        edit.notes.append("the exported program does not print, log or keep statistics")
        outermost = [each for each in statements if each in skipped and site.parents[each] not in skipped]
        runs: list[list[ast.stmt]] = []
        for statement in outermost:
            siblings = site.siblings(statement)
            follows = runs and siblings.index(statement) > 0 and siblings[siblings.index(statement) - 1] is runs[-1][-1]
            runs[-1].append(statement) if follows else runs.append([statement])
        for run in runs:
            edit.replace_statements(run[0], run[-1], block("if not torch.compiler.is_exporting()", site.block(run)))
        yield edit


def _is_output(site: Site, statement: ast.stmt) -> bool:
    match statement:
        case ast.Expr(ast.Call(ast.Attribute(ast.Attribute() as statistic, "append"))):
            return _is_never_read(site, statistic)
        case ast.AugAssign(ast.Attribute() as statistic) | ast.Assign([ast.Attribute() as statistic]):
            return _is_never_read(site, statistic)
        case ast.Expr(ast.Call(function) as call):
            return (
                site.calls(call, print, warnings.warn) or _is_logging(site, function) or _only_reports(site, function)
            )
    return False


def _only_reports(site: Site, function: ast.expr) -> bool:
    """A function of the model's own that prints or logs, and besides only keeps its messages."""
    code = getattr(site.resolve(function), "__code__", None)
    key = function_of(code) if code and is_model_code(code.co_filename) else None
    nodes = list(own_nodes(site.patches.function(key).body)) if key else []
    called = {ast.unparse(node.func).rpartition(".")[2] for node in nodes if isinstance(node, ast.Call)}
    stores = (node for node in nodes if isinstance(getattr(node, "ctx", None), ast.Store))
    has_effects = any(isinstance(node, ast.Raise | ast.Assert | ast.AugAssign) for node in nodes)
    has_effects |= any(name.endswith("_") for name in called) or not all(isinstance(node, ast.Name) for node in stores)
    return not has_effects and bool(called & {"print", "debug", "info", "warn", "warning"})


def _is_logging(site: Site, function: ast.expr) -> bool:
    if not isinstance(function, ast.Attribute):
        return False
    owner = function.value
    is_new_logger = isinstance(owner, ast.Call) and site.calls(owner, logging.getLogger)
    named = site.globals.get(owner.id) if isinstance(owner, ast.Name) else None
    is_logger = site.facts.is_a(owner, logging.Logger | logging.LoggerAdapter) or isinstance(named, logging.Logger)
    return is_new_logger or is_logger or named is logging


def _is_never_read(site: Site, attribute: ast.Attribute) -> bool:
    """By the code that runs in `forward`, in any file."""
    for key in site.suite.calls.executed:
        function = site.patches.source(key.path).functions.get(key)
        appended = {
            node.value
            for node in ast.walk(function or attribute)
            if isinstance(node, ast.Attribute) and node.attr == "append"
        }
        for node in ast.walk(function) if function else ():
            if (
                isinstance(node, ast.Attribute)
                and node.attr == attribute.attr
                and isinstance(node.ctx, ast.Load)
                and node not in appended
            ):
                return False
    return ast.unparse(attribute.value) == "self"


def _serves_only(site: Site, statement: ast.stmt, skipped: set[ast.stmt], liveness: Liveness) -> bool:
    if set(bound(statement)) & liveness.after[statement]:
        return False
    if isinstance(statement, ast.If | ast.For | ast.With):
        return all(each in skipped for each in (*statement.body, *getattr(statement, "orelse", [])))
    feeds_output = set(bound(statement)) & {name.id for name in loads(skipped)}
    calls = (node.func for node in ast.walk(statement) if isinstance(node, ast.Call))
    is_pure = not any(
        ast.unparse(function).endswith("_") or ast.unparse(function).startswith("self.") for function in calls
    )
    return isinstance(statement, ast.Assign) and bool(feeds_output) and is_pure
