"""The ways in which users change a module. Each alters its output or its gradient by a tenth or so.

Each returns whether it applied: pruning and parametrisation need a weight.
"""

import torch
from torch import nn
from torch.nn.utils import parametrize, prune


def _shrink(value):
    if isinstance(value, tuple):
        return tuple(map(_shrink, value))
    return 0.9 * value if isinstance(value, torch.Tensor) and value.is_floating_point() else value


class _Shrink(nn.Module):
    def forward(self, weight):
        return 0.9 * weight


def _on_a_weight(change):
    def apply(module):
        name = next((name for name, _ in module.named_parameters(recurse=False)), None)
        return name is not None and change(module, name) is not None

    return apply


def _prune(module, name):
    """Then the weight moves, as in training, so that the pruned copy is stale until the next call."""
    prune.l1_unstructured(module, name, 0.25)
    return getattr(module, f"{name}_orig").data.mul_(0.9)


def _subclass(module):
    class Changed(type(module)):
        def forward(self, *args, **keywords):
            return _shrink(super().forward(*args, **keywords))

    Changed.forward.__wrapped__ = type(module).forward  # Keeps the signature.
    module.__class__ = Changed
    return True


def _replace_forward(module):
    forward = module.forward
    module.forward = lambda *args, **keywords: _shrink(forward(*args, **keywords))
    module.forward.__wrapped__ = forward
    return True


CHANGES = {
    "forward hook": lambda module: module.register_forward_hook(lambda _, __, output: _shrink(output)),
    "pre-hook": lambda module: module.register_forward_pre_hook(lambda _, args: _shrink(args)),
    "backward hook": lambda module: module.register_full_backward_hook(lambda _, grads, __: _shrink(grads)),
    "backward pre-hook": lambda module: module.register_full_backward_pre_hook(lambda _, g: _shrink(g)),
    "subclass": _subclass,
    "replaced forward": _replace_forward,
    "pruning": _on_a_weight(_prune),
    "parametrisation": _on_a_weight(
        lambda module, name: parametrize.register_parametrization(module, name, _Shrink())
    ),
}
