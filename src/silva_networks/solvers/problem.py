"""What a family tells the solver."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from .state import State

Map = Callable[..., State]
UNKNOWN_GAIN = 1e3  # For an export, which cannot read the weights.


@dataclass(frozen=True)
class Iteration:
    """Another iteration, `u <- step(u, *args)`, whose limit gives the problem's solution.

    `u` is shaped like the state. `leave(u, *args)` is the state that it stands for; without
    `leave` it is the state. Convergence is still judged on the problem's own map. `rate` is the
    factor by which a step is expected to cut the error, and saves the first checks. An
    `approximate` iteration rests only near the solution, so it is judged on its own residual.
    One that `refines` is a preconditioner, called as `step(z, map(z), *args)` to improve on the map's
    own step, which then also serves the checks. A `tentative` one is given up for the map at its
    first stall under acceleration.
    """

    step: Map
    start: State
    args: tuple[Any, ...] = ()
    to_state: Map | None = None
    rate: float | None = None
    approximate: bool = False
    refines: bool = False
    tentative: bool = False

    def on_its_own(self, problem: Problem) -> Iteration:
        """The same iteration, with a step that needs only the state."""
        if not self.refines:
            return self
        return Iteration(lambda z: self.step(z, problem.map(z, *problem.args), *self.args), self.start)


@dataclass(frozen=True)
class Problem:
    """The equation `z = map(z, *args)`. Everything after `batch_dims` changes only the speed.

    Attributes:
        map: The only thing that is differentiated.
        start: Where to begin. A closed-form solution goes here, and one evaluation confirms it.
        args: Further arguments. Tensors with one row a sample are cut when samples finish.
        batch_dims: Leading axes that hold independent samples.
        iteration: Builds a faster iteration, with autograd on only when it is to be unrolled.
        adjoint: Given the backward problem `v = g + Jᵀv` (its `start` is g) and `map(z)` at the
            solution, returns a faster statement of it. It runs during backward, so it may use
            tensors prepared in the forward pass but must not read a module.
        linear: `linear(z, *args)` is the map without its constant term, if the map is affine.
        trusted: The map is the library's own: not random, without side effects, reading no module,
            and with every per-sample tensor in `args`. It is then not inspected, and may be called
            again during backward.
        cheap: Whether the map costs only a few passes over the state, so that acceleration seldom
            pays. If this is not known, the map of a small state is taken to be cheap.
        dear: A step costs far more than mixing and checking, so `auto` always mixes and often checks.
        solved: `start` is expected to be the solution, so its check also serves the gradient.
        reroutes: The map is a user's, and may be given quicker kernels for those that it calls.
        gain: How much the map magnifies rounding errors, which raises the rounding floor.
    """

    map: Map
    start: State
    args: tuple[Any, ...] = ()
    batch_dims: int = 0
    iteration: Callable[[], Iteration] | None = None
    adjoint: Callable[[Problem, State], Problem] | None = None
    linear: Map | None = None
    trusted: bool = False
    cost: Any = None
    gain: float = 1.0
    start_is_solution: bool = False
    reroutes: bool = False
    sample_index: Any = None

    @property
    def cheap(self) -> bool | None:
        return self.cost and self.cost == "cheap"

    @property
    def dear(self) -> bool:
        return self.cost == "expensive"

    @property
    def needs_autograd_products(self) -> bool:
        """An `adjoint` writes its product out, except that a dear map's only speeds up autograd's."""
        return self.adjoint is None or self.dear
