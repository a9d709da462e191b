from __future__ import annotations

import ast
from collections.abc import Iterator

from autofix.patterns.branches import runtime
from autofix.patterns.branches.lowering import blocked_branch
from autofix.patterns.branches.predicates import Predicates
from autofix.patterns.branches.remainders import one_formula
from autofix.rewrite.edit import Edit
from autofix.rewrite.pattern import Example, Pattern
from autofix.rewrite.site import Site


class BranchToArithmetic(Pattern):
    """A test of sizes that only picks a whole number, such as an amount of padding, becomes `torch.where`.

    That covers `1 if odd else 0`, and an `if` that only stores such a number in a variable or a list. Export is told
    the number's range, which it would not know after `torch.cond`. Two branches that differ only in having `k` or
    `n % k`, as in TensorFlow's "same" padding, become one formula.

    Why it is right: `where` is the conditional expression, and neither number can raise or has an effect. `k - -n % k`
    is `n % k`, or `k` where that is 0.
    """

    name = "branch-to-arithmetic"
    rank = 310
    examples = (
        Example(
            """
            def forward(self, x):
                padding = [0, 0, 0, 0]
                if x.shape[0] % 2:
                    padding[3] = 1
                return F.pad(x, padding).sum(1)
            """,
            "torch.randn(5, 4)",
            "({0: n},)",
        ),
        Example(
            """
            def forward(self, x):
                return x[1 if x[x[:, 0] > 0].shape[0] > 1 else 0]
            """,
            "torch.randn(5, 4)",
        ),
        Example(
            """
            def forward(self, x):
                return x * (8 // (x.shape[0] - 1) if x.shape[0] > 1 else 0)
            """,
            "torch.randn(5, 4)",
            "({0: n},)",
            matches=False,
        ),
    )
    after = """
        def forward(self, x):
            padding = [0, 0, 0, 0]
            padding[3] = _either((x.shape[0] % 2) != 0, 1, padding[3])
            return F.pad(x, padding).sum(1)
        """

    def rewrite(self, site: Site) -> Iterator[Edit]:
        if (branch := blocked_branch(site)) is None or not _compares_sizes(site, branch.test):
            return
        edit = site.edit(f"`{ast.unparse(branch.test)}` picks its number without a branch")
        if merged := one_formula(site, branch):
            yield edit.replace_all({branch: merged})
        match branch:
            case ast.IfExp(test, first, second) if _is_whole(first) and _is_whole(second):
                yield edit.replace(branch, _picked(site, test, first, second))
            case ast.If(test, [ast.Assign([target], first)], []) if _is_whole(first) and _holds_an_int(site, target):
                code = f"{site.code(target)} = {_picked(site, test, first, target)}"
                yield edit.replace_statements(branch, branch, code)
            case ast.If(test, [ast.Assign([ast.Name(name)], first)], [ast.Assign([ast.Name(other)], second)]):
                if name == other and _is_whole(first) and _is_whole(second):
                    yield edit.replace_statements(branch, branch, f"{name} = {_picked(site, test, first, second)}")


def _picked(site: Site, test: ast.expr, first: ast.expr, second: ast.expr) -> str:
    operands = [Predicates(site).of(test).as_flag(), site.code(first), site.code(second)]
    # Only the trace shows that a variable is an integer for all inputs: `max(1, ratio)` may be one for all samples.
    helper = site.helper(runtime._either, *["held"] * (not _is_whole(second)))
    return f"{helper}({', '.join(operands)})"


def _compares_sizes(site: Site, test: ast.expr) -> bool:
    operands = [test.left, *test.comparators] if isinstance(test, ast.Compare) else [test]
    return all(site.facts.is_a(each, int) for each in operands) and not site.facts.is_a(operands[0], bool)


def _is_whole(node: ast.expr) -> bool:
    return ast.unparse(node).removeprefix("-").isdigit()


def _holds_an_int(site: Site, target: ast.expr) -> bool:
    """Tell whether the variable, or the item of a list, holds a whole number whenever the test is reached."""
    if not isinstance(target, ast.Name | ast.Subscript) or any(isinstance(x, ast.Call) for x in ast.walk(target)):
        return False

    def kinds(node: ast.expr) -> set[type]:
        return {type(site.run(f"found = {site.code(node)}", scope)["found"]) for scope in site.scopes(site.statement)}

    # Other containers may make up an entry, as a `Counter` does, which the store would then add.
    owners = [each.value for each in ast.walk(target) if isinstance(each, ast.Subscript)]
    try:
        return all(kinds(each) <= {list, tuple, dict} for each in reversed(owners)) and kinds(target) == {int}
    except (LookupError, NameError):
        return False
