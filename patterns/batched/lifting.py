"""Runs code for which the evaluator has no rule on all iterations: as it stands, on packed rows, or under `vmap`."""

from __future__ import annotations

import ast
from collections.abc import Mapping
from typing import TYPE_CHECKING

from autofix.analysis.names import loads
from autofix.analysis.rows import ConvolutionTracker, RowTracker
from autofix.patterns.batched import runtime
from autofix.patterns.batched.program import Batched, Level
from autofix.patterns.batched.tracing import needs_full_width, promotes_alike, takes_any_count, takes_any_rank
from autofix.patterns.ragged.pieces import require_independent_rows
from autofix.rewrite.pattern import Decline
from autofix.rewrite.site import atom

if TYPE_CHECKING:
    from autofix.patterns.batched.evaluator import Evaluator

Leaves = dict[ast.expr, Batched]
"""The largest parts of an expression that a rule has evaluated."""
_POINTWISE = ("sigmoid", "tanh", "exp", "relu", "abs", "neg", "sqrt", "square", "log", "float", "double", "detach")


class Lifter:
    def __init__(self, evaluator: Evaluator) -> None:
        self._evaluator, self._program = evaluator, evaluator.program
        self._site, self._facts = evaluator.site, evaluator.facts
        self.full_windows: set[ast.Subscript] = set()
        """The slices on which the original raises unless they have their full width."""
        self.items: dict[ast.expr, int] = {}
        """The calls that stand for one item of their result."""
        self._traced: dict[tuple[ast.expr, str], Batched] = {}
        self._is_squeezed = False
        """Whether a packed vector may stand for a scalar, in an iteration that has a single row."""

    def lifted(self, node: ast.expr, leaves: Leaves) -> Batched:
        if node in leaves:
            return leaves[node]
        if level_of(leaves) is Level.EACH:
            return self._for_each(node, leaves)
        code = self.code(node, {leaf: atom(value.code) for leaf, value in leaves.items()})
        if level_of(leaves) is Level.SAME:
            return Batched(code, Level.SAME)
        if (node, code) not in self._traced:
            self._traced[node, code] = self._on_packed_rows(node, leaves, code)
        return self._traced[node, code]

    def code(self, node: ast.expr, new: Mapping[ast.expr, str]) -> str:
        return self._site.code(node, {**self._evaluator.renamed, **new}) + (
            f"[{self.items[node]}]" if node in self.items else ""
        )

    def _apart(self, node: ast.expr, leaves: Leaves) -> tuple[str, dict[str, Batched]]:
        """Return the expression as a function of variables, and the value of each variable."""
        names: dict[Batched, str] = {}
        for leaf, value in leaves.items():
            if value.level is not Level.SAME and value not in names:
                own = leaf.id if isinstance(leaf, ast.Name) else "window" if value.window else "item"
                names[value] = (
                    own
                    if own
                    not in [*names.values(), *(each.id for each in loads(node) if each.id not in self._evaluator.names)]
                    else f"{own}_{len(names) + 1}"
                )
        code = self.code(node, {leaf: names.get(value) or atom(value.code) for leaf, value in leaves.items()})
        return code, {name: value for value, name in names.items()}

    def _on_packed_rows(self, node: ast.expr, leaves: Leaves, whole: str) -> Batched:
        """Evaluate code that keeps the rows. `whole` is that code on the packed tensors."""
        code, given = self._apart(node, leaves)
        pieces, why = {name: (value.code, value.axis) for name, value in given.items()}, None
        cuts = [value.cut for value in given.values() if value.cut]
        sizes = [[each.shape for each in self._facts.values(part)] for part in (node, *leaves)]
        for axis in range(self._facts.rank(node) or 0):
            pairs = ((leaves[leaf].axis, shapes) for leaf, shapes in zip(leaves, sizes[1:]) if all(shapes))
            if not any([x and x[axis] for x in sizes[0]] == [x and x[at] for x in shapes] for at, shapes in pairs):
                continue
            for tracker in (RowTracker, ConvolutionTracker)[: 1 + bool(cuts)]:
                try:
                    self._is_squeezed = require_independent_rows(
                        self._site, self._program.scopes, f"result = {code}", pieces, axis, tracker, self._is_squeezed
                    )
                except Decline as reason:
                    why = why or reason
                    continue
                cut = self._program.common(node, cuts) if cuts else None
                if cut and tracker is ConvolutionTracker:
                    arguments = [f"lambda {', '.join(given)}: {code}", cut.owners, f"{cut.lengths}.shape[0]"]
                    arguments += [value.code for value in given.values()]
                    call = f"{self._site.helper(runtime._convolving_apart)}({', '.join(arguments)})"
                    whole = self._program.bind(call, "convolved")
                return Batched(whole, Level.PACKED, axis, cut=cut)
        raise why or Decline(f"`{ast.unparse(node)}` does not keep the rows")

    def _for_each(self, node: ast.expr, leaves: Leaves, may_divide: bool = True) -> Batched:
        """Evaluate code that sees one iteration's tensors, of one shape for all."""
        if not self._facts.is_tensor(node):
            raise Decline(f"`{ast.unparse(node)}` gives something other than a tensor")
        if numbers := [leaf for leaf, value in leaves.items() if value.is_number]:
            raise Decline(f"`{ast.unparse(numbers[0])}` is a Python number that differs between iterations")
        code, given = self._apart(node, leaves)
        self._note_full_windows(code, given)
        if direct := self._direct(node, leaves):
            return Batched(direct, Level.EACH)
        mapped, scope = f"torch.vmap(lambda {', '.join(given)}: {code})", self._scope_with(given)
        if takes_any_count(self._site, scope, call := f"{mapped}({', '.join(given)})", list(given)):
            if not promotes_alike(self._site, scope, code, call, list(given)):
                raise Decline(f"`{ast.unparse(node)}` takes a 0-d tensor, which `vmap` promotes otherwise")
            return Batched(f"{mapped}({', '.join(value.code for value in given.values())})", Level.EACH)
        operands = [each for each in _operands(node) if self._evaluator.depends(each)]
        if may_divide and any(each not in leaves for each in operands):
            return self._for_each(node, {each: self._evaluator.value(each) for each in operands}, may_divide=False)
        if isinstance(node, ast.Call) and takes_any_rank(self._facts.constant(node.func)) and len(given) == 1:
            direct = self.code(node, {leaf: value.code for leaf, value in leaves.items()})
            return Batched(direct, Level.EACH)
        return self._in_the_batch_axis(node, leaves)

    def _in_the_batch_axis(self, node: ast.expr, leaves: Leaves) -> Batched:
        """Evaluate code that treats each entry of its first axis alone, with the iterations merged into that axis."""
        batches = {leaf: value for leaf, value in leaves.items() if value.level is Level.EACH}
        mixes = Decline(f"`{ast.unparse(node)}` does not take a batch of iterations")
        if len({tuple(x.shape and x.shape[0] for x in self._facts.values(each)) for each in (node, *batches)}) > 1:
            raise mixes
        is_single = self._facts.always(node, lambda x: x.shape and x.shape[0] == 1)
        codes = {leaf: x.code if is_single else self._program.bind(x.code, "batches") for leaf, x in batches.items()}
        merge = "squeeze(1)" if is_single else "flatten(0, 1)"
        rows = self.lifted(node, leaves | {x: Batched(f"{atom(codes[x])}.{merge}", Level.PACKED) for x in codes})
        if rows.axis:
            raise mixes
        split = "unsqueeze(1)" if is_single else f"unflatten(0, {next(iter(codes.values()))}.shape[:2])"
        return Batched(f"{atom(rows.code)}.{split}", Level.EACH)

    def _direct(self, node: ast.expr, leaves: Leaves) -> str | None:
        """Return the code as it stands, if it is elementwise and so means the same with one more axis in front."""
        if node in leaves or not self._evaluator.depends(node):
            return leaves[node].code if node in leaves else self.code(node, {})
        match node:
            case ast.Call(_, [_] | [], []) if (call := self._site.operation(node, *_POINTWISE)) and len(call.args) == 1:
                operands = call.args
            case ast.BinOp(left, ast.Add() | ast.Sub() | ast.Mult() | ast.Div() | ast.Pow(), right):
                operands = [left, right]
            case _:
                return None
        new, rank, tensors = {}, self._facts.rank(node), [each for each in operands if self._facts.is_tensor(each)]
        for operand in operands:
            if (code := self._direct(operand, leaves)) is None:
                return None
            is_batch = level_of(self._evaluator.leaves(operand)) is Level.EACH
            missing = (rank or 0) - (self._facts.rank(operand) or 0) if is_batch else 0
            new[operand] = (
                f"{atom(code)}[:{', None' * missing}]" if missing else atom(code) if operand in leaves else code
            )
        # A 0-d tensor takes the other's dtype, and would not with an axis.
        return self.code(node, new) if rank is not None and len({*map(self._facts.dtype, tensors)}) == 1 else None

    def _scope_with(self, given: Mapping[str, Batched], suffix: str = "") -> dict[str, object]:
        codes = ", ".join(atom(value.code) + suffix for value in given.values())
        return self._site.run(f"{', '.join(given)}, = {codes},", self._program.scopes[0])

    def _note_full_windows(self, code: str, given: Mapping[str, Batched]) -> None:
        windows = {name: value for name, value in given.items() if value.window}
        if len(windows) == 1 and len(self._scope_with(given)[name := next(iter(windows))]):  # type: ignore[arg-type]
            value = windows[name]
            if value.window and needs_full_width(self._site, self._scope_with(given, "[0]"), code, name, value.axis):
                self.full_windows.add(value.window)


def level_of(leaves: Leaves) -> Level:
    return max((value.level for value in leaves.values()), default=Level.SAME)


def _operands(node: ast.expr) -> list[ast.expr]:
    if not isinstance(node, ast.Call):
        return [each for each in ast.iter_child_nodes(node) if isinstance(each, ast.expr)]
    owner = [node.func.value] if isinstance(node.func, ast.Attribute) else []
    return [*owner, *node.args, *(each.value for each in node.keywords)]
