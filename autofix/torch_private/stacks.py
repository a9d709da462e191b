"""Reads the stack during an export, with the parts that Dynamo and decomposing hold apart."""

from __future__ import annotations

import re
import traceback
from types import FrameType
from typing import Any

import torch
from torch._dynamo import guards
from torch._guards import TracingContext
from torch.nn import functional

from autofix.errors import error_chain
from autofix.frames import frame_position, is_model_code

RawFrame = tuple[str, int, int | None, int | None, int | None]
"""File name, line, end line, column, end column."""
_FRAME_LINE = re.compile(r'File "(.+)", line (\d+), in ')


def raw_frame(frame: FrameType) -> RawFrame:
    if not is_model_code(frame.f_code.co_filename):  # most frames are torch's, and columns are slow to find
        return frame.f_code.co_filename, frame.f_lineno, None, None, None
    line, end_line, column, end_column = frame_position(frame.f_code, frame.f_lasti)
    return frame.f_code.co_filename, line or frame.f_lineno, end_line, column, end_column


def live_stack(frame: FrameType | None, skip: int, below_replayed: bool = False) -> list[RawFrame]:
    """With `below_replayed`, an operator that is being decomposed counts as called from the line that it came from."""
    stack: list[RawFrame] = []
    while frame is not None:
        stack.append(raw_frame(frame))
        frame = frame.f_back
    replayed = parse_stack(torch.fx.traceback.get_current_meta().get("stack_trace") or "")
    live, traced = stack[::-1][skip:], raw_frames(TracingContext.extract_stack())
    is_decomposing = below_replayed and not any(is_model_code(each[0]) for each in live)
    return [*replayed, *traced, *live] if is_decomposing and replayed else [*live, *replayed, *traced]


def raw_frames(summaries: Any) -> list[RawFrame]:
    return [(frame.filename, frame.lineno, frame.end_lineno, frame.colno, frame.end_colno) for frame in summaries]


def parse_stack(text: str) -> list[RawFrame]:
    return [(filename, int(line), None, None, None) for filename, line in _FRAME_LINE.findall(text)]


def error_stack(error: BaseException) -> list[RawFrame]:
    """The Python stack, continued into the code that Dynamo was tracing or the graph node being replayed."""
    stack = raw_frames(traceback.extract_tb(error.__traceback__))
    traced = [raw_frames(getattr(link, "real_stack", None) or []) for link in error_chain(error)]
    return [*stack, *(max(traced, key=len) or parse_stack(str(error).partition("Original traceback")[2]))]


def running_function(frame: FrameType) -> str:
    """Return the name of the outermost function of `torch.nn.functional` that is running, or nothing."""
    names = [each.f_code.co_name for each, _ in traceback.walk_stack(frame) if each.f_globals is vars(functional)]
    return "".join(names[-1:])


def is_python_test(stack: list[RawFrame]) -> bool:
    """Tell whether the model's code asked for the value, and not an operator that it called."""
    below = below_model(stack)
    modes = ("_ops.py", "non_strict_utils.py", "proxy_tensor.py", "fake_tensor.py")
    return len(below) < len(stack) and not any(frame[0].endswith(modes) for frame in below)


def is_cache_lookup(stack: list[RawFrame]) -> bool:
    """Tell whether Dynamo compares a call with an earlier trace. It also tries a new trace's guards on that call."""
    code = guards.CheckFunctionManager.__init__.__code__
    lines = {line for file, line, *_ in stack if file == code.co_filename}
    return bool(lines) and lines.isdisjoint(line for _, _, line in code.co_lines())


def below_model(stack: list[RawFrame]) -> list[RawFrame]:
    own = [index for index, frame in enumerate(stack) if is_model_code(frame[0])]
    tracing = [index for index, frame in enumerate(stack) if frame[0].endswith("symbolic_convert.py")]
    # Under strict export, and in a branch or loop operator, Dynamo runs in the model's place.
    if traced := [index for index in own if tracing and index > tracing[-1]]:
        return stack[tracing[-1] + 1 : traced[0]]
    return stack[max(own, default=-1) + 1 :]
