"""How far the outputs can move with the inputs, in ℓ∞, and the radius that this certifies."""

from __future__ import annotations

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ...operators.gate import is_unmodified
from ...operators.linear import at_least_float32, with_cpu_fallback
from .fast import Contraction


def weight_of(part: nn.Module, operator: Contraction) -> Tensor | None:
    """A copy of a source's or readout's matrix, if it is known to have one."""
    if is_unmodified(part, nn.Linear):
        return part.get_parameter("weight").clone()
    return torch.ones_like(operator.metric).diag() if is_unmodified(part, nn.Identity) else None


def margin_bounds(readout: Tensor, change: Tensor) -> Tensor:
    """How far each difference of two outputs can move when |Δz| ≤ change."""
    return with_cpu_fallback(lambda rows: torch.cdist(rows, rows, p=1), at_least_float32(readout * change))


def certified_radius(
    operator: Contraction, reach: Tensor | None, readout: Tensor | None, output: Tensor, residual: Tensor
) -> Tensor:
    """For each sample, the change of the inputs in ℓ∞ below which its largest output stays so.

    Args:
        reach: How far each coordinate of the injection moves for a unit of the inputs, if known.
        residual: The solve's, f(z) − z.
    """
    if reach is None or readout is None:
        return residual.new_zeros(residual.shape[:-1])
    if len(readout) == 1:  # A sign is a comparison with a second output that is always zero.
        readout = F.pad(readout, (0, 0, 0, 1))
        output = F.pad(output, (0, 1))
    top, label = output.max(-1)
    # The solve stopped short of the solution, so the margins first lose what that could hide.
    error = (residual.abs() / operator.steps).amax(-1, keepdim=True)
    doubt = error * margin_bounds(readout, operator.response(torch.ones_like(reach)))[label]
    radii = (top[..., None] - output - doubt) / margin_bounds(readout, operator.response(reach))[label]
    radii = radii.nan_to_num(0, math.inf).scatter(-1, label[..., None], math.inf)
    return radii.amin(-1).clamp_min(0).to(output.dtype)
