"""Finds comparisons of a tensor's float that export settles by algebra, such as `v != v`. NaN fails them."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator

from autofix.diagnose.obstacle import Kind, Obstacle, model_frames
from autofix.source.locate import frame_of
from autofix.source.patchset import PatchSet
from autofix.torch_private.stacks import RawFrame


def settled_comparisons(stacks: Iterable[list[RawFrame]], patches: PatchSet) -> Iterator[Obstacle]:
    """Yield those that stand in the model's code. torch's operators compare their arguments too."""
    for frames in filter(None, dict.fromkeys(model_frames(stack, patches) for stack in stacks)):
        key = frames[-1].function
        tests = (node for node in ast.walk(patches.function(key)) if isinstance(node, ast.Compare))
        for test in filter(frames[-1].covers, tests):
            if frames[-1].column is None or frames[-1].within(test):
                message = "export settles this comparison by algebra, which does not hold for NaN or infinity"
                yield Obstacle(Kind.MISMATCH, message, (*frames[:-1], frame_of(key, test)))
