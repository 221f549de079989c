"""Files as people save them give the clean file's values, or a message that names the cause."""

import datetime

import numpy as np
import pandas as pd
import pytest

from silva_networks import TaskError
from silva_networks.tasks.user.kinds import interpret
from silva_networks.tasks.user.options import DataOptions
from silva_networks.tasks.user.reading import read_table
from silva_networks.tasks.user.values import Reader

CLEAN = "price,colour,label\n1234.5,red,a\n-2.25,dark green,b\n,red,a\n7,blue,b\n"
PRICES = [1234.5, -2.25, np.nan, 7]


def read(path, content=None, wanted=("label",), **options):
    if content is not None:
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    options = DataOptions(**options)
    return Reader(read_table(path, options, wanted), options)


def column(tmp_path, cells, separator="\t", **options):
    text = f"x{separator}label\n" + "".join(f'"{cell}"{separator}a\n' for cell in cells)
    reader = read(tmp_path / "t.csv", text, **options)
    return interpret(reader, reader.table["x"])


def assert_clean(reader):
    price, colour = (interpret(reader, reader.table[name]) for name in ("price", "colour"))
    np.testing.assert_array_equal(price.values, PRICES)
    assert [colour.categories[code] for code in colour.values] == ["red", "dark green", "red", "blue"]
    assert len(reader.table.columns) == 3


SAVED = {
    "clean": CLEAN,
    "tabs": CLEAN.replace(",", "\t"),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ",").replace("1234", "1.234"),
    "mark and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "empty rows and columns": ",,,,\n" + "".join(f",{line},\n\n" for line in CLEAN.splitlines()) + ",,,,\n",
    "title": "Label,,\nExported,2024-01-31\n\n" + CLEAN,
    "separator line": "sep=;\n" + CLEAN.replace(",", ";"),
    "totals": CLEAN + "Total,,\n",
    "notes": CLEAN.replace("\n7", "\nSecond page\n7") + "\nExported 2024-05-01,,\n",
    "repeated header": CLEAN.replace("\n7", "\nprice,colour,label\n7"),
    "NA": CLEAN.replace("\n,", "\nNA,"),
    "question mark": CLEAN.replace("\n,", "\n?,"),
    "case and spaces": CLEAN.replace("price", " PRICE").replace("5,red", "5,RED ").replace(",", ", "),
    "money": CLEAN.replace("1234.5", '"$1,234.50"').replace("-2.25", "($2.25)"),
    "separator after data rows": CLEAN.replace("a\n", "a,\n").replace("b\n", "b,\n"),
    "repeated column": "".join(f"{line},{line.split(',')[2]}\n" for line in CLEAN.splitlines()),
    "aligned": '# price colour label\n 1234.5  red a\n -2.25\t"dark green" b\n NA red a\n 7 blue b \n',
}


@pytest.mark.parametrize("form", SAVED)
def test_text_gives_the_clean_values(tmp_path, form):
    assert_clean(read(tmp_path / "t.CSV", SAVED[form]))


def test_excel_and_parquet_give_the_clean_values(tmp_path):
    frame = pd.DataFrame({"price": PRICES, "colour": ["red", "dark green", "red", "blue"], "label": 1.234})
    frame.to_parquet(tmp_path / "t.parquet")
    assert_clean(read(tmp_path / "t.parquet"))
    with pd.ExcelWriter(tmp_path / "t.xlsx") as book:
        pd.DataFrame({"About": ["Notes"]}).to_excel(book, sheet_name="Cover")
        frame.to_excel(book, sheet_name="Data", startrow=3, startcol=1, index=False)
        book.sheets["Data"]["A1"] = "Prices"
    reader = read(tmp_path / "t.xlsx", decimal="comma")
    assert_clean(reader)
    assert reader.numbers(reader.table["label"]).values == [1.234]  # A typed number has no mark.


def test_two_fitting_sheets_need_a_choice(tmp_path):
    with pd.ExcelWriter(tmp_path / "t.xlsx") as book:
        for year in (2023, 2024):
            pd.DataFrame({"x": [year], "label": "a"}).to_excel(book, sheet_name=f"Y{year}", index=False)
    with pytest.raises(TaskError, match="'Y2023', 'Y2024'.*--sheet"):
        read(tmp_path / "t.xlsx")
    assert list(read(tmp_path / "t.xlsx", sheet="y2024").table["x"].cells()) == ["2024"]


