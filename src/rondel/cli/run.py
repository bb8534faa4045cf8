"""`rondel run`, which is also `horovodrun`."""

import importlib.util
from collections.abc import Sequence
from pathlib import Path

import rondel
from rondel.launch import flags, mpi
from rondel.launch.job_spec import LaunchError
from rondel.launch.plan import plan
from rondel.launch.supervisor import Supervisor
from rondel.text.messages import say


def _build(title: str) -> str:
    """What is installed, in the form that scripts search for in Horovod's answer."""
    torch = importlib.util.find_spec("torch")
    libraries = Path(torch.origin).with_name("lib").glob("libtorch_*.so") if torch and torch.origin else []
    gpu = any(path.stem in ("libtorch_cuda", "libtorch_hip") for path in libraries)  # ROCm's NCCL is RCCL
    with_mpi = not mpi.missing()
    sections = {
        "Frameworks": {"TensorFlow": False, "PyTorch": bool(torch), "MXNet": False},
        "Controllers": {"MPI": with_mpi, "Gloo": bool(torch)},
        "Tensor Operations": {
            **{"NCCL": gpu, "DDL": False, "CCL": False, "MPI": with_mpi, "Gloo": bool(torch)},
            "Shared memory": bool(importlib.util.find_spec("rondel._core")),
        },
    }
    lines = [f"{title}:"]
    for heading, items in sections.items():
        lines += ["", f"Available {heading}:"]
        lines += [f"    [{'X' if present else ' '}] {name}" for name, present in items.items()]
    return "\n".join(lines)


def main(argv: Sequence[str], horovod_version: str | None = None) -> int:
    program = "horovodrun" if horovod_version else "rondel run"
    try:
        options = flags.parse(argv, program)
        if options.version:
            print(horovod_version or rondel.__version__)
        elif options.check_build:
            ours = f"rondel {rondel.__version__}"
            print(_build(f"Horovod v{horovod_version} ({ours})" if horovod_version else ours))
        else:
            return Supervisor(plan(options)).run().status
    except flags.UsageError as error:
        say(f"{error}\n`{program} --help` lists the options.")
        return 2
    except LaunchError as error:
        say(str(error))
        return 1
    return 0
