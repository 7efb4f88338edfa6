"""Draws at a block of targets, from the warm-up to the verdict."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from bise_ppl import _thresholds as thresholds
from bise_ppl._errors import BiseError
from bise_ppl._faults import Fault
from bise_ppl._model import program
from bise_ppl._model.density import Draws
from bise_ppl._model.execute import Spec
from bise_ppl._model.potential import Potential
from bise_ppl._model.space import Space
from bise_ppl._routes.transport import collect, funnels, necks, search, starting, warmup
from bise_ppl._routes.transport.chains import CHAINS, Chains, History
from bise_ppl._routes.transport.collect import Goal
from bise_ppl._routes.transport.posteriors import Posteriors
from bise_ppl._runs.adapters.recording import Recording
from bise_ppl._runs.run import Run

# Unless more draws are asked for, each chain keeps between `FEWEST_KEPT` and `MOST_KEPT` draws, as memory
# allows. Each coordinate of a draw takes `BYTES_PER_VALUE` bytes, counting its gradient and its copies.
FEWEST_KEPT, MOST_KEPT, BYTES_PER_VALUE = 64, 256, 64
# At most this many funnels of a target are widened, since each takes a compilation and a new warm-up.
_MOST_WIDENED = 3
# A target with a widened funnel is sampled to this effective size. A neck with 0.5% of the mass can hold a
# third of the scale's variance, and the error of that variance is known only if the chains visit the neck
# some 20 times.
_NECK_ESS = 4000


class Sampled(NamedTuple):
    """The results of targets that finished sampling together. `rows` are their positions in the block.

    `draws` holds an array `(target, draw, ...)` for each site, with the chains laid end to end. `diverging`
    is `(target, chain, draw)`. Both are None if there are no draws. For each target, `gradients` counts the
    gradient evaluations, and `ess` is the least effective size of a coordinate.
    """

    rows: np.ndarray
    faults: list[dict[Fault, str]]
    gradients: np.ndarray
    ess: np.ndarray
    draws: Draws | None = None
    diverging: np.ndarray | None = None


class Transported(NamedTuple):
    """One target's new run (None if there are no draws), its faults, and the number of gradients used."""

    run: Run | None
    faults: dict[Fault, str]
    gradients: int = 0


