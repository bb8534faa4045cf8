"""Reduces gradients at the end of each backward pass, so that clipping and GradScaler see the result.

The reduction is an optional call. A rank whose peers wait elsewhere goes on with local gradients, and `step`
reduces those. `step` also undoes or reports a reduction that has mixed the wrong passes; see grad_check.py.

One rank may run a private pass, such as for a saliency map, while the others run a training pass. So the
ranks compare where their passes stand in the step, and whether a step has followed such a pass before:

- If they agree, or a step has followed on every rank, they reduce. This is the steady state.
- If a pass is new, and its counts show that it is not the others' training pass, it stays local.
- Otherwise they reduce, but keep backups. The ranks whose pass is most likely private return first. The
  others wait in `backward()` until those have moved on, and undo the reduction if those have discarded it.

On NCCL a pass also opens with an offer, after which its buckets travel (nccl_buckets.py). In a regular loop
that is the step's only agreement (steady.py).
"""

import weakref
from collections import Counter
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from rondel.agreement.notes import Notes, distinct, listed, mapped
from rondel.compat import autograd
from rondel.runtime.group import Group
from rondel.runtime.lines import user_line
from rondel.torch import nccl_buckets, no_compile, overlap
from rondel.torch.grad_state import GradState
from rondel.torch.gradients import Gradients

_PATIENCE_SECONDS = 60  # for a wait that peers may never end, since they wait for this rank outside rondel
_NEW, _KNOWN_SITE, _KNOWN = range(3)  # how much of a pass's position has led to a step before

_hooks: "list[weakref.ref[BackwardHook]]" = []
_stepped_sites: set[int] = set()
_scheduled = -1  # the backward pass at whose end `_after_backward` will run


class _Offer(NamedTuple):
    """A rank's note in the call at the end of a pass."""

    known: int
    counts: tuple[int, bool]  # zero_grad calls since the last step, and whether the pass found no gradient
    site: int
    patchy: bool  # see Gradients.patchy; such passes may not be one step's, so the reduction keeps backups
    waiting: bool  # whether the rank has its result, and only waits for those that returned first
    # The rest is by optimizer. Presences include those that are not due here, since they may be elsewhere.
    outlines: dict[str, int | None]
    digests: dict[str, int]
    presences: dict[str, bytes]
    claims: dict[str, overlap.Claim]
    skipped: dict[str, int]  # how many agreements, if any
    opening: tuple[Any, ...] | None = None  # if the pass only begins: an Opening

    @property
    def standing(self) -> tuple[int, tuple[int, bool]]:
        """The lower it is, the more likely the pass is private."""
        return self.known, self.counts


