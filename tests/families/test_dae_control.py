"""`integrate` with a tolerance, against closed forms and SciPy."""

import math

import numpy as np
import pytest
import torch
from scipy.integrate import quad, solve_ivp
from torch.testing import assert_close

from silva_networks import ConvergenceError, SILVAImplicitDAEStep

pytestmark = pytest.mark.usefixtures("float64")


def integrate(y, times, dynamics, constraint=None, z=None, stages=3, **options):
    y = torch.as_tensor(y)
    z = y[:, :0].detach() if z is None else torch.as_tensor(z)
    step = SILVAImplicitDAEStep.collocation("radau", stages)
    return torch.cat(step.integrate(y, z, torch.as_tensor(times), dynamics, constraint, **options), 2)


def robertson(a, b, c):
    return 1e4 * b * c - 0.04 * a, 0.04 * a - 1e4 * b * c - 3e7 * b * b, 3e7 * b * b


def van_der_pol(x, v):
    return v, 1e3 * ((1 - x * x) * v - x)


def hires(a, b, c, d, e, f, g, h):
    bound = 280 * f * h - 1.81 * g
    return (
        -1.71 * a + 0.43 * b + 8.32 * c + 0.0007,
        1.71 * a - 8.75 * b,
        -10.03 * c + 0.43 * d + 0.035 * e,
        8.32 * b + 1.71 * c - 1.12 * d,
        -1.745 * e + 0.43 * f + 0.43 * g,
        -280 * f * h + 0.69 * d + 1.71 * e - 0.43 * f + 0.69 * g,
        bound,
        -bound,
    )


def stacked(rates):
    return lambda y, z: torch.stack(rates(*y))


def by_scipy(rates, start, times):
    solution = solve_ivp(
        lambda _, y: rates(*y), (0, times[-1]), start, "LSODA", times, rtol=1e-11, atol=1e-20
    )
    return torch.from_numpy(solution.y.T)


@pytest.mark.parametrize(("stages", "rtol"), [(3, 1e-3), (6, 1e-7)])
@pytest.mark.parametrize(
    ("rates", "start", "times", "atol"),
    [
        (robertson, [1.0, 0, 0], [0, 0.4, 40, 4e5, 1e9], 1e-16),
        (van_der_pol, [2.0, 0], [0, 0.5, 1.2], 1e-9),
        (hires, [1.0, 0, 0, 0, 0, 0, 0, 0.0057], [0, 5, 321.8122], 1e-10),
    ],
)
def test_stiff_problems_meet_the_tolerance(rates, start, times, atol, stages, rtol):
    y = integrate([start], times, stacked(rates), stages=stages, rtol=rtol, atol=atol)
    assert_close(y[:, 0], by_scipy(rates, start, times), rtol=3 * rtol, atol=3 * atol)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_robertson_as_a_dae_from_a_wrong_guess(dtype):
    times = [0, 1e-3, 40, 4e3]
    y = integrate(
        torch.tensor([[1.0, 0]], dtype=dtype),
        times,
        lambda y, z: torch.stack(robertson(*y, *z)[:2]),
        lambda y, z: y.sum() + z - 1,
        z=[[0.3]],
        rtol=1e-5,
        atol=1e-10,
    )
    error = (y[:, 0] - by_scipy(robertson, [1, 0, 0], times)).abs()
    assert (error.amax(0) < torch.tensor([1e-5, 1e-9, 1e-5])).all()


def test_float32_keeps_tiny_unknowns_accurate_and_passes_zeros_in_few_steps():
    times = [0, 40, 1e9]
    y = integrate(torch.eye(1, 3).float(), times, stacked(robertson), rtol=1e-3, atol=1e-16)
    assert_close(y[:, 0].double(), by_scipy(robertson, [1, 0, 0], times), rtol=1e-3, atol=1e-16)

    wave = (torch.arange(100) * math.tau / 100).sin()[None].float()
    y = integrate(
        wave, [0, 1.0], lambda y, z: 400 * (y.roll(1) + y.roll(-1) - 2 * y), rtol=1e-5, max_steps=50
    )
    assert_close(y[-1], wave * math.exp(800 * (math.cos(math.tau / 100) - 1)), rtol=0, atol=2e-6)


