"""Checkpoints, restarts and signals, with real ranks."""

import os
import runpy
import shlex
import signal
import subprocess
import time
from pathlib import Path

import pytest

import rondel

ROOT = Path(__file__).parents[2]
CHECKPOINTS = "--checkpoint-dir", "saved"
COUNT = """
    hvd.init()
    @hvd.elastic.run
    def train(state):
        begin(state)
        while True:
            state.step += 1
            state.commit()
            after(state)
            time.sleep(0.01)
    train(hvd.elastic.TorchState(step=0))
"""


def test_kills_at_random_moments_leave_the_weights_bit_identical(python):
    wrong, hits = runpy.run_path(str(ROOT / "benchmarks/soak.py"))["soak"](python, 5, seed=0)
    assert (wrong, hits.pop("resumes"), hits.total()) == (0, 1, 5)


def test_a_resumed_data_loader_with_dropout_repeats_the_undisturbed_run(launcher, python, script, told):
    body = """
        hvd.init()
        torch.manual_seed(hvd.rank())
        sampler = hvd.elastic.ElasticSampler(range(12))
        @hvd.elastic.run
        def train(state):
            for state.epoch in range(state.epoch, 2):
                for batch in torch.utils.data.DataLoader(range(12), 2, sampler=sampler):
                    state.seen += hvd.allgather(batch + torch.rand(2)).tolist()
                    sampler.record_batch(0, 2)
                    state.commit()
                    if sys.argv[1:] and len(state.seen) in (4, 12) and hvd.rank() == 1:
                        raise ValueError
                sampler.set_epoch(state.epoch + 1)
            tell(state.seen)
        train(hvd.elastic.TorchState(sampler=sampler, epoch=0, seen=[]))
    """
    wanted = told(launcher.run("-np", 2, *python, script(body)))
    result = launcher.run("-np", 2, *CHECKPOINTS, "--max-restarts", 9, *python, script(body), "fail")
    assert told(result) == wanted
    assert result.stderr.count("resuming from") >= 2


def test_a_job_resumes_at_another_size_and_behind_a_damaged_file(launcher, python, script, told):
    body = """
        from rondel.data import Loader
        hvd.init()
        loader = Loader(range(30), batch_size=2)
        state = hvd.elastic.TorchState(loader=loader, seen=[], size=hvd.size())
        state.register_reset_callbacks([lambda: sizes.append(hvd.size())])
        sizes = []
        @hvd.elastic.run
        def train(state):
            for batch in loader:
                state.seen += hvd.allgather(batch).tolist()
                state.commit()
                state._job_checkpointer.flush()
                if hvd.size() == 2 and len(state.seen) == 16:
                    break
        train(state)
        second = hvd.elastic.TorchState(runs=0)
        hvd.elastic.run(lambda state: (setattr(state, "runs", state.runs + 1), state.commit()))(second)
        tell([sorted(state.seen), sizes, second.runs])
    """
    saved, command = launcher.directory / "saved", (*CHECKPOINTS, *python, script(body))
    told(launcher.run("-np", 2, *command))
    (saved / "commit-000000004.ckpt").write_bytes(b"RONDELCK" + bytes(99))
    result = launcher.run("-np", 3, *command)
    assert told(result) == [[list(range(30)), [3], 2]] * 3
    assert "commit-000000004.ckpt is damaged: its checksum is wrong. Trying the one before." in result.stderr
    assert f"resuming from {saved}/commit-000000003.ckpt" in result.stderr
    files = list(saved.glob("*.ckpt"))
    assert len(files) == 3
    for file in files:
        file.write_bytes(b"")
    result = launcher.run("-np", 1, *command)
    assert result.returncode == 1 and f"every checkpoint in {saved} is damaged" in result.stderr


def test_sigterm_saves_one_commit_for_all_and_a_second_job_is_refused(launcher, python, script, told):
    hooks = """
        def begin(state):
            signal.signal(signal.SIGTERM, lambda *_: print("mine", file=sys.stderr))
            import atexit
            atexit.register(lambda: tell(state.step))
        def after(state):
            if state.step == 3 and hvd.rank() == 0:
                print("training", file=sys.stderr)
    """
    command = *CHECKPOINTS, "--max-restarts", 1, *python, script(hooks, COUNT)
    job = launcher.start("-np", 2, *command)
    next(line for line in job.stderr if "training" in line)
    impatient = "from rondel.elastic import directory; directory._LOCK_SECONDS = 0.2"
    other = launcher.run("-np", 1, *CHECKPOINTS, *python, script(impatient, hooks, COUNT))
    assert other.returncode == 1 and "another job (process" in other.stderr
    job.terminate()
    out, err = job.communicate(timeout=60)
    first, second = told(subprocess.CompletedProcess([], job.returncode, out, err), 143)
    assert first == second and err.count("mine") == 2
    assert f"SIGTERM: saved commit {first} in" in err and "restart" not in err and "warning" not in err
    assert max((launcher.directory / "saved").glob("*.ckpt")).name == f"commit-{first:09}.ckpt"


