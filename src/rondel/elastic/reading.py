"""Finds and reads checkpoints, with no job."""

import os
import re
from pathlib import Path
from typing import Any, NamedTuple

from rondel import settings
from rondel.elastic import checkpoint, folder
from rondel.elastic.checkpoint import Checkpoint, CheckpointError, CorruptCheckpoint
from rondel.elastic.snapshot import ByRank
from rondel.text.messages import say

_NAME = re.compile(r"commit-([0-9]+)(\.nonfinite)?\.ckpt")


class Entry(NamedTuple):
    commit: int
    path: Path
    finite: bool


def name(commit: int, finite: bool) -> str:
    return f"commit-{commit:09}{'' if finite else '.nonfinite'}.ckpt"


def entries(directory: Path) -> list[Entry]:
    """The newest first."""
    matches = filter(None, map(_NAME.fullmatch, os.listdir(directory)))
    return sorted((Entry(int(each[1]), directory / each[0], not each[2]) for each in matches), reverse=True)


def find(given: str | os.PathLike[str]) -> list[Entry]:
    """The checkpoints in a directory, or the one that is named."""
    path = Path(settings.local_path(os.fspath(given))).expanduser()
    if not path.exists():
        raise CheckpointError(f"{path} does not exist.")
    if path.is_file() or folder.is_one(path):
        return [Entry(0, path, ".nonfinite" not in path.name)]
    if not (found := entries(path)):
        raise CheckpointError(f"{path} holds no checkpoint. Name a job's --checkpoint-dir, or a file in it.")
    return found


def read(path: Path) -> Checkpoint:
    """Of a folder, only the part that all ranks have in common."""
    return folder.read_common(path) if path.is_dir() else checkpoint.read(path)


def load(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The values of a checkpoint, or of the newest whole one in a directory, by their keywords.

    Objects come as their state_dict(), tensors whole and on the CPU, and a PerRank as a list by rank.
    """
    *newer, oldest = find(path)
    for entry in newer:
        try:
            return _values(entry)
        except CorruptCheckpoint as error:
            say(f"{error} Trying the one before.")
    return _values(oldest)


def _values(entry: Entry) -> dict[str, Any]:
    found = read(entry.path)
    if entry.path.is_dir():
        folder.verify(entry.path)
    values = folder.complete(entry.path, found) if entry.path.is_dir() else found.take_values(to_device=False)
    if not entry.finite:
        say(f"{entry.path} holds NaN or infinity.")
    return {
        name: list(each.values or ()) if isinstance(each, ByRank) else each for name, each in values.items()
    }
