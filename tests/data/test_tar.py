import pickle
import tarfile
from pathlib import Path

import pytest

from rondel.cli.index import main
from rondel.data import DataError, Loader, TarDataset

HERE = Path(__file__).parent
LONG = "a.b/" + "é" * 120
MEMBERS = [("1.JPG", b"one"), ("1.seg.png", b""), ("README", b"x"), ("._2.jpg", b"x"), ("2.jpg", b"2" * 600)]
MEMBERS += [("__meta__/a.txt", b"x"), (f"{LONG}.cls", b"7")]
WANT = [
    {"__key__": "1", "jpg": b"one", "seg.png": b""},
    {"__key__": "2", "jpg": b"2" * 600},
    {"__key__": LONG, "cls": b"7"},
]


def special(name, kind):
    (info := tarfile.TarInfo(name)).type = kind
    return info


@pytest.mark.parametrize("name", ["s.tar", "s.TAR.gz"])
@pytest.mark.parametrize("form", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_members_are_grouped_by_key_with_an_index_and_without(write, tmp_path, name, form):
    write.tar(f"a/{name}", [special("a.b", tarfile.DIRTYPE), *MEMBERS], format=form)
    write.tar("a/empty.tar", []), write.file("a/notes.txt", b"x")
    assert main([f"{tmp_path}/a"]) == 0
    for index in None, tmp_path / "a":
        dataset = TarDataset(tmp_path / "a", index)
        assert list(dataset) == list(pickle.loads(pickle.dumps(dataset))) == WANT
    (batch,) = Loader(dataset, 3, shuffle=False)
    assert batch["jpg"] == [b"one", b"2" * 600, None] and batch["cls"] == [None, None, b"7"]


def test_a_version_1_index_still_opens_and_is_written_alike(tmp_path):
    assert list(TarDataset(HERE / "shard_v1.tar.gz", HERE / "shard_v1.tar.gz.idx")) == WANT
    assert main([str(HERE / "shard_v1.tar.gz"), "-o", str(tmp_path)]) == 0
    assert (tmp_path / "shard_v1.tar.gz.idx").read_bytes() == (HERE / "shard_v1.tar.gz.idx").read_bytes()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:1700], "is cut short: it ends at byte 1700, inside 2.a"),
        (lambda data: data[:1024], "is cut short: it ends at byte 1024, with no end-of-archive mark"),
        (
            lambda data: data[:1030] + b"x" + data[1031:],
            "has a damaged header, or a second archive, at byte 1024",
        ),
        (lambda data: data * 2, "has a damaged header, or a second archive, at byte 10240"),
        (lambda data: b"<html>", "has no sound tar header at byte 0"),
        (lambda data: b"", "has no sound tar header at byte 0"),
    ],
)
def test_a_damaged_shard_is_named_with_the_place(write, damage, message):
    data = write.tar("s.tar", [("1.a", b"1"), ("2.a", b"2" * 500)]).read_bytes()
    with pytest.raises(DataError, match=f"s.tar {message}"):
        TarDataset(write.file("s.tar", damage(data)))


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ([("1.a", b""), ("2.a", b""), ("1.b", b"")], "1.b at byte 1024 lies apart"),
        ([("1.a", b""), ("1.A", b"")], "1.A at byte 512 is the second"),
        ([special("1.a", tarfile.LNKTYPE)], "1.a at byte 0 is no plain file"),
    ],
)
def test_a_layout_that_would_lose_samples_is_refused(write, members, message):
    with pytest.raises(DataError, match=message):
        TarDataset(write.tar("s.tar", members))


def test_an_index_that_does_not_fit_is_refused(write, tmp_path):
    main([str(shard := write.tar("s.tar", [("1.a", b"1")]))])
    index = (tmp_path / "s.tar.idx").read_bytes()
    for members, stored, message in (
        ([("1.a", b"1")], index[:-1], "damaged or cut short"),
        ([("1.a", b"1")], index[:7] + b"\2" + index[8:], "has version 2"),
        ([("1.a", b"1")], b"0 16\n", "no index of a tar file"),
        ([("1.a", bytes(20000))], index, "of a shard of 10240 bytes"),
        ([("2.a", b"1")], index, "sample 0 at byte 0 is not the '1'"),
    ):
        write.tar("s.tar", members)
        with pytest.raises(DataError, match=f"does not fit.*{message}.*rondel index"):
            TarDataset(shard, write.file("s.tar.idx", stored))[0]


def test_any_damage_to_an_index_or_a_header_is_an_error_or_harmless(write, tmp_path, mutants):
    main([str(shard := write.tar("s.tar", MEMBERS))])
    cases = [("b.idx", data) for data in mutants((tmp_path / "s.tar.idx").read_bytes(), 200)]
    for name, data in cases + [("b.tar", data) for data in mutants(shard.read_bytes(), 100, within=500)]:
        path = write.file(name, data)
        try:
            assert list(TarDataset(shard, path) if name == "b.idx" else TarDataset(path)) == WANT
        except DataError as error:
            assert name in str(error)
