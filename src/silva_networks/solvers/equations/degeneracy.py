"""Points that meet their equations in floating point without being regular roots.

sigmoid(z) − 1 rounds to zero from z = 17 on, and has no root. z² has one, but no derivative there. Both
are told from roots that are only ill-conditioned by tests that no linear change of variables affects.
"""

from __future__ import annotations

import math
from functools import partial
from itertools import cycle, islice, pairwise

import torch
from torch import Tensor

from ..products import Product
from ..system import nan_if_refused
from .jacobians import Jacobian, Linearization, probes, ratio

_ROUGH = 0.03  # The relative residual of the linear solves here.
_EQUATIONS = 4  # Of a sample, whose way to zero is examined.
_DISTANCES = (1, 4, 7, 8, 16)
_HIGHEST_POWER = 7
_BISECTIONS = 1100  # Enough to come back from the largest float.
_ROUNDS = 6
_STRETCH = 256


def is_doubtful(
    function: Product, here: Linearization, jacobian: Jacobian, moves: Tensor, eps: float
) -> Tensor:
    """The rows whose equations bend within a few of Newton's last `moves`. At a regular root those moves
    are far too short for that."""
    is_bent = _bends(function, here, jacobian, moves, eps)
    # Over the shortest moves rounding looks like a bend. Unlike a true one, it does not grow with the move.
    if is_bent.any() and (is_short := is_bent & (ratio(moves, here.z.abs()) < eps**0.5)).any():
        is_bent &= ~is_short | _bends(function, here, jacobian, moves * (_STRETCH * is_short[:, None]), eps)
    return is_bent | ~moves.any(1) | jacobian.singular


def _bends(function: Product, here: Linearization, jacobian: Jacobian, moves: Tensor, eps: float) -> Tensor:
    near, far = (nan_if_refused(function, here.z.sub(moves, alpha=count)) for count in (4, 8))
    bend = jacobian.solve(far.sub(near, alpha=2).add_(here.value), _ROUGH)
    lengths = moves.abs()
    felt = jacobian.scale(lengths / eps**2) * eps**2  # The terms of a move towards zero would underflow.
    allowed = torch.minimum(felt, lengths.amax(1, True)).add_(here.z.abs(), alpha=16 * eps)
    return ratio(bend, allowed) > 0.5


