from __future__ import annotations

import ast
from collections.abc import Iterator

import torch
from torch.nn.utils.rnn import pack_sequence, unpad_sequence

from autofix.analysis.closures import Closure, late_reads
from autofix.analysis.effects import effects_of, list_growth
from autofix.analysis.liveness import jumps
from autofix.analysis.names import argument, assigned_values, bound, own_nodes, parameters, plain_lambda, read
from autofix.patterns.failures import may_be_selected
from autofix.patterns.forms import is_tested
from autofix.patterns.loops.kept_views import stays_shared
from autofix.patterns.loops.lowering import blocked_loops
from autofix.patterns.loops.slots import as_appends
from autofix.patterns.order import is_repeatable, require_movable
from autofix.patterns.ragged.consumers import CATS, axis_of
from autofix.patterns.ragged.resolver import Resolver
from autofix.rewrite.edit import Edit
from autofix.rewrite.pattern import Decline, Example, Pattern
from autofix.rewrite.site import Site
from autofix.rewrite.toolkit import extent, lines

_TYPED = {
    torch.Tensor: "get_default_dtype()", torch.FloatTensor: "float32", torch.DoubleTensor: "float64",
    torch.LongTensor: "long", torch.IntTensor: "int32", torch.BoolTensor: "bool",
}  # fmt: skip


class PlainLists(Pattern):
    """Other spellings of building and joining a list become `append`, `cat` and `stack`, which other patterns know.

    It covers `insert(0, x)` and `reverse()`, tuples grown with `+`, `map`, `filter`, `first, *rest = items`, `vstack`,
    `hstack`, `column_stack`, `pack_sequence` and `unpad_sequence`, `new_tensor` and constructors such as `FloatTensor`,
    a list such as `[None] * n` whose every place a loop fills, and a tensor that grows by `cat` while the loop reads
    only its last row.

    Why it is right: each pair of spellings gives the same items in the same order, by the definition of Python and
    torch. A `map` that may not be read to its end becomes a generator, which is as lazy.
    """

    name = "plain-lists"
    rank = 105
    examples = (
        Example(
            """
            def forward(self, x):
                total, sums = 0, []
                for row in reversed(x):
                    total = total + row
                    sums.insert(0, total)
                return torch.vstack(sums)
            """,
            "torch.randn(5, 4)",
            "({0: n},)",
        ),
        Example(
            """
            def forward(self, x, corner):
                top, left = map(int, corner)
                parts = ()
                for part in x.split(2):
                    parts = parts + (part.cumsum(0) * top + left,)
                return torch.cat(parts)
            """,
            "torch.randn(5, 4), torch.tensor([2, 3])",
            "({0: n}, None)",
        ),
        Example(
            """
            def forward(self, x):
                return torch.hstack(list(map(torch.sin, (x, -x))))
            """,
            "torch.randn(5, 4)",
            "({0: n},)",
            matches=False,
        ),
    )
    after = """
        def forward(self, x):
            total, sums = 0, []
            if torch.compiler.is_exporting():
                row_rows = reversed(x)

                def step(carried, row_2):
                    (total,), (row,) = carried, row_2
                    total = total + row
                    sums_row = total.clone()
                    return (total,), (sums_row,)

                (total,) = _settled((total,), step((total,), [rows[0] for rows in (row_rows,)])[0])
                (total,), (sums_rows,) = torch._higher_order_ops.scan(step, _fresh((total,)), (row_rows,))
                sums.append({"rows": sums_rows})
            else:
                for row in reversed(x):
                    total = total + row
                    sums.append(total)
            return _joined(sums).flip(0)
        """

    def rewrite(self, site: Site) -> Iterator[Edit]:
        yield from as_appends(site)
        edit = site.edit("the list is built and joined in the plain way")
        loops = [loop for loop, _, _ in blocked_loops(site)]
        changed = [
            _prepends(site, edit, loop) | _tuples(site, edit, loop) | _growing(site, edit, loop) for loop in loops
        ]
        for call in site.everywhere(ast.Call):
            is_near = bool(loops) or site.frame.within(site.statement_of(call))
            if site.calls(call, map) and len(call.args) == 2 and (is_near or _touches(site, call, call.args[1])):
                item = site.fresh("item")
                items = f"{_mapped_function(site, edit, call)}({item}) for {item} in {site.code(call.args[1])}"
                edit.replace(call, f"[{items}]" if _is_exhausted(site, call) else f"({items})")
                changed.append(True)
            elif site.calls(call, filter) and (is_near or _touches(site, call, call.args[-1])):
                changed.append(_filtered(site, edit, call))
            elif site.calls(call, torch.vstack, torch.row_stack, torch.hstack, torch.column_stack) and call.args:
                changed.append(_is_dynamic(site, call, is_near) and _plain_join(site, edit, call))
            elif (plain := _plain_maker(site, call)) and (site.node is call or _is_dynamic(site, call, is_near)):
                changed.append(bool(edit.replace(call, plain)))
            elif site.calls(call, unpad_sequence) and len(call.args) > 1 and site.frame.within(call):
                changed.append(bool(edit.replace(call, _unpadded(site, call))))
            elif site.calls(call, pack_sequence) and call.args and site.frame.within(site.statement_of(call)):
                changed.append(_padded_first(site, edit, call))
        for statement in (each for loop in loops[:1] for each in own_nodes(loop) if isinstance(each, ast.Expr)):
            calls = statement.value.elts if isinstance(statement.value, ast.Tuple) else []
            if calls and not any(changed) and all(list_growth(ast.Expr(each), site.facts) for each in calls):
                code = lines(*map(site.code, calls))
                yield site.edit("each `append` gets a statement").replace_statements(statement, statement, code)
        match site.statement:
            case ast.Assign([ast.Tuple([*firsts, ast.Starred(ast.Name(rest))])], value):
                whole, parts = site.atom(value), []
                if not is_repeatable(site, value) or {*bound(firsts)} & {*read(value)}:
                    whole = site.fresh("items")
                    parts.append(f"{whole} = {site.code(value)}")
                parts += [f"{site.code(first)} = {whole}[{index}]" for index, first in enumerate(firsts)]
                code = lines(*parts, f"{rest} = list({whole}[{len(firsts)}:])")
                changed.append(bool(edit.replace_statements(site.statement, site.statement, code)))
        if any(changed):
            yield edit


