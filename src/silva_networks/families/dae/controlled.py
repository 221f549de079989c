"""`integrate` with a tolerance: steps are chosen without autograd, and taken again for the gradient."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from ..._torch.graph import captured_edges
from ..._torch.modes import full_precision, outside_inference
from ..._torch.saving import unhooked
from ..._torch.sharding import is_distributed
from ...operators.stepping import refuse_transforms
from ...solvers.checks import check_counts, check_number
from ...solvers.config import SolverConfig
from ...solvers.result import ConvergenceError, SolverResult
from .adaptive import Integrator, Step
from .equations import Equation, evaluate
from .radau import RTOL_OVER_ATOL, Tolerance
from .sensitivity import Sensitivity
from .tableaus import Tableau

_STRICT = SolverConfig()
_TRIAL = SolverConfig(on_failure="ignore", max_iter=50)


@dataclass
class System:
    """The equations, of which the first `split` are differential, and how to solve for a step's stages."""

    equations: list[Equation]
    split: int
    time_dependent: bool
    tableau: Tableau
    solve: Callable[..., SolverResult]

    def integrate(
        self, start: Tensor, times: Tensor, rtol: float, atol: float | Tensor | None, max_steps: int
    ) -> Tensor:
        """y beside z, (times, batch, width)."""
        refuse_transforms("Error control", "use ordinary autograd, or give a grid and no rtol")
        check_counts(max_steps=max_steps)
        with outside_inference(), full_precision(start.device):
            tolerance = _tolerance(rtol, atol, start)
            times = _checked_times(times, start)
            start = self._consistent(start.clone(), times[0])
            if len(times) == 1 or not len(start):
                return start.repeat(len(times), 1, 1)
            with unhooked():
                integrator = self._choose_steps(start, times, tolerance, max_steps)
            return self._retrace(integrator.steps, start, times) if integrator.steps else integrator.states

    def _choose_steps(self, start: Tensor, times: Tensor, tolerance: Tolerance, max_steps: int) -> Integrator:
        first = times[0].detach().to(start).expand(len(start))
        captured = []
        if torch.is_grad_enabled():
            captured = captured_edges(*(self._field(start.detach(), first) for _ in range(2)))
        is_tracked = torch.is_grad_enabled() and (
            bool(captured) or start.requires_grad or times.requires_grad
        )
        arguments = (
            self._field,
            self.tableau,
            start.detach(),
            self.split,
            times.detach(),
            tolerance,
            self._try,
        )
        with torch.no_grad():
            integrator = Integrator(*arguments, keeps_steps=is_tracked)
            integrator.run(max_steps)
            if is_tracked:
                sensitivity = Sensitivity(captured, integrator.survey(), tolerance)
                integrator = Integrator(*arguments, keeps_steps=True)
                integrator.follow(sensitivity, moves_start=start.requires_grad)
                integrator.run(max_steps)
        return integrator

    def _field(self, points: Tensor, times: Tensor | None) -> Tensor:
        return evaluate(self.equations, self.split, points, times if self.time_dependent else None)

    def _stages(self, u: Tensor, guess: Tensor, t: Tensor, h: Tensor, config: SolverConfig) -> SolverResult:
        now = t[:, None] if self.time_dependent else None
        return self.solve(self.equations, self.tableau, u[:, : self.split], guess, now, h[:, None], config)

    def _try(self, u: Tensor, t: Tensor, h: Tensor) -> tuple[Tensor, Tensor]:
        result = self._stages(u, u[:, None], t, h, _TRIAL)
        return result.z, torch.tensor([status == "converged" for status in result.status], device=u.device)

    def _consistent(self, start: Tensor, t: Tensor) -> Tensor:
        """The start with the z that meets the constraint, by a step of no length."""
        if (
            self.split == start.shape[1] and not is_distributed()
        ):  # The step refuses equations that communicate.
            return start
        t = t.expand(len(start))
        try:
            solved = self._stages(start, start[:, None], t, torch.zeros_like(t), _STRICT).z
        except ConvergenceError as error:
            error.add_note("That was at the start, where z must meet the constraint and ∂g/∂z be invertible.")
            raise
        return torch.cat((start[:, : self.split], solved[:, -1, self.split :]), 1)

    def _retrace(self, steps: list[Step], start: Tensor, times: Tensor) -> Tensor:
        """Each step again, from its solution, as a root with its implicit gradient."""
        u = start
        t = times[0].repeat(len(start))
        places = [torch.arange(len(start), device=start.device)]
        values = [start]
        for step in steps:
            now = t[step.rows]
            h = torch.where(step.lands, times[step.target] - now, step.h)
            end = self._stages(u[step.rows], step.stages, now, h, _STRICT).z[:, -1]
            u = u.index_copy(0, step.rows, end)
            t = t.index_copy(0, step.rows, torch.where(step.lands, times[step.target], now + h))
            places.append((step.target * len(start) + step.rows)[step.lands])
            values.append(end[step.lands])
        return torch.cat(values)[torch.cat(places).argsort()].unflatten(0, (len(times), -1))


def _tolerance(rtol: float, atol: float | Tensor | None, like: Tensor) -> Tolerance:
    check_number("rtol", rtol, 0, 1, closed="neither")
    least = 4 * torch.finfo(like.dtype).eps
    if rtol < least:
        remedy = "Loosen it." if like.dtype == torch.float64 else "Loosen it, or give the state in float64."
        raise ValueError(f"rtol must be at least {least:.1e} in {like.dtype}; got {rtol:g}. {remedy}")
    given = rtol / RTOL_OVER_ATOL if atol is None else atol
    column = torch.as_tensor(given, dtype=like.dtype, device=like.device).detach().reshape(-1, 1)
    if len(column) not in (1, like.shape[1]) or not ((column > 0) & column.isfinite()).all():
        raise ValueError(
            f"atol must be a positive number, or one for each of the {like.shape[1]} unknowns of y and z; "
            f"got {atol}."
        )
    return Tolerance(rtol, column)


def _checked_times(times: Tensor, like: Tensor) -> Tensor:
    """In float64, so that a short step late in a long run is not lost. MPS has no float64."""
    times = times.to(like.device, torch.float32 if like.is_mps else torch.float64, copy=True)
    gaps = times.diff()
    if not (len(times) and times.isfinite().all() and ((gaps > 0).all() or (gaps < 0).all())):
        raise ValueError(f"times must be finite, and rise or fall with no repeats; got {times.detach()}.")
    return times
