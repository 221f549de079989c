"""The structured families under one module path. Each is defined elsewhere and exported at the top."""

from .families.delta.cache import SILVADeltaOperator, SILVADeltaOperatorStats
from .families.delta.model import SILVADeltaEquilibrium, SILVADeltaEquilibriumOutput
from .families.infinite_graph.fast import SILVAGraphSpectrum
from .families.infinite_graph.model import SILVAEfficientGraphOutput, SILVAEfficientInfiniteGraphEquilibrium
from .families.monotone.layers import SILVAMonotoneConvOperator, SILVAMonotoneDenseOperator
from .families.monotone.model import (
    SILVAMonotoneOperatorEquilibrium,
    SILVAMonotoneOperatorOutput,
)
from .families.multiscale_graph import SILVAMultiscaleGraphImplicitNetwork, SILVAMultiscaleGraphOutput
from .families.non_euclidean.layers import SILVANonEuclideanDenseOperator
from .families.non_euclidean.model import (
    SILVANonEuclideanEquilibrium,
    SILVANonEuclideanOutput,
)
from .families.positive_concave.layers import SILVAPositiveConcaveTransition
from .families.positive_concave.model import (
    SILVAPositiveConcaveEquilibrium,
    SILVAPositiveConcaveOutput,
)
from .operators.propagation import silva_normalized_gram

__all__ = [
    "SILVADeltaEquilibrium",
    "SILVADeltaEquilibriumOutput",
    "SILVADeltaOperator",
    "SILVADeltaOperatorStats",
    "SILVAEfficientGraphOutput",
    "SILVAEfficientInfiniteGraphEquilibrium",
    "SILVAGraphSpectrum",
    "SILVAMonotoneConvOperator",
    "SILVAMonotoneDenseOperator",
    "SILVAMonotoneOperatorEquilibrium",
    "SILVAMonotoneOperatorOutput",
    "SILVAMultiscaleGraphImplicitNetwork",
    "SILVAMultiscaleGraphOutput",
    "SILVANonEuclideanDenseOperator",
    "SILVANonEuclideanEquilibrium",
    "SILVANonEuclideanOutput",
    "SILVAPositiveConcaveEquilibrium",
    "SILVAPositiveConcaveOutput",
    "SILVAPositiveConcaveTransition",
    "silva_normalized_gram",
]
