"""Decides whether a challenger is faster than the holder, on a machine whose speed drifts."""

import math
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

_LOOKS = (3, 6, 12, 24, 48)  # numbers of pairs after which the evidence is weighed
_CHANCE = 0.02  # that equals would show so many wins
_T = 4.85  # which Student's t exceeds by that chance, with three pairs
_LEAST_GAIN, _LARGE_GAIN = 1.02, 1.1
_SAMPLE_SECONDS, _CONTEST_SECONDS = 0.002, 2.0


class Outcome(NamedTuple):
    won: bool
    speed: float  # the challenger's over the holder's
    seconds: float  # that the holder takes


def _first_verdict(ratios: Sequence[float]) -> bool | None:
    """A t-test on the first three pairs. Only a large gain is worth more long turns."""
    gains, speed = [math.log(ratio) for ratio in ratios], statistics.median(ratios)
    if speed >= _LEAST_GAIN and statistics.fmean(gains) > _T * statistics.stdev(gains) / len(gains) ** 0.5:
        return True
    return None if speed >= _LARGE_GAIN else False


def _verdict(ratios: Sequence[float], has_time: bool) -> bool | None:
    """A sign test on pairs of turns. None asks for more pairs."""
    pairs, wins = len(ratios), sum(ratio > 1 for ratio in ratios)
    if pairs == _LOOKS[0]:  # too few for it
        return None if has_time else _first_verdict(ratios)
    if statistics.median(ratios) < _LEAST_GAIN:
        return None if has_time and pairs == _LOOKS[1] else False
    if sum(math.comb(pairs, more) for more in range(wins, pairs + 1)) <= _CHANCE * 2**pairs:
        return True
    return None if has_time or wins == pairs - 1 else False


def contest(
    holder: Callable[[], Any], challenger: Callable[[], Any], gather: Callable[[Any], Any]
) -> Outcome:
    """Collective. All ranks compute at once, as in training, and a turn takes as long as its slowest rank."""

    def turn(work: Callable[[], Any], repeats: int) -> float:
        start = time.perf_counter()
        for _ in range(repeats):
            work()
        return max(gather((time.perf_counter() - start) / repeats))

    held: list[float] = []
    ratios: list[float] = []
    spent, repeats = 0.0, 1
    for pairs in _LOOKS:
        while len(ratios) < pairs:
            order = 1 if len(ratios) % 2 else -1
            old, new = [turn(work, repeats) for work in (holder, challenger)[::order]][::order]
            held.append(old)
            ratios.append(old / new)
            spent += (old + new) * repeats
            repeats = math.ceil(_SAMPLE_SECONDS / new)
        if (won := _verdict(ratios, 2 * spent < _CONTEST_SECONDS)) is not None:
            break
    return Outcome(bool(won), statistics.median(ratios), statistics.median(held))
