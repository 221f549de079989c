"""`minimize`: a local minimum of any twice differentiable function, with its exact gradient."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from math import inf
from typing import Any

import torch
from torch import Tensor

from .._torch import pytree
from .._torch.modes import uncompiled
from .calls import user_problem
from .checks import suggests_keywords
from .config import SolverConfig, resolve_config
from .equations.descent import Objective
from .equations.faces import preimage
from .equations.jacobians import Linearization, probes, ratio
from .equations.newton import Options
from .equations.progress import Steps
from .equations.search import Search, gradient_of
from .equations.task import EquationTask
from .problem import Problem
from .products import Product
from .result import MAX_ITER, SolverResult
from .state import Layout, State

Prox = Callable[[State, float], State]

_TINY_STEP = 1e-30  # With it, a proximal operator only enforces its constraints.
_STEP_LIMITS = (15, 50, 1000, 1000, 1000)  # Of descent, before the proximal step is looked at again.
_STEP_RANGE = 8.0  # By this factor the proximal step may be off before it is chosen again.


@suggests_keywords
def minimize(
    f: Callable[..., Any],
    z0: State,
    config: SolverConfig | None = None,
    *,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    batch_dims: int | None = None,
    has_aux: bool = False,
    prox: Prox | None = None,
) -> SolverResult:
    """Finds a local minimum of `f(z, *args, **kwargs) + h(z)`, and differentiates through it.

    The method is Newton's, with a line search and steps along negative curvature, so it does not stop
    at a saddle. It forms Hessians for up to 1,024 unknowns a sample, and is matrix-free beyond. A `z0`
    that is a minimum already, such as another solver's answer, is checked and gets the gradient.

    Args:
        f: A twice differentiable function or module. It returns one value, or one for each sample:
            a tensor shaped like the leading axes of the state.
        z0: Where to start: a real or complex tensor, or a tuple or dict of them.
        config: Its tolerances, budgets, `on_failure` and `derivative_order` apply. `tol` bounds each
            unknown's estimated error, relative to its size.
        args: Further arguments of `f`.
        kwargs: Keyword arguments of `f`.
        batch_dims: How many leading axes of the state hold independent samples, each with its own
            Hessian and status. By default, as many as `f`'s value has.
        has_aux: `f` returns `(value, aux)`. `aux` at the minimum is then `result.aux`.
        prox: `prox(v, step)` returns the z that minimises `step * h(z) + ‖z − v‖² / 2`, for a float `step`.
            For a constraint it is the projection, such as `v.clamp(0, 1)`. Without it, h is zero.

    Returns:
        The minimum `z` and the solve's record. `z` and `aux` are differentiable with respect to every
        tensor that `f` and `prox` use.

    Raises:
        ConvergenceError: No minimum was found. The backward pass raises it if the minimum has no
            derivative.

    Examples:
        >>> x = torch.tensor([0.5, 2.0], requires_grad=True)
        >>> z = minimize(lambda z: (z - x).square().sum(), torch.zeros(2), prox=lambda v, _: v.clamp(0, 1)).z
        >>> z.sum().backward()
        >>> z.detach(), x.grad
        (tensor([0.5000, 1.0000]), tensor([1., 0.]))
    """
    if prox is not None and not callable(prox):
        raise TypeError(f"prox must be a function prox(z, step) or None; got {type(prox).__name__}.")
    config = resolve_config(config)
    problem = user_problem(f, z0, config, args, kwargs, batch_dims, None, has_aux)
    return _minimize(problem, config, prox, batch_dims is None and config.anderson_batch_dims is None)


@uncompiled
def _minimize(problem: Problem, config: SolverConfig, prox: Prox | None, infers_batch: bool) -> SolverResult:
    f = problem.map
    shapes: list[torch.Size] = []

    def observed(state: State, *args: Any) -> State:
        """f's value in the state's shape, which is what the engine inspects."""
        feasible = state if prox is None else prox(state, _TINY_STEP)
        Layout(state, 0).check_output(state, feasible)
        value = _checked_value(f(feasible, *args), state)
        shapes.append(value.shape)
        return pytree.tree_map(lambda part: part * 0 + value.sum(), feasible)

    with EquationTask.open(replace(problem, map=observed), config) as task:
        task.set_batch_dims(len(shapes[0]) if infers_batch else task.problem.batch_dims)
        minimum = _Minimum(task, f, prox)
        with task.searching():
            record = minimum.search.progress.run(minimum.steps(), "newton")
        conversions = () if prox is None else (minimum.to_state, minimum.from_state)
        return task.finish(record, minimum.search.progress.z, cache(minimum.search.solver), *conversions)


def _checked_value(value: object, state: State) -> Tensor:
    if not isinstance(value, Tensor) or not value.is_floating_point():
        got = value.dtype if isinstance(value, Tensor) else type(value).__name__
        raise TypeError(f"f must return a real tensor, or with has_aux=True a pair; got {got}.")
    shapes = [tuple(part.shape) for part in pytree.tree_leaves(state)]
    if any(shape[: value.ndim] != value.shape for shape in shapes):
        raise ValueError(
            f"f must return one value, or one for each sample along the leading axes of the state, whose "
            f"shapes are {shapes}; got {tuple(value.shape)}. Sum over the other axes."
        )
    return value


def _response(gradient: Linearization, moves: Tensor) -> Tensor:
    """About how much each entry of the gradient changes with `moves` of random signs."""
    return torch.stack([gradient.vjp(probe * moves) for probe in probes(4, moves)]).abs().mean(0)


class _Minimum:
    """States a minimum as equations: the gradient, or with a proximal operator the normal map."""

    def __init__(self, task: EquationTask, f: Callable[..., Tensor], prox: Prox | None) -> None:
        assert task.freezer is not None
        self._task = task
        self._f = task.freezer.wrap(f)
        self._prox = prox
        self._step = 1.0
        self._start = task.lower(task.layout.pack(task.problem.start))
        task.equations = self._equations
        with task.searching():
            self.search = Search(
                partial(self._on, None), self._start, Options.of(task.criteria), task.config.max_iter
            )

    def steps(self) -> Steps:
        if self._prox is None:
            yield from self.search.minimum(self._objective)
            return
        progress = self.search.progress
        rows = progress.rows_with(MAX_ITER)
        z = self._on(partial(self._project, step=_TINY_STEP), rows)(self._start)
        is_cut_short = True
        for attempt, limit in enumerate(_STEP_LIMITS):
            step, u = (attempt and self._rebalanced(z, rows)) or (self._natural_step(z, rows), None)
            leeway = 2 if progress.codes.any() else _STEP_RANGE
            if not is_cut_short and 1 / leeway <= step / self._step <= leeway:
                return
            self._step = step
            if u is None:
                u = self._on(self.from_state, rows)(z)
                is_minimum = ratio(self._on(self.to_state, rows)(u) - z, z.abs().amax(1, True)) < 1e-2
                u = torch.where(is_minimum[:, None], u, z)
            progress.z = u
            progress.finish(rows, MAX_ITER)
            is_cut_short = yield from self.search.minimum(self._objective, limit)
            z = self._on(self.to_state, rows)(progress.z)

    def to_state(self, u: Tensor) -> Tensor:
        return self._project(u, self._step)

    def from_state(self, z: Tensor) -> Tensor:
        return z - self._step * gradient_of(self._value)(z)

    def _value(self, z: Tensor) -> Tensor:
        layout = self._task.layout
        value = self._f(layout.unpack(z), *self._task.problem.args)
        if value.ndim < layout.batch_dims:
            raise ValueError(
                f"With batch_dims={layout.batch_dims}, f must return a value for each sample; got shape "
                f"{tuple(value.shape)}. Do not sum over the batch."
            )
        return value.reshape(layout.rows, -1).sum(1, True)

    def _project(self, u: Tensor, step: float) -> Tensor:
        assert self._prox is not None
        return self._task.layout.pack(self._prox(self._task.layout.unpack(u), step))

    def _equations(self, u: Tensor) -> Tensor:
        if self._prox is None:
            return gradient_of(self._value)(u)
        # Through a copy, autograd cancels the two parts of u − prox(u) before it adds the Hessian's, which
        # may be far smaller.
        copy = u.clone()
        return gradient_of(self._value)(self.to_state(u)) + (copy - self.to_state(copy)) / self._step

    def _on(self, function: Product | None, rows: Tensor) -> Product:
        return self._task.on_samples(function, rows, self.search.progress.z)

    def _prox_on(self, rows: Tensor) -> Callable[[Tensor, float], Tensor]:
        return lambda u, step: self._on(partial(self._project, step=step), rows)(u)

    def _objective(self, rows: Tensor) -> Objective:
        prox = self._prox_on(rows) if self._prox else None
        return Objective(self._on(self._value, rows), self._on(None, rows), prox, self._step)

    def _rebalanced(self, z: Tensor, rows: Tensor) -> tuple[float, Tensor] | None:
        """The step that suits the point `z` that a search ended at, and the u for it, unless so long a step
        changes the problem, as it can if h is not convex. With a shorter step each entry of z rounds away
        part of its gradient, which then passes for zero, and with a longer one it is the other way round."""
        gradient = Linearization(self._on(gradient_of(self._value), rows), z)
        slopes = gradient.value.abs()
        terms = _response(gradient, z) + slopes
        sizes = z.abs().fmax(terms / _response(gradient, torch.ones_like(z))).fmin(z.abs().amax(1, True))
        is_known = (z != 0) & (terms > 0) & (terms + z).isfinite()
        if not is_known.any():
            return None
        shortest = (z.abs() / terms)[is_known].max()
        longest = (sizes / (slopes + self._task.criteria.eps * terms))[is_known].min()
        step = float(shortest.sqrt() * longest.sqrt())
        prox = self._prox_on(rows)
        subgradient = (self.search.progress.z - z) / self._step
        u = preimage(prox, z, subgradient, step)
        for moved, limit in ((z + step * subgradient, 0.5), (u, 1e-3)):
            if (
                not 0 < step < inf
                or (ratio(prox(moved, step) - z, z.abs().amax(1, True))[is_known.any(1)] > limit).any()
            ):
                return None
        return step, u

    def _natural_step(self, z: Tensor, rows: Tensor) -> float:
        """The inverse of a curvature halfway between the extremes. The minimum does not depend on the step,
        but u must hold both z and step · ∇f without rounding either away."""
        gradient = Linearization(self._on(gradient_of(self._value), rows), z)
        curvatures = _response(gradient, torch.ones_like(z))
        # A nearly linear f is crossed in one step of about the size of z.
        size = z.abs().amax(1, True)
        slopes = gradient.value.abs().amax(1, True) / size.where(size > 0, 1)
        curvatures = torch.where(curvatures.amax(1, True) > 1e-3 * slopes, curvatures, slopes)
        known = curvatures[(curvatures > 0) & curvatures.isfinite()]
        step = float(known.min().rsqrt() * known.max().rsqrt()) if len(known) else 1.0
        # A longer step could carry u nearer to another point of a set that is not convex, such as a sphere.
        longest = float((0.25 / slopes[size > 0]).nanmedian())
        return longest if 0 < longest < step else step
