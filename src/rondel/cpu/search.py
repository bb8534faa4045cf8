"""Tries the candidates one by one, each on top of the winners so far. All ranks reach the same result."""

from collections.abc import Sequence
from typing import Any

from torch import nn
from torch.optim import Optimizer

from rondel import tables
from rondel.cpu import allocator
from rondel.cpu.contest import Outcome, contest
from rondel.cpu.team import Team, brief
from rondel.cpu.trial import Trial, updates

_UNUSED = "nothing to apply it to"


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
        for name in names:
            if name == "keep_memory":
                self._keep_memory()
            elif name == "fused_optimizer":
                self._fuse(optimizer)
            else:
                self._try(name)

    def _keep_memory(self) -> None:
        # It cannot be switched off again, so it cannot take turns. It only ever spares work.
        faults = allocator.page_faults()
        self._plain.run()
        faults = max(self._team.gather(allocator.page_faults() - faults))
        allocator.keep_memory()
        self.winners.append("keep_memory")
        self._rows.append(("keep_memory", "kept", f"a pass had {faults:,} page faults without it"))

    def _try(self, name: str) -> None:
        try:
            trial = Trial(self._model, self._example, [*self.winners, name])
            flaw = None if trial.agrees_with(self._plain) else "it changes this model's results"
            flaw = flaw if trial.uses(name) else _UNUSED
        except Exception as error:
            flaw = f"it fails: {brief(error)}"
        flaws = set(self._team.gather(flaw))
        if serious := flaws - {None, _UNUSED}:
            self._rows.append((name, "dropped", min(serious)))
        elif None in flaws:
            outcome = contest(self._holder.run, trial.run, self._team.gather)
            self._record(name, "forward and backward", outcome)
            self._holder = trial if outcome.won else self._holder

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
