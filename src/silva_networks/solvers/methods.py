"""The methods. Each only takes steps; the loop decides when to stop."""

from __future__ import annotations

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from .krylov import cycle_length, gmres_cycle
from .system import System

Advance = tuple[Tensor, Tensor, int]


class Method(ABC):
    """Attributes:
    patience: Steps without progress after which the method is given up.
    reach: Most steps between two convergence checks.
    """

    name: str
    patience = 40
    reach = 4

    @abstractmethod
    def advance(self, system: System, x: Tensor, fx: Tensor, steps: int) -> Advance:
        """From `x` and its image, take about `steps` steps and never more. Returns the new
        iterate, its image and the steps taken."""

    def keep(self, rows: Tensor) -> None:
        """Cut what is remembered down to these samples."""
        for name, value in list(vars(self).items()):
            if isinstance(value, Tensor) and value.ndim > 1:
                setattr(self, name, value.index_select(0, rows))


class Picard(Method):
    """x ← x + α(f(x) − x)."""

    name = "picard"
    patience = 200
    reach = 64

    def __init__(self, alpha: float) -> None:
        self.alpha = alpha

    def advance(self, system: System, x: Tensor, fx: Tensor, steps: int) -> Advance:
        if self.alpha == 1:
            x = system.repeat(fx, steps - 1)
            return x, system.step(x), steps
        for _ in range(steps):
            x = torch.lerp(x, fx, self.alpha)
            fx = system.step(x)
        return x, fx, steps


def _store(history: Tensor, slot: int, value: Tensor) -> Tensor:
    if torch.is_grad_enabled():  # Unrolling needs the old contents.
        history = history.clone()
    history[:, slot] = value
    return history


