"""The launcher's process on each host. It starts and signals ranks, relays their output and store requests,
and is the host's monitor.

It talks to the supervisor on stdin and stdout, which a pipe, ssh and srun can all carry, and ends when stdin
does. A message's verb is a public method of `Agent` one way, and the other way one of

    output RANK STREAM DATA, exit RANK STATUS NOTE, hung SECONDS, idle SECONDS (the heartbeat), store REQUEST

Bytes travel as Latin-1 text, so the hosts' locales do not matter.
"""

import contextlib
import errno
import math
import os
import queue
import select
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import rondel
from rondel.health import monitor
from rondel.health.connection import Connection
from rondel.launch import master_addr, reaper
from rondel.net import wire
from rondel.system import machine, network
from rondel.system.processes import IdleTimer, in_thread, send_signal

BEAT_SECONDS = 0.5
GREETING = b"rondel agent\n"  # the line that parts a login script's output from the messages


def _raw(text: str) -> bytes:
    return text.encode("latin-1")


def _identity() -> str:
    """The same under every name of one machine, and different in each of its containers."""
    identity = os.uname().nodename
    with contextlib.suppress(OSError):  # a kernel without namespaces
        identity += f" {network.machine()}"
        identity += os.readlink("/proc/self/ns/pid")
    return identity


