"""Leading eigenvalues of a Jacobian, and solves with I − J, from its products. A row is a sample."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from ..solvers.krylov import cycle_length, gmres_cycle
from ..solvers.products import Product

_LEADING = 6
_BASIS = 32
_POWER_STEPS = (16, 32, 64)  # Before each round of Arnoldi.
_SETTLED = 0.03
_SOLVE_TOL = 1e-3
_SOLVE_BUDGET = 256


def norms(rows: Tensor) -> Tensor:
    """Each row's length, even where its squares would leave the dtype's range."""
    scale = rows.abs().amax(1, keepdim=True).clamp_min(torch.finfo(rows.dtype).tiny)
    return (rows / scale).norm(dim=1) * scale[:, 0]


def normalized(rows: Tensor) -> Tensor:
    return rows / norms(rows).clamp_min(torch.finfo(rows.dtype).tiny)[:, None]


def noise_like(values: Tensor, seed: int = 0) -> Tensor:
    """Normal noise that leaves the global generator alone."""
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(values.shape, generator=generator, device="cpu").to(values)


def leading_eigenvalues(product: Product, like: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's eigenvalues of largest modulus, largest first, and whether the first has settled.

    A power iteration never settles on a rotation, and Arnoldi alone finds spurious large values in a
    far from normal matrix. Arnoldi from a vector that powers have filtered has neither fault.
    """
    if like.shape[1] <= _BASIS:
        values = _all_eigenvalues(product, like)
        return values[:, :_LEADING], torch.ones(len(like), dtype=torch.bool, device="cpu")
    start = noise_like(like)
    for steps in _POWER_STEPS:
        start = _power_steps(product, start, steps)
        hessenberg = _arnoldi(product, start, min(_BASIS, cycle_length(like)))
        values, settled = _ritz_values(hessenberg, torch.finfo(like.dtype).eps)
        if settled.all():
            break
    return values[:, :_LEADING], settled


def estimate_radius(product: Product, like: Tensor, steps: int) -> Tensor:
    """Each row's spectral radius, from at most `steps` products.

    Arnoldi's largest value is exact once a few eigenvalues stand out, but too small while many share the
    top, as in an orthogonal matrix. There the growth of a vector under the powers of J is the better guide.
    """
    if like.shape[1] <= steps:
        return _all_eigenvalues(product, like)[:, 0].abs()
    basis = min((steps + 1) // 2, cycle_length(like))
    start = _power_steps(product, noise_like(like), steps - basis)
    hessenberg = _arnoldi(product, start, basis)
    values, settled = _ritz_values(hessenberg, torch.finfo(like.dtype).eps)
    radius = values[:, 0].abs()
    return torch.where(settled, radius, torch.maximum(radius, _growth(hessenberg)))


def correction(product: Product, residual: Tensor) -> Tensor:
    """e = residual + product(e), to a few digits. It is infinite in a row that has no such e."""
    rhs = normalized(residual).nan_to_num(0, 0, 0)
    target = rhs.new_full((len(rhs),), _SOLVE_TOL)
    solution = torch.zeros_like(rhs)
    remainder = rhs
    budget = _SOLVE_BUDGET
    while budget > 0:
        move, taken = gmres_cycle(product, remainder, min(budget, cycle_length(rhs)), target)
        solution = solution + move
        budget -= taken
        before = remainder.norm(dim=1)
        remainder = rhs + product(solution) - solution
        after = remainder.norm(dim=1)
        if not ((after < 0.9 * before) & (after > 2 * target)).any():
            break
    unsolved = remainder.norm(dim=1, keepdim=True) > 0.5
    return solution.masked_fill(unsolved, math.inf) * norms(residual)[:, None]


def _all_eigenvalues(product: Product, like: Tensor) -> Tensor:
    units = torch.eye(like.shape[1], dtype=like.dtype, device=like.device)
    matrices = torch.stack([product(unit.repeat(len(like), 1)) for unit in units], 2).cpu().double()
    return _by_modulus(torch.linalg.eigvals(matrices.nan_to_num(0, 0, 0)), matrices)


def _by_modulus(values: Tensor, matrices: Tensor) -> Tensor:
    """The matrices' eigenvalues, largest first. They are NaN for a matrix that is not finite."""
    ordered = values.gather(1, values.abs().argsort(dim=1, descending=True, stable=True))
    return torch.where(matrices.flatten(1).isfinite().all(1, keepdim=True), ordered, math.nan)


def _power_steps(product: Product, start: Tensor, steps: int) -> Tensor:
    vector = normalized(start)
    for _ in range(steps):
        vector = normalized(product(vector))
    return vector


def _arnoldi(product: Product, start: Tensor, steps: int) -> Tensor:
    """The Hessenberg matrices, on the host, shaped (rows, steps + 1, steps)."""
    eps = torch.finfo(start.dtype).eps
    hessenberg = start.new_zeros(len(start), steps + 1, steps)
    basis = start.new_empty(steps + 1, *start.shape)
    basis[0] = start
    for k in range(1, steps + 1):
        known = basis[:k].transpose(0, 1)
        vector = product(basis[k - 1])[:, None]
        column = hessenberg[:, :k, k - 1]
        for _ in range(2):  # Gram-Schmidt needs a second pass to stay orthogonal in float32.
            overlap = vector @ known.mT
            vector = vector - overlap @ known
            column += overlap[:, 0]
        rest = norms(vector[:, 0])
        # Once a row's space is invariant it gets zero vectors, which add only zero eigenvalues.
        closed = rest <= 16 * eps * norms(column)
        hessenberg[:, k, k - 1] = rest.masked_fill(closed, 0)
        basis[k] = normalized(vector[:, 0]).masked_fill(closed[:, None], 0)
    return hessenberg.cpu().double()


def _ritz_values(hessenberg: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """Arnoldi's eigenvalues, and whether the largest has settled.

    A value θ with the vector y may be off by ‖Jy − θy‖ times its condition number.
    """
    finite = hessenberg.nan_to_num(0, 0, 0)
    values, vectors = torch.linalg.eig(finite[:, :-1])
    misfits = finite[:, -1, -1:] * vectors[:, -1].abs() + eps * finite.abs().amax((1, 2))[:, None]
    errors = misfits * torch.linalg.inv_ex(vectors).inverse.norm(dim=2)
    radius, largest = values.abs().max(1, keepdim=True)
    settled = (errors.gather(1, largest) <= _SETTLED * radius) | (radius == 0)
    return _by_modulus(values, hessenberg), settled[:, 0]


def _growth(hessenberg: Tensor) -> Tensor:
    """The mean factor by which each of Arnoldi's products would have stretched its start."""
    steps = hessenberg.shape[2]
    scale = norms(hessenberg.flatten(1))  # Keeps the power within range.
    square = torch.nn.functional.pad(hessenberg / scale[:, None, None], (0, 1))
    return scale * torch.linalg.matrix_power(square, steps)[:, :, 0].norm(dim=1) ** (1 / steps)