class BackwardHook:
    """Follows the backward passes that reach one optimizer's parameters."""

    def __init__(self, gradients: Gradients) -> None:
        self.gradients = gradients
        self.running = False  # whether a pass is under way
        self.buckets: overlap.Buckets | nccl_buckets.Buckets | None = None
        self.plan = nccl_buckets.Plan(gradients)
        self.clearings = 0
        self.counts, self.site = (0, True), 0  # the position of the last pass
        self.stepped: set[tuple[tuple[int, bool], int]] = set()  # the positions that have led to a step
        if gradients.options.op.name in ("Average", "Sum"):  # the others cannot be repeated
            gradients.listen(self)
            _hooks[:] = [*(each for each in _hooks if each()), weakref.ref(self)]

    def on_gradient(self, param: Tensor, state: GradState) -> None:
        if autograd.graph_task_id() != _scheduled:
            _schedule()
        if not self.running:
            self.running = True
            self.counts = self.clearings, self.gradients.begin_pass(param, state)
            opening = self.plan.opening() if param.is_cuda else None
            self.buckets = self._open(opening) if opening else overlap.start(self.gradients)
        if self.buckets:
            self.buckets.add(param, state)

    def _open(self, opening: nccl_buckets.Opening) -> nccl_buckets.Buckets | None:
        """There are buckets if all members open a pass. Any that is ending one makes its offer again."""
        if not (group := self.gradients.options.process_set._group) or group.size == 1:
            return None
        own = _Offer(
            _NEW, self.counts, autograd.main_thread_site(), False, False, {}, {}, {}, {}, {}, tuple(opening)
        )
        call = group.call("backward", None, note=tuple(own))
        call.optional, call.limit = True, _PATIENCE_SECONDS
        if not (notes := group.engine.run(call)) or len(notes) < group.size:
            return None
        everyone = [*map(_Offer._make, distinct(notes))]
        openings = [nccl_buckets.Opening(*each.opening) for each in everyone if each.opening]
        alike = len({(each.counts, each.site) for each in everyone}) == 1
        return self.plan.open(group, openings, alike) if len(openings) == len(everyone) else None

    def reduce_alone(self, group: Group) -> bool:
        """End a pass with no agreement, if that at its start is enough."""
        buckets, gradients = self.buckets, self.gradients
        if not (
            isinstance(buckets, nccl_buckets.Buckets) and (found := buckets.alone()) and gradients.fresh()
        ):
            return False
        gradients.reduce(group, [found[0]] * group.size, deliver=found[1])
        gradients.steady.skip_pass()
        return True

    @no_compile.function
    def on_zero_grad(self) -> None:
        self.end_pass()
        self.clearings += 1
        self.gradients.clear()

    @no_compile.function
    def on_synchronize(self) -> None:
        self.end_pass()
        # The step's first pass, which found no gradient, counts too.
        self.stepped |= {(self.counts, self.site), ((self.counts[0], True), self.site)}
        _stepped_sites.add(self.site)
        self.clearings = 0

    def end_pass(self) -> None:
        """Also called outside backward, since a pass that raises never reaches its end."""
        buckets, self.buckets, self.running = self.buckets, None, False
        if buckets:
            buckets.close()

    def known(self) -> int:
        if (self.counts, self.site) in self.stepped:
            return _KNOWN
        return _KNOWN_SITE if self.site in _stepped_sites else _NEW


def start_over(drop_gradients: bool) -> None:
    """At an elastic reset: new workers have no history, and a pass under way belongs to the old job."""
    _stepped_sites.clear()
    nccl_buckets.forget_passes()
    for hook in filter(None, [reference() for reference in _hooks]):
        hook.stepped, hook.running, hook.buckets, hook.clearings = set(), False, None, 0
        hook.plan = nccl_buckets.Plan(hook.gradients)
        hook.gradients.start_over(drop_gradients)


def _schedule(*_: Any) -> None:
    global _scheduled
    if (current := autograd.graph_task_id()) != _scheduled:
        _scheduled = current
        autograd.queue_callback(_after_backward)


def _after_backward() -> None:
    if outer := autograd.enclosing_node():  # reentrant checkpointing: wait for the end of the outer pass
        for node, _ in outer.next_functions:
            if node:
                node.register_prehook(_schedule)
                return
    caller, site = autograd.backward_call_site()
    line = user_line(caller)
    by_group: dict[Group | None, dict[str, BackwardHook]] = {}
    for hook in filter(None, [reference() for reference in _hooks]):
        by_group.setdefault(hook.gradients.options.process_set._group, {})[hook.gradients.name] = hook
    for group, hooks in by_group.items():
        reached = [hook for hook in hooks.values() if hook.running]
        for hook in reached:
            hook.site = site
        if group and group.size > 1:
            due = [hook for hook in reached if hook.gradients.due()]
            if due := [hook for hook in due if not hook.reduce_alone(group)]:
                _negotiate(group, hooks, due)
        for hook in reached:
            hook.gradients.end_pass(line)
            hook.end_pass()


def _negotiate(group: Group, hooks: dict[str, BackwardHook], due: list[BackwardHook]) -> None:
    """Meet the other ranks until this one may leave backward. All reach the same conclusions."""
    waiting = False
    while offers := _meet(group, hooks, due, waiting):
        own, everyone = offers[group.engine.rank], [*distinct(offers)]
        if any(each.opening for each in everyone):
            continue
        if any(len({each.skipped.get(name) for each in everyone}) > 1 for name in _wanted(hooks, everyone)):
            return  # the ranks are in different steps, and `step` says so
        if private := [each for each in everyone if _is_private(each, everyone)]:
            if own in private:
                return
            continue
        confirming = any(each.waiting for each in everyone)  # others have come back with another pass
        decisions = {
            hook: hook.gradients.compare(group, in_backward=True)
            for name, hook in _wanted(hooks, everyone).items()
            if len({each.digests.get(name) for each in everyone}) > 1
        }
        undo = any(each.undo for each in decisions.values())
        if any(each.error for each in decisions.values()) or (undo and not confirming):
            return  # `step` undoes or raises, unless the script has put a copy back by then
        for hook, decision in decisions.items():
            if decision.undo or not confirming:
                hook.end_pass()  # its buckets hold gradients that are about to change
                hook.gradients.apply(decision)
        if confirming:
            if waiting and not undo:
                return
            waiting = False
            continue
        _reduce(group, hooks, offers, agreed=False)
        if not (waiting := _in_doubt(everyone) and not _likeliest_private(own, offers)):
            return


