from __future__ import annotations

import ast
from collections.abc import Iterator

import torch
from torch.nn.utils.rnn import pad_sequence

from autofix.analysis.names import argument, bound, loads, own_nodes, same
from autofix.patterns.dropouts import require_no_draw
from autofix.patterns.ragged import runtime
from autofix.patterns.ragged.consumers import consumers
from autofix.patterns.ragged.list_dtypes import doubts_if_empty
from autofix.patterns.ragged.pad_segments import padding_options
from autofix.patterns.ragged.representation import Mapped, bindings
from autofix.patterns.ragged.vectorise import Vectoriser, vectoriser_for
from autofix.rewrite.edit import Edit
from autofix.rewrite.pattern import Decline, Example, Pattern
from autofix.rewrite.site import Site, atom

_FACTORIES = (torch.ones, torch.zeros, torch.full, torch.arange)
_METHOD_FACTORIES = {"new_ones", "new_zeros", "new_full"}
_CASTS = {
    "to",
    "type",
    "type_as",
    "bool",
    "long",
    "int",
    "float",
    "double",
    "half",
    "bfloat16",
    "byte",
    "cpu",
    "cuda",
    "fill_",
    "logical_not",
    "contiguous",
}


class FilledMask(Pattern):
    """`pad_sequence` over `ones(n)`, `zeros(n)`, `full((n,), c)` or `arange(n)` becomes a comparison with the lengths.

    One row is made at the longest length and cut to each of the others, so its dtype, device and fill stay the
    model's own. `batch_first`, `padding_value` and `padding_side` keep their meaning. `block_diag` over square blocks
    of that kind, or their triangles, is cut from the largest block in the same way.

    Why it is right: each row is a prefix of the longest one, since its entries depend only on their place. A row
    such as `torch.tensor([1] * n)` needs a dtype, or the verdict is `inconclusive`: an empty one is float32.
    """

    name = "filled-mask"
    rank = 110
    examples = (
        Example(
            """
            def forward(self, lengths):
                rows = [torch.ones(n, dtype=torch.bool, device=lengths.device) for n in lengths]
                return pad_sequence(rows, batch_first=True)
            """,
            "torch.tensor([4, 2, 3])",
            "({0: n},)",
        ),
        Example(
            """
            def forward(self, x, lengths):
                rows = []
                for i in range(len(lengths)):
                    frames = (int(lengths[i]) + 1) // 2
                    rows.append(-2 * x.new_full((frames, 3), 0.5).double())
                return pad_sequence(rows, padding_value=7, padding_side="left")
            """,
            "torch.randn(2), torch.tensor([4, 2, 3])",
            "(None, {0: n})",
        ),
        Example(
            """
            def forward(self, lengths):
                return torch.block_diag(*[torch.ones(n, n, dtype=torch.bool).tril() for n in lengths.tolist()])
            """,
            "torch.tensor([4, 2, 3])",
            "({0: n},)",
        ),
        Example(
            """
            def forward(self, lengths):
                return pad_sequence([torch.ones(n) / n for n in lengths], batch_first=True)
            """,
            "torch.tensor([4, 2, 3])",
            "({0: n},)",
            matches=False,
        ),
    )
    after = """
        def forward(self, lengths):
            longest_row = torch.ones(lengths.max().item(), dtype=torch.bool, device=lengths.device)
            return _pad_prefixes(longest_row, lengths, batch_first=True)
        """

    def rewrite(self, site: Site) -> Iterator[Edit]:
        for call, items, resolver in consumers(site, pad_sequence, torch.block_diag):
            is_square = site.calls(call, torch.block_diag)
            if not isinstance(items, Mapped) or not (found := _Row(site, items, is_square).sized()):
                continue
            template, lengths = found
            edit = site.edit("the list of filled rows becomes a comparison with the lengths")
            for node in own_nodes([*items.body, items.element]):
                edit.doubts += doubts_if_empty(site, node) if isinstance(node, ast.Call) else []
            if not lengths.isidentifier():
                name = site.fresh("row_lengths")
                edit.insert_before(resolver.consumer, f"{name} = {lengths}")
                lengths = name
            row = site.fresh("largest_block" if is_square else "longest_row")
            edit.insert_before(resolver.consumer, f"{row} = {template.replace(_LONGEST, f'{lengths}.max().item()')}")
            helper = site.helper(runtime._corner_blocks if is_square else runtime._pad_prefixes)
            arguments = ", ".join([row, lengths, *padding_options(site, call)])
            yield resolver.finish(edit.replace(call, f"{helper}({arguments})"))


