"""A convolution as a linear map on (batch, channels, height, width)."""

from __future__ import annotations

from torch import Tensor
from torch.nn import functional as F

from ..solvers.checks import check_counts
from .linear import LinearMap


def check_kernel_size(kernel_size: int) -> None:
    check_counts(kernel_size=kernel_size)
    if kernel_size % 2 == 0:
        raise ValueError(f"kernel_size must be odd, so that the kernel has a centre; got {kernel_size}.")


class Convolution(LinearMap):
    """A square kernel of odd size, applied as by `nn.Conv2d` with zeros beyond the border."""

    def __init__(self, kernel: Tensor) -> None:
        self.kernel = kernel

    def __call__(self, z: Tensor) -> Tensor:
        return F.conv2d(z, self.kernel, padding=self.kernel.shape[-1] // 2)

    @property
    def T(self) -> Convolution:
        return Convolution(self.kernel.transpose(0, 1).flip(2, 3).contiguous())
