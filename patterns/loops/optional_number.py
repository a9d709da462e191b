from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence

import torch

from autofix.analysis.liveness import always_leaves, surely_bound
from autofix.analysis.names import COMPREHENSIONS, assigned_values, bound, declared, own_nodes, paired, parameters, read
from autofix.patterns.branches.predicates import blocked_test
from autofix.patterns.forms import is_tested, raises_on
from autofix.patterns.integers.kinds import kinds_of
from autofix.patterns.loops.lowering import blocked_loops
from autofix.rewrite.edit import Edit
from autofix.rewrite.pattern import Decline, Example, Pattern
from autofix.rewrite.site import Site
from autofix.rewrite.toolkit import block, extent
from autofix.rewrite.variables import Variables

_PAST_ANY_END = "2**62"


class OptionalNumber(Pattern):
    """A variable that is None until a branch in a loop gives it a number or a tensor gets a flag beside it.

    A branch operator cannot choose between None and a value, as the start of a span or the best row so far needs.
    A number starts as 0. A tensor starts as the first candidate, which must exist before the branch.

    Why it is right: the flag is updated at each assignment, and answers each test for None. What stands for None is
    never read, since each read is behind such a test, or behind a check where None would raise. A 0 is as false as
    None. As the end of a slice, None becomes a bound that no size reaches.
    """

    name = "optional-number"
    rank = 108
    examples = (
        Example(
            """
            def forward(self, x):
                first = None
                for place, value in enumerate(x[:, 0].tolist()):
                    if value > 0.5:
                        first = place
                        break
                return x.sum(0) if first is None else x[first]
            """,
            "torch.randn(5, 4)",
            "({0: n},)",
        ),
        Example(
            """
            def forward(self, x):
                best, lowest = None, math.inf
                for scale in (0.5, 2):
                    guess = self.linear(x * scale)
                    if guess.sum().item() < lowest:
                        best, lowest = guess, guess.sum().item()
                return x if best is None else best
            """,
            "torch.randn(5, 4)",
        ),
        Example(
            """
            def forward(self, x):
                previous = None
                for row in x:
                    if previous is not None:
                        x = x + previous
                    previous = row.sum().item()
                return x
            """,
            "torch.randn(5, 4)",
            "({0: n},)",
            matches=False,
        ),
    )
    after = """
        def forward(self, x):
            first = 0
            has_first = False

            def step(place, first, has_first, done, rows):
                value = rows[place].clone().item()

                def if_true(place, first, has_first, done):
                    first = place
                    has_first = first is not None
                    done = True
                    return first, has_first, done

                first, has_first, done = _cond(
                    value > 0.5,
                    if_true,
                    lambda place, first, has_first, done: (first, has_first, done),
                    place,
                    first,
                    has_first,
                    done,
                )
                return first, has_first, done

            rows = x[:, 0]
            done = False
            first, has_first, done = _loop(
                step,
                (first, has_first, done),
                fixed=(rows,),
                count=rows.shape[0],
                test=lambda first, has_first, done, rows: torch.sym_not(done),
            )
            return _cond(has_first == False, lambda first: x.sum(0), lambda first: x[first], first)
        """

    def rewrite(self, site: Site) -> Iterator[Edit]:
        edit, branches = site.edit("a flag tells whether the variable is None"), _deciding(site)
        kinds = {name: kind for name in bound(branches) if (kind := _kind_of(site, name))}
        for name in [*kinds]:
            if kinds[name] is torch.Tensor and not _stand_in(site, edit, name, branches):
                del kinds[name]
        for name, kind in kinds.items():
            _Flagged(site, edit, name, kind).block(site.function.body, is_set=True)
        if kinds:
            yield edit


def _deciding(site: Site) -> list[ast.If]:
    """Return the branches on data in the blocked loop, or in the loop around the blocked test."""
    blocked = blocked_test(site, ast.If)
    loops = [loop for loop, _, _ in blocked_loops(site)]
    loops += [each for each in site.ancestors(blocked) if isinstance(each, ast.For | ast.While)] if blocked else []
    branches = (each for each in own_nodes(loops) if isinstance(each, ast.If))
    return [each for each in branches if not all(map(site.facts.is_static, _operands(each.test)))]


