from __future__ import annotations

import ast
import inspect
import re
from collections.abc import Iterable, Iterator, Sequence

import torch

from autofix.analysis.liveness import jumps
from autofix.analysis.names import bound, own_nodes, parameters
from autofix.analysis.reflection import has_setter
from autofix.patterns.branches.lowering import blocked_branch
from autofix.patterns.loops.jumps import without_jumps
from autofix.patterns.loops.lowering import blocked_loops
from autofix.patterns.ragged.inline_call import inlined_call
from autofix.patterns.state import runtime
from autofix.rewrite.edit import Edit
from autofix.rewrite.pattern import Decline, Example, Pattern
from autofix.rewrite.readers import Callee, Reach, functions_in_use, mentions
from autofix.rewrite.site import Site
from autofix.rewrite.toolkit import block, function_of, lines

Place = tuple[str, str]
"""The code of a module, and of the attribute's name."""


class AttributesToLocals(Pattern):
    """A branch or loop that assigns to `self` works on local variables, which are stored once it is over.

    Other patterns can then lower it. Eager mode keeps its cache or state, and the exported program keeps neither.

    Why it is right: within one call the variables hold what the attributes would. A method that uses one of them
    after the block has set it is inlined first. An attribute that changes a later result is refused as state.
    """

    name = "attributes-to-locals"
    rank = 400
    examples = (
        Example(
            """
            def forward(self, x):
                if x.shape[0] > self.table.shape[0]:
                    self.table = torch.arange(x.shape[0]) / 8
                return x + self.table[: x.shape[0], None]
            """,
            "torch.randn(5, 4)",
            "({0: n},)",
            layers="table=torch.arange(8) / 8",
        ),
        Example(
            """
            def extend(self, length):
                if length <= self.cached:
                    return
                self.cached = 2 * length
                self.register_buffer("table", torch.arange(self.cached).cos(), persistent=False)

            def forward(self, x):
                self.extend(x.shape[0])
                return x * self.table[: x.shape[0], None]
            """,
            "torch.randn(5, 4)",
            "({0: n},)",
            layers="cached=8, table=nn.Buffer(torch.arange(8).cos(), persistent=False)",
        ),
        Example(
            """
            def ramp(self, length):
                if length <= self.table.shape[0]:
                    return self.table[:length]
                self.table = torch.arange(length).sin()
                return self.table

            def forward(self, x):
                return x + self.ramp(x.shape[0])[:, None]
            """,
            "torch.randn(5, 4)",
            "({0: n},)",
            layers="table=torch.arange(8).sin()",
        ),
        Example(
            """
            def forward(self, x):
                return x * 2 if x.sum() > 0 else x
            """,
            "torch.randn(5, 4)",
            matches=False,
        ),
    )
    after = """
        def forward(self, x):
            table = self.table
            table = _cond(x.shape[0] > table.shape[0], lambda: torch.arange(x.shape[0]) / 8, lambda: table)
            _store(self, 'table', table)
            return x + self.table[: x.shape[0], None]
        """

    def rewrite(self, site: Site) -> Iterator[Edit]:
        if (branch := blocked_block(site)) is None:
            return
        region, returns = [branch], jumps(branch, ast.Return)
        if returns:
            siblings = site.siblings(branch)
            region = siblings[siblings.index(branch) :]  # type: ignore[assignment]
        stores = {node: place for node in own_nodes(region) if (place := stored_by(site, node))}
        # No variable from before the block can stand for an attribute of an object that the block itself picks.
        stores = {x: place for x, place in stores.items() if not _is_skipped(site, x) and place[0] not in bound(region)}
        if not stores:
            return
        for place in stores.values():
            if any(has_setter(kind, place[1].strip("'")) for kind in _kinds_of(site, place[0])):
                raise Decline(f"assigning to `{_read(place)}` runs a setter, which a variable would skip")
        if found := _other_user(site, region, stores):
            user, place = found
            call = site.parents[user]
            if isinstance(call, ast.Call) and call.func is user and (callee := _method(site, call)):
                yield inlined_call(site, call, callee)
                return
            raise Decline(f"`{ast.unparse(user)}` may use `{_read(place)}` after the block has set it")
        names = {place: site.fresh(re.sub(r"\W+|^f(?=['\"])", "_", place[1]).strip("_")) for place in stores.values()}
        returns_value = any(getattr(each, "value", None) for each in jumps(region, ast.Return))
        if returns and (returns_value or not _ends_function(site, branch)):
            if needed := [place for place in names if _is_state(site, place)]:
                raise Decline(f"`{_read(needed[0])}` is state, and the block that sets it may return")
            yield _stored_in_eager_mode(site, region, stores, names)
            return
        existing = [place for place in names if _is_state(site, place) or _exists(site, branch, place)]
        replace: dict[ast.AST, str] = {}
        for node in own_nodes(region):
            if isinstance(node, ast.Attribute) and (place := (ast.unparse(node.value), repr(node.attr))) in existing:
                replace[node] = names[place]  # type: ignore[index]
        for node, place in stores.items():
            if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
                value = site.code(node.value.args[2 if site.calls(node.value, setattr) else 1], replace)
                replace[node] = f"{names[place]} = {value}" if place in existing else _eager_only(site, node, replace)
            elif place not in existing:
                replace[site.statement_of(node)] = _eager_only(site, site.statement_of(node), replace)

        store = site.helper(runtime._store)
        code = lines(
            *(f"{names[place]} = {_read(place)}" for place in existing),
            without_jumps(site, region, "", replace) if returns else site.block(region, replace),
            *(f"{store}({place[0]}, {place[1]}, {names[place]})" for place in existing),
        )
        yield _edit(site, names).replace_statements(region[0], region[-1], code)


