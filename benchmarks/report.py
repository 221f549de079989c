"""Write the results into the benchmark page, between its markers, and draw its chart."""

import re
from collections import defaultdict
from pathlib import Path
from statistics import geometric_mean, median

import chart
import store
from families import MODES, SIZES, WEIGHTS

PAGE = Path(__file__).resolve().parents[1] / "docs" / "benchmarks.md"
_PYTORCH = ("silva-networks", "torchdeq")
_COMPILED = {
    "compiled/pytorch": "the best in PyTorch",
    "compiled/compiled-map": "the best in PyTorch on a compiled map",
    "compiled/optimistix": "Optimistix",
}


def figure(value, unit=""):
    return "–" if value is None else f"{float(f'{value:.3g}'):g}{unit}"


def error(value):
    return "not finite" if value is None else f"{value:.0e}"


def ratio(*rows):
    """The geometric mean of the rows' ratios."""
    if any("failure" in row for row in rows):
        return "failed"
    found = ratios(rows)
    is_marked = any(row.get("accurate") is False for row in rows)
    return figure(geometric_mean(found) if found else None, "×") + "†" * is_marked


def both(row, field, show=figure):
    """Ours, then the peer's."""
    return " / ".join(show(row[name]) if name in row else "–" for name in (field, f"peer_{field}"))


def ratios(rows):
    return [row["ratio"] for row in rows if "ratio" in row]


def nominal(row):
    return row.get("nominal_ratio", row["ratio"])


def span(values, unit=""):
    """From the least to the greatest of those that were measured."""
    values = [value for value in values if value is not None] or [None]
    return " to ".join(dict.fromkeys((figure(min(values)), figure(max(values))))) + unit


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
    rows = [row for group in groups for row in group]
    figures = (
        geometric_mean(means),
        median(means),
        geometric_mean(geometric_mean(map(nominal, group)) for group in groups),
    )
    errors = (
        median(row["error"] for row in rows),
        median(row["peer_error"] for row in rows),
        median(row.get("nominal_error", row["peer_error"]) for row in rows),
    )
    mean, *others = (figure(value, "×") for value in figures)
    return [label, len(means), f"**{mean}**", *others, " / ".join(map(error, errors))]


