"""A start that is close to the solution, for a dense nonnegative W."""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import Tensor

from ...operators.layer import Elementwise
from ...solvers.problem import Problem

_NEWTON_STEPS = 3
_LEAST_GAP = 1e-3  # Keeps a rank-one solve finite where the approximation has lost its contraction.


@torch.no_grad()
def with_rank_one_start(problem: Problem, matrix: Tensor, known: Elementwise, ceiling: float) -> Problem:
    """Starts both solves of a `layer_problem` from their solution for a rank-one W.

    A nonnegative W has one dominant eigenvalue, which sets the rate of plain iteration. The rank-one
    matrix with W's row and column sums has one unknown a sample, and its solution leaves little error
    along that eigenvector. The activation must be concave and at most `ceiling`.
    """
    (offset,) = problem.args
    slope = known.slope
    plain_adjoint = problem.adjoint
    assert slope is not None
    assert plain_adjoint is not None
    rows = matrix.sum(1)
    columns = matrix.sum(0)
    columns /= columns.sum().clamp_min(torch.finfo(matrix.dtype).tiny)
    both = rows * columns
    mean = offset.new_full(offset.shape[:-1], ceiling)
    for _ in range(_NEWTON_STEPS):  # From above, so that concavity keeps every step above the root.
        state = known.apply_(torch.addcmul(offset, mean[..., None], rows))
        slopes = slope(state)
        move = (state @ columns - mean) / (1 - slopes @ both).clamp_min_(_LEAST_GAP)
        mean = (mean + move).clamp_min_(0)
    gains = slopes.mul_(rows)
    # Where the map may still be expanding, the way up from too low a start could be long.
    floor = gains.amax(-1, keepdim=True).ge_(1).mul_(ceiling)
    start = state.addcmul_(gains, move[..., None]).clamp_min_(floor)

    def adjoint(backward: Problem, fz: Tensor) -> Problem:
        backward = plain_adjoint(backward, fz)
        g, slopes = backward.args
        share = (slopes * g) @ rows / (1 - slopes @ both).clamp_min_(_LEAST_GAP)
        return replace(backward, start=torch.addcmul(g, share[..., None], columns))

    return replace(problem, start=start, adjoint=adjoint, start_is_solution=True, cost="cheap")
