"""Batch normalisation over the batches of all ranks."""

import torch
from torch import Tensor

from rondel.compat.autograd import BatchNorm
from rondel.torch import basics, ops
from rondel.torch.arguments import Sum

__all__ = ["SyncBatchNorm"]


class SyncBatchNorm(BatchNorm):
    """Gives what torch's batch norm gives on all ranks' batches together. Their sizes may differ."""

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats)

    def _check_input_dim(self, input: Tensor) -> None:
        if input.dim() < 2 or input.shape[1] != self.num_features:
            raise ValueError(
                f"expected input of shape (batch, {self.num_features}, ...), not {list(input.shape)}."
            )

    def forward(self, input: Tensor) -> Tensor:
        if (not self.training and self.running_mean is not None) or basics.size() == 1:
            return super().forward(input)
        self._check_input_dim(input)
        x = input.to(torch.promote_types(input.dtype, torch.float32))
        mean, variance, count = self._statistics(x)
        if self.training and self.track_running_stats:
            self._track(mean, variance * count / (count - 1))
        shape = (-1, *[1] * (x.dim() - 2))
        scale = torch.rsqrt(variance + self.eps).to(x.dtype)
        y = (x - mean.to(x.dtype).view(shape)) * (scale * self.weight if self.affine else scale).view(shape)
        return (y + self.bias.view(shape) if self.affine else y).to(input.dtype)

    def _statistics(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        dims, own = [0, *range(2, x.dim())], x.numel() // self.num_features
        variance, mean = torch.var_mean(x, dims, correction=0) if own else (x.sum(dims), x.sum(dims))
        mean = mean.double()  # or the mean of squares would swallow the variance
        moments = torch.stack([torch.ones_like(mean), mean, variance + mean.square()]) * own
        count, total, squares = ops.allreduce(moments, name="sync_batch_norm", op=Sum)
        if own < 2 and count[0] < 2:
            raise ValueError("batch norm needs more than one value per channel over all ranks.")
        return total / count, (squares / count - (total / count).square()).clamp(min=0), count

    @torch.no_grad()
    def _track(self, mean: Tensor, variance: Tensor) -> None:
        assert self.running_mean is not None and self.running_var is not None
        assert self.num_batches_tracked is not None
        self.num_batches_tracked += 1
        weight = 1 / float(self.num_batches_tracked) if self.momentum is None else self.momentum
        self.running_mean.lerp_(mean.to(self.running_mean.dtype), weight)
        self.running_var.lerp_(variance.to(self.running_var.dtype), weight)
