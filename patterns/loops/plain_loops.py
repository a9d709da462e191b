from __future__ import annotations

import ast
import functools
import itertools
from collections.abc import Iterator

import torch

from autofix.analysis.liveness import jumps
from autofix.analysis.names import argument, bound, loads, occurrences, own_nodes, parameters, plain_lambda, read
from autofix.patterns.branches.untaken import watched
from autofix.patterns.containers import require_plain_lookup
from autofix.patterns.failures import python_failure
from autofix.patterns.integers.signs import definition, is_never_negative
from autofix.patterns.loops.lowering import blocked_loops
from autofix.patterns.order import changed_under, is_repeatable, require_movable
from autofix.patterns.ragged.resolver import Resolver
from autofix.rewrite.edit import Edit
from autofix.rewrite.pattern import Decline, Example, Pattern
from autofix.rewrite.site import Site
from autofix.rewrite.toolkit import block, extent, lines

_STOPPING = ("next", "any", "all", "zip", "islice", "takewhile")


class PlainLoops(Pattern):
    """`reduce`, `accumulate`, `next`, `itertools.count`, `takewhile` and `yield` become loops that other patterns know.

    So does a loop over `layers[:depth]`, where the list is fixed and the depth is traced.
    A function that yields then makes all its items before the first is used, so it must end by itself. Until the last
    is used, it and its caller may not change what the other reads.

    Why it is right: each loop is the definition of the function that it replaces. If a caller may stop early and a
    later iteration may raise or sets an attribute, the verdict is `inconclusive`.
    """

    name = "plain-loops"
    rank = 106
    examples = (
        Example(
            """
            def forward(self, x):
                for rounds in itertools.count(1):
                    x = x / 2
                    if rounds > 5 or x.abs().max() < 0.5:
                        break
                return x * rounds
            """,
            "torch.randn(5, 4)",
        ),
        Example(
            """
            def forward(self, x):
                size = next(bucket for bucket in (8, 64) if bucket >= x.shape[0])
                return functools.reduce(lambda total, row: total.tanh() + row, x) / size
            """,
            "torch.randn(5, 4)",
            "({0: n},)",
        ),
        Example(
            """
            def windows(self, x):
                for start in range(0, x.shape[0], 8):
                    yield x[start : start + 8].sum(0)

            def forward(self, x):
                return torch.stack(list(self.windows(x)))
            """,
            "torch.randn(19, 4)",
            "({0: n},)",
        ),
        Example(
            """
            def forward(self, x):
                return functools.reduce(torch.mul, (x, x, x))
            """,
            "torch.randn(5, 4)",
            "({0: n},)",
            matches=False,
        ),
    )
    after = """
        def forward(self, x):
            rounds = following = 1

            def step(index, rounds, following, x, done):
                rounds, following = following, following + 1
                x = x / 2
                done = (torch.scalar_tensor(rounds > 5, dtype=torch.bool) | (x.abs().max() < 0.5)).item()
                return rounds, following, x, done

            done = False
            rounds, following, x, done = _loop(
                step, (rounds, following, x, done), test=lambda rounds, following, x, done: torch.sym_not(done)
            )
            return x * rounds
        """

    def rewrite(self, site: Site) -> Iterator[Edit]:
        if any(isinstance(node, ast.Yield) for loop, _, _ in blocked_loops(site) for node in own_nodes(loop)):
            yield _listed(site)
        for loop in (node for node in site.ancestors(site.node) if isinstance(node, ast.For)):
            if site.calls(loop.iter, itertools.count) and isinstance(loop.target, ast.Name) and not loop.iter.keywords:
                yield _counting(site, loop, loop.iter)
            elif site.frame.within(loop.iter):
                yield from _up_to_a_depth(site, loop)
        for call in site.nearby(ast.Call):
            match call.args:
                case [_, sequence, *_] if site.calls(call, functools.reduce) and site.facts.length_varies(sequence):
                    yield _reducing(site, call)
                case [sequence, _] if site.calls(call, itertools.accumulate) and site.facts.length_varies(sequence):
                    yield from _accumulating(site, call)
                case [ast.Lambda() as test, items] if site.calls(call, itertools.takewhile):
                    yield from _taking(site, call, test, items)
                case [ast.GeneratorExp(_, [_]) as items, *_] if site.calls(call, next) and site.frame.within(call):
                    yield _searching(site, call, items)
        for call in (x for x in own_nodes(site.function.body) if isinstance(x, ast.Call) and site.calls(x, next)):
            match call.args:
                case [ast.GeneratorExp(_, [source]) as items, *_] if not site.frame.within(call):
                    resolver = Resolver(site, site.statement_of(call))
                    if resolver.resolve(source.iter) and resolver.touches_blocker():
                        yield _searching(site, call, items)


