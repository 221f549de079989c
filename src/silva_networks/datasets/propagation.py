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
    """equilibrium = gamma·graph_operatorᵀ·equilibrium·g(factor) + inputs·sourceᵀ, and
    target = equilibrium·readoutᵀ."""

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
    """Each of `scale_states` solves Z = gamma·(graph_operatorᵀ)ᵐ·Z·g(factor) + inputs·sourceᵀ, with its
    own m in `scales` and its own of `factors`. `target` is their sum by `target_weights`, times readoutᵀ."""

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
    """Node features on a path, and the targets of a teacher that EIGNN can represent exactly."""
    data = make_mgnni_multiscale_dataset(
        nodes=nodes, in_dim=in_dim, state_dim=state_dim, scales=(1,), gamma=gamma, seed=seed
    )
    (state,), (factor,) = data.scale_states, data.factors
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
    """Node features on a path, with targets that pass from the first scale at one end to the last at
    the other. The operator is the path's adjacency with self-loops, normalised symmetrically."""
    check_counts(nodes=nodes, in_dim=in_dim, state_dim=state_dim)
    check_number("gamma", gamma, 0, 1, closed="low")
    scales, draw = check_scales(scales), Sampler(seed)
    check_fits(f"A dense path of {nodes} nodes", 48 * nodes**2, torch.device("cpu"), "Ask for fewer.")
    position = torch.arange(nodes, dtype=torch.float64)
    adjacency = ((position[:, None] - position).abs() <= 1).double()
    operator = adjacency / torch.outer(adjacency.sum(0), adjacency.sum(0)).sqrt()
    inputs, source = draw.normal(nodes, in_dim), draw.weight(state_dim, in_dim)
    readout, factors = draw.weight(1, state_dim), [draw.weight(state_dim, state_dim) for _ in scales]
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
