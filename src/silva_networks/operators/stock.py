"""Whether a model and its solve are as the library set them up, which its fast paths rely on."""

from __future__ import annotations

from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from .._torch.modes import autocast_dtype, is_transformed
from ..solvers.config import SolverConfig
from .layer import is_plain

Module = TypeVar("Module", bound=nn.Module)
Outline = list[tuple[object, ...]]


def outline(*modules: nn.Module) -> Outline:
    """A value that changes when any part of `modules` is replaced, reconfigured or given a hook."""
    return [
        (type(part), part.extra_repr(), is_plain(part, type(part)), *_weights(part))
        for module in modules
        for part in module.modules()
    ]


def _weights(module: nn.Module) -> list[str]:
    return sorted(name for name, parameter in module._parameters.items() if parameter is not None)


def is_stock(built: Outline | None, *modules: nn.Module) -> bool:
    """Whether `modules` still have the outline that they were `built` with, and no dropout is on."""
    if built is None or outline(*modules) != built:
        return False
    parts = (part for module in modules for part in module.modules())
    return not any(isinstance(part, nn.Dropout | nn.Dropout2d) and part.training and part.p for part in parts)


def snapshot(module: Module, *only: str) -> Module:
    """A stock module, or `only` these children of it, on differentiable copies of its present weights.

    A trusted map may be called during backward, when the originals may have been rebound or changed.
    Convolutions get their kernels with channels last, which each call would otherwise arrange.
    """
    if is_transformed():
        return module
    children: Any = module._modules
    weights = {
        name: weight.clone(memory_format=torch.channels_last if weight.ndim == 4 else torch.preserve_format)
        if weight is not None
        else None
        for name, weight in module._parameters.items()
    }
    copy = object.__new__(type(module))
    parts = {name: snapshot(children[name]) for name in only or children}
    vars(copy).update(vars(module), _parameters=weights, _modules=parts)
    return copy


def has_own_transition(model: nn.Module, family: type[nn.Module]) -> bool:
    """Whether nothing overrides the `transition` method of `family`."""
    return getattr(model.transition, "__func__", None) is vars(family)["transition"]


def is_plain_arithmetic(like: Tensor) -> bool:
    """Whether work on `like` is in single or double precision, and under no transform."""
    return like.element_size() >= 4 and not (is_transformed() or autocast_dtype(like.device))


def leaves_steps_free(config: SolverConfig) -> bool:
    """Whether only the solution matters, so that the start and the steps are the family's to choose."""
    counted = config.max_iter is not None or config.indexing or config.follows_steps
    return config.solver == "auto" and not counted
