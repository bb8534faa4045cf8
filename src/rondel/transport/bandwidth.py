"""Bus bandwidth as nccl-tests defines it: a collective's rate, scaled so that it compares with a link's."""

from collections.abc import Callable

# Bus bandwidth over algorithm bandwidth among n ranks.
BUS_FACTORS: dict[str, Callable[[int], float]] = {
    "allreduce": lambda n: 2 * (n - 1) / n,
    "broadcast": lambda n: 1,
    "allgather": lambda n: (n - 1) / n,
    "reducescatter": lambda n: (n - 1) / n,
    "alltoall": lambda n: (n - 1) / n,
    "send/recv": lambda n: 1,
}
