"""Roots, minima, quadratic programs and optimal transport, forward and backward, against their own tools.

Everything is in float64. The Maros-Meszaros programs are read from `$SILVA_DATA/maros_meszaros/*.mat`.
"""

import copy
import os
import warnings
from functools import cache, partial
from pathlib import Path

import mgh
import numpy as np
import scipy.io
import scipy.optimize
import torch
from measure import peak_megabytes, race, relative_error, search, timed
from peers import load_peer
from torch.func import jacfwd, vmap

import silva_networks as silva

ALLOWED_ERROR = 1e-6
_TOLERANCES = (1e-4, 1e-6, 1e-8)
_PATIENCE = 20  # Seconds, for one setting of a peer.


def _error(truth, result):
    return max(relative_error([found], [exact]) for found, exact in zip(result, truth, strict=True))


def _versus(ours, settings, truth):
    """Us against the peer's fastest accurate setting. Each gives a solution and gradients."""
    error_of = partial(_error, truth)
    row = {"error": error_of(ours())}
    trials = search(list(settings), settings.get, error_of, ALLOWED_ERROR, _PATIENCE)
    if not trials:
        return row | {"ms": 1e3 * race(ours)[0], "setting": "none finished"}
    best = trials[0]
    seconds, peer_seconds = race(ours, settings[best.name], budget=0.5)
    times = {"ms": 1e3 * seconds, "peer_ms": 1e3 * peer_seconds, "ratio": peer_seconds / seconds}
    return (
        row
        | times
        | {"peer_error": best.error, "accurate": best.error <= ALLOWED_ERROR, "setting": best.name}
    )


def _with_gradients(solve, inputs, cotangent):
    leaves = [part.detach().requires_grad_() for part in inputs]
    solution = solve(*leaves)
    return solution.detach(), *torch.autograd.grad(solution, leaves, cotangent)


def newton_loop(g, start, x, tol):
    """What one writes by hand. The last factors serve the gradient, through one more step."""
    z = start
    with torch.no_grad():
        for _ in range(50):
            jacobian, value = vmap(jacfwd(lambda z, x: (g(z, x),) * 2, has_aux=True))(z, x)
            factors = torch.linalg.lu_factor(jacobian)
            step = torch.linalg.lu_solve(*factors, value[..., None])[..., 0]
            z = z - step
            if step.abs().max() < tol:
                break
    return z - torch.linalg.lu_solve(*factors, g(z, x)[..., None])[..., 0]


def _optimistix(equations, start, x, cotangent):
    jax = load_peer("jax")
    jax.config.update("jax_enable_x64", True)
    optx = load_peer("optimistix")
    g = equations(jax.numpy)
    start, x, cotangent = (jax.numpy.asarray(part.numpy()) for part in (start, x, cotangent))

    def compiled(solver):
        solve = jax.vmap(lambda z, x: optx.root_find(g, solver, z, x, max_steps=60, throw=False).value)

        def both(x):
            z, pull = jax.vjp(partial(solve, start), x)
            return z, *pull(cotangent)

        run = jax.jit(both).lower(x).compile()
        return lambda: [torch.from_numpy(np.array(part)) for part in run(x)]

    solvers = ((optx.Newton, 1e-4), (optx.Newton, 1e-7), (optx.Chord, 1e-7))
    return {f"{kind.__name__}, tol={tol:g}": compiled(kind(tol, tol)) for kind, tol in solvers}


def _xitorch(g, start, x, method):
    options = {"f_tol": 1e-7, "x_tol": 1e-7, "maxiter": 300, "bck_options": {"rtol": 1e-8, "atol": 1e-10}}
    return load_peer("xitorch.optimize").rootfinder(g, start, params=(x,), method=method, **options)


