"""Tells a residual that is the map's own rounding from one that more steps would remove.

The dtype does not say how precisely a map computes: a GPU may round a product's operands to TF32,
autocast may or may not touch the map, and a small entry may be the difference of large ones. So when
a small residual stops falling, the rounding is measured.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .state import Floats, Mask
from .system import System

if TYPE_CHECKING:
    from .stopping import Check, Monitor

_COARSEST = 2.0**-7  # The spacing of bfloat16. A larger relative residual is not taken for rounding.
_DEVIATIONS = 6  # A residual within this many standard deviations of the noise is noise.
_INDIRECT_DEVIATIONS = 48  # A family's iteration rounds in its own way, so it rests further off.
_BURIED = 3  # Within this many, a block of a sample that is at its floor is noise even if it drifts.
_ROUGH = 0.05  # Rounding bends a line by this share of its rise. Kinks and curvature do far less.
ILL_CONDITIONED = 500  # Beyond this amplification, every last bit of the residual counts.
_LEAST_STEPS = 4  # Over fewer plain steps, drift and noise look alike.
_LONG_DRIFT = 64
_UNDETERMINED = 0.02  # If rounding can move the state by this share of its size, it is no answer.
_SETTLING_STEPS = 16


class Steps(NamedTuple):
    """How the state moved between two checks.

    Attributes:
        damping: The fraction of each plain step that was taken, or None if the steps were of another kind.
        have_jumped: Whether extrapolation followed the plain steps.
    """

    damping: float | None
    have_jumped: bool

    @property
    def are_plain(self) -> bool:
        return self.damping is not None and not self.have_jumped


def floor_of(eps: Any) -> Any:
    """The relative residual that the dtype itself cannot improve on."""
    return eps * (4.0 - 3.75 * (eps > 1e-6))


def usual_noise(eps: Any) -> Any:
    """A relative residual that is taken for rounding, without measuring, once it has stopped falling."""
    return eps * (64.0 - 62.0 * (eps > 1e-6))


def largest_noise(first: Check, system: System) -> Floats:
    """The most that may be taken for noise, given a solve's first check. A state that only grows makes any
    residual look small, so this is far below the first residual or the first state."""
    share = max(_COARSEST, 4 * system.layout.eps)
    return np.maximum(0.25 * first.total, share * system.samples.norm(first.size))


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
    size, way, left = system.norms(z, z - system.start, residual)
    shift = (z - system.start) * system.layout.expand_blocks(np.nan_to_num(0.1 * size / way)[:, None])
    flat = np.ones(len(z), dtype=bool)
    for displaced in (z - shift, z + shift):
        for _ in range(_SETTLING_STEPS):
            displaced = system.try_evaluate(displaced)
        distance, change = system.norms(displaced - z, system.try_evaluate(displaced) - displaced - residual)
        slope = min(system.layout.eps / _UNDETERMINED, 1e-3)
        flat &= (distance > 0.01 * size) & (change < slope * distance + 2 * left)
    return flat


class Rounding:
    """The rounding noise of each block of a system's rows, measured on demand."""

    def __init__(self, system: System) -> None:
        self._system = system
        self._deviations = _INDIRECT_DEVIATIONS if system.is_indirect else _DEVIATIONS
        self._deviation: Any = 0.0
        self._measured_at: Any = np.inf  # Each row's total residual when it was measured.
        self._next_step = _LONG_DRIFT
        self._probes = 0
        self._rounds = 0
        self._earliest_step = 0
        self.is_suspected = False  # Whether every unconverged row looks as if it were at its noise.

    def level(self, check: Check, presumed: Any = 1) -> Floats:
        """The residual that rounding alone can leave in each block. Before any measurement, it is
        `presumed` times the usual noise."""
        usual = presumed * usual_noise(self._system.layout.block_eps) * check.size
        return np.maximum(usual, self._deviations * self._noise(check))

    def explains(self, monitor: Monitor, rows: Mask, fall: Floats, steps: Steps) -> Mask:
        """Those of the unconverged `rows` whose residual is rounding.

        It may be if it is small and has stopped falling, or if the sample as a whole is at its floor and
        its small blocks fall slowly. `fall` is the logarithm of its fall since the previous check.
        """
        now = monitor.now
        eps = self._system.layout.eps
        relative = now.total / self._system.samples.norm(now.size)
        stagnant = fall < np.log(2)
        at_floor = rows & (relative <= floor_of(eps)) & (fall < np.log(10))
        candidates = at_floor | (rows & stagnant & (relative <= max(_COARSEST, 4 * eps)))
        candidates &= at_floor | (now.total <= monitor.largest_noise)
        if not candidates.any():
            return candidates
        explained, drifting = self._judge(monitor, at_floor, steps)
        unexplained = candidates & ~explained
        is_due = now.step >= self._next_step or (self._rounds == 0 and at_floor.any())
        if (
            unexplained & (is_due | ((fall < np.log(1.25)) & ~drifting))
        ).any() and now.step >= self._earliest_step:
            self._measure(now, relative)
            explained, _ = self._judge(monitor, at_floor, steps)
        self.is_suspected = steps.are_plain and not (rows & ~explained & ~(candidates & ~drifting)).any()
        return candidates & explained

    def _noise(self, check: Check) -> Any:
        """Each block's standard deviation. It holds only at about the residual at which it was measured."""
        return self._deviation * (check.total > self._measured_at / 4)[:, None]

    def _judge(self, monitor: Monitor, at_floor: Mask, steps: Steps) -> tuple[Mask, Mask]:
        """Which rows have only noise left, and which keep moving one way."""
        now = monitor.now
        before = monitor.before
        assert before is not None
        samples = self._system.samples
        is_plain = steps.are_plain
        # An accelerated method's residual changes direction even on a slow mode, so less is presumed.
        presumed: Any = 1.0
        if not is_plain and self._system.layout.eps < 1e-6:
            presumed = np.where(monitor.amplification > ILL_CONDITIONED, 1 / 64, 1 / 8)[:, None]
        level = self.level(now, presumed)
        buried = at_floor * np.where(monitor.amplification > ILL_CONDITIONED, 1, _BURIED)
        unmet = now.residual > np.maximum(monitor.allowed, buried[:, None] * self._noise(now))

        def spread(norms: Floats) -> Floats:
            return samples.norm(np.where(unmet, norms / (level + 1e-300), 0))

        residual = spread(now.residual)
        count = now.step - before.step
        is_within = ~samples.any(unmet & (now.residual > level))
        if self._system.is_indirect:
            # Its rounding spreads further than the map's, and at rest its residual stays the same.
            is_within = samples.norm(now.residual) <= samples.norm(level)
            wander = 1.5 * np.sqrt(count * monitor.amplification) * residual
            drifting = (residual < 0.9 * spread(before.residual)) | (spread(now.move) > wander)
        else:
            drifting = np.ones_like(is_within)
            if steps.damping is not None and count >= _LEAST_STEPS:
                # Noise moves the state as a random walk does, and drift in proportion to the steps.
                drifting = spread(now.move) > 1.5 * count**0.5 * steps.damping * residual
            if not is_plain:
                # A jump along a slow mode may nearly halve the residual, and leave its direction.
                drifting &= spread(monitor.change()) < (0.5 if steps.damping is None else 1) * residual
            if steps.damping is None:  # Such a method may come to rest in the noise, with a steady residual.
                drifting &= samples.any(unmet & (now.residual > _BURIED * self._noise(now)))
        has_stopped = (residual > 0.5 * spread(before.residual)) & ~drifting
        return ~samples.any(unmet) | (is_within & has_stopped), drifting

    @torch.no_grad()
    def _measure(self, check: Check, relative: Floats) -> None:
        """A third difference along a line cancels the map's slope and curvature, and leaves its noise
        times √20. Its points are spaced to move the map's value by about the residual.

        A kink or a jump of the map would pass for noise too. So there are two lines, both beside the
        state, and one that is far rougher than the other is left out.
        """
        system = self._system
        layout = system.layout
        least_width = 2 * min(layout.eps, 2.0**-10)
        width = np.clip(2 * np.nan_to_num(relative), 4 * least_width, 2 * _COARSEST)
        move = self._random_move(check.z, width)
        size, response = system.norms(move, system.try_evaluate(check.z + move) - check.z - check.vector)
        width = np.fmax(width * np.fmin(2 * size / response, 1), least_width)
        # A small state can rest far closer than the spacing of the map's numbers, so later rounds go wider.
        widening = np.where(check.total > self._measured_at / 4, 8 ** (self._rounds % 4), 1)
        width = np.minimum(width * widening, 2 * _COARSEST)
        deviations = []
        for _ in range(2):
            move = self._random_move(check.z, width)
            a, b, c, d = (system.try_evaluate(check.z + count * move) for count in range(1, 5))
            norms = np.nan_to_num(layout.block_norms((d - a) - 3 * (c - b), d - a, 3 * move), posinf=0)
            third, first, _ = norms
            roughness, rise, run = map(system.samples.norm, norms)
            is_valid = (widening == 1) | (3 * roughness / 20**0.5 > _ROUGH * rise)
            # A block also gets the noise of what feeds it, in proportion to how it responds to them.
            # A map that hardly rises along the line has no more noise for that.
            share = roughness / (np.maximum(rise, 0.5 * run) + 1e-300)
            deviation = np.maximum(third, np.minimum(share, 1)[:, None] * first) / 20**0.5
            deviations.append(deviation * is_valid[:, None])
        ratio = (system.samples.norm(deviations[0]) / system.samples.norm(deviations[1]))[:, None]
        deviation = np.maximum(deviations[0] * ~(ratio > 3), deviations[1] * ~(ratio < 1 / 3))
        self._deviation = np.maximum(self._noise(check), deviation)
        self._measured_at = np.where(check.total > self._measured_at / 4, self._measured_at, check.total)
        self._next_step = max(_LONG_DRIFT, 2 * check.step)
        self._earliest_step = check.step + 2 ** min(self._rounds // 2, 16)
        self._rounds += 1

    def _random_move(self, z: Tensor, width: Floats) -> Tensor:
        """Changes each entry by about `width` of itself, so zeros and signs stay. None moves by much less,
        since the noise of a large one is measured as a share of its move."""
        self._probes += 1
        shape = z.shape if self._system.samples.has_groups else z.shape[1]
        noise = np.random.default_rng(self._probes).uniform(-1, 1, shape)
        noise += np.copysign(0.7, noise)
        scale = self._system.layout.expand_blocks(width[:, None])
        return z * torch.as_tensor(noise, dtype=z.dtype, device=z.device) * scale
