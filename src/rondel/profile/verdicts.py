"""From the ranks' summaries to the split of a step, and to one sentence on what slows the job. Pure."""

from collections import Counter
from collections.abc import Mapping, Sequence
from statistics import fmean, median
from typing import Any, NamedTuple

from rondel.text.tables import who

PHASES = "data", "computing", "moving", "waiting", "checkpoints"
TIMES = *PHASES, "calls"  # see clock.py
COUNTED = *TIMES, "tiny", "tiny calls", "overlapped"
Summary = dict[str, Any]  # see record.py. Times, calls and bytes are for one step.

_NOTABLE = 0.2  # the share of a step from which a cause is named
_MANY_CALLS = 20
_MAX_ROWS, _MAX_BLAMED = 8, 4


class Verdict(NamedTuple):
    cause: str
    share: float  # of a step that it costs
    text: str
    ranks: Sequence[int] = ()  # that the others wait for, the worst first


def _size(count: float, unit: str) -> str:
    scale, prefix = next((each for each in [(1e9, "G"), (1e6, "M")] if count >= 0.9995 * each[0]), (1e3, "k"))
    return f"{count / scale:.3g} {prefix}{unit}"


def duration(seconds: float) -> str:
    return f"{seconds * 1e3:.3g} ms" if seconds < 0.9995 else f"{seconds:.2f} s"


