"""One request from start to finish: check it, analyse its targets, probe them, and label the result."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import xarray as xr

from bise_ppl import _dask
from bise_ppl._engine import assemble, groups, limits, quantities, suggest
from bise_ppl._engine.analysis import Analysis
from bise_ppl._engine.findings import Findings
from bise_ppl._engine.options import Options
from bise_ppl._engine.progress import progress
from bise_ppl._errors import BiseError, unknown_name, warn_unreliable
from bise_ppl._model import settings
from bise_ppl._model.program import Program
from bise_ppl._result.labels import Labels
from bise_ppl._routes import moment_match
from bise_ppl._runs.pooled import PooledDraws
from bise_ppl._targets.blocks import LARGEST_BLOCK, Block
from bise_ppl._targets.grid import Change, Design
from bise_ppl._verdict import rules, vouching

Step = Callable[[Analysis, Findings], Iterator[int]]


def _on_worker(analysis: Analysis, step: Step, index: np.ndarray) -> Findings:
    findings = Findings(index)
    for _ in step(analysis, findings):
        pass
    return findings


@dataclass
class Request:
    """What the public functions share. `base` is a change, or the name of an alternative."""

    pooled: PooledDraws
    design: Design
    options: Options
    var_names: str | Sequence[str] | None = None
    base: Any = None
    dims: Mapping[str, Sequence[str]] | None = None
    coords: Mapping[str, Any] | None = None
    progress_bar: bool = False
    workers: _dask.Workers | None = None

    def __post_init__(self) -> None:
        self.remarks: list[str] = []
        options = replace(self.options, groups=groups.check(self.options.groups))
        self.analysis = Analysis(self.pooled, self.design, options)
        limits.check_result(self.analysis)
        first = self.analysis.targets.check()
        if options.fn is None:
            self.analysis.options = replace(options, names=self._sites(first))
        found = self.analysis.quantities(Block(np.zeros(1, int), first))
        self.shapes = {name: found.shape(name) for name in found.names}
        elements = sum(map(math.prod, self.shapes.values()))
        limits.check_result(self.analysis, elements, first, shifts=self.base is not None)
        options.check_baseline(self.shapes)
        self.labels = self._labels(first)

    def _sites(self, first: Program) -> list[str] | None:
        """Those that `var_names` picks, or all but the deterministic sites that cannot fit the budget."""
        known = list(dict.fromkeys([*first.quantities, *self.pooled.program.quantities]))
        names = quantities.chosen(known, self.var_names)
        left_out = limits.too_large(self.pooled, first, names)
        for name, why in left_out.items():
            if self.var_names is not None:
                raise BiseError(
                    f"The site {name!r} {why}. Summarise a part with expect(), or {limits.RAISE_IT}."
                )
            self.remarks.append(f"{name!r} {why}, so it is left out")
        return (
            [name for name in names if name not in left_out]
            if left_out or self.var_names is not None
            else None
        )

    def _labels(self, first: Program) -> Labels:
        """The user's `dims` and `coords`, over those that came with the first run."""
        sites = {name: site for name, site in first.sites.items() if site.kind not in ("param", "factor")}
        own = Labels(
            {}, {name: site.plates for name, site in sites.items()}, self.dims or {}, self.coords or {}
        )
        # Along any other axis the sites may change size, and labels then apply where they fit.
        if all(axis.numeric for axis in self.design.axes):
            own.check({name: site.shape for name, site in sites.items()} | self.shapes)
        recording, grid = self.pooled.runs[0].recording, {axis.dim: axis.labels for axis in self.design.axes}
        return Labels(grid, dims={**recording.dims, **own.dims}, coords={**recording.coords, **own.coords})

    def _base_findings(self) -> Findings:
        base, axes = self.base, self.design.axes
        if isinstance(base, str):
            last = [axis for axis in axes if axis.kind == "alternative"]
            named = {
                label: change for axis in last for label, change in zip(axis.labels, axis.values, strict=True)
            }
            if base not in named:
                raise unknown_name("alternative", base, map(str, named))
            change = named[base]
        else:
            change = Change.read(base, settings.names_of(self.pooled.runs[0].model))
        options = replace(self.analysis.options, groups=(), is_base=True)
        # In a grid, the base shares what is fixed. For one target, what is fixed is the change itself.
        design = Design(self.design.fixed.then(change) if axes else change)
        return Request(self.pooled, design, options, options.names).findings()

    def _apply(self, step: Step, findings: Findings, label: str, block: int | None = None) -> None:
        """Take `findings` through a step: on the workers, if there are any and it comes in blocks."""
        with progress(label, len(findings.index), "target", self.progress_bar) as bar:
            if self.workers is None or block is None:
                for count in step(self.analysis, findings):
                    bar.update(count)
                return
            blocks = [
                (step, findings.index[start : start + block])
                for start in range(0, len(findings.index), block)
            ]
            for part in self.workers.map(_on_worker, self.analysis, blocks):
                findings.update(part)
                bar.update(len(part.index))

    def findings(self) -> Findings:
        """Everything about every target."""
        if self.base is not None:
            self.analysis.options = replace(self.analysis.options, base=self._base_findings())
        findings = Findings(np.arange(self.design.size))
        self._apply(Analysis.run, findings, "Reweighting", LARGEST_BLOCK)
        if all("invalid" in findings.faults.get(target, ()) for target in range(self.design.size)):
            raise BiseError(f"The target is invalid: {findings.faults[0]['invalid']}.")
        if self.options.probe:
            self._apply(vouching.survey, findings, "Probing")
        if self.options.moment_match:
            self.move(findings, moment_match.candidates(findings))
        return findings

    def move(self, findings: Findings, targets: np.ndarray) -> None:
        """Try moment matching on some targets."""
        if len(targets):
            moved = Findings(targets)
            self._apply(moment_match.match, moved, "Moving draws", 4)
            moment_match.keep_better(findings, moved)

    def result(self, findings: Findings, remarks: Sequence[str] = ()) -> xr.DataTree:
        """The labelled result, with one warning if any of it is unreliable or there are `remarks`."""
        base, messages = self.analysis.options.base, []
        for remark in [*self.remarks, *remarks]:
            findings.note(findings.index, remark)
        if findings.faults:
            needy = suggest.needy(findings)
            best = np.array([suggest.best_target(self.pooled, findings, needy)] if len(needy) else [], int)
            messages.append(rules.warning(self.design, findings, best))
        if base is not None and base.faults:
            reason = rules.reason(base.faults[0])
            messages.append(f"The base target is unreliable, and so is every shift from it. {reason}")
        messages += [f"{remark[0].upper()}{remark[1:]}." for remark in remarks]
        if messages:
            warn_unreliable(" ".join(messages))
        labels = replace(self.labels, plates=findings.plates)
        return assemble.tree(self.analysis, findings, labels, self.shapes)
