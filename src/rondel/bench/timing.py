"""Lets contenders take turns, so that a machine whose speed drifts treats them alike."""

import gc
import statistics
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

Name = TypeVar("Name")
Turn = Callable[[], list[float]]  # collective; takes some samples, in seconds


class WrongResult(RuntimeError):
    """A time means nothing if the result is wrong."""


def compare(turns: Mapping[Name, Turn], rounds: int, gather: Callable[[Any], list[Any]]) -> dict[Name, float]:
    """Each contender's median. A sample counts as the time of its slowest rank."""
    names = list(turns)
    samples: dict[Name, list[float]] = {name: [] for name in names}
    gc.disable()
    try:
        for first in range(rounds):
            for at in range(first, first + len(names)):
                name = names[at % len(names)]
                samples[name] += turns[name]()
    finally:
        gc.enable()
    everyone = gather(samples)
    return {
        name: statistics.median(map(max, *(each[name] for each in everyone), samples[name])) for name in names
    }
