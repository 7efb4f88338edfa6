"""Transport's warm-up: chains start at old draws, move to their targets, and are tuned there.

It runs in windows of `WINDOW` transitions. The constants here are judgements, tried on
`benchmarks.transport`. They trade the length of the warm-up for its quality. A poor warm-up costs time or
fails the verdict, which judges only the draws that follow it.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from bise_ppl import _progress
from bise_ppl._model.potential import Potential
from bise_ppl._routes.transport import modes
from bise_ppl._routes.transport.chains import CHAINS, WINDOW, Chains, History, advance, wrapped
from bise_ppl._routes.transport.modes import Modes
from bise_ppl._routes.transport.posteriors import Posteriors
from bise_ppl._routes.transport.search import repeated
from bise_ppl._verdict.modes import NEGLIGIBLE, within_reach
from bise_ppl.core import ascent, fisher, hmc
from bise_ppl.core.summaries import resample

# This many chains, the last ones, are explorers. They start far from the old draws, to find modes that the
# old draws never visited.
EXPLORERS = 8
# The warm-up has at most `MOST_WINDOWS` windows of transitions in which to reach the target. A trajectory has
# at most `MOST_STEPS` leapfrog steps.
MOST_WINDOWS, MOST_STEPS = 30, 256
# The most points to which a metric is fitted.
MOST_FITTED = 2048


def _explorers(points: np.ndarray, shape: tuple[int, int], rng: np.random.Generator) -> np.ndarray:
    """Far starts, alternating NumPyro's default start with an old draw moved 3 to 30 times as far out."""
    centre = points.mean(axis=0)
    far = centre + (rng.choice(points, shape) - centre) * 3 * 10 ** rng.uniform(size=(*shape, 1))
    far[:, ::2] = rng.uniform(-2, 2, far[:, ::2].shape)
    return far


def at_first_of(
    starts: hmc.State, fitted: hmc.State, rows: np.ndarray, potential: Potential, posteriors: Posteriors
) -> Chains:
    """Chains that start at the first `CHAINS` of `starts`, with a metric fitted to the points `fitted`."""
    state = hmc.State(*(field[:, :CHAINS] for field in starts))
    metric = fisher.fit(
        fitted.points, fitted.gradients, np.tile(posteriors.space.moving * 1.0, (len(rows), 1))
    )
    # A chain that starts on a steep slope gets a shorter first step size, so that it does not overshoot.
    slope = np.linalg.norm(metric.force(state.gradients), axis=-1) / np.sqrt(potential.size)
    return Chains(
        rows=rows,
        potential=potential,
        angles=posteriors.space.angles,
        state=state,
        metric=metric,
        step_sizes=potential.size**-0.25 / np.sqrt(np.maximum(slope / 4, 1)),
        duration=np.full(len(rows), np.pi / 2),
        gradients=np.zeros(len(rows), int),
        scales=np.zeros((len(rows), 0), int),
    )


