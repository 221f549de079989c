"""Random problems against dense float64 truth."""

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from silva_networks import ConvergenceError, SolverConfig, solve_equilibrium

seeded = settings(max_examples=80, deadline=None, derandomize=True, database=None)
STRUCTURES = {
    "tensor": (lambda z: z, lambda z: z),
    "tuple": (lambda z: (z[:, :1], z[:, 1:]), lambda z: torch.cat(z, 1)),
    "dict": (lambda z: {"a": z[:, :1], "b": z[:, 1:]}, lambda z: torch.cat((z["a"], z["b"]), 1)),
}
COMMON = {
    "seed": st.integers(0, 10**6),
    "size": st.integers(2, 40),
    "dtype": st.sampled_from([torch.float32, torch.float64]),
    "batch_dims": st.integers(0, 1),
}


def row_errors(value, truth, batch_dims):
    rows = len(truth) if batch_dims else 1
    return (
        (value.double() - truth).reshape(rows, -1).norm(dim=1) / truth.reshape(rows, -1).norm(dim=1)
    ).max()


@seeded
@given(
    **COMMON,
    solver=st.sampled_from(["auto", "picard", "anderson", "broyden", "newton"]),
    backward=st.sampled_from(["auto", "gmres", "picard", "anderson", "broyden"]),
    structure=st.sampled_from(list(STRUCTURES)),
    scale=st.integers(-12, 12),
    loss_scale=st.integers(-12, 12),
    norm=st.floats(0.05, 0.98),
)
def test_contractions_are_solved(
    seed, size, dtype, batch_dims, solver, backward, structure, scale, loss_scale, norm
):
    torch.manual_seed(seed)
    a = torch.randn(size, size, dtype=torch.float64)
    a = a + a.T if seed % 2 else a
    a = (norm * a / torch.linalg.matrix_norm(a, 2)).to(dtype)
    x = (10.0**scale * torch.randn(3, size, dtype=dtype)).requires_grad_()
    g = 10.0**loss_scale * torch.randn(3, size, dtype=dtype)
    split, join = STRUCTURES[structure]
    config = SolverConfig(solver=solver, backward_solver=backward, anderson_batch_dims=batch_dims)
    z = join(
        solve_equilibrium(
            lambda z, x: split(join(z) @ a + x), split(torch.zeros_like(x)), config, args=(x,)
        ).z
    )
    inverse = torch.linalg.inv(torch.eye(size) - a.double())
    bound = 2 * (1e-5 if dtype == torch.float32 else 1e-10) / (1 - norm)
    assert row_errors(z, x.double() @ inverse, batch_dims) < bound
    assert row_errors(torch.autograd.grad(z, x, g)[0], g.double() @ inverse.T, batch_dims) < bound


@seeded
@given(**COMMON, gain=st.floats(0.5, 3), activation=st.sampled_from([torch.tanh, torch.relu, torch.sin]))
def test_any_map_is_solved_or_raises(seed, size, dtype, batch_dims, gain, activation):
    torch.manual_seed(seed)
    w, x = gain * torch.randn(size, size, dtype=dtype) / size**0.5, torch.randn(2, size, dtype=dtype)
    config = SolverConfig(anderson_batch_dims=batch_dims)
    try:
        z = solve_equilibrium(lambda z, x: activation(z @ w + x), torch.zeros_like(x), config, args=(x,)).z
    except ConvergenceError:
        assert torch.linalg.matrix_norm(w, 2) > 1
        return
    image = activation(z.double() @ w.double() + x)
    assert (image - z).norm() <= 2e-5 * image.norm()
