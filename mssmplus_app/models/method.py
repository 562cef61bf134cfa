"""A model on a feature set: what one fit is of."""

from dataclasses import dataclass

from mssmplus_app.features import FeatureSet
from mssmplus_app.models.catalogue import NETWORKS
from mssmplus_app.models.classifier import Classifier
from mssmplus_app.models.networks import build_network
from mssmplus_app.models.patches import Patches
from mssmplus_app.models.recipe import Recipe


@dataclass(frozen=True)
class Method:
    model: str
    feature_set: FeatureSet
    recipe: Recipe

    @property
    def is_network(self) -> bool:
        return self.model in NETWORKS

    @property
    def fuses(self) -> bool:
        return self.is_network and len(self.feature_set.maps) > 1

    @property
    def by_vertex(self) -> bool:
        return self.is_network and self.recipe.tokens == "vertices"

    @property
    def needs_vertices(self) -> bool:
        """Whether its inputs take more than the supervertex means of the maps."""
        return self.by_vertex or (self.fuses and not self.recipe.share_weights)

    def classifier(self, shape: tuple[int, ...], patches: Patches) -> Classifier:
        return Classifier(shape, build_network(self.model, patches, self.recipe) if self.is_network else None)
