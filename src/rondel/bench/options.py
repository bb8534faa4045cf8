"""Reads the values of command-line options. Imports no torch, so that `--help` and refusals are quick."""

import argparse
import re
from importlib.util import find_spec

SIZES = "4,4KiB,64KiB,1MiB,16MiB,100MB"
KINDS = ("allreduce", "broadcast", "allgather", "reducescatter", "alltoall", "send/recv")

_UNITS = {"": 1, "b": 1, "kb": 10**3, "mb": 10**6, "gb": 10**9}
_UNITS |= {name: 1024**power for power, letter in enumerate("kmg", 1) for name in (letter, f"{letter}ib")}
_LARGEST = 4 << 30
_PICTURES = (".png", ".svg", ".pdf")


def _items(text: str) -> list[str]:
    if items := [item.strip() for item in text.split(",") if item.strip()]:
        return items
    raise argparse.ArgumentTypeError("the list is empty. Give at least one item.")


def sizes(text: str) -> list[int]:
    found = set()
    for item in _items(text):
        match = re.fullmatch(r"([0-9]{1,12}(?:\.[0-9]+)?)\s*([a-z]*)", item.lower())
        if not match or not 4 <= (size := int(float(match[1]) * _UNITS.get(match[2], 0))) <= _LARGEST:
            raise argparse.ArgumentTypeError(
                f"{item!r} is not a size from 4 B to 4 GiB, such as 64KiB or 100MB."
            )
        found.add(size)
    return sorted(found)


def kinds(text: str) -> list[str]:
    known = {kind.replace("/", ""): kind for kind in KINDS}
    try:
        return list(dict.fromkeys(known[re.sub("[-_/]", "", item.lower())] for item in _items(text)))
    except KeyError as error:
        raise argparse.ArgumentTypeError(f"{error} is not one of {', '.join(KINDS)}.") from None


def count(text: str) -> int:
    if not text.strip().isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0.")
    return int(text)


def picture(path: str) -> str:
    if not path.lower().endswith(_PICTURES):
        raise argparse.ArgumentTypeError(f"{path!r} must end in one of {', '.join(_PICTURES)}.")
    if not find_spec("matplotlib"):
        raise argparse.ArgumentTypeError("plots need matplotlib (pip install matplotlib).")
    return path