def test_a_file_without_a_header_loses_no_row(tmp_path):
    table = read(tmp_path / "t.data", "5.1,,3,a\n4.9,3.0,3,b\n4.7,3.2,1,a\n4.6,3.1,3,b\n", ["4"]).table
    assert list(table["4"].cells()) == list("abab")


@pytest.mark.parametrize(
    ("cells", "options", "values"),
    [
        (["1,234", "2.5"], {}, [1234, 2.5]),
        (["1,234", "2,5"], {}, [1.234, 2.5]),
        (["1.234", "2"], {}, [1.234, 2]),
        (["1,234", "2"], {"decimal": "comma"}, [1.234, 2]),
        (["1.234", "2"], {"decimal": "comma"}, [1234, 2]),
        (["1\u202f234,5 €", "−3 €"], {}, [1234.5, -3]),
        (["1'234.5", "12,34,567", "1e-3", "5-"], {}, [1234.5, 1234567, 0.001, -5]),
        (["Rs. 100", "Rs.1,200.50"], {}, [100, 1200.5]),
        (["12 %", "0.5%"], {}, [12, 0.5]),
        (["3 kg", "none", "-", "#DIV/0!"], {}, [3, np.nan, np.nan, np.nan]),
        (["3", "-999.0"], {"missing": ("-999",)}, [3, np.nan]),
        (["3.5", "-999.000", "-9.99e2"], {"missing": ("-999",)}, [3.5, np.nan, np.nan]),
        (["3,5", "-99,900"], {"missing": ("-99.9",)}, [3.5, np.nan]),
        (["3.5", "1.000"], {"missing": ("1000",)}, [3.5, 1]),
        (["1.234e5", "2"], {"decimal": "comma"}, [123400, 2]),
    ],
)
def test_numbers(tmp_path, cells, options, values):
    np.testing.assert_array_equal(column(tmp_path, cells, **options).values, values)


@pytest.mark.parametrize(
    "cells",
    [
        ["2024-02-01", "2024-01-31"],
        ["01/02/2024", "31/01/2024"],
        ["2/1/24", "1/31/24"],
        ["01.02.2024", "31.01.2024"],
        ["1 Feb 2024", "January 31, 2024"],
        ["2024/02/01 00:00", "2024-01-31T01:00:00+01:00"],
    ],
)
def test_dates(tmp_path, cells):
    day = (datetime.date(2024, 2, 1) - datetime.date(1970, 1, 1)).days
    assert list(column(tmp_path, cells).values) == [day, day - 1]


@pytest.mark.parametrize(
    ("cells", "separator", "message"),
    [
        (["1,234", "2"], "\t", "'1,234' in row 2.*--decimal"),
        (["1.234", "2"], ";", "'1.234' in row 2.*--decimal"),
        (["1.5", "2,5"], ";", "both '1.5' in row 2 and '2,5' in row 3"),
        (["1.5", "2.5", "about 3"], ",", "numbers but has 'about 3' in row 4"),
        (["1.5", "2.5", "inf"], ",", "'inf' in row 4"),
        (["1 kg", "2 kg", "3 lb"], ",", "numbers in kg but has '3 lb'"),
        (["5%", "6%", "0.07"], ",", "numbers in % but has '0.07'"),
        (["01/02/2024", "03/04/2024"], ",", "'01/02/2024' in row 2.*--dates"),
        (["13/02/2024", "02/13/2024"], ",", "both '13/02/2024'"),
        (["01.05.21", "02.05.21", "00.00.00"], ",", "dates but has '00.00.00'"),
        (["2024-02-30", "2024-02-01"], ",", "dates but has '2024-02-30'"),
    ],
)
def test_what_is_ambiguous_or_odd_is_named(tmp_path, cells, separator, message):
    with pytest.raises(TaskError, match=message):
        column(tmp_path, cells, separator)


def test_one_column_shows_the_decimal_mark_of_another(tmp_path):
    reader = read(tmp_path / "t.csv", "x;y;label\n1.234;0,5;a\n")
    assert reader.numbers(reader.table["x"]).values == [1234]


