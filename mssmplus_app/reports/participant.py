"""A person's report. Each scan's job leaves a section beside its features, and the page joins all that there are."""

import operator
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import product
from pathlib import Path
from typing import Any

import numba
import numpy as np
from PIL import Image

from mssmplus_app.features import FAMILIES, SPACES
from mssmplus_app.io.bids import list_scans
from mssmplus_app.io.derivatives import read_record
from mssmplus_app.io.files import write_text
from mssmplus_app.io.origin import person_lock
from mssmplus_app.io.scans import Scan
from mssmplus_app.io.template import Template
from mssmplus_app.measure.families import NativeHemisphere
from mssmplus_app.messages import InputError
from mssmplus_app.reports.brain import brain_views, css_gradient
from mssmplus_app.reports.page import jpeg, render, write_changed
from mssmplus_app.surface.mesh import Mesh
from mssmplus_app.surface.quality import CHECKS
from mssmplus_app.surface.sampling import Volume, vertex_normals
from mssmplus_app.threads import given_threads, in_threads

MAP_WIDTH = 1200
PREDICTION = "prediction"  # names a section, as the spaces do
PREDICTION_RECORD = ".report-prediction.json"  # what the trajectory over visits is drawn from
PICTURE_ENDINGS = "_desc-slices_qc.jpg", "_desc-outlines_qc.png"  # the index shows these
# The axis that is cut (0 sagittal, 1 coronal, 2 axial), and where, as a fraction of the brain's extent.
CUTS = ((1, 0.3), (1, 0.5), (1, 0.7), (2, 0.55), (0, 0.3), (0, 0.7))
COLUMNS, SAMPLES, ZOOM = 3, 178, 3  # outlines have ZOOM pixels to a sample, so that they bear enlarging
TILE = SAMPLES * ZOOM
WHITE_COLOUR, PIAL_COLOUR = (0, 100, 255), (255, 40, 30)
RIM = 3  # samples, of about a millimetre, kept around the surfaces


def section_name(space: str) -> str:
    return f".report-{space}.html"


def write_report(output_dir: Path, person: Scan) -> Path:
    """Bring ``sub-X.html`` up to date with every session in the output, whichever run made it."""
    path = output_dir / f"{person.participant_id}.html"
    with person_lock(output_dir, person):
        sections, scans = {}, list_scans(output_dir, [person.subject])
        for scan in scans:
            for space in (PREDICTION, *SPACES):
                with suppress(FileNotFoundError):  # a job that is replacing the folder comes here next
                    sections[scan, space] = (scan.anat_dir(output_dir) / section_name(space)).read_text("utf-8")
        visits = [record for scan in scans if (record := read_record(scan.anat_dir(output_dir) / PREDICTION_RECORD))]
        scores_first = dict(sorted(sections.items(), key=lambda item: item[0][1] != PREDICTION))
        write_changed(path, render("participant.html", person=person, sections=scores_first, visits=visits))
    return path


def write_section(
    path: Path,
    scan: Scan,
    record: Mapping[str, Any],
    volume: Volume,
    natives: Sequence[NativeHemisphere],
    template: Template,
    maps: Mapping[str, Mapping[str, np.ndarray]],
) -> None:
    """``record`` is what the sidecars share; ``maps`` are (n_vertices, n_maps), by family and hemisphere."""
    halves = (
        lambda: _surface_figure(path.parent, scan, volume, natives),
        lambda: {"figures": [_map_figure(family, values, template) for family, values in maps.items()]},
    )
    surfaces, features = in_threads(operator.call, halves, given_threads())
    write_text(path, render("scan.html", scan=scan, record=record, checks=CHECKS, **surfaces, **features))


def _surface_figure(folder: Path, scan: Scan, volume: Volume, natives: Sequence[NativeHemisphere]) -> dict[str, Any]:
    try:
        pials, pial_is_estimated = [native.surface("pial") for native in natives], False
    except InputError:  # the features do not need it
        pials, pial_is_estimated = [_estimate_pial(native) for native in natives], True
    slices, outlines = draw_slices(volume, [native.white for native in natives], pials)
    slices_file, outlines_file = (folder / f"{scan.name}{ending}" for ending in PICTURE_ENDINGS)
    slices_file.write_bytes(jpeg(slices, 92))
    outlines.save(outlines_file, compress_level=3)
    return {
        "slices": slices_file.read_bytes(),
        "outlines": outlines_file.read_bytes(),
        "pial_is_estimated": pial_is_estimated,
    }


def _estimate_pial(native: NativeHemisphere) -> Mesh:
    thickness_mm = np.nan_to_num(native.thickness).clip(0, 10)[:, None]
    coordinates = native.white.coordinates + thickness_mm * vertex_normals(native.white)
    return Mesh(coordinates.astype(np.float32), native.white.faces)


def _map_figure(name: str, values: Mapping[str, np.ndarray], template: Template) -> dict[str, Any]:
    family = FAMILIES[name]
    shown = family.maps.index(family.middle_map)
    meshes = {hemi: each[:, shown] for hemi, each in values.items()}
    low, high = np.percentile(template.to_cortex(meshes.values())[::8], [2, 98])
    cmap = "viridis"
    if family.is_signed:
        cmap, high = "PRGn", max(-low, high)
        low = -high
    return {
        "title": family.title + (f" ({family.maps[shown]})" if shown else ""),
        "description": family.description,
        "image": brain_views(template, MAP_WIDTH).draw(meshes, cmap, low, high),
        "scale": (css_gradient(cmap), low, high, family.unit),
    }


