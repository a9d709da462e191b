"""Turns the two branches of an `if` into functions, with their state taken from liveness."""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any

import torch

from autofix.analysis.effects import CONTAINER_CHANGES, CONTAINERS, Effects, effects_of
from autofix.analysis.liveness import Liveness, always_leaves, jumps, maybe_bound_before, needed_by, surely_bound
from autofix.analysis.names import COMPREHENSIONS, assigned_values, bound, own_nodes, parameters, read, same
from autofix.patterns.borrowed import require_unchanged_objects
from autofix.patterns.branches import runtime
from autofix.patterns.branches.predicates import Predicates, blocked_test, is_settled
from autofix.patterns.branches.untaken import hidden_write
from autofix.patterns.integers.digits import rounded_option
from autofix.patterns.integers.precision import mixed_precision
from autofix.patterns.lists.collected import accept_optional_items
from autofix.patterns.regions.crossing import ANYTHING, needs_of, needs_of_variables, shared_tensors
from autofix.patterns.regions.legal import Legal
from autofix.patterns.regions.scalars import move_scalars, numbers_as_tensors
from autofix.patterns.regions.scopes import SharedContainers, require_own_variables
from autofix.rewrite.edit import Edit
from autofix.rewrite.pattern import Decline
from autofix.rewrite.site import Site, atom
from autofix.rewrite.toolkit import Value, block, branch_comments, call_code, compound_end, lines
from autofix.rewrite.variables import Variables


@dataclass(frozen=True)
class Style:
    operator: Callable[..., Any]
    """The helper that takes the test and both functions."""
    summary: str
    takes_rest: bool = False
    """Whether both branches run on to the end of the function, for where they leave variables of different kinds."""
    hides_sizes: bool = False
    """Whether the functions get every tensor and dynamic number as an operand, with unbacked sizes."""
    expects_unbacked: bool = False
    """Whether every dynamic number is an operand and the results leave flat, as they must once a size is unbacked."""
    broadcasts: bool = False
    """Whether `where` may merge results of different shapes or dtypes."""

    @property
    def is_traced_apart(self) -> bool:
        return self.operator is runtime._cond


def blocked_branch(site: Site) -> ast.If | ast.IfExp | None:
    branch = blocked_test(site, ast.If, ast.IfExp)
    if not isinstance(branch, ast.If | ast.IfExp) or is_settled(site, branch.test):
        return None
    # plain-branches first moves a `:=` out of the test.
    return None if isinstance(branch, ast.If) and bound(branch.test) else branch


def ways_to_end(site: Site, branch: ast.If | ast.IfExp) -> tuple[bool, ...]:
    """The values of `Style.takes_rest` that are worth trying."""
    if not isinstance(branch, ast.If) or branch not in site.function.body[:-1] or jumps(branch, ast.Return):
        return (False,)
    on_one_side = set(bound(branch.body)) ^ set(bound(branch.orelse))
    values, live = Variables(site, branch).values, Liveness(site.function).after[branch]
    optional = [name for name in on_one_side & live if any(value is None for value in values.get(name, []))]
    # One that is None only when the branch sets it, as on a stream's first call, can be merged.
    later = [use for name in optional for use in site.reads_of(name) if use.lineno > (branch.end_lineno or 0)]
    is_optional = bool(optional) and not (
        later and site.suite.state_attributes and all(map(site.facts.is_tensor, later))
    )
    merged = (node for node in own_nodes(branch) if isinstance(node, ast.Assign) and live & set(bound(node)))
    holds_objects = not all(_can_be_merged(value) for node in merged for value in site.facts.values(node.value))
    return (True,) if is_optional or holds_objects else (False, True)


def _can_be_merged(value: Value) -> bool:
    """A branch operator hands back tensors and numbers, and cannot choose between strings, modules or functions."""
    return not issubclass(value.type, str | torch.nn.Module | FunctionType | BuiltinFunctionType | MethodType)


def tuple_code(names: Sequence[str]) -> str:
    return ", ".join(names) if names else "()"


