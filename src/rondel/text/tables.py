"""Formats lists of ranks and hosts, and per-rank tables, so that a thousand ranks fit a screen."""

import re
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from typing import TypeVar

from rondel.errors import name_ranks

_MAX_ROWS = 12
_MAX_NAME = 48
_Said = TypeVar("_Said", bound=Hashable)


def who(ranks: Collection[int], hosts: Sequence[str], always: bool = False) -> str:
    """`ranks 2-3 (node2)`. The host is named if they share it, and the job has several or `always`."""
    names, text = {hosts[rank] for rank in ranks}, name_ranks(ranks)
    if len(text) > _MAX_NAME:
        text = f"{text[:_MAX_NAME].rpartition(', ')[0]}, ... ({len(ranks)} in all)"
    named = len(names) == 1 and (always or any(host != hosts[0] for host in hosts))
    return text + (f" ({names.pop()})" if named else "")


def fold_hosts(hosts: Iterable[str]) -> str:
    """The short form for a message: `n[09-10],gpu7`."""
    from ClusterShell.NodeSet import RESOLVER_NOGROUP, NodeSet

    names = list(dict.fromkeys(hosts))
    if not all(re.fullmatch(r"[\w.-]+", name, re.ASCII) for name in names):  # NodeSet would see operators
        return ",".join(names)
    return str(NodeSet.fromlist(names, resolver=RESOLVER_NOGROUP))


def alike(said: Mapping[int, _Said], most: int) -> tuple[list[tuple[_Said, list[int]]], int]:
    """Group ranks by equal values. Returns the `most` smallest groups, and how many were left out."""
    groups: dict[_Said, list[int]] = {}
    for rank in sorted(said):
        groups.setdefault(said[rank], []).append(rank)
    kept = sorted(sorted(groups.items(), key=lambda item: len(item[1]))[:most], key=lambda item: item[1])
    return kept, len(groups) - len(kept)


def align(lines: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return ["  " + "  ".join(map(str.ljust, line, widths)).rstrip() for line in lines]


def table(rows: Mapping[int, tuple[str, ...]], hosts: Sequence[str]) -> str:
    """One line for each set of ranks with equal rows."""
    kept, more = alike(rows, _MAX_ROWS)
    text = align([(who(ranks, hosts), *row) for row, ranks in kept])
    return "\n".join(text + [f"  and {more} more variants"] * bool(more))
