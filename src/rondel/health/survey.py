"""What each rank of a running job is doing, how to ask for that, and what follows from it.

Each host of a job answers at a Unix socket without a file, and only to its own user.
"""

import contextlib
import json
import os
import re
import socket
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypedDict

from rondel.net import wire
from rondel.text import tables

VERSION = 1
_ANSWER_SECONDS = 20
_MAX_STACKS, _MAX_FRAMES = 3, 8
_STRAGGLER_GAP = 0.15  # of the time; three times the error of a share after ten seconds of samples
_STATES = {
    "waiting": "inside a call",
    "running": "running outside rondel",
    "stopped": "stopped by a signal or a debugger",
    "silent": "not answering, as when a call holds the GIL",
    "left": "no longer in the job",
    "unreachable": "out of reach, as the host does not answer",
}


class PendingCall(TypedDict):
    """A call that a rank has made and that has not finished."""

    key: str  # equal on the ranks that have made the same call
    call: str
    line: str
    members: Sequence[int] | None  # None for all ranks
    seconds: float


class RankStatus(TypedDict):
    state: str
    step: int | None
    waiting_share: float | None
    calls: list[PendingCall]  # the oldest first
    stack: list[tuple[str, int, str]]  # file, line and function, the innermost last


def blank(state: str) -> RankStatus:
    return RankStatus(state=state, step=None, waiting_share=None, calls=[], stack=[])


def listen() -> socket.socket:
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(f"\0rondel-status-{os.geteuid()}-{os.urandom(8).hex()}")
    listener.listen()
    return listener


def find() -> list[str]:
    """The sockets of this user's jobs on this host."""
    listed = Path("/proc/net/unix").read_text(errors="replace")
    return sorted(set(re.findall(rf" @(rondel-status-{os.geteuid()}-[0-9a-f]+)$", listed, re.MULTILINE)))


def ask(name: str, stacks: bool) -> dict[str, Any] | None:
    """A job's facts and its ranks' "cards"; None if it has just ended, or is not this user's."""
    with socket.socket(socket.AF_UNIX) as sock, contextlib.suppress(ConnectionError):
        sock.settimeout(_ANSWER_SECONDS)
        sock.connect(f"\0{name}")
        if wire.same_user(sock):
            link = wire.Channel(sock)
            link.send(json.dumps({"stacks": stacks}).encode())
            if not (answer := link.receive(_ANSWER_SECONDS)):
                raise TimeoutError(f"nothing came within {_ANSWER_SECONDS} s")
            return dict(json.loads(answer))
    return None


def awaited(cards: Sequence[RankStatus], least: float) -> dict[int, tuple[PendingCall, list[int]]]:
    """For each rank whose oldest call is `least` seconds old: that call, and the ranks that hold it up.

    Where some of those only wait for others in turn, they are left out.
    """
    made = [{call["key"] for call in card["calls"]} for card in cards]
    joined = {rank for rank, card in enumerate(cards) if any(c["call"] == "join" for c in card["calls"])}
    mute = [rank for rank, card in enumerate(cards) if card["state"] in ("stopped", "silent", "unreachable")]
    found, holders = {}, dict[str, list[int]]()
    for rank, card in enumerate(cards):
        if card["calls"] and (call := card["calls"][0])["seconds"] >= least:
            if (key := call["key"]) not in holders:
                members = call["members"] or range(len(cards))
                missing = [each for each in members if key not in made[each] and each not in joined]
                # Between hosts, calls pass through ranks that may not be members.
                holders[key] = [r for r in missing if cards[r]["state"] != "waiting"] or missing or mute
            found[rank] = call, holders[key]
    return found


def stragglers(cards: Sequence[RankStatus]) -> list[int]:
    """The ranks that others have waited a second for; or else those that wait much less than most."""
    if now := {rank for _, holders in awaited(cards, 1).values() for rank in holders}:
        return sorted(now)
    shares = {rank: share for rank, card in enumerate(cards) if (share := card["waiting_share"]) is not None}
    usual = sorted(shares.values())[len(shares) // 2] if shares else 0
    return [rank for rank, share in shares.items() if share < usual - _STRAGGLER_GAP]


def state(card: RankStatus) -> str:
    return _STATES[card["state"]]


def whereabouts(cards: dict[int, RankStatus], hosts: Sequence[str], brief: bool) -> list[str]:
    """A paragraph for each set of ranks with one state and stack."""
    said = {rank: (state(card), tuple(map(tuple, card["stack"]))) for rank, card in cards.items()}
    kept, more = tables.alike(said, _MAX_STACKS if brief else len(said))
    lines = []
    for (words, stack), ranks in kept:
        verb = "is" if len(ranks) == 1 else "are"
        lines.append(f"{tables.who(ranks, hosts, always=True)} {verb} {words}{':' if stack else '.'}")
        frames = [f'  File "{file}", line {line}, in {function}' for file, line, function in stack]
        if brief and (hidden := len(frames) - _MAX_FRAMES) > 1:
            frames[_MAX_FRAMES // 2 : -_MAX_FRAMES // 2] = [f"  ... {hidden} more frames"]
        lines += frames
    return lines + [f"{more} more stacks differ from these; `rondel status --stacks` shows all."] * bool(more)
