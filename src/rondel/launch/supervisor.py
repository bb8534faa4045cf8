"""Runs a job: takes the launcher's signals, makes one attempt after another, and reports how each ended."""

import contextlib
import signal
import threading

from rondel.launch import elastic, fixed, reaper
from rondel.launch.attempt import ENDING, Attempt
from rondel.launch.blame import Blame
from rondel.launch.discovery import Blacklist
from rondel.launch.job_spec import JobSpec, LaunchError
from rondel.launch.output import Output

_FIRST_COMMIT_SECONDS = 1800


class Supervisor:
    """Each attempt has agents, a store, a secret and ports of its own, so it sees nothing of the last."""

    def __init__(self, job: JobSpec) -> None:
        self.signalled: int | None = None  # the signal that ended the job
        self._job = job
        self._output = Output(job)
        self.attempt = Attempt(job, self._output, 0)
        self._history = self._new_history()
        self._checkpoints_settled = not job.durable or bool(
            job.mpi_ranks
        )  # mpirun's ranks do not use the store

    def _new_history(self) -> elastic.History:
        return elastic.History(Blacklist(self._job.elastic.cooldown if self._job.elastic else None))

    def run(self) -> Blame:
        """Returns when no process of the job is left, and the user has been told why."""
        restarts, limit = 0, self._job.max_restarts
        with contextlib.ExitStack() as restore:
            for number in _signals_to_take():
                before = signal.signal(number, self._on_signal)
                restore.callback(signal.signal, number, before or signal.SIG_DFL)
            reminder = threading.Timer(_FIRST_COMMIT_SECONDS, lambda: self.attempt.pool.post(self._remind))
            reminder.name = "rondel-remind"
            reminder.start()
            restore.callback(reminder.cancel)
            while True:
                result = self._run_attempt(first=not restarts and not self._history.resets)
                if not result.status or result.final or self.signalled:
                    return result
                if not elastic.must_start_again(result):
                    if restarts == limit:
                        return result
                    restarts, self._history = restarts + 1, self._new_history()
                    self._output.say(f"starting the job again: restart {restarts} of {limit}.")
                self._output.forget()
                self.attempt = Attempt(self._job, self._output, restarts)
                if self.signalled:  # the signal went to the previous attempt
                    self.attempt.on_signal(self.signalled)

    def _run_attempt(self, first: bool) -> Blame:
        try:
            result = (
                elastic.run(self.attempt, self._history) if self._job.elastic else fixed.run(self.attempt)
            )
        except LaunchError as error:  # a host that has once been reached may come back
            result = self.attempt.interrupted() or Blame(1, str(error), final=first)
        finally:
            self.attempt.pool.close()
        for number in self.attempt.links:
            self._output.end(number)
        if result.text:
            self._output.say(result.text, result.witness)
        self._checkpoints_settled |= bool(self.attempt.store.get(["checkpoints"]))
        if not result.status or (result.status > 128 and result.final):
            self._remind()
        return result

    def _remind(self) -> None:
        if not self._checkpoints_settled and not self.attempt.store.get(["checkpoints"]):
            self._output.say(
                "warning: nothing has been saved in the checkpoint directory. For that, the script must call "
                "state.commit() inside a function that has @rondel.elastic.run."
            )
        self._checkpoints_settled = True

    def _on_signal(self, number: int, _: object) -> None:
        if number in ENDING:
            self.signalled = self.signalled or number
        self.attempt.pool.post(self.attempt.on_signal, number)


def _signals_to_take() -> list[int]:
    numbers: list[int] = [*reaper.PASSED_ON, signal.SIGTSTP]
    if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:  # nohup
        numbers.remove(signal.SIGHUP)
    return numbers if threading.current_thread() is threading.main_thread() else []
