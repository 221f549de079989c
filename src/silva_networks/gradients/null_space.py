"""The gradient of a solution that is not isolated, as where the map conserves a sum.

I − J is then singular, and the adjoint v = g + Jᵀv has no solution: each step adds the same w, the limit
of (Jᵀ)ᵏg. The gradient of the iteration's limit has two parts:

- The rest of g gives an ordinary implicit gradient.
- w is the gradient of the point at which the iteration arrived, so it goes back along the path to the
  start. Where the map conserves w·z, as it does a sum, w arrives unchanged and there is nothing to do.

It exists only if w gives no parameter a gradient at the solution. Otherwise a change of that parameter
leaves no solution at all.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from .._torch.graph import GradientRouter, leaves_of
from .._torch.modes import full_precision
from ..solvers.config import SolverConfig
from ..solvers.loop import Outcome, iterate
from ..solvers.problem import Problem
from ..solvers.products import Evaluation, Product, pullback
from ..solvers.result import ConvergenceError, SolverResult
from ..solvers.rounding import usual_noise
from ..solvers.state import Layout
from ..solvers.stopping import StoppingCriteria
from ..solvers.system import System
from .jacobian import Jacobian

_VANISHED = 1e-3  # A null part is zero below this many tolerances.
_PATH_STEPS = 20_000
_PATH_ELEMENTS = 1 << 28
UNUSED_AT_THE_SOLUTION = (
    "the map uses a tensor on the way that it does not use there; branch with torch.where"
)


def capped_tolerance(criteria: StoppingCriteria) -> float:
    """For telling an eigenvalue from 1. Under a loose tolerance, an ordinary slow mode would pass for it."""
    return min(criteria.tolerance, 1e-4)


def slack_of(criteria: StoppingCriteria) -> float:
    """How far from zero, relatively, a quantity may be that is zero at the exact solution."""
    return max(capped_tolerance(criteria) ** 0.6, usual_noise(criteria.eps))


class NullSpace:
    """The vectors that `product`, v ↦ Jᵀv, leaves unchanged."""

    def __init__(
        self,
        jacobian: Jacobian,
        product: Product,
        layout: Layout,
        config: SolverConfig,
        criteria: StoppingCriteria,
    ) -> None:
        self._jacobian = jacobian
        self._product = product
        self._layout = layout
        self._config = config
        self._criteria = replace(criteria, budget=None)

    def exists(self) -> bool:
        """Whether any of a random vector survives the products."""
        criteria = StoppingCriteria(1e-5, False, None, self._layout.eps)
        limit = self._solve(self._product, _noise(self._jacobian.point), criteria, persists=True).z
        return bool((limit.norm(dim=1) > 3e-4).any())

    def is_rounding(self, w: Tensor, rhs: Tensor) -> bool:
        """Whether `w`, the null part of `rhs`, is only what is left of terms that cancel. To be small beside
        `rhs` is not enough: that may be large in entries that have no part in the null space."""
        tolerance = self._criteria.tolerance
        length, size = w.norm(dim=1), rhs.norm(dim=1)
        if not (length <= 10 * tolerance * size).all():
            return False
        rough = replace(self._criteria, tol=1e-2, relative=True)
        uncancelled = self._solve(self._product, rhs * _noise(rhs), rough).z.norm(dim=1)
        return bool((length <= slack_of(self._criteria) * uncancelled + _VANISHED * tolerance * size).all())

    def split(self, rhs: Tensor) -> tuple[Outcome, Tensor] | None:
        """The solve for v, and w, with v + w = rhs + Jᵀv, if w is not zero and the gradient exists."""
        tolerance = self._criteria.tolerance
        size = rhs.norm(dim=1, keepdim=True)
        limit = self._solve(self._product, rhs, replace(self._criteria, relative=True))
        w = limit.z
        length = w.norm(dim=1, keepdim=True)
        if not limit.record.converged or not (length > _VANISHED * tolerance * size).any():
            return None
        # Beneath `torch.func`, neither the parameters nor the path can be reached.
        if self._jacobian.batchable:
            if not self.is_rounding(w, rhs):
                return None
        elif not reaches_no_parameter(self._jacobian, w, slack_of(self._criteria)):
            return None
        direction = torch.where(length > _VANISHED * tolerance * size, w / length, 0)

        def projected(v: Tensor) -> Tensor:
            return v - direction * (direction * v).sum(1, keepdim=True)

        rest = projected(rhs - w)
        outcome = self._solve(lambda v: projected(self._product(v)), rest, self._criteria, rest)
        # With several null vectors, rounding leaves a faint drift, so the residual alone must decide.
        v = outcome.z
        residual = (rest + projected(self._product(v)) - v).norm(dim=1, keepdim=True)
        scale = v.norm(dim=1, keepdim=True).clamp(size, 100 * size)
        if (residual > max(tolerance, usual_noise(self._layout.eps)) * scale).any():
            return None
        outcome.record._codes[:] = 0
        outcome.record._residuals[:] = float((residual / scale).nan_to_num(0.0).max())
        return outcome, w

    def _solve(
        self,
        product: Product,
        start: Tensor,
        criteria: StoppingCriteria,
        offset: Tensor | float = 0.0,
        persists: bool = False,
    ) -> Outcome:
        problem = Problem(lambda v: product(v) + offset, start, linear=product, trusted=True)
        layout = self._layout.with_rows(len(start))
        if not isinstance(offset, Tensor):  # Entries that go to zero need not be followed down.
            layout = Layout(start, 1, layout.sample_index)
            layout.set_eps(self._layout.eps)
        return iterate(
            System(problem, layout), "auto", self._config, criteria, first_attempt_only=not persists
        )


@dataclass
class Path:
    """The plain iteration that led to a solution, which the backward pass can take again.

    Attributes:
        function: The map, on packed states.
        preserving: Calls of the map inside it leave the random state and the buffers as they were.
        is_whole: False if the first steps turned entries infinite, which `function` cannot repeat.
    """

    function: Product
    start: Tensor
    damping: float
    preserving: Callable[[], AbstractContextManager[object]]
    is_whole: bool

    def pull_back(self, recorded: Evaluation, w: Tensor, criteria: StoppingCriteria) -> Tensor:
        """The start's gradient, given `w` at the solution. Any gradient that the steps give the map's
        tensors is delivered by the `recorded` evaluation at the solution."""
        if not self.is_whole and w.abs().max() <= usual_noise(criteria.eps):  # As from a dual objective.
            return w
        slack = slack_of(criteria)
        is_recording = torch.is_grad_enabled()
        with self.preserving(), full_precision(w.device), torch.no_grad():
            again = self.record(recorded.point)
            router = GradientRouter(recorded, again)
            if not (router.is_same_map and _have_same_gradients(recorded, again)):
                raise refusal("the map has changed since the forward pass; pass what changes in args", w)
            first = self.record(self.start)
            if self._conserves(first, w, slack) and self._conserves(self.record(first.output), w, slack):
                return w
            if is_recording:
                raise refusal("that gives first derivatives only", w)
            for z in reversed(self._states(recorded.point.detach(), criteria, w)):
                step = self.record(z)
                if not router.reaches_all_of(step):
                    raise refusal(UNUSED_AT_THE_SOLUTION, w)
                through = router.pull_back(step, self.damping * w)
                w = (1 - self.damping) * w + (0 if through is None else through)
        router.deliver()
        return w

    def record(self, z: Tensor) -> Evaluation:
        return Evaluation.of(lambda z: self.function(z).clone(), z, tracked=True)

    def _conserves(self, evaluation: Evaluation, w: Tensor, slack: float) -> bool:
        change = pullback(evaluation.output, evaluation.point)(w) - w
        is_kept = bool((change.abs() <= slack * _entry_sizes(w)).all())
        return is_kept and reaches_no_parameter(Jacobian(*evaluation), w, slack)

    def _states(self, solution: Tensor, criteria: StoppingCriteria, w: Tensor) -> list[Tensor]:
        """The input of each plain step: as many as reach the solution, and as many again to settle."""
        near = max(200 * criteria.tolerance, usual_noise(criteria.eps)) * solution.norm(dim=1)
        most = min(_PATH_STEPS, _PATH_ELEMENTS // solution.numel()) // 2
        states = [self.start]

        def take(steps: int) -> None:
            for _ in range(steps):
                states.append(torch.lerp(states[-1], self.function(states[-1]), self.damping))

        while not ((states[-1] - solution).norm(dim=1) <= near).all():
            take(4)
            is_at_rest = (states[-1] - states[-5]).norm() <= usual_noise(criteria.eps) * solution.norm()
            if is_at_rest or len(states) > most:
                raise refusal(f"{len(states) - 1} plain steps did not reach this solution", w)
        take(len(states))
        return states


def reaches_no_parameter(jacobian: Jacobian, w: Tensor, slack: float) -> bool:
    """Compares each leaf's gradient from the cotangent `w` with that from a random vector of its size.

    Where the leaves have stopped mattering at the solution, as the rates out of an emptied state do, the
    comparison is with the start.
    """
    leaves = list(leaves_of(jacobian.output, jacobian.point))
    if not leaves:
        return True
    reference = _noise(w) * _entry_sizes(w)

    def norms(evaluation: Evaluation, v: Tensor) -> Tensor:
        return torch.stack([grad.norm().to(w) for grad in _leaf_gradients(evaluation, leaves, v)])

    found, typical = (norms(Evaluation(jacobian.point, jacobian.output), v) for v in (w, reference))
    if (path := jacobian.path) and not (found <= slack * typical).all():
        with path.preserving():
            typical = typical.maximum(norms(path.record(path.start), reference))
    return bool((found <= slack * typical).all())


def _entry_sizes(w: Tensor) -> Tensor:
    """Each entry's own size, but no less than what the largest could leave in it."""
    return w.abs() + 1e-3 * w.abs().max()