class Suspect:
    """A supposed root `here` of `function`, with the `jacobian` at that very point."""

    def __init__(self, function: Product, here: Linearization, jacobian: Jacobian, eps: float) -> None:
        self.jacobian = jacobian
        self._function = function
        self._z = here.z
        self._value = here.value
        self._eps = eps
        self._noise = eps * jacobian.terms(jacobian.scale(here.z.abs())).nan_to_num(0.0, 0.0)

    def is_asymptote(self, start: Tensor, moves: Tensor) -> Tensor:
        """The rows in which an equation only tends to zero, and rounding did the rest."""
        z = self._z
        jacobian = self.jacobian
        weakest = jacobian.solve(self._noise * probes(1, z)[0], _ROUGH)
        directions = [
            torch.where(moves.any(1, True), moves, z / 8),
            weakest * (weakest * z).sum(1, True).sign(),
            z * (weakest.abs() > z.abs() / 100) / 8,
        ]
        for way in (z - start, z):  # Their parts that the equations do not feel.
            directions.append((way - jacobian.solve(jacobian.times(way), self._eps**0.5)) / 8)
        return torch.stack([self._fades_along(direction) for direction in directions]).any(0)

    def _fades_along(self, direction: Tensor) -> Tensor:
        fades = torch.zeros_like(direction[:, 0], dtype=torch.bool)
        is_long = direction.abs() > 64 * self._eps * self._z.abs()
        if not is_long.any():
            return fades
        noise = 8 * self._noise
        ahead = self._at(direction, 8)
        restoring = self.jacobian.solve((ahead - self._value).nan_to_num(0.0, 0.0, 0.0), _ROUGH)
        is_free = (is_long & (restoring.abs() < 2 * direction.abs())).any(1) | (ahead.abs() <= 4 * noise).all(
            1
        )
        if not is_free.any():
            return fades
        floor = torch.stack((self._value, ahead, self._at(direction, 24))).nan_to_num(0.0).abs().amax(0)
        distances = direction.new_tensor(_DISTANCES)
        behind = torch.stack([self._at(direction, -distance) for distance in distances]).nan_to_num(0.0).abs()
        heights, highest = behind.max(0)
        is_candidate = is_free[:, None] & (heights > 8 * torch.maximum(floor, noise))
        is_candidate &= heights > 2 * distances[highest] * self.jacobian.times(direction).abs()
        for _ in range(_EQUATIONS):
            is_left, index = (is_candidate & ~fades[:, None]).max(1, True)
            if not is_left.any():
                break
            is_candidate.scatter_(1, index, False)
            outside = self._z - distances[highest.gather(1, index)] * direction * is_left
            fades |= self._has_tail(outside, index, floor.gather(1, index), noise.gather(1, index))[:, 0]
        return fades

    def _has_tail(self, outside: Tensor, index: Tensor, floor: Tensor, noise: Tensor) -> Tensor:
        """Whether equation `index` falls from `outside` to a `floor` of rounding, more slowly than any power
        does. A true plateau, as of relu(1 − z), begins at a definite point."""

        def size(z: Tensor) -> Tensor:
            return nan_if_refused(self._function, z).gather(1, index).abs()

        crossing = partial(_bisect, size, self._z, outside)
        # Terms that cancel, as in sigmoid(z) − 1, round far more coarsely than the Jacobian tells.
        rounding = size(crossing(torch.maximum(noise, size(self._z))))
        factor = ((size(outside) / rounding) ** (1 / 5)).clamp_max(4)
        is_flat = (floor <= 2 * (rounding + noise)) & (factor > 1.4)
        if not is_flat.any():
            return is_flat
        points = torch.stack([crossing(rounding * factor**power) for power in (1, 2, 3)])
        is_flat &= size(points[1]) < rounding * factor**2.5  # It is no jump.
        first, second = points.diff(dim=0).abs().amax(2, True)
        # The power m takes factor^(1/m) times as long for the second stretch, and an exponential as long.
        return is_flat & (second < factor ** (1 / _HIGHEST_POWER) * first)

    def _at(self, direction: Tensor, length: Tensor | float) -> Tensor:
        return nan_if_refused(self._function, self._z + length * direction)

    def uncertainty(self) -> Tensor:
        """A move of several times the root's error, which leads away from the root."""
        value = self._value
        finfo = torch.finfo(value.dtype)
        least = finfo.tiny * finfo.eps * self._z.any(1, True).to(value.dtype)
        push = 8 * (value.abs() + self._noise + least).copysign(value.where(value != 0, probes(1, value)[0]))
        for _ in range(round(-math.log(self._eps, 4))):
            move = self.jacobian.solve(push, _ROUGH).nan_to_num(0.0, 0.0, 0.0)
            is_reached = (self.jacobian.times(move) - push).abs() < push.abs() / 4
            if not (is_rough := is_reached & self._is_rounding(move, push)).any():
                break
            push = torch.where(is_rough, 4 * push, push)
        return move

    def _is_rounding(self, move: Tensor, expected: Tensor) -> Tensor:
        """The equations that answer `move` with nothing, with jumps, or with more than their slope gives."""
        last = Linearization.at_trial(self._function, self._z + 3 * move)
        values = torch.stack((self._value, self._at(move, 1), self._at(move, 2), last.value))
        first, second, third = (values.diff(order, 0)[-1] for order in (1, 2, 3))
        is_steep = first.abs() > 4 * expected.abs()
        weights = torch.where(is_steep, first.abs().where(is_steep, torch.inf).amin(1, True) / first, 0)
        is_steep &= (last.vjp(weights) * move).sum(1, True) < (weights * first).sum(1, True) / 4
        return (first == 0) | (third.abs() > torch.maximum(first.abs(), second.abs()) / 2) | is_steep


def _bisect(size: Product, inside: Tensor, outside: Tensor, level: Tensor) -> Tensor:
    """The point between `inside` and `outside` at which `size` has just risen above `level`."""
    for _ in range(_BISECTIONS):
        middle = inside / 2 + outside / 2
        found = size(middle)
        is_over = ((middle == inside) | (middle == outside)).all(1, True)
        inside = torch.where(found <= level, middle, inside)
        outside = torch.where(found <= level, outside, middle)
        if (is_over | ((found > level) & (found < 1.01 * level))).all():
            break
    return outside


class Drift:
    """How the Jacobian of `function` changes within the `uncertainty` of its root `z`.

    It is taken at three points on one side of the root, so a kink does not count.
    """

    def __init__(self, function: Product, z: Tensor, uncertainty: Tensor) -> None:
        self._points = [Linearization.at_trial(function, z + count * uncertainty) for count in (1, 2, 3)]

    def undermines(self, x: Tensor, jacobian: Jacobian, transposed: bool) -> Tensor:
        """The rows in which the solution `x` of a system with `jacobian` rests on a slope that vanishes at
        the root. Its change then feeds itself, while that of an entry which is merely near zero dies out."""
        scale = jacobian.scale(x.abs())
        products = [point.vjp if transposed else point.jvp for point in self._points]
        for before, after in islice(cycle(pairwise(products)), _ROUNDS):
            change = jacobian.solve((after(x) - before(x)).nan_to_num(0.0, 0.0, 0.0), _ROUGH)
            x = (2 * change).nan_to_num(torch.inf).clamp(-scale, scale)
            if not (is_unsettled := ratio(x, scale) > 0.5).any():
                break
        return is_unsettled
