"""Reaches z = σ(W z + b) in fewer products with a dense W, by solving its linear part exactly.

Write σ(s) = c·s + r(s), with c its mean slope, and N = (I − cW)⁻¹ − I. The pre-activation then solves
s = b + N(b + r(s)/c), whose rate follows the spread of σ's slopes instead of their size.
"""

from __future__ import annotations

import math
from dataclasses import replace

import torch
from torch import Tensor

from ..solvers.problem import Iteration, Problem
from .layer import Elementwise
from .linear import Dense, add_identity_, inverse

_MOST_SETUP_STEPS = 16  # With fewer rows than a sixteenth of the width, the inverse was measured to lose.


@torch.no_grad()
def with_linear_part_inverted(problem: Problem, matrix: Tensor, known: Elementwise, warm: bool) -> Problem:
    """A `layer_problem` with that iteration forward and backward, if the steps saved repay the inverse.

    Args:
        warm: Whether the problem's start is the caller's guess, which is then used.
    """
    (offset,) = problem.args
    slope = known.slope
    plain_adjoint = problem.adjoint
    width = len(matrix)
    setup_steps = max(width, 256) * width / max(offset.numel(), 1)
    if slope is None or plain_adjoint is None or setup_steps > _MOST_SETUP_STEPS or offset.element_size() < 4:
        return problem
    slopes = slope(known(offset.reshape(-1, width)[:32]))
    c, mean_square, norm = torch.stack((slopes.mean(), slopes.square().mean(), matrix.norm())).tolist()
    spread = max(mean_square - c * c, 0.0) ** 0.5
    plain_rate = (mean_square / width) ** 0.5 * norm  # That of a random matrix of the same norm.
    # The forward and backward solves take 23 / ln(1 / rate) plain steps, of which half may be saved.
    if not (max(0.25, math.exp(-11.5 / setup_steps)) < plain_rate < 0.8 and spread < 0.6 * c):
        return problem
    n = add_identity_(inverse(add_identity_(matrix * -c, 1)), -1)
    rate = 1.3 * spread / c * float(n.norm()) / width**0.5
    if not rate < 0.6 * plain_rate:
        return problem
    n.div_(c)

    def forward() -> Iteration:
        affine = Dense(n).affine
        constant = affine(c * offset, offset)
        return Iteration(
            lambda s, b: affine(known(s).sub_(s, alpha=c), b),
            Dense(matrix).affine(problem.start, offset) if warm else constant,
            (constant,),
            lambda s, b: known(s),
            None if warm else rate,
        )

    def adjoint(backward: Problem, fz: Tensor) -> Problem:
        backward = plain_adjoint(backward, fz)
        affine = Dense(n).T.affine
        g, slopes = backward.args
        constant = affine(c * g, g)
        args = (constant, slopes - c)
        iteration = Iteration(lambda v, g, rest: affine(rest * v, g), constant, args, rate=rate)
        return replace(backward, iteration=lambda: iteration)

    return replace(problem, iteration=forward, adjoint=adjoint, cost="cheap")
