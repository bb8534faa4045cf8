"""Three hosts with real sshd and Slurm, in namespaces of this machine and cut off from every other network.

Tests take the fixture `cluster`; other programs write `with Cluster() as cluster`. Several can run at once.

    host    Ethernet             ib0         Slurm
    node1   eno1    10.77.0.1                controller, 4 CPUs
    node2   enp5s0  10.77.0.2    10.78.0.2   4 CPUs
    node3   eth0    10.77.0.3    10.78.0.3   4 CPUs

Hosts share files, as over NFS, but not processes, /run, /dev/shm or /var/tmp (their $TMPDIR). They have the
traps of real clusters: each has a docker0 at 172.17.0.1 and resolves its own name to 127.0.1.1; sshd listens
on 12345, which `ssh node2` knows and `ssh 10.77.0.2` does not; a login has the system's PATH only.

PYTEST_DONT_REWRITE: it may be imported before pytest loads it as a plugin.
"""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

from rondel.system.machine import process_handle

_SYSTEM_PATH = "/usr/sbin:/usr/bin:/sbin:/bin"
_NAMESPACES = ["--net", "--uts", "--mount", "--ipc", "--pid"]
_PACKAGES = {
    "ip": "iproute2",
    "ssh": "openssh-client",
    "sshd": "openssh-server",
    "munged": "munge",
    "slurmctld": "slurmctld",
    "slurmd": "slurmd",
    "srun": "slurm-client",
    "unshare": "util-linux",
}


class Unavailable(Exception):
    """This machine cannot do what was asked; the text says why."""


class Command(subprocess.Popen):
    """A command on a host. Signals go to the command itself, not to the `nsenter` that waits for it."""

    def send_signal(self, sig):
        while self.poll() is None:
            with contextlib.suppress(FileNotFoundError, ProcessLookupError):
                if child := Path(f"/proc/{self.pid}/task/{self.pid}/children").read_text():
                    return os.kill(int(child), sig)
            time.sleep(0.01)


