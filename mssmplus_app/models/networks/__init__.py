"""The networks that ``recipes.py`` names. Each maps its inputs (batch, n, channels) to logits (batch,).

n is the number of supervertices where the recipe's ``tokens`` are ``means``, and of cortex vertices otherwise.
"""

from pkgutil import resolve_name

from torch import nn

from mssmplus_app.models.patches import Patches
from mssmplus_app.recipes import NETWORKS, Recipe


def build_network(name: str, patches: Patches, recipe: Recipe, channels: int = 1) -> nn.Module:
    """A network that reads supervertices takes the number of ``channels`` as a third argument, which defaults to 1."""
    build = resolve_name(f"{__name__}.{NETWORKS[name].network}")
    return build(patches, recipe, channels) if channels > 1 else build(patches, recipe)
