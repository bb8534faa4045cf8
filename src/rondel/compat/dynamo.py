"""Private switches of torch.compile. Seen in torch 2.8 to 2.14."""

import contextlib
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch


def disable(function: FunctionType) -> None:
    """Like torch.compiler.disable, but in place: no import of the compiler, and no wrapper to call."""
    vars(function)["_torchdynamo_disable"] = True
    with contextlib.suppress(AttributeError, TypeError):  # without this, compiling only takes longer
        frames: Any = torch._C._dynamo.eval_frame
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))


def disable_method(method: Callable[..., Any]) -> Any:
    """Wrap `method`, so that it is not compiled, though what it calls may be."""
    wrapper = torch.compiler.disable(method, recursive=False)
    vars(wrapper).pop("_torchdynamo_orig_callable", None)  # torch 2.8 would compile that, without its `self`
    return wrapper
