"""Finds what a short loop inside a vectorised one runs over."""

from __future__ import annotations

import ast
import functools
import itertools
import operator

from autofix.analysis.names import bound, read
from autofix.patterns.ragged.vectorise import Vectoriser
from autofix.rewrite.site import Site


def may_stay(site: Site, loop: ast.For, vectoriser: Vectoriser) -> bool:
    """Tell whether each outer iteration has the same items, and the variables hide nothing that code around reads."""
    facts, source = site.facts, loop.iter
    is_listed = facts.is_a(source, list | tuple) and not facts.follows_data(source)
    if vectoriser.is_vector(source) or not (is_listed or (site.calls(source, range) and facts.is_static(source))):
        return False

    def binders(node: ast.AST, name: str) -> int:
        loops = (each for each in site.ancestors(node) if isinstance(each, ast.For) and name in bound(each.target))
        return sum(node not in ast.walk(each.iter) for each in loops)

    return all(binders(node, name) == 1 for name in bound(loop.target) for node in (loop, *site.reads_of(name)))


def spelled_items(site: Site, target: ast.expr, source: ast.expr, vectoriser: Vectoriser) -> list[dict[str, str]]:
    """Return the vectors that a loop's variables take in turn, if the code spells them out, as in `[j, j + 1]`."""
    match target, source:
        case ast.Name(name), _:
            return [{name: each} for each in _entries(site, _definition(site, source), vectoriser)]
        case ast.Tuple(names), ast.Call(_, parts, []) if site.calls(source, itertools.product) and len(names) == len(
            parts
        ):
            columns = [spelled_items(site, name, part, vectoriser) for name, part in zip(names, parts)]
            return [functools.reduce(operator.or_, row) for row in itertools.product(*columns)]
    return []


def _definition(site: Site, source: ast.expr) -> ast.expr:
    """Return the code that made a list, if it would make the same one where the list is looped over."""
    readers = [site.parents[use] for use in site.reads_of(source.id)] if isinstance(source, ast.Name) else []
    if not all(
        isinstance(each, ast.For | ast.comprehension) or site.calls(each, itertools.product) for each in readers
    ):
        return source
    siblings, assigned = site.siblings(statement := site.statement_of(source)), set[str]()
    for earlier in reversed(siblings[: siblings.index(statement)] if readers else []):
        if ast.unparse(source) in bound(earlier):
            match earlier:
                case ast.Assign([ast.Name(name)], value) if not {name, *assigned} & {*read(value)}:
                    return value
            break
        assigned |= {*bound(earlier)}
    return source


def _entries(site: Site, node: ast.expr, vectoriser: Vectoriser) -> list[str]:
    """Return a vector for each item of a list, if all differ between iterations and are numbers of one kind."""

    def varying(value: ast.expr) -> str:
        is_varying = vectoriser.is_vector(value) and not vectoriser.is_uniform(value) and not vectoriser.is_flag(value)
        return (is_varying and vectoriser.kinds(value) in ({int}, {float}) and vectoriser.attempt(value)) or ""

    codes = []
    match node:
        case ast.List(values) | ast.Tuple(values) if len({frozenset(vectoriser.kinds(x)) for x in values}) == 1:
            codes = [*map(varying, values)]
        case ast.ListComp(value, [ast.comprehension(target, source, [])]) if not isinstance(source, ast.Name):
            for item in spelled_items(site, target, source, vectoriser):
                with vectoriser.given(item):
                    codes.append(varying(value))
    return codes if all(codes) else []
