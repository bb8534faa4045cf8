"""A loop that is right in plain PyTorch gives, on N ranks, the weights of one process on the joined batch."""

import copy
import io
import random
import re
import warnings

import pytest
import torch
from torch import nn, optim
from torch.utils.checkpoint import checkpoint

import horovod.torch as hvd
from rondel import MismatchError
from rondel.torch import backward_hook


class World:
    """Either one rank, or one process that plays all ranks."""

    def __init__(self, size, rank=None):
        self.size, self.distributed = size, rank is not None
        self.ranks = [rank] if self.distributed else range(size)
        self.optimizers = []

    def wrap(self, optimizer, model=None, **options):
        if not self.distributed:
            return optimizer
        self.optimizers.append(
            hvd.DistributedOptimizer(optimizer, model and model.named_parameters(), **options)
        )
        return self.optimizers[-1]

    def mean(self, loss_of):
        return sum(loss_of(rank) for rank in self.ranks) / len(self.ranks)

    def loss(self, forward, step, shape=(4, 5)):
        return self.mean(lambda rank: (forward(data(step, rank, shape)) - 0.5).square().mean())


def data(step, rank, shape=(4, 5)):
    generator = torch.Generator().manual_seed(100 * step + rank)
    return torch.randn(shape, generator=generator, device="cpu").to(torch.get_default_device())


def mlp(outputs=3):
    return nn.Sequential(nn.Linear(5, 5), nn.Tanh(), nn.Linear(5, outputs))


def sgd(model):
    return optim.SGD(model.parameters(), lr=0.1, momentum=0.9, weight_decay=0.1)


def clip(model):
    nn.utils.clip_grad_norm_(model.parameters(), 0.05)


def train(world, model, optimizer, forward=None, steps=3, shape=(4, 5)):
    for step in range(steps):
        optimizer.zero_grad()
        world.loss(forward or model, step, shape).backward()
        clip(model)
        optimizer.step()
    return model


LOOPS = {}


def loop(function):
    LOOPS[function.__name__] = function
    return function


@loop
def clipping(world):
    model = mlp()
    return train(world, model, world.wrap(sgd(model), model))


@loop
def leftover_batches_carry_over_the_epoch(world):
    model = mlp()
    optimizer = world.wrap(sgd(model), model, backward_passes_per_step=8)
    for epoch in range(2):
        for index in range(10):
            world.loss(model, 10 * epoch + index).backward()
            if index % 8 == 7:
                clip(model)
                optimizer.step()
                optimizer.zero_grad()
    return model


@loop
def step_after_fewer_passes_than_announced(world):
    model = mlp()
    optimizer = world.wrap(sgd(model), model, backward_passes_per_step=4)
    for step in range(3):
        world.loss(model, step).backward()
        optimizer.step()
        model.zero_grad(set_to_none=False)
    return model


@loop
def gan(world):
    generator, critic = mlp(5), mlp(1)
    for_generator, for_critic = (world.wrap(optim.Adam(net.parameters()), net) for net in (generator, critic))
    for step in range(3):
        for_critic.zero_grad()
        world.loss(critic, step).backward()
        world.loss(lambda x: 1 - critic(generator(x).detach()), step + 50).backward()
        for_critic.step()
        for_generator.zero_grad()
        world.loss(lambda x: critic(generator(x)), step + 50).backward()
        for_generator.step()
    return nn.ModuleList([generator, critic])


def scaled(world, horovod_style, passes=1, fused=False, unscaling=False):
    model, scaler = mlp().float(), torch.amp.GradScaler("cpu")
    plain = optim.SGD(model.parameters(), lr=0.1, momentum=0.9, fused=fused)
    optimizer = world.wrap(plain, model, backward_passes_per_step=passes)
    for step in range(4):
        optimizer.zero_grad()
        blow_up = {(1, 1): float("inf")}
        loss = world.mean(lambda r, s=step, b=blow_up: model(data(s, r).float()).mean() * b.get((s, r), 1))
        scaler.scale(loss).backward()
        if unscaling:
            scaler.unscale_(optimizer)
            clip(model)
        if horovod_style and world.distributed:
            optimizer.synchronize()
            scaler.unscale_(optimizer)
            with optimizer.skip_synchronize():
                scaler.step(optimizer)
        else:
            scaler.step(optimizer)
        scaler.update()
    assert scaler.get_scale() == 2**15
    return model


