"""From files to a run, and from the run alone back to its test predictions."""

import contextlib
import csv
import io
import shutil
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.datasets import load_digits
from sklearn.metrics import recall_score, roc_auc_score
from sklearn.model_selection import train_test_split
from tiny_tasks import invoke

from silva_networks import TaskError, load_run
from silva_networks.tasks.run import runs
from silva_networks.tasks.run.experiment import experiments
from silva_networks.tasks.run.settings import make_request
from silva_networks.tasks.user.options import DataOptions
from silva_networks.tasks.user.prediction import predict_file

VERSION_1 = Path(__file__).parent / "version_1"


def train(folder, task, data, **settings):
    """Also draws the pictures, in place of the slow page around them."""

    def page(_, experiment):
        return " ".join(picture.title for picture in experiment.pictures(experiment.model))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(runs, "report_run", page)
        runs.run(make_request(task, data=data, **settings), folder / "run")
    return load_run(folder / "run")


def read_csv(source):
    return pd.read_csv(source, dtype={"name": str, "prediction": str, "true": str}, keep_default_na=False)


def shop(rows=200):
    """The label is not linear in the inputs."""
    random = np.random.default_rng(0)
    x, region = random.normal(size=rows), random.choice(["EU", "NA"], rows)
    label = np.where((x > 0) == (region == "NA"), "=1+1", "-2")
    return pd.DataFrame({"x": x, "region": region, "noise": random.random(rows), "label": label})


@pytest.fixture(scope="module")
def table_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("table")
    shop().to_csv(folder / "shop.csv", sep=";", decimal=",", index=False)
    run = train(
        folder, "table", folder / "shop.csv", target="label", state_dim=16, epochs=12, learning_rate=0.05
    )
    (folder / "shop.csv").unlink()
    return run


def test_a_table_run_beats_its_baselines(table_run):
    metrics, saved = table_run.record["metrics"], read_csv(table_run.folder / "test_predictions.csv")
    assert metrics["test_accuracy"] == pytest.approx((saved["true"] == saved["prediction"]).mean())
    assert metrics["test_accuracy"] >= 0.9
    assert max(metrics["linear_test_accuracy"], metrics["majority_test_accuracy"]) < 0.8


def test_each_class_has_its_recall_and_two_their_auc(table_run):
    metrics = table_run.record["metrics"]
    saved = read_csv(table_run.folder / "test_predictions.csv")
    recalls = recall_score(saved["true"], saved["prediction"], labels=["-2", "'=1+1"], average=None)
    assert [metrics["test_recall[-2]"], metrics["test_recall[=1+1]"]] == pytest.approx(recalls)
    assert metrics["test_auc"] == pytest.approx(roc_auc_score(saved["true"] == "-2", saved["probability_-2"]))


def test_an_input_far_outside_its_training_range_is_named(table_run):
    with pytest.warns(UserWarning, match="'noise' is far outside its training range"):
        table_run.predict(shop().assign(noise=lambda rows: 1000 * rows["noise"]))


def test_the_command_reproduces_the_test_predictions_from_another_layout(table_run, tmp_path):
    shop().iloc[:, 2::-1].rename(columns=str.upper).assign(extra="?").to_excel(
        tmp_path / "new.xlsx", index=False
    )
    result = invoke("predict", table_run.folder, tmp_path / "new.xlsx")
    saved = read_csv(table_run.folder / "test_predictions.csv").drop(columns="true")
    again = read_csv(io.StringIO(result.stdout)).iloc[saved["row"] - 1].reset_index(drop=True)
    pd.testing.assert_frame_equal(again, saved, atol=1e-4)


def test_labels_stay_text_in_a_spreadsheet_and_as_they_were_in_python(table_run, tmp_path):
    shop().to_csv(tmp_path / "new.csv")
    arguments = "predict", table_run.folder, tmp_path / "new.csv", "--out", tmp_path / "out.csv"
    assert invoke(*arguments).exit_code == 0
    assert {row[1] for row in csv.reader((tmp_path / "out.csv").read_text().splitlines())} == {
        "prediction",
        "'=1+1",
        "-2",
    }
    assert set(table_run.predict(shop())["prediction"]) == {"=1+1", "-2"}
    assert "never overwritten" in invoke(*arguments).stderr


