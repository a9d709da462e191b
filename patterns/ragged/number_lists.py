"""Finds the lists of numbers that a blocker has a part in, and turns each into a 1-D tensor."""

from __future__ import annotations

import ast

from autofix.analysis.effects import list_growth
from autofix.analysis.liveness import Liveness
from autofix.analysis.names import argument, bound, loads, own_nodes
from autofix.patterns.devices import some_device
from autofix.patterns.ragged.list_builder import Builder, other_reads
from autofix.patterns.ragged.list_uses import holds_numbers, rewrite_use
from autofix.patterns.ragged.resolver import Resolver, require_same_as_list, starts_empty
from autofix.patterns.ragged.vectorise import numbers_of
from autofix.rewrite.edit import Edit
from autofix.rewrite.pattern import Decline
from autofix.rewrite.site import Site, atom
from autofix.rewrite.toolkit import lines


def convert_variable(
    site: Site, start: ast.Assign | ast.AnnAssign, name: str, edit: Edit, keeps_loops: bool = False
) -> Builder | None:
    """Rewrite the statements that build the list, and its uses. None if the blocker has no part in them.

    With `keeps_loops`, an outer loop over fixed items stays, and the statements in it are rewritten.
    """
    builder, siblings = Builder(site, name), site.siblings(start)
    later = []
    for statement in siblings[siblings.index(start) + 1 :]:
        later.append(statement)
        if name in bound(statement) and not builder.grows(statement):
            break
    growing = [statement for statement in later if builder.grows(statement)]
    uses = [use for use in loads([each for each in later if each not in growing]) if use.id == name]
    involved = [start, *growing, *map(site.statement_of, uses)]
    sources = [Resolver(site, loop) for loop in growing if isinstance(loop, ast.For)]
    is_blocked = any(each.resolve(each.consumer.iter) and each.touches_blocker() for each in sources)  # type: ignore[attr-defined]
    if not any(holds_numbers(site, use) for use in uses) or not (is_blocked or any(map(site.frame.within, involved))):
        return None
    if not is_blocked and not any(map(site.frame.within, [start, *growing])) and not _comes_from_blocker(site, start):
        return None
    rebinding = later[-1] if later and name in bound(later[-1]) and later[-1] not in growing else None
    if not isinstance(rebinding, ast.Assign) and name in Liveness(site.function).after[siblings[-1]]:
        raise Decline(f"`{name}` is used outside the block that builds it")
    if any(use.id == name for statement in growing for use in other_reads(site, statement)):
        raise Decline(f"`{name}` is read while it is built")

    assert start.value is not None
    others = _assigned_beside(site, start, name)
    is_empty, whole = starts_empty(start) or bool(others), growing
    growing = _within_fixed_blocks(site, builder, growing) if keeps_loops else growing
    if keeps_loops and (growing == whole or any(name in bound(x) for x in _other_assignments(builder, whole))):
        return None
    if is_empty and growing[:1] != whole[:1]:
        # Joined with any other dtype, bool gives that one.
        code = f"{name} = torch.zeros(0, dtype=torch.bool, device={some_device(site, start)}.device)"
        edit.replace_statements(start, start, lines(others, code))
        is_empty = False
    elif others:
        edit.replace_statements(start, start, others)
    elif is_empty:
        edit.remove(start)
    else:
        code = builder.expression(start.value)
        edit.replace_statements(start, start, lines(builder.take_prelude(), f"{name} = {code}"))
    for statement in growing:
        part = builder.statement(statement)
        if not is_empty and len(part) > 40:
            added = site.fresh("added")
            builder.prelude.append(f"{added} = {part}")
            part = added
        code = f"{name} = {part}" if is_empty else f"{name} = torch.cat([{name}, {atom(part)}.to({name}.device)])"
        rest = _without_growth(site, statement, name)
        edit.replace_statements(statement, statement, lines(builder.take_prelude(), code, rest))
        is_empty, builder.resolvers = (
            False,
            builder.resolvers[: -1 if rest and isinstance(statement, ast.For) else None],
        )
    for use in uses:
        rewrite_use(site, edit, use, name, shared=len(uses) > 1)
    for resolver in builder.resolvers:
        resolver.finish(edit)
    return builder


def _assigned_beside(site: Site, start: ast.stmt, name: str) -> str:
    """For `name, other = [], value`, return the statement without that empty list."""
    match start:
        case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)) if len(targets) == len(values) > 1:
            pairs = [(site.code(target), site.code(value)) for target, value in zip(targets, values)]
            kept = [pair for pair in pairs if pair not in ((name, "[]"), (name, "list()"))]
            is_plain = all(isinstance(each, ast.Name) for each in targets) and name not in dict(kept)
            if is_plain and len(kept) == len(pairs) - 1:
                return " = ".join(map(", ".join, zip(*kept)))
    return ""


