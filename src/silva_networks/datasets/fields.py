"""Steady partial differential equations with exact discrete solutions, on any grid.

Fields are shaped (samples, channels, height, width). Each batch's `equation_residual` says whether
a field obeys the equation, which a solver's fixed-point residual does not.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ..solvers.checks import check_counts, check_number, check_shape
from .exact import Sampler

Device = torch.device | str | None


def _grid(height: Tensor, width: Tensor) -> Tensor:
    return torch.stack(torch.meshgrid(height, width, indexing="ij"), -1)


def _periodic_points(size: int) -> Tensor:
    return torch.arange(size, dtype=torch.float64) / size


def _candidate(candidate: Tensor | None, target: Tensor) -> Tensor:
    if candidate is None:
        return target
    check_shape("candidate", candidate, *target.shape)
    return candidate


def _in_float64(field: Tensor) -> Tensor:
    """Spectral derivatives magnify rounding. MPS has no float64, so its fields go to the CPU."""
    return (field.cpu() if field.is_mps else field).double()


def _wavenumbers(like: Tensor) -> tuple[Tensor, Tensor]:
    """The whole-number frequencies of `fft2(like)`, along the height and the width."""
    down, across = (
        torch.fft.fftfreq(n, 1 / n, dtype=like.dtype, device=like.device) for n in like.shape[-2:]
    )
    return down.round()[:, None], across.round()[None]


def _filtered(field: Tensor, multiplier: Tensor) -> Tensor:
    return torch.fft.ifft2(torch.fft.fft2(field) * multiplier).real


def random_periodic_field(draw: Sampler, samples: int, height: int, width: int, modes: int) -> Tensor:
    """Smooth zero-mean fields of unit expected variance, with frequencies up to `modes` along each
    axis. The draws do not depend on the grid, so a seed gives the same functions on every grid."""
    band = torch.arange(-modes, modes + 1, dtype=torch.float64)
    amplitude = 1 / (1 + band[:, None] ** 2 + band**2)
    amplitude[modes, modes] = 0
    coefficients = torch.view_as_complex(draw.normal(samples, 1, len(band), len(band), 2))
    down, across = (torch.exp(2j * math.pi * _periodic_points(n)[:, None] * band) for n in (height, width))
    return (down @ (coefficients * amplitude / amplitude.norm()) @ across.T).real


@dataclass(frozen=True)
class SILVAPeriodicEllipticBatch:
    """Solutions of (−Δ + mass) target = forcing on the periodic unit square.

    Attributes:
        forcing: Shape (samples, 1, height, width).
        target: Shape (samples, 1, height, width).
        coordinates: Shape (height, width, 2): each grid point's position.
        mass: The equation's coefficient.
        modes: The forcings' highest frequency.

    Examples:
        >>> data = make_periodic_elliptic_dataset(samples=2)
        >>> bool(data.equation_residual().abs().max() < 1e-3)
        True
    """

    forcing: Tensor
    target: Tensor
    coordinates: Tensor
    mass: float
    modes: int

    def equation_residual(self, candidate: Tensor | None = None) -> Tensor:
        """(−Δ + mass)u − forcing at each point, with spectral derivatives."""
        u = _candidate(candidate, self.target)
        precise = _in_float64(u)
        return (_filtered(precise, _elliptic_symbol(precise, self.mass)) - _in_float64(self.forcing)).to(u)


def _elliptic_symbol(like: Tensor, mass: float) -> Tensor:
    down, across = _wavenumbers(like)
    return 4 * math.pi**2 * (down**2 + across**2) + mass


def make_periodic_elliptic_dataset(
    *,
    samples: int = 12,
    height: int = 16,
    width: int = 16,
    modes: int = 3,
    mass: float = 1.0,
    seed: int = 0,
    dtype: torch.dtype = torch.float32,
    device: Device = None,
) -> SILVAPeriodicEllipticBatch:
    """Smooth random forcings, and the solutions of (−Δ + mass)u = forcing on the periodic unit square.

    A seed gives the same functions on every grid that has more than 2·modes points along each axis.

    Args:
        samples: The number of samples.
        height: Grid points along the first axis.
        width: Grid points along the second axis.
        modes: The highest frequency along each axis.
        mass: The equation's coefficient, which is positive.
        seed: Fixes the draws. The global random state is not touched.
        dtype: Of the returned values.
        device: Of the returned tensors.

    Returns:
        A `SILVAPeriodicEllipticBatch`.

    Raises:
        ValueError: An argument is out of range.

    Examples:
        >>> make_periodic_elliptic_dataset(samples=2, height=8, width=12).target.shape
        torch.Size([2, 1, 8, 12])
    """
    check_counts(samples=samples, height=height, width=width, modes=modes)
    check_number("mass", mass)
    forcing = random_periodic_field(Sampler(seed), samples, height, width, modes)
    target = _filtered(forcing, 1 / _elliptic_symbol(forcing, mass))
    fields = (forcing, target, _grid(_periodic_points(height), _periodic_points(width)))
    forcing, target, coordinates = (field.to(device, dtype).contiguous() for field in fields)
    return SILVAPeriodicEllipticBatch(forcing, target, coordinates, mass, modes)


@dataclass(frozen=True)
class SILVADarcyBatch:
    """Solutions of −∇·(coefficient ∇target) = 1 on the unit square.

    The grid includes the boundary, where the target is 0.

    Attributes:
        coefficient: Shape (samples, 1, height, width): the permeability.
        target: Shape (samples, 1, height, width): the pressure.
        coordinates: Shape (height, width, 2): each grid point's position.

    Examples:
        >>> data = make_darcy_dataset(samples=2)
        >>> bool(data.equation_residual().abs().max() < 1e-3)
        True
    """

    coefficient: Tensor
    target: Tensor
    coordinates: Tensor

    def equation_residual(self, candidate: Tensor | None = None) -> Tensor:
        """−∇·(a∇u) − 1 by five-point differences inside, and u itself on the boundary."""
        u = _candidate(candidate, self.target)
        down, across = _conductances(self.coefficient)
        outflow = (down * u[..., 1:-1].diff(dim=-2)).diff(dim=-2) + (across * u[..., 1:-1, :].diff()).diff()
        residual = u.clone()
        residual[..., 1:-1, 1:-1] = -outflow - 1
        return residual


def _conductances(a: Tensor) -> tuple[Tensor, Tensor]:
    """½(a_p + a_q)/h² on the edges that touch an inner point, down and across."""
    height, width = a.shape[-2:]
    down = (a[..., 1:, 1:-1] + a[..., :-1, 1:-1]) * (height - 1) ** 2 / 2
    return down, (a[..., 1:-1, 1:] + a[..., 1:-1, :-1]) * (width - 1) ** 2 / 2


def _solve_darcy(a: Tensor) -> Tensor:
    """Block elimination of one field's five-point system, a row of the grid at a time."""
    down, across = _conductances(a)
    inverses = list[Tensor]()
    partial = list[Tensor]()
    for above, below, sides in zip(down[:-1], down[1:], across, strict=True):
        matrix = (above + below + sides[:-1] + sides[1:]).diag() - sides[1:-1].diag(1) - sides[1:-1].diag(-1)
        load = torch.ones_like(above)
        if inverses:
            matrix = matrix - above[:, None] * inverses[-1] * above
            load = load + above * partial[-1]
        inverses.append(torch.cholesky_inverse(torch.linalg.cholesky(matrix)))
        partial.append(inverses[-1] @ load)
    u = torch.zeros_like(a)
    for row in reversed(range(len(inverses))):
        u[row + 1, 1:-1] = partial[row] + inverses[row] @ (down[row + 1] * u[row + 2, 1:-1])
    return u


