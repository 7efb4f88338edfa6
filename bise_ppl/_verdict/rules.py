"""The rules that a weighted sample must pass, apart from the probe."""

from collections.abc import Iterator

import numpy as np

from bise_ppl._faults import Fault, heavy_tail_note
from bise_ppl._model import coverage
from bise_ppl._model.density import Values
from bise_ppl._runs.pooled import take
from bise_ppl._sample import Failed, Note, WeightedSample
from bise_ppl._targets.block import Block
from bise_ppl._targets.problem import Problem
from bise_ppl.core.summaries import HEAVY_K

# κ is finite under the first k. Vehtari et al. (2024) find weights usable up to the second.
FINITE_K, USABLE_K = 0.5, 0.7
# Their least effective size, and the one from which the calibration study allows the larger k.
LEAST_ESS, AMPLE_ESS = 100, 400
# A run with less weight than this cannot move an estimate far, whatever is wrong with it.
NEGLIGIBLE_SHARE = 0.01
# Two groups of runs that share no mass each reach this effective size only if the target has a part in each.
RIVAL_ESS = 30
# In nats: more rounding than this in a log density shows in the estimates.
COARSEST = 0.1


def fails_tail(pareto_k: np.ndarray, ess: np.ndarray) -> np.ndarray:
    """Rule 1: whether weights have too heavy a tail."""
    return ~(pareto_k < np.where(ess > AMPLE_ESS, USABLE_K, FINITE_K))


def judge_density(index: np.ndarray, values: Values) -> Iterator[Failed]:
    """The targets whose log density is undefined at some draws, or is rounded too coarsely."""
    undefined = ~(values.log_density < np.inf)
    for row in np.flatnonzero(undefined.any(axis=1)):
        sites = ", ".join(repr(site) for site, part in values.undefined.items() if part[row] > 0)
        if not np.isfinite(values.log_density[row]).any():
            yield Failed(index[[row]], Fault.INVALID, f"a parameter of {sites} is out of range or NaN")
        else:
            yield Failed(index[[row]], Fault.UNDEFINED, f"{undefined[row].sum()} draws, at {sites}")
    for site, rounding in values.rounding.items():
        yield Failed(index[rounding > COARSEST], Fault.ROUNDING, f"at {site!r}")


def judge_possible(index: np.ndarray, values: Values, possible: np.ndarray) -> Iterator[Failed]:
    """The targets under which no draw is `possible`, with any site that alone rules them all out."""
    for row in np.flatnonzero(~possible):
        sites = ", ".join(repr(site) for site, always in values.impossible.items() if always[row])
        yield Failed(index[[row]], Fault.IMPOSSIBLE, f"at {sites}" if sites else "")


def judge_support(problem: Problem, block: Block) -> tuple[np.ndarray, Failed]:
    """Rule 3: whether each run's support covers each target's, `(target, run)`, and which none covers."""
    pooled = problem.pooled
    draws = take(problem.draws, pooled.sampled.ravel())
    covers, sites = np.ones((len(block.index), len(pooled.runs)), bool), set()
    for number, run in enumerate(pooled.runs):
        bounds = run.graph or run.program.graph
        wider = coverage.widened(block.program, run.program, bounds, draws, pooled.memory, block.inputs)
        for site, targets in wider.items():
            covers[:, number] &= ~targets
            sites.add(site)
    detail = f"at {', '.join(map(repr, sorted(sites)))}"
    return covers, Failed(block.index[~covers.any(axis=1)], Fault.SUPPORT, detail)


def judge_weights(sample: WeightedSample) -> WeightedSample:
    """Rules 1, 2 and 4: the sample with the faults of its weights and of its runs."""
    return sample.remarked([*_judge_tail_and_size(sample), *_judge_runs(sample)])


def _judge_tail_and_size(sample: WeightedSample) -> Iterator[Failed]:
    index, pareto_k, ess = sample.index, sample.weights.pareto_k, sample.weights.ess
    for row in np.flatnonzero(fails_tail(pareto_k, ess)):
        yield Failed(index[[row]], Fault.HEAVY_WEIGHTS, f"Pareto k {pareto_k[row]:.2f}")
    for row in np.flatnonzero(~(ess > LEAST_ESS)):
        yield Failed(index[[row]], Fault.FEW_DRAWS, f"{ess[row]:.0f}, and over {LEAST_ESS} are needed")


def _judge_runs(sample: WeightedSample) -> Iterator[Failed | Note]:
    pooled, index = sample.problem.pooled, sample.index
    used = [sample.leading_run] if sample.mixture is None else sample.mixture.runs.tolist()
    healths = {number: pooled.runs[number].health for number in used}
    faulty = [number for number, health in healths.items() if health.unconverged or health.mismatched]
    spoilt = sample.share[:, faulty].sum(axis=1) > NEGLIGIBLE_SHARE
    for number, health in healths.items():
        share = sample.share[:, number]
        carries = spoilt & (share > NEGLIGIBLE_SHARE / len(used))
        for fault, troubles in (
            (Fault.UNCONVERGED, health.unconverged),
            (Fault.MISMATCHED, health.mismatched),
        ):
            if troubles:
                text = f"run {number} {' and '.join(troubles)}"
                yield Failed(index[carries], fault, text)
                yield Note(
                    index[~carries], f"{text}: it carries no weight here, but evidence ratios rest on it"
                )
        for text in health.notes:
            yield Note(index[share > NEGLIGIBLE_SHARE], f"run {number} {text}")
    linked = pooled.place(sample.leading_run)[0].runs
    if unused := sorted(set(pooled.twins.tolist()) - set(linked.tolist())):
        yield Note(index, f"no overlap links the runs {unused} to those in use, so they are unused")


def judge_site(index: np.ndarray, name: str, own_k: np.ndarray) -> Note:
    """A site with a heavy tail is flagged on its own. It says nothing against the target's other sites."""
    return Note(index[own_k > HEAVY_K], heavy_tail_note(name))


def judge_expectation(index: np.ndarray, name: str, own_k: np.ndarray, mean: np.ndarray) -> Iterator[Failed]:
    """The mean of the user's function is the whole answer, so a tail that spoils it fails the target."""
    yield Failed(index[own_k > HEAVY_K], Fault.HEAVY_QUANTITY, repr(name))
    undefined = np.isnan(mean).reshape(len(index), -1).any(axis=1)
    yield Failed(index[undefined], Fault.HEAVY_QUANTITY, f"{name!r} is NaN or infinite at some draws")