def lower_branch(site: Site, branch: ast.If | ast.IfExp, style: Style) -> Edit:
    edit = site.edit(style.summary.format(test=ast.unparse(branch.test)))
    if any(_recurses(site, node) for node in own_nodes(site.function.body)):
        raise Decline("the function calls itself, to a depth that follows the input")
    edit.watched.append(branch.test)
    doubts = {each(site, *choice) for choice in choices_of(site, branch) for each in (rounded_option, mixed_precision)}
    edit.doubts += sorted(doubts - {""})
    edit.predicates[branch.test] = _test_code(site, branch)
    if isinstance(branch, ast.IfExp):
        if not all(map(_can_be_merged, site.facts.values(branch))):
            raise Decline(f"`{ast.unparse(branch)}` is neither a tensor nor a number")
        _require_unchanged_containers(site, branch)
        return _lower_expression(site, branch, style, edit)
    if jumps(branch, ast.Break, ast.Continue):
        raise Decline("a branch leaves the loop around it")
    if any(isinstance(node, ast.Yield | ast.YieldFrom | ast.Global | ast.Nonlocal) for node in own_nodes(branch)):
        raise Decline("a branch yields, or declares a variable global")
    if any(side and isinstance(side[-1], ast.Raise) for side in (branch.body, branch.orelse)):
        raise Decline("a branch raises")
    return _Statement(site, branch, style).lowered(edit)


def _test_code(site: Site, branch: ast.If | ast.IfExp) -> str:
    predicate = Predicates(site).of(branch.test)
    return predicate.if_settled or predicate.code


def _require_unchanged_containers(site: Site, branch: ast.IfExp) -> None:
    for node in own_nodes([branch.body, branch.orelse]):
        match node:
            # By its other uses, since no input need have run this one.
            case ast.Call(ast.Attribute(owner, method)) if method in CONTAINER_CHANGES:
                uses = (each for each in site.everywhere(type(owner)) if same(each, owner))
                kinds = {value.type for each in uses for value in site.facts.values(each)}
                is_unknown = not kinds and site.resolve(owner) is None and not hasattr(torch.Tensor, method)
                if is_unknown or any(issubclass(kind, CONTAINERS) for kind in kinds):
                    raise Decline(f"`{ast.unparse(node)}` changes a container, and export traces both branches")


def choices_of(site: Site, branch: ast.If | ast.IfExp) -> Iterator[tuple[ast.expr, list[ast.expr]]]:
    """Yield each expression whose value the branch chooses, with those that it may come from."""
    if isinstance(branch, ast.IfExp):
        yield branch, [branch.body, branch.orelse]
        return
    for name in bound(branch):
        is_always_set = name in surely_bound([branch])
        given = assigned_values(branch if is_always_set else site.function.body, name)
        options = [each for each in given if each.lineno <= (branch.end_lineno or 0)]
        yield from ((use, options) for use in site.reads_of(name) if use.lineno > (branch.end_lineno or 0))
    if jumps(branch, ast.Return):
        returns = (each for each in own_nodes(site.function.body) if isinstance(each, ast.Return))
        results = [each.value for each in returns if each.value and each.lineno >= branch.lineno]
        yield from ((each, results) for each in results)


