"""Names the script's line for messages."""

import inspect
import os
import sys
from collections.abc import Callable
from functools import cache
from types import FrameType

import torch
import typing_extensions

from rondel.runtime import autograd_thread
from rondel.system import frames
from rondel.system.packages import is_installed

_PLUMBING = (
    os.path.dirname(os.path.dirname(__file__)) + os.sep,
    os.path.dirname(torch.__file__) + os.sep,
    inspect.getfile(typing_extensions.deprecated),  # it wraps some of torch's collectives
    "<frozen",
)


def user_line(frame: FrameType | None = None) -> str:
    """The innermost line outside installed packages. If all are installed, outside rondel and torch."""
    start = frame or sys._getframe(1)
    found = _innermost(start, _is_library)
    if not found and not frame and autograd_thread.is_current():
        return user_line(frames.of_threads().get(autograd_thread.trainer, start))
    found = found or _innermost(start, _is_plumbing) or start
    return f"{found.f_code.co_filename.rpartition(os.sep)[2]}:{found.f_lineno}"


def _innermost(frame: FrameType | None, skip: Callable[[str], bool]) -> FrameType | None:
    while frame and skip(frame.f_code.co_filename):
        frame = frame.f_back
    return frame


def _is_plumbing(file: str) -> bool:
    return file.startswith(_PLUMBING)


@cache
def _is_library(file: str) -> bool:
    return _is_plumbing(file) or is_installed(file)
