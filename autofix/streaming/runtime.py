"""Functions that turn a model's state into tensors. A patch holds a copy, so they use only torch and Python.

Pickles name `_step` and `_step_inside`, and hold the plan that `_with_state` makes.

State has a *layout*: which attributes are set, how long each list is, and each constant in them. A model passes through
a few layouts in its first calls. Each is traced with the author's own code, and the tensor `phase` picks among them.
A model that restarts when its batch changes is traced once more in each layout, with a batch that `differs`.
"""

# mypy: ignore-errors
import contextlib
import copy
import functools
import inspect
import re

import torch
from torch.utils import _pytree as pytree

from autofix.source.helpers import NEEDS


def _owner(model, path):
    owner, _, name = path.rpartition(".")
    return model.get_submodule(owner), name


def _attributes(model, paths):
    return {path: getattr(*_owner(model, path)) for path in paths if hasattr(*_owner(model, path))}


def _tables(model):
    return [table for part in model.modules() for table in (vars(part), part._buffers, part._parameters)]


def _undoing(*tables):
    """Return a context after which these dicts hold what they hold now."""
    stack = contextlib.ExitStack()
    for table in tables:
        stack.callback(table.update, dict(table))
        stack.callback(table.clear)
    return stack


def _resized(tensor, axis, size, differs):
    """Tell export that the axis has this size, or that it `differs`. Otherwise an index is out of range."""
    own, wanted = (torch.scalar_tensor(each, dtype=torch.long) for each in (tensor.shape[axis], size))
    if NEEDS.restarts and differs:
        count = own.item()
        torch._check(count >= 0)
        torch._check(count != size)
        return tensor.index_select(axis, torch.arange(count, device=tensor.device) + own * (own == wanted))
    return tensor.index_select(axis, torch.arange(size, device=tensor.device) + own * (own - wanted).abs())


def _unbacked(tensor):
    """Hide the dynamic sizes from export. Where two branches differ in one, `cond` would take it to be at least 2."""
    for axis in [axis for axis, size in enumerate(tensor.shape) if isinstance(size, torch.SymInt)]:
        size = torch.scalar_tensor(tensor.shape[axis], dtype=torch.long).item()
        torch._check(size >= 0)
        tensor = tensor.index_select(axis, torch.arange(size, device=tensor.device))
    return tensor


def _differs(plan, args, kwargs, state):
    """Tell whether the state has another size than the input, along the axis that it follows."""
    key, axes = next(iter(plan["follows"].items()))
    ((axis, (leaf, along)),) = axes.items()
    gap = state[key].shape[axis] - pytree.tree_leaves((args, kwargs))[leaf].shape[along]
    return torch.scalar_tensor(gap, dtype=torch.long) != 0


def _as_list(whole, join, dim, most=None):
    """Stand for a list whose items `torch.cat` or `torch.stack` makes `whole` of. Any other use raises.

    With `most` it stands for a deque of that length, which is iterated only to be stacked.
    """

    class Item:
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            axis = [*args[1:], *(kwargs or {}).values(), 0][0]
            if function is not getattr(torch, join) or axis != dim:
                return NotImplemented
            return items.whole.clone() if args[0] is items or (most and [*args[0]] == [item]) else NotImplemented

    def append(new):
        items.whole = torch.cat([items.whole, getattr(torch, join)([new], dim)], dim)
        if most:
            count = items.whole.shape[dim]
            kept = torch.sym_min(count, most)
            items.whole = items.whole.index_select(dim, torch.arange(kept, device=new.device) + (count - kept))

    others = {name for name in vars(list) if name not in ("__new__", "__init__", "__getattribute__", "__repr__")}
    item, members = Item(), {"__bool__": lambda _: True, "__iter__": most and (lambda _: iter([item]))}
    items = type("Items", (list,), dict.fromkeys(others) | members)([item])
    items.whole, items.append = whole, append
    return items


def _as_tensors(attributes, plan, first=None):
    """Split attributes into tensors by key, and the layout that holds them."""
    if NEEDS.joined:
        for path, (join, dim, *_) in plan.get("joined", {}).items():
            if items := attributes.get(path):
                whole = items.whole if hasattr(items, "whole") else getattr(torch, join)(list(items), dim)
                attributes = attributes | {path: whole}
    leaves, structure = pytree.tree_flatten_with_path(attributes)
    tensors, constants = {}, []
    for path, leaf in leaves:
        key = re.sub(r"\W+", ".", pytree.keystr(path)).strip(".")
        if torch.is_tensor(leaf):
            if NEEDS.first and first and list(leaf.shape) == first.get(key):
                key += ".first"  # it has another form than all later ones
            tensors[key] = leaf
        elif NEEDS.numbers and type(leaf).__name__.removeprefix("Sym").lower() == plan.get("numbers", {}).get(key):
            dtype = {"int": torch.long, "float": torch.double, "bool": torch.bool}[plan["numbers"][key]]
            if not (NEEDS.first and first and first.get(key) == leaf):
                tensors[key] = torch.scalar_tensor(leaf, dtype=dtype)
        constants.append((key, ... if key in tensors else leaf))
    return tensors, (structure, constants)


