"""Error control: each sample chooses its own steps, and ends one on every time that was asked for."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...operators.stepping import raise_if_lost
from ...solvers.equations.jacobians import Linearization, probes
from ...solvers.products import Product
from .equations import Field
from .radau import MOST_GROWTH, Guess, Radau, Tolerance, Track, Trial
from .sensitivity import Sensitivity, Survey, linearized
from .tableaus import Tableau

_SAFETY = 0.8
_MOST_SHRINKAGE = 0.2
_TRENDS = (0.3, 2.0)
_LEAST_ERROR = 1e-12
_STRETCH = 1.05  # By which a step may be lengthened to end on a time.
_JUMP = 1e-3  # Of the longest step. If Newton fails on a shorter one, z may be jumping.

# From the states (samples, width), times and lengths of some steps, to their stages and which were solved.
StageSolver = Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]


class Step(NamedTuple):
    """A step that the samples `rows` took, towards the times with the indices `target`."""

    rows: Tensor
    target: Tensor
    lands: Tensor
    h: Tensor
    stage_times: Tensor
    stages: Tensor


@dataclass
class _Samples:
    """Those that have not finished. Each tensor has them along its last axis.

    Attributes:
        rows: Their places in the batch.
        target: The index of the next time to reach.
        h: The length of the next step, without its sign.
        previous: That of the last one that was accepted.
        ideal: The length at which that step would have just met the tolerance.
        tries: Steps tried since the last time was reached.
        setbacks: Steps refused since the last one that was accepted.
        tangents: Derivatives of the solution: one for each forcing, and then one by the start.
        peaks: The largest that each has been.
    """

    rows: Tensor
    target: Tensor
    t: Tensor
    h: Tensor
    previous: Tensor
    longest: Tensor
    ideal: Tensor
    tries: Tensor
    setbacks: Tensor
    was_slow: Tensor
    state: Track
    tangents: tuple[Track, ...] = ()
    peaks: tuple[Tensor, ...] = ()

    def select(self, kept: Tensor) -> _Samples:
        def cut(part: Any) -> Any:
            if isinstance(part, Track):
                return Track(cut(part.value), cut(part.taylor))
            return tuple(map(cut, part)) if isinstance(part, tuple) else part[..., kept]

        return _Samples(*map(cut, vars(self).values()))


class Integrator:
    """Integrates from the consistent `start`, (batch, width), without autograd.

    Attributes:
        states: The solution, (times, batch, width), once `run` has returned.
        steps: The steps that were accepted, if it `keeps_steps`.
    """

    def __init__(
        self,
        field: Field,
        tableau: Tableau,
        start: Tensor,
        split: int,
        times: Tensor,
        tolerance: Tolerance,
        solve_stages: StageSolver,
        keeps_steps: bool,
    ) -> None:
        self.states = start.repeat(len(times), 1, 1)
        self.steps: list[Step] = []
        self._keeps_steps = keeps_steps
        self._field = field
        self._split = split
        self._times = times
        self._tolerance = tolerance
        self._solve_stages = solve_stages
        self._sensitivity: Sensitivity | None = None
        self._method = Radau(tableau, start.T, split)
        self._nodes = tableau.c.to(times)[:, None]
        self._direction = float((times[-1] - times[0]).sign())
        self._span = float((times[-1] - times[0]).abs())

        slope = self._at(times[0].expand(1, len(start)))(start.T[:, None])[:, 0].T
        self._fail(~(slope + start).isfinite().all(1), start, 0, "The state or the equations are not finite.")
        h = self._first_length(start, slope)
        rows = torch.arange(len(start), device=start.device)
        zeros = torch.zeros_like(rows)
        t = times[0].repeat(len(start))
        state = self._track(start, slope, h)
        self._samples = _Samples(rows, zeros + 1, t, h, h, h, h * torch.nan, zeros, zeros, zeros > 0, state)

    def survey(self) -> Survey:
        """The steps that `run` kept."""
        steps = Step(*map(torch.cat, zip(*self.steps, strict=True)))
        rates = torch.zeros_like(self.states[0].T)
        rates[: self._split] = 1 / self._span
        points = steps.stages.permute(2, 1, 0).contiguous()
        return Survey(self._at(steps.stage_times.T), points, steps.rows, rates[:, None])

    def follow(self, sensitivity: Sensitivity, moves_start: bool) -> None:
        """Makes the steps short enough for the derivatives too."""
        samples = self._samples
        start = self.states[0].T
        function = self._at(samples.t[None])
        slopes = sensitivity.forcings(function, start[:, None], samples.rows)
        values = [torch.zeros_like(start)] * len(slopes)
        # A forcing moves z at once, however short the step.
        peak = sensitivity.units[:, 0].clone()
        peak[: self._split] = 0
        samples.peaks = (peak,) * len(slopes)
        if moves_start:
            values.append(self._tolerance.at(start.abs()) / self._tolerance.rtol * probes(2, start.T)[0].T)
            slopes.append(linearized(Linearization(function, start[:, None]).jvp, 0)(values[-1][:, None]))
            samples.peaks += (values[-1].abs(),)
        samples.tangents = tuple(
            self._track(value.T, slope[:, 0].T, samples.previous)
            for value, slope in zip(values, slopes, strict=True)
        )
        self._sensitivity = sensitivity

    def run(self, max_steps: int) -> None:
        while len(self._samples.rows):
            self._check(max_steps)
            self._try_step()

    def _try_step(self) -> None:
        samples = self._samples
        method = self._method
        goal = self._times[samples.target]
        remaining = (goal - samples.t).abs_()
        lands = remaining <= _STRETCH * samples.h
        # Two equal steps are better than a long one and a sliver.
        length = torch.where(lands, remaining, samples.h.minimum(remaining / 2))
        h = self._direction * length
        stage_times = torch.addcmul(samples.t, self._nodes, h)
        stage_times[-1] = torch.where(lands, goal, stage_times[-1])

        guess = self._guess(h, stage_times)
        trial = self._attempt(guess, stage_times)
        accepted = trial.converged & (trial.errors <= 1)
        if self._sensitivity:
            trial, accepted = self._attempt_tangents(self._sensitivity, trial, guess, stage_times)
        if self._keeps_steps and accepted.any():
            stages = (samples.state.value[:, None] + trial.increments).permute(2, 1, 0)
            step = (samples.rows, samples.target, lands, h, stage_times.T, stages)
            self.steps.append(Step(*(part[accepted] for part in step)))

        arrived = lands & accepted
        self._plan_next(trial, length, accepted, arrived)
        samples.state = method.advance(samples.state, trial.increments, accepted)
        samples.t = torch.where(accepted, stage_times[-1], samples.t)
        samples.previous = torch.where(accepted, length, samples.previous)
        samples.longest = samples.longest.maximum(samples.previous)
        samples.setbacks = (samples.setbacks + 1).masked_fill_(accepted, 0)
        samples.was_slow = ~trial.converged | (trial.extra_iterations > 2)
        samples.tries = samples.tries + 1
        if arrived.any():
            self._store(arrived)

    def _guess(self, h: Tensor, stage_times: Tensor) -> Guess:
        samples = self._samples
        growth = (h.abs() / samples.previous).to(self.states.dtype)
        h = h.to(self.states.dtype)
        # A polynomial that has passed a jump predicts worse than no change does.
        increments = self._method.predict(samples.state, growth * (samples.setbacks < 2))
        points = samples.state.value[:, None] + increments
        values = self._method.blocks.update(self._at, points, stage_times, h, samples.was_slow)
        return Guess(h, growth, increments, values)

    def _attempt(self, guess: Guess, stage_times: Tensor) -> Trial:
        samples = self._samples
        state = samples.state
        trial = self._method.attempt(self._at(stage_times), state, guess, state.value.abs(), self._tolerance)
        if self._split == len(state.value):
            return trial
        rows = (~trial.converged & (samples.h < _JUMP * samples.longest)).nonzero()[:, 0]
        if not len(rows):
            return trial
        # No step is short enough to make a jump of z small, so that needs Newton's line search.
        start = state.value.T[rows]
        stages, trial.converged[rows] = self._solve_stages(start, samples.t[rows], guess.h[rows])
        trial.increments[..., rows] = (stages - start[:, None]).permute(2, 1, 0)
        errors = self._method.errors(state, guess, trial.increments, state.value.abs(), self._tolerance)
        trial.errors[rows] = errors[rows]
        return trial

    def _attempt_tangents(
        self, sensitivity: Sensitivity, trial: Trial, guess: Guess, stage_times: Tensor
    ) -> tuple[Trial, Tensor]:
        """The same step for the derivatives. Each may refuse it, unless it is as short as one over a jump."""
        samples = self._samples
        method = self._method
        converged, errors = trial.converged, trial.errors
        if not (converged & (errors <= 1)).any():
            return trial, torch.zeros_like(converged)
        function = self._at(stage_times)
        points = samples.state.value[:, None] + trial.increments
        jvp = Linearization(function, points).jvp
        forcings: list[Tensor | float] = [*sensitivity.forcings(function, points, samples.rows), 0.0]
        is_short = samples.h < _JUMP * samples.longest
        # A derivative may be infinite at a point of the path, where no step is short enough.
        least = _JUMP * self._tolerance.rtol * samples.longest
        is_negligible = samples.h < least.maximum(torch.finfo(samples.t.dtype).eps / _JUMP * samples.t.abs())
        increments = []
        for tangent, peak, forcing in zip(samples.tangents, samples.peaks, forcings, strict=False):
            own_guess = Guess(guess.h, guess.growth, method.predict(tangent, guess.growth))
            own = method.attempt(linearized(jvp, forcing), tangent, own_guess, peak, self._tolerance)
            is_waived = ~own.converged & is_short
            converged = converged & (own.converged | is_waived)
            errors = errors.maximum(own.errors.masked_fill(is_waived | is_negligible, 0))
            increments.append(own.increments.masked_fill(is_waived, 0))
        accepted = converged & (errors <= 1)
        samples.tangents = tuple(
            map(partial(method.advance, accepted=accepted), samples.tangents, increments)
        )
        samples.peaks = tuple(
            map(torch.maximum, samples.peaks, (each.value.abs() for each in samples.tangents))
        )
        return trial._replace(errors=errors, converged=converged), accepted

    def _plan_next(self, trial: Trial, length: Tensor, accepted: Tensor, arrived: Tensor) -> None:
        """Gustafsson's controller: the length that would just meet the tolerance, continuing its trend."""
        samples = self._samples
        factor = trial.errors.clamp_min(_LEAST_ERROR) ** (-1 / (self._method.stages + 1))
        ideal = length * factor
        trend = torch.where(accepted, ideal / samples.ideal, 1).nan_to_num_(1.0).clamp_(*_TRENDS)
        samples.ideal = torch.where(accepted, ideal, samples.ideal)
        safety = _SAFETY - 0.05 * trial.extra_iterations  # Newton's effort grows with the step too.
        factor = (trend * factor * safety).clamp_(_MOST_SHRINKAGE, MOST_GROWTH)
        factor = torch.where(samples.setbacks > 0, factor.clamp_max(1), factor).where(trial.converged, 0.5)
        if drift := self._method.blocks.step_drift:  # A small gain is not worth new inverses.
            factor.masked_fill_((factor > 1) & (factor < 1 + drift), 1)
        # A step that was cut short to end on a time says little against the longer one that was planned.
        samples.h = (length * factor).maximum(samples.h * (arrived & (factor >= 1)))

    def _store(self, arrived: Tensor) -> None:
        samples = self._samples
        self.states[samples.target[arrived], samples.rows[arrived]] = samples.state.value.T[arrived]
        samples.target = samples.target + arrived
        samples.tries.masked_fill_(arrived, 0)
        kept = (samples.target < len(self._times)).nonzero()[:, 0]
        if len(kept) < len(arrived):
            self._samples = samples.select(kept)
            self._method.blocks.keep(kept)

    def _check(self, max_steps: int) -> None:
        samples = self._samples
        eps = torch.finfo(samples.t.dtype).eps
        has_underflowed = samples.h < 4 * eps * samples.t.abs().clamp_min_(eps * self._span)
        if not (has_underflowed | (samples.tries >= max_steps)).any():
            return
        if has_underflowed.any():
            failed = has_underflowed
            reason = (
                "The step size underflowed. The solution may blow up there or leave the equations' domain, "
                "∂g/∂z may be singular, or rtol and atol may be too tight for the dtype."
            )
        else:
            failed = samples.tries >= max_steps
            reason = (
                f"{max_steps} steps did not reach the next time. Raise max_steps or loosen rtol and atol. "
                "If the equations switch back and forth there, smooth the switch."
            )
        reached = self.states[-1].index_copy(0, samples.rows, samples.state.value.T)
        is_lost = torch.zeros_like(reached[:, 0], dtype=torch.bool).index_copy_(0, samples.rows, failed)
        self._fail(is_lost, reached, float(samples.t[failed][0]), reason)

    def _fail(self, failed: Tensor, reached: Tensor, t: float, reason: str) -> None:
        message = f"The first of them could not pass t = {t:.8g}. {reason}"
        raise_if_lost(failed.float(), 1, reached, "radau", 0, message)

    def _at(self, times: Tensor) -> Product:
        """F at these times, (stages, samples), as a function of the points, (width, stages, samples)."""
        flat = times.flatten().to(self.states.dtype)
        return lambda points: self._field(points.flatten(1).T, flat).T.to(points.dtype).view(points.shape)

    def _first_length(self, start: Tensor, slope: Tensor) -> Tensor:
        """The time in which y changes by a hundredth, as weighted by the tolerance."""
        allowed = self._tolerance.at(start.T.abs())
        size = (start.T.abs() / allowed).amax(0)
        speeds = slope.T.abs() / allowed
        speeds[self._split :] = 0
        length = (0.01 * size.clamp_min(1) / speeds.amax(0)).to(self._times)
        return length.clamp(max=1e-3 * self._span)

    def _track(self, value: Tensor, slope: Tensor, length: Tensor) -> Track:
        """As if a straight step had led to `value`."""
        taylor = value.new_zeros(value.shape[1], self._method.stages, len(value))
        taylor[: self._split, 0] = slope.T[: self._split] * (self._direction * length)
        return Track(value.T.contiguous(), taylor)
