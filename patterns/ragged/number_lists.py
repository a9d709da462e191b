"""Turns a list of numbers, however it is built, into a 1-D tensor, and rewrites what uses it."""

from __future__ import annotations

import ast
from collections.abc import Sequence

import torch

from autofix.analysis.effects import effects_of, list_growth
from autofix.analysis.liveness import Liveness, always_leaves, jumps, needed_by
from autofix.analysis.names import argument, bound, loads, own_nodes
from autofix.analysis.purity import viewed
from autofix.patterns.borrowed import require_alike_iterations
from autofix.patterns.devices import some_device
from autofix.patterns.forms import is_tested, shows_dtype
from autofix.patterns.integers.kinds import items_of, kinds_of
from autofix.patterns.integers.magnitudes import INT64_BITS, SIZE_BITS, bits, shows_wrapping
from autofix.patterns.ragged import runtime
from autofix.patterns.ragged.list_changes import LIST_EDITS, is_edited_elsewhere
from autofix.patterns.ragged.resolver import Resolver, require_same_as_list, starts_empty
from autofix.patterns.ragged.vectorise import Vectoriser, both, numbers_of
from autofix.rewrite.edit import Edit
from autofix.rewrite.pattern import Decline
from autofix.rewrite.site import Site, atom
from autofix.rewrite.toolkit import Value, call_code, lines

Run = tuple[str, str]
"""A value and how many times it is appended."""


def holds_numbers(site: Site, node: ast.AST) -> bool:
    values = site.facts.values(node)
    items = [item for value in values for item in value.items]
    is_list = bool(values) and all(value.type in (list, tuple) for value in values)
    return is_list and bool(items) and all(item.is_number or item.shape == () for item in items)


def rewrite_use(site: Site, edit: Edit, use: ast.expr, tensor: str, shared: bool) -> None:
    """Replace a list of numbers by a tensor of them. `shared` means that others hold the tensor too."""
    parent, facts, owner = site.parents[use], site.facts, atom(tensor)
    if isinstance(parent, ast.Subscript) and parent.value is use:
        if isinstance(parent.ctx, ast.Load):
            is_slice = isinstance(parent.slice, ast.Slice)
            indexed = f"{owner}[{site.code(parent.slice)}]"
            rewrite_use(site, edit, parent, indexed, True) if is_slice else edit.replace(parent, f"{indexed}.item()")
        elif not _keeps_kind(site, parent):
            raise Decline(f"`{ast.unparse(parent)}` may get a kind of number that a tensor of the others cannot hold")
        return
    indexed_by = site.parents[parent] if isinstance(parent, ast.Tuple) else parent
    if isinstance(indexed_by, ast.Subscript) and facts.is_tensor(indexed_by.value):
        is_mask = holds_numbers(site, use) and facts.always(use, _holds_flags)
        edit.replace(use, f"{owner}.{'bool' if is_mask else 'long'}()")
        return
    if isinstance(parent, ast.Call) and parent.args[:1] == [use]:
        if site.calls(parent, torch.tensor, torch.as_tensor, torch.LongTensor, torch.IntTensor):
            if tensor.startswith("torch.full(") and {each.arg for each in parent.keywords} == {"dtype", "device"}:
                options_code = ", ".join(f"{each.arg}={site.code(each.value)}" for each in parent.keywords)
                edit.replace(parent, f"{tensor.rpartition(', device=')[0]}, {options_code})")
                return
            options = {each.arg: site.code(each.value) for each in parent.keywords if each.arg in ("dtype", "device")}
            dtype = facts.dtype(parent) if "dtype" in options else _dtype_of_list(site, edit, parent)
            if "dtype" not in options and dtype != torch.long:
                options["dtype"] = "torch.get_default_dtype()" if dtype in (torch.float32, None) else str(dtype)
            elif "dtype" not in options and shared:
                options["dtype"] = "torch.long"
            # Dynamo cannot trace `torch.get_default_device()`.
            options = {"device": "torch.empty(0).device", **options, **({"copy": "True"} if shared else {})}
            owner += ".detach()" * (dtype != torch.long and not facts.always(use, holds_integers))
            edit.replace(parent, f"{owner}.to({', '.join(f'{key}={value}' for key, value in options.items())})")
            return
        if site.calls(parent, len, sum, max, min) and len(parent.args) == 1 and not parent.keywords:
            edit.replace(parent, _reduced(site, parent, tensor))
            return
        if site.calls(parent, any, all):
            edit.replace(parent, f"{owner}.bool().{site.resolve(parent.func).__name__}().item()")
            return
        if site.calls(parent, set) and site.calls(site.parents[parent], len) and facts.always(use, holds_integers):
            edit.replace(site.parents[parent], f"{owner}.unique().shape[0]")
            return
        if site.calls(parent, sorted) and {each.arg for each in parent.keywords} <= {"reverse"}:
            order = "".join(f"descending={site.code(each.value)}" for each in parent.keywords)
            is_whole = facts.always(parent, lambda value: all(map(_is_integral, value.items)))
            keys = owner if is_whole and holds_numbers(site, parent) else without_nan(site, tensor, use)
            rewrite_use(site, edit, parent, f"{keys}.sort({order}).values", False)
            return
        if site.calls(parent, torch.stack):
            edit.replace(parent, f"{owner}.clone()" if shared else tensor)
            return
    edit.replace(use, f"({owner}.shape[0] > 0)" if is_tested(site, use) else _as_list(site, edit, use, owner))


