from __future__ import annotations

import ast
import builtins
import contextlib
import importlib
from collections.abc import Iterator
from typing import Any

from autofix.analysis.liveness import carries_on, drops_errors
from autofix.analysis.managers import catches, caught_by, handles, is_manager, may_swallow
from autofix.analysis.names import own_nodes, read
from autofix.analysis.purity import Resolve, resolver
from autofix.patterns.branches.untaken import watched
from autofix.patterns.failures import python_failure
from autofix.patterns.ragged.inline_call import definition_of, inlined_call
from autofix.rewrite.edit import Edit
from autofix.rewrite.pattern import Decline, Example, Pattern
from autofix.rewrite.site import Site
from autofix.rewrite.toolkit import OF_NUMBERS, OF_OPERATORS, FunctionId, block, is_installed, lines, probed

_APPLYING = ("map", "filter", "iter", "starmap", "takewhile", "dropwhile", "filterfalse", "accumulate")
_ANSWERS: dict[str, tuple[type, ...]] = {
    "__next__": (StopIteration,),
    "__getitem__": (LookupError, StopIteration),
    "__getattr__": (AttributeError,),
}
"""The errors by which a special method tells Python that it has nothing to give."""


class CaughtRaise(Pattern):
    """A `try` that only runs a check, with a handler for its failure, becomes an `if`.

    The check is an `assert`, an `if` that raises, or a helper in the same file that holds just one of those. The branch
    patterns then lower the `if`.

    Why it is right: the handler runs exactly when the check's test fails, and the `else` block when it holds. If
    the test itself may raise an error that a handler takes, the `try` stays.
    """

    name = "caught-raise"
    rank = 205
    examples = (
        Example(
            """
            def forward(self, x):
                try:
                    assert x.sum() > 0
                except AssertionError:
                    x = -x
                return x
            """,
            "torch.randn(3, 4)",
            "({0: n},)",
        ),
        Example(
            """
            def check(self, z):
                if z.abs().max() > 2:
                    raise ValueError("out of range")

            def forward(self, x):
                try:
                    self.check(x)
                except (KeyError, ValueError):
                    x = x.tanh()
                else:
                    x = self.linear(x)
                return x
            """,
            "torch.randn(3, 4)",
            "({0: n},)",
        ),
        Example(
            """
            def forward(self, x):
                try:
                    assert x.sum() > 0
                except KeyError:
                    x = -x
                return x
            """,
            "torch.ones(3, 4)",
            matches=False,
        ),
    )
    after = """
        def forward(self, x):
            x = _cond(~(x.sum() > 0), lambda: -x, lambda: x)
            return x
        """

    def rewrite(self, site: Site) -> Iterator[Edit]:
        attempt = next((each for each in site.ancestors(site.statement) if isinstance(each, ast.Try)), None)
        if attempt is None or site.statement is not attempt.body[0]:
            return
        check, *rest = attempt.body
        if isinstance(check, ast.Expr) and isinstance(check.value, ast.Call):
            callee = definition_of(site, check.value)
            if callee and _failure(site, callee.body[-1]):
                yield inlined_call(site, check.value, callee)
            return
        if (failure := _failure(site, check)) is None:
            return
        handler = next((each for each in attempt.handlers if handles(each, site.facts.resolve, failure[1])), None)
        if handler is None:
            return
        kinds = caught_by(handler, site.facts.resolve)
        if not all(isinstance(each, type) for each in (*kinds, failure[1])) and not {Exception, BaseException} & {
            *kinds
        }:
            raise Decline("the class of the error, or of a handler, cannot be looked up")
        raises = any(isinstance(node, ast.Raise) for node in own_nodes(handler.body))
        if attempt.finalbody or raises or handler.name in read(handler.body):
            raise Decline("the handler reads the error or raises, or a `finally` follows")
        if risk := _caught_in_test(site, attempt, check):
            raise Decline(f"the test itself may raise at `{risk}`, and a handler would take that error too")
        handlers = [block(_header(site, each), site.block(each.body)) for each in attempt.handlers]
        otherwise = site.block(attempt.orelse)
        if rest:
            otherwise = lines(block("try", site.block(rest)), *handlers, otherwise and block("else", otherwise))
        code = lines(block(f"if {failure[0]}", site.block(handler.body)), otherwise and block("else", otherwise))
        yield site.edit("the check and its handler become an `if`").replace_statements(attempt, attempt, code)


