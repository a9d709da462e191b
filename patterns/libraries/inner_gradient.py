from __future__ import annotations

import ast
from collections.abc import Iterator

import torch

from autofix.analysis.effects import effects_of
from autofix.analysis.liveness import Liveness, jumps, needed_by
from autofix.analysis.names import bound, own_nodes, root_name
from autofix.patterns.branches.lowering import tuple_code
from autofix.patterns.libraries import runtime
from autofix.rewrite.edit import Edit
from autofix.rewrite.pattern import Cause, Decline, Example, Pattern
from autofix.rewrite.site import Site
from autofix.rewrite.toolkit import block, frame_of, lines
from autofix.rewrite.variables import Variables


class InnerGradient(Pattern):
    """Code that calls `torch.autograd.grad` is recorded with its backward pass, and export traces the recording.

    The recorded part starts where a tensor is made to require gradients, which may be in a caller. The program holds
    the backward pass as ordinary operators, so it needs no autograd to run.

    Why it is right: the recording holds the very operators that autograd runs, for sizes that stay symbolic.
    """

    name = "inner-gradient"
    rank = 97
    causes = (Cause.UNTRACED,)
    examples = (
        Example(
            """
            def forward(self, x):
                with torch.enable_grad():
                    x = x.detach().requires_grad_()
                    energy = self.linear(x).tanh().sum()
                    (slope,) = torch.autograd.grad(energy, x)
                return energy.detach(), -slope
            """,
            "torch.randn(5, 4)",
            "({0: n},)",
        ),
        Example(
            """
            def forward(self, x):
                with torch.enable_grad():
                    return self.linear(x).sum()
            """,
            "torch.randn(5, 4)",
            matches=False,
        ),
    )
    after = """
        def forward(self, x):
            def differentiated(x):
                with torch.enable_grad():
                    x = x.detach().requires_grad_()
                    energy = self.linear(x).tanh().sum()
                    (slope,) = torch.autograd.grad(energy, x)
                return energy, slope

            energy, slope = _with_autograd(differentiated, x)
            return energy.detach(), -slope
        """

    def rewrite(self, site: Site) -> Iterator[Edit]:
        if not site.calls(site.node, torch.autograd.grad):
            return
        for key in [site.outer_key, *site.suite.calls.executed]:
            function = site.patches.function(key)
            if first := next(filter(_asks_for_gradients, function.body), None):
                holder = Site(site.suite, site.patches, site.obstacle, frame_of(key, first), site.spec)
                yield _recorded(holder, first)
                return
        raise Decline("no statement makes a tensor require gradients, so it is unclear where to start recording")


def _asks_for_gradients(statement: ast.stmt) -> bool:
    return any(
        (isinstance(node, ast.keyword) and node.arg == "requires_grad")
        or (isinstance(node, ast.Attribute) and node.attr == "requires_grad_")
        or (isinstance(node, ast.Attribute) and node.attr == "requires_grad" and isinstance(node.ctx, ast.Store))
        for node in own_nodes(statement)
    )


def _recorded(site: Site, first: ast.stmt) -> Edit:
    body = site.function.body[site.function.body.index(first) :]
    own = [each for each in body if any(site.calls(node, torch.autograd.grad) for node in own_nodes(each))]
    region = body[: body.index(own[-1]) + 1] if own else body
    returns = bool(jumps(region, ast.Return)) or region == body
    region = body if returns else region
    results = [name for name in bound(region) if name in Liveness(site.function).after[region[-1]] and not returns]
    variables, needed = Variables(site, first), needed_by(region, {*results})
    effects = effects_of(region, site.facts, variables.tensors)
    changed = [*effects.grown, *(root.id for each in effects.other if (root := root_name(each)))]
    if name := next((x for x in changed if any(isinstance(y, list | dict) for y in variables.values.get(x, ()))), None):
        raise Decline(f"the recorded code changes `{name}`, of which it would get a copy; do that before or after it")
    plain = (torch.Tensor, int, float, tuple, list, dict)
    passed = sorted(name for name in needed if any(isinstance(x, plain) for x in variables.values.get(name, ())))
    rebound = [f"{name}={name}" for name in bound(region) if name in needed and name not in passed]
    name = site.fresh("differentiated")
    code = lines(
        block(
            f"def {name}({', '.join([*passed, *rebound])})",
            site.block(region),
            "" if returns else f"return {tuple_code(results)}",
        )
        + "\n",
        ("return " if returns else f"{tuple_code(results)} = ")
        + f"{site.helper(runtime._with_autograd)}({', '.join([name, *passed])})",
    )
    return site.edit("the backward pass is recorded for export").replace_statements(first, region[-1], code)