class _Statement:
    def __init__(self, site: Site, branch: ast.If, style: Style) -> None:
        self._site, self._branch, self._style, self._variables = site, branch, style, Variables(site, branch)
        self._returns = bool(jumps(branch, ast.Return)) or style.takes_rest
        rest = _continuation(site, branch) if self._returns else []
        self._runs = [[run] + ([] if always_leaves(run) else rest) for run in (branch.body, branch.orelse)]
        self._bodies = [[statement for run in runs for statement in run] for runs in self._runs]
        self._code = self._bodies[0] + self._bodies[1]
        self._containers: list[str] = []
        first, second = map(self._effects, self._bodies)
        for outcome, body in zip((True, False), self._bodies):
            require_own_variables(site, body)
            require_unchanged_objects(site, branch, outcome, body, {*self._containers, *first.grown, *second.grown})
        region = [branch, *(statement for run in rest for statement in run)]
        self._shared = SharedContainers(site, region, self._variables)
        live = set() if self._returns else Liveness(site.function).after[branch] | {*self._shared.names}
        self._results = [name for name in dict.fromkeys(first.rebound + second.rebound) if name in live]
        self._written = list(dict.fromkeys(first.written + second.written))
        self._grown = list(dict.fromkeys(first.grown + second.grown))
        # Any other variable that no path has bound raises at the same read as before.
        new = set(bound(self._code)) - maybe_bound_before(site.function, branch)
        self._needed = [needed_by(body, set(self._results)) - (new - {*self._results}) for body in self._bodies]
        if unbound := set().union(*self._needed) & new:
            raise Decline(f"`{min(unbound)}` is bound in one branch only")
        if self._written or style.hides_sizes:
            self._require_known_writes(first, second)
        self._operands = self._passed()
        self._has_comments = site.source.comments(site.source.span(branch)[0], compound_end(site.source, self._last()))
        legal = Legal(site)
        self._legal = legal.of(self._code) if style.is_traced_apart else legal.of(self._code, legal.parent)

    def _effects(self, body: list[ast.stmt]) -> Effects:
        found = effects_of(body, self._site.facts, self._variables.tensors)
        # A local dict or list that a branch assigns into is passed in and handed back like any variable.
        containers = {node: name for node in found.other if (name := self._variables.container_assigned_by(node))}
        found.rebound += containers.values()
        self._containers += containers.values()
        changed = [ast.unparse(node) for node in found.other if node not in containers]
        # An earlier fix may have left a store to a helper, in the code after the branch.
        stores = (each for each in own_nodes(body) if self._site.calls_helper(each, "_store", "_put_back"))
        changed += [ast.unparse(each.args[0]) for each in stores]  # type: ignore[attr-defined]
        if changed := changed + (found.grown if self._style.is_traced_apart else []):
            raise Decline(f"a branch changes `{changed[0]}`, which outlives it")
        return found

    def _require_known_writes(self, *effects: Effects) -> None:
        """Decline a write that the source does not show. Every tensor is passed as a copy, which would keep it."""
        for outcome, body, known in zip((True, False), self._bodies, effects):
            if write := hidden_write(self._site, self._branch.test, outcome, body, len({*known.written})):
                raise Decline(f"a layer runs `{write}` on a tensor from before the branch, which gets only a copy")

    def _passed(self) -> list[str]:
        """Return the variables that the functions take as operands. They close over the others."""
        code = [*self._code, *(ast.Name(name, ast.Load()) for name in self._results)]
        passed = {*self._containers, *_operands_of(self._site, self._variables, code, self._style)}
        if self._written:  # a view of what is written must not show the write early
            passed |= self._variables.tensors
        needed = set().union(*self._needed) & passed
        return list(dict.fromkeys([*self._written, *self._grown, *filter(needed.__contains__, self._names())]))

    def _names(self) -> list[str]:
        return list(dict.fromkeys(read(self._code) + self._results))

    def _needs(self) -> set[str]:
        site, branch = self._site, self._branch
        is_seen = {each.plain for each in site.facts.values(branch.test)} >= {True, False} or all(
            any(map(site.facts.reached, body)) for body in self._bodies if body
        )
        needs = needs_of_variables(site, [*self._results, *self._operands[len(self._written + self._grown) :]])
        if not is_seen or (self._returns and not all(map(always_leaves, self._bodies))):
            needs |= {*ANYTHING}
        for each in jumps(self._code, ast.Return):
            needs |= needs_of(site.facts.values(getattr(each, "value", each)))
        needs |= {"tuples"} if len(self._results) != 1 and not self._returns else set()
        given = [each for name in self._results for each in (*site.reads_of(name), *assigned_values(self._code, name))]
        are_numbers = all(site.facts.is_number(x) for x in given if not isinstance(getattr(x, "ctx", None), ast.Store))
        needs |= {"alike"} if self._returns or not are_numbers else set()
        return needs | ({"writes", "tuples"} if self._written else set()) | ({"optional"} if self._grown else set())

    def lowered(self, edit: Edit) -> Edit:
        site, branch, definitions, functions = self._site, self._branch, [], []
        if self._style.is_traced_apart:
            definitions.append(move_scalars(site, branch, self._code, self._results, self._legal))
            for name in self._results if _needs_cond(site, self._code) else ():
                given = [assigned_values(body, name) for body in self._bodies]
                if all(len(each) == 1 for each in given) and name not in read(self._code):
                    self._legal |= numbers_as_tensors(site, self._code, given[0] + given[1], site.reads_of(name))
        for index, hint in enumerate(("if_true", "if_false")):
            if not self._has_comments and (value := self._only_value(index)):
                functions.append(_lambda(self._operands, value))
            else:
                functions.append(site.fresh(hint))
                definitions.append(self._definition(functions[-1], index) + "\n")
        if functions[0].isidentifier():
            edit.sides[branch.test] = functions[0]
        counts = {"written": len(self._written), "grown": len(self._grown)}
        target = "return " if self._returns else f"{tuple_code(self._results)} = " if self._results else ""
        call = _call(site, branch, self._style, functions, self._operands, self._needs(), target, counts)
        for name in self._grown:
            accept_optional_items(site, edit, name, branch)
        before, after = self._shared.around()
        return edit.replace_statements(branch, self._last(), lines(*definitions, before, call, after))

    def _last(self) -> ast.stmt:
        return self._site.siblings(self._branch)[-1] if self._returns else self._branch

    def _final_value(self, statement: ast.stmt) -> ast.expr | None:
        """Return the expression, if all that the statement does is to give it as the branch's result."""
        match statement:
            case ast.Return(value) if self._returns:
                return value
            case ast.Assign([ast.Name() | ast.Tuple() as target], value) if not self._returns:
                names = [ast.unparse(each) for each in getattr(target, "elts", [target])]
                is_whole = isinstance(value, ast.Tuple) or isinstance(target, ast.Name)
                return value if names == self._results and is_whole else None
        return None

    def _only_value(self, index: int) -> str | None:
        """Return the branch as one expression, unless a later fix may need to put a statement into it."""
        site, body = self._site, self._bodies[index]
        if not body:
            return None if self._returns else atom(tuple_code(self._results))
        if len(body) > 1 or (value := self._final_value(body[0])) is None or not site.facts.reached(value):
            return None
        for node in ast.walk(value):
            is_open = isinstance(node, (ast.Slice, ast.NamedExpr, ast.IfExp, *COMPREHENSIONS))
            if is_open or (isinstance(node, ast.Name) and site.facts.follows_data(node)):
                return None
        code = site.code(value, self._legal)
        return None if "\n" in code or len(code) > 90 else atom(code) if isinstance(value, ast.Tuple) else code

    def _definition(self, name: str, index: int) -> str:
        site, (first, *rest), body = self._site, self._runs[index], self._bodies[index]
        opening, closing = branch_comments(site.source, self._branch)[index]
        # A variable that it rebinds starts from the outer one's value.
        own = [each for each in self._names() if each in self._needed[index] and each in bound(body)]
        parameters = [*self._operands, *(f"{each}={each}" for each in own if each not in self._operands)]
        replace, ending = dict(self._legal), "" if self._returns else f"return {tuple_code(self._results)}"
        if ending and body and (value := self._final_value(body[-1])) and len(body) > 1 and not self._has_comments:
            replace[body[-1]], ending = f"return {site.code(value, self._legal)}", ""
        parts = [site.block(first, replace), closing, *(site.block(run, replace) for run in rest), ending]
        # Export traces both branches, and neither may see what the other assigns.
        copied = [each for each in self._operands if each in self._containers and body]
        copies = (f"{each} = {each}.copy()" for each in copied)
        return block(f"def {name}({', '.join(parameters)})", *copies, *parts, comment=opening)


