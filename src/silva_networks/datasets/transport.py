"""Steady transport on rings and smoothing on a chain, solved directly in float64."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ..solvers.checks import check_counts, check_number, check_shape
from .exact import Sampler

_MODES = 3


@dataclass(frozen=True)
class SILVAGraphTransportBatch:
    """Steady transport on rings, batched as one graph of N = samples·nodes nodes.

    target = source + reaction·target + diffusion·𝓛target − advection·∇target, with the 𝓛 and ∇ of
    `graph_convection_diffusion`.

    Attributes:
        x: Shape (N, 3): the source, and the sine and cosine of the node's angle.
        edge_index: Shape (2, 2N): each ring's edges, in both directions.
        edge_weight: Shape (2N,): ones.
        edge_velocity: Shape (2N,): 1 along the ring and −1 against it.
        batch: Shape (N,): each node's ring.
        target: Shape (N, 1).
        coordinates: Shape (N, 1): each node's position round its ring, in [0, 1).
        reaction_scale: The reaction's coefficient.
        diffusion_scale: The diffusion's.
        advection_scale: The advection's.

    Examples:
        >>> data = make_graph_transport_dataset()
        >>> bool(data.equation_residual().abs().max() < 1e-4)
        True
    """

    x: Tensor
    edge_index: Tensor
    edge_weight: Tensor
    edge_velocity: Tensor
    batch: Tensor
    target: Tensor
    coordinates: Tensor
    reaction_scale: float
    diffusion_scale: float
    advection_scale: float

    def equation_residual(self, candidate: Tensor | None = None) -> Tensor:
        """The left side less the right, at each node, for `candidate` or else the target."""
        u = self.target if candidate is None else candidate
        check_shape("candidate", u, *self.target.shape)
        senders, receivers = self.edge_index
        conductance = self.diffusion_scale * self.edge_weight + self.advection_scale * self.edge_velocity
        inflow = torch.zeros_like(u).index_add(
            0, receivers, conductance[:, None] * (u[senders] - u[receivers])
        )
        degree = torch.bincount(receivers, minlength=len(u)).clamp_min(1)[:, None]
        return (1 - self.reaction_scale) * u - self.x[:, :1] - inflow / degree


def make_graph_transport_dataset(
    *,
    samples: int = 6,
    nodes: int = 12,
    reaction_scale: float = 0.05,
    diffusion_scale: float = 0.2,
    advection_scale: float = 0.05,
    seed: int = 0,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str | None = None,
) -> SILVAGraphTransportBatch:
    """Rings with smooth sources and a unit velocity, and their exact steady states.

    Args:
        samples: The number of rings.
        nodes: Nodes in each ring, at least 3.
        reaction_scale: The reaction's coefficient, which is under 1.
        diffusion_scale: The diffusion's, which is not negative.
        advection_scale: The advection's.
        seed: Fixes the draws. The global random state is not touched.
        dtype: Of the returned values.
        device: Of the returned tensors.

    Returns:
        A `SILVAGraphTransportBatch`.

    Raises:
        ValueError: An argument is out of range.

    Examples:
        >>> make_graph_transport_dataset(samples=2, nodes=3).batch
        tensor([0, 0, 0, 1, 1, 1])
    """
    check_counts(samples=samples)
    check_counts(3, nodes=nodes)
    check_number("reaction_scale", reaction_scale, -math.inf, 1, closed="neither")
    check_number("diffusion_scale", diffusion_scale, closed="low")
    check_number("advection_scale", advection_scale, -math.inf)
    position = torch.arange(nodes, dtype=torch.float64) / nodes
    angle = 2 * math.pi * position
    modes = torch.arange(1, _MODES + 1)[:, None]
    waves = torch.cat(((modes * angle).sin() / modes, (modes * angle).cos() / modes))
    source = Sampler(seed).normal(samples, 2 * _MODES) @ waves / 2
    # On a ring the operator is circulant, so each Fourier mode is solved by a division.
    symbol = 1 - reaction_scale + diffusion_scale * (1 - angle.cos()) + 1j * advection_scale * angle.sin()
    target = torch.fft.ifft(torch.fft.fft(source) / symbol).real

    ring = torch.arange(samples * nodes).view(samples, nodes)
    following = ring.roll(-1, 1)
    edge_index = torch.stack((torch.cat((ring, following), 1), torch.cat((following, ring), 1))).flatten(1)
    velocity = torch.tensor([1.0, -1.0]).repeat_interleave(nodes).repeat(samples)
    x = torch.stack(torch.broadcast_tensors(source, angle.sin(), angle.cos()), 2).flatten(0, 1)
    return SILVAGraphTransportBatch(
        x.to(device, dtype),
        edge_index.to(device),
        torch.ones_like(velocity).to(device, dtype),
        velocity.to(device, dtype),
        (ring // nodes).flatten().to(device),
        target.reshape(-1, 1).to(device, dtype),
        position.repeat(samples)[:, None].to(device, dtype),
        reaction_scale,
        diffusion_scale,
        advection_scale,
    )


@dataclass(frozen=True)
class SILVAMonotoneChainBatch:
    """A source on a chain and its smoothing: target + diffusion·G·target = source.

    G is that of `normalized_laplacian_field`.

    Attributes:
        source: Shape (nodes, channels).
        target: Shape (nodes, channels).
        edge_index: Shape (2, 2·(nodes − 1)): the chain's edges, in both directions.
        diffusion: The strength of the smoothing.

    Examples:
        >>> data = make_monotone_chain_dataset()
        >>> bool(data.equation_residual().abs().max() < 1e-4)
        True
    """

    source: Tensor
    target: Tensor
    edge_index: Tensor
    diffusion: float

    def equation_residual(self, value: Tensor | None = None) -> Tensor:
        """The left side less the right, at each node, for `value` or else the target."""
        u = self.target if value is None else value
        check_shape("value", u, *self.target.shape)
        senders, receivers = self.edge_index
        root = torch.bincount(receivers).to(u).rsqrt()[:, None]
        neighbours = root * torch.zeros_like(u).index_add(0, receivers, (root * u)[senders])
        return u + self.diffusion * (u - neighbours) / 2 - self.source


def make_monotone_chain_dataset(
    *,
    nodes: int = 16,
    channels: int = 1,
    diffusion: float = 0.5,
    seed: int = 0,
    dtype: torch.dtype = torch.float32,
) -> SILVAMonotoneChainBatch:
    """A Gaussian source on an undirected chain, and its exact smoothing.

    Args:
        nodes: The chain's length, at least 2.
        channels: Columns of the source.
        diffusion: The strength of the smoothing, which is not negative.
        seed: Fixes the draws. The global random state is not touched.
        dtype: Of the returned values.

    Returns:
        A `SILVAMonotoneChainBatch`.

    Raises:
        ValueError: An argument is out of range.

    Examples:
        >>> make_monotone_chain_dataset(nodes=5).edge_index.shape
        torch.Size([2, 8])
    """
    check_counts(channels=channels)
    check_counts(2, nodes=nodes)
    check_number("diffusion", diffusion, closed="low")
    source = Sampler(seed).normal(nodes, channels)
    root = torch.full((nodes, 1), 2.0, dtype=torch.float64)
    root[[0, -1]] = 1
    root = root.sqrt()
    # Mirrored at its ends, a chain is a ring, on which each Fourier mode is solved by a division.
    mirrored = torch.cat((source / root, (source / root)[1:-1].flip(0)))
    angle = 2 * math.pi * torch.fft.fftfreq(len(mirrored), dtype=torch.float64)[:, None]
    spectrum = torch.fft.fft(mirrored, dim=0) / (1 + diffusion * (1 - angle.cos()) / 2)
    target = root * torch.fft.ifft(spectrum, dim=0).real[:nodes]
    links = torch.stack((torch.arange(nodes - 1), torch.arange(1, nodes)))
    return SILVAMonotoneChainBatch(
        source.to(dtype), target.to(dtype), torch.cat((links, links.flip(0)), 1), diffusion
    )
