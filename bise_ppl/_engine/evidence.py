"""The evidence of targets: by itself, against the first run's, and against the base's.

Weights give a target's constant as a multiple of that of the run on which it leans. Where two targets lean on
runs that no overlap links, or on none, bridge sampling finds the constants themselves.
"""

import math
from dataclasses import dataclass, fields
from typing import NamedTuple

import numpy as np

from bise_ppl._faults import Fault, describe
from bise_ppl._model.space import Space
from bise_ppl._runs.evidence import Evidence, Posterior, log_evidence, other_labellings
from bise_ppl._runs.pooled import PooledDraws, take
from bise_ppl._runs.run import Run
from bise_ppl._sample import Note, WeightedSample
from bise_ppl._targets import comparable
from bise_ppl._targets.block import Block
from bise_ppl.core.batches import Layout
from bise_ppl.core.summaries import resample
from bise_ppl.core.weights import Estimate


def _posterior(sample: WeightedSample) -> Posterior:
    """A sample's one target at its concrete settings, with a resample of its draws."""
    problem, size = sample.problem, len(sample.rows)
    block = problem.one(int(sample.index[0]))
    assert isinstance(block, Block)
    chosen = resample(sample.weights.values[0], size, np.random.default_rng([problem.seed, 4]))
    # A resample keeps the draws in order, so it is one chain whose repeats show as autocorrelation.
    r_eff = float(np.clip(sample.weights.ess[0] / size, 1 / size, 1))
    time = max(1 / r_eff, problem.pooled.runs[sample.leading_run].mixing.longest_time)
    draws = take(sample.draws, chosen)
    return Posterior(block.program, draws, Layout(1, size, time, False), r_eff, problem.pooled.memory)


class Anchored(NamedTuple):
    """A log evidence as an `offset` from the log constant of a `run`, or from 0 if there is no run."""

    run: Run | None
    offset: Evidence

    @classmethod
    def of(cls, sample: WeightedSample) -> "Anchored":
        """That of a sample's one target, over the modes that its draws visited."""
        pooled = sample.problem.pooled
        ratio = sample.log_evidence - pooled.log_constant(sample.leading_run)
        if np.isnan(ratio.value[0]):
            # The route made draws whose constant it cannot relate to any run's.
            posterior = _posterior(sample)
            return cls(None, posterior.bridged(Space(posterior.program), sample.problem.seed))
        error = sample.weights.error(ratio.error_terms)
        return cls(pooled.runs[sample.leading_run], Evidence(float(ratio.value[0]), float(error[0])))

    def total(self, seed: int, memory: float) -> Evidence:
        """The log evidence itself."""
        return self.offset if self.run is None else self.offset + log_evidence(self.run, seed, memory)

    def over(self, other: "Anchored", seed: int, memory: float) -> Evidence:
        """The log ratio to another evidence."""
        if self.run is other.run:
            return self.offset - other.offset
        return self.total(seed, memory) - other.total(seed, memory)


def _notes_on_constant(block: Block) -> tuple[str, ...]:
    names = comparable.unnormalised_priors(block.program, block.program.site_powers())
    if not names:
        return ()
    return (
        f"the prior of {', '.join(map(repr, names))} is improper or not normalised, so this evidence can be "
        "compared only with that of a model with the same prior",
    )


def of_sample(sample: WeightedSample, seed: int) -> Evidence:
    """The log evidence of a sample's one target, with the mass that its draws could not hold.

    Of the sample's own faults it has only `BEYOND_FLOATS`, and that only if the mass could not be found.
    """
    posterior = _posterior(sample)
    behind_walls = posterior.behind_walls()
    if behind_walls is None:
        faults = {each.fault: each.detail for each in sample.faults if each.fault is Fault.BEYOND_FLOATS}
        behind_walls = Evidence(0.0, posterior.share_beyond_floats(), faults)
    visited = Anchored.of(sample).total(seed, posterior.memory)
    return (
        Evidence(notes=_notes_on_constant(sample.block))
        + visited
        + posterior.other_labellings()
        + behind_walls
    )


def _leans_on_a_mixture(sample: WeightedSample) -> bool:
    """Whether a sample's run has labellings that it never took."""
    pooled = sample.problem.pooled
    return other_labellings(pooled.runs[sample.leading_run], pooled.memory) != Evidence()


def _labellings(sample: WeightedSample) -> Evidence:
    """What unvisited labellings add for one target of many. To save time, its run is searched first."""
    has_no_run = np.isnan(sample.log_evidence.value[0])
    return _posterior(sample).other_labellings() if has_no_run or _leans_on_a_mixture(sample) else Evidence()