def roots(problem, peer):
    equations, start, x = problem()[:3]
    g = equations(torch)
    torch.manual_seed(0)
    cotangent = torch.randn_like(start)

    def step(solve, **options):
        return partial(_with_gradients, partial(solve, g, start, **options), [x], cotangent)

    ours = step(lambda g, start, x: silva.solve_root(g, start, args=(x,), batch_dims=1).z)
    if peer == "optimistix":
        settings = _optimistix(equations, start, x, cotangent)
    elif peer == "xitorch":
        settings = {method: step(_xitorch, method=method) for method in ("broyden1", "anderson_acc")}
    else:
        settings = {f"tol={tol:g}": step(newton_loop, tol=tol) for tol in _TOLERANCES[:2]}
    return _versus(ours, settings, _true_root(problem, step(newton_loop, tol=1e-9)))


_TRUE_ROOTS = {}


def _true_root(problem, compute):
    if problem not in _TRUE_ROOTS:
        _TRUE_ROOTS[problem] = compute()
    return _TRUE_ROOTS[problem]


def kepler(orbits):
    """E − e sin E = M, for eccentricities up to 0.9."""
    torch.manual_seed(0)
    x = torch.rand(orbits, 2, dtype=torch.float64) * torch.tensor([0.9, 2 * np.pi])
    return lambda xp: lambda z, x: z - x[..., :1] * xp.sin(z) - x[..., 1:], x[:, 1:].clone(), x


def _scenarios(name, samples):
    """The network with each load moved by up to 10%, and the generators sharing the difference."""
    base = load_peer("pypower.api").ext2int(getattr(load_peer("pypower.api"), name)())
    del base["order"]
    random = np.random.default_rng(0)
    for _ in range(samples):
        case = copy.deepcopy(base)
        case["bus"][:, 2:4] *= random.uniform(0.9, 1.1, (len(case["bus"]), 1))
        case["gen"][:, 1] += (case["bus"][:, 2].sum() - base["bus"][:, 2].sum()) / len(case["gen"])
        yield case


def power_flow(name, samples=32):
    """Angles and magnitudes from a flat start, with a dense admittance matrix. x holds the injections."""
    pypower = load_peer("pypower.api")
    cases = list(_scenarios(name, samples))
    base, bus, gen, branch = (cases[0][key] for key in ("baseMVA", "bus", "gen", "branch"))
    slack, generators, loads = load_peer("pypower.bustypes").bustypes(bus, gen)
    free = np.r_[generators, loads]
    admittance = pypower.makeYbus(base, bus, branch)[0].toarray()
    magnitudes = np.ones(len(bus))
    magnitudes[gen[:, 0].astype(int)] = gen[:, 5]
    flat = np.r_[np.full(len(bus), np.deg2rad(bus[slack[0], 8])), magnitudes]
    unknown = np.r_[free, len(bus) + loads]
    is_unknown = np.isin(np.arange(len(flat)), unknown)
    place = np.zeros(len(flat), dtype=int)
    place[unknown] = np.arange(len(unknown))

    def equations(xp):
        constants = (admittance.real.T.copy(), admittance.imag.T.copy(), flat, is_unknown, place, unknown)
        G, B, fixed, mask, source, rows = map(xp.asarray, constants)

        def mismatch(z, x):
            state = xp.where(mask, z[..., source], fixed)
            angle, magnitude = state[..., : len(bus)], state[..., len(bus) :]
            e, f = magnitude * xp.cos(angle), magnitude * xp.sin(angle)
            real, imaginary = e @ G - f @ B, f @ G + e @ B
            return xp.concatenate((e * real + f * imaginary, f * real - e * imaginary), -1)[..., rows] - x

        return mismatch

    power = np.stack([pypower.makeSbus(base, case["bus"], case["gen"]) for case in cases])
    x = torch.tensor(np.c_[power.real, power.imag][:, unknown])
    return equations, torch.tensor(flat[unknown]).repeat(samples, 1), x, cases, unknown


