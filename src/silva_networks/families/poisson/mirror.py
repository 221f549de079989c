"""Mirror steps that never raise Ψ(x) = KL(y, Ax) + R(x), for a batch of images."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._torch.modes import is_exporting, is_transformed, largest, outside_inference
from ..._torch.random_state import RandomState
from ...solvers.checks import check_shape
from ...solvers.products import with_pullback

Operator = Callable[[Tensor], Tensor]

_SUFFICIENT = 0.1  # The share of the first-order decrease that a step must achieve.
_SHORT_STEP = 0.03  # As a share of each pixel's shifted intensity.
_HALVINGS = 40
_SHIFT = 0.02  # Of the mean intensity.
_LONGEST = 1e4  # Of the conjugate steps' lengths.
_FARTHEST = 1.8  # Of a step, to which the gradient is extrapolated. From 2 on, its errors would grow.


def _total(values: Tensor) -> Tensor:
    return values.sum(tuple(range(1, values.ndim)))


def _spread(values: Tensor, like: Tensor) -> Tensor:
    """One value for each sample, shaped to broadcast."""
    return values.view(values.shape[0], *[1] * (like.ndim - 1))


def _surely_all(flags: Tensor) -> bool:
    """Whether every flag is set, where that can be read without waiting for a device."""
    return flags.is_cpu and not is_transformed() and all(flags.tolist())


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

    def judge(self, old: Point, new: Point, end_weight: float) -> tuple[Tensor, Tensor]:
        """For which samples Ψ falls enough from `old` to `new`, and its slope at `old` along that step.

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
        if move.dtype == torch.float32 and not _surely_all(falls):
            # A GPU may compute Ψ in TF32, too roughly to judge a short step. There the slopes suffice.
            falls = falls | ((move / (old.x + self.shift)).flatten(1).abs().amax(1) <= _SHORT_STEP)
        return falls & (after <= (2 * _SUFFICIENT - 1) * before), before

    def backtrack(self, x: Tensor, step: Step) -> Tensor:
        """One `step` from `x`, halved for each sample until Ψ falls."""
        x = self.project(x)
        if is_exporting():
            point = self.at(x)
            return step(point, self._length_in_graph(point, step))
        return step(*self.search(x, step))

    def search(self, x: Tensor, step: Step) -> tuple[Point, Tensor]:
        """The point at `x`, and each sample's length for a `step` from it."""
        draws = RandomState(x.device)
        point = self.at(x)
        length = x.new_ones(len(x))
        with torch.no_grad():
            for _ in range(_HALVINGS):
                draws.rewind()  # A trial meets the same dropout masks.
                length, rejected = self._halve(point, step, length)
                if not largest(rejected.any()):
                    break
        return point, length

    def _halve(self, point: Point, step: Step, length: Tensor) -> tuple[Tensor, Tensor]:
        descends, slope = self.judge(point, self.at(step(point, length)), end_weight=1.0)
        rejected = ~descends & (slope < 0)  # Shortening would help neither a zero step nor a NaN.
        return torch.where(rejected, length / 2, length), rejected

    def _length_in_graph(self, point: Point, step: Step) -> Tensor:
        """The same search, as a loop of an exported program."""
        length = point.x.new_ones(len(point.x))
        return torch.while_loop(
            lambda length, rejected: (rejected & (length > 0.5**_HALVINGS)).any(),
            lambda length, _: self._halve(point, step, length),
            (length, length > 0),
        )[0]


class FixedStep:
    """The scaled step, with the length that a search finds at the first call.

    Broyden's method needs a smooth map, and a length that changed from call to call would make it jump.
    """

    def __init__(self, objective: PoissonObjective) -> None:
        self._objective = objective
        self._length: Tensor | None = None

    def __call__(self, x: Tensor) -> Tensor:
        objective = self._objective
        x = objective.project(x)
        if self._length is None:
            point, self._length = objective.search(x, objective.scaled_step)
        else:
            point = objective.at(x)
        return objective.scaled_step(point, self._length)


class ConjugateDescent:
    """Scaled steps that are made conjugate, at one evaluation each.

    A trial's gradient locates the minimum along its line. The gradient there is interpolated, and the next
    step leaves from there. For a quadratic Ψ these are conjugate gradients. A sample that a trial does not
    improve starts again from its last image with a shorter step, so no sample waits for another's
    backtracking. The calls must be a plain iteration from `start`.
    """

    def __init__(self, objective: PoissonObjective, start: Tensor, length: Tensor) -> None:
        self._objective = objective
        self._length = length
        self._least = length / 4
        self._trial = start
        self._point: Point | None = None
        self._base: Point | None = None
        self._is_plain = torch.ones_like(length, dtype=torch.bool)
        self._is_new = False

    def __call__(self, _latest: Tensor) -> Tensor:
        objective = self._objective
        new = objective.at(self._trial)  # Not in the constructor: only calls share the solve's dropout masks.
        if self._point is None or self._base is None:
            self._point = self._base = new
            self._trial = objective.scaled_step(new, self._length)
        else:
            self._advance(self._point, self._base, new)
        self._is_new = True
        return self._point.x

    def take_point(self, x: Tensor) -> Point | None:
        """The last call's point, if it is at `x` and was not taken yet. It spares a check its evaluation."""
        is_known = self._is_new and not torch.is_grad_enabled()
        self._is_new = False
        return self._point if is_known and self._point and torch.equal(x, self._point.x) else None

    def _advance(self, old: Point, base: Point, new: Point) -> None:
        objective = self._objective
        descends, slope = objective.judge(old, new, end_weight=0.5)
        # Shortening a plain step would help neither a zero step nor a NaN.
        accepted = descends | (self._is_plain & ~(slope < 0))
        move = new.x - base.x
        change = new.gradient - base.gradient
        curvature = _total(move * change)
        is_convex = curvature > 0
        minimum = torch.where(is_convex, _total(base.gradient * move) / -curvature, 2)  # In steps.
        length = (self._length * minimum.clamp(1 / 16, 4)).clamp_max_(_LONGEST)
        is_conjugate = accepted & is_convex & (minimum > 0)
        reach = _spread(minimum.clamp_max(_FARTHEST), move)
        base = Point(
            objective.project(base.x.addcmul(reach, move)),
            new.intensity,
            base.gradient.addcmul(reach, change),
        )
        self._point = new
        if not _surely_all(is_conjugate):
            self._point = _where(accepted, new, old)
            base = _where(is_conjugate, base, self._point)
            retry = length.minimum(self._length / 2)
            length = torch.where(accepted, length, retry)
            # Rounding in the gradient looks like curvature, and under TF32 would shrink the steps to nothing.
            # So only a rejected step lowers the least length.
            self._least = torch.where(accepted, self._least, self._least.minimum(retry / 4))
        self._length = length.maximum(self._least)
        plain = objective.scaled_step(base, self._length)
        overlap = torch.where(is_conjugate, _total((plain - base.x) * change) / curvature, 0)
        momentum = (_spread(overlap, move) * move).nan_to_num_(0.0)
        self._trial = objective.project(plain - momentum)
        self._base = base
        self._is_plain = ~is_conjugate


def _where(chosen: Tensor, first: Point, second: Point) -> Point:
    pairs: Any = zip(first, second, strict=True)
    return Point(*(b if a is None else torch.where(_spread(chosen, a), a, b) for a, b in pairs))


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
