"""Expands a source (a file, folder, pattern or list) into paths, in natural sort order."""

import glob
import os
import re
from collections.abc import Iterable, Sequence

Path = str | os.PathLike[str]
Source = Path | Sequence[Path]

IGNORED_PREFIXES = (
    ".",
    "__MACOSX",
    "__pycache__",
    "@eaDir",
    "$RECYCLE.BIN",
    "System Volume Information",
    "lost+found",
)
_NUMBER = re.compile(r"([0-9]+)")


class DataError(ValueError):
    """A data file is damaged, or does not fit the files beside it."""


def natural(names: Iterable[str]) -> list[str]:
    """Sort "part2" before "Part10", in the same way on every host."""

    def key(name: str) -> tuple[list[str | int], str]:
        parts = _NUMBER.split(name.casefold())
        return [int(part) if odd % 2 else part for odd, part in enumerate(parts)], name

    return sorted(names, key=key)


def visible(folder: str, *, folders: bool) -> list[str]:
    """Names of the folders in `folder`, or of all else, without what operating systems leave there."""
    with os.scandir(folder) as entries:
        names = [entry.name for entry in entries if entry.is_dir() == folders]
    return natural(name for name in names if not name.startswith(IGNORED_PREFIXES))


def find(source: Source) -> tuple[list[str], bool]:
    """Return absolute paths, and whether the user named each one, so that none may be skipped."""
    if not isinstance(source, str | os.PathLike):
        # A set or Path.glob() has another order on each host, and for each key of a dict of sources.
        if not isinstance(source, Sequence):
            raise TypeError(
                f"A source is a file, a folder, a pattern or a list of files, not {type(source).__name__}. "
                "Pass the pattern itself, or a sorted list."
            )
        paths = [os.path.abspath(os.path.expanduser(path)) for path in source]
        if not paths:
            raise FileNotFoundError("The list of files is empty.")
        for path in paths:
            if not os.path.isfile(path):
                raise FileNotFoundError(f"{path} is not a file. A list holds files, not folders or patterns.")
        return paths, True
    text = os.path.expanduser(source)
    if os.path.isfile(text):
        return [os.path.abspath(text)], True
    if os.path.isdir(text):
        found = [os.path.join(text, name) for name in visible(text, folders=False)]
    else:
        found = natural(
            path for path in glob.glob(_any_case(text), recursive=True) if not os.path.isdir(path)
        )
    if not found:
        raise FileNotFoundError(f"No files at {text!r}, seen from {os.getcwd()}.")
    return [os.path.abspath(path) for path in found], False


def find_ending(source: Source, *suffixes: str) -> list[str]:
    """Those that the user named, or else those with one of the suffixes."""
    found, named = find(source)
    if paths := [path for path in found if named or path.lower().endswith(suffixes)]:
        return paths
    kinds = " or ".join(suffixes)
    raise FileNotFoundError(f"No {kinds} files among {some(found)}. Pass a list to use other names.")


def _any_case(pattern: str) -> str:
    """Let "*.npy" find "A.NPY". Folders keep their case, and so does a name with a [set] in it."""
    folder, name = os.path.split(pattern)
    if "[" not in name:
        name = re.sub("[A-Za-z]", lambda letter: f"[{letter[0].lower()}{letter[0].upper()}]", name)
    return os.path.join(glob.escape(folder) if os.path.isdir(folder) else folder, name)


def some(paths: Sequence[str]) -> str:
    """Name a few of many paths in a message."""
    return ", ".join(paths[:3]) + (f" and {len(paths) - 3} more" if len(paths) > 3 else "")
