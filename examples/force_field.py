"""Learns ethanol's energy as a self-consistent network, from forces alone, and runs molecular dynamics on it.

    python examples/force_field.py --data ROOT

`ROOT/ethanol` holds `train.xyz` and `test.xyz`. Forces are the energy's gradient, so training needs second
derivatives of the equilibrium. Units are Å, fs, eV and the dalton.
"""

import argparse
import json
import time
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

from silva_networks import DEQLayer, SolverConfig, WarmStart

MASSES = {"H": 1.008, "C": 12.011, "O": 15.999}
ACCELERATION = 9.6485e-3  # Of one dalton under 1 eV/Å, in Å/fs².
THERMAL_ENERGY = 0.0431  # At 500 K.
TIME_STEP = 0.5
WIDTH = 32
BATCH = 24
EXPLICIT_DEPTH = 2
# Most of the training takes a few plain steps, which is cheaper than a solve. Their number varies, so that
# the cell learns to settle. The rest of the training solves for the equilibrium.
EARLY_STEPS = (2, 3, 4)
EARLY_SHARE = 0.9
TRAINING = SolverConfig(tol=1e-2)
TESTING = SolverConfig(tol=2e-4, derivative_order=1)  # At 1e-3, warm starts make the energy drift.


class Encoder(nn.Module):
    """From distances and angles: a filter for each pair of atoms, and an input for each atom."""

    def __init__(self, species):
        super().__init__()
        self.species = nn.Buffer(species)
        self.centres = nn.Buffer(torch.linspace(0.2, 1.15, 10))
        self.radial = nn.Parameter(0.3 * torch.randn(len(MASSES), len(MASSES), 10, 5 * WIDTH))
        self.embedding = nn.Parameter(0.3 * torch.randn(len(MASSES), WIDTH))
        self.mix = nn.Linear(WIDTH, WIDTH)
        self.to_filter = nn.Linear(WIDTH, WIDTH)
        self.to_input = nn.Linear(WIDTH, WIDTH)

    def forward(self, positions):
        offsets = positions[:, :, None] - positions[:, None]
        same = torch.eye(len(self.species))[..., None]
        nearness = (1 - same) * (offsets.square().sum(3, True) + same).rsqrt()  # 1 / distance.
        basis = nearness * (-(5 * (nearness - self.centres)).square()).exp()
        radial = torch.einsum("bijn,ijnc->bijc", basis, self.radial[self.species][:, self.species])
        own, gate, others = radial.split([WIDTH, WIDTH, 3 * WIDTH], 3)
        # The pair (i, j) sees each other atom k through three powers of the cosine of the angle jik.
        directions = offsets * nearness
        cosines = directions @ directions.mT
        powers = torch.stack((cosines, cosines * cosines, cosines * cosines * cosines), 4).flatten(3)
        pairs = F.silu(own + powers @ others.reshape(*others.shape[:2], -1, WIDTH))
        pairs = gate * F.silu(self.mix(pairs) + pairs.transpose(1, 2))
        return nearness * self.to_filter(pairs), self.to_input(pairs.sum(2)) + self.embedding[self.species]


class Cell(nn.Module):
    """Each atom responds to the states of the others."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(WIDTH, WIDTH, bias=False)

    def forward(self, z, filters, x):
        return torch.tanh(self.linear((filters * z[:, None]).sum(2)) + x)


class Potential(nn.Module):
    """The energy at one cell's fixed point, or with a `depth`, after that many different cells."""

    def __init__(self, species, depth=None):
        super().__init__()
        self.encoder = Encoder(species)
        self.cells = nn.ModuleList(Cell() for _ in range(depth or 1))
        self.layer = None if depth else DEQLayer(self.cells[0], batch_dims=1)
        self.head = nn.Sequential(nn.Linear(WIDTH, 2 * WIDTH), nn.SiLU(), nn.Linear(2 * WIDTH, 1))

    def forward(self, positions, steps=None, config=TESTING, warm_start=None):
        """The energies and the forces. An equilibrium network takes `steps` plain steps if they are given."""
        positions = positions.detach().requires_grad_()
        filters, x = self.encoder(positions)
        z = x.tanh()
        if self.layer is None or steps:
            for cell in [*self.cells] * (steps if self.layer else 1):
                z = cell(z, filters, x)
        else:
            z = self.layer(z.detach(), filters, x, config=config, warm_start=warm_start)
        energies = 3 * self.head(z).sum((1, 2))
        (gradient,) = torch.autograd.grad(energies.sum(), positions, create_graph=self.training)
        return energies.detach(), -gradient


def force_error(model, frames):
    """The mean absolute error of a component, in meV/Å."""
    forces = torch.cat([model.eval()(batch[..., :3])[1] for batch in frames.split(100)])
    return 1000 * (forces - frames[..., 3:]).abs().mean().item()


