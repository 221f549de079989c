"""`solve_root`: a root of any differentiable equations, with its exact gradient."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

from .._torch.modes import uncompiled
from .calls import user_problem
from .checks import suggests_keywords
from .config import SolverConfig, resolve_config
from .equations.newton import Options
from .equations.search import Search
from .equations.task import EquationTask
from .problem import Map, Problem
from .result import SolverResult
from .state import State


@suggests_keywords
def solve_root(
    g: Map,
    z0: State,
    config: SolverConfig | None = None,
    *,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    batch_dims: int | None = None,
    has_aux: bool = False,
) -> SolverResult:
    """Solves `g(z, *args, **kwargs) = 0`, and differentiates through the root.

    The method is Newton's, with a line search. It forms Jacobians for up to 1,024 unknowns a sample, and
    is matrix-free beyond. Equations and unknowns may have any scale. A `z0` that is a root already, such
    as another solver's answer, is checked and comes back unchanged, with the gradient.

    Args:
        g: A differentiable function or module that returns one equation for each unknown, shaped like
            its first argument.
        z0: Where to start: a real or complex tensor, or a tuple or dict of them. Infinite entries are
            padding, and stay as they are.
        config: Its tolerances, budgets, `on_failure` and `derivative_order` apply. `tol` bounds each
            unknown's estimated error, relative to its size.
        args: Further arguments of `g`. A tensor with one row for each sample is cut along with the batch
            when only some samples need more work.
        kwargs: Keyword arguments of `g`, treated in the same way.
        batch_dims: How many leading axes of the state hold independent samples, each with its own
            Jacobian and status. By default the state is one coupled system.
        has_aux: `g` returns `(equations, aux)`. `aux` at the root is then `result.aux`.

    Returns:
        The root `z` and the solve's record. `z` and `aux` are differentiable with respect to every tensor
        that `g` uses.

    Raises:
        ConvergenceError: No root was found. The backward pass raises it if the root has no derivative.

    Examples:
        >>> x = torch.tensor(8.0, requires_grad=True)
        >>> z = solve_root(lambda z: z**3 - x, torch.ones(())).z
        >>> z.backward()
        >>> round(z.item(), 4), round(x.grad.item(), 4)
        (2.0, 0.0833)
    """
    config = resolve_config(config)
    return find_root(user_problem(g, z0, config, args, kwargs, batch_dims, None, has_aux), config)


@uncompiled
def find_root(problem: Problem, config: SolverConfig, verifies: bool = True, **options: Any) -> SolverResult:
    """`solve_root` for a problem whose map gives the equations. `options` are those of `Options`."""
    with EquationTask.open(problem, config, verifies) as task:
        start = task.lower(task.layout.pack(task.problem.start))
        with task.searching():
            search: Search = Search(
                lambda rows: task.on_samples(None, rows, search.progress.z),
                start,
                Options.of(task.criteria, **options),
                task.config.max_iter,
            )
            record = search.progress.run(search.root(), "newton")
            responses = search.conserving.responses() if search.conserving else []
        task.follow_start_through(responses)
        return task.finish(record, search.progress.z, cache(search.solver))
