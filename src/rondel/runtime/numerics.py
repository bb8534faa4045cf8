"""`--check-numerics`: raises when a step has used a gradient that is not finite, or replicas have parted.

Ranks with the same gradients are replicas, whatever has averaged those, and must have the same parameters.
The comparison is an optional call and the details go through the store, so no rank can be left waiting.
"""

import contextlib
import math
import weakref
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from rondel.bootstrap.rendezvous import JobInfo
from rondel.compat import instruments
from rondel.errors import NumericsError
from rondel.runtime import steps
from rondel.runtime.group import Group
from rondel.runtime.own_gradients import OwnGradients, values
from rondel.text import tables
from rondel.text.messages import say, say_once

EVERY = 100  # steps between two comparisons
_PATIENCE = 10.0  # seconds for which a rank waits for the others
_MOST_MISSES = 3  # comparisons in a row that the others did not come to
_LEAST_SCALE = 1e-3  # a GradScaler that is below this cannot be what overflows
_ROUNDING = 1e-5  # of a parameter's norm
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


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
        # Of each optimizer: its steps, its comparisons that were missed, and how many gradients it had.
        self._counts: weakref.WeakKeyDictionary[Optimizer, list[int]] = weakref.WeakKeyDictionary()
        self._steps = self._compared = 0
        self._stepped = self._raised = False
        self._hook = steps.after_each(self._on_step)
        self._unwrap = instruments.after_scaler_update(self._on_scaler_update)

    def _on_step(self, optimizer: Optimizer) -> None:
        counts = self._counts.setdefault(optimizer, [0, 0, 0])
        params = [
            each for group in optimizer.param_groups for each in group["params"] if each.grad is not None
        ]
        grads = [values(each.grad) for each in params]
        self._own.end_step()
        if counts[2] != len(params):  # some may have been unfrozen or added
            counts[2] = len(params)
            for param in params:
                self._own.watch(param)
        finite = math.isfinite(norm := float(torch.nn.utils.get_total_norm(grads)))
        if not finite and vars(optimizer).get("found_inf"):  # a fused optimizer has skipped the step itself
            return
        counts[0] = step = counts[0] + 1
        self._steps, self._stepped = max(self._steps, step), True
        if not finite and (
            flawed := [p for p, grad in zip(params, grads, strict=True) if not grad.isfinite().all()]
        ):
            self._report_gradient(
                step, f"step {step} has used a gradient of {self._own.name(flawed[0])} that is not finite."
            )
        if (step == 1 or not step % EVERY) and self._info.size > 1 and counts[1] < _MOST_MISSES:
            counts[1] = 0 if self._compare(optimizer, step, params if norm else []) else counts[1] + 1

    def _on_scaler_update(self, scaler: Any) -> None:
        skipped, self._stepped = not self._stepped, False
        if skipped and scaler.get_scale() < _LEAST_SCALE:
            step = self._steps + 1
            self._report_gradient(
                step, f"step {step} has no finite gradients even at a scale of {scaler.get_scale():.2g}."
            )
        self._own.forget()

    def _gather(self, topic: str, index: int, count: int, value: Any) -> dict[int, Any]:
        with contextlib.suppress(OSError):  # rank 0 has gone, and the store with it
            return self._info.store.gather(f"numerics {topic}", index, count, value, _PATIENCE)
        return {index: value}

    def _report_gradient(self, step: int, text: str) -> None:
        info = self._info
        found = self._gather(f"gradient {step}", info.rank, info.size, self._own.first_flaw())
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
        digests, shapes = _digests(params), [each.shape for each in params]
        gradients = hash((*_digests([each.grad for each in params]), *shapes)) if params else None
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
