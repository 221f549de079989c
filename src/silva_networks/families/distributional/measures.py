"""Discrepancies between sets of particles.

With the two sets joined, and weights +1/N on one and −1/M on the other, both discrepancies are
wᵀKw: the Gaussian kernel gives the squared MMD and minus the distance the energy distance.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from ..._torch.modes import full_precision, uncompiled
from ...operators.gate import fast_paths_allowed
from ...operators.linear import at_least_float32
from ...operators.stepping import any_of
from ...solvers.checks import check_choice, check_counts, check_number, check_shape

_PAIRS_IN_CACHE = 1 << 17
_PAIRS_ON_ACCELERATOR = 1 << 24
_FEWEST_ROWS = 32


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
        """Each sample's wᵀKw and its gradient to the points, both differentiable. The weights are a
        column. Except under a transform, only one chunk of pairs is held at a time."""
        pairs = _PAIRS_IN_CACHE if points.is_cpu else _PAIRS_ON_ACCELERATOR
        chunk = self.chunk or max(_FEWEST_ROWS, pairs // max(1, weights.numel()))
        with full_precision(points.device):
            eager = fast_paths_allowed()
            differentiable = points.requires_grad or not eager
            if not differentiable and points.dtype == torch.float32 and not points.is_mps:
                values, gradient = self._by_products(points.double(), weights, chunk)
            else:
                by_rows = partial(self._by_differences, points, weights, differentiable)
                if points.requires_grad and chunk < points.shape[1] and eager:
                    by_rows = partial(checkpoint, by_rows, use_reentrant=False)
                chunks = map(by_rows, points.split(chunk, 1))
                values, gradient = (torch.cat(parts, 1) for parts in zip(*chunks, strict=True))
        return (weights * values).sum((1, 2)).to(points).relu(), (weights * gradient).to(points)

    def _by_differences(
        self, points: Tensor, weights: Tensor, differentiable: bool, rows: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Σⱼ wⱼ k(x, yⱼ) for each x of `rows`, and twice its gradient, 2 Σⱼ wⱼ cⱼ (yⱼ − x)."""
        if differentiable:  # cdist has no second derivative.
            squares = (rows[:, :, None] - points[:, None]).square().sum(3)
        else:
            squares = torch.cdist(rows, points, compute_mode="donot_use_mm_for_euclid_dist").square_()
        if self.name == "energy":
            coefficients = F.threshold(squares, 0, torch.inf).rsqrt()  # Zero at zero distance.
            values = -squares * coefficients
        else:
            values = torch.exp(squares / (-2 * self.bandwidth**2))
            coefficients = values / self.bandwidth**2
        return values @ weights, 2 * (coefficients @ (weights * points) - coefficients @ weights * rows)

    def _by_products(self, points: Tensor, weights: Tensor, chunk: int) -> tuple[Tensor, Tensor]:
        """The same for all points, each pair taken once, by ‖x − y‖² = (−2x, 1, ‖x‖²)·(y, ‖y‖², 1).
        That loses half the digits of a small distance, so it takes float32 points in float64."""
        norms = torch.linalg.vecdot(points, points)[..., None]
        ones = torch.ones_like(norms)
        rows = torch.cat((-2 * points, ones, norms), 2)
        columns = torch.cat((points, norms, ones), 2)
        weighted = weights * columns
        energy = self.name == "energy"
        if energy:  # Just above the product's rounding error, which keeps c finite at zero distance.
            columns[..., -2:-1].mul_(1 + 2e-15 * columns.shape[2]).add_(1e-100)
        else:
            columns /= -2 * self.bandwidth**2
        sums = _symmetric_product(rows, columns, torch.rsqrt_ if energy else torch.exp_, weighted, chunk)
        gradient = torch.addcmul(sums[..., :-2], sums[..., -1:], points, value=-1)
        if energy:  # ‖x − y‖ = c‖x − y‖².
            return -torch.linalg.vecdot(rows, sums)[..., None], 2 * gradient
        return sums[..., -1:], 2 / self.bandwidth**2 * gradient


