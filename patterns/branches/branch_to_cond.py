from __future__ import annotations

import itertools
from collections.abc import Iterator

from autofix.analysis.names import read
from autofix.patterns.branches import runtime
from autofix.patterns.branches.lowering import Style, blocked_branch, lower_branch, ways_to_end
from autofix.patterns.regions.crossing import symbols_in_strides
from autofix.rewrite.edit import Edit
from autofix.rewrite.pattern import Example, Pattern
from autofix.rewrite.site import Site
from autofix.rewrite.toolkit import COND, is_unbacked


class BranchToCond(Pattern):
    """An `if` or conditional expression on a tensor value or a dynamic size becomes `torch.cond`.

    Each branch becomes a function of the variables that it needs, and returns those still needed afterwards. After an
    early return, the rest of the function is the other branch. Only the branch that is taken runs, so the other may be
    invalid for the input. In eager mode the patch is a plain `if`.

    Why it is right: `torch.cond` runs the branch that the test picks. What a branch writes in place is copied back.
    """

    name = "branch-to-cond"
    rank = 500
    emits = (COND,)
    examples = (
        Example(
            """
            def forward(self, x):
                if x.sum() > 0:
                    x = self.linear(x)
                return x * 2
            """,
            "torch.randn(3, 4)",
            "({0: n},)",
        ),
        Example(
            """
            def forward(self, x):
                peak = x.abs().max().item()
                if peak < 0.5:
                    return {"y": x, "gain": 1.0}
                elif not x.mean() < 0 or peak > 10:
                    x[:, 0] = 0
                return {"y": self.linear(x) / peak if x.min() < -1 else x, "gain": 0.5}
            """,
            "torch.randn(3, 4)",
            "({0: n},)",
        ),
        Example(
            """
            def forward(self, x):
                kept = x[x[:, 0] > 0]
                if len(kept) and kept.max() > 2:
                    return self.linear(kept).amax(0)
                return x.mean(0)
            """,
            "torch.randn(6, 4)",
            "({0: n},)",
        ),
        Example(
            """
            def forward(self, x):
                if x.dim() == 2 and not self.training:
                    x = self.linear(x)
                return x
            """,
            "torch.randn(3, 4)",
            "({0: n},)",
            matches=False,
        ),
    )
    after = """
        def forward(self, x):
            x = _cond(x.sum() > 0, lambda: self.linear(x), lambda: x)
            return x * 2
        """

    def rewrite(self, site: Site) -> Iterator[Edit]:
        if (branch := blocked_branch(site)) is None:
            return
        summary = "`{test}` picks its branch through torch.cond"
        is_size_test = not site.facts.is_tensor(branch.test) or site.operation(branch.test, "any", "all")
        has_unbacked_strides = any(map(is_unbacked, symbols_in_strides(site)))
        reads_a_size = not site.obstacle.sizes.get(site.frame.function, {}).keys().isdisjoint(read(branch))
        for takes_rest, hides_sizes in itertools.product(ways_to_end(site, branch), (False, True)):
            if is_size_test or not hides_sizes:
                yield lower_branch(site, branch, Style(runtime._cond, summary, takes_rest, hides_sizes))
            if not hides_sizes and (has_unbacked_strides or (reads_a_size and not is_size_test)):
                yield lower_branch(site, branch, Style(runtime._cond, summary, takes_rest, expects_unbacked=True))
