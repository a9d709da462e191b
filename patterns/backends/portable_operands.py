from __future__ import annotations

import ast
import math
from collections.abc import Iterator
from typing import Any

import torch

from autofix.analysis.names import argument
from autofix.patterns.backends import runtime, runtime_layers
from autofix.patterns.branches import runtime as branches
from autofix.patterns.branches.predicates import Predicates
from autofix.patterns.ragged.resolver import Resolver
from autofix.rewrite.edit import Edit
from autofix.rewrite.pattern import Example, Kind, Pattern
from autofix.rewrite.site import Site, atom

_DIVISIONS = ("remainder", "fmod", "floor_divide", "div")
_EXACT_OPERATORS: dict[type, Any] = {ast.FloorDiv: runtime._floor_divide, ast.Mod: runtime._remainder}
_EXACT_CALLS: dict[str, Any] = {
    "atan2": runtime._atan2,
    "arctan2": runtime._atan2,
    "floor_divide": runtime._floor_divide,
    "div": runtime._floor_divide,
    "divide": runtime._floor_divide,
    "remainder": runtime._remainder,
}


class PortableOperands(Pattern):
    """An operand that a back end cannot take is given in a form that it can, with the same value.

    A divisor and the predicate of `torch.cond` become tensors, a negative index on a dynamic axis counts from the
    front through `narrow`, and a number assigned through a mask uses `masked_fill_`. The source of a `copy_` is
    expanded to its shape. Python floats on their way to an integer or a comparison are computed as float64 tensors,
    where ONNX would use float32. `atan2`, and `//` and `%` by a fraction, are spelled out, since ONNX gives them
    another meaning. An integer divisor of zero becomes 1, for when there is nothing to divide. A row that is all
    padding in `nn.MultiheadAttention` gets torch's result, and not NaN. For ONNX, `//` of an integer that may be
    negative rounds down, and `mean`, `var`, `std` and `any` of a selection give torch's result if it is empty.

    Why it is right: each form denotes the same value, with the same dtype.
    """

    name = "portable-operands"
    rank = 111
    kinds = (Kind.TARGET,)
    examples = (
        Example(
            """
            def forward(self, x, ids):
                return x[ids % x.shape[0]]
            """,
            "torch.randn(5, 4), torch.tensor([7, 2, 11])",
            "({0: n}, {0: m})",
            target="onnx",
        ),
        Example(
            """
            def forward(self, x, ids):
                y = x - x[-1]
                y[y < 0] = 0
                return y, ids // 3
            """,
            "torch.randn(5, 4), torch.tensor([7, 2, 11])",
            "({0: n}, {0: m})",
            target="tvm",
        ),
        Example(
            """
            def forward(self, x):
                share = x.shape[0] * 10 * 0.7
                return x * math.floor(share)
            """,
            "torch.randn(5, 4)",
            "({0: n},)",
            target="onnx",
        ),
        Example(
            """
            def forward(self, x):
                return x[:, -1] % 2
            """,
            "torch.randn(5, 4)",
            "({0: n},)",
            target="onnx",
            matches=False,
        ),
    )
    after = """
        def forward(self, x, ids):
            return x[ids % torch.full((), x.shape[0], dtype=torch.long)]
        """

    def rewrite(self, site: Site) -> Iterator[Edit]:
        if not site.is_innermost:
            return
        match site.statement:
            case ast.Assign([ast.Subscript(owner, mask)], value) if site.facts.dtype(
                mask
            ) == torch.bool and site.facts.is_number(value):
                spread = ", None" * ((site.facts.rank(owner) or 0) - (site.facts.rank(mask) or 0))
                flags = f"{site.atom(mask)}[...{spread}]" if spread else site.code(mask)
                code = f"{site.atom(owner)}.masked_fill_({flags}, {site.code(value)})"
                edit = site.edit("the assignment through a mask becomes `masked_fill_`")
                yield edit.replace_statements(site.statement, site.statement, code)
        for form in (
            _divisor,
            _index,
            _predicate,
            _rounded_float,
            _compared_float,
            _exact_operator,
            _copied,
            _zero_divisor,
            _padded_rows,
            _negative_quotient,
            _empty_reduction,
        ):
            # All of the function's, since each iteration costs a build.
            nodes = sorted(
                [*site.everywhere(ast.expr), *site.everywhere(ast.AugAssign)], key=lambda n: len(ast.dump(n))
            )
            found = {node: change for node in nodes if (change := form(site, node))}
            blocked = [node for node in found if node in (site.statement, *site.header(site.statement))]
            if blocked := blocked or [*found] * (form is _zero_divisor):  # a node of a loop's body has the loop's line
                edit = site.edit(f"`{ast.unparse(found[blocked[0]][0])}` is given in a form that the back end takes")
                for operand, code in found.values():
                    edit.replace(operand, code)
                yield edit


