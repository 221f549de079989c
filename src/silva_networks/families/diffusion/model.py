"""A whole DDIM trajectory as one fixed point (Pokle et al., 2022), and restoration (Cao et al., 2024)."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any, Literal, overload

import torch
from torch import Tensor, nn

from ..._torch.modes import full_precision, largest, uncompiled
from ..._torch.precise_buffers import PreciseBuffers
from ...operators.gate import can_bypass, fast_paths_allowed
from ...operators.memo import Memo
from ...operators.stepping import any_of, refuse_export
from ...solvers.checks import check_choice, check_number, check_shape
from ...solvers.config import SolverConfig
from ...solvers.problem import Problem
from ...solvers.recorder import active_recorders
from ...solvers.result import SolverResult
from ..base import EquilibriumModule
from .ddim import PREDICTIONS, Coefficients, denoise, denoise_together, read_scheduler, signal_levels
from .fast import CachedSteps, affine_step_by_step, is_faster_step_by_step, step_by_step
from .inversion import SILVADiffusionInversion, fit_noise, run_backwards
from .restoration import SILVADegradation
from .trajectory import BatchedSteps, SILVADiffusionOutput, Steps, sweep

_MEMO = Memo()  # Checking a schedule and finding its coefficients costs as much as three small steps.


class SILVADiffusionEquilibrium(EquilibriumModule, PreciseBuffers):
    """Solves for every state of a DDIM sampler at once. The result is the sequential sampler's.

    Args:
        denoiser: `denoiser(x, t)`, or `denoiser(x, t, condition)`, with one integer `t` for each row.
        alphas_cumprod: The signal level of each timestep. It is never cast below float32.
        timesteps: Descending. The last is the level of the output, and -1 is the clean image.
        eta: The share of new noise in each step: 0 is deterministic, 1 is ancestral sampling.
        step_operator: `step_operator(x, t, t_next, condition, noise)` in place of the DDIM step.
        data_consistency: `data_consistency(candidate, observation, t_next)`, applied after each step.
        degradation: A, to restore from an `observation` y. Each clean estimate is moved onto Ax = y.
        prediction: What the denoiser returns: `epsilon`, `v_prediction` or `sample`.
        clip: Clamp each clean estimate to ±clip.
        final_alpha: The signal level of timestep -1.
        data_std: The data's rough spread. It changes the number of sweeps and never the solution.
        config: The solver's options.

    Raises:
        ValueError: The timesteps do not descend, the schedule does not rise along them, or it starts
            at zero signal with `prediction="epsilon"`.

    Examples:
        >>> levels = torch.cumprod(1 - torch.linspace(1e-4, 0.02, 1000), 0)
        >>> sampler = SILVADiffusionEquilibrium(lambda x, t: x / 2, levels, [900, 600, 300, -1])
        >>> sampler(torch.randn(2, 1, 8, 8)).shape
        torch.Size([2, 1, 8, 8])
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
        super().__init__(config)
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
        self.denoiser = denoiser
        self.step_operator = step_operator
        self.data_consistency = data_consistency
        self.degradation = degradation
        self.eta = eta
        self.prediction = prediction
        self.clip = clip
        self.final_alpha = final_alpha
        self.data_std = data_std
        levels = self._levels(self.timesteps)
        if step_operator is not None and (degradation, prediction, clip) != (None, "epsilon", None):
            raise ValueError("degradation, prediction and clip belong to the DDIM step, not a step_operator.")
        if degradation is not None and levels[-1] != 1:
            raise ValueError("Ax = y holds only for a clean output: end timesteps at -1, with final_alpha=1.")

    @classmethod
    def from_diffusers(cls, unet: nn.Module, scheduler: Any, **options: Any) -> SILVADiffusionEquilibrium:
        """Builds the sampler of a `diffusers` model.

        Args:
            unet: The denoiser.
            scheduler: A `DDIMScheduler`, after `set_timesteps`.
            **options: The constructor's keywords. They replace what is read from the scheduler.

        Returns:
            A sampler that takes the scheduler's steps.

        Raises:
            TypeError: The scheduler takes other steps than DDIM's.
            ValueError: It has no timesteps, uses dynamic thresholding, or its steps do not join up.
        """
        return cls(unet, **{**read_scheduler(scheduler), **options})

    @overload
    def forward(
        self,
        noise: Tensor,
        *,
        condition: Any = ...,
        observation: Tensor | None = ...,
        step_noise: Tensor | None = ...,
        initial_trajectory: Tensor | None = ...,
        return_result: Literal[False] = ...,
    ) -> Tensor: ...
    @overload
    def forward(
        self,
        noise: Tensor,
        *,
        condition: Any = ...,
        observation: Tensor | None = ...,
        step_noise: Tensor | None = ...,
        initial_trajectory: Tensor | None = ...,
        return_result: Literal[True],
    ) -> SILVADiffusionOutput: ...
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
    ) -> Tensor | SILVADiffusionOutput:
        """Samples: solves xⱼ₊₁ = stepⱼ(xⱼ) for all j, from x₀ = `noise`.

        Args:
            noise: (batch, ...), at the level of the first timestep.
            condition: Passed to the denoiser. Each tensor in it whose first axis is the batch's is
                repeated for the steps that share a call.
            observation: y, for a model with a `degradation` or `data_consistency`.
            step_noise: The new noise of each step, (steps, batch, ...); drawn if `eta` needs it.
            initial_trajectory: A guess, shaped like the result's `trajectory`.
            return_result: Whether to return the trajectory and the solve's record too.

        Returns:
            The sample, shaped like `noise`, or a `SILVADiffusionOutput`.

        Raises:
            ValueError: A shape is wrong, or an observation is missing or has no use.
            ConvergenceError: The trajectory is not finite.
        """
        self._check(noise, observation)
        count = len(self.timesteps) - 1
        step_noise = self._noises("step_noise", step_noise, noise, count)
        if initial_trajectory is not None:
            check_shape("initial_trajectory", initial_trajectory, count + 1, *noise.shape)
        schedule = (self.alphas_cumprod, self.timesteps, self.final_alpha, self.eta, self.prediction)
        build = partial(self._coefficients, self.timesteps, noise)
        coefficients = _MEMO.recall((noise.dtype, noise.device, noise.ndim), build, *schedule)
        stepper = self._stepper(coefficients, condition, step_noise, observation)
        steps = BatchedSteps(stepper, self)
        known = None
        if initial_trajectory is None and is_faster_step_by_step(noise, count, self.config):
            if self._is_affine(noise):
                predict = partial(denoise, self.denoiser, condition=condition)
                known = affine_step_by_step(
                    predict, self.prediction, self.timesteps, coefficients, noise, step_noise
                )
            else:
                known = step_by_step(stepper, noise, count)
            steps.sizes += [1] * count
            if not (return_result or active_recorders()) and math.isfinite(known.detach().sum()):
                return known[-1].clone()
        result = self._solve(
            steps, noise, coefficients.gaussian_slopes(self.data_std), initial_trajectory, known
        )
        output = result.z[:, -1].contiguous()
        if not return_result:
            return output
        trajectory = torch.cat((noise[None], result.z.transpose(0, 1)))
        return SILVADiffusionOutput(output, trajectory, result, tuple(steps.sizes))

    def _solve(
        self, steps: BatchedSteps, noise: Tensor, slopes: Tensor, guess: Tensor | None, known: Tensor | None
    ) -> SolverResult:
        """From a `guess` of the trajectory, or only for the record if that is `known`."""
        config = self.config
        if config.solver == "auto" and not config.follows_steps:
            # Plain sweeps finish the triangular system in one for each step. Mixing them would not.
            config = replace(config, solver="picard")
        if config.backward_solver == "auto":  # It needs the fewest passes through the denoiser.
            config = replace(config, backward_solver="gmres")
        cache = CachedSteps(steps, slopes, noise, config)
        with full_precision(noise.device):  # Autocast does not affect the cache.
            cached = fast_paths_allowed() and config.backward_mode != "reversible"
        transition = partial(sweep, cache if cached else steps, noise, slopes)
        start = noise.expand(len(slopes), *noise.shape) if guess is None else guess[1:].to(noise)
        problem = Problem(transition, start.transpose(0, 1), batch_dims=1, cost="moderate")
        if known is None:
            return self.solve(problem, config)
        cache.remember(known[:-1], known[1:])
        states = known[1:].transpose(0, 1)
        with torch.no_grad():  # The solve only reads the cache, to make a record and to report failures.
            result = self.solve(replace(problem, start=states, trusted=True, start_is_solution=True), config)
        result.z = states  # With the steps' own gradient, which is exact.
        return result

    def _stepper(
        self,
        coefficients: Coefficients,
        condition: Any,
        step_noise: Tensor | None,
        observation: Tensor | None,
    ) -> Steps:
        batched = self._takes_ddim_steps()
        times = [] if batched and self.data_consistency is None else self._integer_times()
        step = (
            self.diffusion_step
            if self.degradation is None
            else partial(self.ddim_step, observation=observation)
        )

        def steps(first: int, x: Tensor) -> Tensor:
            these = slice(first, first + len(x))
            fresh = None if step_noise is None else step_noise[these]
            pairs = list(pairwise(times))[these]
            if batched:
                x = self._ddim(x, self.timesteps[these], coefficients[these], condition, fresh, observation)
            else:
                each = zip(x, pairs, [None] * len(x) if fresh is None else fresh, strict=True)
                x = torch.stack([step(x_t, *pair, condition=condition, noise=new) for x_t, pair, new in each])
            if self.data_consistency is None:
                return x
            corrected = [
                self.data_consistency(x_t, observation, t) for x_t, (_, t) in zip(x, pairs, strict=True)
            ]
            check_shape("data_consistency(...)", corrected[0], *x.shape[1:])
            return torch.stack(corrected)

        return steps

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
        """One step of the sequential DDIM sampler.

        Args:
            x_t: The state at `timestep`, (batch, ...).
            timestep: Its index in the schedule.
            next_timestep: A smaller index, or -1 for the clean image.
            condition: Passed to the denoiser.
            noise: The step's new noise, shaped like `x_t`; drawn if `eta` needs it.
            observation: y, to restore from with the model's `degradation`.

        Returns:
            The state at `next_timestep`.

        Raises:
            ValueError: The timesteps do not descend, or there is no denoiser.
        """
        if observation is not None and self.degradation is None:
            raise ValueError("ddim_step uses an observation only with a degradation; this model has none.")
        times = torch.tensor([int(timestep), int(next_timestep)], device=self.timesteps.device)
        noise = self._noises("noise", noise, x_t)
        return self._ddim(
            x_t[None], times[:1], self._coefficients(times, x_t), condition, noise, observation
        )[0]

    def diffusion_step(
        self,
        x_t: Tensor,
        timestep: int,
        next_timestep: int,
        *,
        condition: Any = None,
        noise: Tensor | None = None,
    ) -> Tensor:
        """One step of `step_operator` if there is one, and otherwise `ddim_step`.

        Args:
            x_t: The state at `timestep`, (batch, ...).
            timestep: Its index in the schedule.
            next_timestep: A smaller index, or -1 for the clean image.
            condition: Passed to the step operator or the denoiser.
            noise: The step's new noise, shaped like `x_t`; drawn if `eta` needs it.

        Returns:
            The state at `next_timestep`.
        """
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
        """Searches for the noise whose sample is `target`. The search is local: read its errors.

        Args:
            target: Images, (batch, ...).
            noise: Where to start; by default from DDIM run backwards.
            steps: Steps of Adam on the noise. Each solve starts from the trajectory before.
            learning_rate: Adam's.
            **inputs: Keywords of `forward`, which stay fixed.

        Returns:
            The best noise for each image, its sample and the errors.

        Raises:
            ValueError: A shape is wrong, or there is neither `noise` nor a denoiser.
        """
        check_shape("target", target, "...", "batch", "features")
        count = len(self.timesteps) - 1
        inputs["step_noise"] = self._noises("step_noise", inputs.get("step_noise"), target, count)
        if noise is None:
            coefficients = self._coefficients(self.timesteps, target)
            noise = run_backwards(self, coefficients, target, inputs.get("condition"), inputs["step_noise"])
        return fit_noise(self, inputs, target, noise, steps, learning_rate)

    def _ddim(
        self,
        x: Tensor,
        t: Tensor,
        steps: Coefficients,
        condition: Any,
        noise: Tensor | None,
        y: Tensor | None,
    ) -> Tensor:
        clean, epsilon = steps.estimates(x, denoise_together(self.denoiser, x, t, condition), self.prediction)
        if self.clip is not None:
            clean = clean.clamp(-self.clip, self.clip)
        if self.degradation is not None and y is not None:
            clean = self.degradation.project(clean, y)
        return steps.take(clean, epsilon, noise).to(x.dtype)

    def _takes_ddim_steps(self) -> bool:
        return (
            self.step_operator is None
            and can_bypass(self.ddim_step, SILVADiffusionEquilibrium.ddim_step, traceable=True)
            and can_bypass(self.diffusion_step, SILVADiffusionEquilibrium.diffusion_step, traceable=True)
        )

    def _is_affine(self, noise: Tensor) -> bool:
        is_plain = self.clip is self.degradation is self.data_consistency is None
        return is_plain and fast_paths_allowed(noise) and self._takes_ddim_steps()

    def _integer_times(self) -> list[int]:
        refuse_export("its step_operator, data_consistency or own step takes timesteps as integers.")
        return [int(largest(t)) for t in self.timesteps.cpu()]

    def _levels(self, timesteps: Tensor) -> Tensor:
        levels = signal_levels(self.alphas_cumprod, timesteps, self.final_alpha)
        if self.step_operator is None and self.prediction == "epsilon" and any_of(levels[0] == 0):
            raise ValueError(
                "At zero signal a prediction of the noise says nothing of the image. Start from a later "
                "timestep, or use a model with prediction='v_prediction' or 'sample'."
            )
        return levels

    def _coefficients(self, timesteps: Tensor, like: Tensor) -> Coefficients:
        levels = self._levels(timesteps)
        return Coefficients.between(levels[:-1], levels[1:], self.eta, like)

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
