"""From old draws to chains that are at the target and tuned for it."""

import numpy as np

from bise_ppl._model.potential import CHAINS, Potential
from bise_ppl._routes.transport.chains import Chains, History, finite_at, wrapped
from bise_ppl._routes.transport.modes import Modes
from bise_ppl.core import fisher
from bise_ppl.core.summaries import resample

# The last chains start far from the old draws, to find modes that those never held.
EXPLORERS = 8
# This many others start at the most outlying old draws, so that a rare mode of theirs gets a chain.
OUTLYING = 6
# The most windows of transitions in which to reach the target, and the most leapfrog steps of a trajectory.
MOST_WINDOWS, MOST_STEPS = 30, 256
# In nats: a mode with so much less mass than another is left.
NEGLIGIBLE = 10.0
# The most points to which a metric is fitted.
MOST_FITTED = 2048


def _outlying(points: np.ndarray, count: int) -> np.ndarray:
    """Rows that are each, in some coordinate, as far as can be from the centre and from those before."""
    standard = ((points - points.mean(axis=0)) / (points.std(axis=0) + 1e-30)).astype(np.float32)
    distance, rows = np.abs(standard).max(axis=1), []
    for _ in range(count):
        rows.append(distance.argmax())
        distance = np.minimum(distance, np.abs(standard - standard[rows[-1]]).max(axis=1))
    return np.array(rows)


