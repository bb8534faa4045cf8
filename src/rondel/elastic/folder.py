"""A checkpoint of which each rank writes a part. It is a folder:

    manifest.json            the format's version, the world size, and the CRC-32 of every other file
    common                   a checkpoint file with what all ranks share, written by rank 0
    rank-N                   a checkpoint file with rank N's random generators and its own values
    .metadata, *.distcp      the sharded tensors, as torch.distributed.checkpoint writes them

The ranks write into a folder of another name, and leave a receipt each. The last to finish completes it.
"""

import functools
import json
import os
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

from rondel.elastic import checkpoint
from rondel.elastic.checkpoint import Checkpoint, CheckpointError, CorruptCheckpoint
from rondel.elastic.snapshot import ByRank, Snapshot

VERSION = 1
_MANIFEST, _COMMON, _INDEX = "manifest.json", "common", ".metadata"


def shards() -> Any:
    """Loaded only for a sharded state, since torch.distributed.checkpoint takes a second to import."""
    return import_module("rondel.elastic.shards")


@dataclass
class Part(Checkpoint):
    """One rank's. `random` holds only its own state."""

    own: dict[str, Snapshot]
    rank: int
    size: int
    token: str  # equal on the ranks of this job, and on no others

    def snapshots(self) -> dict[str, Snapshot]:
        return self.values | self.own


def _checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while chunk := file.read(1 << 20):
            checksum = zlib.crc32(chunk, checksum)
    return checksum


def write(folder: Path, part: Part, flawed: set[str]) -> set[str] | None:
    """Returns None, unless this rank has made the folder whole. Then it returns all ranks' `flawed`."""
    folder.mkdir(exist_ok=True)
    files = {f"rank-{part.rank}": Checkpoint(part.commit, part.own, part.random)}
    if part.rank == 0:
        files[_COMMON] = Checkpoint(part.commit, part.values, [None] * part.size)
    for name, contents in files.items():
        checkpoint.write_new(folder / name, contents)
    names = set(files)
    if sharded := any(snapshot.sharded for snapshot in part.values.values()):
        tensors = {
            f"{name}{key}": shard for name, each in part.values.items() for key, shard in each.shards.items()
        }
        names |= shards().write(folder, part.rank, tensors)
    receipt = {name: _checksum(folder / name) for name in names}, sorted(flawed)
    (draft := folder / f"{part.rank}.draft").write_text(json.dumps(receipt))
    draft.rename(draft.with_suffix(".receipt"))
    try:
        if len(receipts := [*folder.glob("*.receipt")]) < part.size:
            return None
        manifest = (folder / _MANIFEST).open("x")
    except (FileExistsError, FileNotFoundError):  # another rank has finished at the same moment
        return None
    with manifest:
        checksums: dict[str, int] = {}
        for path in receipts:
            their_checksums, their_flaws = json.loads(path.read_text())
            checksums.update(their_checksums)
            flawed = flawed.union(their_flaws)
            path.unlink()
        if sharded:
            shards().write_index(folder, part.size)
            checksums[_INDEX] = _checksum(folder / _INDEX)
        json.dump({"version": VERSION, "size": part.size, "files": checksums}, manifest)
        manifest.flush()
        os.fsync(manifest.fileno())
    return flawed


def is_one(path: Path) -> bool:
    return (path / _MANIFEST).exists() or (path / _COMMON).is_file()


def _checksums(folder: Path) -> list[tuple[str, int]]:
    try:
        manifest = json.loads((folder / _MANIFEST).read_bytes())
        if manifest["version"] > VERSION:
            raise CheckpointError(
                f"{folder} has format {manifest['version']}, and this rondel reads {VERSION}. Upgrade it."
            )
        return sorted((Path(name).name, checksum) for name, checksum in manifest["files"].items())
    except (FileNotFoundError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise CorruptCheckpoint(f"{folder} is damaged: its manifest cannot be read: {error!r}.") from None


def verify(folder: Path, rank: int = 0, size: int = 1) -> None:
    """Check this rank's share of the files."""
    for name, checksum in _checksums(folder)[rank::size]:
        if not (folder / name).exists():
            raise CorruptCheckpoint(f"{folder} is damaged: {name} is missing.")
        if _checksum(folder / name) != checksum:
            raise CorruptCheckpoint(f"{folder} is damaged: the checksum of {name} is wrong.")


def read_common(folder: Path) -> Checkpoint:
    _checksums(folder)
    if not (folder / _COMMON).exists():
        raise CorruptCheckpoint(f"{folder} is damaged: {_COMMON} is missing.")
    return checkpoint.read(folder / _COMMON)


class _ByRankOnDisk(Sequence[Any]):
    """Reads only the ranks that are asked for."""

    def __init__(self, read: Any, name: str, size: int, to_device: bool) -> None:
        self._read, self._name, self._size, self._to_device = read, name, size, to_device

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, rank: Any) -> Any:
        return self._read(range(self._size)[rank]).values[self._name].value(to_device=self._to_device)


def complete(
    folder: Path, common: Checkpoint, rank: int | None = None, templates: Any = None
) -> dict[str, Any]:
    """The values of a checkpoint, with a rank's shards and random state. With no rank, tensors are whole."""
    size, in_job = len(common.random), rank is not None
    read_part = functools.lru_cache(1)(lambda rank: checkpoint.read(folder / f"rank-{rank}"))
    if sharded := {
        name: each.placements for name, each in common.values.items() if each.placements is not None
    }:
        saved = {f"{name}{key}": at for name, placements in sharded.items() for key, at in placements.items()}
        target = shards().like(templates(), saved) if in_job else shards().whole
        for key, shard in shards().read(folder, target).items():
            name = key.partition(".")[0]
            common.values[name].shards[key.removeprefix(name)] = shard
    if rank is not None and rank < size:
        (common.random[rank],) = read_part(rank).random
    values = common.take_values(to_device=in_job)
    for name, value in values.items():
        if isinstance(value, ByRank) and value.values is None:
            value.values = _ByRankOnDisk(read_part, name, size, in_job)
    return values
