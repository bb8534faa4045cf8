"""Runs on each host: starts and signals ranks on request, and relays their output and store requests.

It talks to the supervisor on stdin and stdout, one JSON list a line, so that a pipe, ssh and srun can all
carry it. The first item is a verb: a public method of `Agent` one way, and the other way one of

    ready FACTS, reply VALUE, output RANK STREAM DATA, exit RANK CODE NOTE, store ID REQUEST, beat IDLE

Bytes travel as Latin-1 text, so the hosts' locales do not matter. The agent ends when stdin does.
"""

import contextlib
import errno
import itertools
import json
import os
import queue
import select
import signal
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

import rondel
from rondel.launch import master_addr, reaper
from rondel.net import wire
from rondel.system import machine, network

BEAT_SECONDS = 0.5
_OOM_MEMORY_SECONDS = 15
_IDLE_SHARE = 0.05  # of a core, for each rank: Gloo's threads use a little while they wait


def encode(*message: Any) -> bytes:
    return json.dumps(message).encode() + b"\n"


def in_thread(work: Callable[..., object], *arguments: Any) -> threading.Thread:
    thread = threading.Thread(target=work, args=arguments, daemon=True)
    thread.start()
    return thread


def _raw(text: str) -> bytes:
    return text.encode("latin-1")


def memory_note(code: int, before: tuple[int, int], now: tuple[int, int]) -> str:
    """A kill in the job's own control group may have hit a loader worker, so it counts for any exit."""
    if now[0] > before[0]:
        where = "in this job's control group"
    elif now[1] > before[1] and code == -signal.SIGKILL:
        where = "on that host"
    else:
        return ""
    return f"Out of memory: the kernel has just killed a process {where}. Use less, or ask for more."


def _identity() -> str:
    """The same under every name of one machine, and different in each of its containers."""
    identity = os.uname().nodename
    with contextlib.suppress(OSError):  # a kernel without namespaces
        identity += f" {network.machine()}"
        identity += os.readlink("/proc/self/ns/pid")
    return identity