def _listed(site: Site) -> Edit:
    body, items = site.function.body, site.fresh("items")
    yields = [node for node in own_nodes(body) if isinstance(node, ast.Yield | ast.YieldFrom)]
    is_endless = any(isinstance(node, ast.While) and isinstance(node.test, ast.Constant) for node in own_nodes(body))
    if site.function.decorator_list or jumps(body, ast.Return) or is_endless:
        raise Decline("the generator has a decorator, returns early or may not end")
    given = [each for each in loads(body) if each.id in parameters(site.function)]
    shared = [*given, *(part for node in yields for part in getattr(node.value, "elts", [node.value]))]
    if written := next((x for x in shared if x and site.facts.is_tensor(x) and site.is_written_later(x)), None):
        raise Decline(f"`{ast.unparse(written)}` is written in place, so it matters when each item is made")
    if place := _changed_meanwhile(site):
        raise Decline(f"`{place}` changes before the generator is done, so its items cannot be made ahead")
    edit = site.edit(f"`{site.function.name}` collects what it yielded")
    if _may_be_left(site) and (risk := _risk_of_running_on(site)):
        edit.doubts.append(f"`{site.function.name}` runs to its end although its caller may stop early, and {risk}")
    for node in yields:
        if node.value is None or not isinstance(site.parents[node], ast.Expr):
            raise Decline("the generator takes values from its caller, or yields none")
        method = "append" if isinstance(node, ast.Yield) else "extend"
        edit.replace(node, f"{items}.{method}({site.argument(node.value)})")
    edit.insert_before(body[1 if ast.get_docstring(site.function) else 0], f"{items} = []")
    return edit.insert_after(body[-1], f"return iter({items})")


def _changed_meanwhile(site: Site) -> str:
    """Return what a caller changes and the generator reads, or the reverse, before the last item is taken."""
    for key in site.suite.calls.executed:
        function = site.patches.source(key.path).functions.get(key)
        for call in own_nodes(function.body) if function else ():
            if not isinstance(call, ast.Call) or ast.unparse(call.func).rpartition(".")[2] != site.function.name:
                continue
            caller = site.beside(key)
            others, is_local = _meanwhile(caller, call), site.function in caller.parents
            made = [call, *site.function.body * is_local]
            if rebound := sorted({*bound(others)} & {*read(site.function)} if is_local else ()):
                return rebound[0]
            if place := changed_under(caller, made, others) or changed_under(caller, others, made):
                return place
    return ""


def _meanwhile(site: Site, items: ast.expr) -> list[ast.AST]:
    """Return the code of the function that may run after an iterator is made, and before it is exhausted."""
    parent = site.parents[items]
    if site.calls(parent, zip, enumerate, iter, itertools.islice, itertools.chain):
        return _meanwhile(site, parent)
    if isinstance(parent, ast.Starred) or site.calls(parent, list, tuple, sorted, sum, min, max):
        return []
    if isinstance(parent, ast.For):
        return [parent.target, *parent.body]
    if isinstance(parent, ast.comprehension) and not isinstance(whole := site.parents[parent], ast.GeneratorExp):
        return [each for each in ast.iter_child_nodes(whole) if each is not parent] + [*parent.ifs]
    statement = site.statement_of(items)
    uses = [site.statement_of(use) for name in bound(statement) for use in site.reads_of(name)]
    end = max((extent(each)[1] for each in uses), default=extent(site.function)[1])
    later = (each for each in own_nodes(site.function.body) if isinstance(each, ast.stmt))
    return [each for each in later if extent(statement)[1] <= extent(each)[0] < end]


