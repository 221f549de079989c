"""Mirror steps that never raise Ψ(x) = KL(y, Ax) + R(x), for a batch of images."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._torch.modes import is_exporting, largest, outside_inference
from ..._torch.random_state import RandomState
from ...solvers.checks import check_shape
from ...solvers.products import with_pullback

Operator = Callable[[Tensor], Tensor]

_SUFFICIENT = 0.1  # The share of the first-order decrease that a step must achieve.
_SHORT_STEP = 0.03  # As a share of each pixel's shifted intensity.
_HALVINGS = 40
_SHIFT = 0.02  # Of the mean intensity.
_LONGEST = 1e4  # Of the spectral steps' lengths.


def _total(values: Tensor) -> Tensor:
    return values.flatten(1).sum(1)


def _spread(values: Tensor, like: Tensor) -> Tensor:
    """One value for each sample, shaped to broadcast."""
    return values.view(len(values), *[1] * (like.ndim - 1))


class Point(NamedTuple):
    """An image with Ax and ∇Ψ, and with R if that is known, or else with ∇R."""

    x: Tensor
    intensity: Tensor
    gradient: Tensor
    penalty: Tensor | None = None
    penalty_gradient: Tensor | None = None


Step = Callable[[Point, Tensor], Tensor]  # From a point and each sample's length, to the next image.


@dataclass
class PoissonObjective:
    """Ψ for one batch of observations. It has R, only ∇R, or no regulariser."""

    observation: Tensor
    forward: Operator
    adjoint: Operator
    regularizer: Operator | None
    regularizer_gradient: Operator | None
    minimum: float | None
    maximum: float | None
    minimum_denominator: float

    def __post_init__(self) -> None:
        y = self.observation
        self._eps = torch.finfo(y.dtype).eps
        self._tiny = torch.finfo(y.dtype).tiny ** 0.5
        self._counts = _total(y.detach())
        self.sensitivity = self.adjoint(torch.ones_like(y))
        seen = self.sensitivity.detach()
        # The flat image that gives as many counts. Derived sizes follow it, so units do not matter.
        level = self._counts / _total(seen)
        level = _spread(torch.where(level == 0, 1, level), seen)
        self._floor: Any = self._eps * level if self.minimum is None else self.minimum
        self.shift = _SHIFT * level
        # A pixel that no detector sees is still moved by the regulariser.
        self.weight = 1 / seen.clamp_min(0.1 * _spread(seen.flatten(1).mean(1), seen))

    def project(self, x: Tensor) -> Tensor:
        x = x.clamp_min(self._floor)
        return x if self.maximum is None else x.clamp_max(self.maximum)

    def interior(self, x: Tensor) -> Tensor:
        """A start near `x`. Burg's step would never move a zero."""
        return self.project(torch.where(x <= 0, self.shift, x))

    def back_projection(self) -> Tensor:
        """Aᵀy / AᵀA1, which is exact for a flat image and for a diagonal A."""
        response = self.adjoint(self.forward(torch.ones_like(self.sensitivity)))
        return self.adjoint(self.observation) / torch.where(response > 0, response, 1)

    def data_term(self, x: Tensor) -> Point:
        """The point without the regulariser: its gradient is Aᵀ(1 − y/Ax)."""
        intensity = self.forward(x).clamp_min(self._tiny)
        check_shape("forward_operator(image)", intensity, *self.observation.shape)
        return Point(x, intensity, self.adjoint((intensity - self.observation) / intensity))

    def at(self, x: Tensor) -> Point:
        point = self.data_term(x)
        if self.regularizer is not None:
            penalty, penalty_gradient = _value_and_gradient(self.regularizer, x)
            return Point(x, point.intensity, point.gradient + penalty_gradient, penalty)
        if self.regularizer_gradient is None:
            return point
        penalty_gradient = self.regularizer_gradient(x)
        check_shape("regularizer_gradient(image)", penalty_gradient, *x.shape)
        return Point(x, point.intensity, point.gradient + penalty_gradient, None, penalty_gradient)

    def burg_step(self, point: Point, length: Tensor, step_size: float | None) -> Tensor:
        """x / (1 + τ·x·∇Ψ). τ is `length` times the step size, or else times 1 / max(x·Aᵀ1), the
        reciprocal of a bound on the data term's curvature near a solution."""
        x = point.x
        tau = length * step_size if step_size else length / (x * self.sensitivity).flatten(1).amax(1)
        return self.project(
            x / (1 + _spread(tau, x) * x * point.gradient).clamp_min(self.minimum_denominator)
        )

    def scaled_step(self, point: Point, length: Tensor | None = None) -> Tensor:
        """Burg's step for x + shift, in which each pixel has its own τ = length / ((x + shift)·Aᵀ1).

        It rests where Burg's does. But dim pixels move as fast as bright ones, and a pixel can
        reach the floor and leave it again, so a small step does mean a nearly stationary image.
        """
        weight = self.weight if length is None else self.weight * _spread(length, point.x)
        change = (weight * point.gradient).clamp_min(self.minimum_denominator - 1)
        return self.project(torch.addcmul(point.x, self.shift, change, value=-1) / (1 + change))

    def rejects(self, old: Point, new: Point, end_weight: float) -> Tensor:
        """The samples for which the step from `old` to `new` is too long.

        Near a solution, changes in Ψ are lost in rounding, so the decrease is judged by the slopes
        at both ends, and Ψ itself is only required not to rise. Where R has no value, its change
        is taken from those slopes: an `end_weight` of ½ is exact if R is quadratic, and one of 1 is
        an upper bound if R is convex.
        """
        move = new.x - old.x
        before = _total(old.gradient * move)
        after = _total(new.gradient * move)
        log_ratio = (new.intensity / old.intensity).log_()
        rise = _total(torch.addcmul(new.intensity - old.intensity, self.observation, log_ratio, value=-1))
        size = self._counts
        if old.penalty is not None and new.penalty is not None:
            rise = rise + (new.penalty - old.penalty)
            size = size + 8 * old.penalty.abs()
        elif old.penalty_gradient is not None and new.penalty_gradient is not None:
            rise = rise + _total(old.penalty_gradient.lerp(new.penalty_gradient, end_weight) * move)
        falls = rise <= self._eps * size
        if move.dtype == torch.float32:
            # A GPU may compute Ψ in TF32, too roughly to judge a short step. There the slopes suffice.
            falls = falls | ((move / (old.x + self.shift)).flatten(1).abs().amax(1) <= _SHORT_STEP)
        descends = falls & (after <= (2 * _SUFFICIENT - 1) * before)
        return ~descends & (before < 0)  # Shortening would help neither a zero step nor a NaN.

    def backtrack(self, x: Tensor, step: Step) -> Tensor:
        """One `step` from `x`, halved for each sample until Ψ falls."""
        x = self.project(x)
        if is_exporting():
            point = self.at(x)
            return step(point, self._length_in_graph(point, step))
        draws = RandomState(x.device)
        point = self.at(x)
        length = x.new_ones(len(x))
        with torch.no_grad():
            for _ in range(_HALVINGS):
                draws.rewind()  # A trial meets the same dropout masks.
                length, rejected = self._halve(point, step, length)
                if not largest(rejected.any()):
                    break
        return step(point, length)

    def _halve(self, point: Point, step: Step, length: Tensor) -> tuple[Tensor, Tensor]:
        rejected = self.rejects(point, self.at(step(point, length)), end_weight=1.0)
        return torch.where(rejected, length / 2, length), rejected

    def _length_in_graph(self, point: Point, step: Step) -> Tensor:
        """The same search, as a loop of an exported program."""
        length = point.x.new_ones(len(point.x))
        return torch.while_loop(
            lambda length, rejected: (rejected & (length > 0.5**_HALVINGS)).any(),
            lambda length, _: self._halve(point, step, length),
            (length, length > 0),
        )[0]


