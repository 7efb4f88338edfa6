"""The sentences with which an appendix opens: what held, what did not, and what could not be checked."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import xarray as xr

from bise_ppl._report import steps, text
from bise_ppl._report.appendix.reading import Checks, Sweep, extremes, why_not
from bise_ppl._report.study import Study
from bise_ppl._report.tree import is_event
from bise_ppl._studies.conclusion import Outcome, holds, was_made
from bise_ppl._studies.tipping import tipping_point

HELD, FAILED, FOUND = "What held", "What did not hold", "What was found"
UNKNOWN = "What could not be checked"
CAVEAT = (
    "These findings cover only the changes that are listed below, made one at a time. They say nothing about "
    "other priors, another likelihood, or how well the model fits the data."
)
# These limits keep the opening of the appendix short. Its later sections give the rest.
MOST_ESTIMATES, MOST_SENTENCES = 3, 5
_DIAGNOSES = {
    "prior-data conflict": (
        FOUND,
        "Power scaling suggests a conflict between the prior and the data for {}.",
    ),
    "weak likelihood": (FOUND, "Power scaling suggests that the data say little about {}, beside the prior."),
    "undefined": (UNKNOWN, "Power scaling is undefined for {}."),
}


class Finding(NamedTuple):
    """A sentence, and the heading under which it belongs."""

    heading: str
    sentence: str


def _side(checks: Checks) -> str:
    """The conclusion's side of the threshold in words, such as "below 0"."""
    sides = set() if checks.conclusion is None else set(checks.conclusion.side.tolist())
    side = "on its side of" if len(sides) > 1 else "above" if sides == {1} else "below"
    return f"{side} {checks.threshold}"


def _all(checks: Checks) -> str:
    """The subject of a sentence about all the quantities."""
    if checks.several:
        return f"the {text.statistic(checks.statistic)} of each quantity"
    return f"the {checks.subject(checks.quantities[0])}"


def _estimate(checks: Checks, at: int) -> str:
    quantity = checks.quantities[at]
    statistics, (level, ends) = checks.fit.statistics([quantity]), checks.fit.interval
    sentence = f"The posterior {checks.subject(quantity)} is {checks.own.value(0, at)}"
    if checks.statistic == "sd" or is_event(statistics).all():
        return f"{sentence}."
    if checks.statistic in ends:
        median = text.rounded(statistics["q50"].item(), statistics["mcse_q50"].item())
        sentence = f"The posterior median of {quantity.name} is {median}"
    return f"{sentence}, with a {level} credible interval of {text.intervals(statistics, ends)[0]}."


def opening(checks: Checks) -> str:
    """The opening paragraph: the estimates, and with a threshold whether the conclusion held."""
    count = len(checks.quantities)
    sentences = [f"The checks cover {count:,} quantities."]
    if count <= MOST_ESTIMATES:
        sentences = [_estimate(checks, at) for at in range(count)]
    if not checks.fit.reliable.all():
        return " ".join(
            [*sentences, "The fit itself is unreliable, so none of these numbers should be used."]
        )
    if checks.conclusion is None:
        return " ".join([*sentences, *checks.unprobed])
    is_named = not checks.several and checks.statistic not in checks.fit.interval.ends
    subject, side = "it" if is_named else _all(checks), _side(checks)
    if holds(checks.tree, checks.conclusion):
        tried = ["under every prior that was tried"] * bool(checks.priors)
        tried += [f"without any one {checks.unit}"] * bool(checks.folds)
        verdict = f"{subject} stayed {side} {', and '.join(tried)}."
    elif any((each.outcomes == Outcome.CROSSES).any() for each in checks.sweeps):
        verdict = f"the conclusion that {subject} lies {side} did not hold in every check."
    else:
        verdict = f"the checks could not settle whether {subject} stays {side}."
    return " ".join([*sentences, text.capitalized(verdict), *checks.unprobed])


def _stayed(checks: Checks, sweeps: list[Sweep]) -> str:
    """Such as "the mean of mu stays above 0, between 2.1 and 4.4"."""
    clause = f"{_all(checks)} stays {_side(checks)}"
    return clause if checks.several else "{}, between {} and {}".format(clause, *extremes(sweeps, 0))


def _moved(sweep: Sweep) -> str:
    """Such as "the mean of mu moves from 4.4 to 2.1, or by 0.7 posterior sds"."""
    checks, (target, at) = sweep.checks, sweep.farthest()
    return (
        f"the {checks.subject(checks.quantities[at])} moves from {checks.own.value(0, at)} to "
        f"{sweep.value(target, at)}, or by {sweep.in_sds(target, at)} posterior sds"
    )


