"""A run's page and the comparison: what they show, and that users' text stays text."""

import copy
import io
from base64 import b64decode
from html.parser import HTMLParser

import numpy as np
import pytest
import torch
from matplotlib.image import imread
from rich.console import Console

from silva_networks.tasks.reports import drawing, evidence, pictures
from silva_networks.tasks.reports.compare import comparison_page, comparison_table
from silva_networks.tasks.reports.run import run_page
from silva_networks.tasks.run import folder, runs
from silva_networks.tasks.run.experiment import experiments
from silva_networks.tasks.run.settings import make_request

LABELS = ["<script>alert(1)</script>", '"><img src=x>', "$\\bad{$", "[bold]x[/]", "猫", "قطة", "{{ 1 + 1 }}"]


class Page(HTMLParser):
    """As a browser would read it."""

    def __init__(self, text):
        super().__init__()
        self.tags, self.sources, self.texts, self.rows, self._row = set(), [], [], [], []
        self.feed(text.encode().decode())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.sources += [value for name, value in attributes if name in ("src", "href")]
        if tag == "tr":
            self.rows.append(row := [])
            self._row = row

    def handle_endtag(self, tag):
        if tag == "tr":
            self._row = []

    def handle_data(self, text):
        if text.strip():
            self.texts.append(text.strip())
            self._row.append(text.strip())

    def check_inert(self):
        assert "script" not in self.tags
        assert all(source.startswith("data:image/") for source in self.sources)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    out = tmp_path_factory.mktemp("report")
    runs.run(make_request("digits", epochs=2), out)
    return out


@pytest.fixture
def record(trained):
    return folder.read_record(trained)


def test_a_runs_page_agrees_with_its_record(trained, record):
    page, metrics = Page((trained / "report.html").read_text("utf-8")), record["metrics"]
    page.check_inert()
    scores = (metrics[f"{name}_accuracy"] for name in ("test", "validation", "linear_test"))
    assert ["accuracy", *(f"{score:.4g}" for score in scores)] in page.rows
    assert any(text.startswith(f"{round(360 * metrics['test_accuracy'])} of 360 are") for text in page.texts)
    assert any(text.startswith("monotonicity_certificate = ") for text in page.texts)
    assert not any(text.startswith("The report lacks") for text in page.texts)
    assert len(page.sources) == 5  # Two learning curves, and three charts of the solver.


@pytest.mark.parametrize(
    ("higher", "own", "verdict"),
    [
        (True, 3, "better than"),
        (True, 1.5, "worse than"),
        (False, 1.5, "worse than"),
        (False, 1, "level with"),
    ],
)
def test_the_model_is_set_against_the_best_baseline(record, higher, own, verdict):
    record["headline"] |= {"higher_is_better": higher, "baselines": {"a": 1, "b": 2, "lost": None}}
    record["metrics"]["test_accuracy"] = own
    assert verdict in Page(run_page(record, [], [], [], None, [])).texts


def test_users_text_stays_text(record):
    record["notes"], record["data"] = (
        LABELS,
        {label: [label] for label in LABELS} | {"file": "a\udcff\x1b.csv"},
    )
    classes, values = range(len(LABELS)), torch.rand(3, len(LABELS))
    shown = [
        pictures.Confusion(LABELS[0], classes, classes, LABELS),
        pictures.Parity(LABELS[1], values, values, LABELS[2]),
        pictures.Images("", dict.fromkeys(LABELS, torch.rand(1, 3, 2, 2))),
        pictures.PointClouds("", dict.fromkeys(LABELS, [torch.rand(3, 2)])),
        pictures.Excerpt("", LABELS[0], torch.rand(len(LABELS[0]))),
    ]
    page = Page(run_page(record, [picture.sheet() for picture in shown], [], [], None, []))
    page.check_inert()
    assert all(page.texts.count(label) >= 7 for label in LABELS)
    assert LABELS[0] in "".join(text for text in page.texts if len(text) == 1)
    assert ["file", "a\\udcff\\x1b.csv"] in page.rows


