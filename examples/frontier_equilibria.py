"""The Fourier, graph, homotopy and distributional families, each on data with an exact answer."""

import torch
from torch.nn import functional as F

import silva_networks as silva


def train(name, model, loss, steps=20):
    optimizer, losses = torch.optim.Adam(model.parameters(), lr=1e-2), []
    for _ in range(steps):
        optimizer.zero_grad()
        value = loss()
        value.backward()
        optimizer.step()
        losses.append(value.item())
    print(f"{name}: loss {losses[0]:.3g} -> {losses[-1]:.3g}")
    return losses


def fourier():
    data, model = (
        silva.make_periodic_elliptic_dataset(samples=4, height=8, width=8),
        silva.SILVAFNODEQ(1, 6, 1),
    )
    return train("Fourier", model, lambda: F.mse_loss(model(data.forcing), data.target))


def transport():
    data, model = silva.make_graph_transport_dataset(), silva.SILVAPhysicsGuidedGraphDEQ(3, 12, 1)
    edges = {"edge_weight": data.edge_weight, "edge_velocity": data.edge_velocity}
    return train("transport", model, lambda: F.mse_loss(model(data.x, data.edge_index, **edges), data.target))


def homotopy():
    data, model = (
        silva.make_affine_homotopy_dataset(),
        silva.SILVAHomotopyEquilibrium(2, 16, 2, steps=4, horizon=4.0),
    )
    return train("homotopy", model, lambda: F.mse_loss(model(data.condition), data.target))


def measures():
    data, model = silva.make_variable_measure_dataset(), silva.SILVADistributionalDEQ(2, 2, max_iter=2)

    def loss():
        result = model(data.context, context_mask=data.context_mask, return_result=True)
        return F.mse_loss(result.transformed_state.mean(1), data.target_mean)

    return train("measures", model, loss)


def main():
    torch.manual_seed(0)
    return [study() for study in (fourier, transport, homotopy, measures)]


if __name__ == "__main__":
    main()
