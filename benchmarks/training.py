"""Processor time to a validation score at depth: our training preset against TorchDEQ's best setting."""

import math
import time
from functools import partial
from itertools import product
from statistics import median
from typing import NamedTuple

import torch
from peers import Counter, load_peer
from torch import nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils import _pytree as pytree
from training_tasks import TASKS

import silva_networks as silva

LEARNING_RATE = 3e-3
DEPTH = 60
CONVERGED = 1e-3  # The relative residual under which a sample counts as converged at that depth.


class Setting(NamedTuple):
    """One way to train with TorchDEQ. `gradient` is a number of phantom steps, or 0 for implicit."""

    steps: int
    gradient: int
    penalty: float

    def __str__(self):
        gradient = {0: "implicit", 1: "one-step"}.get(self.gradient, f"phantom {self.gradient}")
        return f"{self.steps} steps, {gradient}" + f", penalty {self.penalty:g}" * bool(self.penalty)


class Ours:
    def __init__(self, cell):
        self.layer = silva.DEQLayer(cell, silva.SolverConfig.for_training())

    def __call__(self, start, args, sample_index):
        """The state, and a term for the loss."""
        return self.layer(start, *args, sample_index=sample_index), 0


class TorchDEQ:
    def __init__(self, setting, cell):
        self.cell = cell
        self.setting = setting
        self.calls = 0
        # Its solver without checks is the quickest at a fixed number of steps.
        options = {"f_solver": "simple_fixed_point_iter", "f_max_iter": setting.steps}
        if setting.gradient:
            options |= {"grad": [setting.gradient], "tau": 0.8 if setting.gradient > 3 else 1.0}
        else:
            options |= {"ift": True, "b_solver": "fixed_point_iter", "b_max_iter": setting.steps}
        self.deq = load_peer("torchdeq").get_deq(**options)

    def __call__(self, start, args, _sample_index):
        if isinstance(start, tuple):
            z = tuple(self.deq(lambda *z: self.cell(z, *args), start)[0][-1])
        else:
            z = self.deq(lambda z: self.cell(z, *args), start)[0][-1]
        self.calls += 1
        if not self.setting.penalty or self.calls % 4:
            return z, 0
        return z, self.setting.penalty * self._penalty(z, args)

    def _penalty(self, z, args):
        parts, structure = pytree.tree_flatten(z)
        flat = torch.cat([part.detach().flatten() for part in parts]).requires_grad_()
        pieces = flat.split([part.numel() for part in parts])
        state = pytree.tree_unflatten([a.view_as(b) for a, b in zip(pieces, parts, strict=True)], structure)
        with sdpa_kernel(SDPBackend.MATH):  # Fused attention has no second derivative.
            fz = torch.cat([part.flatten() for part in pytree.tree_leaves(self.cell(state, *args))])
        return load_peer("torchdeq.loss").jac_reg(fz, flat)


def _squares(z, sample_index):
    rows = sum(part.flatten(1).square().sum(1) for part in pytree.tree_leaves(z))
    return rows if sample_index is None else torch.bincount(sample_index, rows)


@torch.no_grad()
def _judge(network, inputs, labels, depth):
    """After `depth` plain steps: whether each label is right, and whether each sample has converged."""
    z, args, sample_index = network.problem(inputs)
    for step in range(1, depth + 1):
        previous, z = z, network.cell(z, *args)
        if step % 4 == 0 or step == depth:
            change = _squares(pytree.tree_map(torch.sub, z, previous), sample_index)
            residuals = (change / _squares(z, sample_index)).sqrt()
            if residuals.max() < CONVERGED / 10:  # More steps would change nothing.
                break
    return (network.logits(z).argmax(1) == labels).flatten(), residuals < CONVERGED


def score(network, examples, depth=DEPTH, target=0.0):
    """The accuracy and the share of converged samples. It gives up once `target` is clearly out of reach."""
    right, converged = torch.empty(0), torch.empty(0)
    for indices in torch.arange(len(examples)).split(32):
        hits, settled = _judge(network, *examples[indices], depth)
        right, converged = torch.cat([right, hits]), torch.cat([converged, settled])
        seen = len(converged)
        spread = math.sqrt(target * (1 - target) * (1 / seen - 1 / len(examples)))
        if right.mean() < target - 2 * spread:
            break
    return right.mean().item(), converged.mean().item()


class Run:
    """One network in training. The clock covers the forward pass, the backward pass and the optimiser."""

    def __init__(self, task, make_solver, seed):
        torch.manual_seed(seed)
        self.task = task
        self.network = task.network()
        self.counter = Counter()
        self.solver = make_solver(self.network.cell)
        self.optimizer = torch.optim.Adam(self.network.parameters(), LEARNING_RATE, fused=True)
        self.training_set, self.validation_set = task.data()
        self.order = torch.Generator().manual_seed(seed)
        self.seconds = 0.0
        self.updates = 0

    def update(self):
        indices = torch.randint(len(self.training_set), (self.task.batch_size,), generator=self.order)
        inputs, labels = self.training_set[indices]
        start = time.process_time()
        z, penalty = self.solver(*self.network.problem(inputs))
        loss = F.cross_entropy(self.network.logits(z), labels) + penalty
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        self.seconds += time.process_time() - start
        self.updates += 1
        return loss.item()

    def reach_target(self, limit=math.inf):
        """The seconds to the target, checked after every tenth more updates; infinite if it is missed."""
        check = self.task.updates // 8
        while self.seconds < limit and self.updates < 3 * self.task.updates:
            self.update()
            if self.updates >= check:
                check = 1.1 * self.updates
                if score(self.network, self.validation_set, target=self.task.target)[0] >= self.task.target:
                    return self.seconds
        return math.inf


def search(task, log=print):
    """TorchDEQ's best setting. All race on one seed, and the five quickest then on all three."""
    grid = [Setting(*values) for values in product((12, 8, 6, 4, 20, 40), (5, 3, 1, 0), (0, 1))]
    times = {}
    fewest_updates = 0
    for setting in grid:
        limit = 1.15 * min(times.values(), default=math.inf)
        run = Run(task, partial(TorchDEQ, setting), 0)
        for _ in range(4):
            run.update()
        # No setting halves the number of updates that the best of the others needs.
        if run.seconds / run.updates * fewest_updates * 0.6 < limit:
            times[setting] = run.reach_target(limit)
            if times[setting] < math.inf:
                fewest_updates = min(run.updates, fewest_updates or math.inf)
        log(setting, times.get(setting), run.updates)
    medians = {}
    for setting in sorted(times, key=times.get)[:4]:
        limit = min(medians.values(), default=math.inf)
        others = [Run(task, partial(TorchDEQ, setting), seed).reach_target(limit) for seed in (1, 2)]
        medians[setting] = median([times[setting], *others])
        log("final", setting, times[setting], others)
    return min(medians, key=medians.get)
