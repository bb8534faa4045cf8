"""Private names of torch.profiler. Seen in torch 2.8 to 2.14."""

from functools import partial

import torch
from torch._C._profiler import _RecordFunctionFast

# Where torch notes that a profiler runs: a dictionary and a key, which the native fast path reads too.
FLAG = vars(torch.autograd.profiler), "_is_profiler_enabled"
enabled = partial(FLAG[0].get, FLAG[1])

# `with event(name, tensors)`. The public record_function cannot record shapes.
event = _RecordFunctionFast
