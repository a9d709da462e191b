from __future__ import annotations

import ast
from collections import defaultdict
from collections.abc import Iterator

from autofix.analysis.liveness import Liveness
from autofix.analysis.names import Code, argument, bound, loads, own_nodes, parameters, same
from autofix.analysis.purity import definition, first_effect, is_output
from autofix.analysis.reflection import has_setter, is_read_by_torch, may_read_by_name
from autofix.rewrite.edit import Edit
from autofix.rewrite.pattern import Decline, Example, Pattern
from autofix.rewrite.readers import Reach, functions_in_use, mentions
from autofix.rewrite.site import Site
from autofix.rewrite.toolkit import block, has_other_name

_MAKE_NEW = {
    "int", "float", "len", "list", "item", "tolist", "clone", "sum", "mean", "tensor", "zeros", "zeros_like",
    "new_zeros",
}  # fmt: skip
_WARNING_FILTERS = ("catch_warnings", "simplefilter", "filterwarnings")


class EagerOnlyOutput(Pattern):
    """`print`, logging, warnings and statistics that read tensor values are skipped under export.

    The tests, loops and variables that serve only them are skipped too. A statistic is an attribute that the model
    counts up or appends to, holds under no other name, and never otherwise reads, even in code that no input ran or by
    a computed name. It has no setter, and no method inherited from torch names it. Eager mode keeps all of it.

    Why it is right: every call in the skipped code, and in the helpers that it calls, is known to change nothing but
    those statistics, and no other code reads the variables that it binds. A warning stays if the model records or
    catches warnings.
    """

    name = "eager-only-output"
    rank = 90
    examples = (
        Example(
            """
            def forward(self, x):
                peak = float(x.abs().max())
                if peak > 3:
                    logging.getLogger(__name__).debug(f"large input: {peak:.1f}")
                return self.linear(x)
            """,
            "torch.randn(5, 4)",
            "({0: n},)",
        ),
        Example(
            """
            def forward(self, x):
                if x.abs().max() > 3:
                    print("large input")
                    x = x / 3
                return x
            """,
            "torch.randn(5, 4)",
            matches=False,
        ),
    )
    after = """
        def forward(self, x):
            if not torch.compiler.is_exporting():
                peak = float(x.abs().max())
                if peak > 3:
                    logging.getLogger(__name__).debug(f"large input: {peak:.1f}")
            return self.linear(x)
        """

    def rewrite(self, site: Site) -> Iterator[Edit]:
        statements = [node for node in own_nodes(site.function.body) if isinstance(node, ast.stmt)]
        skipped = {statement for statement in statements if _is_output(site, statement)}
        while skipped:
            liveness = Liveness(site.function, set(loads(skipped)))
            more = {each for each in statements if each not in skipped and _serves_only(site, each, skipped, liveness)}
            if not more:
                break
            skipped |= more
        test = ast.unparse(getattr(site.statement, "test", site.statement))
        if site.statement not in skipped or test == f"not {site.suite.target.tracing_test}":  # skipped already
            return
        if _may_warn(site, skipped) and any(
            _hears_warnings(x) for each in functions_in_use(site) for x in ast.walk(each)
        ):
            raise Decline("the model records or catches warnings, so one may change its result")
        edit = site.edit("output that needs tensor values is skipped under export")
        edit.notes.append("the exported program does not print, log or keep statistics")
        outermost = [each for each in statements if each in skipped and site.parents[each] not in skipped]
        runs: list[list[ast.stmt]] = []
        for statement in outermost:
            siblings = site.siblings(statement)
            follows = runs and siblings.index(statement) > 0 and siblings[siblings.index(statement) - 1] is runs[-1][-1]
            runs[-1].append(statement) if follows else runs.append([statement])
        for run in runs:
            edit.replace_statements(run[0], run[-1], block("if not torch.compiler.is_exporting()", site.block(run)))
        yield edit


def _may_warn(site: Site, code: set[ast.stmt]) -> bool:
    reached = [*code, *(each.node for each in Reach(site).of(code, site.globals))]
    return any(_called_name(node) == "warn" for each in reached for node in ast.walk(each))


def _hears_warnings(node: ast.AST) -> bool:
    match node:
        case ast.Call(_, arguments, keywords) if _called_name(node) in _WARNING_FILTERS:
            values = [*arguments, *(each.value for each in keywords)]
            return argument(node, 9, "record") is not None or "'error'" in map(ast.unparse, values)
        case ast.ExceptHandler(ast.expr() as kinds):
            return "Warning" in ast.unparse(kinds)
    return False


def _called_name(node: ast.AST) -> str:
    return getattr(node.func, "attr", getattr(node.func, "id", "")) if isinstance(node, ast.Call) else ""


