"""Looks in a program for the tensors that untouched expressions give on the way, since a result may hide them."""

from __future__ import annotations

import ast
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from autofix.diagnose.export import Program
from autofix.inputs.sample import Sample, describe
from autofix.observe.probes import executed_functions, observable, probed
from autofix.running.compare import largest, noise_cap, ordinary
from autofix.running.emulation import as_if_exporting
from autofix.running.nested import NestedMode
from autofix.running.suite import Case, Suite
from autofix.source.files import FunctionId
from autofix.source.locate import function_of
from autofix.source.patchset import PatchSet
from autofix.source.render import display_path
from autofix.torch_private import is_mutating, tree_leaves
from autofix.verification.variants import one_per_outcome, plain_samples

INPUTS, MOST_ELEMENTS = 8, 2**24
"""The elements are those of all values that one run keeps."""
STRAY_SHARE = 1e-3
"""So many entries may differ, as rounding may tip a comparison or a sort before them."""
_COMPUTING = ast.Call | ast.BinOp | ast.UnaryOp | ast.Compare | ast.Subscript
_REPEATING = ast.For | ast.While | ast.Lambda | ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp
_Place = tuple[FunctionId, str]
"""An expression's function and text. A variable has the text of the expression that reads it as well."""


def differences_on_the_way(suite: Suite, patches: PatchSet, program: Program, cases: Sequence[Case]) -> list[str]:
    """Return a doubt if the program never has the value of an expression that it shares with the original."""
    forward = getattr(suite.reference.pristine.forward, "__code__", None)
    chosen = {*patches.edited_functions(), forward and function_of(forward)}
    samples = plain_samples(suite, [*dict.fromkeys([*one_per_outcome(cases), *cases])], INPUTS)
    if not samples or not (keys := [key for key in executed_functions(suite, PatchSet()) if key in chosen]):
        return []
    before, after = ({key: dict(_places(key, each.function(key))) for key in keys} for each in (PatchSet(), patches))
    shared = {*_all(before).values()} & {*_all(after).values()}
    original, patched = _Recorder(suite, PatchSet(), before, shared), _Recorder(suite, patches, after, shared)
    runner, missed, uneven = suite.reference.runner(program.undecomposed), dict[_Place, Sample](), set[_Place]()
    for sample in samples:
        counts, values = original.run(sample, _Search({}))
        with as_if_exporting():
            traced_counts, traced = patched.run(sample, _Search({}))
        # A fix may call a function on all rows at once, or give a variable another form where no later code can tell.
        uneven |= {place for place, count in counts.items() if count != traced_counts[place]}
        search = _Search({at: x for at, x in values.items() if at in traced and _form(x) == _form(traced[at])})
        search.see(sample.leaves, [*suite.reference.pristine.buffers()])  # export may drop a mere alias of these
        if search.sought and runner(sample, search).error is None and search.sought:
            # Export may drop what the result does not need.
            result = suite.reference.run(sample, uses := _Uses(search.sought)).result
            missed = dict.fromkeys(uses.behind(result), sample) | missed
    for node, place in _all(before).items():
        if place in missed and place not in uneven:
            where = f"{display_path(place[0].path)}:{node.lineno}"
            given = describe(missed[place], suite.shapes.names)
            return [f"{where}: `{ast.unparse(node)}` has another value in the program on {given}"]
    return []


def _places(key: FunctionId, function: ast.FunctionDef) -> Iterator[tuple[ast.expr, _Place]]:
    """Yield the computing expressions outside loops, and the variables that they read."""
    loops = (node for node in ast.walk(function) if isinstance(node, _REPEATING))
    left_out = {node for each in (*loops, *function.decorator_list) for node in ast.walk(each)}
    for node in (each for each in observable(function) if isinstance(each, _COMPUTING) and each not in left_out):
        text = ast.unparse(node)
        operands = (each for each in ast.iter_child_nodes(node) if each is not getattr(node, "func", None))
        given = (each.value if isinstance(each, ast.keyword) else each for each in operands)
        names = (each for each in given if isinstance(each, ast.Name))
        yield from ((each, (key, f"{text}:{each.id}")) for each in names)
        yield node, (key, text)


