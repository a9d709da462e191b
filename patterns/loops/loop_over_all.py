from __future__ import annotations

import ast
from collections.abc import Iterator

import torch

from autofix.analysis.effects import effects_of
from autofix.analysis.liveness import Liveness, jumps
from autofix.analysis.names import bound, loads, own_nodes
from autofix.patterns.containers import require_plain_lookup
from autofix.patterns.forms import is_tested
from autofix.patterns.ragged.representation import Rows
from autofix.patterns.ragged.resolver import Resolver
from autofix.rewrite.edit import Edit
from autofix.rewrite.pattern import Decline, Example, Pattern
from autofix.rewrite.site import Site
from autofix.rewrite.toolkit import block, lines

_KEEPING = ("tolist", "flatten", "view", "reshape", "squeeze", "cpu", "long", "int", "detach", "contiguous")
_RANKING = ("topk", "max", "min", "sort")


class LoopOverAll(Pattern):
    """A loop over the submodules that some token was routed to visits all of them, each under an `if`.

    A loop operator cannot pick a submodule by a traced index, but a loop over all of them unrolls.

    Why it is right: `unique` and `nonzero` give each index once, in rising order. A lookup at the index, give or
    take a constant, makes the original raise past the end of the table. Unless that shows that no index is left out,
    the program checks it, and the report lists it as an assumption.
    """

    name = "loop-over-all"
    rank = 550
    examples = (
        Example(
            """
            def forward(self, x):
                choice = x[:, :3].argmax(1)
                y = torch.zeros_like(x)
                for expert in choice.unique().tolist():
                    rows = torch.where(choice == expert)[0]
                    y[rows] = self.experts[expert](x[rows])
                return y
            """,
            "torch.randn(5, 4)",
            "({0: n},)",
            layers="experts=nn.ModuleList(nn.Linear(4, 4) for _ in range(3))",
        ),
        Example(
            """
            def forward(self, x, route):
                for step in route.tolist():
                    x = self.experts[step](x)
                return x
            """,
            "torch.randn(5, 4), torch.tensor([2, 0, 0, 1])",
            "(None, {0: n})",
            layers="experts=nn.ModuleList(nn.Linear(4, 4) for _ in range(3))",
            matches=False,
        ),
    )
    after = """
        def forward(self, x):
            choice = x[:, :3].argmax(1)
            y = torch.zeros_like(x)
            chosen = choice.unique()
            for expert in range(len(self.experts)):
                taken = (chosen == expert).any()
                if torch.compiler.is_exporting() or taken:
                    rows = torch.where((choice == expert) & taken)[0]
                    y[rows] = self.experts[expert](x[rows])
            return y
        """

    def rewrite(self, site: Site) -> Iterator[Edit]:
        for loop in own_nodes(site.function.body):
            if not isinstance(loop, ast.For) or not isinstance(loop.target, ast.Name) or loop.orelse:
                continue
            resolver = Resolver(site, loop)
            items = resolver.resolve(loop.iter)
            if not isinstance(items, Rows) or not (resolver.touches_blocker() or site.node is loop):
                continue
            if lookup := _table_lookup(site, loop):
                require_plain_lookup(site, lookup.value, "__getitem__", "__len__")
                yield _over_all(site, loop, items, resolver, lookup)


def _table_lookup(site: Site, loop: ast.For) -> ast.Subscript | None:
    """Return where the body indexes a container of modules, or a stack of their weights, with the loop's variable."""
    name = ast.unparse(loop.target)
    for node in own_nodes(loop.body):
        if (
            isinstance(node, ast.Subscript)
            and name in {each.id for each in loads(node.slice)}
            and not _uses(node.value, name)
        ):
            is_table = site.facts.is_a(node.value, torch.nn.Module | torch.nn.Parameter)
            if is_table or (site.facts.is_a(node.value, list | tuple) and site.facts.is_a(node, torch.nn.Module)):
                return node
    return None


def _offset(site: Site, node: ast.expr, name: str) -> int | None:
    """Return `k` if the expression is the loop's variable plus `k`."""
    match node:
        case ast.Name():
            return 0 if node.id == name else None
        case ast.Call(ast.Attribute(inner, "item" | "squeeze"), []) | ast.Subscript(inner, ast.Constant(0)):
            return _offset(site, inner, name)
        case ast.Call(_, [inner]) if site.calls(node, int):
            return _offset(site, inner, name)
        case ast.BinOp(inner, ast.Add() | ast.Sub() as op, ast.Constant(int(step))):
            offset = _offset(site, inner, name)
            return None if offset is None else offset + (step if isinstance(op, ast.Add) else -step)
    return None


