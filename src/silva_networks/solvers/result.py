"""What a solve returns, and how it reports failure."""

from __future__ import annotations

import warnings
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils import _pytree as pytree

STATUSES = ("converged", "max_iter", "stalled", "diverged", "non-finite", "singular")
CONVERGED, MAX_ITER, STALLED, DIVERGED, NON_FINITE, SINGULAR = range(len(STATUSES))

_REMEDIES = {
    MAX_ITER: "the budget ran out; raise it, or set it to None to solve to tolerance",
    STALLED: "the residual stopped falling; the map may have no fixed point, so shrink or "
    "normalise its weights or add Jacobian regularisation, or else loosen tol or use float64",
    DIVERGED: "the iterates grew without bound; use solver='auto', or shrink or normalise the map's weights",
    NON_FINITE: "the map returned NaN or infinity; check the inputs and weights, and start "
    "inside the map's domain",
    SINGULAR: "the map's Jacobian has an eigenvalue at or very near 1, so no isolated solution "
    "was found; scale the state's own term down, or use float64",
}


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
        return not self._codes.any()

    @property
    def residual(self) -> float:
        """The worst sample's residual, at the state that was returned."""
        return float(self._residuals.max(initial=0.0))

    @property
    def status(self) -> tuple[str, ...]:
        """Each sample's outcome: converged, max_iter, stalled, diverged, non-finite or singular."""
        return tuple(STATUSES[code] for code in self._codes)

    @property
    def sample_iterations(self) -> Tensor:
        """The step of the check at which each sample was seen to be finished."""
        return torch.from_numpy(self._steps)

    @property
    def sample_residuals(self) -> Tensor:
        return torch.from_numpy(self._residuals)


@register_as_pytree
@dataclass(eq=False)
class SolverResult(SolveRecord):
    """A solve's record with its solution `z`, and the `states` that `indexing` asked for."""

    z: Any = field(default=None, repr=False)
    states: list[Any] = field(default_factory=list, repr=False)
    # Shared with the autograd graph, which would never be freed if it held the result itself.
    _backward: list[SolveRecord] = field(default_factory=list, repr=False)

    @property
    def backward(self) -> SolveRecord | None:
        """The record of the latest backward solve, once one has run."""
        return self._backward[-1] if self._backward else None


class ConvergenceError(RuntimeError):
    """A forward or backward solve failed. `result` holds its record and best iterate."""

    def __init__(self, message: str, result: SolverResult) -> None:
        super().__init__(message)
        self.result = result

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.args[0], self.result)


class ConvergenceWarning(RuntimeWarning):
    """A solve ended short of its tolerance and the program goes on with its best iterate."""


def report_failure(result: SolverResult, direction: str, on_failure: str | None) -> None:
    if result.converged or on_failure == "ignore":
        return
    codes = np.unique(result._codes[result._codes != CONVERGED]).tolist()
    if on_failure is None and codes == [MAX_ITER]:
        # No figures in the text, so that Python shows it once and not at every training step.
        budget = "max_iter" if direction == "forward" else "backward_max_iter"
        message = f"The {direction} solve did not converge within {budget}: {_REMEDIES[MAX_ITER]}."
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
        lines.append(f"  {STATUSES[code]}, {count} [{listed}]: {_REMEDIES[code]}.")
    if on_failure != "warn":
        raise ConvergenceError("\n".join(lines), result)
    warnings.warn("\n".join(lines), ConvergenceWarning, stacklevel=2)
