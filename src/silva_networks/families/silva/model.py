"""The SILVA point: z = σ(S(x) + H(z) + L(z) + G(z)) (Silva, arXiv:2607.28989)."""

from __future__ import annotations

import inspect
from dataclasses import replace
from functools import partial
from typing import Any, Literal, overload

import torch
from torch import Tensor, nn

from ...operators.gate import can_bypass, is_unmodified
from ...operators.graph import Graph, independent_graphs
from ...operators.layer import Activation, initial_state, layer_problem
from ...operators.linear import Dense, LinearMap, Sum
from ...solvers.checks import check_choice, check_counts, check_shape
from ...solvers.config import SolverConfig
from ...solvers.problem import Problem
from ...solvers.result import SolverResult
from ..base import EquilibriumModule
from .layers import NAMED_BRANCHES, Field


class SILVALayer(EquilibriumModule):
    """z = σ(S(x) + H(z) + L(z) + G(z)): a source and up to three branches, each of which is any module.

    A branch is called with the state, and with those of `edge_index`, `edge_attr` and `batch` that
    its `forward` names. With no branch the layer has a linear self term. Rows are solved as
    independent samples unless a local or global branch, or a graph, ties them together.

    Args:
        in_dim: Features of x.
        hidden_dim: Features of the state z.
        local: L: a module, `graph` (the mean of a node's neighbours) or `graph_attention`.
        global_term: G: a module, or the `mean` of or `attention` among the points of a graph or set.
        self_term: H: a module that acts on each row alone.
        config: How to solve, and how to differentiate.
        activation: σ.
        source: S. It is linear by default.

    Raises:
        ValueError: A size is not positive, or a branch's name is unknown.
        TypeError: A branch is no module.

    Examples:
        >>> layer = SILVALayer(3, 8, local="graph", global_term="mean")
        >>> layer(torch.randn(5, 3), torch.tensor([[0, 1, 2], [1, 2, 3]])).shape
        torch.Size([5, 8])
    """

    _is_unconstrained = True

    def __init__(
        self,
        in_dim: int,
        hidden_dim: int,
        local: nn.Module | str | None = None,
        global_term: nn.Module | str | None = None,
        self_term: nn.Module | None = None,
        config: SolverConfig | None = None,
        activation: Activation = torch.tanh,
        *,
        source: nn.Module | None = None,
    ) -> None:
        super().__init__(config)
        check_counts(in_dim=in_dim, hidden_dim=hidden_dim)
        if local is None and global_term is None and self_term is None:
            self_term = nn.Linear(hidden_dim, hidden_dim, bias=False)
            nn.init.orthogonal_(self_term.weight, gain=0.5)
        self.in_dim = in_dim
        self.hidden_dim = hidden_dim
        self.source = nn.Linear(in_dim, hidden_dim) if source is None else source
        self.self_term = _resolve("self_term", self_term, hidden_dim)
        self.local = _resolve("local", local, hidden_dim)
        self.global_term = _resolve("global_term", global_term, hidden_dim)
        self.activation = activation

    def transition(self, z: Tensor, injection: Tensor, **graph: Any) -> Tensor:
        """The map whose fixed point is the state.

        `injection` is `source(x)`, and `graph` holds any of `edge_index`, `edge_attr` and `batch`.
        """
        branches = {name: _with_graph(module, graph) for name, module in self._branches().items()}
        return self._combine(branches, z, injection)

    def _combine(self, branches: dict[str, Field], z: Tensor, total: Tensor) -> Tensor:
        for name, branch in branches.items():
            try:
                total = total + branch(z)
            except RuntimeError as error:
                error.add_note(f"{name} must map a state of shape {tuple(z.shape)} to that shape.")
                raise
        return self.activation(total)

    @overload
    def forward(
        self,
        x: Tensor,
        edge_index: Graph | None = None,
        edge_attr: Tensor | None = None,
        batch: Tensor | None = None,
        z0: Tensor | None = None,
        return_result: Literal[False] = False,
    ) -> Tensor: ...

    @overload
    def forward(
        self,
        x: Tensor,
        edge_index: Graph | None = None,
        edge_attr: Tensor | None = None,
        batch: Tensor | None = None,
        z0: Tensor | None = None,
        *,
        return_result: Literal[True],
    ) -> SolverResult: ...

    @overload
    def forward(
        self,
        x: Tensor,
        edge_index: Graph | None = None,
        edge_attr: Tensor | None = None,
        batch: Tensor | None = None,
        z0: Tensor | None = None,
        return_result: bool = False,
    ) -> Tensor | SolverResult: ...

    def forward(
        self,
        x: Tensor,
        edge_index: Graph | None = None,
        edge_attr: Tensor | None = None,
        batch: Tensor | None = None,
        z0: Tensor | None = None,
        return_result: bool = False,
    ) -> Tensor | SolverResult:
        """Solves for the equilibrium.

        Args:
            x: Shaped (..., in_dim); with a graph, (nodes, in_dim).
            edge_index: The graph, as edges shaped (2, edges), a matrix or a `SILVAGraph`.
            edge_attr: For a named branch, one weight an edge. A module gets it as it is.
            batch: The graph that each node belongs to, shaped (nodes,).
            z0: Where to start, shaped like the state.
            return_result: Whether to return the record of the solve too.

        Returns:
            The state, shaped (..., hidden_dim), or with `return_result` its `SolverResult`.

        Raises:
            ValueError: A shape is wrong, or a graph branch has no graph.
            ConvergenceError: The solve failed. The backward pass raises it likewise.
        """
        if isinstance(self.source, nn.Linear):
            check_shape("x", x, "...", self.source.in_features)
        injection = self.source(x)
        check_shape("source(x)", injection, "...", self.hidden_dim)
        graph = {"edge_index": edge_index, "edge_attr": edge_attr, "batch": batch}
        graph = {name: value for name, value in graph.items() if value is not None}
        problem = self._problem(injection, z0, graph)
        if (
            batch is not None
            and injection.ndim == 2
            and not problem.batch_dims
            and self._keeps_graphs_apart()
        ):
            graphs = batch if edge_index is None else independent_graphs(batch, edge_index, injection)
            problem = replace(problem, sample_index=graphs)
        result = self.solve(problem)
        return result if return_result else result.z

    def _branches(self) -> dict[str, nn.Module]:
        return {name: module for name in NAMED_BRANCHES if (module := getattr(self, name)) is not None}

    def _keeps_graphs_apart(self) -> bool:
        """Whether no branch can carry anything from one graph of a batch to another."""
        return all(
            is_unmodified(module, nn.Linear)
            or any(is_unmodified(module, kind) for kind in NAMED_BRANCHES[name].values())
            for name, module in self._branches().items()
        )

    def _batch_dims(self, injection: Tensor, graph: dict[str, Any]) -> int:
        """1 if the first axis holds independent samples. In a matrix, branches may connect the rows."""
        if self._branches().keys() == {"self_term"} and (not graph or type(self.self_term) is nn.Linear):
            return int(injection.ndim > 1)
        return int(injection.ndim > 2 and not graph)

    def _problem(self, injection: Tensor, z0: Tensor | None, graph: dict[str, Any]) -> Problem:
        start = initial_state(z0, injection)
        batch_dims = self._batch_dims(injection, graph)
        if not can_bypass(self.transition, SILVALayer.transition, traceable=True):
            return Problem(partial(self.transition, **graph), start, (injection,), batch_dims)
        # The same sum, with each branch's work on the graph done once.
        branches: dict[str, Field] = {}
        module: Any
        for name, module in self._branches().items():
            if (
                can_bypass(module, nn.Linear, traceable=True)
                and module.weight.shape == (self.hidden_dim,) * 2
            ):
                branches[name] = Dense(module.weight)
                injection = injection if module.bias is None else injection + module.bias
            elif _is_named_branch(name, module):
                branches[name] = module.bind(injection, *map(graph.get, ("edge_index", "edge_attr", "batch")))
            else:
                branches[name] = _with_graph(module, graph)
        linear = [branch for branch in branches.values() if isinstance(branch, LinearMap) and branch.trusted]
        if linear and len(linear) == len(branches):
            return layer_problem(Sum(*linear), self.activation, injection, start, batch_dims)
        return Problem(partial(self._combine, branches), start, (injection,), batch_dims)


def _resolve(role: str, branch: nn.Module | str | None, dim: int) -> nn.Module | None:
    if isinstance(branch, str) and NAMED_BRANCHES[role]:
        check_choice(role, branch, NAMED_BRANCHES[role])
        return NAMED_BRANCHES[role][branch](dim)
    if branch is not None and not isinstance(branch, nn.Module):
        raise TypeError(f"{role} must be a module or None; got {branch!r}.")
    return branch


def _is_named_branch(role: str, branch: nn.Module) -> bool:
    return any(
        can_bypass(branch, kind, recurse=False, traceable=True) for kind in NAMED_BRANCHES[role].values()
    )


def _with_graph(branch: nn.Module, graph: dict[str, Any]) -> Field:
    """The branch as a function of the state, given the parts of `graph` that its `forward` names."""
    names = inspect.signature(branch.forward).parameters if graph else ()
    return partial(branch, **{name: value for name, value in graph.items() if name in names})