def _as_list(site: Site, edit: Edit, use: ast.expr, tensor: str) -> str:
    is_edited = getattr(site.parents[use], "attr", "") in LIST_EDITS
    if isinstance(use, ast.Name) and (is_edited or is_edited_elsewhere(site, use, site.function.body)):
        raise Decline(f"an edit of `{use.id}` would reach only a copy of its tensor")
    if _is_mixed(site, use) and not _has_a_float(site, use):
        edit.doubts.append(
            f"`{ast.unparse(use)}` holds integers beside floats, and the program makes all of them floats"
        )
    return f"{tensor}.tolist()"


def _dtype_of_list(site: Site, edit: Edit, call: ast.Call) -> torch.dtype | None:
    """Return the dtype that torch gives the list. One float among integers makes it None, for torch's default."""
    seen = site.facts.dtype(call)
    if not site.calls(call, torch.tensor, torch.as_tensor) or not _is_mixed(site, call.args[0]):
        return seen
    is_sure = seen == torch.float32 and _has_a_float(site, call.args[0])
    if not is_sure and shows_dtype(site, call):
        edit.doubts.append(f"`{ast.unparse(call)}` holds integers unless an item is a float; give it a dtype")
    return None


def _is_mixed(site: Site, numbers: ast.expr) -> bool:
    return {kind for item in items_of(site, numbers) for kind in kinds_of(site, item)} == {int, float}


def _has_a_float(site: Site, numbers: ast.expr) -> bool:
    """Tell whether the code shows that some item is a float, whatever the inputs are."""
    return any(kinds_of(site, x) == {float} and not _is_optional(site, x, numbers) for x in items_of(site, numbers))


def _is_optional(site: Site, item: ast.expr, use: ast.expr) -> bool:
    around = {*site.ancestors(item)} - {*site.ancestors(use)}
    return any(isinstance(each, ast.If) or any(x.ifs for x in getattr(each, "generators", [])) for each in around)


def _keeps_kind(site: Site, item: ast.Subscript) -> bool:
    """Tell whether a store to one item of a list gives it a number of the kind that all of them have."""
    facts, store = site.facts, site.parents[item]
    if not isinstance(store, ast.Assign | ast.AugAssign) or isinstance(item.slice, ast.Slice):
        return False
    held = {each.dtype or each.type for value in facts.values(item.value) for each in value.items}
    given = {value.dtype or value.type for value in facts.values(store.value)}
    if held in ({float}, {torch.float32}, {torch.float64}):
        return bool(given) and given <= held | {int, bool}
    divides = isinstance(getattr(store, "op", None), ast.Div | ast.Pow)
    is_wide = held <= {int, torch.long} and given <= {int, bool, torch.long}
    is_alike = len(held) == 1 and given == held and isinstance(store, ast.Assign)
    return bool(given) and not divides and (is_wide or is_alike)


