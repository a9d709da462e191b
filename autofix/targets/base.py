"""What a back end accepts, and how a program is run on it."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.export import ExportedProgram

from autofix.errors import InputError, error_chain, first_sentences, raise_shortage
from autofix.inputs.sample import Sample
from autofix.torch_private import is_unbacked, symbolic, tree_flatten, tree_leaves, tree_map_only, tree_unflatten

LOOP, COND = "a loop operator", "torch.cond"
REPEATS = "`repeat_interleave` by a tensor"
LOOP_OPERATORS = ("while_loop", "scan", "map_impl")


class Rejected(Exception):
    def __init__(self, node: torch.fx.Node | None, reason: str) -> None:
        super().__init__(reason)
        self.node = node


@dataclass(frozen=True)
class Exported:
    """A program, with what it was made from."""

    program: ExportedProgram
    lowered: ExportedProgram
    example: Sample
    spec: Any
    build: Callable[[], nn.Module]
    """Makes a copy of the module to keep."""
    for_export: Callable[[], contextlib.AbstractContextManager[nn.Module]]
    """Lends a copy of the module for one export."""


@dataclass(frozen=True)
class Deployed:
    """A program on its back end."""

    run: Callable[..., Any]
    """Has the model's signature."""
    save: Callable[[Path], Any]
    """Writes what `run` runs to this file, and perhaps others beside it, without example data or absolute paths."""
    product: Any = None
    """What the back end's own export call returns."""
    notes: tuple[str, ...] = ()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.run(*args, **kwargs)


class Target:
    """Plain `torch.export`: the decomposed program, run by torch."""

    name = "export"
    title = "torch.export"
    suffix: str | None = ".pt2"
    """Of the file that `--save` writes."""
    packages: dict[str, str] = {}
    """The modules that it imports, and the distributions that hold them."""
    keeps_effects = True
    """Whether the loaded program writes to its inputs as the model does. If not, it is run beside torch's own."""
    keeps_checks = True
    """Whether the loaded program raises where a `torch._check` fails."""
    keeps_state = True
    """Whether it keeps what it writes to buffers for the next call."""
    lacks: tuple[str, ...] = ()
    """Patterns that would emit one of these are passed over."""
    dislikes: tuple[str, ...] = ()
    """Patterns that would emit one of these come last."""
    tracing_test = "torch.compiler.is_exporting()"
    """How a patch tells tracing from eager mode."""
    needs_lowered = True
    """False if only its own decompositions must succeed, and not torch's default ones."""
    keeps_size_one = False
    """Whether its own export keeps an axis dynamic that is 1 in the example."""
    runs_on_cpu = False
    """Whether the back end is run on the CPU, wherever the model is."""
    respells = False
    """Whether generated code goes through `respell`."""

    def require(self) -> None:
        """Raise InputError if the back end is not installed."""
        if missing := [name for name in self.packages if not importlib.util.find_spec(name)]:
            raise InputError(f"target {self.name} needs {missing[0]}: pip install {' '.join(self.packages.values())}")

    def exporting(self) -> contextlib.AbstractContextManager[Any]:
        """Return the context in which its own export call would trace the model."""
        return contextlib.nullcontext()

    def deploy(self, exported: Exported) -> Deployed:
        """Raises Rejected."""
        return self.load(exported.program, exported.lowered)

    def load(self, exported: ExportedProgram, lowered: ExportedProgram) -> Deployed:
        module = functools.cache(lowered.module)
        return Deployed(lambda *args, **kwargs: module()(*args, **kwargs), functools.partial(_save, exported), exported)

    def close(self) -> None:
        """Undo what loading left behind in the process."""

    def objection(self, node: torch.fx.Node) -> str | None:
        """What the back end is known not to take in this node."""
        return LOOP if LOOP in self.lacks and operator_of(node) in LOOP_OPERATORS else None

    def difference(self, node: torch.fx.Node, raises: bool) -> str | None:
        """Return how the back end is known to raise, or else to miscompute, at this node on some values."""
        return None

    def rare_difference(self, node: torch.fx.Node) -> str | None:
        """Return how it may miscompute at this node. That is a doubt even if every input drawn agrees."""
        return None

    def screen(self, lowered: ExportedProgram) -> None:
        for node in all_nodes(lowered):
            if reason := self.objection(node):
                raise Rejected(node, f"{self.title} does not take {reason}")

    def rejection(self, error: Exception, *programs: ExportedProgram) -> Rejected:
        """The back end's own error, with the node that it names or else one that it is known not to take."""
        raise_shortage(error)
        chain = error_chain(error)
        nodes = [node for program in programs for node in all_nodes(program) if node.op == "call_function"]
        text = " ".join(str(link)[:2000] for link in chain[::-1])
        named = re.findall(r"(?:aten(?:\.|::)|\[')(\w+)", text)
        suspects = [node for name in named[:1] for node in nodes if operator_of(node) == name]
        node = next(iter([*filter(self.objection, suspects), *suspects, *filter(self.objection, nodes)]), None)
        cause = first_sentences((str(chain[-1]).strip().splitlines() or [type(chain[-1]).__name__])[0])
        return Rejected(node, f"{self.title} rejects the program: {cause}")

    def respell(self, node: torch.fx.Node, args: Any, kwargs: dict[str, Any]) -> Any:
        """In generated code: the node's result by other operations, or None to keep it."""

    def before_padding(self) -> Target:
        """What a program must satisfy when the padding pass is still to come."""
        return Target()

    def describe(self) -> str:
        return "the decomposed torch.export program"

    def notes(self, lowered: ExportedProgram) -> list[str]:
        return []


