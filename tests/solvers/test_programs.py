import itertools

import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck
from torch.func import grad, hessian, jacfwd, jacrev, jvp, vmap
from torch.testing import assert_close

from silva_networks import ConvergenceError, ConvergenceWarning, SolverConfig, diagnose, solve_qp

INF = torch.inf
pytestmark = pytest.mark.usefixtures("float64")


def program(samples, variables, constraints, rank=None):
    """Feasible and bounded, with two-sided bounds, one that is one-sided, and an equality."""
    factor = torch.randn(samples, variables, variables if rank is None else rank)
    A = torch.randn(samples, constraints, variables)
    inside = (A @ torch.randn(samples, variables, 1))[..., 0]
    lower, upper = inside - torch.rand_like(inside), inside + torch.rand_like(inside)
    lower[:, 0] = upper[:, 0] = inside[:, 0]
    lower[:, 1] = -INF
    return factor @ factor.mT, 3 * torch.randn(samples, variables), A, lower, upper


def by_enumeration(P, q, A, lower, upper):
    """The best feasible minimum over every face."""
    best = (INF, None)
    for sides in itertools.product((-1, 0, 1), repeat=len(A)):
        sides = torch.tensor(sides)
        bounds, rows = torch.where(sides > 0, upper, lower)[sides != 0], A[sides != 0]
        matrix = torch.cat(
            (torch.cat((P, rows.T), 1), torch.cat((rows, rows.new_zeros(len(rows), len(rows))), 1))
        )
        z = torch.linalg.solve_ex(matrix, torch.cat((-q, bounds)))[0][: len(q)]
        if ((A @ z >= lower - 1e-9) & (A @ z <= upper + 1e-9)).all():
            best = min(best, ((z @ P @ z / 2 + q @ z).item(), z), key=lambda pair: pair[0])
    return best[1]


@pytest.mark.parametrize("rank", [3, 1, 0])
def test_solutions_and_multipliers_at_any_scale(rank):
    P, q, A, lower, upper = operands = program(3, 3, 4, rank)
    exact = torch.stack([by_enumeration(*sample) for sample in zip(*operands, strict=True)])
    result = solve_qp(*operands)
    assert_close(result.z, exact, rtol=1e-9, atol=1e-9)
    assert_close((P @ result.z[..., None] + A.mT @ result.dual[..., None])[..., 0], -q)
    columns, rows = torch.tensor([1e-5, 1, 1e4]), torch.tensor([1e6, 1e-6, 1, 1e3])
    scaled = (1e-7 * P * columns * columns[:, None], 1e-7 * q * columns, A * columns * rows[:, None])
    assert_close(solve_qp(*scaled, lower * rows, upper * rows).z * columns, exact, rtol=1e-8, atol=1e-8)


@pytest.mark.parametrize(("constraints", "rank"), [(3, 4), (6, 2), (14, 4)])
def test_gradients_of_all_five_match_finite_differences(constraints, rank):
    P, q, A, lower, upper = program(2, 4, constraints, rank)
    factor = torch.randn(2, 4, rank)

    def solve(factor, q, A, lower, upper):
        upper = torch.cat((lower[:, :1], upper[:, 1:]), 1)
        result = solve_qp(factor @ factor.mT, q, A, lower, upper)
        return torch.cat((result.z, result.dual), 1)

    inputs = [part.requires_grad_() for part in (factor, q, A, lower.clamp_min(-1e3), upper)]
    assert gradcheck(solve, inputs, fast_mode=True, atol=1e-6, rtol=1e-6)
    assert gradgradcheck(solve, inputs, fast_mode=True)


def test_operands_broadcast_and_keep_their_dtype():
    q = torch.randn(2, 3, 4, dtype=torch.float32, requires_grad=True)
    upper, eye = torch.rand(3, 4, dtype=torch.float32, requires_grad=True), torch.eye(4, dtype=torch.float32)
    z, exact = solve_qp(eye, q, eye, -0.5, upper).z, (-q).clamp_min(-0.5).minimum(upper)
    assert_close(z, exact)
    assert_close(torch.autograd.grad(z.sum(), (q, upper)), torch.autograd.grad(exact.sum(), (q, upper)))
    free = solve_qp(eye, q, None, None, None)
    assert_close((free.z, free.dual), (-q, q[..., :0]))
    assert solve_qp(eye, q[:0], eye, 0, 1).z.shape == (0, 3, 4)


