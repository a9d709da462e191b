from __future__ import annotations

import ast
import functools
from collections.abc import Callable, Iterator

import torch
from torch.nn.utils.rnn import pad_sequence

from autofix.analysis.effects import effects_of, list_growth
from autofix.analysis.liveness import JUMPS, Liveness, jumps, needed_by
from autofix.analysis.names import bound, loads, own_nodes, read
from autofix.patterns.batched.chunks import full_and_last
from autofix.patterns.batched.evaluator import Evaluator
from autofix.patterns.batched.offsets import offset_of
from autofix.patterns.batched.outputs import appended, evaluator_for, is_layer
from autofix.patterns.batched.program import Batched, Level, moved
from autofix.patterns.borrowed import require_alike_iterations
from autofix.patterns.branches.predicates import Predicates
from autofix.patterns.branches.untaken import watched
from autofix.patterns.failures import may_be_empty
from autofix.patterns.lists.collected import sure_joins
from autofix.patterns.loops.lowering import blocked_loops
from autofix.patterns.private_tensors import is_private, uses_of_values
from autofix.patterns.ragged import runtime
from autofix.patterns.ragged.consumers import CATS, axis_of, consumers
from autofix.patterns.ragged.pad_segments import packed_axis, padding_options
from autofix.patterns.ragged.representation import Items, Mapped
from autofix.patterns.ragged.resolver import Resolver
from autofix.patterns.regions.scopes import require_own_variables
from autofix.rewrite.edit import Edit
from autofix.rewrite.pattern import Decline, Example, Pattern
from autofix.rewrite.site import Site, atom
from autofix.rewrite.toolkit import Comparison, no_noise, raise_shortage
from autofix.rewrite.variables import Variables

SUMMARY = "the loop's iterations do not depend on each other, and run at once under export"
TRIED_SCOPES = 8


class AllAtOnce(Pattern):
    """A loop whose iterations do not depend on each other runs them all at once, with no loop operator.

    Items of one shape, such as rows or windows, get a batch axis through `torch.vmap`. Items of different lengths stay
    packed in one tensor: pieces of a `split`, slices, masked rows, or a row that is repeated `n` times. A sum, mean,
    maximum, variance, softmax or product of matrices over each becomes a `scatter`. Its first or last row, a slice or
    a `flip` of it becomes a gather, a running `start += n` a `cumsum`, and a `conv1d` that keeps the length runs once,
    with zeros between the items. The results may be stacked, concatenated, padded, copied into rows of a new tensor,
    or added to overlapping slices of one. Chunks of a fixed size run as one batch, and a shorter last one alone.
    A `cumsum` within each runs once for each group of like lengths. Eager mode keeps the loop.

    Why it is right: `vmap` is defined as that loop. Work on packed rows is traced with a symbolic length, and each of
    its operators is known to treat every row alone, or is such a `conv1d`. Sums are taken in another order. A window is
    taken to have its full width if the original raises otherwise; if it does not, that is listed as an assumption.
    """

    name = "all-at-once"
    rank = 175
    examples = (
        Example(
            """
            def forward(self, x, lengths):
                pooled = [(self.linear(clip).softmax(0) * clip).sum(0) for clip in x.split(lengths.tolist())]
                return torch.stack(pooled)
            """,
            "torch.randn(9, 4), torch.tensor([4, 2, 3])",
            "({0: n}, {0: m})",
        ),
        Example(
            """
            def forward(self, wave):
                padded = F.pad(wave, (0, 4))
                out = torch.zeros_like(padded)
                for start in range(0, wave.shape[0], 2):
                    out[start : start + 4] += self.linear(padded[start : start + 4])
                return out
            """,
            "torch.randn(9)",
            "({0: n},)",
        ),
        Example(
            """
            def forward(self, x, lengths):
                return torch.cat([clip.sort(0).values for clip in x.split(lengths.tolist())])
            """,
            "torch.randn(9, 4), torch.tensor([4, 2, 3])",
            "({0: n}, {0: m})",
            matches=False,
        ),
    )
    after = """
        def forward(self, x, lengths):
            if torch.compiler.is_exporting():
                owners = _owners(lengths, x)
                weights = _segment_softmax(self.linear(x), owners, lengths)
                sum_of_each = _per_segment("sum", weights * x, owners, lengths)
                return sum_of_each
            else:
                pooled = [(self.linear(clip).softmax(0) * clip).sum(0) for clip in x.split(lengths.tolist())]
                return torch.stack(pooled)
        """

    def rewrite(self, site: Site) -> Iterator[Edit]:
        for call, items, resolver in consumers(site, torch.stack, pad_sequence, *CATS):
            if isinstance(items, Mapped) and site.runs_once(call):
                chunked = functools.partial(_chunked, site, call, items, resolver)
                edit = _best_form(functools.partial(_joined, site, call, items, resolver), chunked)
                yield _apart(site, call) or edit
                return
        if (node := _blocked_comprehension(site)) and (split := _as_split(site, node)):
            yield split
        for loop, source, resolver in blocked_loops(site):
            if isinstance(loop, ast.For) and source and not jumps(loop.body, *JUMPS) and not loop.orelse:
                yield _best_form(functools.partial(_looped, site, loop, source, resolver))