def _all(places: dict[FunctionId, dict[ast.expr, _Place]]) -> dict[ast.expr, _Place]:
    return {node: place for each in places.values() for node, place in each.items()}


def _form(tensor: torch.Tensor) -> tuple[torch.Size, torch.dtype, torch.device]:
    return tensor.shape, tensor.dtype, tensor.device


def _is_plain(value: Any) -> bool:
    is_dense = type(value) is torch.Tensor and value.layout == torch.strided
    return is_dense and not (value.is_nested or value.is_quantized or value.is_meta)


class _Recorder:
    def __init__(
        self, suite: Suite, patches: PatchSet, places: dict[FunctionId, dict[ast.expr, _Place]], shared: set[_Place]
    ) -> None:
        self._places, self._counts, self._values = _all(places), Counter[_Place](), dict[_Place, torch.Tensor]()
        nodes = {key: [node for node in each if each[node] in shared] for key, each in places.items()}
        self._runner, self._room = probed(suite, patches, nodes, self._see), MOST_ELEMENTS

    def run(self, sample: Sample, mode: NestedMode) -> tuple[Counter[_Place], dict[_Place, torch.Tensor]]:
        """Return how often each expression ran, and its first value."""
        self._counts, self._values, self._room = Counter(), {}, MOST_ELEMENTS
        return (self._counts, self._values) if self._runner(sample, mode).error is None else (Counter(), {})

    def _see(self, node: ast.expr, value: Any) -> None:
        self._counts[place := self._places[node]] += 1
        if self._counts[place] == 1 and _is_plain(value) and 0 < value.numel() <= self._room:
            self._values[place], self._room = value.clone(), self._room - value.numel()


class _Search(NestedMode):
    """Strikes out each sought tensor that an operator takes or gives. `empty` gives zeros, so that runs agree."""

    def __init__(self, sought: dict[_Place, torch.Tensor]) -> None:
        super().__init__()
        self.sought = sought

    def compute(self, operator: Any, args: Any, kwargs: Any) -> Any:
        self.see(args, kwargs)
        result = operator(*args, **kwargs)
        if operator.__name__.removeprefix("new_").startswith("empty"):
            result.zero_()
        self.see(result)
        return result

    def see(self, *values: Any) -> None:
        for tensor in filter(_is_plain, tree_leaves(values) if self.sought else ()):
            for place in self.matching(tensor):
                del self.sought[place]

    def matching(self, tensor: torch.Tensor) -> set[_Place]:
        return {place for place, x in self.sought.items() if _form(x) == _form(tensor) and _is_near(tensor, x)}


class _Uses(_Search):
    """Follows which of the sought tensors each other one is computed from."""

    def __init__(self, sought: dict[_Place, torch.Tensor]) -> None:
        super().__init__(sought)
        self._sources = WeakIdKeyDictionary()
        """For each piece of memory, those of each view. A write reaches all views, and stands under None."""

    def compute(self, operator: Any, args: Any, kwargs: Any) -> Any:
        sources, result = self.behind((args, kwargs)), super().compute(operator, args, kwargs)
        for tensor in filter(_is_plain, tree_leaves(result)):
            views = self._sources.setdefault(tensor.untyped_storage(), defaultdict(set))
            views[None if is_mutating(operator) else _view(tensor)] |= sources
        return result

    def see(self, *values: Any) -> None:
        """Strike out none."""

    def behind(self, tree: Any) -> set[_Place]:
        found = set[_Place]()
        for tensor in filter(_is_plain, tree_leaves(tree)):
            views = self._sources.get(tensor.untyped_storage(), {})
            found.update(self.matching(tensor), views.get(None, ()), views.get(_view(tensor), ()))
        return found


def _view(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.stride(), tensor.storage_offset()


def _is_near(got: torch.Tensor, want: torch.Tensor) -> bool:
    if torch.equal(got, want):
        return True
    is_inexact = want.is_floating_point() or want.is_complex()
    allowance = noise_cap(want.real.dtype) * largest(want[ordinary(want)].abs()) if is_inexact else 0
    near = torch.isclose(got, want, rtol=1e-5, atol=allowance, equal_nan=True) if is_inexact else got == want
    return int((~near).sum()) <= STRAY_SHARE * want.numel()
