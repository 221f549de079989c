"""A linear layer's output, kept up to date from the changes in its input (Wang et al., 2024)."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ...operators.gate import can_bypass
from ...operators.layer import CONVOLUTIONS
from ...solvers.checks import check_number, check_shape

_MOST_CHANGED = 0.3  # Beyond this share of the channels, picking them out does not pay.
_REFRESH = 128  # Updates after which the output is recomputed, so that rounding cannot build up.


@dataclass(frozen=True)
class SILVADeltaOperatorStats:
    """How much of one call's input had moved by more than the threshold.

    Attributes:
        active_elements: The elements that had moved.
        total_elements: All of them.
        active_fraction: The ratio of the two.

    Examples:
        >>> layer = SILVADeltaOperator(nn.Linear(4, 2))
        >>> _ = layer(torch.zeros(4)), layer(torch.tensor([0.0, 0.0, 0.0, 1.0]))
        >>> layer.stats[-1]
        SILVADeltaOperatorStats(active_elements=1, total_elements=4, active_fraction=0.25)
    """

    active_elements: int
    total_elements: int
    active_fraction: float


class DeltaCache:
    """Keeps `operator(sent)` up to date, without autograd.

    An element of `sent` takes its input's value whenever that is more than `threshold` away, so small
    changes add up until they count. A Linear or an ungrouped convolution is then applied to just the
    channels that changed, if they are few. Any other module is called on all of `sent`.
    """

    def __init__(self, operator: nn.Module, threshold: float) -> None:
        self.operator: Any = operator
        self.threshold = threshold
        self.stats: list[SILVADeltaOperatorStats] = []
        self.forget_weights()

    def forget_weights(self) -> None:
        """Drops all that was derived from the weights."""
        self._output: Tensor | None = None
        self._columns: Tensor | None = None
        self._updates = 0

    def send(self, values: Tensor) -> Tensor:
        """Updates `sent` and the statistics, and returns the change."""
        change = F.hardshrink(values - self.sent, self.threshold) if self.stats else values
        if self.stats and math.isfinite(change.sum()):
            moved = change.sign().abs_()  # As numbers, because Boolean kernels are several times slower.
            active = int(moved.sum(-1, dtype=torch.float32).long().sum())
            self.sent: Tensor = torch.lerp(self.sent.to(values.dtype), values, moved.to(values.dtype))
        else:  # Send everything: no later update would take a NaN out again.
            active = values.numel()
            self.sent = values.clone()
            self._output = None
        self.stats.append(SILVADeltaOperatorStats(active, values.numel(), active / max(values.numel(), 1)))
        return change

    def __call__(self, values: Tensor) -> Tensor:
        """The cached output itself, which the caller must not overwrite."""
        change = self.send(values)
        if not self._can_update(values):
            self._output = None
            return self.operator(self.sent)
        is_sparse = self.stats[-1].active_fraction <= _MOST_CHANGED
        if is_sparse and self._output is not None and self._updates < _REFRESH:
            axis = 1 - self.operator.weight.ndim  # That of the channels.
            channels = change.movedim(axis, -1).reshape(-1, change.shape[axis]).abs().sum(0).nonzero()[:, 0]
            if len(channels) <= _MOST_CHANGED * change.shape[axis]:
                if len(channels):
                    self._output = self._output + self._product(change.index_select(axis, channels), channels)
                    self._updates += 1
                return self._output
        self._updates = 0
        output = self._output = self.operator(self.sent)
        return output

    def _can_update(self, values: Tensor) -> bool:
        kind = type(self.operator)
        linear = kind in (nn.Linear, *CONVOLUTIONS) and getattr(self.operator, "groups", 1) == 1
        return linear and values.element_size() >= 4 and can_bypass(self.operator, kind)

    def _product(self, change: Tensor, channels: Tensor) -> Tensor:
        """The operator, without its bias, applied to a change in these input channels."""
        weight = self.operator.weight
        if weight.ndim > 2:
            weights = {"weight": weight.index_select(1, channels), "bias": None}
            return torch.func.functional_call(self.operator, weights, change)  # type: ignore[arg-type]
        if self._columns is None:
            self._columns = weight.T.contiguous()
        return change @ self._columns.index_select(0, channels)


class SILVADeltaOperator(nn.Module):
    """Applies `operator` to a run of slowly changing inputs, and skips what has hardly changed.

    The output is that of an input within `threshold` of the latest one in every element, however
    long the run, and always that of the present weights. Work is saved only without autograd; with
    it, gradients are the full operator's.

    Args:
        operator: Any module. Arithmetic is skipped for `nn.Linear` and ungrouped convolutions.
        threshold: An element's change up to this size is held back until it has grown.

    Raises:
        TypeError: `operator` is no module.
        ValueError: `threshold` is negative.

    Examples:
        >>> layer = SILVADeltaOperator(nn.Linear(4, 2), threshold=0.1)
        >>> x = torch.randn(3, 4)
        >>> torch.equal(layer(x), layer(x + 0.05))
        True
    """

    def __init__(self, operator: nn.Module, *, threshold: float = 0.0) -> None:
        super().__init__()
        if not isinstance(operator, nn.Module):
            raise TypeError(f"operator must be a module, such as nn.Linear; got {type(operator).__name__}.")
        check_number("threshold", threshold, closed="low")
        self.operator = operator
        self.threshold = threshold
        self.reset()

    def reset(self) -> None:
        """Forgets the cache and the statistics. Call it before an unrelated run."""
        self._cache: DeltaCache | None = None
        self._weights: list[Tensor] = []

    @property
    def stats(self) -> tuple[SILVADeltaOperatorStats, ...]:
        """One record for each call since `reset`."""
        return tuple(self._cache.stats) if self._cache else ()

    def full(self, values: Tensor) -> Tensor:
        """The operator's own output. The cache is neither read nor changed."""
        return self.operator(values)

    def forward(self, values: Tensor) -> Tensor:
        """The operator's output for `values`, with their small changes held back.

        Raises:
            ValueError: The shape is not that of the earlier calls since `reset`.
        """
        cache = self._cache = self._cache or DeltaCache(self.operator, self.threshold)
        if cache.stats:
            check_shape("Until reset() is called, values", values, *cache.sent.shape)
        cache.threshold = self.threshold
        if torch.is_grad_enabled():
            cache.forget_weights()
            cache.send(values.detach())
            return self.full(cache.sent + (values - values.detach()))
        # Only a comparison of values sees every change: `.data` and fused optimisers leave no other trace.
        weights: list[Tensor] = list(self.operator.parameters())
        if cache.operator is not self.operator or not _all_equal(weights, self._weights):
            cache.operator = self.operator
            cache.forget_weights()
            self._weights = [weight.clone() for weight in weights]
        return cache(values).clone()


def _all_equal(now: list[Tensor], before: list[Tensor]) -> bool:
    return len(now) == len(before) and all(
        (a.device, a.dtype) == (b.device, b.dtype) and a.equal(b) for a, b in zip(now, before, strict=True)
    )
