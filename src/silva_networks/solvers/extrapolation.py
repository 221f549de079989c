"""Plain iteration, sped up without changing where it ends.

Every few plain steps, Anderson mixing proposes a jump to where they are heading. Left to itself, mixing
finds any fixed point, even a repelling one. So a jump is taken only if it cannot lead to another one:

- The steps were contracting.
- The jump would not damp a mode whose eigenvalue is above 1. A repelling point then still repels, and to
  the same side. A few such modes are simulated beside the real state to tell.
- The jump is short, or the map is affine along it.
- It stays where the map is finite, and a positive state stays positive.

Even so, a path that later passes a saddle magnifies a jump's small error, and may leave on the wrong side.
Such rows are noted, for the loop to solve again without the jumps.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from .methods import Mixer, Picard
from .rounding import usual_noise
from .state import Floats, Indices, Mask, to_host
from .stopping import Monitor
from .system import System

_WORTHWHILE = 0.9  # The least fall of the residual for which to jump.
_GOOD = 0.75  # A fall that repays the mixing.
_FEW_STEPS = 32  # With no more than these left, mixing ends if it gains nothing.
_SHORT_JUMP = 0.05  # As a share of the way from the start. A longer jump is tested first.
_LONGEST_JUMP = 1.5  # In the same terms.
_PROBE = 0.38  # Where along a jump it is tested. A symmetric bend would pass at the middle.
_AFFINE = 0.1  # How far the map may bend along a jump, as a share of the residual.
_ALIGNED = 0.98  # The cosine between successive residuals, above which a growing one is leaving a saddle.
_REPELLING = 1 + np.geomspace(1e-3, 7, 12)  # Larger eigenvalues outgrow any damping.


class Extrapolation(Picard):
    """Plain steps, which jump at every `period`-th stride once more than `worthwhile` steps remain.

    A stride is one or more steps, and it doubles while jumps gain little. That spreads their cost over
    more steps, lets fast modes die, and lifts the differences of a very slow map above its rounding.

    Attributes:
        longest_jump: Set this to take no jump over that share of the way from the start.
    """

    def __init__(
        self, damping: float, history: int, ridge: float | None, *, period: int, stride: int, worthwhile: int
    ) -> None:
        super().__init__(damping)
        self._history = history
        self._ridge = ridge
        self._period = period
        self._stride = stride
        self._worthwhile = worthwhile
        self.longest_jump: float | None = None
        self._is_nonnegative = True  # Some row has been, at every jump.
        self._taken = 0
        self._poor_jumps = 0
        self._has_paid = False  # A jump has saved more than a stride, so mixing stays on.
        self._is_futile = False  # The latest would have saved under half of one.
        self._start: Tensor | None = None
        self._radius: Any = np.inf  # How far each row may jump.
        self._mixer: Mixer | None = None
        self._repelling: Any = None

    def plan(self, system: System, monitor: Monitor, x: Tensor, steps: int) -> int:
        cycle = self._period * self._stride
        is_paying = self._mixer is not None and not self._poor_jumps
        has_begun = self._taken > 0 or system.problem.cost == "expensive"
        worthwhile = max(self._worthwhile, cycle, _FEW_STEPS * self._is_futile)
        if not has_begun or monitor.remaining <= (cycle / 2 if is_paying else worthwhile):
            self._mixer = None
            return min(steps, max(self.reach, cycle))
        if self._mixer is None:
            self._is_futile = False
            self._mixer = Mixer(self._history, self._ridge)
            self._repelling = None
            steps = int(
                max(min(steps, 0.4 * monitor.remaining), 2)
            )  # The rate so far is that of plain steps.
        return cycle * int(np.clip(round(min(steps, 16) / cycle), 1, None))

    def advance(self, system: System, monitor: Monitor, x: Tensor, steps: int) -> tuple[Tensor, int]:
        self._taken += steps
        self._start = x if self._start is None else self._start
        cycle = self._period * self._stride
        self.has_jumped = False
        if self._mixer is None or steps % cycle:
            self._mixer = None
            return self.repeat(system, x, steps), steps
        focus = monitor.focus()
        for taken in range(cycle, steps + 1, cycle):
            for _ in range(self._period):
                previous = x
                x = self.repeat(system, x, self._stride)
                self._mixer.remember(x - previous, x)
            x = self._jump(system, self._mixer, monitor, x, focus)
            if self._is_futile:
                self._mixer = None
                return self.repeat(system, x, steps - taken), steps
        if self._poor_jumps >= 2 and cycle <= max(8, self._taken // 8):
            self._stride *= 2
            self._mixer = None
        return x, steps

    def keep(self, rows: Indices) -> None:
        super().keep(rows)
        self._radius = self._radius[rows] if np.ndim(self._radius) else self._radius
        self.jumped = self.jumped[rows] if np.ndim(self.jumped) else self.jumped
        self.magnified = self.magnified[rows] if np.ndim(self.magnified) else self.magnified
        if self._mixer is not None and self._repelling is not None:
            self._repelling.keep(rows)

    def _jump(
        self, system: System, mixer: Mixer, monitor: Monitor, x: Tensor, focus: Tensor | None
    ) -> Tensor:
        on_device, gram = mixer.fit(system, focus)
        weights, latest, overlaps, oldest, last_change = _read_fit(on_device, gram, mixer.slots()[-1])
        if np.ndim(self.jumped):
            noise = usual_noise(system.layout.eps) * monitor.focused_size
            leaving = _is_leaving(latest, overlaps[:, mixer.slots()[-1]], last_change, noise)
            self.magnified = np.where(monitor.open & leaving, self.jumped, self.magnified)
        fall = np.sqrt(np.maximum(1 - (weights * overlaps).sum(1) / latest, 0))
        if monitor.remaining <= _FEW_STEPS and self._period > 2 and not self._has_paid:
            # Mixing gains nothing where the eigenvalues fill a disc, as those of random weights do.
            saved = np.log(fall) / np.log(latest / oldest) * 2 * len(mixer.slots())  # In strides.
            typical = np.median(saved[monitor.open])
            self._has_paid = typical > 1
            self._is_futile = 0 <= typical < 0.5
            if self._is_futile:
                return x
        # Large weights can fit any residual with the rounding in the changes.
        rounding = 0.5 * system.layout.eps * monitor.focused_size * np.linalg.norm(weights, axis=1)
        wanted = monitor.open & (fall < _WORTHWHILE) & (latest <= 1.001 * oldest) & (rounding**2 < latest)
        share = 1.0 * wanted
        if not system.is_linear:  # Otherwise there is only one fixed point to find.
            self._repelling = self._repelling or _RepellingModes(len(x))
            share *= self._repelling.are_spared(weights, mixer.slots(), self._period)
        if share.any():
            jump = mixer.correction(_on_device(-weights * share[:, None], x))
            x, share = (x + jump, share) if system.is_linear else self._tested(system, x, jump, share)
            self.has_jumped = True
        if self._repelling is not None:
            self._repelling.jump(share)
        is_good = 2 * np.count_nonzero((share > 0) & (fall < _GOOD)) >= np.count_nonzero(monitor.open)
        self._poor_jumps = 0 if is_good else self._poor_jumps + 1
        return x

    def _tested(self, system: System, x: Tensor, jump: Tensor, share: Floats) -> tuple[Tensor, Floats]:
        """The iterate after as much of each jump as is safe, and the share of it that each row took."""
        assert self._start is not None
        is_opaque = not system.problem.trusted
        travelled, length = system.norms(x - self._start, jump)
        if self.longest_jump is not None:
            share = share * (length <= self.longest_jump * travelled)
        reach = np.minimum(self._radius, _LONGEST_JUMP * travelled)
        long = (share > 0) & ~(length <= _SHORT_JUMP * travelled)
        share = np.where(long, np.fmin(reach / length, 1), share)
        self._is_nonnegative = self._is_nonnegative and is_opaque and bool((x.amin(1) >= 0).any())
        if self._is_nonnegative:
            jump, limit = _kept_positive(system, x, jump)
            share = np.minimum(share, limit)
        end = torch.addcmul(x, _on_device(share[:, None], x), jump)
        if long.any():
            refused = ~self._is_affine(system, end, long)
            self._radius = np.where(long, np.where(refused, 0.25, 4) * share * length, self._radius)
        elif is_opaque:
            refused = ~np.isfinite(system.norms(system.try_step(end))[0])
        else:
            return end, share
        if refused.any():
            end = torch.where(torch.as_tensor(refused[:, None], device=x.device), x, end)
        share = np.where(refused, 0, share)
        self.jumped = self.jumped + np.nan_to_num(share * length) ** 2
        return end, share

    def _is_affine(self, system: System, end: Tensor, rows: Mask) -> Mask:
        """Whether the map is finite at `end`, and for `rows`, affine on the way there from the last step."""
        base, at_base = system.recent[-1]
        bend = system.try_step(torch.lerp(base, end, _PROBE)) - torch.lerp(
            at_base, system.try_step(end), _PROBE
        )
        size, bend_size, residual = system.norms(end, bend, at_base - base)
        return np.where(
            rows, bend_size <= _AFFINE * residual + 2 * system.layout.eps * size, np.isfinite(bend_size)
        )


def _kept_positive(system: System, x: Tensor, jump: Tensor) -> tuple[Tensor, Floats]:
    """Probabilities and variances must not cross zero. Returns the jump without its negligible crossings,
    and the share of it that avoids the others. Shortening it as a whole keeps any conserved sum."""
    crossing = (x.amin(1, True) > 0) & (x + jump <= 0)
    negligible = crossing & (jump.abs() <= system.layout.eps * x.amax(1, True))
    room = torch.where(crossing & ~negligible, 0.99 * x / -jump, 1).amin(1)
    return jump.masked_fill(negligible, 0), -system.samples.max(-to_host(room)[:, None])


class _RepellingModes:
    """For each row, unknowns that a stride multiplies by an eigenvalue above 1, and that take the same
    jumps as the state. They are scaled to be 1 after the latest jump."""

    def __init__(self, rows: int) -> None:
        self._values = np.ones((rows, 0, len(_REPELLING)))  # After each remembered stride, oldest first.
        self._jump = np.zeros(0)

    def are_spared(self, weights: Floats, slots: list[int], period: int) -> Mask:
        """Takes `period` strides. Returns the rows whose modes would not have shrunk after the jump."""
        strides = _REPELLING ** np.arange(1, period + 1)[:, None]
        new = np.broadcast_to(strides, (len(weights), *strides.shape))
        self._values = np.concatenate((self._values, new), 1)[:, -len(slots) - 1 :]
        self._jump = -(weights[:, None, slots] @ np.diff(self._values, axis=1))[:, 0]
        return (self._values[:, -1] + self._jump).min(1) >= 1

    def jump(self, share: Floats) -> None:
        self._values = self._values / (self._values[:, -1] + share[:, None] * self._jump)[:, None]

    def keep(self, rows: Indices) -> None:
        self._values = self._values[rows]


def _read_fit(weights: Tensor, gram: Tensor, last: int) -> tuple[Floats, Floats, Floats, Floats, Floats]:
    """On the host: the weights, the latest residual's square and its overlaps with the changes, the square
    of the oldest residual, which is the latest less all the changes, and that of change number `last`."""
    squares = (gram[:, 1:, 1:].sum((1, 2))[:, None], gram[:, last + 1, last + 1, None])
    values = to_host(torch.cat((weights, gram[:, 0], *squares), 1))
    count = weights.shape[1]
    latest = values[:, count]
    overlaps = values[:, count + 1 : -2]
    return values[:, :count], latest, overlaps, latest - 2 * overlaps.sum(1) + values[:, -2], values[:, -1]


def _is_leaving(latest: Floats, overlap: Floats, change: Floats, noise: Floats) -> Mask:
    """Whether the residual grew in its own direction, given its square, its overlap with its last change,
    and that change's square."""
    previous = latest - 2 * overlap + change
    is_aligned = latest - overlap > _ALIGNED * np.sqrt(latest * previous)
    return is_aligned & (np.sqrt(latest) > np.sqrt(previous) + noise / 16) & (latest > noise**2)


def _on_device(values: Floats, like: Tensor) -> Tensor:
    return torch.as_tensor(values, dtype=like.dtype, device=like.device)
