from __future__ import annotations

import ast
from collections.abc import Iterator

import torch

from autofix.analysis.effects import effects_of
from autofix.analysis.liveness import JUMPS, Liveness, jumps, needed_by
from autofix.analysis.names import bound, own_nodes
from autofix.analysis.purity import first_effect
from autofix.patterns.branches import runtime
from autofix.patterns.branches.lowering import blocked_branch
from autofix.patterns.branches.untaken import doubts_about
from autofix.rewrite.edit import Edit
from autofix.rewrite.pattern import EXPORTING, Decline, Example, Kind, Pattern
from autofix.rewrite.site import Site
from autofix.rewrite.toolkit import block, lines


class EmptyShortcut(Pattern):
    """A branch that makes an empty tensor when a size is 0 is skipped under export, as the other branch does the same.

    The result keeps the sizes that export knows, which it would lose through `torch.cond`.

    Why it is right: tensors without elements are equal if their shapes and dtypes are. The patch compares those of
    both branches as symbols, and export fails unless they agree for every input with a size of 0.
    """

    name = "empty-shortcut"
    rank = 305
    examples = (
        Example(
            """
            def forward(self, x):
                groups = x.shape[0] // 3
                if groups == 0:
                    return x.new_zeros(0)
                return torch.arange(groups) * x.sum()
            """,
            "torch.randn(7, 4)",
            "({0: n},)",
        ),
        Example(
            """
            def forward(self, x):
                groups = x.shape[0] // 3
                if groups == 0:
                    return x.new_zeros(0)
                return torch.arange(groups + 1) * x.sum()
            """,
            "torch.randn(7, 4)",
            "({0: n},)",
            matches=False,
        ),
    )
    after = """
        def forward(self, x):
            groups = x.shape[0] // 3
            groups = _maybe_zero(groups)
            covering = _covering(lambda: x.new_zeros(0), groups)
            if not torch.compiler.is_exporting() and groups == 0:
                return x.new_zeros(0)
            return covering(torch.arange(groups) * x.sum())
        """

    def rewrite(self, site: Site) -> Iterator[Edit]:
        branch = blocked_branch(site)
        if not isinstance(branch, ast.If) or site.facts.follows_data(branch.test):
            return
        counts, when = _counts(site, branch.test)
        siblings = site.siblings(branch)
        rest = siblings[siblings.index(branch) + 1 :] if jumps(branch.body, ast.Return) else []
        short, general = (branch.body, branch.orelse or rest)[:: 1 if when else -1]
        match short[-1:], general[-1:]:
            case [ast.Return(ast.expr() as empty)], [ast.Return(ast.expr() as value)]:
                live = set()
            case [ast.Assign([ast.Name(name)], empty)], [ast.Assign([ast.Name(other)], value)] if name == other:
                live = Liveness(site.function).after[branch]
            case _:
                return
        if not counts or not site.facts.always(empty, lambda found: found.is_tensor and 0 in (found.shape or ())):
            return
        if not all(_only_computes(site, side, live) for side in (short, general)):
            raise Decline(f"a branch of `{ast.unparse(branch.test)}` does more than compute one tensor")
        if doubts_about(site, branch.test, [not when], range(general[0].lineno, (general[-1].end_lineno or 0) + 1)):
            return
        edit = site.edit(f"under export, `{ast.unparse(value)}` also gives the empty result")
        edit.watched.append(branch.test)
        before, shortcut, covering = [], f"lambda: {site.code(empty)}", site.fresh("covering")
        if counts.isidentifier() and site.obstacle.kind is Kind.GUARD:
            before.append(f"{counts} = {site.helper(runtime._maybe_zero)}({counts})")
        if len(short) > 1 or "\n" in shortcut:
            shortcut = site.fresh("if_empty")
            own = ", ".join(f"{each}={each}" for each in bound(short) if each in needed_by(short, set()))
            before.append(block(f"def {shortcut}({own})", site.block(short[:-1]), f"return {site.code(empty)}") + "\n")
            edit.replace_statements(short[0], short[-1], site.block(short[-1:], {empty: f"{shortcut}()"}))
        edit.insert_before(
            branch, lines(*before, f"{covering} = {site.helper(runtime._covering)}({shortcut}, {counts})")
        )
        edit.replace(branch.test, f"{f'not {EXPORTING} and' if when else f'{EXPORTING} or'} {site.code(branch.test)}")
        yield edit.replace(value, f"{covering}({site.code(value)})")


def _only_computes(site: Site, side: list[ast.stmt], live: set[str]) -> bool:
    """Tell whether the value of the last statement is all that these leave behind."""
    effects, own = effects_of(side, site.facts, set()), set(own_nodes(side))

    def is_harmless(node: ast.AST) -> bool:
        is_layer = isinstance(node, ast.Call) and site.facts.is_a(node.func, torch.nn.Module)
        return is_layer or (node in own and isinstance(node, ast.Subscript | ast.AugAssign))

    is_updating = any(isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name) for node in own)
    changes = effects.grown or effects.other or is_updating or first_effect(side, site.facts.resolve, is_harmless)
    return not changes and not jumps(side[:-1], *JUMPS) and live.isdisjoint(bound(side[:-1]))


def _counts(site: Site, test: ast.expr) -> tuple[str, bool]:
    """Return the code of the sizes that the test compares with 0, and its outcome where one of them is 0."""
    match test:
        case ast.UnaryOp(ast.Not(), operand):
            counts, when = _counts(site, operand)
            return counts, not when
        case ast.Compare(ast.Constant(0), [ast.In() | ast.NotIn() as op], [sizes]) if site.facts.is_a(sizes, tuple):
            return f"*{site.atom(sizes)}", isinstance(op, ast.In)
        case ast.Compare(count, [ast.Eq() | ast.LtE()], [ast.Constant(0)]) | ast.Compare(
            count, [ast.Lt()], [ast.Constant(1)]
        ):
            return _count(site, count), True
        case ast.Compare(count, [ast.NotEq() | ast.Gt()], [ast.Constant(0)]) | ast.Compare(
            count, [ast.GtE()], [ast.Constant(1)]
        ):
            return _count(site, count), False
        case ast.Call(_, [sizes]) if site.calls(test, all) and site.facts.is_a(sizes, tuple):
            return f"*{site.atom(sizes)}", False
    return _count(site, test), False


def _count(site: Site, node: ast.expr) -> str:
    if call := site.operation(node, "numel"):
        return f"*{site.atom(call.args[0])}.shape"
    is_count = site.facts.always(node, lambda found: found.type is int) and not isinstance(node, ast.BoolOp | ast.IfExp)
    return site.code(node) if is_count else ""