def _other_user(site: Site, region: Sequence[ast.stmt], stores: dict[ast.AST, Place]) -> tuple[ast.expr, Place] | None:
    """Return code that runs in the region after a store, and may use the attribute where no variable can stand in."""
    local = {each.name: each for each in site.everywhere(ast.FunctionDef) if each is not site.function}
    for store, place in stores.items():
        name, reach = place[1].strip("'"), Reach(site)
        kinds = _kinds_of(site, place[0])
        later = [node for each in _after(site, store, region) for node in ast.walk(each) if isinstance(node, ast.expr)]
        for node in later:
            if site.calls(node, getattr, hasattr) and tuple(map(ast.unparse, node.args[:2])) == place:
                return node, place
            if isinstance(node, ast.Attribute) and node.attr == name and ast.unparse(node.value) != place[0]:
                owner = site.facts.resolve(node.value)
                owners = {value.type for value in site.facts.values(node.value)} or {type(owner)} - {type(None)}
                if not (owners and kinds) or owners & kinds:  # the same object may have another name
                    return node, place
            nested = [local[node.id]] if isinstance(node, ast.Name) and node.id in local else []
            callees = [*reach.of_node(node, site.globals, isinstance(site.parents[node], ast.Attribute))]
            callees += [*(Callee(each, None, site.outer_key) for each in nested), *reach.of(nested, site.globals)]
            if any(_uses(each, name, kinds) for each in callees):
                return node, place
    return None


def _is_seen_elsewhere(site: Site, place: Place) -> bool:
    """Tell whether another function uses the attribute, or the object is one that may be passed on whole."""
    outer, name, kinds = site.patches.function(site.outer_key), place[1].strip("'"), _kinds_of(site, place[0])
    if place[0] != "self" and not all(issubclass(kind, torch.nn.Module) for kind in kinds):
        return True
    for function in {*functions_in_use(site)} - {*ast.walk(outer)}:
        is_foreign = not any(hasattr(kind, function.name) for kind in kinds)
        if any(not is_foreign or ast.unparse(each) != f"self.{name}" for each in mentions(function, name)):
            return True
    return False


def _kinds_of(site: Site, variable: str) -> set[type]:
    uses = (each for each in site.everywhere(ast.Name) if each.id == variable)
    return {value.type for each in uses for value in site.facts.values(each)}


def _method(site: Site, call: ast.Call) -> ast.FunctionDef | None:
    """Return the called function of this file, also on a line that did not run."""
    function = site.facts.resolve(call.func)
    key = function_of(function.__code__) if inspect.isroutine(function) and hasattr(function, "__code__") else None
    return site.source.functions.get(key) if key and key != site.frame.function else None


def _after(site: Site, store: ast.AST, region: Sequence[ast.stmt]) -> Iterator[ast.AST]:
    """Yield the parts of the region that may run after the store."""
    for statement in (each for each in site.ancestors(store) if isinstance(each, ast.stmt)):
        if isinstance(statement, ast.For | ast.While | ast.Try):
            yield statement
        siblings = list(region) if statement in region else site.siblings(statement)
        yield from siblings[siblings.index(statement) + 1 :]
        if statement in region:
            return


def _uses(callee: Callee, name: str, kinds: set[type]) -> bool:
    """Tell whether the function may use this attribute of an object of these classes."""
    owner = callee.owner
    is_foreign = owner and kinds and not any(issubclass(kind, owner) for kind in kinds)
    own = {f"{first}.{name}" for first in parameters(callee.node)[:1] if is_foreign}
    return any(ast.unparse(node) not in own for node in mentions(callee.node, name))


