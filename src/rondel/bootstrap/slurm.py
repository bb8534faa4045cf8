"""Reads Slurm's compressed lists of hosts and of task counts."""

import itertools
import math
import os
import re

from rondel.errors import StartError

MAX_HOSTS = 1 << 17
_RANGE = r"\d{1,18}(?:-\d{1,18})?"
_ITEM = rf"(?:[\w.:-]|\[{_RANGE}(?:,{_RANGE})*\])+"


def expand_hosts(text: str) -> list[str]:
    """`n[09-10],gpu7` gives n09, n10 and gpu7, in the order of `scontrol show hostnames`."""
    # ClusterShell's NodeSet would sort them, and Slurm's task counts go by position.

    def refuse(why: str) -> StartError:
        return StartError(f"the Slurm host list {text!r} {why}.")

    if re.sub(_ITEM, "", text).strip(", \t\r\n"):
        raise refuse("cannot be read. Write it like n[01-04,07],gpu3")
    hosts: list[str] = []
    for item in re.findall(_ITEM, text):
        pieces = re.split(r"[][]", item)
        brackets = [
            [(span.split("-")[0], span.split("-")[-1]) for span in p.split(",")] for p in pieces[1::2]
        ]
        if any(int(low) > int(high) for spans in brackets for low, high in spans):
            raise refuse("has a range that runs backwards")
        count = math.prod(sum(int(high) - int(low) + 1 for low, high in spans) for spans in brackets)
        if len(hosts) + count > MAX_HOSTS:
            raise refuse(f"has over {MAX_HOSTS} hosts")
        choices = [[piece] for piece in pieces]
        choices[1::2] = [
            [str(n).zfill(len(low)) for low, high in spans for n in range(int(low), int(high) + 1)]
            for spans in brackets
        ]
        # Slurm runs through the last bracket fastest, then the first, the second, and so on.
        heads, tails = choices[:-2], choices[-2:]
        for head in itertools.product(*reversed(heads)):
            hosts += ("".join(head[::-1] + tail) for tail in itertools.product(*tails))
    return hosts


def expand_counts(text: str) -> list[int]:
    """`2(x3),1` gives 2, 2, 2 and 1."""
    counts: list[int] = []
    for item in text.split(","):
        match = re.fullmatch(r"\s*(\d{1,9})(?:\(x(\d{1,9})\))?\s*", item)
        if not match or len(counts) + int(match[2] or 1) > MAX_HOSTS:
            raise StartError(f"the Slurm task counts {text!r} cannot be read. Write them like 2(x3),1.")
        counts += [int(match[1])] * int(match[2] or 1)
    return counts


def tasks_by_host(hosts_variable: str, counts_variable: str) -> list[tuple[str, int]]:
    """Empty unless both variables are set."""
    hosts, counts = os.environ.get(hosts_variable), os.environ.get(counts_variable)
    if not hosts or not counts:
        return []
    names, numbers = expand_hosts(hosts), expand_counts(counts)
    if len(names) != len(numbers):
        raise StartError(
            f"{hosts_variable}={hosts!r} has {len(names)} hosts, but {counts_variable}={counts!r} has "
            f"{len(numbers)} counts. Leave both as Slurm sets them."
        )
    return list(zip(names, numbers, strict=True))
