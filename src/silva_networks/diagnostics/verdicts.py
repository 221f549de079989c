"""How each sample's solve ended, in more detail than the loop can afford, and what to do about it."""

from __future__ import annotations

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..solvers import result as codes
from ..solvers.products import Product
from ..solvers.stopping import StoppingCriteria
from .spectrum import noise_like, normalized, norms

_ORBIT = 64
_BY_CODE = np.array(
    [
        {"max_iter": "budget spent", "unrepeatable": "random map"}.get(status, status)
        for status in codes.STATUSES
    ],
    dtype=object,
)

_SHRINK = "Shrink or normalise the weights, add jacobian_regularization, or use a certified family."
REMEDIES = {
    "budget spent": "The steps ran out first. Raise {budget}, or set it to None to solve to tolerance.",
    "rounding floor": "The residual is as small as the map's own rounding lets it be. Set {tol} above it, "
    "or compute in higher precision.",
    "cycled": f"Plain steps go round without coming closer. Use {{solver}}='auto'. If you do: {_SHRINK}",
    "diverged": f"The iterates grow without bound. Use {{solver}}='auto'. If you do: {_SHRINK}",
    "stalled": f"The residual stopped falling, so there may be no solution. {_SHRINK}",
    "singular": "The Jacobian has an eigenvalue at 1, so there is no isolated solution. Scale the state's "
    "own term down: a skip connection round the whole map does this.",
    "non-finite": "{source} gave NaN or infinity. Check the inputs and weights, and that the state stays "
    "where the map and its slope are finite (sqrt, log, division).",
    "infeasible": "No point meets all the program's constraints. Check the bounds, or add slack variables.",
    "unbounded": "The program's cost falls for ever. Bound it, or make P positive definite.",
    "random map": "Two calls at one state differ. Dropout is held fixed during a solve, but a private "
    "generator, NumPy's, Python's random or a counter is not: draw the noise first and pass it in.",
}
WORDS = {
    "forward": {"budget": "max_iter", "tol": "tol", "solver": "solver", "source": "The map"},
    "backward": {
        "budget": "backward_max_iter",
        "tol": "backward_tol",
        "solver": "backward_solver",
        "source": "The map's derivative",
    },
}


def plain_verdicts(record: codes.SolveRecord, tolerance: float) -> NDArray[np.object_]:
    """What the record alone tells. The loop accepts a residual that rests at the rounding floor."""
    at_floor = (record._codes == codes.CONVERGED) & (record._residuals > tolerance)
    return np.where(at_floor, "rounding floor", _BY_CODE[record._codes])


def examined_verdicts(
    record: codes.SolveRecord,
    goal: StoppingCriteria,
    step: Product,
    x: Tensor,
    eigenvalues: Tensor,
    damping: float | None,
) -> NDArray[np.object_]:
    """The verdicts after experiments on the map `step` at the solve's answer `x`.

    `damping` is that of the solve's plain steps, if it took such steps. Otherwise what plain steps do
    says nothing about why a budget ran out.
    """
    verdicts = plain_verdicts(record, goal.tolerance)
    if record.converged:
        return verdicts
    image = step(x)
    gap, size = norms(image - x), norms(image)
    stalled, spent = record._codes == codes.STALLED, record._codes == codes.MAX_ITER

    def mark(verdict: str, among: NDArray[np.bool_], found: Tensor) -> None:
        verdicts[among & found.cpu().numpy()] = verdict

    grows, cycles = _orbit(step, x, gap, damping or 1.0)
    followed = stalled | (spent & (damping is not None))
    mark("diverged", followed, grows)
    mark("cycled", followed, cycles)
    mark("singular", stalled | spent, ((eigenvalues - 1).abs() <= min(64 * goal.eps, 1e-3)).any(1))
    small = gap <= min(30 * goal.eps**0.5, 0.05) * size
    mark(
        "rounding floor",
        stalled | spent,
        small & (gap <= 5 * _rounding(step, x, image, gap) + goal.eps * size),
    )
    scatter = torch.stack([norms(step(x) - image) for _ in range(3)]).amax(0)
    mark("random map", record._codes != codes.CONVERGED, scatter > 8 * goal.eps * size)
    return verdicts


def _orbit(step: Product, x: Tensor, gap: Tensor, damping: float) -> tuple[Tensor, Tensor]:
    """Whether plain steps from `x` grow, and whether they keep coming back with undiminished strides."""
    strides = []
    for _ in range(3):  # To let transients die, and then two stretches to compare.
        anchor, moves, distances = x, [], []
        for _ in range(_ORBIT):
            previous, x = x, torch.lerp(x, step(x), damping)
            moves.append(norms(x - previous))
            distances.append(norms(x - anchor))
        strides.append(torch.stack(moves).amax(0))
    growth, away = strides[2] / strides[1], torch.stack(distances)
    returns = away[1:].amin(0) < 0.1 * away.amax(0)
    moving = strides[2] > damping * gap / 4  # An orbit that has converged still jitters by rounding.
    return (moving & (growth > 2)) | ~strides[2].isfinite(), moving & returns & ((growth - 1).abs() < 0.05)


def _rounding(step: Product, x: Tensor, image: Tensor, gap: Tensor) -> Tensor:
    """The noise in one call, from fourth differences at the residual's scale: they cancel the map's
    slope and curvature, and magnify noise by √70."""
    differences = []
    for seed in range(3):
        move = 2 * gap[:, None] * normalized(noise_like(x, seed))
        near, far = (step(x + size * move) + step(x - size * move) - 2 * image for size in (1, 2))
        differences.append(norms(far - 4 * near))
    return torch.stack(differences).mean(0) / 70**0.5
