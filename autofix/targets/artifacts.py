"""Loads a file that was made by any means, as a function like the model."""

from __future__ import annotations

import zipfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram

from autofix.errors import InputError, raise_shortage
from autofix.inputs.sample import Sample
from autofix.targets import find_target
from autofix.targets.base import Target, tensor_outputs
from autofix.targets.executorch import method_of
from autofix.targets.names import identifier
from autofix.targets.onnx import run_session, session_of
from autofix.torch_private import load_package, tree_leaves, tree_map_only
from autofix.torch_private.causes import summary

SUFFIXES = {".onnx": "onnx", ".pt2": "export", ".pte": "executorch"}


@dataclass(frozen=True)
class Artifact:
    title: str
    target: Target
    run: Callable[..., Any]


def load_artifact(
    source: Path | ExportedProgram, example: Sample, names: Sequence[str], input_names: Sequence[str], like: Any
) -> Artifact:
    """`names` are those of the example's leaves, `input_names` the script's own, and `like` the original's result."""
    if isinstance(source, ExportedProgram):
        return Artifact("the program", find_target("export"), source.module())
    if source.suffix not in SUFFIXES:
        raise InputError(f"{source} is no file that autofix can run; give a {', '.join(SUFFIXES)} file")
    if not source.is_file():
        raise InputError(f"there is no file {source}")
    target = find_target(SUFFIXES[source.suffix])
    target.require()
    try:
        if source.suffix == ".pt2":
            return Artifact(source.name, target, _from_pt2(source))
        flat = (
            _from_onnx(source, example, names, input_names) if target.name == "onnx" else method_of(source.read_bytes())
        )
    except InputError:
        raise
    except Exception as error:
        raise_shortage(error)
        raise InputError(f"{source} cannot be loaded: {summary(error)}") from None
    wanted = sum(leaf is not None for leaf in tree_leaves(like))

    def run(*args: Any, **kwargs: Any) -> Any:
        outputs = [each for each in flat(tree_leaves((args, kwargs))) if each is not None]
        if len(outputs) != wanted:
            raise ValueError(
                f"the file has {len(outputs)} outputs, and the model {wanted}; `outputs` picks among those"
            )
        return tensor_outputs(outputs, like)

    return Artifact(source.name, target, run)


def _from_pt2(path: Path) -> Callable[..., Any]:
    with zipfile.ZipFile(path) as archive:
        if not any("/aotinductor/" in name for name in archive.namelist()):
            return torch.export.load(path).module()
    package = load_package(str(path))

    def run(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = tree_map_only(torch.Tensor, torch.Tensor.contiguous, (args, kwargs))
        return package(*args, **kwargs)

    return run


def _from_onnx(
    path: Path, example: Sample, names: Sequence[str], input_names: Sequence[str]
) -> Callable[[list[Any]], Any]:
    """Match the file's inputs to the model's by name, and failing that by their order."""
    session, leaves = session_of(path), example.leaves
    slots = [slot.name for slot in session.get_inputs()]
    tensors = [index for index, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]
    known = {identifier(name): index for index, name in enumerate(names)}
    known |= {identifier(name): index for name, index in zip(input_names, tensors)}
    if all(identifier(slot) in known for slot in slots):
        places = [known[identifier(slot)] for slot in slots]
    elif len(slots) == len(tensors):
        places = tensors
    else:
        own = ", ".join(names[index] for index in tensors)
        raise InputError(
            f"{path} takes {', '.join(slots)}, which match the model's {own} neither by name nor in number"
        )
    return lambda given: run_session(session, {slot: given[place] for slot, place in zip(slots, places)})
