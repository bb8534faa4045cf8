"""Every environment variable that a user may set. Each is read when it is needed, not at import."""

import math
import os
import re
from functools import partial
from urllib.parse import unquote, urlsplit


def _seconds(name: str, default: float) -> float:
    text = os.environ.get(name, "").strip()
    try:
        value = float(text) if text else default
    except ValueError:
        value = math.nan
    if not value >= 0:
        raise ValueError(f"{name}={text!r} is not a time. Give a number of seconds, 0 or more.")
    return value


def _choice(name: str, *choices: str) -> str:
    value = os.environ.get(name, "").strip().lower() or choices[0]
    if value not in choices:
        raise ValueError(f"{name}={value!r} is not known. Use one of: {', '.join(choices)}.")
    return value


def _switch(name: str) -> bool:
    return _choice(name, "0", "1", "false", "true") in ("1", "true")


# `auto` picks; `shm` insists on shared memory within hosts; `gloo` uses nothing else; `mpi` insists on MPI
# between hosts.
transport = partial(_choice, "RONDEL_TRANSPORT", "auto", "shm", "gloo", "mpi")
kernels = partial(_choice, "RONDEL_KERNELS", "avx512", "avx2", "portable")  # the widest that may be used
heartbeat_timeout = partial(_seconds, "RONDEL_HEARTBEAT_SECONDS", 30)  # until a silent host counts as lost
grace_time = partial(_seconds, "RONDEL_GRACE_SECONDS", 25)  # for ranks to save and end after a signal
adopt = partial(_switch, "RONDEL_ADOPT")  # run groups that ask for Gloo or NCCL on rondel
elastic = partial(_switch, "HOROVOD_ELASTIC")
elastic_timeout = partial(_seconds, "HOROVOD_ELASTIC_TIMEOUT", 600)  # to wait for enough slots


check_numerics = partial(_switch, "RONDEL_CHECK_NUMERICS")


def profile() -> bool:
    return _switch("RONDEL_PROFILE") or bool(profile_file())


def profile_file() -> str | None:
    path = os.environ.get("RONDEL_PROFILE_FILE")
    return os.path.abspath(os.path.expanduser(path)) if path else None


def checked_cuda_calls() -> bool:
    """Whether every call on CUDA tensors is agreed first, and is done only when the GPU has finished it."""
    return _choice("RONDEL_CUDA_CALLS", "async", "checked") == "checked"


def nccl_timeout() -> float:
    """How long a call of the Horovod API may stay unfinished on a GPU. Capped as `start_timeout` is."""
    return min(_seconds("RONDEL_NCCL_TIMEOUT_SECONDS", 1800) or math.inf, 2e6)


def interfaces() -> list[str]:
    """Network interfaces that the user has named; empty to choose by probing."""
    gloo = os.environ.get("GLOO_SOCKET_IFNAME", "")
    guessed = gloo == os.environ.get("RONDEL_GUESSED_IFNAME")  # by the launcher, for torch's own Gloo
    names = os.environ.get("HOROVOD_GLOO_IFACE") or ("" if guessed else gloo)
    return names.replace(",", " ").split()


def secret() -> str:
    """Text that all ranks share, mixed into the job's secret. Under `rondel run` it is the whole secret."""
    return os.environ.get("RONDEL_SECRET", "")


def start_timeout() -> float:
    """How long ranks wait for each other in `init`. Capped, since poll() cannot wait over 24 days."""
    return min(_seconds("HOROVOD_START_TIMEOUT", 300) or 300, 2e6)


def launch_timeout() -> float:
    """How long the launcher tries to reach its hosts."""
    return _seconds("HOROVOD_START_TIMEOUT", 30) or 30


def stall_warning_time() -> float:
    if _switch("HOROVOD_STALL_CHECK_DISABLE"):
        return math.inf
    return _seconds("HOROVOD_STALL_CHECK_TIME_SECONDS", 60)


def stall_shutdown_time() -> float:
    limit = _seconds("HOROVOD_STALL_SHUTDOWN_TIME_SECONDS", 0)
    return limit if limit and limit >= stall_warning_time() else math.inf


def timeline() -> str | None:
    path = os.environ.get("HOROVOD_TIMELINE")
    return None if path in ("", "DYNAMIC") else path


def local_path(text: str) -> str:
    """A path as it is, or that of a file: URL."""
    if not re.match(r"file:/|[a-z][a-z0-9+.-]*://", text, re.IGNORECASE):
        return text
    url = urlsplit(text, allow_fragments=False)
    if url.scheme != "file" or url.netloc not in ("", "localhost") or url.query:
        raise ValueError(f"checkpoints need a directory, not the URL {text!r}. Mount it, and give its path.")
    return unquote(url.path, errors="surrogateescape")


def checkpoint_dir() -> str | None:
    return local_path(os.environ.get("RONDEL_CHECKPOINT_DIR", "")) or None


checkpoint_interval = partial(_seconds, "RONDEL_CHECKPOINT_SECONDS", 0)  # the least between two writes


def checkpoints_kept() -> int:
    text = os.environ.get("RONDEL_CHECKPOINTS_KEPT", "").strip() or "3"
    if not text.isdecimal() or int(text) < 2:
        raise ValueError(f"RONDEL_CHECKPOINTS_KEPT={text!r} is not a whole number of 2 or more.")
    return int(text)
