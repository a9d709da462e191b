from __future__ import annotations

import ast
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from autofix.analysis.liveness import JUMPS, jumps
from autofix.analysis.names import bound, own_nodes, root_name
from autofix.patterns.borrowed import changed_by_callees
from autofix.patterns.state import runtime
from autofix.patterns.state.attributes_to_locals import blocked_block, stored_by
from autofix.rewrite.edit import Edit
from autofix.rewrite.pattern import Decline, Example, Pattern
from autofix.rewrite.site import Site
from autofix.rewrite.toolkit import extent, lines, probed


class StatelessCalls(Pattern):
    """A layer or method that keeps tensors on `self`, called in a loop or branch, takes and returns them under export.

    Spiking neurons and recurrent cells are often written so. The tensors become one more variable, which other
    patterns carry through the loop or branch. The callee is not edited, and may be in any library.

    Why it is right: each call finds the attributes as the call before left them. Export fails if a call changes any
    other attribute, or if other code computes with one of them in between.
    """

    name = "stateless-calls"
    rank = 410
    examples = (
        Example(
            """
            def leak(self, current):
                if self.level is None:
                    self.level = torch.zeros_like(current)
                self.level = 0.9 * self.level + self.linear(current)
                return self.level.tanh()

            def forward(self, x):
                self.level, outputs = None, []
                for row in x:
                    output = self.leak(row)
                    outputs.append(output)
                return torch.stack(outputs), self.level
            """,
            "torch.randn(5, 4)",
            "({0: n},)",
        ),
        Example(
            """
            def add(self, row):
                self.total = self.total + self.linear(row)

            def added(self, row):
                self.add(row)
                if self.training:
                    return -row
                return row

            def forward(self, x):
                self.total = x[0]
                if x.sum() > 0:
                    x = 2 * self.added(x[-1]) * x
                    x = x + self.total
                return x * self.total
            """,
            "torch.randn(5, 4)",
            "({0: n},)",
        ),
        Example(
            """
            def forward(self, x):
                return torch.stack([self.linear(row) for row in x])
            """,
            "torch.randn(5, 4)",
            "({0: n},)",
            matches=False,
        ),
    )
    after = """
        def leak(self, current):
            if self.level is None:
                self.level = torch.zeros_like(current)
            self.level = 0.9 * self.level + self.linear(current)
            return self.level.tanh()

        def forward(self, x):
            self.level, outputs = None, []
            call, _ = _stateless(self, "level")
            held = None

            def step(index, held):
                row = x[index]
                output, held = call("leak", held, row)
                row_2 = output
                return held, row_2

            held, outputs = _stack_loop(step, (held,), count=x.shape[0])
            _put_back(self, held, "level")
            return outputs, self.level
        """

    def rewrite(self, site: Site) -> Iterator[Edit]:
        region = blocked_block(site)
        if region is None or (isinstance(region, ast.If) and jumps(region, *JUMPS)):
            return
        if not (stores := _stores_in(site, region)).calls:
            return
        call, held, paths = site.fresh("call"), site.fresh("held"), list(stores.paths)
        names = [f"{stores.owner}.{path}" for path in paths]
        replace: dict[ast.AST, str] = {}
        for node in own_nodes(region):
            if stored_by(site, node):
                return  # attributes-to-locals comes first
            if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Load) and ast.unparse(node) in names:
                replace[node] = f"{held}[{names.index(ast.unparse(node))}]"
        for statement in dict.fromkeys(map(site.statement_of, stores.calls)):
            calls = [each for each in stores.calls if site.statement_of(each) is statement]
            replace[statement] = _with_calls_first(site, statement, calls, replace, call, held)
        listed, first = ", ".join(f'"{path}"' for path in paths), held if stores.keep_form else site.fresh("_")
        code = lines(
            f"{call}, {first} = {site.helper(runtime._stateless)}({stores.owner}, {listed})",
            "" if stores.keep_form else f"{held} = None",
            site.block([region], replace),
            f"{site.helper(runtime._put_back)}({stores.owner}, {held}, {listed})",
        )
        summary = f"the calls that set {', '.join(f'`{name}`' for name in names)} take and return the values"
        yield site.edit(summary).replace_statements(region, region, code)


