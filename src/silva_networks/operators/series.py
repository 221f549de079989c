"""(I − μP)⁻¹ for a sparse P and a different μ in each column, as a polynomial in P.

The gains μ ascend. They come from a matrix of unit Frobenius norm, so most are small, and their
columns leave the series after a few terms.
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


class NeumannSeries:
    """Σ μᵏPᵏ, for any P of that spectral `radius`. It overwrites the values that it is given."""

    def __init__(self, gains: Tensor, radius: float, tol: float) -> None:
        rates = gains.double().cpu().numpy() * radius
        self._gains, self._widths = gains, _widths(rates, rates, tol)

    def __call__(self, product: Product, values: Tensor) -> Tensor:
        term, total, gains = values, values, self._gains
        for width in self._widths:
            if width < term.shape[1]:
                term, total, gains = term[:, -width:].contiguous(), total[:, -width:], gains[-width:]
            term = product(term).mul_(gains)
            total.add_(term)
        return values


class ChebyshevSeries:
    """The same inverse in far fewer terms, for a symmetric P with its spectrum in [low, high]. It
    overwrites the values that it is given.

    With t the image of P on [−1, 1], it is a multiple of 1 / (1 − at) = (1 + 2 Σ qᵏTₖ(t)) / √(1 − a²).
    Keeping T₂, T₃, T₆, T₇, … negated makes Tₖ₊₁ = 2tTₖ − Tₖ₋₁ one addition in place.
    """

    def __init__(self, gains: Tensor, low: float, high: float, tol: float) -> None:
        self._centre, self._half = (high + low) / 2, (high - low) / 2
        mu = gains.double().cpu().numpy()
        a = mu * self._half / (1 - mu * self._centre)
        root = np.sqrt(1 - a * a)
        q = a / (1 + root)
        self._widths = _widths(a * (1 + q) / root, q, tol)
        k = np.arange(len(self._widths) + 1)[:, None]
        table = np.where(k, 2, 1) * (-1) ** (k // 2) * q**k / (root * (1 - mu * self._centre))
        self._first, *rows = torch.from_numpy(table).to(gains)
        self._coefficients = [row[-width:] for row, width in zip(rows, self._widths, strict=True)]

    def __call__(self, product: Product, values: Tensor) -> Tensor:
        result = total = values * self._first
        previous = term = values
        for k, (width, coefficient) in enumerate(zip(self._widths, self._coefficients, strict=True)):
            if width < term.shape[1]:
                previous, term, total = previous[:, -width:], term[:, -width:], total[:, -width:]
                previous, term = previous.contiguous(), term.contiguous()
            moved = product(term)
            if self._centre:
                moved.sub_(term, alpha=self._centre)
            following = (
                previous.add_(moved, alpha=(-1) ** k * 2 / self._half) if k else moved.div_(self._half)
            )
            previous, term = term, following
            total.addcmul_(term, coefficient)
        return result


def term_count(rate: float, tol: float) -> float:
    """Roughly the terms of a Chebyshev series in which μ times the radius is `rate`."""
    return math.log(tol) / math.log(rate / (1 + math.sqrt(1 - rate * rate))) if rate > 0 else 0


def _widths(residuals: np.ndarray, rates: np.ndarray, tol: float) -> list[int]:
    """How many of the last columns need each term, if a term cuts their `residuals` by `rates`."""
    widths: list[int] = []
    while (count := np.count_nonzero(residuals > tol)) and len(widths) < _MOST_TERMS:
        widths.append(min(-(-int(count) // _LANES) * _LANES, len(rates)))
        residuals = residuals * rates
    return widths
