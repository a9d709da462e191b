"""A loop that has no iterations, whose variables keep their initial form and not the one that the operator carries."""

from __future__ import annotations

import ast
import enum
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

from autofix.analysis.liveness import JUMPS, Liveness, jumps
from autofix.analysis.names import bound, loads, own_nodes, read
from autofix.patterns.branches.predicates import Predicates
from autofix.patterns.branches.untaken import watched
from autofix.patterns.failures import python_failure
from autofix.patterns.forms import ELEMENTWISE, raises_on
from autofix.patterns.lists.collected import sure_joins
from autofix.patterns.loops import runtime
from autofix.patterns.loops.jumps import stops_early
from autofix.patterns.loops.kept_views import stays_shared
from autofix.patterns.loops.state import LoopState
from autofix.patterns.ragged.consumers import CATS
from autofix.patterns.ragged.representation import Items, Range, is_plain_count
from autofix.patterns.ragged.resolver import Resolver
from autofix.rewrite.edit import Edit
from autofix.rewrite.pattern import EXPORTING, Kind
from autofix.rewrite.site import Site, atom
from autofix.rewrite.toolkit import OBSERVED, block, extent, lines, probed_module, tree_leaves

Loop = ast.For | ast.While
MOST_COPIED_LINES = 8


def with_early_return(site: Site, loop: ast.stmt) -> Edit | None:
    """Give a count of 0 its own copy of the few lines after the loop, if they return tensors of the usual shapes."""
    body, suite = site.function.body, site.suite
    if not isinstance(loop, ast.For) or loop not in body or loop.orelse or not isinstance(body[-1], ast.Return):
        return None
    rest, items = body[body.index(loop) + 1 :], loop.iter
    if not site.calls(items, range) or len(items.args) != 1 or len(site.block(rest).splitlines()) > MOST_COPIED_LINES:
        return None
    skipping = probed_module(suite, site.patches, {site.outer_key: [items]}, lambda *_: ())
    outcomes = suite.reference.runner(skipping)(suite.cases[0].sample), suite.expected(suite.cases[0])
    first, second = ([getattr(x, "shape", type(x)) for x in tree_leaves(each.result)] for each in outcomes)
    if outcomes[0].error is not None or first != second:
        return None
    site.forget_names()
    count, given = site.fresh("count"), items.args[0]
    code = lines(
        f"{count} = {site.atom(given)}.item()" if site.facts.is_tensor(given) else f"{count} = {site.code(given)}",
        block(f"if {count} < 1", site.block(rest)),
        site.block([loop], {given: f"torch.sym_max({count}, 1)"}),
    )
    return site.edit("a loop with no iterations returns early").replace_statements(loop, loop, code)


class Way(enum.Enum):
    """What a lowering does about a variable whose shape would show that the loop had no iterations, best first."""

    ABSORB = "checks, at export, that later arithmetic hides the shape; where there is none, as CHECK"
    CHECK = "checks that there is an iteration"
    DOUBT = "leaves a doubt"


