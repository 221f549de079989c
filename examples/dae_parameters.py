"""Recover a diode circuit's capacitance and resistance from voltages, through implicit steps.

C·v̇ = i − v/R, where the diode's current obeys 0 = i − softplus(10(sin t − v − 0.2i))/5.
"""

import torch
from torch.nn import functional as F

from silva_networks import SILVAImplicitDAEStep

TRUTH = torch.tensor([0.5, 3.0], dtype=torch.float64)


def equations(capacitance, resistance):
    return (
        lambda t, v, i: (i - v / resistance) / capacitance,
        lambda t, v, i: i - F.softplus(10 * (t.sin() - v - 0.2 * i)) / 5,
    )


def main():
    times, rest = torch.linspace(0, 5, 21, dtype=torch.float64), torch.zeros(1, 1, dtype=torch.float64)
    fine, step = (SILVAImplicitDAEStep.collocation("radau", stages) for stages in (5, 3))
    voltages = fine.integrate(rest, rest, times, *equations(*TRUTH), time_dependent=True)[0][:, 0]

    # Each measurement predicts the next, so all the intervals are one batch.
    logs = torch.zeros(2, dtype=torch.float64, requires_grad=True)
    optimizer = torch.optim.LBFGS([logs], max_iter=30, line_search_fn="strong_wolfe")

    def closure():
        optimizer.zero_grad()
        guess = torch.zeros_like(voltages[1:])
        predicted = step(voltages[:-1], guess, times.diff(), *equations(*logs.exp()), time=times[:-1])
        loss = (predicted.differential - voltages[1:]).square().sum()
        loss.backward()
        return loss

    optimizer.step(closure)
    print(f"recovered {logs.exp().tolist()}, true {TRUTH.tolist()}")
    return logs.detach().exp()


if __name__ == "__main__":
    main()
