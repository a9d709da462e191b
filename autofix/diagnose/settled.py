"""Finds where export removes a tensor's float by algebra, as from `v != v` or `0 * v`. That is wrong for NaN."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator

from autofix.diagnose.obstacle import Kind, Obstacle, model_frames
from autofix.source.locate import frame_of
from autofix.source.patchset import PatchSet
from autofix.torch_private.stacks import RawFrame

_SETTLED = (ast.Compare, ast.BinOp, ast.AugAssign)


def settled_floats(stacks: Iterable[list[RawFrame]], patches: PatchSet) -> Iterator[Obstacle]:
    """Yield those that stand in the model's code. torch's operators compare their arguments too."""
    for frames in filter(None, dict.fromkeys(model_frames(stack, patches) for stack in stacks)):
        key = frames[-1].function
        nodes = (each for each in ast.walk(patches.function(key)) if isinstance(each, _SETTLED))
        for node in filter(frames[-1].covers, nodes):
            if frames[-1].column is None or frames[-1].within(node):
                message = "export settles this by algebra, which does not hold for NaN or infinity"
                yield Obstacle(Kind.MISMATCH, message, (*frames[:-1], frame_of(key, node)))
