"""The kinds of plot in the group report. They are drawn and saved inside ``plot_style``."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import matplotlib.style
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from mssmplus_app.stats.metrics import by_threshold

INK, FAINT = "#1d2530", "#8b95a1"
COLOURS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#6a3d9a", "#8c564b", "#a6a600", "#444444"]
WIDTH_INCHES = 10
STYLE: Any = {
    "text.parse_math": False,  # a dollar sign in a vendor's name is text
    "svg.fonttype": "none",  # labels stay editable
    "svg.hashsalt": "mssmplus",  # the same results give the same file
    "font.size": 9,
    "font.sans-serif": ["DejaVu Sans", "Verdana", "Arial"],
    "axes.titlesize": 10,
    "axes.titlelocation": "left",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": FAINT,
    "axes.prop_cycle": f"cycler(color={COLOURS})",
    "legend.frameon": False,
    "figure.constrained_layout.use": True,
}


@contextmanager
def plot_style() -> Iterator[None]:
    with matplotlib.style.context(["default", STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the viewer's fonts draw the text
        yield


def plain(text: str, limit: int = 44) -> str:
    """A user's text as one short line that XML can hold."""
    text = "".join(letter if letter.isprintable() else " " for letter in text)
    return text if len(text) <= limit else text[: limit - 1] + "…"


def curves(predictions: Mapping[str, pd.DataFrame]) -> Figure:
    """ROC, precision-recall and calibration curves from each method's ``label`` and ``probability``."""
    figure, (roc, precision, calibration) = _panels(3, 3.5 + 0.2 * -(-len(predictions) // 4))
    for rows in predictions.values():
        labels, probabilities = rows[["label", "probability"]].to_numpy(float).T
        (cases,), (controls,) = by_threshold(labels, probabilities, np.ones((1, len(rows))))
        roc.plot(np.r_[0, controls / controls[-1]], np.r_[0, cases / cases[-1]])
        shares = cases / (cases + controls)
        precision.step(np.r_[0, cases / cases[-1]], np.r_[shares[0], shares])
        parts = (rows["probability"].rank() - 1) * np.clip(len(rows) // 20, 3, 10) // len(rows)
        calibration.plot(*rows.groupby(parts)[["probability", "label"]].mean().to_numpy().T, "o-", markersize=4)
    _legend(figure, roc.lines, list(predictions))
    for axes, chance, title, x, y in (
        (roc, (0, 1), "ROC", "1 - specificity", "Sensitivity"),
        (precision, (shares[-1],) * 2, "Precision and recall", "Recall", "Precision"),
        (calibration, (0, 1), "Calibration", "Predicted probability", "Observed share of cases"),
    ):
        axes.plot((0, 1), chance, ":", color=FAINT, zorder=0)
        axes.set(title=title, xlabel=x, ylabel=y, xlim=(-0.02, 1.02), ylim=(-0.02, 1.02))
    return figure


def forest(table: pd.DataFrame, names: Sequence[str], scores: Mapping[str, str], reference: Sequence[float]) -> Figure:
    """A row for each of the table's, and a panel for each score, with its interval and a dotted reference."""
    figure, panels = _panels(len(scores), 0.8 + 0.24 * len(table), sharey=True)
    rows = np.arange(len(table))
    for axes, (score, title), line in zip(panels, scores.items(), reference, strict=True):
        axes.axvline(line, linestyle=":", color=FAINT)
        axes.hlines(rows, table[f"{score}_low"], table[f"{score}_high"], color=COLOURS[0])
        axes.plot(table[score], rows, "o", markersize=5)
        axes.set(title=title, ylim=(len(table) - 0.4, -0.6))
        axes.xaxis.set_major_locator(MaxNLocator(5))
        axes.grid(axis="y", color="#eef1f4")
        axes.set_axisbelow(True)
    panels[0].set_yticks(rows, [plain(name, 60) for name in names])
    return figure


def bars(values: pd.DataFrame, label: str, spreads: pd.DataFrame | None = None) -> Figure:
    """A group of bars for each row, and a colour for each column."""
    figure, (axes,) = _panels(1, 3)
    width, places = 0.8 / values.shape[1], np.arange(len(values))
    for position, column in enumerate(values):
        errors = None if spreads is None else spreads[column]
        drawn = axes.bar(places - 0.4 + (position + 0.5) * width, values[column], 0.92 * width, yerr=errors, ecolor=INK)
        axes.bar_label(drawn, fmt="%.2f" if values.max(axis=None) <= 1 else "%.1f", fontsize=8, padding=2)
    axes.set_xticks(places, [plain(name, 130 // len(values)) for name in values.index])
    axes.set(ylabel=label, ylim=(0, 1.1 * axes.get_ylim()[1]))
    _legend(figure, [each for each in axes.containers if hasattr(each, "patches")], list(values))
    return figure


def histograms(values: pd.Series, groups: pd.Series, label: str, span: tuple[float, float] | None = None) -> Figure:
    figure, (axes,) = _panels(1, 2.4)
    edges, by_group = np.histogram_bin_edges(values, 20, span), dict(list(values.groupby(groups)))
    drawn = [axes.stairs(np.histogram(own, edges)[0], edges, fill=True, alpha=0.5) for own in by_group.values()]
    axes.set(xlabel=label, ylabel="People")
    axes.yaxis.set_major_locator(MaxNLocator(5, integer=True))
    _legend(figure, drawn, list(by_group))
    return figure


def boxes(panels: Mapping[str, Mapping[str, pd.Series]], label: str) -> Figure:
    figure, every = _panels(len(panels), 3)
    for axes, (title, groups) in zip(every, panels.items(), strict=True):
        drawn = axes.boxplot(
            list(groups.values()),
            tick_labels=[plain(name, 14) for name in groups],
            widths=0.6,
            patch_artist=True,
            medianprops={"color": INK},
            flierprops={"markersize": 3},
        )
        for position, box in enumerate(drawn["boxes"]):
            box.set(facecolor=COLOURS[position % len(COLOURS)], alpha=0.6)
        axes.set_title(title, fontsize=9)
    every[0].set_ylabel(label)
    return figure


def losses(histories: Mapping[str, pd.DataFrame]) -> Figure:
    """A panel for each method, and a pair of lines for each fold."""
    figure, panels = _panels(len(histories), 2.4)
    for axes, (title, history) in zip(panels, histories.items(), strict=True):
        for _, fold in history.groupby("fold"):
            for column, colour in zip(("train_loss", "validation_loss"), COLOURS, strict=False):
                axes.plot(fold["epoch"], fold[column], ".-", color=colour, linewidth=1, markersize=2)
        axes.set(title=plain(title, 32), xlabel="Epoch", ylabel="Loss")
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    _legend(figure, panels[0].lines[:2], ["Training", "Validation"])
    return figure


def _panels(count: int, row_inches: float, sharey: bool = False) -> tuple[Figure, list[Axes]]:
    columns = min(count, 4)
    rows = -(-count // columns)
    figure = Figure(figsize=(WIDTH_INCHES, rows * row_inches))
    panels = list(figure.subplots(rows, columns, sharey=sharey, squeeze=False).flat)
    for spare in panels[count:]:
        spare.remove()
    return figure, panels[:count]


def _legend(figure: Figure, handles: Sequence[Any], names: Sequence[str]) -> None:
    # The space keeps matplotlib from hiding a name that starts with an underscore.
    figure.legend(handles, [f" {plain(name, 36)}" for name in names], loc="outside lower center", ncols=4)
