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
    """Traced sizes cannot be hashed, but their expressions can. Other parts stay, since two may print alike."""
    if torch.compiler.is_exporting() and isinstance(key, tuple):
        return tuple([_cache_key(part) for part in key])
    is_number = isinstance(key, (int, float, torch.SymInt, torch.SymFloat, torch.SymBool))
    return (int, repr(key)) if torch.compiler.is_exporting() and is_number else key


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


def _stateless(module, *paths):
    """Return `call` and the values of these attributes. `result, values = call(name, values, ...)` calls `module.name`.

    Under export only `values` holds them, until they are put back. None stands for the values that they have now.
    """
    places = [(module.get_submodule(path.rpartition(".")[0]), path.rpartition(".")[2]) for path in paths]

    def held():
        return tuple([getattr(*place, None) for place in places])

    def run(name, _, /, *args, **kwargs):
        owner, _, name = name.rpartition(".")
        return getattr(module.get_submodule(owner), name)(*args, **kwargs), held()

    if not torch.compiler.is_exporting():
        return run, held()
    first, missing = held(), [path for path, place in zip(paths, places) if not hasattr(*place)]

    def take_away():
        for owner, name in places:
            _store(owner, name, None)
            vars(owner)[name] = NotImplemented  # any other use of it fails

    take_away()
    tables = [table for part in module.modules() for table in (vars(part), part._buffers, part._parameters)]
    slots = [(table, key) for table in tables for key in table if isinstance(table[key], torch.Tensor)]
    weights = [table[key] for table, key in slots]

    def contents():
        return [{k: (id(x), isinstance(x, (list, dict, set)) and len(x)) for k, x in each.items()} for each in tables]

    @torch.compiler.allow_in_graph  # Dynamo, which refuses the stores, does not look inside
    def pure(name, values, weights, args, kwargs):
        before, saved = contents(), [table[key] for table, key in slots]
        for (table, key), weight in zip(slots, weights):
            table[key] = weight
        for path, (owner, key), value in zip(paths, places, values):
            del vars(owner)[key]
            if value is not None or path not in missing:
                _store(owner, key, value)
        result = run(name, None, *args, **kwargs)
        take_away()
        for (table, key), weight, own in zip(slots, weights, saved):
            table[key] = own if table[key] is weight else table[key]
        assert contents() == before, f"{name} changes more than {paths}"
        return result

    pure.__module__ = type(module).__module__  # fx needs one, also for code that was loaded from text
    return lambda name, values, /, *args, **kwargs: pure(name, values or first, weights, args, kwargs), first


def _put_back(module, values, *paths):
    """Give the attributes that `_stateless` took their last values."""
    for path, value in zip(paths, values) if torch.compiler.is_exporting() else ():
        owner, _, name = path.rpartition(".")
        del vars(module.get_submodule(owner))[name]
        _store(module.get_submodule(owner), name, value)
