"""torchrun's variables under srun or mpirun. Frameworks that do not find them train alone on each rank."""

import os
import zlib

from rondel.bootstrap import placement
from rondel.errors import StartError
from rondel.text.messages import say_once

_PORTS = range(20000, 30000)  # below those that the kernel hands out


def export() -> None:
    """Set those that the launcher's own variables imply, unless a launcher or the user has set RANK."""
    if "RANK" in os.environ or not placement.by_launcher():
        return
    try:
        place = placement.launched()
    except StartError as error:  # `import torch` must not fail. Making a group will.
        return say_once(str(error))
    if place.size == 1:
        return
    values: dict[str, object] = {
        "RANK": place.rank,
        "WORLD_SIZE": place.size,
        "LOCAL_RANK": place.local_rank,
        "LOCAL_WORLD_SIZE": place.local_size,
    }
    if place.launcher == "srun":  # rondel needs no address, but scripts and Accelerate insist on one
        values["MASTER_ADDR"] = placement.srun_step()[0][0]
        values["MASTER_PORT"] = _PORTS[zlib.crc32(placement.job_name("srun").encode()) % len(_PORTS)]
    for name, value in values.items():
        if value is not None:
            os.environ.setdefault(name, str(value))
