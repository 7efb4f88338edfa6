"""Cross-validation, or a model's evidence, as a page of text or a table."""

from collections import Counter

import numpy as np
import pandas as pd
import xarray as xr

from bise_ppl._errors import BiseError
from bise_ppl._report import text
from bise_ppl._report.formatted import TextFrame
from bise_ppl._report.page import Page
from bise_ppl._report.text import Column
from bise_ppl._result.quantities import Names

MOST_ROWS, MOST_REASONS = 5, 3


def is_validation(result: xr.Dataset) -> bool:
    """Whether a result is of `cross_validate` or of `evidence`. A site may have one of their names."""
    return "faults" in result and ("mcse_elpd_i" in result or "mcse_log_evidence" in result)


def frame(result: xr.Dataset, var_names: Names | None = None) -> pd.DataFrame:
    """A row for each observation, with its fold's diagnostics. Evidence has one row."""
    if var_names is not None:
        raise BiseError("This result has no quantities to choose from. Leave out var_names.")
    if "elpd_i" not in result:
        return pd.DataFrame([{name: value.item() for name, value in result.items()}])
    by_fold = result[["reliable", "route", "pareto_k", "ess", "reason"]].sel(fold=result["fold_of"].values)
    columns = {"observation": result["observation"].values, "fold": result["fold_of"].values}
    columns |= {name: result[name].values for name in ("elpd_i", "mcse_elpd_i")}
    return pd.DataFrame(columns | {str(name): values.values for name, values in by_fold.items()})


def for_print(rows: pd.DataFrame) -> TextFrame:
    """Such a frame as text, rounded by its errors."""
    name = "elpd_i" if "elpd_i" in rows else "log_evidence"
    errors = rows[f"mcse_{name}"]
    columns = {label: rows[label].astype(str) for label in ("observation", "fold") if label in rows}
    columns[name] = list(map(text.rounded, rows[name], errors))
    columns["MCSE"] = list(map(text.rounded, errors, errors))
    return TextFrame(columns | {"verdict": np.where(rows["reliable"], "reliable", "unreliable")})


def heading(result: xr.Dataset) -> str:
    """What was left out."""
    folds, rows = result.sizes["fold"], text.count(result.sizes["observation"], "row")
    if result.attrs["kind"] == "future":
        ahead = text.count(result.attrs["horizon"], "step")
        return f"Leave-future-out, {ahead} ahead, from {text.count(folds, 'origin')}"
    return f"Leave-one-out on {rows}" if result.attrs["kind"] == "loo" else f"{rows} in {folds:,} folds"


def _routes(result: xr.Dataset) -> list[Column]:
    folds = result[["route", "reliable", "ess"]].to_dataframe().groupby("route", sort=False)
    counts = folds["reliable"].agg(["size", "sum"]).assign(ess=folds["ess"].min()).sort_values("size")[::-1]
    return [
        text.words("route", list(counts.index)),
        text.numbers("folds", [f"{each:,}" for each in counts["size"]]),
        text.numbers("unreliable", [f"{each:,}" for each in counts["size"] - counts["sum"]]),
        text.numbers("least ess", [f"{each:,.0f}" for each in counts["ess"]]),
    ]


def _worst(rows: pd.DataFrame, with_folds: bool) -> list[Column]:
    rows = rows.sort_values("elpd_i", na_position="first").head(MOST_ROWS)
    return [
        text.words("worst predicted", rows["observation"].tolist()),
        *([text.words("fold", list(map(str, rows["fold"])))] if with_folds else []),
        text.estimates("elpd_i", rows["elpd_i"], rows["mcse_elpd_i"]),
        text.words("route", rows["route"].tolist()),
        text.verdicts(rows["reliable"]),
    ]


def _reasons(result: xr.Dataset) -> list[str]:
    faults, lines = result["faults"].values.astype(str), []
    for codes, _ in Counter(faults[faults != ""]).most_common(MOST_REASONS):
        folds = result.isel(fold=np.flatnonzero(faults == codes))
        names = text.listed([str(label) for label in folds["fold"].values])
        lines.append(f"Unreliable for {names}. {folds['reason'].values[0]}")
    return lines


def _notes(result: xr.Dataset) -> list[str]:
    return [f"Note: {note}." for note in [result["note"].item()] if note]


def _evidence(result: xr.Dataset) -> Page:
    value = text.with_error(result["log_evidence"].item(), result["mcse_log_evidence"].item())
    if not result["reliable"]:
        return Page(f"UNRELIABLE: log evidence {value}", [], [result["reason"].item()], text.MEND_FIRST)
    advice = "Subtract another model's, for the same data, to get a log Bayes factor."
    return Page(f"Reliable: log evidence {value} (Monte Carlo error).", [], _notes(result), advice)


def page(result: xr.Dataset, var_names: Names | None) -> Page:
    """The score, the folds by route, and the rows that are predicted worst."""
    rows = frame(result, var_names)
    if "elpd_i" not in result:
        return _evidence(result)
    elpd, se, mcse, p = (result[name].item() for name in ("elpd", "se", "mcse_elpd", "p"))
    score = f"elpd {text.with_error(elpd, mcse)}, se {text.rounded(se, se / 10)}"
    score += f", p {text.rounded(p, max(mcse, 0.2))}"
    advice = "Every fold passed. To compare models, give to_arviz() of each result to arviz.compare."
    if failed := int((~result["reliable"]).sum()):
        advice = f"Do not use the score: it rests on {text.count(failed, 'unreliable fold')}."
    footnote = "± is the Monte Carlo error; se is the sampling error; p is the effective number of parameters"
    remarks = [*_reasons(result), *_notes(result)]
    tables = [_routes(result), _worst(rows, result.attrs["kind"] == "folds")]
    return Page(f"{heading(result)}: {score}.", tables, remarks, advice, [footnote])
