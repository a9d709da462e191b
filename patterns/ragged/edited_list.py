from __future__ import annotations

import ast
import itertools
from collections.abc import Iterator

import torch

from autofix.analysis.closures import Closure
from autofix.analysis.names import bound, own_nodes, read
from autofix.patterns.devices import some_device
from autofix.patterns.failures import may_be_empty, python_failure
from autofix.patterns.forms import is_tested
from autofix.patterns.integers.kinds import items_of, kinds_of
from autofix.patterns.order import is_repeatable
from autofix.patterns.ragged.exact_integers import running_sums
from autofix.patterns.ragged.list_uses import holds_integers, holds_numbers
from autofix.rewrite.edit import Edit
from autofix.rewrite.pattern import Decline, Example, Pattern
from autofix.rewrite.site import Site, atom
from autofix.rewrite.toolkit import block, extent, lines

_ORDERS = (ast.Eq, ast.NotEq, ast.Lt, ast.LtE, ast.Gt, ast.GtE)
_READERS = (len, sum, min, max, any, all, sorted, set, list, tuple, torch.tensor, torch.as_tensor, torch.LongTensor)


class EditedList(Pattern):
    """A list of ids from `tolist()` stays a tensor while it is cut, joined, padded or sorted.

    That covers slices, `+`, `*ids`, `accumulate`, `or`, `append`, `extend`, `insert(0, x)`, `pop`, `sort` and
    `reverse`, also under an `if`. A `while` that only drops items from one end becomes one mask.

    Why it is right: the tensor holds the same integers in the same order after each statement. No other name reaches
    the list, so binding the variable anew is the same as changing the list. Running sums that may pass int64 are
    checked, on a target that keeps checks, and the report lists that as an assumption.
    """

    name = "edited-list"
    rank = 158
    examples = (
        Example(
            """
            def forward(self, x):
                ids = x.argmax(1).tolist()
                ids.insert(0, 3)
                return x.T[ids + [0]]
            """,
            "torch.randn(5, 4)",
            "({0: n},)",
        ),
        Example(
            """
            def forward(self, x):
                ids = x.argmax(1).tolist()
                if 2 in ids:
                    ids = ids[: ids.index(2)]
                while ids and ids[-1] == 0:
                    ids.pop()
                return torch.tensor(ids, dtype=torch.long)
            """,
            "torch.randn(5, 4)",
            "({0: n},)",
        ),
        Example(
            """
            def forward(self, x):
                kept = [i for i, score in enumerate(x[:, 0].tolist()) if score > 1] or [0]
                return x[kept]
            """,
            "torch.randn(5, 4)",
            "({0: n},)",
        ),
        Example(
            """
            def forward(self, x):
                ids = x.argmax(1).tolist()
                return x * len(ids)
            """,
            "torch.randn(5, 4)",
            "({0: n},)",
            matches=False,
        ),
    )
    after = """
        def forward(self, x):
            ids = x.argmax(1).to(torch.long, copy=True)
            ids = torch.cat([ids.new_tensor([3]), ids])
            return x.T[torch.cat([ids, ids.new_tensor([0])]).cpu()]
        """

    def rewrite(self, site: Site) -> Iterator[Edit]:
        match site.statement:
            case ast.Assign([ast.Name(name)], value) if _holds_ids(site, value):
                ids = _Ids(site, name, site.statement)
                if ids.is_edited():
                    edit = site.edit(f"the list `{name}` stays a tensor while it is edited")
                    yield edit.replace_all(ids.rewritten())


def _holds_ids(site: Site, node: ast.expr) -> bool:
    is_list = holds_numbers(site, node) and site.facts.is_a(node, list)
    return is_list and site.facts.always(node, holds_integers)


def _is_plain(cut: ast.Slice) -> bool:
    return cut.step is None or ast.unparse(cut) == "::-1"


def _terms(node: ast.expr) -> list[ast.expr]:
    is_sum = isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add)
    return [*_terms(node.left), *_terms(node.right)] if is_sum else [node]  # type: ignore[attr-defined]


def _first_risk(site: Site, comparisons: list[ast.Compare]) -> str:
    """Return a part of their right sides that may raise on values, or nothing."""
    nodes = list(own_nodes([each.comparators[0] for each in comparisons]))
    tensors = (each for each in nodes if site.facts.is_tensor(each))
    picked = (each for each in tensors if isinstance(each, ast.Subscript) or may_be_empty(each, site))
    return python_failure(site, nodes) or next(map(ast.unparse, picked), "")


