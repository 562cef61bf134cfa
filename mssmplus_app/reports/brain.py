"""Pictures of maps on the template's surface. The surface is drawn once; a map is then an array lookup."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import TYPE_CHECKING

import numba
import numpy as np
from PIL import Image, ImageColor

from mssmplus_app.features import Family
from mssmplus_app.io.template import Template
from mssmplus_app.surface.sampling import vertex_normals

if TYPE_CHECKING:
    from matplotlib.colors import Colormap

# Where the eye is, and what points up, for the left hemisphere. The right one is seen from the mirrored place.
DIRECTIONS = {
    "lateral": ((-1, 0, 0), (0, 0, 1)),
    "medial": ((1, 0, 0), (0, 0, 1)),
    "dorsal": ((0, 0, 1), (0, 1, 0)),
    "ventral": ((0, 0, -1), (0, 1, 0)),
    "anterior": ((0, 1, 0), (0, 0, 1)),
    "posterior": ((0, -1, 0), (0, 0, 1)),
}
FOUR_VIEWS = (("L", "lateral"), ("L", "medial"), ("R", "medial"), ("R", "lateral"))
GRAY = (205, 205, 205)
MARGIN = 0.03
# Importing matplotlib for its colours alone would add a fifth to the time of one scan.
PALETTES = {
    "RdBu": "67001f b2182b d6604d f4a582 fddbc7 f7f7f7 d1e5f0 92c5de 4393c3 2166ac 053061",
    "PRGn": "40004b 762a83 9970ab c2a5cf e7d4e8 f7f7f7 d9f0d3 a6dba0 5aae61 1b7837 00441b",
    "viridis": "440154 472d7b 3b528b 2c728e 21918c 28ae80 5ec962 addc30 fde725",
}


class BrainViews:
    """Views of hemispheres in a row ``width`` pixels wide, on white.

    Maps are given by hemisphere (``"L"``, ``"R"``) at full mesh length, as ``Template.to_meshes`` makes them.
    """

    def __init__(
        self,
        template: Template,
        width: int = 1400,
        views: Sequence[tuple[str, str]] = FOUR_VIEWS,
        surface: str = "pial",
    ) -> None:
        meshes = {side.hemi: getattr(side, surface) for side in template}
        normals = {hemi: vertex_normals(mesh) for hemi, mesh in meshes.items()}
        frames = [_frame(*view) for view in views]
        seen = [frame @ meshes[hemi].coordinates.T for frame, (hemi, _) in zip(frames, views, strict=True)]
        lows, highs = np.array([each.min(axis=1) for each in seen]), np.array([each.max(axis=1) for each in seen])
        extent_mm, step = (highs - lows).max(axis=0), width / len(views)
        scale = step * (1 - 2 * MARGIN) / extent_mm[0]
        self.size = width, round(extent_mm[1] * scale * (1 + 2 * MARGIN))
        corners = np.full((self.size[1], width, 3), -1, np.int32)
        weights, facing = np.zeros(corners.shape, np.float32), np.zeros(corners.shape[:2], np.float32)
        for place, (hemi, _) in enumerate(views):
            centre = np.array([(place + 0.5) * step, self.size[1] / 2, 0])
            screen = scale * seen[place].T + (centre - scale * (lows[place] + highs[place]) / 2)
            towards_light = normals[hemi] @ (np.array([0, -0.34, 0.94]) @ frames[place])
            first = meshes["L"].n_vertices * (hemi == "R")
            _rasterise(screen, meshes[hemi].faces, first, towards_light, corners, weights, facing)
        self.covered = corners[..., 0] >= 0
        self._pixels = np.flatnonzero(self.covered)
        self._corners, self._weights = corners.reshape(-1, 3)[self._pixels], weights.reshape(-1, 3)[self._pixels]
        self._nearest = np.take_along_axis(self._corners, self._weights.argmax(axis=1)[:, None], axis=1).ravel()
        self._shade = (0.42 + 0.58 * facing.ravel()[self._pixels].clip(0, 1)).astype(np.float32)
        self._cortex = np.concatenate([side.cortex for side in template])

    def draw(self, values: Mapping[str, np.ndarray], cmap: "str | Colormap", vmin: float, vmax: float) -> Image.Image:
        """NaN, and whatever lies outside cortex, is gray."""
        joined = np.where(self._cortex, np.concatenate([values["L"], values["R"]]), np.nan).astype(np.float32)
        blended = np.einsum("pc,pc->p", joined[self._corners], self._weights)
        shown = np.where(np.isnan(blended), joined[self._nearest], blended)
        levels = np.nan_to_num(((shown - vmin) * (256 / ((vmax - vmin) or 1))).clip(0, 255), nan=256)
        return self._paint(np.vstack([colour_table(cmap), GRAY]), levels.astype(np.intp))

    def draw_labels(self, labels: Mapping[str, np.ndarray], colours: np.ndarray | None = None) -> Image.Image:
        """Label ``k`` gets row ``k - 1`` of ``colours`` (RGB, 0 to 255; random by default); 0 and below are gray."""
        joined = np.concatenate([labels["L"], labels["R"]]).astype(np.intp).clip(0)
        if colours is None:
            colours = np.random.default_rng(0).integers(60, 256, (joined.max(), 3))
        return self._paint(np.vstack([GRAY, colours])[joined], self._nearest)

    def _paint(self, palette: np.ndarray, entries: np.ndarray) -> Image.Image:
        canvas = np.full((self.size[1], self.size[0], 3), 255, np.uint8)
        _shade_into(canvas.reshape(-1, 3), self._pixels, palette.astype(np.float32), entries, self._shade)
        return Image.fromarray(canvas)


@cache
def brain_views(
    template: Template, width: int = 1400, views: Sequence[tuple[str, str]] = FOUR_VIEWS, surface: str = "pial"
) -> BrainViews:
    """``BrainViews``, made once in a process."""
    return BrainViews(template, width, views, surface)


def family_colours(family: Family) -> str:
    """The colours of a family's differences. Red means "as in disease", and is unused where that is unknown."""
    return {1: "RdBu_r", -1: "RdBu", 0: "PRGn"}[family.direction]


