"""Solve a problem and attach its gradient."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._torch.modes import autocast_dtype, full_precision, is_transformed, uncompiled
from .._torch.saving import is_saving_hooked, unhooked
from .._torch.side_effects import Freezer
from .config import SolverConfig, resolve_config
from .exporting import solve_in_graph
from .gradients import attach_implicit, attach_on_demand, attach_phantom, damped_steps
from .inverse import Inverse
from .loop import Outcome, iterate, judge
from .methods import Broyden
from .problem import Map, Problem
from .products import Evaluation, Product
from .recorder import active_recorders
from .result import SolveRecord, SolverResult, report_failure
from .reversible import iterate_reversibly
from .state import Layout, State
from .stopping import StoppingCriteria
from .system import System
from .transforms import Transforms

# Unrolling differentiates plain steps best, and SHINE needs Broyden's inverse.
_AUTO_FOR_MODE = {"unrolled": "picard", "shine": "broyden"}


def solve_equilibrium(
    f: Map, z0: State, config: SolverConfig | None = None, *, args: Sequence[Any] = ()
) -> SolverResult:
    """Solve `z = f(z, *args)` from `z0`, a tensor or a tuple or dict of tensors.

    The result's `z` is differentiable with respect to every tensor that `f` uses. The state is one
    coupled system unless `config.anderson_batch_dims` says that its leading axes are independent;
    pass per-sample inputs in `args`, so that finished samples can leave the batch.

    Raises:
        ConvergenceError: The solve failed. The backward pass raises it likewise.
    """
    if not isinstance(args, tuple | list):
        raise TypeError(f"args must be a tuple; got {type(args).__name__}. Write args=(x,).")
    config = resolve_config(config)
    return solve(Problem(f, z0, tuple(args), config.anderson_batch_dims or 0), config)


@uncompiled
def solve(problem: Problem, config: SolverConfig) -> SolverResult:
    """The engine behind every model. `config` may couple a problem's samples, never part them."""
    return _solve(problem, config)


def _solve(problem: Problem, config: SolverConfig) -> SolverResult:
    if torch.jit.is_tracing():
        raise NotImplementedError("A trace would fix an equilibrium's number of steps; use torch.export.")
    batch_dims = problem.batch_dims
    if config.anderson_batch_dims is not None:
        batch_dims = min(batch_dims, config.anderson_batch_dims)
    layout = Layout(problem.start, batch_dims)
    if autocast := autocast_dtype(layout.device):
        # Fast paths assume one dtype, so only the map itself can run under autocast.
        cast = _under_autocast(problem.map, layout, autocast)
        problem = replace(problem, map=cast, iteration=None, adjoint=None, linear=None)
    with full_precision(layout.device):
        if torch.compiler.is_exporting():
            return solve_in_graph(problem, layout, config, _goal(problem, layout, config, autocast))
        for recorder in active_recorders():
            config = recorder._adjust(config)
        transformed = is_transformed()
        problem, layout, freezer = _inspect(problem, layout, config, transformed)
        task = _Task(problem, layout, config, _goal(problem, layout, config, autocast), freezer)
        if transformed:
            result, z, states = _solve_transformed(task)
        elif config.backward_mode == "reversible":
            result, z, states = _solve_reversibly(task)
        else:
            result, z, states = _solve_directly(task)
    result.z, result.states = layout.unpack(z), [layout.unpack(state) for state in states]
    return result


class _Task(NamedTuple):
    """A problem whose map is one function. It has a `freezer` unless it was trusted to be."""

    problem: Problem
    layout: Layout
    config: SolverConfig
    goal: StoppingCriteria
    freezer: Freezer | None

    @property
    def function(self) -> Product:
        return self.layout.on_rows(self.problem.map, self.problem.args)


_Solved = tuple[SolverResult, Tensor, list[Tensor]]  # With the solution and the kept states, packed.


def _goal(
    problem: Problem, layout: Layout, config: SolverConfig, autocast: torch.dtype | None
) -> StoppingCriteria:
    eps = torch.finfo(autocast).eps if autocast and layout.eps > 1e-10 else layout.eps
    return StoppingCriteria(config.tol, config.stop_mode == "relative", config.max_iter, eps, problem.gain)


def _under_autocast(function: Map, layout: Layout, dtype: torch.dtype) -> Map:
    def cast(state: State, *args: Any) -> State:
        # A cached cast made without autograd would cut the weights off from their gradients.
        with torch.autocast(layout.device.type, dtype, cache_enabled=False):
            return function(state, *args)

    return cast


def _inspect(
    problem: Problem, layout: Layout, config: SolverConfig, even_if_trusted: bool
) -> tuple[Problem, Layout, Freezer | None]:
    if config.backward_mode == "shine":  # It needs Broyden's estimate for the map itself.
        problem = replace(problem, iteration=None)
    start = layout.parts(problem.start)
    if config.backward_mode not in ("unrolled", "reversible") and any(p.requires_grad for p in start):
        problem = replace(problem, start=layout.join([part.detach() for part in start]))
    if problem.trusted and not even_if_trusted:
        return problem, layout, None

    with _unhooked(config):
        freezer = Freezer(problem, layout)
    layout.check_output(problem.start, freezer.image)
    # The state takes on the map's precision where that is the higher one.
    pairs = list(zip(layout.parts(problem.start), layout.parts(freezer.image), strict=True))
    if any(part.dtype != image.dtype for part, image in pairs):
        start = layout.join([p.to(torch.promote_types(p.dtype, i.dtype)) for p, i in pairs])
        problem, layout = replace(problem, start=start), Layout(start, layout.batch_dims)
        layout.eps = Layout(freezer.image, 0).eps
    return freezer.freeze(problem), layout, freezer


