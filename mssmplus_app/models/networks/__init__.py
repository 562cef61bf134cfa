"""The networks of ``models/catalogue.py``. Each maps PLS scores (batch, n, 1) to logits (batch,).

n is the number of supervertices where the recipe's ``tokens`` are ``means``, and of cortex vertices otherwise.
"""

from pkgutil import resolve_name

from torch import nn

from mssmplus_app.models.patches import Patches
from mssmplus_app.models.recipes import NETWORKS, Recipe


def build_network(name: str, patches: Patches, recipe: Recipe) -> nn.Module:
    return resolve_name(f"{__name__}.{NETWORKS[name].network}")(patches, recipe)
