"""Importance sampling from a Student-t that is fitted to each target, for a block of targets at once.

The fit starts from the nearest run's mean and covariance. Each round draws a few points, and refits a normal
to the moments of the points and of the target's gradients at them. One round is enough for a normal target,
however far away it is. The final importance sample is drawn afresh, so overfitting cannot make its weights
look better than they are.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import gammaln

from bise_ppl._faults import TOO_FAR, Fault, Faults
from bise_ppl._model.potential import SLOT_WIDTH, Potential
from bise_ppl._routes.route import Prospects, Route
from bise_ppl._routes.transport import blocks, funnels, necks, search
from bise_ppl._routes.transport.blocks import FarBlock
from bise_ppl._routes.transport.posteriors import Posteriors
from bise_ppl._sample import Failed, Outcome, WeightedSample, of_own_draws
from bise_ppl._targets.folds import Folds
from bise_ppl._targets.problem import LARGEST_BLOCK, Problem
from bise_ppl._verdict import rules
from bise_ppl.core import fisher, hmc
from bise_ppl.core.estimators import kish_size
from bise_ppl.core.weights import normalize

# The constants below are judgements that trade time against how many targets this route can serve. None can
# make a wrong answer pass.
# These are the numbers of draws for a lone target, and for each target in a block. Their effective size is
# about that of a usual fit of NUTS.
LONE_DRAWS, BLOCK_DRAWS = 4096, 1536
# Fitting takes at most `MOST_ROUNDS` rounds. A fit is final once its mean moves by less than `SMALL_STEP` sds
# in a round, in root mean square over the coordinates.
MOST_ROUNDS, SMALL_STEP = 20, 0.3
# When transport can follow, draws are made only if the log ratios at the fit's points have a variance under
# `MOST_VARIANCE`. The draws are kept only if their effective size is over `LEAST_EFFICIENCY` times their
# number, because otherwise transport's chains would do better.
MOST_VARIANCE, LEAST_EFFICIENCY = 1.5, 0.25
# When transport can follow, it also takes any target with more than `MOST_COORDINATES` coordinates, since
# such a target is seldom close enough to a normal. It takes groups of more than `CROWD` neighbouring targets
# too, since a few new runs serve them sooner.
MOST_COORDINATES, CROWD = 100, 128
# A draw whose log weight is this far below the largest log weight is too light to affect any sum.
_WEIGHTLESS = 60.0
# With its gradient and the copies that are made of it, each coordinate of a draw takes this many bytes.
_BYTES_PER_VALUE = 96


def _with_a_gradient(far: FarBlock) -> FarBlock:
    """The block, set to use central differences if JAX cannot differentiate its density.

    The gradients only shape the proposal, so their error cannot bias the answer.
    """
    posteriors = far.posteriors
    if posteriors.potential.has_gradient:
        return far
    # The differences use steps of a tenth of a posterior sd. Much longer steps would be biased by the log
    # density's curvature, and much shorter ones would be swamped by its rounding error.
    steps = 0.1 * np.where(posteriors.space.moving, posteriors.old.std(axis=0), 1.0)
    return replace(
        far, posteriors=replace(posteriors, potential=replace(posteriors.potential, differences=steps))
    )


def _newton_step(potential: Potential, normal: fisher.Normal, force: np.ndarray) -> np.ndarray:
    """The step to each target's centre, in the coordinates in which `normal` is standard.

    `force` `(target, 1, coordinate)` is the mean gradient in those coordinates, which is the exact step for a
    normal target. A long step may overshoot or fall short, so we try several multiples of it, and take the
    one with the highest density.
    """
    is_long = np.linalg.norm(force[:, 0], axis=-1) > 2 * np.sqrt(potential.size)
    if not is_long.any():
        return force
    multiples = 2.0 ** (np.arange(SLOT_WIDTH) / 2 - 12)
    heights = hmc.state_at(potential, normal.colour(multiples[:, None] * force)).log_density
    return np.where(is_long, multiples[heights.argmax(axis=1)], 1.0)[:, None, None] * force


def _fit(
    posteriors: Posteriors, rng: np.random.Generator
) -> Iterator[tuple[np.ndarray, fisher.Normal, np.ndarray]]:
    """Fit a normal to each target, and yield groups of targets as their fits converge.

    Each group is the targets' positions in the block, their normals, and the variances of the log ratios of
    target to normal. A target is dropped if its density is zero at three quarters or more of a round's
    points.
    """
    potential, rows = posteriors.potential, np.arange(posteriors.potential.count)
    start = fisher.of_points(posteriors.old[None, posteriors.weights > 0])
    normal = start.take(np.zeros_like(rows))
    pairs = SLOT_WIDTH * int(np.clip(potential.size // 16 + 1, 1, 16))
    for number in range(1, MOST_ROUNDS + 1):
        # The points come in antithetic pairs, whose noise cancels in the mean gradient.
        white = rng.standard_normal((len(rows), pairs, potential.size)) * start.moving
        white = np.concatenate([white, -white], axis=1)
        state = hmc.state_at(potential, normal.colour(white))
        usable = state.log_density > -np.inf
        log_ratio = np.where(usable, state.log_density + np.square(white).sum(axis=-1) / 2, np.nan)
        possible = np.flatnonzero(usable.mean(axis=1) > 0.25)
        if not len(possible):
            return
        rows, potential, log_ratio = rows[possible], potential.take(possible), log_ratio[possible]
        chosen = search.repeated(usable, 2 * pairs)
        points, _, gradients = (field[possible] for field in state.of_chains(chosen))

        normal = fisher.fit(points, gradients, normal.scale[possible])
        force = normal.force(gradients.mean(axis=1, keepdims=True, dtype=float))
        normal = replace(normal, mean=normal.colour(_newton_step(potential, normal, force))[:, 0])
        # In the first two rounds the points still reflect the run and not the target, so a small step there
        # does not show that the fit has converged.
        settled = (np.sqrt(np.mean(force[:, 0] ** 2, axis=-1)) < SMALL_STEP) & (number > 2)
        if settled.mean() >= 0.95 or number == MOST_ROUNDS:
            done = settled | (number == MOST_ROUNDS)
            yield rows[done], normal.take(done), np.nanvar(log_ratio[done], axis=1)
            if done.all():
                return
            rows, potential, normal = rows[~done], potential.take(~done), normal.take(~done)


def _student_t(normal: fisher.Normal, count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """`count` points from a Student-t with the shape of each target's normal, and their log density."""
    targets, size = len(normal.mean), int(normal.moving.sum())
    # With these degrees of freedom, the effective size for a normal target is at least 70% of the number of
    # draws, in any dimension.
    freedom = 5 + size / 2
    white = rng.standard_normal((targets, count, len(normal.moving)), np.float32) * normal.moving
    white *= np.sqrt(freedom / 2 / rng.standard_gamma(freedom / 2, (targets, count, 1), np.float32))
    log_constant = gammaln((freedom + size) / 2) - gammaln(freedom / 2) - size / 2 * np.log(freedom * np.pi)
    log_kernel = -(freedom + size) / 2 * np.log1p(np.einsum("tpd,tpd->tp", white, white) / freedom)
    return normal.colour(white), log_kernel + (log_constant - normal.log_volume)[:, None]


