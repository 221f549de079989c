"""Equilibria of empirical measures: descend G(Z) = ½D²(Z, F(Z, X)) (Geuter et al., 2025)."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..operators.attention import fused_attention, merge_heads
from ..operators.layer import is_plain
from ..operators.measures import Kernel, signed_weights, valid_particles
from ..solvers.checks import check_choice, check_counts, check_number, check_shape
from ..solvers.freeze import Freezer
from ..solvers.problem import Problem
from ..solvers.products import outside_inference, pullback
from ..solvers.state import Layout

Move = Callable[[Tensor], Tensor]


class _Attention(nn.Module):
    """A residual read from a set, which may be remembered for many reads."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads, self.norm = heads, nn.RMSNorm(width, 1e-5)
        self.query, self.memory, self.output = (
            nn.Linear(width, width),
            nn.Linear(width, 2 * width),
            nn.Linear(width, width),
        )

    def remember(self, particles: Tensor, mask: Tensor) -> tuple[Tensor, ...]:
        key, value = self.memory(particles).unflatten(2, (2, self.heads, -1)).permute(2, 0, 3, 1, 4)
        return key, value, mask[:, None, None]

    def forward(self, particles: Tensor, key: Tensor, value: Tensor, mask: Tensor) -> Tensor:
        query = self.query(particles).unflatten(2, (self.heads, -1)).transpose(1, 2)
        return self.norm(particles + self.output(merge_heads(fused_attention(query, key, value, mask))))


def _pointwise(in_dim: int, width: int, out_dim: int, dropout: float = 0.0) -> nn.Sequential:
    return nn.Sequential(nn.Linear(in_dim, width), nn.GELU(), nn.Dropout(dropout), nn.Linear(width, out_dim))


