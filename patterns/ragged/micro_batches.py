from __future__ import annotations

import ast
import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any

from autofix.analysis.names import argument, bound, loads
from autofix.patterns.integers.signs import definition
from autofix.patterns.ragged.consumers import CATS, axis_of, consumers
from autofix.patterns.ragged.pieces import inlined, require_equal_lengths, require_independent_rows
from autofix.patterns.ragged.representation import Chunks, Mapped, Range, bindings
from autofix.patterns.ragged.resolver import Resolver
from autofix.rewrite.edit import Edit
from autofix.rewrite.pattern import EXPORTING, Decline, Example, Pattern
from autofix.rewrite.site import Site, atom
from autofix.rewrite.toolkit import lines


class MicroBatches(Pattern):
    """A loop over `split(k)` or `range(0, n, k)` whose results are concatenated runs once, on all rows, under export.

    Eager mode keeps its micro-batches and their lower peak memory.

    Why it is right: the body is traced with a symbolic count of rows, and each operator on the way to its result is
    known to treat every row alone. It sets no attribute that other code reads, and only the `cat` reads the lists.
    """

    name = "micro-batches"
    rank = 145
    examples = (
        Example(
            """
            def forward(self, x):
                parts = []
                for batch in x.split(4):
                    parts.append(self.linear(batch).relu())
                return torch.cat(parts)
            """,
            "torch.randn(10, 4)",
            "({0: n},)",
        ),
        Example(
            """
            def forward(self, x, scale):
                step = 500
                parts = [self.linear(x[:, i : i + step]) * scale[i : i + step] for i in range(0, x.size(1), step)]
                return torch.concat(parts, dim=-2)
            """,
            "torch.randn(2, 10, 4), torch.randn(10, 1)",
            "({1: n}, {0: n})",
        ),
        Example(
            """
            def forward(self, x):
                return torch.cat([batch / batch.abs().max().clamp(min=1e9) for batch in x.split(4)])
            """,
            "torch.randn(10, 4)",
            "({0: n},)",
            matches=False,
        ),
    )
    after = """
        def forward(self, x):
            parts = []
            batches = (x,) if torch.compiler.is_exporting() else x.split(4)
            for batch in batches:
                parts.append(self.linear(batch).relu())
            return torch.cat(parts)
        """

    def rewrite(self, site: Site) -> Iterator[Edit]:
        for call, items, resolver in consumers(site, *CATS):
            if not isinstance(items, Mapped) or (axis := axis_of(site, call)) is None:
                continue
            sources = bindings(items.target, items.source)
            if all(isinstance(source, Chunks) and isinstance(name, ast.Name) for name, source in sources):
                edits = [_whole_instead_of_chunks(site, items, resolver, axis)]
            elif isinstance(items.source, Range) and items.source.start == "0":
                edits = [*_whole_instead_of_slices(site, items, resolver, axis)]
            else:
                continue
            for edit in edits:
                _require_only_joined(site, call, resolver)
                yield edit


def _require_only_joined(site: Site, call: ast.Call, resolver: Resolver) -> None:
    """Decline if other code reads the list of batches or of results, which holds a single item under export."""
    dead = resolver.dead_statements([*_shortcuts(site, call)])
    for statement in (each for each in resolver.definitions if each not in dead):
        name = bound(resolver.definitions[statement])[0]
        raise Decline(f"`{name}` is read for more than this `cat`, and would hold one batch of all rows")


def _shortcuts(site: Site, call: ast.Call) -> Iterator[ast.Name]:
    """Yield the reads in `parts[0] if len(parts) == 1 else torch.cat(parts)`, or in an `if` that says the same."""
    name = ast.unparse(argument(call, 0, "tensors") or call)
    tests = {f"len({name}) {sign} 1": sign in ("==", "<=") for sign in ("==", "<=", "!=", ">")}
    choices: list[ast.If | ast.IfExp] = [*site.everywhere(ast.If), *site.everywhere(ast.IfExp)]
    for choice in choices:
        if (is_single := tests.get(ast.unparse(choice.test))) is None:
            continue
        sides: list[Any] = [choice.body, choice.orelse]
        if isinstance(choice, ast.If) and not choice.orelse and isinstance(choice.body[-1], ast.Return):
            sides[1] = site.siblings(choice)[site.siblings(choice).index(choice) + 1 :]
        single, several = sides if is_single else sides[::-1]
        if ast.unparse(single) == ast.unparse(several).replace(ast.unparse(call), f"{name}[0]"):
            firsts = (each for each in loads(single) if each.id == name)
            yield from [*loads(choice.test), *itertools.islice(firsts, 1)]


def _body(site: Site, items: Mapped, replace: dict[ast.AST, str]) -> str:
    replace = {**items.renamed, **replace}
    return lines(site.block(items.body, replace), f"result = {site.code(items.element, replace)}")


def _whole_instead_of_chunks(site: Site, items: Mapped, resolver: Resolver, axis: int) -> Edit:
    chunks = {
        ast.unparse(name): source for name, source in bindings(items.target, items.source) if isinstance(source, Chunks)
    }
    if len({source.size for source in chunks.values()}) > 1:
        raise Decline("the tensors are cut into batches of different sizes")
    require_equal_lengths(site, chunks.values())
    pieces = {name: (source.values, source.dim) for name, source in chunks.items()}
    require_independent_rows(site, resolver.scopes(), _body(site, items, {}), pieces, axis)
    edit = site.edit("the micro-batches run as one under export, since their rows are independent")
    for source in chunks.values():
        assert source.call is not None
        call, statement = site.operation(source.call, "split", "chunk"), site.statement_of(source.call)
        assert call is not None
        whole, replace = site.code(call.args[0]), {}
        if not whole.isidentifier():
            name = site.fresh("all_rows")
            edit.insert_before(statement, f"{name} = {whole}")
            whole, replace = name, {call.args[0]: name}
        choice = f"({whole},) if {EXPORTING} else {site.code(source.call, replace)}"
        if isinstance(statement, ast.Assign) and statement.value is source.call:
            edit.replace(source.call, choice)
        else:
            name = site.fresh("batches")
            edit.insert_before(statement, f"{name} = {choice}").replace(source.call, name)
    return edit