class SpectralDescent:
    """Scaled steps whose lengths come from the last change of gradient (Barzilai and Borwein).

    Each call evaluates one trial, which a sample either takes or answers by shortening its step,
    so no sample waits for another's backtracking. The calls must be a plain iteration from `start`.
    """

    def __init__(self, objective: PoissonObjective, start: Tensor, length: Tensor) -> None:
        self._objective = objective
        self._length = length
        self._least = length / 4
        self._point: Point | None = None
        self._start = start

    def __call__(self, _latest: Tensor) -> Tensor:
        objective = self._objective
        old = self._point
        if old is None:  # Not in the constructor: only these calls share the solve's dropout masks.
            self._point = objective.at(self._start)
            return self._start
        new = objective.at(objective.scaled_step(old, self._length))
        rejected = objective.rejects(old, new, end_weight=0.5)
        move = new.x - old.x
        change = new.gradient - old.gradient
        metric = (old.x + objective.shift) * objective.weight
        curvature = _total(move * change)
        long = _total(move * move / metric) / curvature
        short = curvature / _total((change * move.sign()).square_() * metric)  # Without pixels at a bound.
        length = torch.where(short < 0.5 * long, short, long)
        length = torch.where(curvature > 0, length, 2 * self._length).clamp_max(_LONGEST)
        retry = length.clamp(self._length / 16, self._length / 2)
        # Rounding in the gradient looks like curvature, and under TF32 would shrink the steps to nothing.
        # So only a rejected step lowers the least length.
        self._least = torch.where(rejected, self._least.minimum(retry / 4), self._least)
        self._length = torch.where(rejected, retry, length.maximum(self._least))
        pairs: Any = zip(old, new, strict=True)
        self._point = Point(*(b if a is None else torch.where(_spread(rejected, a), a, b) for a, b in pairs))
        return self._point.x


def _value_and_gradient(regularizer: Operator, x: Tensor) -> tuple[Tensor, Tensor]:
    def penalties(x: Tensor) -> Tensor:
        values = regularizer(x)
        if values.shape[:1] != x.shape[:1]:
            raise ValueError(
                f"The regulariser must return a value for each of the {len(x)} samples; got shape "
                f"{tuple(values.shape)}. Sum over every axis but the first."
            )
        return _total(values[:, None])

    if is_exporting():
        raise NotImplementedError(
            "An exported program cannot differentiate regularizer. Give regularizer_gradient in its place."
        )
    with outside_inference():
        values, pullback = with_pullback(penalties, x.clone())  # Autograd refuses an inference tensor.
        return values.detach(), pullback(torch.ones_like(values))
