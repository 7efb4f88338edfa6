"""Findings as the tree that users get."""

from collections.abc import Mapping

import numpy as np
import xarray as xr

from bise_ppl._engine import shared_draws
from bise_ppl._engine.base import SHIFTS, Base
from bise_ppl._engine.findings import Findings
from bise_ppl._engine.groups import resample_shape
from bise_ppl._engine.options import Options
from bise_ppl._faults import to_codes
from bise_ppl._result.labels import Labels, legal
from bise_ppl._routes.moment_match import MomentMatching
from bise_ppl._runs.pooled import PooledDraws
from bise_ppl._targets.grid import Grid
from bise_ppl._targets.problem import Problem
from bise_ppl._verdict import wording
from bise_ppl.core.summaries import statistic_names


def verdicts(findings: Findings) -> dict[str, np.ndarray]:
    """Each target's verdict, for people and for programs."""
    text = {name: np.full(len(findings.index), "", object) for name in ("reason", "note", "faults", "remedy")}
    for row, target in enumerate(findings.index.tolist()):
        text["note"][row] = "; ".join(findings.notes.get(target, ()))
        if faults := findings.faults.get(target):
            text["faults"][row], text["remedy"][row] = (
                to_codes(wording.root_causes(faults)),
                findings.remedy(target),
            )
            text["reason"][row] = wording.reason(faults, text["remedy"][row])
    return {"reliable": findings.reliable, **text, "route": findings.diagnostics.route}


def _diagnostics(
    pooled: PooledDraws, grid: Grid, findings: Findings, base: Base | None, labels: Labels
) -> xr.Dataset:
    numbers, count = findings.diagnostics, len(findings.index)
    arrays = verdicts(findings) | {
        "probed": numbers.probed,
        "moment_matched": numbers.route == MomentMatching.name,
        "ess": np.nan_to_num(numbers.ess),
        "pareto_k": numbers.pareto_k,
        "log_evidence_ratio": numbers.log_evidence_ratio,
        "mcse_log_evidence_ratio": numbers.mcse_log_evidence_ratio,
    }
    if base is not None:
        arrays["log_bayes_factor"] = numbers.log_bayes_factor
        arrays["mcse_log_bayes_factor"] = numbers.mcse_log_bayes_factor
        arrays["base_reliable"] = np.full(count, not base.faults)
    for name, idle in (("log_kappa", np.inf), ("share", 0.0)):
        known = findings.by_run.get(name, np.zeros((count, 0)))[:, : len(pooled.runs)]
        arrays[name] = np.full((count, len(pooled.runs)), idle)
        np.copyto(arrays[name][:, : known.shape[1]], known, where=~np.isnan(known))
    dataset = Labels(labels.grid, {"log_kappa": ("run",), "share": ("run",)}).dataset(arrays)
    # Where the runs lie on each numeric axis, for figures.
    places = {
        f"run_{legal(axis.dim)}": (
            dataset["share"].dims[-1],
            [axis.place_of(run.program.spec) for run in pooled.runs],
        )
        for axis in grid.axes
        if axis.numeric
    }
    return dataset.assign_coords(places)


def _weights(pooled: PooledDraws, findings: Findings, labels: Labels) -> xr.Dataset:
    log_weight = findings.groups["weights"]["log_weight"][:, : pooled.num_draws]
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
    findings: Findings,
    base: Base | None,
    labels: Labels,
    shapes: Mapping[str, tuple[int, ...]],
) -> xr.DataTree:
    """The result. Its quantities come in the order of `shapes`, and are NaN if no target has an answer."""

    def ordered(arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        return {**{name: arrays[name] for name in shapes if name in arrays}, **arrays}

    pooled, statistics = problem.pooled, statistic_names(options.ci_prob)
    summary = findings.groups.get("summary") or {
        name: np.full((grid.size, len(statistics), *shape), np.nan) for name, shape in shapes.items()
    }
    groups = {
        "summary": labels.dataset(ordered(summary), {"statistic": statistics}),
        "diagnostics": _diagnostics(pooled, grid, findings, base, labels),
    }
    if "shift" in findings.groups:
        groups["shift"] = labels.dataset(ordered(findings.groups["shift"]), {"statistic": SHIFTS})
    resample = dict(zip(("chain", "draw"), map(np.arange, resample_shape(problem.origin)), strict=True))
    for name in (name for name in options.groups if name in findings.groups):
        if name == "weights":
            groups[name] = _weights(pooled, findings, labels)
        else:
            groups[name] = labels.dataset(findings.groups[name], {} if name == "observed_data" else resample)
    if grid.axes and shared_draws.GROUP in findings.groups:
        groups[shared_draws.GROUP] = shared_draws.dataset(findings.groups[shared_draws.GROUP], labels.grid)
    attrs = {"method": options.method} | ({"ci_prob": float(options.ci_prob)} if options.ci_prob else {})
    return xr.DataTree.from_dict({"/": xr.Dataset(attrs=attrs), **groups})
