"""Equilibria of empirical measures: descend G(Z) = ½D²(Z, F(Z, X)) (Geuter et al., 2025)."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..._torch.modes import is_transformed, uncompiled
from ..._torch.sharding import check_local
from ...operators.layer import is_plain
from ...operators.stepping import any_of, freeze, raise_if_lost, refuse_export
from ...solvers.checks import check_choice, check_counts, check_number, check_shape
from ...solvers.problem import Problem
from ...solvers.products import Product, outside_inference, with_pullback
from ...solvers.result import register_as_pytree
from ..outputs import Lazy
from .layers import Linearised, SILVADistributionalTransition
from .measures import Kernel, signed_weights, valid_particles


@register_as_pytree
@dataclass
class SILVADistributionalResult:
    """The end of a particle descent.

    Attributes:
        state: The particles after the descent.
        transformed_state: F of them.
        discrepancies: The batch's mean D² at the start and after each step. It never rises.
        converged: Whether every sample's D² is within `tol`.
        sample_discrepancies: Each sample's last D².
    """

    state: Tensor
    transformed_state: Tensor
    discrepancies: Lazy[list[float]]
    iterations: int
    converged: Lazy[bool]
    kernel: str
    sample_discrepancies: Tensor

    discrepancies = Lazy()
    converged = Lazy()

    @property
    def residual(self) -> float:
        """The worst sample's last D²."""
        return max(self.sample_discrepancies.tolist(), default=0.0)


