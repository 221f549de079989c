"""What a solve returns, and how it reports failure."""

from __future__ import annotations

import warnings
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .._torch import pytree

STATUSES = (
    "converged",
    "max_iter",
    "stalled",
    "diverged",
    "non-finite",
    "singular",
    "unrepeatable",
    "infeasible",
    "unbounded",
    "halted",
)
CONVERGED, MAX_ITER, STALLED, DIVERGED, NON_FINITE, SINGULAR, UNREPEATABLE, INFEASIBLE, UNBOUNDED, HALTED = (
    range(len(STATUSES))
)

# What the solver saw, and then what may help.
_REMEDIES = {
    MAX_ITER: "the budget ran out; raise it, or set it to None to solve to tolerance",
    STALLED: "the residual stopped falling; check that the map has a fixed point, "
    "or loosen tol or use float64",
    DIVERGED: "the iterates grew without bound; use solver='auto', or shrink or normalise the map's weights",
    NON_FINITE: "the map returned NaN or infinity; check the inputs and weights, and start "
    "inside the map's domain",
    SINGULAR: "the residual stays the same as the state moves, so in this precision the Jacobian cannot be "
    "told from one with an eigenvalue of 1; scale the state's own term down, "
    "rescale the problem, or use float64",
    UNREPEATABLE: "two calls of the map at one state gave different values; pass in whatever it keeps or "
    "draws between calls, such as a cache, a counter or NumPy's random numbers",
    INFEASIBLE: "no z meets all the constraints; check the bounds, or add slack variables with a penalty",
    UNBOUNDED: "the cost falls for ever along some direction; bound it, or make P positive definite",
}
_PRESET_ADVICE = (
    "To train a module that may not converge, use SolverConfig.for_training(). diagnose() tells more."
)

Result = TypeVar("Result", bound=type)


def register_as_pytree(kind: Result) -> Result:
    """Lets `vmap`, export, DDP and FSDP find the tensors in a result. They do not look in dataclasses."""

    def flatten(result: object) -> tuple[list[Any], Any]:
        rest = dict(vars(result))
        # The names are remembered, because a transform may put other things in the tensors' places.
        names = rest.pop("_shown", None) or [name for name, value in rest.items() if _is_tensors(value)]
        return [rest.pop(name) for name in names], (names, rest)

    def unflatten(values: Any, context: Any) -> object:
        result: object = object.__new__(kind)
        vars(result).update(zip(context[0], values, strict=True), _shown=context[0], **context[1])
        return result

    pytree.register_pytree_node(kind, flatten, unflatten)
    return kind


def _is_tensors(value: object) -> bool:
    leaves = pytree.tree_leaves(value)
    return bool(leaves) and all(isinstance(leaf, Tensor) for leaf in leaves)


@dataclass(eq=False)
class SolveRecord:
    """The course of one solve, forward or backward. Samples are in flattened batch order.

    Attributes:
        solver: The method that ended the solve.
        iterations: Steps taken for the slowest sample.
        evaluations: Calls of the map, or of its Jacobian product.
        residuals: The worst sample's residual at each convergence check.
        checked_at: The step of each of those checks.
    """

    solver: str
    iterations: int
    evaluations: int
    residuals: list[float]
    checked_at: list[int]
    _codes: NDArray[np.int64] = field(repr=False)
    _steps: NDArray[np.int64] = field(repr=False)
    _residuals: NDArray[np.float64] = field(repr=False)

    @property
    def converged(self) -> bool:
        """Whether every sample did. One that a `halt` rule stopped did not."""
        return not self._codes.any()

    @property
    def _failures(self) -> NDArray[np.int64]:
        """The codes of the samples that neither converged nor were halted."""
        return self._codes[(self._codes != CONVERGED) & (self._codes != HALTED)]

    @property
    def residual(self) -> float:
        """The worst sample's residual, at the state that was returned."""
        return float(self._residuals.max(initial=0.0))

    @property
    def status(self) -> tuple[str, ...]:
        """Each sample's outcome: converged, max_iter, stalled, diverged, non-finite, singular,
        unrepeatable, under a `halt` rule halted, or for a quadratic program infeasible or unbounded."""
        return tuple(STATUSES[code] for code in self._codes)

    @property
    def sample_iterations(self) -> Tensor:
        """The step of the check at which each sample was seen to be finished."""
        return torch.from_numpy(self._steps)

    @property
    def sample_residuals(self) -> Tensor:
        """Each sample's residual, at the state that was returned."""
        return torch.from_numpy(self._residuals)


