"""Functions that the branch patterns copy into the patched file. They may use nothing but torch."""

# mypy: ignore-errors
import torch

from autofix.patterns.regions.runtime import _fresh, _unbacked, _unboxed
from autofix.rewrite.toolkit import NEEDS


def _cond(test, if_true, if_false, *operands, written=0):
    """Run an `if` of which export keeps both branches."""
    if not torch.compiler.is_exporting():
        return (if_true if test else if_false)(*operands)
    if NEEDS.operands and NEEDS.numbers:
        traced = (torch.Tensor, torch.SymInt, torch.SymFloat, torch.SymBool, tuple, list, dict)
        traced += (bool, float) if torch.compiler.is_dynamo_compiling() else ()  # where symbols pass for these
        copies = [_fresh(operand) if isinstance(operand, traced) else None for operand in operands]
    elif NEEDS.operands:
        copies = [_fresh(operand) for operand in operands]
    elif NEEDS.numbers:
        return _unboxed(torch.cond(test, lambda: _fresh(if_true()), lambda: _fresh(if_false())))
    else:
        return torch.cond(test, lambda: _fresh(if_true()), lambda: _fresh(if_false()))
    if not NEEDS.numbers and not NEEDS.writes:
        return torch.cond(test, lambda: _fresh(if_true(*copies)), lambda: _fresh(if_false(*copies)))

    def run(branch):
        if NEEDS.numbers:
            inputs = [operand if copy is None else _unboxed(copy) for operand, copy in zip(operands, copies)]
        else:
            inputs = copies
        if not NEEDS.writes:
            return _fresh(branch(*inputs))
        # The branch may write to the first `written`. They come back flat, since torch.cond cannot merge their strides.
        changed = [tensor.clone() for tensor in inputs[:written]]
        return _fresh((branch(*changed, *inputs[written:]), [tensor.reshape(-1) for tensor in changed]))

    if not NEEDS.writes:
        return _unboxed(torch.cond(test, lambda: run(if_true), lambda: run(if_false)))
    result, updated = torch.cond(test, lambda: run(if_true), lambda: run(if_false))
    for tensor, value in zip(operands, updated):
        tensor.copy_(value.view(tensor.shape))
    return _unboxed(result) if NEEDS.numbers else result


def _flattened(value):
    """Flatten a branch's results, since torch.cond cannot merge strides that hold an unbacked size."""
    if isinstance(value, torch.Tensor) and value.dim() > 1:
        return {"<flat>": value.reshape(-1), "axes": [value.new_zeros(size) for size in value.shape]}
    return tuple([_flattened(item) for item in value]) if type(value) is tuple else value


def _with_flat_results(branch):
    return (lambda *inputs: _flattened(branch(*inputs))) if torch.compiler.is_exporting() else branch


def _with_unknown_sizes(branch, written=0):
    """Hide the example's sizes from a branch, so that tracing it puts no guard on the other branch's inputs."""

    def hide(tensor):
        if NEEDS.held and type(tensor) in (tuple, list):
            return type(tensor)([hide(item) for item in tensor])
        if NEEDS.held and not isinstance(tensor, torch.Tensor):
            return tensor
        for axis, size in enumerate(tensor.shape):
            if not torch.fx.experimental.symbolic_shapes.has_static_value(size):
                tensor = tensor.index_select(axis, torch.arange(_unbacked(size), device=tensor.device))
                if NEEDS.held and torch.fx.experimental.symbolic_shapes.statically_known_true(size >= 1):
                    torch._check(tensor.shape[axis] >= 1)
        return tensor

    def run(*inputs):
        hidden = hide(inputs) if NEEDS.held else [hide(x) if isinstance(x, torch.Tensor) else x for x in inputs]
        result = _flattened(branch(*hidden))
        if written:
            for tensor, copy in zip(inputs[:written], hidden):
                for axis, size in enumerate(tensor.shape):
                    copy = copy.index_select(axis, torch.arange(size, device=copy.device))
                tensor.copy_(copy)
        return result

    return run if torch.compiler.is_exporting() else branch


def _chosen(flag, first, second):
    if NEEDS.objects and (first is None or second is None):
        assert first is second, "both branches must give the same pytree structure"
        return None
    if NEEDS.objects and isinstance(first, dict):
        return type(first)(**{key: _chosen(flag, first[key], second[key]) for key in {**first, **second}})
    if isinstance(first, (tuple, list)):
        return type(first)([_chosen(flag, a, b) for a, b in zip(first, second, strict=True)])
    if NEEDS.numbers and not isinstance(first, torch.Tensor) and not isinstance(second, torch.Tensor):
        return torch.where(flag, _fresh(first)["<number>"], _fresh(second)["<number>"]).item()
    return torch.where(flag.to((first if isinstance(first, torch.Tensor) else second).device), first, second)


def _require_alike(first, second):
    """Make export fail if `where` would broadcast or promote the result of one branch."""
    if isinstance(first, (tuple, list, dict)):
        for key in first if isinstance(first, dict) else range(len(first)):
            _require_alike(first[key], second[key])
    is_known = torch.fx.experimental.symbolic_shapes.statically_known_true
    shapes = [each.shape if isinstance(each, torch.Tensor) else () for each in (first, second)]
    axes = [[is_known(size == 1) for size in shape] for shape in shapes]
    dtypes = {each.dtype for each in (first, second) if isinstance(each, torch.Tensor)}
    assert axes[0] == axes[1] and len(dtypes) < 2, "the branches differ in shape or dtype"


