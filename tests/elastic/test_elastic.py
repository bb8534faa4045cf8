"""Elastic jobs under the real launcher."""

import json

import pytest
import torch

# 72 samples and 2 a rank leave no padding at the sizes and steps that the tests choose.
TRAIN = """
    from rondel.data import Loader
    hvd.init()
    torch.manual_seed(int(os.environ["RONDEL_WORKER"]))
    model = torch.nn.Linear(1, 1).double()
    plain = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    sampler, loader = hvd.elastic.ElasticSampler(range(72)), Loader(range(72), batch_size=2)
    outer = None if LOADER else hvd.DistributedOptimizer(plain)
    state = hvd.elastic.TorchState(model, plain, sampler=sampler, loader=loader, epoch=0, batches=[])
    sizes = []
    state.register_reset_callbacks([lambda: sizes.append(hvd.size())])

    @hvd.elastic.run
    def train(state):
        optimizer = outer or hvd.DistributedOptimizer(plain)
        while state.epoch < 2:
            for batch in loader if LOADER else torch.utils.data.DataLoader(range(72), 2, sampler=sampler):
                state.batches.append(hvd.allgather(batch).tolist())
                disturb(len(state.batches))
                (model(batch[:, None].double() / 72) - 1).square().mean().backward()
                torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
                optimizer.step()
                optimizer.zero_grad()
                sampler.record_batch(0, 2)
                commit(len(state.batches))
            state.epoch += 1
            sampler.set_epoch(state.epoch)

    train(state)
    tell([os.environ["RONDEL_WORKER"], sizes, state.batches, [p.item() for p in model.parameters()]])
"""
# Holds the job at a commit until the launcher has taken in the new hosts.
CHANGE = """
    def change(hosts):
        if once(hosts):
            Path("next").write_text(hosts)
            Path("next").rename("hosts")
        while True:
            state.commit()
            time.sleep(0.02)
"""


def check(reports):
    """Each sample once an epoch, and the weights that one process gets from the committed batches."""
    batches = reports[0][2]
    used = [index for batch in batches for index in batch]
    assert sorted(used[:72]) == sorted(used[72:]) == list(range(72))
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = torch.nn.Linear(1, 1).double()
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    for batch in batches:
        (model(torch.tensor(batch)[:, None].double() / 72) - 1).square().mean().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad()
    for report in reports:
        assert report[3] == pytest.approx([param.item() for param in model.parameters()], abs=1e-12)
    return [(worker, sizes) for worker, sizes, _, _ in reports]


@pytest.mark.usefixtures("side_by_side")
def test_survivors_of_a_killed_and_a_stopped_rank_roll_back_and_finish(launcher, python, script, told):
    faults = """
        LOADER = False
        def commit(step):
            if step % 3 == 0:
                state.commit()
        def disturb(step):
            if step == 5 and hvd.rank() == 0 and once("kill"):
                os.kill(os.getpid(), signal.SIGKILL)
            if step == 9 and hvd.rank() == 1 and once("stop"):
                os.kill(os.getpid(), signal.SIGSTOP)
    """
    stall = "--stall-check-warning-time-seconds", 1, "--stall-check-shutdown-time-seconds", 3
    result = launcher.run("-np", 4, "--min-np", 2, *stall, *python, script(faults, TRAIN))
    assert check(told(result)) == [("1", [3, 2]), ("3", [3, 2])]
    assert "rank 0 on localhost was killed by SIGKILL.\nIts slot is left out from now on." in result.stderr
    assert "rank 1 on localhost was killed, because it held up the job." in result.stderr


