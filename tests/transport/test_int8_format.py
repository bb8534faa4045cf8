"""The 8-bit format: the native kernels at every vector width, and the torch operations that GPUs use."""

import pytest
import torch

from rondel import _core
from rondel.transport import int8


def awkward_values():
    """Three ranks' blocks, from subnormal to huge, with zeros, ties, outliers, infinities and a NaN."""
    generator = torch.Generator().manual_seed(0)
    values = torch.randn(3, 90, int8.BLOCK, generator=generator) * 2.0 ** torch.arange(-147, 123, 3)[:, None]
    values[:, 50], values[0, 51, 7], values[1, 52] = 0, -1e6, torch.arange(-127, 129).clamp(max=127) - 0.5
    values[1, 52, 0], values[0, 60, 3], values[1, 61, 255], values[2, 62, 0] = (
        127,
        torch.inf,
        -torch.inf,
        torch.nan,
    )
    return values


def round_trip(values):
    errors, rows = values.clone(), torch.empty(*values.shape[:2], 260, dtype=torch.uint8)
    for error, row in zip(errors, rows, strict=True):
        int8.encode_(error, row)
    int8.decode(rows, 1 / 3, [mean := torch.empty(values[0].numel() - 5)])
    return rows, errors, mean


@pytest.mark.parametrize("widest", ["avx512", "avx2", "portable"])
def test_the_kernels_and_torch_give_the_same_bits(monkeypatch, widest):
    if _core.instructions(widest) != widest:
        pytest.skip(f"this CPU has no {widest}")
    monkeypatch.setattr(int8.settings, "kernels", lambda: widest)
    native = round_trip(awkward_values())
    monkeypatch.setattr(int8, "NATIVE", False)
    rows, errors, mean = round_trip(awkward_values())
    assert rows.equal(native[0]) and errors.equal(native[1])
    assert mean.view(torch.int32).equal(native[2].view(torch.int32))


def test_a_value_is_off_by_half_a_step_of_its_block_and_the_error_says_by_how_much():
    values = awkward_values()
    _, errors, mean = round_trip(values)
    largest = values.abs().amax(2, keepdim=True).double()
    finite = largest.isfinite().all(0).expand(-1, int8.BLOCK).flatten()[:-5]
    assert (~finite).sum() == 3 * int8.BLOCK and mean.isnan().equal(~finite)
    assert (errors.abs() <= (largest.nan_to_num(0, 0) / 253.9).clamp(min=2**-101)).all()
    missed = (values.double() - errors).mean(0).flatten()[:-5] - mean
    assert (missed.abs() <= 1e-6 * largest.amax(0).expand(-1, int8.BLOCK).flatten()[:-5])[finite].all()
