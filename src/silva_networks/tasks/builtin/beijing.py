"""Reads the Beijing multi-site air-quality files."""

from __future__ import annotations

import csv
import math
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from ..catalog import TaskError

_COMPASS = "N NNE NE ENE E ESE SE SSE S SSW SW WSW W WNW NW NNW"
_BEARINGS = {point: index * math.pi / 8 for index, point in enumerate(_COMPASS.split())}
_TIME = {"year": (1900, 2200), "month": (1, 12), "day": (1, 31), "hour": (0, 23)}
_READINGS = {"PM2.5": (0, 5000), "WSPM": (0, 120), "TEMP": (-90, 60), "DEWP": (-90, 60)}
_HEADER_LINES = 20
_KM_PER_DEGREE = 111.2


@dataclass(frozen=True)
class Observations:
    """Hourly series shaped (hours, stations, ...), with NaN where a reading is missing.

    Attributes:
        positions: Kilometres east and north of the stations' centre.
        wind: Where the air goes, east and north, in m/s.
        weather: Temperature and dew point, in °C.
    """

    stations: list[str]
    times: pd.DatetimeIndex
    positions: Tensor
    pm25: Tensor
    wind: Tensor
    weather: Tensor


def read_beijing(root: Path) -> Observations:
    """Read `stations.csv` and each station's file, from `root` or its folder `beijing_air`.

    Raises:
        TaskError: If a file is missing or a value is implausible. It names the file and the line.
    """
    folder = root / "beijing_air" if (root / "beijing_air").is_dir() else root
    path = folder / "stations.csv"
    sites = _read_table(path, {"longitude": (-180, 180), "latitude": (-90, 90)}, "station")
    _refuse(path, sites, sites.isna().any(axis=1), "lacks a name or a coordinate")
    repeated = sites.duplicated("station") | sites.duplicated(["longitude", "latitude"])
    _refuse(path, sites, repeated, "repeats a station or a position")
    series = [_read_station(folder, name) for name in sites["station"]]
    times = pd.DatetimeIndex(sorted(set().union(*(table.index for table in series))))
    values = torch.stack([torch.tensor(table.reindex(times).to_numpy("float32")) for table in series], 1)
    pm25, speed, temperature, dew_point, bearing = values.unbind(2)
    degrees = torch.tensor(sites[["longitude", "latitude"]].to_numpy("float64"))
    scale = _KM_PER_DEGREE * torch.tensor([math.cos(math.radians(degrees[:, 1].mean())), 1])
    return Observations(
        list(sites["station"]),
        times,
        ((degrees - degrees.mean(0)) * scale).float(),
        pm25,
        -speed[..., None] * torch.stack((bearing.sin(), bearing.cos()), 2),  # `wd` is where it comes from.
        torch.stack((temperature, dew_point), 2),
    )


def _read_station(folder: Path, name: str) -> pd.DataFrame:
    paths = [path for path in folder.glob("PRSA_Data_*.csv") if path.name.startswith(f"PRSA_Data_{name}_")]
    if len(paths) != 1:
        raise TaskError(f"Expected one PRSA_Data_{name}_*.csv in {folder}; found {len(paths)}.")
    (path,) = paths
    table = _read_table(path, _TIME | _READINGS, "wd")
    bearing = table["wd"].str.upper().map(_BEARINGS)
    _refuse(path, table["wd"], bearing.isna() & table["wd"].notna(), "has a wd that is no compass point")
    clock = table[list(_TIME)]
    times = pd.to_datetime(clock.where(clock % 1 == 0), errors="coerce")
    _refuse(path, clock, times.isna(), "has no valid year, month, day and hour")
    _refuse(path, clock, times.duplicated(), "repeats an hour")
    return table[list(_READINGS)].assign(bearing=bearing).set_index(times)


def _read_table(path: Path, ranges: dict[str, Any], text_column: str) -> pd.DataFrame:
    """The named columns, indexed by line. Numbers must lie in their ranges or be missing."""
    wanted = [*ranges, text_column]
    try:
        skipped, separator, columns = _find_header(path, wanted)
        # With no header, pandas refuses a row that has too many fields instead of shifting it.
        options: dict[str, Any] = {"skipinitialspace": True, "skip_blank_lines": False, "header": None}
        table = pd.read_csv(path, sep=separator, dtype=str, skiprows=skipped, **options)
    except (OSError, ValueError, csv.Error) as error:
        raise TaskError(f"Expected a UTF-8 table at {path}: {error}") from error
    table = table[columns].set_axis(wanted, axis=1).set_axis(table.index + 1 + skipped)
    table = table.iloc[1:].dropna(how="all")
    if table.empty:
        raise TaskError(f"{path} has no rows.")
    for name, (low, high) in ranges.items():
        text = table[name].str.replace(",", ".") if separator == ";" else table[name]
        numbers = pd.to_numeric(text, errors="coerce")
        wrong = table[name].notna() & ~numbers.between(low, high)
        _refuse(path, table[name], wrong, f"must have NA or a number from {low} to {high} as {name}")
        table[name] = numbers
    return table.assign(**{text_column: table[text_column].str.strip()})


def _find_header(path: Path, wanted: list[str]) -> tuple[int, str, list[int]]:
    """The lines above the header, the separator, and the place of each wanted column."""
    with path.open(encoding="utf-8-sig") as file:
        lines = list(islice(file, _HEADER_LINES))
    for number, line in enumerate(lines):
        for separator in ",;\t|":
            cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
            names = [cell.strip().lower() for cell in cells]
            if all(names.count(name.lower()) == 1 for name in wanted):
                return number, separator, [names.index(name.lower()) for name in wanted]
    raise TaskError(
        f"One of the first {_HEADER_LINES} lines of {path} must name each of {', '.join(wanted)} once; "
        f"the file begins {''.join(lines)[:200]!r}."
    )


def _refuse(path: Path, shown: pd.Series | pd.DataFrame, wrong: pd.Series, fault: str) -> None:
    if wrong.any():
        line = wrong.idxmax()
        raise TaskError(f"Line {line} of {path} {fault}; got {shown.loc[[line]].to_numpy().tolist()[0]!r}.")
