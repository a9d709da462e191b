from __future__ import annotations

import ast
from collections.abc import Iterator
from typing import Any, NoReturn

from autofix.analysis.names import own_nodes
from autofix.patterns.forms import is_tested
from autofix.patterns.integers.kinds import kinds_of
from autofix.patterns.loops.any_order import order_matters
from autofix.patterns.order import require_movable
from autofix.patterns.ragged import runtime
from autofix.patterns.ragged.ids import ids_of, sole_variable
from autofix.patterns.ragged.resolver import Resolver
from autofix.rewrite.edit import Edit
from autofix.rewrite.pattern import Decline, Example, Pattern
from autofix.rewrite.site import Site, atom

_HELPERS: dict[type, Any] = {ast.Sub: runtime._without, ast.BitAnd: runtime._in_both, ast.BitOr: runtime._in_either}
_METHODS = {"difference": ast.Sub, "intersection": ast.BitAnd, "union": ast.BitOr}


class IdSets(Pattern):
    """A set of ids becomes a tensor of the distinct ones, where its order cannot show.

    That covers `-`, `&` and `|` of sets, and `in`, `len`, `sorted`, `sum`, `min` and `max`. It also covers a store of
    one number at the ids, and a loop in which each id has its own entries of a tensor, or only adds to a total.

    Why it is right: none of these depends on the order, apart from the rounding of a total. Other uses are declined.
    """

    name = "id-sets"
    rank = 161
    examples = (
        Example(
            """
            def forward(self, x):
                logits = self.linear(x)
                for token in set(x.argmax(1).tolist()):
                    logits[:, token] /= 1.2
                return logits
            """,
            "torch.randn(5, 4)",
            "({0: n},)",
        ),
        Example(
            """
            def forward(self, x):
                used = set(x.argmax(0).tolist())
                return x[sorted(set(range(x.shape[0])) - used)]
            """,
            "torch.randn(5, 4)",
            "({0: n},)",
        ),
        Example(
            """
            def forward(self, x):
                return x.T[list(set(x.argmax(1).tolist()))]
            """,
            "torch.randn(5, 4)",
            "({0: n},)",
            matches=False,
        ),
    )
    after = """
        def forward(self, x):
            logits = self.linear(x)
            members = x.argmax(1).long().unique()

            def step(index, logits, members):
                token = members[index].clone().item()
                logits.select(1, _place(token, logits.shape[1]))[...] = logits.select(1, token) / 1.2
                return (logits,)

            (logits,) = _loop(step, (logits,), fixed=(members,), count=members.shape[0], written=1)
            return logits
        """

    def rewrite(self, site: Site) -> Iterator[Edit]:
        sets = _Sets(site)
        own = (each for each in own_nodes(site.function.body) if isinstance(each, ast.expr))
        for node in sorted(filter(sets.is_set, own), key=lambda each: each.lineno):
            sets.convert(node)
        if sets.is_blocked:
            yield sets.edit()


