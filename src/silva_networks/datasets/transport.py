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
    """target = source + reaction·target + diffusion·𝓛target − advection·∇target, on rings batched as
    one graph. The columns of `x` are the source and the sine and cosine of the node's angle."""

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
    """`samples` rings of `nodes` nodes, with smooth sources and a unit velocity round each ring."""
    check_counts(samples=samples)
    check_counts(3, nodes=nodes)
    check_number("reaction_scale", reaction_scale, -math.inf, 1, closed="neither")
    check_number("diffusion_scale", diffusion_scale, closed="low")
    check_number("advection_scale", advection_scale, -math.inf)
    position = torch.arange(nodes, dtype=torch.float64) / nodes
    angle, modes = 2 * math.pi * position, torch.arange(1, _MODES + 1)[:, None]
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
    """target + diffusion·G·target = source, where G is half the chain's normalised Laplacian."""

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
    """A random source on an undirected chain, and its smoothing."""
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