def goal_of(size: int, memory: float, max_divergences: float, ess: float, num_draws: int = 0) -> Goal:
    """The sampling goal for a target with `size` coordinates. It keeps no more draws than `memory` allows."""
    per_chain, each = -(-num_draws // CHAINS), CHAINS * size * BYTES_PER_VALUE
    # Thinning drops every second draw, so there must be room for twice as many draws as have to remain.
    fewest = max(FEWEST_KEPT, 2 * per_chain)
    if fewest * each > memory:
        raise BiseError(
            f"Transport needs {fewest * each / 1e9:.2g} GB for the draws of {size:,} latent values, "
            f"over the budget of {memory / 1e9:.2g} GB. Give the Pool a larger memory=."
        )
    most_kept = int(min(memory // each, max(MOST_KEPT, fewest, 4 * ess / CHAINS)))
    # The goal for the effective size is capped at half the number of draws that can be kept, because we
    # cannot count on those draws being worth more.
    return Goal(min(ess, CHAINS * most_kept / 2), per_chain, most_kept, max_divergences)


def _failed(rows: np.ndarray, faults: list[dict[Fault, str]]) -> Sampled:
    return Sampled(rows, faults, np.zeros(len(rows), int), np.zeros(len(rows)))


def _finished(posteriors: Posteriors, stretch: collect.Stretch, goal: Goal) -> Iterator[Sampled]:
    """Turn the chains' points in `stretch` into values of the sites, and find each target's faults."""
    chains, history = stretch.chains, stretch.history
    if 0 < goal.num_draws < history.length:
        history = history.during(np.linspace(0, history.length - 1, goal.num_draws).round().astype(int))
    targets, count = len(chains.rows), CHAINS * history.length
    draws = posteriors.constrain(history.points.swapaxes(1, 2).reshape(targets, count, -1))
    finite = np.all([np.isfinite(value).reshape(targets, -1).all(axis=1) for value in draws.values()], axis=0)
    if not finite.all():
        yield _failed(chains.rows[~finite], [{Fault.NOT_MIXED: "they ran off to infinity"}] * np.sum(~finite))
    if not finite.any():
        return
    rows = np.flatnonzero(finite)
    draws, ess = {name: value[rows] for name, value in draws.items()}, stretch.bulk_ess[rows]
    beyond = posteriors.beyond_floats(draws, np.full((len(rows), count), 1 / count), ess)
    faults = [
        collect.judge(stretch, int(row), goal.max_divergences) | own
        for row, own in zip(rows, beyond, strict=True)
    ]
    yield Sampled(chains.rows[rows], faults, chains.gradients[rows], ess, draws, history.diverging[rows].mT)


def _look(
    posteriors: Posteriors, chains: Chains, history: History, goal: Goal, rng: np.random.Generator
) -> search.Found:
    last = history.during(slice(-search.POINTS // CHAINS, None))
    log_density, ess = (
        last.log_density.reshape(len(chains.rows), -1),
        np.full(len(chains.rows), goal.ess * goal.parts**2),
    )
    own = replace(posteriors, potential=chains.potential)
    return search.look(own, chains.metric, last.cloud()[0], log_density, ess, rng, chains.scales)


def _sample_settled(
    posteriors: Posteriors,
    space: Space,
    chains: Chains,
    history: History,
    goal: Goal,
    rng: np.random.Generator,
) -> Iterator[Sampled]:
    """Sample with chains that have settled in `space`, after a search for mass that they missed.

    Chains first explore any mass that the search finds. A target fails if it has a peak too narrow to enter.
    """
    found = _look(posteriors, chains, history, goal, rng)
    spiked, groups = found.spike >= 0, []
    complete, partial = ~spiked & ~found.unseen, ~spiked & found.unseen
    if spiked.any():
        sites = [space.site_at(coordinate) for coordinate in found.spike[spiked]]
        yield _failed(chains.rows[spiked], [{Fault.SPIKE: f"in {site!r}"} for site in sites])
    if complete.any():
        groups.append((chains.take(complete), history.take(complete)))
    if partial.any():
        groups += warmup.explore(chains.take(partial), history.take(partial), found.places[partial], rng)
    for group in groups:
        for tuned in warmup.tune(*group, rng):
            for stretch in collect.collect(tuned, goal, rng):
                yield from _finished(
                    replace(posteriors, space=space, potential=stretch.chains.potential), stretch, goal
                )


def _sample_funnels(
    posteriors: Posteriors,
    space: Space,
    chains: Chains,
    history: History,
    goal: Goal,
    rng: np.random.Generator,
    widened: tuple[int, ...] = (),
) -> Iterator[Sampled]:
    """Sample with settled chains. A target with a funnel goes on alone, in coordinates that widen the neck.

    If a neck cannot be widened and holds much mass, the target fails. `widened` lists the scale coordinates
    of the funnels that `space` has already widened.
    """
    own, plain = replace(posteriors, potential=chains.potential), np.ones(len(chains.rows), bool)
    for rows, funnel, errors in necks.find(own, chains.metric, history.cloud()[0], goal.ess):
        for at in np.flatnonzero(plain[rows])[:, None]:
            row, moved = rows[at], None
            if funnel.scale not in widened and len(widened) < _MOST_WIDENED:
                wide, moved = funnels.widen(
                    posteriors, space, chains.take(row), history.take(row), funnel.take(at)
                )
            if moved is not None:
                plain[row] = False
                (settled,) = warmup.settle(moved, 0, rng)
                yield from _sample_funnels(posteriors, wide, *settled, goal, rng, (*widened, funnel.scale))
            elif errors[at] > thresholds.MOST_BIAS:
                plain[row] = False
                yield _failed(chains.rows[row], [{Fault.FUNNEL: f"along {space.site_at(funnel.scale)!r}"}])
        if not plain.any():
            return
    if widened:
        goal = replace(goal, ess=np.clip(_NECK_ESS, goal.ess, CHAINS * goal.most_kept / 2))
    yield from _sample_settled(posteriors, space, chains.take(plain), history.take(plain), goal, rng)


def _sample_block(posteriors: Posteriors, goal: Goal, rng: np.random.Generator) -> Iterator[Sampled]:
    begun = warmup.begin(posteriors, rng)
    impossible = np.setdiff1d(np.arange(posteriors.potential.count), [] if begun is None else begun.rows)
    if len(impossible):
        fault = {Fault.IMPOSSIBLE: "and at every other start that transport tried"}
        yield _failed(impossible, [fault] * len(impossible))
    if begun is None:
        return
    for settled in warmup.settle(begun, warmup.EXPLORERS, rng):
        space, moved = funnels.recentre(posteriors, *settled)
        for group in [settled] if moved is None else warmup.settle(moved, 0, rng):
            yield from _sample_funnels(posteriors, space, *group, goal, rng)


def sample_block(posteriors: Posteriors, goal: Goal, rng: np.random.Generator) -> list[Sampled]:
    """Sample every target, by chains that begin at the old draws. Each target stops once it meets `goal`."""
    # Chains pass through places where a density overflows or is NaN. Such proposals are rejected.
    with np.errstate(all="ignore"):
        return list(_sample_block(posteriors, goal, rng))


def sample(
    spec: Spec,
    start: Run,
    draws: Draws,
    log_weights: np.ndarray | None,
    *,
    seed: int,
    memory: float,
    max_divergences: float,
    ess: float = 0,
    num_draws: int = 0,
) -> Transported:
    """Make a new run of the model `spec`, whose latent sites may differ from those of the run `start`.

    The chains begin at some of `draws`, which have the sites of `start` and no chain axis. `log_weights`, if
    known, reweight these draws to the target, and are used only to choose the starts. If `ess` or `num_draws`
    is 0, the sampler chooses it.
    """
    try:
        space = Space(starting.trace_target(spec, start))
        density = space.program.density()
    except BiseError as error:
        return Transported(None, {Fault.INVALID: program.explain(error)})
    if space.held:
        return Transported(None, {Fault.SAMPLED_DISCRETE: ", ".join(map(repr, space.held))})
    potential = Potential.of(space, density, memory)
    if potential is None:
        return Transported(None, {Fault.NO_GRADIENT: "" if space.free else "no latent site is continuous"})

    goal = goal_of(space.size, memory, max_divergences, ess or collect.USUAL_ESS, num_draws)
    rng = np.random.default_rng([seed, 3])
    (made,) = sample_block(Posteriors.of(space, potential, start, draws, log_weights, memory, rng), goal, rng)
    if made.draws is None or made.diverging is None:
        return Transported(None, made.faults[0])
    recording = Recording(
        space.program.spec,
        {
            name: value.reshape(*made.diverging.shape[1:], *value.shape[2:])
            for name, value in made.draws.items()
        },
        "transport",
        diverging=made.diverging[0],
        max_divergences=max_divergences,
        islands=True,
    )
    return Transported(Run(recording, space.program), made.faults[0], int(made.gradients[0]))
