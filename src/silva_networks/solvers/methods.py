"""The methods. Each only takes steps; the loop decides when to stop."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor

from .krylov import cycle_length, gmres_cycle
from .products import Product
from .state import Indices
from .stopping import Monitor
from .system import System

_LARGE_HISTORY = 1 << 16


class Method(ABC):
    """A way to move towards a fixed point.

    Attributes:
        damping: The fraction of each plain step that is taken, or None if the steps are not plain.
        has_jumped: Whether the latest plain steps were followed by anything else.
        jumped: Each row's sum of the squares of those jumps, on a user's map.
        magnified: The part of that sum which came before the row passed a saddle.
        reach: The most steps between two convergence checks.
    """

    name: str
    damping: float | None = None
    has_jumped = False
    jumped: Any = 0.0
    magnified: Any = 0.0
    reach = 4

    @abstractmethod
    def advance(self, system: System, monitor: Monitor, x: Tensor, steps: int) -> tuple[Tensor, int]:
        """Takes at most `steps` steps from `x`. Returns the new iterate and the steps taken."""

    def plan(self, system: System, monitor: Monitor, x: Tensor, steps: int) -> int:
        """How many steps to take before the next check, where the loop would take `steps`."""
        return min(steps, self.reach)

    def keep(self, rows: Indices) -> None:
        """Cuts what is remembered down to these rows."""
        _keep_rows(self, rows)


def _keep_rows(owner: object, rows: Indices) -> None:
    for name, value in list(vars(owner).items()):
        if isinstance(value, Tensor):
            setattr(owner, name, value[torch.as_tensor(rows, device=value.device)])
        elif isinstance(value, History):
            value.buffer = value.buffer[:, torch.as_tensor(rows, device=value.buffer.device)]
        elif isinstance(value, Mixer):
            _keep_rows(value, rows)


class Picard(Method):
    """x ← x + α(f(x) − x)."""

    name = "picard"
    damping: float
    reach = 64

    def __init__(self, damping: float) -> None:
        self.damping = damping

    def advance(self, system: System, monitor: Monitor, x: Tensor, steps: int) -> tuple[Tensor, int]:
        return self.repeat(system, x, steps), steps

    def repeat(self, system: System, x: Tensor, steps: int) -> Tensor:
        if self.damping == 1:
            return system.repeat(x, steps)
        for _ in range(steps):
            x = torch.lerp(x, system.step(x), self.damping)
        return x


class History:
    """The latest `capacity` vectors of each row, in one buffer that is written in place."""

    def __init__(self, capacity: int, like: Tensor) -> None:
        self.buffer = like.new_empty(capacity, *like.shape)

    def put(self, slot: int, value: Tensor, minus: Tensor | None = None) -> None:
        if torch.is_grad_enabled():  # Unrolling needs the old contents.
            self.buffer = self.buffer.clone()
            self.buffer[slot] = value if minus is None else value - minus
        elif minus is None:
            self.buffer[slot] = value
        else:
            torch.sub(value, minus, out=self.buffer[slot])

    def first(self, count: int) -> Tensor:
        """Shaped (rows, count, size)."""
        return self.buffer[:count].transpose(0, 1)


def combine(weights: Tensor, vectors: Tensor) -> Tensor:
    """Each row's weighted sum of its (rows, count, size) `vectors`."""
    return torch.bmm(weights.reshape(-1).view(len(weights), 1, -1), vectors)[
        :, 0
    ]  # Plain strides are faster.


