"""Two ways to reach z = σ(W z + b) in fewer products with a dense W, each by solving a part of the
equation exactly. Both take a `layer_problem` and return it with the same map."""

from __future__ import annotations

import math
from dataclasses import replace

import torch
from torch import Tensor

from ..solvers.problem import Iteration, Problem
from .layer import Elementwise
from .linear import Dense, add_identity_, definite_inverse

_NEWTON_STEPS = 3
_LEAST_GAP = 1e-3  # Keeps a rank-one solve finite where the approximation has lost its contraction.


@torch.no_grad()
def with_rank_one_start(problem: Problem, matrix: Tensor, known: Elementwise, ceiling: float) -> Problem:
    """For W ≥ 0 and a concave σ ≤ `ceiling`. Such a W has one dominant eigenvalue, which sets the
    rate of plain iteration. Both solves start from their solution for the rank-one matrix with W's
    row and column sums, which has one unknown a sample and leaves little error along that eigenvector.
    """
    (offset,), slope, plain_adjoint = problem.args, known.slope, problem.adjoint
    assert slope is not None
    assert plain_adjoint is not None
    rows, columns = matrix.sum(1), matrix.sum(0)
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

    def adjoint(backward: Problem, image: Tensor) -> Problem:
        backward = plain_adjoint(backward, image)
        g, slopes = backward.args
        share = (slopes * g) @ rows / (1 - slopes @ both).clamp_min_(_LEAST_GAP)
        return replace(backward, start=torch.addcmul(g, share[..., None], columns))

    return replace(problem, start=start, adjoint=adjoint, start_is_solution=True, cost="cheap")


@torch.no_grad()
def with_linear_part_inverted(problem: Problem, matrix: Tensor, known: Elementwise, warm: bool) -> Problem:
    """Write σ(s) = c·s + r(s), with c its mean slope, and N = (I − cW)⁻¹ − I. The pre-activation then
    solves s = b + N(b + r(s)/c), which contracts with the spread of σ's slopes instead of their size.

    The problem is returned as it came unless the steps that this saves would repay the inverse.
    `warm` says that its start is the caller's.
    """
    (offset,), slope, plain_adjoint, width = problem.args, known.slope, problem.adjoint, len(matrix)
    cost = max(width, 256) * width / max(offset.numel(), 1)  # Of the inverse, in steps.
    if slope is None or plain_adjoint is None or cost > 32 or offset.element_size() < 4:
        return problem
    slopes = slope(known(offset.reshape(-1, width)[:32]))
    c, square, norm = torch.stack((slopes.mean(), slopes.square().mean(), matrix.norm())).tolist()
    # The rates are those of a random matrix of the same size.
    plain_rate, spread = (square / width) ** 0.5 * norm, max(square - c * c, 0.0) ** 0.5
    # The forward and backward solves take 23 / ln(1 / rate) plain steps, of which half may be saved.
    if not (max(0.25, math.exp(-11.5 / cost)) < plain_rate < 0.8 and spread < 0.6 * c):
        return problem
    inverse = add_identity_(definite_inverse(add_identity_(matrix * -c, 1)), -1)
    rate = 1.3 * spread / c * float(inverse.norm()) / width**0.5
    if not rate < 0.6 * plain_rate:
        return problem
    inverse.div_(c)

    def forward() -> Iteration:
        # A product is a tenth faster when its right factor is stored by rows.
        product = Dense(inverse.T.contiguous().T).affine
        constant = product(c * offset, offset)
        return Iteration(
            lambda s, b: product(known(s).sub_(s, alpha=c), b),
            Dense(matrix).affine(problem.start, offset) if warm else constant,
            (constant,),
            lambda s, b: known(s),
            None if warm else rate,
            tentative=True,
        )

    def adjoint(backward: Problem, image: Tensor) -> Problem:
        backward, transposed = plain_adjoint(backward, image), Dense(inverse).T
        g, slopes = backward.args
        constant = transposed.affine(c * g, g)
        args = (constant, slopes - c)
        iteration = Iteration(lambda v, g, rest: transposed.affine(rest * v, g), constant, args, rate=rate)
        return replace(backward, iteration=lambda: iteration)

    return replace(problem, iteration=forward, adjoint=adjoint, cost="cheap")