def _divisor(site: Site, node: Any) -> tuple[ast.expr, str] | None:
    facts = site.facts
    match node:
        case ast.BinOp(left, ast.Mod() | ast.FloorDiv(), right):
            is_tensor = facts.is_tensor(left)
        case ast.AugAssign(ast.Name(name) as left, ast.Mod() | ast.FloorDiv(), right):
            is_tensor = any(isinstance(scope.get(name), torch.Tensor) for scope in site.scopes(node))
        case ast.Call() if (call := site.operation(node, *_DIVISIONS)) and len(call.args) > 1:
            (left, right), is_tensor = call.args[:2], facts.is_tensor(call.args[0])
        case _:
            return None
    if not is_tensor or not facts.is_a(right, int):
        return None
    if facts.is_static(right) and facts.values(left) and not facts.is_integral(left):
        return None
    # A 0-d integer tensor leaves the result's dtype alone, as a Python int does.
    dtype = f"{site.atom(left)}.dtype" if facts.rank(left) == 0 else "torch.long"
    return right, f"torch.full((), {site.code(right)}, dtype={dtype})"


def _index(site: Site, node: Any) -> tuple[ast.expr, str] | None:
    if not isinstance(node, ast.Subscript) or not site.facts.is_tensor(node.value):
        return None
    parts = node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]
    parts = [part for part in parts if ast.unparse(part) != "None"]
    ellipsis = next((place for place, part in enumerate(parts) if ast.unparse(part) == "..."), len(parts))
    for place, part in enumerate(parts):
        dim, index = place if place < ellipsis else place - len(parts), site.facts.constant(part)
        if isinstance(index, int) and index < 0 and site.facts.length_varies(node.value, dim):
            start = f"{site.atom(node.value)}.shape[{dim}] + {site.atom(part)}".replace("+ (-1)", "- 1")
            narrowed = f"{site.atom(node.value)}.narrow({dim}, {start}, 1)"
            return node, site.code(node, {node.value: narrowed, part: "0"})
    return None


def _predicate(site: Site, node: Any) -> tuple[ast.expr, str] | None:
    if not isinstance(node, ast.Call):
        return None
    is_branch = site.calls(node, torch.cond) or ast.unparse(node.func) == site.helper(branches._cond)
    test = argument(node, 0, "pred") if is_branch else None
    return (test, Predicates(site).of(test).as_tensor()) if test and not site.facts.is_tensor(test) else None


def _rounded_float(site: Site, node: Any) -> tuple[ast.expr, str] | None:
    methods: dict[Any, str] = {torch.sym_int: "", math.trunc: "", math.floor: ".floor()", math.ceil: ".ceil()"}
    methods[round] = ".round()"
    if not site.calls(node, *methods) or len(node.args) != 1 or site.statement_of(node) is not site.statement:
        return None
    if not site.facts.is_a(node.args[0], float) or site.facts.is_static(node.args[0]):
        return None
    resolver = Resolver(site, site.statement)
    code = f"{_in_float64(resolver, node.args[0])}{methods[site.resolve(node.func)]}.long().item()"
    return None if any(resolver.snapshots()) else (node, code)


def _compared_float(site: Site, node: Any) -> tuple[ast.expr, str] | None:
    if not isinstance(node, ast.Compare) or len(node.ops) > 1 or site.statement_of(node) is not site.statement:
        return None
    facts, resolver, sides = site.facts, Resolver(site, site.statement), [node.left, *node.comparators]
    if site.suite.target.name != "onnx" or not any(_is_traced_float(site, side) for side in sides):
        return None
    numbers = {side: _in_float64(resolver, side) for side in sides if facts.is_number(side)}
    if len(numbers) == 2:
        code = f"({site.code(node, numbers)}).item()"
    elif dtype := next(facts.dtype(side) for side in sides if side not in numbers):
        # torch compares a tensor with a Python float in the tensor's dtype, or for integers in the default one.
        dtype = dtype if dtype.is_floating_point else torch.get_default_dtype()
        code = site.code(
            node, {side: code + f".to({dtype})" * (dtype != torch.float64) for side, code in numbers.items()}
        )
    else:
        return None
    return None if any(resolver.snapshots()) else (node, code)


