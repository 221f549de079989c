"""`silva train nodes` and `graphs` with their defaults on many data sets, beside the baselines they report.

    python benchmarks/own_graphs.py ROOT [NAME ...]

ROOT holds the real graphs as PyTorch Geometric lays them out. Each is written as a user's files would be, and
trained as the command does. Each line of the output is a row of a table in docs/graph-results.md.
"""

import sys
import tempfile
import time
from functools import cache, partial
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from sklearn.datasets import load_digits
from sklearn.feature_extraction.text import TfidfTransformer
from sklearn.model_selection import StratifiedKFold
from sklearn.neighbors import kneighbors_graph

from silva_networks.tasks.builtin.graph_data import load_graph
from silva_networks.tasks.builtin.tu_format import read_tu
from silva_networks.tasks.run.experiment import experiments
from silva_networks.tasks.run.settings import make_request
from silva_networks.tasks.run.training import fit

PARTS = ("train", "validation", "test")
load = cache(load_graph)


def random_parts(random, nodes, train, validation):
    return random.permutation(np.repeat(PARTS, (train, validation, nodes - train - validation)))


def public(root, draw, name, features=True):
    data = load(root, name)
    masks = [
        mask.view(len(data.x), -1)[:, draw].numpy()
        for mask in (data.train_mask, data.val_mask, data.test_mask)
    ]
    x = data.x.numpy()
    return x if features else x[:, :0], data.edge_index.numpy(), data.y.numpy(), np.select(masks, PARTS, "")


def resplit(root, draw, name, train, validation, features=True, tfidf=False):
    """The public test nodes, with training and validation nodes drawn from the rest."""
    x, edges, y, parts = public(root, 0, name, features)
    rest = np.random.default_rng(100 + draw).permutation(np.flatnonzero(parts != "test"))
    parts[rest] = np.repeat(("train", "validation", ""), (train, validation, len(rest) - train - validation))
    return TfidfTransformer().fit_transform(x).toarray() if tfidf else x, edges, y, parts