def _is_skipped(site: Site, store: ast.AST) -> bool:
    """Tell whether an earlier fix has left the store to eager mode."""
    holder = site.parents[site.statement_of(store)]
    return site.tells_export_apart(holder) and isinstance(holder.test, ast.UnaryOp) and not holder.orelse


def _is_state(site: Site, place: Place) -> bool:
    """Tell whether a later call needs the store, so that the program cannot do without it."""
    return place[1].strip("'") in site.suite.state_attributes


def blocked_block(site: Site) -> ast.stmt | None:
    """The branch or loop that export stumbled on."""
    branch = blocked_branch(site)
    loops = (loop for loop, _, _ in blocked_loops(site) if not jumps(loop, ast.Return))
    return branch if isinstance(branch, ast.If) else next(loops, None)


def _edit(site: Site, places: Iterable[Place]) -> Edit:
    listed = ", ".join(f"`{_read(place)}`" for place in places)
    return site.edit(f"the block works on local copies of {listed}")


def _stored_in_eager_mode(
    site: Site, region: Sequence[ast.stmt], stores: dict[ast.AST, Place], names: dict[Place, str]
) -> Edit:
    """The function returns from inside the region, so each store stays where it is, for eager mode alone."""
    if seen := [place for place in names if _is_seen_elsewhere(site, place)]:
        raise Decline(f"other code may use `{_read(seen[0])}`, which export cannot set before the `return`")
    replace: dict[ast.AST, str] = {
        node: names[place]
        for node in own_nodes(region)
        if isinstance(node, ast.Attribute) and (place := (ast.unparse(node.value), repr(node.attr))) in names
    }
    helper = site.helper(runtime._unless_exporting)
    for statement in dict.fromkeys(map(site.statement_of, stores)):
        if isinstance(statement, ast.Expr) and isinstance(call := statement.value, ast.Call) and statement in stores:
            value, name = call.args[2 if site.calls(call, setattr) else 1], names[stores[statement]]
            arguments = [site.code(each, {value: name}) for each in (call.func, *call.args)]
            arguments += map(ast.unparse, call.keywords)
            code = lines(f"{name} = {site.code(value, replace)}", f"{helper}({', '.join(arguments)})")
        else:
            places = [place for node, place in stores.items() if site.statement_of(node) is statement]
            kept = (f"{helper}(setattr, {', '.join(place)}, {names[place]})" for place in places)
            code = lines(site.block([statement], replace), *kept)
        replace[statement] = code
    loaded = (f"{name} = getattr({', '.join(place)}, None)" for place, name in names.items())
    return _edit(site, names).replace_statements(region[0], region[-1], lines(*loaded, site.block(region, replace)))


def _eager_only(site: Site, statement: ast.stmt, replace: dict[ast.AST, str]) -> str:
    return block("if not torch.compiler.is_exporting()", site.block([statement], replace))


def _ends_function(site: Site, branch: ast.stmt) -> bool:
    enclosing = [node for node in site.ancestors(branch) if node not in (branch, site.function)]
    return all(isinstance(node, ast.If) for node in enclosing) and all(
        site.siblings(node)[-1] is node for node in enclosing
    )


def stored_by(site: Site, node: ast.AST) -> Place | None:
    match node:
        case ast.Attribute(ast.Name(owner), name, ast.Store()):
            return owner, repr(name)
        case ast.Expr(ast.Call(ast.Attribute(ast.Name(owner), "register_buffer"), [name, _, *_])):
            return owner, ast.unparse(name)
        case ast.Expr(ast.Call(_, [ast.Name(owner), name, _]) as call) if site.calls(call, setattr):
            return owner, ast.unparse(name)
    return None


def _read(place: Place) -> str:
    owner, name = place
    return f"{owner}.{name[1:-1]}" if name[1:-1].isidentifier() and name[0] == "'" else f"getattr({owner}, {name})"


def _exists(site: Site, branch: ast.stmt, place: Place) -> bool:
    """Whether a fresh module already has a tensor or a number there, or the function has just put one there."""
    earlier = site.siblings(branch)[: site.siblings(branch).index(branch)]
    for statement in (each for each in reversed(earlier) if isinstance(each, ast.Assign)):
        if place in [stored_by(site, target) for target in statement.targets]:
            return site.facts.is_tensor(statement.value) or site.facts.is_number(statement.value)
    try:
        values = [site.run(f"value = {_read(place)}", scope)["value"] for scope in site.scopes(branch)[:1]]
    except Exception:
        return False
    return all(isinstance(value, torch.Tensor | int | float) for value in values)
