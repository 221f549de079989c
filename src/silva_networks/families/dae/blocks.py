"""Each sample's Jacobian J of (f, g), and the inverses of the blocks λM / h − J, where M keeps only y."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable

import torch
from torch import Tensor

from ...solvers.equations.chord import invert_small, times_small
from ...solvers.equations.jacobians import Linearization, probes, ratio, reciprocal
from ...solvers.equations.kkt import times
from ...solvers.products import Product

# From the times (stages, samples) to (f, g) as a function of the points (width, stages, samples).
StageField = Callable[[Tensor], Product]

_NARROW = 8
_JACOBIAN_DRIFT = 0.03  # The relative change up to which an old Jacobian serves.


class Blocks(ABC):
    """For the `eigenvalues` λ, a column, and a system whose first `split` unknowns are y.

    Attributes:
        step_drift: The relative change of h up to which old inverses serve.
    """

    step_drift = 0.0
    _jacobians: Tensor  # (samples, width, width)
    _inverses: Tensor  # (width, width, blocks, samples)

    def __init__(self, eigenvalues: Tensor, split: int) -> None:
        self._eigenvalues = eigenvalues
        self._split = split

    @staticmethod
    def of(eigenvalues: Tensor, split: int, width: int) -> Blocks:
        return (NarrowBlocks if width <= _NARROW else WideBlocks)(eigenvalues, split)

    @abstractmethod
    def update(self, field: StageField, points: Tensor, when: Tensor, h: Tensor, was_slow: Tensor) -> Tensor:
        """Gets ready for steps of length `h`, and returns (f, g) at their predicted stages, `points`.

        J is that at the last stage. One that is too stiff would make both the corrections and the error
        estimate look small, so an old one is never used unchecked.
        """

    @abstractmethod
    def solve(self, rhs: Tensor) -> Tensor:
        """Each block's inverse times its part of `rhs`, (width, blocks, samples)."""

    def keep(self, rows: Tensor) -> None:  # noqa: B027
        """Forgets the other samples."""

    def rounding(self, magnitudes: Tensor, allowed: Tensor) -> Tensor | float:
        """How far the rounding of (f, g) moves each unknown, if that can matter beside what is `allowed`.

        A constraint can magnify rounding, and no shorter step would lessen that. f is blamed for no more
        than a change that the equations, beside their other terms, cannot feel.
        """
        noise = 8 * torch.finfo(magnitudes.dtype).eps * magnitudes
        largest = noise.amax(0)
        if self._split == len(noise) and not (largest > allowed).any():
            return 0.0
        absolute = self._jacobians.abs()
        terms = times(absolute, noise.T)
        unfelt = times(absolute.mT, terms.clamp_min(torch.finfo(terms.dtype).tiny).reciprocal()).reciprocal()
        moves = self._inverses[:, :, 0].abs() * terms.T
        by_f = moves[:, : self._split].sum(1).minimum(largest).fmin(unfelt.T)
        return by_f + moves[:, self._split :].sum(1)

    def _blocks(self, jacobians: Tensor, h: Tensor) -> Tensor:
        shifts = self._eigenvalues / h
        blocks = shifts.new_empty(*jacobians.shape[1:], *shifts.shape)
        blocks.copy_(jacobians.permute(1, 2, 0).neg()[:, :, None])
        blocks.diagonal()[..., : self._split].add_(shifts[..., None])
        return blocks


class NarrowBlocks(Blocks):
    """With few unknowns, making everything anew costs less than finding out which samples need it."""

    def update(self, field: StageField, points: Tensor, when: Tensor, h: Tensor, was_slow: Tensor) -> Tensor:
        width, stages, _ = points.shape
        # With a copy of the last stage for each equation, one backward pass gives all of J.
        copies = torch.arange(stages - 1 + width, device=points.device).clamp_max_(stages - 1)
        here = Linearization(field(when.index_select(0, copies)), points.index_select(1, copies))
        seeds = torch.zeros_like(here.value)
        seeds.diagonal(stages - 1).fill_(1)
        self._jacobians = here.vjp(seeds)[:, stages - 1 :].nan_to_num(0.0, 0.0, 0.0).permute(2, 1, 0)
        blocks = self._blocks(self._jacobians, h)
        self._inverses = invert_small(blocks.flatten(2)).view(blocks.shape)
        return here.value[:, :stages]

    def solve(self, rhs: Tensor) -> Tensor:
        return times_small(self._inverses, rhs)


class WideBlocks(Blocks):
    """A sample keeps its Jacobian while one product agrees with it, and its inverses while h stays close."""

    step_drift = 0.2
    _inverted_for: Tensor | None = None

    def update(self, field: StageField, points: Tensor, when: Tensor, h: Tensor, was_slow: Tensor) -> Tensor:
        at_end = field(when[-1:])
        end = Linearization(lambda u: at_end(u.T[:, None])[:, 0].T, points[:, -1].T)
        if self._inverted_for is None:
            self._jacobians = end.matrix.nan_to_num(0.0, 0.0, 0.0)
            self._inverses = self._invert(self._jacobians, h)
            self._inverted_for = h.clone()
            return field(when)(points)
        is_stale = was_slow | self._has_drifted(end, h)
        if is_stale.any():
            self._jacobians[is_stale] = end.matrix[is_stale].nan_to_num(0.0, 0.0, 0.0)
        rows = (is_stale | ((h / self._inverted_for - 1).abs() > self.step_drift)).nonzero()[:, 0]
        if len(rows):
            self._inverses[..., rows] = self._invert(self._jacobians[rows], h[rows])
            self._inverted_for[rows] = h[rows]
        return field(when)(points)

    def solve(self, rhs: Tensor) -> Tensor:
        columns = rhs.permute(1, 2, 0)[..., None]
        return (self._inverses.permute(2, 3, 0, 1) @ columns)[..., 0].permute(2, 0, 1)

    def keep(self, rows: Tensor) -> None:
        assert self._inverted_for is not None
        self._jacobians = self._jacobians[rows]
        self._inverses = self._inverses.permute(2, 3, 0, 1)[:, rows].permute(2, 3, 0, 1)
        self._inverted_for = self._inverted_for[rows]

    def _has_drifted(self, end: Linearization, h: Tensor) -> Tensor:
        absolute = self._jacobians.abs()
        diagonal = torch.zeros_like(end.z)
        diagonal[:, : self._split] = 1 / h.abs()[:, None]
        weights = probes(1, end.z)[0] * reciprocal(absolute.sum(2) + diagonal)
        mismatch = end.vjp(weights) - times(self._jacobians.mT, weights)
        return ratio(mismatch, times(absolute.mT, weights.abs()) + diagonal * weights.abs()) > _JACOBIAN_DRIFT

    def _invert(self, jacobians: Tensor, h: Tensor) -> Tensor:
        return torch.linalg.inv_ex(self._blocks(jacobians, h).permute(2, 3, 0, 1))[0].permute(2, 3, 0, 1)
