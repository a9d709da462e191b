"""Evaluates the operations that pick or pair rows within each iteration's segment of a packed tensor."""

from __future__ import annotations

import ast
from typing import TYPE_CHECKING

import torch

from autofix.analysis.names import argument
from autofix.patterns.batched import runtime
from autofix.patterns.batched.program import Batched, Level
from autofix.patterns.batched.reductions import Reduction, reduced, reduction_of
from autofix.patterns.ragged import runtime as ragged
from autofix.patterns.regions.legal import indexed_axis
from autofix.rewrite.site import atom
from autofix.rewrite.toolkit import LOOP

if TYPE_CHECKING:
    from autofix.patterns.batched.evaluator import Evaluator

WIDEST_OUTER_PRODUCT = 16
"""A product over the rows holds that many times the memory of its larger operand."""


class Within:
    def __init__(self, evaluator: Evaluator) -> None:
        self._evaluator, self._program = evaluator, evaluator.program
        self._site, self._facts = evaluator.site, evaluator.facts

    def value(self, node: ast.expr) -> Batched | None:
        rules = (self._picked, self._counted, self._along_the_rows, self._product, self._reduction)
        return next(filter(None, (rule(node) for rule in rules)), None)

    def _picked(self, node: ast.expr) -> Batched | None:
        """Evaluate `segment[0]`, `segment[-1]` and `segment[1:]`."""
        if not isinstance(node, ast.Subscript) or not (rank := self._facts.rank(node.value)):
            return None
        parts = node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]
        picks = [part for part in parts if ast.unparse(part) not in (":", "...")]
        if len(picks) != 1 or not self._is_basic(pick := picks[0]):
            return None
        whole = self._evaluator.packed(node.value)
        if whole is None or indexed_axis(self._site, parts, pick) % rank != whole.axis:
            return None
        if isinstance(pick, ast.Slice):
            return self._sliced(whole, pick)
        arguments = f"{whole.rows}, {whole.segments.lengths}, {self._evaluator.number(pick)}"
        return Batched(self._program.bind(f"{self._site.helper(runtime._row_of_each)}({arguments})", "row"), Level.EACH)

    def _is_basic(self, part: ast.expr) -> bool:
        if isinstance(part, ast.Slice):
            return part.step is None
        return self._facts.always(part, lambda x: x.type is int or (x.dtype == torch.long and not x.shape))

    def _sliced(self, whole: Batched, cut: ast.Slice) -> Batched:
        old = whole.segments
        front, back = ast.unparse(cut.lower or ast.Constant(0)), cut.upper and ast.unparse(cut.upper)
        if front.isdigit() and (not back or (back[0] == "-" and back[1:].isdigit() and int(back))):
            # In this form `segment[1:]` and `segment[:-1]` have the same lengths by their text.
            new = self._program.pack(f"({old.lengths} - {int(front) - int(back or 0)}).clamp(min=0)")
            places = new.places + f" + {front}" * bool(int(front))
        else:
            new, places = self._evaluator.cuts.ragged(cut, old.lengths)
        return new.holding(f"{atom(whole.rows)}.index_select(0, {old.starts}[{new.owners}] + {places})", whole.axis)

    def _counted(self, node: ast.expr) -> Batched | None:
        """Evaluate `torch.arange(n)`, where each iteration has its own `n`."""
        if not isinstance(node, ast.Call) or not self._site.calls(node, torch.arange) or len(node.args) != 1:
            return None
        if {each.arg for each in node.keywords} - {"device", "dtype"} or not self._is_basic(node.args[0]):
            return None
        count = self._evaluator.value(node.args[0])
        options = {each.arg: self._evaluator.value(each.value) for each in node.keywords}
        if count.level is not Level.EACH or any(each.level is not Level.SAME for each in options.values()):
            return None
        segments, given = self._program.pack(count.code), ", ".join(f"{key}={x.code}" for key, x in options.items())
        return segments.holding(segments.places + f".to({given})" * bool(given))

    def _along_the_rows(self, node: ast.expr) -> Batched | None:
        call = self._site.operation(node, "flip", "cumsum", "cumprod")
        if not call or len(call.args) + len(call.keywords) != 2 or not (dim := argument(call, 1, "dim", "dims")):
            return None
        text, rank = ast.unparse(dim).strip("([,])"), self._facts.rank(call.args[0])
        if not rank or not text.removeprefix("-").isdigit():
            return None
        if (whole := self._evaluator.packed(call.args[0])) is None or int(text) % rank != whole.axis:
            return None
        own, name = whole.segments, ast.unparse(call.func)
        if name == "flip":
            lasts = f"({own.lengths}.cumsum(0) - 1).to({self._program.device})[{own.owners}]"
            return own.holding(f"{atom(whole.rows)}.index_select(0, {lasts} - {own.places})", whole.axis)
        # Padding behind a segment's rows never reaches them.
        if LOOP not in self._site.suite.target.lacks and not self._site.suite.is_padded:
            running = f"{self._site.helper(runtime._running)}(torch.{name}, {whole.rows}, {own.lengths})"
            return own.holding(self._program.bind(running, "running"), whole.axis)
        padded = f"{self._site.helper(ragged._pad_segments)}({whole.rows}, {own.lengths}, batch_first=True)"
        self._program.notes.append(f"`{name}` pads every segment to the longest, which is slow if they differ widely")
        return own.holding(self._program.bind(f"{padded}.{name}(1)[{own.owners}, {own.places}]", "running"), whole.axis)

    def _product(self, node: ast.expr) -> Batched | None:
        """Evaluate `weights @ segment` as a sum over the rows."""
        if isinstance(node, ast.BinOp) and isinstance(node.op, ast.MatMult):
            operands = [node.left, node.right]
        elif (call := self._site.operation(node, "matmul", "mm")) and len(call.args) == 2:
            operands = call.args
        else:
            return None
        ranks = [self._facts.rank(each) or 0 for each in operands]
        if not {*ranks} <= {1, 2} or None in (values := [self._evaluator.packed(each) for each in operands]):
            return None
        left, right = filter(None, values)
        is_narrow = 1 in ranks or any(
            self._facts.always(each, lambda x, axis=axis: x.shape[axis] <= WIDEST_OUTER_PRODUCT)  # type: ignore[misc]
            for axis, each in enumerate(operands)
        )
        if left.axis != ranks[0] - 1 or right.axis or not is_narrow:
            return None
        first = atom(left.rows) + ("" if ranks[1] == 1 else "[:, None]" if ranks[0] == 1 else "[:, :, None]")
        product = f"{first} * {atom(right.rows)}{'[:, None]' * (ranks[0] == 2)}"
        segments = self._program.common(node, [left.segments, right.segments])
        return reduced(self._program, Reduction("sum", operands[1], (0,)), segments.holding(product))

    def _reduction(self, node: ast.expr) -> Batched | None:
        reduction = reduction_of(self._site, node, self._evaluator.value)
        if reduction and (packed := self._evaluator.packed(reduction.operand)):
            return reduced(self._program, reduction, packed) if packed.axis in reduction.axes else None
        return None
