import json
import re
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import horovod.torch as hvd
import rondel
from health.jobs import eventually
from rondel.runtime import engine, job


def test_calls_match_by_name_in_any_order(ranks, transport):
    def body():
        order = torch.randperm(30, generator=torch.Generator().manual_seed(hvd.rank())).tolist()
        handles = {n: hvd.allreduce_async(torch.tensor(n), name=f"n{n}", op=hvd.Sum) for n in order}
        return {n: hvd.synchronize(handle).item() for n, handle in handles.items()}

    assert ranks(3, transport).run(body) == [{n: 3 * n for n in range(30)}] * 3


def test_threads_may_block_in_any_order(ranks, transport):
    def body():
        totals = {}

        def work(n):
            time.sleep(0.05 * ((n + hvd.rank()) % 3))
            totals[n] = sum(
                hvd.allreduce(torch.tensor(n), name=f"t{n}", op=hvd.Sum).item() for _ in range(50)
            )

        threads = [threading.Thread(target=work, args=(n,)) for n in range(3)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        return totals

    assert ranks(3, transport).run(body) == [{0: 0, 1: 150, 2: 300}] * 3


def test_a_handle_advances_by_itself_and_serves_once(ranks, transport):
    def body():
        tensor = torch.ones(2)
        if hvd.rank() == 0:
            handle = hvd.allreduce_async_(tensor, name="late", op=hvd.Sum)
            assert not hvd.poll(handle)
            with pytest.raises(ValueError, match='"late" is still pending'):
                hvd.allreduce_(tensor, name="late")
        hvd.barrier()
        if hvd.rank():
            return hvd.allreduce(tensor, name="late", op=hvd.Sum).tolist()
        while not hvd.poll(handle):
            time.sleep(0.001)
        assert hvd.synchronize(handle) is tensor and hvd.synchronize(handle) is None
        with pytest.raises(ValueError, match="used up"):
            hvd.poll(handle)
        return tensor.tolist()

    assert ranks(3, transport).run(body) == [[3, 3]] * 3


DISAGREEMENTS = {
    "shape": (
        lambda odd: hvd.allreduce_(torch.ones(2, 3).view(2 + odd, -1)),
        "float32 [2, 3]",
        "float32 [3, 2]",
    ),
    "dtype": (lambda odd: hvd.allreduce(torch.tensor([1 if odd else 1.0])), "float32 [1]", "int64 [1]"),
    "op": (lambda odd: hvd.allreduce_(torch.ones(1), op=int(odd)), "op=Average", "op=Sum"),
    "scale": (lambda odd: hvd.allreduce(torch.ones(1), prescale_factor=1 + odd), "Average", "prescale=2.0"),
    "root": (lambda odd: hvd.broadcast(torch.ones(1), int(odd)), "root=0", "root=1"),
    "scalar": (lambda odd: hvd.allgather(torch.ones(() if odd else (2, 3))), "[2, 3]", "float32 []"),
    "async": (lambda odd: hvd.synchronize(hvd.allgather_async(torch.ones(1, 1 + odd))), "[1, 1]", "[1, 2]"),
    "model": (
        lambda odd: hvd.broadcast_parameters(torch.nn.Linear(2 + odd, 1).state_dict(), 0),
        "weight: float32 [1, 2]",
        "weight: float32 [1, 3]",
    ),
}


@pytest.mark.parametrize("name", DISAGREEMENTS)
def test_ranks_that_disagree_all_raise_and_go_on(ranks, transport, name):
    call, usual, odd = DISAGREEMENTS[name]

    def body():
        with pytest.raises(rondel.MismatchError) as caught:
            call(hvd.rank() == 1)
        assert hvd.allreduce(torch.tensor(1), op=hvd.Sum) == 3
        return str(caught.value)

    (message,) = set(ranks(3, transport).run(body))
    assert re.search(rf"ranks 0, 2 .*{re.escape(usual)}.* \S+:\d+\n", message)
    assert re.search(rf"rank 1 .*{re.escape(odd)}.* \S+:\d+\n", message)


def test_ranks_in_different_calls_all_raise_and_go_on(ranks, transport):
    def body():
        with pytest.raises(rondel.DeadlockError) as caught:
            hvd.barrier() if hvd.rank() else hvd.allreduce_(torch.ones(1), name="loss")
        hvd.barrier()
        return str(caught.value)

    for message in ranks(2, transport).run(body):
        assert re.search(r'rank 0 .*allreduce "loss" +\S+:\d+\n +rank 1 .*barrier', message)


def test_mistakes_raise_as_in_horovod(ranks):
    def body():
        one, scalar = torch.ones(4), torch.tensor(1.0)
        mistakes = {
            ValueError: [
                lambda: hvd.allreduce(one, average=True, op=hvd.Sum),
                lambda: hvd.allreduce_(one, op=17),
                lambda: hvd.allreduce(1.5),
                lambda: hvd.allreduce_([1.5]),
                lambda: hvd.allreduce_(one.to_sparse()),
                lambda: hvd.allreduce(one.to("meta")),
                lambda: hvd.allreduce_(one.to(torch.float8_e5m2)),
                lambda: hvd.allreduce(one.int(), op=hvd.Adasum),
                lambda: hvd.allreduce_(scalar.expand(2)),
                lambda: hvd.grouped_allreduce([]),
                lambda: hvd.broadcast(one, 3),
                lambda: hvd.reducescatter(scalar),
                lambda: hvd.alltoall(scalar),
                lambda: hvd.alltoall(one),
                lambda: hvd.alltoall(one, [1, 1]),
                lambda: hvd.alltoall(one, [2, 2, 1]),
                lambda: hvd.alltoall(one, torch.tensor([1, 1, 1])),
                lambda: hvd.broadcast_parameters(one, 0),
                lambda: hvd.ProcessSet(3),
            ],
            IndexError: [lambda: hvd.allgather(scalar)],
            hvd.HorovodInternalError: [
                lambda: hvd.reducescatter(one, op=hvd.Max),
                lambda: hvd.synchronize(hvd.allgather_async(scalar)),
            ],
        }
        for error, calls in mistakes.items():
            for call in calls:
                with pytest.raises(error):
                    call()
        with pytest.warns(DeprecationWarning):
            return hvd.allreduce(scalar, False).item()

    assert ranks(3).run(body) == [3] * 3


def test_the_timeline_is_a_chrome_trace(ranks, tmp_path):
    def body():
        hvd.start_timeline(tmp_path / "first.json")
        hvd.start_timeline(tmp_path / "trace.json", mark_cycles=True)
        hvd.allreduce_(torch.ones(1), name='the "loss"')
        hvd.stop_timeline()
        hvd.stop_timeline()

    ranks(2).run(body)
    first, row, *spans = json.loads((tmp_path / "trace.json").read_text())
    assert abs(first["args"]["start_time_since_epoch_in_micros"] / 1e6 - time.time()) < 600
    assert row["args"]["name"] == 'allreduce.the "loss"'
    assert [span["name"] for span in spans] == ["NEGOTIATE_ALLREDUCE", "ALLREDUCE", "CYCLE_START"]
    assert spans[0]["ts"] + spans[0]["dur"] == spans[1]["ts"] and spans[1]["pid"] == row["pid"]
    assert len(json.loads((tmp_path / "first.json").read_text())) == 1


def test_a_daemon_thread_that_never_calls_only_delays_a_deadlock_error(ranks):
    def body():
        caller = threading.Thread(target=lambda: hvd.synchronize(hvd.allreduce_async(torch.ones(1))))
        caller.start()
        caller.join()
        time.sleep(0.1)  # a later thread then gets its stack, and so its Python id
        over = threading.Event()
        for _ in range(16):
            threading.Thread(target=over.wait, daemon=True).start()
        before, engine.DAEMON_THREAD_SECONDS = engine.DAEMON_THREAD_SECONDS, 0.2
        with pytest.raises(rondel.DeadlockError):
            hvd.allreduce(torch.ones(1), name=f"only {hvd.rank()}")
        engine.DAEMON_THREAD_SECONDS = before
        over.set()

    ranks(2).run(body)


def test_a_daemon_thread_may_make_the_missing_call(ranks, transport):
    def body():
        def total(name):
            totals[name] = hvd.allreduce(torch.ones(1), name=name, op=hvd.Sum).item()

        totals, late = {}, threading.Timer(1, total, ["first"])
        late.daemon = True
        late.start() if hvd.rank() else total("first")
        total("second")
        while len(totals) < 2:
            time.sleep(0.01)
        return totals

    assert ranks(2, transport).run(body) == [{"first": 2, "second": 2}] * 2


def test_a_deadlock_beside_an_idle_thread_pool_gets_a_warning_with_the_lines(ranks, tmp_path):
    def body():
        def resolve():
            while not (tmp_path / "warned").exists():
                time.sleep(0.02)
            hvd.allreduce(torch.ones(1), name=f"only {1 - hvd.rank()}")

        with ThreadPoolExecutor(1) as pool:
            pool.submit(resolve)
            hvd.allreduce(torch.ones(1), name=f"only {hvd.rank()}")

    pool = ranks(2)
    start = len(pool.output())
    with ThreadPoolExecutor(1) as runner:
        running = runner.submit(pool.run, body)
        eventually(lambda: "They go on waiting" in pool.output()[start:], pool.output)
        (tmp_path / "warned").touch()
        running.result()
    rows = "".join(rf'.*rank {rank} +allreduce "only {rank}" +\S+:\d+\n' for rank in (0, 1))
    assert len(re.findall(rf"warning: ranks wait for each other.*\n{rows}", pool.output()[start:])) == 1


def test_gradients_have_a_row_of_their_own_in_the_timeline(ranks, tmp_path):
    def body():
        weight = torch.zeros(2, requires_grad=True)
        optimizer = hvd.DistributedOptimizer(torch.optim.SGD([weight], 1))
        hvd.start_timeline(tmp_path / "trace.json")
        (weight * hvd.rank()).sum().backward()
        optimizer.step()
        hvd.stop_timeline()
        return weight.tolist()

    assert ranks(2).run(body) == [[-0.5, -0.5]] * 2
    assert '"allreduce.gradients"' in (tmp_path / "trace.json").read_text()


def test_an_interrupted_wait_can_be_repeated(ranks, tmp_path):
    def body():
        if hvd.rank():
            while not (tmp_path / "interrupted").exists():
                time.sleep(0.01)
            return hvd.allreduce(torch.ones(1), name="late").item()
        handle = hvd.allreduce_async(torch.ones(1), name="late")

        def interrupt(_, frame):  # in the sleep, as an interrupt in the engine's own work ends the job
            if frame.f_code is engine.Engine._await_entry.__code__:
                raise KeyboardInterrupt
            signal.setitimer(signal.ITIMER_REAL, 0.02)

        before = signal.signal(signal.SIGALRM, interrupt)
        signal.setitimer(signal.ITIMER_REAL, 0.02)
        with pytest.raises(KeyboardInterrupt):
            hvd.synchronize(handle)
        signal.signal(signal.SIGALRM, before)
        (tmp_path / "interrupted").touch()
        return hvd.synchronize(handle).item()

    assert ranks(3).run(body) == [1] * 3


def test_a_result_does_not_take_on_the_mode_of_a_later_call(ranks):
    def body():
        for _ in range(10):
            handle = hvd.allgather_async(torch.ones(1))
            with torch.inference_mode():
                hvd.barrier()
            assert not hvd.synchronize(handle).is_inference()

    ranks(3).run(body)


def test_a_full_log_does_not_stop_a_transfer(ranks):
    def body():
        one, name = torch.ones(1), "x" * 500_000
        if hvd.rank():
            hvd.allreduce(one, name="first")
            return sum(hvd.allreduce(one, name=f"{name}{index}") for index in range(8)).item()
        with job.current.engine.lock:  # as when the progress thread gets no turn, while others move data
            hvd.allreduce_async(one, name="first")
            time.sleep(0.2)
            handles = [hvd.allreduce_async(one, name=f"{name}{index}") for index in range(8)]
        return sum(map(hvd.synchronize, handles)).item()

    assert ranks(3).run(body) == [8] * 3


@pytest.mark.parametrize("size", [2, 3])
def test_tensors_of_one_call_may_share_memory(ranks, transport, size):
    def body():
        weight = torch.full([200_000], hvd.rank() + 1.0)
        hvd.grouped_allreduce_([weight, weight.detach(), weight[1000:]])
        return weight.unique().tolist()

    assert ranks(size, transport).run(body) == [[(size + 1) / 2]] * size
