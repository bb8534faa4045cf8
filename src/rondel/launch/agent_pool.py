"""The agents of a job: reaching their hosts, asking them things, and noticing when one is lost.

Links report from their own threads into one queue. All else happens in the thread that calls `wait`.
"""

import contextlib
import math
import os
import queue
import shlex
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import partial
from typing import Any

import rondel
from rondel import settings
from rondel.launch.agent_link import AgentLink
from rondel.launch.job_spec import JobSpec, LaunchError, passed_on, portable
from rondel.launch.launcher_store import LauncherStore
from rondel.launch.output import Output
from rondel.net import wire

_TICK_SECONDS = 0.1
_CLOSE_SECONDS = 6.0


class AgentPool:
    """`handlers` has a function for each verb that the pool does not handle itself."""

    def __init__(self, job: JobSpec, output: Output, handlers: Mapping[str, Callable[..., None]]) -> None:
        self.lost: dict[AgentLink, str] = {}  # and why
        self.cancelled = False  # set it to end a start-up
        self._job, self._output, self._handlers = job, output, handlers
        self._secret = os.urandom(32)
        self.store = LauncherStore(self.post)
        self._heartbeat = settings.heartbeat_timeout()
        self._events: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._links: list[AgentLink] = []
        self._due: dict[AgentLink, float] = {}  # when each step of start-up that is under way must be over
        self._tick = time.monotonic()

    def post(self, work: Callable[..., object] = lambda: None, *arguments: Any) -> None:
        """End a `wait`, which does `work` first. Safe in any thread, and in a signal handler."""
        self._events.put(partial(work, *arguments))

    def _receive(self, link: AgentLink, verb: str, *arguments: Any) -> str | None:
        """Runs in the link's threads, so that slow output holds back the ranks, not the supervisor."""
        if verb == "store":
            return self.store.answer(arguments[0].encode("latin-1")).decode("latin-1")
        if verb == "output":
            self._output.feed(arguments[0], arguments[1], arguments[2].encode("latin-1"))
        elif verb == "idle":
            link.idle = arguments[0]
        elif verb == "greeted":
            self._prepare(link)
        elif verb == "lost":
            self.post(self.lost.setdefault, link, link.said() or "its agent ended")
        else:
            if verb == "exit":
                self._output.end(arguments[0])
            self.post(self._handlers[verb], *arguments)
        return None

    def wait(self, deadline: float = math.inf) -> None:
        """Handle the next events. Returns at the next tick at the latest, for the caller's timeouts."""
        with contextlib.suppress(queue.Empty):
            pause = min(deadline, self._tick + _TICK_SECONDS) - time.monotonic()
            self._events.get(timeout=max(0, pause))()
            for _ in range(self._events.qsize()):
                self._events.get()()
        if (now := time.monotonic()) >= self._tick + _TICK_SECONDS:
            self._tick = now
            self._output.refresh()
            self.give_up_on_silent(self._heartbeat or math.inf)
            for link in [link for link, due in self._due.items() if due < now]:
                late = f"no answer within {self._job.start_timeout:g} s (--start-timeout allows more)."
                self.lost.setdefault(link, f"{late}\n{link.said()}".strip())

    def until(self, done: Callable[[], object], seconds: float = math.inf) -> None:
        deadline = time.monotonic() + seconds
        while not done() and time.monotonic() < deadline:
            self.wait(deadline)

    def give_up_on_silent(self, seconds: float) -> None:
        for link in self._links:
            if link.facts and not link.local and seconds <= link.silence:
                self.lost.setdefault(link, f"it has been silent for {link.silence:.0f} s.")

    def open(self, name: str) -> AgentLink:
        """Start an agent, without waiting. Within the start timeout it either has `facts` or is lost."""
        wire.allow_connections(256 + 8 * max(self._job.size, len(self._links)))  # a local agent's too
        self._links.append(link := AgentLink(name, self._job, self._receive))
        self._due[link] = time.monotonic() + self._job.start_timeout
        return link

    def _prepare(self, link: AgentLink) -> None:
        def on_reply(reply: dict[str, Any] | str) -> None:
            self._due.pop(link, None)
            if isinstance(reply, str):
                self.lost.setdefault(link, reply)
            else:
                link.facts = reply

        variables = passed_on(self._job, remote=not link.local) | self._output.variables()
        job = {
            "secret": self._secret.hex(),
            "directory": portable(os.getcwd()),
            "variables": {portable(name): portable(value) for name, value in variables.items()},
            "measure_idleness": self._job.hang_time < math.inf and not self._job.elastic,
        }
        link.send("set_timeout", 0 if link.local else self._heartbeat)
        link.ask(partial(self.post, on_reply), "prepare", rondel.__version__, job)

    def release(self, link: AgentLink) -> None:
        """End one agent, without waiting for it."""
        link.close()
        if link in self.lost or not link.facts:
            link.kill()
        self._due.pop(link, None)
        self._links = [each for each in self._links if not each.ended.is_set()]

    def _finish_step(self, links: Collection[AgentLink]) -> None:
        """Wait for one step of start-up on all `links`, or name each host that does not get there."""

        def settled() -> bool:
            return self.cancelled or self._due.keys() <= self.lost.keys()

        self.until(lambda: settled() or not self.lost.keys().isdisjoint(links))
        self.until(settled, 1)  # if one host has failed, others may be failing in the same way
        if (missing := [link for link in links if link in self.lost or link in self._due]) or self.cancelled:
            raise LaunchError(self.unreached("the job could not start.", missing))

    def _ask(self, requests: Mapping[AgentLink, tuple[Any, ...]]) -> dict[AgentLink, Any]:
        def on_reply(link: AgentLink, reply: Any) -> None:
            replies[link] = reply
            del self._due[link]

        replies: dict[AgentLink, Any] = {}
        for link, request in requests.items():
            self._due[link] = time.monotonic() + self._job.start_timeout
            link.ask(partial(self.post, on_reply, link), *request)
        self._finish_step(requests)
        return replies

    def connect(self, names: Iterable[str]) -> dict[str, AgentLink]:
        """An agent for each name, ready to start ranks. Names of one machine share it."""
        named = {name: self.open(name) for name in dict.fromkeys(names)}
        self._finish_step(named.values())
        machines: dict[str, AgentLink] = {}
        for link in named.values():
            if machines.setdefault(link.facts["identity"], link) is not link:
                link.close()
            elif self._job.verbose:
                self._output.say(f"{link.host}: {shlex.join(link.command)}")
        return {name: machines[link.facts["identity"]] for name, link in named.items()}

    def expect_beats(self, wanted: bool) -> None:
        """Whether the other hosts end their ranks when the launcher falls silent. Returns once the agents
        have had this and all earlier messages, or one has not answered for half a second."""
        replies = threading.Semaphore(0)
        links = [link for link in self._links if link.facts and link not in self.lost]
        for link in links:
            link.send("set_timeout", self._heartbeat if wanted and not link.local else 0)
            link.ask(lambda _: replies.release())
        all(replies.acquire(timeout=0.5) for _ in links)

    def find_master(
        self, master: AgentLink, others: Collection[AgentLink]
    ) -> dict[AgentLink, dict[str, str]]:
        """For each host, the variables that plain torch.distributed needs."""
        named = self._job.variables.get("HOROVOD_GLOO_IFACE", "").replace(",", " ").split()
        named = named or settings.interfaces()
        port, offered = self._ask({master: ("offer", named, bool(others))})[master]
        reached = self._ask(dict.fromkeys(others, ("probe", offered)))
        master.send("withdraw")
        common = [each for each in offered if all(each in found for found in reached.values())]
        address = common[0] if common else master.host.rpartition("@")[2] if others else "127.0.0.1"
        if others and not common:
            why = f"no address of {master.host} ({', '.join(offered)}) is reached by every host"
            if not offered:
                why = f"{master.host} has no interface {' or '.join(named) or 'that leads to other hosts'}"
            self._output.say(f"{why}, so MASTER_ADDR is its name.")
        variables = {link: {"MASTER_ADDR": address, "MASTER_PORT": str(port)} for link in (master, *others)}
        if common and "GLOO_SOCKET_IFNAME" not in os.environ:
            own = {master: address} | {link: found[address] for link, found in reached.items()}
            names = self._ask({link: ("gloo_interface", own[link], bool(named)) for link in own})
            for link, name in names.items():
                variables[link] |= {"GLOO_SOCKET_IFNAME": name, "RONDEL_GUESSED_IFNAME": name} if name else {}
        return variables

    def close(self) -> None:
        """Returns when every host that still answers has no process of the job left."""
        self.store.close()
        for link in self._links:
            self.release(link)
        deadline = time.monotonic() + _CLOSE_SECONDS
        for link in self._links:
            if not link.ended.wait(deadline - time.monotonic()):
                link.kill()

    def unreached(self, heading: str, links: Collection[AgentLink]) -> str:
        """Why these hosts cannot start ranks. Those that fail in the same words share a paragraph."""
        reasons = {link: self.lost.get(link, f"no answer yet.\n{link.said()}".strip()) for link in links}
        groups = defaultdict(list)
        for link, reason in reasons.items():
            groups[reason.replace(link.host, "")].append(link)
        lines = [heading]
        for group in groups.values():
            names = ", ".join(link.host for link in group)
            lines.append(f"  {names}: " + reasons[group[0]].replace("\n", "\n    "))
            if group[0].command:
                lines.append(f"    tried: {group[0].tried()}")
        if not all(link.local for link in links):
            lines.append(
                "Each host needs a login that asks no questions, and this Python and rondel at one path."
            )
        return "\n".join(lines)
