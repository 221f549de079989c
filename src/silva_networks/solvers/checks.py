"""Argument checks whose errors say what was expected and what came."""

from __future__ import annotations

import difflib
import functools
import inspect
import math
from collections.abc import Callable, Collection
from numbers import Integral, Real
from typing import ParamSpec, TypeVar

from torch import Tensor

P = ParamSpec("P")
R = TypeVar("R")


def suggestion(word: object, known: Collection[object]) -> str:
    """A sentence that names the nearest of the `known` words, if one is near."""
    nearest = difflib.get_close_matches(str(word), [name for name in known if isinstance(name, str)], 1, 0.5)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""


def suggests_keywords(function: Callable[P, R]) -> Callable[P, R]:
    """Makes `function` refuse a misspelt keyword with the nearest name."""
    known = frozenset(inspect.signature(function).parameters)

    @functools.wraps(function)
    def checked(*args: P.args, **keywords: P.kwargs) -> R:
        for name in keywords:
            if name not in known:
                owner = function.__qualname__.removesuffix(".__init__")
                raise TypeError(f"{owner} has no option {name!r}.{suggestion(name, sorted(known))}")
        return function(*args, **keywords)

    return checked


def check_choice(name: str, value: object, choices: Collection[object]) -> None:
    if value not in tuple(choices):
        listed = ", ".join(map(repr, choices))
        raise ValueError(f"{name} must be one of {listed}; got {value!r}.{suggestion(value, choices)}")


def check_counts(minimum: int = 1, /, **values: object) -> None:
    """Each value must be an integer of at least `minimum`."""
    for name, value in values.items():
        if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
            raise ValueError(f"{name} must be an integer of at least {minimum}; got {value!r}.")


def check_number(
    name: str, value: object, low: float = 0.0, high: float = math.inf, *, closed: str = "high"
) -> None:
    """`value` must be finite and in the interval; `closed` is low, high, both or neither."""
    with_low = closed in ("low", "both")
    with_high = closed in ("high", "both") and high < math.inf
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
