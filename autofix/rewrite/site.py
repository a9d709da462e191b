"""What a pattern sees: the blocked code, facts about it, and means to write new code that fits in."""

from __future__ import annotations

import ast
import builtins
import functools
import inspect
import itertools
import keyword
import re
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import CodeType, FunctionType
from typing import Any, TypeGuard, TypeVar

import torch

from autofix.analysis.names import COMPREHENSIONS, loads
from autofix.diagnose.divergence import tests_in
from autofix.diagnose.obstacle import Obstacle
from autofix.inputs.shapes import read_shapes
from autofix.observe.aliases import is_written_later
from autofix.observe.coverage import Watched, find_rare_outcomes
from autofix.observe.facts import Facts, facts_of
from autofix.observe.probes import probed
from autofix.rebuild.clones import load_helpers
from autofix.rewrite.edit import Edit
from autofix.rewrite.pattern import EXPORTING
from autofix.running.suite import Case, Suite
from autofix.source import layout
from autofix.source.files import FunctionId
from autofix.source.helpers import features_of, specialised
from autofix.source.locate import Frame, extent, frame_of
from autofix.source.patchset import PatchSet
from autofix.torch_private import is_unbacked, tree_map_only

Node = TypeVar("Node", bound=ast.AST)
Result = TypeVar("Result")
Scope = dict[str, Any]
VISITS_PER_RUN = 3
_ATOMS = (ast.Name, ast.Attribute, ast.Call, ast.Subscript, ast.List, ast.ListComp, ast.Dict, ast.JoinedStr)


