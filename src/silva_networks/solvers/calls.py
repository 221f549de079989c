"""Turns a user's call, with its keywords and auxiliary output, into a `Problem`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from .._torch import pytree
from .checks import check_counts
from .config import SolverConfig
from .halting import HaltingRule
from .problem import Map, Problem
from .state import State
from .warm_start import WarmStart


class _Forwarding:
    """Calls `target` with the last argument as its keywords, and returns one of its outputs."""

    def __init__(self, target: Map, output: int | None) -> None:
        self.target = target
        self._output = output

    def __call__(self, state: State, *args: Any) -> Any:
        result = self.target(state, *args[:-1], **args[-1])
        if self._output is None:
            return result
        if not isinstance(result, tuple | list) or len(result) != 2:
            got = f"{len(result)} values" if isinstance(result, tuple | list) else type(result).__name__
            raise TypeError(f"With has_aux=True the function must return a pair (value, aux); got {got}.")
        return result[self._output]


def user_problem(
    f: Map,
    z0: State,
    config: SolverConfig,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    batch_dims: int | None = None,
    sample_index: Tensor | None = None,
    has_aux: bool = False,
    halt: HaltingRule | None = None,
    warm_start: WarmStart | None = None,
) -> Problem:
    """The problem whose map is `f`'s value. The keywords travel in `args`, so that their rows are cut too."""
    if not callable(f):
        raise TypeError(f"The first argument must be a module or function; got {type(f).__name__}.")
    if not isinstance(args, tuple | list):
        raise TypeError(f"args must be a tuple; got {type(args).__name__}. Write args=(x,).")
    if kwargs is not None and not isinstance(kwargs, Mapping):
        raise TypeError(f"kwargs must be a dict; got {type(kwargs).__name__}. Write kwargs={{'mask': mask}}.")
    if halt is not None and not callable(halt):
        raise TypeError(f"halt must be a function of a SolverStep; got {type(halt).__name__}.")
    if warm_start is not None and not isinstance(warm_start, WarmStart):
        raise TypeError(
            f"warm_start must be a WarmStart; got {type(warm_start).__name__}. Make one WarmStart() "
            "before the loop, or pass a state to start from as z0."
        )
    if batch_dims is not None:
        check_counts(0, batch_dims=batch_dims)
    if sample_index is not None:
        batch_dims = 0
    elif batch_dims is None:
        batch_dims = _default_batch_dims(z0, config)
    if not kwargs and not has_aux:
        return Problem(
            f, z0, tuple(args), batch_dims, sample_index=sample_index, halt=halt, warm_start=warm_start
        )
    return Problem(
        _Forwarding(f, 0 if has_aux else None),
        z0,
        (*args, dict(kwargs or {})),
        batch_dims,
        sample_index=sample_index,
        aux=_Forwarding(f, 1) if has_aux else None,
        halt=halt,
        warm_start=warm_start,
    )


def _default_batch_dims(z0: State, config: SolverConfig) -> int:
    """`SolverConfig.for_training()` takes the first axis for the batch, if the state's parts share it."""
    if config.anderson_batch_dims is not None or config.train_tol is None:
        return config.anderson_batch_dims or 0
    first_axes = [getattr(part, "shape", ())[:1] for part in pytree.tree_leaves(z0)]
    return int(bool(first_axes) and all(axis and axis == first_axes[0] for axis in first_axes))
