"""Functions that register a class with pytree. A patch holds a copy, so they may use nothing but torch."""

# mypy: ignore-errors
import torch


def _register_attributes(cls, traced):
    """Let export take and return this class. The `traced` attributes are inputs or outputs, and the rest constants."""
    import copy
    import pickle

    def flatten_with_keys(instance):
        parts = {name: value for name, value in vars(instance).items() if value is not None}
        names = [name for name in parts if name in traced or isinstance(parts[name], torch.SymInt)]
        rest = copy.deepcopy(vars(instance) | dict.fromkeys(names))
        return [(torch.utils._pytree.GetAttrKey(name), parts[name]) for name in names], (names, rest)

    def flatten(instance):
        children, context = flatten_with_keys(instance)
        return [value for _, value in children], context

    def unflatten(values, context):
        instance = cls.__new__(cls)
        vars(instance).update(copy.deepcopy(context[1]), **dict(zip(context[0], values)))
        return instance

    torch.utils._pytree.register_pytree_node(
        cls,
        flatten,
        unflatten,
        serialized_type_name=f"{cls.__module__}.{cls.__qualname__}",
        to_dumpable_context=lambda context: pickle.dumps(context).hex(),
        from_dumpable_context=lambda text: pickle.loads(bytes.fromhex(text)),
        flatten_with_keys_fn=flatten_with_keys,
    )
    torch.fx._pytree.register_pytree_flatten_spec(cls, lambda instance, _: flatten(instance)[0])


def _register_items(cls):
    """Let export take and return this subclass of `dict`. Its attributes, unlike its items, are constants."""
    pytree = torch.utils._pytree

    def context(instance):
        return [list(instance), {k: x for k, x in getattr(instance, "__dict__", {}).items() if k not in instance}]

    def unflatten(values, context):
        instance = cls()
        instance.update(dict(zip(context[0], values)))
        getattr(instance, "__dict__", {}).update(context[1])
        return instance

    pytree.register_pytree_node(
        cls,
        lambda instance: (list(instance.values()), context(instance)),
        unflatten,
        serialized_type_name=f"{cls.__module__}.{cls.__qualname__}",
        flatten_with_keys_fn=lambda instance: (
            [(pytree.MappingKey(k), instance[k]) for k in instance],
            context(instance),
        ),
    )
    torch.fx._pytree.register_pytree_flatten_spec(cls, lambda instance, spec: [instance[k] for k in spec.context[0]])
