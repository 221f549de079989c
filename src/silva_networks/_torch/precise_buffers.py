"""Constants that survive `module.half()`. `Module._apply` is the only place that sees every cast."""

from __future__ import annotations

from collections.abc import Callable
from typing import Self

import torch
from torch import Tensor, nn


class PreciseBuffers(nn.Module):
    """A module whose own buffers follow it between devices, but are never cast below float32."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        originals = dict(self.named_buffers(recurse=False))
        super()._apply(fn, recurse)
        for name, original in originals.items():
            cast = self.get_buffer(name)
            if cast.dtype != original.dtype and cast.element_size() < 4:
                setattr(self, name, original.to(cast.device, torch.float32))
        return self
