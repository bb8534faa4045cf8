import pickle
import resource

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, random_split

from rondel.data import DataError, Loader, NpyDataset

ROWS = np.arange(120, dtype=np.float32).reshape(20, 2, 3)


def everything(dataset):
    return torch.cat(list(Loader(dataset, 7, shuffle=False))).numpy()


def test_found_files_come_in_human_order_and_a_list_keeps_its_own(write, tmp_path):
    names = ["a[1]/part1.npy", "a[1]/Part2.NPY", "a[1]/part10.npy"]
    paths = [write.npy(name, [number]) for number, name in enumerate(names)]
    for stray in ".DS_Store", "._part1.npy", "notes.txt", "part3.npy.tmp", "old.npy/x":
        write.file(f"a[1]/{stray}", b"junk")
    for source in (
        tmp_path / "a[1]",
        f"{tmp_path}/a[1]/*",
        f"{tmp_path}/a[1]/part*.npy",
        f"{tmp_path}/**/*.npy",
    ):
        assert everything(NpyDataset(source)).tolist() == [0, 1, 2]
    assert everything(NpyDataset(paths[::-1])).tolist() == [2, 1, 0]
    assert everything(NpyDataset(paths[1])).tolist() == [1]


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
@pytest.mark.parametrize("form", [np.asarray, np.asfortranarray, lambda rows: rows.astype(">f4")])
def test_any_version_byte_order_and_memory_order_gives_the_clean_result(write, tmp_path, version, form):
    for number, rows in enumerate([[], ROWS[:5], form(ROWS[5:16]), ROWS[:0], ROWS[16:]]):
        write.npy(f"{number}.npy", rows, version)
    dataset = NpyDataset(tmp_path)
    np.testing.assert_array_equal(everything(dataset), ROWS, strict=True)
    np.testing.assert_array_equal(torch.stack([dataset[at] for at in range(-20, 0)]), ROWS)
    for got, indices in zip(Loader(dataset, 8), Loader(range(20), 8), strict=True):
        np.testing.assert_array_equal(got, ROWS[indices])


@pytest.mark.parametrize("dtype", ["?", "u1", "i2", "u4", "i8", "f2", "f8", "c8"])
@pytest.mark.parametrize("shape", [(), (0,), (3,), (70000,)])
def test_every_tensor_type_and_row_size_is_read(write, dtype, shape):
    rows = np.random.default_rng(0).integers(0, 100, (9, *shape)).astype(dtype)
    dataset = NpyDataset([write.npy("a.npy", rows[:4]), write.npy("b.npy", rows[4:])])
    assert np.array_equal(got := everything(dataset), rows) and got.dtype == rows.dtype


def test_a_dict_of_arrays_stays_aligned_however_they_are_sharded(write, tmp_path):
    write.npy("x0.npy", ROWS[:3]), write.npy("x1.npy", ROWS[3:])
    dataset = NpyDataset({"x": f"{tmp_path}/x*", "y": write.npy("y.npy", np.arange(20))})
    part = random_split(dataset, [15, 5])[0]
    for loader in (
        Loader(dataset, 6),
        Loader(part, 6, collate_fn=torch.utils.data.default_collate),
        DataLoader(part, 6),
    ):
        for batch in loader:
            np.testing.assert_array_equal(batch["x"], ROWS[batch["y"]])
    with pytest.raises(DataError, match=r"'x' has 3 rows in .*x0.npy; 'y' has 20 rows in .*y.npy"):
        NpyDataset({"x": tmp_path / "x0.npy", "y": tmp_path / "y.npy"})


def test_a_transform_may_work_in_place_and_a_subclass_may_override_items(write):
    class Negated(NpyDataset):
        def __getitem__(self, index):
            return -super().__getitem__(index)

    dataset = Negated(path := write.npy("a.npy", ROWS), transform=lambda row: row.mul_(2))
    np.testing.assert_array_equal(everything(dataset), -2 * ROWS)
    np.testing.assert_array_equal(everything(NpyDataset(path, torch.Tensor.neg_)), -ROWS)
    with pytest.raises(IndexError, match="20 is outside"):
        dataset[20]


def test_a_pickle_holds_no_rows_and_notices_a_changed_file(write, monkeypatch, tmp_path):
    write.npy("a.npy", np.ones((1000, 1000)))
    monkeypatch.chdir(tmp_path)
    saved = pickle.dumps(NpyDataset("a.npy"))
    monkeypatch.chdir("/")
    assert len(saved) < 2000 and pickle.loads(saved)[999].sum() == 1000
    write.npy("a.npy", ROWS)
    with pytest.raises(DataError, match=r"a\.npy has changed"):
        pickle.loads(saved)