def test_a_very_different_sample_gets_its_own_steps():
    frequencies = torch.tensor([1.0] * 600 + [40.0])
    start = torch.stack((torch.ones(601), torch.zeros(601), frequencies), 1)
    times = torch.tensor([0, 0.3, 1])
    y = integrate(start, times, stacked(lambda x, v, w: (w * v, -w * x, 0 * w)), rtol=1e-4, atol=1e-4)
    assert_close(y[..., 0], (times[:, None] * frequencies).cos(), atol=3e-4, rtol=0)


def test_a_large_batch_whose_constraint_needs_pivoting():
    y = torch.linspace(1, 2, 600)[:, None]
    swapped = lambda y, z: z.flip(0) - torch.cat((y, -y))  # noqa: E731
    u = integrate(y, [0, 1.0], lambda y, z: z[:1], swapped, z=torch.zeros(600, 2), rtol=1e-5)
    assert_close(u[-1], y * torch.tensor([1, -1, 1]) / math.e, rtol=1e-5, atol=0)


@pytest.mark.parametrize(("times", "tracked"), [([0, 2.0], False), ([0, 0.7, 2.0], True)])
def test_an_input_that_jumps_through_a_steep_constraint(times, tracked):
    height = torch.tensor(4.0, requires_grad=tracked)

    def constraint(t, y, z):
        return z.exp() - torch.where(t >= 0.7, height, 0).exp()

    u = integrate([[0.0]], times, lambda t, y, z: z - y, constraint, [[0.0]], time_dependent=True, rtol=1e-4)
    assert_close(u[-1, 0], torch.tensor([4 - 4 * math.exp(-1.3), 4]), rtol=1e-4, atol=0)
    if tracked:
        assert torch.autograd.grad(u[-1, 0, 0], height)[0] == pytest.approx(1 - math.exp(-1.3), rel=1e-4)


@pytest.mark.parametrize("width", [1, 12])
def test_stiffness_that_ends_suddenly(width):
    def dynamics(t, y, z):
        return torch.where(t < 1, 1e9 * (1 - y), 1)

    y = integrate(torch.ones(2, width), [0, 3.0], dynamics, time_dependent=True, rtol=1e-5)
    assert_close(y[-1], torch.full((2, width), 3.0), rtol=1e-4, atol=0)


def test_a_wide_system_and_its_gradient():
    laplacian = 400 * torch.from_numpy(np.eye(20, k=1) + np.eye(20, k=-1) - 2 * np.eye(20))
    start = torch.rand(3, 20).requires_grad_()
    times = torch.tensor([0, 0.01, 0.2])
    exact = start @ torch.matrix_exp(times[:, None, None] * laplacian)
    for tracked in (False, True):
        with torch.set_grad_enabled(tracked):
            y = integrate(start, times, lambda y, z: laplacian @ y, rtol=1e-4)
        assert_close(y, exact, rtol=1e-4, atol=1e-7)
    gradients = [torch.autograd.grad(part.square().sum(), start)[0] for part in (y, exact)]
    assert_close(*gradients, rtol=1e-4, atol=0)


