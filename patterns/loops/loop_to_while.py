from __future__ import annotations

import ast
from collections.abc import Iterator

from autofix.analysis.liveness import jumps
from autofix.patterns.lists.collected import growths_of
from autofix.patterns.loops.lowering import LoopLowering, blocked_loops
from autofix.patterns.loops.no_iterations import Way, with_early_return
from autofix.patterns.regions.scopes import in_step
from autofix.rewrite.edit import Edit
from autofix.rewrite.pattern import Decline, Example, Pattern
from autofix.rewrite.site import Site
from autofix.rewrite.toolkit import LOOP


class LoopToWhile(Pattern):
    """Any other loop whose number of iterations depends on the input becomes `torch.while_loop`.

    This is the general form for `for` and `while`, with `break`, `continue`, `else`, in-place writes, and tensors that
    grow or shrink. A list that the loop appends to becomes a buffer, as does each list in a dict or list of lists;
    where the number of items depends on data, a first pass counts them, which doubles the loop's cost in the exported
    program. In eager mode the patch is a plain loop.

    Why it is right: the operator runs the same body under the same test, and carries every variable that is read later.
    The program checks the size of each buffer. Python integers are carried as int64, which is listed
    as an assumption for one that is multiplied without a bound. A variable that starts as None, or whose type or shape
    the first iteration changes, has its later form from the start. If the body or the test could tell, the first
    iteration runs ahead of the operator. Where the code after the loop could tell, a count of 0 gets a branch of its
    own. Failing that, the program checks that there is an iteration, and the report lists that as an assumption.
    Where the variable is only added to a tensor of its later shape, export checks that.
    """

    name = "loop-to-while"
    rank = 600
    emits = (LOOP,)
    slower_than = ("all-at-once", "loop-to-scan")
    examples = (
        Example(
            """
            def forward(self, x):
                while x.abs().max() > 1:
                    x = x / 2
                return x
            """,
            "torch.randn(5, 4)",
            "({0: n},)",
        ),
        Example(
            """
            def forward(self, x, lengths):
                offset, windows = 0, []
                for length in lengths.tolist():
                    clip = x[:, offset : offset + length]
                    offset += length
                    for window in clip.split(4, dim=1):
                        windows.append(window.T - window.mean())
                return pad_sequence(windows, batch_first=True)
            """,
            "torch.randn(3, 15), torch.tensor([9, 2, 4])",
            "({1: n}, {0: m})",
        ),
        Example(
            """
            def forward(self, tokens):
                for _ in range(5):
                    following = self.linear(tokens.mean(0, keepdim=True))
                    tokens = torch.cat([tokens, following])
                    if following.sum() > 0.3:
                        break
                return tokens
            """,
            "torch.randn(3, 4)",
            "({0: n},)",
        ),
        Example(
            """
            def forward(self, x):
                for _ in range(x.shape[1]):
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
            def step(index, x):
                x = x / 2
                return (x,)

            (x,) = _loop(step, (x,), test=lambda x: x.abs().max() > 1)
            return x
        """

    def rewrite(self, site: Site) -> Iterator[Edit]:
        for loop, items, resolver in blocked_loops(site):
            if name := _returned_list(site, loop):
                raise Decline(f"`{name}` goes to the caller item by item, so its use there decides its form")
            returns = jumps(loop.body, ast.Return)
            if (
                isinstance(loop, ast.While)
                and isinstance(loop.test, ast.Constant)
                and len(returns) == 1
                and not jumps(loop.body, ast.Break)
            ):
                # What it returns may read a list that is complete only after the loop.
                edit = site.edit("the loop's `return` moves below it").replace_statements(
                    returns[0], returns[0], "break"
                )
                yield edit.insert_after(loop, ast.unparse(returns[0]))
                continue
            header = ast.unparse(loop).splitlines()[0].rstrip(":")
            way: Way | None = Way.ABSORB
            while way:
                lowering = LoopLowering(site, loop, items, resolver, way)
                edit = in_step(site, loop, lowering.edit(f"`{header}` becomes torch.while_loop"))
                if lowering.first.is_assumed and (exact := with_early_return(site, loop)):
                    yield exact
                yield edit
                way = lowering.first.fallback


def _returned_list(site: Site, loop: ast.For | ast.While) -> str | None:
    """Return the list that the loop fills and the function returns, if inline-call can take both to the caller."""
    frames = site.obstacle.frames
    callers = frames[: frames.index(site.frame)]
    match site.function.body[-1]:
        case ast.Return(ast.Name(name)) if callers and callers[-1].function.path == site.source.path:
            is_plain = not site.function.decorator_list and len(jumps(site.function.body, ast.Return)) == 1
            return name if is_plain and any(not single for *_, single in growths_of(site, name, loop.body)) else None
    return None
