from __future__ import annotations

import ast
from collections.abc import Iterator

from torch import nn

from autofix.analysis.names import argument, parameters, same
from autofix.patterns.order import is_repeatable, require_movable
from autofix.patterns.sizes import runtime
from autofix.rewrite.edit import Edit
from autofix.rewrite.pattern import EXPORTING, Decline, Example, Kind, Pattern
from autofix.rewrite.site import Site

# For each layer: the way to its attention, and the keywords of its padding mask and of its full mask.
_LAYERS = {
    nn.MultiheadAttention: ("", "key_padding_mask", "attn_mask"),
    nn.TransformerEncoderLayer: (".self_attn", "src_key_padding_mask", "src_mask"),
    nn.TransformerEncoder: (".layers[0].self_attn", "src_key_padding_mask", "mask"),
}


class FullAttentionMask(Pattern):
    """An attention mask that is broadcast over a data-dependent number of queries is expanded to all of them.

    To broadcast, torch must know whether that number is 1. An expanded mask holds the same values and leaves nothing
    to decide. It covers `scaled_dot_product_attention`, `nn.MultiheadAttention` and the encoder layers built on it.

    Why it is right: `expand` is the broadcast that attention would have applied.
    """

    name = "full-attention-mask"
    rank = 240
    kinds = (Kind.DATA,)
    examples = (
        Example(
            """
            def forward(self, x, lengths):
                x = x[:, None, : lengths.max().item()]
                keep = torch.arange(x.shape[2]) < lengths[:, None, None, None]
                return F.scaled_dot_product_attention(x, x, x, attn_mask=keep)
            """,
            "torch.randn(3, 6, 4), torch.tensor([6, 2, 4])",
            "({0: n, 1: m}, {0: n})",
        ),
        Example(
            """
            def forward(self, x, lengths):
                x = x[:, : lengths.max().item()]
                return self.layer(x, src_key_padding_mask=torch.arange(x.shape[1]) >= lengths[:, None])
            """,
            "torch.randn(3, 6, 4), torch.tensor([6, 2, 4])",
            "({0: n, 1: m}, {0: n})",
            layers="layer=nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)",
        ),
        Example(
            """
            def forward(self, x, keep):
                return F.scaled_dot_product_attention(x, x, x, attn_mask=keep[None])
            """,
            "torch.randn(2, 6, 4), torch.arange(6) < 4",
            "({1: n}, {0: n})",
            matches=False,
        ),
    )
    after = """
        def forward(self, x, lengths):
            x = x[:, None, : lengths.max().item()]
            keep = torch.arange(x.shape[2]) < lengths[:, None, None, None]
            full_mask = keep.expand(*x.shape[:-1], -1)
            if torch.compiler.is_exporting():
                torch._check(x.shape[2] >= 1)
            return F.scaled_dot_product_attention(x, x, x, attn_mask=full_mask)
        """

    def rewrite(self, site: Site) -> Iterator[Edit]:
        for call in site.nearby(ast.Call):
            edit = site.edit("the attention mask is expanded to every query")
            if site.calls(call, nn.functional.scaled_dot_product_attention):
                query, mask = argument(call, 0, "query"), argument(call, 3, "attn_mask")
                if query and mask and not ast.unparse(mask).startswith("full_mask"):
                    queries_code = _repeatable(site, edit, query, "queries")
                    if not isinstance(mask, ast.Name):
                        require_movable(site, mask)
                    full = f"{site.atom(mask)}.expand(*{queries_code}.shape[:-1], -1)"
                    name = site.fresh("full_mask")
                    may_be_none = not site.facts.is_tensor(mask) or ast.unparse(mask) in parameters(site.function)
                    code = f"None if {site.atom(mask)} is None else {full}" if may_be_none else full
                    yield edit.insert_before(site.statement, f"{name} = {code}").replace(mask, name)
            elif names := _LAYERS.get(site.facts.only(call.func, lambda value: value.type)):
                path, padding_name, full_name = names
                padding, queries = argument(call, 99, padding_name), argument(call, 0, "query", "src")
                if padding is None or queries is None or EXPORTING in ast.unparse(padding):
                    continue
                if argument(call, 99, full_name) or len(call.args) > (1 if path else 3):
                    raise Decline("the layer has an attention mask as well as a padding mask")
                given = [f"{site.code(call.func)}{path}", _repeatable(site, edit, queries, "queries")]
                keys = None if path else argument(call, 1, "key")
                attended = [_repeatable(site, edit, keys, "keys")] if keys and not same(keys, queries) else []
                name = site.code(padding)
                if not name.isidentifier():
                    require_movable(site, padding)
                    name = site.fresh("is_padding")
                    edit.insert_before(site.statement, f"{name} = {site.code(padding)}")
                full = site.fresh("full_mask")
                spelled_out = f"{site.helper(runtime._full_mask)}({', '.join([*given, name, *attended])})"
                edit.insert_before(site.statement, f"{full} = {spelled_out} if {EXPORTING} else None")
                yield edit.replace(padding, f"None if {EXPORTING} else {name}, {full_name}={full}")


def _repeatable(site: Site, edit: Edit, operand: ast.expr, hint: str) -> str:
    """Return code for an operand whose size the mask needs. One with an effect moves to a variable, and runs once."""
    if is_repeatable(site, operand):
        return site.atom(operand)
    require_movable(site, operand)
    name = site.fresh(hint)
    edit.insert_before(site.statement, f"{name} = {site.code(operand)}").replace(operand, name)
    return name
