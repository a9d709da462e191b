"""Turns a loop into a step function and a call of the loop helper."""

from __future__ import annotations

import ast
import itertools
from collections.abc import Iterator

from autofix.analysis.liveness import jumps
from autofix.analysis.names import bound, loads, own_nodes, read
from autofix.patterns.branches.predicates import Predicate, Predicates, all_of, blocked_test
from autofix.patterns.loops import runtime
from autofix.patterns.loops.collected import Collected, growths_of, plan, rewrite_readers
from autofix.patterns.loops.jumps import aftermath, stops_early, without_jumps
from autofix.patterns.loops.state import LoopState
from autofix.patterns.loops.tables import needs_a_round, plan_table
from autofix.patterns.ragged.representation import Hoisted, Items, Mapped, Zipped, bindings
from autofix.patterns.ragged.resolver import Resolver
from autofix.rewrite.edit import Edit
from autofix.rewrite.pattern import Decline
from autofix.rewrite.site import Site
from autofix.source.layout import block, lines
from autofix.verification.suite import OBSERVED

Loop = ast.For | ast.While


def blocked_loops(site: Site) -> Iterator[tuple[Loop, Items | None, Resolver]]:
    """The loops whose number of rounds is what export stumbled on."""
    test = blocked_test(site, ast.If, ast.While)
    for loop in (node for node in own_nodes(site.function.body) if isinstance(node, ast.For | ast.While)):
        resolver = Resolver(site, loop)
        exits = [node for each in jumps(loop.body, ast.Break, ast.Return) for node in site.ancestors(each)]
        decides_exit = test is not None and (test is loop or (test in exits and loop in site.ancestors(test)))
        if isinstance(loop, ast.While):
            if decides_exit:
                yield loop, None, resolver
        elif items := resolver.resolve(loop.iter):
            is_header = site.node is loop or (site.frame.column is None and site.statement is loop)
            if decides_exit or is_header or resolver.touches_blocker():
                yield loop, items, resolver


def _tuple(names: list[str]) -> str:
    return f"({', '.join(names)}{',' * (len(names) == 1)})"


