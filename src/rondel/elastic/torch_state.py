"""TorchState, and the handlers that save, restore and sync each kind of object in it."""

import copy
import sys
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from rondel.compat.serialization import EXTRA_STATE, persistent_buffers, tree_leaves
from rondel.elastic import in_place, world, zero
from rondel.elastic.checkpoint import CheckpointError
from rondel.elastic.in_place import has_state_dict
from rondel.elastic.per_rank import OwnValues, PerRank
from rondel.elastic.sampler import ElasticSampler
from rondel.elastic.snapshot import DoubleBuffer, Snapshot, is_dtensor, set_pickled_state
from rondel.elastic.state import ObjectState
from rondel.errors import MismatchError

__all__ = ["ModelStateHandler", "OptimizerStateHandler", "SamplerStateHandler", "StateHandler", "TorchState"]
__all__ += ["get_handler_registry", "set_handler_registry"]


def _has_shards(value: Any) -> bool:
    return any(map(is_dtensor, tree_leaves(value)))


def _has_flat_shards(module: Any) -> bool:
    """Those of the first FSDP, which are plain tensors."""
    fsdp = getattr(sys.modules.get("torch.distributed.fsdp"), "FullyShardedDataParallel", ())  # a slow import
    return isinstance(module, fsdp) and module.sharding_strategy.name != "NO_SHARD"


class StateHandler:
    """Subclasses supply `save`, `restore` and `sync`. Checkpoints hold the `state_dict()` of the value."""

    _double_buffer: DoubleBuffer | None = None
    _reload_on_reset = False
    __setstate__ = set_pickled_state

    def __init__(self, value: Any) -> None:
        self.value = value

    def save(self) -> None:
        raise NotImplementedError

    def restore(self) -> None:
        raise NotImplementedError

    def sync(self) -> None:
        raise NotImplementedError

    def set_value(self, value: Any) -> None:
        self.value = value
        self.save()

    def _snapshot(self) -> Snapshot:
        if not has_state_dict(self.value):
            raise CheckpointError(
                f"a checkpoint cannot hold a {type(self.value).__name__}, since only its handler knows what "
                "to save. Give it state_dict() and load_state_dict()."
            )
        self._double_buffer = self._double_buffer or DoubleBuffer(copy.deepcopy)
        self._double_buffer.put(self.value.state_dict())
        return self._double_buffer.last

    def _load(self, saved: Any) -> None:
        in_place.load_state_dict(self.value, saved)

    def _templates(self) -> dict[str, Tensor | None]:
        """For the shards of a checkpoint: the tensor at each key, or the parameter that it belongs to."""
        return {}


class _DictHandler(StateHandler):
    """For anything with `state_dict` and `load_state_dict`: a scheduler, a gradient scaler, a loader."""

    _double_buffer: DoubleBuffer
    _reload_on_reset = True  # samplers and loaders then divide what is left among the new ranks

    def __init__(self, value: Any) -> None:
        super().__init__(value)
        self._double_buffer = DoubleBuffer(copy.deepcopy)
        self._double_buffer.put(self._state_dict())

    def _state_dict(self) -> Any:
        return self.value.state_dict()

    def save(self) -> None:
        self._double_buffer.put(self._state_dict())

    def restore(self) -> None:
        self._load(self._double_buffer.get())

    def sync(self) -> None:
        if not _has_shards(entries := self.value.state_dict()):
            self._load(world.broadcast_object(entries))

    def _snapshot(self) -> Snapshot:
        return self._double_buffer.last


class _GradientHandler(_DictHandler):
    _reload_on_reset = False

    def restore(self) -> None:
        self.value.zero_grad()  # or half a step's gradients would add to the next
        super().restore()


class ModelStateHandler(_GradientHandler):
    def __init__(self, value: Any) -> None:
        if isinstance(value, torch.nn.Module) and any(map(_has_flat_shards, value.modules())):
            raise TypeError(
                "a state cannot hold a FullyShardedDataParallel, since all ranks would get rank 0's shard "
                "of its optimizer. Use torch.distributed.fsdp.fully_shard."
            )
        super().__init__(value)

    def restore(self) -> None:
        self.value.zero_grad()
        self._load_all(self._double_buffer.get())

    def _load_all(self, saved: dict[str, Any]) -> None:
        """`saved` is this model's own, so a buffer that it lacks was None then."""
        current = self.value.state_dict()
        for key, (module, name) in persistent_buffers(self.value).items():
            if key in current and key not in saved:
                setattr(module, name, None)
        self._load(saved)

    def sync(self) -> None:
        entries = self.value.state_dict()
        # Extra state need not be a tensor, nor of one shape, nor a view of the module's own memory.
        extra = {
            k: v for k, v in entries.items() if k.endswith(EXTRA_STATE) or not isinstance(v, Tensor | None)
        }
        whole = [
            k for k, v in entries.items() if not (k in extra or v is None or is_lazy(v) or is_dtensor(v))
        ]
        layouts = {key: (entries[key].shape, entries[key].dtype, entries[key].is_cpu) for key in whole}
        wanted, extra = world.broadcast_object((layouts, extra))
        # Buffers may have changed shape in training, and lazy parameters have got theirs.
        buffers, remade = persistent_buffers(self.value), {}
        for key, (shape, dtype, on_cpu) in wanted.items():
            if layouts.get(key) != wanted[key] and (key in buffers or is_lazy(entries.get(key))):
                device = "cpu" if on_cpu else torch.accelerator.current_accelerator()
                with torch.inference_mode(False):
                    remade[key] = torch.empty(shape, dtype=dtype, device=device)
        world.broadcast_tensors(({key: entries[key] for key in whole} | remade).items())
        if extra or remade:
            entries.update(extra | remade)
            self._load(entries)

    def _templates(self) -> dict[str, Tensor | None]:
        return dict(self.value.state_dict())


