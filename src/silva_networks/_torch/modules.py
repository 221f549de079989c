"""Reads of `nn.Module`'s private state: for one, PyTorch has no public way to list a module's hooks."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Iterable, Iterator, Sized
from contextlib import contextmanager
from functools import cache
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.modules import module as registry
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

Module = TypeVar("Module", bound=nn.Module)


def has_hooks(module: nn.Module, besides: Sized = ()) -> bool:
    """Whether `module` itself has a forward or backward hook, `besides` these forward pre-hooks."""
    return bool(
        module._forward_hooks
        or len(module._forward_pre_hooks) > len(besides)
        or module._backward_hooks
        or module._backward_pre_hooks
    )


def weight_hooks(module: nn.Module) -> list[Any]:
    """The pre-hooks with which pruning and the older weight norms recompute a weight at each call."""
    kinds = (BasePruningMethod, SpectralNorm, WeightNorm)
    return [hook for hook in module._forward_pre_hooks.values() if isinstance(hook, kinds)]


def global_hooks() -> list[Any]:
    """The hooks that run for every module, as `register_module_forward_hook` installs them."""
    return [
        *registry._global_forward_hooks.values(),
        *registry._global_forward_pre_hooks.values(),
        *registry._global_backward_hooks.values(),
        *registry._global_backward_pre_hooks.values(),
    ]


@contextmanager
def after_every_forward(hook: Callable[..., None]) -> Iterator[None]:
    """A global forward hook that gets the keywords too, and runs even if the module raised."""
    handle = registry.register_module_forward_hook(hook, with_kwargs=True, always_call=True)
    try:
        yield
    finally:
        handle.remove()
        # PyTorch leaves this entry behind, and `torch.compile` would warn of global hooks ever after.
        registry._global_forward_hooks_with_kwargs.pop(handle.id, None)


def attribute_tables(module: nn.Module) -> list[dict[str, Any]]:
    """The dicts in which assignments to the module's own attributes, parameters and buffers land.

    There are none under `functional_call`, which only the stack shows. The module then holds another's
    tensors, and gets its own back without our help.
    """
    if any(frame.f_code.co_name.endswith("functional_call") for frame, _ in traceback.walk_stack(None)):
        return []
    return [vars(module), module._parameters, module._buffers]


def children(module: nn.Module) -> Iterable[nn.Module]:
    """Like `module.children()`, in a third of the time, and with a shared child listed each time."""
    return [child for child in module._modules.values() if child is not None]


def parameter_names(module: nn.Module) -> list[str]:
    """The sorted names of the module's own parameters. Tied ones are all listed."""
    return sorted(name for name, parameter in module._parameters.items() if parameter is not None)


def version(weight: Tensor) -> int:
    """Counts in-place changes. Autograd checks it for the tensors that it saves, and shows it nowhere."""
    return weight._version


def snapshot(module: Module, *only: str) -> Module:
    """An unmodified module, or `only` these children of it, on differentiable copies of its weights.

    A trusted map may be called during backward, when the originals may have been rebound or changed.
    Convolutions get their kernels with channels last, which each call would otherwise arrange.
    `copy.deepcopy` would cut the copies from the graph.
    """
    submodules: Any = module._modules
    weights = {name: _copy_of(weight) for name, weight in module._parameters.items()}
    parts = {name: snapshot(submodules[name]) for name in only or submodules}
    kind: type = type(module)
    copy: Any = object.__new__(_without_hooks(kind))
    # As plain attributes too, since `nn.Module.__getattr__` takes as long as a small operation.
    vars(copy).update(vars(module), _parameters=weights, _modules=parts, **weights, **parts)
    return copy


def _copy_of(weight: Tensor | None) -> Tensor | None:
    if weight is not None and weight.ndim == 4:
        return weight.clone(memory_format=torch.channels_last)
    return weight.clone() if weight is not None and torch.is_grad_enabled() else weight


@cache
def _without_hooks(kind: type[nn.Module]) -> type:
    """A subclass whose call is just its `forward`."""
    return type(kind.__name__, (kind,), {"__call__": kind.forward})
