"""The agents of a job: reaching their hosts, asking them things, and noticing when one is lost.

Links report from their own threads into one queue. All else happens in the thread that calls `wait`.
"""

import contextlib
import math
import os
import queue
import shlex
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import rondel
from rondel import settings
from rondel.launch.agent_link import AgentLink
from rondel.launch.job_spec import JobSpec, LaunchError, passed_on, portable
from rondel.launch.launcher_store import LauncherStore
from rondel.launch.output import Output
from rondel.net import wire
from rondel.system.processes import in_thread

TICK_SECONDS = 0.1
_CLOSE_SECONDS = 6.0


class AgentPool:
    """Calls `handle(verb, *arguments)` for each "exit" and "hung", and for whatever is given to `post`."""

    def __init__(self, job: JobSpec, output: Output, handle: Callable[..., None]) -> None:
        self.lost: dict[AgentLink, str] = {}  # and why
        self.cancelled = False  # set it to end a start-up
        self._job, self._output, self._handle = job, output, handle
        self._secret = os.urandom(32)
        self.store = LauncherStore(self._secret, lambda: self.post("store"))
        self._heartbeat = settings.heartbeat_timeout()
        self._events: queue.SimpleQueue[tuple[Any, ...]] = queue.SimpleQueue()
        self._links: list[AgentLink] = []
        self._replies: dict[AgentLink, Any] = {}
        self._opened: dict[AgentLink, float] = {}
        self._prepared: set[AgentLink] = set()
        self._tick = time.monotonic()

    def post(self, *event: Any) -> None:
        """Safe in any thread, and in a signal handler."""
        self._events.put(event)

    def _receive(self, link: AgentLink, verb: str, *arguments: Any) -> None:
        """Runs in the link's thread, so that slow output holds back the ranks, not the supervisor."""
        if verb == "output":
            self._output.feed(arguments[0], arguments[1], arguments[2].encode("latin-1"))
        elif verb == "store":
            in_thread(self._answer, link, *arguments)
        elif verb == "exit":
            self._output.end(arguments[0])
            self.post(verb, *arguments)
        else:
            self.post(verb, link, *arguments)

    def _answer(self, link: AgentLink, number: int, request: str) -> None:
        link.send("answer", number, self.store.answer(request.encode("latin-1")).decode("latin-1"))

    def _dispatch(self, verb: str, *arguments: Any) -> None:
        if verb == "reply":
            self._replies[arguments[0]] = arguments[1]
        elif verb == "lost":
            self.lost.setdefault(arguments[0], arguments[0].said() or "its agent ended")
        elif verb not in ("ready", "store"):  # those only end a wait
            self._handle(verb, *arguments)

    def wait(self, deadline: float = math.inf) -> None:
        """Handle the next events. Returns at the next tick at the latest, for the caller's timeouts."""
        with contextlib.suppress(queue.Empty):
            pause = min(deadline, self._tick + TICK_SECONDS) - time.monotonic()
            self._dispatch(*self._events.get(timeout=max(0, pause)))
            for _ in range(self._events.qsize()):
                self._dispatch(*self._events.get())
        if time.monotonic() >= self._tick + TICK_SECONDS:
            self._tick = time.monotonic()
            self._output.refresh()
            self.give_up_on_silent(self._heartbeat or math.inf)

    def until(self, done: Callable[[], object], seconds: float = math.inf) -> None:
        deadline = time.monotonic() + seconds
        while not done() and time.monotonic() < deadline:
            self.wait(deadline)

    def give_up_on_silent(self, seconds: float) -> None:
        for link in self._links:
            if link.facts and not link.local and seconds <= link.silence:
                self.lost.setdefault(link, f"it has been silent for {link.silence:.0f} s.")

    def _late(self) -> str:
        return f"no answer within {self._job.start_timeout:g} s (--start-timeout allows more)."

    def _gather(self, links: Collection[AgentLink], arrived: Callable[[AgentLink], object]) -> None:
        """Wait for one step of start-up on all `links`, or name each host that does not get there."""

        def settled() -> bool:
            return self.cancelled or all(arrived(link) or link in self.lost for link in links)

        def broken() -> bool:
            return not self.lost.keys().isdisjoint(links)

        self.until(lambda: settled() or broken(), self._job.start_timeout)
        late = self._late()
        if broken():
            self.until(settled, 1)  # others may be failing in the same way
            late = "no answer yet."
        missing = [link for link in links if link in self.lost or not arrived(link)]
        if missing or self.cancelled:
            reasons = {link: self.lost.get(link, f"{late}\n{link.said()}".strip()) for link in missing}
            raise LaunchError(_unreached("the job could not start.", reasons))

    def _ask(self, requests: Mapping[AgentLink, tuple[Any, ...]]) -> dict[AgentLink, Any]:
        self._replies = {}
        for link, request in requests.items():
            link.send(*request)
        self._gather(requests, lambda link: link in self._replies)
        return self._replies

    def open(self, name: str) -> AgentLink:
        """Start an agent, without waiting for it."""
        wire.allow_connections(256 + 8 * max(self._job.size, len(self._links)))  # a local agent's too
        self._links.append(link := AgentLink(name, self._job, self._receive))
        self._opened[link] = time.monotonic()
        return link

    def ready(self, link: AgentLink) -> bool:
        """Whether an opened agent can start ranks. Advances its start-up, and may raise LaunchError."""
        late = link not in self._replies and time.monotonic() > self._opened[link] + self._job.start_timeout
        if late or link in self.lost:
            reason = self.lost.get(link, f"{self._late()}\n{link.said()}".strip())
            raise LaunchError(_unreached("a host cannot be reached.", {link: reason}))
        if link.facts and link not in self._prepared:
            _check_version(link)
            self._prepared.add(link)
            self.expect_beats(True)
            link.send(*self._preparation(link))
        _check_directory(link, self._replies.get(link))
        return link in self._replies

    def release(self, link: AgentLink) -> None:
        """End one agent, without waiting for it."""
        link.close()
        if link in self.lost or not link.facts:
            link.kill()
        self._links = [each for each in self._links if not each.ended.is_set()]

    def connect(self, names: Iterable[str]) -> dict[str, AgentLink]:
        """An agent for each name, ready to start ranks. Names of one machine share it."""
        named = {name: self.open(name) for name in dict.fromkeys(names)}
        self._gather(named.values(), lambda link: link.facts)
        machines: dict[str, AgentLink] = {}
        for link in named.values():
            _check_version(link)
            if machines.setdefault(link.facts["identity"], link) is not link:
                link.close()
            elif self._job.verbose:
                self._output.say(f"{link.host}: {shlex.join(link.command)}")
        self.expect_beats(True)
        for link, problem in self._ask({link: self._preparation(link) for link in machines.values()}).items():
            _check_directory(link, problem)
            if self._job.hang_time < math.inf:
                link.send("measure_idleness")
        return {name: machines[link.facts["identity"]] for name, link in named.items()}

    def _preparation(self, link: AgentLink) -> tuple[Any, ...]:
        variables = passed_on(self._job, remote=not link.local) | self._output.variables()
        sent = {portable(name): portable(value) for name, value in variables.items()}
        return "prepare", self._secret.hex(), portable(os.getcwd()), sent

    def expect_beats(self, wanted: bool) -> None:
        """Whether the other hosts end their ranks when the launcher falls silent."""
        for link in self._links:
            link.send("set_timeout", self._heartbeat if wanted and not link.local else 0)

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


def _check_version(link: AgentLink) -> None:
    if link.facts["version"] != rondel.__version__:
        raise LaunchError(
            f"{link.host} has rondel {link.facts['version']} and this host has {rondel.__version__}. "
            "Install the same version on every host."
        )


def _check_directory(link: AgentLink, problem: str | None) -> None:
    if problem:
        raise LaunchError(f"{link.host} {problem}. Every host needs the working directory there.")


def _unreached(heading: str, reasons: Mapping[AgentLink, str]) -> str:
    """Hosts that fail in the same words share a paragraph."""
    groups = defaultdict(list)
    for link, reason in reasons.items():
        groups[reason.replace(link.host, "")].append(link)
    lines = [heading]
    for links in groups.values():
        names = ", ".join(link.host for link in links)
        lines.append(f"  {names}: " + reasons[links[0]].replace("\n", "\n    "))
        if links[0].command:
            lines.append(f"    tried: {links[0].tried()}")
    if any(not link.local for link in reasons):
        lines.append(
            "Each host needs a login that asks no questions, and this Python and rondel at one path."
        )
    return "\n".join(lines)
