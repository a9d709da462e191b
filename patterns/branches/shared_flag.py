from __future__ import annotations

import ast
from collections.abc import Iterator
from typing import Any

import torch

from autofix.analysis.effects import effects_of
from autofix.analysis.liveness import Liveness, jumps, needed_by
from autofix.analysis.names import bound, loads, read
from autofix.patterns.branches import runtime
from autofix.patterns.branches.lowering import blocked_branch, tuple_code
from autofix.patterns.regions.crossing import ANYTHING, symbols_in_strides
from autofix.patterns.regions.legal import Legal
from autofix.patterns.regions.scopes import require_own_variables
from autofix.rewrite.edit import Edit
from autofix.rewrite.pattern import Decline, Example, Kind, Pattern
from autofix.rewrite.site import Site
from autofix.rewrite.toolkit import COND, block, call_code, extent, lines
from autofix.rewrite.variables import Variables


class SharedFlag(Pattern):
    """Code that tests one flag again and again is traced once for each of its values, under one `torch.cond`.

    This is for a flag whose branch sets a variable that is otherwise None or unbound, so that no single test can be
    lowered alone. The program holds that code twice, with the same weights, and runs it once.

    Why it is right: nothing in the code rebinds the flag, so it is the constant that its branch is given.
    """

    name = "shared-flag"
    rank = 490
    emits = (COND,)
    examples = (
        Example(
            """
            def forward(self, x):
                is_big, scale = (x.sum() > 0).item(), None
                for _ in range(2):
                    if is_big:
                        scale = x.abs().max()
                    x = self.linear(x if scale is None else x / scale)
                return x
            """,
            "torch.randn(5, 4)",
        ),
        Example(
            """
            def forward(self, x):
                is_odd, size, skips = False, None, (x,)
                for length in x.shape[2:]:
                    if length % 2:
                        is_odd = True
                        break
                x = F.avg_pool1d(x, 3, 2, 1)
                if x.numel() / 2 > 2**31:
                    x = x.contiguous()
                for skip in skips:
                    if is_odd:
                        size = skip.shape[2:]
                    x = F.interpolate(x, size, 2.0 if size is None else None) + skip
                return x
            """,
            "torch.randn(1, 2, 9)",
            "({2: torch.export.Dim('n', min=4, max=16)},)",
        ),
        Example(
            """
            def forward(self, x):
                is_big = (x.sum() > 0).item()
                for _ in range(2):
                    if is_big:
                        x = self.linear(x)
                return x
            """,
            "torch.randn(5, 4)",
            matches=False,
        ),
    )
    after = """
        def forward(self, x):
            is_big, scale = (x.sum() > 0).item(), None

            def given_flag(is_big, x, scale=scale):
                for _ in range(2):
                    if is_big:
                        scale = x.abs().max()
                    x = self.linear(x if scale is None else x / scale)
                return x

            x = _cond(is_big, lambda *values: given_flag(True, *values), lambda *values: given_flag(False, *values), x)
            return x
        """

    def rewrite(self, site: Site) -> Iterator[Edit]:
        branch = blocked_branch(site)
        if not isinstance(branch, ast.If) or not (flag := _flag_of(site, branch.test)):
            return
        body = site.function.body
        start = next(index for index, each in enumerate(body) if each in site.ancestors(branch))
        region = body[start : max(index for index, each in enumerate(body) if flag.id in read(each)) + 1]
        is_repeated = any(isinstance(node, ast.For) for node in site.ancestors(branch))
        is_repeated |= any(use.id == flag.id and extent(use)[0] > extent(branch)[1] for use in loads(region))
        if not is_repeated or not _sets_an_optional(site, branch):
            return
        returns = bool(jumps(region, ast.Return))
        region, variables = body[start:] if returns else region, Variables(site, body[start])
        effects = effects_of(region, site.facts, variables.tensors)
        if flag.id in bound(region) or effects.written or effects.grown or effects.other:
            raise Decline(f"the code that tests `{flag.id}` rebinds it, or changes something from before it")
        require_own_variables(site, region)

        live = set() if returns else Liveness(site.function).after[region[-1]]
        results = [name for name in bound(region) if name in live]
        needed = needed_by(region, {*results}) & variables.values.keys() - {flag.id}
        numbers = variables.numbers(region, from_data_only=False)
        passed = sorted(x for x in needed if x in numbers or all(map(_is_tensors, variables.values[x])))
        kept = [f"{name}={name}" for name in bound(region) if name in needed and name not in passed]
        name = site.fresh("given_flag")
        header = f"def {name}({', '.join([flag.id, *passed, *kept])})"
        ending = "" if returns else f"return {tuple_code(results)}"
        sides = [f"lambda *values: {name}({outcome}, *values)" for outcome in (True, False)]
        if not site.facts.follows_data(flag) and site.obstacle.kind is not Kind.DATA:
            # Each side may take only the sizes that set the flag its way.
            sides = [f"{site.helper(runtime._with_unknown_sizes, 'held')}({side})" for side in sides]
        elif symbols_in_strides(site):
            sides = [f"{site.helper(runtime._with_flat_results)}({side})" for side in sides]
        target = "return " if returns else f"{tuple_code(results)} = " * bool(results)
        cond = target + site.helper(runtime._cond, "operands", *ANYTHING)
        code = lines(
            block(header, site.block(region, Legal(site).of(region)), ending) + "\n",
            call_code(cond, [flag.id, *sides, *passed], region[0].col_offset),
        )
        edit = site.edit(f"the code that tests `{flag.id}` is traced for each of its values")
        edit.watched.append(branch.test)
        yield edit.replace_statements(region[0], region[-1], code)


def _flag_of(site: Site, test: ast.expr) -> ast.Name | None:
    """Return the variable that holds a bool, if export knows all the rest of the test."""
    unknown = [use for use in loads(test) if not site.facts.is_static(use)]
    return unknown[0] if len(unknown) == 1 and site.facts.is_a(unknown[0], bool) else None


def _sets_an_optional(site: Site, branch: ast.If) -> bool:
    one_sided = (set(bound(branch.body)) ^ set(bound(branch.orelse))) & Liveness(site.function).after[branch]
    return any(scope.get(name) is None for scope in site.scopes(branch) for name in one_sided)


def _is_tensors(value: Any) -> bool:
    return all(map(_is_tensors, value)) if type(value) in (tuple, list) else isinstance(value, torch.Tensor)