def _needs_cond(site: Site, code: Sequence[ast.AST]) -> bool:
    """Tell whether the code may raise where it is not taken. If not, `where` chooses between a number and a tensor."""
    return not all(Predicates(site).never_raises(each) for each in own_nodes(code) if isinstance(each, ast.expr))


def _lambda(parameters: list[str], value: str) -> str:
    return f"{' '.join(['lambda', ', '.join(parameters)]).strip()}: {value}"


def _operands_of(site: Site, variables: Variables, code: Sequence[ast.AST], style: Style) -> set[str]:
    if not style.is_traced_apart:
        return set()
    tensors = variables.tensors if style.hides_sizes else shared_tensors(site, variables, code)
    return tensors | set(variables.numbers(code, from_data_only=not (style.hides_sizes or style.expects_unbacked)))


def _recurses(site: Site, node: ast.AST) -> bool:
    """Whether it is a call of the function itself, on the same object, with nothing static to count down."""
    if not isinstance(node, ast.Call):
        return False
    code = getattr(site.resolve(node.func), "__code__", None)
    is_own = code is not None and code.co_qualname == site.frame.function.qualname
    owner = getattr(node.func, "value", None)
    is_same_object = owner is None or ast.unparse(owner) in parameters(site.function)[:1]
    operands = [*node.args, *(each.value for each in node.keywords)]
    return is_own and is_same_object and not any(map(site.facts.is_static, operands))


