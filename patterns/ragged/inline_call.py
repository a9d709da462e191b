from __future__ import annotations

import ast
import contextlib
import inspect
import itertools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from types import MethodType
from typing import Any

import torch

from autofix.analysis.closures import read_after_return
from autofix.analysis.effects import effects_of
from autofix.analysis.liveness import always_leaves, jumps
from autofix.analysis.names import bound, declared, own_nodes, parameters, read
from autofix.patterns.order import require_movable
from autofix.rewrite.edit import Edit
from autofix.rewrite.pattern import Decline, Example, Pattern
from autofix.rewrite.site import Site, atom
from autofix.rewrite.toolkit import Value, block, frame_of, function_of, lines


class InlineCall(Pattern):
    """A helper that takes or returns a list of dynamic length is written out where it is called.

    The list's producer and consumer then stand in one function, where the other ragged patterns see both. The helper
    must end in its only `return`, and one from another file may use only torch and names that mean the same in both.
    It stays in place for its other callers. A local function that shares variables with the loop or branch that calls
    it is written out too, so that these can be carried. So is a helper that returns None for some inputs, such as
    for a mask that hides nothing: the rest of its caller then goes into both branches.

    Why it is right: the body runs at the same point, with its parameters bound to the same arguments under fresh names.
    """

    name = "inline-call"
    rank = 585
    examples = (
        Example(
            """
            def clips(self, x, lengths):
                return x.split(lengths.tolist())

            def forward(self, x, lengths):
                return pad_sequence(self.clips(x, lengths), batch_first=True)
            """,
            "torch.randn(9, 4), torch.tensor([4, 2, 3])",
            "({0: n}, {0: m})",
        ),
        Example(
            """
            def batch(self, x, lengths):
                return pad_sequence(x.split(lengths.tolist()), batch_first=True)

            def forward(self, x, lengths):
                return self.batch(x, lengths)
            """,
            "torch.randn(9, 4), torch.tensor([4, 2, 3])",
            "({0: n}, {0: m})",
            matches=False,
        ),
    )
    after = """
        def clips(self, x, lengths):
            return x.split(lengths.tolist())

        def forward(self, x, lengths):
            return _pad_segments(x, lengths, batch_first=True)
        """

    def rewrite(self, site: Site) -> Iterator[Edit]:
        blocked = set(bound(site.statement))
        for call in (node for node in own_nodes(site.function.body) if isinstance(node, ast.Call)):
            operands = [*call.args, *(keyword.value for keyword in call.keywords)]
            returns = (_is_ragged(site, call) or _is_optional(site, call)) and site.frame.within(call)
            takes = any(
                _is_ragged(site, each) and (site.frame.within(call) or blocked & set(read(each))) for each in operands
            )
            local = _local_definition(site, call)
            is_stateful = local is not None and site.statement in site.ancestors(call) and _shares_state(site, local)
            if (returns or takes or is_stateful) and (callee := local or definition_of(site, call)):
                edit = inlined_call(site, call, callee)
                if site.is_innermost and isinstance(site.node, ast.expr) and not site.frame.within(call):
                    edit.still_blocked = site.code(site.node)
                yield edit


def _local_definition(site: Site, call: ast.Call) -> ast.FunctionDef | None:
    """The user's own `def` in this function, if the called name means nothing else."""
    name = ast.unparse(call.func)
    binders = [node for node in own_nodes(site.function.body) if isinstance(node, ast.Name | ast.FunctionDef)]
    match [node for node in binders if name in bound(node)]:
        case [ast.FunctionDef() as found] if not site.is_added(found):
            return found
    return None


def _shares_state(site: Site, callee: ast.FunctionDef) -> bool:
    """Whether it changes what is around it, or reads what the blocked statement changes."""
    effects = effects_of(callee.body, site.facts, set())
    changes = declared(callee.body, ast.Nonlocal) or effects.grown or effects.other
    return bool(changes or {*read(callee)} & {*bound(site.statement)})


def _is_optional(site: Site, call: ast.Call) -> bool:
    """Tell whether the call gives a tensor on some inputs and None on others, which no branch operator can merge."""
    kinds = {value.type for value in site.facts.values(call)}
    return type(None) in kinds and any(issubclass(kind, torch.Tensor) for kind in kinds)


def _assigning(home: Site, body: Sequence[ast.stmt], name: str, renamed: Mapping[Any, str]) -> str:
    """Return the statements with each `return` as an assignment, and with what it skipped in the other branch."""
    place = next((place for place, each in enumerate(body) if jumps(each, ast.Return)), None)
    if place is None:
        return lines(home.block(body, renamed), "" if always_leaves(body) else f"{name} = None")
    before, leaving, rest = home.block(body[:place], renamed), body[place], body[place + 1 :]
    if isinstance(leaving, ast.Return):
        return lines(before, f"{name} = {home.code(leaving.value, renamed) if leaving.value else None}")
    going_on = [
        side for side in (getattr(leaving, "body", []), getattr(leaving, "orelse", [])) if not always_leaves(side)
    ]
    if not isinstance(leaving, ast.If) or any(jumps(side, ast.Return) for side in going_on):
        raise Decline("the helper returns from inside a loop or a nested test")
    codes = [
        lines(home.block(side, renamed), _assigning(home, rest, name, renamed))
        if side in going_on
        else _assigning(home, side, name, renamed)
        for side in (leaving.body, leaving.orelse)
    ]
    return lines(before, block(f"if {home.code(leaving.test, renamed)}", codes[0]), block("else", codes[1]))