class Results:
    """Each method that the page has a marker for gives that section."""

    def __init__(self, rows):
        self.rows = rows
        self.families = sorted({key.split("/")[0] for key in rows if "/train/" in key})
        self.maps = list(dict.fromkeys("/".join(key.split("/")[:2]) for key in self.under("maps")))

    def __call__(self, *words):
        return self.rows.get("/".join(words), {})

    def under(self, prefix):
        """Rows by the rest of their keys, with numbers in their natural order."""
        found = {k.removeprefix(f"{prefix}/"): v for k, v in self.rows.items() if k.startswith(f"{prefix}/")}
        return dict(
            sorted(found.items(), key=lambda pair: re.sub(r"(?<![.\d])\d+", lambda n: n[0].zfill(9), pair[0]))
        )

    def by_family(self, *interfaces):
        """Each family's rows."""
        return {
            family: [row for interface in interfaces for row in self.under(f"{family}/{interface}").values()]
            for family in self.families
        }

    def by_map(self, words):
        return {_label(name): [self("maps", name, words)] for name in self.maps}

    def best_in_pytorch(self, name):
        """The row of the better peer, with the nominal fields of the one that is better there."""
        rows = accurate(self("maps", name, peer) for peer in _PYTORCH)
        loosest = min(rows, key=nominal, default={})
        best = min(rows, key=lambda row: row["ratio"], default={})
        return best | {field: value for field, value in loosest.items() if field.startswith("nominal")}

    def topics(self):
        """The headline's topics: for each, its rows by subject."""
        renewed = {family: rows for family, rows in self.by_family("new-graph").items() if rows}
        return {
            "Families, training step": self.by_family("train"),
            "Graph families, training on a fixed graph": {
                family: [self(family, "train", size, "trained") for size in SIZES] for family in renewed
            },
            "Graph families, training on a new graph each step": renewed,
            "Families, inference": self.by_family("infer"),
            "Your own map, against the best in PyTorch": {
                _label(name): [self.best_in_pytorch(name)] for name in self.maps
            },
            "Your own map, against TorchDEQ": self.by_map("torchdeq"),
            "Your own map, against Optimistix": self.by_map("optimistix"),
            **{
                f"Your own map compiled, against {peer}": self.by_map(words)
                for words, peer in _COMPILED.items()
            },
            "Time to accuracy, against TorchDEQ": {
                name: [row] for name, row in self.under("training").items()
            },
        }

    def with_compiling(self):
        """Topics that compare every family's usual step without and with `compile=True`."""
        eager = {family: [self(family, "train/usual/trained")] for family in self.families}
        compiled = {family: rows for family, rows in self.by_family("compiled").items() if rows}
        topics = {"Families, training at the usual size": eager, "The same, compiled": eager | compiled}
        return topics if compiled else {}

    def headline(self):
        lines = []
        for label, subjects in (self.topics() | self.with_compiling()).items():
            if groups := list(filter(None, map(accurate, subjects.values()))):
                lines.append(summary(label, groups))
        if found := ratios(self.under("training").values()):
            mean, middle = (figure(statistic(found), "×") for statistic in (geometric_mean, median))
            lines.append(["Time to accuracy, against TorchDEQ", len(found), f"**{mean}**", middle, "–", "–"])
        header = ["", "Count", "Geometric mean", "Median", "Mean at equal tolerance", "Median errors"]
        text = table(header, lines)
        failed = [f"`{key}` ({row['failure']})" for key, row in self.rows.items() if "failure" in row]
        return text + f"\n\nThese rows failed, and are in no mean: {', '.join(failed)}." * bool(failed)

    def losses(self):
        topics = self.topics() | {
            "Families, compiled training step": self.by_family("compiled"),
            "Approximate and unrolled gradients": self.by_family(*MODES),
            "Second derivatives": self.by_family("second"),
            "Single-purpose tools": _grouped(self.under("parts"), 0),
            "Roots, programs and transport": _grouped(self.duels(), -1),
        }
        lines = []
        for label, subjects in topics.items():
            rows = [row for group in subjects.values() for row in group if "ratio" in row]
            lost = {name: [r for r in ratios(group) if r < 1] for name, group in subjects.items()}
            counts = sum(map(len, lost.values())), sum(nominal(row) < 1 for row in rows)
            names = "; ".join(f"{name}: {span(values, '×')}" for name, values in lost.items() if values)
            if any(counts):
                lines.append([label, "{} ({}) of {}".format(*counts, len(rows)), names or "–"])
        return table(["", "Rows lost", "Where"], lines)

    def hardware(self):
        return "; ".join(sorted({row["machine"] for row in self.rows.values() if "machine" in row})) + "."

    def time_to_accuracy(self):
        percent = "{:.1%}".format
        lines = [
            [
                name + " (held out)" * row["held_out"],
                f"{row['target']:.0%}",
                f"**{ratio(row)}**",
                both(row, "seconds"),
                both(row, "score", percent),
                both(row, "converged", percent),
                f"{percent(row['solved'])} ({percent(row['least_solved'])})",
                row["setting"],
            ]
            for name, row in self.under("training").items()
            if "setting" in row
        ]
        header = ["Task", "Target", "Ratio", "Seconds", "Final score", "Converged"]
        return table([*header, "Solved by `eval()` (worst seed)", "TorchDEQ's setting"], lines)

    def family_steps(self):
        lines = []
        for family in self.families:
            usual = self(family, "train/usual/trained")
            compiled = self(family, "compiled/usual/trained")
            training = (ratio(*(self(family, "train", size, w) for w in WEIGHTS)) for size in SIZES)
            inference = (ratio(self(family, "infer", size, "trained")) for size in ("one", "usual", "large"))
            lines.append(
                [
                    f"`{family}`",
                    usual.get("size", "–"),
                    figure(usual.get("ms")),
                    figure(usual.get("mb")),
                    ", ".join(training),
                    ratio(self(family, "new-graph/usual/trained")),
                    _with_compile_time(compiled),
                    ", ".join(inference),
                    ratio(*self.by_family(*MODES)[family]),
                    ratio(self(family, "second/usual/trained")),
                ]
            )
        header = ["Family", "Usual size", "ms", "MB", "Training", "New graph", "Compiled", "Inference"]
        return table([*header, "Other gradients", "Second order"], lines)

    def scaling(self):
        def growth(field):
            pairs = [
                [self(f, "train", size, w) for size in SIZES[1:]] for f in self.families for w in WEIGHTS
            ]
            found = [
                large[field] / usual[field] for usual, large in pairs if field in usual and field in large
            ]
            return f"{figure(median(found), '×')} (at most {figure(max(found), '×')})" if found else "–"

        time, memory = map(growth, ("ms", "mb"))
        return f"At ten times the usual size, our median step takes {time} the time and {memory} the memory."

    def own_maps(self):
        lines = []
        for name in self.maps:
            best = self.best_in_pytorch(name)
            against = (ratio(self("maps", name, peer)) for peer in (*_PYTORCH, "optimistix"))
            first, *others = (self("maps", name, words) for words in _COMPILED)
            compiled = _with_compile_time(first), *map(ratio, others)
            lines.append([_label(name), figure(best.get("ms")), *against, *compiled])
        header = ["Map", "ms", "`silva-networks`", "TorchDEQ", "Optimistix"]
        return table([*header, "Compiled: best in PyTorch", "on a compiled map", "Optimistix"], lines)

    def parts(self):
        groups = defaultdict(list)
        for key, row in self.under("parts").items():
            peer, _, size = key.rpartition("/")
            groups[peer].append(f"{_label(size)}: **{ratio(row)}**")
        return table(["Peer", "Size and ratio"], [[_label(k), "; ".join(v)] for k, v in groups.items()])

    def duels(self):
        return {key: row for key, row in self.under("layers").items() if key.count("/") == 2}

    def layers(self):
        groups = defaultdict(dict)
        for key, row in self.duels().items():
            problem, _, peer = key.rpartition("/")
            groups[problem][peer] = row
        lines = [
            [
                _label(problem),
                figure(median(row.get("ms", 0) for row in rows.values())),
                error(next(iter(rows.values())).get("error")),
                "; ".join(f"{peer}: **{ratio(row)}**" for peer, row in rows.items()),
            ]
            for problem, rows in groups.items()
        ]
        return table(["Problem", "ms", "Error", "Peer and ratio"], lines)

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

    def million(self):
        lines = []
        for family in sorted({key.split("/")[0] for key in self.under("extra/million")}):
            small, large = (self("extra/million", family, nodes) for nodes in ("100000", "1000000"))
            growth = (
                large["seconds"] / small["seconds"] if "seconds" in small and "seconds" in large else None
            )
            lines.append(
                [f"`{family}`", figure(large.get("gb")), figure(large.get("seconds")), figure(growth, "×")]
            )
        return table(["Family", "Peak GB", "Seconds", "Time over that at 100,000 nodes"], lines)

    def extras(self):
        def over(prefix, field, unit="", times=1):
            return span((times * row[field] for row in self.under(prefix).values() if field in row), unit)

        def bratu(row):
            return f"{figure(row.get('seconds'))} s and {figure(row.get('mb'))} MB"

        lines = {
            "`import silva_networks` after `torch`, and with every public name": over(
                "commands/import", "seconds", " s"
            ),
            "`silva --help`": figure(self("commands/help").get("seconds"), " s"),
            "`silva train table` on 600 to 6,000 rows": over("commands/table", "seconds", " s"),
            "`silva predict` on them": over("commands/table", "predict_seconds", " s"),
            **{
                f"`solve_root` and its gradient on Bratu's equation, {int(size):,} unknowns": bratu(row)
                for size, row in self.under("layers/bratu").items()
            },
            "What a [`SolveRecorder`](failures.md) adds to a step": over("extra/recorder", "share", "%", 100),
            "Memory of a 4 MB state's step in 20 iterations, by solver": over("extra/budget", "mb_20", " MB"),
            "The same in 500 iterations": over("extra/budget", "mb_500", " MB"),
            "Delta inference at width 2048, against our uncached solve": over("extra/delta", "ratio", "×"),
            "The same against an equally accurate one": over("extra/delta", "equal_ratio", "×"),
            "Checkpoints of `silva-networks` in our models: outputs differ by": over(
                "extra/checkpoints", "gap"
            ),
        }
        return table(["", "Measured"], list(lines.items()))

    def bars(self):
        shown = (
            "Families, training step",
            "Families, inference",
            "Your own map, against the best in PyTorch",
            "Your own map compiled, against the best in PyTorch",
        )
        topics = self.topics()
        return {
            title: {name: ratios(accurate(rows)) for name, rows in topics[title].items() if accurate(rows)}
            for title in shown
        }


def _with_compile_time(row):
    return ratio(row) + (f" ({row['compile_seconds']:.0f} s)" if "compile_seconds" in row else "")


def _grouped(rows, position):
    """The rows by one word of their keys."""
    groups = defaultdict(list)
    for key, row in rows.items():
        groups[key.split("/")[position]].append(row)
    return groups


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
