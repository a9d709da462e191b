"""Edits a script's export calls, so that each exports what was verified."""

from __future__ import annotations

import ast
import inspect
import itertools
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from autofix.analysis.names import COMPREHENSIONS
from autofix.frames import is_installed
from autofix.inputs.sample import Sample
from autofix.inputs.shapes import spec_code
from autofix.job import Job
from autofix.outputs import _keeping
from autofix.rewrite.edit import Edit
from autofix.rewrite.site import atom
from autofix.scripts.calls import ExportCall, Place
from autofix.scripts.onnx_calls import LegacyOnnxCall
from autofix.scripts.tracers import JitTraceCall
from autofix.search.result import Result
from autofix.source.files import SourceFile, read_source
from autofix.source.layout import call_code
from autofix.source.locate import extent
from autofix.source.patchset import PatchSet
from autofix.streaming.code import StateCode

_OWN_SCOPES = (*COMPREHENSIONS, ast.Lambda)


class CannotEdit(Exception):
    pass


def _grown(example, axes):  # type: ignore[no-untyped-def]
    """The example with each (tensor, axis) doubled, since export fixes a size of 1."""
    tensors, structure = torch.utils._pytree.tree_flatten(example)
    for index, axis in axes:
        tensors[index] = torch.cat([tensors[index]] * 2, axis)
    return structure.unflatten(tensors)


def _cloned(example):  # type: ignore[no-untyped-def]
    """The example with a tensor for each input, since export reads only one of two inputs that share theirs."""
    return torch.utils._pytree.tree_map_only(torch.Tensor, lambda x: x.detach().clone(), example)


@dataclass
class CallChange:
    spec: Any = None
    keywords: dict[str, str | None] = field(default_factory=dict)
    """Code for each other keyword to set, or None for one to drop."""
    grown: tuple[tuple[int, int], ...] = ()
    """The axes to double, by leaf of the example."""
    is_cloned: bool = False
    outputs: Any = None
    needs_eval: bool = False
    exporter: str = ""
    """The function to call in place of `torch.jit.trace`."""
    state: StateCode | None = None
    state_module: str = ""
    """The name of the new module that holds that code."""

    def __bool__(self) -> bool:
        return self != CallChange()


def change_for(call: ExportCall, job: Job, result: Result, takes_grown: bool, is_cloned: bool) -> CallChange:
    given, used = Sample(job.args, job.kwargs), result.suite.reference.example
    change = CallChange(outputs=job.outputs, needs_eval=isinstance(call, LegacyOnnxCall) and call.model.training)
    change.is_cloned = is_cloned
    if takes_grown:
        tensors = [(index, leaf) for index, leaf in enumerate(given.leaves) if isinstance(leaf, torch.Tensor)]
        axes = ((index, axis) for index, leaf in tensors for axis in range(leaf.dim()))
        change.grown = tuple(at for at in axes if given.size(*at) != used.size(*at))
    is_refined = isinstance(job.dynamic_shapes, str) or any(s.edit.refinement for s in result.ending.attempt.steps)
    change.state = result.state_code
    is_refined |= result.suite.is_respelled or bool(change.state and not change.state.is_inside)
    # A new tensor loses what `mark_dynamic` or a ShapesCollection said about the old one.
    is_by_tensor = not (call.dynamic_shapes and isinstance(call.dynamic_shapes, dict | list | tuple))
    if is_refined or call.needs_new_spec() or ((change.grown or is_cloned) and is_by_tensor):
        report = result.report
        change.spec = call.spelled(result.module, Sample(report.args, report.kwargs), report.dynamic_shapes)
    change.keywords = call.keyword_changes(change.spec is not None, result.report.exported_program)
    change.exporter = "torch.export.export" if isinstance(call, JitTraceCall) else ""
    return change


