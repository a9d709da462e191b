"""Turns the two sides of a branch into functions, with their state taken from liveness."""

from __future__ import annotations

import ast
from collections.abc import Sequence
from dataclasses import dataclass
from types import BuiltinFunctionType, FunctionType, MethodType

import torch

from autofix.analysis.effects import effects_of
from autofix.analysis.liveness import Liveness, always_leaves, jumps, maybe_bound_before, needed_by
from autofix.analysis.names import COMPREHENSIONS, bound, own_nodes, parameters, read
from autofix.analysis.variables import Variables
from autofix.observe.facts import Value
from autofix.patterns.branches.predicates import Predicates, blocked_test
from autofix.patterns.loops.collected import accept_optional_items
from autofix.rewrite.edit import Edit
from autofix.rewrite.pattern import Decline
from autofix.rewrite.site import Site
from autofix.source.layout import block, branch_comments, lines


@dataclass(frozen=True)
class Style:
    operator: str
    """The name of the helper that takes the predicate and both functions."""
    summary: str
    may_append: bool = False
    """Whether the helper takes lists that a side appends to."""
    takes_rest: bool = False
    """Whether both sides run on to the end of the function, for where they leave variables of different kinds."""
    wrapper: str = ""
    """A helper to put around each function. The functions then get every dynamic number as an operand."""


def blocked_branch(site: Site) -> ast.If | ast.IfExp | None:
    branch = blocked_test(site, ast.If, ast.IfExp)
    if not isinstance(branch, ast.If | ast.IfExp) or site.facts.is_static(branch.test):
        return None
    # plain-branches first moves a `:=` out of the test.
    return None if isinstance(branch, ast.If) and bound(branch.test) else branch


def ways_to_end(site: Site, branch: ast.If | ast.IfExp) -> tuple[bool, ...]:
    """The values of `Style.takes_rest` that are worth trying."""
    if not isinstance(branch, ast.If) or branch not in site.function.body[:-1] or jumps(branch, ast.Return):
        return (False,)
    on_one_side = set(bound(branch.body)) ^ set(bound(branch.orelse))
    values, live = Variables(site, branch).values, Liveness(site.function).after[branch]
    is_optional = any(value is None for name in on_one_side & live for value in values.get(name, []))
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
    edit.predicates[branch.test] = Predicates(site).of(branch.test).code
    if isinstance(branch, ast.IfExp):
        if not all(map(_can_be_merged, site.facts.values(branch))):
            raise Decline(f"`{ast.unparse(branch)}` is neither a tensor nor a number")
        return _lower_expression(site, branch, style, edit)
    if jumps(branch, ast.Break, ast.Continue):
        raise Decline("a side of the branch leaves the loop around it")
    if any(isinstance(node, ast.Yield | ast.YieldFrom | ast.Global | ast.Nonlocal) for node in own_nodes(branch)):
        raise Decline("a side of the branch yields, or declares a variable global")
    if any(side and isinstance(side[-1], ast.Raise) for side in (branch.body, branch.orelse)):
        raise Decline("a side of the branch raises")

    returns = bool(jumps(branch, ast.Return)) or style.takes_rest
    rest = _continuation(site, branch) if returns else []
    sides = [[side] + ([] if always_leaves(side) else rest) for side in (branch.body, branch.orelse)]
    bodies = [[statement for part in side for statement in part] for side in sides]
    variables = Variables(site, branch)
    effects = [effects_of(body, site.facts, variables.tensors) for body in bodies]
    for each in effects:
        # A local dict or list that a side assigns into is passed in and handed back like any variable.
        containers = {node: name for node in each.other if (name := variables.container_assigned_by(node))}
        each.other = [node for node in each.other if node not in containers]
        each.rebound += containers.values()
        if each.other or (each.grown and not style.may_append):
            changed = ast.unparse(each.other[0]) if each.other else each.grown[0]
            raise Decline(f"a side of the branch changes `{changed}`, which outlives it")

    live = set() if returns else Liveness(site.function).after[branch]
    results = [name for name in dict.fromkeys(effects[0].rebound + effects[1].rebound) if name in live]
    written = list(dict.fromkeys(effects[0].written + effects[1].written))
    grown = list(dict.fromkeys(effects[0].grown + effects[1].grown))
    needed = set().union(*(needed_by(body, set(results)) for body in bodies))
    if unbound := needed & set(bound(bodies[0] + bodies[1])) - maybe_bound_before(site.function, branch):
        raise Decline(f"`{min(unbound)}` is bound on one side only")
    everything = bodies[0] + bodies[1]
    passed = (
        variables.tensors
        | {*effects[0].rebound, *effects[1].rebound, *bound(everything)}
        | set(variables.numbers(everything, not style.wrapper))
    )
    operands = list(
        dict.fromkeys([*written, *grown, *(name for name in read(everything) + results if name in needed & passed)])
    )

    names = [site.fresh("if_true"), site.fresh("if_false")]
    edit.sides[branch.test] = names[0]
    ending = "" if returns else f"return {tuple_code(results)}"
    functions = [
        block(
            f"def {name}({', '.join(operands)})",
            site.block(side[0]),
            closing,
            *map(site.block, side[1:]),
            ending,
            comment=opening,
        )
        for name, side, (opening, closing) in zip(names, sides, branch_comments(site.source, branch))
    ]
    counts = [f"{option}={len(found)}" for option, found in (("written", written), ("grown", grown)) if found]
    call = _call(site, branch, style, names, operands + counts)
    for name in grown:
        accept_optional_items(site, edit, name, branch)
    statement = f"return {call}" if returns else f"{tuple_code(results)} = {call}" if results else call
    last = site.siblings(branch)[-1] if returns else branch
    return edit.replace_statements(branch, last, lines(functions[0] + "\n", functions[1] + "\n", statement))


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


def _call(site: Site, branch: ast.If | ast.IfExp, style: Style, functions: list[str], operands: list[str]) -> str:
    written = "".join(f", {each}" for each in operands if each.startswith("written="))
    wrapped = [f"{style.wrapper}({function}{written})" if style.wrapper else function for function in functions]
    arguments = [Predicates(site).of(branch.test).code, *wrapped, *operands]
    call = f"{style.operator}({', '.join(arguments)})"
    return (
        call if len(call) < 90 else "\n    ".join([f"{style.operator}(", *(f"{each}," for each in arguments)]) + "\n)"
    )


def _lower_expression(site: Site, branch: ast.IfExp, style: Style, edit: Edit) -> Edit:
    sides = [branch.body, branch.orelse]
    variables = Variables(site, site.statement_of(branch))
    inner = {
        name
        for node in site.ancestors(branch)
        if isinstance(node, COMPREHENSIONS)
        for name in bound(generator.target for generator in node.generators)
    }
    passed = variables.tensors | inner | set(variables.numbers(sides, not style.wrapper))
    operands = [name for name in read(sides) if name in passed]
    functions = [f"{' '.join(['lambda', ', '.join(operands)]).strip()}: {site.code(side)}" for side in sides]
    return edit.replace(branch, _call(site, branch, style, functions, operands))
