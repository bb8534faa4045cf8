"""A greedy search: times each candidate on top of the winners so far. All ranks reach the same result."""

from collections.abc import Sequence
from typing import Any

from torch import nn
from torch.optim import Optimizer

from rondel.cpu import allocator
from rondel.cpu.ab_timing import Comparison, compare
from rondel.cpu.rank_group import RankGroup
from rondel.cpu.trial import Trial, same_random_state, updates
from rondel.errors import brief
from rondel.text import tables

_UNUSED = "nothing to apply it to"
_MIN_SHARE = 0.01  # of the forward pass; a kernel for less is not worth timing
# The convolutions decide the layout, and after channels_last there may be no pooling left to time.
_FIRST = ("keep_memory", "narrow_convolution", "channels_last")


class Search:
    """Collective. `winners` is the choice."""

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer | None,
        example: Any,
        names: Sequence[str],
        ranks: RankGroup,
    ) -> None:
        self._model, self._example, self._ranks = model, example, ranks
        self.winners: list[str] = []
        self._rows: list[tuple[str, str, str]] = []
        self._seconds: dict[str, list[float]] = {}  # of each part of a step, before and after
        self._plain = self._best = ranks.run_on_all(lambda: Trial(model, example, ()))
        faults = allocator.page_faults()
        with same_random_state():
            self._shares = ranks.gather(ranks.run_on_all(self._plain.shares))
        faults = max(ranks.gather(allocator.page_faults() - faults))
        for name in sorted(names, key=lambda name: _FIRST.index(name) if name in _FIRST else len(_FIRST)):
            if name == "keep_memory":
                self._keep_memory(faults)
            elif name == "fused_optimizer":
                self._fuse(optimizer)
            else:
                with same_random_state():  # so that dropout has the same masks as in the plain trial
                    self._try(name)

    def _keep_memory(self, faults: int) -> None:
        # It cannot be switched off again, so it cannot be A/B timed. It only ever saves work.
        if variable := next(filter(None, self._ranks.gather(allocator.users_setting())), None):
            self._rows.append(("keep_memory", "dropped", f"{variable} is set"))
        else:
            allocator.keep_memory()
            self.winners.append("keep_memory")
            self._rows.append(("keep_memory", "kept", f"a pass had {faults:,} page faults without it"))

    def _try(self, name: str) -> None:
        if max(shares.get(name, 1) for shares in self._shares) < _MIN_SHARE:
            return
        try:
            trial = Trial(self._model, self._example, [*self.winners, name])
            if not trial.applies:
                flaw: str | None = _UNUSED
            else:
                flaw = None if trial.agrees_with(self._plain) else "it changes this model's results"
        except Exception as error:
            flaw = f"it fails: {brief(error).splitlines()[0]}"
        flaws = set(self._ranks.gather(flaw))
        if serious := flaws - {None, _UNUSED}:
            self._rows.append((name, "dropped", min(serious)))
        elif None in flaws:
            result = self._compare(name, trial)
            self._record(name, "forward and backward", result)
            self._best = trial if result.won else self._best

    def _compare(self, name: str, trial: Trial) -> Comparison:
        if name != "vector_pooling":
            return compare(self._best.run, trial.run, self._ranks.gather)
        # Its backward pass is torch's own, which would add only time and noise.
        won, speedup, seconds = compare(self._best.run_forward, trial.run_forward, self._ranks.gather)
        rest = self._best.backward_seconds
        return Comparison(won, (seconds + rest) / (seconds / speedup + rest), seconds + rest)

    def _fuse(self, optimizer: Optimizer | None) -> None:
        steps = self._ranks.run_on_all(
            lambda: updates(optimizer, self._model, self._best) if optimizer else []
        )
        if all(self._ranks.gather(bool(steps))):
            self._record("fused_optimizer", "update", compare(steps[0], steps[1], self._ranks.gather))

    def _record(self, name: str, part: str, result: Comparison) -> None:
        self._rows.append((name, "kept" if result.won else "dropped", f"{result.speedup:.2f}x on the {part}"))
        seconds = self._seconds.setdefault(part, [result.seconds] * 2)
        if result.won:
            self.winners.append(name)
            seconds[1] /= result.speedup

    def report(self) -> str:
        gains = [
            f"{part} {old * 1e3:.2f} -> {new * 1e3:.2f} ms" for part, (old, new) in self._seconds.items()
        ]
        return "\n".join([", ".join(gains) or "found nothing to time", *tables.align(self._rows)])
