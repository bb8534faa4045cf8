"""DistributedOptimizer: the user's optimizer, stepping on gradients reduced over the ranks."""

import contextlib
import copy
import functools
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.optim import Optimizer

from rondel import settings
from rondel.compat import dynamo, optim
from rondel.runtime import int8
from rondel.torch import basics, no_compile
from rondel.torch.arguments import Adasum, Average, Sum, reduce_op
from rondel.torch.backward_hook import BackwardHook
from rondel.torch.compression import Compression
from rondel.torch.gradients import Gradients, Options
from rondel.torch.process_sets import ProcessSet, global_process_set, refuse

__all__ = ["DistributedOptimizer"]

_Wrapped = TypeVar("_Wrapped", bound=Optimizer)


class _Stepper:
    """Does the work of a wrapped optimizer, and holds its state, since its `__dict__` is the plain one's."""

    def __init__(self, plain: Optimizer, names: dict[int, str], options: Options, original: str = "") -> None:
        self.plain, self.names, self.options = plain, names, options
        self.skip = False
        self.gradients = None
        sharing = options.process_set.included() and len(options.process_set.ranks) > 1
        if sharing or settings.elastic():
            self.gradients = Gradients(plain, names, options, original)
            self.hook = BackwardHook(self.gradients)
        self.adasum = self.gradients is not None and options.given_op == Adasum

    @no_compile.function
    def synchronize(self, loss: float | None = None) -> float | None:
        if not self.gradients or self.adasum:
            return loss
        self.hook.on_synchronize()
        return self.gradients.synchronize(loss)

    def step(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self.adasum:
            return self._combine_updates(functools.partial(step, *args, **kwargs))
        if not self.gradients:
            return step(*args, **kwargs)
        result = step(*args, **kwargs) if self.skip else self._synchronized_step(step, *args, **kwargs)
        if self.skip:
            self.hook.on_synchronize()
        self.gradients.end_step()
        return result

    def _synchronized_step(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.synchronize()
        closure = kwargs.get("closure", args[0] if args else None)
        if not callable(closure):
            return step(*args, **kwargs)
        losses: list[tuple[Any, Any]] = []

        def shared_closure(*args: Any, **kwargs: Any) -> Any:
            # L-BFGS and line searches branch on the loss, so all ranks must see the same one.
            own = shared = closure(*args, **kwargs)
            scalar = isinstance(own, float) or (
                isinstance(own, Tensor) and own.numel() == 1 and own.is_floating_point()
            )
            value = self.synchronize(
                float(own.detach() if isinstance(own, Tensor) else own) if scalar else None
            )
            if value is not None:
                shared = torch.full_like(own, value) if isinstance(own, Tensor) else value
            losses.append((shared, own))
            return shared

        if "closure" in kwargs:
            result = step(*args, **{**kwargs, "closure": shared_closure})
        else:
            result = step(shared_closure, *args[1:], **kwargs)
        return next((own for shared, own in losses if shared is result), result)

    @no_compile.function
    def _combine_updates(self, step: Callable[[], Any]) -> Any:
        assert self.gradients
        self.gradients.refresh()
        params = [param for param in self.gradients.params if param.requires_grad]
        before = [param.detach().clone() for param in params]
        result = step()
        with torch.no_grad():
            updates = [param.sub_(old).detach() for param, old in zip(params, before, strict=True)]
            try:
                group = self.options.process_set._group or refuse(self.options.process_set)
                self.gradients.reduce_dense(group, updates, self.options.op)
            finally:
                for param, old in zip(params, before, strict=True):
                    param.add_(old)
        return result


class _Distributed:
    """A mixin, which comes before the optimizer's own class in the wrapper's bases."""

    _stepper: _Stepper

    op = property(lambda self: self._stepper.options.given_op)
    gradient_predivide_factor = property(lambda self: self._stepper.options.predivide)
    sparse_as_dense = property(lambda self: self._stepper.options.sparse_as_dense)
    process_set = property(lambda self: self._stepper.options.process_set)

    def set_backward_passes_per_step(self, passes: int) -> None:
        self._stepper.options.passes = _positive(passes)
        if self._stepper.gradients:
            self._stepper.gradients.passes = 0

    backward_passes_per_step = property(
        lambda self: self._stepper.options.passes, set_backward_passes_per_step
    )

    def synchronize(self) -> None:
        """Leave the reduced gradients in `.grad`. `step` does this too, and nothing is reduced twice."""
        self._stepper.synchronize()

    @contextlib.contextmanager
    def skip_synchronize(self) -> Iterator[None]:
        """Within this, `step` uses the gradients as they are."""
        if self._stepper.adasum:
            raise AssertionError("Adasum combines updates inside step(), so it cannot be skipped.")
        self._stepper.skip = True
        try:
            yield
        finally:
            self._stepper.skip = False

    def step(self, *args: Any, **kwargs: Any) -> Any:
        return self._stepper.step(cast(Any, super()).step, *args, **kwargs)

    def zero_grad(self, *args: Any, **kwargs: Any) -> Any:
        if self._stepper.gradients:
            self._stepper.hook.on_zero_grad()
        return cast(Any, super()).zero_grad(*args, **kwargs)

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        state = cast(Any, super()).state_dict(*args, **kwargs)
        if (gradients := self._stepper.gradients) and gradients.feedback:
            state["int8"] = gradients.feedback.state_dict(_params(self._stepper.plain))
        return state

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        self.set_backward_passes_per_step(self._stepper.options.passes)
        result = cast(Any, super()).load_state_dict(*args, **kwargs)
        if (gradients := self._stepper.gradients) and gradients.feedback:
            state = args[0] if args else kwargs["state_dict"]
            gradients.feedback.load_state_dict(_params(self._stepper.plain), state.get("int8"))
        return result

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        cast(Any, super()).add_param_group(param_group)
        if self._stepper.gradients:
            self._stepper.gradients.refresh()

    def __reduce_ex__(self, protocol: Any) -> Any:
        # Pickled as the plain optimizer, so that the file opens without rondel.
        return self._stepper.plain.__reduce_ex__(1)  # later protocols insist on the same class

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        old = self._stepper
        plain = copy.deepcopy(old.plain, memo)
        names = {id(memo[key]): name for key, name in old.names.items() if key in memo}
        original = old.gradients.name if old.gradients else ""
        return _wrap(_Stepper(plain, names, copy.copy(old.options), original))


def _before_unscale(optimizer: Optimizer) -> None:
    if isinstance(optimizer, _Distributed) and not optimizer._stepper.skip:
        optimizer.synchronize()


@functools.cache
def _distributed_class(base: type) -> type:
    optim.before_unscale(_before_unscale)
    step = dynamo.disable_method(_Distributed.step)  # the plain step may still be compiled
    optim.skip_step_hooks(step)
    # PyTorch Lightning looks for "horovod" in the class's name to tell that an optimizer is wrapped.
    members = {"__module__": "horovod.torch.optimizer", "__slots__": ("_stepper",), "step": step}
    return type(base)(base.__name__, (_Distributed, base), members)


def _wrap(stepper: _Stepper) -> Any:
    # Both objects share one `__dict__`, so a scheduler that holds the plain one goes on working.
    wrapped: Any = object.__new__(_distributed_class(cast(type, type(stepper.plain))))
    wrapped.__dict__, wrapped._stepper = stepper.plain.__dict__, stepper
    if patched := vars(wrapped).get("step"):  # such a scheduler has wrapped it
        inner = getattr(patched, "plain_step", patched)
        wrapped.step = functools.update_wrapper(functools.partial(stepper.step, inner), inner)
        wrapped.step.plain_step = inner
    return wrapped


def is_distributed(optimizer: object) -> bool:
    return isinstance(optimizer, _Distributed)


def averaged_over(process_set: ProcessSet, plain: Optimizer) -> Any:
    """A DistributedOptimizer with the default options, which needs no `hvd.init()`."""
    options = Options(Compression.none, 1, reduce_op(None, Average), Average, 1.0, False, process_set)
    return _wrap(_Stepper(plain, _names(plain, None), options))


def _positive(passes: int) -> int:
    if passes <= 0:
        raise ValueError(f"backward_passes_per_step must be 1 or more, not {passes}.")
    return passes


def _params(optimizer: Optimizer) -> list[Tensor]:
    return [param for group in optimizer.param_groups for param in group["params"]]


def _names(optimizer: Optimizer, named_parameters: Iterable[tuple[str, Tensor]] | None) -> dict[int, str]:
    params = _params(optimizer)
    if named_parameters is None:
        return {id(param): f"{index:09}" for index, param in enumerate(params)}
    named = list(named_parameters)
    if not all(isinstance(item, tuple) and len(item) == 2 for item in named):
        raise ValueError(
            "named_parameters must give (name, parameter) pairs, as model.named_parameters() does."
        )
    if repeated := [name for name, count in Counter(name for name, _ in named).items() if count > 1]:
        raise ValueError(
            f"named_parameters repeats {', '.join(repeated[:5])}. Make the names unique, or pass None."
        )
    given = {id(param): str(name) for name, param in named}
    if unnamed := [list(param.shape) for param in params if id(param) not in given]:
        raise ValueError(
            f"named_parameters leaves out {len(unnamed)} of the optimizer's parameters, the first of shape "
            f"{unnamed[0]}. Name them all, or pass None."
        )
    return {id(param): given[id(param)] for param in params}


def _check_groups(groups: int | list[list[Tensor]] | None) -> None:
    if groups is None or (isinstance(groups, int) and groups > 0):
        return
    if not isinstance(groups, list) or not all(isinstance(group, list | tuple) for group in groups):
        raise ValueError("groups must be a positive integer or a list of lists of parameters.")
    members = [member for group in groups for member in group]
    if not all(isinstance(member, Tensor) for member in members) or len(set(map(id, members))) < len(members):
        raise ValueError("groups must hold parameters only, and each at most once.")


def DistributedOptimizer(
    optimizer: _Wrapped,
    named_parameters: Iterable[tuple[str, Tensor]] | None = None,
    compression: Any = Compression.none,
    backward_passes_per_step: int = 1,
    op: int = Average,
    gradient_predivide_factor: float = 1.0,
    num_groups: int = 0,
    groups: int | list[list[Tensor]] | None = None,
    sparse_as_dense: bool = False,
    process_set: ProcessSet = global_process_set,
) -> _Wrapped:
    """Wrap an optimizer, so that the ranks together train as one process would on their joined batch.

    `groups` and `num_groups` are checked, but change nothing: gradients always travel together.
    """
    basics.size()  # raises before init
    if process_set.process_set_id is None:
        refuse(process_set)
    if gradient_predivide_factor != 1 and (op != Average or not gradient_predivide_factor > 0):
        raise ValueError("gradient_predivide_factor must be positive, and needs op=hvd.Average.")
    if isinstance(optimizer, torch.optim.SparseAdam) and op not in (Average, Sum):
        raise ValueError("sparse gradients can only be reduced with op=hvd.Average or op=hvd.Sum.")
    if is_distributed(vars(optimizer).get("_inner")):
        raise ValueError("LocalStepsOptimizer takes the place of DistributedOptimizer. Do not wrap it.")
    if num_groups:
        warnings.warn("num_groups= is deprecated; pass groups=.", DeprecationWarning, stacklevel=2)
    _check_groups(groups if groups is not None else num_groups or None)
    plain = optimizer._stepper.plain if isinstance(optimizer, _Distributed) else optimizer
    how = reduce_op(None, op, 1 / gradient_predivide_factor, gradient_predivide_factor)
    if compression is Compression.int8:
        int8.check(how)
    passes = _positive(backward_passes_per_step)
    options = Options(compression, passes, how, op, gradient_predivide_factor, sparse_as_dense, process_set)
    return _wrap(_Stepper(plain, _names(plain, named_parameters), options))
