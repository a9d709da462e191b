"""Forms of torch's layers that the operator patterns copy into the patched file. They may use nothing but torch."""

# mypy: ignore-errors
import torch

from autofix.patterns.operators.runtime import _cosine_similarity


def _spelled_out(layer, *forms):
    """Return the layer. Under export each form stands in for the layers that it knows, also in a `Sequential`."""

    def call(input, *others):
        if type(layer) is torch.nn.Sequential:
            for each in layer:
                input = _spelled_out(each, *forms)(input)
            return input
        for form in forms:
            result = form(layer, input, *others)
            if result is not None:
                return result
        return layer(input, *others)

    # A hook may be there for one call only, and no form would run it.
    has_hooks = getattr(layer, "_forward_hooks", None) or getattr(layer, "_forward_pre_hooks", None)
    return call if torch.compiler.is_exporting() and not has_hooks else layer


def _normalised(input, mean, variance, weight, bias, eps):
    """Normalise an input that may have no entries. The last axis of the statistics is that of the channels."""
    wide, spread = torch.promote_types(input.dtype, torch.float32), (..., *[None] * (input.dim() - 2))
    scale = (variance.to(wide) + eps).rsqrt() * (1 if weight is None else weight)
    result = (input - mean.to(wide)[spread]) * scale[spread]
    result = (result if bias is None else result + bias[spread]).to(input.dtype)
    # torch's batch norm keeps channels last. The strides decide whether a later `reshape` is a view.
    strides, is_known = input.movedim(1, -1).stride(), torch.fx.experimental.symbolic_shapes.statically_known_true
    is_last = mean.dim() == 1 and input.dim() > 3 and all([is_known(a >= b) for a, b in zip(strides, strides[1:])])
    return result.movedim(1, -1).contiguous().movedim(-1, 1) if is_last else result.contiguous()


def _batch_norm(input, running_mean, running_var, weight=None, bias=None, training=False, momentum=0.1, eps=1e-5):
    """`batch_norm`, which asks whether its input is empty."""
    if training or not torch.compiler.is_exporting():
        return torch.nn.functional.batch_norm(input, running_mean, running_var, weight, bias, training, momentum, eps)
    return _normalised(input, running_mean, running_var, weight, bias, eps)


def _batch_normed(layer, input):
    """Return `layer(input)` for batch normalisation with stored statistics, and None for any other layer."""
    kinds = torch.nn.BatchNorm1d, torch.nn.BatchNorm2d, torch.nn.BatchNorm3d, torch.nn.SyncBatchNorm
    if type(layer) not in kinds or layer.training or layer.running_mean is None:
        return None
    layer._check_input_dim(input)
    return _normalised(input, layer.running_mean, layer.running_var, layer.weight, layer.bias, layer.eps)


def _instance_normed(layer, input):
    """Return `layer(input)` for instance normalisation of a batch, and None for any other layer."""
    kinds = {3: torch.nn.InstanceNorm1d, 4: torch.nn.InstanceNorm2d, 5: torch.nn.InstanceNorm3d}
    if type(layer) is not kinds.get(input.dim()) or layer.running_mean is not None:
        return None
    entries = input.flatten(2).to(torch.promote_types(input.dtype, torch.float32))
    torch._check(entries.shape[2] != 1)
    mean = entries.mean(2)
    return _normalised(input, mean, (entries - mean[..., None]).square().mean(2), layer.weight, layer.bias, layer.eps)


def _bilinear(input1, input2, weight, bias=None):
    """`bilinear`, which asks whether there are any rows."""
    if not torch.compiler.is_exporting():
        return torch.nn.functional.bilinear(input1, input2, weight, bias)
    mixed = torch.nn.functional.linear(input1, weight.transpose(1, 2).flatten(0, 1))
    result = (mixed.unflatten(-1, weight.shape[::2]) * input2.unsqueeze(-2)).sum(-1)
    return result if bias is None else result + bias


def _bilinear_layer(layer, *inputs):
    return _bilinear(*inputs, layer.weight, layer.bias) if type(layer) is torch.nn.Bilinear else None


def _cosine_layer(layer, *inputs):
    return _cosine_similarity(*inputs, layer.dim, layer.eps) if type(layer) is torch.nn.CosineSimilarity else None
