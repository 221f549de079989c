"""Whether jumps may have changed which solution was reached.

An isolated solution forgets how it was approached. A map such as an epidemic's has a curve of fixed
points, and there a jump across a bend of the path moves the end for good. So it can where the path
goes on to pass a saddle.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from .rounding import usual_noise
from .state import Floats, Mask
from .system import System

_HARMLESS = 50  # Jumps that may move the end by this many tolerances are not looked into.
_RETREAT = 0.03  # How far back towards the start the second solve begins.
_REMEMBERED = 5e-3  # The solution is not isolated if it keeps this share of that retreat.


@torch.no_grad()
def may_be_displaced(
    system: System, z: Tensor, jumps: Floats, tolerance: float, solve_from: Callable[[Tensor, float], Tensor]
) -> Mask:
    """The rows whose answer `z` may not be that of plain iteration.

    Args:
        jumps: Each row's sum of squared jumps, and the part of it before a saddle, shaped (2, rows). A jump's
            error is about its square over the way travelled.
        solve_from: Solves the system again from a state, to a relative tolerance.
    """
    start = system.start
    size, way = system.norms(z, z - start)
    suspect, magnified = jumps > _HARMLESS * tolerance * size * way
    if not suspect.any():
        return suspect
    # An affine map keeps its invariants under any jump.
    bend = system.try_evaluate(torch.lerp(start, z, 0.38)) - torch.lerp(system.evaluate(start), z, 0.38)
    suspect &= ~(system.norms(bend)[0] <= usual_noise(system.layout.eps) / 8 * (size + way))
    magnified &= suspect
    suspect &= ~magnified
    if not suspect.any():
        return magnified
    retreat = system.layout.expand_blocks((_RETREAT * suspect)[:, None])
    allowed = np.maximum(_REMEMBERED * _RETREAT * way, 4 * tolerance * size)
    again = solve_from(torch.lerp(z, start, retreat), float((allowed / size)[suspect].min()) / 2)
    return magnified | (suspect & ~(system.norms(again - z)[0] <= allowed))