def _place_offset(site: Site, loop: ast.For, lookup: ast.Subscript) -> int | None:
    """Return `k` if the lookup takes the place `variable + k`, and so raises past the end of the table."""
    name, key = ast.unparse(loop.target), lookup.slice
    for each in (each for each in own_nodes(loop.body) if isinstance(each, ast.Name) and each.id == name):
        holder = site.parents[each]
        if isinstance(each.ctx, ast.Store) and not (
            type(holder) is ast.Assign and _offset(site, holder.value, name) == 0
        ):
            return None
    if not site.facts.is_a(lookup.value, torch.nn.ModuleDict):
        return _offset(site, key.elts[0] if isinstance(key, ast.Tuple) else key, name)
    match key:
        case ast.JoinedStr([ast.Constant(str(prefix)), ast.FormattedValue(number, -1, None)]):
            pass
        case ast.JoinedStr([ast.FormattedValue(number, -1, None)]) | ast.Call(ast.Name("str"), [number]):
            prefix = ""
        case _:
            return None
    keys = site.run(f"keys = set({site.code(lookup.value)})", site.scopes(loop)[0])["keys"]
    return _offset(site, number, name) if keys == {f"{prefix}{place}" for place in range(len(keys))} else None


def _uses(node: ast.expr, name: str) -> bool:
    return any(each.id == name for each in loads(node))


def _definition(site: Site, name: ast.Name) -> ast.stmt | None:
    found = Resolver(site, site.statement_of(name)).definition(name)
    while isinstance(found, ast.With):
        found = next((each for each in reversed(found.body) if name.id in bound(each)), None)
    return found


def _origin(site: Site, node: ast.expr) -> ast.expr:
    """Follow a value back through variables, and through calls that keep its entries and their order."""
    match node:
        case ast.Name() if isinstance(found := _definition(site, node), ast.Assign):
            if any(site.is_written_later(use) for use in site.reads_of(node.id) if site.facts.is_tensor(use)):
                return node
            place = [ast.unparse(each) for each in getattr(found.targets[0], "elts", [])]
            is_second = node.id in place[1:2] and site.operation(found.value, *_RANKING)
            return found.value if is_second else node if place else _origin(site, found.value)
        case ast.Call(ast.Attribute(owner, method)) if method in _KEEPING and site.facts.is_tensor(owner):
            return _origin(site, owner)
        case ast.Subscript(owner, index) if ast.unparse(index) in ("0", "(:, 0)", ":, 0"):
            return _origin(site, owner) if site.operation(owner, "nonzero", "where") else node
        case ast.Attribute(owner, "indices"):
            return owner
    return node


def _are_places(site: Site, loop: ast.For, lookup: ast.Subscript) -> bool:
    """Tell whether no index is negative, and each reaches the lookup or does nothing. Decline unless they rise."""
    source = _origin(site, loop.iter)
    found, unique = site.operation(source, "nonzero", "where", "argwhere"), site.operation(source, "unique")
    if found and len(found.args) == 1 and site.facts.rank(found.args[0]) == 1:
        is_counted = True
    elif unique and len(unique.args) == 1 and not unique.keywords and site.facts.is_integral(unique.args[0]):
        ranked = _origin(site, unique.args[0])
        # `min` and `max` give places only in a pair with their values.
        is_paired = site.operation(ranked, *_RANKING) and site.facts.is_a(ranked, tuple)
        is_counted = bool(is_paired or site.operation(ranked, "argmax", "argmin", "argsort"))
    else:
        raise Decline("the indices do not come from `unique` or `nonzero`, which give each once and in rising order")
    statement = site.statement_of(lookup)
    if not is_counted or statement not in loop.body or not site.runs_once(lookup):
        return False
    before = loop.body[: loop.body.index(statement)]
    skips = [each for each in before if not isinstance(each, ast.Assign)]
    if not all(isinstance(each, ast.If) and isinstance(each.body[0], ast.Continue) for each in skips):
        return False
    # What an iteration does before it is skipped must not outlast it.
    skipped = before[: before.index(skips[-1]) + 1] if skips else []
    liveness, effects = Liveness(site.function), effects_of(skipped, site.facts, set())
    kept = liveness.after[loop] | liveness.before[loop.body[0]] - set(bound(loop.target))
    gives = jumps(skipped, ast.Return) or any(isinstance(x, ast.Yield | ast.YieldFrom) for x in own_nodes(skipped))
    return not (gives or effects.other or effects.grown or kept & set(bound(skipped)))