def _save(program: ExportedProgram, path: Path) -> None:
    with anonymous(program), path.open("wb") as file:
        torch.export.save(program, file)


@contextlib.contextmanager
def anonymous(program: ExportedProgram) -> Iterator[None]:
    """Hide the example's values, and the stack traces with their paths. The input checks need the example's layout."""
    example = program.example_inputs
    stacks = {node: node.meta.pop("stack_trace") for node in all_nodes(program) if "stack_trace" in node.meta}
    program.example_inputs = tree_map_only(torch.Tensor, torch.zeros_like, example)
    try:
        yield
    finally:
        program.example_inputs = example
        for node, stack in stacks.items():
            node.meta["stack_trace"] = stack


def all_nodes(program: ExportedProgram) -> Iterator[torch.fx.Node]:
    for module in program.graph_module.modules():
        if isinstance(module, torch.fx.GraphModule):
            yield from module.graph.nodes


def operator_of(node: torch.fx.Node) -> str:
    return str(getattr(node.target, "__name__", "")).partition(".")[0]


def operands_of(node: Any, name: str) -> tuple[Any, ...]:
    """Return the arguments of a node of that operator, and none for anything else."""
    return node.args if isinstance(node, torch.fx.Node) and operator_of(node) == name else ()


def graph_of(body: Any) -> Any:
    """Return the graph of the branch or loop body that this operand names."""
    return body.graph.owning_module.get_submodule(body.target).graph


def value_of(operand: Any) -> Any:
    return operand.meta.get("val") if isinstance(operand, torch.fx.Node) else operand


def is_from_data(number: Any) -> bool:
    return any(map(is_unbacked, getattr(symbolic(number), "free_symbols", ())))


def with_signature(exported: ExportedProgram, run: Callable[[list[Any]], Sequence[Any]]) -> Callable[..., Any]:
    """A back end's function of flat inputs, which leaves None out of its results, as a function like the model."""
    results = [spec.arg for spec in exported.graph_signature.output_specs if spec.kind.name == "USER_OUTPUT"]
    present = [each for each in results if getattr(each, "value", 0) is not None]

    def call(*args: Any, **kwargs: Any) -> Any:
        outputs = iter([each for each in run(tree_leaves((args, kwargs))) if each is not None][-len(present) :])
        flat = [_restored(next(outputs), each) if each in present else None for each in results]
        return tree_unflatten(flat, exported.call_spec.out_spec)

    return call


def tensor_outputs(outputs: Sequence[Any], like: Any) -> Any:
    """Return a file's flat outputs in the structure of the original's result."""
    leaves, structure = tree_flatten(like)
    pending = list(map(torch.as_tensor, outputs))[::-1]
    restored = [x if x is None else pending.pop() if torch.is_tensor(x) else pending.pop().item() for x in leaves]
    return tree_unflatten(restored, structure)


def _restored(output: Any, spec: Any) -> Any:
    if type(spec).__name__ == "TensorArgument":
        return torch.as_tensor(output)
    return output.item() if hasattr(output, "item") else output
