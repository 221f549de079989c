"""Write the results into the benchmark page, between its markers, and draw its chart."""

import re
from itertools import product
from math import inf
from pathlib import Path
from statistics import geometric_mean, median

import chart
import store
from families import MODES, SIZES, WEIGHTS

PAGE = Path(__file__).resolve().parents[1] / "docs" / "benchmarks.md"
_PYTORCH = ("silva-networks", "torchdeq")


def figure(value, unit=""):
    return "–" if value is None else f"{float(f'{value:.3g}'):g}{unit}"


def error(value):
    return "not finite" if value is None else f"{value:.0e}"


def quotient(top, bottom, field):
    return top[field] / bottom[field] if top.get(field) and bottom.get(field) else None


def ratio(row):
    if "failure" in row:
        return "failed"
    return figure(row.get("ratio"), "×") + "†" * (row.get("accurate") is False)


def both(row, field, show=figure):
    """Ours, then the peer's."""
    return " / ".join(show(row[name]) if name in row else "–" for name in (field, f"peer_{field}"))


def floor(row):
    return f"{figure(row['floor_ms'])} ({row['floor_ms'] / row['ms']:.0%})" if "floor_ms" in row else "–"


def ratios(rows):
    return [row["ratio"] for row in rows if "ratio" in row]


def table(header, lines):
    lines = [header, ["---"] * len(header), *lines]
    return (
        "\n".join(f"| {' | '.join(map(str, cells))} |" for cells in lines) if lines[2:] else "Not measured."
    )


def accurate(rows):
    return [row for row in rows if row.get("accurate")]


def summary(label, groups):
    """Each group of rows counts once, by its geometric mean."""
    means = [geometric_mean(ratios(rows)) for rows in groups]
    errors = (
        error(median(inf if row[field] is None else row[field] for rows in groups for row in rows))
        for field in ("error", "peer_error")
    )
    figures = (figure(statistic(means), "×") for statistic in (geometric_mean, median, min, max))
    return [label, len(means), *figures, " / ".join(errors)]


