"""The multiscale transition: residual blocks at each resolution, then fusion across them."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..._torch.modes import is_transformed
from ...solvers.checks import check_choice, check_counts, check_number


def convolution(inputs: int, outputs: int, size: int, stride: int = 1, bias: bool = True) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, size, stride, padding=size // 2, bias=bias)


class _GroupNorm(nn.GroupNorm):
    """Without PyTorch's refusal of a group of one value, which it meets only in a batch of one."""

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
        self.norm1, self.norm2, self.out_norm = (_norm(c, groups, eps) for c in (inner, channels, channels))
        self.dropout = nn.Dropout2d(dropout)

    def forward(self, z: Tensor, injection: Tensor | None, update: Update) -> Tensor:
        return self.out_norm((update(self, z, injection) + z).relu_())

    def update(self, z: Tensor, injection: Tensor | None) -> Tensor:
        update = self.dropout(self.conv2(self.norm1(self.conv1(z)).relu_()))
        return self.norm2(update if injection is None else update + injection)


Update = Callable[[ResidualBlock, Tensor, Tensor | None], Tensor]


class MultiscaleTransition(nn.Module):
    """The map of Bai, Koltun and Kolter (2020), on states that halve in size from one to the next.

    Args:
        blocks_per_scale: Residual blocks; the first at each scale takes the injection.
        expansion: A block's inner channels, over its scale's.
        big_kernel_counts: How many of a block's two convolutions are 5 × 5 and not 3 × 3.
        groups: Normalisation groups, reduced where they do not divide the channels.
        dropout: The chance that a block's update loses a channel.
        interpolation: `nearest` or `bilinear`, for going up in resolution.
        norm_eps: Added to each variance. At 1 no normalisation magnifies its input, and a new model
            converges. At the usual 1e-5 they undo the smallness of weights, and it seldom does.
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
        bigs = _per_scale("big_kernel_counts", big_kernel_counts, len(channels), 0)
        check_number("big_kernel_counts", max(bigs), 0, 2, closed="both")
        check_counts(groups=groups)
        check_number("expansion", expansion)
        check_number("norm_eps", norm_eps)
        check_number("dropout", dropout, 0, 1, closed="low")
        check_choice("interpolation", interpolation, ("nearest", "bilinear"))
        self.interpolation = interpolation
        self.branches: Any = nn.ModuleList(
            nn.ModuleList(ResidualBlock(c, expansion, big, groups, norm_eps, dropout) for _ in range(depth))
            for c, depth, big in zip(channels, depths, bigs, strict=True)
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

    def forward(
        self, states: Sequence[Tensor], injections: Sequence[Tensor], update: Update = ResidualBlock.update
    ) -> tuple[Tensor, ...]:
        """`update` is called in place of each block's method of that name."""
        features = []
        for blocks, z, injection in zip(self.branches, states, injections, strict=True):
            if not is_transformed():  # Convolution and resizing are fastest with the channels last.
                z = z.contiguous(memory_format=torch.channels_last)
            for depth, block in enumerate(blocks):
                z = block(z, None if depth else injection, update)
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
    size, stride = (3, 2) if halvings > 0 else (1, 1)
    last = convolution(inputs, outputs, size, stride, bias=False)
    return nn.Sequential(*layers, last, _norm(outputs, groups, eps))
