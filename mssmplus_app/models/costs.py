"""Rough time and memory of the group level's jobs, for sharing out workers and for telling users what to expect."""

from dataclasses import dataclass

from mssmplus_app.app.settings import Settings
from mssmplus_app.models.chain import ModelSpec
from mssmplus_app.models.recipes import NETWORKS
from mssmplus_app.surface.tiles import TILE_SIZE
from mssmplus_app.work.resources import GB, Cost, Resources

PROCESS_GB = 0.5  # Python with torch loaded
PARENT_GB = 0.8  # and the template and tables, while it waits for workers
STREAMING_GB = 0.5  # the blocks on their way through
HALF_PAGE_BYTES = 1.6e8  # one hemisphere of the store's largest page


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
    return model.step_s * scale * 0.7 * size.people / 16, max(recipe.batch_size, 16) * per_scan


def of_maps(size: Size, settings: Settings, threads: int) -> Cost:
    n_sets, permutations, share = len(settings.features), settings.permutations, _compressed_share(size, settings)
    products = size.vertices * size.maps * permutations * share * (size.people + TILE_SIZE * (share < 1))
    seconds = size.values * 2e-8 + products * 1e-11 + size.vertices * permutations * n_sets * 4e-9

    passes = size.vertices / 2 * permutations * settings.cluster_p  # of one set on one hemisphere
    labellings, results = 12 * permutations * size.people, size.vertices * (size.maps * n_sets * 50 + 1500)
    page = min(HALF_PAGE_BYTES, 2 * size.values) * (1 + share)
    tile = 4 * TILE_SIZE * (n_sets * permutations + 3 * size.maps * size.people)
    clusters = passes * (4 * n_sets + 16 * min(threads, n_sets))
    memory = labellings + results + clusters + threads * (1e8 + max(page, tile))
    return Cost(seconds / threads, PROCESS_GB + memory / GB, 2 * size.values * share / GB)


def _compressed_share(size: Size, settings: Settings) -> float:
    """What ``surface/tiles.py`` will leave of the smoothed maps: a fit to fsaverage's tiles, on the safe side."""
    patterns = 30 + 1.4e9 / max(settings.fwhm**2, 1) / size.vertices
    return patterns / TILE_SIZE if patterns < 100 and size.people > 130 and not settings.published else 1


def mapping_threads(size: Size, settings: Settings, resources: Resources) -> int:
    """As many as the processors and the memory allow."""
    counts = range(1, resources.cpus + 1)
    return max((n for n in counts if of_maps(size, settings, n).memory_gb <= resources.memory_gb), default=1)
