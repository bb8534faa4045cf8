"""Under RONDEL_ADOPT, sets the variables without which frameworks make no group, and train alone."""

import os
import sys
import zlib

from rondel.bootstrap import placement
from rondel.errors import StartError
from rondel.text.messages import say_once

_PORTS = range(20000, 30000)  # below those that the kernel hands out
_TORCH_LAUNCHERS = {"torchrun", "torch.distributed.run", "torch.distributed.launch", "accelerate"}


def export() -> None:
    """Runs inside `import torch`, which must not fail. Making a group will."""
    import torch

    if _starts_ranks():
        return
    try:
        place = placement.launched()  # it warns of a launcher that it does not know
    except StartError as error:
        return say_once(str(error))
    if place.size == 1:
        return
    values: dict[str, object] = {}
    if not torch.accelerator.device_count():
        values["ACCELERATE_USE_CPU"] = "true"
    elif place.local_rank is None and "LOCAL_RANK" not in os.environ:  # as in a pod of a PyTorchJob
        say_once(
            "LOCAL_RANK is not set, so Accelerate and Trainer would train alone on each GPU. "
            "With one rank on each host or pod, set LOCAL_RANK=0."
        )
    # submitit's scripts export torchrun's variables themselves, and raise if one is set.
    if "RANK" not in os.environ and "SUBMITIT_EXECUTOR" not in os.environ:
        values |= _of_torchrun(place)
    for name, value in values.items():
        if value is not None:
            os.environ.setdefault(name, str(value))


def _starts_ranks() -> bool:
    """Whether this process is a launcher that imports torch, or Lightning's first process of a host."""
    program = sys.orig_argv[2:3] if sys.orig_argv[1:2] == ["-m"] else sys.orig_argv[1:2]
    if _TORCH_LAUNCHERS.intersection(map(os.path.basename, program)):
        return True
    return "NODE_RANK" in os.environ and not placement.by_launcher()


def _of_torchrun(place: placement.Placement) -> dict[str, object]:
    values: dict[str, object] = {
        "RANK": place.rank,
        "WORLD_SIZE": place.size,
        "LOCAL_RANK": place.local_rank,
        "LOCAL_WORLD_SIZE": place.local_size,
    }
    if place.launcher == "srun":  # rondel needs no address, but scripts and Accelerate insist on one
        values["MASTER_ADDR"] = placement.srun_step()[0][0]
        values["MASTER_PORT"] = _PORTS[zlib.crc32(placement.job_name("srun").encode()) % len(_PORTS)]
    return values
