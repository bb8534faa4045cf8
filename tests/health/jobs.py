"""Jobs under a launcher that does nothing when a rank fails, as srun does, so that rondel must do it all."""

import contextlib
import itertools
import json
import os
import re
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil

SCENES = Path(__file__).with_name("scenes.py")
DEADLINE = 60
_numbers = itertools.count()


def line_of(comment):
    (number,) = (
        n for n, text in enumerate(SCENES.read_text().split("\n"), 1) if text.endswith(f"# {comment}")
    )
    return number


def eventually(found, explain):
    deadline = time.monotonic() + DEADLINE
    while not (result := found()):
        assert time.monotonic() < deadline, explain()
        time.sleep(0.05)
    return result


class Site:
    """Hosts of `cluster`, or this machine alone if that is None. Each has a process that forks ranks."""

    def __init__(self, cluster, root):
        self.cluster, self.root, self.jobs = cluster, root, []
        self.names = ["node1", "node2"] if cluster else [socket.gethostname()]
        self.nurseries = {}
        self.prepare(self.names)

    def prepare(self, hosts):
        new = {host: self.start(host, SCENES, "nursery", stdin=subprocess.PIPE) for host in hosts}
        self.nurseries |= new
        for nursery in new.values():
            assert nursery.stdout.readline() == "ready\n", nursery.stderr.read()

    def start(self, host, *words, **options):
        if self.cluster:
            return self.cluster.start(host, sys.executable, *words, **options)
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        return subprocess.Popen([sys.executable, *words], **pipes, **options)

    @contextlib.contextmanager
    def sweeping(self):
        """Kills what is left of the jobs that start inside."""
        before = set(self.jobs)
        yield self
        for job in set(self.jobs) - before:
            self.jobs.remove(job)
            for process in job.processes():
                with contextlib.suppress(psutil.Error):
                    process.kill()

    def close(self):
        for nursery in self.nurseries.values():
            nursery.communicate("")


class Job:
    """Three ranks on one host, or two on each of two; or else `hosts` lists each rank's."""

    def __init__(self, site, door, hosts, scene, culprit, **env):
        number = next(_numbers)
        self.site, self.door, self.culprit, self.folder = site, door, culprit, site.root / str(number)
        self.hosts = [site.names[0]] * 3 if hosts == 1 else sorted(site.names * 2) if hosts == 2 else hosts
        site.prepare(set(self.hosts) - site.nurseries.keys())
        self.size, self.name = len(self.hosts), f"rank {culprit} ({self.hosts[culprit]})"
        self.others = [rank for rank in range(self.size) if rank != culprit]
        self.folder.mkdir()
        (self.folder / "output").touch()
        site.jobs.append(self)
        env |= {"TMPDIR": self.folder, "HOME": self.folder, "OMP_NUM_THREADS": 1, "WORLD_SIZE": self.size}
        if site.cluster:
            env |= {"MASTER_ADDR": site.cluster.address[self.hosts[0]], "MASTER_PORT": 20000 + number}
        else:
            with socket.create_server(("127.0.0.1", 0)) as free:
                env |= dict(zip(("MASTER_ADDR", "MASTER_PORT"), free.getsockname(), strict=True))
        for rank, host in enumerate(self.hosts):
            texts = {name: str(value) for name, value in {**env, "RANK": rank}.items()}
            order = [str(self.folder), texts, [door, scene, str(culprit)]]
            print(json.dumps(order), file=site.nurseries[host].stdin, flush=True)

    def output(self):
        return (self.folder / "output").read_text()

    def expect(self, pattern, times=1):
        eventually(lambda: len(re.findall(pattern, self.output())) >= times, self.output)

    def say(self, text):
        with (self.folder / "output").open("a") as output:
            output.write(f"{text}\n")

    def processes(self):
        """Its ranks and monitors."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.name().startswith("python") and str(self.folder) in (
                    process.cwd(),
                    process.environ().get("HOME"),
                ):
                    found.append(process)
        return found

    def processes_on(self, host):
        network = os.readlink(f"/proc/{self.site.nurseries[host].pid}/ns/net")
        return [each for each in self.processes() if os.readlink(f"/proc/{each.pid}/ns/net") == network]

    def finish(self):
        """Each rank's exit status, once nothing of the job is left."""
        self.expect(r"rank \d ended", self.size)
        eventually(lambda: not self.processes(), lambda: f"{self.processes()}\n{self.output()}")
        files = [path.name for path in self.folder.iterdir() if not path.name.startswith("torchinductor")]
        assert files == ["output"]
        return [int(code) for _, code in sorted(re.findall(r"rank (\d) ended: (-?\d+)", self.output()))]

    def said(self):
        """What rondel has said, but for its first line."""
        return re.findall(r"rondel: (?!\d ranks on)(.*)", self.output())

    def blamed(self):
        return {int(rank) for rank in re.findall(r"PeerError: rank (\d)", self.output())}

    def caught(self):
        return [json.loads(line)["caught"] for line in re.findall(r'\{"caught".*', self.output())]
