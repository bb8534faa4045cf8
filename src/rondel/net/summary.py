"""Values by index, written as each distinct value with the indices that have it.

Indices are written as ranges, so a value that all ranks share takes the same room at any size, and so do a
host's ranks, whether they were dealt in blocks or in turns.
"""

import json
from collections.abc import Iterable, Mapping
from typing import Any

Summary = list[tuple[Any, list[list[int]]]]  # each range is a start, a stop and a step


def ranges(indices: Iterable[int]) -> list[list[int]]:
    found: list[list[int]] = []
    for index in sorted(indices):
        if found and found[-1][1] - found[-1][0] == 1:  # any second index sets the step
            found[-1][1:] = index + 1, index - found[-1][0]
        elif found and found[-1][1] - 1 + found[-1][2] == index:
            found[-1][1] = index + 1
        else:
            found.append([index, index + 1, 1])
    return found


def pack(values: Mapping[int, Any]) -> Summary:
    alike: dict[str, list[int]] = {}
    for index, value in values.items():
        alike.setdefault(json.dumps(value), []).append(index)
    return [(values[indices[0]], ranges(indices)) for indices in alike.values()]


def unpack(summary: Summary) -> dict[int, Any]:
    """Indices with equal values share one object. Where an index occurs twice, the later value counts."""
    return {index: value for value, spans in summary for span in spans for index in range(*span)}
