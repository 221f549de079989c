"""When a sample has converged: its error is estimated to be within the tolerance, or is rounding.

The error is (I − J)⁻¹ times the residual f(z) − z. Between two checks, the state's move over the
residual's change measures that amplification along the way taken. For plain steps that contract by ρ
it is 1 / (1 − ρ).
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .buffers import difference
from .rounding import ILL_CONDITIONED, Rounding, Steps, floor_of
from .state import Floats, Indices, Mask
from .system import System

_TINY = 1e-300
# No relative test passes on the way to zero, so a block's scale stops at this share of its first size.
_VANISHED = 1e-14
# A block that starts at zero is fed only by others. Its scale stops at a share of the largest block, which
# is ε to this power: 1e-9 in float32.
_REACH = 1.3


@dataclass(frozen=True)
class StoppingCriteria:
    """When a solve is over.

    Attributes:
        tol: The error to reach, or None for the dtype's default.
        relative: Whether `tol` is relative to the size of each block of the state.
        budget: The most steps to take.
        eps: The precision of the dtype that the map returns.
    """

    tol: float | None
    relative: bool
    budget: int | None
    eps: float

    @property
    def tolerance(self) -> float:
        if self.tol is not None:
            return self.tol
        return 1e-10 if self.eps < 1e-10 else 1e-5

    @property
    def margin(self) -> float:
        """By default a user's map is solved this much further than the observed rate calls for, because
        a slow mode shows only once the faster ones have fallen below it."""
        return self.tolerance**-0.2 if self.tol is None and self.relative else 1.0


@dataclass
class Check:
    """What one convergence check saw. Norms are shaped (rows, blocks), and totals (rows,)."""

    step: int
    z: Tensor
    vector: Tensor  # f(z) − z.
    residual: Floats
    size: Floats
    total: Floats
    move: Any = None  # Of the state since the previous check.
    change: Any = None  # Of the residual since then. It is measured only when it is needed.


class Monitor:
    """Checks the rows that are in the batch.

    Attributes:
        now: The latest check, and `before` the one before it.
        converged: Rows that met the criteria at the latest check.
        longest_move: Each row's longest move between two checks, in multiples of its residual before.
        allowed: The residual that each block must reach.
        amplification: Each row's largest ratio of error to residual so far.
        largest_noise: Set this to the most of each row's residual that may be taken for noise.
        seeks_last_bits: Whether an ill-conditioned row must go below the usual floor of its residual.
        focused_size: The size of each row's state under the latest `focus`.
        reported: Each row's residual, in the criteria's terms.
        remaining: Steps that the slowest open row needs at its present rate.
    """

    now: Check
    allowed: Floats
    converged: Mask
    reported: Floats
    focused_size: Floats
    seeks_last_bits = True

    def __init__(self, system: System, criteria: StoppingCriteria, amplification: Floats) -> None:
        self._system = system
        self._criteria = criteria
        self._floor = floor_of(system.layout.block_eps)
        self._is_opaque = not system.problem.trusted
        self._least_scale: Any = None
        self.longest_move = np.zeros(len(amplification))
        self.rounding = Rounding(system)
        self.amplification = amplification
        self.largest_noise = np.full(len(amplification), np.inf)
        self.before: Check | None = None
        self.open: Mask = np.ones(len(amplification), dtype=bool)
        self.remaining = math.inf

    def observe(self, z: Tensor, fz: Tensor, step: int, steps: Steps) -> None:
        """Takes in a check."""
        samples = self._system.samples
        self._measure(z, fz, step)
        now = self.now
        scale = np.maximum(now.size, self._least_scale)
        fall = self._update_amplification(scale)
        is_last = step == self._criteria.budget
        margin = self._criteria.margin if self._is_opaque and not is_last else 1.0
        target = self._target(scale)
        floor = self._floor * now.size
        estimated = target / self.amplification[:, None]
        # The last digit above the floor takes the most steps, so there ten times the tolerance is enough.
        estimated = np.minimum(np.maximum(4 * floor, estimated), 10 * estimated)
        is_strict = self.seeks_last_bits and self.amplification.max() > ILL_CONDITIONED
        least = self._lowered(floor) if is_strict else floor
        self.allowed = np.maximum(np.minimum(estimated, target / margin), least)
        excess = samples.max(now.residual / self.allowed)
        met = excess <= 1
        if self._looks_closer() and (met & self.open).any():
            met &= ~self._hides_slow_mode(fz, target, floor)
        self.rounding.is_suspected = False
        if fall is not None and (rest := self.open & ~met).any():
            met |= self.rounding.explains(self, rest, fall, steps)
        self.reported = self.report(now)
        if not self._criteria.relative:
            met &= now.total <= self._criteria.tolerance
        self.converged = met
        self._predict(excess, fall)

    def glance(self, start: tuple[Tensor, Tensor], z: Tensor, fz: Tensor, step: int) -> bool:
        """Takes in the first step and a later one, at a third of the cost of two checks. It only plans the
        next check. Returns False, with nothing changed, unless every residual has fallen."""
        samples = self._system.samples
        z0, fz0, z, fz = (value.detach() if value.requires_grad else value for value in (*start, z, fz))
        first_vector = fz0 - z0
        vector = difference(fz, z)
        first_size, first, size, residual = self._system.layout.block_norms(fz0, first_vector, fz, vector)
        before = Check(0, z0, first_vector, first, first_size, samples.norm(first))
        now = Check(step, z, vector, residual, size, samples.norm(residual))
        rate = (now.total / (before.total + _TINY)) ** (1 / step)
        if not 0 < rate.max() < 1:
            return False
        self.before = before
        self.now = now
        self._least_scale = self._least_scale_of(before)
        # The margin is usually the stricter demand, and the next check measures the amplification anyway.
        shares = np.minimum(1 - rate, 1 / self._criteria.margin if self._is_opaque else 1)[:, None]
        target = self._target(np.maximum(size, self._least_scale))
        self.allowed = np.maximum(target * shares, self._floor * size)
        excess = samples.max(residual / self.allowed)
        self.remaining = float((np.log(np.maximum(excess, 2)) / -np.log(rate)).max())
        return True

    def report(self, check: Check) -> Floats:
        """Each row's residual at `check`, in the criteria's terms."""
        if not self._criteria.relative:
            return check.total
        return check.total / (self._system.samples.norm(check.size) + _TINY)

    def change(self) -> Floats:
        """How much each block's residual has changed since the previous check."""
        assert self.before is not None
        if self.now.change is None:
            self.now.change = self._system.layout.block_norms(self.now.vector - self.before.vector)[0]
        return self.now.change

    def focus(self) -> Tensor | None:
        """Weights for a method's least squares, if it needs any. They leave out finished blocks, whose
        rounding would hide a smaller block, and keep squares within the dtype's range."""
        samples = self._system.samples
        residual = self.now.residual
        unfinished = residual > self.allowed
        if residual.shape[1] > 1 or samples.has_groups:
            above_noise = unfinished & (residual > self.rounding.level(self.now))
            unfinished = np.where(samples.any(above_noise)[:, None], above_noise, unfinished)
        total = samples.norm(residual * unfinished)
        self.focused_size = samples.norm(self.now.size * unfinished)
        if not (self.open & ((total < 0.5 * self.now.total) | (total < 1e-12) | (total > 1e12))).any():
            return None
        self.focused_size = self.focused_size / total
        weights = unfinished / np.maximum(total, torch.finfo(self._system.layout.dtype).tiny)[:, None]
        return self._system.layout.expand_blocks(np.nan_to_num(weights))

    def keep(self, rows: Indices) -> None:
        """Cuts what is remembered down to these rows."""
        now = self.now
        index = torch.as_tensor(rows, device=now.z.device)
        norms = (now.residual[rows], now.size[rows], now.total[rows])
        self.now = Check(now.step, now.z[index], now.vector[index], *norms)
        self.before = None
        self.rounding = Rounding(self._system)
        for name in ("_least_scale", "longest_move", "amplification", "largest_noise", "allowed", "open"):
            setattr(self, name, getattr(self, name)[rows])

    def _measure(self, z: Tensor, fz: Tensor, step: int) -> None:
        if fz.requires_grad:
            z = z.detach()
            fz = fz.detach()
        samples = self._system.samples
        vector = difference(fz, z)
        if self._least_scale is None:
            size, residual = self._system.layout.block_norms(fz, vector)
            self.now = Check(step, z, vector, residual, size, samples.norm(residual))
            self._least_scale = self._least_scale_of(self.now)
        else:
            self.before = self.now
            size, residual, move = self._system.layout.block_norms(fz, vector, difference(z, self.now.z))
            self.now = Check(step, z, vector, residual, size, samples.norm(residual), move)

    def _least_scale_of(self, first: Check) -> Floats:
        share = min(self._system.layout.eps, 1.2e-7) ** _REACH
        if first.step == 0 and first.size.all():
            least = _VANISHED * first.size
        else:
            reach = share * self._system.samples.max(first.size)[:, None]
            least = np.where((first.size > 0) & (first.step == 0), _VANISHED * first.size, reach)
        return np.maximum(np.maximum(least, _VANISHED * first.residual), _TINY**0.5)

    def _lowered(self, floor: Floats) -> Floats:
        return floor * np.where(self.amplification > ILL_CONDITIONED, 0.25, 1)[:, None]

    def _target(self, scale: Floats) -> Floats:
        """The error that each block may have."""
        tolerance = self._criteria.tolerance + _TINY**0.25
        if self._criteria.relative:
            return tolerance * scale
        return tolerance * (self.now.residual + _TINY**0.5) / (self.now.total[:, None] + _TINY**0.5)

    def _update_amplification(self, scale: Floats) -> Floats | None:
        """Returns the logarithm of the factor by which each row's residual fell since the last check."""
        if self.before is None:
            return None
        norm = self._system.samples.norm
        level = norm(self.now.residual / scale)
        previous = norm(self.before.residual / scale)
        moved = norm(self.now.move / scale)
        change = previous - level
        if (self.open & (change < level)).any():  # The norms alone may understate the change.
            change = norm(self.change() / scale)
        secant = moved / (change + self._system.layout.eps)
        # While the residual rises, the map is not yet the one that holds near the solution.
        self.amplification = np.fmax(self.amplification, secant * (level <= 1.01 * previous))
        self.longest_move = np.fmax(self.longest_move, self.open * norm(self.now.move) / self.before.total)
        return np.log(previous / level)

    def _looks_closer(self) -> bool:
        """Whether a row that passes must also pass on the rate of its last step alone."""
        if self.before is None:
            return self.now.step == 0 and not self._system.problem.start_is_solution
        return self._is_opaque and not self._system.is_indirect

    def _hides_slow_mode(self, fz: Tensor, target: Floats, floor: Floats) -> Mask:
        """Over many steps, the fall of fast modes can hide a residual that has stopped falling."""
        now = self.now
        system = self._system
        if not (now.residual > floor).any():
            return np.zeros(len(floor), dtype=bool)
        with torch.no_grad():
            if self.before is not None and len(system.recent) == 2:
                other, output = system.recent[0]
            else:
                other = fz
                output = system.step(fz) if system.iteration is None else system.evaluate(fz)
            move, change = system.layout.block_norms(other - now.z, output - other - now.vector)
        error = now.residual * move / np.maximum(change - 0.25 * floor, _TINY)
        return system.samples.any((error > 10 * target) & (now.residual > floor))

    def _predict(self, excess: Floats, fall: Floats | None) -> None:
        waiting = self.open & ~self.converged
        if not waiting.any():
            return
        if self.before is not None and fall is not None:
            # A block at the front of a spreading signal keeps its relative residual, so the total counts too.
            fall = np.fmax(fall, np.log(self.before.total / self.now.total))
            rate = fall / (self.now.step - self.before.step)
        elif self.now.step:  # After a head start, from a relative residual of about 1.
            rate = -np.log(self.now.total / self._system.samples.norm(self.now.size)) / self.now.step
        else:
            return
        slowest = (rate / np.log(np.maximum(excess, 2)))[waiting].min()
        self.remaining = 1 / slowest if slowest > 0 else math.inf
