"""The evidence of targets: by itself, against the first run's, and against the base's.

Weights give a target's normalising constant as a multiple of that of its *leading run*, which carries most of
its weight. Two runs are *linked* if their draws overlap, directly or through other runs, so that the ratio of
their constants is known. Where the leading runs of two targets are not linked, or a target has fresh draws,
bridge sampling finds the constants themselves.

A *labelling* is one of several equivalent modes, such as one order of a mixture's components. The evidence
must count those that no draw visited.
"""

import math
from dataclasses import dataclass, fields
from typing import NamedTuple

import numpy as np

from bise_ppl._faults import Fault, Faults, describe
from bise_ppl._model import density
from bise_ppl._model.density import Draws
from bise_ppl._model.program import KEY
from bise_ppl._model.space import Space
from bise_ppl._runs.evidence import Evidence, Labellings, Posterior, log_evidence, other_labellings
from bise_ppl._runs.labellings.count import are_invariant, may_have_labellings
from bise_ppl._runs.pooled import PooledDraws, take
from bise_ppl._runs.run import Run
from bise_ppl._sample import Note, WeightedSample
from bise_ppl._targets import comparable
from bise_ppl._targets.block import Block
from bise_ppl.core.batches import Layout
from bise_ppl.core.summaries import resample
from bise_ppl.core.weights import Estimate


def _posterior(sample: WeightedSample) -> Posterior:
    """A sample of one target, resampled to equal weights, with the model traced at that target's settings."""
    problem, size = sample.problem, len(sample.rows)
    block = problem.one(int(sample.index[0]))
    assert isinstance(block, Block)
    chosen = resample(sample.weights.values[0], size, np.random.default_rng([problem.seed, 4]))
    # The resample keeps the draws in order, so it can be treated as one chain in which repeated draws show up
    # as autocorrelation.
    r_eff = float(np.clip(sample.weights.ess[0] / size, 1 / size, 1))
    time = max(1 / r_eff, problem.pooled.runs[sample.leading_run].mixing.longest_time)
    draws = take(sample.draws, chosen)
    return Posterior(block.program, draws, Layout(1, size, time, False), r_eff, problem.pooled.memory)


def _ignore_labels(sample: WeightedSample, of_run: Labellings) -> np.ndarray:
    """Which targets have a density ratio to their run that is unchanged by swapping mixture labels."""
    pooled, block = sample.problem.pooled, sample.block
    terms = density.difference(block.density, pooled.runs[sample.leading_run].density)

    def log_ratio(draws: Draws) -> np.ndarray:
        values = density.term_values(terms, draws, pooled.memory, block.inputs)
        return density.add_up(terms, values, block.density, (len(block.index), len(draws[KEY]))).log_density

    return are_invariant(log_ratio, of_run.relabellings, sample.draws)


def _labellings(sample: WeightedSample, *, thorough: bool = False) -> list[Evidence]:
    """For each target, what the labellings that no draw visited add to its log evidence over its run's.

    Searching for them takes time. So unless `thorough`, only reliable targets are searched, and only if the
    run has unvisited labellings, or the model may have some and the draws are not those of a posterior run.
    """
    pooled, count = sample.problem.pooled, len(sample.index)
    run = pooled.runs[sample.leading_run]
    of_run = other_labellings(run, pooled.memory)
    is_weighed = sample.mixture is not None and run.recording.proposal is None
    is_suspect = not is_weighed and may_have_labellings(sample.block.program)
    due = np.full(count, thorough) | (sample.reliable & bool(of_run.relabellings or is_suspect))
    # If swapping a mixture's labels leaves the weights unchanged, the weights already give the evidence ratio
    # over all labellings, whichever labelling the draws visited. Such targets need no search.
    if due.any() and is_weighed and of_run.relabellings and not of_run.add.mcse:
        due &= ~_ignore_labels(sample, of_run)
    return [
        _posterior(sample.one(row)).other_labellings().add - of_run.add if due[row] else Evidence()
        for row in range(count)
    ]


