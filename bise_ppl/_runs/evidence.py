"""The normalising constant of the density that some draws follow: for a posterior, its evidence."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from bise_ppl import _thresholds as thresholds
from bise_ppl._faults import Fault, Faults
from bise_ppl._model import density, floats
from bise_ppl._model.density import Draws
from bise_ppl._model.program import Program
from bise_ppl._model.space import Space
from bise_ppl._runs import walls
from bise_ppl._runs.health.symptoms import Symptom
from bise_ppl._runs.labellings import count
from bise_ppl._runs.labellings.relabelling import Relabelling
from bise_ppl._runs.run import Run
from bise_ppl.core import bridge
from bise_ppl.core.batches import Batches, Layout
from bise_ppl.core.estimators import kish_size


@dataclass(frozen=True)
class Evidence:
    """A log normalising constant or a log ratio of two, its standard error, and the rules that it fails.

    Sums and differences take the errors to be independent.
    """

    value: float = 0.0
    mcse: float = 0.0
    faults: Faults = field(default_factory=dict)
    notes: tuple[str, ...] = ()

    def __add__(self, other: "Evidence") -> "Evidence":
        return Evidence(
            self.value + other.value,
            math.hypot(self.mcse, other.mcse),
            {**self.faults, **other.faults},
            tuple(dict.fromkeys(self.notes + other.notes)),
        )

    def __sub__(self, other: "Evidence") -> "Evidence":
        return self + Evidence(-other.value, other.mcse, other.faults, other.notes)


class Labellings(NamedTuple):
    """The amount to `add` to a log evidence for modes that differ from the visited ones by a relabelling.

    `relabellings` are the exchanges of components and changes of sign that lead to those modes.
    """

    add: Evidence = Evidence()
    relabellings: Sequence[Relabelling] = ()


def _log_mean(factors: np.ndarray, time: float, fault: Faults) -> Evidence:
    """The log of the mean of `factors`, which form a chain with the autocorrelation `time`.

    The result carries `fault` if a few factors dominate the mean.
    """
    batches = Batches([Layout(1, len(factors), time, False)])
    shares = factors / factors.sum()
    error = batches.error(np.bincount(batches.of_draw, shares))
    is_spread = kish_size(shares) > thresholds.LEAST_BRIDGE_OVERLAP
    return Evidence(float(np.log(factors.mean())), float(error), {} if is_spread else fault)


@dataclass(frozen=True)
class Posterior:
    """Equally weighted `draws` of a `program`, laid end to end, each worth `r_eff` independent ones."""

    program: Program
    draws: Draws
    layout: Layout
    r_eff: float
    memory: float

    @classmethod
    def of(cls, run: Run, memory: float) -> "Posterior":
        """The posterior that a run's own draws represent."""
        return cls(run.program, run.flat, run.layout, 1 / run.mixing.typical_time, memory)

    @property
    def size(self) -> int:
        """The number of draws."""
        return len(next(iter(self.draws.values())))

    def _within_one_turn(self) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
        """The draws with each angle wrapped to within π of its circular mean, and those means by site."""
        draws, centres = dict(self.draws), {}
        for name in self.program.angles:
            centres[name] = np.angle(np.exp(1j * draws[name].astype(float)).mean(axis=0))
            draws[name] = centres[name] + np.angle(np.exp(1j * (draws[name] - centres[name])))
        return draws, centres

    def bridged(self, space: Space, seed: int) -> Evidence:
        """The log normalising constant by bridge sampling, over the modes that the draws visited.

        Mass that rounds onto a bound counts only as much as the sampler drew it. `behind_walls` corrects
        that.
        """
        program, memory, size = self.program, self.memory, self.size
        draws, centres = self._within_one_turn()
        barriers = walls.find(program, draws, memory)
        continuous = space.unconstrain(draws, memory) if space.free else np.zeros((size, 0))
        shapes = {name: draws[name].shape[1:] for name in space.held}
        discrete = np.concatenate(
            [np.zeros((size, 0), int), *(draws[name].reshape(size, -1) for name in shapes)], axis=1
        )

        def log_density(points: np.ndarray, values: np.ndarray) -> np.ndarray:
            at, log_jacobian = _unpacked(values, shapes), np.zeros(len(points))
            if space.free:
                at, log_jacobian = space.constrain(points, at, memory)
            with np.errstate(invalid="ignore"):
                level = density.log_density(program.density(), {}, at, memory) + log_jacobian
            counted = np.isfinite(level) & walls.outside(barriers, at)
            # An angle's density is periodic, so only the turn around its circular mean counts in the
            # integral.
            for name, centre in centres.items():
                counted &= (np.abs(at[name] - centre) <= np.pi).reshape(len(points), -1).all(axis=1)
            return np.where(counted, level, -np.inf)

        rng, usable = np.random.default_rng([seed, 3]), walls.outside(barriers, draws)
        found = bridge.log_constant(log_density, continuous, discrete, usable, self.layout, self.r_eff, rng)
        faults = {}
        if not found.overlap >= thresholds.LEAST_BRIDGE_OVERLAP:
            needed = thresholds.LEAST_BRIDGE_OVERLAP
            faults[Fault.POOR_BRIDGE] = f"{found.overlap:.0f} effective draws, and {needed} are needed"
        # A constant such as log 2π has the same rounding error in every row of the data. These errors do not
        # cancel, so their total grows in proportion to the log evidence.
        rounding = abs(found.value) * np.finfo(np.float64 if program.graph.x64 else np.float32).eps / 2
        return Evidence(float(found.value), math.hypot(found.mcse, rounding), faults)

    def other_labellings(self) -> Labellings:
        """What to add to the log evidence for orders of components, and signs, that no draw took."""
        relabellings, log_factor, uncounted = count.unvisited(self.program, self.draws, self.memory)
        names = ", ".join(map(repr, dict.fromkeys(uncounted) or count.sites_of(relabellings)))
        unknown = {Fault.UNKNOWN_LABELLINGS: names}
        peak = float(log_factor.max())
        found = Evidence(peak, 0.0, unknown if uncounted else {})
        if len(log_factor) > 1:
            time = max(1.0, self.layout.time * len(log_factor) / self.size)
            found += _log_mean(np.exp(log_factor - peak), time, unknown)
        if relabellings and not found.faults:
            note = f"the evidence includes the labellings and signs of {names} that the draws never took"
            found += Evidence(notes=(note,))
        return Labellings(found, relabellings)

    def share_beyond_floats(self) -> float:
        """Roughly how much of the mass rounds onto a bound, or overflows."""
        equal = np.full((1, self.size), 1 / self.size)
        shares = floats.mass_beyond(self.program, self.draws, equal, self.memory)
        return math.fsum(share[0] for share in shares.values())

    def behind_walls(self) -> Evidence | None:
        """What the mass that rounds onto a bound adds to the log evidence, or None if that is unknown."""
        barriers = walls.find(self.program, self.draws, self.memory)
        if not barriers:
            return None
        factors = walls.factors(barriers, self.program, self.draws, self.memory)
        if factors is None:
            return None
        found = _log_mean(factors, self.layout.time, {Fault.BEYOND_FLOATS: ""})
        return None if found.faults else found


