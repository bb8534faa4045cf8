"""The state of one rank's global random generators, as JSON values."""

import base64
import random
from typing import Any

import numpy as np
import torch

from rondel.text.messages import say_once


def _text(array: Any) -> str:
    return base64.b64encode(array.tobytes()).decode()


def _array(text: str, dtype: str) -> Any:
    return np.frombuffer(bytearray(base64.b64decode(text)), dtype)


def get_state() -> dict[str, Any]:
    version, words, gauss = random.getstate()
    saved = {
        "python": [version, _text(np.array(words, "<u4")), gauss],
        "torch": _text(torch.get_rng_state().numpy()),
    }
    numpy_state: Any = np.random.get_state(legacy=False)
    if numpy_state["bit_generator"] == "MT19937":
        key, position = _text(numpy_state["state"]["key"].astype("<u4")), numpy_state["state"]["pos"]
        saved["numpy"] = [key, position, numpy_state["has_gauss"], numpy_state["gauss"]]
    else:
        say_once("checkpoints hold NumPy's global generator only if it is an MT19937, and this one is not.")
    if torch.cuda.is_initialized():
        saved["cuda"] = _text(torch.cuda.get_rng_state().numpy())
    return saved


def set_state(saved: dict[str, Any]) -> None:
    version, words, gauss = saved["python"]
    random.setstate((version, tuple(_array(words, "<u4").tolist()), gauss))
    torch.set_rng_state(torch.from_numpy(_array(saved["torch"], "u1")))
    if "numpy" in saved:
        key, position, has_gauss, gauss = saved["numpy"]
        np.random.set_state(("MT19937", _array(key, "<u4"), position, has_gauss, gauss))
    if "cuda" in saved and torch.cuda.is_available():
        torch.cuda.set_rng_state(torch.from_numpy(_array(saved["cuda"], "u1")))
