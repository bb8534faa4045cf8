"""The loader: which batch comes next on this rank, and how far training has come."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.data import IterableDataset

from rondel.bootstrap import placement
from rondel.compat.dataloader import pin_batch
from rondel.data.dataset import whole_number
from rondel.data.order import EpochPlan, Step
from rondel.data.reader import Collate, Reader
from rondel.data.workers import Workers
from rondel.text.messages import say_once

_STATE_VERSION = 1


class Loader:
    """This rank's batches of a map-style dataset. Each iteration is one epoch, in a new order.

    `batch_size` is per rank. With `shuffle=True` all ranks take the same number of steps; with
    `shuffle=False` each sample appears exactly once over all ranks. `rank` and `world_size` default to
    the job's, looked up whenever an iteration starts.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int = 1,
        *,
        shuffle: bool = True,
        seed: int = 0,
        num_workers: int = 0,
        drop_last: bool = False,
        collate_fn: Collate | None = None,
        pin_memory: bool = False,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        indexed = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
        if not indexed or isinstance(dataset, IterableDataset):
            raise TypeError(f"Loader needs a map-style dataset with a length, not {type(dataset).__name__}.")
        self.dataset = dataset
        self.batch_size = whole_number("batch_size", batch_size, 1)
        self._seed = whole_number("seed", seed, 0)
        self._num_workers = whole_number("num_workers", num_workers, 0)
        self._rank = None if rank is None else whole_number("rank", rank, 0)
        self._size = None if world_size is None else whole_number("world_size", world_size, 1)
        self._shuffle, self._drop_last, self._collate_fn = bool(shuffle), bool(drop_last), collate_fn
        self._pin = pin_memory and torch.accelerator.is_available()
        if pin_memory and not self._pin:
            say_once("pin_memory has no effect, as there is no accelerator")
        self._epoch = self._position = 0
        self._begun = False  # whether a loop, not set_epoch or load_state_dict, last set the position
        self._iterations = 0
        self._look: tuple[int, int] | None = None  # the epoch and position before a first next(iter(loader))
        self._source: Reader | Workers | None = None
        self._source_of = (0, 0)  # the identity and the length of the dataset that the source reads
        if rank is not None and world_size is not None:
            self._plan()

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
        return EpochPlan(
            len(self.dataset), self.batch_size, self._shuffle, self._seed, self._drop_last, rank, size
        )

    def __len__(self) -> int:
        """This rank's steps in a whole epoch."""
        return len(self._plan().steps(0))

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
        """Undo a first `next(iter(loader))`. `hvd.elastic.run` calls this."""
        if self._begun and self._look:
            (self._epoch, self._position), self._begun = self._look, False

    def __iter__(self) -> Iterator[Any]:
        return self._iterate(self._plan())

    def _iterate(self, plan: EpochPlan) -> Iterator[Any]:
        if self._begun:
            self._epoch, self._position = self._look or (self._epoch + 1, 0)
        self._iterations += 1
        iteration, epoch, steps = self._iterations, self._epoch, plan.steps(self._position)
        if not plan.steps(0) and plan.length and plan.drop_last:
            say_once(f"drop_last leaves no batch: {plan.length} samples, {steps.step} a step over all ranks")
        if (id(self.dataset), plan.length) != self._source_of:
            self.close()
        # A first next(iter(loader)), which often only rank 0 calls, must not put that rank an epoch ahead.
        self._look = (epoch, self._position) if iteration == 1 and len(steps) > 1 else None
        for position in steps:
            batch = self._open(plan).read(Step(plan, epoch, position))
            if self._pin:
                batch = pin_batch(batch)
            self._position = reached = min(position + steps.step, plan.length)
            self._begun = True
            yield batch
            del batch
            if (iteration, epoch, reached) != (self._iterations, self._epoch, self._position):
                raise RuntimeError(
                    "This iteration is over: a newer one, set_epoch or load_state_dict has moved the loader. "
                    "Start a new loop, or use a second Loader to go through a dataset twice at once."
                )
            self._look = None
        self._epoch, self._position, self._begun = epoch + 1, 0, False

    def _open(self, plan: EpochPlan) -> Reader | Workers:
        source = self._source
        if source is None or (isinstance(source, Workers) and not source.close.still_active()):
            reader = Reader(self.dataset, self._collate_fn, in_worker=self._num_workers > 0)
            source = Workers(self._num_workers, reader) if self._num_workers else reader
            self._source, self._source_of = source, (id(self.dataset), plan.length)
        return source

    def close(self) -> None:
        """Stop the workers. The next batch starts new ones, which see the dataset as it is then."""
        if isinstance(self._source, Workers):
            self._source.close()
        self._source = None

    def __getstate__(self) -> dict[str, Any]:
        """A copy may run in another process, with its own rank and workers."""
        return {key: value for key, value in vars(self).items() if key != "_launched"} | {"_source": None}

    def state_dict(self) -> dict[str, int | bool]:
        """How far the batches handed out so far have come. The same on all ranks, at any world size."""
        return {
            "version": _STATE_VERSION,
            "epoch": self._epoch,
            "position": self._position,
            "seed": self._seed,
            "shuffle": self._shuffle,
            "length": len(self.dataset),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next iteration the rest of the saved epoch, under the saved seed."""
        if state.get("version") != _STATE_VERSION:
            raise ValueError(
                f"Expected a Loader state of version {_STATE_VERSION}, not {state.get('version')!r}. "
                "Pass what Loader.state_dict returned, and use a rondel as new as the one that saved it."
            )
        epoch, position, seed = (
            whole_number(key, state.get(key), 0) for key in ("epoch", "position", "seed")
        )
        if position:  # between epochs, nothing depends on the order so far
            for key, ours in (("length", len(self.dataset)), ("shuffle", self._shuffle)):
                if state.get(key) != ours:
                    raise ValueError(
                        f"The state was saved mid-epoch with {key}={state.get(key)!r}, but this loader has "
                        f"{key}={ours}. Use the same data and settings, or start an epoch with set_epoch."
                    )
            if position > len(self.dataset):
                raise ValueError(
                    f"The state's position {position} is past the dataset's {len(self.dataset)} items."
                )
        self._epoch, self._position, self._seed, self._begun = epoch, position, seed, False
