"""Follows a sequence back through variables, loops and comprehensions to the tensors that it came from."""

from __future__ import annotations

import ast
import itertools
from collections.abc import Iterator
from dataclasses import replace

from autofix.analysis.effects import list_growth
from autofix.analysis.liveness import Liveness, jumps, needed_by
from autofix.analysis.names import argument, bound, loads, read
from autofix.patterns.borrowed import changed_by_iterations
from autofix.patterns.integers import signs
from autofix.patterns.order import changed_under
from autofix.patterns.ragged import runtime
from autofix.patterns.ragged.definitions import Definitions, Substitution, is_read_repeatedly
from autofix.patterns.ragged.exact_integers import running_sums
from autofix.patterns.ragged.list_changes import is_edited_elsewhere
from autofix.patterns.ragged.representation import (
    Chunks,
    Counting,
    Items,
    Mapped,
    Packed,
    Range,
    Reversed,
    Rows,
    Zipped,
)
from autofix.rewrite.pattern import Decline
from autofix.rewrite.site import Site, atom


class Resolver(Definitions):
    """Resolves for one consuming statement."""

    def resolve(self, node: ast.expr, known: Substitution | None = None) -> Items | None:
        site, facts, known = self.site, self.facts, known or {}
        self._seen.append(node)
        if facts.is_tensor(node):
            return Rows(self.code(node, known), rank) if (rank := facts.rank(node)) else None
        match node:
            case ast.Name():
                return self._variable(node)
            case ast.ListComp(element, [generator]) | ast.GeneratorExp(element, [generator]) if not generator.ifs:
                source = self.resolve(generator.iter, known)
                return source and self._mapped(source, generator.target, [], element, node)
            case ast.ListComp(ast.Name(item), [outer, inner]) if item == ast.unparse(inner.target):
                return (
                    None
                    if outer.ifs or inner.ifs
                    else self._split_again(self.resolve(outer.iter), outer.target, inner.iter)
                )
            case ast.Subscript(owner, ast.Constant(int(position))) if members := self._members(owner):
                return self.resolve(*members[position])
            case ast.Subscript(owner, ast.Slice() as cut) if whole := self.resolve(owner, known):
                if ast.unparse(cut) == "::-1":
                    return Reversed(whole)
                if isinstance(whole, Rows) and cut.step is None:
                    return replace(whole, tensor=f"{atom(whole.tensor)}[{':, ' * whole.dim}{self.code(cut, known)}]")
            case ast.BinOp(ast.List([item]), ast.Mult(), count) if rank := facts.rank(item):
                row, times = atom(self.code(item, known)), self.number(count, known)
                if not signs.is_never_negative(site, count, lambda x: signs.definition(site, x)):
                    times = f"torch.sym_max({times}, 0)"  # a list repeated less than once is empty
                return Rows(f"{row}.expand({times}, *{row}.shape)", rank + 1)
            case ast.List([ast.Starred(inner)]) | ast.Tuple([ast.Starred(inner)]):
                return self.resolve(inner, known)
            case ast.Call(_, [inner]) if site.calls(node, list, tuple, iter):
                return self.resolve(inner, known)
            case ast.Call():
                return self._iterator(node, known) or self._tensor_method(node, known)
        return None

    def _iterator(self, call: ast.Call, known: Substitution) -> Items | None:
        site = self.site
        if site.calls(call, range):
            bounds = [self.number(each, known) for each in call.args]
            descends = self._descends(call.args[2]) if len(bounds) == 3 else False
            first, stop, step = [*bounds, "1"][:3] if len(bounds) > 1 else ["0", bounds[0], "1"]
            is_size = signs.is_never_negative(site, call.args[len(bounds) > 1], lambda x: signs.definition(site, x))
            return Range(first, stop, step, descends, first == "0" and descends is False and is_size)
        if site.calls(call, zip):
            parts = [self.resolve(*each) for operand in call.args for each in self._spread(operand, known)]
            return Zipped(tuple(filter(None, parts))) if parts and all(parts) else None
        if site.calls(call, itertools.count) and len(call.args) < 2 and not call.keywords:
            return Counting(*(self.number(each, known) for each in call.args))
        if site.calls(call, itertools.pairwise, itertools.accumulate) and len(call.args) == 1:
            return self._neighbours(call, known)
        if site.calls(call, enumerate, reversed) and (inner := self.resolve(call.args[0], known)):
            start = argument(call, 1, "start")
            counting = Counting(self.number(start, known)) if start else Counting()
            return Reversed(inner) if site.calls(call, reversed) else Zipped((counting, inner))
        return None

    def _descends(self, step: ast.expr) -> bool | None:
        signs = {value.is_tensor or value.plain < 0 for value in self.facts.values(step)}
        if not self.site.unbacked_names.isdisjoint(read(step)):
            return None
        if self.facts.is_static(step):
            return (self.facts.constant(step) or 0) < 0
        return None if True in signs or self.facts.follows_data(step) else False

    def _neighbours(self, call: ast.Call, known: Substitution) -> Items | None:
        """`pairwise` of rows, and `accumulate` of whole numbers."""
        rows = self.resolve(call.args[0], known)
        if not isinstance(rows, Rows) or rows.dim:
            return None
        tensor = atom(rows.tensor)
        if self.site.calls(call, itertools.pairwise):
            return Zipped((replace(rows, tensor=f"{tensor}[:-1]"), replace(rows, tensor=f"{tensor}[1:]")))
        given = self.facts.values(call.args[0])
        if not rows.as_numbers or not all(item.type is int for value in given for item in value.items):
            return None
        initial = argument(call, 2, "initial")
        if len(call.keywords) != bool(initial):
            return None
        sums = running_sums(self.site, call, f"{tensor}.long()")
        padded = f"(torch.nn.functional.pad({sums}, (1, 0)) + {atom(self.number(initial, known))})" if initial else sums
        return replace(rows, tensor=padded)

    def _spread(self, operand: ast.expr, known: Substitution) -> list[tuple[ast.expr, Substitution]]:
        return (self._members(operand.value) if isinstance(operand, ast.Starred) else None) or [(operand, known)]

    def _tensor_method(self, node: ast.Call, known: Substitution) -> Items | None:
        facts = self.facts
        call = self.site.operation(node, "tolist", "unbind", "split", "split_with_sizes", "tensor_split", "chunk")
        if call is None or not call.args or not (rank := facts.rank(call.args[0])):
            return None
        tensor, name = self.code(call.args[0], known), ast.unparse(call.func)
        if name == "tolist":
            if self._is_overwritten([call.args[0]], self.site.statement_of(node)):
                if self.site.statement_of(node) is not self.consumer:
                    return None
                tensor = f"{atom(tensor)}.clone()"  # the list is a snapshot
            return Rows(tensor, rank, as_numbers=True)
        axis = argument(call, 1 if name == "unbind" else 2, "dim")
        if (dim := 0 if axis is None else facts.constant(axis)) is None:
            return None
        if name == "unbind":
            return Rows(tensor, rank, dim % rank)
        if name == "chunk":
            count = argument(call, 1, "chunks")
            if count is None or facts.is_static(count):
                return None
            size = f"torch.sym_max(-(-{atom(tensor)}.shape[{dim}] // {atom(self.number(count, known))}), 1)"
            return Chunks(tensor, size, dim % rank, rank, node)
        sizes = argument(
            call, 1, "split_size", "split_sizes", "split_size_or_sections", "indices", "tensor_indices_or_sections"
        )
        if sizes is None:
            return None
        if facts.is_number(sizes) or facts.rank(sizes) == 0:
            return Chunks(tensor, self.number(sizes, known), dim % rank, rank, node) if name == "split" else None
        lengths = self.resolve(sizes, known)
        if not isinstance(lengths, Rows) or lengths.rank != 1:
            return None
        if name != "tensor_split":
            return Packed(tensor, lengths.tensor, dim % rank, rank)
        self._assumptions.append(
            f"the cuts `{ast.unparse(sizes)}` are not negative and never fall; the program raises otherwise"
        )
        cuts, total = atom(lengths.tensor), f"{atom(tensor)}.shape[{dim}]"
        edges = f"torch.cat([{cuts}.new_zeros(1), {cuts}.clamp(max={total}), {cuts}.new_full((1,), {total})])"
        return Packed(tensor, f"{edges}.diff()", dim % rank, rank)

    def _members(self, node: ast.expr) -> list[tuple[ast.expr, Substitution]] | None:
        """The members of a short, fixed list of sequences."""
        match node:
            case ast.Tuple(members) | ast.List(members):
                return None if any(map(_is_starred, members)) else [(member, {}) for member in members]
            case ast.ListComp(element, [generator]) | ast.GeneratorExp(element, [generator]):
                is_literal = isinstance(generator.iter, ast.Tuple | ast.List) and not generator.ifs
                if is_literal and self._members(generator.iter) and isinstance(generator.target, ast.Name):
                    uses = [name for name in loads(element) if name.id == generator.target.id]
                    return [(element, dict.fromkeys(uses, atom(self.code(each)))) for each in generator.iter.elts]  # type: ignore[attr-defined]
            case ast.Call(_, [inner]) if self.site.calls(node, list, tuple):
                return self._members(inner)
            case ast.Name() if isinstance(found := self.definition(node), ast.Assign):
                if isinstance(found.targets[0], ast.Name):
                    self._follow(node, found, [found])
                    return self._members(found.value)
        return None

    def _variable(self, name: ast.Name) -> Items | None:
        found = self.definition(name)
        if found is None or self.may_be_spent(name, found):
            return None
        if is_edited_elsewhere(self.site, name, [*self._ahead(found), self.consumer]):
            return None
        if isinstance(found, ast.For):
            return self._built_by(found, name)
        if isinstance(found, ast.AnnAssign) and found.value:
            target, value = found.target, found.value
        elif isinstance(found, ast.Assign) and len(found.targets) == 1:
            target, value = found.targets[0], found.value  # type: ignore[assignment]
        else:
            return None
        if not isinstance(value, ast.GeneratorExp) and changed_under(self.site, [value], self._ahead(found)):
            return None
        self._follow(name, found, [found])
        if isinstance(target, ast.Name):
            return self.resolve(value)
        members = self._members(value)
        names = [ast.unparse(each) for each in getattr(target, "elts", [])]
        if not members or name.id not in names:
            return None
        place = names.index(name.id)
        is_from_end = any(each.startswith("*") for each in names[:place])
        return self.resolve(*members[place - len(names) * is_from_end])

    def may_be_spent(self, name: ast.Name, found: ast.stmt) -> bool:
        """Tell whether it is an iterator that is read more than once. Each read goes on where the last one stopped."""
        site = self.site
        if not self.facts.is_a(name, Iterator):
            return False
        others = (x for x in site.reads_of(name.id) if x is not name and not _are_exclusive(site, name, x))
        return is_read_repeatedly(site, [name], found) or any(self.definition(x) in (found, None) for x in others)

    def _built_by(self, loop: ast.For, name: ast.Name) -> Items | None:
        *body, last = loop.body
        growth, start = list_growth(last, self.facts), self.definition(name, before=loop)
        if not growth or growth[0].id != name.id or loop.orelse or not starts_empty(start):
            return None
        local = set(bound(loop))
        is_plain = all(isinstance(statement, ast.Assign | ast.AnnAssign) and bound(statement) for statement in body)
        carried = (needed_by(loop.body, set()) - set(bound(loop.target))) & local
        outlives = local & Liveness(self.site.function).after[loop]
        if not is_plain or carried or outlives or jumps(loop.body, ast.Break, ast.Continue, ast.Return):
            return None
        if any(each.id == name.id for each in loads([*body, growth[1]])) or local & {*read(self._late(loop.body))}:
            return None
        assert start is not None
        self._follow(name, loop, [start, loop])
        source = self.resolve(loop.iter)
        if not growth[2]:
            return None if body else self._split_again(source, loop.target, growth[1])
        return source and self._mapped(source, loop.target, body, growth[1], loop)

    def _split_again(self, pieces: Items | None, piece: ast.expr, split: ast.expr) -> Items | None:
        """Resolve the chunks of each piece in turn."""
        chunks = self.resolve(split) if isinstance(pieces, Packed) and isinstance(piece, ast.Name) else None
        if not isinstance(pieces, Packed) or not isinstance(chunks, Chunks) or chunks.dim != pieces.dim:
            return None
        if chunks.values != ast.unparse(piece) or chunks.values in read(ast.parse(chunks.size)):
            return None
        return replace(pieces, lengths=f"{self.site.helper(runtime._chunk_lengths)}({pieces.lengths}, {chunks.size})")

    def _mapped(
        self, source: Items, target: ast.expr, body: list[ast.stmt], element: ast.expr, where: ast.AST
    ) -> Items | None:
        if not body and isinstance(target, ast.Name) and ast.unparse(element) == target.id:
            return source
        if changed_by_iterations(self.site, where):
            return None
        local = set(bound([target, *body]))
        outer = [name for name in loads([*body, element]) if name.id not in local]
        if isinstance(where, ast.GeneratorExp):  # it reads its variables as it is consumed
            return Mapped(source, target, (), element, {})
        statement = self.site.statement_of(where)
        if self._is_overwritten([*outer, *loads(getattr(where, "generators", None) or where.iter)], statement):  # type: ignore[attr-defined]
            return None
        moved = [*body, element, *([where.iter] if isinstance(where, ast.For) else [])]
        if changed_under(self.site, moved, self._between(statement)):
            return None
        return Mapped(source, target, tuple(body), element, self._stabilised(outer, statement, is_read_late=True))

    def number(self, node: ast.expr, known: Substitution | None = None) -> str:
        match node:
            case ast.Call(_, [inner]) if self.site.calls(node, int) and self.facts.is_integral(inner):
                return self.number(inner, known)
            case ast.Call(_, [inner]) if self.site.calls(node, len) and (items := self.resolve(inner, known)):
                return items.length()
        statement = self.site.statement_of(node)
        if statement is not self.consumer and signs.is_overwritten(self.site, "", node, [*self._ahead(statement)]):
            raise Decline(f"`{ast.unparse(node)}` is read from a tensor that is written before the items are used")
        code = self.code(node, known)
        return f"{atom(code)}.item()" if self.facts.is_tensor(node) else code