class Anchored(NamedTuple):
    """A log evidence, held as an `offset` from that of `run`. With no run, `offset` is the whole value."""

    run: Run | None
    offset: Evidence

    @classmethod
    def of(cls, sample: WeightedSample, unvisited: Evidence) -> "Anchored":
        """The evidence of a sample's one target. `unvisited` corrects it for labellings that no draw took."""
        pooled = sample.problem.pooled
        run = pooled.runs[sample.leading_run]
        ratio = sample.log_evidence - pooled.log_constant(sample.leading_run)
        if np.isnan(ratio.value[0]):
            # The route made fresh draws, and could not relate their normalising constant to any run's. So the
            # constant is estimated directly, by bridge sampling.
            posterior = _posterior(sample)
            visited = posterior.bridged(Space(posterior.program), sample.problem.seed)
            return cls(None, visited + unvisited + other_labellings(run, pooled.memory).add)
        error = sample.weights.error(ratio.error_terms)
        return cls(run, Evidence(float(ratio.value[0]), float(error[0])) + unvisited)

    def total(self, seed: int, memory: float) -> Evidence:
        """The log evidence itself."""
        if self.run is None:
            return self.offset
        return self.offset + log_evidence(self.run, seed, memory) + other_labellings(self.run, memory).add

    def over(self, other: "Anchored", seed: int, memory: float) -> Evidence:
        """The log of this evidence over `other`. If both have the same run, its evidence is not needed."""
        if self.run is other.run:
            return self.offset - other.offset
        return self.total(seed, memory) - other.total(seed, memory)


def _notes_on_constant(block: Block) -> tuple[str, ...]:
    """Notes that name the priors and likelihood factors whose normalising constants may be missing."""
    program, notes = block.program, []
    priors = comparable.unnormalised_priors(program, program.site_powers())
    if priors:
        notes.append(
            f"the prior of {', '.join(map(repr, priors))} is improper or not normalised, so this evidence "
            "can be compared only with that of a model with the same prior"
        )
    factors = comparable.unnormalised_likelihoods(block)
    if factors:
        notes.append(
            f"the likelihood {', '.join(map(repr, factors))} is taken as it is written, so any constant that "
            "it leaves out is missing from this evidence too"
        )
    return tuple(notes)


def of_sample(sample: WeightedSample, seed: int) -> Evidence:
    """The log evidence of a sample's one target, including unvisited labellings and mass beyond floats.

    Mass is beyond floats where a value rounds onto its bound or overflows. If that mass cannot be estimated,
    the result keeps any `BEYOND_FLOATS` fault of the sample. It inherits no other fault from the sample.
    """
    posterior = _posterior(sample)
    behind_walls = posterior.behind_walls()
    if behind_walls is None:
        faults: Faults = {
            each.fault: each.detail for each in sample.faults if each.fault is Fault.BEYOND_FLOATS
        }
        behind_walls = Evidence(0.0, posterior.share_beyond_floats(), faults)
    (unvisited,) = _labellings(sample, thorough=True)
    total = Anchored.of(sample, unvisited).total(seed, posterior.memory) + behind_walls
    return Evidence(notes=_notes_on_constant(sample.block)) + total


@dataclass(frozen=True)
class Reference:
    """The evidence of the base. Unlike its sample, this can be sent to a worker."""

    key: str
    pooled: PooledDraws
    leading_run: int
    log_evidence: Estimate
    unvisited: Evidence
    anchored: Anchored

    @classmethod
    def of(cls, sample: WeightedSample) -> "Reference":
        """From the sample of the base."""
        pooled = sample.problem.pooled
        (key,) = comparable.keys_of(sample.block)
        (unvisited,) = _labellings(sample)
        anchored = Anchored.of(sample, unvisited)
        return cls(key, pooled, sample.leading_run, sample.log_evidence, unvisited, anchored)

    def by_weights(self, sample: WeightedSample) -> tuple[np.ndarray, np.ndarray]:
        """Each target's log Bayes factor against the base, from the weights alone, and its standard error.

        The error allows for draws that the two share. Both are NaN unless the leading runs are linked.
        """
        pooled = sample.problem.pooled
        if pooled is not self.pooled or not pooled.are_linked(self.leading_run, sample.leading_run):
            return np.full(len(sample.index), np.nan), np.full(len(sample.index), np.nan)
        factor = sample.log_evidence - self.log_evidence
        return factor.value, sample.weights.error(factor.error_terms)


