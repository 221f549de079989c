"""Noise and images from a teacher that is known in closed form."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from ..solvers.checks import check_counts, check_shape
from .exact import Sampler


@dataclass(frozen=True)
class SILVATeacherImageBatch:
    """Noise, and the images that a known teacher makes from it.

    Attributes:
        noise: Shape (samples, channels, height, width).
        target: `teacher_map(noise)`, of the same shape.

    Examples:
        >>> data = make_teacher_image_pairs()
        >>> bool(data.equation_residual().abs().max() < 1e-6)
        True
    """

    noise: Tensor
    target: Tensor

    @staticmethod
    def teacher_map(noise: Tensor) -> Tensor:
        """tanh of half of each pixel plus the mean of its 3 × 3 window, with zeros beyond the edge."""
        check_shape("noise", noise, "samples", "channels", "height", "width")
        return torch.tanh(0.5 * noise + F.avg_pool2d(noise, 3, stride=1, padding=1))

    def equation_residual(self, value: Tensor | None = None) -> Tensor:
        """`value`, by default the target, minus the teacher's images."""
        value = self.target if value is None else value
        check_shape("value", value, *self.target.shape)
        return value - self.teacher_map(self.noise)


def make_teacher_image_pairs(
    *,
    samples: int = 8,
    channels: int = 1,
    height: int = 8,
    width: int = 8,
    seed: int = 0,
    dtype: torch.dtype = torch.float32,
) -> SILVATeacherImageBatch:
    """Gaussian noise and smooth images made from it, for trying out distillation.

    Args:
        samples: The number of samples.
        channels: Of each image.
        height: Of each image.
        width: Of each image.
        seed: Fixes the draws. The global random state is not touched.
        dtype: Of the returned values.

    Returns:
        A `SILVATeacherImageBatch`.

    Raises:
        ValueError: An argument is out of range.

    Examples:
        >>> make_teacher_image_pairs(samples=2, channels=3).target.shape
        torch.Size([2, 3, 8, 8])
    """
    check_counts(samples=samples, channels=channels, height=height, width=width)
    noise = Sampler(seed).normal(samples, channels, height, width).to(dtype)
    return SILVATeacherImageBatch(noise, SILVATeacherImageBatch.teacher_map(noise))
