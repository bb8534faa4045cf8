"""States that no rank holds whole: FSDP2, DTensors, ZeroRedundancyOptimizer, and each rank's own values."""

import contextlib
import json
import os
import pickle
import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import rondel.cli
from rondel.elastic import CheckpointError, PerRank, TorchState, folder, load, run

FOLDER_1 = Path(__file__).with_name("folder-1.ckpt")


def network():
    """Five rows part unevenly, and one row leaves some ranks an empty shard."""
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(2, 5), torch.nn.Tanh(), torch.nn.Linear(5, 1)).double()
    model.register_buffer("steps", torch.zeros(()))
    return model


def build(kind):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    model = wrapped = network()
    if kind == "zero":
        from torch.distributed.optim import ZeroRedundancyOptimizer  # which takes a second

        wrapped = torch.nn.parallel.DistributedDataParallel(model)
        return model, wrapped, ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.1)
    if kind != "plain":
        shape = (dist.get_world_size(), 1) if kind == "hsdp" else (dist.get_world_size(),)
        fully_shard(model, mesh=init_device_mesh("cpu", shape, mesh_dim_names=("a", "b")[: len(shape)]))
    return model, wrapped, torch.optim.Adam(model.parameters(), 0.1)


def step(model, wrapped, optimizer, number, rank=0, size=1):
    inputs = torch.randn(12, 2, dtype=torch.double, generator=torch.Generator().manual_seed(number))
    (wrapped(inputs[rank::size]) - inputs[rank::size].prod(1, keepdim=True)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    optimizer.param_groups[0]["lr"] *= 0.9
    model.steps += 1


def undisturbed(steps):
    model, _, optimizer = built = build("plain")
    for number in range(steps):
        step(*built, number)
    return {"model": model.state_dict(), "optimizer": optimizer.state_dict()["state"]}


def assert_holds(values, steps):
    got = {"model": values["model"], "optimizer": values["optimizer"]["state"]}
    torch.testing.assert_close(got, undisturbed(steps), rtol=0, atol=1e-9)


@contextlib.contextmanager
def job(directory, **env):
    dist.init_process_group("rondel")
    try:
        with mock.patch.dict(os.environ, RONDEL_CHECKPOINT_DIR=str(directory), **env):
            yield
    finally:
        dist.destroy_process_group()


def as_in_a_new_process(*args, **values):
    state = TorchState(*args, **values)
    state._state_number = 1
    return state


def train_to(steps, kind, directory, **env):
    @run
    def train(state):
        first = state.step
        while state.step < steps:
            step(*built, 99, dist.get_rank(), dist.get_world_size())
            state.restore()
            step(*built, state.step, dist.get_rank(), dist.get_world_size())
            state.step += 1
            state.commit()
        return first

    with job(directory, **env):
        model, _, optimizer = built = build(kind)
        return train(as_in_a_new_process(model, optimizer, step=0))


@pytest.mark.parametrize("kinds", [("fsdp",) * 3, ("zero",) * 3, ("hsdp", "fsdp", "zero")], ids="-".join)
def test_a_sharded_state_rolls_back_and_resumes_at_any_size(ranks, tmp_path, kinds):
    for turn, (size, kind) in enumerate(zip((2, 3, 2), kinds, strict=True)):
        assert ranks(size).run(train_to, 2 * turn + 2, kind, tmp_path) == [2 * turn] * size
        assert_holds(load(tmp_path), 2 * turn + 2)
    assert len([*tmp_path.glob("commit-*")]) == 3


def test_each_rank_writes_only_its_shard_in_a_form_that_torch_reads(ranks, tmp_path):
    import torch.distributed.checkpoint as dcp

    ranks(3).run(train_to, 3, "fsdp", tmp_path, RONDEL_CHECKPOINT_SECONDS="1e9")
    assert sorted(path.name for path in tmp_path.glob("commit-*")) == [
        f"commit-00000000{n}.ckpt" for n in (1, 3)
    ]
    path = tmp_path / "commit-000000003.ckpt"
    places = dcp.FileSystemReader(path).read_metadata().storage_data
    rows = {at.offset[0]: place.relative_path for at, place in places.items() if at.fqn == "model.0.weight"}
    assert rows == {0: "__0_0.distcp", 2: "__1_0.distcp", 4: "__2_0.distcp"}
    weights = {"model": dict(network().named_parameters())}
    with pytest.warns(UserWarning, match="single process"):
        dcp.load(weights, checkpoint_id=path)
    torch.testing.assert_close(weights["model"]["0.weight"], undisturbed(3)["model"]["0.weight"])


def test_a_damaged_or_lost_shard_costs_only_its_commit(ranks, tmp_path):
    for steps in 1, 2, 3:
        ranks(2).run(train_to, steps, "fsdp", tmp_path)
    (tmp_path / "commit-000000003.ckpt/__1_0.distcp").unlink()
    shard = tmp_path / "commit-000000002.ckpt/__0_0.distcp"
    shard.write_bytes(shard.read_bytes().replace(b"PK", b"QK", 1))
    assert_holds(load(tmp_path), 1)
    assert ranks(3).run(train_to, 2, "fsdp", tmp_path) == [1] * 3
    assert_holds(load(tmp_path), 2)
    assert len([*tmp_path.glob("*.damaged")]) == 2


def test_dtensors_that_appear_in_training_come_back_sharded_and_are_never_synced(ranks, tmp_path):
    def body():
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.tensor import Shard, distribute_tensor

        @run
        def train(state):
            if state.late is None:
                state.late = distribute_tensor(torch.arange(12.0).view(2, 6), mesh, [Shard(1)])
                state.commit()
            state.sync()
            return state.late.to_local().tolist()

        with job(tmp_path):
            mesh = init_device_mesh("cpu", (dist.get_world_size(),))
            return train(as_in_a_new_process(late=None))

    for size in 2, 3:
        assert ranks(size).run(body) == [
            part.tolist() for part in torch.arange(12.0).view(2, 6).chunk(size, 1)
        ]


class Stream:
    position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, saved):
        self.position = saved["position"]


