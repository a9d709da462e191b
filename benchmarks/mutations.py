"""Damages the catalog's real patches, and reports the share of the damage that the default budget catches.

A mutant that the fuzzer passes is then put to a far larger test: the case's own draw(), and ten times the budget from
another seed. If that finds a difference, the mutant is a survivor; if not, it is set aside.
"""

import argparse
import ast
import difflib
import json
import random
import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from multiprocessing import get_context

import corpus_cases as corpus
import torch

from autofix.job import Job
from autofix.search.attempt import Examiner
from autofix.search.session import contained, prepare, run_repair
from autofix.source.files import SourceFile
from autofix.source.patchset import PatchSet
from autofix.source.render import render
from autofix.verification.verifier import Excused

NEIGHBOUR = {ast.Lt: ast.LtE, ast.LtE: ast.Lt, ast.Gt: ast.GtE, ast.GtE: ast.Gt}


def damage(node):
    """The kinds of damage that fit a node, each with the code to put in its place."""
    text = ast.unparse
    match node:
        case ast.Compare(left, [op], [right]):
            if type(op) in NEIGHBOUR:
                yield "move a bound", text(ast.Compare(left, [NEIGHBOUR[type(op)]()], [right]))
            if not isinstance(op, ast.Is | ast.IsNot | ast.In | ast.NotIn):
                for step in "+-":
                    yield (
                        "move a bound",
                        text(ast.Compare(left, [op], [ast.parse(f"({text(right)}) {step} 1", mode="eval").body])),
                    )
        case ast.BinOp(left, ast.BitAnd() | ast.BitOr(), right):
            yield from (("drop a mask", f"({text(side)})") for side in (left, right))
        case ast.BinOp(_, ast.FloorDiv() | ast.Mod() | ast.Sub()):
            yield "move a bound", f"({text(node)} + 1)"
        case ast.Name("padding_value", ast.Load()):
            yield from (("change a pad value", value) for value in ("0", "1", "padding_value + 0.01"))
        case ast.Call(function, arguments):
            yield from damage_call(node, text(function).rpartition(".")[2], [text(each) for each in arguments])


def damage_call(call, name, arguments):
    owner = ast.unparse(getattr(call.func, "value", call.func))
    if name == "where" and len(arguments) == 3:
        mask, kept, other = arguments
        yield from (("drop a mask", f"({side})") for side in (kept, other))
        yield "swap branches", f"torch.where({mask}, {other}, {kept})"
        yield "where to product", f"(({mask}) * ({kept}) + ~({mask}) * ({other}))"
    elif name == "masked_fill":
        yield "drop a mask", owner
        yield "where to product", f"({owner} * ~({arguments[0]}))"
        yield "change a pad value", f"{owner}.masked_fill({arguments[0]}, -5)"
    elif name in ("_cond", "_select"):
        yield (
            "swap branches",
            ast.unparse(ast.Call(call.func, [call.args[0], call.args[2], call.args[1], *call.args[3:]], call.keywords)),
        )
        for side in (1, 2):
            yield (
                "swap branches",
                ast.unparse(ast.Call(call.func, [call.args[0], *[call.args[side]] * 2, *call.args[3:]], call.keywords)),
            )
    elif name == "_check":
        yield "clamp instead of check", clamped(call.args[0])
    elif name == "new_zeros":
        yield "change a pad value", f"{owner}.new_ones({', '.join(arguments)})"
    elif name in ("clamp", "clone"):
        yield "drop a clamp or copy", owner
    elif name == "item":
        yield "move a bound", f"({ast.unparse(call)} + 1)"


def clamped(test):
    match test:
        case ast.Compare(ast.Name(name), [ast.LtE() | ast.GtE() as op], [limit]):
            return f"({name} := torch.sym_{'min' if isinstance(op, ast.LtE) else 'max'}({name}, {ast.unparse(limit)}))"
    return "None"


def mutants_of(source, lines=None):
    for node in ast.walk(source.tree):
        if isinstance(node, ast.expr) and (lines is None or node.lineno in lines):
            start, end = source.span(node)
            for kind, code in damage(node):
                yield kind, f"{source.text[start:end]} -> {code}", source.text[:start] + code + source.text[end:]


