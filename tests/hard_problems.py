"""Hard fixed-point problems whose answers are known without our solvers.

`python tests/hard_problems.py 10000` runs that many draws and counts the outcomes.
"""

import sys
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

from silva_networks import ConvergenceError, solve_equilibrium


@dataclass
class Draw:
    """z = function(z, *parameters), in float64. Each entry of the answer is judged against its `scale`."""

    function: Callable
    parameters: list
    start: torch.Tensor
    solution: torch.Tensor
    scale: torch.Tensor


def orthogonal(rng, size):
    return torch.from_numpy(np.linalg.qr(rng.normal(size=(size, size)))[0])


def normal(rng, *shape):
    return torch.from_numpy(rng.normal(size=shape))


def rates(rng, size):
    """Some fast modes, and some as slow as 0.9999."""
    slowest = 1 - 10 ** rng.uniform(-4, -0.3)
    values = rng.uniform(-0.5, rng.uniform(0, slowest), size)
    count = rng.integers(1, 3)
    values[:count] = 1 - (1 - slowest) * rng.uniform(1, 2, count)
    return torch.from_numpy(values)


def affine(z, matrix, offset):
    return matrix @ z + offset


def around(matrix, solution, scale=None):
    scale = solution.square().mean().sqrt().expand_as(solution) if scale is None else scale
    return Draw(affine, [matrix, solution - matrix @ solution], torch.zeros_like(solution), solution, scale)


def slow(rng):
    size = int(rng.choice([2, 5, 20, 60]))
    basis = orthogonal(rng, size)
    return around(basis * rates(rng, size) @ basis.T, normal(rng, size))


def mixed_scales(rng):
    """Independent or weakly linked unknowns in units from 1e-6 to 1e6."""
    size = int(rng.choice([2, 4, 12]))
    scale = torch.from_numpy(10 ** rng.uniform(-6, 6, size))
    diagonal = rates(rng, size)[rng.permutation(size)]
    links = normal(rng, size, size).tril(-1) * (1 - diagonal.abs())[:, None] / size * rng.integers(2)
    solution = torch.from_numpy(rng.uniform(0.5, 2, size) * rng.choice([-1, 1], size))
    return around(scale[:, None] * (diagonal.diag() + links) / scale, scale * solution, scale)


def non_normal(rng):
    size = int(rng.choice([3, 8, 24]))
    diagonal = torch.from_numpy(rng.uniform(-0.9, 1 - 10 ** rng.uniform(-2, -0.5), size))
    shear = normal(rng, size, size).triu(1) * rng.uniform(0.5, 3) / size**0.5
    basis = orthogonal(rng, size)
    return around(basis @ (diagonal.diag() + shear) @ basis.T, normal(rng, size))


def chain(rng):
    """Each link copies the one before it, perhaps lazily."""
    size = int(10 ** rng.uniform(1.3, 2.8))
    stay = torch.tensor(rng.choice([0, 0.5]))
    source = torch.zeros(size, dtype=torch.float64)
    source[0] = 1

    def function(z, stay, source):
        return stay * z + (1 - stay) * (torch.cat((z[:1] * 0, z[:-1])) + source)

    ones = torch.ones_like(source)
    return Draw(function, [stay, source], 0 * source, ones, ones)


def several(rng):
    """A saturating map with many fixed points. The answer is the one that plain iteration reaches."""
    size = int(rng.choice([1, 3, 12]))
    basis = orthogonal(rng, size)
    gains = torch.from_numpy(rng.uniform(0, 1, size))
    matrix = basis * (gains / gains.max() * rng.uniform(1.02, 2)) @ basis.T
    step = torch.tensor(rng.choice([1, 0.3, 0.05]))
    offset = normal(rng, size) * 10 ** rng.uniform(-3, -0.5)
    start = normal(rng, size) * rng.choice([0, 1])

    def function(z, matrix, offset, step):
        return z + step * (torch.tanh(matrix @ z + offset) - z)

    z, w, b, h = start.numpy(), matrix.numpy(), offset.numpy(), step.item()
    while np.abs(residual := np.tanh(w @ z + b) - z).max() > 1e-9:
        z = z + h * residual
    for _ in range(2):
        value = np.tanh(w @ z + b)
        z = z + np.linalg.solve(np.eye(size) - (1 - value**2)[:, None] * w, value - z)
    solution = torch.from_numpy(z)
    return Draw(function, [matrix, offset, step], start, solution, solution.norm().expand(size) / size**0.5)