def _reduced(site: Site, call: ast.Call, tensor: str) -> str:
    """Return the code for `len`, `sum`, `max` or `min` of the tensor's numbers."""
    facts, name, owner = site.facts, site.resolve(call.func).__name__, atom(tensor)
    if name == "len":
        return f"{owner}.shape[0]"
    has_float = any(float in kinds_of(site, item) for item in items_of(site, call.args[0]))
    if name == "sum" and facts.is_tensor(call) and facts.is_integral(call) and facts.dtype(call) != torch.long:
        return f"{owner}.sum(dtype={facts.dtype(call)})"  # `Tensor.sum` would widen it, and not wrap around
    if name == "sum" and facts.is_a(call, int) and not has_float:
        if bits(site, call.args[0]) + SIZE_BITS > INT64_BITS and shows_wrapping(site, call):
            if not site.suite.is_padded:
                return f"{site.helper(runtime._whole_sum)}({tensor})"
            # A padded program computes Python's integers in int64 too.
            return f"{site.helper(runtime._int64_sum, assumes=f'`{ast.unparse(call)}` stays within int64')}({tensor})"
    elif name == "sum" and facts.is_a(call, int | float):
        return f"{site.helper(runtime._float_sum)}({tensor})"
    elif name != "sum" and (has_float or not facts.is_integral(call)):
        owner = f"{site.helper(runtime._nan_as_first)}({tensor})"
    return f"{owner}.{name}(){'' if facts.is_tensor(call) else '.item()'}"


def place_of_extreme(site: Site, call: ast.Call, keys: str, are_whole: bool) -> str:
    """Return the code for the place of what Python's `min` or `max` chooses. Like it, `argmax` takes the first."""
    ordered = f"{atom(keys)}.long()" if are_whole else f"{site.helper(runtime._nan_as_first)}({keys})"
    return f"{ordered}.arg{site.resolve(call.func).__name__}()"


def without_nan(site: Site, keys: str, source: ast.expr) -> str:
    """Return the code for floats that are sorted by, behind a check."""
    return f"{site.helper(runtime._without_nan, assumes=f'`{ast.unparse(source)}` is sorted without NaN')}({keys})"


def _is_integral(value: Value) -> bool:
    return not value.dtype.is_floating_point if value.is_tensor else issubclass(value.type, int)


def holds_integers(value: Value) -> bool:
    """A set keeps tensors, and NaN, apart by identity."""
    return all(item.type is int for item in value.items)


def _holds_flags(value: Value) -> bool:
    return all(item.type is bool or item.dtype == torch.bool for item in value.items)


def _own(tensor: str) -> str:
    """Return the code with a copy if it may be a view. A list shares nothing with the tensor that it was read from."""
    return f"{atom(tensor)}.clone()" if viewed(ast.parse(tensor, mode="eval").body) else tensor


