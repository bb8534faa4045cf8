"""Interleaves the libraries' timings, so that a drift in the machine's speed affects all alike."""

import gc
import math
import statistics
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

Variant = tuple[str, int]  # a library, and the index of one of its variants
Timer = Callable[[], list[float]]  # collective; takes some samples, in seconds


class WrongResult(RuntimeError):
    """A time means nothing if the result is wrong."""


def compare(
    timers: Mapping[Variant, Timer], rounds: int, gather: Callable[[Any], list[Any]]
) -> dict[str, float]:
    """The median of each library's fastest variant. A sample's time is that of its slowest rank."""
    order = deque(timers)
    samples: dict[Variant, list[float]] = {variant: [] for variant in order}
    gc.disable()
    try:
        for _ in range(rounds):
            for variant in order:
                samples[variant] += timers[variant]()
            order.rotate(-1)
    finally:
        gc.enable()
    everyone = gather(samples)
    best: dict[str, float] = {}
    for variant, own in samples.items():
        median = statistics.median(map(max, own, *(each[variant] for each in everyone)))
        best[variant[0]] = min(median, best.get(variant[0], math.inf))
    return best
