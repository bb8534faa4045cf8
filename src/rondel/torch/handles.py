"""The integers that stand for asynchronous calls."""

import itertools
from collections.abc import Callable
from typing import Any

import torch

from rondel.agreement.notes import Notes
from rondel.runtime.call import Call
from rondel.runtime.engine import Engine
from rondel.torch import no_compile

__all__ = ["poll", "synchronize"]

_numbers = itertools.count(1)
_open: dict[int, tuple[Engine, Call, Callable[[Any], Any]]] = {}


def submit(engine: Engine, call: Call, present: Callable[[Any], Any]) -> int:
    """`present` turns the call's result into what `synchronize` returns."""
    handle, move = next(_numbers), call.perform

    def perform(notes: Notes) -> Any:
        with torch.inference_mode(False):  # whichever call waits next may do this work
            return move(notes)

    call.perform, call.run_ahead = perform, True
    _open[handle] = engine, engine.submit(call), present
    return handle


def poll(handle: int) -> bool:
    """Whether the call has finished, so that `synchronize` will not block."""
    if handle not in _open:
        raise ValueError(f"handle {handle} is unknown, or has been used up by synchronize().")
    return _open[handle][1].done


def synchronize(handle: int) -> Any:
    """Wait for an asynchronous call and return its result. This uses up the handle."""
    if not (entry := _open.get(handle)):
        return None
    engine, call, present = entry
    try:
        return present(engine.wait(call))
    finally:
        if call.done:  # a wait that Ctrl-C has cut short can be repeated
            _open.pop(handle, None)


def clear() -> None:
    _open.clear()


no_compile.module(globals())
