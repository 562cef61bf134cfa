"""One-component PLS-DA at every vertex at once.

The weights of the first component are the normalised covariances of the standardised maps with the label, so a
fit is one matrix product.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import ArrayLike

from mssmplus_app.stats.design import least_squares_projector
from mssmplus_app.stats.streaming import Features, blocks
from mssmplus_app.stats.tensors import as_float32, inverse_spread


def label_contrast(labels: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The vector whose product with a map is its weighted covariance with the label. Weight 0 leaves a person out."""
    share, known = weights / weights.sum(), np.where(weights > 0, labels, 0)
    return share * (known - share @ known)


def pls_weights(covariances: torch.Tensor) -> torch.Tensor:
    """Unit length over the maps, which are the second axis; a positive score is case-like."""
    return torch.nn.functional.normalize(covariances, dim=1, eps=1e-20)


def pls_scores(features: Features, labels: ArrayLike) -> np.ndarray:
    """The scores of the very people that the weights are fitted on.

    They separate the groups even in pure noise, so they are no input to a test or a classifier.

    Parameters
    ----------
    features : shape (n_vertices, n_maps, n_people)
    labels : shape (n_people,)
        1 for cases and 0 for controls, or any number.

    Returns
    -------
    ndarray, shape (n_vertices, n_people)

    Examples
    --------
    >>> pls_scores(np.array([[[3.0, 2.0, 1.0]]]), [0, 0, 1]).round(3).tolist()
    [[-1.0, 0.0, 1.0]]
    """
    labels = np.asarray(labels, float)
    if len(features.shape) != 3 or labels.shape != features.shape[2:] or not np.isfinite(labels).all():
        raise ValueError(
            "features must have the shape (vertices, maps, people), and labels a finite number for each person, "
            f"but their shapes are {features.shape} and {labels.shape}"
        )
    n = len(labels)
    contrast, scores = as_float32(label_contrast(labels, np.ones(n))), torch.empty(features.shape[0], 1, n)
    centred = torch.empty(0)  # reused, since fresh memory would cost as much as the arithmetic
    for span, values in blocks(features):
        level = values.mean(-1, keepdim=True)
        torch.sub(values, level, out=centred.resize_(values.shape))
        scale = inverse_spread(torch.linalg.vector_norm(centred, dim=-1) / (n - 1) ** 0.5, level[..., 0])
        weights = pls_weights(torch.bmm(contrast.expand(len(values), 1, n), centred.mT)[:, 0] * scale) * scale
        torch.bmm(weights[:, None], centred, out=scores[span])
    return scores[:, 0].numpy()


@dataclass(frozen=True)
class PublishedScores:
    """Features with one map for each set of map positions: its age-corrected score in the ``tested`` rows."""

    features: Features
    sets: Sequence[Sequence[int]]
    labels: np.ndarray
    age_basis: np.ndarray
    reference: np.ndarray
    tested: np.ndarray

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.features.shape[0], len(self.sets), len(self.tested)

    def __getitem__(self, vertices: slice) -> np.ndarray:
        values = self.features[vertices]
        scores = np.stack(
            [pls_scores(values[:, maps], self.labels) if len(maps) > 1 else values[:, maps[0]] for maps in self.sets], 1
        )
        scores -= scores.mean(-1, keepdims=True, dtype=np.float64)
        projector = least_squares_projector(self.age_basis, self.reference).astype(np.float32)
        residuals = scores[..., self.tested] - scores @ projector @ self.age_basis[self.tested].T.astype(np.float32)
        return residuals * np.stack([(np.ptp(values[:, maps], axis=2) > 0).all(1) for maps in self.sets], 1)[..., None]
