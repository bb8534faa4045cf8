"""`horovod.run`: a job whose ranks call a Python function. The function and results go through the store."""

import base64
import os
import pickle
import signal
import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from rondel.bootstrap import elastic_client
from rondel.text.messages import say

_PART_BYTES = 1 << 22
_RENAMED = {
    "np": "num_proc",
    "min_np": "min_num_proc",
    "max_np": "max_num_proc",
    "network_interface": "network_interfaces",
}
# The arguments of `run` that are flags by the same name. --slots is short for --slots-per-host.
_FLAGS = """num_proc min_num_proc max_num_proc slots reset_limit hosts hostfile host_discovery_script mpi_args
    start_timeout ssh_port ssh_identity_file output_filename network_interfaces"""


def _put(store: Any, key: str, value: Any) -> None:
    import cloudpickle

    data = memoryview(cloudpickle.dumps(value))
    starts = range(0, len(data), _PART_BYTES)
    for number, start in enumerate(starts):
        store.set(f"{key}/{number}", base64.b64encode(data[start : start + _PART_BYTES]).decode())
    store.set(key, len(starts))


def _get(store: Any, key: str) -> Any:
    """Only holders of the job's secret can write to the store, and they run the user's code anyway."""
    parts = (f"{key}/{number}" for number in range(store.get([key])[key]))
    return pickle.loads(b"".join(base64.b64decode(store.get([part])[part]) for part in parts))


def main() -> None:
    store = elastic_client.connect()
    number = os.environ.get("RONDEL_WORKER") or os.environ["HOROVOD_RANK"]
    executable, path = _get(store, "run/path")
    sys.path[:] = dict.fromkeys(path + sys.path if executable == sys.executable else sys.path + path)
    func, args, kwargs = _get(store, "run/call")
    _put(store, f"run/result/{number}", func(*args, **kwargs))


def run(
    func: Callable[..., Any],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    num_proc: int = 1,
    min_num_proc: int | None = None,
    max_num_proc: int | None = None,
    slots: int | None = None,
    reset_limit: int | None = None,
    cooldown_range: Sequence[int] | None = None,
    hosts: str | None = None,
    hostfile: str | None = None,
    host_discovery_script: str | None = None,
    start_timeout: float | None = None,
    ssh_port: int | None = None,
    ssh_identity_file: str | None = None,
    disable_cache: bool | None = None,
    output_filename: str | None = None,
    verbose: int | None = None,
    use_gloo: bool | None = None,
    use_mpi: bool | None = None,
    mpi_args: str | None = None,
    network_interface: str | None = None,
    network_interfaces: Sequence[str] | None = None,
    executable: str | None = None,
    np: int | None = None,
    min_np: int | None = None,
    max_np: int | None = None,
) -> list[Any]:
    """Call `func(*args, **kwargs)` in `num_proc` new interpreters, and return the results in rank order.

    The other arguments are the flags of `horovodrun`. A wrong one is a ValueError, and a failed job a
    RuntimeError. An elastic job returns the results of its first `min_num_proc` ranks.
    """
    given = {name: value for name, value in locals().items() if value is not None}
    # Not at the top: every rank imports this module through `horovod`.
    from rondel.launch import agent_commands, flags
    from rondel.launch.plan import plan
    from rondel.launch.supervisor import Supervisor

    if use_gloo and use_mpi:
        raise ValueError("use_gloo and use_mpi exclude each other. Set one.")
    for old, new in _RENAMED.items():
        if old in given:
            warnings.warn(f"{old} is deprecated; use {new}", DeprecationWarning, stacklevel=2)
            given[new] = given[old]
    if not isinstance(given.get("network_interfaces", ""), str):
        given["network_interfaces"] = ",".join(given["network_interfaces"])
    if given.get("min_num_proc"):  # num_proc is 1 unless given
        given["num_proc"] = max(given.get("num_proc", 1), given["min_num_proc"])
    argv = [f"--{name.replace('_', '-')}={given[name]}" for name in _FLAGS.split() if name in given]
    argv += ["--verbose"] if verbose else []
    argv += ["--blacklist-cooldown-range", *map(str, cooldown_range)] if cooldown_range else []
    worker = [executable or sys.executable, *agent_commands.python("function")[2:]]
    job = plan(flags.parse([*argv, "--", *map(str, worker)]))
    if use_mpi:
        say("use_mpi: not needed, because horovod.run uses shared memory, and Gloo between hosts.")
    supervisor = Supervisor(job)
    store = supervisor.attempt.store
    _put(store, "run/path", (sys.executable, [os.path.abspath(entry) for entry in sys.path]))
    _put(store, "run/call", (func, args, kwargs or {}))
    result = supervisor.run()
    if supervisor.signalled:
        signal.raise_signal(supervisor.signalled)  # for the caller's handler: Ctrl-C is a KeyboardInterrupt
    if result.status:
        raise RuntimeError(result.text or "the job's output was closed.")
    numbers = store.get(["members"]).get("members", range(job.size))
    keys = [f"run/result/{number}" for number in numbers[: job.elastic.least if job.elastic else None]]
    found = store.get(keys)
    return [_get(store, key) if key in found else None for key in keys]  # None after sys.exit(0)
