"""Compares a module, its gradients and its exported program with the original, input by input."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from autofix import progress
from autofix.diagnose.export import Program
from autofix.inputs.sample import Sample, Trait, describe
from autofix.objects.registry import outermost
from autofix.running.compare import Comparison, Difference, Noise, flatten, no_noise
from autofix.running.reference import Reference
from autofix.running.runner import Outcome, Runner
from autofix.running.suite import Case
from autofix.source.files import FunctionId
from autofix.targets.base import LOOP_OPERATORS, all_nodes, operator_of
from autofix.torch_private import tree_leaves
from autofix.torch_private.causes import is_failed_check, summary

GRADIENT_INPUTS = 12
_UNSPECIFIED = ("topk", "sort", "exp", "expm1", "log", "log1p", "tanh", "sigmoid", "sin", "cos", "erf")
"""Back ends may order ties, or round the last bit, in their own way."""
SMALL_INPUTS = 24
GRADIENT_ELEMENTS = 4_000_000


@dataclass(frozen=True)
class Failure:
    stage: str
    sample: Sample
    difference: Difference
    retry: Callable[[Sample], Failure | None]
    """The same check on another input."""
    error: BaseException | None = None
    function: FunctionId | None = None
    """If it was compared alone: the function, of which `sample` holds the tensor arguments that `names` lists."""
    names: Sequence[str] = ()


@dataclass
class Excused:
    """Valid inputs that the program refused loudly, and that a stated assumption can exclude."""

    empty: list[Failure] = field(default_factory=list)
    tiny: list[Sample] = field(default_factory=list)
    non_finite: list[Sample] = field(default_factory=list)
    excludes_nan: bool = False
    """Whether a fix states such an assumption."""

    @property
    def samples(self) -> set[Sample]:
        return {*self.tiny, *self.non_finite, *(failure.sample for failure in self.empty)}


def _result(runner: Runner, sample: Sample) -> Any:
    outcome = runner(sample)
    return None if outcome.error is not None else _observable(outcome)


def _at(noise: Noise, place: str) -> Noise:
    return lambda _, enough: noise(place, enough)


def _observable(outcome: Outcome) -> Any:
    assert outcome.inputs is not None
    return [outcome.result, outcome.inputs.leaves]


class Verifier:
    def __init__(self, reference: Reference, names: list[str], rtol: float | None, atol: float | None) -> None:
        self.reference, self._names = reference, names
        self.comparison, self.compares_devices = Comparison(rtol, atol), True
        self.errors: dict[Sample, float] = {}
        """The largest error on each input that passed, relative to the size of the output."""
        self.unjudged: set[Sample] = set()
        """The inputs on which a result differed, but the original's own rounding moves it as far."""

    def check(
        self, stage: str, runner: Runner, sample: Sample, want: Outcome | None = None, effects: bool = True
    ) -> Failure | None:
        want = want or self.reference.outcome(sample)
        if want.error is not None:
            return None
        got, retry = runner(sample), functools.partial(self.check, stage, runner, effects=effects)
        if got.error is not None:
            difference = Difference("the call", f"raises {summary(got.error)}")
            return Failure(stage, sample, difference, retry, got.error)
        assert got.inputs is not None and want.inputs is not None
        noise = self.reference.noise(sample, _result, _observable(want), "")
        earlier, self.comparison.largest_error = self.comparison.largest_error, 0.0
        # A back end without effects may also return its results on the host.
        self.comparison.unjudged, self.comparison.compares_devices = 0, effects and self.compares_devices
        found = self.comparison.difference(
            got.result, want.result, lambda at, enough: noise("[0]" + at.removeprefix("output"), enough)
        )
        for index, (after, expected) in enumerate(zip(got.inputs.leaves, want.inputs.leaves)):
            if effects and isinstance(expected, torch.Tensor) and not found:
                place = f"input {self._names[index]}, after the call,"
                found = self.comparison.difference(after, expected, _at(noise, f"[1][{index}]"), place)
        if effects and not found:
            ours, theirs = (outermost((each.args, each.kwargs)) for each in (got.inputs, want.inputs))
            found = self.comparison.difference(ours, theirs, no_noise, "after the call, the input objects")
        if effects and not found and (lost := want.rebound - got.rebound):
            # The new tensor has the old one's values on this input, and need not on others.
            place = f"input {self._names[min(lost)]}, after the call,"
            found = Difference(place, "is as it was given, but the original puts another tensor in its place")
        if not found and self.comparison.unjudged:
            self.unjudged.add(sample)
        elif not found:
            self.errors[sample] = max(self.errors.get(sample, 0.0), self.comparison.largest_error)
        self.comparison.largest_error = max(earlier, self.comparison.largest_error)
        return Failure(stage, sample, found, retry) if found else None

    def eager(self, module: nn.Module, cases: Iterable[Case]) -> Failure | None:
        runner = self.reference.runner(module)
        for case in progress.counted("comparing eager results", list(cases)):
            failure = self.check("eager", runner, case.sample, case.cached)
            may_refuse = Trait.STRAY in case.sample.traits
            if failure and not (may_refuse and failure.error and not isinstance(failure.error, TimeoutError)):
                return failure
        return None

    def eager_failure(self, module: nn.Module, sample: Sample) -> Failure | None:
        return self.eager(module, [Case(sample, None)]) or self.gradients(module, [Case(sample, None)])

    def program(self, program: Program, cases: Sequence[Case], excused: Excused) -> Failure | None:
        budget, in_torch = self.reference.budget, cases
        if budget.is_tight and not program.target.keeps_effects:
            # The back end runs the ordinary ones. torch need only show which odd inputs the program refuses.
            smallest = sorted(cases, key=lambda case: case.sample.elements())[: budget.scaled(len(cases), 1)]
            in_torch = [case for case in cases if case in smallest or case.sample.traits & {Trait.STRAY, Trait.EMPTY}]
        for case in in_torch:
            self.errors.pop(case.sample, None)  # so that it tells below which of them torch's program took
        failure = self._run_by(
            self.reference.runner(program.decomposed), "exported program", program, in_torch, excused
        )
        if failure is None and not program.target.keeps_effects:
            # A back end drops run-time checks, so it cannot refuse what torch's own program may.
            refused = excused.samples
            agreed = [case for case in cases if Trait.STRAY not in case.sample.traits or case.sample in self.errors]
            cases = [case for case in agreed if case.sample not in refused]
            runner = self.reference.runner(program.run)
            failure = self._run_by(runner, f"{program.target.name} model", program, cases, excused)
        return failure

    def artifact(
        self, stage: str, runner: Runner, cases: Sequence[Case], excused: Excused
    ) -> tuple[Failure | None, int]:
        """Compare a file that comes without torch's program. Also count the inputs with NaN on which it differs."""
        non_finite = 0
        for case in progress.counted(f"comparing {stage}", cases):
            if (failure := self.check(stage, runner, case.sample, case.cached, effects=False)) is None:
                continue
            traits, raises = case.sample.traits, failure.error and not isinstance(failure.error, TimeoutError)
            if Trait.NON_FINITE in traits:
                non_finite += 1  # back ends treat NaN in their own way, and nothing here tells that from a fault
            elif Trait.EMPTY in traits and (raises or self.is_undefined(case)):
                excused.empty.append(failure)
            elif not (Trait.STRAY in traits and (raises or self.is_undefined(case))):
                return failure, non_finite
        return None, non_finite

    def unrefused(self, program: Program, excused: Excused) -> list[str]:
        """Return a doubt if a back end that drops checks answers wrongly on an input that an assumption excludes."""
        runner, title = self.reference.runner(program.run), program.target.title
        for sample in () if program.target.keeps_checks else [*excused.tiny, *(each.sample for each in excused.empty)]:
            failure = self.check(title, runner, sample, effects=False)
            if failure and failure.error is None and not self.is_undefined(Case(sample, None)):
                shown, found = describe(sample, self._names), failure.difference
                return [f"{title} does not refuse an input that is excluded: {found.output} {found.text} on {shown}"]
        return []

    def before_decomposition(self, program: Program, cases: Sequence[Case]) -> Failure | None:
        """Decomposing drops dead code, such as a loop's trial round, that may fail on the smallest inputs."""
        smallest = sorted((case for case in cases if not case.sample.traits), key=lambda case: case.sample.elements())
        runner = self.reference.runner(program.undecomposed)
        del smallest[self.reference.budget.scaled(SMALL_INPUTS, 2) :]
        checks = (self.check("exported program", runner, case.sample, case.cached) for case in smallest)
        return next((failure for failure in checks if failure and failure.error), None)

    def _run_by(
        self, runner: Runner, stage: str, program: Program, cases: Sequence[Case], excused: Excused
    ) -> Failure | None:
        effects = stage == "exported program"
        undecomposed = functools.cache(lambda: self.reference.runner(program.undecomposed))
        for case in progress.counted(f"comparing the {stage}", cases):
            traits = case.sample.traits
            failure = self.check(stage, runner, case.sample, case.cached, effects)
            may_be_excused = (failure and failure.error is None) or case.sample in self.unjudged
            if may_be_excused and not effects and (own := self._back_ends_own(stage, runner, program, case.sample)):
                return own
            if failure is None:
                continue
            if failure.error is None and traits & {Trait.EMPTY, Trait.STRAY} and self.is_undefined(case):
                excused.empty += [failure] * (Trait.STRAY not in traits)
            elif failure.error is None:
                # torch's own decompositions treat NaN and exact ties a little differently from its kernels.
                is_delicate = traits & {Trait.NON_FINITE, Trait.THRESHOLD}
                if not is_delicate or self._differs_in_any_kernel(stage, undecomposed(), case):
                    return failure
            elif Trait.STRAY in traits and not isinstance(failure.error, TimeoutError):
                continue
            elif Trait.EMPTY in traits and not isinstance(failure.error, TimeoutError):
                excused.empty.append(failure)
            elif Trait.NON_FINITE in traits and excused.excludes_nan and is_failed_check(failure.error):
                excused.non_finite.append(case.sample)
            else:
                return failure
        return None

    def _differs_in_any_kernel(self, stage: str, runner: Runner, case: Case) -> bool:
        """The fused attention kernel turns some rows of NaN into zeros, which its own definition does not."""
        if not self.check(stage, runner, case.sample, case.cached):
            return False
        with sdpa_kernel(SDPBackend.MATH):
            return Trait.NON_FINITE not in case.sample.traits or bool(self.check(stage, runner, case.sample))

    def _back_ends_own(self, stage: str, runner: Runner, program: Program, sample: Sample) -> Failure | None:
        """Return a difference in integers or shapes that torch's program does not have, which is then no noise."""
        # The integer that NaN becomes is not specified either.
        if _leaves_integers_open(program) or sample.traits & {Trait.NON_FINITE, Trait.EMPTY}:
            return None
        runs = self.reference.outcome(sample), self.reference.runner(program.decomposed)(sample), runner(sample)
        if any(each.error is not None for each in runs):
            return None
        want, *others = (flatten(each.result) for each in runs)
        if any(isinstance(each, torch.Tensor) and not each.isfinite().all() for each in want.values()):
            return None
        in_torch, found = (_discrete_difference(each, want) for each in others)
        retry = functools.partial(self._back_ends_own, stage, runner, program)
        return Failure(stage, sample, found, retry) if found and not in_torch else None

    def is_undefined(self, case: Case) -> bool:
        """Attention over no keys is NaN in torch's fused kernels, and 0 in the programs that it exports."""
        results = flatten((case.cached or self.reference.outcome(case.sample)).result).values()
        return any(isinstance(each, torch.Tensor) and each.isnan().any() for each in results)

    def rejections(self, stage: str, function: Callable[..., Any], cases: Iterable[Case]) -> Failure | None:
        """What the original's own `raise` or `assert` turns away must still be turned away."""
        runner = self.reference.runner(function)

        def check(sample: Sample) -> Failure | None:
            want = self.reference.outcome(sample)
            if not want.rejection() or runner(sample).error is not None:
                return None
            assert want.error is not None
            return Failure(
                stage, sample, Difference("the call", f"succeeds, but the original raises {summary(want.error)}"), check
            )

        return next(filter(None, (check(case.sample) for case in cases)), None)

    def gradients(self, module: nn.Module, cases: Sequence[Case]) -> Failure | None:
        runner = self.reference.runner(module)
        measure = functools.partial(_gradients, names=self._names)
        accepted = {case.sample for case in cases if case.cached}

        def check(sample: Sample) -> Failure | None:
            is_valid = sample in accepted or self.reference.accepts(sample)
            want = measure(self.reference.run, sample) if is_valid else None
            if want is None:
                return None
            got = measure(runner, sample)
            if got is None:
                return Failure("gradients", sample, Difference("the backward pass", "fails"), check)
            common = got.keys() & want.keys()
            got, want = ({name: each[name] for name in each if name in common} for each in (got, want))
            noise = self.reference.noise(sample, measure, want, "gradient")
            # A gradient that cancels to zero, such as a bias before softmax, is all rounding error.
            floor = 1e-7 * max(
                (float(g[g.isfinite()].abs().max()) for g in want.values() if g.isfinite().any()), default=0
            )
            found = self.comparison.difference(
                got, want, lambda at, enough: floor if floor >= enough else max(noise(at, enough), floor), "gradient"
            )
            return Failure("gradients", sample, found, check) if found else None

        chosen = [case.sample for case in cases if not case.sample.traits]
        if self.reference.budget.is_tight:
            chosen = sorted(chosen, key=Sample.elements)[: self.reference.budget.scaled(2 * GRADIENT_INPUTS, 1)]
        chosen = chosen[:GRADIENT_INPUTS] + chosen[GRADIENT_INPUTS:][-GRADIENT_INPUTS:]
        return next(filter(None, map(check, progress.counted("comparing gradients", chosen))), None)