def _meet(
    group: Group, hooks: dict[str, BackwardHook], due: list[BackwardHook], waiting: bool
) -> Notes | None:
    """Every rank's offer. None if a peer waits elsewhere, or if the gradients moved within the call."""
    own = _Offer(
        max([hook.known() for hook in due]),
        max([hook.counts for hook in due]),
        due[0].site,
        any([hook.gradients.patchy() for hook in due]),
        waiting,
        {hook.gradients.name: hook.gradients.outline() for hook in due},
        {hook.gradients.name: hook.gradients.digest() for hook in due},
        {name: hook.gradients.presence() for name, hook in hooks.items()},
        {name: hook.buckets.claim() for name, hook in hooks.items() if hook.buckets},
        {name: count for name, hook in hooks.items() if (count := hook.gradients.steady.skipped)},
    )

    def perform(notes: Notes) -> Notes | None:
        offers = mapped(_Offer._make, notes)
        alike = all([note[:7] == own[:7] for note in distinct(notes)])  # up to the digests
        if waiting or not alike or len(notes) < group.size or None in own.outlines.values():
            for hook in hooks.values():
                if hook.buckets:
                    hook.buckets.wait()  # here, where a peer that stalls is reported
            return offers
        _reduce(group, hooks, offers, agreed=True)
        return None

    call = group.call("backward", None, perform, note=tuple(own))
    call.optional = True
    if waiting or (own.known == _NEW and _stepped_sites):
        call.limit = _PATIENCE_SECONDS
    return group.engine.run(call)


def _reduce(group: Group, hooks: dict[str, BackwardHook], offers: Notes, agreed: bool) -> None:
    everyone = [*distinct(offers)]
    doubt, patchy = not agreed and _in_doubt(everyone), any([each.patchy for each in everyone])
    for name, hook in _wanted(hooks, everyone).items():
        deliver = hook.buckets.agreed(mapped(partial(_claim, name), offers)) if hook.buckets else None
        # Before the first step no position is known. A GPU has no memory to spare for that doubt.
        backup = doubt or ((patchy or not hook.stepped) and hook.gradients.params[0].is_cpu)
        presences = listed(mapped(partial(_presence, name), offers))
        hook.gradients.reduce(group, presences, backup, doubt and not hook.counts[1], deliver, agreed)


def _claim(name: str, offer: _Offer) -> overlap.Claim | None:
    return offer.claims.get(name)


def _presence(name: str, offer: _Offer) -> bytes:
    return offer.presences[name]


def _wanted(hooks: dict[str, BackwardHook], offers: list[_Offer]) -> dict[str, BackwardHook]:
    """The optimizers that are due on any rank, and that all have."""
    names = sorted({name for each in offers for name in each.outlines})
    return {name: hooks[name] for name in names if all([name in each.presences for each in offers])}


def _in_doubt(offers: list[_Offer]) -> bool:
    return len({(each.standing, each.site) for each in offers}) > 1 and any(
        each.known != _KNOWN for each in offers
    )


def _likeliest_private(own: _Offer, offers: Notes) -> bool:
    """Of passes with the same standing, that is the one whose line the fewest ranks share."""
    ranks = Counter((each.standing, each.site) for each in listed(offers))
    return (own.standing, ranks[own.standing, own.site]) == min((key[0], n) for key, n in ranks.items())


def _is_private(own: _Offer, offers: list[_Offer]) -> bool:
    """Whether a new pass is behind another rank's, or follows other calls than another rank's known pass."""
    return (own.known == _NEW and not own.waiting) and any(
        other.counts > own.counts
        or (other.known and (other.counts, other.digests) != (own.counts, own.digests))
        for other in offers
        if other.site != own.site
    )


no_compile.module(globals())
