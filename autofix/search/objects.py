"""Registers the objects of a job, and starts its patch with those registrations."""

from __future__ import annotations

import ast
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from autofix.diagnose.obstacle import Kind
from autofix.errors import InputError
from autofix.inputs.shapes import plain_spec
from autofix.job import Job
from autofix.objects.patch import code_of, definition_of, place_of
from autofix.objects.registry import Registration, register_objects, trace_counters
from autofix.objects.specs import spelled_out
from autofix.reporting.model import Blocker, Fix
from autofix.rewrite.edit import Edit
from autofix.running.reference import Reference
from autofix.search.attempt import Attempt, Step
from autofix.source.files import FunctionId
from autofix.source.render import display_path
from autofix.torch_private.specs import bound_arguments

REGISTER = "register-object"
"""Stands for the pattern in such a fix."""
_REGISTERING = ("_register_attributes", "_register_items", "torch.export.register_dataclass")


class FirstRun(NamedTuple):
    reference: Reference
    spec: Any
    """`dynamic_shapes` as torch takes it."""
    objects: list[Registration]
    is_respelled: bool


def first_run(job: Job) -> FirstRun:
    """Run the original on its example, with the classes of its objects registered."""
    given = {**{f"input {index}": each for index, each in enumerate(job.args)}, **job.kwargs}
    registrations = register_objects(given)
    reference = Reference.of(job)
    registrations += register_objects({"the result": reference.first_result})
    if counters := trace_counters(given, reference.first_result):
        reference = Reference.of(job)  # the example has more leaves now
    spec = plain = job.dynamic_shapes
    if not isinstance(spec, str):
        spec = plain = plain_spec(job.module, job.args, job.kwargs, spec)
        if registrations:
            spec = spelled_out(bound_arguments(job.module, job.args, job.kwargs), spec, counters)
    return FirstRun(reference, spec, list(dict.fromkeys(registrations)), spec is not plain and spec != plain)


def with_registrations(attempt: Attempt, registrations: Sequence[Registration], model: type) -> Attempt:
    patches, steps = attempt.patches, list(attempt.steps)
    for registration in registrations:
        name = registration.cls.__name__
        if (place := place_of(registration, model)) is None:
            raise InputError(f"{name} must be registered with pytree, and neither it nor the model has a source file")
        path, owner, spelled = place
        code, helpers = code_of(registration, spelled)
        patch = patches.patch(path)
        definition, _ = definition_of(patch.patched, owner)  # type: ignore[misc]
        edit = Edit(patch.patched, f"{name} is registered as a pytree node", helpers)
        # Another model of the same script may have had the class, perhaps with fewer attributes.
        earlier = (node for node in patch.patched.tree.body if _registers(node, spelled))
        if (found := next(earlier, None)) is None:
            edit.insert_after(definition, "\n\n"[definition.col_offset > 0 :] + code)
        else:
            edit.replace_statements(found, found, code.splitlines()[-1])
        line = patch.original_line(definition.lineno)
        where, text = (display_path(path), line), patch.original.lines[line - 1].rstrip()
        blocker = Blocker(Kind.TRACE.value, f"export cannot look into a {name}", *where, source=text, pattern=REGISTER)
        fix = Fix(REGISTER, edit.summary, *where)
        if all(step.fix != fix for step in steps):
            steps.append(Step(fix, blocker, FunctionId(path, owner), edit, None, [], set()))
        patches = edit.applied_to(patches)
    return replace(attempt, patches=patches, steps=tuple(steps))


def _registers(statement: ast.stmt, name: str) -> bool:
    match statement:
        case ast.Expr(ast.Call(function, [first, *_])):
            return ast.unparse(first) == name and ast.unparse(function) in _REGISTERING
    return False
