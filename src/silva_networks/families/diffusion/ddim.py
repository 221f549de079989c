"""The DDIM step (Song et al., 2021), for many noise levels at once."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from ..._torch.modes import is_transformed
from ...solvers.checks import check_shape

PREDICTIONS = ("epsilon", "v_prediction", "sample")


def signal_levels(alphas_cumprod: Tensor, timesteps: Tensor, final_alpha: float) -> Tensor:
    """The schedule at `timesteps`, in float64 on the host: 1 − a loses digits near the clean end."""
    check_shape("alphas_cumprod", alphas_cumprod, "timesteps")
    check_shape("timesteps", timesteps, "levels")
    schedule = F.pad(alphas_cumprod.cpu().double(), (0, 1), value=final_alpha)
    if is_transformed():  # Values cannot be read there. The constructor has checked them.
        return schedule[timesteps.cpu()]
    times, last = timesteps.tolist(), len(alphas_cumprod) - 1
    descending = len(times) > 1 and all(t > t_next for t, t_next in pairwise(times))
    if timesteps.is_floating_point() or not descending or times[0] > last or times[-1] < -1:
        raise ValueError(
            f"timesteps must be two or more descending integers from {last} to -1 (clean); got {times}."
        )
    levels = schedule[times]
    if not (levels[0] > 0 and levels[-2] < 1 and levels[-1] <= 1 and (levels.diff() >= 0).all()):
        raise ValueError(
            "alphas_cumprod must be in (0, 1), or 1 at the output, and must rise as the timesteps fall; got "
            f"{levels.tolist()} at {times}. It is the cumulative product of 1 - beta."
        )
    return levels


@dataclass(frozen=True)
class Steps:
    """Coefficients of steps from signal level a to a′, shaped to scale (steps, batch, ...) tensors.

    Attributes:
        signal: √a.
        noise: √(1 − a).
        next_signal: √a′.
        kept: √(1 − a′ − σ²), the weight of the predicted noise.
        fresh: σ, the weight of new noise.
    """

    signal: Tensor
    noise: Tensor
    next_signal: Tensor
    kept: Tensor
    fresh: Tensor

    @staticmethod
    def between(level: Tensor, next_level: Tensor, eta: float, like: Tensor) -> Steps:
        """`like` is one batch of images."""
        variance = (eta**2 * (1 - level / next_level) * (1 - next_level) / (1 - level)).clamp_min(0)
        squares = (level, 1 - level, next_level, 1 - next_level - variance, variance)
        return Steps(*(square.clamp_min(0).sqrt().to(like).view(-1, *[1] * like.ndim) for square in squares))

    def __getitem__(self, index: slice) -> Steps:
        return Steps(*(value[index] for value in vars(self).values()))

    def estimates(self, x: Tensor, predicted: Tensor, prediction: str) -> tuple[Tensor, Tensor]:
        """The clean image and the noise that a denoiser's output stands for."""
        if prediction == "epsilon":
            return (x - self.noise * predicted) / self.signal, predicted
        if prediction == "sample":
            return predicted, (x - self.signal * predicted) / self.noise
        return self.signal * x - self.noise * predicted, self.signal * predicted + self.noise * x

    def take(self, clean: Tensor, epsilon: Tensor, noise: Tensor | None) -> Tensor:
        result = torch.addcmul(self.next_signal * clean, self.kept, epsilon)
        return result if noise is None else torch.addcmul(result, self.fresh, noise)

    def undo(self, result: Tensor, epsilon: Tensor, noise: Tensor | None) -> Tensor:
        """The state that gives `result`, if `epsilon` is its noise estimate."""
        clean = (result - self.take(torch.zeros_like(result), epsilon, noise)) / self.next_signal
        return self.signal * clean + self.noise * epsilon

    def gaussian_slopes(self, std: float) -> Tensor:
        """Each step's derivative if the data were Gaussian. An infinite `std` gives √(a′/a)."""
        ratio = self.noise / (self.signal * std**2)
        return (self.next_signal + self.kept * ratio) / (self.signal + self.noise * ratio)


def read_scheduler(scheduler: Any) -> dict[str, Any]:
    """The keywords that reproduce a `diffusers.DDIMScheduler` whose timesteps have been set."""
    if not all(hasattr(scheduler, name) for name in ("alphas_cumprod", "final_alpha_cumprod", "config")):
        raise TypeError(
            f"scheduler must be a DDIMScheduler; got {type(scheduler).__name__}. "
            "Use DDIMScheduler.from_config(scheduler.config)."
        )
    if scheduler.num_inference_steps is None:
        raise ValueError("The scheduler has no timesteps yet. Call scheduler.set_timesteps(steps) first.")
    config, timesteps = scheduler.config, scheduler.timesteps.tolist()
    if config.thresholding:
        raise ValueError("Dynamic thresholding is not supported. Use thresholding=False, or a step_operator.")
    # The scheduler steps down by this stride, wherever its next timestep is.
    stride = config.num_train_timesteps // scheduler.num_inference_steps
    if timesteps[1:] != [t - stride for t in timesteps[:-1]]:
        raise ValueError(
            f"The scheduler's timesteps must be {stride} apart, or its steps do not join up; got "
            f"{timesteps[:4]}... Use timestep_spacing='leading'."
        )
    return {
        "alphas_cumprod": scheduler.alphas_cumprod,
        "timesteps": [*timesteps, max(timesteps[-1] - stride, -1)],
        "prediction": config.prediction_type,
        "clip": config.clip_sample_range if config.clip_sample else None,
        "final_alpha": float(scheduler.final_alpha_cumprod),
    }