class Profile:
    """`summaries` are those of at least one rank. `shares` has each one's split, and `seconds` its step."""

    def __init__(self, summaries: Mapping[int, Summary], hosts: Sequence[str]) -> None:
        self.summaries, self.hosts = summaries, hosts
        self.seconds = {rank: sum(each[name] for name in TIMES) for rank, each in summaries.items()}
        self.shares = {}
        least = min(each["calls"] for each in summaries.values())  # the last to arrive waits for nobody
        for rank, each in summaries.items():
            own = each | {
                "moving": each["moving"] + least,
                "waiting": each["waiting"] + each["calls"] - least,
            }
            self.shares[rank] = {name: own[name] / self.seconds[rank] for name in PHASES}

    def verdict(self) -> Verdict:
        """The largest cause. Crowded cores and tiny calls come first, since they show as other causes too."""
        causes = self._data(), self._checkpoints(), self._slow_rank(), self._tiny_calls()
        largest = max(
            causes if causes[-1].share >= _NOTABLE else (*causes, self._link()), key=lambda v: v.share
        )
        vague = max(self._busy_cores(), self._uneven(), key=lambda v: v.share)
        for verdict in self._crowded(), largest, vague:
            if verdict.share >= _NOTABLE:
                return verdict
        share = self._mean("computing")
        text = "Nothing is wrong:" if share > 1 - 2 * _NOTABLE else "No one cause stands out, though"
        return Verdict("none", 0, f"{text} the job computes for {share:.0%} of each step.")

    def split(self, rank: int) -> dict[str, float] | None:
        """For `rondel status --json`."""
        if rank not in self.shares:
            return None
        return {"step_seconds": self.seconds[rank]} | {
            name: round(each, 4) for name, each in self.shares[rank].items()
        }

    def rows(self, every: bool = False) -> list[list[str]]:
        """A table with its heading. A large job gets its median, and the ranks that are waited for."""
        ranks, rows = sorted(self.shares), [["rank", "step", *PHASES]]
        groups = {who([rank], self.hosts).removeprefix("rank "): [rank] for rank in ranks}
        if len(ranks) > _MAX_ROWS and not every:
            blamed = self.verdict().ranks[:_MAX_BLAMED]
            groups = {"median": ranks} | {name: each for name, each in groups.items() if each[0] in blamed}
        for name, group in groups.items():
            shares = [f"{median(self.shares[rank][phase] for rank in group):.0%}" for phase in PHASES]
            rows.append([name, duration(median(self.seconds[rank] for rank in group)), *shares])
        return rows

    def _mean(self, phase: str) -> float:
        return fmean(each[phase] for each in self.shares.values())

    def _blame(self, cause: str, costs: Mapping[int, float], verb: str, rest: str, fix: str) -> Verdict:
        """Names the ranks whose cost is at least half the worst."""
        worst = max(costs.values())
        ranks = sorted((rank for rank in costs if costs[rank] >= worst / 2), key=lambda rank: -costs[rank])
        if len(ranks) == len(costs):
            return Verdict(cause, worst, f"Every rank {verb}s {rest}. {fix}")
        ending, them = ("s", "it") if len(ranks) == 1 else ("", "them")
        text = f"{who(ranks, self.hosts)} {verb}{ending} {rest}, and the others wait for {them}. {fix}"
        return Verdict(cause, worst, text, ranks)

    def _data(self) -> Verdict:
        costs = {rank: each["data"] for rank, each in self.shares.items()}
        worst = max(costs, key=costs.__getitem__)
        rest, busy = f"for data {costs[worst]:.0%} of each step", self.summaries[worst]["workers"]
        if busy > self.seconds[worst] / 2:  # loaders that are nearly as slow count too: see workers.py
            costs |= {
                rank: costs[worst] for rank, each in self.summaries.items() if each["workers"] > busy * 2 / 3
            }
        verdict = self._blame("data", costs, "wait", rest, "Raise num_workers.")
        if not verdict.ranks:
            return verdict._replace(
                text=f"Every rank has a slow loader: the job waits {rest}. Raise num_workers."
            )
        return verdict

    def _checkpoints(self) -> Verdict:
        costs = {rank: each["checkpoints"] for rank, each in self.shares.items()}
        rest = f"checkpoints {max(costs.values()):.0%} of the time"
        return self._blame("checkpoints", costs, "save", rest, "Save less often, or to a faster disk.")

    def _slow_rank(self) -> Verdict:
        own = {rank: each["computing"] for rank, each in self.summaries.items()}
        usual = sorted(own.values())[len(own) // 4]
        waited = max(each["waiting"] for each in self.shares.values())  # no more than that can be lost
        costs = {rank: (seconds - usual) / self.seconds[rank] for rank, seconds in own.items()}
        worst = max(costs, key=costs.__getitem__)
        fix = "Look there for larger batches, extra work such as validation, or slower hardware."
        queued = self.summaries[worst]["queued"]
        if queued - min(each["queued"] for each in self.summaries.values()) >= max(
            _NOTABLE, costs[worst] / 2
        ):
            fix = f"Rank {worst} has no free core {queued:.0%} of the time: stop what else runs on its cores."
        text = f"for {duration(own[worst])} a step, not {duration(usual)}"
        verdict = self._blame("slow rank", costs, "compute", text, fix)
        return verdict._replace(share=min(verdict.share, waited))

    def _crowded(self) -> Verdict:
        """More threads than cores do no harm while they sleep, so the kernel's count of waits decides."""
        places = {rank: (self.hosts[rank], each["cpus"]) for rank, each in self.summaries.items()}
        sharers, worst = Counter(places.values()), Verdict("threads", 0, "")
        for rank, each in self.summaries.items():
            ranks, threads, cores = sharers[places[rank]], each["threads"], each["cores"]
            if ranks * threads > cores and each["queued"] > worst.share:
                fix = (
                    f"Set OMP_NUM_THREADS={cores // ranks}." if ranks <= cores else "Start fewer ranks there."
                )
                text = f"{ranks * threads} threads on {self.hosts[rank]} share {cores} core"
                text += f"{'s' * (cores > 1)}, and wait for one {each['queued']:.0%} of the time. {fix}"
                worst = Verdict("threads", each["queued"], text)
        return worst

    def _busy_cores(self) -> Verdict:
        """Time without a core would else pass for computing, or for uneven work."""
        rank = max(self.summaries, key=lambda rank: self.summaries[rank]["queued"])
        share = self.summaries[rank]["queued"]
        text = (
            f"The cores of {self.hosts[rank]} are busy: a rank waits for one {share:.0%} of the time. "
            "Stop what else runs there, or start fewer loader workers."
        )
        return Verdict("busy cores", share, text)

    def _tiny_calls(self) -> Verdict:
        """Judged on the rank that spends least in them, since the others also wait for that one."""
        costs = {rank: each["tiny"] / self.seconds[rank] for rank, each in self.summaries.items()}
        rank = min(costs, key=costs.__getitem__)
        count, line = self.summaries[rank]["tiny calls"], self.summaries[rank].get("line")
        where = f", most of them at {line}," if line else ""
        text = (
            f"{count:,.0f} tiny calls{where} take {costs[rank]:.0%} of each step. "
            "Join their tensors into one call, or make them less often."
        )
        return Verdict("tiny calls", costs[rank] * (count >= _MANY_CALLS), text)

    def _link(self) -> Verdict:
        share, fewer = self._mean("moving"), "take larger batches, or accumulate gradients"
        text = f"Moving bytes takes {share:.0%} of each step"
        if any(each.get("gpu") for each in self.summaries.values()):  # NCCL does not tell the two apart
            text = f"Moving bytes, or waiting for ranks that are late in turn, takes {share:.0%} of each step"
        senders = [rank for rank, each in self.summaries.items() if each["sent"]]
        if not senders:
            return Verdict("link", share, f"{text}. To move fewer, {fewer}.")

        def rate(rank: int) -> float:
            each = self.summaries[rank]
            busy = self.shares[rank]["moving"] * self.seconds[rank] + each["overlapped"]
            return float(8 * each["sent"] / min(busy or self.seconds[rank], self.seconds[rank]))

        rank = min(senders, key=lambda rank: (self.summaries[rank]["nominal"] or 1e15, rate(rank)))
        sent, link, nominal = (self.summaries[rank][name] for name in ("sent", "link", "nominal"))
        fix = f"Compress gradients, {fewer}."
        if rate(rank) < nominal / 4:
            fix = f"Check the link with `rondel doctor`; or compress gradients, {fewer}."
        limit = f"of a nominal {_size(nominal, 'bit/s')}" if nominal else "of an unknown nominal rate"
        text += f": {self.hosts[rank]} sends {_size(sent, 'B')} over {link} at {_size(rate(rank), 'bit/s')}"
        return Verdict("link", share, f"{text}, {limit}. {fix}")

    def _uneven(self) -> Verdict:
        share = self._mean("waiting")
        text = (
            f"The ranks wait for each other {share:.0%} of each step, but not always for the same one. "
            "Give them equal work, such as samples of like length, or take larger batches."
        )
        return Verdict("uneven", share, text)
