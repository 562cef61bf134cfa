"""The feature files of an output folder: what their sidecars say, and their values with the gaps filled in."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from mssmplus_app.features import FAMILIES, SPACES
from mssmplus_app.io.bids import list_scans
from mssmplus_app.io.derivatives import FORMAT_VERSION, feature_name, read_record, sidecar_of
from mssmplus_app.io.formats import read_maps
from mssmplus_app.io.freesurfer import HEMISPHERES, names_in
from mssmplus_app.io.scans import Scan
from mssmplus_app.io.template import Hemisphere, Template
from mssmplus_app.messages import Exit, InputError, listing


@dataclass(frozen=True)
class ScanFiles:
    """A scan's ``paths`` (left, right) and ``sidecars`` by family. Files made elsewhere may have no sidecar."""

    scan: Scan
    paths: dict[str, list[Path]]
    sidecars: dict[str, dict[str, Any]]
    recovered: dict[str, Any] = field(default_factory=dict)  # from the reconstruction, where the sidecars say less

    @classmethod
    def of(cls, scan: Scan, output_dir: Path, space: str, names: Sequence[str] = ()) -> "ScanFiles":
        """``names`` are those in the scan's folder, if it has been listed already."""
        folder = scan.anat_dir(output_dir)
        names = names or names_in(folder)
        pairs = {family: [feature_name(scan, hemi, space, family) for hemi in HEMISPHERES] for family in FAMILIES}
        found = {family: [folder / name for name in pair] for family, pair in pairs.items() if set(pair) <= set(names)}
        sidecars = {family: sidecar_of(pair[0]) for family, pair in found.items()}
        return cls(scan, found, {family: read_record(path) for family, path in sidecars.items() if path.name in names})

    @property
    def record(self) -> dict[str, Any]:
        """What the sidecars of all families share."""
        return next(iter(self.sidecars.values()), {}) | self.recovered

    @property
    def quality(self) -> str:
        return {True: "passed", False: "failed", None: "unchecked"}[self.record.get("Quality", {}).get("Passed")]

    @property
    def freesurfer_version(self) -> str | None:
        return self.record.get("FreeSurferVersion")

    def settings(self, family: str) -> dict[str, str] | None:
        """What shaped the family's values, where that is known."""
        return self.sidecars.get(family, {}).get("Settings")

    def problem(self, families: Iterable[str]) -> str | None:
        """Why the scan cannot be analysed with these families."""
        if missing := [family for family in families if family not in self.paths]:
            return f"no {', '.join(missing)} files"
        if not all(self.sidecars.values()):
            return "a sidecar is damaged; run the participant level again"
        if any(sidecar.get("FormatVersion", 0) > FORMAT_VERSION for sidecar in self.sidecars.values()):
            return "its features were written by a later MSSM+; upgrade"
        if self.quality == "failed":
            return f"failed quality control: {'; '.join(self.record['Quality'].get('Reasons', []))}"
        return None


def find_features(output_dir: Path, space: str | None) -> tuple[str, list[ScanFiles]]:
    """The space, which is the only one present unless it is given, and the scans with any feature in it."""
    names = {scan: names_in(scan.anat_dir(output_dir)) for scan in list_scans(output_dir)}
    spaces = {scan: _spaces(own) for scan, own in names.items()}
    present = Counter(each for own in spaces.values() for each in own)
    found = listing(f"{name} ({count:,} scans)" for name, count in present.items())
    if not present or (space and space not in present):
        raise InputError(
            f"{output_dir} holds no feature files{f' in {space}, only in {found}' if present else ''}. Run the "
            "participant level first, with the same OUTPUT_DIR.",
            Exit.MISSING_INPUT,
        )
    if not space and len(present) > 1:
        raise InputError(f"{output_dir} holds features in {found}. Choose one with --space.", Exit.USAGE)
    space = space or next(iter(present))
    return space, [ScanFiles.of(scan, output_dir, space, names[scan]) for scan, own in spaces.items() if space in own]


def _spaces(names: Sequence[str]) -> list[str]:
    maps = " ".join(name for name in names if name.endswith(".shape.gii"))
    return [space for space in SPACES if f"_space-{space}_" in maps]


