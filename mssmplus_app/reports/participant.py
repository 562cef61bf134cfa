"""A person's report. Each scan's job leaves a section beside its features, and the page joins all that there are."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from mssmplus_app.features import FAMILIES, SPACES
from mssmplus_app.io.bids import list_scans
from mssmplus_app.io.files import write_text
from mssmplus_app.io.origin import person_lock
from mssmplus_app.io.scans import Scan
from mssmplus_app.io.template import Template
from mssmplus_app.measure.families import NativeHemisphere
from mssmplus_app.messages import InputError
from mssmplus_app.reports.brain import brain_views, css_gradient
from mssmplus_app.reports.page import render
from mssmplus_app.reports.slices import draw_slices
from mssmplus_app.surface.mesh import Mesh
from mssmplus_app.surface.quality import CHECKS
from mssmplus_app.surface.sampling import Volume, vertex_normals

MAP_WIDTH = 1200
PREDICTION = "prediction"  # names a section, as the spaces do


def section_name(space: str) -> str:
    return f".report-{space}.html"


def write_report(output_dir: Path, person: Scan) -> Path:
    """Bring ``sub-X.html`` up to date with every session in the output, whichever run made it."""
    path = output_dir / f"{person.participant_id}.html"
    with person_lock(output_dir, person):
        sections = {}
        for scan in list_scans(output_dir, [person.subject]):
            for space in (PREDICTION, *SPACES):
                with suppress(FileNotFoundError):  # a job that is replacing the folder comes here next
                    sections[scan, space] = (scan.anat_dir(output_dir) / section_name(space)).read_text("utf-8")
        scores_first = dict(sorted(sections.items(), key=lambda item: item[0][1] != PREDICTION))
        page = render("participant.html", person=person, sections=scores_first)
        if not (path.is_file() and path.read_bytes() == page.encode()):
            write_text(path, page)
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
    try:
        pials, pial_is_estimated = [native.surface("pial") for native in natives], False
    except InputError:  # the features do not need it
        pials, pial_is_estimated = [_estimate_pial(native) for native in natives], True
    section = render(
        "scan.html",
        scan=scan,
        record=record,
        checks=CHECKS,
        slices=draw_slices(volume, [native.white for native in natives], pials),
        pial_is_estimated=pial_is_estimated,
        figures=[_map_figure(family, values, template) for family, values in maps.items()],
    )
    write_text(path, section)


def _estimate_pial(native: NativeHemisphere) -> Mesh:
    thickness_mm = np.nan_to_num(native.thickness).clip(0, 10)[:, None]
    coordinates = native.white.coordinates + thickness_mm * vertex_normals(native.white)
    return Mesh(coordinates.astype(np.float32), native.white.faces)


def _map_figure(name: str, values: Mapping[str, np.ndarray], template: Template) -> dict[str, Any]:
    family = FAMILIES[name]
    shown = len(family.maps) // 2
    meshes = {hemi: each[:, shown] for hemi, each in values.items()}
    low, high = np.percentile(template.to_cortex(meshes.values())[::8], [2, 98])
    cmap = "viridis"
    if family.is_signed:
        cmap, high = "RdBu_r", max(-low, high)
        low = -high
    return {
        "title": family.title + (f" ({family.maps[shown]})" if shown else ""),
        "image": brain_views(template, MAP_WIDTH).draw(meshes, cmap, low, high),
        "scale": (css_gradient(cmap), low, high, family.unit),
    }
