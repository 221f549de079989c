"""Positive-concave, non-Euclidean and unevenly settling equilibria with known solutions."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from ..solvers.checks import check_counts, check_number
from .exact import Sampler, contraction_limit


def _injected(draw: Sampler, samples: int, in_dim: int, state_dim: int) -> tuple[Tensor, Tensor, Tensor]:
    """Inputs, a source matrix and a bias."""
    check_counts(samples=samples, in_dim=in_dim, state_dim=state_dim)
    source, bias = draw.weight(state_dim, in_dim), 0.1 * draw.normal(state_dim)
    return draw.normal(samples, in_dim), source, bias


@dataclass(frozen=True)
class SILVAPositiveConcaveBatch:
    """equilibrium = tanh(equilibrium·positive_weightᵀ + softplus(inputs·sourceᵀ + bias, β=5)), and
    target is its mean."""

    inputs: Tensor
    target: Tensor
    equilibrium: Tensor
    positive_weight: Tensor
    source: Tensor
    bias: Tensor


def make_positive_concave_dataset(
    *, samples: int = 48, in_dim: int = 3, state_dim: int = 5, seed: int = 82
) -> SILVAPositiveConcaveBatch:
    """Inputs and targets of a teacher that the default positive-concave model can represent exactly."""
    draw = Sampler(seed)
    inputs, source, bias = _injected(draw, samples, in_dim, state_dim)
    weight = 0.6 * draw.normal(state_dim, state_dim).softmax(1)
    injection = F.softplus(inputs @ source.T + bias, beta=5)
    state = contraction_limit(lambda z: torch.tanh(z @ weight.T + injection), injection, 0.6)
    fields = (inputs, state.mean(1, keepdim=True), state, weight, source, bias)
    return SILVAPositiveConcaveBatch(*(value.float() for value in fields))


@dataclass(frozen=True)
class SILVANonEuclideanBatch:
    """equilibrium = relu(equilibrium·Wᵀ + inputs·sourceᵀ + bias), and likewise for the perturbed pair,
    with W = one_sided_bound·I + D⁻¹AD − diag(|A|1), A = free_weight and D = diag(metric)."""

    inputs: Tensor
    perturbed_inputs: Tensor
    equilibrium: Tensor
    perturbed_equilibrium: Tensor
    free_weight: Tensor
    metric: Tensor
    source: Tensor
    bias: Tensor
    perturbation_radius: float


def make_non_euclidean_robustness_dataset(
    *,
    samples: int = 40,
    in_dim: int = 4,
    state_dim: int = 6,
    perturbation_radius: float = 0.025,
    one_sided_bound: float = 0.05,
    seed: int = 83,
) -> SILVANonEuclideanBatch:
    """Inputs, a random corner of the ℓ∞ ball round each, and the equilibria of both."""
    check_number("perturbation_radius", perturbation_radius, closed="low")
    check_number("one_sided_bound", one_sided_bound, -math.inf, 1, closed="neither")
    draw = Sampler(seed)
    inputs, source, bias = _injected(draw, samples, in_dim, state_dim)
    perturbed = inputs + perturbation_radius * draw.normal(samples, in_dim).sign()
    free, metric = draw.normal(state_dim, state_dim) / (2 * state_dim), (0.2 * draw.normal(state_dim)).exp()
    weight = free * metric / metric[:, None] + torch.diag(one_sided_bound - free.abs().sum(1))
    alpha = 0.9 / (1 - min(0.0, float(weight.diagonal().min())))
    injection = torch.stack((inputs, perturbed)) @ source.T + bias
    states = contraction_limit(
        lambda z: torch.lerp(z, torch.relu(z @ weight.T + injection), alpha),
        injection,
        1 - alpha * (1 - max(one_sided_bound, 0.0)),
    )
    fields: list[Any] = [value.float() for value in (inputs, perturbed, *states, free, metric, source, bias)]
    return SILVANonEuclideanBatch(*fields, perturbation_radius)  # type: ignore[call-arg]


@dataclass(frozen=True)
class SILVADeltaConvergenceBatch:
    """equilibrium = rates ⊙ equilibrium + inputs·sourceᵀ + bias, and target is its mean."""

    inputs: Tensor
    target: Tensor
    equilibrium: Tensor
    rates: Tensor
    source: Tensor
    bias: Tensor


def make_delta_heterogeneous_dataset(
    *, samples: int = 32, in_dim: int = 3, state_dim: int = 6, seed: int = 86
) -> SILVADeltaConvergenceBatch:
    """A linear equilibrium whose coordinates settle at rates from 0.1 to 0.9."""
    inputs, source, bias = _injected(Sampler(seed), samples, in_dim, state_dim)
    rates = torch.linspace(0.1, 0.9, state_dim, dtype=torch.float64)
    state = (inputs @ source.T + bias) / (1 - rates)
    fields = (inputs, state.mean(1, keepdim=True), state, rates, source, bias)
    return SILVADeltaConvergenceBatch(*(value.float() for value in fields))
