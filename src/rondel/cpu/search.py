"""Tries the candidates one by one, each on top of the winners so far. All ranks reach the same result."""

from collections.abc import Sequence
from typing import Any

from torch import nn
from torch.optim import Optimizer

from rondel.cpu import allocator
from rondel.cpu.ab_timing import Outcome, contest
from rondel.cpu.rank_group import Team
from rondel.cpu.trial import Trial, same_random_state, updates
from rondel.errors import brief
from rondel.text import tables

_UNUSED = "nothing to apply it to"
_LEAST_SHARE = 0.01  # of the forward pass; a kernel for less is not worth a contest
# The convolutions decide the layout, and after channels_last there may be no pooling left to time.
_FIRST = ("keep_memory", "narrow_convolution", "channels_last")


class Search:
    """Collective. `winners` is the choice."""

    def __init__(
        self, model: nn.Module, optimizer: Optimizer | None, example: Any, names: Sequence[str], team: Team
    ) -> None:
        self._model, self._example, self._team = model, example, team
        self.winners: list[str] = []
        self._rows: list[tuple[str, str, str]] = []
        self._seconds: dict[str, list[float]] = {}  # of each part of a step, before and after
        self._plain = self._holder = team.together(lambda: Trial(model, example, ()))
        faults = allocator.page_faults()
        with same_random_state():
            self._shares = team.gather(team.together(self._plain.shares))
        faults = max(team.gather(allocator.page_faults() - faults))
        for name in sorted(names, key=lambda name: _FIRST.index(name) if name in _FIRST else len(_FIRST)):
            if name == "keep_memory":
                self._keep_memory(faults)
            elif name == "fused_optimizer":
                self._fuse(optimizer)
            else:
                with same_random_state():  # so that every trial drops the values that the plain one did
                    self._try(name)

    def _keep_memory(self, faults: int) -> None:
        # It cannot be switched off again, so it cannot take turns. It only ever spares work.
        if variable := next(filter(None, self._team.gather(allocator.users_setting())), None):
            self._rows.append(("keep_memory", "dropped", f"{variable} is set"))
        else:
            allocator.keep_memory()
            self.winners.append("keep_memory")
            self._rows.append(("keep_memory", "kept", f"a pass had {faults:,} page faults without it"))

    def _try(self, name: str) -> None:
        if max(shares.get(name, 1) for shares in self._shares) < _LEAST_SHARE:
            return
        try:
            trial = Trial(self._model, self._example, [*self.winners, name])
            if not trial.applies:
                flaw: str | None = _UNUSED
            else:
                flaw = None if trial.agrees_with(self._plain) else "it changes this model's results"
        except Exception as error:
            flaw = f"it fails: {brief(error).splitlines()[0]}"
        flaws = set(self._team.gather(flaw))
        if serious := flaws - {None, _UNUSED}:
            self._rows.append((name, "dropped", min(serious)))
        elif None in flaws:
            outcome = self._contest(name, trial)
            self._record(name, "forward and backward", outcome)
            self._holder = trial if outcome.won else self._holder

    def _contest(self, name: str, trial: Trial) -> Outcome:
        if name != "vector_pooling":
            return contest(self._holder.run, trial.run, self._team.gather)
        # Its backward pass is torch's own, which would add only time and noise.
        won, speed, seconds = contest(self._holder.run_forward, trial.run_forward, self._team.gather)
        rest = self._holder.backward_seconds
        return Outcome(won, (seconds + rest) / (seconds / speed + rest), seconds + rest)

    def _fuse(self, optimizer: Optimizer | None) -> None:
        steps = self._team.together(
            lambda: updates(optimizer, self._model, self._holder) if optimizer else []
        )
        if all(self._team.gather(bool(steps))):
            self._record("fused_optimizer", "update", contest(steps[0], steps[1], self._team.gather))

    def _record(self, name: str, part: str, outcome: Outcome) -> None:
        self._rows.append((name, "kept" if outcome.won else "dropped", f"{outcome.speed:.2f}x on the {part}"))
        seconds = self._seconds.setdefault(part, [outcome.seconds] * 2)
        if outcome.won:
            self.winners.append(name)
            seconds[1] /= outcome.speed

    def report(self) -> str:
        gains = [
            f"{part} {old * 1e3:.2f} -> {new * 1e3:.2f} ms" for part, (old, new) in self._seconds.items()
        ]
        return "\n".join([", ".join(gains) or "found nothing to time", *tables.align(self._rows)])
