"""A user's own rule for when a sample is finished, in place of the convergence test."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from .._torch.modes import is_transformed
from .config import SolverConfig
from .result import MAX_ITER
from .state import Indices, Layout, Mask, State

_DEFAULT_BUDGET = 1000  # Nothing says that a rule ever fires.
HALTING_REMEDIES = {
    MAX_ITER: "halt had not stopped every sample; raise max_iter, or add a last step to the rule"
}


@dataclass(frozen=True)
class SolverStep:
    """What a `halt` rule is shown after each step. The rule returns a boolean for each sample in `z`.

    Attributes:
        z: The state after the step, which is the answer of a sample that halts now. With `batch_dims=1`
            it holds only the samples that are still running.
        previous: Their state before the step.
        count: Steps so far, from 1.
        index: Which samples these are: for a tensor with a row for each sample of the whole batch,
            `data[step.index]` lines up with `z`. Unless `batch_dims=1`, it is `slice(None)`.

    Examples:
        >>> depths = torch.tensor([3, 1, 2])
        >>> def halt(step):
        ...     return step.count >= depths[step.index]
        >>> result = solve_equilibrium(lambda z: z + 1, torch.zeros(3), batch_dims=1, halt=halt)
        >>> result.z, result.status
        (tensor([3., 1., 2.]), ('halted', 'halted', 'halted'))
    """

    z: State
    previous: State
    count: int
    index: Tensor | slice


HaltingRule = Callable[[SolverStep], Tensor | bool]


def halting_config(config: SolverConfig, is_training: bool) -> SolverConfig:
    """`config` as a solve with a halting rule reads it. A halted state is no fixed point, so its exact
    gradient is that of the steps, and not the implicit one."""
    if is_transformed() or torch.compiler.is_exporting():
        raise NotImplementedError(
            "A solve with halt cannot run under torch.func, forward-mode autograd or torch.export. "
            "Use torch.autograd.grad, or leave out halt."
        )
    if is_training and config.train_tol is not None:
        raise ValueError(
            "In training, SolverConfig.for_training() chooses the steps itself, and so does halt. Pass halt "
            "only in eval(), or use SolverConfig(...)."
        )
    if config.solver not in ("auto", "picard"):
        raise ValueError(
            f"halt judges plain steps, so solver must be 'auto' or 'picard'; got {config.solver!r}."
        )
    if config.backward_mode not in ("implicit", "unrolled", "phantom", "jfb"):
        raise ValueError(
            f"backward_mode={config.backward_mode!r} cannot differentiate a halted state. Leave it out for "
            "the exact gradient of the steps, or use 'phantom' for a truncated one."
        )
    if config.max_iter == 0:
        raise ValueError("halt judges a step, so max_iter must be at least 1; got 0.")
    mode = "unrolled" if config.backward_mode == "implicit" else config.backward_mode
    budget = config.max_iter or _DEFAULT_BUDGET
    return replace(config, solver="picard", max_iter=budget, backward_mode=mode, train_tol=None)


def shows_running_rows(layout: Layout) -> bool:
    """Whether the state keeps its form without its halted rows. If not, a rule is shown all of it."""
    return layout.batch_dims == 1 and layout.sample_index is None


@torch.no_grad()
def ask(rule: HaltingRule, layout: Layout, z: Tensor, previous: Tensor, count: int, rows: Indices) -> Mask:
    """Which of the running `rows` the rule halts, given the packed states that it is to be shown."""
    index = torch.as_tensor(rows, device=z.device).clone() if shows_running_rows(layout) else slice(None)
    step = SolverStep(layout.unpack(z.detach()), layout.unpack(previous.detach()), count, index)
    shape = tuple(layout.parts(step.z)[0].shape[: layout.batch_dims])
    if layout.sample_index is not None:
        shape = (int(layout.sample_index.max()) + 1,)
    halted = np.broadcast_to(_checked(rule(step), shape), shape).ravel()
    if layout.sample_index is not None:
        halted = halted[layout.sample_index.cpu().numpy()]
    return halted if shows_running_rows(layout) else halted[rows]


def _checked(answer: object, shape: tuple[int, ...]) -> Mask:
    if isinstance(answer, bool | np.bool_):
        return np.array(answer)
    if not isinstance(answer, Tensor) or answer.dtype != torch.bool:
        got = answer.dtype if isinstance(answer, Tensor) else type(answer).__name__
        raise TypeError(f"halt must return a boolean tensor or a bool; got {got}. Compare with a threshold.")
    if answer.shape not in (shape, ()):
        raise ValueError(
            f"halt must return one boolean for each sample in step.z, shaped {shape}; got "
            f"{tuple(answer.shape)}. batch_dims says which axes hold the samples, and data[step.index] "
            "picks those that are still running."
        )
    return answer.cpu().numpy()