def _call_with(model, plan, attributes, args, kwargs):
    """Call the model with these attributes in place of its own. Return its result, and what it left in them."""
    paths = plan["paths"]
    if NEEDS.shared and "shared" in plan:
        paths = [*paths, *plan["shared"]]
        attributes = attributes | {path: attributes[other] for path, other in plan["shared"].items()}
    saved = []
    for path in paths:
        owner, name = _owner(model, path)
        for table in (vars(owner), owner._buffers, owner._parameters):
            saved.append((table, name, list(table), {name: table.pop(name)} if name in table else {}))
        vars(owner).update({name: attributes[path]} if path in attributes else {})
    try:
        result = type(model).forward(model, *args, **kwargs)
        if NEEDS.hooks:
            for hook in plan["hooks"]:
                result = result if (changed := hook(model, args, result)) is None else changed
        return result, _attributes(model, plan["paths"])
    finally:
        for table, name, order, own in reversed(saved):
            table.pop(name, None)
            table.update(own)
            table.update({key: table.pop(key) for key in order if key in table})


def _advance(model, plan, phase, args, kwargs, state):
    """Make one call from a state that has the layout of this phase."""
    differs, phase = divmod(phase, len(plan["layouts"]))

    def loaded(key):
        if NEEDS.numbers and key in plan.get("numbers", ()):
            return state[key].item()
        tensor = state[key].clone()
        if NEEDS.follows:
            for axis, (leaf, along) in plan.get("follows", {}).get(key, {}).items():
                size = pytree.tree_leaves((args, kwargs))[leaf].shape[along]
                tensor = _resized(tensor, axis, size, differs)
        return tensor

    structure, constants = plan["layouts"][phase]
    attributes = structure.unflatten([loaded(key) if leaf is ... else leaf for key, leaf in constants])
    if NEEDS.joined:
        for path, how in plan.get("joined", {}).items():
            if torch.is_tensor(attributes.get(path)):
                attributes[path] = _as_list(attributes[path], *how)
    result, attributes = _call_with(model, plan, attributes, args, kwargs)
    tensors, layout = _as_tensors(attributes, plan)
    if layout not in plan["layouts"]:
        raise NotImplementedError("this call leaves the state in a layout that the first calls did not have")
    if NEEDS.phases and "phase" in state:
        tensors["phase"] = torch.full_like(state["phase"], plan["layouts"].index(layout))
    return result, {key: tensors.get(key, state[key]) for key in plan["keys"]}