def _symmetric_product(rows: Tensor, columns: Tensor, apply_: Any, weighted: Tensor, chunk: int) -> Tensor:
    """apply_(rows @ columnsᵀ) @ weighted, from the upper half of that symmetric matrix."""
    if chunk >= rows.shape[1]:
        return apply_(torch.bmm(rows, columns.mT)).bmm(weighted)
    sums = torch.zeros_like(weighted)
    columns = columns.mT.contiguous()
    weighted = weighted.mT.contiguous()
    for first in range(0, rows.shape[1], chunk):
        last = first + chunk
        block = apply_(torch.bmm(rows[:, first:last], columns[..., first:]))
        sums[:, first:last] += torch.bmm(weighted[..., first:], block.mT).mT
        sums[:, last:] += torch.bmm(weighted[..., first:last], block[..., chunk:]).mT
    return sums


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
        if particles.shape[1]:
            return particles, mask
    check_shape(f"{name}_mask", mask, *particles.shape[:2])
    if mask.dtype != torch.bool:
        raise TypeError(f"{name}_mask must be boolean, true at real particles; got {mask.dtype}.")
    if any_of(empty := ~mask.any(1)):
        samples = f" {empty.nonzero().flatten().tolist()[:8]}" if fast_paths_allowed() else ""
        raise ValueError(f"Every sample of {name} needs a particle; samples{samples} have none.")
    return particles.masked_fill(~mask[..., None], 0), mask


def signed_weights(left_mask: Tensor, right_mask: Tensor, dtype: torch.dtype) -> Tensor:
    """The column w: 1/N at each real particle on the left, and −1/M at each on the right."""
    left = left_mask[..., None].to(dtype)
    right = right_mask[..., None].to(dtype)
    return torch.cat((left / left.sum(1, keepdim=True), right / -right.sum(1, keepdim=True)), 1)


@uncompiled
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
    """The squared discrepancy between two sets of particles, as measures.

    It is zero for equal sets in any order, and has derivatives of every order.

    Args:
        left: (batch, N, features), or (N, features) for one set.
        right: (batch, M, features), or (M, features).
        kernel: `energy` for the energy distance, or `gaussian` for the biased squared MMD.
        bandwidth: The Gaussian kernel's standard deviation.
        left_mask: (batch, N), true at real particles. The padding may hold anything, even NaN.
        right_mask: (batch, M), likewise.
        pairwise_chunk_size: How many particles' pairs are held at once, forward and backward; by
            default what fits a processor's cache.
        reduction: `mean` or `sum` over the batch, or `none`.

    Returns:
        A scalar, or (batch,) with `reduction="none"`; in float32 at least.

    Raises:
        ValueError: A shape is wrong, or a set has no real particle.
        TypeError: A mask is not boolean.

    Examples:
        >>> distributional_discrepancy(torch.tensor([[0.0]]), torch.tensor([[3.0]]))
        tensor(6.)
    """
    check_choice("reduction", reduction, ("mean", "sum", "none"))
    if isinstance(left, Tensor) and left.ndim == 2:
        check_shape("right", right, "particles", left.shape[1])
        left = left[None]
        right = right[None]
        left_mask, right_mask = (mask if mask is None else mask[None] for mask in (left_mask, right_mask))
    check_shape("left", left, "batch", "particles", "features")
    check_shape("right", right, len(left), "particles", left.shape[2])
    left, left_mask = valid_particles("left", left, left_mask)
    right, right_mask = valid_particles("right", right, right_mask)
    points = at_least_float32(torch.cat((left, right), 1))
    weights = signed_weights(left_mask, right_mask, points.dtype)
    pairing = Kernel(kernel, bandwidth, pairwise_chunk_size)
    with full_precision(points.device):
        values = (
            _Energy.apply(points, weights, pairing)
            if fast_paths_allowed()
            else pairing.energy(points, weights)[0]
        )
    return values if reduction == "none" else getattr(values, reduction)()
