"""A dense W that contracts in a weighted ℓ∞ norm for any weights."""

from __future__ import annotations

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ...operators.gate import is_unmodified
from ...solvers.checks import check_counts, check_number, check_shape


class SILVANonEuclideanDenseOperator(nn.Module):
    """W = γI + D⁻¹AD − diag(|A|1) with D = diag(exp d), so that μ∞(DWD⁻¹) ≤ γ.

    Args:
        state_dim: The size of W.
        one_sided_bound: γ < 1.

    Raises:
        ValueError: An argument is out of range.

    Examples:
        >>> operator = SILVANonEuclideanDenseOperator(4, one_sided_bound=0.5)
        >>> bool(operator.weighted_matrix_measure() < 0.501)
        True
    """

    def __init__(self, state_dim: int, *, one_sided_bound: float = 0.05) -> None:
        super().__init__()
        check_counts(state_dim=state_dim)
        check_number("one_sided_bound", one_sided_bound, -math.inf, 1, closed="neither")
        self.state_dim = state_dim
        self.one_sided_bound = one_sided_bound
        # The rows of |A| sum to under a half at any width; larger sums would only damp the state.
        self.free_weight = nn.Parameter(torch.randn(state_dim, state_dim) * (0.5 / state_dim))
        self.log_metric = nn.Parameter(torch.zeros(state_dim))

    def metric_weights(self) -> Tensor:
        """D's diagonal."""
        return self.log_metric.exp()

    def matrix(self) -> Tensor:
        """W, shaped (state_dim, state_dim)."""
        free = self.free_weight
        metric = self.metric_weights()
        return free * torch.outer(1 / metric, metric) + torch.diag(self.one_sided_bound - free.abs().sum(1))

    def forward(self, state: Tensor) -> Tensor:
        """W applied to each row of `state`, shaped (..., state_dim)."""
        check_shape("state", state, "...", self.state_dim)
        return F.linear(state, self.matrix())

    def weighted_matrix_measure(self) -> Tensor:
        """μ∞(DWD⁻¹). Under 1 means a unique solution.

        It is NaN for a subclass, or with hooks, pruning or a parametrisation: W may then be anything.
        """
        if not is_unmodified(self, SILVANonEuclideanDenseOperator):
            return self.log_metric.new_tensor(math.nan)
        return weighted_measure(self.matrix(), self.metric_weights())

    def diagonal_lower_bound(self) -> Tensor:
        """The least that a diagonal entry of the map's Jacobian can be."""
        return self.matrix().diagonal().min().clamp_max(0)

    def recommended_averaging(self) -> Tensor:
        """The largest averaging that provably contracts."""
        return 1 / (1 - self.diagonal_lower_bound())


def off_diagonal(matrix: Tensor) -> Tensor:
    return matrix - matrix.diagonal().diag()


def majorant(matrix: Tensor) -> Tensor:
    """The diagonal with its sign, and the rest in absolute value."""
    return off_diagonal(matrix).abs() + matrix.diagonal().diag()


def weighted_measure(matrix: Tensor, metric: Tensor) -> Tensor:
    """μ∞(DWD⁻¹) for D = diag(metric)."""
    return (metric * (majorant(matrix) / metric).sum(1)).max()