def _select(test, if_true, if_false, *operands, written=0, grown=0, broadcasts=False):
    """Run an `if` that export turns into both branches and a `where`."""
    if not torch.compiler.is_exporting():
        return (if_true if test else if_false)(*operands)
    flag = test.reshape(()).bool() if isinstance(test, torch.Tensor) else torch.scalar_tensor(test, dtype=torch.bool)
    if not NEEDS.writes and not NEEDS.optional:
        results = if_true(*operands), if_false(*operands)
    else:
        # A branch may write to the first `written` operands, and append to the `grown` lists after those.
        def run(branch, taken):
            inputs = [*[tensor.clone() for tensor in operands[:written]], *[[] for _ in range(grown)]]
            result = branch(*inputs, *operands[len(inputs) :])
            if NEEDS.optional:
                for target, items in zip(operands[written:], inputs[written:]):
                    target += [{"items": items, "if": taken}] if items else []
            return (result, inputs[:written]) if NEEDS.writes else result

        results = run(if_true, flag), run(if_false, ~flag)
    if NEEDS.alike and not (NEEDS.broadcasts and broadcasts):
        _require_alike(*results)
    if not NEEDS.writes:
        return _chosen(flag, *results)
    result, updated = _chosen(flag, *results)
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
    result = True
    for item in items:
        result = result & _any([item])
    return result


def _same_sizes(first, second):
    """`first == second` for tuples of sizes, without asking export for each pair's truth."""
    are_alike = any([isinstance(first, kind) and isinstance(second, kind) for kind in (tuple, list)])
    if not are_alike or len(first) != len(second):
        return False if are_alike else first == second

    def same(a, b):
        # Export learns from sizes that are numbers. Any other tensor compares in its dtype: a float32 may equal 0.1.
        if all([x.dtype == torch.long if torch.is_tensor(x) else isinstance(x, (int, torch.SymInt)) for x in (a, b)]):
            a, b = [x.item() if torch.is_tensor(x) else x for x in (a, b)]
        equal = b == a if torch.is_tensor(b) else a == b
        return equal.long().item() > 0 if torch.is_tensor(equal) else equal

    return _all([same(a, b) for a, b in zip(first, second)])


def _taken_as(outcome, test):
    """The test of a size; `outcome` where export does not know the size, since both sides give the same result."""
    is_known = torch.fx.experimental.symbolic_shapes.statically_known_true
    if not torch.compiler.is_exporting():
        return test
    return not is_known(torch.sym_not(test)) if outcome else is_known(test)


def _either(test, first, second):
    """Return `first if test else second` for whole numbers, with a range that export knows."""
    if not torch.compiler.is_exporting():
        return first if test else second
    if NEEDS.held and isinstance(second, (float, torch.SymFloat, torch.Tensor)):
        raise NotImplementedError("the number that stays is not an integer for every input")
    number = (second + (first - second) * torch.scalar_tensor(test, dtype=torch.bool).long()).item()
    torch._check(number >= torch.sym_min(first, second))
    torch._check(number <= torch.sym_max(first, second))
    return number


def _checked_as(outcome, test):
    """Return the test; under export `outcome`, with a check that it is so."""
    if not torch.compiler.is_exporting():
        return test
    flag = test if isinstance(test, torch.Tensor) else torch.scalar_tensor(test, dtype=torch.bool)
    torch._check(flag.long().item() == int(outcome))
    return outcome


def _picked(modules, index, name=None):
    """Return `modules[index]`. Under export, a function that runs them all and keeps that one's result.

    With `name`, the key is `name.format(index)`.
    """
    if not torch.compiler.is_exporting():
        return modules[index if name is None else name.format(index)]
    place = index if isinstance(index, torch.Tensor) else torch.scalar_tensor(index, dtype=torch.long)
    if NEEDS.keys and hasattr(modules, "keys"):
        if name is None:
            numbered = dict(modules)
        else:
            parts = [key[start:end] for key in modules for end in range(len(key) + 1) for start in range(end)]
            numbers = sorted({int(part) for part in parts if part.removeprefix("-").isdigit()})
            numbered = {each: modules[name.format(each)] for each in numbers if name.format(each) in modules}
        is_key = torch.stack([place == number for number in numbered]).long()
        torch._check(is_key.sum().item() > 0)
        modules, place = numbered.values(), is_key.argmax()

    def run(*args, **kwargs):
        results = [module(*args, **kwargs) for module in modules]
        assert all([each.dtype == results[0].dtype for each in results]), "the submodules give different dtypes"
        return torch.stack(results)[place.reshape(1)][0]

    return run


def _covering(shortcut, *counts):
    """Return a function that hands on a result, which export must see to be the empty `shortcut()` if a count is 0."""
    is_known = torch.fx.experimental.symbolic_shapes.statically_known_true
    counts = [count for count in counts if not is_known(count > 0)] if torch.compiler.is_exporting() else []
    empty = shortcut() if counts else None

    def checked(result):
        for count in counts:
            vanish = [[is_known(n == 0) or is_known(n == count) for n in x.shape] for x in (result, empty)]
            agree = [is_known(a == b) or (p and q) for a, b, p, q in zip(result.shape, empty.shape, *vanish)]
            is_alike = (result.dtype, result.device, result.dim()) == (empty.dtype, empty.device, empty.dim())
            assert is_alike and all(agree) and any(vanish[1]) and is_known(count >= 0), "the empty results may differ"
        return result

    return checked


def _maybe_zero(count):
    """Return the count, hidden from export, which would otherwise take it to exceed 1."""
    if not torch.compiler.is_exporting():
        return count
    assert torch.fx.experimental.symbolic_shapes.statically_known_true(count >= 0), "the count may be negative"
    return _unbacked(count)