@pytest.mark.parametrize("direction", [1, -1])
def test_two_orders_of_derivatives_by_the_start_the_times_and_a_captured_tensor(direction):
    rate, start, times = leaves = [
        torch.tensor(value, requires_grad=True)
        for value in (0.7, [[1.5], [0.2]], [0.1, direction, 2.0 * direction])
    ]
    twice = 2 * rate
    u = integrate(
        start,
        times,
        lambda t, y, z: z,
        lambda t, y, z: z - twice * y * t.cos(),
        torch.zeros(2, 1),
        stages=5,
        time_dependent=True,
        rtol=1e-6,
    )
    y = start * (2 * rate * (times.sin() - times[0].sin())).exp()[:, None, None]
    exact = torch.cat((y, 2 * rate * y * times.cos()[:, None, None]), 2)

    def derivatives(value):
        first = torch.autograd.grad(value.square().sum(), leaves, create_graph=True)
        return value, first, torch.autograd.grad(first[0], leaves)

    assert_close(derivatives(u), derivatives(exact), rtol=1e-5, atol=1e-6)


def test_gradients_of_a_solution_at_rest():
    start = torch.zeros(1, 1, requires_grad=True)
    y = integrate(start, [0, 1.0], lambda y, z: -5 * y, rtol=1e-4)
    assert torch.autograd.grad(y[-1], start)[0].item() == pytest.approx(math.exp(-5), rel=1e-3)

    control = torch.zeros((), requires_grad=True)
    y = integrate(
        [[0.0]], [0, 1.0], lambda t, y, z: control * (15 * t).cos()[None], time_dependent=True, rtol=1e-4
    )
    assert torch.autograd.grad(y[-1], control)[0].item() == pytest.approx(math.sin(15) / 15, rel=1e-4)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")])
def test_the_default_step_in_pytorchs_modes(mode):
    with mode():
        y = torch.ones(2, 1, dtype=torch.float32)
        y, z = SILVAImplicitDAEStep().integrate(
            y, y, torch.tensor([0, 1]), lambda y, z: z, lambda y, z: z + y, rtol=1e-6
        )
    assert_close(y[-1], y[0] / math.e, rtol=2e-6, atol=0)


def test_failures_name_the_sample_and_the_time():
    with pytest.raises(ConvergenceError, match=r"Samples \[1\].*t = (0\.49|0\.50).*underflowed") as error:
        integrate([[0.1], [2.0]], [0, 1.0], lambda y, z: y * y, rtol=1e-2)
    assert error.value.result.status == ("converged", "diverged")
    with pytest.raises(ConvergenceError, match="5 steps did not reach"):
        integrate([[1.0]], [0, 50.0], lambda y, z: y, rtol=1e-6, max_steps=5)
    with pytest.raises(ConvergenceError, match="not finite"):
        integrate([[-1.0]], [0, 1.0], lambda y, z: y.sqrt(), rtol=1e-3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"atol": 1e-6}, "give rtol too"),
        ({"rtol": 1e-17}, "at least"),
        ({"rtol": 1e-3, "atol": torch.ones(3)}, "one for each of the 1 unknowns"),
        ({"rtol": 1e-3, "times": [0, 2.0, 1]}, "rise or fall"),
        ({"rtol": 1e-3, "stages": 8}, "Radau IIA"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        integrate([[1.0]], dynamics=lambda y, z: y, **{"times": [0, 1.0]} | options)


# y(5), where ẏ = −y + cos 5t from 0.
RESPONSE = (math.cos(25) + 5 * math.sin(25) - math.exp(-5)) / 26


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    "forcing",
    [
        lambda p, wave: 1e-9 * p[0] * wave + torch.zeros(2).to(p),
        lambda p, wave: 1e-9 * p[0] * wave + 1e8 * p[1].expand(2),
        lambda p, wave: torch.stack((1e-9 * p[0] * wave, p[0])),
    ],
    ids=["alone", "beside a strong parameter", "beside a strong equation"],
)
def test_a_faint_derivative_at_rest(forcing, dtype):
    p = torch.zeros(2, dtype=dtype, requires_grad=True)
    start = torch.zeros(1, 2, dtype=dtype, requires_grad=True)
    y = integrate(
        start, [0, 5.0], lambda t, y, z: forcing(p, (5 * t).cos()) - y, time_dependent=True, rtol=1e-3
    )
    assert 1e9 * torch.autograd.grad(y[-1, 0, 0], p)[0][0].item() == pytest.approx(RESPONSE, rel=1e-3)


