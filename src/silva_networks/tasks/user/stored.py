"""The files that let a run predict without its training data. None of them can hold code."""

from __future__ import annotations

import io
import json
from typing import Any

import numpy as np
import pandas as pd

PREDICTOR = "predictor.json"
TEST_PREDICTIONS = "test_predictions"

_FORMULA = r"\s*[-=+@＝＋－＠]"
_NUMBER = r"[-+]?(\d+[.,]?\d*|\.\d+)([eE][-+]?\d+)?"


def predictor_bytes(**content: Any) -> bytes:
    return json.dumps(content, indent=1, ensure_ascii=False, allow_nan=False).encode() + b"\n"


def npz_bytes(**arrays: Any) -> bytes:
    np.savez(stream := io.BytesIO(), **arrays)
    return stream.getvalue()


def csv_text(frame: pd.DataFrame) -> str:
    """Text that a spreadsheet would run as a formula gets an apostrophe. Negative numbers do not."""

    def inert(texts: pd.Series) -> pd.Series:
        texts = texts.astype("string[pyarrow]")
        risky = texts.str.match(_FORMULA) & ~texts.str.fullmatch(_NUMBER)
        return texts.mask(risky, "'" + texts)

    columns = [c if pd.api.types.is_numeric_dtype(c) else inert(c) for _, c in frame.items()]
    header = list(inert(frame.columns.to_series()))
    return pd.concat(columns, axis=1).to_csv(index=False, header=header, lineterminator="\n")