def test_a_page_on_a_users_file_is_in_their_terms(record):
    record["task"] = "table"
    record["settings"]["data"] = "/home/ann/parts.csv"
    record["data"] = {"target": {"name": LABELS[0]}}
    record["notes"] = ["Read 9 rows.", "Warning: a leak."]
    record["metrics"] |= {"test_auc": 0.75, "test_recall[needs_repair]": 0.25}
    page = Page(run_page(record, [], [], [], None, []))
    page.check_inert()
    assert page.texts[0] == f"Predicting {LABELS[0]} from parts.csv"
    assert ["needs_repair", "0.25"] in page.rows
    assert ["AUC", "0.75"] in page.rows
    assert [row[0] for row in page.rows if row and "_" in row[0]] == ["needs_repair"]
    order = ["Warning: a leak.", "Results", "Read 9 rows.", "Learning", "Settings", "Solver"]
    assert sorted(order, key=page.texts.index) == order


def test_confusion_counts_and_rare_classes():
    sheet = pictures.Confusion("", [0, 0, 0, 2], [0, 0, 2, 3], "abcd").sheet()
    assert sheet.columns == ["a", "c", "d"]
    assert ["".join(cell.text for cell in cells) for _, cells in sheet.rows] == ["21·", "··1", "···"]
    true = torch.cat((torch.arange(5000), torch.full((9,), 4000)))
    sheet = pictures.Confusion("", true, true).sheet()
    assert (len(sheet.columns), sheet.columns[-2:]) == (21, ["4000", "(4980 others)"])


@pytest.mark.parametrize("grid", [(7,), (6, 5), (3, 6, 5)])
def test_fields_show_their_error(grid):
    true = torch.randn(1, 2, *grid)
    sheet = pictures.Fields("", true, true + 0.5, true).sheet()
    if len(grid) == 1:
        assert [chart.caption for chart in sheet.charts] == [
            f"sample 1, channel {channel}; largest error 0.5" for channel in (1, 2)
        ]
    else:
        assert [cells[-1].text for _, cells in sheet.rows] == ["0.5 to 0.5"] * 2


def test_images_keep_their_pixels():
    image = torch.rand(1, 3, 4, 5)
    ((_, (cell,)),) = pictures.Images("", {"a": image}).sheet().rows
    pixels = imread(io.BytesIO(b64decode(cell.image.split(",")[1])))
    np.testing.assert_allclose(pixels[..., :3], image[0].permute(1, 2, 0), atol=1 / 255)


def test_a_failure_to_draw_loses_no_run(tmp_path, monkeypatch):
    monkeypatch.setattr(drawing, "chart", None)
    monkeypatch.setattr(evidence, "watch", None)
    with pytest.warns(UserWarning, match="The report lacks"):
        record = runs.run(make_request("digits", epochs=1), tmp_path)
    assert folder.read_record(tmp_path) == record
    assert folder.read_weights(tmp_path)
    texts = Page((tmp_path / "report.html").read_text("utf-8")).texts
    assert sum(text.startswith("The report lacks") for text in texts) == 3
    assert "Test set" in texts


def test_a_large_state_gets_its_certificate_and_no_experiments(record, monkeypatch):
    monkeypatch.setattr(evidence, "_LARGEST_STATE", 10)
    monkeypatch.setattr(drawing, "chart", lambda _: "")
    (experiment,) = experiments(make_request("digits"))
    names = [row[0] for row in Page(evidence.report_run(record, experiment)).rows if row]
    assert "certificate" in names
    assert "spectral radius" not in names


def test_comparison(record):
    better, name = copy.deepcopy(record), LABELS[0] + LABELS[3]
    better["metrics"] |= {"test_accuracy": 1.0, "test_loss": None}
    better["settings"]["model"] = {"state_dim": 7}
    better["splits"][0]["history"][0]["validation_accuracy"] = None
    records = {"first": record, name: better}
    page = Page(text := comparison_page(records))
    page.check_inert()
    assert page.rows[0] == ["first", name]
    assert ["model: state width", "not set", "7"] in page.rows
    assert "seed" not in page.texts
    assert "<strong>1</strong>" in text
    assert "do not measure" not in text

    resplit = copy.deepcopy(better)
    resplit["data"]["split"] = {"rule": "in the file's order"}
    assert "<strong>" not in comparison_page({"first": record, "resplit": resplit})

    better["data_sha256"] = {"data": "other"}
    console = Console(file=io.StringIO(), width=120)
    console.print(comparison_table(records | dict.fromkeys("abc", record)))
    printed = console.file.getvalue()
    assert name in printed
    assert printed.count(f"{record['metrics']['validation_accuracy']:.4g}") >= 5
    assert "do not measure" in printed