LOOPS["overflow_on_one_rank"] = lambda world: scaled(world, False)
LOOPS["overflow_with_synchronize_then_skip"] = lambda world: scaled(world, True)
LOOPS["overflow_in_a_short_step"] = lambda world: scaled(world, False, passes=2)
LOOPS["overflow_in_a_short_step_that_clips"] = lambda world: scaled(world, False, passes=2, unscaling=True)
LOOPS["overflow_in_a_short_fused_step"] = lambda world: scaled(world, False, passes=2, fused=True)


@loop
def layers_that_some_or_all_ranks_skip(world):
    model = nn.ModuleList([mlp(), mlp(), mlp()])
    optimizer = world.wrap(sgd(model), model)
    for step in range(3):
        optimizer.zero_grad()
        world.mean(lambda rank, step=step: model[rank == step](data(step, rank)).square().mean()).backward()
        clip(model)
        optimizer.step()
    assert model[2][0].weight.grad is None
    return model


@loop
def a_rank_runs_no_backward(world):
    model = mlp()
    optimizer = world.wrap(sgd(model), model)
    for step in range(3):
        optimizer.zero_grad()
        for rank in world.ranks:
            if rank != step:
                (model(data(step, rank)).square().mean() / len(world.ranks)).backward()
        optimizer.step()
    return model


@loop
def ranks_run_different_numbers_of_passes(world):
    model = mlp()
    optimizer = world.wrap(sgd(model), model)
    for step in range(3):
        optimizer.zero_grad()
        for rank in world.ranks:
            for part in range(1 + (rank + step) % 3):
                (model(data(step + 10 * part, rank)).square().mean() / len(world.ranks)).backward()
        optimizer.step()
    return model


def saliency(world, clearing, clipping_from):
    model = mlp()
    optimizer = world.wrap(sgd(model), model)
    for step in range(3):
        if 0 in world.ranks:
            model(data(77, 0).requires_grad_()).sum().backward()
        (optimizer if clearing == "optimizer" else model).zero_grad(set_to_none=clearing != "in place")
        world.loss(model, step).backward()
        if step >= clipping_from:
            clip(model)
        optimizer.step()
    if 0 in world.ranks:
        model(data(78, 0)).sum().backward()
    if world.distributed:
        hvd.barrier()
    return model


LOOPS["saliency_on_one_rank"] = lambda world: saliency(world, "optimizer", 0)
LOOPS["saliency_cleared_through_the_model"] = lambda world: saliency(world, "model", 1)
LOOPS["saliency_cleared_in_place"] = lambda world: saliency(world, "in place", 1)


@loop
def backward_in_different_branches(world):
    model = mlp()
    optimizer = world.wrap(sgd(model), model)
    for step in range(3):
        optimizer.zero_grad()
        for rank in world.ranks:
            output = model(data(step, rank)) / len(world.ranks)
            if rank == 0:
                output.sum().backward()
            else:
                (2 * output).mean().backward()
        clip(model)
        optimizer.step()
    return model


@loop
def a_private_pass_that_only_its_call_site_gives_away(world):
    model = mlp()
    optimizer = world.wrap(sgd(model), model)

    def gradients_for(batch):
        optimizer.zero_grad()
        world.loss(model, batch).backward()

    for step in range(4):
        if world.ranks == [step - 1]:
            gradients_for(77)
        gradients_for(step)
        clip(model)
        optimizer.step()
    return model


def saliency_after_clearing(world, model, batch):
    optimizer = world.wrap(optim.SGD(model.parameters(), lr=0.1), model)
    for step in range(3):
        world.mean(lambda rank, step=step: model(batch(step, rank)).square().mean()).backward()
        nn.utils.clip_grad_norm_([param for param in model.parameters() if not param.grad.is_sparse], 0.05)
        optimizer.step()
        optimizer.zero_grad()
        if world.ranks == [step]:
            for _ in range(1 + step):
                model(batch(77, 0)).sum().backward()
            optimizer.zero_grad()
    if world.distributed:
        hvd.barrier()
    return model


