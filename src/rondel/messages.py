"""What rondel itself tells the user, on stderr."""

import sys
from functools import cache


def say(text: str) -> None:
    # One write, so that lines of ranks that share a terminal do not mix.
    sys.stderr.write(f"rondel: {text}\n")
    sys.stderr.flush()


@cache
def say_once(text: str) -> None:
    say(text)
