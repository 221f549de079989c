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
    source = draw.weight(state_dim, in_dim)
    bias = 0.1 * draw.normal(state_dim)
    return draw.normal(samples, in_dim), source, bias


@dataclass(frozen=True)
class SILVAPositiveConcaveBatch:
    """A positive-concave teacher's weights, inputs and answers.

    equilibrium = tanh(equilibrium·positive_weightᵀ + softplus(inputs·sourceᵀ + bias, β=5)).

    Attributes:
        inputs: Shape (samples, in_dim).
        target: Shape (samples, 1): the equilibrium's mean.
        equilibrium: Shape (samples, state_dim).
        positive_weight: Shape (state_dim, state_dim).
        source: Shape (state_dim, in_dim).
        bias: Shape (state_dim,).

    Examples:
        >>> bool((make_positive_concave_dataset().equilibrium > 0).all())
        True
    """

    inputs: Tensor
    target: Tensor
    equilibrium: Tensor
    positive_weight: Tensor
    source: Tensor
    bias: Tensor


def make_positive_concave_dataset(
    *, samples: int = 48, in_dim: int = 3, state_dim: int = 5, seed: int = 82
) -> SILVAPositiveConcaveBatch:
    """Inputs and targets of a teacher that the default positive-concave model can represent exactly.

    Args:
        samples: The number of samples.
        in_dim: Features of each input.
        state_dim: Channels of the teacher's state.
        seed: Fixes the draws. The global random state is not touched.

    Returns:
        A `SILVAPositiveConcaveBatch`.

    Raises:
        ValueError: An argument is out of range.

    Examples:
        >>> make_positive_concave_dataset(samples=8).target.shape
        torch.Size([8, 1])
    """
    draw = Sampler(seed)
    inputs, source, bias = _injected(draw, samples, in_dim, state_dim)
    weight = 0.6 * draw.normal(state_dim, state_dim).softmax(1)
    injection = F.softplus(inputs @ source.T + bias, beta=5)
    state = contraction_limit(lambda z: torch.tanh(z @ weight.T + injection), injection, 0.6)
    fields = (inputs, state.mean(1, keepdim=True), state, weight, source, bias)
    return SILVAPositiveConcaveBatch(*(value.float() for value in fields))


@dataclass(frozen=True)
class SILVANonEuclideanBatch:
    """A non-Euclidean teacher's weights, and its equilibria at inputs and at perturbed inputs.

    equilibrium = relu(equilibrium·Wᵀ + inputs·sourceᵀ + bias), where W = one_sided_bound·I + D⁻¹AD −
    diag(|A|1).

    Attributes:
        inputs: Shape (samples, in_dim).
        perturbed_inputs: The inputs, with each entry moved by ±`perturbation_radius`.
        equilibrium: Shape (samples, state_dim).
        perturbed_equilibrium: The equilibrium of the perturbed inputs.
        free_weight: A, of shape (state_dim, state_dim).
        metric: D's diagonal, of shape (state_dim,).
        source: Shape (state_dim, in_dim).
        bias: Shape (state_dim,).
        perturbation_radius: The ℓ∞ size of the perturbation.

    Examples:
        >>> data = make_non_euclidean_robustness_dataset()
        >>> bool((data.perturbed_inputs - data.inputs).abs().max() < 0.026)
        True
    """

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
    """Inputs, a random corner of the ℓ∞ ball round each, and a teacher's equilibria at both.

    Args:
        samples: The number of samples.
        in_dim: Features of each input.
        state_dim: Channels of the teacher's state.
        perturbation_radius: The ball's radius.
        one_sided_bound: The weighted ℓ∞ measure of the teacher's W, which is under 1.
        seed: Fixes the draws. The global random state is not touched.

    Returns:
        A `SILVANonEuclideanBatch`.

    Raises:
        ValueError: An argument is out of range.

    Examples:
        >>> make_non_euclidean_robustness_dataset(samples=8).perturbed_equilibrium.shape
        torch.Size([8, 6])
    """
    check_number("perturbation_radius", perturbation_radius, closed="low")
    check_number("one_sided_bound", one_sided_bound, -math.inf, 1, closed="neither")
    draw = Sampler(seed)
    inputs, source, bias = _injected(draw, samples, in_dim, state_dim)
    perturbed = inputs + perturbation_radius * draw.normal(samples, in_dim).sign()
    free = draw.normal(state_dim, state_dim) / (2 * state_dim)
    metric = (0.2 * draw.normal(state_dim)).exp()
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
    """A diagonal linear teacher: equilibrium = rates ⊙ equilibrium + inputs·sourceᵀ + bias.

    Attributes:
        inputs: Shape (samples, in_dim).
        target: Shape (samples, 1): the equilibrium's mean.
        equilibrium: Shape (samples, state_dim).
        rates: Shape (state_dim,): each coordinate's contraction rate.
        source: Shape (state_dim, in_dim).
        bias: Shape (state_dim,).

    Examples:
        >>> make_delta_heterogeneous_dataset(state_dim=3).rates
        tensor([0.1000, 0.5000, 0.9000])
    """

    inputs: Tensor
    target: Tensor
    equilibrium: Tensor
    rates: Tensor
    source: Tensor
    bias: Tensor


def make_delta_heterogeneous_dataset(
    *, samples: int = 32, in_dim: int = 3, state_dim: int = 6, seed: int = 86
) -> SILVADeltaConvergenceBatch:
    """A linear equilibrium whose coordinates settle at rates from 0.1 to 0.9.

    Args:
        samples: The number of samples.
        in_dim: Features of each input.
        state_dim: Channels of the teacher's state.
        seed: Fixes the draws. The global random state is not touched.

    Returns:
        A `SILVADeltaConvergenceBatch`.

    Raises:
        ValueError: An argument is out of range.

    Examples:
        >>> make_delta_heterogeneous_dataset(samples=8).equilibrium.shape
        torch.Size([8, 6])
    """
    inputs, source, bias = _injected(Sampler(seed), samples, in_dim, state_dim)
    rates = torch.linspace(0.1, 0.9, state_dim, dtype=torch.float64)
    state = (inputs @ source.T + bias) / (1 - rates)
    fields = (inputs, state.mean(1, keepdim=True), state, rates, source, bias)
    return SILVADeltaConvergenceBatch(*(value.float() for value in fields))