def test_unseen_categories_and_gaps_are_predicted_and_wrong_columns_refused(table_run, tmp_path):
    new = pd.DataFrame({"x": [None, 1.0], "region": ["na", "Mars"], "noise": 0.5})
    new.to_csv(tmp_path / "new.csv", index=False)
    result = invoke("predict", table_run.folder, tmp_path / "new.csv")
    assert "unseen categories: 'mars'" in result.stderr
    np.testing.assert_allclose(read_csv(io.StringIO(result.stdout)).iloc[:, 2:].sum(axis=1), 1, atol=1e-6)
    assert len(table_run.predict(new.reindex([5, 0, 1]))) == 3  # Even an empty row keeps its place.
    for data, options, message in (
        (new.drop(columns="noise"), {}, "lacks 'noise'"),
        (new.assign(x="tall"), {}, "should hold numbers but has 'tall'"),
        (new.assign(noise="50%"), {}, "in %, but the run was trained on numbers without"),
        (new, {"edges": "edges.csv"}, "edges is not an option"),
    ):
        with pytest.raises(TaskError, match=message):
            table_run.predict(data, **options)


def test_predicting_loads_neither_lightning_nor_scikit_learn(table_run, tmp_path):
    shop().to_csv(tmp_path / "new.csv")
    program = (
        "import sys; from silva_networks.cli import app; app(sys.argv[1:], standalone_mode=False);"
        "assert not {'lightning', 'sklearn', 'matplotlib'} & set(sys.modules)"
    )
    subprocess.run(
        [sys.executable, "-c", program, "predict", table_run.folder, tmp_path / "new.csv"], check=True
    )


def test_a_damaged_run_is_explained(table_run, tmp_path):
    shutil.copytree(table_run.folder, tmp_path / "run")
    (tmp_path / "run/predictor.json").write_text('{"features": [')
    with pytest.raises(TaskError, match="missing or damaged"):
        load_run(tmp_path / "run").predict(shop())


def test_regression_is_in_the_targets_units(tmp_path):
    data = shop().assign(label=lambda rows: -1e9 + 50 * rows["x"].abs(), name=[f"{n:04}" for n in range(200)])
    data.to_parquet(tmp_path / "t.parquet")
    run = train(
        tmp_path,
        "table",
        tmp_path / "t.parquet",
        target="label",
        id="name",
        state_dim=16,
        epochs=10,
        learning_rate=0.05,
    )
    names = read_csv(run.folder / "test_predictions.csv")["name"]
    errors = (run.predict(data).set_index("name")["prediction"] - data.set_index("name")["label"])[names]
    metrics = run.record["metrics"]
    assert metrics["test_rmse"] == pytest.approx(np.sqrt((errors**2).mean()), rel=1e-3)
    assert metrics["test_rmse"] < metrics["linear_test_rmse"] / 2


def villages(seed=0):
    """Two dense groups whose features are noise. A third are unlabelled, and the last is only linked to."""
    random = np.random.default_rng(seed)
    group = random.permutation(90) % 2
    names = np.array([f"{n:03}" for n in range(90)])
    sources, targets = np.nonzero(random.random((90, 90)) < np.where(group[:, None] == group, 0.1, 0.002))
    label = np.where(np.arange(90) % 3, np.array(["east", "west"])[group], "")
    nodes = pd.DataFrame({"name": names, "x": random.random(90), "label": label})[:-1]
    return nodes, pd.DataFrame({"from": names[sources], "to": names[targets], "weight": 250.0})


def train_villages(folder, nodes, edges, **settings):
    nodes.to_csv(folder / "nodes.csv", index=False)
    edges.to_csv(folder / "edges.csv", index=False)
    settings = {"target": "label", "edges": folder / "edges.csv", "state_dim": 8, "epochs": 25} | settings
    return train(folder, "nodes", folder / "nodes.csv", **settings)


def assert_reproduced(run, predictions):
    saved = read_csv(run.folder / "test_predictions.csv").set_index("name").drop(columns="true")
    again = predictions.set_index("name").loc[saved.index]
    pd.testing.assert_frame_equal(again, saved, atol=1e-4, check_dtype=False, check_index_type=False)


