"""The first process of one host of the test cluster; see cluster.py. When it ends, the kernel ends the rest.

Arguments: the host's name, the cluster's directory, and a pidfd of the process that owns the cluster.
"""

import os
import select
import shutil
import signal
import socket
import subprocess
import sys
import uuid
from pathlib import Path


def mount(*arguments):
    subprocess.run(["mount", *map(str, arguments)], check=True)


def main(name, directory, owner):
    outer_pid = os.readlink("/proc/self")
    mount("-t", "proc", "proc", "/proc")
    mount("-t", "sysfs", "sysfs", "/sys")
    for private in ("/run", "/dev/shm", "/var/tmp", os.path.expanduser("~root/.ssh")):
        if os.path.isdir(private):
            mount("-t", "tmpfs", "tmpfs", private)
    for service in ("munge", "sshd", "etc"):
        os.mkdir(f"/run/{service}")
    socket.sethostname(name)
    identity = uuid.uuid4()
    others = [line for line in (directory / "hosts").read_text().splitlines() if line.split()[1] != name]
    replaced = {
        "/etc/hostname": name,
        "/etc/hosts": "\n".join(["127.0.0.1 localhost", f"127.0.1.1 {name}", *others]),
        "/etc/resolv.conf": "",
        "/etc/machine-id": identity.hex,
        "/proc/sys/kernel/random/boot_id": str(identity),
    }
    for path, text in replaced.items():
        if os.path.exists(path):
            copy = Path("/run/etc", os.path.basename(path))
            copy.write_text(text + "\n")
            mount("--bind", copy, path)
    mount("--bind", directory / "ssh", "/etc/ssh")
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # the kernel reaps the orphans
    print(outer_pid, flush=True)
    select.select([owner], [], [])
    shutil.rmtree(directory, ignore_errors=True)  # the owner was killed before it could


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]))
