"""Ridge classification whose penalty and probabilities both come from leave-one-out predictions."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch

from mssmplus_app.stats.design import logistic_fit
from mssmplus_app.stats.streaming import spans
from mssmplus_app.stats.tensors import as_float32, product

PENALTIES = np.logspace(-2, 3, 16)  # times the mean squared length of a person's inputs
COLUMNS_AT_ONCE = 2**14


@dataclass(frozen=True)
class Ridge:
    """``inputs @ coefficients + intercept`` is a logit; ``left_out`` is each training person's, fitted without them."""

    coefficients: torch.Tensor
    intercept: float
    left_out: np.ndarray
    penalty: float


def fit_ridge(inputs: torch.Tensor, labels: np.ndarray, weights: np.ndarray) -> Ridge:
    """``inputs`` (n_people, n_columns). One eigendecomposition serves every penalty and every left-out person."""
    share, root = weights / weights.sum(), np.sqrt(weights)
    centre, mean_label = as_float32(share) @ inputs, share @ labels

    def scaled(columns: slice) -> torch.Tensor:
        return (inputs[:, columns] - centre[columns]).mul_(as_float32(root)[:, None])

    column_spans = list(spans(inputs.shape[1], COLUMNS_AT_ONCE))
    spectrum, vectors = _principal_axes(map(scaled, column_spans), *inputs.shape)
    penalties = PENALTIES * max(spectrum.sum() / len(labels), 1e-12)
    target, shrinkage = root * (labels - mean_label), spectrum[:, None] / (spectrum[:, None] + penalties)
    misfit = target[:, None] - vectors @ (shrinkage * (vectors.T @ target)[:, None])
    left_out_misfit = misfit / (1 - share[:, None] - vectors**2 @ shrinkage)
    best = int((left_out_misfit**2).sum(0).argmin())
    dual = as_float32(misfit[:, best] / penalties[best])
    coefficients = torch.cat([dual @ scaled(span) for span in column_spans])
    # The others' mean label is taken out: it falls when a case is left out, which would read as a signal.
    scores = labels - left_out_misfit[:, best] / root - (mean_label - share * labels) / (1 - share)
    spread = max(scores.std(), 1e-12)
    (slope,), intercept = logistic_fit(scores[:, None] / spread, labels, weights, penalty=0.3)
    if slope <= 0:  # no signal; a model turned upside down would only fit chance
        slope, intercept = 0.01, float(np.log(mean_label / (1 - mean_label)))
    coefficients *= slope / spread
    left_out = scores * slope / spread + intercept
    return Ridge(coefficients, intercept - float(centre @ coefficients), left_out, float(penalties[best]))


def _principal_axes(parts: Iterable[torch.Tensor], n_rows: int, n_columns: int) -> tuple[np.ndarray, np.ndarray]:
    """Eigenvalues and eigenvectors of X X', for X in blocks of columns, through the smaller of X X' and X'X."""
    if n_columns >= n_rows:
        gram = torch.zeros(n_rows, n_rows)
        for part in parts:
            gram += product(part, part)
        spectrum, vectors = torch.linalg.eigh(gram)
    else:
        whole = torch.cat(list(parts), dim=1)
        spectrum, axes = torch.linalg.eigh(whole.T @ whole)
        vectors = torch.nn.functional.normalize(whole @ axes, dim=0)
    return spectrum.clamp(min=0).double().numpy(), vectors.double().numpy()
