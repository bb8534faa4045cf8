"""Lets a regular training step on GPUs do with one agreement, and without reading the device.

The one agreement opens the backward pass (nccl_buckets.py). If the ranks are alike there, each goes on alone
for as long as it sees nothing new: it skips the agreement at the end of the pass, and that in `step()` if its
gradients' version counters have moved as in an earlier step whose gradients were found equal on all ranks.

A rank that sees something new makes the usual calls. If all do, the step is checked as on a CPU. If only some
do, the ranks' counts of skipped agreements differ from then on, and their next `step()` raises.

Version counters miss a write through `.data`, and do not tell what was written. So a step that is not checked
leaves a summary of its gradients, which a later agreement compares once the GPU has delivered it.
"""

from collections.abc import Collection
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rondel.agreement.notes import Notes, distinct, mapped
from rondel.errors import MismatchError, name_ranks
from rondel.runtime.lines import user_line
from rondel.torch import grad_state

_DEPARTED = (
    "departed from the loop's earlier steps, with another backward pass or another change to the gradients, "
    "and the others have gone on alone."
)
_DIVERGED = (
    "an earlier step has used gradients that differ between ranks, so the replicas differ. They were changed "
    "after backward() had reduced them, as by p.grad.data.add_()."
)
_FIX = "Treat gradients alike on all ranks, or set RONDEL_CUDA_CALLS=checked, which checks every step."

Summaries = dict[int, int]  # checksums of the steps that were not checked, by their count of skips


class Report(NamedTuple):
    """A rank's part of the agreement in `step()`."""

    skipped: int
    summaries: Summaries
    edits: int  # a digest of how the version counters have moved since the reduction


class Steady:
    """One optimizer's record."""

    def __init__(self) -> None:
        self.regular = True  # until the ranks have done different things, or made unannounced passes
        self.skipped = 0
        self.alone = False  # whether this step's pass has ended without an agreement
        self._harmless: set[int] = set()  # edits that have left the gradients equal
        self._coming: dict[int, tuple[Tensor, Any]] = {}  # summaries, each with the event of its copy
        self._diverged = False

    def willing(self) -> bool:
        return self.regular and bool(self._harmless)

    def skip_pass(self) -> None:
        self.skipped += 1
        self.alone = True

    def skip_step(self, edits: int, grads: list[Tensor]) -> bool:
        """Whether `step()` needs no agreement."""
        if not self.alone or edits not in self._harmless:
            return False
        self.skipped += 1
        if torch.cuda.is_current_stream_capturing():  # its event could never be asked
            return True
        summary = grad_state.summary(grads)
        copy = summary.to("cpu", non_blocking=True)
        self._coming[self.skipped] = copy, torch.cuda.current_stream(summary.device).record_event()
        return True

    def summaries(self, wait: bool = False) -> Summaries:
        """Those that have arrived, or all."""
        found: Summaries = {}
        if self._coming and torch.cuda.is_current_stream_capturing():  # asking CUDA would spoil that
            return found
        for number, (copy, event) in self._coming.items():
            if wait:
                event.synchronize()
            elif not event.query():
                break
            found[number] = grad_state.checksum([copy])
        return found

    def compare(self, everyones: Collection[Summaries]) -> None:
        if common := set.intersection(*map(set, everyones)):
            if any(len({each[number] for each in everyones}) > 1 for number in common):
                self._diverged, self.regular = True, False
            self._coming = {number: each for number, each in self._coming.items() if number > max(common)}

    def report(self, edits: int) -> tuple[Any, ...]:
        return tuple(Report(self.skipped, self.summaries(wait=True), edits))

    def review(self, notes: Notes, equal: bool) -> None:
        """Learn from a checked step, whose gradients were `equal` on all members. All raise, or none."""
        reports = [*distinct(by_rank := mapped(Report._make, notes))]
        if len(counts := {each.skipped for each in reports}) > 1:
            behind = [rank for rank, each in by_rank.items() if each.skipped < max(counts)]
            fault = f"{name_ranks(sorted(behind))} {_DEPARTED}"
        else:
            self.compare([each.summaries for each in reports])
            fault = _DIVERGED if self._diverged else ""
        if fault:
            self.regular, self.skipped, self._coming, self._diverged = False, 0, {}, False
            raise MismatchError(f"{fault}\nThis was found by the step at {user_line()}.\n{_FIX}")
        if equal and len(edits := {each.edits for each in reports}) == 1:
            self._harmless |= edits
        elif equal:
            self.regular = False
