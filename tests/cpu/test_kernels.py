"""With every kernel pinned, a model behaves as the plain one does."""

import copy
import inspect
import pickle
import random

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import rondel.cpu
from rondel.cpu import kernels

ALL = ["onednn_linear", "vector_pooling", "narrow_convolution", "channels_last"]


@pytest.fixture(autouse=True)
def small_layers_count(monkeypatch):
    monkeypatch.setattr(kernels, "_MIN_PRODUCTS", 1)
    monkeypatch.setattr(kernels, "_INPUT_PER_WEIGHT", 0)
    torch.manual_seed(0)


class Net(nn.Module):
    """Direct calls, a view of a convolution's output, dropout, batch norm, tied weights and a dict."""

    def __init__(self):
        super().__init__()
        self.first, self.second, self.norm = nn.Conv2d(3, 5, 3), nn.Conv2d(5, 16, 3), nn.BatchNorm2d(16)
        self.a, self.b = nn.Linear(64, 64), nn.Linear(64, 64, bias=False)
        self.b.weight = self.a.weight

    def forward(self, images, scale=1.0):
        maps = F.dropout(self.norm(self.second(F.max_pool2d(self.first(images), 2))), 0.3, self.training)
        maps = maps + self.second(F.max_pool2d(self.first(images), 2))
        turned = self.second(F.max_pool2d(self.first(images), 2))
        return {"scores": self.b(self.a(turned.view(-1, 64)).relu_()) * scale, "maps": (maps, turned)}


def tuned(model, choice=ALL):
    return rondel.cpu.optimize(copy.deepcopy(model), None, choice=choice)[0]


def one_pass(model, *inputs):
    torch.manual_seed(1)
    model.zero_grad()
    outputs = torch.utils._pytree.tree_leaves(model(*inputs))
    sum(each.view(-1).sin().mean() for each in outputs).backward()
    return outputs, [param.grad for param in model.parameters()], model.state_dict()


def assert_same_pass(model, plain, *inputs):
    assert_close(one_pass(model, *inputs), one_pass(plain, *inputs), check_stride=True, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize(("samples", "unused"), [(6, "narrow_convolution"), (17, "channels_last")])
def test_outputs_gradients_buffers_and_layouts_are_those_of_the_plain_model(samples, unused):
    model = tuned(plain := Net())
    assert_same_pass(model, plain, torch.randn(samples, 3, 10, 10))
    assert model.forward.used == set(ALL) - {unused}


def test_a_linear_layer_with_a_sigmoid_stays_trainable_in_any_shape():
    draw = random.Random(0)
    for _ in range(25):
        shape = [draw.randint(1, 9) for _ in range(draw.randint(1, 4))]
        plain = nn.Sequential(nn.Linear(shape[0], draw.randint(1, 9), draw.random() < 0.5), nn.Sigmoid())
        x = torch.randn(shape).movedim(0, -1).requires_grad_()
        model = tuned(plain)
        assert_close(*(torch.autograd.grad(m(x).sum(), [x, *m.parameters()]) for m in (model, plain)))
        assert model.forward.used == {"onednn_linear"}


def test_pooling_gives_the_same_bits_even_for_ties_and_nan():
    draw = random.Random(0)
    for _ in range(40):
        plain = nn.MaxPool2d(
            draw.randint(2, 3), draw.randint(1, 3), draw.randint(0, 1), 1, False, draw.random() < 0.5
        )
        x = torch.randint(3, (draw.choice([1, 3, 16]), draw.choice([1, 5, 8]), 7, draw.randint(3, 6))).float()
        x[0, 0, 0, 0] = torch.nan
        x.requires_grad_()
        got, want = ((y := m(x), torch.autograd.grad(y.sum(), x)) for m in (tuned(plain), plain))
        assert_close(got, want, atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (nn.Conv2d(4, 16, 3, groups=2, padding="same"), (2, 4, 5, 5)),
        (nn.Conv2d(1, 16, 3, padding=1, padding_mode="reflect"), (2, 1, 5, 5)),
        (nn.Conv2d(4, 16, 3), (4, 5, 5)),
        (nn.Conv3d(2, 16, 2), (2, 2, 3, 3, 3)),
        (nn.ConvTranspose2d(3, 16, 3, 2), (2, 3, 4, 4)),
        (nn.Linear(4, 4).double(), (3, 4)),
        (nn.TransformerEncoderLayer(16, 2, 32, 0.1, batch_first=True), (2, 5, 16)),
    ],
)
def test_other_layers_match(layer, shape):
    assert_same_pass(tuned(layer), layer, torch.randn(shape, dtype=next(layer.parameters()).dtype))


