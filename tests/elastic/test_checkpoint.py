"""Snapshots, the file format, and the directory, in one process."""

import argparse
import json
import math
import random
import struct
import threading
import time
import zlib
from collections import Counter, OrderedDict, deque
from pathlib import Path

import numpy as np
import pytest
import torch

from rondel.elastic import checkpoint, directory, finite, reading, rng
from rondel.elastic.checkpoint import Checkpoint, CheckpointError, CorruptCheckpoint
from rondel.elastic.snapshot import DoubleBuffer, Snapshot, by_reference

FORMAT_1 = Path(__file__).with_name("format-1.ckpt")


def every_kind():
    """What format-1.ckpt holds, so add nothing to it."""
    grid = torch.arange(24.0).reshape(1, 2, 3, 4)
    state_dict = OrderedDict(weight=grid.contiguous(memory_format=torch.channels_last))
    state_dict._metadata = {"": {"version": 2}}
    return [
        *(None, True, -(2**70), 0.1, float("inf"), "ü\n", b"\0\xff", 1 - 2j, range(1, 9, 2), ["tensor", 0]),
        *((1, [2]), {3}, frozenset("a"), {(1, 2): 3, 4: 5}, Counter(a=2), deque([1], 5), state_dict),
        *(argparse.Namespace(rate=0.5), Path("a/b"), torch.Size([2]), torch.bfloat16, torch.device("cpu")),
        *(grid.to(kind) for kind in (torch.bool, torch.int16, torch.bfloat16, torch.complex64)),
        *(torch.tensor(7), torch.empty(0, 3), torch.eye(3).to_sparse(), torch.nn.Parameter(torch.ones(2))),
        *(np.arange(6).reshape(2, 3).astype(">i2").T, np.array(["ab", "c"]), np.array(1.5), np.float32(2.5)),
    ]


def assert_same(got, want):
    assert type(got) is type(want)
    if isinstance(want, torch.Tensor):
        torch.testing.assert_close(got, want, rtol=0, atol=0)
    elif isinstance(want, np.ndarray):
        np.testing.assert_array_equal(got, want, strict=True)
    elif isinstance(want, dict):
        assert_same(list(got.items()), list(want.items()))
        assert getattr(got, "_metadata", None) == getattr(want, "_metadata", None)
    elif isinstance(want, list | tuple):
        for pair in zip(got, want, strict=True):
            assert_same(*pair)
    else:
        assert got == want


def saved(value, commit=1, buffers=None):
    buffers = buffers or DoubleBuffer(by_reference)
    buffers.put(value)
    return Checkpoint(commit, {"it": buffers.last}, [])


def written(path, value):
    with path.open("wb") as file:
        checkpoint.write(file, saved(value))
    return path


def sealed(data):
    return data + struct.pack("<I", zlib.crc32(data))


def test_format_1_opens():
    found = checkpoint.read(FORMAT_1)
    assert found.commit == 7
    assert_same(found.values["it"].value(), every_kind())
    with torch.random.fork_rng():
        rng.set_state(found.random[0])
        drawn = random.random(), np.random.rand(), torch.rand(1)
    seeded = torch.Generator().manual_seed(1)
    assert drawn == (
        random.Random(1).random(),
        np.random.RandomState(1).rand(),
        torch.rand(1, generator=seeded),
    )


def test_a_numpy_generator_that_cannot_be_saved_is_named(capfd):
    usual = np.random.get_bit_generator()
    np.random.set_bit_generator(np.random.PCG64())
    try:
        assert "numpy" not in rng.get_state()
    finally:
        np.random.set_bit_generator(usual)
    assert "only if it is an MT19937" in capfd.readouterr().err


def test_any_nest_of_values_comes_back_from_a_file_as_it_was(tmp_path):
    grid = torch.arange(24.0).reshape(4, 6)
    views = [grid.T, grid[1:, ::2], grid[0].expand(3, 6), (grid * 1j).conj(), np.empty((0, 2)), np.str_("a")]
    dice, leaves, buffers = random.Random(0), every_kind() + views, DoubleBuffer(None)

    def nest(depth):
        items = [nest(depth - 1) if depth else dice.choice(leaves) for _ in range(dice.randrange(4))]
        return dice.choice([items, tuple(items), dict(enumerate(items))])

    for value in [leaves, *(nest(2) for _ in range(50))]:
        with (tmp_path / "f").open("wb") as file:
            checkpoint.write(file, saved(value, buffers=buffers))  # into the memory of the value before
        assert_same(checkpoint.read(tmp_path / "f").values["it"].value(), value)
    last = torch.ones(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)
    assert checkpoint.read(written(tmp_path / "f", last)).values["it"].value().stride() == last.stride()


def test_a_checkpoint_can_be_sent_as_its_header_and_its_data():
    sent = saved(every_kind())
    received = checkpoint.from_header(sent.header())
    for target, source in zip(received.data(), sent.data(), strict=True):
        target.copy_(source)
    assert_same(received.values["it"].value(share=True), every_kind())