LOOPS["saliency_after_clearing"] = lambda world: saliency_after_clearing(world, mlp(), data)
LOOPS["saliency_after_clearing_with_sparse_gradients"] = lambda world: saliency_after_clearing(
    world,
    nn.Sequential(nn.Embedding(9, 5, sparse=True), mlp()),
    lambda step, rank: torch.tensor([step % 9, rank]),
)


@loop
def one_rank_takes_a_new_branch(world):
    model = mlp()
    optimizer = world.wrap(sgd(model), model)
    for step in range(4):
        optimizer.zero_grad()
        if step == 2 and world.ranks == [1]:
            world.loss(model, step).backward()
        else:
            world.loss(model, step).backward()
        clip(model)
        optimizer.step()
    return model


@loop
def announced_passes_that_reach_different_parameters(world):
    model = nn.ModuleList([mlp(), mlp()])
    optimizer = world.wrap(sgd(model), model, backward_passes_per_step=2)
    for step in range(3):
        optimizer.zero_grad()
        for part in model:
            world.loss(part, step).backward()
        clip(model)
        optimizer.step()
    return model


@loop
def freezing_and_thawing(world):
    model = mlp()
    model[0].requires_grad_(False)
    optimizer = world.wrap(sgd(model), model)
    train(world, model, optimizer)
    model[0].requires_grad_(True)
    model[2].requires_grad_(False)
    return train(world, model, optimizer)


@loop
def groups_added_later(world):
    model = mlp()
    model[0].requires_grad_(False)
    optimizer = world.wrap(sgd(model[2]), model)
    train(world, model, optimizer)
    optimizer.add_param_group({"params": model[0].requires_grad_(True).parameters(), "lr": 0.3})
    return train(world, model, optimizer)


@loop
def state_from_before_wrapping(world):
    model = mlp()
    optimizer = optim.Adam(model.parameters())
    train(World(1), model, optimizer)
    return train(world, model, world.wrap(world.wrap(optimizer), model))


class Lookahead(optim.Optimizer):
    def __init__(self, inner, pull):
        self.inner, self.pull, self.param_groups, self.state = inner, pull, inner.param_groups, inner.state
        self.slow = [param.detach().clone() for param in inner.param_groups[0]["params"]]

    def zero_grad(self):
        self.inner.zero_grad()

    def step(self):
        self.inner.step()
        for slow, param in zip(self.slow, self.param_groups[0]["params"], strict=True):
            param.data.copy_(slow.lerp_(param.data, self.pull))


@loop
def an_optimizer_around_another(world):
    model = mlp()
    return train(world, model, world.wrap(Lookahead(sgd(model), 0.5), model))


@loop
def every_optimizer_in_torch(world):
    names = "ASGD Adadelta Adafactor Adagrad Adam AdamW Adamax NAdam RAdam RMSprop Rprop".split()  # noqa: SIM905
    makers = [getattr(optim, name) for name in names] + [lambda params: optim.Adam(params, fused=True)]
    models = nn.ModuleList(mlp() for _ in makers)
    for model, make in zip(models, makers, strict=True):
        train(world, model, world.wrap(make(model.parameters())), steps=2)
    return models


@loop
def line_search_with_a_closure(world):
    model = mlp()
    optimizer = world.wrap(optim.LBFGS(model.parameters(), max_iter=4, line_search_fn="strong_wolfe"), model)

    def closure():
        optimizer.zero_grad()
        loss = world.loss(model, 0)
        loss.backward()
        return loss

    own = world.loss(model, 0)
    assert optimizer.step(closure) == own
    optimizer.step(closure=closure)
    return model


@loop
def schedulers_and_hooks_before_and_after_wrapping(world):
    model, calls = mlp(), []
    plain = sgd(model)
    schedulers = [optim.lr_scheduler.StepLR(plain, 1, 0.5)]
    plain.register_step_post_hook(lambda *_: calls.append(1))
    optimizer = world.wrap(plain, model, backward_passes_per_step=2)
    schedulers.append(optim.lr_scheduler.CosineAnnealingLR(optimizer, 5))
    for step in range(3):
        optimizer.load_state_dict(optimizer.state_dict())
        optimizer.zero_grad()
        world.loss(model, step).backward()
        optimizer.step()
        for scheduler in schedulers:
            scheduler.step()
    assert len(calls) == 3
    return model