class _Ids:
    """Rewrites every mention of one variable, from its first assignment on."""

    def __init__(self, site: Site, name: str, start: ast.Assign) -> None:
        self._site, self._name, self._start = site, name, start
        self._mentions = [each for each in site.everywhere(ast.Name) if each.id == name]
        own = (each for each in own_nodes(site.function.body) if isinstance(each, ast.stmt))
        self._changes = [each for each in own if self._is_change(each)]

    def _is_it(self, node: ast.AST) -> bool:
        return isinstance(node, ast.Name) and node.id == self._name

    def _is_change(self, statement: ast.stmt) -> bool:
        match statement:
            case ast.Assign([target]) | ast.AugAssign(target) | ast.Expr(ast.Call(ast.Attribute(target))) if (
                self._is_it(target)
            ):
                return True
        return False

    def is_edited(self) -> bool:
        """Tell whether it is edited or joined. A list that a loop builds is a job for the patterns for loops."""
        site = self._site
        around = {outer for each in self._changes for outer in site.ancestors(each)} - {*site.ancestors(self._start)}
        if any(isinstance(each, ast.For | ast.While) and self._end_dropped(each) is None for each in around):
            return False
        is_joined = any(not isinstance(self._outermost(use), ast.Name | ast.Subscript) for use in self._mentions)
        return len(self._changes) > 1 or is_joined or isinstance(self._start.value, ast.BoolOp | ast.BinOp)

    def rewritten(self) -> dict[ast.AST, str]:
        site, new = self._site, dict[ast.AST, str]()
        siblings = site.siblings(self._start)
        inside = {node for each in siblings[siblings.index(self._start) :] for node in ast.walk(each)}
        is_shared = any(self._name in getattr(each, "names", ()) for each in site.everywhere(ast.stmt))
        if is_shared or not inside.issuperset(self._mentions) or self._name in read(self._start):
            raise Decline(f"`{self._name}` is used outside the block that makes the list")
        if any(isinstance(outer, ast.Try) for each in self._changes for outer in site.ancestors(each)):
            raise Decline(f"a handler may catch what an edit of `{self._name}` raises")
        for change in self._changes:
            is_loop = self._end_dropped(loop := site.parents[change]) is not None
            new[loop if is_loop else change] = self._trimmed(loop) if is_loop else self._changed(change)
        others = [use for use in self._mentions if new.keys().isdisjoint(site.ancestors(use))]
        return new | self._reads(others)

    def _changed(self, statement: ast.stmt) -> str:
        name = self._name
        match statement:
            case ast.Assign(_, value) if not self._is_new(value):
                raise Decline(f"other code may hold the list `{ast.unparse(value)}`")
            case ast.Assign(_, ast.BoolOp(ast.Or(), [first, second])):
                new = self._site.fresh(f"new_{name}") if name in read(second) else name  # that reads the old list
                fallback = block(f"if {new}.shape[0] == 0", f"{new} = {self._tensor(second)}")
                return lines(f"{new} = {self._tensor(first)}", fallback, f"{name} = {new}" * (new != name))
            case ast.Assign(_, value):
                return f"{name} = {self._tensor(value)}"
            case ast.AugAssign(_, ast.Add(), more) | ast.Expr(ast.Call(ast.Attribute(_, "extend"), [more])):
                return f"{name} = torch.cat([{name}, {self._tensor(more)}])"
            case ast.Expr(ast.Call(ast.Attribute(_, "append"), [item])):
                return f"{name} = torch.cat([{name}, {self._listed([item])}])"
            case ast.Expr(ast.Call(ast.Attribute(_, "insert"), [ast.Constant(0), item])):
                return f"{name} = torch.cat([{self._listed([item])}, {name}])"
            case ast.Expr(ast.Call(ast.Attribute(_, "reverse"))):
                return f"{name} = {name}.flip(0)"
            case ast.Expr(ast.Call(ast.Attribute(_, "sort"), [], [] | [ast.keyword("reverse")] as options)):
                return f"{name} = {name}.sort({''.join(f'descending={self._code(x.value)}' for x in options)}).values"
        if (end := self._popped(statement)) is None:
            raise Decline(f"`{ast.unparse(statement)}` is not an edit that a tensor of ids can follow")
        return f"{name} = {name}[{':-1' if end else '1:'}]"

    def _is_new(self, node: ast.expr) -> bool:
        match node:
            case ast.List() | ast.ListComp() | ast.BinOp() | ast.Subscript(_, ast.Slice()):
                return True
            case ast.BoolOp(_, options):
                return all(map(self._is_new, options))
        return self._is_it(node) or self._site.calls(node, list, sorted) or bool(self._site.operation(node, "tolist"))

    def _popped(self, statement: ast.stmt) -> int | None:
        """Return the index of the item that the statement drops, if that is 0 or -1."""
        forms = {"{0}.pop()": -1, "{0}.pop(-1)": -1, "{0} = {0}[:-1]": -1, "{0}.pop(0)": 0, "{0} = {0}[1:]": 0}
        return {form.format(self._name): end for form, end in forms.items()}.get(ast.unparse(statement))

    def _end_dropped(self, loop: ast.AST) -> int | None:
        return self._popped(loop.body[0]) if isinstance(loop, ast.While) and len(loop.body + loop.orelse) == 1 else None

    def _trimmed(self, loop: ast.While) -> str:
        """Evaluate the loop's test for every item at once, and cut at the outermost one that fails it."""
        site, name, end = self._site, self._name, self._end_dropped(loop)
        bounds = f"1, {name}.shape[0] + 1" if end else f"{name}.shape[0], 0, -1"
        vectors = {f"{name}[{end}]": name, f"len({name})": f"torch.arange({bounds}, device={name}.device)"}
        is_and = isinstance(loop.test, ast.BoolOp) and isinstance(loop.test.op, ast.And)
        tests = [each for each in getattr(loop.test, "values", []) if is_and and not self._is_it(each)] or [loop.test]
        for test in tests:
            match test:
                case ast.Compare(left, [op], [right]) if ast.unparse(left) in vectors and isinstance(op, _ORDERS):
                    if name not in read(right) and kinds_of(site, right) == {int} and is_repeatable(site, right):
                        continue
            raise Decline(f"`{ast.unparse(test)}` does not compare the length or the item to drop with an integer")
        if risk := _first_risk(site, [each for each in getattr(loop.test, "values", [])[1:] if each in tests]):
            raise Decline(f"`{risk}` may raise where an earlier test ends the loop; compute it before the loop")
        codes = [site.code(test, {test.left: vectors[ast.unparse(test.left)]}) for test in tests]  # type: ignore[attr-defined]
        stays = f"(~{atom(' & '.join(map(atom, codes)) if len(codes) > 1 else codes[0])})"
        return f"{name} = {name}[{stays}{'.flip(0).cumsum(0).flip(0)' if end else '.cumsum(0)'} > 0]"

    def _outermost(self, node: ast.expr) -> ast.expr:
        """Return the largest list that slices, joins and running sums make of this one."""
        match parent := self._site.parents[node]:
            case ast.Subscript(owner, ast.Slice() as cut, ast.Load()) if owner is node and _is_plain(cut):
                return self._outermost(parent)
            case ast.BinOp(_, ast.Add()):
                return self._outermost(parent)
            case ast.Starred() if isinstance(whole := self._site.parents[parent], ast.List):
                return self._outermost(whole)
            case ast.Call() if self._summed(parent) is node:
                outer = self._site.parents[parent]
                if self._site.calls(outer, list):
                    return self._outermost(outer)
                if isinstance(outer, ast.Starred) and isinstance(whole := self._site.parents[outer], ast.List):
                    return self._outermost(whole)
        return node

    def _summed(self, node: ast.expr) -> ast.expr | None:
        """Return the list whose running sums these are."""
        match node:
            case ast.Call(_, [inner], []) if self._site.calls(node, list, itertools.accumulate):
                return self._summed(inner) if self._site.calls(node, list) else inner
        return None

    def _tensor(self, node: ast.expr) -> str:
        site = self._site
        match node:
            case ast.Name(self._name):
                return self._name
            case ast.Subscript(owner, ast.Slice() as cut) if _is_plain(cut):
                return atom(self._tensor(owner)) + (".flip(0)" if cut.step else f"[{self._code(cut)}]")
            case ast.BinOp(_, ast.Add()):
                return f"torch.cat([{', '.join(map(self._tensor, _terms(node)))}])"
            case ast.List(items) if not any(isinstance(each, ast.Starred) for each in items):
                return self._listed(items)
            case ast.List(items):
                parts = (self._tensor(x.value) if isinstance(x, ast.Starred) else self._listed([x]) for x in items)
                return f"torch.cat([{', '.join(parts)}])"
            case ast.Call() if summed := self._summed(node):
                return running_sums(site, site.parents[summed], self._tensor(summed))
        given = items_of(site, node)
        self._require_integers(node, given, is_seen=_holds_ids(site, node))
        if call := site.operation(node, "tolist"):
            device = f"{self._name}.device, " * self._is_bound(node)
            return f"{atom(self._code(call.args[0]))}.to({device}torch.long, copy=True)"
        return f"torch.tensor({self._code(node)}, dtype=torch.long, device={self._like(node)}.device)"

    def _listed(self, items: list[ast.expr]) -> str:
        near, listed = items[0] if items else self._start.value, ", ".join(map(self._code, items))
        self._require_integers(near, items, is_seen=not items)
        if self._is_bound(near) and all(map(self._site.facts.is_static, items)):
            return f"{self._name}.new_tensor([{listed}])"
        return f"torch.tensor([{listed}], dtype=torch.long, device={self._like(near)}.device)"

    def _require_integers(self, node: ast.expr, items: list[ast.expr], is_seen: bool) -> None:
        kinds = [kinds_of(self._site, each) for each in items]
        is_flag = any(value.type is bool for each in items for value in self._site.facts.values(each))
        if is_flag or any(each - {int} for each in kinds) or not (is_seen or (kinds and all(kinds))):
            raise Decline(f"`{ast.unparse(node)}` may put something other than an integer into `{self._name}`")

    def _is_bound(self, node: ast.expr) -> bool:
        return self._start not in self._site.ancestors(node)

    def _like(self, node: ast.expr) -> str:
        return self._name if self._is_bound(node) else some_device(self._site, node)

    def _code(self, node: ast.expr) -> str:
        return self._site.code(node, self._reads([each for each in ast.walk(node) if each in self._mentions]))

    def _reads(self, uses: list[ast.Name]) -> dict[ast.AST, str]:
        """Return the new code of the reads. Other patterns go on from a `tolist()` that remains."""
        site, new = self._site, dict[ast.AST, str]()
        for use in sorted(uses, key=extent):
            if not new.keys().isdisjoint(site.ancestors(use)):
                continue
            whole = self._outermost(use)
            self._require_unshared(use, whole)
            tensor, parent = atom(self._tensor(whole)), site.parents[whole]
            if is_tested(self._site, whole):
                new[whole] = f"{tensor}.shape[0] > 0"
            elif site.calls(parent, len):
                new[parent] = f"{tensor}.shape[0]"
            elif (
                isinstance(parent, ast.Subscript) and parent.value is whole and not isinstance(parent.slice, ast.Slice)
            ):
                new[parent] = f"{tensor}[{self._code(parent.slice)}].item()"
            else:
                new[whole] = f"{tensor}.tolist()"
        return new

    def _require_unshared(self, use: ast.Name, whole: ast.expr) -> None:
        """Decline unless the list is read at once, and nothing keeps it or changes it."""
        site = self._site
        around = list(site.ancestors(use))[:-1]
        is_late = any(isinstance(x, Closure) and not site.calls(site.parents[x], *_READERS) for x in around)
        match parent := site.parents[whole]:
            case ast.Attribute(_, method):
                is_read = method in ("index", "count")
            case ast.Subscript():
                is_read = isinstance(parent.ctx, ast.Load) or parent.slice is whole
            case ast.Tuple():
                is_read = isinstance(site.parents[parent], ast.Subscript | ast.Return)
            case ast.For():
                is_read = self._name not in bound(parent) and set(self._changes).isdisjoint(ast.walk(parent))
            case ast.Compare(_, operators):
                is_read = not any(isinstance(each, ast.Is | ast.IsNot) for each in operators)
            case _:
                is_read = isinstance(parent, ast.Starred | ast.comprehension | ast.Return) or is_tested(
                    self._site, whole
                )
                is_read |= site.calls(parent, *_READERS)
                is_read |= site.calls(parent, enumerate, zip) and isinstance(site.parents[parent], ast.comprehension)
        if is_late or not isinstance(use.ctx, ast.Load) or not (is_read or whole is not use):
            raise Decline(f"other code may keep or change the list `{self._name}`")
