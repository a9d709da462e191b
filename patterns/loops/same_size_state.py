from __future__ import annotations

import ast
from collections.abc import Iterator

from autofix.patterns.loops import runtime
from autofix.rewrite.edit import Edit
from autofix.rewrite.pattern import Cause, Example, Kind, Pattern
from autofix.rewrite.site import Site


class SameSizeState(Pattern):
    """A lowered loop whose state is cut up and joined again in each iteration is told that the state keeps its size.

    A loop operator needs that, and export cannot see it. The fuzzer must never have seen the size change, the program
    checks it in each iteration, and the report lists it as an assumption.

    Why it is right: the program checks the size in each iteration.
    """

    name = "same-size-state"
    rank = 760
    kinds = (Kind.TRACE,)
    causes = (Cause.CARRIED_METADATA,)
    examples = (
        Example(
            """
            def forward(self, x):
                for _ in range((x[:, 1] > 0).sum()):
                    x = -torch.cat([x[x[:, 0] > 0], x[~(x[:, 0] > 0)]])
                return x
            """,
            "torch.randn(6, 4)",
            "({0: n},)",
        ),
        Example(
            """
            def forward(self, x):
                for _ in range(x.shape[0] // 2):
                    x = -x[x[:, 0] > -1]
                return x
            """,
            "torch.randn(6, 4)",
            "({0: n},)",
            matches=False,
        ),
    )
    after = """
        def forward(self, x):
            def step(_, x):
                x = -torch.cat([x[x[:, 0] > 0], x[~(x[:, 0] > 0)]])
                return (x,)

            (x,) = _loop(_keeping_sizes(step), (x,), count=(x[:, 1] > 0).sum().item())
            return x
        """

    def rewrite(self, site: Site) -> Iterator[Edit]:
        if not site.is_innermost:
            return
        lowered = {each.name for each in site.everywhere(ast.FunctionDef) if site.is_added(each)}
        for call in site.nearby(ast.Call):
            match call.args:
                case [ast.Name(name) as step, ast.Tuple(state)] if name in lowered:
                    names = ", ".join(f"`{ast.unparse(each)}`" for each in state)
                    edit = site.edit("export is told that the loop's state keeps its size")
                    edit.assumptions.append(f"a loop keeps the shapes of {names}; the program raises otherwise")
                    needs = {"nested" for each in state if site.facts.is_a(each, tuple)}
                    yield edit.replace(step, f"{site.helper(runtime._keeping_sizes, *needs)}({name})")
