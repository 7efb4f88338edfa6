"""One request from start to finish: check it, climb the ladder, warn, and label the result."""

import math
from collections.abc import Mapping, Sequence, Sized
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import xarray as xr

from bise_ppl._dask import Workers
from bise_ppl._engine import assemble, limits, quantities, summarize
from bise_ppl._engine.base import Base, Constant, Kept
from bise_ppl._engine.findings import Findings
from bise_ppl._engine.ladder import Ladder, routes_for
from bise_ppl._engine.options import Options
from bise_ppl._engine.reader import Summarizer
from bise_ppl._errors import BiseError, warn_unreliable
from bise_ppl._faults import Fault
from bise_ppl._model import settings
from bise_ppl._model.program import Program
from bise_ppl._result.labels import Labels
from bise_ppl._routes import placement
from bise_ppl._runs.pooled import PooledDraws
from bise_ppl._sample import Note
from bise_ppl._targets import checks
from bise_ppl._targets.block import Block
from bise_ppl._targets.cautions import cautions
from bise_ppl._targets.change import as_dict, as_names
from bise_ppl._targets.grid import Grid
from bise_ppl._targets.problem import Problem
from bise_ppl._verdict import wording


@dataclass(frozen=True)
class Request:
    """A grid of targets that has passed the checks, with the `shapes` and `labels` of its quantities.

    `base_grid` holds the one target from which shifts are taken. `notes` concern every target, and so do
    `cautions`, of which the result also warns.
    """

    problem: Problem
    grid: Grid
    options: Options
    base_grid: Grid | None
    shapes: Mapping[str, tuple[int, ...]]
    labels: Labels
    notes: Sequence[str]
    cautions: Sequence[str]
    progress_bar: bool = False
    workers: Workers | None = None

    @classmethod
    def of(
        cls,
        pooled: PooledDraws,
        grid: Grid,
        options: Options,
        var_names: str | Sequence[str] | None = None,
        base: Any = None,
        dims: Mapping[str, Sequence[str]] | None = None,
        coords: Mapping[str, Any] | None = None,
        progress_bar: bool = False,
        workers: Workers | None = None,
    ) -> "Request":
        """Check a request, and refuse one that is malformed or cannot fit the memory budget."""
        limits.check_result(pooled, grid.size, options)
        problem = Problem(pooled, pooled, grid, options.seed)
        first, notes = checks.first_program(problem, grid, fresh_draws=bool(options.transport)), list[str]()
        if options.fn is None:
            names, notes = _sites(pooled, first, var_names)
            options = replace(options, names=names)
        shapes = Summarizer(options).quantities(problem, Block(np.zeros(1, int), first)).shapes
        elements = sum(map(math.prod, shapes.values()))
        limits.check_result(pooled, grid.size, options, elements, first, shifts=base is not None)
        options.check_baseline(shapes)
        labels = _labels(pooled, grid, first, shapes, _given_labels(dims, coords))
        base_grid = None if base is None else grid.base(base, settings.names_of(pooled.runs[0].model))
        return cls(
            problem,
            grid,
            options,
            base_grid,
            shapes,
            labels,
            notes,
            cautions(problem, grid, first),
            progress_bar,
            workers,
        )

    def on(self, pooled: PooledDraws) -> "Request":
        """The same request, served by a pool that has gained runs."""
        return replace(self, problem=replace(self.problem, pooled=pooled))

    def base(self) -> Base | None:
        """The base target, which climbs the ladder by itself."""
        if self.base_grid is None:
            return None
        problem, options = replace(self.problem, targets=self.base_grid), replace(self.options, groups=())
        checks.first_program(problem, self.base_grid, fresh_draws=bool(options.transport))
        reader = Summarizer(options)
        findings = _valid(Ladder(problem, routes_for(options), reader).climb())
        faults, sample = findings.faults.get(0, {}), findings.sample
        reason = wording.reason(faults, findings.remedy(0))
        if sample is None:
            return Base(faults, reason)
        moments = summarize.base_moments(
            sample, reader.quantities(sample.problem, sample.block).filled(), options
        )
        kept = Kept(
            sample.problem.pooled, sample.leading_run, sample.log_evidence, Constant.of(sample), moments
        )
        return Base(faults, reason, kept)

    def findings(
        self, base: Base | None = None, known: Findings | None = None, *, give_up_early: bool = False
    ) -> Findings:
        """Everything about every target. The other arguments are those of `Ladder.climb`."""
        reader = Summarizer(self.options, base)
        ladder = Ladder(self.problem, routes_for(self.options), reader, self.progress_bar, self.workers)
        return _valid(ladder.climb(known, give_up_early=give_up_early))

    def answer(self) -> xr.DataTree:
        """The whole request in one call."""
        base = self.base()
        return self.result(self.findings(base), base)

    def result(self, findings: Findings, base: Base | None, remarks: Sequence[str] = ()) -> xr.DataTree:
        """The labelled result, with one warning if any of it is unreliable or there are `remarks`."""
        remarks = [*self.cautions, *remarks]
        if findings.interrupted:
            remarks.append("transport was interrupted")
        findings.remark(Note(findings.index, text) for text in [*self.notes, *remarks])
        messages = self._complaints(findings)
        if base is not None and base.faults:
            messages.append(f"The base target is unreliable, and so is every shift from it. {base.reason}")
        if messages or remarks:
            warn_unreliable(" ".join([*messages, *map(wording.sentence, remarks)]))
        labels = replace(self.labels, plates=findings.plates)
        return assemble.tree(self.problem, self.grid, self.options, findings, base, labels, self.shapes)

    def _complaints(self, findings: Findings) -> list[str]:
        if not findings.faults:
            return []
        if not self.grid.axes:
            return [wording.warning(findings.faults[0], findings.remedy(0))]
        most_basic = min(findings.faults, key=lambda target: wording.rank(findings.faults[target]))
        messages = [wording.warning_for_many(self.grid, findings.faults, findings.remedy(most_basic))]
        if not self.options.transport and len(mendable := placement.mendable(findings.faults)):
            best = placement.best_target(self.problem.pooled, findings.prospects(mendable))
            messages.append(f"One more run would help most at {self.grid.where(np.array([best]))}.")
        return messages


