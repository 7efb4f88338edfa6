"""The search for components or factors that can be exchanged."""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from bise_ppl._model.density import Draws
from bise_ppl._model.program import Program
from bise_ppl._runs.labellings.relabelling import NEGLIGIBLE_DROP, Move, Pair, Relabelling, Trials, centre_of

# The search tries at most `_MOST_COMPONENTS` components, and `_MOST_EXCHANGES` exchanges for each number of
# components, which takes no more density evaluations than one round of bridge sampling. The best
# `_MOST_PURSUED` exchanges are then checked against the draws. These limits bound the cost, at the price of
# missing some rarer ways to write a mixture.
_MOST_COMPONENTS, _MOST_EXCHANGES, _MOST_PURSUED = 64, 512, 64


def _moves_of_site(program: Program, draws: Draws, name: str, count: int) -> list[Move]:
    """The ways in which one site could take part in a relabelling, the likeliest first."""
    site = program.sites[name]
    # The last axes of a matrix such as a Cholesky factor cannot be permuted within its support.
    is_plain = site.support in ("interval", "integer", "simplex", "ZeroSum")
    sizes = site.shape if is_plain else site.shape[: len(site.shape) - site.joint_axes]
    axes = [axis for axis, size in enumerate(sizes) if size == count]
    moves = [Move("axes", (name,), (axis,)) for axis in axes]
    if len(axes) > 1:
        # A hidden Markov model has a label on both axes of its transition matrix.
        moves.append(Move("axes", (name,), tuple(axes)))
    if site.discrete and draws[name].min() >= 0 and draws[name].max() < count:
        moves.insert(0, Move("values", (name,)))
    centre = centre_of(program, name)
    if count == 2 and centre is not None:
        moves.append(Move("reflect", (name,), centre=centre))
    return moves


def _families(program: Program, names: Sequence[str]) -> list[tuple[str, ...]]:
    """Groups of sites whose names differ only in a number or a last word, such as `mu_a` and `mu_b`.

    The sites of a group also have the same shape and support.
    """
    families = defaultdict(list)
    for name in names:
        site, stem = program.sites[name], re.sub(r"\d+|(?<=_)[^\W_]+$", "#", name)
        families[stem, site.shape, site.support].append(name)
    return [tuple(family) for family in families.values() if len(family) > 1]


def _relabellings(count: int, choices: Sequence[Sequence[Move]]) -> Iterator[Relabelling]:
    """Candidate relabellings, from each site's `choices` of moves.

    The candidates start from moving all the sites or none, and then change the move of up to two sites.
    """
    usual = [None if moves[0].kind == "reflect" else moves[0] for moves in choices]
    seen: set[tuple[Move, ...]] = set()
    starts: list[list[Move | None]] = [usual, [None] * len(choices)]
    for departures, start in itertools.product(range(3), starts):
        for places in itertools.combinations(range(len(choices)), departures):
            for picks in itertools.product(*([None, *choices[place]] for place in places)):
                chosen = dict(enumerate(start)) | dict(zip(places, picks, strict=True))
                relabelling = Relabelling(count, tuple(filter(None, chosen.values())))
                # A change of signs alone is left to `signs.py`.
                permutes = any(move.kind != "reflect" for move in relabelling.moves)
                is_new = relabelling.moves not in seen
                if permutes and is_new and len(set(relabelling.sites)) == len(relabelling.sites):
                    seen.add(relabelling.moves)
                    yield relabelling


def _exchanges(program: Program, draws: Draws, names: Sequence[str]) -> Iterator[tuple[Relabelling, Pair]]:
    """The exchanges of two labels that are worth trying on the sites `names`."""
    families = _families(program, names)
    sizes = {2, *map(len, families), *(size for name in names for size in program.sites[name].shape)}
    for count in sorted(size for size in sizes if 2 <= size <= _MOST_COMPONENTS):
        choices = [[Move("sites", family)] for family in families if len(family) == count]
        choices += filter(None, (_moves_of_site(program, draws, name, count) for name in names))
        # Not every pair needs a trial: if the chains never exchange some two components, then there is also a
        # component that they never exchange with the first.
        pairs = [(0, other) for other in range(1, count)] + ([(1, 2)] if count > 2 else [])
        exchanges = ((each, pair) for each in _relabellings(count, choices) for pair in pairs)
        yield from itertools.islice(exchanges, _MOST_EXCHANGES)


def _best(trials: Trials, names: Sequence[str]) -> Relabelling | None:
    """Of the unvisited relabellings of the sites `names`, the one that best preserves the density."""
    exchanges, few = list(_exchanges(trials.program, trials.draws, names)), trials.few
    if not exchanges:
        return None
    gains = trials.gains(relabelling.swap(few, pair) for relabelling, pair in exchanges)
    heavy = np.flatnonzero(gains.mean(axis=1) >= -NEGLIGIBLE_DROP)

    def rank(at: int) -> tuple[float, bool, int]:
        # An exchange that maps one mode exactly onto another changes the log density by the same amount at
        # every draw, so those whose change varies least come first. Ties go to the fewest sites, so that two
        # mixtures in one model are found and counted separately.
        return np.ptp(gains[at]), gains[at].any(), len(exchanges[at][0].sites)

    for at in sorted(heavy.tolist(), key=rank)[:_MOST_PURSUED]:
        relabelling, pair = exchanges[at]
        if trials.is_unvisited(relabelling, pair, gains[at]):
            return relabelling
    return None


def find(trials: Trials, names: Sequence[str]) -> Iterator[Relabelling]:
    """Yield a relabelling for each set of components in the sites `names` that has an unvisited order."""
    while (relabelling := _best(trials, names)) is not None:
        yield relabelling
        names = [name for name in names if name not in relabelling.sites]
