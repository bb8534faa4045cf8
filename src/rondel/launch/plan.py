"""Turns the flags into a job."""

import math
import os
import re
import shlex
import shutil
import sys
from argparse import Namespace

from rondel import settings
from rondel.bootstrap import placement
from rondel.launch import allocation, hosts, mpi
from rondel.launch.flags import UsageError
from rondel.launch.hosts import Host
from rondel.launch.job_spec import Elastic, JobSpec
from rondel.text.messages import say


def _elastic(options: Namespace, slurm: list[Host]) -> Elastic:
    first = options.num_proc or options.min_np or 1
    least, most = options.min_np or first, options.max_np or hosts.MAX_RANKS
    if not least <= first <= most:
        raise UsageError(f"-np {first} must lie between --min-np ({least}) and --max-np ({most}).")
    cooldown = options.blacklist_cooldown_range
    if cooldown and cooldown[0] > cooldown[1]:
        raise UsageError("--blacklist-cooldown-range takes the shorter time first.")
    script, listed = options.host_discovery_script, []
    if script is None:
        listed = hosts.merge(allocation.slots(options, slurm))
        hosts.fill(listed, first)
    elif options.nproc_per_node or options.nnodes:
        raise UsageError("a discovery script gives the hosts and slots. Drop --nproc-per-node and --nnodes.")
    elif not script.strip():
        raise UsageError("--host-discovery-script is empty. Give a command that prints the hosts.")
    elif os.path.isfile(script) and "/" not in script:  # a shell would look for it on PATH only
        script = shlex.quote(f"./{script}")
    timeout = settings.elastic_timeout() if options.elastic_timeout is None else options.elastic_timeout
    slots, cooldown = options.slots_per_host or 1, cooldown and tuple(cooldown)
    return Elastic(first, least, most, listed, script, slots, timeout, options.reset_limit, cooldown)


def _hang_time(options: Namespace) -> float:
    if options.stall_check is False:
        return math.inf
    given = options.stall_check_shutdown_time_seconds
    return settings.stall_shutdown_time() if given is None else given or math.inf


def _variables(options: Namespace) -> dict[str, str]:
    if options.checkpoint_dir == "":
        raise UsageError("--checkpoint-dir is empty. Name a directory.")
    if options.profile_file == "":
        raise UsageError("--profile-file is empty. Name a file, such as report.html.")
    try:
        checkpoints = settings.local_path(options.checkpoint_dir or "") or settings.checkpoint_dir()
    except ValueError as error:
        raise UsageError(str(error)) from None
    interfaces = ",".join(" ".join(options.network_interfaces or []).replace(",", " ").split())
    values = {
        "HOROVOD_START_TIMEOUT": options.start_timeout or None,
        "HOROVOD_TIMELINE": options.timeline_filename,
        "HOROVOD_STALL_CHECK_DISABLE": None if options.stall_check is None else int(not options.stall_check),
        "HOROVOD_STALL_CHECK_TIME_SECONDS": options.stall_check_warning_time_seconds,
        "HOROVOD_STALL_SHUTDOWN_TIME_SECONDS": options.stall_check_shutdown_time_seconds,
        "RONDEL_ADOPT": options.adopt and 1,
        "RONDEL_PROFILE": options.profile and 1,
        "RONDEL_PROFILE_FILE": options.profile_file,
        "RONDEL_CHECK_NUMERICS": options.check_numerics and 1,
        "NCCL_IB_DISABLE": options.tcp and 1,
        "HOROVOD_ELASTIC": 1 if options.elastic else None,
        "RONDEL_CHECKPOINT_DIR": checkpoints and os.path.abspath(os.path.expanduser(checkpoints)),
        "RONDEL_CHECKPOINT_SECONDS": options.checkpoint_interval,
        "RONDEL_GRACE_SECONDS": options.grace_time,
        **dict.fromkeys(["HOROVOD_GLOO_IFACE", "NCCL_SOCKET_IFNAME"], interfaces or None),
    }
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


def _runs_by_itself(script: str) -> bool:
    if not (path := shutil.which(script)):
        return False
    with open(path, "rb") as file:
        return file.read(2) == b"#!"


def _command(options: Namespace) -> list[str]:
    if not (words := options.command):
        raise UsageError("there is no command to run. Try: -np 2 python train.py")
    if options.module:
        return [sys.executable, "-m", *words]
    if re.match(r"[A-Za-z_]\w*=", words[0]):  # as a shell would read it
        return ["env", *words]
    if words[0].endswith(".py") and os.path.isfile(words[0]) and not _runs_by_itself(words[0]):
        return [sys.executable, *words]
    return list(words)


def plan(options: Namespace) -> JobSpec:
    """Raises UsageError, and says which flags will have no effect."""
    command = _command(options)
    if options.ssh_identity_file and not os.path.exists(os.path.expanduser(options.ssh_identity_file)):
        raise UsageError(f"the ssh key {options.ssh_identity_file} does not exist.")
    try:
        slurm = [Host(*host) for host in placement.slurm_allocation() or []]
        elastic = _elastic(options, slurm) if options.elastic else None
        if elastic:  # in an allocation, a discovery script can list only that allocation's hosts
            names = [host.name for host in elastic.hosts or slurm] or ["localhost"]
        else:
            names = allocation.rank_hosts(options, slurm)
        grace_time = settings.grace_time() if options.grace_time is None else options.grace_time
        hang_time = _hang_time(options)
        start_timeout = options.start_timeout or settings.launch_timeout()
        for check in (settings.checkpoints_kept, settings.checkpoint_interval, settings.heartbeat_timeout):
            check()  # before anything starts
        settings.adopt()
    except ValueError as error:
        raise UsageError(str(error)) from None
    spans_hosts = len(set(names)) > 1 and not all(map(hosts.is_local, set(names)))
    allocated = set(names) <= {host.name for host in slurm} and (spans_hosts or not hosts.is_local(names[0]))
    mpi_words = _words("--mpi-args", options.mpi_args)
    binding_words = _words("--binding-args", options.binding_args)
    variables = _variables(options)
    job = JobSpec(
        command,
        [] if elastic else names,
        variables | mpi.exported(mpi_words),
        through_srun=allocated and not (options.ssh_port or options.ssh_identity_file),
        ssh_port=options.ssh_port,
        ssh_identity_file=options.ssh_identity_file,
        start_timeout=start_timeout,
        bind=not options.no_bind,
        output_directory=options.output_filename,
        labels=not options.no_prefix,
        timestamps=bool(options.prefix_output_with_timestamp),
        verbose=bool(options.verbose),
        elastic=elastic,
        max_restarts=options.max_restarts or 0,
        durable="RONDEL_CHECKPOINT_DIR" in variables,
        grace_time=grace_time,
        hang_time=hang_time,
    )
    for note in options.notes:
        say(note)
    if options.mpi and elastic:
        say("--mpi: MPI cannot lose or gain ranks, so this elastic job uses Gloo between hosts.")
    elif options.mpi and not spans_hosts:
        say("--mpi: not needed, because the ranks of one host use shared memory.")
    elif options.mpi and (lack := mpi.missing()):
        say(f"--mpi: {lack} This job uses Gloo between hosts.")
    elif options.mpi:
        return mpi.under_mpirun(job, mpi_words, binding_words)
    if mpi_words or binding_words:
        say("--mpi-args, --binding-args: not needed, because mpirun is not used. -x NAME=VALUE still counts.")
    return job
