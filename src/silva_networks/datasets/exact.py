"""Seeded float64 draws and reference solutions for the data builders."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch import Tensor


class Sampler:
    """Draws in float64 from its own generator, leaving the global random state alone."""

    def __init__(self, seed: int) -> None:
        self.generator = torch.Generator().manual_seed(seed)

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator, dtype=torch.float64)

    def weight(self, rows: int, columns: int) -> Tensor:
        return self.normal(rows, columns) / math.sqrt(columns)


def contraction_limit(function: Callable[[Tensor], Tensor], start: Tensor, rate: float) -> Tensor:
    """The fixed point to float64 rounding, by as many steps as the known `rate` calls for."""
    for _ in range(math.ceil(math.log(1e-17) / math.log(rate))):
        start = function(start)
    return start
