"""Rough time and memory of the group level's jobs, for sharing out workers and for telling users what to expect."""

from dataclasses import dataclass

from mssmplus_app.models.chain import ModelSpec
from mssmplus_app.models.recipes import NETWORKS
from mssmplus_app.work.resources import GB, PROCESS_GB, Cost, Resources

STREAMING_GB = 0.5  # the blocks on their way through
STEP_S = {"sv-vit": 0.01, "sv-vit-regional": 0.01, "sit": 0.15, "spiralnet": 1.7, "splinecnn": 1.4, "hgnn": 0.3}


@dataclass(frozen=True)
class Size:
    people: int
    vertices: int
    maps: int
    patches: int
    sites: int = 0

    @property
    def values(self) -> int:
        return self.people * self.vertices * self.maps

    @property
    def fold_gb(self) -> float:
        return 4 * self.maps * (self.vertices * (12 + 2 * self.sites) + self.patches * self.people) / GB


def of_folds(size: Size, count: int) -> Cost:
    """Of one pass over the features."""
    seconds = size.values * (2e-9 + count * 6e-10) * (4 if size.sites else 1)
    memory_gb = count * (size.fold_gb * (2.2 if size.sites else 1) + 0.05)
    return Cost(seconds, PROCESS_GB + STREAMING_GB + memory_gb, count * size.fold_gb)


def folds_at_once(size: Size, n_folds: int, resources: Resources) -> int:
    counts = range(1, n_folds + 1)
    return max((count for count in counts if of_folds(size, count).memory_gb <= resources.memory_gb), default=1)


def of_fit(method: ModelSpec, size: Size) -> Cost:
    maps = len(method.feature_set.maps)
    inputs = size.people * (size.vertices if method.by_vertex else size.patches * (1 if method.is_network else maps))
    seconds = 0.02 + 1e-11 * size.people * inputs + 1e-10 * size.people**3
    memory = 4.0 * (2 * inputs + size.people * size.patches * maps) + 40 * size.people**2
    if method.needs_vertices:
        seconds, memory = seconds + size.values / size.maps * maps * 5e-9, memory + STREAMING_GB * GB
    if method.is_network:
        epoch_s, step_bytes = _training(method, size)
        seconds += epoch_s * min(method.recipe.epochs, 2 * method.recipe.patience + 10)
        memory += step_bytes
    return Cost(seconds, PROCESS_GB + size.fold_gb + memory / GB, 0.001)


def _training(method: ModelSpec, size: Size) -> tuple[float, float]:
    """The seconds of an epoch and the bytes of a step, scaled from the model's own recipe on fsaverage."""
    model, recipe = NETWORKS[method.model], method.recipe
    if model.reads_supervertices:
        tokens = recipe.tokens_read(size.patches) / model.recipe.tokens_read(2560)
        scale = max(tokens, 0.3) ** 1.6 * max(recipe.depth - 1, 0.5) + method.by_vertex * size.vertices / 3e5
    else:
        scale = size.vertices / 3e5
    blocks = recipe.depth - 1 if model.is_transformer else 0
    per_scan = 4 * recipe.width * size.patches * (12 + 25 * blocks) + 160 * size.vertices * method.by_vertex
    return STEP_S[method.model] * scale * 0.7 * size.people / 16, max(recipe.batch_size, 16) * per_scan
