"""For families that take steps or derivatives of their own, outside the solver's loop."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor, nn

from .._torch.modes import is_transformed, largest
from .._torch.side_effects import Freezer
from ..solvers.problem import Map, Problem
from ..solvers.result import CONVERGED, DIVERGED, NON_FINITE, ConvergenceError, SolverResult
from ..solvers.state import Layout


def freeze(problem: Problem) -> tuple[Map, bool]:
    """A user's map as one function over all the steps, as in a solve, and whether it has side effects."""
    if torch.compiler.is_exporting():
        return problem.map, False
    layout = Layout(problem.start, 1)
    freezer = Freezer(problem, layout)
    layout.check_output(problem.start, freezer.first_output())
    return freezer.wrap(problem.map), freezer.has_effects


def couples_rows(model: object) -> bool:
    """Dropout masks and batch statistics depend on which rows are evaluated together."""
    return isinstance(model, nn.Module) and any(
        isinstance(module, nn.modules.batchnorm._BatchNorm)
        or (isinstance(module, nn.modules.dropout._DropoutNd) and module.p > 0)
        for module in model.modules()
        if module.training
    )


def refuse_export(reason: str) -> None:
    if torch.compiler.is_exporting():
        raise NotImplementedError(f"This model cannot be exported: {reason} Use torch.compile instead.")


def any_of(flags: Tensor) -> bool:
    """Whether any is set, in any lane of a `vmap`. An export cannot look, and takes it that none is."""
    if not is_transformed():
        return bool(flags.any())
    return flags.numel() > 0 and not torch.compiler.is_exporting() and largest(flags) > 0


def raise_if_lost(
    residuals: Tensor, limit: Tensor | float, z: Tensor, method: str, steps: int, message: str
) -> None:
    """Fails as a solve does, unless each sample's residual is under its limit."""
    if not any_of(lost := ~(residuals < limit)):
        return
    if is_transformed():  # Samples cannot be read apart there.
        values, failed = np.array([largest(residuals)]), np.array([True])
    else:
        values, failed = np.array(residuals.tolist()), np.array(lost.tolist())
        message = f"Samples {np.flatnonzero(failed)[:8].tolist()} failed. {message}"
    codes = np.where(failed, np.where(np.isnan(values), NON_FINITE, DIVERGED), CONVERGED)
    record = [float(values.max())], [steps], codes, np.full(len(codes), steps), values
    raise ConvergenceError(message, SolverResult(method, steps, steps, *record, z=z.detach()))
