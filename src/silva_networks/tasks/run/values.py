"""One setting's value, from TOML, JSON or the command line, checked against a type annotation."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from ..catalog import TaskError


class FlagText(str):
    """Text from the command line, which may spell a number, a truth value or a list."""


def settable_types(annotation: Any) -> list[Any]:
    """The members of an annotation that a file or a flag can give, apart from `None`."""
    members = get_args(annotation) if get_origin(annotation) in (Union, UnionType) else (annotation,)
    return list(filter(_is_plain, members))


def convert(name: str, value: Any, annotation: Any) -> Any:
    """`value` as the first type in `annotation` that accepts it.

    Raises:
        TaskError: If none does. It names the setting, what is accepted and what came.
    """
    from pydantic import ValidationError  # Not at the top, to keep `silva --help` quick.

    expected = []
    for kind in settable_types(annotation):
        try:
            return _validate(value, kind)
        except ValidationError as error:
            problem = error.errors()[0]["msg"].removeprefix("Input should be ").partition(", unable")[0]
            expected.append("a path" if kind is Path else problem)
    if NoneType in get_args(annotation):  # Last, so that "none" stays text where text is allowed.
        if str(value).lower() == "none":
            return None
        expected.append("none")
    raise TaskError(f"{name} must be {' or '.join(dict.fromkeys(expected))}; got {value!r}.")


def _is_plain(kind: Any) -> bool:
    if get_origin(kind) in (tuple, Sequence, Annotated):
        return _is_plain(get_args(kind)[0])
    return get_origin(kind) is Literal or kind in (bool, int, float, str, Path)


def _validate(value: Any, kind: Any) -> Any:
    from pydantic import TypeAdapter

    if get_origin(kind) in (tuple, Sequence):
        item = get_args(kind)[0]
        if isinstance(value, FlagText) and item is not str:  # A column's name may hold a comma.
            value = [FlagText(part) for part in value.strip("[]()").split(",")]
        items = value if isinstance(value, list | tuple) else [value]
        return tuple(_validate(part, item) for part in items)
    adapter = TypeAdapter(kind, config={"allow_inf_nan": False})
    if kind is Path:
        return adapter.validate_python(value).expanduser()
    # A file's values have types of their own, so there "3" is not a number.
    return adapter.validate_python(value, strict=not isinstance(value, FlagText))
