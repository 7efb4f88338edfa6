"""The last route: fresh draws by Hamiltonian Monte Carlo, for a block of targets or for one.

A lone target's draws become a run. That run joins the pool, where it can serve its neighbours by weights.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from bise_ppl._faults import Fault, Faults
from bise_ppl._routes import placement
from bise_ppl._routes.route import Prospects, Route
from bise_ppl._routes.transport import blocks, sampler, together
from bise_ppl._routes.transport.blocks import FarBlock
from bise_ppl._routes.transport.chains import CHAINS
from bise_ppl._routes.transport.sampler import Sampled, Transported
from bise_ppl._routes.weights import Weighing
from bise_ppl._runs.health.symptoms import Symptom
from bise_ppl._runs.pooled import PooledDraws, latent_shapes
from bise_ppl._runs.run import Run
from bise_ppl._sample import Failed, NoSample, Outcome, WeightedSample, of_last_run, of_own_draws
from bise_ppl._targets import inherit
from bise_ppl._targets.block import Block
from bise_ppl._targets.problem import LARGEST_BLOCK, Problem
from bise_ppl._targets.tracing import FEW
from bise_ppl._verdict.probe import Probe

# A target in a block stops sampling at this effective size, unless more is asked for. The slowest latent
# value of a hierarchical model reaches this size after 2,000 draws of NUTS, as `benchmarks.blocks` shows.
BLOCK_ESS = 500
# The number of gradients that an easy target takes, as measured in `benchmarks.transport`.
_USUAL_GRADIENTS = 15_000
_OF_DIVERGENCES = {Symptom.MANY_DIVERGENCES, Symptom.HIGH_RHAT, Symptom.STUCK_CHAIN}


def draw_at(
    problem: Problem, target: int, seed: int, *, goal: float = 0, num_draws: int = 0, as_refit: bool = False
) -> Transported:
    """Fresh draws at a target, from chains that start at the draws that serve it best.

    `goal` is the effective size to reach. `num_draws` is the number of draws to keep, rounded up to a
    multiple of the number of chains. If either is 0, the sampler chooses it. `as_refit` lets the chains start
    from a faulty run, as the refits of `explore` do.
    """
    pooled, block = problem.pooled, problem.one(target)
    weighed = next(Weighing(Probe(False, seed), "mixture", a_step=True).weigh(problem, block))
    log_weights = None
    if isinstance(weighed, WeightedSample):
        # The weights cover the draws of every run. Runs that get no weight here still supply starts, because
        # they may have found another mode.
        number, log_weights = weighed.leading_run, np.full(sum(run.size for run in pooled.runs), -np.inf)
        with np.errstate(divide="ignore"):
            log_weights[weighed.rows] = np.log(weighed.weights.ratios[0])
    else:
        number = placement.nearest_run(pooled, None if weighed.sketch is None else weighed.sketch[0])
    start = pooled.runs[number]
    # We refuse to start from a faulty run, because the new chains would also miss any mode that it missed. A
    # run with many divergences is an exception: the new chains count their own divergences, and the changed
    # model may be the cure. Its high R-hat and stuck chains are excused too, because chains stick where they
    # diverge and so disagree. The new chains start from all the old chains, and must then agree.
    excused = _OF_DIVERGENCES if Symptom.MANY_DIVERGENCES in start.health.symptoms else set()
    if not as_refit and any(each.fault and each not in excused for each in start.health.symptoms):
        return Transported(None, dict(start.health.faults(f"run {number}")))
    if isinstance(block, Block):
        spec = block.program.spec
    else:
        spec = inherit.spec_of(problem.origin, problem.targets.change(target), fill=True)
    return sampler.sample(
        spec,
        start,
        pooled.draws,
        log_weights,
        seed=seed,
        memory=pooled.memory,
        max_divergences=start.recording.max_divergences,
        ess=goal,
        num_draws=num_draws,
    )


def can_join(problem: Problem, target: int, run: Run) -> bool:
    """Whether a target's `run` can join the pool: it needs the same latent sites, shapes and supports."""
    first = problem.pooled.runs[0]
    return (
        isinstance(problem.one(target), Block)
        and latent_shapes(run) == latent_shapes(first)
        and all(run.program.sites[name].support == first.program.sites[name].support for name in run.draws)
    )


def _with_run(problem: Problem, target: int, run: Run) -> Problem:
    if can_join(problem, target, run):
        return replace(problem, pooled=problem.pooled.with_runs([run]))
    return replace(problem, pooled=PooledDraws([run], problem.pooled.memory))


def _own_sample(problem: Problem, target: int) -> WeightedSample:
    """The draws of the pool's last run, with equal weights."""
    block = problem.one(target)
    assert isinstance(block, Block)
    sample = of_last_run(problem, block, Transport.name)
    # The sample counts as probed, because the sampler has already searched for unseen mass.
    return replace(sample, probed=True)


def _needs_a_run(block: Block) -> bool:
    """Whether the block is a single target whose draws should become a run, to be reweighted for others.

    A fold or a target with a new data set does not qualify, since its run could serve no other target.
    """
    return len(block.index) == 1 and not block.extra_weights and not block.of_data_sets


