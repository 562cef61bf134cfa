"""The kinds of plot in the group report. They are drawn and saved inside ``plot_style``."""

import textwrap
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import matplotlib.style
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from mssmplus_app.stats.metrics import by_threshold

INK, FAINT = "#1d2530", "#8b95a1"
CASE_COLOUR, CONTROL_COLOUR = "#c0392b", "#2b7bba"  # red means "as in disease", so no other colour here is red
COLOURS = ["#6a3d9a", "#009e73", "#e69f00", "#56b4e9", "#444444", "#cc79a7", "#a6a600", "#8c564b", "#003f5c", "#b0b0b0"]
WIDTH_INCHES, OPENING_INCHES = 10, 5
MANY_MARKS = 1000  # beyond which they are saved as pixels, to keep the page small
STYLE: Any = {
    "text.parse_math": False,  # a dollar sign in a vendor's name is text
    "svg.fonttype": "none",  # labels stay editable
    "svg.hashsalt": "mssmplus",  # the same results give the same file
    "savefig.dpi": 200,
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
    figure, (roc, precision, calibration) = _panels(3, 3.4 + 0.2 * -(-len(predictions) // 3))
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


def bars(values: pd.DataFrame, label: str) -> Figure:
    """A group of bars for each row, and a colour for each column."""
    figure, (axes,) = _panels(1, 3)
    width, places = 0.8 / values.shape[1], np.arange(len(values))
    for position, column in enumerate(values):
        drawn = axes.bar(places - 0.4 + (position + 0.5) * width, values[column], 0.92 * width)
        axes.bar_label(drawn, fmt="%.2f", fontsize=8, padding=2)
    axes.set_xticks(places, [_wrapped(name, 120 // len(values)) for name in values.index])
    axes.set(ylabel=label, ylim=(0, 1.1 * axes.get_ylim()[1]))
    _legend(figure, axes.containers, list(values))
    return figure


def histograms(
    values: pd.Series,
    groups: pd.Series,
    label: str,
    colours: Mapping[str, str],
    span: tuple[float, float] | None = None,
) -> Figure:
    figure, (axes,) = _panels(1, 2.8, OPENING_INCHES)
    edges, palette = np.histogram_bin_edges(values, 20, span), _palette(groups, colours)
    for group, own in values.groupby(groups):
        axes.stairs(np.histogram(own, edges)[0], edges, fill=True, alpha=0.55, color=palette[group])
    axes.set(xlabel=plain(label, 70), ylabel="People")
    axes.yaxis.set_major_locator(MaxNLocator(5, integer=True))
    _group_legend(figure, palette)
    return figure


def predicted_against_true(true: pd.Series, predicted: pd.Series, name: str) -> Figure:
    figure, (axes,) = _panels(1, 3.4, OPENING_INCHES)
    axes.plot(true, predicted, "o", markersize=4, alpha=0.5, markeredgewidth=0, rasterized=len(true) > MANY_MARKS)
    axes.axline((true.mean(),) * 2, slope=1, linestyle=":", color=FAINT)
    axes.set(xlabel=f"True {plain(name)}", ylabel=f"Predicted {plain(name, 36)}")
    return figure


def scatters(panels: Mapping[str, pd.DataFrame], x_label: str, colours: Mapping[str, str]) -> Figure:
    """In each panel ``y`` against ``x``, with a line for each ``group``. ``y_label`` is the same in all its rows."""
    figure, every = _panels(len(panels), 2.7, min(WIDTH_INCHES, OPENING_INCHES * len(panels)))
    palette = _palette(pd.concat(panels.values())["group"], colours)
    for axes, (title, table) in zip(every, panels.items(), strict=True):
        is_number = pd.api.types.is_numeric_dtype(table["x"])
        places, levels = (table["x"], []) if is_number else pd.factorize(table["x"], sort=True)
        dodge = 0.3 * (not is_number) * (table["x"].groupby(table["group"]).nunique().max() > 1)
        for position, (group, own) in enumerate(table.assign(x=places).groupby("group")):
            x = own["x"] + dodge * (position - (len(palette) - 1) / 2)
            jitter = np.random.default_rng(0).uniform(-0.1, 0.1, len(x)) * (not is_number)
            marks: dict[str, Any] = {
                "color": palette[group],
                "markeredgewidth": 0,
                "rasterized": len(table) > MANY_MARKS,
            }
            axes.plot(x + jitter, own["y"], "o", markersize=3.5, alpha=0.45, **marks)
            if not is_number:
                axes.plot(own["y"].groupby(x).mean(), "D-", color=palette[group], markeredgecolor=INK)
            elif x.nunique() > 1:
                axes.plot(*np.polynomial.Polynomial.fit(x, own["y"], 1).linspace(2), color=palette[group], linewidth=2)
        if not is_number:
            axes.set_xticks(range(len(levels)), [_wrapped(str(level), 14) for level in levels])
            axes.set_xlim(-0.5, len(levels) - 0.5)
        axes.set(title=_wrapped(title, 30), xlabel=plain(x_label, 32), ylabel=_wrapped(table["y_label"].iloc[0], 25))
    _group_legend(figure, palette)
    return figure


def trajectories(panels: Mapping[str, pd.DataFrame], colours: Mapping[str, str], *, with_trend: bool) -> Figure:
    """As ``scatters``, over ``years``: a thin line for each person, and perhaps a thick one for each group."""
    figure, every = _panels(len(panels), 2.9, min(WIDTH_INCHES, OPENING_INCHES * len(panels)))
    palette = _palette(pd.concat(panels.values())["group"], colours)
    for axes, (title, table) in zip(every, panels.items(), strict=True):
        for group, own in table.sort_values("years").groupby("group"):
            points, colour = own[["years", "y"]].to_numpy(float), palette[group]
            lines = [points[rows] for rows in own.groupby("participant_id").indices.values()]
            faintness = min(0.6, 3 / len(lines) ** 0.6)
            thin = LineCollection(lines, color=colour, linewidth=0.8, alpha=faintness)
            axes.add_collection(thin).set_rasterized(len(table) > MANY_MARKS)
            years, y = points.T
            if with_trend and years.any():
                axes.plot([0, years.max()], [0, years.max() * (years @ y) / (years @ years)], color=colour, linewidth=3)
        axes.autoscale_view()
        axes.set(title=_wrapped(title, 30), xlabel="Years", ylabel=_wrapped(table["y_label"].iloc[0], 25))
    _group_legend(figure, palette)
    return figure


def ranges(panels: Mapping[str, pd.DataFrame], groups: pd.Series, colours: Mapping[str, str]) -> Figure:
    """A row for each column of the panels' tables, with each group's median and quartiles."""
    names, palette = next(iter(panels.values())).columns, _palette(groups, colours)
    figure, every = _panels(len(panels), 1 + 0.19 * len(names))
    for axes, (title, table) in zip(every, panels.items(), strict=True):
        for position, (group, own) in enumerate(table.groupby(groups)):
            low, median, high = own.quantile([0.25, 0.5, 0.75]).to_numpy()
            rows = np.arange(len(names)) + 0.3 * (position - (len(palette) - 1) / 2)
            axes.hlines(rows, low, high, color=palette[group], linewidth=1)
            axes.plot(median, rows, "o", color=palette[group], markersize=3.5)
        axes.set(title=_wrapped(title, 48), ylim=(len(names) - 0.4, -0.6), yticks=[])
        axes.grid(axis="x", color="#eef1f4")
        axes.set_axisbelow(True)
    every[0].set_yticks(range(len(names)), [plain(name) for name in names])
    _group_legend(figure, palette)
    return figure


def losses(histories: Mapping[str, pd.DataFrame]) -> Figure:
    """A panel for each method, and a pair of lines for each fold."""
    figure, panels = _panels(len(histories), 2.4)
    for axes, (title, history) in zip(panels, histories.items(), strict=True):
        for _, fold in history.groupby("fold"):
            for column, colour in zip(("train_loss", "validation_loss"), COLOURS, strict=False):
                axes.plot(fold["epoch"], fold[column], ".-", color=colour, linewidth=1, markersize=2)
        axes.set(title=_wrapped(title, 30), xlabel="Epoch", ylabel="Loss")
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    _legend(figure, panels[0].lines[:2], ["Training", "Validation"])
    return figure


def _panels(
    count: int, row_inches: float, width: float = WIDTH_INCHES, sharey: bool = False
) -> tuple[Figure, list[Axes]]:
    columns = min(count, 4)
    rows = -(-count // columns)
    figure = Figure(figsize=(width, rows * row_inches))
    panels = list(figure.subplots(rows, columns, sharey=sharey, squeeze=False).flat)
    for spare in panels[count:]:
        spare.remove()
    return figure, panels[:count]


def _wrapped(text: str, width: int) -> str:
    return textwrap.fill(plain(text, 3 * width), max(width, 8))


def _palette(groups: pd.Series, colours: Mapping[str, str]) -> dict[Any, str]:
    return {name: colours.get(name, COLOURS[at % len(COLOURS)]) for at, name in enumerate(sorted(groups.unique()))}


def _group_legend(figure: Figure, palette: Mapping[str, str]) -> None:
    if len(palette) > 1:
        _legend(figure, [Line2D([], [], color=colour, linewidth=4) for colour in palette.values()], list(palette))


def _legend(figure: Figure, handles: Sequence[Any], names: Sequence[str]) -> None:
    """With as many columns as the longest name allows."""
    # The space keeps matplotlib from hiding a name that starts with an underscore.
    texts = [f" {_wrapped(name, 60)}" for name in names]
    longest = max(len(line) for text in texts for line in text.splitlines())
    columns = max(1, int(figure.get_figwidth() / (0.7 + 0.07 * longest)))
    figure.legend(handles, texts, loc="outside lower center", ncols=columns)