class Anderson(Method):
    """Anderson mixing on differences, with the Gram matrix updated one row a step.

    With a `stride` it accelerates that many plain steps as one, which pays where the map costs
    less than the mixing.
    """

    name = "anderson"

    def __init__(self, mixing: float, history: int, ridge: float | None, stride: int = 1) -> None:
        self.mixing, self.history, self.ridge, self.stride = mixing, history, ridge, stride
        self.patience, self.reach = 40 * stride, 3 * stride
        self._count = -1

    def advance(self, system: System, x: Tensor, fx: Tensor, steps: int) -> Advance:
        if steps < self.stride:
            return Picard(self.mixing).advance(system, x, fx, steps)
        for _ in range(steps // self.stride):
            x = self._mix(x, system.repeat(fx, self.stride - 1))
            fx = system.step(x)
        return x, fx, steps - steps % self.stride

    def _mix(self, x: Tensor, fx: Tensor) -> Tensor:
        residual = fx - x
        target = fx if self.mixing == 1 else torch.lerp(x, fx, self.mixing)
        self._count += 1
        if self._count == 0:
            self._allocate(x)
            self._residual, self._target = residual, target
            return target
        slot = (self._count - 1) % self.history
        change = residual - self._residual
        self._changes = _store(self._changes, slot, change)
        self._moves = _store(self._moves, slot, target - self._target)
        self._residual, self._target = residual, target
        products = torch.bmm(torch.stack((change, residual), 1), self._changes.mT)
        self._gram = _store(_store(self._gram, slot, products[:, 0]).mT, slot, products[:, 0])
        # Slots not yet filled hold zeros; the tiny diagonal gives them zero weight.
        matrix = torch.addcmul(self._tiny[0], self._gram, self._inflation[0])
        weights = torch.linalg.solve_ex(matrix, products[:, 1])[0].nan_to_num(0.0, 0.0, 0.0)
        return torch.baddbmm(target[:, None], weights[:, None], self._moves, alpha=-1)[:, 0]

    def _allocate(self, x: Tensor) -> None:
        count, size = x.shape
        self.history = min(self.history, size)
        finfo = torch.finfo(x.dtype)
        self._changes = x.new_zeros(count, self.history, size)
        self._moves = torch.zeros_like(self._changes)
        self._gram = x.new_zeros(count, self.history, self.history)
        identity = torch.eye(self.history, dtype=x.dtype, device=x.device)
        ridge = 16 * finfo.eps if self.ridge is None else self.ridge
        self._tiny, self._inflation = (finfo.tiny * identity,), (1 + ridge * identity,)


class Broyden(Method):
    """Broyden's method, keeping (I − J)⁻¹ ≈ I + Σ u vᵀ over the latest `history` steps."""

    name = "broyden"

    def __init__(self, alpha: float, history: int) -> None:
        self.alpha, self.history = alpha, history
        self._count = 0
        self._left = self._right = torch.empty(0)

    def inverse(self, rows: Tensor, transposed: bool = False) -> Tensor:
        if self._count == 0:
            return rows
        u, v = self._left[:, : self._count], self._right[:, : self._count]
        u, v = (v, u) if transposed else (u, v)
        return torch.baddbmm(rows[:, None], torch.bmm(rows[:, None], v.mT), u)[:, 0]

    def advance(self, system: System, x: Tensor, fx: Tensor, steps: int) -> Advance:
        if self._count == 0:
            self._left = x.new_empty(len(x), self.history, x.shape[1])
            self._right = torch.empty_like(self._left)
        residual = fx - x
        for _ in range(steps):
            move = self.alpha * self.inverse(residual)
            x = x + move
            fx = system.step(x)
            residual, previous = fx - x, residual
            self._update(move, previous - residual, x)
        return x, fx, steps

    def _update(self, move: Tensor, fall: Tensor, x: Tensor) -> None:
        if self._count == self.history:  # Later terms correct earlier ones, so all go together.
            self._count = 0
        predicted = self.inverse(fall)
        overlap = (move * predicted).sum(1, keepdim=True)
        eps = torch.finfo(x.dtype).eps
        length = move.norm(dim=1, keepdim=True)
        # A move at rounding level, or a vanishing denominator, says nothing about the Jacobian.
        usable = (overlap.abs() > eps * length**2) & (length > 4 * eps * x.norm(dim=1, keepdim=True))
        left = torch.where(usable, (move - predicted) / torch.where(usable, overlap, 1), 0)
        right = self.inverse(move, transposed=True)
        self._left = _store(self._left, self._count, left)
        self._right = _store(self._right, self._count, right)
        self._count += 1


class Gmres(Method):
    """Restarted GMRES on an affine map. A step is one Jacobian product."""

    name = "gmres"
    patience = 20
    reach = 256

    def __init__(self, tol: float) -> None:
        self.tol = tol

    def advance(self, system: System, x: Tensor, fx: Tensor, steps: int) -> Advance:
        residual = fx - x
        target = 0.5 * torch.minimum(self.tol * fx.norm(dim=1), residual.norm(dim=1))
        product = system.linear if system.is_linear else _Differences(system, x, fx)
        move, taken = gmres_cycle(product, residual, min(steps, cycle_length(x)), target)
        x = x + move
        return x, system.step(x), taken


class _Differences:
    """Jacobian products of unit vectors by finite differences, which any map allows."""

    def __init__(self, system: System, x: Tensor, fx: Tensor) -> None:
        self.system, self.x, self.fx = system, x, fx
        scale = torch.maximum(x.norm(dim=1), fx.norm(dim=1))[:, None]
        self.width = system.layout.eps**0.5 * torch.where(scale > 0, scale, 1)

    def __call__(self, direction: Tensor) -> Tensor:
        return (self.system.step(self.x + self.width * direction) - self.fx) / self.width


class Newton(Method):
    """Newton's method with per-sample backtracking: dense when small, GMRES when large."""

    name = "newton"
    patience = 8
    reach = 1
    _DENSE_SIZE = 32
    _HALVINGS = 12

    def __init__(self, alpha: float) -> None:
        self.alpha = alpha

    def advance(self, system: System, x: Tensor, fx: Tensor, steps: int) -> Advance:
        residual = fx - x
        norm = residual.norm(dim=1)
        direction = self._direction(_Differences(system, x, fx), residual, norm)
        # Where the Jacobian is singular, a plain step moves to a point where it may not be.
        direction = torch.where(direction.isfinite().all(1, keepdim=True), direction, residual)
        settled = ~(norm > 4 * system.layout.eps * fx.norm(dim=1))
        length = torch.full_like(norm, self.alpha)
        for _ in range(self._HALVINGS):
            trial = torch.addcmul(x, length[:, None], direction)
            image = system.step(trial)
            accepted = settled | ((image - trial).norm(dim=1) < (1 - 1e-4 * length) * norm)
            if accepted.all():
                return trial, image, 1
            length = torch.where(accepted, length, length / 2)
        trial = torch.where(accepted[:, None], trial, fx)
        return trial, system.step(trial), 1

    def _direction(self, product: _Differences, residual: Tensor, norm: Tensor) -> Tensor:
        size = residual.shape[1]
        if size > self._DENSE_SIZE:
            return gmres_cycle(product, residual, cycle_length(residual), 1e-2 * norm)[0]
        identity = torch.eye(size, dtype=residual.dtype, device=residual.device)
        jacobian = torch.stack([product(column) for column in identity], 2)
        return torch.linalg.solve_ex(identity - jacobian, residual)[0]
