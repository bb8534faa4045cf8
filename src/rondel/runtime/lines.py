"""Names the script's line for messages."""

import inspect
import os
import sys
from types import FrameType

import torch
import typing_extensions

_LIBRARIES = (
    os.path.dirname(os.path.dirname(__file__)) + os.sep,
    os.path.dirname(torch.__file__) + os.sep,
    inspect.getfile(typing_extensions.deprecated),  # it wraps some of torch's collectives
    "<frozen",
)


def user_line(frame: FrameType | None = None) -> str:
    """The innermost line of the stack that belongs to neither rondel nor torch."""
    frame = frame or sys._getframe(1)
    while frame.f_code.co_filename.startswith(_LIBRARIES) and frame.f_back:
        frame = frame.f_back
    return f"{frame.f_code.co_filename.rpartition(os.sep)[2]}:{frame.f_lineno}"
