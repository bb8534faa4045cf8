"""The protobuf messages in a TFRecord file: Example and SequenceExample.

`parse` cuts one message into raw features. `column` turns one feature of many records into tensors, so
that the cost of NumPy and torch calls is paid once a batch.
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


def _remember(entry: bytes, name: str, kind: int) -> None:
    key = name.encode()
    size = len(entry) - len(key) - 10
    if kind and size > 0:
        head = bytes(
            [10, len(entry) - 2, 10, len(key), *key, 18, size + 4, kind << 3 | 2, size + 2, 10, size]
        )
        if entry.startswith(head):
            if len(_heads) >= _MAX_HEADS:
                _heads.clear()
            _heads[head] = name, kind, len(entry)


def parse(data: Buffer, at: int, end: int) -> dict[str, Raw]:
    """Cut the message in `data[at:end]` into its features. Three more bytes of `data` must follow it."""
    features: dict[str, Raw] = {}
    sequences: dict[str, Raw] = {}
    while at < end:
        tag, at, stop = _field(data, at, end)
        while tag == 0x0A and at < stop:
            value = at + data[at + 3] + 10
            known = _heads.get(data[at:value])
            if known and at + known[2] <= stop:
                name, kind, size = known
                at += size
                features[name] = kind, [data[value:at]] if kind == BYTES else data[value:at]
                continue
            inner, start, after = _field(data, at, stop)
            if inner == 0x0A:
                name, spans = _entry(data, start, after)
                features[name] = raw = _feature(data, spans)
                if after - at < 130:
                    _remember(data[at:after], name, raw[0])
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
