"""What copying and sending a state needs of torch's private names. Seen in 2.8.0, 2.13.0 and 2.14.1."""

from typing import Any

import torch
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map_only as tree_map_only

EXTRA_STATE = "_extra_state"  # ends the state_dict key of a module's get_extra_state()
MODULE_VERSIONS = "_metadata"  # an attribute of a state_dict, which load_state_dict reads
copy_all = torch._foreach_copy_  # (targets, sources)
add_all = torch._foreach_add_  # (targets, sources)
multiply_all = torch._foreach_mul_  # (targets, factor)
max_all = torch._foreach_max  # (tensors)
norm_all = torch._foreach_norm  # (tensors, order, dtype)
has_storage = torch._C._has_storage  # (tensor)
ignore_default_device = torch._C.DisableTorchFunction  # a context; the default device is a function mode


def sparse_parts(tensor: torch.Tensor) -> tuple[Any, ...]:
    """Indices and values. The public methods refuse an uncoalesced tensor."""
    return tensor._indices(), tensor._values()


def persistent_buffers(model: torch.nn.Module) -> dict[str, tuple[torch.nn.Module, str]]:
    """The module and the name of each, by its key. `named_buffers` leaves out those that are None."""
    return {
        f"{prefix}.{name}".removeprefix("."): (module, name)
        for prefix, module in model.named_modules(remove_duplicate=False)
        for name in module._buffers
        if name not in module._non_persistent_buffers_set
    }


_RECORDS = {
    "torch.distributed.checkpoint.metadata": (
        *("Metadata", "MetadataIndex", "StorageMeta", "TensorProperties", "_MEM_FORMAT_ENCODING"),
        *("BytesStorageMetadata", "ChunkStorageMetadata", "TensorStorageMetadata"),
    ),
    "torch.distributed.checkpoint.planner": (
        *("SavePlan", "WriteItem", "WriteItemType", "TensorWriteData", "BytesIOWriteData"),
    ),
    "torch.distributed.checkpoint.storage": ("WriteResult",),
    "torch.distributed.checkpoint.filesystem": ("_StorageInfo",),
    "torch.serialization": ("_get_layout",),
    "torch": ("Size", *(name for name, value in vars(torch).items() if type(value) is torch.dtype)),
    "pathlib": ("PosixPath",),
    "pathlib._local": ("PosixPath",),
}


def is_checkpoint_record(module: str, name: str) -> bool:
    """Whether torch.distributed.checkpoint pickles this in its plans and its index."""
    return name in _RECORDS.get(module, ())
