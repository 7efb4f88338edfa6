"""The weighted sample that every route gives for its targets. Verdicts and summaries are made from it."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar

import numpy as np

from bise_ppl._faults import Fault
from bise_ppl._model.density import Draws
from bise_ppl._model.program import ABSENT, KEY
from bise_ppl._runs.pooled import take
from bise_ppl._targets.block import Block
from bise_ppl._targets.problem import Problem
from bise_ppl.core.mixture import Mixture
from bise_ppl.core.weights import ErrorModel, Estimate, Weights, widening


class Failed(NamedTuple):
    """A rule that some targets fail, with the particulars."""

    targets: np.ndarray
    fault: Fault
    detail: str = ""


class Note(NamedTuple):
    """Something that is worth knowing about some targets, and does not make them unreliable.

    Programs read its `code`, never its text.
    """

    targets: np.ndarray
    text: str
    code: str = "other"


Remark = TypeVar("Remark", Failed, Note)


def about(index: np.ndarray, remarks: Iterable[Remark]) -> tuple[Remark, ...]:
    """The faults or notes, each narrowed to the targets in `index`. Any with no target left is dropped."""
    narrowed = (
        each._replace(targets=np.intersect1d(each.targets, index)) for each in remarks if len(each.targets)
    )
    return tuple(each for each in narrowed if len(each.targets))


@dataclass(frozen=True)
class WeightedSample:
    """`draws`, with a row of `weights` for each target of `block`.

    Attributes
    ----------
    route
        The name of the route that made it.
    rows
        For each draw, the position in `problem.pooled` of the draw from which it came.
    mixture
        The runs whose draws are weighed, or None if the route moved the draws or made new ones.
    log_evidence
        Each target's log normalising constant, on the same scale as that of the `leading_run`.
    share, log_kappa
        Each pooled run's share of the weight, and the log of the paper's κ for that run, `(target, run)`.
    probed
        Whether the route has already looked for mass that its draws missed.
    sketch
        The targets' log ratios at a few draws of each run, as `NoSample` describes.
    own_draws
        Whether each target has fresh draws of its own. `draws` then holds them target after target.
        Standard errors come from batches of draws, and `rows` then only assigns each fresh draw to a batch.
    """

    problem: Problem
    block: Block
    route: str
    draws: Draws
    rows: np.ndarray
    mixture: Mixture | None
    weights: Weights
    log_evidence: Estimate
    share: np.ndarray
    log_kappa: np.ndarray
    faults: tuple[Failed, ...] = ()
    notes: tuple[Note, ...] = ()
    probed: bool = False
    sketch: np.ndarray | None = None
    own_draws: bool = False

    @property
    def index(self) -> np.ndarray:
        """The targets' numbers."""
        return self.block.index

    @property
    def leading_run(self) -> int:
        """The run that carries the most weight for the first target.

        Any other runs in the sample overlap it, directly or through each other, so their normalising
        constants are on one scale.
        """
        return int(self.share[0].argmax())

    @property
    def reliable(self) -> np.ndarray:
        """Which targets have no fault."""
        return ~np.isin(self.index, [target for failed in self.faults for target in failed.targets])

    def remarked(self, remarks: Iterable[Failed | Note]) -> "WeightedSample":
        """The sample with more faults and notes."""
        remarks = list(remarks)
        faults = about(self.index, [each for each in remarks if isinstance(each, Failed)])
        notes = about(self.index, [each for each in remarks if isinstance(each, Note)])
        return replace(self, faults=self.faults + faults, notes=self.notes + notes)

    def take(self, rows: slice) -> "WeightedSample":
        """The sample for some of the targets."""
        block, draws = self.block.take(rows), self.draws
        if self.own_draws:
            start, stop, _ = rows.indices(len(self.index))
            draws = {
                name: value[start * len(self.rows) : stop * len(self.rows)] for name, value in draws.items()
            }
        return replace(
            self,
            block=block,
            draws=draws,
            weights=self.weights.take(rows),
            log_evidence=self.log_evidence.take(rows),
            share=self.share[rows],
            log_kappa=self.log_kappa[rows],
            faults=about(block.index, self.faults),
            notes=about(block.index, self.notes),
            sketch=None if self.sketch is None else self.sketch[rows],
        )

    def one(self, row: int) -> "WeightedSample":
        """The sample for one of the targets."""
        return self.take(slice(row, row + 1))

    def log_evidence_ratio(self) -> tuple[np.ndarray, np.ndarray]:
        """Each target's log evidence minus that of the user's first run, and its standard error.

        Both are NaN unless the sample's runs overlap the first run, directly or through other runs.
        """
        pooled = self.problem.pooled
        if not self.problem.holds_origin or not pooled.are_linked(0, self.leading_run):
            return np.full(len(self.index), np.nan), np.full(len(self.index), np.nan)
        ratio = self.log_evidence - pooled.log_constant(0)
        return ratio.value, self.weights.error(ratio.error_terms)


