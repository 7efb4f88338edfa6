"""The rules that a reliable target passes, and the words for those that it fails."""

from collections import Counter
from collections.abc import Mapping

import numpy as np

from bise_ppl._engine.findings import Findings
from bise_ppl._model import coverage
from bise_ppl._model.density import Draws, Values
from bise_ppl._runs.pooled import PooledDraws
from bise_ppl._targets.blocks import Block
from bise_ppl._targets.grid import Design
from bise_ppl.core.mixture import Weights
from bise_ppl.core.summaries import HEAVY_K

FINITE_K, USABLE_K = 0.5, 0.7
FEWEST, MANY = 100, 400
# A run with less weight than this cannot move an estimate far, whatever is wrong with it.
NEGLIGIBLE_SHARE = 0.01
# Groups that share no mass cannot both stand for one target, unless it has a part in each.
RIVAL_SIZE = 30
# In nats: more rounding than this in a log density shows in the estimates.
COARSEST = 0.1

_NEARER = "Try moment_match=True, or add a run nearer the target, as explore() does for a grid"
# For each rule: what is wrong, and what to do.
RULES = {
    "invalid": ("the target is invalid", "Correct its settings"),
    "support": ("the target's support is wider than the runs'", "Add a run whose support covers it"),
    "impossible": (
        "the target is impossible at every draw",
        "Check its settings and data for NaN or values out of range, or add a run there",
    ),
    "undefined": ("the log density is NaN or +inf at some draws", "Make it finite, or -inf, at every value"),
    "mismatched": (
        "the draws are not their model's",
        "Give the model, data and settings that made them, or refit",
    ),
    "unconverged": ("a run has not converged", "Run it longer, reparameterise it, or leave it out"),
    "split": (
        "runs that share no mass each reach a part of the target",
        "Add a run that covers all the parts",
    ),
    "rounding": (
        "float32 rounds the log density too coarsely",
        "Give factor() its terms unsummed, or use float64",
    ),
    "tail": ("the weights have a heavy tail", _NEARER),
    "size": ("too few effective draws", _NEARER),
    "unseen": (
        "the probe found target mass that no draw reached",
        "Add a run at the target, as explore() does for a grid",
    ),
    "imprecise": ("a standard error is over the one asked for", "Allow more runs, or longer ones"),
    "quantity": (
        "a quantity has a heavy tail, so its mean has no error bar",
        "Ask for a bounded function or a logarithm",
    ),
}
# The rules that a target fails for lying too far from the draws.
OUT_OF_REACH = {"tail", "size", "unseen"}


def fails_tail(pareto_k: np.ndarray, ess: np.ndarray) -> np.ndarray:
    """Rule 1. κ is finite under k = 0.5, and many effective draws excuse a little more."""
    return ~(pareto_k < np.where(ess > MANY, USABLE_K, FINITE_K))


def judge_density(findings: Findings, block: Block, values: Values) -> None:
    """Mark the targets whose density cannot be used as it is, and count undefined values as impossible."""
    undefined = ~(values.log_density < np.inf)
    for row in np.flatnonzero(undefined.any(axis=1)):
        sites = ", ".join(repr(site) for site, part in values.undefined.items() if part[row] > 0)
        if not np.isfinite(values.log_density[row]).any():
            findings.fail([block.index[row]], "invalid", f"a parameter of {sites} is out of range or NaN")
        else:
            findings.fail([block.index[row]], "undefined", f"{undefined[row].sum()} draws, at {sites}")
    values.log_density[undefined] = -np.inf
    for site, rounding in values.rounding.items():
        findings.fail(block.index[rounding > COARSEST], "rounding", f"at {site!r}")


def judge_possible(findings: Findings, index: np.ndarray, values: Values, possible: np.ndarray) -> None:
    """Mark the targets that no draw is `possible` under, with any site that alone rules them all out."""
    for row in np.flatnonzero(~possible):
        sites = ", ".join(repr(site) for site, always in values.impossible.items() if always[row])
        findings.fail([index[row]], "impossible", sites and f"at {sites}")


def wider_sites(pooled: PooledDraws, block: Block, draws: Draws) -> list[Mapping[str, np.ndarray]]:
    """Rule 3. For each run, the sites at which the targets' support is wider than its own."""
    return [
        coverage.widened(
            block.program, run.program, run.graph or run.program.graph, draws, pooled.memory, block.inputs
        )
        for run in pooled.runs
    ]


