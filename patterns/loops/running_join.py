from __future__ import annotations

import ast
from collections.abc import Iterator

import torch

from autofix.analysis.effects import single_growth
from autofix.analysis.names import argument, loads, own_nodes
from autofix.patterns.failures import may_have_any_length
from autofix.patterns.forms import is_tested
from autofix.patterns.loops.lowering import blocked_loops
from autofix.patterns.loops.records import only_value
from autofix.patterns.ragged.consumers import CATS
from autofix.rewrite.edit import Edit
from autofix.rewrite.pattern import Decline, Example, Pattern
from autofix.rewrite.site import Site
from autofix.rewrite.toolkit import lines


class RunningJoin(Pattern):
    """A list that a loop both appends to and joins, as a decoder does its tokens, becomes a tensor that grows by `cat`.

    A loop operator can then carry it. The code may also read the last item, and test whether the list is empty.

    Why it is right: every join is the same `stack` or `cat`, and the tensor is that join of the items so far. Nothing
    else holds the list, and nothing writes to an item or a join.
    """

    name = "running-join"
    rank = 108
    examples = (
        Example(
            """
            def forward(self, x):
                memory = [x[0]]
                for row in x:
                    memory.append(row + torch.stack(memory).mean(0))
                return torch.stack(memory)
            """,
            "torch.randn(5, 4)",
            "({0: n},)",
        ),
        Example(
            """
            def forward(self, x):
                memory = [x[0]]
                for row in x:
                    memory.append(row.tanh())
                return torch.stack(memory)
            """,
            "torch.randn(5, 4)",
            "({0: n},)",
            matches=False,
        ),
    )
    after = """
        def forward(self, x):
            memory = [x[0]]
            memory_joined = torch.stack(memory, 0)

            def step(index, memory_joined):
                row = x[index]
                memory_last = row + memory_joined.mean(0)
                memory_joined = torch.cat([memory_joined, memory_last.unsqueeze(0)], 0)
                return (memory_joined,)

            (memory_joined,) = _resizing(
                lambda body, first, test: _loop(body, first, count=x.shape[0]),
                {0: (0, memory_joined.shape[0] + torch.sym_max(x.shape[0], 0))},
                step,
                (memory_joined,),
            )
            return memory_joined
        """

    def rewrite(self, site: Site) -> Iterator[Edit]:
        for loop, _, _ in blocked_loops(site):
            grown = (growth[0].id for each in own_nodes(loop.body) if (growth := single_growth(each, site.facts)))
            for name in dict.fromkeys(grown):
                joins = [site.parents[use] for use in loads(loop) if use.id == name and _form(site, use)]
                if joins and isinstance(start := only_value(site, name), ast.List):
                    yield _as_tensor(site, name, start)


def _form(site: Site, use: ast.Name) -> tuple[bool, int] | None:
    """If the list is joined here along a fixed axis, return whether that is a `stack`, and the axis."""
    join = site.parents[use]
    if not site.calls(join, torch.stack, *CATS) or join.args[:1] != [use]:
        return None
    dim = argument(join, 1, "dim", "axis")
    code = ast.unparse(dim) if dim else "0"
    is_plain = code.removeprefix("-").isdigit() and len(join.args) + len(join.keywords) == 1 + bool(dim)
    return (site.calls(join, torch.stack), int(code)) if is_plain else None


def _as_tensor(site: Site, name: str, start: ast.List) -> Edit:
    own = [*own_nodes(site.function.body)]
    growths = {each: growth for each in own if (growth := single_growth(each, site.facts)) and growth[0].id == name}
    uses = [use for use in site.reads_of(name) if all(use is not growth[0] for growth in growths.values())]
    forms = {form for use in uses if (form := _form(site, use))}
    lasts = [use for use in uses if ast.unparse(site.parents[use]) == f"{name}[-1]" and _is_read(site.parents[use])]
    tests = [use for use in uses if is_tested(site, use)]
    is_known = all(use in own and (_form(site, use) or use in lasts or use in tests) for use in uses)
    if len(forms) > 1 or not is_known or not all(is_single for _, _, is_single in growths.values()):
        raise Decline(f"`{name}` is read in several ways, or by a closure")
    items = [*start.elts, *(item for _, item, _ in growths.values())]
    is_written = any(map(site.is_written_later, [*items, *(site.parents[use] for use in uses if use not in tests)]))
    if is_written or not all(map(site.facts.is_tensor, items)) or len({*map(site.facts.dtype, items)}) > 1:
        raise Decline(f"the items of `{name}` differ in dtype, or they or a join of them may be written to")

    (is_stack, dim), joined, last = forms.pop(), site.fresh(f"{name}_joined"), site.fresh(f"{name}_last")
    if not is_stack and any(may_have_any_length(item, site) for _, item, _ in growths.values()):
        raise Decline(f"values decide how long an item of `{name}` is, so nothing bounds its join")
    edit, first = site.edit(f"`{name}` becomes a tensor that grows"), site.statement_of(start)
    whole = f"torch.{'stack' if is_stack else 'cat'}({name}, {dim})" if start.elts else "None"
    edit.insert_after(
        first, lines(f"{joined} = {whole}", f"{last} = {f'{name}[-1]' if start.elts else None}" * bool(lasts))
    )
    block = f"{last}.unsqueeze({dim})" if is_stack else last
    grown = f"torch.cat([{joined}, {block}], {dim})"
    grown = grown if start.elts else f"{block}.clone() if {joined} is None else {grown}"
    replace: dict[ast.AST, str] = {site.parents[use]: joined for use in uses if _form(site, use)}
    replace |= {site.parents[use]: last for use in lasts}
    replace |= dict.fromkeys(tests, "True" if start.elts else f"({joined} is not None)")
    for statement, (_, item, _) in growths.items():
        assert isinstance(statement, ast.stmt)
        edit.replace_statements(
            statement, statement, lines(f"{last} = {site.code(item, replace)}", f"{joined} = {grown}")
        )
    inside = {node for statement in growths for node in ast.walk(statement)}
    return edit.replace_all({node: code for node, code in replace.items() if node not in inside})


def _is_read(node: ast.AST) -> bool:
    return isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Load)
