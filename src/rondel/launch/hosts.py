"""Parses host lists and host files, and assigns ranks to their slots."""

import ipaddress
import itertools
import re
import socket
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from rondel.bootstrap import slurm
from rondel.text import decoding

MAX_RANKS = 1 << 17
MAX_FILE_BYTES = 1 << 24

_ITEM = re.compile(
    r"(?P<user>\w[\w.-]*@)?(?:\[(?P<ipv6>[^]]+)\]|(?P<name>\w[\w.-]*))(?::(?P<slots>.*))?", re.A
)
_ADDRESS = re.compile(r"\d+(\.\d+){3}|\[\S+\]")
_FORMS = "Write NAME:SLOTS, such as node1:4, 10.0.0.2:4 or [fd00::2]:4."


class Host(NamedTuple):
    name: str
    slots: int


class Slot(NamedTuple):
    """A rank's place."""

    hostname: str
    rank: int
    size: int
    local_rank: int
    local_size: int
    cross_rank: int
    cross_size: int
    node_rank: int
    nodes: int


def _is_ipv6(text: str) -> bool:
    try:
        return bool(re.fullmatch(r"[\w:.%-]+", text, re.A) and ipaddress.IPv6Address(text))
    except ValueError:
        return False


def _host(item: str, slots: str | None, default: int) -> Host:
    match = _ITEM.fullmatch(f"[{item}]" if slots and _is_ipv6(item) else item)
    if not match or (match["ipv6"] and not _is_ipv6(match["ipv6"])) or (slots and match["slots"]):
        raise ValueError(f"{item!r} is not a host. {_FORMS}")
    if re.fullmatch(r"\d+(\.0+)?", match["name"] or ""):
        raise ValueError(f"{item!r} is a number, not a host. {_FORMS}")
    count = next(text for text in (slots, match["slots"], str(default)) if text is not None)
    if not re.fullmatch(r"[0-9]{1,9}", count) or int(count) > MAX_RANKS:
        raise ValueError(f"{item!r} has {count!r} slots. Give a whole number, at most {MAX_RANKS}.")
    return Host((match["user"] or "") + (match["ipv6"] or match["name"]), int(count))


def _hosts(item: str, slots: str | None, default: int) -> list[Host]:
    """Those of one item, which may hold Slurm's ranges: `node[1-2]:4`."""
    if not (ranged := re.fullmatch(r"([^:@]+@)?([^:@[]+\[[^:@]*)(:.*)?", item)):
        return [_host(item, slots, default)]
    user, names, tail = ranged.groups("")
    return [_host(user + name + tail, slots, default) for name in slurm.expand_hosts(names)]


def parse_list(text: str, default_slots: int = 1) -> list[Host]:
    """Items are separated by commas, semicolons or white space."""
    items = re.findall(r"(?:\[[^]\s]*\]|[^\s,;])+", re.sub(r"(?<!:)[ \t]*:[ \t]*(?!:)", ":", text))
    return [host for item in items for host in _hosts(item, None, default_slots)]


def _pairs_address_and_name(line: str) -> bool:
    pair = re.match(r"([\w.-]+|\[\S+\])\s+([\w.-]+|\[\S+\])(?![^\s:,;])", line)
    return pair is not None and sum(bool(_ADDRESS.fullmatch(word)) for word in pair.groups()) == 1


def parse_file(text: str, default_slots: int = 1) -> list[Host]:
    """Each line is `name slots=N`, `name N`, or a host list; `#` starts a comment."""
    hosts = []
    for number, whole in enumerate(text.splitlines(), 1):
        line = whole.partition("#")[0]
        # As in Open MPI, max_slots counts only after a bare name.
        bare = re.fullmatch(r"\s*(?:\[[^]\s]*\]|[^\s,;:])+[\s,;]+max[-_]slots\s*=\s*\d+[\s,;]*", line)
        line = re.sub(r"\bmax[-_]slots\s*=\s*(\d+)", r"slots=\1" if bare else "", line).strip(" \t\xa0\x1a,;")
        try:
            if match := re.fullmatch(r"(\S*[^\s,;])[\s,;]+(?:slots\s*=\s*(\S+)|(\d+))", line, re.I):
                hosts += _hosts(match[1], match[2] or match[3], default_slots)
            elif re.search(r"\sslots\b", line, re.I):
                raise ValueError(f"{line!r} is not a host. Write NAME slots=N, one host a line.")
            elif _pairs_address_and_name(line):
                advice = "Keep one of the two; or, if they are different hosts, put a comma between them."
                raise ValueError(f"{line!r} has an address and a name, as in /etc/hosts. {advice}")
            else:
                hosts += parse_list(line, default_slots)
        except ValueError as error:
            raise ValueError(f"line {number}: {error}") from None
    return hosts


def read_text(path: str) -> str:
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise ValueError(f"cannot be read: {error.strerror}.") from None
    return decode(data)


def decode(data: bytes) -> str:
    if len(data) > MAX_FILE_BYTES:
        raise ValueError(f"is over the limit of {MAX_FILE_BYTES >> 20} MiB.")
    return decoding.decode(data)


def merge(hosts: Iterable[Host]) -> list[Host]:
    """Each host that has slots, once, with the slots of all its entries."""
    slots: Counter[str] = Counter()
    for host in hosts:
        slots[host.name] += host.slots
    return [Host(name, count) for name, count in slots.items() if count]


def fill(hosts: Sequence[Host], size: int | None) -> list[str]:
    """The host of each rank: `size` of them, or one for every slot."""
    slots = sum(host.slots for host in hosts)
    size = slots if size is None else size
    if not 0 < size <= MAX_RANKS:
        raise ValueError(f"a job has from 1 to {MAX_RANKS} ranks, not {size}.")
    if size > slots:
        raise ValueError(f"{size} ranks need more than the {slots} slots given. Add some, as NAME:SLOTS.")
    return list(itertools.islice((host.name for host in hosts for _ in range(host.slots)), size))


def spread(hosts: Sequence[Host], size: int) -> list[str]:
    """The host of each of `size` ranks, in proportion to the hosts' slots."""
    every = fill(merge(hosts), None)
    return [every[(2 * rank + 1) * len(every) // (2 * size)] for rank in range(size)]


def place(names: Sequence[str]) -> list[Slot]:
    """The place of each rank, given its host."""
    counters: defaultdict[str | int, Iterator[int]] = defaultdict(itertools.count)  # by host, by local rank
    local_ranks = [next(counters[name]) for name in names]
    local_sizes, cross_sizes = Counter(names), Counter(local_ranks)
    nodes = {name: (index, len(local_sizes)) for index, name in enumerate(local_sizes)}
    slots = []
    for rank, (name, local) in enumerate(zip(names, local_ranks, strict=True)):
        cross = next(counters[local]), cross_sizes[local]
        slots.append(Slot(name, rank, len(names), local, local_sizes[name], *cross, *nodes[name]))
    return slots


def is_local(name: str) -> bool:
    """Whether `name` leads to this machine. No packet is sent to it."""
    if name.lower() in ("localhost", socket.gethostname().lower()):
        return True
    try:
        for family, kind, _, _, address in socket.getaddrinfo(name, 9, type=socket.SOCK_DGRAM):
            with socket.socket(family, kind) as probe:
                if not probe.connect_ex(address):
                    source = probe.getsockname()[0]
                    if source == address[0] or ipaddress.ip_address(source).is_loopback:
                        return True
    except (OSError, UnicodeError):  # perhaps an alias that only ssh knows
        pass
    return False
