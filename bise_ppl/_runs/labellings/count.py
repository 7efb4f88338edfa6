"""How much evidence the unvisited labellings hold."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from scipy.sparse import csgraph
from scipy.special import gammaln, logsumexp

from bise_ppl import _thresholds as thresholds
from bise_ppl._jaxpr.products import multiplies
from bise_ppl._model import coverage
from bise_ppl._model.density import Draws
from bise_ppl._model.program import Program
from bise_ppl._runs.labellings import permutations, signs
from bise_ppl._runs.labellings.relabelling import (
    LAST_PLACES,
    SIDE_DRAWS,
    SLACK,
    TRIAL_DRAWS,
    Pair,
    Relabelling,
    Trials,
    centre_of,
    spaced,
)

# Labellings of unequal mass must be summed one by one. That is done for up to `_MOST_SUMMED` labellings,
# which is enough for five components or seven signs. The density is evaluated at no more than
# `_SUMMED_POINTS` points in all.
_MOST_SUMMED, _SUMMED_POINTS = 128, 32768


class Unvisited(NamedTuple):
    """The factor by which the unvisited labellings multiply the evidence: the mean of `exp(log_factor)`.

    `log_factor` has one entry if it is known exactly, and else one for each of some evenly spaced draws.
    `uncounted` are the sites whose labellings the factor leaves out.
    """

    relabellings: Sequence[Relabelling]
    log_factor: np.ndarray
    uncounted: Sequence[str]


def _log_orders(count: int, pairs: Sequence[Pair]) -> float:
    """The log of the number of orders of `count` labels that exchanges of these `pairs` can reach."""
    linked = np.zeros((count, count), bool)
    for pair in pairs:
        linked[pair] = True
    _, group = csgraph.connected_components(linked, directed=False)
    return math.fsum(gammaln(np.bincount(group) + 1))


def _log_count(trials: Trials, relabelling: Relabelling, exchangeable: Sequence[Pair]) -> float:
    """The log of the ratio of the number of equal modes to the number that the chains visited.

    `exchangeable` are the pairs of labels whose exchange leaves the density unchanged. The result is NaN if
    the chains exchange some pair only now and then, so that it is neither mixed nor kept apart.
    """
    shares = np.array([trials.one_sidedness(relabelling, pair) for pair in exchangeable])
    mixed = shares < thresholds.LABELS_MIXED
    if np.any(~mixed & (shares < thresholds.LABELS_APART)):
        return math.nan
    visited = list(itertools.compress(exchangeable, mixed))
    return _log_orders(relabelling.count, exchangeable) - _log_orders(relabelling.count, visited)


def _summed(trials: Trials, relabellings: Sequence[Relabelling]) -> np.ndarray | None:
    """At some draws, the log of the density summed over all labellings, minus the draw's log density.

    It is None if there are too many labellings, or if some draws lie in another labelling than the rest.
    """
    count = math.prod(math.factorial(each.count) for each in relabellings)
    exchanges = ((each, pair) for each in relabellings for pair in each.pairs)
    if count > _MOST_SUMMED or any(trials.one_sidedness(*each, trials.size) < 1 for each in exchanges):
        return None
    size = min(_SUMMED_POINTS // count, trials.size)
    some = spaced(trials.draws, size)

    def relabelled(orders: Sequence[Sequence[int]]) -> Draws:
        draws = some
        for relabelling, order in zip(relabellings, orders, strict=True):
            draws = relabelling.apply(draws, order)
        return draws

    orders = itertools.product(*(itertools.permutations(range(each.count)) for each in relabellings))
    levels = trials.log_density(map(relabelled, orders), size)
    return logsumexp(levels, axis=0) - levels[0]


def _is_a_permutation(trials: Trials, flip: Relabelling, permutation: Relabelling) -> bool:
    """Whether a flip of signs leads to a mode that a permutation also reaches, as for means at -3 and 3."""
    if set(flip.sites).isdisjoint(permutation.sites):
        return False
    names = sites_of([flip, permutation])
    some = spaced({name: trials.draws[name] for name in names}, SIDE_DRAWS)
    moved = trials.nearest(flip.swap(some), some, [(permutation, pair) for pair in permutation.pairs])
    return trials.share_apart(some, moved, names) < thresholds.LABELS_APART


def _search(trials: Trials) -> tuple[list[Relabelling], list[str]]:
    """The permutations and sign flips that lead to unvisited modes, and the sites of factors that rotate."""
    program, draws = trials.program, trials.draws
    # The placeholders of `obs_mask` and of fixed elements are no part of the integral.
    placeholders = coverage.used_values(program)
    names = [
        name
        for name in program.named("latent")
        if name in draws and name not in placeholders and name not in program.resized
        if not program.sites[name].fixed and draws[name].size
    ]
    permuted = list(permutations.find(trials, names))
    flips, rotating = signs.find(trials, names)
    flips = [flip for flip in flips if not any(_is_a_permutation(trials, flip, each) for each in permuted)]
    return permuted + flips, rotating


def aligned(program: Program, chains: Sequence[Draws], memory: float) -> tuple[list[Draws], list[str]]:
    """The chains relabelled to match the first, and the sites that the relabellings involve.

    Only exchanges of labels that leave the density unchanged are used.
    """
    trials = Trials(program, chains[0], memory)
    relabellings, _ = _search(trials)
    exchanges = [(each, pair) for each in relabellings for pair in each.pairs]
    gains = trials.gains(each.swap(trials.few, pair) for each, pair in exchanges)
    exact = list(itertools.compress(exchanges, ~gains.any(axis=1)))
    if not exact:
        return list(chains), []
    return [trials.nearest(chain, chains[0], exact) for chain in chains], sites_of(
        [each for each, _ in exact]
    )


def unvisited(program: Program, draws: Draws, memory: float) -> Unvisited:
    """The labellings of a posterior that its equally weighted `draws` never took."""
    trials = Trials(program, draws, memory)
    relabellings, uncounted = _search(trials)
    log_factor, unequal = np.zeros(1), []
    for each in relabellings:
        gains = trials.gains(each.swap(trials.few, pair) for pair in each.pairs)
        by_pair = dict(zip(each.pairs, gains, strict=True))
        if any(own.any() and trials.is_unvisited(each, pair, own) for pair, own in by_pair.items()):
            unequal.append(each)
            continue
        log_count = _log_count(trials, each, [pair for pair, own in by_pair.items() if not own.any()])
        if np.isnan(log_count):
            uncounted += each.sites
        else:
            log_factor += log_count
    summed = _summed(trials, unequal) if unequal else np.zeros(1)
    if summed is None:
        return Unvisited(relabellings, log_factor, uncounted + sites_of(unequal))
    return Unvisited(relabellings, log_factor + summed, uncounted)


def sites_of(relabellings: Sequence[Relabelling]) -> list[str]:
    """The sites that some relabellings change."""
    return list(dict.fromkeys(name for each in relabellings for name in each.sites))


def may_have_labellings(program: Program) -> bool:
    """Whether a model looks like a mixture or a factor model. This costs far less than a search.

    It does if it has a mixture distribution, a discrete latent site, a likelihood written by hand, or a
    product of latent values that may each have either sign.
    """
    sites = program.sites.values()
    if any(site.mixture or site.discrete or site.kind in ("enumerated", "factor") for site in sites):
        return True
    return multiplies(
        program.graph, [name for name in program.named("latent") if centre_of(program, name) == 0]
    )


def are_invariant(
    log_ratio: Callable[[Draws], np.ndarray], relabellings: Sequence[Relabelling], draws: Draws
) -> np.ndarray:
    """For each target, whether its log density ratio stays the same when labels are exchanged.

    `log_ratio` maps draws to an array `(target, draw)`. It is tried at a few of the `draws`.
    """
    few = spaced(draws, TRIAL_DRAWS)
    variants = [few, *(each.swap(few, (0, label)) for each in relabellings for label in range(1, each.count))]
    levels = log_ratio({name: np.concatenate([each[name] for each in variants]) for name in few})
    levels = levels.reshape(len(levels), len(variants), -1)
    return np.isclose(levels, levels[:, :1], LAST_PLACES * np.finfo(np.float32).eps, SLACK).all(axis=(1, 2))
