"""(I − μP)⁻¹ for a sparse P and a different μ in each column, as a polynomial in P.

The gains μ ascend. They come from a matrix of unit Frobenius norm, so most are small, and their
columns leave the series after a few terms. Both series overwrite the values that they are given.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

Product = Callable[[Tensor], Tensor]

_LANES = 16  # A sparse product on fewer columns is hardly quicker.
_MOST_TERMS = 1000


def neumann_series(product: Product, radius: float, gains: Tensor, values: Tensor, tol: float) -> Tensor:
    """Σ μᵏPᵏ, for any P of that spectral `radius`."""
    rates = gains.double().cpu().numpy() * radius
    term = total = values
    for width in _widths(values, rates, rates, tol):
        if width < term.shape[1]:
            term, total, gains = term[:, -width:].contiguous(), total[:, -width:], gains[-width:]
        term = product(term).mul_(gains)
        total.add_(term)
    return values


def chebyshev_series(
    product: Product, low: float, high: float, gains: Tensor, values: Tensor, tol: float
) -> Tensor:
    """The same inverse in far fewer terms, for a symmetric P with its spectrum in [low, high].

    With t the image of P on [−1, 1], it is a multiple of 1 / (1 − at) = (1 + 2 Σ qᵏTₖ(t)) / √(1 − a²).
    Keeping T₂, T₃, T₆, T₇, … negated makes Tₖ₊₁ = 2tTₖ − Tₖ₋₁ one addition in place.
    """
    centre, half, mu = (high + low) / 2, (high - low) / 2, gains.double().cpu().numpy()
    a = mu * half / (1 - mu * centre)
    root = np.sqrt(1 - a * a)
    q = a / (1 + root)
    widths = _widths(values, a / root, q, tol)
    orders = np.arange(len(widths) + 1)[:, None]
    table = np.where(orders, 2, 1) * (-1) ** (orders // 2) * q**orders / (root * (1 - mu * centre))
    first, *coefficients = torch.from_numpy(table).to(values).unbind()
    result = total = values * first
    previous = term = values
    for k, (width, coefficient) in enumerate(zip(widths, coefficients, strict=True)):
        if width < term.shape[1]:
            previous, term = previous[:, -width:].contiguous(), term[:, -width:].contiguous()
            total = total[:, -width:]
        moved = product(term)
        if centre:
            moved.sub_(term, alpha=centre)
        previous, term = term, previous.add_(moved, alpha=(-1) ** k * 2 / half) if k else moved.div_(half)
        total.addcmul_(term, coefficient[-width:])
    return result


def term_count(rate: float, tol: float) -> float:
    """Roughly the terms of a Chebyshev series in which μ times the radius is `rate`."""
    return math.log(tol) / math.log(rate / (1 + math.sqrt(1 - rate * rate))) if rate > 0 else 0


def _widths(values: Tensor, residuals: np.ndarray, rates: np.ndarray, tol: float) -> list[int]:
    """How many of the last columns need each term, which cuts their relative `residuals` by `rates`.

    The first columns leave once they are within their share of the whole squared residual allowed.
    """
    energies, count = (values * values).sum(0).double().cpu().numpy(), len(rates)
    shares = tol**2 * energies.sum() * np.arange(1, count + 1) / count
    errors, widths = energies * residuals**2, list[int]()
    while (over := errors.cumsum() > shares).any() and len(widths) < _MOST_TERMS:
        widths.append(width := min(math.ceil((count - over.argmax()) / _LANES) * _LANES, count))
        errors[-width:] *= rates[-width:] ** 2
    return widths
