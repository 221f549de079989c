"""The gradient modes. Each says how a task is iterated and how its solution gets a gradient."""

from __future__ import annotations

from contextlib import nullcontext
from dataclasses import replace

import torch
from torch import Tensor

from .._torch.saving import is_saving_hooked, unhooked
from ..solvers.loop import Outcome, record_of_steps
from ..solvers.products import Product
from ..solvers.result import SolverResult
from ..solvers.task import Task
from ..solvers.warm_start import WarmStart
from .implicit import attach_implicit
from .inverse import ExactInverse, Inverse, NeumannInverse, ShineInverse
from .reversible import iterate_reversibly


class GradientMode:
    """Iterates without autograd, and then attaches a gradient to the solution."""

    def solve(self, task: Task) -> SolverResult:
        outcome = self.iterate(task)
        with task.transforms.beneath() if task.transforms else nullcontext():
            result = task.report(
                outcome.record, outcome.z if task.transforms else task.layout.unpack(outcome.z)
            )
        states = {step: task.lifted(state) for step, state in outcome.states.items()}
        if task.differentiates:
            z = self.attach(task, outcome, result)
            states = {step: self.attach_kept(task, step, state) for step, state in states.items()}
        else:
            z = task.lifted(outcome.z)
        # A solve that takes no step must still not hand back the caller's own z0.
        result.z = task.layout.unpack(z.clone() if z is outcome.z and not result.iterations else z, copy=True)
        result.states = [
            task.layout.unpack(states[step], copy=True) if step in states else result.z
            for step in task.config.kept_steps
        ]
        return result

    def iterate(self, task: Task) -> Outcome:
        if task.warm_start:
            return self._iterate_warm(task, task.warm_start)
        task.inspect()
        return self._iterate_inspected(task)

    def _iterate_warm(self, task: Task, warm_start: WarmStart) -> Outcome:
        is_inspected = False

        def run(start: Tensor, amplification: float | None) -> Outcome:
            nonlocal is_inspected
            task.problem = replace(task.problem, start=task.layout.unpack(start), amplification=amplification)
            if not is_inspected:  # Only once, so that a second run has the same dropout masks.
                # One solve of a sequence shows that its map repeats itself, with autograd as it is now.
                verifies = amplification is None or warm_start._verified_with is not torch.is_grad_enabled()
                task.inspect(verifies=verifies)
                warm_start._verified_with = torch.is_grad_enabled() if task.repeats_plainly else None
                is_inspected = True
            return self._iterate_inspected(task)

        criteria = replace(task.criteria, eps=task.eps)
        return warm_start._forward.solve(run, task.layout.pack(task.problem.start).detach(), criteria)

    def _iterate_inspected(self, task: Task) -> Outcome:
        records = self.records(task)
        with torch.no_grad(), unhooked():
            return task.iterate(task.config.solver, records=records)

    def records(self, task: Task) -> bool | None:
        """What `System.records` should be."""
        return None

    def attach(self, task: Task, outcome: Outcome, result: SolverResult) -> Tensor:
        """The packed solution, with its gradient."""
        raise NotImplementedError

    def attach_kept(self, task: Task, step: int, state: Tensor) -> Tensor:
        """For a state from before the solution: the last of its phantom steps."""
        config = task.config
        return damped_steps(task.function, state.detach(), config.phantom_steps_at(step), config.phantom_tau)


class Implicit(GradientMode):
    """The exact gradient, from a linear solve."""

    def iterate(self, task: Task) -> Outcome:
        if task.compiled:  # A family's `adjoint` is compiled on its own.
            task.compiled.has_adjoint = self.records(task) is True
        return super().iterate(task)

    def records(self, task: Task) -> bool | None:
        if not torch.is_grad_enabled() or is_saving_hooked():
            return None
        if task.problem.trusted:  # A family's `adjoint` writes its own product out.
            return task.problem.adjoint is None
        # A map that autograd does not follow may be unable to take a tracked state, as NumPy code is.
        return task.uses_autograd

    def attach(self, task: Task, outcome: Outcome, result: SolverResult) -> Tensor:
        return attach_implicit(
            task, outcome.z, self.inverse(task, outcome, result), outcome.system.recorded_at(outcome.z)
        )

    def attach_kept(self, task: Task, step: int, state: Tensor) -> Tensor:
        """The iterate itself, with only the gradient of the phantom steps."""
        moved = super().attach_kept(task, step, state)
        return state + (moved - moved.detach())

    def inverse(self, task: Task, outcome: Outcome, result: SolverResult) -> Inverse:
        return ExactInverse(task, outcome, result)