def _plain_maker(site: Site, call: ast.Call) -> str | None:
    """Return `new_tensor` or a typed constructor as `torch.tensor`, if it takes a list."""
    data = call.args[0] if len(call.args) == 1 and not call.keywords else None
    if not data or not site.facts.is_a(data, list | range):
        return None
    if (method := site.operation(call, "new_tensor")) and is_repeatable(site, method.args[0]):
        like = site.atom(method.args[0])
        return f"torch.tensor({site.code(data)}, dtype={like}.dtype, device={like}.device)"
    dtype = next((dtype for maker, dtype in _TYPED.items() if site.calls(call, maker)), None)
    return dtype and f'torch.tensor({site.code(data)}, dtype=torch.{dtype}, device="cpu")'


def _mapped_function(site: Site, edit: Edit, call: ast.Call) -> str:
    """Return the code that gives `map`'s function for each item. Python evaluates it once, at the call."""
    function = call.args[0]
    stores = [each.id for each in site.everywhere(ast.Name) if not isinstance(each.ctx, ast.Load)]
    stores += parameters(site.function)
    is_late = not _is_exhausted(site, call) and any(stores.count(name) > 1 for name in read(function))
    if isinstance(function, ast.Lambda) or (is_repeatable(site, function) and not is_late):
        return site.atom(function)
    if not site.runs_once(call):
        raise Decline(f"`map` evaluates `{ast.unparse(function)}` only once; give it a statement of its own")
    require_movable(site, function)
    name = site.fresh("function")
    edit.insert_before(site.statement_of(call), f"{name} = {site.code(function)}")
    return name