class SILVADistributionalTransition(nn.Module):
    """F(Z, X): equivariant in the order of the latent particles and invariant in that of the context.

    Each set attends to itself, the latent set meets the pooled context bilinearly and attends to the
    context, and a pointwise network ends. Nothing encodes a row's position.
    """

    def __init__(
        self,
        input_dim: int,
        latent_dim: int,
        *,
        heads: int = 1,
        hidden_dim: int | None = None,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        check_counts(input_dim=input_dim, latent_dim=latent_dim, heads=heads)
        width = heads * -(-max(16, latent_dim) // heads) if hidden_dim is None else hidden_dim
        check_counts(hidden_dim=width)
        if width % heads:
            raise ValueError(f"hidden_dim must be a multiple of heads; got {width} and {heads}.")
        self.input_dim, self.latent_dim = input_dim, latent_dim
        self.context_lift, self.latent_lift = (
            _pointwise(input_dim, width, width),
            nn.Linear(latent_dim, width),
        )
        self.context_attention, self.latent_attention, self.cross_attention = (
            _Attention(width, heads) for _ in range(3)
        )
        self.gate = nn.Linear(width, 2 * width)
        self.head = _pointwise(width, 2 * width, latent_dim, dropout)

    def bind(self, context: Tensor, latent_mask: Tensor, context_mask: Tensor) -> Move:
        """Z ↦ F(Z, X), with the work on X done once. Padding must be finite."""
        context = self.context_lift(context)
        context = self.context_attention(context, *self.context_attention.remember(context, context_mask))
        shares = context_mask.to(context.dtype)[:, None]
        gain, shift = self.gate((shares / shares.sum(2, keepdim=True)) @ context).chunk(2, 2)
        gain, memory = 1 + gain, self.cross_attention.remember(context, context_mask)

        def move(latent: Tensor) -> Tensor:
            hidden = torch.addcmul(shift, self.latent_lift(latent), gain)
            hidden = self.latent_attention(hidden, *self.latent_attention.remember(hidden, latent_mask))
            return self.head(self.cross_attention(hidden, *memory))

        return move

    def forward(
        self,
        latent: Tensor,
        context: Tensor,
        *,
        latent_mask: Tensor | None = None,
        context_mask: Tensor | None = None,
    ) -> Tensor:
        check_shape("context", context, "batch", "particles", self.input_dim)
        check_shape("latent", latent, len(context), "particles", self.latent_dim)
        latent, latent_mask = valid_particles("latent", latent, latent_mask)
        context, context_mask = valid_particles("context", context, context_mask)
        return self.bind(context, latent_mask, context_mask)(latent) * latent_mask[..., None]


@dataclass
class SILVADistributionalResult:
    """Attributes:
    state: The particles after the descent.
    transformed_state: F of them.
    discrepancies: The batch's mean D² at the start and after each step. It never rises.
    converged: Whether every sample's D² is within `tol`.
    sample_discrepancies: Each sample's last D².
    """

    state: Tensor
    transformed_state: Tensor
    discrepancies: list[float]
    iterations: int
    converged: bool
    kernel: str
    sample_discrepancies: Tensor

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
        context_mask, latent_mask = context_mask.clone(), latent_mask.clone()
        free = latent_mask[..., None]
        if fixed_mask is not None:
            check_shape("fixed_mask", fixed_mask, *latent_mask.shape)
            free = free & ~fixed_mask[..., None]
        move = self._bind(start, context, latent_mask, context_mask)
        state, values, history = self._descend(move, start, latent_mask, free, unrolled)
        image = move(state) * latent_mask[..., None]
        if not unrolled:
            state = torch.where(free, state + (image - image.detach()), start)
        if not return_result:
            return state
        converged = bool((values <= self.tol).all())
        return SILVADistributionalResult(
            state, image, history, len(history) - 1, converged, self.kernel.name, values
        )

    def _bind(self, start: Tensor, context: Tensor, latent_mask: Tensor, context_mask: Tensor) -> Move:
        transition: Any = self.transition
        if is_plain(transition, SILVADistributionalTransition):
            move = transition.bind(context, latent_mask, context_mask)
        else:
            move = lambda z: transition(z, context, latent_mask=latent_mask, context_mask=context_mask)  # noqa: E731
        layout = Layout(start, 1)
        with torch.no_grad():
            freezer = Freezer(Problem(move, start), layout)
        layout.check_image(start, freezer.image)
        return freezer.wrap(move)

    def _descend(
        self, move: Move, z: Tensor, mask: Tensor, free: Tensor, unrolled: bool
    ) -> tuple[Tensor, Tensor, list[float]]:
        """The last particles, each sample's D² there, and the history of the mean."""
        weights = signed_weights(mask, mask, torch.promote_types(z.dtype, torch.float32))
        # ∇G is half the gradient of D², and the Wasserstein velocity is N times that.
        scale = free * mask.sum(1)[:, None, None].to(z.dtype) / 2

        def assess(z: Tensor) -> tuple[Tensor, Tensor]:
            with torch.enable_grad():
                point = (z.clone() if unrolled else z.detach()).requires_grad_()
                image = move(point)
            pair = torch.cat((point, image.masked_fill(~mask[..., None], 0)), 1)
            with torch.autocast(z.device.type, enabled=False):
                value, gradient = self.kernel.energy(pair.to(weights), weights)
            direct, through = gradient.to(z).chunk(2, 1)
            return value.detach(), scale * (direct + pullback(image, point, unrolled)(through))

        with torch.set_grad_enabled(unrolled):
            value, slope = assess(z)
            if not value.isfinite().all():
                samples = (~value.isfinite()).nonzero().flatten().tolist()[:8]
                raise ValueError(
                    f"The discrepancy of samples {samples} is not finite. Check the inputs and weights."
                )
            rate, history = torch.full_like(value, self.step_size), [value.mean()]
            while len(history) <= self.max_iter and (moving := value > self.tol).any():
                trial = z - rate[:, None, None].to(z) * slope
                trial_value, trial_slope = assess(trial)
                accepted = moving & (trial_value <= value)
                rows = accepted[:, None, None]
                z, slope = torch.where(rows, trial, z), torch.where(rows, trial_slope, slope)
                value, rate = torch.where(accepted, trial_value, value), torch.where(accepted, rate, rate / 2)
                history.append(value.mean())
        return z if unrolled else z.detach(), value, torch.stack(history).tolist()


def silva_distributional_deq(**kwargs: Any) -> SILVADistributionalDEQ:
    """`SILVADistributionalDEQ`, by its family key."""
    return SILVADistributionalDEQ(**kwargs)
