"""ZeroRedundancyOptimizer's state as each rank holds it. Its own state_dict() needs all of it on one rank."""

import sys
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from rondel.elastic import in_place
from rondel.elastic.snapshot import Partition


def is_zero(value: Any) -> bool:
    return isinstance(
        value, getattr(sys.modules.get("torch.distributed.optim"), "ZeroRedundancyOptimizer", ())
    )


def _params(optimizer: Optimizer) -> list[Tensor]:
    return [param for group in optimizer.param_groups for param in group["params"]]


def _local(zero: Any) -> Optimizer:
    if not isinstance(local := getattr(zero, "optim", None), Optimizer):
        raise TypeError("a state cannot hold a ZeroRedundancyOptimizer with overlap_with_ddp. Turn that off.")
    return local


def _numbers(zero: Any) -> list[int]:
    """Those of this rank's parameters, among all."""
    numbers = {id(param): number for number, param in enumerate(_params(zero))}
    return [numbers[id(param)] for param in _params(_local(zero))]


def own_params(zero: Any) -> list[Tensor | None]:
    """None in place of those whose state another rank holds."""
    own = set(_numbers(zero))
    return [param if number in own else None for number, param in enumerate(_params(zero))]


def state_dict(zero: Any) -> dict[str, Any]:
    """Like a plain optimizer's, but with the state of this rank's parameters only."""
    numbers, local = _numbers(zero), _local(zero).state_dict()["state"]
    state = Partition({numbers[index]: entries for index, entries in local.items()})
    return {"state": state, "param_groups": Optimizer.state_dict(zero)["param_groups"]}


def load_state_dict(zero: Any, saved: dict[str, Any]) -> None:
    Optimizer.load_state_dict(zero, {"state": {}, "param_groups": saved["param_groups"]})
    own = zip(saved["param_groups"], _local(zero).state_dict()["param_groups"], strict=True)
    groups = [{**group, "params": local["params"]} for group, local in own]
    state = {
        index: saved["state"][number]
        for index, number in enumerate(_numbers(zero))
        if number in saved["state"]
    }
    in_place.load_state_dict(_local(zero), {"state": state, "param_groups": groups})
