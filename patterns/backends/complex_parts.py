from __future__ import annotations

import ast
from collections.abc import Iterator

import torch

from autofix.analysis.names import argument
from autofix.patterns.backends import runtime_spectra as runtime
from autofix.rewrite.edit import Edit
from autofix.rewrite.pattern import Decline, Example, Kind, Pattern
from autofix.rewrite.site import Site

# These move or add entries, so they treat the real and the imaginary parts alike.
_VIEWS = {
    "unsqueeze",
    "squeeze",
    "select",
    "narrow",
    "expand",
    "expand_as",
    "chunk",
    "split",
    "unbind",
    "unfold",
    "diagonal",
}
_COPIES = {
    "roll", "fftshift", "ifftshift", "repeat", "tile", "repeat_interleave", "index_select", "gather", "mean", "cumsum",
    "zeros_like", "tril", "triu", "diag_embed", "index_add", "scatter", "scatter_add", "masked_fill", "where", "pad",
}  # fmt: skip
_FILLS = {"masked_fill": (2, "value"), "pad": (3, "value"), "where": (2, "other")}
_PRODUCTS = {"einsum", "matmul", "mm", "bmm", "outer", "tensordot", "dot", "kron", "conv1d", "conv2d", "linear"}
_ELEMENTWISE = {
    "exp": runtime._complex_exp,
    "log": runtime._complex_log,
    "sqrt": runtime._complex_power,
    "pow": runtime._complex_power,
    "sgn": runtime._complex_sign,
    "angle": runtime._angle,
}


class ComplexParts(Pattern):
    """An operation on complex tensors that the back end lacks runs on their real and imaginary parts.

    That covers views, indexing, sums, products such as `einsum`, `exp`, `log` and powers, complex zeros, and assignment
    to a slice. The back end must still take `torch.complex`, `real` and `imag`, as ONNX does.

    Why it is right: what moves or adds entries does so to each part alone, a product is four real ones, and the rest
    are the formulas in polar form. The parts are copies, so a view that is written later is left alone.
    """

    name = "complex-parts"
    rank = 113
    kinds = (Kind.TARGET, Kind.GUARD)
    examples = (
        Example(
            """
            def forward(self, x):
                spectrum = torch.fft.rfft(x)
                return torch.fft.irfft(spectrum * spectrum[0] ** 2)
            """,
            "torch.randn(5, 4)",
            "({0: n},)",
            target="onnx",
        ),
        Example(
            """
            def forward(self, x):
                spectrum = torch.fft.rfft(x)
                mixed = torch.zeros(x.shape[0], 3, dtype=torch.cfloat)
                mixed[:, :2] = torch.einsum("bi,io->bo", spectrum, self.weight)
                return torch.fft.irfft(mixed * (1j * x[:, :1]).exp() + spectrum[:, 0].unsqueeze(1))
            """,
            "torch.randn(5, 4)",
            "({0: n},)",
            layers="weight=nn.Parameter(torch.randn(3, 2, dtype=torch.cfloat))",
            target="onnx",
        ),
        Example(
            """
            def forward(self, x):
                return torch.fft.rfft(x).tan().real
            """,
            "torch.randn(5, 4)",
            target="onnx",
            matches=False,
        ),
    )
    after = """
        def forward(self, x):
            spectrum = torch.fft.rfft(x)
            return torch.fft.irfft(spectrum * _complex_power(_by_parts(lambda a: a[0], spectrum), 2))
        """

    def rewrite(self, site: Site) -> Iterator[Edit]:
        if not site.is_innermost or not any(_is_complex(site, node) for node in site.nearby(ast.expr)):
            return
        new: dict[ast.AST, str] = {}
        for node in sorted([*site.everywhere(ast.expr), *site.everywhere(ast.Assign)], key=lambda n: len(ast.dump(n))):
            is_done = any(isinstance(each, ast.Lambda) for each in site.ancestors(node))
            if not is_done and (code := _in_parts(site, node, new)):
                new[node] = code
        if any(site.frame.covers(node) or site.frame.within(node) for node in new):
            yield site.edit("complex operations run on real and imaginary parts under export").replace_all(new)


def _is_complex(site: Site, node: ast.AST) -> bool:
    return site.facts.always(node, lambda value: value.is_tensor and value.dtype.is_complex)


