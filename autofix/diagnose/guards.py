"""Finds which of export's guards turns a valid input away."""

from __future__ import annotations

import ast
import functools
import itertools
import random
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

import sympy

from autofix.analysis.liveness import drops_errors
from autofix.diagnose.obstacle import Kind, Obstacle, model_frames
from autofix.frames import is_model_code
from autofix.inputs.sample import Sample, Trait
from autofix.inputs.shapes import Shapes
from autofix.inputs.space import InputSpace
from autofix.source.locate import Frame
from autofix.source.patchset import PatchSet
from autofix.torch_private import is_unbacked
from autofix.torch_private.causes import Cause
from autofix.torch_private.stacks import is_cache_lookup, is_python_test
from autofix.torch_private.watch import ExportWatch, Guard


class Guards:
    def __init__(self, watch: ExportWatch, shapes: Shapes, patches: PatchSet) -> None:
        self.watch, self._shapes, self._patches = watch, shapes, patches
        self._restated: set[sympy.Basic] = set()

    @functools.cached_property
    def _symbols(self) -> dict[str, sympy.Symbol]:
        return {name: sympy.Symbol(name, integer=True, positive=True) for name in self._shapes.symbols}

    @functools.cached_property
    def _known(self) -> list[tuple[Guard, sympy.Basic]]:
        """Each guard with its condition over the dimensions' names."""
        renamed = {}
        for symbol, at in self.watch.axes.items():
            if form := self._shapes.axes.get(at):
                renamed[symbol] = form.scale * self._symbols[form.symbol] + form.offset
        conditions: dict[sympy.Basic, Guard] = {}
        for guard in self.watch.guards:
            if guard.expression.free_symbols <= renamed.keys():
                conditions.setdefault(guard.expression.xreplace(renamed), self._origin(guard))
        return [(guard, condition) for condition, guard in conditions.items() if condition != sympy.true]

    def _origin(self, guard: Guard) -> Guard:
        """A branch or loop body is traced with symbols of its own; its guards then recur at the operator's call."""
        if not any(is_model_code(frame[0]) for frame in guard.stack):
            return self._restating(guard)
        if not any(frame[0].endswith(("cond.py", "while_loop.py", "scan.py")) for frame in guard.stack):
            return guard

        def model_lines(each: Guard) -> list[tuple[str, int]]:
            return [frame[:2] for frame in each.stack if is_model_code(frame[0])]

        call = model_lines(guard)
        inside = (each for each in self.watch.inner_guards if model_lines(each)[: len(call)] == call)
        alike = [each for each in inside if _are_alike(each.expression, guard.expression)]
        return max([guard, *alike], key=lambda each: len(model_lines(each)))

    def _restating(self, guard: Guard) -> Guard:
        """Decomposing retraces the program's own input checks, where Python's `max` or `min` picks a side for good."""
        if not isinstance(guard.expression, sympy.Rel):
            return guard
        gap = guard.expression.lhs - guard.expression.rhs
        for earlier in self.watch.guards:
            extremes = (each for each in sympy.preorder_traversal(earlier.expression) if _is_extreme(each))
            if any(
                sympy.expand(a - b - gap) == 0 for each in extremes for a, b in itertools.permutations(each.args, 2)
            ):
                self._restated.add(guard.expression)
                return replace(guard, stack=earlier.stack)
        return guard

    def has_restated(self) -> bool:
        return any(guard.expression in self._restated for guard, _ in self._known)

    def numbers(self) -> set[int]:
        return {int(number) for _, condition in self._known for number in condition.atoms(sympy.Integer)}

    def _fails(self, condition: sympy.Basic, sizes: Mapping[str, int]) -> bool:
        return _is_false(condition, tuple((symbol, sizes[str(symbol)]) for symbol in condition.free_symbols))

    def _first_failing(
        self, assignments: Iterable[Mapping[str, int]], kind: type = object
    ) -> tuple[Guard, sympy.Basic] | None:
        assignments = list(assignments)
        for guard, condition in self._known:
            if isinstance(condition, kind) and self._fails_on_any(condition, assignments):
                return guard, condition
        return None

    def _fails_on_any(self, condition: sympy.Basic, assignments: Iterable[Mapping[str, int]]) -> bool:
        names = [str(symbol) for symbol in condition.free_symbols]
        distinct = {tuple(sizes[name] for name in names) for sizes in assignments}
        return any(self._fails(condition, dict(zip(names, values))) for values in sorted(distinct))

    def _obstacle(self, guard: Guard, condition: sympy.Basic) -> Obstacle:
        pinned = isinstance(condition, sympy.Eq) and condition.rhs.is_number and condition.lhs.is_Symbol
        message = "a dynamic size is pinned to the example's" if pinned else "export narrows a dynamic size"
        is_torchs_own = not is_python_test(guard.stack)
        return Obstacle(
            Kind.GUARD,
            message,
            model_frames(guard.stack, self._patches),
            condition,
            cause=Cause.OPERATOR_GUARD if is_torchs_own else Cause.SIZE_GUARD,
            is_torchs_own=is_torchs_own,
            is_restated=guard.expression in self._restated,
            is_from_cache=is_cache_lookup(guard.stack),
            twins=frozenset(
                str(symbol)
                for other, each in self._known
                if other.stack == guard.stack and type(each) is type(condition)
                for symbol in each.free_symbols
            ),
            sources=self.remainders(guard.expression) if is_torchs_own or _tests_padded_size(condition) else (),
        )

    def remainders(self, condition: sympy.Basic | None = None) -> tuple[Frame, ...]:
        """Where the model took a remainder that may be part of the condition; without one, any remainder."""
        if condition is not None and "Mod(" not in str(condition):
            return ()
        taken = self.watch.remainders
        places = (place for place in taken if condition is None or taken[place] & condition.free_symbols)
        return model_frames(places, self._patches)

    def undecided_dimensions(self) -> frozenset[str]:
        """Return the dimensions in the last condition that export could not decide."""
        axes = (self.watch.axes.get(symbol) for each in self.watch.unhinted.values() for symbol in each.free_symbols)
        return frozenset(self._shapes.axes[at].symbol for at in axes if at in self._shapes.axes)

    def violated_by(self, samples: Iterable[Sample]) -> Obstacle | None:
        found = self._first_failing(map(self._shapes.sizes_of, samples))
        return self._obstacle(*found) if found else None

    def hold_at(self, sizes: Mapping[str, int]) -> bool:
        return self._first_failing([sizes]) is None

    def are_torchs_own(self, sample: Sample) -> bool:
        """Whether the first guard that turns the input away comes from an operator, and not from a test."""
        found = self.violated_by([sample])
        return found is not None and found.is_torchs_own

    def swallowed(self) -> list[Obstacle]:
        message = "export cannot decide this condition, and the model catches the error"
        stacks = dict.fromkeys(model_frames(stack, self._patches) for stack in self.watch.undecided)
        caught = (frames for frames in stacks if any(map(self._is_in_try, frames)))
        return [Obstacle(Kind.DATA, message, frames, cause=Cause.NEEDS_BOOL) for frames in caught]

    def _is_in_try(self, frame: Frame) -> bool:
        """torch catches some of these errors itself, to no harm."""
        nodes = ast.walk(self._patches.function(frame.function))
        catching = (
            node
            for node in nodes
            if isinstance(node, ast.With) or (isinstance(node, ast.Try) and (node.handlers or drops_errors(node)))
        )
        return any(frame.within(statement) for node in catching for statement in node.body)

    def asserted(self, message: str | None = None) -> Obstacle | None:
        """Return the operator that took two sizes for equal: this message's, or else the first with an input's."""
        for equality, stack in self.watch.assertions.items():
            has_input = not all(map(is_unbacked, equality.free_symbols))
            is_meant = f"expression {equality} on node" in message if message else has_input
            if is_meant and not is_python_test(stack):
                frames = model_frames(stack, self._patches)
                said = "export takes two sizes for equal here, and a valid input has them differ"
                return Obstacle(Kind.MISMATCH, said, frames, cause=Cause.OPERATOR_GUARD, is_torchs_own=True)
        return None

    def equated(self) -> list[tuple[sympy.Eq, tuple[Frame, ...]]]:
        """Return each equality that an operator took to hold for an unbacked size, with where."""
        own = ((equality, stack) for equality, stack in self.watch.assertions.items() if not is_python_test(stack))
        return [(equality, frames) for equality, stack in own if (frames := model_frames(stack, self._patches))]

    def maker_of_pending(self, message: str) -> tuple[Frame, ...]:
        """Return where the first unbacked size that this message names was made."""
        stacks = self.watch.unbacked
        own = next((stacks[name] for name in re.findall(r"\bu\d+\b", message) if name in stacks), [])
        # Decomposing makes each size again, and then no line of the model is running.
        alike = (stack for stack in stacks.values() if stack[-1:] == own[-1:])
        return next(filter(None, (model_frames(stack, self._patches) for stack in (own, *alike))), ())

    def sizes_not_one(self, sample: Sample) -> sympy.Basic | None:
        ones = [sympy.Ne(self._symbols[name], 1) for name, size in self._shapes.sizes_of(sample).items() if size == 1]
        return sympy.And(*ones) if ones else None

    def sizes_against(
        self, space: InputSpace, samples: Iterable[Sample]
    ) -> Iterator[tuple[Obstacle, list[dict[str, int]]]]:
        """Yield each guard that no input breaks yet, with sizes near the example's that would, the smallest first."""
        known = [self._shapes.sizes_of(sample) for sample in self.binding(samples)]
        example = self._shapes.sizes_of(self._shapes.example)
        for guard, condition in self._known:
            if self._fails_on_any(condition, known):
                continue
            marks = {abs(int(number)) for number in condition.atoms(sympy.Integer)} | {1}
            near = {a * b + step for a in marks for b in marks for step in (-1, 0, 1)} | set(range(1, 18))
            is_reached = False
            for symbol in space.free_symbols():
                step = space.steps.get(symbol.name, 1)
                sizes = {size - (size - symbol.example) % step + up for size in near for up in (0, step)}
                allowed = [size for size in sorted(sizes) if symbol.low <= size <= (symbol.high or size)]
                moved = (space.following(example | {symbol.name: size}) for size in allowed)
                failing = [each for each in moved if self._fails(condition, each)]
                if failing:
                    is_reached = True
                    yield self._obstacle(guard, condition), failing[:1] + failing[1:][-1:] + failing[1:-1][:1]
            if not is_reached and (together := self._grown_together(space, condition)):
                yield self._obstacle(guard, condition), [together]

    def _grown_together(self, space: InputSpace, condition: sympy.Basic) -> dict[str, int] | None:
        """Return sizes that break a limit which no size reaches alone, such as one on `height * width`."""
        sizes, names = self._shapes.sizes_of(self._shapes.example), set(map(str, condition.free_symbols))
        symbols = [symbol for symbol in space.free_symbols() if symbol.name in names]
        for doublings in range(1, 32) if len(symbols) > 1 else ():
            for symbol in symbols:
                size = min(symbol.example * 2**doublings, symbol.high or 2**62)
                sizes = sizes | {symbol.name: size - (size - symbol.example) % space.steps.get(symbol.name, 1)}
            if self._fails(condition, moved := space.following(sizes)):
                return moved
        return None

    def breaking(self, samples: Iterable[Sample]) -> Sample | None:
        """An ordinary input that the first guard to fail turns away."""
        plain = [sample for sample in self.binding(samples) if Trait.EMPTY not in sample.traits]
        sizes = [self._shapes.sizes_of(sample) for sample in plain]
        found = self._first_failing(sizes)
        return found and next(sample for sample, at in zip(plain, sizes) if self._fails(found[1], at))

    def binding(self, samples: Iterable[Sample]) -> list[Sample]:
        return [sample for sample in samples if Trait.STRAY not in sample.traits]

    def pinning(self, samples: Iterable[Sample]) -> Obstacle | None:
        found = self._first_failing(map(self._shapes.sizes_of, self.binding(samples)), sympy.Eq)
        return self._obstacle(*found) if found else None

    def tested_remainder(self, samples: Iterable[Sample]) -> Obstacle | None:
        """Return the model's test of a remainder, if that guard is the first to fail. Its fix changes later sizes."""
        found = self.violated_by(self.binding(samples))
        return found if found and not found.is_torchs_own and "Mod(" in str(found.condition) else None

    def pinned(self) -> Obstacle | None:
        """Return the first guard that pins a size which must be dynamic. This needs no inputs."""
        for guard, condition in self._known:
            is_required = not any(self._shapes.symbols[str(each)].may_be_static for each in condition.free_symbols)
            if (
                isinstance(condition, sympy.Eq)
                and is_required
                and (found := self._obstacle(guard, condition)).pins_a_size
            ):
                return found
        return None

    def static_sizes(self) -> set[str]:
        equalities = (condition for _, condition in self._known if isinstance(condition, sympy.Eq))
        return {str(each.lhs) for each in equalities if each.lhs.is_Symbol and each.rhs.is_number}

    def culprit(self, samples: Iterable[Sample], message: str) -> Obstacle:
        """The guard behind a constraint violation, which itself names no line."""
        samples = list(samples)
        first, equality = self.violated_by(self.binding(samples)), self.pinning(samples)
        # The model's own test may be all that makes two sizes equal, as where it pads one of them.
        is_later = first and not first.is_torchs_own and equality and equality.is_torchs_own
        if found := first if is_later and equality and not equality.pins_a_size else equality or first:
            return found
        anywhere = self._first_failing(self._anywhere_in_range())
        unproven = [
            (guard, condition) for guard, condition in self._known
            if "generated guard" in message and not condition.lhs.is_Symbol
        ] if all(isinstance(condition, sympy.Rel) for _, condition in self._known) else [*self._known]  # fmt: skip
        # The message quotes no guard of a dimension that is not named, as one may be after an earlier fix.
        blamed = {*re.findall(r"\w+", message.partition("!")[0])}
        unproven.sort(key=lambda each: blamed.isdisjoint(map(str, each[1].free_symbols)))
        if chosen := anywhere or next(iter(unproven or self._known), None):
            obstacle = replace(self._obstacle(*chosen), excludes_valid_input=False)
            return obstacle if anywhere else replace(obstacle, message="export cannot prove a condition on a size")
        detail = next((line.strip(" -") for line in message.splitlines()[1:] if line.strip()), message)
        return Obstacle(Kind.GUARD, f"export narrows a dynamic size: {detail}", excludes_valid_input=False)

    def _anywhere_in_range(self) -> Iterable[dict[str, int]]:
        rng = random.Random(0)
        marks = {n + step for n in self.numbers() for step in (-1, 0, 1)}
        options = {}
        for name, symbol in self._shapes.symbols.items():
            low, high = max(symbol.low, 2), symbol.high or 2**20
            sizes = {low, high, *range(symbol.example - 3, symbol.example + 4), *marks}
            options[name] = (
                sorted(size for size in sizes if low <= size <= high) if symbol.declared else [symbol.example]
            )
        return ({name: rng.choice(sizes) for name, sizes in options.items()} for _ in itertools.repeat(None, 300))


