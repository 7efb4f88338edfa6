"""Turns findings into the labelled `DataTree` that users get."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import xarray as xr

from bise_ppl._engine import shared_draws
from bise_ppl._engine.base import SHIFTS, Base
from bise_ppl._engine.findings import Findings
from bise_ppl._engine.groups import resample_shape
from bise_ppl._engine.options import Options
from bise_ppl._engine.reader import R
from bise_ppl._engine.summarizer import Summaries
from bise_ppl._faults import to_codes
from bise_ppl._result.labels import Labels, legal
from bise_ppl._result.resample import guarded
from bise_ppl._routes.moment_match import MomentMatching
from bise_ppl._runs.pooled import PooledDraws
from bise_ppl._targets import comparable
from bise_ppl._targets.grid import Grid
from bise_ppl._targets.problem import Problem
from bise_ppl._types import Shape
from bise_ppl._verdict import wording
from bise_ppl.core.summaries import statistic_names


def verdicts(findings: Findings[R]) -> dict[str, np.ndarray]:
    """Each target's verdict as arrays by name: text for people to read, and codes for scripts to test."""
    names = ("reason", "note", "note_codes", "faults", "remedy")
    text = {name: np.full(len(findings.index), "", object) for name in names}
    noted = findings.rows(np.fromiter(findings.notes, int))
    text["note"][noted] = ["; ".join(notes) for notes in findings.notes.values()]
    codes = (map(findings.note_codes.__getitem__, notes) for notes in findings.notes.values())
    text["note_codes"][noted] = ["; ".join(each) for each in codes]
    failed = findings.rows(np.fromiter(findings.faults, int))
    for row, (target, faults) in zip(failed, findings.faults.items(), strict=True):
        remedy = findings.remedy(target)
        text["faults"][row] = to_codes(wording.root_causes(faults))
        text["remedy"][row] = remedy
        text["reason"][row] = wording.reason(faults, remedy)
    return {"reliable": findings.reliable, **text, "route": findings.diagnostics.route}


def _diagnostics(
    pooled: PooledDraws,
    grid: Grid,
    options: Options,
    findings: Findings[Summaries],
    base: Base | None,
    labels: Labels,
) -> xr.Dataset:
    numbers, count = findings.diagnostics, len(findings.index)
    evidence = findings.results.evidence
    arrays = verdicts(findings) | {
        "probed": numbers.probed,
        "moment_matched": numbers.route == MomentMatching.name,
        "ess": np.nan_to_num(numbers.ess),
        "pareto_k": numbers.pareto_k,
        "log_evidence_ratio": np.where(evidence.has_ratio, evidence.log_ratio, numbers.log_evidence_ratio),
        "mcse_log_evidence_ratio": np.where(
            evidence.has_ratio, evidence.mcse_log_ratio, numbers.mcse_log_evidence_ratio
        ),
    }
    if grid.axes:
        arrays[comparable.FIELD] = evidence.key
    if base is not None and options.evidence:
        arrays["log_bayes_factor"] = evidence.log_bayes_factor
        arrays["mcse_log_bayes_factor"] = evidence.mcse_log_bayes_factor
    if base is not None:
        arrays["base_reliable"] = np.full(count, not base.faults)
    arrays |= {"log_kappa": numbers.log_kappa, "share": numbers.share}
    dataset = Labels(labels.grid, {"log_kappa": ("run",), "share": ("run",)}).dataset(arrays)
    # Record where each run lies on each numeric axis of the grid, so that figures can mark the runs.
    places = {
        f"run_{legal(axis.dim)}": (
            dataset["share"].dims[-1],
            [axis.place_of(run.program) for run in pooled.runs],
        )
        for axis in grid.axes
        if axis.numeric
    }
    return dataset.assign_coords(places)


def _weights(pooled: PooledDraws, findings: Findings[Summaries], labels: Labels) -> xr.Dataset:
    log_weight = findings.results.groups["weights"].padded()["log_weight"][:, : pooled.num_draws]
    if missing := pooled.num_draws - log_weight.shape[1]:
        log_weight = np.pad(log_weight, [(0, 0), (0, missing)], constant_values=-np.inf)
    dataset = Labels(labels.grid, {"log_weight": ("sample",)}).dataset({"log_weight": log_weight})
    chain, draw = np.concatenate([np.indices(run.shape).reshape(2, -1) for run in pooled.runs], axis=1)
    origin, dim = {"run": pooled.owner, "chain": chain, "draw": draw}, dataset["log_weight"].dims[-1]
    return dataset.assign_coords(
        {f"{name}_" if name in dataset.dims else name: (dim, values) for name, values in origin.items()}
    )


def tree(
    problem: Problem,
    grid: Grid,
    options: Options,
    findings: Findings[Summaries],
    base: Base | None,
    labels: Labels,
    shapes: Mapping[str, Shape],
) -> xr.DataTree:
    """The result. Its quantities come in the order of `shapes`, and are NaN if no target has an answer."""

    def ordered(arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        return {**{name: arrays[name] for name in shapes if name in arrays}, **arrays}

    pooled, results = problem.pooled, findings.results
    statistics = {"statistic": statistic_names(options.ci_prob)}
    summary = results.statistics.padded() or {
        name: np.full((grid.size, len(statistics["statistic"]), *shape), np.nan)
        for name, shape in shapes.items()
    }
    groups = {
        "summary": labels.dataset(ordered(summary), statistics),
        "diagnostics": _diagnostics(pooled, grid, options, findings, base, labels),
    }
    shifts = results.shifts.padded()
    if shifts:
        groups["shift"] = labels.dataset(ordered(shifts), {"statistic": SHIFTS})
    if base is not None and base.statistics:
        groups["base"] = replace(labels, grid={}).dataset(ordered(base.statistics), statistics)

    chains, draws = resample_shape(problem.origin)
    resample = {"chain": np.arange(chains), "draw": np.arange(draws)}
    for name in options.groups:
        if name not in results.groups:
            continue
        if name == "weights":
            groups[name] = _weights(pooled, findings, labels)
        else:
            leading = {} if name == "observed_data" else resample
            groups[name] = labels.dataset(results.groups[name].padded(), leading)
    if grid.axes and shared_draws.GROUP in results.groups:
        batches = results.groups[shared_draws.GROUP].padded(are_codes=True)
        groups[shared_draws.GROUP] = shared_draws.dataset(batches, labels.grid)
    attrs: dict[str, str | float] = {"method": options.method}
    if options.ci_prob is not None:
        attrs["ci_prob"] = options.ci_prob
    if options.predict:
        attrs["predict"] = ", ".join(options.predict)
    return guarded(xr.DataTree.from_dict({"/": xr.Dataset(attrs=attrs), **groups}))
