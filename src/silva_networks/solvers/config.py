"""The solver's options."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from .checks import check_choice, check_counts, check_number, suggests_keywords

_CHOICES = {
    "solver": ("auto", "picard", "anderson", "broyden", "newton"),
    "backward_solver": ("auto", "gmres", "picard", "anderson", "broyden"),
    "backward_mode": ("implicit", "unrolled", "phantom", "jfb", "neumann", "shine", "reversible"),
    "stop_mode": ("relative", "absolute"),
    "backward_stop_mode": ("relative", "absolute"),
    "on_failure": (None, "raise", "warn", "tolerate", "ignore"),
}
_PRESET_BUDGET = 200


@dataclass(frozen=True)
class SolverConfig:
    """How to solve and differentiate. `None` means "derived from the problem".

    Args:
        solver: `auto`, `picard`, `anderson`, `broyden` or `newton`.
        max_iter: A budget of steps. Without one the solve runs until it converges or fails. With 0, the
            start is checked and differentiated as it is.
        tol: The estimated error to reach: 1e-5 in float32, 1e-10 in float64.
        stop_mode: `relative` to the size of each part of a sample's state, or `absolute`.
        backward_mode: `implicit` (exact), `unrolled`, `phantom`, `jfb`, `neumann`, `shine`, or
            `reversible`: `max_iter` reversible steps and their exact gradient, in constant memory.
        backward_solver: `auto`, `gmres`, `picard`, `anderson` or `broyden`.
        backward_max_iter: The budget of the backward solve.
        backward_tol: Follows `tol` unless given.
        backward_stop_mode: As `stop_mode`, for the backward solve.
        on_failure: `raise`, `warn` or `ignore`. By default a spent budget warns and any other
            failure raises `ConvergenceError`. `tolerate` raises only for a non-finite state, and
            otherwise warns with the number of samples that failed.
        anderson_batch_dims: As the argument `batch_dims`, for every solver. A family knows its own
            samples, and 0 then couples them.
        alpha: Damping: the fraction of each step that is taken.
        beta: Anderson's mixing.
        history: Steps that extrapolation, Anderson and Broyden remember.
        ridge: Anderson's ridge, relative to the diagonal of the Gram matrix.
        phantom_steps: Differentiated steps of the phantom gradient and of kept states. A tuple gives
            those of each kept state in turn, and then the solution's.
        phantom_tau: Damping of those steps and of the Neumann series.
        neumann_terms: Terms of the Neumann series.
        shine_refine_steps: Broyden steps that improve SHINE's estimate.
        indexing: Iterations whose states are kept in `SolverResult.states`.
        derivative_order: Implicit derivatives are exact to this order and raise beyond it. Each
            order costs one evaluation of the map and its activations.
        reversible_beta: The fraction of each reversible step that is taken.
        n_states: In place of `indexing`, this many evenly spaced states of the `max_iter` steps. The
            last is the solution, and the others are kept.
        train_tol: Set by `for_training`: the relative error that is good enough in training.
        penalty: With `train_tol`, a factor on the penalty that keeps the map convergent.
        compile: Takes the steps, forward and adjoint, through `torch.compile`. It needs a C++ compiler.

    Raises:
        ValueError: A value is out of range, or two options contradict each other.
        TypeError: An option does not exist. The message names the nearest one.

    Examples:
        >>> config = SolverConfig(solver="anderson", tol=1e-3)
        >>> solve_equilibrium(torch.cos, torch.zeros(()), config).solver
        'anderson'
    """

    solver: str = "auto"
    max_iter: int | None = None
    tol: float | None = None
    stop_mode: str = "relative"
    backward_mode: str = "implicit"
    backward_solver: str = "auto"
    backward_max_iter: int | None = None
    backward_tol: float | None = None
    backward_stop_mode: str = "relative"
    on_failure: str | None = None
    anderson_batch_dims: int | None = None
    alpha: float = 1.0
    beta: float = 1.0
    history: int | None = None
    ridge: float | None = None
    phantom_steps: int | tuple[int, ...] = 1
    phantom_tau: float = 1.0
    neumann_terms: int = 5
    shine_refine_steps: int = 0
    indexing: tuple[int, ...] = ()
    derivative_order: int = 2
    reversible_beta: float = 0.8
    n_states: int | None = None
    train_tol: float | None = None
    penalty: float = 1.0
    compile: bool = False

    @classmethod
    def for_training(cls, **overrides: Any) -> SolverConfig:
        """Options that train any module quickly, and keep it convergent, with the loss and loop unchanged.

        In `train()` mode a solve takes only the few steps that a stochastic gradient needs, and the
        gradient includes a penalty on the map's contraction rate. In `eval()` mode it solves to `tol`, and
        the gradient is exact. A sample that does not converge never raises, unless it is not finite. The
        state's first axis is the batch, unless `batch_dims` or `sample_index` says otherwise.

        Args:
            **overrides: Options of `SolverConfig`. Those that matter most are `tol` (1e-4, in `eval()`),
                `train_tol` (0.3), `penalty` (1) and `max_iter` (32 in training and 200 in `eval()`).

        Returns:
            A config for any model, or for `solve_equilibrium`, which trains whenever autograd is on.

        Raises:
            TypeError: An option does not exist. The message names the nearest one.
            ValueError: A value is out of range, or asks for another gradient or for kept states.

        Examples:
            >>> cell = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
            >>> layer = DEQLayer(lambda z, x: cell(z + x), SolverConfig.for_training())
            >>> x = torch.randn(4, 5, 16)
            >>> layer(torch.zeros_like(x), x)[..., 0].mean().backward()
            >>> cell.linear1.weight.grad.shape
            torch.Size([32, 16])
        """
        return cls(**{"train_tol": 0.3, "tol": 1e-4, "on_failure": "tolerate", **overrides})

    def __post_init__(self) -> None:
        object.__setattr__(self, "indexing", tuple(self.indexing))
        if isinstance(self.phantom_steps, list):
            object.__setattr__(self, "phantom_steps", tuple(self.phantom_steps))
        self._check_values()
        self._check_kept_states()
        self._check_gradient_mode()
        self._check_training()

    def bounded(self) -> SolverConfig:
        """These options, with the budgets that `for_training` has outside its plain steps."""
        budgets = ("max_iter", "backward_max_iter")
        missing: dict[str, Any] = {name: _PRESET_BUDGET for name in budgets if getattr(self, name) is None}
        return replace(self, **missing)

    @property
    def kept_steps(self) -> tuple[int, ...]:
        """The steps whose states are kept, from `indexing` or `n_states`."""
        if not self.n_states or not self.max_iter:
            return self.indexing
        gap = self.max_iter // self.n_states
        return tuple(self.max_iter - gap * before for before in range(self.n_states - 1, 0, -1))

    def phantom_steps_at(self, step: int | None) -> int:
        """The differentiated steps of the state that was kept at `step`, or for None, of the solution."""
        if not isinstance(self.phantom_steps, tuple):
            return self.phantom_steps
        return self.phantom_steps[-1 if step is None else self.kept_steps.index(step)]

    def _check_values(self) -> None:
        given = {name: value for name, value in vars(self).items() if value is not None}
        for name, choices in _CHOICES.items():
            check_choice(name, getattr(self, name), choices)
        for name in given.keys() & {
            "max_iter",
            "backward_max_iter",
            "anderson_batch_dims",
            "shine_refine_steps",
        }:
            check_counts(0, **{name: given[name]})
        for name in given.keys() & {"history", "n_states", "neumann_terms", "derivative_order"}:
            check_counts(**{name: given[name]})
        for name in given.keys() & {"tol", "backward_tol", "ridge"}:
            check_number(name, given[name], closed="low")
        for name in ("alpha", "beta", "phantom_tau"):
            check_number(name, getattr(self, name), 0, 2)
        if not isinstance(self.compile, bool):
            raise TypeError(f"compile must be True or False; got {self.compile!r}.")
        check_number("reversible_beta", self.reversible_beta, 0, 1, closed="neither")

    def _check_kept_states(self) -> None:
        for step in self.indexing:
            check_counts(indexing=step)
        if self.n_states and (self.indexing or (self.max_iter or 0) < self.n_states):
            raise ValueError(
                f"n_states={self.n_states} spaces the states over max_iter steps. Give a max_iter of at "
                f"least {self.n_states}, and leave out indexing."
            )
        counts = self.phantom_steps if isinstance(self.phantom_steps, tuple) else (self.phantom_steps,)
        for count in counts:
            check_counts(phantom_steps=count)
        wanted = len(set(self.kept_steps) - {self.max_iter}) + 1
        if isinstance(self.phantom_steps, tuple) and len(counts) not in (wanted, len(self.kept_steps) + 1):
            raise ValueError(
                f"phantom_steps must be one number, or {wanted}: one for each kept state and one for the "
                f"solution; got {self.phantom_steps}."
            )

    def _check_gradient_mode(self) -> None:
        if self.backward_mode == "shine" and self.solver not in ("auto", "broyden"):
            raise ValueError(
                "backward_mode='shine' reuses Broyden's inverse, so solver must be 'broyden' or "
                f"'auto'; got {self.solver!r}."
            )
        if self.backward_mode == "unrolled" and self.solver == "newton":
            raise ValueError(
                "Newton's steps cannot be unrolled. Use backward_mode='implicit' or another solver."
            )
        if self.backward_mode == "reversible" and (
            not self.max_iter or self.solver != "auto" or self.kept_steps
        ):
            raise ValueError(
                "backward_mode='reversible' takes max_iter steps of its own. Give max_iter, such as 4, "
                "and leave out solver and indexing."
            )

    def _check_training(self) -> None:
        check_number("penalty", self.penalty, closed="low")
        if self.train_tol is None:
            return
        check_number("train_tol", self.train_tol)
        if self.backward_mode != "implicit" or self.kept_steps:
            raise ValueError(
                "SolverConfig.for_training() chooses its own steps and gradient, so leave out backward_mode, "
                "indexing and n_states. To choose them yourself, use SolverConfig(...)."
            )

    @property
    def follows_steps(self) -> bool:
        """Whether the gradient is made from the solver's steps, so that a shortcut would change it."""
        return self.backward_mode in ("unrolled", "shine", "reversible")


SolverConfig.__init__ = suggests_keywords(SolverConfig.__init__)  # type: ignore[method-assign]


def resolve_config(config: SolverConfig | None) -> SolverConfig:
    if config is None:
        return _DEFAULT
    if not isinstance(config, SolverConfig):
        raise TypeError(
            f"config must be a SolverConfig or None; got {type(config).__name__}. "
            "Write config=SolverConfig(...)."
        )
    return config


_DEFAULT = SolverConfig()
