"""Linear systems by elimination, for back ends that lack them. They may use nothing but torch."""

# mypy: ignore-errors
import torch


def _for_each_row(step, rows):
    """Apply `step(k, place, rows)` for each `k`. `place` is the column of row numbers. A large matrix takes a loop."""
    size = rows.shape[-2]
    place = torch.arange(size, device=rows.device)[:, None]
    if torch.fx.experimental.symbolic_shapes.has_static_value(size) and size <= 8:
        for k in place:
            rows = step(k, place, rows)
        return rows

    def body(k, flat):
        return k + 1, step(k, place, flat.view(shape)).reshape(-1)

    shape, first = rows.shape, (place.new_zeros(1), rows.reshape(-1).clone())
    return torch.while_loop(lambda k, _: k.sum() < place.shape[0], body, first)[1].view(shape)


def _eliminated(rows):
    """Make the first columns upper triangular, with partial pivoting. The determinant stays the same."""

    def step(k, place, rows):
        best = torch.where(place >= k, rows.index_select(-1, k).abs(), -1).argmax(-2, keepdim=True)
        pivot = rows.gather(-2, best.expand(*rows.shape[:-2], 1, rows.shape[-1]))
        rows = torch.where(place == k, pivot, torch.where(place == best, -rows.index_select(-2, k), rows))
        head = pivot.index_select(-1, k)
        return torch.where((place > k) & (head != 0), rows - rows.index_select(-1, k) / head * pivot, rows)

    return _for_each_row(step, rows)


def _substituted(triangle, right, upper):
    """Solve a triangular system, one unknown at a time."""

    def step(k, place, rows):
        k = place.shape[0] - 1 - k if upper else k
        column = triangle.index_select(-1, k)
        solved = rows.index_select(-2, k) / column.index_select(-2, k)
        rest = torch.where(place < k if upper else place > k, rows - column * solved, rows)
        return torch.where(place == k, solved, rest)

    batch = torch.broadcast_shapes(triangle.shape[:-2], right.shape[:-2])
    return _for_each_row(step, right.expand(*batch, -1, -1))


def _solve(A, B, *, left=True):
    """Return `torch.linalg.solve`, by elimination under export."""
    if not torch.compiler.is_exporting():
        return torch.linalg.solve(A, B, left=left)
    if not left:
        return _solve(A.mT, B.mT).mT
    if B.dim() == 1 or (B.dim() == A.dim() - 1 and B.shape == A.shape[:-1]):
        return _solve(A, B[..., None].expand(*A.shape[:-1], 1))[..., 0]
    batch, size = torch.broadcast_shapes(A.shape[:-2], B.shape[:-2]), A.shape[-1]
    rows = _eliminated(torch.cat([A.expand(*batch, -1, -1), B.expand(*batch, -1, -1)], -1))
    return _substituted(rows[..., :size].contiguous(), rows[..., size:], True)


def _inverse(A):
    """Return `torch.linalg.inv`, by elimination under export."""
    if not torch.compiler.is_exporting():
        return torch.linalg.inv(A)
    return _solve(A, torch.eye(A.shape[-1], dtype=A.dtype, device=A.device).expand_as(A))


def _slogdet(A):
    """Return `torch.linalg.slogdet`, by elimination under export."""
    if not torch.compiler.is_exporting():
        return torch.linalg.slogdet(A)
    diagonal = _eliminated(A).diagonal(dim1=-2, dim2=-1)
    sign = (diagonal > 0).to(A.dtype) - (diagonal < 0).to(A.dtype)
    return torch.return_types.linalg_slogdet((sign.prod(-1), diagonal.abs().log().sum(-1)))


def _cholesky(input, upper=False):
    """Return `torch.linalg.cholesky`, one column at a time under export."""
    if not torch.compiler.is_exporting():
        return torch.linalg.cholesky(input, upper=upper)

    def step(k, place, rows):
        column = rows.index_select(-1, k)
        column = column / column.index_select(-2, k).sqrt()
        rest = torch.where(place.t() > k, rows - column * column.transpose(-1, -2), rows)
        return torch.where(place.t() == k, column, rest)

    return _for_each_row(step, input.mT).tril().mT if upper else _for_each_row(step, input).tril()


def _solve_triangular(A, B, *, upper, left=True, unitriangular=False):
    """Return `torch.linalg.solve_triangular`, by substitution under export."""
    if not torch.compiler.is_exporting():
        return torch.linalg.solve_triangular(A, B, upper=upper, left=left, unitriangular=unitriangular)
    if unitriangular:
        A = A.masked_fill(torch.eye(A.shape[-1], device=A.device) > 0, 1)
    return _substituted(A, B, upper) if left else _substituted(A.mT, B.mT, not upper).mT


def _cholesky_solve(input, input2, upper=False):
    """Return `torch.cholesky_solve`, by substitution under export."""
    if not torch.compiler.is_exporting():
        return torch.cholesky_solve(input, input2, upper)
    lower = input2.mT if upper else input2
    return _substituted(lower.mT, _substituted(lower, input, False), True)


def _cholesky_inverse(input, upper=False):
    """Return `torch.cholesky_inverse`, by substitution under export."""
    if not torch.compiler.is_exporting():
        return torch.cholesky_inverse(input, upper)
    return _cholesky_solve(torch.eye(input.shape[-1], dtype=input.dtype, device=input.device), input, upper)
