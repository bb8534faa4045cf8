"""The supervisor's end of the connection to one agent."""

import contextlib
import json
import math
import os
import queue
import shlex
import signal
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import IO, Any

from rondel.launch import agent_commands, hosts, reaper
from rondel.launch.agent import BEAT_SECONDS, encode, in_thread
from rondel.launch.job_spec import JobSpec, inherited


class AgentLink:
    """Starts the agent, and calls `receive(link, verb, *arguments)` from a thread of its own for each
    message. The last one is always "lost". No method blocks."""

    def __init__(self, host: str, job: JobSpec, receive: Callable[..., None]) -> None:
        self.host = host
        self.local = False
        self.command: list[str] = []
        self.facts: dict[str, Any] = {}  # from the agent, once it is ready
        self.silence = 0.0  # seconds, not counting any that the launcher itself was held up
        self.idle = 0.0  # seconds since the host's ranks last computed or printed
        self.ended = threading.Event()
        self._said: deque[str] = deque(maxlen=10)
        self._outbox: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._process: subprocess.Popen[bytes] | None = None
        self._receive = receive
        in_thread(self._run, job)

    def send(self, *message: Any) -> None:
        self._outbox.put(encode(*message))

    def close(self) -> None:
        """The agent ends, and with it every process that it started."""
        self._outbox.put(b"")

    def cut(self) -> None:
        """Give up on ssh or srun. A local agent is left to finish its cleaning."""
        if self._process and not self.local:
            with contextlib.suppress(ProcessLookupError):
                if self._process.poll() is None:
                    os.killpg(self._process.pid, signal.SIGKILL)

    def said(self) -> str:
        """What ssh, srun or a login script printed."""
        return "\n".join(list(self._said))

    def tried(self) -> str:
        """The command, short enough to try by hand."""
        if self.command[0] == "ssh":
            return shlex.join([*self.command[:-1], sys.executable])
        return shlex.join(self.command[: self.command.index(sys.executable) + 1])

    def _spawn(self, job: JobSpec) -> subprocess.Popen[bytes]:
        pipe = subprocess.PIPE
        # A session of its own: a signal to the launcher's whole group must leave somebody to clean up.
        start: Any = partial(subprocess.Popen, stdin=pipe, stdout=pipe, stderr=pipe, start_new_session=True)
        if job.through_srun:
            self.command = agent_commands.srun(self.host)
            return start(self.command, env=agent_commands.srun_environment())
        if not hosts.is_local(self.host):
            self.command = agent_commands.ssh(
                self.host, agent_commands.ssh_options(job.ssh_port, job.ssh_identity_file)
            )
            return start(self.command, preexec_fn=partial(reaper.die_with, os.getpid()))
        self.local = True
        self.command = agent_commands.python("agent")
        with open(os.dup(0) if sys.__stdin__ else os.devnull, "rb", 0) as keyboard:
            number = keyboard.fileno()
            return start([*self.command, str(number)], pass_fds=[number], env=inherited())

    def _run(self, job: JobSpec) -> None:
        try:
            self._process = process = self._spawn(job)
            assert process.stdin and process.stdout and process.stderr
            in_thread(self._write, process.stdin)
            errors = in_thread(self._overhear, process.stderr)
            with process.stdout:
                self._read(process.stdout)
            self.close()
            process.wait()
            errors.join(0.5)
        except (OSError, ValueError) as error:
            self._said.append(str(error))
            self.close()
        finally:
            self.ended.set()
            self._receive(self, "lost")

    def _read(self, pipe: IO[bytes]) -> None:
        for line in pipe:
            if not self.facts and not line.startswith(b'["ready"'):
                self._note(line)
            elif line.endswith(b"\n"):
                self.silence = -math.inf  # a full terminal or pipe may hold this thread up
                verb, *arguments = json.loads(line)
                if verb == "ready":
                    self.facts = arguments[0]
                if verb == "beat":
                    self.idle = arguments[0]
                else:
                    self._receive(self, verb, *arguments)
                self.silence = 0

    def _note(self, line: bytes) -> None:
        if line.strip():
            self._said.append(line.decode(errors="replace").strip())

    def _overhear(self, pipe: IO[bytes]) -> None:
        with pipe:
            for line in pipe:
                self._note(line)

    def _write(self, pipe: IO[bytes]) -> None:
        with contextlib.suppress(OSError), pipe:  # the reader reports a broken connection
            while True:
                try:
                    data = self._outbox.get(timeout=BEAT_SECONDS)
                except queue.Empty:
                    data = encode("beat")
                if not data:
                    return
                pipe.write(data)
                pipe.flush()
