from __future__ import annotations

import ast
import itertools
from collections.abc import Iterator
from typing import Any

import torch

from autofix.analysis.names import argument, same
from autofix.patterns.libraries import runtime
from autofix.patterns.libraries.script_meanings import other_meanings
from autofix.patterns.libraries.script_numbers import (
    Operation,
    changes_given_container,
    partial_operations,
    wrapping_factor,
)
from autofix.rewrite.edit import Edit
from autofix.rewrite.pattern import Decline, Example, Pattern
from autofix.rewrite.site import Site
from autofix.rewrite.toolkit import executed_functions, has_hooks, python_source, record_calls

_SCRIPTED = torch.jit.ScriptModule | torch.jit.ScriptFunction


class ScriptedCall(Pattern):
    """A module or function that `torch.jit.script` compiled runs as the Python that it was compiled from.

    The other patterns can then repair that code. The patch also drops the call of `torch.jit.script`, which must stand
    in the same file. A scripted module that was loaded from a file, or traced, has no source to run.

    Why it is right: TorchScript gives its subset of Python the meaning that Python does, apart from `is_scripting()`
    and arithmetic on numbers that Python raises on. A division by a tensor's value goes through a tensor, so that 0
    gives infinity. Other such arithmetic, as `math.log` of a tensor's value, makes the verdict `inconclusive`.
    So does a tensor that is passed for a number, and a list or dict that the callee changes: TorchScript gets a copy.
    So does an integer times a constant as large as a hash's, or shifted by a tensor's value, since TorchScript wraps
    around at int64.
    So do an `and` or `or` of numbers, which TorchScript makes a bool, and a shape that is compared with a list.
    """

    name = "scripted-call"
    rank = 99
    examples = (
        Example(
            """
            def forward(self, x):
                return self.limited(x)

            @torch.jit.script
            def limited(x):
                return x / x.max() if x.max() > 1 else x
            """,
            "torch.randn(5, 4)",
            "({0: n},)",
        ),
        Example(
            """
            def forward(self, x):
                return self.linear(x) if x.sum() > 0 else x
            """,
            "torch.randn(5, 4)",
            matches=False,
        ),
    )
    after = """
        def forward(self, x):
            return _unscripted(self.limited)(x)

        def limited(x):
            return _cond(x.max() > 1, lambda: x / x.max(), lambda: x)
        """

    def rewrite(self, site: Site) -> Iterator[Edit]:
        for call in site.nearby(ast.Call):
            if not site.facts.is_a(call.func, _SCRIPTED) or not site.frame.within(call) or not call.args:
                continue
            code = site.code(call.func)
            scripted = site.run(f"callee = {code}", site.scopes(site.statement)[0])["callee"]
            if isinstance(scripted, torch.nn.Module) and has_hooks(scripted):
                raise Decline(f"`{code}` has a hook, which its class's `forward` would not run")
            source = python_source(scripted, site.globals)
            edit = site.edit(f"`{code}` runs as Python, and not as TorchScript")
            if source is None or not _drop_scripting(site, edit, source.__name__):
                raise Decline(f"`{code}` is TorchScript that this file does not compile from its own Python")
            edit.doubts += _converted_arguments(site, call, scripted.forward if isinstance(source, type) else scripted)
            if isinstance(source, type):
                edit.replace(call.func, f"{source.__name__}.forward").insert_at(call.args[0], f"{code}, ")
            else:
                edit.replace(call.func, f"{site.helper(runtime._unscripted)}({code})")
            if factor := wrapping_factor(scripted):
                edit.doubts.append(f"a product with {factor} may wrap around in TorchScript, and does not in Python")
            for operation in dict.fromkeys(partial_operations(scripted)):
                _keep_meaning(site, edit, operation)
            record_calls(site.suite, patches := edit.applied_to(site.patches))
            edit.doubts += other_meanings(site, patches, getattr(source, "forward", source))
            ran = (site.patches.source(key.path).function_text(key) for key in site.suite.calls.executed)
            if any("is_scripting" in text for text in ran):
                raise Decline("the code asks whether it is scripted, and would get another answer as Python")
            yield edit


def _converted_arguments(site: Site, blocked: ast.Call, compiled: Any) -> Iterator[str]:
    """Yield a doubt for each argument that TorchScript converts or copies on the way in, if the code could tell."""
    slots = [each for each in compiled.schema.arguments if each.name != "self"]
    for key, function in executed_functions(site.suite, site.patches).items():
        calls = (each for each in ast.walk(function) if isinstance(each, ast.Call) and same(each.func, blocked.func))
        for call, (place, slot) in itertools.product(calls, enumerate(slots)):
            given, kind = argument(call, place, slot.name), str(slot.type)
            values = site.beside(key).facts.values(given) if given else []
            if "Tensor" not in kind and any(x.is_tensor for value in values for x in (value, *value.items)):
                yield f"TorchScript makes a tensor for `{slot.name}` a number, and Python does not; convert it"
            elif any(issubclass(value.type, list | dict) for value in values) and changes_given_container(compiled):
                yield f"TorchScript changes a copy of `{slot.name}`, and Python the caller's own; pass a copy"


def _keep_meaning(site: Site, edit: Edit, operation: Operation) -> None:
    """Let a division of numbers go through a tensor, which takes a divisor of 0. Doubt any other operation."""
    patch, found = site.patches.patch(site.source.path), []
    if operation.name == "div" and operation.path == site.source.path:
        divisions = (node for node in ast.walk(site.source.tree) if isinstance(getattr(node, "op", None), ast.Div))
        found = [node for node in divisions if patch.original_line(node.lineno) == operation.line]  # type: ignore[attr-defined]
    match [node for node in found if not isinstance(getattr(node, "right", None), ast.Constant)]:
        case [ast.BinOp(left, _, right) as node]:
            dividend = f"torch.scalar_tensor({site.code(left)}, dtype=torch.float64)"
            edit.replace(node, f"float({dividend} / {site.atom(right)})")
        case _:
            edit.doubts.append(
                f"`{operation.name}` of a number in line {operation.line} may give infinity or NaN in TorchScript, "
                "where Python raises; compute it on tensors"
            )


def _drop_scripting(site: Site, edit: Edit, name: str) -> bool:
    """Take out the file's uses of `torch.jit.script` on this class or function. Tell whether it had any."""

    def scripting(tree: ast.Module) -> Iterator[ast.expr]:
        for node in ast.walk(tree):
            if isinstance(node, ast.FunctionDef) and node.name == name:
                yield from (each for each in node.decorator_list if site.facts.resolve(each) is torch.jit.script)
            elif isinstance(node, ast.Call) and node.args and site.facts.resolve(node.func) is torch.jit.script:
                yield from [node] * (ast.unparse(getattr(node.args[0], "func", node.args[0])) == name)

    for found in scripting(site.source.tree):
        edit.replace(found, site.code(found.args[0])) if isinstance(found, ast.Call) else edit.remove_line(found)
    return any(scripting(site.patches.patch(site.source.path).original.tree))
