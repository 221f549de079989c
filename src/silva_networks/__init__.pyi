from .datasets.monotone import SILVAMonotoneOperatorBatch as SILVAMonotoneOperatorBatch
from .datasets.monotone import make_monotone_operator_dataset as make_monotone_operator_dataset
from .families.deq import DEQLayer as DEQLayer
from .families.monotone import SILVAMonotoneDenseOperator as SILVAMonotoneDenseOperator
from .families.monotone import SILVAMonotoneOperatorEquilibrium as SILVAMonotoneOperatorEquilibrium
from .families.monotone import SILVAMonotoneOperatorOutput as SILVAMonotoneOperatorOutput
from .families.registry import available_silva_families as available_silva_families
from .families.registry import build_scaled_silva as build_scaled_silva
from .families.registry import silva_equilibrium_model as silva_equilibrium_model
from .families.silva import SILVALayer as SILVALayer
from .solvers.config import SolverConfig as SolverConfig
from .solvers.losses import fixed_point_correction as fixed_point_correction
from .solvers.losses import jacobian_regularization as jacobian_regularization
from .solvers.recorder import SolveRecorder as SolveRecorder
from .solvers.result import ConvergenceError as ConvergenceError
from .solvers.result import ConvergenceWarning as ConvergenceWarning
from .solvers.result import SolverResult as SolverResult
from .solvers.solve import solve_equilibrium as solve_equilibrium

__version__: str
