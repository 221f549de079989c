"""Runge-Kutta collocation tableaus of any size, in float64."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.polynomial import legendre
from torch import Tensor
from torch.nn import functional as F

from ...solvers.checks import check_choice, check_counts


@dataclass(frozen=True, eq=False)
class Tableau:
    """Butcher's a, b and c. They are not buffers, so that casting a module does not round them."""

    a: Tensor
    b: Tensor
    c: Tensor

    @property
    def with_endpoint(self) -> tuple[Tensor, Tensor]:
        """a and c, with the endpoint as one more stage unless it is the last already."""
        if torch.equal(self.a[-1], self.b):
            return self.a, self.c
        return F.pad(torch.cat((self.a, self.b[None])), (0, 1)), F.pad(self.c, (0, 1), value=1.0)

    def for_error_control(self) -> Tableau:
        """Radau IIA of this size. One or two stages would need far more steps, so they become three."""
        stages = len(self.b)
        radau = collocation_tableau("radau", stages)
        if stages > 7 or not torch.allclose(self.a, radau.a):
            raise ValueError(
                "Error control needs a Radau IIA tableau of at most 7 stages. Use "
                "SILVAImplicitDAEStep.collocation('radau', 3), or leave rtol out to step on the grid."
            )
        return radau if stages >= 3 else collocation_tableau("radau", 3)

    @staticmethod
    def of(a: Any, b: Any, c: Any) -> Tableau:
        """From lists or tensors. `c` defaults to the row sums of `a`."""
        if a is None or b is None:
            raise ValueError("A tableau needs both a and b; give neither, nor c, for backward Euler.")
        a, b = (torch.as_tensor(part, dtype=torch.float64).detach().cpu() for part in (a, b))
        c = a.sum(-1) if c is None else torch.as_tensor(c, dtype=torch.float64).detach().cpu()
        if b.ndim != 1 or a.shape != (len(b), len(b)) or c.shape != b.shape or not len(b):
            shapes = ", ".join(str(tuple(part.shape)) for part in (a, b, c))
            raise ValueError(f"a, b and c must have shapes (s, s), (s,) and (s,); got {shapes}.")
        if not a.isfinite().all() or not abs(b.sum() - 1) < 1e-5:
            raise ValueError(f"a must be finite and b must sum to 1; b sums to {float(b.sum()):.6g}.")
        return Tableau(a, b, c)


def collocation_tableau(kind: str, stages: int) -> Tableau:
    """`radau` (IIA, order 2s − 1, L-stable) or `gauss` (order 2s, undamped on stiff modes)."""
    check_choice("kind", kind, ("radau", "gauss"))
    check_counts(stages=stages)
    if kind == "gauss":
        nodes = legendre.leggauss(stages)[0]
    else:
        nodes = np.sort(legendre.legroots([0] * (stages - 1) + [-1, 1]).real)
        nodes[-1] = 1
    # Lagrange's polynomials in Legendre's basis, which stays well conditioned at 100 stages.
    lagrange = np.linalg.inv(legendre.legvander(nodes, stages - 1))
    integrals = legendre.legval(np.append(nodes, 1), legendre.legint(lagrange, lbnd=-1)).T / 2
    return Tableau.of(integrals[:-1], integrals[-1], (nodes + 1) / 2)