def _apart(site: Site, call: ast.Call) -> Edit | None:
    """Give the call a statement of its own if it shares one with another loop, which no eager run could then reach."""
    statement = site.statement_of(call)
    loops = (each for each in site.header(statement) if isinstance(each, ast.comprehension))
    if all(call in site.ancestors(each) or site.facts.is_static(each.iter) for each in loops):
        return None
    site.forget_names()
    name, edit = site.fresh("joined"), site.edit(f"`{ast.unparse(call)}` gets a variable")
    edit.still_blocked = site.code(site.node) if isinstance(site.node, ast.expr) else ""
    return edit.insert_before(statement, f"{name} = {site.code(call)}").replace(call, name)


def _best_form(form: Callable[[bool], Edit], *others: Callable[[], Edit | None]) -> Edit:
    """Return the first that takes no assumption: windows of a fixed width, packed slices, and then the others."""
    edits, why = [], None
    forms: list[Callable[[], Edit | None]] = [lambda: form(True), lambda: form(False), *others]
    for make in forms:
        try:
            edit = make()
        except Decline as reason:
            why = reason
            continue
        if edit and not edit.assumptions:
            return edit
        edits += [edit] if edit else []
    if why and not edits:
        raise why
    return min(edits, key=lambda edit: len(edit.assumptions))


def _joined(site: Site, call: ast.Call, items: Mapped, resolver: Resolver, takes_windows: bool) -> Edit:
    _require_no_effects(site, [*items.body, ast.Expr(items.element)], resolver.consumer, set())
    evaluator = evaluator_for(site, resolver, items.element, takes_windows)
    value, axis = evaluator.mapped(items), axis_of(site, call)
    if site.calls(call, pad_sequence) and value.level is Level.PACKED and not value.axis:
        arguments = [value.code, value.segments.lengths, *padding_options(site, call)]
        code = f"{site.helper(runtime._pad_segments)}({', '.join(arguments)})"
    else:
        code = _whole(value, None if site.calls(call, pad_sequence) else axis, site.calls(call, torch.stack))
        is_given = code.isidentifier() and not evaluator.program.has_made(code)
        is_view = is_given or axis or site.facts.always(items.element, lambda each: each.is_view)
        is_gathered = not axis and ".index_select(" in code
        code = f"{atom(code)}.clone(memory_format=torch.contiguous_format)" if is_view and not is_gathered else code
    return _in_place_of(site, call, code, evaluator, resolver)


def _chunked(site: Site, call: ast.Call, items: Mapped, resolver: Resolver) -> Edit | None:
    _require_no_effects(site, [*items.body, ast.Expr(items.element)], resolver.consumer, set())
    evaluator, axis = evaluator_for(site, resolver, items.element, takes_windows=False), axis_of(site, call)
    if axis is None or site.calls(call, pad_sequence) or not (parts := full_and_last(evaluator, items)):
        return None
    is_stack = site.calls(call, torch.stack)
    last = atom(parts[1]) + f".unsqueeze({axis})" if is_stack else parts[1]
    return _in_place_of(
        site, call, f"torch.cat([{_whole(parts[0], axis, is_stack)}, {last}], {axis})", evaluator, resolver
    )