def _leaves_integers_open(program: Program) -> bool:
    """Tell whether an operator whose ties or last bit are open leads to an integer, a flag or a size."""
    reached: set[torch.fx.Node] = set()
    for node in all_nodes(program.lowered):
        if operator_of(node) in _UNSPECIFIED or not reached.isdisjoint(node.all_input_nodes):
            reached.add(node)
            is_inner = node.graph is not program.lowered.graph  # what it leads to outside is not followed
            values = tree_leaves(node.meta.get("val")) if node.op != "output" else []
            is_float = all(each is None or (torch.is_tensor(each) and each.is_floating_point()) for each in values)
            if is_inner or not is_float or operator_of(node) in ("cond", *LOOP_OPERATORS):
                return True
    return False


def _discrete_difference(got: dict[str, Any], want: dict[str, Any]) -> Difference | None:
    for place, expected in want.items():
        value = got.get(place)
        if isinstance(value, torch.Tensor) and isinstance(expected, torch.Tensor):
            is_discrete = value.shape != expected.shape or not (expected.is_floating_point() or expected.is_complex())
            if is_discrete and (found := Comparison().difference(value, expected, no_noise, place)):
                return found
    return None


@contextlib.contextmanager
def _without_cudnn() -> Iterator[None]:
    """cuDNN's recurrent layers have no backward pass in eval mode."""
    enabled, torch.backends.cudnn.enabled = torch.backends.cudnn.enabled, False
    try:
        yield
    finally:
        torch.backends.cudnn.enabled = enabled