class Site:
    def __init__(self, suite: Suite, patches: PatchSet, obstacle: Obstacle, frame: Frame, spec: Any) -> None:
        self.suite, self.patches, self.obstacle, self.frame, self.spec = suite, patches, obstacle, frame, spec
        self.source = patches.source(frame.function.path)
        self.function = self.source.functions[frame.function]
        self.outer_key = next(
            key
            for key, node in self.source.functions.items()
            if node.lineno <= self.function.lineno <= (node.end_lineno or 0)
        )
        outer = self.source.functions[self.outer_key]
        self.parents: dict[ast.AST, Any] = {
            child: node for node in ast.walk(outer) for child in ast.iter_child_nodes(node)
        }
        self._taken = {word for word in re.findall(r"(?<![\w.])\w+", self.source.function_text(self.outer_key))}
        self._helpers: dict[str, str] = {}
        self._assumed: dict[str, str] = {}
        self._needs: set[str] = set()
        self._inherited_needs: set[str] = set()
        self._given: set[str] = set()
        self.in_eval_mode = ""
        """The variable of a module, once the pattern at work has found that its code holds only in eval mode."""
        self._scopes: dict[ast.stmt, list[Scope]] = {}
        self._by_kind: dict[type, list[Any]] = {}

    # Where

    @functools.cached_property
    def node(self) -> ast.stmt | ast.expr:
        """The smallest piece of code that holds the blocker; a statement where only the line is known."""
        kinds = ast.stmt if self.frame.column is None else ast.stmt | ast.expr
        holding = [node for node in ast.walk(self.function) if isinstance(node, kinds) and self.frame.within(node)]
        return holding[-1] if holding else self.function

    @functools.cached_property
    def statement(self) -> ast.stmt:
        return self.statement_of(self.node)

    @property
    def is_innermost(self) -> bool:
        return self.frame == self.obstacle.frames[-1]

    def beside(self, key: FunctionId) -> Site:
        """Return a site for another function. In the same file, its helpers join those of this site's edits."""
        other = Site(self.suite, self.patches, self.obstacle, frame_of(key, self.patches.function(key)), self.spec)
        if key.path == self.source.path:
            other._helpers, other._needs, other._assumed = self._helpers, self._needs, self._assumed
        return other

    def statement_of(self, node: ast.AST) -> ast.stmt:
        return next(each for each in self.ancestors(node) if isinstance(each, ast.stmt))

    def ancestors(self, node: ast.AST) -> Iterator[Any]:
        """The node, then everything around it up to the function."""
        yield node
        while node is not self.function and node in self.parents:
            node = self.parents[node]
            yield node

    def runs_once(self, node: ast.expr) -> bool:
        """Whether the expression is evaluated just once each time that its statement runs."""
        path = list(self.ancestors(node))
        for outer in path[1 : path.index(self.statement_of(node)) + 1]:
            if isinstance(outer, COMPREHENSIONS) and outer.generators[0].iter in path:
                continue
            if isinstance(outer, (*COMPREHENSIONS, ast.IfExp, ast.BoolOp, ast.Lambda, ast.While)):
                return False
            skipped = outer.comparators[1:] if isinstance(outer, ast.Compare) else [getattr(outer, "msg", None)]
            if any(each in path for each in skipped):
                return False
        return True

    def siblings(self, statement: ast.stmt) -> list[ast.stmt]:
        lists = (value for _, value in ast.iter_fields(self.parents[statement]) if isinstance(value, list))
        return next(body for body in lists if statement in body)

    def header(self, statement: ast.stmt) -> list[ast.AST]:
        """Every node of a statement but those of the statements nested in it."""
        parts = [part for part in ast.iter_child_nodes(statement) if not isinstance(part, ast.stmt | ast.ExceptHandler)]
        return [node for part in parts for node in ast.walk(part)]

    def nearby(self, kind: type[Node]) -> list[Node]:
        """Nodes of a kind in the blocked statement: the blocked one and those around it, then the others."""
        around = [node for node in self.ancestors(self.node) if node in self.header(self.statement)]
        return [node for node in dict.fromkeys([*around, *self.header(self.statement)]) if isinstance(node, kind)]

    def everywhere(self, kind: type[Node]) -> list[Node]:
        if kind not in self._by_kind:
            self._by_kind[kind] = sorted((x for x in ast.walk(self.function) if isinstance(x, kind)), key=extent)
        return list(self._by_kind[kind])

    def reads_of(self, name: str) -> list[ast.Name]:
        return [use for use in loads(self.function.body) if use.id == name]

    def is_added(self, function: ast.FunctionDef) -> bool:
        """Whether a fix made this function."""
        original = self.patches.patch(self.source.path).original.functions
        return any(node is function and key not in original for key, node in self.source.functions.items())

    def tells_export_apart(self, node: ast.AST) -> bool:
        return isinstance(node, ast.If | ast.IfExp) and "torch.compiler." in ast.unparse(node.test)

    def is_eager_only(self, node: ast.AST) -> bool:
        """Tell whether export never runs the node, since a test for export stands above it."""
        test, path = self.suite.target.tracing_test, list(self.ancestors(node))
        branches = ((inner, outer) for inner, outer in itertools.pairwise(path) if isinstance(outer, ast.If))
        return any(x in {test: y.orelse, f"not {test}": y.body}.get(_in_any_mode(y.test), ()) for x, y in branches)

    # What

    @functools.cached_property
    def facts(self) -> Facts:
        facts = facts_of(self.suite, self.patches, self.outer_key)
        one_sided = [test for test in tests_in(self.statement) if self._is_one_sided(test, facts)]
        find_rare_outcomes(self.suite, [Watched(self.patches, self.outer_key, test, test) for test in one_sided])
        return facts_of(self.suite, self.patches, self.outer_key).knowing(self.unbacked_names)

    @functools.cached_property
    def unbacked_names(self) -> set[str]:
        """The variables that held a number from the data when export failed."""
        traced = self.obstacle.sizes.get(self.frame.function, {})
        return {name for name, size in traced.items() if any(map(is_unbacked, size.free_symbols))}

    def _is_one_sided(self, test: ast.expr, facts: Facts) -> bool:
        holder: Any = self.parents[test]
        sides = [holder.body, holder.orelse] if isinstance(holder, ast.If) else [[holder.body], [holder.orelse]]
        if isinstance(holder, ast.While) or facts.is_static(test):
            return False
        sides = [side for side in sides if side and not isinstance(side[-1], ast.Raise | ast.Constant)]
        return not all(any(map(facts.reached, side)) for side in sides)

    @functools.cached_property
    def dimension_names(self) -> dict[str, tuple[int, int | None]]:
        """The named dimensions of the spec as earlier fixes left it, with their ranges."""
        reference = self.suite.reference
        symbols = read_shapes(reference.pristine, reference.example, self.spec).symbols
        return {name: (symbol.low, symbol.high) for name, symbol in symbols.items()}

    @functools.cached_property
    def globals(self) -> Mapping[str, Any]:
        ends = self.function.body[-1], self.function.body[0]
        return self.facts.globals or next((scope for statement in ends for scope in self.scopes(statement)), {})

    def resolve(self, node: ast.expr) -> Any:
        """The function, class or module that an expression names, whatever it was imported as."""
        # Of a closure, such as `F.max_pool1d`, facts keep only the code.
        if self.facts.values(node) and not isinstance(self.facts.constant(node), CodeType):
            return self.facts.constant(node)
        if isinstance(node, ast.Attribute):
            owner = self.resolve(node.value)
            return getattr(owner, node.attr, None) if inspect.ismodule(owner) else None
        if isinstance(node, ast.Name) and node.id not in self.local_names:
            return self.globals.get(node.id, getattr(builtins, node.id, None))
        return None

    @functools.cached_property
    def local_names(self) -> set[str]:
        stored = {node.id for node in self.parents if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load)}
        return stored | {node.arg for node in self.parents if isinstance(node, ast.arg)}

    def calls(self, node: ast.AST, *functions: Any) -> TypeGuard[ast.Call]:
        return isinstance(node, ast.Call) and any(self.resolve(node.func) is function for function in functions)

    def operation(self, node: ast.AST, *names: str) -> ast.Call | None:
        """`x.name(...)` on a tensor, or `torch.name(x, ...)`, as a call with the tensor first."""
        if not isinstance(node, ast.Call):
            return None
        for name in names:
            if hasattr(torch, name) and self.calls(node, getattr(torch, name), getattr(torch.Tensor, name, name)):
                return ast.Call(ast.Name(name), node.args, node.keywords)
            if isinstance(node.func, ast.Attribute) and node.func.attr == name:
                owner = node.func.value
                if self.facts.is_tensor(owner) or not (self.facts.values(owner) or self.resolve(owner)):
                    return ast.Call(ast.Name(name), [owner, *node.args], node.keywords)
        return None

    def scopes(self, statement: ast.stmt) -> list[Scope]:
        """The real variables just before a statement, on observed inputs, for trying code out."""
        if statement not in self._scopes:
            self._scopes[statement] = [scope for _, scope in self.scopes_by_case(statement)]
        return self._scopes[statement]

    def scopes_by_case(self, statement: ast.stmt, every_case: bool = False) -> Iterator[tuple[Any, Scope]]:
        return self.scopes_on(self.suite.cases if every_case else self.suite.observed, statement)

    def scopes_on(self, cases: Sequence[Case], statement: ast.stmt) -> Iterator[tuple[Case, Scope]]:
        found: list[Scope] = []

        def see(node: ast.AST, value: tuple[Scope, Scope]) -> None:
            if len(found) < VISITS_PER_RUN:
                found.append({**value[0], **{name: _snapshot(item) for name, item in value[1].items()}})

        runner = probed(self.suite, self.patches, {self.outer_key: [statement]}, see)
        for case in list(cases):
            found.clear()
            runner(case.sample)
            yield from ((case, scope) for scope in list(found))

    def run(self, code: str, scope: Scope, given: Scope | None = None) -> Scope:
        """The variables after `code` has run on a copy of the scope, with `given` as they are."""
        patch = self.patches.patch(self.source.path)
        templates, needs = {**patch.templates, **self._helpers}, patch.needs | self._needs
        helpers = {name: specialised(template, frozenset(), needs) for name, template in templates.items()}
        copied = {name: _snapshot(value) if name in self.local_names else value for name, value in scope.items()}
        copied |= {"torch": torch, **load_helpers("\n\n".join(helpers.values())), **(given or {})}
        with torch.no_grad():
            exec(_compiled(code), copied)
        return copied

    def is_written_later(self, node: ast.expr) -> bool:
        """Tell whether something writes to the tensor's memory after this point, so that a copy would not do."""
        return is_written_later(self.suite, self.patches, self.outer_key, self.facts, node)

    # New code

    def code(self, node: ast.expr, replace: Mapping[Any, str] | None = None) -> str:
        return layout.expression_code(self.source, node, replace or {})

    def argument(self, node: ast.expr) -> str:
        """Return the code as one argument of a call. A tuple may have stood without brackets."""
        return self.atom(node) if isinstance(node, ast.Tuple) else self.code(node)

    def atom(self, node: ast.expr, replace: Mapping[Any, str] | None = None) -> str:
        """Code that binds tightly enough to take a method call or an operator."""
        return atom(self.code(node, replace))

    def block(self, statements: Sequence[ast.stmt], replace: Mapping[Any, str] | None = None) -> str:
        return layout.statements_code(self.source, statements, replace or {})

    def fresh(self, name: str) -> str:
        """A variable name that the function does not use."""
        candidates = (f"{name}_{number}" if number > 1 else name for number in range(1, 1000))
        chosen = next(c for c in candidates if c not in self._taken | self._given and not keyword.iskeyword(c))
        self._given.add(chosen)
        return chosen

    def forget_names(self) -> None:
        self._given.clear()
        self._needs = set(self._inherited_needs)

    def helper(self, function: Callable[..., Any], *needs: str, assumes: str = "") -> str:
        """Copy a plain torch function, and those that it calls, into the user's file. Return its name there.

        Code under `if NEEDS.feature` is copied only if some fix in the file names that feature in `needs`.
        `assumes` is a fact that the function checks. Each edit whose code calls it lists that as an assumption.
        """
        assert isinstance(function, FunctionType)
        self._needs.update(needs)
        code, name = inspect.getsource(function).replace(EXPORTING, self.suite.target.tracing_test), function.__name__
        for word in dict.fromkeys(re.findall(r"\b_\w+\b", code)):
            if word != name and isinstance(function.__globals__.get(word), FunctionType):
                code = re.sub(rf"\b{word}\b", self.helper(function.__globals__[word]), code)
        patch = self.patches.patch(self.source.path)
        original, copied = patch.original, {**patch.templates, **self._helpers}
        for candidate in itertools.chain([name], (f"{name}_{number}" for number in itertools.count(2))):
            template = re.sub(rf"\b{name}\b", candidate, code)
            if copied.get(candidate, template) != template:  # another pattern's helper has the name
                continue
            # The copy that an earlier repair left is widened in place.
            existing = original.functions.get(FunctionId(self.source.path, candidate))
            features = features_of(existing, template) if existing else None
            if features is not None or not re.search(rf"\b{candidate}\b", original.text):
                break
        self._inherited_needs.update(features or ())
        self._needs.update(features or ())
        self._helpers[candidate] = template
        if assumes:
            self._assumed[f"{assumes}; the program raises otherwise"] = candidate
        return candidate

    def calls_helper(self, node: ast.AST, *helpers: str) -> bool:
        """Tell whether the node calls a fix's copy of one of the helpers, whose name may have got a number."""
        name = ast.unparse(node.func) if isinstance(node, ast.Call) else ""
        is_copied = name in self.patches.patch(self.source.path).helpers
        return is_copied and name.rstrip("0123456789").removesuffix("_") in helpers

    def edit(self, summary: str) -> Edit:
        edit = Edit(self.source, summary, self._helpers, self._needs, checked_by=self._assumed)
        edit.tracing_test, edit.in_eval_mode = self.suite.target.tracing_test, self.in_eval_mode
        return edit


