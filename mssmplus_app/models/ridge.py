"""Ridge regression with covariates held equal, calibrated on its own leave-one-out predictions."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from mssmplus_app.models.outcomes import CLASSES, Outcome
from mssmplus_app.stats.design import HeldEqual
from mssmplus_app.stats.streaming import spans
from mssmplus_app.stats.tensors import as_float32

PENALTIES = np.logspace(-2, 3, 16)  # times the mean squared length of a person's inputs
COLUMNS_AT_ONCE = 2**14
BLOCK_PRIOR = 0.5  # a block's variance is drawn towards the usual one, as if by so many further degrees of freedom
BLOCK_ROUNDS = 4  # 8 or 20 gave the same accuracy
BLOCK_PEOPLE = 800  # bounds the time and memory of a Gram matrix for each block


@dataclass(frozen=True)
class Ridge:
    """A person's score is ``inputs @ coefficients + intercept``, once the covariates' effects are out of the inputs.

    ``left_out`` is each training person's score from the same fit without them, the covariates' effects included.
    """

    coefficients: Tensor
    intercept: float
    projector: np.ndarray  # (n_covariates, n_people): from the training people's values to those effects
    left_out: np.ndarray
    penalty: float


def fit_ridge(
    inputs: Tensor,
    labels: np.ndarray,
    weights: np.ndarray,
    outcome: Outcome = CLASSES,
    *,
    held: HeldEqual | None = None,
    by_evidence: bool = True,
) -> Ridge:
    """``inputs`` are (n_people, n_columns), and ``held`` has the same ``weights``.

    The penalty has the highest marginal likelihood or, without ``by_evidence``, the least leave-one-out error.
    """
    held, mean = held or HeldEqual.nothing(weights), np.average(labels, weights=weights)
    coefficients, errors, penalty = _solve(inputs, labels - mean, held, by_evidence)
    # Each person's label less what the others' covariates, and then also their inputs, make of it.
    unexplained = held.residuals(labels) / (1 - held.leverage).clip(1e-6)
    scores, contrast = unexplained - errors, held.contrast(labels)
    # Where cases are common, a plain fit of the covariates takes disease out of the inputs too. That part is put back,
    # but only as far as left-out people confirm it: in-sample it would bring the covariates back in.
    gap = max(contrast @ scores, 0) / max(contrast @ unexplained, 1e-12)
    confirmed = gap / max(float(as_float32(contrast) @ (inputs @ coefficients)), 1e-12)
    projector = held.projector[1:] - confirmed * np.outer(held.projector[1:] @ labels, contrast)
    # The others' mean label falls when a case is left out, which would read as a signal.
    others = mean - weights * (labels - mean) / (weights.sum() - weights)
    scores += gap * (labels - unexplained - others)
    slope, intercept = outcome.calibrate(scores, labels, weights, penalty=0.3, least=0.01)
    share = weights / weights.sum()
    centre = as_float32(share - share @ held.basis[:, 1:] @ projector) @ inputs
    coefficients *= slope
    return Ridge(coefficients, intercept - float(centre @ coefficients), projector, scores * slope + intercept, penalty)


def block_factors(blocks: Iterable[Tensor], labels: np.ndarray, held: HeldEqual) -> Tensor:
    """A factor for each block of columns (n_people, n_columns), so that one penalty suits them all.

    Each block's coefficients have a variance of their own, which MacKay's updates lead to a high marginal likelihood.
    """
    rows = slice(None, None, -(-len(labels) // BLOCK_PEOPLE))
    grams = torch.stack([_gram(_freed(block, held, rows)) for block in blocks])
    target = _freed(as_float32(labels - np.average(labels, weights=held.weights))[:, None], held, rows)[:, 0]
    free, size = len(target) * (1 - held.explained.sum() / len(labels)), grams.diagonal(dim1=1, dim2=2).mean(1).sum()
    if not (size > 0 and target.norm() > 0):
        return torch.ones(len(grams))
    grams, variances = grams.flatten(1).div_(size), torch.ones(len(grams))
    for _ in range(BLOCK_ROUNDS):
        inverse = torch.cholesky_inverse(
            torch.linalg.cholesky((variances @ grams).view(len(target), -1) + torch.eye(len(target)))
        )
        dual = inverse @ target
        squares = variances**2 * (grams @ torch.outer(dual, dual).flatten()).clamp(min=0) * free / (dual @ target)
        freedom, usual = variances * (grams @ inverse.flatten()), variances.log().mean().exp()
        variances = ((squares + BLOCK_PRIOR * usual) / (freedom + BLOCK_PRIOR)).clamp(max=1 / PENALTIES[0] ** 2)
    return (variances / variances.log().mean().exp()).sqrt()


def _freed(values: Tensor, held: HeldEqual, rows: slice = slice(None)) -> Tensor:
    """Some ``rows`` of ``values`` (n_people, n_columns), weighted and free of the covariates."""
    root = np.sqrt(held.weights)
    effects = as_float32(held.root_factors * root) @ values
    return (values[rows] * as_float32(root[rows, None])).addmm_(as_float32(held.axes[rows]), effects, alpha=-1)


def _gram(rows: Tensor) -> Tensor:
    return torch.from_numpy(rows.numpy() @ rows.numpy().T)  # NumPy computes only one triangle


def _solve(inputs: Tensor, labels: np.ndarray, held: HeldEqual, by_evidence: bool) -> tuple[Tensor, np.ndarray, float]:
    """The coefficients, leave-one-out errors and penalty. One eigendecomposition serves every penalty and person."""
    root, factors = np.sqrt(held.weights), held.root_factors

    def removed(values: np.ndarray) -> np.ndarray:
        return values - held.axes @ (factors @ values)

    parts = (_freed(inputs[:, columns], held) for columns in spans(inputs.shape[1], COLUMNS_AT_ONCE))
    spectrum, vectors = _principal_axes(parts, *inputs.shape)
    penalties = PENALTIES * max(spectrum.sum() / len(labels), 1e-12)
    target, shrinkage = removed(root * labels), spectrum[:, None] / (spectrum[:, None] + penalties)
    misfit = target[:, None] - vectors @ (shrinkage * (vectors.T @ target)[:, None])
    errors = removed(misfit) / (1 - held.leverage[:, None] - removed(vectors) ** 2 @ shrinkage).clip(1e-6)
    free = len(labels) - (held.explained > 1 - 1e-6).sum()
    surprise = free * np.log((target @ misfit).clip(1e-30)) - np.log1p(-shrinkage).sum(0)
    best = int((surprise if by_evidence else (errors**2).sum(0)).argmin())
    dual = root * removed(misfit[:, best]) / penalties[best]
    return as_float32(dual) @ inputs, errors[:, best] / root, float(penalties[best])


def _principal_axes(parts: Iterable[Tensor], n_rows: int, n_columns: int) -> tuple[np.ndarray, np.ndarray]:
    """Eigenvalues and eigenvectors of X X', for X in blocks of columns, through the smaller of X X' and X'X."""
    if n_columns >= n_rows:
        gram = torch.zeros(n_rows, n_rows)
        for part in parts:
            gram += _gram(part)
        spectrum, vectors = torch.linalg.eigh(gram)
    else:
        whole = torch.cat(list(parts), dim=1)
        spectrum, axes = torch.linalg.eigh(whole.T @ whole)
        vectors = torch.nn.functional.normalize(whole @ axes, dim=0)
    return spectrum.clamp(min=0).double().numpy(), vectors.double().numpy()
