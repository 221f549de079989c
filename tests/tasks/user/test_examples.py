"""Which columns and rows a model learns from."""

import numpy as np
import pandas as pd
import pytest

from silva_networks import TaskError
from silva_networks.tasks.user.examples import make_examples
from silva_networks.tasks.user.features import encode
from silva_networks.tasks.user.options import DataOptions
from silva_networks.tasks.user.reading import read_table

ROWS = 60
X = np.random.default_rng(0).normal(size=ROWS)
LABELS = np.resize(["a", "b", "c"], ROWS)


def examples(columns, **options):
    options = DataOptions(target="y", **options)
    return make_examples(read_table(pd.DataFrame(columns), options, ["y"]), options, None)


def test_columns_that_teach_nothing_are_left_out_with_a_reason():
    rows = np.arange(ROWS)
    columns = {
        "x": X,
        "price": 1000 + rows**2,
        "No": rows + 1,
        "customerId": rows * 7,
        "name": [f"person {row}" for row in rows],
        "remark": [f"this is remark number {row}" for row in rows],
        "ticket": [f"{row}{'' if row % 3 else '/A/5'}" for row in rows * 3 // 2],
        "one": 1,
        "nothing": "",
        "code": np.resize([7, 3, 5], ROWS),
        "y": LABELS,
    }
    found = examples(columns)
    assert [feature.name for feature in found.features] == ["price", "x"]
    reasons = {name: reason for reason, names in found.left_out.items() for name in names}
    expected = {
        "No": "counts",
        "customerId": "an id",
        "name": "names",
        "remark": "free text",
        "ticket": "mixed",
    }
    expected |= {"one": "the same", "nothing": "empty", "code": "copy of the target"}
    assert all(word in reasons[name] for name, word in expected.items()), reasons
    assert all(any(repr(name) in note for note in found.notes) for name in columns)
    chosen = examples(columns, keep=("no", "code"), drop=("PRICE",))
    assert [feature.name for feature in chosen.features] == ["code", "No", "x"]


def test_the_target_in_other_units_is_a_copy():
    assert examples({"x": X**2, "fahrenheit": 32 + 1.8 * X, "y": X}).left_out.popitem()[1] == ["fahrenheit"]


def test_preprocessing_sees_only_training_rows():
    x = np.where(np.arange(ROWS) == 0, np.nan, X)
    x[42:] += 1000
    found = examples({"c": ["u", "v"] * 21 + ["w"] * 18, "x": x, "y": x[::-1] + X}, split="ordered")
    category, number = found.features
    train = found.split.train
    assert train.max() < 42
    assert (number.mean, number.scale, number.fill) == pytest.approx(
        [statistic(x[train]) for statistic in (np.nanmean, np.nanstd, np.nanmedian)]
    )
    assert found.target.mean == pytest.approx((x[::-1] + X)[train].mean())
    assert category.categories == ["u", "v"]
    numbers, codes = encode(found.features, found.columns, ROWS)
    assert numbers[:2, 1].tolist() == [1, 0]
    assert codes[[0, 1, -1], 0].tolist() == [1, 2, 0]


@pytest.mark.parametrize(
    ("y", "options", "classes"),
    [
        (X, {}, []),
        (np.arange(ROWS) * 3, {}, []),
        ([10, 9.0, 2], {}, ["2", "9", "10"]),
        ([10, 9, 2], {"kind": "regression"}, []),
        ([0.5, 1.5, 2.5], {"kind": "classification"}, ["0.5", "1.5", "2.5"]),
        (["Yes", "No", "Yes", "YES ", "NA", "?"], {}, ["No", "Yes"]),
        (["None", "Mild"], {}, ["Mild", "None"]),
        (["007", "010"], {}, ["007", "010"]),
        (["EU", "NA"], {"categorical": ("y",)}, ["EU", "NA"]),
        (["EU", "NA", "AS"], {"missing": ("NA",)}, ["AS", "EU"]),
        (["Aa", "AA", "aa"], {"categorical": ("y",)}, ["AA", "Aa", "aa"]),
    ],
)
def test_the_target_decides_the_kind(y, options, classes):
    assert examples({"x": X**2, "y": np.resize(y, ROWS)}, **options).target.classes == classes


@pytest.mark.parametrize(
    ("y", "options", "message"),
    [
        (["EU", "NA"], {}, "--missing NA"),
        (["a"], {}, "only the value 'a'"),
        ([f"n{row}" for row in range(ROWS)], {}, "60 classes in 60 rows"),
        (["a", "b"], {"kind": "regression"}, "should hold numbers but has 'a'"),
        (["a", "b"] * 4 + [""] * 52, {}, "at least 10 examples"),
        (["a", "b"], {"drop": ("y",)}, "is the target"),
        (["a", "b"], {"split": "x"}, "must say train, validation, test"),
    ],
)
def test_an_unfit_target_is_explained(y, options, message):
    with pytest.raises(TaskError, match=message):
        examples({"x": X, "y": np.resize(y, ROWS)}, **options)


def test_the_split_covers_labelled_rows_and_trains_on_every_class():
    found = examples({"x": X, "y": ["rare", "", *LABELS[2:]]})
    assert sorted(np.concatenate(found.split)) == [0, *range(2, ROWS)]
    assert 0 in found.split.train
    assert all(set(LABELS[rows]) == set("abc") for rows in found.split)


def test_copies_of_a_row_are_never_on_both_sides_of_the_split():
    split = examples({"id": np.arange(2 * ROWS), "x": np.tile(X, 2), "y": np.tile(LABELS, 2)}).split
    assert sum(len(set(rows % ROWS)) for rows in split) == ROWS


def test_a_column_can_give_the_split():
    found = examples({"x": X, "set": ["Train"] * 40 + ["test"] * 15 + [""] * 5, "y": LABELS}, split="set")
    assert list(found.split.test) == list(range(40, 55))
    assert sorted([*found.split.train, *found.split.validation]) == list(range(40))
    assert [feature.name for feature in found.features] == ["x"]
