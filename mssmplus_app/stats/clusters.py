"""Connected clusters of vertices, for thousands of labellings."""

import numba
import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components


def find_clusters(passed: np.ndarray, adjacency: sparse.csr_array, areas: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each vertex's cluster, counted from 0 and -1 outside, and each cluster's area."""
    clusters = np.full(len(passed), -1)
    count, clusters[passed] = connected_components(adjacency[passed][:, passed], directed=False)
    return clusters, np.bincount(clusters[passed], areas[passed], count)


def largest_clusters(
    counts: np.ndarray, labellings: np.ndarray, n_labellings: int, adjacency: sparse.csr_array, areas: np.ndarray
) -> np.ndarray:
    """The area of each labelling's largest cluster.

    ``labellings`` lists, vertex after vertex, those in which it passed, and ``counts`` how many each vertex has.
    """
    starts = np.append(0, np.cumsum(counts)).astype(sparse.get_index_dtype(maxval=len(labellings)))
    passed = sparse.csr_array((np.ones(len(labellings), bool), labellings, starts), (len(counts), n_labellings)).tocsc()
    earlier = sparse.csr_array(sparse.tril(adjacency, -1))
    return _largest(passed.indptr, passed.indices, earlier.indptr, earlier.indices, areas.astype(np.float64))


@numba.njit(cache=True, nogil=True)
def _largest(
    starts: np.ndarray, vertices: np.ndarray, edge_starts: np.ndarray, earlier: np.ndarray, areas: np.ndarray
) -> np.ndarray:
    largest, slot_of = np.zeros(len(starts) - 1), np.full(len(areas), -1, np.int32)
    for labelling in range(len(largest)):
        members = vertices[starts[labelling] : starts[labelling + 1]]
        parent, size = np.arange(len(members)), areas[members]
        for slot, vertex in enumerate(members):  # union-find; the newest vertex is always its cluster's root
            slot_of[vertex] = slot
            for edge in range(edge_starts[vertex], edge_starts[vertex + 1]):
                root = slot_of[earlier[edge]]
                while root >= 0 and root != slot:
                    above, parent[root] = parent[root], slot
                    if above == root:
                        size[slot] += size[root]
                        break
                    root = above
            largest[labelling] = max(largest[labelling], size[slot])
        slot_of[members] = -1
    return largest
