"""A weight-tied Sudoku solver of 4,000 weights, which thinks for longer on harder puzzles.

    python examples/sudoku.py --data ROOT

A candidate is a digit in a square that the clues still allow. It belongs to four groups: its square, and its
digit in its row, column and box. A solution takes exactly one candidate of each group. The cell keeps a state
for each candidate and treats them all alike. The baseline is the same cell in a loop of fixed depth.
"""

import argparse
import csv
import json
import time
from pathlib import Path

import matplotlib.pyplot as plt
import torch
from joblib import Parallel, delayed
from torch import nn
from torch.nn import functional as F

from silva_networks import DEQLayer, SolverConfig, StatePool

WIDTH = 24
HEADS = 3
BATCH = 12
STEPS_AN_UPDATE = 6
STEPS_A_TRY = 60  # A puzzle that is still unsolved then starts again, from another random state.
TRIES = 32
TILT = 0.1  # The size of a retry's random push.
COMMITMENT = 4  # The final weight of the loss that makes the cell guess.
PADDING = 4 * 81  # The group of the candidates that only fill a tensor up.


def read(path):
    """Each puzzle's candidates: their groups (puzzles, candidates, 4), and whether each is right."""
    with open(path) as file:
        digits = torch.tensor([[list(map(int, grid)) for grid in row] for row in list(csv.reader(file))[1:]])
    clues, solution = (digits[..., None] == torch.arange(1, 10)).flatten(2).float().unbind(1)
    row, column, digit = torch.cartesian_prod(*[torch.arange(9)] * 3).T
    box = row // 3 * 3 + column // 3
    groups = torch.stack([9 * row + column, 9 * row + digit, 9 * column + digit, 9 * box + digit], 1)
    groups += 81 * torch.arange(4)
    members = F.one_hot(groups).sum(1).float()
    is_allowed = clues @ members @ members.T == 0
    is_allowed, kept = is_allowed.int().topk(is_allowed.sum(1).max())
    is_right = solution.gather(1, kept) * is_allowed
    return groups[kept].masked_fill(is_allowed[..., None] == 0, PADDING), is_right


def group_sums(values, groups):
    """For values shaped (puzzles, candidates, 4, channels), the sum over each candidate's four groups."""
    index = groups.flatten(1)[..., None].expand(-1, -1, values.shape[-1])
    sums = values.new_zeros(len(values), PADDING + 1, values.shape[-1])
    return sums.scatter_add_(1, index, values.flatten(1, 2)).gather(1, index).view_as(values)


class Cell(nn.Module):
    """The candidates of each group compete in a softmax, and each updates its state from its shares."""

    def __init__(self):
        super().__init__()
        self.bid = nn.Linear(WIDTH, 4 * HEADS)
        self.hidden = nn.Linear(WIDTH + 8 * HEADS, 2 * WIDTH)
        self.change = nn.Linear(2 * WIDTH, WIDTH)
        self.readout = nn.Linear(WIDTH, 1)
        self.evaluations = 0  # Counted for each puzzle.

    def forward(self, z, groups, tilt=0):
        self.evaluations += len(z)
        z = z + tilt
        bids = self.bid(z).clamp(-20, 20).exp().unflatten(-1, (4, HEADS))
        shares = (bids / group_sums(bids, groups)).flatten(2)
        features = torch.cat([z, 2 * shares, 0.5 * (1.001 - shares).log()], -1)
        return F.layer_norm(z + self.change(self.hidden(features).relu()), (WIDTH,))

    def chosen(self, z, groups):
        return (self.readout(z)[..., 0] > 0) & (groups[..., 0] != PADDING)

    def is_solved(self, z, groups):
        """Whether the choices obey the rules. This needs no solution to compare with."""
        counts = group_sums(self.chosen(z, groups).float()[..., None, None].expand(-1, -1, 4, 1), groups)
        return ((counts[..., 0] == 1) | (groups == PADDING)).flatten(1).all(1)

    def loss(self, z, groups, is_right, commitment):
        """Cross-entropy alone teaches the cell to stay undecided where it cannot deduce. The expected square
        of each group's surplus makes it guess there, and so a fresh start gets a fresh chance."""
        logits = self.readout(z)
        p = logits.sigmoid()
        moments = torch.cat([p, p * (1 - p)], -1)[:, :, None].expand(-1, -1, 4, -1)
        mean, variance = group_sums(moments, groups).unbind(-1)
        surplus = ((mean - 1).square() + variance).mean(-1)
        entropy = F.binary_cross_entropy_with_logits(logits[..., 0], is_right, reduction="none")
        return ((entropy + commitment * surplus) * (groups[..., 0] != PADDING)).mean()


