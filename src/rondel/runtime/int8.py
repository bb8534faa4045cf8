"""Sums whose floats cross hosts in 8 bits, and the feedback of their rounding errors."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rondel.agreement.notes import Notes
from rondel.bootstrap import placement
from rondel.compat.serialization import add_all, copy_all, multiply_all
from rondel.runtime import layouts, reductions
from rondel.runtime.call import Call
from rondel.runtime.group import Group
from rondel.runtime.reductions import Op
from rondel.transport import int8
from rondel.transport.interface import Reduction
from rondel.transport.pair import Pair

_VERSION = 1


class _Rounding(NamedTuple):
    errors: list[Tensor]  # what this rank has left out of each sum
    finite: Tensor  # whether all sums are; the same on all ranks


def _real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor.data.resolve_conj()) if tensor.is_complex() else tensor.data


def _hosts(group: Group) -> list[list[int]]:
    if group.size == len(group.engine.hosts):
        return group.routes.hosts
    members = set(group.members)
    return [found for host in group.routes.hosts if (found := [rank for rank in host if rank in members])]


def crosses_hosts(group: Group) -> bool:
    return len(_hosts(group)) > 1


def check(op: Op) -> None:
    if op.name not in ("Average", "Sum"):
        raise ValueError(f"Compression.int8 needs op=hvd.Average or op=hvd.Sum, not {op.name}.")


@torch.inference_mode(False)  # the errors go into state dicts
def _joined(sources: Sequence[Tensor], carried: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
    """Their sums in whole blocks of float32, and each one's place there, which its rounding errors take."""
    reals = [*map(_real, sources)]
    values = reals[0].new_zeros((sum(map(int8.block_count, reals)), int8.BLOCK), dtype=torch.float32)
    copy_all(places := int8.places(values, reals), reals)
    if carried:
        add_all(places, list(carried))
    return values, places


def _decode(rows: Tensor, targets: Sequence[Tensor], how: Reduction) -> Tensor:
    """Returns whether the sums are finite."""
    int8.decode(rows, how.prescale * how.postscale / how.divisor, [*map(_real, targets)])
    return int8.scales(rows).amax().isfinite() if rows.numel() else rows.new_ones((), dtype=torch.bool)


def allreduce(
    group: Group,
    name: str | None,
    sources: Sequence[Tensor],
    targets: Sequence[Tensor],
    op: Op,
    carried: Sequence[Tensor] = (),
) -> Call:
    """For floats on one device, in a group that `crosses_hosts`. The `carried` errors are added to them."""
    options, described = {**op.options(), "compression": "int8"}, tuple(map(layouts.describe, sources))
    reductions.check(op, sources)
    connect = partial(group.routes.find, device=sources[0].device, owner=group.owner)

    @torch.inference_mode()
    def perform(_: Notes) -> _Rounding:
        values, errors = _joined(sources, carried)
        rows = int8.exchange(values, _hosts(group), group.engine.rank, connect)
        return _Rounding(errors, _decode(rows, targets, op.reduction(group.size)))

    return group.call("allreduce", name, perform, options, described)


class Feedback:
    """This rank's rounding errors, by parameter. Each goes into its parameter's next sum."""

    def __init__(self) -> None:
        self._errors: dict[Tensor, Tensor] = {}
        self._kept: set[Tensor] = set()  # the parameters of the last `keep`
        self._pending: dict[Tensor, tuple[Tensor, Tensor]] = {}  # the latest error, and its call's `finite`

    def allreduce(
        self,
        group: Group,
        name: str | None,
        params: Sequence[Tensor],
        sources: Sequence[Tensor],
        targets: Sequence[Tensor],
        op: Op,
    ) -> Call:
        """The errors stay as they are until `keep`, so the result may be discarded."""
        call = allreduce(group, name, sources, targets, op, [*map(self._error, params)])
        move = call.perform

        def perform(notes: Notes) -> Sequence[Tensor]:
            self._note(params, move(notes))
            return targets

        call.perform = perform
        return call

    def _note(self, params: Sequence[Tensor], rounding: _Rounding) -> None:
        self._pending.update(
            zip(params, [(error, rounding.finite) for error in rounding.errors], strict=True)
        )

    @torch.inference_mode(False)
    def keep(self, params: Sequence[Tensor]) -> None:
        """The latest sums of these parameters are a step's gradients, so carry their errors on.

        Those of a step with an overflow are dropped: GradScaler skips it, and they may be huge.
        """
        pending, self._pending = self._pending, {}
        if not (params := [param for param in params if param in pending]):
            return
        for param in self._kept.difference(params):  # its errors are a view, which holds a whole bucket
            self._errors[param] = self._errors[param].clone()
        self._kept = set(params)
        for device in {param.device for param in params}:
            used = [param for param in params if param.device == device]
            errors, flags = zip(*[pending[param] for param in used], strict=True)
            self._errors.update(zip(used, errors, strict=True))
            finite = torch.stack([*set(flags)]).all()
            if not (finite.is_cpu and finite):  # to ask a GPU would make the host wait
                multiply_all(errors, finite)
            for tensor in {*errors, *flags} if finite.is_cuda else ():  # made on rondel's own stream
                tensor.record_stream(torch.cuda.current_stream(device))

    def _error(self, param: Tensor) -> Tensor:
        error = self._errors.get(param)
        if error is None or error.device != param.device or error.shape[: param.dim()] != param.shape:
            with torch.inference_mode(False):
                like = _real(param)
                error = self._errors[param] = like.new_zeros(like.shape, dtype=torch.float32)
        return error

    def state_dict(self, params: Sequence[Tensor]) -> dict[str, Any]:
        errors = {index: self._errors[param] for index, param in enumerate(params) if param in self._errors}
        return {"version": _VERSION, "rank": placement.find().rank, "errors": errors}

    @torch.inference_mode(False)
    def load_state_dict(self, params: Sequence[Tensor], state: dict[str, Any] | None) -> None:
        """Another rank's errors would count twice, so this rank then keeps its own. None clears them."""
        if state and state["version"] > _VERSION:
            raise ValueError("this int8 state is from a later release of rondel. Upgrade to load it.")
        if state and state["rank"] != placement.find().rank:
            return
        errors = {}
        for index, error in state["errors"].items() if state else ():
            if index >= len(params) or error.shape != _real(params[index]).shape:
                raise ValueError(f"this int8 state is of another model: parameter {index} does not match.")
            errors[params[index]] = error.to(params[index].device, copy=True)
        self._errors, self._kept, self._pending = errors, set(), {}


class Swap:
    """`Feedback.allreduce` between two ranks, with the same result. It travels while the caller computes."""

    @torch.inference_mode()
    def __init__(
        self, feedback: Feedback, pair: Pair, me: int, params: Sequence[Tensor], sources: Sequence[Tensor]
    ) -> None:
        values, self._errors = _joined(sources, [*map(feedback._error, params)])
        self._rows, self._note = int8.room(values, 2, len(values)), partial(feedback._note, params)
        int8.encode_(values, self._rows[me])
        self.wait = self.close = pair.start_swap(self._rows[me].view(-1), self._rows[1 - me].view(-1))

    @torch.inference_mode()
    def finish(self, _: Sequence[Tensor], targets: Sequence[Tensor], how: Reduction) -> None:
        self.wait()
        self._note(_Rounding(self._errors, _decode(self._rows, targets, how)))
