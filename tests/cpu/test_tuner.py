import copy
import gc
import json
import pickle
import random
import re
import subprocess
import sys
import time
from pathlib import Path

import cloudpickle
import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.mkldnn import to_mkldnn

import rondel.cpu
from rondel.cpu import ab_timing, allocator, choices, fusing

FIXTURE = Path(__file__).with_name("choice_v1.json")
EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture(autouse=True)
def short_comparisons(monkeypatch):
    monkeypatch.setattr(ab_timing, "_BUDGET_SECONDS", 0)


def optimize(model, optimizer=None, example=None, **options):
    return rondel.cpu.optimize(model, optimizer, example, keep_memory=False, **options)


class Slow(nn.Module):
    """Much slower in one layout, so that the winner is known on any machine."""

    def __init__(self, when_contiguous=True, delay=0.1):
        super().__init__()
        self.conv, self.norm, self.calls = nn.Conv2d(2, 16, 3), nn.BatchNorm2d(16), 0
        self.when_contiguous, self.delay = when_contiguous, delay

    def forward(self, images, scale=1.0):
        self.calls += 1
        maps = self.conv(images.mul_(scale + random.random() + np.random.rand()))
        time.sleep(self.delay * (maps.is_contiguous() == self.when_contiguous))
        return nn.functional.dropout(self.norm(maps)).view(len(maps), -1)


def images():
    return torch.randn(4, 2, 8, 8)


def test_tuning_keeps_a_winner_and_leaves_everything_as_it_was(capsys):
    model, x, fired = Slow(), images(), []
    optimizer = torch.optim.Adam(params := list(model.parameters()))
    model(x).sum().backward()
    optimizer.step()
    params[0].register_hook(fired.append)
    optimizer.register_step_post_hook(lambda *_: fired.append("step"))

    def state():
        tensors = model.state_dict(), optimizer.state_dict()["state"], [p.grad for p in params], x
        return copy.deepcopy(
            (tensors, torch.get_rng_state(), np.random.get_state()[1:], random.getstate()[1])
        )

    before = state()
    assert optimize(model, optimizer, {"images": x, "scale": 2.0}) == (model, optimizer)
    assert_close(state(), before, atol=0, rtol=0)
    assert model.calls == 1 and not fired and all(map(torch.Tensor.is_set_to, params, model.parameters()))
    assert "channels_last" in rondel.cpu.chosen(model)
    assert re.search(r"channels_last +kept +[\d.]+x", capsys.readouterr().err)
    Slow().load_state_dict(model.state_dict())


def test_layers_that_a_lambda_closes_over_are_left_as_they_were():
    model = Slow(delay=0)
    model.conv.register_forward_hook(lambda _, __, maps: model.norm(maps))
    optimize(model, None, images())
    assert model.norm.weight.grad is None and model.norm.num_batches_tracked == 0


def test_every_candidate_that_applies_is_timed_even_after_dropout(capsys):
    model = nn.Sequential(nn.MaxPool2d(2), nn.Dropout(), nn.Conv2d(1, 4, 1))
    optimize(model, torch.optim.SGD(model.parameters()), torch.randn(16, 1, 16, 16))
    timed = re.findall(r"(\w+) +\w+ +[\d.]+x", capsys.readouterr().err)
    assert {"narrow_convolution", "vector_pooling", "fused_optimizer"} <= set(timed)


@pytest.mark.parametrize(
    ("flags", "admitted", "told"),
    [("avx512f avx512_bf16", False, True), ("avx512f avx512_bf16", True, False), ("avx512f", False, False)],
)
def test_users_of_a_cpu_with_bfloat16_instructions_are_told(flags, admitted, told, monkeypatch, capsys):
    if choices.missing_requirement("bfloat16"):
        pytest.skip("oneDNN has no bfloat16 on this CPU")
    monkeypatch.setattr(choices, "read", lambda _: f"processor : 0\nflags : {flags}\n")
    optimize(nn.Linear(2, 2), None, torch.ones(2), bfloat16=admitted)
    assert ("pass bfloat16=True" in capsys.readouterr().err) == told


def test_a_loser_is_dropped():
    model, _ = optimize(Slow(when_contiguous=False, delay=0.05), None, (images(), 2.0))
    assert rondel.cpu.chosen(model) == () and "forward" not in vars(model)


@pytest.mark.parametrize(
    ("act", "reason"),
    [
        (lambda maps: maps.view(-1).mul_(-1), "changes this model's results"),
        (lambda maps: maps.detach().numpy().data.cast("B"), "it fails: TypeError"),
    ],
)
def test_a_candidate_that_breaks_the_model_is_dropped(act, reason, capsys):
    model = Slow(delay=0)
    model.conv.register_forward_hook(lambda _, __, maps: (act(maps), None)[1])
    assert rondel.cpu.chosen(optimize(model, None, images())[0]) == ()
    assert reason in capsys.readouterr().err


