"""Shortest paths between the switches of any graph, without a table for every pair."""

from typing import NamedTuple

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import shortest_path

from topodiag.arrays import Ints, mix

UNREACHABLE = np.iinfo(np.int16).max


class Choices(NamedTuple):
    """For each question, the links `links[start : start + size]`."""

    start: Ints
    size: Ints
    links: Ints

    def all(self) -> tuple[Ints, Ints]:
        """Return a row for every choice: its question, and its link."""
        question, position = spread(self.start, self.size)
        return question, self.links[position]


def spread(start: Ints, count: Ints) -> tuple[Ints, Ints]:
    """Return a row for every member of the ranges: its range's number, and the member."""
    owner = np.repeat(np.arange(len(start)), count)
    return owner, np.arange(len(owner)) + (start - np.cumsum(count) + count)[owner]


def _number_by_neighbours(own: Ints, tail: Ints, colour_of_head: Ints) -> Ints:
    """Number vertices so that those alike in `own` and in their set of neighbours' colours are equal."""
    span = int(colour_of_head.max(initial=0)) + 1
    vertex, colour = np.divmod(np.unique(tail.astype(np.int64) * span + colour_of_head), span)
    signature = mix(own, 1)
    np.bitwise_xor.at(signature, vertex, mix(colour, 2))
    return np.unique(signature, return_inverse=True)[1]


def alike_switches(n_switches: int, tail: Ints, head: Ints, apart: Ints) -> Ints:
    """Give one number to switches that the wiring cannot tell apart, and its own to each of `apart`.

    This is colour refinement: switches stay together while their neighbours have the same numbers.
    """
    colour: Ints = np.zeros(n_switches, np.int64)
    colour[apart] = apart + 1
    while True:
        finer = _number_by_neighbours(colour, tail, colour[head])
        if len(np.unique(finer)) == len(np.unique(colour)):
            return finer
        colour = finer


class Paths:
    """The next hops towards each target, over directed links that all have a reverse."""

    def __init__(self, n_vertices: int, tail: Ints, head: Ints, targets: Ints) -> None:
        self.head = head
        self._n_vertices = n_vertices
        ends = tail.astype(np.int64) * n_vertices + head
        self._by_ends = np.argsort(ends, kind="stable")
        self._ends = ends[self._by_ends]
        # Listing each neighbour's first cable before any second one lets consecutive choices change switch.
        copy = np.arange(len(ends)) - np.searchsorted(self._ends, self._ends)
        self._by_tail = self._by_ends[np.lexsort((copy, tail[self._by_ends]))]
        self._degree = np.bincount(tail, minlength=n_vertices)
        # Twins, such as the leaves of a pod, have the same neighbours: one search serves them all.
        alone = np.where(self._degree == 0, np.arange(n_vertices), -1)
        self._twin = _number_by_neighbours(alone, tail, head)
        n_twins = int(self._twin.max(initial=0)) + 1
        graph = coo_array(
            (np.ones(len(tail)), (self._twin[tail], self._twin[head])), (n_twins, n_twins)
        ).tocsr()
        graph.indices, graph.indptr = graph.indices.astype(np.int32), graph.indptr.astype(np.int32)
        sources = np.unique(self._twin[targets])
        self._row = np.searchsorted(sources, self._twin)
        self._hops = np.empty((len(sources), n_twins), np.int16)
        for first in range(0, len(sources), 256):
            found = shortest_path(graph, "D", unweighted=True, indices=sources[first : first + 256])
            self._hops[first : first + 256] = np.minimum(found, UNREACHABLE)

    def hops(self, at: Ints, target: Ints) -> Ints:
        """Return the length of each shortest path, or UNREACHABLE."""
        hops = self._hops[self._row[target], self._twin[at]]
        return np.where((hops == 0) & (at != target), 2, hops)

    def next_links(self, at: Ints, target: Ints) -> Choices:
        """Return the links that lead from each vertex one hop nearer to its target."""
        ends = at.astype(np.int64) * self._n_vertices + target
        start = np.searchsorted(self._ends, ends)
        count = np.searchsorted(self._ends, ends, "right") - start
        far = np.flatnonzero((count == 0) & (at != target))
        questions = at[far].astype(np.int64) * len(self._hops) + self._row[target[far]]
        _, first, same_as = np.unique(questions, return_index=True, return_inverse=True)
        here, there = at[far[first]], target[far[first]]
        question, position = spread((np.cumsum(self._degree) - self._degree)[here], self._degree[here])
        link = self._by_tail[position]
        nearer = self.hops(self.head[link], there[question]) < self.hops(here, there)[question]
        found = np.bincount(question[nearer], minlength=len(first))
        start[far] = len(self._by_ends) + (np.cumsum(found) - found)[same_as]
        count[far] = found[same_as]
        return Choices(start, count, np.r_[self._by_ends, link[nearer]])
