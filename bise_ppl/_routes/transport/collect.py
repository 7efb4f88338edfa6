"""Sampling until the effective size is large enough, and the verdict on the draws."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from bise_ppl import _progress
from bise_ppl import _thresholds as thresholds
from bise_ppl._faults import Fault
from bise_ppl._routes.transport import warmup
from bise_ppl._routes.transport.chains import CHAINS, WINDOW, Chains, History, advance
from bise_ppl.core.chains import least_ess

# The constants below are judgements that trade time for precision. None can make a wrong answer pass.
# The sampler aims at this effective size, unless another is asked for.
USUAL_ESS = 1000
# These are numbers of transitions per chain. The effective size is first checked after `FIRST`. After
# `PATIENCE`, the sampler settles for the least effective size that passes. It stops at `MOST_TRANSITIONS`.
FIRST, PATIENCE, MOST_TRANSITIONS = 40, 1500, 4000
# The sampler aims this factor above the least effective size that passes, because effective sizes are only
# estimates.
MARGIN = 1.1
# The budget of gradients for one target. It is half of the most that NUTS can take for 4 chains of 2,000
# transitions.
MOST_GRADIENTS = 4e6
# The step size is halved, at most `MOST_HALVINGS` times, while the share of divergent transitions is over
# `STRAY`.
MOST_HALVINGS, STRAY = 2, 0.001


@dataclass(frozen=True)
class Goal:
    """What is wanted of each target: an effective size, and at least `num_draws` in each chain.

    A chain keeps at most `most_kept` draws. `max_divergences` is the share of divergent transitions that the
    user accepts. If the target is a mixture of folds' posteriors, `parts` is their number, and the search for
    unseen mass tolerates that many times less.
    """

    ess: float
    num_draws: int
    most_kept: int
    max_divergences: float
    parts: int = 1

    @property
    def effort(self) -> float:
        """The factor by which the usual budget is multiplied for this goal."""
        return max(1.0, self.ess / USUAL_ESS, self.num_draws / PATIENCE)


@dataclass(frozen=True)
class Stretch:
    """`length` consecutive transitions with one tuning. Every `thin`-th is kept in the `history`.

    `burnt` transitions of warm-up came before them, and took `spent_before` gradients. `halvings` counts how
    often the step size was halved. `bulk_ess` is the least effective size of any coordinate, and `ess` also
    covers the coordinates' spreads, the log density and the modes' shares.
    """

    chains: Chains
    history: History
    length: int
    thin: int
    burnt: int
    spent_before: np.ndarray
    halvings: np.ndarray
    divergences: np.ndarray
    bulk_ess: np.ndarray
    ess: np.ndarray

    def take(self, rows: np.ndarray) -> "Stretch":
        """The stretch of the targets at `rows`."""
        by_target = ("spent_before", "halvings", "divergences", "bulk_ess", "ess")
        arrays = {name: getattr(self, name)[rows] for name in by_target}
        return replace(self, chains=self.chains.take(rows), history=self.history.take(rows), **arrays)

    @property
    def divergent_share(self) -> np.ndarray:
        """The share of each target's transitions that diverged."""
        return self.divergences / (CHAINS * self.length)

    @property
    def cost(self) -> np.ndarray:
        """The gradients that one transition of a target's chains takes."""
        return (self.chains.gradients - self.spent_before) / self.length


def _effective_sizes(chains: Chains, history: History) -> tuple[np.ndarray, np.ndarray]:
    points = np.compress(chains.metric.moving, history.points, axis=-1)
    spreads = np.abs(points - np.median(points[:, -1:], axis=2, keepdims=True))
    others = [history.log_density]
    if chains.modes is not None:
        labels = chains.modes.label(history.points)
        others += [labels == label for label in np.unique(labels)[1:]]
    bulk = least_ess(points)
    return bulk, np.min([bulk, least_ess(spreads), least_ess(np.stack(others, axis=-1))], axis=0)


def _extended(stretch: Stretch, length: float, goal: Goal, rng: np.random.Generator) -> Stretch:
    """The stretch continued to at least `length` transitions in all, with its new effective sizes."""
    history, thin, divergences = stretch.history, stretch.thin, stretch.divergences
    while length > goal.most_kept * thin:
        history, thin = history.during(slice(None, None, 2)), 2 * thin
    chains, parts, made = stretch.chains, [history], stretch.length
    chains = replace(chains, potential=chains.potential.expecting(stretch.cost.sum() * length))
    while made < length:
        chains, window = advance(chains, warmup.MOST_STEPS, rng)
        parts.append(window.during(slice(-made % thin, None, thin)))
        divergences = divergences + window.diverging.sum(axis=(1, 2))
        made += WINDOW
        _progress.report(None, f"{made} of {max(made, length):.0f} transitions")
    history = History.joined(parts)
    bulk_ess, ess = _effective_sizes(chains, history)
    return replace(
        stretch,
        chains=chains,
        history=history,
        length=made,
        thin=thin,
        divergences=divergences,
        bulk_ess=bulk_ess,
        ess=ess,
    )


def _first_window(chains: Chains, burnt: int, halvings: np.ndarray, rng: np.random.Generator) -> Stretch:
    divisors: np.ndarray = 2.0**halvings
    step_sizes = chains.step_sizes / divisors[:, None]
    chains = replace(chains, step_sizes=step_sizes)
    if chains.modes is not None:
        # The number of chains in each mode still reflects where the chains started, so the first window of
        # jumps between modes is discarded as warm-up.
        chains, _ = advance(chains, warmup.MOST_STEPS, rng)
    moved, window = advance(chains, warmup.MOST_STEPS, rng)
    divergences, unknown = window.diverging.sum(axis=(1, 2)), np.ones(len(halvings))
    return Stretch(moved, window, WINDOW, 1, burnt, chains.gradients, halvings, divergences, unknown, unknown)


