"""Elastic jobs that use torch.distributed, under the real launcher."""

import itertools
import os
from pathlib import Path

import pytest
import torch

import simulated_gpu

DATA = """
    import torch.distributed as dist
    import rondel
    DEVICE, MEETING = "cpu", {}
    BY_FILE = {"rank": int(os.environ.get("RANK", 0)), "world_size": int(os.environ.get("WORLD_SIZE", 1))}
    BY_FILE["init_method"] = f"file://{os.getcwd()}/store"
    def network(seed):
        torch.manual_seed(seed)
        return torch.nn.Sequential(torch.nn.Linear(2, 5), torch.nn.Tanh(), torch.nn.Linear(5, 1)).double()
    def loss(model, step, rank=0, size=1):
        generator = torch.Generator().manual_seed(step)
        inputs = torch.randn(12, 2, dtype=torch.double, generator=generator)
        inputs = inputs[rank::size].to(DEVICE)
        return (model(inputs) - inputs.prod(1, keepdim=True)).square().mean()
"""
TRAIN = """
    from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
    dist.init_process_group(BACKEND, **MEETING)
    worker, first_group, hooked = int(os.environ["RONDEL_WORKER"]), dist.group.WORLD, []
    module = network(worker).to(DEVICE)
    model = torch.nn.parallel.DistributedDataParallel(module, **{"bucket_cap_mb": 1e-5} | OPTIONS)
    everyone = dist.new_group()
    def hook(given, bucket):
        hooked.append(first_group.size())
        reduce = powerSGD_hook.powerSGD_hook if HOOK == "PowerSGD" else default_hooks.allreduce_hook
        return reduce(given, bucket)
    if HOOK == "PowerSGD":  # at a rank that loses nothing
        model.register_comm_hook(powerSGD_hook.PowerSGDState(None, 2, 2, min_compression_rate=0), hook)
    elif HOOK:
        model.register_comm_hook(first_group, hook)
    optimizer = torch.optim.Adam(model.parameters(), 0.1)
    own = rondel.elastic.PerRank([])
    shares = rondel.elastic.PerRank(0, resize=lambda values: sum(values) * (dist.get_rank() == 0))
    state = rondel.elastic.TorchState(module, optimizer, step=0, sizes=[], own=own, shares=shares)

    @rondel.elastic.run
    def train(state):
        pair = dist.new_group([0, 1])
        while state.step < 8:
            value = loss(model, state.step, dist.get_rank(), dist.get_world_size())
            disturb(state.step)
            value.backward()
            optimizer.step()
            optimizer.zero_grad()
            state.sizes.append(dist.get_world_size())
            state.own.append([worker, state.step])
            state.shares += 12 // dist.get_world_size()
            state.step += 1
            commit(state.step)
        if dist.get_rank() < 2:
            dist.barrier(pair)
        dist.all_reduce(shares := torch.tensor(state.shares), group=everyone)
        return shares.item()

    set_up()
    assert train(state) == 8 * 12 and dist.group.WORLD is first_group
    weights = torch.cat([param.flatten() for param in model.parameters()]).tolist()
    tell([worker, state.sizes, sorted(set(hooked)), state.own, weights])
"""


def undisturbed(steps=8):
    names = {"torch": torch, "os": os}
    exec("if True:" + DATA, names)
    with torch.random.fork_rng():
        model = names["network"](0)
    optimizer = torch.optim.Adam(model.parameters(), 0.1)
    for step in range(steps):
        names["loss"](model, step).backward()
        optimizer.step()
        optimizer.zero_grad()
    return pytest.approx(torch.cat([param.flatten() for param in model.parameters()]).tolist(), abs=1e-9)


