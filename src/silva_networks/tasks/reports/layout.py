"""The pieces that pages are made of, and the templates that set them."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

BLUE = "#2a6fbb"
GREY = "#8a8f98"
_LONGEST_LIST = 40
_WORDS = {
    **{name: name.upper() for name in ("auc", "rmse", "mae", "mse", "psnr", "l2", "gcn", "gin", "mlp", "id")},
    "dim": "width",
    "tol": "tolerance",
    "iter": "steps",
    "max": "most",
    "config": "solver",
    "sha256": "SHA-256",
}


@dataclass
class Cell:
    """Text, an image as a data URL, or points from 0 to 100. `shade` runs from 0 to 1."""

    text: str = ""
    image: str = ""
    points: Sequence[Sequence[float]] | None = None
    shade: float = 0.0


@dataclass
class Chart:
    """`legend` gives each name's colour."""

    caption: str
    image: str
    legend: Mapping[str, str] = field(default_factory=dict)


@dataclass
class Sheet:
    """A titled table of cells, or charts. `kind` is `images`, `confusion` or `text`."""

    title: str
    note: str = ""
    columns: Sequence[str] = ()
    rows: Sequence[tuple[str, Sequence[Cell]]] = ()
    charts: Sequence[Chart] = ()
    kind: str = "images"


def render(template: str, **values: Any) -> str:
    from jinja2 import Environment, PackageLoader, StrictUndefined

    environment = Environment(
        loader=PackageLoader(__package__),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"number": number, "entries": entries, "words": words, "heading": heading}
    return printable(environment.get_template(template).render(values))


def printable(text: str) -> str:
    """Spells out control characters, and the surrogates that stand for a file name's stray bytes."""
    return re.sub("[\0-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", lambda found: ascii(found[0])[1:-1], text)


def number(value: Any) -> str:
    if value is None:  # A record has null for what was not finite.
        return "–"
    if isinstance(value, float) and not 1e4 <= abs(value) < 1e9:
        return f"{value:.4g}"
    return f"{value:,.0f}" if type(value) in (int, float) else str(value)


def words(name: str) -> str:
    """One of our own names, such as a metric's, for reading."""
    return " ".join(_WORDS.get(word, word) for word in name.split("_"))


def heading(name: str) -> str:
    """`words` with a capital letter."""
    text = words(name)
    return text[:1].upper() + text[1:]


def entries(value: Any, path: str = "") -> Iterator[tuple[str, str]]:
    """Nested JSON as names in words, such as "model: state width", and their values."""
    if isinstance(value, list) and any(isinstance(item, dict) for item in value):
        value = dict(enumerate(value, 1))
    if isinstance(value, dict):
        for name, item in value.items():
            yield from entries(item, f"{path}: {words(str(name))}" if path else words(str(name)))
    elif isinstance(value, list):
        rest = f", and {len(value) - _LONGEST_LIST:,} more" if len(value) > _LONGEST_LIST else ""
        yield path, ", ".join(map(_in_words, value[:_LONGEST_LIST])) + rest or "none"
    else:
        yield path, _in_words(value)


def _in_words(value: Any) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    return "not set" if value is None else f"{value:.6g}" if isinstance(value, float) else str(value)
