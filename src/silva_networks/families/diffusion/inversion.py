"""Searching for the noise that a sampler turns into a given image."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass
class SILVADiffusionInversion:
    """The result of `SILVADiffusionEquilibrium.invert`.

    Attributes:
        noise: The best noise found for each image, shaped like the target.
        output: Its sample.
        errors: The mean squared error at the start and after each step, (steps + 1, batch).

    Example:
        >>> sampler = SILVADiffusionEquilibrium(lambda x, t: x / 2, torch.linspace(0.9, 0.1, 10), [9, 4, -1])
        >>> sampler.invert(torch.randn(2, 4), steps=3).errors.shape
        torch.Size([4, 2])
    """

    noise: Tensor
    output: Tensor
    errors: Tensor


@torch.enable_grad()
def fit_noise(
    sample: Callable[[Tensor], Tensor], target: Tensor, start: Tensor, steps: int, learning_rate: float
) -> SILVADiffusionInversion:
    """Adam on the noise alone: the gradients stored in the sampler's weights are left as they are."""
    noise = start.detach().clone().requires_grad_()
    optimizer = torch.optim.Adam([noise], learning_rate)
    best_noise = start.detach().clone()
    best_output = torch.full_like(target, torch.nan)
    errors = []
    for step in range(steps + 1):
        output = sample(noise)
        error = (output - target).square().flatten(1).mean(1)
        errors.append(error.detach())
        better = error <= torch.stack(errors).amin(0)
        best_noise[better] = noise.detach()[better]
        best_output[better] = output.detach()[better]
        if step < steps:
            (noise.grad,) = torch.autograd.grad(error.sum(), noise)
            optimizer.step()
    return SILVADiffusionInversion(best_noise, best_output, torch.stack(errors))
