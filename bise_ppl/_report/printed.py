"""A result tree as a page."""

from collections.abc import Iterable

import numpy as np

from bise_ppl._report import advice, text
from bise_ppl._report.page import Page
from bise_ppl._report.text import Column
from bise_ppl._report.tree import ResultTree, is_event
from bise_ppl._result.quantities import Names, Quantity, shortlist

MOST_QUANTITIES, MOST_TARGETS, MOST_SIDE_BY_SIDE = 20, 9, 6
Table = list[Column]


def _k_text(pareto_k: float) -> str:
    """Any k under zero says the same thing: the weights are bounded."""
    if np.isnan(pareto_k):
        return text.MISSING
    return "< 0" if pareto_k < 0 else f"{pareto_k:.2f}"


def _starred(quantity: Quantity, heavy_tailed: np.ndarray) -> str:
    return f"{quantity.name}*" if np.any(heavy_tailed == 1) else quantity.name


def _rounded(heading: str, statistics: dict[str, np.ndarray], name: str) -> Column:
    values, errors = statistics[name].ravel(), statistics[f"mcse_{name.removeprefix('mcse_')}"].ravel()
    return text.numbers(heading, list(map(text.rounded, values, errors)))


def _by_quantity(targets: ResultTree, quantities: list[Quantity]) -> Table:
    """The columns for one target: a row for each quantity."""
    statistics = {name: values.ravel() for name, values in targets.statistics(quantities).items()}
    low, high = targets.interval.ends
    columns = [
        text.words("", list(map(_starred, quantities, statistics["heavy_tailed"]))),
        text.estimates("mean ± mcse", statistics["mean"], statistics["mcse_mean"]),
        *(_rounded(name, statistics, name) for name in ("sd", low, "q50", high)),
    ]
    if targets.has_base:
        shifts = {name: values.ravel() for name, values in targets.shifts(quantities).items()}
        columns.append(text.estimates("shift ± mcse", shifts["shift"], shifts["mcse_shift"]))
        columns.append(_rounded("shift/sd", shifts, "standardized_shift"))
    return columns


def _shown(targets: ResultTree) -> np.ndarray:
    """A few targets spread over the grid, with both verdicts among them if both occur."""
    verdicts = np.ravel(targets.reliable)[targets.order]
    places = np.unique(np.linspace(0, len(verdicts) - 1, MOST_TARGETS).round().astype(int))
    if len(verdicts) <= MOST_TARGETS + 3:
        places = np.arange(len(verdicts))
    return targets.order[np.union1d(places, np.unique(verdicts, return_index=True)[1])]


def _of_quantity(targets: ResultTree, quantity: Quantity, shown: np.ndarray) -> Table:
    """A quantity's mean, its credible interval unless it is an event, the mean's error, and any shift."""
    every = targets.statistics([quantity])
    statistics = {name: values.ravel()[shown] for name, values in every.items()}
    columns = [_rounded(_starred(quantity, every["heavy_tailed"]), statistics, "mean")]
    if not is_event(every).all():
        level, ends = targets.interval
        columns.append(text.flush_right(f"{level} interval", text.intervals(statistics, ends)))
    columns.append(_rounded("mcse", statistics, "mcse_mean"))
    if targets.has_base:
        shifts = {name: values.ravel()[shown] for name, values in targets.shifts([quantity]).items()}
        columns.append(text.estimates("shift ± mcse", shifts["shift"], shifts["mcse_shift"]))
    return columns


def _by_target(targets: ResultTree, quantities: list[Quantity], shown: np.ndarray) -> Table:
    """The columns for a grid: a row for each target that is `shown`."""
    columns = []
    for axis, places in zip(targets.axes, np.unravel_index(shown, targets.shape), strict=True):
        column = text.numbers if axis.numeric else text.words
        columns.append(column(axis.name, [axis.labels[at] for at in places]))
    for quantity in quantities:
        columns += _of_quantity(targets, quantity, shown)
    ess, pareto_k = (np.ravel(targets.diagnostic(name))[shown] for name in ("ess", "pareto_k"))
    columns.append(text.numbers("ess", [f"{each:,.0f}" for each in ess]))
    columns.append(text.words("k", list(map(_k_text, pareto_k))))
    if len(set(routes := targets.texts("route")) - {""}) > 1:
        columns.append(text.words("route", [routes[target] or text.MISSING for target in shown]))
    return [*columns, text.verdicts(np.ravel(targets.reliable)[shown])]