def _filtered(site: Site, edit: Edit, call: ast.Call) -> bool:
    if len(call.args) != 2 or not (found := plain_lambda(call.args[0], 1)):
        return False
    [item], test = found
    items = f"{item} for {item} in {site.atom(call.args[1])} if {site.atom(test)}"
    return bool(edit.replace(call, f"[{items}]" if _is_exhausted(site, call) else f"({items})"))


def _is_exhausted(site: Site, call: ast.Call) -> bool:
    """Tell whether all of the items are made at once, as a list's are. `extend` adds each before it takes the next."""
    match parent := site.parents[call]:
        case ast.Starred() | ast.Assign([ast.Tuple() | ast.List()]):
            return True
    return site.calls(parent, list, tuple, sorted, sum, min, max)


def _touches(site: Site, call: ast.Call, sequence: ast.expr) -> bool:
    resolver = Resolver(site, site.statement_of(call))
    return resolver.resolve(sequence) is not None and resolver.touches_blocker()


def _is_dynamic(site: Site, call: ast.Call, is_near: bool) -> bool:
    return site.facts.length_varies(call.args[0]) and (is_near or _touches(site, call, call.args[0]))


def _plain_join(site: Site, edit: Edit, call: ast.Call) -> bool:
    ranks = {len(item.shape or ()) for value in site.facts.values(call.args[0]) for item in value.items}
    if len(ranks) != 1 or not (rank := ranks.pop()):
        return False
    if site.calls(call, torch.vstack, torch.row_stack):
        function, dim = "stack" if rank == 1 else "cat", 0
    else:
        function, dim = ("cat", 1) if rank > 1 else ("cat", 0) if site.calls(call, torch.hstack) else ("stack", 1)
    edit.replace(call.func, f"torch.{function}").insert_behind(call.args[0], f", dim={dim}")
    return True


def _unpadded(site: Site, call: ast.Call) -> str:
    first, row, length = argument(call, 2, "batch_first"), site.fresh("row"), site.fresh("length")
    if not (isinstance(first, ast.Constant) and first.value):
        raise Decline("without `batch_first=True`, `unpad_sequence` transposes its input in place")
    rows = f"zip({site.code(call.args[0])}, {site.atom(call.args[1])}.tolist())"
    return f"[{row}[torch.arange({row}.shape[0], device={row}.device) < {length}] for {row}, {length} in {rows}]"


def _padded_first(site: Site, edit: Edit, call: ast.Call) -> bool:
    sequences, item, module = site.fresh("sequences"), site.fresh("item"), "torch.nn.utils.rnn"
    if isinstance(call.args[0], ast.Name):
        sequences = call.args[0].id
    else:
        edit.insert_before(site.statement_of(call), f"{sequences} = {site.code(call.args[0])}")
    is_sorted = argument(call, 1, "enforce_sorted")
    arguments = [f"{module}.pad_sequence({sequences})", f"torch.tensor([{item}.shape[0] for {item} in {sequences}])"]
    arguments += [f"enforce_sorted={site.code(is_sorted)}"] if is_sorted else []
    edit.replace(call, f"{module}.pack_padded_sequence({', '.join(arguments)})")
    return True


def _later_reads(site: Site, name: str, statement: ast.stmt) -> list[ast.Name]:
    stores = [
        node
        for node in site.everywhere(ast.Assign)
        if extent(node)[0] > extent(statement)[1] and ast.unparse(node.targets[0]) == name
    ]
    end = extent(stores[0] if stores else site.function)[1]
    return [use for use in site.reads_of(name) if extent(statement)[1] <= extent(use)[0] < end]