@pytest.mark.parametrize("features", [["x"], []])
def test_nodes_learn_from_the_graph(tmp_path, features):
    nodes, edges = villages()
    run = train_villages(tmp_path, nodes[["name", *features, "label"]], edges, learning_rate=0.05)
    assert run.record["metrics"]["test_accuracy"] > 0.85
    assert run.record["metrics"]["neighbours_test_accuracy"] > 0.85
    unlabelled = nodes[["name", *features]][::-1]
    assert_reproduced(run, everyone := run.predict(unlabelled))
    assert_reproduced(run, run.predict(unlabelled, edges=edges[::-1]))
    assert list(everyone["name"]) == [*unlabelled["name"], "089"]
    if features:
        with pytest.raises(TaskError, match="lacks the nodes '088'"):
            run.predict(nodes[:-1])
        villages(seed=1)[1].to_csv(tmp_path / "other.csv")
        result = invoke("predict", run.folder, tmp_path / "nodes.csv", "--edges", tmp_path / "other.csv")
        assert "targets of its training nodes are not used" in result.stderr
    else:
        with pytest.raises(TaskError, match="these edges form another"):
            run.predict(unlabelled, edges=villages(seed=1)[1])


def test_held_out_targets_reach_no_model(tmp_path):
    nodes, edges = villages()
    nodes["part"] = np.resize(["train", "train", "test", "validation"], len(nodes))
    flipped = nodes["label"].mask(
        nodes["part"] == "test", nodes["label"].replace({"east": "west", "west": "east"})
    )
    results = []
    for name, table in (("true", nodes), ("flipped", nodes.assign(label=flipped))):
        (tmp_path / name).mkdir()
        results.append(train_villages(tmp_path / name, table, edges, split="part", epochs=3).predict(table))
    pd.testing.assert_frame_equal(*results, check_exact=True)


@pytest.mark.parametrize(("family", "directed"), [("mgnni", True), ("ignn", True), ("mignn", False)])
def test_every_graph_family_regresses_and_reopens(tmp_path, family, directed):
    nodes, edges = villages()
    nodes["label"] = nodes["x"] ** 2
    run = train_villages(tmp_path, nodes, edges, family=family, directed=directed, epochs=2)
    saved = pd.read_csv(run.folder / "test_predictions.csv")
    np.testing.assert_allclose(
        run.predict(nodes)["prediction"][saved["name"]], saved["prediction"], atol=1e-4
    )


def waves(points=16):
    """u(s) = 300 + (f(s + ¼), f(s)²) on the unit circle."""
    phase, size = np.random.default_rng(0).random((2, 40, 1))
    f, shifted = (
        (0.5 + size) * np.sin(2 * np.pi * (np.arange(points) / points + phase + s)) for s in (0, 0.25)
    )
    return f, 300 + np.stack((shifted, f**2), -1)


def test_fields_are_reproduced_in_their_own_layout_and_units(tmp_path):
    x, y = waves()
    np.savez(tmp_path / "waves.npz", x=x, y=y)
    run = train(tmp_path, "fields", tmp_path / "waves.npz", state_channels=8, epochs=8)
    saved, metrics = np.load(run.folder / "test_predictions.npz"), run.record["metrics"]
    assert invoke("predict", run.folder, tmp_path / "waves.npz", "--out", tmp_path / "out.npz").exit_code == 0
    again, truth = np.load(tmp_path / "out.npz")["prediction"][saved["index"]], y[saved["index"]]
    np.testing.assert_allclose(again, saved["prediction"], rtol=0, atol=5e-5)
    errors = np.linalg.norm(again - truth, axis=(1, 2)) / np.linalg.norm(truth, axis=(1, 2))
    assert metrics["test_relative_l2"] == pytest.approx(errors.mean(), rel=1e-4)
    assert metrics["test_relative_l2"] < metrics["linear_test_relative_l2"] < metrics["mean_test_relative_l2"]
    assert run.predict(waves(32)[0]).shape == (40, 32, 2)
    with pytest.raises(TaskError, match=r"shaped \(samples, 16\) as in training"):
        run.predict(y)
    with pytest.raises(TaskError, match="trained on inputs without"):
        run.predict(np.where(x > 0, x, np.nan))
    with pytest.warns(UserWarning, match="far outside its training range"):
        run.predict(20 * x[:1])