def _whole_instead_of_slices(site: Site, items: Mapped, resolver: Resolver, axis: int) -> Iterator[Edit]:
    assert isinstance(items.source, Range)
    index, loop = ast.unparse(items.target), site.parents[items.target]
    bounds = _bounds(items, index)
    slices = {}
    for node in (inner for part in (*items.body, items.element) for inner in ast.walk(part)):
        if (
            isinstance(node, ast.Subscript)
            and site.facts.is_tensor(node)
            and not {n.id for n in loads(node.value)} & bounds
        ):
            parts = node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]
            cuts = [part for part in parts if {name.id for name in loads(part)} & bounds]
            if len(cuts) == 1 and isinstance(cuts[0], ast.Slice) and _is_one_batch(site, cuts[0], items):
                slices[node] = cuts[0], _axis(parts, cuts[0], site.facts.rank(node) or 0)
    if not slices:
        return
    working = Mapped(
        items.source,
        items.target,
        tuple(s for s in items.body if not set(bound(s)) & bounds),
        items.element,
        items.renamed,
    )
    inside = {inner for node in slices for inner in ast.walk(node)}
    if any(name.id in bounds and name not in inside for name in loads([*working.body, items.element])):
        raise Decline(f"`{index}` is used for more than slicing")
    names = {node: site.fresh("batch") for node in slices}
    pieces = {names[node]: (site.code(node, {cut: ":"}), dim) for node, (cut, dim) in slices.items()}
    dropped = {statement: "pass" for statement in items.body if statement not in working.body}
    require_independent_rows(site, resolver.scopes(), _body(site, items, {**dropped, **names}), pieces, axis)  # type: ignore[dict-item]

    # A range that stops short of the last row still takes its last batch whole, so the stop is rounded up.
    stop, step = atom(items.source.stop), atom(items.source.step)
    edit = site.edit("the micro-batches run as one under export, since their rows are independent")
    starts, iterable = site.fresh("starts"), loop.iter
    edit.insert_before(site.statement_of(iterable), f"{starts} = (0,) if {EXPORTING} else {site.code(iterable)}")
    edit.replace(iterable, starts)
    for node, (cut, dim) in slices.items():
        assert cut.upper is not None
        last = iterable.args[1]
        is_to_the_end = _is_its_size(site, last, node, dim) or ast.unparse(last) in _ends(site, cut.upper, items)
        end = stop if is_to_the_end else f"({stop} + {step} - 1) // {step} * {step}"
        edit.replace(cut.upper, f"{end} if {EXPORTING} else {site.code(cut.upper)}")
    yield edit


def _bounds(items: Mapped, index: str) -> set[str]:
    """The index, and the numbers that the body computes from it."""
    names = {index}
    for statement in items.body:
        value = statement.value
        is_number = not any(
            isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Slice | ast.Tuple)
            for node in ast.walk(value)
        )
        if is_number and {name.id for name in loads(value)} & names:
            names |= set(bound(statement))
    return names


def _ends(site: Site, upper: ast.expr, items: Mapped) -> set[str]:
    """Return the code of each number that the slice does not pass: its end, or the operands of a `min` there."""
    bounds = _bounds(items, ast.unparse(items.target))
    steps = tuple(each for each in items.body if set(bound(each)) & bounds)
    end = ast.parse(inlined(site, dataclasses.replace(items, body=steps, element=upper), {}), mode="eval").body
    return {*map(ast.unparse, end.args if isinstance(end, ast.Call) and ast.unparse(end.func) == "min" else [end])}


def _is_its_size(site: Site, stop: ast.expr, sliced: ast.Subscript, dim: int) -> bool:
    owner, rank = site.atom(sliced.value), site.facts.rank(sliced.value) or 0
    sizes = {form.format(owner, axis) for form in ("{}.shape[{}]", "{}.size({})") for axis in (dim, dim - rank)}
    return site.code(definition(site, stop)) in sizes | ({f"len({owner})"} if dim == 0 else set())


def _is_one_batch(site: Site, cut: ast.Slice, items: Mapped) -> bool:
    """Tell whether the slice is written to run from the index to the next one, or to the end if that comes first."""
    if cut.lower is None or cut.upper is None or cut.step is not None:
        return False
    loop: ast.For = site.parents[items.target]
    if ast.unparse(cut.lower) != ast.unparse(items.target) or not site.calls(loop.iter, range):
        return False
    arguments = loop.iter.args
    if len(arguments) != 3 or site.facts.constant(arguments[2]) is None:
        return False
    index, stop, step = map(ast.unparse, (cut.lower, *arguments[1:]))
    nexts = {ast.unparse(ast.parse(f"({a}) + ({b})")) for a, b in ((index, step), (step, index))}
    written = _ends(site, cut.upper, items)
    return bool(written & nexts) and written <= nexts | {stop}


def _axis(parts: list[ast.expr], cut: ast.expr, rank: int) -> int:
    before, after = parts[: parts.index(cut)], parts[parts.index(cut) + 1 :]

    def kept(some: list[ast.expr]) -> int:
        return sum(isinstance(part, ast.Slice) or ast.unparse(part) == "None" for part in some)

    return rank - 1 - kept(after) if any(ast.unparse(part) == "..." for part in before) else kept(before)