def test_degenerate_programs():
    b = torch.tensor(1.0, requires_grad=True)
    repeated = solve_qp(torch.eye(2), torch.zeros(2), torch.ones(3, 2), b, b)
    assert_close(repeated.z, torch.full((2,), 0.5))
    assert_close(torch.autograd.grad(repeated.z[0], b)[0], b / 2)
    assert solve_qp(torch.eye(3), torch.ones(3), torch.eye(3), 0, None).z.abs().max() < 1e-14
    assert solve_qp(torch.eye(3), torch.zeros(3), torch.eye(3), 0, None).z.abs().max() < 1e-14
    factor = torch.randn(6, 2, dtype=torch.float32)  # Rounding leaves this P slightly indefinite.
    assert solve_qp(factor @ factor.T, factor[:, 0], torch.eye(6, dtype=torch.float32), -1, 1).converged
    edge = solve_qp(
        torch.zeros(2, 2), torch.ones(2), torch.tensor([[1.0, 1], [1, -1]]), torch.stack((b, -b)), 2
    ).z
    assert_close(torch.autograd.grad(edge.sum(), b, retain_graph=True)[0], b)
    with pytest.raises(ConvergenceError, match="not unique"):
        edge[0].backward()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_rounding_does_not_make_a_singular_program_unique(dtype):
    for factor in torch.randn(6, 4, 3, dtype=dtype):
        shift = torch.randn(3, dtype=dtype, requires_grad=True)
        z = solve_qp(factor @ factor.T, factor @ shift, None, None, None).z
        assert_close(z @ factor, -shift, rtol=1e-3, atol=1e-3)
        assert z.abs().max() < 100
        with pytest.raises(ConvergenceError, match="not unique"):
            z.sum().backward()


def test_a_huge_cost_does_not_loosen_a_bound():
    z = solve_qp(1e-12 * torch.eye(2), torch.tensor([-1e6, 1e6]), torch.eye(2), -1e-3, 1e-3).z
    assert_close(z, torch.tensor([1e-3, -1e-3]), rtol=1e-9, atol=0)


def test_a_large_variable_hides_no_small_one():
    P, q = torch.diag(torch.tensor([0.0, 1])), torch.tensor([-1e8, -1e-6])
    upper = torch.tensor([1e9, 1e-7])
    assert_close(solve_qp(P, q, torch.eye(2), None, upper).z, upper, rtol=1e-7, atol=0)
    A = torch.tensor([[0, 1.0], [0, 1]])
    with pytest.raises(ConvergenceError, match="infeasible"):
        solve_qp(torch.eye(2), 10 * q, A, torch.tensor([1e-3, -1]), torch.tensor([1, 0.0]))


def test_infeasible_and_unbounded_programs_are_named():
    P = torch.diag(torch.tensor([1.0, 0]))
    q = torch.tensor([[0.0, 1], [0, 1], [0, -1], [0, 1]], requires_grad=True)
    A = torch.tensor([[1.0, 0], [1, 0], [0, 1]])
    lower = torch.tensor([[1.0, -INF, 0], [1, -INF, 0], [1, -INF, 0], [3, -INF, 0]])
    upper = torch.tensor([[2.0, 2, INF], [2, 0.999, INF], [2, 2, INF], [2, 2, INF]])
    with pytest.raises(ConvergenceError, match="infeasible") as failure:
        solve_qp(P, q, A, lower, upper)
    assert failure.value.result.status == ("converged", "infeasible", "unbounded", "infeasible")
    with pytest.warns(ConvergenceWarning, match="unbounded"):
        z = solve_qp(P, q, A, lower, upper, SolverConfig(on_failure="warn")).z
    assert_close(z[0], torch.tensor([1.0, 0]))
    assert torch.autograd.grad(z[0].sum(), q)[0].abs().max() < 1e-12
    with pytest.raises(ConvergenceError, match="infeasible"):
        solve_qp(torch.eye(2), q[1], A, lower[1], upper[1])


