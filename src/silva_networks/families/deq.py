"""Any module as an equilibrium layer (Bai, Kolter and Koltun, 2019)."""

from __future__ import annotations

from typing import Any, Literal, overload

from torch import Tensor

from ..solvers.calls import user_problem
from ..solvers.checks import check_counts, suggests_keywords
from ..solvers.config import SolverConfig, resolve_config
from ..solvers.halting import HaltingRule
from ..solvers.problem import Map
from ..solvers.result import SolverResult
from ..solvers.state import State
from ..solvers.warm_start import WarmStart
from .base import EquilibriumModule


class DEQLayer(EquilibriumModule):
    """Solves `z = transition(z, *args, **kwargs)`, and differentiates through the solution.

    Args:
        transition: Any module or function that returns a state shaped like its first argument.
        config: The solver's options. The default solves to tolerance, with the exact gradient. To train
            an unconstrained module, pass `SolverConfig.for_training()`.
        batch_dims: How many leading axes of the state hold independent samples, each with its own
            convergence test and status. By default the state is one coupled system.
        has_aux: `transition` returns `(z, aux)`, and so does the layer, with `aux` at the solution.

    Examples:
        >>> linear = nn.Linear(8, 8)
        >>> layer = DEQLayer(lambda z, x: torch.tanh(linear(z) + x), batch_dims=1)
        >>> x = torch.randn(4, 8)
        >>> z = layer(torch.zeros_like(x), x)
        >>> torch.allclose(z, torch.tanh(linear(z) + x), atol=1e-5)
        True
    """

    _is_unconstrained = True
    # Defaults for a layer that was pickled before it had these.
    batch_dims: int | None = None
    has_aux = False

    @suggests_keywords
    def __init__(
        self,
        transition: Map,
        config: SolverConfig | None = None,
        *,
        batch_dims: int | None = None,
        has_aux: bool = False,
    ) -> None:
        super().__init__(config)
        if not callable(transition):
            raise TypeError(f"transition must be a module or function; got {type(transition).__name__}.")
        check_counts(0, batch_dims=0 if batch_dims is None else batch_dims)
        self.transition = transition
        self.batch_dims = batch_dims
        self.has_aux = has_aux

    @overload
    def forward(self, z0: State, *args: Any, return_result: Literal[True], **kwargs: Any) -> SolverResult: ...

    @overload
    def forward(
        self, z0: State, *args: Any, return_result: Literal[False] = False, **kwargs: Any
    ) -> State: ...

    def forward(
        self,
        z0: State,
        *args: Any,
        config: SolverConfig | None = None,
        batch_dims: int | None = None,
        sample_index: Tensor | None = None,
        has_aux: bool | None = None,
        halt: HaltingRule | None = None,
        warm_start: WarmStart | None = None,
        return_result: bool = False,
        **kwargs: Any,
    ) -> State | SolverResult:
        """Solves for the equilibrium.

        Args:
            z0: Where to start: a tensor, or a tuple or dict of tensors.
            *args: Further arguments of the transition. A tensor with one row for each sample leaves the
                batch together with its sample, once that has converged.
            config: Options for this call alone, as for taking more steps at test time.
            batch_dims: In place of the layer's own, for this call.
            sample_index: In place of `batch_dims`, the sample of each index along the state's first axis,
                such as PyTorch Geometric's `batch`. Shape (nodes,).
            has_aux: In place of the layer's own, for this call.
            halt: A rule that says when each sample is finished, in place of the convergence test. See
                `solve_equilibrium`.
            warm_start: For a sequence of nearby calls: starts this solve, and its backward solves, from an
                extrapolation of the earlier ones that were given the same object.
            return_result: Return the whole `SolverResult`.
            **kwargs: Keyword arguments of the transition, treated as `args` are.

        Returns:
            The solution, shaped like `z0`, or `(z, aux)` with `has_aux`.

        Raises:
            ConvergenceError: The solve failed. The backward pass raises it likewise.
        """
        config = self.config if config is None else resolve_config(config)
        batch_dims = self.batch_dims if batch_dims is None else batch_dims
        has_aux = self.has_aux if has_aux is None else has_aux
        problem = user_problem(
            self.transition, z0, config, args, kwargs, batch_dims, sample_index, has_aux, halt, warm_start
        )
        result = self.solve(problem, config)
        if return_result:
            return result
        return (result.z, result.aux) if has_aux else result.z
