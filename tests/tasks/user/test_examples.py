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
        (["a", "b"], {"split": "part"}, "must say train, validation, test"),
    ],
)
def test_an_unfit_target_is_explained(y, options, message):
    with pytest.raises(TaskError, match=message):
        examples({"x": X, "part": np.resize(["train", "tset"], ROWS), "y": np.resize(y, ROWS)}, **options)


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


def warnings_of(found):
    return " ".join(note for note in found.notes if note.startswith("Warning: "))


def test_times_and_indices_are_inputs():
    rows = np.arange(ROWS)
    found = examples({"Jahr": 1965 + rows, "day": rows, "air quality index": rows**2, "n": rows, "y": X})
    assert [feature.name for feature in found.features] == ["air quality index", "day", "Jahr"]


def test_ordinary_columns_bring_no_warning():
    random = np.random.default_rng(0)
    tails = {"income": random.lognormal(10, 1.5, 2000).round(-2), "visits": random.poisson(0.5, 2000)}
    doses = random.choice([1, 2, 4, 8, 16], 2000)
    assert not warnings_of(examples(tails | {"dose": doses, "y": doses + 3 * random.normal(size=2000)}))


@pytest.mark.parametrize(("mark", "every"), [(-999, 5), (-12, 5), (1e5, ROWS)])
@pytest.mark.parametrize("name", ["x", "y"])
def test_a_far_value_is_named_until_it_is_marked_missing(name, mark, every):
    columns = {"x": X**2, "y": X}
    columns[name] = np.where(np.arange(ROWS) % every == 3, mark, columns[name])
    assert f"{name!r} has {ROWS // every} value" in warnings_of(examples(columns))
    assert not warnings_of(examples(columns, missing=(str(mark),)))


def test_a_few_values_in_a_larger_unit_are_named():
    grams = (2000 + 300 * X) / np.where(np.arange(ROWS) % 20, 1, 1000)
    assert "'mass' has 3 values far" in warnings_of(examples({"mass": grams, "y": LABELS}))


def test_a_mark_that_matches_nothing_is_named():
    assert "'-999' matches no cell" in warnings_of(examples({"x": X**2, "y": X}, missing=("-999",)))


def test_a_far_date_leaves_the_others_their_scale():
    dates = ["9999-12-31", *pd.date_range("2024-01-01", periods=ROWS - 1).astype(str)]
    (feature,) = examples({"until": dates, "y": X}, split="ordered").features
    assert feature.scale == pytest.approx(np.arange(41).std())


@pytest.mark.parametrize(
    ("leak", "y"),
    [
        (X.round(1), X),
        (np.exp(3 * X), X),
        (X, X > 0.2),
        (np.char.add("band ", (2 * X).round().astype(str)), X),
    ],
)
def test_a_column_that_gives_the_target_away_is_named(leak, y):
    columns = {"x": X[::-1], "leak": leak, "y": y}
    assert "'leak' alone" in warnings_of(examples(columns))
    assert "alone" not in warnings_of(examples(columns, keep=("leak",)))


def test_copies_from_two_exports_stay_together_or_are_named():
    columns = {"x": np.tile(X, 2), "z": np.tile(X**2, 2), "export": np.repeat([1, 2], ROWS)}
    columns["y"] = np.tile(X[::-1], 2)
    assert sum(len(set(rows % ROWS)) for rows in examples(columns).split) == ROWS
    assert "18 rows that training has too" in warnings_of(examples(columns, split="ordered"))


@pytest.mark.parametrize("drop", [(), ("date",)])
def test_an_ordered_split_tests_on_the_future(drop):
    dates = pd.date_range("2024-01-01", periods=ROWS)
    for order in (dates, dates[::-1]):
        train, validation, test = examples(
            {"date": order, "x": X, "y": LABELS}, split="ordered", drop=drop
        ).split
        assert order[train].max() < order[validation].min() < order[validation].max() < order[test].min()
    shuffled = examples({"date": dates[X.argsort()], "x": X, "y": LABELS}, split="ordered", drop=drop)
    assert "not in the order of 'date'" in warnings_of(shuffled)


def test_a_split_by_group_keeps_each_patient_in_one_part():
    patients = np.arange(ROWS) % 20
    columns = {"patient_id": patients, "x": X, "y": LABELS}
    assert "--split 'patient_id'" in warnings_of(examples(columns))
    found = examples(columns, split="patient_id")
    assert [len(set(patients[rows])) for rows in found.split] == [14, 3, 3]
    assert [feature.name for feature in found.features] == ["x"]


@pytest.mark.parametrize("place", range(3))
def test_a_group_with_most_of_the_rows_trains(place):
    sites = np.repeat(list("ABC"), np.roll([50, 5, 5], place))
    assert len(examples({"site": sites, "x": X**2, "y": X}, split="site").split.train) == 50


def test_a_split_column_of_two_groups_is_explained():
    with pytest.raises(TaskError, match="at least 3 groups; it has '0', '1'"):
        examples({"is_test": np.arange(ROWS) // 45, "x": X, "y": LABELS}, split="is_test")


def test_a_split_by_date_says_that_it_is_not_in_order():
    columns = {"day": pd.date_range("2024-01-01", periods=ROWS), "x": X, "y": LABELS}
    assert "--split ordered" in warnings_of(examples(columns, split="day"))


def test_serial_dates_show_which_way_time_runs():
    split = examples({"date": 45000 - np.arange(ROWS), "x": X, "y": LABELS}, split="ordered").split
    assert split.test.max() < split.train.min()


def test_classes_that_a_part_lacks_are_named():
    warnings = warnings_of(examples({"x": X, "y": np.repeat(list("abc"), [25, 25, 10])}, split="ordered"))
    assert "training set has no example of 'c'" in warnings
    assert "test set has no example of 'a', 'b'" in warnings
    assert not warnings_of(examples({"x": X, "y": ["rare", *LABELS[1:]]}))


def test_a_few_examples_with_many_copies_stay_together():
    columns = {name: np.tile(values, 5) for name, values in zip("abcdy", X.reshape(5, 12), strict=True)}
    assert sum(len(set(rows % 12)) for rows in examples(columns).split) == 12


def test_a_far_class_is_named():
    columns = {"x": X, "y": np.resize([1, 2, 3, 1, 2, -999], ROWS)}
    assert "--missing '-999'" in warnings_of(examples(columns))
    assert not warnings_of(examples(columns, missing=("-999",)))
    assert not warnings_of(examples(columns, categorical=("y",)))


def test_a_rare_scattered_tail_matters_only_in_the_target():
    usual = np.random.default_rng(0).normal(size=5000)
    tailed = np.r_[-500, -300, 400, 800, usual[4:]]
    assert not warnings_of(examples({"x": tailed, "y": usual[::-1]}))
    assert "'y' has 4 values far" in warnings_of(examples({"x": usual[::-1], "y": tailed}))


@pytest.mark.parametrize("cells", [X**2, LABELS])
def test_gaps_that_give_the_target_away_are_named(cells):
    columns = {"treatment": pd.Series(cells).where(X > 0.3), "x": X[::-1], "y": X > 0.3}
    assert "'treatment' alone" in warnings_of(examples(columns))
    assert not warnings_of(examples(columns, keep=("treatment",)))