@pytest.mark.parametrize("curvature", [[1.0, 2.0, 3.0], [1.0, 2.0, 0.0]])
def test_torch_func_and_diagnose(curvature):
    curvature = torch.tensor(curvature)

    def solve(x):
        return solve_qp(torch.diag(curvature * x[0]), -x, torch.eye(3), 0, x[1] ** 2).z

    def exact(x):
        return (x / (curvature * x[0] + 1e-30)).minimum(x[1] ** 2)

    x = torch.tensor([[1.0, 0.9, 3.0], [2.0, 1.5, 0.5]])
    for transform in (vmap, jacrev, jacfwd, lambda f: vmap(grad(lambda x: f(x).sum()))):
        inputs = x[0] if transform in (jacrev, jacfwd) else x
        assert_close(transform(solve)(inputs), transform(exact)(inputs))
    assert_close(*(hessian(lambda x, f=f: f(x).sum())(x[0]) for f in (solve, exact)))
    (finding,) = diagnose(solve, x[0]).equilibria
    assert finding.state_error.max() < 1e-9


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"P": torch.eye(3)}, r"P must have shape \(\.\.\., 2, 2\)"),
        ({"upper": torch.ones(3)}, "upper must have shape"),
        ({"q": torch.ones(3, 2), "lower": torch.zeros(4, 2)}, "must broadcast"),
        ({"q": torch.tensor([1, torch.nan])}, "q has NaN"),
        ({"lower": torch.tensor([0, torch.nan])}, "lower has NaN"),
        ({"P": torch.diag(torch.tensor([1e3, -1e-2]))}, "not convex"),
        ({"A": torch.ones(4999, 2), "lower": None, "upper": None}, "at most 5000"),
    ],
)
def test_bad_programs(change, message):
    operands = {"P": torch.eye(2), "q": torch.ones(2), "A": torch.eye(2), "lower": 0, "upper": 1}
    with pytest.raises(ValueError, match=message):
        solve_qp(**operands | change)


@pytest.mark.parametrize("far", [1e15, 1e20, 1e30, 1e308])
def test_a_huge_bound_costs_no_accuracy(far):
    A = torch.tensor([[1.0, 0], [0, 1], [1, 1]])
    lower, upper = torch.tensor([0, 0, -far]), torch.tensor([far, far, 1])
    z = solve_qp(torch.zeros(2, 2), torch.tensor([1.0, -1]), A, lower, upper).z
    assert_close(z, torch.tensor([0.0, 1]))


def test_a_huge_bound_still_binds():
    upper = torch.tensor([1e12], requires_grad=True)
    z = solve_qp(torch.zeros(1, 1), torch.tensor([[-1.0], [1]]), torch.eye(1), 2.0, upper).z
    assert_close(z, torch.tensor([[1e12], [2]]))
    assert_close(torch.autograd.grad(z.sum(), upper)[0], torch.ones(1))


def test_a_violation_does_not_hide_in_a_huge_solution():
    """The constraints contradict each other, and the cost falls along a ray."""
    A = torch.tensor(
        [[2.0, 2, 0, -2], [-2, 0, 1, 0], [1, 2, -2, -1], [-1, 2, -1, 0], [1, 0, 2, 2], [2, 2, -1, 0]]
    )
    lower, upper = torch.tensor([-INF, -INF, -INF, -1, -3, 1]), torch.tensor([2, -1, 2, INF, -3, 2])
    rows, columns = torch.tensor([10, 1e3, 0.1, 100, 0.01, 1]), torch.tensor([100, 1e-3, 1e-3, 0.1])
    q = torch.tensor([1, 1, 0, -2]) * columns
    with pytest.raises(ConvergenceError, match="infeasible"):
        solve_qp(torch.zeros(4, 4), q, rows[:, None] * A * columns, lower * rows, upper * rows)


def soften(P, q, A, upper, penalty, curvature=0.0):
    """Az ≤ upper + s, with a price on the slack s ≥ 0."""
    eye = torch.eye(len(A))
    rows = torch.cat((torch.cat((A, -eye), 1), torch.cat((0 * A, -eye), 1)))
    cost = torch.cat((q, penalty * torch.ones(len(A))))
    return torch.block_diag(P, curvature * eye), cost, rows, None, torch.cat((upper, 0 * upper))


