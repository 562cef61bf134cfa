"""The networks that the paper compares SV-ViT with. They read every vertex, on fsaverage's icospheres."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from scipy import sparse
from torch import Tensor, nn

from mssmplus_app.io.template import Template
from mssmplus_app.models.networks.transformers import SVViT
from mssmplus_app.models.patches import Patches
from mssmplus_app.recipes import Recipe
from mssmplus_app.surface.icosphere import Icosphere

COARSEST_LEVEL = 2  # 162 vertices a hemisphere
Convolution = Callable[[Icosphere, int, int], nn.Module]


class MeshEncoder(nn.Module):
    """One convolution for each level of the sphere, the same for both hemispheres, then a linear classifier.

    ``convolution(sphere, n_in, n_out)`` makes a layer from (vertices, batch, n_in) to (coarser vertices, batch, n_out).
    Pooling keeps the next level's vertices, so a layer is computed at those only; their neighbours cover the rest.
    """

    def __init__(self, patches: Patches, recipe: Recipe, convolution: Convolution, activation: nn.Module) -> None:
        super().__init__()
        sphere, channels = icosphere_of(patches.template), 1
        self.to_spheres = SparseProduct(sphere_selection(patches.template))
        self.layers = nn.Sequential()
        while sphere.level > COARSEST_LEVEL:
            wider = recipe.width * (2 if sphere.level == COARSEST_LEVEL + 1 else 1)
            self.layers.extend([convolution(sphere, channels, wider), activation])
            sphere, channels = sphere.coarser, wider
        self.head = nn.Sequential(
            nn.Flatten(), nn.Dropout(recipe.dropout), nn.Linear(2 * sphere.n_vertices * channels, 1)
        )

    def forward(self, scores: Tensor) -> Tensor:
        """(batch, n_cortex, 1) to (batch,) logits."""
        batch = len(scores)
        # Vertices lead, so that neighbours are gathered as whole rows, and the hemispheres join the batch.
        encoded = self.layers(self.to_spheres(scores.transpose(0, 1)).view(-1, 2 * batch, 1))
        return self.head(encoded.view(2 * len(encoded), batch, -1).transpose(0, 1))[:, 0]


class TapConvolution(nn.Module):
    """A linear layer over ``n_taps`` fixed sums of neighbours; row ``v * n_taps + t`` of ``taps`` is tap t at v."""

    def __init__(self, taps: sparse.sparray, n_taps: int, n_in: int, n_out: int) -> None:
        super().__init__()
        self.taps, self.n_taps, self.linear = SparseProduct(taps), n_taps, nn.Linear(n_taps * n_in, n_out)

    def forward(self, values: Tensor) -> Tensor:
        tapped = self.taps(values).unflatten(0, (-1, self.n_taps))  # (vertices, taps, batch, channels)
        return self.linear(tapped.transpose(1, 2).flatten(2))


class SparseProduct(nn.Module):
    """A fixed sparse matrix, applied along the first axis.

    The gradient uses the stored transpose. Torch's own would scatter, which is slower, and on a GPU not repeatable.
    """

    def __init__(self, matrix: sparse.sparray) -> None:
        super().__init__()
        self.matrix, self.transpose = _Rows(matrix), _Rows(matrix.T)

    def forward(self, values: Tensor) -> Tensor:
        return _Product.apply(values.flatten(1).float(), self).unflatten(1, values.shape[1:])


class _Rows(nn.Module):
    def __init__(self, matrix: sparse.sparray) -> None:
        super().__init__()
        rows = sparse.csr_array(matrix)
        self.columns = nn.Buffer(torch.tensor(rows.indices, dtype=torch.int32), persistent=False)
        self.starts = nn.Buffer(torch.tensor(rows.indptr[:-1], dtype=torch.int32), persistent=False)
        self.weights = nn.Buffer(torch.tensor(rows.data, dtype=torch.float32), persistent=False)

    def forward(self, dense: Tensor) -> Tensor:
        return nn.functional.embedding_bag(
            self.columns, dense.contiguous(), self.starts, mode="sum", per_sample_weights=self.weights
        )


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, dense: Tensor, product: SparseProduct) -> Tensor:
        context.product = product
        return product.matrix(dense.detach())

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return context.product.transpose(gradient), None


def icosphere_of(template: Template) -> Icosphere:
    """Both hemispheres of every fsaverage have the same sphere."""
    sphere = template.hemispheres[0].sphere
    return Icosphere(sphere.coordinates, sphere.faces)


def sphere_selection(template: Template) -> sparse.csr_array:
    """From a cortex vector to both whole spheres, 0 on the medial wall; left and right vertices alternate."""
    positions = template.to_meshes(np.arange(template.n_cortex), outside=-1)
    return selection(np.column_stack(list(positions.values())).ravel(), template.n_cortex)


def selection(indices: np.ndarray, n_columns: int) -> sparse.csr_array:
    """The matrix that picks these entries of a vector, and gives 0 for an index of -1."""
    rows = np.flatnonzero(indices >= 0)
    return sparse.csr_array((np.ones(len(rows)), (rows, indices[rows])), (len(indices), n_columns))


SPIRAL_LENGTH = 9


def spiralnet(patches: Patches, recipe: Recipe) -> nn.Module:
    return MeshEncoder(patches, recipe, spiral_convolution, nn.ELU())


def spiral_convolution(sphere: Icosphere, n_in: int, n_out: int) -> nn.Module:
    return TapConvolution(selection(spirals(sphere).ravel(), sphere.n_vertices), SPIRAL_LENGTH, n_in, n_out)


def spirals(sphere: Icosphere) -> np.ndarray:
    """For each vertex of the coarser level: itself, then ring after ring, each anticlockwise from the same side."""
    step = sphere.adjacency.astype(np.int32)
    centre = sparse.eye_array(sphere.coarser.n_vertices, sphere.n_vertices, format="csr")
    first, within_two = centre @ step, centre @ step @ step > 0
    nearness = (centre * 2 + first + within_two).tocoo()  # 3 for the centre, 2 in the first ring, 1 in the second
    east, north = sphere.tangent_offsets(nearness.row, nearness.col).T
    # The rings start off the axes, where the symmetric mesh has vertices that rounding could put first or last.
    order = np.lexsort(((np.arctan2(north, east) - 0.1) % (2 * np.pi), -nearness.data, nearness.row))
    starts = np.searchsorted(nearness.row[order], np.arange(centre.shape[0]))
    return nearness.col[order][starts[:, None] + np.arange(SPIRAL_LENGTH)]


KERNEL_SIZE = 3  # control values along each of the two axes


def splinecnn(patches: Patches, recipe: Recipe) -> nn.Module:
    return MeshEncoder(patches, recipe, spline_convolution, nn.ELU())


def spline_convolution(sphere: Icosphere, n_in: int, n_out: int) -> nn.Module:
    """One tap for each control value, a weighted mean over the neighbours, and a last one for the vertex itself."""
    n_kept, n_taps = sphere.coarser.n_vertices, KERNEL_SIZE**2 + 1
    centres, neighbours = sphere.adjacency[:n_kept].nonzero()
    offsets = sphere.tangent_offsets(centres, neighbours)
    weights = spline_basis(0.5 + offsets / (2 * np.abs(offsets).max())) / np.bincount(centres)[centres, None]
    edges, taps = weights.nonzero()
    rows = np.concatenate([centres[edges] * n_taps + taps, np.arange(1, n_kept + 1) * n_taps - 1])
    columns = np.concatenate([neighbours[edges], np.arange(n_kept)])
    entries = np.concatenate([weights[edges, taps], np.ones(n_kept)])
    matrix = sparse.csr_array((entries, (rows, columns)), (n_kept * n_taps, sphere.n_vertices))
    return TapConvolution(matrix, n_taps, n_in, n_out)


def spline_basis(pseudo_coordinates: np.ndarray) -> np.ndarray:
    """(n, 2) in the unit square to (n, KERNEL_SIZE**2): products of open B-splines of degree 1."""
    hats = (1 - np.abs(pseudo_coordinates[..., None] * (KERNEL_SIZE - 1) - np.arange(KERNEL_SIZE))).clip(0)
    return (hats[:, 0, :, None] * hats[:, 1, None, :]).reshape(len(hats), -1)


def hgnn(patches: Patches, recipe: Recipe) -> nn.Module:
    return MeshEncoder(patches, recipe, HypergraphConvolution, nn.ReLU())


class HypergraphConvolution(nn.Module):
    """Dv^-1 H W De^-1 H' X Theta at the coarser level's vertices, where W holds the groups' learned weights."""

    def __init__(self, sphere: Icosphere, n_in: int, n_out: int) -> None:
        super().__init__()
        groups, n_kept = hyperedge_groups(sphere), sphere.coarser.n_vertices
        self.messages = SparseProduct(
            sparse.vstack([group[:n_kept] @ (group / group.sum(axis=0)).T for group in groups])
        )
        degrees = np.stack([group[:n_kept].sum(axis=1) for group in groups])
        self.degrees = nn.Buffer(torch.tensor(degrees, dtype=torch.float32), persistent=False)
        self.group_logits, self.linear = nn.Parameter(torch.zeros(len(groups))), nn.Linear(n_in, n_out)

    def forward(self, values: Tensor) -> Tensor:
        weights = self.group_logits.sigmoid()[:, None]
        shares = weights / (weights * self.degrees).sum(0)  # (groups, vertices)
        return self.linear((shares[..., None, None] * self.messages(values).unflatten(0, shares.shape)).sum(0))


