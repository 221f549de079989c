"""A map and its Jacobian at one state, on matrices that have a row for each sample."""

from __future__ import annotations

from functools import cached_property

import torch
from torch import Tensor

from ..solvers.products import Product, pullback, pushforward
from ..solvers.state import Layout
from ..solvers.task import Task
from .spectrum import noise_like, normalized, norms

# Samples of unequal sizes are padded to the largest, unless that would pass both of these.
_MOST_PADDING = 16  # Times the state's size.
_MOST_PADDED_ENTRIES = 1 << 22


class SampleRows:
    """Rearranges a packed state so that each row is a whole sample, or with `coupled`, the whole batch.

    Under a `sample_index`, a sample's packed rows are laid side by side and padded with zeros.
    """

    def __init__(self, layout: Layout, coupled: bool) -> None:
        self._size = layout.size
        self._places: Tensor | None = None
        self.count = 1 if coupled else layout.rows
        index = layout.sample_index
        if coupled or index is None:
            return
        lengths = torch.bincount(index)
        longest = int(lengths.max())
        self._padded_rows = len(lengths) * longest
        if self._padded_rows > max(_MOST_PADDING * layout.rows, _MOST_PADDED_ENTRIES // layout.size):
            self.count = 1
            return
        self.count = len(lengths)
        rank = index.argsort(stable=True).argsort()
        first_rank = lengths.cumsum(0) - lengths
        self._places = index * longest + rank - first_rank[index]

    def of(self, packed: Tensor) -> Tensor:
        if self._places is not None:
            packed = packed.new_zeros(self._padded_rows, self._size).index_copy(0, self._places, packed)
        return packed.reshape(self.count, -1)

    def packed(self, rows: Tensor) -> Tensor:
        packed = rows.reshape(-1, self._size)
        return packed if self._places is None else packed[self._places]


class Linearization:
    """A task's map at the packed state `z`. Samples that turn out to act on each other, as under
    BatchNorm, become one row.

    Attributes:
        rows: Converts between packed states and the matrices that everything here takes.
        z: The state, as such a matrix.
        eps: The precision in which the map computes.
        transposed: v ↦ Jᵀv, or None if autograd cannot follow the map.
    """

    def __init__(self, task: Task, z: Tensor, coupled: bool = False) -> None:
        self._map = task.layout.on_rows(task.problem.map, task.problem.args)
        self.eps = precision_of(task)
        self._arrange(SampleRows(task.layout, coupled), z)
        if self._couples_rows():
            self._arrange(SampleRows(task.layout, coupled=True), z)

    def function(self, z: Tensor) -> Tensor:
        return self.rows.of(self._map(self.rows.packed(z)))

    def transposed_at(self, z: Tensor) -> Product | None:
        """v ↦ Jᵀv at another state, or None if autograd cannot follow the map."""
        try:
            with torch.enable_grad():
                point = z.clone().requires_grad_()
                fz = self.function(point)
            torch.autograd.grad(fz, point, torch.zeros_like(fz), retain_graph=True)
        except RuntimeError:
            return None
        return pullback(fz, point)

    @property
    def product(self) -> Product:
        """The cheaper of v ↦ Jᵀv and v ↦ Jv, which have the same eigenvalues."""
        return self.transposed or self._difference

    @cached_property
    def forward(self) -> Product:
        """v ↦ Jv: exact where the map has second derivatives, and otherwise by differences."""
        if self.transposed is None:
            return self._difference
        # A backward that is differentiable only once drops its part silently, so test ⟨Jv, w⟩ = ⟨v, Jᵀw⟩.
        w = noise_like(self.z)
        pulled = self.transposed(w)
        v = normalized(pulled)
        expected = (v * pulled).nansum()
        try:
            exact = pushforward(self.function, self.z)
            found = (exact(v) * w).nansum()
        except RuntimeError:
            return self._difference
        return exact if (found - expected).abs() <= self.eps**0.5 * expected else self._difference

    def _arrange(self, rows: SampleRows, z: Tensor) -> None:
        self.rows = rows
        self.z = rows.of(z)
        self.transposed = self.transposed_at(self.z)
        if self.transposed is None and not self._difference(noise_like(self.z)).any():
            self.transposed = torch.zeros_like  # The map ignores the state.

    def _difference(self, v: Tensor) -> Tensor:
        scale = norms(self.z)[:, None]
        width = self.eps**0.5 * torch.where(scale > 0, scale, 1)
        move = width * normalized(v)
        ahead = self.function(self.z + move).clone()  # The next call may overwrite it.
        return (ahead - self.function(self.z - move)) * (norms(v)[:, None] / (2 * width))

    def _couples_rows(self) -> bool:
        if len(self.z) == 1:
            return False
        v = noise_like(self.z)
        v[1::2] = 0
        return bool((self.product(v)[1::2].abs() > 0).any())


def precision_of(task: Task) -> float:
    """Autocast lowers the precision of a map, unless that computes in float64."""
    eps = task.layout.eps
    return torch.finfo(task.autocast).eps if task.autocast and eps > 1e-10 else eps
