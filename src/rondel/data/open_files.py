"""Gives a forked worker its own offset in each file that its rank has open for reading.

After a fork both sides share one offset. A dataset that has opened an .npz or a zip file would then seek in
one process and read in another, and get the wrong bytes.
"""

import fcntl
import os
import stat
from contextlib import suppress

from rondel.text.messages import say


def offsets() -> dict[int, int]:
    """By descriptor. Files that are only written, and this process's own output, stay shared."""
    files = {}
    for fd in map(int, os.listdir("/proc/self/fd")):
        with suppress(OSError):  # closed by now, or with no offset
            files[fd] = os.fstat(fd), fcntl.fcntl(fd, fcntl.F_GETFL), os.lseek(fd, 0, os.SEEK_CUR)
    outputs = [files[fd][0] for fd in (1, 2) if fd in files]
    return {
        fd: offset
        for fd, (status, flags, offset) in files.items()
        if stat.S_ISREG(status.st_mode)
        and flags & os.O_ACCMODE != os.O_WRONLY
        and not any(os.path.samestat(status, output) for output in outputs)
    }


def reopen(offsets: dict[int, int]) -> None:
    for fd, offset in offsets.items():
        link = f"/proc/self/fd/{fd}"
        if not os.path.isfile(link):  # closed since, as rondel's own are at a fork
            continue
        try:
            own = os.open(link, fcntl.fcntl(fd, fcntl.F_GETFL) & (os.O_ACCMODE | os.O_APPEND | os.O_DIRECT))
        except OSError as error:
            say(f"loader workers share an offset in {os.readlink(link)}, and may misread it: {error}")
            continue
        os.lseek(own, offset, os.SEEK_SET)
        os.dup2(own, fd, inheritable=os.get_inheritable(fd))
        os.close(own)
