from __future__ import annotations

import ast
from collections.abc import Iterator
from types import GeneratorType

from autofix.analysis.liveness import JUMPS, Liveness, jumps, maybe_bound_before
from autofix.analysis.names import assigned_values, bound, parameters
from autofix.patterns.borrowed import changed_by_callees
from autofix.patterns.branches import runtime
from autofix.patterns.branches.predicates import Predicates, blocked_test
from autofix.patterns.branches.untaken import watched
from autofix.patterns.failures import python_failure
from autofix.patterns.loops.jumps import aftermath, stops_early, without_jumps
from autofix.rewrite.edit import Edit
from autofix.rewrite.pattern import Decline, Example, Pattern
from autofix.rewrite.site import Site
from autofix.rewrite.toolkit import block, lines
from autofix.rewrite.variables import Variables


class JumpsToFlags(Pattern):
    """In a loop of fixed length, a `continue`, `break` or `return` on a tensor value becomes a flag and a plain `if`.

    The loop then unrolls, so each iteration may use another submodule, and the branch patterns lower the `if`.
    One that only sets a flag, by a test that cannot raise, becomes `any`.

    Why it is right: the flag is set where the jump was taken, and everything that the jump skipped stands under it.
    The loop then takes all its items, so one over an iterator that other code may go on with is left alone.
    If making a later item may raise or changes something, the verdict is `inconclusive`.
    """

    name = "jumps-to-flags"
    rank = 610
    examples = (
        Example(
            """
            def forward(self, x):
                for layer in self.layers:
                    x = layer(x)
                    if x.abs().mean() < 0.4:
                        break
                return x
            """,
            "torch.randn(3, 4)",
            "({0: n},)",
            layers="layers=nn.ModuleList(nn.Linear(4, 4) for _ in range(3))",
        ),
        Example(
            """
            def forward(self, x):
                for depth, layer in enumerate(self.layers):
                    if depth == 2:
                        break
                    x = layer(x)
                return x
            """,
            "torch.randn(3, 4)",
            "({0: n},)",
            layers="layers=nn.ModuleList(nn.Linear(4, 4) for _ in range(3))",
            matches=False,
        ),
    )
    after = """
        def forward(self, x):
            done = False
            for layer in self.layers:
                def if_true(done, x=x):
                    x = layer(x)
                    done = (x.abs().mean() < 0.4).item()
                    return x, done

                x, done = _cond(done == False, if_true, lambda done: (x, done), done)
            return x
        """

    def rewrite(self, site: Site) -> Iterator[Edit]:
        branch = blocked_test(site, ast.If)
        loop = (
            next((node for node in site.ancestors(branch) if isinstance(node, ast.For | ast.While)), None)
            if branch
            else None
        )
        if (
            not isinstance(branch, ast.If)
            or loop is None
            or not jumps(branch, *JUMPS)
            or site.facts.is_static(branch.test)
        ):
            return
        if stops_early(loop) and isinstance(loop, ast.For) and (shared := _shared_iterator(site, loop)):
            raise Decline(f"the loop would use up `{shared}`, whose remaining items other code may take")
        doubts = _running_on(site, loop) if stops_early(loop) and isinstance(loop, ast.For) else []
        if search := _as_any(site, loop, branch):
            search.doubts += doubts
            yield search
        edit = site.edit("the loop's jumps become a flag" if stops_early(loop) else "`continue` becomes an `if`")
        if not stops_early(loop):
            yield edit.replace_statements(loop.body[0], loop.body[-1], without_jumps(site, loop.body, "", {}))
            return
        if isinstance(loop, ast.While):
            raise Decline("a `while` loop has no fixed length")
        done, returned = site.fresh("done"), jumps(loop.body, ast.Return)
        liveness = Liveness(site.function)
        live = liveness.after[loop].union(*(liveness.before[each] for each in returned))
        kept = {name: site.fresh(f"next_{name}") for name in bound(loop.target) if name in live}
        replace = {
            node: kept[node.id] for node in ast.walk(loop.target) if isinstance(node, ast.Name) and node.id in kept
        }
        unbound = [name for name in bound(loop) if name in live and name not in maybe_bound_before(site.function, loop)]
        body = without_jumps(site, loop.body, done, {})
        edit.watched.append(branch.test)
        edit.doubts += doubts
        code = lines(
            f"{done} = False",
            *(f"{name} = None" for name in unbound),
            block(
                f"for {site.code(loop.target, replace)} in {site.code(loop.iter)}",
                block(f"if not {done}", *(f"{name} = {new}" for name, new in kept.items()), body),
            ),
            aftermath(site, loop, done),
        )
        yield edit.replace_statements(loop, loop, code)


def _shared_iterator(site: Site, loop: ast.For) -> str:
    """Return an iterator that the loop draws from, if it or another, which may lead to it, outlasts the loop."""

    def iterators(code: ast.AST) -> set[str]:
        held = (each for each in ast.walk(code) if isinstance(each, ast.Name | ast.Attribute))
        return {ast.unparse(each) for each in held if site.facts.is_a(each, Iterator)}

    own = {*bound(site.function.body)} - {*parameters(site.function)} - Liveness(site.function).after[loop]
    return min(iterators(loop.iter), default="") if iterators(site.function) - own else ""


def _running_on(site: Site, loop: ast.For) -> list[str]:
    """Return a doubt if items are computed as they are taken, and one after the jump could raise or leave a trace."""
    nodes = [*ast.walk(loop.iter)]
    for name in (each.id for each in nodes if isinstance(each, ast.Name) and site.facts.is_a(each, Iterator)):
        nodes += [x for each in assigned_values(site.function.body, name) for x in ast.walk(each) if x not in nodes]
    if not any(site.facts.is_a(each, GeneratorType | map | filter) for each in nodes):
        return []
    operators = (each.found or each.write for each in watched(site, loop.iter))
    risk = python_failure(site, nodes) or changed_by_callees(site, nodes, nodes) or next(filter(None, operators), "")
    return [f"`{ast.unparse(loop.iter)}` runs on after the loop is left, which `{risk}` may show"] if risk else []


def _as_any(site: Site, loop: ast.For | ast.While, branch: ast.If) -> Edit | None:
    """Rewrite a loop that only sets a flag at the first item that passes a test."""
    match loop, branch:
        case ast.For(target, items, [only], []), ast.If(
            test, [ast.Assign([ast.Name(flag)], ast.Constant(True)), ast.Break()], []
        ) if only is branch:
            predicates, is_read = Predicates(site), Liveness(site.function).after[loop] & {*bound(target)}
            are_flags = all(type(value) is bool for value in Variables(site, loop).values.get(flag, [None]))
            if are_flags and not is_read and not bound(test) and predicates.never_raises(test):
                tests = f"[{predicates.of(test).code} for {site.code(target)} in {site.code(items)}]"
                edit = site.edit(f"`{flag}` is computed from all items at once")
                edit.watched.append(test)
                return edit.replace_statements(loop, loop, f"{flag} |= {site.helper(runtime._any)}({tests})")
    return None
