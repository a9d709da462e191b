"""A list of tuples or of dicts, taken apart into one list for each field."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterable

from autofix.analysis.liveness import Liveness
from autofix.analysis.names import assigned_values, bound, loads, own_nodes, parameters
from autofix.analysis.purity import around_forward, definition
from autofix.patterns.forms import is_tested
from autofix.patterns.lists.collected import growths_of
from autofix.rewrite.edit import Edit
from autofix.rewrite.pattern import Decline
from autofix.rewrite.site import Site
from autofix.rewrite.toolkit import lines

Fields = dict[object, ast.expr]
_PLAIN = ("builtins", "torch.")
"""The modules whose decorators leave a result as it is."""


def dict_fields(site: Site, node: ast.expr | None) -> Fields:
    """The values by key, if the expression spells out a dict."""
    match node:
        case ast.Dict(keys, values) if all(isinstance(key, ast.Constant) for key in keys):
            return {ast.literal_eval(key): value for key, value in zip(keys, values) if key}
        case ast.Call(_, [], keywords) if site.calls(node, dict) and all(each.arg for each in keywords):
            return {each.arg: each.value for each in keywords}
    return {}


def _fields(site: Site, node: ast.expr) -> Fields:
    if isinstance(node, ast.Tuple) and not any(isinstance(part, ast.Starred) for part in node.elts):
        return dict(enumerate(node.elts))
    return dict_fields(site, node)


def _returned_keys(site: Site, call: ast.expr) -> list[object]:
    """Return the positions or keys that the result of a call has on every path, or none if the code does not say."""
    if not isinstance(call, ast.Call) or not (results := site.facts.values(call)):
        return []
    if all(each.type is results[0].type and each.type.__module__ == "torch.return_types" for each in results):
        return [*range(len(results[0].items))]
    found = definition(callee := site.facts.resolve(call.func))
    if not found or around_forward(callee) or {each.type for each in results} not in ({tuple}, {dict}):
        return []
    function, resolve = found
    decorators = (resolve(getattr(each, "func", each)) for each in function.decorator_list)
    if not all(str(getattr(each, "__module__", "")).startswith(_PLAIN) for each in decorators):
        return []
    values = [each.value for each in own_nodes(function.body) if isinstance(each, ast.Return)]
    keys = {(type(x), *_fields(site, x)) if isinstance(x, ast.Tuple | ast.Dict) else (None,) for x in values}
    return [*keys.pop()[1:]] if len(keys) == 1 else []


def list_names(site: Site, name: str, keys: Iterable[object]) -> dict[object, str]:
    return {key: site.fresh(re.sub(r"\W+", "_", f"{name} {key}").strip("_")) for key in keys}


def _keys_of(site: Site, item: ast.expr) -> tuple[list[object], bool]:
    """Return the keys of a record, or none, and whether it is a tuple."""
    if fields := _fields(site, item):
        return [*fields], isinstance(item, ast.Tuple)
    # Nothing can have changed a tuple since the call.
    is_tuple = site.facts.is_a(item, tuple)
    given = assigned_values(site.function.body, item.id) if is_tuple and isinstance(item, ast.Name) else []
    is_result = len(given) == 1 and not _is_bound_twice(site, ast.unparse(item))
    return _returned_keys(site, given[0] if is_result else item), is_tuple


def _is_bound_twice(site: Site, name: str) -> bool:
    stores = [each for each in site.everywhere(ast.Name) if each.id == name and bound(each)]
    return len(stores) != 1 or name in parameters(site.function) or not isinstance(site.parents[stores[0]], ast.Assign)


def by_field(site: Site, start: ast.stmt, name: str) -> Edit | None:
    """None if the items are not records. Tuples of whole numbers need no help: they become the rows of one tensor."""
    growths = growths_of(site, name, site.function.body)
    records = [_keys_of(site, item) if is_single else ([], False) for _, item, is_single in growths]
    if not records or any(each != records[0] for each in records) or not records[0][0]:
        return None
    keys, are_tuples = records[0]
    if are_tuples and all(_holds_integers(site, item) for _, item, _ in growths):
        return None

    lists = list_names(site, name, keys)
    edit, done = site.edit(f"`{name}` becomes one list for each field"), set[ast.AST]()
    for statement, item, _ in growths:
        edit.replace_statements(statement, statement, _appends(site, item, lists, are_tuples))
        done |= set(loads(statement)) - set(loads(item))
    for use in site.reads_of(name):
        if use not in done and not _rewrite_reader(site, edit, use, lists, are_tuples):
            raise Decline(f"`{ast.unparse(site.parents[use])}` needs the items of `{name}` whole")
    return edit.replace_statements(start, start, lines(*(f"{each} = []" for each in lists.values())))


def is_read_by_field(site: Site, name: str, item: ast.expr) -> bool:
    """Tell whether a list of these items would come apart, once a loop fills it."""
    keys, are_tuples = _keys_of(site, item)
    lists, unused = list_names(site, name, keys), site.edit("")
    return bool(keys) and all(_rewrite_reader(site, unused, use, lists, are_tuples) for use in site.reads_of(name))


def _holds_integers(site: Site, item: ast.expr) -> bool:
    if isinstance(item, ast.Tuple):
        return all(site.facts.is_a(part, int) for part in item.elts)
    return site.facts.always(item, lambda value: all(issubclass(each.type, int) for each in value.items))


def _appends(site: Site, item: ast.expr, lists: dict[object, str], is_tuple: bool) -> str:
    if fields := _fields(site, item):
        return lines(*(f"{lists[key]}.append({site.code(part)})" for key, part in fields.items()))
    if is_tuple:
        parts = {field: site.fresh(f"{field}_item") for field in lists.values()}
        first = f"{', '.join(parts.values())}{',' * (len(parts) == 1)} = {site.code(item)}"
    else:
        record = site.fresh("record")
        first, parts = f"{record} = {site.code(item)}", {field: f"{record}[{key!r}]" for key, field in lists.items()}
    return lines(first, *(f"{field}.append({part})" for field, part in parts.items()))


def _rewrite_reader(site: Site, edit: Edit, use: ast.Name, lists: dict[object, str], are_tuples: bool) -> bool:
    parent = site.parents[use]
    whole = site.parents[parent]
    if site.calls(parent, len) or is_tested(site, use):
        edit.replace(use, next(iter(lists.values())))
    elif are_tuples and isinstance(parent, ast.Starred) and site.calls(whole, zip) and len(whole.args) == 1:
        _rewrite_columns(site, edit, whole, [*lists.values()])
    elif isinstance(parent, ast.Subscript) and not isinstance(parent.slice, ast.Slice):
        if not (field := _field_taken(site, parent, lists, are_tuples)):
            return False
        edit.replace(whole, f"{field}[{site.code(parent.slice)}]")
    elif isinstance(parent, ast.For | ast.comprehension) and parent.iter is use:
        return _rewrite_loop(site, edit, parent, lists, are_tuples)
    else:
        return False
    return True


def _rewrite_columns(site: Site, edit: Edit, zipped: ast.expr, lists: list[str]) -> None:
    """Spell out `zip(*items)`, and a list comprehension over it."""
    node, columns, brackets = zipped, [f"tuple({each})" for each in lists], "()"
    match whole := site.parents[site.parents[zipped]]:
        case ast.ListComp(ast.Call(_, [ast.Name(name) as use, *_]) as element, [each]) if each.iter is zipped:
            if ast.unparse(each.target) == name and not each.ifs and sum(x.id == name for x in loads(element)) == 1:
                node, columns, brackets = whole, [site.code(element, {use: x}) for x in columns], "[]"
    code = f"{brackets[0]}{', '.join(columns)}{',' * (len(columns) == 1)}{brackets[1]}"
    # Without items there are no columns, on which only unpacking is sure to raise.
    is_unpacked = isinstance(getattr(site.parents[node], "targets", [None])[0], ast.Tuple)
    edit.replace(node, code if is_unpacked else f"({code} if {lists[0]} else {brackets})")


def _field_taken(site: Site, record: ast.expr, lists: dict[object, str], are_tuples: bool) -> str | None:
    """The list that holds `record[key]`."""
    match site.parents[record]:
        case ast.Subscript(owner, ast.Constant(key), ast.Load()) if owner is record:
            return lists.get(key)
        case ast.Subscript(owner, ast.UnaryOp(ast.USub(), ast.Constant(int(back)))) if owner is record and are_tuples:
            return lists.get(len(lists) - back)
    return None


def _rewrite_loop(
    site: Site, edit: Edit, loop: ast.For | ast.comprehension, lists: dict[object, str], are_tuples: bool
) -> bool:
    """The loop runs over the lists of the fields that it reads."""
    whole = site.parents[loop]
    reads = loads(site.function.body if isinstance(loop, ast.For) else ast.iter_child_nodes(whole))
    taken: dict[ast.expr, str] = {}
    match loop.target:
        case ast.Tuple(parts) if are_tuples and len(parts) == len(lists):
            if not all(isinstance(part, ast.Name) for part in parts):
                return False
            variables = {field: ast.unparse(part) for field, part in zip(lists.values(), parts)}
            taken = {use: field for field, variable in variables.items() for use in reads if use.id == variable}
        case ast.Name(record):
            if isinstance(loop, ast.For) and _is_bound_again(site, loop.target):
                if record in {*bound(loop.body), *Liveness(site.function).after[loop]} or loop.orelse:
                    return False
                reads = loads(loop.body)
            for use in (each for each in reads if each.id == record):
                if not (field := _field_taken(site, use, lists, are_tuples)):
                    return False
                taken[site.parents[use]] = field
            variables = {field: site.fresh(f"{field}_item") for field in dict.fromkeys(taken.values())}
    fields = list(dict.fromkeys(taken.values()))
    if not fields:
        return False
    match whole:
        case ast.ListComp(element, [ast.comprehension(ifs=[])]) if element in taken:
            edit.replace(whole, f"list({fields[0]})")
            return True
    for node, field in taken.items():
        edit.replace(node, variables[field])
    edit.replace(loop.target, ", ".join(variables[field] for field in fields))
    edit.replace(loop.iter, fields[0] if len(fields) == 1 else f"zip({', '.join(fields)})")
    return True


def _is_bound_again(site: Site, target: ast.Name) -> bool:
    """Tell whether the function gives the loop's variable other values too, so that not each read is of a record."""
    others = (each for each in own_nodes(site.function.body) if isinstance(each, ast.Name) and each is not target)
    return target.id in {*bound(others), *parameters(site.function)}
