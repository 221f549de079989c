"""A recurrence xⱼ₊₁ = stepⱼ(xⱼ) as one fixed point, with all its steps evaluated together.

States are (batch, steps, ...) for the solver, and (steps, batch, ...) everywhere else.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.modules.module import register_module_forward_pre_hook

from ..._torch.modes import eagerly, is_exporting
from ..._torch.random_state import RandomState
from ...operators.stepping import couples_rows
from ...solvers.result import SolverResult, register_as_pytree

# `steps(first, inputs)` takes one step for each input, from step number `first` on.
Steps = Callable[[int, Tensor], Tensor]


@register_as_pytree
@dataclass
class SILVADiffusionOutput:
    """A sample, and the trajectory that it ends.

    Attributes:
        output: The sample, shaped like the noise.
        trajectory: (len(timesteps), batch, ...), from the noise to `output`.
        solver_result: The solve's record.
        sweep_sizes: How many steps each call of the denoiser held. Sequential sampling takes each once.

    Examples:
        >>> sampler = SILVADiffusionEquilibrium(lambda x, t: x / 2, torch.linspace(0.9, 0.1, 10), [9, 4, -1])
        >>> sampler(torch.randn(2, 4), return_result=True).trajectory.shape
        torch.Size([3, 2, 4])
    """

    output: Tensor
    trajectory: Tensor
    solver_result: SolverResult
    sweep_sizes: tuple[int, ...]


def sweep(steps: Steps, initial: Tensor, slopes: Tensor, state: Tensor) -> Tensor:
    """The map on the states x₁, x₂, …, whose one fixed point is the trajectory from x₀ = `initial`.

    Each state becomes its step's output, plus the corrections to all earlier states carried forward
    by `slopes`: one cumulative sum. Whatever the slopes, k sweeps make the first k states exact. The
    nearer they are to the steps' derivatives, the sooner the rest follow. All but the first must be
    positive.
    """
    state = state.transpose(0, 1)
    outputs = steps(0, torch.cat((initial[None], state[:-1])))
    gains = F.pad(slopes.flatten()[1:], (1, 0), value=1).cumprod(0).view_as(slopes)
    carried = gains[1:] * ((outputs[:-1] - state[:-1]) / gains[:-1]).cumsum(0)
    return torch.cat((outputs[:1], (outputs[1:] + carried).to(outputs.dtype))).transpose(0, 1)


class BatchedSteps:
    """Takes many steps in one call, unless that would change them.

    Batch statistics would mix the noise levels, and random draws would not be the sequential
    sampler's. The first step is taken alone to look for either.

    Attributes:
        independent: Whether steps may share a call. None until that is known.
        sizes: How many steps each call held.
    """

    def __init__(self, steps: Steps, model: nn.Module) -> None:
        self._steps = steps
        # An export cannot watch a call, so it goes by the model's own modules.
        self.independent = not couples_rows(model) if is_exporting() else None
        self.sizes: list[int] = []

    def __call__(self, first: int, inputs: Tensor) -> Tensor:
        outputs = [self._probe(first, inputs[:1])] if self.independent is None else []
        size = len(inputs) if self.independent else 1
        for index in range(len(outputs), len(inputs), size):
            outputs.append(self.take(first + index, inputs[index : index + size]))
        return torch.cat(outputs) if len(outputs) > 1 else outputs[0]

    def take(self, first: int, inputs: Tensor) -> Tensor:
        if not is_exporting():
            self.sizes.append(len(inputs))
        return self._steps(first, inputs)

    def _probe(self, first: int, inputs: Tensor) -> Tensor:
        thread = threading.get_ident()
        called = set()

        def note(module: nn.Module, _inputs: object) -> None:
            if threading.get_ident() == thread:
                called.add(module)

        random = RandomState(inputs.device)
        with register_module_forward_pre_hook(note), eagerly():
            output = self.take(first, inputs)
        self.independent = not (random.has_moved() or any(map(couples_rows, called)))
        return output
