"""Parses the launcher's flags, from its command line and its YAML file."""

import argparse
import math
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

from rondel.launch import hosts


class UsageError(ValueError):
    """A flag, or a file that a flag names, is wrong. Nothing has been started."""


def _number(kind: type, least: float = 0, most: float = math.inf) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        try:
            if least <= kind(text) <= most:
                return kind(text)
        except ValueError:
            pass
        what = "a whole number" if kind is int else "a number"
        bounds = f"of {least} or more" if most == math.inf else f"from {least} to {most}"
        raise argparse.ArgumentTypeError(f"{text!r} is not {what} {bounds}")

    return parse


_WHOLE, _REAL, _RANKS = _number(int), _number(float), _number(int, 1, hosts.MAX_RANKS)


def _ranks_or_devices(text: str) -> int | str:
    return text if text in ("gpu", "cpu", "auto") else int(_RANKS(text))


class _Flag(NamedTuple):
    names: str  # the last is the one that messages use
    kind: Callable[[str], Any] | None  # None for a switch
    help: str
    key: str = ""  # in the YAML file
    opposite: str = ""
    shown: str = "N"
    action: str = "store"
    nargs: int | None = None

    @property
    def name(self) -> str:
        return self.names.split()[-1]

    @property
    def attribute(self) -> str:
        return self.name[2:].replace("-", "_")


_FUSION = "gradients are grouped without a setting"
_CYCLE = "calls are matched as they arrive, with no cycle and no cache"
_LEVELS = "reductions always run inside each host first"
_TUNING = "the settings that it tunes do not exist in rondel"
_NOT_ELASTIC = "only --min-np or --host-discovery-script makes a job elastic"
_LOG = "rondel keeps no log, and prints only what needs your attention"

