"""Plain iteration, sped up without changing where it ends.

After a cycle of plain steps, reduced rank extrapolation jumps to where they are heading. In terms of
the Jacobian J, the jump multiplies the error by a polynomial q(J) with q(1) = 1. Unlike Anderson mixing,
a jump is taken only if it cannot lead to another fixed point:

- The steps were contracting.
- q does not damp any real eigenvalue above 1, so a repelling point still repels, to the same side.
- The jump is short, or the map is affine along it.
"""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .methods import History, Picard, combine, fit_residual
from .state import Floats, Indices, Mask, to_host
from .stopping import Monitor
from .system import System

_WORTHWHILE = 0.8  # The least fall of the residual for which to jump.
_SHORT_JUMP = 0.02  # As a share of the way from the start. A longer jump is tested first.
_LONGEST_JUMP = 4.0  # In the same terms.
_AFFINE = 0.1  # How far the map may bend along a jump, as a share of the residual.
_REPELLING = 1 + np.geomspace(1e-4, 7, 24)  # Larger eigenvalues outgrow any damping within a cycle.


class Extrapolation(Picard):
    """Plain steps, with a jump after each cycle while more than `worthwhile` steps remain.

    A cycle keeps `history` + 1 differences between iterates that are `stride` steps apart. The stride
    doubles when a jump gains little. That spreads the cost of trying over more steps, lets fast modes
    die between the iterates, and lifts the differences of a very slow map above its rounding.
    """

    def __init__(
        self, damping: float, history: int, ridge: float | None, worthwhile: int, stride: int
    ) -> None:
        super().__init__(damping)
        self._history = history
        self._ridge = ridge
        self._worthwhile = worthwhile
        self._stride = stride
        self._taken = 0
        self._jumps = False
        self._start: Tensor | None = None
        self._radius: Any = np.inf

    def plan(self, system: System, monitor: Monitor, x: Tensor, steps: int) -> int:
        cycle = (self._history + 1) * self._stride
        has_begun = self._taken > 0 or system.problem.cost == "expensive"
        self._jumps = has_begun and monitor.remaining > max(self._worthwhile, cycle)
        return cycle if self._jumps else steps

    def advance(self, system: System, monitor: Monitor, x: Tensor, steps: int) -> tuple[Tensor, int]:
        self._taken += steps
        if self._start is None:
            self._start = x
        if not self._jumps or steps < (self._history + 1) * self._stride:
            return self.repeat(system, x, steps), steps
        x, vectors = self._cycle(system, x)
        weights, gram = (
            to_host(part) for part in fit_residual(system, vectors, monitor.focus(), self._ridge)
        )
        fall = np.sqrt(np.maximum(1 - (weights * gram[:, 0, 1:]).sum(1) / gram[:, 0, 0], 0))
        wanted = monitor.open & (fall < _WORTHWHILE) & _is_safe(weights, gram, system.is_linear)
        if wanted.any():
            jump = combine(_on_device(_jump_coefficients(weights * wanted[:, None]), x), vectors)
            x, wanted = (x + jump, wanted) if system.is_linear else self._tested(system, x, jump, wanted)
        gained = np.count_nonzero(wanted & (fall < 0.6))
        if 2 * gained < np.count_nonzero(monitor.open) and 2 * steps <= max(16, self._taken // 2):
            self._stride *= 2
        return x, steps

    def keep(self, rows: Indices) -> None:
        super().keep(rows)
        self._radius = self._radius[rows] if np.ndim(self._radius) else self._radius

    def _cycle(self, system: System, x: Tensor) -> tuple[Tensor, Tensor]:
        """The last iterate, and the last difference followed by the second differences in order."""
        history = History(self._history + 1, x)
        for slot in (*range(1, self._history + 1), 0):
            previous = x
            x = self.repeat(system, x, self._stride)
            history.put(slot, x, previous)
        slots = history.buffer.unbind()
        for slot in range(1, self._history + 1):
            history.put(slot, slots[(slot + 1) % len(slots)], slots[slot])
        return x, history.first(len(slots))

    def _tested(self, system: System, x: Tensor, jump: Tensor, wanted: Mask) -> tuple[Tensor, Mask]:
        """The iterate after as much of each jump as is safe, and the rows that jumped."""
        assert self._start is not None
        travelled, length = _lengths(system, x - self._start, jump)
        long = wanted & ~(length <= _SHORT_JUMP * travelled)
        if not long.any():
            return x + jump, wanted
        allowed = np.minimum(length, np.minimum(self._radius, _LONGEST_JUMP * travelled))
        base, at_base = system.recent[-1]
        end = torch.addcmul(x, _on_device(np.where(long, allowed / length, 1)[:, None], x), jump)
        middle = torch.lerp(base, end, 0.5)
        bend = system.step(middle) - torch.lerp(at_base, system.step(end), 0.5)
        size, bend_size, residual = _lengths(system, end, bend, at_base - base)
        refused = long & ~(bend_size <= _AFFINE * residual + 2 * system.layout.eps * size)
        self._radius = np.where(long, np.where(refused, allowed / 4, 4 * allowed), self._radius)
        if refused.any():
            end = torch.where(torch.as_tensor(refused[:, None], device=x.device), x, end)
        return end, wanted & ~refused


def _lengths(system: System, *vectors: Tensor) -> list[Floats]:
    return [system.samples.norm(norms) for norms in system.layout.block_norms(*vectors)]


def _on_device(values: Floats, like: Tensor) -> Tensor:
    return torch.as_tensor(values, dtype=like.dtype, device=like.device)


def _jump_coefficients(weights: Floats) -> Floats:
    """The jump is −Σ θᵢ uᵢ₊₁ over the differences u. This gives it in terms of a cycle's vectors."""
    return np.concatenate((-weights.sum(1, keepdims=True), weights.cumsum(1) - weights), 1)


@functools.cache
def _polynomial_terms(history: int) -> tuple[Floats, Floats]:
    """q(λ) = λᵐ − Σ θᵢ λⁱ(λ − 1). This gives λᵐ and each λⁱ(λ − 1) on the repelling eigenvalues."""
    return _REPELLING**history, _REPELLING ** np.arange(history)[:, None] * (_REPELLING - 1)


def _is_safe(weights: Floats, gram: Floats, is_linear: bool) -> Mask:
    # The first difference is the last one less all the second differences.
    first = gram[:, 0, 0] - 2 * gram[:, 0, 1:].sum(1) + gram[:, 1:, 1:].sum((1, 2))
    contracting = gram[:, 0, 0] <= 1.001 * first
    if is_linear:  # Then there is only one fixed point to find.
        return contracting
    plain, terms = _polynomial_terms(weights.shape[1])
    return contracting & (plain - weights @ terms > 0.5).all(1)