class _Sets:
    """Converts each set that is made of lists from tensors, with the variables that hold one."""

    def __init__(self, site: Site) -> None:
        self._site, self.is_blocked = site, False
        self._tensors: dict[ast.expr, str] = {}
        self._resolvers: list[Resolver] = []

    def is_set(self, node: ast.AST) -> bool:
        return self._site.facts.is_a(node, set | frozenset)

    def convert(self, node: ast.expr) -> None:
        site, resolver = self._site, Resolver(self._site, self._site.statement_of(node))
        if node in self._tensors or self._is_operand(node) or not (code := self._tensor(node, resolver)):
            return
        self.is_blocked |= resolver.touches_blocker()
        # Export can hash no number from a tensor, so each such set blocks in its turn.
        is_read = any(each in self._tensors or site.facts.follows_data(each) for each in ast.walk(node))
        if is_read or resolver.touches_blocker():
            self._resolvers.append(resolver)
            self._note(node, code)

    def _note(self, node: ast.expr, code: str) -> None:
        """Keep the set's code, and do so for each variable that it is handed on to."""
        self._tensors[node] = code
        if name := sole_variable(self._site, node):
            for use in (each for each in self._site.reads_of(name) if each not in self._tensors):
                self._note(use, name)

    def _is_operand(self, node: ast.expr) -> bool:
        parent = self._site.parents[node]
        whole = self._site.parents[parent] if isinstance(parent, ast.Attribute) else parent
        return node in _operation(whole)[1]

    def _tensor(self, node: ast.expr, resolver: Resolver, may_be_list: bool = False) -> str | None:
        """Return the code for the members in rising order."""
        site = self._site
        if node in self._tensors:
            return self._tensors[node]
        operator, operands = _operation(node)
        if operands and self.is_set(node):
            first = self._tensor(operands[0], resolver)
            second = self._tensor(operands[1], resolver, isinstance(node, ast.Call)) or self._fixed(operands[1])
            if not first or not second:
                return None
            return f"{site.helper(_HELPERS[operator])}({first}, {second})"
        if site.calls(node, set, frozenset) and node.args:
            ids = ids_of(site, resolver, node.args[0])
            return ids if site.calls(node.args[0], range) else ids and f"{ids}.unique()"
        return ids_of(site, resolver, node) if may_be_list else None

    def _fixed(self, node: ast.expr) -> str | None:
        """Return the code for integers that are written out, or that a setting holds."""
        site = self._site
        listed = node.args[0] if site.calls(node, set, frozenset) and node.args else node
        if isinstance(listed, ast.Set | ast.List | ast.Tuple):
            are_integers = all(kinds_of(site, each) == {int} for each in listed.elts)
        else:
            held = site.facts.resolve(listed)
            are_integers = type(held) in (set, frozenset, list, tuple) and all(type(each) is int for each in held)
        return f"torch.tensor(sorted({site.code(listed)}), dtype=torch.long)" if are_integers else None

    def edit(self) -> Edit:
        site, edit = self._site, self._site.edit("a set of ids becomes a tensor of them")
        for node, code in self._tensors.items():
            if any(outer in self._tensors for outer in list(site.ancestors(node))[1:]):
                # Within the list of another set, its code stays as it is written.
                if not self._is_operand(node) and not site.calls(site.parents[node], len):
                    self._decline(node)
                continue
            if not isinstance(node, ast.Name) and not sole_variable(site, node) and site.runs_once(node):
                # In a variable, so that later fixes which read it twice get one length.
                require_movable(site, node)
                edit.insert_before(site.statement_of(node), f"{(name := site.fresh('members'))} = {code}")
                code = name
            edit.replace(*((node, code) if sole_variable(site, node) else self._use(node, atom(code))))
        for resolver in self._resolvers:
            resolver.finish(edit)
        return edit

    def _use(self, node: ast.expr, tensor: str) -> tuple[ast.expr, str]:
        """Return what to replace for a use in which the order cannot show."""
        site, parent = self._site, self._site.parents[node]
        if is_tested(site, node):
            return node, f"({tensor}.shape[0] > 0)"
        match parent:
            case ast.Compare(item, [ast.In() | ast.NotIn()]) if item is not node and site.facts.is_a(item, int):
                return node, f"{tensor}.tolist()"
            case ast.Call(_, [_], []) if site.calls(parent, len):
                return parent, f"{tensor}.shape[0]"
            case ast.Call(_, [_], []) if site.calls(parent, sorted):
                return parent, f"{tensor}.tolist()"
            case ast.Call(_, [_], []) if site.calls(parent, sum, min, max):
                return node, f"{tensor}.tolist()"
            case ast.Call(_, [_], []) if site.calls(parent, list):
                return (parent, tensor + ".cpu()") if _is_filled(site, parent) else self._use(parent, tensor)
            case ast.For(_, items) if items is node:
                if reason := order_matters(site, parent):
                    raise Decline(f"the order of a set is open, and {reason}; loop over `sorted(...)` of it")
                return node, f"{tensor}.tolist()"
        self._decline(node)

    def _decline(self, node: ast.expr) -> NoReturn:
        raise Decline(f"`{ast.unparse(node)}` may be changed, or its open order may show; take `sorted(...)` of it")


def _operation(node: ast.AST) -> tuple[type, list[ast.expr]]:
    match node:
        case ast.BinOp(left, ast.Sub() | ast.BitAnd() | ast.BitOr() as operator, right):
            return type(operator), [left, right]
        case ast.Call(ast.Attribute(owner, method), [other], []) if method in _METHODS:
            return _METHODS[method], [owner, other]
    return ast.AST, []


def _is_filled(site: Site, index: ast.expr) -> bool:
    """Tell whether it is the only list in the index of a store that gives each entry the same number."""
    parent = site.parents[index]
    target = site.parents[parent] if isinstance(parent, ast.Tuple) else parent
    match site.parents[target]:
        case ast.Assign([ast.Subscript(owner, whole) as place], value) | ast.AugAssign(
            ast.Subscript(owner, whole) as place, _, value
        ) if place is target and site.facts.is_tensor(owner):
            others = (each for each in getattr(whole, "elts", [whole]) if each is not index)
            is_alone = all(isinstance(each, ast.Slice | ast.Constant) or site.facts.is_number(each) for each in others)
            return is_alone and bool(kinds := kinds_of(site, value)) and kinds <= {int, float}
    return False
