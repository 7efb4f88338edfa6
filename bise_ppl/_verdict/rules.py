"""The rules that a weighted sample must pass, apart from the probe. `docs/results.md` numbers them."""

from collections.abc import Iterator

import numpy as np

from bise_ppl import _thresholds as thresholds
from bise_ppl._faults import Fault, heavy_tail_note
from bise_ppl._model import coverage, floats
from bise_ppl._model.density import Values
from bise_ppl._result.labels import legal
from bise_ppl._runs.health.symptoms import notes_on
from bise_ppl._runs.pooled import take
from bise_ppl._sample import Failed, Note, WeightedSample
from bise_ppl._targets.block import Block
from bise_ppl._targets.problem import Problem
from bise_ppl.core.summaries import HEAVY_K


def fails_tail(pareto_k: np.ndarray, ess: np.ndarray) -> np.ndarray:
    """Rule 1: whether weights have too heavy a tail."""
    return ~(pareto_k < np.where(ess > thresholds.AMPLE_ESS, thresholds.USABLE_K, thresholds.FINITE_K))


def judge_density(index: np.ndarray, values: Values) -> Iterator[Failed]:
    """The targets whose log density is undefined at some draws, or is rounded too coarsely."""
    undefined = ~(values.log_density < np.inf)
    for row in np.flatnonzero(undefined.any(axis=1)):
        sites = ", ".join(repr(site) for site, part in values.undefined.items() if part[row] > 0)
        if not np.isfinite(values.log_density[row]).any():
            yield Failed(
                index[[row]], Fault.INVALID, f"a parameter of {sites} is out of range or NaN, or its data are"
            )
        else:
            yield Failed(index[[row]], Fault.UNDEFINED, f"{undefined[row].sum()} draws, at {sites}")
    for site, rounding in values.rounding.items():
        for row in np.flatnonzero(rounding > thresholds.COARSEST_ROUNDING):
            finite = values.log_density[row, np.isfinite(values.log_density[row])]
            # For a target far from the draws, the log density is huge in size and so is coarsely rounded, but
            # the real fault is the distance. So rounding counts only if it matters beside the log density's
            # spread.
            if len(finite) and rounding[row] > 1e-3 * finite.std():
                yield Failed(index[[row]], Fault.ROUNDING, f"at {site!r}")


def judge_possible(index: np.ndarray, values: Values, possible: np.ndarray) -> Iterator[Failed]:
    """Fail the targets that rule out every draw, and name any site that does so by itself."""
    for row in np.flatnonzero(~possible):
        sites = ", ".join(repr(site) for site, always in values.impossible.items() if always[row])
        yield Failed(index[[row]], Fault.IMPOSSIBLE, f"at {sites}" if sites else "")


def judge_support(problem: Problem, block: Block) -> tuple[np.ndarray, Failed]:
    """Rule 3: whether each run's support covers each target's, `(target, run)`, and a fault if none does."""
    pooled = problem.pooled
    draws = take(problem.draws, pooled.sampled.ravel())
    covers, sites = np.ones((len(block.index), len(pooled.runs)), bool), set()
    for number, run in enumerate(pooled.runs):
        bounds = run.graph or run.program.graph
        wider = coverage.widened(
            block.program, run.program, bounds, draws, pooled.memory, block.inputs, block.powers
        )
        for site, targets in wider.items():
            covers[:, number] &= ~targets
            sites.add(site)
    detail = f"at {', '.join(map(repr, sorted(sites)))}"
    return covers, Failed(block.index[~covers.any(axis=1)], Fault.SUPPORT, detail)


def judge_weights(sample: WeightedSample) -> WeightedSample:
    """Rules 1, 2 and 4: the sample with the faults of its weights and of its runs."""
    weights, index = sample.weights, sample.index
    faults = [*judge_tail_and_size(index, weights.pareto_k, weights.ess)]
    # If the mixture's own weights would pass where the chosen method's fail, the remedy is to use them.
    if faults and sample.mixture is not None and len(sample.mixture.runs) > 1:
        together = sample.mixture.joint_ess(weights.ratios)
        mends = _passes(weights.pareto_k, together) & ~_passes(weights.pareto_k, weights.ess)
        faults.append(Failed(index[mends], Fault.NEEDS_MIXTURE))
    return sample.remarked(
        [*faults, *_judge_runs(sample), *_judge_divergences(sample), *judge_floats(sample)]
    )


def _passes(pareto_k: np.ndarray, ess: np.ndarray) -> np.ndarray:
    return ~fails_tail(pareto_k, ess) & (ess > thresholds.LEAST_ESS)


