"""Draws at a target, from the warm-up to the verdict."""

from typing import NamedTuple

import numpy as np
from scipy.special import softmax

from bise_ppl._errors import BiseError
from bise_ppl._faults import Fault
from bise_ppl._model import program
from bise_ppl._model.density import Draws, difference
from bise_ppl._model.execute import Spec
from bise_ppl._model.potential import CHAINS, Potential
from bise_ppl._model.space import Space
from bise_ppl._routes.transport import collect, search, starting, warmup
from bise_ppl._routes.transport.chains import Chains, History
from bise_ppl._routes.transport.modes import Modes
from bise_ppl._runs.adapters.recording import Recording
from bise_ppl._runs.run import Run

# A chain keeps between these many draws, as memory allows. With its gradient and the copies that are made
# of it, each coordinate of a draw takes this many bytes.
FEWEST_KEPT, MOST_KEPT, BYTES_PER_VALUE = 64, 256, 64
# What an easy target takes, in the benchmark.
USUAL_GRADIENTS = 15_000


class Transported(NamedTuple):
    """The new run, or None if there are no draws. The rules that it fails. The gradients that it took."""

    run: Run | None
    faults: dict[Fault, str]
    gradients: int = 0


def _draws_kept(size: int, memory: float) -> int:
    """The most draws that a chain may keep."""
    each = CHAINS * size * BYTES_PER_VALUE
    if FEWEST_KEPT * each > memory:
        raise BiseError(
            f"Transport needs {FEWEST_KEPT * each / 1e9:.2g} GB for the draws of {size:,} latent values, "
            f"over the budget of {memory / 1e9:.2g} GB. Give the Pool a larger memory=."
        )
    return int(min(memory // each, MOST_KEPT))


def _candidates(
    draws: Draws, log_weights: np.ndarray | None, most: int, rng: np.random.Generator
) -> tuple[Draws, np.ndarray]:
    """At most `most` of the old draws, the heaviest among them, and their weights."""
    count = len(next(iter(draws.values())))
    weights = np.full(count, 1 / count)
    if log_weights is not None and np.isfinite(log_weights).any():
        weights = softmax(np.where(np.isfinite(log_weights), log_weights, -np.inf))
    rows = np.union1d(rng.permutation(count)[:most], rng.choice(count, CHAINS, p=weights))
    return {name: value[rows] for name, value in draws.items()}, weights[rows]


def _run_of(space: Space, history: History, memory: float, max_divergences: float) -> Run | None:
    points = history.points.swapaxes(0, 1)
    flat = space.constrain(points.reshape(-1, points.shape[-1]), {}, memory)[0]
    if not all(np.isfinite(value).all() for value in flat.values()):
        return None
    draws = {name: value.reshape(*points.shape[:2], *value.shape[1:]) for name, value in flat.items()}
    recording = Recording(
        space.program.spec,
        draws,
        "transport",
        diverging=history.diverging.T,
        max_divergences=max_divergences,
        islands=True,
    )
    return Run(recording, space.program)


def _warm_up(chains: Chains, space: Space, start: Run, memory: float) -> tuple[Modes | None, int | None]:
    """Bring the chains to the target and tune them. Returns its separate modes, and a spike's coordinate."""
    history, density = warmup.settle(chains, warmup.EXPLORERS, fewest=3), space.program.density()
    changed = {name: density[name] for name in difference(density, start.density).keys() & density.keys()}
    found = search.look(chains, history, space, changed, memory)
    if len(found.far):
        history = warmup.explore(chains, history, found.far)
    modes = Modes.among(chains, history)
    warmup.tune(chains, history, modes)
    return modes, found.spike


def sample(
    spec: Spec,
    start: Run,
    draws: Draws,
    log_weights: np.ndarray | None,
    *,
    seed: int,
    memory: float,
    max_divergences: float,
    repeated: bool = False,
) -> Transported:
    """A run at `spec`, by chains that begin at flat `draws` of the latent sites of `start`.

    `log_weights` lead from those draws towards the target, if they are known. They only choose the starts.
    `repeated` says that more targets of this form will follow, which pays for compiling with care.
    """
    try:
        space = Space(starting.trace_target(spec, start))
        density = space.program.density()
    except BiseError as error:
        return Transported(None, {Fault.INVALID: program.explain(error)})
    if space.held:
        return Transported(None, {Fault.SAMPLED_DISCRETE: ", ".join(map(repr, space.held))})
    if (potential := Potential.of(space, density, memory)) is None:
        return Transported(None, {Fault.NO_GRADIENT: "" if space.free else "no latent site is continuous"})

    if not repeated:
        potential.foresee(USUAL_GRADIENTS)
    rng, kept = np.random.default_rng([seed, 3]), _draws_kept(potential.size, memory)
    with np.errstate(all="ignore"):
        draws, weights = _candidates(draws, log_weights, CHAINS * kept // 2, rng)
        points = starting.old_points(space, start, draws, memory, rng)
        chains = warmup.begin(potential, points, weights, starting.moving(space), starting.angles(space), rng)
        del draws, points
        if chains is None:
            return Transported(None, {Fault.IMPOSSIBLE: "and at every other start that transport tried"})
        modes, spike = _warm_up(chains, space, start, memory)
        if spike is not None:
            return Transported(
                None, {Fault.SPIKE: f"in {starting.site_at(space, spike)!r}"}, chains.gradients
            )
        stretch = collect.collect(collect.Stretch(chains, modes, kept), max_divergences)
        faults = collect.judge(stretch, max_divergences)
    if (run := _run_of(space, stretch.history, memory, max_divergences)) is None:
        faults = {Fault.NOT_MIXED: "they ran off to infinity"}
    return Transported(run, faults, chains.gradients)