def test_compile_is_tried_only_if_admitted_and_drops_the_same_values(monkeypatch):
    class Eager(Slow):
        def forward(self, images):
            if not torch.compiler.is_compiling():
                time.sleep(0.05)
            return nn.functional.dropout(self.conv(images))

    def compile(function, options, real=torch.compile):
        """Traces the function, but builds no C++, which would take half a minute."""
        return real(function, backend=lambda graph, _: graphs.append(graph) or graph)

    monkeypatch.setattr(torch, "compile", compile)
    graphs, plain, x = [], Eager(), images()
    optimize(copy.deepcopy(plain), None, x)
    assert not graphs
    model, _ = optimize(copy.deepcopy(plain), None, x, compile=True)
    assert "compile" in rondel.cpu.chosen(model) and graphs
    results = []
    for each in (model, pickle.loads(cloudpickle.dumps(model)), plain):
        torch.manual_seed(0)
        results.append((y := each(x), torch.autograd.grad(y.sum(), each.conv.weight)))
    assert_close(results[:2], results[2:] * 2)


@pytest.mark.parametrize(
    ("variable", "value"),
    [("MALLOC_TRIM_THRESHOLD_", "1"), ("GLIBC_TUNABLES", "glibc.malloc.mmap_threshold=4096")],
)
def test_the_users_own_allocator_settings_stand(variable, value, monkeypatch, capsys):
    monkeypatch.setenv(variable, value)
    monkeypatch.setattr(allocator, "keep_memory", lambda: pytest.fail("the allocator was changed"))
    model, _ = rondel.cpu.optimize(nn.Linear(2, 2), None, torch.ones(2))
    assert rondel.cpu.chosen(model) == ()
    rondel.cpu.optimize(model, None, choice=["keep_memory"])
    assert capsys.readouterr().err.count(f"{variable} is set") == 2


def test_weight_norm_sparse_gradients_and_a_dict_argument_can_be_tuned():
    class Bag(nn.Module):
        def __init__(self):
            super().__init__()
            self.words, self.head = nn.Embedding(9, 4, sparse=True), nn.Linear(4, 2)

        def forward(self, batch):
            return torch.distributions.Categorical(logits=self.head(self.words(batch["words"])))

    model = Bag()
    with pytest.warns(FutureWarning):
        nn.utils.weight_norm(model.head)
    with torch.no_grad():
        optimize(model, torch.optim.SGD(model.parameters()), {"words": torch.arange(5)})
    assert "onednn_linear" not in rondel.cpu.chosen(model) and model.words.weight.grad is None


@pytest.mark.parametrize("setting", [torch.inference_mode, lambda: torch.device("meta")])
def test_tuning_does_not_depend_on_torchs_global_settings(setting):
    model, x = nn.Sequential(nn.Conv2d(2, 16, 3), nn.MaxPool2d(2)), images()
    optimizer = torch.optim.SGD(model.parameters())
    with setting():
        optimize(model, optimizer, x)
    model(x).sum().backward()
    optimizer.step()


def test_a_saved_choice_is_followed_without_a_trial(tmp_path):
    first, _ = optimize(Slow(), None, images(), choice=tmp_path / "run/cpu.json")
    second, _ = optimize(Slow(when_contiguous=False), choice=str(tmp_path / "run/cpu.json"))
    assert rondel.cpu.chosen(second) == rondel.cpu.chosen(first) == ("channels_last",)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_first_format_still_loads(encoding, tmp_path):
    (path := tmp_path / "cpu.json").write_bytes(FIXTURE.read_text().replace("\n", "\r\n").encode(encoding))
    want = "onednn_linear", "vector_pooling", "channels_last", "fused_optimizer"
    assert rondel.cpu.chosen(optimize(Slow(), choice=path)[0]) == want


@pytest.mark.parametrize(
    "text", ["", "[]", '{"format": 2, "use": []}', '{"format": 1, "use": ["turbo"]}', " " * 70_000]
)
def test_a_bad_file_is_refused_and_kept(text, tmp_path):
    (path := tmp_path / "cpu.json").write_text(text)
    with pytest.raises(ValueError, match=r"cpu\.json is not a saved choice"):
        optimize(Slow(), None, images(), choice=path)
    assert path.read_text() == text


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_bad_input_is_refused_with_its_fix(monkeypatch):
    for model, example, words in [
        (to_mkldnn(nn.Sequential(nn.Linear(2, 2), nn.Sigmoid())), torch.ones(2), "Remove the to_mkldnn call"),
        (nn.LazyLinear(2), torch.ones(2), "Run the model once"),
        (nn.Linear(2, 2, device="meta"), torch.ones(2), "only for a CPU model"),
        (nn.Linear(2, 2), None, "pass example_input="),
        (nn.Linear(2, 2).requires_grad_(False), torch.ones(2), "nothing to train"),
    ]:
        with pytest.raises(ValueError, match=words):
            optimize(model, None, example)
    monkeypatch.setenv("HOROVOD_ELASTIC", "1")
    with pytest.raises(ValueError, match="Save a choice"):
        optimize(Slow(), None, images())


