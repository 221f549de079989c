"""A stand-in for an accelerator, whose tensors keep their data on the CPU.

As on any real one, backward runs on the device's own thread, and mixing devices raises. As on Apple's
MPS, which it claims to be, it has no float64, no sparse layouts and few decompositions.
Importing it changes PyTorch for good, so it needs a process of its own.
"""

from functools import partial

import torch
from torch.utils import backend_registration
from torch.utils._pytree import tree_leaves, tree_map_only

aten = torch.ops.aten
# PyTorch 2.13 registers no MPS kernel for these.
MISSING = {aten._linalg_eigh, aten._linalg_svd, aten.linalg_eig, aten.linalg_lstsq, aten.linalg_matrix_exp}
TAKE_CPU_TENSORS = {aten._to_copy, aten.copy_, aten.index, aten.index_put_, aten._index_put_impl_}
# PyTorch builds these by resizing an empty tensor, which a wrapper cannot follow.
FACTORIES = (aten.arange, aten.eye, aten.linspace, aten.fft_fftfreq, aten.fft_rfftfreq, aten.randperm)


class Backend(backend_registration._DummyBackendModule):
    """Random numbers come from the CPU's generator."""

    def get_rng_state(self, device=None):
        return torch.get_rng_state()

    def set_rng_state(self, state, device=None):
        torch.set_rng_state(state)

    def get_amp_supported_dtype(self):
        return [torch.float16]


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl
    is_mps = True

    def __new__(cls, host):
        if host.dtype in (torch.float64, torch.complex128) or host.layout != torch.strided:
            raise TypeError(f"The device has no {host.dtype} tensors with layout {host.layout}.")
        tensor = cls._make_wrapper_subclass(
            cls, host.shape, host.stride(), host.storage_offset(), dtype=host.dtype, device=DEVICE
        )
        tensor.host = host
        return tensor

    def __repr__(self):
        return f"OnDevice({self.host})"

    def tolist(self):
        return self.host.tolist()

    def new_tensor(self, data, **options):
        return self.host.new_tensor(data, **options).to(DEVICE)

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        return run(operation, *args, **kwargs or {})


def run(operation, *args, **kwargs):
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    if operation.overloadpacket in MISSING:
        raise NotImplementedError(f"The device has no {operation}.")
    if operation is aten._copy_from.default:
        return run(aten.copy_.default, args[1], args[0])
    if operation.overloadpacket not in TAKE_CPU_TENSORS and any(t.is_cpu and t.ndim for t in tensors):
        raise RuntimeError(f"{operation} was given tensors on two devices.")
    if operation is aten.convolution_backward_overrideable.default:
        return run(aten.convolution_backward.default, *args[:3], None, *args[3:])
    if operation is aten._efficientzerotensor.default:
        operation = aten.zeros.default
    target = kwargs.get("device")
    host_args, host_kwargs = tree_map_only(OnDevice, lambda tensor: tensor.host, (args, kwargs))
    result = operation(*host_args, **(host_kwargs | {"device": "cpu"} if target else host_kwargs))
    if target and target.type == "cpu":
        return result
    # An in-place operation must hand back the very tensor that it was given.
    given = {id(getattr(t, "host", t)): t for t in tensors} if operation._schema.is_mutable else {}
    return tree_map_only(torch.Tensor, partial(_wrap, given), result)


def _wrap(given, host):
    tensor = given.get(id(host))
    if tensor is None:
        return OnDevice(host.resolve_conj().resolve_neg())
    if tensor.shape != host.shape:  # As by `unsqueeze_`.
        tensor.data = OnDevice(host)
    return tensor


def _from_data(build, data, *args, device=None, **options):
    return build(data, *args, **options).to(device)


backend_registration._setup_privateuseone_for_python_backend("standin", Backend())
DEVICE = torch.device("standin", 0)
_fallback = torch.library.Library("_", "IMPL")
_fallback.fallback(run, "PrivateUse1")
_kernels = torch.library.Library("aten", "IMPL")
for _packet in (*FACTORIES, aten._efficientzerotensor):
    for _name in _packet.overloads():
        if "out" not in _name and "generator" not in _name:
            _kernels.impl(getattr(_packet, _name), partial(run, getattr(_packet, _name)), "PrivateUse1")
torch.tensor = partial(_from_data, torch.tensor)
torch.as_tensor = partial(_from_data, torch.as_tensor)
torch.__future__.set_overwrite_module_params_on_conversion(True)