def _within_fixed_blocks(site: Site, builder: Builder, statements: list[ast.stmt]) -> list[ast.stmt]:
    """Return the statements that grow the list, with those of each block that export can run in place of the block."""
    found = []
    for each in filter(builder.grows, statements):
        match each:
            case ast.For(_, source) if _is_fixed(site, each, source):
                found += _within_fixed_blocks(site, builder, each.body + each.orelse)
            case ast.If(test) if site.facts.is_static(test):
                found += _within_fixed_blocks(site, builder, each.body + each.orelse)
            case _:
                found.append(each)
    return found


def _is_fixed(site: Site, loop: ast.stmt, source: ast.expr) -> bool:
    return site.facts.is_static(source) or not (loop is site.statement or Resolver(site, loop).resolve(source))


def _other_assignments(builder: Builder, statements: list[ast.stmt]) -> list[ast.AST]:
    nodes = list(own_nodes(statements))
    targets = {each.target for each in nodes if isinstance(each, ast.AugAssign) and builder.grows(each)}
    return [each for each in nodes if isinstance(each, ast.Name) and each not in targets]


def _comes_from_blocker(site: Site, start: ast.Assign | ast.AnnAssign) -> bool:
    resolver = Resolver(site, start)
    items = resolver.resolve(start.value) if isinstance(start.value, ast.ListComp) else None
    return items is not None and resolver.touches_blocker() and numbers_of(site, items) is not None


def _without_growth(site: Site, statement: ast.stmt, name: str) -> str:
    """What is left of the statement, if it does anything else that matters."""
    growths = [node for node in own_nodes(statement) if (g := list_growth(node, site.facts)) and g[0].id == name]
    plain = (ast.For, ast.If, ast.Continue, ast.Pass)
    others = [
        node
        for node in own_nodes(statement)
        if isinstance(node, ast.stmt)
        and node not in growths
        and not isinstance(node, plain)
        and not (isinstance(node, ast.Assign | ast.AugAssign) and bound(node) and not list_growth(node, site.facts))
    ]
    outlives = (set(bound(statement)) - {name}) & Liveness(site.function).after[statement]
    return site.block([statement], dict.fromkeys(growths, "pass")) if others or outlives else ""


def number_list_edits(site: Site, wants_loop: bool, summary: str) -> list[Edit]:
    """Edits for the lists of numbers that the blocker has a part in: named ones, then ones written in place."""
    edits, own = [], set(own_nodes(site.function.body))
    for start in (node for node in site.everywhere(ast.stmt) if node in own):
        match start:
            case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, ast.expr() as value):
                if starts_empty(start) or (holds_numbers(site, value) and _is_built(value)):
                    edits += _variable_edits(site, start, name, wants_loop, summary.format(name=f"`{name}`"))
            case ast.Assign():
                for name in (each for each in bound(start) if _assigned_beside(site, start, each)):
                    edits += _variable_edits(site, start, name, wants_loop, summary.format(name=f"`{name}`"))
    for node in reversed([] if edits else site.nearby(ast.expr)):
        is_generator = isinstance(node, ast.GeneratorExp) and site.facts.always(
            node.elt, lambda v: v.is_number or v.shape == ()
        )
        parent = site.parents[node]
        if not (is_generator or (holds_numbers(site, node) and _is_built(node))) or isinstance(parent, ast.BinOp):
            continue
        if site.frame.within(node) or site.frame.covers(node) and site.node is parent:
            require_same_as_list(site, node)
            builder, edit = Builder(site), site.edit(summary.format(name=f"`{ast.unparse(node)}`"))
            code = builder.expression(node)
            may_move = not builder.prelude or site.runs_once(node)
            if builder.has_loop == wants_loop and not isinstance(node, ast.List) and may_move:
                edit.insert_before(site.statement, builder.take_prelude())
                rewrite_use(site, edit, node, code, shared=False)
                for resolver in builder.resolvers:
                    resolver.finish(edit)
                edits.append(edit)
    return edits


def _variable_edits(
    site: Site, start: ast.Assign | ast.AnnAssign, name: str, wants_loop: bool, summary: str
) -> list[Edit]:
    try:
        builder = convert_variable(site, start, name, edit := site.edit(summary))
    except Decline:
        site.forget_names()
        builder = convert_variable(site, start, name, edit := site.edit(summary), keeps_loops=True)
        if not builder or (wants_loop and not builder.has_loop):
            raise
    return [edit] if builder and builder.has_loop == wants_loop else []


def _is_built(node: ast.expr) -> bool:
    inner = argument(node, 0) if isinstance(node, ast.Call) and ast.unparse(node.func) in ("list", "tuple") else node
    return isinstance(inner, ast.BinOp | ast.ListComp | ast.List | ast.GeneratorExp)
