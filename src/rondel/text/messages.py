"""What rondel itself tells the user, on stderr."""

import contextlib
import os
import sys
from collections.abc import Iterator
from functools import cache


def say(text: str) -> None:
    # One write, so that lines of ranks that share a terminal do not mix.
    sys.stderr.write(f"rondel: {text}\n")
    sys.stderr.flush()


@cache
def say_once(text: str) -> None:
    say(text)


@contextlib.contextmanager
def stdout_to_stderr() -> Iterator[None]:
    """Keeps stdout for a report. torch 2.8's Gloo announces its connections there."""
    stdout = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        os.dup2(stdout, 1)
        os.close(stdout)