def _acts_as_int(site: Site, node: ast.AST) -> bool:
    """Tell whether an int would do in place of this 0-d tensor. As a key, for one, a tensor equals only itself."""
    match parent := site.parents[node]:
        case ast.BinOp(_, ast.Add() | ast.Sub() | ast.Mult()) if site.facts.is_integral(parent):
            return bool(site.facts.rank(parent)) or _acts_as_int(site, parent)
        case ast.Tuple():
            return isinstance(site.parents[parent], ast.Subscript) and _acts_as_int(site, parent)
        case ast.Subscript(table):
            return not site.facts.is_a(table, dict)
        case ast.Compare(_, [ast.In() | ast.NotIn()], [table]):
            return site.facts.is_a(table, list | tuple | range)
        case ast.Compare(left, [operator], [right]) if not isinstance(operator, ast.Is | ast.IsNot):
            # Two numbers give Python's bool, for which `~` and `+` are arithmetic.
            other = right if left is node else left
            return is_tested(site, parent) or bool(site.facts.rank(other))
    return isinstance(parent, ast.Slice | ast.FormattedValue) or site.calls(parent, int, range)


def _over_all(site: Site, loop: ast.For, items: Rows, resolver: Resolver, lookup: ast.Subscript) -> Edit:
    if ast.unparse(loop.target) in Liveness(site.function).after[loop]:
        raise Decline(f"`{ast.unparse(loop.target)}` is read after the loop, and would hold the table's last index")
    table, offset = lookup.value, _place_offset(site, loop, lookup)
    are_places = _are_places(site, loop, lookup) and offset is not None
    name, chosen = ast.unparse(loop.target), site.fresh("chosen")
    replace: dict[ast.AST, str] = {}
    for use in loads(loop.body):
        node: ast.AST = use
        rank = site.facts.rank(use) if site.facts.values(use) else items.rank - 1  # f-strings are not observed
        while use.id == name and (site.facts.is_tensor(node) or (node is use and not site.facts.values(use))):
            # The variable is now a plain int, so what unwrapped it goes.
            parent = site.parents[node]
            if isinstance(parent, ast.Subscript) and parent.value is node:
                node = parent
            elif isinstance(parent, ast.Attribute) and parent.attr in ("item", "squeeze") and parent.value is node:
                node = site.parents[parent]
            else:
                break
        statement = site.parents[node]
        if node is not use and isinstance(statement, ast.Assign) and ast.unparse(statement.targets[0]) == name:
            replace[statement] = ""
        elif use.id == name and site.facts.rank(node) == 0 and not _acts_as_int(site, node):
            replace[node] = f"torch.tensor({name}, dtype={chosen}.dtype, device={chosen}.device)"
        elif node is not use:
            replace[node] = name
        elif use.id == name and rank:
            replace[use] = f"{chosen}.new_full({(1,) * rank}, {name})"
    body = [statement for statement in loop.body if replace.get(statement) != ""]
    guarded = block(f"if ({chosen} == {name}).any()", site.block(body, replace))
    edit, count = site.edit(f"the loop visits all of `{ast.unparse(table)}`"), f"len({site.code(table)})"
    count += f" {'-' if offset > 0 else '+'} {abs(offset)}" if offset else ""
    check = "" if are_places else f"torch._check((({chosen} >= 0) & ({chosen} < {count})).all().long().item() > 0)"
    if check:
        shift = f" once {offset} is added" if offset else ""
        edit.assumptions.append(f"`{name}` is a place in `{ast.unparse(table)}`{shift}; the program raises otherwise")
    code = lines(f"{chosen} = {items.tensor}", check, block(f"for {name} in range({count})", guarded))
    return resolver.finish(edit.replace_statements(loop, loop, code))