def _resampled(weights: np.ndarray, count: int) -> np.ndarray:
    """For each row of `weights`, the indices of `count` draws chosen by systematic resampling."""
    levels = (np.arange(count) + 0.5) / count
    return np.array([np.searchsorted(mass, levels * mass[-1]) for mass in np.cumsum(weights, axis=1)])


@dataclass(frozen=True)
class MomentMatching(Route):
    """The route for a posterior that is not far from a normal, in the coordinates in which NumPyro samples.

    `a_step` says that transport comes next in the ladder. Targets that would be slow or poorly served here
    are then left to transport.
    """

    a_step: bool = False

    name = "moment_match"
    label = "Fitting proposals"
    task_size = LARGEST_BLOCK
    costly = True
    refines = True

    def suits(self, faults: Faults) -> bool:
        """Whether the target failed only because it is too far from the runs.

        A quantity's heavy tail is allowed beside such a fault, since the distance may have caused it.
        """
        others = faults.keys() - {Fault.HEAVY_QUANTITY}
        return bool(others) and others <= TOO_FAR

    def worth_trying(self, problem: Problem, index: np.ndarray) -> np.ndarray:
        """The targets in `index`, less any large group of neighbours if transport can follow."""
        # Folds are never left to transport for being many, since it makes no run that neighbouring folds
        # could reweight.
        if not self.a_step or isinstance(problem.targets, Folds):
            return index
        few = [each for each in problem.targets.neighbourhoods(index) if len(each) <= CROWD]
        return np.sort(np.concatenate([index[:0], *few]))

    def outcomes(self, problem: Problem, prospects: Prospects) -> Iterator[Outcome]:
        """A sample for each group of targets whose proposals could be fitted."""
        for part in self.tasks(problem, prospects.index):
            for far in blocks.far_blocks(problem, prospects.of(part), needs_gradient=False):
                if isinstance(far, FarBlock) and self._can_fit(far.posteriors):
                    yield from self._after_trials(_with_a_gradient(far), prospects)

    def _can_fit(self, posteriors: Posteriors) -> bool:
        # The density of an angle repeats with every turn, so it has no finite integral over the line, and no
        # proposal can match it.
        if posteriors.space.angles.any():
            return False
        # The fit could never widen a coordinate in which the run's draws do not vary.
        weighted = posteriors.old[posteriors.weights > 0]
        is_constant = np.ptp(weighted, axis=0) == 0
        if is_constant[posteriors.space.moving].any():
            return False
        is_small = posteriors.potential.size <= MOST_COORDINATES
        return is_small or (posteriors.potential.has_gradient and not self.a_step)

    def _has_a_next(self, far: FarBlock) -> bool:
        """Whether transport can take the targets that this route gives up on."""
        return self.a_step and far.posteriors.potential.has_gradient

    def _after_trials(self, far: FarBlock, prospects: Prospects) -> Iterator[WeightedSample]:
        """The samples of a block. If transport can follow, a few trial targets go first.

        If under a quarter of the trials prove reliable, the other targets are left to transport.
        """
        split = far.trials() if self._has_a_next(far) else None
        if split is not None:
            samples = list(self._of_block(split[0], prospects))
            yield from samples
            if sum(sample.reliable.sum() for sample in samples) < blocks.TRIALS / 4:
                return
        yield from self._of_block(far if split is None else split[1], prospects)

    def _of_block(self, whole: FarBlock, prospects: Prospects) -> Iterator[WeightedSample]:
        posteriors, size = whole.posteriors, whole.posteriors.potential.size
        usual = LONE_DRAWS if whole.problem.targets.size == 1 else BLOCK_DRAWS
        # The effective size is over two thirds of the number of draws, so 1.4 times the goal is enough draws.
        # Counts are rounded up in steps of a factor of 1.5, so that targets with similar needs go together.
        wanted = np.maximum(1.4 * prospects.of(whole.block.index).goal / usual, 1)
        most = max(posteriors.memory / (_BYTES_PER_VALUE * (size + 1)), BLOCK_DRAWS)
        counts = np.minimum(usual * 1.5 ** np.ceil(np.log(wanted) / np.log(1.5)), most).astype(int)
        for count in np.unique(counts).tolist():
            alike = whole.take(np.flatnonzero(counts == count)).expecting(count)
            for far in alike.parts(_BYTES_PER_VALUE * count * (size + 1), LARGEST_BLOCK):
                rng = far.generator(prospects.attempt)
                # Proposals reach places where a density overflows or is NaN. Such draws get no weight.
                with np.errstate(all="ignore"):
                    samples = list(self._fitted(far, count, rng))
                yield from map(self.probe.judge_quantity, samples)

    def _fitted(self, far: FarBlock, count: int, rng: np.random.Generator) -> Iterator[WeightedSample]:
        for rows, normal, variance in _fit(far.posteriors, rng):
            promising = np.flatnonzero(variance < (MOST_VARIANCE if self._has_a_next(far) else np.inf))
            if len(promising):
                yield from self._weighed(far.take(rows[promising]), normal.take(promising), count, rng)

    def _weighed(
        self, far: FarBlock, normal: fisher.Normal, count: int, rng: np.random.Generator
    ) -> Iterator[WeightedSample]:
        """The sample of those targets whose proposals give enough effective draws, if there are any."""
        points, log_proposal = _student_t(normal, count, rng)
        log_density = far.posteriors.potential.log_density(points)
        log_ratio = np.where(np.isfinite(log_density), log_density - log_proposal, -np.inf)
        weights, log_total = normalize(log_ratio)
        least = LEAST_EFFICIENCY * count if self._has_a_next(far) else 1
        rows = np.flatnonzero((log_total > -np.inf) & (kish_size(weights) > least))
        if not len(rows):
            return
        far, normal, points, weights = far.take(rows), normal.take(rows), points[rows], weights[rows]
        # The farthest draws may overflow when they are constrained. So draws with negligible weight are moved
        # to the proposal's centre, and get a weight of exactly 0.
        weightless = weights < np.exp(-_WEIGHTLESS) * weights.max(axis=1, keepdims=True)
        points = np.where(weightless[..., None], normal.mean[:, None], points)
        weights[weightless] = 0.0
        draws = far.posteriors.constrain(points)
        log_constants = far.log_constants(log_total[rows] - np.log(count))
        sample = of_own_draws(far.problem, far.block, self.name, far.run, draws, weights, log_constants)
        faults = [*rules.judge_tail_and_size(sample.index, sample.weights.pareto_k, sample.weights.ess)]
        faults += far.failed(far.posteriors.beyond_floats(draws, weights, sample.weights.ess))
        if not self.probe.is_off:
            chosen = np.arange(len(rows))[:, None], _resampled(weights, search.POINTS)
            level = log_density[rows][chosen]
            found = search.look(far.posteriors, normal, points[chosen], level, sample.weights.ess, rng)
            # A Student-t proposal does not reach into the neck of a funnel, so a target with a funnel is also
            # taken to have unseen mass.
            missed = found.unseen | (found.spike >= 0) | funnels.are_funnels(far.posteriors, points[chosen])
            for with_a_neck, *_ in necks.find(far.posteriors, normal, points[chosen], sample.weights.ess):
                missed[with_a_neck] = True
            faults.append(Failed(sample.index[missed], Fault.UNSEEN_MASS))
        yield replace(sample.remarked(faults), probed=not self.probe.is_off)
