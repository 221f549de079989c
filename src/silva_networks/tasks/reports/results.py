"""What both pages read from a run's record."""

from __future__ import annotations

import re
import statistics
from collections.abc import Mapping
from typing import Any

from .layout import number

Record = Mapping[str, Any]

WARNING = "Warning: "  # Opens a note that casts doubt on the result.


def score(record: Record, metric: str) -> str:
    """The metric, with its standard deviation if there were several splits."""
    if metric not in record["metrics"]:
        return ""
    values = [split["metrics"].get(metric) for split in record["splits"]]
    spread = f" ± {statistics.stdev(values):.2g}" if len(values) > 1 and None not in values else ""
    return number(record["metrics"][metric]) + spread


def tested(record: Record) -> list[str]:
    """The names of the model's test metrics without their prefix, the headline first."""
    names = [record["headline"]["metric"], *record["metrics"]]
    return [name.removeprefix("test_") for name in dict.fromkeys(names) if re.fullmatch(r"test_[^[]*", name)]


def recalls(record: Record) -> dict[str, float]:
    """Each class's recall on the test set, by its label."""
    prefix = "test_recall["
    return {
        name[len(prefix) : -1]: value for name, value in record["metrics"].items() if name.startswith(prefix)
    }


def baselines(record: Record) -> list[str]:
    suffixes = [f"_test_{name}" for name in tested(record)]
    names = (name.removesuffix(end) for name in record["metrics"] for end in suffixes if name.endswith(end))
    return list(dict.fromkeys(names))


def validated(record: Record) -> str:
    """The validation metric to plot: the headline, if validation measures it."""
    first = record["splits"][0]["history"][0]
    own = "validation_" + tested(record)[0]
    return own if own in first else next(name for name in first if name.startswith("validation_"))


def history(record: Record, name: str) -> list[list[float | None]]:
    """For each split, the value in each epoch."""
    return [[epoch.get(name) for epoch in split["history"]] for split in record["splits"]]


def verdict(record: Record) -> tuple[str, str, float] | None:
    """How the model stands to its best baseline, with that one's name and score."""
    headline = record["headline"]
    sign = 1 if headline["higher_is_better"] else -1
    own = record["metrics"][headline["metric"]]
    known = {name: value for name, value in headline["baselines"].items() if value is not None}
    if own is None or not known:
        return None
    best = max(known, key=lambda name: sign * known[name])
    lead = sign * (own - known[best])
    return "better than" if lead > 0 else "worse than" if lead < 0 else "level with", best, known[best]
