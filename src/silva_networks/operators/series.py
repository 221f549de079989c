"""(I − μPᵐ)⁻¹ as a polynomial in a sparse P, with a different gain μ for each column."""

from __future__ import annotations

import math

import numpy as np
import torch
from torch import Tensor

from .sparse import ALL_ROWS, Kernel, empty_like, row_blocks

_MOST_TERMS = 4000
_HIGHEST_RATE = 1 - 1e-5  # What that many terms can reach.


class Series:
    """A Chebyshev series in P / `radius` if P is `symmetric`, and otherwise a power series.

    The Chebyshev terms T₂, T₃, T₆, T₇, … are stored negated, so that the recurrence
    Tₖ₊₁ = 2xTₖ − Tₖ₋₁ is one addition in place.

    Args:
        gains: Each column's μ, in ascending order.
        radius: An upper bound on P's spectral radius.
        hops: m.

    Attributes:
        is_complete: Whether it has all the terms that it needs. If not, the solver does the rest.
    """

    def __init__(self, gains: Tensor, radius: float, hops: int, symmetric: bool) -> None:
        self.radius = radius
        self.symmetric = symmetric
        rates = np.minimum(gains.cpu().double().numpy() * radius**hops, _HIGHEST_RATE)
        terms = term_count(rates[-1] ** (1 / hops), symmetric, torch.finfo(gains.dtype).eps)
        self.is_complete = terms < _MOST_TERMS and rates[-1] < _HIGHEST_RATE
        orders = np.arange(terms + 2 * hops)[:, None]
        if symmetric:  # Chebyshev coefficients are the cosine series of the function at x = cos θ.
            x = np.cos(np.arange(2 * len(orders) + 2) * np.pi / (len(orders) + 1))[:, None]
            table = np.fft.rfft(1 / (1 - rates * x**hops), axis=0, norm="forward").real[: len(orders)]
            table = table * np.where(orders, 2, 1) * (-1) ** (orders // 2)
        else:
            table = rates ** (orders // hops) * (orders % hops == 0)
        self.stride = math.gcd(hops, 2) if symmetric else hops  # The coefficients in between are zero.
        self.coefficients = torch.from_numpy(table).to(gains.dtype).to(gains.device).unbind()
        # Stopping before a term leaves a residual about as large as the largest term left out.
        self.residuals = np.maximum.accumulate(np.abs(table[:0:-1, -1]))[::-1]

    def __call__(self, matrix: Kernel, values: Tensor, tol: float) -> Tensor:
        """The Z with Z − μPᵐZ = `values`, to a relative residual of about `tol`. Overwrites `values`."""
        total = torch.mul(values, self.coefficients[0], out=empty_like(values))
        term = values
        previous = empty_like(values)
        blocks = row_blocks(values)
        for order in range(1, np.count_nonzero(self.residuals > tol) + 1):
            for rows in blocks:
                new = previous if rows is ALL_ROWS else previous[rows]
                if self.symmetric and order > 1:
                    new.add_(matrix.times(term, rows), alpha=(2 if order % 2 else -2) / self.radius)
                else:
                    torch.div(matrix.times(term, rows), self.radius, out=new)
                if order % self.stride == 0:
                    (total if rows is ALL_ROWS else total[rows]).addcmul_(new, self.coefficients[order])
            term, previous = previous, term
        return total


def term_count(rate: float, symmetric: bool, tol: float) -> int:
    """Roughly how many terms reach `tol`, for a function whose nearest pole is at 1 / `rate`."""
    ratio = rate / (1 + math.sqrt(1 - rate * rate)) if symmetric else rate
    return min(math.ceil(math.log(tol * (1 - ratio)) / math.log(ratio)), _MOST_TERMS) if rate > 0 else 0
