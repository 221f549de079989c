"""Searching for the noise that a sampler turns into a given image."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass
class SILVADiffusionInversion:
    """The best `noise` found for each image, its sample, and (steps + 1, batch) mean squared errors."""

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
    best_noise, best_output, errors = start.detach().clone(), torch.full_like(target, torch.nan), []
    for step in range(steps + 1):
        output = sample(noise)
        error = (output - target).square().flatten(1).mean(1)
        errors.append(error.detach())
        better = error <= torch.stack(errors).amin(0)
        best_noise[better], best_output[better] = noise.detach()[better], output.detach()[better]
        if step < steps:
            (noise.grad,) = torch.autograd.grad(error.sum(), noise)
            optimizer.step()
    return SILVADiffusionInversion(best_noise, best_output, torch.stack(errors))
