"""Newton's step for a minimum, made to descend where the Hessian is not positive definite."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ..products import Product
from ..system import nan_if_refused
from .jacobians import Linearization, probes, ratio, reciprocal
from .kkt import times

_SWEEPS = 4


class Curvature(NamedTuple):
    """What the Hessian says about each row.

    Attributes:
        step: A descent direction, which is Newton's step near a minimum.
        slope: The objective's derivative along it.
        is_flat: Whether the curvature in some direction is not clearly positive.
        is_saddle: Whether it is clearly negative.
        flattest: Gives a direction of least curvature.
        rounding: Gives the rounding error of the objective's quadratic terms at a point.
    """

    step: Tensor
    slope: Tensor
    is_flat: Tensor
    is_saddle: Tensor
    flattest: Callable[[], Tensor]
    rounding: Product


def dense_curvature(
    equations: Product, here: Linearization, projection: Linearization | None, step: float, eps: float
) -> Curvature:
    """From the Hessian as a matrix. The `equations`, linearised `here`, are the gradient, or the normal map
    if there is a `projection`."""
    hessian = here.matrix
    gradient = here.value
    free = None
    if projection is not None:
        # A projection may mix stiff unknowns with soft ones, whose curvature float32 would then round away.
        free, hessian, gradient = projection.matrix.double(), hessian.double(), gradient.double()
        fixed = torch.eye(free.shape[1], dtype=free.dtype, device=free.device) - free
        # Moves that the projection ignores get a little curvature, so that rounding does not decide them.
        hessian = torch.baddbmm(free.mT @ hessian, fixed.mT, fixed, alpha=eps**0.5 / step)
        gradient = times(free.mT, gradient)
    hessian = ((hessian + hessian.mT) / 2).nan_to_num(0.0, 0.0, 0.0)
    absolute = hessian.abs()
    scale = reciprocal(absolute.diagonal(dim1=1, dim2=2).sqrt())
    for _ in range(_SWEEPS):
        scale = scale * reciprocal(scale * times(absolute, scale)).sqrt()
    scaled = hessian * scale[:, :, None] * scale[:, None]
    gradient = gradient.nan_to_num(0.0, 0.0, 0.0)
    factor, failed = torch.linalg.cholesky_ex(scaled)
    columns = torch.stack((-gradient * scale, probes(1, scale)[0].expand_as(scale)), 2)
    newton, flattest = torch.cholesky_solve(columns, factor).unbind(2)
    is_flat = (failed > 0) | ~(flattest.abs().amax(1) < eps**-0.5)
    is_saddle = torch.zeros_like(is_flat)
    if is_flat.any():
        rounding = _Rounding(equations, here, free, is_flat, eps)
        z = here.z[is_flat].to(scale.dtype)
        parts = _by_eigenvalues(scaled[is_flat], gradient[is_flat], scale[is_flat], z, rounding)
        newton[is_flat], flattest[is_flat], is_saddle[is_flat] = parts
    dtype = here.z.dtype
    return Curvature(
        (newton * scale).to(dtype),
        (newton * scale * gradient).sum(1).to(dtype),
        is_flat,
        is_saddle,
        lambda: (flattest * scale).to(dtype),
        lambda z: 8 * eps * (z.abs() * times(absolute.to(dtype), z.abs())).sum(1),
    )


class _Rounding(NamedTuple):
    """The errors of the curvatures and slopes along some directions, which are columns, in some `rows`."""

    equations: Product
    here: Linearization
    free: Tensor | None
    rows: Tensor
    eps: float

    def of_curvatures(self, directions: Tensor) -> Tensor:
        """The directions are unit vectors in the units that equilibrate the Hessian."""
        if self.free is None:
            return torch.full_like(directions[:, 0], 16 * self.eps)
        jacobian = self.here.matrix[self.rows].nan_to_num(0.0, 0.0, 0.0).abs().to(directions.dtype)
        terms = (self._moves(directions).abs() * (jacobian @ directions.abs())).sum(1)
        return 16 * (self.eps * terms + torch.finfo(terms.dtype).eps)

    def of_slopes(self, directions: Tensor) -> Tensor:
        """Measured, for directions without curvature. A bound would be far too high there, since most of a
        gradient's rounding, like that of z itself, lies where the Hessian acts."""
        z = self.here.z
        values = [nan_if_refused(self.equations, z + 64 * self.eps * probe * z) for probe in probes(4, z)]
        changes = (torch.stack(values, 1) - self.here.value[:, None])[self.rows].to(directions.dtype)
        return 4 * (changes @ self._moves(directions)).abs().amax((1, 2))[:, None]

    def _moves(self, directions: Tensor) -> Tensor:
        return directions if self.free is None else self.free[self.rows] @ directions


