"""Which rows of a packed state belong to one sample."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from .state import Floats, Indices, Mask


class Samples:
    """Each row is a sample. The reductions take (rows, blocks) arrays, and give each row its sample's
    value, so that the rows of one sample always share their fate."""

    has_groups = False

    def norm(self, values: Floats) -> Floats:
        return values[:, 0] if values.shape[1] == 1 else np.sqrt(np.einsum("ij,ij->i", values, values))

    def max(self, values: Floats) -> Floats:
        return values[:, 0] if values.shape[1] == 1 else values.max(1)

    def any(self, flags: Mask) -> Mask:
        return np.asarray(flags.any(1))

    def sum(self, values: Tensor) -> Tensor:
        """For a tensor with one entry a row along its first axis."""
        return values

    def select(self, rows: Indices) -> Samples:
        return self

    def of_rows(self, values: Any) -> Any:
        """One value a sample, from one a row."""
        return values


class GroupedSamples(Samples):
    """A sample is a group of rows, as a graph is of nodes. `index` gives each row's sample."""

    has_groups = True

    def __init__(self, index: Tensor) -> None:
        self._on_device = index
        self._index = index.cpu().numpy()
        self._count = int(self._index.max(initial=-1)) + 1

    def norm(self, values: Floats) -> Floats:
        squares = np.bincount(self._index, np.einsum("ij,ij->i", values, values))
        return np.sqrt(squares)[self._index]

    def max(self, values: Floats) -> Floats:
        largest = np.full(self._count, -np.inf)
        np.maximum.at(largest, self._index, super().max(values))
        return largest[self._index]

    def any(self, flags: Mask) -> Mask:
        return np.bincount(self._index, flags.any(1))[self._index] > 0

    def sum(self, values: Tensor) -> Tensor:
        totals = values.new_zeros(self._count, *values.shape[1:]).index_add(0, self._on_device, values)
        return totals[self._on_device]

    def select(self, rows: Indices) -> Samples:
        return GroupedSamples(self._on_device[torch.as_tensor(rows, device=self._on_device.device)])

    def of_rows(self, values: Any) -> Any:
        result = np.zeros(self._count, dtype=values.dtype)  # A sample with no rows has converged.
        result[self._index] = values
        return result


def samples_of(sample_index: Tensor | None) -> Samples:
    return Samples() if sample_index is None else GroupedSamples(sample_index)