def _prepends(site: Site, edit: Edit, loop: ast.For | ast.While) -> bool:
    """A list filled from the front, or reversed afterwards, is read backwards instead."""
    found = False
    for node in own_nodes(site.function.body):
        match node:
            case ast.Expr(ast.Call(ast.Attribute(ast.Name(name), "insert"), [ast.Constant(0), item]) as call) if (
                loop in site.ancestors(node)
            ):
                if [*map(ast.unparse, assigned_values(site.function.body, name))][:1] not in (["[]"], ["list()"]):
                    continue
                after: ast.stmt = loop
                _require_plain_uses(site, name, after, "insert")
                edit.replace(call, f"{name}.append({site.code(item)})")
            case ast.Expr(ast.Call(ast.Attribute(ast.Name(name), "reverse"), [])) if extent(node)[0] > extent(loop)[1]:
                if site.parents[node] not in site.ancestors(loop):
                    continue
                after = node
                _require_plain_uses(site, name, after, "append", "extend", "reverse")
                edit.remove(node)
            case _:
                continue
        for use in _later_reads(site, name, after):
            edit.replace(use, f"{name}[::-1]")
        found = True
    return found


def _require_plain_uses(site: Site, name: str, after: ast.stmt, *methods: str) -> None:
    """Decline unless the list is made in this block, and only the reads that follow the statement see its order."""

    def block_of(node: ast.AST) -> list[ast.stmt]:
        statement = site.statement_of(node)
        return block_of(outer) if isinstance(outer := site.parents[statement], ast.With) else site.siblings(statement)

    def is_plain(use: ast.Name) -> bool:
        parent = site.parents[use]
        if any(isinstance(each, Closure) and use in late_reads(each) for each in list(site.ancestors(use))[:-1]):
            return False
        if use not in later:
            is_last = "reverse" in methods and isinstance(parent, ast.Subscript) and extent(use) < extent(after)
            is_own = getattr(parent, "attr", "") in methods and (
                parent.attr != "reverse" or after in site.ancestors(use)
            )
            return is_last or is_own or site.calls(parent, len) or is_tested(site, use)
        is_changed = isinstance(parent, ast.Attribute) or not isinstance(getattr(parent, "ctx", ast.Load()), ast.Load)
        return not is_changed and any(each in block for each in site.ancestors(use))

    block, later = block_of(after), _later_reads(site, name, after)
    stores = [each for each in site.everywhere(ast.Name) if each.id == name and isinstance(each.ctx, ast.Store)]
    first = max((each for each in stores if extent(each) < extent(after)), key=extent, default=None)
    last = min((each for each in stores if extent(each) > extent(after)), key=extent, default=None)
    start, end = site.statement_of(first or after), extent(site.statement_of(last or site.function))[1]
    values = [] if getattr(start, "targets", [])[1:] else [*assigned_values(start, name)]
    is_new = any(isinstance(each, ast.List | ast.ListComp) or site.calls(each, list) for each in values)
    uses = (use for use in site.reads_of(name) if extent(start)[1] <= extent(use)[0] < end)
    if not is_new or any(block_of(each) is not block for each in (first, last) if each) or not all(map(is_plain, uses)):
        raise Decline(f"other code may see the order of `{name}`, so it cannot be read backwards instead")


def _tuples(site: Site, edit: Edit, loop: ast.For | ast.While) -> bool:
    growths = list[tuple[ast.Assign | ast.AugAssign, str, ast.expr]]()
    for node in own_nodes(loop.body):
        match node:
            case ast.AugAssign(ast.Name(name), ast.Add(), ast.Tuple([item])):
                growths.append((node, name, item))
            case ast.Assign(
                [ast.Name(name)], ast.BinOp(ast.Name(same), ast.Add(), ast.Tuple([item]) | ast.List([item]))
            ) if same == name:
                growths.append((node, name, item))
    found = False
    for node, name, item in growths:
        # On a list `+=` works in place, and its other names see that. Any other form makes a new one each time.
        is_in_place = isinstance(node, ast.AugAssign) and any(
            isinstance(scope.get(name), list) for scope in site.scopes(loop)
        )
        if not is_in_place and _may_be_kept(site, loop, name, [each for each, _, _ in growths]):
            continue
        found = True
        edit.replace_statements(node, node, f"{name}.append({site.code(item)})")
        if is_in_place:
            continue
        edit.insert_before(loop, f"{name} = list({name})")
        was_tuple = isinstance(getattr(node.value, "right", node.value), ast.Tuple)
        for use in _later_reads(site, name, loop) if was_tuple else ():
            if not site.calls(site.parents[use], torch.stack, len, *CATS):
                edit.replace(use, f"tuple({name})")
    return found


