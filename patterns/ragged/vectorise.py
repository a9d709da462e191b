"""Evaluates a loop's arithmetic on numbers for all iterations at once, with Python's own meaning."""

from __future__ import annotations

import ast
import contextlib
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

import torch

from autofix.analysis.names import assigned_values, bound, loads, read
from autofix.patterns.containers import require_plain_lookup
from autofix.patterns.devices import some_device
from autofix.patterns.failures import needs_entries, python_failure
from autofix.patterns.integers.digits import rounded_option
from autofix.patterns.integers.kinds import kinds_of
from autofix.patterns.integers.precision import inexact_cut, mixed_precision
from autofix.patterns.ragged import runtime
from autofix.patterns.ragged.exact_integers import ExactIntegers
from autofix.patterns.ragged.number_calls import NumberCalls, is_cut_short
from autofix.patterns.ragged.promotion import common_cast, may_be_float, require_one_dtype
from autofix.patterns.ragged.representation import Chunks, Counting, Items, Mapped, Packed, Range, Rows, bindings
from autofix.rewrite.pattern import Decline
from autofix.rewrite.site import Site, atom

_OPERATORS: dict[type, str] = {
    ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.FloorDiv: "//", ast.Mod: "%", ast.Pow: "**", ast.Div: "/",
    ast.Eq: "==", ast.NotEq: "!=", ast.Lt: "<", ast.LtE: "<=", ast.Gt: ">", ast.GtE: ">=", ast.RShift: ">>",
    ast.LShift: "<<", ast.BitAnd: "&", ast.BitOr: "|",
}  # fmt: skip
_MOST_MEMBERS = 1024


def both(first: str | None, second: str) -> str:
    return f"{atom(first)} & {atom(second)}" if first else second


