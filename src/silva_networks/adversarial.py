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
    """A network that gives one logit for each residual vector. Every layer is spectrally normalised.

    Args:
        residual_dim: The size of each residual vector.
        hidden_dim: The width of the hidden layers.
        depth: The number of tanh layers.

    Raises:
        ValueError: A size is not a positive integer.

    Examples:
        >>> SILVAResidualDiscriminator(residual_dim=2)(torch.randn(5, 2)).shape
        torch.Size([5, 1])
    """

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
        """Judges each residual vector. A higher logit means that it looks more like the reference.

        Args:
            residual: Shape (..., residual_dim).

        Returns:
            Shape (..., 1).
        """
        check_shape("residual", residual, "...", self.residual_dim)
        values = self.first(residual).tanh()
        for layer in self.hidden:
            values = values + layer(values).tanh()
        return self.last(values)


@dataclass
class SILVAAdversarialResidualLoss:
    """The two losses. Each has gradients only for its own network, so their sum trains both.

    Attributes:
        generator: −E log D(residual), a scalar for the network that made the residual.
        discriminator: −½E[log D(reference) + log(1 − D(residual))], a scalar for the discriminator.
        real_logits: The discriminator's logits for the reference.
        fake_logits: Its logits for the residual.

    Examples:
        >>> losses = silva_adversarial_residual_loss(SILVAResidualDiscriminator(1), torch.randn(5, 1))
        >>> losses.generator.shape, losses.fake_logits.shape
        (torch.Size([]), torch.Size([5, 1]))
    """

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
    """The non-saturating GAN losses, in which `reference` is real and `residual` is fake.

    Args:
        discriminator: Any module that gives a logit for each residual vector.
        residual: Shape (..., points, width): a differential equation's residuals.
        reference: Shaped like `residual`. By default zeros.
        instance_noise: The standard deviation of Gaussian noise that is added to both.

    Returns:
        A `SILVAAdversarialResidualLoss`.

    Raises:
        ValueError: A shape is wrong, or `instance_noise` is negative.

    Examples:
        >>> residual = torch.randn(100, 1, requires_grad=True)
        >>> losses = silva_adversarial_residual_loss(SILVAResidualDiscriminator(1), residual)
        >>> (losses.generator + losses.discriminator).backward()
        >>> residual.grad.shape
        torch.Size([100, 1])
    """
    check_shape("residual", residual, "...", "points", "width")
    check_number("instance_noise", instance_noise, closed="low")
    real = torch.zeros_like(residual) if reference is None else reference.detach()
    check_shape("reference", real, *residual.shape)
    if instance_noise:
        real, residual = (values + instance_noise * torch.randn_like(values) for values in (real, residual))
    # The generator's pass uses detached weights, and copies of the buffers so that it does not update them.
    frozen = {name: value.detach() for name, value in discriminator.named_parameters()}
    frozen |= {name: value.clone() for name, value in discriminator.named_buffers()}
    fooled = torch.func.functional_call(discriminator, frozen, residual)
    real_logits, fake_logits = discriminator(torch.cat((real, residual.detach()))).chunk(2)
    discriminator_loss = (F.softplus(-real_logits).mean() + F.softplus(fake_logits).mean()) / 2
    return SILVAAdversarialResidualLoss(
        F.softplus(-fooled).mean(), discriminator_loss, real_logits, fake_logits
    )