def _by_eigenvalues(
    scaled: Tensor, gradient: Tensor, scale: Tensor, z: Tensor, rounding: _Rounding
) -> tuple[Tensor, ...]:
    """The step by the eigenvalues' magnitudes, a flattest direction, and whether one is negative."""
    values, vectors = torch.linalg.eigh(scaled)
    slopes = times(vectors.mT, gradient * scale)
    eps = rounding.eps
    directions = vectors * scale[:, :, None]
    least = rounding.of_curvatures(directions)
    is_null = values.abs() <= least
    noise = 16 * eps * (z / scale).norm(dim=1, keepdim=True)
    if is_null.any():
        noise = noise.fmin(rounding.of_slopes(directions * is_null[:, None]))
    is_level = is_null & (slopes.abs() <= noise + 16 * eps * slopes.norm(dim=1, keepdim=True))
    # Where the curvature is negative its size says little, so every direction is damped by as much.
    curvatures = (values.abs() + (-values * ~is_null).amax(1, True).clamp_min(0)).clamp_min(least)
    newton = times(vectors, (-slopes / curvatures).masked_fill(is_level, 0))
    if is_level.any():  # As gradient descent would, the step keeps out of directions that change nothing.
        level = directions * is_level[:, None]
        newton = newton - times(level @ torch.linalg.pinv(level), newton * scale) / scale
    is_unlimited = (is_null & ~is_level).any(1, True)
    longest = 10 * z.abs().amax(1, True).clamp_min(1) / (newton * scale).abs().amax(1, True)
    newton = newton * torch.where(is_unlimited, longest.clamp_max(1), 1)
    is_saddle = values[:, 0] < -(eps**0.5)
    is_low = values <= torch.where(is_saddle, values[:, 0] / 2, eps**0.5)[:, None]
    return (
        newton,
        times(vectors, is_low * probes(1, z)[0] * torch.linspace(1, 0.5, z.shape[1]).to(z)),
        is_saddle,
    )


def krylov_curvature(here: Linearization, projection: Linearization | None, eps: float) -> Curvature:
    """From Hessian products, by conjugate gradients."""
    gradient = here.value if projection is None else projection.vjp(here.value)
    # The reduced Hessian DᵀJ is symmetric, so it is also JᵀD, which needs only backward passes.
    product = here.vjp if projection is None else lambda v: here.vjp(projection.vjp(v))
    random = probes(6, gradient).expand(-1, len(gradient), -1)
    scale = torch.ones_like(gradient)
    for _ in range(_SWEEPS):
        sums = torch.stack([product(scale * probe) for probe in random]).abs().mean(0)
        scale = scale * reciprocal(scale * sums).sqrt()
    # A projection that mixes unknowns is only undone by a scale that is the same for all.
    is_even = scale.amax(1, True) < 10 * scale.amin(1, True)
    scale = torch.where(is_even, scale.amin(1, True), scale)

    def solve(rhs: Tensor, tol: float) -> tuple[Tensor, Tensor, Tensor]:
        return _conjugate_gradients(lambda v: scale * product(scale * v), rhs, tol, eps)

    newton, bend, least = solve(-gradient * scale, 1e-3)
    if (ratio(newton * scale, eps ** (1 / 3) * here.z.abs().amax(1, True)) <= 1).any():
        # The gradient can be blind to the way off a saddle, but a random vector is not.
        _, bend, least = solve(random[0] if projection is None else projection.vjp(random[0]), 1e-4)
    return Curvature(
        newton * scale,
        (newton * scale * gradient).sum(1),
        least < eps**0.5,
        least < -(eps**0.5),
        lambda: bend * scale,
        lambda z: 8 * eps * (z / scale).square().sum(1),
    )


def _conjugate_gradients(
    product: Product, rhs: Tensor, tol: float, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the solution, the search direction of least curvature, and that curvature. A row stops at a
    direction that does not curve up, after one step along it."""
    size = rhs.abs().amax(1, True).clamp_min(torch.finfo(rhs.dtype).tiny)
    residual = direction = bend = rhs / size
    solution = torch.zeros_like(rhs)
    squares = residual.square().sum(1, True)
    target = tol**2 * squares
    least = torch.full_like(squares, torch.inf)
    is_open = squares > 0
    for _ in range(min(20_000, 20 + 4 * rhs.shape[1])):
        response = product(direction)
        norm = direction.square().sum(1, True)
        curvature = (direction * response).sum(1, True) / norm
        is_least = is_open & (curvature < least)
        bend = torch.where(is_least, direction, bend)
        least = torch.where(is_least, curvature, least)
        length = torch.where(is_open, squares / norm / curvature.abs().clamp_min(16 * eps), 0)
        solution = solution + length * direction
        residual = residual - length * response
        previous = squares
        squares = residual.square().sum(1, True)
        is_open = is_open & (curvature > 16 * eps) & (squares > target)
        if not is_open.any():
            break
        direction = torch.where(is_open, residual + squares / previous * direction, 0)
    return solution * size, bend, least[:, 0]
