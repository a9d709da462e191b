from __future__ import annotations

import ast
from collections.abc import Iterator

from autofix.analysis.names import loads
from autofix.patterns.branches import runtime
from autofix.patterns.branches.untaken import doubts_about
from autofix.patterns.containers import require_plain_lookup
from autofix.patterns.ragged.resolver import Resolver
from autofix.rewrite.edit import Edit
from autofix.rewrite.pattern import Decline, Example, Kind, Pattern
from autofix.rewrite.site import Site


class ModuleByIndex(Pattern):
    """A submodule picked by a tensor value, `heads[i](x)`, becomes all of them and a gather under export.

    They may stand in a list or a dict, also under names made from the value, as in `heads[f"task_{i}"]`. They must
    return tensors of one shape and dtype, and the code may only call the one that it picks. The exported program pays
    for every submodule; eager mode runs only the one. A container with a lookup of its own is left alone.

    Why it is right: the gather keeps the result of the submodule that was picked. If one of them may raise on values,
    as a lookup or an `assert` may, or changes a list or attribute that other code reads, the verdict is `inconclusive`.
    """

    name = "module-by-index"
    rank = 260
    kinds = (Kind.DATA, Kind.TRACE)
    examples = (
        Example(
            """
            def forward(self, x):
                return self.heads[x.sum(0)[:3].argmax()](x)
            """,
            "torch.randn(5, 4)",
            "({0: n},)",
            layers="heads=nn.ModuleList(nn.Linear(4, 2) for _ in range(3))",
        ),
        Example(
            """
            def forward(self, x):
                head = self.heads[f"task{x[0, :2].argmax().item() + 9:02}"]
                return head(x)
            """,
            "torch.randn(5, 4)",
            layers="heads=nn.ModuleDict({name: nn.Linear(4, 2) for name in ('task10', 'task9', 'task09', 'other')})",
        ),
        Example(
            """
            def forward(self, x):
                return self.heads[x.sum(0)[:3].argmax()](x)
            """,
            "torch.randn(5, 4)",
            layers="heads=nn.ModuleList(nn.Linear(4, size) for size in (1, 2, 3))",
            matches=False,
        ),
    )
    after = """
        def forward(self, x):
            return _picked(self.heads, x.sum(0)[:3].argmax())(x)
        """

    def rewrite(self, site: Site) -> Iterator[Edit]:
        for node in site.nearby(ast.Subscript):
            if not site.facts.always(node, lambda value: callable(value.plain)) or site.facts.is_static(node.slice):
                continue
            table, key, resolver = node.value, node.slice, Resolver(site, site.statement)
            modules = site.run(f"table = {site.atom(table)}", site.scopes(site.statement)[0])["table"]
            is_keyed, code = hasattr(modules, "keys"), site.code(table)
            if site.facts.is_integral(key):
                options, operands = modules if is_keyed else range(len(modules)), [code, site.code(key)]
            elif is_keyed and (found := _made_from_a_number(resolver, key)):
                options, operands = modules, [code, resolver.code(found[0]), f'"{found[1]}"']
            elif isinstance(key, ast.Subscript) and site.facts.is_a(key.value, list | tuple):
                name = site.fresh("name")
                options, operands = modules, [f"[{code}[{name}] for {name} in {site.code(key.value)}]"]
                operands.append(site.code(key.slice))
            else:
                continue
            if any(resolver.snapshots()):
                continue
            require_plain_lookup(site, table, "__getitem__", "__missing__")
            if not _is_only_called(site.source.parents, node):
                raise Decline(f"`{ast.unparse(node)}` is used other than by calling it")
            edit = site.edit(f"all of `{ast.unparse(table)}` run under export, and one result is kept")
            edit.notes.append(f"the exported program pays for all of `{ast.unparse(table)}`")
            call = site.parents[node]
            last = call if isinstance(call, ast.Call) and call.func is node else site.function
            lines = range(node.lineno, (last.end_lineno or 0) + 1)
            edit.doubts += doubts_about(site, key, options, lines, code=table)
            edit.untaken += lines
            helper = site.helper(runtime._picked, *["keys"] * is_keyed, "name is set")
            yield edit.replace(node, f"{helper}({', '.join(operands)})")


def _is_only_called(parents: dict[ast.AST, ast.AST], picked: ast.expr) -> bool:
    """Follow a submodule through the file's variables and returns. What stands for it under export is a function."""
    reached = [picked]
    for node in reached:
        function = parent = parents[node]
        while not isinstance(function, ast.FunctionDef | ast.Module):
            function = parents[function]
        uses: list[ast.expr] = []
        match parent, function:
            case ast.Call(func), _ if func is node:
                continue
            case ast.Assign([ast.Name(name)]) | ast.AnnAssign(ast.Name(name)), _:
                uses += [use for use in loads(function.body) if use.id == name]
            case ast.IfExp(test) as choice, _ if test is not node:
                uses += [choice]
            case ast.Return(), ast.FunctionDef(name):
                calls = (each for each in parents if isinstance(each, ast.Call))
                uses += [each for each in calls if ast.unparse(each.func).rpartition(".")[2] == name]
        if not uses:
            return False
        reached += [use for use in uses if use not in reached]
    return True


def _made_from_a_number(resolver: Resolver, key: ast.expr) -> tuple[ast.expr, str] | None:
    """Return the one value from which a string is formatted, and the template that `str.format` takes for it."""
    site, fields = resolver.site, list[ast.expr]()

    def field(value: ast.expr, spec: str = "") -> str:
        fields.append(value)
        return f"{{:{spec}}}" if spec else "{}"

    def template(node: ast.expr) -> str | None:
        match node:
            case ast.Constant(str(text)) if not {*text} & {*'{}"\\'}:
                return text
            case ast.JoinedStr(parts):
                return None if None in (texts := [*map(template, parts)]) else "".join(map(str, texts))
            case ast.BinOp(left, ast.Add(), right):
                return template(ast.JoinedStr([left, right]))
            case ast.FormattedValue(value, -1, None):
                return field(value)
            case ast.FormattedValue(value, -1, ast.JoinedStr([ast.Constant(str(spec))])) if _is_decimal(spec):
                return field(value, spec)
            case ast.Call(_, [value], []) if site.calls(node, str):
                return field(value)
            case ast.Call(ast.Attribute(ast.Constant(str(text)), "format"), [value], []) if "{}" in text:
                return text.replace("{}", field(value))
            case ast.BinOp(ast.Constant(str(text)), ast.Mod(), value) if "%d" in text:
                return text.replace("%d", field(value))
            case ast.Name() if isinstance(found := resolver.definition(node), ast.Assign):
                return template(found.value)
        return None

    text = template(key)
    return (fields[0], text) if text and len(fields) == 1 else None


def _is_decimal(spec: str) -> bool:
    return f"0{spec}".removesuffix("d").isdigit()
