"""Turns a loop into a step function and a call of the loop helper."""

from __future__ import annotations

import ast
import itertools
from collections.abc import Iterator
from typing import Any

import torch

from autofix.analysis.liveness import JUMPS, jumps
from autofix.analysis.names import bound, loads, own_nodes, read
from autofix.patterns.branches.predicates import Predicate, Predicates, all_of, blocked_test
from autofix.patterns.forms import is_tested
from autofix.patterns.integers.kinds import kinds_of
from autofix.patterns.lists.collected import Collected, growths_of, plan, rewrite_readers, stacked_code, sure_joins
from autofix.patterns.loops import runtime
from autofix.patterns.loops.carried_numbers import multiplied, rounded
from autofix.patterns.loops.jumps import aftermath, stops_early, without_jumps
from autofix.patterns.loops.no_iterations import FirstIteration, Loop, Way
from autofix.patterns.loops.state import LoopState
from autofix.patterns.loops.tables import needs_a_round, plan_table
from autofix.patterns.ragged.representation import (
    Counting,
    Hoisted,
    Items,
    Mapped,
    Range,
    Zipped,
    bindings,
    is_plain_count,
)
from autofix.patterns.ragged.resolver import Resolver
from autofix.patterns.regions.crossing import ANYTHING, needs_of_variables, shared_tensors
from autofix.patterns.regions.legal import Legal
from autofix.patterns.regions.scalars import move_scalars
from autofix.rewrite.edit import Edit
from autofix.rewrite.pattern import EXPORTING, Decline
from autofix.rewrite.site import Site, atom
from autofix.rewrite.toolkit import block, call_code, extent, lines


def blocked_loops(site: Site) -> Iterator[tuple[Loop, Items | None, Resolver]]:
    """The loops whose number of iterations is what export stumbled on."""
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
            if decides_exit or is_header or resolver.touches_blocker() or _indexes_blocked_list(site, loop):
                yield loop, items, resolver


def _indexes_blocked_list(site: Site, loop: ast.For) -> bool:
    """Tell whether the loop reads `items[i]` for its own `i`, from a list that the blocker builds."""
    resolver = Resolver(site, loop)
    for node in own_nodes(loop.body):
        if (
            isinstance(node, ast.Subscript)
            and ast.unparse(node.slice) in bound(loop.target)
            and site.facts.is_a(node.value, list | tuple)
        ):
            resolver.resolve(node.value)
    return any(map(site.facts.varies, ast.walk(loop.iter))) and resolver.touches_blocker()


def tuple_of(names: list[str]) -> str:
    return f"({', '.join(names)}{',' * (len(names) == 1)})"


def unpacked(names: list[str]) -> str:
    return tuple_of(names) if len(names) < 2 else ", ".join(names)