def hyperedge_groups(sphere: Icosphere) -> list[sparse.sparray]:
    """Incidence matrices (n_vertices, n_hyperedges): of the mesh's edges, and of each vertex with its neighbours."""
    ends = np.stack(sparse.triu(sphere.adjacency).nonzero())
    edges = sparse.csr_array((np.ones(ends.size), (ends.ravel(), np.tile(np.arange(ends.shape[1]), 2))))
    return [edges, sphere.neighbourhoods]


FINEST_LEVEL = 6
LEVELS_IN_A_PATCH = 4  # 153 vertices


class SiT(nn.Module):
    """From scores (batch, n_cortex, 1) to logits. Only the template of ``patches`` is used."""

    def __init__(self, patches: Patches, recipe: Recipe) -> None:
        super().__init__()
        sphere, to_spheres = icosphere_of(patches.template), sphere_selection(patches.template)
        while sphere.level > FINEST_LEVEL:
            rings = sphere.neighbourhoods[: sphere.coarser.n_vertices]
            to_spheres = sparse.kron(rings / rings.sum(axis=1)[:, None], sparse.eye_array(2)) @ to_spheres
            sphere = sphere.coarser
        triangles = sphere.triangular_patches(LEVELS_IN_A_PATCH)
        self.to_spheres = SparseProduct(to_spheres / triangles.shape[1])
        self.transformer = SVViT(replace(patches, members=np.vstack([2 * triangles, 2 * triangles + 1])), recipe)
        # Random filters, learned at the full rate, fit the noise of a few hundred people. So each channel starts as a
        # multiple of the patch's mean, with a bias as large, lest layer norm leave only that mean's sign.
        self.transformer.embed.weight.data[:] = torch.randn(recipe.width, 1)
        nn.init.normal_(self.transformer.embed.bias)

    def forward(self, scores: Tensor) -> Tensor:
        return self.transformer(self.to_spheres(scores.transpose(0, 1)).transpose(0, 1))
