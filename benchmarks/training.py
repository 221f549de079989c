"""Processor time to a validation score at depth: our training preset against TorchDEQ's best setting.

Run as a script, with the names of some tasks or none, it searches for the settings in `BEST`.
"""

import math
import sys
import time
import warnings
from functools import partial
from itertools import product
from statistics import median
from typing import NamedTuple

import measure
import torch
from peers import Counter, load_peer
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils import _pytree as pytree
from training_tasks import DATA, TASKS

import silva_networks as silva

LEARNING_RATE = 3e-3
SEEDS = (0, 1, 2)
DEPTH = 60
_PATIENCE = 3  # A run that has not met its target may go on to this many times its usual length.
CONVERGED = 1e-3  # The relative residual under which a sample counts as converged at that depth.


class Setting(NamedTuple):
    """One way to train with TorchDEQ. `gradient` is a number of phantom steps, or 0 for implicit."""

    steps: int
    gradient: int
    penalty: float

    def __str__(self):
        gradient = {0: "implicit", 1: "one-step"}.get(self.gradient, f"phantom {self.gradient}")
        return f"{self.steps} steps, {gradient}" + f", penalty {self.penalty:g}" * bool(self.penalty)


BEST = {
    "mnist": Setting(6, 3, 1),
    "transformer": Setting(4, 1, 0),
    "parity": Setting(8, 3, 0),
    "graphs": Setting(12, 5, 0),
    "cifar": Setting(12, 1, 0),
    "two-scale": Setting(12, 1, 0),
}


class Cost(NamedTuple):
    seconds: float
    updates: float
    work: float


class Ours:
    def __init__(self, cell):
        self.layer = silva.DEQLayer(cell, silva.SolverConfig.for_training())

    def __call__(self, start, args, sample_index):
        """The state, and a term for the loss."""
        return self.layer(start, *args, sample_index=sample_index), 0

    @torch.no_grad()
    def final_scores(self, run):
        """The share of validation samples that `eval()` solves to its tolerance."""
        start, args, sample_index = run.network.problem(
            run.validation_set[torch.arange(len(run.validation_set))][0]
        )
        with warnings.catch_warnings(action="ignore", category=silva.ConvergenceWarning):
            status = self.layer.eval()(start, *args, sample_index=sample_index, return_result=True).status
        self.layer.train()
        return {"solved": status.count("converged") / len(status)}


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
        if isinstance(start, tuple) and not self.setting.gradient:  # Its implicit gradient takes no tuple.
            flat, cell, unflatten = self._flattened(start, args)
            z = unflatten(self.deq(cell, flat)[0][-1])
        elif isinstance(start, tuple):
            z = tuple(self.deq(lambda *z: self.cell(z, *args), start)[0][-1])
        else:
            z = self.deq(lambda z: self.cell(z, *args), start)[0][-1]
        self.calls += 1
        if not self.setting.penalty or self.calls % 4:
            return z, 0
        return z, self.setting.penalty * self._penalty(z, args)

    def final_scores(self, run):
        """The accuracy at the depth at which it trains."""
        depth = self.setting.steps + max(self.setting.gradient, 1)
        return {"own_score": score(run.network, run.validation_set, depth)[0]}

    def _flattened(self, state, args):
        """The state as a matrix with a row for each sample, the cell on such matrices, and the way back."""
        parts, structure = pytree.tree_flatten(state)

        def flatten(state):
            return torch.cat([part.flatten(1) for part in pytree.tree_leaves(state)], 1)

        def unflatten(flat):
            pieces = flat.split([part[0].numel() for part in parts], 1)
            return pytree.tree_unflatten(list(map(torch.Tensor.reshape_as, pieces, parts)), structure)

        return flatten(state), lambda flat: flatten(self.cell(unflatten(flat), *args)), unflatten

    def _penalty(self, z, args):
        flat, cell, _ = self._flattened(z, args)
        flat = flat.detach().requires_grad_()
        with sdpa_kernel(SDPBackend.MATH):  # Fused attention has no second derivative.
            return load_peer("torchdeq.loss").jac_reg(cell(flat), flat)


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
    """One network in training. The clock covers the forward pass, the backward pass and the optimiser.

    Attributes:
        work: Evaluations of the cell and backward passes through it, in training.
        reached: The seconds, updates and work at which the target was first met, which is checked after
            every tenth more updates. They are infinite until then.
    """

    def __init__(self, task, make_solver, seed):
        torch.manual_seed(seed)
        self.task = task
        self.network = task.network()
        self.solver = make_solver(self.network.cell)
        self.optimizer = torch.optim.Adam(self.network.parameters(), LEARNING_RATE, fused=True)
        self.training_set, self.validation_set = task.data()
        self.order = torch.Generator().manual_seed(seed)
        self.counter = Counter()
        self.network.cell.register_forward_hook(lambda _cell, _inputs, output: self.counter.note(output))
        self.seconds = 0.0
        self.updates = 0
        self.work = 0
        self.reached = Cost(math.inf, math.inf, math.inf)
        self._next_check = task.updates // 8

    @property
    def is_racing(self):
        return self.reached.seconds == math.inf and self.updates < _PATIENCE * self.task.updates

    def update(self):
        indices = torch.randint(len(self.training_set), (self.task.batch_size,), generator=self.order)
        inputs, labels = self.training_set[indices]
        self.counter.work = 0
        start = time.process_time()
        z, penalty = self.solver(*self.network.problem(inputs))
        loss = F.cross_entropy(self.network.logits(z), labels) + penalty
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        self.seconds += time.process_time() - start
        self.updates += 1
        self.work += self.counter.work
        if self.is_racing and self.updates >= self._next_check:
            self._next_check = 1.1 * self.updates
            if score(self.network, self.validation_set, target=self.task.target)[0] >= self.task.target:
                self.reached = Cost(self.seconds, self.updates, self.work)

    def race(self, limit):
        """The seconds to the target, which are infinite if `limit` comes first."""
        while self.is_racing and self.seconds < limit:
            self.update()
        return self.reached.seconds

    def final_scores(self):
        accuracy, converged = score(self.network, self.validation_set)
        return {"score": accuracy, "converged": converged, **self.solver.final_scores(self)}


