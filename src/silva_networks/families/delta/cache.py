"""A linear layer's output, kept up to date from the changes in its input (Wang et al., 2024)."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..._torch.kernels import product
from ...operators.layer import CONVOLUTIONS, is_plain
from ...solvers.checks import check_number, check_shape

_DENSE = 0.7  # Beyond this share of the work, picking it out does not pay.
_READ = 6  # Fetching a weight from memory costs about this many multiplications by it.
_REFRESH = 128  # Updates after which the output is recomputed, so that rounding cannot build up.


@dataclass(frozen=True)
class SILVADeltaOperatorStats:
    """How many elements of one call's input had moved by more than the threshold."""

    active_elements: int
    total_elements: int
    active_fraction: float


class DeltaCache:
    """operator(sent), where an element of `sent` takes its input's value whenever that is more than
    `threshold` away. Small changes therefore add up until they count. For use without autograd.

    A plain Linear or ungrouped convolution is updated from just what changed, where that is the
    cheaper way. Any other module is called on `sent`, unless nothing changed.
    """

    def __init__(self, operator: nn.Module, threshold: float) -> None:
        self.operator: Any = operator
        self.threshold = threshold
        self.stats: list[SILVADeltaOperatorStats] = []
        self._updates = 0

    def __call__(self, values: Tensor) -> Tensor:
        """The cached output itself, which the next call may overwrite."""
        if not self.stats:
            return self.restart(values)
        change = F.hardshrink(values - self.sent, self.threshold).contiguous()
        active = change.sign().abs_()
        if not math.isfinite(change.sum()):  # No later update would take a NaN out again.
            return self.restart(values)
        exact = torch.float32 if active.numel() < 2**24 else torch.int64  # Floats are summed faster.
        self._record(count := int(active.sum(dtype=exact)))
        if count == 0:
            return self.output
        self.sent.lerp_(values, active)
        self._updates += 1
        if self._updates > _REFRESH or self.output.element_size() < 4 or not self._update(change, active):
            self._recompute()
        return self.output

    def _record(self, active: int) -> None:
        total = self.sent.numel()
        self.stats.append(SILVADeltaOperatorStats(active, total, active / max(total, 1)))

    def restart(self, values: Tensor) -> Tensor:
        """Send every element, and drop all that was derived from the weights."""
        vars(self).pop("_columns", None)
        self.sent = values.clone(memory_format=torch.contiguous_format)
        self._record(values.numel())
        self._recompute()
        return self.output

    def _recompute(self) -> None:
        layer, sent = self.operator, self.sent
        plain = is_plain(layer, nn.Linear)
        self.output: Tensor = product(sent, layer.weight.T, layer.bias) if plain else layer(sent)
        self._updates = 0

    def _update(self, change: Tensor, active: Tensor) -> bool:
        """Add the change's product to the output, or say that recomputing it costs less."""
        operator = self.operator
        if self.stats[-1].active_fraction > _DENSE:
            return False
        if is_plain(operator, nn.Linear):
            return self._update_linear(*map(self._batched, (change, active, self.output)))
        if any(is_plain(operator, kind) for kind in CONVOLUTIONS) and operator.groups == 1:
            return self._update_convolution(*map(self._batched, (change, active, self.output)))
        return False

    def _batched(self, values: Tensor) -> Tensor:
        """A view with one leading axis, then the channels."""
        return values.view(-1, *values.shape[1 - self.operator.weight.ndim :])

    @cached_property
    def _columns(self) -> Tensor:
        """The weight's columns, each contiguous."""
        return self.operator.weight.T.contiguous()

    def _update_linear(self, change: Tensor, active: Tensor, output: Tensor) -> bool:
        channels, (rows, width) = active.sum(0).nonzero()[:, 0], change.shape
        by_element = self.stats[-1].active_elements * _READ
        by_channel = len(channels) * (rows + 3 * _READ)
        if min(by_element, by_channel) > width * (rows + _READ):
            return False
        if by_channel < by_element:
            output.addmm_(change.index_select(1, channels), self._columns.index_select(0, channels))
            return True
        places, counts = active.view(-1).nonzero()[:, 0], active.sum(1).long()
        starts, amounts = counts.cumsum(0) - counts, change.view(-1)[places]
        output += F.embedding_bag(
            places % width, self._columns, starts, mode="sum", per_sample_weights=amounts
        )
        return True

    def _update_convolution(self, change: Tensor, active: Tensor, output: Tensor) -> bool:
        moved = active.flatten(2).sum(2)
        rows, channels = (moved.sum(axis).nonzero()[:, 0] for axis in (1, 0))
        if len(rows) * len(channels) > _DENSE * moved.numel():
            return False
        change, weight = change[rows[:, None], channels], self.operator.weight.index_select(1, channels)
        output.index_add_(0, rows, self.operator._conv_forward(change, weight, None))
        return True


class SILVADeltaOperator(nn.Module):
    """Applies `operator` to a run of slowly changing inputs, and skips what has hardly changed.

    The output is that of an input within `threshold` of the latest one in every element, however
    long the run. Work is saved only without autograd; with it, gradients are the full operator's.
    """

    def __init__(self, operator: nn.Module, *, threshold: float = 0.0) -> None:
        super().__init__()
        if not isinstance(operator, nn.Module):
            raise TypeError(f"operator must be a module, such as nn.Linear; got {type(operator).__name__}.")
        check_number("threshold", threshold, closed="low")
        self.operator, self.threshold = operator, threshold
        self.reset()

    def reset(self) -> None:
        """Forget the cache and the statistics. Call it before an unrelated run, and after changing
        weights in a way that autograd does not see: through `.data`, or by a fused optimiser."""
        self._cache: DeltaCache | None = None
        self._stamp: object = None  # The weights and the autograd mode that the cache holds for.

    @property
    def stats(self) -> tuple[SILVADeltaOperatorStats, ...]:
        """One record for each call since `reset`."""
        return tuple(self._cache.stats) if self._cache else ()

    def full(self, values: Tensor) -> Tensor:
        """The operator's own output. The cache is neither read nor changed."""
        return self.operator(values)

    def forward(self, values: Tensor) -> Tensor:
        cache = self._cache or DeltaCache(self.operator, self.threshold)
        if cache.stats:
            check_shape("Until reset() is called, values", values, *cache.sent.shape)
        cache.threshold = self.threshold
        weights = [(p.data_ptr(), 0 if p.is_inference() else p._version) for p in self.parameters()]
        stamp = (id(self.operator), weights, torch.is_grad_enabled(), torch.is_inference_mode_enabled())
        with torch.no_grad():
            output = cache(values) if stamp == self._stamp else cache.restart(values)
        self._cache, self._stamp = cache, stamp
        if torch.is_grad_enabled():
            return self.full(cache.sent + (values - values.detach()))
        return output.clone()