def train(name, model, frames, validation, minutes):
    weights = list(model.parameters())
    matrices = [weight for weight in weights if weight.ndim == 2 and len(weight) >= WIDTH]
    optimizers = (
        torch.optim.Muon(
            matrices, weight_decay=0.1, momentum=0.9, ns_steps=3, adjust_lr_fn="match_rms_adamw"
        ),
        torch.optim.Adam(
            [weight for weight in weights if weight not in set(matrices)], betas=(0.9, 0.99), fused=True
        ),
    )
    updates = 0
    share = 0
    for fifth in range(1, 6):
        model.train()
        began = time.thread_time() - 60 * minutes * share
        while (share := (time.thread_time() - began) / (60 * minutes)) < fifth / 5:
            positions, forces = frames[torch.randint(len(frames), (BATCH,))].split(3, 2)
            steps = EARLY_STEPS[updates % len(EARLY_STEPS)] if share < EARLY_SHARE else None
            predicted = model(positions, steps, TRAINING)[1]
            model.zero_grad()
            (predicted - forces).norm(dim=2).mean().backward(inputs=weights)
            nn.utils.clip_grad_norm_(weights, 1.0)
            for optimizer in optimizers:
                optimizer.param_groups[0]["lr"] = 0.015 * min(0.01 + 20 * share, 1 - share)
                optimizer.step()
            updates += 1
        error = force_error(model, validation)
        print(f"{name}: {updates} updates, {error:.1f} meV/Å on validation", flush=True)
    return model.eval()


def simulate(name, model, positions, velocities, masses, steps, warm_start):
    """Velocity Verlet at constant energy. Returns each step's total energy and evaluations of the cell."""
    print(f"simulating {steps} steps with {name}", flush=True)
    evaluations = np.zeros(steps + 1)
    energies = np.zeros(steps + 1)

    def count(_):
        evaluations[step] += 1

    def count_both_ways(cell, inputs, output):
        count(output)
        if output.requires_grad:
            output.register_hook(count)

    with model.cells[0].register_forward_hook(count_both_ways):
        for step in range(steps + 1):
            potential, forces = model(positions, warm_start=warm_start)
            kick = TIME_STEP / 2 * ACCELERATION * forces / masses
            velocities = velocities + kick if step else velocities
            kinetic = (masses * velocities.square()).sum() / (2 * ACCELERATION)
            energies[step] = potential.item() + kinetic.item()
            velocities = velocities + kick
            positions = positions + TIME_STEP * velocities
    return 1000 * (energies - energies[0]), evaluations


def summarize(energies, evaluations):
    """The drift is the slope of the total energy, in meV/ps."""
    drift = np.polyfit(TIME_STEP / 1000 * np.arange(len(energies)), energies, 1)[0]
    return {"evaluations": evaluations.mean(), "drift": drift, "fluctuation": energies.std()}


def draw(runs, path):
    figure, (left, right) = plt.subplots(1, 2, figsize=(10, 3), layout="constrained")
    for name, (energies, evaluations) in runs.items():
        times = TIME_STEP * np.arange(len(energies))
        left.plot(times, evaluations, linewidth=0.7, label=name)
        right.plot(times, energies, linewidth=0.5, alpha=0.7)
    left.set(xlabel="time (fs)", title="Evaluations of the cell, forward and backward", ylim=0)
    right.set(xlabel="time (fs)", title="Change of the total energy (meV)")
    figure.legend(loc="outside upper center", ncols=len(runs))
    figure.savefig(path, dpi=90)


def read(path):
    """The atoms' symbols, and their positions and forces, shaped (frames, atoms, 6)."""
    if not path.is_file():
        raise SystemExit(f"Expected an extended XYZ file at {path}; check --data.")
    lines = path.read_text().strip().splitlines()
    atoms = int(lines[0])
    table = np.array([line.split() for number, line in enumerate(lines) if number % (atoms + 2) >= 2])
    return table[:atoms, 0], torch.from_numpy(table[:, 1:].astype(np.float32)).view(-1, atoms, 6)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, required=True, help="the folder that holds ethanol/")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--minutes", type=float, default=3, help="each model's training time")
    parser.add_argument("--steps", type=int, default=2000, help="of molecular dynamics")
    parser.add_argument("--picture", default="force_field.png")
    options = parser.parse_args(argv)
    torch.set_num_threads(1)  # So that this thread's time is all the time.
    torch.manual_seed(options.seed)
    symbols, frames = read(options.data / "ethanol" / "train.xyz")
    test_frames = read(options.data / "ethanol" / "test.xyz")[1]
    validation, frames = frames[torch.randperm(len(frames))].tensor_split([1 + len(frames) // 21])
    species = torch.tensor([list(MASSES).index(symbol) for symbol in symbols])
    masses = torch.tensor(list(MASSES.values()))[species, None]
    velocities = torch.randn(1, len(masses), 3) * (THERMAL_ENERGY * ACCELERATION / masses).sqrt()

    torch.manual_seed(options.seed)
    ours = train("equilibrium", Potential(species), frames, validation, options.minutes)
    torch.manual_seed(options.seed)
    explicit = train("explicit", Potential(species, EXPLICIT_DEPTH), frames, validation, options.minutes)

    starts = {"cold starts": None, "the latest solution": WarmStart(history=1), "extrapolation": WarmStart()}
    runs = {
        name: simulate(name, ours, validation[:1, :, :3], velocities, masses, options.steps, warm_start)
        for name, warm_start in starts.items()
    }
    draw(runs, options.picture)
    # The baseline's score is the explicit network's, and the rest is of our model from cold starts.
    results = {
        "ours": {"score": force_error(ours, test_frames), **summarize(*runs["extrapolation"])},
        "baseline": {"score": force_error(explicit, test_frames), **summarize(*runs["cold starts"])},
        "latest_solution": summarize(*runs["the latest solution"]),
    }
    print(json.dumps(results))
    return results


if __name__ == "__main__":
    main()
