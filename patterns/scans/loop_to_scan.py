from __future__ import annotations

import ast
import functools
import re
from collections.abc import Iterator
from dataclasses import replace

import torch

from autofix.analysis.effects import changed_by, list_growth
from autofix.analysis.liveness import JUMPS, Liveness, jumps
from autofix.analysis.names import assigned_values, bound, loads, own_nodes, read, root_name
from autofix.patterns.batched.evaluator import Evaluator
from autofix.patterns.batched.outputs import appended, evaluator_for
from autofix.patterns.batched.program import Batched, Level
from autofix.patterns.branches import runtime as branches
from autofix.patterns.branches.untaken import watched
from autofix.patterns.failures import skipped_failure
from autofix.patterns.lists.collected import growths_of
from autofix.patterns.loops import runtime
from autofix.patterns.loops.lowering import blocked_loops, tuple_of, unpacked
from autofix.patterns.loops.state import LoopState
from autofix.patterns.private_tensors import is_private, uses_of_values
from autofix.patterns.ragged.representation import Items, Range, is_plain_count
from autofix.patterns.ragged.resolver import Resolver
from autofix.patterns.regions import runtime as regions
from autofix.patterns.regions.scopes import in_step
from autofix.patterns.scans.scan_body import Output, ScanBody
from autofix.rewrite.edit import Edit
from autofix.rewrite.pattern import Decline, Example, Pattern
from autofix.rewrite.site import Site, atom
from autofix.rewrite.toolkit import LOOP, block, call_code, lines, raise_shortage, tree_leaves


class LoopToScan(Pattern):
    """A `for` loop that carries tensors along an axis of the input becomes torch's `scan` under export.

    Work that needs no state, such as the projection of each frame, is done before the loop. A list that the loop
    appends to, or a new tensor that it fills row by row, becomes an output of the `scan`, so nothing is copied twice.
    An `if` on a tensor becomes `torch.where`, and an `append` under it a row and a flag. Eager mode keeps the loop.
    A range that may be empty, or slices such as `zip(x[:-1], x[1:])`, get two spare iterations, if the body cannot
    raise on values.

    Why it is right: `scan` runs the same body on the same rows, and carries every variable that is read later. `where`
    takes nothing from the branch that is dropped, and no operator in a branch can raise on values.
    """

    name = "loop-to-scan"
    rank = 590
    emits = (LOOP,)
    examples = (
        Example(
            """
            def forward(self, x):
                state, outputs = x.new_zeros(4), []
                for frame in x:
                    state = torch.tanh(self.linear(state) + frame)
                    outputs.append(state)
                return torch.stack(outputs)
            """,
            "torch.randn(5, 4)",
            "({0: n},)",
        ),
        Example(
            """
            def forward(self, x):
                total, out = 0, torch.zeros_like(x)
                for t in reversed(range(x.shape[1])):
                    total = self.linear(x[:, t]) / (t + 1) + 0.9 * total
                    out[:, t] = total
                return out
            """,
            "torch.randn(2, 5, 4)",
            "({1: n},)",
        ),
        Example(
            """
            def forward(self, x, steps):
                for _ in range(steps.item()):
                    x = self.linear(x)
                return x
            """,
            "torch.randn(3, 4), torch.tensor(3)",
            matches=False,
        ),
    )
    after = """
        def forward(self, x):
            state, outputs = x.new_zeros(4), []
            if torch.compiler.is_exporting():

                def step(carried, row):
                    (state,), (frame,) = carried, row
                    state = torch.tanh(self.linear(state) + frame)
                    outputs_row = state.clone()
                    return (state,), (outputs_row,)

                (state,), (outputs_rows,) = torch._higher_order_ops.scan(step, (state,), (x,))
                outputs.append({"rows": outputs_rows})
            else:
                for frame in x:
                    state = torch.tanh(self.linear(state) + frame)
                    outputs.append(state)
            return _joined(outputs)
        """

    def rewrite(self, site: Site) -> Iterator[Edit]:
        for loop, items, resolver in blocked_loops(site):
            if isinstance(loop, ast.For) and items and not jumps(loop.body, *JUMPS) and not loop.orelse:
                yield in_step(site, loop, _Scan(site, loop, items, resolver).edit())


