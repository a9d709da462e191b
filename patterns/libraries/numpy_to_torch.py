from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence

import numpy
import torch

from autofix.analysis.names import bound, loads
from autofix.patterns.libraries import runtime_numbers as numbers
from autofix.patterns.libraries.numpy_calls import Calls
from autofix.patterns.libraries.numpy_receivers import receivers
from autofix.patterns.libraries.numpy_scalars import torch_dtype
from autofix.rewrite.edit import Edit
from autofix.rewrite.pattern import Decline, Example, Pattern
from autofix.rewrite.site import Site, atom
from autofix.rewrite.toolkit import Value

_RUNNING = {"maximum": "cummax", "minimum": "cummin"}


class NumpyToTorch(Pattern):
    """numpy code on tensor values or dynamic sizes becomes the same torch operations.

    Each result keeps the dtype that numpy gave it, float64 included, and `std` and `var` keep numpy's divisor. Values
    that went through numpy stay detached from the gradient, and what numpy copies is copied. A division by 0 gives what
    numpy gives, also between scalars. A function that has no entry in the table is named.

    Why it is right: each entry of the table has numpy's meaning. Every line that reads an array must have run, since a
    line that did not would keep numpy's words and get a tensor. A caller that gets such a value is translated too. If
    any other function computes with one, and torch or Python would differ there, the verdict is `inconclusive`.
    So it is if a builtin such as `pow` has another meaning for numpy's scalars, or if a float32 logarithm, power, sum
    or the like is cut to an integer, since numpy and torch differ in its last bit. The same holds if a dtype depends on
    whether a Python number is an integer or a float, if a sum or product of unsigned integers may wrap around in
    uint64, or if arithmetic follows a choice between a narrow scalar and a wider number.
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
        lists = (use for name in bound(site.header(site.statement)) for use in site.reads_of(name))
        readers = [site.parents[use] for use in lists if site.facts.is_a(use, list)]
        if not any(isinstance(x, ast.expr) and translator.is_numpy(x) for x in (*site.nearby(ast.expr), *readers)):
            return
        if not (new := translator.translated()):
            return
        edit = site.edit("numpy operations become torch operations")
        edit.doubts += translator.doubts
        # A caller is translated along. Any other function may also serve code that keeps its arrays.
        for receiver, is_caller in receivers(site).items():
            theirs = (other := _Translator(receiver)).translated()
            if is_caller:
                new |= theirs
                edit.doubts += other.doubts
            elif found := next(iter(other.doubts), "") or other.first_operator(theirs):
                edit.doubts.append(f"`{receiver.function.name}` gets tensors and numbers in place of numpy's: {found}")
        yield edit.replace_all(new)


class _Translator(Calls):
    """Arrays become tensors, and numpy's scalars Python numbers."""

    def translated(self) -> dict[ast.AST, str]:
        """Return the new code for the whole function."""
        site = self._site
        arrays = {name.id for name in site.everywhere(ast.Name) if self.is_numpy(name)}
        arrays |= {name for each in site.everywhere(ast.Assign) if self.is_numpy(each.value) for name in bound(each)}
        for use in (each for each in loads(site.function.body) if each.id in arrays and not site.facts.values(each)):
            if not site.facts.reached(site.statement_of(use)) or not site.runs_once(use):
                raise Decline(f"`{ast.unparse(site.parents[use])}` reads an array, and no input ran it")
        for node in sorted(site.everywhere(ast.expr), key=lambda node: len(ast.dump(node))):
            if self._asks_for_type(node):
                raise Decline(f"`{ast.unparse(site.parents[node])}` would get another answer from a tensor or a number")
            if isinstance(node, ast.Subscript) and self._is_array(node.value):
                self._index_as_numpy(node.slice)
            if code := self._of_call(node) if isinstance(node, ast.Call) else self._of_operator(node):
                self.replace[node] = code
            else:
                self.doubt_python(node)
            self.doubt_last_bit(node)
            self.doubt_dtype(node)
            self.doubt_unsigned(node)
            self.doubt_choice(node)
            if self._may_overlap_target(node):
                self.replace[node] = f"{atom(self._code(node))}.clone()"
            if self.is_taken_apart(node):
                self.replace[node] = f"{atom(self._code(node))}.tolist()"
        for update in site.everywhere(ast.AugAssign):
            self.doubt_unsigned(update)
        updates = {each: code for each in site.everywhere(ast.AugAssign) if (code := self.update(each))}
        return dict([*self.replace.items(), *updates.items()])

    def _index_as_numpy(self, index: ast.expr) -> None:
        """Respell an index that torch reads otherwise.

        numpy counts the integer in `a[0, :, picks]` as an array, and so puts that axis first. torch takes a list of
        lists for a tuple.
        """
        if isinstance(index, ast.Tuple):
            apart = _integers_apart([next(iter(self._facts.values(each)), None) for each in index.elts])
            for part in (index.elts[place] for place in apart):
                self.replace[part] = f"torch.full((1,), {self._number(part)}, dtype=torch.long)"
        elif any(x.type is list and not all(y.is_number for y in x.items) for x in self._facts.values(index)):
            self.replace[index] = f"({self._code(index)},)"
        elif any(value.type is tuple and _integers_apart(value.items) for value in self._facts.values(index)):
            raise Decline(f"torch orders the axes of `{ast.unparse(index)}` otherwise; write it between the brackets")

    def _may_overlap_target(self, node: ast.expr) -> bool:
        """Tell whether it is a view that is written into an array. numpy reads all of it first, and torch does not."""
        match self._site.parents[node]:
            case ast.AugAssign(_, _, value) | ast.Assign([ast.Subscript()], value) if value is node:
                return self._is_array(node) and any(each.is_view for each in self._facts.values(node))
        return False

    def _asks_for_type(self, node: ast.expr) -> bool:
        """Tell whether the code around it reads numpy's class or dtype, other than to pass the dtype on."""
        site, parent = self._site, self._site.parents[node]
        if isinstance(node, ast.Attribute) and node.attr == "dtype" and self._is_array(node.value):
            call = site.parents[parent] if isinstance(parent, ast.keyword) else parent
            is_passed = isinstance(call, ast.Call) and self.is_numpy(call)
            return not is_passed and not self._compares_dtype(parent)
        is_subject = site.calls(parent, isinstance, type, hasattr, torch.is_tensor) and parent.args[:1] == [node]
        return is_subject and self.is_numpy(node) and not self._stays_numpy(node)

    def _compares_dtype(self, node: ast.AST) -> bool:
        match node:
            case ast.Compare(ast.Attribute(array, "dtype"), [ast.Eq() | ast.NotEq()], [ast.Attribute() as kind]):
                return self._is_array(array) and self._site.resolve(kind) in numpy.sctypeDict.values()
        return False

    def first_operator(self, new: dict[ast.AST, str]) -> str:
        """Name a change that no later blocker would bring about, as a call of one of numpy's functions does."""
        for node in new:
            around = self._site.ancestors(node)
            if not any(isinstance(each, ast.Call) and self._is_numpys(each.func) for each in around):
                return f"`{ast.unparse(node)}` may then mean something else"
        return ""

    def _of_call(self, node: ast.Call) -> str | None:
        code = None
        match node:
            case ast.Call(ast.Attribute(owner, "numpy")) if self._facts.is_tensor(owner):
                source = atom(self._code(owner))
                code = source if ".detach()" in source else f"{source}.detach()"
            case ast.Call(_, [data, *_]) if self._is_array(data) and self._facts.is_tensor(node):
                code = self._back_to_torch(node, data)
            case ast.Call(ast.Attribute(owner, "sort")) if self._is_array(owner):
                raise Decline("an array's `sort` works in place, and a tensor's does not")
            case ast.Call(ast.Attribute(owner, method)) if self._is_array(owner):
                code = self._call(node, method, [owner, *node.args])
            case ast.Call(ast.Attribute(owner, "astype"), [_]) if self.is_numpy(owner):
                code = f"{self._tensor(owner)}.to({self._dtype(node)}).item()"
            case ast.Call(ast.Attribute(owner, "item" | "tolist"), []) if self.is_numpy(owner):
                code = atom(self._code(owner))
            case ast.Call(_, [whole]) if self._site.calls(node, min, max, sum) and self._is_array(whole):
                code = None if self._is_array(node) else f"{self._code(node)}.item()"
            case ast.Call(_, [number]) if self._site.calls(node, abs) and self._may_wrap(node):
                code = f"{self._tensor(number)}.abs().item()" if self._facts.is_a(node, numpy.signedinteger) else None
            case ast.Call(_, [_, divisor]) if self._site.calls(node, divmod) and any(map(self.is_numpy, node.args)):
                self.doubt_division(node, divisor)
            case ast.Call(_, [number, ast.Constant(int(digits))], []) if self._rounds_floats(node, digits):
                code = f"(({self._tensor(number)} * {10**digits}).round() / {10**digits}).item()"  # as numpy rounds
            case ast.Call(ast.Attribute(owner, "accumulate")) if self._is_numpys(owner):
                name = self._site.resolve(owner).__name__
                code = self._call(node, _RUNNING.get(name, "accumulate"), list(node.args))
            case ast.Call(function) if self._is_numpys(function):
                is_constant = self._facts.is_number(node) and all(map(self._facts.is_static, node.args))
                code = None if is_constant else self._call(node, self._site.resolve(function).__name__, list(node.args))
        return code

    def _rounds_floats(self, call: ast.Call, digits: int) -> bool:
        is_scalar = self._facts.is_a(call, numpy.float32 | numpy.float64) and not self._stays_numpy(call)
        return is_scalar and self._site.calls(call, round) and digits < 10

    def _of_operator(self, node: ast.expr) -> str | None:
        code = None
        match node:
            case ast.Attribute(owner, "size") if self._is_array(owner):
                code = f"{atom(self._code(owner))}.numel()"
            case ast.Attribute() if self._is_array(node) and not self._is_array(node.value):
                code = f"torch.from_numpy({self._code(node)})"
            case ast.Subscript(owner, index) if self._is_array(owner) and isinstance(node.ctx, ast.Load):
                if "::-1" in ast.unparse(index):
                    return self.reversed_slice(node)
                code = None if self._is_array(node) else f"{self._code(node)}.item()"
            case ast.BinOp(left, ast.FloorDiv() | ast.Mod() as op, right) if self._may_divide_integers_by_0(node):
                helper = numbers._whole_quotient if isinstance(op, ast.FloorDiv) else numbers._whole_remainder
                both = ", ".join(self._tensor(side, self._dtype(node)) for side in (left, right))
                code = f"{self._site.helper(helper)}({both})" + ".item()" * (not self._is_array(node))
            case ast.BinOp(left, op, right) if self._is_array(node):
                if self._dtype(node) == "torch.float64":
                    self._widen(left, right)
                else:
                    self._match_scalars(self._dtype(node), left, right)
                if isinstance(op, ast.Div) and self._facts.is_number(left) and ast.unparse(left) not in ("1", "1.0"):
                    # torch would multiply a number by the reciprocal, which rounds twice.
                    self.replace[left] = self._tensor(left, self._dtype(node))
            case ast.UnaryOp() if self._facts.is_a(node, numpy.generic):
                code = self._of_sign(node)
            case ast.BinOp(left, _, right) if self._differs_in_python(node):
                operands = {side: self._tensor(side, self._dtype(node)) for side in (left, right)}
                code = f"({self._site.code(node, {**self.replace, **operands})}).item()"
            case ast.Compare(ast.Attribute(array) as left, _, [right]) if self._compares_dtype(node):
                # A global array stays one.
                self.replace |= {left: f"torch.as_tensor({self._code(array)}).dtype", right: self._code(right)}
            case ast.Compare(left, _, rights) if any(map(self.is_numpy, (left, *rights))):
                for pair in zip([left, *rights], rights):
                    self._compare_as_numpy(*pair)
        return code

    def _of_sign(self, node: ast.UnaryOp) -> str | None:
        """Return the code for `-x` or `~x` that gives a scalar, where Python's numbers would differ."""
        if self._is_array(node.operand):
            return f"({self._code(node)}).item()"
        if self._may_wrap(node) and not isinstance(node.op, ast.UAdd):
            return f"({self._site.code(node, {node.operand: atom(self._tensor(node.operand))})}).item()"
        is_negated = isinstance(node.op, ast.Invert) and self._facts.is_a(node, numpy.bool_)
        return f"torch.sym_not({self._code(node.operand)})" if is_negated else None

    def _compare_as_numpy(self, *sides: ast.expr) -> None:
        """Bring both sides to the dtype in which numpy compares them, where torch or Python would choose another."""
        # numpy compares with each item of a list. To a tensor, a list is only some other object.
        for side in (each for each in sides if self._facts.is_a(each, list | tuple | range)):
            if self._is_array(self._site.parents[side]):
                self.replace[side] = f"{self._site.helper(numbers._as_array)}({self._code(side)})"
        values = [value for side in sides for value in self._facts.values(side)[:1]]
        if len(values) < 2 or not all(each.is_number or each.type is numpy.ndarray for each in values):
            return
        common = torch_dtype(numpy.result_type(*(each.dtype or each.type() for each in values)))
        if "int" in common and not all(self._fits(side, common) for side in sides):
            # torch would wrap the number into a narrow array's dtype.
            self.replace |= {side: self._tensor(side, "torch.int64") for side in sides if self._is_array(side)}
        for side in sides if "float" in common else ():
            if self._is_array(side):
                self.replace[side] = self._tensor(side, common)
            elif not any(map(self._is_array, sides)) and common != "torch.float64":
                self.replace[side] = f"{self._tensor(side, common)}.item()"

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


def _integers_apart(index: Sequence[Value | None]) -> list[int]:
    """Return the places of the integers, if the index holds an array too and a slice stands among them."""
    known = {place: each for place, each in enumerate(index) if each}
    integers = [place for place, each in known.items() if each.is_number or each.shape == ()]
    arrays = [place for place, each in known.items() if each.shape or each.length is not None]
    both = integers + arrays
    return integers if arrays and max(both) - min(both) >= len(both) else []
