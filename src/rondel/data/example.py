"""The protobuf messages in a TFRecord file: Example and SequenceExample.

`parse` cuts one message into raw features. `column` turns one feature of many records into tensors, so
that the cost of NumPy and torch calls is paid once a batch.

The protobuf library is not used because it hands out numbers one Python object at a time. With it, a batch
of 100-byte records took 1.8 times as long, and one of 784 floats a record 5 times.
"""

from collections.abc import Iterator
from mmap import mmap
from typing import Any

import numpy as np
import torch

Buffer = bytes | mmap
# A kind, and a list of bytes, packed floats, packed varints, or a list of raw features.
Raw = tuple[int, Any]
BYTES, FLOATS, INTS, STEPS = 1, 2, 3, 4
_NOTHING: Raw = (0, b"")
_VARINT, _FIXED64, _SIZED, _FIXED32 = 0, 1, 2, 5

# A short feature is `0a size 0a size name 12 size kind size 0a size value`. All before the value repeats
# from record to record, so it is parsed once and then looked up: those bytes -> name, kind, total size.
_heads: dict[bytes, tuple[str, int, int]] = {}
_MAX_HEADS = 10_000


class Malformed(Exception):
    """The bytes are not an Example. The caller knows which file they came from."""


def _varint(data: Buffer, at: int, end: int) -> tuple[int, int]:
    value = shift = 0
    while at < end and shift < 70:
        byte = data[at]
        at += 1
        value |= (byte & 127) << shift
        if byte < 128:
            return value, at
        shift += 7
    raise Malformed("a number is cut short or too long")


def _field(data: Buffer, at: int, end: int) -> tuple[int, int, int]:
    """Return the tag of the field at `at`, and where its contents start and end."""
    tag, start = data[at], at + 1
    if tag > 127:
        tag, start = _varint(data, at, end)
    if tag & 7 == _SIZED:
        size, start = _varint(data, start, end)
    elif tag & 7 == _VARINT:
        size = _varint(data, start, end)[1] - start
    elif tag & 7 in (_FIXED32, _FIXED64):
        size = 4 if tag & 7 == _FIXED32 else 8
    else:
        raise Malformed(f"a field has the unknown wire type {tag & 7}")
    if start + size > end or tag < 8:
        raise Malformed("a field has no number, or is longer than the message around it")
    return tag, start, start + size


def _fields(data: Buffer, at: int, end: int) -> Iterator[tuple[int, int, int]]:
    while at < end:
        _, _, at = field = _field(data, at, end)
        yield field


def _feature(data: Buffer, spans: list[tuple[int, int]]) -> Raw:
    """A message that comes in several spans is their merger; of several kinds, the last one counts."""
    kind, parts = 0, []
    for span in spans:
        for tag, at, end in _fields(data, *span):
            if tag not in (0x0A, 0x12, 0x1A):
                continue
            if tag >> 3 != kind:
                kind, parts = tag >> 3, list[bytes]()
            for tag, start, stop in _fields(data, at, end):
                if tag == 0x0A or (kind, tag) in ((FLOATS, 0x0D), (INTS, 0x08)):
                    if (kind == FLOATS and (stop - start) % 4) or (
                        kind == INTS and stop > start and data[stop - 1] > 127
                    ):
                        raise Malformed("a list of numbers is cut short")
                    parts.append(data[start:stop])
    return kind, parts if kind == BYTES else b"".join(parts)


def _entry(data: Buffer, at: int, end: int) -> tuple[str, list[tuple[int, int]]]:
    name, spans = b"", []
    for tag, start, stop in _fields(data, at, end):
        if tag == 0x0A:
            name = data[start:stop]
        elif tag == 0x12:
            spans.append((start, stop))
    try:
        return name.decode(), spans
    except UnicodeDecodeError:
        raise Malformed(f"the name {name[:50]!r} is not UTF-8") from None


