"""Monotone implicit graph networks: Z = σ(G Z Wᵀ + B(X)) (Baker et al., 2023).

The map is `SILVAMonotoneGraphTransition.forward`, in layers.py.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal, overload

from torch import Tensor, nn

from ..._torch.modes import uncompiled
from ...operators.gate import can_bypass, is_inherited, is_unmodified
from ...operators.graph import Graph, check_features, independent_graphs
from ...operators.layer import initial_state
from ...operators.splitting import SPLITTINGS
from ...solvers.checks import check_choice, check_counts
from ...solvers.config import SolverConfig
from ...solvers.problem import Problem
from ..base import EquilibriumModule
from ..outputs import EquilibriumOutput, Lazy
from .fast import GraphMonotoneOperator
from .layers import SILVAMonotoneGraphTransition, normalized_adjacency


@dataclass
class SILVAMonotoneGraphOutput(EquilibriumOutput):
    """What `SILVAMonotoneGraphEquilibrium` returns with `return_result=True`.

    The certificates are signed, include the graph, and are computed when read. If either is
    positive there is one solution. They and `splitting` are None if the transition is your own, or
    has a subclass or a hook, unless you supply a certificate.

    Attributes:
        output: The prediction, of shape (nodes, out_dim).
        state: The equilibrium Z, of shape (nodes, state_dim).
        solver_result: How the solve went.
        monotonicity_certificate: A lower bound on the symmetric part of I − G⊗W.
        weighted_certificate: The same with the nodes weighted, which suits directed graphs.
        splitting: The one that ran.

    Examples:
        >>> data = make_monotone_chain_dataset()
        >>> result = SILVAMonotoneGraphEquilibrium(1, 8, 1)(data.source, data.edge_index, return_result=True)
        >>> bool(result.monotonicity_certificate > 0)
        True
    """

    monotonicity_certificate: Lazy[Tensor | None]
    weighted_certificate: Lazy[Tensor | None]
    splitting: str | None

    monotonicity_certificate = Lazy()
    weighted_certificate = Lazy()


class SILVAMonotoneGraphEquilibrium(EquilibriumModule):
    """The fixed point of a `SILVAMonotoneGraphTransition`, followed by a readout.

    On an undirected graph there is one solution for any weights. On a directed graph that depends
    on the weights, and a problem that cannot be certified is refused.

    Args:
        in_dim: Features of each node.
        state_dim: Channels of the state.
        out_dim: Channels of the prediction.
        margin: The default transition's m, in (0, 1].
        step_size: The splitting's step. By default it is derived from the current weights.
        operator_rank: The rank of the default transition's factors. By default full.
        transition: Any module called as `transition(state, inputs, edge_index, edge_weight)`.
        readout: From the state to the prediction. By default linear.
        certificate: A function of no arguments that gives the certificate of your own transition.
        config: How to solve and differentiate.
        splitting: `forward_backward`, `peaceman_rachford`, or `auto` for the cheaper.

    Raises:
        ValueError: An option is invalid, or belongs to the default transition while another is given.

    Examples:
        >>> data = make_monotone_chain_dataset(nodes=10)
        >>> model = SILVAMonotoneGraphEquilibrium(in_dim=1, state_dim=16, out_dim=2)
        >>> model(data.source, data.edge_index).shape
        torch.Size([10, 2])
    """

    def __init__(
        self,
        in_dim: int,
        state_dim: int,
        out_dim: int,
        *,
        margin: float = 0.1,
        step_size: float | None = None,
        operator_rank: int | None = None,
        transition: nn.Module | None = None,
        readout: nn.Module | None = None,
        certificate: Callable[[], Tensor] | None = None,
        config: SolverConfig | None = None,
        splitting: str = "auto",
    ) -> None:
        super().__init__(config)
        check_counts(in_dim=in_dim, state_dim=state_dim, out_dim=out_dim)
        check_choice("splitting", splitting, SPLITTINGS)
        options: dict[str, Any] = {"margin": margin, "step_size": step_size, "operator_rank": operator_rank}
        if transition is None:
            transition = SILVAMonotoneGraphTransition(in_dim, state_dim, **options)
        for (name, value), default in zip(options.items(), (0.1, None, None), strict=True):
            if value not in (default, getattr(transition, name, None)):
                raise ValueError(f"{name} belongs to the default transition; set it on your own instead.")
        if splitting != "auto" and type(transition) is not SILVAMonotoneGraphTransition:
            raise ValueError("splitting needs a SILVAMonotoneGraphTransition; your own takes its own steps.")
        self.in_dim = in_dim
        self.state_dim = state_dim
        self.out_dim = out_dim
        self.transition: Any = transition
        self.readout = nn.Linear(state_dim, out_dim) if readout is None else readout
        self.certificate = certificate
        self.splitting = splitting

    @overload
    def forward(
        self,
        inputs: Tensor,
        edge_index: Graph,
        *,
        edge_weight: Tensor | None = ...,
        batch: Tensor | None = ...,
        z0: Tensor | None = ...,
        return_result: Literal[False] = ...,
    ) -> Tensor: ...

    @overload
    def forward(
        self,
        inputs: Tensor,
        edge_index: Graph,
        *,
        edge_weight: Tensor | None = ...,
        batch: Tensor | None = ...,
        z0: Tensor | None = ...,
        return_result: Literal[True],
    ) -> SILVAMonotoneGraphOutput: ...

    @uncompiled
    def forward(
        self,
        inputs: Tensor,
        edge_index: Graph,
        *,
        edge_weight: Tensor | None = None,
        batch: Tensor | None = None,
        z0: Tensor | None = None,
        return_result: bool = False,
    ) -> Tensor | SILVAMonotoneGraphOutput:
        """Solves for the nodes' states and reads out the prediction.

        Args:
            inputs: Shape (nodes, in_dim).
            edge_index: Shape (2, edges), with the sources in row 0; or a matrix, or a `SILVAGraph`.
            edge_weight: Shape (edges,). By default 1.
            batch: Shape (nodes,): each node's graph. Each graph then converges and is reported on its own.
            z0: Shape (nodes, state_dim): where to start.
            return_result: Whether to return the state, the solve and the certificates too.

        Returns:
            Shape (nodes, out_dim), or a `SILVAMonotoneGraphOutput`.

        Raises:
            ValueError: An input has the wrong shape, or the graph is directed and the weighted
                certificate is not positive.
            ConvergenceError: The solve failed.
        """
        check_features("inputs", inputs)
        graphs = independent_graphs(batch, edge_index, inputs)
        transition = self.transition
        operator = splitting = None
        if is_unmodified(transition, SILVAMonotoneGraphTransition, recurse=False):
            adjacency = normalized_adjacency(edge_index, inputs, edge_weight)
            operator = GraphMonotoneOperator(adjacency, transition._channels(), transition.margin, graphs)
            operator.check_well_posed()
        if operator and can_bypass(transition, SILVAMonotoneGraphTransition, recurse=False, traceable=True):
            splitting, step = operator.choose_splitting(self.splitting, transition.step_size, self.config)
            problem = operator.problem(transition.activation, transition._inject(inputs), z0, splitting, step)
        else:
            start = initial_state(z0, inputs.new_empty(inputs.shape[0], self.state_dim))
            problem = Problem(lambda z: transition(z, inputs, edge_index, edge_weight), start)
        result = self.solve(replace(problem, sample_index=graphs))
        output = self.readout(result.z)
        if not return_result:
            return output
        return SILVAMonotoneGraphOutput(output, result.z, result, *self._certificates(operator), splitting)

    def _certificates(self, operator: GraphMonotoneOperator | None) -> tuple[Any, Any]:
        if operator is not None:
            plain = self.certificate() if self.certificate else partial(operator.certificate)
            return plain, partial(operator.weighted_certificate)
        # The library's method knows nothing of the hook or the subclass that changed the map.
        method = getattr(self.transition, "monotonicity_certificate", None)
        if is_inherited(method, SILVAMonotoneGraphTransition.monotonicity_certificate):
            method = None
        certificate = self.certificate or method
        return certificate and certificate(), None
