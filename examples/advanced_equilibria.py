"""One forward and backward pass of each remaining family, with the figure that shows it is sound."""

import torch

import silva_networks as silva


def monotone_graph():
    data, model = silva.make_monotone_chain_dataset(), silva.SILVAMonotoneGraphEquilibrium(1, 8, 1)
    result = model(data.source, data.edge_index, return_result=True)
    (result.output - data.target).square().mean().backward()
    return "monotonicity certificate", float(result.monotonicity_certificate)


def transformer():
    data, model = silva.make_teacher_image_pairs(), silva.SILVAGenerativeEquilibriumTransformer(1)
    result = model(data.noise, return_result=True)
    silva.silva_distillation_loss(result.output, data.target).backward()
    return "solver residual", result.solver_result.residual


def poisson():
    counts = torch.tensor([5.0, 50.0, 500.0]).view(1, 1, 1, 3).requires_grad_()
    restored = silva.SILVAPoissonMirrorEquilibrium()(counts)
    restored.sum().backward()
    return "relative error with no blur", (restored / counts - 1).abs().max().item()


def physics_informed():
    data, model = silva.make_linear_ivp_dataset(), silva.SILVAPhysicsInformedEquilibrium(8, 1)
    loss = model.physics_loss(data.times, data.dynamics, initial_time=0.0, initial_state=data.initial_state)
    loss.total.backward()
    slope = (loss.prediction[2:] - loss.prediction[:-2]) / (data.times[2:] - data.times[:-2])
    return "derivative against differences", (loss.time_derivative[1:-1] - slope).abs().max().item()


def dae():
    data, step = silva.make_linear_dae_dataset(), silva.SILVAImplicitDAEStep.collocation("gauss", 2)
    start = data.differential[:1].clone().requires_grad_()
    y, _ = step.integrate(start, data.algebraic[:1], data.times[:, 0], data.dynamics, data.constraint)
    y[-1].sum().backward()
    return "error against the closed form", (y[:, 0] - data.differential).abs().max().item()


def adversarial():
    residual = torch.randn(32, 1, requires_grad=True)
    loss = silva.silva_adversarial_residual_loss(silva.SILVAResidualDiscriminator(1), residual)
    (loss.generator + loss.discriminator).backward()
    return "discriminator loss", loss.discriminator.item()


def main():
    torch.manual_seed(0)
    figures = {}
    for study in (monotone_graph, transformer, poisson, physics_informed, dae, adversarial):
        label, figures[study.__name__] = study()
        print(f"{study.__name__}: {label} {figures[study.__name__]:.3g}")
    return figures


if __name__ == "__main__":
    main()
