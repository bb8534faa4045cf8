import gzip
import mmap
import pickle
import struct
import zlib
from contextlib import suppress

import numpy as np
import pytest
import torch
from google.protobuf.message import DecodeError
from tfrecord import example_pb2
from torch.utils.data import DataLoader

from rondel.cli.index import main as index
from rondel.data import DataError, Loader, TFRecordDataset, decode_image, example


def ids(dataset, **options):
    return [int(each) for batch in Loader(dataset, 4, **{"shuffle": False} | options) for each in batch["id"]]


def plain(value):
    if isinstance(value, dict):
        return {name: plain(each) for name, each in value.items()}
    if isinstance(value, torch.Tensor):
        return str(value.dtype), value.tolist()
    return [plain(each) for each in value] if isinstance(value, list) else value


@pytest.mark.parametrize(
    ("name", "height", "width", "size", "shape"),
    [("train", 10925, 10396, 71326, (3, 277, 209)), ("validation", 10813, 9993, 68618, (3, 278, 179))],
)
def test_real_imagenet_shards(samples, name, height, width, size, shape):
    dataset = TFRecordDataset(f"{samples}/tfrecord/{name}-*")
    (batch,) = Loader(dataset, 64, shuffle=False)
    assert len(batch) == 15 and batch["image/class/label"].tolist() == [[i % 10] for i in range(64)]
    assert (batch["image/height"].sum(), batch["image/width"].sum()) == (height, width)
    assert sum(len(jpeg) for (jpeg,) in batch["image/encoded"]) == size
    assert sum(decode_image(jpeg).shape[1] for (jpeg,) in batch["image/encoded"]) == height
    first = dataset[0]
    assert first["image/filename"] == [f"{name}_0".encode()]
    assert decode_image(first["image/encoded"][0]).shape == shape
    assert first["image/object/bbox/xmin"].tolist() == pytest.approx([0.2946848] if name == "train" else [])


def test_real_examples_and_sequence_examples(samples):
    (batch,) = Loader(TFRecordDataset(samples / "tfrecord/example.tfrecord"), 4, shuffle=False)
    want = {"x_float": torch.arange(40.0).view(4, 10), "x_int": torch.arange(40).view(4, 10) * 10}
    assert plain(batch) == plain(want | {"x_byte": [[b"test str"]] * 4})
    sequences = TFRecordDataset(samples / "tfrecord/sequence_example.tfrecord")
    for number, (steps, total) in enumerate([(3, 135), (5, 725), (7, 1715), (9, 3105)]):
        item = sequences[number]
        assert item["x_int"].equal(want["x_int"][number]) and item["x_byte_seq"] == [[b"test str"]] * steps
        assert (sum(item["x_float_seq"]).sum(), sum(item["x_int_seq"]).sum()) == (total, total * 10)


def test_a_real_index_of_another_file_is_refused(samples):
    with pytest.raises(
        DataError, match=r"train.idx does not fit .*-00008: .* 12078679, but the file at byte 101327"
    ):
        TFRecordDataset(f"{samples}/tfrecord/train-*", index=samples / "tfrecord/train.idx")


def test_a_feature_is_stacked_where_lengths_agree_and_a_list_where_they_differ(write):
    ints = np.array([-1, 2**63 - 1, -(2**63), 300])
    records = [
        write.example(same=ints[:2], ragged=np.ones(1), text=[b"a"], rare=ints, mixed=np.ones(1)),
        write.example(same=ints[2:], ragged=np.ones(0), text=[b"", b"c" * 200], mixed=ints[:1]),
    ]
    dataset = TFRecordDataset(write.file("a", write.framed(records)))
    want = {
        "same": torch.tensor(ints).view(2, 2),
        "ragged": [torch.ones(1), torch.ones(0)],
        "text": [[b"a"], [b"", b"c" * 200]],
        "rare": [torch.tensor(ints), torch.tensor(ints[:0])],
        "mixed": [torch.ones(1), torch.tensor([-1])],
    }
    assert "rare" not in dataset[1]
    for loader in (
        Loader(dataset, 2, shuffle=False, num_workers=1),
        DataLoader(pickle.loads(pickle.dumps(dataset)), 2),
    ):
        assert plain(next(iter(loader))) == plain(want)
    dataset.transform = lambda record: {**record, "count": len(record)}
    assert plain(next(iter(Loader(dataset, 2, shuffle=False)))) == plain(
        want | {"count": torch.tensor([5, 4])}
    )


