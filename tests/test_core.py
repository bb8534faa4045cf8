"""The reduction kernels, at every vector width that this CPU has."""

import os
import threading

import pytest
import torch

from rondel import _core
from rondel.system.machine import memory_file


def reduce(rows, op, widest, *scales):
    fd = memory_file("test")
    os.ftruncate(fd, _core.segment_bytes(len(rows)))
    results = torch.empty_like(rows)

    def rank(index):
        stage = _core.Stage(_core.Segment(fd, index, len(rows), 0), lambda _: None)
        how = _core.Reduction(str(rows.dtype).removeprefix("torch."), op, *scales, widest)
        operand = rows[index].data_ptr(), results[index].data_ptr(), rows[index].nbytes
        _core.Communicator(stage, range(len(rows))).allreduce([operand], how)

    threads = [threading.Thread(target=rank, args=(index,)) for index in range(len(rows))]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    os.close(fd)
    return results


@pytest.mark.parametrize("widest", ["avx512", "avx2", "portable"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_every_bit_pattern_rounds_as_in_torch(dtype, widest):
    if _core.instructions(widest) != widest:
        pytest.skip(f"this CPU has no {widest}")
    torch.manual_seed(0)
    patterns = torch.arange(-(2**15), 2**15, dtype=torch.int16).repeat(dtype.itemsize // 2)
    rows = torch.stack([patterns[torch.randperm(len(patterns))] for _ in range(5)]).view(dtype)
    for count in (1, 2, 5):
        wide = rows[:count].float() * 0.3
        for op, fold in [("sum", torch.add), ("min", torch.minimum), ("max", torch.maximum)]:
            want = wide[0]
            for row in wide[1:]:
                want = fold(want, row)
            want = (want * (7 / 3)).to(dtype).expand(count, -1)
            got = reduce(rows[:count], op, widest, 0.3, 7.0, 3)
            torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True)


def test_a_fingerprint_notices_signs_swaps_and_the_last_byte():
    def fingerprint(tensor):
        return _core.fingerprint([(tensor.data_ptr(), tensor.nbytes)])

    values = torch.arange(1.0, 1026.0)
    changed = [-values, values.roll(16), values.flip(0), torch.cat([values[:-1], values[:1]])]
    assert fingerprint(values) == fingerprint(values.clone())
    assert len({fingerprint(each) for each in [values, *changed]}) == 5