@register_as_pytree
@dataclass(eq=False)
class SolverResult(SolveRecord):
    """A solve's solution and its record. Samples are listed in flattened batch order.

    Attributes:
        z: The solution, shaped like the start.
        aux: With `has_aux`, the function's second output at the solution.
        states: The states that `SolverConfig.n_states` or `indexing` asked for.
        solver: The method that ended the solve.
        iterations: Steps taken for the slowest sample.
        evaluations: Calls of the map.
        residuals: The worst sample's residual at each convergence check.
        checked_at: The step of each of those checks.

    Examples:
        >>> result = solve_equilibrium(torch.cos, torch.zeros(2, 3), batch_dims=1)
        >>> result.status
        ('converged', 'converged')
    """

    z: Any = field(default=None, repr=False)
    states: list[Any] = field(default_factory=list, repr=False)
    aux: Any = field(default=None, repr=False)
    # Shared with the autograd graph, which would never be freed if it held the result itself.
    _backward: list[SolveRecord] = field(default_factory=list, repr=False)

    @classmethod
    def of_failure(cls, solver: str, z: Tensor) -> SolverResult:
        """The record of a `singular` failure that no solve's steps led to."""
        codes = np.full(len(z), SINGULAR)
        return cls(solver, 0, 0, [np.nan], [0], codes, 0 * codes, np.full(len(z), np.nan), z=z)

    @property
    def backward(self) -> SolveRecord | None:
        """The record of the latest backward solve, once one has run."""
        return self._backward[-1] if self._backward else None


class ConvergenceError(RuntimeError):
    """A forward or backward solve failed.

    Attributes:
        result: The solve's record, with each sample's status and best iterate.

    Examples:
        >>> try:
        ...     solve_equilibrium(lambda z: z + 1, torch.zeros(()))
        ... except ConvergenceError as error:
        ...     print(error.result.status)
        ('singular',)
    """

    def __init__(self, message: str, result: SolverResult) -> None:
        super().__init__(message)
        self.result = result

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.args[0], self.result)


class ConvergenceWarning(RuntimeWarning):
    """A solve ended short of its tolerance and the program goes on with its best iterate.

    Examples:
        >>> import warnings
        >>> with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        ...     solve_equilibrium(torch.cos, torch.zeros(()), SolverConfig(max_iter=2)).status
        ('max_iter',)
    """


def report_failure(
    result: SolverResult, direction: str, on_failure: str | None, remedies: dict[int, str] | None = None
) -> None:
    """Raises or warns. `remedies` replace the advice for fixed points, where the problem is another kind."""
    if result.converged or on_failure == "ignore" or not result._failures.size:
        return
    advice = _REMEDIES | (remedies or {})
    preset = "" if remedies else _PRESET_ADVICE
    codes = np.unique(result._failures).tolist()
    if on_failure == "tolerate" and NON_FINITE not in codes:
        message = (
            f"{result._failures.size} of {len(result._codes)} samples did not converge in the "
            f"{direction} solve, and keep their best iterates. Train for longer, or raise penalty, tol or "
            "max_iter in SolverConfig.for_training()."
        )
        warnings.warn(message, ConvergenceWarning, stacklevel=2)
        return
    if on_failure is None and codes == [MAX_ITER]:
        # No figures in the text, so that Python shows it once and not at every training step.
        budget = "max_iter" if direction == "forward" else "backward_max_iter"
        message = (
            f"The {direction} solve did not converge within {budget}: {advice[MAX_ITER]}. {preset}".strip()
        )
        warnings.warn(message, ConvergenceWarning, stacklevel=2)
        return
    lines = [
        f"The {direction} solve did not converge in {result.iterations} steps "
        f"(worst residual {result.residual:.3g})."
    ]
    for code in codes:
        samples = np.flatnonzero(result._codes == code)
        listed = ", ".join(map(str, samples[:8])) + (", ..." if len(samples) > 8 else "")
        count = f"{len(samples)} of {len(result._codes)} samples"
        lines.append(f"  {STATUSES[code]}, {count} [{listed}]: {advice[code]}.")
    if preset and set(codes) & {MAX_ITER, STALLED, DIVERGED, SINGULAR}:
        lines.append(preset)
    if on_failure != "warn":
        raise ConvergenceError("\n".join(lines), result)
    warnings.warn("\n".join(lines), ConvergenceWarning, stacklevel=2)