def on_ranks(door, folder):
    import torch.distributed as dist

    import horovod.torch as hvd
    import rondel.backend
    from rondel.bootstrap import placement

    rank, size, joined = hvd.rank(), hvd.size(), placement.joined
    ab_timing._BUDGET_SECONDS, usual = 0, ab_timing._BUDGET_SECONDS
    if door != "horovod":
        dist.init_process_group(door, f"file://{folder}/store", rank=rank, world_size=size)
        placement.joined = joined if door == "rondel" else None  # as in a script that never starts rondel
    try:
        # Left alone, only the last rank would choose channels-last.
        slow = Slow(when_contiguous=rank == size - 1, delay=0.1 if rank == size - 1 else 0.001)
        optimize(slow, None, images(), choice=Path(folder, f"{rank}.json"))
        with pytest.raises((ValueError, RuntimeError), match="Run the model once"):
            optimize(nn.LazyLinear(2) if rank == 1 else nn.Linear(2, 2), None, torch.ones(2))
        with pytest.raises(rondel.MismatchError):
            optimize(slow, choice=["channels_last"] * rank)
        weights = []
        for wrapped_first in (False, True):
            model, optimizer = learner()
            choice = [*json.loads(FIXTURE.read_text())["use"], "narrow_convolution"]
            if not wrapped_first:
                optimize(model, optimizer, choice=choice)
            if door == "horovod":
                optimizer = hvd.DistributedOptimizer(optimizer)
            else:
                model = nn.parallel.DistributedDataParallel(model)
            if wrapped_first:
                optimize(model, optimizer, batch(rank))
                optimize(model, optimizer, choice=choice)
            assert fusing.stock_class(optimizer) is torch.optim.SGD
            weights.append(train(model, optimizer, batch(rank)))
        return rondel.cpu.chosen(slow), weights
    finally:
        placement.joined, ab_timing._BUDGET_SECONDS = joined, usual
        if door != "horovod":
            model = None  # were DDP the group's last owner, it would await Gloo's threads holding the GIL
            gc.collect()
            dist.destroy_process_group()


def learner():
    torch.manual_seed(0)
    layers = nn.Conv2d(1, 4, 3), nn.MaxPool2d(2), nn.Conv2d(4, 32, 2), nn.Flatten(), nn.Linear(512, 512)
    model = nn.Sequential(*layers)
    return model, torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)


def batch(rank):
    return torch.randn(16, 1, 12, 12, generator=torch.Generator().manual_seed(rank))


def train(model, optimizer, x):
    for _ in range(3):
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()
    return [param.detach() for param in model.parameters()]


@pytest.mark.parametrize("door", ["horovod", "rondel", "gloo"])
def test_ranks_adopt_one_choice_and_train_as_one_plain_process(ranks, door, tmp_path):
    want = train(*learner(), torch.cat([batch(rank) for rank in range(3)]))
    for choice, weights in ranks(3).run(on_ranks, door, tmp_path):
        assert choice == ("channels_last",)
        assert_close(weights, [want, want])
    assert [path.name for path in tmp_path.glob("*.json")] == ["0.json"]


def test_it_loads_lazily_and_keeping_memory_ends_page_faults():
    script = """if True:
        import resource, sys, rondel
        assert "torch" not in sys.modules and not hasattr(rondel, "gpu")
        optimize, torch = rondel.cpu.optimize, sys.modules["torch"]
        def faults():
            for _ in range(4):
                before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
                [b"x" * 2**20 for _ in range(60)]
            return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before
        plain = faults()
        optimize(torch.nn.Linear(2, 2), None, torch.ones(2))
        assert faults() < plain / 4
    """
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)


def test_the_examples_learn_alike_and_the_second_follows_the_saved_choice(python, tmp_path):
    losses = []
    for name, words in [
        ("autoencoder.py", "tuned for this CPU"),
        ("autoencoder_ddp.py", "CPU choice pinned"),
    ]:
        script = [*python, EXAMPLES / name, "--steps", "30", "--choice", tmp_path / "cpu.json"]
        command = [sys.executable, "-m", "rondel", "run", "-np", "2", *script]
        job = subprocess.run(command, capture_output=True, text=True, timeout=200)
        assert job.returncode == 0 and job.stderr.count(words) == 1, job.stdout + job.stderr
        losses.append([float(loss) for loss in re.findall(r"loss ([\d.]+)", job.stdout)])
    assert losses[0][-1] < losses[0][0] / 2
    assert losses[1] == pytest.approx(losses[0], rel=0.02)
