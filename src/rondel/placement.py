"""Who am I: this process's place in its job, from the launcher's variables."""

import os
from dataclasses import dataclass


@dataclass(frozen=True)
class Placement:
    launcher: str
    rank: int
    size: int


# Set by `init` while it lasts. It outranks the variables, which go stale after an elastic reset.
joined: Placement | None = None


def find() -> Placement:
    if joined:
        return joined
    if "RONDEL_STORE" in os.environ:
        return Placement("rondel", int(os.environ["HOROVOD_RANK"]), int(os.environ["HOROVOD_SIZE"]))
    return Placement("alone", 0, 1)