def checkpointed(world, reentrant):
    model = nn.ModuleList([nn.Linear(5, 5), nn.Linear(5, 5)])
    optimizer = world.wrap(sgd(model), model)

    def loss_of(x, rank):
        x = model[0](x)
        for _ in range(1 + rank):
            x = checkpoint(model[1], x.tanh(), use_reentrant=reentrant)
        return x.square().mean()

    for step in range(3):
        optimizer.zero_grad()
        world.mean(lambda rank, step=step: loss_of(data(step, rank), rank)).backward()
        clip(model)
        optimizer.step()
    return model


LOOPS["reentrant_checkpoints"] = lambda world: checkpointed(world, True)
LOOPS["checkpoints"] = lambda world: checkpointed(world, False)


@loop
def tied_weights(world):
    model = mlp(5)
    model[2].weight = model[0].weight
    return train(world, model, world.wrap(sgd(model), model))


@loop
def gradients_that_share_memory(world):
    model = nn.ParameterList([torch.randn(15), torch.randn(15)])
    optimizer = world.wrap(sgd(model), model)
    for step in range(3):
        optimizer.zero_grad()
        world.loss(lambda x: x @ (model[0].view(5, 3) + model[1].view(5, 3)), step).backward()
        optimizer.step()
    return model


@loop
def one_layer_in_two_optimizers(world):
    model = mlp()
    optimizers = [world.wrap(sgd(part)) for part in (model, model[0])]
    for step in range(3):
        model.zero_grad()
        world.loss(model, step).backward()
        for optimizer in optimizers:
            optimizer.step()
    return model


@loop
def gradients_set_by_hand(world):
    model = mlp()
    optimizer, params = world.wrap(sgd(model), model), list(model.parameters())
    for step in range(4):
        optimizer.zero_grad()
        if step % 2:
            world.loss(model, step + 9).backward()
        for param, grad in zip(params, torch.autograd.grad(world.loss(model, step), params), strict=True):
            if step % 2:
                param.grad.data.add_(grad)
            else:
                param.grad = grad
        optimizer.step()
    return model


@loop
def gradient_penalty_and_retained_graph(world):
    model = mlp(1)
    optimizer = world.wrap(sgd(model), model)

    def slope(x):
        return torch.autograd.grad(model(x.requires_grad_()).sum(), x, create_graph=True)[0]

    for step in range(3):
        optimizer.zero_grad()
        loss = world.loss(slope, step)
        loss.backward(retain_graph=True, inputs=[model[0].weight])
        loss.square().detach().add(loss).backward()
        clip(model)
        optimizer.step()
    return model


@loop
def stepping_inside_backward(world):
    model = mlp()
    optimizers = {param: world.wrap(optim.Adam([param])) for param in model.parameters()}

    def update(param):
        optimizers[param].step()
        optimizers[param].zero_grad()

    for param in model.parameters():
        param.register_post_accumulate_grad_hook(update)
    for step in range(2):
        world.loss(model, step).backward()
    return model


@loop
def sparse_embedding(world):
    models = nn.ModuleList(nn.Embedding(9, 3, sparse=True) for _ in range(2))
    for model, as_dense in zip(models, (False, True), strict=True):
        optimizer = world.wrap(optim.SparseAdam(model.parameters()), model, sparse_as_dense=as_dense)
        for step in range(3):
            optimizer.zero_grad()
            for rank in world.ranks:
                for _ in range(rank if step else 1):
                    rows = torch.tensor([rank, rank + step, 8])
                    (model(rows).square().sum() / len(world.ranks)).backward()
            optimizer.step()
            assert model.weight.grad.is_sparse
    return models


@loop
def channels_last_and_lazy_layers(world):
    convolution = nn.Conv2d(3, 4, 3).to(memory_format=torch.channels_last)
    model = nn.Sequential(convolution, nn.Flatten(), nn.LazyLinear(2))
    train(world, model, world.wrap(sgd(model), model), shape=(2, 3, 5, 5))
    assert convolution.weight.grad.is_contiguous(memory_format=torch.channels_last)
    return model


