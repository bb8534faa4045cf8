"""Reduces gradients at the end of each backward pass, so that clipping and GradScaler see the average.

It is only an offer. A rank whose peers wait elsewhere, or have left, goes on with local gradients, and
`step` makes up for that.

A pass that one rank runs for itself, for a saliency map say, must not be averaged with the others' training
pass. So ranks compare the Python stacks that called backward. Where those differ, a rank stands back unless
its stack has led to a step before, or else it has come as far through its zero_grad calls as any. If that
settles nothing, the ranks may just be in different branches: they reduce, but can take it back.
"""

import sys
import threading
import weakref
from typing import Any

import torch
from torch.autograd import Variable

from rondel.agreement.notes import Notes
from rondel.runtime.group import Group
from rondel.torch import no_compile
from rondel.torch.gradients import Gradients
from rondel.torch.overlap import Pass

_UNPROVEN_SECONDS = 60

_optimizers: "list[weakref.ref[Gradients]]" = []
_scheduled = -1  # the backward pass at whose end the offer is made
_stack = 0  # of the last backward pass
_proven: set[int] = set()
_clearings = 0
_pass: Pass | None = None


def follow(gradients: Gradients) -> None:
    if gradients.options.op.name in ("Average", "Sum"):  # the others cannot be repeated
        _optimizers[:] = [each for each in _optimizers if each()] + [weakref.ref(gradients)]


def cleared() -> None:
    global _clearings
    _clearings += 1
    _end_pass()


def stepped() -> None:
    global _clearings
    _proven.add(_stack)
    _clearings = 0
    _end_pass()


def start_over(drop_gradients: bool) -> None:
    """At an elastic reset: new workers have no history, and a pass under way belongs to the old job."""
    global _clearings, _pass
    _proven.clear()
    _clearings, _pass = 0, None
    for gradients in filter(None, [reference() for reference in _optimizers]):
        for param, watch in zip(gradients.params, gradients.watches, strict=True):
            watch.spare = None  # an abandoned transfer may still write there
            if drop_gradients:
                param.grad = None
                watch.forget()


def _end_pass() -> None:
    """Also called outside backward, since a pass that raises never reaches its end."""
    global _pass
    ended, _pass = _pass, None
    if ended:
        ended.close()


def on_gradient(param: torch.Tensor) -> None:
    global _pass
    _schedule()
    _pass = _pass or Pass(filter(None, [reference() for reference in _optimizers]))
    _pass.add(param)


def _schedule(*_: Any) -> None:
    global _scheduled
    if (current := torch._C._current_graph_task_id()) != _scheduled:
        _scheduled = current
        Variable._execution_engine.queue_callback(_after_backward)


def _hash_stack() -> int:
    # On a GPU, autograd calls from a thread of its own.
    frame = sys._getframe(1).f_back or sys._current_frames()[threading.main_thread().ident or 0]
    lines = [frame.f_lineno]
    while frame.f_back:
        frame = frame.f_back
        lines.append(frame.f_lineno)
    return hash(tuple(lines))


def _after_backward() -> None:
    global _stack
    if outer := torch._C._current_autograd_node():  # reentrant checkpointing: wait for the enclosing pass
        for node, _ in outer.next_functions:
            if node:
                node.register_prehook(_schedule)
                return
    _stack = _hash_stack()
    by_group: dict[Group, dict[str, Gradients]] = {}
    for reference in _optimizers:
        if (gradients := reference()) and (group := gradients.options.process_set._group) and group.size > 1:
            by_group.setdefault(group, {})[gradients.name] = gradients
    for group, known in by_group.items():
        if due := [name for name, gradients in known.items() if gradients.due()]:
            _offer(group, known, due, _pass or Pass(()))
    _end_pass()


def _offer(group: Group, known: dict[str, Gradients], due: list[str], guesses: Pass) -> None:
    standing = (True, 0) if _stack in _proven else (False, _clearings)
    presence = {name: gradients.presence() for name, gradients in known.items()}
    # A timeline shows gradients in a row of their own, so with one they move in a call of their own.
    outlines = {name: None if group.engine.timeline else known[name].outline() for name in due}
    note = _stack, outlines, standing, presence, guesses.claim(group)

    def reduce(notes: Notes, doubtful: bool = False, agreed: bool = False) -> None:
        _, wanted, _, presences, claims = zip(*notes.values(), strict=True)
        for name in sorted({name for names in wanted for name in names}):
            if all(name in each for each in presences):
                ready = guesses.agreed(known[name], dict(zip(notes, claims, strict=True)))
                known[name].reduce(group, [each[name] for each in presences], doubtful, ready, agreed)

    def perform(notes: Notes) -> Notes | None:
        # The usual case: the members have shown that they are alike, so the data moves within this call.
        if [each[:2] for each in notes.values()] != [note[:2]] * group.size or None in outlines.values():
            return notes
        reduce(notes, agreed=True)
        return None

    while True:
        call = group.call("backward", None, perform, note=note)
        call.optional = True
        if _proven and not standing[0]:  # the others may be waiting for this rank outside rondel
            call.limit = _UNPROVEN_SECONDS
        if not (notes := group.engine.run(call)):
            return
        stacks, _, standings, *_ = zip(*notes.values(), strict=True)
        alike = len(set(stacks)) == 1
        if alike or len(set(standings)) == 1:
            break
        if standing < max(standings):
            return
    reduce(notes, doubtful=not (alike or standing[0]))


no_compile.module(globals())
