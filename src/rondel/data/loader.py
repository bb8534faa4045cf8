"""The loader: which batch comes next on this rank, and how far training has come."""

import copy
import multiprocessing
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch.utils.data import IterableDataset

from rondel import settings
from rondel.bootstrap import placement
from rondel.data.dataset import whole_number
from rondel.data.options import Batches, Collate, Marks, Options
from rondel.data.order import MAX_WINDOW, Blocks, EpochPlan
from rondel.data.pinning import pinned
from rondel.data.planned import planned_batches
from rondel.data.read_ahead import default_blocks
from rondel.data.samplers import SamplerFeed
from rondel.data.source import Source
from rondel.data.stream_reader import StreamEpoch
from rondel.data.streams import StreamFeed
from rondel.profile import clock
from rondel.text.messages import say_once


def _name_order(dataset: Any, shuffle: Any, sampler: Any, batch_sampler: Any) -> str | None:
    """What decides the order, as a state names it. None is for a plain shuffle, or none."""
    if isinstance(shuffle, str) and shuffle != "blocks":
        raise ValueError(f'shuffle is True, False or "blocks", not {shuffle!r}.')
    given = {"stream": isinstance(dataset, IterableDataset), "blocks": shuffle == "blocks"}
    given |= {"sampler": sampler is not None, "batch_sampler": batch_sampler is not None}
    names = [name for name in given if given[name]]
    if len(names) > 1:
        raise ValueError(f"The order comes from {names[0]} or from {names[1]}, not from both. Leave one out.")
    sized = hasattr(dataset, "__len__") or given["sampler"] or given["batch_sampler"]
    if not (given["stream"] or (sized and hasattr(dataset, "__getitem__"))):
        kind = type(dataset).__name__
        raise TypeError(f"Loader needs a map-style dataset with a length, or an IterableDataset, not {kind}.")
    return names[0] if names else None


def _blocks(dataset: Any, size: Any, window: Any) -> Blocks:
    default = default_blocks(dataset)
    size = default.size if size is None else whole_number("block_size", size, 1)
    window = default.window if window is None else whole_number("window", window, 1)
    if window > MAX_WINDOW:
        raise ValueError(f"window is {window} runs, over the limit of {MAX_WINDOW}. Raise block_size.")
    return Blocks(size, window)


