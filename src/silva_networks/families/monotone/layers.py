"""The monotone operators W: a dense one and a convolutional one."""

from __future__ import annotations

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..._torch.kernels import product
from ..._torch.modes import full_precision
from ...operators.convolution import check_kernel_size
from ...operators.gate import is_unmodified
from ...operators.linear import add_identity_, at_least_float32, inverse, with_cpu_fallback
from ...solvers.checks import check_counts, check_number, check_shape
from .circulant import Circulant, kernel_symbol


class SILVAMonotoneDenseOperator(nn.Module):
    """W = (1 − m)I − AᵀA + B − Bᵀ, so that the symmetric part of I − W is at least mI.

    Args:
        state_dim: The size of W.
        margin: m > 0.

    Raises:
        ValueError: An argument is out of range.

    Examples:
        >>> operator = SILVAMonotoneDenseOperator(4, margin=0.5)
        >>> bool(operator.monotonicity_certificate() > 0.499)
        True
    """

    def __init__(self, state_dim: int, *, margin: float = 1.0) -> None:
        super().__init__()
        check_counts(state_dim=state_dim)
        check_number("margin", margin)
        self.state_dim = state_dim
        self.margin = margin
        scale = 0.15 / math.sqrt(state_dim)
        self.a_factor = nn.Parameter(scale * torch.randn(state_dim, state_dim))
        self.skew_factor = nn.Parameter(scale * torch.randn(state_dim, state_dim))

    def matrix(self) -> Tensor:
        """W, shaped (state_dim, state_dim)."""
        a = self.a_factor
        b = self.skew_factor
        with full_precision(a.device):  # Autocast's rounding would cost the margin.
            return add_identity_(product(-a.T, a, b - b.T), 1 - self.margin)

    def forward(self, state: Tensor) -> Tensor:
        """W applied to each row of `state`, shaped (..., state_dim)."""
        check_shape("state", state, "...", self.state_dim)
        return F.linear(state, self.matrix())

    def resolvent(self, values: Tensor, step_size: float) -> Tensor:
        """((1 + α)I − αW)⁻¹ applied to each row of `values`, with α = `step_size`."""
        check_shape("values", values, "...", self.state_dim)
        return F.linear(values, dense_resolvent(self.matrix(), step_size))

    def monotonicity_certificate(self) -> Tensor:
        """The least eigenvalue of the symmetric part of I − W. Positive means a unique solution.

        It is NaN for a subclass, or with hooks, pruning or a parametrisation: W may then be anything.
        """
        if not is_unmodified(self, SILVAMonotoneDenseOperator):
            return self.a_factor.new_tensor(math.nan)
        return monotonicity(self.matrix())


class SILVAMonotoneConvOperator(nn.Module):
    """W = (1 − m)I − AᵀA + B − Bᵀ, with A and B circular convolutions on a grid of any size.

    The Fourier transform turns W into one small channel matrix a frequency, so its resolvent is
    exact and costs no more to apply than W itself.

    Args:
        channels: States are shaped (batch, channels, height, width).
        kernel_size: The side of A's and B's square kernels. It must be odd.
        margin: m > 0.

    Raises:
        ValueError: An argument is out of range.

    Examples:
        >>> model = SILVAMonotoneOperatorEquilibrium(3, 4, 2, operator=SILVAMonotoneConvOperator(4))
        >>> model(torch.randn(1, 3, 6, 5)).shape
        torch.Size([1, 2, 6, 5])
    """

    def __init__(self, channels: int, *, kernel_size: int = 3, margin: float = 1.0) -> None:
        super().__init__()
        check_counts(channels=channels)
        check_kernel_size(kernel_size)
        check_number("margin", margin)
        self.channels = channels
        self.kernel_size = kernel_size
        self.margin = margin
        shape = (channels, channels, kernel_size, kernel_size)
        scale = 0.15 / (kernel_size * channels**0.5)
        self.a_factor = nn.Parameter(scale * torch.randn(shape))
        self.skew_factor = nn.Parameter(scale * torch.randn(shape))

    def extra_repr(self) -> str:
        return f"{self.channels}, kernel_size={self.kernel_size}, margin={self.margin}"

    def symbol(self, height: int, width: int) -> Tensor:
        """W's complex channel matrix at each frequency of `rfft2`: (frequencies, channels, channels)."""
        check_counts(height=height, width=width)
        a = kernel_symbol(self.a_factor, (height, width))
        b = kernel_symbol(self.skew_factor, (height, width))
        return (1 - self.margin) * identity_like(a) - a.mH @ a + b - b.mH

    def forward(self, state: Tensor) -> Tensor:
        """W applied to each image of `state`, shaped (batch, channels, height, width)."""
        return Circulant(self._symbol_for("state", state))(state)

    def resolvent(self, values: Tensor, step_size: float) -> Tensor:
        """((1 + α)I − αW)⁻¹ applied to each image of `values`, with α = `step_size`."""
        return Circulant(symbol_resolvent(self._symbol_for("values", values), step_size))(values)

    def monotonicity_certificate(self, grid: tuple[int, int] | None = None) -> Tensor:
        """The least eigenvalue of the symmetric part of I − W on a (height, width) `grid`.

        Without a grid it is the margin, a lower bound on every grid. It is NaN for a subclass, or
        with hooks, pruning or a parametrisation: W may then be anything.
        """
        if not is_unmodified(self, SILVAMonotoneConvOperator):
            return self.a_factor.new_tensor(math.nan)
        return self.a_factor.new_tensor(self.margin) if grid is None else monotonicity(self.symbol(*grid))

    def _symbol_for(self, name: str, images: Tensor) -> Tensor:
        check_shape(name, images, "batch", self.channels, "height", "width")
        return self.symbol(*images.shape[2:])


def identity_like(matrices: Tensor) -> Tensor:
    return torch.eye(matrices.shape[-1], dtype=matrices.dtype, device=matrices.device)


def dense_resolvent(matrix: Tensor, alpha: float) -> Tensor:
    return inverse(add_identity_(-alpha * at_least_float32(matrix), 1 + alpha)).to(matrix.dtype)


def symbol_resolvent(symbol: Tensor, alpha: float) -> Tensor:
    system = (1 + alpha) * identity_like(symbol) - alpha * symbol
    return with_cpu_fallback(lambda matrices: torch.linalg.inv_ex(matrices)[0], system)


def monotonicity(matrices: Tensor) -> Tensor:
    """The least eigenvalue of the Hermitian part of I − W, over one W or a batch of them."""
    matrices = at_least_float32(matrices)
    return 1 - with_cpu_fallback(torch.linalg.eigvalsh, matrices + matrices.mH).max() / 2
