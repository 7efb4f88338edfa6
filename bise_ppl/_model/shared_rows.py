"""Rows of data that two log densities share, which cancel as whole terms do.

A row's log likelihood is a formula in the latent values and in that row's own numbers. Rows with the same
formula and the same numbers are equal at every draw. So when rows are added or corrected, only those rows
need to be evaluated.
"""

from functools import partial

import jax
import numpy as np

from bise_ppl._jaxpr.compiled import evaluate
from bise_ppl._jaxpr.graph import Graph
from bise_ppl._jaxpr.picking import pick
from bise_ppl._model import density
from bise_ppl._model.density import Density, Term
from bise_ppl._model.parts import rows_key
from bise_ppl._types import Array, Arrays

# Rows are compared only in a term that takes at least this many operations for each draw. The value is a
# judgement: a cheaper term can be evaluated at all of a run's draws in less time than it takes to trace and
# compile the comparison. With 100 rows appended to a million and 1,000 draws, the comparison cuts a call of
# `reweight` from 8.7 s of CPU time to 0.8 s.
LEAST_WORK = 2e5
_ROW = "\0row"


def _at(term: Term, inputs: Arrays, rows: Array) -> Array:
    return pick(partial(term.graph.call, inputs, [rows_key(term.graph, term.key[1])]), rows)


def _one_row(term: Term) -> tuple[str, Graph]:
    """An id for the formula of a term's rows, and the graph from a row's position to its numbers."""
    inputs = {**term.graph.inputs, _ROW: jax.ShapeDtypeStruct((1,), np.int32)}
    row = Graph(lambda inputs: {term.key: _at(term, inputs, inputs[_ROW])}, inputs, term.graph.x64)
    return row.cut(term.key, _ROW)


def _bytes_by_row(numbers: Graph, count: int, memory: float) -> np.ndarray:
    """Each row's numbers packed into one byte string, so that NumPy can compare and sort rows."""
    arrays = evaluate(numbers, numbers.shapes, {_ROW: np.arange(count)[:, None]}, memory).values()
    table = np.hstack([array.reshape(count, -1).view(np.uint8) for array in arrays])
    return table.view(f"V{table.shape[1]}").ravel()


def _surplus(ours: np.ndarray, theirs: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
    """For each of two arrays, the values that it holds more often than the other does.

    Each result is a pair: one position for each such value, and how many more times the value occurs.
    """
    both = min(len(ours), len(theirs))
    # Most rows are usually at the same position on both sides. Those are matched directly, so that only the
    # rest need sorting.
    moved = np.flatnonzero(ours[:both] != theirs[:both])
    own, other = (np.r_[moved, np.arange(both, len(side))] for side in (ours, theirs))
    unmatched: np.ndarray = np.concatenate([ours[own], theirs[other]])
    _, first, kind = np.unique(unmatched, return_index=True, return_inverse=True)
    net = np.bincount(kind, np.repeat([1, -1], [len(own), len(other)]), len(first))
    places = np.empty(len(first), int)
    places[kind[len(own) :]] = other
    return [(own[first[net > 0]], net[net > 0]), (places[net < 0], -net[net < 0])]


def _only(term: Term, rows: np.ndarray, times: np.ndarray) -> list[Term]:
    """`term` cut down to `rows`, each multiplied by its entry in `times`, in a list. No rows give []."""
    if not len(rows):
        return []
    graph = term.graph
    part = Graph(lambda inputs: {term.key: times * _at(term, inputs, rows)}, graph.inputs, graph.x64)
    return [Term(part, term.key, term.power)]


def _unshared(ours: Term, theirs: Term, memory: float) -> list[list[Term]] | None:
    """What is left of each term without the rows that both have, or None if that saves little."""
    terms = ours, theirs
    counts = [term.graph.shapes[rows_key(term.graph, term.key[1])].size for term in terms]
    if min(counts) < 2 or ours.graph.slice((ours.key,)).work < LEAST_WORK:
        return None
    (formula, numbers), (other_formula, other_numbers) = map(_one_row, terms)
    width = sum(each.size * each.dtype.itemsize for each in numbers.shapes.values())
    if formula != other_formula or not 0 < width * max(counts) <= memory / 8:
        return None
    surplus = _surplus(
        _bytes_by_row(numbers, counts[0], memory), _bytes_by_row(other_numbers, counts[1], memory)
    )
    if sum(len(rows) for rows, _ in surplus) > sum(counts) / 4:
        return None
    return [_only(term, *own) for term, own in zip(terms, surplus, strict=True)]


def cancel(ours: Density, theirs: Density, memory: float) -> tuple[Density, Density]:
    """The two densities without the rows that they share. Their difference is unchanged."""
    ours, theirs = dict(ours), dict(theirs)
    changed = {
        theirs[name].key: name for name in theirs.keys() - ours.keys() if theirs[name].key[0] == "term"
    }
    for name in sorted(ours.keys() - theirs.keys()):
        term, other = ours[name], changed.get(ours[name].key)
        if other is None or not term.power or term.power != theirs[other].power:
            continue
        left = _unshared(term, theirs[other], memory)
        if left is not None:
            del ours[name], theirs[other]
            ours = density.total([*ours.values(), *left[0]])
            theirs = density.total([*theirs.values(), *left[1]])
    return ours, theirs
