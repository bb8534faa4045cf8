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
from rondel.runtime.group import Group
from rondel.runtime.own_gradients import OwnGradients, total, values
from rondel.text import tables
from rondel.text.messages import say, say_once

EVERY = 100  # steps between two comparisons
_PATIENCE = 10.0  # seconds for which a rank waits for the others
_MOST_MISSES = 3  # comparisons in a row that the others did not come to
_LEAST_SCALE = 1e-3  # a GradScaler that is below this cannot be what overflows
_ROUNDING = 1e-5  # of a parameter's norm
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@dataclass
class _Counts:
    """Of one optimizer."""

    steps: int = 0
    misses: int = 0
    gradients: int = 0


def _look_finite(grads: list[Any]) -> bool:
    """A sum that overflows gives a false alarm. Reading each sum would make a GPU wait for each."""
    sums = [*map(total, grads)]
    on_gpus = [each for each in sums if not each.is_cpu]
    if on_gpus:
        sums = [each for each in sums if each.is_cpu]
        sums.append(torch.stack([each.to(on_gpus[0].device) for each in on_gpus]).sum())
    return math.isfinite(sum(map(Tensor.item, sums)))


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


class Checker:
    def __init__(self, info: JobInfo, everyone: Group) -> None:
        self._info, self._everyone, self._own = info, everyone, OwnGradients()
        self._counts: weakref.WeakKeyDictionary[Optimizer, _Counts] = weakref.WeakKeyDictionary()
        self._steps = self._compared = 0
        self._stepped = self._raised = False
        self._hook = steps.after_each(self._on_step)
        self._unwrap = instruments.after_scaler_update(self._on_scaler_update)

    def _on_step(self, optimizer: Optimizer) -> None:
        counts = self._counts.get(optimizer) or self._counts.setdefault(optimizer, _Counts())
        params = [
            each for group in optimizer.param_groups for each in group["params"] if each.grad is not None
        ]
        self._own.end_step()
        if counts.gradients != len(params):  # some may have been unfrozen or added
            counts.gradients = len(params)
            for param in params:
                self._own.watch(param)
        flawed = None
        if not _look_finite([param.grad for param in params]):
            if vars(optimizer).get("found_inf"):  # a fused optimizer has skipped the step itself
                return
            flawed = next((param for param in params if not values(param.grad).isfinite().all()), None)
        counts.steps = step = counts.steps + 1
        self._steps, self._stepped = max(self._steps, step), True
        if flawed is not None:
            self._report(step, f"has used a gradient of {self._own.name(flawed)} that is not finite")
        if (step == 1 or not step % EVERY) and self._info.size > 1 and counts.misses < _MOST_MISSES:
            counts.misses = 0 if self._compare(optimizer, step, params) else counts.misses + 1

    def _on_scaler_update(self, scaler: Any) -> None:
        skipped, self._stepped = not self._stepped, False
        if skipped and (scale := scaler.get_scale()) < _LEAST_SCALE:
            self._report(self._steps + 1, f"has no finite gradients even at a scale of {scale:.2g}")
        self._own.forget()

    def _report(self, step: int, what: str) -> None:
        info, text = self._info, f"step {step} {what}."
        found = {info.rank: self._own.first_flaw()}
        with contextlib.suppress(OSError):  # rank 0 has gone, and the store with it
            found = info.store.gather(f"numerics {step}", info.rank, info.size, found[info.rank], _PATIENCE)
        flaws = {rank: name for rank, name in found.items() if name}
        if not flaws:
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
            most, *others = sorted(parted.values(), key=len, reverse=True)
            self._explain(optimizer, step, params, digests, most, [rank for each in others for rank in each])
        return True

    def _explain(
        self,
        optimizer: Optimizer,
        step: int,
        params: list[Tensor],
        digests: list[int],
        most: list[int],
        others: list[int],
    ) -> None:
        """One rank of each side describes itself, and all ranks read both."""
        info, keys = self._info, [f"numerics replica {step} {side[0]}" for side in (most, others)]
        sides: list[Any] = []
        with contextlib.suppress(OSError):
            if info.rank in (most[0], others[0]):
                plain = [values(each.detach()) for each in params]
                moments = [
                    (each.sum(dtype=torch.float64).item(), each.double().norm().item()) for each in plain
                ]
                described = [*zip(map(self._own.name, params), digests, moments, strict=True)]
                info.store.set(f"numerics replica {step} {info.rank}", (described, _settings(optimizer)))
            found = info.store.get(keys, _PATIENCE)
            sides = [found[key] for key in keys if key in found]
            info.store.gather(
                f"numerics read {step}", info.rank, info.size, None, 1.0, []
            )  # before rank 0 ends
        few, many = (tables.who(side, info.host_names) for side in (others, most))
        text, fix = (
            f"after step {step}, {few} and {many} have the same gradients but different parameters",
            "",
        )
        if len(sides) == 2:
            (usual, usual_settings), (odd, odd_settings) = sides
            differ = [(a, b) for a, b in zip(usual, odd, strict=True) if a[1] != b[1]]
            text += f": {', '.join(a[0] for a, _ in differ[:3])}" + f" and {len(differ) - 3} more" * (
                len(differ) > 3
            )
            if key := next(
                (key for key in usual_settings if odd_settings.get(key) != usual_settings[key]), None
            ):
                fix = (
                    f" The optimizer's {key} is {odd_settings.get(key)} on rank {others[0]}, and "
                    f"{usual_settings[key]} on rank {most[0]}. Give all ranks the same settings and schedule."
                )
            elif all(math.dist(a[2], b[2]) <= _ROUNDING * a[2][1] for a, b in differ):
                if info.rank == most[0]:
                    say_once(f"{few} and {many} differ by about a rounding error, as on unlike processors.")
                return
        if not fix and step == 1:
            fix = " Broadcast the parameters and the optimizer's state before training."
        self._raised = True
        raise NumericsError(
            f"{text}.{fix or ' Look for code that changes the model or the optimizer on some ranks only.'}"
        )

    def close(self, error: BaseException | None) -> None:
        self._hook.remove()
        self._own.close()
        self._unwrap()
        if self._info.rank == 0 and not error and not self._raised:
            replicas = f"Replicas were compared {self._compared:,} time{'s' * (self._compared != 1)}."
            if not self._compared:
                replicas = "No replicas were compared, since no two ranks stepped with the same gradients."
            say(f"all gradients of {self._steps:,} steps were finite. {replicas}")
