"""`hvd.elastic.run`: calls the training function again after each failure or change of hosts."""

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
from rondel.errors import DeadlockError, HorovodInternalError, HostsUpdatedInterrupt, MismatchError, PeerError
from rondel.text.messages import say
from rondel.torch import backward_hook, basics, gradients, process_sets
from rondel.torch.elastic import randomness
from rondel.torch.elastic.common import State
from rondel.torch.elastic.durable import Durable
from rondel.torch.elastic.stop import Stop
from rondel.torch.functions import allgather_object

_Train = TypeVar("_Train", bound=Callable[..., Any])

_BUGS = MismatchError, DeadlockError
_MOST_FAILURES = 20  # with no commit between them
_positions = itertools.count()


def run(func: _Train) -> _Train:
    """Decorates a function whose first argument is a State. No collective may come before it is called."""
    return _wrap(func, None)


def run_fn(func: _Train, reset: Callable[[], object]) -> _Train:
    """`run`, with `reset` in place of `shutdown` and `init`."""
    return _wrap(func, reset)


def _wrap(func: _Train, reset: Callable[[], object] | None) -> _Train:
    @functools.wraps(func)
    def wrapper(state: State, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(state, State):
            raise TypeError(f"the first argument must be a state, such as a TorchState, not {state!r:.80}.")
        basics.size()  # raises before init
        if not state._begun:
            state._starting()
        with _keeping_on_disk(state) as stop:
            return _loop(state, lambda: func(state, *args, **kwargs), reset or _rejoin(), stop)

    return cast(_Train, wrapper)


@contextlib.contextmanager
def _keeping_on_disk(state: State) -> Iterator[Stop | None]:
    if not (directory := settings.checkpoint_dir()) or state._durable:
        yield None
        return
    settings.checkpoints_kept()  # a bad value raises on all ranks, not only on those that write
    if state._position is None:
        state._position = next(_positions)
    path = Path(directory, f"state-{state._position + 1}" if state._position else "").expanduser().absolute()
    with Stop() as stop:
        state._durable = durable = Durable(state, path, stop)
        try:
            yield stop
            durable.flush()
        except Exception:
            if not stop.received:
                raise
            traceback.print_exc()  # often of a loader worker or a peer that the same signal has ended
        finally:
            state._durable = None
            durable.close()
    if stop.received:
        say(f"{signal.Signals(stop.received).name}: no further commit came, so the last checkpoint stands.")
        raise SystemExit(128 + stop.received)


def _rejoin() -> Callable[[], None]:
    sets = process_sets.subsets()

    def rejoin() -> None:
        basics.shutdown()
        basics.init()
        # A set with a rank that is no longer there stays unregistered, and says so when it is used.
        process_sets.close_all()
        process_sets.open_all(basics._job(), [each for each in sets if each.ranks[-1] < basics.size()])

    return rejoin


def _is_fault(error: HorovodInternalError) -> bool:
    """Whether another try can end better. Bugs come again, and only an elastic job can do without a rank."""
    return elastic_client.is_worker() if isinstance(error, PeerError) else not isinstance(error, _BUGS)


def _loop(state: State, train: Callable[[], Any], reset: Callable[[], object], stop: Stop | None) -> Any:
    rename_after = gradients.bookmark_names()
    failures, committed, skip_sync = 0, state._commits, False
    for attempt in itertools.count():
        formed = not attempt
        try:
            if attempt:
                reset()
                formed = True
                rename_after(state.on_reset)
            _begin(state, skip_sync)
            return train()
        except HostsUpdatedInterrupt as interrupt:
            _end(state, drop_gradients=False)
            state.save()  # so that the sync sends plain values of the same moment as the model
            skip_sync = interrupt.skip_sync
        except HorovodInternalError as error:
            failures = failures + 1 if state._commits == committed else 1
            if not _is_fault(error) or failures > _MOST_FAILURES or (stop and stop.received):
                raise
            _end(state, drop_gradients=True)
            if formed:  # otherwise nothing has changed, and a sampler could not ask for its rank
                state.restore()
            committed, skip_sync = state._commits, False
            if basics.is_initialized() and basics.rank() == 0:
                say(f"rolling back to commit {committed}: {str(error).strip()}")


def _begin(state: State, skip_sync: bool) -> None:
    """Survivors may be a commit apart. Rank 0 is never behind a commit that has returned on any rank."""
    cards = allgather_object((state._commits, state._begun, skip_sync), "elastic start")
    state._commits, begun, _ = cards[0]
    random = None  # for each rank that wrote the checkpoint, if one is loaded
    if state._durable:
        state._durable.open()
        random = None if begun else state._durable.resume()
    if random and len(random) != basics.size():
        state.on_reset()
    if not all(skip for _, _, skip in cards):
        state.sync()
    state._begun = elastic_client.trained = True
    if random and basics.rank() < len(random) and (saved := random[basics.rank()]):
        randomness.install(saved)
        state._resumed()


def _end(state: State, drop_gradients: bool) -> None:
    backward_hook.start_over(drop_gradients)
    if state._durable:  # another rank may be the next to write; and a save beside a write needs a third copy
        state._durable.close()
