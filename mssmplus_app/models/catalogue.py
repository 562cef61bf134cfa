"""The values of ``--models``: the one list of them. It loads no torch, so that ``--help`` can read it."""

from dataclasses import dataclass, field, replace

from mssmplus_app.models.recipe import PUBLISHED, Recipe


@dataclass(frozen=True)
class Model:
    """A baseline or, with a ``network``, what ``models/networks/MODULE.py`` builds as ``NAME(patches, recipe)``."""

    title: str
    network: str | None = None  # MODULE:NAME
    recipe: Recipe = field(default_factory=Recipe)
    published: Recipe | None = None  # where the paper gives one
    is_transformer: bool = False  # so depth, heads and mlp apply
    step_s: float = 1.0  # of 16 scans on fsaverage and one core, with their share of testing; for what --dry-run tells

    @property
    def reads_supervertices(self) -> bool:
        return self.network is not None and self.recipe.tokens == "means"


# The rivals read every vertex and have no linear path. SiT keeps the gain, without which few people teach it little.
RIVAL = Recipe(tokens="vertices", linear_path=False, attention_prior=False, tokens_per_step=0, min_validation=1)
SIT = replace(RIVAL, gain=True, mlp=48, learning_rate=3e-3, weight_decay=2.0, epochs=20)
CONVOLUTIONAL = replace(RIVAL, width=16, dropout=0.5)

MODELS = {
    "sv-vit": Model("SV-ViT", "svvit:SVViT", published=PUBLISHED, is_transformer=True, step_s=0.12),
    "sv-vit-regional": Model("Regional SV-ViT", "regional:RegionalSVViT", is_transformer=True, step_s=0.035),
    "sit": Model("SiT", "sit:SiT", SIT, is_transformer=True, step_s=0.15),
    "spiralnet": Model("SpiralNet++", "spiralnet:spiralnet", replace(CONVOLUTIONAL, learning_rate=5e-4), step_s=1.7),
    "splinecnn": Model("SplineCNN", "splinecnn:splinecnn", CONVOLUTIONAL, step_s=1.4),
    "hgnn": Model("HGNN+", "hgnn:hgnn", replace(CONVOLUTIONAL, learning_rate=3e-3), step_s=0.3),
    "linear": Model("Linear model"),
    "covariates": Model("Covariates alone"),
}
NETWORKS = {name: model for name, model in MODELS.items() if model.network}