def test_a_faint_coupling_at_rest():
    start = torch.zeros(1, 2, requires_grad=True)
    dynamics = lambda t, y, z: torch.stack((1e-9 * y[1] * (5 * t).cos() - y[0], 0 * t))  # noqa: E731
    y = integrate(start, [0, 5.0], dynamics, time_dependent=True, rtol=1e-3)
    assert 1e9 * torch.autograd.grad(y[-1, 0, 0], start)[0][0, 1].item() == pytest.approx(RESPONSE, rel=1e-3)


def test_a_parameter_that_acts_through_a_faint_coupling_at_rest():
    p = torch.zeros((), requires_grad=True)
    dynamics = lambda t, y, z: torch.stack((1e-9 * y[1] * (5 * t).cos() - y[0], p - y[1]))  # noqa: E731
    y = integrate([[0.0, 0.0]], [0, 5.0], dynamics, time_dependent=True, rtol=1e-4)
    exact = RESPONSE - math.exp(-5) * math.sin(25) / 5
    assert 1e9 * torch.autograd.grad(y[-1, 0, 0], p)[0].item() == pytest.approx(exact, rel=1e-3)


def test_a_faint_derivative_through_a_constraint_that_is_switched_on():
    p = torch.zeros(1, requires_grad=True)

    def constraint(t, y, z):
        return 1e5 * (z - 1e-9 * p * (t > 3) * (5 * t).cos())

    u = integrate([[0.0]], [0, 5.0], lambda t, y, z: z, constraint, [[0.0]], time_dependent=True, rtol=1e-4)
    exact = (math.sin(25) - math.sin(15)) / 5
    assert 1e9 * torch.autograd.grad(u[-1, 0, 0], p)[0].item() == pytest.approx(exact, rel=1e-3)


@pytest.mark.parametrize("by_start", [False, True])
def test_second_derivatives_at_rest(by_start):
    p = torch.zeros(1, 1, requires_grad=True)

    def dynamics(t, y, z):
        return y**2 * (5 * t).cos() if by_start else p[0] ** 2 * (5 * t).cos() - y

    y = integrate(p if by_start else [[0.0]], [0, 5.0], dynamics, time_dependent=True, rtol=1e-3)
    (first,) = torch.autograd.grad(y[-1], p, create_graph=True)
    exact = 2 * math.sin(25) / 5 if by_start else 2 * RESPONSE
    assert torch.autograd.grad(first, p)[0].item() == pytest.approx(exact, rel=1e-3)


@pytest.mark.parametrize("rate", [2.0, 2e4])
def test_a_derivative_that_is_all_rounding_does_not_stall_the_steps(rate):
    p = torch.tensor(rate, requires_grad=True)
    dynamics = lambda t, y, z: p * ((1 + t) * (1 - 2 * y) - y - t * y)  # noqa: E731
    y = integrate([[1 / 3]], [0, 5.0], dynamics, time_dependent=True, rtol=1e-5, max_steps=100)
    assert torch.autograd.grad(y[-1], p)[0].abs() < 1e-14


def test_an_infinite_second_derivative_does_not_stall_the_steps():
    """The time to get from −1 to 1 is 2∫dy / (p + y^1.5) over (0, 1)."""
    p = torch.tensor(1.0, requires_grad=True)
    time, slope = (2 * quad(lambda y, k=k: (1 + y**1.5) ** -k, 0, 1)[0] for k in (1, 2))
    y = integrate([[-1.0]], [0, time], lambda y, z: p + y.abs() ** 1.5, rtol=1e-4)
    assert torch.autograd.grad(y[-1], p)[0].item() == pytest.approx(2 * slope, rel=1e-3)
