import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck
from torch.func import jacfwd, jacrev, vmap
from torch.nn.functional import pad
from torch.testing import assert_close

from silva_networks import ConvergenceError, solve_root

DTYPES = [torch.float32, torch.float64]


def close(actual, expected):
    rtol = 1e-8 if actual.dtype == torch.float64 else 1e-4
    assert_close(actual, expected.to(actual.dtype), rtol=rtol, atol=0)


def bound(start, on, off, batch_dims=0):
    """A + B ⇌ C at rest."""

    def g(z):
        rate = on * z[..., 0] * z[..., 1] - off * z[..., 2]
        return torch.stack((-rate, -rate, rate), -1)

    return solve_root(g, start, batch_dims=batch_dims).z


def bound_exactly(start, on, off):
    a, b = (start.double()[..., :2] + start.double()[..., 2:]).unbind(-1)
    constant = off / on
    excess = a - b + constant
    free = 2 * constant * b / (excess + (excess**2 + 4 * constant * b).sqrt())
    return torch.stack((a - b + free, free, b - free), -1)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("on", "off", "a", "b"),
    [(1e6, 1e-3, 1e-3, 1e-5), (1e3, 1e-2, 1, 1e-2), (1e9, 1e-3, 1, 1e-2), (1e6, 1, 1, 1e-12)],
)
def test_stiff_binding_keeps_both_totals_and_their_gradients(on, off, a, b, dtype):
    start = torch.tensor([a, b, 0], dtype=dtype, requires_grad=True)
    on = torch.tensor(on, dtype=dtype, requires_grad=True)
    z, exact = bound(start, on, off), bound_exactly(start, on.double(), off)
    close(z, exact)
    for found, truth in zip(*(torch.autograd.grad(v[1], (start, on)) for v in (z, exact)), strict=True):
        close(found, truth)


def test_second_derivatives_and_torch_func(float64):
    starts = torch.tensor([[1.0, 0.3, 0.1], [2.0, 0.5, 0.0]])
    inputs = (starts[0].clone().requires_grad_(), torch.tensor(5.0, requires_grad=True), 0.7)
    assert gradcheck(bound, inputs, fast_mode=True)
    assert gradgradcheck(bound, inputs, fast_mode=True)
    for jacobian in (jacrev, jacfwd):
        close(*(vmap(jacobian(f), (0, None, None))(starts, 1e6, 1.0) for f in (bound, bound_exactly)))


@pytest.mark.parametrize("fast", [1e3, 1e6, 1e9])
def test_a_slow_exchange_between_fast_ones_is_right_or_raises(fast):
    def g(z):
        flows = torch.tensor([fast, 1, fast]) * (z[:3] - 0.7 * z[1:])
        return pad(flows, (1, 0)) - pad(flows, (0, 1))

    shares = 0.7 ** -torch.arange(4.0)
    if fast > 1e7:  # The slow rate is lost in the Jacobian's rounding.
        with pytest.raises(ConvergenceError):
            solve_root(g, torch.eye(4)[0])
    else:
        close(solve_root(g, torch.eye(4)[0]).z, shares / shares.sum())


@pytest.mark.parametrize("spread", [0.01, 0.2])
def test_similar_samples_keep_their_own_totals(spread, float64):
    rates = torch.rand(20, 20) * (1 + spread * torch.rand(6, 20, 20))
    generator = rates - rates.sum(2).diag_embed()
    start = torch.rand(6, 20)
    z = solve_root(lambda z: (z[:, None] @ generator)[:, 0], start, batch_dims=1).z
    close(z, (start[:, None] @ (10 * generator).matrix_exp())[:, 0])


@pytest.mark.parametrize("batch_dims", [0, 1])
def test_many_totals_with_and_without_matrices(batch_dims):
    start = torch.tensor([1, 0.01, 0]) * (1 + torch.rand(400, 1))
    close(bound(start, 1e3, 1e-2, batch_dims), bound_exactly(start, 1e3, 1e-2))


def test_an_equation_that_is_redundant_only_near_the_start_still_counts():
    def g(z):
        return torch.stack((z[0] - 5, (z[0] - 3).relu() * (z[1] - 2)))

    close(solve_root(g, torch.ones(2)).z, torch.tensor([5.0, 2.0]))