class OptimizerStateHandler(_GradientHandler):
    def sync(self) -> None:
        if not _has_shards(list(self.value.state.values())):
            world.broadcast_optimizer(self.value)

    def _params(self) -> list[Any]:
        return [param for group in self.value.param_groups for param in group["params"]]

    def _templates(self) -> dict[str, Tensor | None]:
        return {f"state.{number}": param for number, param in enumerate(self._params())}


class _ZeroHandler(OptimizerStateHandler):
    def _state_dict(self) -> Any:
        return zero.state_dict(self.value)

    def _load(self, saved: Any) -> None:
        zero.load_state_dict(self.value, saved)

    def sync(self) -> None:
        own = self._state_dict()
        self._load(own | {"param_groups": world.broadcast_object(own["param_groups"])})

    def _params(self) -> list[Any]:
        return zero.own_params(self.value)


class SamplerStateHandler(_DictHandler):
    pass


_registry: list[tuple[type, type[StateHandler]]] = [
    (torch.nn.Module, ModelStateHandler),
    (torch.optim.Optimizer, OptimizerStateHandler),
    (ElasticSampler, SamplerStateHandler),
]


def get_handler_registry() -> list[tuple[type, type[StateHandler]]]:
    """Pairs of a type and its handler. The first that matches wins."""
    return _registry


def set_handler_registry(registry: list[tuple[type, type[StateHandler]]]) -> None:
    global _registry
    _registry = registry


def _handler(value: Any) -> StateHandler | None:
    for kind, handler in _registry:
        if isinstance(value, kind):
            return (
                _ZeroHandler(value)
                if handler is OptimizerStateHandler and zero.is_zero(value)
                else handler(value)
            )
    return _DictHandler(value) if has_state_dict(value) else None


class TorchState(ObjectState):
    """Each keyword becomes an attribute. Objects with `state_dict()` are restored and synced in place."""

    def __init__(self, model: Any = None, optimizer: Any = None, **kwargs: Any) -> None:
        values = {"model": model, "optimizer": optimizer, **kwargs}
        if marked := {name: values.pop(name) for name in list(values) if isinstance(values[name], PerRank)}:
            self._own_values = OwnValues(vars(self), marked)
        handlers = {name: handler for name, value in values.items() if (handler := _handler(value))}
        plain = {name: value for name, value in values.items() if name not in handlers}
        vars(self).update({name: values[name] for name in handlers})
        self._handlers = handlers
        super().__init__(world.broadcast_object, world.rank, **plain)

    def __setattr__(self, name: str, value: Any) -> None:
        if handler := vars(self).get("_handlers", {}).get(name):
            handler.set_value(value)
        super().__setattr__(name, value)

    def save(self) -> None:
        for handler in self._handlers.values():
            handler.save()
        super().save()
        if self._own_values:
            self._own_values.save()

    _checkpointed_save = save

    def restore(self) -> None:
        for handler in self._handlers.values():
            handler.restore()
        super().restore()
        if self._own_values:
            self._own_values.restore()

    def sync(self) -> None:
        """Collective. Install rank 0's objects as they are, and its plain values as they were last saved."""
        for name in sorted(self._handlers):
            self._handlers[name].sync()
        super().sync()
        # Save last: ranks may be a commit apart, and a failure above must not leave a mix of two commits.
        for handler in self._handlers.values():
            handler.save()

    def on_reset(self) -> None:
        for handler in self._handlers.values():
            if handler._reload_on_reset:
                handler._load(handler.value.state_dict())
        super().on_reset()

    def _broadcast_update(self, update: int) -> Any:
        updates = world.exchange(update, "host updates")  # needs no transport
        if 0 not in updates:
            raise MismatchError("rank 0 has joined, so it cannot be the root of a broadcast.")
        return updates[0]

    def _snapshots(self) -> dict[str, Snapshot]:
        snapshots = {
            name: handler._snapshot() for name, handler in self._handlers.items()
        } | super()._snapshots()
        return snapshots | self._own_values.snapshots()[0] if self._own_values else snapshots

    def _is_sharded(self) -> bool:
        buffers = [handler._double_buffer for handler in self._handlers.values()]
        return super()._is_sharded() or any(buffer and buffer.last.sharded for buffer in buffers)

    def _shard_templates(self) -> dict[str, Tensor | None]:
        return super()._shard_templates() | {
            f"{name}.{key}": template
            for name, handler in self._handlers.items()
            for key, template in handler._templates().items()
        }

    def _load(self, values: dict[str, Any]) -> None:
        super()._load(values)
        for name, handler in self._handlers.items():
            if name in values:
                handler._load(values[name])
                handler.save()

    def _in_models(self) -> set[int]:
        models = [each.value for each in self._handlers.values() if isinstance(each.value, torch.nn.Module)]
        return {id(param) for model in models for param in model.parameters()}

    def _before_training(self) -> None:
        for handler in self._handlers.values():
            if hasattr(type(handler.value), "forget_first_look"):  # a Loader; importing it is slow
                handler.value.forget_first_look()
                handler.save()

    def _after_rng_restored(self) -> None:
        for handler in self._handlers.values():
            if isinstance(sampler := handler.value, ElasticSampler) and sampler.processed_num:
                sampler._random_state = torch.get_rng_state()