@pytest.mark.parametrize("way", ["shm", "gloo"])
@pytest.mark.usefixtures("side_by_side")
def test_hosts_join_and_leave_and_a_failed_slot_comes_back(launcher, python, script, told, way):
    """With a sampler over shared memory, and with a Loader over Gloo."""
    changes = r"""
        LOADER = sys.argv[1] == "gloo"
        def commit(step):
            state.commit()
            if step == 3 and hvd.size() == 2:
                change("localhost:2\n\n127.0.0.1\n")
            if step == 8 and hvd.size() == 2:
                change("localhost:2\n127.0.0.1:1")
            if step == 9 and hvd.size() == 3:
                change("localhost:2")
        def disturb(step):
            if step == 6 and hvd.rank() == 0 and once("raise"):
                raise ValueError("bad batch")
    """
    (launcher.directory / "hosts").write_text("localhost:2")
    flags = "-np", 2, "--host-discovery-script", "cat hosts", "--blacklist-cooldown-range", 1, 1
    result = launcher.run(*flags, *python, script(changes, CHANGE, TRAIN), way, env={"RONDEL_TRANSPORT": way})
    reports = sorted(told(result))
    assert [report[0] for report in reports] == ["1", "3"]
    assert reports[0][1][0] == 3 and reports[0][1][-2:] == [3, 2]
    check(reports)


def test_a_mismatch_is_a_bug_and_fails_the_job(launcher, python, script):
    body = """
        hvd.init()
        hvd.elastic.run(lambda state: hvd.allreduce(torch.ones(1 + hvd.rank())))(hvd.elastic.TorchState())
    """
    result = launcher.run("-np", 2, "--min-np", 1, *python, script(body))
    assert result.returncode == 1
    assert "MismatchError" in result.stderr.partition("the job cannot go on")[2]


def test_a_worker_that_dies_inside_init_does_not_hold_up_the_rest(launcher, python, script, told):
    body = """
        from rondel.bootstrap import elastic_client
        if os.environ["RANK"] == "1":
            elastic_client.join()
            os._exit(3)
        pair = hvd.ProcessSet([0])
        hvd.init(process_sets=[pair])
        @hvd.elastic.run
        def train(state):
            if hvd.rank() == 1 and once("reset"):
                raise hvd.HorovodInternalError
            hvd.barrier()
            tell([hvd.size(), pair.size()])
        train(hvd.elastic.TorchState())
    """
    result = launcher.run("-np", 3, "--min-np", 2, *python, script(body))
    assert told(result) == [[2, 1], [2, 1]]
    assert "reset 2: going on with localhost:2." in result.stderr


def test_a_worker_that_dies_while_gloo_connects_does_not_hold_up_the_rest(launcher, python, script, told):
    """Gloo has the higher port dial, so in three runs of four a survivor waits to be dialled."""
    body = """
        from rondel.transport.c10d import JobStore
        if os.environ["RANK"] == "0":
            publish = JobStore.set
            JobStore.set = lambda *args: (publish(*args), os._exit(3))
        hvd.init()
        @hvd.elastic.run
        def train(state):
            tell(hvd.allreduce(torch.ones(()), op=hvd.Sum).item())
        train(hvd.elastic.TorchState())
    """
    result = launcher.run("-np", 4, "--min-np", 3, *python, script(body), env={"RONDEL_TRANSPORT": "gloo"})
    assert told(result) == [3] * 3


def test_a_lost_host_is_left_behind_and_its_own_disk_serves_later(cluster, warm, script, told):
    body = """
        hvd.init()
        @hvd.elastic.run
        def train(state):
            while hvd.size() > 1:
                state.step += 1
                state.commit()
                if state.step == 5:
                    tell("training")
                time.sleep(0.01)
            state.step = -state.step
            state.commit()
            tell([os.uname().nodename, state.step])
        train(hvd.elastic.TorchState(step=0))
    """
    run = "rondel", "run", "--checkpoint-dir", "/var/tmp/lost-host", "-H"
    env = {"RONDEL_HEARTBEAT_SECONDS": "3"}
    job = cluster.start("node1", *run, "node2,node1", "--min-np", 1, *warm, "--hasty", script(body), env=env)
    lines = (line for line in job.stdout if "[Gloo]" not in line)  # torch 2.8 announces its connections
    assert "training" in next(lines) and "training" in next(lines)
    with cluster.link_down("node2"):
        out, err = job.communicate(timeout=90)
    host, step = json.loads(out.partition(":")[2])
    assert (job.returncode, host) == (0, "node1") and step <= -5, err
    again = "hvd.init(); hvd.elastic.run(lambda state: tell(state.step))(hvd.elastic.TorchState(step=0))"
    result = cluster.run("node1", *run, "node3,node1", *warm, "--hasty", script(again), check=True)
    assert told(result) == [step, step]
