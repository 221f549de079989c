"""A learned loss for the residual of a differential equation (Bullwinkel et al., 2022).

No equilibrium is involved: a discriminator learns to tell residuals from zeros.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.parametrizations import spectral_norm

from .solvers.checks import check_counts, check_number, check_shape


class SILVAResidualDiscriminator(nn.Module):
    """One logit for each residual vector, from `depth` spectrally normalised tanh layers."""

    def __init__(self, residual_dim: int, *, hidden_dim: int = 32, depth: int = 2) -> None:
        super().__init__()
        check_counts(residual_dim=residual_dim, hidden_dim=hidden_dim, depth=depth)
        self.residual_dim = residual_dim
        self.first = spectral_norm(nn.Linear(residual_dim, hidden_dim))
        self.hidden = nn.ModuleList(
            spectral_norm(nn.Linear(hidden_dim, hidden_dim)) for _ in range(depth - 1)
        )
        self.last = spectral_norm(nn.Linear(hidden_dim, 1))

    def forward(self, residual: Tensor) -> Tensor:
        check_shape("residual", residual, "...", self.residual_dim)
        values = self.first(residual).tanh()
        for layer in self.hidden:
            values = values + layer(values).tanh()
        return self.last(values)


@dataclass
class SILVAAdversarialResidualLoss:
    """Each loss has gradients only for its own network, so their sum trains both."""

    generator: Tensor
    discriminator: Tensor
    real_logits: Tensor
    fake_logits: Tensor


def silva_adversarial_residual_loss(
    discriminator: nn.Module,
    residual: Tensor,
    *,
    reference: Tensor | None = None,
    instance_noise: float = 0.0,
) -> SILVAAdversarialResidualLoss:
    """The non-saturating losses, where `reference` (zeros by default) is real and `residual` is fake.
    Both get Gaussian noise with the standard deviation `instance_noise`."""
    check_shape("residual", residual, "...", "points", "width")
    check_number("instance_noise", instance_noise, closed="low")
    real = torch.zeros_like(residual) if reference is None else reference.detach()
    check_shape("reference", real, *residual.shape)
    if instance_noise:
        real, residual = (values + instance_noise * torch.randn_like(values) for values in (real, residual))
    # On copies of the buffers, so that the discriminator's own pass makes their one update.
    frozen = {name: value.detach() for name, value in discriminator.named_parameters()}
    frozen |= {name: value.clone() for name, value in discriminator.named_buffers()}
    fooled = torch.func.functional_call(discriminator, frozen, residual)
    real_logits, fake_logits = discriminator(torch.cat((real, residual.detach()))).chunk(2)
    judged = (F.softplus(-real_logits).mean() + F.softplus(fake_logits).mean()) / 2
    return SILVAAdversarialResidualLoss(F.softplus(-fooled).mean(), judged, real_logits, fake_logits)