@pytest.mark.parametrize(
    "cells", [["2", "3", "4+", "4+"], ["<1", ">2.5"], ["1/2", "3/4"], ["R1.50", "R2.25"]]
)
def test_what_resembles_numbers_is_never_quietly_a_category(tmp_path, cells):
    parsed = column(tmp_path, cells)
    assert parsed.kind == "category"
    assert "read as categories" in parsed.remark


def test_words_that_can_mark_a_gap_stay_categories(tmp_path):
    assert column(tmp_path, ["EU", "NA", "None", "?", ""]).categories == ["eu", "na", "none", ""]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.csv", "x,label\né,a\n".encode("cp1252"), "not UTF-8.*--encoding"),
        ("t.csv", "", "is empty"),
        ("t.csv", "x,label\n", "no rows"),
        ("t.csv", "x,label\n1,a\n1,5,b\n2,a\n", "Row 3 .* more cells"),
        ("t.csv", "x,label\n1,a\n2,a\n1,5,6,b\n", "Row 4 .* more cells"),
        ("t.txt", "x y label\n1 2 a\n1 a\n3 4 b\n", "Row 3 .* fewer cells"),
        ("t.csv", "Title\nlabel,x,y\na,1,0.5\n\nb,2.5\na,3,4.5\n", "Row 5 .* fewer cells"),
        ("t.csv", "w,x,y,label\n1,2,3,a\n2,3,4,b\n3;4;5;a\n", "Row 4 .* fewer cells"),
        ("t.csv", 'x,y,label\n1,"5 in,a\n2,m,b\n3,"6 in,a\n', "quotation mark in line 2"),
        ("t.txt", "x label\n1 a\n2\n3 b\n", "Row 3 .* fewer cells"),
        ("t.csv", "how,x,label\nmean,1,a\nmean,b\nmax,3,b\n", "Row 3 .* fewer cells"),
        ("t.csv", 'x,label\n1,a\n2,"b\n3,a\n', "quotation mark"),
        ("t.csv", "x,lable\n1,a\n", "did you mean 'lable'"),
        ("t.csv", "label,label\n1,2\n", "2 different columns named 'label'"),
        ("t.xlsx", "x,label\n", "Excel workbook"),
        ("t.parquet", "x,label\n", "Parquet file"),
        ("t.xls", "", "must be delimited text, .xlsx or .parquet"),
    ],
)
def test_a_bad_file_is_explained(tmp_path, name, content, message):
    with pytest.raises(TaskError, match=message):
        read(tmp_path / name, content).table["label"]


def test_a_last_row_of_totals_may_be_short(tmp_path):
    table = read(tmp_path / "t.csv", "name,x,label\np,1,a\nq,2,b\nr,3,a\nTotal,6\n\n").table
    assert list(table["x"].cells()) == ["1", "2", "3"]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_another_encoding_is_read_when_named(tmp_path, encoding):
    table = read(tmp_path / "t.csv", "x\tlabel\né\ta\n".encode(encoding), encoding=encoding).table
    assert list(table["x"].cells()) == ["é"]


def test_dates_may_lie_in_any_century(tmp_path):
    days = [datetime.date(9999, 12, 31), datetime.date(1500, 1, 1), datetime.date(2024, 2, 1)]
    expected = [(day - datetime.date(1970, 1, 1)).days for day in days]
    assert list(column(tmp_path, map(str, days)).values) == expected


def test_a_dotted_clock_stays_one_in_later_files(tmp_path):
    assert list(column(tmp_path, ["1970-01-02 18.00.00"]).values) == [1.75]
    trained = read(tmp_path / "t.csv", "x;label\n18.00.00;a\n12.00.00;b\n")
    assert list(trained.dates(trained.table["x"]).values) == [0.75, 0.5]
    table = read(tmp_path / "t.csv", "x;label\n06.01.00;a\n").table
    later = Reader(table, DataOptions(), trained.habits)
    assert later.dates(table["x"]).values == pytest.approx([361 / 1440])


def sales():
    random = np.random.default_rng(0)
    numbers = {"units": random.integers(5, 90, 30), "label": random.uniform(10, 500, 30).round(2)}
    return pd.DataFrame({"shop": np.repeat(["north", "east", "west"], 10), **numbers})


def summary(rows, statistic, name):
    return pd.DataFrame([{"shop": name, **rows[["units", "label"]].agg(statistic).round(2)}])


