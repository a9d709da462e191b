"""A list of tuples, dicts or dataclasses, taken apart into one list for each field."""

from __future__ import annotations

import ast
import re
from collections.abc import Collection, Iterable

from autofix.analysis.effects import single_growth
from autofix.analysis.liveness import Liveness, jumps
from autofix.analysis.managers import may_catch
from autofix.analysis.names import bound, declared, loads, own_nodes, paired, parameters, read
from autofix.patterns.forms import is_tested
from autofix.patterns.lists.collected import growths_of
from autofix.patterns.loops.record_fields import Record, record_of, spelled_fields
from autofix.rewrite.edit import Edit
from autofix.rewrite.pattern import Decline
from autofix.rewrite.site import Site
from autofix.rewrite.toolkit import lines


def list_names(site: Site, name: str, keys: Iterable[object]) -> dict[object, str]:
    return {key: site.fresh(re.sub(r"\W+", "_", f"{name} {key}").strip("_")) for key in keys}


def only_value(site: Site, name: str) -> ast.expr | None:
    """Return the one value that the function itself ever gives the variable, if no other variable gets it too."""
    grown = [statement for statement, _, _ in growths_of(site, name, site.function.body)]
    stores = [x for x in site.everywhere(ast.Name) if x.id == name and bound(x) and site.parents[x] not in grown]
    is_outer = name in {*parameters(site.function), *declared(site.function.body, ast.Global, ast.Nonlocal)}
    match site.statement_of(stores[0]) if len(stores) == 1 and not is_outer else None:
        case ast.Assign([target], whole) | ast.AnnAssign(target, _, ast.expr() as whole) as statement:
            if statement in own_nodes(site.function.body):
                return next((value for each, value in paired(target, whole) if each is stores[0]), None)
    return None


def start_lists(site: Site, edit: Edit, value: ast.expr, names: Collection[str]) -> Edit:
    """Make these lists in place of the one variable that is given the value."""
    statement, whole = site.statement_of(value), site.parents[value]
    if isinstance(statement, ast.Assign) and isinstance(whole, ast.Tuple | ast.List):
        target = next(each for each, given in paired(statement.targets[0], whole) if given is value)
        return edit.replace(target, ", ".join(names)).replace(value, ", ".join("[]" for _ in names))
    return edit.replace_statements(statement, statement, lines(*(f"{each} = []" for each in names)))


def _appended(site: Site, name: str) -> list[tuple[ast.stmt, ast.expr, bool]]:
    """Return each statement that grows the list, with its operand and whether that is one item, as in `+= [item]`."""
    growths = ((each, single_growth(each, site.facts)) for each, _, _ in growths_of(site, name, site.function.body))
    return [(statement, growth[1], growth[2]) for statement, growth in growths if growth]


def records_in(site: Site, name: str) -> Record | None:
    """Return the one kind of record that is appended to the list."""
    records = {record_of(site, item) if is_single else None for _, item, is_single in _appended(site, name)}
    return records.pop() if len(records) == 1 else None


def by_field(site: Site, start: ast.expr, name: str) -> Edit | None:
    """None if the items are not records. Tuples of whole numbers need no help: they become the rows of one tensor."""
    growths, record = _appended(site, name), records_in(site, name)
    if not record or (record.is_tuple and all(_holds_integers(site, item) for _, item, _ in growths)):
        return None
    readers = _Readers(
        site, site.statement_of(start), name, record, site.edit(f"`{name}` becomes one list for each field")
    )
    inside = {use for _, item, _ in growths for use in loads(item)}  # the new appends copy this code as it is
    done = {use for statement, _, _ in growths for use in loads(statement)} - inside
    for use in site.reads_of(name):
        if use not in done and (use in inside or not readers.rewrite(use)):
            raise Decline(f"`{ast.unparse(site.parents[use])}` needs the items of `{name}` whole")
    is_spelled = any(spelled_fields(item, site.facts.resolve) for _, item, _ in growths)
    lists = {key: code for key, code in readers.lists.items() if is_spelled or key in readers.keys_read}
    if not lists:
        return None
    for statement, item, _ in growths:
        readers.edit.replace_statements(statement, statement, _appends(site, item, lists, record))
    return start_lists(site, readers.edit, start, lists.values())


def is_read_by_field(site: Site, name: str, item: ast.expr) -> bool:
    """Tell whether a list of these items would come apart, once a loop fills it."""
    record = record_of(site, item)
    readers = record and _Readers(site, site.statement_of(item), name, record, site.edit(""))
    return bool(readers and all(map(readers.rewrite, site.reads_of(name))))


def _holds_integers(site: Site, item: ast.expr) -> bool:
    if isinstance(item, ast.Tuple):
        return all(site.facts.is_a(part, int) for part in item.elts)
    return site.facts.always(item, lambda x: x.type is tuple and all(issubclass(each.type, int) for each in x.items))


