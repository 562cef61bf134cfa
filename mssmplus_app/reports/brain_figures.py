"""Several brain maps on one sheet, with their titles and colour bars."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import matplotlib
import numpy as np
from matplotlib.colors import Colormap, ListedColormap
from PIL import Image, ImageDraw, ImageFont

from mssmplus_app.io.template import Template
from mssmplus_app.reports.brain import brain_views, colour_table
from mssmplus_app.reports.plots import INK, plain

WIDTH = 2400  # 20 cm at 300 dpi
LINE, GAP = 64, 40
BAR = 420, 22
HEAT = ListedColormap(matplotlib.colormaps["inferno"](np.linspace(0.3, 0.95, 256)))  # no end is near gray or black


@dataclass(frozen=True)
class Scale:
    label: str
    cmap: str | Colormap
    low: float
    high: float

    @classmethod
    def covering(cls, label: str, maps: Iterable[Mapping[str, np.ndarray]], *, signed: bool = False) -> "Scale":
        """One scale for several maps, from zero or around it."""
        high = max(float(np.nanmax(np.abs(side), initial=0)) for each in maps for side in each.values()) or 1
        return cls(label, "RdBu_r", -high, high) if signed else cls(label, HEAT, 0, high)


@dataclass(frozen=True)
class Panel:
    title: str
    values: Mapping[str, np.ndarray]
    scale: Scale | None = None  # without one, the values are labels


def draw_sheet(template: Template, panels: Sequence[Panel], columns: int = 1) -> Image.Image:
    """Panels fill rows. Each distinct scale gets a bar at the bottom."""
    step = WIDTH // columns
    views = brain_views(template, step - GAP * (columns > 1))
    scales = list({id(panel.scale): panel.scale for panel in panels if panel.scale}.values())
    row_height = LINE + views.size[1]
    bottom = -(-len(panels) // columns) * row_height
    sheet = Image.new("RGB", (WIDTH, bottom + 2 * LINE * bool(scales)), "white")
    pen = ImageDraw.Draw(sheet)
    for position, panel in enumerate(panels):
        left, top, scale = position % columns * step, position // columns * row_height, panel.scale
        brain = (
            views.draw(panel.values, scale.cmap, scale.low, scale.high) if scale else views.draw_labels(panel.values)
        )
        sheet.paste(brain, (left, top + LINE))
        pen.text((left + 8, top + LINE - 10), plain(panel.title, step // 18), INK, _font(), "ls")
    for position, scale in enumerate(scales):
        _draw_bar(sheet, scale, round((position + 0.5) * WIDTH / len(scales)), bottom + LINE)
    return sheet


def _draw_bar(sheet: Image.Image, scale: Scale, x: int, y: int) -> None:
    pen, half = ImageDraw.Draw(sheet), BAR[0] // 2
    sheet.paste(Image.fromarray(colour_table(scale.cmap)[None]).resize(BAR), (x - half, y))
    pen.text((x, y - 12), plain(scale.label), INK, _font(), "ms")
    pen.text((x - half - 12, y + BAR[1] // 2), f"{scale.low:.2g}", INK, _font(), "rm")
    pen.text((x + half + 12, y + BAR[1] // 2), f"{scale.high:.2g}", INK, _font(), "lm")


@cache
def _font() -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSans.ttf"), 30)