class Neumann(Implicit):
    """The implicit gradient with a truncated series for the inverse."""

    def inverse(self, task: Task, outcome: Outcome, result: SolverResult) -> Inverse:
        return NeumannInverse(task, outcome, result)


class Shine(Implicit):
    """The implicit gradient with the inverse that Broyden's method built (Ramzi et al., 2022)."""

    def iterate(self, task: Task) -> Outcome:
        task.problem = replace(task.problem, iteration=None)  # The estimate must be of the map itself.
        task.inspect()
        _refuse_transforms(task)
        with torch.no_grad(), unhooked():
            return task.iterate("broyden", can_shrink=False)

    def inverse(self, task: Task, outcome: Outcome, result: SolverResult) -> Inverse:
        return ShineInverse(task, outcome, result)


class Phantom(GradientMode):
    """A few damped steps from the solution, which are differentiated and returned (Geng et al., 2021)."""

    def attach(self, task: Task, outcome: Outcome, result: SolverResult) -> Tensor:
        config = task.config
        return damped_steps(
            task.function, task.lifted(outcome.z), config.phantom_steps_at(None), config.phantom_tau
        )


class JacobianFree(GradientMode):
    """One step from the solution, which is differentiated and returned (Fung et al., 2022)."""

    def attach(self, task: Task, outcome: Outcome, result: SolverResult) -> Tensor:
        return damped_steps(task.function, task.lifted(outcome.z), 1, 1.0)


class Unrolled(GradientMode):
    """Autograd follows the solver's steps."""

    def iterate(self, task: Task) -> Outcome:
        config = task.config
        task.inspect(tracks_steps=True)
        solver = config.solver
        if task.transforms:  # The steps are counted beneath the transforms, and then taken again in them.
            if solver not in ("auto", "picard"):
                _refuse_transforms(task)
            task.problem = replace(task.problem, iteration=None)
            solver = "picard"
        elif solver == "auto":
            # Without max_iter, an expensive map uses Anderson so that fewer steps are stored.
            is_free = config.max_iter is None and not config.kept_steps and torch.is_grad_enabled()
            solver = "anderson" if is_free and task.problem.cost == "expensive" else "picard"
        # Equal values do not show that a cut batch has equal gradients, as behind a gate that starts at zero.
        return task.iterate(solver, can_shrink=not torch.is_grad_enabled())

    def attach(self, task: Task, outcome: Outcome, result: SolverResult) -> Tensor:
        if result.iterations == 0 and task.config.max_iter != 0:  # Without a step there would be no gradient.
            return damped_steps(task.function, task.layout.pack(task.problem.start), 1, task.config.alpha)
        return self.attach_kept(task, result.iterations, outcome.z)

    def attach_kept(self, task: Task, step: int, state: Tensor) -> Tensor:
        if not task.transforms:
            return state
        return damped_steps(task.function, task.layout.pack(task.problem.start), step, task.config.alpha)


class Reversible(GradientMode):
    """`max_iter` steps that the backward pass retraces."""

    def solve(self, task: Task) -> SolverResult:
        task.inspect(tracks_steps=True, verifies=False)
        _refuse_transforms(task)
        steps = task.config.max_iter or 0
        preserving = task.freezer.preserving if task.freezer else nullcontext
        start = task.layout.pack(task.problem.start)
        z, fz = iterate_reversibly(task.function, start, steps, task.config.reversible_beta, preserving)
        record = record_of_steps(
            task.layout, z.detach(), fz, task.criteria, "reversible", steps, 2 * steps + 1
        )
        return task.report(record, task.layout.unpack(z, copy=True))


GRADIENT_MODES: dict[str, GradientMode] = {
    "implicit": Implicit(),
    "neumann": Neumann(),
    "shine": Shine(),
    "phantom": Phantom(),
    "jfb": JacobianFree(),
    "unrolled": Unrolled(),
    "reversible": Reversible(),
}


def damped_steps(function: Product, z: Tensor, steps: int, damping: float) -> Tensor:
    for _ in range(steps):
        z = function(z) if damping == 1 else torch.lerp(z, function(z), damping)
    return z.clone()  # The caller may change it in place, and the last step may have saved it.


def _refuse_transforms(task: Task) -> None:
    if task.transforms:
        raise NotImplementedError(
            f"backward_mode={task.config.backward_mode!r} with solver={task.config.solver!r} cannot run "
            "under torch.func or forward-mode autograd. Use backward_mode='implicit'."
        )