class Cluster:
    """With `ipv6` the hosts have fd77::N and fd78::N in place of IPv4 addresses, and no Slurm."""

    hosts = ("node1", "node2", "node3")
    ssh_port = 12345

    def __init__(self, slurm=True, ipv6=False):
        self.slurm, self.ipv6 = slurm and not ipv6, ipv6
        self.ethernet = dict(zip(self.hosts, ("eno1", "enp5s0", "eth0"), strict=True))
        self.address = {host: self._address(77, host) for host in self.hosts}
        self._keepers, self._first, self._daemons = [], {}, {}

    def start(self, host, *command, env=None, cwd=None, **options):
        """Start `command` with this Python first on PATH and `env` added. Output is piped, as text."""
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(("SLURM_", "GLOO_", "SSH_"))}
        path = f"{Path(sys.executable).parent}:{os.environ['PATH']}:{_SYSTEM_PATH}"
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        enter = ["nsenter", "--target", str(self._first[host]), *_NAMESPACES]
        return Command(
            [*enter, "env", "--default-signal", "-C", str(cwd or os.getcwd()), *map(str, command)],
            env={**inherited, "PATH": path, **self._login, **(env or {})},
            **{**pipes, "text": True, "start_new_session": True, **options},
        )

    def run(self, host, *command, timeout=120, check=False, **options):
        """`start`, then wait: a CompletedProcess. A timeout, or failure with `check`, shows the output."""
        process = self.start(host, *command, **options)
        try:
            out, err = process.communicate(timeout=timeout)
        except subprocess.TimeoutExpired:
            self.sweep()
            out, err = process.communicate()
            raise TimeoutError(f"{command} on {host} ran over {timeout} s:\n{out}{err}") from None
        if check and process.returncode:
            raise RuntimeError(f"{command} on {host} ended with {process.returncode}:\n{out}{err}")
        return subprocess.CompletedProcess(command, process.returncode, out, err)

    def processes(self, host):
        """Command lines by the id that the host knows, of all but the host's own daemons."""
        found = {}
        for entry in Path(f"/proc/{self._first[host]}/root/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):  # it ended meanwhile
                if line := (entry / "cmdline").read_bytes():  # a zombie has none
                    found[int(entry.name)] = line.replace(b"\0", b" ").decode(errors="replace").strip()
        return {pid: line for pid, line in found.items() if pid not in self._daemons.get(host, ())}

    def _adopt(self):
        """All that runs now counts among the hosts' daemons."""
        for host in self.hosts:
            self._daemons.setdefault(host, set()).update(self.processes(host))

    def leftovers(self, *hosts, wait=15):
        """What still runs on `hosts` (all by default) after it has had `wait` seconds to end."""
        deadline = time.monotonic() + wait
        while True:
            left = [
                f"{host}: {line}" for host in hosts or self.hosts for line in self.processes(host).values()
            ]
            if not left or time.monotonic() >= deadline:
                return left
            time.sleep(0.05)

    def sweep(self):
        """End every job and leftover process, so that one failed test does not fail the next."""
        if self.slurm and self.leftovers(wait=0):
            self.run("node1", "scancel", "--user=root", "--signal=KILL", "--full")
            self.run("node1", "scancel", "--user=root")  # those that wait take no signal
            deadline = time.monotonic() + 15  # a node stays busy if Slurm cannot end the job itself
            while self.run("node1", "squeue", "-h").stdout and time.monotonic() < deadline:
                time.sleep(0.1)
        for host in self.hosts:
            if pids := self.processes(host):
                self.run(host, "sh", "-c", 'kill -KILL "$@"', "sh", *pids)

    def traffic(self, host, interface=None):
        """Bytes (received, sent) so far. Here and below, the interface is the host's Ethernet by default."""
        counters = Path(f"/proc/{self._first[host]}/root/sys/class/net", interface or self.ethernet[host])
        return tuple(int((counters / f"statistics/{way}_bytes").read_text()) for way in ("rx", "tx"))

    def set_link(self, host, interface=None, *, up):
        self._ip(host, f"link set {interface or self.ethernet[host]} {'up' if up else 'down'}")
        if up:
            self._await_link(host, interface or self.ethernet[host])

    @contextlib.contextmanager
    def link_down(self, host, interface=None):
        self.set_link(host, interface, up=False)
        try:
            yield
        finally:
            self.set_link(host, interface, up=True)
            for each in self.hosts:
                self._ip(each, "neighbour flush all")  # or a failed look-up refuses the next connection

    @contextlib.contextmanager
    def link_cut(self, *hosts):
        """The switch drops all Ethernet frames between `hosts`, and no others."""
        self._ip("switch", *(f"link set {host} type bridge_slave isolated on" for host in hosts))
        try:
            yield
        finally:
            self._ip("switch", *(f"link set {host} type bridge_slave isolated off" for host in hosts))
            for host in hosts:
                self._ip(host, "neighbour flush all")

    @contextlib.contextmanager
    def shaped(self, host, *, rate):
        """Limit what `host` sends, in tc's words: "1gbit". Unavailable if the kernel cannot."""
        device = ["dev", self.ethernet[host], "root"]
        rule = f"tbf rate {rate} burst 256kb latency 100ms"
        added = self.run(host, "tc", "qdisc", "add", *device, *rule.split())
        if added.returncode:
            raise Unavailable(f"tc cannot add '{rule}': {added.stderr.strip()}")
        try:
            yield
        finally:
            self.run(host, "tc", "qdisc", "del", *device, check=True)

    @contextlib.contextmanager
    def warm(self):
        """A command for the fixture `warm`."""
        tests, pipe = Path(__file__).parent, subprocess.PIPE
        server = [str(tests / "elastic/warm.py"), "/var/tmp/warm"]
        hosts = [str(self._first[host]) for host in self.hosts]
        command = [sys.executable, "-u", tests / "cluster_warm.py", *server, *hosts]
        env = {**os.environ, "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
        with subprocess.Popen(command, stdin=pipe, stdout=pipe, env=env) as servers:
            said = servers.stdout.read(len("ready\n") * len(hosts))  # their lines may mix
            assert said.count(b"ready") == len(hosts)
            self._adopt()
            yield [sys.executable, "-IS", *server]

    def __enter__(self):
        if os.geteuid():
            raise Unavailable("the test cluster needs root")
        if missing := [name for tool, name in _PACKAGES.items() if not shutil.which(tool, path=_SYSTEM_PATH)]:
            raise Unavailable(f"the test cluster needs the packages {', '.join(missing)}")
        trial = "mount -t proc proc /proc && ip link add type veth && ip link add type bridge"
        tried = subprocess.run(
            ["unshare", *_NAMESPACES, "--fork", "sh", "-c", trial],
            env={"PATH": _SYSTEM_PATH},
            capture_output=True,
            text=True,
        )
        if tried.returncode:
            raise Unavailable(f"namespaces are not allowed here: {tried.stderr.strip()}")
        self.directory = Path(tempfile.mkdtemp(prefix="rondel-cluster-", dir="/tmp"))  # every host sees /tmp
        try:
            self._configure()
            self._boot()
            self._wire()
            self._serve()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        for pid in self._first.values():
            os.kill(pid, signal.SIGKILL)
        for keeper in self._keepers:
            keeper.kill()
            keeper.communicate()
        shutil.rmtree(self.directory)

    def _address(self, network, host):
        return f"fd{network}::{host[-1]}" if self.ipv6 else f"10.{network}.0.{host[-1]}"

    def _configure(self):
        home = self.directory
        for folder in ("home", "ssh", "state"):
            (home / folder).mkdir()
        self._login = {
            "HOME": f"{home}/home",
            "TMPDIR": "/var/tmp",
            "SLURM_CONF": f"{home}/slurm.conf",
            "OMPI_ALLOW_RUN_AS_ROOT": "1",
            "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
        }
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", home / "ssh/id"], check=True)
        files = {
            "hosts": [f"{address} {host}" for host, address in self.address.items()],
            "munge.key": [os.urandom(64).hex()],
            "ssh/ssh_known_hosts": ["* " + (home / "ssh/id.pub").read_text()],
            "ssh/ssh_config": [
                "IdentityFile /etc/ssh/id",
                "UserKnownHostsFile /dev/null",
                "KexAlgorithms curve25519-sha256",  # the default takes 0.2 s of CPU a login
                "Host node?",
                f"  Port {self.ssh_port}",
            ],
            "ssh/sshd_config": [
                f"Port {self.ssh_port}",
                "HostKey /etc/ssh/id",
                "AuthorizedKeysFile /etc/ssh/id.pub",
                "AuthenticationMethods publickey",
                "StrictModes no",
                "SetEnv " + " ".join(f"{name}={value}" for name, value in self._login.items()),
            ],
            "cgroup.conf": ["CgroupPlugin=cgroup/v1"],  # version 2 wants systemd
            "slurm.conf": [
                "ClusterName=test",
                "SlurmctldHost=node1(10.77.0.1)",
                f"StateSaveLocation={home}/state",
                "SlurmdSpoolDir=/var/tmp",
                "TmpFS=/var/tmp",  # or the hosts' PMIx servers collide in /tmp
                "SlurmdParameters=config_overrides",  # more CPUs than the machine has
                "ProctrackType=proctrack/linuxproc",
                "SelectType=select/cons_tres",
                "SelectTypeParameters=CR_CPU",
                "SchedulerParameters=batch_sched_delay=0,sched_min_interval=0,sched_interval=1,bf_interval=1",
                "ReturnToService=2",
                "MailProg=/bin/true",
                "NodeName=node[1-3] NodeAddr=10.77.0.[1-3] CPUs=4",
                "PartitionName=all Nodes=ALL Default=YES",
            ],
        }
        for name, lines in files.items():
            (home / name).write_text("\n".join(lines) + "\n")
        (home / "munge.key").chmod(0o600)

    def _boot(self):
        names = ("switch", *self.hosts)
        first = [sys.executable, "-IS", Path(__file__).with_name("cluster_host.py")]
        owner = process_handle(os.getpid())  # unlike a pipe, it is not kept open by a forked child
        for name in names:
            keeper = subprocess.Popen(
                ["unshare", *_NAMESPACES, "--kill-child", *first, name, self.directory, str(owner)],
                env={"PATH": _SYSTEM_PATH},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                pass_fds=[owner],
                start_new_session=True,
                text=True,
            )
            self._keepers.append(keeper)
        os.close(owner)
        for name, keeper in zip(names, self._keepers, strict=True):
            line = keeper.stdout.readline()
            if not line.strip().isdigit():
                raise RuntimeError(f"{name} did not boot:\n{line}{keeper.stdout.read()}")
            self._first[name] = int(line)

    def _ip(self, host, *lines):
        # In the network namespace only, since the lines name other hosts by the ids of their processes.
        command = ["nsenter", "--target", str(self._first[host]), "--net", "ip", "-batch", "-"]
        script = "\n".join(lines) + "\n"
        return subprocess.check_output(command, input=script, env={"PATH": _SYSTEM_PATH}, text=True)

    def _wire(self):
        self._ip("switch", "link add name switch up type bridge")
        self._ip("node2", f"link add ib0 type veth peer name ib0 netns {self._first['node3']}")
        for host, ethernet in self.ethernet.items():
            peer = f"peer name {ethernet} netns {self._first[host]}"
            self._ip("switch", f"link add {host} up master switch type veth {peer}")
            self._ip(host, "link add docker0 up type bridge", "address add 172.17.0.1/16 dev docker0")
            if self.ipv6:
                self.run(
                    host, "sh", "-c", "echo 1 >/proc/sys/net/ipv6/conf/all/keep_addr_on_down", check=True
                )
            for name, network in [(ethernet, 77)] + [("ib0", 78)] * (host != "node1"):
                address = self._address(network, host) + ("/64 nodad" if self.ipv6 else "/24")
                self._ip(host, f"address add {address} dev {name}", f"link set {name} up")
        for host, name in [*self.ethernet.items(), ("node2", "ib0"), ("node3", "ib0")]:
            self._await_link(host, name)

    def _await_link(self, host, name):
        # The kernel may take a second to mark a link as running, unless it is asked about that link.
        for _ in range(100):
            if "state UP" in self._ip(host, f"link show {name}"):
                break
            time.sleep(0.02)

    def _serve(self):
        for host in self.hosts:
            log = f"{self.directory}/{host}.log"
            munge = (
                f"--key-file {self.directory}/munge.key --log-file /run/munge/log --seed-file /run/munge/seed"
            )
            steps = [f"$(command -v sshd) -E {log}"]
            if self.slurm:
                steps += [
                    f"munged --force {munge}",
                    *[f"slurmctld -L {log}"] * (host == "node1"),
                    f"slurmd -L {log}",
                ]
            clean = ["env", "-i", f"PATH={_SYSTEM_PATH}", f"SLURM_CONF={self._login['SLURM_CONF']}"]
            with open(log, "a") as output:
                script = " && ".join(steps)
                if self.start(host, *clean, "sh", "-c", script, stdout=output, stderr=output).wait():
                    raise RuntimeError(f"the daemons of {host} did not start:\n{Path(log).read_text()}")
        deadline = time.monotonic() + 60
        while self.slurm and self.run("node1", "sinfo", "-h", "-o", "%D %t").stdout != "3 idle\n":
            if time.monotonic() > deadline:
                raise RuntimeError(f"Slurm did not start:\n{(self.directory / 'node1.log').read_text()}")
            time.sleep(0.1)
        self._adopt()


@contextlib.contextmanager
def or_skip(manager):
    """Enter a Cluster or `shaped`, and skip the test with the reason if this machine cannot."""
    with contextlib.ExitStack() as stack:
        try:
            value = stack.enter_context(manager)
        except Unavailable as reason:
            pytest.skip(str(reason))
        yield value


@pytest.fixture(scope="session")
def cluster():
    with or_skip(Cluster()) as hosts:
        yield hosts


@pytest.fixture(scope="session")
def warm(cluster):
    """Stands for `python` on every host, and runs a script in a process that has imported torch already."""
    with cluster.warm() as python:
        yield python


@pytest.fixture(autouse=True)
def _sweep_cluster(request):
    hosts = request.getfixturevalue("cluster") if "cluster" in request.fixturenames else None
    yield
    if hosts:
        hosts.sweep()
