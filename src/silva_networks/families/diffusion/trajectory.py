"""A recurrence xⱼ₊₁ = stepⱼ(xⱼ) as one fixed point, with all its steps evaluated together."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook

from ..._torch.modes import is_transformed
from ..._torch.side_effects import Freezer, RandomState
from ...operators.linear import at_least_float32
from ...operators.stepping import couples_rows
from ...operators.stock import is_plain_arithmetic, leaves_steps_free
from ...solvers.config import SolverConfig
from ...solvers.problem import Problem
from ...solvers.result import SolverResult
from ...solvers.solve import solve
from ...solvers.state import Layout
from ...solvers.stopping import StoppingCriteria

_SETTLED = 0.25  # A step is dropped while its input has moved by less than this much of the tolerance.
_FEW_STEPS, _TINY_STATE = 24, 256

Steps = Callable[[int, Tensor], Tensor]


def solve_recurrence(
    steps: Steps, initial: Tensor, slopes: Tensor, guess: Tensor | None, config: SolverConfig
) -> tuple[SolverResult, tuple[int, ...]]:
    """The states after `initial`, as (batch, steps, ...), and how many steps each call of `steps` took.

    `guess` is a trajectory that begins with `initial`. The other arguments are `Sweep`'s.
    """
    count, states = len(slopes), None
    if guess is None and _suits_substitution(initial, count, config):
        states = _substitute(steps, initial, count)
    start = initial.expand(count, *initial.shape) if guess is None else guess[1:].to(initial)
    sweep = Sweep(steps, initial, slopes, config)
    # Plain sweeps end the triangular system in at most `count` steps; mixing them would not.
    if config.solver == "auto" and not config.follows_steps:
        config = replace(config, solver="picard")
    if config.backward_solver == "auto":  # The fewest passes through the steps.
        config = replace(config, backward_solver="gmres")
    if states is not None:
        with torch.no_grad():  # One sweep confirms the states, whose own gradient is the implicit one.
            result = solve(Problem(sweep, states, batch_dims=1, cost="moderate"), config)
        if result.iterations == 0:
            result.z = states
            return result, (1,) * count + tuple(sweep.evaluated)
        start = result.z.transpose(0, 1)
    result = solve(Problem(sweep, start.transpose(0, 1), batch_dims=1, cost="moderate"), config)
    return result, tuple(sweep.evaluated)


def _suits_substitution(initial: Tensor, count: int, config: SolverConfig) -> bool:
    """Sweeps do several times the arithmetic, which a CPU repays only on many steps of tiny states."""
    exact = config.backward_mode == "implicit" and config.backward_solver == "auto"
    free = leaves_steps_free(config) and exact and config.backward_max_iter is None
    on_cpu = is_plain_arithmetic(initial) and initial.is_cpu
    return free and on_cpu and (count <= _FEW_STEPS or initial.numel() >= _TINY_STATE)


def _substitute(steps: Steps, initial: Tensor, count: int) -> Tensor | None:
    """The steps one after another, unless they have side effects, which must happen once a solve."""
    first = Freezer(Problem(partial(steps, 0), initial[None]), Layout(initial, 0))
    if first.interferes or any(map(couples_rows, first.modules)):
        first.undo()
        return None
    states = [first.first_output()]
    for step in range(1, count):
        states.append(steps(step, states[-1]))
    return torch.cat(states).to(initial.dtype).transpose(0, 1)


class Sweep:
    """The map on (batch, steps, ...) states x₁, x₂, …, for one solve.

    Each state becomes its step's output, plus the corrections to all earlier states carried forward
    by `slopes`: one cumulative sum. Whatever the slopes, k sweeps make the first k states exact; the
    nearer they are to the steps' derivatives, the sooner the rest follow.

    Args:
        steps: `steps(first, inputs)` takes one step an input, from number `first` on, steps leading.
        initial: x₀.
        slopes: Positive, and shaped to scale (steps, batch, ...) tensors.

    Attributes:
        evaluated: How many steps each call of `steps` took.
    """

    def __init__(
        self,
        steps: Steps,
        initial: Tensor,
        slopes: Tensor,
        config: SolverConfig,
    ) -> None:
        self._steps, self._initial, self._slopes = steps, initial, slopes
        # Settled steps are left out, unless a step's output depends on which are evaluated with it.
        self._drop = config.backward_mode != "reversible"
        self._gains = at_least_float32(slopes).cumprod(0)
        self._relative = config.stop_mode == "relative"
        goal = StoppingCriteria(config.tol, self._relative, None, torch.finfo(initial.dtype).eps)
        self._limit = _SETTLED * goal.tolerance
        self._last: tuple[Tensor, Tensor] | None = None
        self.evaluated: list[int] = []

    def __call__(self, state: Tensor) -> Tensor:
        state = state.transpose(0, 1)
        outputs = self._outputs(torch.cat((self._initial[None], state[:-1])))
        carried = self._gains[1:] * ((outputs[:-1] - state[:-1]) / self._gains[:-1]).cumsum(0)
        return torch.cat((outputs[:1], (outputs[1:] + carried).to(outputs.dtype))).transpose(0, 1)

    def _outputs(self, inputs: Tensor) -> Tensor:
        if is_transformed():  # No step can be dropped for its value there.
            return self._steps(0, inputs)
        if self._last is None or not self._drop or torch.is_grad_enabled():
            random = RandomState(inputs.device)
            called: list[nn.Module] = []
            with register_module_forward_pre_hook(lambda module, _: called.append(module)):
                outputs = self._evaluate(0, inputs)
            self._drop = self._drop and not random.has_moved() and not any(map(couples_rows, set(called)))
            self._last = inputs.detach().clone(), outputs.detach().clone()
            return outputs
        seen, known = self._last
        first = self._settled(inputs, seen)
        if first < len(inputs):
            seen[first:] = inputs[first:]
            known[first:] = self._evaluate(first, inputs[first:])
        return torch.addcmul(known, self._slopes, inputs - seen)

    def _evaluate(self, first: int, inputs: Tensor) -> Tensor:
        self.evaluated.append(len(inputs))
        return self._steps(first, inputs)

    def _settled(self, inputs: Tensor, seen: Tensor) -> int:
        """How many leading steps have, in every sample, the input that they were last given."""
        moved = (inputs - seen).flatten(2).norm(dim=2)
        scale = inputs.flatten(2).norm(dim=2) if self._relative else len(inputs) ** -0.5
        return int((moved <= self._limit * scale).all(1).cumprod(0).sum())
