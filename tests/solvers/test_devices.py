"""What a CPU can show about other devices: when tensors are read, and where they are made."""

from contextlib import contextmanager
from unittest import mock

import pytest
import torch
from families.test_contract import CASES, Trial, build
from torch.utils._python_dispatch import TorchDispatchMode

from silva_networks import SolverConfig, solve_equilibrium

pytestmark = pytest.mark.cpu("they stand in for another device")

# Operations whose result, or its size, the host must wait for. Between them they serve item, bool,
# float, int and the checked forms of torch.linalg.
READS = {"_local_scalar_dense", "equal", "allclose", "nonzero", "masked_select", "_linalg_check_errors"}
READS |= {"_unique2", "unique_dim", "unique_consecutive", "bincount"}


class Reads(TorchDispatchMode):
    """Counts the reads that would wait for a device."""

    count = 0

    def note(self):
        self.count += 1

    def __torch_dispatch__(self, operation, _types, args=(), kwargs=None):
        name = operation.overloadpacket.__name__
        indices = args[1] if name in ("index", "index_put", "index_put_") else ()
        if name in READS or any(index is not None and index.dtype == torch.bool for index in indices):
            self.note()
        return operation(*args, **kwargs or {})


@contextmanager
def counting_reads():
    reads = Reads()

    def counted(method):  # On a CPU these never reach the dispatcher. `numpy` must follow `cpu`.
        return lambda *args, **kwargs: (reads.note(), method(*args, **kwargs))[1]

    methods = {name: counted(getattr(torch.Tensor, name)) for name in ("cpu", "tolist", "__array__")}
    with mock.patch.multiple(torch.Tensor, **methods), reads:
        yield reads


def test_every_kind_of_read_is_counted():
    x = torch.ones(1)
    kinds = [float, int, bool, torch.Tensor.item, torch.nonzero, x.equal, lambda x: x[x > 0]]
    kinds += [lambda x: x.tolist(), lambda x: x.cpu().numpy(), lambda x: torch.linalg.inv(x[None])]
    for read in kinds:
        with counting_reads() as reads:
            read(x + 1)
        assert reads.count == 1, read


def slow_solve(**options):
    rotation = 0.97 * torch.linalg.qr(torch.randn(40, 40)).Q
    x = (0.02 * torch.randn(4, 40)).requires_grad_()

    def f(z, x):
        return torch.tanh(z @ rotation + x)

    return solve_equilibrium(f, torch.zeros(4, 40), SolverConfig(**options), args=(x,), batch_dims=1)


# Reads for each evaluation, at most. GMRES, which Newton's method uses too, reads at each step on a CPU.
SHARES = {"auto": 0.5, "picard": 0.25, "anderson": 0.5, "broyden": 0.5, "newton": 1.5, "gmres": 1.5}


@pytest.mark.parametrize("solver", ["auto", "picard", "anderson", "broyden", "newton"])
def test_a_long_solve_seldom_waits_for_the_device(solver):
    with counting_reads() as reads:
        result = slow_solve(solver=solver)
    assert 0 < reads.count <= SHARES[solver] * result.evaluations


@pytest.mark.parametrize("solver", ["auto", "picard", "anderson", "broyden", "gmres"])
def test_a_long_backward_solve_seldom_waits_for_the_device(solver):
    result = slow_solve(backward_solver=solver)
    with counting_reads() as reads:
        result.z.sin().sum().backward()
    assert 0 < reads.count <= SHARES[solver] * result.backward.evaluations


@pytest.mark.parametrize("case", CASES, ids=str)
def test_tensors_are_made_on_the_inputs_device(case):
    """Any that is made on the default device has no data here, and fails when it is used."""
    model, trial = build(case), Trial(case)
    leaves, run_backward = tuple(trial.leaves(model)), torch.autograd.graph._engine_run_backward
    with torch.device("meta"):
        output = trial(model)
        # Not by `autograd.grad`, whose call switches the default device back.
        gradients = run_backward((output,), (output.detach().cos(),), False, False, leaves, True, False)
    assert all(value.isfinite().all() for value in (output, *gradients) if value is not None)