def _is_ragged(site: Site, node: ast.expr) -> bool:
    def lengths(value: Value) -> object:
        return value.length, tuple(item.length for item in value.items)

    def sizes(value: Value) -> object:
        return tuple(item.plain if item.is_number else item.shape for item in value.items)

    facts = site.facts
    return (
        facts.is_a(node, type(iter([])))
        or facts.is_a(node, list | tuple)
        and (facts.varies(node, lengths) or (facts.follows_data(node) and facts.varies(node, sizes)))
    )


def definition_of(site: Site, call: ast.Call) -> ast.FunctionDef | None:
    callee = site.resolve(call.func)
    code = callee if inspect.iscode(callee) else getattr(callee, "__code__", None)
    key = function_of(code) if code else None
    if not key or key == site.frame.function or key not in site.suite.calls.executed and key.path != site.source.path:
        return None
    return site.patches.source(key.path).functions.get(key)


def _home_of(site: Site, callee: ast.FunctionDef) -> Site:
    """Return a site in the callee's own file, which can print its code."""
    keys = (key for key in site.suite.calls.executed if key.path != site.source.path)
    key = next((key for key in keys if site.patches.source(key.path).functions.get(key) is callee), None)
    return Site(site.suite, site.patches, site.obstacle, frame_of(key, callee), site.spec) if key else site


def _foreign_names(site: Site, home: Site, names: Iterable[str]) -> dict[str, str]:
    """Return how the caller's file must spell those globals of the callee that it lacks."""
    spelled = {}
    for name in names if home is not site else ():
        value = home.globals.get(name)
        if inspect.ismodule(value) and value.__name__.partition(".")[0] == "torch":
            spelled[name] = value.__name__
        elif value is not site.globals.get(name) or name in site.patches.patch(home.source.path).helpers:
            raise Decline(f"`{name}` is not known in the caller's file")
    return spelled


def _require_same_default(site: Site, call: ast.Call, callee: ast.FunctionDef, name: str, default: ast.expr) -> None:
    """Decline unless the default's code gives at the call what it gave, once, where the helper was defined."""
    is_default = default in (*callee.args.defaults, *callee.args.kw_defaults)
    if not is_default or not read(default) or callee is _local_definition(site, call):
        return
    with contextlib.suppress(NameError, TypeError, IndexError):
        then = inspect.signature(site.resolve(call.func)).parameters[name].default
        now = site.run(f"now = {ast.unparse(default)}", site.scopes(site.statement_of(call))[0])["now"]
        is_same = now is then or (type(now) is type(then) and isinstance(now, int | float) and now == then)
        if is_same and site.local_names.isdisjoint(read(default)):
            return
    raise Decline(f"the default of `{name}` was computed at the helper's definition, and would differ at the call")


def _bound_object(site: Site, call: ast.Call) -> list[ast.expr]:
    """Return what Python passes ahead of the call's arguments. An attribute may hold another object's method."""
    unrun = None if site.facts.values(call.func) else site.facts.resolve(call.func)
    if not site.facts.is_a(call.func, MethodType) and not isinstance(unrun, MethodType):
        return []
    if isinstance(call.func, ast.Attribute) and (not unrun or unrun.__self__ is site.facts.resolve(call.func.value)):
        test = f"owner = {site.code(call.func.value)}; is_own = owner.{call.func.attr}.__self__ is owner"
        if all(site.run(test, scope)["is_own"] for scope in site.scopes(site.statement_of(call))):
            return [call.func.value]
    return [ast.Attribute(call.func, "__self__", ast.Load())]


def _require_same_surroundings(site: Site, call: ast.Call, callee: ast.FunctionDef) -> None:
    """Decline if the helper reads from the function or class around its `def`, as `super()` and `self.__x` do."""
    if callee is _local_definition(site, call):
        return
    function, caller = site.resolve(call.func) or site.facts.resolve(call.func), site.outer_key
    code = getattr(function, "__code__", function)
    key = function_of(code)
    # A clone also gets helpers, torch and its instrumentation as free variables.
    added = {"torch", *site.patches.patch(key.path).helpers} if key else set()
    free = [name for name in code.co_freevars if name in {"__class__", *read(callee)} - added]
    outer = [*free]
    outer += [x.attr for x in ast.walk(callee) if isinstance(x, ast.Attribute) and re.fullmatch("__.*[^_]", x.attr)]
    is_beside = key and (key.path, key.qualname.rpartition(".")[0]) == (caller.path, caller.qualname.rpartition(".")[0])
    is_on_self = [*map(ast.unparse, _bound_object(site, call))] == parameters(site.function)[:1]
    if outer and not (is_beside and {*free} <= {*["__class__"] * is_on_self}):
        raise Decline(f"`{callee.name}` takes `{outer[0]}` from the function or class that it is defined in")


