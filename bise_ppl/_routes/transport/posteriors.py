"""Far targets as densities on one unconstrained space. Moment matching and transport both start here."""

from dataclasses import dataclass, replace

import numpy as np
from scipy.special import softmax

from bise_ppl import _thresholds as thresholds
from bise_ppl._faults import Fault
from bise_ppl._model import floats
from bise_ppl._model.density import Draws
from bise_ppl._model.potential import SLOT_WIDTH, Potential
from bise_ppl._model.space import Space
from bise_ppl._routes.transport import starting
from bise_ppl._runs.run import Run

# At most this many of the old draws are used. That is enough to be sure of including a mode that holds 0.2%
# of the draws.
MOST_OLD_DRAWS = 4096
# This many old draws are chosen to lie far apart, so that they represent all the modes, even rare ones. The
# number is a judgement: each of these draws takes up one of the 32 chains.
OUTLYING = 6


def _outlying(points: np.ndarray, count: int) -> np.ndarray:
    """The indices of `count` points, each as far as possible from the centre and from earlier choices."""
    standard = ((points - points.mean(axis=0)) / (points.std(axis=0) + 1e-30)).astype(np.float32)
    distance, rows = np.abs(standard).max(axis=1), []
    for _ in range(count):
        rows.append(distance.argmax())
        distance = np.minimum(distance, np.abs(standard - standard[rows[-1]]).max(axis=1))
    return np.array(rows)


@dataclass(frozen=True)
class Posteriors:
    """Some targets' log densities (`potential`) on the unconstrained `space`, with `old` draws mapped to it.

    Attributes
    ----------
    weights
        Each old draw's weight for the targets. They are used to choose starting points.
    outlying
        The indices of a few old draws that lie far apart.
    """

    space: Space
    potential: Potential
    old: np.ndarray
    weights: np.ndarray
    outlying: np.ndarray
    memory: float

    @classmethod
    def of(
        cls,
        space: Space,
        potential: Potential,
        start: Run,
        draws: Draws,
        log_weights: np.ndarray | None,
        memory: float,
        rng: np.random.Generator,
    ) -> "Posteriors":
        """Pick old draws from the flat `draws` of `start`: most at random, and a few by `log_weights`."""
        count = len(next(iter(draws.values())))
        weights = np.full(count, 1 / count)
        if log_weights is not None and np.isfinite(log_weights).any():
            weights = softmax(np.where(np.isfinite(log_weights), log_weights, -np.inf))
        # The memory budget limits the number of old draws. It allows 128 bytes for each coordinate, because
        # several float64 copies of the points are made.
        most = int(np.clip(memory / (128 * potential.size), SLOT_WIDTH, MOST_OLD_DRAWS))
        rows = np.union1d(rng.permutation(count)[:most], rng.choice(count, SLOT_WIDTH, p=weights))
        old = starting.old_points(
            space, start, {name: value[rows] for name, value in draws.items()}, memory, rng
        )
        return cls(space, potential, old, weights[rows], _outlying(old * ~space.angles, OUTLYING), memory)

    def take(self, rows: np.ndarray) -> "Posteriors":
        """The posteriors of the targets at `rows`."""
        return replace(self, potential=self.potential.take(rows))

    def constrain(self, points: np.ndarray) -> dict[str, np.ndarray]:
        """Points `(target, ..., coordinate)` as values of the sites, with the same leading axes."""
        flat = points.reshape(-1, points.shape[-1])
        inputs = {
            name: np.repeat(values, len(flat) // len(points), axis=0)
            for name, values in self.potential.parameters.inputs.items()
            if name in self.space.forward.inputs
        }
        draws = self.space.constrain(flat, inputs, self.memory)[0]
        return {
            name: draws[name].reshape(*points.shape[:-1], *draws[name].shape[1:]) for name in self.space.free
        }

    def beyond_floats(self, draws: Draws, weights: np.ndarray, ess: np.ndarray) -> list[dict[Fault, str]]:
        """Each target's faults for mass where a site's value rounds onto its bound, or overflows.

        `draws` are `(target, draw, ...)`. A target with too little such mass to matter gets an empty dict.
        """

        def shares(rows: slice) -> dict[str, np.ndarray]:
            own = weights[rows].reshape(1, -1)
            flat = {name: value[rows].reshape(own.size, *value.shape[2:]) for name, value in draws.items()}
            return floats.mass_beyond(self.space.program, flat, own, self.memory)

        faults: list[dict[Fault, str]] = [{} for _ in weights]
        # Few blocks have draws near the limits of floating point. So all targets are checked at once first,
        # and one by one only if that check finds something.
        for row in range(len(weights)) if shares(slice(None)) else ():
            for name, share in shares(slice(row, row + 1)).items():
                if share[0] * np.sqrt(ess[row]) > thresholds.MOST_MISSED_MASS:
                    faults[row][Fault.BEYOND_FLOATS] = f"at {name!r}"
        return faults
