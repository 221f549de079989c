"""Argument checks whose errors say what was expected and what came."""

from __future__ import annotations

import math
from collections.abc import Collection
from numbers import Integral, Real

from torch import Tensor


def check_choice(name: str, value: object, choices: Collection[object]) -> None:
    if value not in tuple(choices):
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}; got {value!r}.")


def check_counts(minimum: int = 1, /, **values: object) -> None:
    """Each value must be an integer of at least `minimum`."""
    for name, value in values.items():
        if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
            raise ValueError(f"{name} must be an integer of at least {minimum}; got {value!r}.")


def check_number(
    name: str, value: object, low: float = 0.0, high: float = math.inf, *, closed: str = "high"
) -> None:
    """`value` must be finite and in the interval; `closed` is low, high, both or neither."""
    with_low, with_high = closed in ("low", "both"), closed in ("high", "both") and high < math.inf
    number = float(value) if isinstance(value, Real) else math.nan
    if not (low < number < high or (with_low and number == low) or (with_high and number == high)):
        interval = f"{'[' if with_low else '('}{low:g}, {high:g}{']' if with_high else ')'}"
        raise ValueError(f"{name} must be a number in {interval}; got {value!r}.")


def check_shape(name: str, value: object, *shape: int | str) -> None:
    """An integer is a required size, a word names a free axis, and a first "..." any number."""
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor; got {type(value).__name__}.")
    open_ended = shape[:1] == ("...",)
    axes = shape[open_ended:]
    fits = value.ndim >= len(axes) if open_ended else value.ndim == len(axes)
    sizes = zip(reversed(axes), reversed(value.shape), strict=False)
    if not fits or any(not isinstance(want, str) and want != got for want, got in sizes):
        expected = ", ".join(map(str, shape))
        raise ValueError(f"{name} must have shape ({expected}); got {tuple(value.shape)}.")
