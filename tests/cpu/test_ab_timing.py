import random

import pytest

from rondel.cpu.ab_timing import compare


def share_of_wins(speed, noise, seconds):
    """Turns are told their times through `gather`, so no clock takes part."""
    draw, wins, last = random.Random(0), 0, []
    for _ in range(300):
        drift = [1.0]

        def gather(_, drift=drift):
            drift[0] = min(2, max(1, drift[0] * draw.uniform(0.95, 1.05)))
            return [seconds * drift[0] / last[-1] * (1 + draw.expovariate(1 / noise))]

        wins += compare(lambda: last.append(1), lambda: last.append(speed), gather).won
    return wins / 300


@pytest.mark.parametrize("seconds", [0.003, 0.5])
def test_noise_and_drift_seldom_make_a_loser_win(seconds):
    assert share_of_wins(0.9, 0.2, seconds) < 0.01
    assert share_of_wins(1.0, 0.2, seconds) < 0.06
    assert share_of_wins(1.3, 0.1, seconds) > 0.9
