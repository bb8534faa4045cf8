"""Pairs shards with their indexes. A TFRecord file has DALI's: one line of `offset size` for each record."""

import io
import os
import re
from contextlib import suppress

import numpy as np

from rondel.data.files import DataError, Source, find, natural, some
from rondel.data.records import FOOTER, HEADER, INDEX_SUFFIXES
from rondel.text.decoding import decode


def format_index(bounds: np.ndarray) -> str:
    return "".join(map("{} {}\n".format, bounds[:-1].tolist(), np.diff(bounds).tolist()))


def read_index(path: str) -> np.ndarray:
    """Return the bounds that an index states."""
    with open(path, "rb") as file:
        raw = file.read()
    text = decode(raw)
    # Fast path for a file of digits alone. Anything else, and any fault, is parsed line by line.
    if re.match("[0-9]", text) and not raw.translate(None, b"0123456789 \r\n"):
        with suppress(ValueError):
            offsets, sizes = np.loadtxt(io.StringIO(text, None), np.int64, ndmin=2).T
            bounds = np.append(0, offsets + sizes)
            if (
                (offsets == bounds[:-1]).all()
                and (np.diff(bounds) >= HEADER + FOOTER).all()
                and bounds.min() == 0
            ):
                return bounds
    ends = [0]
    for number, line in enumerate(text.splitlines(), 1):
        if not (words := line.partition("#")[0].strip(" \t\xa0\x1a\ufeff")):
            continue
        match = re.fullmatch(r"([0-9]{1,18})\s+([0-9]{1,18})", words)
        if not match or int(match[1]) != ends[-1] or int(match[2]) < HEADER + FOOTER:
            raise DataError(
                f"{path}, line {number}: expected the offset {ends[-1]} and a size of 16 or more, "
                f"found {line[:60]!r}. Write the index again with `rondel index`."
            )
        ends.append(ends[-1] + int(match[2]))
    return np.array(ends, np.int64)


def misfit(shard: str, index: str | None, how: str) -> DataError:
    """The error for a shard that does not match its index file, or without one, its first scan."""
    if index is None:
        return DataError(f"{shard} has changed since the dataset was built: {how}.")
    return DataError(f"{index} does not fit {shard}: {how}. Write it again with `rondel index`.")


def match_indexes(shards: list[str], source: Source) -> list[str]:
    """Return each shard's index: the one with its name, or else the one at its place in the order."""
    found, named = find(source)
    if not named:
        # In a folder of its own an index may have any name. Beside its shard it needs a suffix.
        found = natural(set(found) - set(shards))
        suffixed = [path for path in found if path.lower().endswith(INDEX_SUFFIXES)]
        found = suffixed or found
        by_name: dict[str, list[str]] = {}
        for path in found:
            name = os.path.basename(path).casefold()
            by_name.setdefault(os.path.splitext(name)[0] if suffixed else name, []).append(path)
        names = [os.path.basename(path).casefold() for path in shards]
        matches = [by_name.get(name) or by_name.get(os.path.splitext(name)[0], []) for name in names]
        if all(len(match) == 1 for match in matches):
            return [match[0] for match in matches]
        if any(matches) and not all(matches):
            missing = [path for path, match in zip(shards, matches, strict=True) if not match]
            raise DataError(f"No index for {some(missing)}. Write one with `rondel index`.")
    if len(found) != len(shards):
        raise DataError(
            f"{len(found)} indexes ({some(found)}) do not pair with {len(shards)} shards ({some(shards)}). "
            "Give each shard one, or write them with `rondel index`."
        )
    return found
