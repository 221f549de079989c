"""The one table of families."""

from __future__ import annotations

import difflib
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # Listing the families must not load torch.
    from torch import nn


@dataclass(frozen=True)
class Family:
    """One row of the table.

    Attributes:
        location: `module:Class` in this package.
        guarantee: Why a solution exists for any weights; empty if nothing promises one.
        scaled: Given the caller's keywords, those of the family's memory-aware path.
    """

    key: str
    location: str
    equation: str
    guarantee: str = ""
    aliases: tuple[str, ...] = ()
    scaled: Callable[[Mapping[str, Any]], dict[str, Any]] = field(default=lambda _: {}, repr=False)

    def load(self) -> type[nn.Module]:
        module, name = self.location.split(":")
        return getattr(import_module(f".{module}", __package__), name)


FAMILIES = (
    Family("silva_layer", "silva.model:SILVALayer", "z = σ(S(x) + H(z) + L(z) + G(z))"),
    Family("silva_image_layer", "image:SILVAImageLayer", "z = tanh(S(x) + L(z) + G(mean z)), on pixels"),
    Family(
        "silva_monotone_operator_equilibrium",
        "monotone.model:SILVAMonotoneOperatorEquilibrium",
        "z = prox(Wz + Ux + b)",
        guarantee="I − W is strongly monotone",
        aliases=("mondeq", "monotone_operator_deq"),
    ),
    Family(
        "silva_positive_concave_equilibrium",
        "positive_concave.model:SILVAPositiveConcaveEquilibrium",
        "z = σ(W₊z + x₊)",
        guarantee="the map is positive and concave",
        aliases=("pcdeq", "positive_concave_deq"),
    ),
    Family(
        "silva_non_euclidean_equilibrium",
        "non_euclidean.model:SILVANonEuclideanEquilibrium",
        "z = σ(Wz + Ux + b)",
        guarantee="W's weighted ℓ∞ measure is under 1",
        aliases=("nemon", "non_euclidean_deq"),
    ),
    Family(
        "silva_delta_equilibrium",
        "delta.model:SILVADeltaEquilibrium",
        "z = σ(Wz + Ux), with Wz updated from changes",
        aliases=("deltadeq", "delta_deq"),
    ),
    Family(
        "implicit_graph",
        "implicit_graph:SILVAImplicitGraphNetwork",
        "Z = σ(PZWᵀ + B(X))",
        guarantee="W is rescaled to fit the graph",
        aliases=("ignn",),
    ),
    Family(
        "silva_monotone_graph_equilibrium",
        "monotone_graph.model:SILVAMonotoneGraphEquilibrium",
        "Z = σ(GZWᵀ + B(X))",
        guarantee="I − G⊗W is strongly monotone in a node-weighted norm, or the graph is refused",
        aliases=("mignn", "monotone_ignn", "monotone_graph_deq"),
        scaled=lambda given: {"operator_rank": min(64, given.get("state_dim", 64))},
    ),
    Family(
        "silva_efficient_infinite_graph",
        "infinite_graph.model:SILVAEfficientInfiniteGraphEquilibrium",
        "Z = γSᵀZ g(F) + X",
        guarantee="a positive spectral margin, or the graph is refused",
        aliases=("eignn", "efficient_infinite_graph"),
    ),
    Family(
        "silva_multiscale_graph_implicit",
        "multiscale_graph:SILVAMultiscaleGraphImplicitNetwork",
        "Zₘ = γ(Sᵀ)ᵐZₘ g(Fₘ) + X, fused over m",
        guarantee="a positive spectral margin, or the graph is refused",
        aliases=("mgnni", "multiscale_implicit_graph"),
    ),
    Family(
        "silva_physics_graph_deq",
        "physics_graph:SILVAPhysicsGuidedGraphDEQ",
        "Z = σ(source + reaction + diffusion − advection)",
        aliases=("physics_guided_graph_deq", "pgcn_deq"),
    ),
    Family(
        "silva_fno_deq",
        "fourier.model:SILVAFNODEQ",
        "v = B(v, P(a)), with B a block of Fourier layers",
        aliases=("fno_deq", "deq_neural_operator"),
    ),
    Family(
        "multiscale_vision_deq",
        "multiscale.model:SILVAMultiscaleDEQ",
        "(z₁, …, zₙ) = fuse(residual blocks at n resolutions)",
        aliases=("mdeq_vision",),
    ),
    Family(
        "sequence_deq",
        "sequence.model:SILVASequenceDEQ",
        "z = causal transformer layer(x + γ·shift(z))",
        guarantee="the system is triangular",
    ),
    Family(
        "silva_generative_equilibrium_transformer",
        "transformer.model:SILVAGenerativeEquilibriumTransformer",
        "z = transformer blocks(z), with noise injected into Q, K and V",
        aliases=("get", "generative_equilibrium_transformer"),
        scaled=lambda _: {"attention_mode": "sdpa"},
    ),
    Family(
        "diffusion_equilibrium",
        "diffusion.model:SILVADiffusionEquilibrium",
        "a whole DDIM trajectory as one fixed point",
        guarantee="the system is triangular",
        aliases=("deq_ddim",),
    ),
    Family(
        "silva_poisson_mirror_equilibrium",
        "poisson.model:SILVAPoissonMirrorEquilibrium",
        "x = x / (1 + τx ⊙ ∇Ψ(x))",
        guarantee="the objective never rises; one solution if it is strictly convex",
        aliases=("deq_md", "poisson_mirror_deq"),
    ),
    Family(
        "silva_homotopy_equilibrium",
        "homotopy.model:SILVAHomotopyEquilibrium",
        "ż = T(z) − z, a continuation path, or a learned velocity",
        aliases=("homoode", "homotopy_deq"),
    ),
    Family(
        "silva_distributional_deq",
        "distributional.model:SILVADistributionalDEQ",
        "Z = F(Z, X) as measures, by particle descent",
        aliases=("ddeq", "distributional_deq"),
        scaled=lambda _: {"pairwise_chunk_size": 256},
    ),
    Family(
        "silva_physics_informed_equilibrium",
        "physics_informed:SILVAPhysicsInformedEquilibrium",
        "z = f(z, t), with ż = (I − J)⁻¹∂f/∂t in the loss",
        aliases=("pideq", "physics_informed_deq"),
        scaled=lambda _: {"derivative_mode": "matrix_free"},
    ),
    Family(
        "silva_implicit_dae_step",
        "dae.model:SILVAImplicitDAEStep",
        "an implicit Runge-Kutta step of ẏ = f(y, z), 0 = g(y, z)",
        aliases=("dae_pinn", "implicit_rk_dae"),
        scaled=lambda _: {"linear_solver": "gmres"},
    ),
)

