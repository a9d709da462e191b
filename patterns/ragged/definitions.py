"""Moves what an earlier statement computed to a later one: finds the definition, and keeps its variables' values."""

from __future__ import annotations

import ast
import functools
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence

from autofix.analysis.closures import Closure, late_reads
from autofix.analysis.effects import effects_of, sharing_memory
from autofix.analysis.liveness import Liveness
from autofix.analysis.names import COMPREHENSIONS, bound, loads, own_nodes, parameters, read
from autofix.patterns.dropouts import calls_a_layer, require_one_draw
from autofix.patterns.failures import has_unbacked_size
from autofix.patterns.held_closures import held_closures
from autofix.patterns.order import changed_under, has_side_effect
from autofix.rewrite.edit import Edit
from autofix.rewrite.pattern import EXPORTING, Decline
from autofix.rewrite.site import Scope, Site
from autofix.rewrite.toolkit import block, extent, lines

Substitution = Mapping[ast.AST, str]


class Definitions:
    """Remembers for one consuming statement the definitions that were followed, and that its rewrite makes dead."""

    def __init__(self, site: Site, consumer: ast.stmt) -> None:
        self.site, self.facts, self.consumer = site, site.facts, consumer
        self.definitions: dict[ast.stmt, list[ast.stmt]] = {}
        """Each definition that was followed, with the statements that make it up."""
        self._followed: dict[ast.stmt, list[ast.Name]] = defaultdict(list)
        self._snapshots: dict[tuple[ast.stmt, str], str] = {}
        self._seen: list[ast.expr] = []
        self._assumptions: list[str] = []
        self._written_out: list[ast.expr] = []

    @property
    def unrepeatable(self) -> list[ast.expr]:
        """The expressions that the new code may hold several times, although each would then give another value."""
        return [each for each in self._written_out if has_side_effect(self.site, each) or self._is_shared_layer(each)]

    def _is_shared_layer(self, node: ast.expr) -> bool:
        """Tell whether it calls a layer for a list with several readers. In training mode, a layer may draw."""
        site, statement = self.site, self.site.statement_of(node)
        uses = [use for name in bound(statement) for use in site.reads_of(name)]
        is_shared = isinstance(statement, ast.Assign) and is_read_repeatedly(site, uses, statement)
        return is_shared and statement is not self.consumer and calls_a_layer(site, node)

    def touches_blocker(self) -> bool:
        site = self.site
        if site.is_eager_only(self.consumer):
            return False
        statements = [statement for parts in self.definitions.values() for statement in parts]
        in_definition = any(site.frame.within(statement) for statement in statements)
        return in_definition or any(site.frame.within(node) or site.frame.covers(node) for node in self._seen)

    def _between(self, statement: ast.stmt) -> list[ast.stmt]:
        """Return the statements that run after this one and before the consumer is done."""
        body = self.consumer.body if isinstance(self.consumer, ast.For | ast.While) else []
        return [*self._ahead(statement), *body]

    def _ahead(self, statement: ast.stmt) -> list[ast.stmt]:
        """Return the statements that run after this one and before the consumer starts, also in a later iteration."""
        site, consumer = self.site, self.consumer
        start, end = extent(statement)[1], extent(consumer)[0]
        others = (node for node in own_nodes(site.function.body) if isinstance(node, ast.stmt))
        loops = [each for each in site.ancestors(consumer) if repeats(each, consumer)]
        around = [each for each in loops if each not in site.ancestors(statement)]
        between = (node for node in others if start <= extent(node)[0] and extent(node)[1] <= end)
        return [*between, *around[-1:], *self._before_a_late_call(statement)]

    def _before_a_late_call(self, statement: ast.stmt) -> list[ast.stmt]:
        """Return the statements after the consumer, if it is part of a stored closure and this statement is not."""
        site, consumer = self.site, self.consumer
        around = {*site.ancestors(consumer), *site.header(consumer)} - {*site.ancestors(statement)}
        lambdas = {each for each in around if isinstance(each, ast.Lambda)}
        closures = lambdas | {each for each in around if isinstance(each, ast.FunctionDef) and not site.is_added(each)}
        if statement is consumer or not closures or all(map(closures.isdisjoint, self._closures.values())):
            return []
        others = (each for each in own_nodes(site.function.body) if isinstance(each, ast.stmt))
        return [each for each in others if extent(each)[0] >= extent(consumer)[1]]

    def _is_overwritten(self, code: Sequence[ast.AST], statement: ast.stmt) -> bool:
        """Tell whether a tensor that the code reads is written in place before the consumer is done."""
        reads = [name for name in (*loads(code), *self._late(code)) if self.facts.is_tensor(name)]
        tensors = {name.id for name in reads}
        aliases = sharing_memory(tensors, self.site.function.body, self.facts)
        written = {
            name for each in self._between(statement) for name in effects_of([each], self.facts, aliases).written
        }
        # Another variable may have been bound anew since it was a view.
        return bool(written & tensors) or (bool(written) and any(map(self.site.is_written_later, reads)))

    def _late(self, code: Sequence[ast.AST]) -> list[ast.Name]:
        """Return the reads of the closures that the code may run."""
        closures = {each for name in read(code) for each in self._closures.get(name, ())}
        return [use for each in sorted(closures, key=extent) for use in late_reads(each)]

    @functools.cached_property
    def _closures(self) -> dict[str, set[Closure]]:
        return held_closures(self.site)

    def changed_before_use(self, items: ast.GeneratorExp, start: ast.stmt) -> str:
        """Return something that a stored generator reads, and that changes before the consumer is done."""
        between, reads = self._between(start), [*late_reads(items), *self._late([items])]
        if rebound := {*read(reads)} & {*bound(between)}:
            return f"`{min(rebound)}`"
        place = changed_under(self.site, [items], between)
        return f"`{place}`" if place else "a tensor" * self._is_overwritten(reads, start)

    def _follow(self, name: ast.Name, definition: ast.stmt, parts: list[ast.stmt]) -> None:
        self.definitions[definition] = parts
        self._followed[self.site.statement_of(name)].append(name)

    def definition(self, name: ast.Name, before: ast.stmt | None = None) -> ast.stmt | None:
        """The last statement that surely ran before and binds the variable or changes the list in it."""
        site = self.site
        start = before or site.statement_of(name)
        if name.id in self._inner_variables(name):
            return None
        for node in site.ancestors(start):
            if not isinstance(node, ast.stmt) or node is site.function:
                continue
            if repeats(node, start) and self._changes(node, name.id):
                return None
            siblings = site.siblings(node)
            for earlier in reversed(siblings[: siblings.index(node)]):
                if self._changes(earlier, name.id):
                    is_replaced = any(self._changes(each, name.id) for each in self._before_a_late_call(earlier))
                    return None if is_replaced else earlier
        return None

    def _inner_variables(self, node: ast.AST) -> set[str]:
        """Return the variables of the comprehensions and lambdas that the node is in. They hide the function's."""
        names, around = set[str](), list(self.site.ancestors(node))
        for outer in around[1:]:
            if isinstance(outer, ast.Lambda):
                names.update(parameters(outer))
            elif isinstance(outer, COMPREHENSIONS) and outer.generators[0].iter not in around:
                names.update(bound(each.target for each in outer.generators))
        return names

    def _changes(self, statement: ast.stmt, name: str) -> bool:
        for node in own_nodes(statement):
            match node:
                case ast.Subscript(ast.Name(id), ctx=ast.Store() | ast.Del()) if id == name:
                    return True
                case ast.Call(ast.Attribute(ast.Name(id), method)) if id == name and method not in ("index", "count"):
                    return True
        return name in bound(statement)

    def code(self, node: ast.expr, known: Substitution | None = None) -> str:
        """The expression as the consumer must write it to get the value that it had where it stood."""
        known = known or {}
        self._written_out.append(node)
        names = [name for name in loads(node) if name not in known]
        return self.site.code(node, {**self._stabilised(names, self.site.statement_of(node)), **known})

    def _stabilised(self, names: list[ast.Name], statement: ast.stmt, is_read_late: bool = False) -> dict[ast.AST, str]:
        """With `is_read_late`, a loop that consumes the items reads these variables in its body."""
        statements = self._between(statement) if is_read_late else self._ahead(statement)
        is_own = statement is not self.consumer and isinstance(statement, ast.Assign | ast.AugAssign | ast.AnnAssign)
        rebound = set(bound([*statements, statement] if is_own else statements))
        if shared := rebound & {*read(self._late(names))}:
            raise Decline(f"a closure reads `{min(shared)}`, which gets another value before the items are used")
        if statement is not self.consumer and self._seen:
            rebound |= self._inner_variables(self._seen[0])
        for name in names:
            if name.id in rebound and (statement, name.id) not in self._snapshots:
                self._snapshots[statement, name.id] = self.site.fresh(f"{name.id}_before")
        return {name: self._snapshots[statement, name.id] for name in names if name.id in rebound}

    def scopes(self) -> list[Scope]:
        """The real variables at the consumer, with the old values that `code` refers to."""
        scopes = self.site.scopes(self.consumer)
        for (statement, name), copy in self._snapshots.items():
            earlier = self.site.scopes(statement)
            scopes = (
                [{**scope, copy: old[name]} for scope, old in zip(scopes, earlier)]
                if len(earlier) == len(scopes)
                else []
            )
        return scopes

    def dead_statements(self, harmless: Collection[ast.Name] = ()) -> list[ast.stmt]:
        """Return the definitions that only the consumer reads, apart from the `harmless` uses."""
        ignored, dead = {name for each in ast.walk(self.consumer) for name in self._followed.get(each, [])}, []  # type: ignore[call-overload]
        ignored |= {*harmless}
        for definition in sorted(self.definitions, key=extent, reverse=True):
            parts = self.definitions[definition]
            if not set(bound(parts)) & Liveness(self.site.function, ignored).after[definition]:
                dead += parts
                ignored |= set(self._followed[definition])
        return dead

    def _dead_under_export(self) -> list[ast.stmt]:
        return self.dead_statements([*filter(self.site.is_eager_only, loads(self.site.function.body))])

    def _leave_to_eager(self, edit: Edit, statement: ast.stmt) -> None:
        edit.replace_statements(statement, statement, block(f"if not {EXPORTING}", self.site.block([statement])))

    def snapshots(self) -> Iterator[tuple[ast.stmt, str]]:
        for (statement, name), copy in self._snapshots.items():
            yield statement, f"{copy} = {name}"

    def finish(self, edit: Edit) -> Edit:
        """Keep the values that the rewritten consumer needs, and drop the lists that nothing reads any more."""
        self._hand_over(edit, edit.new_code)
        for statement, code in self.snapshots():
            edit.insert_before(statement, code)
        dead = self.dead_statements()
        for statement in self._dead_under_export():
            edit.remove(statement) if statement in dead else self._leave_to_eager(edit, statement)
        if self.leaves_blocker() and isinstance(self.site.node, ast.expr):
            edit.still_blocked = self.site.code(self.site.node)
        return edit

    def _hand_over(self, edit: Edit, code: str) -> None:
        for each in self.unrepeatable:
            raise Decline(f"`{ast.unparse(each)}` draws or changes something, so it needs a variable of its own")
        kept = {part for parts in self.definitions.values() for part in parts} - {*self._dead_under_export()}
        require_one_draw(self.site, sorted(kept, key=extent), code)
        edit.assumptions += dict.fromkeys(self._assumptions)

    def has_unbacked_source(self) -> bool:
        """Tell whether the items come from a tensor whose shape depends on data, and so may be none."""
        tensors = (node for each in self._seen for node in ast.walk(each) if self.facts.is_tensor(node))
        return any(has_unbacked_size(each, self.site) for each in tensors)

    def leaves_blocker(self) -> bool:
        """Tell whether the blocker is in the definition of a list that other code still reads."""
        dead = self._dead_under_export()
        return any(self.site.frame.within(x) for parts in self.definitions.values() for x in parts if x not in dead)

    def under_export(self, edit: Edit, code: str) -> Edit:
        """Run `code` in place of the consumer under export. The lists are then built in eager mode only."""
        site, consumer = self.site, self.consumer
        self._hand_over(edit, code)
        dead, siblings = self._dead_under_export(), site.siblings(consumer)
        run = siblings[
            min(siblings.index(x) for x in (*dead, consumer) if x in siblings) : siblings.index(consumer) + 1
        ]
        between = [statement for statement in run[:-1] if statement not in dead]
        # No eager run reaches a copy for export, so a later fix could not work on it.
        has_flow = any(isinstance(x, ast.If | ast.For | ast.While | ast.comprehension) for x in own_nodes(between))
        if all(statement in siblings for statement in dead) and not has_flow and not any(self.snapshots()):
            others = [site.block([statement]) for statement in between]
            both = lines(block(f"if {EXPORTING}", *others, code), block("else", site.block(run)))
            return edit.replace_statements(run[0], consumer, both)
        for statement, snapshot in self.snapshots():
            edit.insert_before(statement, snapshot)
        for each in dead:
            self._leave_to_eager(edit, each)
        both = lines(block(f"if {EXPORTING}", code), block("else", site.block([consumer])))
        return edit.replace_statements(consumer, consumer, both)


def is_read_repeatedly(site: Site, uses: Sequence[ast.Name], made: ast.stmt) -> bool:
    """Tell whether these uses may read what the statement has made more than once."""
    loops = {x for use in uses for x in site.ancestors(use) if repeats(x, site.statement_of(use))}
    return len(uses) > 1 or bool(loops - {*site.ancestors(made)}) or not all(map(site.runs_once, uses))


def repeats(outer: ast.AST, statement: ast.stmt) -> bool:
    """Tell whether it is a loop that evaluates the statement's header more than once."""
    return isinstance(outer, ast.While) or (isinstance(outer, ast.For) and outer is not statement)
