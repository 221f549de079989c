"""Blurred, photon-limited images whose clean versions are known."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from ..operators.imaging import periodic_blur, poisson_kl
from ..solvers.checks import check_counts, check_number
from .exact import Sampler
from .fields import random_periodic_field


@dataclass(frozen=True)
class SILVAPoissonInverseBatch:
    """Clean images, and blurred observations of them with photon noise.

    `forward_operator` and `adjoint_operator` are both `periodic_blur`.

    Attributes:
        clean: Shape (samples, 1, height, width).
        observation: Poisson(exposure · expected_intensity) / exposure, shaped like `clean`.
        expected_intensity: `periodic_blur(clean)`.
        exposure: The mean count of a pixel of intensity 1.

    Examples:
        >>> data = make_poisson_inverse_dataset()
        >>> bool(data.expected_equation_residual().abs().max() < 1e-4)
        True
    """

    clean: Tensor
    observation: Tensor
    expected_intensity: Tensor
    exposure: float

    forward_operator = adjoint_operator = staticmethod(periodic_blur)

    def data_fidelity(self, value: Tensor) -> Tensor:
        """The mean `poisson_kl` of the observation from the blurred `value`."""
        return poisson_kl(self.observation, periodic_blur(value))

    def expected_equation_residual(self) -> Tensor:
        """The blurred clean image, less the expected intensity."""
        return periodic_blur(self.clean) - self.expected_intensity


def make_poisson_inverse_dataset(
    *,
    samples: int = 4,
    height: int = 8,
    width: int = 8,
    exposure: float = 30.0,
    seed: int = 0,
    dtype: torch.dtype = torch.float32,
) -> SILVAPoissonInverseBatch:
    """Smooth images with values between 0.5 and 1.5, blurred and observed with photon noise.

    Args:
        samples: The number of samples.
        height: Of each image.
        width: Of each image.
        exposure: The mean count of a pixel of intensity 1. More means less noise.
        seed: Fixes the draws. The global random state is not touched.
        dtype: Of the returned values.

    Returns:
        A `SILVAPoissonInverseBatch`.

    Raises:
        ValueError: An argument is out of range.

    Examples:
        >>> make_poisson_inverse_dataset(samples=2).observation.shape
        torch.Size([2, 1, 8, 8])
    """
    check_counts(samples=samples, height=height, width=width)
    check_number("exposure", exposure)
    draw = Sampler(seed)
    clean = 1 + random_periodic_field(draw, samples, height, width, modes=2).div(2).tanh() / 2
    expected = periodic_blur(clean)
    observation = torch.poisson(exposure * expected, draw.generator) / exposure
    return SILVAPoissonInverseBatch(clean.to(dtype), observation.to(dtype), expected.to(dtype), exposure)