@loop
def ranks_lay_out_a_weight_differently(world):
    model = mlp()
    if world.ranks == [1]:
        model[0].weight = nn.Parameter(model[0].weight.detach().T.contiguous().T)
    return train(world, model, world.wrap(sgd(model), model))


@loop
def spectral_norm(world):
    model = nn.utils.parametrizations.spectral_norm(nn.Linear(5, 3))
    optimizer = world.wrap(sgd(model), model)
    for step in range(3):  # each forward pass moves its buffers, so the one process must make just one
        optimizer.zero_grad()
        model(torch.cat([data(step, rank) for rank in world.ranks])).square().mean().backward()
        optimizer.step()
    return model


@loop
def complex_weights(world):
    model = nn.Linear(5, 2, dtype=torch.complex128)
    return train(world, model, world.wrap(sgd(model), model), lambda x: model(x + 1j).abs())


@loop
def compiled_model_and_step(world):
    model = mlp()
    optimizer = world.wrap(optim.SGD(model.parameters(), lr=0.1), model)
    optimizer.step = torch.compile(optimizer.step, backend="eager")
    return train(world, model, optimizer, torch.compile(model, backend="aot_eager"))


@loop
def copies_of_the_optimizer(world):
    model = mlp()
    optimizer = world.wrap(sgd(model), model)
    train(world, model, optimizer)
    torch.save(optimizer, file := io.BytesIO())
    assert b"rondel" not in file.getvalue() and b"horovod" not in file.getvalue()
    return train(world, *copy.deepcopy((model, optimizer)))


@loop
def summed_over_several_passes(world):
    model = mlp()
    optimizer = world.wrap(sgd(model), model, op=hvd.Sum)
    for step in range(3):
        optimizer.zero_grad()
        for part, forward in enumerate([model, model[0], model]):
            (world.loss(forward, step + 10 * part) * len(world.ranks) / 10).backward()
        if step == 1 and world.distributed:
            optimizer.synchronize()
        nn.utils.clip_grad_value_(model.parameters(), 0.1)
        optimizer.step()
    return model


@loop
def parameters_replaced_again_and_again(world):
    model, others = nn.Sequential(*[nn.Linear(5, 5) for _ in range(6)]), []
    optimizer = world.wrap(optim.SGD(model.parameters(), lr=0.5), model)
    for _ in range(6):
        others += [nn.Parameter() for _ in range(3 * world.ranks[0])]  # so that ranks reuse different ids
        model.load_state_dict(copy.deepcopy(model.state_dict()), assign=True)
        optimizer.param_groups[0]["params"] = list(model.parameters())
        train(world, model, optimizer, steps=1)
    return model


@loop
def summed_gradients_clipped_out_of_place(world):
    model = mlp()
    optimizer = world.wrap(sgd(model), model, op=hvd.Sum)
    for step in range(3):  # never cleared, so the next pass adds to the replacement
        (world.loss(model, step) * len(world.ranks)).backward()
        for param in model.parameters():
            param.grad = param.grad.clamp(-0.5, 0.5)
        optimizer.step()
    return model


@loop
def one_rank_keeps_a_copy_before_the_next_phase(world):
    model = mlp()
    first = world.wrap(sgd(model), model)
    if 0 in world.ranks:
        copy.deepcopy(first)
    return train(world, model, world.wrap(sgd(model), model))


def random_loop(world, seed):
    dice, model = random.Random(seed), nn.ModuleList([nn.Linear(5, 5) for _ in range(3)])
    summing, passes = dice.random() < 0.3, dice.choice([1, 1, 2])
    make = dice.choice([sgd, lambda model: optim.AdamW(model.parameters(), eps=1e-3)])
    options = {"op": hvd.Sum} if summing else {"gradient_predivide_factor": dice.choice([1, 3])}
    optimizer = world.wrap(
        make(model), dice.choice([model, None]), backward_passes_per_step=passes, **options
    )
    for step in range(5):
        if dice.random() < 0.8:
            dice.choice([optimizer, model]).zero_grad(set_to_none=dice.random() < 0.5)
        model[0].requires_grad_(dice.random() < 0.8)
        even = dice.random() < 0.7
        counts = [dice.randint(passes, 3)] * world.size if even else dice.choices(range(3), k=world.size)
        paths = [[dice.sample([0, 1], dice.randint(0, 2)) for _ in range(count)] for count in counts]
        recompute = dice.random() < 0.3
        for rank in world.ranks:
            for part, path in enumerate(paths[rank]):
                x = data(step + 10 * part, rank)
                for layer in [*path, 2]:
                    x = checkpoint(model[layer], x, use_reentrant=False) if recompute else model[layer](x)
                (x.tanh().mean() / (1 if summing else len(world.ranks))).backward()
        synchronizing = dice.random() < 0.3
        if synchronizing and world.distributed:
            optimizer.synchronize()
        if dice.random() < 0.5 and (even or synchronizing):
            clip(model)
        optimizer.step()
    return model