@cache
def _own_table(name: str) -> np.ndarray:
    stops = np.array([ImageColor.getrgb(f"#{colour}") for colour in PALETTES[name].split()])
    places = np.linspace(0, 255, len(stops))
    return np.column_stack([np.interp(np.arange(256), places, channel) for channel in stops.T]).astype(np.uint8)


def colour_table(cmap: "str | Colormap") -> np.ndarray:
    """(256, 3) bytes."""
    if isinstance(cmap, str) and (name := cmap.removesuffix("_r")) in PALETTES:
        return _own_table(name)[:: 1 if name == cmap else -1]
    import matplotlib

    return matplotlib.colormaps.get_cmap(cmap)(np.linspace(0, 1, 256), bytes=True)[:, :3]


def css_gradient(cmap: "str | Colormap") -> str:
    """A colour map as a CSS background, for the ``colourbar`` macro."""
    stops = ",".join(f"#{bytes(colour).hex()}" for colour in colour_table(cmap)[::15])
    return f"linear-gradient(to right,{stops})"


def _frame(hemi: str, view: str) -> np.ndarray:
    """(3, 3): the picture's right, its down, and the way to the eye."""
    eye, up = np.array(DIRECTIONS[view], float) * (-1 if hemi == "R" else 1, 1, 1)
    return np.array([np.cross(up, eye), -up, eye])


@numba.njit(cache=True, nogil=True)
def _rasterise(
    screen: np.ndarray,
    faces: np.ndarray,
    first_vertex: int,
    towards_light: np.ndarray,
    corners: np.ndarray,
    weights: np.ndarray,
    facing: np.ndarray,
) -> None:
    """For each pixel, the corners of the face nearest to the eye, their barycentric weights, and the light on it."""
    height, width = facing.shape
    nearest = np.full((height, width), -np.inf)
    for face in range(len(faces)):
        a, b, c = faces[face, 0], faces[face, 1], faces[face, 2]
        ax, ay, bx, by, cx, cy = screen[a, 0], screen[a, 1], screen[b, 0], screen[b, 1], screen[c, 0], screen[c, 1]
        area = (bx - ax) * (cy - ay) - (cx - ax) * (by - ay)
        if area >= 0:  # the face is turned away
            continue
        for y in range(max(int(np.ceil(min(ay, by, cy))), 0), min(int(max(ay, by, cy)) + 1, height)):
            for x in range(max(int(np.ceil(min(ax, bx, cx))), 0), min(int(max(ax, bx, cx)) + 1, width)):
                u = ((bx - x) * (cy - y) - (cx - x) * (by - y)) / area
                v = ((cx - x) * (ay - y) - (ax - x) * (cy - y)) / area
                w = 1 - u - v
                depth = u * screen[a, 2] + v * screen[b, 2] + w * screen[c, 2]
                if min(u, v, w) >= -1e-9 and depth > nearest[y, x]:
                    nearest[y, x] = depth
                    facing[y, x] = u * towards_light[a] + v * towards_light[b] + w * towards_light[c]
                    for corner, weight in enumerate((u, v, w)):
                        corners[y, x, corner], weights[y, x, corner] = first_vertex + faces[face, corner], weight


@numba.njit(cache=True, nogil=True)
def _shade_into(
    canvas: np.ndarray, pixels: np.ndarray, palette: np.ndarray, entries: np.ndarray, shade: np.ndarray
) -> None:
    for i in range(len(pixels)):
        for channel in range(3):
            canvas[pixels[i], channel] = palette[entries[i], channel] * shade[i]
