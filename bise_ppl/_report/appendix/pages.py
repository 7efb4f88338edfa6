"""A page for each check of an appendix."""

from dataclasses import replace

import numpy as np

from bise_ppl._report import advice, columns, diagnoses, printed, steps, text
from bise_ppl._report.appendix import summary
from bise_ppl._report.appendix.reading import Checks, Sweep, extremes, why_not
from bise_ppl._report.columns import Column
from bise_ppl._report.page import Page
from bise_ppl._report.study import Study
from bise_ppl._report.tree import ResultTree, is_event
from bise_ppl._result.quantities import shortlist
from bise_ppl._studies.conclusion import Outcome, was_made

MOST_FOLDS = 15
_OUTCOMES = {
    Outcome.STAYS: "stays",
    Outcome.TOO_CLOSE: "too close to tell",
    Outcome.UNRELIABLE: text.UNRELIABLE.upper(),
    Outcome.CROSSES: "CROSSES",
}


def _not_made(check_name: str, checks: Checks) -> Page:
    return Page(f"This check was not made. {why_not(checks.nodes[check_name])}")


def _of_total(shown: int, total: int, noun: str) -> str:
    return f" The table has {shown} of the {total:,} {noun}." if shown < total else ""


def _troubles(targets: ResultTree, known: list[str]) -> list[str]:
    """Why targets are unreliable, and their notes, except for the notes `known` from the fit."""
    return [
        *advice.reasons(targets, with_remedies=True),
        *(each for each in advice.notes(targets) if each not in known),
    ]


def _outcome(checks: Checks, outcomes: list[int], verdicts: list[str]) -> Column:
    """The outcome column of a table. A target that was not probed is marked as such."""
    cells = []
    for outcome, verdict in zip(outcomes, verdicts, strict=True):
        word = _OUTCOMES[Outcome(outcome)]
        if outcome != Outcome.UNRELIABLE and checks.conclusion is None:
            word = verdict
        elif outcome != Outcome.UNRELIABLE and verdict == text.NOT_PROBED:
            word += f", {verdict}"
        cells.append(word)
    return columns.words("verdict" if checks.conclusion is None else f"against {checks.threshold}", cells)


def fit(checks: Checks) -> Page:
    """The runs, and the estimates."""
    targets, runs = checks.fit, checks.attrs["runs"]
    heading = f"The fit has {'; '.join(runs)}." if len(runs) <= 3 else f"The fit pools {len(runs)} runs."
    ess = f"{targets.diagnostic('ess').item():,.0f}"
    heading += {
        text.RELIABLE: f" It is worth {ess} independent draws, and passed every check of its reliability.",
        text.NOT_PROBED: f" It is worth {ess} independent draws. It was not probed: {text.UNPROBED}.",
        text.UNRELIABLE: " It is unreliable.",
    }[targets.verdicts.item()]
    few = shortlist(checks.quantities, printed.MOST_QUANTITIES)
    names, *numbers = printed.by_quantity(targets, few)
    level, (low, high) = targets.interval
    headings = {low: text.statistic(low), "q50": "median", high: text.statistic(high)}
    table = [
        replace(names, heading="quantity"),
        *(replace(each, heading=headings.get(each.heading, each.heading)) for each in numbers),
    ]
    caption = (
        f"Posterior estimates. The two quantiles bound the {level} credible interval, and mcse is the Monte "
        f"Carlo standard error.{_of_total(len(few), len(checks.quantities), 'quantities')}"
    )
    remarks = [*_troubles(targets, []), *advice.heavy_tails(targets.heavy_tailed(checks.quantities))]
    return Page(heading, [table], remarks, caption=caption)


