"""Equilibria of empirical measures: descend G(Z) = ½D²(Z, F(Z, X)) (Geuter et al., 2025)."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, overload

import torch
from torch import Tensor, nn

from ..._torch.modes import is_exporting, outside_inference, uncompiled
from ..._torch.sharding import check_local
from ...operators.gate import can_bypass, fast_paths_allowed
from ...operators.stepping import any_of, freeze, raise_if_lost, refuse_export
from ...solvers.checks import check_choice, check_counts, check_number, check_shape
from ...solvers.problem import Problem
from ...solvers.products import Product, with_pullback
from ...solvers.result import register_as_pytree
from ..outputs import Lazy
from .fast import WithPullback, is_faster_written_out, written_out
from .layers import SILVADistributionalTransition
from .measures import Kernel, signed_weights, valid_particles


@register_as_pytree
@dataclass
class SILVADistributionalResult:
    """The end of a particle descent.

    Attributes:
        state: The particles after the descent, (batch, particles, latent_dim).
        transformed_state: F of them.
        discrepancies: The batch's mean D² at the start and after each step. It never rises.
        iterations: The steps taken.
        converged: Whether every sample's D² is within `tol`.
        kernel: The name of the kernel.
        sample_discrepancies: Each sample's last D², (batch,).

    Examples:
        >>> result = SILVADistributionalDEQ(2, 4)(torch.randn(3, 9, 2), return_result=True)
        >>> result.discrepancies[-1] < result.discrepancies[0]
        True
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
    """Moves a set of particles until it is, as a measure, unchanged by the transition F.

    Each step is z ← z − ηN∇G for a sample of N particles. A sample whose G would rise stays where it
    is and halves its η. `max_iter` is part of the model: spending it is reported, and is no error.

    Args:
        input_dim: Features of a context particle.
        latent_dim: Features of a latent particle.
        particles: The size of the stored set from which every sample starts.
        heads: Attention heads of the default transition.
        transition: F, called as `transition(latent, context, latent_mask=..., context_mask=...)`;
            by default a `SILVADistributionalTransition`.
        kernel: `energy` or `gaussian`, as for `distributional_discrepancy`.
        bandwidth: The Gaussian kernel's standard deviation.
        step_size: The first η.
        max_iter: The most steps of descent.
        tol: A sample stops when its D² is at most this.
        pairwise_chunk_size: As for `distributional_discrepancy`.
        backward_mode: `phantom` gives the state the gradient of one transition, in memory that does
            not grow with `max_iter`; `unrolled` differentiates the descent.

    Raises:
        ValueError: A size is not positive, or the kernel or mode is unknown.

    Examples:
        >>> model = SILVADistributionalDEQ(input_dim=2, latent_dim=4, particles=6)
        >>> model(torch.randn(3, 9, 2)).shape
        torch.Size([3, 6, 4])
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
        self.input_dim = input_dim
        self.latent_dim = latent_dim
        self.transition = transition
        self.kernel = Kernel(kernel, bandwidth, pairwise_chunk_size)
        self.step_size = step_size
        self.max_iter = max_iter
        self.tol = tol
        self.backward_mode = backward_mode
        self.initial = nn.Buffer(torch.randn(particles, latent_dim) / latent_dim**0.5)

    @overload
    def forward(
        self,
        context: Tensor,
        *,
        z0: Tensor | None = ...,
        context_mask: Tensor | None = ...,
        latent_mask: Tensor | None = ...,
        fixed_mask: Tensor | None = ...,
        return_result: Literal[False] = ...,
    ) -> Tensor: ...
    @overload
    def forward(
        self,
        context: Tensor,
        *,
        z0: Tensor | None = ...,
        context_mask: Tensor | None = ...,
        latent_mask: Tensor | None = ...,
        fixed_mask: Tensor | None = ...,
        return_result: Literal[True],
    ) -> SILVADistributionalResult: ...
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
    ) -> Tensor | SILVADistributionalResult:
        """Descends from the stored particles, or from `z0`.

        Args:
            context: X, of shape (batch, context particles, input_dim).
            z0: The start, (batch, particles, latent_dim), with any number of particles.
            context_mask: (batch, context particles), true at real particles.
            latent_mask: (batch, particles), likewise.
            fixed_mask: (batch, particles), true at particles that keep their starting values.
            return_result: Whether to return F of the particles and the descent's record too.

        Returns:
            The particles, (batch, particles, latent_dim), or a `SILVADistributionalResult`.

        Raises:
            ValueError: A shape is wrong, or a sample has no real particle.
            ConvergenceError: The discrepancy at the start is not finite.
        """
        check_shape("context", context, "batch", "particles", self.input_dim)
        start = self.initial.expand(len(context), -1, -1) if z0 is None else z0
        check_shape("z0", start, len(context), "particles", self.latent_dim)
        unrolled = torch.is_grad_enabled() and self.backward_mode == "unrolled"
        context, context_mask = valid_particles("context", context, context_mask)
        start, latent_mask = valid_particles("latent", start, latent_mask)
        context_mask = context_mask.clone()  # Autograd cannot save a tensor made in inference mode.
        latent_mask = latent_mask.clone()
        free = latent_mask[..., None]
        if fixed_mask is not None:
            check_shape("fixed_mask", fixed_mask, *latent_mask.shape)
            free = free & ~fixed_mask[..., None]
        move, move_with_pullback = self._bind(start, context, latent_mask, context_mask, unrolled)
        with torch.set_grad_enabled(unrolled):
            state, history = self._descend(move_with_pullback, start, latent_mask, free)
        state = state if unrolled else state.detach()
        # Forward-mode autograd differentiates even under `no_grad`.
        needs_phantom = not unrolled and (torch.is_grad_enabled() or not fast_paths_allowed())
        if not (return_result or needs_phantom):
            return state
        moved = move(state) * latent_mask[..., None]
        if needs_phantom:
            state = torch.where(free, state + (moved - moved.detach()), start)
        if not return_result:
            return state
        means: Any = partial(history.mean(1).tolist)
        converged: Any = partial(bool, (history[-1] <= self.tol).all())
        return SILVADistributionalResult(
            state, moved, means, len(history) - 1, converged, self.kernel.name, history[-1]
        )

    def _bind(
        self, start: Tensor, context: Tensor, latent_mask: Tensor, context_mask: Tensor, unrolled: bool
    ) -> tuple[Product, WithPullback]:
        """Z ↦ F(Z, X), without and with its pullback."""
        transition: Any = self.transition
        check_local(transition)
        if can_bypass(transition, SILVADistributionalTransition, recurse=False, traceable=True):
            encoded = transition._encode(context, context_mask)
            move = partial(transition._move, mask=latent_mask, context=encoded)
            unmodified = can_bypass(transition, transition._fingerprint, traceable=True)
            if unmodified and is_faster_written_out(transition, encoded, latent_mask):
                with torch.set_grad_enabled(unrolled):
                    return move, written_out(transition, encoded, latent_mask)
        else:

            def move(z: Tensor) -> Tensor:  # type: ignore[misc]
                return transition(z, context, latent_mask=latent_mask, context_mask=context_mask)

        refuse_export("its descent needs autograd, unless the transition is a small, unmodified default one.")
        frozen, _ = freeze(Problem(move, start))

        def masked(z: Tensor) -> Tensor:
            return frozen(z).to(z).masked_fill(~latent_mask[..., None], 0)

        return masked, partial(with_pullback, masked)

    def _descend(self, move: WithPullback, z: Tensor, mask: Tensor, free: Tensor) -> tuple[Tensor, Tensor]:
        """The last particles, and each sample's D² at the start and after each step."""
        weights = signed_weights(mask, mask, torch.promote_types(z.dtype, torch.float32))

        def evaluate(z: Tensor) -> tuple[Tensor, Tensor]:
            moved, pullback = move(z)
            value, gradients = self.kernel.energy(torch.cat((z, moved), 1).to(weights), weights)
            direct, through = gradients.to(z).chunk(2, 1)
            return value.detach().view(-1, 1, 1), direct + pullback(through)

        value, gradient = evaluate(z)
        remedy = "The discrepancy is not finite. Check the inputs and weights."
        raise_if_lost(value.flatten(), torch.inf, z, "descent", 0, remedy)
        # ∇G is half the gradient of D², and the Wasserstein velocity is N times that.
        rate = free * mask.sum(1)[:, None, None].to(z.dtype) * (-self.step_size / 2)
        history = [value]
        for _ in range(self.max_iter):
            if not any_of(moving := value > self.tol) and not is_exporting():
                break
            trial = torch.addcmul(z, rate, gradient)
            trial_value, trial_gradient = evaluate(trial)
            accepted = moving & (trial_value <= value)
            z = torch.where(accepted, trial, z)
            gradient = torch.where(accepted, trial_gradient, gradient)
            value = torch.where(accepted, trial_value, value)
            rate = torch.where(accepted, rate, rate / 2)
            history.append(value)
        return z, torch.stack(history).flatten(1)


def silva_distributional_deq(**kwargs: Any) -> SILVADistributionalDEQ:
    """Builds a `SILVADistributionalDEQ`.

    Args:
        **kwargs: The arguments of its constructor.

    Returns:
        The model.

    Examples:
        >>> silva_distributional_deq(input_dim=2, latent_dim=4).latent_dim
        4
    """
    return SILVADistributionalDEQ(**kwargs)
