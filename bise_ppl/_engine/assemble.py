"""Findings as the tree that users get."""

import numpy as np
import xarray as xr

from bise_ppl._engine.analysis import Analysis
from bise_ppl._engine.findings import Findings
from bise_ppl._result.labels import Labels, legal
from bise_ppl._verdict import rules
from bise_ppl.core import summaries


def _run_values(analysis: Analysis) -> dict[str, list[float]]:
    """Where the runs lie on each numeric axis, for figures."""
    return {
        f"run_{legal(axis.dim)}": [axis.place_of(run.settings) for run in analysis.pooled.runs]
        for axis in analysis.design.axes
        if axis.numeric
    }


def _diagnostics(analysis: Analysis, findings: Findings, labels: Labels) -> xr.Dataset:
    targets, base, runs = findings.index.tolist(), analysis.options.base, len(analysis.pooled.runs)
    arrays = {
        "reliable": findings.reliable,
        "reason": np.array([rules.reason(findings.faults.get(target, {})) for target in targets], object),
        "note": np.array(["; ".join(findings.notes.get(target, ())) for target in targets], object),
        "probed": findings.get("probed") == 1,
        "moment_matched": findings.get("moment_matched") == 1,
        "ess": np.nan_to_num(findings.get("ess")),
        "pareto_k": np.fmax(findings.get("pareto_k"), findings.get("own_k")),
        "log_evidence_ratio": findings.get("log_evidence_ratio"),
        "mcse_log_evidence_ratio": findings.get("mcse_log_evidence_ratio"),
    }
    if base is not None:
        arrays |= {name: findings.get(name) for name in ("log_bayes_factor", "mcse_log_bayes_factor")}
        arrays["base_reliable"] = np.repeat(base.reliable, len(targets))
    by_run = {}
    for name, unused in (("log_kappa", np.inf), ("share", 0.0)):
        values = findings.get(name).reshape(len(targets), -1) * np.ones(runs)
        by_run[name] = np.where(np.isnan(values), unused, values)
    found = Labels(labels.grid, dict.fromkeys(by_run, ("run",))).dataset(arrays | by_run)
    return found.assign_coords(
        {name: (found["share"].dims[-1], values) for name, values in _run_values(analysis).items()}
    )


def _weights(analysis: Analysis, findings: Findings, labels: Labels) -> xr.Dataset:
    pooled = analysis.pooled
    found = Labels(labels.grid, {"log_weight": ("sample",)}).dataset(findings.groups["weights"])
    chain, draw = np.concatenate([np.indices(run.shape).reshape(2, -1) for run in pooled.runs], axis=1)
    origin = {"run": pooled.owner, "chain": chain, "draw": draw}
    dim = found["log_weight"].dims[-1]
    return found.assign_coords(
        {name + "_" * (name in found.dims): (dim, values) for name, values in origin.items()}
    )


def tree(
    analysis: Analysis, findings: Findings, labels: Labels, shapes: dict[str, tuple[int, ...]]
) -> xr.DataTree:
    """The result. Its quantities come in the order of `shapes`, and are NaN if no target has an answer."""
    blank = {name: (len(findings.index), len(summaries.STATISTICS), *shape) for name, shape in shapes.items()}
    summary = findings.groups.get("summary") or {
        name: np.full(shape, np.nan) for name, shape in blank.items()
    }

    def ordered(arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        return {name: arrays[name] for name in shapes if name in arrays} | arrays

    groups = {
        "summary": labels.dataset(ordered(summary), {"statistic": summaries.STATISTICS}),
        "diagnostics": _diagnostics(analysis, findings, labels),
    }
    if "shift" in findings.groups:
        groups["shift"] = labels.dataset(ordered(findings.groups["shift"]), {"statistic": summaries.SHIFTS})
    resample = dict(zip(("chain", "draw"), map(np.arange, analysis.resample_shape), strict=True))
    for name in (name for name in analysis.options.groups if name in findings.groups):
        if name == "weights":
            groups[name] = _weights(analysis, findings, labels)
        else:
            groups[name] = labels.dataset(findings.groups[name], {} if name == "observed_data" else resample)
    return xr.DataTree.from_dict({"/": xr.Dataset(attrs={"method": analysis.options.method}), **groups})