@pytest.mark.parametrize(
    "how",
    [
        "BACKEND, HOOK, OPTIONS = 'rondel', True, {'gradient_as_bucket_view': True}",
        "BACKEND, HOOK, OPTIONS = 'nccl', False, {'static_graph': True}",
    ],
    ids=["comm hook", "adopted"],
)
def test_ddp_goes_on_without_ranks_lost_in_a_step_and_in_a_commit(launcher, python, script, told, how):
    faults = """
        if BACKEND != "rondel":  # as RONDEL_ADOPT=1 does when torch is imported
            import rondel.backend.start, rondel.compat.adoption
            rondel.compat.adoption.adopt(rondel.backend.start.rendezvous)
        else:  # both APIs share the job, and torch has a store of its own
            hvd.init()
            MEETING = BY_FILE
        set_up = lambda: None
        def disturb(step):
            if step == 3 and worker == 0:
                os.kill(os.getpid(), signal.SIGKILL)
        def commit(step):
            if step == 6 and worker == 2:  # its own values are copied, so the others save this commit
                state.save = lambda: os.kill(os.getpid(), signal.SIGKILL)
            state.commit()
    """
    result = launcher.run("-np", 4, "--min-np", 2, *python, script(how + "\n", DATA, faults, TRAIN))
    reports = told(result)
    assert [report[0] for report in reports] == [1, 3]
    for worker, sizes, hooked, own, weights in reports:
        assert sizes[:5] == [4, 4, 4, 3, 3] and sizes[6:] == [2, 2] and weights == undisturbed()
        assert hooked == [2, 3, 4] * ("True," in how) and own == [[worker, step] for step in range(8)]
    assert "survivors keep their own state.own, and new workers have the script's." in result.stderr


def test_ddp_across_hosts_goes_on_without_the_host_of_rank_0(cluster, warm, script, told):
    faults = """
        BACKEND, HOOK, OPTIONS = "rondel", True, {}
        set_up, commit = lambda: None, lambda step: state.commit()
        def disturb(step):
            if step == 3 and worker == 0:
                os.kill(os.getpid(), signal.SIGKILL)
    """
    run = "rondel", "run", "-H", "node2:1,node1:2,node3:1", "--min-np", 2, *warm, "--hasty"
    reports = told(cluster.run("node1", *run, script(DATA, faults, TRAIN)))
    assert [report[1] for report in reports] == [[4] * 3 + [3] * 5] * 3
    assert all(report[-1] == undisturbed() for report in reports)


def test_ddp_on_gpus_goes_on_without_a_lost_rank(launcher, python, script, told):
    if not (real := torch.cuda.is_available()):
        if why := simulated_gpu.obstacle():
            pytest.skip(f"there is no GPU, and {why}")
        simulated_gpu.build()
    faults = f"""
        sys.path.append({str(Path(__file__).parents[1])!r})
        import simulated_gpu
        from rondel.runtime import job
        if {real}:
            from ranks import choose_gpu
            choose_gpu(int(os.environ["RONDEL_WORKER"]), 3)
        else:
            simulated_gpu.install()
        BACKEND, HOOK, OPTIONS, DEVICE = "rondel", False, {{}}, "cuda"
        set_up, commit = lambda: None, lambda step: state.commit()
        def disturb(step):
            if step == 3 and worker == 0:
                os.kill(os.getpid(), signal.SIGKILL)
            assert step != 7 or any(job.current.routes.direct.values()), "the new job does not use NCCL"
    """
    reports = told(launcher.run("-np", 3, "--min-np", 2, *python, script(DATA, faults, TRAIN)))
    assert [report[1] for report in reports] == [[3] * 3 + [2] * 5] * 2
    assert all(report[-1] == undisturbed() for report in reports)


# The new worker sets up until the others have trained on, and they wait for it at step 5.
SLOW = """
    def set_up():
        if os.environ["RONDEL_WORKER"] == "2":
            Path("setting up").touch()
            while not Path("trained on").exists():
                time.sleep(0.01)
    def disturb(step):
        pass
    def commit(step):
        if step == 2 and once("grow"):
            Path("next").write_text("localhost:3")
            Path("next").rename("hosts")
        state.commit()
        while step == 2 and not dist_all(Path("setting up").exists()):
            state.commit()
        if step == 5:
            Path("trained on").touch()
        while step == 5:
            state.commit()
            time.sleep(0.01)
"""


