"""Tiny data sets in the built-in tasks' own formats, and ways to run the command on them."""

import gzip
import json
import os
import pickle
import runpy
import struct
import sys
from collections import defaultdict

import numpy as np
import scipy.sparse
import torch
from typer.testing import CliRunner

import silva_networks as silva
from silva_networks.cli import app


def invoke(*arguments):
    return CliRunner().invoke(app, [str(argument) for argument in arguments])


def write_mnist(folder, compressed=True, counts=(600, 50)):
    """Images whose bright band gives the label. No two in a part are quite alike."""
    folder.mkdir(parents=True)
    for part, count in zip(("train", "t10k"), counts, strict=True):
        labels = torch.arange(count) % 2
        images = (torch.arange(28) // 14 == labels[:, None])[..., None].expand(-1, 28, 28) * 255
        images[:, 0, 0], images[:, -1, -1] = torch.arange(count) % 256, torch.arange(count) // 256
        for name, values in ((f"{part}-images-idx3-ubyte", images), (f"{part}-labels-idx1-ubyte", labels)):
            header = struct.pack(f">{1 + values.ndim}I", 0x800 + values.ndim, *values.shape)
            content = header + values.byte().numpy().tobytes()
            (folder / (name + ".gz" * compressed)).write_bytes(
                gzip.compress(content, mtime=0) if compressed else content
            )


def words(nodes):
    """Three classes, each with a word of its own, and a word that all share."""
    labels = np.arange(nodes) % 3
    return np.c_[np.eye(3)[labels], np.ones(nodes)].astype(np.float32), labels


def write_pages(root, task, folder):
    raw, (x, labels) = root / folder, words(30)
    raw.mkdir(parents=True)
    rows = "".join(f"{i}\t{','.join(map(str, x[i]))}\t{labels[i]}\n" for i in range(30))
    (raw / "out1_node_feature_label.txt").write_text("header\n" + rows)
    (raw / "out1_graph_edges.txt").write_text(
        "header\n" + "".join(f"{i}\t{(i + 3) % 30}\n" for i in range(30))
    )
    for split in range(10):
        part = np.roll(np.arange(30), split) // 10
        masks = {f"{name}_mask": part == index for index, name in enumerate(("train", "val", "test"))}
        np.savez(raw / f"{task}_split_0.6_0.2_{split}.npz", **masks)


def write_cora(root):
    raw, (x, labels) = root / "Cora/raw", words(540)
    raw.mkdir(parents=True)
    parts = {"graph": defaultdict(list, {node: [(node + 3) % 540] for node in range(540)})}
    for prefix, rows in (("", slice(12)), ("all", slice(520)), ("t", slice(520, None))):
        parts[f"{prefix}x"], parts[f"{prefix}y"] = scipy.sparse.csr_matrix(x[rows]), np.eye(3)[labels[rows]]
    for name, value in parts.items():
        (raw / f"ind.cora.{name}").write_bytes(pickle.dumps(value, protocol=2))
    (raw / "ind.cora.test.index").write_text("".join(f"{node}\n" for node in range(520, 540)))


def write_molecules(root):
    """Forty paths of three nodes, sorted by class; the middle node's label is the class."""
    raw, graphs = root / "MUTAG/raw", np.arange(40)
    raw.mkdir(parents=True)
    files = {
        "A": (3 * graphs[:, None, None] + [[1, 2], [2, 1], [2, 3], [3, 2]]).reshape(-1, 2),
        "graph_indicator": graphs.repeat(3) + 1,
        "graph_labels": graphs // 20,
        "node_labels": np.outer(graphs // 20, [0, 1, 0]).flatten(),
    }
    for name, values in files.items():
        np.savetxt(raw / f"MUTAG_{name}.txt", values, fmt="%d", delimiter=", ")


def write_darcy(root):
    (root / "darcy").mkdir()
    for name, size in (("train_16", 8), ("test_16", 8), ("test_32", 16)):
        data = silva.make_darcy_dataset(samples=6, height=size + 1, width=size + 1)
        x, y = (field[:, 0, :-1, :-1] for field in (data.coefficient > 5, 50 * data.target))
        torch.save({"x": x, "y": y}, root / "darcy" / f"darcy_{name}.pt")


def outcome(folder):
    """What two runs with the same settings must share."""
    record = json.loads((folder / "run.json").read_text())
    counts = [(totals["solves"], totals["iterations"]) for totals in record["solves"].values()]
    curves = [(split["best_epoch"], split["history"]) for split in record["splits"]]
    return (folder / "weights.safetensors").read_bytes(), record["metrics"], curves, counts


def as_a_process(arguments, environment, log):
    """The body of a process that stands for `python -m silva_networks`, without its slow report."""
    from silva_networks.tasks.run import runs

    runs.report_run = lambda *_: ""
    os.environ.update(environment)
    with open(log, "w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    sys.argv = ["silva", *map(str, arguments)]
    runpy.run_module("silva_networks", run_name="__main__", alter_sys=True)