def _outcome(far: FarBlock, made: Sampled) -> Outcome:
    """The sampler's result for the targets of `far`, as an equally weighted sample or else a `NoSample`."""
    index, faults = far.block.index, far.failed(made.faults)
    if made.draws is None or made.diverging is None:
        return NoSample(index, faults)
    count = made.diverging[0].size
    weights = np.full((len(index), count), 1 / count)
    unknown = np.full((2, len(index)), np.nan)
    sample = of_own_draws(
        far.problem, far.block, Transport.name, far.run, made.draws, weights, unknown, CHAINS, made.ess
    )
    return replace(sample.remarked(faults), probed=True)


@dataclass(frozen=True)
class Transport(Route):
    """The route that draws afresh by HMC. With `always`, it does so even for targets that have passed."""

    weighing: Weighing
    always: bool

    name = "transport"
    label = "Transporting"
    task_size = LARGEST_BLOCK
    final = True
    refines = True

    def suits(self, faults: Faults) -> bool:
        """Whether fresh draws could mend the faults.

        A quantity's heavy tail counts as mendable, since the weights may have caused it.
        """
        mendable = all(fault.mendable or fault is Fault.HEAVY_QUANTITY for fault in faults)
        return mendable and (bool(faults) or self.always)

    def reused_by(self) -> Sequence[Route]:
        """The route that reweights a target's new run for its neighbours. With `always` there is none."""
        return () if self.always else (self.weighing,)

    def tasks(self, problem: Problem, index: np.ndarray) -> list[np.ndarray]:
        """Split the targets into tasks. If they are few, each is traced separately, so each is a task."""
        return list(index[:, None]) if problem.targets.size <= FEW else super().tasks(problem, index)

    def outcomes(self, problem: Problem, prospects: Prospects) -> Iterator[Outcome]:
        """Fresh draws for each target, in blocks where several share a program."""
        if problem.targets.size == 1:
            yield self._alone(problem, prospects)
            return
        for part in self.tasks(problem, prospects.index):
            for far in blocks.far_blocks(problem, prospects.of(part), needs_gradient=True):
                if isinstance(far, FarBlock) and not _needs_a_run(far.block):
                    yield from self._together(far.expecting(_USUAL_GRADIENTS), prospects)
                    continue
                for target in far.block.index if isinstance(far, FarBlock) else far:
                    yield self._alone(problem, prospects.of(np.array([target])))

    def _together(self, far: FarBlock, prospects: Prospects) -> Iterator[Outcome]:
        """The outcomes of a block. Folds that are costly to sample first try to share one set of chains."""
        rows, left = together.near_folds(far, prospects), far.block.index
        for sample in together.samples(far.take(rows), self.name, prospects.attempt) if len(rows) else ():
            left = np.setdiff1d(left, sample.index)
            yield self.probe.judge_quantity(sample)
        if len(left):
            yield from self._after_trials(far.take(np.flatnonzero(np.isin(far.block.index, left))), prospects)

    def _after_trials(self, far: FarBlock, prospects: Prospects) -> Iterator[Outcome]:
        """The outcomes of a block. A few trial targets go first, and if none mixes, the rest fail untried."""
        split = far.trials()
        if split is not None:
            trials, far = split
            unmixed: set[int] = set()
            for outcome in self._of_block(trials, prospects):
                yield outcome
                unmixed.update(*(each.targets for each in outcome.faults if each.fault is Fault.NOT_MIXED))
            if len(unmixed) == len(trials.block.index):
                detail = f"at {len(unmixed)} targets like this one, so it was not tried"
                yield NoSample(far.block.index, (Failed(far.block.index, Fault.NOT_MIXED, detail),))
                return
        yield from self._of_block(far, prospects)

    def _of_block(self, whole: FarBlock, prospects: Prospects) -> Iterator[Outcome]:
        posteriors, size = whole.posteriors, whole.posteriors.potential.size
        accepted = whole.problem.pooled.runs[whole.run].recording.max_divergences
        # Targets are sampled together if the effective sizes that they need are within a factor of two.
        wanted = np.maximum(prospects.of(whole.block.index).goal, BLOCK_ESS)
        level = np.ceil(np.log2(wanted / BLOCK_ESS))
        for rows in (np.flatnonzero(level == each) for each in np.unique(level)):
            goal = sampler.goal_of(size, posteriors.memory, accepted, wanted[rows].max())
            bytes_each = sampler.BYTES_PER_VALUE * CHAINS * goal.most_kept * size / 2
            for far in whole.take(rows).parts(bytes_each, self.task_size):
                for made in sampler.sample_block(far.posteriors, goal, far.generator(prospects.attempt)):
                    outcome = _outcome(far.take(made.rows), made)
                    yield outcome if isinstance(outcome, NoSample) else self.probe.judge_quantity(outcome)

    def _alone(self, problem: Problem, prospects: Prospects) -> Outcome:
        index, target = prospects.index, int(prospects.index[0])
        seed = int(np.random.default_rng([problem.seed, target, prospects.attempt]).integers(2**31))
        made = draw_at(problem, target, seed, goal=prospects.goal[0])
        faults = tuple(Failed(index, fault, detail) for fault, detail in made.faults.items())
        if made.run is None:
            return NoSample(index, faults)
        sample = _own_sample(_with_run(problem, target, made.run), target).remarked(faults)
        return self.probe.judge_quantity(sample)
