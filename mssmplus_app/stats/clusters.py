"""Which labellings pass at each vertex, and the connected clusters of each, for thousands of labellings."""

import numba
import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components


def find_clusters(passed: np.ndarray, adjacency: sparse.csr_array, areas: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each vertex's cluster, counted from 0 and -1 outside, and each cluster's area.

    ``passed`` is a mask, or holds signs. Vertices of different signs are in different clusters.
    """
    clusters, count = np.full(len(passed), -1), 0
    for mask in (passed > 0, passed < 0):
        found, numbers = connected_components(adjacency[mask][:, mask], directed=False)
        clusters[mask], count = numbers + count, count + found
    return clusters, np.bincount(clusters[clusters >= 0], areas[clusters >= 0], count)


def passing(
    table: np.ndarray, n_labellings: int, reached: np.ndarray, least: float, most: int
) -> dict[str, np.ndarray]:
    """At each vertex, a row of ``table``, the labellings that exceed ``least`` and are among the ``most`` highest.

    Signs are ignored, and the observed labelling is the first. The row's ``tally`` comes with them.
    """
    counts, passes = np.zeros(len(table), np.int32), np.empty(len(table) * min(most, n_labellings) + 1, np.int32)
    tallies = np.zeros((len(table), 2))
    _pass(table, n_labellings, reached, np.float32(least), most, tallies, counts, passes)
    passed = (counts > 0) & (passes[np.cumsum(counts) - counts] == 0)
    return {"tally": tallies, "passed": passed, "pass_counts": counts, "passes": passes[: counts.sum()].copy()}


@numba.njit(cache=True, nogil=True)
def tally(table: np.ndarray, n_labellings: int, reached: np.ndarray, tallies: np.ndarray) -> None:
    """Add to each vertex's two ``tallies``: the labellings as far from 0 as ``reached``, and their sum of squares."""
    for vertex in range(len(table)):
        _tally_row(table[vertex], n_labellings, reached[vertex], tallies[vertex])


@numba.njit(cache=True, nogil=True, fastmath={"reassoc", "contract"})
def _tally_row(row: np.ndarray, length: int, limit: np.float32, tallies: np.ndarray) -> None:
    count, squares = np.int32(0), np.float32(0)
    for place in range(length):
        count = np.int32(count + np.int32(abs(row[place]) >= limit))
        squares += row[place] * row[place]
    tallies[0] += count
    tallies[1] += squares


@numba.njit(cache=True, nogil=True)
def _pass(
    table: np.ndarray,
    length: int,
    reached: np.ndarray,
    least: np.float32,
    most: int,
    tallies: np.ndarray,
    counts: np.ndarray,
    passes: np.ndarray,
) -> None:
    places, values = np.empty(length + 1, np.uint32), np.empty(length, np.float32)
    used, threshold = 0, least
    for vertex in range(len(table)):
        row = table[vertex]
        _tally_row(row, length, reached[vertex], tallies[vertex])
        for share in (0.82, 0.5, 0.0):  # the last vertex's threshold, a little lowered, leaves few values to be ranked
            guess, count = max(np.float32(share * threshold), least), np.uint64(0)
            for place in range(length):  # without a branch, which the processor would often guess wrong
                places[count] = place
                count += np.uint64(abs(row[place]) > guess)
            if count > most or guess == least:
                break
        for slot in range(count):
            values[slot] = abs(row[places[slot]])
        threshold = _ranked(values.view(np.int32), np.int64(count), most) if count > most else least
        for slot in range(count):
            passes[used + counts[vertex]] = places[slot]
            counts[vertex] += values[slot] > threshold
        used += counts[vertex]


@numba.njit(cache=True, nogil=True)
def _ranked(bits: np.ndarray, length: np.int64, rank: int) -> np.float32:
    """Of positive numbers, the one after the ``rank`` highest. They are ordered like their bits, found one by one."""
    found = np.int32(0)
    for bit in range(30, -1, -1):
        trial, count = np.int32(found | (1 << bit)), np.int32(0)
        for place in range(length):
            count = np.int32(count + np.int32(bits[place] >= trial))
        found = trial if count > rank else found
    return np.int32(found).view(np.float32)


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