@pytest.mark.usefixtures("side_by_side")
def test_a_warning_to_one_rank_ends_all_within_the_grace_time_though_no_commit_comes(
    launcher, python, script
):
    hooks = """
        def begin(state):
            pass
        def after(state):
            if hvd.rank() == 1:
                os.kill(os.getpid(), signal.SIGUSR1)
            time.sleep(600)
    """
    flags = "-np", 2, *CHECKPOINTS, "--max-restarts", 1, "--grace-time", 1
    result = launcher.run(*flags, *python, script(hooks, COUNT))
    assert result.returncode == 128 + signal.SIGUSR1
    assert "the job was ended by SIGUSR1." in result.stderr and "restart" not in result.stderr


def test_a_handler_that_exits_does_so_after_the_last_commit(launcher, python, script):
    hooks = """
        def begin(state):
            signal.signal(signal.SIGUSR1, lambda *_: sys.exit(7))
        def after(state):
            if state.step == 3:
                signal.raise_signal(signal.SIGUSR1)
        import atexit
        atexit.register(lambda: print(sorted(os.listdir("saved"))))
    """
    result = launcher.run("-np", 1, *CHECKPOINTS, *python, script(hooks, COUNT))
    assert "SIGUSR1: saved commit 4 in" in result.stderr and "commit-000000004.ckpt" in result.stdout


def test_submitit_requeues_a_job_once_its_last_commit_is_saved(python, script, tmp_path):
    submitit = pytest.importorskip("submitit")

    class Job:
        def __call__(self):
            import torch.distributed as dist

            submitit.helpers.TorchDistributedEnvironment().export(set_cuda_visible_devices=False)
            os.environ.update(RONDEL_CHECKPOINT_DIR=str(tmp_path / "saved"))
            dist.init_process_group("rondel")
            return rondel.elastic.run(self.train)(rondel.elastic.TorchState(step=0))

        def train(self, state):
            while not hasattr(self, "saved_at_requeue"):
                if state.step == 3:
                    signal.raise_signal(signal.SIGUSR2)
                state.step += 1
                state.commit()
            return state.step, self.saved_at_requeue

        def checkpoint(self):
            self.saved_at_requeue = rondel.elastic.load(tmp_path / "saved")["step"]
            return submitit.helpers.DelayedSubmission(self)

    task = script("from submitit.core import submission; submission.process_job(sys.argv[-1])")
    executor = submitit.LocalExecutor(tmp_path / "logs", python=shlex.join([*python, str(task)]))
    executor.update_parameters(tasks_per_node=2, timeout_min=4)
    job = executor.submit(Job())
    assert job.results() == [(4, 4)] * 2
    assert "SIGUSR2: saved commit 4" in job.stderr() and "Traceback" not in job.stderr()


def test_the_directory_may_be_a_file_url_and_a_script_that_never_commits_gets_a_warning(launcher):
    show = "printenv", "RONDEL_CHECKPOINT_DIR", "RONDEL_CHECKPOINT_SECONDS"
    result = launcher.run("-np", 1, "--checkpoint-dir", "file:///x/a%20b", "--checkpoint-interval", 60, *show)
    assert result.stdout == "[0]<stdout>:/x/a b\n[0]<stdout>:60\n"
    assert "warning: nothing has been saved in the checkpoint directory." in result.stderr
    result = launcher.run("-np", 1, "true", env={"RONDEL_CHECKPOINT_DIR": "s3://bucket/x"})
    assert result.returncode == 2 and "not the URL 's3://bucket/x'" in result.stderr