@functools.lru_cache(maxsize=2**17)
def _is_false(condition: sympy.Basic, sizes: tuple[tuple[sympy.Symbol, int], ...]) -> bool:
    try:
        return condition.xreplace({symbol: sympy.Integer(size) for symbol, size in sizes}) == sympy.false
    except (ArithmeticError, AssertionError, TypeError, ValueError):
        return False


def _tests_padded_size(condition: sympy.Basic) -> bool:
    """Tell whether a remainder of a remainder is added to something in the condition."""
    terms = (term for each in condition.atoms(sympy.Add) for term in each.args)
    return any(str(term).count("Mod(") > 1 for term in terms)


def _is_extreme(expression: sympy.Basic) -> bool:
    return type(expression).__name__ in ("Max", "Min")  # torch has classes of its own for these


def _outline(condition: sympy.Basic) -> str:
    """Return the condition without names, and without the `Max(1, size)` of a stride, which torch may drop."""
    plain = condition.replace(lambda x: type(x).__name__ == "Max" and x.args[0] == 1, lambda x: x.func(*x.args[1:]))
    return re.sub(r"\bs\d+\b", "s", str(getattr(plain, "canonical", plain)))


def _are_alike(inner: sympy.Basic, outer: sympy.Basic) -> bool:
    """Whether two conditions differ only in their symbols, or in that torch restated the inner one as a bound."""
    if _outline(inner) == _outline(outer):
        return True
    if not len(inner.free_symbols) == len(outer.free_symbols) == 1:
        return False
    sizes = {max(abs(int(number)) + step, 2) for number in outer.atoms(sympy.Integer) for step in (-1, 0, 1)}
    failing = [[_is_false(each, ((*each.free_symbols, size),)) for size in sizes] for each in (inner, outer)]
    return any(failing[1]) and failing[0] == failing[1]
