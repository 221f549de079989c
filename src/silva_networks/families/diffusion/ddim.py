"""The DDIM step (Song et al., 2021), for many noise levels at once."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from ..._torch import pytree
from ...operators.stepping import any_of
from ...solvers.checks import check_shape

PREDICTIONS = ("epsilon", "v_prediction", "sample")
_DDIM_SCHEDULERS = ("DDIMScheduler", "DDIMParallelScheduler")


def signal_levels(alphas_cumprod: Tensor, timesteps: Tensor, final_alpha: float) -> Tensor:
    """The schedule at `timesteps`, in float64 on the host: 1 − a loses digits near the clean end."""
    check_shape("alphas_cumprod", alphas_cumprod, "timesteps")
    check_shape("timesteps", timesteps, "levels")
    times = timesteps.cpu()
    last = len(alphas_cumprod) - 1
    if (
        times.is_floating_point()
        or len(times) < 2
        or any_of((times.diff() >= 0).any() | (times[0] > last) | (times[-1] < -1))
    ):
        raise ValueError(
            f"timesteps must be two or more descending integers from {last} to -1 (clean); "
            f"got {times.tolist()}."
        )
    levels = F.pad(alphas_cumprod.cpu().double(), (0, 1), value=final_alpha)[times.long()]
    in_range = (levels[0] >= 0) & (levels[1] > 0) & (levels[-2] < 1) & (levels[-1] <= 1)
    if any_of(~(in_range & (levels.diff() >= 0).all())):
        raise ValueError(
            "alphas_cumprod must rise as the timesteps fall, and be in (0, 1), or 0 at the noise, or 1 at "
            f"the output; got {levels.tolist()} at {times.tolist()}. It is the cumulative product of "
            "1 - beta."
        )
    return levels


def denoise(denoiser: Callable[..., Any] | None, x: Tensor, t: Tensor, condition: Any) -> Tensor:
    """The denoiser's output for (rows, ...) states, each with its timestep."""
    if denoiser is None:
        raise ValueError("A DDIM step needs a denoiser; this model has only a step_operator.")
    predicted = denoiser(x, t) if condition is None else denoiser(x, t, condition)
    predicted = getattr(predicted, "sample", predicted)  # As diffusers wraps it.
    if not isinstance(predicted, Tensor) or predicted.shape != x.shape:
        check_shape("denoiser(x, t)", predicted, *x.shape)
    return predicted


def denoise_together(denoiser: Callable[..., Any] | None, x: Tensor, t: Tensor, condition: Any) -> Tensor:
    """The same for a (steps, batch, ...) tensor and a timestep for each step, in one call."""
    count, batch = x.shape[:2]

    def repeat(part: Tensor) -> Tensor:
        return torch.cat([part] * count) if part.shape[:1] == (batch,) else part

    condition = condition if condition is None else pytree.tree_map_only(Tensor, repeat, condition)
    times = t.to(x.device).repeat_interleave(batch)
    return denoise(denoiser, x.flatten(0, 1), times, condition).reshape(x.shape)


@dataclass(frozen=True)
class Coefficients:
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
    def between(level: Tensor, next_level: Tensor, eta: float, like: Tensor) -> Coefficients:
        """`like` is one batch of images. The coefficients are in float32 at least, whatever it is in."""
        rest = 1 - level
        next_rest = 1 - next_level
        variance = (eta**2 * (1 - level / next_level) * next_rest / rest).clamp_min(0)
        squares = torch.stack((level, rest, next_level, next_rest - variance, variance))
        roots = squares.clamp_min(0).sqrt().to(torch.promote_types(like.dtype, torch.float32))
        rows = roots.to(like.device).view(5, -1, *[1] * like.ndim)
        return Coefficients(*map(Tensor.clone, rows))  # An exported loop refuses views of one tensor.

    def __getitem__(self, index: slice) -> Coefficients:
        return Coefficients(*(value[index] for value in vars(self).values()))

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
        """Each step's derivative if the data were Gaussian. A very large `std` gives √(a′/a)."""
        noise = self.noise * std**-2
        slopes = (self.next_signal * self.signal + self.kept * noise) / (self.signal**2 + self.noise * noise)
        return slopes.nan_to_num(0.0, 0.0)  # From zero signal it may be 0 / 0, and is never needed.


def read_scheduler(scheduler: Any) -> dict[str, Any]:
    """The keywords that reproduce a `diffusers.DDIMScheduler` whose timesteps have been set."""
    # Other schedulers have the same attributes but take other steps, so go by whose `step` it is.
    owner = next((kind for kind in type(scheduler).__mro__ if "step" in vars(kind)), None)
    if owner is None or owner.__name__ not in _DDIM_SCHEDULERS:
        raise TypeError(
            f"scheduler must be a DDIMScheduler; got {type(scheduler).__name__}, whose steps are not "
            "reproduced. Use DDIMScheduler.from_config(scheduler.config), or give a step_operator."
        )
    if scheduler.num_inference_steps is None:
        raise ValueError("The scheduler has no timesteps yet. Call scheduler.set_timesteps(steps) first.")
    config = scheduler.config
    timesteps = scheduler.timesteps.tolist()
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
