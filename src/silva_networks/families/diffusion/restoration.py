"""Linear degradations y = Ax of (..., height, width) images, with their pseudo-inverses."""

from __future__ import annotations

from abc import ABC, abstractmethod

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..._torch.precise_buffers import PreciseBuffers
from ...operators.linear import at_least_float32
from ...solvers.checks import check_counts, check_number, check_shape


class SILVADegradation(nn.Module, ABC):
    """The base class of linear degradations y = Ax, for `SILVADiffusionEquilibrium` to restore from.

    A subclass gives `forward` and `pseudo_inverse`. Both must allow any number of leading axes.

    Examples:
        >>> class Grey(SILVADegradation):
        ...     def forward(self, images):
        ...         return images.mean(-3, keepdim=True)
        ...
        ...     def pseudo_inverse(self, observation):
        ...         return observation.repeat_interleave(3, -3)
        >>> Grey().project(torch.zeros(3, 1, 1), torch.ones(1, 1, 1)).flatten()
        tensor([1., 1., 1.])
    """

    @abstractmethod
    def forward(self, images: Tensor) -> Tensor:
        """Applies A.

        Args:
            images: x, of shape (..., height, width).

        Returns:
            The observation Ax.
        """

    @abstractmethod
    def pseudo_inverse(self, observation: Tensor) -> Tensor:
        """Applies A⁺.

        Args:
            observation: y, shaped like the output of `forward`.

        Returns:
            The smallest of the images that explain y best.
        """

    def project(self, images: Tensor, observation: Tensor) -> Tensor:
        """Moves images onto Ax = y.

        Args:
            images: x, of shape (..., height, width).
            observation: y.

        Returns:
            x + A⁺(y − Ax), the nearest such images.
        """
        return images + self.pseudo_inverse(observation - self(images))


class SILVAInpainting(SILVADegradation):
    """Keeps the pixels where `mask` is 1 and zeroes the rest.

    Args:
        mask: Ones and zeros, in a shape that broadcasts against the images.

    Raises:
        ValueError: The mask holds another value.

    Examples:
        >>> SILVAInpainting(torch.eye(2))(torch.full((2, 2), 5.0)).tolist()
        [[5.0, 0.0], [0.0, 5.0]]
    """

    mask: Tensor

    def __init__(self, mask: Tensor) -> None:
        super().__init__()
        check_shape("mask", mask, "...")
        if ((mask != 0) & (mask != 1)).any():
            raise ValueError("mask must hold only 1 (observed) and 0 (missing); got other values.")
        self.register_buffer("mask", mask != 0)

    def forward(self, images: Tensor) -> Tensor:
        """The (..., height, width) `images`, with their missing pixels at zero."""
        check_shape("images", images, "...", *(size if size > 1 else "any" for size in self.mask.shape))
        return torch.where(self.mask, images, 0)

    def pseudo_inverse(self, observation: Tensor) -> Tensor:
        """The same as `forward`, which is a projection."""
        return self.forward(observation)


class SILVASuperResolution(SILVADegradation):
    """Shrinks images to the mean of each block of pixels.

    Args:
        factor: The side of a block, which must divide the images' sides.

    Raises:
        ValueError: `factor` is not a positive integer.

    Examples:
        >>> SILVASuperResolution(2)(torch.tensor([[1.0, 2.0], [3.0, 6.0]]))
        tensor([[3.]])
    """

    def __init__(self, factor: int) -> None:
        super().__init__()
        check_counts(factor=factor)
        self.factor = factor

    def forward(self, images: Tensor) -> Tensor:
        """Maps (..., height, width) `images` to (..., height / factor, width / factor)."""
        check_shape("images", images, "...", "height", "width")
        if any(side % self.factor for side in images.shape[-2:]):
            raise ValueError(
                f"Image sides must be multiples of factor, {self.factor}; got {tuple(images.shape[-2:])}."
            )
        return images.unflatten(-1, (-1, self.factor)).unflatten(-3, (-1, self.factor)).mean((-3, -1))

    def pseudo_inverse(self, observation: Tensor) -> Tensor:
        """Repeats each pixel of `observation` over its block."""
        return observation.repeat_interleave(self.factor, -1).repeat_interleave(self.factor, -2)


class SILVADeblurring(SILVADegradation, PreciseBuffers):
    """Blurs images by circular convolution.

    Args:
        kernel: (rows, columns), centred on its middle element. It is never cast below float32.
        cutoff: Frequencies passed at under this share of the largest gain count as lost: A zeroes
            them and the sampler fills them in. A⁺ magnifies noise in y by up to 1 / `cutoff`.

    Raises:
        ValueError: The kernel is zero or not finite, or `cutoff` is not between 0 and 1.

    Examples:
        >>> blur = SILVADeblurring(torch.ones(3, 3) / 9)
        >>> images = torch.rand(2, 4, 4)
        >>> torch.allclose(blur.pseudo_inverse(blur(images)), images, atol=1e-4)
        True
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
        """The (..., height, width) `images`, blurred."""
        return self._filter(images, inverse=False)

    def pseudo_inverse(self, observation: Tensor) -> Tensor:
        """Undoes the blur of `observation`, at the frequencies that were not lost."""
        return self._filter(observation, inverse=True)

    def _filter(self, images: Tensor, inverse: bool) -> Tensor:
        check_shape("images", images, "...", "height", "width")
        height, width = images.shape[-2:]
        rows, columns = self.kernel.shape
        if rows > height or columns > width:
            raise ValueError(
                f"The kernel, {rows} × {columns}, must fit in the images; got {height} × {width}."
            )
        wide = at_least_float32(images)
        padded = F.pad(self.kernel.to(wide), (0, width - columns, 0, height - rows))
        gains = torch.fft.rfft2(padded.roll((-(rows // 2), -(columns // 2)), (0, 1)))
        passed = gains.abs() >= self.cutoff * gains.abs().max()
        spectrum = torch.fft.rfft2(wide) * torch.where(passed, 1 / gains if inverse else gains, 0)
        return torch.fft.irfft2(spectrum, (height, width)).to(images.dtype)
