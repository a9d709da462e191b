"""Functions that are copied into a generated module. They may use nothing but torch and that module's tables."""

# mypy: ignore-errors
import copy
import inspect

import torch

CONSTANTS, MAXIMA, forward = {}, {}, None


def padded(model):
    """Return a module that shares the model's weights and runs `forward` below."""
    result = copy.copy(model)
    result.__class__ = type(type(model).__name__, (type(model),), {"forward": forward})
    vars(result).pop("forward", None)
    return _with_own_state(result)


def _with_own_state(module):
    """Make the constants buffers, which move with the module. The model's hooks are part of `forward` already."""
    device = next((each.device for each in (*module.parameters(), *module.buffers())), None)
    for name, table in list(vars(module).items()):
        if name in ("_buffers", "_non_persistent_buffers_set"):
            vars(module)[name] = copy.copy(table)
        elif name.startswith("_forward_") and "hooks" in name:
            vars(module)[name] = type(table)()
    for name, constant in CONSTANTS.items():
        module.register_buffer(name, constant.to(device), persistent=False)
    return module


def pad(args, kwargs=None):
    """Return the `(args, kwargs)` to call with: each input padded to its maximum, and the true `shapes`."""
    kwargs, shapes, tree = kwargs or {}, {}, torch.utils._pytree
    leaves = [each for each in tree.tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
    device = next((each.device for each in leaves if each.device.type != "cpu"), None)

    def extended(name, value):
        if name not in MAXIMA:
            return value
        if value.dim() != len(MAXIMA[name]) or any(size > most for size, most in zip(value.shape, MAXIMA[name])):
            raise ValueError(f"{name} has the shape {list(value.shape)}, which does not fit in {MAXIMA[name]}")
        shapes[name] = torch.tensor(value.shape, device=device)
        result = value.new_zeros(MAXIMA[name])
        result[tuple(map(slice, value.shape))] = value
        return result

    def each_extended(name, value):
        return tree.tree_map_with_path(lambda path, leaf: extended(name + tree.keystr(path), leaf), value)

    signature = inspect.signature(forward)
    given = signature.bind_partial(None, *args, **kwargs).arguments
    names = [name for name in signature.parameters if name in given][1:]
    values = [each_extended(name, given[name]) for name in names]
    if missing := MAXIMA.keys() - shapes.keys():
        raise ValueError(f"the input {min(missing)} is missing")
    kwargs = dict(zip(names[len(args) :], values[len(args) :])) | {"shapes": {name: shapes[name] for name in MAXIMA}}
    order = [name for name in signature.parameters if name in kwargs]
    return tuple(values[: len(args)]), {name: kwargs[name] for name in order}


def run_unrolled(step, state, rows, fixed):
    """Run `step` on each of the rows. Return the last state, and then what else it gave, stacked."""
    outputs = []
    for index in range(rows[0].shape[0]):
        results = step(*state, *[each[index] for each in rows], *fixed)
        state = results[: len(state)]
        outputs.append(results[len(state) :])
    return *state, *map(torch.stack, zip(*outputs))


def run_scan(step, state, rows, fixed):
    if torch.compiler.is_exporting():
        return torch.ops.higher_order.scan(step, state, rows, tuple(fixed))
    return run_unrolled(step, state, rows, fixed)


def run_while(test, step, state, fixed):
    if torch.compiler.is_exporting():
        return torch.ops.higher_order.while_loop(test, step, tuple(state), tuple(fixed))
    while test(*state, *fixed):
        state = step(*state, *fixed)
    return state