def powers(checks: Checks) -> Page:
    """Power scaling."""
    if not was_made(checks.nodes["powers"]):
        return _not_made("powers", checks)
    study = Study(checks.nodes["powers"].to_dataset())
    few = diagnoses.shown(study, checks.quantities)
    names, *rest = diagnoses.table(study, few)
    heading = (
        "The prior, and then the likelihood, was raised to powers just under and over 1. The sensitivity "
        "is how far that moves the posterior. A sensitivity of 0.05 or more to both suggests a conflict "
        "between the prior and the data, and to the prior alone a weak likelihood."
    )
    caption = f"Sensitivity to a power.{_of_total(len(few), len(checks.quantities), 'quantities')}"
    remarks = text.unprobed(study.verdicts)
    if not study.reliable[0]:
        remarks = [f"These numbers are unreliable. {study.reasons[0]}"]
    return Page(heading, [[replace(names, heading="quantity"), *rest]], remarks, caption=caption)


def _tried(sweep: Sweep) -> str:
    """The range of a sweep in words, such as "tau.scale from 1.25 to 20"."""
    axis = sweep.targets.axes[0]
    return f"{axis.name} from {axis.labels[axis.order[0]]} to {axis.labels[axis.order[-1]]}"


def _worst_verdict(sweep: Sweep) -> str:
    return text.NOT_PROBED if text.NOT_PROBED in sweep.targets.verdicts else text.RELIABLE


def priors(checks: Checks) -> Page:
    """A row for each sweep of a prior, with the range that was tried and the range of the statistic."""
    node, sweeps = checks.nodes["priors"], checks.priors
    if not was_made(node):
        return _not_made("priors", checks)
    remarks = [summary.not_varied(child) for child in node.children.values() if not was_made(child)]
    if not sweeps:
        return Page("No prior was varied.", remarks=remarks)
    written = dict.fromkeys(f"{each.tree.attrs['site']} ~ {each.tree.attrs['prior']}" for each in sweeps)
    heading = (
        "Each top-level prior was changed by itself: its scale from a quarter to four times its own, and any "
        "location by up to two prior standard deviations either way. All the elements of a site move "
        f"together. As fitted, {'the priors are' if len(written) > 1 else 'the prior is'} "
        f"{text.listed(list(written), len(written))}."
    )
    about = [each.telling[1] for each in sweeps]
    lowest, highest = zip(
        *(extremes([each], at) for each, at in zip(sweeps, about, strict=True)), strict=True
    )
    largest = [
        each.in_sds(int(each.distance[:, at].argmax()), at) for each, at in zip(sweeps, about, strict=True)
    ]
    table = [
        columns.words("range tried", map(_tried, sweeps)),
        *([columns.words("moves most", [checks.quantities[at].name for at in about])] * checks.several),
        columns.numbers("lowest", lowest),
        columns.numbers("highest", highest),
        columns.numbers("largest move", largest),
        _outcome(checks, [each.outcomes.max() for each in sweeps], list(map(_worst_verdict, sweeps))),
    ]
    subject = text.statistic(checks.statistic) if checks.several else checks.subject(checks.quantities[0])
    caption = (
        f"The lowest and the highest {subject} over each range, and its largest move from the fit in "
        "posterior standard deviations. Unreliable posteriors are left out."
    )
    known = advice.notes(checks.fit)
    if checks.fit.reliable.all():
        remarks += dict.fromkeys(line for each in sweeps for line in _troubles(each.targets, known))
    return Page(heading, [table], remarks, caption=caption)


def telling_folds(sweep: Sweep, most: int) -> np.ndarray:
    """Up to `most` folds, sorted by their worst outcome and then by how far they move the statistic.

    Unreliable folds take at most a third of the places, unless there are too few others.
    """
    worst, largest = sweep.outcomes.max(axis=1), sweep.distance.max(axis=1)
    order = np.lexsort((-largest, -worst))
    surplus = np.cumsum(worst[order] == Outcome.UNRELIABLE) > most // 3
    return order[np.argsort(surplus & (worst[order] == Outcome.UNRELIABLE), kind="stable")][:most]