class LoopLowering:
    def __init__(self, site: Site, loop: Loop, items: Items | None, resolver: Resolver) -> None:
        self._site, self._loop, self._items, self._resolver = site, loop, items, resolver
        self._state = LoopState(site, loop)
        self._before: list[str] = []
        self._hoisted = Hoisted(site, bound(loop.body))
        self._replace: dict[ast.AST, str] = {}
        self._extra_state: list[str] = []
        self._lists: list[tuple[str, int | None]] = []

    def edit(self, summary: str) -> Edit:
        site, loop, state = self._site, self._loop, self._state
        edit = site.edit(summary)
        edit.has_sequel = True
        edit.watched.append(loop)
        exits = (site.parents[each] for each in jumps(loop.body, ast.Break, ast.Return))
        edit.watched += [
            each.test for each in exits if isinstance(each, ast.If) and not site.facts.is_static(each.test)
        ]
        needs_settling, resized = state.changes()
        for name in state.grown:
            self._take_over_list(edit, plan(site, name, loop))
        tables = [plan_table(site, name, loop) for name in state.tables]
        for table in tables:
            rewrite_readers(site, edit, table)

        index, done = site.fresh("index"), site.fresh("done") if stops_early(loop) else ""
        count, item = self._iteration(index)
        self._before += self._hoisted.statements()
        carried = [*state.carried, *self._extra_state, *[done] * bool(done)]
        self._before += [f"{name} = None" for name in state.unbound] + [f"{done} = False"] * bool(done)
        tested = [loop.test] if isinstance(loop, ast.While) else []
        fixed = state.fixed([*loop.body, *tested], set()) + state.fixed(
            [ast.parse(item)], set(bound(loop)) - set(bound(ast.parse(item)))
        )
        fixed = list(
            dict.fromkeys([*fixed, *(name for name in self._hoisted.names.values() if name in read(ast.parse(item)))])
        )
        lists = [*(name for name, _ in self._lists), *state.tables]

        step = site.fresh("step")
        body = without_jumps(site, loop.body, done, self._replace)
        parameters = ", ".join([index, *carried, *fixed, *lists])
        functions = [
            block(
                f"def {step}({parameters})",
                item,
                body,
                f"return {_tuple(carried) if len(carried) < 2 else ', '.join(carried)}",
            )
        ]
        options = [f"fixed={_tuple(fixed)}"] * bool(fixed) + [f"count={count}"] * bool(count)
        if test := self._test(done):
            name = site.fresh("goes_on")
            functions.append(block(f"def {name}({', '.join([*carried, *fixed])})", f"return {test}"))
            options.append(f"test={name}")
        options += [f"written={len(state.written)}"] * bool(state.written)
        first_round = ""
        if state.starts_as_none:
            if not count:
                raise Decline(f"`{state.starts_as_none[0]}` starts as None in a loop that may not run")
            first_round = f"{_tuple(carried)} = {step}({', '.join(['0', *carried, *fixed, *lists])})"
            options.append("start=1")
        if lists:
            dims = [*(dim for _, dim in self._lists), *(table.dim for table in tables)]
            options += [f"lists={_tuple(lists)}", f"dims={_tuple(list(map(str, dims)))}"]
            options += [f"tables={len(tables)}"] * bool(tables)
            options += ["least=1"] * any([needs_a_round(site, name, loop) for name in state.tables])
            is_over_pieces = self._items is not None and self._items.are_pieces()
            if count and not first_round and self._trial_may_fail(index, count, item, every_case=not is_over_pieces):
                options.append(f"trial={site.helper(runtime._shapes_only)}")
            elif is_over_pieces and not first_round:
                options.append("entered=True")
        elif needs_settling and not state.starts_as_none:
            options.append("settle=True")

        runner = site.helper(runtime._collect_tables if tables else runtime._collect if lists else runtime._loop)
        arguments = [step, _tuple(carried), *options]
        if resized:
            if not count and any(growth for _, growth in resized.values()):
                arguments.append(f"most_rounds={self._most_rounds(next(iter(resized)))}")
            arguments = [runner, repr({carried.index(name): change for name, change in resized.items()}), *arguments]
            runner = site.helper(runtime._resizing)
        call = f"{runner}({', '.join(arguments)})"
        call = call if len(call) < 80 else "\n    ".join([f"{runner}(", *(f"{each}," for each in arguments)]) + "\n)"
        call = f"{_tuple(carried) if len(carried) == 1 else ', '.join(carried)} = {call}" if carried else call
        code = lines(
            *(function + "\n" for function in functions), *self._before, first_round, call, aftermath(site, loop, done)
        )
        if lists:
            edit.notes.append("a loop operator copies its buffers in each round, so long loops can cost more than 2x")
        return self._resolver.finish(edit.replace_statements(loop, loop, code))

    def _trial_may_fail(self, index: str, count: str, item: str, every_case: bool) -> bool:
        """Whether a first round raises on some input for which the loop runs none."""
        site, loop = self._site, self._loop
        one_round = block(f"for {index} in [0]", item, site.block(loop.body))
        cases = site.suite.observed
        if every_case:
            # Only values can stop a loop from running on inputs that are not small.
            follows_data = not isinstance(loop, ast.For) or site.facts.follows_data(loop.iter)
            cases = [*dict.fromkeys([*cases, *site.suite.smallest(OBSERVED), *site.suite.cheap * follows_data])]
        for _, scope in site.scopes_on(cases, loop) if not jumps(loop.body, ast.Return) else ():
            try:
                scope = site.run(lines(*self._hoisted.statements(), f"{index} = {count}"), scope)
            except Exception:
                return False
            try:
                site.run(one_round if scope[index] < 1 else "", scope)
            except Exception:
                return True
        return False

    def _most_rounds(self, growing: str) -> str:
        """How far a rising count is from the limit that the loop tests it against. A buffer too small raises."""
        site, loop = self._site, self._loop
        exits = [site.parents[each] for each in jumps(loop.body, ast.Break, ast.Return)]
        for test in (node.test for node in (loop, *exits) if isinstance(node, ast.If | ast.While)):
            for node in (each for each in ast.walk(test) if isinstance(each, ast.Compare) and len(each.ops) == 1):
                for counter, limit in itertools.permutations((node.left, node.comparators[0])):
                    is_fixed = not set(read(limit)) & {*bound(loop), *self._state.grown}
                    if (
                        is_fixed
                        and site.facts.is_a(counter, int)
                        and site.facts.is_a(limit, int)
                        and set(read(counter)) & {*self._state.carried, *self._state.grown}
                    ):
                        return f"{site.atom(limit)} - {site.atom(counter, self._replace)} + 2"
        raise Decline(f"`{growing}` grows in a loop that has no bound on its rounds")

    def _iteration(self, index: str) -> tuple[str, str]:
        """The number of rounds, and the statements that bind the loop's target in one of them."""
        if not isinstance(self._loop, ast.For) or self._items is None:
            return "", ""
        items = self._hoist_items(self._items)
        return items.count(), self._binding(self._loop.target, items, index)

    def _hoist_items(self, items: Items) -> Items:
        if isinstance(items, Mapped):
            return Mapped(self._hoist_items(items.source), items.target, items.body, items.element, items.renamed)
        return (
            Zipped(tuple(map(self._hoist_items, items.parts)))
            if isinstance(items, Zipped)
            else items.hoisted(self._hoisted.bind)
        )

    def _binding(self, target: ast.expr, items: Items, index: str) -> str:
        site, code = self._site, []
        for part, source in bindings(target, items):
            if isinstance(source, Mapped):
                if set(bound([source.target, *source.body])) & set(read(self._loop.body)) - set(bound(target)):
                    raise Decline("the list that the loop runs over was built with variables that the loop uses too")
                code += [self._binding(source.target, source.source, index), site.block(source.body, source.renamed)]
                code.append(f"{site.code(part)} = {site.code(source.element, source.renamed)}")
            else:
                code.append(f"{site.code(part)} = {source.item(site, index)}")
        return lines(*code)

    def _test(self, done: str) -> str:
        parts = [Predicate(f"torch.sym_not({done})", False)] if done else []
        if isinstance(self._loop, ast.While) and not isinstance(self._loop.test, ast.Constant):
            parts.append(Predicates(self._site, self._replace).of(self._loop.test))
        return all_of(parts).code if parts else ""

    def _take_over_list(self, edit: Edit, collected: Collected) -> None:
        """Inside the loop the list holds one round's items only, so its length and its last item become state."""
        site, loop, name = self._site, self._loop, collected.name
        growths = growths_of(site, name, loop.body)
        growing = {node for statement, operand, _ in growths for node in loads(statement) if node not in loads(operand)}
        count = last = ""
        for use in loads([*loop.body, *([loop.test] if isinstance(loop, ast.While) else [])]):
            parent = site.parents[use]
            if use.id != name or use in growing:
                continue
            if site.calls(parent, len):
                self._replace[parent] = count = count or site.fresh(f"{name}_count")
            elif (
                isinstance(parent, ast.Subscript)
                and ast.unparse(parent.slice) == "-1"
                and isinstance(parent.ctx, ast.Load)
            ):
                self._replace[parent] = last = last or site.fresh(f"{name}_last")
            else:
                raise Decline(f"the loop reads `{name}` while it grows")
        self._before += [f"{count} = len({name})"] * bool(count) + [f"{last} = {name}[-1] if {name} else None"] * bool(
            last
        )
        self._extra_state += filter(None, (count, last))
        self._lists.append((name, collected.dim))

        for statement, operand, is_single in growths if count or last or collected.lengths else ():
            listed = None if is_single else site.operation(operand, "tolist")
            if listed and site.facts.rank(listed.args[0]) == 1:
                added, helper = site.fresh("added"), site.helper(runtime._extended)
                self._replace[statement] = lines(
                    f"{added} = {site.code(listed.args[0], self._replace)}",
                    f"{last} = {helper}({name}, {added}, {last})" if last else f"{helper}({name}, {added})",
                    f"{count} += {added}.shape[0]" * bool(count),
                )
                continue
            if not is_single and not isinstance(operand, ast.List):
                raise Decline(f"the loop extends `{name}` by several items and also needs them one by one")
            item, code = last or site.fresh("item"), []
            for value in [operand] if is_single else operand.elts:  # type: ignore[attr-defined]
                code += [f"{item} = {site.code(value, self._replace)}", f"{name}.append({item})"]
                code += [f"{count} += 1"] * bool(count)
                code += [f"{collected.lengths}.append({item}.shape[{collected.dim}])"] * bool(collected.lengths)
            self._replace[statement] = lines(*code)
        if collected.lengths:
            if len(growths_of(site, name, site.function.body)) > len(growths):
                raise Decline(f"`{name}` also grows outside the loop, and is read item by item")
            self._before.append(f"{collected.lengths} = [item.shape[{collected.dim}] for item in {name}]")
            self._lists.append((collected.lengths, None))
        rewrite_readers(site, edit, collected)