def count(directory):
    """Each rank adds its number, from 1, to what it has found."""

    @run
    def train(state):
        found = state.stream.position, state.first.item(), state.total, torch.rand(1).item()
        state.stream.position += dist.get_rank() + 1
        state.first += dist.get_rank() + 1
        state.total += dist.get_rank() + 1
        state.commit()
        return *found, torch.rand(1).item()

    with job(directory):
        first, total = PerRank(torch.zeros(()), "rank 0"), PerRank(0, resize=sum)
        return train(as_in_a_new_process(stream=PerRank(Stream()), first=first, total=total))


def test_each_rank_resumes_with_its_own_values_and_a_change_of_size_follows_their_rules(ranks, tmp_path):
    first, second, third, fourth = (ranks(size).run(count, tmp_path) for size in (2, 2, 3, 2))
    assert [each[:3] for each in second] == [(1, 1, 1), (2, 2, 2)]
    assert [each[3] for each in second] == [each[4] for each in first]
    assert [each[:3] for each in third] == [(2, 2, 6), (4, 2, 6), (0, 2, 6)]
    assert [each[:3] for each in fourth] == [(3, 3, 24), (6, 3, 24)]
    assert "state.stream was saved by 3 ranks. The first 2 take their own." in ranks(2).output()
    assert load(tmp_path)["stream"] == [{"position": 4}, {"position": 8}]


def test_one_ranks_value_is_not_given_to_the_others_by_mistake(ranks, tmp_path):
    def body():
        with job(tmp_path):
            run(TorchState.commit)(as_in_a_new_process(position=1))
            with pytest.raises(CheckpointError, match="position is a PerRank in the state only"):
                run(TorchState.commit)(as_in_a_new_process(position=PerRank(1)))

    ranks(2).run(body)
    with pytest.raises(TypeError, match="straight to TorchState"):
        pickle.dumps({"inside": PerRank(1)})


@pytest.mark.parametrize("resize", ["keep", sum])
def test_a_commit_that_would_lack_the_value_of_a_rank_that_has_joined_raises(ranks, resize):
    def body():
        import horovod.torch as hvd

        state = TorchState(position=PerRank(0, resize))
        if hvd.rank() < 2:
            with pytest.raises(rondel.MismatchError, match="joined"):
                state.commit()
        hvd.join()
        state.commit()

    ranks(3).run(body)


def test_the_first_fsdp_is_refused_since_its_shards_look_like_whole_tensors(ranks):
    def body():
        from torch.distributed.fsdp import FullyShardedDataParallel

        with job(""), pytest.raises(TypeError, match=r"Use torch\.distributed\.fsdp\.fully_shard"):
            TorchState(FullyShardedDataParallel(network(), device_id=torch.device("cpu")))

    ranks(2).run(body)