class Loader:
    """This rank's batches of a dataset or a stream. Each iteration is one epoch, in a new order.

    It takes DataLoader's arguments, and `batch_size` is per rank. With `shuffle=False` and no sampler, each
    sample of a map-style dataset appears exactly once over all ranks; otherwise all ranks take the same
    number of steps. `shuffle="blocks"` reads `window` runs of `block_size` samples at a time, for data that
    is larger than memory. `sharded` tells whether the sampler or stream already gives each rank its own
    share. `rank` and `world_size` default to the job's, looked up whenever an iteration starts.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | Literal["blocks"] | None = True,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[Iterable[Any]] | None = None,
        num_workers: int = 0,
        collate_fn: Collate | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        generator: torch.Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool | None = None,
        pin_memory_device: str = "",
        in_order: bool = True,
        seed: int = 0,
        block_size: int | None = None,
        window: int | None = None,
        sharded: bool | None = None,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        self.dataset, self._sampler, self._batch_sampler = dataset, sampler, batch_sampler
        self.batch_size = None if batch_size is None else whole_number("batch_size", batch_size, 1)
        self._seed = whole_number("seed", seed, 0)
        self._rank = None if rank is None else whole_number("rank", rank, 0)
        self._size = None if world_size is None else whole_number("world_size", world_size, 1)
        self._shuffle, self._drop_last = bool(shuffle), bool(drop_last)
        self._order = _name_order(dataset, shuffle, sampler, batch_sampler)
        self._feed: SamplerFeed | StreamFeed | None = None
        if self._order == "stream":
            self._feed = StreamFeed(sharded)
        elif sampler is not None:
            self._feed = SamplerFeed(sampler, batches=False, sharded=sharded)
        elif batch_sampler is not None:
            if self.batch_size not in (1, None):
                raise ValueError("A batch_sampler decides the size of batches. Leave out batch_size.")
            self._feed = SamplerFeed(batch_sampler, batches=True, sharded=sharded)
        elif sharded:
            raise ValueError("sharded is for samplers and streams. For a rank's own data, pass world_size=1.")
        self._blocks = _blocks(dataset, block_size, window) if self._order == "blocks" else None
        if not self._blocks and (block_size, window) != (None, None):
            raise ValueError('block_size and window are for shuffle="blocks".')
        if not timeout >= 0:
            raise ValueError(f"timeout is a number of seconds, or 0 for none, not {timeout!r}.")
        self._options = Options(
            batched=batch_size is not None or batch_sampler is not None,
            collate_fn=collate_fn,
            num_workers=whole_number("num_workers", num_workers, 0),
            prefetch=2 if prefetch_factor is None else whole_number("prefetch_factor", prefetch_factor, 1),
            persistent_workers=persistent_workers if num_workers else None,
            worker_init_fn=worker_init_fn if num_workers else None,
            timeout=timeout,
        )
        self._pin = pin_memory and torch.accelerator.is_available()
        if pin_memory and not self._pin:
            say_once("pin_memory has no effect, as there is no accelerator")
        if generator is not None:
            say_once("a Loader's generator has no effect: seed= decides the order, alike on all ranks")
        if multiprocessing_context not in (None, "fork", multiprocessing.get_context("fork")):
            say_once("multiprocessing_context has no effect: a Loader's workers are always forked")
        self._epoch = self._position = 0
        self._marks: Marks = {}
        self._begun = False  # whether a loop, not set_epoch or load_state_dict, last set the position
        self._iterations = 0
        self._look: tuple[int, int, Marks] | None = None  # where the loader was before a next(iter(loader))
        self._taken = 0  # the batches of the latest iteration
        self._source = Source(self._options)
        if rank is not None and world_size is not None:
            self._plan()

    # DataLoader's attributes. As there, they cannot be set.
    sampler = property(lambda self: self._sampler)
    batch_sampler = property(lambda self: self._batch_sampler)
    num_workers = property(lambda self: self._options.num_workers)
    collate_fn = property(lambda self: self._options.collate_fn)
    drop_last = property(lambda self: self._drop_last)

    @cached_property
    def _launched(self) -> placement.Placement:
        """Cached: reading the launchers' variables takes as long as a batch, and they do not change."""
        return placement.launched()

    def _plan(self) -> EpochPlan:
        rank, size = self._rank, self._size
        if size == 1 and rank is None:
            rank = 0
        if rank is None or size is None:
            # Under mp.spawn the launcher's variables describe the parent, so the process group comes first.
            if dist.is_available() and dist.is_initialized():
                found = dist.get_rank(), dist.get_world_size()
            else:
                place = placement.joined or self._launched
                found = place.rank, place.size
            if rank is None and size is not None and size != found[1]:
                raise ValueError(f"world_size is {size}, but the job has {found[1]} ranks. Pass rank too.")
            rank, size = found[0] if rank is None else rank, found[1] if size is None else size
        if rank >= size:
            raise ValueError(f"rank {rank} is outside a world_size of {size}. Ranks count from 0.")
        length = 0 if self._feed else len(self.dataset)
        batch_size = self.batch_size or 1
        return EpochPlan(
            length, batch_size, self._shuffle, self._seed, self._drop_last, rank, size, self._blocks
        )

    def __len__(self) -> int:
        """This rank's steps in a whole epoch."""
        if isinstance(self._feed, StreamFeed):
            return self._feed.steps(self._plan(), self.dataset)
        return self._feed.steps(self._plan()) if self._feed else len(self._plan().steps(0))

    @property
    def epoch(self) -> int:
        """The epoch under way, or the next one once an iteration has run to its end."""
        return self._epoch

    def set_epoch(self, epoch: int) -> None:
        """Choose the next iteration's epoch. Naming the epoch of a state just loaded keeps its position."""
        if whole_number("epoch", epoch, 0) != self._epoch or self._begun:
            self._epoch, self._position = int(epoch), 0
        self._begun = False

    def forget_first_look(self) -> None:
        """Undo a `next(iter(loader))` that does not count. `hvd.elastic.run` calls this."""
        if self._begun and self._look:
            (self._epoch, self._position, self._marks), self._begun = self._look, False

    def __iter__(self) -> Iterator[Any]:
        batches = self._iterate(self._plan())
        return clock.batches(batches) if settings.profile() else batches

    def _iterate(self, plan: EpochPlan) -> Iterator[Any]:
        # One next(iter(loader)) between two loops, which often only rank 0 calls, must not count as an epoch.
        # Further ones in a row do, or a program that takes all its batches so would get only one.
        free = not self._begun or (plan.size > 1 and self._taken > 1)
        looks = self._begun and self._taken == 1 and not self._look
        if self._begun:
            self._epoch, self._position, self._marks = self._look or (self._epoch + 1, 0, {})
        self._iterations += 1
        iteration, epoch, start = self._iterations, self._epoch, self._position
        self._look, self._taken = (epoch, start, self._marks) if free else None, 0
        batches = self._batches(plan, epoch, start, self._marks if start else {})
        batches = pinned(batches) if self._pin else batches
        try:
            for batch, reached, self._marks in batches:
                self._position, self._begun = reached, True
                self._taken += 1
                if start and reached == plan.length:  # all that was left of a resumed epoch
                    self._look = None
                yield batch
                del batch
                if (iteration, epoch, reached) != (self._iterations, self._epoch, self._position):
                    raise RuntimeError(
                        "This iteration is over: a newer one, set_epoch or load_state_dict has moved the "
                        "loader. Start a new loop, or use a second Loader to go through a dataset twice at "
                        "once."
                    )
                self._look = None
                if looks and plan.size > 1:
                    looks = False
                    say_once(
                        f"rank {plan.rank} took single batches with next(iter(loader)), and each after the "
                        "first counted as an epoch. Unless all ranks did so, call loader.set_epoch before "
                        "each loop."
                    )
        finally:
            batches.close()
            if iteration == self._iterations:  # or the workers are those of a newer loop
                self._source.end_loop()
        if self._feed and not (start or self._taken):
            say_once(f"the {self._order} gave no batch for a whole epoch. An iterator lasts for only one.")
        self._epoch, self._position, self._begun = epoch + 1, 0, False

    def _batches(self, plan: EpochPlan, epoch: int, position: int, marks: Marks) -> Batches:
        if isinstance(self._feed, StreamFeed):
            return self._feed.batches(StreamEpoch(self.dataset, self._options, plan, epoch), position, marks)
        self._source.begin_loop(self.dataset, plan.length)
        batches = self._feed.batches if self._feed else planned_batches
        return batches(self._source, plan, epoch, position, marks)

    def close(self) -> None:
        """Stop the workers. The next batch starts new ones, which see the dataset as it is then."""
        self._source.close()

    def __getstate__(self) -> dict[str, Any]:
        """A copy may run in another process, with its own rank and workers."""
        return {key: value for key, value in vars(self).items() if key != "_launched"} | {"_source": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_options" not in state:  # pickled by the first release
            options = Options(collate_fn=state["_collate_fn"], num_workers=state["_num_workers"])
            look = state["_look"] and (*state["_look"], {})
            state = vars(Loader(())) | state | {"_options": options, "_look": look}
        vars(self).update(state, _source=Source(state["_options"]))

    def _fixed(self) -> dict[str, Any]:
        """What must be the same for a position to mean the same."""
        fixed = {"order": self._order} if self._order else {"shuffle": self._shuffle}
        sized = self._order != "stream" and hasattr(self.dataset, "__len__")
        return fixed | ({"length": len(self.dataset)} if sized else {})

    def state_dict(self) -> dict[str, Any]:
        """How far the batches handed out so far have come. The same on all ranks."""
        state = {"version": 2 if self._order else 1, "epoch": self._epoch, "position": self._position}
        marks = {"marks": copy.deepcopy(self._marks) if self._position else {}} if self._order else {}
        return state | {"seed": self._seed} | self._fixed() | marks

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next iteration the rest of the saved epoch, under the saved seed."""
        if (state.get("version"), "order" in state and "marks" in state) not in ((1, False), (2, True)):
            raise ValueError(
                f"This is no Loader state of version 1 or 2: its version is {state.get('version')!r}. "
                "Pass what Loader.state_dict returned, and use a rondel as new as the one that saved it."
            )
        epoch, position, seed = (
            whole_number(key, state.get(key), 0) for key in ("epoch", "position", "seed")
        )
        if position:  # between epochs, nothing depends on the order so far
            for key, ours in ({"order": None} | self._fixed()).items():
                if state.get(key) != ours:
                    raise ValueError(
                        f"The state was saved mid-epoch with {key}={state.get(key)!r}, but this loader has "
                        f"{key}={ours!r}. Use the same data and settings, or start an epoch with set_epoch."
                    )
            if not self._feed and position > len(self.dataset):
                raise ValueError(
                    f"The state's position {position} is past the dataset's {len(self.dataset)} items."
                )
        self._epoch, self._position, self._seed, self._begun = epoch, position, seed, False
        self._marks = copy.deepcopy(state.get("marks", {}))
