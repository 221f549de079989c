"""Peak memory of a forward and backward solve at 20 and at 500 iterations."""

import resource
import sys

import torch
from harness import peak_megabytes, print_table

import silva_networks as silva


def measure(solver, iterations):
    # Rates this near 1 outlast either budget at a tolerance of zero.
    rates = 1 - torch.logspace(-4, 0, 1024, dtype=torch.float64)
    x = torch.randn(512, 1024, dtype=torch.float64, requires_grad=True)
    options = {"solver": solver, "backward_solver": solver, "on_failure": "ignore", "anderson_batch_dims": 1}

    def step(x, budget):
        config = silva.SolverConfig(max_iter=budget, backward_max_iter=budget, tol=0.0, **options)
        result = silva.solve_equilibrium(lambda z, x: rates * z + x, torch.zeros_like(x), config, args=(x,))
        result.z.sum().backward()
        assert result.iterations == result.backward.iterations == budget

    step(x[:1].detach().requires_grad_(), 20)  # Loads the libraries, which are not the solve's memory.
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    step(x, iterations)
    print((resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024)


def main():
    rows = []
    for solver in ("auto", "picard", "anderson", "broyden"):
        few, many = (peak_megabytes(__file__, solver, iterations) for iterations in (20, 500))
        rows.append([solver, f"{few:.0f}", f"{many:.0f}", f"{many / few:.2f}"])
    print_table("Peak memory, 4 MB state", ["solver", "MB at 20 iterations", "MB at 500", "ratio"], rows)


if __name__ == "__main__":
    measure(sys.argv[1], int(sys.argv[2])) if sys.argv[1:] else main()
