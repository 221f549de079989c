"""Equilibria of four kinds in one model, each with its own solver and result.

A Fourier point feeds a graph point on sensors, and a vector point conditions a distributional one.
"""

import torch
from torch import nn

import silva_networks as silva


class MixedModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.field = silva.SILVAFNODEQ(1, 6, 3, config=silva.SolverConfig(solver="anderson"))
        self.sensors = silva.SILVAPhysicsGuidedGraphDEQ(3, 8, 4, task="graph")
        self.summary = silva.SILVALayer(4, 3, config=silva.SolverConfig(solver="broyden"))
        self.particles = silva.SILVADistributionalDEQ(2 + 3, 2, max_iter=5)

    def forward(self, forcing, cloud):
        field = self.field(forcing, return_result=True)
        # Each field's diagonal is a ring of sensors, and the rings make one batch of graphs.
        readings = field.output.diagonal(0, 2, 3).mT
        nodes = torch.arange(readings.shape[:2].numel()).view(readings.shape[:2])
        edge_index = torch.stack((nodes.flatten(), nodes.roll(1, 1).flatten()))
        batch = torch.arange(len(nodes)).repeat_interleave(nodes.shape[1])
        sensors = self.sensors(readings.flatten(0, 1), edge_index, batch=batch, return_result=True)
        summary = self.summary(sensors.output, return_result=True)
        context = torch.cat((cloud, summary.z[:, None].expand(-1, cloud.shape[1], -1)), 2)
        solves = {"field": field.solver_result, "sensors": sensors.solver_result, "summary": summary}
        return self.particles(context, return_result=True), solves


def main():
    torch.manual_seed(0)
    model, cloud = MixedModel(), torch.randn(4, 10, 2)
    particles, solves = model(silva.make_periodic_elliptic_dataset(samples=4).forcing, cloud)
    silva.distributional_discrepancy(particles.transformed_state, cloud).backward()
    for name, solve in solves.items():
        print(f"{name}: {solve.solver}, {solve.iterations} + {solve.backward.iterations} steps")
    print(f"particles: discrepancy {particles.discrepancies[0]:.3g} -> {particles.discrepancies[-1]:.3g}")
    return model


if __name__ == "__main__":
    main()
