"""numpy's arithmetic, which numpy-to-torch copies into the patched file. It may use nothing but torch."""

# mypy: ignore-errors
import torch


def _whole_quotient(dividend, divisor):
    """`dividend // divisor` for integers. As in numpy, a divisor of 0 gives 0."""
    return torch.where(divisor == 0, 0, dividend // (divisor + (divisor == 0)))


def _whole_remainder(dividend, divisor):
    """`dividend % divisor` for integers. As in numpy, a divisor of 0 gives 0."""
    return torch.remainder(dividend, divisor + (divisor == 0))
