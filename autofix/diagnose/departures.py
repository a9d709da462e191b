"""Turns each place where the trace departed from Python into an obstacle at the model's own code."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from autofix.diagnose.obstacle import Kind, Obstacle, model_frames
from autofix.source.locate import frame_of
from autofix.source.patchset import PatchSet
from autofix.torch_private.watch import Departure, ExportWatch


def departures(watch: ExportWatch, patches: PatchSet) -> Iterator[Obstacle]:
    places = dict.fromkeys((departure, model_frames(stack, patches)) for departure, stack in watch.departures)
    for departure, frames in places:
        if departure is not Departure.SETTLED:
            yield Obstacle(Kind.MISMATCH, departure.value, frames)
        elif frames:
            # torch's operators compare their arguments too, so only the model's own arithmetic counts.
            frame, kinds = frames[-1], ast.Compare | ast.BinOp | ast.AugAssign
            for node in (each for each in ast.walk(patches.function(frame.function)) if isinstance(each, kinds)):
                if frame.covers(node) and (frame.column is None or frame.within(node)):
                    yield Obstacle(Kind.MISMATCH, departure.value, (*frames[:-1], frame_of(frame.function, node)))
