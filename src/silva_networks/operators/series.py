"""(I − μP)⁻¹ for a sparse P and a different μ in each column, as a polynomial in P."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

_LANES = 8  # A sparse product on fewer columns is no quicker.
_MOST_TERMS = 1000


def neumann_series(
    product: Callable[[Tensor], Tensor], radius: float, gains: Tensor, values: Tensor, tol: float
) -> Tensor:
    """Σ μᵏPᵏ, for any P of that spectral `radius`. `gains` holds each column's μ, ascending."""
    total = term = values
    rates = gains.double().cpu().numpy() * radius
    for width in _widths(rates, rates, tol):
        term = product(term[:, -width:].contiguous()).mul_(gains[-width:])
        total[:, -width:] += term
    return total


def chebyshev_series(
    product: Callable[[Tensor], Tensor], low: float, high: float, gains: Tensor, values: Tensor, tol: float
) -> Tensor:
    """The same inverse in far fewer terms, for a symmetric P with its spectrum in [low, high].

    With t the image of P on [−1, 1], it is a multiple of 1 / (1 − at) = (1 + 2 Σ qᵏTₖ(t)) / √(1 − a²).
    """
    centre, half = (high + low) / 2, (high - low) / 2
    mu = gains.double().cpu().numpy()
    a = mu * half / (1 - mu * centre)
    root = np.sqrt(1 - a * a)
    q, first = a / (1 + root), 1 / (root * (1 - mu * centre))
    widths = _widths(a * (1 + q) / root, q, tol)
    coefficients = torch.from_numpy(2 * first * q ** np.arange(len(widths) + 1)[:, None]).to(values)
    total, previous, term = values * (coefficients[0] / 2), None, values
    for width, coefficient in zip(widths, coefficients[1:], strict=True):
        term = term[:, -width:].contiguous()
        following = product(term)
        if centre:
            following.sub_(term, alpha=centre)
        if previous is None:
            following.div_(half)
        else:
            following.mul_(2 / half).sub_(previous[:, -width:])
        previous, term = term, following
        total[:, -width:].addcmul_(term, coefficient[-width:])
    return total


def term_count(rate: float, tol: float) -> int:
    """The terms of a Chebyshev series in which μ times the radius is `rate`."""
    return len(_widths(np.ones(1), np.array([rate / (1 + np.sqrt(1 - rate * rate))]), tol))


def _widths(residuals: np.ndarray, rates: np.ndarray, tol: float) -> list[int]:
    """How many of the last columns need each term, if a term cuts their `residuals` by `rates`.

    The channel matrices have unit Frobenius norm, so most columns need only a few terms.
    """
    with np.errstate(divide="ignore", invalid="ignore"):
        terms = np.where(residuals > tol, np.log(tol / residuals) / np.log(rates), 0)
    counts = (terms > np.arange(min(terms.max(), _MOST_TERMS))[:, None]).sum(1)
    return np.minimum(-(-counts // _LANES) * _LANES, len(rates)).tolist()  # type: ignore[no-any-return]