def _without_constants():
    """Return a mode that makes each tensor of Python numbers by `full`. A branch's graph can hold no constant."""

    class Mode(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            kwargs = kwargs or {}
            if function is torch.Tensor.__setitem__ and isinstance(args[2], (int, float)):
                args = *args[:2], args[0].new_full((), args[2])
            elif function in (torch.tensor, torch.as_tensor, torch.Tensor.new_tensor) and args:
                like, data = args[:-1], args[-1]
                numbers, shape = pytree.tree_leaves(data), []
                if all(isinstance(each, (int, float)) for each in numbers):
                    while isinstance(data, (list, tuple)):
                        shape, data = [*shape, len(data)], data[0] if data else None
                    widest = next(kind for kind in (float, int, bool) if kind in {*map(type, numbers or [0.0])})
                    made = (like[0].new_full if like else torch.full)((0,), widest(0), **kwargs)
                    return torch.cat([made, *(made.new_full((1,), each) for each in numbers)]).view(shape)
            return function(*args, **kwargs)

    return Mode()


def _any_phase(model, plan, chosen, count, args, kwargs, state):
    """Trace every phase under `cond`. Dynamo takes no write to an attribute there, so this calls the operator."""
    held = [{name: x for name, x in table.items() if torch.is_tensor(x)} for table in _tables(model)]
    given = {id(x): x for x in pytree.tree_leaves((chosen, held, args, kwargs, state)) if torch.is_tensor(x)}
    traced, hooks = [], torch.nn.modules.module._global_buffer_registration_hooks

    def run(phase, operands):
        own, *call = pytree.tree_map_only(torch.Tensor, lambda x: operands[id(x)], (held, args, kwargs, state))
        with _undoing(*_tables(model), hooks) as stack:
            hooks.clear()  # by these, export would take a buffer that a branch registers for one of the program's
            for table, tensors in zip(_tables(model), own):
                table.update(tensors)
            if NEEDS.constants and "constants" in plan:
                stack.enter_context(_without_constants())
            leaves, structure = pytree.tree_flatten(_advance(model, plan, phase, *call))
        traced.append((structure, [... if torch.is_tensor(x) else x for x in leaves]))
        if traced[-1] != traced[0]:
            raise ValueError("the result has other parts in the first calls than later")
        if NEEDS.unbacked and "unbacked" in plan:
            leaves = pytree.tree_map_only(torch.Tensor, _unbacked, leaves)
        return tuple(x.reshape(-1).clone().view(x.shape) for x in leaves if torch.is_tensor(x))

    def between(low, high, *tensors):
        operands, middle = dict(zip(given, tensors)), (low + high) // 2
        if high - low == 1:
            return run(low, operands)
        branches = lambda *x: between(low, middle, *x), lambda *x: between(middle, high, *x)  # noqa: E731
        with torch.fx._symbolic_trace._maybe_revert_all_patches():  # or no `torch.cond` inside could call a module
            return torch.ops.higher_order.cond(operands[id(chosen)] < middle, *branches, tensors)

    results = iter(between(0, count, *given.values()))
    return traced[0][0].unflatten([next(results) if x is ... else x for x in traced[0][1]])


def _step(model, plan, /, *args, state, **kwargs):
    if not (NEEDS.phases and "phase" in state):
        return _advance(model, plan, 0, args, kwargs, state)
    phase, count = state["phase"], len(plan["layouts"])
    if not torch.compiler.is_exporting() and not 0 <= phase < count:
        raise ValueError(f"the state has the phase {int(phase)}, and there are only {count}")
    if NEEDS.restarts and "restarts" in plan:
        phase, count = phase + count * _differs(plan, args, kwargs, state).long(), 2 * count
    if torch.compiler.is_exporting():
        return _any_phase(model, plan, phase, count, args, kwargs, state)
    return _advance(model, plan, int(phase), args, kwargs, state)


def _step_inside(model, plan, /, *args, **kwargs):
    """Under export the state lives in buffers. It starts as the attributes are at that time."""
    if not torch.compiler.is_exporting():
        return type(model).forward(model, *args, **kwargs)
    now, layout = _as_tensors(_attributes(model, plan["paths"]), plan, plan.get("first"))
    if NEEDS.first and layout != plan["layouts"][0]:
        now, layout = _as_tensors(_attributes(model, plan["paths"]), plan)
    if NEEDS.phases and "phase" in plan["keys"]:
        now["phase"] = torch.scalar_tensor(plan["layouts"].index(layout), dtype=torch.long)
    buffers = {key: getattr(*_owner(model, path)) for key, path in plan["buffers"].items()}
    state = {
        key: x if now.get(key, x) is x else torch.where(model._has_run, x, now[key].to(x.device))
        for key, x in buffers.items()
    }
    result, state = _step(model, plan, *args, state=state, **kwargs)
    for buffer, value in zip(buffers.values(), [each.detach().clone() for each in state.values()]):
        buffer.copy_(value)
    model._has_run.fill_(True)
    return result


def _with_state(model, args, kwargs, paths, calls, inside=False, **options):
    """Return a twin of the model that takes and returns `state`, its first state, and the state after some calls."""
    twin, signature = copy.copy(model), inspect.signature(model.forward)
    plan = {"version": 1, "paths": paths, "layouts": [], **options}
    if NEEDS.hooks:
        plan["hooks"] = [] if inside else list(model._forward_hooks.values())
        twin._forward_hooks = model._forward_hooks if inside else {}

    def copied(tree):
        return pytree.tree_map_only(torch.Tensor, lambda x: x.detach().clone(), tree)

    attributes, states = copied(_attributes(twin, paths)), []
    with _undoing(*_tables(twin)), torch.no_grad():
        for call in range(calls + 1):
            if call:
                attributes = _call_with(twin, plan, attributes, *copied((args, kwargs)))[1]
            tensors, layout = _as_tensors(copied(attributes), plan, None if call else plan.get("first"))
            plan["layouts"] += [] if layout in plan["layouts"] else [layout]
            states.append(tensors)
    later = {key: x for each in states for key, x in each.items()}
    initial = {key: states[0].get(key, torch.zeros_like(x)) for key, x in later.items()}
    if NEEDS.phases and len(plan["layouts"]) > 1:
        initial["phase"], later["phase"] = torch.tensor(0), torch.tensor(plan["layouts"].index(layout))
    plan["keys"], parameters = list(later), list(signature.parameters.values())

    if inside:
        own = dict(model.named_buffers(remove_duplicate=False))
        plan["buffers"] = {key: key if key in own else f"_state_{key.replace('.', '_')}" for key in initial}
        twin._buffers, twin._non_persistent_buffers_set = dict(twin._buffers), {*twin._non_persistent_buffers_set}
        for key in (key for key in initial if key not in own):
            twin.register_buffer(plan["buffers"][key], initial[key].clone(), persistent=False)
        twin.register_buffer("_has_run", torch.tensor(False), persistent=False)
        twin.forward = functools.partial(_step_inside, twin, plan)
    else:
        parameters.append(inspect.Parameter("state", inspect.Parameter.KEYWORD_ONLY))
        twin.forward = functools.partial(_step, twin, plan)
    parameters = [each.replace(annotation=each.empty) for each in sorted(parameters, key=lambda each: each.kind)]
    twin.forward.__signature__ = inspect.Signature(parameters)
    return twin, initial, later