class Builder:
    """Interprets list expressions, and the statements that grow one list, as runs of repeated values."""

    def __init__(self, site: Site, name: str = "") -> None:
        self._site, self._name = site, name
        self.resolvers: list[Resolver] = []
        self.prelude: list[str] = []
        self.has_loop = False

    def expression(self, node: ast.expr) -> str:
        site = self._site
        if isinstance(node, ast.ListComp | ast.GeneratorExp):
            self.has_loop = True
            require_alike_iterations(site, node)
            return self._comprehension(node)
        if isinstance(node, ast.Call) and site.calls(node, list, tuple) and node.args:
            return self.expression(node.args[0])
        if isinstance(node, ast.Name) and node.id == self._name:
            return node.id
        if (call := site.operation(node, "tolist")) and site.facts.rank(call.args[0]) == 1:
            dtype = site.facts.dtype(call.args[0])
            if dtype in (torch.long, torch.float64, torch.bool, None):
                return _own(site.code(call.args[0]))
            # A store or a join would wrap or round in a narrow dtype, and Python's numbers do not.
            wide = "torch.float64" if dtype.is_floating_point else "torch.long"
            return f"{site.atom(call.args[0])}.to({wide}, copy=True)"
        vectoriser = Vectoriser(site)
        try:
            runs = self._runs(node, vectoriser, None)
        except Decline:
            if not isinstance(node, ast.BinOp) or not isinstance(node.op, ast.Add):
                raise
            first, second = self.expression(node.left), self.expression(node.right)
            return f"torch.cat([{first}, {second}])"
        return self._once(runs, node)

    def _once(self, runs: list[Run], near: ast.AST) -> str:
        site, like = self._site, some_device(self._site, near)
        match near:
            case ast.List(values) if all(
                isinstance(value, ast.Constant) and type(value.value) is int for value in values
            ):
                return f"torch.tensor({site.code(near)}, device={like}.device)"
            case ast.BinOp(ast.List([value]), ast.Mult(), count) | ast.BinOp(count, ast.Mult(), ast.List([value])):
                if site.facts.is_a(value, int) and site.facts.is_tensor(count):
                    length = f"{site.atom(count)}.clamp(min=0).item()"
                    return f"torch.full(({length},), {site.code(value)}, device={like}.device)"
        return self._call(f"{like}.new_zeros(())", runs)

    def _call(self, rows: str, runs: list[Run]) -> str:
        arguments = [rows, *(f"({value}, {count})" for value, count in runs)]
        return call_code(self._site.helper(runtime._repeated), arguments, column=32)

    def _runs(self, node: ast.expr, vectoriser: Vectoriser, mask: str | None) -> list[Run]:
        match node:
            case ast.List(values) | ast.Tuple(values):
                return [
                    run
                    for value in values
                    for run in (
                        self._runs(value.value, vectoriser, mask)
                        if isinstance(value, ast.Starred)
                        else [(vectoriser.masked(value, mask), mask or "1")]
                    )
                ]
            case ast.BinOp(ast.List([value]) | ast.Tuple([value]), ast.Mult(), count) | ast.BinOp(
                count, ast.Mult(), ast.List([value]) | ast.Tuple([value])
            ):
                times = vectoriser.masked(count, mask)
                return [(vectoriser.masked(value, mask), f"{atom(times)} * {atom(mask)}" if mask else times)]
            case ast.BinOp(left, ast.Add(), right):
                return self._runs(left, vectoriser, mask) + self._runs(right, vectoriser, mask)
            case ast.IfExp(test, body, orelse):
                sides = [(side, both(mask, vectoriser.test(test, side is orelse, mask))) for side in (body, orelse)]
                return [run for side, where in sides for run in self._runs(side, vectoriser, where)]
            case ast.ListComp(value, [generator]) | ast.GeneratorExp(value, [generator]) if not generator.ifs:
                return self._constant_loop(generator.target, generator.iter, [value], vectoriser, mask)
        raise Decline(f"`{ast.unparse(node)}` is not a list of repeated numbers")

    def _constant_loop(
        self, target: ast.expr, source: ast.expr, values: Sequence[ast.expr], vectoriser: Vectoriser, mask: str | None
    ) -> list[Run]:
        """`[value for _ in range(count)]`."""
        is_constant = len(values) == 1 and not set(bound(target)) & {name.id for name in loads(values)}
        if not (
            is_constant and isinstance(source, ast.Call) and self._site.calls(source, range) and len(source.args) == 1
        ):
            raise Decline(f"the inner loop over `{ast.unparse(source)}` does not append one value each time")
        (count,) = source.args
        times = vectoriser.masked(count, mask)
        is_tensor = vectoriser.is_vector(count) or self._site.facts.is_tensor(count)
        runs = f"{atom(times)} > 0" if is_tensor else f"torch.scalar_tensor({times}) > 0"
        # Unlike `[value] * count`, a loop with no iterations does not compute its value.
        return [(vectoriser.masked(values[0], both(mask, runs)), f"{atom(times)} * {atom(mask)}" if mask else times)]

    def _enter(self, vectoriser: Vectoriser, target: ast.expr, source: ast.expr) -> None:
        """Step into a loop. In an inner `range`, every vector gets one entry for each inner iteration."""
        site = self._site
        if not vectoriser.rounds:
            resolver = Resolver(site, site.statement_of(source))
            if (items := resolver.resolve(source)) is None:
                raise Decline(f"`{ast.unparse(source)}` does not come from a tensor or a range")
            self.resolvers.append(resolver)
            vectoriser.bind(target, items, site.statement_of(source))
            return
        if not (isinstance(source, ast.Call) and site.calls(source, range) and isinstance(target, ast.Name)):
            raise Decline(f"the inner loop over `{ast.unparse(source)}` is not over a range")
        bounds = [atom(vectoriser.code(each)) for each in source.args]
        start, stop, step = [*bounds, "1"][:3] if len(bounds) > 1 else ("0", bounds[0], "1")
        if not any(map(vectoriser.is_vector, source.args)) or (
            len(bounds) == 3 and (site.facts.constant(source.args[2]) or 0) <= 0
        ):
            raise Decline("the inner range does not rise to a bound that follows the outer loop")
        span = stop if start == "0" else f"{stop} - {start}"
        counts = span if step == "1" else f"({span} + {step} - 1) // {step}"
        rows, place = site.fresh("row"), site.fresh("place")
        self.prelude.append(f"{rows}, {place} = {site.helper(runtime._places)}({counts})")
        vectoriser.repeat(rows)
        first = vectoriser.code(source.args[0]) if start != "0" else ""
        scaled = place if step == "1" else f"{place} * {step}"
        vectoriser.vectors[target.id], vectoriser.rounds = f"{atom(first)} + {scaled}" if first else scaled, place

    def take_prelude(self) -> str:
        code = lines(*self.prelude)
        self.prelude.clear()
        return code

    def _comprehension(self, node: ast.ListComp | ast.GeneratorExp) -> str:
        vectoriser, mask = Vectoriser(self._site), None
        for generator in node.generators:
            if mask:
                raise Decline("the comprehension filters between its loops")
            self._enter(vectoriser, generator.target, generator.iter)
            for test in generator.ifs:
                mask = both(mask, vectoriser.test(test, mask=mask))
        runs = [(vectoriser.masked(node.elt, mask), mask or "1")]
        return self._each_round(vectoriser, runs, vectoriser.is_vector(node.elt))

    def _each_round(self, vectoriser: Vectoriser, runs: list[Run], is_vector: bool) -> str:
        is_plain = len(runs) == 1 and runs[0][1] == "1" and is_vector
        return _own(runs[0][0]) if is_plain else self._call(vectoriser.rounds, runs)

    def statement(self, node: ast.stmt) -> str:
        """What one statement appends to the list, as a tensor."""
        site, vectoriser = self._site, Vectoriser(self._site)
        if (growth := list_growth(node, site.facts)) and not growth[2]:
            return self.expression(growth[1])
        # The items are computed ahead of the rest of the statement.
        effects = effects_of([node], site.facts, {use.id for use in loads(node) if site.facts.is_tensor(use)})
        if changed := [*effects.written, *map(ast.unparse, effects.other)]:
            raise Decline(f"`{changed[0]}` changes while the list is built, and an item may depend on it")
        if not isinstance(node, ast.For):
            return self._once(self._block([node], vectoriser, None), node)
        self.has_loop = True
        require_alike_iterations(site, node)
        while True:
            if node.orelse or jumps(node.body, ast.Break, ast.Return):
                raise Decline("the loop may end early")
            self._enter(vectoriser, node.target, node.iter)
            carried = needed_by(node.body, set()) & set(bound(node.body)) - set(bound(node.target)) - {self._name}
            vectoriser.forget(carried)
            growing = [statement for statement in node.body if self.grows(statement)]
            inner = growing[0]
            if len(growing) > 1 or not isinstance(inner, ast.For) or jumps(node.body, ast.Continue):
                return self._each_round(vectoriser, self._block(node.body, vectoriser, None), False)
            self._block(node.body[: node.body.index(inner)], vectoriser, None)
            node = inner

    def grows(self, statement: ast.stmt) -> bool:
        growths = (list_growth(node, self._site.facts) for node in own_nodes(statement))
        return any(growth and growth[0].id == self._name for growth in growths)

    def _block(self, body: Sequence[ast.stmt], vectoriser: Vectoriser, mask: str | None) -> list[Run]:
        runs: list[Run] = []
        for statement in body:
            growth = list_growth(statement, self._site.facts)
            if growth and growth[0].id == self._name:
                runs += self._runs(ast.List([growth[1]]) if growth[2] else growth[1], vectoriser, mask)
            elif isinstance(statement, ast.Assign) and bound(statement):
                vectoriser.assign(statement.targets, statement.value, mask)
            elif isinstance(statement, ast.AugAssign) and isinstance(statement.target, ast.Name):
                current = ast.copy_location(ast.Name(statement.target.id, ast.Load()), statement.target)
                vectoriser.assign([statement.target], ast.BinOp(current, statement.op, statement.value), mask)
            elif isinstance(statement, ast.If) and (
                self.grows(statement) or bound(statement) or always_leaves(statement.body)
            ):
                tests = [both(mask, vectoriser.test(statement.test, negate, mask)) for negate in (False, True)]
                if isinstance(statement.body[-1], ast.Raise):
                    raise Decline("the loop checks its items")
                runs += self._block(statement.body, vectoriser, tests[0]) + self._block(
                    statement.orelse, vectoriser, tests[1]
                )
                if jumps(statement, ast.Continue):
                    if not isinstance(statement.body[-1], ast.Continue) or len(jumps(statement, ast.Continue)) > 1:
                        raise Decline("the loop skips iterations in more than one place")
                    mask = tests[1]
            elif isinstance(statement, ast.For) and self.grows(statement):
                inner = [list_growth(each, self._site.facts) for each in statement.body]
                values = [each[1] for each in inner if each and each[2]] if len(inner) == 1 else []
                runs += self._constant_loop(statement.target, statement.iter, values, vectoriser, mask)
            elif self.grows(statement):
                raise Decline(f"the list grows inside `{ast.unparse(statement).splitlines()[0]}`")
            else:
                vectoriser.forget(bound(statement))
        return runs


