"""The supervisor's end of the connection to one agent."""

import contextlib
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

from rondel.health.connection import Connection
from rondel.launch import agent_commands, hosts, reaper
from rondel.launch.agent import BEAT_SECONDS, GREETING
from rondel.launch.job_spec import JobSpec, inherited
from rondel.net import wire
from rondel.system.processes import in_thread, send_signal

_SSH_FAILED = 255  # also when a signal has killed the remote command
_SWEEP_SECONDS = 5


class AgentLink(Connection):
    """Starts the agent, and calls `handle(link, verb, *arguments)` from threads of its own for each
    message. The first is "greeted" and the last is always "lost". No method blocks."""

    def __init__(self, host: str, job: JobSpec, handle: Callable[..., object]) -> None:
        super().__init__(wire.PipeChannel(-1, -1), partial(handle, self))  # `_run` makes the real channel
        self.host = host
        self.local = False
        self.command: list[str] = []
        self.facts: dict[str, Any] = {}  # from the agent, once it can start ranks
        self.idle = 0.0  # seconds since the host's ranks last computed or printed
        self.ended = threading.Event()
        self._said: deque[str] = deque(maxlen=10)
        self._outbox: queue.SimpleQueue[tuple[Any, ...]] = queue.SimpleQueue()
        self._process: subprocess.Popen[bytes] | None = None
        in_thread(self._run, job)

    def send(self, *message: Any) -> None:
        self._outbox.put(message)

    def close(self) -> None:
        """The agent ends, and with it every process that it started."""
        self._outbox.put(())

    def kill(self) -> None:
        """Kill ssh or srun. A local agent is left to end its ranks."""
        if self._process and not self.local and self._process.poll() is None:
            send_signal(-self._process.pid, signal.SIGKILL)

    def said(self) -> str:
        """What ssh, srun or a login script printed."""
        return "\n".join(list(self._said))

    def tried(self) -> str:
        """The command, short enough to try by hand."""
        if self.command[0] == "ssh":
            return shlex.join([*self.command[:-1], sys.executable])
        return shlex.join(self.command[: self.command.index(sys.executable) + 1])

    def _ssh(self, job: JobSpec, module: str) -> list[str]:
        options = agent_commands.ssh_options(job.ssh_port, job.ssh_identity_file)
        return agent_commands.ssh(self.host, options, module)

    def _spawn(self, job: JobSpec) -> subprocess.Popen[bytes]:
        pipe = subprocess.PIPE
        # In its own session, the agent survives a signal to the launcher's process group, and cleans up.
        start: Any = partial(
            subprocess.Popen, bufsize=0, stdin=pipe, stdout=pipe, stderr=pipe, start_new_session=True
        )
        if job.through_srun:
            self.command = agent_commands.srun(self.host)
            return start(self.command, env=agent_commands.srun_environment())
        if not hosts.is_local(self.host):
            self.command = self._ssh(job, "agent")
            return start(self.command, preexec_fn=partial(reaper.die_with, os.getpid()))
        self.local = True
        self.command = agent_commands.python("agent")
        with open(os.dup(0) if sys.__stdin__ else os.devnull, "rb", 0) as keyboard:
            number = keyboard.fileno()
            return start([*self.command, str(number)], pass_fds=[number], env=inherited())

    def _run(self, job: JobSpec) -> None:
        status = 0
        try:
            self._process = process = self._spawn(job)
            assert process.stdin and process.stdout and process.stderr
            self.channel = wire.PipeChannel(process.stdout.fileno(), process.stdin.fileno())
            in_thread(self._write, process.stdin)
            errors = in_thread(self._keep_errors, process.stderr)
            with process.stdout:
                self._keep_text(process.stdout)
                self._handle("greeted")
                self.serve(BEAT_SECONDS)
            self.close()
            status = process.wait()
            errors.join(0.5)
        except (OSError, ValueError) as error:
            self._said.append(str(error))
            self.close()
        finally:
            self._handle("lost")
            if self.facts and not job.through_srun and (status < 0 if self.local else status == _SSH_FAILED):
                self._sweep(job)
            self.ended.set()

    def _sweep(self, job: JobSpec) -> None:
        """Start another reaper, since the agent's own may have been killed. Slurm cleans up by itself."""
        command = agent_commands.python("reaper") if self.local else self._ssh(job, "reaper")
        mark, null = self.facts["monitor"].encode(), subprocess.DEVNULL
        with contextlib.suppress(OSError, subprocess.TimeoutExpired):  # the host is out of reach
            subprocess.run(command, input=mark, stdout=null, stderr=null, timeout=_SWEEP_SECONDS)

    def _keep_text(self, pipe: IO[bytes]) -> None:
        """Read lines up to the agent's greeting. Those of a login that hangs are shown at the timeout."""
        while (line := pipe.readline()) not in (b"", GREETING):
            if line.strip():
                self._said.append(line.decode(errors="replace").strip())

    def _keep_errors(self, pipe: IO[bytes]) -> None:
        with pipe:
            self._keep_text(pipe)

    def _write(self, pipe: IO[bytes]) -> None:
        with pipe:
            while True:
                try:
                    message = self._outbox.get(timeout=BEAT_SECONDS)
                except queue.Empty:
                    message = ("beat",)
                if not message:
                    return
                super().send(*message)