class _Scan:
    def __init__(self, site: Site, loop: ast.For, items: Items, resolver: Resolver) -> None:
        self._site, self._loop, self._resolver = site, loop, resolver
        self._items, self._trimmed = _trimmed_rows(site, loop) or (items, {})
        self._require_input_size()
        self._state = state = LoopState(site, loop)
        self._stores = [each for each in loop.body if _is_store(each) and read(each.targets[0])[0] in state.written]  # type: ignore[attr-defined]
        buffers = [read(each)[0] for each in self._stores]
        self._carried = [name for name in state.carried if name not in buffers]
        self._settles, resized = state.changes()
        for name in state.grown:
            if len([use for use in loads(loop.body) if use.id == name]) > len(growths_of(site, name, loop.body)):
                raise Decline(f"an iteration looks back at the items of `{name}`")
        if odd := [
            *resized,
            *state.tables,
            *state.unbound,
            *state.peeled,
            *state.containers * self._settles,
        ]:
            raise Decline(f"`{odd[0]}` is not a tensor of one shape from the start")
        if shared := _changed_through_alias(site, loop, self._carried):
            raise Decline(f"the loop updates `{shared}` in place while another variable or a list may hold it")
        for name in state.written:
            uses = [site.parents[use] for use in uses_of_values(site, name, loop)]
            if not is_private(site, name, loop) or len(uses) > 1 or not (name in buffers or uses[0] in loop.body):
                raise Decline(f"the loop writes to `{name}` in place, and may read that back")

    def _require_input_size(self) -> None:
        """`scan` takes neither an unbacked length nor 0, and torch assumes that a derived one is not 1."""
        site, count = self._site, self._items.count()
        if site.is_added(site.function) or ".item()" in count or site.facts.follows_data(self._loop.iter):
            raise Decline("the number of iterations depends on tensor values")
        is_plain = is_plain_count(site, self._items)
        is_range = isinstance(getattr(self._items, "inner", self._items), Range)
        scopes = (scope for _, scope in site.scopes_on([*site.suite.observed, *site.suite.smallest(4)], self._loop))
        least = min((site.run(f"count = {count}", scope)["count"] for scope in scopes), default=0)
        self._needs_spares = least < 1 or not is_plain or bool(self._trimmed)
        if self._needs_spares and (not is_range or _may_raise_on_values(site, self._loop)):
            raise Decline("the loop may have too few iterations for `scan`")

    def edit(self) -> Edit:
        site, loop = self._site, self._loop
        evaluator = evaluator_for(site, self._resolver, loop, takes_windows=False)
        real = evaluator.enter_with_spares(loop.target, self._items, self._trimmed) if self._needs_spares else ""
        if not real:
            evaluator.enter(loop.target, self._items, hides_count=False)
        body = ScanBody(site, loop, evaluator, self._stores)
        statements, edit = body.statements(), site.edit(f"`{ast.unparse(loop).splitlines()[0][:-1]}` becomes a scan")
        edit.watched += [loop, *body.tests]
        device, count = evaluator.program.device, evaluator.count
        rows = body.rows or {"_": f"torch.zeros({count}, device={device})"}
        given = [self._all_rows(evaluator, name, code) for name, code in rows.items()]
        state, step = self._carried or [site.fresh("unused")], site.fresh("step")
        first = tuple_of(self._carried or [f"torch.zeros((), device={device})"])
        outputs = [
            each
            for output in body.outputs
            for each in (output.row, output.flag and f"{atom(output.flag)}.float()")
            if each
        ]
        pair = site.fresh("carried"), site.fresh("row")
        if real and (kept := [name for name in self._carried if name in Liveness(site.function).after[loop]]):
            flag, select = site.fresh("counts"), site.helper(branches._chosen)
            rows, given = {**rows, flag: ""}, [*given, f"{real}.float()"]
            for name in kept:
                statements.append(f"{name} = {select}({flag} > 0, {name}, {pair[0]}[{self._carried.index(name)}])")

        def function(result: str) -> str:
            header = f"{tuple_of(state)}, {tuple_of(list(rows))} = {', '.join(pair)}"
            return block(f"def {step}({', '.join(pair)})", header, *statements, f"return {result}, {tuple_of(outputs)}")

        before = ""
        if self._settles:
            trial = f"{step}({first}, [rows[0] for rows in {tuple_of(given)}])[0]"
            before = f"{unpacked(state)} = {site.helper(runtime._settled)}({first}, {trial})"
        copies = self._copies(evaluator, lines(function(tuple_of(state)), before), step, first, given)
        first = f"{site.helper(regions._fresh, 'tuples')}({first})" if copies[0] else first
        result = f"{site.helper(regions._fresh, 'tuples')}({tuple_of(state)})" if copies[1] else tuple_of(state)
        result = result if self._carried else f"({state[0]}.clone(),)"
        names = [site.fresh(f"{each.row}s") for each in body.outputs]
        flags = [each.flag and site.fresh("flags") for each in body.outputs]
        results = tuple_of([name for pair in zip(names, flags) for name in pair if name])
        head = f"{tuple_of(state)}, {results if outputs else '_'} = torch._higher_order_ops.scan"
        call = call_code(head, [step, first, tuple_of(given)], loop.col_offset + 4)
        if real:
            names, flags = ([each and f"{each}[{real}]" for each in group] for group in (names, flags))
            for name in bound(loop.target):
                evaluator.names[name] = replace(evaluator.names[name], code=f"{evaluator.names[name].code}[{real}]")
        ending = self._endings(edit, evaluator, list(zip(body.outputs, names, flags)))
        return self._resolver.under_export(
            edit, evaluator.program.code(f"\n{function(result)}\n", before, call, *ending)
        )

    def _all_rows(self, evaluator: Evaluator, name: str, code: str) -> str:
        """Return a variable for one of the scan's inputs, of which no two may share memory."""
        site, scope = self._site, self._site.run(f"result = {code}", evaluator.program.scopes[0])
        for node in (each for each in loads(self._loop) if site.facts.is_tensor(each) and each.id in scope):
            is_shared = node.id in read(self._loop.body) or any(value.is_view for value in site.facts.values(node))
            if is_shared and torch.is_tensor(scope[node.id]) and _memory(scope[node.id]) == _memory(scope["result"]):
                code = f"{atom(code)}.clone()"
                break
        return evaluator.program.bind(code, f"{name.removesuffix('_row').strip('_') or 'step'}_rows")

    def _copies(self, evaluator: Evaluator, code: str, step: str, first: str, given: list[str]) -> tuple[bool, bool]:
        """Run one step. Return whether the first state, and the next, must be copied to be dense and unshared."""
        try:
            code = lines(
                code, f"row = [rows[0] for rows in {tuple_of(given)}]", f"pair = {first}, {step}({first}, row)[0]"
            )
            scope = self._site.run(code, evaluator.program.scopes[0])
            before, after = map(tree_leaves, scope["pair"])
        except Exception as error:
            raise_shortage(error)
            before = after = [None]
        if not all(isinstance(each, torch.Tensor) and each.is_floating_point() for each in (*before, *after)):
            raise Decline("the body does not take tensors of floats to tensors of floats")
        memory = list(map(_memory, (*before, *after, *scope["row"])))
        is_plain = [x.is_contiguous() and memory.count(at) == 1 for x, at in zip((*before, *after), memory)]
        is_made = all(is_private(self._site, name, self._loop) for name in self._carried)
        copies_first = not (is_made and all(is_plain[: len(before)])) or self._settles
        return copies_first, bool(self._carried) and not all(is_plain[len(before) :])

    def _endings(self, edit: Edit, evaluator: Evaluator, outputs: list[tuple[Output, str, str]]) -> list[str]:
        site, code, lists = self._site, [], dict[str, list[tuple[str, str]]]()
        for output, rows, flags in outputs:
            if growth := list_growth(output.statement, site.facts):
                lists.setdefault(growth[0].id, []).append((rows, flags))
            else:
                target, value = output.statement.targets[0], output.statement.value  # type: ignore[attr-defined]
                code.append(evaluator.cuts.store(target, Batched(rows, Level.EACH), value))
        for name, parts in lists.items():
            rows, flags = parts[0]
            if len(parts) > 1:
                some = next((each for _, each in parts if each), "")
                rows = f"torch.stack([{', '.join(each for each, _ in parts)}], 1).flatten(0, 1)"
                flags = (
                    some
                    and f"torch.stack([{', '.join(x or f'torch.ones_like({some})' for _, x in parts)}], 1).flatten()"
                )
            code.append(
                appended(site, edit, name, self._loop, Batched(f"{rows}[{flags} > 0]" if flags else rows, Level.EACH))
            )
        return code


