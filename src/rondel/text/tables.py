"""Lays out what ranks say, so that a thousand of them fit a screen."""

from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import TypeVar

from rondel.errors import name_ranks

_MAX_ROWS = 12
_MAX_NAME = 48
_Said = TypeVar("_Said", bound=Hashable)


def who(ranks: Collection[int], hosts: Sequence[str], always: bool = False) -> str:
    """Ranks, with their host if they are on one of several, or `always`."""
    names, text = {hosts[rank] for rank in ranks}, name_ranks(ranks)
    if len(text) > _MAX_NAME:
        text = f"{text[:_MAX_NAME].rpartition(', ')[0]}, ... ({len(ranks)} in all)"
    return text + (f" ({names.pop()})" if len(names) == 1 and (always or len(set(hosts)) > 1) else "")


def alike(said: Mapping[int, _Said], most: int) -> tuple[list[tuple[_Said, list[int]]], int]:
    """The ranks that say each thing, the rarest things kept if there are too many, and how many are not."""
    groups: dict[_Said, list[int]] = {}
    for rank in sorted(said):
        groups.setdefault(said[rank], []).append(rank)
    kept = sorted(sorted(groups.items(), key=lambda item: len(item[1]))[:most], key=lambda item: item[1])
    return kept, len(groups) - len(kept)


def align(lines: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return ["  " + "  ".join(map(str.ljust, line, widths)).rstrip() for line in lines]


def table(rows: Mapping[int, tuple[str, ...]], hosts: Sequence[str]) -> str:
    """A line for each set of ranks that say the same thing."""
    kept, more = alike(rows, _MAX_ROWS)
    text = align([(who(ranks, hosts), *row) for row, ranks in kept])
    return "\n".join(text + [f"  and {more} more variants"] * bool(more))