@pytest.mark.parametrize(
    ("payload", "want"),
    [
        ("0a0e0a0c0a016112071a050a0301ac02", {"a": ("torch.int64", [1, 300])}),
        ("0a0e0a0c0a016112071a05080108ac02", {"a": ("torch.int64", [1, 300])}),  # unpacked
        ("0a0e0a0c120712050d0000803f0a0161", {"a": ("torch.float32", [1.0])}),  # unpacked, value before key
        ("18070a050a030a01612a0100", {"a": []}),  # unknown fields, and a feature of no kind
        ("0a180a0a0a016112051a030a01010a0a0a016112051a030a0102", {"a": ("torch.int64", [2])}),  # a repeat
        ("", {}),
    ],
)
def test_every_legal_encoding_is_read(write, payload, want):
    assert plain(TFRecordDataset(write.file("a", write.framed([bytes.fromhex(payload)])))[0]) == want


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("indexed", [False, True])
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_uneven_files_are_split_by_record_with_equal_steps(write, tmp_path, workers, indexed, pack):
    write.file("train/a", pack(write.numbered(range(10))))
    write.file("train/b", pack(write.numbered(range(10, 110))))
    assert not indexed or index([f"{tmp_path}/train", "-o", f"{tmp_path}/idx"]) == 0
    dataset = TFRecordDataset(f"{tmp_path}/train/*", index=f"{tmp_path}/idx/*" if indexed else None)
    ranks = [list(Loader(dataset, 4, num_workers=workers, rank=rank, world_size=2)) for rank in range(2)]
    assert list(map(len, ranks)) == [14, 14]
    assert sorted(int(each) for rank in ranks for batch in rank for each in batch["id"]) == list(range(110))


def test_a_folder_as_users_have_it_gives_the_clean_result(write, tmp_path, capsys):
    write.file("t-1.tfrecord", gzip.compress(write.numbered([0])) + gzip.compress(write.numbered([1])))
    write.file("T-2.TFRECORD", zlib.compress(write.numbered([2])))
    write.file("t-3.tfrecord", b"")
    write.file("t-4.tfrecord.gz", gzip.compress(b""))
    write.file("t-10.tfrecord", write.numbered([3, 4]))
    for stray in "README", "dataset_info.json", ".DS_Store", "._t-1.tfrecord", "old/t-5.tfrecord":
        write.file(stray, b"nothing but some text")
    write.file("_SUCCESS", b""), write.file("notes.gz", gzip.compress(b"more text, packed"))
    assert ids(pickle.loads(pickle.dumps(TFRecordDataset(tmp_path)))) == [0, 1, 2, 3, 4]
    assert "dataset_info.json" in capsys.readouterr().err
    assert index([str(tmp_path)]) == 0
    for indexes in tmp_path, f"{tmp_path}/*.idx":
        assert ids(TFRecordDataset(f"{tmp_path}/*", index=indexes)) == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("length", [35615, 40056])
def test_a_plain_file_may_start_like_a_compressed_one(write, length):
    payload = write.example(a=[bytes(length - 23)])
    assert len(payload) == length
    assert TFRecordDataset(write.file("a", write.framed([payload])))[0] == {"a": [bytes(length - 23)]}


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
        lambda text: text.replace("\n", "\r").encode(),
        lambda text: text.strip().encode(),
        lambda text: ("# offset size\n\n" + text.replace(" ", "\t").replace("\n", " \n\n")).encode(),
    ],
)
def test_an_index_saved_by_any_editor_is_read(write, save):
    shard = write.file("a", write.numbered(range(3)))
    assert ids(TFRecordDataset(shard, index=write.file("i", save("0 31\n31 31\n62 31\n")))) == [0, 1, 2]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("0 31\n31 31\n", "i does not fit .*a: its last record ends at byte 62"),
        ("0 31\n31 62\n", "i does not fit .*a: record 1 at byte 31 should have 62 bytes"),
        ("0 31\n62 31\n", "i, line 2: expected the offset 31"),
        ("0 31\n\n31 x\n", "i, line 3: .*'31 x'"),
        ("0 0\n0 93\n", "i, line 1"),
        (f"0 {2**63 - 1}\n{2**63 - 1} {2**63 - 1}\n", "i, line 1"),
    ],
)
def test_a_wrong_index_is_named_with_the_place(write, text, message):
    with pytest.raises(DataError, match=message):
        ids(TFRecordDataset(write.file("a", write.numbered(range(3))), index=write.file("i", text.encode())))


