"""The transport between hosts: shared memory inside each host, and an existing engine's links between them.

Data moves in rounds of bounded size. A round is started before the one before it is finished, so the copying
and the shared-memory work of one overlap with the other's time on the network. Where a rank is the only
member on its host, or shares no memory, the inner tier falls away.
"""

import math
import operator
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

from rondel.transport import packing
from rondel.transport.interface import Finish, Link, Reduction, Transport
from rondel.transport.packing import flat, raw

ROUND_BYTES = 4 << 20
_MOST_LANES = 8
_LANE_BYTES = 256 << 10  # less than this is not worth a connection of its own
_LEAST_PIECE = 64 << 10  # of each member in a round, however many they are


class Tiers:
    def __init__(
        self,
        hosts: list[list[int]],
        me: int,
        inner: Transport | None,
        connect: Callable[[tuple[int, ...]], Link],
        round_bytes: int = ROUND_BYTES,
    ) -> None:
        """`hosts` lists the members on each host, and `inner` joins those on this one, if they are several.

        `connect` is collective among the members that it is given.
        """
        self._hosts, self._me, self._inner, self._connect = hosts, me, inner, connect
        self._host = next(index for index, host in enumerate(hosts) if me in host)
        self._local = hosts[self._host]
        self._local_rank = self._local.index(me)
        self._order = [member for host in hosts for member in host]
        self._lanes = min(_MOST_LANES, *map(len, hosts))
        self._round_bytes = round_bytes
        self._piece_bytes = max(min(_LEAST_PIECE, round_bytes), round_bytes // len(self._order))
        self._links: dict[tuple[int, ...], Link] = {}

    def _link(self, members: tuple[int, ...]) -> Link:
        if members not in self._links:
            self._links[members] = self._connect(members)
        return self._links[members]

    def _lane(self) -> Link:
        """Among the members that have this local rank on their hosts."""
        return self._link(tuple([host[self._local_rank] for host in self._hosts]))

    def _run(self, rounds: Iterable[Finish], at_once: bool = False) -> None:
        try:
            with torch.inference_mode():
                running: Finish = _nothing
                for started in [*rounds] if at_once else rounds:
                    running()
                    running = started
                running()
        except BaseException:
            for link in self._links.values():
                link.close()
            raise

    def _by_host(self, sizes: Sequence[int]) -> list[int]:
        return [sum([sizes[member] for member in host]) for host in self._hosts]

    def _steps(self, tensors: Sequence[Tensor], longest: int, itemsize: int = 1) -> Iterable[list[Tensor]]:
        step = max(1, self._piece_bytes // itemsize)
        return ([tensor[at : at + step] for tensor in tensors] for at in range(0, longest, step))

    def allreduce(self, sources: Sequence[Tensor], targets: Sequence[Tensor], how: Reduction) -> None:
        dtype = sources[0].dtype
        most = self._round_bytes * self._lanes // packing.wide(dtype, how).itemsize
        arrays = [*map(flat, sources)]
        in_place = all(map(operator.is_, sources, targets))
        batches = packing.batches(arrays, arrays if in_place else [*map(flat, targets)], most)
        if dtype.itemsize > 2 or sum([source.nbytes for source in sources]) < _LEAST_PIECE:
            short = sum([array.numel() for array in arrays]) <= 2 * most  # so it needs no more memory
            return self._run((self._reduce(*batch, how) for batch in batches), at_once=short)
        for pieces, places in batches:  # in two halves, so that only sums in progress have to travel wide
            array = packing.join(pieces)
            result = places[0] if len(places) == 1 else array
            parts = result.tensor_split(len(self._order))
            self.reducescatter(array.tensor_split(len(parts)), parts[self._me], how)
            self.allgather(parts[self._me], parts)
            with torch.inference_mode():
                packing.spread(result, places)

    @torch.inference_mode()
    def allreduce_rounded(self, sources: Sequence[Tensor], targets: Sequence[Tensor], how: Reduction) -> None:
        """A sum of 16-bit floats in which each host's own is rounded to 16 bits, and so travels in them."""
        if (most := max(map(len, self._hosts))) == 1:
            return self.allreduce(sources, targets, how)
        scale = 1 << (most - 1).bit_length()  # so that a host's sum cannot overflow; a power of two is exact
        first = Reduction("sum", how.prescale, 1 / scale)
        second = Reduction("sum", 1, how.postscale * scale, how.divisor)
        across = Tiers([[host] for host in range(len(self._hosts))], self._host, None, lambda _: self._lane())
        arrays, results = [*map(flat, sources)], [*map(flat, targets)]
        for pieces, places in packing.batches(arrays, results, self._round_bytes * self._lanes):
            array = packing.join(pieces)
            total = places[0] if len(places) == 1 else array
            lanes = max(1, min(self._lanes, total.nbytes // _LANE_BYTES))
            mine = self._slices(total, lanes)[self._local_rank]
            if self._inner:
                self._inner.reducescatter(self._slices(array, lanes), mine, first)
            else:
                torch.mul(array, how.prescale / scale, out=mine)
            if self._local_rank < lanes:
                across.allreduce([mine], [mine], second)
            if self._inner:
                self._inner.allgather(mine, self._slices(total, lanes))
            packing.spread(total, places)

    def _reduce(self, sources: list[Tensor], targets: list[Tensor], how: Reduction) -> Finish:
        """Each lane takes one slice: reduces it within the host, then between hosts, and hands it round."""
        array, dtype, first = packing.join(sources), sources[0].dtype, Reduction(how.op)
        if how.op == "sum" and how.prescale == 1 and dtype in (torch.float32, torch.float64):
            total = targets[0] if len(targets) == 1 else array
            if math.frexp(factor := how.postscale / how.divisor)[0] == 0.5 and factor < 1:
                # A power of two is exact, and free on the way in.
                first, how = Reduction("sum", factor), first
        elif packing.exact(dtype, how):
            total = targets[0] if len(targets) == 1 else array
            if dtype.itemsize < 4:  # engines lack some narrow types, and Open MPI's sums of them saturate
                array = total = array.int()
        else:
            array = total = packing.encode(array, how)
        lanes = max(1, min(self._lanes, total.nbytes // _LANE_BYTES))
        mine = total
        if self._inner:
            mine = self._slices(total, lanes)[self._local_rank]
            self._inner.reducescatter(self._slices(array, lanes), mine, first)
        elif first.prescale != 1:
            torch.mul(array, first.prescale, out=total)
        elif array.data_ptr() != total.data_ptr():
            total.copy_(array)
        wait = self._lane().reduce(mine, how.op) if self._local_rank < lanes else _nothing

        def finish() -> None:
            wait()
            done = packing.decode_(mine, how, dtype)
            if self._inner:
                self._inner.allgather(done, self._slices(total, lanes))
            packing.spread(total if total.dtype == done.dtype else total.view(done.dtype), targets)

        return finish

    def _slices(self, array: Tensor, lanes: int) -> list[Tensor]:
        return [*array.tensor_split(lanes), *[array[:0]] * (len(self._local) - lanes)]

    def reducescatter(self, sources: Sequence[Tensor], target: Tensor, how: Reduction) -> None:
        longest = max([source.numel() for source in sources])
        itemsize = packing.wide(target.dtype, how).itemsize
        steps = self._steps([*map(flat, sources), flat(target)], longest, itemsize)
        self._run(self._scatter(pieces[:-1], pieces[-1], how) for pieces in steps)

    def _scatter(self, sources: list[Tensor], target: Tensor, how: Reduction) -> Finish:
        """Each host's first member gets its host's sums, and sends every other host's share there."""
        array, sizes = packing.join([sources[member] for member in self._order]), [*map(len, sources)]
        tiered = len(self._hosts) < len(self._order)
        if tiered:
            array = packing.encode(array, how)
        if self._inner:
            slices = self._slices(array, 1)
            self._inner.reducescatter(slices, slices[self._local_rank], Reduction(how.op))
        shares = self._by_host(sizes)
        share, wait = shares[self._host], _nothing
        rows = array.new_empty(1 if self._local_rank else len(shares), share)
        if not self._local_rank:
            sent = [size * array.itemsize for size in shares]
            wait = self._lane().exchange(raw(array), sent, raw(rows), [sent[self._host]] * len(sent))

        def finish() -> None:
            wait()
            if self._local_rank:
                total = rows.new_empty(share, dtype=packing.wide(target.dtype, how))
            else:
                ready = tiered or packing.exact(target.dtype, how)
                total = packing.fold(rows if ready else packing.encode(rows, how), how.op)
                total = packing.decode_(total, how, target.dtype)
            if self._inner:
                self._inner.broadcast([total], 0)
            target.copy_(total.split_with_sizes([sizes[member] for member in self._local])[self._local_rank])

        return finish

    def broadcast(self, tensors: Sequence[Tensor], root: int) -> None:
        arrays = [*map(raw, tensors)]
        self._run(
            self._broadcast(part, root) for part, _ in packing.batches(arrays, arrays, self._round_bytes)
        )

    def _broadcast(self, pieces: list[Tensor], root: int) -> Finish:
        array, near = packing.join(pieces), root in self._local
        if self._inner and near:
            self._inner.broadcast([array], self._local.index(root))
        source = next(index for index, host in enumerate(self._hosts) if root in host)
        wait = _nothing if self._local_rank else self._lane().broadcast(array, source)

        def finish() -> None:
            wait()
            if self._inner and not near:
                self._inner.broadcast([array], 0)
            if self._me != root:
                packing.spread(array, pieces)

        return finish

    def allgather(self, source: Tensor, targets: Sequence[Tensor]) -> None:
        steps = self._steps([raw(source), *map(raw, targets)], max([target.nbytes for target in targets]))
        self._run(self._gather(pieces[0], pieces[1:]) for pieces in steps)

    def _gather(self, source: Tensor, targets: list[Tensor]) -> Finish:
        """Each host's first member sends its host's pieces to every other host."""
        near = [targets[member] for member in self._local]
        if self._inner:
            self._inner.allgather(source, near)
        else:
            near[0].copy_(source)
        due = self._by_host([*map(len, targets)])
        sent, due[self._host] = [due[self._host]] * len(due), 0
        sent[self._host] = 0
        far = [targets[member] for member in self._order if member not in self._local]
        if not far:
            return _nothing
        inbox = far[0] if len(far) == 1 else source.new_empty(sum(due))
        wait = _nothing
        if not self._local_rank:
            wait = self._lane().exchange(packing.join(near * (len(due) - 1)), sent, inbox, due)

        def finish() -> None:
            wait()
            if self._inner:
                self._inner.broadcast([inbox], 0)
            packing.spread(inbox, far)

        return finish

    def alltoall(self, sources: Sequence[Tensor], targets: Sequence[Tensor], longest: int) -> None:
        steps = self._steps([*map(raw, sources), *map(raw, targets)], longest)
        bound = min(longest, self._piece_bytes)
        self._run(self._exchange(pieces[: len(sources)], pieces[len(sources) :], bound) for pieces in steps)

    def _exchange(self, sources: list[Tensor], targets: list[Tensor], longest: int) -> Finish:
        """No byte is wanted twice, so each goes straight to its member."""
        leaving, coming = (
            [piece[:0] if member in self._local else piece for member, piece in enumerate(pieces)]
            for pieces in (sources, targets)
        )
        due = [*map(len, coming)]
        inbox = sources[0].new_empty(sum(due))
        link = self._link(tuple(range(len(sources))))
        wait = link.exchange(packing.join(leaving), [*map(len, leaving)], inbox, due)
        if self._inner:
            near = [[pieces[member] for member in self._local] for pieces in (sources, targets)]
            self._inner.alltoall(near[0], near[1], longest)
        else:
            targets[self._me].copy_(sources[self._me])

        def finish() -> None:
            wait()
            packing.spread(inbox, coming)

        return finish


def _nothing() -> None:
    return None
