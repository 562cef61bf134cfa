"""One scan: from its reconstruction to feature files, their sidecars and its section of the report."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from mssmplus_app.features import FAMILIES, SPACES
from mssmplus_app.io import formats
from mssmplus_app.io.derivatives import feature_name, sidecar, sidecar_of
from mssmplus_app.io.files import write_json
from mssmplus_app.io.freesurfer import FOR_RESAMPLING, READ, Reconstruction
from mssmplus_app.io.scans import Scan
from mssmplus_app.io.template import Hemisphere, Template
from mssmplus_app.measure import families as measures
from mssmplus_app.measure.families import Material, Measure, NativeHemisphere
from mssmplus_app.messages import InputError
from mssmplus_app.reports.participant import section_name, write_section
from mssmplus_app.surface import quality
from mssmplus_app.surface.resampling import resample
from mssmplus_app.surface.sampling import Volume, sample_profiles
from mssmplus_app.work.jobs import Job, fingerprint
from mssmplus_app.work.resources import GB, Cost

USUAL_SURFACE_BYTES = 5e6  # about 140,000 vertices


@dataclass(frozen=True)
class Measurement:
    """All that decides a scan's files. ``provenance`` goes into every sidecar."""

    scan: Scan
    reconstruction: Reconstruction
    template: Template
    sampling: str
    compute_lgi: bool
    provenance: Mapping[str, Any]

    def job(self, output_dir: Path) -> Job:
        recon = self.reconstruction
        inputs = [*recon.files(READ), recon.version, recon.surface_holes]
        digest = fingerprint(inputs, self.template.record, self.sampling, self.compute_lgi, self.provenance)
        receipt = f".done-{self.template.space}.json"  # a scan may be kept in several spaces
        return Job(self.scan.name, self.scan.anat_dir(output_dir), digest, self.write, receipt)

    @property
    def cost(self) -> Cost:
        white = self.reconstruction.file("L", "white")
        size = min(white.stat().st_size / USUAL_SURFACE_BYTES, 15) if white.is_file() else 1
        values = 2 * SPACES[self.template.space] * sum(len(family.maps) for family in FAMILIES.values())
        seconds, memory_gb = 0.1 + 0.3 * size, 0.35 + 0.15 * size
        if self.compute_lgi:
            seconds, memory_gb = seconds + 12 * size, memory_gb + 0.3 * max(size, 1)
        return Cost(seconds, memory_gb, (values * 4 * 4 / 3 + 2e6) / GB)  # float32 in base64, and the report

    def write(self, folder: Path) -> None:
        volume = Volume(*formats.read_volume(self.reconstruction.volume))
        natives = [NativeHemisphere(self.reconstruction, side.hemi) for side in self.template]
        measured, figures = {}, []
        for side, native in zip(self.template, natives, strict=True):
            profiles = sample_profiles(volume, native.white, native.thickness, method=self.sampling)
            material = Material(native, profiles, self.sampling, self.compute_lgi)
            measured[side.hemi] = _on_template(_measure(material), native, side)
            sulcs = measured[side.hemi]["sulc"].values[side.cortex, 0], side.sulc[side.cortex]
            figures.append(quality.hemisphere_figures(profiles, native.cortex, native.thickness, *sulcs))
        record = {
            **self.provenance,
            "Template": self.template.record,
            "FreeSurferVersion": self.reconstruction.version,
            "Quality": quality.judge(figures, self.reconstruction.surface_holes),
        }
        for hemi, families in measured.items():
            for family, measure in families.items():
                self._write_family(folder, hemi, family, measure, record)
        maps = {family: {hemi: measured[hemi][family].values for hemi in measured} for family in measured["L"]}
        write_section(
            folder / section_name(self.template.space), self.scan, record, volume, natives, self.template, maps
        )

    def _write_family(self, folder: Path, hemi: str, family: str, measure: Measure, record: dict[str, Any]) -> None:
        path = folder / feature_name(self.scan, hemi, self.template.space, family)
        formats.write_maps(path, hemi, dict(zip(FAMILIES[family].maps, measure.values.T, strict=True)))
        files = (self.reconstruction.file(hemi, name) for name in (*measure.files, *FOR_RESAMPLING))
        sources = [str(file.relative_to(self.reconstruction.folder.parent)) for file in files]
        described = {"Description": FAMILIES[family].title, "Sources": sources, "Settings": measure.settings}
        write_json(sidecar_of(path), sidecar(**described, **record))


def _measure(material: Material) -> dict[str, Measure]:
    found = {name: getattr(measures, family.measure)(family, material) for name, family in FAMILIES.items()}
    return {name: measure for name, measure in found.items() if measure}


def _on_template(measured: dict[str, Measure], native: NativeHemisphere, side: Hemisphere) -> dict[str, Measure]:
    """Resample all families in one pass, without the values that are invalid or outside cortex."""
    maps = np.column_stack([measure.values for measure in measured.values()])
    must_be_positive = [not FAMILIES[family].is_signed for family in measured for _ in FAMILIES[family].maps]
    maps[np.isinf(maps) | ((maps <= 0) & must_be_positive)] = np.nan
    maps[~native.cortex] = np.nan
    resampled = resample(maps, native.sphere.coordinates, side.sphere.coordinates, side.cortex)
    parts = np.hsplit(resampled, np.cumsum([len(FAMILIES[family].maps) for family in measured])[:-1])
    for (family, measure), part in zip(measured.items(), parts, strict=True):
        if np.isnan(part[side.cortex.argmax()]).any():  # one valid value would have filled every vertex
            raise InputError(
                f"{native.reconstruction.file(side.hemi, measure.files[0])} gives no valid "
                f"{FAMILIES[family].title.lower()} anywhere in the cortex: it is blank, or does not belong to the "
                "surfaces. Run recon-all again."
            )
    return {family: replace(measured[family], values=part) for family, part in zip(measured, parts, strict=True)}
