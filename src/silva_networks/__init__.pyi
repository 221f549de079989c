from .adversarial import SILVAAdversarialResidualLoss as SILVAAdversarialResidualLoss
from .adversarial import SILVAResidualDiscriminator as SILVAResidualDiscriminator
from .adversarial import silva_adversarial_residual_loss as silva_adversarial_residual_loss
from .datasets.dynamics import SILVAAffineHomotopyBatch as SILVAAffineHomotopyBatch
from .datasets.dynamics import make_affine_homotopy_dataset as make_affine_homotopy_dataset
from .datasets.dynamics import make_linear_dae_dataset as make_linear_dae_dataset
from .datasets.dynamics import make_linear_ivp_dataset as make_linear_ivp_dataset
from .datasets.fields import SILVADarcyBatch as SILVADarcyBatch
from .datasets.fields import SILVANavierStokesBatch as SILVANavierStokesBatch
from .datasets.fields import SILVAPeriodicEllipticBatch as SILVAPeriodicEllipticBatch
from .datasets.fields import make_darcy_dataset as make_darcy_dataset
from .datasets.fields import make_navier_stokes_dataset as make_navier_stokes_dataset
from .datasets.fields import make_periodic_elliptic_dataset as make_periodic_elliptic_dataset
from .datasets.measures import SILVAVariableMeasureBatch as SILVAVariableMeasureBatch
from .datasets.measures import make_variable_measure_dataset as make_variable_measure_dataset
from .datasets.monotone import SILVAMonotoneOperatorBatch as SILVAMonotoneOperatorBatch
from .datasets.monotone import make_monotone_operator_dataset as make_monotone_operator_dataset
from .datasets.poisson import SILVAPoissonInverseBatch as SILVAPoissonInverseBatch
from .datasets.poisson import make_poisson_inverse_dataset as make_poisson_inverse_dataset
from .datasets.propagation import SILVAEfficientGraphBatch as SILVAEfficientGraphBatch
from .datasets.propagation import SILVAMultiscaleGraphBatch as SILVAMultiscaleGraphBatch
from .datasets.propagation import make_eignn_chain_dataset as make_eignn_chain_dataset
from .datasets.propagation import make_mgnni_multiscale_dataset as make_mgnni_multiscale_dataset
from .datasets.structured import SILVADeltaConvergenceBatch as SILVADeltaConvergenceBatch
from .datasets.structured import SILVANonEuclideanBatch as SILVANonEuclideanBatch
from .datasets.structured import SILVAPositiveConcaveBatch as SILVAPositiveConcaveBatch
from .datasets.structured import make_delta_heterogeneous_dataset as make_delta_heterogeneous_dataset
from .datasets.structured import (
    make_non_euclidean_robustness_dataset as make_non_euclidean_robustness_dataset,
)
from .datasets.structured import make_positive_concave_dataset as make_positive_concave_dataset
from .datasets.teacher import SILVATeacherImageBatch as SILVATeacherImageBatch
from .datasets.teacher import make_teacher_image_pairs as make_teacher_image_pairs
from .datasets.transport import SILVAGraphTransportBatch as SILVAGraphTransportBatch
from .datasets.transport import SILVAMonotoneChainBatch as SILVAMonotoneChainBatch
from .datasets.transport import make_graph_transport_dataset as make_graph_transport_dataset
from .datasets.transport import make_monotone_chain_dataset as make_monotone_chain_dataset
from .diagnostics import Diagnosis as Diagnosis
from .diagnostics import diagnose as diagnose
from .diagnostics import spectral_radius as spectral_radius
from .families.dae.model import SILVADAEOutput as SILVADAEOutput
from .families.dae.model import SILVAImplicitDAEStep as SILVAImplicitDAEStep
from .families.delta.cache import SILVADeltaOperator as SILVADeltaOperator
from .families.delta.cache import SILVADeltaOperatorStats as SILVADeltaOperatorStats
from .families.delta.model import SILVADeltaEquilibrium as SILVADeltaEquilibrium
from .families.delta.model import SILVADeltaEquilibriumOutput as SILVADeltaEquilibriumOutput
from .families.deq import DEQLayer as DEQLayer
from .families.diffusion.inversion import SILVADiffusionInversion as SILVADiffusionInversion
from .families.diffusion.model import SILVADiffusionEquilibrium as SILVADiffusionEquilibrium
from .families.diffusion.restoration import SILVADeblurring as SILVADeblurring
from .families.diffusion.restoration import SILVADegradation as SILVADegradation
from .families.diffusion.restoration import SILVAInpainting as SILVAInpainting
from .families.diffusion.restoration import SILVASuperResolution as SILVASuperResolution
from .families.diffusion.trajectory import SILVADiffusionOutput as SILVADiffusionOutput
from .families.distributional.layers import SILVADistributionalTransition as SILVADistributionalTransition
from .families.distributional.measures import distributional_discrepancy as distributional_discrepancy
from .families.distributional.model import SILVADistributionalDEQ as SILVADistributionalDEQ
from .families.distributional.model import SILVADistributionalResult as SILVADistributionalResult
from .families.distributional.model import silva_distributional_deq as silva_distributional_deq
from .families.fourier.model import SILVAFNODEQ as SILVAFNODEQ
from .families.fourier.model import SILVAFNODEQBlock as SILVAFNODEQBlock
from .families.fourier.model import SILVAOperatorOutput as SILVAOperatorOutput
from .families.fourier.model import silva_fno_deq as silva_fno_deq
from .families.homotopy.model import SILVAHomotopyEquilibrium as SILVAHomotopyEquilibrium
from .families.homotopy.model import SILVAHomotopyOutput as SILVAHomotopyOutput
from .families.image import SILVAImageLayer as SILVAImageLayer
from .families.implicit_graph import SILVAGraphEquilibriumOutput as SILVAGraphEquilibriumOutput
from .families.implicit_graph import SILVAImplicitGraphNetwork as SILVAImplicitGraphNetwork
from .families.infinite_graph.fast import SILVAGraphSpectrum as SILVAGraphSpectrum
from .families.infinite_graph.model import SILVAEfficientGraphOutput as SILVAEfficientGraphOutput
from .families.infinite_graph.model import (
    SILVAEfficientInfiniteGraphEquilibrium as SILVAEfficientInfiniteGraphEquilibrium,
)
from .families.monotone.layers import SILVAMonotoneConvOperator as SILVAMonotoneConvOperator
from .families.monotone.layers import SILVAMonotoneDenseOperator as SILVAMonotoneDenseOperator
from .families.monotone.model import SILVAMonotoneOperatorEquilibrium as SILVAMonotoneOperatorEquilibrium
from .families.monotone.model import SILVAMonotoneOperatorOutput as SILVAMonotoneOperatorOutput
from .families.monotone_graph.layers import SILVAMonotoneGraphTransition as SILVAMonotoneGraphTransition
from .families.monotone_graph.layers import normalized_laplacian_field as normalized_laplacian_field
from .families.monotone_graph.model import SILVAMonotoneGraphEquilibrium as SILVAMonotoneGraphEquilibrium
from .families.monotone_graph.model import SILVAMonotoneGraphOutput as SILVAMonotoneGraphOutput
from .families.multiscale.model import SILVAMultiscaleDEQ as SILVAMultiscaleDEQ
from .families.multiscale.model import SILVAMultiscaleOutput as SILVAMultiscaleOutput
from .families.multiscale_graph import (
    SILVAMultiscaleGraphImplicitNetwork as SILVAMultiscaleGraphImplicitNetwork,
)
from .families.multiscale_graph import SILVAMultiscaleGraphOutput as SILVAMultiscaleGraphOutput
from .families.non_euclidean.layers import SILVANonEuclideanDenseOperator as SILVANonEuclideanDenseOperator
from .families.non_euclidean.model import SILVANonEuclideanEquilibrium as SILVANonEuclideanEquilibrium
from .families.non_euclidean.model import SILVANonEuclideanOutput as SILVANonEuclideanOutput
from .families.physics_graph import SILVAGraphConvectionDiffusion as SILVAGraphConvectionDiffusion
from .families.physics_graph import SILVAPhysicsGraphOutput as SILVAPhysicsGraphOutput
from .families.physics_graph import SILVAPhysicsGuidedGraphDEQ as SILVAPhysicsGuidedGraphDEQ
from .families.physics_graph import graph_convection_diffusion as graph_convection_diffusion
from .families.physics_informed import SILVAPhysicsInformedEquilibrium as SILVAPhysicsInformedEquilibrium
from .families.physics_informed import SILVAPhysicsInformedOutput as SILVAPhysicsInformedOutput
from .families.physics_informed import SILVAPhysicsLoss as SILVAPhysicsLoss
from .families.poisson.model import SILVABurgMirrorTransition as SILVABurgMirrorTransition
from .families.poisson.model import SILVAPoissonMirrorEquilibrium as SILVAPoissonMirrorEquilibrium
from .families.poisson.model import SILVAPoissonMirrorOutput as SILVAPoissonMirrorOutput
from .families.positive_concave.layers import SILVAPositiveConcaveTransition as SILVAPositiveConcaveTransition
from .families.positive_concave.model import (
    SILVAPositiveConcaveEquilibrium as SILVAPositiveConcaveEquilibrium,
)
from .families.positive_concave.model import SILVAPositiveConcaveOutput as SILVAPositiveConcaveOutput
from .families.registry import available_silva_families as available_silva_families
from .families.registry import build_scaled_silva as build_scaled_silva
from .families.registry import silva_equilibrium_model as silva_equilibrium_model
from .families.sequence.model import SILVASequenceDEQ as SILVASequenceDEQ
from .families.sequence.model import SILVASequenceOutput as SILVASequenceOutput
from .families.silva.model import SILVALayer as SILVALayer
from .families.transformer.layers import SILVAEquilibriumTransformerBlock as SILVAEquilibriumTransformerBlock
from .families.transformer.layers import SILVAInjectedSelfAttention as SILVAInjectedSelfAttention
from .families.transformer.model import SILVAGenerativeEquilibriumOutput as SILVAGenerativeEquilibriumOutput
from .families.transformer.model import (
    SILVAGenerativeEquilibriumTransformer as SILVAGenerativeEquilibriumTransformer,
)
from .families.transformer.model import silva_distillation_loss as silva_distillation_loss
from .gradients.losses import fixed_point_correction as fixed_point_correction
from .gradients.losses import jacobian_regularization as jacobian_regularization
from .operators.graph import SILVAGraph as SILVAGraph
from .operators.imaging import periodic_blur as periodic_blur
from .operators.imaging import poisson_kl as poisson_kl
from .operators.propagation import silva_normalized_gram as silva_normalized_gram
from .solvers.config import SolverConfig as SolverConfig
from .solvers.halting import SolverStep as SolverStep
from .solvers.minima import minimize as minimize
from .solvers.pool import StatePool as StatePool
from .solvers.programs import QPResult as QPResult
from .solvers.programs import solve_qp as solve_qp
from .solvers.recorder import SolveRecorder as SolveRecorder
from .solvers.result import ConvergenceError as ConvergenceError
from .solvers.result import ConvergenceWarning as ConvergenceWarning
from .solvers.result import SolverResult as SolverResult
from .solvers.roots import solve_root as solve_root
from .solvers.solve import solve_equilibrium as solve_equilibrium
from .solvers.warm_start import WarmStart as WarmStart
from .tasks.catalog import TaskError as TaskError
from .tasks.user.prediction import Run as Run
from .tasks.user.prediction import load_run as load_run

__version__: str
