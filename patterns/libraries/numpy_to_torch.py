from __future__ import annotations

import ast
from collections.abc import Iterator
from typing import Any

import numpy
import torch

from autofix.analysis.names import argument, bound, loads
from autofix.rewrite.edit import Edit
from autofix.rewrite.pattern import Decline, Example, Pattern
from autofix.rewrite.site import Site, atom

_RENAMED = {
    "power": "pow", "absolute": "abs", "max": "amax", "min": "amin", "expand_dims": "unsqueeze", "concatenate": "cat",
    "rint": "round", "around": "round", "mod": "remainder", "copy": "clone", "ravel": "flatten", "dot": "matmul",
    "repeat": "repeat_interleave", "ascontiguousarray": "clone", "take_along_axis": "take_along_dim",
}  # fmt: skip
_ELEMENTWISE = {
    "sin", "cos", "tan", "tanh", "exp", "expm1", "log", "log1p", "log2", "log10", "sqrt", "abs", "sign", "square",
    "floor", "ceil", "round", "pow", "maximum", "minimum", "arctan2", "arctan", "hypot", "remainder", "isnan",
    "isfinite", "isinf", "logical_and", "logical_or", "logical_not",
}  # fmt: skip
_ALIKE = {
    "sum", "mean", "std", "var", "prod", "amax", "amin", "argmax", "argmin", "cumsum", "cumprod", "any", "all",
    "diff", "clip", "where", "stack", "cat", "hstack", "vstack", "unsqueeze", "squeeze", "reshape", "flatten",
    "swapaxes", "moveaxis", "roll", "tile", "outer", "matmul", "einsum", "tril", "triu", "zeros_like", "ones_like",
    "full_like", "nan_to_num", "argsort", "clone", "repeat_interleave", "take_along_dim", "broadcast_to",
    "count_nonzero", "searchsorted", "nansum", "nanmean", "argwhere", "isin", "item", "tolist",
}  # fmt: skip
_FACTORIES = {"arange", "zeros", "ones", "full", "empty", "eye"}
_KEYWORDS = {
    "axis": "dim",
    "keepdims": "keepdim",
    "ddof": "correction",
    "a_min": "min",
    "a_max": "max",
    "k": "diagonal",
}
_WINDOWS = {"hanning": 0.5, "hamming": 0.54}
_FLATTENING = {"cumsum", "cumprod"}


class NumpyToTorch(Pattern):
    """numpy code on tensor values or dynamic sizes becomes the same torch operations.

    Each result keeps the dtype that numpy gave it, float64 included, and `std` and `var` keep numpy's divisor. Values
    that went through numpy stay detached from the gradient. A function that has no entry in the table is named.

    Why it is right: each entry of the table has numpy's meaning. Every line that reads an array must have run, since a
    line that did not would keep numpy's words and get a tensor.
    """

    name = "numpy-to-torch"
    rank = 230
    examples = (
        Example(
            """
            def forward(self, x):
                values = x.detach().numpy()
                spread = np.std(values, axis=0, keepdims=True)
                return torch.from_numpy(np.clip(values / (spread + 1), -1, 1))
            """,
            "torch.randn(5, 4)",
            "({0: n},)",
        ),
        Example(
            """
            def forward(self, x):
                blocks = int(np.ceil(x.shape[0] / 4))
                angles = np.arange(x.shape[0])[:, None] / np.power(100, np.linspace(0, 1, 4))
                return x * blocks + torch.tensor(np.sin(angles).astype(np.float32)) / np.sqrt(x.shape[0])
            """,
            "torch.randn(5, 4)",
            "({0: n},)",
        ),
        Example(
            """
            def forward(self, x):
                return torch.from_numpy(np.unwrap(x.numpy()))
            """,
            "torch.randn(5, 4)",
            "({0: n},)",
            matches=False,
        ),
    )
    after = """
        def forward(self, x):
            values = x.detach()
            spread = values.std(dim=0, keepdim=True, correction=0)
            return (values / (spread + 1)).clip(-1, 1)
        """

    def rewrite(self, site: Site) -> Iterator[Edit]:
        translator = _Translator(site)
        if not any(translator.is_numpy(node) for node in site.nearby(ast.expr)):
            return
        names = site.everywhere(ast.Name)
        arrays = {name.id for name in names if translator.is_numpy(name)}
        arrays |= {
            name for each in site.everywhere(ast.Assign) if translator.is_numpy(each.value) for name in bound(each)
        }
        for use in (each for each in loads(site.function.body) if each.id in arrays and not site.facts.values(each)):
            if not site.facts.reached(site.statement_of(use)) or not site.runs_once(use):
                raise Decline(f"`{ast.unparse(site.parents[use])}` reads an array, and no input ran it")
        for node in sorted(site.everywhere(ast.expr), key=lambda node: len(ast.dump(node))):
            translator.translate(node)
        if translator.replace:
            edit = site.edit("numpy operations become torch operations")
            for node, code in translator.replace.items():
                edit.replace(node, code)
            yield edit


