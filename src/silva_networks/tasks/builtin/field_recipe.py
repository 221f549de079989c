"""The model, loss and optimiser for fields on a grid, shared by `darcy` and a user's `fields`."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F

from ...gradients.losses import jacobian_regularization
from ...solvers.config import SolverConfig
from ..catalog import Request
from ..run.constructor import build_family
from ..run.experiment import Objective, Recipe

_PENALISED_SAMPLES = 4  # Of each batch.


def build_field_model(request: Request, **sizes: Any) -> tuple[nn.Module, dict[str, Any]]:
    """A Fourier equilibrium and its constructor. `sizes` are its input and output channels, and its modes."""
    return build_family(
        request,
        **sizes,
        state_channels=24,
        block_depth=2,
        state_scale=0.5,
        activation=F.gelu,
        injection="inside",
        coordinates=True,
        padding=0.125,
        decoder_width=48,
        config=SolverConfig(tol=1e-3, backward_tol=1e-2),
    )


def field_recipe(epochs: int) -> Recipe:
    """The optimiser's settings for `build_field_model`'s model."""
    return Recipe(epochs, learning_rate=1e-2, weight_decay=0.05)


class FieldObjective(Objective):
    """The mean of `sample_losses`, plus a penalty on the block's Jacobian that keeps it contracting.

    A batch is (inputs, truth). The trained model is `equilibrium` or a wrapper that takes `return_result`.
    """

    headline = "relative_l2"
    higher_is_better = False

    def __init__(self, equilibrium: Any) -> None:
        self.equilibrium = equilibrium
        self.jacobian_weight = 0.5

    def sample_losses(self, predicted: Tensor, truth: Tensor) -> Tensor:
        """One loss for each sample, from fields shaped (samples, channels, *grid)."""
        raise NotImplementedError

    def loss(self, model: nn.Module, batch: Any) -> Tensor:
        inputs, truth = batch
        result = model(inputs, return_result=True)
        state = result.state[:_PENALISED_SAMPLES].detach()
        forcing = self.equilibrium.lift(inputs[:_PENALISED_SAMPLES])
        penalty = jacobian_regularization(self.equilibrium.block, state, args=(forcing,))
        return self.sample_losses(result.output, truth).mean() + self.jacobian_weight * penalty
