"""Follows the traced `forward`, giving each data-dependent size a maximum and a variable with its true value."""

from __future__ import annotations

import ast
import math
from collections import Counter, defaultdict
from collections.abc import Collection
from typing import Any

import sympy
import torch
from torch import nn

from autofix.analysis.names import COMPREHENSIONS, bound
from autofix.patterns.padded import runtime
from autofix.patterns.ragged import runtime as ragged
from autofix.rewrite.edit import Edit
from autofix.rewrite.padding_site import Evaluation, PaddingSite
from autofix.rewrite.pattern import Decline
from autofix.rewrite.site import atom
from autofix.rewrite.toolkit import Mask, call_code, is_dynamic, lines, masks_for, operator_name, shape_of


class Rewriter:
    def __init__(self, site: PaddingSite, declared: Collection[sympy.Symbol]) -> None:
        """In bounds, the `declared` input sizes give way to their maxima, which leave export less to prove."""
        self._declared = declared
        self._site = site
        self._evaluations, self._generator = site.traced
        self._visits = Counter(each.node for each in self._evaluations)
        self._latest: dict[ast.AST, Evaluation] = {}
        self._held: dict[sympy.Basic, str] = {}
        """The variable that holds each true size."""
        self._carried: dict[tuple[ast.AST, int], str] = {}
        self._replace: dict[Any, str] = {}
        self._before: dict[ast.stmt, list[str]] = defaultdict(list)
        self._checks: list[str] = []
        self._maxima: list[str] = []

    def edit(self) -> Edit:
        site = self._site
        for evaluation in self._evaluations:
            self._follow(evaluation)
            self._latest[evaluation.node] = evaluation
        edit, last = site.edit("sizes are padded to fixed maxima, with masks"), site.function.body[-1]
        ending = self._ending(last)
        self._before[site.function.body[1 if ast.get_docstring(site.function) else 0]][:0] = self._maxima
        for statement, code in self._before.items():
            edit.insert_before(statement, lines(*code))
        for node, new in self._replace.items():
            if site.statement_of(node) is not last:
                edit.replace(node, new)
        return edit.replace_statements(last, last, ending)

    def _follow(self, evaluation: Evaluation) -> None:
        site, node = self._site, evaluation.node
        called = ast.unparse(node.func) if isinstance(node, ast.Call) else ""
        producers = {
            site.helper(ragged._repeated): self._repeated,
            site.helper(ragged._pad_segments): self._segments,
            site.helper(ragged._pad_prefixes): self._prefixes,
        }
        if called in producers:
            return producers[called](node, evaluation)
        if called.endswith(".item") and is_dynamic(evaluation.number):
            name = self._true_size(node, evaluation.number, "size", self._code(node.func.value))
            self._replace[node] = self._maximum(evaluation.number, name)
            return None
        names = [operator_name(each) for each in evaluation.operations]
        if "_local_scalar_dense" in names:
            raise Decline(f"`{ast.unparse(node)}` reads a tensor's value inside another function")
        needs = [(each, masks) for each in evaluation.operations if (masks := masks_for(each))]
        if "convolution" in names and any(map(is_dynamic, evaluation.shape[2:])):
            return self._convolution(node, evaluation, needs[0][1] if needs else [])
        if needs:
            call = site.operation(node, called.rpartition(".")[2]) or node
            operand = call.args[0] if called and call.args else None
            if len(needs) > 1 or operand not in self._latest or self._shape(operand) != shape_of(needs[0][0].args[0]):
                raise Decline(f"`{ast.unparse(node)}` needs a mask inside another function")
            self._mask(operand, needs[0][1])
        for operation in (each for each in evaluation.operations if operator_name(each) == "index_put"):
            self._assignment(node, shape_of(operation)[0], operation.args[1][0].meta["val"].dtype)
        return None

    def _code(self, node: ast.expr) -> str:
        return self._site.code(node, self._replace)

    def _shape(self, node: Any) -> list[Any]:
        return self._latest[node].shape

    def _variable(self, size: sympy.Basic) -> str:
        dynamic = list(filter(is_dynamic, size.args))
        if size not in self._held and type(size).__name__ == "Min" and len(dynamic) == 1:  # a slice up to a held size
            limits = (self._generator.named(each, as_code=True) for each in size.args if each not in dynamic)
            return self._variable(dynamic[0]) + "".join(f".clamp(max={limit})" for limit in limits)
        if size not in self._held:
            raise Decline("a padded size is computed in a way that no variable follows")
        return self._held[size]

    def _hoist(self, near: ast.AST, code: str) -> None:
        site, statement = self._site, self._site.statement_of(near)
        path = list(site.ancestors(near))
        if any(isinstance(each, (*COMPREHENSIONS, ast.IfExp, ast.BoolOp)) for each in path[: path.index(statement)]):
            raise Decline(f"`{ast.unparse(near)}` is evaluated under a condition or in a comprehension")
        self._before[statement].append(code)

    def _name_for(self, node: ast.AST, suffix: str) -> str:
        if self._visits[node] > 1:
            raise Decline(f"`{ast.unparse(node)}` makes a padded size in a loop")
        variable = "".join(bound(self._site.statement_of(node))[:1])
        suffix = "count" if variable.endswith("sizes") and suffix == "size" else suffix
        return self._site.fresh(f"{variable}_{suffix}" if variable else suffix)

    def _true_size(self, node: ast.AST, size: sympy.Basic, suffix: str, code: str) -> str:
        name = self._held[size] = self._name_for(node, suffix)
        self._hoist(node, f"{name} = {code}")
        return name

    def _maximum(self, size: sympy.Expr, true_size: str) -> str:
        bounds = self._generator.bounds
        most = bounds.at_maxima(bounds.most(size), self._declared)
        if most.has(sympy.oo) or not size.is_integer:
            raise Decline(f"no maximum for `{true_size}` follows from the input shapes")
        name = self._site.fresh(f"max_{true_size}")
        self._maxima.append(f"{name} = {self._generator.named(most, as_code=True)}")
        self._checks.append(f"{true_size} <= {name}")
        return name

    def _mask(self, operand: Any, masks: list[Mask], variables: dict[int, str] | None = None) -> None:
        code = self._code(operand)
        if self._visits[operand] > 1 and operand in self._replace:
            if variables is None:
                raise Decline(f"`{ast.unparse(operand)}` needs a mask in a loop")
            return
        for mask in masks:
            size = (variables or {}).get(mask.axis) or self._variable(mask.size)
            fill = "" if not mask.fill else f", {_fill_code(mask.fill, self._latest[operand].value.dtype)}"
            code = f"{self._site.helper(runtime._masked)}({code}, {mask.axis}, {size}{fill})"
        self._replace[operand] = code

    def _convolution(self, call: Any, evaluation: Evaluation, masks: list[Mask]) -> None:
        site = self._site
        is_layer = isinstance(call, ast.Call) and site.facts.always(
            call.func, lambda value: value.type in (nn.Conv1d, nn.Conv2d, nn.Conv3d)
        )
        if not is_layer or len(call.args) != 1:
            raise Decline(f"`{ast.unparse(call)}` runs a convolution on padded values inside another function")
        shape, sources, results = self._shape(call.args[0]), {}, {}
        for axis in (axis for axis in range(2, len(shape)) if is_dynamic(shape[axis])):
            sources[axis], results[axis] = self._conv_variables(call, axis, shape[axis], len(shape))
        self._mask(call.args[0], masks, sources)
        for axis, name in results.items():
            self._held = {size: held for size, held in self._held.items() if held != name}
            self._held[evaluation.shape[axis]] = name

    def _conv_variables(self, call: ast.Call, axis: int, size: sympy.Basic, rank: int) -> tuple[str, str]:
        """The variables with the size before and after. In a loop over layers, the second is carried."""
        site, source = self._site, self._variable(size)
        layer, helper = site.code(call.func), site.helper(runtime._conv_size)
        if self._visits[call] == 1:
            result = site.fresh(
                f"{layer.rpartition('.')[2] if layer.rpartition('.')[2].isidentifier() else 'conv'}_size"
            )
            self._hoist(call, f"{result} = {helper}({layer}, {axis - rank}, {source})")
            return source, result
        if (call, axis) not in self._carried:
            loop = next((node for node in site.ancestors(call) if isinstance(node, ast.For)), None)
            if loop is None or self._visits[loop.iter] > 1:
                raise Decline(f"`{ast.unparse(call)}` runs in nested loops")
            result = self._carried[call, axis] = site.fresh("size")
            self._before[loop].append(f"{result} = {source}")
            self._hoist(call, f"{result}_before, {result} = {result}, {helper}({layer}, {axis - rank}, {result})")
        elif source != self._carried[call, axis]:
            raise Decline(f"`{ast.unparse(call)}` does not take the size that its last iteration gave")
        return f"{self._carried[call, axis]}_before", self._carried[call, axis]

    def _assignment(self, statement: Any, size: sympy.Basic, index_type: torch.dtype) -> None:
        if index_type == torch.bool or not is_dynamic(size):
            return
        target = statement.targets[0] if isinstance(statement, ast.Assign) else None
        if not isinstance(target, ast.Subscript) or target.slice not in self._latest:
            raise Decline(f"`{ast.unparse(statement)}` writes to a padded axis by index")
        helper = self._site.helper(runtime._from_front)
        self._replace[target.slice] = f"{helper}({self._code(target.slice)}, {self._variable(size)})"

    def _arguments(self, call: ast.Call, start: int) -> list[str]:
        if len(call.args) > 4 and start or any(each.arg in ("padding_side", None) for each in call.keywords):
            raise Decline("the segments may be padded on the left")
        return [
            *map(self._code, call.args[start:]),
            *(f"{each.arg}={self._code(each.value)}" for each in call.keywords),
        ]

    def _lengths(self, node: ast.expr) -> str:
        """A variable with the lengths, which are zero in their own padding."""
        (count,), code = self._shape(node), self._code(node)
        if is_dynamic(count):
            code = f"{self._site.helper(runtime._masked)}({code}, 0, {self._variable(count)})"
        # The checks read it at the very end, so a variable serves only if nothing rebinds it.
        is_kept = code.isidentifier() and code not in bound(self._site.function.body)
        name = code if is_kept else self._name_for(node, "lengths")
        if not is_kept:
            self._hoist(node, f"{name} = {code}")
        self._checks.append(f"{name}.min() >= 0")
        return name

    def _repeated(self, call: ast.Call, evaluation: Evaluation) -> None:
        if any(map(is_dynamic, self._shape(call.args[0]))):
            raise Decline("a list is built from another of data-dependent length")
        (size,), values, count = evaluation.shape, self._name_for(call, "padded"), self._name_for(call, "count")
        arguments = ", ".join([self._maximum(size, count), *self._arguments(call, 0)])
        self._hoist(call, f"{values}, {count} = {self._site.helper(runtime._fixed_repeated)}({arguments})")
        self._held[size], self._replace[call] = count, values

    def _segments(self, call: ast.Call, evaluation: Evaluation) -> None:
        if any(map(is_dynamic, self._shape(call.args[0]))):
            raise Decline("the packed tensor has a data-dependent size")
        values, lengths = self._code(call.args[0]), self._lengths(call.args[1])
        size = next((size for size in evaluation.shape[:2] if size != self._shape(call.args[1])[0]), None)
        longest = self._true_size(call, size, "longest", f"{lengths}.max()")
        total = self._name_for(call, "is_whole")
        self._hoist(call, f"{total} = {lengths}.sum() == {atom(values)}.shape[0]")
        self._checks.append(total)
        arguments = ", ".join([values, lengths, self._maximum(size, longest), *self._arguments(call, 2)])
        self._replace[call] = f"{self._site.helper(ragged._fixed_segments)}({arguments})"

    def _prefixes(self, call: ast.Call, evaluation: Evaluation) -> None:
        arguments = ", ".join([self._code(call.args[0]), self._lengths(call.args[1]), *self._arguments(call, 2)])
        self._replace[call] = f"{self._site.helper(runtime._fixed_prefixes)}({arguments})"

    def _ending(self, statement: Any) -> str:
        """`return outputs, shapes`."""
        site, setup, checks = self._site, [], self._site.fresh("checks")

        def trees(node: ast.expr) -> tuple[str, str]:
            if isinstance(node, ast.Tuple | ast.List | ast.Dict):
                parts = [trees(part) for part in (node.values if isinstance(node, ast.Dict) else node.elts)]
                first, second = (_container(site, node, [part[half] for part in parts]) for half in (0, 1))
                return first, second
            if node not in self._latest or not isinstance(self._latest[node].value, torch.Tensor):
                raise Decline("`forward` returns something other than tensors in tuples, lists and dicts")
            name = self._code(node)
            if not name.isidentifier():
                setup.append(f"{(name := site.fresh('output'))} = {self._code(node)}")
            sizes = [f"{axis}: {self._variable(n)}" for axis, n in enumerate(self._shape(node)) if is_dynamic(n)]
            arguments = [name, f"{{{', '.join(sizes)}}}", *[checks] * bool(self._checks)]
            return name, f"{site.helper(runtime._true_shape)}({', '.join(arguments)})"

        outputs, shapes = trees(statement.value)
        if self._checks:
            setup.append(call_code(f"{checks} = ", self._checks, brackets="[]"))
        name = site.fresh("shapes")
        return lines(*setup, f"{name} = {shapes}", f"return {outputs}, {name}")


def _container(site: PaddingSite, like: ast.Tuple | ast.List | ast.Dict, parts: list[str]) -> str:
    if isinstance(like, ast.Dict):
        parts = [f"{site.code(key) if key else '**'}: {part}" for key, part in zip(like.keys, parts)]
    if isinstance(like, ast.Tuple) and len(parts) == 1:
        return f"({parts[0]},)"
    return call_code("", parts, 28, {ast.Tuple: "()", ast.List: "[]", ast.Dict: "{}"}[type(like)])


def _fill_code(fill: Any, dtype: torch.dtype) -> str:
    if isinstance(fill, float) and math.isinf(fill):
        return f'float("{fill}")'
    return repr(fill) if fill == 1 else f"torch.iinfo({dtype}).{'max' if fill > 0 else 'min'}"
