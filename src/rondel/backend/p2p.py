"""send and recv. Each direction and tag between two ranks is a queue of its own, so their order is free."""

import threading
from datetime import timedelta
from functools import lru_cache

import torch.distributed as dist
from torch import Tensor

from rondel.backend import calls
from rondel.backend.timeouts import Timeouts, expire
from rondel.backend.work import Work
from rondel.errors import HorovodInternalError, PeerError
from rondel.runtime import layouts, reports
from rondel.runtime.engine import Call, Engine
from rondel.runtime.group import Group
from rondel.runtime.matcher import Matcher


class Mail:
    """Ranks are counted within `group`."""

    def __init__(self, group: Group, space: str, timeouts: Timeouts) -> None:
        self.group, self.closed = group, False
        self.searches: list[AnyReceipt] = []  # oldest first
        self._space, self._timeouts = space, timeouts
        self._pair = lru_cache(maxsize=1024)(self._make_pair)

    def limit(self) -> float:
        """The group's timeout in seconds, while it has not been destroyed."""
        return self._timeouts.limits.get(self._space, threading.TIMEOUT_MAX)

    def _make_pair(self, source: int, target: int, tag: int) -> Group:
        group = self.group
        if source == target or not (0 <= source < group.size and 0 <= target < group.size):
            raise ValueError(
                f"rank {source} cannot send to rank {target}. Name another of the group's {group.size} ranks."
            )
        members = tuple(sorted([group.members[source], group.members[target]]))
        return Group(group.engine, group.routes, members, f"{self._space} {source}>{target} {tag}")

    def call(self, tensor: Tensor, source: int, target: int, tag: int) -> Call:
        members = self.group.members
        return calls.transfer(self._pair(source, target, tag), tensor, int(members[source] > members[target]))

    def sender(self, matcher: Matcher, tag: int) -> int | None:
        """The rank that has waited longest to send to this one."""
        group = self.group
        for (_, space, _), queues in matcher.open.items():
            if space.startswith(f"{self._space} ") and space.endswith(f">{group.index} {tag}"):
                (rank,) = queues
                if rank != group.engine.rank:
                    return group.members.index(rank)
        return None


class Receipt(Work):
    def __init__(self, engine: Engine, call: Call, tensor: Tensor, source: int) -> None:
        super().__init__(engine, call, [tensor])
        self._source = source

    def _source_rank(self) -> int:
        return self._source

    source_rank = _source_rank


class AnyReceipt(dist.Work):
    """A recv from any rank. A thread makes it an ordinary one as soon as a send shows in the log."""

    def __init__(self, mail: Mail, tensor: Tensor, tag: int) -> None:
        super().__init__()
        layouts.describe(tensor)
        layouts.note([tensor], [tensor])  # what these refuse is refused here, not in the thread
        self._mail, self._tensor, self._tag = mail, tensor, tag
        self._found: Receipt | None = None
        self._error: HorovodInternalError | None = None
        mail.searches.append(self)
        # Not a daemon, so that the engine knows of a call yet to come, and sees no deadlock.
        self._thread = threading.Thread(target=self._search, name="rondel-recv", daemon=False)
        self._thread.start()

    def _search(self) -> None:
        try:
            self._mail.group.engine.until(self._claim)
        except HorovodInternalError as error:
            self._error = error
        finally:
            self._mail.searches.remove(self)

    def _claim(self, matcher: Matcher) -> bool:
        mail, group, engine = self._mail, self._mail.group, self._mail.group.engine
        if mail.closed or not threading.main_thread().is_alive():
            raise HorovodInternalError("the group was destroyed before any rank sent to this recv.")
        others = [rank for rank in group.members if rank != engine.rank]
        if all(rank in matcher.left for rank in others):
            raise PeerError("no other rank of the group is left to send to this recv.")
        first = next(each for each in mail.searches[:] if each._tag == self._tag and not each._found)
        # A recv of this rank that is still on its way through the log may take the same send.
        if first is not self or engine.unread or (source := mail.sender(matcher, self._tag)) is None:
            return False
        call = engine.submit(mail.call(self._tensor, source, group.index, self._tag))
        self._found = Receipt(engine, call, self._tensor, source)
        return True

    def _receipt(self, timeout: timedelta | None = None) -> Receipt:
        limit = timeout.total_seconds() if timeout else self._mail.limit()
        self._thread.join(min(limit, threading.TIMEOUT_MAX))
        if self._thread.is_alive():
            if timeout:
                raise HorovodInternalError(f"no rank sent to this recv within {limit:g} s. It goes on.")
            expire(self._mail.group.engine, limit, f"recv from any rank at {reports.user_line()}")
            self._thread.join()
        if not self._found:
            raise self._error or HorovodInternalError("this recv failed. Its cause is shown above.")
        return self._found

    def wait(self, timeout: timedelta | None = None) -> bool:
        return self._receipt(timeout).wait(timeout)

    def is_completed(self) -> bool:
        return self._found.is_completed() if self._found else not self._thread.is_alive()

    def _source_rank(self) -> int:
        return self._receipt().source_rank()

    source_rank = _source_rank