class Results:
    """Each method that the page has a marker for gives that section."""

    def __init__(self, rows):
        self.rows = rows
        self.families = sorted({key.split("/")[0] for key in rows if "/train/" in key})
        self.maps = list(dict.fromkeys(key.rpartition("/")[0] for key in self.under("maps")))

    def __call__(self, *words):
        return self.rows.get("/".join(words), {})

    def under(self, prefix):
        """Rows by the rest of their keys, with numbers in their natural order."""
        found = {k.removeprefix(f"{prefix}/"): v for k, v in self.rows.items() if k.startswith(f"{prefix}/")}
        return dict(
            sorted(found.items(), key=lambda pair: re.sub(r"(?<![.\d])\d+", lambda n: n[0].zfill(9), pair[0]))
        )

    def by_family(self, interface):
        """Each family's rows that have a peer."""
        found = {family: self.under(f"{family}/{interface}").values() for family in self.families}
        return {family: [r for r in rows if "ratio" in r] for family, rows in found.items() if ratios(rows)}

    def best_in_pytorch(self, name):
        rows = (self("maps", name, peer) for peer in _PYTORCH)
        return min(rows, key=lambda row: (not row.get("accurate"), row.get("ratio", 0)))

    def hardware(self):
        return "; ".join(sorted({row["machine"] for row in self.rows.values() if "machine" in row})) + "."

    def headline(self):
        training = self.by_family("train").values()
        lines = {
            "**Families, training step**": map(accurate, training),
            "with the † rows": training,
            "**Families, inference**": map(accurate, self.by_family("infer").values()),
            "**Your own map**, against the best in PyTorch": (
                accurate([self.best_in_pytorch(name)]) for name in self.maps
            ),
            "against TorchDEQ": (accurate([self("maps", name, "torchdeq")]) for name in self.maps),
            "against Optimistix": (accurate([self("maps", name, "optimistix")]) for name in self.maps),
        }
        lines = {label: list(filter(None, groups)) for label, groups in lines.items()}
        header = ["", "Count", "Geometric mean", "Median", "Least", "Greatest", "Median error"]
        text = table(header, [summary(*line) for line in lines.items() if line[1]])
        failed = [f"`{key}` ({row['failure']})" for key, row in self.rows.items() if "failure" in row]
        return text + f"\n\nThese rows failed, and are in no mean: {', '.join(failed)}." * bool(failed)

    def time_to_accuracy(self):
        rows = self.under("training")
        lines = [
            [
                name + " (held out)" * row["held_out"],
                f"{row['target']:.0%}",
                f"**{ratio(row)}**",
                *(both(row, field) for field in ("seconds", "updates", "work")),
                row["setting"],
            ]
            for name, row in rows.items()
            if "setting" in row
        ]
        text = table(["Task", "Target", "Ratio", "Seconds", "Updates", "Work", "TorchDEQ's setting"], lines)
        found = ratios(rows.values())
        return text + (
            f"\n\nThe geometric mean is **{figure(geometric_mean(found), '×')}**." if found else ""
        )

    def final_scores(self):
        percent = "{:.1%}".format
        lines = [
            [
                name,
                both(row, "score", percent),
                percent(row["peer_own_score"]),
                both(row, "converged", percent),
                f"{percent(row['solved'])} ({percent(row['least_solved'])})",
            ]
            for name, row in self.under("training").items()
            if "setting" in row
        ]
        header = ["Task", "Score at depth", "TorchDEQ at its own depth", "Converged in 60 plain steps"]
        return table([*header, "Solved by `eval()` (worst seed)"], lines)

    def training(self):
        columns = [(size, weights) for weights in WEIGHTS for size in SIZES]
        lines = [
            [
                f"`{family}`",
                self(family, "train", "usual", "fresh").get("size", "–"),
                *(ratio(self(family, "train", *column)) for column in columns),
                f"**{figure(geometric_mean(ratios(accurate(rows))), '×')}**" if accurate(rows) else "–",
            ]
            for family, rows in self.by_family("train").items()
        ]
        return table(["Family", "Usual size", *(f"{w}, {s}" for s, w in columns), "Mean"], lines)

    def costs(self):
        lines = []
        for family in self.families:
            for weights in WEIGHTS:
                row = self(family, "train", "usual", weights)
                cells = both(row, "ms"), floor(row), both(row, "work"), both(row, "mb")
                name = f"`{family}`" if weights == WEIGHTS[0] else weights
                lines.append([name, *cells, both(row, "error", error), row.get("setting", "–")])
        return table(["Family", "ms", "Floor, ms", "Work", "MB", "Error", "The peer's setting"], lines)

    def _interfaces(self, columns, errors):
        def cell(row):
            return ratio(row) + (f" ({figure(row['ms'])})" if "ms" in row else "")

        lines = []
        for family in self.families:
            rows = [self(family, key, "trained") for key in columns.values()]
            lines.append(
                [f"`{family}`", *map(cell, rows), both(self(family, errors, "trained"), "error", error)]
            )
        return table(["Family", *columns, "Error"], lines)

    def inference(self):
        columns = {"Batch 1": "infer/one", "Usual": "infer/usual", "Large": "infer/large"}
        return self._interfaces(columns | {"Usual, `return_result=True`": "result/usual"}, "infer/usual")

    def gradients(self):
        columns = {"`implicit`": "train/usual", **{f"`{mode}`": f"{mode}/usual" for mode in MODES}}
        return self._interfaces(columns | {"Second order": "second/usual"}, "second/usual")

    def scaling(self):
        def growth(field):
            steps = product(self.families, WEIGHTS)
            pairs = ((self(f, "train/large", w), self(f, "train/usual", w)) for f, w in steps)
            found = [value for pair in pairs if (value := quotient(*pair, field))]
            return f"{figure(median(found), '×')} (at most {figure(max(found), '×')})" if found else "–"

        time, memory = map(growth, ("ms", "mb"))
        return f"At ten times the size, our median step takes {time} the time and {memory} the memory."

    def own_maps(self):
        lines = []
        for name in self.maps:
            best = self.best_in_pytorch(name)
            against = (ratio(self("maps", name, peer)) for peer in (*_PYTORCH, "optimistix"))
            cells = figure(best.get("ms")), floor(best), *against, both(best, "work")
            lines.append([_label(name), *cells, both(best, "error", error), best.get("setting", "–")])
        header = ["Map", "Ours, ms", "Floor, ms", "`silva-networks`", "TorchDEQ", "Optimistix"]
        return table([*header, "Work", "Error", "Best in PyTorch"], lines)

    def parts(self):
        lines = [
            [_label(key), ratio(row), both(row, "ms"), both(row, "mb"), both(row, "error", error)]
            for key, row in self.under("parts").items()
        ]
        return table(["Peer and size", "Ratio", "ms", "MB", "Error"], lines)

    def _duels(self, name, subject, **columns):
        lines = [
            [
                _label(key.split("/")[0]),
                key.split("/")[1],
                ratio(row),
                both(row, "ms"),
                *(both(row, field) for field in columns),
                both(row, "error", error),
                row.get("setting", "–"),
            ]
            for key, row in self.under(f"layers/{name}").items()
        ]
        return table(
            [subject, "Peer", "Ratio", "ms", *columns.values(), "Error", "The peer's setting"], lines
        )

    def roots(self):
        gaps = [f"{error(row.get('gap'))} on {name}" for name, row in self.under("layers/pypower").items()]
        agreement = f"\n\nOur voltages differ from `pypower`'s by at most {' and '.join(gaps)}." * bool(gaps)
        return self._duels("roots", "Problem") + agreement

    def programs(self):
        return self._duels("programs", "Batch × variables × constraints")

    def transport(self):
        return self._duels("transport", "Regularisation", mb="MB")

    def solved(self):
        lines = [
            [
                _label(name),
                row.get("count"),
                both(row, "solved"),
                both(row, "wrong"),
                both(row, "missed", lambda names: names or "none"),
            ]
            for name, row in self.under("layers/solved").items()
        ]
        return table(["Set", "Problems", "Solved", "Wrong answers", "Not solved"], lines)

    def bratu(self):
        lines = [
            [size, figure(row.get("seconds")), figure(row.get("mb")), error(row.get("error"))]
            for size, row in self.under("layers/bratu").items()
        ]
        return table(["Unknowns", "Seconds", "Peak MB", "Error"], lines)

    def commands(self):
        lines = {
            "`import silva_networks`, after `import torch`": self("commands/import/package").get("seconds"),
            "the same, loading every public name": self("commands/import/every-name").get("seconds"),
            "`silva --help`": self("commands/help").get("seconds"),
        }
        for count, row in self.under("commands/table").items():
            lines[f"`silva train table`, {count} rows"] = row.get("seconds")
            lines[f"`silva predict`, {count} rows"] = row.get("predict_seconds")
        return table(["Command", "Seconds"], [[name, figure(value)] for name, value in lines.items()])

    def million(self):
        lines = []
        for family in sorted({key.split("/")[0] for key in self.under("extra/million")}):
            small, large = (self("extra/million", family, nodes) for nodes in ("100000", "1000000"))
            growth = figure(quotient(large, small, "seconds"), "×")
            lines.append([f"`{family}`", figure(large.get("gb")), figure(large.get("seconds")), growth])
        return table(["Family", "Peak GB", "Seconds", "Time over that at 100k nodes"], lines)

    def _extra(self, name, keys, **columns):
        lines = [
            [*key.split("/"), *(figure(row.get(field), "×" * field.endswith("ratio")) for field in columns)]
            for key, row in self.under(f"extra/{name}").items()
        ]
        return table([*keys, *columns.values()], lines)

    def recorder(self):
        lines = [[_label(size), f"{row['share']:.1%}"] for size, row in self.under("extra/recorder").items()]
        return table(["Batch × width", "Added to a step"], lines)

    def budget(self):
        return self._extra("budget", ["Solver"], mb_20="MB at 20 iterations", mb_500="MB at 500")

    def delta(self):
        columns = {"ratio": "Against the default solve", "equal_ratio": "Against an equally accurate one"}
        return self._extra("delta", ["Coupling", "Batch", "Threshold"], error="Output error", **columns)

    def checkpoints(self):
        return self._extra(
            "checkpoints", ["Family"], configurations="Configurations", gap="Outputs differ by"
        )

    def bars(self):
        def marked(interface):
            """A family's † rows are drawn only if it has no others."""
            return {
                family + "†" * (not accurate(rows)): ratios(accurate(rows) or rows)
                for family, rows in self.by_family(interface).items()
            }

        def singles(rows):
            return {
                _label(name) + "†" * (not row["accurate"]): [row["ratio"]]
                for name, row in rows
                if "ratio" in row
            }

        return {
            "Training step, against silva-networks": marked("train"),
            "Your own map, against the best in PyTorch": singles(
                (n, self.best_in_pytorch(n)) for n in self.maps
            ),
            "Your own map, against Optimistix": singles(
                (n, self("maps", n, "optimistix")) for n in self.maps
            ),
            "Single-purpose tools": singles(self.under("parts").items()),
        }


def _label(key):
    return re.sub(r"(?<=\d)x(?=\d)", " × ", key).replace("/", ", ").replace("-", " ")


def write_page():
    results = Results(store.read_rows(store.RESULTS))

    def section(match):
        return f"<!-- {match[1]} -->\n\n{getattr(results, match[1])()}\n\n<!-- end -->"

    page = re.sub(r"<!-- (\w+) -->\n.*?<!-- end -->", section, PAGE.read_text("utf-8"), flags=re.DOTALL)
    PAGE.write_text(page, "utf-8")
    if any((bars := results.bars()).values()):
        chart.draw(bars, PAGE.with_suffix(".svg"))


if __name__ == "__main__":
    write_page()