# fmt: off
_HONOURED = (
    _Flag("-np --num-proc", _RANKS, "number of ranks (default: every slot, or the allocation's tasks)"),
    _Flag("-H --hosts", str, "hosts and their slots: node1:4,node2:4 or node[1-2]:4", shown="LIST"),
    _Flag("-hostfile --hostfile", str, "the same from a file, `node1 slots=4` on each line", shown="FILE"),
    _Flag("--slots-per-host", _RANKS, "slots of a host that is listed without any (1)"),
    _Flag("--nproc_per_node --nproc-per-node", _ranks_or_devices,
          "ranks on every host, whatever its slots; or gpu, cpu or auto, which count this machine's"),
    _Flag("--nnodes", _RANKS, "use only the first N hosts"),
    _Flag("--standalone", None, "the same as --nnodes 1"),
    _Flag("-m --module", None, "COMMAND is a Python module, as for python -m"),
    _Flag("--adopt", None, "run the process groups of a script that asks for gloo or nccl on rondel"),
    _Flag("-p --ssh-port", _number(int, 1, 65535), "port of sshd on the other hosts", shown="PORT"),
    _Flag("-i --ssh-identity-file", str, "private key for ssh", shown="FILE"),
    _Flag("--network-interface --network-interfaces", str,
          "interfaces that ranks may use between hosts, as ib0,eth0 (default: the fastest that works)",
          shown="NAMES", action="append"),
    _Flag("--start-timeout", _REAL, "seconds to reach the hosts (30), and for all ranks to call init (300)"),
    _Flag("--output-filename", str, "also write the output to DIR/rank.N/stdout and stderr", shown="DIR"),
    _Flag("-prefix-timestamp --prefix-output-with-timestamp", None, "put the time before each line"),
    _Flag("--no-prefix", None, "do not put the rank before each line, as for the JSON of doctor and bench"),
    _Flag("--config-file", str, "Horovod's YAML settings, such as `timeline: {filename: t.json}`; flags win",
          shown="FILE"),
    _Flag("--no-bind", None, "do not bind ranks to cores"),
    _Flag("--timeline-filename", str, "write a trace of the collectives", "timeline.filename", shown="FILE"),
    _Flag("--stall-check", None, "warn of ranks that others wait for (on)", "stall_check.enabled",
          "--no-stall-check"),
    _Flag("--stall-check-warning-time-seconds", _REAL, "warn after this long (60)",
          "stall_check.warning_time_seconds"),
    _Flag("--stall-check-shutdown-time-seconds", _REAL, "end the job after this long (0: never)",
          "stall_check.shutdown_time_seconds"),
    _Flag("--mpi", None, "start the ranks with mpirun, and use MPI between hosts"),
    _Flag("--mpi-args", str, 'more words for mpirun, as --mpi-args="..."', shown="WORDS"),
    _Flag("--binding-args", str, "mpirun's binding options, in place of rondel's binding", shown="WORDS"),
    _Flag("--tcp", None, "keep NCCL off InfiniBand"),
    _Flag("--verbose", None, "show how each host is reached, and each rank's cores"),
    _Flag("-cb --check-build", None, "show what this installation can use, and exit"),
    _Flag("-v --version", None, "show the version, and exit"),
)
_DIAGNOSIS = (
    _Flag("--profile", None, "at the end, show where each step's time went, and what slows the job"),
    _Flag("--profile-file", str, "the same, and write it with charts to one HTML page", shown="FILE"),
    _Flag("--check-numerics", None, "stop at a gradient that is not finite, or at replicas that differ"),
)
_RECOVERY = (
    _Flag("--checkpoint-dir", str, "save each state.commit() there, and resume from the newest", shown="DIR"),
    _Flag("--max-restarts", _WHOLE, "start a failed or hung job again, at most this often (0)"),
    _Flag("--checkpoint-interval", _REAL, "the least seconds between two checkpoints (0)"),
    _Flag("--grace-time", _REAL, "seconds that ranks have to save and end after a signal (25)"),
)
_ELASTIC = (
    _Flag("--host-discovery-script", str, "a command that prints NAME:SLOTS for each host", shown="COMMAND"),
    _Flag("--min-num-proc --min-np", _RANKS, "the fewest ranks to go on with (-np)"),
    _Flag("--max-num-proc --max-np", _RANKS, "the most ranks to use (every slot)"),
    _Flag("--reset-limit", _WHOLE, "fail when more resets than this are needed (no limit)"),
    _Flag("--elastic-timeout", _REAL, "seconds to wait for enough slots (600)"),
    _Flag("--blacklist-cooldown-range", _number(int, 1, 3600),
          "use a failed slot again after so many seconds, at least and at most (never)", nargs=2),
)
_NOT_NEEDED = (  # the help text is the reason
    _Flag("--gloo", None, "Gloo is the default between hosts, and shared memory inside one"),
    _Flag("--jsrun", None, "the hosts of an LSF job are reached with ssh"),
    _Flag("--disable-cache", None, "hosts are checked at every start"),
    _Flag("--fusion-threshold-mb", _REAL, _FUSION, "params.fusion_threshold_mb"),
    _Flag("--cycle-time-ms", _REAL, _CYCLE, "params.cycle_time_ms"),
    _Flag("--cache-capacity", _WHOLE, _CYCLE, "params.cache_capacity"),
    _Flag("--timeline-mark-cycles", None, _CYCLE, "timeline.mark_cycles", "--no-timeline-mark-cycles"),
    *(_Flag(f"--{name}", None, _LEVELS, f"params.{name.replace('-', '_')}", f"--no-{name}")
      for name in ("hierarchical-allreduce", "hierarchical-allgather", "torus-allreduce")),
    _Flag("--autotune", None, _TUNING, "autotune.enabled", "--no-autotune"),
    _Flag("--autotune-log-file", str, _TUNING, "autotune.log_file", shown="FILE"),
    *(_Flag(f"--autotune-{name}", _WHOLE, _TUNING, f"autotune.{name.replace('-', '_')}")
      for name in ("warmup-samples", "steps-per-sample", "bayes-opt-max-samples")),
    _Flag("--autotune-gaussian-process-noise", _number(float, 0, 1), _TUNING,
          "autotune.gaussian_process_noise"),
    _Flag("--log-level", str, _LOG, "logging.level", shown="LEVEL"),
    _Flag("--no-log-hide-timestamp --log-with-timestamp", None, _LOG, "logging.with_timestamp",
          "--log-hide-timestamp --log-without-timestamp"),
    _Flag("--mpi-threads-disable", None, "rondel asks MPI for the thread level that it needs",
          "library_options.mpi_threads_disable", "--no-mpi-threads-disable"),
    _Flag("--num-nccl-streams", _WHOLE, "torch chooses NCCL's streams", "library_options.num_nccl_streams"),
    _Flag("--thread-affinity", str, "the helper thread sleeps until it has work",
          "library_options.thread_affinity"),
    _Flag("--gloo-timeout-seconds", _REAL, "heartbeats and the stall check end a wait",
          "library_options.gloo_timeout_seconds"),
)
# fmt: on
_GROUPS = {
    "the job": _HONOURED,
    "finding out why": _DIAGNOSIS,
    "recovery": _RECOVERY,
    "elastic jobs (the first two options make one)": _ELASTIC,
    "accepted from Horovod, and not needed because": _NOT_NEEDED,
}
_DESCRIPTION = """\
Run COMMAND once for each rank, and end all ranks when one fails.

  %(prog)s -np 4 python train.py                # on this machine
  %(prog)s -H node1:4,node2:4 python train.py   # over ssh
  %(prog)s python train.py                      # in a Slurm allocation
  %(prog)s --adopt --nproc-per-node 4 train.py  # in torchrun's place

Other hosts need a login that asks no questions, and this Python and the
working directory at the same paths."""
_EPILOG = """\
The exit status is that of the rank that failed; 1 if a host was not reached or
was lost; 2 for a wrong option; 128 + N after signal N."""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        if flag := re.search(r"--(node.rank|master.(addr|port)|rdzv.\w+)", message):
            raise UsageError(
                f"{flag[0]} is not needed: start the launcher once, with -H or in an allocation, and it "
                "reaches all hosts. To keep one torchrun on each host instead, set RONDEL_ADOPT=1 for it."
            )
        raise UsageError(f"{message}.")


