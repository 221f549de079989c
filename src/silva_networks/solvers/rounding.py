"""Tells a residual that is the map's own rounding from one that more steps would remove.

The dtype does not say how precisely a map computes: a GPU may round a product's operands to TF32,
autocast may or may not touch the map, and a small entry may be the difference of large ones. So when
a small residual stops falling, the rounding is measured.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from .state import Floats, Mask
from .system import System

if TYPE_CHECKING:
    from .stopping import Check, Monitor

_COARSEST = 2.0**-7  # The spacing of bfloat16. A larger relative residual is not taken for rounding.
_DEVIATIONS = 5  # A residual within this many standard deviations of the noise is noise.
_LEAST_STEPS = 4  # Over fewer plain steps, drift and noise look alike.
_LONG_DRIFT = 64
_UNDETERMINED = 0.02  # If rounding can move the state by this share of its size, it is no answer.
_SETTLING_STEPS = 16


def floor_of(eps: Any) -> Any:
    """The relative residual that the dtype itself cannot improve on."""
    return eps * (4.0 - 3.75 * (eps > 1e-6))


def usual_noise(eps: Any) -> Any:
    """A relative residual that is taken for rounding, without measuring, once it has stopped falling."""
    return eps * (64.0 - 62.0 * (eps > 1e-6))


def may_be_undetermined(longest_move: Floats, system: System) -> Mask:
    """Rows that made a move so long, beside their residual, that rounding may hide one like it."""
    return longest_move > max(0.1 * _UNDETERMINED / system.layout.eps, 1e3)


@torch.no_grad()
def is_undetermined(system: System, z: Tensor) -> Mask:
    """Rows whose residual is the same, to rounding, well before and well beyond `z` on their way there.

    z = z + 1 is such a map once z is huge, and so is one that is too slow for its dtype. A few steps
    let the fast modes of each displaced state settle.
    """

    residual = system.evaluate(z) - z
    size, way = system.norms(z, z - system.start)
    shift = (z - system.start) * system.layout.expand_blocks(np.nan_to_num(0.1 * size / way)[:, None])
    flat = np.ones(len(z), dtype=bool)
    for displaced in (z - shift, z + shift):
        for _ in range(_SETTLING_STEPS):
            displaced = system.evaluate(displaced)
        distance, change = system.norms(displaced - z, system.evaluate(displaced) - displaced - residual)
        flat &= (distance > 0.01 * size) & (change < distance * min(system.layout.eps / _UNDETERMINED, 1e-3))
    return flat


class Rounding:
    """The rounding noise of each block of a system's rows, measured on demand."""

    def __init__(self, system: System) -> None:
        self._system = system
        self._deviation: Any = 0.0
        self._measured_at: Any = np.inf  # Each row's total residual at the latest measurement.
        self._next_step = _LONG_DRIFT
        self._probes = 0

    def level(self, check: Check, presumed: float = 1) -> Floats:
        """The residual that rounding alone can leave in each block."""
        return np.maximum(
            presumed * usual_noise(self._system.layout.block_eps) * check.size, self._noise(check)
        )

    def explains(self, monitor: Monitor, stagnant: Mask, damping: float | None) -> Mask:
        """Among the `stagnant` rows, those whose residual is rounding."""
        now = monitor.now
        samples = self._system.samples
        relative = now.total / samples.norm(now.size)
        candidates = stagnant & (relative <= max(_COARSEST, 4 * self._system.layout.eps))
        if not candidates.any():
            return candidates
        explained, drifting = self._judge(monitor, damping)
        unexplained = candidates & ~explained
        if (unexplained & ~drifting).any() or (unexplained.any() and now.step >= self._next_step):
            self._measure(now, relative)
            explained, _ = self._judge(monitor, damping)
        return candidates & explained

    def _noise(self, check: Check) -> Any:
        """The measurement holds only at about the residual for which it was made."""
        return _DEVIATIONS * self._deviation * (check.total > self._measured_at / 4)[:, None]

    def _judge(self, monitor: Monitor, damping: float | None) -> tuple[Mask, Mask]:
        """Which rows have only noise left, and which keep moving one way."""
        now = monitor.now
        before = monitor.before
        assert before is not None
        samples = self._system.samples
        # An accelerated method's residual changes direction even on a slow mode, so less is presumed.
        level = self.level(now, 1 if damping is not None or self._system.layout.eps > 1e-6 else 1 / 8)
        unmet = now.residual > monitor.allowed

        def spread(norms: Floats) -> Floats:
            return samples.norm(np.where(unmet, norms / (level + 1e-300), 0))

        residual = spread(now.residual)
        steps = now.step - before.step
        if damping is None:
            drifting = spread(monitor.change()) < 0.5 * residual
        else:  # Noise moves the state as a random walk does, and drift in proportion to the steps.
            drifting = (spread(now.move) > 1.5 * steps**0.5 * damping * residual) | (steps < _LEAST_STEPS)
        within = ~samples.any(unmet & (now.residual > level)) & (residual > 0.5 * spread(before.residual))
        buried = ~samples.any(unmet & (now.residual > self._noise(now) / _DEVIATIONS))
        return within & (buried | ~drifting), drifting

    @torch.no_grad()
    def _measure(self, check: Check, relative: Floats) -> None:
        """A third difference along a line cancels the map's slope and curvature, and leaves its noise
        times √20. Its points are spaced to move the map's value by about the residual.

        A kink or a jump of the map would pass for noise too. So the lines lie beside the state, one on
        either side, and the smoother one counts.
        """
        system = self._system
        layout = system.layout
        generator = torch.Generator().manual_seed(self._probes)
        noise = torch.rand(check.z.shape[1], generator=generator, dtype=layout.dtype, device="cpu")
        direction = check.z * (4 * noise - 2).to(layout.device)
        width = np.clip(2 * np.nan_to_num(relative), 8 * min(layout.eps, 2.0**-10), 2 * _COARSEST)
        move = direction * layout.expand_blocks(width[:, None])
        size, response = system.norms(move, system.evaluate(check.z + move) - check.z - check.vector)
        width = np.fmax(width * np.fmin(2 * size / response, 1), 2 * min(layout.eps, 2.0**-10))
        move = direction * layout.expand_blocks(width[:, None])

        def third_difference(side: int) -> Tensor:
            a, b, c, d = (system.evaluate(check.z + side * count * move) for count in range(1, 5))
            return (d - a) - 3 * (c - b)

        left, right = np.nan_to_num(layout.block_norms(third_difference(-1), third_difference(1)), posinf=0)
        is_left_smoother = system.samples.norm(left) < system.samples.norm(right)
        deviation = np.where(is_left_smoother[:, None], left, right) / 20**0.5
        self._deviation = np.maximum(self._noise(check) / _DEVIATIONS, deviation)
        self._measured_at = np.where(check.total > self._measured_at / 4, self._measured_at, check.total)
        self._next_step = max(_LONG_DRIFT, 2 * check.step)
        self._probes += 1