class Mixer:
    """Anderson's memory: how the residual and the step's target changed over the latest `history` steps."""

    _residual: Tensor
    _target: Tensor
    _gram: Tensor | None = None

    def __init__(self, history: int, ridge: float | None) -> None:
        self._history = history
        self._ridge = ridge
        self._fitted = 0
        self.count = -1

    def remember(self, residual: Tensor, target: Tensor) -> None:
        if self.count < 0:
            self._changes = History(self._history + 1, residual)  # The latest residual goes first.
            self._moves = History(self._history, residual)
        else:
            slot = self.count % self._history
            self._changes.put(slot + 1, residual, self._residual)
            self._moves.put(slot, target, self._target)
        self.count += 1
        self._residual = residual
        self._target = target

    def slots(self) -> list[int]:
        """Where the remembered changes are, oldest first."""
        return [step % self._history for step in range(max(0, self.count - self._history), self.count)]

    def fit(self, system: System, focus: Tensor | None) -> tuple[Tensor, Tensor]:
        """The mix of the changes that is nearest to the latest residual, and the Gram matrix of them all."""
        self._changes.put(0, self._residual)
        vectors = self._changes.first(min(self.count, self._history) + 1)
        if focus is None and vectors.numel() >= _LARGE_HISTORY and not torch.is_grad_enabled():
            gram = self._updated_gram(vectors)
        else:
            vectors = vectors if focus is None else vectors * focus[:, None]
            gram = torch.bmm(vectors, vectors.mT)
        gram = system.samples.sum(gram)
        finfo = torch.finfo(gram.dtype)
        ridge = 16 * finfo.eps if self._ridge is None else self._ridge
        matrix = gram[:, 1:, 1:].clone()
        matrix.diagonal(0, 1, 2).mul_(1 + ridge).add_(finfo.tiny)
        return torch.linalg.solve_ex(matrix, gram[:, 0, 1:])[0].nan_to_num(0.0, 0.0, 0.0), gram

    def correction(self, weights: Tensor) -> Tensor:
        return combine(weights, self._moves.first(weights.shape[1]))

    def _updated_gram(self, vectors: Tensor) -> Tensor:
        """Multiplies only the vectors that were written since the last time."""
        count = vectors.shape[1]
        if self._gram is None:
            self._gram = vectors.new_zeros(len(vectors), self._history + 1, self._history + 1)
        gram = self._gram[:, :count, :count]
        for slot in (0, *{1 + step % self._history for step in range(self._fitted, self.count)}):
            gram[:, slot] = gram[:, :, slot] = torch.bmm(vectors[:, slot : slot + 1], vectors.mT)[:, 0]
        self._fitted = self.count
        return gram


class Anderson(Method):
    """Anderson mixing of the latest `history` steps."""

    name = "anderson"

    def __init__(self, mixing: float, history: int, ridge: float | None) -> None:
        self._mixing = mixing
        self._mixer = Mixer(history, ridge)

    def advance(self, system: System, monitor: Monitor, x: Tensor, steps: int) -> tuple[Tensor, int]:
        focus = monitor.focus()
        for _ in range(steps):
            fx = system.step(x)
            residual = fx - x
            x = fx if self._mixing == 1 else torch.lerp(x, fx, self._mixing)
            self._mixer.remember(residual, x)
            if self._mixer.count:
                x = x - self._mixer.correction(self._mixer.fit(system, focus)[0])
        return x, steps


class Broyden(Method):
    """Broyden's method, keeping (I − J)⁻¹ ≈ I + Σ u vᵀ over the latest `history` steps."""

    name = "broyden"

    def __init__(self, alpha: float, history: int) -> None:
        self._alpha = alpha
        self._history = history
        self._count = 0

    def inverse(self, rows: Tensor, transposed: bool = False) -> Tensor:
        if self._count == 0:
            return rows
        left = self._left.first(self._count)
        right = self._right.first(self._count)
        if transposed:
            return rows + combine(self._sum(torch.bmm(rows[:, None], left.mT)[:, 0]), right)
        return rows + combine(self._sum(torch.bmm(rows[:, None], right.mT)[:, 0]), left)

    def advance(self, system: System, monitor: Monitor, x: Tensor, steps: int) -> tuple[Tensor, int]:
        if self._count == 0:
            self._left = History(self._history, x)
            self._right = History(self._history, x)
            self._sum = system.samples.sum
        residual = system.step(x) - x
        direction = self.inverse(residual)
        for _ in range(steps):
            move = direction if self._alpha == 1 else self._alpha * direction
            x = x + move
            previous = residual
            residual = system.step(x) - x
            if self._count == self._history:  # Later terms correct earlier ones, so all go together.
                self._count = 0
                direction = previous
            direction = self._update(move, direction, residual, x)
        return x, steps

    def _update(self, move: Tensor, direction: Tensor, residual: Tensor, x: Tensor) -> Tensor:
        """Adds a term, and returns the inverse times `residual`. `direction` was that for the last one."""
        # The update does not depend on the move's scale, which could overflow when squared.
        finfo = torch.finfo(x.dtype)
        scale = self._sum(move.detach().abs().amax(1, keepdim=True)).clamp_min(finfo.tiny)
        unit = move / scale
        remaining = self.inverse(residual)
        predicted = direction - remaining
        overlap = self._dot(unit, predicted)
        # A move at rounding level, or a vanishing denominator, says nothing about the Jacobian.
        resolved = scale > 2 * finfo.eps * self._sum(x.abs().amax(1, keepdim=True))
        usable = resolved & (overlap.abs() > finfo.eps * scale)
        left = (move - predicted) / torch.where(usable, overlap, torch.inf)
        right = self.inverse(unit, transposed=True)
        self._right.put(self._count, right)
        self._left.put(self._count, left)
        self._count += 1
        return torch.addcmul(remaining, left, self._dot(unit, remaining))

    def _dot(self, left: Tensor, right: Tensor) -> Tensor:
        return self._sum((left * right).sum(1, keepdim=True))