_LONGEST = "LONGEST_ROW_"


class _Row:
    """Finds the one place where the element depends on the iteration: the length of a filled tensor."""

    def __init__(self, site: Site, items: Mapped, is_square: bool) -> None:
        self._site, self._items, self._is_square = site, items, is_square
        self._vectoriser: Vectoriser | None = None
        self._lengths = ""
        self._assigned = {bound(each)[0]: each.value for each in items.body if len(bound(each)) == 1}

    def sized(self) -> tuple[str, str] | None:
        """The element with a marker for its length, and the lengths."""
        code = self._code(self._items.element)
        return (code, self._lengths) if code else None

    def _code(self, node: ast.expr) -> str | None:
        site = self._site
        match node:
            case ast.Name(name) if name in self._assigned:
                return self._code(self._assigned.pop(name))
            case ast.Call(ast.Attribute(inner, method)) if method in _CASTS:
                return self._around(node, inner)
            case ast.Call() if self._is_square and (triangle := site.operation(node, "tril", "triu")):
                return self._around(node, triangle.args[0])
            case ast.UnaryOp(_, inner):
                return self._around(node, inner)
            case ast.BinOp(left, _, right):
                return self._around(node, left if site.facts.rank(left) else right)
            case ast.Call(_, [ast.BinOp(ast.List([value]), ast.Mult(), count) as data]) if site.calls(
                node, torch.tensor
            ):
                one = self._with(node, [data], f"[{site.code(value, self._items.renamed)}]", [value])
                self._measure(count)
                self._lengths = f"{atom(self._lengths)}.clamp(min=0)"  # a list repeated less than once is empty
                return f"{one}.expand({_LONGEST})"
            case ast.Call(function):
                is_method = isinstance(function, ast.Attribute) and function.attr in _METHOD_FACTORIES
                size = argument(node, 0, "size", "end")
                if size and (is_method or site.calls(node, *_FACTORIES)):
                    bounds = [*node.args, *(x for x in node.keywords if x.arg in ("start", "end", "step", None))]
                    if site.calls(node, torch.arange) and len(bounds) > 1:
                        return None
                    sizes = size.elts if isinstance(size, ast.Tuple | ast.List) else [size, *node.args[1:]]
                    if self._is_square and (len(sizes) != 2 or not same(*sizes)):
                        return None
                    self._measure(sizes[0])
                    return self._with(node, sizes[: 1 + self._is_square], _LONGEST)
        return None

    def _around(self, node: ast.expr, inner: ast.expr) -> str | None:
        code = self._code(inner)
        return code and self._with(node, [inner], atom(code))

    def _measure(self, length: ast.expr) -> None:
        self._vectoriser = vectoriser_for(self._site, self._items)
        if not self._vectoriser.is_vector(length):
            raise Decline("the rows all have one length")
        self._lengths = self._vectoriser.code(length)

    def _with(self, node: ast.expr, inner: list[ast.expr], code: str, also: list[ast.expr] | None = None) -> str:
        local = set(bound([self._items.target, *self._items.body]))
        inside = {part for each in inner for part in ast.walk(each)} - {
            part for each in also or [] for part in ast.walk(each)
        }
        around = {outer for each in inner for outer in self._site.ancestors(each)}
        shared = [x for x in ast.walk(node) if isinstance(x, ast.Call) and x not in inside and x not in around]
        require_no_draw(self._site, shared, "once for all rows")
        replace: dict[ast.AST, str] = {**self._items.renamed, **{each: code for each in inner}}
        for name in loads(node):
            parent = self._site.parents[name]
            if name.id in local and name not in inside:
                if not (isinstance(parent, ast.Attribute) and parent.attr in {"device", "dtype", *_METHOD_FACTORIES}):
                    raise Decline(f"the row's values depend on `{name.id}`, not just its length")
                replace[name] = atom(self._whole(name.id))
        return self._site.code(node, replace)

    def _whole(self, name: str) -> str:
        """A tensor with the dtype and device of a loop variable."""
        for target, source in bindings(self._items.target, self._items.source):
            if ast.unparse(target) == name and (
                whole := getattr(source, "tensor", None) or getattr(source, "values", None)
            ):
                return str(whole)
        raise Decline(f"the row's dtype or device comes from `{name}`")
