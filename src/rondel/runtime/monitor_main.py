"""The monitor as a process of its own, for one job on a host without an agent. It must not import torch."""

import os
import socket
import sys

from rondel.compat import stack_dump
from rondel.health.monitor import Monitor
from rondel.net import wire


def main() -> None:
    """The last argument is the descriptor of a socket to the host's first rank."""
    os.chdir("/")
    Monitor(stack_dump.read).serve(wire.Channel(socket.socket(fileno=int(sys.argv[-1]))))
    os._exit(0)