class Vectoriser:
    def __init__(self, site: Site, renamed: Mapping[ast.AST, str] | None = None) -> None:
        self._site, self._facts, self._renamed = site, site.facts, renamed or {}
        self.integers = ExactIntegers(site, self)
        self.vectors: dict[str, str | None] = {}
        """Each variable of the loop as a vector with one entry for each iteration; None where it is not a number."""
        self._pieces: dict[str, Packed] = {}
        self._rows: dict[str, Rows] = {}
        self._uniform: set[str] = set()
        """The variables that hold one Python number for all iterations so far."""
        self._flags: set[str] = set()
        """The variables that may hold Python's `bool`."""
        self.guard: str | None = None
        """The iterations in which Python evaluates the code at hand, unless it does in all."""
        self.rounds = ""
        """Some 1-D tensor with one entry for each iteration."""

    def bind(self, target: ast.expr, items: Items, near: ast.AST) -> None:
        pairs = bindings(target, items)
        count, is_uneven = items.length(), items.count().startswith("torch.sym_min")
        for part, source in sorted(pairs, key=lambda pair: isinstance(pair[1], Counting | Range)):
            source = source.packed() if isinstance(source, Chunks) else source
            if isinstance(part, ast.Tuple | ast.List) and isinstance(source, Rows) and source.rank == 2:
                for column, name in enumerate(part.elts):
                    self._bind_name(name, Rows(source.entries(column), 1, 0, source.as_numbers), "", near)
            else:
                self._bind_name(part, source, count, near)
        if is_uneven:
            self.vectors = {name: code and f"{atom(code)}[: {count}]" for name, code in self.vectors.items()}
            self.rounds = f"{atom(self.rounds)}[: {count}]"
            for key, rows in self._rows.items():
                self._rows[key] = replace(rows, tensor=f"{atom(rows.tensor)}[{':, ' * rows.dim}: {count}]")
            for key, piece in self._pieces.items():
                self._pieces[key] = replace(piece, lengths=f"{atom(piece.lengths)}[: {count}]")

    def _bind_name(self, name: ast.expr, source: Items, count: str, near: ast.AST) -> None:
        if not isinstance(name, ast.Name):
            raise Decline(f"`{ast.unparse(name)}` unpacks items that are not rows of numbers")
        vector = None
        self.forget([name.id])
        if isinstance(source, Rows) and source.rank == 1:
            vector = self._as_python_would(source, name)
        elif isinstance(source, Rows):
            self._rows[name.id] = source
        elif isinstance(source, Packed):
            self._pieces[name.id] = source
            self.rounds = self.rounds or source.lengths
        elif isinstance(source, Range | Counting):
            device = f"{atom(self.rounds or some_device(self._site, near))}.device"
            vector = source.item(self._site, f"torch.arange({count}, device={device})")
        elif isinstance(source, Mapped):
            vector = numbers_of(self._site, source)
        self.vectors[name.id] = vector
        self.rounds = self.rounds or vector or ""

    def _as_python_would(self, source: Rows, name: ast.Name) -> str:
        reads = [x for x in self._site.everywhere(ast.Name) if x.id == name.id and isinstance(x.ctx, ast.Load)]
        is_unused = not reads and name in self._site.parents
        return source.tensor if is_unused else self._widened(source, reads, source.tensor)

    def _widened(self, source: Rows, numbers: Sequence[ast.expr], code: str) -> str:
        """Return the code for entries of the source, 64 bits wide if they are Python's numbers."""
        if not source.as_numbers or (dtypes := source.dtypes(self._site)) == {torch.long}:
            return code
        # A read that no input reached shows no kind, and another variable may have the same name.
        seen = {self._facts.only(each, lambda value: value.type) for each in numbers}
        kinds = {float if each.is_floating_point else int for each in dtypes} or seen
        if kinds in ({float}, {int}, {bool}):
            return f"{atom(code)}.{'double' if float in kinds else 'long'}()"
        return f"{self._site.helper(runtime._as_numbers)}({code})"

    def is_vector(self, node: ast.AST) -> bool:
        return any(name.id in self.vectors for name in loads(node))

    def assign(self, targets: Sequence[ast.expr], value: ast.expr, mask: str | None) -> None:
        pairs = [pair for target in targets for pair in self._unpacked(target, value)]
        codes = {name: self._assigned(name, each, mask) for name, each in pairs}
        uniform = {name for name, each in pairs if self.is_uniform(each) and not (mask and name in self.vectors)}
        self._flags |= {name for name, each in pairs if self.is_flag(each)}
        self.forget(bound(targets))
        self.vectors |= codes
        self._uniform |= uniform

    def forget(self, names: Iterable[str]) -> None:
        """Take these variables to hold something unknown, and no longer the row or piece that the loop gave them."""
        for name in names:
            self.vectors[name] = None
            self._uniform.discard(name)
            self._pieces.pop(name, None)
            self._rows.pop(name, None)

    def keep(self, names: Iterable[str]) -> None:
        """Take these variables to hold their values from outside, until an assignment and where one is skipped."""
        for name in names:
            values = [value for use in self._site.reads_of(name) for value in self._facts.values(use)]
            self.forget([name])
            if all(value.is_number for value in values):
                self._uniform.add(name)
            if values and (name in self._uniform or all(value.shape == () for value in values)):
                self.vectors[name] = name
            if any(value.type is bool for value in values):
                self._flags.add(name)

    @contextlib.contextmanager
    def given(self, vectors: dict[str, str]) -> Iterator[None]:
        """Bind the variables of a comprehension, which hide others only while it runs."""
        outer = self.vectors, self._uniform
        self.vectors, self._uniform = self.vectors | vectors, self._uniform - {*vectors}
        yield
        self.vectors, self._uniform = outer

    def repeat(self, rows: str) -> None:
        """Give each vector an entry for each iteration of an inner loop. `rows` are their outer iterations."""
        varied = {name: code for name, code in self.vectors.items() if code and name not in self._uniform}
        self.vectors |= {name: f"{atom(code)}[{rows}]" for name, code in varied.items()}
        self._pieces, self._rows = {}, {}

    def _unpacked(self, target: ast.expr, value: ast.expr) -> list[tuple[str, ast.expr]]:
        """Return each variable of the target whose own value the source spells out, with that value."""
        values: list[ast.expr] = [value]
        if isinstance(target, ast.Tuple):
            if isinstance(value, ast.Call) and self._site.calls(value, divmod):
                values = [ast.BinOp(value.args[0], op, value.args[1]) for op in (ast.FloorDiv(), ast.Mod())]
            else:
                values = value.elts if isinstance(value, ast.Tuple) else []
        names = target.elts if isinstance(target, ast.Tuple) else [target]
        if len(values) != len(names):
            return []
        return [(name.id, each) for name, each in zip(names, values) if isinstance(name, ast.Name)]

    def _assigned(self, name: str, value: ast.expr, mask: str | None) -> str | None:
        """Outside the mask the variable keeps its old value, which must then be known too."""
        code = self.attempt(value, mask)
        if code is None or not mask or name not in self.vectors:
            return code
        for use in self._site.reads_of(name):
            self.require_digits(use, assigned_values(self._site.function.body, name))
        return self.vectors[name] and self._chosen(mask, value, ast.Name(name, ast.Load(), lineno=0))

    def is_uniform(self, node: ast.expr) -> bool:
        is_varied = any(name.id in self.vectors and name.id not in self._uniform for name in loads(node))
        return not is_varied and torch.Tensor not in self.kinds(node)

    def is_varied(self, node: ast.expr) -> bool:
        """Tell whether its code gives a tensor with an entry for each iteration."""
        return self.is_vector(node) and not self.is_uniform(node)

    def kinds(self, node: ast.expr) -> set[type]:
        """Return which of int, float and Tensor the original holds here, also on a line that did not run."""
        return kinds_of(self._site, node)

    def promoted(
        self, *nodes: ast.expr, divides: bool = False, chooses: bool = False, masks: Sequence[str | None] = ()
    ) -> list[str]:
        """Return the operands in the dtype that the original computes in, where torch would choose another."""
        if unknown := [node for node in nodes if not self.kinds(node) and not self.is_vector(node)]:
            raise Decline(f"`{ast.unparse(unknown[0])}` is not known to be an integer, a float or a tensor")
        require_one_dtype(self._site, nodes, [*filter(self.is_varied, nodes)], not (divides or chooses))
        codes = [self.masked(node, mask) for node, mask in itertools.zip_longest(nodes, masks)]
        cast, narrow = common_cast(self._site, nodes, divides, chooses)
        return [
            atom(code) + cast if is_narrow and self.is_varied(node) else code
            for node, code, is_narrow in zip(nodes, codes, narrow)
        ]

    def _chosen(self, test: str, first: ast.expr, second: ast.expr) -> str:
        codes = self.promoted(first, second, chooses=True, masks=(test, f"~{atom(test)}"))
        if self.is_uniform(first) and self.is_uniform(second) and float in self.kinds(first) | self.kinds(second):
            codes[0] = f"torch.scalar_tensor({codes[0]}, dtype=torch.float64)"  # two numbers would give float32
        return f"torch.where({test}, {', '.join(codes)})"

    def is_whole(self, node: ast.expr) -> bool:
        kinds = self.kinds(node)
        return kinds == {int} or (float not in kinds and self._facts.is_integral(node))

    def attempt(self, node: ast.expr, mask: str | None = None) -> str | None:
        try:
            return self.masked(node, mask)
        except Decline:
            return None

    def test(self, node: ast.expr, negate: bool = False, mask: str | None = None) -> str:
        """A boolean tensor."""
        match node:
            case ast.UnaryOp(ast.Not(), operand):
                return self.test(operand, not negate, mask)
            case ast.BoolOp(op, values):
                needs_all, parts = isinstance(op, ast.And) != negate, []
                for value in values:
                    parts.append(atom(self.test(value, negate, mask)))
                    mask = both(mask, parts[-1] if needs_all else f"~{parts[-1]}")
                return (" & " if needs_all else " | ").join(parts)
        code = self.masked(node, mask)
        code = code if isinstance(node, ast.Compare) else f"{atom(code)} != 0"
        if not self._is_tensor(node):
            code = f"torch.scalar_tensor({code}, dtype=torch.bool)"
        return f"~{atom(code)}" if negate else code

    def _is_tensor(self, node: ast.expr) -> bool:
        reads_tensor = any(self._facts.is_tensor(part) and self._facts.rank(part) == 0 for part in ast.walk(node))
        return self.is_varied(node) or (reads_tensor and any(v.is_tensor for v in self._facts.values(node)))

    def masked(self, node: ast.expr, mask: str | None) -> str:
        """Return the value in each iteration. Python computes it only within the `mask`, so nothing else may raise."""
        outer, self.guard = self.guard, both(self.guard, mask) if mask else self.guard
        try:
            return self.code(node)
        finally:
            self.guard = outer

    def guarded(self, node: ast.expr, size: str = "", code: str = "") -> str:
        """Return an index into `size` or a whole divisor, with a harmless one where Python does not use it."""
        code = code or self.code(node)
        is_shared = not self.is_vector(node) or self.is_uniform(node)
        if is_shared and (size or not self._facts.follows_data(node)):
            return code
        if is_cut_short(self._site, node):
            code = atom(code)  # the original raises on any other that comes before it stops
            return f"{code}.clamp(-{size}, {size} - 1)" if size else f"{code} + ({code} == 0)"
        return f"torch.where({self.guard}, {code}, {int(not size)})" if self.guard else code

    def is_flag(self, node: ast.expr) -> bool:
        """Tell whether the original may hold Python's `bool` here, also on a line that did not run."""
        if values := self._facts.values(node):
            return any(value.type is bool for value in values)
        match node:
            case ast.Compare(left, _, rights):
                return not any(torch.Tensor in self.kinds(side) for side in (left, *rights))
            case ast.BinOp(first, ast.BitAnd() | ast.BitOr(), second) | ast.IfExp(_, first, second):
                return self.is_flag(first) and self.is_flag(second)
            case ast.BoolOp(_, parts) | ast.Call(ast.Name("min" | "max"), parts):
                return all(map(self.is_flag, parts))
        return isinstance(node, ast.Name) and node.id in self._flags

    def _compared(self, node: ast.Compare) -> str:
        """Python leaves a chain at the first link that is false, and computes no operand after it."""
        parts: list[str] = []
        masks: list[str | None] = [None, None]
        for left, op, right in zip([node.left, *node.comparators], node.ops, node.comparators):
            a, b = map(atom, self.promoted(left, right, masks=masks[-2:]))
            parts.append(f"{a} {_OPERATORS[type(op)]} {b}")
            is_tensor = not (self.is_uniform(left) and self.is_uniform(right))
            masks.append(both(masks[-1], parts[-1] if is_tensor else f"torch.scalar_tensor({parts[-1]}).bool()"))
        return parts[0] if len(parts) == 1 else " & ".join(map(atom, parts))

    def code(self, node: ast.expr) -> str:
        is_outside = not self.is_vector(node) and hasattr(node, "lineno")
        is_shared = is_outside or (not isinstance(node, ast.Name) and not self.is_varied(node))
        # Any loop may have no iterations: a caller or a helper may have selected its items.
        if is_shared and (self.rounds or self.guard or is_cut_short(self._site, node)) and self._may_raise(node):
            raise Decline(f"`{ast.unparse(node)}` may raise where no iteration computes it")
        if is_outside:
            return self._site.code(node, self._renamed)
        match node:
            case ast.Name(name) if vector := self.vectors[name]:
                return vector
            case ast.BinOp() if exact := self.integers.arithmetic(node):
                return exact
            case ast.BinOp(_, op) if type(op) in _OPERATORS:
                return self._arithmetic(node)
            case ast.UnaryOp(ast.USub(), operand):
                return f"-{atom(self.code(operand))}"
            case ast.Compare(_, ops) if all(type(op) in _OPERATORS for op in ops):
                return self._compared(node)
            case ast.Compare(item, [ast.In() | ast.NotIn() as op], [table]) if self._is_among_integers(item, table):
                require_plain_lookup(self._site, table, "__contains__")
                ids = atom(self.code(item))
                is_in = f"({ids}[:, None] == {ids}.new_tensor([*{self._site.atom(table)}])).any(1)"
                return f"~{is_in}" if isinstance(op, ast.NotIn) else is_in
            case ast.IfExp(test, body, orelse):
                self.require_digits(node, [body, orelse])
                return self._chosen(self.test(test), body, orelse)
            case ast.BoolOp(ast.Or(), [first, second]):
                self.require_digits(node, [first, second])
                return self._chosen(self.test(first), first, second)
            case ast.Subscript() | ast.Call() if found := self._size_of_piece(node) or self._lookup(node):
                return found
            case ast.Call():
                return NumberCalls(self._site, self).code(node)
        raise Decline(f"`{ast.unparse(node)}` is not arithmetic on one number in each iteration")

    def _may_raise(self, node: ast.expr) -> bool:
        """Tell whether the data may make this code fail, in Python or as a tensor's index."""
        facts = self._facts
        lookups = (x for x in ast.walk(node) if isinstance(x, ast.Subscript) and facts.is_tensor(x.value))
        indices = (part for each in lookups for part in getattr(each.slice, "elts", [each.slice]))
        if any(facts.rank(each) == 0 or (facts.is_number(each) and facts.follows_data(each)) for each in indices):
            return True
        if any(needs_entries(self._site, each) for each in ast.walk(node)):
            return True
        return facts.follows_data(node) and bool(python_failure(self._site, ast.walk(node)))

    def _is_among_integers(self, item: ast.expr, table: ast.expr) -> bool:
        """Tell whether Python's integers are sought in a few fixed ones."""
        is_fixed = self._facts.is_static(table) and not self.is_vector(table) and table not in self._renamed
        if not is_fixed or self.is_uniform(item) or self.kinds(item) != {int} or self.is_flag(item):
            return False
        site = self._site
        if not self._facts.is_a(table, list | tuple | set | frozenset | dict) or set(read(table)) & set(
            bound(site.function.body)
        ):
            return False
        tables = [
            site.run(f"found = {site.code(table)}", each)["found"] for each in site.scopes(site.statement_of(table))[:1]
        ]
        return any(len(each) <= _MOST_MEMBERS and {*map(type, each)} <= {int} for each in tables)

    def _arithmetic(self, node: ast.BinOp) -> str:
        left, op, right = node.left, node.op, node.right
        kinds = self.kinds(left) | self.kinds(right)
        a, b = map(atom, self.promoted(left, right, divides=isinstance(op, ast.Div)))
        if isinstance(op, ast.FloorDiv | ast.Mod) and not any(map(self.is_float, (left, right))):
            b = atom(self.guarded(right, code=b))
        if not isinstance(op, ast.BitAnd | ast.BitOr) and self.is_flag(left) and self.is_flag(right):
            a = f"({a} * 1)"  # in torch the result stays a flag, and the sum of flags is `or`
        if torch.Tensor not in kinds and not self.is_uniform(right) and isinstance(op, ast.Div):
            # torch would multiply a number by the reciprocal, which rounds twice.
            a = f"torch.scalar_tensor({a}, dtype=torch.float64)" if self.is_uniform(left) else a
        if isinstance(op, ast.Pow) and self.kinds(node) - {int} == {float} and (cut := inexact_cut(self._site, node)):
            raise Decline(f"`{ast.unparse(cut)}` depends on the last bit of a power, which torch may round otherwise")
        return f"{a} {_OPERATORS[type(op)]} {b}"

    def _size_of_piece(self, node: ast.expr) -> str | None:
        match node:
            case ast.Subscript(
                ast.Attribute(ast.Name(name), "shape") | ast.Call(ast.Attribute(ast.Name(name), "size"), []), axis
            ):
                dim = self._facts.constant(axis)
            case ast.Call(ast.Attribute(ast.Name(name), "size"), [axis]):
                dim = self._facts.constant(axis)
            case ast.Call(_, [ast.Name(name)]) if self._site.calls(node, len):
                dim = 0
            case _:
                return None
        piece = self._pieces.get(name)
        if piece is None or dim is None:
            return None
        return piece.lengths if dim % piece.rank == piece.dim else f"{atom(piece.values)}.shape[{dim}]"

    def _lookup(self, node: ast.expr) -> str | None:
        match node:
            case ast.Subscript(ast.Name(name), ast.Constant(int(column))) if (
                name in self._rows and self._rows[name].rank == 2
            ):
                return self._widened(self._rows[name], [node], self._rows[name].entries(column))
            case ast.Call(ast.Attribute(ast.Name(name), "sum" | "prod" as method), [], options) if (
                name in self._rows and (not options or self._facts.rank(node) == 0)
            ):
                rows = f"{atom(self._rows[name].tensor)}.movedim({self._rows[name].dim}, 0).flatten(1)"
                dtype = "".join(f", dtype={self.code(each.value)}" for each in options if each.arg == "dtype")
                return f"{rows}.{method}(1{dtype})"
            case ast.Subscript(owner, index) if self._facts.rank(node) == 0 and not self.is_vector(owner):
                parts = index.elts if isinstance(index, ast.Tuple) else [index]
                table, axes = atom(self.code(owner)), itertools.count()
                sizes = ["" if ast.unparse(part) == "..." else f"{table}.shape[{next(axes)}]" for part in parts]
                return f"{table}[{', '.join(map(self.guarded, parts, sizes))}]"
        return None

    def is_float(self, node: ast.expr) -> bool:
        return may_be_float(self._site, node)

    def require_digits(self, choice: ast.expr, options: list[ast.expr]) -> None:
        if reason := rounded_option(self._site, choice, options) or mixed_precision(self._site, choice, options):
            raise Decline(reason)


def vectoriser_for(site: Site, items: Mapped) -> Vectoriser:
    vectoriser = Vectoriser(site, items.renamed)
    vectoriser.bind(items.target, items.source, site.statement_of(items.target))
    for statement in items.body:
        assert isinstance(statement, ast.Assign | ast.AnnAssign) and statement.value is not None
        targets = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
        vectoriser.assign(targets, statement.value, None)
    return vectoriser


def numbers_of(site: Site, items: Items) -> str | None:
    """The items as a 1-D tensor, if they are numbers."""
    if isinstance(items, Rows):
        return items.tensor if items.rank == 1 else None
    if not isinstance(items, Mapped) or not site.facts.always(items.element, lambda v: v.is_number or v.shape == ()):
        return None
    try:
        vectoriser = vectoriser_for(site, items)
        code = vectoriser.code(items.element)
    except Decline:
        return None
    return code if vectoriser.is_vector(items.element) else None
