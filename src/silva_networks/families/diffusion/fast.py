"""Two ways to spare the denoiser: sampling step by step, and leaving settled steps out of a sweep."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from ...operators.gate import can_skip_steps
from ...solvers.config import SolverConfig
from ...solvers.stopping import StoppingCriteria
from .ddim import Coefficients
from .trajectory import BatchedSteps, Steps

_SETTLED = 0.25  # A step is left out while its input has moved by less than this much of the tolerance.
_FEW_STEPS = 24
_TINY_STATE = 256


def is_faster_step_by_step(noise: Tensor, count: int, config: SolverConfig) -> bool:
    """Sweeps do several times the arithmetic, which a CPU repays only on many steps of tiny states."""
    default_backward = config.backward_solver == "auto" and config.backward_max_iter is None
    allowed = can_skip_steps(config) and config.backward_mode == "implicit" and default_backward
    return allowed and noise.is_cpu and (count <= _FEW_STEPS or noise.numel() >= _TINY_STATE)


def step_by_step(steps: Steps, noise: Tensor, count: int) -> Tensor:
    """The trajectory, (count + 1, batch, ...), of the sequential sampler."""
    states = [noise[None]]
    for step in range(count):
        states.append(steps(step, states[-1]))
    return torch.cat(states)


def affine_step_by_step(
    predict: Callable[[Tensor, Tensor], Tensor],
    prediction: str,
    timesteps: Tensor,
    coefficients: Coefficients,
    x: Tensor,
    step_noise: Tensor | None,
) -> Tensor:
    """The same, for DDIM steps that neither clip nor project. Each is then a weighted sum of the state, the
    denoiser's output and the new noise, whose weights are the step's values at unit vectors."""
    units = torch.eye(3, dtype=x.dtype, device=x.device)
    weights = coefficients.take(*coefficients.estimates(units[0], units[1], prediction), units[2])
    times = timesteps[:-1, None].to(x.device).repeat(1, len(x))
    states = [x]
    for step, (t, (keep, denoise, renew)) in enumerate(zip(times, weights.view(-1, 3).tolist(), strict=True)):
        x = (x * keep).add_(predict(x, t), alpha=denoise)
        states.append(x if step_noise is None else x.add_(step_noise[step], alpha=renew))
    return torch.stack(states)


class CachedSteps:
    """Evaluates only the steps from the first whose input has moved since it was last evaluated."""

    def __init__(self, steps: BatchedSteps, slopes: Tensor, noise: Tensor, config: SolverConfig) -> None:
        self._steps = steps
        self._slopes = slopes
        self._relative = config.stop_mode == "relative"
        criteria = StoppingCriteria(config.tol, self._relative, None, torch.finfo(noise.dtype).eps)
        self._limit = _SETTLED * criteria.tolerance
        self._last: tuple[Tensor, Tensor] | None = None

    def remember(self, inputs: Tensor, outputs: Tensor) -> None:
        self._last = (inputs.detach().clone(), outputs.detach().clone())

    def __call__(self, _first: int, inputs: Tensor) -> Tensor:
        # Leaving out a step that draws random numbers would shift the draws of those after it.
        if self._last is None or torch.is_grad_enabled() or self._steps.independent is False:
            outputs = self._steps(0, inputs)
            self.remember(inputs, outputs)
            return outputs
        seen, outputs = self._last
        first = self._count_settled(inputs, seen)
        if first < len(inputs):
            seen[first:] = inputs[first:]
            outputs[first:] = self._steps(first, inputs[first:])
        return torch.addcmul(outputs, self._slopes, inputs - seen).to(outputs.dtype)

    def _count_settled(self, inputs: Tensor, seen: Tensor) -> int:
        """How many leading steps have, in every sample, the input that they were last given."""
        moved = (inputs - seen).flatten(2).norm(dim=2)
        scale = inputs.flatten(2).norm(dim=2) if self._relative else len(inputs) ** -0.5
        return int((moved <= self._limit * scale).all(1).cumprod(0).sum())