def test_a_snapshot_shares_nothing_with_the_value_or_its_copies():
    value = [torch.zeros(2), np.zeros(2), [0]]
    snapshot = saved(value).values["it"]
    for changed in (value, snapshot.value()):
        for part in changed:
            part[0] = 1
    assert_same(snapshot.value(), [torch.zeros(2), np.zeros(2), [0]])


def test_a_copy_on_one_thread_is_the_same_in_any_layout():
    grid = torch.arange(2.0**17).view(2, 4, 128, 128)
    value = [grid, grid.contiguous(memory_format=torch.channels_last), grid[1], grid[..., ::2], grid[0, 0, 0]]
    value += [grid[:1].expand(3, -1, -1, -1), (grid * 1j).conj(), (grid * 1j).conj().imag, grid.bfloat16()]
    (snapshot := Snapshot()).take(value, by_reference, one_thread=True)
    assert_same(snapshot.value(), value)


def test_every_changed_byte_and_every_cut_is_noticed(tmp_path):
    whole = written(tmp_path / "f", torch.ones(3)).read_bytes()
    for at in range(len(whole)):
        for data in (whole[:at], whole[:at] + bytes([whole[at] ^ 4]) + whole[at + 1 :]):
            (tmp_path / "f").write_bytes(data)
            with pytest.raises(CorruptCheckpoint):
                checkpoint.read(tmp_path / "f")


def test_a_newer_format_is_refused_and_not_taken_for_damage(tmp_path):
    (tmp_path / "f").write_bytes(sealed(b"RONDELCK" + struct.pack("<IQ", 2, 0)))
    with pytest.raises(CheckpointError, match="has format 2") as caught:
        checkpoint.read(tmp_path / "f")
    assert not isinstance(caught.value, CorruptCheckpoint)


def test_a_file_can_name_nothing_but_data(tmp_path):
    def forged(tree, tensors=()):
        header = json.dumps({"commit": 1, "random": [], "values": {"it": {"tree": tree, "tensors": tensors}}})
        start = b"RONDELCK" + struct.pack("<IQ", 1, len(header))
        (tmp_path / "f").write_bytes(sealed(start + header.encode() + bytes(8)))
        return checkpoint.read(tmp_path / "f").values["it"].value()

    objects = ["ndarray", ["tuple", [["tensor", 0, "cpu"], "O", None]]]
    assert forged(["tensor", 0, "cpu"], [["int64", [], []]]) == 0
    for case in [(["print", "x"],), (["dtype", "load"],), (objects, [["uint8", [8], [1]]])]:
        with pytest.raises((KeyError, ValueError)):
            forged(*case)
    for layout in (["uint8", [1 << 50], [1]], ["uint8", [2], [1 << 30]], ["load", [1], [1]]):
        with pytest.raises(CorruptCheckpoint):
            forged(None, [layout])


def test_a_slow_writer_skips_to_the_newest_commit_and_each_file_holds_its_own(tmp_path, monkeypatch):
    writing, go, write = threading.Event(), threading.Event(), checkpoint.write
    monkeypatch.setattr(checkpoint, "write", lambda *args: (writing.set(), go.wait(60), write(*args)))
    held, buffers = directory.claim(tmp_path, "job", "token", first=True), DoubleBuffer(None)

    def commit(number):
        held.submit(None)
        held.submit(saved(torch.full([4], number), number, buffers))

    def on_disk():
        held.flush()
        found = [checkpoint.read(path) for path in sorted(tmp_path.glob("commit-*"))]
        assert all(each.values["it"].value().tolist() == [each.commit] * 4 for each in found)
        return [each.commit for each in found]

    for number in range(1, 6):
        commit(number)
        assert writing.wait(60)
    go.set()
    assert on_disk() == [1, 5]
    assert len(buffers._all) == 2
    for number in (6, 7):
        commit(number)
        held.flush()
    assert on_disk() == [5, 6, 7]
    held.close()


def test_commits_within_the_interval_wait_for_its_end_or_a_flush(tmp_path, monkeypatch):
    monkeypatch.setenv("RONDEL_CHECKPOINT_SECONDS", "1e9")
    held = directory.claim(tmp_path, "job", "token", first=True)
    held.submit(saved(0, 1))
    held.flush()
    for number in 2, 3, 4:
        held.submit(saved(0, number))
        assert not held.ready()
    held.close()
    assert [entry.commit for entry in reading.entries(tmp_path)] == [4, 1]


def test_a_commit_is_written_when_the_interval_ends_though_no_other_comes(tmp_path, monkeypatch):
    monkeypatch.setenv("RONDEL_CHECKPOINT_SECONDS", "0.1")
    held = directory.claim(tmp_path, "job", "token", first=True)
    held.submit(saved(0, 1))
    held.flush()
    held.submit(saved(0, 2))
    while len(reading.entries(tmp_path)) < 2:
        time.sleep(0.01)
    held.close()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_every_value_that_is_not_finite_is_found(dtype):
    most = torch.finfo(dtype).max
    for value in (0.0, -0.0, most, -most, math.inf, -math.inf, math.nan, -math.nan):
        values = saved([torch.ones(3), torch.tensor([1, value, -1], dtype=dtype)]).values
        assert finite.flawed(values) == (set() if math.isfinite(value) else {("it", 1)})