def _may_be_left(site: Site) -> bool:
    """Tell whether a caller of the generator has code that takes only the first items of something."""
    callers = (key for key, _ in site.suite.calls.callers.get(site.frame.function, ()))
    for node in (node for key in callers for node in ast.walk(site.patches.function(key))):
        if isinstance(node, ast.For) and jumps(node.body, ast.Break, ast.Return):
            return True
        if isinstance(node, ast.Call) and ast.unparse(node.func).rpartition(".")[2] in _STOPPING:
            return True
    return False


def _risk_of_running_on(site: Site) -> str:
    """Return what an iteration that the original skips could do, or nothing if it only computes."""
    for loop in (node for node in own_nodes(site.function.body) if isinstance(node, ast.For | ast.While)):
        for node in own_nodes(loop.body):
            is_store = isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
            if is_store or isinstance(node, ast.Raise | ast.Assert):
                return f"holds `{ast.unparse(node)}`"
        operator = next((each.found for each in watched(site, loop) if each.found), None)
        if failure := operator or python_failure(site, own_nodes(loop.body)):
            return f"`{failure}` may raise on a later item"
    return ""


def _counting(site: Site, loop: ast.For, count: ast.Call) -> Edit:
    name, following = site.code(loop.target), site.fresh("following")
    start, step = (*map(site.code, count.args), *("0", "1")[len(count.args) :])
    if len(count.args) > 1 and not isinstance(count.args[1], ast.Constant):
        raise Decline("the count's step is not a constant")
    advance = f"{name}, {following} = {following}, {following} + {step}"
    code = lines(f"{name} = {following} = {start}", block("while True", advance, site.block(loop.body)))
    return site.edit("the loop over `count` becomes `while True`").replace_statements(loop, loop, code)


def _up_to_a_depth(site: Site, loop: ast.For) -> Iterator[Edit]:
    match loop.iter:
        case ast.Subscript(items, ast.Slice(None, ast.expr() as stop, None)) if not site.facts.is_static(stop):
            is_list = site.facts.is_a(items, list | tuple | torch.nn.ModuleList | torch.nn.Sequential)
            if not is_list or site.facts.length_varies(items) or not site.facts.is_a(stop, int) or loop.orelse:
                return
            require_plain_lookup(site, items, "__getitem__")
            listed, depth, place, item = map(site.fresh, ("items", "stop", "place", "item"))
            is_taken = f"{place} < {depth}"
            if not is_never_negative(site, stop, functools.partial(definition, site)):
                is_taken += f" or {place} - len({listed}) < {depth} < 0"
            body = block(f"if {is_taken}", f"{site.code(loop.target)} = {item}", site.block(loop.body))
            code = lines(
                f"{listed}, {depth} = list({site.code(items)}), {site.code(stop)}",
                block(f"if {depth} is None", f"{depth} = len({listed})") * _may_be_none(site, stop),
                block(f"for {place}, {item} in enumerate({listed})", body),
            )
            yield site.edit("the loop over a slice tests each place").replace_statements(loop, loop, code)


def _may_be_none(site: Site, number: ast.expr) -> bool:
    """Tell whether another setting or argument could leave it None, although every input gave an integer."""
    made = definition(site, number)
    is_computed = site.calls(made, int, len, min, max, round) or site.operation(made, "item")
    return not (is_computed or isinstance(made, ast.BinOp | ast.UnaryOp))