@dataclass(frozen=True)
class Comparisons:
    """Each target's log Bayes factor against the base, and its log evidence ratio to the first run.

    Two evidences can be compared only if their `key`s agree, as `_targets/comparable.py` defines. Where
    `has_ratio` is set, the result reports `log_ratio` in place of the ratio from the weights, which lacks
    bridge sampling and unvisited labellings. What is not known is NaN.
    """

    key: np.ndarray
    log_bayes_factor: np.ndarray
    mcse_log_bayes_factor: np.ndarray
    log_ratio: np.ndarray
    mcse_log_ratio: np.ndarray
    has_ratio: np.ndarray

    @classmethod
    def blank(cls, count: int) -> "Comparisons":
        """Empty comparisons for `count` targets that have no sample."""
        factor, mcse_factor, ratio, mcse_ratio = np.full((4, count), np.nan)
        return cls(np.full(count, "", object), factor, mcse_factor, ratio, mcse_ratio, np.zeros(count, bool))

    def put(self, rows: np.ndarray, other: "Comparisons", other_rows: np.ndarray) -> None:
        """Replace some rows by those of `other`."""
        for field in fields(self):
            getattr(self, field.name)[rows] = getattr(other, field.name)[other_rows]


def _if_sound(evidence: Evidence, name: str, targets: np.ndarray, notes: list[Note]) -> tuple[float, float]:
    """The value and error of `evidence`. If it has faults both are NaN, and the reason goes in `notes`."""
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
    values, errors = base.by_weights(sample)
    unvisited = _labellings(sample)
    for row in np.flatnonzero(compares):
        factor = Evidence(values[row], errors[row]) + unvisited[row] - base.unvisited
        if np.isnan(factor.value):
            own = Anchored.of(sample.one(int(row)), unvisited[row])
            factor = own.over(base.anchored, sample.problem.seed, base.pooled.memory)
        found.log_bayes_factor[row], found.mcse_log_bayes_factor[row] = _if_sound(
            factor, "Bayes factor", sample.index[[row]], notes
        )
    return notes


def _against_the_first_run(sample: WeightedSample, found: Comparisons) -> list[Note]:
    """Fill in the evidence ratios to the first run that weights alone cannot give, and return any notes.

    They are those of targets that are not linked to that run, or that may have several labellings. That takes
    time, so it is done only for reliable targets whose evidence can be compared with the first run's.
    """
    problem, memory = sample.problem, sample.problem.pooled.memory
    first = problem.origin.runs[0]
    values, errors = sample.log_evidence_ratio()
    due = (np.isnan(values) | may_have_labellings(sample.block.program)) & sample.reliable
    if due.any():
        (first_key,) = comparable.keys_of(Block(np.zeros(1, int), first.program))
        due &= [not comparable.obstacle([key, first_key]) for key in found.key]
    if not due.any():
        return []
    notes: list[Note] = []
    unvisited = _labellings(sample)
    for row in np.flatnonzero(due):
        ratio = Evidence(values[row], errors[row]) + unvisited[row]
        if np.isnan(ratio.value):
            own = Anchored.of(sample.one(int(row)), unvisited[row])
            ratio = own.over(Anchored(first, Evidence()), problem.seed, memory)
        found.has_ratio[row] = True
        found.log_ratio[row], found.mcse_log_ratio[row] = _if_sound(
            ratio, "evidence ratio", sample.index[[row]], notes
        )
    return notes


def compare(sample: WeightedSample, base: Reference | None, found: Comparisons) -> list[Note]:
    """Fill `found` with the Bayes factors and evidence ratios of a sample's targets. Returns any notes."""
    is_sweep = sample.problem.targets.size > 1
    if base is None and not is_sweep:
        return []
    found.key[:] = comparable.keys_of(sample.block)
    notes = [] if base is None else _against_the_base(sample, base, found)
    return notes + (_against_the_first_run(sample, found) if is_sweep else [])