_BUDGETS = {"full": (None, None), "workstation": (35, 50), "smoke": (12, 20)}


def find_family(key: str) -> Family:
    by_name = {name: family for family in FAMILIES for name in (family.key, *family.aliases)}
    name = str(key).strip().lower().replace("-", "_")
    if name not in by_name:
        nearest = [other for other in by_name if name in other][:3]
        nearest = nearest or difflib.get_close_matches(name, by_name, n=3, cutoff=0)
        raise KeyError(f"Unknown family {key!r}. The nearest are: {', '.join(nearest)}.")
    return by_name[name]


def available_silva_families() -> tuple[str, ...]:
    """Lists the families that `silva_equilibrium_model` can build.

    Returns:
        The canonical key of each.

    Examples:
        >>> "silva_layer" in available_silva_families()
        True
    """
    return tuple(family.key for family in FAMILIES)


def silva_equilibrium_model(family: str, **kwargs: Any) -> nn.Module:
    """Builds a family's model from its name.

    Args:
        family: A key or an alias, such as `mondeq`.
        **kwargs: The keywords of that family's constructor.

    Returns:
        The model.

    Raises:
        KeyError: The name is unknown. The message lists the nearest ones.

    Examples:
        >>> model = silva_equilibrium_model("mondeq", in_dim=3, state_dim=8, out_dim=2)
        >>> type(model).__name__
        'SILVAMonotoneOperatorEquilibrium'
    """
    return find_family(family).load()(**kwargs)


def build_scaled_silva(family: str, *, tier: str = "full", **kwargs: Any) -> nn.Module:
    """Builds a family's model with the options that save memory, and implicit gradients.

    Args:
        family: A key or an alias, such as `mondeq`.
        tier: `full` solves to tolerance. `workstation` allows 35 forward and 50 backward steps, and
            `smoke` 12 and 20.
        **kwargs: The keywords of that family's constructor. They override the tier's.

    Returns:
        The model.

    Raises:
        KeyError: The family is unknown.
        ValueError: The tier is unknown.

    Examples:
        >>> build_scaled_silva("silva_layer", tier="smoke", in_dim=3, hidden_dim=8).config.max_iter
        12
    """
    from ..solvers.checks import check_choice
    from ..solvers.config import SolverConfig

    check_choice("tier", tier, _BUDGETS)
    found = find_family(family)
    model_class = found.load()
    defaults = found.scaled(kwargs)
    forward, backward = _BUDGETS[tier]
    parameters = inspect.signature(model_class).parameters
    if "config" in parameters:
        defaults["config"] = SolverConfig(max_iter=forward, backward_max_iter=backward)
    elif "max_iter" in parameters and forward is not None:
        defaults["max_iter"] = forward
    return model_class(**{**defaults, **kwargs})
