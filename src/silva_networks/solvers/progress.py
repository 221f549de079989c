"""When to give up on a method: its iterates have blown up, or have stopped getting anywhere."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from .state import Indices, Mask, to_host
from .stopping import Check, Monitor
from .system import System

_BLOW_UP = 1e12
_LONGEST_GROWTH = 3000
_MOST_STEPS = 500_000
_SLOWEST_FALL = 1e-5  # Of the residual in one plain step. A slower one would not finish in time.
_SLOWEST_GROWTH = 2e-3  # Of a residual that is leaving a repelling point.
_REAL_FALL = 0.8  # What an accelerated method must achieve within its patience.
_LOOK_AHEAD = (1e3, 1e5)  # In multiples of the residual.
_LOOK_FAR_AHEAD = (1e8, 1e12, 1e16, 1e24)  # Only a growing residual covers these distances in time.


class Progress:
    """Follows one method's run. Each row's residual must reach a new low within `patience` steps.

    For plain steps any fall counts, and the patience grows with the steps that brought progress. In a
    `persistent` run, a row also goes on while it makes headway without a falling residual: a signal is
    crossing the state, the row is leaving a repelling point, or it travels towards a turn.

    Attributes:
        blown: Rows whose iterate is useless.
    """

    blown: Mask

    def __init__(
        self, system: System, monitor: Monitor, first: Check, patience: float, persistent: bool
    ) -> None:
        self._system = system
        self._monitor = monitor
        self._patience = patience
        self._persistent = persistent
        self._first_step = first.step
        self._start = first.z
        self._limit = _BLOW_UP * np.maximum(first.total, 1)
        self._lows = np.array((first.total, first.total))
        self._high = first.total
        self._progress_at = np.full(len(first.total), first.step)
        self._settled = np.zeros(len(first.total))

    def stuck(self, damping: float | None) -> Mask:
        """The open rows to give up on after the latest check."""
        now = self._monitor.now
        self.blown = self._monitor.open & ~(now.total < self._limit)
        if now.step - self._first_step < self._patience / 4 and not self.blown.any():
            return self.blown
        waited = now.step - self._progress_at
        self._note_lows(waited, is_plain=damping is not None)
        waited = now.step - self._progress_at
        earned = (self._progress_at - self._first_step) * (damping is not None)
        expired = self._monitor.open & (waited >= np.maximum(self._patience, earned))
        if self._persistent and damping is not None and (expired | self.blown).any():
            spreading = self._is_spreading(expired | self.blown, waited)
            excused = self.blown & (spreading | self._grows_steadily())
            self._limit[excused] = 1e3 * now.total[excused]
            self.blown &= ~excused
            escaping = now.total > self._high * np.exp(_SLOWEST_GROWTH * damping * waited)
            headway = spreading | (expired & escaping)
            headway |= self._nears_a_turn(expired & ~headway, damping)
            self._high = np.where(expired, np.fmax(self._high, now.total), self._high)
            self._lows[:, expired & escaping] = np.inf  # Any fall from here on is progress.
            self._progress_at[headway] = now.step
            expired &= ~headway
        out_of_steps = now.step - self._first_step >= _MOST_STEPS and self._patience < np.inf
        return self._monitor.open if out_of_steps else expired | self.blown

    def keep(self, rows: Indices) -> None:
        self._start = self._start[torch.as_tensor(rows, device=self._start.device)]
        self._lows = self._lows[:, rows]
        for name in ("_limit", "_high", "_progress_at", "_settled"):
            setattr(self, name, getattr(self, name)[rows])

    def _note_lows(self, waited: Any, is_plain: bool) -> None:
        """Large blocks that are down to their noise must not hide the progress of small ones."""
        monitor = self._monitor
        residual = monitor.now.residual
        unmet = residual * (residual > monitor.allowed)
        above_noise = unmet * (residual > monitor.rounding.level(monitor.now))
        levels = np.stack([self._system.samples.norm(part) for part in (unmet, above_noise)])
        needed = np.exp(-_SLOWEST_FALL * waited) if is_plain else _REAL_FALL
        lower = (levels < needed * self._lows) & (levels > 0)
        self._lows = np.where(lower, levels, self._lows)
        self._progress_at[lower.any(0)] = monitor.now.step

    def _is_spreading(self, rows: Mask, waited: Any) -> Mask:
        """A signal that crosses the state leaves more and more entries at rest behind it."""
        now = self._monitor.now
        resting = (now.vector.abs() <= 64 * self._system.layout.eps * now.z.abs()) & (now.z != self._start)
        settled = to_host(self._system.samples.sum(resting.sum(1)))
        spreading = rows & np.isfinite(now.total) & (settled > self._settled + waited / 8)
        self._settled = np.where(rows, np.maximum(settled, self._settled), self._settled)
        return spreading

    def _grows_steadily(self) -> Mask:
        """A state may grow by many orders before it settles, as Sinkhorn's scalings do. Then it gets a
        limited number of steps, unless it flips as it grows."""
        now = self._monitor.now
        keeps_sign = self._inner(now.vector + now.z, now.z.sign()) > 0
        return keeps_sign & np.isfinite(now.total) & (now.step - self._first_step < _LONGEST_GROWTH)

    @torch.no_grad()
    def _nears_a_turn(self, rows: Mask, damping: float) -> Mask:
        """A row that travels steadily may yet come to rest, if its residual fades or turns further on."""
        now = self._monitor.now
        before = self._monitor.before
        if before is None or not rows.any():
            return np.zeros_like(rows)
        samples = self._system.samples
        pace = samples.norm(now.move) / (damping * (now.step - before.step))
        travelling = rows & (pace > 0.25 * np.minimum(now.total, before.total))
        turning = np.zeros_like(rows)
        if not travelling.any():
            return turning
        layout = self._system.layout
        direction = now.vector / layout.expand_blocks(np.maximum(now.total, 1e-37)[:, None])
        growing = travelling & (now.total > 1.001 * before.total)
        for steps in _LOOK_AHEAD + _LOOK_FAR_AHEAD * int(growing.any()):
            looking = travelling if steps in _LOOK_AHEAD else growing
            ahead = now.z + now.vector * layout.expand_blocks((looking * steps)[:, None])
            along = self._inner(self._system.try_evaluate(ahead) - ahead, direction)
            rounding = 8 * layout.eps * self._inner(ahead.abs(), direction.abs())
            turning |= looking & (along < 0.9 * now.total - rounding)
        return turning

    def _inner(self, left: Tensor, right: Tensor) -> Any:
        return to_host(self._system.samples.sum((left * right).sum(1)))
