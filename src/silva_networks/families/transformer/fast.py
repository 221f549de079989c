"""A preconditioner for attention that is spread over all the tokens, as it is early in training.

Such attention passes on the tokens' mean and little else, so only the mean is slow to settle. The
blocks act on it much as they would on a sequence of one token, whose equation is small enough for
Newton's method.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from ...solvers.problem import Iteration, Problem

_ALIKE = 0.3  # Tokens differ from their mean by less than this share of it.
_SETTLING_STEPS = 3
_LARGEST_GAIN = 3.0  # Beyond it the equation of one token is too nearly singular to be a guide.
_NUDGE = 1e-3


@torch.no_grad()
def with_mean_corrected(problem: Problem) -> Problem:
    """For a map of (batch, tokens, dim) states and of an injection for each token."""
    (injection,), (_, tokens, dim) = problem.args, problem.start.shape
    if dim > 3 * tokens:  # The Jacobian costs as much as `dim` tokens do.
        return problem
    image = problem.map(problem.start, injection)
    mean = _mean(image)
    alike = (image - mean).norm(dim=2).mean(1)[:, None, None] < _ALIKE * mean.norm(dim=2, keepdim=True)
    if 2 * alike.sum() <= len(alike):  # The other samples would keep the solve going anyway.
        return replace(problem, start=image)

    # One token's equation, shifted so that its first step is the mean of the true one.
    injection = _mean(injection)
    missed, z = mean - problem.map(_mean(problem.start), injection), mean
    for _ in range(_SETTLING_STEPS):
        z = problem.map(z, injection) + missed
    # Its Jacobian by differences, and gain = (I − J)⁻¹ − I, which multiplies rows from the right.
    identity = torch.eye(dim, dtype=z.dtype, device=z.device)
    nudge = _NUDGE * z.norm(dim=2, keepdim=True)
    points = torch.cat((z, z + nudge * identity), 1)
    images = problem.map(points.view(-1, 1, dim), injection.repeat_interleave(dim + 1, 0)).view_as(points)
    gain = torch.linalg.inv_ex(identity - (images[:, 1:] - images[:, :1]) / nudge)[0] - identity
    usable = alike & (gain.norm(dim=(1, 2), keepdim=True) < _LARGEST_GAIN * dim**0.5)
    gain = torch.where(usable, gain, 0)
    residual = images[:, :1] + missed - z
    start = image + torch.where(usable, z + residual + residual @ gain - mean, 0)

    def adjoint(backward: Problem, _image: Tensor) -> Problem:
        return replace(backward, iteration=_corrected(backward.start, gain.mT))

    return replace(problem, start=start, iteration=_corrected(start, gain), adjoint=adjoint)


def _corrected(start: Tensor, gain: Tensor) -> Callable[[], Iteration]:
    def refine(z: Tensor, image: Tensor, gain: Tensor) -> Tensor:
        return image + _mean(image - z) @ gain

    return partial(Iteration, refine, start, (gain,), refines=True, tentative=True)


def _mean(values: Tensor) -> Tensor:
    return values.mean(1, keepdim=True)