def _fold_columns(checks: Checks, sweep: Sweep, places: list[tuple[int, int]]) -> list[Column]:
    """Columns for the statistic and the credible interval at each `(target, quantity)` in `places`."""
    statistic = columns.estimates(
        f"{text.statistic(checks.statistic)} ± mcse",
        [sweep.values.value[place] for place in places],
        [sweep.values.error[place] for place in places],
    )
    level, ends = sweep.targets.interval
    cells = []
    for target, at in places:
        every = sweep.targets.statistics([checks.quantities[at]])
        own = {name: values.ravel()[[target]] for name, values in every.items()}
        cells.append(text.MISSING if is_event(every).all() else text.intervals(own, ends)[0])
    if set(cells) == {text.MISSING}:
        return [statistic]
    return [statistic, Column(f"{level} interval", cells, "intervals")]


def folds(checks: Checks) -> Page:
    """The rows or groups whose loss matters most."""
    sweep, unit = checks.folds, checks.unit
    if sweep is None:
        return _not_made("folds", checks)
    shown = telling_folds(sweep, MOST_FOLDS)
    places = [
        (int(target), int(np.lexsort((-sweep.distance[target], -sweep.outcomes[target]))[0]))
        for target in shown
    ]
    table = [
        columns.words("left out", map(sweep.label, shown)),
        *([columns.words("moves most", [checks.quantities[at].name for _, at in places])] * checks.several),
        *_fold_columns(checks, sweep, places),
        columns.numbers("move", [sweep.in_sds(*place) for place in places]),
        _outcome(checks, [sweep.outcomes[place] for place in places], list(sweep.targets.verdicts[shown])),
    ]
    heading = (
        f"Each of the {text.count(sweep.targets.size, unit)} was left out in turn. The numbers are those of "
        "the posterior without it, and not a first-order approximation."
    )
    subject = (
        "The quantity that moves most" if checks.several else f"The {checks.subject(checks.quantities[0])}"
    )
    caption = (
        f"{subject} without each {unit}, and its move from the fit in posterior standard deviations. The "
        f"{unit}s that matter most come first.{_of_total(len(shown), sweep.targets.size, f'{unit}s')}"
    )
    remarks = _troubles(sweep.targets, advice.notes(checks.fit)) if checks.fit.reliable.all() else []
    return Page(heading, [table], remarks, caption=caption)


def _tipping_points(checks: Checks) -> str:
    """Where the sweeps of the priors cross the threshold."""
    crossings = []
    for sweep in checks.priors:
        at = sweep.telling[1]
        place = summary.crossing(sweep, at) if sweep.outcomes[:, at].max() != Outcome.STAYS else ""
        if place:
            which = f" for {checks.quantities[at].name}" * checks.several
            crossings.append(f"{sweep.targets.axes[0].name} = {place}{which}")
    if crossings:
        return f"Among the priors, {checks.threshold} is crossed at {text.listed(crossings, len(crossings))}."
    if checks.priors and all(each.outcomes.max() == Outcome.STAYS for each in checks.priors):
        return f"None of the priors tried gives a crossing of {checks.threshold}."
    return "No tipping point could be located among the priors." if checks.priors else ""


def tipping(checks: Checks) -> Page:
    """The page on where the priors take the statistic across the threshold, and how few rows do so."""
    if checks.conclusion is None:
        return _not_made("tipping", checks)
    node, unit = checks.tipping_rows, checks.unit
    if not was_made(node):
        return Page(
            f"{_tipping_points(checks)} There was no search among the {unit}s. {why_not(node)}".strip()
        )
    found = node.to_dataset()
    search = steps.page(found)
    method = (
        f"Then {unit}s were left out one after another, each time the one that does most to bring the "
        f"{steps.subject(found)} towards {checks.threshold}."
    )
    if checks.several:
        method += " Of the quantities that were checked, that one lies nearest the threshold."
    heading = " ".join(filter(None, [_tipping_points(checks), method, search.heading]))
    caption = f"The {steps.subject(found)} without a {unit} and all those above it, ± its Monte Carlo error."
    caption += _of_total(min(steps.MOST_ROWS, found.sizes["step"]), found.sizes["step"], "steps")
    return Page(heading, search.tables, text.unprobed(text.verdicts_of(found)), caption=caption)