def test_a_full_disk_is_an_error_that_harms_no_checkpoint(launcher, python, script, told):
    body = """
        import ctypes, subprocess
        os.mkdir("saved")
        mount = "mount --make-rprivate / && mount -t tmpfs -o size=1m small saved"
        if ctypes.CDLL(None).unshare(0x20000) or subprocess.call(mount, shell=True):  # CLONE_NEWNS
            sys.exit(77)
        hvd.init()
        @hvd.elastic.run
        def train(state):
            tell(len(state.data))
            for size in [10] * (not len(state.data)) + [1 << 20] * 2:
                state.data = torch.ones(size)
                state.commit()
                state._job_checkpointer._directory.flush()
        try:
            train(hvd.elastic.TorchState(data=torch.ones(0)))
        except hvd.elastic.CheckpointError as error:
            from rondel.elastic import checkpoint
            left = checkpoint.read(Path("saved/commit-000000001.ckpt")).values["data"].value()
            tell([str(error), sorted(os.listdir("saved")), left.tolist()])
    """
    result = launcher.run("-np", 1, *CHECKPOINTS, *python, script(body))
    if result.returncode == 77:
        pytest.skip("cannot mount a small file system here")
    error, files, data = told(result)[1]
    assert "commit 2 could not be written" in error and "No space left on device" in error
    assert (files, data) == (["commit-000000001.ckpt", "lock"], [1] * 10)


@pytest.mark.usefixtures("side_by_side")
def test_a_plain_ddp_job_that_fails_and_then_hangs_is_started_again(launcher, python, script, told):
    body = """
        import torch.distributed as dist
        dist.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
        restarts = int(os.environ["RONDEL_RESTART_COUNT"])
        if dist.get_rank() == 1 and restarts < 2:
            os.kill(os.getpid(), [signal.SIGKILL, signal.SIGSTOP][restarts])
        model(torch.tensor([2.0 * dist.get_rank()])).backward()
        tell([restarts, model.module.weight.grad.item()])
        os._exit(0)
    """
    # The launcher cannot see a warm rank compute, so the script prints instead.
    alive = """
        import threading
        def chatter():
            while "model" not in globals() or os.environ["RONDEL_RESTART_COUNT"] != "1":
                print(file=sys.stderr)
                time.sleep(0.3)
        threading.Thread(target=chatter, daemon=True).start()
    """
    flags = "-np", 2, "--max-restarts", 2, "--stall-check-shutdown-time-seconds", 2
    result = launcher.run(*flags, *python, script(alive, body))
    assert told(result) == [[2, 1.0]] * 2
    assert "the job hung: no rank has computed or printed for 2 s.\nrondel: starting the job" in result.stderr


def test_the_example_resumes(launcher, python):
    example = *CHECKPOINTS, *python, ROOT / "examples/elastic_training.py", "--epochs"
    assert "epoch 1 on 2 ranks" in launcher.run("-np", 2, *example, 1).stdout
    (line,) = launcher.run("-np", 1, *example, 2).stdout.splitlines()
    assert "epoch 2 on 1 ranks" in line and float(line.split()[-1]) > 0.8


def test_slurm_requeues_the_documented_batch_script_after_its_warning(cluster, warm, script, tmp_path):
    hooks = """
        def begin(state):
            if state.step:
                print(f"resumed at {state.step}")
                sys.exit()
        def after(state):
            if state.step == 3 and hvd.rank() == 0:
                print("training")
    """
    script(hooks, COUNT)
    manual = (ROOT / "docs/recovery.md").read_text()
    batch = "#!/bin/bash" + manual.partition("#!/bin/bash")[2].partition("```")[0]
    (tmp_path / "job").write_text(batch.replace("python -u", shlex.join([*warm, "--hasty"])))

    def slurm(line):
        return cluster.run("node1", *shlex.split(line), cwd=tmp_path, check=True).stdout.strip()

    def until(done):
        deadline = time.monotonic() + 90
        while not done(text := log.read_text() if log.exists() else ""):
            assert time.monotonic() < deadline, text
            time.sleep(0.1)
        return text

    number, log = slurm("sbatch --parsable -N2 -n2 --ntasks-per-node=1 -o log job"), tmp_path / "log"
    until(lambda text: "training" in text)
    slurm(f"scancel --signal=USR1 {number}")
    until(lambda _: slurm(f"squeue -h -j {number} -o %T,%r") == "PENDING,BeginTime")
    time.sleep(2)  # a node refuses a job that it has ended within the same second
    slurm(f"scontrol update JobId={number} StartTime=now")  # Slurm would hold it for two minutes
    text = until(lambda text: text.count("resumed at") == 2)
    commit = text.partition("SIGUSR1: saved commit ")[2].split()[0]
    assert text.count(f"resumed at {commit}\n") == 2