def _appends(site: Site, item: ast.expr, lists: dict[object, str], record: Record) -> str:
    if fields := spelled_fields(item, site.facts.resolve):
        return lines(*(f"{lists[key]}.append({site.code(part)})" for key, part in fields.items()))
    variable = item.id if isinstance(item, ast.Name) else site.fresh("record")
    binding = "" if isinstance(item, ast.Name) else f"{variable} = {site.code(item)}"
    return lines(binding, *(f"{field}.append({record.reading(variable, key)})" for key, field in lists.items()))


class _Readers:
    """Makes the code that reads a list of records read the lists of their fields."""

    def __init__(self, site: Site, start: ast.stmt, name: str, record: Record, edit: Edit) -> None:
        self._site, self._start, self._record, self.edit = site, start, record, edit
        self.lists = dict(zip(record.keys, list_names(site, name, record.attributes or record.keys).values()))
        self._name, self.keys_read = name, set[object]()

    def _list(self, key: object) -> str:
        self.keys_read.add(key)
        return self.lists[key]

    def rewrite(self, use: ast.Name) -> bool:
        site, record = self._site, self._record
        parent = site.parents[use]
        if site.calls(parent, iter) and isinstance(site.parents[parent], ast.Starred):
            parent = site.parents[parent]
        whole = site.parents[parent]
        if site.calls(parent, len) or is_tested(site, use):
            self.edit.replace(use, self._list(record.keys[0]))
        elif not record.is_certain and not self._always_runs(use):
            return False
        elif record.is_tuple and isinstance(parent, ast.Starred) and site.calls(whole, zip) and len(whole.args) == 1:
            return self._columns(whole)
        elif isinstance(parent, ast.Subscript) and not isinstance(parent.slice, ast.Slice):
            # The index is copied as it is, so it may not read the list or an item.
            loops = (site.parents[each] for each in site.reads_of(use.id))
            items = bound(each.target for each in loops if isinstance(each, ast.For | ast.comprehension))
            if {use.id, *items} & {*read(parent.slice)} or not (field := self._field_taken(parent)):
                return False
            self.edit.replace(whole, f"{field}[{site.code(parent.slice)}]")
        else:
            return isinstance(parent, ast.For | ast.comprehension) and parent.iter is use and self._loop(parent)
        return True

    def _always_runs(self, use: ast.Name) -> bool:
        """Tell whether the original surely gets here, so that it too would fail on a tuple that is too short."""
        site = self._site
        siblings, statement = site.siblings(self._start), site.statement_of(use)
        if statement not in siblings or not site.runs_once(use):
            return False
        return not jumps(siblings[siblings.index(self._start) : siblings.index(statement)], ast.Return)

    def _field_taken(self, record: ast.expr) -> str | None:
        """Return the list that holds `record[key]` or `record.key`."""
        reader = self._site.parents[record]
        key = self._record.field_of(reader) if getattr(reader, "value", None) is record else None
        return None if key is None else self._list(key)

    def _columns(self, zipped: ast.expr) -> bool:
        """Spell out `zip(*items)`, and a list comprehension over it."""
        site, lists = self._site, [*map(self._list, self.lists)]
        node, columns, brackets = zipped, [f"tuple({each})" for each in lists], "()"
        match whole := site.parents[site.parents[zipped]]:
            case ast.ListComp(ast.Call(_, [ast.Name(name) as use, *_]) as element, [each]) if each.iter is zipped:
                is_alone = sum(x.id in (name, self._name) for x in loads(element)) == 1
                if ast.unparse(each.target) == name and not each.ifs and is_alone:
                    node, columns, brackets = whole, [site.code(element, {use: x}) for x in columns], "[]"
        code = f"{brackets[0]}{', '.join(columns)}{',' * (len(columns) == 1)}{brackets[1]}"
        # Without items there are no columns, on which only unpacking is sure to raise.
        is_unpacked = bool(spelled_fields(getattr(site.parents[node], "targets", [None])[0], site.facts.resolve))
        is_caught = any(may_catch(each, site.resolve, ValueError) for each in site.ancestors(node))
        self.edit.replace(node, code if is_unpacked and not is_caught else f"({code} if {lists[0]} else {brackets})")
        return self._record.is_certain or (is_unpacked and not is_caught)

    def _loop(self, loop: ast.For | ast.comprehension) -> bool:
        """The loop runs over the lists of the fields that it reads."""
        site, edit, whole = self._site, self.edit, self._site.parents[loop]
        reads = loads(site.function.body if isinstance(loop, ast.For) else ast.iter_child_nodes(whole))
        taken: dict[ast.expr, str] = {}
        match loop.target:
            case ast.Tuple(parts) if self._record.is_tuple and len(parts) == len(self.lists):
                if not all(isinstance(part, ast.Name) for part in parts):
                    return False
                names = dict(zip(self.lists, map(ast.unparse, parts)))
                taken = {use: self._list(key) for key, name in names.items() for use in reads if use.id == name}
                variables = {self.lists[key]: name for key, name in names.items()}
            case ast.Name(record):
                if isinstance(loop, ast.For) and _is_bound_again(site, loop.target):
                    if record in {*bound(loop.body), *Liveness(site.function).after[loop]} or loop.orelse:
                        return False
                    reads = loads(loop.body)
                for use in (each for each in reads if each.id == record):
                    if not (field := self._field_taken(use)):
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
