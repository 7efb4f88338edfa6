"""A result of `reweight`, `sweep` or `expect` as a page."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from bise_ppl._report import advice, columns, selection, text
from bise_ppl._report.columns import Column, Table
from bise_ppl._report.page import Page
from bise_ppl._report.tree import ResultTree, Statistics, is_event
from bise_ppl._result.quantities import Quantity, shortlist
from bise_ppl._types import Names

# These limits keep a report within one screen. If a sweep has more than `MOST_TARGETS` targets, about
# `FEW_TARGETS` of them are shown.
MOST_QUANTITIES, MOST_SIDE_BY_SIDE = 20, 6
MOST_TARGETS, FEW_TARGETS = 12, 9


def _k_text(pareto_k: float) -> str:
    """A Pareto k as text. Any negative k is shown as "< 0", since it means that weights are bounded."""
    if np.isnan(pareto_k):
        return text.MISSING
    return "< 0" if pareto_k < 0 else f"{pareto_k:.2f}"


def _starred(quantity: Quantity, heavy_tailed: np.ndarray) -> str:
    return f"{quantity.name}*" if np.any(heavy_tailed == 1) else quantity.name


def _rounded(heading: str, statistics: Statistics, name: str) -> Column:
    """A column of one statistic, rounded by its error. An error is rounded by its own size."""
    return columns.rounded(heading, statistics[name], statistics[f"mcse_{name.removeprefix('mcse_')}"])


def _flat(statistics: Statistics, rows: np.ndarray | slice = slice(None)) -> Statistics:
    return {name: values.ravel()[rows] for name, values in statistics.items()}


def by_quantity(targets: ResultTree, quantities: list[Quantity]) -> Table:
    """The columns for one target: a row for each quantity."""
    statistics = _flat(targets.statistics(quantities))
    low, high = targets.interval.ends
    table = [
        columns.words("", map(_starred, quantities, statistics["heavy_tailed"])),
        columns.estimates("mean ± mcse", statistics["mean"], statistics["mcse_mean"]),
        *(_rounded(name, statistics, name) for name in ("sd", low, "q50", high)),
    ]
    if targets.has_base:
        shifts = _flat(targets.shifts(quantities))
        table.append(columns.estimates("shift ± mcse", shifts["shift"], shifts["mcse_shift"]))
        table.append(_rounded("shift/sd", shifts, "standardized_shift"))
    return table


def _estimates(targets: ResultTree, quantity: Quantity, statistics: Statistics) -> list[Column]:
    """Columns for a quantity's mean, its credible interval unless it is 0 or 1, and the mean's MCSE."""
    every = targets.statistics([quantity])
    table = [_rounded(_starred(quantity, every["heavy_tailed"]), statistics, "mean")]
    if not is_event(every).all():
        level, ends = targets.interval
        table.append(Column(f"{level} interval", text.intervals(statistics, ends), "intervals"))
    return [*table, _rounded("mcse", statistics, "mcse_mean")]


def _under(first: str, column: Column) -> Column:
    return replace(column, cells=[first, *column.cells])


def _by_target(targets: ResultTree, quantities: list[Quantity], shown: np.ndarray) -> Table:
    """The columns for a grid, with a row for each target that is `shown`.

    A base that is not on the grid gets a row of its own at the top.
    """
    table: list[Column] = []
    for axis, places in zip(targets.axes, np.unravel_index(shown, targets.shape), strict=True):
        column = columns.numbers if axis.numeric else columns.words
        table.append(column(axis.name, [axis.labels[at] for at in places]))
    base_row = ["base", *[""] * (len(table) - 1)]
    for quantity in quantities:
        table += _estimates(targets, quantity, _flat(targets.statistics([quantity]), shown))
        if targets.has_base:
            shifts = _flat(targets.shifts([quantity]), shown)
            table.append(columns.estimates("shift ± mcse", shifts["shift"], shifts["mcse_shift"]))
            of_base = _estimates(targets, quantity, _flat(targets.base([quantity])))
            base_row += [*(column.cells[0] for column in of_base), ""]
    ess, pareto_k = (targets.diagnostic(name).ravel()[shown] for name in ("ess", "pareto_k"))
    table.append(columns.numbers("ess", [f"{each:,.0f}" for each in ess]))
    table.append(columns.words("k", map(_k_text, pareto_k)))
    routes = targets.texts("route")
    if len(set(routes) - {""}) > 1:
        table.append(columns.words("route", [routes[target] or text.MISSING for target in shown]))
    table.append(columns.verdicts(targets.verdicts.ravel()[shown]))
    if not targets.has_base or len(targets.at_base(quantities)):
        return table
    base_row += [""] * (len(table) - len(base_row) - 1)
    base_row.append("" if targets.base_reliable else text.UNRELIABLE.upper())
    return list(map(_under, base_row, table))


def _one_target(targets: ResultTree, quantities: list[Quantity]) -> Page:
    ess, pareto_k = (targets.diagnostic(name).item() for name in ("ess", "pareto_k"))
    at = f" at {targets.name(0)}" if targets.axes else ""
    tail = "unknown" if np.isnan(pareto_k) else "below zero" if pareto_k < 0 else _k_text(pareto_k)
    verdict = text.as_heading(targets.verdicts.item())
    heading = f"{verdict}{at}: {text.count(round(ess), 'effective draw')}, Pareto k {tail}."
    few = shortlist(quantities, MOST_QUANTITIES)
    level, (low, high) = targets.interval
    key = f"{low} to {high} is the {level} credible interval; mcse is the Monte Carlo error"
    footnotes = [*text.left_out(quantities=(len(few), len(quantities))), key]
    return Page(heading, [by_quantity(targets, few)], footnotes=footnotes)


def _widest(targets: ResultTree, choices: Iterable[list[Quantity]], shown: np.ndarray) -> tuple[Table, int]:
    """The table for the first list of quantities in `choices` that fits the page, and that list's length.

    If none fits, the last list is used.
    """
    for chosen in choices:
        table = _by_target(targets, chosen, shown)
        if max(map(len, columns.lines(table))) <= text.WIDTH:
            break
    return table, len(chosen)


def _tables(targets: ResultTree, quantities: list[Quantity], shown: np.ndarray) -> list[Table]:
    """As many quantities side by side as fit the page, and the rest in tables below."""
    tables = []
    while quantities:
        table, fitted = _widest(targets, [quantities[:end] for end in range(len(quantities), 0, -1)], shown)
        tables.append(table)
        quantities = quantities[fitted:]
    return tables


def _many_targets(targets: ResultTree, quantities: list[Quantity], named: bool) -> Page:
    dims = text.listed([axis.name for axis in targets.axes])
    heading = f"{targets.size:,} targets over {dims}, {text.tally(targets.verdicts)}."
    if is_event(targets.statistics(quantities)).all():
        heading += " Posterior means:"
    else:
        heading += f" Posterior means and {targets.interval.level} credible intervals:"
    most = min(len(quantities), MOST_SIDE_BY_SIDE)
    rows = MOST_TARGETS if targets.size <= MOST_TARGETS else FEW_TARGETS
    shown = selection.that_matter(targets, shortlist(quantities, most), rows)
    # If the user named only a few quantities, all are shown, in several tables if need be. Otherwise the
    # report shows as many as fit in one table.
    if named and most == len(quantities):
        tables = _tables(targets, quantities, shown)
    else:
        table, most = _widest(targets, (shortlist(quantities, few) for few in range(most, 0, -1)), shown)
        tables = [table]
    footnotes = text.left_out(targets=(len(shown), targets.size), quantities=(most, len(quantities)))
    return Page(heading, tables, footnotes=[*footnotes, "mcse is the Monte Carlo error"])


def page(targets: ResultTree, var_names: Names | None) -> Page:
    """The report. Its remarks and advice cover every target and chosen quantity, shown or not."""
    quantities = targets.sites.pick(var_names)
    if targets.size == 1:
        numbers = _one_target(targets, quantities)
    else:
        numbers = _many_targets(targets, quantities, named=var_names is not None)
    heavy = targets.heavy_tailed(quantities)
    return replace(
        numbers,
        footnotes=[*numbers.footnotes, *text.parts_in_brief(targets.tree.attrs)],
        remarks=advice.remarks(targets, heavy),
        advice=advice.advice(targets, heavy),
    )
