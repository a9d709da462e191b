"""Tells whether an expression may be computed earlier or later than it stands, or more than once."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator, Sequence

from autofix.analysis.effects import CONTAINER_CHANGES, CONTAINERS, changed_by, stored_into
from autofix.analysis.names import bound, declared, own_nodes, parameters, read
from autofix.analysis.purity import first_effect, is_draw, is_followed, names_a_draw
from autofix.rewrite.pattern import Decline
from autofix.rewrite.readers import Reach
from autofix.rewrite.site import Site
from autofix.rewrite.toolkit import extent


def require_movable(site: Site, node: ast.expr) -> None:
    """Decline if computing the expression before the rest of its statement could change a value."""
    if earlier := overtaken(site, node):
        raise Decline(
            f"`{ast.unparse(earlier)}` must run before `{ast.unparse(node)}`, since one changes what the other may "
            "read; give it a statement of its own"
        )


def overtaken(site: Site, node: ast.expr) -> ast.expr | None:
    """Return a part of the statement that Python evaluates before the expression, if their order may matter."""
    statement = site.statement_of(node)
    is_assignment = isinstance(statement, ast.Assign | ast.AnnAssign)
    is_value = is_assignment and statement.value in site.ancestors(node)  # type: ignore[attr-defined]
    parts = ast.walk(statement.value) if is_value else site.header(statement)  # type: ignore[attr-defined]
    earlier = [each for each in parts if isinstance(each, ast.expr) and extent(each)[1] <= extent(node)[0]]
    # A write in place reaches a variable or an attribute whenever that is looked up.
    computed = [each for each in earlier if not isinstance(each, ast.Name | ast.Attribute | ast.Constant)]
    if found := next((each for each in computed if _writes(site, each) or _writes(site, node)), None):
        return found
    whole = (each for each in earlier if site.parents[each] not in earlier and not isinstance(each, ast.Constant))
    if not (uses := [*dict.fromkeys([*(x for x in earlier if isinstance(x, ast.Attribute | ast.Call)), *whole])]):
        return None
    used, changed = _places(site, node)
    for each in uses:
        its_used, its_changed = _places(site, each)
        if used & its_changed or changed & its_used:
            return each
    return None


def is_repeatable(site: Site, node: ast.expr) -> bool:
    """Tell whether evaluating the expression once more gives the same value, and changes nothing."""

    def is_followed_call(each: ast.AST) -> bool:
        return isinstance(each, ast.Call) and is_followed(site.facts.resolve(each.func))

    if first_effect(node, site.facts.resolve, is_followed_call):
        return False
    if not any(map(is_followed_call, ast.walk(node))):
        return True
    stores = (place for each in Reach(site).of([node], site.globals) for place in stored_into(each.node))
    return not (_writes(site, node) or _attributes(site, node)[1] or any(isinstance(x, ast.Attribute) for x in stores))


def has_side_effect(site: Site, *code: ast.expr) -> bool:
    """Tell whether the code shows a draw or a change, after which it may give another value.

    Unlike `is_repeatable`, it lets a call pass of which nothing is known.
    """
    nodes = [node for each in code for node in ast.walk(each)]
    calls = [node for node in nodes if isinstance(node, ast.Call)]
    properties = [node for node in nodes if _is_property(site, node)]
    if not calls and not properties:
        return False
    for call in calls:
        advances = site.calls(call, next) and call.args and site.facts.is_a(call.args[0], Iterator)
        if is_draw(call) or _writes(site, call) or (advances and not isinstance(call.args[0], ast.Call)):
            return True
    reach = Reach(site)
    callees = [each.node for each in reach.of([*calls, *properties], site.globals)]
    if _has_draw(reach, callees):
        return True
    given = (x for call in calls for x in (*call.args, *(each.value for each in call.keywords)))
    return any(site.facts.is_a(each, list | dict | set) for each in given) and any(map(_changes_argument, callees))


def rebound_by_calls(site: Site, nodes: Iterable[ast.AST]) -> set[str]:
    """Return the variables that a closure may bind while these nodes run. Any call may lead to one."""
    if not any(isinstance(each, ast.Call) for each in nodes):
        return set()
    outer = ast.walk(site.patches.function(site.outer_key))
    return {name for each in outer if isinstance(each, ast.Nonlocal) for name in each.names}


def leads_to_a_draw(site: Site, call: ast.Call) -> bool:
    """Tell whether the call draws, or any function or layer that it may lead to."""
    reach = Reach(site)
    callees = [each.node for each in reach.of_nodes([call, *ast.walk(call.func)], site.globals)]
    return is_draw(call) or _has_draw(reach, callees)


def _has_draw(reach: Reach, callees: list[ast.FunctionDef]) -> bool:
    is_spelled = any(is_draw(node) for each in callees for node in ast.walk(each))
    return is_spelled or any(names_a_draw(getattr(each, "__name__", "")) for each in reach.ends)


def _is_property(site: Site, node: ast.AST) -> bool:
    if not isinstance(node, ast.Attribute):
        return False
    return any(isinstance(getattr(each.type, node.attr, None), property) for each in site.facts.values(node.value))


def _changes_argument(function: ast.FunctionDef) -> bool:
    return any(getattr(_holder(each), "id", "") in parameters(function) for each in _stores(function))


def changed_under(site: Site, reader: Sequence[ast.AST], others: Sequence[ast.AST]) -> str:
    """Return an attribute or a container that the `others` may change and the `reader` may read, or nothing.

    Both count with what they call. What a function changes that both call is its cache, or is found as state.
    """
    nodes, own = list(own_nodes(others)), [node for each in reader for node in ast.walk(each)]
    places = [each for node in nodes for each in changed_by(node, site.facts, set())]
    places += [node.target for node in nodes if isinstance(node, ast.AugAssign) and site.facts.is_a(node.value, list)]
    stores = {each.node: found for each in Reach(site).of(others, site.globals) if (found := _stores(each.node))}
    if not places and not stores:
        return ""
    callees = [each.node for each in Reach(site).of(reader, site.globals)]
    for function, found in (each for each in stores.items() if each[0] not in callees):
        places += [each for each in found if not isinstance(_holder(each), ast.Name)]
        if _changes_argument(function):
            calls = (node for node in nodes if isinstance(node, ast.Call))
            given = (x for call in calls for x in (*call.args, *(each.value for each in call.keywords)))
            places += [each for each in given if site.facts.is_a(each, list | dict | set)]
    inner = [node for each in callees for node in ast.walk(each) if isinstance(node, ast.Attribute)]
    return next((ast.unparse(each) for each in places if _is_read(site, each, [*own, *inner])), "")


def _stores(function: ast.FunctionDef) -> list[ast.expr]:
    in_place = (
        node.func.value
        for node in ast.walk(function)
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr.endswith("_")
    )
    return [*stored_into(function), *(each for each in in_place if isinstance(_holder(each), ast.Attribute))]


def _holder(place: ast.expr) -> ast.expr:
    """Return the variable or attribute that holds a place: `self.rows` for `self.rows.data[0].view(-1)`."""
    match place:
        case ast.Subscript(owner) | ast.Call(ast.Attribute(owner)) | ast.Attribute(owner, "data"):
            return _holder(owner)
    return place


def _is_read(site: Site, place: ast.expr, nodes: Sequence[ast.AST]) -> bool:
    holder = _holder(place)
    uses: Sequence[ast.Name | ast.Attribute]
    if isinstance(holder, ast.Attribute):
        uses = [each for each in nodes if isinstance(each, ast.Attribute) and each.attr == holder.attr]
    elif isinstance(holder, ast.Name) and site.facts.is_a(holder, list | dict | set):
        pairs = ([*each.targets, each.value] for each in site.everywhere(ast.Assign))
        aliases = [{x.id for x in each if isinstance(x, ast.Name)} for each in pairs]
        names = {holder.id}.union(*(each for each in aliases if holder.id in each))
        uses = [each for each in nodes if isinstance(each, ast.Name) and each.id in names]
    else:
        return False
    key = _key_taken(site, holder)
    keys = (_key_taken(site, each) for each in uses if isinstance(each.ctx, ast.Load))
    return any(None in (key, other) or key == other for other in keys)


def _key_taken(site: Site, holder: ast.expr) -> str | None:
    match site.parents.get(holder):
        case ast.Subscript(owner, ast.Constant(str(key))) if owner is holder:
            return key
    return None


def _writes(site: Site, code: ast.expr) -> bool:
    return any(isinstance(each, ast.NamedExpr) or changed_by(each, site.facts, set()) for each in ast.walk(code))


def _places(site: Site, code: ast.expr) -> tuple[set[str], set[str]]:
    """Return the attributes, variables and kinds of object that the code and its callees use, and those that change.

    Two names may lead to one container or iterator, so all of a kind count as one.
    """
    used, changed = _attributes(site, code)
    nodes, callees = [*ast.walk(code)], [each.node for each in Reach(site).of([code], site.globals)]
    used |= {f"<{name}>" for name in read([code, *(statement for each in callees for statement in each.body)])}
    for function in callees:
        own, outer = {*parameters(function), *bound(function.body)}, declared(function.body, ast.Global, ast.Nonlocal)
        stores = [*stored_into(function)]
        changed |= {each.attr for each in stores if isinstance(each, ast.Attribute)}
        changed |= {f"<{name}>" for name in {x.id for x in stores if isinstance(x, ast.Name)} - own | outer}
    if any(site.facts.is_a(each, Iterator) for each in nodes if isinstance(each, ast.Name | ast.Attribute)):
        used, changed = used | {"an iterator"}, changed | {"an iterator"}
    if containers := [each for each in nodes if site.facts.is_a(each, CONTAINERS)]:
        used.add("a container")
        methods = (each.func for each in nodes if isinstance(each, ast.Call) and isinstance(each.func, ast.Attribute))
        is_edited = any(each.attr in CONTAINER_CHANGES and each.value in containers for each in methods)
        is_given = any(isinstance(x, ast.Name | ast.Attribute | ast.Subscript) for x in containers)
        changed |= {"a container"} if is_edited or (is_given and any(map(_changes_argument, callees))) else set()
    return used, changed


def _attributes(site: Site, code: ast.expr) -> tuple[set[str], set[str]]:
    """Return the names of the attributes that the code and its callees use, and of those that they change."""
    bodies: Sequence[ast.AST] = [code, *(each.node for each in Reach(site).of([code], site.globals))]
    nodes = [node for body in bodies for node in ast.walk(body)]
    targets = [part for node in nodes for each in changed_by(node, site.facts, set()) for part in ast.walk(each)]
    used, changed = ({each.attr for each in found if isinstance(each, ast.Attribute)} for found in (nodes, targets))
    return used, changed
