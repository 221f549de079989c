"""Sets of varying size, drawn from Gaussian mixtures."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from ..solvers.checks import check_counts, check_number
from .exact import Sampler


@dataclass(frozen=True)
class SILVAVariableMeasureBatch:
    """Sets of points of varying size, padded to one length.

    Attributes:
        context: Shape (samples, max_particles, dimension), with zeros as padding.
        context_mask: Shape (samples, max_particles): true at the real points.
        component_centers: Shape (samples, components, dimension): the means of each set's Gaussians.
        target_mean: Shape (samples, dimension): each set's mean.
        counts: Shape (samples,): each set's size.

    Examples:
        >>> data = make_variable_measure_dataset()
        >>> bool((data.empirical_mean() - data.target_mean).abs().max() < 1e-4)
        True
    """

    context: Tensor
    context_mask: Tensor
    component_centers: Tensor
    target_mean: Tensor
    counts: Tensor

    def empirical_mean(self) -> Tensor:
        """The mean of each set's real particles."""
        return (self.context * self.context_mask[..., None]).sum(1) / self.counts[:, None]


def make_variable_measure_dataset(
    *,
    samples: int = 12,
    min_particles: int = 8,
    max_particles: int = 16,
    dimension: int = 2,
    components: int = 2,
    noise_scale: float = 0.15,
    seed: int = 0,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str | None = None,
) -> SILVAVariableMeasureBatch:
    """Sets of varying size, each drawn from its own mixture of Gaussians.

    Args:
        samples: The number of sets.
        min_particles: The fewest points in a set.
        max_particles: The most points in a set.
        dimension: Coordinates of each point.
        components: Gaussians in each mixture.
        noise_scale: Their standard deviation.
        seed: Fixes the draws. The global random state is not touched.
        dtype: Of the returned values.
        device: Of the returned tensors.

    Returns:
        A `SILVAVariableMeasureBatch`.

    Raises:
        ValueError: An argument is out of range.

    Examples:
        >>> make_variable_measure_dataset(samples=3, max_particles=10).context.shape
        torch.Size([3, 10, 2])
    """
    check_counts(samples=samples, min_particles=min_particles, dimension=dimension, components=components)
    check_counts(min_particles, max_particles=max_particles)
    check_number("noise_scale", noise_scale, closed="low")
    draw = Sampler(seed)
    places = torch.arange(max_particles)
    counts = torch.randint(min_particles, max_particles + 1, (samples,), generator=draw.generator)
    centers = draw.normal(samples, components, dimension)
    mask = places < counts[:, None]
    points = centers[:, places % components] + noise_scale * draw.normal(*mask.shape, dimension)
    context = points * mask[..., None]
    mean = context.sum(1) / counts[:, None]
    context, centers, mean = (value.to(device, dtype) for value in (context, centers, mean))
    return SILVAVariableMeasureBatch(context, mask.to(device), centers, mean, counts.to(device))
