from __future__ import annotations

import ast
import contextlib
import itertools
from collections.abc import Iterator, Mapping

import sympy
import torch

from autofix.analysis.names import own_nodes, read
from autofix.patterns.integers.corners import corners
from autofix.rewrite.edit import Edit
from autofix.rewrite.pattern import LAST_RESORT, Decline, Example, Kind, Pattern
from autofix.rewrite.site import Scope, Site
from autofix.rewrite.toolkit import Trait, block, is_unbacked, size_code

SMALL = range(0, 70)
LARGEST_TRIED = 4100
_BRANCH_HELPERS = ("_cond", "_select")
_LOOP_HELPERS = ("_loop", "_collect")


class SizeCheck(Pattern):
    """A condition on a data-dependent size that export cannot decide is stated with `torch._check`.

    The fact is solved from export's own condition and written in the function's variables. It is a plain check if the
    statement fails anyway when the fact is false, as a convolution does on too short an input. If only an empty
    segment breaks it, it is listed as an assumption. Any other fact could turn valid inputs away, and is not stated.
    Nor is one stated ahead of an `if` for the sake of one of its branches. A failure inside a branch or loop that
    the input may skip does not count.

    Why it is right: a check changes no value, and the program raises where the fact is false.
    """

    name = "size-check"
    rank = LAST_RESORT
    kinds = (Kind.DATA,)
    examples = (
        Example(
            """
            def forward(self, x, lengths):
                x = x[:, :, : lengths.max().item()]
                return F.scaled_dot_product_attention(x, x, x).amax(2)
            """,
            "torch.randn(3, 2, 6, 4), torch.tensor([6, 2, 4])",
            "({0: n, 2: m}, {0: n})",
        ),
        Example(
            """
            def forward(self, x, count):
                return x.unfold(0, 3, 1)[: count.item()].squeeze(0)
            """,
            "torch.randn(12), torch.tensor(4)",
            matches=False,
        ),
    )
    after = """
        def forward(self, x, lengths):
            x = x[:, :, : lengths.max().item()]
            torch._check(x.shape[2] >= 1)
            return F.scaled_dot_product_attention(x, x, x).amax(2)
        """

    def rewrite(self, site: Site) -> Iterator[Edit]:
        condition, names = site.obstacle.condition, site.obstacle.sizes.get(site.frame.function, {})
        if not isinstance(condition, sympy.Rel | sympy.logic.boolalg.BooleanFunction) or not names:
            return
        if isinstance(site.node, ast.For | ast.ListComp) or site.operation(site.node, "tolist", "split", "unbind"):
            return  # these need the size itself, which no fact supplies
        if any(
            isinstance(getattr(site.parents.get(node), "test", None), ast.expr) and site.parents[node].test is node
            for node in site.ancestors(site.node)
        ):
            return  # the model itself expects both outcomes
        if _is_raised_in_a_branch(site):
            return  # a check out here would also bind the inputs that take the other one
        used = read(site.header(site.statement))
        names = dict(sorted(names.items(), key=lambda item: (item[0].split(".")[0] not in used, len(item[0]))))
        relations = map(_without_input_sizes, condition.atoms(sympy.Rel))
        candidates = [found for each in relations if (found := _in_own_names(each, names)) is not None]
        if not candidates:
            return
        scopes = list(site.scopes_by_case(site.statement, every_case=True))
        candidates[:0] = _constant_sizes(candidates, names, [scope for _, scope in scopes])
        for relation, variables in candidates:
            values = [(case, _truth(relation, variables, scope)) for case, scope in scopes]
            outcomes = {truth for case, truth in values if Trait.EMPTY not in case.sample.traits} - {None}
            if len(outcomes) != 1:
                continue
            fact = relation if outcomes.pop() else sympy.Not(relation)
            code = _code(fact)
            if f"torch._check({code})" in ast.unparse(site.function):  # of a `min`, export learns only its own words
                code = size_code(fact)
            edit = site.edit(f"export is told that `{code}`")
            if _is_enforced(site, fact, variables, names, [scope for _, scope in scopes[:3]]):
                yield edit.insert_before(site.statement, f"torch._check({code})")
            elif _only_rules_out_empty(fact) and all(names[each.name].is_integer for each in variables):
                edit.assumptions.append(f"`{code}` in {site.frame.function.qualname}; the program raises otherwise")
                yield edit.insert_before(
                    site.statement, block("if torch.compiler.is_exporting()", f"torch._check({code})")
                )
        raise Decline(f"`{site.obstacle.condition_text()}` is not settled by anything that the original enforces")


def _is_raised_in_a_branch(site: Site) -> bool:
    """Tell whether the blocker is at the call of a lowered `if`, and so comes from the code of one of its branches."""
    operators = {name for name in site.patches.patch(site.source.path).helpers if name.startswith(_BRANCH_HELPERS)}
    calls = site.nearby(ast.Call) if site.frame.column is None else [site.node]
    return any(isinstance(each, ast.Call) and ast.unparse(each.func) in operators for each in calls)