class Agent:
    """Requests are served in the main thread, which never writes once ranks run: a full pipe must not
    keep it from stopping them."""

    def __init__(self, rank_0_input: int) -> None:
        self._rank_0_input = rank_0_input
        self._sending = threading.Lock()
        self._ranks: dict[int, subprocess.Popen[bytes]] = {}
        self._requests = itertools.count()
        self._waiting: dict[int, queue.SimpleQueue[str]] = {}
        self._oom_kills = deque([machine.oom_kills()], int(_OOM_MEMORY_SECONDS / BEAT_SECONDS))
        self._patience = self._silence = self._idle = 0.0

    def _send(self, *message: Any) -> None:
        try:
            with self._sending:
                sys.stdout.buffer.write(encode(*message))
                sys.stdout.buffer.flush()
        except OSError:
            os._exit(1)

    def _beat(self) -> None:
        while True:
            time.sleep(BEAT_SECONDS)
            self._send("beat", self._idle)

    def measure_idleness(self) -> None:
        in_thread(self._measure)

    def _measure(self) -> None:
        used = reaper.cpu_seconds()
        while True:
            time.sleep(1)
            before, used = used, reaper.cpu_seconds()
            busy = not self._ranks or abs(used - before) > _IDLE_SHARE * len(self._ranks)
            self._idle = 0 if busy else self._idle + 1

    def _pass_on(self, rank: int, stream: str, data: str) -> None:
        self._idle = 0
        self._send("output", rank, stream, data)

    def _watch(self) -> None:
        while not 0 < self._patience < self._silence:
            time.sleep(BEAT_SECONDS)
            self._silence += BEAT_SECONDS  # counted, not read from a clock: a suspended job is not a lost one
            self._oom_kills.append(machine.oom_kills())
        os._exit(1)

    def _serve(self) -> None:
        for number in reaper.PASSED_ON:
            signal.signal(number, lambda number, _: self.signal(list(self._ranks), number, False))
        print(flush=True)  # ends whatever a login script has printed
        cores = {"nodes": machine.numa_nodes(), "quota": machine.cpu_quota()}
        self._send("ready", {"version": rondel.__version__, "identity": _identity(), **cores})
        in_thread(self._beat)
        in_thread(self._watch)
        for line in sys.stdin.buffer:
            self._silence = 0
            if line.endswith(b"\n"):
                verb, *arguments = json.loads(line)
                getattr(self, verb)(*arguments)

    def beat(self) -> None:
        pass

    def patience(self, seconds: float) -> None:
        """End the ranks if the supervisor stays silent this long; never if 0."""
        self._patience = seconds

    def prepare(self, secret: str, directory: str, variables: dict[str, str]) -> None:
        """Replies with what is wrong, or null."""
        self._secret = bytes.fromhex(secret)
        try:
            os.chdir(_raw(directory))
        except OSError as error:
            self._send("reply", f"cannot enter {os.fsdecode(_raw(directory))}: {error.strerror}")
            return
        store = f"127.0.0.1:{wire.Listener('127.0.0.1', self._secret, self._relay).port}"
        variables = variables | {"RONDEL_STORE": store, "RONDEL_SECRET": secret}
        self._environment = {**os.environb, **{_raw(name): _raw(value) for name, value in variables.items()}}
        self._send("reply", None)

    def offer(self, interfaces: list[str], to_others: bool) -> None:
        """Replies with a free port for rank 0, and with the port at which each address can be probed."""
        self._offered = master_addr.offer(self._secret, interfaces) if to_others else {}
        ports = {address: listener.port for address, listener in self._offered.items()}
        self._send("reply", (master_addr.free_port(), ports))

    def withdraw(self) -> None:
        while self._offered:
            self._offered.popitem()[1].close()

    def probe(self, ports: dict[str, int]) -> None:
        in_thread(lambda: self._send("reply", master_addr.probe(self._secret, ports)))

    def gloo_interface(self, address: str, named: bool) -> None:
        in_thread(lambda: self._send("reply", master_addr.gloo_interface(address, named)))

    def _relay(self, channel: wire.Channel) -> None:
        number = next(self._requests)
        self._waiting[number] = replies = queue.SimpleQueue[str]()
        with contextlib.closing(channel):
            try:
                while request := channel.receive():
                    self._send("store", number, request.decode("latin-1"))
                    channel.send(_raw(replies.get()))
            finally:
                del self._waiting[number]

    def answer(self, number: int, reply: str) -> None:
        self._waiting[number].put(reply)

    def start(self, rank: int, command: list[str], variables: dict[str, str], cpus: list[int] | None) -> None:
        agent = os.getpid()

        def enter() -> None:
            reaper.die_with(agent)
            if cpus:
                os.sched_setaffinity(0, cpus)

        try:
            self._ranks[rank] = subprocess.Popen(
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
            in_thread(self._attend, rank, self._ranks[rank])

    def signal(self, ranks: list[int], number: int, with_children: bool) -> None:
        for rank in ranks:
            if process := self._ranks.get(rank):
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    (os.killpg if with_children else os.kill)(process.pid, number)

    def _attend(self, rank: int, process: subprocess.Popen[bytes]) -> None:
        pipes = {"stdout": process.stdout, "stderr": process.stderr}
        pumps = [_Pump(pipe, partial(self._pass_on, rank, name)) for name, pipe in pipes.items()]
        code = process.wait()
        del self._ranks[rank]
        note = memory_note(code, self._oom_kills[0], machine.oom_kills())
        for pump in pumps:
            pump.catch_up()
        self._send("exit", rank, code, note)


class _Pump:
    """Passes on what comes out of a pipe."""

    def __init__(self, pipe: Any, deliver: Callable[[str], None]) -> None:
        self._pipe, self._deliver = pipe, deliver
        self._turn = threading.Lock()
        os.set_blocking(pipe.fileno(), False)
        self._thread = in_thread(self._run)

    def _move(self) -> bool:
        with self._turn:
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
    reaper.fork_under_keeper()
    Agent(int(sys.argv[1]) if sys.argv[1:] else subprocess.DEVNULL)._serve()
    os._exit(0)