def draw_slices(volume: Volume, whites: Sequence[Mesh], pials: Sequence[Mesh]) -> tuple[Image.Image, Image.Image]:
    """Coronal, axial and sagittal slices, and the outlines to lay over them.

    The person's left is on the left. Only the brain is shown, so that a report holds no face.
    """
    points = np.vstack([mesh.coordinates[::20] for mesh in pials])
    low, extent = points.min(axis=0), np.ptp(points, axis=0)
    side_mm = 1.08 * extent.max() + 1
    corner = low + extent / 2 - side_mm / 2
    # In these coordinates a unit is a pixel, and the origin is the corner of a cube around the brain.
    meshes = [[((m.coordinates - corner) * (TILE / side_mm), m.faces) for m in kind] for kind in (whites, pials)]
    tiles = []
    for axis, fraction in CUTS:
        level_mm = low[axis] + fraction * extent[axis]
        outline = np.zeros((TILE, TILE), np.uint8)
        for colour, kind in enumerate(meshes, 1):
            for pixels, faces in kind:
                _trace(pixels, faces, axis, (level_mm - corner[axis]) * TILE / side_mm, outline, colour)
        tiles.append((_slice(volume, corner, side_mm, axis, level_mm) * _inside(outline), outline))
    gray, lines = (_mosaic(layer) for layer in zip(*tiles, strict=True))
    brightest = np.percentile(gray[gray > 0], 99) if (gray > 0).any() else 1
    outlines = Image.fromarray(lines)
    outlines.putpalette((0, 0, 0, 0, *WHITE_COLOUR, 255, *PIAL_COLOUR, 255), "RGBA")
    return Image.fromarray((gray * (230 / brightest)).clip(0, 255).astype(np.uint8)), outlines


def _slice(volume: Volume, corner: np.ndarray, side_mm: float, axis: int, level_mm: float) -> np.ndarray:
    steps = (np.arange(SAMPLES) + 0.5) * side_mm / SAMPLES
    lines = [[level_mm] if each == axis else corner[each] + steps for each in range(3)]
    voxels = volume.to_voxels(np.stack(np.meshgrid(*lines, indexing="ij"), axis=-1).reshape(-1, 3))
    # Trilinear. Importing scipy.ndimage for this would take 0.1 s, three times as long as all six slices.
    below, values = np.floor(voxels.T).astype(np.intp), np.zeros(len(voxels), np.float32)
    shares = (voxels.T - below).astype(np.float32)
    for offsets in product((0, 1), repeat=3):
        weights = np.prod([share if offset else 1 - share for share, offset in zip(shares, offsets, strict=True)], 0)
        indices = (below + np.array(offsets)[:, None]).clip(0, np.array(volume.voxels.shape)[:, None] - 1)
        values += weights * np.nan_to_num(volume.voxels[tuple(indices)], posinf=0, neginf=0)
    in_image = ((below >= 0) & (below < np.array(volume.voxels.shape)[:, None])).all(axis=0)
    return (values * in_image).reshape(SAMPLES, SAMPLES)


def _inside(outline: np.ndarray) -> np.ndarray:
    """On the grid of the samples: what has the outline, or a rim around it, on all four sides."""
    near = np.any([outline[x::ZOOM, y::ZOOM] for x, y in product(range(ZOOM), repeat=2)], axis=0)
    for axis in (0, 1):
        near = np.any([np.roll(near, shift, axis) for shift in range(-RIM, RIM + 1)], axis=0)
    passed = np.logical_or.accumulate
    return passed(near, 0) & passed(near[::-1], 0)[::-1] & passed(near, 1) & passed(near[:, ::-1], 1)[:, ::-1]


def _mosaic(tiles: Sequence[np.ndarray]) -> np.ndarray:
    upright = [np.rot90(tile) for tile in tiles]
    return np.block([upright[start : start + COLUMNS] for start in range(0, len(tiles), COLUMNS)])


@numba.njit(cache=True, nogil=True)
def _trace(points: np.ndarray, faces: np.ndarray, axis: int, level: float, outline: np.ndarray, colour: int) -> None:
    """Mark the pixels in which the faces cross a plane."""
    across, up = int(axis == 0), 2 - int(axis == 2)
    above, ends = points[:, axis] > level, np.zeros((2, 2))
    for face in range(len(faces)):
        if above[faces[face, 0]] == above[faces[face, 1]] == above[faces[face, 2]]:
            continue
        found = 0
        for corner in range(3):
            a, b = faces[face, corner], faces[face, (corner + 1) % 3]
            if above[a] != above[b]:
                share = (level - points[a, axis]) / (points[b, axis] - points[a, axis])
                ends[found, 0] = points[a, across] + share * (points[b, across] - points[a, across])
                ends[found, 1] = points[a, up] + share * (points[b, up] - points[a, up])
                found += 1
        dx, dy = ends[1, 0] - ends[0, 0], ends[1, 1] - ends[0, 1]
        steps = min(int(max(abs(dx), abs(dy))) + 1, len(outline))
        for step in range(steps):
            x, y = ends[0, 0] + dx * step / steps, ends[0, 1] + dy * step / steps
            if 0 <= x < len(outline) - 1 and 0 <= y < len(outline) - 1:
                outline[int(x), int(y)] = outline[int(x + 0.5), int(y + 0.5)] = colour
