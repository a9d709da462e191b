"""Prints a loop's body as the step of a `scan`."""

from __future__ import annotations

import ast
import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from autofix.analysis.effects import list_growth, single_growth
from autofix.analysis.liveness import Liveness
from autofix.analysis.names import bound, loads, own_nodes, read
from autofix.patterns.batched.evaluator import Evaluator
from autofix.patterns.batched.outputs import is_layer
from autofix.patterns.batched.program import Level
from autofix.patterns.borrowed import changed_by_callees
from autofix.patterns.branches.predicates import Predicates
from autofix.patterns.branches.untaken import doubts_about
from autofix.patterns.regions.legal import Legal
from autofix.rewrite.pattern import Decline
from autofix.rewrite.site import Site, atom

MOST_GROWTH = 8
"""Work moves out of the loop only if its result is at most this many times as large as what it reads."""


@dataclass(frozen=True)
class Output:
    statement: ast.stmt
    """The `append` or the assignment to a row."""
    row: str
    flag: str = ""
    """Whether the iteration reached the statement."""


class ScanBody:
    def __init__(self, site: Site, loop: ast.For, evaluator: Evaluator, stores: Sequence[ast.stmt]) -> None:
        self._site, self._facts, self._loop, self._evaluator, self._stores = site, site.facts, loop, evaluator, stores
        names = [node.id for node in own_nodes(loop.body) if isinstance(node, ast.Name) and bound(node)]
        entries = [x for x in own_nodes(loop.body) if isinstance(x, ast.Subscript) and isinstance(x.ctx, ast.Store)]
        self._changing = {*names, *(name.id for each in entries for name in loads(each)[:1])}
        self._bound_once = {name for name in names if names.count(name) == 1} - Liveness(site.function).before[
            loop.body[0]
        ]
        self._bound_once -= Liveness(site.function).after[loop] | {*bound(loop.target)}
        self.rows: dict[str, str] = {}
        """Each variable that the step takes from a row, with the code of all rows."""
        self.outputs: list[Output] = []
        self.tests: list[ast.expr] = []
        self._unpacking: list[str] = []
        self._indices: set[str] = set()
        self._hoisted: dict[ast.AST, str] = {}

    def statements(self) -> list[str]:
        body = [each for each in self._loop.body if not self._moves_out(each)]
        code = self._block(body, {}, "")
        return [*self._unpacking, *code]

    # Work that needs no state is done before the loop, for all iterations at once.

    def _is_free(self, node: ast.AST) -> bool:
        evaluator = self._evaluator
        return evaluator.depends(node) and not {*read(node)} & self._changing

    def _is_worth_moving(self, node: ast.expr) -> bool:
        def size(each: ast.expr) -> int:
            return max((math.prod(value.shape or ()) for value in self._facts.values(each)), default=0)

        def inputs(each: ast.AST) -> int:
            if isinstance(each, ast.Name | ast.Subscript):
                return size(each) * self._evaluator.depends(each)
            return sum(map(inputs, ast.iter_child_nodes(each)))

        is_work = any(isinstance(each, ast.Call | ast.Subscript) for each in ast.walk(node))
        is_free = is_work and self._is_free(node) and self._facts.is_tensor(node)
        is_worth = is_free and size(node) <= MOST_GROWTH * inputs(node)
        return is_worth and not self._may_write(node) and not self._may_advance(node)

    def _may_advance(self, node: ast.expr) -> bool:
        """Tell whether a call may change what its next run reads. Only within `scan` does torch object to that."""
        calls = self._evaluator.shared_calls(node)
        return bool(calls and changed_by_callees(self._site, [*own_nodes(calls)], calls))

    def _may_write(self, node: ast.expr) -> bool:
        """Tell whether a layer may write to a row, which code that stays in the loop would then see too early."""
        layers = (each for each in ast.walk(node) if is_layer(self._site, each))
        rows = {x for x in loads(layers) if self._evaluator.depends(x) and self._facts.is_tensor(x)}
        return any(map(self._site.is_written_later, rows))

    def _all_rows(self, node: ast.expr) -> str | None:
        try:
            value = self._evaluator.value(node) if self._is_worth_moving(node) else None
        except Decline:
            return None
        return value.code if value and value.level is Level.EACH else None

    def _moves_out(self, statement: ast.stmt) -> bool:
        match statement:
            case ast.Assign([ast.Name(name)], value) if name in self._bound_once:
                if is_index := self._is_index(name, value):
                    self._indices.add(name)
                if is_index or self._all_rows(value):
                    self._evaluator.assign(statement)
                    self._changing.discard(name)
                    return True
        return False

    def _is_index(self, name: str, value: ast.expr) -> bool:
        """Tell whether the variable only picks rows, at a place such as `n - 1 - t` that needs no state."""
        site, kinds = self._site, (ast.BinOp, ast.Add, ast.Sub, ast.Mult, ast.Name, ast.Constant, ast.Load)
        is_sum = all(isinstance(each, kinds) for each in ast.walk(value)) and self._facts.is_a(value, int)
        holders = [site.parents[use] for use in loads(self._loop.body) if use.id == name]
        holders = [site.parents[each] if isinstance(each, ast.Tuple) else each for each in holders]
        picks = all(isinstance(each, ast.Subscript) and self._facts.is_tensor(each.value) for each in holders)
        is_fixed = not {*read(getattr(each, "value", each) for each in holders)} & self._changing
        return is_sum and picks and is_fixed and self._is_free(value)

    def _hoist(self, node: ast.AST, is_sure: bool = True) -> None:
        """Replace each part that needs no state by a row. Code that may be skipped keeps all but its variables."""
        if isinstance(node, ast.Name) and node.id in self._evaluator.names:
            self._take(node, node.id, self._evaluator.names[node.id].code)
        elif isinstance(node, ast.expr) and is_sure and _is_float(self._site, node) and (code := self._all_rows(node)):
            name = next((name for name, rows in self.rows.items() if rows == code), None)
            self._hoisted[node] = name or self._site.fresh(f"{_hint(node, self._evaluator)}_row")
            self.rows[self._hoisted[node]] = code
        else:
            is_open = isinstance(node, ast.If | ast.IfExp | ast.BoolOp | ast.For | ast.While | ast.Try | ast.Lambda)
            for child in ast.iter_child_nodes(node):
                self._hoist(child, is_sure and not is_open)

    def _take(self, node: ast.Name, name: str, code: str) -> None:
        """Pass one of the loop's variables. `scan` takes only floats while parameters require grad."""
        value = self._evaluator.names[name]
        if name in self.rows:
            return
        if self._facts.dtype(node) == torch.bool and value.level is Level.EACH:
            code, restored = f"{atom(code)}.float()", f"{name} > 0"
        elif self._evaluator.is_distinct(node) or name in self._indices:
            code, restored = f"{atom(code)}.double()", f"{name}.long().item()"
        else:
            self._require_row(node, is_ragged=value.level is not Level.EACH)
            restored = ""
        self.rows[name] = code
        self._unpacking += [f"{name} = {restored}"] if restored else []
        self._unpacking += [f"torch._check({name} >= 0)"] if name == self._evaluator.index else []

    def _require_row(self, node: ast.expr, is_ragged: bool = False) -> None:
        is_ragged |= any(len({value.shape for value in run}) > 1 for run in self._facts.runs(node))
        if is_ragged or not _is_float(self._site, node):
            raise Decline(f"`{ast.unparse(node)}` is not a tensor of floats with one shape in all iterations")

    # The rest is printed, with both branches of each test on a tensor.

    def _code(self, node: ast.expr, renamed: dict[str, str]) -> str:
        return self._site.code(node, self._replacements(node, renamed))

    def _replacements(self, node: ast.AST, renamed: dict[str, str]) -> dict[ast.AST, str]:
        self._hoist(node)
        new: dict[ast.AST, str] = {name: renamed[name.id] for name in loads(node) if name.id in renamed}
        return Legal(self._site, bound(self._loop.target), {**new, **self._hoisted}).of([node])

    def _block(self, body: Sequence[ast.stmt], renamed: dict[str, str], flag: str) -> list[str]:
        code = []
        for statement in body:
            growth = single_growth(statement, self._facts)
            if statement in self._stores or (growth and growth[2]):
                item: ast.expr = growth[1] if growth else statement.value  # type: ignore[attr-defined]
                self._require_row(item)
                row = self._site.fresh(f"{read(statement)[0]}_row")
                value, is_new = self._code(item, renamed), isinstance(item, ast.BinOp) and item not in self._hoisted
                code.append(f"{row} = {value}" if is_new else f"{row} = {atom(value)}.clone()")
                self.outputs.append(Output(statement, row, flag))
            elif isinstance(statement, ast.If) and not self._facts.is_static(statement.test):
                code += self._both_branches(statement, renamed, flag)
            else:
                code.append(self._plain(statement, renamed, is_in_branch=bool(flag)))
        return code

    def _plain(self, statement: ast.stmt, renamed: dict[str, str], is_in_branch: bool) -> str:
        site = self._site
        for node in own_nodes(statement):
            test = node.test if isinstance(node, ast.If | ast.IfExp | ast.While | ast.Assert) else None
            is_open = (test and self._facts.reached(test) and not self._facts.is_static(test)) or list_growth(
                node, self._facts
            )
            if is_open or (isinstance(node, ast.For) and self._facts.length_varies(node.iter)):
                raise Decline(f"`{ast.unparse(node).splitlines()[0]}` needs a fix of its own inside the loop")
        replace = self._replacements(statement, renamed)
        if isinstance(statement, ast.AugAssign) and isinstance(statement.target, ast.Name):
            old, change = (ast.Name(atom(site.code(each, replace))) for each in (statement.target, statement.value))
            targets, value = [statement.target], ast.unparse(ast.BinOp(old, statement.op, change))
            renamed |= {statement.target.id: site.fresh(statement.target.id)} if is_in_branch else {}
            return f"{renamed.get(statement.target.id, statement.target.id)} = {value}"
        if not is_in_branch:
            return site.block([statement], replace)
        is_stored = any(isinstance(x, ast.Subscript) for x in own_nodes(getattr(statement, "targets", [])))
        if not isinstance(statement, ast.Assign) or not bound(statement) or is_stored:
            raise Decline(f"`{ast.unparse(statement).splitlines()[0]}` cannot run when its branch is not taken")
        targets = [node for node in own_nodes(statement.targets) if isinstance(node, ast.Name)]
        renamed |= {each.id: each.id if each.id in self._bound_once else site.fresh(each.id) for each in targets}
        return site.block([statement], replace | {each: renamed[each.id] for each in targets})

    def _both_branches(self, branch: ast.If, renamed: dict[str, str], outer: str) -> list[str]:
        site, test = self._site, branch.test
        sides = [branch.body, branch.orelse]
        if not all(any(map(self._facts.reached, side)) for side in sides if side):
            raise Decline(f"no input takes one branch of `{ast.unparse(test)}`")
        if doubts := doubts_about(
            site, test, (True, False), range(branch.body[0].lineno, (branch.end_lineno or 0) + 1)
        ):
            raise Decline(doubts[0])
        self.tests.append(test)
        predicate, flag = Predicates(site, self._replacements(test, renamed)).of(test), site.fresh("taken")
        is_scalar = not predicate.is_tensor or self._facts.always(test, lambda value: not value.shape)
        code = [f"{flag} = {predicate.as_tensor() if is_scalar else f'{atom(predicate.code)}.reshape(())'}"]
        versions = [dict(renamed), dict(renamed)]
        for side, names, taken in zip(sides, versions, (flag, f"~{flag}")):
            code += self._block(side, names, f"({outer} & {taken})" if outer else taken)
        merged = [name for name in bound(branch) if name in Liveness(site.function).after[branch]]
        for name in merged:
            reads = [node for node in site.reads_of(name) if self._facts.values(node)]
            if not all(map(self._facts.is_tensor, reads)):
                raise Decline(f"`{name}` is not a tensor on both branches")
            first, second = (names.get(name, name) for names in versions)
            renamed |= {name: site.fresh(name)} if outer else {}
            code.append(f"{renamed.get(name, name)} = torch.where({flag}, {first}, {second})")
        return code


def _is_float(site: Site, node: ast.expr) -> bool:
    return site.facts.always(node, lambda value: value.is_tensor and value.dtype.is_floating_point)


def _hint(node: ast.expr, evaluator: Evaluator) -> str:
    names = [name.id for name in loads(node) if evaluator.facts.is_tensor(name)]
    return names[0] if names else "input"
