"""Decides what to do with reduced gradients that the ranks have changed in different ways. It is pure."""

from collections.abc import Sequence
from typing import NamedTuple

# The errors: what has happened, and what to do.
MISPAIRED = (
    "backward() reduced gradients that some ranks then discarded and others kept, so it has mixed passes "
    "that do not belong together.",
    "Run a pass that is not for training with torch.autograd.grad, or run it on every rank.",
)
OVERWRITTEN = (
    "gradients that were already summed have been changed, and now differ between ranks. What is the sum "
    "and what is a rank's own cannot be told apart.",
    "Write a rank's own part into .grad after optimizer.zero_grad() and before backward().",
)
CLIPPED = (
    "gradients were clipped before they were reduced, by another factor on each rank. They stay local in "
    "a step with fewer backward passes than backward_passes_per_step, or than on another rank.",
    "Call optimizer.synchronize() before clipping.",
)
# The warnings, for loops that may be right.
_EDITED_WHILE_LOCAL = (
    "gradients were changed in place before they were averaged, which gives another result than one process "
    "unless the change is a plain scaling. This happens when a step has fewer backward passes than "
    "backward_passes_per_step, or than on another rank. Call optimizer.synchronize() before clipping."
)
_SUM_REPLACED = (
    "gradients that were already summed have been replaced by values that differ between ranks. These are "
    "summed again, which is wrong if they contain the first sum. Call optimizer.zero_grad() before "
    "replacing gradients, or write a rank's own part into .grad before backward()."
)


class GradRecord(NamedTuple):
    """What the script has done to one reduced gradient on one rank."""

    checksum: int = 0  # of the gradient as the script left it, before any further pass; 0 if cleared
    in_step: bool = False  # it was reduced in this step
    summed: bool = False  # unlike an average, it must be scaled back before it is reduced again
    edited: bool = False
    replaced: bool = False  # by another tensor
    discarded: bool = False  # it was cleared, or a copy from before the reduction was put back
    added_to: bool = False  # a backward pass followed
    backups: tuple[int, ...] = ()  # the keys of GradState.backups
    moments: tuple[float, ...] = ()  # if measured: its sum, its norm, and how far rounding may move those


class RankReport(NamedTuple):
    records: dict[int, GradRecord]  # by the parameter's index
    passes: int  # backward passes in this step
    passes_since: int  # those after the last reduction
    edited_while_local: bool
    ratios: list[float]  # the least and the greatest factor by which the script has scaled sampled values


class Decision(NamedTuple):
    restore: dict[int, int]  # by the parameter's index: the backup to go back to
    undo: bool = False  # whether that takes back a reduction of passes that do not belong together
    error: tuple[str, str] | None = None
    warning: str = ""


def decide(reports: Sequence[RankReport], undone_before: bool) -> Decision:
    """`undone_before` tells that a reduction in this step has already been taken back."""
    indices = {index for report in reports for index in report.records}
    columns = {i: [report.records.get(i, GradRecord()) for report in reports] for i in sorted(indices)}
    in_step = {i: column for i, column in columns.items() if any(each.in_step for each in column)}
    rows = list(zip(*filter(_differs, in_step.values()), strict=True))  # each rank's records that differ
    discarding = [all(each.discarded for each in row) for row in rows]
    if any(discarding) and not all(discarding):
        restore = {i: _undo_target(column, discarding, undone_before) for i, column in in_step.items()}
        return Decision({}, error=MISPAIRED) if -1 in restore.values() else Decision(restore, undo=True)

    # Where only some ranks have made an edit, it may have put back a copy that no checksum identifies.
    uneven = len({report.passes_since for report in reports}) > 1
    editing = [any(each.edited and (undone_before or (uneven and each.added_to)) for each in r) for r in rows]
    if any(editing) and not all(editing):
        return Decision({}, error=MISPAIRED)

    local = any(report.edited_while_local for report in reports)
    if local and _clipped([ratio for report in reports for ratio in report.ratios]):
        return Decision({}, error=CLIPPED)
    any_pass = any(report.passes for report in reports)
    own = {i: column for i, column in columns.items() if _is_own(column, any_pass, local)}
    kept = [each for column in own.values() for each in column if each.summed and not each.discarded]
    if any(not each.replaced if each.in_step else each.added_to and not each.edited for each in kept):
        return Decision({}, error=OVERWRITTEN)
    warning = _EDITED_WHILE_LOCAL if local else _SUM_REPLACED if any(each.in_step for each in kept) else ""
    return Decision(dict.fromkeys(own, 0), warning=warning)


def _differs(column: list[GradRecord]) -> bool:
    return len({each.checksum for each in column}) > 1


def _close(moments: list[tuple[float, ...]]) -> bool:
    """Clipping rounds differently on ranks with other processors or numbers of threads."""
    if not all(moments):
        return False
    sums, norms, tolerances = zip(*moments, strict=True)
    return max(max(sums) - min(sums), max(norms) - min(norms)) <= min(tolerances)


def _undo_target(column: list[GradRecord], discarding: list[bool], undone_before: bool) -> int:
    """The backup that takes the other ranks to where the discarding ranks have gone, or -1 if none does."""
    keeping = [each for each, gone in zip(column, discarding, strict=True) if each.in_step and not gone]
    values = {each.checksum for each, gone in zip(column, discarding, strict=True) if gone}
    if len(values) == 1 and all(min(values) in each.backups for each in keeping):
        return min(values)
    if undone_before and any(values):  # that may be a copy of the reduction that was taken back
        return -1
    return 0 if all(0 in each.backups for each in keeping) else -1


def _is_own(column: list[GradRecord], any_pass: bool, edited_while_local: bool) -> bool:
    """Whether a gradient that was a sum now holds values that each rank has written for itself."""
    if not any(each.summed for each in column):
        return False
    differs = _differs(column) and not _close([each.moments for each in column])
    if not any(each.in_step for each in column):  # left from the last step, which a pass may add to
        return differs or (not any_pass and any(each.edited for each in column))
    return differs and (not edited_while_local or all(each.discarded for each in column))


def _clipped(ratios: list[float]) -> bool:
    """Whether values have shrunk by different factors, other than by a division by each rank's own count."""
    if not ratios or not 0 < min(ratios) < 0.98 * max(ratios) or max(ratios) > 1:
        return False
    return any(abs(1 / ratio - round(1 / ratio)) * ratio > 1e-6 for ratio in ratios)
