"""Calls the training function again after each failure or change of hosts."""

import contextlib
import itertools
import signal
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from rondel import settings
from rondel.bootstrap import elastic_client
from rondel.elastic import rng, world
from rondel.elastic.checkpointer import Checkpointer
from rondel.elastic.signals import GracefulStop
from rondel.elastic.state import State
from rondel.errors import DeadlockError, HorovodInternalError, HostsUpdatedInterrupt, MismatchError, PeerError
from rondel.runtime import job
from rondel.text.messages import say

_MAX_FAILURES = 20  # with no commit between them
_state_numbers = itertools.count(1)


class ResetHooks(NamedTuple):
    """The steps of a reset that depend on the API that the script uses, in their order."""

    abandon_step: Callable[[bool], object]  # is told whether to drop the gradients
    rejoin: Callable[[], object]  # leaves the job, and joins the next
    run_callbacks: Callable[[Callable[[], object]], object]  # calls its argument, which may make optimizers


def run(state: State, train: Callable[[], Any], hooks: ResetHooks) -> Any:
    if not isinstance(state, State):
        raise TypeError(f"the first argument must be a state, such as a TorchState, not {state!r:.80}.")
    if not state._begun:
        state._before_training()
    with _checkpointing(state):
        return _retry(state, train, hooks)


@contextlib.contextmanager
def _checkpointing(state: State) -> Iterator[None]:
    if not (directory := settings.checkpoint_dir()) or state._job_checkpointer:
        yield
        return
    settings.checkpoints_kept()  # a bad value raises on all ranks, not only on those that write
    state._state_number = state._state_number or next(_state_numbers)
    subdirectory = f"state-{state._state_number}" if state._state_number > 1 else ""
    path = Path(directory, subdirectory).expanduser().absolute()
    with GracefulStop() as stop:
        state._job_checkpointer = checkpointer = Checkpointer(path, stop, state._snapshots)
        try:
            yield
            checkpointer.flush()
        except Exception:
            if not stop.received:
                raise
            traceback.print_exc()  # often of a loader worker or a peer that the same signal has ended
        finally:
            state._job_checkpointer = None
            checkpointer.close()
    if stop.received:
        say(f"{signal.Signals(stop.received).name}: no further commit came, so the last checkpoint stands.")
        raise SystemExit(128 + stop.received)


def _is_recoverable(error: HorovodInternalError) -> bool:
    """Only an elastic job can do without a rank, and a bug in the script would come again."""
    if isinstance(error, PeerError):
        return elastic_client.is_worker()
    return not isinstance(error, MismatchError | DeadlockError)


def _retry(state: State, train: Callable[[], Any], hooks: ResetHooks) -> Any:
    checkpointer = state._job_checkpointer
    failures, committed, skip_sync = 0, state._commits, False

    def abandon(drop_gradients: bool) -> None:
        hooks.abandon_step(drop_gradients)
        if checkpointer:  # another rank may write next, and saving during a write takes a third copy
            checkpointer.close()

    for attempt in itertools.count():
        joined = not attempt
        try:
            if attempt:
                hooks.rejoin()
                joined = True
                hooks.run_callbacks(state.on_reset)
            _synchronize(state, skip_sync)
            return train()
        except HostsUpdatedInterrupt as interrupt:
            abandon(drop_gradients=False)
            state.save()  # so that the sync sends plain values of the same moment as the model
            skip_sync = interrupt.skip_sync
        except HorovodInternalError as error:
            failures = failures + 1 if state._commits == committed else 1
            stopping = checkpointer and checkpointer.stop.received
            if stopping or failures > _MAX_FAILURES or not _is_recoverable(error):
                raise
            abandon(drop_gradients=True)
            if joined:  # otherwise nothing has changed, and a sampler could not ask for its rank
                state.restore()
            committed, skip_sync = state._commits, False
            if job.current and job.current.rank == 0:
                say(f"rolling back to commit {committed}: {str(error).strip()}")


def _synchronize(state: State, skip_sync: bool) -> None:
    """Give all ranks rank 0's state, or at the first start the newest checkpoint.

    Survivors may be a commit apart, but rank 0 has every commit that has returned on any rank.
    """
    reports = world.allgather_object((state._commits, state._begun, skip_sync), "elastic start")
    state._commits, begun, _ = reports[0]
    rng_states: list[Any] = []  # of the ranks that wrote the checkpoint
    if state._job_checkpointer:
        state._job_checkpointer.open()
        if not begun and (resumed := state._job_checkpointer.resume(state._load)):
            state._commits, rng_states = resumed
    if rng_states and len(rng_states) != world.size():
        state.on_reset()
    if not all(skip for _, _, skip in reports):
        state.sync()
    state._begun = elastic_client.trained = True
    if world.rank() < len(rng_states) and (own := rng_states[world.rank()]):
        rng.set_state(own)
        state._after_rng_restored()