def _may_raise_on_values(site: Site, loop: ast.For) -> bool:
    """Tell whether a spare iteration may raise. It reads rows that the original may never look at."""

    def is_of_sizes(node: ast.AST) -> bool:
        # Every input has spare iterations, so arithmetic on their counter fails on the example too.
        return isinstance(node, ast.BinOp) and site.facts.is_number(node) and not site.facts.follows_data(node)

    code = [each for each in own_nodes(loop.body) if not is_of_sizes(each)]
    return any(each.found for each in watched(site, loop)) or bool(skipped_failure(site, code))


def _trimmed_rows(site: Site, loop: ast.For) -> tuple[Range, dict[ast.expr, tuple[str, int]]] | None:
    """For a loop over `x[1:]` or `zip(x[:-1], y)`, return its steps, and each variable's tensor and first row.

    The slices themselves would bring guards.
    """
    sources: list[ast.expr] = loop.iter.args if site.calls(loop.iter, zip) and not loop.iter.keywords else [loop.iter]
    targets = [loop.target] if sources == [loop.iter] else getattr(loop.target, "elts", [])
    rows, counts = dict[ast.expr, tuple[str, int]](), []
    for target, source in zip(targets, sources):
        found = re.fullmatch(r"(\w+)(?:\[(\d*):(?:-([1-9]\d*))?\])?", ast.unparse(source))
        if not found or not isinstance(target, ast.Name) or not site.facts.is_tensor(getattr(source, "value", source)):
            return None
        rows[target], lost = (found[1], int(found[2] or 0)), int(found[2] or 0) + int(found[3] or 0)
        counts.append(f"{found[1]}.shape[0]" + f" - {lost}" * bool(lost))
    if len(targets) != len(sources) or not any(isinstance(each, ast.Subscript) for each in sources):
        return None
    count = functools.reduce("torch.sym_min({}, {})".format, dict.fromkeys(counts))
    return Range("0", count, "1"), rows


def _changed_through_alias(site: Site, loop: ast.For, carried: list[str]) -> str | None:
    """Return a tensor that the loop both rebinds and updates in place, unless nothing else can hold it."""
    nodes = list(own_nodes(loop.body))
    tensors = {node.id for node in nodes if isinstance(node, ast.Name) and site.facts.values(node)} | {*carried}
    changed = (
        each for node in nodes if not list_growth(node, site.facts) for each in changed_by(node, site.facts, tensors)
    )
    given = [node.value for node in nodes if isinstance(node, ast.Assign)]
    given += [growth[1] for node in nodes if (growth := list_growth(node, site.facts))]
    for name in (root.id for each in changed if (root := root_name(each))):
        own = assigned_values(loop.body, name)
        shared = [x for x in given if isinstance(x, ast.Name) or any(each.is_view for each in site.facts.values(x))]
        if (
            (own and name in carried)
            or name in bound(loop.target)
            or any(x in own or getattr(root_name(x), "id", "") == name for x in shared)
        ):
            return name
    return None


def _is_store(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.Assign) and [type(each) for each in statement.targets] == [ast.Subscript]


def _memory(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