class LoopLowering:
    def __init__(self, site: Site, loop: Loop, items: Items | None, resolver: Resolver, way: Way) -> None:
        self._site, self._loop, self._items, self._resolver = site, loop, items, resolver
        self._state = LoopState(site, loop)
        self.first = FirstIteration(site, loop, items, resolver, self._state, way)
        self._before: list[str] = []
        self._hoisted = Hoisted(site, bound(loop.body))
        self._replace: dict[ast.AST, str] = {}
        self._extra_state: list[str] = []
        self._lists: list[tuple[str, int | None]] = []
        self._needs, self._row = {"tuples", "count is set", "test is set"}, ""

    def edit(self, summary: str) -> Edit:
        site, loop, state = self._site, self._loop, self._state
        edit = site.edit(summary)
        exits = (site.parents[each] for each in jumps(loop.body, ast.Break, ast.Return))
        edit.watched += [loop, *(x.test for x in exits if isinstance(x, ast.If) and not site.facts.is_static(x.test))]
        edit.assumptions += [f"`{name}` stays within int64" for name in multiplied(site, loop, state.carried)]
        edit.doubts += rounded(site, state.carried)
        needs_settling, resized = state.changes()
        self._replace = Legal(site, [*bound(loop), *state.carried]).of(loop.body)
        self._before.append(move_scalars(site, loop, loop.body, state.carried, self._replace))
        index, done = self._index(), site.fresh("done") if stops_early(loop) else ""
        count, item = self._iteration(index)
        fixed = self._fixed(item)
        stacks = [] if fixed or (resized and state.peeled) else self._stacks()
        for name in state.grown:
            self._take_over_list(edit, plan(site, name, loop), stacks)
        tables = [plan_table(site, name, loop) for name in state.tables]
        for table in tables:
            rewrite_readers(site, edit, table)

        carried = [*state.carried, *self._extra_state, *([done] if done else [])]
        lists = [*(name for name, _ in self._lists), *state.tables]
        self._before += [*self._hoisted.statements(), *(f"{name} = None" for name in state.unbound)]
        self._before += [f"{done} = False"] if done else []
        step, results = site.fresh("step"), carried + [self._row] * bool(stacks)
        header, body = f"def {step}({', '.join([index, *carried, *fixed, *lists])})", self._body(done)
        functions = [block(header, item, body, f"return {unpacked(results)}") + "\n"]
        is_peeled = bool(state.peeled) and not stacks
        has_test = is_peeled and isinstance(loop, ast.While)
        count = count if stacks or has_test else self.first.require(edit, count, self._before)
        options = {"fixed": fixed and tuple_of(fixed), "count": count, "test": self._test(done, [*carried, *fixed])}
        options["written"] = str(len(state.written) or "")
        options["start"] = "1" * is_peeled
        if lists:
            options |= self._list_options(count, tables)
            edit.notes.append("a loop operator copies its buffers in each iteration, so long loops can cost over 2x")
        elif needs_settling and not state.peeled and not stacks:
            options["settle"] = "True"
            if self.first.may_be_missing(count) and self.first.may_fail():
                options["trial"] = f"{site.helper(runtime._without_running, *ANYTHING)}({step})"

        self._needs |= needs_of_variables(site, [*state.carried, *(each for each in fixed if each in site.local_names)])
        self._needs |= {"numbers"} if {*fixed} & self._hoisted.numbers else set()
        self._needs |= {name for name, used in (("fixed", fixed), ("writes", state.written)) if used}
        initial = (value for name in state.carried for value in state.variables.values.get(name, []))
        starts_as_number = any(isinstance(value, int | float) for value in initial)
        self._needs |= {"numbers"} if done or self._extra_state or starts_as_number else set()
        self._needs |= {*ANYTHING} if lists or (state.unbound and not stacks) else set()
        self._needs |= {*ANYTHING} if "settle" in options and state.start_empty else set()
        self._needs |= {"updated"} if self._is_updated_later() else set()
        plain = runtime._stack_loop if stacks else runtime._loop
        runner = site.helper(runtime._collect_tables if tables else runtime._collect if lists else plain, *self._needs)
        given = {name: code for name, code in options.items() if code}
        arguments = [step, tuple_of(carried), *(f"{name}={code}" for name, code in given.items())]
        if resized:
            test, (body, first, goes_on) = given.get("test", ""), map(site.fresh, ("body", "first", "test"))
            wrapped = {"test": goes_on, "trial": given.get("trial", "").replace(f"({step})", f"({body})")}
            inner = ", ".join(f"{name}={wrapped.get(name, code)}" for name, code in given.items())
            run, sizes = (
                f"lambda {body}, {first}, {goes_on}: {runner}({body}, {first}, {inner})",
                self._sizes(edit, resized, carried, count),
            )
            runner, arguments = site.helper(runtime._resizing), [run, sizes, *arguments[:2], *filter(None, [test])]
        targets = carried + state.grown * bool(stacks)
        call = call_code(f"{unpacked(targets)} = {runner}" if targets else runner, arguments, loop.col_offset)
        if is_peeled:
            first = f"{unpacked(carried)} = {step}({', '.join(['0', *carried, *fixed, *lists])})"
            call = self._after_first_iteration(first, call, count)
        code = lines(*functions, *self._before, call, aftermath(site, loop, done))
        return self._resolver.finish(edit.replace_statements(loop, loop, code))

    def _after_first_iteration(self, first: str, rest: str, count: str) -> str:
        """Run the first iteration outside the operator, which carries each variable in one form."""
        match self._loop:
            case ast.While(ast.Constant(test)) if test:
                return lines(first, rest)
            case ast.While(test):
                return block(f"if {self._site.code(test)}", first, rest)
        return lines(block(f"if {EXPORTING} or {atom(count)} >= 1", first) if self.first.is_checked else first, rest)

    def _is_updated_later(self) -> bool:
        """Tell whether code after the loop writes to a carried tensor in place."""
        site, carried = self._site, {*self._state.carried} - {*self._state.written}
        later = [
            use for use in loads(site.function.body) if use.id in carried and extent(use)[0] > extent(self._loop)[1]
        ]
        tensors = [use for use in later if use.id in self._state.variables.tensors or site.facts.is_tensor(use)]
        first = {use.id: use for use in tensors[::-1]}.values()
        return any(isinstance(use.ctx, ast.Store) or site.is_written_later(use) for use in first)

    def _index(self) -> str:
        """Return the author's name for the count of iterations, or a new one."""
        loop, items = self._loop, self._items
        pairs = bindings(loop.target, items) if isinstance(loop, ast.For) and items else []
        for part, source in pairs:
            counts = isinstance(source, Range | Counting) and source.item(self._site, "index") == "index"
            if counts and isinstance(part, ast.Name) and part.id not in [*bound(loop.body), *self._state.carried]:
                return part.id
        return self._site.fresh("index")

    def _body(self, done: str) -> str:
        copies = (f"{name} = {self._site.helper(runtime._writable)}({name})" for name in self._state.totals)
        return lines(*copies, without_jumps(self._site, self._loop.body, done, self._replace))

    def _fixed(self, item: str) -> list[str]:
        """Return what the step only reads, and cannot close over."""
        loop, state, binding = self._loop, self._state, ast.parse(item)
        code = [*loop.body, *([loop.test] if isinstance(loop, ast.While) else [loop.iter])]
        fixed = state.fixed(code[: len(loop.body) + isinstance(loop, ast.While)], set())
        fixed += state.fixed([binding], set(bound(loop)) - set(bound(binding)))
        shared = state.variables.tensors if state.written else shared_tensors(self._site, state.variables, code)
        fixed = [name for name in fixed if name in shared or name not in state.variables.tensors]
        sources = (node for node in ast.walk(code[-1]) if isinstance(node, ast.expr))
        facts = self._site.facts
        owning = {ast.unparse(node) for node in sources if facts.always(node, lambda x: x.is_tensor and not x.is_view)}
        hoisted = [name for text, name in self._hoisted.names.items() if text not in owning]
        return list(dict.fromkeys([*fixed, *(name for name in hoisted if name in read(binding))]))

    def _stacks(self) -> list[ast.Call]:
        """Return the readers of the loop's one list, if each iteration adds one tensor and they only stack it.

        `stack` raises on an empty list, so the original runs at least one iteration.
        """
        site, loop, state = self._site, self._loop, self._state
        # torch would assume that a derived count is not 1.
        is_backed = isinstance(loop, ast.For) and not site.facts.follows_data(loop.iter) and not stops_early(loop)
        is_derived = is_backed and self._items and not is_plain_count(site, self._items)
        if len(state.grown) != 1 or state.tables or state.written or is_derived:
            return []
        (statement, item, is_single), *others = growths_of(site, state.grown[0], site.function.body)
        if others or not is_single or statement not in loop.body or not site.facts.is_tensor(item):
            return []
        if jumps(loop.body[: loop.body.index(statement)], *JUMPS) or jumps(loop.body, ast.Return) or loop.orelse:
            return []
        return sure_joins(site, state.grown[0], loop, torch.stack)

    def _list_options(self, count: str, tables: list[Collected]) -> dict[str, str]:
        site, state = self._site, self._state
        lists, dims = [*(name for name, _ in self._lists), *state.tables], [dim for _, dim in self._lists]
        options = {"lists": tuple_of(lists), "dims": tuple_of([*map(str, dims), *(str(table.dim) for table in tables)])}
        options["tables"] = str(len(tables) or "")
        options["least"] = "1" * any([needs_a_round(site, name, self._loop) for name in state.tables])
        is_over_pieces = self._items is not None and self._items.are_pieces()
        if state.peeled:
            return options
        if self.first.may_be_missing(count):
            return options | {"trial": site.helper(runtime._shapes_only)}
        return options | {"entered": "True" * is_over_pieces}

    def _sizes(self, edit: Edit, resized: dict[str, tuple[int, int]], carried: list[str], count: str) -> str:
        """Return the code that maps the place of each resized variable to its axis and its largest size."""
        sizes = []
        for name, (axis, growth) in resized.items():
            size = f"{name}.shape[{axis}]"
            if growth:
                steps = f"torch.sym_max({count or self._most_rounds(name)}, 0)"
                size += f" + {steps}" if growth == 1 else f" + {growth} * {steps}"
            sizes.append(f"{carried.index(name)}: ({axis}, {size})")
            if not self._state.is_bounded(name, growth):
                limit = f"grows by at most {growth} in each iteration" if growth else "does not grow"
                edit.assumptions.append(f"`{name}` {limit}; the program raises otherwise")
        return f"{{{', '.join(sizes)}}}"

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
        raise Decline(f"`{growing}` grows in a loop that has no bound on its iterations")

    def _iteration(self, index: str) -> tuple[str, str]:
        """The number of iterations, and the statements that bind the loop's target in one of them."""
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
            else items.hoisted(self._hoisted.bind).with_offsets(self._hoisted.bind)
        )

    def _binding(self, target: ast.expr, items: Items, index: str) -> str:
        site, code = self._site, []
        for part, source in bindings(target, items):
            if isinstance(source, Mapped):
                if set(bound([source.target, *source.body])) & set(read(self._loop.body)) - set(bound(target)):
                    raise Decline("the list that the loop runs over was built with variables that the loop uses too")
                code += [self._binding(source.target, source.source, index), site.block(source.body, source.renamed)]
                code.append(f"{site.code(part)} = {site.code(source.element, source.renamed)}")
            elif (
                ast.unparse(part) not in (index, "_")
                or ast.unparse(part) in read(self._loop.body)
                and source.item(site, index) != index
            ):
                code.append(f"{site.code(part)} = {source.item(site, index)}")
        return lines(*code)

    def _test(self, done: str, parameters: list[str]) -> str:
        loop, predicates = self._loop, Predicates(self._site, self._replace, [*self._state.carried, *self._state.grown])
        parts = [Predicate(f"torch.sym_not({done})", False)] if done else []
        if isinstance(loop, ast.While) and not isinstance(loop.test, ast.Constant):
            parts.append(predicates.of(loop.test))
            if done and predicates.must_be_skipped(loop.test):  # Python does not evaluate it after a `break`
                parts = [predicates.behind(parts[0], parts[1], [loop.test])]
        return f"lambda {', '.join(parameters)}: {all_of(parts).code}" if parts else ""

    def _take_over_list(self, edit: Edit, collected: Collected, stacks: list[ast.Call]) -> None:
        """Inside the loop the list holds one iteration's items only, so its length and its last item become state."""
        site, loop, name = self._site, self._loop, collected.name
        growths = growths_of(site, name, loop.body)
        count, last = self._list_state(name, growths)
        if stacks:
            statement, item, _ = growths[0]
            self._row = last or site.fresh("row")
            self._replace[statement] = lines(
                f"{self._row} = {site.code(item, self._replace)}", count and f"{count} += 1"
            )
            for call in stacks:
                edit.replace(call, stacked_code(site, call, name, is_shared=len(stacks) > 1))
            return
        self._lists.append((name, collected.dim))
        self._needs |= {"listed_numbers"} if collected.holds_numbers or collected.lengths else set()
        for statement, operand, is_single in growths if count or last or collected.lengths else ():
            self._replace[statement] = self._counted_growth(collected, operand, is_single, count, last)
        if collected.lengths:
            if len(growths_of(site, name, site.function.body)) > len(growths):
                raise Decline(f"`{name}` also grows outside the loop, and is read item by item")
            self._before.append(f"{collected.lengths} = [item.shape[{collected.dim}] for item in {name}]")
            self._lists.append((collected.lengths, None))
        rewrite_readers(site, edit, collected)

    def _list_state(self, name: str, growths: list[tuple[Any, ast.expr, bool]]) -> tuple[str, str]:
        """Return the variables for the list's length and last item, each only if the loop reads it."""
        site, loop, count, last = self._site, self._loop, "", ""
        growing = {node for statement, operand, _ in growths for node in loads(statement) if node not in loads(operand)}
        tested = [loop.test] if isinstance(loop, ast.While) else []
        for use in (each for each in loads([*loop.body, *tested]) if each.id == name and each not in growing):
            parent = site.parents[use]
            if site.calls(parent, len):
                self._replace[parent] = count = count or site.fresh(f"{name}_count")
            elif is_tested(site, use):
                count = count or site.fresh(f"{name}_count")
                self._replace[use] = f"{count} > 0"
                self._replace.pop(parent, None)
            elif isinstance(parent, ast.Subscript) and ast.unparse(parent) == f"{name}[-1]" and not _is_stored(parent):
                self._replace[parent] = last = last or site.fresh(f"{name}_last")
            else:
                raise Decline(f"the loop reads `{name}` while it grows")
            for outer in list(site.ancestors(parent))[1:]:
                self._replace.pop(outer, None)
        # A branch operator cannot choose between None and a number.
        kinds = {kind for _, item, is_single in growths for kind in (kinds_of(site, item) if is_single else {object})}
        blank = "0" if count and kinds == {int} else "0.0" if count and kinds == {float} else "None"
        self._before += [count and f"{count} = len({name})", last and f"{last} = {name}[-1] if {name} else {blank}"]
        self._extra_state += filter(None, (count, last))
        self._needs |= {*ANYTHING} if last else set()
        return count, last

    def _counted_growth(self, collected: Collected, operand: ast.expr, is_single: bool, count: str, last: str) -> str:
        site, name = self._site, collected.name
        listed = None if is_single else site.operation(operand, "tolist")
        if listed and site.facts.rank(listed.args[0]) == 1:
            added, helper = site.fresh("added"), site.helper(runtime._extended)
            return lines(
                f"{added} = {site.code(listed.args[0], self._replace)}",
                f"{last} = {helper}({name}, {added}, {last})" if last else f"{helper}({name}, {added})",
                count and f"{count} += {added}.shape[0]",
            )
        if not is_single and not isinstance(operand, ast.List):
            raise Decline(f"the loop extends `{name}` by several items and also needs them one by one")
        item, code = last or site.fresh("item"), []
        for value in [operand] if is_single else operand.elts:  # type: ignore[attr-defined]
            code += [f"{item} = {site.code(value, self._replace)}", f"{name}.append({item})", count and f"{count} += 1"]
            code += [collected.lengths and f"{collected.lengths}.append({item}.shape[{collected.dim}])"]
        return lines(*code)


def _is_stored(node: ast.Subscript) -> bool:
    return not isinstance(node.ctx, ast.Load)
