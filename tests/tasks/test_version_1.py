"""Folders written by the first release. They must always open: never write them again."""

import shutil
from pathlib import Path

import pandas as pd
import pytest
from tiny_tasks import invoke

import silva_networks as silva
from silva_networks.tasks.run.folder import read_checkpoint, read_record

FOLDER = Path(__file__).parent / "version_1"


def test_the_finished_run_predicts_as_it_did():
    stored = pd.read_csv(FOLDER / "finished" / "test_predictions.csv", index_col="plot")
    run = silva.load_run(FOLDER / "finished")
    predicted = run.predict(FOLDER / "plots.csv").set_index("plot").loc[stored.index]
    assert predicted["prediction"].tolist() == stored["prediction"].tolist()
    assert predicted["probability_high"].tolist() == pytest.approx(
        stored["probability_high"].tolist(), abs=1e-4
    )
    truth = pd.read_csv(FOLDER / "plots.csv", index_col="plot")["yield"][stored.index]
    assert (predicted["prediction"] == truth).mean() == pytest.approx(run.record["metrics"]["test_accuracy"])


def test_the_commands_read_it(tmp_path):
    printed = invoke("predict", FOLDER / "finished", FOLDER / "plots.csv")
    assert len(printed.stdout.splitlines()) == 1 + 80
    compared = invoke("compare", FOLDER / "finished", "--out", tmp_path / "compare.html")
    assert "0.9167" in compared.output  # The linear baseline.
    assert "0.9167" in (tmp_path / "compare.html").read_text("utf-8")


@pytest.mark.usefixtures("no_report")
def test_the_stopped_run_ends_as_the_finished_one_did(tmp_path):
    shutil.copytree(FOLDER / "stopped", tmp_path / "run")
    result = invoke("train", "--resume", tmp_path / "run", "--data", FOLDER / "plots.csv")
    assert (
        f"Resuming after step {read_checkpoint(FOLDER / 'stopped')[0]['standing']['step']}" in result.output
    )
    resumed, finished = (
        read_record(run)["splits"][0]["history"] for run in (tmp_path / "run", FOLDER / "finished")
    )
    for name in ("train_loss", "validation_loss"):
        assert [epoch[name] for epoch in resumed] == pytest.approx(
            [epoch[name] for epoch in finished], rel=1e-2
        )