def test_a_convolution_with_more_weights_than_input_goes_back_to_the_plain_layout(monkeypatch):
    monkeypatch.setattr(kernels, "_INPUT_PER_WEIGHT", 1)
    model, layouts = tuned(plain := nn.Sequential(nn.Conv2d(2, 16, 3), nn.Conv2d(16, 16, 3))), []
    for layer in model:
        layer.register_forward_hook(lambda _, __, maps: layouts.append(maps.is_contiguous()))
    assert_same_pass(model, plain, torch.randn(3, 2, 8, 8))
    assert layouts == [False, True]


def test_second_derivatives_and_torch_func_work():
    plain, x = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 1)), torch.randn(3, 4).requires_grad_()

    def derivatives(model):
        (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), model[0].weight), torch.func.jacrev(model)(x)

    assert_close(derivatives(tuned(plain)), derivatives(plain))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_repeats_the_same_pass(reentrant):
    class Saving(nn.Sequential):
        def forward(self, x):
            return checkpoint(self[1], self[0](x), use_reentrant=reentrant)

    plain = Saving(nn.Conv2d(3, 16, 1), nn.Sequential(nn.Conv2d(16, 16, 1), nn.Dropout(), nn.Linear(4, 4)))
    model, x = tuned(plain, ["onednn_linear"]), torch.randn(2, 3, 4, 4)
    assert_same_pass(model, plain, x)


def test_a_compiled_submodule_is_traced_whole_and_left_to_its_compiler():
    plain = nn.Sequential(nn.MaxPool2d(2), nn.Sequential(nn.Linear(2, 2)))
    model = tuned(plain)
    model[1].compile(backend="aot_eager", fullgraph=True)
    assert_same_pass(model, plain, torch.randn(2, 3, 4, 4))
    assert model.forward.used == {"vector_pooling"}


def test_copies_and_pickles_stay_tuned_and_use_their_own_weights():
    model, x = tuned(nn.Sequential(nn.Linear(4, 4))), torch.randn(3, 4)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        twin.load_state_dict((plain := nn.Sequential(nn.Linear(4, 4))).state_dict())
        assert_same_pass(twin, plain, x)
        assert twin.forward.used == {"onednn_linear"} and rondel.cpu.chosen(twin) == tuple(ALL)
    assert model[0].weight.grad is None


def test_evaluation_and_tracing_are_plain_and_an_empty_choice_undoes_all():
    model, x = tuned(plain := Net().eval()), torch.randn(2, 3, 10, 10)
    with torch.no_grad():
        assert_close(model(x), plain(x), atol=0, rtol=0)
    layer = tuned(nn.Linear(4, 4))
    assert "mkldnn" not in str(torch.jit.trace(layer, torch.randn(2, 4)).inlined_graph)
    assert not model.forward.used and not layer.forward.used
    assert inspect.signature(model.forward) == inspect.signature(plain.forward)
    rondel.cpu.optimize(model, None, choice=[])
    assert "forward" not in vars(model) and rondel.cpu.chosen(model) == ()


@pytest.mark.skipif(not torch.ops.mkldnn._is_mkldnn_bf16_supported(), reason="this CPU has no bfloat16")
def test_bfloat16_keeps_float32_weights_and_outputs():
    model, x = tuned(plain := nn.Linear(64, 64), [*ALL, "bfloat16"]), torch.randn(8, 64)
    assert_close(one_pass(model, x), one_pass(plain, x), atol=0.03, rtol=0.03)
    assert not torch.equal(model(x), plain(x))
