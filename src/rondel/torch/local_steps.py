"""LocalStepsOptimizer: each host trains alone for a round of steps, then the hosts combine their changes."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

from rondel.compat import optim
from rondel.runtime import job
from rondel.runtime.group import Group
from rondel.torch import no_compile
from rondel.torch.compression import Compression
from rondel.torch.optimizer import averaged_over, is_distributed
from rondel.torch.process_sets import ProcessSet
from rondel.torch.rounds import Rounds

__all__ = ["LocalStepsOptimizer"]

_NESTEROV = functools.partial(torch.optim.SGD, lr=1.0, momentum=0.5, nesterov=True)


class _Host(ProcessSet):
    """The ranks of this host in the current job, which is another one after each elastic reset."""

    def __init__(self) -> None:
        self.process_set_id, self.mpi_comm = -1, None
        self._last: Group | None = None

    @property
    def _group(self) -> Group | None:  # type: ignore[override]
        if not (joined := job.current):
            return None
        if not self._last or self._last.engine is not joined.engine:
            self._last = joined.group(tuple(joined.info.hosts[joined.host_index]))
        return self._last

    @property
    def ranks(self) -> list[int]:  # type: ignore[override]
        return list(group.members) if (group := self._group) else []

    def included(self) -> bool:
        return True


@optim.steps_despite_overflow
class LocalStepsOptimizer(Optimizer):
    """Wrap a plain optimizer, so that hosts exchange data only once in `steps` steps, as in DiLoCo.

    The ranks of one host average their gradients in every step. After each round, the optimizer that `outer`
    makes steps on the hosts' average change of the weights, and the buffers of `model` are averaged. The
    changes travel through `compression`, and beside the next `overlap` steps.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        steps: int = 32,
        *,
        model: torch.nn.Module | None = None,
        compression: Any = Compression.none,
        overlap: int = 0,
        outer: Callable[[list[Tensor]], Optimizer] = _NESTEROV,
    ) -> None:
        if not hasattr(optimizer, "param_groups"):
            raise ValueError(f"LocalStepsOptimizer takes an optimizer, not a {type(optimizer).__name__}.")
        if is_distributed(optimizer) or isinstance(optimizer, LocalStepsOptimizer):
            raise ValueError("LocalStepsOptimizer takes the place of DistributedOptimizer. Pass a plain one.")
        if any(
            hasattr(param, "device_mesh") for group in optimizer.param_groups for param in group["params"]
        ):
            raise ValueError("LocalStepsOptimizer needs whole weights on each rank. Do not shard the model.")
        if not isinstance(steps, int) or steps < 1:
            raise ValueError(f"steps must be a whole number of 1 or more, not {steps!r}.")
        if type(overlap) is not int or not 0 <= overlap < steps:
            raise ValueError(f"overlap must be a number of steps from 0 to {steps - 1}, not {overlap!r}.")
        if isinstance(model, torch.nn.parallel.DistributedDataParallel):
            raise ValueError("DistributedDataParallel crosses hosts in every step. Do not wrap the model.")
        if not isinstance(model, torch.nn.Module | None):
            raise ValueError(f"model must be the module whose buffers are averaged, not {model!r:.60}.")
        if not hasattr(compression, "decompress"):
            raise ValueError(f"compression must be one such as hvd.Compression.int8, not {compression!r}.")
        if not callable(outer):
            raise ValueError(
                "outer must make an optimizer, as functools.partial(torch.optim.SGD, lr=1) does."
            )
        if not job.current:
            if not dist.is_initialized():
                raise ValueError("LocalStepsOptimizer needs hvd.init() or dist.init_process_group() first.")
            dist.new_group(backend="rondel")  # starts rondel beside another backend, until that is destroyed
        optim.before_unscale(_before_unscale)
        self._inner: Any = averaged_over(_Host(), optimizer)
        self._rounds = Rounds(steps, overlap, compression, outer, model)

    def __getattr__(self, name: str) -> Any:
        """`param_groups`, `state`, `defaults` and the hooks are the wrapped optimizer's."""
        if name == "_inner":
            raise AttributeError(name)
        return getattr(self._inner, name)

    def _params(self) -> list[Tensor]:
        params = dict.fromkeys(param for group in self.param_groups for param in group["params"])
        return [param for param in params if param.is_floating_point() or param.is_complex()]

    @no_compile.function
    def step(self, *args: Any, **kwargs: Any) -> Any:
        """Collective. A step that GradScaler skips on one host still counts, so rounds end together."""
        params, result = self._params(), None
        self._rounds.follow(params)
        if not optim.overflowed(self):
            result = self._inner.step(*args, **kwargs)
        self._rounds.count_step()
        return result

    @no_compile.function
    def synchronize(self) -> None:
        """Collective. End the round now, so that all ranks have the same weights and buffers."""
        self._rounds.follow(self._params())
        self._rounds.synchronize()

    def skip_synchronize(self) -> None:
        raise NotImplementedError(
            "LocalStepsOptimizer.synchronize() ends a round, so it does not belong in each step. Clip right "
            "after backward(), and call step() with neither synchronize() nor skip_synchronize()."
        )

    def zero_grad(self, *args: Any, **kwargs: Any) -> None:
        self._inner.zero_grad(*args, **kwargs)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self._inner.add_param_group(param_group)

    def state_dict(self) -> dict[str, Any]:
        return {**self._inner.state_dict(), "local_steps": self._rounds.state_dict()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """A plain optimizer's state starts a new round, from the weights that the next step finds."""
        self._inner.load_state_dict(state_dict)
        self._rounds.load_state_dict(self._params(), state_dict.get("local_steps"))

    def __reduce_ex__(self, protocol: Any) -> Any:
        raise TypeError("a LocalStepsOptimizer cannot be pickled or copied. Use its state_dict().")


def _before_unscale(optimizer: Optimizer) -> None:
    if isinstance(optimizer, LocalStepsOptimizer):
        optimizer._inner.synchronize()