class FirstIteration:
    """Decides whether a loop needs an iteration, and writes the checks."""

    def __init__(
        self, site: Site, loop: Loop, items: Items | None, resolver: Resolver, state: LoopState, way: Way
    ) -> None:
        self._site, self._loop, self._items, self._resolver = site, loop, items, resolver
        self._state, self._way = state, way
        self.is_checked = self.is_assumed = False
        self.fallback: Way | None = None
        """The way to try if this one leads nowhere."""

    def require(self, edit: Edit, count: str, before: list[str]) -> str:
        """Add to `before` a check that the loop runs, if the program would otherwise differ. Return the count."""
        site, loop = self._site, self._loop
        if _always_runs(site, loop, count) or not (shaped := self._shaped()):
            return count
        if self._is_input_size(count):
            return count  # 0 is tried for each of those
        if self._way is Way.ABSORB and self._absorb(edit, shaped):
            self.fallback = Way.CHECK
            return count
        name = next((each for each in shaped if _absorbers(site, loop, each) is None), shaped[0])
        if self._way is Way.DOUBT:
            edit.doubts.append(
                f"if the loop has no iterations, `{name}` still gets the shape and memory that one would give it"
            )
            return count
        if isinstance(loop, ast.While):
            test = Predicates(site).of(loop.test)
            check = f"{atom(test.code)}.long().item() > 0" if test.is_tensor else test.code
            self.is_assumed = test.is_tensor or site.facts.follows_data(loop.test)
        else:
            self.is_assumed = self._follows_data(count)
            if not count.isidentifier():
                before.append(f"{(variable := site.fresh('count'))} = {count}")
                count = variable
            check = f"{count} >= 1"
        self.is_checked, self.fallback = True, None if self._state.peeled else Way.DOUBT
        before.append(block(f"if {EXPORTING}", f"torch._check({check})"))
        if self.is_assumed:  # on sizes the check is a guard, which may turn no valid input away
            edit.assumptions.append(f"the loop that sets `{name}` runs at least once; the program raises otherwise")
        return count

    def may_be_missing(self, count: str) -> bool:
        """Tell whether a valid input may give the loop no iterations."""
        if self.is_checked or _always_runs(self._site, self._loop, count) or self._joins_items():
            return False
        site, items = self._site, self._items
        are_pieces = items is not None and items.are_pieces()
        if items is None or (self._resolver.has_unbacked_source() if are_pieces else not self._is_input_size(count)):
            return True
        # A tensor's size, which is 0 at the smallest sizes if at any.
        cases = [*dict.fromkeys([*site.suite.observed, *site.suite.smallest(OBSERVED)])]
        try:
            return any(site.run(f"_ = {items.count()}", x)["_"] < 1 for _, x in site.scopes_on(cases, self._loop))
        except Exception:
            return True

    def may_fail(self) -> bool:
        """Tell whether an iteration that the original does not run could raise, as one that takes an item does."""
        site, loop = self._site, self._loop
        nodes = list(own_nodes(loop.body))
        if not isinstance(getattr(self._items, "inner", self._items), Range | None):
            return True
        if any(isinstance(node, ast.Subscript) and not site.facts.is_static(node.slice) for node in nodes):
            return True
        return bool(python_failure(site, nodes)) or any(each.found for each in watched(site, loop))

    def _joins_items(self) -> bool:
        """Tell whether the original raises if a list that the loop fills is still empty."""
        joins = torch.stack, pad_sequence, *CATS
        return any(sure_joins(self._site, name, self._loop, *joins) for name in self._state.grown)

    def _follows_data(self, count: str) -> bool:
        site, loop = self._site, self._loop
        if ".item()" in count or (site.obstacle.kind is Kind.DATA and not stops_early(loop)):
            return True
        if isinstance(loop, ast.For) and isinstance(getattr(self._items, "inner", self._items), Range):
            return site.facts.follows_data(loop.iter)
        return self._resolver.has_unbacked_source()

    def _is_input_size(self, count: str) -> bool:
        return self._items is not None and not self._follows_data(count) and is_plain_count(self._site, self._items)

    def _shaped(self) -> list[str]:
        """Return the variables that would be wrong after no iterations, unless the original then raises."""
        site, loop, state = self._site, self._loop, self._state
        changed = [name for name in state.carried if name in state.reshaped and name not in state.unbound]
        # A variable that starts as None need not be seen to change, since few runs may have a second iteration.
        changed += state.start_empty
        if self._joins_items() or any(_fails_on(site, loop, x, state.variables.values.get(x, [])) for x in changed):
            return []
        return [*state.peeled, *self._shared(), *(name for name in changed if _absorbers(site, loop, name) != [])]

    def _shared(self) -> list[str]:
        rebound = (name for name in self._state.carried if name not in (*self._state.written, *self._state.unbound))
        return [name for name in rebound if stays_shared(self._site, self._loop, name)]

    def _absorb(self, edit: Edit, names: list[str]) -> bool:
        """Have export check that each later read is broadcast anyway. Return False if one does not seem to be."""
        site, state = self._site, self._state
        found = [_absorbers(site, self._loop, name) for name in names]
        pairs = [pair for each in found for pair in each or ()]
        # The readers of the loop's lists are replaced too, which would drop a check inside them.
        lists, tensors = {*state.grown, *state.tables}, [tensor for tensor, _ in pairs]
        is_taken = any(lists & {*read(site.statement_of(each))} for each in tensors)
        is_nested = any(sum(each in tensors for each in site.ancestors(tensor)) > 1 for tensor in tensors)
        if state.peeled or self._shared() or None in found or is_taken or is_nested:
            return False
        for tensor, name in pairs:
            edit.replace(tensor, f"{site.helper(runtime._no_smaller)}({site.code(tensor)}, {name})")
        return True


