"""The state that an elastic job commits, rolls back to, and hands to new workers."""

from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor

from rondel import settings
from rondel.bootstrap import elastic_client
from rondel.elastic import finite, in_place, world
from rondel.elastic.checkpoint import CheckpointError
from rondel.elastic.checkpointer import Checkpointer
from rondel.elastic.per_rank import OwnValues
from rondel.elastic.snapshot import ByRank, DoubleBuffer, Snapshot, by_reference, set_pickled_state
from rondel.errors import HostsUpdatedInterrupt
from rondel.profile import clock
from rondel.text.messages import say_once

_REMOVED, _ADDED = 1, 2  # the bits of `update_res`


def _interrupt(update: int) -> None:
    if update:
        raise HostsUpdatedInterrupt(skip_sync=update == _REMOVED)


class State:
    """Subclasses supply `save`, `restore` and `sync`, and may supply `reset`.

    Names with an underscore are shared within this package, which leaves all others free for the script.
    """

    _commits = 0  # since the job first started, across restarts
    _begun = False  # whether training has begun, after which no checkpoint is newer than this state
    _state_number = 0  # from 1, among the states that this process has checkpointed
    _job_checkpointer: Checkpointer | None = None
    _own_values: OwnValues | None = None
    _never_finite: set[finite.Place] | None = None  # the tensors that were not finite before any training

    def __init__(self, bcast_object: Callable[..., Any], get_rank: Callable[[], int]) -> None:
        self._bcast_object, self._rank = bcast_object, get_rank
        self._reset_callbacks: list[Callable[[], object]] = []
        self._update, self._last_notice = 0, 0.0

    def register_reset_callbacks(self, callbacks: Iterable[Callable[[], object]]) -> None:
        """These run after each reset, with the new rank and size in force, and before the state is synced."""
        self._reset_callbacks.extend(callbacks)

    def on_reset(self) -> None:
        self._update = 0
        self.reset()
        for callback in self._reset_callbacks:
            callback()

    def on_hosts_updated(self, timestamp: float, update_res: int) -> None:
        """Queue a notice for `check_host_updates`: 1 if hosts were removed, 2 if added, 3 if both."""
        if timestamp > self._last_notice:
            self._last_notice = timestamp
            self._update |= int(update_res)

    @clock.charged("checkpoints")
    def commit(self) -> None:
        """Collective. Make this the point that a failure returns to, and take in changes of the hosts."""
        if not self._job_checkpointer:
            if settings.checkpoint_dir():
                say_once(
                    "commits go to disk only inside a function that has @elastic.run. This one does not."
                )
            self._save_commit()
        elif type(self).check_host_updates is State.check_host_updates:  # it shares the commit's collective
            return _interrupt(self._job_checkpointer.commit(self._take_update()))
        else:
            self._job_checkpointer.commit(0)
        self.check_host_updates()

    def _save_on_all_ranks(self) -> None:
        world.settle()
        if self._own_values:
            self._own_values.prepare()
        self.save()

    def _save_commit(self) -> int:
        self._save_on_all_ranks()
        self._commits += 1
        return self._commits

    def check_host_updates(self) -> None:
        """Collective. If rank 0 has notice that the hosts have changed, all raise HostsUpdatedInterrupt."""
        _interrupt(self._broadcast_update(self._take_update()))

    def _take_update(self) -> int:
        update, self._update = self._update, 0
        if self._rank() == 0 and (notice := elastic_client.notice()):
            update |= _ADDED if notice["added"] else _REMOVED
        return update

    def _broadcast_update(self, update: int) -> Any:
        return self._bcast_object(update)

    def save(self) -> None:
        raise NotImplementedError

    def restore(self) -> None:
        raise NotImplementedError

    def sync(self) -> None:
        raise NotImplementedError

    def reset(self) -> None:
        pass

    def _snapshots(self) -> dict[str, Snapshot]:
        """What the last `save` has kept, for a checkpoint."""
        raise CheckpointError(
            f"a checkpoint cannot hold a {type(self).__name__}, since only it knows what it saves. "
            "Use a TorchState, and give it objects with state_dict() and load_state_dict()."
        )

    def _own_snapshots(self) -> dict[str, Snapshot]:
        """The same, of the values that each rank has to write itself."""
        return self._own_values.snapshots()[1] if self._own_values else {}

    def _is_sharded(self) -> bool:
        """Whether the loss of a rank loses a part of the state."""
        return False

    def _shard_templates(self) -> dict[str, Tensor | None]:
        """Tensors that show how the script shards the state, by their keys in a checkpoint."""
        return {
            f"{name}{key}": each
            for name, saved in self._snapshots().items()
            for key, each in saved.shards.items()
        }

    def _load(self, values: dict[str, Any]) -> None:
        """Take a checkpoint's values, and save them."""
        raise NotImplementedError

    def _before_training(self) -> None:
        pass

    def _after_rng_restored(self) -> None:
        pass


