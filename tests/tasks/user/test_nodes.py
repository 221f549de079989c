"""`silva train nodes` beside its baselines, on kinds of graph that need different parts of its model."""

import numpy as np
import pandas as pd
import pytest
from tiny_tasks import outcome

from silva_networks import load_run
from silva_networks.tasks.run import runs
from silva_networks.tasks.run.experiment import experiments
from silva_networks.tasks.run.settings import make_request
from silva_networks.tasks.run.training import fit

NODES = 400


def request_for(folder, classes, shift, train, words=0, **settings):
    """Half of a node's edges lead to the class `shift` after its own. Its words hint at its class."""
    random = np.random.default_rng(0)
    y = np.arange(NODES) % classes
    sources = np.arange(NODES).repeat(6)
    in_class = (y[sources] + shift) % classes + classes * random.integers(NODES // classes, size=len(sources))
    targets = np.where(random.random(len(sources)) < 0.5, in_class, random.integers(NODES, size=len(sources)))
    pd.DataFrame({"source": sources, "target": targets}).to_csv(folder / "edges.csv", index=False)
    chances = np.where(np.arange(words) % classes == y[:, None], 0.15, 0.07)
    table = pd.DataFrame(random.poisson(chances) * 0.37).add_prefix("word")
    parts = np.repeat(("train", "validation", "test"), (train, 60, NODES - train - 60))
    table.assign(node=range(NODES), y=y, part=parts).to_csv(folder / "nodes.csv", index=False)
    options = {"edges": folder / "edges.csv", "target": "y", "id": "node", "split": "part"}
    return make_request("nodes", data=folder / "nodes.csv", **options, **settings)


@pytest.mark.parametrize(
    "graph",
    [
        pytest.param({"classes": 20, "shift": 0, "train": 140}, id="many classes and no features"),
        pytest.param({"classes": 4, "shift": 0, "train": 24, "words": 60}, id="few targets"),
        pytest.param({"classes": 5, "shift": 1, "train": 200}, id="linked nodes differ"),
    ],
)
def test_the_model_keeps_up_with_its_best_baseline(tmp_path, graph):
    (experiment,) = experiments(request_for(tmp_path, **graph))
    result = fit(experiment)
    baselines = {name: value for name, value in result.metrics.items() if name.endswith("_test_accuracy")}
    assert {"gcn_test_accuracy", "neighbours_test_accuracy"} < baselines.keys()
    assert result.metrics["test_accuracy"] >= max(baselines.values()) - 0.01
    assert result.metrics["validation_accuracy"] == max(
        epoch["validation_accuracy"] for epoch in result.history
    )


@pytest.mark.usefixtures("no_report")
def test_a_run_on_sparse_words_resumes_exactly_and_predicts(tmp_path):
    request = request_for(tmp_path, classes=4, shift=0, train=24, words=60, epochs=6, checkpoint_every=0)

    def interrupt(_, progress):
        if progress.step == 3:
            raise KeyboardInterrupt

    runs.run(request, tmp_path / "run")
    with pytest.raises(KeyboardInterrupt):
        runs.run(request, tmp_path / "resumed", show=interrupt)
    runs.run(request, tmp_path / "resumed", resume=True)
    assert outcome(tmp_path / "resumed") == outcome(tmp_path / "run")
    saved = pd.read_csv(tmp_path / "run/test_predictions.csv")
    predicted = load_run(tmp_path / "run").predict(tmp_path / "nodes.csv")
    np.testing.assert_allclose(predicted["probability_0"][saved["node"]], saved["probability_0"], atol=1e-4)