def _may_be_kept(site: Site, loop: ast.stmt, name: str, growths: list[ast.stmt]) -> bool:
    """Tell whether the loop may give the sequence another name, through which a later `append` would show."""
    own = {part for each in growths for part in (*ast.iter_child_nodes(each), getattr(each.value, "left", None))}  # type: ignore[attr-defined]
    for use in (each for each in ast.walk(loop) if isinstance(each, ast.Name) and each.id == name and each not in own):
        parent = site.parents[use]
        is_read = isinstance(parent, ast.Subscript | ast.Starred) or is_tested(site, use)
        if not (is_read or site.calls(parent, len, sum, torch.stack, *CATS)):
            return True
    return False


def _growing(site: Site, edit: Edit, loop: ast.For | ast.While) -> bool:
    """Keep the parts of `x = torch.cat([x, new])` in a list, so that no iteration copies the earlier ones."""
    tensors = {node.id for node in own_nodes(loop) if isinstance(node, ast.Name) and site.facts.is_tensor(node)}
    writes = any(effects_of([each], site.facts, tensors).written for each in loop.body)  # `cat` kept a copy
    for node in loop.body if not (writes or jumps(loop.body, ast.Return) or loop.orelse) else ():
        match node:
            case ast.Assign([ast.Name(name)], ast.Call(_, [ast.List([old, new]) | ast.Tuple([old, new]), *_]) as cat):
                axis = axis_of(site, cat) if site.calls(cat, *CATS) and ast.unparse(old) == name else None
            case _:
                continue
        uses = [use for use in own_nodes(loop) if isinstance(use, ast.Name) and use.id == name]
        uses = [use for use in uses if use is not old and site.parents[use] is not node]
        # A closure from before the loop's end would see the tensor as it was at the start.
        closures = (x for x in ast.walk(site.function) if isinstance(x, Closure) and x is not site.function)
        late = (use for each in closures if extent(each)[0] < extent(loop)[1] for use in late_reads(each))
        if any(use.id == name and use not in uses for use in late):
            continue
        if axis is None or not all(_reads_last(site, use, axis) for use in uses) or stays_shared(site, loop, name):
            continue
        is_one = site.facts.always(new, lambda x, at=axis: x.shape[at] == 1) and not site.facts.follows_data(new)  # type: ignore[misc]
        if site.facts.dtype(old) != site.facts.dtype(new) or (uses and not is_one):
            continue
        parts, last = site.fresh(f"{name}_parts"), site.fresh(f"{name}_last")
        replace: dict[ast.AST, str] = dict.fromkeys(uses, last)
        code = site.code(new, replace)
        start = f"{last} = {name}[{':, ' * axis}-1:]" if uses else ""
        edit.insert_before(loop, lines(f"{parts} = [{name}]", start)).replace_all(replace)
        added = lines(f"{last} = {code}", f"{parts}.append({last})")
        if uses and may_be_selected(new, site):  # the last row is then an earlier one
            part = site.fresh(f"{name}_part")
            latest = f"{last} = torch.cat([{last}, {part}], {axis})[{':, ' * axis}-1:]"
            added = lines(f"{part} = {code}", f"{parts}.append({part})", latest)
        edit.replace_statements(node, node, added if uses else f"{parts}.append({code})")
        edit.insert_after(loop, f"{name} = torch.cat({parts}, {axis})")
        return True
    return False


def _reads_last(site: Site, use: ast.Name, axis: int) -> bool:
    read = site.parents[use]
    parts = [ast.unparse(part) for part in getattr(read.slice, "elts", [read.slice])] if hasattr(read, "slice") else []
    is_read = isinstance(read, ast.Subscript) and isinstance(read.ctx, ast.Load) and read.value is use
    return is_read and parts[:axis] == [":"] * axis and parts[axis : axis + 1] in (["-1"], ["-1:"])
