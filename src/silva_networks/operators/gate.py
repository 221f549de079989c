"""The one gate in front of every fast path and certificate.

A fast path computes with a module's weights instead of calling it, and a certificate reasons from
them. Both are right only while the module does what its class says, which is decided here.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FunctionType
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import type_before_parametrizations

from .._torch.modes import is_transformed
from .._torch.modules import children, global_hooks, has_hooks, parameter_names, weight_hooks
from ..solvers.config import SolverConfig

Fingerprint = tuple[object, ...]
Expected = type[nn.Module] | Fingerprint | Callable[..., object] | None

DROPOUTS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout, nn.FeatureAlphaDropout)
_AUTOCAST_DEVICES = ("cpu", "cuda", "mps", "xpu")
_methods: WeakKeyDictionary[type, frozenset[str]] = WeakKeyDictionary()
_enabled = True  # Not per thread, because backward may run on a device's own thread.


def can_bypass(part: object, expected: Expected, *, recurse: bool = True, traceable: bool = False) -> bool:
    """Whether a fast path may stand in for `part`: it `is_unmodified`, and `fast_paths_allowed`.

    A `traceable` fast path uses only ordinary operations, so it may also run under `torch.func`,
    export and autocast.
    """
    allowed = _enabled if traceable else fast_paths_allowed()
    return allowed and is_unmodified(part, expected, recurse=recurse)


def is_unmodified(part: object, expected: Expected, *, recurse: bool = True) -> bool:
    """Whether `part` computes just what `expected` says. Certificates ask this.

    A module must have no hook (which is how pruning works), no parametrisation, no method replaced
    on the instance and no active dropout. No global module hook may be installed.

    Args:
        part: A module, a tuple of modules (for a fingerprint), or a bound method.
        expected: The module's exact class, and then its submodules must be of PyTorch's or this
            library's own classes. Or the `fingerprint` that it had when it was built, which also
            catches a submodule swapped for another of those. Or, for a method, the function that
            must not have been overridden. `None` matches nothing.
        recurse: False, with a class, when the fast path still calls the submodules.
    """
    if not all(map(_only_listens, global_hooks())):
        return False
    if isinstance(expected, type):
        return type(part) is expected and isinstance(part, nn.Module) and _is_standard(part, recurse)
    if isinstance(expected, tuple):
        modules = part if isinstance(part, tuple) else (part,)
        return fingerprint(*modules) == expected and all(map(_is_untouched_throughout, modules))
    return is_inherited(part, expected)


def is_inherited(method: object, function: object) -> bool:
    """Whether the bound `method` is `function`, not an override. Hooks cannot change a plain method."""
    return function is not None and getattr(method, "__func__", None) is function


def is_linear(module: object) -> bool:
    """Whether `module` is an `nn.Linear` that computes with its `current_weight` and its bias alone.

    This is wider than `is_unmodified`: the weight may be pruned, normalised or parametrised.
    """
    return (
        isinstance(module, nn.Linear)
        and type_before_parametrizations(module) is nn.Linear
        and "forward" not in vars(module)
        and not has_hooks(module, besides=weight_hooks(module))
        and all(map(_only_listens, global_hooks()))
    )


def current_weight(module: nn.Module, name: str = "weight") -> Tensor:
    """The weight that a call would use now. Pruning leaves the attribute stale until the next call."""
    for hook in weight_hooks(module):
        hook(module, ())
    return getattr(module, name)


def runs_as_written(part: object) -> bool:
    """Whether a function, or a module of any class, is free of hooks and the like at every depth.

    Only then can a certificate rely on what a user's own operator or activation promises.
    """
    return not isinstance(part, nn.Module) or is_unmodified(part, fingerprint(part))


def keeps_equation(model: nn.Module, family: Any) -> bool:
    """Whether `model`, which may be of a subclass, still computes what `family` does.

    A certificate of the whole model asks this, and then asks about each part that it reads.
    """
    methods = (
        is_unmodified(getattr(model, name), getattr(family, name)) for name in ("forward", "transition")
    )
    return all(methods) and runs_as_written(model)


def fingerprint(*modules: object) -> Fingerprint:
    """A value that changes when any part of `modules` is replaced by another kind, or reconfigured."""
    return tuple(
        (type(module), module.extra_repr(), parameter_names(module), fingerprint(*children(module)))
        if isinstance(module, nn.Module)
        else None
        for module in modules
    )


def fast_paths_allowed(like: Tensor | None = None) -> bool:
    """Whether this is ordinary eager PyTorch: no `torch.func` transform, export or autocast.

    Args:
        like: For a fast path that needs at least single precision, a tensor that it would work on.
    """
    if not _enabled or is_transformed() or any(map(torch.is_autocast_enabled, _AUTOCAST_DEVICES)):
        return False
    return like is None or like.element_size() >= 4


def can_skip_steps(config: SolverConfig, like: Tensor | None = None) -> bool:
    """Whether a family may start from a closed form, or take other steps than its map's.

    It may not when the user chose the solver or counts its steps, or the gradient is made from them.
    """
    counted = config.max_iter is not None or config.kept_steps or config.follows_steps
    return config.solver == "auto" and not counted and fast_paths_allowed(like)


@contextmanager
def fast_paths_off() -> Iterator[None]:
    """Makes every family iterate its plain equation, for tests and measurements. Certificates stay."""
    global _enabled
    before = _enabled
    _enabled = False
    try:
        yield
    finally:
        _enabled = before


def _only_listens(hook: object) -> bool:
    """The solver, the diagnostics and `FlopCounterMode` install global hooks that change nothing."""
    return _is_ours(hook) or getattr(hook, "__module__", None) == "torch.utils.module_tracker"


def _is_ours(thing: object) -> bool:
    return (getattr(thing, "__module__", None) or "").startswith("silva_networks.")


def _is_standard(module: nn.Module, recurse: bool) -> bool:
    return _is_untouched(module) and (
        not recurse
        or all(_has_known_class(child) and _is_standard(child, True) for child in children(module))
    )


def _has_known_class(module: nn.Module) -> bool:
    """A parametrised module fails this too: its class is made in `torch.nn.utils.parametrize`."""
    return _is_ours(type(module)) or type(module).__module__.startswith("torch.nn.modules.")


def _is_untouched_throughout(module: object) -> bool:
    if not isinstance(module, nn.Module):
        return module is None
    return _is_untouched(module) and all(map(_is_untouched_throughout, children(module)))


def _is_untouched(module: nn.Module) -> bool:
    kind = type(module)
    if kind not in _methods:
        _methods[kind] = frozenset(
            name for name in dir(kind) if isinstance(getattr(kind, name), FunctionType)
        )
    return not has_hooks(module) and _methods[kind].isdisjoint(vars(module)) and not _drops_out(module)


def _drops_out(module: nn.Module) -> bool:
    if isinstance(module, nn.MultiheadAttention):
        return module.training and module.dropout > 0
    return module.training and isinstance(module, DROPOUTS) and module.p > 0