def _is_output(site: Site, statement: ast.stmt) -> bool:
    match statement:
        case ast.Expr(ast.Call() as call):
            reports = _is_statistic(site, call) or is_output(call, site.facts.resolve) or _reports(site, call)
        case ast.AugAssign():
            reports = _is_statistic(site, statement)
        case ast.Assign([target]):
            reports = _is_statistic(site, target)
        case _:
            return False
    is_read = reports and any(name in Liveness(site.function).after[statement] for name in bound(statement))  # by `:=`
    return reports and not is_read and _is_pure(site, statement)


def _reports(site: Site, call: ast.Call) -> bool:
    found = definition(site.facts.resolve(call.func))
    calls = (node for node in own_nodes(found[0].body) if isinstance(node, ast.Call)) if found else ()
    return found is not None and any(is_output(each, found[1]) for each in calls)


def _is_statistic(site: Site, node: ast.AST) -> bool:
    match node:
        case ast.Call(ast.Attribute(ast.Attribute() as statistic, "append")) | ast.AugAssign(
            ast.Attribute() as statistic
        ):
            return _is_never_read(site, statistic) and _is_never_shared(site, statistic.attr)
        case ast.Attribute(ctx=ast.Store()):
            return _is_never_read(site, node)
    return False


def _is_never_shared(site: Site, name: str) -> bool:
    """Tell whether each call gives the attribute only new objects, so that a change in place reaches no variable."""
    for node in (node for function in functions_in_use(site) for node in ast.walk(function)):
        if isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            if any(any(mentions(each, name)) for each in targets) and not (len(targets) == 1 and _is_new(node.value)):
                return False
    return True


def _is_new(value: ast.expr) -> bool:
    if isinstance(value, ast.Tuple | ast.List):
        return all(map(_is_new, value.elts))
    match value:
        case ast.Call(ast.Attribute(tensor, "int" | "float")):  # a cast may return the tensor itself
            return _is_new(tensor)
    return _called_name(value) in _MAKE_NEW or isinstance(value, ast.Constant | ast.BinOp | ast.Compare | ast.ListComp)


def _is_pure(site: Site, code: Code) -> bool:
    if any(isinstance(node, ast.Subscript) and _shows_new_keys(site, node.value) for node in own_nodes(code)):
        return False
    return first_effect(code, site.facts.resolve, lambda node: _is_statistic(site, node)) is None


def _shows_new_keys(site: Site, table: ast.expr) -> bool:
    """Tell whether it is a `defaultdict`, to which a lookup adds the key, and some code reads more than its items."""
    kinds = {value.type for use in site.everywhere(type(table)) if same(use, table) for value in site.facts.values(use)}
    if not any(issubclass(kind, defaultdict) for kind in (*kinds, type(site.facts.resolve(table)))):
        return False
    name = ast.unparse(table).rpartition(".")[2]
    nodes = [node for function in functions_in_use(site) for node in ast.walk(function)]
    indexed = {node.value for node in nodes if isinstance(node, ast.Subscript)}
    reads = (node for node in nodes if isinstance(getattr(node, "ctx", None), ast.Load) and node not in indexed)
    has_other_names = not name.isidentifier() or name in parameters(site.function)
    return has_other_names or any(getattr(node, "attr", getattr(node, "id", "")) == name for node in reads)


def _is_never_read(site: Site, attribute: ast.Attribute) -> bool:
    """By the code that runs in `forward`, or that it may call, in any file."""
    if ast.unparse(attribute.value) != "self":
        return False
    owners = {value.type for value in site.facts.values(attribute.value)}
    owners = owners or {*map(type, site.suite.reference.pristine.modules())}
    if any(has_setter(each, attribute.attr) or is_read_by_torch(each, attribute.attr) for each in owners):
        return False
    for function in functions_in_use(site):
        if may_read_by_name(function, attribute.attr, function in site.source.functions.values()):
            return False
        appended = {node.value for node in mentions(function, "append") if isinstance(node, ast.Attribute)}
        for node in mentions(function, attribute.attr):
            if isinstance(getattr(node, "ctx", ast.Load()), ast.Load) and node not in appended:
                return False
    return not has_other_name(site.suite.reference.pristine, attribute.attr)


def _serves_only(site: Site, statement: ast.stmt, skipped: set[ast.stmt], liveness: Liveness) -> bool:
    if set(bound(statement)) & liveness.after[statement]:
        return False
    if isinstance(statement, ast.If | ast.For | ast.With):
        is_empty = all(each in skipped for each in (*statement.body, *getattr(statement, "orelse", [])))
        return is_empty and _is_pure(site, statement)
    feeds_output = set(bound(statement)) & {name.id for name in loads(skipped)}
    return isinstance(statement, ast.Assign) and bool(feeds_output) and _is_pure(site, statement)