def _some_parameters(module: nn.Module) -> dict[str, torch.Tensor]:
    """The smallest first, so that the gradients of a large model do not double its memory."""
    trained = sorted(
        ((n, p) for n, p in module.named_parameters() if p.requires_grad), key=lambda each: each[1].numel()
    )
    totals = itertools.accumulate(parameter.numel() for _, parameter in trained)
    return {name: parameter for (name, parameter), total in zip(trained, totals) if total <= GRADIENT_ELEMENTS}


def _gradients(runner: Runner, sample: Sample, names: list[str]) -> dict[str, torch.Tensor] | None:
    """Of a fixed random mix of the outputs, for float inputs and parameters. None if backward cannot run."""
    assert isinstance(runner.function, nn.Module)
    leaves = sample.to(runner.device).fresh().leaves
    sources = _some_parameters(runner.function)
    for index, leaf in enumerate(leaves):
        if isinstance(leaf, torch.Tensor) and leaf.is_floating_point():
            sources[f"input {names[index]}"] = leaf.requires_grad_()
    generator = torch.Generator().manual_seed(0)
    try:
        with runner.fresh_state(), torch.enable_grad(), _without_cudnn():
            inputs = sample.with_leaves([x.clone() if isinstance(x, torch.Tensor) else x for x in leaves])
            results = flatten(runner.function(*inputs.args, **inputs.kwargs)).values()
            floats = [y for y in results if isinstance(y, torch.Tensor) and y.is_floating_point()]
            weighted = [(y, torch.randn(y.shape, generator=generator, device="cpu").to(y)) for y in floats]
            weighted = [(y, weight) for y, weight in weighted if y.requires_grad]
            found: Sequence[torch.Tensor | None] = [None] * len(sources)
            if weighted and sources:
                outputs, weights = zip(*weighted)
                found = torch.autograd.grad(outputs, list(sources.values()), weights, allow_unused=True)
    except Exception:
        return None
    return {name: torch.zeros_like(x) if g is None else g for (name, x), g in zip(sources.items(), found)}
