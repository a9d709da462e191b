import ast

from autofix.rewrite.pattern import Decline, Example, Pattern


class BitLength(Pattern):
    """`bit_length()` of a dynamic size counts the powers of two that fit in it."""

    name = "bit-length"
    rank = 50
    examples = (
        Example(
            """
            def forward(self, x):
                return x * x.shape[0].bit_length()
            """,
            "torch.randn(5, 4)",
            "({0: n},)",
        ),
    )
    after = """
        def forward(self, x):
            return x * (2 ** torch.arange(62) <= abs(x.shape[0])).sum().item()
        """

    def rewrite(self, site):
        for call in site.nearby(ast.Call):
            if isinstance(call.func, ast.Attribute) and call.func.attr == "bit_length":
                size = call.func.value
                if not site.facts.is_a(size, int):
                    raise Decline(f"`{site.code(size)}` is not an int")
                code = f"(2 ** torch.arange(62) <= abs({site.code(size)})).sum().item()"
                yield site.edit("`bit_length` counts powers of two").replace(call, code)
