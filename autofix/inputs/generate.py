"""Streams of inputs: aimed at the edges, drawn by Hypothesis, drawn at random, or given by the user."""

from __future__ import annotations

import contextlib
import gc
import random
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any
from unittest import mock

import hypothesis
import torch
from hypothesis import configuration, strategies
from hypothesis.internal.cache import LRUCache
from hypothesis.internal.conjecture import providers

from autofix import scratch
from autofix.errors import InputError
from autofix.inputs.choices import Choices, HypothesisChoices, RandomChoices
from autofix.inputs.sample import Sample
from autofix.inputs.space import InputSpace

_SETTINGS: dict[str, Any] = {
    "database": None,
    "deadline": None,
    "derandomize": False,
    "suppress_health_check": list(hypothesis.HealthCheck),
    "verbosity": hypothesis.Verbosity.quiet,
}


@contextlib.contextmanager
def _contained() -> Iterator[None]:
    """Keep Hypothesis from writing to the user's folder, and from mining whatever modules happen to be imported."""
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(scratch.folder())
        stack.enter_context(mock.patch.object(configuration, "__hypothesis_home_directory", None, create=True))
        configuration.set_hypothesis_home_dir(folder)
        if hasattr(providers, "_get_local_constants"):
            none = type(providers._local_constants)()
            stack.enter_context(mock.patch.object(providers, "_get_local_constants", lambda: none))
            stack.enter_context(mock.patch.object(providers, "CONSTANTS_CACHE", LRUCache(1024)))
        # Its first run asks for a full collection, which takes a second with torch loaded.
        stack.enter_context(mock.patch.object(gc, "collect", lambda *_: 0))
        yield


def from_strategy(strategy: strategies.SearchStrategy[Any], count: int, seed: int) -> list[Any]:
    drawn: list[Any] = []

    def collect(value: Any) -> None:
        drawn.append(value)

    with _contained():
        settings = hypothesis.settings(max_examples=count, phases=[hypothesis.Phase.generate], **_SETTINGS)
        hypothesis.seed(seed)(settings(hypothesis.given(strategy)(collect)))()
    return drawn


def smallest_from(strategy: strategies.SearchStrategy[Any], fails: Callable[[Any], bool], count: int, seed: int) -> Any:
    """The smallest failing value, or None if Hypothesis meets none."""
    with _contained(), contextlib.suppress(hypothesis.errors.HypothesisException):
        settings = hypothesis.settings(max_examples=count, **_SETTINGS)
        return hypothesis.find(strategy, fails, settings=settings, random=random.Random(seed))
    return None


def edge_samples(space: InputSpace, seed: int, marks: list[int] | None = None) -> Iterator[Sample | None]:
    rng = random.Random(f"edges {seed}")
    for pinned in space.edges(marks):
        yield space.draw(RandomChoices(rng, pinned))


def random_samples(space: InputSpace, seed: int | str) -> Iterator[Sample | None]:
    rng = random.Random(f"random {seed}")
    while True:
        yield space.draw(RandomChoices(rng))


def same_shape_samples(space: InputSpace, seed: int) -> Iterator[Sample | None]:
    rng = random.Random(f"same shape {seed}")
    while True:
        yield space.draw(RandomChoices(rng), space.shapes.sizes_of(space.shapes.example))


def samples_at(space: InputSpace, sizes: Mapping[str, int], seed: int | str) -> Iterator[Sample | None]:
    rng = random.Random(f"at {seed} {sorted(sizes.items())}")
    while True:
        yield space.draw(RandomChoices(rng), sizes)


def plainest_at(space: InputSpace, sizes: Mapping[str, int]) -> Sample | None:
    return space.draw(Choices(), sizes, mimic=space.is_picky)


def hypothesis_samples(space: InputSpace, count: int, seed: int) -> Iterator[Sample | None]:
    @strategies.composite
    def inputs(draw: Any) -> Sample | None:
        return space.draw(HypothesisChoices(draw))

    yield from from_strategy(inputs(), count, seed)


def given_samples(inputs: Any, example: Sample, count: int, seed: int) -> Iterator[Sample]:
    """The user's `inputs=`: examples, a Hypothesis strategy, or `draw(rng)`."""
    if isinstance(inputs, strategies.SearchStrategy):
        with _seeded(seed):
            drawn = _users_code(lambda: from_strategy(inputs, count, seed))
        yield from (as_sample(value, example) for value in drawn)
    elif callable(inputs):
        rng = random.Random(seed)
        for index in range(count):
            with _seeded(seed * count + index):
                value = _users_code(lambda: inputs(rng))
            yield as_sample(value, example)
    elif isinstance(inputs, list | tuple | Iterator):
        yield from (as_sample(value, example).all_borrowed() for value in inputs)
    elif inputs is not None:
        raise InputError(
            f"inputs must be a list of examples, a Hypothesis strategy or draw(rng), not {type(inputs).__name__}"
        )


def _users_code(run: Callable[[], Any]) -> Any:
    try:
        return run()
    except Exception as error:
        raise InputError(f"inputs= failed while drawing: {type(error).__name__}: {error}") from None


@contextlib.contextmanager
def _seeded(seed: int) -> Iterator[None]:
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    with torch.random.fork_rng(devices=list(gpus)):
        for generator in (torch.default_generator, *(torch.cuda.default_generators[index] for index in gpus)):
            generator.manual_seed(seed % 2**63)
        yield


def as_sample(value: Any, example: Sample) -> Sample:
    """An example is `(args, kwargs)`, a tuple of arguments, a dict of keywords, or a lone tensor."""
    args: Any
    match value:
        case (tuple() | list() as args, Mapping() as kwargs) if len(args) == len(example.args):
            pass
        case Mapping():
            args, kwargs = (), value
        case tuple() | list():
            args, kwargs = value, {}
        case torch.Tensor():
            args, kwargs = (value,), {}
        case _:
            raise InputError(
                f"each of inputs= must be (args, kwargs) or a tuple of arguments, not {type(value).__name__}"
            )
    ordered = {name: kwargs[name] for name in [*example.kwargs, *kwargs] if name in kwargs}
    return replace(Sample(tuple(args), ordered).to(torch.device("cpu")), on_host=example.on_host)
