"""Calls the training function again after each failure or change of hosts."""

import contextlib
import functools
import itertools
import signal
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar, cast

from rondel import settings
from rondel.bootstrap import elastic_client
from rondel.elastic import rng, world
from rondel.elastic.checkpoint import CheckpointError
from rondel.elastic.checkpointer import Checkpointer
from rondel.elastic.signals import GracefulStop
from rondel.elastic.state import State
from rondel.errors import DeadlockError, HorovodInternalError, HostsUpdatedInterrupt, MismatchError, PeerError
from rondel.runtime import doors, job
from rondel.text.messages import say

_MAX_FAILURES = 20  # with no commit between them
_state_numbers = itertools.count(1)
_Train = TypeVar("_Train", bound=Callable[..., Any])


def run(func: _Train) -> _Train:
    """Decorates a function whose first argument is a State. It is called again after each reset."""
    return decorate(func, None)


def decorate(func: _Train, rejoin: Callable[[], object] | None) -> _Train:
    @functools.wraps(func)
    def wrapper(state: State, *args: Any, **kwargs: Any) -> Any:
        world.size()  # raises before init
        if not isinstance(state, State):
            raise TypeError(f"the first argument must be a state, such as a TorchState, not {state!r:.80}.")
        if not state._begun:
            state._before_training()
        with _checkpointing(state):
            return _retry(state, lambda: func(state, *args, **kwargs), _Reset(rejoin))

    return cast(_Train, wrapper)


class _Reset:
    """Takes each step of a reset for every API that the script uses."""

    def __init__(self, rejoin: Callable[[], object] | None) -> None:
        self._doors, self._rejoin = [doors.resets[name]() for name in doors.open_doors()], rejoin

    def abandon_step(self, drop_gradients: bool) -> None:
        for door in self._doors:
            door.abandon_step(drop_gradients)

    def rejoin(self) -> None:
        if self._rejoin:
            self._rejoin()
            return
        for door in self._doors:
            door.leave()
        for door in self._doors:
            door.join()

    def run_callbacks(self, callbacks: Callable[[], object]) -> None:
        for door in self._doors:
            callbacks = functools.partial(door.run_callbacks, callbacks)
        callbacks()


@contextlib.contextmanager
def _checkpointing(state: State) -> Iterator[None]:
    if not (directory := settings.checkpoint_dir()) or state._job_checkpointer:
        yield
        return
    settings.checkpoints_kept()  # a bad value raises on all ranks, not only on those that write
    settings.checkpoint_interval()
    state._state_number = state._state_number or next(_state_numbers)
    subdirectory = f"state-{state._state_number}" if state._state_number > 1 else ""
    path = Path(directory, subdirectory).expanduser().absolute()
    with GracefulStop() as stop:
        state._job_checkpointer = checkpointer = Checkpointer(path, stop, state)
        try:
            yield
            checkpointer.finish()
        except Exception:
            if not stop.received or stop.exiting:
                raise
            traceback.print_exc()  # often of a loader worker or a peer that the same signal has ended
        finally:
            state._job_checkpointer = None
            checkpointer.close()
    if stop.received:
        say(f"{signal.Signals(stop.received).name}: no further commit came, so the last checkpoint stands.")
        stop.exit()
    if not state._commits and job.current and job.current.rank == 0 and job.current.info.launcher != "rondel":
        say(f"warning: nothing was saved in {path}, since the script never called state.commit().")


def _is_recoverable(error: RuntimeError) -> bool:
    """Only an elastic job can do without a rank, and a bug in the script would come again."""
    if isinstance(error, HorovodInternalError) and not isinstance(error, PeerError):
        return not isinstance(error, MismatchError | DeadlockError)
    # torch turns an error in a future, such as a comm hook's, into a plain RuntimeError.
    engine = job.current.engine if job.current else None
    lost = isinstance(error, PeerError) or (
        engine and (isinstance(engine.failure, PeerError) or engine.has_raised())
    )
    return bool(lost) and elastic_client.is_worker()


def _report_shards(state: State) -> bool:
    """With shards, the launcher answers a reset by starting all workers again."""
    if not (elastic_client.is_worker() and state._is_sharded()):
        return False
    if not state._job_checkpointer:
        raise CheckpointError(
            "an elastic job with a sharded state can only go on from a checkpoint. Pass --checkpoint-dir."
        )
    elastic_client.report("sharded")
    return True


def _retry(state: State, train: Callable[[], Any], reset: _Reset) -> Any:
    checkpointer = state._job_checkpointer
    failures, committed, skip_sync = 0, state._commits, False
    # A late worker has set up without the others. Its callbacks run only if it did so for another place.
    late, expected = bool(doors.postponed) or elastic_client.is_late(), (world.rank(), world.size())
    elastic_client.ready = True
    _report_shards(state)

    def abandon(drop_gradients: bool) -> None:
        reset.abandon_step(drop_gradients)
        if checkpointer:  # another rank may write next, and saving during a write takes a third copy
            checkpointer.close()

    for attempt in itertools.count():
        joined = not (attempt or late)
        try:
            try:
                if not joined:
                    reset.rejoin()
                    joined = True
                    if attempt or (world.rank(), world.size()) != expected:
                        reset.run_callbacks(state.on_reset)
                _synchronize(state, skip_sync)
                return train()
            except HostsUpdatedInterrupt as interrupt:
                abandon(drop_gradients=False)
                if not _report_shards(state):  # so that plain values are synced as of the model's moment
                    state._save_on_all_ranks()
                skip_sync = interrupt.skip_sync
        except RuntimeError as error:
            failures = failures + 1 if state._commits == committed else 1
            stopping = checkpointer and checkpointer.stop.received
            if stopping or failures > _MAX_FAILURES or not _is_recoverable(error):
                raise
            abandon(drop_gradients=True)
            if _report_shards(state):
                continue
            if joined:  # otherwise nothing has changed, and a sampler could not ask for its rank
                state.restore()
            committed, skip_sync = state._commits, False
            if job.current and job.current.rank == 0:
                say(f"rolling back to commit {committed}: {str(error).strip()}")


def _synchronize(state: State, skip_sync: bool) -> None:
    """Give all ranks rank 0's state, or at the first start the newest checkpoint.

    Survivors may be a commit apart, but rank 0 has every commit that has returned on any rank.
    """
    own, checkpointer = state._own_values, state._job_checkpointer
    report = state._commits, state._begun, own.serial if own else 0, skip_sync
    reports = world.allgather_object(report, "elastic start")
    state._commits, begun, serial, _ = reports[0]
    if world.rank() == 0 and elastic_client.is_worker():
        elastic_client.report("training")
    rng_states: list[Any] = []  # of the ranks that wrote the checkpoint
    if checkpointer:
        checkpointer.open()
        if not begun and (resumed := checkpointer.resume()):
            state._commits, rng_states = resumed
    if rng_states and len(rng_states) != world.size():
        state.on_reset()
    if not all(skip for *_, skip in reports):
        state.sync()
    if own:
        own.settle(serial)
    state._begun = elastic_client.trained = True
    if world.rank() < len(rng_states) and (random := rng_states[world.rank()]):
        rng.set_state(random)
        state._after_rng_restored()
