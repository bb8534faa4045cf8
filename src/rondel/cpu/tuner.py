"""`optimize`: checks its arguments, searches for or loads a choice, and applies it."""

import os
import time
from collections.abc import Iterable
from itertools import chain
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from rondel import settings
from rondel.compat.cpu import compiled_module
from rondel.cpu import allocator, choices, forward, fusing
from rondel.cpu.rank_group import RankGroup
from rondel.cpu.search import Search
from rondel.cpu.trial import untouched
from rondel.errors import MismatchError
from rondel.text.messages import say

_Model = TypeVar("_Model", bound=nn.Module)
_Optimizer = TypeVar("_Optimizer", bound=Optimizer | None)


def _inner(model: nn.Module) -> nn.Module:
    """The module inside the wrappers of DDP and torch.compile."""
    if isinstance(model, DistributedDataParallel):
        return _inner(model.module)
    return model if (inner := compiled_module(model)) is None else _inner(inner)


def _check(model: nn.Module, optimizer: Optimizer | None) -> None:
    if not isinstance(model, nn.Module) or not isinstance(optimizer, Optimizer | None):
        kinds = f"{type(model).__name__} and {type(optimizer).__name__}"
        raise TypeError(f"optimize takes a torch.nn.Module and an optimizer or None, not {kinds}.")
    for name, tensor in chain(model.named_parameters(), model.named_buffers()):
        if nn.parameter.is_lazy(tensor):
            raise ValueError(f"{name} has no shape yet. Run the model once before rondel.cpu.optimize.")
        if tensor.is_mkldnn:
            raise ValueError(
                f"{name} was converted by to_mkldnn, which is for inference and leaves no weights to train. "
                "Remove the to_mkldnn call and pass the plain model: rondel.cpu.optimize uses oneDNN with "
                "trainable weights. To recover the values, call .to_dense() on each entry of the state_dict."
            )
        if not tensor.is_cpu:
            raise ValueError(f"{name} is on {tensor.device}. Call rondel.cpu.optimize only for a CPU model.")
        if hasattr(tensor, "device_mesh"):
            raise ValueError(f"{name} is sharded. Call rondel.cpu.optimize before fully_shard.")


def _pinned(choice: Any, path: Path | None, rank: int) -> tuple[str, ...] | None:
    if not path:
        return None if choice is None else choices.checked(choice)
    if rank or not path.exists():  # only rank 0 needs to see the file
        return None
    names, machine = choices.load(path)
    if machine and machine != choices.machine():
        say(f"{path} was tuned with {machine}, not {choices.machine()}. The last bits may differ.")
    return names


def _apply(model: nn.Module, optimizer: Optimizer | None, names: tuple[str, ...]) -> None:
    for name in names:
        if need := choices.missing_requirement(name):
            raise ValueError(f"{name} needs {need}. Take it out of the choice, or tune again.")
    if "keep_memory" in names:
        if variable := allocator.users_setting():
            say(f"keep_memory is not applied: {variable} is set.")
        else:
            allocator.keep_memory()
    if optimizer and fusing.stock_class(optimizer):
        fusing.install(optimizer, "fused_optimizer" in names)
    elif "fused_optimizer" in names:
        say(f"fused_optimizer is not applied: {type(optimizer).__name__} has no fused kernel.")
    forward.install(model, names)
    vars(model)["_rondel_choice"] = names


def optimize(
    model: _Model,
    optimizer: _Optimizer,
    example_input: Any = None,
    *,
    choice: str | os.PathLike[str] | Iterable[str] | None = None,
    bfloat16: bool = False,
    compile: bool = False,
    keep_memory: bool = True,
) -> tuple[_Model, _Optimizer]:
    """Time faster kernels on this model and CPU, and keep the winners. Collective. Returns the same objects.

    `example_input` is a batch: a tensor, a tuple of arguments or a dict of keyword arguments.
    `choice` is a file, which is written by the first run and followed by later ones, or a list of names.
    `bfloat16` and `compile` admit those candidates. `keep_memory=False` leaves the allocator alone.
    """
    ranks, start = RankGroup(), time.monotonic()
    path = Path(choice) if isinstance(choice, str | os.PathLike) else None
    ranks.run_on_all(lambda: _check(model, optimizer))
    inner = _inner(model)
    admitted = {"bfloat16": bfloat16, "compile": compile, "keep_memory": keep_memory}
    compiled = any(compiled_module(each) is inner for each in model.modules())
    if compiled := compiled or isinstance(inner, torch.jit.ScriptModule):
        admitted |= dict.fromkeys(forward.NAMES, False)  # a compiler picks the kernels
    wanted = [name for name in choices.NAMES if admitted.get(name, True)]
    own = ranks.run_on_all(lambda: _pinned(choice, path, ranks.rank))
    options = ranks.gather(repr((wanted, path is None and own)))
    if other := next((rank for rank, each in enumerate(options) if each != options[0]), None):
        raise MismatchError(f"ranks 0 and {other} gave rondel.cpu.optimize different options. Pass the same.")

    if (names := ranks.gather(own)[0]) is not None:
        report = f"CPU choice pinned: {', '.join(names) or 'plain PyTorch'}"
    elif settings.elastic():
        raise ValueError(
            "workers of an elastic job start at different times, so they cannot tune together. Save a choice "
            "in a run of fixed size, and pass its file or its names as choice=."
        )
    else:
        needs = [(name, need) for name in wanted if (need := choices.missing_requirement(name))]
        lacking = dict(chain(*ranks.gather(needs)))
        if any(ranks.gather(example_input is None)):
            raise ValueError("pass example_input=, a batch of the size that each rank trains on.")
        with torch.inference_mode(False), untouched(inner), torch.enable_grad():
            search = Search(inner, optimizer, example_input, [n for n in wanted if n not in lacking], ranks)
        names = choices.checked(search.winners)
        report = f"tuned for this CPU in {time.monotonic() - start:.1f} s: {search.report()}"
        report += "".join(
            f"\n  {name} was not tried: every rank needs {need}" for name, need in lacking.items()
        )
        if all(ranks.gather(not bfloat16 and not compiled and choices.has_bfloat16_instructions())):
            report += (
                "\n  This CPU has bfloat16 instructions. To try them, at lower precision, pass bfloat16=True."
            )
        ranks.run_on_all(lambda: choices.save(path, names) if path and ranks.rank == 0 else None)
    ranks.run_on_all(lambda: _apply(inner, optimizer, tuple(names)))
    if ranks.rank == 0:
        say(report)
    return model, optimizer


def chosen(model: nn.Module) -> tuple[str, ...]:
    """The names of what `optimize` kept for this model. Pass them as `choice=` to get the same again."""
    return vars(_inner(model)).get("_rondel_choice", ())
