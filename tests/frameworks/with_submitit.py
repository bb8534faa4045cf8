"""Submits a job that names Gloo, and that trains until Slurm has requeued it."""

import os
import time

import submitit


class Job:
    def __call__(self):
        import torch.distributed as dist

        import rondel.elastic

        submitit.helpers.TorchDistributedEnvironment().export(set_cuda_visible_devices=False)
        dist.init_process_group("gloo")
        step = rondel.elastic.run(self.train)(rondel.elastic.TorchState(step=0))
        return dist.group.WORLD.name(), dist.get_world_size(), step

    def train(self, state):
        while "SLURM_RESTART_COUNT" not in os.environ:
            state.step += 1
            state.commit()
            open("training", "a").close()
            time.sleep(0.1)
        return state.step

    def checkpoint(self):
        return submitit.helpers.DelayedSubmission(self)


executor = submitit.SlurmExecutor("logs")
executor.update_parameters(nodes=2, ntasks_per_node=1, time=10, srun_args=["--kill-on-bad-exit=1"])
print(executor.submit(Job()).job_id)