def _caught_in_test(site: Site, attempt: ast.Try, check: Any) -> str:
    """Return what may raise into a handler while the check's test is computed, or nothing."""

    def is_handled(errors: tuple[type, ...]) -> bool:
        return any(handles(each, site.facts.resolve, error) for each in attempt.handlers for error in errors)

    watches = watched(site, check.test) if is_handled(OF_OPERATORS) else []
    operator = next((each.found for each in watches if each.found), "")
    return operator or (python_failure(site, ast.walk(check.test)) if is_handled(OF_NUMBERS) else "")


def _header(site: Site, handler: ast.ExceptHandler) -> str:
    return (
        "except" + (f" {site.code(handler.type)}" if handler.type else "") + f" as {handler.name}" * bool(handler.name)
    )


def _failure(site: Site, check: ast.stmt) -> tuple[str, Any] | None:
    """Return the code of the test under which the check raises, and the class of its error."""
    match check:
        case ast.Assert(test):
            return f"not {site.atom(test)}", AssertionError
        case ast.If(test, [ast.Raise(ast.expr() as error)], []):
            return site.code(test), site.facts.resolve(getattr(error, "func", error))
    return None


def is_caught(site: Site, failing: ast.stmt) -> bool:
    """Tell whether a handler or context manager, here or in any caller, may take the statement's error and carry on."""
    error: Any = AssertionError
    if isinstance(failing, ast.Raise):
        error = failing.exc and site.facts.resolve(getattr(failing.exc, "func", failing.exc))
    routes = site.suite.calls.routes_to({frame.function for frame in site.obstacle.frames})
    if any(_python_catches(site, key, error) for key in routes):
        return True
    for key, callees in routes.items():
        frames = [each for each in site.obstacle.frames if each.function == key]
        for node in ast.walk(site.patches.source(key.path).functions.get(key, ast.Pass())):
            if not isinstance(node, ast.Try | ast.With | ast.FunctionDef):
                continue
            calls = (ast.unparse(each.func) for each in own_nodes(node.body) if isinstance(each, ast.Call))
            is_around = any(frame.within(each) for frame in frames for each in node.body) or callees & {*calls}
            if is_around and _swallows(site, key, node, error):
                return True
    return False


def _python_catches(site: Site, key: FunctionId, error: Any) -> bool:
    """Tell whether the error may be the function's answer to a loop, an `in`, a mapping's `get` or a `getattr`."""
    for node in ast.walk(site.patches.patch(key.path).original.functions.get(key, ast.Pass())):
        match node:
            case ast.FunctionDef(name, _, _, decorators):
                is_property = any(ast.unparse(each).endswith("property") for each in decorators)
                answers = _ANSWERS.get("__getattr__" if is_property else name, ())
            case ast.Call(callee, [_, _, *_]) if ast.unparse(callee).rpartition(".")[2] in _APPLYING:
                answers = _ANSWERS["__next__"]
            case _:
                continue
        if catches(answers, error):
            return True
    return False


def _imported_in(site: Site, key: FunctionId) -> dict[str, Any]:
    """Return what a library's function imports from its own package, also on a line that did not run."""
    package, found = site.suite.globals.get(key.path, {}).get("__package__"), dict[str, Any]()
    for node in own_nodes(site.patches.function(key).body) if package and is_installed(key.path) else ():
        if isinstance(node, ast.ImportFrom) and node.level:
            with contextlib.suppress(ImportError):
                module = importlib.import_module("." * node.level + (node.module or ""), package)
                found |= {each.asname or each.name: getattr(module, each.name, None) for each in node.names}
    return found


def _swallows(site: Site, key: FunctionId, node: ast.Try | ast.With | ast.FunctionDef, error: Any) -> bool:
    resolve: Resolve = site.facts.resolve
    if key != site.outer_key:
        resolve = resolver(vars(builtins) | site.suite.globals.get(key.path, {}) | _imported_in(site, key))
    if isinstance(node, ast.Try):
        return drops_errors(node) or any(handles(x, resolve, error) and carries_on(x) for x in node.handlers)
    if isinstance(node, ast.FunctionDef):
        made = (each for each in node.decorator_list if is_manager(resolve(getattr(each, "func", each))))
        return any(may_swallow(each, resolve, error) for each in made)
    managers: dict[ast.expr, Any] = dict.fromkeys(each.context_expr for each in node.items)
    runner = probed(site.suite, site.patches, {key: list(managers)}, managers.__setitem__)
    for case in [site.suite.cases[0], *site.suite.witnesses[-2:]]:
        if any(each is None for each in managers.values()):
            runner(case.sample)
    return any(may_swallow(each, resolve, error, manager) for each, manager in managers.items())
