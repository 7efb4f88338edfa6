"""Cross-validation: which rows each fold predicts, and their scores from the ladder."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from bise_ppl._engine import evidence
from bise_ppl._engine.findings import Findings
from bise_ppl._engine.folds import FullFit
from bise_ppl._engine.request import Request
from bise_ppl._engine.scoring import ConstantReader, FoldScores, ScoreReader, is_reached
from bise_ppl._progress import progress
from bise_ppl._targets.folds import Deletions, Folds
from bise_ppl._targets.grid import Grid
from bise_ppl._targets.partition import Partition
from bise_ppl._targets.row_terms import Spans
from bise_ppl._targets.rows import Rows
from bise_ppl.core.scores import Scores


@dataclass(frozen=True)
class Scheme:
    """The plan of a cross-validation: its `folds`, and which of each fold's left-out rows are `predicted`.

    In leave-future-out, each fold is an *origin*: the time step at which a forecast starts. An *observation*
    is what gets a score of its own: a row, or all the rows that one origin predicts.

    Attributes
    ----------
    names, fold_of
        Each observation's name, and the number of its fold.
    attrs
        The result's attrs that describe the scheme, such as its `kind`.
    """

    folds: Folds
    predicted: Spans
    names: np.ndarray
    fold_of: np.ndarray
    attrs: Mapping[str, str | int]

    @classmethod
    def by_folds(cls, request: Request, rows: Rows, labels: object) -> "Scheme":
        """Folds that share no row, each of which predicts all that it leaves out."""
        partition = Partition.of(rows, labels, request.options.seed)
        folds = replace(
            Folds.of_parts(Grid(request.change), rows, partition, partition.labels), need_draws=False
        )
        kind = "loo" if len(partition) == len(rows) else "folds"
        return cls(folds, folds.deletions.out, rows.names(), partition.of_row, {"kind": kind})

    @classmethod
    def by_origins(cls, request: Request, rows: Rows, future: int, horizon: int) -> "Scheme":
        """Leave-future-out: a fold drops every step from its origin on, and predicts the first `horizon`."""
        steps = Partition.in_time(rows, future, horizon)
        origins = np.arange(future, len(steps) - horizon + 1)
        # An origin whose next steps are all masked has nothing to predict.
        has_rows = steps.edges[origins + horizon] > steps.edges[origins]
        origins = origins[has_rows]
        start = steps.edges[origins]
        deletions = Deletions(steps.order, Spans(start, np.full_like(start, len(rows))))
        folds = Folds.deleting(Grid(request.change), rows, deletions, origins)
        folds = replace(folds, partition=steps, need_draws=False)
        predicted = Spans(start, steps.edges[origins + horizon])
        attrs: dict[str, str | int] = {"kind": "future", "future": future, "horizon": horizon}
        return cls(folds, predicted, rows.names()[steps.order[start]], np.arange(len(origins)), attrs)

    @property
    def by_row(self) -> bool:
        """Whether some folds hold several observations."""
        return len(self.names) > self.folds.size

    @property
    def observations(self) -> Spans:
        """The rows of each observation, in the order of the folds."""
        return Spans.between(np.arange(len(self.names) + 1)) if self.by_row else self.predicted


@dataclass(frozen=True)
class Validation:
    """A scheme's scores, with the `findings` that hold each fold's verdict.

    Attributes
    ----------
    joint, pointwise
        The scores of the folds, and those of the observations in their own order.
    in_sample
        The sum of the observations' scores with no row left out.
    evidence_error
        The error of the full-data log evidence, or 0 if no score needed that evidence.
    """

    full: FullFit
    scheme: Scheme
    findings: Findings[FoldScores]
    joint: Scores
    pointwise: Scores
    in_sample: float
    evidence_error: float

    @classmethod
    def of(cls, full: FullFit, scheme: Scheme) -> "Validation":
        """Score every fold by the cheapest route that passes."""
        request = full.without(scheme.folds)
        constants = ConstantReader.of(request.problem, full.sample)
        findings = request.climb(ScoreReader(constants, scheme.predicted, scheme.by_row))
        joint, reliable = findings.results.joint, findings.reliable
        _rescore_surprises(full, scheme.folds, joint, np.arange(len(joint)), scheme.predicted, reliable)
        if scheme.by_row:
            in_order = constants.blank(len(scheme.names))
            for fold, scores in enumerate(findings.results.pointwise.values):
                if scores is not None:
                    in_order.put(scheme.predicted[fold : fold + 1].extent, scores)
            order = scheme.folds.deletions.order
            _rescore_surprises(
                full, scheme.folds, in_order, scheme.fold_of[order], scheme.observations, reliable
            )
            pointwise = in_order[np.argsort(order)]
        else:
            pointwise = joint[scheme.fold_of]
        evidence_error = _add_evidence(full, [joint, pointwise])
        in_sample = _in_sample(constants, scheme, request.options.progress_bar)
        return cls(full, scheme, findings, joint, pointwise, in_sample, evidence_error)


def _rescore_surprises(
    full: FullFit, folds: Folds, scores: Scores, fold_of: np.ndarray, predicted: Spans, reliable: np.ndarray
) -> None:
    """Estimate again the `scores` of rows so surprising that few of their fold's draws predict them.

    A score is also the log ratio of two normalising constants: that of the fold with those rows put back,
    over that of the fold itself. Both posteriors climb the ladder as targets, and `scores` is changed in
    place.
    """
    missed = np.flatnonzero(reliable[fold_of] & ~is_reached(scores))
    options = full.without(folds).options
    # If the likelihood of some rows has a power of 0, no row weight can put those rows back into a fold.
    if not len(missed) or not (options.transport or options.moment_match) or not folds.rows.powers.all():
        return
    needed, place = np.unique(fold_of[missed], return_inverse=True)
    out = folds.deletions.out[np.r_[fold_of[missed], needed]]
    nothing = out.start[len(missed) :]
    back = Spans(np.r_[predicted.start[missed], nothing], np.r_[predicted.stop[missed], nothing])
    request = full.without(
        Folds.deleting(folds.full, folds.rows, Deletions(folds.deletions.order, out, back))
    )
    findings = request.climb(ConstantReader.of(request.problem, full.sample))
    constants = findings.results
    constants.ess[~findings.reliable] = 0.0
    mended = constants[: len(missed)] - constants[len(missed) + place]
    scores.put(missed[is_reached(mended)], mended, is_reached(mended))


def _add_evidence(full: FullFit, tables: list[Scores]) -> float:
    """Complete the scores that still lack a multiple of the full-data log evidence (see `Scores.evidence`).

    Returns the standard error of that log evidence, or 0 if no score needed it.
    """
    if not any(scores.evidence.any() for scores in tables):
        return 0.0
    found = evidence.of_sample(full.sample, full.request.options.seed)
    for scores in tables:
        lacking = scores.evidence != 0
        scores.value[lacking] += scores.evidence[lacking] * found.value
        scores.ess[lacking & bool(found.faults)] = 0.0
    return float(np.nan_to_num(found.mcse))


def _in_sample(constants: ConstantReader, scheme: Scheme, progress_bar: bool) -> float:
    """The sum of the observations' scores under the full-data posterior."""
    observations = scheme.observations
    terms = constants.full.terms(Deletions(scheme.folds.deletions.order, observations), constants.draws)
    total = 0.0
    with progress("Scoring the fit", len(observations), "row", progress_bar) as bar:
        for start in range(0, len(observations), terms.chunk):
            log_likelihoods = terms.sums(observations[start : start + terms.chunk], "joint")
            total += constants.full_scorer.log_mean_values(log_likelihoods).sum()
            bar.update(len(log_likelihoods))
    return total
