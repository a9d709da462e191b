from __future__ import annotations

import ast
from collections.abc import Iterator

from autofix.analysis.names import parameters, read
from autofix.patterns.branches import runtime
from autofix.patterns.branches.lowering import blocked_branch
from autofix.patterns.branches.predicates import Predicates
from autofix.rewrite.edit import Edit
from autofix.rewrite.pattern import LAST_RESORT, Example, Kind, Pattern
from autofix.rewrite.site import Site
from autofix.rewrite.toolkit import probed


class SettledBuffer(Pattern):
    """A test of the module's own buffers, such as `if self.is_initialised`, keeps the branch that they now pick.

    It is for a branch that `torch.cond` cannot take, such as one that sets the weights on first use. The outcome is
    listed as an assumption.

    Why it is right: the test reads no input, and the program checks that it still comes out the same way.
    """

    name = "settled-buffer"
    rank = LAST_RESORT - 5
    kinds = (Kind.DATA,)
    examples = (
        Example(
            """
            def forward(self, x):
                if not self.is_ready:
                    self.linear.bias.data.copy_(-x.mean(0))
                return self.linear(x)
            """,
            "torch.randn(5, 4)",
            "({0: n},)",
            layers="linear=nn.Linear(4, 4), is_ready=nn.Buffer(torch.tensor(True))",
        ),
        Example(
            """
            def forward(self, x):
                return x if x.abs().sum() >= self.floor else -x
            """,
            "torch.randn(5, 4)",
            layers="floor=nn.Buffer(torch.tensor(0))",
            matches=False,
        ),
    )
    after = """
        def forward(self, x):
            if _checked_as(False, ~self.is_ready):
                self.linear.bias.data.copy_(-x.mean(0))
            return self.linear(x)
        """

    def rewrite(self, site: Site) -> Iterator[Edit]:
        if not site.is_innermost or (branch := blocked_branch(site)) is None:
            return
        test, outcomes = branch.test, set()
        names = (node for node in ast.walk(test) if isinstance(node, ast.Name) and node.id in site.local_names)
        own = parameters(site.function)[:1]
        if not {*own} & {*read(test)} or any(node.id not in own or site.facts.is_tensor(node) for node in names):
            return
        runner = probed(site.suite, site.patches, {site.outer_key: [test]}, lambda _, value: outcomes.add(bool(value)))
        for case in site.suite.observed:
            runner(case.sample)
        if len(outcomes) == 1:
            kept = outcomes.pop()
            edit = site.edit(f"export takes `{ast.unparse(test)}` as {kept}, and checks it")
            edit.assumptions.append(f"`{ast.unparse(test)}` stays {kept}; the program raises otherwise")
            yield edit.replace(test, f"{site.helper(runtime._checked_as)}({kept}, {Predicates(site).of(test).code})")
