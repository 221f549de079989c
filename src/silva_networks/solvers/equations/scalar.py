"""One unknown a sample: Newton's method in a quarter of the operations of `newton.py`, and bisection."""

from __future__ import annotations

from collections.abc import Generator

import torch
from torch import Tensor

from ..products import Product
from ..system import nan_if_refused
from .jacobians import Linearization
from .newton import Options
from .progress import Progress

_MOST_STEPS = 14
_DISTANCES = tuple(sign * 4.0**power for power in range(-2, 16) for sign in (1, -1))
_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


def simple_roots(function: Product, progress: Progress, options: Options) -> Generator[None, None, Tensor]:
    """Takes steps on the whole batch, and returns the slopes at their end, (samples, 1). It finishes only
    the samples whose root it proves to be simple, and leaves the others untouched."""
    tol = options.tol + 2 * options.eps
    ones = torch.ones_like(progress.z)
    here = Linearization(function, progress.z)
    slope = here.vjp(ones)
    z = here.z
    size = here.value.abs()
    step = _newton_step(here, slope)
    for _ in range(_MOST_STEPS):
        trial = z + step
        progress.errors = (step / trial).abs_().nan_to_num_(0.0).clamp_max_(1)[:, 0]
        if float(progress.errors.max()) <= tol:
            break
        yield
        here = Linearization.at_trial(function, trial)
        slope = here.vjp(ones)
        moved = (trial, here.value.abs(), _newton_step(here, slope))
        # A step must cut the value by a tenth, unless that is within the tolerance.
        excess = moved[1].sub(size, alpha=0.9).sub_((slope * trial).abs_(), alpha=tol)
        if float(excess.max()) <= 0:
            z, size, step = moved
        else:
            is_accepted = excess <= 0
            kept = (z, size, step / 2)
            z, size, step = (torch.where(is_accepted, *pair) for pair in zip(moved, kept, strict=True))
    _finish_simple(function, here, slope, progress, tol, max(16 * tol, options.eps**0.5))
    return slope


def sign_change(function: Product, start: Tensor) -> Tensor:
    """A point at which `function` changes sign, or NaN. It may be a pole or a jump as well as a root."""
    sign = nan_if_refused(function, start).sign()
    unit = start.abs().where(start != 0, 1)
    beyond = torch.full_like(start, torch.nan)
    for distance in _DISTANCES:  # One of these points is zero, where many domains end.
        trial = start + distance * unit
        beyond = torch.where(beyond.isnan() & (nan_if_refused(function, trial) * sign < 0), trial, beyond)
        if not beyond.isnan().any():
            break
    is_found = ~beyond.isnan()
    # Halving the count of floats between the ends finds a root of any magnitude in one step for each bit.
    near, far = _rank(start), _rank(beyond.where(is_found, start))
    for _ in range(8 * start.element_size() if is_found.any() else 0):
        middle = (near >> 1) + (far >> 1) + (near & far & 1)
        is_near = nan_if_refused(function, _ranked(middle, start.dtype)) * sign > 0
        near, far = middle.where(is_near, near), far.where(is_near, middle)
    return _ranked(far, start.dtype).where(is_found, torch.nan)


def _rank(z: Tensor) -> Tensor:
    """Integers in the order of the floats."""
    bits = z.abs().view(_INTEGERS[z.element_size()])
    return bits.where(z >= 0, -bits)


def _ranked(rank: Tensor, dtype: torch.dtype) -> Tensor:
    return rank.abs().view(dtype) * rank.sign()


def _newton_step(here: Linearization, slope: Tensor) -> Tensor:
    return (here.value / slope).neg_().nan_to_num_(0.0, 0.0, 0.0)


def _finish_simple(
    function: Product, here: Linearization, slope: Tensor, progress: Progress, tol: float, reach: float
) -> None:
    """A root is simple, and is there, if the function is linear from `here` to well beyond it."""
    step = (here.value / slope).neg_()
    magnitudes = here.z.abs()
    move = (reach * magnitudes).copysign_(step)
    surprise = ((nan_if_refused(function, here.z + move) - here.value) / (slope * move)).sub_(1).abs_()
    errors = step.abs().div_(magnitudes)
    is_root = (errors <= tol) & (surprise < 0.1)
    if progress.has_moved:  # The last correction is free, but a start that is a solution comes back as it is.
        progress.z = torch.where(is_root, here.z + step, progress.z)
    progress.errors = errors[:, 0].nan_to_num(1.0)
    progress.finish(is_root[:, 0])