def _is_traced_float(site: Site, node: ast.expr) -> bool:
    return site.facts.is_a(node, float) and not site.facts.is_static(node)


def _in_float64(resolver: Resolver, node: ast.expr) -> str:
    site = resolver.site
    match node:
        case ast.BinOp(left, _, right) if _is_traced_float(site, node):
            return atom(site.code(node, {side: _in_float64(resolver, side) for side in (left, right)}))
        case ast.Call(ast.Attribute(owner, "item"), []):
            return f"{atom(resolver.code(owner))}.double()"
        case ast.Call(_, [inner]) if site.calls(node, torch.sym_float):
            return _in_float64(resolver, inner)
        case ast.Name() if _is_traced_float(site, node) and isinstance(found := resolver.definition(node), ast.Assign):
            return _in_float64(resolver, found.value)
    # A number in the graph would be stored in float32; a constant tensor is stored as it is.
    maker = "tensor" if site.facts.is_static(node) else "scalar_tensor"
    return f"torch.{maker}({resolver.code(node)}, dtype=torch.float64)"


def _exact_operator(site: Site, node: Any) -> tuple[ast.expr, str] | None:
    if site.suite.target.name != "onnx":
        return None
    if isinstance(node, ast.BinOp) and type(node.op) in _EXACT_OPERATORS:
        function, operands = _EXACT_OPERATORS[type(node.op)], [node.left, node.right]
    elif call := site.operation(node, *_EXACT_CALLS):
        name, options = ast.unparse(call.func), [ast.unparse(each) for each in call.keywords]
        if options != ["rounding_mode='floor'"] * name.startswith("div"):
            return None
        function, operands = _EXACT_CALLS[name], call.args
    else:
        return None
    if not site.facts.is_tensor(operands[0]) or (
        function is not runtime._atan2 and site.facts.is_integral(operands[1])
    ):
        return None
    return node, f"{site.helper(function)}({', '.join(map(site.code, operands))})"


def _copied(site: Site, node: Any) -> tuple[ast.expr, str] | None:
    call = site.operation(node, "copy_") if site.obstacle.operator.startswith("copy") else None
    if not call or len(call.args) < 2:
        return None
    return node, f"{site.helper(runtime._copy)}({', '.join(map(site.code, call.args[:2]))})"


def _zero_divisor(site: Site, node: Any) -> tuple[ast.expr, str] | None:
    """torch raises if it divides any integer by zero, so another divisor in its place changes no result."""
    is_division = isinstance(node, ast.BinOp) and isinstance(node.op, ast.FloorDiv | ast.Mod)
    if not is_division or site.obstacle.operator not in _DIVISIONS or not isinstance(node.right, ast.Name):
        return None
    is_whole = site.facts.is_tensor(node.right) and site.facts.is_integral(node)
    return (node.right, f"({node.right.id} + ({node.right.id} == 0))") if is_whole else None


def _negative_quotient(site: Site, node: Any) -> tuple[ast.expr, str] | None:
    if site.obstacle.operator != "floordiv" or not isinstance(node, ast.BinOp) or not isinstance(node.op, ast.FloorDiv):
        return None
    # Only this statement's: export can show less about a size in the new form.
    if not site.facts.is_a(node, int) or site.facts.is_static(node) or not site.frame.covers(node):
        return None
    return node, f"{site.helper(runtime._floored)}({site.code(node.left)}, {site.code(node.right)})"


def _empty_reduction(site: Site, node: Any) -> tuple[ast.expr, str] | None:
    name = site.obstacle.operator
    call = site.operation(node, name) if name in ("mean", "var", "std", "any") and site.frame.covers(node) else None
    if not call or not call.args or not site.facts.is_tensor(node):
        return None
    operands = [f"torch.{name}", *map(site.code, call.args), *map(ast.unparse, call.keywords)]
    return node, f"{site.helper(runtime._reduced)}({', '.join(operands)})"


def _padded_rows(site: Site, node: Any) -> tuple[ast.expr, str] | None:
    if not isinstance(node, ast.Call) or not site.facts.is_a(node.func, torch.nn.MultiheadAttention) or not node.args:
        return None
    if "attention" not in site.obstacle.operator or not argument(node, 99, "key_padding_mask"):
        return None
    first = {
        node.func: site.helper(runtime_layers._attend),
        node.args[0]: f"{site.code(node.func)}, {site.code(node.args[0])}",
    }
    return node, site.code(node, first)
