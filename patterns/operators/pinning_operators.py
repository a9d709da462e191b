from __future__ import annotations

import ast
from collections.abc import Iterator
from typing import Any

import torch

from autofix.analysis.names import argument
from autofix.patterns.integers.signs import definition, is_never_negative
from autofix.patterns.operators import runtime as operators
from autofix.patterns.operators import runtime_layers
from autofix.patterns.operators.layers import calls_layer, spell_layers
from autofix.patterns.sizes import runtime
from autofix.rewrite.edit import Edit
from autofix.rewrite.pattern import Example, Pattern
from autofix.rewrite.site import Site

_FORMS: dict[Any, Any] = {
    torch.as_tensor: runtime._as_tensor,
    torch.linspace: runtime._linspace,
    torch.hann_window: operators._hann_window,
    torch.nn.functional.one_hot: runtime._one_hot,
    torch.take_along_dim: runtime._take_along_dim,
    torch.triu_indices: operators._triu_indices,
    torch.tril_indices: operators._tril_indices,
    torch.combinations: operators._combinations,
    torch.hamming_window: operators._hamming_window,
    torch.blackman_window: operators._blackman_window,
    torch.bartlett_window: operators._bartlett_window,
    torch.logspace: operators._logspace,
    torch.fft.rfftfreq: operators._rfftfreq,
    torch.fft.fftfreq: operators._fftfreq,
    torch.nn.functional.affine_grid: operators._affine_grid,
    torch.cdist: operators._cdist,
    torch.cosine_similarity: operators._cosine_similarity,
    torch.nn.functional.bilinear: runtime_layers._bilinear,
    torch.linalg.multi_dot: operators._multi_dot,
    torch.cov: operators._cov,
    torch.unravel_index: operators._unravel_index,
}
_LAYERS: dict[type, Any] = {
    torch.nn.Bilinear: runtime_layers._bilinear_layer,
    torch.nn.CosineSimilarity: runtime_layers._cosine_layer,
}
_METHODS: dict[str, Any] = {
    "fill_diagonal_": operators._fill_diagonal_,
    "take_along_dim": runtime._take_along_dim,
    "roll": operators._roll,
    "diff": operators._diff,
    "cummax": operators._running_extreme,
    "cummin": operators._running_extreme,
    "logsumexp": operators._logsumexp,
    "chunk": operators._chunk,
    "tensor_split": operators._tensor_split,
}


class PinningOperators(Pattern):
    """`linspace`, `one_hot`, `as_tensor` and others that pin their sizes are spelled out under export.

    That also covers the window functions, `logspace`, `fftfreq`, `triu_indices`, `combinations`, `take_along_dim`,
    `unravel_index`, `affine_grid`, `cdist`, `cosine_similarity`, `cov`, `multi_dot`, `fill_diagonal_`, `roll`, `diff`,
    `logsumexp`, `cummax`, `cummin`, `chunk`, `tensor_split`, `bilinear`, `rfft` and its kin with a length, and the
    layers `Bilinear` and `CosineSimilarity`. Eager mode calls torch's own.

    Why it is right: each form is the operator's documented formula, written with operators that keep a size symbolic.
    A short axis gives fewer chunks than are asked for. Unless the code unpacks them all, or export knows the axis to be
    long enough, that makes the verdict `inconclusive`.
    """

    name = "pinning-operators"
    rank = 155
    examples = (
        Example(
            """
            def forward(self, x):
                return x * torch.linspace(0, 1, x.shape[0])[:, None]
            """,
            "torch.randn(5, 4)",
            "({0: n},)",
        ),
        Example(
            """
            def forward(self, x):
                best = torch.take_along_dim(x, x.sum(1, keepdim=True).argsort(0), dim=0)
                return best * torch.hann_window(len(x))[:, None], F.one_hot(x.argmax(0), x.shape[0])
            """,
            "torch.randn(5, 4)",
            "({0: n},)",
        ),
        Example(
            """
            def forward(self, x):
                return x * torch.linspace(0, 1, x.shape[1])
            """,
            "torch.randn(5, 4)",
            "({0: n},)",
            matches=False,
        ),
    )
    after = """
        def forward(self, x):
            return x * _linspace(0, 1, x.shape[0])[:, None]
        """

    def rewrite(self, site: Site) -> Iterator[Edit]:
        for call in site.nearby(ast.Call):
            if site.node is not call and site.frame.column is not None:
                continue
            edit = site.edit(f"`{ast.unparse(call.func)}` is spelled out under export")
            for function in (each for each in _FORMS if site.calls(call, each)):
                # With its twins, since each would cost an export.
                for twin in (each for each in site.everywhere(ast.Call) if site.calls(each, function)):
                    if twin is call or not all(map(site.facts.is_static, twin.args)):
                        form = operators._open_one_hot if _may_infer_classes(site, twin) else _FORMS[function]
                        edit.replace(twin.func, site.helper(form))
                yield edit
            for kind, form in _LAYERS.items():
                if not call.keywords and calls_layer(site, call, [kind], form):
                    yield spell_layers(site, edit, [call], [kind], form)
            if _resizes(site, call):
                for twin in (each for each in site.everywhere(ast.Call) if _resizes(site, each)):
                    edit.replace(twin.func, site.helper(operators._fft))
                    edit.insert_at(twin.args[0], f"{site.code(twin.func)}, ")
                yield edit
            if operation := site.operation(call, *_METHODS):
                operands = [*map(site.code, operation.args), *map(ast.unparse, operation.keywords)]
                form = _METHODS[name := ast.unparse(operation.func)]
                operands = [f'"{name}"', *operands] if form is operators._running_extreme else operands
                if form is operators._chunk and not _ignores_spare_chunks(site, call):
                    shown = f"{site.helper(operators._all_chunks)}({', '.join(operands)})"
                    yield site.edit(edit.summary).replace(call, shown)
                    edit.doubts.append(f"`{ast.unparse(call)}` gives fewer chunks at some sizes; the program does not")
                yield edit.replace(call, f"{site.helper(form)}({', '.join(operands)})")


def _resizes(site: Site, call: ast.Call) -> bool:
    """Tell whether it is a Fourier transform of a dynamic length."""
    if not site.calls(call, torch.fft.fft, torch.fft.ifft, torch.fft.rfft, torch.fft.irfft) or not argument(call, 0):
        return False
    length = argument(call, 1, "n")
    is_dynamic = length is not None and site.facts.is_a(length, int) and not site.facts.is_static(length)
    return is_dynamic and not argument(call, 4, "out")


def _may_infer_classes(site: Site, call: ast.Call) -> bool:
    """Tell whether it is a `one_hot` whose number of classes the data may make -1."""
    count = argument(call, 1, "num_classes") if site.calls(call, torch.nn.functional.one_hot) else None
    if count is None or not (site.facts.is_tensor(count) or site.facts.follows_data(count)):
        return False
    return not is_never_negative(site, count, lambda each: definition(site, each))


def _ignores_spare_chunks(site: Site, call: ast.Call) -> bool:
    """Tell whether the original raises where a chunk that is read does not exist."""
    match site.parents[call]:
        case ast.Assign([ast.Tuple(targets) | ast.List(targets)]):
            count = argument(site.operation(call, "chunk") or call, 1, "chunks")
            is_fixed = not any(isinstance(each, ast.Starred) for each in targets)
            return is_fixed and count is not None and site.facts.constant(count) == len(targets)
        case ast.Subscript(_, ast.Constant(int())):
            return True
    return False
