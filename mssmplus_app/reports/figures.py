"""Brain figures: one map in matplotlib axes, or several on a sheet with their titles and colour bars."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Colormap, ListedColormap, Normalize
from numpy.typing import ArrayLike
from PIL import Image, ImageDraw, ImageFont

from mssmplus_app.io.surface_maps import SURFACES
from mssmplus_app.io.template import Template
from mssmplus_app.reports.brain import DIRECTIONS, brain_views, colour_table
from mssmplus_app.reports.plots import FAINT, INK, plain

WIDTH = 2400  # 20 cm at 300 dpi
VIEW_WIDTH = 600
LINE, GAP = 64, 40
BAR = 360, 22
STRENGTH = ListedColormap(matplotlib.colormaps["viridis"](np.linspace(0.45, 1, 256)))  # neither red, blue nor gray
HEMIS = {"both": "LR", "left": "L", "right": "R", "L": "L", "R": "R"}


def plot_map(
    values: ArrayLike | Mapping[str, ArrayLike],
    template: Any,
    *,
    surface: str = "pial",
    hemi: str = "both",
    view: str | Sequence[str] = ("lateral", "medial"),
    threshold: float | None = None,
    cmap: str | Colormap | None = None,
    vmin: float | None = None,
    vmax: float | None = None,
    colorbar: bool = True,
    title: str | None = None,
    axes: Axes | None = None,
) -> Axes:
    """Draw a map on the template's surface.

    Parameters
    ----------
    values : array of shape (n_vertices,), or dict
        A value for each vertex of both whole meshes, left and then right, like a row of ``Cohort.get_map``. The
        vertices of the cortex alone, or a dict with the keys ``"L"`` and ``"R"``, will do too. NaN is drawn gray.
    template : Cohort or Template
        The template, or a cohort or result that has one as its ``template``.
    surface : {"pial", "inflated", "white"}
    hemi : {"both", "left", "right"}
    view : str or sequence of str
        From "lateral", "medial", "dorsal", "ventral", "anterior" and "posterior". The views are drawn in a row.
    threshold : float, optional
        Values that are no further than this from zero are drawn gray. Use 0 for a map that is 0 outside its clusters.
    cmap : str or Colormap, optional
        The default is "RdBu_r" for a map with negative values, and "viridis" otherwise.
    vmin, vmax : float, optional
        The ends of the colour scale. By default it covers the values, and is centred on zero if any is negative.
    colorbar : bool
    title : str, optional
    axes : matplotlib.axes.Axes, optional
        Where to draw. The default is a new figure of ``pyplot``.

    Returns
    -------
    matplotlib.axes.Axes

    Examples
    --------
    >>> mean_thickness = cohort.get_map("thickness").mean(axis=0)
    >>> axes = plot_map(mean_thickness, cohort, surface="inflated", hemi="left", title="Thickness, mm")
    >>> axes.get_title()
    'Thickness, mm'
    """
    template = getattr(template, "template", template)
    if not isinstance(template, Template):
        raise TypeError(f"template must be a Cohort or a Template, not {type(template).__name__}.")
    if threshold is not None and not threshold >= 0:
        raise ValueError(f"threshold must be 0 or more, not {threshold!r}.")
    views, cortex = _views(hemi, view), _cortex_values(values, template)
    shown = np.where(np.isfinite(cortex) & (np.abs(cortex) > (-1 if threshold is None else threshold)), cortex, np.nan)
    scale = _scale(shown[~np.isnan(shown)], cmap, vmin, vmax)
    brain = brain_views(template, VIEW_WIDTH * len(views), views, _choose("surface", surface, SURFACES))
    picture = brain.draw(template.to_meshes(shown), scale.cmap, scale.low, scale.high)
    if axes is None:
        from matplotlib import pyplot

        axes = pyplot.subplots(figsize=(2.4 * len(views) + 0.8, 2.4), layout="constrained")[1]
    axes.imshow(np.dstack([np.asarray(picture), brain.covered * np.uint8(255)]))
    for place, (side, _) in enumerate(views):
        axes.text(place * VIEW_WIDTH, 0, side, color=FAINT, verticalalignment="top")
    axes.set_axis_off()
    axes.set_title(title or axes.get_title())
    if colorbar:
        colours = ScalarMappable(Normalize(scale.low, scale.high), scale.cmap)
        axes.figure.colorbar(colours, cax=axes.inset_axes((1.02, 0.15, 0.05 / len(views), 0.7)))
    return axes


def _choose(name: str, value: Any, choices: Iterable[str]) -> str:
    if value not in tuple(choices):
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")
    return value


def _views(hemi: str, view: str | Sequence[str]) -> tuple[tuple[str, str], ...]:
    """With both hemispheres, the right one's views mirror the left one's."""
    listed = view if isinstance(view, list | tuple) and view else [view]
    names, sides = [_choose("view", each, DIRECTIONS) for each in listed], HEMIS[_choose("hemi", hemi, HEMIS)]
    return tuple((side, name) for side, order in zip(sides, (1, -1), strict=False) for name in names[::order])


def _cortex_values(values: Any, template: Template) -> np.ndarray:
    if isinstance(values, Mapping):
        if set(values) != {"L", "R"}:
            raise ValueError(f"A dict of values needs the keys 'L' and 'R', not {list(values)}.")
        values = np.stack([values["L"], values["R"]]).ravel()
    values, whole = np.asarray(values, float), sum(side.n_vertices for side in template)
    if values.shape not in ((whole,), (template.n_cortex,)):
        raise ValueError(
            f"values has the shape {values.shape}, but {template.space} has {whole:,} vertices, of which "
            f"{template.n_cortex:,} are cortex. Give one map with either number of values, left and then right."
        )
    return template.to_cortex(np.split(values, 2)) if len(values) == whole else values


def _scale(values: np.ndarray, cmap: str | Colormap | None, vmin: float | None, vmax: float | None) -> "Scale":
    is_signed = (values < 0).any()
    high = (np.abs(values).max(initial=0) or 1) if vmax is None else vmax
    least = values.min(initial=high)
    low = vmin if vmin is not None else -high if is_signed else least if least < high else 0
    if not low < high:
        raise ValueError(f"vmin must be below vmax, but they are {low:g} and {high:g}.")
    return Scale("", matplotlib.colormaps.get_cmap(cmap or ("RdBu_r" if is_signed else "viridis")), low, high)


@dataclass(frozen=True)
class Scale:
    """``ends`` say in words what low and high values mean."""

    label: str
    cmap: str | Colormap
    low: float
    high: float
    ends: tuple[str, str] = ("", "")

    @classmethod
    def covering(
        cls,
        label: str,
        maps: Iterable[Mapping[str, np.ndarray]],
        cmap: str | Colormap,
        ends: tuple[str, str] = ("", ""),
    ) -> "Scale":
        """One scale for several maps: around zero if its ends have names, and otherwise from zero."""
        high = max((float(np.nanmax(np.abs(side), initial=0)) for each in maps for side in each.values()), default=0)
        return cls(label, cmap, -(high or 1) if any(ends) else 0, high or 1, ends)

    @property
    def end_texts(self) -> tuple[str, str]:
        return f"{self.ends[0]}  {self.low:.2g}".strip(), f"{self.high:.2g}  {self.ends[1]}".strip()


@dataclass(frozen=True)
class Panel:
    title: str
    values: Mapping[str, np.ndarray]
    scale: Scale | None = None  # without one, the values are labels


def draw_sheet(template: Template, panels: Sequence[Panel], columns: int = 1) -> Image.Image:
    """Panels fill rows. A scale's bar stands below the last row that uses it."""
    step = WIDTH // columns
    views = brain_views(template, step - GAP * (columns > 1))
    rows = [panels[start : start + columns] for start in range(0, len(panels), columns)]
    last_rows = {id(each.scale): (number, each.scale) for number, row in enumerate(rows) for each in row if each.scale}
    bars = [[scale for last, scale in last_rows.values() if last == number] for number in range(len(rows))]
    tops = np.cumsum([0, *(LINE + views.size[1] + 2 * LINE * bool(scales) for scales in bars)]).tolist()
    sheet = Image.new("RGB", (WIDTH, tops[-1]), "white")
    for row, scales, top in zip(rows, bars, tops, strict=False):
        for column, panel in enumerate(row):
            values, scale = panel.values, panel.scale
            brain = views.draw(values, scale.cmap, scale.low, scale.high) if scale else views.draw_labels(values)
            sheet.paste(brain, (column * step, top + LINE))
            _write(sheet, (column * step + 8, top + LINE - 10), plain(panel.title, step // 17), "ls")
            for side, x, anchor in (("L", 8, "lt"), ("R", views.size[0] - 8, "rt")):
                _write(sheet, (column * step + x, top + LINE + 8), side, anchor, FAINT)
        for column, scale in enumerate(scales):
            _draw_bar(sheet, scale, round((column + 0.5) * WIDTH / len(scales)), top + views.size[1] + 2 * LINE)
    return sheet


def draw_square(template: Template, panel: Panel) -> Image.Image:
    """One map in half a sheet's width: the outer sides above the inner ones."""
    assert panel.scale
    row = brain_views(template, WIDTH).draw(panel.values, panel.scale.cmap, panel.scale.low, panel.scale.high)
    sheet = Image.new("RGB", (WIDTH // 2, 2 * row.height + 2 * LINE - 20), "white")
    for view, (column, line) in enumerate(((0, 0), (0, 1), (1, 1), (1, 0))):
        part = row.crop((view * VIEW_WIDTH, 0, (view + 1) * VIEW_WIDTH, row.height))
        sheet.paste(part, (column * VIEW_WIDTH, line * row.height))
    _write(sheet, (8, 8), "L", "lt", FAINT)
    _write(sheet, (sheet.width - 8, 8), "R", "rt", FAINT)
    _draw_bar(sheet, panel.scale, sheet.width // 2, 2 * row.height + LINE)
    return sheet


def _draw_bar(sheet: Image.Image, scale: Scale, x: int, y: int) -> None:
    half, (low, high) = BAR[0] // 2, scale.end_texts
    sheet.paste(Image.fromarray(colour_table(scale.cmap)[None]).resize(BAR), (x - half, y))
    _write(sheet, (x, y - 12), plain(scale.label, 64), "ms")
    _write(sheet, (x - half - 12, y + BAR[1] // 2), plain(low), "rm")
    _write(sheet, (x + half + 12, y + BAR[1] // 2), plain(high), "lm")


def _write(sheet: Image.Image, place: tuple[int, int], text: str, anchor: str, colour: str = INK) -> None:
    ImageDraw.Draw(sheet).text(place, text, colour, _font(), anchor)


@cache
def _font() -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSans.ttf"), 30)
