"""Trial steps of Radau IIA with an error estimate, after Hairer and Wanner's RADAU5.

With u = (y, z) and F = (f, g), the stages' increments X solve F(u + X) = M·a⁻¹X / h, where M keeps only y.
In a's eigenvectors, Newton's matrix splits into one block λM / h − J for each conjugate pair of a⁻¹'s
eigenvalues λ. Tensors are (width, stages, samples), so that every operation runs along the batch.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from ...solvers.equations.chord import iterate_chord
from ...solvers.products import Product
from .blocks import Blocks
from .tableaus import Tableau

MOST_GROWTH = 8.0
RTOL_OVER_ATOL = 1000  # By default, for unknowns of about 1.


@dataclass
class Tolerance:
    """The error that one step may make in each unknown. `atol` is a column."""

    rtol: float
    atol: Tensor

    def at(self, magnitudes: Tensor) -> Tensor:
        return torch.add(self.atol, magnitudes, alpha=self.rtol)

    @property
    def unit(self) -> Tensor:
        """The size of unknown that `atol` suggests."""
        return self.atol * (RTOL_OVER_ATOL / self.rtol)

    @property
    def newton_share(self) -> float:
        """Of the tolerance. The tighter that is, the more the estimate overstates a step's error."""
        return max(4 * torch.finfo(self.atol.dtype).eps / self.rtol, min(0.03, self.rtol**0.5))


@dataclass
class Track:
    """Where a quantity has got to, and how it came there.

    Attributes:
        value: (width, samples).
        taylor: The last step's polynomial, expanded about its end in units of its length.
    """

    value: Tensor
    taylor: Tensor


class Guess(NamedTuple):
    """A step of length `h`, which is `growth` times the last. `values` are F at its stages, if known."""

    h: Tensor
    growth: Tensor
    increments: Tensor
    values: Tensor | None = None


class Trial(NamedTuple):
    """A step that is yet to be accepted. Each sample's error is in units of the tolerance."""

    increments: Tensor
    errors: Tensor
    converged: Tensor
    extra_iterations: Tensor


class Radau:
    """The method, for states `like` this (width, samples) one. Update `blocks` before each step."""

    def __init__(self, tableau: Tableau, like: Tensor, split: int) -> None:
        self.stages = len(tableau.c)
        self._mass = (torch.arange(len(like), device=like.device) < split).to(like)[:, None, None]

        def along_stages(matrix: Tensor) -> Product:
            dtype = like.dtype.to_complex() if matrix.is_complex() else like.dtype
            return partial(torch.bmm, matrix.to(like.device, dtype).expand(len(like), -1, -1).contiguous())

        values, vectors = torch.linalg.eig(tableau.a.inverse())
        kept = values.imag >= 0  # The other of a pair gives the conjugate, so this one counts twice.
        self.blocks = Blocks.of(values[kept, None].to(like.device, like.dtype.to_complex()), split, len(like))
        self._to_blocks = along_stages(vectors.inverse()[kept])
        self._from_blocks = along_stages((vectors * (1 + values.imag.sign()))[:, kept])
        self._slopes = along_stages(tableau.a.inverse())

        orders = torch.arange(1, self.stages + 1, device="cpu")
        powers = tableau.c[:, None] ** orders
        # Seen from the end of a step, the polynomial's other points are its start and the earlier stages.
        earlier = (F.pad(tableau.c[:-1], (1, 0)) - 1)[:, None] ** orders
        from_end = torch.diag(torch.ones_like(tableau.c[1:]), -1)
        from_end[:, -1] = -1
        self._from_taylor = along_stages(powers)
        self._to_taylor = along_stages(torch.linalg.solve(earlier, from_end))
        self._first_slope = along_stages(powers.inverse()[:1])
        self._error_weights = powers[:, -1:].to(like) * self._mass

    def predict(self, track: Track, growth: Tensor) -> Tensor:
        """The increments of a step `growth` times as long as the last, by extrapolation."""
        scales = growth.clamp_max(MOST_GROWTH).expand(self.stages, -1).cumprod(0)
        return self._from_taylor(track.taylor * scales)

    def advance(self, track: Track, increments: Tensor, accepted: Tensor) -> Track:
        return Track(
            torch.where(accepted, track.value + increments[:, -1], track.value),
            torch.where(accepted, self._to_taylor(increments), track.taylor),
        )

    def attempt(
        self, field: Product, track: Track, guess: Guess, floor: Tensor, tolerance: Tolerance
    ) -> Trial:
        """Solves for the increments, where `field` gives F at the stages. No unknown counts as smaller than
        its `floor`."""
        start = track.value[:, None]
        mass_over_h = self._mass / guess.h

        def correction(increments: Tensor, values: Tensor | None = None) -> Tensor:
            values = field(start + increments) if values is None else values
            return self._solve(torch.addcmul(values, self._slopes(increments), mass_over_h, value=-1))

        allowed = tolerance.at(floor) * tolerance.newton_share
        rounding = self.blocks.rounding(floor, allowed)
        first = correction(guess.increments, guess.values)
        increments, converged, extra_iterations = iterate_chord(
            correction, guess.increments, first, (allowed + rounding)[:, None]
        )
        errors = self.errors(track, guess, increments, floor + rounding / tolerance.rtol, tolerance)
        return Trial(increments, errors, converged, extra_iterations)

    def errors(
        self, track: Track, guess: Guess, increments: Tensor, floor: Tensor, tolerance: Tolerance
    ) -> Tensor:
        """The polynomial meets the equation at the nodes, and misses it at the start. The estimate is how far
        such a defect would move the end, which is little for a stiff mode. z errs only by way of y."""
        defect = (track.taylor[:, :1] * guess.growth - self._first_slope(increments)) / guess.h
        moved = self._solve(defect * self._error_weights).select(1, -1)
        magnitudes = torch.maximum(floor, (track.value + increments.select(1, -1)).abs_())
        return (moved / tolerance.at(magnitudes)).abs_().amax(0).nan_to_num_(torch.inf, torch.inf)

    def _solve(self, rhs: Tensor) -> Tensor:
        return self._from_blocks(self.blocks.solve(self._to_blocks(rhs.to(rhs.dtype.to_complex())))).real
