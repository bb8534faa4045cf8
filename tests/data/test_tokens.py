import pickle

import numpy as np
import pytest
import torch

from rondel.data import DataError, Loader, TokenDataset


@pytest.mark.parametrize("dtype", ["uint16", ">i4", np.uint8])
@pytest.mark.parametrize(("length", "stride"), [(4, None), (5, 4), (3, 7), (1, 1)])
def test_windows_are_the_slices_of_each_file(write, tmp_path, dtype, length, stride):
    parts = [
        np.arange(start, stop).astype(dtype) for start, stop in ((0, 21), (21, 23), (23, 23), (200, 240))
    ]
    for number, part in enumerate(parts):
        write.npy(f"{number}.npy", part) if number == 3 else write.file(f"{number}.bin", part.tobytes())
    write.file("meta.pkl", b"stray")
    want = [
        p[at : at + length].tolist() for p in parts for at in range(0, len(p) - length + 1, stride or length)
    ]
    dataset = pickle.loads(pickle.dumps(TokenDataset(tmp_path / "*", length, stride=stride, dtype=dtype)))
    got = torch.cat(list(Loader(dataset, 5, shuffle=False)))
    assert got.dtype == torch.int64 and got.tolist() == want == [each.tolist() for each in dataset]


def test_a_file_of_over_four_billion_tokens_is_read_to_its_end(write):
    with open(path := write.file("a.bin", b""), "wb") as file:
        file.seek(2 * (1 << 32))
        file.write(np.array([65535, 1], np.uint16).tobytes())
    dataset = TokenDataset(path, 3, stride=1, dtype=torch.uint16)
    assert len(dataset) == 1 << 32 and dataset[-1].tolist() == [0, 65535, 1]


def test_files_that_hold_no_such_tokens_are_refused(write):
    flat = write.npy("flat.npy", np.arange(9, dtype=np.int32))
    for source, dtype, message in (
        (write.file("odd.bin", bytes(9)), "uint16", "odd.bin is cut short.*at byte 8"),
        (write.npy("rows.npy", np.zeros((9, 9), int)), None, "rows.npy has the shape"),
        (write.npy("floats.npy", np.zeros(9)), None, "floats.npy holds float64, but.*whole numbers"),
        ([flat, write.npy("other.npy", np.arange(9))], None, "other.npy holds int64, but.*int32"),
        (write.npy("short.npy", [1, 2]), None, "No file holds a window of 4"),
    ):
        with pytest.raises(DataError, match=message):
            TokenDataset(source, 4, dtype=dtype)
    with pytest.raises(ValueError, match='dtype="uint16"'):
        TokenDataset(write.file("a.bin", bytes(8)), 4)
