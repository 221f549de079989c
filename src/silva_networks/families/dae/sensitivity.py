"""What drives the derivatives of the solution, so that the steps can be made short enough for them.

A solution at rest allows steps of any length, and its derivatives do not. They obey the linearised equations,
forced by F's own derivatives. One random sum of those stands for each kind. Its terms, and then
its equations, are brought to one size on a first solution, so that no large one hides a small one.
"""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...solvers.equations.jacobians import Linearization, probes, reciprocal
from ...solvers.products import Product
from .radau import Tolerance

_DRAWS = 4
_MARGIN = 1e4  # Each term is scaled down until its rounding is this far below rtol, or no step would do.


class Survey(NamedTuple):
    """The stages of a first solution, (width, stages, steps), with F at their times.

    Attributes:
        rows: The sample that took each step.
        rates: For each unknown and sample, (width, 1, samples), 1 / the span of time for y, and 0 for z.
    """

    function: Product
    points: Tensor
    rows: Tensor
    rates: Tensor

    def mean(self, values: Tensor) -> Tensor:
        """Of each sample's values, (width, 1, samples)."""
        return self._reduce(values.mean(1, True), "mean")

    def largest(self, values: Tensor) -> Tensor:
        """Of each sample's magnitudes, (width, 1, samples)."""
        return self._reduce(values.abs().nan_to_num_(0.0, 0.0).amax(1, True), "amax")

    def _reduce(self, values: Tensor, how: str) -> Tensor:
        index = self.rows.expand_as(values)
        return torch.zeros_like(self.rates).scatter_reduce_(2, index, values, how, include_self=False)


class _Forcing(NamedTuple):
    """A derivative in this `direction`, less `offset` and times `scale`, which are (width, 1, samples)."""

    direction: Tensor
    offset: Tensor
    scale: Tensor


class Sensitivity:
    """Three kinds of forcing: F's derivatives by the state, by the `captured` tensors, and of second order.

    Attributes:
        units: The size of each unknown, (width, 1, samples). A forcing moves it by about that much.
    """

    def __init__(self, captured: list[Any], survey: Survey, tolerance: Tolerance) -> None:
        function, points, rows, rates = survey
        self._captured = captured
        self.units = survey.largest(points) + tolerance.unit[:, None]
        units = self.units[..., rows]
        draws = probes(_DRAWS, points.flatten()).view(_DRAWS, *points.shape)
        jvp = Linearization(function, points).jvp
        # About the share of its unit by which an unknown moves for a forcing of 1.
        response = reciprocal(
            units * rates[..., rows] + _size(jvp(units * draw).nan_to_num(0.0) for draw in draws)
        )
        eps = torch.finfo(points.dtype).eps
        margin = _MARGIN / tolerance.rtol
        samples = []
        for draw in draws:  # What changes with the last bits of the points and the cotangent is rounding.
            here = _Derivatives(function, points, units, captured, draw * response)
            there = _Derivatives(
                function, points * (1 + 2 * eps * draw), units, captured, 0.7 * draw * response
            )
            samples.append(
                [(a.detach(), b.detach() / 0.7) for a, b in zip(here.kinds, there.kinds, strict=True)]
            )
        self._forcings: list[_Forcing] = []
        for kind, pairs in enumerate(zip(*samples, strict=True)):
            gain = _size(a for a, _ in pairs)
            gain = gain + margin * _size(a - b for a, b in pairs).maximum(eps * gain)
            # A term that was zero at every point may yet act between them.
            direction = (probes(_DRAWS, gain)[1, 0] / gain.where(gain != 0, 1)).nan_to_num_(0.0, 0.0, 0.0)
            forcing, again = (each.along(kind, direction) for each in (here, there))
            # Of the Jacobian only the changes count. Its diagonal would hide those of a weak coupling.
            offset = survey.mean(forcing) * (kind == 0)
            size = (forcing - offset[..., rows]).abs()
            rounding = (forcing - again).abs() + eps * offset[..., rows].abs()
            excess = (rounding - tolerance.rtol / 2 * size).clamp_min(0)
            scale = reciprocal(survey.largest(size * response) + margin * survey.largest(excess * response))
            self._forcings.append(_Forcing(direction, offset, scale))

    def forcings(self, function: Product, points: Tensor, rows: Tensor) -> list[Tensor]:
        """One for each kind, at the `points` of the samples `rows`."""
        here = _Derivatives(function, points, self.units[..., rows], self._captured, torch.zeros_like(points))
        return [
            (here.along(kind, direction) - offset[..., rows]) * scale[..., rows]
            for kind, (direction, offset, scale) in enumerate(self._forcings)
        ]


def linearized(jvp: Product, forcing: Tensor | float) -> Product:
    """The right-hand side of a derivative's equations. It is 0 where F has no derivative."""
    return lambda direction: (jvp(direction) + forcing).nan_to_num_(0.0, 0.0, 0.0)


def _size(draws: Iterable[Tensor]) -> Tensor:
    return torch.stack(list(draws)).abs().mean(0)


class _Derivatives:
    """Those of F's product with a cotangent.

    Attributes:
        kinds: The gradient by the state, that by any captured tensors, and the Hessian by both times a random
            vector, if autograd has one. All are flat.
    """

    @torch.enable_grad()
    def __init__(
        self, function: Product, points: Tensor, units: Tensor, captured: list[Any], cotangent: Tensor
    ) -> None:
        self._cotangent = cotangent.requires_grad_()
        shift = points.new_zeros(len(points), 1, 1, requires_grad=True)
        inputs = [shift, *captured]
        gradients = _pull_back(function(points + shift * units), inputs, cotangent)
        first = [_flat(shift.detach() if part is None else part, points) for part in gradients]
        gradient = torch.cat(first)
        self.kinds = [first[0], torch.cat(first[1:])] if captured else first
        with suppress(RuntimeError):  # The user's own second derivative then raises too.
            products = _pull_back(gradient, inputs, probes(_DRAWS, gradient)[0, 0])
            second = (torch.zeros_like(a) if b is None else b for a, b in zip(first, products, strict=True))
            self.kinds.append(torch.cat([_flat(part, points) for part in second]))

    def along(self, kind: int, direction: Tensor) -> Tensor:
        """The same derivative of F itself, in this direction. It is 0 where F has none."""
        (value,) = _pull_back(self.kinds[kind], [self._cotangent], direction, create_graph=False)
        return torch.zeros_like(self._cotangent) if value is None else value.nan_to_num(0.0, 0.0, 0.0)


def _pull_back(
    output: Tensor, inputs: list[Any], cotangent: Tensor, create_graph: bool = True
) -> tuple[Tensor | None, ...]:
    if not output.requires_grad:
        return (None,) * len(inputs)
    return torch.autograd.grad(output, inputs, cotangent, True, create_graph, allow_unused=True)


def _flat(gradient: Tensor, like: Tensor) -> Tensor:
    return torch.real(gradient.to_dense()).flatten().to(like)