def test_there_may_be_more_shards_than_open_files(write, tmp_path):
    for number in range(400):
        write.npy(f"{number}.npy", [number])
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (300, limits[1]))
    try:
        assert everything(NpyDataset(tmp_path)).tolist() == list(range(400))
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@pytest.mark.parametrize(
    ("rows", "damage", "message"),
    [
        (ROWS, lambda data: data[:-1], "is cut short.*ends at byte 608, but the file at byte 607"),
        (ROWS, lambda data: data[:50], "is cut short: it ends at byte 50"),
        (ROWS, lambda data: b"", "is cut short: it ends at byte 0"),
        (ROWS, lambda data: data * 2, "holds more than one array"),
        (ROWS, lambda data: b"version https://git-lfs", "is not an .npy file"),
        (ROWS, lambda data: data[:6] + b"\2\0\xff\xff\xff\xff" + data[10:], "is cut short"),
        (ROWS, lambda data: data.replace(b"(20,", b"(-2,"), "has a damaged header at byte 10"),
        (
            np.ones(9000),
            lambda data: data[:6] + b"\2\0\1\0\1\0" + data[12:],
            "claims a header of 65537 bytes",
        ),
        (ROWS, lambda data: data[:6] + b"\4" + data[7:], r"has the unknown .npy version 4\.0"),
        (ROWS.astype("f8"), bytes, r"has float64 rows of shape \(2, 3\)"),
        (ROWS[:, 0], bytes, r"has float32 rows of shape \(3,\)"),
        (np.array([None]), bytes, "holds pickled Python objects"),
        (np.array(["text"]), bytes, "holds <U4"),
        (np.zeros(2, "i4,f4"), bytes, "holds .*each field in its own file"),
        (np.array(1.0), bytes, "holds one number"),
    ],
)
def test_a_bad_shard_is_named_with_its_fault(write, tmp_path, rows, damage, message):
    write.npy("a.npy", ROWS)
    write.file("b.npy", damage(write.npy("b.npy", rows).read_bytes()))
    with pytest.raises(DataError, match=f"b.npy {message}"):
        NpyDataset(tmp_path)


def test_a_source_without_files_is_an_error(write, tmp_path):
    write.file("notes.txt", b"")
    for source in tmp_path, tmp_path / "*.npy", [], [tmp_path / "gone.npy"]:
        with pytest.raises(FileNotFoundError):
            NpyDataset(source)


def test_real_files(samples):
    assert everything(NpyDataset(samples / "numpy/win64python2.npy")).tolist() == [1.0, 1.0]
    with pytest.raises(DataError, match=r"py3-objarr\.npy holds pickled"):
        NpyDataset(samples / "numpy/py3-objarr.npy")
    with pytest.raises(DataError, match=r"py2-objarr\.npz is an \.npz archive"):
        NpyDataset(samples / "numpy/py2-objarr.npz")


def test_a_fuzzed_header_is_refused_or_read_as_numpy_reads_it(write, mutants):
    read = 0
    for mutant in mutants(write.npy("a.npy", ROWS).read_bytes(), 2000, within=80):
        path = write.file("a.npy", mutant)
        try:
            got = everything(NpyDataset(path))
        except DataError as error:
            assert "a.npy" in str(error)
        else:
            np.testing.assert_array_equal(got, np.load(path))
            read += 1
    assert 0 < read < 1000


def test_files_in_no_certain_order_are_refused(write, tmp_path):
    path = write.npy("a.npy", np.arange(3))
    for source in {path}, tmp_path.glob("*.npy"), {"x": np.arange(3)}, None:
        with pytest.raises(TypeError, match="or a sorted list"):
            NpyDataset(source)


def test_a_second_source_is_not_taken_for_a_transform(write):
    with pytest.raises(TypeError, match="transform must be a function"):
        NpyDataset(write.npy("x.npy", np.arange(3)), "y.npy")


def test_the_stated_number_of_files_can_be_mapped_and_no_more(write):
    path = str(write.npy("a.npy", [7]))
    (batch,) = Loader(NpyDataset([path] * 50_000), 50_000)
    assert batch.tolist() == [7] * 50_000
    with pytest.raises(DataError, match="over the limit of 50000"):
        NpyDataset([path] * 50_001)


def test_a_header_may_have_the_stated_size(write):
    header = b"{'descr': '|u1', 'fortran_order': False, 'shape': (1,)}".ljust(65535) + b"\n"
    assert NpyDataset(write.file("a.npy", b"\x93NUMPY\2\0\0\0\1\0" + header + b"\7"))[0] == 7
