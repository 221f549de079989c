"""Build a task's equilibrium with the user's settings, and build it again from a run's record."""

from __future__ import annotations

import inspect
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any, Literal, get_type_hints

import torch
from torch import nn
from torch.nn import functional as F

from ...families.registry import Family, find_family
from ...solvers.config import SolverConfig
from ..catalog import Request, TaskError

_ACTIVATIONS = {
    function.__name__: function
    for function in (F.relu, F.leaky_relu, F.elu, F.gelu, F.silu, F.softplus, torch.tanh, torch.sigmoid)
}
_ACTIVATION: Any = Literal[tuple(_ACTIVATIONS)]
_VARIANTS = {"mondeq_conv": "mondeq"}

# The data's shape and layout decide these in every task.
_DECIDED_BY_DATA = {
    *("in_dim", "out_dim", "input_dim", "output_dim", "time_dim", "in_channels", "out_channels"),
    *("vocab_size", "classes", "task", "pooling", "local", "global_term", "operator", "kernel_size"),
    *("anderson_batch_dims", "indexing"),
}
# Solver settings that act only in these gradient modes.
_NEEDS_MODE = {
    **dict.fromkeys(("backward_solver", "derivative_order"), ("implicit",)),
    **dict.fromkeys(("backward_tol", "backward_stop_mode", "backward_max_iter"), ("implicit", "shine")),
    "phantom_steps": ("phantom",),
    "phantom_tau": ("phantom", "neumann"),
    "neumann_terms": ("neumann",),
    "shine_refine_steps": ("shine",),
    "reversible_beta": ("reversible",),
}
# Solver settings that act only with these solvers, forward or backward.
_NEEDS_SOLVER = {
    **dict.fromkeys(("beta", "ridge"), ("auto", "anderson")),
    "history": ("auto", "anderson", "broyden"),
}
# Constructor arguments that act only under a condition: a test of all the arguments, and its wording.
_MATRIX_FREE = (
    lambda a: (
        a["derivative_mode"] == "matrix_free"
        or (a["derivative_mode"] == "auto" and a["state_dim"] > a["dense_derivative_threshold"])
    ),
    "the derivative is matrix_free",
)
_CONDITIONS = {
    "bandwidth": (lambda a: a["kernel"] == "gaussian", "kernel is gaussian"),
    "integrator": (lambda a: a["steps"] is not None, "steps is given"),
    "derivative_tol": _MATRIX_FREE,
    "derivative_max_iter": _MATRIX_FREE,
}


def model_settings(family: str) -> dict[str, Any]:
    """The type of each constructor argument; `object` for one that no setting can give."""
    hints = _hints(_find(family))
    return _settable({name: _ACTIVATION if _is_function(name, hints) else hints[name] for name in hints})


def solver_settings(family: str) -> dict[str, Any]:
    """The type of each solver option, if the family takes a `SolverConfig`."""
    return _settable(get_type_hints(SolverConfig)) if "config" in _hints(_find(family)) else {}


def solver_config(request: Request, default: SolverConfig | None = None) -> SolverConfig:
    """The request's preset, or else the task's `default` config, with the solver settings on top."""
    if not request.preset and (idle := request.solver.keys() & {"train_tol", "penalty"}):
        raise TaskError(f"{min(idle)} has no effect unless preset is training.")
    try:
        if request.preset:
            return SolverConfig.for_training(**request.solver)
        return replace(default or SolverConfig(), **request.solver)
    except ValueError as error:
        raise TaskError(str(error)) from error


def build_family(
    request: Request, *, fixed: Collection[str] = (), **arguments: Any
) -> tuple[nn.Module, dict[str, Any]]:
    """Build the request's family.

    Args:
        request: Names the family. Its model and solver settings override `arguments`.
        fixed: Settings that are refused, since in this task they would do nothing or break the model.
        **arguments: The task's own constructor arguments.

    Returns:
        The model, and for the run's record its family, class and arguments, with every default filled in.

    Raises:
        TaskError: If a setting is fixed, or would have no effect beside the others.
    """
    given = [*request.model, *request.solver, *(["preset"] if request.preset else [])]
    if refused := [name for name in given if name in fixed]:
        raise TaskError(f"{refused[0]} cannot be set for {request.task} with {request.family}.")
    family = _find(request.family)
    model_class = family.load()
    arguments |= _decoded(family, request.model)
    if request.solver or request.preset:
        arguments["config"] = solver_config(request, arguments.get("config"))
        _check_solver(request.solver, arguments["config"])
    defaults = {
        name: parameter.default
        for name, parameter in inspect.signature(model_class).parameters.items()
        if parameter.kind is not parameter.VAR_KEYWORD
    }
    _check_arguments(request.model, defaults | arguments)
    constructor = {"family": family.key, "class": model_class.__name__, "arguments": defaults | arguments}
    return model_class(**arguments), constructor


def rebuild_family(constructor: Mapping[str, Any], **parts: Any) -> nn.Module:
    """An untrained model from a record's `constructor`. `parts` are the arguments that were modules."""
    family = find_family(constructor["family"])
    return family.load()(**_decoded(family, constructor["arguments"]) | parts)


def _find(listed: str) -> Family:
    return find_family(_VARIANTS.get(listed, listed))


def _hints(family: Family) -> dict[str, Any]:
    hints = get_type_hints(family.load().__init__)
    if hints.pop("transition_kwargs", None):
        from ...families.multiscale.layers import MultiscaleTransition

        hints |= get_type_hints(MultiscaleTransition.__init__)
    del hints["return"]
    return hints


def _settable(hints: Mapping[str, Any]) -> dict[str, Any]:
    return {name: object if name in _DECIDED_BY_DATA else kind for name, kind in hints.items()}


def _is_function(name: str, hints: Mapping[str, Any]) -> bool:
    return name in ("activation", "prox") and hints[name] != str | None


def _decoded(family: Family, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Constructor arguments from their JSON form."""
    hints = _hints(family)
    decoded: dict[str, Any] = {
        name: _ACTIVATIONS[value] if _is_function(name, hints) else value for name, value in arguments.items()
    }
    if decoded.get("config"):
        decoded["config"] = SolverConfig(**decoded["config"])
    return decoded


def _check_arguments(given: Collection[str], arguments: Mapping[str, Any]) -> None:
    for name, (holds, words) in _CONDITIONS.items():
        if name in given and not holds(arguments):
            raise TaskError(f"{name} has no effect unless {words}.")


def _check_solver(given: Collection[str], config: SolverConfig) -> None:
    mode = config.backward_mode
    methods = {config.solver, config.backward_solver} if mode == "implicit" else {config.solver}
    for name in given:
        if mode not in _NEEDS_MODE.get(name, (mode,)):
            raise TaskError(f"{name} has no effect unless backward_mode is {' or '.join(_NEEDS_MODE[name])}.")
        if methods.isdisjoint(_NEEDS_SOLVER.get(name, methods)):
            raise TaskError(f"{name} has no effect unless solver is {' or '.join(_NEEDS_SOLVER[name])}.")
