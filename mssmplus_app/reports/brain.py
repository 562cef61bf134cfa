"""Pictures of maps on the template's pial surface. The surface is drawn once; a map is then an array lookup."""

from collections.abc import Mapping
from functools import cache

import matplotlib
import numba
import numpy as np
from matplotlib.colors import Colormap
from PIL import Image

from mssmplus_app.io.template import Template
from mssmplus_app.surface.sampling import vertex_normals

VIEWS = (("L", -1), ("L", 1), ("R", -1), ("R", 1))  # hemisphere, and the side of the x axis on which the eye is
GRAY = (205, 205, 205)
MARGIN = 0.03


class BrainViews:
    """Left lateral, left medial, right medial and right lateral, in a row ``width`` pixels wide, on white.

    Maps are given by hemisphere (``"L"``, ``"R"``) at full mesh length, as ``Template.to_meshes`` makes them.
    """

    def __init__(self, template: Template, width: int = 1400) -> None:
        pial = {side.hemi: side.pial for side in template}
        first = {"L": 0, "R": pial["L"].n_vertices}
        extent_mm = np.max([np.ptp(mesh.coordinates, axis=0) for mesh in pial.values()], axis=0)
        scale = width / len(VIEWS) * (1 - 2 * MARGIN) / extent_mm[1]
        self.size = width, round(extent_mm[2] * scale * (1 + 2 * MARGIN))
        corners = np.full((self.size[1], width, 3), -1, np.int32)
        weights, facing = np.zeros(corners.shape, np.float32), np.zeros(corners.shape[:2], np.float32)
        for position, (hemi, eye) in enumerate(VIEWS):
            mesh = pial[hemi]
            x, y, z = (mesh.coordinates - (mesh.coordinates.min(axis=0) + mesh.coordinates.max(axis=0)) / 2).T * scale
            screen = np.column_stack([eye * y + (position + 0.5) * width / len(VIEWS), self.size[1] / 2 - z, eye * x])
            towards_light = vertex_normals(mesh) @ np.array([0.94 * eye, 0, 0.34])
            _rasterise(screen.astype(np.float64), mesh.faces, first[hemi], towards_light, corners, weights, facing)
        self._pixels = np.flatnonzero(corners[..., 0] >= 0)
        self._corners, self._weights = corners.reshape(-1, 3)[self._pixels], weights.reshape(-1, 3)[self._pixels]
        self._nearest = np.take_along_axis(self._corners, self._weights.argmax(axis=1)[:, None], axis=1).ravel()
        self._shade = (0.42 + 0.58 * facing.ravel()[self._pixels].clip(0, 1)).astype(np.float32)
        self._cortex = np.concatenate([side.cortex for side in template])

    def draw(self, values: Mapping[str, np.ndarray], cmap: str | Colormap, vmin: float, vmax: float) -> Image.Image:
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
def brain_views(template: Template, width: int = 1400) -> BrainViews:
    """``BrainViews``, made once in a process."""
    return BrainViews(template, width)


def colour_table(cmap: str | Colormap) -> np.ndarray:
    """(256, 3) bytes."""
    return matplotlib.colormaps.get_cmap(cmap)(np.linspace(0, 1, 256), bytes=True)[:, :3]


def css_gradient(cmap: str | Colormap) -> str:
    """A colour map as a CSS background, for the ``colourbar`` macro."""
    stops = ",".join(f"#{bytes(colour).hex()}" for colour in colour_table(cmap)[::15])
    return f"linear-gradient(to right,{stops})"


@numba.njit(cache=True)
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
        if area == 0:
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


@numba.njit(cache=True)
def _shade_into(
    canvas: np.ndarray, pixels: np.ndarray, palette: np.ndarray, entries: np.ndarray, shade: np.ndarray
) -> None:
    for i in range(len(pixels)):
        for channel in range(3):
            canvas[pixels[i], channel] = palette[entries[i], channel] * shade[i]