class SILVADistributionalDEQ(nn.Module):
    """Moves a set of particles until it is, as a measure, its own image under the transition.

    Each step is z ← z − ηN∇G for a sample of N particles. A sample whose G would rise stays where it
    is and halves its η. `max_iter` is part of the model: spending it is reported, and is no error.

    Args:
        particles: The size of the stored set from which every sample starts.
        backward_mode: `phantom` gives the state the gradient of one transition, in memory that does
            not grow with `max_iter`; `unrolled` differentiates the descent.
    """

    def __init__(
        self,
        input_dim: int,
        latent_dim: int,
        *,
        particles: int = 8,
        heads: int = 1,
        transition: nn.Module | None = None,
        kernel: str = "energy",
        bandwidth: float = 1.0,
        step_size: float = 1.0,
        max_iter: int = 20,
        tol: float = 1e-5,
        pairwise_chunk_size: int | None = None,
        backward_mode: str = "phantom",
    ) -> None:
        super().__init__()
        check_counts(input_dim=input_dim, latent_dim=latent_dim, particles=particles, max_iter=max_iter)
        check_number("step_size", step_size)
        check_number("tol", tol, closed="low")
        check_choice("backward_mode", backward_mode, ("phantom", "unrolled"))
        if transition is None:
            transition = SILVADistributionalTransition(input_dim, latent_dim, heads=heads)
        self.input_dim, self.latent_dim, self.transition = input_dim, latent_dim, transition
        self.kernel = Kernel(kernel, bandwidth, pairwise_chunk_size)
        self.step_size, self.max_iter, self.tol, self.backward_mode = step_size, max_iter, tol, backward_mode
        self.initial = nn.Buffer(torch.randn(particles, latent_dim) / latent_dim**0.5)

    @uncompiled
    @outside_inference()
    def forward(
        self,
        context: Tensor,
        *,
        z0: Tensor | None = None,
        context_mask: Tensor | None = None,
        latent_mask: Tensor | None = None,
        fixed_mask: Tensor | None = None,
        return_result: bool = False,
    ) -> Any:
        """Masks are true at real particles; those in `fixed_mask` keep their values in `z0` exactly."""
        check_shape("context", context, "batch", "particles", self.input_dim)
        start = self.initial.expand(len(context), -1, -1) if z0 is None else z0
        check_shape("z0", start, len(context), "particles", self.latent_dim)
        unrolled = torch.is_grad_enabled() and self.backward_mode == "unrolled"
        context, context_mask = valid_particles("context", context, context_mask)
        start, latent_mask = valid_particles("latent", start, latent_mask)
        context_mask, latent_mask = context_mask.clone(), latent_mask.clone()  # Out of inference mode.
        free = latent_mask[..., None]
        if fixed_mask is not None:
            check_shape("fixed_mask", fixed_mask, *latent_mask.shape)
            free = free & ~fixed_mask[..., None]
        move, linearised = self._bind(start, context, latent_mask, context_mask, unrolled)
        with torch.set_grad_enabled(unrolled):
            state, history = self._descend(linearised, start, latent_mask, free)
        state = state if unrolled else state.detach()
        if not return_result and (unrolled or not (torch.is_grad_enabled() or is_transformed())):
            return state
        image = move(state) * latent_mask[..., None]
        if not unrolled:
            state = torch.where(free, state + (image - image.detach()), start)
        if not return_result:
            return state
        means: Any = partial(history.mean(1).tolist)
        converged: Any = partial(bool, (history[-1] <= self.tol).all())
        return SILVADistributionalResult(
            state, image, means, len(history) - 1, converged, self.kernel.name, history[-1]
        )

    def _bind(
        self, start: Tensor, context: Tensor, latent_mask: Tensor, context_mask: Tensor, unrolled: bool
    ) -> tuple[Product, Linearised]:
        """Z ↦ F(Z, X), without and with its pullback."""
        transition: Any = self.transition
        check_local(transition)
        if is_plain(transition, SILVADistributionalTransition):
            move, linearise = transition.bind(context, latent_mask, context_mask)
            with torch.set_grad_enabled(unrolled):
                if linearised := linearise():
                    return move, linearised
        else:
            move = lambda z: transition(z, context, latent_mask=latent_mask, context_mask=context_mask)  # noqa: E731
        refuse_export("its descent needs autograd, as all do but those of a small default transition.")
        frozen, _ = freeze(Problem(move, start))

        def masked(z: Tensor) -> Tensor:
            return frozen(z).to(z).masked_fill(~latent_mask[..., None], 0)

        return masked, partial(with_pullback, masked)

    def _descend(self, move: Linearised, z: Tensor, mask: Tensor, free: Tensor) -> tuple[Tensor, Tensor]:
        """The last particles, and each sample's D² at the start and after each step."""
        weights = signed_weights(mask, mask, torch.promote_types(z.dtype, torch.float32))

        def assess(z: Tensor) -> tuple[Tensor, Tensor]:
            image, pull = move(z)
            value, gradient = self.kernel.energy(torch.cat((z, image), 1).to(weights), weights)
            direct, through = gradient.to(z).chunk(2, 1)
            return value.detach().view(-1, 1, 1), direct + pull(through)

        value, slope = assess(z)
        remedy = "The discrepancy is not finite. Check the inputs and weights."
        raise_if_lost(value.flatten(), torch.inf, z, "descent", 0, remedy)
        # ∇G is half the gradient of D², and the Wasserstein velocity is N times that.
        rate, history = free * mask.sum(1)[:, None, None].to(z.dtype) * (-self.step_size / 2), [value]
        for _ in range(self.max_iter):
            if not any_of(moving := value > self.tol) and not torch.compiler.is_exporting():
                break
            trial = torch.addcmul(z, rate, slope)
            trial_value, trial_slope = assess(trial)
            accepted = moving & (trial_value <= value)
            z, slope = torch.where(accepted, trial, z), torch.where(accepted, trial_slope, slope)
            value, rate = torch.where(accepted, trial_value, value), torch.where(accepted, rate, rate / 2)
            history.append(value)
        return z, torch.stack(history).flatten(1)


def silva_distributional_deq(**kwargs: Any) -> SILVADistributionalDEQ:
    """`SILVADistributionalDEQ`, by its family key."""
    return SILVADistributionalDEQ(**kwargs)
