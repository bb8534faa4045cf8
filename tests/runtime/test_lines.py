"""Reports name the user's line, however deep in a framework the call is made."""

import sys
import threading

from rondel.health import rank_status
from rondel.runtime.lines import user_line

INSTALLED = "/usr/lib/python3/site-packages/framework/operations.py"


def framework():
    names = {}
    exec(compile("def gather(call, into):\n    into.append(call())", INSTALLED, "exec"), names)
    return names["gather"]


def test_the_line_is_the_innermost_outside_installed_packages():
    framework()(user_line, found := [])
    assert found == [f"test_lines.py:{sys._getframe().f_lineno - 1}"]


def test_a_program_that_is_installed_itself_gets_its_innermost_line():
    (thread := threading.Thread(target=framework(), args=(user_line, found := []))).start()
    thread.join()
    assert found == ["operations.py:2"]


def test_an_abridged_stack_keeps_the_users_innermost_frame():
    around = [(INSTALLED, 1, "fit")] * 9
    stack = [("/home/train.py", 90, "<module>"), *around, ("/home/train.py", 12, "training_step"), *around]
    lines = rank_status.describe_stacks({0: {"state": "running", "stack": stack}}, ["node1"], brief=True)
    own = '  File "/home/train.py", line 12, in training_step'
    assert len(lines) == 12 and lines[5:8] == ["  ... 6 more frames", own, "  ... 5 more frames"]