def warm(rng):
    draw = [slow, mixed_scales, non_normal][rng.integers(3)](rng)
    draw.start = draw.solution + draw.scale * normal(rng, len(draw.start)) * 10 ** rng.uniform(-9, -0.5)
    return draw


def hidden(rng):
    """The start is far off along fast modes, and a little off along one slow mode."""
    size = int(rng.choice([2, 10, 40]))
    basis = orthogonal(rng, size)
    values = torch.from_numpy(rng.uniform(-1, 1, size) * rng.uniform(0.1, 0.8))
    values[0] = 1 - 10 ** rng.uniform(-4, -2)
    draw = around(basis * values @ basis.T, normal(rng, size))
    error = normal(rng, size)
    error[0] = 10 ** rng.uniform(-9, -0.5)
    draw.start = draw.solution + basis @ error
    return draw


KINDS = (slow, mixed_scales, non_normal, chain, several, warm, hidden)


def linearized(draw, z):
    """J and (I − J)⁻¹ at `z`, in units of each entry's scale."""
    jacobian = torch.func.jacrev(draw.function)(z, *draw.parameters) * draw.scale / draw.scale[:, None]
    return jacobian, torch.linalg.inv(torch.eye(len(z)) - jacobian)


def outcome(seed):
    """`right`, `raised` or `wrong`, or `unsolvable` where rounding alone can move the answer by a tenth."""
    rng = np.random.default_rng(seed)
    draw = KINDS[seed % len(KINDS)](rng)
    dtype, tol = [(torch.float32, 1e-5), (torch.float64, 1e-10)][seed // len(KINDS) % 2]
    size = len(draw.start)
    jacobian, inverse = linearized(draw, draw.solution)
    # What ten roundings of the data and of the map can do, at each entry's own scale.
    gain = max(1, torch.linalg.matrix_norm(jacobian, 2).item()) if size < 100 else 1
    forced = 10 * torch.finfo(dtype).eps * gain * inverse.abs().sum(1).max().item()
    if forced > 0.1:
        return "unsolvable"
    shift = torch.zeros(size, dtype=dtype, requires_grad=True)
    parameters = [parameter.to(dtype) for parameter in draw.parameters]
    weights = normal(rng, size)
    try:
        z = solve_equilibrium(lambda z: draw.function(z, *parameters) + shift, draw.start.to(dtype)).z
        (gradient,) = torch.autograd.grad(z, shift, (weights / draw.scale).to(dtype))
    except ConvergenceError:
        return "raised"
    exact = inverse.T @ weights
    state_error = ((z - draw.solution) / draw.scale).abs().max()
    gradient_error = (gradient * draw.scale - exact).norm() / exact.norm()
    # Where the map bends, the gradient also moves with the state, which a single rounding displaces.
    displacement = torch.finfo(dtype).eps * inverse @ inverse[inverse.abs().sum(1).argmax()].sign()
    moved = linearized(draw, draw.solution + draw.scale * displacement)[1].T @ weights
    bent = (moved - exact).norm() / exact.norm()
    limit = max(100 * tol, forced)
    return "right" if state_error <= limit and gradient_error <= max(limit, bent) else "wrong"


if __name__ == "__main__":
    torch.set_num_threads(1)
    outcomes = {seed: outcome(seed) for seed in range(int(sys.argv[1]))}
    print(Counter(outcomes.values()))
    print({seed: found for seed, found in outcomes.items() if found in ("raised", "wrong")})
