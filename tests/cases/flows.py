import torch
from contract import Case


def homotopy(label, solves=True, **options):
    arguments = {"in_dim": 3, "state_dim": 4, "out_dim": 2, **options}
    return Case(
        "homoode",
        arguments.copy,
        lambda: [torch.randn(3, 3)],
        label,
        parts=("transition", "readout"),
        solves=solves,
    )


def distributional(label, exact, **options):
    arguments = {"input_dim": 2, "latent_dim": 3, "particles": 3, "max_iter": 2, **options}
    return Case(
        "ddeq",
        arguments.copy,
        lambda: [torch.randn(2, 4, 2)],
        label,
        parts=("transition",),
        solves=False,
        exact=exact,
    )


def with_derivative(model, times):
    result = model(times, return_result=True)
    return torch.cat((result.output, model.implicit_time_derivative(times, result.state)), 1)


def physics(label, **options):
    arguments = {"state_dim": 4, "output_dim": 2, **options}
    return Case(
        "pideq",
        arguments.copy,
        lambda: [torch.rand(3, 1)],
        label,
        parts=("transition", "readout"),
        call=with_derivative,
    )


def dae_step(model, y, z, h):
    step = model(y, z, h, lambda y, z: z * y.flip(0) - y, lambda y, z: z + z**3 - y.sum().sin())
    return torch.cat((step.differential, step.algebraic, step.stage_algebraic.flatten(1)), 1)


def dae(label, **options):
    return Case(
        "dae_pinn",
        options.copy,
        lambda: [torch.randn(3, 2), torch.zeros(3, 1), 0.1 + torch.rand(3) / 5],
        label,
        call=dae_step,
    )


CASES = [
    homotopy("equilibrium"),
    homotopy("flow", False, steps=3, horizon=1.0),
    homotopy("continuation", path="continuation", steps=2),
    homotopy("learned", False, path="learned", steps=2, integrator="euler", learnable_initial=False),
    distributional("phantom", False),
    distributional("unrolled", True, backward_mode="unrolled", max_iter=1, kernel="gaussian"),
    physics("dense"),
    physics("matrix_free", hidden_dim=3, derivative_mode="matrix_free"),
    dae("euler"),
    dae("midpoint_gmres", a=[[0.5]], b=[1.0], linear_solver="gmres"),
]