def _left_out(**counts: tuple[int, int]) -> list[str]:
    """A footnote, from how many of each thing are shown and how many there are."""
    parts = [f"{shown} of {total:,} {noun}" for noun, (shown, total) in counts.items() if shown < total]
    return [f"{' and '.join(parts)}; table() has them all"] if parts else []


def _one_target(targets: ResultTree, quantities: list[Quantity]) -> tuple[str, list[Table], list[str]]:
    ess, pareto_k = (targets.diagnostic(name).item() for name in ("ess", "pareto_k"))
    at = f" at {targets.name(0)}" if targets.axes else ""
    verdict = "Reliable" if targets.reliable.all() else "UNRELIABLE"
    tail = "below zero" if pareto_k < 0 else "unknown" if np.isnan(pareto_k) else _k_text(pareto_k)
    heading = f"{verdict}{at}: {text.count(round(ess), 'effective draw')}, Pareto k {tail}."
    few, (level, (low, high)) = shortlist(quantities, MOST_QUANTITIES), targets.interval
    key = f"{low} to {high} is the {level} credible interval; mcse is the Monte Carlo error"
    return heading, [_by_quantity(targets, few)], [*_left_out(quantities=(len(few), len(quantities))), key]


def _widest(targets: ResultTree, choices: Iterable[list[Quantity]], shown: np.ndarray) -> tuple[Table, int]:
    """The table of the first choice that fits the page, or else of the last, and its number of quantities."""
    for chosen in choices:
        table = _by_target(targets, chosen, shown)
        if max(map(len, text.side_by_side(table))) <= text.WIDTH:
            break
    return table, len(chosen)


def _tables(targets: ResultTree, quantities: list[Quantity], shown: np.ndarray) -> list[Table]:
    """As many quantities side by side as fit the page, and the rest in tables below."""
    table, most = _widest(targets, (quantities[:end] for end in range(len(quantities), 0, -1)), shown)
    return [table, *_tables(targets, quantities[most:], shown)] if quantities[most:] else [table]


def _many_targets(
    targets: ResultTree, quantities: list[Quantity], named: bool
) -> tuple[str, list[Table], list[str]]:
    size, failed, shown = targets.reliable.size, int((~targets.reliable).sum()), _shown(targets)
    verdict = f"{failed:,} UNRELIABLE" if failed else "all reliable"
    heading = f"{size:,} targets over {text.listed([axis.name for axis in targets.axes])}, {verdict}."
    if is_event(targets.statistics(quantities)).all():
        heading += " Posterior means:"
    else:
        heading += f" Posterior means and {targets.interval.level} credible intervals:"
    most = min(len(quantities), MOST_SIDE_BY_SIDE)
    # A few quantities that were asked for are all shown. Otherwise one table is enough.
    if named and most == len(quantities):
        tables = _tables(targets, quantities, shown)
    else:
        table, most = _widest(targets, (shortlist(quantities, few) for few in range(most, 0, -1)), shown)
        tables = [table]
    key = "mcse is the Monte Carlo error"
    return heading, tables, [*_left_out(targets=(len(shown), size), quantities=(most, len(quantities))), key]


def page(targets: ResultTree, var_names: Names | None) -> Page:
    """The report. Its remarks and advice cover every target and chosen quantity, shown or not."""
    quantities = targets.sites.pick(var_names)
    if targets.reliable.size == 1:
        heading, tables, footnotes = _one_target(targets, quantities)
    else:
        heading, tables, footnotes = _many_targets(targets, quantities, var_names is not None)
    tails = (targets.statistics(quantities)["heavy_tailed"] == 1).reshape(-1, len(quantities)).any(axis=0)
    heavy = [each.name for each, tail in zip(quantities, tails, strict=True) if tail]
    return Page(heading, tables, advice.remarks(targets, heavy), advice.advice(targets, heavy), footnotes)
