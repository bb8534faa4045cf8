"""Private names of autograd and of tensors, for which torch has no public ones. Seen in torch 2.8 to 2.14."""

import functools
from collections.abc import Callable
from operator import attrgetter

import torch
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm

BatchNorm = _BatchNorm  # what torch's own code looks for, to tell that a layer is a batch norm
graph_task_id = torch._C._current_graph_task_id  # numbers the backward pass that this thread is running
queue_callback = torch.autograd.Variable._execution_engine.queue_callback  # runs at the end of that pass
# In such a callback: the node of an outer pass that ran this pass, as reentrant checkpointing does.
enclosing_node = torch._C._current_autograd_node
version: Callable[[Tensor], int] = attrgetter("_version")  # counts in-place writes, but not through `.data`
post_accumulate_hooks = attrgetter("_post_accumulate_grad_hooks")


def add_hooks(param: Tensor, before: Callable[[Tensor], None], after: Callable[[Tensor], None]) -> None:
    """Register a tensor hook and a post-accumulate hook, even on a parameter that is frozen or lazy."""
    trainable = param.requires_grad
    with torch._C.DisableTorchFunctionSubclass():
        param.requires_grad_(True)
        param.register_hook(torch.utils.hooks.unserializable_hook(functools.partial(before)))
        param.register_post_accumulate_grad_hook(after)
        param.requires_grad_(trainable)
