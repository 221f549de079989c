"""The engine from the top: state the problem, iterate, and attach the gradient."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .._torch.modes import full_precision, is_transformed, uncompiled
from ..gradients.modes import GRADIENT_MODES, GradientMode
from ..gradients.training import Training
from .calls import user_problem
from .checks import suggests_keywords
from .config import SolverConfig, resolve_config
from .exporting import solve_in_graph
from .halting import HaltingRule, halting_config
from .problem import Map, Problem
from .recorder import active_recorders
from .result import SolverResult
from .state import State
from .task import Task
from .warm_start import WarmStart


@suggests_keywords
def solve_equilibrium(
    f: Map,
    z0: State,
    config: SolverConfig | None = None,
    *,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    batch_dims: int | None = None,
    sample_index: Tensor | None = None,
    has_aux: bool = False,
    halt: HaltingRule | None = None,
    warm_start: WarmStart | None = None,
) -> SolverResult:
    """Solves `z = f(z, *args, **kwargs)`, and differentiates through the solution.

    Args:
        f: Any function or module that returns a state shaped like its first argument.
        z0: Where to start: a real or complex tensor, or a tuple or dict of them.
        config: The solver's options. The default solves to tolerance, with the exact gradient.
        args: Further arguments of `f`. A tensor with one row for each sample leaves the batch together
            with its sample, once that has converged.
        kwargs: Keyword arguments of `f`, treated in the same way.
        batch_dims: How many leading axes of the state hold independent samples, each with its own
            convergence test and status. By default the state is one coupled system.
        sample_index: In place of `batch_dims`, the sample of each index along the state's first axis,
            such as PyTorch Geometric's `batch`. Shape (nodes,).
        has_aux: `f` returns `(z, aux)`. `aux` at the solution is then `result.aux`.
        halt: A rule that says when each sample is finished, in place of the convergence test. It gets a
            `SolverStep` after each plain step, and returns a boolean for each sample. A sample that it halts
            keeps that state, with the status `halted` and the exact gradient of its own steps.
        warm_start: For a sequence of nearby solves: starts this one, and its backward solves, from an
            extrapolation of the earlier ones that were given the same object.

    Returns:
        The solution `z` and the solve's record. `z` and `aux` are differentiable with respect to every
        tensor that `f` uses.

    Raises:
        ConvergenceError: The solve failed. The backward pass raises it likewise.

    Examples:
        >>> x = torch.tensor(0.5, requires_grad=True)
        >>> z = solve_equilibrium(lambda z: x * z + 1, torch.zeros(())).z  # z = 1 / (1 − x)
        >>> z.backward()
        >>> round(z.item(), 3), round(x.grad.item(), 3)
        (2.0, 4.0)
    """
    config = resolve_config(config)
    problem = user_problem(f, z0, config, args, kwargs, batch_dims, sample_index, has_aux, halt, warm_start)
    return solve(problem, config, Training if torch.is_grad_enabled() else None)


@uncompiled
def solve(
    problem: Problem, config: SolverConfig, training: Callable[[], Training] | None = None
) -> SolverResult:
    """The engine behind every model. `training` is given in training, for `SolverConfig.for_training()`."""
    if torch.jit.is_tracing():
        raise NotImplementedError("A trace would fix an equilibrium's number of steps; use torch.export.")
    if not torch.compiler.is_exporting():
        for recorder in active_recorders():
            config = recorder._adjust(config)
    if problem.halt:
        config = halting_config(config, is_training=training is not None)
    mode: GradientMode = GRADIENT_MODES[config.backward_mode]
    if config.train_tol is not None:
        if training and not is_transformed():
            mode = training()
        else:
            config = config.bounded()
    task = Task(problem, config)
    with full_precision(task.layout.device):
        result = solve_in_graph(task) if torch.compiler.is_exporting() else mode.solve(task)
        result.aux = task.problem.aux(result.z, *task.problem.args) if task.problem.aux else None
    return result