SUMMARISED = {
    "total": lambda rows: [rows, summary(rows, "sum", "Insgesamt")],
    "no label": lambda rows: [rows, summary(rows, "sum", "")],
    "on top": lambda rows: [summary(rows, "sum", "All shops"), rows],
    "statistics": lambda rows: [rows, *(summary(rows, s, s[::-1]) for s in ("mean", "std", "min", "max"))],
    "unlabelled extremes": lambda rows: [rows, *(summary(rows, s, "") for s in ("count", "max"))],
    "subtotals": lambda rows: [
        *(part for _, own in rows.groupby("shop", sort=False) for part in (own, summary(own, "sum", "Σ"))),
        summary(rows, "sum", "ΣΣ"),
    ],
}


@pytest.mark.parametrize("form", SUMMARISED)
def test_summary_rows_are_skipped_whatever_their_label(tmp_path, form):
    table = read(tmp_path / "t.csv", pd.concat(SUMMARISED[form](sales())).to_csv(index=False)).table
    assert list(map(float, table["label"].cells())) == list(sales()["label"])
    assert "Skipped as totals" in table.notes[-1]


@pytest.mark.parametrize("draw", ["normal", "poisson", "lognormal"])
def test_rows_of_data_are_not_taken_for_summaries(tmp_path, draw):
    random = np.random.default_rng(0)
    for _ in range(10):
        rows = pd.DataFrame(getattr(random, draw)(2, size=(25, 3)).round(1), columns=["x", "y", "label"])
        rows["x"] = rows["x"].mask(random.random(25) < 0.3)
        assert len(read(tmp_path / "t.csv", rows.to_csv(index=False)).table) == 25


def test_empty_last_cells_may_be_left_off(tmp_path):
    table = read(tmp_path / "t.csv", "label,x,comment\na,1.5,recheck\nb,2\na,3.5\n").table
    assert list(table["x"].cells()) == ["1.5", "2", "3.5"]
    assert list(table["comment"].cells()) == ["recheck", "", ""]


@pytest.mark.parametrize(
    ("content", "target", "options", "first_row"),
    [
        ('1.5  20 3.\t"a b"\n2.5  30 4.\t"c d"\n', "1", {}, ["1.5", "20", "3.", "a b"]),
        ("Ann Lee\t5\nBo Wu\t6\n", "2", {}, ["Ann Lee", "5"]),
        ("12 kg\t5\n13 kg\t6\n", "2", {}, "--separator tab or space"),
        ("12 kg\t5\n13 kg\t6\n", "2", {"separator": "\\t"}, ["12 kg", "5"]),
        ("x:y\n1:2\n", "y", {"separator": ":"}, ["1", "2"]),
        ("x:y\n1:2\n", "y", {"separator": "colon"}, "must be one character or 'tab'"),
        ("0 1\n1 2\n2 0\n", "2", {}, ["0", "1"]),
        ("0 1\n1 2\n2 0\n", "1", {}, "--header 1 or --no-header"),
        ("0 1\n1 2\n2 0\n", "1", {"no_header": True}, ["0", "1"]),
        ("0 1\n1 2\n2 0\n", "1", {"header": 1}, ["1", "2"]),
        ("1.5,,,,3\n2,1,1,1,4\n3,1,2,1,4\n", "5", {}, ["1.5", "", "", "", "3"]),
        ("0,1\n0.5,2\n1.5,0\n", "1", {}, ["0.5", "2"]),
        ("Sales\n2019,2021\n5,6\n7,8\n", "2021", {}, ["5", "6"]),
        ("red,a\nblue,b\n", "2", {}, "no column '2'.*--no-header"),
        ("red,a\nblue,b\n", "2", {"no_header": True}, ["red", "a"]),
        ("x,y\n1,2\n", "y", {"header": 9}, "--header must be a row"),
    ],
)
def test_the_layout_is_found_or_its_flag_is_named(tmp_path, content, target, options, first_row):
    if isinstance(first_row, str):
        with pytest.raises(TaskError, match=first_row):
            read(tmp_path / "t.txt", content, [target], **options).table[target]
    else:
        table = read(tmp_path / "t.txt", content, [target], **options).table
        assert [column.cells()[0] for column in table.columns] == first_row