class ObjectState(State):
    """Each keyword becomes an attribute. Data is saved as a copy; any other object by reference."""

    __setstate__ = set_pickled_state

    def __init__(self, bcast_object: Callable[..., Any], get_rank: Callable[[], int], **kwargs: Any) -> None:
        super().__init__(bcast_object, get_rank)
        self._double_buffers = {name: DoubleBuffer(by_reference) for name in kwargs}
        for name, value in kwargs.items():
            setattr(self, name, value)
        self._save_values()

    def _save_values(self) -> None:
        self._originals = {name: getattr(self, name) for name in self._double_buffers}
        for name, buffer in self._double_buffers.items():
            buffer.put(self._originals[name])

    def _install(self, values: dict[str, Any]) -> None:
        for name, value in in_place.restore(self._originals, values, self._in_models()).items():
            setattr(self, name, value)

    def _in_models(self) -> set[int]:
        """The ids of the parameters that are saved with a model."""
        return set()

    def _saved_values(self) -> dict[str, Any]:
        return {name: buffer.get() for name, buffer in self._double_buffers.items()}

    def save(self) -> None:
        self._save_values()

    _checkpointed_save = save  # what a subclass's own `save` adds to this is in no checkpoint

    def restore(self) -> None:
        self._install(self._saved_values())

    def sync(self) -> None:
        """Collective. Install rank 0's last saved values, but for those that are sharded."""
        if buffers := self._double_buffers:
            values = self._saved_values()
            values |= self._bcast_object(
                {name: values[name] for name in values if not buffers[name].last.sharded}
            )
            self._install(values)
            self._save_values()

    def _is_sharded(self) -> bool:
        return any(buffer.last.sharded for buffer in self._double_buffers.values())

    def _snapshots(self) -> dict[str, Snapshot]:
        if type(self).save is not type(self)._checkpointed_save:
            say_once(
                f"checkpoints hold the keywords of this {type(self).__name__}, and nothing else it saves."
            )
        return {name: buffer.last for name, buffer in self._double_buffers.items()}

    def _load(self, values: dict[str, Any]) -> None:
        names = self._snapshots().keys()
        if unknown := values.keys() - names:
            raise ValueError(f"it holds {', '.join(sorted(unknown))}, and the state does not.")
        own = self._own_values.snapshots()[0] if self._own_values else {}
        for name, value in values.items():
            if isinstance(value, ByRank) != (name in own):
                raise ValueError(
                    f"{name} is a PerRank in the {'state' if name in own else 'checkpoint'} only."
                )
        if (absent := names - values.keys()) and self._rank() == 0:
            say_once(f"the checkpoint has no {', '.join(sorted(absent))}, so the script's values stand.")
        self._install({name: values[name] for name in self._double_buffers if name in values})
        self._save_values()
        for name in own.keys() & values.keys():
            assert self._own_values
            self._own_values.load(name, values[name].values)