class IrregularLoop:
    """A seeded loop that handles gradients by hand, and in which the ranks do different things.

    All ranks roll the same dice. One process plays the ranks in turn, and leaves out their private passes.
    """

    def __init__(self, world, seed):
        self.world, self.dice, self.batches = world, random.Random(seed), 0
        self.model = nn.ModuleList([nn.Linear(5, 5) for _ in range(3)])
        self.params, self.norms = list(self.model.parameters()), []
        summing, self.passes = self.dice.random() < 0.5, self.dice.choice([1, 1, 1, 2])
        self.weight = 1 if summing else 1 / len(world.ranks)
        options = {"op": hvd.Sum if summing else hvd.Average, "backward_passes_per_step": self.passes}
        self.optimizer = world.wrap(sgd(self.model), self.model, **options)
        self.clearing = self.dice.choice(["optimizer", "optimizer", "model", "in place", "data"])
        self.clear_last, self.clipping = self.dice.random() < 0.3, self.dice.random() < 0.5

    def run(self):
        plain = [self.train, self.train]
        odd = [
            self.edit_between_passes,
            self.put_aside,
            self.write,
            self.write_then_train,
            self.train_then_add,
        ]
        odd += [self.uneven_passes, self.branches, self.private_pass_first, self.private_pass_between]
        habits = plain + self.dice.sample(odd, 2)
        for _ in range(5):
            if not self.clear_last:
                self.clear()
            synchronizing = self.dice.choice(habits)() == "by hand" and self.clipping
            if (self.dice.random() < 0.15 or synchronizing) and self.world.distributed:
                self.optimizer.synchronize()
            if self.clipping:
                self.norms.append(nn.utils.clip_grad_norm_(self.params, 0.05))
            self.optimizer.step()
            if self.clear_last:
                self.clear()
        self.model.register_buffer("norms_that_clipping_saw", torch.tensor(self.norms))
        return self.model

    def clear(self):
        if self.clearing == "data":
            for param in self.with_gradients():
                param.grad.data.zero_()
        else:
            owner = self.optimizer if self.clearing == "optimizer" else self.model
            owner.zero_grad(set_to_none=self.clearing != "in place")

    def with_gradients(self):
        return [param for param in self.params if param.grad is not None]

    def losses(self, ranks=None, layers=None):
        """A new batch on each of `ranks`, through `layers` or through some that differ from rank to rank."""
        self.batches += 1
        paths = [
            layers or self.dice.sample(range(3), self.dice.randint(1, 3)) for _ in range(self.world.size)
        ]
        for rank in self.world.ranks:
            if ranks is None or rank in ranks:
                x = data(self.batches, rank)
                yield (
                    rank,
                    nn.Sequential(*[self.model[i] for i in paths[rank]])(x).tanh().mean() * self.weight,
                )

    def backward(self, loss):
        loss.backward()

    def train(self, count=None, ranks=None):
        for _ in range(count or self.passes):
            for _, loss in self.losses(ranks):
                self.backward(loss)

    def own_gradients(self):
        loss = sum(loss for _, loss in self.losses(layers=[0, 1, 2]))
        return zip(self.params, torch.autograd.grad(loss, self.params), strict=True)

    def edit_between_passes(self):
        how = self.dice.choice(["copy", "scale", "scale data", "clamp"])
        self.train()
        for _ in range(self.dice.randint(1, 2)):
            for param in self.with_gradients():
                if how in ("copy", "clamp"):
                    param.grad = (
                        torch.nan_to_num(param.grad) if how == "copy" else param.grad.clamp(-0.05, 0.05)
                    )
                else:
                    (param.grad if how == "scale" else param.grad.data).mul_(0.5)
            self.train(1)

    def put_aside(self):
        how = self.dice.choice(["put back", "add", "replace"])
        self.train()
        saved = {param: param.grad.clone() for param in self.with_gradients()}
        self.clear()
        if how != "put back":
            self.train()
        for param, grad in saved.items():
            if how == "put back" or param.grad is None:
                param.grad = grad
            else:
                param.grad = param.grad.add_(grad) if how == "add" else param.grad + grad
        if how == "put back":
            self.train(self.dice.randint(self.passes, 2))

    def write(self):
        in_place = self.dice.random() < 0.5
        if self.dice.random() < 0.3:
            self.train()  # and overwritten
        for param, grad in self.own_gradients():
            param.grad = param.grad.copy_(grad) if in_place and param.grad is not None else grad
        return "by hand"

    def write_then_train(self):
        self.write()
        self.train()

    def train_then_add(self):
        in_place = self.dice.random() < 0.5
        self.train()
        for param, grad in self.own_gradients():
            param.grad = (
                grad if param.grad is None else param.grad.add_(grad) if in_place else param.grad + grad
            )
        return "by hand"

    def uneven_passes(self):
        counts = self.dice.choices(range(4), k=self.world.size)
        for turn in range(max(counts)):
            for _, loss in self.losses([rank for rank, count in enumerate(counts) if count > turn]):
                self.backward(loss)

    def branches(self):
        odd_one = self.dice.randrange(self.world.size)
        for _ in range(self.passes):
            for rank, loss in self.losses():
                loss.backward() if rank == odd_one else self.backward(loss)

    def private_pass(self, rank, how):
        for _, loss in self.losses([rank]):
            if self.world.distributed and how == "autograd.grad":
                torch.autograd.grad(100 * loss, self.params, allow_unused=True)
            elif self.world.distributed and how == "own line":
                (100 * loss).backward()
            elif self.world.distributed:
                self.backward(100 * loss)

    def roll_private_pass(self):
        rank, how = self.dice.randrange(self.world.size), self.dice.choice(PRIVATE_PASSES)
        return rank, how, self.world.ranks == [rank] and how != "autograd.grad"

    def private_pass_first(self):
        rank, how, here = self.roll_private_pass()
        clearing = self.dice.random() < 0.5 or here
        for private in (True, False):
            if private and how != "training's loop":
                self.private_pass(rank, how)
            elif not private or self.world.distributed:
                self.train(ranks=[rank] if private else None)
            else:
                self.train(ranks=[])
            if private and clearing:
                self.clear()

    def private_pass_between(self):
        (rank, how, here), clearing = self.roll_private_pass(), self.dice.random() < 0.5
        self.train()
        saved = [param.grad if param.grad is None else param.grad.clone() for param in self.params]
        if here and clearing:
            self.model.zero_grad()
        self.private_pass(rank, how)
        for param, grad in zip(self.params, saved if here else (), strict=False):
            param.grad = grad
        if self.dice.random() < 0.5:
            self.train(1)