def convert_variable(site: Site, start: ast.Assign | ast.AnnAssign, name: str, edit: Edit) -> Builder | None:
    """Rewrite the statements that build the list, and its uses. None if the blocker has no part in them."""
    builder, siblings = Builder(site, name), site.siblings(start)
    later = []
    for statement in siblings[siblings.index(start) + 1 :]:
        later.append(statement)
        if name in bound(statement) and not builder.grows(statement):
            break
    growing = [statement for statement in later if builder.grows(statement)]
    uses = [use for use in loads([each for each in later if each not in growing]) if use.id == name]
    involved = [start, *growing, *map(site.statement_of, uses)]
    sources = [Resolver(site, loop) for loop in growing if isinstance(loop, ast.For)]
    is_blocked = any(each.resolve(each.consumer.iter) and each.touches_blocker() for each in sources)  # type: ignore[attr-defined]
    if not any(holds_numbers(site, use) for use in uses) or not (is_blocked or any(map(site.frame.within, involved))):
        return None
    if not is_blocked and not any(map(site.frame.within, [start, *growing])) and not _comes_from_blocker(site, start):
        return None
    rebinding = later[-1] if later and name in bound(later[-1]) and later[-1] not in growing else None
    if not isinstance(rebinding, ast.Assign) and name in Liveness(site.function).after[siblings[-1]]:
        raise Decline(f"`{name}` is used outside the block that builds it")
    if any(use.id == name for statement in growing for use in _other_reads(site, statement)):
        raise Decline(f"`{name}` is read while it is built")

    assert start.value is not None
    is_empty = starts_empty(start)
    if is_empty:
        edit.remove(start)
    else:
        code = builder.expression(start.value)
        edit.replace_statements(start, start, lines(builder.take_prelude(), f"{name} = {code}"))
    for statement in growing:
        part = builder.statement(statement)
        if not is_empty and len(part) > 40:
            added = site.fresh("added")
            builder.prelude.append(f"{added} = {part}")
            part = added
        code = f"{name} = {part}" if is_empty else f"{name} = torch.cat([{name}, {atom(part)}.to({name}.device)])"
        rest = _without_growth(site, statement, name)
        edit.replace_statements(statement, statement, lines(builder.take_prelude(), code, rest))
        is_empty, builder.resolvers = (
            False,
            builder.resolvers[: -1 if rest and isinstance(statement, ast.For) else None],
        )
    for use in uses:
        rewrite_use(site, edit, use, name, shared=len(uses) > 1)
    for resolver in builder.resolvers:
        resolver.finish(edit)
    return builder


