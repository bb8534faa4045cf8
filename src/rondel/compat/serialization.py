"""What copying and sending a state needs of torch's private names. Seen in 2.8.0, 2.13.0 and 2.14.1."""

from typing import Any

import torch
from torch.utils._pytree import tree_map_only as tree_map_only

EXTRA_STATE = "_extra_state"  # ends the state_dict key of a module's get_extra_state()
MODULE_VERSIONS = "_metadata"  # an attribute of a state_dict, which load_state_dict reads
copy_all = torch._foreach_copy_  # (targets, sources)
add_all = torch._foreach_add_  # (targets, sources)
multiply_all = torch._foreach_mul_  # (targets, factor)
ignore_default_device = torch._C.DisableTorchFunction  # a context; the default device is a function mode


def sparse_parts(tensor: torch.Tensor) -> tuple[Any, ...]:
    """Indices and values. The public methods refuse an uncoalesced tensor."""
    return tensor._indices(), tensor._values()
