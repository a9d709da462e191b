"""Runs a body on all full chunks of an axis as one batch, and on the last chunk, which may be shorter, alone."""

from __future__ import annotations

import ast

from autofix.analysis.names import assigned_values, bound, read
from autofix.patterns.batched import runtime
from autofix.patterns.batched.evaluator import Evaluator
from autofix.patterns.batched.program import Batched, Level
from autofix.patterns.failures import has_unbacked_size
from autofix.patterns.ragged.representation import Chunks, Mapped, Range
from autofix.patterns.regions.legal import indexed_axis
from autofix.rewrite.site import Site, atom


def full_and_last(evaluator: Evaluator, items: Mapped) -> tuple[Batched, str] | None:
    """Return the items of all chunks but the last, and the code of the last one's. Return None for other loops."""
    site, program, source, target = evaluator.site, evaluator.program, items.source, items.target
    if not isinstance(target, ast.Name) or target.id in bound(items.body):
        return None
    cuts: dict[ast.expr, tuple[str, int]]
    if isinstance(source, Chunks) and not (source.call and has_unbacked_size(source.call, site)):
        cuts, size = {target: (program.bind(source.values, "whole"), source.dim)}, source.size
        total = f"{cuts[target][0]}.shape[{source.dim}]"
    elif isinstance(source, Range) and (source.start, source.descends) == ("0", False):
        cuts, size, total = _slices(site, items, target.id, source), source.step, source.stop
    else:
        return None
    if not cuts:
        return None
    for tensor, axis in dict.fromkeys(cuts.values()) if isinstance(source, Range) else ():
        if _plain(total) not in (f"{tensor}.shape[{axis}]", f"{tensor}.size({axis})"):
            if has_unbacked_size(site.parents[target].iter, site):  # type: ignore[attr-defined]
                return None  # export could not confirm the check
            program.add(f"torch._check({tensor}.shape[{axis}] == {total})")
    evaluator.renamed.update(items.renamed)
    full, last = (program.site.fresh(hint) for hint in ("chunk_places", "last_places"))
    program.add(f"{full}, {last} = {site.helper(runtime._chunk_places)}({total}, {size}, {program.device})")
    evaluator.count = f"{full}.shape[0]"

    def item(start: Batched, chunk: str, hint: str) -> Batched:
        chunks = {node: chunk.format(tensor=x, axis=axis) for node, (x, axis) in cuts.items()}
        evaluator.given = {node: Batched(program.bind(code, hint), start.level) for node, code in chunks.items()}
        evaluator.names = {target.id: evaluator.given.get(target, start)}
        for statement in items.body:
            evaluator.assign(statement)
        return evaluator.value(items.element)

    gather = f"{{tensor}}.index_select({{axis}}, {full}.flatten()).unflatten({{axis}}, {full}.shape)"
    gather += ".movedim({axis}, 0)" * any(axis for _, axis in cuts.values())
    batch = item(Batched(f"{full}[:, 0]", Level.EACH, is_number=True), gather, "chunks")
    if batch.level is not Level.EACH:
        return None
    start = Batched(f"({total} - 1) // {atom(size)} * {atom(size)}", Level.SAME)
    batch = Batched(f"{program.bind(batch.code, 'full')}[:-1]", Level.EACH, is_number=batch.is_number)
    return batch, item(start, f"{{tensor}}.index_select({{axis}}, {last})", "last_chunk").code


def _slices(site: Site, items: Mapped, start: str, source: Range) -> dict[ast.expr, tuple[str, int]]:
    """Return the tensor and the axis of each `x[..., start : start + step]` in the body."""
    step, found = _plain(source.step), dict[ast.expr, tuple[str, int]]()
    ends = [f"{start} + {step}", f"{step} + {start}"]
    ends += [each for end in ends for each in (f"min({end}, {source.stop})", f"min({source.stop}, {end})")]
    for node in (each for part in (*items.body, items.element) for each in ast.walk(part)):
        if not isinstance(node, ast.Subscript) or not (rank := site.facts.rank(node.value)):
            continue
        parts = node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]
        match [part for part in parts if ast.unparse(part) not in (":", "...")]:
            case [ast.Slice(ast.Name(name), ast.expr() as end, None) as cut] if name == start:
                given = (isinstance(end, ast.Name) and assigned_values(items.body, end.id)) or [end]
                is_chunk = all(_plain(site.code(each, items.renamed)) in map(_plain, ends) for each in given)
                is_outer = not {*read(node.value)} & {start, *bound(items.body)}
                if is_chunk and is_outer and not has_unbacked_size(node.value, site):
                    found[node] = site.atom(node.value, items.renamed), indexed_axis(site, parts, cut) % rank
    return found


def _plain(code: str) -> str:
    return ast.unparse(ast.parse(code))