def _always_runs(site: Site, loop: ast.stmt, count: str) -> bool:
    """Tell whether the loop's header shows that it has an iteration."""
    match loop:
        case ast.While(ast.Constant(test)):
            return bool(test)
        case ast.For(_, ast.Call(_, [ast.Call(_, operands) as stop]) as items) if site.calls(items, range):
            is_bounded = any(isinstance(each, ast.Constant) and each.value == 1 for each in operands)
            return is_bounded and site.calls(stop, max, torch.sym_max)
    return count.isdigit() and int(count) > 0


def _fails_on(site: Site, loop: ast.stmt, name: str, initial: list[Any]) -> bool:
    """Tell whether the code after the loop is sure to raise if the variable is still None, or a Python number."""
    is_none = all(value is None for value in initial)
    if not initial or not (is_none or all(isinstance(value, int | float) for value in initial)):
        return False
    siblings = site.siblings(loop)
    if getattr(loop, "orelse", None) or any(isinstance(each, ast.Try) for each in site.ancestors(loop)):
        return False
    for statement in siblings[siblings.index(loop) + 1 :]:
        uses = [use for use in loads(statement) if use.id == name and site.statement_of(use) is statement]
        if any(site.runs_once(use) and raises_on(site, use, is_none) for use in uses):
            return True
        if name in bound(statement) or jumps(statement, *JUMPS):
            break
    return False


def _absorbers(site: Site, loop: Loop, name: str) -> list[tuple[ast.expr, str]] | None:
    """Return the tensors that seem to broadcast each later read of the variable, or None if a read has none."""
    if name in read(loop.orelse):
        return None
    if name not in Liveness(site.function).after[loop]:
        return []
    if any(isinstance(each, Loop) for each in site.ancestors(site.parents[loop])):
        uses = [use for use in site.reads_of(name) if loop not in site.ancestors(use)]
    else:
        uses = [use for use in site.reads_of(name) if extent(use)[0] >= extent(loop)[1]]
    return _of_each(site, loop, uses)


def _of_each(site: Site, loop: Loop, uses: list[ast.Name]) -> list[tuple[ast.expr, str]] | None:
    found = [_absorbing(site, loop, use, use.id) for use in uses]
    return None if None in found else [pair for pairs in found for pair in pairs or ()]


def _absorbing(site: Site, loop: Loop, node: ast.expr, name: str) -> list[tuple[ast.expr, str]] | None:
    match parent := site.parents[node]:
        case ast.BinOp(left, op, right) if isinstance(op, ELEMENTWISE):
            other = right if left is node else left
            is_like = site.facts.is_tensor(other) and site.facts.runs(other) == site.facts.runs(parent)
            is_apart = not {*read(other)} & {*bound(loop), name}
            return [(other, name)] if is_like and is_apart else _absorbing(site, loop, parent, name)
        case ast.Assign([ast.Name(alias)]) if not any(isinstance(each, Loop) for each in site.ancestors(parent)):
            return _of_each(site, loop, [use for use in site.reads_of(alias) if extent(use)[0] >= extent(parent)[1]])
    return None
