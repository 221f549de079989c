"""How each sample's solve ended, in more detail than the loop can afford, and what to do about it."""

from __future__ import annotations

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..solvers.products import Product
from ..solvers.result import CONVERGED, MAX_ITER, STALLED, STATUSES, SolveRecord
from ..solvers.rounding import usual_noise
from ..solvers.stopping import StoppingCriteria
from .spectrum import norms

Verdicts = NDArray[np.object_]

_ORBIT = 64
_NEAR = 1e-2  # A state with a smaller residual is near a fixed point.
_COARSEST_ROUNDING = 0.05
_RENAMED = {"max_iter": "budget spent", "unrepeatable": "random map"}
_BY_CODE = np.array([_RENAMED.get(status, status) for status in STATUSES], dtype=object)

_MAKE_CONVERGENT = (
    "To train the map, use SolverConfig.for_training(), which keeps it convergent. Otherwise shrink or "
    "normalise its weights, or use a certified family."
)
_USE_AUTO = "If {solver} is not 'auto', try that."
REMEDIES = {
    "budget spent": "The steps ran out first. Raise {budget}, or set it to None to solve to tolerance. To "
    "train on few steps, use SolverConfig.for_training().",
    "rounding floor": "The residual is as small as the map's own rounding lets it be. Set {tol} above it, "
    "or compute in higher precision.",
    "cycled": f"Plain steps go round without coming closer. {_USE_AUTO} {_MAKE_CONVERGENT}",
    "diverged": f"The iterates grow without bound. {_USE_AUTO} {_MAKE_CONVERGENT}",
    "unstable": f"The state is near a fixed point, but plain steps lead away. {_USE_AUTO} {_MAKE_CONVERGENT}",
    "stalled": f"The residual stopped falling, so there may be no solution. {_MAKE_CONVERGENT}",
    "singular": "The Jacobian has an eigenvalue at 1, as a skip connection round the whole map gives it. "
    "Scale the state's own term down, or use float64 if the eigenvalue is only very near 1.",
    "non-finite": "{source} gave NaN or infinity. Check the inputs and weights, and that the state stays "
    "where the map and its slope are finite (sqrt, log, division).",
    "infeasible": "No point meets all the program's constraints. Check the bounds, or add slack variables.",
    "unbounded": "The program's cost falls for ever. Bound it, or make P positive definite.",
    "random map": "Two calls at one state differ. Dropout is held fixed during a solve, but a cache, a "
    "counter and other random generators are not: pass in what the map keeps or draws.",
}
EQUATION_REMEDIES = REMEDIES | {
    "budget spent": "The steps ran out first. Raise {budget}, or set it to None to solve to tolerance.",
    "diverged": "The iterates ran off towards infinity, where the function may only tend to its goal. Check "
    "that a finite solution exists, or add a bound or a penalty.",
    "stalled": "No step led nearer to a solution. Check that one exists, start closer to it, or use float64.",
    "singular": "The Jacobian is singular at the solution, as at a double root or a flat minimum, so there "
    "is no implicit gradient. Add a term that singles one solution out, such as a small ridge.",
    "non-finite": "The function or its derivative gave NaN or infinity. Check the inputs, and start inside "
    "the function's domain.",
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


def plain_verdicts(record: SolveRecord, tolerance: float) -> Verdicts:
    """What the record alone tells."""
    verdicts = _BY_CODE[record._codes]
    # A state that converged to zero has a larger relative residual still, which is no rounding.
    is_rounding = (record._residuals > tolerance) & (record._residuals < _COARSEST_ROUNDING)
    verdicts[(record._codes == CONVERGED) & is_rounding] = "rounding floor"
    return _without_near_divergence(verdicts, record)


def examined_verdicts(
    record: SolveRecord,
    criteria: StoppingCriteria,
    step: Product,
    x: Tensor,
    eigenvalues: Tensor,
    damping: float | None,
) -> Verdicts:
    """The verdicts after experiments on the map `step` at the solve's answer `x`.

    Args:
        x: It has a row for each sample, or one row if the samples are coupled.
        damping: That of the solve's plain steps, if it took such steps. Otherwise what plain steps do says
            nothing about why a budget ran out.
    """
    verdicts = plain_verdicts(record, criteria.tolerance)
    stalled = record._codes == STALLED
    spent = record._codes == MAX_ITER
    if not (stalled | spent).any():
        return verdicts

    def mark(verdict: str, among: NDArray[np.bool_], found: Tensor) -> None:
        per_sample = found if len(found) == len(among) else found.any()
        verdicts[among & per_sample.cpu().numpy()] = verdict

    fx = step(x)
    gap = norms(fx - x)
    is_rounding = gap <= usual_noise(criteria.eps) * norms(fx)
    is_singular = ((eigenvalues - 1).abs() <= min(64 * criteria.eps, 1e-3)).any(1)
    grows, cycles = _follow_plain_steps(step, x, gap, damping or 1.0)
    followed = stalled | (spent & (damping is not None))
    mark("diverged", followed, grows)
    mark("cycled", followed, cycles)
    mark("rounding floor", stalled, is_rounding)
    mark("singular", stalled | spent, is_singular)
    return _without_near_divergence(verdicts, record)


def _without_near_divergence(verdicts: Verdicts, record: SolveRecord) -> Verdicts:
    """A solve that ended near a fixed point has not diverged, whatever plain steps do from there."""
    verdicts[(verdicts == "diverged") & (record._residuals < _NEAR)] = "unstable"
    return verdicts


def _follow_plain_steps(step: Product, x: Tensor, gap: Tensor, damping: float) -> tuple[Tensor, Tensor]:
    """Whether plain steps from `x` grow without bound, and whether they keep coming back as fast as ever."""
    sizes = []
    strides = []
    for _ in range(3):  # One stretch to let transients die, and then two to compare.
        anchor = x
        moves = []
        distances = []
        for _ in range(_ORBIT):
            previous = x
            x = torch.lerp(x, step(x), damping)
            moves.append(norms(x - previous))
            distances.append(norms(x - anchor))
        sizes.append(norms(x))
        strides.append(torch.stack(moves).amax(0))
    growth = strides[2] / strides[1]
    distance = torch.stack(distances)
    returns = distance[1:].amin(0) < 0.1 * distance.amax(0)
    moving = strides[2] > damping * gap / 4  # An orbit that has converged still jitters by rounding.
    # Steps that leave a repelling point grow too, but the state itself does not.
    grows = (moving & (growth > 2) & (sizes[2] > 2 * sizes[1])) | ~strides[2].isfinite()
    return grows, moving & returns & ((growth - 1).abs() < 0.05)