def _stand_in(site: Site, edit: Edit, name: str, branches: list[ast.If]) -> bool:
    """Give the variable a tensor ahead of the first branch that sets it. Return False if it needs none, or has none."""
    branch = min((each for each in branches if name in bound(each)), key=extent)
    while branch in getattr(outer := site.parents[branch], "orelse", ()) and isinstance(outer, ast.If):
        branch = outer
    variables = Variables(site, branch)
    is_or = isinstance(branch.test, ast.BoolOp) and isinstance(branch.test.op, ast.Or)
    is_taken_first = is_or and ast.unparse(branch.test.values[0]) == f"{name} is None"  # type: ignore[attr-defined]
    if is_taken_first or all(each is not None for each in variables.values.get(name, [])):
        return False
    siblings = site.siblings(branch)
    loops = (each.target for each in site.ancestors(branch) if isinstance(each, ast.For))
    known = variables.tensors & {*surely_bound(siblings[: siblings.index(branch)]), *bound(loops)} - {name}
    candidates = (each for value in assigned_values(branch, name) for each in _copied(value))
    if given := next((each for each in candidates if each in known), None):
        edit.insert_before(branch, block(f"if {name} is None", f"{name} = {given}  # only for its shape"))
    return bool(given)


def _copied(value: ast.expr) -> list[str]:
    """Return the variables whose tensor the value may be, or be a copy of."""
    match value:
        case ast.IfExp(_, first, second):
            return [*_copied(first), *_copied(second)]
        case ast.Call(ast.Attribute(owner, "clone" | "detach" | "contiguous"), []):
            return _copied(owner)
    return [value.id] if isinstance(value, ast.Name) else []


def _operands(test: ast.expr) -> list[ast.expr]:
    """Return the parts of a test, apart from those that ask for identity."""
    match test:
        case ast.BoolOp(_, parts):
            return [each for part in parts for each in _operands(part)]
        case ast.Compare(_, [ast.Is() | ast.IsNot()]):
            return []
    return [test]


def _kind_of(site: Site, name: str) -> type | None:
    """Return int, float or Tensor, if the variable is the function's own and is assigned only that and None."""
    body, values = site.function.body, assigned_values(site.function.body, name)
    if name in {*parameters(site.function), *declared(body, ast.Global, ast.Nonlocal)} or not any(
        map(_is_none, values)
    ):
        return None
    if any(site.facts.is_a(each, bool) for each in values):
        return None
    kinds = {frozenset(kinds_of(site, each)) for each in values if not _is_none(each)}
    return next((kind for kind in (int, float, torch.Tensor) if kinds == {frozenset([kind])}), None)


def _is_none(node: ast.expr) -> bool:
    return isinstance(node, ast.Constant) and node.value is None


