from __future__ import annotations

from collections.abc import Iterator

from autofix.patterns.ragged.number_lists import number_list_edits
from autofix.rewrite.edit import Edit
from autofix.rewrite.pattern import Example, Pattern
from autofix.rewrite.site import Site


class LengthLoop(Pattern):
    """A list of numbers that a loop or comprehension builds from a tensor is computed for all iterations at once.

    Each `append`, `extend` or `+=` becomes a value and a count, and an `if` around it a count of 0 or 1. A loop
    whose iterations depend on each other is left to loop-to-while. A loop over fixed items, such as the levels or the
    ratios of anchor boxes, stays in Python, around the vectorised loops or inside them.

    Why it is right: each operator keeps Python's meaning, with floor division and with true division in float64. A
    product under `%` is reduced factor by factor, so that it cannot pass 64 bits. A helper is given all iterations at
    once only if it is plain integer arithmetic that stays within 64 bits.
    """

    name = "length-loop"
    rank = 130
    examples = (
        Example(
            """
            def forward(self, lengths):
                sizes = []
                for length in lengths.tolist():
                    sizes += [8] * (length // 8)
                    if length % 8:
                        sizes.append(length % 8)
                return torch.tensor(sizes, device=lengths.device)
            """,
            "torch.tensor([20, 3, 16])",
            "({0: n},)",
        ),
        Example(
            """
            def forward(self, lengths):
                sizes = [min(8, n - start) for n in lengths.tolist() for start in range(0, n, 8)]
                hops = torch.tensor([math.ceil(int(n) / 160) for n in lengths])
                return torch.tensor(sizes, dtype=torch.int32), hops
            """,
            "torch.tensor([20, 3, 16])",
            "({0: n},)",
        ),
        Example(
            """
            def forward(self, lengths):
                total, ends = 0, []
                for length in lengths.tolist():
                    total = total // 2 + length
                    ends.append(total)
                return torch.tensor(ends)
            """,
            "torch.tensor([20, 3, 16])",
            "({0: n},)",
            matches=False,
        ),
    )
    after = """
        def forward(self, lengths):
            sizes = _repeated(lengths, (8, lengths // 8), (lengths % 8, (lengths % 8) != 0))
            return sizes.to(device=lengths.device)
        """

    def rewrite(self, site: Site) -> Iterator[Edit]:
        yield from number_list_edits(
            site, wants_loop=True, summary="the loop that builds {name} becomes tensor arithmetic"
        )
