from __future__ import annotations

import ast
from collections.abc import Iterator

import torch

from autofix.analysis.names import own_nodes, same
from autofix.patterns.borrowed import changed_by_callees
from autofix.patterns.branches.lowering import blocked_branch
from autofix.patterns.branches.neutral import Neutral
from autofix.patterns.branches.predicates import Predicates
from autofix.patterns.branches.skipping import Skipping, operand_code, skipping_forms
from autofix.patterns.branches.untaken import hidden_write, watched
from autofix.patterns.failures import has_unbacked_size, skipped_failure
from autofix.rewrite.edit import Edit
from autofix.rewrite.pattern import EXPORTING, Decline, Example, Kind, Pattern
from autofix.rewrite.site import Site


class NeedlessBranch(Pattern):
    """A branch that only skips work which would change nothing is always taken under export.

    That covers padding by zero, also in a helper of the same file, trimming what is short enough, and running a layer
    on an empty selection. The other branch may return or assign the value as it is. Only tests of sizes and of
    emptiness qualify, unless the branch just calls `contiguous()`.

    Why it is right: each statement pads by an amount, slices, or writes through a selection. Where the test is false,
    the amount is 0, the slice is whole and the selection is empty: by the test itself, or because the patch says so.
    The branch stays if its work may raise there, as Python's division, an index or a count that is one value of a
    tensor, an inverse, rows that the selection did not cut or the `max` of another selection may. So it does if a mask
    enlarges its tensor, or if one of its layers writes in place to a tensor from before the branch, or sets an
    attribute that is read later.
    """

    name = "needless-branch"
    rank = 300
    examples = (
        Example(
            """
            def forward(self, x):
                spare = x.shape[0] % 8
                if spare:
                    x = F.pad(x, (0, 0, 0, 8 - spare))
                return x.sum(1)
            """,
            "torch.randn(11, 4)",
            "({0: n},)",
        ),
        Example(
            """
            def forward(self, x):
                chosen = x[:, 0] > 0
                y = x.clone()
                if chosen.any():
                    y[chosen] = self.linear(x[chosen])
                return y
            """,
            "torch.randn(5, 4)",
            "({0: n},)",
        ),
        Example(
            """
            def forward(self, x, mask):
                if mask is not None and mask.shape[0] < x.shape[0]:
                    x = x[: mask.shape[0]]
                return x.sum(0)
            """,
            "torch.randn(5, 4), torch.ones(3)",
            "({0: n}, {0: m})",
        ),
        Example(
            """
            def padded(self, x, multiple, dim):
                amounts = [(0, 0)] * x.dim()
                amounts[dim] = (0, -x.shape[dim] % multiple)
                return F.pad(x, sum(amounts[::-1], ()))

            def forward(self, x):
                if x.shape[0] % 8 != 0:
                    x = self.padded(x, 8, dim=0)
                return x.sum(1)
            """,
            "torch.randn(11, 4)",
            "({0: n},)",
        ),
        Example(
            """
            def forward(self, x):
                if x.abs().max() > 100:
                    x = x.clamp(-99.9, 99.9)
                return x
            """,
            "torch.randn(5, 4)",
            matches=False,
        ),
    )
    after = """
        def forward(self, x):
            spare = x.shape[0] % 8
            if torch.compiler.is_exporting() or spare:
                x = F.pad(x, (0, 0, 0, (8 - spare) % 8))
            return x.sum(1)
        """

    def rewrite(self, site: Site) -> Iterator[Edit]:
        branch = blocked_branch(site)
        forms = skipping_forms(site, branch) if isinstance(branch, ast.If) else ()
        reasons = []
        for form in (each for each in forms if _tests_a_size(site, each.test) or _only_copies(site, each)):
            try:
                yield _always_taken(site, form)
                return
            except Decline as reason:
                reasons.append(reason)
        if reasons:
            raise reasons[0]


