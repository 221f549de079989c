"""What PyTorch is doing to the code that runs now, for fast paths that must then stand aside.

PyTorch has no public way to ask whether `torch.func`, forward-mode autograd or a backward pass is active,
or to read a value beneath their wrappers.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import wraps
from typing import ParamSpec, TypeVar

import torch
from torch import Tensor
from torch._C import _functorch
from torch.autograd import forward_ad

from . import pytree

P = ParamSpec("P")
R = TypeVar("R")

_eager_lock = threading.Lock()
_eager_stance = ExitStack()
_eager_callers = 0


def is_exporting() -> bool:
    """Whether `torch.export` is tracing. In PyTorch 2.11, `torch.compiler.is_exporting` says so under
    `torch.compile` too, so it serves only in code that is `uncompiled`."""
    return torch.compiler._is_exporting_flag


def is_transformed() -> bool:
    """Whether this runs under `torch.func`, forward-mode autograd or `torch.export`. These allow
    only ordinary operations: no `out=`, no hand-written backward, no branch on a tensor's value."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0 or is_exporting()


def is_in_backward() -> bool:
    """Whether a backward pass is running this code, as it does when it recomputes a checkpointed segment.
    `torch.utils.checkpoint` asks in the same way."""
    return torch._C._current_graph_task_id() != -1


def uncompiled(function: Callable[P, R]) -> Callable[P, R]:
    """Keeps `torch.compile` out of code that reads values, which it would compile again for each one.
    As a decorator, `torch.compiler.disable` would import the compiler for everyone."""

    def call(*args: P.args, **keywords: P.kwargs) -> R:
        # The compiler may have given up on this frame, and still take up the next.
        compiling = torch.compiler.is_compiling() or torch._C._dynamo.eval_frame.get_eval_frame_callback()
        if compiling and not is_exporting():
            return torch.compiler.disable(function)(*args, **keywords)
        return function(*args, **keywords)

    call.__code__ = call.__code__.replace()  # The compiler counts its attempts for each code object.
    return wraps(function)(call)


@contextmanager
def eagerly() -> Iterator[None]:
    """Runs compiled functions as plain Python. That holds for all threads, so the last one out undoes it."""
    global _eager_callers
    with _eager_lock:
        if not _eager_callers and "torch._dynamo" in sys.modules:
            _eager_stance.enter_context(torch.compiler.set_stance("force_eager"))
        _eager_callers += 1
    try:
        yield
    finally:
        with _eager_lock:
            _eager_callers -= 1
            if not _eager_callers:
                _eager_stance.close()


@contextmanager
def outside_inference() -> Iterator[None]:
    """Turns `inference_mode` into `no_grad`, for code that takes Jacobian products of its own."""
    differentiate = torch.is_grad_enabled()
    with torch.inference_mode(False), torch.set_grad_enabled(differentiate):
        yield


def ordinary_tensors(values: R) -> R:
    """`values`, with a copy of each tensor that was made in inference mode, which autograd cannot save.
    Call it outside that mode."""
    if not any(isinstance(leaf, Tensor) and leaf.is_inference() for leaf in pytree.tree_leaves(values)):
        return values
    return pytree.tree_map_only(Tensor, torch.clone, values)


def unwrapped(values: Tensor) -> Tensor:
    """The ordinary tensor beneath `torch.func`'s wrappers. It has every `vmap` dimension."""
    while _functorch.is_functorch_wrapped_tensor(values):
        values = _functorch.get_unwrapped(values)
    return values


def is_batched(grad: Tensor) -> bool:
    """Whether a backward pass runs under `vmap` or `is_grads_batched`."""
    return _functorch.is_legacy_batchedtensor(grad) or _functorch.is_batchedtensor(grad)


def largest(values: Tensor) -> float:
    """The largest of `values`. Under `vmap`, where `float` fails, the largest over its dimensions too."""
    if not torch._C._are_functorch_transforms_active():
        return float(values.detach().max())
    with torch._C._DisableFuncTorch():
        return float(unwrapped(values).detach().max())


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    return torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else None


def full_precision(device: torch.device) -> AbstractContextManager[object]:
    """Leaves autocast, if it is on."""
    return torch.autocast(device.type, enabled=False) if autocast_dtype(device) else nullcontext()


def assert_in_graph(condition: Tensor, message: str) -> None:
    """An assertion that an exported program keeps. The public `torch._check` takes no tensor."""
    torch._assert_async(condition, message)