def _have_same_gradients(first: Evaluation, second: Evaluation) -> bool:
    """A closure over `rates[i]` keeps its value and its tensors if `i` moves on to an equal rate."""
    leaves = list(leaves_of(first.output, first.point))
    v = _noise(first.output)
    gradients = (_leaf_gradients(each, leaves, v) if leaves else () for each in (first, second))
    return all(
        (a - b).abs().max() <= 0.1 * a.abs().max() for a, b in zip(*gradients, strict=True) if a.numel()
    )


def _leaf_gradients(evaluation: Evaluation, leaves: list[Tensor], v: Tensor) -> tuple[Tensor, ...]:
    point, output = evaluation
    with point.register_hook(lambda grad: None if grad is None else torch.zeros_like(grad)):
        # A tensor on the way that has `retain_grad` adds up what passes, so the opposite passes too.
        torch.autograd.grad(output, leaves, -v, retain_graph=True, allow_unused=True)
        return torch.autograd.grad(output, leaves, v, retain_graph=True, materialize_grads=True)


def refusal(reason: str, w: Tensor) -> ConvergenceError:
    message = (
        "The backward solve found that the solution is not isolated, and that the loss depends on the way "
        f"to it. The gradient then needs the steps again, but {reason}. Use backward_mode='unrolled'."
    )
    return ConvergenceError(message, SolverResult.of_failure("picard", w))


def _noise(like: Tensor) -> Tensor:
    """From NumPy, so that it cannot coincide with the user's draws, and runs under any `vmap`."""
    return torch.as_tensor(
        np.random.default_rng(0x51C7A).normal(size=like.shape), dtype=like.dtype, device=like.device
    )