class CallEditor:
    """Edits one call, given what each run of it needs. Raises CannotEdit."""

    def __init__(self, patches: PatchSet, place: Place, runs: Sequence[tuple[ExportCall, CallChange]]) -> None:
        if is_installed(place.path):
            raise CannotEdit("it lies in an installed package")
        self._runs, self._source = runs, patches.source(place.path)
        self._statement, self._node = _located(self._source, place)
        self._helpers: dict[str, str] = {}
        self.edit = Edit(self._source, "", self._helpers)
        self._call, self._definitions = runs[0][0], dict[str, str]()

    def run(self) -> Edit:
        exporter = self._chosen(lambda call, change: change.exporter, None)
        if exporter == "torch.jit.script":
            return self.edit.replace(self._node, f"{exporter}({self._model()})")
        keywords = {"dynamic_shapes": self._chosen(lambda call, change: self._spec(change), "dynamic_shapes")}
        for name in dict.fromkeys(name for _, change in self._runs for name in change.keywords):
            if any(change.keywords.get(name) for _, change in self._runs):
                keywords[name] = self._chosen(lambda call, change, name=name: change.keywords.get(name), name)  # type: ignore[misc]
        changed = {name: code for name, code in keywords.items() if code}
        if any(change.state for _, change in self._runs):
            self._pass_state(changed)
        elif exporter:
            self._trace_to_export(changed)
        else:
            self._wrap_arguments()
            self._set_keywords(changed)
        try:
            return self.edit.insert_before(self._statement, "\n".join(self._definitions.values()))
        except SyntaxError as error:
            raise CannotEdit(str(error)) from None

    def _code(self, node: ast.expr) -> str:
        return self._source.text[slice(*self._source.span(node))]

    def _keyword(self, name: str | None) -> ast.keyword | None:
        return next((each for each in self._node.keywords if each.arg == name), None)

    def _argument(self, index: int) -> ast.expr:
        name = self._call.parameters[index]
        if len(self._node.args) > index and not any(isinstance(a, ast.Starred) for a in self._node.args[: index + 1]):
            return self._node.args[index]
        if keyword := self._keyword(name):
            return keyword.value
        raise CannotEdit(f"it does not spell out its argument `{name}`")

    def _chosen(
        self, code_of: Callable[[ExportCall, CallChange], str | None], keyword: str | None, otherwise: str = ""
    ) -> str:
        """Return the code that all runs need. If they differ, return code that chooses by the model's class."""
        needs = dict.fromkeys((type(call.model).__name__, code_of(call, change) or "") for call, change in self._runs)
        if len({code for _, code in needs}) == 1:
            return next(iter(needs))[1]
        given = self._keyword(keyword) if keyword else None
        otherwise = (
            self._code(given.value)
            if given
            else otherwise or "None" * (keyword is not None and not self._keyword(None))
        )
        model = self._argument(0)
        if (
            len(dict(needs.keys())) < len(needs)
            or not otherwise
            or any(isinstance(n, ast.Call) for n in ast.walk(model))
        ):
            raise CannotEdit("it runs for several models that need different arguments")
        options = (f'{code} if type({self._code(model)}).__name__ == "{name}" else ' for name, code in needs if code)
        return "".join(options) + otherwise

    def _spec(self, change: CallChange) -> str | None:
        if change.spec is None:
            return None
        for suffix in ("_dim" + "_" * count for count in itertools.count()):
            lines, expression = spec_code(change.spec, suffix)
            named = {line.partition(" =")[0]: line for line in lines}
            if all(self._is_free(name) and self._definitions.get(name, line) == line for name, line in named.items()):
                self._definitions |= named
                break
        return expression

    def _is_free(self, name: str) -> bool:
        return not re.search(rf"\b{name}\b", self._source.text)

    def _helper(self, function: Callable[..., Any]) -> str:
        name = function.__name__
        code = re.sub(r"  # type: ignore.*", "", inspect.getsource(function))
        original = read_source(self._source.path)
        if original and re.search(rf"\b{name}\b", original.text):
            code, name = code.replace(name, f"{name}_exportable"), f"{name}_exportable"
        self._helpers[name] = code
        return name

    def _model(self) -> str:
        node = self._argument(0)
        is_method = isinstance(node, ast.Attribute) and node.attr == "forward" and isinstance(self._call, JitTraceCall)
        code = self._code(node.value if isinstance(node, ast.Attribute) and is_method else node)
        if any(change.needs_eval for _, change in self._runs):
            code = f"{atom(code)}.eval()"
        outputs = self._runs[0][1].outputs
        return code if outputs is None else f"{self._helper(_keeping)}({code}, {outputs!r})"

    def _example(self, node: ast.expr, is_keywords: bool) -> str:
        def axes(call: ExportCall, change: CallChange) -> str:
            count = len(Sample(call.args, {}).leaves)
            is_apart = is_keywords or self._keywords_node() is not None
            kept = [
                (i - count * is_keywords, axis)
                for i, axis in change.grown
                if not is_apart or (i >= count) == is_keywords
            ]
            return repr(kept) if kept else ""

        code, chosen = self._code(node), self._chosen(axes, None, "[]")
        if any(change.is_cloned for _, change in self._runs):
            code = f"{self._helper(_cloned)}({code})"
        return f"{self._helper(_grown)}({code}, {chosen})" if chosen else code

    def _keywords_node(self) -> ast.expr | None:
        keyword = self._keyword("kwargs") or self._keyword("example_kwarg_inputs")
        is_third = type(self._call) is ExportCall and len(self._node.args) > 2
        return keyword.value if keyword else self._node.args[2] if is_third else None

    def _wrap_arguments(self) -> None:
        if any(change.needs_eval or change.outputs is not None for _, change in self._runs):
            self.edit.replace(self._argument(0), self._model())
        if any(change.grown or change.is_cloned for _, change in self._runs):
            if keywords := self._keywords_node():
                self.edit.replace(keywords, self._example(keywords, True))
            if keywords is None or any(call.args for call, _ in self._runs):
                self.edit.replace(self._argument(1), self._example(self._argument(1), False))

    def _pass_state(self, changed: dict[str, str]) -> None:
        """Make the call export the model's twin, which has the state as tensors."""
        code, module = self._runs[0][1].state, self._runs[0][1].state_module
        is_nested = any(self._node in ast.walk(x) for x in ast.walk(self._statement) if isinstance(x, _OWN_SCOPES))
        if isinstance(self._call, JitTraceCall):
            raise CannotEdit("torch.jit.trace cannot take the model's state; call torch.export.export there")
        if code is None or is_nested or len({change.state_module for _, change in self._runs}) > 1:
            raise CannotEdit("it needs a statement of its own for each model that keeps state")
        node = self._keywords_node()
        example = self._argument(1)
        given = self._example(example, False) if self._call.args or node is None else self._code(example)
        args, kwargs = self._call.example_code(given)
        kwargs = self._example(node, True) if node and self._call.kwargs else kwargs
        twin, initial, state = (self._free(name) for name in ("twin", "initial_state", "example_state"))
        head = f"{twin}, _, _ = " if code.is_inside else f"{twin}, {initial}, {state} = "
        arguments = [self._model(), args, *filter(None, [kwargs])]
        self._definitions[twin] = call_code(f"{head}{module}.stateful", arguments, self._statement.col_offset)
        imports = [node for node in self._source.tree.body if isinstance(node, ast.Import | ast.ImportFrom)]
        if above := [node for node in imports if node.lineno < self._statement.lineno]:
            self.edit.insert_after(above[-1], f"\nimport {module}")
        else:
            self._definitions = {module: f"import {module}", **self._definitions}
        self.edit.replace(self._argument(0), twin).replace(self._argument(1), args)
        kwargs = kwargs if code.is_inside else f'{{{f"**{atom(kwargs)}, " if kwargs else ""}"state": {state}}}'
        if kwargs and node:
            self.edit.replace(node, kwargs)
        self._set_keywords({"kwargs": kwargs, **changed} if kwargs and not node else changed)

    def _free(self, name: str) -> str:
        return next(filter(self._is_free, (name + "_" * count for count in itertools.count())))

    def _set_keywords(self, changed: dict[str, str]) -> None:
        axes = self._keyword("dynamic_axes")
        if axes and not self._keyword("dynamic_shapes") and all(c.spec is not None for _, c in self._runs):
            self.edit.replace(axes, f"dynamic_shapes={changed.pop('dynamic_shapes')}")  # type: ignore[arg-type]
        for name in list(changed):
            if keyword := self._keyword(name):
                self.edit.replace(keyword.value, changed.pop(name))
        if changed and (spread := self._keyword(None)):
            items = ", ".join(f'"{name}": {code}' for name, code in changed.items())
            self.edit.replace(spread.value, f"{{**{self._code(spread.value)}, {items}}}")
        elif changed:
            end = self._source.span(self._node)[1] - 1
            given: list[Any] = [*self._node.args, *self._node.keywords]
            last = max(given, key=self._source.span)
            between = re.sub(r"#.*", "", self._source.text[self._source.span(last)[1] : end])
            added = ", ".join(f"{name}={code}" for name, code in changed.items())
            if ")" in between:  # the last argument stands in brackets of its own
                self.edit.insert_text(end, f"{'' if between.rstrip().endswith(',') else ', '}{added}")
            else:
                self.edit.insert_behind(last, f", {added}")

    def _trace_to_export(self, changed: dict[str, str]) -> None:
        if keywords := self._keywords_node():
            example = f"(), {self._example(keywords, True)}"
        else:
            code, call = self._example(self._argument(1), False), self._call
            assert isinstance(call, JitTraceCall)
            example = code if call.given_as is tuple else f"tuple({code})" if call.given_as is list else f"({code},)"
        arguments = [self._model(), example, *(f"{name}={code}" for name, code in changed.items())]
        exported = f"torch.export.export({', '.join(arguments)})"
        parents = self._source.parents
        match parents[self._node]:
            case ast.Assign([ast.Name(name)]):
                self.edit.replace(self._node, exported)
                scope = self._source.function_at(self._node.lineno)
                names = ast.walk(self._source.functions[scope] if scope else self._source.tree)
                uses = [n for n in names if isinstance(n, ast.Name) and n.id == name and n.lineno >= self._node.lineno]
                for use in uses[1:] if uses and isinstance(uses[0].ctx, ast.Store) else uses:
                    self._use_program(use, name, parents)
            case _:
                self._use_program(self._node, exported, parents)

    def _use_program(self, use: ast.expr, code: str, parents: dict[ast.AST, Any]) -> None:
        """Rewrite one use of the traced module for an ExportedProgram."""
        parent = parents[use]
        match parent, parents.get(parent):
            case ast.Attribute(_, "save"), ast.Call(_, [file], []) as save:
                self.edit.replace(save, f"torch.export.save({code}, {self._code(file)})")
            case ast.Call(ast.Attribute(ast.Attribute(_, "jit"), "save"), [first, file], []), _ if first is use:
                self.edit.replace(parent, f"torch.export.save({code}, {self._code(file)})")
            case ast.Call(function), _ if function is use:
                self.edit.replace(use, f"{code}.module()")
            case _:
                raise CannotEdit(f"line {use.lineno} needs a TorchScript module, and torch.jit.script cannot make one")


def _located(source: SourceFile, place: Place) -> tuple[ast.stmt, ast.Call]:
    """Return the call in the patched text, with its statement. Fixes move it, but leave it as it is."""
    original = read_source(place.path)
    assert original is not None

    def calls(tree: ast.AST) -> list[ast.Call]:
        return sorted((node for node in ast.walk(tree) if isinstance(node, ast.Call)), key=extent)

    made = next(call for call in calls(original.tree) if extent(call)[1] == place.end)
    before, after = ([c for c in calls(each.tree) if ast.dump(c) == ast.dump(made)] for each in (original, source))
    if len(before) != len(after):
        raise CannotEdit("another fix has changed it")
    call = after[before.index(made)]
    return [node for node in ast.walk(source.tree) if isinstance(node, ast.stmt) and call in ast.walk(node)][-1], call
