"""Turns the flags, and the allocation that the launcher finds itself in, into a job."""

import os
import re
import shlex
from argparse import Namespace

from rondel import placement, settings
from rondel.launch import hosts, mpi
from rondel.launch.flags import UsageError
from rondel.launch.hosts import Host
from rondel.launch.job import Job
from rondel.messages import say


def _listed(options: Namespace) -> list[Host] | None:
    slots = options.slots_per_host or 1
    try:
        if options.hosts is not None:
            listed = hosts.parse_list(options.hosts, slots)
        elif options.hostfile is not None:
            listed = hosts.parse_file(hosts.read_text(options.hostfile), slots)
        else:
            return None
        if not listed:
            raise ValueError("names no host.")
    except ValueError as error:
        raise UsageError(f"{options.hostfile or '-H'}: {error}") from None
    return listed


def _lsf_allocation() -> list[Host]:
    return hosts.parse_list(re.sub(r"(\S+)\s+(\d+)", r"\1:\2", os.environ.get("LSB_MCPU_HOSTS", "")))


def _default_hosts(size: int | None, slurm: list[Host]) -> list[Host]:
    outer = placement.launched() if slurm else None
    if outer and outer.launcher == "srun" and outer.size > 1:  # each task would take the whole allocation
        if size is None:
            raise UsageError("srun has started several tasks already. Use either srun or rondel run.")
    elif (allocation := slurm or _lsf_allocation()) and sum(host.slots for host in allocation) >= (size or 0):
        return allocation
    if size is None:
        raise UsageError("say how many ranks to start, as in -np 4, or where, with -H or --hostfile.")
    return [Host("localhost", size)]


def _variables(options: Namespace) -> dict[str, str]:
    interfaces = ",".join(" ".join(options.interfaces or []).replace(",", " ").split())
    values = {
        "HOROVOD_START_TIMEOUT": options.start_timeout or None,
        "HOROVOD_TIMELINE": options.timeline_filename,
        "HOROVOD_STALL_CHECK_DISABLE": None if options.stall_check is None else int(not options.stall_check),
        "HOROVOD_STALL_CHECK_TIME_SECONDS": options.stall_check_warning_time_seconds,
        "HOROVOD_STALL_SHUTDOWN_TIME_SECONDS": options.stall_check_shutdown_time_seconds,
        "NCCL_IB_DISABLE": options.tcp and 1,
    }
    if interfaces:
        values |= {"HOROVOD_GLOO_IFACE": interfaces, "NCCL_SOCKET_IFNAME": interfaces}
    return {
        name: f"{value:.15g}" if isinstance(value, float) else str(value)
        for name, value in values.items()
        if value is not None
    }


def _words(flag: str, text: str | None) -> list[str]:
    try:
        return shlex.split(text or "")
    except ValueError as error:
        raise UsageError(f"{flag}={text!r}: {error}.") from None


def plan(options: Namespace) -> Job:
    """Raises UsageError, and says which flags will have no effect."""
    if not options.command:
        raise UsageError("there is no command to run. Try: -np 2 python train.py")
    command = options.command
    if re.match(r"[A-Za-z_]\w*=", command[0]):  # as a shell would read it
        command = ["env", *command]
    if options.ssh_identity_file and not os.path.exists(os.path.expanduser(options.ssh_identity_file)):
        raise UsageError(f"the ssh key {options.ssh_identity_file} does not exist.")
    try:
        slurm = [Host(*host) for host in placement.slurm_allocation() or []]
        names = hosts.fill(_listed(options) or _default_hosts(options.num_proc, slurm), options.num_proc)
        start_timeout = options.start_timeout or settings.launch_timeout()
        settings.heartbeat_timeout()
    except ValueError as error:
        raise UsageError(str(error)) from None
    spans_hosts = len(set(names)) > 1 and not all(map(hosts.is_local, set(names)))
    allocated = set(names) <= {host.name for host in slurm} and (spans_hosts or not hosts.is_local(names[0]))
    mpi_words = _words("--mpi-args", options.mpi_args)
    binding_words = _words("--binding-args", options.binding_args)
    job = Job(
        command,
        names,
        _variables(options) | mpi.exported(mpi_words),
        through_srun=allocated and not (options.ssh_port or options.ssh_identity_file),
        ssh_port=options.ssh_port,
        ssh_identity_file=options.ssh_identity_file,
        start_timeout=start_timeout,
        bind=not options.no_bind,
        output_directory=options.output_filename,
        timestamps=bool(options.prefix_output_with_timestamp),
        verbose=bool(options.verbose),
    )
    for note in options.notes:
        say(note)
    if options.mpi and not spans_hosts:
        say("--mpi: not needed, because the ranks of one host use shared memory.")
    elif options.mpi and (lack := mpi.missing()):
        say(f"--mpi: {lack} This job uses Gloo between hosts.")
    elif options.mpi:
        return mpi.under_mpirun(job, mpi_words, binding_words)
    if mpi_words or binding_words:
        say("--mpi-args, --binding-args: not needed, because mpirun is not used. -x NAME=VALUE still counts.")
    return job
