"""A looped transformer on Shakespeare that halts for each character, and writes its key-value cache once.

    python examples/looped_text.py --data ROOT

One block is applied again and again. A token attends to where the earlier tokens ended, so the cache has one
entry a token however long each has thought. The baseline is the same model at a fixed depth.
"""

import argparse
import json
import math
import time
from pathlib import Path

import matplotlib.pyplot as plt
import torch
from torch import nn
from torch.nn import functional as F

from silva_networks import DEQLayer, SolverConfig

WIDTH = 96
CONTEXT = 64
SLOPES = torch.tensor([2, 0.7, 0.25, 0.06])  # How quickly each head's attention fades with distance.
MOST_STEPS = 16
THRESHOLDS = (1, 0.2, 0.1, 0.05, 0.03, 0.02, 0.01, 0.005)
SHOWN_THRESHOLD = 0.01  # A fine one, so that the picture shows where the model hesitates.


class Block(nn.Module):
    """One step for the last tokens of a text, which attend to a cache of the tokens before them."""

    def __init__(self):
        super().__init__()
        self.query = nn.Linear(WIDTH, WIDTH)
        self.key_value = nn.Linear(WIDTH, 2 * WIDTH)
        self.mix = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH), nn.ReLU(), nn.Linear(3 * WIDTH, WIDTH)
        )
        self.norm = nn.LayerNorm(WIDTH)

    def forward(self, z, x, cache):
        h = z + x
        query = self.query(h).view(len(z), -1, len(SLOPES), WIDTH // len(SLOPES)).transpose(1, 2)
        key, value = cache.unflatten(2, (2, len(SLOPES), -1)).permute(2, 0, 3, 1, 4)
        slots = torch.arange(cache.shape[1])
        distance = slots[-query.shape[2] :, None] - slots
        is_hidden = (distance < 0) | (distance >= CONTEXT)
        bias = (-SLOPES[:, None, None] * distance).masked_fill(is_hidden, -math.inf)
        attended = F.scaled_dot_product_attention(query, key, value, bias[None])
        h = h + self.mix(attended.transpose(1, 2).reshape(z.shape))
        return self.norm(h + self.mlp(h))


class LoopedTransformer(nn.Module):
    def __init__(self, characters):
        super().__init__()
        self.embed = nn.Embedding.from_pretrained(0.5 * torch.randn(characters, WIDTH), freeze=False)
        self.block = Block()
        self.head = nn.Linear(WIDTH, characters)
        # Each token is a sample, and reads a finished cache.
        budget = SolverConfig(max_iter=MOST_STEPS, on_failure="ignore")
        self.think = DEQLayer(self.block, budget, batch_dims=1)
        # All the tokens of a text step together, and read one another's present states.
        self.loop = DEQLayer(self.step, SolverConfig(backward_mode="phantom", phantom_steps=3), batch_dims=1)

    def cache_of(self, z, x):
        """Slot 0 is empty, so that the first token has something to attend to. Slot t is token t − 1's."""
        return F.pad(self.block.key_value(z + x), (0, 0, 1, -1))

    def step(self, z, x):
        return self.block(z, x, self.cache_of(z, x))

    def has_settled(self, threshold):
        """The halting rule: the last step changed the prediction by less than `threshold` nats."""

        def rule(step):
            now = self.head(step.z).log_softmax(-1)
            before = self.head(step.previous).log_softmax(-1)
            return (now.exp() * (now - before)).sum(-1) < threshold

        return rule

    def cached(self, tokens, halt, cache=None):
        """Reads the tokens one at a time. Returns their logits, their steps, and the longer cache."""
        cache = torch.zeros(len(tokens), 1, 2 * WIDTH) if cache is None else cache
        results = []
        for x in self.embed(tokens).unbind(1):
            results.append(self.think(torch.zeros_like(x), x, cache, halt=halt, return_result=True))
            cache = torch.cat([cache, self.block.key_value(results[-1].z + x)[:, None]], 1)
        steps = torch.stack([result.sample_iterations for result in results], 1)
        return self.head(torch.stack([result.z for result in results], 1)), steps, cache

    def uncached(self, tokens, halt):
        """The same logits from nothing, for all tokens at once. After n sweeps the first n are exact."""
        x = self.embed(tokens)
        z = torch.zeros_like(x)
        for _ in range(tokens.shape[1]):
            previous = z
            z = self.think(torch.zeros_like(x), x, self.cache_of(z, x), batch_dims=2, halt=halt)
            if torch.allclose(z, previous, atol=1e-5):
                break
        return self.head(z)


def after(depths):
    """The halting rule of a fixed depth: one number, or one for each sample."""
    return lambda step: step.count >= (depths[step.index] if torch.is_tensor(depths) else depths)


def loss_of(logits, windows):
    return F.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())


