"""Puts the matcher's verdicts into words."""

import inspect
import os
import sys
from collections.abc import Mapping, Sequence
from types import FrameType
from typing import Any

import torch
import typing_extensions

from rondel.errors import name_ranks
from rondel.runtime.events import ANY_SOURCE, Key, Spec
from rondel.runtime.matcher import Request
from rondel.text.tables import table

_LIBRARIES = (
    os.path.dirname(os.path.dirname(__file__)) + os.sep,
    os.path.dirname(torch.__file__) + os.sep,
    inspect.getfile(typing_extensions.deprecated),  # it wraps some of torch's collectives
    "<frozen",
)


def user_line(frame: FrameType | None = None) -> str:
    """The innermost line of the stack that belongs to neither rondel nor torch."""
    frame = frame or sys._getframe(1)
    while frame.f_code.co_filename.startswith(_LIBRARIES) and frame.f_back:
        frame = frame.f_back
    return f"{frame.f_code.co_filename.rpartition(os.sep)[2]}:{frame.f_lineno}"


def title(key: Key, spec: Spec) -> str:
    members, _, name = key
    kind = f"recv{ANY_SOURCE}" if key[1].endswith(ANY_SOURCE) else spec[0]
    return kind + (f' "{name}"' if name else "") + (f" among {name_ranks(members)}" if members else "")


def _tensor(request: Request, index: int) -> str:
    if index >= len(request.spec[2]):
        return "no tensor"
    dtype, device, shape, *label = request.spec[2][index]
    sizes = [request.note[0][index] if size == -1 else size for size in shape]
    return " ".join(
        [*(f"{name}:" for name in label), dtype, str(sizes), *([] if device == "cpu" else [device])]
    )


def _differ(values: Sequence[Any]) -> bool:
    return any(value != values[0] for value in values)


def mismatch(requests: Mapping[int, Request], lines: Mapping[int, str], hosts: Sequence[str]) -> str:
    first = requests[min(requests)]
    kinds, options, tensors = zip(*(request.spec for request in requests.values()), strict=True)
    most = max(map(len, tensors))
    index = next((i for i in range(most) if _differ([each[i : i + 1] for each in tensors])), 0)

    def passed(request: Request) -> str:
        kind, given, described = request.spec
        words = [kind] if _differ(kinds) else []
        words += [f"tensor {index + 1} of {len(described)},"] if most > 1 else []
        words += [_tensor(request, index)] if described else []
        words += [f"{name}={value}" for name, value in given.items()] if _differ(options) else []
        return " ".join(words)

    if _differ(kinds):
        fix = "Make the same collective calls, in the same order, on every rank."
    elif _differ(options):
        fix = "Pass the same options on every rank."
    elif kinds[0] == "allreduce":
        fix = "Pass the same shape, type and device on every rank, or use allgather for sizes that differ."
    else:
        fix = "Pass tensors of matching shape, type and device on every rank."
    rows = {rank: (passed(request), lines.get(rank, "")) for rank, request in requests.items()}
    return f"ranks disagree on {title(first.key, first.spec)}.\n{table(rows, hosts)}\n{fix}"


def deadlock(requests: Mapping[int, Request], hosts: Sequence[str]) -> str:
    rows = {rank: (title(request.key, request.spec), request.line) for rank, request in requests.items()}
    return (
        f"ranks wait for each other in different calls.\n{table(rows, hosts)}\n"
        "Make each collective call on every rank, with the same name. Look for one inside `if rank == ...`, "
        "or for ranks with different numbers of batches, which hvd.join() allows."
    )


def possible_deadlock(requests: Mapping[int, Request], hosts: Sequence[str]) -> str:
    return f"warning: {deadlock(requests, hosts)}\nThey go on waiting, as another thread may yet make a call."
