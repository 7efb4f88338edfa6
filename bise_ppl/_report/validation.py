"""Cross-validation, or a model's evidence, as a page of text or a table."""

import numpy as np
import pandas as pd
import xarray as xr

from bise_ppl._report import columns, frames, text
from bise_ppl._report.columns import Table
from bise_ppl._report.page import Page
from bise_ppl._report.tree import names

MOST_ROWS = 5
_OF_FOLD = ("reliable", "route", "pareto_k", "ess", "reason", "probed")


def fold_places(result: xr.Dataset) -> np.ndarray:
    """The position of each observation's fold.

    Positions are used because selection by label would mistake boolean labels for a mask.
    """
    return pd.Index(result["fold"].values, dtype=object).get_indexer(
        pd.Index(result["fold_of"].values, dtype=object)
    )


def frame(result: xr.Dataset) -> pd.DataFrame:
    """A row for each observation, with its fold's diagnostics. Evidence has one row."""
    if "elpd_i" not in result:
        return pd.DataFrame([{name: value.item() for name, value in result.items()}])
    places = fold_places(result)
    cells = {"observation": result["observation"].values, "fold": result["fold_of"].values}
    cells |= {name: result[name].values for name in ("elpd_i", "mcse_elpd_i")}
    return pd.DataFrame(cells | {name: result[name].values[places] for name in _OF_FOLD if name in result})


def for_print(result: xr.Dataset) -> pd.DataFrame:
    """The table that `frame` gives, as text, with each number rounded by its error."""
    rows = frame(result)
    labels = {name: names(rows[name].to_numpy()) for name in ("observation", "fold") if name in rows}
    return frames.one_estimate(labels, rows, "elpd_i" if "elpd_i" in rows else "log_evidence")


def heading(result: xr.Dataset) -> str:
    """A heading that says how the cross-validation left out the rows."""
    folds, rows = result.sizes["fold"], text.count(result.sizes["observation"], "row")
    if result.attrs["kind"] == "future":
        ahead = text.count(result.attrs["horizon"], "step")
        return f"Leave-future-out, {ahead} ahead, from {text.count(folds, 'origin')}"
    return f"Leave-one-out on {rows}" if result.attrs["kind"] == "loo" else f"{rows} in {folds:,} folds"


def _routes(result: xr.Dataset) -> Table:
    folds = pd.DataFrame({name: result[name].values for name in ("route", "ess")})
    by_route = folds.assign(failed=~result["reliable"].values).groupby("route", sort=False)
    counts = by_route.agg({"route": "size", "failed": "sum", "ess": "min"})
    counts = counts.set_axis(["folds", "unreliable", "least ess"], axis=1).sort_values(
        "folds", ascending=False
    )
    numbers = [columns.numbers(name, [f"{each:,.0f}" for each in counts[name]]) for name in counts]
    return [columns.words("route", counts.index), *numbers]


def _worst(rows: pd.DataFrame, with_folds: bool) -> Table:
    rows = rows.sort_values("elpd_i", na_position="first").head(MOST_ROWS)
    return [
        columns.words("worst predicted", rows["observation"]),
        *([columns.words("fold", names(rows["fold"].to_numpy()))] if with_folds else []),
        columns.estimates("elpd_i", rows["elpd_i"], rows["mcse_elpd_i"]),
        columns.words("route", rows["route"]),
        columns.verdicts(text.verdicts_of(rows)),
    ]


def _notes(result: xr.Dataset) -> list[str]:
    return [*text.parts(result.attrs), *text.notes({"note": result["note"].item()})]


def _evidence(result: xr.Dataset) -> Page:
    value = text.with_error(result["log_evidence"].item(), result["mcse_log_evidence"].item())
    verdict = text.as_heading(text.verdicts_of(result).item())
    if not result["reliable"]:
        return Page(f"{verdict}: log evidence {value}", [], [result["reason"].item()], text.MEND_FIRST)
    advice = "Subtract another model's, for the same data, to get a log Bayes factor."
    return Page(f"{verdict}: log evidence {value} (Monte Carlo error).", [], _notes(result), advice)


def _advice(result: xr.Dataset) -> str:
    verdicts = text.verdicts_of(result)
    failed, unprobed = (np.sum(verdicts == word) for word in (text.UNRELIABLE, text.NOT_PROBED))
    if failed:
        return f"Do not use the score: it rests on {text.count(failed, 'unreliable fold')}."
    if unprobed:
        return f"Not probed in {text.count(unprobed, 'fold')}: {text.UNPROBED}."
    return "Every fold passed. To compare models, give to_arviz() of each result to arviz.compare."


def page(result: xr.Dataset) -> Page:
    """The score, the folds by route, and the rows that are predicted worst."""
    if "elpd_i" not in result:
        return _evidence(result)
    elpd, se, mcse, p = (result[name].item() for name in ("elpd", "se", "mcse_elpd", "p"))
    # The se and p are themselves rough estimates, so se is shown to about two digits and p to one decimal.
    score = f"elpd {text.with_error(elpd, mcse)}, se {text.rounded(se, se / 10)}"
    score += f", p {text.rounded(p, max(mcse, 0.2))}"
    footnote = "± is the Monte Carlo error; se is the sampling error; p is the effective number of parameters"
    folds = np.array(names(result["fold"].values))
    remarks = [*text.reasons(folds, result["faults"].values, result["reason"].values), *_notes(result)]
    tables = [_routes(result), _worst(frame(result), result.attrs["kind"] == "folds")]
    return Page(f"{heading(result)}: {score}.", tables, remarks, _advice(result), [footnote])
