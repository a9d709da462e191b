from __future__ import annotations

import ast
from collections.abc import Iterator

from autofix.analysis.names import bound
from autofix.patterns.branches.lowering import blocked_branch
from autofix.patterns.branches.predicates import blocked_test
from autofix.patterns.order import require_movable
from autofix.rewrite.edit import Edit
from autofix.rewrite.pattern import Decline, Example, Pattern
from autofix.rewrite.site import Site
from autofix.rewrite.toolkit import block, lines


class PlainBranches(Pattern):
    """A `match` on a value, or a conditional expression that picks a string or a module, becomes an `if` statement.

    The branch patterns then give each side the code that uses the choice. A `match` qualifies if its cases are
    constants, alternatives of constants or `_`, with or without guards. A `:=` that opens a test moves above it.

    Why it is right: Python defines these forms by the same tests, in the same order.
    """

    name = "plain-branches"
    rank = 530
    examples = (
        Example(
            """
            def forward(self, x):
                activation = torch.sin if x.shape[0] > 8 else self.linear
                return activation(x)
            """,
            "torch.randn(5, 4)",
            "({0: n},)",
        ),
        Example(
            """
            def forward(self, x):
                match x[0].argmax().item():
                    case 0 | 2:
                        x = self.linear(x)
                    case 1 if x.sum() > 0:
                        x = -x
                    case _:
                        x = x * 2
                return x
            """,
            "torch.randn(5, 4)",
        ),
        Example(
            """
            def forward(self, x):
                match x.shape:
                    case (1, _):
                        return -x
                return x
            """,
            "torch.randn(5, 4)",
            "({0: n},)",
            matches=False,
        ),
    )
    after = """
        def forward(self, x):
            def if_true():
                activation = torch.sin
                return activation(x)

            def if_false():
                activation = self.linear
                return activation(x)

            return _cond(x.shape[0] > 8, if_true, if_false)
        """

    def rewrite(self, site: Site) -> Iterator[Edit]:
        if isinstance(site.statement, ast.Match):
            yield _from_match(site, site.statement)
        elif isinstance(choice := blocked_branch(site), ast.IfExp):
            yield choice_as_statement(site, choice)
        elif (branch := blocked_test(site, ast.If)) and bound(branch.test):
            yield _bound_before(site, branch)


def _bound_before(site: Site, branch: ast.If) -> Edit:
    first = branch.test
    while isinstance(first, ast.Compare | ast.BoolOp | ast.UnaryOp | ast.BinOp | ast.Attribute | ast.Call):
        first = next(node for node in ast.iter_child_nodes(first) if isinstance(node, ast.expr))
    if not isinstance(first, ast.NamedExpr):
        raise Decline("the test's `:=` is not the first thing that it evaluates")
    name = first.target.id
    test = ast.unparse(ast.parse(f"({site.code(branch.test, {first: name})})"))
    otherwise = block("else", site.block(branch.orelse)) if branch.orelse else ""
    code = lines(f"{name} = {site.code(first.value)}", block(f"if {test}", site.block(branch.body)), otherwise)
    return site.edit(f"`{name}` is bound before the test").replace_statements(branch, branch, code)


def choice_as_statement(site: Site, choice: ast.IfExp) -> Edit:
    statement = site.statement_of(choice)
    is_simple = isinstance(statement, ast.Assign | ast.AnnAssign | ast.AugAssign | ast.Return | ast.Expr)
    if not is_simple or not site.runs_once(choice):
        raise Decline("the conditional expression is not evaluated just once for its statement")
    require_movable(site, choice)
    first, second = (site.block([statement], {choice: site.atom(side)}) for side in (choice.body, choice.orelse))
    code = lines(block(f"if {site.code(choice.test)}", first), block("else", second))
    edit = site.edit(f"the choice by `{ast.unparse(choice.test)}` becomes an `if`")
    return edit.replace_statements(statement, statement, code)


def _from_match(site: Site, statement: ast.Match) -> Edit:
    is_named = isinstance(statement.subject, ast.Name)
    subject = site.code(statement.subject) if is_named else site.fresh("subject")
    code = [] if is_named else [f"{subject} = {site.code(statement.subject)}"]
    for place, case in enumerate(statement.cases):
        options = [f"{subject} == {site.code(each)}" for each in _constants(case.pattern)]
        tests = [" or ".join(options)] if options else []
        if case.guard:
            tests = [*(f"({each})" if len(options) > 1 else each for each in tests), site.atom(case.guard)]
        keyword = "elif" if place else "if"
        header = f"{keyword} {' and '.join(tests)}" if tests else "else" if place else "if True"
        code.append(block(header, site.block(case.body)))
    return site.edit("the `match` becomes an `if`").replace_statements(statement, statement, lines(*code))


def _constants(pattern: ast.pattern) -> list[ast.expr]:
    """The values that a case accepts; none for `_`."""
    match pattern:
        case ast.MatchValue(value):
            return [value]
        case ast.MatchAs(None, None):
            return []
        case ast.MatchOr(options) if all(isinstance(each, ast.MatchValue) for each in options):
            return [value for each in options for value in _constants(each)]
    raise Decline(f"`case {ast.unparse(pattern)}` is not a constant")
