"""The chord method, for a caller that has a close start, an approximate inverse and a remedy for failure.

A time step is such a caller: it can always be shortened. So there is no line search here, and an iteration
costs a tenth of the operations of one in `newton.py`.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from ..products import Product

_MOST_ITERATIONS = 7
_SLOWEST_TAIL = (
    4.0  # The error over the last correction, before a rate is measured and where rounding hides it.
)
_MANY = 1000


class ChordResult(NamedTuple):
    """The last iterate, and for each sample whether it converged and how many corrections fell short."""

    x: Tensor
    converged: Tensor
    extra_iterations: Tensor


def iterate_chord(correction: Product, x: Tensor, step: Tensor, allowed: Tensor) -> ChordResult:
    """Repeats x ← x + correction(x), until each sample is within `allowed` of its root or will not get there.

    `step` is the first correction. `x` has three axes. The samples are along the last, where
    operations on many small systems are quickest.
    """
    previous = None
    shortfalls = []
    for left in reversed(range(_MOST_ITERATIONS)):
        step = step if previous is None else correction(x)
        x = x + step
        size = (step / allowed).abs_().amax((0, 1))
        if previous is None:
            errors = size * _SLOWEST_TAIL
        else:  # The corrections to come are a geometric series.
            errors = size * (size / (previous - size).clamp_min_(0)).nan_to_num_(0.0).clamp_max_(
                _SLOWEST_TAIL
            )
        is_open = errors > 1
        shortfalls.append(is_open)
        if not is_open.any():
            break
        if previous is not None and not (is_open & (errors * (size / previous) ** left <= 1)).any():
            break
        previous = size
    return ChordResult(x, errors <= 1, torch.stack(shortfalls).sum(0))


def invert_small(matrices: Tensor) -> Tensor:
    """The inverses of many small matrices, (size, size, count).

    LAPACK spends its time on starting each one. Gauss-Jordan elimination runs along the batch instead, and
    leaves LAPACK only those that turn out to need pivoting.
    """
    if matrices.shape[2] < _MANY:
        return _by_lapack(matrices).contiguous()
    inverses = matrices.clone()
    for k in range(len(matrices)):
        column = inverses[:, k].clone()
        inverses[:, k] = 0
        inverses[k, k] = 1
        row = inverses[k] * column[k].reciprocal()
        inverses.addcmul_(column[:, None], row, value=-1)
        inverses[k] = row
    errors = (times_small(matrices, inverses.sum(1)).real - 1).abs_()
    if not errors.max() < 1e-3:
        poor = ~(errors.amax(0) < 1e-3)
        inverses[..., poor] = _by_lapack(matrices[..., poor])
    return inverses


def times_small(matrices: Tensor, vectors: Tensor) -> Tensor:
    """Many small products, of (size, size, ...) and (size, ...)."""
    if vectors.numel() < _MANY * len(vectors):
        return (matrices * vectors).sum(1)
    products = matrices[:, 0] * vectors[0]
    for k in range(1, len(vectors)):  # No temporary as large as the matrices.
        products.addcmul_(matrices[:, k], vectors[k])
    return products


def _by_lapack(matrices: Tensor) -> Tensor:
    return torch.linalg.inv_ex(matrices.permute(2, 0, 1))[0].permute(1, 2, 0)
