"""No collective depends on torch's global settings, which may also differ between ranks."""

import contextlib
import sys

import cloudpickle
import pytest
import torch
import torch.distributed as dist

import horovod.torch as hvd
from runtime import recipes


@contextlib.contextmanager
def switched(change, value, usual):
    change(value)
    try:
        yield
    finally:
        change(usual)


SETTINGS = {
    "default device": lambda: torch.device("meta"),
    "default dtype": lambda: switched(torch.set_default_dtype, torch.bfloat16, torch.float32),
    "autocast": lambda: torch.autocast("cpu", torch.bfloat16),
    "inference mode": torch.inference_mode,
    "deterministic": lambda: switched(torch.use_deterministic_algorithms, True, False),
}


@pytest.mark.parametrize("setting", SETTINGS)
def test_every_collective_gives_the_same_bits(ranks, transport, setting):
    def body():
        import rondel.backend  # noqa: F401

        dist.init_process_group("rondel")
        rank, generator = hvd.rank(), torch.Generator().manual_seed(hvd.rank())
        for dtype in (torch.float32, torch.float16):
            x = torch.rand(6, generator=generator).to(dtype)
            calls = {each: lambda x, each=each: recipes.make(*each, rank, x) for each in recipes.COLLECTIVES}
            calls["adasum"] = lambda x: hvd.allreduce(x, op=hvd.Adasum)
            calls["product"] = lambda x: hvd.reducescatter(hvd.allreduce(x, op=hvd.Product))
            for name, call in calls.items():
                want = call(x)
                with SETTINGS[setting]() if rank else contextlib.nullcontext():
                    got = call(x)
                torch.testing.assert_close(got, want, rtol=0, atol=0, msg=f"{name} {dtype}: {got} {want}")
        dist.destroy_process_group()

    cloudpickle.register_pickle_by_value(sys.modules[recipes.__name__])
    ranks(2, transport).run(body)