def _continuation(site: Site, branch: ast.stmt) -> list[list[ast.stmt]]:
    """The runs of statements that follow the branch up to the end of the function."""
    runs = []
    for node in site.ancestors(branch):
        if node is site.function:
            break
        if node is not branch and not isinstance(node, ast.If):
            raise Decline("the branch returns from inside a loop, `with` or `try`")
        assert isinstance(node, ast.stmt)
        siblings = site.siblings(node)
        runs.append(siblings[siblings.index(node) + 1 :])
        if always_leaves(runs[-1]):
            break
    return runs


def _call(
    site: Site,
    branch: ast.If | ast.IfExp,
    style: Style,
    functions: list[str],
    operands: list[str],
    needs: set[str],
    target: str = "",
    counts: dict[str, int] | None = None,
) -> str:
    options = [f"{option}={count}" for option, count in (counts or {}).items() if count]
    if style.hides_sizes:
        wrapper = site.helper(runtime._with_unknown_sizes, *ANYTHING)
        functions = [f"{wrapper}({', '.join([function, *options])})" for function in functions]
    elif style.expects_unbacked:
        functions = [f"{site.helper(runtime._with_flat_results, *ANYTHING)}({function})" for function in functions]
    if style.broadcasts:
        options, needs = [*options, "broadcasts=True"], needs | {"broadcasts"}
    operator = site.helper(style.operator, *needs, *(["operands"] if operands and style.is_traced_apart else []))
    arguments = [_test_code(site, branch), *functions, *operands, *options]
    return call_code(target + operator, arguments, branch.col_offset)


def _lower_expression(site: Site, branch: ast.IfExp, style: Style, edit: Edit) -> Edit:
    sides = [branch.body, branch.orelse]
    require_own_variables(site, sides)
    for outcome, side in zip((True, False), sides):
        require_unchanged_objects(site, branch, outcome, [side])
    variables = Variables(site, site.statement_of(branch))
    comprehensions = (node for node in site.ancestors(branch) if isinstance(node, COMPREHENSIONS))
    inner = set(bound(generator.target for node in comprehensions for generator in node.generators))
    passed = inner | _operands_of(site, variables, sides, style)
    operands, legal = [name for name in read(sides) if name in passed], Legal(site).of(sides)
    if style.is_traced_apart and _needs_cond(site, sides):
        legal |= numbers_as_tensors(site, sides, sides, [branch])
    functions = [_lambda(operands, site.code(side, legal)) for side in sides]
    needs = needs_of_variables(site, operands).union(*(needs_of(site.facts.values(side)) for side in sides))
    return edit.replace(branch, _call(site, branch, style, functions, operands, needs | {"alike"}))