def common_settings(files: Sequence[ScanFiles], families: Iterable[str], template: Template) -> dict[str, Any]:
    """Each family's settings. Features not made alike are refused: the difference could pass as disease."""
    remedy = (
        "Run the participant level again for some of them, so that all are alike, or leave some out with --exclude."
    )
    identities = {each.scan.name: each.record.get("Template", {}).get("Identity") for each in files}
    if others := [name for name, identity in identities.items() if identity not in (None, template.identity)]:
        raise InputError(
            f"The features of {listing(others, 3)} were made with another copy of {template.space}, whose cortex "
            f"differs from that of {template.folder or 'TemplateFlow'}. Name its folder with --fs-subjects-dir."
        )
    eras = {each.scan.name: freesurfer_era(each.freesurfer_version) for each in files if each.freesurfer_version}
    _require_one(eras, "FreeSurfer 5 and later versions scale sulcal depth differently", remedy)
    settings = {}
    for family in families:
        known = {each.scan.name: made for each in files if (made := each.settings(family)) is not None}
        described = {name: listing(f"{key} {value}" for key, value in made.items()) for name, made in known.items()}
        _require_one(described, f"The {family} features were made with different settings", remedy)
        settings[family] = next(iter(known.values()), None)
    return settings


def freesurfer_era(version: str | None) -> str:
    return "version 5 or earlier" if re.match(r"[1-5]\b", version or "") else "version 6 or later"


def _require_one(kinds: Mapping[str, str], fault: str, remedy: str) -> None:
    if len(set(kinds.values())) > 1:
        scans = {kind: [name for name in kinds if kinds[name] == kind] for kind in sorted(set(kinds.values()))}
        counts = "; ".join(f"{kind}: {len(names):,} ({listing(names, 3)})" for kind, names in scans.items())
        raise InputError(f"{fault}. {counts}. {remedy}")


MAX_MISSING_SHARE = 0.05
MAX_VALUE = 1e6


def read_family(paths: Sequence[Path], family: str, template: Template, values: np.ndarray) -> np.ndarray:
    """Fill ``values`` (n_maps, n_cortex) with finite numbers. Returns the cortex vertices that lacked one."""
    sides = zip(paths, template, strict=True)
    missing = [_read_side(path, family, side, values[:, template.spans[side.hemi]]) for path, side in sides]
    return np.flatnonzero(np.concatenate(missing))


def announce(paths: Iterable[Path]) -> None:
    """Let the disk fetch files while others are decoded."""
    for path in paths:
        with suppress(OSError, AttributeError), path.open("rb") as file:  # reading it will tell what is wrong
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_WILLNEED)


def _read_side(path: Path, family: str, side: Hemisphere, values: np.ndarray) -> np.ndarray:
    arrays = read_maps(path)
    names = FAMILIES[family].match_arrays(list(arrays))
    if not names or any(arrays[name].size != side.n_vertices for name in names):
        wanted = ", ".join(FAMILIES[family].maps)
        raise InputError(f"{path.name} should hold {wanted}, with {side.n_vertices:,} values each")
    missing = np.zeros(values.shape[1], bool)
    for row, name in zip(values, names, strict=True):
        row[:] = arrays[name].ravel()[side.cortex]
        missing |= ~(np.abs(row) < MAX_VALUE)
        if not FAMILIES[family].is_signed:
            missing |= row == 0
    if missing.mean() > MAX_MISSING_SHARE:
        raise InputError(f"{path.name} has no valid value at {missing.mean():.0%} of the cortex")
    if missing.any():
        _fill_from_neighbours(values, missing.copy(), side)
    for row, name in zip(values, FAMILIES[family].maps, strict=True):
        if _is_constant(row[:64]) and _is_constant(row):
            raise InputError(f"{path.name} has the same {name} everywhere, {row[0]:.3g}, so it measures nothing")
    return missing


def _is_constant(values: np.ndarray) -> bool:
    return bool(np.ptp(values) <= 1e-5 * abs(values[0]))


def _fill_from_neighbours(values: np.ndarray, missing: np.ndarray, side: Hemisphere) -> None:
    """From the scan's own values alone, so that a person scores the same in any company."""
    values[:, missing] = 0
    while missing.any():
        gaps = np.flatnonzero(missing)
        neighbours = side.cortex_adjacency[gaps]
        counts = neighbours @ (~missing).astype(np.float32)
        if not counts.any():  # an island
            values[:, gaps] = np.median(values[:, ~missing], axis=1, keepdims=True)
            return
        values[:, gaps] = (neighbours @ values.T).T / np.maximum(counts, 1)
        missing[gaps] = counts == 0