def _in_parts(site: Site, node: ast.AST, new: dict[ast.AST, str]) -> str | None:
    match node:
        case ast.Assign([ast.Subscript(owner, index)], value) if _is_complex(site, owner):
            source = f"torch.view_as_real({site.atom(value, new)}.to({site.atom(owner)}.dtype).resolve_conj())"
            places = (
                ast.unparse(index).removeprefix("(").removesuffix(")")
                if isinstance(index, ast.Tuple)
                else ast.unparse(index)
            )
            target = f"torch.view_as_real({site.code(owner)})[{places}{', :' * ('...' in places)}]"
            return f"{target} = {source}" if site.facts.is_tensor(value) else None
        case ast.Subscript(owner, index, ast.Load()) if _is_complex(site, owner):
            is_slice = all(
                isinstance(part, ast.Slice) or ast.unparse(part) == "..." for part in getattr(index, "elts", [index])
            )
            return None if is_slice else _wrapped(site, runtime._by_parts, _unwritten(site, node), [owner], new)
        case ast.BinOp(base, ast.Pow(), exponent) if _is_complex(site, base) and site.facts.is_number(exponent):
            return f"{site.helper(runtime._complex_power)}({site.code(base, new)}, {site.code(exponent)})"
        case ast.BinOp(left, ast.MatMult(), right) if _is_complex(site, node) and site.obstacle.operator == "expand":
            return _wrapped(site, runtime._complex_product, node, [left, right], new)
        case ast.BinOp(left, ast.Mult(), right) if any(site.facts.is_a(each, complex) for each in (left, right)):
            is_tensor = site.facts.is_tensor(node)
            return _wrapped(site, runtime._complex_product, node, [left, right], new) if is_tensor else None
        case ast.Call():
            return _call_in_parts(site, node, new)
    return None


def _call_in_parts(site: Site, node: ast.Call, new: dict[ast.AST, str]) -> str | None:
    callee, owner = site.resolve(node.func), getattr(node.func, "value", node)
    if site.calls(node, torch.zeros, torch.ones, torch.empty) and _is_complex(site, node):
        dtype = argument(node, 99, "dtype")
        return f"{site.code(node, {**new, dtype: 'torch.float32'})}.to({site.code(dtype)})" if dtype else None
    if site.facts.is_tensor(owner) and isinstance(node.func, ast.Attribute):
        name, call = node.func.attr, ast.Call(node.func, [owner, *node.args], node.keywords)
    elif str(getattr(callee, "__module__", "")).startswith("torch") and not isinstance(callee, torch.nn.Module):
        name, call = callee.__name__.removeprefix("fft_"), node
    else:
        return None
    operands = [*call.args, *(each.value for each in call.keywords)]
    if not (values := [each for each in operands if _is_complex(site, each)]):
        return None
    if name in _ELEMENTWISE and all(map(site.facts.is_number, operands[1:])):
        return f"{site.helper(_ELEMENTWISE[name])}({', '.join(site.code(each, new) for each in operands)})"
    if name in _PRODUCTS:
        factors = [each for each in operands if site.facts.is_tensor(each)]
        return _wrapped(site, runtime._complex_product, node, factors, new) if len(factors) == 2 else None
    if name in _FILLS:
        first = call.args[1 if name == "where" and call is node else 0]
        values = [first, *filter(None, [argument(call, *_FILLS[name])])]
    elif name in _VIEWS:
        return _wrapped(site, runtime._by_parts, _unwritten(site, node), values[:1], new)
    elif name == "scatter" and len(values) != 2:  # a number would go into both parts
        return None
    return _wrapped(site, runtime._by_parts, node, values, new) if name in _COPIES else None


def _unwritten(site: Site, view: ast.expr) -> ast.expr:
    if site.is_written_later(view):
        raise Decline(f"`{ast.unparse(view)}` is a view of a complex tensor that is written later")
    return view


def _wrapped(site: Site, helper: object, node: ast.expr, operands: list[ast.expr], new: dict[ast.AST, str]) -> str:
    """Return a call of the helper, with the expression as a function of these operands."""
    taken = {name.id for name in ast.walk(node) if isinstance(name, ast.Name)}
    names = [name for name in "abcdefghijklmnopqrstuvwxyz" if name not in taken][: len(operands)]
    body = site.code(node, {**new, **dict(zip(operands, names))})
    given = ", ".join(site.code(each, new) for each in operands)
    return f"{site.helper(helper)}(lambda {', '.join(names)}: {body}, {given})"  # type: ignore[arg-type]