@pytest.mark.parametrize("penalty", [1e4, 1e6, 1e10, 1e16])
@pytest.mark.parametrize("curvature", [0.0, 1.0, 1e8])
def test_an_exact_penalty_gives_the_hard_programs_solution_and_gradient(penalty, curvature):
    factor, A, upper = 0.1 * torch.randn(4, 4), torch.randn(5, 4), 0.1 * torch.rand(5)
    P, q = factor @ factor.T + 1e-3 * torch.eye(4), (0.01 * torch.randn(4)).requires_grad_()
    exact = by_enumeration(P, q, A, upper - 1e3, upper.requires_grad_())
    z = solve_qp(*soften(P, q, A, upper, penalty, curvature)).z[:4]
    assert_close(z, exact, rtol=1e-8, atol=1e-9)
    assert_close(*(torch.autograd.grad(part.sum(), (q, upper)) for part in (z, exact)), rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize("penalty", [1e5, 1e6, 1e7])
def test_an_exact_penalty_finds_every_active_constraint_in_a_batch(penalty):
    """The hard programs take the active-set method, and the soft ones interior points."""
    factor, q = 0.1 * torch.randn(200, 6, 6), (0.01 * torch.randn(200, 6)).requires_grad_()
    P, A, upper = factor @ factor.mT + 1e-3 * torch.eye(6), torch.randn(200, 8, 6), 0.3 * torch.rand(200, 8)
    soft = [soften(*sample, penalty) for sample in zip(P, q, A, upper, strict=True)]
    operands = [None if parts[0] is None else torch.stack(parts) for parts in zip(*soft, strict=True)]
    z, exact = solve_qp(*operands).z[:, :6], solve_qp(P, q, A, None, upper).z
    assert_close(z, exact, rtol=0, atol=1e-7)
    assert_close(*(torch.autograd.grad(part.sum(), q) for part in (z, exact)), rtol=1e-6, atol=1e-6)


def test_huge_forces_that_cancel_hide_no_small_one():
    """The first two soft constraints contradict each other, so the penalty is constant between them."""
    A, upper = torch.tensor([[1.0, 1], [-1, -1], [1, 0]]), torch.tensor([-1, -1, 0.25])
    z = solve_qp(*soften(0.01 * torch.eye(2), torch.tensor([-0.003, -0.002]), A, upper, 1e8)).z
    assert_close(z[:2], torch.tensor([0.25, 0.2]), rtol=1e-4, atol=0)


def test_costs_of_every_size_in_one_linear_program():
    q = torch.tensor([[-1e-4, 1e12, 0.5, -1], [1e-20, -1e-5, 1e10, -1e25], [1, -1, 1, -1]])
    result = solve_qp(torch.zeros(4, 4), q, torch.eye(4), 0, 1)
    assert_close(result.z, (q < 0).double())
    assert_close(result.dual, -q, rtol=1e-9, atol=0)
    with pytest.raises(ConvergenceError, match="unbounded"):
        solve_qp(torch.zeros(2, 2), q[0, :2], torch.eye(2), 0, None)


@pytest.mark.parametrize("curvature", [1.0, 0.0])
def test_transport_whose_marginals_agree_only_to_float32(curvature):
    def plan(cost, logits):
        eye, ones = torch.eye(4).to(cost), torch.ones(1, 4).to(cost)
        A = torch.cat((torch.kron(eye, ones), torch.kron(ones, eye), torch.kron(eye, eye)))
        marginals = logits.softmax(2).flatten(1)
        lower, upper = (torch.nn.functional.pad(marginals, (0, 16), value=bound) for bound in (0, INF))
        return solve_qp(curvature * A[8:], cost, A, lower, upper).z

    inputs = torch.rand(8, 16).float(), torch.randn(8, 2, 4).float()
    moves = tuple(map(torch.randn_like, inputs))
    weights = torch.randn(8, 16)
    ahead, behind = (
        plan(*(x.double() + h * v.double() for x, v in zip(inputs, moves, strict=True)))
        for h in (1e-6, -1e-6)
    )
    slope = (ahead - behind) / 2e-6
    assert_close(jvp(plan, inputs, moves)[1].double(), slope, rtol=1e-4, atol=1e-5)
    z = plan(*(part.requires_grad_() for part in inputs))
    assert_close(z.double(), (ahead + behind) / 2, rtol=0, atol=3e-7)
    gradients = torch.autograd.grad((z * weights).sum(), inputs)
    along = sum((gradient * move).flatten(1).sum(1) for gradient, move in zip(gradients, moves, strict=True))
    assert_close(along.double(), (slope * weights).sum(1), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("count", [25, 41, 47])
def test_bounds_that_leave_no_room_in_float32(count):
    q = torch.randn(3, count).float().requires_grad_()
    A = torch.cat((torch.ones(1, count), torch.eye(count))).float()
    lower, upper = (torch.tensor([1] + [bound] * count).float() for bound in (0, 1 / count))
    z = solve_qp(A[1:], q, A, lower, upper).z
    assert_close(z, torch.full_like(z, 1 / count), rtol=1e-6, atol=0)
    assert_close(solve_qp(A[1:].double(), q, A, lower, upper).z.float(), z)
    assert torch.autograd.grad(z[:, 0].sum(), q)[0].abs().max() < 1e-6
    with pytest.raises(ConvergenceError, match="infeasible"):
        solve_qp(A[1:], q, A, lower, upper - 1e-5 * (lower == 0))
    assert_close(solve_qp(A[1:], q, A[1:], upper[1:].nextafter(upper[0]), upper[1:]).z, z)