PRIVATE_PASSES = ["autograd.grad", "own line", "training's function", "training's loop"]


def irregular_loop(world, seed):
    return IrregularLoop(world, seed).run()


def outcome(function, size, *args):
    """The loop's weights, and the warnings and the error that it gave."""
    backward_hook.start_over(drop_gradients=False)  # as in a new process
    torch.manual_seed(0)
    torch.set_default_dtype(torch.float64)
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            return function(World(size, hvd.rank()), *args).state_dict(), [str(w.message) for w in caught], ""
    except MismatchError as error:
        return None, [], str(error)
    finally:
        torch.set_default_dtype(torch.float32)


def weights(function, size, *args, distributed=True):
    torch.manual_seed(0)
    torch.set_default_dtype(torch.float64)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error", UserWarning)
            return function(World(size, hvd.rank() if distributed else None), *args).state_dict()
    finally:
        torch.set_default_dtype(torch.float32)


def check(pool, size, function, *args):
    want = weights(function, size, *args, distributed=False)
    results = pool.run(weights, function, size, *args)
    torch.testing.assert_close(results[0], want)
    for got in results:
        torch.testing.assert_close(got, results[0], rtol=0, atol=0)


@pytest.mark.parametrize("name", LOOPS)
def test_a_loop_gives_the_weights_of_one_process(ranks, transport, name):
    check(ranks(3, transport), 3, LOOPS[name])