def against_pypower(problem):
    """The largest difference from `runpf`, in radians or per unit."""
    pypower = load_peer("pypower.api")
    equations, start, x, cases, unknown = problem()
    options = pypower.ppoption(VERBOSE=0, OUT_ALL=0, PF_TOL=1e-10)
    buses = [pypower.runpf(case, options)[0]["bus"] for case in cases]
    theirs = np.stack([np.r_[np.deg2rad(bus[:, 8]), bus[:, 7]][unknown] for bus in buses])
    ours = silva.solve_root(equations(torch), start, args=(x,), batch_dims=1).z
    return {"gap": float(abs(ours.numpy() - theirs).max())}


def _tally(outcomes, prefix):
    """Each outcome says whether success was claimed, and whether the answer is right."""
    wrong = [name for name, (claimed, right) in outcomes.items() if claimed and not right]
    missed = [name for name, (_, right) in outcomes.items() if not right]
    counts = {"solved": len(outcomes) - len(missed), "wrong": len(wrong), "missed": ", ".join(missed)}
    return {"count": len(outcomes)} | {prefix + key: value for key, value in counts.items()}


_QUIET = silva.SolverConfig(on_failure="ignore")


def mgh_equations():
    """Solved means that no equation is further than 1e-6 from zero. SciPy gets the exact Jacobian."""
    ours, theirs = {}, {}
    for name, (g, start) in mgh.EQUATIONS.items():
        result = silva.solve_root(g, start, _QUIET)
        ours[name] = result.converged, result.converged and g(result.z).abs().max() <= 1e-6
        value, jacobian = (lambda z, f=f: f(torch.tensor(z)).numpy() for f in (g, torch.func.jacrev(g)))
        found = scipy.optimize.root(value, start.numpy(), jac=jacobian, method="hybr", tol=1e-12)
        theirs[name] = found.success, abs(found.fun).max() <= 1e-6
    return _tally(ours, "") | _tally(theirs, "peer_")


def mgh_minima():
    """Solved means a published minimum's value, to its six digits or to 1e-10. SciPy gets the exact
    gradient, and runs until it can make no progress."""
    ours, theirs = {}, {}
    for name, (residuals, start, minima) in mgh.RESIDUALS.items():
        f = mgh.sum_of_squares(residuals)

        def both(z, f=f):
            value, gradient = _with_gradients(f, [torch.tensor(z)], None)
            return value.item(), gradient.numpy()

        result = silva.minimize(f, start, _QUIET)
        ours[name] = result.converged, result.converged and np.isclose(f(result.z), minima, 1e-5, 1e-10).any()
        options = {"ftol": 0, "gtol": 1e-12}
        found = scipy.optimize.minimize(both, start.numpy(), jac=True, method="L-BFGS-B", options=options)
        theirs[name] = found.success, np.isclose(found.fun, minima, 1e-5, 1e-10).any()
    return _tally(ours, "") | _tally(theirs, "peer_")


def _cvxpylayer(variables, constraints):
    cp = load_peer("cvxpy")
    z = cp.Variable(variables)
    P = cp.Parameter((variables, variables), PSD=True)
    q, A, upper = map(cp.Parameter, (variables, (constraints, variables), constraints))
    problem = cp.Problem(cp.Minimize(cp.quad_form(z, P) / 2 + q @ z), [A @ z <= upper])
    layer = load_peer("cvxpylayers.torch").CvxpyLayer(problem, [P, q, A, upper], [z])
    return lambda *operands: layer(*operands)[0]


