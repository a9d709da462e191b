"""Names for a program's results, for back ends that keep no structure."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import Any

from torch.export import ExportedProgram

from autofix.objects.registry import is_registered
from autofix.torch_private import TreeSpec, keystr, tree_flatten_with_path


def identifier(path: str) -> str:
    return re.sub(r"\W+", "_", path).strip("_").lower()


def tensor_names(program: ExportedProgram, inputs: Sequence[str] = (), outputs: Sequence[str] = ()) -> dict[str, Any]:
    """Return `input_names` and `output_names` for ONNX, if the results hold objects or state.

    A result that is fed back is `next_` and its input's name. The caller has chosen the first `inputs` and `outputs`.
    """
    signature, (taken, returned) = program.graph_signature, program.call_spec
    arguments = [each.arg for each in signature.input_specs if each.kind.name == "USER_INPUT"]
    kept = [each.name for each in arguments if type(each).__name__ != "ConstantArgument"]
    state = dict(zip(taken.child(1).context, taken.child(1).children())).get("state")
    unused = [
        (start, node)
        for start, node in _nodes(taken)
        if is_registered(node.type) or (node is state and node.type is dict)
    ]
    renamed, fed = dict(zip(kept, inputs)), dict[int, str]()
    for start, node in _nodes(returned):
        found = next((each for each in unused if each[1] == node), None)
        if found and start not in fed:
            unused = [each for each in unused if not found[0] <= each[0] < found[0] + node.num_leaves]
            fed |= {start + step: arguments[found[0] + step].name for step in range(node.num_leaves)}
    if not fed and not any(is_registered(node.type) for _, node in _nodes(returned)):
        return {}
    results = [each.arg for each in signature.output_specs if each.kind.name == "USER_OUTPUT"]
    names = []
    for path, index in tree_flatten_with_path(returned.unflatten(range(returned.num_leaves)))[0]:
        own = identifier(keystr(path))
        own = own if own[:1].isalpha() and own not in (*kept, *inputs) else f"output_{own}".rstrip("_")
        if getattr(results[index], "value", 0) is not None:
            names.append(f"next_{renamed.get(fed[index], fed[index])}" if index in fed else own)
    found_names = {"output_names": [*outputs, *names[len(outputs) :]]}
    # The exporter adds `_orig` to an input that is also a result, unless the call names it.
    is_passed_on = any(getattr(each, "name", "") in kept for each in results)
    return found_names | ({"input_names": [*inputs, *kept[len(inputs) :]]} if is_passed_on else {})


def _nodes(spec: TreeSpec, start: int = 0) -> Iterator[tuple[int, TreeSpec]]:
    """Yield each node that has leaves, outer ones first, with the index of its first leaf."""
    if spec.num_leaves and not spec.is_leaf():
        yield start, spec
        for child in spec.children():
            yield from _nodes(child, start)
            start += child.num_leaves
