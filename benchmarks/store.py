"""The results file, and the cache of trained weights."""

import fcntl
import hashlib
import json
import math
import os
from contextlib import contextmanager
from pathlib import Path

import torch

RESULTS = Path(__file__).with_name("results.json")
CACHE = Path(__file__).resolve().parents[1] / ".bench"
earlier = {}  # The rows whose peer settings may be reused, by key. The runner fills it.


def _replace(path, write):
    """A reader, or a run that is interrupted, never meets half a file."""
    path.parent.mkdir(exist_ok=True, parents=True)
    partial = path.with_suffix(f".{os.getpid()}")
    write(partial)
    partial.replace(path)


@contextmanager
def locked(path):
    """Runs that share the results file `path` take turns here. Its folder is the lock."""
    path.parent.mkdir(exist_ok=True, parents=True)
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        fcntl.flock(folder, fcntl.LOCK_EX)
        yield
    finally:
        os.close(folder)


def read_rows(path):
    return json.loads(path.read_text("utf-8")) if path.exists() else {}


def _rounded(value):
    return float(f"{value:.4g}") if math.isfinite(value) else None


def write_row(path, key, row):
    """Replaces this row and no other, or with None removes it."""
    row = row and {name: _rounded(v) if isinstance(v, float) else v for name, v in row.items()}
    with locked(path):
        rows = sorted(pair for pair in (read_rows(path) | {key: row}).items() if pair[1])
        lines = (": ".join(json.dumps(part, ensure_ascii=False) for part in pair) for pair in rows)
        _replace(path, lambda file: file.write_text("{\n" + ",\n".join(lines) + "\n}\n", "utf-8"))


def cached(key, compute, is_valid=lambda _: True):
    """`compute()`, unless a valid result is stored under `key`, which must say all that it depends on."""
    path = CACHE / f"{hashlib.sha256(repr(key).encode()).hexdigest()[:24]}.pt"
    if path.exists() and is_valid(value := torch.load(path, weights_only=True)):
        return value
    value = compute()
    _replace(path, lambda file: torch.save(value, file))
    return value
