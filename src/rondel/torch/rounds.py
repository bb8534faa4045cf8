"""The rounds of a LocalStepsOptimizer: what the hosts exchange, when, and how they merge it.

The anchors are the weights that all ranks had at the last merge. At the end of a round each rank notes its
weights as sent. Their distances from the anchors are averaged, and are the outer optimizer's gradient.

With overlap, one fragment of the tensors starts after each of the next steps, and a host's progress in those
steps is added to the new anchors. Calls run one at a time, so a host's own averaging would wait for a whole
exchange that started at once. A call changes nothing until the merge, and can be made again after a rollback.
"""

import copy
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from rondel.agreement.events import MOST_TENSORS
from rondel.agreement.notes import distinct
from rondel.errors import HorovodInternalError, MismatchError
from rondel.runtime import collectives, int8, job, layouts, objects
from rondel.runtime.call import Call
from rondel.runtime.group import Group
from rondel.runtime.reductions import Op
from rondel.torch.compression import Compression
from rondel.transport.packing import raw

_VERSION = 1
_AVERAGE = Op("Average")


class _Transfer(NamedTuple):
    call: Call
    anchors: list[Tensor]
    changes: Callable[[], Iterable[Tensor]]  # their average changes, once the call is done


class Rounds:
    def __init__(
        self,
        steps: int,
        overlap: int,
        compression: Any,
        outer: Callable[[list[Tensor]], Optimizer],
        model: torch.nn.Module | None,
    ) -> None:
        self._steps, self._overlap, self._compression = steps, overlap, compression
        self._make_outer, self._model = outer, model
        self._feedback = int8.Feedback()
        self._count = 0  # of the steps in this round
        self._anchors: dict[Tensor, Tensor] = {}  # by parameter
        self._outer: Optimizer | None = None
        self._sent: dict[Tensor, Tensor] = {}  # from the end of a round until its merge
        self._transfers: dict[int, list[_Transfer]] = {}  # by fragment
        self._last_group: Group | None = None

    def _group(self) -> Group:
        if not (joined := job.current):
            raise HorovodInternalError("rondel has been shut down, so this optimizer cannot step.")
        if not self._last_group or self._last_group.engine is not joined.engine:
            everyone = tuple(range(joined.size))  # their connections serve these calls too
            self._last_group = Group(joined.engine, joined.routes, everyone, "rounds", owner=everyone)
            self._transfers = {}
        return self._last_group

    def _agree(self, what: str, note: Any, **options: Any) -> list[Any]:
        """The ranks' different notes."""
        group = self._group()
        notes = group.engine.run(group.call(what, None, options=options, note=note))
        if len(notes) < group.size:
            raise MismatchError("LocalStepsOptimizer needs every rank in each round, so none may join().")
        return [*distinct(notes)]

    @torch.no_grad()
    def follow(self, params: list[Tensor]) -> None:
        """Anchor at rank 0's values the parameters that are new, or were set between two rounds."""
        if self._anchors and not self._count and not self._sent:
            loaded = self._anywhere(self._agree("start of a round", self._changed()))
            objects.broadcast_tensors(self._group(), enumerate(loaded))
            for param in loaded:
                self._anchors[param].copy_(param)
        if new := [param for param in params if param not in self._anchors]:
            found = self._agree("first local step", _checksums(new), parameters=len(new))
            objects.broadcast_tensors(self._group(), enumerate(_differing(new, found)))
            self._anchor(new, new)

    def _changed(self) -> bytes:
        return bytes([not param.equal(anchor.to(param.dtype)) for param, anchor in self._anchors.items()])

    def _anywhere(self, changed: Sequence[bytes]) -> list[Tensor]:
        """The parameters that have left their anchors on any rank."""
        return [param for param, *flags in zip(self._anchors, *changed, strict=True) if any(flags)]

    @torch.inference_mode(False)
    def _anchor(self, params: list[Tensor], values: Sequence[Tensor]) -> None:
        anchors = [
            torch.empty_like(param, dtype=torch.promote_types(param.dtype, torch.float32)).copy_(value.data)
            for param, value in zip(params, values, strict=True)
        ]
        self._anchors.update(zip(params, anchors, strict=True))
        if self._outer:
            self._outer.add_param_group({"params": anchors})
        else:
            self._outer = self._make_outer(anchors)
            if not isinstance(self._outer, Optimizer):
                raise ValueError(f"outer must return an optimizer, not {self._outer!r:.60}.")

    @torch.no_grad()
    def count_step(self) -> None:
        self._count += 1
        if self._count >= self._steps:
            self._end_round()
        if self._sent and self._count < self._overlap:
            self._transfers[self._count] = self._start(self._count)
        else:
            self._merge()

    @torch.no_grad()
    def synchronize(self) -> None:
        self._end_round()
        self._merge()

    def _end_round(self) -> None:
        self._merge()
        buffers = _buffers(self._model) if self._model else []
        options = {"steps": self._count, "overlap": self._overlap, "buffers": len(buffers)}
        notes = self._agree("round", (self._changed(), _checksums(buffers)), **options)
        changed, checksums = zip(*notes, strict=True)
        # Frozen weights and constant buffers need not travel, and so keep their bits.
        self._share(_differing(buffers, checksums))
        params = self._anywhere(changed)
        self._sent = {param: param.data.clone() if self._overlap else param.data for param in params}
        self._count = 0

    def _share(self, buffers: list[Tensor]) -> None:
        """Floats are averaged exactly. The rest, such as counters, become rank 0's."""
        group = self._group()
        for batch in _batches([buffer for buffer in buffers if _is_float(buffer)]):
            group.engine.run(collectives.allreduce_in_place(group, None, batch, _AVERAGE))
        objects.broadcast_tensors(group, enumerate([buffer for buffer in buffers if not _is_float(buffer)]))

    def _start(self, fragment: int) -> list[_Transfer]:
        total, before, params = sum([param.numel() for param in self._sent]), 0, []
        for param in self._sent:
            if before * max(1, self._overlap) // total == fragment:
                params.append(param)
            before += param.numel()
        return [self._submit(batch) for batch in _batches(params)]

    def _submit(self, params: list[Tensor]) -> _Transfer:
        group, anchors = self._group(), [self._anchors[param] for param in params]
        changes = [anchor - self._sent[param] for param, anchor in zip(params, anchors, strict=True)]
        compression = self._compression if int8.crosses_hosts(group) else Compression.none
        if compression is Compression.int8:
            call = self._feedback.allreduce(group, None, params, changes, changes, _AVERAGE)
            return _Transfer(group.engine.submit(call), anchors, lambda: changes)
        packed, contexts = zip(*map(compression.compress, changes), strict=True)
        call = collectives.allreduce(group, None, packed, packed, _AVERAGE)
        return _Transfer(
            group.engine.submit(call), anchors, lambda: map(compression.decompress, packed, contexts)
        )

    def _merge(self) -> None:
        if not (self._sent and self._outer):
            return
        engine = self._group().engine
        # A rank that has loaded a state, or is in a new job, has lost the transfers that were under way.
        held = self._agree("merge", [*self._transfers]) if self._overlap else [[]]
        transfers = []
        for fragment in range(max(1, self._overlap)):
            intact = all([fragment in each for each in held])
            transfers += self._transfers[fragment] if intact else self._start(fragment)
        for transfer in transfers:
            engine.wait(transfer.call)
            for anchor, change in zip(transfer.anchors, transfer.changes(), strict=True):
                anchor.grad = change
        self._feedback.keep([*self._sent])
        with torch.inference_mode(False):
            self._outer.step()
        self._outer.zero_grad()
        for param, sent in self._sent.items():
            anchor = self._anchors[param]
            param.copy_(anchor + (param - sent) if self._count else anchor)
        self._sent, self._transfers = {}, {}

    def state_dict(self) -> dict[str, Any]:
        params = [*self._anchors]
        return {
            "version": _VERSION,
            "count": self._count,
            "anchors": [*self._anchors.values()],
            "outer": self._outer.state_dict() if self._outer else None,
            "sent": {index: self._sent[param] for index, param in enumerate(params) if param in self._sent},
            "int8": self._feedback.state_dict(params),
        }

    @torch.inference_mode(False)
    def load_state_dict(self, params: list[Tensor], state: dict[str, Any] | None) -> None:
        if state and state["version"] > _VERSION:
            raise ValueError(
                "this LocalStepsOptimizer state is from a later release of rondel. Upgrade to load it."
            )
        anchors = state["anchors"] if state else []
        if [anchor.shape for anchor in anchors] != [param.shape for param in params[: len(anchors)]]:
            raise ValueError("this LocalStepsOptimizer state is of another model: the shapes do not match.")
        self._feedback.load_state_dict(params, state["int8"] if state else None)
        self._count, self._anchors, self._outer, self._sent, self._transfers = 0, {}, None, {}, {}
        if not (state and anchors):
            return
        for group in state["outer"]["param_groups"]:
            self._anchor(
                [params[index] for index in group["params"]], [anchors[index] for index in group["params"]]
            )
        assert self._outer
        self._outer.load_state_dict(copy.deepcopy(state["outer"]))
        self._sent = {
            params[index]: sent.to(params[index], copy=True) for index, sent in state["sent"].items()
        }
        self._count = state["count"]


def _buffers(model: torch.nn.Module) -> list[Tensor]:
    """Without those that are not persistent, since a cache may differ in shape between ranks."""
    saved = model.state_dict().keys()
    return [buffer for name, buffer in model.named_buffers() if name in saved and not buffer.is_sparse]


def _is_float(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _checksums(tensors: list[Tensor]) -> list[int]:
    return [zlib.crc32(raw(layouts.plain(tensor.data.cpu())).numpy().data) for tensor in tensors]


def _differing(tensors: list[Tensor], checksums: Sequence[list[int]]) -> list[Tensor]:
    return [tensor for tensor, *found in zip(tensors, *checksums, strict=True) if len(set(found)) > 1]


def _batches(tensors: list[Tensor]) -> Iterator[list[Tensor]]:
    for device in dict.fromkeys([tensor.device for tensor in tensors]):
        alike = [tensor for tensor in tensors if tensor.device == device]
        for start in range(0, len(alike), MOST_TENSORS):
            yield alike[start : start + MOST_TENSORS]