class _Flagged:
    """Rewrites the uses of one variable. `is_set` says that it cannot hold what stands for None."""

    def __init__(self, site: Site, edit: Edit, name: str, kind: type) -> None:
        self._site, self._edit, self._name, self._kind = site, edit, name, kind
        self._flag = site.fresh(f"has_{name}")
        self._checked: set[ast.stmt] = set()

    def block(self, body: Sequence[ast.stmt], is_set: bool) -> bool:
        """Return `is_set` as the statements leave it."""
        for statement in body:
            is_set = self._statement(statement, is_set)
        return is_set or always_leaves(body)

    def _statement(self, node: ast.stmt, is_set: bool) -> bool:
        match node:
            case ast.If(test, body, orelse):
                if_true, if_false = self._test(test, is_set)
                return self.block(body, if_true) & self.block(orelse, if_false)
            case ast.For() | ast.While() if self._name not in bound(getattr(node, "target", [])):
                is_set &= not self._may_clear(node)
                inside = self._test(node.iter if isinstance(node, ast.For) else node.test, is_set)[0]
                self.block(node.body, inside if isinstance(node, ast.While) else is_set)
                self.block(node.orelse, is_set)
                return is_set
            case ast.With(items, body):
                self._others(items, is_set)
                self.block(body, is_set)
                return is_set and not self._may_clear(node)
            case ast.Assign([target], value) | ast.AnnAssign(target, _, ast.expr() as value):
                given = [each for place, each in paired(target, value) if ast.unparse(place) == self._name]
                if len(given) == 1:
                    self._test(value, is_set)
                    self._others([each for each, _ in paired(target, value) if ast.unparse(each) != self._name], False)
                    return self._assign(node, given[0])
            case ast.AugAssign(ast.Name(self._name), _, value) if is_set:
                self._test(value, is_set)
                return True
        self._others([node], is_set)
        return is_set

    def _may_clear(self, statement: ast.stmt) -> bool:
        return any(map(_is_none, assigned_values(statement, self._name)))

    def _assign(self, statement: ast.stmt, value: ast.expr) -> bool:
        if _is_none(value) and self._kind is not torch.Tensor:
            self._edit.replace(value, repr(self._kind()))
        is_plain = isinstance(value, ast.Constant | ast.BinOp)
        self._edit.insert_after(
            statement, f"{self._flag} = {not _is_none(value) if is_plain else f'{self._name} is not None'}"
        )
        return not _is_none(value)

    def _others(self, code: Sequence[ast.AST], is_set: bool) -> None:
        if self._name in bound(code) or any(self._name in declared(ast.walk(x), ast.Nonlocal) for x in code):
            raise Decline(f"`{self._name}` may be None, and is bound by something other than a plain assignment")
        for node in code:
            self._test(node, is_set)

    def _check(self, use: ast.Name) -> None:
        """Have the program raise on None where the original does."""
        site, statement = self._site, self._site.statement_of(use)
        is_caught = any(isinstance(each, ast.Try | ast.With) for each in site.ancestors(use))
        is_header = isinstance(statement, ast.If | ast.While)  # an `elif` has no place ahead of it
        if is_caught or is_header or not (site.runs_once(use) and raises_on(site, use, is_none=True)):
            raise Decline(f"`{self._name}` may be None where it is read as a value; test it with `is None`")
        if statement not in self._checked:
            self._checked.add(statement)
            self._edit.insert_before(statement, f"torch._check({self._flag})")

    def _test(self, node: ast.AST, is_set: bool) -> tuple[bool, bool]:
        """Rewrite the reads in the node. Return `is_set` for where it is true, and for where it is false."""
        match node:
            case ast.Compare(ast.Name(self._name), [ast.Is() | ast.IsNot() as test], [ast.Constant(None)]):
                asks_for_none = isinstance(test, ast.Is)
                self._edit.replace(node, f"not {self._flag}" if asks_for_none else self._flag)
                return (is_set, True) if asks_for_none else (True, is_set)
            case ast.UnaryOp(ast.Not(), operand):
                if_true, if_false = self._test(operand, is_set)
                return if_false, if_true
            case ast.BoolOp(operator, operands):
                is_or, stops = isinstance(operator, ast.Or), []
                for each in operands:
                    outcomes = self._test(each, is_set)
                    is_set = outcomes[is_or]
                    stops.append(outcomes[not is_or])
                return (all(stops), is_set) if is_or else (is_set, all(stops))
            case ast.IfExp(test, body, orelse):
                for side, known in zip((body, orelse), self._test(test, is_set)):
                    self._test(side, known)
            case ast.Slice(start, ast.Name(self._name) as stop, None) if not is_set and self._kind is int:
                self._test(start or ast.Constant(0), is_set)
                self._edit.replace(stop, f"({self._name} if {self._flag} else {_PAST_ANY_END})")
            case ast.Name(self._name) if is_tested(self._site, node) and self._kind is not torch.Tensor:
                return True, is_set
            case ast.Name(self._name) if not is_set:
                self._check(node)
            case _ if self._name in read(node):
                if isinstance(node, (ast.FunctionDef, ast.Lambda, *COMPREHENSIONS)):
                    raise Decline(f"`{self._name}` may be None, and a closure or comprehension reads it")
                for part in ast.iter_child_nodes(node):
                    self._test(part, is_set)
        return is_set, is_set
