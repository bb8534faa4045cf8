"""What torch builds on process groups gives the results that it gives on Gloo."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from rondel import DeadlockError, MismatchError


class Model(nn.Module):
    def __init__(self, sparse=False):
        super().__init__()
        self.words = nn.Embedding(20, 8, sparse=sparse)
        self.body = nn.Sequential(nn.Linear(8, 15), nn.BatchNorm1d(15), nn.Tanh(), nn.Linear(15, 8))
        self.spare = nn.Linear(8, 8)

    def forward(self, words, spare):
        output = self.body(self.words(words))
        return self.spare(output) if spare else output


def train(model, steps=3, spare=True):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step in range(steps):
        words = torch.randint(20, (6,), generator=torch.Generator().manual_seed(step * 10 + dist.get_rank()))
        optimizer.zero_grad()
        model(words, spare).square().mean().backward()
        optimizer.step()


def ddp(group, variant):
    from torch.distributed.algorithms.ddp_comm_hooks import default_hooks

    rank = dist.get_rank()
    torch.manual_seed(rank)
    model = DistributedDataParallel(
        Model(sparse=variant == "sparse"),
        process_group=group,
        bucket_cap_mb=0.0005,
        gradient_as_bucket_view=variant == "views",
        find_unused_parameters=variant == "unused",
        static_graph=variant == "static",
    )
    if variant == "hook":
        model.register_comm_hook(group, default_hooks.allreduce_hook)
    with model.join(enable=variant == "join"):
        train(model, steps=3 + rank * (variant == "join"), spare=variant != "unused" or rank == 1)
    return model.state_dict()


@pytest.mark.parametrize("variant", ["plain", "views", "unused", "static", "sparse", "hook", "join"])
def test_ddp_ends_with_gloos_weights(like_gloo, variant):
    like_gloo(ddp, variant)


def test_a_compiled_ddp_ends_with_the_weights_of_a_plain_one(in_group):
    def run(compiled):
        torch.manual_seed(0)
        model = DistributedDataParallel(Model())
        train(torch.compile(model, backend="eager") if compiled else model)
        return model.state_dict()

    torch.testing.assert_close(in_group(2, "shm", run, True), in_group(2, "shm", run, False))


def test_a_futures_callback_may_wait_for_another_collective(in_group, transport):
    def again(future):
        return dist.all_reduce(future.value()[0], async_op=True).get_future().wait()

    def run():
        return dist.all_reduce(torch.ones(2), async_op=True).get_future().then(again).wait()[0].tolist()

    assert in_group(3, transport, run) == [[9, 9]] * 3


def test_ddp_raises_where_gloo_would_hang_or_crash(in_group, transport):
    def run():
        other = dist.new_group()
        for error, stray in (MismatchError, dist.barrier), (DeadlockError, lambda: dist.barrier(other)):
            loss = (model := DistributedDataParallel(nn.Linear(2, 2)))(torch.ones(2)).sum()
            with pytest.raises(error, match="barrier"):
                stray() if dist.get_rank() else loss.backward()
            del model
        future = dist.all_reduce(torch.ones(2 + dist.get_rank()), async_op=True).get_future()
        with pytest.raises(RuntimeError, match="ranks disagree"):
            future.wait()

    in_group(2, transport, run)


def sharded(group, folder):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.fsdp import fully_shard

    def build(seed):
        torch.manual_seed(seed)
        model, mesh = Model(), DeviceMesh.from_group(group, "cpu")
        fully_shard(model.body, mesh=mesh)
        return fully_shard(model, mesh=mesh)

    def whole(model):
        return {name: weight.full_tensor() for name, weight in model.named_parameters()}

    train(model := build(0))
    folder /= dist.get_backend(group)
    dcp.save(model.state_dict(), checkpoint_id=folder / "now", process_group=group)
    dcp.async_save(model.state_dict(), checkpoint_id=folder / "later", process_group=group).result()
    for name in "now", "later":
        dcp.load((loaded := build(1)).state_dict(), checkpoint_id=folder / name, process_group=group)
        torch.testing.assert_close(whole(loaded), whole(model), rtol=0, atol=0)
    return whole(model)


@pytest.mark.skipif(torch.__version__ < "2.9", reason="Gloo's reduce_scatter sums whatever the operation")
def test_fsdp2_and_its_checkpoints_give_gloos_weights(like_gloo, tmp_path):
    like_gloo(sharded, tmp_path)


def test_a_device_mesh_redistributes_tensors_and_shards_with_replicas(in_group, transport):
    def run():
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard
        from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

        mesh, whole = (
            init_device_mesh("cpu", (3, 1), mesh_dim_names=("a", "b")),
            torch.arange(35.0).view(5, 7),
        )
        assert [dist.get_backend(mesh.get_group(name)) for name in "ab"] == ["rondel"] * 2
        rows = distribute_tensor(whole, mesh["a"], [Shard(0)])
        assert torch.equal(rows.redistribute(placements=[Shard(1)]).full_tensor(), whole)
        for placement in Replicate(), Shard(0):
            total = DTensor.from_local(whole.clone(), mesh["a"], [Partial()]).redistribute(None, [placement])
            assert torch.equal(total.full_tensor(), 3 * whole)
        torch.manual_seed(0)
        peer = DistributedDataParallel(
            copy.deepcopy(model := Model()), process_group=dist.new_group(backend="gloo")
        )
        train(fully_shard(model, mesh=mesh))
        train(peer)
        torch.testing.assert_close([each.full_tensor() for each in model.parameters()], [*peer.parameters()])

    in_group(3, transport, run)
