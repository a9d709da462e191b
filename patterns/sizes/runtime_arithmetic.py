"""Arithmetic on sizes that the patterns copy into the patched file. It may use nothing but torch."""

# mypy: ignore-errors
import torch


def _same_padding(size, stride, overlap):
    """Return the padding that gives `ceil(size / stride)` windows, each `overlap` longer than the stride."""
    amount = (size + stride - 1) // stride * stride - size + overlap
    return amount if overlap >= 0 else torch.sym_max(amount, 0)


def _by_distance(pick, first, second):
    """`max` or `min`. Of traced sizes, in a form of which decomposing does not keep just the example's side."""
    if not torch.compiler.is_exporting() or not all([isinstance(x, (int, torch.SymInt)) for x in (first, second)]):
        return pick(first, second)
    return (first + second + pick(-1, 1) * abs(first - second)) // 2


def _truncated(size, divisor):
    """`torch.div(size, divisor, rounding_mode="trunc")` as an integer. Export knows the signs of sizes."""
    return size // divisor if size * divisor >= 0 else -(-size // divisor)


def _float_quotient(number, divisor):
    """`number // divisor` for Python floats. Export would floor the rounded quotient, which may be one too large."""
    if not torch.compiler.is_exporting():
        return number // divisor
    number, divisor = [torch.scalar_tensor(each, dtype=torch.float64) for each in (number, divisor)]
    return (number // divisor).item()


def _float_scale(exponent):
    """`2**exponent` on its way to a float. Under export it is one already, since it may pass int64."""
    if not torch.compiler.is_exporting():
        return 2**exponent
    return (2.0 ** torch.scalar_tensor(exponent, dtype=torch.float64)).item()


def _isqrt(number):
    """`math.isqrt`. Past 2**52, the float root of a number just below a square is rounded up to a whole one."""
    number = torch.scalar_tensor(number, dtype=torch.long)
    root = number.double().sqrt().long()
    return (root - (root * root > number).long()).item()


def _eager_type(value):
    """`type(value)`, as it is in eager mode. Export traces with a subclass of `Tensor`."""
    if not torch.compiler.is_exporting() or type(value).__name__ != "FakeTensor":
        return type(value)
    return torch.nn.Parameter if isinstance(value, torch.nn.Parameter) else torch.Tensor


def _bisected(table, number, right=False):
    """`bisect_left` or `bisect_right`. As there, NaN comes before or after every entry."""
    if list(table) != sorted(table):
        raise ValueError("bisect needs a sorted list")
    is_float = isinstance(number, (float, torch.SymFloat))
    number = torch.scalar_tensor(number, dtype=torch.float64 if is_float else torch.long)
    passed = []
    for entry in table:
        # Python compares an integer with a float exactly. No number of this kind lies between `near` and the entry.
        near = float(entry) if is_float else int(min(max(entry, -(2**63)), 2**63 - 1))
        if right:
            passed.append(~(number < near if near >= entry else number <= near))
        else:
            passed.append(number > near if near <= entry else number >= near)
    return sum(passed, torch.zeros((), dtype=torch.long)).item()