def random_state(groups):
    return torch.randn(*groups.shape[:2], WIDTH)


def random_tilt(groups, attempt):
    """The cell soon forgets its start, so a retry also gets a push that lasts, and guesses differently."""
    return (TILT if attempt else 0) * random_state(groups)


def random_batches(puzzles):
    while True:
        rows = torch.randint(len(puzzles[0]), (BATCH,))
        yield puzzles[0][rows], puzzles[1][rows]


def pooled_steps(cell, puzzles):
    """Ours: a puzzle leaves once it is solved and a new one takes its row, so all work is on open puzzles."""
    layer = DEQLayer(cell, batch_dims=1)
    pool = StatePool(random_batches(puzzles), lambda batch: random_state(batch[0]), BATCH)
    for z, (groups, is_right) in pool:
        z = layer(z, groups, halt=lambda step: step.count == STEPS_AN_UPDATE)
        yield z, groups, is_right
        pool.update(z, cell.is_solved(z, groups) | (STEPS_AN_UPDATE * (pool.age + 1) >= STEPS_A_TRY))


def truncated_steps(cell, puzzles):
    """The baseline: truncated backpropagation through a whole try, with an update every few steps."""
    for groups, is_right in random_batches(puzzles):
        z = random_state(groups)
        for _ in range(STEPS_A_TRY // STEPS_AN_UPDATE):
            z = z.detach()
            for _ in range(STEPS_AN_UPDATE):
                z = cell(z, groups)
            yield z, groups, is_right


def train(name, cell, steps, minutes):
    matrices = [cell.bid.weight, cell.hidden.weight, cell.change.weight]
    others = [p for p in cell.parameters() if p not in set(matrices)]
    optimizers = torch.optim.Muon(matrices, 0.015, 0.01, 0.9), torch.optim.AdamW(others, 0.01, (0.9, 0.98))
    start = time.thread_time()
    for update, batch in enumerate(steps, 1):
        spent = min((time.thread_time() - start) / (60 * minutes), 1)
        loss = cell.loss(*batch, commitment=COMMITMENT * min(2 * spent, 1))
        cell.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(cell.parameters(), 0.5)
        for optimizer in optimizers:
            schedule = min(0.01 + 30 * spent, 1, 1.5 * (1 - spent))
            optimizer.param_groups[0]["lr"] = optimizer.defaults["lr"] * schedule
            optimizer.step()
        if update % 2000 == 0:
            print(f"{name}: {spent:.0%} of training, {update} updates, loss {loss.item():.3f}", flush=True)
        if spent == 1:
            return


def think(cell, groups):
    """Each puzzle runs until it obeys the rules. Returns the choices, and the steps that each puzzle took."""
    layer = DEQLayer(cell, SolverConfig(max_iter=STEPS_A_TRY, on_failure="ignore"), batch_dims=1)
    choices = torch.zeros(groups.shape[:2], dtype=torch.bool)
    steps = torch.zeros(len(groups), dtype=torch.long)
    rows = torch.arange(len(groups))
    for attempt in range(TRIES):
        left = groups[rows]
        result = layer(
            random_state(left),
            left,
            random_tilt(left, attempt),
            halt=lambda step, left=left: cell.is_solved(step.z, left[step.index]),
            return_result=True,
        )
        choices[rows] = cell.chosen(result.z, left)
        steps[rows] += result.sample_iterations
        rows = rows[[status != "halted" for status in result.status]]
        if not len(rows):
            break
    return choices, steps


def fixed_depth(cell, groups, depth):
    """Every puzzle takes `depth` steps, in the same tries, and keeps any answer that obeyed the rules."""
    choices = torch.zeros(groups.shape[:2], dtype=torch.bool)
    for step in range(depth):
        if step % STEPS_A_TRY == 0:
            z, tilt = random_state(groups), random_tilt(groups, step // STEPS_A_TRY)
        z = cell(z, groups, tilt)
        choices = torch.where(cell.is_solved(z, groups)[:, None], cell.chosen(z, groups), choices)
    return choices, torch.full((len(groups),), depth)


@torch.no_grad()
def evaluate(solver, cell, puzzles, *arguments):
    """The score and the counted evaluations, and each puzzle's steps: infinite if its answer is wrong."""
    cell.evaluations = 0
    parts = [solver(cell, groups, *arguments) for groups in puzzles[0].split(125)]
    choices, steps = map(torch.cat, zip(*parts, strict=True))
    is_right = (choices == puzzles[1]).all(1)
    figures = {"score": int(is_right.sum()) / len(steps), "evaluations": cell.evaluations / len(steps)}
    return figures, torch.where(is_right, steps, torch.inf)


def solved_within(steps):
    """The share of the puzzles that 1, 2, ... steps solve."""
    return (steps <= torch.arange(1, TRIES * STEPS_A_TRY + 1)[:, None]).double().mean(1)


def fit(name, steps, training, validation, options):
    """A trained cell, and the share of the validation puzzles that each depth solves."""
    torch.set_num_threads(1)  # So that this thread's time is all the time.
    torch.manual_seed(options.seed)
    cell = Cell()
    train(name, cell, steps(cell, training), options.minutes)
    curve = solved_within(evaluate(think, cell, validation)[1])
    print(f"{name}: {curve[-1]:.1%} of the validation puzzles solved", flush=True)
    return cell, curve


def draw(steps, result, path):
    figure, (left, right) = plt.subplots(1, 2, figsize=(9, 3), layout="constrained")
    left.hist(steps[steps.isfinite()], torch.logspace(0, 3.3, 34).round().unique() + 0.5)
    left.set(
        xscale="log", xlabel="steps until solved", ylabel="test puzzles", title="Harder puzzles take longer"
    )
    limits = torch.arange(1, TRIES * STEPS_A_TRY + 1)
    right.plot(steps.minimum(limits[:, None]).mean(1), solved_within(steps), label="halting")
    right.plot(limits, solved_within(steps), label="fixed depth")
    right.plot(result["baseline"]["evaluations"], result["baseline"]["score"], "ko", label="baseline")
    right.set(xscale="log", xlabel="evaluations a puzzle", ylabel="share solved", title="What a budget buys")
    right.legend(loc="lower right")
    figure.savefig(path, dpi=110)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, required=True, help="the folder that holds sudoku/sudoku.csv")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--minutes", type=float, default=5.5, help="of training, for both models at once")
    parser.add_argument("--picture", type=Path, default="sudoku.png")
    options = parser.parse_args(argv)
    groups, is_right = read(options.data / "sudoku" / "sudoku.csv")
    ends = [len(groups) * 8 // 10, len(groups) * 9 // 10]
    training, validation, test = zip(groups.tensor_split(ends), is_right.tensor_split(ends), strict=True)
    ways = {"ours": pooled_steps, "baseline": truncated_steps}
    fitted = Parallel(2)(delayed(fit)(*way, training, validation, options) for way in ways.items())
    cells, curves = zip(*fitted, strict=True)
    torch.manual_seed(options.seed)

    # The least depth that comes within a point of our score, or else the least that gives its own best.
    depth = 1 + int((curves[1] < min(curves[0][-1] - 0.01, curves[1][-1]) - 1e-9).sum())
    ours, steps = evaluate(think, cells[0], test)
    result = {"ours": ours, "baseline": evaluate(fixed_depth, cells[1], test, depth)[0]}
    draw(steps, result, options.picture)
    print(json.dumps(result))
    return result


if __name__ == "__main__":
    main()
