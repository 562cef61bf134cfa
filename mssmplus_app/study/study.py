"""A group run whose features are in the store."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from mssmplus_app.io.store import StoredFeatures
from mssmplus_app.models.folds import FitRules
from mssmplus_app.models.patches import Patches
from mssmplus_app.study.plan import Plan


@dataclass(frozen=True)
class Study(Plan):
    """``features`` and ``missing`` follow the order of ``people``. The analyses add to ``facts`` and ``warnings``."""

    features: StoredFeatures
    missing: Mapping[str, Sequence[Sequence[int]]]  # by family and person: the cortex vertices that were filled in
    feature_settings: dict[str, Any]
    facts: dict[str, Any] = field(default_factory=lambda: {"recipes": {}})  # for analysis.json and the report
    warnings: list[str] = field(default_factory=list)

    def rows(self, *roles: str) -> np.ndarray:
        return np.flatnonzero(self.people["role"].isin(roles))

    @property
    def labels(self) -> np.ndarray:
        return self.people["label"].to_numpy(float)

    @cached_property
    def protocol(self) -> FitRules:
        settings, cohort = self.settings, self.cohort
        categories = tuple(sorted(cohort.categories))
        return FitRules(
            cohort.covariates, categories, cohort.batch, settings.age_degree, settings.published, settings.seed
        )

    @property
    def supervertex_method(self) -> str:
        return self.settings.supervertex_method or ("bfs" if self.settings.published else "partition")

    @cached_property
    def patches(self) -> Patches:
        return Patches.make(self.template, self.supervertex_method, self.settings.supervertices)
