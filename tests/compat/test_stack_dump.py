import contextlib
import json
import signal
import subprocess
import sys
import time

import psutil

from rondel.compat import stack_dump
from rondel.net import wire

# It never sleeps, so the file grows whenever its own code runs.
RANK = """
import os, sys
from rondel.compat import stack_dump
def write(file):
    while True:
        os.write(file, b".")
file = os.open(sys.argv[1], os.O_WRONLY | os.O_CREAT)
print(stack_dump.register(), flush=True)
write(file)
"""


def test_a_stopped_process_gives_its_stack_without_getting_back_to_its_own_code(tmp_path):
    progress = tmp_path / "progress"
    with subprocess.Popen([sys.executable, "-c", RANK, progress], stdout=subprocess.PIPE) as child:
        try:
            arguments, written = json.loads(child.stdout.readline()), 0
            for _ in range(2):
                while progress.stat().st_size == written:
                    time.sleep(0.01)
                child.send_signal(signal.SIGSTOP)
                while psutil.Process(child.pid).status() != psutil.STATUS_STOPPED:
                    time.sleep(0.01)
                written = progress.stat().st_size
                stacks = [stack_dump.read(*arguments) for _ in range(3)]
                assert [function for _, _, function in stacks[0]] == ["<module>", "write"]
                assert stacks == [stacks[0]] * 3
                assert psutil.Process(child.pid).status() == psutil.STATUS_STOPPED
                assert progress.stat().st_size == written
                child.send_signal(signal.SIGCONT)
            wire.allow_connections(2048)
            with contextlib.ExitStack() as files:  # as in the head's monitor of a large job
                while files.enter_context(progress.open()).fileno() < 1024:
                    pass
                assert stack_dump.read(*arguments)[-1][2] == "write"
        finally:
            child.kill()
