from __future__ import annotations

import ast
from collections.abc import Iterator
from dataclasses import replace

from autofix.analysis.liveness import jumps
from autofix.patterns.branches import runtime
from autofix.patterns.branches.lowering import Style, blocked_branch, choices_of, lower_branch, ways_to_end
from autofix.patterns.branches.untaken import doubts_about
from autofix.patterns.forms import shows_form
from autofix.rewrite.edit import Edit
from autofix.rewrite.pattern import Example, Pattern
from autofix.rewrite.site import Site


class BranchToSelect(Pattern):
    """A branch that `torch.cond` cannot trace, or that appends to a list, runs both branches and keeps one.

    Both branches must give the same shapes and dtypes, unless later arithmetic broadcasts and promotes them anyway.
    In eager mode the patch is a plain `if`.

    Why it is right: `where` takes nothing from the branch that is dropped, not even NaN, and each writes to copies.
    If a branch may raise on values, as a lookup or a division of Python's numbers may, the verdict is `inconclusive`.
    So it is if a branch calls a layer that keeps state, which would advance whichever branch is taken.
    """

    name = "branch-to-select"
    rank = 520
    examples = (
        Example(
            """
            def forward(self, x):
                rows = []
                for row in x.unbind():
                    if row.sum() > 0:
                        rows.append(self.linear(row))
                    else:
                        rows += [row, -row]
                return torch.stack(rows)
            """,
            "torch.randn(3, 4)",
        ),
        Example(
            """
            def forward(self, x):
                return self.linear(x) if x.sum() > 0 else x[:1]
            """,
            "torch.randn(3, 4)",
            matches=False,
        ),
    )
    after = """
        def forward(self, x):
            rows = []
            for row in x.unbind():
                def if_true(rows):
                    rows.append(self.linear(row))
                    return ()

                def if_false(rows):
                    rows += [row, -row]
                    return ()

                _select(row.sum() > 0, if_true, if_false, rows, grown=1)
            return _joined(rows)
        """

    def rewrite(self, site: Site) -> Iterator[Edit]:
        if (branch := blocked_branch(site)) is None:
            return
        summary = "both branches of `{test}` run, and torch.where keeps one"
        styles = [Style(runtime._select, summary, takes_rest) for takes_rest in ways_to_end(site, branch)]
        chosen = [use for use, _ in choices_of(site, branch)]
        if chosen and not styles[0].takes_rest and not any(shows_form(site, use) for use in chosen):
            styles.insert(1, replace(styles[0], broadcasts=True))
        for style in styles:
            edit = lower_branch(site, branch, style)
            edit.notes.append(f"the exported program pays for both branches of `{ast.unparse(branch.test)}`")
            last = site.function if style.takes_rest or jumps(branch, ast.Return) else branch
            first = branch.body[0] if isinstance(branch, ast.If) else branch
            lines = range(first.lineno, (last.end_lineno or 0) + 1)
            edit.doubts += doubts_about(site, branch.test, (True, False), lines, copies="writes" in edit.needs)
            edit.untaken += (x for x in lines if not branch.test.lineno <= x <= (branch.test.end_lineno or 0))
            yield edit