def _unpacked(columns: np.ndarray, shapes: Mapping[str, Sequence[int]]) -> dict[str, np.ndarray]:
    """Split a matrix `(draw, element)` into one array for each site, with the given `shapes`."""
    ends = np.cumsum([math.prod(shape) for shape in shapes.values()], dtype=int)
    parts = zip(shapes.items(), np.split(columns, ends, axis=1), strict=False)
    return {name: part.reshape(len(part), *shape) for (name, shape), part in parts}


def with_aligned_chains(run: Run, memory: float) -> tuple[Run, list[str]]:
    """The run with its chains relabelled to agree with the first, and the sites that were relabelled.

    Chains that settled on different labellings of equal density fail R-hat, and yet have the same evidence.
    Unless relabelling makes the run pass its checks, the run is returned unchanged, with no sites.
    """
    if Symptom.HIGH_RHAT not in run.health.symptoms or run.shape[0] == 1:
        return run, []
    draws = run.recording.draws
    chains = [{name: values[chain] for name, values in draws.items()} for chain in range(run.shape[0])]
    relabelled, sites = count.aligned(run.program, chains, memory)
    if not sites:
        return run, []
    draws = {name: np.stack([chain[name] for chain in relabelled]) for name in draws}
    # The sampler's last state is in the old labellings, so it can no longer be checked against the draws.
    mended = Run(replace(run.recording, draws=draws, last_state=None), run.program)
    return (mended, sites) if mended.health.sound and not run.health.mismatched else (run, [])


# Every target that is reweighted from a run needs that run's constant and labellings, so both are cached for
# as long as the run exists.
_constants: WeakKeyDictionary[Run, dict[int, Evidence]] = WeakKeyDictionary()
_labellings: WeakKeyDictionary[Run, Labellings] = WeakKeyDictionary()


def log_evidence(run: Run, seed: int, memory: float) -> Evidence:
    """The log normalising constant of `run.density`, over the modes that the run visited.

    It is 0 for a prior or a guide, whose density is normalised already.
    """
    if run.recording.proposal is not None:
        return Evidence()
    by_seed = _constants.setdefault(run, {})
    if seed not in by_seed:
        bridged = Posterior.of(run, memory).bridged(run.space, seed)
        by_seed[seed] = Evidence(faults=run.health.faults("the run")) + bridged
    return by_seed[seed]


def other_labellings(run: Run, memory: float) -> Labellings:
    """What to add to a run's log normalising constant for the label-switched modes that it never visited.

    They add nothing for a prior or a guide, whose constant already covers every labelling.
    """
    if run.recording.proposal is not None:
        return Labellings()
    if run not in _labellings:
        _labellings[run] = Posterior.of(run, memory).other_labellings()
    return _labellings[run]
