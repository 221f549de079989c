"""Linear graph equilibria on a path, solved by dense elimination."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ..operators.memory import check_fits
from ..operators.propagation import check_scales
from ..solvers.checks import check_counts, check_number
from .exact import Sampler


@dataclass(frozen=True)
class SILVAEfficientGraphBatch:
    """An EIGNN teacher's weights, inputs and answers on a path.

    equilibrium = gamma·graph_operatorᵀ·equilibrium·g(factor) + inputs·sourceᵀ, and target =
    equilibrium·readoutᵀ.

    Attributes:
        inputs: Shape (nodes, in_dim).
        graph_operator: Shape (nodes, nodes): the path's adjacency with self-loops, normalised
            symmetrically.
        target: Shape (nodes, 1).
        equilibrium: Shape (nodes, state_dim).
        factor: Shape (state_dim, state_dim).
        gamma: The share that each hop passes on.
        source: Shape (state_dim, in_dim).
        readout: Shape (1, state_dim).

    Examples:
        >>> data = make_eignn_chain_dataset()
        >>> bool((data.equilibrium @ data.readout.T - data.target).abs().max() < 1e-4)
        True
    """

    inputs: Tensor
    graph_operator: Tensor
    target: Tensor
    equilibrium: Tensor
    factor: Tensor
    gamma: float
    source: Tensor
    readout: Tensor


@dataclass(frozen=True)
class SILVAMultiscaleGraphBatch:
    """A multiscale teacher's weights, inputs and answers on a path.

    The state of scale m solves Z = gamma·(graph_operatorᵀ)ᵐ·Z·g(factor) + inputs·sourceᵀ, with its own
    factor.

    Attributes:
        inputs: Shape (nodes, in_dim).
        graph_operator: Shape (nodes, nodes): the path's adjacency with self-loops, normalised
            symmetrically.
        target: Shape (nodes, 1): the states' sum by `target_weights`, times readoutᵀ.
        scale_states: Each scale's equilibrium, of shape (nodes, state_dim).
        target_weights: Shape (nodes, scales). Each row adds up to 1.
        scales: The hop counts m.
        gamma: The share that each step passes on.
        factors: Each scale's factor, of shape (state_dim, state_dim).
        source: Shape (state_dim, in_dim).
        readout: Shape (1, state_dim).

    Examples:
        >>> data = make_mgnni_multiscale_dataset()
        >>> bool((data.target_weights.sum(1) - 1).abs().max() < 1e-4)
        True
    """

    inputs: Tensor
    graph_operator: Tensor
    target: Tensor
    scale_states: tuple[Tensor, ...]
    target_weights: Tensor
    scales: tuple[int, ...]
    gamma: float
    factors: tuple[Tensor, ...]
    source: Tensor
    readout: Tensor


def make_eignn_chain_dataset(
    *, nodes: int = 21, in_dim: int = 3, state_dim: int = 4, gamma: float = 0.8, seed: int = 84
) -> SILVAEfficientGraphBatch:
    """Node features on a path, and the targets of a teacher that EIGNN can represent exactly.

    Args:
        nodes: The path's length.
        in_dim: Features of each input.
        state_dim: Channels of the teacher's state.
        gamma: The share that each step passes on, in [0, 1).
        seed: Fixes the draws. The global random state is not touched.

    Returns:
        A `SILVAEfficientGraphBatch`.

    Raises:
        ValueError: An argument is out of range.
        MemoryError: The dense operator would not fit.

    Examples:
        >>> make_eignn_chain_dataset(nodes=12).graph_operator.shape
        torch.Size([12, 12])
    """
    data = make_mgnni_multiscale_dataset(
        nodes=nodes, in_dim=in_dim, state_dim=state_dim, scales=(1,), gamma=gamma, seed=seed
    )
    (state,) = data.scale_states
    (factor,) = data.factors
    return SILVAEfficientGraphBatch(
        data.inputs, data.graph_operator, data.target, state, factor, data.gamma, data.source, data.readout
    )


def make_mgnni_multiscale_dataset(
    *,
    nodes: int = 24,
    in_dim: int = 3,
    state_dim: int = 4,
    scales: Sequence[int] = (1, 2, 3),
    gamma: float = 0.75,
    seed: int = 85,
) -> SILVAMultiscaleGraphBatch:
    """Node features on a path, with targets that pass from the first scale at one end to the last.

    Args:
        nodes: The path's length.
        in_dim: Features of each input.
        state_dim: Channels of the teacher's state.
        scales: Distinct hop counts.
        gamma: The share that each step passes on, in [0, 1).
        seed: Fixes the draws. The global random state is not touched.

    Returns:
        A `SILVAMultiscaleGraphBatch`.

    Raises:
        ValueError: An argument is out of range.
        MemoryError: The dense operator would not fit.

    Examples:
        >>> make_mgnni_multiscale_dataset(nodes=12, scales=(1, 2)).target_weights.shape
        torch.Size([12, 2])
    """
    check_counts(nodes=nodes, in_dim=in_dim, state_dim=state_dim)
    check_number("gamma", gamma, 0, 1, closed="low")
    scales = check_scales(scales)
    draw = Sampler(seed)
    check_fits(f"A dense path of {nodes} nodes", 48 * nodes**2, torch.device("cpu"), "Ask for fewer.")
    position = torch.arange(nodes, dtype=torch.float64)
    adjacency = ((position[:, None] - position).abs() <= 1).double()
    operator = adjacency / torch.outer(adjacency.sum(0), adjacency.sum(0)).sqrt()
    inputs = draw.normal(nodes, in_dim)
    source = draw.weight(state_dim, in_dim)
    readout = draw.weight(1, state_dim)
    factors = [draw.weight(state_dim, state_dim) for _ in scales]
    states = [
        _equilibrium(gamma * operator.matrix_power(hops), factor, inputs @ source.T)
        for hops, factor in zip(scales, factors, strict=True)
    ]
    place = position[:, None] * (len(scales) - 1) / max(nodes - 1, 1)
    weights = (-2 * (place - torch.arange(len(scales))) ** 2).softmax(1)
    target = torch.einsum("ns,snc->nc", weights, torch.stack(states)) @ readout.T
    return SILVAMultiscaleGraphBatch(
        inputs.float(),
        operator.float(),
        target.float(),
        tuple(state.float() for state in states),
        weights.float(),
        scales,
        float(gamma),
        tuple(factor.float() for factor in factors),
        source.float(),
        readout.float(),
    )


def _equilibrium(operator: Tensor, factor: Tensor, injection: Tensor) -> Tensor:
    """One linear system over the nodes for each right singular vector of the factor."""
    _, singular, directions = torch.linalg.svd(factor)
    identity = torch.eye(len(operator), dtype=operator.dtype)
    columns = [
        torch.linalg.solve(identity - gain * operator, injection @ direction)
        for gain, direction in zip(singular**2 / (singular**2).norm(), directions, strict=True)
    ]
    return torch.stack(columns, 1) @ directions
