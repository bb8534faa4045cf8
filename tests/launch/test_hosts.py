import contextlib
import queue
import random
import time
from collections import Counter

import psutil
import pytest

from rondel.launch import discovery, flags, hosts
from rondel.launch.plan import plan


@pytest.mark.parametrize(
    ("text", "want"),
    [
        ("192.168.11.3:1,192.168.11.5:2", [("192.168.11.3", 1), ("192.168.11.5", 2)]),
        ("a:2,b:4,", [("a", 2), ("b", 4)]),
        (" a:2  b : 4\n", [("a", 2), ("b", 4)]),
        ("n[09-10,3]:2,me@g[1]x", [("n09", 2), ("n10", 2), ("n3", 2), ("me@g1x", 1)]),
        ("a,b.example.org:3", [("a", 1), ("b.example.org", 3)]),
        ("[fd00::2]:4 [::1],me@[fe80::1%eth0]:2", [("fd00::2", 4), ("::1", 1), ("me@fe80::1%eth0", 2)]),
    ],
)
def test_host_lists_are_read_as_people_write_them(text, want):
    assert hosts.parse_list(text) == want


@pytest.mark.parametrize(
    "item",
    [
        "a:",
        "a:x",
        "a:-1",
        "a:1.5",
        "a:1:2",
        ":2",
        "4",
        "4.0",
        "-oProxyCommand=x",
        "a$(id)",
        "fd00::2:4",
        "[a]:1",
        "n[3-1]",
        "n[1-3",
    ],
)
def test_a_bad_item_is_quoted(item):
    with pytest.raises(ValueError) as error:
        hosts.parse_list(f"good:1,{item}")
    assert repr(item) in str(error.value)


def test_any_spelling_of_a_host_file_gives_the_same_hosts(tmp_path):
    rng = random.Random(0)
    forms = ["{} slots={}", "{}\tslots = {} max_slots=99", "{}:{}", "  {} {}  # é", "{},{}", "{} SLOTS={},"]
    forms += ["{} max_slots={}", "{}:{} max-slots=99"]
    for _ in range(200):
        want = [(rng.choice(["10.0.0.7", "gpu-01", "a.b_c", "me@x"]), rng.randrange(9)) for _ in range(3)]
        lines = [rng.choice(["", "\n", "# note\n"]) + rng.choice(forms).format(*host) for host in want]
        text = "\n".join(lines).replace("\n", rng.choice(["\n", "\r\n", "\r"]))
        (tmp_path / "hosts").write_bytes(text.encode(rng.choice(["utf-8", "utf-8-sig", "utf-16", "latin-1"])))
        assert hosts.parse_file(hosts.read_text(tmp_path / "hosts")) == want


def test_a_host_file_takes_bare_ipv6_addresses_and_ranges():
    assert hosts.parse_file("n[1,3] slots=4\nm[1,2]") == [("n1", 4), ("n3", 4), ("m1", 1), ("m2", 1)]
    assert hosts.parse_file("a,b max_slots=4") == [("a", 1), ("b", 1)]
    assert hosts.parse_file("fd00::2 slots=4") == [("fd00::2", 4)]


@pytest.mark.parametrize("line", ["a b", "10.0.0.1 10.0.0.2", "10.0.0.1, b", "10.0.0.1:1 b", "[::2] n[1]"])
def test_a_line_may_hold_several_hosts(line):
    assert len(hosts.parse_file(line)) == 2


@pytest.mark.parametrize(
    "line",
    [
        *("b slots=two", "b slots", "b:2 slots=3", "b slots=2 c slots=2", "b slot=2"),
        *("10.0.0.1 b", "10.0.0.1\tb.example.org b", "b 10.0.0.1", "10.0.0.1 b:4", "10.0.0.1 b slots=4"),
        *("fd00::1 b", "[fd00::1] b"),
    ],
)
def test_a_bad_line_is_named_by_its_number(line):
    with pytest.raises(ValueError, match="line 3: "):
        hosts.parse_file(f"a slots=1\n\n{line}\n")


def discover(script, say):
    rules = plan(flags.parse(["--host-discovery-script", script, "x"])).elastic
    return contextlib.closing(discovery.Discovery(rules, say))


def test_a_repeated_host_has_the_same_slots_in_a_file_and_from_a_script(tmp_path, monkeypatch):
    monkeypatch.setattr(hosts, "is_local", lambda name: False)
    (file := tmp_path / "hosts").write_text("a:2\nb\na:2\nb:3\nc\n")
    want, said = {"a": 4, "b": 4, "c": 1}, queue.SimpleQueue()
    assert Counter(plan(flags.parse(["--hostfile", str(file), "x"])).hosts) == want
    assert dict(plan(flags.parse(["--hostfile", str(file), "--min-np", "1", "x"])).elastic.hosts) == want
    with discover(f"cat {file}", said.put) as found:
        assert "lists a,b more than once, so the slots add up" in said.get(timeout=60)
        assert Counter(name for name, _ in discovery.choose(found.hosts, lambda _: False, (), 99)) == want


def test_a_discovery_script_that_hangs_ends_with_the_job(tmp_path):
    with discover(f"sleep 600 & echo $! >{tmp_path}/new; mv {tmp_path}/new {tmp_path}/pid; wait", print):
        while not (tmp_path / "pid").exists():
            time.sleep(0.01)
        child = psutil.Process(int((tmp_path / "pid").read_text()))
    with contextlib.suppress(psutil.NoSuchProcess):
        while child.status() != psutil.STATUS_ZOMBIE:  # the test's time limit ends this
            time.sleep(0.01)


def test_ranks_fill_the_hosts_in_order():
    listed = hosts.parse_list("a:2,off:0,b:3")
    assert hosts.fill(listed, 3) == ["a", "a", "b"]
    assert hosts.fill(listed, None) == ["a", "a", "b", "b", "b"]
    with pytest.raises(ValueError, match="6 ranks need more than the 5 slots"):
        hosts.fill(listed, 6)


def test_local_and_cross_ranks_count_uneven_hosts():
    places = [slot[3:7] for slot in hosts.place(["a", "b", "b", "c", "a"])]
    assert places == [(0, 2, 0, 3), (0, 2, 1, 3), (1, 2, 0, 2), (0, 1, 2, 3), (1, 2, 1, 2)]
