"""`--check-numerics`: raises when a step has used a gradient that is not finite, or replicas have parted.

Ranks with the same gradients are replicas, whatever has averaged those, and must have the same parameters.
The comparison is an optional call and the details go through the store, so no rank can be left waiting.
"""

import contextlib
import math
import weakref
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from rondel.bootstrap.rendezvous import JobInfo
from rondel.compat import instruments
from rondel.errors import NumericsError
from rondel.runtime import steps
from rondel.runtime.finite import is_sharded, look_finite, values
from rondel.runtime.group import Group
from rondel.runtime.own_gradients import OwnGradients
from rondel.text import tables
from rondel.text.messages import say, say_once

EVERY = 100  # steps between two comparisons
_PATIENCE = 10.0  # seconds for which a rank waits for the others
_MOST_MISSES = 3  # comparisons in a row that the others did not come to
_LEAST_SCALE = 1e-3  # a GradScaler that is below this cannot be what overflows
_ROUNDING = 1e-5  # of a parameter's norm
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
# Each parameter's name, digest, and sum and norm; then the optimizer's settings.
_Description = tuple[list[tuple[str, int, tuple[float, float]]], dict[str, str]]


@dataclass
class _Counts:
    """Of one optimizer."""

    steps: int = 0
    misses: int = 0
    gradients: int = 0


def _digests(tensors: list[Any]) -> list[int]:
    """Sums of bit patterns: exact, and the same on any device and with any number of threads."""
    plain = [values((each.coalesce() if each.is_sparse else each).detach()) for each in tensors]
    sums = [each.view(_INTEGERS[each.itemsize]).sum() for each in plain]
    return torch.stack([each.to(sums[0].device) for each in sums]).tolist() if sums else []


def _settings(optimizer: Optimizer) -> dict[str, str]:
    groups = optimizer.param_groups
    return {
        key + f" of group {index}" * (len(groups) > 1): str(
            value.tolist() if torch.is_tensor(value) else value
        )
        for index, group in enumerate(groups)
        for key, value in group.items()
        if isinstance(value, int | float | tuple | Tensor)
    }


def _difference(step: int, rank: int, odd_rank: int, usual: Any, odd: Any) -> str | None:
    """What differs between two ranks' descriptions, and what to do. None if rounding explains it."""
    differ = [(ours, theirs) for ours, theirs in zip(usual[0], odd[0], strict=True) if ours[1] != theirs[1]]
    names = ", ".join(ours[0] for ours, _ in differ[:3]) + f" and {len(differ) - 3} more" * (len(differ) > 3)
    for key, value in usual[1].items():
        if odd[1].get(key) != value:
            return (
                f"{names}. The optimizer's {key} is {odd[1].get(key)} on rank {odd_rank}, and {value} on "
                f"rank {rank}. Give all ranks the same settings and schedule."
            )
    if all(math.dist(ours[2], theirs[2]) <= _ROUNDING * ours[2][1] for ours, theirs in differ):
        return None
    if step == 1:
        return f"{names}. Broadcast the parameters and the optimizer's state before training."
    return f"{names}. Look for code that changes the model or the optimizer on some ranks only."


