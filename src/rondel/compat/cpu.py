"""The private names of torch that rondel.cpu uses. All were seen in torch 2.8.0, 2.13.0 and 2.14.1."""

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_any_only as tree_any_only
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map_only as tree_map_only


def autograd_is_intercepted() -> bool:
    """Whether saved-tensor hooks (as in checkpointing), torch.func or forward-mode AD are active."""
    return bool(
        torch._C._autograd._top_saved_tensors_default_hooks(True)
        or torch._C._are_functorch_transforms_active()
        or torch.autograd.forward_ad._current_level >= 0
    )


def has_storage(tensor: Tensor) -> bool:
    """False for a batched gradient, for example, whose `data_ptr()` raises."""
    return torch._C._has_storage(tensor)


def onednn_linear(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """`left @ right.T + bias` on oneDNN. It has no derivative."""
    return torch.ops.mkldnn._linear_pointwise.default(left, right, bias, "none", [], "")


def onednn_has_bfloat16() -> bool:
    return torch.ops.mkldnn._is_mkldnn_bf16_supported()


def compiled_module(module: nn.Module) -> nn.Module | None:
    """The module inside a wrapper that `torch.compile` returned, or None for any other module."""
    return module._modules.get("_orig_mod")
