"""Searching for the noise that a sampler turns into a given image."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...solvers.checks import check_counts, check_number, check_shape
from .ddim import Coefficients, denoise_together


@dataclass
class SILVADiffusionInversion:
    """The result of `SILVADiffusionEquilibrium.invert`.

    Attributes:
        noise: The best noise found for each image, shaped like the target.
        output: Its sample.
        errors: The mean squared error at the start and after each step, (steps + 1, batch).

    Examples:
        >>> sampler = SILVADiffusionEquilibrium(lambda x, t: x / 2, torch.linspace(0.9, 0.1, 10), [9, 4, -1])
        >>> sampler.invert(torch.randn(2, 4), steps=3).errors.shape
        torch.Size([4, 2])
    """

    noise: Tensor
    output: Tensor
    errors: Tensor


@torch.no_grad()
def run_backwards(
    sampler: Any, coefficients: Coefficients, x: Tensor, condition: Any, step_noise: Tensor | None
) -> Tensor:
    """A first guess of the noise: each step is undone with the noise estimate at its end."""
    if sampler.denoiser is None:
        raise ValueError("Without a denoiser DDIM cannot be run backwards. Give invert a first noise.")
    for j in reversed(range(len(sampler.timesteps) - 1)):
        step = coefficients[j : j + 1]
        predicted = denoise_together(sampler.denoiser, x[None], sampler.timesteps[j : j + 1], condition)
        _, epsilon = step.estimates(x, predicted, sampler.prediction)
        x = step.undo(x, epsilon, None if step_noise is None else step_noise[j])[0].to(x.dtype)
    return x


@torch.enable_grad()
def fit_noise(
    sampler: Callable[..., Any],
    inputs: dict[str, Any],
    target: Tensor,
    start: Tensor,
    steps: int,
    learning_rate: float,
) -> SILVADiffusionInversion:
    """Adam on the noise alone: the gradients stored in the sampler's weights are left as they are."""
    check_shape("noise", start, *target.shape)
    check_counts(0, steps=steps)
    check_number("learning_rate", learning_rate)
    noise = start.detach().clone().requires_grad_()
    optimizer = torch.optim.Adam([noise], learning_rate)
    best_noise = start.detach().clone()
    best_output = torch.full_like(target, torch.nan)
    errors = []
    for step in range(steps + 1):
        result = sampler(noise, return_result=True, **inputs)
        inputs = inputs | {"initial_trajectory": result.trajectory.detach()}
        output = result.output
        error = (output - target).square().flatten(1).mean(1)
        errors.append(error.detach())
        better = error <= torch.stack(errors).amin(0)
        best_noise[better] = noise.detach()[better]
        best_output[better] = output.detach()[better]
        if step < steps:
            (noise.grad,) = torch.autograd.grad(error.sum(), noise)
            optimizer.step()
    return SILVADiffusionInversion(best_noise, best_output, torch.stack(errors))
