"""Import time and the `silva` command, each from the start of a new process to its end."""

import resource
import statistics
import subprocess
import sys
import time
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import pandas as pd
import torch
from sklearn.datasets import make_classification

_SILVA = (sys.executable, "-m", "silva_networks")
_IMPORT = """
import time, torch
clock = time.process_time if torch.get_num_threads() == 1 else time.perf_counter
start = clock()
import silva_networks
{}
print(clock() - start)
"""


def _clock():
    """Like `measure.clock`, for the processes that we start."""
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime if torch.get_num_threads() == 1 else time.perf_counter()


def _run(*command, folder=None):
    """The seconds that a command takes, and what it prints."""
    start = _clock()
    output = subprocess.run(command, cwd=folder, check=True, capture_output=True).stdout
    return _clock() - start, output


def import_time(statement):
    code = _IMPORT.format(statement)
    return {"seconds": statistics.median(float(_run(sys.executable, "-c", code)[1]) for _ in range(3))}


def help_time():
    return {"seconds": statistics.median(_run(*_SILVA, "--help")[0] for _ in range(5))}


def table(rows):
    """`silva train table` on its defaults, and `silva predict` on the same file."""
    features, classes = make_classification(rows, 20, n_informative=10, n_classes=3, random_state=0)
    frame = pd.DataFrame(features.round(4)).add_prefix("x").assign(label=classes)
    with TemporaryDirectory() as folder:
        frame.to_csv(Path(folder, "table.csv"), index=False)
        run = partial(_run, *_SILVA, folder=folder)
        return {
            "seconds": run("train", "table", "--data", "table.csv", "--target", "label", "--out", "run")[0],
            "predict_seconds": run("predict", "run", "table.csv", "--out", "predictions.csv")[0],
        }


def jobs():
    yield {
        "commands/import/package": partial(import_time, ""),
        "commands/import/every-name": partial(import_time, "from silva_networks import *"),
        "commands/help": help_time,
        **{f"commands/table/{rows}": partial(table, rows) for rows in (600, 6000)},
    }
