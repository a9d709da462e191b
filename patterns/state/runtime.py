"""Functions that the state patterns copy into the patched file. They may use nothing but torch."""

# mypy: ignore-errors
import torch


def _store(module, name, value):
    """`setattr`. Under export the value lasts for the trace only, and is no buffer mutation."""
    if torch.compiler.is_exporting():
        (module._buffers if name in module._buffers else vars(module))[name] = value
    elif getattr(module, name, None) is not value:
        setattr(module, name, value)


def _cache_key(key):
    """Traced sizes cannot be hashed, but their expressions can."""
    return repr(key) if torch.compiler.is_exporting() else key


def _unless_exporting(store, *args, **kwargs):
    """A store into a cache, which the exported program does without."""
    if not torch.compiler.is_exporting():
        store(*args, **kwargs)


def _converted(module, method, *args, **kwargs):
    """`module.to(...)` and its kin. Export cannot convert a module, so it must already be as asked."""
    if not torch.compiler.is_exporting():
        return getattr(module, method)(*args, **kwargs)
    for tensor in (*module.parameters(), *module.buffers()):
        converted = getattr(tensor, method)(*args, **kwargs)
        keeps_dtype = converted.dtype == tensor.dtype or not (tensor.is_floating_point() or method == "type")
        assert keeps_dtype and converted.device == tensor.device, "convert the module before exporting it"
    return module