def _with_calls_first(
    site: Site, statement: ast.stmt, calls: list[ast.Call], replace: dict[ast.AST, str], call: str, held: str
) -> str:
    """Return the statement with each of the calls as an assignment before it, in the order in which they run."""
    reads = [node for node in ast.walk(statement) if node in replace]
    is_read_before = any(extent(read) < extent(each) for read in reads for each in calls)
    if is_read_before or hasattr(statement, "body") or not all(map(site.runs_once, calls)):
        raise Decline(f"`{ast.unparse(calls[0].func)}` sets an attribute, and cannot move ahead of its statement")
    code, replace = list[str](), dict(replace)
    for each in sorted(calls, key=lambda node: extent(node)[1]):
        keywords = (f"{f'{k.arg}=' if k.arg else '**'}{site.code(k.value, replace)}" for k in each.keywords)
        arguments = [f'"{ast.unparse(each.func).partition(".")[2]}"', held]
        made = f"{call}({', '.join([*arguments, *(site.code(x, replace) for x in each.args), *keywords])})"
        match statement:
            case ast.Assign([ast.Name() | ast.Tuple() as target], value) if value is each:
                return lines(*code, f"{site.atom(target)}, {held} = {made}")
            case ast.Expr(value) if value is each:
                return lines(*code, f"{site.fresh('_')}, {held} = {made}")
        replace[each] = site.fresh("result")
        code.append(f"{replace[each]}, {held} = {made}")
    return lines(*code, site.block([statement], replace))


@dataclass
class _Stores:
    owner: str = ""
    calls: dict[ast.Call, None] = field(default_factory=dict)
    paths: dict[str, None] = field(default_factory=dict)
    keep_form: bool = True
    """False if an attribute gets its shape only from the first call."""


def _stores_in(site: Site, region: ast.stmt) -> _Stores:
    """Watch which of the region's calls of a module's layers and methods set which of its attributes."""
    roots = {node: root_name(node.func) for node in own_nodes(region) if isinstance(node, ast.Call)}
    owners = [root.id for root in roots.values() if root and site.facts.is_a(root, torch.nn.Module)]
    found = _Stores(next((name for name in owners if name not in bound(region)), ""))
    calls = [node for node, root in roots.items() if root and root.id == found.owner and _is_path(node.func)]
    module, before, others = None, dict[str, Any](), []

    def see(node: Any, value: Any) -> None:
        nonlocal module, before
        module = value[1].get(found.owner) if node is region else module
        now = _attributes(module) if module is not None else {}
        for path in (path for path in now if now[path] is not before.get(path)) if node in calls else ():
            found.calls[node] = found.paths[path] = None
            found.keep_form &= _form(now[path]) == _form(before.get(path))
            others.extend([path] * (not isinstance(now[path], torch.Tensor)))
        before = now

    if calls:
        runner = probed(site.suite, site.patches, {site.outer_key: [region, *calls, *(x.func for x in calls)]}, see)
        for case in [*site.suite.observed[:2], *site.suite.witnesses[-2:]]:
            runner(case.sample)
        if not found.calls and changed_by_callees(site, nodes := [*own_nodes(region)], nodes):
            for case in site.suite.observed[2:]:  # the first may not take the branch
                runner(case.sample)
    if others:
        raise Decline(f"a call sets `{found.owner}.{others[0]}` to something that is no tensor")
    return found


def _is_path(node: ast.expr) -> bool:
    return isinstance(node, ast.Attribute) and (isinstance(node.value, ast.Name) or _is_path(node.value))


def _attributes(module: torch.nn.Module) -> dict[str, Any]:
    return {
        f"{path}.{name}".lstrip("."): value
        for path, part in module.named_modules()
        for name, value in (vars(part) | part._buffers).items()
    }


def _form(value: Any) -> Any:
    return (value.shape, value.dtype) if isinstance(value, torch.Tensor) else None