def make_darcy_dataset(
    *,
    samples: int = 12,
    height: int = 16,
    width: int = 16,
    modes: int = 64,
    low: float = 3.0,
    high: float = 12.0,
    seed: int = 0,
    dtype: torch.dtype = torch.float32,
    device: Device = None,
) -> SILVADarcyBatch:
    """Darcy flow through two materials, solved exactly on the five-point stencil.

    The coefficient is `high` where a Gaussian field of covariance (−Δ + 9)⁻² is not negative, and `low`
    elsewhere. A seed gives the same field on every grid.

    Args:
        samples: The number of samples.
        height: Grid points along the first axis.
        width: Grid points along the second axis.
        modes: Cosines along each axis in the Gaussian field.
        low: One material's permeability.
        high: The other's.
        seed: Fixes the draws. The global random state is not touched.
        dtype: Of the returned values.
        device: Of the returned tensors.

    Returns:
        A `SILVADarcyBatch`.

    Raises:
        ValueError: An argument is out of range.

    Examples:
        >>> make_darcy_dataset(samples=2).coefficient.unique()
        tensor([ 3., 12.])
    """
    check_counts(samples=samples)
    check_counts(3, height=height, width=width)
    check_counts(2, modes=modes)
    check_number("low", low)
    check_number("high", high)
    band = torch.arange(modes, dtype=torch.float64)
    amplitude = 1 / (math.pi**2 * (band[:, None] ** 2 + band**2) + 9)
    amplitude[0, 0] = 0
    lines = [torch.linspace(0, 1, size, dtype=torch.float64) for size in (height, width)]
    down, across = (torch.cos(math.pi * line[:, None] * band) * (1 + band.sign()).sqrt() for line in lines)
    gaussian = down @ (amplitude * Sampler(seed).normal(samples, modes, modes)) @ across.T
    coefficient = torch.full_like(gaussian, low).masked_fill(gaussian >= 0, high)
    target = torch.stack([_solve_darcy(a) for a in coefficient])
    fields = (coefficient[:, None], target[:, None], _grid(*lines))
    return SILVADarcyBatch(*(field.to(device, dtype) for field in fields))