def _taking(site: Site, call: ast.Call, test: ast.Lambda, items: ast.expr) -> Iterator[Edit]:
    if site.calls(whole := site.parents[call], list) and (found := plain_lambda(test, 1)):
        kept, item, ([name], condition) = site.fresh("kept"), site.fresh("item"), found
        holds = site.atom(condition, {each: item for each in occurrences(condition) if each.id == name})
        body = lines(block(f"if not {holds}", "break"), f"{kept}.append({item})")
        code = lines(f"{kept} = []", block(f"for {item} in {site.code(items)}", body))
        yield _hoisted(site, whole, code, kept, "`takewhile` becomes a loop that breaks")


def _folding(
    site: Site, function: ast.expr, sequence: ast.expr, initial: ast.expr | None, kept: str = ""
) -> tuple[str, str]:
    """Return a loop that folds the items, and the variable with the result. Each total is appended to `kept`."""
    total, item, items = site.fresh("total"), site.fresh("item"), site.fresh("items")
    chosen = ""
    if found := plain_lambda(function, 2):
        names, body = dict(zip(found[0], (total, item))), found[1]
        step = site.code(body, {node: names[node.id] for node in occurrences(body) if node.id in names})
    elif is_repeatable(site, function):
        step = f"{site.atom(function)}({total}, {item})"
    else:
        name = site.fresh("combine")
        chosen, step = f"{name} = {site.code(function)}", f"{name}({total}, {item})"
    keeping = kept and f"{kept}.append({total})"
    code = lines(
        chosen,
        f"{items} = {site.code(sequence)}",
        f"{total} = {site.code(initial) if initial else f'{items}[0]'}",
        kept and f"{kept} = [{total}]",
        block(f"for {item} in {items}{'' if initial else '[1:]'}", f"{total} = {step}", keeping),
    )
    return code, total


def _reducing(site: Site, call: ast.Call) -> Edit:
    code, total = _folding(site, call.args[0], call.args[1], argument(call, 2))
    return _hoisted(site, call, code, total, "`reduce` becomes a loop")


def _accumulating(site: Site, call: ast.Call) -> Iterator[Edit]:
    """An `initial` must not be None. Without one, there must be an item, as `stack` too demands."""
    (sequence, function), initial, whole = call.args, argument(call, 2, "initial"), site.parents[call]
    if not site.calls(whole, list) or not (plain_lambda(function, 2) or is_repeatable(site, function)):
        return
    is_new = initial and site.operation(definition(site, initial), "zeros", "zeros_like", "new_zeros", "ones", "full")
    if is_new or (not initial and site.calls(site.parents[whole], torch.stack)):
        totals = site.fresh("totals")
        code = _folding(site, function, sequence, initial, totals)[0]
        yield _hoisted(site, whole, code, totals, "`accumulate` becomes a loop")


def _searching(site: Site, call: ast.Call, items: ast.GeneratorExp) -> Edit:
    (source,), found = items.generators, site.fresh("found")
    names = {name: site.fresh(name) for name in bound(source.target)}
    inside = occurrences([items.elt, source.target, *source.ifs])
    replace = {node: names[node.id] for node in inside if node.id in names}
    hit = lines(f"{found} = {site.code(items.elt, replace)}", "break")
    for test in reversed(source.ifs):
        hit = block(f"if {site.code(test, replace)}", hit)
    loop = block(f"for {site.code(source.target, replace)} in {site.code(source.iter)}", hit)
    if len(call.args) > 1:
        code = lines(f"{found} = {site.code(call.args[1])}", loop)
    elif site.facts.is_a(call, int):
        is_found = site.fresh("is_found")
        loop = loop.replace(f"{found} = ", f"{is_found}, {found} = True, ", 1)
        code = lines(f"{is_found}, {found} = False, 0", loop, block(f"if not {is_found}", "raise StopIteration"))
    else:
        raise Decline("`next` has no default, and finds something other than a whole number")
    return _hoisted(site, call, code, found, "`next` becomes a loop that breaks")


def _hoisted(site: Site, call: ast.Call, code: str, result: str, summary: str) -> Edit:
    if not site.runs_once(call):
        raise Decline("the call is not evaluated just once for its statement")
    require_movable(site, call)
    return site.edit(summary).insert_before(site.statement_of(call), code).replace(call, result)
