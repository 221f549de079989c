"""An affine flow, a linear ODE and a linear DAE, each with its closed-form solution."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ..solvers.checks import check_counts, check_number
from .exact import Sampler


@dataclass(frozen=True)
class SILVAAffineHomotopyBatch:
    """Conditions and their equilibria: target = contraction·target + condition.

    Attributes:
        condition: Shape (samples, dimension).
        target: Shape (samples, dimension).
        contraction: The map's slope.

    Examples:
        >>> data = make_affine_homotopy_dataset()
        >>> bool(data.fixed_point_residual().abs().max() < 1e-4)
        True
    """

    condition: Tensor
    target: Tensor
    contraction: float

    def fixed_point_residual(self, candidate: Tensor | None = None) -> Tensor:
        """contraction·z + condition − z, for `candidate` or else the target."""
        z = self.target if candidate is None else candidate
        return self.contraction * z + self.condition - z


def make_affine_homotopy_dataset(
    *,
    samples: int = 32,
    dimension: int = 2,
    contraction: float = 0.5,
    seed: int = 0,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str | None = None,
) -> SILVAAffineHomotopyBatch:
    """Gaussian conditions, and the equilibria of z = contraction·z + condition.

    Args:
        samples: The number of samples.
        dimension: The size of each condition.
        contraction: The map's slope, in (−1, 1).
        seed: Fixes the draws. The global random state is not touched.
        dtype: Of the returned values.
        device: Of the returned tensors.

    Returns:
        A `SILVAAffineHomotopyBatch`.

    Raises:
        ValueError: An argument is out of range.

    Examples:
        >>> make_affine_homotopy_dataset(samples=4, dimension=3).target.shape
        torch.Size([4, 3])
    """
    check_counts(samples=samples, dimension=dimension)
    check_number("contraction", contraction, -1, 1, closed="neither")
    condition = Sampler(seed).normal(samples, dimension).to(device, dtype)
    return SILVAAffineHomotopyBatch(condition, condition / (1 - contraction), contraction)


@dataclass(frozen=True)
class SILVALinearIVPBatch:
    """The solution of ẏ = rate·y.

    Attributes:
        times: Shape (points, 1).
        target: Shape (points, dimensions): y at those times.
        initial_state: Shape (1, dimensions): y at time 0.
        rate: The growth rate.
    """

    times: Tensor
    target: Tensor
    initial_state: Tensor
    rate: float

    def dynamics(self, times: Tensor, state: Tensor) -> Tensor:
        """ẏ."""
        return self.rate * state

    def equation_residual(self) -> Tensor:
        """The closed form's derivative, less the dynamics at the target."""
        derivative = self.rate * self.initial_state * (self.rate * self.times).exp()
        return derivative - self.dynamics(self.times, self.target)


def make_linear_ivp_dataset(
    *,
    points: int = 21,
    dimensions: int = 1,
    final_time: float = 2.0,
    rate: float = -0.5,
    dtype: torch.dtype = torch.float32,
) -> SILVALinearIVPBatch:
    """The initial value problem ẏ = rate·y, with its exact solution.

    The result has `times` of shape (points, 1), `target` of shape (points, dimensions), `initial_state`,
    `dynamics(times, y)` and `equation_residual()`.

    Args:
        points: The number of evenly spaced times, from 0.
        dimensions: Components of y. They start at values from 0.5 to 1.
        final_time: The last time.
        rate: The growth rate.
        dtype: Of the returned values.

    Returns:
        A `SILVALinearIVPBatch`.

    Raises:
        ValueError: An argument is out of range.

    Examples:
        >>> make_linear_ivp_dataset(points=5, dimensions=2).target.shape
        torch.Size([5, 2])
    """
    check_counts(points=points, dimensions=dimensions)
    check_number("final_time", final_time)
    check_number("rate", rate, -math.inf)
    times = torch.linspace(0, final_time, points, dtype=torch.float64)[:, None]
    start = torch.linspace(0.5, 1.0, dimensions, dtype=torch.float64)[None]
    return SILVALinearIVPBatch(
        times.to(dtype), (start * (rate * times).exp()).to(dtype), start.to(dtype), rate
    )


@dataclass(frozen=True)
class SILVALinearDAEBatch:
    """The solution of ẏ = z − y with 0 = z − y/2.

    Attributes:
        times: Shape (steps + 1, 1).
        differential: Shape (steps + 1, dimensions): y.
        algebraic: Shape (steps + 1, dimensions): z.
        step_size: The interval between times.
    """

    times: Tensor
    differential: Tensor
    algebraic: Tensor
    step_size: float

    def dynamics(self, differential: Tensor, algebraic: Tensor) -> Tensor:
        """ẏ = z − y."""
        return algebraic - differential

    def constraint(self, differential: Tensor, algebraic: Tensor) -> Tensor:
        """z − y/2, which is zero on a solution."""
        return algebraic - differential / 2

    def constraint_residual(self) -> Tensor:
        """The constraint at the stored solution."""
        return self.constraint(self.differential, self.algebraic)


def make_linear_dae_dataset(
    *, steps: int = 10, dimensions: int = 1, step_size: float = 0.1, dtype: torch.dtype = torch.float32
) -> SILVALinearDAEBatch:
    """The differential-algebraic equation ẏ = z − y, 0 = z − y/2, with its exact solution.

    The result has `times`, `differential` and `algebraic`, each with `steps` + 1 rows, and `dynamics(y,
    z)`, `constraint(y, z)` and `constraint_residual()`.

    Args:
        steps: The number of time steps.
        dimensions: Components of y, and of z.
        step_size: The interval between times.
        dtype: Of the returned values.

    Returns:
        A `SILVALinearDAEBatch`.

    Raises:
        ValueError: An argument is out of range.

    Examples:
        >>> data = make_linear_dae_dataset(steps=4)
        >>> bool(data.constraint_residual().abs().max() < 1e-6)
        True
    """
    check_counts(steps=steps)
    check_number("step_size", step_size)
    decay = make_linear_ivp_dataset(
        points=steps + 1, dimensions=dimensions, final_time=steps * step_size, dtype=dtype
    )
    return SILVALinearDAEBatch(decay.times, decay.target, decay.target / 2, step_size)