@dataclass(frozen=True)
class SILVANavierStokesBatch:
    """Solutions of u·∇ω − viscosity·Δω = curl(forcing) on the 2π-periodic square.

    x runs along the height and y along the width.

    Attributes:
        forcing: Shape (samples, 2, height, width): the force's x and y components.
        target: Shape (samples, 1, height, width): the vorticity ω.
        coordinates: Shape (height, width, 2): each grid point's position.
        viscosity: The kinematic viscosity.

    Examples:
        >>> data = make_navier_stokes_dataset(samples=2)
        >>> bool(data.equation_residual().abs().max() < 1e-3)
        True
    """

    forcing: Tensor
    target: Tensor
    coordinates: Tensor
    viscosity: float

    def equation_residual(self, candidate: Tensor | None = None) -> Tensor:
        """u·∇ω − νΔω − curl(forcing) at each point, with spectral derivatives."""
        vorticity = _candidate(candidate, self.target)
        force = _in_float64(self.forcing)
        kx, ky = _wavenumbers(force)
        curl = _filtered(force[:, 1:], 1j * kx) - _filtered(force[:, :1], 1j * ky)
        return (_transport(_in_float64(vorticity), self.viscosity) - curl).to(vorticity)


def _uncurl(vorticity: Tensor) -> Tensor:
    """The divergence-free field (∂ψ/∂y, −∂ψ/∂x) with −Δψ = vorticity."""
    kx, ky = _wavenumbers(vorticity)
    square = (kx**2 + ky**2).clamp_min(1)
    return torch.cat((_filtered(vorticity, 1j * ky / square), _filtered(vorticity, -1j * kx / square)), 1)


def _transport(vorticity: Tensor, viscosity: float) -> Tensor:
    kx, ky = _wavenumbers(vorticity)
    gradient = torch.cat((_filtered(vorticity, 1j * kx), _filtered(vorticity, 1j * ky)), 1)
    advection = (_uncurl(vorticity) * gradient).sum(1, keepdim=True)
    return advection + viscosity * _filtered(vorticity, kx**2 + ky**2)


def make_navier_stokes_dataset(
    *,
    samples: int = 12,
    height: int = 16,
    width: int = 16,
    modes: int = 3,
    viscosity: float = 0.01,
    seed: int = 0,
    dtype: torch.dtype = torch.float32,
    device: Device = None,
) -> SILVANavierStokesBatch:
    """Smooth random vorticities, and the forces that hold them steady.

    A seed gives the same functions on every grid.

    Args:
        samples: The number of samples.
        height: Grid points along the first axis.
        width: Grid points along the second axis.
        modes: The vorticities' highest frequency along each axis.
        viscosity: The kinematic viscosity, which is positive.
        seed: Fixes the draws. The global random state is not touched.
        dtype: Of the returned values.
        device: Of the returned tensors.

    Returns:
        A `SILVANavierStokesBatch`.

    Raises:
        ValueError: An argument is out of range, or the grid has no more than 4·modes points along an
            axis.

    Examples:
        >>> make_navier_stokes_dataset(samples=2).forcing.shape
        torch.Size([2, 2, 16, 16])
    """
    check_counts(samples=samples, height=height, width=width, modes=modes)
    check_number("viscosity", viscosity)
    if min(height, width) <= 4 * modes:
        raise ValueError(
            f"Advection doubles the frequencies, so height and width must exceed 4·modes = {4 * modes}; "
            f"got {height} and {width}. Use a finer grid or fewer modes."
        )
    vorticity = random_periodic_field(Sampler(seed), samples, height, width, modes)
    coordinates = 2 * math.pi * _grid(_periodic_points(height), _periodic_points(width))
    fields = (_uncurl(_transport(vorticity, viscosity)), vorticity, coordinates)
    forcing, target, coordinates = (field.to(device, dtype).contiguous() for field in fields)
    return SILVANavierStokesBatch(forcing, target, coordinates, viscosity)