def _explorers(points: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """In turn, a start as NumPyro makes it, and an old draw 3 to 30 times as far from the centre."""
    centre = points.mean(axis=0)
    far = centre + (rng.choice(points, count) - centre) * 3 * 10 ** rng.uniform(size=(count, 1))
    far[::2] = rng.uniform(-2, 2, far[::2].shape)
    return far


def begin(
    potential: Potential,
    points: np.ndarray,
    weights: np.ndarray,
    moving: np.ndarray,
    angles: np.ndarray,
    rng: np.random.Generator,
) -> Chains | None:
    """Chains at some of the old `points`, with the metric that those give. None if no start is possible."""
    centre = np.zeros(len(angles))
    centre[angles] = np.angle(np.exp(1j * points[:, angles]).sum(axis=0))
    points = wrapped(points, angles, centre)
    # Half of the ordinary starts follow the weights. The rest keep the modes that noisy weights would lose.
    rows = rng.choice(len(points), int(np.clip(2 * potential.size, 128, 1024)))
    rows[:CHAINS:2] = rng.permutation(resample(weights, CHAINS // 2, rng))
    rows[:OUTLYING] = _outlying(points, OUTLYING)
    tried = np.r_[points[rows], _explorers(points, 4 * EXPLORERS, rng) * moving]
    log_density, gradients = finite_at(potential, tried)
    usable = np.flatnonzero(log_density > -np.inf)
    if not len(usable):
        return None
    old, far = usable[usable < len(rows)], usable[usable >= len(rows)]
    fitted = old if len(old) >= CHAINS else usable
    metric = fisher.fit(tried[fitted], gradients[fitted], moving * 1.0)
    chosen = np.r_[np.resize(fitted, CHAINS - EXPLORERS), np.resize(far if len(far) else old, EXPLORERS)]
    # A steep slope calls for a short first step.
    slope = np.linalg.norm(metric.force(gradients[chosen]), axis=1) / np.sqrt(potential.size)
    step_sizes = potential.size**-0.25 / np.sqrt(np.maximum(slope / 4, 1))
    return Chains(potential, rng, tried[chosen], metric, step_sizes, angles, gradients=len(tried))


def _log_mass(history: History, metric: fisher.Normal) -> np.ndarray:
    """Roughly the log mass around each chain, but for a constant: its log density, plus its log volume."""
    steepness = np.sqrt(np.square(metric.force(history.gradients.astype(float))).mean(axis=0))
    steepness = np.maximum(steepness, np.median(steepness, axis=0) / 30 + 1e-30)
    return history.log_density.mean(axis=0) - np.log(steepness[:, metric.scale > 0]).sum(axis=1)


def _lag(history: History, metric: fisher.Normal, explorers: np.ndarray) -> np.ndarray:
    """By how many nats each chain is behind the others, beyond chance. It is negative for one that is not.

    A chain is behind another only if it is so in both density and mass, since a wide mode has a low density.
    """
    density, mass, size = history.log_density.mean(axis=0), _log_mass(history, metric), len(metric.scale)
    ahead = np.minimum(density - density[:, None], mass - mass[:, None])
    # The volume around a chain that hardly moves is overrated.
    lively = (np.diff(history.log_density, axis=0) != 0).mean(axis=0) > 0.3
    lag = (ahead * lively).max(axis=1) - NEGLIGIBLE - 3 * np.sqrt(size)
    return np.where(explorers, np.maximum(lag, np.median(mass[~explorers]) - mass - NEGLIGIBLE), lag)


def _centred(history: History, modes: Modes | None) -> np.ndarray:
    points = history.cloud()[0]
    return points if modes is None else modes.centred(points)


def _duration(metric: fisher.Normal, history: History, modes: Modes | None) -> float:
    """A quarter of the period of the widest direction that `metric` leaves."""
    raw = metric.whiten(_centred(history, modes))
    white = fisher.tamed(raw)[0]
    # The direction is found on half of the chains and measured on the rest, where noise does not widen it.
    half = np.arange(len(white)) % history.log_density.shape[1] % 2 == 0
    widest = white[~half] @ fisher.leading_directions(white[half], 1)
    # The outliers of a heavy tail count in part, since short trajectories take long to come back from there.
    widths = np.minimum(np.sqrt(white.std(axis=0) * raw.std(axis=0)), 8 * white.std(axis=0))
    # The largest of many widths is too large by about this factor, by chance alone.
    chance = 1 + np.sqrt(2 * np.log(2 * len(widths)) / len(white))
    return np.pi / 2 * max(1.0, widest.std(), widths.max() / chance)


def learn(chains: Chains, history: History, modes: Modes | None = None) -> None:
    """Fit the metric to `history`, and the trajectories' duration to its later half."""
    chains.metric = fisher.fit(_centred(history, modes), history.cloud()[1], chains.metric.scale)
    chains.duration = _duration(chains.metric, history.take(slice(len(history.points) // 2, None)), modes)


def settle(chains: Chains, num_explorers: int, *, fewest: int) -> History:
    """Adapt until the chains stop climbing, and replace those left behind. Returns the last windows."""
    windows: list[History] = []
    before, explorers = np.full(CHAINS, -np.inf), np.arange(CHAINS) >= CHAINS - num_explorers
    for number in range(1, MOST_WINDOWS + 1):
        # Trajectories stay short while the metric is poor. The later windows, up to four, are kept.
        window = chains.advance(min(4 * 2**number, MOST_STEPS // 4), rate=2.0 if number == 1 else 1.2)
        windows = [*windows, window][-min((number + 1) // 2, 4) :]
        late = window.take(slice(3, None))
        density, lag = late.log_density.mean(axis=0), _lag(late, chains.metric, explorers)
        gain, before = density - before, density
        settled = number >= fewest and abs(np.median(gain[~explorers])) < 0.5 + 0.35 * np.sqrt(
            len(chains.metric.scale)
        )
        catching_up = (lag > 0) & (gain > lag / 3) & ~explorers
        recent = History.joined(windows) if number > 1 else late
        if (settled and not catching_up.any()) or number == MOST_WINDOWS:
            break
        # Explorers would blur the metric, and so would chains that are far behind, if enough are not.
        order = np.argsort(np.where(explorers, np.inf, lag))
        learn(chains, recent.take(chains=order[: max((lag[~explorers] < 0).sum(), CHAINS // 3)]))
    source = np.where(lag < 0, np.arange(CHAINS), chains.rng.choice(np.flatnonzero(lag < 0), CHAINS))
    chains.points, chains.step_sizes = chains.points[source], chains.step_sizes[source]
    return recent.take(chains=source)


def explore(chains: Chains, history: History, points: np.ndarray) -> History:
    """Send some chains to `points` and settle again. Those go that are nearest to the rest of the chains."""
    count = min(len(points), EXPLORERS // 2)
    order = np.argsort(-np.abs(chains.metric.whiten(history.points.mean(axis=0))).max(axis=1))
    chains.points, chains.step_sizes = chains.points[order], chains.step_sizes[order]
    chains.points[-count:] = points[:count]
    return settle(chains, count, fewest=2)


def tune(chains: Chains, history: History, modes: Modes | None) -> None:
    """Learn from `history`, and find one step size for all chains: that of the mode which needs the least."""
    learn(chains, history, modes)
    window = chains.advance(MOST_STEPS, rate=0.8)
    chains.duration = min(chains.duration, 1.1 * _duration(chains.metric, window, modes))
    labels = np.zeros(CHAINS, int) if modes is None else modes.label(chains.points)
    typical = np.median(chains.step_sizes)
    least = min(np.median(chains.step_sizes[labels == label]) for label in np.unique(labels))
    chains.step_sizes = np.full(CHAINS, max(least, typical / 10))
