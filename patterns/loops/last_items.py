from __future__ import annotations

import ast
from collections.abc import Iterator

from autofix.analysis.closures import Closure
from autofix.analysis.liveness import jumps
from autofix.analysis.names import bound, declared, read
from autofix.patterns.forms import is_tested
from autofix.patterns.lists.collected import first_items, growths_of
from autofix.patterns.loops.lowering import blocked_loops
from autofix.rewrite.edit import Edit
from autofix.rewrite.pattern import Decline, Example, Pattern
from autofix.rewrite.site import Site
from autofix.rewrite.toolkit import block, lines


class LastItems(Pattern):
    """The last items of a growing list stay in variables while a loop changes `out[-1]` or reads `out[-2:]`.

    The list must be spelled out just before the loop, with that many items, or empty if only the last is used.

    Why it is right: the list followed by the variables is always the original's list, and no other code sees it until
    they are appended. The items are tensors or numbers, so None can stand for none.
    """

    name = "last-items"
    rank = 107
    examples = (
        Example(
            """
            def forward(self, x):
                out = [x[0], x[0]]
                for row in x:
                    out.append((row + out[-1] - out[-2]).tanh())
                return torch.stack(out)
            """,
            "torch.randn(5, 4)",
            "({0: n},)",
        ),
        Example(
            """
            def forward(self, x):
                out = [x[0]]
                for row in x:
                    out.append(row + out[-1] - out[0])
                return torch.stack(out)
            """,
            "torch.randn(5, 4)",
            "({0: n},)",
            matches=False,
        ),
    )
    after = """
        def forward(self, x):
            out = [x[0], x[0]]
            out_last = out.pop()
            out_back_2 = out.pop()
            if torch.compiler.is_exporting():

                def step(carried, row_2):
                    (out_back_2, out_last), (row,) = carried, row_2
                    item = (row + out_last - out_back_2).tanh()
                    out_row = out_back_2.clone()
                    out_back_2, out_last = out_last, item
                    return _fresh((out_back_2, out_last)), (out_row,)

                (out_back_2, out_last), (out_rows,) = torch._higher_order_ops.scan(
                    step, _fresh((out_back_2, out_last)), (x,)
                )
                out.append({"rows": out_rows})
            else:
                for row in x:
                    item = (row + out_last - out_back_2).tanh()
                    out.append(out_back_2)
                    out_back_2, out_last = out_last, item
            out.append(out_back_2)
            out.append(out_last)
            return _joined(out)
        """

    def rewrite(self, site: Site) -> Iterator[Edit]:
        for loop, _, _ in blocked_loops(site):
            for name in dict.fromkeys(read(loop)):
                uses = [use for use in site.reads_of(name) if loop in site.ancestors(use)]
                ends = {site.parents[use]: back for use in uses if (back := _from_the_end(site, use))}
                is_beyond = any(back > 1 or isinstance(getattr(x, "ctx", None), ast.Store) for x, back in ends.items())
                if is_beyond and growths_of(site, name, loop.body):
                    yield _held_back(site, loop, name, uses, ends)


def _from_the_end(site: Site, use: ast.Name) -> int:
    match site.parents[use]:
        case ast.Subscript(owner, ast.UnaryOp(ast.USub(), ast.Constant(int(back))), ast.Load() | ast.Store()):
            return back if owner is use else 0
        case ast.Subscript(_, ast.Slice(ast.UnaryOp(ast.USub(), ast.Constant(int(back))), None, None), ast.Load()):
            return back if back > 1 else 0
    return 0


def _is_private(site: Site, loop: ast.For | ast.While, name: str) -> bool:
    """Tell whether nothing but the loop can see the list until the loop has ended."""
    closures = [each for each in ast.walk(site.function) if isinstance(each, Closure) and each is not site.function]
    is_tried = any(isinstance(each, ast.Try) for each in (*site.ancestors(loop), *ast.walk(loop)))
    is_shared = name in {*read(closures), *declared(site.function.body, ast.Global, ast.Nonlocal), *bound(loop)}
    return not (loop.orelse or jumps(loop.body, ast.Return) or is_tried or is_shared)


def _held_back(
    site: Site, loop: ast.For | ast.While, name: str, uses: list[ast.Name], ends: dict[ast.AST, int]
) -> Edit:
    depth, first, growths = max(ends.values()), first_items(site, name, loop), growths_of(site, name, loop.body)
    appends = [(statement, item) for statement, item, is_single in growths if is_single]
    tests = [use for use in uses if is_tested(site, use)]
    stored = [getattr(site.parents[x], "value", x) for x in ends if isinstance(getattr(x, "ctx", None), ast.Store)]
    is_plain = all(site.facts.is_tensor(x) or site.facts.is_number(x) for x in (*stored, *(x for _, x in appends)))
    is_known = len(ends) + len(appends) + len(tests) == len(uses) and len(appends) == len(growths)
    is_safe = is_plain and is_known and _is_private(site, loop, name)
    if first is None or len(first) < depth - (depth == 1) or not is_safe:
        raise Decline(f"`{name}` may be too short, or other code may see it without its last items")
    held = [site.fresh(f"{name}_{'last' if back == 1 else f'back_{back}'}") for back in range(depth, 0, -1)]
    replace: dict[ast.AST, str] = {node: held[-back] for node, back in ends.items()}
    slices = (node for node in ends if isinstance(getattr(node, "slice", None), ast.Slice))
    replace |= {node: f"[{', '.join(held[-ends[node] :])}]" for node in slices}
    replace |= {use: "True" if first else f"({held[0]} is not None)" for use in tests}

    def passed_on(variable: str) -> str:
        code = f"{name}.append({variable})"
        return code if first else block(f"if {variable} is not None", code)

    item = site.fresh("item")
    for statement, value in appends:
        code = site.code(value, replace)
        new = code if isinstance(value, ast.Name | ast.Constant) else item
        shift = f"{', '.join(held)} = {', '.join([*held[1:], new])}"
        replace = {node: text for node, text in replace.items() if statement not in site.ancestors(node)}
        replace[statement] = lines(f"{item} = {code}" * (new == item), passed_on(held[0]), shift)
    start = [f"{each} = {f'{name}.pop()' if first else None}" for each in reversed(held)]
    code = lines(*start, site.block([loop], replace), *map(passed_on, held))
    return site.edit(f"the last items of `{name}` stay in variables").replace_statements(loop, loop, code)