class Checker:
    def __init__(self, info: JobInfo, everyone: Group) -> None:
        self._info, self._everyone, self._own = info, everyone, OwnGradients()
        self._counts: weakref.WeakKeyDictionary[Optimizer, _Counts] = weakref.WeakKeyDictionary()
        self._updates: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()  # see `_taken`
        self._taken = 0  # steps of all optimizers. If a scaler's last update saw as many, it has skipped one.
        self._steps = self._skipped = self._compared = 0
        self._raised = self._parted = False
        self._hook = steps.after_each(self._on_step)
        self._unwrap = instruments.after_scaler_update(self._on_scaler_update)

    def _on_step(self, optimizer: Optimizer) -> None:
        counts = self._counts.get(optimizer) or self._counts.setdefault(optimizer, _Counts())
        params = [
            each for group in optimizer.param_groups for each in group["params"] if each.grad is not None
        ]
        self._own.end_step()
        if params and params[0].is_cuda and torch.cuda.is_current_stream_capturing():
            self._taken += 1
            return say_once("--check-numerics does not check the steps of a CUDA graph.")
        if counts.gradients != len(params):  # some may have been unfrozen or added
            counts.gradients = len(params)
            for param in params:
                self._own.watch(param)
        flawed = None
        if not look_finite([param.grad for param in params]):
            if vars(optimizer).get("found_inf"):  # a fused optimizer has skipped the step itself
                return
            flawed = next((param for param in params if not values(param.grad).isfinite().all()), None)
        counts.steps = step = counts.steps + 1
        self._steps, self._taken = max(self._steps, step), self._taken + 1
        if flawed is not None:
            what = f"has used a gradient of {self._own.name(flawed)} that is not finite"
            self._report(step, what, self._own.has_seen(flawed))
        if params and is_sharded(params[0]) and (own := self._own.first_flaw()):
            self._exchange(step, own, 0)  # it has gone to another rank's shard, and that rank will ask
        if (step == 1 or not step % EVERY) and not self._parted and counts.misses < _MOST_MISSES:
            counts.misses = 0 if self._compare(optimizer, step, params) else counts.misses + 1

    def _on_scaler_update(self, scaler: Any) -> None:
        skipped, self._updates[scaler] = self._updates.get(scaler, 0) == self._taken, self._taken
        self._skipped += skipped
        if skipped and (scale := scaler.get_scale()) < _LEAST_SCALE:
            self._report(self._steps + 1, f"has no finite gradients even at a scale of {scale:.2g}")
        self._own.forget()

    def _exchange(self, step: int, own: str | None, seconds: float) -> dict[int, str | None]:
        """Each rank's first parameter with a bad gradient, as far as the ranks tell it in time."""
        info = self._info
        with contextlib.suppress(OSError):  # rank 0 has gone, and the store with it
            return info.store.gather(f"numerics {step}", info.rank, info.size, own, seconds)
        return {info.rank: own}

    def _report(self, step: int, what: str, seen: bool = True) -> None:
        info, text = self._info, f"step {step} {what}."
        found = self._exchange(step, self._own.first_flaw(), _PATIENCE)
        flaws = {rank: name for rank, name in found.items() if name}
        if not flaws and not seen:
            text += (
                " Where it began is unknown: the script or FSDP has set it, or this is the first step of a "
                "parameter that is compiled or added late. Look at each rank's batch and loss."
            )
        elif not flaws:
            text += (
                f" Autograd's were finite on {tables.who(found, info.host_names)}. Look at what changes them "
                "afterwards: clipping, compression, or a sum that overflows."
            )
        else:
            rank = min(flaws)
            where = "every rank" if len(flaws) == info.size > 1 else tables.who(flaws, info.host_names, True)
            fix = "the learning rate and the loss" if len(flaws) == info.size else "that batch and its loss"
            text += f" It began on {where}, in the gradient of {flaws[rank]}. Look at {fix}."
        self._raised = True
        raise NumericsError(text)

    def _compare(self, optimizer: Optimizer, step: int, params: list[Tensor]) -> bool:
        """Returns whether the other ranks came to it."""
        digests, grads = _digests(params), [each.grad for each in params]
        gradients = None  # unrelated models may have zeros alike
        if any(values(grad).any() for grad in grads):
            gradients = hash((*_digests(grads), *[each.shape for each in params]))
        call = self._everyone.call("replica check", str(step), note=(gradients, hash(tuple(digests))))
        call.optional, call.limit = True, _PATIENCE
        if not (notes := self._everyone.engine.run(call)):
            return False
        replicas: dict[int, dict[int, list[int]]] = {}  # by gradients, then by parameters
        for rank, (gradients, weights) in sorted(notes.items()):
            if gradients is not None:
                replicas.setdefault(gradients, {}).setdefault(weights, []).append(rank)
        self._compared += any(sum(map(len, each.values())) > 1 for each in replicas.values())
        if parted := next((each for each in replicas.values() if len(each) > 1), None):
            most, *rest = sorted(parted.values(), key=len, reverse=True)
            others = [rank for each in rest for rank in each]
            own = self._describe(optimizer, params) if self._info.rank in (most[0], others[0]) else None
            self._explain(step, most, others, own)
        return True

    def _describe(self, optimizer: Optimizer, params: list[Tensor]) -> _Description:
        plain = [values(each.detach()) for each in params]
        moments = [(each.sum(dtype=torch.float64).item(), each.double().norm().item()) for each in plain]
        return [*zip(map(self._own.name, params), _digests(params), moments, strict=True)], _settings(
            optimizer
        )

    def _explain(self, step: int, most: list[int], others: list[int], own: _Description | None) -> None:
        """The first rank of each side describes itself, and all ranks read both."""
        info, keys, found = self._info, [f"numerics of {side[0]}" for side in (most, others)], {}
        with contextlib.suppress(OSError):
            if own:
                info.store.set(f"numerics of {info.rank}", own)
            found = info.store.get(keys, _PATIENCE)
            info.store.gather("numerics read", info.rank, info.size, None, 1.0, [])  # before rank 0 ends
        self._parted = True
        sides = " and ".join(tables.who(side, info.host_names) for side in (others, most))
        text = f"after step {step}, {sides} have the same gradients but different parameters"
        if len(found) < 2:
            raise NumericsError(f"{text}.")
        if detail := _difference(step, most[0], others[0], *map(found.get, keys)):
            raise NumericsError(f"{text}: {detail}")
        if info.rank == most[0]:
            say(f"{sides} differ by about a rounding error, as on unlike processors. Comparisons end here.")

    def close(self, error: BaseException | None) -> None:
        self._hook.remove()
        self._own.close()
        self._unwrap()
        if self._info.rank == 0 and not error and not (self._raised or self._parted):
            replicas = f"Replicas were compared {self._compared:,} time{'s' * (self._compared != 1)}."
            if not self._compared:
                replicas = "No replicas were compared, since no two ranks stepped with the same gradients."
            skipped = f"GradScaler skipped {self._skipped:,} more. " * bool(self._skipped)
            taken = f"{self._steps:,} step{'s' * (self._steps != 1)}"
            say(f"all gradients of {taken} were finite. {skipped}{replicas}")
