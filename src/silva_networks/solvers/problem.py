"""What a family tells the solver."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from torch import Tensor

from .state import State

if TYPE_CHECKING:
    from .warm_start import WarmStart

Map = Callable[..., State]
Cost = Literal["cheap", "moderate", "expensive"]


@dataclass(frozen=True)
class Iteration:
    """A faster iteration, `u <- step(u, *args)`, whose limit gives the problem's solution.

    Convergence is still judged on the problem's own map, which takes over if the iteration stalls.

    Attributes:
        start: The first `u`, shaped like the state.
        to_state: `to_state(u, *args)` is the state that `u` stands for. By default it is `u` itself.
        rate: The factor by which a step is expected to cut the error. It saves the first checks.
        approximate: The iteration rests only near the solution, so it is judged on its own residual.
        compiled: The engine's stand-in for `step`, under `SolverConfig(compile=True)`.
    """

    step: Map
    start: State
    args: tuple[Any, ...] = ()
    to_state: Map | None = None
    rate: float | None = None
    approximate: bool = False
    compiled: Map | None = None


@dataclass(frozen=True)
class Problem:
    """The equation `z = map(z, *args)`.

    Attributes:
        map: The only thing that is differentiated.
        start: Where to begin.
        args: Further arguments. Tensors with one row a sample are cut when samples finish.
        batch_dims: Leading axes that hold independent samples.
        sample_index: In place of `batch_dims`, the sample of each index of the state's first axis.
        aux: `aux(z, *args)` is evaluated at the solution, for `SolverResult.aux`.
        halt: A user's rule, which says in place of the convergence test when a sample is finished.

    The other attributes change only the speed:

    Attributes:
        iteration: Builds a faster iteration, with autograd on only when it is to be unrolled.
        adjoint: Given the backward problem `v = g + Jᵀv` (its `start` is g) and `map(z)` at the
            solution, returns a faster statement of it. It runs during backward, so it may use
            tensors prepared in the forward pass but must not read a module.
        linear: `linear(z, *args)` is the map without its constant term, if the map is affine.
        trusted: The map is the library's own. It is not random, has no side effects, reads no module,
            and has every per-sample tensor in `args`. It is then not inspected, and may be called
            again during backward.
        cost: Of one step: `cheap` is a few passes over the state, and `expensive` is far more than a
            convergence check. By default it is guessed from the state's size.
        start_is_solution: `start` comes from a closed form, so one evaluation should confirm it.
        starts_cold: `start` is no guess at the solution, though it is not zero.
        warm_start: Has the solutions of earlier problems like this one.
        amplification: Says that `start` is near the solution, and gives the ratio of error to residual
            that was measured nearby, since a short solve cannot measure it well.
        compiled: The engine's stand-in for `map`, under `SolverConfig(compile=True)`.
    """

    map: Map
    start: State
    args: tuple[Any, ...] = ()
    batch_dims: int = 0
    iteration: Callable[[], Iteration] | None = None
    adjoint: Callable[[Problem, State], Problem] | None = None
    linear: Map | None = None
    trusted: bool = False
    cost: Cost | None = None
    start_is_solution: bool = False
    starts_cold: bool = False
    sample_index: Tensor | None = None
    aux: Callable[..., Any] | None = None
    compiled: Map | None = None
    halt: Callable[[Any], Tensor | bool] | None = None
    warm_start: WarmStart | None = None
    amplification: float | None = None