def _without_input_sizes(relation: sympy.Rel) -> sympy.Rel:
    """A product is zero only through its data-dependent factors."""
    if not (isinstance(relation, sympy.Eq | sympy.Ne) and relation.rhs == 0 and relation.lhs.is_Mul):
        return relation
    kept = [each for each in relation.lhs.args if each.is_number or any(map(is_unbacked, each.free_symbols))]
    return type(relation)(sympy.Mul(*kept), 0)


def _constant_sizes(
    candidates: list[tuple[sympy.Basic, list[sympy.Symbol]]], names: Mapping[str, sympy.Basic], scopes: list[Scope]
) -> list[tuple[sympy.Basic, list[sympy.Symbol]]]:
    """A size that every path pads or crops to one value, where export sees only that the paths differ."""
    found = []
    for variable in dict.fromkeys(each for _, variables in candidates for each in variables):
        if ".shape[" in variable.name and is_unbacked(names[variable.name]) and scopes:
            with contextlib.suppress(Exception):
                (size,) = {eval(variable.name, dict(scope)) for scope in scopes}
                found.append((sympy.Eq(variable, size), [variable]))
    return found


def _in_own_names(
    relation: sympy.Rel, names: Mapping[str, sympy.Basic]
) -> tuple[sympy.Basic, list[sympy.Symbol]] | None:
    """The relation over variables of the function, or None if some size has no name there."""
    variables: list[sympy.Symbol] = []
    # A multiple of a sum is multiplied out, so the sum no longer shows in it.
    for name, value in names.items() if relation.rhs == 0 and relation.lhs.is_Add else ():
        (factor, rest), (own, same) = relation.lhs.primitive(), value.primitive() if value.is_Add else (1, None)
        if rest == same:
            variable = sympy.Symbol(name, integer=True)
            return type(relation)(variable * max(factor // own, 1), 0), [variable]
    for name, value in sorted(names.items(), key=lambda item: -sympy.count_ops(item[1])):
        if isinstance(value, sympy.Expr) and relation.has(value):
            variables.append(sympy.Symbol(name, integer=True))
            relation = relation.xreplace({value: variables[-1]})
    for symbol in relation.free_symbols - set(variables):
        for name, value in names.items():
            if isinstance(value, sympy.Expr) and value.free_symbols == {symbol} and value.is_polynomial(symbol):
                variable = sympy.Symbol(name, integer=True)
                if len(solutions := sympy.solve(value - variable, symbol)) == 1:
                    relation, variables = relation.xreplace({symbol: solutions[0]}), [*variables, variable]
                    break
    if not variables or not relation.free_symbols <= set(variables) or any(map(is_unbacked, relation.free_symbols)):
        return None
    return relation, list(relation.free_symbols)


def _truth(relation: sympy.Basic, variables: list[sympy.Symbol], scope: Scope) -> bool | None:
    try:
        return bool(relation.xreplace({each: sympy.sympify(eval(each.name, dict(scope))) for each in variables}))
    except Exception:
        return None


def _holds_at(fact: sympy.Basic, size: int) -> bool:
    (variable,) = fact.free_symbols
    try:
        return bool(fact.xreplace({variable: sympy.Integer(size)}) == sympy.true)
    except ZeroDivisionError:
        return False


def _only_rules_out_empty(fact: sympy.Basic) -> bool:
    """Tell whether it holds for every size from 1. A remainder or a `!=` could fail between the sizes tried."""
    divisors = [each.args[1] for each in fact.atoms(sympy.Function) if type(each).__name__.endswith("Mod")]
    if len(fact.free_symbols) != 1 or not all(each.is_Integer and abs(each) < len(SMALL) for each in divisors):
        return False
    sizes = (*SMALL[1:], *corners(fact, 1), 2**12, 2**20, 2**31)
    orders = [sympy.Lt(*fact.args), sympy.Gt(*fact.args)] if isinstance(fact, sympy.Ne) else [fact]
    return any(all(_holds_at(order, size) for size in sizes) for order in orders)


def _may_skip_code(site: Site, statement: ast.stmt) -> bool:
    """Tell whether the input decides which of its parts run. A failure there shows nothing about other inputs."""
    helpers = site.patches.patch(site.source.path).helpers
    for node in own_nodes([statement]):
        match node:
            case ast.If(_, [*_, ast.Raise()], []):
                pass
            case ast.If(test) | ast.IfExp(test) | ast.While(test) | ast.For(_, test) if not site.facts.is_static(test):
                return True
            case ast.Call(ast.Name(name)) if name in helpers and name.startswith(_BRANCH_HELPERS + _LOOP_HELPERS):
                return True
    return False


def _is_enforced(
    site: Site, fact: sympy.Basic, variables: list[sympy.Symbol], names: Mapping[str, sympy.Basic], scopes: list[Scope]
) -> bool:
    """Whether the code that is sure to run next fails for each nearby size that breaks the fact."""
    siblings = site.siblings(site.statement)
    rest = list(itertools.takewhile(lambda x: not _may_skip_code(site, x), siblings[siblings.index(site.statement) :]))
    if any(isinstance(node, ast.Break | ast.Continue) for node in itertools.chain(*map(ast.walk, rest))):
        rest = rest[:1]
    tried = 0
    for scope, variable in itertools.product(scopes, variables):
        shared = ", ".join(f"{name}={name}" for name in sorted(site.local_names & scope.keys()))
        code = block(f"def attempt({shared})", site.block(rest) if rest else "pass") + "\nattempt()"
        try:
            site.run(code, scope)
            actual = eval(variable.name, dict(scope))
        except Exception:
            return False
        if not isinstance(actual, int):
            continue
        far = (size for size in corners(fact, 12) if size <= LARGEST_TRIED)
        sizes = {*SMALL[:12], *range(max(actual - 3, 0), actual + 4), 2 * actual, -1, *far} - {actual}
        changed = [
            each
            for size in sorted(sizes)
            if (alone := _with_size(scope, variable.name, size)) is not None
            for each in (alone, _with_linked_sizes(scope, variable.name, size, names))
        ]
        breaking, keeping = ([x for x in changed if _truth(fact, variables, x) is truth] for truth in (False, True))
        if any(_runs(site, code, each) for each in breaking):
            return False
        # If sizes that keep the fact fail too, the cause is the resizing, as beside a mask that still selects as many.
        keeping = [each for each in keeping if eval(variable.name, dict(each)) > 1]  # 1 would broadcast
        if breaking and keeping and not any(_runs(site, code, each) for each in keeping):
            return False
        tried += len(breaking)
    return tried > 0 or _only_rules_out_negative(fact)


def _runs(site: Site, code: str, scope: Scope) -> bool:
    try:
        site.run(code, scope)
    except Exception:
        return False
    return True


def _only_rules_out_negative(fact: sympy.Basic) -> bool:
    return _only_rules_out_empty(fact) and _holds_at(fact, 0) and all(".shape[" in str(s) for s in fact.free_symbols)


def _with_size(scope: Scope, name: str, size: int) -> Scope | None:
    """The scope with one size changed, in every local tensor that shares it along that axis."""
    variable, _, axis_text = name.partition(".shape[")
    if not axis_text:
        return {**scope, variable: size}
    axis = int(axis_text[:-1])
    old = scope[variable].shape[axis]
    if size < 0 or old == 0:
        return None
    return {
        key: _resized(value, axis, size)
        if type(value) is torch.Tensor and value.dim() == scope[variable].dim() and value.shape[axis] == old
        else value
        for key, value in scope.items()
    }


def _with_linked_sizes(scope: Scope, name: str, size: int, names: Mapping[str, sympy.Basic]) -> Scope:
    """Return the scope with one size changed, and each that the trace or an equal value ties to it."""
    changed, actual = dict(scope), eval(name, dict(scope))
    for other, value in names.items():
        with contextlib.suppress(Exception):  # the name may be unbound here, or the tensor empty
            own = eval(other, dict(scope))
            is_equal = own == actual and any(map(is_unbacked, value.free_symbols))
            if is_equal or (value - names[name]).is_number:
                variable, _, axis = other.partition(".shape[")
                new = max(own + size - actual, 0) if axis else own + size - actual
                changed[variable] = _resized(changed[variable], int(axis[:-1]), new) if axis else new
    return changed


def _resized(tensor: torch.Tensor, axis: int, size: int) -> torch.Tensor:
    return tensor.index_select(axis, torch.arange(size, device=tensor.device) % tensor.shape[axis])


def _code(fact: sympy.Basic) -> str:
    """A fact about one size that holds from some value on is written as that lower bound."""
    if isinstance(fact, sympy.Ne) and 0 in fact.args:
        # A constant factor belongs to one configuration, and says nothing.
        fact = sympy.Ne((fact.lhs - fact.rhs).as_coeff_Mul()[1], 0)
    if len(fact.free_symbols) == 1 and ".shape[" in str(fact):
        truths = [_holds_at(fact, size) for size in (*SMALL, 2**12, 2**20)]
        is_bound = not fact.lhs.atoms(sympy.Pow) and True in truths and all(truths[truths.index(True) :])
        if is_bound and 0 < truths.index(True) < len(SMALL):
            return f"{next(iter(fact.free_symbols))} >= {truths.index(True)}"
    return size_code(fact)
