"""Why a solve failed, and how far one that converged can be trusted."""

from .findings import Certificate, Diagnosis, EquilibriumDiagnosis, SolveDiagnosis
from .radius import spectral_radius
from .watch import diagnose

__all__ = [
    "Certificate",
    "Diagnosis",
    "EquilibriumDiagnosis",
    "SolveDiagnosis",
    "diagnose",
    "spectral_radius",
]