def _unhooked(config: SolverConfig) -> Any:
    return nullcontext() if config.backward_mode == "unrolled" else unhooked()


def _solve_directly(task: _Task) -> _Solved:
    problem, layout, config, _, freezer = task
    mode, differentiate = config.backward_mode, torch.is_grad_enabled()
    unrolled = differentiate and mode == "unrolled"
    can_shrink = not (unrolled or config.indexing or mode == "shine" or (freezer and freezer.has_effects))
    records_end = differentiate and mode in ("implicit", "neumann") and not is_saving_hooked()
    later = (freezer.for_later() if freezer else problem.map) if records_end else None
    tracks = problem.needs_autograd_products or not problem.trusted or later is None
    with torch.set_grad_enabled(unrolled), _unhooked(config):
        system = System(problem, layout, problem.iteration() if problem.iteration else None, can_shrink)
        system.records_end, system.tracks_end = records_end, tracks
        image = layout.pack(freezer.first_output()) if freezer else None
        system.evaluations += freezer is not None
        outcome = _iterate(task, system, None if problem.iteration else image)
    result, z, states = _report(task, outcome.record, layout.unpack(outcome.z)), outcome.z, outcome.states
    if differentiate and not unrolled:
        states = [_attach_phantom(task, state, "phantom") for state in states]
        if mode in ("phantom", "jfb"):
            z = _attach_phantom(task, z, mode)
        else:
            order = config.derivative_order if mode == "implicit" else 1
            inverse, known = _inverse(task, outcome, result), system.recorded_at(z)
            if later is not None:
                known = known or Evaluation.of(task.function, z.detach().requires_grad_(tracks))
                z = attach_on_demand(layout.on_rows(later, problem.args), z, inverse, order, known)
            else:
                z = attach_implicit(task.function, z, inverse, order, known)
    # A solve that takes no step must still not hand back the caller's own z0.
    return result, z.clone() if z is system.start else z, states


def _solve_reversibly(task: _Task) -> _Solved:
    problem, layout, config, goal, freezer = task
    steps, preserving = goal.budget or 0, freezer.preserving if freezer else nullcontext
    start = layout.pack(problem.start)
    z, image = iterate_reversibly(task.function, start, steps, config.reversible_beta, preserving)
    record = judge(z.detach(), image, goal, "reversible", steps, 2 * steps + 1)
    return _report(task, record, layout.unpack(z)), z, []


def _solve_transformed(task: _Task) -> _Solved:
    problem, layout, config, _, freezer = task
    mode, unrolled = config.backward_mode, config.backward_mode == "unrolled"
    if mode in ("shine", "reversible") or (unrolled and config.solver not in ("auto", "picard")):
        raise NotImplementedError(
            f"backward_mode={mode!r} with solver={config.solver!r} cannot run under torch.func or "
            "forward-mode autograd. Use backward_mode='implicit'."
        )
    assert freezer is not None
    start = layout.pack(problem.start)
    transforms = Transforms(layout, layout.pack(freezer.first_output()) + start)
    rows = transforms.lower_problem(replace(problem, iteration=None) if unrolled else problem)
    with transforms.beneath():
        lower = task._replace(problem=rows, layout=Layout(rows.start, 1))
        lower.layout.eps = layout.eps
        outcome = _iterate(lower, System(rows, lower.layout, rows.iteration and rows.iteration(), False))
        result = _report(lower, outcome.record, outcome.z)
    z, *states = (transforms.lift(state).clone() for state in (outcome.z, *outcome.states))
    if not transforms.differentiates:
        return result, z, states
    if unrolled:
        counts = (min(count, result.iterations) for count in (result.iterations, *config.indexing))
        z, *states = (damped_steps(task.function, start, count, config.alpha) for count in counts)
        return result, z, states
    states = [_attach_phantom(task, state, "phantom") for state in states]
    if mode in ("phantom", "jfb"):
        return result, _attach_phantom(task, z, mode), states
    inverse, order = _inverse(lower, outcome, result), config.derivative_order if mode == "implicit" else None
    return result, transforms.attach_implicit(task.function, outcome.z, inverse, order), states


def _iterate(task: _Task, system: System, image: Tensor | None = None) -> Outcome:
    config, solver = task.config, task.config.solver
    # Without a budget nobody is counting layers, and every unrolled step of a dear map must be stored.
    mixes = task.problem.dear and torch.is_grad_enabled() and config.max_iter is None and not config.indexing
    if solver == "auto" and not mixes:
        solver = _AUTO_FOR_MODE.get(config.backward_mode, solver)
    return iterate(system, solver, config, task.goal, image, config.indexing)


def _report(task: _Task, record: SolveRecord, z: State) -> SolverResult:
    result = SolverResult(**vars(record), z=z)
    for recorder in active_recorders():
        recorder._note_forward(task.problem, task.config, result, task.goal)
    report_failure(result, "forward", task.config.on_failure)
    return result


def _attach_phantom(task: _Task, z: Tensor, mode: str) -> Tensor:
    steps, tau = (1, 1.0) if mode == "jfb" else (task.config.phantom_steps, task.config.phantom_tau)
    return attach_phantom(task.function, z, steps, tau)


def _inverse(task: _Task, outcome: Outcome, result: SolverResult) -> Inverse:
    problem, layout, config, goal, _ = task
    tol = config.tol if config.backward_tol is None else config.backward_tol
    shine = config.backward_mode == "shine"
    return Inverse(
        config,
        layout,
        StoppingCriteria(
            tol, config.backward_stop_mode == "relative", config.backward_max_iter, goal.eps, goal.gain
        ),
        problem.adjoint,
        {"cost": problem.cost, "trusted": problem.trusted},
        outcome.method if shine and isinstance(outcome.method, Broyden) else None,
        active_recorders(),
        result._backward,
    )
