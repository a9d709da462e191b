from __future__ import annotations

from collections.abc import Iterator

from autofix.patterns.regions import runtime
from autofix.rewrite.edit import Edit
from autofix.rewrite.pattern import Example, Kind, Pattern
from autofix.rewrite.site import Site


class TraceAnew(Pattern):
    """Code that runs a control-flow operator on a fixed size, and then on a dynamic one, has it traced anew.

    Dynamo looks for the second call among its earlier traces, and export keeps that comparison of sizes as a guard,
    such as `n != 6`. A model that runs one recurrent layer within chunks and one across them meets this.

    Why it is right: only a cache of traces is emptied.
    """

    name = "trace-anew"
    rank = 54
    kinds = (Kind.GUARD,)
    examples = (
        Example(
            """
            def forward(self, x):
                within = self.rnn(x)[0]
                return self.rnn(within.transpose(0, 1))[0]
            """,
            "torch.randn(3, 5, 4)",
            "({1: n},)",
            layers="rnn=nn.RNN(4, 4)",
        ),
        Example(
            """
            def forward(self, x):
                return x[:3].view(3, 4)
            """,
            "torch.randn(5, 4)",
            "({0: n},)",
            matches=False,
        ),
    )
    after = """
        def forward(self, x):
            within = _recurrent(self.rnn, x)[0]
            _forget_traces()
            return _recurrent(self.rnn, within.transpose(0, 1))[0]
        """

    def rewrite(self, site: Site) -> Iterator[Edit]:
        if site.obstacle.is_from_cache and site.is_innermost:
            edit = site.edit("the control-flow operator is traced anew at each call")
            yield edit.insert_before(site.statement, f"{site.helper(runtime._forget_traces)}()")