def programs(samples, variables, constraints, peer):
    """Random strictly convex programs with Az ≤ upper, and gradients to all four operands."""
    torch.manual_seed(0)
    normal = partial(torch.randn, samples, dtype=torch.float64)
    factor, A = normal(variables, variables) / variables**0.5, normal(constraints, variables) / variables**0.5
    upper = (A @ normal(variables, 1))[..., 0] + torch.rand(samples, constraints)
    operands = [factor @ factor.mT + 0.1 * torch.eye(variables), normal(variables), A, upper]
    cotangent = normal(variables)

    def step(solve):
        def run():
            z, P, *others = _with_gradients(solve, operands, cotangent)
            return z, P + P.mT, *others  # A peer may put all of P's gradient in one triangle.

        return run

    def solve(P, q, A, upper):
        return silva.solve_qp(P, q, A, None, upper).z

    if peer == "qpth":
        function, none = load_peer("qpth.qp").QPFunction, torch.empty(0, dtype=torch.float64)
        settings = {
            f"eps={eps:g}": step(lambda *x, eps=eps: function(eps, -1, check_Q_spd=False)(*x, none, none))
            for eps in (1e-8, 1e-12)
        }
    else:
        settings = {"its default, Moreau": step(_cvxpylayer(variables, constraints))}
    with warnings.catch_warnings(action="ignore"):
        row = _versus(step(solve), settings, step(solve)())
    return row | {"error": _against_differences(solve, operands, cotangent)}


def _against_differences(solve, operands, cotangent, width=1e-7):
    """The gradient's relative error along a random direction in all operands, one for each sample."""
    directions = [torch.randn_like(part) / part.shape[-1] ** 0.5 for part in operands]
    gradients = _with_gradients(solve, operands, cotangent)[1:]
    slopes = sum((g * d).flatten(1).sum(1) for g, d in zip(gradients, directions, strict=True))
    ahead, behind = (
        solve(*(part + h * d for part, d in zip(operands, directions, strict=True))) for h in (width, -width)
    )
    return relative_error([slopes], [((ahead - behind) * cotangent).sum(1) / (2 * width)])


def _read_program(path):
    stored = scipy.io.loadmat(path)
    P, A = (torch.tensor(stored[key].toarray().astype(float)) for key in "PA")
    q, lower, upper = (torch.tensor(stored[key].ravel().astype(float)) for key in "qlu")
    return P, q, A, lower.where(lower > -9e19, -torch.inf), upper.where(upper < 9e19, torch.inf)


def maros_meszaros():
    """Solved means that the primal residual, the dual residual and the duality gap are each at most 1e-6,
    absolutely. Wrong means that one is over 1e-6 of its terms as well."""
    paths = sorted(Path(os.environ.get("SILVA_DATA", ""), "maros_meszaros").glob("*.mat"))
    if not paths:
        print("layers/solved/maros-meszaros is skipped: no $SILVA_DATA/maros_meszaros/*.mat", flush=True)
        return None
    outcomes, wrong = {}, 0
    for path in paths:
        P, q, A, lower, upper = operands = _read_program(path)
        result = silva.solve_qp(*operands, _QUIET)
        z, dual = result.z, result.dual
        bound = torch.where(dual > 0, upper, torch.where(dual < 0, lower, 0))
        conditions = (
            torch.stack((A @ z, -(A @ z).clamp(lower, upper))),
            torch.stack((P @ z, q, A.T @ dual)),
            torch.stack((z @ P @ z, q @ z, bound @ dual)),
        )
        errors = [(terms.sum(0).abs().max(), terms.abs().max()) for terms in conditions]
        outcomes[path.stem] = result.converged, result.converged and all(error <= 1e-6 for error, _ in errors)
        wrong += result.converged and not all(error <= 1e-6 * (1 + size) for error, size in errors)
    return _tally(outcomes, "") | {"wrong": wrong}


def bratu(side):
    """Δu + 5 exp(u) = 0 on the unit square. The derivative by the 5 is checked by a sparse direct solve."""
    rate = torch.tensor(5.0, dtype=torch.float64)

    def g(u, rate):
        ring = torch.nn.functional.pad(u, (1, 1, 1, 1))
        neighbours = ring[2:, 1:-1] + ring[:-2, 1:-1] + ring[1:-1, 2:] + ring[1:-1, :-2]
        return (neighbours - 4 * u) * (side + 1) ** 2 + rate * u.exp()

    start = rate.new_zeros(side, side)
    step = partial(
        _with_gradients, lambda rate: silva.solve_root(g, start, args=(rate,)).z, [rate], start + 1
    )
    seconds, (u, gradient) = timed(step)
    line = scipy.sparse.diags([1.0, -2.0, 1.0], [-1, 0, 1], (side, side)) * (side + 1) ** 2
    source = u.exp().numpy().ravel()
    factors = scipy.sparse.linalg.splu(
        (scipy.sparse.kronsum(line, line) + scipy.sparse.diags(5 * source)).tocsc()
    )
    errors = (
        abs(factors.solve(g(u, rate).numpy().ravel())).max() / u.max(),
        gradient / factors.solve(-source).sum() - 1,
    )
    return {"seconds": seconds, "mb": peak_megabytes(step), "error": float(max(map(abs, errors)))}


