"""A whole DDIM trajectory as one fixed point (Pokle et al., 2022), and restoration (Cao et al., 2024)."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from ..._torch.modes import largest, uncompiled
from ...operators.stepping import refuse_export
from ...solvers.checks import check_choice, check_counts, check_number, check_shape
from ...solvers.config import SolverConfig, resolve_config
from ...solvers.result import SolverResult, register_as_pytree
from .ddim import PREDICTIONS, Steps, read_scheduler, signal_levels
from .inversion import SILVADiffusionInversion, fit_noise
from .restoration import SILVADegradation
from .trajectory import solve_recurrence


@register_as_pytree
@dataclass
class SILVADiffusionOutput:
    """A sample, and the trajectory that it ends.

    Attributes:
        trajectory: (len(timesteps), batch, ...), from the noise to `output`.
        sweep_sizes: How many steps each call of the denoiser held. Sequential sampling takes each once.
    """

    output: Tensor
    trajectory: Tensor
    solver_result: SolverResult
    sweep_sizes: tuple[int, ...]


class SILVADiffusionEquilibrium(nn.Module):
    """Solves for every state of a DDIM sampler at once. The result is the sequential sampler's.

    Args:
        denoiser: `denoiser(x, t)`, or `denoiser(x, t, condition)`, with one integer `t` a row.
        alphas_cumprod: The signal level of each timestep.
        timesteps: Descending. The last is the level of the output, and -1 is the clean image.
        eta: The share of new noise in each step: 0 is deterministic, 1 is ancestral sampling.
        step_operator: `step_operator(x, t, t_next, condition, noise)` in place of the DDIM step.
        data_consistency: `data_consistency(candidate, observation, t_next)`, applied after each step.
        degradation: A, to restore from an `observation` y. Each clean estimate is moved onto Ax = y.
        prediction: What the denoiser returns: `epsilon`, `v_prediction` or `sample`.
        clip: Clamp each clean estimate to ±clip.
        final_alpha: The signal level of timestep -1.
        data_std: The data's rough spread. It changes the number of sweeps and never the solution.
    """

    alphas_cumprod: Tensor
    timesteps: Tensor

    def __init__(
        self,
        denoiser: Callable[..., Any] | None,
        alphas_cumprod: Tensor,
        timesteps: Sequence[int] | Tensor,
        *,
        eta: float = 0.0,
        step_operator: Callable[..., Tensor] | None = None,
        data_consistency: Callable[..., Tensor] | None = None,
        degradation: SILVADegradation | None = None,
        prediction: str = "epsilon",
        clip: float | None = None,
        final_alpha: float = 1.0,
        data_std: float = 0.5,
        config: SolverConfig | None = None,
    ) -> None:
        super().__init__()
        check_number("eta", eta, 0, 1, closed="both")
        check_number("final_alpha", final_alpha, 0, 1)
        check_number("data_std", data_std)
        check_choice("prediction", prediction, PREDICTIONS)
        if clip is not None:
            check_number("clip", clip)
        if denoiser is None and step_operator is None:
            raise ValueError("Give a denoiser or a step_operator; got neither.")
        self.register_buffer("alphas_cumprod", torch.as_tensor(alphas_cumprod).detach().clone())
        self.register_buffer("timesteps", torch.as_tensor(timesteps).clone())
        self.denoiser, self.step_operator, self.data_consistency = denoiser, step_operator, data_consistency
        self.eta, self.prediction, self.clip, self.final_alpha = eta, prediction, clip, final_alpha
        self.degradation, self.data_std, self.config = degradation, data_std, resolve_config(config)
        levels = signal_levels(self.alphas_cumprod, self.timesteps, final_alpha)
        if step_operator is not None and (degradation, prediction, clip) != (None, "epsilon", None):
            raise ValueError("degradation, prediction and clip belong to the DDIM step, not a step_operator.")
        if degradation is not None and levels[-1] != 1:
            raise ValueError("Ax = y holds only for a clean output: end timesteps at -1, with final_alpha=1.")

    @classmethod
    def from_diffusers(cls, unet: nn.Module, scheduler: Any, **options: Any) -> SILVADiffusionEquilibrium:
        """From a `diffusers` UNet and a `DDIMScheduler` after `set_timesteps`. Your keywords win."""
        return cls(unet, **{**read_scheduler(scheduler), **options})

    @uncompiled
    def forward(
        self,
        noise: Tensor,
        *,
        condition: Any = None,
        observation: Tensor | None = None,
        step_noise: Tensor | None = None,
        initial_trajectory: Tensor | None = None,
        return_result: bool = False,
    ) -> Any:
        """`step_noise`, one batch a step, is drawn if `eta` needs it. `initial_trajectory` is a guess,
        shaped like the result's trajectory."""
        self._check(noise, observation)
        count, times = len(self.timesteps) - 1, self._integer_times()
        step_noise = self._noises("step_noise", step_noise, noise, count)
        if initial_trajectory is not None:
            check_shape("initial_trajectory", initial_trajectory, count + 1, *noise.shape)
        steps = self._steps(self.timesteps, noise)

        def advance(first: int, x: Tensor) -> Tensor:
            last = first + len(x)
            fresh = None if step_noise is None else step_noise[first:last]
            if self.step_operator is None:
                x = self._ddim(
                    x, self.timesteps[first:last], steps[first:last], condition, fresh, observation
                )
            else:
                noises = torch.zeros_like(x) if fresh is None else fresh
                each = zip(x, pairwise(times[first : last + 1]), noises, strict=True)
                x = torch.stack(
                    [self.diffusion_step(v, *t, condition=condition, noise=n) for v, t, n in each]
                )
            if self.data_consistency is not None:
                pairs = zip(x, times[first + 1 : last + 1], strict=True)
                x = torch.stack([self.data_consistency(v, observation, t) for v, t in pairs])
                check_shape("data_consistency(...)", x[0], *noise.shape)
            return x

        slopes = steps.gaussian_slopes(self.data_std)
        result, sizes = solve_recurrence(advance, noise, slopes, initial_trajectory, self.config)
        output = result.z[:, -1].contiguous()
        if not return_result:
            return output
        trajectory = torch.cat((noise[None], result.z.transpose(0, 1)))
        return SILVADiffusionOutput(output, trajectory, result, sizes)

    def ddim_step(
        self,
        x_t: Tensor,
        timestep: int,
        next_timestep: int,
        *,
        condition: Any = None,
        noise: Tensor | None = None,
        observation: Tensor | None = None,
    ) -> Tensor:
        """One step of the sequential sampler. With an `observation` it restores."""
        if observation is not None and self.degradation is None:
            raise ValueError("ddim_step uses an observation only with a degradation; this model has none.")
        times = torch.tensor([int(timestep), int(next_timestep)], device=self.timesteps.device)
        noise = self._noises("noise", noise, x_t)
        return self._ddim(x_t[None], times[:1], self._steps(times, x_t), condition, noise, observation)[0]

    def diffusion_step(
        self,
        x_t: Tensor,
        timestep: int,
        next_timestep: int,
        *,
        condition: Any = None,
        noise: Tensor | None = None,
    ) -> Tensor:
        """One step of `step_operator` if there is one, and otherwise of DDIM."""
        if self.step_operator is None:
            return self.ddim_step(x_t, timestep, next_timestep, condition=condition, noise=noise)
        noise = self._noises("noise", noise, x_t)
        noise = torch.zeros_like(x_t) if noise is None else noise
        x_next = self.step_operator(x_t, timestep, next_timestep, condition, noise)
        check_shape("step_operator(...)", x_next, *x_t.shape)
        return x_next

    def invert(
        self,
        target: Tensor,
        *,
        noise: Tensor | None = None,
        steps: int = 100,
        learning_rate: float = 0.02,
        **inputs: Any,
    ) -> SILVADiffusionInversion:
        """Find noise whose sample is `target`, by `steps` of Adam from `noise` or else from DDIM run
        backwards. Each solve starts from the last trajectory. `inputs` go to `forward`, and stay fixed."""
        check_shape("target", target, "...", "batch", "features")
        check_counts(0, steps=steps)
        check_number("learning_rate", learning_rate)
        count = len(self.timesteps) - 1
        inputs["step_noise"] = self._noises("step_noise", inputs.get("step_noise"), target, count)
        if noise is None:
            noise = self._run_backwards(target, inputs.get("condition"), inputs["step_noise"])
        check_shape("noise", noise, *target.shape)

        def sample(noise: Tensor) -> Tensor:
            result = self(noise, return_result=True, **inputs)
            inputs["initial_trajectory"] = result.trajectory.detach()
            return result.output

        return fit_noise(sample, target, noise, steps, learning_rate)

    @torch.no_grad()
    def _run_backwards(self, x: Tensor, condition: Any, step_noise: Tensor | None) -> Tensor:
        if self.denoiser is None:
            raise ValueError("Without a denoiser DDIM cannot be run backwards. Give invert a first noise.")
        steps = self._steps(self.timesteps, x)
        for j in reversed(range(len(self.timesteps) - 1)):
            _, epsilon = self._denoise(x[None], self.timesteps[j : j + 1], steps[j : j + 1], condition)
            x = steps[j : j + 1].undo(x, epsilon, None if step_noise is None else step_noise[j])[0]
        return x

    def _ddim(
        self, x: Tensor, t: Tensor, steps: Steps, condition: Any, noise: Tensor | None, y: Tensor | None
    ) -> Tensor:
        clean, epsilon = self._denoise(x, t, steps, condition)
        if self.clip is not None:
            clean = clean.clamp(-self.clip, self.clip)
        if self.degradation is not None and y is not None:
            clean = self.degradation.project(clean, y)
        return steps.take(clean, epsilon, noise)

    def _denoise(self, x: Tensor, t: Tensor, steps: Steps, condition: Any) -> tuple[Tensor, Tensor]:
        """The clean and noise estimates of a (steps, batch, ...) tensor, in one call of the denoiser."""
        if self.denoiser is None:
            raise ValueError("A DDIM step needs a denoiser; this model has only a step_operator.")
        count, batch = x.shape[:2]

        def tile(part: Tensor) -> Tensor:
            return torch.cat([part] * count) if part.shape[:1] == (batch,) else part

        given = () if condition is None else (pytree.tree_map_only(Tensor, tile, condition),)
        rows = x.flatten(0, 1)
        predicted = self.denoiser(rows, t.to(x.device).repeat_interleave(batch), *given)
        predicted = getattr(predicted, "sample", predicted)  # As diffusers wraps it.
        check_shape("denoiser(x, t)", predicted, *rows.shape)
        return steps.estimates(x, predicted.reshape(x.shape), self.prediction)

    def _integer_times(self) -> list[int]:
        """The timesteps, if there is a user's function that takes them as numbers."""
        if self.step_operator is None and self.data_consistency is None:
            return []
        refuse_export("its step_operator or data_consistency takes timesteps as integers.")
        return [int(largest(t)) for t in self.timesteps.cpu()]

    def _steps(self, timesteps: Tensor, like: Tensor) -> Steps:
        levels = signal_levels(self.alphas_cumprod, timesteps, self.final_alpha)
        return Steps.between(levels[:-1], levels[1:], self.eta, like)

    def _noises(self, name: str, given: Tensor | None, like: Tensor, *count: int) -> Tensor | None:
        if given is None:
            return torch.randn_like(like.expand(*count, *like.shape)) if self.eta else None
        check_shape(name, given, *count, *like.shape)
        return given.to(like)

    def _check(self, noise: Tensor, observation: Tensor | None) -> None:
        check_shape("noise", noise, "...", "batch", "features")
        restores = self.degradation is not None or self.data_consistency is not None
        if restores and observation is None:
            raise ValueError("A model with a degradation or data_consistency needs observation=...")
        if observation is not None and not restores:
            raise ValueError("An observation needs a model with a degradation or data_consistency.")
        if self.degradation is not None:
            check_shape("observation", observation, *self.degradation(noise.detach()).shape)