def test_loops_on_two_hosts_of_one_rank_give_the_weights_of_one_process(ranks):
    names = "gan gradients_that_share_memory layers_that_some_or_all_ranks_skip saliency_on_one_rank"
    names += " ranks_lay_out_a_weight_differently channels_last_and_lazy_layers summed_over_several_passes"
    for name in [*names.split(), "reentrant_checkpoints", "complex_weights", "saliency_after_clearing"]:
        print(name)
        check(ranks(2, "hosts"), 2, LOOPS[name])
    for seed in range(10):
        print("seed", seed)
        check(ranks(2, "hosts"), 2, random_loop, seed)


def test_random_loops_give_the_weights_of_one_process(ranks, transport):
    for seed in range(60 if transport == "shm" else 15):
        print("seed", seed)
        check(ranks(3, transport), 3, random_loop, seed)


# The seeds of irregular loops that may raise, and of those that warn. A change must not add any.
RAISING = [8, 10, 13, 14, 21, 23, 29, 39, 40, 48, 50, 53, 54, 57, 58, 60, 65, 66, 68, 71, 72, 73, 74, 76, 79]
RAISING += [83, 85, 87, 89, 91, 92, 98]
WARNING = [12, 31, 44, 51, 99, 349]
# Under Sum, `p.grad = p.grad + own` cannot be told from `p.grad = own`. These do the former, and only warn.
ADDING_TO_A_SUM = [12, 51, 99, 349]


def test_irregular_loops_give_the_gradients_and_weights_of_one_process_or_say_why_not(ranks, transport):
    # The last three announce two passes, which reach different layers.
    for seed in [*range(100 if transport == "shm" else 12), 166, 294, 349]:
        print("seed", seed)
        results, warned, errors = zip(*ranks(3, transport).run(outcome, irregular_loop, 3, seed), strict=True)
        if any(errors):
            assert seed in RAISING and len(set(errors)) == 1
            assert re.search(r"\(\) at \S+:\d+", errors[0])
            continue
        assert all(warned) if seed in WARNING else not any(warned)
        if seed not in ADDING_TO_A_SUM:
            want = weights(irregular_loop, 3, seed, distributed=False)
            torch.testing.assert_close(results, (want,) * 3)


def on_gpu(function, *args):
    """ "right", "warned", or the error. A wrong result that is silent fails."""

    def then_check_the_last_steps(world, *args):
        model = function(world, *args)
        for optimizer in world.optimizers:
            optimizer.zero_grad()
            optimizer.synchronize()
        return model

    with torch.device("cuda"):
        got, warned, error = outcome(then_check_the_last_steps, 3, *args)
        if error or warned:
            return error or "warned"
        want = weights(function, 3, *args, distributed=False)
    torch.testing.assert_close(*[{key: each.cpu() for key, each in state.items()} for state in (got, want)])
    return "right"


# The simulated GPU has no sparse tensors, compiler or deep copies.
@pytest.mark.parametrize(
    "name", [name for name in LOOPS if not re.search("sparse|compiled|cop(y|ies)|replaced", name)]
)
def test_a_loop_on_gpus_gives_the_weights_of_one_process(ranks, name):
    assert ranks(3, "nccl").run(on_gpu, LOOPS[name]) == ["right"] * 3


@pytest.mark.parametrize("function", [random_loop, irregular_loop])
def test_random_loops_on_gpus_are_right_or_loud(ranks, function):
    outcomes = []
    for seed in range(20):
        print("seed", seed)
        found = ranks(3, "nccl").run(on_gpu, function, seed)
        assert found in (["right"] * 3, ["warned"] * 3) or all(
            re.search(r"step at \S+:\d+", e) for e in found
        )
        outcomes.append(found[0])
    assert outcomes.count("right") >= 10


@pytest.mark.parametrize("size", [1, 2, 4])
def test_any_number_of_ranks_gives_the_weights_of_one_process(ranks, size):
    for function in (clipping, gan, summed_over_several_passes):
        check(ranks(size), size, function)
