"""A result tree as a page of text."""

from collections.abc import Iterable

import numpy as np

from bise_ppl._report import advice, text
from bise_ppl._report.tree import ResultTree
from bise_ppl._result.quantities import Names, Quantity, shortlist

MOST_QUANTITIES, MOST_TARGETS = 20, 9


def _ess_text(ess: float) -> str:
    return f"{ess:,.0f}"


def _k_text(pareto_k: float) -> str:
    """Any k under zero says the same thing: the weights are bounded."""
    if np.isnan(pareto_k):
        return text.MISSING
    return "< 0" if pareto_k < 0 else f"{pareto_k:.2f}"


def _starred(quantity: Quantity, heavy_tailed: np.ndarray) -> str:
    return f"{quantity.name}*" if np.any(heavy_tailed == 1) else quantity.name


def _shifts(targets: ResultTree, quantities: list[Quantity]) -> dict[str, np.ndarray]:
    """The shifts. At a target that is the base they are zero, whatever rounding has left of them."""
    statistics = targets.statistics(quantities, "shift")
    same = np.hypot(statistics["standardized_shift"], statistics["mcse_standardized_shift"]) < 1e-12
    return {name: np.where(same, 0.0, values).ravel() for name, values in statistics.items()}


def _by_quantity(targets: ResultTree, quantities: list[Quantity]) -> list[list[str]]:
    """The columns for one target: a row for each quantity."""
    statistics = {name: np.ravel(values) for name, values in targets.statistics(quantities).items()}
    names = list(map(_starred, quantities, statistics["heavy_tailed"]))
    columns = [
        text.words("", names),
        text.estimates("mean ± mcse", statistics["mean"], statistics["mcse_mean"]),
    ]
    for name in ("sd", "q5", "q50", "q95"):
        columns.append(
            text.numbers(name, list(map(text.rounded, statistics[name], statistics[f"mcse_{name}"])))
        )
    if targets.has_base:
        statistics = _shifts(targets, quantities)
        in_sds = map(text.rounded, statistics["standardized_shift"], statistics["mcse_standardized_shift"])
        columns.append(text.estimates("shift ± mcse", statistics["shift"], statistics["mcse_shift"]))
        columns.append(text.numbers("shift/sd", list(in_sds)))
    return columns


def _shown(targets: ResultTree) -> np.ndarray:
    """A few targets spread over the grid, with both verdicts among them if both occur."""
    verdicts = np.ravel(targets.reliable)[targets.order]
    places = np.unique(np.linspace(0, len(verdicts) - 1, MOST_TARGETS).round().astype(int))
    if len(verdicts) <= MOST_TARGETS + 3:
        places = np.arange(len(verdicts))
    return targets.order[np.union1d(places, np.unique(verdicts, return_index=True)[1])]


def _of_quantity(targets: ResultTree, quantity: Quantity, shown: np.ndarray) -> list[list[str]]:
    statistics = {name: np.ravel(values) for name, values in targets.statistics([quantity]).items()}
    heading = _starred(quantity, statistics["heavy_tailed"])
    columns = [text.estimates(heading, statistics["mean"][shown], statistics["mcse_mean"][shown])]
    if targets.has_base:
        statistics = _shifts(targets, [quantity])
        columns.append(
            text.estimates("its shift", statistics["shift"][shown], statistics["mcse_shift"][shown])
        )
    return columns


def _by_target(targets: ResultTree, quantities: list[Quantity], shown: np.ndarray) -> list[list[str]]:
    """The columns for a grid: a row for each target that is `shown`."""
    columns = []
    for axis, places in zip(targets.axes, np.unravel_index(shown, targets.shape), strict=True):
        column = text.numbers if axis.numeric else text.words
        columns.append(column(axis.name, [axis.labels[at] for at in places]))
    for quantity in quantities:
        columns += _of_quantity(targets, quantity, shown)
    ess, pareto_k = (np.ravel(targets.diagnostic(name))[shown] for name in ("ess", "pareto_k"))
    return [
        *columns,
        text.numbers("ess", list(map(_ess_text, ess))),
        text.words("k", list(map(_k_text, pareto_k))),
        text.verdicts(np.ravel(targets.reliable)[shown]),
    ]


def _part(shown: int, total: int, noun: str) -> list[str]:
    return [f"{shown} of {total:,} {noun}"] if shown < total else []


def _one_target(targets: ResultTree, quantities: list[Quantity]) -> tuple[str, list[str], list[str]]:
    ess, pareto_k = (targets.diagnostic(name).item() for name in ("ess", "pareto_k"))
    at = f" at {targets.name(0)}" if targets.axes else ""
    verdict = "Reliable" if targets.reliable.all() else "UNRELIABLE"
    tail = "below zero" if pareto_k < 0 else "unknown" if np.isnan(pareto_k) else _k_text(pareto_k)
    heading = f"{verdict}{at}: {text.count(round(ess), 'effective draw')}, Pareto k {tail}."
    few = shortlist(quantities, MOST_QUANTITIES)
    omitted = _part(len(few), len(quantities), "quantities")
    return heading, text.side_by_side(_by_quantity(targets, few)), omitted


def _widest(
    targets: ResultTree, choices: Iterable[list[Quantity]], shown: np.ndarray
) -> tuple[list[str], int]:
    """The table of the first choice that fits the page, or else of the last, and its number of quantities."""
    for chosen in choices:
        lines = text.side_by_side(_by_target(targets, chosen, shown))
        if max(map(len, lines)) <= text.WIDTH:
            break
    return lines, len(chosen)


def _tables(targets: ResultTree, quantities: list[Quantity], shown: np.ndarray) -> list[str]:
    """As many quantities side by side as fit the page, and the rest in tables below."""
    lines, most = _widest(targets, (quantities[:end] for end in range(len(quantities), 0, -1)), shown)
    return [*lines, "", *_tables(targets, quantities[most:], shown)] if quantities[most:] else lines


def _many_targets(
    targets: ResultTree, quantities: list[Quantity], named: bool
) -> tuple[str, list[str], list[str]]:
    size, failed, shown = targets.reliable.size, int((~targets.reliable).sum()), _shown(targets)
    verdict = f"{failed:,} UNRELIABLE" if failed else "all reliable"
    over = text.listed([axis.name for axis in targets.axes])
    heading = f"{size:,} targets over {over}, {verdict}. Posterior means ± Monte Carlo errors:"
    most = min(len(quantities), 6)
    # A few quantities that were asked for are all shown. Otherwise one table is enough.
    if named and most == len(quantities):
        lines = _tables(targets, quantities, shown)
    else:
        lines, most = _widest(targets, (shortlist(quantities, few) for few in range(most, 0, -1)), shown)
    return heading, lines, _part(len(shown), size, "targets") + _part(most, len(quantities), "quantities")


def page(targets: ResultTree, var_names: Names | None) -> str:
    """The report. Its remarks and advice cover every target and chosen quantity, shown or not."""
    quantities = targets.sites.pick(var_names)
    if targets.reliable.size == 1:
        heading, lines, omitted = _one_target(targets, quantities)
    else:
        heading, lines, omitted = _many_targets(targets, quantities, var_names is not None)
    if omitted:
        lines.append(f"({' and '.join(omitted)}; table() has them all)")
    tails = (targets.statistics(quantities)["heavy_tailed"] == 1).reshape(-1, len(quantities)).any(axis=0)
    heavy = [each.name for each, tail in zip(quantities, tails, strict=True) if tail]
    return text.page(heading, lines, advice.remarks(targets, heavy), advice.advice(targets, heavy))