def _torch_dtype(dtype: Any) -> str:
    return str(torch.from_numpy(numpy.zeros(0, dtype)).dtype)


class _Translator:
    """Arrays become tensors, and numpy's scalars Python numbers."""

    def __init__(self, site: Site) -> None:
        self._site, self._facts = site, site.facts
        self.replace: dict[ast.expr, str] = {}

    def is_numpy(self, node: ast.AST) -> bool:
        return self._facts.is_a(node, numpy.ndarray | numpy.generic)

    def _is_array(self, node: ast.AST) -> bool:
        return self._facts.is_a(node, numpy.ndarray)

    def _dtype(self, node: ast.AST) -> str:
        kind = self._facts.dtype(node) or self._facts.only(node, lambda value: value.type)
        return str(kind) if isinstance(kind, torch.dtype) else _torch_dtype(kind)

    def _code(self, node: ast.expr) -> str:
        named = self._site.resolve(node) if isinstance(node, ast.Attribute) else None
        return (
            _torch_dtype(named)
            if isinstance(named, type) and issubclass(named, numpy.generic)
            else self._site.code(node, self.replace)
        )

    def _tensor(self, node: ast.expr, dtype: str | None = None) -> str:
        code = self._code(node)
        if self._is_array(node) or self._facts.is_tensor(node):
            return code if dtype in (None, self._dtype(node)) else f"{atom(code)}.to({dtype})"
        if self._facts.is_number(node):
            return f"torch.scalar_tensor({code}, dtype={dtype or self._dtype(node)})"
        return f"torch.tensor({code}, dtype={dtype})"

    def translate(self, node: ast.expr) -> None:
        code = None
        match node:
            case ast.Call(ast.Attribute(owner, "numpy")) if self._facts.is_tensor(owner):
                source = atom(self._code(owner))
                code = source if ".detach()" in source else f"{source}.detach()"
            case ast.Call(_, [data, *_]) if self._is_array(data) and self._facts.is_tensor(node):
                code = self._back_to_torch(node, data)
            case ast.Call(ast.Attribute(owner, method)) if self._is_array(owner):
                code = self._call(node, method, [owner, *node.args])
            case ast.Call(ast.Attribute(owner, "astype"), [_]) if self.is_numpy(owner):
                code = f"{self._tensor(owner)}.to({self._dtype(node)}).item()"
            case ast.Call(ast.Attribute(owner, "item" | "tolist"), []) if self.is_numpy(owner):
                code = atom(self._code(owner))
            case ast.Call(function) if self._is_numpys(function):
                is_constant = self._facts.is_number(node) and all(map(self._facts.is_static, node.args))
                code = None if is_constant else self._call(node, self._site.resolve(function).__name__, list(node.args))
            case ast.Attribute(owner, "size") if self._is_array(owner):
                code = f"{atom(self._code(owner))}.numel()"
            case ast.Attribute() if self._is_array(node) and not self._is_array(node.value):
                code = f"torch.from_numpy({self._code(node)})"
            case ast.Subscript(owner, index) if self._is_array(owner) and isinstance(node.ctx, ast.Load):
                if "::-1" in ast.unparse(index):
                    raise Decline("torch has no slice with a negative step")
                code = None if self._is_array(node) else f"{self._code(node)}.item()"
            case ast.BinOp(left, _, right) if self._is_array(node) and self._dtype(node) == "torch.float64":
                for side in (left, right):
                    if self._is_array(side) and self._dtype(side) != "torch.float64":
                        self.replace[side] = f"{atom(self._code(side))}.double()"
            case ast.BinOp(left, _, right) if self._facts.is_a(node, numpy.float32 | numpy.float16):
                operands = {side: self._tensor(side, self._dtype(node)) for side in (left, right)}
                code = f"({self._site.code(node, {**self.replace, **operands})}).item()"
            case ast.Compare(left, _, [right]) if self.is_numpy(node):
                self._compare_as_numpy(left, right)
        if code is not None:
            self.replace[node] = code

    def _compare_as_numpy(self, *sides: ast.expr) -> None:
        """Bring both sides to the dtype in which numpy compares them, where torch or Python would choose another."""
        values = [value for side in sides for value in self._facts.values(side)[:1]]
        if len(values) < 2 or not all(each.is_number or each.type is numpy.ndarray for each in values):
            return
        common = _torch_dtype(numpy.result_type(*(each.dtype or each.type() for each in values)))
        for side in sides if "float" in common else ():
            if self._is_array(side):
                self.replace[side] = self._tensor(side, common)
            elif not any(map(self._is_array, sides)) and common != "torch.float64":
                self.replace[side] = f"{self._tensor(side, common)}.item()"

    def _is_numpys(self, function: ast.expr) -> bool:
        found = self._site.resolve(function)
        return isinstance(found, numpy.ufunc) or (
            callable(found) and str(getattr(found, "__module__", "")).startswith("numpy")
        )

    def _back_to_torch(self, call: ast.Call, data: ast.expr) -> str | None:
        site = self._site
        makers = (torch.from_numpy, torch.as_tensor, torch.tensor, torch.Tensor, torch.FloatTensor, torch.LongTensor)
        if not site.calls(call, *makers):
            return None
        code = self._tensor(data, self._dtype(call))
        device = next((each.value for each in call.keywords if each.arg == "device"), None)
        return (
            atom(code) + (f".to({site.code(device)})" if device else "") + ".clone()" * site.calls(call, torch.tensor)
        )

    def _call(self, call: ast.Call, name: str, operands: list[ast.expr]) -> str:
        code = self._array_call(call, _RENAMED.get(name, name), operands)
        is_scalar = self._facts.is_a(call, numpy.generic) and not code.startswith("torch.sym_")
        return f"{atom(code)}.item()" if is_scalar else code

    def _array_call(self, call: ast.Call, name: str, operands: list[ast.expr]) -> str:
        facts = self._facts
        options = {_KEYWORDS.get(each.arg or "", each.arg): self._code(each.value) for each in call.keywords}
        dtype = self._dtype(call) if self.is_numpy(call) else None
        codes = [self._code(each) for each in operands]
        if name in ("astype", "array", "asarray", "float32", "float64", "int32", "int64"):
            return self._tensor(operands[0], dtype) + ".clone()" * (name == "array" and self._is_array(operands[0]))
        if name == "linspace" and (count := argument(call, 2, "num")):
            steps = atom(self._code(count))
            gaps = steps if options.get("endpoint") == "False" else f"torch.sym_max({steps} - 1, 1)"
            first, last = map(atom, codes[:2])
            # In numpy's order of operations, since the result is often truncated.
            places = f"torch.arange({steps}, dtype=torch.float64)"
            values = f"{places} * (torch.scalar_tensor({last} - {first}, dtype=torch.float64) / {gaps}) + {first}"
            if options.get("endpoint") != "False":
                values = f"torch.where({places} == {gaps}, {last}, {values})"
            return f"({values}){'.floor()' * ('int' in str(dtype))}.to({dtype})"
        if name in _WINDOWS:
            angle = (
                f"2 * torch.pi * torch.arange({codes[0]}, dtype=torch.float64) / torch.sym_max({atom(codes[0])} - 1, 1)"
            )
            is_single = f"torch.scalar_tensor({codes[0]}) == 1"
            return f"torch.where({is_single}, 1, {_WINDOWS[name]} - {1 - _WINDOWS[name]:.2f} * ({angle}).cos())"
        if name in ("ceil", "floor") and facts.is_number(operands[0]):
            rounded = f"{atom(codes[0])} // 1" if name == "floor" else f"-(-{atom(codes[0])} // 1)"
            return f"torch.sym_float({rounded})"
        if name == "transpose":
            axes = ", ".join(codes[1:]) or ", ".join(map(str, reversed(range(facts.rank(call) or 0))))
            return f"{atom(codes[0])}.permute({axes})"
        if name in _FACTORIES:
            codes[0] = f"({codes[0]},)" if name == "full" and facts.is_number(operands[0]) else codes[0]
            codes, options["dtype"] = codes[: {"full": 2, "arange": 3, "eye": 2}.get(name, 1)], dtype  # type: ignore[assignment]
        elif name in _ELEMENTWISE:
            codes = [self._tensor(each, None if dtype == "torch.bool" else dtype) for each in operands]
        elif name == "meshgrid":
            options.setdefault("indexing", '"xy"')
        elif name == "flip":
            codes, options = [codes[0], f"({options.get('dim', codes[1] if len(codes) > 1 else 0)},)"], {}
        elif name in ("norm", "sort", "median"):
            return self._ordered(name, codes, options)
        elif name in ("quantile", "percentile") and len(operands) > 1 and options.keys() <= {"dim", "keepdim"}:
            share = self._tensor(operands[1], "torch.float64") + " / 100" * (name == "percentile")
            axes = "".join(f", {each}" for each in (*codes[2:], *map("=".join, options.items())))  # type: ignore[arg-type]
            return f"{atom(codes[0])}.double().quantile({share}{axes}).to({dtype})"
        elif name == "ptp":
            axes = ", ".join([*codes[1:], *(f"{key}={value}" for key, value in options.items())])
            return f"({atom(codes[0])}.amax({axes}) - {atom(codes[0])}.amin({axes}))"
        elif name == "flatnonzero":
            return f"{atom(codes[0])}.flatten().nonzero()[:, 0]"
        elif name == "nonzero":
            return f"{atom(codes[0])}.nonzero(as_tuple=True)"
        elif name == "unique" and len(operands) == 1 and not options:
            return f"{atom(codes[0])}.unique()"
        elif name in _ALIKE:
            if not isinstance(operands[0], ast.List | ast.Tuple) and name not in ("where", "einsum"):
                widened = dtype if name in ("mean", "std", "var", "prod", "sum", "clip") else None
                codes[0] = self._tensor(operands[0], widened)
            if name in ("std", "var"):
                options.setdefault("correction", "0")
            if name in _FLATTENING and len(codes) == 1 and "dim" not in options:
                codes = [f"{atom(codes[0])}.flatten()", "0"]
            if name == "roll" and "dim" in options:
                options["dims"] = options.pop("dim")
        else:
            raise Decline(f"`{ast.unparse(call.func)}` has no entry in the table of torch equivalents")
        rest = [*codes[1:], *(f"{key}={value}" for key, value in options.items())]
        if hasattr(torch.Tensor, name) and name not in ("where", *_FACTORIES):
            return f"{atom(codes[0])}.{name}({', '.join(rest)})"
        return f"torch.{name}({', '.join([codes[0], *rest])})"

    def _ordered(self, name: str, codes: list[str], options: dict[Any, str]) -> str:
        rest = ", ".join([*codes[1:], *(f"{key}={value}" for key, value in options.items())])
        if name == "norm":
            return f"torch.linalg.norm({codes[0]}, {rest})"
        if name == "sort":
            return f"{atom(codes[0])}.sort({rest}).values"
        # numpy's median averages the two middle values. torch's takes the lower, and its midpoint of infinities is NaN.
        middles = (
            f'{atom(codes[0])}.quantile(0.5, {rest}{", " * bool(rest)}interpolation="{x}")' for x in ("lower", "higher")
        )
        return f"(({' + '.join(middles)}) / 2)"
