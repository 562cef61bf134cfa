"""Rough time and memory of the group level's jobs, for sharing out workers and for telling users what to expect."""

import math
from dataclasses import dataclass

from mssmplus_app.models.chain import ModelSpec
from mssmplus_app.recipes import NETWORKS
from mssmplus_app.work.resources import GB, PROCESS_GB, Cost, Resources

STREAMING_GB = 0.5  # the blocks on their way through
RIVAL_STEP_S = {"sit": 0.15, "spiralnet": 1.7, "splinecnn": 1.4, "hgnn": 0.3}  # of 16 scans on fsaverage
TRAINING_SHARE, VALIDATION_SHARE, TEST_SHARE = 0.6, 0.15, 0.25  # of the people, with four folds
N_REGIONS = 68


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
    """Of one fold's fit, with the explanations of its test people and its part of the saved model."""
    maps = len(method.feature_set.maps)
    saved = 12 * size.vertices * maps
    seconds, means = 0.05 + saved * 3e-9, size.people * size.patches * maps * method.reads_scans
    inputs = size.people * size.vertices if method.by_vertex else means
    seconds += inputs * 4e-8 + size.people * (means * 2e-11 + method.reads_scans * size.people**2 * 6e-11)
    memory = 4.0 * (2 * inputs + 2 * means) + 40 * size.people**2
    if method.needs_vertices:
        seconds, memory = seconds + size.values / size.maps * maps * 5e-9, memory + STREAMING_GB * GB
    if method.is_network:
        seconds, memory = seconds + _network_s(method, size), memory + _step_bytes(method, size)
    return Cost(seconds, PROCESS_GB + size.fold_gb + memory / GB, 0.001 + saved / GB)


def _network_s(method: ModelSpec, size: Size) -> float:
    """A backward pass takes about two forward ones, and a test person with their explanation five."""
    recipe, training = method.recipe, TRAINING_SHARE * size.people
    stops_early = VALIDATION_SHARE * size.people >= recipe.min_validation
    epochs = min(recipe.epochs, 2 * recipe.patience) if stops_early else recipe.epochs
    calls = math.ceil(training / recipe.batch_size) + 0.5
    passes = 3 * training + VALIDATION_SHARE * size.people
    epoch_s = 0.0025 * recipe.depth * calls + passes * _forward_s(method, size, recipe.tokens_read(size.patches))
    return epochs * epoch_s + (5 * TEST_SHARE + VALIDATION_SHARE) * size.people * _forward_s(method, size, size.patches)


def _forward_s(method: ModelSpec, size: Size, tokens: int) -> float:
    """Of one scan, of which a transformer reads so many ``tokens``."""
    recipe, is_regional = method.recipe, method.model == "sv-vit-regional"
    if method.model in RIVAL_STEP_S:
        return RIVAL_STEP_S[method.model] / (3 * 16) * size.vertices / 3e5
    keys = N_REGIONS if is_regional or recipe.context == "regions" else tokens
    token_s = 1.2e-6 + 5.5e-11 * keys * recipe.width
    in_blocks = (tokens / 2 + recipe.depth * N_REGIONS) if is_regional else tokens * max(recipe.depth - 1, 0.3)
    return in_blocks * token_s + 2e-8 * (size.vertices if method.by_vertex else size.patches)


def _step_bytes(method: ModelSpec, size: Size) -> float:
    recipe = method.recipe
    blocks = recipe.depth - 1 if NETWORKS[method.model].is_transformer else 0
    per_scan = 4 * recipe.width * size.patches * (12 + 25 * blocks) + 160 * size.vertices * method.by_vertex
    return max(recipe.batch_size * recipe.tokens_read(size.patches) / size.patches, 16) * per_scan