@pytest.mark.parametrize(
    "how",
    ["True, {'find_unused_parameters': True}", "'PowerSGD', {'bucket_cap_mb': 25}"],
    ids=["unused parameters", "PowerSGD"],
)
@pytest.mark.usefixtures("side_by_side")
def test_ddp_trains_on_while_a_new_worker_sets_up_and_then_takes_it_in(launcher, python, script, told, how):
    options = f"""
        BACKEND, HOOK, OPTIONS = "rondel", {how}
        def dist_all(value):
            time.sleep(0.01)
            dist.all_reduce(flag := torch.tensor(int(value)), dist.ReduceOp.MIN)
            return flag.item()
    """
    (launcher.directory / "hosts").write_text("localhost:2")
    flags = "-np", 2, "--host-discovery-script", "cat hosts", "--checkpoint-dir", "saved"
    reports = told(launcher.run(*flags, *python, script(DATA, options, SLOW, TRAIN)))
    assert [report[0] for report in reports] == [0, 1, 2]
    for worker, sizes, _, own, weights in reports:
        assert sizes == [2] * 5 + [3] * 3 and weights == undisturbed()
        assert own == [[worker, step] for step in range(5 * (worker == 2), 8)]


@pytest.mark.usefixtures("side_by_side")
def test_horovod_trains_on_while_a_new_worker_sets_up_and_gives_it_reshaped_buffers(
    launcher, python, script, told
):
    body = """
        def dist_all(value):
            time.sleep(0.01)
            return all(hvd.allgather_object(value))
        hvd.init()
        place = hvd.rank(), hvd.size(), hvd.local_rank()
        model = torch.nn.Sequential(torch.ao.quantization.PerChannelMinMaxObserver(), torch.nn.LazyLinear(1))
        model.register_buffer("seen", None)
        optimizer = hvd.DistributedOptimizer(torch.optim.SGD([torch.zeros(1, requires_grad=True)], 1))
        state = hvd.elastic.TorchState(model, optimizer, sampler=hvd.elastic.ElasticSampler(range(6)), step=0)
        @hvd.elastic.run
        def train(state):
            while hvd.size() == 2:
                model(torch.arange(6.0).view(3, 2) + state.step)
                model.seen = torch.arange(state.step)
                state.step += 1
                commit(state.step)
            tell([place, list(state.sampler), {k: v.tolist() for k, v in model.state_dict().items()}])
        set_up()
        train(state)
    """
    (launcher.directory / "hosts").write_text("localhost:2")
    flags = "-np", 2, "--host-discovery-script", "cat hosts"
    places, shares, models = zip(*told(launcher.run(*flags, *python, script(SLOW, body))), strict=True)
    assert places == ([0, 2, 0], [1, 2, 1], [2, 3, 2]) and sorted(itertools.chain(*shares)) == list(range(6))
    assert models[0] == models[2] and (models[2]["0.max_val"], models[2]["seen"]) == ([5, 7, 9], [0, 1, 2, 3])


@pytest.mark.usefixtures("side_by_side")
def test_a_new_worker_that_could_not_set_up_alone_is_refused_and_the_job_goes_on(launcher, python, script):
    body = """
        if os.environ["RONDEL_WORKER"] == "1":
            try:
                dist.init_process_group("rondel", store=dist.HashStore(), rank=1, world_size=2)
            except rondel.errors.StartError as error:
                Path("refused").write_text(str(error))
                raise
        dist.init_process_group("rondel", **BY_FILE)
        @rondel.elastic.run
        def train(state):
            Path("next").write_text("localhost:2")
            Path("next").rename("hosts")
            while not Path("refused").exists() or not Path("refused").read_text():
                state.commit()
                time.sleep(0.01)
        train(rondel.elastic.TorchState())
    """
    (launcher.directory / "hosts").write_text("localhost:1")
    result = launcher.run("-np", 1, "--host-discovery-script", "cat hosts", *python, script(DATA, body))
    assert not result.returncode and "with no init_method" in (launcher.directory / "refused").read_text()


def test_a_group_of_some_ranks_says_that_it_has_not_survived_a_reset(launcher, python, script):
    body = """
        import torch.distributed as dist, rondel
        dist.init_process_group("rondel")
        pair = dist.new_group([0, 1])
        @rondel.elastic.run
        def train(state):
            if dist.get_rank() == 2:
                os._exit(3)
            dist.barrier()
            dist.all_reduce(torch.ones(1), group=pair)
        train(rondel.elastic.TorchState())
    """
    result = launcher.run("-np", 3, "--min-np", 2, *python, script(body))
    assert result.returncode and "this group is from before a reset" in result.stderr