@pytest.mark.parametrize("moving", [False, True])
def test_nan_cells_are_a_mask(tmp_path, moving):
    """A hole that is the same in all targets; or one that moves, and that the input shows too."""
    x, y = waves()
    hole = (np.arange(16) + moving * np.arange(40)[:, None]) % 16 < 4
    y[hole] = np.nan
    x[hole & moving] = np.nan
    patients = np.arange(40) // 4
    np.savez(tmp_path / "waves.npz", x=x, y=y, patient=patients)
    run = train(tmp_path, "fields", tmp_path / "waves.npz", split="patient", state_channels=8, epochs=4)
    predicted = run.predict(x)
    np.testing.assert_array_equal(np.isnan(predicted), np.isnan(y))
    np.testing.assert_array_equal(np.isnan(run.predict(x.repeat(2, 1))), np.isnan(y.repeat(2, 1)))
    saved = np.load(run.folder / "test_predictions.npz")
    test = saved["index"]
    np.testing.assert_allclose(predicted[test], saved["prediction"], rtol=0, atol=1e-4)
    assert len(test) == 4 * len(set(patients[test]))
    errors = np.sqrt(np.nansum((predicted - y) ** 2, (1, 2)) / np.nansum(y**2, (1, 2)))
    metrics = run.record["metrics"]
    assert metrics["test_relative_l2"] == pytest.approx(errors[test].mean(), rel=1e-3)
    assert metrics["test_relative_l2"] < metrics["mean_test_relative_l2"]


def test_version_1_runs_give_their_predictions():
    run = load_run(VERSION_1 / "nodes")
    assert_reproduced(run, run.predict(VERSION_1 / "nodes.csv"))
    saved = np.load(VERSION_1 / "fields/test_predictions.npz")
    again = load_run(VERSION_1 / "fields").predict(waves()[0][saved["index"]])
    np.testing.assert_allclose(again, saved["prediction"], rtol=0, atol=1e-4)


@pytest.mark.usefixtures("no_report")
def test_a_built_in_run_gives_its_trained_model(tmp_path):
    record = runs.run(make_request("digits", epochs=1, state_dim=8), tmp_path / "run")
    pixels, labels = load_digits(return_X_y=True)
    _, x, _, y = train_test_split(pixels, labels, test_size=0.2, stratify=labels, random_state=0)
    random_state = torch.get_rng_state()
    run = load_run(tmp_path / "run")
    predicted = run.model(torch.tensor(x).float() / 16).argmax(1).numpy()
    assert torch.equal(torch.get_rng_state(), random_state)
    assert run.record == record
    assert (predicted == y).mean() == pytest.approx(record["metrics"]["test_accuracy"])
    assert "load_run(" in invoke("predict", tmp_path / "run", tmp_path / "run/run.json").stderr


def test_copies_of_a_field_stay_together_or_are_named(tmp_path):
    x = np.tile(np.random.default_rng(0).normal(size=(10, 8)), (4, 1))
    np.savez(tmp_path / "f.npz", x=x, y=x.cumsum(1))
    (drawn,) = experiments(make_request("fields", data=tmp_path / "f.npz"))
    assert not torch.isin(drawn.test.take(torch.arange(4))[0], drawn.train.take(torch.arange(24))[0]).any()
    (ordered,) = experiments(make_request("fields", data=tmp_path / "f.npz", split="ordered"))
    assert "6 samples that training has too" in " ".join(ordered.notes)


def test_columns_that_may_have_moved_in_a_file_without_a_header_are_named(tmp_path):
    values = np.random.default_rng(0).random((30, 4)).round(2)
    for width in (2, 3, 4):
        np.savetxt(tmp_path / f"{width}.csv", values[:, :width], "%.2f", ",")
    run = train(tmp_path, "table", tmp_path / "3.csv", target="3", state_dim=4, epochs=1)
    with warnings.catch_warnings(action="error"):
        assert run.predict(tmp_path / "2.csv").equals(run.predict(tmp_path / "3.csv"))
    with pytest.warns(UserWarning, match="has 4 columns, and the training file had 3"):
        run.predict(tmp_path / "4.csv")


def test_predictions_print_to_a_stream_of_text(table_run, tmp_path):
    shop(5).to_csv(tmp_path / "new.csv", index=False)
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        predict_file(table_run.folder, tmp_path / "new.csv", None, DataOptions(), lambda _: None)
    assert len(printed.getvalue().splitlines()) == 1 + 5
