from collections import defaultdict
from itertools import combinations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from scipy.cluster.hierarchy import DisjointSet
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree

from mssmplus_app.surface.face_patches import bfs
from mssmplus_app.surface.supervertices import partition


def assert_vertex_patches(mesh, labels, count):
    assert_array_equal(np.unique(labels[labels > 0]), 1 + np.arange(count))
    for label in range(1, count + 1):
        inside = np.flatnonzero(labels == label)
        assert connected_components(mesh.adjacency[inside][:, inside])[0] == 1


def assert_face_patches(mesh, cortex, regions, patches, count):
    assert len(patches.faces) == count
    assert len(np.unique(patches.faces)) == patches.faces.size
    assert patches.coverage == pytest.approx(patches.faces.size / cortex[mesh.faces].all(axis=1).sum())
    assert_array_equal(np.unique(patches.labels), np.arange(count + 1))
    assert_array_equal(np.flatnonzero(patches.labels), np.unique(mesh.faces[patches.faces]))
    assert np.all(np.diff(regions[patches.members[:, 0]]) >= 0)
    for label, (faces, members) in enumerate(zip(patches.faces, patches.members, strict=True), 1):
        vertices = np.unique(mesh.faces[faces])
        assert_array_equal(members[members >= 0], vertices)
        assert np.sum(patches.labels[vertices] == label) == np.sum(patches.labels == label)
        assert cortex[vertices].all() and regions[vertices].min() == regions[vertices].max() >= 0
        assert is_edge_connected(mesh.faces[faces])


def is_edge_connected(faces):
    groups, by_edge = DisjointSet(range(len(faces))), defaultdict(list)
    for number, corners in enumerate(np.sort(faces).tolist()):
        for edge in combinations(corners, 2):
            by_edge[edge].append(number)
            groups.merge(by_edge[edge][0], number)
    return groups.n_subsets == 1


@st.composite
def atlases(draw):
    """The centres of 1 to 30 regions, and a number of patches."""
    rng = np.random.default_rng(draw(st.integers(0, 1000)))
    directions = rng.normal(size=(draw(st.integers(1, 30)), 3))
    return directions / np.linalg.norm(directions, axis=1, keepdims=True), draw(st.integers(40, 200))


@given(atlas=atlases())
def test_both_methods_keep_their_promises_for_any_atlas(template, atlas):
    side, (centres, count) = template.hemispheres[0], atlas
    regions = KDTree(centres).query(side.sphere.coordinates / 100)[1]
    cap = side.sphere.coordinates[:, 2] > 50

    labels = partition(side.white, cap, regions, count)

    assert_array_equal(labels > 0, cap)
    assert_vertex_patches(side.white, labels, count)
    assert_face_patches(side.white, cap, regions, bfs(side.white, cap, regions, count), count)


def test_patches_follow_the_regions_in_order_and_repeat(template):
    for side in template:
        labels = partition(side.white, side.cortex, side.regions, 80)
        in_one_piece = [
            side.white.largest_piece(side.cortex & (side.regions == each)) for each in set(side.regions) - {-1}
        ]
        pairs = np.unique(np.column_stack([labels, side.regions])[np.any(in_one_piece, axis=0)], axis=0)  # no specks
        assert len(pairs) == 80 and np.all(np.diff(pairs[:, 1]) >= 0)
        assert_array_equal(labels, partition(side.white, side.cortex, side.regions, 80))


def test_specks_and_unlabelled_cortex_join_the_region_around_them(template):
    side = template.hemispheres[0]
    regions = (side.sphere.coordinates[:, 2] > 0).astype(int)
    flawed = regions.copy()
    flawed[np.flatnonzero(side.cortex & (side.sphere.coordinates[:, 2] > 50))[:2]] = 0, -1
    assert_array_equal(partition(side.white, side.cortex, flawed, 2), (1 + regions) * side.cortex)


def test_patches_of_a_vertex_or_two_are_still_whole(template):
    side = template.hemispheres[0]
    cap = side.sphere.coordinates[:, 2] > 90
    assert_vertex_patches(side.white, partition(side.white, cap, np.zeros(len(cap), int), 400), 400)
    assert_face_patches(side.white, cap, cap * 1, bfs(side.white, cap, cap * 1, 300), 300)


@pytest.mark.parametrize("count", [0, 33, 20_000])
def test_a_count_that_cannot_be_met_is_refused(template, count):
    side = template.hemispheres[0]
    with pytest.raises(ValueError, match="Choose a number from 34 to"):
        partition(side.white, side.cortex, side.regions, count)


def test_more_face_patches_than_faces_are_refused(template):
    side = template.hemispheres[0]
    with pytest.raises(ValueError, match="20,000 supervertices cannot be made"):
        bfs(side.white, side.cortex, side.regions, 20_000)


def test_partition_on_fsaverage(fsaverage):
    for side, island in zip(fsaverage, ([102161, 102162], []), strict=True):
        labels = partition(side.white, side.cortex, side.regions, 1280)

        assert_vertex_patches(side.white, labels, 1280)
        assert_array_equal(np.flatnonzero((labels > 0) != side.cortex), island)
        sizes = np.bincount(labels)[1:]
        assert sizes.std() / sizes.mean() <= 0.05
        by_region = np.zeros((1281, side.regions.max() + 2), int)
        np.add.at(by_region, (labels, side.regions), 1)
        assert (sizes - by_region[1:].max(axis=1)).sum() < 0.001 * sizes.sum()  # stray specks


def test_bfs_on_fsaverage_reaches_the_largest_possible_size(fsaverage):
    side = fsaverage.hemispheres[0]

    patches = bfs(side.white, side.cortex, side.regions, 1280)

    assert_face_patches(side.white, side.cortex, side.regions, patches, 1280)
    corners = np.where(side.cortex, side.regions, -1)[side.white.faces]
    region_faces = np.bincount(corners[(np.ptp(corners, axis=1) == 0) & (corners[:, 0] >= 0), 0])
    assert np.sum(region_faces // (patches.faces.shape[1] + 1)) < 1280