def judge_weights(findings: Findings, pooled: PooledDraws, index: np.ndarray, weights: Weights) -> None:
    """Rules 1, 2 and 4."""
    for row in np.flatnonzero(fails_tail(weights.pareto_k, weights.ess)):
        findings.fail([index[row]], "tail", f"Pareto k {weights.pareto_k[row]:.2f}")
    for row in np.flatnonzero(~(weights.ess > FEWEST)):
        findings.fail([index[row]], "size", f"{weights.ess[row]:.0f}, and over {FEWEST} are needed")
    healths = {int(number): pooled.runs[number].health for number in weights.mixture.runs}
    faulty = [bool(health.unconverged or health.mismatched) for health in healths.values()]
    spoilt = weights.share[:, faulty].sum(axis=1) > NEGLIGIBLE_SHARE
    for (number, health), share in zip(healths.items(), weights.share.T, strict=True):
        carries = spoilt & (share > NEGLIGIBLE_SHARE / len(healths))
        for rule, troubles in (("unconverged", health.unconverged), ("mismatched", health.mismatched)):
            if troubles:
                text = f"run {number} {' and '.join(troubles)}"
                findings.fail(index[carries], rule, text)
                findings.note(
                    index[~carries], f"{text}: it carries no weight here, but evidence ratios rest on it"
                )
        for text in health.notes:
            findings.note(index[share > NEGLIGIBLE_SHARE], f"run {number} {text}")


def note_heavy_site(findings: Findings, index: np.ndarray, name: str, own_k: np.ndarray) -> None:
    """A site with a heavy tail is flagged on its own. It says nothing against the target's other sites."""
    findings.note(index[own_k > HEAVY_K], f"{name!r} has a heavy tail: quote its quantiles, not its mean")


def judge_expectation(
    findings: Findings, index: np.ndarray, name: str, own_k: np.ndarray, mean: np.ndarray
) -> None:
    """The mean of the user's function is the whole answer, so a tail that spoils it fails the target."""
    findings.fail(index[own_k > HEAVY_K], "quantity", repr(name))
    undefined = np.isnan(mean).reshape(len(index), -1).any(axis=1)
    findings.fail(index[undefined], "quantity", f"{name!r} is NaN or infinite at some draws")
    before = findings.get("own_k")[np.searchsorted(findings.index, index)]
    findings.put(index, "diagnostics", {"own_k": np.fmax(own_k, before)})


def _sentences(details: Mapping[str, str]) -> str:
    """What is wrong, then the remedy for the first and most basic of the faults."""
    rules = [rule for rule in RULES if rule in details]
    faults = "; ".join(RULES[rule][0] + (f" ({details[rule]})" if details[rule] else "") for rule in rules)
    return f"{faults}. {RULES[rules[0]][1]}."


def _root_causes(faults: Mapping[str, str]) -> Mapping[str, str]:
    """Where there are no weights to speak of, how poor they are is beside the point."""
    for rule in ("invalid", "impossible"):
        if rule in faults and "support" not in faults:
            return {rule: faults[rule]}
    return faults


def reason(faults: Mapping[str, str]) -> str:
    """Why a target is unreliable, and what to do. Empty for a reliable one."""
    text = _sentences(_root_causes(faults)) if faults else ""
    return text[:1].upper() + text[1:]


def warning(design: Design, findings: Findings, next_run: np.ndarray) -> str:
    """One message for all the unreliable targets. `next_run` holds the best target to run at, if any."""
    failed = np.array(sorted(findings.faults))
    if not design.axes:
        return f"The target is unreliable: {_sentences(_root_causes(findings.faults[0]))}"
    causes = [_root_causes(findings.faults[target]) for target in failed]
    counts = Counter(rule for faults in causes for rule in faults)
    examples = {
        rule: detail for faults in causes for rule, detail in faults.items() if rule not in OUT_OF_REACH
    }
    details = {
        rule: ", ".join(filter(None, [f"{count} of them" * (count < len(failed)), examples.get(rule)]))
        for rule, count in counts.items()
    }
    advice = f" One more run would help most at {design.where(next_run)}." if len(next_run) else ""
    where = f" ({design.where(failed)})" if design.where(failed) else ""
    verb = "is" if len(failed) == 1 else "are"
    return f"{len(failed)} of {design.size} targets {verb} unreliable{where}: {_sentences(details)}{advice}"
