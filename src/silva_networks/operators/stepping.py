"""For families that take steps or derivatives of their own, outside the solver's loop."""

from __future__ import annotations

import numpy as np
from torch import Tensor, nn

from .._torch.modes import is_exporting, is_transformed, largest
from .._torch.side_effects import Freezer
from ..solvers.problem import Map, Problem
from ..solvers.result import CONVERGED, DIVERGED, NON_FINITE, ConvergenceError, SolverResult
from ..solvers.state import Layout
from .gate import DROPOUTS

_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


def freeze(problem: Problem) -> tuple[Map, bool]:
    """A user's map with its dropout masks and buffers fixed across steps, and whether it has any."""
    if is_exporting():
        return problem.map, False
    layout = Layout(problem.start, 1)
    freezer = Freezer(problem, layout)
    layout.check_output(problem.start, freezer.first_output())
    return freezer.wrap(problem.map), freezer.has_effects


def couples_rows(model: object) -> bool:
    """Whether `model` has dropout or batch statistics, which depend on the rows evaluated together."""
    return isinstance(model, nn.Module) and any(
        (isinstance(module, _BATCH_NORMS) and (module.training or module.running_mean is None))
        or (isinstance(module, DROPOUTS) and module.training and module.p > 0)
        for module in model.modules()
    )


def refuse_transforms(what: str, remedy: str) -> None:
    if is_transformed():
        raise NotImplementedError(
            f"{what} cannot run under torch.func, forward-mode autograd or export; {remedy}."
        )


def refuse_export(reason: str) -> None:
    if is_exporting():
        raise NotImplementedError(f"This model cannot be exported: {reason} Use torch.compile instead.")


def any_of(flags: Tensor) -> bool:
    """Whether any flag is set, in any `vmap` dimension. False in an export, which cannot read values."""
    if not is_transformed():
        return bool(flags.any())
    return flags.numel() > 0 and not is_exporting() and largest(flags) > 0


def raise_if_lost(
    residuals: Tensor, limit: Tensor | float, z: Tensor, method: str, steps: int, message: str
) -> None:
    """Fails as a solve does, unless each sample's residual is under its limit."""
    if not any_of(lost := ~(residuals < limit)):
        return
    if is_transformed():  # Single samples cannot be read there.
        values = np.array([largest(residuals)])
        failed = np.array([True])
    else:
        values = np.array(residuals.tolist())
        failed = np.array(lost.tolist())
        message = f"Samples {np.flatnonzero(failed)[:8].tolist()} failed. {message}"
    codes = np.where(failed, np.where(np.isnan(values), NON_FINITE, DIVERGED), CONVERGED)
    record = [float(values.max())], [steps], codes, np.full(len(codes), steps), values
    raise ConvergenceError(message, SolverResult(method, steps, steps, *record, z=z.detach()))
