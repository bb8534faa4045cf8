"""Keeps torch.compile out of rondel's own code, which it would spend minutes on.

torch.compiler.disable does the same, but costs an import of the compiler, and time in every call.
"""

import contextlib
from types import FunctionType
from typing import Any, TypeVar

import torch

_Function = TypeVar("_Function")


def function(marked: _Function) -> _Function:
    """A call to it is a break in the graph, and nothing that it calls is compiled."""
    assert isinstance(marked, FunctionType)
    vars(marked)["_torchdynamo_disable"] = True
    with contextlib.suppress(AttributeError, TypeError):  # private to torch; it only saves compile time
        frames: Any = torch._C._dynamo.eval_frame
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(marked.__code__, frames._FrameExecStrategy(skip, skip))
    return marked


def module(names: dict[str, Any]) -> None:
    """The same for each function that a module defines. Pass its `globals()`."""
    for value in names.values():
        if isinstance(value, FunctionType) and value.__globals__ is names:
            function(value)