@torch.no_grad()
def muon_step(matrices, momenta, rate):
    """`torch.optim.Muon` in float32. Its bfloat16 would take as long as the model on many CPUs."""
    for matrix, momentum in zip(matrices, momenta, strict=True):
        update = matrix.grad.lerp(momentum.lerp_(matrix.grad, 0.1), 0.9)
        update = update / (update.norm() + 1e-9)
        wide = update.T if len(update) > WIDTH else update  # A view, so that `update` is orthogonalised.
        for _ in range(5):
            gram = wide @ wide.T
            wide.copy_(3.4445 * wide + (2.0315 * gram @ gram - 4.775 * gram) @ wide)
        matrix.mul_(1 - 0.05 * rate).sub_(update, alpha=rate * math.sqrt(len(update) / WIDTH))


def train(model, windows, minutes):
    matrices = [weight for weight in model.block.parameters() if weight.ndim == 2]
    momenta = [torch.zeros_like(matrix) for matrix in matrices]
    adam = torch.optim.AdamW([p for p in model.parameters() if p not in set(matrices)], betas=(0.9, 0.98))
    start = time.thread_time()
    updates = 0
    while (spent := (time.thread_time() - start) / (60 * minutes)) < 1:
        batch = windows[torch.randint(len(windows), (16,))]
        x = model.embed(batch[:, :-1])
        # A random depth with a long tail makes the loop settle. Only its last steps are differentiated.
        depths = torch.empty(len(x)).geometric_(0.25).clamp(max=MOST_STEPS)
        z = model.loop(torch.zeros_like(x), x, halt=after(depths))
        # In generation a token starts afresh beside a finished cache, so that is trained too.
        fresh = model.think(torch.zeros_like(x), x, model.cache_of(z, x), halt=after(1 + updates % 2))
        loss = loss_of(model.head(z), batch)
        model.zero_grad()
        (loss + 0.3 * loss_of(model.head(fresh), batch)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        schedule = min(0.01 + 30 * spent, 1, 1.5 * (1 - spent))
        adam.param_groups[0]["lr"] = 0.005 * schedule
        adam.step()
        muon_step(matrices, momenta, 0.02 * schedule)
        if (updates := updates + 1) % 250 == 0:
            print(f"{spent:4.0%} of training, {updates} updates, loss {loss.item():.3f}", flush=True)


def score(model, windows, way, setting):
    """The loss in nats a character, and the evaluations of the block that a character of one text takes."""
    tokens = windows[:, :-1]
    if way == "fixed depth":  # The usual looped transformer, which would need a cache for each step.
        x = model.embed(tokens)
        z = model.loop(torch.zeros_like(x), x, halt=after(setting))
        return {"score": loss_of(model.head(z), windows).item(), "evaluations": setting}
    logits, steps, _ = model.cached(
        tokens, model.has_settled(setting) if way == "halting" else after(setting)
    )
    return {"score": loss_of(logits, windows).item(), "evaluations": steps.double().mean().item()}


def choose(model, validation):
    """Scores each setting. Returns those scores, our setting, and the baseline's."""
    settings = [("fixed depth", depth) for depth in (1, 2, 3, 4, 5, 6, 7, 8, 10, 12, MOST_STEPS)]
    settings += [("fixed depth, one cache", depth) for depth in (1, 2, 3, 4, 5, 6, 8)]
    settings += [("halting", threshold) for threshold in THRESHOLDS]
    scores = {}
    for setting in settings:
        scores[setting] = score(model, validation, *setting)
        loss, evaluations = scores[setting].values()
        print(f"validation, {setting[0]} {setting[1]}: loss {loss:.4f}, {evaluations:.2f} evaluations")

    def cheapest(among, limit):
        return min(among, key=lambda key: (max(scores[key]["score"], limit), scores[key]["evaluations"]))

    fixed = [setting for setting in settings if setting[0] != "halting"]
    baseline = cheapest(fixed, 1.001 * min(scores[setting]["score"] for setting in fixed))
    return scores, cheapest(settings[len(fixed) :], 1.009 * scores[baseline]["score"]), baseline


def generate(model, prompt, length, halt, use_cache):
    generator = torch.Generator().manual_seed(0)
    tokens = unread = prompt[None]
    cache = None
    for _ in range(length):
        if use_cache:
            logits, _, cache = model.cached(unread, halt, cache)
        else:
            logits = model.uncached(tokens, halt)
        unread = torch.multinomial((logits[:, -1] / 0.8).softmax(-1), 1, generator=generator)
        tokens = torch.cat([tokens, unread], 1)
    return tokens[0]


def draw(scores, text, steps, path):
    figure, (left, right) = plt.subplots(1, 2, figsize=(10, 3.2), width_ratios=(2, 3), layout="constrained")
    for way in dict.fromkeys(way for way, _ in scores):
        points = [(found["evaluations"], found["score"]) for key, found in scores.items() if key[0] == way]
        left.plot(*zip(*points, strict=True), ".-", label=way)
    best = min(found["score"] for found in scores.values())
    left.set(xlabel="evaluations a character", ylabel="validation loss", ylim=(0.995 * best, 1.06 * best))
    left.legend()
    shown = right.imshow(steps.view(-1, 40), "Oranges", vmin=1, vmax=steps.max() + 1, aspect="auto")
    for place, character in enumerate(text.replace("\n", "¶")):
        right.text(place % 40, place // 40, character, ha="center", va="center", family="monospace")
    right.set(title=f"Steps after each character, at a threshold of {SHOWN_THRESHOLD}", xticks=[], yticks=[])
    figure.colorbar(shown, ticks=range(1, steps.max() + 1))
    figure.savefig(path, dpi=110)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, required=True, help="the folder that holds shakespeare/")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--minutes", type=float, default=5, help="of training")
    parser.add_argument("--length", type=int, default=120, help="characters to generate")
    parser.add_argument("--picture", type=Path, default="looped_text.png")
    options = parser.parse_args(argv)
    torch.set_num_threads(1)  # So that this thread's time is all the time.
    torch.manual_seed(options.seed)
    text = (options.data / "shakespeare" / "input.txt").read_text("utf-8")
    alphabet = sorted(set(text))
    tokens = torch.tensor([alphabet.index(character) for character in text])
    training, validation, test = tokens.tensor_split([int(0.9 * len(text)), int(0.95 * len(text))])
    model = LoopedTransformer(len(alphabet))
    train(model, training.unfold(0, CONTEXT + 1, 1), options.minutes)

    model.eval()
    with torch.no_grad():
        scores, ours, baseline = choose(model, validation.unfold(0, CONTEXT + 1, CONTEXT))
        result = {
            name: score(model, test.unfold(0, CONTEXT + 1, CONTEXT), *setting) | {setting[0]: setting[1]}
            for name, setting in (("ours", ours), ("baseline", baseline))
        }
        halt = model.has_settled(ours[1])
        cached, uncached = (generate(model, test[:8], options.length, halt, use) for use in (True, False))
        result["ours"]["cached_equals_uncached"] = torch.equal(cached, uncached)
        print("".join(alphabet[token] for token in cached))
        steps = model.cached(test[None, :320], model.has_settled(SHOWN_THRESHOLD))[1]
    draw(scores, text[-len(test) :][:320], steps, options.picture)
    print(json.dumps(result))
    return result


if __name__ == "__main__":
    main()