def _in_any_mode(test: ast.expr) -> str:
    """Return the test's code without what `Edit.in_eval_mode` adds to it."""
    match test:
        case ast.UnaryOp(ast.Not(), operand):
            return f"not {_in_any_mode(operand)}"
        case ast.BoolOp(ast.And(), [first, mode]) if ast.unparse(mode).startswith("not any([layer.training for "):
            return ast.unparse(first)
    return ast.unparse(test)


def atom(code: str) -> str:
    try:
        node = ast.parse(code, mode="eval").body
    except SyntaxError:
        return f"({code})"
    is_bracketed = code.startswith("(") and (node.col_offset > 0 or isinstance(node, ast.Tuple | ast.GeneratorExp))
    is_word = isinstance(node, ast.Constant)
    return code if isinstance(node, _ATOMS) or is_word or (is_bracketed and _closes_last(code)) else f"({code})"


def _closes_last(code: str) -> bool:
    try:
        return code.endswith(")") and bool(ast.parse(f"[{code[1:-1]}]", mode="eval"))
    except SyntaxError:
        return False


@functools.lru_cache(maxsize=64)
def _compiled(code: str) -> Any:
    return compile(code, "<autofix experiment>", "exec")


def _snapshot(value: Any) -> Any:
    if type(value) in (list, dict, tuple) or (
        isinstance(value, torch.Tensor) and not isinstance(value, torch.nn.Parameter)
    ):
        return tree_map_only(torch.Tensor, torch.clone, value)
    return value


def once_per_site(find: Callable[[Site], Result]) -> Callable[[Site], Result]:
    """Keep the result for as long as the site lives. Callers share it, and must not change it."""
    found = weakref.WeakKeyDictionary[Site, Result]()

    @functools.wraps(find)
    def kept(site: Site) -> Result:
        if site not in found:
            found[site] = find(site)
        return found[site]

    return kept
