from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.interpolate import RegularGridInterpolator
from scipy.spatial import ConvexHull
from scipy.spatial.distance import pdist

from mssmplus_app.models.networks import build_network
from mssmplus_app.models.networks.rivals import (
    HypergraphConvolution,
    SparseProduct,
    icosphere_of,
    spirals,
    spline_convolution,
)
from mssmplus_app.models.patches import Patches
from mssmplus_app.recipes import NETWORKS
from mssmplus_app.surface.icosphere import Icosphere

RIVALS = ["sit", "spiralnet", "splinecnn", "hgnn"]


@pytest.fixture(scope="module")
def patches(template):
    return Patches.make(template)


@pytest.fixture(scope="module")
def ico2(template):
    return icosphere_of(template).coarser.coarser.coarser


def build(name, patches):
    torch.manual_seed(0)
    return build_network(name, patches, NETWORKS[name].recipe).eval()


def test_a_coarser_sphere_is_the_convex_hull_of_its_vertices(ico2):
    assert (ico2.level, ico2.n_vertices) == (2, 162)
    hull = ConvexHull(ico2.coordinates).simplices
    assert sorted(np.sort(ico2.faces).tolist()) == sorted(np.sort(hull).tolist())
    assert np.all(np.linalg.det(ico2.coordinates[ico2.faces]) > 0)


def test_a_sphere_in_another_order_is_refused(ico2, rng):
    with pytest.raises(ValueError, match="vertex order"):
        Icosphere(ico2.coordinates, rng.permutation(162)[ico2.faces]).triangular_patches(1)


def test_triangular_patches_cover_the_sphere_in_one_layout(template):
    sphere = icosphere_of(template)
    triangles = sphere.triangular_patches(4)
    assert triangles.shape == (80, 153)
    assert len(np.unique(triangles)) == sphere.n_vertices
    distances = [pdist(sphere.coordinates[triangle]) for triangle in triangles]
    assert np.corrcoef(distances).min() > 0.97


@given(seed=st.integers(0, 1000), density=st.floats(0.05, 1))
def test_sparse_product_and_its_gradient_match_the_dense_ones(seed, density):
    rng = np.random.default_rng(seed)
    matrix = sparse.random_array((7, 5), density=density, rng=rng, dtype=np.float32)
    values = torch.tensor(rng.normal(size=(5, 2, 3)), dtype=torch.float32, requires_grad=True)
    results = SparseProduct(matrix)(values), torch.tensordot(torch.tensor(matrix.toarray()), values, 1)
    torch.testing.assert_close(*results)
    torch.testing.assert_close(*(torch.autograd.grad(result.square().sum(), values) for result in results))


def test_a_spiral_walks_anticlockwise_round_the_first_ring_and_into_the_second(ico2):
    adjacent, points = ico2.adjacency.toarray(), ico2.coordinates
    assert_array_equal(spirals(ico2)[:, 0], np.arange(42))
    for centre, *rest in spirals(ico2):
        ring, beyond = np.split(rest, [adjacent[centre].sum()])
        assert sorted(ring) == list(np.flatnonzero(adjacent[centre]))
        assert np.all(np.cross(points[ring], points[np.roll(ring, -1)]) @ points[centre] > 0)
        assert not adjacent[centre, beyond].any() and adjacent[ring][:, beyond].any(axis=0).all()


def test_spline_convolution_follows_its_formula(ico2, rng):
    layer, values = spline_convolution(ico2, 1, 1), rng.normal(size=162)
    weights = layer.linear.weight.detach().numpy()[0].astype(float)
    kernel = RegularGridInterpolator(([-1, 0, 1], [-1, 0, 1]), weights[:9].reshape(3, 3))
    centres, neighbours = ico2.adjacency[:42].nonzero()
    offsets = ico2.tangent_offsets(centres, neighbours)
    messages = values[neighbours] * kernel(offsets / np.abs(offsets).max())
    expected = [messages[centres == vertex].mean() + weights[9] * values[vertex] for vertex in range(42)]

    result = layer(torch.tensor(values).view(-1, 1, 1)) - layer.linear.bias

    assert_allclose(result.detach().ravel(), expected, atol=1e-6)


def test_hypergraph_convolution_follows_its_formula(ico2, rng):
    layer, values = HypergraphConvolution(ico2, 2, 3), rng.normal(size=(162, 2))
    layer.group_logits.data = torch.tensor([0.2, 0.9]).logit()
    adjacent, identity = ico2.adjacency.toarray(), np.eye(162)
    pairs = [identity[a] + identity[b] for a, b in np.argwhere(np.triu(adjacent))]
    incidence, weights = np.vstack([pairs, adjacent + identity]).T, np.repeat([0.2, 0.9], [len(pairs), 162])
    smoothing = np.diag(1 / (incidence @ weights)) @ incidence @ np.diag(weights / incidence.sum(0)) @ incidence.T

    expected = layer.linear(torch.tensor(smoothing @ values, dtype=torch.float32))

    torch.testing.assert_close(layer(torch.tensor(values)[:, None])[:, 0], expected[:42])


@pytest.mark.parametrize("name", RIVALS)
def test_a_rival_scores_each_person_alone_and_ignores_supervertices(name, patches):
    network = build(name, patches)
    scores = torch.randn(3, patches.template.n_cortex, 1)
    logits = network(scores)
    assert logits.shape == (3,) and logits.std() > 1e-5
    torch.testing.assert_close(logits, torch.cat([network(person[None]) for person in scores]))
    torch.testing.assert_close(logits, build(name, Patches.make(patches.template, "blind", 5))(scores))


@pytest.mark.parametrize("name", RIVALS)
def test_every_vertex_and_every_weight_counts(name, patches):
    assert_all_count(build(name, patches), patches.template.n_cortex)


@pytest.mark.parametrize("name", RIVALS)
def test_every_vertex_counts_at_full_resolution(name, patches, fsaverage):
    assert_all_count(build(name, replace(patches, template=fsaverage)), fsaverage.n_cortex)


def assert_all_count(network, n_cortex):
    scores = torch.randn(2, n_cortex, 1, requires_grad=True)
    network(scores).sum().backward()
    assert scores.grad.any(dim=0).all()
    assert all(parameter.grad.any() for parameter in network.parameters())
