"""One setting's value, from TOML, JSON or the command line, checked against a type annotation."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

from ..catalog import TaskError

_WORDS = {
    bool: "true or false",
    int: "a whole number",
    float: "a finite number",
    str: "text",
    Path: "a path",
    NoneType: "none",
}


class Typed(str):
    """Text from the command line, which may spell a number, a truth value or a list."""


def kinds(annotation: Any) -> list[Any]:
    """The members of an annotation that a file or a flag can give. `None` is last, so that "none"
    stays text where text is allowed."""
    members = get_args(annotation) if get_origin(annotation) in (Union, UnionType) else (annotation,)
    found = [kind for kind in members if kind is not NoneType and _describe(kind)]
    return found + [NoneType] * (bool(found) and NoneType in members)


def convert(name: str, value: Any, annotation: Any) -> Any:
    for kind in kinds(annotation):
        with suppress(ValueError, OverflowError):
            return _convert(value, kind)
    raise TaskError(f"{name} must be {' or '.join(map(_describe, kinds(annotation)))}; got {value!r}.")


def _describe(kind: Any) -> str:
    if get_origin(kind) is Literal:
        return f"one of {', '.join(get_args(kind))}"
    if get_origin(kind) in (tuple, Sequence):
        item = _describe(get_args(kind)[0])
        return item and f"a list, each item {item}"
    return _WORDS.get(kind, "")


def _convert(value: Any, kind: Any) -> Any:
    if get_origin(kind) in (tuple, Sequence):
        item = get_args(kind)[0]
        if isinstance(value, Typed) and item is not str:  # A column's name may hold a comma.
            value = [Typed(part) for part in value.strip("[]()").split(",")]
        return tuple(_convert(part, item) for part in (value if isinstance(value, list | tuple) else [value]))
    if isinstance(value, Typed) and kind is bool:
        return bool(("false", "true").index(value.lower()))
    if isinstance(value, Typed) and kind in (int, float):
        value = kind(value)
    if kind is NoneType and str(value).lower() == "none":
        return None
    if kind is float and type(value) in (int, float) and math.isfinite(value):
        return float(value)
    if kind in (bool, int) and type(value) is kind:
        return value
    if kind is Path and isinstance(value, str | Path):
        return Path(value).expanduser()
    if isinstance(value, str) and (kind is str or value in get_args(kind)):
        return str(value)
    raise ValueError
