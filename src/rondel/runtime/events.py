"""The entries of the job's log, and their encoding.

An entry is a head, which is the same on ranks that agree, and a note, which may differ. Only plain values
are encoded, and only authenticated ranks of the job can append.
"""

import marshal
from functools import lru_cache
from typing import Any, NamedTuple

# What calls are matched by: the members (None for all ranks), a name space, and a name. Calls with one
# key match in the order in which each rank made them.
Key = tuple[tuple[int, ...] | None, str, str | None]
# What ranks must agree on: the kind of call, its options, and (dtype, device, shape[, label]) for each
# tensor, where a size of -1 is the rank's own, found in `note[0]`.
Spec = tuple[str, dict[str, Any], tuple[Any, ...]]

POST = 0  # a call
OFFER = 1  # an optional call, which is dropped rather than left stuck or failed
RECV_ANY = 2  # a recv from whichever member sends first
WAIT = 3  # the rank blocks; note: (how many calls it made since, whether no other thread may call, its line)
RESUME = 4  # the rank no longer blocks
CANCEL = 5  # note: how many calls the rank made since the one to drop
LEAVE = 6  # note: why, as words that follow the rank's name
CALLS = (POST, OFFER, RECV_ANY)

P2P = "send/recv"  # the kind of call. Its name space is that of a receiver and a tag, whoever sends.
ANY_SOURCE = " from any rank"  # follows that name space in the key of a RECV_ANY
JOIN: Key = (None, "join", None)
MAX_ENTRY = 1 << 20
MOST_TENSORS = 2000  # in a call that rondel makes itself, to stay well within MAX_ENTRY


class Event(NamedTuple):
    kind: int
    key: Any = None
    spec: Any = None
    note: Any = None


def encode_head(kind: int, key: Key | None = None, spec: Spec | None = None) -> bytes:
    head = marshal.dumps((kind, key, spec), 2)  # later versions depend on which objects are shared
    return len(head).to_bytes(4, "little") + head


def encode_note(note: Any) -> bytes:
    return b"" if note is None else marshal.dumps(note)


def decode_note(data: bytes) -> Any:
    return marshal.loads(data) if data else None


def encode(kind: int, key: Key | None = None, spec: Spec | None = None, note: Any = None) -> bytes:
    return encode_head(kind, key, spec) + encode_note(note)


_decode_head = lru_cache(maxsize=64)(marshal.loads)


def decode(entry: bytes) -> Event:
    end = 4 + int.from_bytes(entry[:4], "little")
    kind, key, spec = _decode_head(entry[4:end])
    return Event(kind, key, spec, decode_note(entry[end:]))
