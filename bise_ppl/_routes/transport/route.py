"""The last route: fresh draws at a target. Their run joins the pool, and serves its neighbours by weights."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from bise_ppl._dask import Workers
from bise_ppl._errors import BiseError
from bise_ppl._faults import Fault, Faults, describe
from bise_ppl._routes import placement
from bise_ppl._routes.route import Prospects, Route
from bise_ppl._routes.transport import sampler
from bise_ppl._routes.transport.sampler import Transported
from bise_ppl._routes.weights import Weighing
from bise_ppl._runs.pooled import PooledDraws, latent_shapes, take
from bise_ppl._runs.run import Run
from bise_ppl._sample import Failed, NoSample, Outcome, WeightedSample, of_one_run
from bise_ppl._targets import inherit
from bise_ppl._targets.block import Block
from bise_ppl._targets.problem import Problem
from bise_ppl._verdict.probe import Probe


def draw_at(problem: Problem, target: int, seed: int) -> Transported:
    """Fresh draws at a target, from chains that start at the draws that serve it best."""
    pooled, block = problem.pooled, problem.one(target)
    weighed = next(Weighing(Probe(False, seed), "mixture", a_step=True).weigh(problem, block))
    log_weights = None
    if isinstance(weighed, WeightedSample):
        # The runs that carry no weight here give starts too, since they may hold another mode.
        number, log_weights = weighed.leading_run, np.full(sum(run.size for run in pooled.runs), -np.inf)
        with np.errstate(divide="ignore"):
            log_weights[weighed.rows] = np.log(weighed.weights.ratios[0])
    else:
        number = placement.nearest_run(pooled, None if weighed.sketch is None else weighed.sketch[0])
    start = pooled.runs[number]
    # Chains that start from a faulty run would inherit any mode that it missed.
    if not start.health.sound:
        return Transported(None, start.health.faults(f"run {number}"))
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
        repeated=problem.targets.size > 2,
    )


def _can_join(problem: Problem, target: int, run: Run) -> bool:
    """Whether a run at a target has its density over the same values, and the same measure, as the pool's."""
    first = problem.pooled.runs[0]
    return (
        isinstance(problem.one(target), Block)
        and latent_shapes(run) == latent_shapes(first)
        and all(run.program.sites[name].support == first.program.sites[name].support for name in run.draws)
    )


def run_for_pool(workers: Workers | None, problem: Problem, target: int, _: object, seed: int) -> Run:
    """A sound run at a target, for `explore` to add to its pool in the place of a refit."""
    (made,) = (
        [draw_at(problem, target, seed)]
        if workers is None
        else workers.map(draw_at, problem, [(target, seed)])
    )
    if made.faults or made.run is None:
        raise BiseError(describe(made.faults))
    block = problem.one(target)
    if not isinstance(block, Block) or not _can_join(problem, target, made.run):
        raise BiseError("its latent sites are not the runs'")
    # From a worker the model comes back as a copy, and the pool knows its own by identity.
    return made.run if workers is None else Run(replace(made.run.recording, spec=block.program.spec))


def _with_run(problem: Problem, target: int, run: Run) -> Problem:
    if _can_join(problem, target, run):
        return replace(problem, pooled=problem.pooled.with_runs([run]))
    return replace(problem, pooled=PooledDraws([run], problem.pooled.memory))


def _own_sample(problem: Problem, target: int) -> WeightedSample:
    """The draws of the pool's last run, with equal weights."""
    number = len(problem.pooled.runs) - 1
    rows, block = problem.pooled.rows_by_batch(number), problem.one(target)
    assert isinstance(block, Block)
    sample = of_one_run(
        problem, block, Transport.name, number, take(problem.draws, rows), np.zeros((1, len(rows)))
    )
    # The sampler makes the probe's search itself.
    return replace(sample, probed=True)


@dataclass(frozen=True)
class Transport(Route):
    """With `always`, every target gets fresh draws of its own, even one that passes without them."""

    weighing: Weighing
    always: bool

    name = "transport"
    label = "Transporting"
    final = True

    def suits(self, faults: Faults) -> bool:
        """Targets with no fault that other draws would share. A quantity's tail may be due to the weights."""
        mendable = all(fault.mendable or fault is Fault.HEAVY_QUANTITY for fault in faults)
        return mendable and (bool(faults) or self.always)

    def reused_by(self) -> Sequence[Route]:
        """A target's run serves its neighbours by weights."""
        return () if self.always else (self.weighing,)

    def outcomes(self, problem: Problem, prospects: Prospects) -> Iterator[Outcome]:
        """Fresh draws for each target."""
        for target in prospects.index.tolist():
            index = np.array([target])
            seed = int(np.random.default_rng([problem.seed, target]).integers(2**31))
            made = draw_at(problem, target, seed)
            faults = tuple(Failed(index, fault, detail) for fault, detail in made.faults.items())
            if made.run is None:
                yield NoSample(index, faults)
            else:
                yield _own_sample(_with_run(problem, target, made.run), target).remarked(faults)