def test_indexes_pair_with_shards_by_name_and_else_by_order(write, tmp_path):
    for number in 1, 2:
        write.file(f"d/t{number}.tfrecord", write.numbered(range(number)))
        text = b"0 31\n31 31\n"[: 6 * number - 1]
        write.file(f"named/T{number}.index", text), write.file(f"ordered/i{number}", text)
    write.file("named/a.index", b"0 99"), write.file("named/README", b"text")
    for folder in "named", "ordered":
        assert ids(TFRecordDataset(tmp_path / "d", index=tmp_path / folder)) == [0, 0, 1]
    (tmp_path / "named/T2.index").unlink()
    with pytest.raises(DataError, match=r"No index for .*t2\.tfrecord"):
        TFRecordDataset(tmp_path / "d", index=tmp_path / "named")
    with pytest.raises(DataError, match=r"1 indexes .* 2 shards"):
        TFRecordDataset(tmp_path / "d", index=[tmp_path / "named/T1.index"])


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data, _: data[:-1], ": record 2 at byte 62 is cut short"),
        (lambda data, _: data[:65], ": record 2 at byte 62 is cut short"),
        (lambda data, _: b"?" + data[1:], ": record 0 at byte 0 has a damaged header"),
        (lambda data, _: data[:50] + b"?" + data[51:], ": record 1 at byte 31 is damaged: its checksum"),
        (lambda data, framed: framed([struct.pack("<Q", 2**62)])[12:], ": record 0 at byte 0 is cut short"),
        (
            lambda data, framed: data + framed([b"raw bytes"]),
            ": record 3 at byte 93 is not a tf.train.Example",
        ),
        (lambda data, _: gzip.compress(data)[:-3], " cannot be unpacked, by byte .* cut short"),
        (lambda data, _: gzip.compress(data)[:-8] + bytes(8), " cannot be unpacked"),
    ],
)
def test_a_damaged_shard_is_named_with_the_place_and_never_skipped(write, tmp_path, damage, message):
    write.file("part1", write.numbered(range(3)))
    write.file("part2", damage(write.numbered(range(3)), write.framed))
    with pytest.raises(DataError, match=f"part2{message}"):
        ids(TFRecordDataset(tmp_path))


@pytest.mark.parametrize("target", ["shard", "indexed shard", "gzip", "index"])
def test_a_fuzzed_file_is_refused_or_gives_true_records(write, mutants, target):
    data, text, refused = write.numbered(range(4)), b"0 31\n31 31\n62 31\n93 31\n", 0
    for mutant in mutants({"gzip": gzip.compress(data, mtime=0), "index": text}.get(target, data), 400):
        shard = write.file("a", data if target == "index" else mutant)
        indexes = write.file("i", mutant if target == "index" else text) if "index" in target else None
        try:
            got = ids(TFRecordDataset(shard, indexes))
        except DataError as error:
            assert str(shard.parent) in str(error)
            refused += 1
        else:  # a file that is cut between two records is a valid file
            assert got == [0, 1, 2, 3][: len(got) if target == "shard" or not mutant else 4]
    assert refused > 200


def test_a_fuzzed_example_is_refused_or_read_as_protobuf_reads_it(write, mutants):
    clean = write.example(i=np.array([1, -5, 300]), f=np.array([0.5, 2]), b=[b"one", b""], l=[b"x" * 130])
    compared = 0
    for mutant in mutants(clean, 6000, within=100):
        try:
            raws = example.parse(mutant + bytes(4), 0, len(mutant))
            got = {name: example.column([raw])[0] for name, raw in raws.items() if raw[0] != example.STEPS}
            message = example_pb2.Example.FromString(mutant)
        except (example.Malformed, DecodeError):
            continue
        # Protobuf sets a whole entry aside if it holds an unknown field, so `got` may have more names.
        for name, feature in message.features.feature.items():
            want = list(getattr(feature, kind).value) if (kind := feature.WhichOneof("kind")) else []
            np.testing.assert_equal(got[name] if isinstance(got[name], list) else got[name].tolist(), want)
            compared += 1
    assert compared > 3000


def test_random_examples_come_back_as_written(write):
    random = np.random.default_rng(0)
    records = [
        {
            "n" * random.integers(1, 140): random.integers(-(2**63), 2**63 - 1, count) >> random.integers(64),
            "é": random.random(random.integers(40), np.float32),
            "b": [random.bytes(random.integers(140)) for _ in range(random.integers(3))],
        }
        for count in random.integers(15, size=300)
    ]
    dataset = TFRecordDataset(write.file("a", write.framed(write.example(**each) for each in records)))
    got = [item for items in Loader(dataset, 32, shuffle=False, collate_fn=list) for item in items]
    want = [
        {k: v if isinstance(v, list) else torch.from_numpy(v) for k, v in each.items()} for each in records
    ]
    assert plain(got) == plain(want)


def test_no_damage_makes_the_parser_read_past_a_records_checksum(write, mutants):
    class Guarded(bytes):
        def __getitem__(self, place):
            assert (place.stop if isinstance(place, slice) else place + 1) <= len(self)
            return super().__getitem__(place)

    for payload in mutants(write.example(a=[b"xy"], b=np.arange(3), c=np.ones(2)), 3000):
        with suppress(example.Malformed):
            example.parse(Guarded(payload + bytes(4)), 0, len(payload))


@pytest.mark.parametrize("spare", [0, 5])
def test_nothing_is_read_past_a_file_that_ends_with_a_page(write, spare):
    """That would raise SIGBUS. The last feature claims a name that reaches beyond the file."""
    last = write.framed([b"\x0a\x04\x0a\x02\x0a\x7f"])
    filler = write.framed([bytes(mmap.PAGESIZE - 16 - len(last) - spare)])
    with pytest.raises(DataError):
        TFRecordDataset(write.file("t", filler + last + bytes(spare)))[1]
