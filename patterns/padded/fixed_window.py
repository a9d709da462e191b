from __future__ import annotations

import ast
from collections.abc import Iterator

from autofix.analysis.liveness import jumps
from autofix.analysis.names import own_nodes
from autofix.patterns.padded.rewriter import Rewriter
from autofix.rewrite.edit import Edit
from autofix.rewrite.padding_site import PaddingSite
from autofix.rewrite.pattern import Decline, Example, Kind, Pattern
from autofix.rewrite.site import Site
from autofix.rewrite.toolkit import CannotPad


class FixedWindow(Pattern):
    """With padded sizes, each size read from a tensor becomes its maximum, and masks go where padding would count.

    The true sizes stay in tensors, follow the convolutions, and are returned as `shapes`. It applies when `forward`
    itself makes the padded tensors and masks are all that they need. Otherwise the exported graph is padded instead.

    Why it is right: each operator between the padding and the result is known to keep padding from valid entries, or
    gets a mask. `shapes` is -1 if a size passes its maximum.
    """

    name = "fixed-window"
    rank = 800
    kinds = (Kind.PADDING,)
    examples = (
        Example(
            """
            def forward(self, frames, lengths):
                x = pad_sequence(frames.split(lengths.tolist()), batch_first=True).mT
                return self.second(F.gelu(self.first(x)))
            """,
            "torch.randn(19, 4), torch.tensor([9, 4, 6])",
            "({0: n}, {0: m})",
            layers="first=nn.Conv1d(4, 4, 3, 2, 1), second=nn.Conv1d(4, 2, 3, padding=1)",
            sizes="padded",
        ),
        Example(
            """
            def forward(self, x, lengths):
                x = x[:, : lengths.max().item()]
                return x.flip(1).cumsum(1)
            """,
            "torch.randn(3, 6), torch.tensor([6, 2, 4])",
            "({0: n, 1: m}, {0: n})",
            sizes="padded",
            matches=False,
        ),
    )
    after = """
        def forward(self, frames, lengths):
            max_x_longest = 64
            x_longest = lengths.max()
            x_is_whole = lengths.sum() == frames.shape[0]
            x = _fixed_segments(frames, lengths, max_x_longest, batch_first=True).mT
            first_size = _conv_size(self.first, -1, x_longest)
            second_size = _conv_size(self.second, -1, first_size)
            output = self.second(_masked(F.gelu(self.first(_masked(x, 2, x_longest))), 2, first_size))
            checks = [lengths.min() >= 0, x_is_whole, x_longest <= max_x_longest]
            shapes = _true_shape(output, {2: second_size}, checks)
            return output, shapes
        """

    def rewrite(self, site: Site) -> Iterator[Edit]:
        if not isinstance(site, PaddingSite):
            return
        body = site.function.body
        if jumps(body, ast.Return) != body[-1:] or site.function.decorator_list:
            raise Decline("`forward` has a decorator, or does not end in its only `return`")
        for node in own_nodes(body):
            is_check = isinstance(node, ast.Attribute) and node.attr.startswith(("_check", "_assert"))
            if is_check or isinstance(node, ast.FunctionDef | ast.Lambda):
                raise Decline("`forward` holds a check, a branch or a loop on tensor values")
        try:
            yield Rewriter(site, []).edit()
            site.forget_names()
            yield Rewriter(site, site.traced[1].maxima()).edit()
        except CannotPad as refusal:
            raise Decline(str(refusal)) from None
