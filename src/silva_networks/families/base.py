"""The base class of every model that solves for an equilibrium."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from .._torch.modes import is_in_backward
from ..gradients.training import Training, TrainingState
from ..solvers.config import SolverConfig, resolve_config
from ..solvers.problem import Problem
from ..solvers.result import SolverResult
from ..solvers.solve import solve

_STATE = "training_state"


class EquilibriumModule(nn.Module):
    """Holds a model's solver options, and solves the problems that the model states.

    A model has the buffer `training_state` once it has met `SolverConfig.for_training()`. Checkpoints load
    with or without it.
    """

    # Whether training can make the map diverge, so that `SolverConfig.for_training()` must penalise it.
    _is_unconstrained = False
    # What the last forward pass read. Activation checkpointing must repeat its steps, even if another
    # backward pass has changed the buffer since.
    _state_in_use: TrainingState | None = None

    def __init__(self, config: SolverConfig | None) -> None:
        super().__init__()
        self.config = resolve_config(config)
        self.register_load_state_dict_pre_hook(_match_training_state)

    def solve(self, problem: Problem, config: SolverConfig | None = None) -> SolverResult:
        """Solves `problem` with the model's options, or with `config` for this call."""
        config = config or self.config
        if config.train_tol is None or not self.training:
            return solve(problem, config)
        return solve(problem, config, self._training)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "config" and getattr(value, "train_tol", None) is not None:
            self._training_buffer()

    def _training(self) -> Training:
        buffer = self._training_buffer()

        def save(state: TrainingState) -> None:
            buffer.copy_(torch.tensor(state))

        if self._state_in_use is None or not is_in_backward():
            self._state_in_use = TrainingState.read(buffer)
        return Training(self._state_in_use, save, self._is_unconstrained)

    def _training_buffer(self) -> Tensor:
        if not hasattr(self, _STATE):
            device = next((parameter.device for parameter in self.parameters()), None)
            with torch.inference_mode(False):
                self.register_buffer(_STATE, torch.zeros(len(TrainingState()), device=device))
        return self.get_buffer(_STATE)


def _match_training_state(model: EquilibriumModule, state_dict: dict[str, Any], prefix: str, *_: Any) -> None:
    """Before loading: if only one of the model and the checkpoint has the buffer, the other gets it."""
    if prefix + _STATE in state_dict or hasattr(model, _STATE):
        state_dict.setdefault(prefix + _STATE, torch.zeros_like(model._training_buffer()))