def _in_place_of(site: Site, call: ast.Call, code: str, evaluator: Evaluator, resolver: Resolver) -> Edit:
    program = evaluator.program
    _require_agreement(site, resolver, f"result = {site.code(call)}", program.code(f"result = {code}"), ["result"])
    return resolver.under_export(_edit(site, evaluator), program.code(site.block([resolver.consumer], {call: code})))


def _blocked_comprehension(site: Site) -> ast.ListComp | None:
    around = [node for node in site.ancestors(site.node) if isinstance(node, ast.ListComp)]
    return around[0] if len(around) == 1 and site.runs_once(around[0]) else None


def _as_split(site: Site, node: ast.ListComp) -> Edit | None:
    """Respell a list of mere cuts as a `split` of one tensor, which other patterns follow to wherever it goes."""
    resolver = Resolver(site, site.statement_of(node))
    items = resolver.resolve(node)
    if not isinstance(items, Mapped) or any(is_layer(site, each) for each in ast.walk(node.elt)):
        return None
    if packed_axis(site, items) is not None or not site.facts.is_tensor(node.elt) or site.is_written_later(node.elt):
        return None
    _require_no_effects(site, [ast.Expr(node.elt)], resolver.consumer, set())
    evaluator = evaluator_for(site, resolver, node, takes_windows=False)
    if (value := evaluator.mapped(items)).level is not Level.PACKED:
        return None
    rows, sizes = evaluator.program.bind(value.code, "rows"), f"{value.segments.lengths}.tolist()"
    code = f"list({rows}.split({sizes}, {value.axis}))"
    edit = site.edit("the list of cuts becomes a split of one tensor")
    edit.replace_statements(
        resolver.consumer, resolver.consumer, evaluator.program.code(site.block([resolver.consumer], {node: code}))
    )
    return resolver.finish(edit)


def _whole(value: Batched, axis: int | None, is_stack: bool) -> str:
    if value.level is Level.EACH and axis is not None and not value.is_number:
        return (
            moved(value.code, 0, axis)
            if is_stack
            else f"{atom(moved(value.code, 0, axis))}.flatten({axis}, {axis + 1})"
        )
    if value.level is Level.PACKED and not is_stack and value.axis == axis:
        return value.code
    raise Decline("the items are not joined along the axis in which they differ")


def _looped(site: Site, loop: ast.For, items: Items, resolver: Resolver, takes_windows: bool) -> Edit:
    local = set(bound(loop)) - {growth[0].id for each in loop.body if (growth := list_growth(each, site.facts))}
    needed = (needed_by(loop.body, set()) - set(bound(loop.target))) | Liveness(site.function).after[loop]
    found = {name: offset_of(site, loop, name) for name in sorted(local & needed)}
    if carried := [name for name, offset in found.items() if offset is None]:
        raise Decline(f"`{carried[0]}` passes from one iteration to the next, or to the code after the loop")
    require_own_variables(site, [loop])
    require_alike_iterations(site, loop)
    offsets = {offset.update: offset for offset in found.values() if offset}
    stores = {each: target for each in loop.body if (target := _stored(each))}
    buffers = [ast.unparse(target.value) for target in stores.values()]
    growths = {each: growth for each in loop.body if (growth := list_growth(each, site.facts)) and growth[2]}
    outputs = [*buffers, *(growth[0].id for growth in growths.values())]
    if len({*outputs}) != len(outputs) or any(len(uses_of_values(site, name, loop)) > 1 for name in outputs):
        raise Decline("the loop reads what it fills, or fills it in two places")
    if shared := [name for name in buffers if not is_private(site, name, loop)]:
        raise Decline(f"`{shared[0]}` may share its memory with what the loop reads")
    steps: list[ast.stmt] = [ast.Expr(offset.step) for offset in offsets.values()]
    _require_no_effects(site, [each for each in loop.body if each not in offsets] + steps, loop, {*outputs})

    evaluator, endings, lists = evaluator_for(site, resolver, loop, takes_windows), [], {}
    evaluator.enter(loop.target, items)
    ends: dict[ast.stmt, Batched] = {}
    for statement in loop.body:
        ends |= {at: evaluator.advance(x.name, x.step) for at, x in offsets.items() if x.first_use is statement}
        if statement in offsets:
            evaluator.rebind(offsets[statement].name, ends[statement])
        elif statement in stores:
            given: ast.expr = statement.value  # type: ignore[attr-defined]
            adds = isinstance(statement, ast.AugAssign)
            endings.append(evaluator.cuts.store(stores[statement], evaluator.value(given), given, adds))
        elif statement in growths:
            lists[growths[statement][0].id] = evaluator.value(growths[statement][1])
        else:
            evaluator.assign(statement)
    if not any(sure_joins(site, name, loop, torch.stack, pad_sequence, *CATS) for name in lists):
        _require_safe_without_iterations(site, loop, resolver, evaluator)
    _require_agreement(site, resolver, site.block([loop]), evaluator.program.code(*endings), buffers)
    edit = _edit(site, evaluator)
    endings += [appended(site, edit, name, loop, value) for name, value in lists.items()]
    code = evaluator.program.code(*endings)
    # A list that other code still needs would stay in the way. Copying means the same in eager mode.
    if resolver.leaves_blocker() and not lists and not any(is_layer(site, node) for node in own_nodes(loop.body)):
        return resolver.finish(edit.replace_statements(loop, loop, code))
    return resolver.under_export(edit, code)


