"""Blur, and the likelihood of photon counts."""

from __future__ import annotations

import torch
from torch import Tensor

from .._torch.modes import is_exporting, largest, uncompiled
from ..solvers.checks import check_choice, check_number, check_shape
from .linear import at_least_float32


def periodic_blur(field: Tensor) -> Tensor:
    """A circular blur that is its own adjoint: ½ of each pixel and ⅛ of each of its four neighbours.

    Args:
        field: (..., height, width).

    Returns:
        A tensor of the same shape and sum.

    Raises:
        ValueError: `field` has fewer than two axes.

    Examples:
        >>> periodic_blur(torch.tensor([[8.0, 0.0, 0.0]]))
        tensor([[6., 1., 1.]])
    """
    check_shape("field", field, "...", "height", "width")
    neighbours = field.roll(1, -1) + field.roll(-1, -1) + field.roll(1, -2) + field.roll(-1, -2)
    return field / 2 + neighbours / 8


@uncompiled
def check_not_negative(name: str, values: Tensor) -> None:
    if not is_exporting() and largest((values < 0).any()):
        least = -largest(-values.nan_to_num())
        raise ValueError(
            f"{name} must not be negative; got {least:.3g}. Clamp it at zero, or undo its offset."
        )


def poisson_kl(
    observation: Tensor, intensity: Tensor, *, eps: float = 1e-8, reduction: str = "mean"
) -> Tensor:
    """y·log(y/λ) + λ − y for counts y and intensities λ, with 0·log 0 = 0 and λ raised to `eps`.

    It is the Poisson negative log-likelihood, less its value at λ = y.

    Args:
        observation: y, of any shape.
        intensity: λ, of the same shape.
        eps: The least intensity.
        reduction: `mean` or `sum` over all entries, or `none`.

    Returns:
        A scalar, or each entry's term with `reduction="none"`; in float32 at least.

    Raises:
        ValueError: A count is negative, or the shapes differ.

    Examples:
        >>> poisson_kl(torch.tensor([0.0, 2.0]), torch.tensor([3.0, 2.0]), reduction="none")
        tensor([3., 0.])
    """
    check_choice("reduction", reduction, ("mean", "sum", "none"))
    check_number("eps", eps)
    check_shape("observation", observation, "...")
    check_shape("intensity", intensity, *observation.shape)
    check_not_negative("observation", observation)
    rate = at_least_float32(intensity).clamp_min(eps)
    ratio = torch.where(observation > 0, observation, rate) / rate
    terms = observation * ratio.log() + (rate - observation)
    return terms if reduction == "none" else getattr(terms, reduction)()
