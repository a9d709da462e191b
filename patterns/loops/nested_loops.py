from __future__ import annotations

import ast
import itertools
from collections.abc import Iterator, Sequence

import numpy

from autofix.analysis.effects import CONTAINERS
from autofix.analysis.liveness import Liveness, jumps
from autofix.analysis.names import bound, read
from autofix.patterns.order import changed_under, is_repeatable, rebound_by_calls
from autofix.rewrite.edit import Edit
from autofix.rewrite.pattern import Decline, Example, Pattern
from autofix.rewrite.site import Site
from autofix.rewrite.toolkit import block

_COMBINATIONS = (itertools.combinations, itertools.combinations_with_replacement)


class NestedLoops(Pattern):
    """A loop, comprehension or list over `product`, `combinations` or `permutations` of ranges gets nested loops.

    Why it is right: that is how `itertools` defines them. An inner source is then evaluated in each outer iteration, so
    it must be a range, list or tuple that the loop leaves as it is.
    """

    name = "nested-loops"
    rank = 106
    examples = (
        Example(
            """
            def forward(self, x):
                centres = []
                for i, j in itertools.product(range(x.shape[0]), range(x.shape[1])):
                    centres += [j + 0.5, i + 0.5]
                return torch.tensor(centres, device=x.device)
            """,
            "torch.randn(5, 4)",
            "({0: n, 1: m},)",
        ),
        Example(
            """
            def forward(self, x):
                return sum(x[i] * j for i, j in itertools.product(range(2), repeat=2)) * int(x.argmax())
            """,
            "torch.randn(5, 4)",
            matches=False,
        ),
    )
    after = """
        def forward(self, x):
            outer = torch.arange(x.shape[0], device=x.device)
            row, place = _grid(outer, x.shape[1])
            centres = _in_turn(place, place.double() + 0.5, outer[row].double() + 0.5)
            return centres.detach().to(device=x.device, dtype=torch.get_default_dtype())
        """

    def rewrite(self, site: Site) -> Iterator[Edit]:
        for call in (each for each in site.nearby(ast.Call) if site.frame.within(each) and _sources(site, each)):
            sources, edit = _sources(site, call), site.edit(f"`{ast.unparse(call.func)}` becomes nested loops")
            match parent := site.parents[call]:
                case ast.For(ast.Tuple(targets)) if _take_one_each(targets, sources):
                    differ = _differ(site, call, bound(targets))
                    _require_nestable(site, parent, targets if differ else targets[:-1])
                    _require_steady(site, sources, [*targets, *parent.body])
                    code = site.block(parent.body)
                    for clause in reversed(_clauses(site, call, bound(targets)) + differ):
                        code = block(clause, code)
                    yield edit.replace_statements(parent, parent, code)
                case ast.comprehension(ast.Tuple(targets) as target) if _take_one_each(targets, sources):
                    whole = site.parents[parent]
                    others = [x for x in ast.iter_child_nodes(whole) if x is not parent]
                    if isinstance(whole, ast.GeneratorExp) and not site.calls(site.parents[whole], list, tuple, sum):
                        continue  # other code may run between its items
                    _require_steady(site, sources, [target, *parent.ifs, *others])
                    *outer, last = _clauses(site, call, bound(targets))
                    head, _, source = " ".join([last, *_differ(site, call, bound(targets))]).partition(" in ")
                    yield edit.replace(target, " ".join([*outer, head]).removeprefix("for ")).replace(call, source)
                case ast.Call() if site.calls(parent, list):
                    _require_steady(site, sources, [])
                    names = [site.fresh("index") for _ in sources]
                    clauses = _clauses(site, call, names) + _differ(site, call, names)
                    yield edit.replace(parent, f"[({', '.join(names)}) {' '.join(clauses)}]")


def _sources(site: Site, call: ast.Call) -> list[ast.expr]:
    """Return what each place of the call's tuples is taken from, if they have several."""
    sources: list[ast.expr] = []
    match call.args, call.keywords:
        case _, [] if site.calls(call, itertools.product):
            sources = call.args
        case _, [ast.keyword("repeat", ast.Constant(int(times)))] if site.calls(call, itertools.product):
            sources = call.args * times
        case [ast.Call(_, [_] | [_, _]) as items, ast.Constant(int(times))], [] if site.calls(
            call, *_COMBINATIONS, itertools.permutations
        ):
            is_starred = any(isinstance(each, ast.Starred) for each in items.args)
            sources = [items] * times if site.calls(items, range) and not is_starred else []
    return sources if len(sources) > 1 else []


def _take_one_each(targets: list[ast.expr], sources: list[ast.expr]) -> bool:
    return all(isinstance(each, ast.Name) for each in targets) and len(bound(targets)) == len(targets) == len(sources)


def _clauses(site: Site, call: ast.Call, names: list[str]) -> list[str]:
    sources = [*map(site.atom, _sources(site, call))]
    if site.calls(call, *_COMBINATIONS) and isinstance(whole := call.args[0], ast.Call):
        step = " + 1" * site.calls(call, itertools.combinations)
        sources[1:] = [f"range({name}{step}, {site.code(whole.args[-1])})" for name in names[:-1]]
    return [f"for {name} in {source}" for name, source in zip(names, sources)]


def _differ(site: Site, call: ast.Call, names: list[str]) -> list[str]:
    """Return the clause that leaves the permutations of a product, if it needs one."""
    tests = " and ".join(f"{first} != {second}" for first, second in itertools.combinations(names, 2))
    return [f"if {tests}"] if site.calls(call, itertools.permutations) else []


def _require_nestable(site: Site, loop: ast.For, outer: list[ast.expr]) -> None:
    """An outer variable is then bound once for many iterations, and also for none, which must not show."""
    if loop.orelse or jumps(loop.body, ast.Break):
        raise Decline("a `break` or `else` would belong to the innermost loop alone")
    if {*bound(outer)} & {*bound(loop.body), *Liveness(site.function).after[loop]}:
        raise Decline("an outer loop's variable is assigned again, or outlives the loop")


def _require_steady(site: Site, sources: list[ast.expr], others: Sequence[ast.AST]) -> None:
    nodes = [each for other in others for each in ast.walk(other)]
    assigned = {*bound(each for each in nodes if isinstance(each, ast.Name)), *rebound_by_calls(site, nodes)}
    for source in sources:
        is_sequence = site.calls(source, range) or site.facts.is_a(source, range | list | tuple)
        is_changed = assigned & {*read(source)} or changed_under(site, [source], others)
        is_written = others and any(_may_be_written(site, each) for each in ast.walk(source))
        if not is_sequence or is_changed or is_written or not is_repeatable(site, source):
            raise Decline(f"`{ast.unparse(source)}` may give other items when it is evaluated again")


def _may_be_written(site: Site, node: ast.AST) -> bool:
    """Tell whether the code reads the contents of a tensor, array or queue that may change in place."""
    parent, facts = site.parents.get(node), site.facts
    if not isinstance(node, ast.expr) or getattr(parent, "attr", "") in ("shape", "size", "numel"):
        return False
    if facts.is_tensor(node):
        return not (parent and site.calls(parent, len)) and site.is_written_later(node)
    return facts.is_a(node, numpy.ndarray | CONTAINERS) and not facts.is_a(node, list | dict | set)
