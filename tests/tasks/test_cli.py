import gzip
import json
import math

import pytest
import torch
from safetensors.torch import load_file
from sklearn.datasets import load_digits
from tiny_tasks import invoke, write_mnist
from torch import nn

import silva_networks as silva
from silva_networks import __main__ as entry
from silva_networks.tasks.run.experiment import Experiment, Objective, Recipe
from silva_networks.tasks.run.training import fit


def test_digits_trains_and_its_run_rebuilds_the_model(tmp_path):
    out = tmp_path / "[bold]run"
    result = invoke("train", "digits", "--out", out)
    assert result.exit_code == 0, result.output
    assert str(out) in result.output
    record = json.loads((out / "run.json").read_text("utf-8"))
    assert (record["format_version"], record["failed_solves"], record["seed"]) == (1, 0, 0)
    assert record["metrics"]["test_accuracy"] >= 0.97
    assert record["solver"]["backward_mode"] == "implicit"
    assert 0 < record["solves"]["backward"]["max_residual"] <= 1e-5

    sizes = {key: record["constructor"]["arguments"][key] for key in ("in_dim", "state_dim", "out_dim")}
    model = nn.ModuleDict(
        {"equilibrium": silva.silva_equilibrium_model(record["constructor"]["family"], **sizes)}
    )
    model.load_state_dict(load_file(out / "weights.safetensors"))
    pixels, labels = map(torch.tensor, load_digits(return_X_y=True))
    assert (model["equilibrium"](pixels.float() / 16).argmax(1) == labels).double().mean() > 0.98

    before = (out / "run.json").read_bytes()
    assert "never overwritten" in invoke("train", "digits", "--out", out).output
    assert (out / "run.json").read_bytes() == before


def test_the_plain_layer_keeps_its_fixed_point_through_a_whole_run(tmp_path):
    result = invoke("train", "digits", "--family", "silva_layer", "--out", tmp_path)
    assert result.exit_code == 0, result.output
    assert json.loads((tmp_path / "run.json").read_text("utf-8"))["metrics"]["test_accuracy"] > 0.96


@pytest.mark.usefixtures("no_report")
@pytest.mark.parametrize("family", ["monotone_operator_deq", "silva_layer"])
def test_mnist_is_the_same_packed_or_not(tmp_path, family):
    weights = []
    for name, compressed in (("packed", True), ("plain", False)):
        write_mnist(tmp_path / name / "MNIST" / "raw", compressed, counts=(48, 12))
        out = tmp_path / name / "run"
        result = invoke(
            "train", "mnist", "--data", tmp_path / name, "--family", family, "--out", out, "--epochs", 6
        )
        assert "test_accuracy: 1\n" in result.output
        weights.append((out / "weights.safetensors").read_bytes())
    assert weights[0] == weights[1]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.unlink(), "found neither"),
        (lambda path: path.write_bytes(path.read_bytes()[:40]), "cannot be read"),
        (lambda path: path.write_bytes(b"<html>"), "cannot be read"),
        (lambda path: path.write_bytes(gzip.compress(gzip.decompress(path.read_bytes())[:-1])), "cut short"),
    ],
)
def test_damaged_mnist(tmp_path, damage, message):
    write_mnist(tmp_path / "MNIST" / "raw", counts=(12, 50))
    damage(tmp_path / "MNIST" / "raw" / "t10k-images-idx3-ubyte.gz")
    result = invoke("train", "mnist", "--data", tmp_path, "--out", tmp_path / "run")
    assert result.exit_code == 1
    assert message in result.output
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["digit"], "did you mean digits"),
        (["mnist"], "needs --data"),
        (["mnist", "--data", "missing"], "does not exist"),
        (["digits", "--data", "."], "leave out --data"),
        (["digits", "--family", "unheard"], "trains the families mondeq"),
        (["digits", "--out", __file__], "must be a folder"),
    ],
)
def test_bad_requests(arguments, message):
    result = invoke("train", *arguments)
    assert result.exit_code == 1
    assert message in result.output


def test_listings():
    listed = invoke("families").output
    assert all(key in listed for key in silva.available_silva_families())
    assert "digits" in invoke("tasks").output


def test_without_the_extra_it_prints_the_install_line(monkeypatch):
    monkeypatch.setattr(entry, "find_spec", lambda name: None)
    with pytest.raises(SystemExit, match=r"pip install .*\[train\]"):
        entry.main()


def test_the_best_validation_epoch_is_kept_and_patience_stops():
    # Training teaches the opposite of the validation labels, so the first epoch is the best.
    x = torch.eye(2)
    labels = torch.tensor([0, 1])
    recipe = Recipe(50, 0.1, schedule="constant", patience=3)
    held_out = [(x, 1 - labels)]
    result = fit(Experiment(nn.Linear(2, 2), {}, Objective(), recipe, [(x, labels)], held_out, held_out, {}))
    assert (result.best_epoch, len(result.history)) == (1, 4)
    assert result.metrics["test_loss"] == result.history[0]["validation_loss"]


@pytest.mark.parametrize(("select_by", "epoch"), [("metric", 3), ("loss", 1)])
def test_an_epoch_is_chosen_by_the_metric_and_then_the_loss_or_by_the_loss_alone(select_by, epoch):
    class Scripted(Objective):
        validation = iter([(0.7, 0.1), (0.8, 0.5), (0.8, 0.4), (math.nan, math.nan), (0.8, 0.6)])

        def summarise(self, means):
            return dict(zip(("accuracy", "loss"), next(self.validation, (0, 0)), strict=True))

    data = [(torch.eye(2), torch.tensor([0, 1]))]
    experiment = Experiment(
        nn.Linear(2, 2), {}, Scripted(), Recipe(5, 0.1), data, data, data, {}, select_by=select_by
    )
    assert fit(experiment).best_epoch == epoch


@pytest.mark.usefixtures("no_report")
def test_the_terminal_says_when_a_baseline_wins(tmp_path):
    write_mnist(tmp_path / "data", counts=(40, 20))
    command = ["train", "mnist", "--data", tmp_path / "data", "--state-dim", 8, "--batch-size", 8]
    untrained = invoke(*command, "--epochs", 1, "--learning-rate", 1e-9, "--out", tmp_path / "untrained")
    assert "worse than the linear baseline: test_accuracy 0" in untrained.stdout
    assert "worse than" not in invoke(*command, "--epochs", 5, "--out", tmp_path / "trained").output
