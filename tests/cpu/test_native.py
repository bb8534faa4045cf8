"""rondel's own kernels give what torch's give, at every vector width."""

import random

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import rondel.cpu
from rondel.cpu import native


@pytest.fixture(params=[4, 8, 16])
def draw(request, monkeypatch):
    monkeypatch.setattr(native, "_LANES", request.param)
    torch.manual_seed(request.param)
    return random.Random(request.param)


def pair(draw, least, most):
    return draw.randint(least, most), draw.randint(least, most)


def whole(*shape):
    """Sums of small whole numbers are exact in any order."""
    return torch.randint(-3, 4, shape).float()


def test_convolution_and_its_gradients_are_exact_in_any_shape(draw):
    for _ in range(60):
        (inputs, outputs), size = pair(draw, 1, 15), pair(draw, 1, 4)
        image = [each + draw.randint(0, 9) for each in size]
        tensors = [whole(draw.randint(16, 35), inputs, *image), whole(outputs, inputs, *size), whole(outputs)]
        tensors = tensors[: draw.randint(2, 3)]
        trained = [each.requires_grad_() for each in draw.sample(tensors, draw.randint(1, len(tensors)))]
        window = {"stride": pair(draw, 1, 3), "padding": pair(draw, 0, 3)}
        if size[0] * size[1] % 2 and draw.random() < 0.5:
            window = {"padding": draw.choice(["same", "valid"])}
        outputs = native.convolve(*tensors, **window), F.conv2d(*tensors, **window)
        grad = whole(*reversed(outputs[1].shape)).permute(3, 2, 1, 0)
        got, want = ((each, torch.autograd.grad(each, trained, grad)) for each in outputs)
        assert_close(got, want, atol=0, rtol=0)


def test_pooling_finds_the_same_places_even_for_ties_infinities_and_nan(draw):
    values = torch.tensor([0, -0.0, 1, 2, *[-torch.inf] * 5, torch.nan])
    for _ in range(60):
        size, stride = pair(draw, 1, 4), pair(draw, 1, 3)
        padding = [draw.randint(0, each // 2) for each in size]
        x = values[torch.randint(10, (*pair(draw, 1, 6), *(each + draw.randint(0, 9) for each in size)))]
        got = native.pool(x, size, stride, padding, 1, False)
        want = F.max_pool2d(x, size, stride, padding, return_indices=True)
        assert_close(*((maxima.view(torch.int32), places) for maxima, places in (got, want)))


def test_what_the_kernels_cannot_take_is_left_to_torch():
    usual = {"input": whole(16, 2, 5, 5), "weight": whole(4, 2, 3, 3), "bias": whole(4)}
    assert native.convolve(**usual) is not None
    for change in [
        *({"input": whole(*shape)} for shape in [(16, 3, 5, 5), (16, 2, 2, 5), (16, 2, 5), (16, 2, 0, 5)]),
        *({"weight": whole(*shape)} for shape in [(4, 2, 3), (4, 2, 0, 3), (0, 2, 3, 3), (5, 2, 3, 3)]),
        *({name: each.double()} for name, each in usual.items()),
        *({name: torch._neg_view(each)} for name, each in usual.items()),
        *({"input": usual["input"].mT}, {"bias": whole(1).expand(4)}, {"bias": whole(4, 1)}),
        *({"stride": 0}, {"stride": (1, 1, 1)}, {"padding": -1}, {"padding": 2**62}, {"padding": "full"}),
        *({"padding": "same", "stride": 2}, {"dilation": 2}, {"groups": 2}),
    ]:
        assert native.convolve(**usual | change) is None, change
    for window in [(6, 1, 0, 1, False), (2, 1, 2, 1, False), (2, 1, 0, 2, False), (2, 2, 0, 1, True)]:
        assert native.pool(usual["input"], *window) is None, window


def test_second_derivatives_and_batched_gradients_work():
    x, weight = whole(16, 2, 4, 4).requires_grad_(), whole(3, 2, 3, 3).requires_grad_()

    def derivatives(y):
        grads = torch.stack([y.detach(), -y.detach()])
        batched = torch.autograd.grad(y, weight, grads, retain_graph=True, is_grads_batched=True)
        (slope,) = torch.autograd.grad(y.square().sum(), x, create_graph=True)
        return batched, torch.autograd.grad(slope.sum(), weight)

    assert_close(derivatives(native.convolve(x, weight)), derivatives(F.conv2d(x, weight)))


def test_a_saved_tensor_that_has_shrunk_is_not_read_past_its_end():
    y = native.convolve(x := whole(16, 2, 4, 4), whole(3, 2, 3, 3).requires_grad_())
    x.data = whole(16, 2, 4)
    with pytest.raises(RuntimeError):
        y.sum().backward()


def test_without_a_compiler_pooling_keeps_its_bits_and_the_convolution_says_what_it_needs(
    monkeypatch, capsys
):
    model, x = nn.Sequential(nn.Conv2d(1, 2, 3), nn.MaxPool2d(2)), torch.randn(16, 1, 8, 8)
    want = model(x)
    monkeypatch.setattr(native, "BUILT", False)
    monkeypatch.delattr(native, "_layers")
    assert torch.equal(rondel.cpu.optimize(model, None, choice=["vector_pooling"])[0](x), want)
    with pytest.raises(ValueError, match=r"narrow_convolution needs .* C\+\+ compiler"):
        rondel.cpu.optimize(model, None, choice=["narrow_convolution"])
    rondel.cpu.optimize(model[0], None, x, keep_memory=False)
    assert "narrow_convolution was not tried" in capsys.readouterr().err
