import itertools
import json
import runpy
import time
from pathlib import Path

import joblib
import matplotlib.pyplot as plt
import numpy as np
import pytest
import torch
from skimage import io
from torch.testing import assert_close


def example(name):
    return runpy.run_path(str(Path(__file__).parents[1] / "examples" / f"{name}.py"))


def test_the_frontier_families_learn():
    assert all(losses[-1] < 0.7 * losses[0] for losses in example("frontier_equilibria")["main"]())


def test_the_advanced_families_are_sound():
    figures = example("advanced_equilibria")["main"]()
    assert figures["monotone_graph"] > 0
    assert all(figures[name] < 2e-3 for name in ("transformer", "poisson", "physics_informed", "dae"))


def test_the_mixed_models_gradient_reaches_its_first_point():
    assert all(parameter.grad.any() for parameter in example("mixed_model")["main"]().field.parameters())


def test_a_daes_parameters_are_recovered():
    names = example("dae_parameters")
    assert_close(names["main"](), names["TRUTH"], rtol=5e-3, atol=0)


def test_a_cell_trained_on_short_strings_solves_long_ones():
    names = example("depth_on_demand")
    assert names["right_answers"](names["train"](), 20).mean() > 0.95


@pytest.fixture
def tiny_run(tmp_path, capsys, monkeypatch):
    """Runs an example on the data in `tmp_path`, and gives the figures of its last line."""
    plt.switch_backend("agg")
    threads = torch.get_num_threads()
    monkeypatch.setattr(time, "thread_time", itertools.count().__next__)  # An update takes one "second".

    def run(names, *options):
        picture = tmp_path / "picture.png"
        names["main"](["--data", str(tmp_path), "--picture", str(picture), *options])
        assert plt.imread(picture).std() > 0
        return json.loads(capsys.readouterr().out.splitlines()[-1])

    yield run
    plt.close("all")
    torch.set_num_threads(threads)


def written(path, text):
    path.parent.mkdir(exist_ok=True)
    path.write_text(text)


def test_sudoku_solves_easy_puzzles(tiny_run, tmp_path):
    generator = np.random.default_rng(0)
    row, column = np.indices((9, 9)).reshape(2, -1)
    solutions = [1 + generator.permutation(9)[(3 * row + row // 3 + column) % 9] for _ in range(40)]
    grids = [(solution * (generator.random(81) > 0.3), solution) for solution in solutions]
    lines = [",".join("".join(map(str, grid)) for grid in pair) for pair in grids]
    written(tmp_path / "sudoku" / "sudoku.csv", "\n".join(["puzzle,solution", *lines]))
    names = example("sudoku")
    names["main"].__globals__["TRIES"] = 2
    with joblib.parallel_config("sequential"):  # Another process would not have the test's clock.
        figures = tiny_run(names, "--minutes", "1.5")
    assert figures["ours"]["score"] >= 0.75
    assert 1 <= figures["ours"]["evaluations"] < 60


def test_looped_text_generates_the_same_from_its_cache(tiny_run, tmp_path):
    written(tmp_path / "shakespeare" / "input.txt", 160 * "to be, or not to be: that is the question\n")
    figures = tiny_run(example("looped_text"), "--minutes", "0.5", "--length", "6")
    assert figures["ours"]["cached_equals_uncached"]
    assert figures["ours"]["score"] < np.log(16)  # A uniform guess at its 16 characters.


@torch.no_grad()
def test_looped_text_counts_each_evaluation_of_one_text():
    model = example("looped_text")["LoopedTransformer"](5)
    calls = []
    model.block.register_forward_hook(lambda *_: calls.append(1))
    assert model.cached(torch.randint(5, (1, 9)), model.has_settled(0.01))[1].sum() == len(calls)


def test_deblurring_converges_and_sharpens(tiny_run, tmp_path):
    generator = np.random.default_rng(0)
    for folder, count in (("train", 4), ("BSD68", 1)):
        (tmp_path / "photos" / folder).mkdir(parents=True)
        for number in range(count):
            blocks = generator.integers(256, size=(7, 7), dtype=np.uint8).repeat(8, 0).repeat(8, 1)
            io.imsave(tmp_path / "photos" / folder / f"{number}.png", blocks)
    figures = tiny_run(example("deblurring"), "--minutes", "0.3")
    assert figures["ours"]["converged"] == 1
    assert figures["ours"]["score"] > figures["blurred"]["score"] + 3
    assert figures["ours"]["evaluations"] < figures["baseline"]["evaluations"]


def test_force_field_keeps_its_energy_in_fewer_evaluations_than_cold_starts(tiny_run, tmp_path):
    generator = np.random.default_rng(0)
    rest = np.array([[0, 0, 0], [1, 0, 0], [-0.3, 1, 0]])
    for name in ("train", "test"):
        lines = []
        for positions in rest + 0.05 * generator.normal(size=(30, 3, 3)):
            offsets = positions[:, None] - positions
            lengths, rest_lengths = (
                np.linalg.norm(x[:, None] - x, axis=2, keepdims=True) for x in (positions, rest)
            )
            forces = (10 * (rest_lengths - lengths) * offsets / lengths.clip(1e-9)).sum(1)  # Of springs.
            table = zip("OHH", np.hstack((positions, forces)), strict=True)
            lines += ["3", "energy=0", *(" ".join(map(str, (atom, *row))) for atom, row in table)]
        written(tmp_path / "ethanol" / f"{name}.xyz", "\n".join(lines))
    figures = tiny_run(example("force_field"), "--minutes", "2", "--steps", "60")
    assert figures["ours"]["evaluations"] < figures["baseline"]["evaluations"]
    assert figures["ours"]["fluctuation"] < 2  # In meV, of about 200 of kinetic energy.
