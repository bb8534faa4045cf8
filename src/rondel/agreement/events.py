"""The entries by which a rank announces its calls, and their encoding.

An entry is a head, which is the same on ranks that agree, and a note, which may differ. Only plain values
are encoded, and only authenticated ranks of the job can send them.
"""

import marshal
from functools import lru_cache
from typing import Any

# What calls are matched by: the members (None for all ranks), a name space, and a name. Calls with one
# key match in the order in which each rank made them.
Key = tuple[tuple[int, ...] | None, str, str | None]
# What ranks must agree on: the kind of call, its options, and (dtype, device, shape[, label]) for each
# tensor, where a size of -1 is the rank's own, found in `note[0]`.
Spec = tuple[str, dict[str, Any], tuple[Any, ...]]

POST = 0  # a call
OFFER = 1  # an optional call, which is dropped rather than left stuck or failed
RECV_ANY = 2  # a recv from whichever member sends first
FOLD = 3  # an allreduce whose values travel as its note: see notes.fold
CALLS = (POST, OFFER, RECV_ANY, FOLD)
# The notes of these three start with how many calls the rank has made since the one that is meant.
WAIT = 4  # the rank blocks; also in the note: whether no other thread may call, and the line
CANCEL = 5
ASK = 6  # which ranks have yet to make the call?
RESUME = 7  # the rank no longer blocks
LEAVE = 8  # note: why, as words that follow the rank's name

P2P = "send/recv"  # the kind of call. Its name space is that of a receiver and a tag, whoever sends.
ANY_SOURCE = " from any rank"  # follows that name space in the key of a RECV_ANY
JOIN: Key = (None, "join", None)
OPEN_ENDED = ("join", P2P)  # kinds of call that may rightly stay pending for as long as other calls go on
MAX_ENTRY = 1 << 20
MOST_TENSORS = 2000  # in a call that rondel makes itself, to stay well within MAX_ENTRY
_VERSION = 2  # of marshal. In later ones, the bytes depend on which objects are shared.


def space(key: Key) -> str:
    """The name space of a call; for a RECV_ANY, that of the sends that it can take."""
    return key[1].removesuffix(ANY_SOURCE)


def encode_head(kind: int, key: Key | None = None, spec: Spec | None = None) -> bytes:
    head = marshal.dumps((kind, key, spec), _VERSION)
    return len(head).to_bytes(4, "little") + head


def encode_note(note: Any) -> bytes:
    return b"" if note is None else marshal.dumps(note, _VERSION)


def encode(kind: int, key: Key | None = None, spec: Spec | None = None, note: Any = None) -> bytes:
    return encode_head(kind, key, spec) + encode_note(note)


def split(entry: bytes) -> tuple[bytes, bytes]:
    """The head and the note, both still encoded."""
    end = 4 + int.from_bytes(entry[:4], "little")
    return entry[:end], entry[end:]


@lru_cache(maxsize=256)
def decode_head(head: bytes) -> tuple[int, Key, Spec]:
    return marshal.loads(head[4:])


def decode_note(data: bytes) -> Any:
    return marshal.loads(data) if data else None