def _valid(findings: Findings) -> Findings:
    if all(Fault.INVALID in findings.faults.get(target, ()) for target in findings.index.tolist()):
        raise BiseError(f"The target is invalid: {findings.faults[0][Fault.INVALID]}.")
    return findings


def _sites(
    pooled: PooledDraws, first: Program, var_names: str | Sequence[str] | None
) -> tuple[list[str] | None, list[str]]:
    """Those that `var_names` picks, or None for all, and notes on any that cannot fit the budget."""
    known = list(dict.fromkeys([*first.quantities, *pooled.program.quantities]))
    names = quantities.chosen(known, var_names)
    left_out = limits.too_large(pooled, first, names)
    if var_names is None and not left_out:
        return None, []
    if var_names is not None and left_out:
        name, why = next(iter(left_out.items()))
        raise BiseError(f"The site {name!r} {why}. Summarise a part with expect(), or {limits.RAISE_IT}.")
    notes = [f"{name!r} {why}, so it is left out" for name, why in left_out.items()]
    return [name for name in names if name not in left_out], notes


def _given_labels(dims: Any, coords: Any) -> Labels:
    dims = as_dict(dims, "dims", '{"theta": ["school"]}')
    coords = as_dict(coords, "coords", '{"school": ["A", "B"]}')
    for site, names in dims.items():
        as_names(names, f"dims[{site!r}]")
    for dim, labels in coords.items():
        if not isinstance(labels, Sized) or isinstance(labels, str):
            raise BiseError(f"coords[{dim!r}] must be a list of labels, not {settings.show(labels)}.")
    return Labels(dims=dims, coords=coords)


def _labels(
    pooled: PooledDraws, grid: Grid, first: Program, shapes: Mapping[str, tuple[int, ...]], given: Labels
) -> Labels:
    """The dims and coords that the user has `given`, over those that came with the first run."""
    sites = {name: site for name, site in first.sites.items() if site.kind not in ("param", "factor")}
    # Along any other axis the sites may change size, and labels then apply where they fit.
    if all(axis.numeric for axis in grid.axes):
        plates = {name: site.plates for name, site in sites.items()}
        replace(given, plates=plates).check({**{name: site.shape for name, site in sites.items()}, **shapes})
    recording, grid_labels = pooled.runs[0].recording, {axis.dim: axis.labels for axis in grid.axes}
    return Labels(
        grid_labels, dims={**recording.dims, **given.dims}, coords={**recording.coords, **given.coords}
    )
