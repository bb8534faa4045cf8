"""Checks, loads and saves a choice of candidates: {"format": 1, "use": [names], "machine": "..."}."""

import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from rondel.compat.cpu import onednn_has_bfloat16
from rondel.cpu import allocator, forward, native
from rondel.system.machine import read

NAMES = ("keep_memory", *forward.NAMES, "fused_optimizer")
_FORMAT = 1
_MAX_BYTES = 1 << 16


def machine() -> str:
    """What decides the bits of a result, besides the choice."""
    vectors = torch.backends.cpu.get_cpu_capability()
    return f"torch {torch.__version__}, {vectors}, {torch.get_num_threads()} thread(s)"


def missing_requirement(name: str) -> str | None:
    """What the candidate needs and this process does not have."""
    if name == "keep_memory" and not allocator.available():
        return "glibc"
    if name == "narrow_convolution" and not native.BUILT:
        return "a rondel that was installed with a C++ compiler"
    if name in ("onednn_linear", "bfloat16") and not torch.backends.mkldnn.is_available():
        return "a torch with oneDNN"
    if name == "bfloat16" and not onednn_has_bfloat16():
        return "a CPU with bfloat16"
    return None


def has_bfloat16_instructions() -> bool:
    """oneDNN also runs bfloat16 on CPUs that only emulate it, where it gains nothing."""
    flags = read(Path("/proc/cpuinfo")).partition("\n\n")[0].split()
    return not missing_requirement("bfloat16") and not {"avx512_bf16", "amx_bf16", "bf16"}.isdisjoint(flags)


def checked(names: Iterable[Any]) -> tuple[str, ...]:
    names = list(names)
    if unknown := [name for name in names if name not in NAMES]:
        raise ValueError(f"{unknown[0]!r} is not a candidate. Choose among {', '.join(NAMES)}.")
    return tuple(name for name in NAMES if name in names)


def load(path: Path) -> tuple[tuple[str, ...], str]:
    """The choice, and the machine on which it was made."""
    try:
        if path.stat().st_size > _MAX_BYTES:
            raise ValueError("It is too large.")
        saved = json.loads(path.read_bytes())
        if not isinstance(saved, dict) or not isinstance(saved.get("use"), list):
            raise ValueError('It has no list under "use".')
        if saved.get("format") != _FORMAT:
            raise ValueError(f"Its format is {saved.get('format')!r}, and this rondel reads {_FORMAT}.")
        return checked(saved["use"]), str(saved.get("machine") or "")[:200]
    except ValueError as error:
        reason = str(error).rstrip(".")
        raise ValueError(f"{path} is not a saved choice: {reason}. Name a new file to tune again.") from None


def save(path: Path, names: Iterable[str]) -> None:
    text = json.dumps({"format": _FORMAT, "use": list(names), "machine": machine()}, indent=1)
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}")
    partial.write_text(text + "\n")
    partial.replace(path)