def _are_exclusive(site: Site, first: ast.AST, second: ast.AST) -> bool:
    """Tell whether the two are on opposite branches of an `if`."""
    own, its = {*site.ancestors(first)}, {*site.ancestors(second)}
    branches = (each for each in own & its if isinstance(each, ast.If))
    return any(own & {*a} and its & {*b} for x in branches for a, b in ((x.body, x.orelse), (x.orelse, x.body)))


def _is_starred(node: ast.expr) -> bool:
    return isinstance(node, ast.Starred)


def require_same_as_list(site: Site, items: ast.expr) -> None:
    """Decline if a variable holds the generator, and a list in its place would give other items."""
    match start := site.parents[items]:
        case ast.Assign([ast.Name(name)]) if isinstance(items, ast.GeneratorExp):
            for use in site.reads_of(name):
                resolver = Resolver(site, site.statement_of(use))
                if resolver.definition(use) not in (start, None):
                    continue
                if resolver.may_be_spent(use, start):
                    raise Decline(f"the generator `{name}` is read more than once, and gives each item only once")
                if changed := resolver.changed_before_use(items, start):
                    raise Decline(f"the generator `{name}` waits until it is used, and {changed} changes before that")


def starts_empty(statement: ast.stmt | None) -> bool:
    value = getattr(statement, "value", None)
    return (
        isinstance(statement, ast.Assign | ast.AnnAssign)
        and value is not None
        and ast.unparse(value) in ("[]", "list()")
    )