def _compare_once(task, setting, seed):
    """The two runs take turns of ten updates, so that both meet the same machine."""
    runs = {"": Run(task, Ours, seed), "peer_": Run(task, partial(TorchDEQ, setting), seed)}
    row = {}
    while unfinished := [
        pair for pair in runs.items() if pair[1].is_racing or pair[1].updates < task.updates
    ]:
        for prefix, run in unfinished:
            for _ in range(10):
                run.update()
            if run.updates == task.updates:
                row |= {prefix + name: value for name, value in run.final_scores().items()}
    for prefix, run in runs.items():
        row |= {prefix + name: value for name, value in run.reached._asdict().items()}
    return row


def compare(name):
    task = TASKS[name]
    torch.set_num_threads(1)
    rows = [_compare_once(task, BEST[name], seed) for seed in SEEDS]
    row = {field: float(median(each[field] for each in rows)) for field in rows[0]}
    row["least_solved"] = min(each["solved"] for each in rows)
    if row["seconds"] + row["peer_seconds"] < math.inf:
        row["ratio"] = row["peer_seconds"] / row["seconds"]
    return row | {"setting": str(BEST[name]), "target": task.target, "held_out": task.held_out}


def jobs():
    """Tasks whose data is absent are left out, so that their stored rows stay."""
    absent = [name for name, task in TASKS.items() if task.folder and not (DATA / task.folder).exists()]
    if absent:
        folders = ", ".join(sorted({TASKS[name].folder for name in absent}))
        print(f"Skipping training/{{{','.join(absent)}}}: set SILVA_DATA to a folder with {folders}.")
    if measure.device.type == "cpu":
        yield from ({f"training/{name}": partial(compare, name)} for name in BEST if name not in absent)


def search(task):
    """TorchDEQ's best setting. All race on the first seed, and the four quickest then on the others."""
    grid = [Setting(*values) for values in product((12, 8, 6, 4, 20, 40), (5, 3, 1, 0), (0, 1))]
    times = {}
    updates = []
    for setting in grid:
        limit = 1.15 * min(times.values(), default=math.inf)
        run = Run(task, partial(TorchDEQ, setting), SEEDS[0])
        for _ in range(4):
            run.update()
        # A setting is dropped if it would lose even with far fewer updates than any other has needed.
        if 0.6 * min(updates, default=0) * run.seconds / run.updates < limit and run.race(limit) < math.inf:
            times[setting] = run.reached.seconds
            updates.append(run.updates)
    medians = {}
    for setting in sorted(times, key=times.get)[:4]:
        limit = min(medians.values(), default=math.inf)
        others = [Run(task, partial(TorchDEQ, setting), seed).race(limit) for seed in SEEDS[1:]]
        medians[setting] = median([times[setting], *others])
    return min(medians, key=medians.get)


if __name__ == "__main__":
    torch.set_num_threads(1)
    for name in sys.argv[1:] or TASKS:
        print(f"{name}: {search(TASKS[name])!r}", flush=True)
