"""A/B timing: decides whether a candidate is faster than the baseline, on a machine whose speed drifts."""

import math
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

_PAIRS = (3, 6, 12, 24, 48)  # the numbers of timed pairs after which a test is run
_ALPHA = 0.02  # the significance level, one-sided
_T = 4.85  # Student's critical t at that level, with three pairs
_MIN_GAIN, _LARGE_GAIN = 1.02, 1.1
_SAMPLE_SECONDS, _BUDGET_SECONDS = 0.002, 2.0


class Comparison(NamedTuple):
    won: bool
    speedup: float  # of the candidate over the baseline
    seconds: float  # that the baseline takes


def _t_test(ratios: Sequence[float]) -> bool | None:
    """For the first three pairs, if they took long. Only a large gain is worth timing more of them."""
    gains, speed = [math.log(ratio) for ratio in ratios], statistics.median(ratios)
    if speed >= _MIN_GAIN and statistics.fmean(gains) > _T * statistics.stdev(gains) / len(gains) ** 0.5:
        return True
    return None if speed >= _LARGE_GAIN else False


def _sign_test(ratios: Sequence[float], has_time: bool) -> bool | None:
    """Whether the candidate is faster. None asks for more pairs."""
    pairs, wins = len(ratios), sum(ratio > 1 for ratio in ratios)
    if pairs == _PAIRS[0]:  # too few for a sign test
        return None if has_time else _t_test(ratios)
    if statistics.median(ratios) < _MIN_GAIN:
        return None if has_time and pairs == _PAIRS[1] else False
    if sum(math.comb(pairs, more) for more in range(wins, pairs + 1)) <= _ALPHA * 2**pairs:
        return True
    return None if has_time or wins == pairs - 1 else False


def compare(
    baseline: Callable[[], Any], candidate: Callable[[], Any], gather: Callable[[Any], Any]
) -> Comparison:
    """Collective. All ranks compute at once, as in training, and a turn takes as long as its slowest rank."""

    def turn(work: Callable[[], Any], repeats: int) -> float:
        start = time.perf_counter()
        for _ in range(repeats):
            work()
        return max(gather((time.perf_counter() - start) / repeats))

    seconds: list[float] = []
    ratios: list[float] = []
    spent, repeats = 0.0, 1
    for pairs in _PAIRS:
        while len(ratios) < pairs:
            order = 1 if len(ratios) % 2 else -1
            old, new = [turn(work, repeats) for work in (baseline, candidate)[::order]][::order]
            seconds.append(old)
            ratios.append(old / new)
            spent += (old + new) * repeats
            repeats = math.ceil(_SAMPLE_SECONDS / new)
        if (won := _sign_test(ratios, 2 * spent < _BUDGET_SECONDS)) is not None:
            break
    return Comparison(bool(won), statistics.median(ratios), statistics.median(seconds))