def begin(posteriors: Posteriors, rng: np.random.Generator) -> Chains | None:
    """Start chains at some of the old draws, with a metric fitted to those draws.

    Targets that are impossible at every start are left out, and if all are, the result is None.
    """
    potential, angles, moving = posteriors.potential, posteriors.space.angles, posteriors.space.moving
    targets, size = potential.count, potential.size
    centre = np.angle(np.exp(1j * posteriors.old * angles).sum(axis=0, keepdims=True))
    old = wrapped(posteriors.old[None], angles, centre)[0]
    rows = rng.integers(len(old), size=(targets, int(np.clip(2 * size, 128, 1024))))
    # Half of the ordinary starts are resampled by the importance weights. The other half ignore the weights,
    # so that they keep any mode that noisy weights would lose.
    rows[:, :CHAINS:2] = rng.permutation(resample(posteriors.weights, targets * CHAINS // 2, rng)).reshape(
        targets, -1
    )
    # The first few chains start at the most outlying old draws, so that a mode with few draws still gets a
    # chain.
    rows[:, : len(posteriors.outlying)] = posteriors.outlying
    far = (
        within_reach(posteriors.space, _explorers(old, (targets, 4 * EXPLORERS), rng), old.mean(axis=0))
        * moving
    )
    tried = hmc.state_at(potential, np.concatenate([old[rows], far], axis=1))

    usable, is_far = tried.log_density > -np.inf, np.arange(tried.points.shape[1]) >= rows.shape[1]
    smooth = ascent.is_smooth(potential, far, np.tile(old.std(axis=0), (targets, 1)))
    # A far start is normally used only where the density is smooth. But if the target rules out every old
    # draw, as when it is very far away, any start with a positive density is better than none.
    usable[:, is_far] &= smooth | ~usable[:, ~is_far].any(axis=1, keepdims=True)
    possible = np.flatnonzero(usable.any(axis=1))
    if not len(possible):
        return None
    tried, usable = hmc.State(*(field[possible] for field in tried)), usable[possible]
    # If too few old draws have a positive density, far starts fill the ordinary chains. If no far start is
    # usable, old draws fill the explorers.
    near = usable & (~is_far | ((usable & ~is_far).sum(axis=1, keepdims=True) < CHAINS))
    distant = usable & (is_far | ~(usable & is_far).any(axis=1, keepdims=True))
    fitted = tried.of_chains(repeated(near, rows.shape[1]))
    starts = tried.of_chains(np.c_[repeated(near, CHAINS - EXPLORERS), repeated(distant, EXPLORERS)])
    chains = at_first_of(starts, fitted, possible, potential.take(possible), posteriors)
    return replace(chains, gradients=np.full(len(possible), len(is_far)))


def _log_mass(history: History, metric: fisher.Normal) -> np.ndarray:
    """A rough log mass around each chain, up to a constant: its log density plus its log volume."""
    forces = metric.force(history.cloud()[1]).reshape(history.points.shape)
    steepness = np.sqrt(np.square(forces).mean(axis=1))
    steepness = np.maximum(steepness, fisher.median(steepness) / 30 + 1e-30)
    return history.log_density.mean(axis=1) - np.log(steepness[..., metric.moving]).sum(axis=-1)


def _lag(history: History, metric: fisher.Normal, explorers: np.ndarray) -> np.ndarray:
    """How many nats each chain lags behind the others, beyond chance. Negative if it does not lag.

    A chain lags behind another only if both its log density and its `_log_mass` are lower. Density alone
    would not do, since a wide mode has a low density.
    """
    density, mass = history.log_density.mean(axis=1), _log_mass(history, metric)
    in_density, in_mass = density[:, None] - density[..., None], mass[:, None] - mass[..., None]
    ahead = np.minimum(in_density, in_mass)
    # `_log_mass` overestimates the volume around a chain that hardly moves, so no chain is counted as lagging
    # behind a stuck chain.
    lively = (np.diff(history.log_density, axis=1) != 0).mean(axis=1) > 0.3
    by_chance = 3 * np.sqrt(history.points.shape[-1])
    lag = np.where(lively[:, None], ahead, 0).max(axis=-1) - NEGLIGIBLE - by_chance
    behind_most = fisher.median(mass[:, ~explorers]) - mass - NEGLIGIBLE
    return np.where(explorers, np.maximum(lag, behind_most), lag)


def _centred(chains: Chains, history: History) -> np.ndarray:
    points = history.cloud()[0]
    return points if chains.modes is None else chains.modes.centred(points)


def _duration(chains: Chains, history: History) -> np.ndarray:
    """The trajectories' duration: a quarter of the period along the widest direction after whitening."""
    raw = chains.metric.whiten(_centred(chains, history))
    (white,) = fisher.tamed(raw)
    count, size = white.shape[1:]
    # The widest direction is found from half of the chains, and its width is measured on the other half.
    # Using the same chains for both would overestimate the width.
    half = np.arange(count) % history.points.shape[2] % 2 == 0
    widest = fisher.spread_of(white[:, ~half] @ fisher.leading_directions(white[:, half], 1))[:, 0]
    # The width along each axis is a compromise between the spreads with and without outliers. The outliers of
    # a heavy tail must count in part, because short trajectories take long to come back from that tail.
    tame, wild = fisher.spread_of(white), fisher.spread_of(raw - raw.mean(axis=1, keepdims=True))
    between = np.sqrt(tame * wild)
    widths: np.ndarray = np.minimum(between, 8 * tame)
    # By chance alone, the largest of many estimated widths is too large by about this factor.
    chance = 1 + np.sqrt(2 * np.log(2 * size) / count)
    along_an_axis: np.ndarray = widths.max(axis=1) / chance
    width: np.ndarray = np.maximum(widest, along_an_axis)
    return np.pi / 2 * np.maximum(width, 1.0)


def _learn(chains: Chains, history: History) -> Chains:
    """Fit the metric to `history`, and the trajectories' duration to the later half of `history`."""
    chains = replace(
        chains, metric=fisher.fit(_centred(chains, history), history.cloud()[1], chains.metric.scale)
    )
    return replace(chains, duration=_duration(chains, history.during(slice(history.length // 2, None))))


def _without_laggards(
    chains: Chains, history: History, lag: np.ndarray, rng: np.random.Generator
) -> tuple[Chains, History]:
    """The chains and their history, with each chain that lags replaced by a copy of one that does not."""
    # A long step can throw a chain to where the log density is only rounding noise, and the chain may then
    # seem far ahead of the others. So chains at which the density is not smooth are replaced too.
    smooth = ascent.is_smooth(chains.potential, chains.state.points, chains.metric.scale)
    lag = np.where(smooth | ~smooth.any(axis=1, keepdims=True), lag, np.inf)
    ahead = lag <= np.maximum(lag.min(axis=1, keepdims=True), 0)
    copies = rng.permuted(repeated(ahead, CHAINS), axis=1)
    source = np.where(ahead, np.arange(CHAINS), copies)
    return chains.reordered(source), history.of_chains(source)


def settle(
    chains: Chains, num_explorers: int, rng: np.random.Generator, *, fewest: int = 3
) -> Iterator[tuple[Chains, History]]:
    """Adapt for at least `fewest` windows, and until the chains stop climbing.

    The last `num_explorers` chains are explorers. Yields the targets in groups as they settle, each group
    with the history of its last few windows.
    """
    windows: list[History] = []
    before = np.full(chains.step_sizes.shape, -np.inf)
    explorers = np.arange(CHAINS) >= CHAINS - num_explorers
    for number in range(1, MOST_WINDOWS + 1):
        _progress.report(
            None, f"warm-up, {(number - 1) * WINDOW} of at most {MOST_WINDOWS * WINDOW} transitions"
        )
        # Trajectories are kept short in the early windows, while the metric is still poor. The metric is
        # learned from the later half of the windows so far, and from four windows at most.
        most_steps = min(4 * 2**number, MOST_STEPS // 4)
        chains, window = advance(chains, most_steps, rng, rate=2.0 if number == 1 else 1.2)
        windows = [*windows, window][-min((number + 1) // 2, 4) :]
        late = window.during(slice(3, None))
        recent = History.joined(windows) if number > 1 else late
        density, lag = late.log_density.mean(axis=1), _lag(late, chains.metric, explorers)
        gain, before = density - before, density

        level = np.abs(np.median(gain[:, ~explorers], axis=1)) < 0.5 + 0.35 * np.sqrt(chains.potential.size)
        catching_up = ((lag > 0) & (gain > lag / 3) & ~explorers).any(axis=1)
        settled = (level & ~catching_up & (number >= fewest)) | (number == MOST_WINDOWS)
        # Each group of targets has a fixed cost in time, whatever its size. So when only a few targets have
        # settled, they wait for more to join them.
        if settled.mean() >= 0.75 or (settled.any() and number % 4 == 0):
            yield _without_laggards(chains.take(settled), recent.take(settled), lag[settled], rng)
            if settled.all():
                return
            chains, recent, lag, before = (
                chains.take(~settled),
                recent.take(~settled),
                lag[~settled],
                before[~settled],
            )
            windows = [window.take(~settled) for window in windows]
        # The metric is learned without the explorers, which would blur it. Lagging chains are left out for
        # the same reason, but the best `CHAINS // 3` chains are always used.
        lag = np.where(explorers, np.inf, lag)
        ordered: np.ndarray = np.sort(lag, axis=1)
        third = ordered[:, CHAINS // 3 - 1, None]
        teachers = lag <= np.maximum(third, 0)
        chains = _learn(chains, recent.of_chains(repeated(teachers, teachers.sum(axis=1).max())))


def explore(
    chains: Chains, history: History, points: np.ndarray, rng: np.random.Generator
) -> Iterator[tuple[Chains, History]]:
    """Move one chain to each of `points` `(target, point, coordinate)`, and warm up again.

    The chains nearest the centre are the ones moved, because the other chains cover that region best.
    """
    distance = np.abs(chains.metric.whiten(history.points.mean(axis=1))).max(axis=-1)
    chains = chains.reordered(np.argsort(-distance, axis=1))
    count = points.shape[1]
    state = hmc.state_at(chains.potential, np.concatenate([chains.state.points[:, :-count], points], axis=1))
    state = state.where(state.log_density > -np.inf, chains.state)
    return settle(replace(chains, state=state), count, rng, fewest=2)


def _by_modes(chains: Chains, history: History) -> Iterator[tuple[Chains, History]]:
    """Yield each target that has separate modes as its own group, and then the others as one group."""
    if chains.modes is not None:
        yield replace(chains, modes=chains.modes.refitted(*history.cloud())), history
        return
    plain = np.ones(len(chains.rows), bool)
    for row in np.flatnonzero(modes.are_apart(history.points))[:, None]:
        one, own = chains.take(row), history.take(row)
        found = Modes.among(one.potential, one.metric, own.points[0], own.gradients[0])
        if found is not None:
            plain[row] = False
            yield replace(one, modes=found), own
    if plain.any():
        yield chains.take(plain), history.take(plain)


def tune(chains: Chains, history: History, rng: np.random.Generator) -> Iterator[Chains]:
    """Fit the metric and duration to `history`, and give all of a target's chains one step size."""
    stride = -(-history.length * CHAINS // MOST_FITTED)
    for group, own in _by_modes(chains, history.during(slice(None, None, stride))):
        group, window = advance(_learn(group, own), MOST_STEPS, rng, rate=0.8)
        step_size = np.median(group.step_sizes, axis=1, keepdims=True)
        if group.modes is not None:
            # All chains share one step size, so it must suit the mode that needs the shortest step. It is not
            # cut below a tenth of the median step size.
            labels = group.modes.label(group.state.points)
            least = min(np.median(group.step_sizes[labels == label]) for label in np.unique(labels))
            step_size = np.maximum(least, step_size / 10)
        duration = np.minimum(group.duration, 1.1 * _duration(group, window))
        yield replace(group, step_sizes=np.tile(step_size, CHAINS), duration=duration)
