import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

from rondel.system import processes


@pytest.mark.parametrize(
    ("status", "kills", "where"),
    [
        (-signal.SIGKILL, (0, 5), ""),
        (-signal.SIGKILL, (0, 6), "on that host"),
        (None, (0, 6), "on that host"),
        (1, (0, 6), ""),  # another job's
        (1, (1, 6), "in this job's control group"),  # a loader worker's
    ],
)
def test_memory_is_blamed_only_for_a_new_kill_that_can_be_this_jobs(status, kills, where):
    note = processes.oom_note(status, (0, 5), kills)
    assert note.startswith("Out of memory") and where in note if where else not note


@pytest.mark.parametrize(
    ("ending", "status"), [("exit 0", 0), ("exit 3", 3), ("kill -KILL $$", -signal.SIGKILL)]
)
def test_the_exit_status_is_read_without_reaping_the_process(ending, status):
    with subprocess.Popen(["sh", "-c", f"read _; {ending}"], stdin=subprocess.PIPE) as child:
        process = processes.Process(child.pid, -1)
        child.stdin.close()
        os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOWAIT)
        assert process.exit_status() == status


@pytest.mark.parametrize(("work", "idle"), [("time.sleep(600)", True), ("while True: pass", False)])
def test_a_process_is_idle_only_while_its_descendants_are(work, idle):
    command = [
        "sh",
        "-c",
        '"$@"; :',
        "sh",
        sys.executable,
        "-IS",
        "-c",
        f"import time; print(flush=True)\n{work}",
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True) as shell:
        try:
            shell.stdout.readline()
            (python,) = psutil.Process(shell.pid).children()
            timer = processes.IdleTimer(count_writes=True)
            for _ in range(2):
                timer.sample([shell.pid], 1)
            used = sum(python.cpu_times())
            while not idle and sum(python.cpu_times()) < used + 0.1:
                time.sleep(0.01)
            timer.sample([shell.pid], 1)
            assert timer.seconds == idle
        finally:
            os.killpg(shell.pid, signal.SIGKILL)