@dataclass(frozen=True)
class Reference:
    """The evidence of the base. Unlike its sample, this can be sent to a worker."""

    key: str
    pooled: PooledDraws
    leading_run: int
    log_evidence: Estimate
    anchored: Anchored
    labellings: Evidence

    @classmethod
    def of(cls, sample: WeightedSample) -> "Reference":
        """From the sample of the base."""
        pooled = sample.problem.pooled
        (key,) = comparable.keys_of(sample.block, pooled.memory)
        anchored, labellings = Anchored.of(sample), _labellings(sample)
        return cls(key, pooled, sample.leading_run, sample.log_evidence, anchored, labellings)

    def by_weights(self, sample: WeightedSample) -> tuple[np.ndarray, np.ndarray]:
        """Log Bayes factors over the visited modes, and their errors, in which shared draws cancel.

        They are NaN unless overlap links the sample to the base.
        """
        pooled = sample.problem.pooled
        if pooled is not self.pooled or not pooled.are_linked(self.leading_run, sample.leading_run):
            return np.full(len(sample.index), np.nan), np.full(len(sample.index), np.nan)
        factor = sample.log_evidence - self.log_evidence
        return factor.value, sample.weights.error(factor.error_terms)

    def log_bayes_factor(self, sample: WeightedSample) -> Evidence:
        """That of a sample's one target, by bridge sampling if need be, and over all labellings."""
        (value,), (error,) = self.by_weights(sample)
        visited = Evidence(float(value), float(error))
        if np.isnan(value):
            visited = Anchored.of(sample).over(self.anchored, sample.problem.seed, self.pooled.memory)
        return visited + _labellings(sample) - self.labellings


def _bridged_ratio(sample: WeightedSample) -> Evidence:
    """The log evidence of a sample's one target over the first run's, which no overlap links it to."""
    problem = sample.problem
    first, memory = problem.origin.runs[0], problem.pooled.memory
    visited = Anchored.of(sample).over(Anchored(first, Evidence()), problem.seed, memory)
    return visited + _labellings(sample) - other_labellings(first, memory)


@dataclass(frozen=True)
class Comparisons:
    """For each target, its `comparable` key, and its log evidence over the base's and the first run's.

    The latter is here only where it took bridge sampling. What is not known is NaN.
    """

    key: np.ndarray
    log_bayes_factor: np.ndarray
    mcse_log_bayes_factor: np.ndarray
    bridged_ratio: np.ndarray
    mcse_bridged_ratio: np.ndarray

    @classmethod
    def blank(cls, count: int) -> "Comparisons":
        """Those of targets that have no sample."""
        return cls(np.full(count, "", object), *np.full((4, count), np.nan))

    def put(self, rows: np.ndarray, other: "Comparisons", other_rows: np.ndarray) -> None:
        """Replace some rows by those of `other`."""
        for field in fields(self):
            getattr(self, field.name)[rows] = getattr(other, field.name)[other_rows]


def _if_sound(evidence: Evidence, name: str, targets: np.ndarray, notes: list[Note]) -> tuple[float, float]:
    """An estimate and its error. One that has faults is NaN, and a note is added that says why."""
    if not evidence.faults:
        return evidence.value, evidence.mcse
    notes.append(Note(targets, f"there is no {name}, as {describe(evidence.faults)}", "no_evidence"))
    return math.nan, math.nan


def _against_the_base(sample: WeightedSample, base: Reference, found: Comparisons) -> list[Note]:
    notes = []
    obstacles = {key: comparable.obstacle([key, base.key]) for key in set(found.key)}
    reasons = np.array([obstacles[key] for key in found.key])
    for reason in sorted(set(obstacles.values()) - {""}):
        text = f"there is no Bayes factor, as the target and the base {reason}"
        notes.append(Note(sample.index[reasons == reason], text, "not_comparable"))
    compares = reasons == ""
    if not compares.any():
        return notes
    value, error = base.by_weights(sample)
    found.log_bayes_factor[compares] = value[compares]
    found.mcse_log_bayes_factor[compares] = error[compares]
    has_labels = base.labellings != Evidence() or _leans_on_a_mixture(sample)
    for row in np.flatnonzero(compares & (np.isnan(value) | has_labels)):
        one = sample.take(slice(row, row + 1))
        factor = _if_sound(base.log_bayes_factor(one), "Bayes factor", one.index, notes)
        found.log_bayes_factor[row], found.mcse_log_bayes_factor[row] = factor
    return notes


def _against_the_first_run(sample: WeightedSample, found: Comparisons) -> list[Note]:
    """A bridge takes time, so it is made only for reliable targets that compare with the first run."""
    problem, notes = sample.problem, list[Note]()
    unlinked = np.flatnonzero(np.isnan(sample.log_evidence_ratio()[0]) & sample.reliable)
    if not len(unlinked):
        return notes
    (first,) = comparable.keys_of(Block(np.zeros(1, int), problem.origin.program), problem.pooled.memory)
    for row in unlinked:
        if not comparable.obstacle([found.key[row], first]):
            one = sample.take(slice(row, row + 1))
            ratio = _if_sound(_bridged_ratio(one), "evidence ratio", one.index, notes)
            found.bridged_ratio[row], found.mcse_bridged_ratio[row] = ratio
    return notes


def compare(sample: WeightedSample, base: Reference | None, found: Comparisons) -> list[Note]:
    """Fill in what is `found` for a sample's targets, and return the notes on it."""
    is_sweep = sample.problem.targets.size > 1
    if base is None and not is_sweep:
        return []
    found.key[:] = comparable.keys_of(sample.block, sample.problem.pooled.memory)
    notes = [] if base is None else _against_the_base(sample, base, found)
    return notes + (_against_the_first_run(sample, found) if is_sweep else [])
