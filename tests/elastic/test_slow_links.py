"""int8 and local steps in real jobs across hosts: through changes of size, and from a checkpoint."""

import pytest

# Three models whose gradient is SLOPES on every rank, so the right weights do not depend on the size. Most
# slopes are too small for 8 bits, and arrive only through the feedback of errors.
TRAIN = """
    import functools
    import torch.distributed as dist
    from rondel.backend.hooks import Int8State, int8_hook
    from rondel.elastic import PerRank
    hvd.init()
    dist.init_process_group("rondel")
    SLOPES, INT8 = torch.linspace(0, 0.003, 250), hvd.Compression.int8
    SLOPES[0] = 1
    models = torch.nn.ModuleList(torch.nn.Linear(250, 1, bias=False) for _ in range(3))
    plain = [torch.optim.SGD(model.parameters(), 1.0) for model in models]
    for model in models:
        torch.nn.init.zeros_(model.weight)
    ddp = torch.nn.parallel.DistributedDataParallel(models[0])
    ddp.register_comm_hook(hook := Int8State(ddp), int8_hook)
    int8 = hvd.DistributedOptimizer(plain[1], compression=INT8)
    outer = functools.partial(torch.optim.SGD, lr=1.0, momentum=MOMENTUM)
    local = hvd.LocalStepsOptimizer(plain[2], 4, compression=INT8, overlap=2, outer=outer)
    objects = {"models": models, "hook": hook, "int8": int8, "local": local}
    state = hvd.elastic.TorchState(step=0, sizes=[], **{name: mark(each) for name, each in objects.items()})

    @hvd.elastic.run
    def train(state):
        while state.step < 30:
            for forward, optimizer in zip([ddp, *models[1:]], [plain[0], int8, local]):
                optimizer.zero_grad()
                forward(batch()).sum().backward()
                optimizer.step()
            state.step += 1
            state.sizes.append(hvd.size())
            commit(state.step)
        local.synchronize()

    train(state)
    tell([state.sizes, [model.weight[0].tolist() for model in models]])
"""


def test_they_go_on_when_a_rank_is_lost_and_a_host_joins_with_an_exchange_under_way(
    cluster, warm, script, told
):
    changes = """
        os.chdir(Path(__file__).parent)
        MOMENTUM, mark = 0, lambda each: each
        def batch():
            if state.step == 9 and hvd.rank() == 0 and once("kill"):
                os.kill(os.getpid(), signal.SIGKILL)
            return SLOPES
        def commit(step):
            if step == 21 and once("grow"):
                Path("next").write_text("node1:2\\nnode2:1\\nnode3:1")
                Path("next").rename("hosts")
            state.commit()
            while step == 21:
                time.sleep(0.02)
                state.commit()
    """
    program = script(changes, TRAIN)
    (hosts := program.with_name("hosts")).write_text("node1:2\nnode2:1")
    run = "rondel", "run", "-np", 3, "--min-np", 2, "--max-np", 4, "--host-discovery-script", f"cat {hosts}"
    first, *others = told(cluster.run("node1", *run, *warm, program))
    assert others == [first] * 2 and first[0] == [3] * 9 + [2] * 12 + [3] * 9
    want = [-30.0] + [-30 * 0.003 * index / 249 for index in range(1, 250)]
    for weights, rounding in zip(first[1], [1 / 127, 1 / 127, 4 / 127], strict=True):
        assert weights == pytest.approx(want, abs=2 * rounding)


def test_marked_per_rank_they_resume_from_disk_to_the_bit(cluster, warm, script, told):
    body = """
        os.chdir(Path(__file__).parent)
        MOMENTUM, mark, batch = 0.5, lambda each: PerRank(each, "rank 0"), lambda: SLOPES.roll(hvd.rank())
        def commit(step):
            if step == 13:
                state.commit()
                started.append(step)
        started = []
    """
    program = script(body, TRAIN, "tell(started)")
    run = "rondel", "run", "--checkpoint-dir", program.with_name("saved"), "-H", "node1,node2", *warm, program
    whole, resumed = (told(cluster.run("node1", *run)) for _ in range(2))
    assert whole.count([13]) == resumed.count([]) == 2
    assert [each for each in whole if len(each) == 2] == [each for each in resumed if len(each) == 2]


def test_local_steps_need_neither_hvd_init_nor_the_rondel_backend(cluster, warm, script, told):
    body = """
        import torch.distributed as dist
        os.environ["GLOO_SOCKET_IFNAME"] = "eno1" if os.uname().nodename == "node1" else "enp5s0"
        dist.init_process_group("gloo")
        weight = torch.nn.Parameter(torch.tensor(0.0))
        optimizer, seen = hvd.LocalStepsOptimizer(torch.optim.SGD([weight], 1.0), 2), []
        for _ in range(2):
            optimizer.zero_grad()
            (weight * 2 * dist.get_rank()).backward()
            optimizer.step()
            seen.append(weight.item())
        dist.destroy_process_group()
        tell(seen)
    """
    result = cluster.run("node1", "rondel", "run", "-H", "node1:2,node2", *warm, script(body))
    assert told(result) == [[-1, -6], [-1, -6], [-4, -6]]  # Nesterov's first step is 1.5 times the mean
