"""An upper bound on the spectral radius of a nonnegative matrix, from products with it."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from .pooling import pool


def perron_bound(
    multiply: Callable[[Tensor], Tensor], row_counts: Tensor, batch: Tensor | None, steps: int
) -> Tensor:
    """max(Mx / x) bounds M's radius for any positive x (Collatz and Wielandt); power steps improve x.

    Args:
        multiply: The product with M.
        row_counts: The number of nonzero entries in each row, in float64.
        batch: The diagonal block of each row. With it, each row gets the bound of its own block.
        steps: The number of power steps.
    """

    def largest_ratio(ratios: Tensor) -> Tensor:
        if batch is None:  # Reducing a narrow matrix along its long axis is far slower.
            return torch.stack([column.amax() for column in ratios.T])[None]
        return pool(ratios, batch, "max").index_select(0, batch)

    # These two starts are exact for row and for symmetric normalisations of unweighted graphs.
    x = torch.stack((torch.ones_like(row_counts), row_counts.clamp_min(1).sqrt()), 1)
    product = multiply(x)
    bound = largest_ratio(product / x)
    for _ in range(steps):  # Averaging with x keeps it positive, and settles bipartite graphs.
        x = (product / bound.clamp_min(1e-30) + x / 2).clamp_min(1e-100) / 1.5
        product = multiply(x)
        bound = largest_ratio(product / x)
    bound = bound.amin(1)
    return bound[0] if batch is None else bound
