"""A template's supervertices, over both hemispheres."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import cast

import numpy as np
import pandas as pd
import torch

from mssmplus_app.io.template import Hemisphere, Template
from mssmplus_app.messages import Exit, InputError

DEFAULT_COUNTS = {"fsaverage": 1280, "fsaverage6": 320, "fsaverage5": 80}


@dataclass(frozen=True, eq=False)
class Patches:
    """The left hemisphere's patches and then the right's. Vertices count along a cortex vector."""

    template: Template
    labels: np.ndarray  # (n_cortex,): each vertex's patch, from 0; -1 for none
    members: np.ndarray  # (n_patches, most): each patch's vertices, padded with -1; bfs patches share their rims
    regions: np.ndarray  # (n_patches,): indices into region_names
    region_names: list[str]  # with their hemisphere, as in "L precuneus"
    facts: dict[str, float] = field(default_factory=dict)  # of bfs, by hemisphere: faces in a patch, and coverage

    @classmethod
    def make(cls, template: Template, method: str = "partition", count: int | None = None) -> "Patches":
        """``count`` a hemisphere by ``partition`` or ``bfs``, or ``blind``: a partition that ignores anatomy."""
        count = count or DEFAULT_COUNTS[template.space]
        position = template.to_meshes(np.arange(template.n_cortex), outside=-1)
        labels, members, names, facts = [], [], [], dict[str, float]()
        for index, side in enumerate(template):
            own_labels, own_members, own_facts = _divide(side, method, count)
            facts |= {f"{name}_{side.hemi}": value for name, value in own_facts.items()}
            labels.append(np.where(own_labels > 0, own_labels - 1 + index * count, -1))
            members += [position[side.hemi][vertices] for vertices in own_members]
            names += [f"{side.hemi} {_main_region(side, vertices)}" for vertices in own_members]
        region_names, regions = np.unique(names, return_inverse=True)
        return cls(template, template.to_cortex(labels), _padded(members), regions, region_names.tolist(), facts)

    @classmethod
    def of_labels(cls, labels: np.ndarray, regions: np.ndarray | None = None) -> "Patches":
        """From each vertex's patch, without a template. By default every patch is a region of its own."""
        members = [np.flatnonzero(labels == patch) for patch in range(labels.max() + 1)]
        regions = np.arange(len(members)) if regions is None else regions
        names = [f"- {region}" for region in range(regions.max() + 1)]
        return cls(cast(Template, None), labels, _padded(members), regions, names)

    def __len__(self) -> int:
        return len(self.members)

    @cached_property
    def sizes(self) -> np.ndarray:
        return np.bincount(self.labels[self.labels >= 0], minlength=len(self))

    @cached_property
    def region_shares(self) -> np.ndarray:
        """(n_regions, n_patches): each patch's share of the vertices of its region."""
        inside = np.eye(len(self.region_names))[self.regions].T * self.sizes
        return inside / inside.sum(1, keepdims=True).clip(1)

    def region_means(self, *, bilateral: bool = False) -> torch.Tensor:
        """(n_regions, n_patches): the weights of each region's mean, or of its mean over both hemispheres."""
        names = [name.split(" ", 1)[-1] if bilateral else name for name in self.region_names]
        groups = np.unique(np.array(names)[self.regions], return_inverse=True)[1]
        inside = torch.nn.functional.one_hot(torch.tensor(groups)).T.float()
        return inside / inside.sum(1, keepdim=True)

    def shares(self, span: slice) -> tuple[np.ndarray, np.ndarray]:
        """Each vertex's patch and its share in that patch's mean. Those outside get a patch after the last."""
        places = self.labels[span] % (len(self) + 1)
        return places, 1 / np.append(self.sizes, 1).astype(np.float32)[places]

    def add_to_means(self, means: torch.Tensor, span: slice, values: torch.Tensor) -> None:
        """Add a span of vertices to ``means`` (n_patches + 1, ...)."""
        places, shares = map(torch.from_numpy, self.shares(span))
        means.index_add_(0, places, values * shares.view(-1, *[1] * (values.ndim - 1)))

    def means(self, values: torch.Tensor) -> torch.Tensor:
        """(n_cortex, ...) to (n_patches, ...)."""
        means = torch.zeros(len(self) + 1, *values.shape[1:])
        self.add_to_means(means, slice(None), values)
        return means[:-1]

    def spread(self, values: np.ndarray) -> np.ndarray:
        """One value a patch, as a cortex vector; 0 outside the patches."""
        return np.append(values, 0)[self.labels]

    def table(self) -> pd.DataFrame:
        """``index`` counts from 1 within each hemisphere, as in the label files."""
        hemis, regions = zip(*(self.region_names[region].split(" ", 1) for region in self.regions), strict=True)
        index = np.arange(len(self)) % (len(self) // 2) + 1
        return pd.DataFrame({"hemi": hemis, "index": index, "region": regions, "n_vertices": self.sizes})

    def explained(self, maps: Mapping[str, np.ndarray]) -> pd.DataFrame:
        """``table`` with each patch's attribution and attention, where ``maps`` has them."""
        return self.table().assign(**{name: maps.get(name, np.nan) for name in ("attribution", "attention")})


def _padded(members: list[np.ndarray]) -> np.ndarray:
    padded = np.full((len(members), max(map(len, members))), -1)
    for row, vertices in zip(padded, members, strict=True):
        row[: len(vertices)] = vertices
    return padded


def _divide(side: Hemisphere, method: str, count: int) -> tuple[np.ndarray, list[np.ndarray], dict[str, float]]:
    from mssmplus_app.surface.face_patches import bfs  # scoring with a saved model needs neither METIS nor numba
    from mssmplus_app.surface.supervertices import partition

    try:
        if method == "bfs":
            grown = bfs(side.white, side.cortex, side.regions, count)
            facts = {"faces_per_patch": grown.faces.shape[1], "face_coverage": grown.coverage}
            return grown.labels, [np.sort(row[row >= 0]) for row in grown.members], facts
        labels = partition(side.white, side.cortex, side.regions * (method != "blind"), count)
    except ValueError as error:
        raise InputError(f"--supervertices {count}: {error}", Exit.USAGE) from error
    return labels, np.split(np.argsort(labels, kind="stable"), np.cumsum(np.bincount(labels))[:-1])[1:], {}


def _main_region(side: Hemisphere, vertices: np.ndarray) -> str:
    votes = np.bincount(side.regions[vertices] + 1, minlength=2)[1:]
    return side.region_names[votes.argmax()] if votes.any() else "unknown"


def by_region(table: pd.DataFrame, *keys: str) -> pd.DataFrame:
    """Sums over each region's supervertices, of a table that is ``explained``."""
    regions = table.groupby([*keys, "hemi", "region"], sort=False)[["n_vertices", "attribution", "attention"]]
    return regions.sum(min_count=1).reset_index()
