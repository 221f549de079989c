"""What only a family's own result tells: its certificate, or the end of a path that is no solve."""

from __future__ import annotations

import math
import operator
from typing import Any

import torch
from torch import nn

from .findings import Certificate, EquilibriumDiagnosis, SolveDiagnosis

_COMPARISONS = {">": operator.gt, ">=": operator.ge, "<": operator.lt}
# By class name, so that no family need be imported. One of the fields must pass the comparison.
_CERTIFICATES = {
    "SILVAMonotoneOperatorEquilibrium": (("monotonicity_certificate",), ">", 0),
    "SILVAMonotoneGraphEquilibrium": (("monotonicity_certificate", "weighted_certificate"), ">", 0),
    "SILVAPositiveConcaveEquilibrium": (("minimum_weight",), ">=", 0),
    "SILVANonEuclideanEquilibrium": (("one_sided_lipschitz",), "<", 1),
    "SILVAImplicitGraphNetwork": (("contraction_certificate",), ">", 0),
    "SILVAEfficientInfiniteGraphEquilibrium": (("denominator_margin",), ">", 0),
    "SILVAMultiscaleGraphImplicitNetwork": (("margins",), ">", 0),
}
_DESCENT = "SILVADistributionalDEQ"
_FLOW = "SILVAHomotopyEquilibrium"


def _family(module: nn.Module) -> str:
    """The class whose `forward` the module runs. A subclass's own may take and give anything."""
    return next(kind.__name__ for kind in type(module).__mro__ if "forward" in vars(kind))


def has_own_findings(module: nn.Module) -> bool:
    return _family(module) in (*_CERTIFICATES, _DESCENT, _FLOW)


def is_certified(module: nn.Module) -> bool:
    return _family(module) in _CERTIFICATES


def certificate(module: nn.Module, result: Any) -> Certificate | None:
    """None if a replaced part offers none."""
    names, comparison, bound = _CERTIFICATES[_family(module)]
    failed = None
    for name in names:
        given = getattr(result, name, None)
        if given is None or math.isnan(value := float(torch.as_tensor(given).min())):
            continue
        found = Certificate(name, value, f"{comparison} {bound}", _COMPARISONS[comparison](value, bound))
        if found.holds:
            return found
        failed = failed or found
    return failed


def path_diagnosis(name: str, module: Any, result: Any) -> EquilibriumDiagnosis:
    """For the models that take steps of their own. Stopping short is part of them, and no failure."""
    return (
        _descent_diagnosis(name, module, result)
        if _family(module) == _DESCENT
        else _flow_diagnosis(name, result)
    )


def _descent_diagnosis(name: str, module: Any, result: Any) -> EquilibriumDiagnosis:
    last = result.sample_discrepancies.cpu().double()
    forward = SolveDiagnosis(
        verdicts=tuple("converged" if value <= module.tol else "fixed steps" for value in last.tolist()),
        ok=True,
        solver="particle descent",
        tolerance=module.tol,
        iterations=torch.full((len(last),), result.iterations, device="cpu"),
        residuals=last,
        curve=dict(enumerate(result.discrepancies)),
    )
    note = (
        "The residual is the squared discrepancy between the particles and the transition's output, as "
        "measures; its curve is the batch's mean. max_iter is part of this model, and the particles are no "
        "fixed point of the transition, so no Jacobian bounds their error."
    )
    return EquilibriumDiagnosis(name, forward, note=note)


def _flow_diagnosis(name: str, result: Any) -> EquilibriumDiagnosis:
    forward = SolveDiagnosis(
        verdicts=("fixed steps",),
        ok=True,
        solver=result.integrator,
        tolerance=None,
        iterations=torch.tensor([result.steps], device="cpu"),
        residuals=torch.tensor([result.terminal_residual], device="cpu"),
        curve={**dict(enumerate(result.velocity_norms)), result.steps: result.terminal_residual},
    )
    note = (
        f"The flow is integrated to t = {result.horizon:g} and differentiated along the way; no fixed "
        "point is solved for. The residual is the fastest sample's speed, which is 0 at an equilibrium."
    )
    return EquilibriumDiagnosis(name, forward, note=note)
