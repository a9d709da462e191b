"""Functions that branches and loops copy into the patched file. They may use nothing but torch."""

# mypy: ignore-errors
import torch

from autofix.rewrite.toolkit import NEEDS


def _fresh(value):
    """Return a dense copy, since control-flow operators pass nothing else."""
    if NEEDS.tuples and isinstance(value, (tuple, list)):
        return (list if isinstance(value, list) else tuple)([_fresh(item) for item in value])
    if NEEDS.objects and isinstance(value, dict):
        return value if "<fresh>" in value else {key: _fresh(item) for key, item in value.items()}
    if NEEDS.objects and value is None:
        return {"<none>": ()}
    if NEEDS.numbers and not isinstance(value, torch.Tensor):
        whole = torch.bool if isinstance(value, (bool, torch.SymBool)) else torch.long
        dtype = torch.float64 if isinstance(value, (float, torch.SymFloat)) else whole
        return {"<number>": torch.scalar_tensor(value, dtype=dtype)}
    return value.clone(memory_format=torch.contiguous_format).reshape(-1).view(value.shape)


def _unboxed(value):
    if isinstance(value, (tuple, list)):
        return (list if isinstance(value, list) else tuple)([_unboxed(item) for item in value])
    if NEEDS.objects and isinstance(value, dict) and "<number>" not in value:
        if "<flat>" in value:
            return value["<flat>"].view([axis.shape[0] for axis in value["axes"]])
        return None if "<none>" in value else {key: _unboxed(item) for key, item in value.items()}
    return value["<number>"].item() if isinstance(value, dict) else value


def _refilled(container, result):
    """Return the list or dict with the items of `result`, which a branch or loop has handed back in its place."""
    if container is not result:
        container.clear()
        (container.update if isinstance(container, dict) else container.extend)(result)
    return container


def _unbacked(size, least=0):
    """Return the size as one that export knows nothing of, so that it draws no conclusions from the example."""
    size = torch.scalar_tensor(size, dtype=torch.long).item()
    torch._check(size >= least)
    return size


def _forget_traces():
    """Drop Dynamo's traces of control-flow operators. Export keeps each comparison with one as a guard."""
    if torch.compiler.is_exporting() and not torch.compiler.is_dynamo_compiling():
        for operator in (torch.cond, torch.while_loop, torch._higher_order_ops.scan):
            for inner in getattr(operator, "__wrapped__", operator).__code__.co_consts:
                if hasattr(inner, "co_name"):
                    torch._dynamo.reset_code(inner)


def _linalg(name, *args, **kwargs):
    """Call that function of `torch.linalg`, with a check for failure that a branch or loop can hold."""
    if not torch.compiler.is_exporting():
        return getattr(torch.linalg, name)(*args, **kwargs)
    result, info = getattr(torch.linalg, name + "_ex")(*args, **kwargs)
    torch._check(info.abs().sum().item() == 0)
    return result