def generated(_root, draw, classes, degree, signal, train, features=0, unlike=False, regression=False):
    """1,500 nodes with uneven classes and degrees. A share `signal` of the edges follows the classes."""
    random = np.random.default_rng(100 + draw)
    nodes = 1500
    shares = np.arange(1, classes + 1) ** -0.7
    y = random.choice(classes, nodes, p=shares / shares.sum())
    activity = random.pareto(2.5, nodes) + 0.4
    sources, targets = random.choice(nodes, (2, nodes * degree // 2), p=activity / activity.sum())
    follows = random.random(len(sources)) < signal
    for label in np.unique(y):
        members = np.flatnonzero(y == label)
        chosen = follows & ((y[sources] + unlike) % classes == label)
        targets[chosen] = random.choice(members, chosen.sum(), p=activity[members] / activity[members].sum())
    x = 0.2 * random.normal(size=(classes, features))[y] + random.normal(size=(nodes, features))
    if regression:
        y = random.normal(size=classes)[y] + 0.5 * x[:, 0] + 0.3 * random.normal(size=nodes)
    return x, np.stack((sources, targets)), y, random_parts(random, nodes, train, 150)


def digits(_root, draw):
    """Each image is linked to its five nearest."""
    x, y = load_digits(return_X_y=True)
    edges = np.stack(kneighbors_graph(x, 5).nonzero())
    return x, edges, y, random_parts(np.random.default_rng(draw), len(y), 100, 100)


def protein_nodes(root, draw):
    """All of PROTEINS as one graph: each node's label from its attribute and its neighbours."""
    data = read_tu(root / "PROTEINS")
    y = data.parts["node_labels"][:, 0].astype(int)
    parts = random_parts(np.random.default_rng(draw), len(y), 20_000, 3000)
    return data.parts["node_attributes"], np.stack(data.adjacency.nonzero()), y, parts


# For each graph, how to make it and how many splits or draws to average.
GRAPHS = {
    "cora": (partial(public, name="cora"), 1),
    "cora-60-tfidf": (partial(resplit, name="cora", train=60, validation=300, tfidf=True), 2),
    "cora-1400": (partial(resplit, name="cora", train=1400, validation=300), 1),
    "cora-bare": (partial(public, name="cora", features=False), 1),
    "chameleon": (partial(public, name="chameleon"), 2),
    "wisconsin": (partial(public, name="wisconsin"), 5),
    "42-classes-bare": (partial(generated, classes=42, degree=20, signal=0.3, train=700), 3),
    "20-classes-bare": (partial(generated, classes=20, degree=10, signal=0.5, train=140), 2),
    "30-classes": (partial(generated, classes=30, degree=8, signal=0.4, train=600, features=32), 2),
    "alike": (partial(generated, classes=3, degree=5, signal=0.6, train=60, features=30), 2),
    "unlike": (partial(generated, classes=4, degree=6, signal=0.7, train=80, features=20, unlike=True), 2),
    "unlike-bare": (partial(generated, classes=5, degree=8, signal=0.6, train=500, unlike=True), 2),
    "numbers": (
        partial(generated, classes=12, degree=8, signal=0.7, train=200, features=10, regression=True),
        2,
    ),
    # The defaults were not tuned on these.
    "citeseer": (partial(public, name="citeseer"), 1),
    "citeseer-60-tfidf": (partial(resplit, name="citeseer", train=60, validation=300, tfidf=True), 1),
    "citeseer-1500-bare": (partial(resplit, name="citeseer", train=1500, validation=300, features=False), 2),
    "texas": (partial(public, name="texas"), 5),
    "digits": (digits, 2),
    "protein-nodes": (protein_nodes, 1),
}


COLLECTIONS = ("MUTAG", "PROTEINS")


def train(task, **settings):
    """The run's metrics, and its processor seconds from reading the files to the last baseline."""
    started = time.process_time()
    (experiment,) = experiments(make_request(task, target="y", split="part", **settings))
    return fit(experiment).metrics | {"seconds": time.process_time() - started}


def train_nodes(folder, x, edges, y, parts):
    names = [f"n{row}" for row in range(len(y))]
    pd.DataFrame(x).add_prefix("x").assign(name=names, y=y, part=parts).to_parquet(folder / "nodes.parquet")
    np.savetxt(folder / "edges.csv", edges.T, "n%d", ",", header="source,target", comments="")
    kind = "regression" if y.dtype.kind == "f" else "classification"
    return train("nodes", data=folder / "nodes.parquet", edges=folder / "edges.csv", id="name", kind=kind)


def nodes_row(root, folder, name):
    make, draws = GRAPHS[name]
    means = pd.DataFrame([train_nodes(folder, *make(root, draw)) for draw in range(draws)]).mean()
    metric, show = ("rmse", "{:.3f}".format) if "test_rmse" in means else ("accuracy", "{:.1%}".format)
    keys = [f"{model}test_{metric}" for model in ("", "gcn_", "linear_", "neighbours_")]
    scores = [show(means[key]).rstrip("%") if key in means else "" for key in keys]
    return str(draws), *scores, f"{means['seconds']:.0f} s"


def graphs_row(root, folder, name):
    """Ten stratified folds: each tests once, and the next validates."""
    y = read_tu(root / name).parts["graph_labels"][:, 0].astype(int)
    folds = np.empty(len(y), int)
    for fold, (_, rows) in enumerate(StratifiedKFold(10, shuffle=True, random_state=0).split(y, y)):
        folds[rows] = fold
    runs = []
    for fold in range(10):
        parts = np.select((folds == fold, folds == (fold + 1) % 10), ("test", "validation"), "train")
        pd.DataFrame({"graph": 1 + np.arange(len(y)), "y": y, "part": parts}).to_parquet(folder / "y.parquet")
        runs.append(train("graphs", data=root / name, targets=folder / "y.parquet"))
    results = pd.DataFrame(runs)
    scores = (100 * results[key] for key in ("test_accuracy", "gin_test_accuracy"))
    return *(
        f"{score.mean():.1f} ± {score.std():.1f}" for score in scores
    ), f"{results['seconds'].mean():.0f} s"


def main(root, *names):
    torch.set_num_threads(1)
    for name in names or (*GRAPHS, *COLLECTIONS):
        row = graphs_row if name in COLLECTIONS else nodes_row
        with tempfile.TemporaryDirectory() as folder:
            print(f"| `{name}` | {' | '.join(row(Path(root), Path(folder), name))} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