@dataclass(frozen=True)
class NoSample:
    """Targets for which a route has no weights at all, and why.

    A `sketch` `(target, run, draw)` holds the log ratio of each target's density to each run's, at a few of
    that run's draws. It is enough to tell which run is nearest, and where a new run would help most.
    """

    index: np.ndarray
    faults: tuple[Failed, ...]
    sketch: np.ndarray | None = None


Outcome = WeightedSample | NoSample


def of_last_run(problem: Problem, block: Block, route: str) -> WeightedSample:
    """The equally weighted draws of the pool's last run, which was made at the one target of `block`."""
    pooled = problem.pooled
    run = len(pooled.runs) - 1
    rows, own = pooled.rows_by_batch(run), pooled.log_constant(run)
    error_model = ErrorModel(pooled.batches, pooled.batches.of_draw[rows], pooled.r_eff[run])
    weights = Weights.of(np.full((1, len(rows)), 1 / len(rows)), error_model)
    return WeightedSample(
        problem,
        block,
        route,
        draws=take(problem.draws, rows),
        rows=rows,
        mixture=None,
        weights=weights,
        log_evidence=Estimate(own.value, weights.evidence_terms + own.error_terms),
        share=np.eye(len(pooled.runs))[[run]],
        log_kappa=np.where(pooled.twins == run, 0.0, np.inf)[None],
    )


def of_own_draws(
    problem: Problem,
    block: Block,
    route: str,
    run: int,
    draws: Draws,
    ratios: np.ndarray,
    log_constant: np.ndarray,
    chains: int | None = None,
    ess: np.ndarray | None = None,
) -> WeightedSample:
    """The sample for targets that each have fresh `draws` `(target, draw, ...)`.

    `ratios` `(target, draw)` are the normalised importance ratios. The first row of `log_constant` is each
    target's log normalising constant minus that of the pool's run number `run`. The second is its standard
    error, without the part that is due to the ratios. For MCMC draws, give the number of `chains` and each
    target's effective size `ess`. Otherwise the draws are taken as independent.
    """
    pooled, (targets, count) = problem.pooled, ratios.shape
    # Each independent unit, a draw or a whole chain, is assigned to one batch of the run. The sample's error
    # terms then use the pool's batches, so they can be added to error terms from the pool's own draws.
    units, run_rows = chains or count, pooled.rows_by_batch(run)
    rows = run_rows[np.arange(count) * units // count * len(run_rows) // units]
    r_eff = 1.0 if ess is None else float(np.median(ess)) / count
    error_model = ErrorModel(pooled.batches, pooled.batches.of_draw[rows], r_eff)
    if ess is None:
        weights = Weights.of(ratios, error_model)
    else:
        weights = Weights(ratios, ratios, ess, np.full(targets, -np.inf), widening(ess), error_model)

    own, error_terms = pooled.log_constant(run), weights.evidence_terms
    error_terms -= error_model.sum(np.full((1, count), 1 / count))
    # The last error term is independent of the batches, so it also takes the error of the constant.
    error_terms[-1] = np.hypot(error_terms[-1], log_constant[1])
    keys = np.random.default_rng(problem.seed).integers(2**32, size=(count, 2), dtype=np.uint32)
    flat = {name: value.reshape(targets * count, *value.shape[2:]) for name, value in draws.items()}
    return WeightedSample(
        problem,
        block,
        route,
        draws=flat | {KEY: np.tile(keys, (targets, 1)), ABSENT: np.zeros(targets * count, bool)},
        rows=rows,
        mixture=None,
        weights=weights,
        log_evidence=Estimate(log_constant[0] + own.value, error_terms + own.error_terms),
        share=np.tile(np.eye(len(pooled.runs))[run], (targets, 1)),
        log_kappa=np.full((targets, len(pooled.runs)), np.inf),
        own_draws=True,
    )