def _simple_entry(data: Buffer, at: int, end: int) -> tuple[str, int, int] | None:
    """For an entry that is an ASCII name and then one run of values: the name, kind and start of the run."""
    if at + 2 > end or data[at] != 0x0A or data[at + 1] > min(127, end - at - 2):
        return None
    name = data[at + 2 : (at := at + 2 + data[at + 1])]
    tags = []
    for _ in range(3):  # the feature, its list and the run must each fill all that is left
        tags.append(data[at] if at < end else 0)
        if tags[-1] not in (0x0A, 0x12, 0x1A):
            return None
        size, at = _varint(data, at + 1, end)
        if at + size != end:
            return None
    kind = tags[1] >> 3
    if tags[0] != 0x12 or tags[2] != 0x0A or not name.isascii() or (kind == FLOATS and size % 4):
        return None
    return name.decode(), kind, at


def parse(data: Buffer, at: int, end: int) -> dict[str, Raw]:
    """Cut the message in `data[at:end]` into its features. Three more bytes of `data` must follow it."""
    features: dict[str, Raw] = {}
    sequences: dict[str, Raw] = {}
    while at < end:
        tag, at, stop = _field(data, at, end)
        while tag == 0x0A and at < stop:
            value = at + data[at + 3] + 10
            known = value <= stop and _heads.get(data[at:value])
            if known and at + known[2] <= stop:
                name, kind, size = known
                at += size
                features[name] = kind, [data[value:at]] if kind == BYTES else data[value:at]
                continue
            inner, start, after = _field(data, at, stop)
            if inner == 0x0A and (usual := _simple_entry(data, start, after)):
                name, kind, run = usual
                features[name] = kind, [data[run:after]] if kind == BYTES else data[run:after]
                if run == value and after - at < 130:
                    if len(_heads) >= _MAX_HEADS:
                        _heads.clear()
                    _heads[data[at:value]] = name, kind, after - at
            elif inner == 0x0A:
                name, spans = _entry(data, start, after)
                features[name] = _feature(data, spans)
            at = after
        if tag == 0x12:
            sequences.update(_sequences(data, at, stop))
        at = stop
    if sequences and (both := features.keys() & sequences.keys()):
        raise Malformed(f"{min(both)!r} names both a context feature and a feature list")
    return features | sequences if sequences else features


def _sequences(data: Buffer, at: int, end: int) -> Iterator[tuple[str, Raw]]:
    for tag, start, stop in _fields(data, at, end):
        if tag == 0x0A:
            name, spans = _entry(data, start, stop)
            steps = (field[1:] for span in spans for field in _fields(data, *span) if field[0] == 0x0A)
            yield name, (STEPS, [_feature(data, [step]) for step in steps])


def _integers(parts: tuple[bytes, ...]) -> tuple[np.ndarray, list[int]]:
    """Decode packed varints. Return all the values, and how many of them each part holds."""
    joined = b"".join(parts)
    octets = np.frombuffer(joined, np.uint8)
    sizes = list(map(len, parts))
    if joined.isascii():
        return octets.astype(np.int64), sizes
    if any(part[-1] > 127 for part in parts if part):
        raise Malformed("a list of numbers is cut short")
    lasts = np.flatnonzero(octets < 128)
    widths = lasts + 1
    widths[1:] -= lasts[:-1] + 1
    values = octets[lasts].astype(np.int64)
    if (widest := widths.max()) > 10:
        raise Malformed("a number is too long")
    for back in range(1, widest):
        values = np.where(widths > back, values << 7 | octets[lasts - back] & 127, values)
    counts = lasts.searchsorted(np.cumsum(sizes))
    counts[1:] -= counts[:-1].copy()
    return values, counts.tolist()


def column(raws: list[Raw | None]) -> torch.Tensor | list[Any]:
    """One feature of many records: stacked where they agree in length. A missing feature is an empty one."""
    kinds, parts = zip(*[raw or _NOTHING for raw in raws], strict=True)
    found = set(kinds) - {0}
    if len(found) > 1:
        return [column([raw])[0] for raw in raws]
    kind = found.pop() if found else BYTES
    if kind == BYTES:
        return [part or [] for part in parts]
    if kind == STEPS:
        return [list(column(part)) if part else [] for part in parts]
    if kind == INTS:
        values, counts = _integers(parts)
    else:
        values = np.frombuffer(b"".join(parts), "<f4").astype(np.float32)
        counts = [len(part) // 4 for part in parts]
    if len(set(counts)) == 1:
        return torch.from_numpy(values.reshape(len(counts), counts[0]))
    return list(torch.from_numpy(values).split_with_sizes(counts))
