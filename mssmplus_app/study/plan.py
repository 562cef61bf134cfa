"""What is known of a group run before any feature is read."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import pandas as pd

from mssmplus_app.app.settings import DEFAULT_MODELS, Settings
from mssmplus_app.cohort.roles import Cohort
from mssmplus_app.features import FeatureSet
from mssmplus_app.io.template import Template
from mssmplus_app.models.chain import ModelSpec
from mssmplus_app.models.recipes import Config


@dataclass(frozen=True)
class Needs:
    """The work that an analysis will ask for: ``rounds`` cross-validations of ``methods``, and perhaps maps."""

    methods: Sequence[ModelSpec] = ()
    rounds: int = 1
    maps: bool = False


@dataclass(frozen=True)
class Plan:
    """``available`` are the families that every scan in use has."""

    settings: Settings
    config: Config
    template: Template
    cohort: Cohort
    available: FeatureSet

    @cached_property
    def people(self) -> pd.DataFrame:
        return self.cohort.people

    @property
    def named_models(self) -> list[str]:
        """Those that ``--models`` names and that read features."""
        return [model for model in self.settings.models or () if model != "covariates"]

    def methods(self, sets: Iterable[FeatureSet] | None = None, models: Sequence[str] = ()) -> list[ModelSpec]:
        """Each model on each feature set; by default, those of the options."""
        models = models or self.settings.models or DEFAULT_MODELS
        sets = self.settings.features if sets is None else sets
        return [ModelSpec(model, feature_set, self.config.recipe(model)) for feature_set in sets for model in models]
