"""Lets contenders take turns, so that a machine whose speed drifts treats them alike."""

import gc
import math
import statistics
from collections.abc import Callable, Mapping
from typing import Any

Way = tuple[str, int]  # a contender, and which of its ways
Turn = Callable[[], list[float]]  # collective; takes some samples, in seconds


class WrongResult(RuntimeError):
    """A time means nothing if the result is wrong."""


def compare(turns: Mapping[Way, Turn], rounds: int, gather: Callable[[Any], list[Any]]) -> dict[str, float]:
    """The median of each contender's quickest way. A sample counts as the time of its slowest rank."""
    ways = list(turns)
    samples: dict[Way, list[float]] = {way: [] for way in ways}
    gc.disable()
    try:
        for first in range(rounds):
            for at in range(first, first + len(ways)):
                way = ways[at % len(ways)]
                samples[way] += turns[way]()
    finally:
        gc.enable()
    everyone = gather(samples)
    best: dict[str, float] = {}
    for way, own in samples.items():
        median = statistics.median(map(max, own, *(each[way] for each in everyone)))
        best[way[0]] = min(median, best.get(way[0], math.inf))
    return best
