"""Functions that the branch patterns copy into the patched file. They may use nothing but torch."""

# mypy: ignore-errors
import torch


def _boxed(value):
    """Control-flow operators pass only fresh, dense tensors, so numbers and None travel in a wrapper."""
    if isinstance(value, torch.Tensor):
        return value.clone(memory_format=torch.contiguous_format).reshape(-1).view(value.shape)
    if isinstance(value, (tuple, list)):
        return (list if isinstance(value, list) else tuple)([_boxed(item) for item in value])
    if isinstance(value, dict):
        return value if "<fresh>" in value else {key: _boxed(item) for key, item in value.items()}
    if value is None:
        return {"<none>": ()}
    if isinstance(value, (bool, torch.SymBool)):
        return {"<number>": torch.scalar_tensor(value, dtype=torch.bool)}
    dtype = torch.long if isinstance(value, (int, torch.SymInt)) else torch.float64
    return {"<number>": torch.scalar_tensor(value, dtype=dtype)}


def _unboxed(value):
    if isinstance(value, (tuple, list)):
        return (list if isinstance(value, list) else tuple)([_unboxed(item) for item in value])
    if not isinstance(value, dict):
        return value
    if "<flat>" in value:
        return value["<flat>"].view([axis.shape[0] for axis in value["axes"]])
    if "<number>" in value:
        return value["<number>"].item()
    return None if "<none>" in value else {key: _unboxed(item) for key, item in value.items()}


def _cond(predicate, if_true, if_false, *operands, written=0):
    """An `if` of which export keeps both sides. The branches may write to the first `written` operands."""
    if not torch.compiler.is_exporting():
        return (if_true if predicate else if_false)(*operands)
    traced = (torch.Tensor, torch.SymInt, torch.SymFloat, torch.SymBool, tuple, list, dict)
    traced += (bool, float) if torch.compiler.is_dynamo_compiling() else ()  # where symbols pass for these
    boxes = [_boxed(operand) if isinstance(operand, traced) else None for operand in operands]

    def run(branch):
        inputs = [operand if box is None else _unboxed(box) for operand, box in zip(operands, boxes)]
        inputs[:written] = [tensor.clone() for tensor in inputs[:written]]
        # Flat, since torch.cond cannot merge strides that depend on data.
        return _boxed((branch(*inputs), [tensor.reshape(-1) for tensor in inputs[:written]]))

    result, updated = _unboxed(torch.cond(predicate, lambda: run(if_true), lambda: run(if_false)))
    for tensor, value in zip(operands, updated):
        tensor.copy_(value.view(tensor.shape))
    return result


def _with_unknown_sizes(branch, written=0):
    """Hide the example's sizes from a branch, so that tracing it puts no guard on the other branch's inputs."""

    def hide(tensor):
        for axis, size in enumerate(tensor.shape):
            if not torch.fx.experimental.symbolic_shapes.has_static_value(size):
                unknown = torch.scalar_tensor(size, dtype=torch.long).item()
                torch._check(unknown >= 0)
                tensor = tensor.index_select(axis, torch.arange(unknown, device=tensor.device))
        return tensor

    def flattened(value):
        """torch.cond cannot merge the strides of results that differ in an inner size."""
        if isinstance(value, torch.Tensor) and value.dim() > 1:
            return {"<flat>": value.reshape(-1), "axes": [value.new_zeros(size) for size in value.shape]}
        return tuple([flattened(item) for item in value]) if type(value) is tuple else value

    def run(*inputs):
        hidden = [hide(x) if isinstance(x, torch.Tensor) else x for x in inputs]
        result = flattened(branch(*hidden))
        for tensor, copy in zip(inputs[:written], hidden):
            for axis, size in enumerate(tensor.shape):
                copy = copy.index_select(axis, torch.arange(size, device=copy.device))
            tensor.copy_(copy)
        return result

    return run if torch.compiler.is_exporting() else branch


def _chosen(flag, first, second):
    if first is None and second is None:
        return None
    if isinstance(first, (tuple, list)):
        return type(first)([_chosen(flag, a, b) for a, b in zip(first, second, strict=True)])
    if isinstance(first, dict):
        return type(first)(**{key: _chosen(flag, first[key], second[key]) for key in first})
    if isinstance(first, torch.Tensor) or isinstance(second, torch.Tensor):
        return torch.where(flag.to((first if isinstance(first, torch.Tensor) else second).device), first, second)
    return torch.where(flag, _boxed(first)["<number>"], _boxed(second)["<number>"]).item()


def _select(predicate, if_true, if_false, *operands, written=0, grown=0):
    """An `if` that export turns into both sides and a `where`.

    The branches may write to the first `written` operands, and append to the `grown` lists after those.
    """
    if not torch.compiler.is_exporting():
        return (if_true if predicate else if_false)(*operands)
    is_tensor = isinstance(predicate, torch.Tensor)
    flag = predicate.reshape(()).bool() if is_tensor else torch.scalar_tensor(predicate, dtype=torch.bool)

    def run(branch, taken):
        inputs = [tensor.clone() for tensor in operands[:written]]
        appended = [[] for _ in range(grown)]
        result = branch(*inputs, *appended, *operands[written + grown :])
        for target, items in zip(operands[written:], appended):
            if items:
                target.append({"items": items, "if": taken})
        return result, inputs

    result, updated = _chosen(flag, run(if_true, flag), run(if_false, ~flag))
    for tensor, value in zip(operands, updated):
        tensor.copy_(value)
    return result


def _any(items):
    """`any`, without asking export for each item's truth."""
    result = False
    for item in items:
        flag = item.bool().item() if isinstance(item, torch.Tensor) else item
        result = result | (flag if isinstance(flag, (bool, torch.SymBool)) else flag != 0)
    return result


def _all(items):
    """`all`, without asking export for each item's truth."""
    return torch.sym_not(_any([torch.sym_not(_any([item])) for item in items]))


def _same_sizes(first, second):
    """`first == second` for tuples of sizes, without asking export for each pair's truth."""
    are_alike = any([isinstance(first, kind) and isinstance(second, kind) for kind in (tuple, list)])
    if not are_alike or len(first) != len(second):
        return False if are_alike else first == second
    return _all([a == b for a, b in zip(first, second)])


def _taken_as(outcome, test):
    """The test of a size; `outcome` where export does not know the size, since both sides give the same result."""
    is_known = torch.fx.experimental.symbolic_shapes.statically_known_true
    if not torch.compiler.is_exporting():
        return test
    return not is_known(torch.sym_not(test)) if outcome else is_known(test)


def _picked(modules, index):
    """`modules[index]`. Under export, a function that runs them all and keeps that one's result."""
    if not torch.compiler.is_exporting():
        return modules[index]
    place = index if isinstance(index, torch.Tensor) else torch.scalar_tensor(index, dtype=torch.long)
    return lambda *args, **kwargs: torch.stack([module(*args, **kwargs) for module in modules])[place.reshape(1)][0]