def crossing(sweep: Sweep, quantity: int) -> str:
    """The value of the setting at which a sweep of a prior crosses the threshold, or "" if none is known."""
    checks = sweep.checks
    name, threshold = checks.quantities[quantity].name, checks.attrs["threshold"]
    point = tipping_point(sweep.tree, name, threshold, statistic=checks.statistic)
    value, lower, upper = (point[field].item() for field in ("value", "lower", "upper"))
    # Each end of the interval lies about two standard errors from the crossing, which gives an error to round
    # by.
    return "" if math.isnan(value) else text.rounded(value, min(value - lower, upper - value) / 2)


def _prior_crossed(sweep: Sweep) -> str:
    checks, (target, at) = sweep.checks, sweep.telling
    place, dim = crossing(sweep, at), sweep.targets.axes[0].name
    where = f" at {dim} = {place}" if place else ""
    return (
        f"As {sweep.change} changes, the {checks.subject(checks.quantities[at])} crosses {checks.threshold}"
        f"{where}. It reaches {sweep.value(target, at)} at {sweep.targets.name(target)}."
    )


def _fold_crossed(sweep: Sweep) -> str:
    checks, (target, at) = sweep.checks, sweep.telling
    sentence = (
        f"Without {sweep.label(target)}, the {checks.subject(checks.quantities[at])} crosses "
        f"{checks.threshold}: it goes from {checks.own.value(0, at)} to {sweep.value(target, at)}."
    )
    crossed = np.flatnonzero((sweep.outcomes == Outcome.CROSSES).any(axis=1))
    others = [sweep.label(int(each)) for each in crossed if each != target]
    if others:
        sentence += f" There is a crossing without each of these too: {text.listed(others)}."
    return sentence


def _doubts(sweep: Sweep, what: str) -> Iterator[Finding]:
    """Findings for a sweep's unreliable targets, and for a close call if no target clearly crossed.

    `what` is a plural phrase for the sweep's targets.
    """
    checks, outcomes = sweep.checks, sweep.outcomes
    if outcomes.max() != Outcome.CROSSES and (outcomes == Outcome.TOO_CLOSE).any():
        target, at = sweep.telling
        yield Finding(
            UNKNOWN,
            f"{text.capitalized(_at(sweep, target))}, the {checks.subject(checks.quantities[at])} is "
            f"{sweep.value(target, at)}, which is within its Monte Carlo error of {checks.threshold}.",
        )
    if not sweep.targets.axes:
        return
    failed = int((~sweep.targets.reliable).sum())
    if failed:
        verb = "is" if failed == 1 else "are"
        yield Finding(UNKNOWN, f"Of {sweep.targets.size:,} {what}, {failed:,} {verb} unreliable.")


def _at(sweep: Sweep, target: int) -> str:
    if sweep is sweep.checks.own:
        return "in the fit itself"
    return sweep.targets.name(target) if sweep is sweep.checks.folds else f"at {sweep.targets.name(target)}"


def not_varied(prior: xr.DataTree) -> str:
    """Why one prior, or its scale or location, has no sweep."""
    what = f"The {prior.attrs['change']} of the prior" if "change" in prior.attrs else "The prior"
    return f"{what} on {prior.attrs['site']} was not varied. {why_not(prior)}"


def _of_priors(checks: Checks) -> Iterator[Finding]:
    node = checks.nodes["priors"]
    if not was_made(node):
        yield Finding(UNKNOWN, f"No prior was varied. {why_not(node)}")
    sound = [each for each in checks.priors if each.outcomes.max() == Outcome.STAYS]
    usable = [each for each in checks.priors if each.values.trusted.any()]
    if checks.conclusion is None and usable:
        most = max(usable, key=lambda each: each.distance.max())
        where = _at(most, most.farthest()[0])
        yield Finding(FOUND, f"Of the changes of prior, {most.change} matters most: {where}, {_moved(most)}.")
    elif sound:
        by_site: dict[str, list[str]] = {}
        for each in sound:
            by_site.setdefault(each.tree.attrs["site"], []).append(each.tree.attrs["change"])
        varied = text.listed([f"{site} ({' and '.join(changes)})" for site, changes in by_site.items()], 5)
        priors = "prior" if len(by_site) == 1 else "priors"
        yield Finding(HELD, f"Over the ranges tried for the {priors} on {varied}, {_stayed(checks, sound)}.")
    for sweep in checks.priors:
        if sweep.outcomes.max() == Outcome.CROSSES:
            yield Finding(FAILED, _prior_crossed(sweep))
        yield from _doubts(sweep, f"values for {sweep.change}")
    for child in node.children.values():
        if not was_made(child):
            yield Finding(UNKNOWN, not_varied(child))