def _captured(site: Site, call: ast.Call, callee: ast.FunctionDef, given: Mapping[str, ast.expr]) -> set[str]:
    """Return the caller's variables that a closure from the helper would see change. It must keep those of its call."""
    late = read_after_return(callee) & {*bound(callee.body), *parameters(callee)}
    if late and any(
        isinstance(each, ast.For | ast.While) for each in list(site.ancestors(site.statement_of(call)))[1:]
    ):
        raise Decline(f"`{callee.name}` hands out a closure, which would share `{min(late)}` among iterations")
    return {*read(given[name] for name in late & given.keys())} & {*bound(site.function.body)}


def inlined_call(site: Site, call: ast.Call, callee: ast.FunctionDef) -> Edit:
    statement, last = site.statement_of(call), callee.body[-1]
    decorators = [ast.unparse(each) for each in callee.decorator_list]
    if set(decorators) - {"staticmethod"} or callee.args.vararg or callee.args.kwarg:
        raise Decline(f"`{callee.name}` has a decorator or takes any number of arguments")
    is_procedure = isinstance(statement, ast.Expr) and statement.value is call and not jumps(callee.body, ast.Return)
    result = last.value if isinstance(last, ast.Return) and not jumps(callee.body[:-1], ast.Return) else None
    is_choice = result is None and _is_optional(site, call)
    if result is None and not is_procedure and not is_choice:
        raise Decline(f"`{callee.name}` does not end in its only return")
    if not site.runs_once(call):
        raise Decline(f"`{callee.name}` is called under a condition or in a comprehension")
    require_movable(site, call)

    positional = [each.arg for each in callee.args.posonlyargs + callee.args.args]
    operands = [*_bound_object(site, call), *call.args]
    given = dict(zip(reversed(positional), reversed(callee.args.defaults)))
    given |= {each.arg: default for each, default in zip(callee.args.kwonlyargs, callee.args.kw_defaults) if default}
    given |= dict(zip(positional, operands)) | {each.arg or "": each.value for each in call.keywords}
    is_nested = callee is _local_definition(site, call)
    declarations = [node for node in ast.walk(callee) if isinstance(node, ast.Global | ast.Nonlocal)]
    if any(not is_nested or isinstance(node, ast.Global) or node not in callee.body for node in declarations):
        raise Decline(f"`{callee.name}` assigns to variables of another scope")
    shared = declared(callee.body, ast.Nonlocal)
    local = set(bound(callee.body)) - shared
    # A closure sees the caller's own variables, but took its defaults from them earlier.
    outer = read(callee.args) if is_nested else set(read(callee.body)) - local - set(parameters(callee))
    if hidden := set(outer) & site.local_names:
        raise Decline(f"`{min(hidden)}` means something else at the call")
    if shared & set(read(statement)) - set(read(call)):
        raise Decline(f"`{callee.name}` changes a variable that the same statement reads")

    _require_same_surroundings(site, call, callee)
    rebound = shared | _captured(site, call, callee, given)

    home = _home_of(site, callee)
    names, setup = _foreign_names(site, home, outer), []

    def code_of(operand: ast.expr) -> str:
        if not hasattr(operand, "lineno"):
            return ast.unparse(operand)
        return (site if operand in site.parents else home).code(operand)

    for name in parameters(callee):
        _require_same_default(site, call, callee, name, given[name])
        if (
            isinstance(given[name], ast.Name | ast.Constant)
            and name not in local
            and not rebound & {*read(given[name])}
        ):
            names[name] = code_of(given[name])
        else:
            names[name] = site.fresh(name)
            setup.append(f"{names[name]} = {code_of(given[name])}")
    comprehended = {n for node in ast.walk(callee) if isinstance(node, ast.comprehension) for n in bound(node.target)}
    names |= {name: site.fresh(name) for name in sorted(local | comprehended) if name not in names}
    inner = [node for node in ast.walk(callee) if isinstance(node, ast.FunctionDef | ast.Lambda)][1:]
    own = {name for each in inner for name in (*parameters(each), *bound(each.body))}
    if shadowed := [name for name in sorted(own) if names.get(name, name) != name]:
        raise Decline(f"a function inside `{callee.name}` has its own `{shadowed[0]}`")
    renamed = {node: names[node.id] for node in ast.walk(callee) if isinstance(node, ast.Name) and node.id in names}
    body = callee.body[1 if ast.get_docstring(callee) else 0 : -1 if result else None]
    body = list(itertools.dropwhile(declarations.__contains__, body))
    edit, chosen = site.edit(f"`{callee.name}` is written out at its call"), site.fresh("result")
    code = lines(*setup, _assigning(home, body, chosen, renamed) if is_choice else home.block(body, renamed))
    if is_choice:
        return edit.insert_before(statement, code).replace(call, chosen)
    if is_nested and len(site.reads_of(callee.name)) == 1:
        edit.remove(callee)
    if result is None:
        return edit.replace_statements(statement, statement, code)
    return edit.insert_before(statement, code).replace(call, atom(home.code(result, renamed)))