def _unfinished_residual(system: System, monitor: Monitor, x: Tensor) -> tuple[Tensor, Any]:
    """The residual of the blocks that still need work, and the mask that selects them."""
    focus = monitor.focus()
    mask = 1 if focus is None else focus != 0
    return (system.step(x) - x) * mask, mask


def _solve_linear(
    system: System, product: Product, rhs: Tensor, steps: int, fall: Tensor | float
) -> tuple[Tensor, int]:
    """Cuts the residual of `e = rhs + product(e)` by the factor `fall`, at unit scale."""
    shape = (1, -1) if system.samples.has_groups else rhs.shape  # The groups then share one Krylov space.
    rows = rhs.nan_to_num(0.0, 0.0, 0.0).reshape(shape)
    scale = rows.abs().amax(1, keepdim=True).clamp_min(torch.finfo(rows.dtype).tiny)
    rows = rows / scale
    if system.samples.has_groups and isinstance(fall, Tensor):
        fall = fall.min()

    def on_rows(vector: Tensor) -> Tensor:
        return product(vector.reshape(rhs.shape)).nan_to_num(0.0).reshape(shape)

    solution, taken = gmres_cycle(on_rows, rows, min(steps, cycle_length(rows)), fall * rows.norm(dim=1))
    return (solution * scale).reshape(rhs.shape), taken


class Gmres(Method):
    """Restarted GMRES on an affine map. A step is one Jacobian product."""

    name = "gmres"
    reach = 256

    def plan(self, system: System, monitor: Monitor, x: Tensor, steps: int) -> int:
        return self.reach  # A cycle ends by itself once it is close enough.

    def advance(self, system: System, monitor: Monitor, x: Tensor, steps: int) -> tuple[Tensor, int]:
        residual, _ = _unfinished_residual(system, monitor, x)
        excess = system.samples.max(monitor.now.residual / monitor.allowed).clip(1, 1 / system.layout.eps)
        fall = system.layout.expand_blocks(0.25 / excess[:, None])[:, 0].nan_to_num(1.0)
        product = system.linear if system.is_linear else _Differences(system, x)
        move, taken = _solve_linear(system, product, residual, steps, fall)
        return x + move, taken


class _Differences:
    """Jacobian products of unit vectors by finite differences, which any map allows."""

    def __init__(self, system: System, x: Tensor) -> None:
        self._system = system
        self._x = x
        self._fx = system.step(x)
        scale = system.samples.sum(torch.maximum(x.abs().amax(1, True), self._fx.abs().amax(1, True)))
        self._width = (system.layout.eps * x.shape[1]) ** 0.5 * torch.where(scale > 0, scale, 1)
        self._width = self._width.clamp_max(0.03 * torch.where(scale > 0, scale, 1))

    def __call__(self, direction: Tensor) -> Tensor:
        return (self._system.step(self._x + self._width * direction) - self._fx) / self._width


class Newton(Method):
    """Newton's method with GMRES, and backtracking for each sample. Its steps stay in the span of the
    residuals, so it keeps what the map conserves."""

    name = "newton"
    reach = 1
    _HALVINGS = 12

    def __init__(self, alpha: float) -> None:
        self._alpha = alpha

    def advance(self, system: System, monitor: Monitor, x: Tensor, steps: int) -> tuple[Tensor, int]:
        fx = system.step(x)
        residual, mask = _unfinished_residual(system, monitor, x)
        unit = system.layout.expand_blocks(monitor.now.total.clip(1e-37, None)[:, None])

        def norm(vector: Tensor) -> Tensor:
            return system.samples.sum((vector * mask / unit).square().sum(1, keepdim=True)).sqrt()

        direction, _ = _solve_linear(system, _Differences(system, x), residual, x.numel(), 1e-3)
        before = norm(residual)
        settled = system.layout.expand_blocks(1.0 * ~monitor.open[:, None]) > 0
        length = torch.full_like(before, self._alpha)
        for _ in range(self._HALVINGS):
            trial = torch.addcmul(x, length, direction)
            accepted = settled | (norm(system.step(trial) - trial) < (1 - 1e-4 * length) * before)
            if accepted.all():
                return trial, 1
            length = torch.where(accepted, length, length / 2)
        # Where the Jacobian is singular, a plain step moves to a point where it may not be.
        return torch.where(accepted, trial, fx), 1