def test_format_1_of_a_folder_opens():
    """Three steps of `train_to` with FSDP2 on two ranks, with the values of `count`."""
    values = load(FOLDER_1)
    assert_holds(values, 3)
    assert (values["stream"], values["total"]) == ([{"position": 1}, {"position": 2}], [1, 2])


def test_a_folder_can_name_nothing_but_data_and_a_newer_one_is_refused(tmp_path):
    path = shutil.copytree(FOLDER_1, tmp_path / "commit-1.ckpt")
    manifest = json.loads((path / "manifest.json").read_text())
    (path / ".metadata").write_bytes(pickle.dumps(print))
    manifest["files"][".metadata"] = folder._checksum(path / ".metadata")
    for version, said in (1, r"may not name builtins\.print"), (2, "has format 2"):
        (path / "manifest.json").write_text(json.dumps(manifest | {"version": version}))
        with pytest.raises(CheckpointError, match=said):
            load(path)


def test_the_command_lists_and_exports_both_kinds_of_checkpoint(tmp_path, capsys):
    shutil.copytree(FOLDER_1, tmp_path / "commit-000000008.ckpt")
    shutil.copy(FOLDER_1.with_name("format-1.ckpt"), tmp_path / "commit-000000007.ckpt")
    (tmp_path / "commit-000000009.ckpt").write_bytes(b"RONDELCK")

    def command(*words):
        return rondel.cli.main(["checkpoint", *map(str, words)]), "".join(capsys.readouterr())

    status, said = command(tmp_path)
    _, old, new, damaged = said.splitlines()
    assert status == 1 and old.endswith("1  it") and "2  model, optimizer" in new and "damaged" in damaged
    assert command(f"file://{tmp_path}", "--export", tmp_path / "all.pt")[0] == 0
    assert_holds(torch.load(tmp_path / "all.pt"), 3)
    command(tmp_path, "--export", tmp_path / "model.pt", "--only", "model")
    network().load_state_dict(torch.load(tmp_path / "model.pt"))
    assert (
        "weights_only=False"
        in command(tmp_path / "commit-000000007.ckpt", "--export", tmp_path / "old.pt")[1]
    )
    assert "It holds model, optimizer" in command(tmp_path, "--export", tmp_path / "x", "--only", "net")[1]
    assert command(tmp_path / "none") == (1, f"rondel: {tmp_path}/none does not exist.\n")
    assert "not a checkpoint of rondel" in command(tmp_path / "all.pt")[1]
    for target in tmp_path / "commit-000000007.ckpt", tmp_path, tmp_path / "none/x.pt":
        with pytest.raises(SystemExit, match="2"):
            command(tmp_path, "--export", target)


@pytest.mark.usefixtures("side_by_side")
def test_an_elastic_fsdp_job_starts_again_from_disk_when_ranks_go_or_come_and_saves_on_a_signal(
    launcher, python, script
):
    body = f"""
        sys.path.append({str(Path(__file__).parents[1])!r})
        import torch.distributed as dist, rondel
        from elastic.test_sharded import build, step
        dist.init_process_group("rondel")
        model, _, optimizer = built = build("fsdp")
        @rondel.elastic.run
        def train(state):
            rank, size = dist.get_rank(), dist.get_world_size()
            while True:
                step(*built, state.step, rank, size)
                if state.step == 2 and rank == 0 and once("kill"):
                    os.kill(os.getpid(), signal.SIGKILL)
                if state.step == 5 and rank == 1:
                    os.kill(os.getpid(), signal.SIGTERM)
                state.step += 1
                state.sizes.append(size)
                state.commit()
                state._job_checkpointer.finish()
                if state.step == 4 and once("grow"):
                    Path("next").write_text("localhost:4")
                    Path("next").rename("hosts")
                while state.step == 4:
                    state.commit()
                    time.sleep(0.02)
        train(rondel.elastic.TorchState(model, optimizer, step=0, sizes=[]))
    """
    (launcher.directory / "hosts").write_text("localhost:3")
    flags = "-np", 3, "--min-np", 2, "--host-discovery-script", "cat hosts"
    result = launcher.run(*flags, "--checkpoint-dir", "saved", *python, script(body))
    assert result.returncode == 143 and result.stderr.count("all workers start again") == 2, result.stderr
    assert_holds(values := load(launcher.directory / "saved"), 6)
    assert values["sizes"] == [3, 3, 2, 2, 3, 3] and "Traceback" not in result.stderr