def _stored(statement: ast.stmt) -> ast.Subscript | None:
    match statement:
        case ast.Assign([ast.Subscript(ast.Name()) as target]) | ast.AugAssign(
            ast.Subscript(ast.Name()) as target, ast.Add()
        ):
            return target
    return None


def _require_no_effects(site: Site, body: list[ast.stmt], near: ast.stmt, allowed: set[str]) -> None:
    names = {node.id for node in loads(body) if site.facts.is_tensor(node)}
    effects = effects_of(body, site.facts, Variables(site, near).tensors | names)
    in_place = [
        node for node in own_nodes(body) if isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name)
    ]
    nodes = (each if each in site.parents else each.value for each in body)  # type: ignore[attr-defined]
    if hidden := [x.hidden_write for node in nodes for x in watched(site, node) if x.hidden_write]:
        raise Decline(f"a function that the loop calls writes to its argument, by `{hidden[0]}`")
    if changed := [*({*effects.written, *effects.grown} - allowed), *map(ast.unparse, [*effects.other, *in_place])]:
        raise Decline(f"an iteration changes `{changed[0]}`")


def _require_safe_without_iterations(site: Site, loop: ast.For, resolver: Resolver, evaluator: Evaluator) -> None:
    """Decline if what all iterations share may raise, since it is computed even where the data allows none."""
    if not (site.facts.follows_data(loop.iter) or resolver.has_unbacked_source() or may_be_empty(loop.iter, site)):
        return
    varying = {name for name, value in evaluator.names.items() if value.level is not Level.SAME}
    shared = [x for x in own_nodes(loop.body) if isinstance(x, ast.expr) and varying.isdisjoint(read(x))]
    for node in (each for each in shared if site.parents[each] not in shared):
        if Predicates(site).may_raise_on_data(node):
            raise Decline(f"`{ast.unparse(node)}` may raise, and would also run where the loop has no iterations")


def _require_agreement(site: Site, resolver: Resolver, old: str, new: str, names: list[str]) -> None:
    """Reject a form before it costs an export."""
    for scope in resolver.scopes()[:TRIED_SCOPES]:
        if any(isinstance(scope.get(name), Iterator) for name in read(ast.parse(old))):
            continue  # the run that gave the scope has used it up
        wanted = site.run(old, scope)
        try:
            got = site.run(new, scope)
        except Exception as error:
            raise_shortage(error)
            got = {}
        finite = [name for name in names if wanted[name].isfinite().all()]
        if not got or any(Comparison(slack=10).difference(got[name], wanted[name], no_noise) for name in finite):
            raise Decline("the iterations give another result when they run at once")


def _edit(site: Site, evaluator: Evaluator) -> Edit:
    edit, windows = site.edit(SUMMARY), evaluator.cuts.windows
    edit.assumptions += dict.fromkeys(evaluator.program.assumptions)
    edit.notes += evaluator.program.notes
    full = {windows[node] for node in evaluator.lifter.full_windows}
    for node, places in windows.items():
        is_full = node in evaluator.lifter.full_windows or (isinstance(node.ctx, ast.Store) and places in full)
        if not is_full or node not in evaluator.cuts.from_the_front:
            edit.assumptions.append(f"`{ast.unparse(node)}` lies within its tensor; the program raises otherwise")
    return edit