def _of_folds(checks: Checks) -> Iterator[Finding]:
    sweep, unit = checks.folds, checks.unit
    if sweep is None:
        yield Finding(UNKNOWN, f"No {unit} was left out. {why_not(checks.nodes['folds'])}")
        return
    units = text.count(sweep.targets.size, unit)
    if checks.conclusion is None and sweep.values.trusted.any():
        name = sweep.label(sweep.farthest()[0])
        yield Finding(FOUND, f"Of the {units}, {name} matters most: without it, {_moved(sweep)}.")
    elif sweep.outcomes.max() == Outcome.STAYS:
        yield Finding(HELD, f"Without any one of the {units}, {_stayed(checks, [sweep])}.")
    elif sweep.outcomes.max() == Outcome.CROSSES:
        yield Finding(FAILED, _fold_crossed(sweep))
    yield from _doubts(sweep, f"posteriors that each leave out one {unit}")


def _of_tipping(checks: Checks) -> Iterator[Finding]:
    if checks.conclusion is None:
        yield Finding(UNKNOWN, "No threshold was given, so no tipping point was sought.")
        return
    node = checks.tipping_rows
    if "failed" in node.attrs:
        yield Finding(UNKNOWN, f"There was no search for a few {checks.unit}s that cross. {why_not(node)}")
    if not was_made(node):
        return
    found = node.to_dataset()
    count = found["count"].item()
    one_crosses = checks.folds is not None and checks.folds.outcomes.max() == Outcome.CROSSES
    if found.attrs["stopped"]:
        yield Finding(UNKNOWN, steps.finding(found))
    elif one_crosses and not count > 1:
        return
    elif not math.isnan(count):
        # The conclusion fails only if the loss of a single row overturns it. A crossing that needs several
        # rows is reported as a finding, for the reader to weigh.
        yield Finding(FOUND if count > 1 else FAILED, steps.finding(found))
    elif found.sizes["step"] > 1:
        yield Finding(HELD, steps.finding(found))


def _of_powers(checks: Checks) -> Iterator[Finding]:
    node = checks.nodes["powers"]
    if not was_made(node):
        yield Finding(UNKNOWN, f"There was no power scaling. {why_not(node)}")
        return
    study = Study(node.to_dataset())
    if not study.reliable[0]:
        yield Finding(UNKNOWN, f"Power scaling is unreliable. {study.reasons[0]}")
        return
    _, diagnoses = study.sensitivities(checks.quantities)
    names = np.array([each.name for each in checks.quantities])
    for diagnosis, (heading, sentence) in _DIAGNOSES.items():
        if diagnosis in diagnoses:
            yield Finding(heading, sentence.format(text.listed(names[diagnoses == diagnosis].tolist())))
    if set(diagnoses) - {"undefined"} == {"ok"}:
        heading = FOUND if checks.conclusion is None else HELD
        yield Finding(heading, "Power scaling finds no conflict between the prior and the data.")


def _of_heavy_tails(checks: Checks) -> Iterator[Finding]:
    sweeps = [checks.own, *checks.sweeps]
    heavy = np.any(
        [(each.targets.reliable.reshape(-1, 1) & ~each.values.trusted).any(axis=0) for each in sweeps], axis=0
    )
    if heavy.any():
        names = text.listed([each.name for each, flag in zip(checks.quantities, heavy, strict=True) if flag])
        hint = "" if checks.statistic.startswith("q") else ' Check the median, with statistic="q50".'
        yield Finding(
            UNKNOWN,
            f"In some checks the {text.statistic(checks.statistic)} of {names} has no valid error bar, as "
            f"under a heavy tail.{hint}",
        )


def findings(checks: Checks) -> dict[str, list[str]]:
    """The sentences under each heading that has any. An unreliable fit has no findings but its fault."""
    if not checks.fit.reliable.all():
        return {UNKNOWN: [f"Every check rests on the fit. {checks.fit.texts('reason')[0]}"]}
    found = [
        *_doubts(checks.own, ""),
        *_of_priors(checks),
        *_of_folds(checks),
        *_of_tipping(checks),
        *_of_powers(checks),
        *_of_heavy_tails(checks),
    ]
    lists = {}
    for heading in (HELD, FAILED, FOUND, UNKNOWN):
        sentences = [each.sentence for each in found if each.heading == heading]
        if len(sentences) > MOST_SENTENCES + 1:
            rest = len(sentences) - MOST_SENTENCES
            sentences = [*sentences[:MOST_SENTENCES], f"The sections below give {rest} more."]
        if sentences:
            lists["What else was found" if heading == FOUND and checks.conclusion else heading] = sentences
    return lists
