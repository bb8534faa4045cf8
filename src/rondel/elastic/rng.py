"""The state of one rank's global random generators, as JSON values."""

import base64
import random
from typing import Any

import numpy as np
import torch

from rondel.text.messages import say_once


def _text(data: bytes) -> str:
    return base64.b64encode(data).decode()


def _array(text: str, dtype: str) -> Any:
    return np.frombuffer(bytearray(base64.b64decode(text)), dtype)


def capture() -> dict[str, Any]:
    """The generators' states, in a form that is quick to get and to compare."""
    states = {"python": random.getstate(), "torch": torch.get_rng_state().numpy().tobytes()}
    numpy_state: Any = np.random.get_state(legacy=False)
    if numpy_state["bit_generator"] == "MT19937":
        key, position = numpy_state["state"]["key"].tobytes(), numpy_state["state"]["pos"]
        states["numpy"] = key, position, numpy_state["has_gauss"], numpy_state["gauss"]
    else:
        say_once("checkpoints hold NumPy's global generator only if it is an MT19937, and this one is not.")
    if torch.cuda.is_initialized():
        states["cuda"] = torch.cuda.get_rng_state().numpy().tobytes()
    return states


def encode(states: dict[str, Any]) -> dict[str, Any]:
    """For some or all of what `capture` has returned."""
    saved: dict[str, Any] = {}
    for name, state in states.items():
        if name == "python":
            saved[name] = [state[0], _text(np.array(state[1], "<u4").tobytes()), state[2]]
        else:
            saved[name] = [_text(state[0]), *state[1:]] if name == "numpy" else _text(state)
    return saved


def get_state() -> dict[str, Any]:
    return encode(capture())


def set_state(saved: dict[str, Any]) -> None:
    version, words, gauss = saved["python"]
    random.setstate((version, tuple(_array(words, "<u4").tolist()), gauss))
    torch.set_rng_state(torch.from_numpy(_array(saved["torch"], "u1")))
    if "numpy" in saved:
        key, position, has_gauss, gauss = saved["numpy"]
        np.random.set_state(("MT19937", _array(key, "<u4"), position, has_gauss, gauss))
    if "cuda" in saved and torch.cuda.is_available():
        torch.cuda.set_rng_state(torch.from_numpy(_array(saved["cuda"], "u1")))