def _parser(program: str) -> _Parser:
    parser = _Parser(
        program,
        usage="%(prog)s [options] COMMAND [ARGUMENT ...]",
        description=_DESCRIPTION,
        epilog=_EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("command", nargs="?", help=argparse.SUPPRESS)
    for title, flags in _GROUPS.items():
        add = parser.add_argument_group(title).add_argument
        for flag in flags:
            how: dict[str, Any] = {"action": "store_const", "const": True}
            if flag.kind:
                how = {"action": flag.action, "type": flag.kind, "nargs": flag.nargs, "metavar": flag.shown}
            add(*flag.names.split(), dest=flag.attribute, help=flag.help, **how)
            if flag.opposite:
                how["const"] = False
                add(*flag.opposite.split(), dest=flag.attribute, help=f"the opposite of {flag.name}", **how)
    return parser


def _split(parser: _Parser, argv: Sequence[str]) -> tuple[argparse.Namespace, list[str]]:
    """argparse must not see the command's own arguments: it would reject `--log` as ambiguous."""
    for at, word in enumerate(argv):
        if word == "--":
            return parser.parse_args(argv[:at]), list(argv[at + 1 :])
        before = argv[at - 1] if at else ""
        if word.startswith("-") or (len(before) > 2 and "--blacklist-cooldown-range".startswith(before)):
            continue  # an option, or the first of two values
        options = parser.parse_args(argv[: at + 1])
        if options.command is not None:
            if options.hosts and re.fullmatch(r",|[^\s/]+:\d+,?", word):  # -H a:1, b:1
                joined = [*argv[:at], f"--hosts={options.hosts},{word}", *argv[at + 1 :]]
                return _split(parser, joined)
            return options, list(argv[at:])
    return parser.parse_args(argv), []


def _boolean(text: str) -> bool:
    if text.lower() not in ("true", "false", "1", "0"):
        raise argparse.ArgumentTypeError(f"{text!r} is not true or false")
    return text.lower() in ("true", "1")


def _controller(text: str) -> str:
    if text.lower() not in ("gloo", "mpi"):
        raise argparse.ArgumentTypeError(f"{text!r} is not gloo or mpi")
    return text.lower()


def _configure(options: argparse.Namespace) -> None:
    """Fill what the flags left open from the YAML file."""
    from rondel.launch import config  # PyYAML is slow to import

    flags = [flag for flag in _HONOURED + _NOT_NEEDED if flag.key]
    kinds = {flag.key: flag.kind or _boolean for flag in flags} | {"controller": _controller}
    try:
        values = config.read(options.config_file, kinds)
    except ValueError as error:
        raise UsageError(f"{options.config_file}: {error}") from None
    for flag in flags:
        if getattr(options, flag.attribute) is None:
            setattr(options, flag.attribute, values.get(flag.key))
    if "controller" in values and not (options.gloo or options.mpi or options.jsrun):
        setattr(options, values["controller"], True)
    if unknown := [key for key in values if key not in kinds]:
        options.notes.append(f"{options.config_file}: ignoring unknown {', '.join(unknown)}.")


def parse(argv: Sequence[str], program: str = "rondel run") -> argparse.Namespace:
    """One attribute a flag, None if it is not given; `command`; `elastic`; `notes` to show the user."""
    options, command = _split(_parser(program), argv)
    options.command, options.notes = command, []
    for exclusive in (("gloo", "mpi", "jsrun"), ("hosts", "hostfile", "host_discovery_script")):
        if len(given := [name for name in exclusive if getattr(options, name) is not None]) > 1:
            raise UsageError(f"--{given[0]} and --{given[1].replace('_', '-')} exclude each other. Give one.")
    options.elastic = options.host_discovery_script is not None or options.min_np is not None
    if options.config_file is not None:
        _configure(options)
    reasons: dict[str, list[str]] = {}
    for flag in _NOT_NEEDED if options.elastic else _ELASTIC + _NOT_NEEDED:
        if (value := getattr(options, flag.attribute)) is not None:
            name = flag.opposite.split()[-1] if value is False else flag.name
            reasons.setdefault(_NOT_ELASTIC if flag in _ELASTIC else flag.help, []).append(name)
    options.notes += [f"{', '.join(names)}: not needed, because {why}." for why, names in reasons.items()]
    return options
