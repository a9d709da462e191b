from __future__ import annotations

import ast
from collections.abc import Iterator

from autofix.analysis.closures import late_reads
from autofix.analysis.effects import list_growth
from autofix.analysis.liveness import Liveness
from autofix.analysis.names import COMPREHENSIONS, bound, occurrences, own_nodes, read
from autofix.patterns.branches.plain_branches import choice_as_statement
from autofix.patterns.branches.untaken import may_not_run_on
from autofix.patterns.held_closures import held_closures
from autofix.patterns.order import changed_under, require_movable
from autofix.patterns.ragged.number_calls import is_cut_short
from autofix.patterns.ragged.resolver import Resolver, require_same_as_list
from autofix.rewrite.edit import Edit
from autofix.rewrite.pattern import Decline, Example, Pattern
from autofix.rewrite.site import Site
from autofix.rewrite.toolkit import block, lines


class ComprehensionToLoop(Pattern):
    """A comprehension over a sequence of dynamic length is written as a `for` loop, which loop-to-while then lowers.

    `extend` with such a sequence becomes a loop of `append` in the same way. The loop's variables are renamed where
    they would overwrite the function's own. Under `any` or `all`, the loop breaks at the item that decides. A
    conditional expression around it first becomes an `if` statement.

    Why it is right: Python defines a comprehension as this loop.
    """

    name = "comprehension-to-loop"
    rank = 620
    examples = (
        Example(
            """
            def forward(self, x, lengths):
                return torch.stack([row[:n].logcumsumexp(0).mean(0) for row, n in zip(x, lengths.tolist())])
            """,
            "torch.randn(3, 6, 4), torch.tensor([6, 2, 4])",
            "({0: n, 1: m}, {0: n})",
        ),
        Example(
            """
            def forward(self, x):
                return torch.stack([x * k for k in range(3)])
            """,
            "torch.randn(3, 4)",
            "({0: n},)",
            matches=False,
        ),
    )
    after = """
        def forward(self, x, lengths):
            items = []

            def step(index, x, lengths, items):
                row = x[index]
                n = lengths[index].clone().item()
                items.append(row[:n].logcumsumexp(0).mean(0))
                return ()

            _collect(
                step,
                (),
                fixed=(x, lengths),
                count=torch.sym_min(x.shape[0], lengths.shape[0]),
                lists=(items,),
                dims=(None,),
                entered=True,
            )
            return _joined(items)
        """

    def rewrite(self, site: Site) -> Iterator[Edit]:
        for node in filter(site.facts.reached, own_nodes(site.function.body)):
            if isinstance(node, ast.ListComp | ast.GeneratorExp) and _is_blocked(site, node):
                around = [each for each in site.ancestors(node) if isinstance(each, ast.ListComp | ast.GeneratorExp)]
                yield _as_loop(site, around[-1])
            elif (
                (growth := list_growth(node, site.facts))
                and not growth[2]
                and not isinstance(growth[1], COMPREHENSIONS)
            ):
                assert isinstance(node, ast.stmt)
                resolver = Resolver(site, node)
                if resolver.resolve(growth[1]) and resolver.touches_blocker():
                    item = site.fresh("item")
                    code = block(f"for {item} in {site.code(growth[1])}", f"{growth[0].id}.append({item})")
                    yield site.edit(f"`{growth[0].id}` is extended in a loop").replace_statements(node, node, code)


def _is_blocked(site: Site, node: ast.ListComp | ast.GeneratorExp) -> bool:
    resolvers = [(Resolver(site, site.statement_of(node)), generator.iter) for generator in node.generators]
    resolved = [resolver for resolver, source in resolvers if resolver.resolve(source)]
    in_filter = any(site.frame.within(test) for generator in node.generators for test in generator.ifs)
    is_tested = site.calls(call := site.parents[node], any, all) and call in site.header(site.statement)
    if is_tested and not site.facts.is_static(node.elt) and may_not_run_on(site, node):
        return True
    return in_filter or any(resolver.touches_blocker() or site.node is node for resolver in resolved)


def _may_read(site: Site, node: ast.expr, name: str) -> bool:
    held = held_closures(site)
    return name in read([node, *(use for each in read(node) for x in held.get(each, ()) for use in late_reads(x))])


def _as_loop(site: Site, node: ast.ListComp | ast.GeneratorExp) -> Edit:
    statement = site.statement_of(node)
    path = list(site.ancestors(node))
    if choices := [each for each in path if isinstance(each, ast.IfExp) and each.test not in path]:
        edit = choice_as_statement(site, choices[-1])
        edit.still_blocked = site.code(node.generators[0].iter)
        return edit
    if not site.runs_once(node):
        raise Decline("the comprehension is evaluated only under a condition")
    require_movable(site, node)
    require_same_as_list(site, node)
    liveness = Liveness(site.function)
    taken = liveness.before[statement] | liveness.after[statement]
    names = {
        name: site.fresh(name) for name in bound(generator.target for generator in node.generators) if name in taken
    }
    outside = set(ast.walk(node.generators[0].iter))
    replace = {n: names[n.id] for n in occurrences(node) if n.id in names and n not in outside}

    growth = list_growth(statement, site.facts)
    extends = growth is not None and growth[1] is node and not growth[2]
    if growth and extends and isinstance(node, ast.ListComp):  # it is complete before the list grows
        extends = not _may_read(site, node, growth[0].id) and not changed_under(site, [node], [statement])
    target = statement.targets[0] if isinstance(statement, ast.Assign) and statement.value is node else None
    is_assigned = isinstance(target, ast.Name) and not _may_read(site, node, target.id)
    name = (
        growth[0].id if growth and extends else ast.unparse(target) if target and is_assigned else site.fresh("items")
    )
    code = f"{name}.append({site.code(node.elt, replace)})"
    if is_lazy := is_cut_short(site, node):
        if not site.calls(site.parents[node], any, all):
            raise Decline("the generator is kept in a variable, and may be left before its end")
        stops_at = site.calls(site.parents[node], any)
        code = block(f"if {'not ' * (not stops_at)}{site.atom(node.elt, replace)}", f"{name} = {stops_at}", "break")
    for generator in reversed(node.generators):
        for test in reversed(generator.ifs):
            code = block(f"if {site.code(test, replace)}", code)
        code = block(f"for {site.code(generator.target, replace)} in {site.code(generator.iter, replace)}", code)
        if is_lazy and generator is not node.generators[0]:
            code = lines(code, block(f"if {'not ' * (not stops_at)}{name}", "break"))
    edit = site.edit("the comprehension becomes a loop")
    if len(node.generators) == 1 and not any(site.frame.within(test) for test in node.generators[0].ifs):
        edit.still_blocked = site.code(node.generators[0].iter)
    if is_lazy:
        return edit.insert_before(statement, lines(f"{name} = {not stops_at}", code)).replace(site.parents[node], name)
    if extends or is_assigned:
        return edit.replace_statements(statement, statement, lines("" if extends else f"{name} = []", code))
    parent = site.parents[node]
    is_bare = (
        isinstance(node, ast.GeneratorExp)
        and isinstance(parent, ast.Call)
        and parent.end_col_offset == node.end_col_offset
    )
    return edit.insert_before(statement, lines(f"{name} = []", code)).replace(node, f"({name})" if is_bare else name)