def _always_taken(site: Site, form: Skipping) -> Edit:
    branch, neutral = form.branch, Neutral(site, form)
    if changing := neutral.first_change():
        raise Decline(f"`{ast.unparse(changing).splitlines()[0]}` may change something where the test is false")
    if mask := neutral.lost_mask():
        raise Decline(f"the branch changes `{ast.unparse(mask)}`, so it cannot work with a cleared copy of that mask")
    if failure := skipped_failure(site, neutral.untested()):
        raise Decline(f"Python may raise at `{failure}` where the test is false")
    if write := hidden_write(site, branch.test, not form.is_inverted, form.work):
        raise Decline(f"a layer would change its input with `{write}` where the test is false")
    if place := changed_by_callees(site, nodes := [*own_nodes(form.work)], nodes):
        raise Decline(f"a layer would leave `{place}` changed where the test is false")
    if operand := _risky_operand(site, form, neutral):
        raise Decline(f"an operator may raise on `{ast.unparse(operand)}` where the test is false")
    edit = site.edit(
        f"under export, the body of `if {ast.unparse(branch.test)}` {'never' if form.is_inverted else 'always'} runs"
    )
    edit.untaken += (line for each in form.work for line in range(each.lineno, (each.end_lineno or 0) + 1))
    # A copy changes no value whatever the test says, and such tests are often for sizes too large to try.
    edit.watched += [] if _only_copies(site, form) else [branch.test]
    # No guard covers a size from the data, and a rare selection has one size on every input.
    is_on_data = site.obstacle.kind is Kind.DATA and has_unbacked_size(branch.test, site)
    edit.may_be_one_sided = not (
        is_on_data or site.facts.follows_data(branch.test) or site.facts.is_tensor(branch.test)
    )
    if neutral.flag:
        edit.insert_before(branch, f"{neutral.flag} = {Predicates(site).of(branch.test, form.is_inverted).code}")
    if form.is_inverted:
        test = f"not {EXPORTING} and {operand_code(site, branch.test)}"
    else:
        own = site.atom(form.test) if isinstance(form.test, ast.IfExp | ast.NamedExpr) else site.code(form.test)
        test = f"{EXPORTING} or {neutral.flag or own}"
        test = " and ".join([*(operand_code(site, x) for x in form.settled), f"({test})"]) if form.settled else test
    return edit.replace(branch.test, test).replace_all(neutral.replace)


def _risky_operand(site: Site, form: Skipping, neutral: Neutral) -> ast.expr | None:
    """Return a tensor on which the work may raise where the test is false."""
    selection = neutral.other_selection()
    operand = neutral.unselected_operand() or selection
    # What was selected before the branch, or by other values, keeps its rows and does not fit an empty mask.
    if selection and (neutral.empties_a_mask or neutral.foreign_rows()):
        return operand
    watches = [x for statement in form.work if operand or neutral.selections for x in watched(site, statement)]
    if operand and any(each.found for each in watches):
        return operand
    if any(each.misfit for each in watches):
        return neutral.selections[0]
    return neutral.unselected_operand(any_dtype=True) if any(each.check for each in watches) else None


def _only_copies(site: Site, form: Skipping) -> bool:
    return all(isinstance(each, ast.Assign) and site.operation(each.value, "contiguous") for each in form.work)


def _tests_a_size(site: Site, test: ast.expr) -> bool:
    match test:
        case ast.UnaryOp(ast.Not(), operand):
            return _tests_a_size(site, operand)
        case ast.BoolOp(_, parts):
            return all(_tests_a_size(site, part) for part in parts)
        case ast.Compare(left, _, rights):
            return all(site.facts.is_integral(side) for side in (left, *rights)) and not _reduces_values(site, test)
        case ast.Call() if call := site.operation(test, "any"):
            return site.facts.dtype(call.args[0]) == torch.bool and _is_selection(site, call.args[0])
    return site.facts.is_a(test, int) and not site.facts.is_a(test, bool)


def _reduces_values(site: Site, test: ast.expr) -> bool:
    return any(site.operation(node, "max", "min", "amax", "amin") for node in ast.walk(test))


def _is_selection(site: Site, mask: ast.expr) -> bool:
    """A test of integers, or a named mask that the branch then selects with."""
    if isinstance(mask, ast.Compare) and all(map(site.facts.is_integral, (mask.left, *mask.comparators))):
        return True
    body = getattr(site.statement, "body", [])
    return any(same(node, mask) for node in own_nodes(body))
