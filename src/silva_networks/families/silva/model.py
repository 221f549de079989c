"""The SILVA point: z = σ(S(x) + H(z) + L(z) + G(z)) (Silva, arXiv:2607.28989)."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ...operators.graph import Graph
from ...operators.layer import Activation, initial_state, is_plain, layer_problem
from ...operators.linear import Dense, LinearMap, Sum
from ...solvers.checks import check_choice, check_counts, check_shape
from ...solvers.config import SolverConfig, resolve_config
from ...solvers.problem import Problem
from ...solvers.solve import solve
from .layers import NAMED_BRANCHES, Branch


class SILVALayer(nn.Module):
    """An equilibrium of a source and up to three branches, each of which is any module.

    A branch is called with the state, and with those of `edge_index`, `edge_attr` and `batch` that
    its `forward` names. With no branch the layer has a linear self term. Rows are solved as
    independent samples unless a local or global branch, or a graph, ties them together.

    Args:
        local: A module, `graph` (the mean of a node's neighbours) or `graph_attention`.
        global_term: A module, or the `mean` of or `attention` among the points of a graph or set.
        source: S, a linear map unless given.
    """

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
        super().__init__()
        check_counts(in_dim=in_dim, hidden_dim=hidden_dim)
        if local is None and global_term is None and self_term is None:
            self_term = nn.Linear(hidden_dim, hidden_dim, bias=False)
            nn.init.orthogonal_(self_term.weight, gain=0.5)
        self.in_dim, self.hidden_dim = in_dim, hidden_dim
        self.source = nn.Linear(in_dim, hidden_dim) if source is None else source
        self.self_term = _resolve("self_term", self_term, hidden_dim)
        self.local = _resolve("local", local, hidden_dim)
        self.global_term = _resolve("global_term", global_term, hidden_dim)
        self.activation = activation
        self.config = resolve_config(config)

    def forward(
        self,
        x: Tensor,
        edge_index: Graph | None = None,
        edge_attr: Tensor | None = None,
        batch: Tensor | None = None,
        z0: Tensor | None = None,
        return_result: bool = False,
    ) -> Any:
        """The equilibrium, shaped (..., hidden_dim), or with `return_result` its `SolverResult`."""
        if isinstance(self.source, nn.Linear):
            check_shape("x", x, "...", self.source.in_features)
        injection = self.source(x)
        check_shape("source(x)", injection, "...", self.hidden_dim)
        graph = {"edge_index": edge_index, "edge_attr": edge_attr, "batch": batch}
        result = solve(self._problem(injection, z0, graph), self.config)
        return result if return_result else result.z

    def _problem(self, injection: Tensor, z0: Tensor | None, graph: dict[str, Any]) -> Problem:
        modules = {name: getattr(self, name) for name in NAMED_BRANCHES}
        branches: dict[str, Callable[[Tensor], Tensor]] = {}
        for name, module in modules.items():
            if is_plain(module, nn.Linear) and module.weight.shape == (self.hidden_dim,) * 2:
                branches[name] = Dense(module.weight)
                injection = injection if module.bias is None else injection + module.bias
            elif module is not None:
                branches[name] = _bind(module, injection, graph)
        # In a matrix the rows are the points that local and global branches connect.
        pointwise, graphless = branches.keys() == {"self_term"}, all(v is None for v in graph.values())
        rowwise = pointwise and (graphless or isinstance(branches["self_term"], Dense))
        batch_dims = int(injection.ndim > 1 and (rowwise or (graphless and injection.ndim > 2)))
        linear = [branch for branch in branches.values() if isinstance(branch, LinearMap) and branch.trusted]
        if linear and len(linear) == len(branches):
            return layer_problem(Sum(*linear), self.activation, injection, z0, batch_dims)

        def transition(z: Tensor, total: Tensor) -> Tensor:
            for name, branch in branches.items():
                try:
                    total = total + branch(z)
                except RuntimeError as error:
                    error.add_note(f"{name} must map a state of shape {tuple(z.shape)} to that shape.")
                    raise
            return self.activation(total)

        return Problem(transition, initial_state(z0, injection), (injection,), batch_dims)


def _resolve(role: str, branch: nn.Module | str | None, dim: int) -> nn.Module | None:
    if isinstance(branch, str) and NAMED_BRANCHES[role]:
        check_choice(role, branch, NAMED_BRANCHES[role])
        return NAMED_BRANCHES[role][branch](dim)
    if branch is not None and not isinstance(branch, nn.Module):
        raise TypeError(f"{role} must be a module or None; got {branch!r}.")
    return branch


def _bind(branch: nn.Module, like: Tensor, graph: dict[str, Any]) -> Callable[[Tensor], Tensor]:
    if isinstance(branch, Branch) and is_plain(branch, type(branch)):
        return branch.bind(like, **graph)
    names = inspect.signature(branch.forward).parameters
    return partial(branch, **{k: v for k, v in graph.items() if k in names and v is not None})
