from __future__ import annotations

from collections.abc import Iterator

from autofix.patterns.ragged.number_lists import number_list_edits
from autofix.rewrite.edit import Edit
from autofix.rewrite.pattern import Example, Pattern
from autofix.rewrite.site import Site


class RepeatedList(Pattern):
    """`[c] * n`, where `n` is a tensor or a dynamic size, becomes a tensor of `n` values.

    Lists joined to it with `+`, `append` or `extend`, also under an `if`, become part of the same tensor. A count
    below zero gives no values, as in Python.

    Why it is right: the tensor holds the same numbers in the same order, and each use reads it as it read the list.
    """

    name = "repeated-list"
    rank = 120
    examples = (
        Example(
            """
            def forward(self, counts):
                sizes = torch.tensor([8] * counts.sum(), device=counts.device)
                return sizes.cumsum(0)
            """,
            "torch.tensor([2, 1, 3])",
            "({0: n},)",
        ),
        Example(
            """
            def forward(self, x):
                sizes = (x.shape[0] // 4) * [4]
                if x.shape[0] % 4:
                    sizes.append(x.shape[0] % 4)
                return torch.tensor(sizes) * len(sizes) + max(sizes)
            """,
            "torch.randn(10, 2)",
            "({0: n},)",
        ),
        Example(
            """
            def forward(self, x):
                return x.reshape([1] * x.dim() + [-1])
            """,
            "torch.randn(3, 4)",
            "({0: n},)",
            matches=False,
        ),
    )
    after = """
        def forward(self, counts):
            sizes = torch.full((counts.sum().clamp(min=0).item(),), 8, device=counts.device).to(device=counts.device)
            return sizes.cumsum(0)
        """

    def rewrite(self, site: Site) -> Iterator[Edit]:
        yield from number_list_edits(site, wants_loop=False, summary="the list {name} becomes a tensor")
