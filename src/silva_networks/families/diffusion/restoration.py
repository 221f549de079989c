"""Linear degradations y = Ax of (..., height, width) images, with their pseudo-inverses."""

from __future__ import annotations

from abc import ABC, abstractmethod

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ...operators.linear import at_least_float32
from ...solvers.checks import check_counts, check_number, check_shape


class SILVADegradation(nn.Module, ABC):
    """Calling it applies A. Both methods must allow any number of leading axes."""

    @abstractmethod
    def forward(self, images: Tensor) -> Tensor: ...

    @abstractmethod
    def pseudo_inverse(self, observation: Tensor) -> Tensor:
        """A⁺y: the smallest image that explains y best."""

    def project(self, images: Tensor, observation: Tensor) -> Tensor:
        """The nearest images with Ax = y."""
        return images + self.pseudo_inverse(observation - self(images))


class SILVAInpainting(SILVADegradation):
    """Keeps the pixels where `mask` is 1 and zeroes the rest. It broadcasts against a batch."""

    mask: Tensor

    def __init__(self, mask: Tensor) -> None:
        super().__init__()
        check_shape("mask", mask, "...")
        if ((mask != 0) & (mask != 1)).any():
            raise ValueError("mask must hold only 1 (observed) and 0 (missing); got other values.")
        self.register_buffer("mask", mask != 0)

    def forward(self, images: Tensor) -> Tensor:
        check_shape("images", images, "...", *(size if size > 1 else "any" for size in self.mask.shape))
        return torch.where(self.mask, images, 0)

    def pseudo_inverse(self, observation: Tensor) -> Tensor:
        return self.forward(observation)


class SILVASuperResolution(SILVADegradation):
    """The mean of each `factor` × `factor` block."""

    def __init__(self, factor: int) -> None:
        super().__init__()
        check_counts(factor=factor)
        self.factor = factor

    def forward(self, images: Tensor) -> Tensor:
        check_shape("images", images, "...", "height", "width")
        if any(side % self.factor for side in images.shape[-2:]):
            raise ValueError(
                f"Image sides must be multiples of factor, {self.factor}; got {tuple(images.shape[-2:])}."
            )
        return images.unflatten(-1, (-1, self.factor)).unflatten(-3, (-1, self.factor)).mean((-3, -1))

    def pseudo_inverse(self, observation: Tensor) -> Tensor:
        return observation.repeat_interleave(self.factor, -1).repeat_interleave(self.factor, -2)


class SILVADeblurring(SILVADegradation):
    """Circular convolution with a 2-D `kernel`, centred on its middle element.

    Frequencies that it passes at under `cutoff` times its largest gain count as lost: A zeroes them
    and the sampler fills them in. A⁺ magnifies noise in y by up to 1 / `cutoff`.
    """

    kernel: Tensor

    def __init__(self, kernel: Tensor, *, cutoff: float = 0.01) -> None:
        super().__init__()
        check_shape("kernel", kernel, "height", "width")
        check_number("cutoff", cutoff, 0, 1, closed="neither")
        if not kernel.isfinite().all() or not kernel.any():
            raise ValueError("kernel must be finite and not all zero.")
        self.register_buffer("kernel", kernel.detach().clone())
        self.cutoff = cutoff

    def forward(self, images: Tensor) -> Tensor:
        return self._filter(images, 1)

    def pseudo_inverse(self, observation: Tensor) -> Tensor:
        return self._filter(observation, -1)

    def _filter(self, images: Tensor, power: int) -> Tensor:
        check_shape("images", images, "...", "height", "width")
        (height, width), (rows, columns) = images.shape[-2:], self.kernel.shape
        if rows > height or columns > width:
            raise ValueError(
                f"The kernel, {rows} × {columns}, must fit in the images; got {height} × {width}."
            )
        wide = at_least_float32(images)
        padded = F.pad(self.kernel.to(wide), (0, width - columns, 0, height - rows))
        gains = torch.fft.rfft2(padded.roll((-(rows // 2), -(columns // 2)), (0, 1)))
        passed = gains.abs() >= self.cutoff * gains.abs().max()
        spectrum = torch.fft.rfft2(wide) * torch.where(passed, gains**power, 0)
        return torch.fft.irfft2(spectrum, (height, width)).to(images.dtype)