def sinkhorn(blur, method, points=400, tuned=True):
    """The gradient of a random function of the plan, by the cost matrix. Both sides get their
    loosest accurate tolerance. `tuned` is the manual's choice of solvers, and otherwise they are `auto`."""
    torch.manual_seed(0)
    solvers = {"solver": "anderson", "history": 20, "backward_solver": "gmres"} if tuned else {}
    cost = torch.cdist(*torch.rand(2, points, 2, dtype=torch.float64)).square()
    mass = torch.full((points,), 1 / points, dtype=torch.float64)

    def plan(tol, cost):
        config = silva.SolverConfig(tol=tol, stop_mode="absolute", **solvers)
        kernel = (cost / -blur).exp()

        def update(g):
            g = (mass / (mass / (kernel @ g.exp()) @ kernel)).log()
            return g - g.mean()

        v = silva.solve_equilibrium(update, 0 * mass, config).z.exp()
        return (mass / (kernel @ v))[:, None] * kernel * v

    def theirs(method, tol):
        return lambda cost: load_peer("ot").sinkhorn(mass, mass, cost, blur, method, 100_000, tol)

    step = partial(partial, _with_gradients, inputs=[cost], cotangent=torch.randn_like(cost))
    settings = {f"stopThr={tol:g}": step(theirs(method, tol)) for tol in (1e-7, 1e-8, 1e-9)}
    truth = step(theirs("sinkhorn", 1e-12))()
    candidates = (step(partial(plan, 10.0**-digits)) for digits in range(3, 11))
    ours = next(run for run in candidates if _error(truth, run()) <= ALLOWED_ERROR)
    row = _versus(ours, settings, truth)
    return row | {"mb": peak_megabytes(ours), "peer_mb": peak_megabytes(settings[row["setting"]])}


def jobs():
    problems = {name: cache(partial(power_flow, name)) for name in ("case118", "case300")}
    for name, problem in problems.items():
        yield {f"layers/pypower/{name}": partial(against_pypower, problem)}
    problems |= {f"kepler-{orbits}": cache(partial(kepler, orbits)) for orbits in (100, 10_000)}
    for name, problem in problems.items():
        peers = ("loop", "xitorch", "optimistix")
        yield {f"layers/roots/{name}/{peer}": partial(roots, problem, peer) for peer in peers}
    for size in ((128, 10, 10), (128, 50, 50), (16, 200, 200), (128, 20, 60)):
        name = "x".join(map(str, size))
        yield {
            f"layers/programs/{name}/{peer}": partial(programs, *size, peer)
            for peer in ("qpth", "cvxpylayers")
        }
    yield {"layers/solved/mgh-equations": mgh_equations, "layers/solved/mgh-minima": mgh_minima}
    yield {"layers/solved/maros-meszaros": maros_meszaros}
    yield {f"layers/bratu/{side**2}": partial(bratu, side) for side in (100, 317)}
    for method, blurs in (("sinkhorn", (0.05, 0.01, 0.002)), ("sinkhorn_log", (0.05, 0.01))):
        yield {f"layers/transport/{blur}/{method}": partial(sinkhorn, blur, method) for blur in blurs}
    yield {
        f"layers/transport/{blur}-with-auto/sinkhorn": partial(sinkhorn, blur, "sinkhorn", tuned=False)
        for blur in (0.05, 0.01, 0.002)
    }