def _comes_from_blocker(site: Site, start: ast.Assign | ast.AnnAssign) -> bool:
    resolver = Resolver(site, start)
    items = resolver.resolve(start.value) if isinstance(start.value, ast.ListComp) else None
    return items is not None and resolver.touches_blocker() and numbers_of(site, items) is not None


def _other_reads(site: Site, statement: ast.stmt) -> list[ast.Name]:
    growths = [growth[0] for node in own_nodes(statement) if (growth := list_growth(node, site.facts))]
    return [name for name in loads(statement) if name not in growths]


def _without_growth(site: Site, statement: ast.stmt, name: str) -> str:
    """What is left of the statement, if it does anything else that matters."""
    growths = [node for node in own_nodes(statement) if (g := list_growth(node, site.facts)) and g[0].id == name]
    plain = (ast.For, ast.If, ast.Continue, ast.Pass)
    others = [
        node
        for node in own_nodes(statement)
        if isinstance(node, ast.stmt)
        and node not in growths
        and not isinstance(node, plain)
        and not (isinstance(node, ast.Assign | ast.AugAssign) and bound(node) and not list_growth(node, site.facts))
    ]
    outlives = (set(bound(statement)) - {name}) & Liveness(site.function).after[statement]
    return site.block([statement], dict.fromkeys(growths, "pass")) if others or outlives else ""