def judge_tail_and_size(index: np.ndarray, pareto_k: np.ndarray, ess: np.ndarray) -> Iterator[Failed]:
    """Rules 1 and 2: the targets whose weights have too heavy a tail or too small an effective size."""
    for row in np.flatnonzero(fails_tail(pareto_k, ess)):
        yield Failed(index[[row]], Fault.HEAVY_WEIGHTS, f"Pareto k {pareto_k[row]:.2f}")
    for row in np.flatnonzero(~(ess > thresholds.LEAST_ESS)):
        yield Failed(
            index[[row]], Fault.FEW_DRAWS, f"{ess[row]:.0f}, and over {thresholds.LEAST_ESS} are needed"
        )


def _judge_runs(sample: WeightedSample) -> Iterator[Failed | Note]:
    """Rule 4: fail the targets that put weight on a faulty run, and give the other targets a note."""
    pooled, index = sample.problem.pooled, sample.index
    used = [sample.leading_run] if sample.mixture is None else sample.mixture.runs.tolist()
    healths = {number: pooled.runs[number].health for number in used}
    faulty = [number for number, health in healths.items() if not health.sound]
    spoilt = sample.share[:, faulty].sum(axis=1) > thresholds.NEGLIGIBLE_SHARE
    for number, health in healths.items():
        share = sample.share[:, number]
        carries = spoilt & (share > thresholds.NEGLIGIBLE_SHARE / len(used))
        for fault, text in health.faults(f"run {number}").items():
            yield Failed(index[carries], fault, text)
            yield Note(index[~carries], f"{text}: it carries no weight here, but evidence ratios rest on it")
    for numbers, text in notes_on(healths):
        yield Note(index[sample.share[:, numbers].max(axis=1) > thresholds.NEGLIGIBLE_SHARE], text)
    linked = pooled.place(sample.leading_run)[0].runs
    if unused := sorted(set(pooled.twins.tolist()) - set(linked.tolist())):
        yield Note(index, f"no overlap links the runs {unused} to those in use, so they are unused")


def _judge_divergences(sample: WeightedSample) -> Iterator[Failed]:
    """Fail the targets that put too much weight on divergent draws, which mark a poorly explored region."""
    pooled = sample.problem.pooled
    marked = np.flatnonzero(pooled.diverging[sample.rows])
    if not len(marked):
        return
    # For each target: its weight on divergent draws, the share of its runs' draws that diverged, and the
    # share that the user accepts.
    weighted = sample.weights.values[:, marked].sum(axis=1)
    plain = sample.share @ (np.bincount(pooled.owner, pooled.diverging) / np.bincount(pooled.owner))
    accepted = sample.share @ [run.recording.max_divergences for run in pooled.runs]
    # A run misses far more mass than its share of divergent draws suggests. So a target that puts clearly
    # more weight on the divergent draws than the run did is held to a lower limit.
    leans = (
        (weighted > thresholds.LEANING * plain)
        & (weighted > thresholds.LEANING_DIVERGENCES)
        & (accepted <= 1.001 * thresholds.USUAL_DIVERGENCES)
    )
    for row in np.flatnonzero(((weighted > accepted) & (plain <= accepted)) | leans):
        detail = f"they hold {weighted[row]:.2%} of its weight, against {plain[row]:.2%} of the draws"
        yield Failed(sample.index[[row]], Fault.MISSED_REGION, detail)


def judge_floats(sample: WeightedSample) -> Iterator[Failed]:
    """The targets with much of their mass where a site's value rounds onto its bound, or overflows."""
    weights, memory = sample.weights, sample.problem.pooled.memory
    program = sample.problem.pooled.runs[sample.leading_run].program
    for name, share in floats.mass_beyond(program, sample.draws, weights.values, memory).items():
        is_material = share * np.sqrt(weights.ess) > thresholds.MOST_MISSED_MASS
        yield Failed(sample.index[is_material], Fault.BEYOND_FLOATS, f"at {name!r}")


def judge_site(index: np.ndarray, name: str, is_heavy: np.ndarray) -> Note:
    """A note on a site with a heavy tail. It is not a fault, since the other sites are unaffected."""
    return Note(index[is_heavy], heavy_tail_note(name), f"heavy_tail:{legal(name)}")


def judge_expectation(index: np.ndarray, name: str, own_k: np.ndarray, mean: np.ndarray) -> Iterator[Failed]:
    """Fail the targets under which the user's function is heavy-tailed or has a NaN mean.

    A site would get only a note, but this function's mean is the whole answer.
    """
    yield Failed(index[own_k > HEAVY_K], Fault.HEAVY_QUANTITY, repr(name))
    undefined = np.isnan(mean).reshape(len(index), -1).any(axis=1)
    yield Failed(index[undefined], Fault.HEAVY_QUANTITY, f"{name!r} is NaN or infinite at some draws")
