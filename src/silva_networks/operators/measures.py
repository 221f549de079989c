"""Discrepancies between sets of particles.

With the two sets joined, and weights +1/N on one and −1/M on the other, both discrepancies are
wᵀKw: the Gaussian kernel gives the squared MMD and minus the distance the energy distance.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..solvers.checks import check_choice, check_counts, check_number, check_shape
from .linear import at_least_float32

_PAIRS_AT_ONCE = 1 << 22


@dataclass(frozen=True)
class Kernel:
    """`chunk` is how many particles are paired with all the others at a time."""

    name: str
    bandwidth: float
    chunk: int | None

    def __post_init__(self) -> None:
        check_choice("kernel", self.name, ("energy", "gaussian"))
        check_number("bandwidth", self.bandwidth)
        check_counts(pairwise_chunk_size=1 if self.chunk is None else self.chunk)

    def energy(self, points: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        """Each sample's wᵀKw and its gradient to the points. Without autograd, only one chunk of
        pairs is held at a time; with it, both are differentiable and all pairs are kept."""
        points = points - (weights.abs()[:, None] @ points).detach() / 2  # Centred, to lose fewer digits.
        chunk = self.chunk or max(1, _PAIRS_AT_ONCE // max(1, weights.numel()))
        total, gradients = weights.new_zeros(len(weights)), []
        for rows, shares in zip(points.split(chunk, 1), weights.split(chunk, 1), strict=True):
            values, pulls = self._pairs(rows, points)
            total = total + (shares[:, None] @ values @ weights[..., None]).flatten()
            pulls = pulls * weights[:, None]
            gradients.append(2 * shares[..., None] * (pulls @ points - pulls.sum(2, keepdim=True) * rows))
        return total.clamp_min(0), torch.cat(gradients, 1)

    def _pairs(self, rows: Tensor, points: Tensor) -> tuple[Tensor, Tensor]:
        """k(x, y), and the c for which its gradient to x is c·(y − x): zero at zero distance."""
        if points.requires_grad:  # cdist has no second derivative.
            squares = (rows[:, :, None] - points[:, None]).square().sum(3)
            distances = torch.where(squares > 0, squares, 1).sqrt() * (squares > 0)
        else:  # By a matrix product, a small distance would lose half its digits.
            distances = torch.cdist(rows, points, compute_mode="donot_use_mm_for_euclid_dist")
        if self.name == "energy":
            apart = distances > 0
            return -distances, apart / torch.where(apart, distances, 1)
        values = torch.exp((squares if points.requires_grad else distances**2) / (-2 * self.bandwidth**2))
        return values, values / self.bandwidth**2


class _Energy(torch.autograd.Function):
    """Keeps the gradient, which is the size of the points, in place of the pairs."""

    @staticmethod
    def forward(ctx: Any, points: Tensor, weights: Tensor, kernel: Kernel) -> Tensor:
        value, gradient = kernel.energy(points.detach(), weights)
        ctx.save_for_backward(points, weights, gradient)
        ctx.kernel = kernel
        return value

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        points, weights, gradient = ctx.saved_tensors
        if torch.is_grad_enabled():
            gradient = ctx.kernel.energy(points, weights)[1]
        return grad[:, None, None] * gradient, None, None


def valid_particles(name: str, particles: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
    """The particles with their padding zeroed, whatever it held, and the mask."""
    if mask is None:
        mask = particles.new_ones(particles.shape[:2], dtype=torch.bool)
    check_shape(f"{name}_mask", mask, *particles.shape[:2])
    if mask.dtype != torch.bool:
        raise TypeError(f"{name}_mask must be boolean, true at real particles; got {mask.dtype}.")
    if not (filled := mask.any(1)).all():
        empty = (~filled).nonzero().flatten().tolist()[:8]
        raise ValueError(f"Every sample of {name} needs a particle; samples {empty} have none.")
    return particles.masked_fill(~mask[..., None], 0), mask


def signed_weights(left_mask: Tensor, right_mask: Tensor, dtype: torch.dtype) -> Tensor:
    left, right = left_mask.to(dtype), right_mask.to(dtype)
    return torch.cat((left / left.sum(1, keepdim=True), right / -right.sum(1, keepdim=True)), 1)


def distributional_discrepancy(
    left: Tensor,
    right: Tensor,
    *,
    kernel: str = "energy",
    bandwidth: float = 1.0,
    left_mask: Tensor | None = None,
    right_mask: Tensor | None = None,
    pairwise_chunk_size: int | None = None,
    reduction: str = "mean",
) -> Tensor:
    """The energy distance, or the biased squared MMD of a Gaussian kernel, between sets shaped
    (batch, particles, features) or (particles, features). `reduction` is `mean`, `sum` or `none`.

    Memory is that of `pairwise_chunk_size` rows of pairs, forward and backward.
    """
    check_choice("reduction", reduction, ("mean", "sum", "none"))
    if isinstance(left, Tensor) and left.ndim == 2:
        check_shape("right", right, "particles", left.shape[1])
        left, right = left[None], right[None]
        left_mask, right_mask = (mask if mask is None else mask[None] for mask in (left_mask, right_mask))
    check_shape("left", left, "batch", "particles", "features")
    check_shape("right", right, len(left), "particles", left.shape[2])
    (left, left_mask), (right, right_mask) = (
        valid_particles("left", left, left_mask),
        valid_particles("right", right, right_mask),
    )
    points = at_least_float32(torch.cat((left, right), 1))
    with torch.autocast(points.device.type, enabled=False):
        weights = signed_weights(left_mask, right_mask, points.dtype)
        values = _Energy.apply(points, weights, Kernel(kernel, bandwidth, pairwise_chunk_size))
    return values if reduction == "none" else getattr(values, reduction)()
