"""The private parts of torch.utils.data that rondel.data uses. Seen in torch 2.8.0, 2.13.0 and 2.14.1."""

# The docs of default_collate name this table as the way to batch a type of one's own.
from torch.utils.data._utils.collate import default_collate_fn_map
from torch.utils.data._utils.pin_memory import pin_memory as pin_batch

__all__ = ["default_collate_fn_map", "pin_batch"]
