"""The multiscale transition: residual blocks at each resolution, then fusion across them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ...operators.gate import fast_paths_allowed
from ...solvers.checks import check_choice, check_counts, check_number


def convolution(inputs: int, outputs: int, size: int, stride: int = 1, bias: bool = True) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, size, stride, padding=size // 2, bias=bias)


class _GroupNorm(nn.GroupNorm):
    """Allows a group of one value, which `nn.GroupNorm` refuses when the batch has one image."""

    def forward(self, input: Tensor) -> Tensor:
        return torch.group_norm(input, self.num_groups, self.weight, self.bias, self.eps)


def _norm(channels: int, groups: int, eps: float) -> nn.GroupNorm:
    return _GroupNorm(math.gcd(groups, channels), channels, eps)


def _per_scale(name: str, value: Any, scales: int, minimum: int) -> tuple[int, ...]:
    values = tuple(value) if isinstance(value, Sequence) else (value,) * scales
    if len(values) != scales:
        raise ValueError(f"{name} must be one integer, or one for each of {scales} scales; got {value!r}.")
    for each in values:
        check_counts(minimum, **{name: each})
    return values


class ResidualBlock(nn.Module):
    """norm(relu(z + norm(conv(relu(norm(conv z))) + injection)))."""

    def __init__(
        self, channels: int, expansion: float, big_kernels: int, groups: int, eps: float, dropout: float
    ) -> None:
        super().__init__()
        inner = max(1, round(expansion * channels))
        self.conv1 = convolution(channels, inner, 5 if big_kernels > 0 else 3)
        self.conv2 = convolution(inner, channels, 5 if big_kernels > 1 else 3)
        self.norm1 = _norm(inner, groups, eps)
        self.norm2 = _norm(channels, groups, eps)
        self.out_norm = _norm(channels, groups, eps)
        self.dropout = nn.Dropout2d(dropout)

    def forward(self, z: Tensor, injection: Tensor | None) -> Tensor:
        update = self.dropout(self.conv2(self.norm1(self.conv1(z)).relu()))
        update = self.norm2(update if injection is None else update + injection)
        return self.out_norm((update + z).relu_())


class MultiscaleTransition(nn.Module):
    """The map of Bai, Koltun and Kolter (2020), on states that halve in size from one to the next.

    Args:
        channels: The width of each scale, the finest first.
        blocks_per_scale: Residual blocks; the first at each scale takes the injection.
        expansion: A block's inner channels, over its scale's.
        big_kernel_counts: How many of a block's two convolutions are 5 × 5 and not 3 × 3.
        groups: Normalisation groups, reduced where they do not divide the channels.
        dropout: The chance that a block's update loses a channel.
        interpolation: `nearest` or `bilinear`, for going up in resolution.
        norm_eps: Added to each variance. At 1 no normalisation magnifies its input, so a new model
            converges. The usual 1e-5 scales small weights back up, and then it seldom does.
    """

    def __init__(
        self,
        channels: Sequence[int],
        *,
        blocks_per_scale: int | Sequence[int] = 1,
        expansion: float = 5.0,
        big_kernel_counts: int | Sequence[int] = 0,
        groups: int = 4,
        dropout: float = 0.0,
        interpolation: str = "nearest",
        norm_eps: float = 1.0,
    ) -> None:
        super().__init__()
        depths = _per_scale("blocks_per_scale", blocks_per_scale, len(channels), 1)
        big_counts = _per_scale("big_kernel_counts", big_kernel_counts, len(channels), 0)
        check_number("big_kernel_counts", max(big_counts), 0, 2, closed="both")
        check_counts(groups=groups)
        check_number("expansion", expansion)
        check_number("norm_eps", norm_eps)
        check_number("dropout", dropout, 0, 1, closed="low")
        check_choice("interpolation", interpolation, ("nearest", "bilinear"))
        self.interpolation = interpolation
        self.branches: Any = nn.ModuleList(
            nn.ModuleList(ResidualBlock(c, expansion, big, groups, norm_eps, dropout) for _ in range(depth))
            for c, depth, big in zip(channels, depths, big_counts, strict=True)
        )
        self.projections = nn.ModuleDict(
            {
                f"{j}->{i}": _projection(channels[j], channels[i], i - j, groups, norm_eps)
                for i in range(len(channels))
                for j in range(len(channels))
                if i != j
            }
        )
        self.post_fuse = nn.ModuleList(
            nn.Sequential(
                nn.ReLU(), convolution(c, c, 1, bias=False), _norm(c, max(1, groups // 2), norm_eps)
            )
            for c in channels
        )

    def forward(self, states: Sequence[Tensor], injections: Sequence[Tensor]) -> tuple[Tensor, ...]:
        features = []
        for blocks, z, injection in zip(self.branches, states, injections, strict=True):
            if fast_paths_allowed():  # Convolution and resizing are fastest with the channels last.
                z = z.contiguous(memory_format=torch.channels_last)
            for depth, block in enumerate(blocks):
                z = block(z, None if depth else injection)
            features.append(z)
        return tuple(post(self._fuse(features, i)) for i, post in enumerate(self.post_fuse))

    def _fuse(self, features: list[Tensor], target: int) -> Tensor:
        total = features[target]
        for source, feature in enumerate(features):
            if source != target:
                moved = self.projections[f"{source}->{target}"](feature)
                if moved.shape[2:] != total.shape[2:]:
                    moved = F.interpolate(moved, total.shape[2:], mode=self.interpolation)
                total = total + moved
        return total


def _projection(inputs: int, outputs: int, halvings: int, groups: int, eps: float) -> nn.Sequential:
    """A strided convolution for each halving; on the way up, a 1 × 1 one."""
    layers: list[nn.Module] = []
    for _ in range(halvings - 1):
        layers += [convolution(inputs, inputs, 3, 2, bias=False), _norm(inputs, groups, eps), nn.ReLU()]
    if halvings > 0:
        last = convolution(inputs, outputs, 3, stride=2, bias=False)
    else:
        last = convolution(inputs, outputs, 1, bias=False)
    return nn.Sequential(*layers, last, _norm(outputs, groups, eps))