def mutants(patches):
    """For each kind, its mutants: of the lines that the repair wrote, and of the helpers that it copied in."""
    found = {}
    for path, patch in patches.files.items():
        before, after = ([line.strip() for line in source.lines] for source in (patch.original, patch.patched))
        changes = difflib.SequenceMatcher(None, before, after).get_opcodes()
        written = {line + 1 for tag, _, _, start, stop in changes if tag != "equal" for line in range(start, stop)}
        variants = [
            (k, d, replace(patch, patched=replace(patch.patched, text=t)))
            for k, d, t in mutants_of(patch.patched, written)
        ]
        for name, code in patch.helpers.items():
            if f"def {name}(" in render(patch).text:
                for kind, description, text in mutants_of(SourceFile(name, code)):
                    variants.append(
                        (kind, f"{name}: {description}", replace(patch, helpers={**patch.helpers, name: text}))
                    )
        for kind, description, variant in variants:
            found.setdefault(kind, []).append((description, PatchSet({**patches.files, path: variant})))
    return found


def outcome(case, job, examiner, larger, attempt):
    failure = examiner.quick_check(attempt)
    finding = None if failure else examiner.examine(attempt)
    failure = failure or finding.failure
    if failure:
        return (
            "caught on the example"
            if not failure.function and failure.retry(examiner.verifier().reference.example)
            else "caught by fuzzing"
        )
    if not finding.holds:
        return "does not export"
    suite, verifier = larger()
    module, excused = examiner.builder(attempt).build(), Excused()
    try:
        corpus.assert_equal_on_draws(case, finding.program.run, 300)
    except Exception:
        return "survived"
    differs = verifier.eager(module, suite.cases) or verifier.program(finding.program, suite.cases, excused)
    differs = differs or verifier.rejections("eager", module, suite.rejected)
    return "survived" if differs else "no difference found"


def run_case(path, count, seed):
    torch.set_num_threads(1)
    case = corpus.load(path)
    built = case.build()
    job = Job(
        built["mod"], built["args"], built["kwargs"], built["dynamic_shapes"], target=getattr(case, "TARGET", "export")
    )
    result = run_repair(job)
    by_kind, rng = mutants(result.ending.attempt.patches), random.Random(f"{seed} {path.stem}")
    for listed in by_kind.values():
        rng.shuffle(listed)
    # The kinds take turns, so that the commonest does not crowd out the others.
    chosen = sorted(
        ((turn, kind, each) for kind, listed in by_kind.items() for turn, each in enumerate(listed)),
        key=lambda row: row[:2],
    )
    cache = []

    def larger():
        if not cache:
            wide = replace(job, examples=10 * result.suite.reference.budget.inputs, seed=job.seed + 1)
            suite = prepare(wide)
            suite.fill()
            cache.append((suite, Examiner(wide, suite).verifier()))
        return cache[0]

    with contained():
        examiner = Examiner(job, result.suite)
        return [
            (
                path.stem,
                kind,
                description,
                outcome(case, job, examiner, larger, replace(result.ending.attempt, patches=patches)),
            )
            for _, kind, (description, patches) in chosen[:count]
        ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=["core", "traps", "field"], help="corpus cases or folders")
    parser.add_argument("--per-case", type=int, default=12)
    parser.add_argument(
        "--no-loops", action="store_true", help="leave out repairs with a loop operator, which are slow"
    )
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=2)
    options = parser.parse_args()
    paths, rows = corpus.case_paths(options.names), []
    if options.no_loops:
        expected = json.loads(corpus.EXPECTED.read_text())["cases"]
        paths = [
            path for path in paths if not {"loop-to-while", "recurrent-layers"} & {*expected[path.stem]["patterns"]}
        ]
    with ProcessPoolExecutor(options.jobs, get_context("spawn")) as pool:
        for found in pool.map(run_case, paths, [options.per_case] * len(paths), [options.seed] * len(paths)):
            rows += found
            for name, _, description, result in found:
                print(f"{result:22} {name}: {' '.join(description.split())[:200]}", file=sys.stderr, flush=True)

    results = ["caught on the example", "caught by fuzzing", "survived", "no difference found", "does not export"]
    print("| Damage | " + " | ".join(result.capitalize() for result in results) + " |\n" + "|---" * 6 + "|")
    for kind in [*sorted({row[1] for row in rows}), "all"]:
        counts = Counter(row[3] for row in rows if kind in (row[1], "all"))
        print(f"| {kind} | " + " | ".join(str(counts[result]) for result in results) + " |")
    caught = counts["caught on the example"] + counts["caught by fuzzing"]
    print(f"\ncaught {caught} of {caught + counts['survived']} mutants that change behaviour")
    for name, _, description, result in rows:
        if result == "survived":
            print(f"survivor in {name}: {description}")


if __name__ == "__main__":
    main()
