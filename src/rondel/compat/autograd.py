"""Private names of autograd and of tensors, for which torch has no public ones. Seen in torch 2.8 to 2.14."""

import functools
import sys
import threading
from collections.abc import Callable
from operator import attrgetter
from types import FrameType

import torch
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm

from rondel.system import frames

BatchNorm = _BatchNorm  # what torch's own code looks for, to tell that a layer is a batch norm
graph_task_id = torch._C._current_graph_task_id  # numbers the backward pass that this thread is running
queue_callback = torch.autograd.Variable._execution_engine.queue_callback  # runs at the end of that pass
# In such a callback: the node of an outer pass that ran this pass, as reentrant checkpointing does.
enclosing_node = torch._C._current_autograd_node
version: Callable[[Tensor], int] = attrgetter("_version")  # counts in-place writes, but not through `.data`
post_accumulate_hooks = attrgetter("_post_accumulate_grad_hooks")


def backward_call_site() -> tuple[FrameType, int]:
    """In a queued callback: the frame that called backward, and a digest of the lines that led there.

    This is the one use of the stack for more than a message, and nothing that ranks can count replaces it.
    After `step(); zero_grad()`, one rank's pass for a saliency map and the others' next training pass follow
    the very same calls. Once those are mixed and the others have clipped, `step` can only raise.
    """
    # On a GPU, autograd runs callbacks in a thread of its own.
    frame = sys._getframe(1).f_back or _main_frame()
    return frame, _site(frame)


def main_thread_site() -> int:
    """Such a digest for a hook on a GPU, whose own stack does not reach the script."""
    return _site(_main_frame())


def _main_frame() -> FrameType:
    return frames.of_threads()[threading.main_thread().ident or 0]


def _site(frame: FrameType) -> int:
    lines = [frame.f_lineno]
    while frame.f_back:
        frame = frame.f_back
        lines.append(frame.f_lineno)
    return hash(tuple(lines))


def add_hooks(param: Tensor, before: Callable[[Tensor], None], after: Callable[[Tensor], None]) -> None:
    """Register a tensor hook and a post-accumulate hook, even on a parameter that is frozen or lazy."""
    trainable = param.requires_grad
    with torch._C.DisableTorchFunctionSubclass():
        param.requires_grad_(True)
        param.register_hook(torch.utils.hooks.unserializable_hook(functools.partial(before)))
        param.register_post_accumulate_grad_hook(after)
        param.requires_grad_(trainable)
