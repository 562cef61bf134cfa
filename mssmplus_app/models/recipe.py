"""Settings of PLS, the networks and their training."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Recipe:
    """The defaults are SV-ViT's; ``docs/models.md`` gives what each departure from the paper gains."""

    share_weights: bool = True  # one set of PLS weights for each supervertex, not for each vertex
    pool_weights: bool = True  # pull them towards those of the places where the groups differ most
    balance_families: bool = True  # each family enters PLS with the same total variance

    tokens: Literal["means", "vertices"] = "means"
    linear_path: bool = True  # a ridge model of the inputs, to which the network adds
    attention_prior: bool = True  # attention starts from where the training groups differ
    gain: bool = False  # a learned factor for each token
    position_scale: float = 0.02
    width: int = 48
    depth: int = 2
    heads: int = 3
    mlp: int = 192
    dropout: float = 0.1

    learning_rate: float = 1e-3
    weight_decay: float = 0.01
    batch_size: int = 16
    tokens_per_step: int = 512  # a training step reads so many, drawn at random; 0 for all
    epochs: int = 30
    patience: int = 10
    min_validation: int = 50  # with fewer validation people their loss is noise, and the last epoch is kept

    def tokens_read(self, n_patches: int) -> int:
        """In one training step."""
        return min(self.tokens_per_step or n_patches, n_patches)


# The paper's network and training, with no additions.
PUBLISHED = Recipe(
    share_weights=False,
    pool_weights=False,
    balance_families=False,
    tokens="vertices",
    linear_path=False,
    attention_prior=False,
    position_scale=1.0,
    depth=6,
    heads=6,
    dropout=0.25,
    learning_rate=5e-5,
    tokens_per_step=0,
    epochs=400,
    patience=40,
    min_validation=1,
)
