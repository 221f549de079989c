"""How fields become a model's inputs and outputs: their units, and the cells that NaN masks."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from ..catalog import TaskError
from .arrays import channels_first, from_channels_first


@dataclass
class Scaling:
    """One array's form. A run stores these fields, so they keep their meaning.

    Attributes:
        channels: Where the array has them: `first`, `last` or `none`.
        mean, scale: Standardise each channel.
    """

    name: str
    channels: str
    mean: list[float]
    scale: list[float]

    @staticmethod
    def fit(name: str, channels: str, values: np.ndarray) -> Scaling:
        from sklearn.preprocessing import StandardScaler

        fields = channels_first(values, channels)
        if np.isnan(fields).all((0, *range(2, fields.ndim))).any():
            raise TaskError(f"A channel of {name!r} is NaN in all training samples. Remove it.")
        scaler = StandardScaler()
        for part in np.array_split(fields, min(len(fields), 1 + fields.size // 2**22)):  # To save memory.
            scaler.partial_fit(np.moveaxis(part, 1, -1).reshape(-1, fields.shape[1]).astype(float))
        return Scaling(name, channels, scaler.mean_.tolist(), scaler.scale_.tolist())

    def _broadcast(self, ndim: int) -> np.ndarray:
        return np.reshape([self.mean, self.scale], (2, -1, *[1] * (ndim - 2)))

    def standardise(self, values: np.ndarray) -> Tensor:
        fields = channels_first(values, self.channels)
        mean, scale = self._broadcast(fields.ndim)
        standard = np.empty(fields.shape, np.float32)
        np.divide(fields - mean.astype(np.result_type(fields, np.float32)), scale, out=standard)
        return torch.from_numpy(standard)

    def in_units(self, standard: Tensor) -> Tensor:
        mean, scale = torch.from_numpy(self._broadcast(standard.ndim)).to(standard.device)
        return standard * scale + mean

    def restore(self, standard: Tensor) -> np.ndarray:
        return from_channels_first(self.in_units(standard).numpy(), self.channels)


@dataclass
class Domain:
    """Which cells have a value. All fields here are shaped (samples, channels, *grid).

    Attributes:
        input_gaps: Whether the training inputs had NaN. The model then gets a 0 or 1 for each input cell.
        masks: The input channels whose NaN cells were always NaN in the target too.
        outside: The other cells at which every training target was NaN, as one sample; None if none was.
    """

    input_gaps: bool = False
    masks: list[int] = field(default_factory=list)
    outside: Tensor | None = None

    @staticmethod
    def fit(inputs: Tensor, targets: Tensor, input_gaps: bool) -> Domain:
        unknown = targets.isnan()
        empty = unknown.all(1)
        masks = [
            index for index, gaps in enumerate(inputs.isnan().unbind(1)) if gaps.any() and empty[gaps].all()
        ]
        explained = inputs[:, masks].isnan().any(1, keepdim=True)
        outside = unknown.all(0, keepdim=True) & ~explained.all(0, keepdim=True)
        return Domain(input_gaps, masks, outside if outside.any() else None)

    def model_inputs(self, inputs: Tensor) -> Tensor:
        """The inputs with their mean in place of NaN, and then the channels that show where that is."""
        gaps = inputs.isnan()
        if self.input_gaps:
            return torch.cat((inputs.nan_to_num(), gaps.float()), 1)
        if gaps.any():
            raise TaskError(
                "The input has NaN, but the run was trained on inputs without. Fill in the values."
            )
        return inputs

    def masked(self, outputs: Tensor, inputs: Tensor) -> Tensor:
        """The outputs with NaN outside the domain. On another grid, the nearest training cell decides."""
        outputs = outputs.masked_fill(inputs[:, self.masks].isnan().any(1, keepdim=True), torch.nan)
        if self.outside is not None:
            outside = F.interpolate(self.outside.float(), outputs.shape[2:], mode="nearest-exact")
            outputs = outputs.masked_fill(outside > 0, torch.nan)
        return outputs
