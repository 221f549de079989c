"""Distributional, physics-informed and DAE training steps against `silva-networks`."""

import torch
from harness import TOL, fastest, load_peer, peer_config, print_table, race, relative_error

import silva_networks as silva

peer = load_peer("silva_networks")


def distributional(batch, points, particles):
    """Both libraries run the peer's transition, and then ours runs its own."""
    context, options = (
        torch.randn(batch, points, 2),
        {"particles": particles, "heads": 4, "max_iter": 20, "tol": 1e-12},
    )
    theirs = peer.SILVADistributionalDEQ(2, 16, **options)
    for label, transition in (("its transition", theirs.transition), ("each its own transition", None)):
        models = (silva.SILVADistributionalDEQ(2, 16, transition=transition, **options), theirs)
        steps = [lambda model=model: model(context).square().mean().backward() for model in models]
        ours, its = (model(context, return_result=True).discrepancies[-1] for model in models)
        yield (
            f"distributional, {batch} × {points} points, {label}",
            steps,
            f"last discrepancy {ours:.2g} / {its:.2g}",
        )


def physics(points, mode):
    """The same transition and readout. The peer's gradient leaves out the state's own dependence."""
    times, start = (
        2 * torch.rand(points, 1),
        {"initial_time": torch.zeros(1, 1), "initial_state": torch.ones(1, 2)},
    )
    base = peer.SILVAPhysicsInformedEquilibrium(16, 2)
    parts = {"transition": base.transition, "readout": base.readout}

    def stepper(model):
        def step():
            loss = model.physics_loss(times, lambda t, y: -y.flip(1), **start)
            torch.autograd.grad(loss.total, list(model.parameters()))
            return [loss.time_derivative]

        return step

    ours = stepper(silva.SILVAPhysicsInformedEquilibrium(16, 2, derivative_mode=mode, **parts))
    settings = {
        kind: stepper(
            peer.SILVAPhysicsInformedEquilibrium(
                16, 2, derivative_mode=kind, config=peer_config("picard", "picard"), **parts
            )
        )
        for kind in ("dense", "matrix_free")
    }
    best = settings[fastest(settings, lambda derivative: relative_error(derivative, ours()) < 1e-3)]
    yield (
        f"physics-informed, {points} points, {mode}",
        [ours, best],
        f"derivatives differ by {relative_error(best(), ours()):.0e}",
    )


def dae(batch):
    y, z = (
        torch.rand(batch, 2, dtype=torch.float64, requires_grad=True),
        torch.zeros(batch, 1, dtype=torch.float64),
    )
    tableau = vars(silva.SILVAImplicitDAEStep.collocation("radau", 2).tableau)

    def stepper(model):
        def step():
            result = model(y, z, 0.1, lambda y, z: z * y.flip(0) - y, lambda y, z: z + z**3 - y.sum().sin())
            return [result.differential, *torch.autograd.grad(result.differential.square().sum(), y)]

        return step

    steps = [stepper(library.SILVAImplicitDAEStep(**tableau, tol=TOL).double()) for library in (silva, peer)]
    yield (
        f"DAE, Radau IIA-2, batch {batch}",
        steps,
        f"values and gradients differ by {relative_error(steps[1](), steps[0]()):.0e}",
    )


def main():
    torch.manual_seed(0)
    rows = []
    for cases in (distributional(32, 64, 10), physics(256, "auto"), dae(100)):
        for name, steps, agreement in cases:
            ours, its = race(*steps)
            rows.append([name, f"{1e3 * ours:.1f}", f"{1e3 * its:.0f}", f"{its / ours:.1f}×", agreement])
    print_table(
        "Training steps against silva-networks", ["case", "ours, ms", "its ms", "ratio", "ours / its"], rows
    )


if __name__ == "__main__":
    main()