def _wanted(stretch: Stretch, goal: Goal) -> np.ndarray:
    """The number of transitions after which each target should have the effective size that it needs."""
    least = stretch.length * MARGIN * thresholds.LEAST_CHAIN_ESS / stretch.ess
    aimed = np.minimum(stretch.length * goal.ess / stretch.bulk_ess, PATIENCE * goal.effort)
    return np.maximum(least, aimed)


def _affordable(stretch: Stretch, goal: Goal) -> np.ndarray:
    """How many transitions the stretch can have before each target's budget runs out."""
    by_gradients = (MOST_GRADIENTS * goal.effort - stretch.spent_before) / stretch.cost
    return np.minimum(MOST_TRANSITIONS * goal.effort - stretch.burnt, by_gradients)


def _is_hopeless(stretch: Stretch, goal: Goal) -> np.ndarray:
    """Whether a target has used up its budget, or plainly would before its draws could pass."""
    left = _affordable(stretch, goal)
    # Chains that have not mixed show an effective size of about one each, however slow they are. So `needed`
    # is, if anything, an underestimate, and we can give up when even that is over the budget. We do so only
    # once the chains have been tuned on draws of their own.
    needed = stretch.length * thresholds.LEAST_CHAIN_ESS / stretch.ess
    too_slow = (stretch.burnt > FIRST + WINDOW) & (needed > left / goal.effort)
    divergent = (stretch.halvings == MOST_HALVINGS) & (stretch.divergent_share > goal.max_divergences)
    return (stretch.length >= left) | too_slow | divergent


def _retuned(stretch: Stretch, halve: np.ndarray, goal: Goal, rng: np.random.Generator) -> Iterator[Stretch]:
    """Discard `stretch` as warm-up, tune the chains on it, and start new stretches."""
    burnt = stretch.burnt + stretch.length + WINDOW
    halvings, wanted = (
        stretch.halvings + halve,
        np.minimum(_wanted(stretch, goal), _affordable(stretch, goal)),
    )
    for chains in warmup.tune(stretch.chains, stretch.history, rng):
        own = np.isin(stretch.chains.rows, chains.rows)
        length = max(FIRST, min(burnt - 3 * WINDOW, np.median(wanted[own])))
        yield _extended(_first_window(chains, burnt, halvings[own], rng), length, goal, rng)


def collect(chains: Chains, goal: Goal, rng: np.random.Generator) -> Iterator[Stretch]:
    """Sample until each target has the effective size that it needs, or plainly cannot reach it.

    A stretch of draws is discarded as warm-up if the warm-up before it was short for how slowly the chains
    mix, or if too many transitions diverged. The targets are yielded in groups as they finish, so that none
    waits for a slower one.
    """
    # The warm-up so far counts as three windows at the target. With several modes it counts as one window,
    # because the chains have jumped between the modes for only that long.
    burnt = (3 if chains.modes is None else 1) * WINDOW
    first = _first_window(chains, burnt, np.zeros(len(chains.rows), int), rng)
    pending = [_extended(first, FIRST, goal, rng)]
    while pending:
        stretch = pending.pop()
        length, hopeless = stretch.length, _is_hopeless(stretch, goal)
        wanted = np.maximum(_wanted(stretch, goal), goal.num_draws)
        halve = (stretch.halvings < MOST_HALVINGS) & (stretch.divergences > max(1, STRAY * CHAINS * length))
        too_early = stretch.burnt < thresholds.BURN_IN * CHAINS * length / stretch.ess
        retune = (halve | too_early) & ~hopeless
        go_on = (length < wanted) & ~retune & ~hopeless
        done = ~retune & ~go_on
        if done.any():
            yield stretch.take(done)
        if retune.any():
            pending += _retuned(stretch.take(retune), halve[retune], goal, rng)
        if go_on.any():
            # Computing effective sizes takes time too, so the next check is put at a length by which most of
            # the targets may be finished. The first check makes the chains seem slower than they are, so its
            # forecast needs no slack. The forecasts of later checks do.
            slack = 1.0 if length == FIRST else 1.2
            until = np.quantile(np.minimum(slack * wanted, _affordable(stretch, goal))[go_on], 0.6)
            pending.append(_extended(stretch.take(go_on), min(until, 4 * length), goal, rng))


def judge(stretch: Stretch, row: int, max_divergences: float) -> dict[Fault, str]:
    """The faults of the target at `row`: divergences, poor mixing, or unknown shares of modes."""
    faults, finders, modes = {}, np.zeros(0, int), stretch.chains.modes
    share = stretch.divergent_share[row]
    if share > max_divergences:
        faults[Fault.DIVERGENT] = f"{share:.1%}, over max_divergences={max_divergences:g}"
    if modes is not None:
        labels = modes.label(stretch.history.points).ravel()
        shares = np.bincount(labels, minlength=len(modes.finders)) / len(labels)
        finders = modes.finders[shares > thresholds.LEAST_MODE_SHARE]
    if stretch.ess[row] < thresholds.LEAST_CHAIN_ESS:
        size = f"an effective size of {stretch.ess[row]:.0f} from {CHAINS} chains of {stretch.length}"
        faults[Fault.UNKNOWN_SHARES if len(finders) > 1 and not faults else Fault.NOT_MIXED] = size
    elif len(finders) > 2 and finders.min() == 1:
        faults[Fault.UNKNOWN_SHARES] = (
            f"one of {len(finders)} was found by a single chain, so there may be more"
        )
    return faults
