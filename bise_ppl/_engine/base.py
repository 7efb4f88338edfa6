"""The target that others are compared with: shifts of means from it, and Bayes factors against it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from bise_ppl._faults import Faults, describe
from bise_ppl._runs.evidence import Evidence, log_evidence
from bise_ppl._runs.pooled import PooledDraws
from bise_ppl._runs.run import Run
from bise_ppl._sample import WeightedSample
from bise_ppl.core.weights import Estimate

SHIFTS = ("shift", "mcse_shift", "standardized_shift", "mcse_standardized_shift")


class BayesFactor(NamedTuple):
    """Each target's log evidence over the base's, its error, and any note on how it was found."""

    value: np.ndarray
    mcse: np.ndarray
    note: str = ""


class Constant(NamedTuple):
    """Some targets' log constants over that of one run, with their errors."""

    run: Run
    value: np.ndarray
    mcse: np.ndarray

    @classmethod
    def of(cls, sample: WeightedSample) -> "Constant":
        """Those of a sample's targets, against its leading run."""
        pooled = sample.problem.pooled
        ratio = sample.log_evidence - pooled.log_constant(sample.leading_run)
        return cls(pooled.runs[sample.leading_run], ratio.value, sample.weights.error(ratio.error_terms))


@dataclass(frozen=True)
class Kept:
    """What is kept of the base's sample. Unlike the sample, it can be sent to a worker.

    `moments` holds each site's mean, its sd, the mean's error, and then its error terms, along a first axis.
    """

    pooled: PooledDraws
    leading_run: int
    log_evidence: Estimate
    constant: Constant
    moments: Mapping[str, np.ndarray]


@dataclass(frozen=True)
class Base:
    """The base's verdict, and its sample and `statistics` by site if it has any."""

    faults: Faults
    reason: str
    kept: Kept | None = None
    statistics: Mapping[str, np.ndarray] = field(default_factory=dict)
    _bridged: dict[Run, Evidence] = field(default_factory=dict, init=False)

    def _shares_draws(self, sample: WeightedSample) -> bool:
        return self.kept is not None and self.kept.pooled is sample.problem.pooled

    def log_bayes_factor(self, sample: WeightedSample) -> BayesFactor:
        """Through the runs' overlap where that links a sample to the base, and else by bridge sampling."""
        kept, pooled, unknown = self.kept, sample.problem.pooled, np.full(len(sample.index), np.nan)
        if kept is None:
            return BayesFactor(unknown, unknown)
        if self._shares_draws(sample) and pooled.are_linked(kept.leading_run, sample.leading_run):
            factor = sample.log_evidence - kept.log_evidence
            return BayesFactor(factor.value, sample.weights.error(factor.error_terms))
        own, base = Constant.of(sample), kept.constant
        value, variance = own.value - base.value, own.mcse**2 + base.mcse**2
        if own.run is base.run:
            return BayesFactor(value, np.sqrt(variance))
        for run in {own.run, base.run} - self._bridged.keys():
            self._bridged[run] = log_evidence(run, seed=sample.problem.seed, memory=pooled.memory)
        ours, theirs = self._bridged[own.run], self._bridged[base.run]
        if faults := {**ours.faults, **theirs.faults}:
            return BayesFactor(unknown, unknown, f"there is no Bayes factor, as {describe(faults)}")
        error = np.sqrt(variance + ours.mcse**2 + theirs.mcse**2)
        return BayesFactor(value + ours.value - theirs.value, error, ours.note or theirs.note)

    def columns(self, shapes: Mapping[str, tuple[int, ...]]) -> np.ndarray:
        """The moments of some sites, side by side. NaN for a site that has another shape in the base."""
        moments, batches = (
            ({}, 0) if self.kept is None else (self.kept.moments, self.kept.pooled.batches.count)
        )
        parts = []
        for name, shape in shapes.items():
            fits = name in moments and moments[name].shape[1:] == shape
            rows = moments[name] if fits else np.full((4 + batches, *shape), np.nan)
            parts.append(rows.reshape(len(rows), -1))
        return np.concatenate(parts, axis=1)

    def shifts(self, sample: WeightedSample, means: Estimate, moments: np.ndarray) -> np.ndarray:
        """`SHIFTS` as `(target, statistic, quantity)`. Shared draws cancel in the error."""
        (mean, sd, mcse), error_terms = moments[:3], moments[3:, None]
        if self._shares_draws(sample):
            error = sample.weights.error(means.error_terms - error_terms)
        else:
            error = np.hypot(sample.weights.error(means.error_terms), mcse)
        with np.errstate(all="ignore"):
            return np.stack([means.value - mean, error, (means.value - mean) / sd, error / sd], axis=1)