def number_list_edits(site: Site, wants_loop: bool, summary: str) -> list[Edit]:
    """Edits for the lists of numbers that the blocker has a part in: named ones, then ones written in place."""
    edits, own = [], set(own_nodes(site.function.body))
    for start in (node for node in site.everywhere(ast.stmt) if node in own):
        match start:
            case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, ast.expr() as value):
                if starts_empty(start) or (holds_numbers(site, value) and _is_built(value)):
                    edit = site.edit(summary.format(name=f"`{name}`"))
                    if (builder := convert_variable(site, start, name, edit)) and builder.has_loop == wants_loop:
                        edits.append(edit)
    for node in reversed([] if edits else site.nearby(ast.expr)):
        is_generator = isinstance(node, ast.GeneratorExp) and site.facts.always(
            node.elt, lambda v: v.is_number or v.shape == ()
        )
        parent = site.parents[node]
        if not (is_generator or (holds_numbers(site, node) and _is_built(node))) or isinstance(parent, ast.BinOp):
            continue
        if site.frame.within(node) or site.frame.covers(node) and site.node is parent:
            require_same_as_list(site, node)
            builder, edit = Builder(site), site.edit(summary.format(name=f"`{ast.unparse(node)}`"))
            code = builder.expression(node)
            if builder.has_loop == wants_loop and not isinstance(node, ast.List):
                edit.insert_before(site.statement, builder.take_prelude())
                rewrite_use(site, edit, node, code, shared=False)
                for resolver in builder.resolvers:
                    resolver.finish(edit)
                edits.append(edit)
    return edits


def _is_built(node: ast.expr) -> bool:
    inner = argument(node, 0) if isinstance(node, ast.Call) and ast.unparse(node.func) in ("list", "tuple") else node
    return isinstance(inner, ast.BinOp | ast.ListComp | ast.List | ast.GeneratorExp)