class Agent:
    """Messages are handled in the main thread, which never writes once ranks run: a full pipe must not
    keep it from stopping them."""

    def __init__(self, rank_0_input: int) -> None:
        self._rank_0_input = rank_0_input
        self._launcher = Connection(wire.PipeChannel(0, 1), lambda verb, *rest: getattr(self, verb)(*rest))
        self._send = self._launcher.send
        self._monitor = monitor.Monitor(partial(self._send, "hung"))
        self._ranks: dict[int, int] = {}  # the pid of each that runs
        self._idle, self._suspended = IdleTimer(count_writes=False), False

    def _serve(self) -> None:
        for number in reaper.PASSED_ON:
            signal.signal(number, lambda number, _: self.signal(list(self._ranks), number, False))
        os.write(1, b"\n" + GREETING)
        in_thread(self._beat)
        self._launcher.serve(BEAT_SECONDS)

    def _beat(self) -> None:
        while True:
            time.sleep(BEAT_SECONDS)
            self._send("idle", self._idle.seconds)

    def _pass_on(self, rank: int, stream: str, data: str) -> None:
        self._idle.reset()
        self._send("output", rank, stream, data)

    def set_timeout(self, seconds: float) -> None:
        """End the ranks if the supervisor stays silent this long; never if 0."""
        self._launcher.timeout = seconds or math.inf

    def _measure_idleness(self) -> None:
        """For ranks that do not use rondel, and so hand no job to the monitor."""
        while True:
            time.sleep(1)
            self._idle.sample([] if self._suspended else list(self._ranks.values()), 1)

    def prepare(self, version: str, job: dict[str, Any]) -> dict[str, Any] | str:
        """Returns facts about this host, or what is wrong. Every release takes these two arguments."""
        if version != rondel.__version__:
            found = f"it has rondel {rondel.__version__} and the launcher has {version}"
            return f"{found}. Install the same version on every host."
        try:
            os.chdir(directory := _raw(job["directory"]))
        except OSError as error:
            found = f"cannot enter {os.fsdecode(directory)}: {error.strerror}"
            return f"{found}. Every host needs the working directory there."
        self._secret = bytes.fromhex(job["secret"])
        variables = job["variables"] | {
            "RONDEL_STORE": f"127.0.0.1:{wire.Listener('127.0.0.1', self._secret, self._relay).port}",
            "RONDEL_SECRET": job["secret"],
            monitor.VARIABLE: self._monitor.address,
        }
        self._environment = {**os.environb, **{_raw(name): _raw(value) for name, value in variables.items()}}
        if job["measure_idleness"]:
            in_thread(self._measure_idleness)
        cores = {"nodes": machine.numa_nodes(), "quota": machine.cpu_quota()}
        return {"identity": _identity(), "monitor": self._monitor.address, **cores}

    def offer(self, interfaces: list[str], to_others: bool) -> tuple[int, dict[str, int]]:
        """Returns a free port for rank 0, and the port at which each address can be probed."""
        self._offered = master_addr.offer(self._secret, interfaces) if to_others else {}
        return master_addr.free_port(), {address: each.port for address, each in self._offered.items()}

    def withdraw(self) -> None:
        while self._offered:
            self._offered.popitem()[1].close()

    def probe(self, ports: dict[str, int]) -> dict[str, str]:
        return master_addr.probe(self._secret, ports)

    gloo_interface = staticmethod(master_addr.gloo_interface)

    def _relay(self, channel: wire.Channel) -> None:
        replies = queue.SimpleQueue[str]()
        with contextlib.closing(channel):
            while request := channel.receive():
                self._launcher.ask(replies.put, "store", request.decode("latin-1"))
                channel.send(_raw(replies.get()))

    def start(self, rank: int, command: list[str], variables: dict[str, str], cpus: list[int] | None) -> None:
        agent = os.getpid()

        def enter() -> None:
            reaper.die_with(agent)
            if cpus:
                os.sched_setaffinity(0, cpus)

        try:
            process = subprocess.Popen(
                [_raw(word) for word in command],
                env=self._environment | {_raw(name): _raw(value) for name, value in variables.items()},
                stdin=self._rank_0_input if rank == 0 else subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                start_new_session=True,
                preexec_fn=enter,
            )
        except OSError as error:
            if error.errno == errno.ENOEXEC:  # a shell script with no #! line
                self.start(rank, ["/bin/sh", "-c", '"$@"', "sh", *command], variables, cpus)
            else:
                note = f"{os.fsdecode(_raw(command[0]))!r} could not be started: {error.strerror}."
                note += " Put `python` in front of a script." * command[0].endswith(".py")
                in_thread(self._send, "exit", rank, 127 if error.errno == errno.ENOENT else 126, note)
        else:
            self._ranks[rank], self._monitor.children[process.pid] = process.pid, process
            in_thread(self._wait_for, rank, process)

    def signal(self, ranks: list[int], number: int, with_children: bool) -> None:
        self._suspended = number == signal.SIGSTOP
        for pid in filter(None, map(self._ranks.get, ranks)):
            send_signal(-pid if with_children else pid, number)

    def _wait_for(self, rank: int, process: subprocess.Popen[bytes]) -> None:
        pipes = {"stdout": process.stdout, "stderr": process.stderr}
        pumps = [_Pump(pipe, partial(self._pass_on, rank, name)) for name, pipe in pipes.items()]
        code = process.wait()
        del self._ranks[rank], self._monitor.children[process.pid]
        note = self._monitor.oom.note(code)
        for pump in pumps:
            pump.catch_up()
        self._send("exit", rank, code, note)


class _Pump:
    """Passes on what comes out of a pipe."""

    def __init__(self, pipe: Any, deliver: Callable[[str], None]) -> None:
        self._pipe, self._deliver = pipe, deliver
        self._lock = threading.Lock()
        os.set_blocking(pipe.fileno(), False)
        self._thread = in_thread(self._run)

    def _move(self) -> bool:
        with self._lock:
            data = None if self._pipe.closed else self._pipe.raw.read(1 << 16)
            if data:
                self._deliver(data.decode("latin-1"))
            elif data is not None:
                self._pipe.close()
            return not self._pipe.closed

    def _run(self) -> None:
        poll = select.poll()
        poll.register(self._pipe, select.POLLIN)
        while poll.poll() and self._move():
            pass

    def catch_up(self) -> None:
        """Deliver all that the rank wrote. The pipe may never end: its children hold it too."""
        self._thread.join(0.1)
        self._move()


def main() -> None:
    reaper.fork_under_reaper()
    Agent(int(sys.argv[1]) if sys.argv[1:] else subprocess.DEVNULL)._serve()
    os._exit(0)
